"""A cohort's baseline table, with missing values, events and follow-up.

Median follow-up is the median of the reverse Kaplan-Meier curve (Schemper and Smith, Control Clin
Trials 1996, 17:343). `cells` writes the numbers, and hides those about a few people.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from survweight.base.checks import check_integer
from survweight.base.tables import Block, Displayable, Table
from survweight.base.wording import Wording
from survweight.data.follow_up import CENSORED, FollowUp
from survweight.data.outcome import (
    DEATH,
    NO_EVENT,
    named_censoring,
    read_outcome,
    response_parts,
    status_values,
)
from survweight.data.question import Question
from survweight.data.sample import Sample
from survweight.data.source import Source
from survweight.errors import DataError, SettingError
from survweight.formula.formula import Formula, bind, callers_scope
from survweight.formula.frame import Frame, read_frame, read_labels
from survweight.formula.syntax import Call, Name, walk
from survweight.formula.values import Column, Factor, as_factor, as_numbers, is_missing, spelt_as
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.workflow.paper.cells import HIDDEN, Groups, figure

_MOST_GROUPS, _MOST_LEVELS = 20, 100
_FEW_VALUES = 5  # a column of numbers with no more is shown as categories
_CATEGORICAL = ("factor", "as.factor", "ordered", "as.ordered", "C", "relevel", "strata")

_Rows: TypeAlias = dict[tuple[str, str], list[str]]


@dataclass(frozen=True, repr=False, eq=False)
class TableOne(Displayable):
    """A baseline table. It holds only the text that it shows."""

    _rows: _Rows
    _columns: list[str]
    _notes: tuple[str, ...]

    def to_frame(self) -> pd.DataFrame:
        """Return the cells, by `variable` and `statistic`, with a column for each group."""
        index = pd.MultiIndex.from_tuples(self._rows, names=["variable", "statistic"])
        return pd.DataFrame(list(self._rows.values()), index, self._columns)

    def blocks(self) -> list[Block]:
        """Return the table, naming each variable once, and its notes."""
        names, statistics = zip(*self._rows, strict=True)
        shown = [name if j == 0 or name != names[j - 1] else "" for j, name in enumerate(names)]
        cells = dict(zip(self._columns, zip(*self._rows.values(), strict=True), strict=True))
        return [Table({"": shown, " ": statistics} | cells), " ".join(self._notes)]


def median_follow_up(time: Floats, censored: Flags, weights: Floats) -> float:
    """Return the median of the reverse Kaplan-Meier curve, as `survfit` does; NaN if none."""
    times, step = np.unique(time, return_inverse=True)
    at_risk = np.bincount(step, weights)[::-1].cumsum()[::-1]
    followed = np.cumprod(1 - np.bincount(step, weights * censored) / at_risk)
    reached, passed = times[followed <= 0.5 + 1e-9], times[followed < 0.5 - 1e-9]
    return (
        float(reached[0] + (passed if len(passed) else reached)[0]) / 2 if len(reached) else np.nan
    )


def table_one(
    formula: str,
    data: Any,
    *,
    by: str | None = None,
    tau: Any = None,
    weights: Any = None,
    min_count: int = 5,
) -> TableOne:
    """Describe a cohort: its predictors with their missing values, its events and its follow-up.

    Parameters
    ----------
    formula : str
        The model's formula. Each column that it reads is described as it is in the data.
    data : DataFrame
        A row for each patient, before any imputation. Incomplete rows are kept.
    by : str, optional
        A column whose groups are shown side by side, after all patients together.
    tau : float, optional
        Also count what had happened by this horizon.
    weights : str or array, optional
        Sampling weights, for percentages and quantiles. Counts stay unweighted.
    min_count : int
        No cell rests on fewer patients. 1 shows everything.

    Returns
    -------
    TableOne

    Examples
    --------
    >>> import survweight as sw
    >>> gbsg = sw.datasets.load("gbsg")
    >>> table = sw.table_one("Surv(rfstime, status) ~ age + grade", gbsg, by="hormon")
    >>> table.to_frame().iloc[0].tolist()
    ['686', '440', '246']
    """
    check_integer("min_count", min_count, 1)
    source = Source.read(data)
    if len(source.frames) > 1:
        raise SettingError("table_one describes the data before imputation. Pass that one table.")
    if not isinstance(by, str | None):
        raise SettingError(f"by must be the name of one column; got {type(by).__name__}.")
    table, weight = source.frames[0], source.column(weights, "weights")
    bound = bind(formula, table, callers_scope(), not_in_dot=[*filter(None, [weight, by])])
    parts = {} if bound.response is None else response_parts(bound)
    if tau is not None and "time" not in parts:
        raise SettingError("tau= needs Surv(time, event) on the left of the formula. Leave it out.")
    frame = read_frame(table, [*bound.variables, *filter(None, [weight])])
    groups, columns, kept, notes = _grouped(table, frame, by, weight, min_count)
    frame = frame.take(kept)
    texts = {role: node.text.strip("`") for role, node in parts.items()}
    wording = Wording.read(table.attrs, texts.get("time", ""), texts.get("event", ""))

    rows = _predictors(frame, groups, [n for n in bound.predictors if n != by], [bound], wording)
    if parts:
        rows |= _outcome(bound, frame, groups, tau, wording)
    return _with_notes(rows, columns, notes, weight is not None, min_count)


def describe_samples(
    samples: Mapping[str, Sample],
    names: list[str],
    formulas: list[Formula],
    wording: Wording,
    least: int,
    has_total: bool,
) -> TableOne:
    """Describe the named columns and the follow-up of some samples, side by side.

    `has_total` says that the reader can find them all together in another table.
    """
    each = list(samples.values())
    if not each or min(map(len, each)) < least:
        raise DataError(f"There are fewer than {least} rows to describe.")
    outcomes = [sample.follow_up for sample in each]
    codes = np.repeat(np.arange(len(each)), [len(sample) for sample in each])
    weights = np.concatenate([own.weights for own in outcomes])
    groups = Groups(codes, len(each), weights, least, has_total)
    columns = {name: _joined([sample.frame.columns[name] for sample in each]) for name in names}
    frame = Frame(columns, pd.RangeIndex(len(codes)), kinds=each[0].frame.kinds)
    causes = tuple(dict.fromkeys(cause for own in outcomes for cause in own.causes))
    status = [np.array([0, *(1 + causes.index(c) for c in o.causes)])[o.status] for o in outcomes]
    times = [own.time for own in outcomes if own.time is not None]
    follow_up = FollowUp(np.concatenate(status), np.concatenate(times) if times else None, causes)
    rows = _predictors(frame, groups, names, formulas, wording)
    rows |= _events(follow_up, groups, wording) | _follow_up_rows(follow_up, groups, None, wording)
    rows = {key: cells[-len(each) :] for key, cells in rows.items()}
    weighted = any(own.case_weights is not None for own in outcomes)
    notes = ["Outcomes are over all follow-up."] if times else []
    return _with_notes(rows, list(samples), notes, weighted, least)


def _joined(columns: list[Column]) -> Column:
    factors = [column for column in columns if isinstance(column, Factor)]
    if not factors:
        return np.concatenate(columns)  # type: ignore[arg-type]
    factors = [spelt_as(column, factors[0].levels) for column in columns]
    levels = tuple(dict.fromkeys(level for factor in factors for level in factor.levels))
    return Factor(np.concatenate([factor.relabelled(levels).codes for factor in factors]), levels)


def _predictors(
    frame: Frame, groups: Groups, names: list[str], formulas: list[Formula], wording: Wording
) -> _Rows:
    rows = {("Patients", "n"): groups.sizes()}
    declared = {name for formula in formulas for name in _declared_factors(formula)}
    for name in names:
        title = wording.with_unit(name) + (" (days)" if frame.kinds.get(name) == "duration" else "")
        title = title if all(title != known for known, _ in rows) else f"{title} [{name}]"
        described = _described(name, frame, groups, name in declared)
        rows |= {(title, statistic): cells for statistic, cells in described.items()}
    return rows


def _with_notes(
    rows: _Rows, columns: list[str], notes: list[str], weighted: bool, least: int
) -> TableOne:
    notes = ["Cells are n (% of known values), or median (quartiles).", *notes]
    if weighted:
        notes.append("Percentages and quantiles are weighted; counts are not.")
    if any(HIDDEN in cells for cells in rows.values()):
        notes.append(f"{HIDDEN} Hidden, so that nothing rests on under {least} patients.")
    return TableOne(rows, columns, tuple(notes))


def _grouped(
    table: pd.DataFrame, frame: Frame, by: str | None, weight: str | None, least: int
) -> tuple[Groups, list[str], Integers, list[str]]:
    """Return the groups, the columns' titles, the rows that are kept, and notes on the others."""
    weights = np.ones(len(frame)) if weight is None else as_numbers(frame.columns[weight], weight)
    if (weights < 0).any() or np.isinf(weights).any():
        raise DataError(f"{weight} must be finite and at least 0. Correct it, or drop the rows.")
    usable, notes = weights > 0, []
    if not usable.all():
        notes.append(f"{(~usable).sum():,} row(s) with no weight are left out.")
    codes, titles = np.zeros(len(frame), np.intp), []
    if by is not None:
        labels = read_labels(table, by)
        if len(labels.levels) > _MOST_GROUPS:
            raise SettingError(
                f"{by} has {len(labels.levels):,} values, but by= takes at most {_MOST_GROUPS}. "
                "Group them first, as with pd.cut()."
            )
        names = [*(f"{by} = {level}" for level in labels.levels), f"{by} missing"]
        codes = np.where(labels.codes < 0, len(names) - 1, labels.codes)
        large = np.bincount(codes[usable], minlength=len(names)) >= least
        if small := (usable & ~large[codes]).sum():
            notes.append(f"{small:,} row(s) in groups of under {least} are left out.")
        usable, titles = usable & large[codes], np.array(names)[large].tolist()
        codes = (np.cumsum(large) - 1)[codes]
    if usable.sum() < least:
        raise DataError(f"There are {usable.sum()} rows to describe, but min_count is {least}.")
    kept = np.flatnonzero(usable)
    groups = Groups(codes, len(titles), weights, least).take(kept)
    return groups, ["All", *titles] if len(titles) > 1 else titles or ["All"], kept, notes


