"""Two tests of whether predicted risks agree with observed ones.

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
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import scipy

from survweight.base.tables import distinguishing_digits
from survweight.censoring.response import Response
from survweight.data.follow_up import FollowUp
from survweight.metrics.clustering import DesignEffect
from survweight.metrics.group_risks import group_means, observed_risks
from survweight.metrics.records import ROUNDING, CalibrationTest, Linearised, Unsupported
from survweight.metrics.smooth import weighted_quantiles
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import logit
from survweight.numerics.ranks import count_below

DEFAULT_CUTS = (0.05, 0.10, 0.15, 0.20)
HOSMER_LEMESHOW, K_CALIBRATION = "Hosmer-Lemeshow", "K-calibration"

DegreesOfFreedom: TypeAlias = int | str
"""A number, or "groups" or "groups - 2"."""

_FEWEST_EVENTS = 5
_FEWEST_STRATA = 3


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
        excess, *covariances = group_means(codes, response, response.y - risk)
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
