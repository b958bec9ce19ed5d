"""How well a score orders subjects: Harrell's C, Uno's C and the AUC at tau."""

import numpy as np

from survweight.censoring.weights import Subjects, Weights
from survweight.data.follow_up import COMPETING, EVENT, Outcome
from survweight.metrics.records import Linearised, Unsupported
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel
from survweight.numerics.ranks import share_below


def harrell_c(ranks: Integers, subjects: Subjects) -> Linearised:
    """Return the concordance over all follow-up."""
    pairs = _Pairs.over_follow_up(ranks, subjects)
    influence = pairs.as_partner()
    influence[pairs.event_rows] += pairs.as_event()
    return Linearised(pairs.concordance, influence)


def harrell_c_value(ranks: Integers, subjects: Subjects) -> float:
    """Return Harrell's C alone, NaN if no pair is comparable."""
    try:
        return _Pairs.over_follow_up(ranks, subjects).concordance
    except Unsupported:
        return np.nan


def uno_c(ranks: Integers, weights: Weights) -> Linearised:
    """Return the concordance up to tau, with each pair weighted by its chance of being seen."""
    subjects, outcome = weights.subjects, weights.subjects.outcome
    if weights.is_marginal and not (outcome.status == COMPETING).any():
        pairs = _Pairs(
            ranks, outcome, outcome.event, weights.total * weights.ipc, subjects.case_weights
        )
        own = np.zeros(len(ranks))
        own[pairs.event_rows] = pairs.as_event()  # these hold the censoring weight twice
        return Linearised(pairs.concordance, 2 * weights.influence(own) - own + pairs.as_partner())
    # The partner's chance of being seen is its own, so only pairs of known status are used.
    pairs = _Pairs(ranks, outcome, outcome.event, weights.total, weights.total)
    terms = pairs.as_partner()
    terms[pairs.event_rows] += pairs.as_event()
    return Linearised(pairs.concordance, weights.influence(terms))


def auc(ranks: Integers, weights: Weights) -> Linearised:
    """Return the chance that a subject with the event by tau outranks one without."""
    cases = weights.total * weights.subjects.outcome.event
    controls = weights.total - cases
    cases, controls = cases / cases.sum(), controls / controls.sum()
    controls_below = share_below(ranks, controls)
    value = float(cases @ controls_below)
    terms = cases * (controls_below - value) + controls * (1 - share_below(ranks, cases) - value)
    return Linearised(value, weights.influence(terms))


class _Pairs:
    """Comparable pairs, each weighted by its event's weight times its later partner's.

    A weight of None is 1 for all.
    """

    def __init__(
        self,
        ranks: Integers,
        outcome: Outcome,
        is_event: Flags,
        event_weight: Floats | None,
        partner_weight: Floats | None,
    ) -> None:
        self.order, self.key = outcome.sequence
        self.is_event = is_event[self.order]
        self.event_rows = self.order[self.is_event]
        self.early = (
            np.ones(len(self.event_rows)) if event_weight is None else event_weight[self.event_rows]
        )
        self.late = np.ones(len(ranks)) if partner_weight is None else partner_weight[self.order]
        # Every pair holds an event, so only places among the events' ranks matter. That keeps
        # the counting tree small enough for the cache.
        holds_event = np.zeros(ranks.max() + 1, np.int8)
        holds_event[ranks[self.event_rows]] = 1
        self.place = (2 * np.cumsum(holds_event, dtype=np.int32) - holds_event)[ranks][self.order]
        self.lower, self.partners = self._count(self.late, self.is_event, backward=True)[:, ::-1]
        self.total = self.early @ self.partners
        if not self.total > 0:
            raise Unsupported("no pair of subjects is comparable")
        self.concordance = float(self.early @ self.lower / self.total)

    @classmethod
    def over_follow_up(cls, ranks: Integers, subjects: Subjects) -> "_Pairs":
        """Return Harrell's pairs."""
        outcome, weight = subjects.outcome, subjects.case_weights
        return cls(ranks, outcome, outcome.status == EVENT, weight, weight)

    def as_event(self) -> Floats:
        """Return the influence of each of `event_rows`, as the earlier of its pairs."""
        return self.early * (self.lower - self.concordance * self.partners) / self.total

    def as_partner(self) -> Floats:
        """Return each subject's influence as the later of its pairs."""
        influence = np.zeros(len(self.order))
        influence[self.is_event] = self.early  # first it holds the events' weights, by position
        lower, earlier = self._count(influence, np.ones(len(influence), bool), backward=False)
        earlier *= 1 - self.concordance
        earlier -= lower
        earlier *= self.late
        influence[self.order] = earlier
        influence /= self.total
        return influence

    def _count(self, weight: Floats, wanted: Flags, backward: bool) -> Floats:
        size = int(self.place.max()) + 1
        return _count_lower(self.key, size, self.place, weight, wanted, backward)


@kernel
def _count_lower(
    key: Integers, size: int, place: Integers, weight: Floats, wanted: Flags, backward: bool
) -> Floats:
    """Sweep the positions with a Fenwick tree.

    For each `wanted` position in turn, return the weight already swept, of other keys, that has a
    lower place, ties counting half, and the weight already swept in all.
    """
    rows = len(key)
    counts = np.empty((2, wanted.sum()))
    tree, at_place = np.zeros(size + 1), np.zeros(size)
    total, added, done = 0.0, 0, 0
    for step in range(rows):
        m = rows - 1 - step if backward else step
        if not wanted[m]:
            continue
        while added < step:
            other = rows - 1 - added if backward else added
            if key[other] == key[m]:
                break
            if weight[other] > 0:
                total += weight[other]
                at_place[place[other]] += weight[other]
                node = place[other] + 1
                while node <= size:
                    tree[node] += weight[other]
                    node += node & -node
            added += 1
        below, node = at_place[place[m]] / 2, place[m] + 0
        while node > 0:
            below += tree[node]
            node -= node & -node
        counts[0, done], counts[1, done] = below, total
        done += 1
    return counts
