"""The rows that an analysis uses, and the count of those that it cannot."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from survweight.base.tags import saved
from survweight.data.follow_up import CENSORED, FollowUp
from survweight.data.landmarks import Visits, check_known_in_time
from survweight.data.outcome import (
    named_censoring,
    read_outcome,
    refuse_late_entry,
    response_parts,
    status_values,
)
from survweight.data.question import Question
from survweight.errors import DataError
from survweight.formula.formula import Formula
from survweight.formula.frame import Frame, read_frame, read_labels
from survweight.formula.values import Factor, as_numbers, is_missing
from survweight.numerics.arrays import Flags, Floats, Integers

_NEARLY_ALL = 0.95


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
    """Complete rows with their outcome.

    In a bootstrap resample, `copy_of` holds each row's original, and `kin` that or its cluster.
    """

    frame: Frame
    follow_up: FollowUp
    dropped: Dropped = field(default_factory=Dropped)
    copy_of: Integers | None = None
    kin: Integers | None = None

    def __len__(self) -> int:
        return len(self.follow_up)

    def take(self, rows: Integers) -> "Sample":
        """Return the given rows."""
        links = (None if codes is None else codes[rows] for codes in (self.copy_of, self.kin))
        return Sample(self.frame.take(rows), self.follow_up.take(rows), self.dropped, *links)

    def without(self, unusable: Flags, reason: str) -> "Sample":
        """Leave out some rows, and count them."""
        count = int(unusable.sum())
        if not count:
            return self
        kept = self.take(np.flatnonzero(~unusable))
        return replace(kept, dropped=self.dropped.plus(count, {reason: count}))

    @property
    def people(self) -> Integers:
        """A code for each row's subject, who has several rows if there are landmarks."""
        if (labels := self.frame.own_labels) is None:
            return np.arange(len(self))
        return pd.factorize(labels.get_level_values(0))[0]

    @property
    def groups(self) -> Integers | None:
        """Codes of the rows that must stay together in folds."""
        return self.follow_up.clusters if self.kin is None else self.kin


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
    parts = response_parts(outcome)
    sampling = [] if question.weights is None else [question.weights]
    predictors = [name for formula in covariates for name in formula.predictors]
    names = [*outcome.columns_in(*parts.values()), *predictors, *sampling, *carried]
    stacked, dropped = None, Dropped()
    if question.landmarks:
        visits = Visits.read(data, names, outcome, question)
        check_known_in_time(outcome, predictors)
        frame, stacked, absent = visits.stacked_with_outcome()
        dropped = Dropped(absent, {"at risk at no landmark": absent} if absent else {})
    else:
        refuse_late_entry(outcome)
        frame = read_frame(data, names)
    if not (total := len(frame)):
        raise DataError("The data has no rows.")

    gaps = outcome.incomplete_rows(frame, list(parts.values()))
    for formula in covariates:
        found = formula.incomplete_rows(frame, formula.factors)
        gaps |= {name: rows | gaps.get(name, False) for name, rows in found.items()}
    gaps |= {name: is_missing(frame.columns[name]) for name in sampling}
    labels = None if question.cluster is None else read_labels(data, question.cluster)
    if labels is not None:
        gaps[str(question.cluster)] = is_missing(labels[frame.rows])
    unusable = {f"missing {name}": rows for name, rows in gaps.items()}
    if question.weights is not None:
        unusable[f"{question.weights} of 0"] = _case_weights(frame, question.weights) == 0
    reasons = {reason: count for reason, rows in unusable.items() if (count := int(rows.sum()))}
    if reasons:
        _check_gaps(frame, outcome, question, gaps)
        kept = np.flatnonzero(~np.any(list(unusable.values()), axis=0))
        if not len(kept):
            reason = max(reasons, key=reasons.__getitem__)
            raise DataError(
                f"No row is complete: {reasons[reason]:,} of {total:,} have {reason}. Leave that "
                "column out or, if only some values are missing, fill them with impute()."
            )
        frame, stacked = frame.take(kept), None if stacked is None else stacked.take(kept)

    weights = None if question.weights is None else _case_weights(frame, question.weights)
    follow_up = read_outcome(outcome, frame, question) if stacked is None else stacked
    follow_up = replace(
        follow_up,
        case_weights=None if weights is None else weights / weights.mean(),
        clusters=_clusters(frame, question, labels, follow_up.clusters),
    )
    status = set(outcome.columns_in(parts["event"])) - {*predictors, *sampling, *carried}
    frame = replace(frame, columns={n: c for n, c in frame.columns.items() if n not in status})
    sample = Sample(frame, follow_up, dropped.plus(total - len(frame), reasons))
    _check_blank_status(sample, outcome.columns_in(parts["event"]))
    return sample


