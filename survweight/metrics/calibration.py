"""Whether predicted risks agree with observed ones."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import scipy

from survweight.base.tables import distinguishing_digits
from survweight.censoring.weights import Subjects, Weights
from survweight.metrics.loss import chance_of_outcome
from survweight.metrics.records import CalibrationTest, Linearised, Unsupported
from survweight.numerics.arrays import Floats, Integers, sums_by
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import LogisticLikelihood, logit
from survweight.numerics.ranks import count_below

DEFAULT_CUTS = (0.05, 0.10, 0.15, 0.20)
HOSMER_LEMESHOW, K_CALIBRATION = "Hosmer-Lemeshow", "K-calibration"

DegreesOfFreedom: TypeAlias = int | str
"""A number, or "groups" or "groups - 2"."""

_FEWEST_EVENTS = 5
_FEWEST_STRATA = 3


@dataclass(frozen=True)
class Groups:
    """Predicted and observed risk in groups of subjects, cut at `cuts`."""

    cuts: Floats
    n: Integers
    events: Integers
    non_events: Integers
    size: Floats  # the sum of the case weights
    predicted: Floats
    observed: Floats
    variance: Floats

    @classmethod
    def cut(cls, risk: Floats, cuts: Floats, weights: Weights) -> "Groups":
        """Group subjects by risk, in intervals closed on the right. Empty ones vanish."""
        subjects = weights.subjects
        codes, cuts = _occupied(risk, cuts)
        size = sums_by(codes, subjects.weigh())
        return cls(
            cuts,
            np.bincount(codes),
            *_outcome_counts(codes, subjects),
            size,
            sums_by(codes, subjects.weigh(risk)) / size,
            *observed_risks(codes, weights),
        )

    def test(self, name: str, terms: Floats, df: DegreesOfFreedom) -> CalibrationTest:
        """Return the test whose statistic is the sum of `terms`, one for each usable group."""
        columns = {"risk": interval_labels(self.cuts), "n": self.n, "events": self.events}
        columns |= {"predicted": self.predicted, "observed": self.observed}
        columns |= {"se": np.sqrt(self.variance)}
        count = df if isinstance(df, int) else len(terms) - (0 if df == "groups" else 2)
        statistic, cuts = float(terms.sum()), tuple(self.cuts.tolist())
        if count < 1 or np.isnan(statistic):
            reason = f"the predictions and events make only {len(terms)} usable group(s)"
            return CalibrationTest(name, reason=reason, cuts=cuts, groups=columns)
        pvalue = float(scipy.special.chdtrc(count, statistic))
        return CalibrationTest(name, statistic, count, pvalue, "", cuts, columns)


def interval_labels(cuts: Floats) -> tuple[str, ...]:
    """Name the intervals of risk that `cuts` make."""
    edges = np.r_[0, cuts, 1]
    digits = distinguishing_digits(cuts)
    return tuple(
        f"{'(' if j else '['}{low:.{digits}g}, {high:.{digits}g}]"
        for j, (low, high) in enumerate(pairwise(edges))
    )


def observed_risks(codes: Integers, weights: Weights) -> tuple[Floats, Floats]:
    """Return the risk at tau in each group, and its variance. Every code from 0 must occur.

    Under one censoring curve for all, these are each group's own Kaplan-Meier (or
    Aalen-Johansen) estimate and Greenwood's variance. Otherwise they are weighted means.
    """
    subjects = weights.subjects
    if not weights.is_marginal:
        risks = [group_risk(codes == code, weights) for code in range(codes.max() + 1)]
        variances = [subjects.variance(risk.influence) for risk in risks]
        return np.array([risk.value for risk in risks]), np.array(variances)
    observed, influence = _kaplan_meier_risks(codes, subjects)
    if subjects.clusters is None:
        return observed, sums_by(codes, influence**2)
    return observed, np.array(
        [subjects.variance(influence * (codes == k)) for k in range(len(observed))]
    )


def group_risk(member: np.ndarray, weights: Weights) -> Linearised:
    """Return the risk at tau among some subjects, as `observed_risks` defines it."""
    if weights.is_marginal:
        codes = (member != member[0]).astype(np.int64)
        observed, influence = _kaplan_meier_risks(codes, weights.subjects)
        return Linearised(float(observed[int(not member[0])]), influence * member)
    share = weights.total * member
    if not share.any():
        return Linearised(np.nan, np.full(len(share), np.nan))
    share /= share.sum()
    event = weights.subjects.outcome.event
    risk = float(share @ event)
    return Linearised(risk, weights.influence(share * (event - risk)))


def _kaplan_meier_risks(codes: Integers, subjects: Subjects) -> tuple[Floats, Floats]:
    """Return each group's risk, and each subject's influence on that of its own group."""
    own = Weights.kaplan_meier(subjects, codes)
    size = sums_by(codes, subjects.weigh())
    events = own.total * subjects.outcome.event
    observed = np.minimum(sums_by(codes, events) / size, 1.0)
    influence = own.influence(events)
    influence -= subjects.weigh(observed[codes])
    influence /= size[codes]
    return observed, influence


def hosmer_lemeshow(
    risk: Floats, weights: Weights, overall: Linearised, groups: int, df: DegreesOfFreedom
) -> CalibrationTest:
    """Compare within quantiles of risk, allowing for the variance that censoring adds."""
    subjects = weights.subjects
    table = Groups.cut(risk, _quantiles(risk, groups, subjects), weights)
    binomial = overall.value * (1 - overall.value) / len(risk)
    inflation = np.full(len(table.n), subjects.variance(overall.influence) / binomial)
    own = (table.events >= _FEWEST_EVENTS) & (table.non_events >= _FEWEST_EVENTS)
    spread = table.observed * (1 - table.observed)
    own &= spread > 1e-12
    inflation[own] = (table.variance * table.size)[own] / spread[own]
    squared = table.size * (table.observed - table.predicted) ** 2
    scale = table.predicted * (1 - table.predicted) * inflation
    # A group that is rightly predicted never to have the event, or always, tests nothing.
    usable = ~np.isnan(squared) & ((scale > 0) | (squared > 1e-20))
    with np.errstate(divide="ignore"):
        return table.test(HOSMER_LEMESHOW, squared[usable] / scale[usable], df)


def k_calibration(
    risk: Floats, weights: Weights, cuts: tuple[float, ...] | None, df: DegreesOfFreedom
) -> CalibrationTest:
    """Compare within clinical strata of risk, merged until each has five events."""
    subjects = weights.subjects
    merged = _merge_sparse(risk, np.array(DEFAULT_CUTS if cuts is None else cuts), subjects)
    if cuts is None and len(merged) + 1 < _FEWEST_STRATA:
        merged = _merge_sparse(risk, _quantiles(risk, len(DEFAULT_CUTS) + 1, subjects), subjects)
    if cuts is None and len(merged) + 1 < _FEWEST_STRATA:  # the events crowd into the top fifth
        event_risks = risk[subjects.outcome.event]
        count = min(len(DEFAULT_CUTS) + 1, max(len(event_risks) // _FEWEST_EVENTS, 1))
        merged = _merge_sparse(
            risk, np.quantile(event_risks, np.arange(1, count) / count), subjects
        )
    table = Groups.cut(risk, merged, weights)
    if table.events.sum() < _FEWEST_EVENTS:
        raise Unsupported(f"there are under {_FEWEST_EVENTS} events by tau")
    usable = table.variance > 1e-20
    terms = (table.predicted - table.observed)[usable] ** 2 / table.variance[usable]
    return table.test(K_CALIBRATION, terms, df)


def _quantiles(risk: Floats, groups: int, subjects: Subjects) -> Floats:
    shares = np.arange(1, groups) / groups
    if subjects.case_weights is None:
        return np.interp(shares * (len(risk) - 1), np.arange(len(risk)), np.sort(risk))
    order = np.argsort(risk)
    weight = subjects.case_weights[order]
    below = np.cumsum(weight) - weight
    return np.interp(shares * below[-1], below, risk[order])


def _occupied(risk: Floats, cuts: Floats) -> tuple[Integers, Floats]:
    """Return group codes, and the cuts that have subjects on both sides."""
    codes = count_below(cuts, risk)
    occupied = np.bincount(codes, minlength=len(cuts) + 1) > 0
    if occupied.all():
        return codes, cuts
    return (np.cumsum(occupied) - 1)[codes], cuts[np.flatnonzero(occupied)[:-1]]


def _outcome_counts(codes: Integers, subjects: Subjects) -> tuple[Integers, Integers]:
    outcome = subjects.outcome
    kinds = outcome.event + np.int8(2) * outcome.unknown
    counts = np.bincount(3 * codes + kinds, minlength=3 * (codes.max() + 1)).reshape(-1, 3)
    return counts[:, 1], counts[:, 0]


def _merge_sparse(risk: Floats, cuts: Floats, subjects: Subjects) -> Floats:
    """Merge the poorest stratum into its poorer neighbour, until all can be estimated."""
    codes, cuts = _occupied(risk, cuts)
    counts = np.column_stack(_outcome_counts(codes, subjects))
    while len(cuts):
        events = np.where(counts[:, 1] > 0, counts[:, 0], -1)  # no variance without a non-event
        poorest = int(events.argmin())
        if events[poorest] >= _FEWEST_EVENTS:
            break
        neighbours = [j for j in (poorest - 1, poorest + 1) if 0 <= j < len(counts)]
        lower = min(poorest, min(neighbours, key=lambda j: counts[j, 0]))
        counts[lower] += counts[lower + 1]
        counts, cuts = np.delete(counts, lower + 1, axis=0), np.delete(cuts, lower)
    return cuts


def observed_expected(risk: Floats, observed: Linearised, subjects: Subjects) -> Linearised:
    """Return the observed risk over the mean predicted one."""
    share = subjects.weigh(1 / len(risk))
    expected = float(share @ risk)
    if expected == 0:
        raise Unsupported("every predicted risk is 0")
    ratio = observed.value / expected
    return Linearised(ratio, (observed.influence - ratio * share * (risk - expected)) / expected)


def calibration_slope(risk: Floats, weights: Weights) -> Linearised:
    """Return the slope of a weighted logistic regression of the outcome on the logit of risk."""
    rows = np.flatnonzero(chance_of_outcome(risk, weights) < 1)  # a right certainty says nothing
    score = logit(risk[rows])
    if not len(rows) or np.ptp(score) < 1e-10:
        raise Unsupported("all predictions are equal")
    centre = score.mean()
    X = np.ones((len(rows), 2))
    X[:, 1] = score - centre
    y = weights.subjects.outcome.event[rows].astype(float)
    likelihood = LogisticLikelihood(X, y, weights.total[rows])
    ascent = likelihood.maximise(start=np.array([centre, 1.0]))
    if not ascent.converged:
        raise Unsupported("the predictions separate events from non-events")
    terms = np.zeros(len(risk))
    direction = solve_symmetric(ascent.point.information, np.array([0.0, 1.0]))
    terms[rows] = likelihood.residual * (X @ direction)
    return Linearised(float(ascent.coef[1]), weights.influence(terms))
