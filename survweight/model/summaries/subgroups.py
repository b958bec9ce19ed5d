"""Performance within subgroups, and how they differ.

Each subgroup is judged as if it were all the data, with censoring and outcome models of its own.
A difference is a sum of influences from two sets of rows. They are added within clusters before
they are squared, so a cluster with rows in both subgroups counts once.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy

from survweight.base.tables import P_VALUE, Block, Displayable, Heading, Table
from survweight.censoring.models import Diagnostics
from survweight.censoring.response import Response
from survweight.censoring.working import WorkingModels
from survweight.data.follow_up import Target
from survweight.data.sample import Sample
from survweight.data.source import Source
from survweight.errors import DataError, SettingError, SurvweightError, listing
from survweight.formula.formula import Formula
from survweight.formula.frame import read_labels
from survweight.formula.values import Factor, as_factor, label
from survweight.metrics.evaluation import ESTIMATES, NOT_REACHED, TESTS
from survweight.metrics.pooling import DIFFERENCE_COLUMNS, difference_row, pooled_wald
from survweight.metrics.records import Unsupported, with_limits
from survweight.model.summaries import printing
from survweight.model.summaries.by_target import each_result, joined, question_of
from survweight.model.summaries.curves import summarise
from survweight.model.summaries.findings import Assessment
from survweight.model.summaries.predictions import Predictions
from survweight.model.summaries.summary import Summary, parts_of
from survweight.numerics.arrays import Floats, Integers, sums_by
from survweight.numerics.linalg import wald_statistic

MOST_SUBGROUPS = 100

COMPARED = (
    "harrell_c",
    "auc",
    "brier",
    "calibration_intercept",
    "calibration_slope",
    "observed_expected",
)
_PRINTED = (("observed_risk", "harrell_c", "auc"), COMPARED[3:])


class NoSuchSubgroup(SettingError, KeyError):
    """Also a KeyError, as a mapping's must be."""

    __str__ = SettingError.__str__


@dataclass(eq=False)
class _WithinSubgroup(WorkingModels):
    """Working models whose failure costs one subgroup its statistics, and spares the others."""

    def response(self, target: Target) -> Response:
        if self.sample.follow_up.ended_before(target.tau).all():
            raise Unsupported(NOT_REACHED)
        try:
            return super().response(target)
        except SurvweightError as error:
            raise Unsupported(f"its censoring model failed ({str(error).rstrip('.')})") from None

    def diagnostics(self, target: Target) -> Diagnostics:
        try:
            self.response(target)
        except Unsupported:
            return Diagnostics(self.plan.text, "not estimable", None, np.nan, np.nan, (), "none")
        return super().diagnostics(target)


@dataclass(frozen=True)
class _Split:
    """One set of predictions by subgroup: each one's rows, and the independent unit of each row."""

    rows: list[Integers]
    units: Integers


