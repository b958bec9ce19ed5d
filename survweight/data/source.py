"""The package's own copy of the user's data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from survweight.errors import DataError, SettingError, listing
from survweight.formula.formula import Scope, check_text, data_from_scope
from survweight.formula.frame import as_data_frame, column_names

Data: TypeAlias = pd.DataFrame | Mapping[str, Any] | list[pd.DataFrame]
"""A table, or a list of completed tables from multiple imputation."""

_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3


@dataclass(frozen=True)
class Source:
    """The package's own copy of the user's data.

    Attributes
    ----------
    frames
        One table, or one for each imputation. Arrays given as arguments are among the columns.
    imputation
        How `impute` made the frames, if it did.
    from_scope
        The columns were the caller's variables.
    """

    frames: list[pd.DataFrame]
    imputation: Any = None
    from_scope: bool = False

    @classmethod
    def read(cls, data: object) -> "Source":
        """Copy a table or a list of completed tables."""
        if not (isinstance(data, list | tuple) and data and isinstance(data[0], pd.DataFrame)):
            return cls([lazy_copy(as_data_frame(data))])
        frames = [lazy_copy(as_data_frame(frame, "Each item of data")) for frame in data]
        if not all(frame.index.equals(frames[0].index) for frame in frames):
            raise DataError(
                "A list of frames is taken as imputations of one data set, but these have "
                f"different rows ({listing(len(frame) for frame in frames)}). Give them one "
                "index, or join separate cohorts with pd.concat()."
            )
        return cls(frames, getattr(data, "imputation", None))

    @classmethod
    def gather(cls, data: object, formula: str, censoring: object, scope: Scope) -> "Source":
        """Read `data` or, without it, collect the caller's variables."""
        texts = [check_text(formula)]
        if data is not None:
            return data if isinstance(data, Source) else cls.read(data)
        if isinstance(censoring, str) and "~" in censoring:
            texts.append(censoring)
        return cls([lazy_copy(data_from_scope(texts, scope))], from_scope=True)

    def copy(self) -> "Source":
        """Return one that can take further columns."""
        return replace(self, frames=[frame.copy(deep=False) for frame in self.frames])

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return name in column_names(self.frames[0])

    def column(self, values: object, argument: str) -> str | None:
        """Return the name of the column that an argument means, adding it if need be."""
        return [as_column(frame, values, argument) for frame in self.frames][-1]

    def detach(self, names: Iterable[str]) -> None:
        """Copy some columns in full, out of reach of the arrays that the user made them from."""
        names = list(dict.fromkeys(names))
        for frame in self.frames:
            keys = column_names(frame)
            if frame.columns.is_unique:
                for key in (keys[name] for name in names if name in keys):
                    frame[key] = frame[key].copy()

    def only(self, names: Iterable[str]) -> "Source":
        """Return one without any other columns."""
        return replace(self, frames=[only_columns(frame, names) for frame in self.frames])


def only_columns(data: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Return those of the named columns that there are."""
    keys = column_names(data)
    return data[[keys[name] for name in dict.fromkeys(names) if name in keys]]


def lazy_copy(data: pd.DataFrame) -> pd.DataFrame:
    """Return a copy that the user's later changes to the table cannot reach."""
    return data.copy(deep=not _COPIES_ON_WRITE)


def as_column(data: pd.DataFrame, values: Any, argument: str) -> str | None:
    """Return the name of the column that an argument means, first adding it to `data`."""
    if values is None or isinstance(values, str):
        return values
    if isinstance(values, pd.Series) and not values.index.equals(data.index):
        if not (values.index.is_unique and data.index.isin(values.index).all()):
            raise DataError(
                f"The index of {argument}= does not match that of the data. Pass a column's "
                "name, or .to_numpy() to match by position."
            )
        values = values.reindex(data.index)
    if np.shape(values) != (len(data),):
        found = f"{np.size(values):,} value(s)"
        raise SettingError(
            f"{argument}= must be a column's name or one value for each of the {len(data):,} "
            f"rows; got {found}."
        )
    name = f"({argument})"
    data[name] = values.array if isinstance(values, pd.Series) else values
    return name
