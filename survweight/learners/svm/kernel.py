"""Kernels, and products with a kernel matrix that is never held whole."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement, islice
from typing import Any

import numpy as np

from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import vector_kernel
from survweight.parallel import as_worker, row_blocks, thread_map

KERNELS = ("gaussian", "linear", "polynomial")
MOST_DEGREE = 10

_TILE_ROWS, _TILE_COLUMNS = 512, 512  # small enough to stay in cache
_TASK_ENTRIES = 4_000_000  # a few milliseconds: worth a thread, and no delay to Ctrl-C
_SYMMETRIC_BLOCK = 3 * _TILE_COLUMNS

# Taylor coefficients of 2^r for |r| <= 1/2, highest first, to the precision of each item size.
_SERIES = {
    size: tuple(dtype(math.log(2) ** k / math.factorial(k)) for k in range(degree, -1, -1))
    for size, dtype, degree in ((4, np.float32, 7), (8, np.float64, 11))
}


@dataclass(frozen=True)
class Kernel:
    """A function of two points, each divided by `sigma`, plus `constant`.

    "gaussian" is exp(-|x - z|^2 / 2), "linear" is x'z, and "polynomial" is (1 + x'z)^degree.
    """

    name: str
    sigma: float
    degree: int = 3
    constant: float = 0.0

    def __post_init__(self) -> None:
        if self.name not in KERNELS or not (self.sigma > 0 and 1 <= self.degree <= MOST_DEGREE):
            raise ValueError(f"{self} is not a valid kernel.")

    def factors(self, points: Floats, dtype: Any = np.float64) -> tuple[Floats, Floats]:
        """Return L and R such that the kernel is an entrywise function of L R'."""
        gaussian = self.name == "gaussian"
        left = np.empty((len(points), points.shape[1] + 1 + gaussian), dtype)
        unit = self.sigma * (math.sqrt(math.log(2)) if gaussian else 1.0)  # exponents in base 2
        scaled = np.divide(points, unit, out=left[:, : points.shape[1]])
        if not gaussian:
            left[:, -1] = np.sqrt(self.constant) if self.name == "linear" else 1.0
            return left, left
        left[:, -2] = -0.5 * np.einsum("ij,ij->i", scaled, scaled)
        left[:, -1] = 1.0
        right = left.copy()
        right[:, -2:] = left[:, :-3:-1]
        return left, right

    def values(self, left: Floats, right: Floats, out: Floats | None = None) -> Floats:
        """Return the kernel between the points behind two factors."""
        tile = np.matmul(left, right.T, out=out)
        if self.name == "gaussian":
            _exponentiate(tile.reshape(-1), _SERIES[tile.itemsize], tile.dtype.type(self.constant))
        elif self.name == "polynomial":
            _raise_to(tile.reshape(-1), self.degree, self.constant)
        return tile

    def product(self, left: Floats, coef: Floats, right: Floats) -> Floats:
        """Return coef @ K, for K between the factors and `coef` a vector or a matrix."""
        if self.name == "linear":
            return coef @ left @ right.T
        result = np.zeros((*coef.shape[:-1], len(right)))
        coef = coef.astype(left.dtype)

        def add(rows: slice, columns: slice, tile: Floats) -> None:
            result[..., columns] += coef[..., rows] @ tile

        self.visit(left, right, add)
        return result

    def visit(
        self, left: Floats, right: Floats, use: Callable[[slice, slice, Floats], None]
    ) -> None:
        """Call ``use(rows, columns, tile)`` across the kernel matrix, a column to one thread."""
        if not len(left):
            return
        height = min(len(left), _TILE_ROWS)
        width = _TILE_ROWS * _TILE_COLUMNS // height
        strips = row_blocks(len(right), width)

        def run(task: slice) -> None:
            buffer = np.empty(height * width, left.dtype)
            for columns in strips[task]:
                points = right[columns]
                for rows in row_blocks(len(left), height):
                    tile = buffer[: (rows.stop - rows.start) * len(points)].reshape(-1, len(points))
                    use(rows, columns, self.values(left[rows], points, tile))

        thread_map(run, row_blocks(len(strips), max(_TASK_ENTRIES // (len(left) * width), 1)))


class Gram:
    """The kernel matrix of some points. Leading rows may be stored; the rest are recomputed."""

    def __init__(self, kernel: Kernel, left: Floats, right: Floats) -> None:
        self.kernel, self.left, self.right = kernel, left, right
        self.stored = np.empty((0, len(left)), left.dtype)

    def store(self, space: np.ndarray) -> None:
        """Keep as many rows as fit in `space`, an array of bytes."""
        size = len(self.left)
        count = min(size, len(space) // (size * self.left.itemsize))
        if self.kernel.name == "linear":  # its products cost less than reading rows would
            return
        stored = space[: count * size * self.left.itemsize].view(self.left.dtype)
        self.stored = stored.reshape(count, size)

        def keep(rows: slice, columns: slice, tile: Floats) -> None:
            self.stored[rows, columns] = tile

        self.kernel.visit(self.left[:count], self.right, keep)

    def among(self, rows: Integers) -> "Gram":
        """Return the kernel matrix of some of the points."""
        return Gram(self.kernel, self.left[rows], self.right[rows])

    def dense(self) -> Floats:
        """Return the whole matrix."""
        return self.kernel.values(self.left, self.right)

    def combine(self, rows: Integers, coef: Floats) -> Floats:
        """Return coef @ K[rows], for rows in rising order."""
        split = int(np.searchsorted(rows, len(self.stored)))
        total = self.kernel.product(self.left[rows[split:]], coef[split:], self.right)
        if split:
            _add_rows(self.stored, rows[:split], coef[:split], total)
        return total

    def product(self, coef: Floats) -> Floats:
        """Return coef @ K for a matrix `coef`, visiting each entry of K once."""
        used = np.flatnonzero(coef.any(axis=0))
        rest = used[used >= len(self.stored)]
        others = np.setdiff1d(np.arange(len(self.left)), rest, assume_unique=True)
        total = np.empty(coef.shape)
        total[:, others] = self.kernel.product(self.left[rest], coef[:, rest], self.right[others])
        total[:, rest] = self._symmetric_product(rest, coef[:, rest])
        if len(rest) < len(used):
            leading = coef[:, : len(self.stored)].astype(self.stored.dtype)
            blocks = row_blocks(len(self.left), 2 * _TILE_COLUMNS)
            total += np.hstack(thread_map(lambda block: leading @ self.stored[:, block], blocks))
        return total

    def _symmetric_product(self, rows: Integers, coef: Floats) -> Floats:
        """Return coef @ K[rows][:, rows], from one triangle of the matrix."""
        if self.kernel.name == "linear":
            return self.kernel.product(self.left[rows], coef, self.right[rows])
        total, coef = np.zeros(coef.shape), coef.astype(self.left.dtype)

        def both_ways(pair: tuple[slice, slice]) -> tuple[Floats, Floats]:
            first, second = coef[:, pair[0]], coef[:, pair[1]]
            to_first, to_second = np.zeros(first.shape), np.zeros(second.shape)

            def add(down: slice, across: slice, tile: Floats) -> None:
                to_second[:, across] += first[:, down] @ tile
                if pair[0] != pair[1]:
                    to_first[:, down] += (tile @ second[:, across].T).T

            with as_worker():  # both sums are written by every column
                self.kernel.visit(self.left[rows[pair[0]]], self.right[rows[pair[1]]], add)
            return to_first, to_second

        blocks = row_blocks(len(rows), _SYMMETRIC_BLOCK)
        pairs = combinations_with_replacement(blocks, 2)
        while batch := list(islice(pairs, 32)):
            for pair, sums in zip(batch, thread_map(both_ways, batch), strict=True):
                total[:, pair[0]] += sums[0]
                total[:, pair[1]] += sums[1]
        return total


@vector_kernel
def _exponentiate(values: Floats, series: tuple[float, ...], constant: float) -> None:
    """Replace each x by 2^x + constant, in one pass that vectorises as a call to exp would not."""
    zero, lowest = np.float32(0), np.float32(-87)  # any lower, and slow subnormal numbers arise
    for i in range(len(values)):
        x = values[i] if values[i] > lowest else lowest
        x = x if x < zero else zero
        whole = np.rint(x)
        r = x - whole
        square = r * r
        odd, even = series[0], series[1]  # two short chains run faster than one long one
        for k in range(2, len(series), 2):
            odd, even = odd * square + series[k], even * square + series[k + 1]
        values[i] = (odd * r + even) * np.int32((np.int32(whole) + 127) << 23).view(
            np.float32
        ) + constant


@vector_kernel
def _raise_to(values: Floats, degree: int, constant: float) -> None:
    for i in range(len(values)):
        values[i] = values[i] ** degree + constant


@vector_kernel
def _add_rows(matrix: Floats, rows: Integers, coef: Floats, total: Floats) -> None:
    """Add coef @ matrix[rows] to `total`, four rows to a pass."""
    whole = len(rows) - len(rows) % 4
    for k in range(0, whole, 4):
        a, b, c, d = matrix[rows[k]], matrix[rows[k + 1]], matrix[rows[k + 2]], matrix[rows[k + 3]]
        p, q, r, s = coef[k], coef[k + 1], coef[k + 2], coef[k + 3]
        for i in range(len(total)):
            total[i] += p * a[i] + q * b[i] + r * c[i] + s * d[i]
    for k in range(whole, len(rows)):
        a, p = matrix[rows[k]], coef[k]
        for i in range(len(total)):
            total[i] += p * a[i]
