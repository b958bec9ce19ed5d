"""Orders and ranks with ties, and the weighted area under the ROC curve."""

import numpy as np

from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel


def dense_ranks(values: Floats, tolerance: float = 0.0) -> Integers:
    """Rank from 0, skipping none. Values within a relative `tolerance` of the next share one."""
    order = np.argsort(values)
    ordered = values[order]
    floor = ordered[:-1] + tolerance * np.abs(ordered[:-1]) if tolerance else ordered[:-1]
    ranks = np.empty(len(values), np.int32)
    ranks[order[:1]] = 0
    ranks[order[1:]] = np.cumsum(ordered[1:] > floor, dtype=np.int32)
    return ranks


def order_by_time(time: Floats, censored: Flags, tolerance: float) -> tuple[Integers, Integers]:
    """Sort by time, with events before censorings among times within `tolerance` of the next.

    Returns the order and a rising key for each position: equal for tied rows of one kind, even
    for events and odd for censorings.
    """
    order = np.argsort(time)
    return _split_ties(order, time[order], censored[order], tolerance)


@kernel
def _split_ties(
    order: Integers, time: Floats, censored: Flags, tolerance: float
) -> tuple[Integers, Integers]:
    """Finish `order_by_time`, given the `order` by time alone, and `time` and `censored` in it."""
    size = len(order)
    split, key = np.empty(size, np.int32), np.empty(size, np.int32)
    start = 0
    while start < size:
        stop, events = start + 1, 1 - censored[start]
        while stop < size and not time[stop] - time[stop - 1] > tolerance:
            events += 1 - censored[stop]
            stop += 1
        next_event, next_censored = start, start + events
        for m in range(start, stop):
            place = next_censored if censored[m] else next_event
            split[place], key[place] = order[m], 2 * start + censored[m]
            next_censored += censored[m]
            next_event += 1 - censored[m]
        start = stop
    return split, key


def count_below(cuts: Floats, values: Floats) -> Integers:
    """Return the interval, closed on the right, that each value lies in. `cuts` rise."""
    if len(cuts) > 64:
        return np.searchsorted(cuts, values)
    return _count_few_below(np.array(cuts, np.float64), np.require(values, np.float64, ["C", "W"]))


@kernel
def _count_few_below(cuts: Floats, values: Floats) -> Integers:
    """Do what `searchsorted` does, several times faster for having no branches."""
    counts = np.zeros(len(values), np.intp)
    for start in range(0, len(values), 1024):
        part, tally = values[start : start + 1024], counts[start : start + 1024]
        for cut in cuts:
            for i in range(len(part)):
                tally[i] += part[i] > cut
    return counts


def share_below(ranks: Integers, w: Floats) -> Floats:
    """Return, for each row, the share of `w` at lower ranks, with ties counting one half."""
    at_rank = np.bincount(ranks, w)
    cumulative = np.cumsum(at_rank)
    return ((cumulative - at_rank / 2) / cumulative[-1])[ranks]


def weighted_auc(score: Floats, y: Floats, w: Floats) -> float:
    """Return the chance that an event outscores a non-event; both must have some weight."""
    return float(np.average(share_below(dense_ranks(score), w * (1 - y)), weights=w * y))
