"""Cost-complexity pruning, and the shrinkage of a tree's risks.

At a penalty a, the best subtree T minimises impurity(T) + a leaves(T), and these subtrees are
nested (Breiman, Friedman, Olshen and Stone 1984, Classification and Regression Trees, chapter 3).

With m a node's weighted mean outcome, W its weight and s the shrinkage, the root's risk is m and

    risk(child) = risk(parent) + (m(child) - m(parent)) / (1 + s / W(parent))

(hierarchical shrinkage: Agarwal, Tan, Ronen, Singh and Yu, ICML 2022). It keeps the mean risk, and
a node's risk does not depend on what is pruned beneath it.
"""

from dataclasses import dataclass

import numpy as np

from survweight.learners.outcomes import risk_bounds
from survweight.learners.trees.nodes import Nodes
from survweight.learners.trees.splitting import ROUNDING
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import kernel

_ALL_SIZES_UP_TO = 20  # past this, each size tried is `_SIZE_STEP` times the last
_SIZE_STEP = 1.08


@dataclass(frozen=True)
class GrownTree:
    """One tree before pruning.

    `collapse` is the penalty per leaf, as a share of the tree's weight, at which a node becomes
    a leaf. It is 0 at a leaf, and never rises from a parent to its child.
    """

    nodes: Nodes
    gain: Floats
    weight: Floats
    collapse: Floats

    @classmethod
    def of(cls, nodes: Nodes, gain: Floats, weight: Floats) -> "GrownTree":
        """Work out the order in which the splits would be pruned."""
        return cls(nodes, gain, weight, _collapse_penalties(nodes.left, gain) / weight[0])

    def candidates(self) -> tuple[Floats, Integers]:
        """Return a penalty for each subtree to be tried, and its leaves, from the root upwards."""
        steps = np.sort(self.collapse[self.nodes.splits])[::-1]
        above, below = np.append(np.inf, steps), np.append(steps, 0.0)
        splits = np.flatnonzero(below < above * (1 - ROUNDING))
        band = np.log((splits + 1) / _ALL_SIZES_UP_TO) // np.log(_SIZE_STEP)
        last_of_band = np.append(np.diff(band) > 0, True)
        splits = splits[last_of_band | (splits < _ALL_SIZES_UP_TO)]
        # A subtree is best over a range of penalties, and the geometric middle stands for it.
        middles = np.sqrt(above[splits[1:]] * below[splits[1:]])
        return np.append(np.inf, middles), splits + 1

    def shrunk(self, shrinkage: float, mean_risk: float) -> Floats:
        """Return each node's risk: shrunk, then held to what its subjects can vouch for."""
        risk = self.nodes.shrunk(self.weight / (self.weight + shrinkage))
        return np.clip(risk, *risk_bounds(self.weight, mean_risk))

    def inherited(self, risk: Floats, penalty: float) -> Floats:
        """Return, for each node, the `risk` of the pruned tree's leaf that takes its rows."""
        return _pruned_risks(self.nodes.left, self.collapse, risk, penalty)

    def sums_over_leaves(self, values: Floats, penalties: Floats) -> Floats:
        """Return the sum of a value for each node over the leaves of each pruned tree."""
        splits = self.nodes.splits
        splits = splits[np.argsort(-self.collapse[splits])]
        left = self.nodes.left[splits]
        sums = np.cumsum(np.append(values[0], values[left] + values[left + 1] - values[splits]))
        return sums[np.searchsorted(-self.collapse[splits], -penalties)]

    def pruned(self, penalty: float) -> tuple[Nodes, Integers]:
        """Return the subtree that is best at `penalty`, and which nodes it keeps."""
        nodes, splits = self.nodes, self.collapse > penalty
        kept = np.sort(np.concatenate([[0], nodes.left[splits], nodes.left[splits] + 1]))
        splits = splits[kept]
        on_factor = splits & (nodes.subset[kept] >= 0)
        subtree = Nodes(
            roots=nodes.roots,
            left=np.where(splits, np.searchsorted(kept, nodes.left[kept]), -1),
            column=np.where(splits, nodes.column[kept], -1),
            threshold=np.where(splits, nodes.threshold[kept], 0.0),
            subset=np.where(on_factor, np.cumsum(on_factor) - 1, -1),
            subsets=nodes.subsets[nodes.subset[kept[on_factor]]],
            risk=nodes.risk[kept],
            vote=np.ones(len(kept)),
        )
        return subtree, kept


@kernel
def _collapse_penalties(left: Integers, gain: Floats) -> Floats:
    """Return the penalty at which weakest-link pruning removes each split.

    `left` is that of `Nodes`, and `gain` is each node's fall in impurity, 0 at a leaf.
    Taken alone, a split lasts up to the highest mean gain of any subtree that it heads. That is
    found by taking in the splits below that outlast the mean so far, until it stops rising.
    """
    collapse = np.zeros(len(left))
    stack = np.empty(len(left), np.int64)
    for node in range(len(left) - 1, -1, -1):
        mean = gain[node]
        while mean > collapse[node]:
            collapse[node] = mean
            total, splits, waiting, stack[0] = 0.0, 0, 1, node
            while waiting:
                waiting -= 1
                split = stack[waiting]
                total += gain[split]
                splits += 1
                for child in range(left[split], left[split] + 2):
                    if collapse[child] > mean:
                        stack[waiting] = child
                        waiting += 1
            mean = total / splits
    for node in range(len(left)):
        if left[node] >= 0:
            for child in range(left[node], left[node] + 2):
                collapse[child] = min(collapse[child], collapse[node])
    return collapse


@kernel
def _pruned_risks(left: Integers, collapse: Floats, risk: Floats, penalty: float) -> Floats:
    """Hand `risk` down from each node whose `collapse` is at most `penalty` to all beneath it."""
    pruned = risk.copy()
    for node in range(len(left)):
        if left[node] >= 0 and collapse[node] <= penalty:
            pruned[left[node]] = pruned[left[node] + 1] = pruned[node]
    return pruned
