"""How well a score orders subjects: Harrell's C, Uno's C and the AUC at tau."""

import numpy as np

from survweight.censoring.weights import Subjects, Weights
from survweight.metrics.records import Linearised, Unsupported
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel
from survweight.numerics.ranks import share_below
from survweight.outcome import COMPETING, EVENT, Outcome
from survweight.parallel import thread_map

_ROWS_WORTH_THREADS = 20_000


def harrell_c(ranks: Integers, subjects: Subjects) -> Linearised:
    """Return the concordance over all follow-up."""
    weight = subjects.weigh()
    as_event = weight * (subjects.outcome.status == EVENT)
    value, own, as_partner = _concordance(ranks, subjects.outcome, as_event, weight)
    return Linearised(value, own + as_partner)


def harrell_c_value(ranks: Integers, subjects: Subjects) -> float:
    """Return Harrell's C alone, NaN if no pair is comparable."""
    outcome, weight = subjects.outcome, subjects.weigh()
    as_event = weight * (outcome.status == EVENT)
    try:
        return _concordance(ranks, outcome, as_event, weight, influence=False)[0]
    except Unsupported:
        return np.nan


def uno_c(ranks: Integers, weights: Weights) -> Linearised:
    """Return the concordance up to tau, with each pair weighted by its chance of being seen."""
    subjects = weights.subjects
    as_event = weights.total * subjects.outcome.event
    if weights.is_marginal and not (subjects.outcome.status == COMPETING).any():
        value, own, as_partner = _concordance(
            ranks, subjects.outcome, as_event * weights.ipc, subjects.weigh()
        )
        return Linearised(value, weights.influence(2 * own) - own + as_partner)
    # The partner's chance of being seen is its own, so only pairs of known status are used.
    value, own, as_partner = _concordance(ranks, subjects.outcome, as_event, weights.total)
    return Linearised(value, weights.influence(own + as_partner))


def auc(ranks: Integers, weights: Weights) -> Linearised:
    """Return the chance that a subject with the event by tau outranks one without."""
    cases = weights.total * weights.subjects.outcome.event
    controls = weights.total - cases
    cases, controls = cases / cases.sum(), controls / controls.sum()
    controls_below = share_below(ranks, controls)
    value = float(cases @ controls_below)
    terms = cases * (controls_below - value) + controls * (1 - share_below(ranks, cases) - value)
    return Linearised(value, weights.influence(terms))


def _concordance(
    ranks: Integers,
    outcome: Outcome,
    as_event: Floats,
    as_partner: Floats,
    influence: bool = True,
) -> tuple[float, Floats, Floats]:
    """Return C, and each subject's influence as the earlier and as the later of a pair."""
    # Every pair holds an event, so only places among the events' ranks matter. That keeps the
    # counting tree small enough for the cache.
    order, key = outcome.sequence
    holds_event = np.zeros(ranks.max() + 1, np.int8)
    holds_event[ranks[as_event > 0]] = 1
    place = (2 * np.cumsum(holds_event, dtype=np.int32) - holds_event)[ranks][order]
    early, late = as_event[order], as_partner[order]
    passes = [(place, late, early > 0, True), (place, early, late > 0, False)][: 1 + influence]

    def count(job: tuple[Integers, Floats, Flags, bool]) -> tuple[Floats, Floats]:
        return _count_lower(key, int(place.max()) + 1, *job)

    counts = thread_map(count, passes) if len(ranks) > _ROWS_WORTH_THREADS else map(count, passes)
    (lower, pairs), *as_later = counts
    total = early @ pairs
    if not total > 0:
        raise Unsupported("no pair of subjects is comparable")
    value = float(early @ lower / total)
    own, partner = np.empty(len(ranks)), np.empty(len(ranks))
    for lower_earlier, earlier in as_later:
        own[order] = early * (lower - value * pairs) / total
        partner[order] = late * (earlier * (1 - value) - lower_earlier) / total
    return value, own, partner


@kernel
def _count_lower(
    key: Integers, size: int, place: Integers, weight: Floats, wanted: Flags, backward: bool
) -> tuple[Floats, Floats]:
    """Sweep the positions with a Fenwick tree.

    For each `wanted` position, return the weight already swept (of other keys) that has a lower
    place, ties counting half, and the weight already swept in all.
    """
    rows = len(key)
    lower, swept = np.zeros(rows), np.zeros(rows)
    tree, at_place = np.zeros(size + 1), np.zeros(size)
    total, added = 0.0, 0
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
        lower[m], swept[m] = below, total
    return lower, swept
