"""From a training set to grown trees."""

import numpy as np

from survweight.base.parallel import row_blocks, thread_map
from survweight.learners.base import TrainingSet
from survweight.learners.trees.nodes import Nodes
from survweight.learners.trees.splitting import (
    ROUNDING,
    Growth,
    Limits,
    Ranked,
    Workspace,
    grow_some,
)
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.logistic import outcome_worth
from survweight.numerics.ranks import dense_ranks

CRITERIA = {"gini": "Gini impurity", "information": "information gain"}

_CELLS_PER_TASK = 100_000
_VISITS_PER_CALL = 20_000_000  # then back to Python, which can hear Ctrl-C


def rank_predictors(training: TrainingSet, columns: Floats) -> Ranked:
    """Rank the predictors of the rows that have weight. `columns` is X transposed."""
    known = np.flatnonzero(training.w > 0)
    levels = {term.start: len(term.levels) for term in training.terms if term.kind == "factor"}
    ranks = np.empty((len(columns), len(known)), np.uint32)

    def rank(j: int) -> Floats:
        x = columns[j].take(known)
        if j in levels:
            ranks[j] = x
            return np.arange(levels[j], dtype=np.float64)
        low, high = x.min(), x.max()
        if high - low < len(x) and abs(low) < 1e15 and (np.rint(x) == x).all():
            steps = (x - low).astype(np.intp)  # whole numbers in a short range need no sort
            present = np.zeros(int(high - low) + 1, bool)
            present[steps] = True
            ranks[j] = (np.cumsum(present, dtype=np.uint32) - np.uint32(1)).take(steps)
            return low + np.flatnonzero(present)
        ranks[j] = order = dense_ranks(x)
        distinct = np.empty(order.max() + 1)
        distinct[order] = x
        return distinct

    tasks = row_blocks(len(columns), _CELLS_PER_TASK // len(known) + 1)
    ranked = thread_map(lambda task: [rank(j) for j in range(task.start, task.stop)], tasks)
    values = [column for task in ranked for column in task]
    w = training.w[known].astype(np.float64)
    return Ranked(
        ranks,
        np.concatenate(values),
        np.cumsum([0, *map(len, values)], dtype=np.int64),
        np.array([j in levels for j in range(len(columns))]),
        w,
        w * training.y[known],
    )


def limits(
    data: Ranked,
    min_leaf: float,
    max_depth: int,
    criterion: str,
    *,
    mtry: int | None = None,
    min_gain: float = 0.0,
    charge_levels: bool = False,
) -> Limits:
    """Return settings in the types that the kernels are compiled for.

    A factor with many levels has a good split by chance alone. `charge_levels` makes it compete
    for a node with its gain less what a free risk for each level would gain from pure noise.
    """
    return Limits(
        min_weight=float(min_leaf) * (1 - ROUNDING),
        min_gain=float(min_gain),
        max_depth=int(max_depth),
        information=criterion == "information",
        tries=int(mtry or len(data.ranks)),
        level_cost=1 / outcome_worth(data.wy / data.w, data.w) if charge_levels else 0.0,
    )


def total_weight(data: Ranked) -> float:
    """Return the sum of the weights, less the rounding error that could tip a default size."""
    return float(f"{data.w.sum():.11g}")


def most_levels(data: Ranked) -> int:
    """Return the number of levels of the largest factor, or 0 if there is none."""
    return int(np.diff(data.starts)[data.is_factor].max(initial=0))


def grow(
    data: Ranked, rules: Limits, members: Flags, seed: int = 0
) -> tuple[Nodes, Floats, Floats]:
    """Grow a tree on each row of `members`, which marks at least one of the rows of `data`.

    Return the trees, each node's gain (the fall in impurity from its split) and its weight.
    """
    samples = [np.flatnonzero(flags) for flags in members]
    bounds = np.cumsum([0, *map(len, samples)])
    count = len(samples)
    most_splits = int(min(bounds[-1], count * float(data.w.sum()) / rules.min_weight)) + 1
    trees = _seedlings(data, np.concatenate(samples), bounds, most_splits, rules.max_depth, seed)
    space = _workspace(data)
    waiting, size, sets = count, count, 0
    while waiting:
        waiting, size, sets = grow_some(
            data, rules, trees, space, waiting, size, sets, _VISITS_PER_CALL
        )
    nodes = Nodes(
        roots=np.arange(count),
        left=trees.left[:size].copy(),
        column=trees.column[:size].copy(),
        threshold=trees.threshold[:size].copy(),
        subset=trees.subset[:size].copy(),
        subsets=trees.subsets[:sets].copy(),
        risk=trees.risk[:size].copy(),
        vote=trees.vote[:size].copy(),
    )
    return nodes, trees.gain[:size].copy(), trees.weight[:size].copy()


def _seedlings(
    data: Ranked, rows: Integers, bounds: Integers, most_splits: int, max_depth: int, seed: int
) -> Growth:
    """Return room for the largest possible trees, with their roots waiting to be split."""
    count = len(bounds) - 1
    room = count + 2 * most_splits
    pending = np.zeros((count + min(max_depth, most_splits) + 1, 4), np.int64)
    pending[:count, 0] = np.arange(count)
    pending[:count, 1], pending[:count, 2] = bounds[:-1], bounds[1:]
    return Growth(
        left=np.empty(room, np.int32),
        column=np.empty(room, np.int32),
        threshold=np.empty(room),
        subset=np.empty(room, np.int32),
        subsets=np.empty((most_splits, (most_levels(data) + 7) // 8), np.uint8),
        risk=np.empty(room),
        vote=np.empty(room),
        gain=np.empty(room),
        weight=np.empty(room),
        rows=rows.astype(np.uint32),
        pending=pending,
        seeds=np.random.SeedSequence(seed).generate_state(count, np.uint64),
        least_gain=np.zeros(1),
        random_state=np.zeros(1, np.uint64),
    )


def _workspace(data: Ranked) -> Workspace:
    width, size = data.ranks.shape
    distinct = np.diff(data.starts).max()
    return Workspace(
        sums=np.zeros((distinct, 2)),
        marks=np.zeros(distinct // 64 + 1, np.uint64),
        marked_words=np.zeros(distinct // 4096 + 1, np.uint64),
        ranks_before=np.empty(distinct // 64 + 1, np.uint32),
        present=np.empty(distinct + 1, np.uint32),
        node_w=np.empty(2 * size),
        spare=np.empty(size, np.uint32),
        order=np.empty(width, np.int64),
    )
