"""Fitted trees as flat arrays, and the routing of rows down them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from survweight.base.parallel import row_blocks, thread_map
from survweight.base.tables import Table
from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by
from survweight.numerics.compiled import kernel

_BLOCK_ROWS = 16_384  # enough to spread the cost of visiting a node, and few enough for the cache
_TREES_PER_CALL = 1_000
_LAYOUT = {
    "roots": (np.int32, 1),
    "left": (np.int32, 1),
    "column": (np.int32, 1),
    "threshold": (np.float64, 1),
    "subset": (np.int32, 1),
    "subsets": (np.uint8, 2),
    "risk": (np.float64, 1),
    "vote": (np.float64, 1),
}


@saved("nodes")
@dataclass(frozen=True, eq=False)
class Nodes:
    """One or more binary trees. A child always comes after its parent.

    Attributes
    ----------
    roots
        The first node of each tree.
    left
        A node's left child, or -1 at a leaf. The right child is the node after the left.
    column
        The column of X that a node splits, or -1 at a leaf.
    threshold
        In a split on a number, values at or above this go right.
    subset
        In a split on a factor, the row of `subsets` to use; otherwise -1.
    subsets
        One bit for each level, lowest bit first, set if the level goes right.
    risk
        A node's risk. In a forest it may leave [0, 1].
    vote
        What a leaf counts for in a mean over trees: the mean weight of its rows. Events have
        smaller censoring weights than non-events, so equal votes would overstate the risk.
    """

    roots: Integers
    left: Integers
    column: Integers
    threshold: Floats
    subset: Integers
    subsets: Integers
    risk: Floats
    vote: Floats

    def __post_init__(self) -> None:
        # The kernels index with these arrays unchecked, and they may come from a file.
        for name, (dtype, dimensions) in _LAYOUT.items():
            array = np.require(getattr(self, name), dtype, ["C", "W"])
            if array.ndim != dimensions:
                raise ValueError(f"A tree's {name} must have {dimensions} dimensions.")
            object.__setattr__(self, name, array)
        size = len(self.risk)
        by_node = (self.left, self.column, self.threshold, self.subset, self.vote)
        if any(len(part) != size for part in by_node):
            raise ValueError("A tree's arrays must have one value for each node.")
        splits = self.splits
        left = self.left[splits]
        entered = np.concatenate([self.roots, left, left + 1])
        if not (
            len(self.roots) > 0
            and len(entered) == size
            and 0 <= entered.min() <= entered.max() < size
            and np.bincount(entered).max() == 1
            and (left > splits).all()
        ):
            raise ValueError("A tree's nodes must each have one parent, which comes before them.")
        if (self.column[splits] < 0).any() or self.subset.max() >= len(self.subsets):
            raise ValueError("A tree's splits must name a column and a stored set of levels.")
        if not np.isfinite(self.risk).all():
            raise ValueError("A tree's risks must be finite.")
        if not 0 < self.vote.min() <= self.vote.max() < np.inf:
            raise ValueError("A tree's votes must be positive and finite.")

    @classmethod
    def join(cls, parts: "Sequence[Nodes]") -> "Nodes":
        """Put several sets of trees into one."""
        node_starts = np.cumsum([0] + [len(part.risk) for part in parts], dtype=np.int32)
        subset_starts = np.cumsum([0] + [len(part.subsets) for part in parts], dtype=np.int32)
        starts = {"roots": node_starts, "left": node_starts, "subset": subset_starts}
        joined = {}
        for name in _LAYOUT:
            arrays = [getattr(part, name) for part in parts]
            if name in starts:
                arrays = [a + (a >= 0) * at for a, at in zip(arrays, starts[name], strict=False)]
            joined[name] = np.concatenate(arrays)
        return cls(**joined)

    @property
    def splits(self) -> Integers:
        """The nodes that are not leaves."""
        return np.flatnonzero(self.left >= 0)

    @property
    def leaf_count(self) -> int:
        """The number of leaves in all the trees."""
        return (len(self.left) + len(self.roots)) // 2

    def leaves(
        self, columns: Floats | Integers, members: Flags, cut: Floats | None = None
    ) -> Integers:
        """Return the leaf that each tree gives each of its `members`, and -1 for other rows.

        `columns` is X transposed, or its ranks, if `cut` gives each threshold as a rank.
        `members` and the result have one row for each tree.
        """
        return _find_leaves(self._arrays(len(columns), cut), self.roots, columns, members)

    def mean_risk(self, X: Floats) -> Floats:
        """Return the risk in each row's leaf, averaged over the trees by `vote`."""
        arrays = self._arrays(X.shape[1])
        total = np.zeros((len(X), 2))

        def add(rows: slice) -> None:
            columns = _by_column(X[rows])
            for trees in row_blocks(len(self.roots), _TREES_PER_CALL):
                _add_risks(arrays, self.roots[trees], self.risk, self.vote, columns, total[rows])

        blocks = -(-len(X) // _BLOCK_ROWS) or 1
        thread_map(add, row_blocks(len(X), len(X) // blocks + 1))  # of equal size
        return total[:, 0] / total[:, 1]

    def totals(self, at_leaves: Floats | Integers | Flags) -> Floats:
        """Return, for each node, the sum of a quantity over the leaves beneath it."""
        return _sum_upwards(self.left, at_leaves.astype(np.float64))

    def shrunk(self, share: Floats) -> Floats:
        """Return the risks if each node's split has only its `share` of its effect."""
        return _shrink_downwards(self.left, self.risk, share)

    def sum_by_column(self, at_splits: Floats, width: int) -> Floats:
        """Add up a value for each of `splits` by the column that is split."""
        return sums_by(self.column[self.splits], at_splits, width)

    def _arrays(self, width: int, cut: Floats | None = None) -> tuple[Any, ...]:
        if self.column.max() >= width:
            raise ValueError(f"A tree splits column {self.column.max()}, but X has only {width}.")
        threshold = self.threshold if cut is None else cut
        return self.left, self.column, threshold, self.subset, self.subsets


def _by_column(X: Floats) -> Floats:
    """Return a transposed copy of X, in the one layout that the kernels are compiled for."""
    columns = np.empty(X.shape[::-1])
    for rows in row_blocks(len(X), 1_024):  # a block stays in the cache between its columns
        columns[:, rows] = X[rows].T
    return columns


def sum_by_term(by_columns: Floats, terms: tuple[Term, ...]) -> dict[str, float]:
    """Add up a value for each column by the name of its term."""
    return {term.name: float(by_columns[term.columns].sum()) for term in terms}


def importance_table(importance: dict[str, float]) -> Table:
    """Return the terms, the most important first."""
    names, gains = zip(*sorted(importance.items(), key=lambda item: -item[1]), strict=True)
    return Table({"term": names, "importance": gains}, formats={"importance": ".5f"})


@kernel
def _route(
    arrays: Any, root: int, columns: Floats, rows: Integers, space: Any, leaf: Integers
) -> None:
    """Write in `leaf` where the tree at `root` sends each of `rows`, which it reorders.

    `arrays` is from `Nodes._arrays`, `columns` is X transposed, and `space` from `_routing_space`.
    Parting the rows node by node needs no branch that depends on a row, so it is several times
    faster than walking each row down in turn.
    """
    left, column, threshold, subset, subsets = arrays
    spare, pending = space
    one = np.uint64(1)  # unsigned positions spare numba its test for negative indices
    pending[0, 0], pending[0, 1], pending[0, 2] = root, 0, len(rows)
    waiting = 1
    while waiting:
        waiting -= 1
        node, start, stop = pending[waiting, 0], pending[waiting, 1], pending[waiting, 2]
        while left[node] >= 0:
            j, cut, levels = np.uint64(column[node]), threshold[node], subset[node]
            middle, moved = np.uint64(start), np.uint64(0)
            for i in range(np.uint64(start), np.uint64(stop)):
                row = rows[i]
                if levels < 0:
                    right = np.uint64(columns[j, row] >= cut)
                else:
                    level = np.int64(columns[j, row])
                    known = 0 <= level < 8 * subsets.shape[1]
                    right = np.uint64(
                        subsets[levels, level >> 3] >> (level & 7) & 1 if known else 0
                    )
                rows[middle] = spare[moved] = row
                middle += one - right
                moved += right
            for i in range(moved):
                rows[middle + i] = spare[i]
            node, end = left[node], np.int64(middle)
            if end == start:
                node += 1
            elif end < stop:
                pending[waiting, 0], pending[waiting, 1], pending[waiting, 2] = node + 1, end, stop
                waiting += 1
                stop = end
        for i in range(np.uint64(start), np.uint64(stop)):
            leaf[rows[i]] = node


@kernel
def _routing_space(size: int) -> Any:
    """Return spare rows and a stack of (node, start, stop), to route up to `size` rows."""
    return np.empty(size + 1, np.uint32), np.empty((size + 1, 3), np.int64)


@kernel
def _find_leaves(arrays: Any, roots: Integers, columns: Any, members: Flags) -> Integers:
    """Do the work of `Nodes.leaves` for the trees at `roots`; see `_route` for the rest."""
    size = columns.shape[1]
    leaves = np.empty((len(roots), size), np.int32)
    rows, space = np.empty(size + 1, np.uint32), _routing_space(size)
    for tree in range(len(roots)):
        count = 0
        for row in range(size):
            leaves[tree, row] = -1
            rows[count] = row
            count += members[tree, row]
        _route(arrays, roots[tree], columns, rows[:count], space, leaves[tree])
    return leaves


@kernel
def _add_risks(
    arrays: Any, roots: Integers, risk: Floats, vote: Floats, columns: Floats, total: Floats
) -> None:
    """Add to each row of `total` its leaves' `vote` times `risk`, and their `vote`.

    The trees are those at `roots`; see `_route` for `arrays` and `columns`.
    """
    size = len(total)
    rows, space = np.empty(size + 1, np.uint32), _routing_space(size)
    leaf = np.empty(size, np.int32)
    for root in roots:
        for row in range(size):
            rows[row] = row
        _route(arrays, root, columns, rows[:size], space, leaf)
        for row in range(size):
            node = np.uint32(leaf[row])
            total[row, 0] += vote[node] * risk[node]
            total[row, 1] += vote[node]


@kernel
def _sum_upwards(left: Integers, totals: Floats) -> Floats:
    """Set each split's entry in `totals` to its children's sum. `left` is that of `Nodes`."""
    for node in range(len(left) - 1, -1, -1):
        if left[node] >= 0:
            totals[node] = totals[left[node]] + totals[left[node] + 1]
    return totals


@kernel
def _shrink_downwards(left: Integers, mean: Floats, share: Floats) -> Floats:
    """Do the work of `Nodes.shrunk`, given its `left` and each node's `mean` outcome."""
    risk = mean.copy()
    for node in range(len(left)):
        if left[node] >= 0:
            for child in range(left[node], left[node] + 2):
                risk[child] = risk[node] + share[node] * (mean[child] - mean[node])
    return risk
