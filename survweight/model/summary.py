"""The statistics of a set of predictions, and how they print."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from survweight.base.tables import P_VALUE, Block, Displayable, Heading, Table
from survweight.base.tags import saved
from survweight.censoring.choice import LazyWeighting
from survweight.data.follow_up import COMPETING
from survweight.data.sample import Dropped
from survweight.errors import NotAvailableError, listing
from survweight.metrics.evaluation import ESTIMATES, TESTS, Evaluation, Grouping
from survweight.metrics.pooling import pool_estimates, pool_tests
from survweight.metrics.records import CalibrationTest, Estimate, estimates_table
from survweight.numerics.arrays import Floats, weight_worth

_FEW_CLUSTERS = 20
NO_ROWS = "A loaded model holds no patient rows. Pass the data, or refit with update(data=...)."


@saved("counts")
@dataclass(frozen=True)
class Counts:
    """The rows behind a summary. `tau` is None for a binary outcome, and events are by tau."""

    n: int
    events: int
    competing: int
    unknown: int
    clusters: int
    weighted: bool
    dropped: Dropped
    tau: float | None

    @classmethod
    def of(cls, weighting: LazyWeighting) -> "Counts":
        """Count the rows of a sample."""
        subjects = weighting.sample.subjects
        outcome = subjects.outcome
        return cls(
            len(outcome),
            int(outcome.event.sum()),
            int((outcome.by_tau & (outcome.status == COMPETING)).sum()),
            int(outcome.unknown.sum()),
            0
            if subjects.clusters is None
            else int(np.count_nonzero(np.bincount(subjects.clusters))),
            subjects.case_weights is not None,
            weighting.sample.dropped,
            None if outcome.time is None else outcome.tau,
        )

    def lines(self) -> list[str]:
        """Describe them."""
        parts = [f"n = {self.n:,}" + f" in {self.clusters:,} clusters" * bool(self.clusters)]
        parts += [f"events = {self.events:,}"]
        parts += [f"competing events = {self.competing:,}"] * bool(self.competing)
        if self.tau is not None:
            parts += [f"status unknown = {self.unknown:,} ({self.unknown / self.n:.1%})"]
        lines = [", ".join(parts) + "; with sampling weights" * self.weighted]
        if self.dropped.rows:
            reasons = (f"{count:,} {reason}" for reason, count in self.dropped.reasons.items())
            lines.append(f"Rows dropped: {self.dropped.rows:,} ({listing(reasons)})")
        return lines


@saved("diagnostics")
@dataclass(frozen=True)
class Diagnostics:
    """The censoring model behind a summary, and how uneven its weights are."""

    formula: str
    description: str
    pvalue: float | None  # of the score test, under "auto"
    largest_weight: float
    effective_n: float
    notes: tuple[str, ...]

    @classmethod
    def of(cls, lazy: LazyWeighting) -> "Diagnostics":
        """Describe a weighting."""
        weighting = lazy.result
        total = weighting.weights.total
        largest, effective = weighting.weights.ipc.max(), total.sum() * weight_worth(total)
        model = (weighting.plan.text, weighting.description, weighting.pvalue)
        return cls(*model, float(largest), float(effective), weighting.notes)

    def lines(self) -> list[str]:
        """Describe them."""
        return [
            f"Censoring: {self.description}",
            f"Weights: largest {self.largest_weight:.2f}, effective n = {self.effective_n:,.0f}",
        ]


def row_lines(counts: Counts, diagnostics: Diagnostics) -> list[str]:
    """Describe the rows and, for a censored outcome, their weights."""
    return counts.lines() + ([] if counts.tau is None else diagnostics.lines())


@saved("findings")
@dataclass(frozen=True)
class Findings:
    """Everything that a summary reports, with no patient's row."""

    basis: str
    counts: Counts
    diagnostics: Diagnostics
    statistics: dict[str, Estimate | CalibrationTest]


class Heads(NamedTuple):
    """What a summary prints besides its statistics."""

    title: str
    lines: list[str]
    model: Callable[[], list[Block]]
    notes: list[str]


