"""Cost-complexity pruning: the nested subtrees of a grown tree."""

from dataclasses import dataclass

import numpy as np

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
    collapse: Floats

    @classmethod
    def of(cls, nodes: Nodes, gain: Floats, weight: float) -> "GrownTree":
        """Work out the order in which the splits would be pruned."""
        return cls(nodes, gain, _collapse_penalties(nodes.left, gain) / weight)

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

    def risks(self, penalty: float) -> Floats:
        """Return, for each node, the risk that the pruned tree gives to its rows."""
        return _pruned_risks(self.nodes.left, self.collapse, self.nodes.risk, penalty)

    def pruned(self, penalty: float) -> tuple[Nodes, Floats]:
        """Return the subtree that is best at `penalty`, and the gain at each of its nodes."""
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
        return subtree, self.gain[kept] * splits


@kernel
def _collapse_penalties(left: Integers, gain: Floats) -> Floats:
    """Return the penalty at which weakest-link pruning removes each split.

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
    pruned = risk.copy()
    for node in range(len(left)):
        if left[node] >= 0 and collapse[node] <= penalty:
            pruned[left[node]] = pruned[left[node] + 1] = pruned[node]
    return pruned
