"""Trees grown in pairs on the two halves of the subjects, each judged on its partner's half."""

from dataclasses import dataclass

import numpy as np

from survweight.errors import FitError
from survweight.learners.base import TrainingSet
from survweight.learners.trees.growing import grow, rank_predictors
from survweight.learners.trees.nodes import Nodes, by_column
from survweight.learners.trees.splitting import Limits
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel
from survweight.parallel import progress_bar, row_blocks, thread_count, thread_map

# A batch of trees is one task for a thread. Its size must not depend on the number of threads.
_ROWS_PER_BATCH = 200_000
_MOST_PAIRS_PER_BATCH = 25
_BATCHES_PER_THREAD = 8  # at a time, which bounds the out-of-bag sums in memory


@dataclass(frozen=True)
class Stand:
    """Trees, each row's out-of-bag risk, and each column's out-of-bag gain."""

    nodes: Nodes
    out_of_bag: Floats
    gains: Floats


class Bagging:
    """A training set made ready for many trees."""

    def __init__(self, training: TrainingSet) -> None:
        self.training = training
        self.columns = by_column(training.X)
        self.data = rank_predictors(training, self.columns)
        self.known = np.flatnonzero(training.w > 0)
        self.groups = None
        if training.groups is not None:
            self.groups = np.unique(training.groups, return_inverse=True)[1]
            if np.ptp(self.groups[self.known]) == 0:
                raise FitError(
                    "A forest resamples whole clusters, and the subjects of known status are all "
                    "in one. Leave out cluster=."
                )

    def grow(self, rules: Limits, trees: int, seed: tuple[int, int]) -> Stand:
        """Grow `trees` trees. The odd one out, if any, gives no out-of-bag risks."""
        width, size = self.columns.shape
        pairs_per_batch = min(_ROWS_PER_BATCH // size + 1, _MOST_PAIRS_PER_BATCH)
        batches = row_blocks(trees, 2 * pairs_per_batch)
        parts, sums, gains = [], np.zeros(size), np.zeros(width)
        with progress_bar("Growing trees", trees) as bar:
            for some in row_blocks(len(batches), _BATCHES_PER_THREAD * thread_count()):
                grown = thread_map(lambda batch: self._batch(rules, batch, seed), batches[some])
                for nodes, batch_sums, batch_gains in grown:
                    parts.append(nodes)
                    sums += batch_sums
                    gains += batch_gains
                    bar.update(len(nodes.roots))
        pairs = trees // 2
        return Stand(Nodes.join(parts), sums / pairs, gains / (pairs * self.data.w.sum()))

    def _batch(
        self, rules: Limits, batch: slice, seed: tuple[int, int]
    ) -> tuple[Nodes, Floats, Floats]:
        """Return some trees, and their summed out-of-bag risks and gains."""
        rng = np.random.default_rng([*seed, batch.start])
        count = batch.stop - batch.start
        halves = self._halves((count + 1) // 2, rng)
        in_bag = np.stack([halves, ~halves], axis=1).reshape(-1, halves.shape[1])[:count]
        members = in_bag.take(self.known, axis=1)
        nodes, _ = grow(self.data, rules, members, int(rng.integers(2**63)))
        leaves = nodes.leaves(self.columns, ~in_bag)
        sums, weight, events = _tally_pairs(
            leaves, nodes.risk, self.known, self.data.w, self.data.wy
        )
        gains = _confirmed_gains(nodes, nodes.totals(weight), nodes.totals(events))
        return nodes, sums, nodes.sum_by_column(gains, len(self.columns))

    def _halves(self, count: int, rng: np.random.Generator) -> Flags:
        """Toss a coin for each subject or group, `count` times, leaving neither side weightless."""
        if self.groups is None:
            heads = rng.integers(2, size=(count, self.columns.shape[1]), dtype=np.bool_)
        else:
            heads = rng.integers(2, size=(count, self.groups.max() + 1), dtype=np.bool_)
            heads = heads.take(self.groups, axis=1)
        weighted = heads.take(self.known, axis=1)
        one_sided = weighted.all(axis=1) | ~weighted.any(axis=1)
        if one_sided.any():
            heads[one_sided] = self._halves(int(one_sided.sum()), rng)
        return heads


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
def _tally_pairs(
    leaves: Integers, risk: Floats, known: Integers, w: Floats, wy: Floats
) -> tuple[Floats, Floats, Floats]:
    """Sum out-of-bag risks by row, and out-of-bag w and wy by leaf."""
    sums = np.zeros(leaves.shape[1])
    weight, events = np.zeros(len(risk)), np.zeros(len(risk))
    for pair in range(len(leaves) // 2):
        first, second = leaves[2 * pair], leaves[2 * pair + 1]  # a row is -1 in one of them
        for row in range(len(first)):
            sums[row] += risk[np.uint32(max(first[row], second[row]))]
        for i in range(len(known)):
            leaf = np.uint32(max(first[known[i]], second[known[i]]))
            weight[leaf] += w[i]
            events[leaf] += wy[i]
    return sums, weight, events
