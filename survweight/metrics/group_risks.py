"""The observed risk by tau in groups of subjects, and its covariance.

Under one censoring curve for all, a group's risk is its own Kaplan-Meier or Aalen-Johansen estimate
(Aalen and Johansen, Scand J Stat 1978, 5:141), found by redistributing weight to the right (Efron
1967). Otherwise it is the group's mean of y, weighted by w.
"""

from functools import partial

import numpy as np

from survweight.base.parallel import row_blocks
from survweight.censoring.response import Response, Weighted
from survweight.metrics.loss import weighted_mean
from survweight.metrics.records import Linearised
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by
from survweight.numerics.compiled import kernel
from survweight.numerics.computed import Computed
from survweight.numerics.sparse import from_entries
from survweight.survival.factored import Factored

_GROUPS_AT_ONCE = 32  # whose covariance is worked out; others are taken as independent of them


def observed_risks(codes: Integers, response: Response) -> tuple[Floats, ...]:
    """Return the risks, their covariance if rows are independent, and that given any clusters.

    Every code from 0 must occur.
    """
    if not response.is_marginal:
        return group_means(codes, response, response.y)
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


def group_means(codes: Integers, response: Response, values: Floats) -> tuple[Floats, ...]:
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
    weights, size = np.require(weights, float, ["C", "W"]), sums_by(codes, follow_up.weights)
    # Narrow types stay in the cache while they are put in order.
    short: Integers = codes.astype(np.int16) if len(size) < 1 << 15 else codes
    by_time = short[order], (response.y > 0)[order], (response.ipc == 0)[order]
    observed, influence[order] = _redistribute(*by_time, weights, size)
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
