"""Every piece that the forward pass may choose, and their products with a column, all at once.

Each row is filed under the knot just below it. Sums over those cells, accumulated from the top
knot down, give the inner product with the hinge at every knot (Friedman, Ann Stat 1991, 19:1).
"""

from dataclasses import dataclass

import numpy as np

from survweight.base.parallel import thread_map
from survweight.base.terms import Term
from survweight.learners.mars.basis import Piece, owner
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel, vector_kernel

_MOST_KNOTS = 64


@dataclass(frozen=True)
class KnotGrid:
    """The candidates, and for each row the cells that it lies in.

    A number's first candidate is the hinge at its minimum, which is a line. A factor's are the
    indicators of its levels. Rows at a minimum are in no cell, so rare flags cost little.
    """

    column: Integers  # of each candidate
    knot: Floats
    line: Integers  # the first candidate of the same number; for a level, itself
    is_level: Flags
    gap: Floats  # to the next knot of the same number, or 0
    row_starts: Integers  # into `cells` and `heights`
    cells: Integers
    heights: Floats  # above the cell's knot; 1 for a level

    @classmethod
    def learn(cls, X: Floats, terms: tuple[Term, ...]) -> "KnotGrid":
        """Put knots at quantiles of each number."""
        factors = [owner(terms, j).kind == "factor" for j in range(X.shape[1])]
        knots = thread_map(lambda j: _knots(X[:, j], factors[j]), range(X.shape[1]))
        counts = [len(some) for some in knots]
        firsts = np.cumsum([0, *counts])
        column, knot = np.repeat(np.arange(len(counts)), counts), np.concatenate([[], *knots])
        is_level = np.array(factors, bool)[column]
        line = np.where(is_level, np.arange(len(knot)), firsts[column])
        gap = np.where(np.diff(line, append=-1) == 0, np.diff(knot, append=0), 0.0)
        filed = _file_rows(X, firsts, knot, np.array(factors, bool))
        return cls(column, knot, line, is_level, gap, *filed)

    @property
    def is_hinge(self) -> Flags:
        """Which candidates bend."""
        return self.line != np.arange(len(self.line))

    @property
    def is_continuous_line(self) -> Flags:
        """Which candidates are lines in a number that has more than two values."""
        return ~self.is_hinge & (self.gap > 0)

    def straight_piece(self, candidate: int) -> Piece:
        """Return a level, or a line through the middle knot, so that products are centred."""
        column = int(self.column[candidate])
        if self.is_level[candidate]:
            return Piece(column, "level", float(self.knot[candidate]))
        knots = self.knot[self.line == candidate]
        return Piece(column, "line", float(knots[len(knots) // 2]))

    def products(self, parent: Floats, columns: Floats, width: int) -> Floats:
        """Return inner products of `parent` times each candidate with `width` of the `columns`."""
        filed = self.row_starts, self.cells, self.heights
        return _products(*filed, self.gap, parent, columns, width)

    def moments(self, parent: Floats, weight: Floats, counts: Floats) -> Floats:
        """Return four rows: with h a candidate, sums of u h and u h^2 for u = weight parent^2,
        then of the two columns of `counts` over the rows where parent h is not 0.
        """
        filed = self.row_starts, self.cells, self.heights
        return _moments(*filed, self.gap, parent, weight, counts).T


def _knots(x: Floats, factor: bool) -> Floats:
    ordered = np.sort(x)
    distinct = ordered[np.append(True, ordered[1:] > ordered[:-1])]
    if factor:
        return distinct if len(distinct) > 2 else distinct[1:]
    if len(distinct) <= _MOST_KNOTS:
        return distinct[:-1]
    # Half the knots follow the rows, and half the distinct values, which reach into the tails
    # and past a value that most rows share.
    shares = np.arange(_MOST_KNOTS) / _MOST_KNOTS
    by_rows = ordered[(shares[::2] * len(ordered)).astype(int)]
    knots = np.union1d(by_rows, distinct[(shares[1::2] * len(distinct)).astype(int)])
    return knots[knots < distinct[-1]]


@kernel
def _file_rows(
    X: Floats, firsts: Integers, knot: Floats, factors: Flags
) -> tuple[Integers, Integers, Floats]:
    """Return the `row_starts`, `cells` and `heights` of a `KnotGrid`.

    Column j of `X` has the rising knots ``knot[firsts[j]:firsts[j + 1]]``, which are level numbers
    if ``factors[j]``.
    """
    row_starts = np.zeros(len(X) + 1, np.uint64)
    cells, heights = np.empty(X.size + 1, np.uint32), np.empty(X.size + 1)
    filled = 0
    for i in range(len(X)):
        for j in range(X.shape[1]):
            cell, size = firsts[j], firsts[j + 1] - firsts[j]
            if size == 0:
                continue
            x = X[i, j] + 0.5 if factors[j] else X[i, j]
            while size > 1:  # a binary search without branches
                half = size // 2
                cell += half * (knot[cell + half] < x)
                size -= half
            cells[filled], heights[filled] = cell, 1.0 if factors[j] else x - knot[cell]
            filled += knot[cell] < x
        row_starts[i + 1] = filled
    return row_starts, cells[:filled], heights[:filled]


@vector_kernel
def _products(
    row_starts: Integers,
    cells: Integers,
    heights: Floats,
    gap: Floats,
    parent: Floats,
    columns: Floats,
    width: int,
) -> Floats:
    """Do the work of `KnotGrid.products`. The first four arguments are the grid's fields."""
    flat, sloped = np.zeros((len(gap), width)), np.zeros((len(gap), width))
    for i in _not_zero(parent):
        if width == 1:  # the commonest case, which a loop over columns would slow by half
            value = parent[i] * columns[i, 0]
            for entry in range(row_starts[i], row_starts[i + 1]):
                flat[cells[entry], 0] += value
                sloped[cells[entry], 0] += value * heights[entry]
            continue
        for entry in range(row_starts[i], row_starts[i + 1]):
            cell, scale = cells[entry], parent[i]
            height = scale * heights[entry]
            for j in range(width):
                value = columns[i, j]
                flat[cell, j] += scale * value
                sloped[cell, j] += height * value
    for cell in range(len(gap) - 2, -1, -1):
        if gap[cell]:
            for j in range(width):
                sloped[cell, j] += sloped[cell + 1, j] + gap[cell] * flat[cell + 1, j]
                flat[cell, j] += flat[cell + 1, j]
    return sloped


@kernel
def _moments(
    row_starts: Integers,
    cells: Integers,
    heights: Floats,
    gap: Floats,
    parent: Floats,
    weight: Floats,
    counts: Floats,
) -> Floats:
    """Return `KnotGrid.moments`, transposed. The first four arguments are the grid's fields."""
    sums = np.zeros((len(gap), 5))
    for i in _not_zero(parent):
        u, first, second = weight[i] * parent[i] ** 2, counts[i, 0], counts[i, 1]
        for entry in range(row_starts[i], row_starts[i + 1]):
            cell, height = cells[entry], heights[entry]
            sums[cell, 0] += u
            sums[cell, 1] += u * height
            sums[cell, 2] += u * height * height
            sums[cell, 3] += first
            sums[cell, 4] += second
    for cell in range(len(gap) - 2, -1, -1):
        if gap[cell]:
            for j in range(5):
                sums[cell, j] += sums[cell + 1, j]
            sums[cell, 1] += gap[cell] * sums[cell + 1, 0]
            sums[cell, 2] += gap[cell] * (2 * sums[cell + 1, 1] + gap[cell] * sums[cell + 1, 0])
    return sums[:, 1:]


@kernel
def _not_zero(values: Floats) -> Integers:
    """Do what `flatnonzero` does with `values`, faster for having no branches."""
    rows, count = np.empty(len(values) + 1, np.uint32), np.uint64(0)
    for i in range(len(values)):
        rows[count] = i
        count += np.uint64(values[i] != 0)
    return rows[:count]
