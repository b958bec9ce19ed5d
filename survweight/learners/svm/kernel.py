"""Kernels, and products with a kernel matrix that need never be held whole."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, combinations_with_replacement, islice
from typing import Any

import numpy as np

from survweight.base.parallel import as_worker, row_blocks, thread_map
from survweight.base.tags import saved
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import vector_kernel

KERNELS = ("gaussian", "linear", "polynomial")
MOST_DEGREE = 10

_TILE_ROWS, _TILE_COLUMNS = 256, 512  # small enough to stay in cache
_TASK_ENTRIES = 4_000_000  # a few milliseconds: worth a thread, and no delay to Ctrl-C
_BLOCK = 3 * _TILE_COLUMNS

# Taylor coefficients of 2^r for |r| <= 1/2, highest first, to the precision of each item size.
_SERIES = {
    size: tuple(dtype(math.log(2) ** k / math.factorial(k)) for k in range(degree, -1, -1))
    for size, dtype, degree in ((4, np.float32, 7), (8, np.float64, 11))
}


@saved("kernel")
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

    def lift(self, points: Floats, dtype: Any = np.float64) -> Floats:
        """Scale and extend points, so that one matrix product leads to their kernel values."""
        gaussian = self.name == "gaussian"
        lifted = np.empty((len(points), points.shape[1] + 1 + gaussian), dtype)
        unit = self.sigma * (math.sqrt(math.log(2)) if gaussian else 1.0)  # exponents in base 2
        scaled = np.divide(points, unit, out=lifted[:, : points.shape[1]])
        lifted[:, -1] = np.sqrt(self.constant) if self.name == "linear" else 1.0
        if gaussian:
            lifted[:, -2] = -0.5 * np.einsum("ij,ij->i", scaled, scaled)
        return lifted

    def values(self, left: Floats, right: Floats, out: Floats | None = None) -> Floats:
        """Return the kernel between two sets of lifted points."""
        facing = left.copy()
        if self.name == "gaussian":  # each side's squared length meets the other's 1
            facing[:, -2], facing[:, -1] = left[:, -1], left[:, -2]
        tile = np.matmul(facing, right.T, out=out)
        if self.name == "gaussian":
            _exponentiate(tile.reshape(-1), _SERIES[tile.itemsize], tile.dtype.type(self.constant))
        elif self.name == "polynomial":
            _raise_to(tile.reshape(-1), self.degree, self.constant)
        return tile

    def product(self, left: Floats, coef: Floats, right: Floats) -> Floats:
        """Return coef @ K, for K between lifted points and `coef` a vector or a matrix."""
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
    """The kernel matrix of some points. Unless it is stored, its entries are recomputed."""

    def __init__(self, kernel: Kernel, lifted: Floats) -> None:
        self.kernel, self.lifted = kernel, lifted
        self.stored: Floats | None = None

    def store(self, space: np.ndarray) -> None:
        """Keep the matrix in the bytes of `space`, if it fits. Keeping a part saves little."""
        size = len(self.lifted)
        needed = size**2 * self.lifted.itemsize
        if needed > len(space) or self.kernel.name == "linear":  # whose products are cheap
            return
        stored = self.stored = space[:needed].view(self.lifted.dtype).reshape(size, size)

        def keep(rows: slice, columns: slice, tile: Floats) -> None:
            stored[rows, columns] = tile

        self.kernel.visit(self.lifted, self.lifted, keep)

    def among(self, rows: Integers) -> "Gram":
        """Return the kernel matrix of some of the points."""
        return Gram(self.kernel, self.lifted[rows])

    def dense(self) -> Floats:
        """Return the whole matrix."""
        return self.kernel.values(self.lifted, self.lifted)

    def combine(self, rows: Integers, coef: Floats) -> Floats:
        """Return coef @ K[rows]."""
        if self.stored is None:
            return self.kernel.product(self.lifted[rows], coef, self.lifted)
        return _sum_rows(self.stored, rows, coef)

    def product(self, coef: Floats) -> Floats:
        """Return coef @ K for a matrix `coef`, computing no pair of points twice."""
        rows, total = np.flatnonzero(coef.any(axis=0)), np.zeros(coef.shape)
        if self.kernel.name == "linear" or not len(rows):
            return self.kernel.product(self.lifted[rows], coef[:, rows], self.lifted)
        if (stored := self.stored) is not None:
            rounded, blocks = coef.astype(stored.dtype), row_blocks(len(stored), _BLOCK)
            return total + np.hstack(thread_map(lambda block: rounded @ stored[:, block], blocks))

        others = np.setdiff1d(np.arange(len(self.lifted)), rows, assume_unique=True)
        sources, sinks = (
            [part[block] for block in row_blocks(len(part), _BLOCK)] for part in (rows, others)
        )
        jobs = chain(
            ((a, b, a is not b) for a, b in combinations_with_replacement(sources, 2)),
            ((a, b, False) for a in sources for b in sinks),
        )

        def run(job: tuple[Integers, Integers, bool]) -> tuple[Floats, Floats]:
            a, b, mirrored = job
            on_a, on_b = coef[:, a].astype(self.lifted.dtype), coef[:, b].astype(self.lifted.dtype)
            to_a, to_b = np.zeros(on_a.shape), np.zeros(on_b.shape)

            def add(down: slice, across: slice, tile: Floats) -> None:
                to_b[:, across] += on_a[:, down] @ tile
                if mirrored:
                    to_a[:, down] += (tile @ on_b[:, across].T).T

            with as_worker():  # every column writes to `to_a`
                self.kernel.visit(self.lifted[a], self.lifted[b], add)
            return to_a, to_b

        while batch := list(islice(jobs, 64)):
            for (a, b, _), (to_a, to_b) in zip(batch, thread_map(run, batch), strict=True):
                total[:, a] += to_a
                total[:, b] += to_b
        return total


@vector_kernel
def _exponentiate(values: Floats, series: tuple[Any, ...], constant: float) -> None:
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
def _sum_rows(matrix: Floats, rows: Integers, coef: Floats) -> Floats:
    """Return coef @ matrix[rows], four rows to a pass."""
    total = np.zeros(matrix.shape[1])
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
    return total
