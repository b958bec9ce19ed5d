"""The kernel matrix K[i, j] = k(x_i, x_j) of the training points, within a memory budget."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, combinations_with_replacement, islice
from typing import Any, TypeVar

import numpy as np

from survweight.base.parallel import as_worker, row_blocks, thread_map
from survweight.learners.svm.kernel import CACHE_LINE, SVMKernel, as_strips
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import vector_kernel

Result = TypeVar("Result")

SMALL_MATRIX = 1024  # rows; every problem in hand has memory of its own for one of these

_BLOCK = 1536  # points
_MOST_COPIED = 8 * _BLOCK
_BAND = 512  # rows of a matrix that one thread fills
_MOST_STRIP_BYTES = 2**23  # more points come with larger subsets, which repay laying them out


class Scratch:
    """Memory that threads take turns in, so that what fits does not depend on their number.

    It is reused because a fresh page costs more than the kernel values that fill it.
    """

    def __init__(self, size: int) -> None:
        self.size = max(size, 0)
        self._bytes: np.ndarray | None = None
        self._lent: set[tuple[int, int]] = set()
        self._returned = threading.Condition()

    @contextmanager
    def matrix(self, rows: int, dtype: np.dtype) -> Iterator[Floats]:
        """Lend a square matrix of at most `size` bytes, once there is room for it."""
        needed = rows**2 * dtype.itemsize
        with self._returned:
            while (start := self._first_gap(needed)) + needed > self.size:
                self._returned.wait()
            if self._bytes is None:
                self._bytes = np.empty(self.size, np.uint8)
            self._lent.add(span := (start, start + needed))
        try:
            yield self._bytes[slice(*span)].view(dtype).reshape(rows, rows)
        finally:
            with self._returned:
                self._lent.remove(span)
                self._returned.notify_all()

    def _first_gap(self, needed: int) -> int:
        start = 0
        for first, last in sorted(self._lent):
            if start + needed <= first:
                break
            start = last + -last % CACHE_LINE
        return start


@dataclass(frozen=True)
class Unlifted:
    """Stands for the lifted `rows` of some points, and lifts only those that are indexed."""

    lift: Callable[[Floats], Floats]
    points: Floats
    rows: Integers

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Integers | slice) -> Floats:
        return self.lift(self.points[self.rows[rows]])


class Gram:
    """The kernel matrix of some points. Unless it is stored, its entries are recomputed.

    `scratch` holds the dense matrices of subsets that are not small.
    """

    def __init__(self, kernel: SVMKernel, lifted: Floats | Unlifted, scratch: Scratch) -> None:
        self.kernel, self.lifted, self.scratch = kernel, lifted, scratch
        self.dtype, self.nbytes = lifted[:1].dtype, lifted[:1].nbytes * len(lifted)
        self.stored: Floats | None = None
        self._strips = cache(lambda: as_strips(lifted[:]))

    @classmethod
    def of(
        cls,
        kernel: SVMKernel,
        points: Floats,
        dtype: Any = np.float64,
        scratch: Scratch | None = None,
        frugal: bool = False,
    ) -> "Gram":
        """Return the matrix of points that are not yet lifted. If `frugal`, it copies few."""
        lift = partial(kernel.lift, origin=kernel.origin(points), dtype=dtype)
        lifted = Unlifted(lift, points, np.arange(len(points))) if frugal else lift(points)
        return cls(kernel, lifted, scratch or Scratch(0))

    @property
    def most_dense(self) -> int:
        """The most points whose dense matrix there is memory for."""
        return max(math.isqrt(self.scratch.size // self.dtype.itemsize), SMALL_MATRIX)

    @property
    def is_costly(self) -> bool:
        """Whether a product takes fresh kernel values for every pair of points."""
        return self.stored is None and self.kernel.name != "linear"

    def store(self, space: np.ndarray) -> None:
        """Keep the matrix in the bytes of `space`, if it fits. Keeping a part saves little."""
        size = len(self.lifted)
        needed = size**2 * self.dtype.itemsize
        if needed > len(space) or self.kernel.name == "linear":  # whose products are cheap
            return
        self.stored = space[:needed].view(self.dtype).reshape(size, size)
        self._fill(self.stored, self.lifted[:])

    def among(self, rows: Integers) -> "Gram":
        """Return the kernel matrix of some of the points."""
        if isinstance(whole := self.lifted, Unlifted) and len(rows) > _MOST_COPIED:
            return Gram(self.kernel, replace(whole, rows=whole.rows[rows]), self.scratch)
        return Gram(self.kernel, whole[rows], self.scratch)

    def with_dense(self, rows: Integers, use: Callable[[Floats], Result]) -> Result:
        """Call `use` on the matrix of at most `most_dense` points, given in rising order."""
        size = len(rows)
        if self.stored is not None and size == len(self.stored):
            return use(self.stored)
        if size <= SMALL_MATRIX:
            return use(self._fill(np.empty((size, size), self.dtype), self.lifted[rows]))
        with self.scratch.matrix(size, self.dtype) as matrix:
            return use(self._fill(matrix, self.lifted[rows]))

    def _fill(self, matrix: Floats, lifted: Floats) -> Floats:
        thread_map(
            lambda band: self.kernel.values(lifted[band], lifted, matrix[band]),
            row_blocks(len(lifted), _BAND),
        )
        return matrix

    def combine(self, rows: Integers, coef: Floats, columns: Integers | None = None) -> Floats:
        """Return coef @ K[rows], in all columns or some."""
        if self.stored is not None and columns is None:
            return _sum_rows(self.stored, rows, coef)
        if columns is None and not isinstance(self.lifted, Unlifted):
            strips = self._strips if self.nbytes <= _MOST_STRIP_BYTES else None
            return self.kernel.product(self.lifted[rows], coef, self.lifted, strips)
        return self._in_blocks(
            rows, coef, np.arange(len(self.lifted)) if columns is None else columns
        )

    def _in_blocks(self, rows: Integers, coef: Floats, columns: Integers) -> Floats:
        """Return coef @ K[rows][:, columns], without copying all the points."""
        total = np.zeros((*coef.shape[:-1], len(columns)))
        for down in row_blocks(len(rows), _MOST_COPIED):
            left = self.lifted[rows[down]]
            for across in row_blocks(len(columns), _MOST_COPIED):
                right = self.lifted[columns[across]]
                total[..., across] += self.kernel.product(left, coef[..., down], right)
        return total

    def product(self, coef: Floats) -> Floats:
        """Return coef @ K for a matrix `coef`, computing no pair of points twice."""
        rows, total = np.flatnonzero(coef.any(axis=0)), np.zeros(coef.shape)
        if self.kernel.name == "linear" or not len(rows):
            return self._in_blocks(rows, coef[:, rows], np.arange(len(self.lifted)))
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
            on_a, on_b = coef[:, a].astype(self.dtype), coef[:, b].astype(self.dtype)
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