class Subgroups(Displayable, Mapping[str, Any]):
    """A summary of each subgroup, as in ``result["F"].auc``, and the differences between them.

    It comes from ``by=`` in `Fit.summary` and `assess`. A statistic such as `auc` is here a table
    with a row for each subgroup. The plots of performance take it as they take a dict.

    Attributes
    ----------
    overall : Summary or CurveSummary
        Of all rows.
    by : str
        The column.
    missing : int
        The rows that are in `overall`, but in no subgroup.
    """

    def __init__(
        self, overall: Any, by: str, summaries: dict[str, Any], splits: list[_Split]
    ) -> None:
        self.overall, self.by, self._summaries, self._splits = overall, by, summaries, splits
        self.missing = len(splits[0].units) - sum(map(len, splits[0].rows))
        self._question = question_of(overall)

    def __getitem__(self, level: object) -> Any:
        if label(level) not in self._summaries:
            raise NoSuchSubgroup(f"{self.by} has no level {level!r}, only {listing(self, 12)}.")
        return self._summaries[label(level)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._summaries)

    def __len__(self) -> int:
        return len(self._summaries)

    def __getattr__(self, name: str) -> pd.DataFrame:
        if name not in ESTIMATES and name not in TESTS:
            raise AttributeError(f"Subgroups have no {name!r}. Choose one, as in result[level].")
        values = [getattr(summary, name) for summary in self.values()]
        if self._question.axes:
            return pd.concat(values, keys=list(self), names=[self.by])
        rows = [value.numbers() for value in values]
        return pd.DataFrame(rows, pd.Index(list(self), name=self.by))

    def at(self, tau: Any = None, *, cause: Any = None) -> "Subgroups":
        """Return the subgroups at one horizon, one cause, or one of each."""
        self._question.select(tau, cause)
        if not self._question.axes:
            return self
        summaries = {level: summary.at(tau, cause=cause) for level, summary in self.items()}
        return Subgroups(self.overall.at(tau, cause=cause), self.by, summaries, self._splits)

    def at_threshold(self, threshold: float) -> pd.DataFrame:
        """Return the measures of `Summary.at_threshold` in each subgroup."""
        tables = [summary.at_threshold(threshold).to_frame() for summary in self.values()]
        return pd.concat(tables, keys=list(self), names=[self.by])

    def to_frame(self) -> pd.DataFrame:
        """Return every statistic of every subgroup."""
        tables = [summary.to_frame() for summary in self.values()]
        return pd.concat(tables, keys=list(self), names=[self.by])

    @cached_property
    def _by_target(self) -> "list[_Gaps]":
        each = zip(*map(each_result, self.values()), strict=True)
        return [_Gaps(dict(zip(self, own, strict=True)), self._splits, self.by) for own in each]

    @property
    def differences(self) -> pd.DataFrame:
        """Each subgroup minus the first, with 95% limits and p-values."""
        return self.differences_from(next(iter(self)))

    def differences_from(self, level: object) -> pd.DataFrame:
        """Return each subgroup minus the one named, with 95% limits and p-values."""
        self[level]
        return joined(self._question, [gaps.against(label(level)) for gaps in self._by_target])

    @property
    def tests(self) -> pd.DataFrame:
        """For each statistic, a Wald test that it is the same in all subgroups that have it."""
        return joined(self._question, [gaps.tests() for gaps in self._by_target])

    def blocks(self) -> list[Block]:
        """Return the printed result."""
        caption, _, findings = parts_of(each_result(self.overall)[-1])
        name = self._question.wording.label(self.by)
        lines = [*caption.lines, *findings.counts.lines()]
        if self.missing:
            lines.append(f"In no subgroup: {self.missing:,} row(s) with missing {self.by}")
        blocks: list[Block] = [
            Heading(f"{caption.title}: {self._question.phrase}, by {name}"),
            "\n".join(lines),
        ]
        for one, gaps in zip(self._question.each(), self._by_target, strict=True):
            blocks += [Heading(f"The {one.phrase}")] if self._question.axes else []
            blocks += gaps.blocks(name)
        return blocks