def _check_gaps(frame: Frame, outcome: Formula, question: Question, gaps: dict[str, Flags]) -> None:
    """Refuse a column that is blank for a whole kind of outcome, whose loss would bias risks."""
    event = response_parts(outcome)["event"]
    blank = list(outcome.incomplete_rows(frame, [event]).values())
    rows = np.flatnonzero(~np.any(blank, axis=0)) if blank else np.arange(len(frame))
    if not len(rows):
        return
    status = status_values(outcome, frame.take(rows))
    meant = {"0", "1", "False", "True", *(target.cause for target in question.targets)}
    meant |= set(named_censoring(outcome, frame) or ())
    for code, level in enumerate(status.levels):
        members = status.codes == code
        for name, missing in gaps.items() if level in meant and 0 < members.mean() < 1 else ():
            own, others = missing[rows][members], missing[rows][~members]
            if len(own) >= 5 and own.mean() >= _NEARLY_ALL and others.mean() < 0.5:
                raise DataError(
                    f"{name} is missing in {own.sum():,} of the {len(own):,} rows where "
                    f"{event.text} is {level}, so dropping them would bias every risk. Fill it in "
                    "for them or, if it is recorded only after the outcome, leave it out."
                )


def _check_blank_status(sample: Sample, names: tuple[str, ...]) -> None:
    """Refuse a status that is left blank to mean censoring."""
    for name in names:
        count = sample.dropped.reasons.get(f"missing {name}", 0)
        if count > (1 - _NEARLY_ALL) * len(sample) and (sample.follow_up.status != CENSORED).all():
            raise DataError(
                f"{name} is missing in {count:,} row(s), and every other row has an event. If a "
                "blank means no event, fill it in, as with fillna(0). Otherwise drop those rows."
            )


def _case_weights(frame: Frame, name: str) -> Floats:
    weights = as_numbers(frame.columns[name], name)
    bad = np.flatnonzero((weights < 0) | np.isinf(weights))
    if len(bad):
        raise DataError(
            f"{name} is {weights[bad[0]]:g} in {frame.row_name(bad[0])}, but weights must be "
            "finite and at least 0. Correct it, or drop the row."
        )
    return weights


def _clusters(
    frame: Frame, question: Question, labels: Factor | None, subjects: Integers | None
) -> Integers | None:
    """Return the user's clusters, which must hold subjects whole, or else the subjects."""
    if labels is None:
        return None if subjects is None else pd.factorize(subjects)[0]
    name, column = question.cluster, labels[frame.rows]
    if subjects is not None:
        for row in np.flatnonzero((np.diff(subjects) == 0) & (np.diff(column.codes) != 0))[:1]:
            raise DataError(
                f"{question.id} = {frame.labels[row][0]} has several values of {name}, but a "
                "cluster must hold whole subjects. Give each subject one, such as the first."
            )
    codes, distinct = pd.factorize(column.codes)
    if len(distinct) < 2:
        raise DataError(
            f"{name} is {column.used_levels()[0]!r} in every row, but cluster= needs "
            "several clusters. Leave it out."
        )
    return codes.astype(np.int64)
