"""Net reclassification and net benefit at tau."""

import numpy as np

from survweight.censoring.weights import Weights
from survweight.metrics.calibration import group_risk
from survweight.metrics.records import Linearised, Unsupported
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by


def net_reclassification(
    old: Integers, new: Integers, weights: Weights, overall: Linearised
) -> dict[str, Linearised]:
    """Return the censored NRI of the strata `new` over `old`, in its four forms."""
    up, down = (_share_and_events(moved, weights) for moved in (new > old, new < old))
    # Each quantity is a vector: its value, then every subject's influence on it.
    moved, events = up - down
    risk = np.r_[overall.value, overall.influence]
    rest = np.r_[1 - overall.value, -overall.influence]
    for_events, for_others = _ratio(events, risk), _ratio(events - moved, rest)
    parts = {"events": for_events, "non_events": for_others, "total": for_events + for_others}
    parts["weighted"] = 2 * events - moved
    return {name: Linearised(float(part[0]), part[1:]) for name, part in parts.items()}


def _share_and_events(member: Flags, weights: Weights) -> Floats:
    """Return the share of all subjects in a group, and the share in it who have the event."""
    if not member.any():
        return np.zeros((2, len(member) + 1))
    weight = weights.subjects.weigh(1 / len(member))
    share, risk = float(weight @ member), group_risk(member, weights)
    if np.isnan(risk.value):
        raise Unsupported("no subject who moved up, or none who moved down, has known status")
    influence = weight * (member - share)
    events = np.r_[share * risk.value, share * risk.influence + risk.value * influence]
    return np.array([np.r_[share, influence], events])


def _ratio(top: Floats, bottom: Floats) -> Floats:
    value = top[0] / bottom[0]
    return np.r_[value, (top[1:] - value * bottom[1:]) / bottom[0]]


def positives(risk: Floats, weights: Weights, thresholds: Floats) -> tuple[Floats, Floats]:
    """Return the shares of all subjects who are true and false positives at rising thresholds."""
    passed = np.searchsorted(thresholds, risk, side="right")
    share = weights.total / weights.total.sum()
    events = share * weights.subjects.outcome.event
    true, false = (
        np.cumsum(sums_by(passed, part, len(thresholds) + 1)[::-1])[-2::-1]
        for part in (events, share - events)
    )
    return true, false


def net_benefit(risk: Floats, weights: Weights, thresholds: Floats) -> Floats:
    """Return the net benefit of treating those whose risk reaches each threshold."""
    true, false = positives(risk, weights, thresholds)
    return true - false * thresholds / (1 - thresholds)
