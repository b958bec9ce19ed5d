"""Net reclassification at tau.

With shares u and d of subjects moved up and down, their risks o_u and o_d and the overall risk o,
the NRI is (u o_u - d o_d) / o among events and (d (1 - o_d) - u (1 - o_u)) / (1 - o) among the
others (Pencina et al., Stat Med 2011, 30:11).
"""

import numpy as np

from survweight.censoring.response import Response
from survweight.metrics.group_risks import group_risk
from survweight.metrics.records import Linearised, Unsupported
from survweight.numerics.arrays import Flags, Floats, Integers


def net_reclassification(
    old: Integers, new: Integers, response: Response, overall: Linearised
) -> dict[str, Linearised]:
    """Return the censored NRI of the strata `new` over `old`, in its four forms."""
    up, down = (_share_and_events(moved, response) for moved in (new > old, new < old))
    # Each quantity is a vector: its value, then every subject's influence on it.
    moved, events = up - down
    risk = np.r_[overall.value, overall.influence]
    rest = np.r_[1 - overall.value, -overall.influence]
    for_events, for_others = _ratio(events, risk), _ratio(events - moved, rest)
    parts = {"events": for_events, "non_events": for_others, "total": for_events + for_others}
    parts["weighted"] = 2 * events - moved
    return {name: Linearised(float(part[0]), part[1:]) for name, part in parts.items()}


def _share_and_events(member: Flags, response: Response) -> Floats:
    """Return the share of all subjects in a group, and the share in it who have the event."""
    if not member.any():
        return np.zeros((2, len(member) + 1))
    weight = response.follow_up.weights / len(member)
    share, risk = float(weight @ member), group_risk(member, response)
    if np.isnan(risk.value):
        raise Unsupported("no subject who moved up, or none who moved down, has known status")
    influence = weight * (member - share)
    events = np.r_[share * risk.value, share * risk.influence + risk.value * influence]
    return np.array([np.r_[share, influence], events])


def _ratio(top: Floats, bottom: Floats) -> Floats:
    value = top[0] / bottom[0]
    return np.r_[value, (top[1:] - value * bottom[1:]) / bottom[0]]
