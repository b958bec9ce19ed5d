"""Kernels, and products with a kernel matrix that need never be held whole.

    -|x - z|^2 / 2 = x'z - |x|^2 / 2 - |z|^2 / 2

So the Gaussian's exponent is one inner product of "lifted" points, which carry their squared
lengths. It does not depend on the origin. Measured from each predictor's median, most indicators
are 0, and a compiled loop that skips them outruns a matrix product. That loop is our own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from survweight.base.parallel import row_blocks, thread_map
from survweight.base.tags import saved
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import vector_kernel

KERNELS = ("gaussian", "linear", "polynomial")
MOST_DEGREE = 10
CACHE_LINE = 64  # bytes
MANY_POINTS = 2000  # with fewer, neither the compiled sum nor single precision is worth having

_TILE_ROWS, _TILE_COLUMNS = 256, 384  # small enough to stay in cache
_TASK_ENTRIES = 1_000_000  # about a millisecond: worth a thread, and no delay to Ctrl-C
_BLOCK = 4 * _TILE_COLUMNS
_MOST_STRIPS = 32  # in one task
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
        lengths = np.einsum("ij,ij->i", points, points) - points @ (2 * origin) + origin @ origin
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
            constant = tile.dtype.type(self.constant)
            _gaussian_tile(left, as_strips(right), _SERIES[tile.itemsize], constant, tile)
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

    def product(
        self, left: Floats, coef: Floats, right: Floats, strips: Callable[[], Floats] | None = None
    ) -> Floats:
        """Return coef @ K, for K between lifted points and `coef` a vector or a matrix.

        `strips` gives ``as_strips(right)``, if the caller keeps that.
        """
        if self.name == "linear":
            return coef @ left @ right.T
        result = np.zeros((*coef.shape[:-1], len(right)))
        head_start = _HEAD_START if max(len(left), len(right)) >= MANY_POINTS else 0
        if coef.ndim == 1 and self._suits_loop(left, head_start):
            # The constant is added in double precision, since its terms nearly cancel.
            series, weights = _SERIES[left.itemsize], coef.astype(left.dtype)
            kept, depth = strips() if strips else None, right.shape[1] - 1

            def run(task: slice) -> None:
                own = as_strips(right[task]) if kept is None else kept[task.start * depth :]
                _gaussian_sums(left, weights, own, series, result[task])

            count = min(max(_TASK_ENTRIES // (len(left) * _TILE_COLUMNS), 1), _MOST_STRIPS)
            thread_map(run, row_blocks(len(right), count * _TILE_COLUMNS))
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
        bands = row_blocks(len(right), width)

        def run(task: slice) -> None:
            buffer = np.empty(height * width, left.dtype)
            for columns in bands[task]:
                points = right[columns]
                for rows in row_blocks(len(left), height):
                    tile = buffer[: (rows.stop - rows.start) * len(points)].reshape(-1, len(points))
                    use(rows, columns, self.values(left[rows], points, tile))

        thread_map(run, row_blocks(len(bands), max(_TASK_ENTRIES // (len(left) * width), 1)))

    def _suits_loop(self, left: Floats, head_start: int) -> bool:
        """Say whether a point has fewer non-zero coordinates than half of all plus `head_start`."""
        sample = left[:32]
        limit = head_start * len(sample) + sample.size / 2
        return self.name == "gaussian" and int(np.count_nonzero(sample)) < limit


def as_strips(points: Floats) -> Floats:
    """Return lifted points as the compiled loops read them: one strip after another.

    A strip has a column for each of `_TILE_COLUMNS` points. The last is padded with zeros.
    """
    strips = _aligned_zeros((len(points) + _PADDING) * (points.shape[1] - 1), points.reshape(-1))
    _lay_out(points, strips)
    return strips


@vector_kernel
def _aligned_zeros(size: int, like: Floats) -> Floats:
    """Return `size` zeros of the type of `like`, placed so that no vector spans two cache lines."""
    zeros = np.zeros(size + CACHE_LINE, like.dtype)
    skip = -np.int64(zeros.ctypes.data) % CACHE_LINE // zeros.itemsize
    return zeros[skip : skip + size]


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
def _strip(strips: Floats, first: int, count: int, depth: int) -> Floats:
    """Return the strip that begins at point `first`, of `count` with `depth` coordinates each."""
    width = -(-min(count - first, _TILE_COLUMNS) // _PADDING) * _PADDING
    return strips[first * depth : (first + width) * depth].reshape(depth, width)


@vector_kernel
def _lay_out(points: Floats, strips: Floats) -> None:
    """Write lifted `points`, less their final 1, as the columns of `strips`."""
    for first in range(0, len(points), _TILE_COLUMNS):
        strip = _strip(strips, first, len(points), points.shape[1] - 1)
        own = points[first : first + _TILE_COLUMNS]
        for some in range(0, len(own), 16):  # a few at a time stay in cache
            for k in range(len(strip)):
                for j in range(some, min(some + 16, len(own))):
                    strip[k, j] = own[j, k]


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
    left: Floats, strips: Floats, series: tuple[Any, ...], constant: Any, tile: Floats
) -> None:
    """Set `tile[i, j]` to `constant` plus the Gaussian of `left[i]` and point j of `strips`."""
    start, source, factor = _nonzero_terms(left)
    count = tile.shape[1]
    for first in range(0, count, _TILE_COLUMNS):
        strip = _strip(strips, first, count, left.shape[1] - 1)
        exponents = _aligned_zeros(strip.shape[1], strips)
        for i in range(len(left)):
            _exponents(left[i, -2], start[i], start[i + 1], source, factor, strip, exponents)
            row = tile[i, first : first + _TILE_COLUMNS]
            for j in range(len(row)):
                row[j] = _power_of_two(exponents[j], series) + constant


@vector_kernel
def _gaussian_sums(
    left: Floats, coef: Floats, strips: Floats, series: tuple[Any, ...], sums: Floats
) -> None:
    """Add to `sums[j]` each `coef[i]` times the Gaussian of `left[i]` and point j of `strips`.

    No kernel value is stored. Short runs of them are summed in the points' precision, and the
    runs in double.
    """
    for top in range(0, len(left), _BLOCK):
        block, weights = left[top : top + _BLOCK], coef[top : top + _BLOCK]
        start, source, factor = _nonzero_terms(block)
        for first in range(0, len(sums), _TILE_COLUMNS):
            total = sums[first : first + _TILE_COLUMNS]
            strip = _strip(strips, first, len(sums), left.shape[1] - 1)
            exponents = _aligned_zeros(strip.shape[1], strips)
            run = _aligned_zeros(strip.shape[1], strips)
            for i in range(len(block)):
                _exponents(block[i, -2], start[i], start[i + 1], source, factor, strip, exponents)
                weight = weights[i]
                for j in range(len(run)):
                    run[j] += weight * _power_of_two(exponents[j], series)
                if (i + 1) % _RUN == 0 or i == len(block) - 1:
                    for j in range(len(total)):
                        total[j] += run[j]
                        run[j] = 0


@vector_kernel
def _raise_to(values: Floats, degree: int, constant: float) -> None:
    """Replace each x in `values` by x^degree + constant."""
    for i in range(len(values)):
        values[i] = values[i] ** degree + constant
