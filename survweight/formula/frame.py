"""The user's table, and the columns of it that a model reads."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from pandas.api import types

from survweight.errors import DataError, did_you_mean, listing
from survweight.formula.reading import (
    ColumnKind,
    read_column,
    read_text,
    time_zone,
    without_stata_missing,
)
from survweight.formula.screening import MOST_LEVELS
from survweight.formula.values import Column, Factor, labelled
from survweight.numerics.arrays import Integers

_SMALL_TABLE = 1 << 21  # cells; copying them all is quicker than picking columns


@runtime_checkable
class ForeignTable(Protocol):
    """A table of another library, such as polars or Arrow."""

    def to_pandas(self) -> Any:
        """Convert it."""


@dataclass(frozen=True)
class Frame:
    """Named columns, and where their rows came from.

    Attributes
    ----------
    index
        Of the user's whole data frame.
    positions
        Of these rows in it; None for all of them, in order.
    kinds
        What each column was read as. Dates and durations now hold days. A column that the
        package made up, such as a grid to plot, has none, and is taken as it is.
    texts
        As they were written, the columns of text that were read as numbers or flags.
    warned_of
        The columns whose range has had its warning, shared by all parts of this frame.
    own_labels
        Of rows that the package made from the user's, such as a subject at each landmark.
    """

    columns: dict[str, Column]
    index: pd.Index
    positions: Integers | None = None
    kinds: dict[str, ColumnKind] = field(default_factory=dict)
    texts: dict[str, Factor] = field(default_factory=dict)
    warned_of: set[str] = field(default_factory=set)
    own_labels: pd.Index | None = None

    def __len__(self) -> int:
        return len(self.index if self.positions is None else self.positions)

    def take(self, rows: Integers | slice) -> "Frame":
        """Return the given rows, which may repeat."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        texts = {name: text[rows] for name, text in self.texts.items()}
        if self.positions is not None:
            positions = self.positions[rows]
        else:
            positions = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        labels = None if self.own_labels is None else self.own_labels[rows]
        return replace(self, columns=columns, positions=positions, texts=texts, own_labels=labels)

    @property
    def rows(self) -> Integers | slice:
        """What picks these rows out of a column of the user's table."""
        return slice(None) if self.positions is None else self.positions

    @property
    def temporal(self) -> frozenset[str]:
        """The columns that held dates or durations."""
        return frozenset(name for name, kind in self.kinds.items() if kind in ("date", "duration"))

    @property
    def labels(self) -> pd.Index:
        """The index of results for these rows."""
        if self.own_labels is not None:
            return self.own_labels
        return self.index if self.positions is None else self.index[self.positions]

    def row_name(self, row: int | np.integer) -> str:
        """Name a row as the user knows it."""
        name = self.index[row if self.positions is None else self.positions[row]]
        return f"row {name!r}" if isinstance(name, str) else f"row {name}"


def as_data_frame(data: object, what: str = "data") -> pd.DataFrame:
    """Accept a pandas, polars or Arrow table, a dict of columns, or rows as dicts or a Series."""
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, ForeignTable) and isinstance(table := data.to_pandas(), pd.DataFrame):
        return table
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        return pd.DataFrame(data)
    if isinstance(data, Mapping | pd.Series):
        columns = dict(data.items())
        one_row = not any(types.is_list_like(value) for value in columns.values())
        try:
            return pd.DataFrame(columns, index=[getattr(data, "name", 0) or 0] if one_row else None)
        except ValueError as error:
            raise DataError(f"{what} cannot be made into a table: {error}.") from error
    advice = "Read a file first, as with pd.read_csv()." if isinstance(data, str) else ""
    raise DataError(
        f"{what} must be a pandas DataFrame, or a polars or Arrow table; got "
        f"{type(data).__name__}. {advice or 'Use pd.DataFrame(), or collect a lazy table.'}"
    )


