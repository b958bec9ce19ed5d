"""Ranks with ties, and the weighted area under the ROC curve that follows from them."""

import numpy as np

from survweight.numerics.arrays import Floats, Integers


def dense_ranks(values: Floats) -> Integers:
    """Rank from 0, with equal values sharing a rank and no rank skipped."""
    order = np.argsort(values)
    ordered = values[order]
    ranks = np.empty(len(values), np.int64)
    ranks[order[:1]] = 0
    ranks[order[1:]] = np.cumsum(ordered[1:] != ordered[:-1])
    return ranks


def share_below(ranks: Integers, w: Floats) -> Floats:
    """Return, for each row, the share of `w` at lower ranks, with ties counting one half."""
    at_rank = np.bincount(ranks, w)
    cumulative = np.cumsum(at_rank)
    return ((cumulative - at_rank / 2) / cumulative[-1])[ranks]


def weighted_auc(score: Floats, y: Floats, w: Floats) -> float:
    """Return the chance that an event outscores a non-event; both must have some weight."""
    return float(np.average(share_below(dense_ranks(score), w * (1 - y)), weights=w * y))