def _declared_factors(formula: Formula) -> set[str]:
    calls = (part for node in formula.factors for part in walk(node) if isinstance(part, Call))
    given = (a for call in calls if call.function in _CATEGORICAL for a in call.arguments)
    return {argument.name for argument in given if isinstance(argument, Name)}


def _described(name: str, frame: Frame, groups: Groups, declared: bool) -> dict[str, list[str]]:
    column = frame.columns[name]
    missing, is_date = is_missing(column), frame.kinds.get(name) == "date"
    known, among = column[~missing], groups.take(~missing)
    if is_date:
        known = pd.to_datetime(known, unit="D").year.to_numpy(float)
    if isinstance(known, Factor) or declared or len(np.unique(known)) <= _FEW_VALUES:
        rows = _categories(known, among)
    else:
        rows = {"median year" if is_date else "median": among.quartiles(known)}
    if missing.any():
        rows["(missing)" if "missing" in rows else "missing"] = groups.sizes(missing)
    return rows


def _categories(column: Column, groups: Groups) -> dict[str, list[str]]:
    """Count each level. Rare ones are merged, since even the name of one can identify a patient."""
    factor = as_factor(column)
    counts = factor.counts()
    common = (counts >= groups.least) & (np.argsort(np.argsort(-counts)) < _MOST_LEVELS)
    names = [level for level, keep in zip(factor.levels, common, strict=True) if keep]
    codes = np.where(common, np.cumsum(common) - 1, len(names))[factor.codes]
    names += ["(rarer levels)"] if (codes == len(names)).any() else []
    return dict(zip(names, groups.counts(codes, len(names)), strict=True)) if names else {}


