"""How well a score orders subjects: the weighted share of pairs that it puts in the right order.

    Harrell's C   an event, and anyone followed for longer    (Harrell et al., JAMA 1982, 247:2543)
    Uno's C       the same up to tau, weighted by 1 / G^2     (Uno et al., Stat Med 2011, 30:1105)
    AUC           rows i and j, weighted by w y of i times w (1 - y) of j
                                                          (Blanche et al., Stat Med 2013, 32:5381)

Tied scores count half. Cross-validated scores are compared only within a fold: the folds' models
differ by noise, which would order the pairs that each model ties (Airola et al., Comput Stat Data
Anal 2011, 55:1828).
"""

from itertools import pairwise

import numpy as np

from survweight.censoring.response import Response
from survweight.data.follow_up import FollowUp, Target
from survweight.metrics.records import Linearised, Unsupported
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel

_NO_PAIRS = "no pair of subjects is comparable"
_NONE_IN_A_FOLD = f"{_NO_PAIRS} within a fold; use fewer folds"


def harrell_c(
    ranks: Integers, follow_up: FollowUp, target: Target, folds: Integers | None = None
) -> Linearised:
    """Return the concordance over all follow-up."""
    return _Pairs.over_follow_up(ranks, follow_up, target, folds).linearised()


def harrell_c_value(
    ranks: Integers, follow_up: FollowUp, target: Target, folds: Integers | None = None
) -> float:
    """Return Harrell's C alone, NaN if no pair is comparable."""
    try:
        return _Pairs.over_follow_up(ranks, follow_up, target, folds).concordance
    except Unsupported:
        return np.nan


def uno_c(ranks: Integers, response: Response, folds: Integers | None = None) -> Linearised:
    """Return the concordance up to tau, with each pair weighted by its chance of being seen."""
    response = response.as_weights()
    follow_up, target, w = response.follow_up, response.target, response.w
    sequence, event = follow_up.sequence(target), response.y > 0
    fixed_outcome = np.broadcast_to(0.0, len(ranks))
    if response.is_marginal and not follow_up.competing(target).any():
        pairs = _Pairs(ranks, sequence, folds, event, w * response.ipc, follow_up.weights)
        own = np.zeros(len(ranks))
        own[pairs.event_rows] = pairs.as_event()  # these hold the censoring weight twice
        influence = 2 * response.influence(own, fixed_outcome) - own + pairs.as_partner()
        return Linearised(pairs.concordance, influence)
    # The partner's chance of being seen is its own, so only pairs of known status are used.
    direct = _Pairs(ranks, sequence, folds, event, w, w).linearised()
    return Linearised(direct.value, response.influence(direct.influence, fixed_outcome))


def auc(ranks: Integers, response: Response, folds: Integers | None = None) -> Linearised:
    """Return the chance that a subject with the event by tau outranks one without."""
    if folds is not None:  # each fold gets a run of ranks to itself
        ranks = np.unique(folds * np.int64(ranks.max() + 1) + ranks, return_inverse=True)[1]
    fold = np.broadcast_to(np.int64(0), len(ranks)) if folds is None else folds
    terms, slope = np.empty(len(ranks)), np.empty(len(ranks))
    value = _auc(ranks, fold, int(fold.max()) + 1, response.y, response.w, terms, slope)
    if np.isnan(value):
        raise Unsupported(_NO_PAIRS if folds is None else _NONE_IN_A_FOLD)
    return Linearised(value, response.influence(terms, slope))