def snapshot(data: pd.DataFrame, names: list[str] | None = None) -> pd.DataFrame:
    """Return a copy that no later change can reach, not even to an array behind `data`.

    Of a large table only the named columns are copied, and small whole numbers take one byte.
    """
    whole = names is None or data.size <= _SMALL_TABLE
    copy = data.copy(deep=whole)
    copy.index = data.index.copy(deep=True)
    keys = {key for name, key in column_names(data).items() if not whole and name in (names or ())}
    for position, (key, dtype) in enumerate(data.dtypes.items()):
        if isinstance(dtype, pd.ArrowDtype) and (whole or key in keys):  # a copy shares its buffer
            copy.isetitem(position, data.iloc[:, position].array.take(np.arange(len(data))))
        elif key in keys:
            column = data.iloc[:, position]
            is_small = dtype == np.int64 and column.min() >= -128 and column.max() < 128
            copy.isetitem(position, column.astype(np.int8) if is_small else column.copy())
    return copy


def column_names(data: pd.DataFrame) -> dict[str, Hashable]:
    """Map the name by which a formula knows each column to its key in `data`."""
    keys = data.columns.tolist()
    stripped = {str(key).strip(): key for key in keys}
    return stripped if len(stripped) == len(keys) else {str(key): key for key in keys}


def absent_column(name: str, data: pd.DataFrame) -> DataError:
    """Return the error for a column that `data` lacks."""
    names = list(column_names(data))
    if len(names) == 1 and (separator := next((s for s in ";\t|," if s in names[0]), None)):
        advice = f" It has only one column; read the file with sep={separator!r}."
    elif sum(name.startswith("Unnamed: ") for name in names) > len(names) / 2:
        advice = " Most columns have no name; skip the lines above the header with skiprows=."
    else:
        advice = did_you_mean(name, names) or f" Its columns are: {listing(names, 12)}."
    return DataError(f"The data has no column {name!r}.{advice}")


def read_frame(data: pd.DataFrame, names: Iterable[str]) -> Frame:
    """Read the named columns."""
    keys = column_names(data)
    given = {name: _series(data, name, keys) for name in names}
    zones = {name: zone for name, series in given.items() if (zone := time_zone(series))}
    if len(set(zones.values())) > 1:  # different clocks cannot be subtracted
        given |= {name: given[name].dt.tz_convert("UTC") for name in zones}
    frame = Frame({}, data.index)
    for name, series in given.items():
        column, kind = read_column(series, name)
        if kind == "text" and not isinstance(series.dtype, pd.CategoricalDtype):
            assert isinstance(column, Factor)
            text, (column, kind) = column, read_text(column)
            if kind != "text":
                frame.texts[name] = text
        frame.columns[name], frame.kinds[name] = column, kind
    return frame


def read_labels(data: pd.DataFrame, name: str) -> Factor:
    """Read a column of identifiers or groups as exact labels, never as numbers.

    "1.1" and "1.10" stay apart, and so do integers of any length. A missing or blank value has
    the code -1. Levels are in a Categorical's own order, in rising order for numbers, and for
    text alphabetical unless there are more than a factor may have. Each occurs in some row.
    """
    series = _series(data, name, column_names(data))
    declared = isinstance(series.dtype, pd.CategoricalDtype)
    is_text = series.dtype.kind in "OU" and not declared
    try:
        codes, distinct = pd.factorize(series, sort=not is_text)
    except (TypeError, NotImplementedError):
        raise DataError(f"{name} must hold one label in each row, as a number or text.") from None
    if series.dtype.kind in "iu":
        return Factor(codes, tuple(map(str, distinct.tolist())))
    values = distinct.tolist()
    if series.dtype.kind == "f":
        largest = np.abs(distinct.to_numpy()).max(initial=0)
        if np.spacing(largest) > 1:
            raise DataError(
                f"{name} holds {largest:.0f} as a floating-point number, which has lost its last "
                f'digits. Read it again as text, with dtype={{{name!r}: "str"}}.'
            )
        return Factor(codes, tuple(repr(value + 0.0).removesuffix(".0") for value in values))
    in_order = not is_text or len(values) > MOST_LEVELS
    return replace(labelled(codes, values, declared=in_order), declared=True)


def _series(data: pd.DataFrame, name: str, keys: dict[str, Hashable]) -> pd.Series:
    if name not in keys:
        raise absent_column(name, data)
    series = data[keys[name]]
    if isinstance(series, pd.DataFrame):
        raise DataError(f"The data has {series.shape[1]} columns named {name!r}. Keep one.")
    return without_stata_missing(series)