@dataclass(frozen=True)
class Predictions:
    """Risks for the rows of a sample, with the censoring weights to judge them by."""

    risk: Floats
    weighting: LazyWeighting

    @cached_property
    def evaluation(self) -> Evaluation:
        """Their statistics."""
        return Evaluation(self.risk, self.weighting.sample.subjects, self.weighting.weights)


def _statistic(name: str, description: str) -> Any:
    return property(lambda summary: summary.statistic(name), doc=description)


class Summary(Displayable):
    """Calibration, discrimination and accuracy. Each statistic is computed on first use.

    It comes from `Fit.summary`, `assess` and `cross_validate`. A statistic that the data cannot
    support is NaN, with a `reason`.

    Attributes
    ----------
    hosmer_lemeshow, k_calibration : CalibrationTest
    harrell_c, uno_c, auc, brier, scaled_brier, cross_entropy : Estimate
    calibration_slope, observed_expected, observed_risk : Estimate
    basis : str
        What it was computed on, such as "new data".
    counts
        `n`, `events`, `competing`, `unknown` and `dropped`.
    diagnostics
        The censoring model's `formula` and `description`, `largest_weight` and `effective_n`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> summary = sw.ipcw_glm("Surv(time, event) ~ age + sbp", cohort, tau=5).summary()
    >>> summary.basis, summary.counts.n
    ('training data', 5000)
    >>> list(summary.to_frame().index[:3])
    ['hosmer_lemeshow', 'k_calibration', 'harrell_c']
    """

    hosmer_lemeshow = _statistic("hosmer_lemeshow", "Calibration within quantiles of risk.")
    k_calibration = _statistic("k_calibration", "Calibration within clinical strata of risk.")
    harrell_c = _statistic("harrell_c", "Concordance over all follow-up.")
    uno_c = _statistic("uno_c", "Concordance up to tau, weighted for censoring.")
    auc = _statistic("auc", "Area under the ROC curve at tau.")
    brier = _statistic("brier", "Mean squared error at tau.")
    scaled_brier = _statistic("scaled_brier", "1 - Brier / (Brier of one risk for all).")
    cross_entropy = _statistic("cross_entropy", "Mean negative log likelihood at tau.")
    calibration_slope = _statistic("calibration_slope", "Below 1 if risks are too extreme.")
    observed_expected = _statistic("observed_expected", "Observed over mean predicted risk.")
    observed_risk = _statistic("observed_risk", "The risk of the event by tau, over all rows.")

    def __init__(
        self,
        heads: Heads,
        basis: str,
        sets: list[Predictions],
        grouping: Grouping | None,
        imputed: bool = False,
    ) -> None:
        """`sets` holds one set of predictions, or one for each imputation or repeat."""
        self.basis = basis
        self._heads, self._sets, self._grouping, self._imputed = heads, sets, grouping, imputed
        self._statistics: dict[str, Any] = {}

    @classmethod
    def from_findings(cls, heads: Heads, findings: Findings) -> "Summary":
        """Return the summary of a saved model."""
        summary = cls(heads, findings.basis, [], None)
        summary.counts, summary.diagnostics = findings.counts, findings.diagnostics
        summary._statistics = dict(findings.statistics)
        return summary

    def findings(self) -> Findings:
        """Compute everything, and return it without the rows."""
        statistics = {name: self.statistic(name) for name in (*TESTS, *ESTIMATES)}
        return Findings(self.basis, self.counts, self.diagnostics, statistics)

    @cached_property
    def counts(self) -> Counts:
        """The numbers of rows and events."""
        return Counts.of(self._sets[0].weighting)

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """The censoring model and its weights."""
        return Diagnostics.of(self._sets[0].weighting)

    @property
    def prediction_sets(self) -> list[Predictions]:
        """The predictions with their rows: one set, or one for each imputation or repeat."""
        if not self._sets:
            raise NotAvailableError(NO_ROWS)
        return self._sets

    @property
    def predictions(self) -> pd.Series:
        """The risks that were judged, averaged over any imputations or repeats."""
        series = [
            pd.Series(part.risk, part.weighting.sample.frame.labels, name="risk")
            for part in self.prediction_sets
        ]
        if all(other.index.equals(series[0].index) for other in series):
            return sum(series[1:], series[0]) / len(series)
        return series[0].copy()

    def statistic(self, name: str) -> Any:
        """Return a statistic by the name of its attribute."""
        if name not in self._statistics:
            evaluations = [part.evaluation for part in self._sets]
            result: Estimate | CalibrationTest
            if name in TESTS:
                assert self._grouping is not None
                tests = [evaluation.test(name, self._grouping) for evaluation in evaluations]
                result = pool_tests(tests, self._imputed)
            elif len(evaluations) == 1:
                result = evaluations[0].estimate(name)
            else:
                estimates = [evaluation.estimate(name) for evaluation in evaluations]
                result = pool_estimates(name, estimates, self._imputed, self.counts.n)
            self._statistics[name] = result
        return self._statistics[name]

    def to_frame(self) -> pd.DataFrame:
        """Return every statistic as a row. A test's statistic is under `estimate`."""
        statistics = self.findings().statistics
        columns = {"estimate": [float(statistic) for statistic in statistics.values()]}
        for column in ("se", "lower", "upper", "df", "pvalue", "reason"):
            columns[column] = [getattr(item, column, np.nan) for item in statistics.values()]
        return pd.DataFrame(columns, pd.Index(list(statistics), name="statistic"))

    def row_lines(self) -> list[str]:
        """Describe the rows and their weights."""
        return row_lines(self.counts, self.diagnostics)

    @property
    def title(self) -> str:
        """What was predicted, and by what."""
        return self._heads.title

    def header_blocks(self) -> list[Block]:
        """Return the lines about the model and the rows."""
        return ["\n".join(self._heads.lines + self.row_lines())]

    def estimate_blocks(self) -> list[Block]:
        """Return the table of estimates."""
        estimates = [self.statistic(name) for name in ESTIMATES]
        shown = [estimate for estimate in estimates if not estimate.reason]
        title = f"Performance on {self.basis}, with 95% intervals"
        return [estimates_table(shown, title), *_unavailable(estimates)]

    def test_blocks(self) -> list[Block]:
        """Return the table of calibration tests."""
        tests = [self.statistic(name) for name in TESTS]
        shown = [test for test in tests if not test.reason]
        columns = {
            "": [test.name for test in shown],
            "statistic": [test.statistic for test in shown],
            "df": [test.df for test in shown],
            "p": [test.pvalue for test in shown],
        }
        table = Table(columns, formats={"statistic": ".2f", "p": P_VALUE})
        return [*([table] if shown else []), *_unavailable(tests)]

    def note_blocks(self) -> list[Block]:
        """Return the warnings."""
        notes = dict.fromkeys([*self._heads.notes, *self.diagnostics.notes])
        if 0 < self.counts.clusters < _FEW_CLUSTERS:
            notes[f"With only {self.counts.clusters} clusters, standard errors are too small."] = (
                None
            )
        return [f"Note: {note}" for note in notes]

    def blocks(self) -> list[Block]:
        """Return the whole printed summary."""
        strata = self.k_calibration
        return [
            Heading(self.title),
            *self.header_blocks(),
            *self._heads.model(),
            *self.estimate_blocks(),
            *self.test_blocks(),
            *([] if strata.reason else [strata.group_table("Strata of K-calibration")]),
            *self.note_blocks(),
        ]


def _unavailable(statistics: list[Any]) -> list[Block]:
    by_reason: dict[str, list[str]] = {}
    for statistic in statistics:
        if statistic.reason:
            by_reason.setdefault(statistic.reason, []).append(statistic.name)
    return [
        f"Not available, because {why}: {', '.join(names)}." for why, names in by_reason.items()
    ]
