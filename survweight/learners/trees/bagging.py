"""Trees grown on random parts of the subjects, each judged on the other parts."""

from dataclasses import dataclass, replace

import numpy as np

from survweight.base.parallel import progress_bar, row_blocks, thread_count, thread_map
from survweight.errors import FitError
from survweight.learners.base import TrainingSet
from survweight.learners.trees.growing import grow
from survweight.learners.trees.nodes import Nodes
from survweight.learners.trees.ranking import rank_predictors
from survweight.learners.trees.splitting import Limits
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel

# A batch of trees is one task for a thread. Its size must not depend on the number of threads.
_ROWS_PER_BATCH = 200_000
_MOST_TREES_PER_BATCH = 50
_BATCHES_PER_THREAD = 8  # at a time, which bounds the out-of-bag sums in memory
_FEW_EVENTS = 2.0  # in a node whose split keeps half its effect


@dataclass(frozen=True)
class Stand:
    """Trees, each dealt row's out-of-bag risk, and each column's out-of-bag gain."""

    nodes: Nodes
    out_of_bag: Floats
    gains: Floats


class Bagging:
    """A training set made ready for many trees.

    The subjects, or their groups, are dealt at random into `parts`, and a tree is grown on each.
    So any two trees in a row leave every subject out of bag at least once. `rows` are those
    dealt; a subject or group without weight is in no tree's bag, so it is left out.
    """

    def __init__(self, training: TrainingSet, parts: int) -> None:
        self.training = training
        self.rows, self.groups = np.flatnonzero(training.w > 0), None
        self.unit_count = len(self.rows)
        if training.groups is not None:
            weighted = np.unique(training.groups[self.rows])
            self.rows = np.flatnonzero(np.isin(training.groups, weighted))
            self.groups = np.searchsorted(weighted, training.groups[self.rows])
            self.unit_count = len(weighted)
        self.data = rank_predictors(training, self.rows, exact=False)
        self.known = self.data.w > 0
        self.parts = min(int(parts), self.unit_count)
        if self.parts < 2:
            raise FitError(
                "A forest resamples whole clusters, and the subjects of known status are all in "
                "one. Leave out cluster=."
            )

    def grow(self, rules: Limits, trees: int, seed: tuple[int, int]) -> Stand:
        """Grow at least two trees."""
        width, size = self.data.ranks.shape
        deals = min(_ROWS_PER_BATCH // size + 1, _MOST_TREES_PER_BATCH // self.parts)
        batches = row_blocks(trees, deals * self.parts)
        grown, sums, gains = [], np.zeros((3, size)), np.zeros(width)
        with progress_bar("Growing trees", trees) as bar:
            for some in row_blocks(len(batches), _BATCHES_PER_THREAD * thread_count()):
                done = thread_map(lambda batch: self._batch(rules, batch, seed), batches[some])
                for nodes, batch_sums, batch_gains in done:
                    grown.append(nodes)
                    sums += batch_sums
                    gains += batch_gains
                    bar.update(len(nodes.roots))
        risks, votes, times_out = sums
        weight_out = (times_out * self.data.w).sum()
        return Stand(Nodes.join(grown), risks / votes, gains / weight_out)

    def _batch(
        self, rules: Limits, batch: slice, seed: tuple[int, int]
    ) -> tuple[Nodes, Floats, Floats]:
        """Return some trees, the out-of-bag sums of each row, and the summed gains."""
        rng, data = np.random.default_rng([*seed, batch.start]), self.data
        count = batch.stop - batch.start
        in_bag = self._deal(-(-count // self.parts), rng)[:count]
        nodes, _, in_node, cut = grow(data, rules, in_bag & self.known, int(rng.integers(2**63)))
        leaves = nodes.leaves(data.ranks, ~in_bag, cut)
        evidence = (in_node * nodes.risk * (1 - nodes.risk)) ** 2
        few = min(_FEW_EVENTS, rules.min_weight / 8)  # very small leaves mean a sharp truth
        risk = nodes.shrunk(evidence / (evidence + few**2 + 1e-300))
        padded = np.append(risk, 0), np.append(nodes.vote, 0)
        sums, weight, events = _tally(leaves, *padded, data.w, data.wy)
        gains = _confirmed_gains(nodes, nodes.totals(weight), nodes.totals(events))
        return replace(nodes, risk=risk), sums, nodes.sum_by_column(gains, len(data.ranks))

    def _deal(self, deals: int, rng: np.random.Generator) -> Flags:
        """Return the rows in each part of each deal, leaving no part without weight."""
        parts = np.arange(self.parts, dtype=np.uint8)
        part_of = rng.integers(self.parts, size=(deals, self.unit_count), dtype=np.uint8)
        filled = part_of[:, None] == parts[:, None]
        for deal in np.flatnonzero(~filled.any(axis=2).all(axis=1)):
            part_of[deal, rng.choice(self.unit_count, self.parts, replace=False)] = parts
        if self.groups is not None:
            part_of = part_of.take(self.groups, axis=1)
        return (part_of[:, None] == parts[:, None]).reshape(deals * self.parts, -1)


def _confirmed_gains(nodes: Nodes, weight: Floats, events: Floats) -> Floats:
    """Return each split's gain on held-out rows, from their `weight` and `events` in each node.

    The Gini gain has the square of the difference in risk between the children. Here one factor
    of that square comes from the held-out rows, so a split made by chance scores 0 on average.
    """
    left = nodes.left[nodes.splits]
    right = left + 1
    both = weight[left] + weight[right]
    held_out = events[right] * weight[left] - events[left] * weight[right]
    return (nodes.risk[right] - nodes.risk[left]) * held_out / np.where(both > 0, both, 1.0)


@kernel
def _tally(
    leaves: Integers, risk: Floats, vote: Floats, w: Floats, wy: Floats
) -> tuple[Floats, Floats, Floats]:
    """Out of bag, sum voted risks, votes and trees by row, and w and wy by leaf.

    `leaves` is trees by rows, `risk` and `vote` are by node, and `w` and `wy` by row. A row in the
    bag has leaf -1, which lands without a branch on a last, spare `vote` of 0.
    """
    sums = np.zeros((3, leaves.shape[1]))
    weight, events = np.zeros(len(risk)), np.zeros(len(risk))
    for tree in range(len(leaves)):
        for row in range(leaves.shape[1]):
            leaf = leaves[tree, row]
            sums[0, row] += vote[leaf] * risk[leaf]
            sums[1, row] += vote[leaf]
            sums[2, row] += leaf >= 0
            weight[leaf] += w[row]
            events[leaf] += wy[row]
    return sums, weight[:-1], events[:-1]
