"""Columns of any pandas type, each read once into numbers or a factor."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pandas.api import types

from survweight.errors import DataError, did_you_mean, listing, warn
from survweight.formula.screening import MOST_LEVELS
from survweight.formula.values import (
    LOGICAL,
    NUMBER,
    Column,
    Factor,
    as_numbers,
    labelled,
    logical,
)
from survweight.numerics.arrays import Floats, Integers

_MISSING_WORDS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "none", ".", "-", "?"}
_NUMERIC_OBJECTS = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
_DATE_OBJECTS = {"date", "datetime", "datetime64"}
_DURATION_OBJECTS = {"timedelta", "timedelta64"}


@dataclass(frozen=True)
class Frame:
    """Named columns, and where their rows came from.

    Attributes
    ----------
    index
        Of the user's whole data frame.
    positions
        Of these rows in it; None for all of them, in order.
    temporal
        Columns that held dates or durations, and now hold days.
    """

    columns: dict[str, Column]
    index: pd.Index
    positions: Integers | None = None
    temporal: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.index if self.positions is None else self.positions)

    def take(self, rows: Integers | slice) -> "Frame":
        """Return the given rows, which may repeat."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        if self.positions is not None:
            return replace(self, columns=columns, positions=self.positions[rows])
        positions = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return replace(self, columns=columns, positions=positions)

    @property
    def labels(self) -> pd.Index:
        """The user's index for these rows."""
        return self.index if self.positions is None else self.index[self.positions]

    def row_name(self, row: int | np.integer) -> str:
        """Name a row as the user knows it."""
        name = self.index[row if self.positions is None else self.positions[row]]
        return f"row {name!r}" if isinstance(name, str) else f"row {name}"


def as_data_frame(data: object, what: str = "data") -> pd.DataFrame:
    """Accept a DataFrame, a dict of columns, or rows as dicts or one Series."""
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        return pd.DataFrame(data)
    if isinstance(data, Mapping | pd.Series):
        columns = dict(data.items())
        one_row = not any(types.is_list_like(value) for value in columns.values())
        try:
            return pd.DataFrame(columns, index=[getattr(data, "name", 0) or 0] if one_row else None)
        except ValueError as error:
            raise DataError(f"{what} cannot be made into a table: {error}.") from error
    advice = "Call .to_pandas() on it." if hasattr(data, "to_pandas") else "Use pd.DataFrame()."
    advice = "Read a file first, as with pd.read_csv()." if isinstance(data, str) else advice
    raise DataError(f"{what} must be a pandas DataFrame; got {type(data).__name__}. {advice}")


def snapshot(data: pd.DataFrame) -> pd.DataFrame:
    """Return a copy that no later change can reach, not even to an array behind `data`."""
    copy = data.copy(deep=True)
    copy.index = data.index.copy(deep=True)
    for position, dtype in enumerate(data.dtypes):
        if isinstance(dtype, pd.ArrowDtype):  # pandas shares its buffer, which may be NumPy's
            copy.isetitem(position, data.iloc[:, position].array.take(np.arange(len(data))))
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
    columns, temporal = {}, set()
    for name in dict.fromkeys(names):
        series = _series(data, name, keys)
        if (days := _days(series)) is not None:
            temporal.add(name)
        columns[name] = read_column(series, name) if days is None else days
    return Frame(columns, data.index, None, frozenset(temporal))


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
    return series


def _days(series: pd.Series) -> Floats | None:
    """Return durations in days and dates in days since 1970, as R does; else None."""
    kind = series.dtype.kind
    if isinstance(series.dtype, pd.PeriodDtype):
        series, kind = series.dt.to_timestamp(), "M"
    elif types.is_object_dtype(series.dtype):
        held = types.infer_dtype(series, skipna=True)
        kind = "M" if held in _DATE_OBJECTS else "m" if held in _DURATION_OBJECTS else kind
    if kind == "M":
        series = pd.to_datetime(series, utc=True) - pd.Timestamp(0, tz="UTC")
    elif kind != "m":
        return None
    return (pd.to_timedelta(series) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)


def read_column(series: pd.Series, name: str) -> Column:
    """Return a column as numbers, with NaN for missing, or as a factor."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu":
        return np.asarray(series, dtype=float)
    if isinstance(dtype, pd.CategoricalDtype):
        if dtype.categories.dtype.kind != "b":
            return _factor(series.array.codes, dtype.categories.tolist(), name, declared=True)
        series = series.astype("boolean")
    held = types.infer_dtype(series, skipna=True) if types.is_object_dtype(dtype) else ""
    if series.dtype.kind == "b" or held == "boolean":
        flags = series.astype(object if isinstance(dtype, pd.SparseDtype) else "boolean")
        return logical(flags.to_numpy(bool, na_value=False), flags.isna().to_numpy())
    if held in _NUMERIC_OBJECTS or (types.is_numeric_dtype(dtype) and dtype.kind != "c"):
        return series.to_numpy(float, na_value=np.nan)
    try:
        codes, distinct = pd.factorize(series)
    except (TypeError, NotImplementedError):  # lists and the like, refused just below
        codes, distinct = None, series[series.map(types.is_list_like)]
    values = distinct.tolist()
    if values and (isinstance(values[0], complex | bytes) or types.is_list_like(values[0])):
        raise DataError(
            f"{name} holds values of type {type(values[0]).__name__}. Convert them to numbers "
            "or text."
        )
    return _read_text(_factor(codes, values, name, declared=False), name)


def _factor(codes: Integers, values: list[object], name: str, declared: bool) -> Factor:
    factor = labelled(codes, values, declared)
    if len(factor.levels) < len(values):
        texts = {value for value in values if isinstance(value, str) and value.strip()}
        for text in sorted(texts):
            if text != text.strip() and text.strip() in texts:
                warn(f"{name} has both {text!r} and {text.strip()!r}; they were read as one level.")
                break
    return factor


def _read_text(text: Factor, name: str) -> Column:
    """Recognise True and False, and numbers whose being text cannot be meant as codes."""
    present = [level for level in text.levels if level.casefold() not in _MISSING_WORDS]
    if present and all(level.capitalize() in LOGICAL for level in present):
        spelt = tuple(level.capitalize() for level in text.levels)
        return Factor(text.codes, spelt).relabelled(LOGICAL)
    # A word for "missing" explains why numbers arrived as text; but "none" may be a level.
    explained = len(present) < len(text.levels) and (len(present) > 10 or "NA" in text.levels)
    if (
        present
        and all(NUMBER.fullmatch(level) for level in present)
        and (explained or (len(present) == len(text.levels) and "." in "".join(present)))
    ):
        return as_numbers(text.relabelled(present), name)
    return text
