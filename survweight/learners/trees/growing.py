"""From ranked predictors to grown trees."""

from typing import NamedTuple

import numpy as np

from survweight.learners.trees.nodes import Nodes
from survweight.learners.trees.splitting import (
    ROUNDING,
    TABLE_RANKS,
    Growth,
    Limits,
    Ranked,
    Workspace,
    grow_some,
)
from survweight.numerics.arrays import Flags, Floats, Integers

CRITERIA = {"gini": "Gini impurity", "information": "information gain"}

_VISITS_PER_CALL = 20_000_000  # then back to Python, which can hear Ctrl-C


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
        level_cost=1 / data.worth if charge_levels else 0.0,
    )


def total_weight(data: Ranked) -> float:
    """Return the sum of the weights, less the rounding error that could tip a default size."""
    return float(f"{data.w.sum():.11g}")


def most_levels(data: Ranked) -> int:
    """Return the number of levels of the largest factor, or 0 if there is none."""
    return int(np.diff(data.starts)[data.is_factor].max(initial=0))


class Grown(NamedTuple):
    """Trees, and three more values for each of their nodes."""

    nodes: Nodes
    gain: Floats  # the fall in weighted impurity from its split
    weight: Floats
    cut: Floats  # its threshold as a rank, which routes the rows of `Ranked`


def grow(data: Ranked, rules: Limits, members: Flags, seed: int = 0) -> Grown:
    """Grow a tree on each row of `members`, which marks one or more rows that have weight."""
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
    return Grown(nodes, *(part[:size].copy() for part in (trees.gain, trees.weight, trees.cut)))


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
        cut=np.empty(room),
        rows=rows.astype(np.uint32),
        pending=pending,
        seeds=np.random.SeedSequence(seed).generate_state(count, np.uint64),
        least_gain=np.zeros(1),
    )


def _workspace(data: Ranked) -> Workspace:
    width, size = data.ranks.shape
    distinct = np.diff(data.starts).max()
    return Workspace(
        table=np.zeros(2 * max(distinct, TABLE_RANKS)),
        places=np.empty((width, 2), np.uint64),
        sums=np.zeros((distinct, 2)),
        marks=np.zeros(distinct // 64 + 1, np.uint64),
        marked_words=np.zeros(distinct // 4096 + 1, np.uint64),
        ranks_before=np.empty(distinct // 64 + 1, np.uint32),
        present=np.empty(distinct + 1, np.uint32),
        node_w=np.empty(2 * size),
        spare=np.empty(size, np.uint32),
        order=np.empty(width, np.int64),
        random_state=np.zeros(1, np.uint64),
    )