def _outcome(formula: Formula, frame: Frame, groups: Groups, tau: Any, wording: Wording) -> _Rows:
    if "start" in response_parts(formula):
        raise SettingError(
            "table_one describes one row for each subject. Pass each subject's first visit, with "
            "Surv(time, event) for their whole follow-up."
        )
    parts = response_parts(formula)
    gaps = formula.incomplete_rows(frame, parts.values())
    missing = np.any([np.zeros(len(frame), bool), *gaps.values()], axis=0)
    known, among = frame.take(np.flatnonzero(~missing)), groups.take(~missing)
    if not len(known):
        raise DataError("No row has an outcome. Leave out the left side of the formula.")
    follow_up, horizon = _follow_up(formula, known, tau)
    rows = _events(follow_up, among, wording)
    if missing.any():
        rows["Outcome", "missing"] = groups.sizes(missing)
    return rows | _follow_up_rows(follow_up, among, horizon, wording)


def _event_names(follow_up: FollowUp, wording: Wording) -> list[str]:
    single = len(follow_up.causes) == 1
    return [wording.event(None if single else cause) or "event" for cause in follow_up.causes]


def _events(follow_up: FollowUp, among: Groups, wording: Wording) -> _Rows:
    none = "no event" if follow_up.time is None else "censored"
    names = [none, *_event_names(follow_up, wording)]
    counted = among.counts(follow_up.status, len(names))
    return {("Outcome", names[code]): counted[code] for code in (*range(1, len(names)), 0)}