class _Gaps:
    """The subgroups of one target."""

    def __init__(self, summaries: dict[str, Summary], splits: list[_Split], by: str) -> None:
        self.summaries, self.splits, self.by = summaries, splits, by
        self.findings = [parts_of(summary).findings for summary in summaries.values()]
        self.imputed = self.findings[0].imputed

    @cached_property
    def moments(self) -> dict[str, tuple[Floats, Floats]]:
        """By statistic: the subgroups' values, and their covariance, in each set."""
        found = {}
        for name in COMPARED:
            parts = [self._moments(name, number) for number in range(len(self.splits))]
            found[name] = np.array([part[0] for part in parts]), np.array([p[1] for p in parts])
        return found

    def _moments(self, name: str, number: int) -> tuple[Floats, Floats]:
        split, values = self.splits[number], np.full(len(self.findings), np.nan)
        influence, subgroup = np.zeros(len(split.units)), np.zeros(len(split.units), int)
        for k, (findings, rows) in enumerate(zip(self.findings, split.rows, strict=True)):
            evaluation = findings.sets[number].evaluation
            try:
                result = evaluation.linearised(name)
            except Unsupported:
                continue
            values[k], subgroup[rows] = result.value, k
            influence[rows] = result.influence * np.sqrt(evaluation.correction(name))
        if split.units.max() + 1 == len(split.units) == len(np.unique(split.units)):
            return values, np.diag(sums_by(subgroup, influence**2, len(values)))
        shape = (split.units.max() + 1, len(values))
        sums = scipy.sparse.csr_array((influence, (split.units, subgroup)), shape)
        return values, (sums.T @ sums).toarray()

    def against(self, reference: str) -> pd.DataFrame:
        base, rows, count = list(self.summaries).index(reference), {}, len(self.splits[0].units)
        for name, (values, V) in self.moments.items():
            for k, level in enumerate(self.summaries):
                if k != base:
                    se = np.sqrt(np.maximum(V[:, k, k] + V[:, base, base] - 2 * V[:, k, base], 0))
                    pairs = list(zip(values[:, k] - values[:, base], se, strict=True))
                    rows[name, level] = difference_row(pairs, count, self.imputed)
        index = pd.MultiIndex.from_tuples(list(rows), names=["statistic", self.by])
        return pd.DataFrame(list(rows.values()), index, DIFFERENCE_COLUMNS)

    def tests(self) -> pd.DataFrame:
        rows = []
        for values, V in self.moments.values():
            kept = np.eye(values.shape[1])[np.isfinite(values).all(axis=0)]
            contrasts, chisq, pvalue = kept[1:] - kept[:1], np.nan, np.nan
            gaps = np.nan_to_num(values) @ contrasts.T
            within = contrasts @ V.mean(axis=0) @ contrasts.T
            if len(contrasts) and self.imputed:
                chisq, pvalue = pooled_wald(gaps, within)
            elif len(contrasts):
                chisq = wald_statistic(gaps.mean(axis=0), within)
                pvalue = scipy.special.chdtrc(len(contrasts), chisq)
            rows.append((len(contrasts), chisq, pvalue))
        return pd.DataFrame(rows, pd.Index(COMPARED, name="statistic"), ["df", "chisq", "pvalue"])

    def blocks(self, by: str) -> list[Block]:
        def table(title: str, names: tuple[str, ...], **first: list[int]) -> Table:
            columns: dict[str, Any] = {by: list(self.summaries), **first}
            for name in names:
                found = [own.statistic(name) for own in self.findings]
                columns[ESTIMATES[name].label] = [
                    with_limits(e.estimate, e.lower, e.upper) for e in found
                ]
            return Table(columns, title)

        def worded(frame: pd.DataFrame) -> pd.DataFrame:
            return frame.rename(index=lambda name: ESTIMATES[name].label, level="statistic")

        counts, reference = [own.counts for own in self.findings], next(iter(self.summaries))
        title = f"Performance on {self.findings[0].basis.text}, with 95% intervals"
        shown = [n for n in _PRINTED[0] if n != "auc" or counts[0].tau is not None]
        formats = dict.fromkeys(DIFFERENCE_COLUMNS, ".4f") | {"pvalue": P_VALUE}
        blocks: list[Block] = [
            table(title, tuple(shown), n=[c.n for c in counts], events=[c.events for c in counts]),
            table("Calibration", _PRINTED[1]),
            Table(worded(self.against(reference)), f"Differences from {by} = {reference}", formats),
        ]
        if len(counts) > 2:
            blocks.append(Table(worded(self.tests()), "Tests that all are equal", {"chisq": ".2f"}))
        for level, own in zip(self.summaries, self.findings, strict=True):
            missing = printing.unavailable([own.statistic(name) for name in COMPARED])
            blocks += [f"{by} = {level}: {text}" for text in (*missing, *printing.notes_on(own))]
        return blocks


