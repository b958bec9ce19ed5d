"""Kernels, and products with a kernel matrix that need never be held whole.

The Gaussian's exponent is -|x - z|^2 / 2 = x'z - |x|^2 / 2 - |z|^2 / 2, one inner product of points
that carry their squared lengths. It does not depend on the origin. Measured from each predictor's
median, most indicators are 0, and a compiled loop that skips them outruns a matrix product.
"""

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
MANY_POINTS = 2000  # with fewer, neither the compiled sum nor single precision is worth having

_TILE_ROWS, _TILE_COLUMNS = 256, 384  # small enough to stay in cache
_TASK_ENTRIES = 1_000_000  # about a millisecond: worth a thread, and no delay to Ctrl-C
_BLOCK = 4 * _TILE_COLUMNS
_TERMS = 6  # of an inner product, added in one pass
_PADDING = 64  # columns; a whole number of vectors, so that every column is rounded alike
_HEAD_START = 10  # terms; what the loop gains in a sum by storing no kernel value
_ORIGIN_SAMPLE = 101
_RUN = 32  # kernel values summed in single precision, before they join a total in double

# Taylor coefficients of 2^r for |r| <= 1/2, highest first, to the precision of each item size.
_SERIES = {
    size: tuple(dtype(math.log(2) ** k / math.factorial(k)) for k in range(degree, -1, -1))
    for size, dtype, degree in ((4, np.float32, 7), (8, np.float64, 11))
}


