"""The package's own copy of the user's data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from survweight.errors import DataError, SettingError, listing
from survweight.formula.formula import Formula, Scope, check_text, data_from_scope
from survweight.formula.frame import as_data_frame, column_names, snapshot
from survweight.numerics.arrays import Integers

Data: TypeAlias = pd.DataFrame | Mapping[str, Any] | list[pd.DataFrame]
"""A table, or a list of completed tables from multiple imputation."""

_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3
_FILLING = "survweight.impute"  # a key of DataFrame.attrs, which pandas hands on to any subset

# The columns that number the imputations and the subjects, in a table that stacks imputations.
_LONG_LAYOUTS = {
    ".imp": [".id"],  # mice
    "_mi_m": ["_mi_id", "_mi_miss"],  # Stata
    "_imputation_": [],  # SAS
    "imputation_": [],  # SPSS
}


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
    stacked
        If one table stacked the frames: its index, and where each frame's rows lay in it.
    """

    frames: list[pd.DataFrame]
    imputation: Any = None
    from_scope: bool = False
    stacked: tuple[pd.Index, list[Integers]] | None = None

    @classmethod
    def read(cls, data: object) -> "Source":
        """Copy a table, a list of completed tables, or a table that stacks them."""
        if not (isinstance(data, list | tuple) and data and isinstance(data[0], pd.DataFrame)):
            return cls._of_table(lazy_copy(as_data_frame(data)))
        frames = [lazy_copy(as_data_frame(frame, "Each item of data")) for frame in data]
        if not all(frame.index.equals(frames[0].index) for frame in frames):
            raise DataError(
                "A list of frames is taken as imputations of one data set, but these have "
                f"different rows ({listing(len(frame) for frame in frames)}). Give them one "
                "index, or join separate cohorts with pd.concat()."
            )
        return cls(frames, getattr(data, "imputation", None))

    @classmethod
    def _of_table(cls, data: pd.DataFrame) -> "Source":
        """Split a table if it stacks imputations, and give each the first one's index."""
        keys: dict[str, Any] = {name.lower(): key for name, key in column_names(data).items()}
        layout = next((name for name in _LONG_LAYOUTS if name in keys), None)
        if layout is None:
            return cls([data])
        counter, markers = keys[layout], [keys[n] for n in _LONG_LAYOUTS[layout] if n in keys]
        parts = _imputations_in(data, counter, markers[0] if markers else None)
        table, index = data.drop(columns=[counter, *markers]), data.index[parts[0]]
        frames = [table.take(rows).set_axis(index) for rows in parts]
        return cls(frames, stacked=(data.index, parts))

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

    def column(self, values: Any, argument: str) -> str | None:
        """Return the name of the column that an argument means, adding it if need be."""
        each = [values] * len(self.frames)
        if self.stacked is not None and np.shape(values) == (len(self.stacked[0]),):
            whole = pd.DataFrame(index=self.stacked[0])
            column = whole[as_column(whole, values, argument)].array
            each = [column.take(rows) for rows in self.stacked[1]]
        return [as_column(f, v, argument) for f, v in zip(self.frames, each, strict=True)][-1]

    @property
    def filling(self) -> dict[str, list[str]]:
        """What `record_filling` noted, if anything."""
        return self.frames[0].attrs.get(_FILLING, {})

    def varying(self, names: Iterable[str]) -> list[str]:
        """Return those of the named columns that differ between the frames."""
        (first, *others), keys = self.frames, column_names(self.frames[0])
        return [
            name
            for name in names
            if name in keys and not all(first[keys[name]].equals(o[keys[name]]) for o in others)
        ]

    def filled_from_outcome(self, formulas: list[Formula]) -> list[str]:
        """Return the predictors that `impute` filled from the first formula's outcome."""
        if set(self.filling.get("from", ())).isdisjoint(outcome_columns(formulas[0])):
            return []
        names = list(dict.fromkeys(name for formula in formulas for name in formula.predictors))
        filled = {*self.filling["filled"], *self.varying(names)}
        return [name for name in names if name in filled]

    def detach(self, names: list[str]) -> None:
        """Put some columns out of reach of the arrays that the user made them from."""
        for number, frame in enumerate(self.frames):
            shared = names
            if not _COPIES_ON_WRITE:  # `lazy_copy` has copied all but Arrow's buffers
                arrow = {
                    key for key, kind in frame.dtypes.items() if isinstance(kind, pd.ArrowDtype)
                }
                shared = [name for name, key in column_names(frame).items() if key in arrow]
            self.frames[number] = snapshot(frame, shared)

    def only(self, names: Iterable[str]) -> "Source":
        """Return one without any other columns."""
        return replace(self, frames=[only_columns(frame, names) for frame in self.frames])


def outcome_columns(formula: Formula) -> tuple[str, ...]:
    """Return the columns that the left side reads."""
    return () if formula.response is None else formula.columns_in(formula.response)


def record_filling(frame: pd.DataFrame, filled: Iterable[str], used: Iterable[str]) -> None:
    """Note in a frame which columns were filled and from which, besides any earlier filling."""
    if filled := list(filled):
        earlier = frame.attrs.get(_FILLING, {})
        parts = {"filled": filled, "from": used}
        note = {key: sorted({*earlier.get(key, ()), *names}) for key, names in parts.items()}
        frame.attrs = {**frame.attrs, _FILLING: note}


def _imputations_in(data: pd.DataFrame, counter: str, subject: str | None) -> list[Integers]:
    """Return the rows of each imputation in a stacked table, with the subjects in one order."""
    numbers = pd.to_numeric(data[counter].astype(object), errors="coerce").to_numpy(float)
    if np.isnan(numbers).any():
        raise DataError(
            f"{counter} should number the imputations, but is "
            f"{data[counter].tolist()[np.isnan(numbers).argmax()]!r} in some rows. Correct it or, "
            "if it means something else, rename it."
        )
    parts = list(pd.Series(numbers).groupby(numbers).indices.values())
    if len(parts) < 2:
        return [np.arange(len(data))]
    subjects = [pd.Index(data[subject].array[p] if subject else range(len(p))) for p in parts]
    first = int(numbers.min() == 0)  # 0 is the original, with its gaps
    for j, own in enumerate(subjects):
        if own.equals(subjects[first]):
            continue
        if not (own.is_unique and own.sort_values().equals(subjects[first].sort_values())):
            raise DataError(
                f"{counter} numbers imputations of one data set, but they hold different subjects "
                f"({listing(map(len, parts))} rows). Keep the same in each; in Stata, use "
                "mi convert flong."
            )
        parts[j] = parts[j][own.get_indexer(subjects[first])]
    return parts[first:]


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