def by_subgroup(overall: Any, source: Source, by: Any) -> Any:
    """Split a summary of the rows of `source` by a column or array. With None, return it whole."""
    if by is None:
        return overall
    caption, _, findings = parts_of(each_result(overall)[0])
    sets = list(zip(*(parts_of(one).findings.sets for one in each_result(overall)), strict=True))
    assert isinstance(findings, Assessment)
    source = source.copy()
    name = source.column(by, "by") or ""
    shown = "subgroup" if name == "(by)" else name
    columns = [
        _labels(own[0].sample, source.frames[j % len(source.frames)], source.has(name), name)
        for j, own in enumerate(sets)
    ]
    levels = _levels(columns, shown)
    splits = [
        _split(column.relabelled(levels), own[0].sample)
        for column, own in zip(columns, sets, strict=True)
    ]
    summaries = {}
    for k, level in enumerate(levels):
        parts = [_among(own, split.rows[k]) for own, split in zip(sets, splits, strict=True)]
        lines = (*caption.lines, f"Subgroup: {question_of(overall).wording.label(shown)} = {level}")
        own = caption._replace(lines=lines, model=None)
        summaries[level] = summarise(
            own, question_of(overall), parts, findings.grouping, findings.imputed
        )
    return Subgroups(overall, shown, summaries, splits)


def _labels(sample: Sample, data: pd.DataFrame, in_data: bool, name: str) -> Factor:
    frame = sample.frame
    if name in frame.columns and not (in_data and name in frame.kinds):  # such as the landmark
        return as_factor(frame.columns[name])
    labels = read_labels(data, name)
    return labels[frame.rows]


def _levels(columns: list[Factor], name: str) -> tuple[str, ...]:
    levels = columns[0].used_levels()
    if len(levels) > MOST_SUBGROUPS:
        raise SettingError(
            f"{name} has {len(levels):,} values, but by= takes at most {MOST_SUBGROUPS}. Group "
            "them first, as with pd.cut()."
        )
    if len(levels) < 2:
        found = f"is {levels[0]!r}" if levels else "is missing"
        raise DataError(f"{name} {found} in every row that is judged. Leave out by=.")
    for column in columns:
        if odd := set(levels) ^ set(column.used_levels()):
            raise DataError(
                f"{name} is {min(odd)!r} in some imputations only. Merge that level with another."
            )
    return levels


def _split(column: Factor, sample: Sample) -> _Split:
    rows: list[Integers] = [
        np.flatnonzero(column.codes == code) for code in range(len(column.levels))
    ]
    clusters = sample.follow_up.clusters
    if clusters is None:
        return _Split(rows, np.arange(len(sample)))
    units = clusters.copy()
    for own in rows:
        if not np.ptp(clusters[own]):  # see `_among`
            units[own] = clusters.max() + 1 + own
    return _Split(rows, units)


def _among(each_target: tuple[Predictions, ...], rows: Integers) -> Predictions:
    """Return the predictions of some rows, with working models that have yet to be fitted."""
    first = each_target[0]
    sample, whole = first.sample.take(rows), first.working
    # Within one cluster, such as a hospital, the rows are all that can vary.
    clusters, strata = (_codes(getattr(sample.follow_up, name)) for name in ("clusters", "strata"))
    sample = replace(sample, follow_up=replace(sample.follow_up, clusters=clusters, strata=strata))
    targets = tuple(part.targets[0] for part in each_target)
    reached = [t.tau for t in targets if t.tau and not sample.follow_up.ended_before(t.tau).all()]
    plan = replace(whole.plan, formula=_varying(whole.plan.formula, sample))
    formulas = [_varying(formula, sample) for formula in whole.formulas]
    working = _WithinSubgroup(sample, plan, max(reached, default=None), formulas)
    risks = np.hstack([part.risks[rows] for part in each_target])
    folds = None if first.folds is None else first.folds[rows]
    return Predictions(risks, targets, working, first.basis, folds).judged_alone()


def _codes(values: Integers | None) -> Integers | None:
    """Number the values from 0 again; None if they are all one."""
    if values is None or not np.ptp(values):
        return None
    return np.unique(values, return_inverse=True)[1].astype(np.int64)


def _varying(formula: Formula, sample: Sample) -> Formula:
    """Leave out what is constant in a subgroup: no spline or contrast could be built from it."""
    columns = {name: sample.frame.columns[name] for name in formula.predictors}
    values = {name: c.codes if isinstance(c, Factor) else c for name, c in columns.items()}
    constant = {name for name, own in values.items() if (own == own[0]).all()}
    if not constant:
        return formula
    terms = (
        tuple(node for node in term if not set(formula.columns_in(node)) <= constant)
        for term in formula.terms
    )
    return formula.with_terms(dict.fromkeys(terms), formula.response)