@saved("kernel")
@dataclass(frozen=True)
class SVMKernel:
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

    def origin(self, points: Floats) -> Floats:
        """Return the point to measure from: for a Gaussian, the medians of the first few."""
        if self.name != "gaussian" or not len(points):
            return np.zeros(points.shape[1])
        sample = np.sort(points[:_ORIGIN_SAMPLE], axis=0)
        return sample[len(sample) // 2]

    def rounding(self, points: Floats, coef: Floats) -> float:
        """Estimate how far single precision could move a sum of kernels at these points.

        `coef` holds its coefficients, or those of several sums as rows, of which the worst counts.
        """
        if self.name != "gaussian":
            return np.inf
        origin = self.origin(points)
        lengths = np.einsum("ij,ij->i", points, points) - 2 * points @ origin + origin @ origin
        error = np.finfo(np.float32).eps * (1 + lengths / self.sigma**2)
        if error.max(initial=0.0) >= 0.01:
            return np.inf
        return float(np.linalg.norm(error * coef, axis=-1).max())

    def lift(self, points: Floats, origin: Floats, dtype: Any = np.float64) -> Floats:
        """Scale and extend points, so that one matrix product leads to their kernel values."""
        gaussian = self.name == "gaussian"
        lifted = np.empty((len(points), points.shape[1] + 1 + gaussian), dtype)
        unit = self.sigma * (math.sqrt(math.log(2)) if gaussian else 1.0)  # exponents in base 2
        scaled = lifted[:, : points.shape[1]]
        for rows in row_blocks(len(points), _TILE_COLUMNS):
            np.divide(points[rows] - origin, unit, out=scaled[rows])
        lifted[:, -1] = np.sqrt(self.constant) if self.name == "linear" else 1.0
        if gaussian:
            lifted[:, -2] = -0.5 * np.einsum("ij,ij->i", scaled, scaled)
        return lifted

    def values(self, left: Floats, right: Floats, out: Floats | None = None) -> Floats:
        """Return the kernel between two sets of lifted points."""
        if self._suits_loop(left, 0):
            tile = np.empty((len(left), len(right)), left.dtype) if out is None else out
            _gaussian_tile(
                left, right, _SERIES[tile.itemsize], tile.dtype.type(self.constant), tile
            )
            return tile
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
        head_start = _HEAD_START if max(len(left), len(right)) >= MANY_POINTS else 0
        if coef.ndim == 1 and self._suits_loop(left, head_start):
            # The constant is added in double precision, since its terms nearly cancel.
            series, weights = _SERIES[left.itemsize], coef.astype(left.dtype)
            strips = max(_TASK_ENTRIES // (len(left) * _TILE_COLUMNS), 1)
            thread_map(
                lambda task: _gaussian_sums(left, weights, right[task], series, result[task]),
                row_blocks(len(right), strips * _TILE_COLUMNS),
            )
            return result + self.constant * coef.sum()
        coef = coef.astype(left.dtype)

        def add(rows: slice, columns: slice, tile: Floats) -> None:
            result[..., columns] += coef[..., rows] @ tile

        self.visit(left, right, add)
        return result

    def sums(self, support: Floats, coef: Floats, points: Floats) -> Floats:
        """Return coef @ K, for K between points that are not lifted."""
        origin = self.origin(support)
        return self.product(self.lift(support, origin), coef, self.lift(points, origin))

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

    def _suits_loop(self, left: Floats, head_start: int) -> bool:
        """Say whether a point has fewer non-zero coordinates than half of all plus `head_start`."""
        sample = left[:32]
        limit = head_start * len(sample) + sample.size / 2
        return self.name == "gaussian" and int(np.count_nonzero(sample)) < limit


class Gram:
    """The kernel matrix of some points. Unless it is stored, its entries are recomputed."""

    def __init__(self, kernel: SVMKernel, lifted: Floats) -> None:
        self.kernel, self.lifted = kernel, lifted
        self.stored: Floats | None = None

    @classmethod
    def of(cls, kernel: SVMKernel, points: Floats, dtype: Any = np.float64) -> "Gram":
        """Return the matrix of points that are not yet lifted."""
        return cls(kernel, kernel.lift(points, kernel.origin(points), dtype))

    @property
    def is_costly(self) -> bool:
        """Whether a product takes fresh kernel values for every pair of points."""
        return self.stored is None and self.kernel.name != "linear"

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

    def combine(self, rows: Integers, coef: Floats, columns: Integers | None = None) -> Floats:
        """Return coef @ K[rows], in all columns or some."""
        if self.stored is not None and columns is None:
            return _sum_rows(self.stored, rows, coef)
        left = self.lifted[rows]
        if columns is None:
            return self.kernel.product(left, coef, self.lifted)
        total = np.empty(len(columns))
        for block in row_blocks(len(columns), 16 * _BLOCK):  # so as not to copy all the points
            total[block] = self.kernel.product(left, coef, self.lifted[columns[block]])
        return total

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
def _power_of_two(x: Any, series: tuple[Any, ...]) -> float:
    """Return 2^min(x, 0), in a way that vectorises as a call to exp would not.

    `series` is the entry of `_SERIES` for the precision of `x`, here and below.
    """
    zero, lowest = np.float32(0), np.float32(-87)  # any lower, and slow subnormal numbers arise
    x = x if x > lowest else lowest
    x = x if x < zero else zero
    whole = np.rint(x)
    r = x - whole
    square = r * r
    odd, even = series[0], series[1]  # two short chains run faster than one long one
    for k in range(2, len(series), 2):
        odd, even = odd * square + series[k], even * square + series[k + 1]
    return (odd * r + even) * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@vector_kernel
def _exponentiate(values: Floats, series: tuple[Any, ...], constant: Any) -> None:
    """Replace each x in `values` by 2^x + constant."""
    for i in range(len(values)):
        values[i] = _power_of_two(values[i], series) + constant


@vector_kernel
def _strip(points: Floats) -> Floats:
    """Return lifted `points` as columns, less their final 1, and padded with columns of zeros."""
    width = -(-len(points) // _PADDING) * _PADDING
    strip = np.zeros((points.shape[1] - 1, width), points.dtype)
    for first in range(0, len(points), 16):  # a few at a time stay in cache
        for k in range(len(strip)):
            for j in range(first, min(first + 16, len(points))):
                strip[k, j] = points[j, k]
    return strip


@vector_kernel
def _nonzero_terms(points: Floats) -> tuple[Integers, Integers, Floats]:
    """List the terms of each lifted point's inner product with a strip, skipping zeros.

    Point i takes `factor[t]` times row `source[t]` of the strip, for t from `start[i]` up to
    `start[i + 1]`. Zero factors pad each list to a multiple of `_TERMS`.
    """
    size, width = len(points), points.shape[1] - 2
    start = np.zeros(size + 1, np.int64)
    source = np.empty(size * (width + _TERMS), np.uint32)
    factor = np.empty(size * (width + _TERMS), points.dtype)
    t = 0
    for i in range(size):
        for k in range(width):
            source[t], factor[t] = k, points[i, k]
            t += points[i, k] != 0
        source[t], factor[t] = width, 1  # the other point's squared length
        t += 1
        while t % _TERMS:
            source[t], factor[t] = width, 0
            t += 1
        start[i + 1] = t
    return start, source, factor


@vector_kernel
def _exponents(
    own: float, first: int, last: int, source: Integers, factor: Floats, strip: Floats, out: Floats
) -> None:
    """Set `out` to one point's exponents against a strip.

    `own` is the point's term for its squared length, and its other terms from `_nonzero_terms`
    run from `first` up to `last`.
    """
    for j in range(len(out)):
        out[j] = own
    for t in range(first, last, _TERMS):
        a, b, c, d = source[t], source[t + 1], source[t + 2], source[t + 3]
        p, q, r, s = factor[t], factor[t + 1], factor[t + 2], factor[t + 3]
        e, f, u, v = source[t + 4], source[t + 5], factor[t + 4], factor[t + 5]
        for j in range(len(out)):
            out[j] += (
                p * strip[a, j] + q * strip[b, j] + r * strip[c, j]
                + s * strip[d, j] + u * strip[e, j] + v * strip[f, j]
            )  # fmt: skip


@vector_kernel
def _gaussian_tile(
    left: Floats, right: Floats, series: tuple[Any, ...], constant: Any, tile: Floats
) -> None:
    """Set `tile[i, j]` to the Gaussian of lifted `left[i]` and `right[j]`, plus `constant`."""
    start, source, factor = _nonzero_terms(left)
    for first in range(0, len(right), _TILE_COLUMNS):
        points = right[first : first + _TILE_COLUMNS]
        strip = _strip(points)
        exponents = np.empty(strip.shape[1], strip.dtype)
        for i in range(len(left)):
            _exponents(left[i, -2], start[i], start[i + 1], source, factor, strip, exponents)
            row = tile[i, first:]
            for j in range(len(points)):
                row[j] = _power_of_two(exponents[j], series) + constant


@vector_kernel
def _gaussian_sums(
    left: Floats, coef: Floats, right: Floats, series: tuple[Any, ...], sums: Floats
) -> None:
    """Add to `sums[j]` each `coef[i]` times the Gaussian of lifted `left[i]` and `right[j]`.

    No kernel value is stored. Short runs of them are summed in the points' precision, and the
    runs in double.
    """
    for top in range(0, len(left), _BLOCK):
        block, weights = left[top : top + _BLOCK], coef[top : top + _BLOCK]
        start, source, factor = _nonzero_terms(block)
        for first in range(0, len(right), _TILE_COLUMNS):
            points, total = right[first : first + _TILE_COLUMNS], sums[first:]
            strip = _strip(points)
            exponents, run = np.empty_like(strip[0]), np.zeros_like(strip[0])
            for i in range(len(block)):
                _exponents(block[i, -2], start[i], start[i + 1], source, factor, strip, exponents)
                weight = weights[i]
                for j in range(len(run)):
                    run[j] += weight * _power_of_two(exponents[j], series)
                if (i + 1) % _RUN == 0 or i == len(block) - 1:
                    for j in range(len(points)):
                        total[j] += run[j]
                        run[j] = 0


@vector_kernel
def _raise_to(values: Floats, degree: int, constant: float) -> None:
    """Replace each x in `values` by x^degree + constant."""
    for i in range(len(values)):
        values[i] = values[i] ** degree + constant


@vector_kernel
def _sum_rows(matrix: Floats, rows: Integers, coef: Floats) -> Floats:
    """Return coef @ matrix[rows] in double precision, four rows to a pass and with no copy."""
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
