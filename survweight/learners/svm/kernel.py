"""Kernels, and products with a kernel matrix that is never held whole."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import vector_kernel
from survweight.parallel import row_blocks, thread_map

KERNELS = ("gaussian", "linear", "polynomial")
MOST_DEGREE = 10

_TILE_ROWS, _TILE_COLUMNS = 192, 512  # a tile stays in one core's cache
_TASK_ENTRIES = 4_000_000  # a few milliseconds: worth a thread, and no delay to Ctrl-C
_LOWEST_EXPONENT = {4: -60.0, 8: -600.0}  # by item size; subnormal numbers are very slow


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
        if self.name not in KERNELS or not self.sigma > 0:
            raise ValueError(f"There is no {self.name!r} kernel with sigma {self.sigma}.")

    def factors(self, points: Floats, dtype: Any = np.float64) -> tuple[Floats, Floats]:
        """Return L and R such that the kernel is an entrywise function of L R'."""
        gaussian = self.name == "gaussian"
        left = np.empty((len(points), points.shape[1] + 1 + gaussian), dtype)
        scaled = np.divide(points, self.sigma, out=left[:, : points.shape[1]])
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
        if self.name == "linear":
            return tile
        if self.name == "gaussian":
            _clip(tile.reshape(-1), tile.dtype.type(_LOWEST_EXPONENT[tile.itemsize]))
            np.exp(tile, out=tile)
        else:
            _raise_to(tile.reshape(-1), self.degree)
        if self.constant:
            tile += self.constant
        return tile

    def product(self, left: Floats, coef: Floats, right: Floats) -> Floats:
        """Return coef @ K, for K between the factors and `coef` a vector or a matrix."""
        if self.name == "linear":
            return coef @ left @ right.T
        result = np.zeros((*coef.shape[:-1], len(right)))
        if not len(left):
            return result
        coef = coef.astype(left.dtype)
        height = min(len(left), _TILE_ROWS)
        width = _TILE_ROWS * _TILE_COLUMNS // height

        def fill(task: slice) -> None:
            buffer = np.empty(height * width, left.dtype)
            for columns in row_blocks(task.stop - task.start, width):
                points, total = right[task][columns], result[..., task][..., columns]
                for rows in row_blocks(len(left), height):
                    size = (rows.stop - rows.start) * len(points)
                    tile = self.values(left[rows], points, buffer[:size].reshape(-1, len(points)))
                    total += coef[..., rows] @ tile

        thread_map(fill, row_blocks(len(right), width * -(-_TASK_ENTRIES // (len(left) * width))))
        return result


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
        thread_map(
            lambda rows: self.kernel.values(self.left[rows], self.right, self.stored[rows]),
            row_blocks(count, max(_TASK_ENTRIES // 4 // size, 64)),
        )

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
        total = self.kernel.product(self.left[rest], coef[:, rest], self.right)
        if len(rest) < len(used):
            leading = coef[:, : len(self.stored)].astype(self.stored.dtype)
            blocks = row_blocks(len(self.left), 2 * _TILE_COLUMNS)
            total += np.hstack(thread_map(lambda block: leading @ self.stored[:, block], blocks))
        return total


@vector_kernel
def _clip(exponents: Floats, lowest: float) -> None:
    zero = lowest - lowest  # of the array's own precision
    for i in range(len(exponents)):
        value = exponents[i] if exponents[i] > lowest else lowest
        exponents[i] = value if value < zero else zero


@vector_kernel
def _raise_to(values: Floats, degree: int) -> None:
    for i in range(len(values)):
        values[i] = values[i] ** degree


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
