"""The statistics of one target, as the user holds them."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from survweight.base.checks import check_number
from survweight.base.tables import Block, Displayable, Heading
from survweight.censoring.models import Diagnostics
from survweight.data.question import Question
from survweight.errors import DataError
from survweight.metrics.evaluation import check_cuts
from survweight.metrics.pooling import rubin
from survweight.metrics.records import Z_95, Unsupported
from survweight.metrics.threshold import Classification
from survweight.model.summaries import printing
from survweight.model.summaries.findings import Counts
from survweight.model.summaries.printing import AnyFindings, Caption
from survweight.numerics.logistic import expit
from survweight.numerics.small_counts import inner_range

_CURVE_POINTS = 100


def _statistic(name: str, description: str) -> Any:
    return property(lambda summary: summary._findings.statistic(name), doc=description)


class Summary(Displayable):
    """Calibration, discrimination and accuracy. Each statistic is computed on first use.

    It comes from `Fit.summary`, `assess` and `cross_validate`. A statistic that the data cannot
    support is NaN, with a `reason`.

    Attributes
    ----------
    hosmer_lemeshow, k_calibration : CalibrationTest
    harrell_c, uno_c, auc, brier, scaled_brier, cross_entropy : Estimate
    calibration_intercept, calibration_slope, observed_expected, observed_risk : Estimate
    ici, e50, e90 : Estimate
        The distance between `calibration_curve` and the diagonal. They are not printed.
    failures, sites
        Only from `cross_validate`.
    basis : str
        What it was computed on, such as "new data".
    counts
        `n`, `events`, `competing`, `unknown` and `dropped`.
    diagnostics
        The censoring model's `formula` and `description`, `largest_weight` and `effective_n`;
        and whether the outcome was `augmented`, with its `bound` and `modelled_share`.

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

    failures: list[str]
    sites: pd.DataFrame | None

    hosmer_lemeshow = _statistic("hosmer_lemeshow", "Calibration within quantiles of risk.")
    k_calibration = _statistic("k_calibration", "Calibration within clinical strata of risk.")
    harrell_c = _statistic("harrell_c", "Concordance over all follow-up.")
    uno_c = _statistic("uno_c", "Concordance up to tau, weighted for censoring.")
    auc = _statistic("auc", "Area under the ROC curve at tau.")
    brier = _statistic("brier", "Mean squared error at tau.")
    scaled_brier = _statistic("scaled_brier", "1 - Brier / (Brier of one risk for all).")
    cross_entropy = _statistic("cross_entropy", "Mean negative log likelihood at tau.")
    calibration_intercept = _statistic("calibration_intercept", "Above 0 if risks are too low.")
    calibration_slope = _statistic("calibration_slope", "Below 1 if risks are too extreme.")
    observed_expected = _statistic("observed_expected", "Observed over mean predicted risk.")
    observed_risk = _statistic("observed_risk", "The risk of the event by tau, over all rows.")
    ici = _statistic("ici", "Integrated calibration index: the mean absolute error of the risks.")
    e50 = _statistic("e50", "The median absolute error of the risks.")
    e90 = _statistic("e90", "The 90th percentile of the absolute error of the risks.")

    def __init__(
        self, caption: Caption, question: Question, findings: AnyFindings, target: int = 0
    ) -> None:
        """`target` is the one of which `caption` describes the model."""
        self._caption, self._question, self._findings = caption, question, findings
        self._target = target

    @property
    def basis(self) -> str:
        """What the statistics were computed on."""
        return self._findings.basis.text

    @property
    def counts(self) -> Counts:
        """The numbers of rows and events."""
        return self._findings.counts

    @property
    def diagnostics(self) -> Diagnostics:
        """The censoring model and its weights."""
        return self._findings.diagnostics

    @property
    def predictions(self) -> pd.Series:
        """The risks that were judged, averaged over any imputations or repeats."""
        series = [
            pd.Series(part.risks[:, 0], part.sample.frame.labels, name="risk")
            for part in self._findings.sets
        ]
        if all(other.index.equals(series[0].index) for other in series):
            return sum(series[1:], series[0]) / len(series)
        return series[0].copy()

    def at_threshold(self, threshold: float) -> Classification:
        """Judge the rule that calls positive everybody whose risk reaches a threshold.

        Parameters
        ----------
        threshold : float
            A risk, such as 0.1; or, for a score that is not a risk, a value of it.

        Returns
        -------
        Classification
            With `sensitivity`, `specificity`, `ppv`, `npv`, `positive` and `net_benefit`.

        Examples
        --------
        >>> import survweight as sw
        >>> cohort = sw.datasets.simulate_cohort(5_000)
        >>> summary = sw.assess("Surv(time, event) ~ true_risk", cohort, tau=5)
        >>> summary.at_threshold(0.1).ppv.lower > summary.observed_risk.estimate
        True
        """
        sets = [part.evaluation for part in self._findings.sets]
        try:
            sets[0].probabilities()
        except Unsupported:
            check_number("threshold", threshold, -np.inf)
        else:
            check_number("threshold, being a risk such as 0.1,", threshold, 0, 1)
        title = f"At a threshold of {threshold:g} for the {self._question.phrase}, on {self.basis}"
        return Classification.of(title, sets, float(threshold), self._findings.imputed)

    def calibration_curve(self, risks: Any = None) -> pd.DataFrame:
        """Return the smoothed `observed` risk by predicted risk, with pointwise 95% limits.

        Parameters
        ----------
        risks : sequence of float, optional
            Rising predicted risks; by default 100 across nearly all that occur.

        Returns
        -------
        DataFrame

        Examples
        --------
        >>> import survweight as sw
        >>> cohort = sw.datasets.simulate_cohort(5_000)
        >>> summary = sw.assess("Surv(time, event) ~ true_risk", cohort, tau=5)
        >>> list(summary.calibration_curve([0.05, 0.1]).columns)
        ['observed', 'lower', 'upper']
        """
        try:
            curves = [part.evaluation.calibration_curve for part in self._findings.sets]
        except Unsupported as reason:
            raise DataError(f"There is no calibration curve, because {reason}.") from None
        if risks is None:
            ends = inner_range(curves[0].risk, 0.005, self._question.fewest_rows)
            grid = np.unique(np.linspace(*ends, _CURVE_POINTS))
        else:
            grid = np.array(check_cuts(risks, "risks"))
        log_odds, variances = np.swapaxes([curve.log_odds(grid) for curve in curves], 0, 1)
        centre, variance = log_odds.mean(axis=0), variances.mean(axis=0)
        if self._findings.imputed:
            centre, variance, _ = rubin(log_odds, variances, self.counts.n - 1)
        limits = centre[:, None] + Z_95 * np.outer(np.sqrt(variance), [0, -1, 1])
        index = pd.Index(grid, name="predicted")
        return pd.DataFrame(expit(limits), index, ["observed", "lower", "upper"])

    def to_frame(self) -> pd.DataFrame:
        """Return every statistic as a row. A test's statistic is under `estimate`."""
        statistics = self._findings.complete().statistics
        columns = {"estimate": [float(statistic) for statistic in statistics.values()]}
        for column in ("se", "lower", "upper", "df", "pvalue", "reason"):
            columns[column] = [getattr(item, column, np.nan) for item in statistics.values()]
        return pd.DataFrame(columns, pd.Index(list(statistics), name="statistic"))

    def blocks(self) -> list[Block]:
        """Return the whole printed summary."""
        caption, findings, strata = self._caption, self._findings, self.k_calibration
        return [
            Heading(f"{caption.title}: {self._question.phrase}"),
            "\n".join([*caption.lines, *printing.row_lines(findings)]),
            *(caption.model(self._target) if caption.model else []),
            *printing.estimate_blocks(findings),
            *printing.test_blocks(findings),
            *([] if strata.reason else [strata.group_table("Strata of K-calibration")]),
            *printing.note_blocks(caption, findings),
        ]


class Parts(NamedTuple):
    """The inside of a `Summary`."""

    caption: Caption
    question: Question
    findings: AnyFindings


def parts_of(summary: Summary) -> Parts:
    """Return the inside of a summary, for the package's own use."""
    return Parts(summary._caption, summary._question, summary._findings)
