"""Whether predicted risks agree with observed ones.

In a group of n subjects, let m be the mean prediction, and o the observed risk with variance v.

    Hosmer-Lemeshow = sum of n (o - m)^2 / (m (1 - m) D),   D = n v / (o (1 - o))
    K-calibration   = sum of (o - m)^2 / v        (Vock et al., J Biomed Inform 2016, 61:119)

D, the inflation of the binomial variance by censoring, is our own addition to Hosmer and Lemeshow
(Commun Stat 1980, 9:1043): without it the test rejects true models. So are two rules for an
augmented outcome. Both tests use the groups' correlation, since they share the errors of one
outcome model. And K moves v from the observed risk to the predicted one, as Hosmer-Lemeshow does,
since a group that has few events by chance would otherwise also get too small a variance.

Both statistics take the rows as independent, and are then corrected for any clusters.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import scipy

from survweight.base.parallel import row_blocks
from survweight.base.tables import distinguishing_digits
from survweight.censoring.response import Response, Weighted
from survweight.data.follow_up import FollowUp
from survweight.metrics.clustering import DesignEffect
from survweight.metrics.loss import in_doubt, weighted_mean
from survweight.metrics.records import ROUNDING, CalibrationTest, Linearised, Unsupported
from survweight.metrics.smooth import weighted_quantiles
from survweight.numerics.arrays import Flags, Floats, Integers, chosen, sums_by
from survweight.numerics.compiled import kernel
from survweight.numerics.computed import Computed
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import LogisticLikelihood, logit
from survweight.numerics.ranks import count_below
from survweight.numerics.sparse import from_entries
from survweight.survival.factored import Factored

DEFAULT_CUTS = (0.05, 0.10, 0.15, 0.20)
HOSMER_LEMESHOW, K_CALIBRATION = "Hosmer-Lemeshow", "K-calibration"

DegreesOfFreedom: TypeAlias = int | str
"""A number, or "groups" or "groups - 2"."""

_FEWEST_EVENTS = 5
_FEWEST_STRATA = 3
_MOST_STEPS, _LONGEST_STEP = 60, 5.0
_GROUPS_AT_ONCE = 32  # whose covariance is worked out; others are taken as independent of them


@dataclass(frozen=True)
class Groups:
    """Predicted and observed risk in groups of subjects, cut at `cuts`.

    `covariance` is that of the observed risks if rows are independent, and `clustered` given their
    clusters, if they have any.
    """

    response: Response
    cuts: Floats
    n: Integers
    events: Integers
    non_events: Integers
    size: Floats  # the sum of the case weights
    predicted: Floats
    observed: Floats
    covariance: Floats
    clustered: Floats | None = None

    @classmethod
    def cut(cls, risk: Floats, cuts: Floats, response: Response) -> "Groups":
        """Group subjects by risk, in intervals closed on the right. Empty ones vanish."""
        weights = response.follow_up.weights
        codes, cuts = occupied(risk, cuts)
        size = sums_by(codes, weights)
        counts = response, cuts, np.bincount(codes), *_outcome_counts(codes, response), size
        predicted = sums_by(codes, weights * risk) / size
        if not response.is_augmented:
            return cls(*counts, predicted, *observed_risks(codes, response))
        excess, *covariances = _group_means(codes, response, response.y - risk)
        return cls(*counts, predicted, predicted + excess, *covariances)

    @property
    def variance(self) -> Floats:
        """Of each observed risk, if rows are independent."""
        return self.covariance.diagonal()

    def test(
        self, name: str, scale: Floats, usable: Flags, df: DegreesOfFreedom
    ) -> CalibrationTest:
        """Return the test of observed minus predicted risk, whose variances are `scale`."""
        with np.errstate(divide="ignore"):
            z = (self.observed - self.predicted)[usable] / np.sqrt(scale[usable])
        terms = z**2
        covariance = self.covariance[np.ix_(usable, usable)]
        if self.response.is_augmented and np.isfinite(z).all():
            se = np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
            terms = z * solve_symmetric(covariance / se / se[:, None], z)
        columns = {"risk": interval_labels(self.cuts), "n": self.n, "events": self.events}
        columns |= {"predicted": self.predicted, "observed": self.observed.clip(0, 1)}
        variance = self.variance if self.clustered is None else self.clustered.diagonal()
        columns |= {"se": np.sqrt(variance.clip(0))}
        count = df if isinstance(df, int) else len(terms) - (0 if df == "groups" else 2)
        statistic, cuts = float(terms.sum()), tuple(self.cuts.tolist())
        if self.clustered is not None and count >= 1 and np.isfinite(statistic):
            risk = self.predicted[usable].clip(1e-9, 1 - 1e-9)
            lost = min(max(len(terms) - count, 0), 2)  # to an intercept and a slope
            fitted = np.vander(logit(risk), lost) * (risk * (1 - risk))[:, None]
            clustered, follow_up = self.clustered[np.ix_(usable, usable)], self.response.follow_up
            effect = DesignEffect.of(covariance, clustered, fitted, follow_up)
            statistic = effect.corrected(statistic, count)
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


def observed_risks(codes: Integers, response: Response) -> tuple[Floats, ...]:
    """Return the risk at tau in each group, and the covariances of `Groups`. No group is empty.

    Under one censoring curve for all, these are each group's own
    Kaplan-Meier (or Aalen-Johansen) estimate and Greenwood's variance. Otherwise they are means.
    """
    if not response.is_marginal:
        return _group_means(codes, response, response.y)
    observed, influence = _kaplan_meier_risks(codes, response)
    covariance, clusters = np.diag(sums_by(codes, influence**2)), response.follow_up.clusters
    if clusters is None:
        return observed, covariance
    by_group = from_entries([(codes[:, None], influence[:, None])], len(observed))
    return observed, covariance, Factored(by_group).covariance(clusters)


def observed_alone(codes: Integers, response: Response) -> Floats:
    """Return `observed_risks` without covariances, and so for any number of groups."""
    if response.is_marginal:
        return _kaplan_meier_risks(codes, response)[0]
    with np.errstate(invalid="ignore"):
        return sums_by(codes, response.w * response.y) / sums_by(codes, response.w)


def group_risk(member: Flags, response: Response) -> Linearised:
    """Return the risk at tau among some subjects, as `observed_risks` defines it."""
    if not response.is_marginal:
        return weighted_mean(response, members=member)
    observed, influence = _kaplan_meier_risks((member != member[0]).astype(np.int64), response)
    return Linearised(float(observed[int(not member[0])]), influence * member)


def _group_means(codes: Integers, response: Response, values: Floats) -> tuple[Floats, ...]:
    """Return each group's weighted mean of y plus something fixed, and the means' covariances."""
    total = sums_by(codes, response.w)
    share = response.w / np.where(total > 0, total, 1)[codes]
    means = sums_by(codes, share * values)
    terms = share * (values - means[codes])
    covariances = np.zeros((1 + (response.follow_up.clusters is not None), len(total), len(total)))
    for part in row_blocks(len(total), _GROUPS_AT_ONCE):
        table = np.eye(len(total))[:, part].copy()
        indicators = Computed((len(codes), table.shape[1]), partial(_looked_up, table, codes))
        covariances[:, part, part] = response.covariances(indicators, terms, share)
    means[total == 0] = covariances[:, total == 0, total == 0] = np.nan
    return means, *covariances


def _looked_up(table: Floats, codes: Integers, rows: slice | Integers) -> Floats:
    return table.take(codes[rows], axis=0)


def _kaplan_meier_risks(codes: Integers, response: Response) -> tuple[Floats, Floats]:
    """Return each group's risk, and each subject's influence on that of its own group."""
    order: Integers | slice = slice(None)  # with no censoring, any will do
    if isinstance(response, Weighted):
        order = response.hazard.timeline.order
    follow_up, influence = response.follow_up, np.empty(len(codes))
    weights = follow_up.ones if follow_up.case_weights is None else follow_up.case_weights[order]
    # Narrow types stay in the cache while they are put in order.
    size = sums_by(codes, follow_up.weights)
    short = codes.astype(np.int16 if len(size) < 1 << 15 else np.int32)
    by_time = (values[order] for values in (short, response.y > 0, response.ipc == 0))
    observed, influence[order] = _redistribute(*by_time, np.require(weights, float, "CW"), size)
    return np.minimum(observed, 1.0), influence


@kernel
def _redistribute(
    codes: Integers, y: Flags, lost: Flags, weights: Floats, size: Floats
) -> tuple[Floats, Floats]:
    """Pass the weight of each row that is `lost` before tau to the later rows of its group.

    That gives the Kaplan-Meier or Aalen-Johansen risk of every group in one sweep, and the
    derivatives by each row's log weight in another. The rows are in order of time, with events
    before censorings at a tie, and `size` is the total weight of each group in `codes`.
    """
    left, factor, events = size.copy(), np.ones(len(size)), np.zeros(len(size))
    influence = np.empty(len(codes))
    for i in range(len(codes)):
        g, rest = codes[i], left[codes[i]] - weights[i]
        influence[i] = weights[i] * y[i] * factor[g]
        events[g] += influence[i]
        if lost[i] and rest > 1e-12 * size[g]:
            factor[g] *= left[g] / rest
        left[g] = rest
    risk, left, diluted = events / size, size.copy(), np.zeros(len(size))
    for i in range(len(codes)):  # `events` now counts down, to the mass of those still to come
        g, rest = codes[i], left[codes[i]] - weights[i]
        events[g] -= influence[i]
        indirect = diluted[g] - risk[g]
        if lost[i] and rest > 1e-12 * size[g]:
            indirect += events[g] / left[g]
            diluted[g] += events[g] * (1 / left[g] - 1 / rest)
        influence[i] = (influence[i] + weights[i] * indirect) / size[g]
        left[g] = rest
    return risk, influence


def hosmer_lemeshow(
    risk: Floats, response: Response, overall: Linearised, groups: int, df: DegreesOfFreedom
) -> CalibrationTest:
    """Compare within quantiles of risk, allowing for the variance that censoring adds."""
    follow_up = response.follow_up
    table = Groups.cut(risk, _quantiles(risk, groups, follow_up), response)
    binomial = overall.value * (1 - overall.value) / len(risk)
    inflation = np.full(len(table.n), overall.influence @ overall.influence / binomial)
    own = (table.events >= _FEWEST_EVENTS) & (table.non_events >= _FEWEST_EVENTS)
    spread = table.observed * (1 - table.observed)
    own &= spread > 1e-12
    inflation[own] = (table.variance * table.size)[own] / spread[own]
    scale = table.predicted * (1 - table.predicted) * inflation / table.size
    if response.is_augmented:  # a group may have few events because it was followed briefly
        scale[~own] = np.maximum(scale, table.variance)[~own]
    # A group that is rightly predicted never to have the event, or always, tests nothing.
    gap = np.abs(table.observed - table.predicted)
    return table.test(HOSMER_LEMESHOW, scale, ~np.isnan(gap) & ((scale > 0) | (gap > 1e-10)), df)


def k_calibration(
    risk: Floats, response: Response, cuts: tuple[float, ...] | None, df: DegreesOfFreedom
) -> CalibrationTest:
    """Compare within clinical strata of risk, merged until each has five events."""
    follow_up, strata = response.follow_up, len(DEFAULT_CUTS) + 1
    edges = np.array(DEFAULT_CUTS if cuts is None else cuts)
    risk = without_rounding(risk, edges)
    merged = _merge_sparse(risk, edges, response)
    if cuts is None and len(merged) + 1 < _FEWEST_STRATA:
        merged = _merge_sparse(risk, _quantiles(risk, strata, follow_up), response)
    if cuts is None and len(merged) + 1 < _FEWEST_STRATA:  # the events crowd into the top fifth
        event_risks = risk[follow_up.event(response.target)]
        count = min(strata, max(len(event_risks) // _FEWEST_EVENTS, 1))
        merged = _merge_sparse(
            risk, np.quantile(event_risks, np.arange(1, count) / count), response
        )
    table = Groups.cut(risk, merged, response)
    if table.events.sum() < _FEWEST_EVENTS:
        raise Unsupported(f"there are under {_FEWEST_EVENTS} events by tau")
    scale = table.variance
    if response.is_augmented:
        seen, expected = (risk * (1 - risk) for risk in (table.observed, table.predicted))
        scale = scale * np.divide(expected, seen, out=np.ones(len(seen)), where=seen > 1e-12)
    return table.test(K_CALIBRATION, scale, table.variance > 1e-20, df)


def _quantiles(risk: Floats, groups: int, follow_up: FollowUp) -> Floats:
    return weighted_quantiles(risk, np.arange(1, groups) / groups, follow_up.case_weights)


def without_rounding(risk: Floats, cuts: Floats) -> Floats:
    """Put a risk that exceeds a cut only by rounding error back on it."""
    below = np.append(-np.inf, cuts)[count_below(cuts, risk)]
    return np.where(risk - below <= ROUNDING * risk, below, risk)


def occupied(risk: Floats, cuts: Floats) -> tuple[Integers, Floats]:
    """Return group codes, and the cuts that have subjects on both sides."""
    codes = count_below(cuts, risk)
    filled = np.bincount(codes, minlength=len(cuts) + 1) > 0
    if filled.all():
        return codes, cuts
    return (np.cumsum(filled) - 1)[codes], cuts[np.flatnonzero(filled)[:-1]]


def _outcome_counts(codes: Integers, response: Response) -> tuple[Integers, Integers]:
    follow_up, target = response.follow_up, response.target
    kinds = follow_up.event(target) + np.int8(2) * follow_up.unknown(target.tau)
    counts = np.bincount(3 * codes + kinds, minlength=3 * (codes.max() + 1)).reshape(-1, 3)
    return counts[:, 1], counts[:, 0]


def _merge_sparse(risk: Floats, cuts: Floats, response: Response) -> Floats:
    """Merge the poorest stratum into its poorer neighbour, until all can be estimated."""
    codes, cuts = occupied(risk, cuts)
    counts = np.column_stack(_outcome_counts(codes, response))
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


def observed_expected(risk: Floats, observed: Linearised, follow_up: FollowUp) -> Linearised:
    """Return the observed risk over the mean predicted one."""
    share = follow_up.weights / len(risk)
    expected = float(share @ risk)
    if expected == 0:
        raise Unsupported("every predicted risk is 0")
    ratio = observed.value / expected
    return Linearised(ratio, (observed.influence - ratio * share * (risk - expected)) / expected)


def calibration_slope(risk: Floats, response: Response) -> Linearised:
    """Return the slope of a weighted logistic regression of the outcome on the logit of risk."""
    value, terms, slope = _slope(risk, response)
    return Linearised(value, response.influence(terms, slope))


def _slope(risk: Floats, response: Response) -> tuple[float, Floats, Floats]:
    rows = chosen(in_doubt(risk, response))  # a right certainty says nothing
    X = np.stack(np.broadcast_arrays(1.0, logit(risk[rows])), axis=1)
    if not len(X) or np.ptp(X[:, 1]) < 1e-10:
        raise Unsupported("all predictions are equal")
    X[:, 1] -= (centre := X[:, 1].mean())
    likelihood = LogisticLikelihood(X, response.y[rows], response.w[rows])
    ascent = likelihood.maximise(start=np.array([centre, 1.0]))
    if not ascent.converged:
        raise Unsupported("the predictions separate events from non-events")
    terms, slope = np.zeros(len(risk)), np.zeros(len(risk))
    slope[rows] = X @ solve_symmetric(ascent.point.information, np.array([0.0, 1.0]))
    terms[rows] = likelihood.residual
    terms *= slope
    slope *= response.w
    return float(ascent.coef[1]), terms, slope


def calibration_intercept(risk: Floats, response: Response) -> Linearised:
    """Return the shift of the log odds that makes the mean risk equal the observed one."""
    value, terms, slope = _intercept(risk, response)
    return Linearised(value, response.influence(terms, slope))


def _intercept(risk: Floats, response: Response) -> tuple[float, Floats, Floats]:
    w = response.w * in_doubt(risk, response)
    total, events = float(w.sum()), float(w @ response.y)
    if not 0 < events < total:
        raise Unsupported("there are too few events or non-events to estimate the risk")
    # Newton's method on the logit of the mean risk, which is nearly straight in the shift.
    inner = np.where(w > 0, risk, 0.5)
    shift, goal, odds = (
        0.0,
        np.log(events / (total - events)),
        np.divide(inner, 1 - inner, out=inner),
    )
    low, high = -np.inf, np.inf
    for _ in range(_MOST_STEPS):
        moved = odds * np.exp(shift)
        rest = 1 / (1 + moved)
        moved *= rest
        mean, information = float(w @ moved), float(w @ np.multiply(moved, rest, out=rest))
        spread = mean * (total - mean) / total
        step = (goal - np.log(mean / (total - mean))) * spread / information if spread > 0 else -1
        if abs(step) < 1e-7:
            w /= information
            return float(shift + step), w * (response.y - moved), w
        low, high = (shift, high) if step > 0 else (low, shift)
        shift += min(max(step, -_LONGEST_STEP), _LONGEST_STEP)
        shift = shift if low < shift < high else (low + high) / 2
    raise Unsupported("the predictions are too near 0 or 1")
