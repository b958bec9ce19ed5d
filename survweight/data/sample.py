"""The rows that an analysis uses, and the count of those that it cannot."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.tags import saved
from survweight.censoring.weights import Subjects
from survweight.data.outcome import read_outcome, response_parts
from survweight.errors import DataError, SettingError
from survweight.formula.formula import Formula
from survweight.formula.frame import Frame, read_frame
from survweight.formula.values import as_factor, as_numbers, is_missing
from survweight.numerics.arrays import Flags, Floats, Integers

_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3


@saved("question")
@dataclass(frozen=True)
class Question:
    """The outcome to predict, and the columns that say how rows were sampled.

    `tau` is in days if `tau_is_duration`.
    """

    tau: float | None = None
    tau_is_duration: bool = False
    cause: str | None = None
    weights: str | None = None
    cluster: str | None = None

    @property
    def target(self) -> str:
        """What is predicted, in words."""
        if self.tau is None:
            return "risk of a binary outcome"
        what = f"cause {self.cause}" if (self.cause or "").isdecimal() else self.cause or "an event"
        return f"risk of {what} by tau = {self.tau:g}{' days' * self.tau_is_duration}"


@saved("dropped")
@dataclass(frozen=True)
class Dropped:
    """How many rows were left out, and how many each reason applies to."""

    rows: int = 0
    reasons: dict[str, int] = field(default_factory=dict)

    def plus(self, rows: int, reasons: dict[str, int]) -> "Dropped":
        """Count further rows."""
        return Dropped(self.rows + rows, self.reasons | reasons)


@dataclass(frozen=True)
class Sample:
    """Complete rows with their outcome. `copy_of` links the copies in a bootstrap resample."""

    frame: Frame
    subjects: Subjects
    dropped: Dropped = field(default_factory=Dropped)
    copy_of: Integers | None = None

    def __len__(self) -> int:
        return len(self.subjects)

    def take(self, rows: Integers) -> "Sample":
        """Return the given rows."""
        copy_of = None if self.copy_of is None else self.copy_of[rows]
        return Sample(self.frame.take(rows), self.subjects.take(rows), self.dropped, copy_of)

    def without(self, unusable: Flags, reason: str) -> "Sample":
        """Leave out some rows, and count them."""
        count = int(unusable.sum())
        if not count:
            return self
        kept = self.take(np.flatnonzero(~unusable))
        return replace(kept, dropped=self.dropped.plus(count, {reason: count}))

    @property
    def groups(self) -> Integers | None:
        """Codes of the rows that must stay together in folds."""
        return self.copy_of if self.subjects.clusters is None else self.subjects.clusters


def snapshot(data: pd.DataFrame) -> pd.DataFrame:
    """Return a copy that later changes by the user cannot reach."""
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


def read_sample(
    data: pd.DataFrame,
    outcome: Formula,
    question: Question,
    covariates: Iterable[Formula] = (),
    carried: Iterable[str] = (),
) -> Sample:
    """Drop the rows that lack the outcome, a weight, a cluster or any of the `covariates`.

    Columns named in `carried` come along, whether or not they are complete.
    """
    covariates = list(covariates)
    parts = list(response_parts(outcome).values())
    sampling = [name for name in (question.weights, question.cluster) if name is not None]
    predictors = [name for formula in covariates for name in formula.predictors]
    frame = read_frame(data, [*outcome.columns_in(*parts), *predictors, *sampling, *carried])
    if not len(frame):
        raise DataError("The data has no rows.")

    gaps = outcome.incomplete_rows(frame, parts)
    for formula in covariates:
        found = formula.incomplete_rows(frame, formula.factors)
        gaps |= {name: rows | gaps.get(name, False) for name, rows in found.items()}
    gaps |= {name: is_missing(frame.columns[name]) for name in sampling}
    unusable = {f"missing {name}": rows for name, rows in gaps.items()}
    if question.weights is not None:
        unusable[f"{question.weights} of 0"] = _case_weights(frame, question.weights) == 0
    reasons = {reason: count for reason, rows in unusable.items() if (count := int(rows.sum()))}
    if reasons:
        frame = frame.take(np.flatnonzero(~np.any(list(unusable.values()), axis=0)))
    if not len(frame):
        reason = max(reasons, key=reasons.__getitem__)
        raise DataError(
            f"No row is complete: {reasons[reason]:,} of {len(data):,} have {reason}. Leave that "
            "column out or, if only some values are missing, fill them with impute()."
        )

    weights = None if question.weights is None else _case_weights(frame, question.weights)
    subjects = Subjects(
        read_outcome(outcome, frame, question.tau, question.tau_is_duration, question.cause),
        None if weights is None else weights / weights.mean(),
        None if question.cluster is None else _clusters(frame, question.cluster),
    )
    return Sample(frame, subjects, Dropped(len(data) - len(frame), reasons))


def _case_weights(frame: Frame, name: str) -> Floats:
    weights = as_numbers(frame.columns[name], name)
    bad = np.flatnonzero((weights < 0) | np.isinf(weights))
    if len(bad):
        raise DataError(
            f"{name} is {weights[bad[0]]:g} in {frame.row_name(bad[0])}, but weights must be "
            "finite and at least 0. Correct it, or drop the row."
        )
    return weights


def _clusters(frame: Frame, name: str) -> Integers:
    column = frame.columns[name]
    codes, distinct = pd.factorize(getattr(column, "codes", column))
    if len(distinct) < 2:
        raise DataError(
            f"{name} is {as_factor(column).used_levels()[0]!r} in every row, but cluster= needs "
            "several clusters. Leave it out."
        )
    return codes.astype(np.int64)