def _follow_up_rows(
    follow_up: FollowUp, among: Groups, horizon: float | None, wording: Wording
) -> _Rows:
    rows: _Rows = {}
    if follow_up.time is None:
        return rows
    if horizon is not None:
        names = [*_event_names(follow_up, wording), "censored before", "free of events"]
        ended = follow_up.ended_by(horizon) & (follow_up.status != CENSORED)
        codes = np.where(ended, follow_up.status - 1, len(names) - 1 - follow_up.unknown(horizon))
        titles = [(f"By tau = {horizon:g}", name) for name in names]
        rows |= dict(zip(titles, among.counts(codes, len(names)), strict=True))
    cells, censored = [], follow_up.status == CENSORED
    for own in among.members:
        if 0 < (own & censored).sum() < among.least or not own.any():
            cells.append(HIDDEN)
            continue
        median = median_follow_up(follow_up.time[own], censored[own], among.weights[own])
        cells.append("not reached" if np.isnan(median) else figure(median))
    unit = wording.units.get(wording.time)
    return rows | {(f"Follow-up ({unit})" if unit else "Follow-up", "median, reverse KM"): cells}


def _follow_up(formula: Formula, frame: Frame, tau: Any) -> tuple[FollowUp, float | None]:
    """Read the outcome with every kind of event that it has, and the horizon if one is given."""
    parts = response_parts(formula)
    if "time" not in parts:
        return read_outcome(formula, frame, Question()), None
    levels = status_values(formula, frame).used_levels()
    censored = named_censoring(formula, frame) or [v for v in levels if v.lower() in NO_EVENT]
    causes = sorted((v for v in levels if v not in censored), key=lambda v: v.lower() in DEATH)
    question = Question.read(tau, causes[0] if censored and causes else None)
    if len(question.taus) > 1:
        raise SettingError(f"table_one takes one tau; got {tau!r}.")
    horizon = question.horizon
    if horizon is None:  # any will do, of the kind that the times need
        question = replace(question, taus=(1.0,))
        if not frame.temporal.isdisjoint(formula.columns_in(parts["time"])):
            with suppress(SettingError):  # the formula may have turned them into plain numbers
                return read_outcome(formula, frame, replace(question, tau_is_duration=True)), None
    return read_outcome(formula, frame, question), horizon