@kernel
def _auc(
    ranks: Integers, fold: Integers, folds: int, y: Floats, w: Floats, terms: Floats, slope: Floats
) -> float:
    """Return the AUC, or NaN without pairs, and fill the arguments of `Response.influence`.

    A row is a case with mass w y and a control with mass w (1 - y), but is never its own partner.
    Each of the `folds` has higher `ranks` than the one before.
    """
    below, before = np.zeros((ranks.max() + 2, 2)), np.zeros((folds + 1, 2))  # cases, controls
    for i in range(len(y)):
        for kind, mass in enumerate((w[i] * y[i], w[i] * (1 - y[i]))):
            below[ranks[i] + 1, kind] += mass
            before[fold[i] + 1, kind] += mass
    for table in (below, before):
        for row in range(1, len(table)):
            for kind in range(2):
                table[row, kind] += table[row - 1, kind]

    ordered = pairs = 0.0
    for i in range(len(y)):  # for now, keep the other cases and controls of the fold that are lower
        r, f, case, control = ranks[i], fold[i], w[i] * y[i], w[i] * (1 - y[i])
        terms[i] = (below[r, 0] + below[r + 1, 0] - case) / 2 - before[f, 0]
        slope[i] = (below[r, 1] + below[r + 1, 1] - control) / 2 - before[f, 1]
        ordered += case * slope[i]
        pairs += case * (before[f + 1, 1] - before[f, 1] - control)
    if not pairs > 1e-9:
        return np.nan

    value = ordered / pairs
    for i in range(len(y)):
        f, case, control = fold[i], w[i] * y[i], w[i] * (1 - y[i])
        as_case = (slope[i] - value * (before[f + 1, 1] - before[f, 1] - control)) / pairs
        as_control = ((1 - value) * (before[f + 1, 0] - before[f, 0] - case) - terms[i]) / pairs
        terms[i], slope[i] = case * as_case + control * as_control, w[i] * (as_case - as_control)
    return value


class _Pairs:
    """Comparable pairs, each weighted by its event's weight times its later partner's."""

    def __init__(
        self,
        ranks: Integers,
        sequence: tuple[Integers, Integers],
        folds: Integers | None,
        is_event: Flags,
        event_weight: Floats,
        partner_weight: Floats,
    ) -> None:
        self.order, self.key = sequence
        self.runs = [slice(0, len(ranks))]
        if folds is not None:
            by_fold = np.argsort(folds[self.order], kind="stable")
            self.order, self.key = self.order[by_fold], self.key[by_fold]
            self.runs = [slice(*ends) for ends in pairwise(np.r_[0, np.bincount(folds).cumsum()])]
        self.is_event = is_event[self.order]
        self.event_rows = self.order[self.is_event]
        self.early, self.late = event_weight[self.event_rows], partner_weight[self.order]
        # Every pair holds an event, so only places among the events' ranks matter. That keeps
        # the counting tree small enough for the cache.
        holds_event = np.zeros(ranks.max() + 1, np.int8)
        holds_event[ranks[self.event_rows]] = 1
        self.place = (2 * np.cumsum(holds_event, dtype=np.int32) - holds_event)[ranks][self.order]
        self.lower, self.partners = self._count(self.late, self.is_event, backward=True)
        self.total = self.early @ self.partners
        if not self.total > 0:
            raise Unsupported(_NO_PAIRS if folds is None else _NONE_IN_A_FOLD)
        self.concordance = float(self.early @ self.lower / self.total)

    @classmethod
    def over_follow_up(
        cls, ranks: Integers, follow_up: FollowUp, target: Target, folds: Integers | None
    ) -> "_Pairs":
        """Return Harrell's pairs."""
        event, weight = follow_up.status == follow_up.code(target), follow_up.weights
        return cls(ranks, follow_up.sequence(target), folds, event, weight, weight)

    def linearised(self) -> Linearised:
        """Return the concordance, with the weights taken as known."""
        influence = self.as_partner()
        influence[self.event_rows] += self.as_event()
        return Linearised(self.concordance, influence)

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
        counts = [
            _count_lower(self.key[run], size, self.place[run], weight[run], wanted[run], backward)
            for run in self.runs
        ]
        counts = [part[:, ::-1] for part in counts] if backward else counts
        return counts[0] if len(counts) == 1 else np.hstack(counts)


@kernel
def _count_lower(
    key: Integers, size: int, place: Integers, weight: Floats, wanted: Flags, backward: bool
) -> Floats:
    """Sweep the positions with a Fenwick tree of `size` places.

    The arrays are by position in time, and positions with one `key` are not comparable.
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
