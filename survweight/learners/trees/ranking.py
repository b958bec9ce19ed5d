"""Predictors as ranks, which is all that the search for a split needs of them.

With n rows, a number may be cut at 2 sqrt(n) quantiles in place of all its values, and never at
fewer than 256. The rule is our own: neighbouring cuts are then about one usual forest leaf apart,
and a node's sums by rank stay in the processor's cache.
"""

import math

import numpy as np

from survweight.base.parallel import row_blocks, thread_map
from survweight.learners.base import TrainingSet
from survweight.learners.trees.splitting import Ranked
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import kernel
from survweight.numerics.logistic import outcome_worth
from survweight.numerics.ranks import dense_ranks

_FEWEST_BINS = 256
_CELLS_PER_TASK = 100_000
_FEWEST_COLUMNS_PER_TASK = 8  # a row holds this many in one line of the cache


def rank_predictors(training: TrainingSet, rows: Integers, exact: bool) -> Ranked:
    """Rank the predictors of some rows. Unless `exact`, a many-valued number is binned."""
    width = training.X.shape[1]
    levels = {term.start: len(term.levels) for term in training.terms if term.kind == "factor"}
    most = len(rows) if exact else max(_FEWEST_BINS, 2 * math.isqrt(len(rows)))
    ranks = np.empty((width, len(rows)), np.uint32)
    is_binned = np.zeros(width, np.bool_)

    def rank(j: int, x: Floats) -> Floats:
        if j in levels:
            ranks[j] = x
            return np.arange(levels[j], dtype=np.float64)
        order, values = _distinct_ranks(x)
        is_binned[j] = len(values) > most
        ranks[j], values = _binned(order, values, most) if is_binned[j] else (order, values)
        return values

    def rank_some(task: slice) -> list[Floats]:
        columns = _transposed(training.X, rows, task.start, task.stop)
        return [rank(j, x) for j, x in enumerate(columns, task.start)]

    tasks = row_blocks(width, max(_CELLS_PER_TASK // len(rows), _FEWEST_COLUMNS_PER_TASK))
    values = [column for task in thread_map(rank_some, tasks) for column in task]
    w = training.w[rows].astype(np.float64)
    y = np.where(w > 0, training.y[rows], 0.0)
    narrow = ranks.astype(np.uint16) if max(map(len, values)) <= 2**16 else ranks
    return Ranked(
        narrow,
        narrow.T.copy(),
        np.concatenate(values),
        np.cumsum([0, *map(len, values)], dtype=np.int64),
        np.array([j in levels for j in range(width)]),
        is_binned,
        w,
        w * y,
        outcome_worth(y, w),
    )


@kernel
def _transposed(X: Floats, rows: Integers, first: int, stop: int) -> Floats:
    """Return ``X[rows, first:stop].T`` as a new array, in one pass."""
    columns = np.empty((stop - first, len(rows)))
    for i, row in enumerate(rows):
        for j in range(stop - first):
            columns[j, i] = X[row, first + j]
    return columns


def _distinct_ranks(x: Floats) -> tuple[Integers, Floats]:
    """Return each value's rank among the distinct values, and those values."""
    low, high = x.min(), x.max()
    if high - low < len(x) and abs(low) < 1e15 and (np.rint(x) == x).all():
        steps = (x - low).astype(np.intp)  # whole numbers in a short range need no sort
        present = np.zeros(int(high - low) + 1, bool)
        present[steps] = True
        return (np.cumsum(present) - 1).take(steps), low + np.flatnonzero(present)
    ranks = dense_ranks(x)
    values = np.empty(ranks.max() + 1)
    values[ranks] = x
    return ranks, values


def _binned(ranks: Integers, values: Floats, bins: int) -> tuple[Integers, Floats]:
    """Merge ranks into bins of about equal counts. Return each row's bin, and the lower edges.

    A value is placed by its middle row, so one that many rows share has a bin to itself.
    """
    counts = np.bincount(ranks)
    place = (2 * np.cumsum(counts) - counts) * bins // (2 * len(ranks))
    opens_bin = np.diff(place, prepend=place[0]) > 0
    low, high = values[np.flatnonzero(opens_bin) - 1], values[opens_bin]
    halfway = low / 2 + high / 2
    edges = np.append(values[0], np.where(halfway > low, halfway, high))
    return np.cumsum(opens_bin.astype(np.int64)).take(ranks), edges
