"""Cross-products of tall matrices, dense or sparse, and their rank."""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import scipy

from survweight.base.parallel import row_blocks, thread_map
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel, vector_kernel
from survweight.numerics.sparse import (
    Matrix,
    column_moments,
    is_sparse,
    rows_of,
    scaled_rows,
    sparse,
)

_CACHED_CELLS = 1 << 15  # a scaled copy of this many cells stays in the processor's cache
_TASK_CELLS = 1 << 18  # enough work to be worth handing to a thread
_MOST_TASKS = 64  # each returns a matrix
_NARROW = 32  # columns; BLAS is slow on fewer
_SPARSE = 0.08  # the share of entries not 0 below which skipping the others pays
_FAR_FROM_ZERO = 30  # standard deviations
_LARGE_SYSTEM = 128  # unknowns; from here on Cholesky's method repays the call
_FEWEST_ROWS = 512  # BLAS needs some depth to run at speed on a wide matrix


def task_blocks(X: Matrix, least: int = 0) -> list[slice]:
    """Split the rows of X evenly into pieces that are worth a thread, and about `least` rows."""
    if is_sparse(X):  # a piece would be a copy
        return [slice(0, X.shape[0])]
    tasks = min(max(-(-len(X) // _task_rows(X, least)), 1), _MOST_TASKS)
    return row_blocks(len(X), max(-(-len(X) // tasks), 1))


def _task_rows(X: Matrix, least: int) -> int:
    return max(_TASK_CELLS // max(X.shape[1], 1), 8 * _FEWEST_ROWS, least)


def block_sums(
    X: Matrix, terms: Callable[[slice, Any], tuple[Any, ...]], table_rows: int = 0
) -> tuple[Any, ...]:
    """Add up each of ``terms(rows, X[rows])`` over blocks of rows, on several threads.

    If a term is a table of `table_rows`, blocks are made long enough to repay it.
    """
    least = 4 * table_rows

    def total(parts: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
        return reduce(lambda sums, part: tuple(map(add, sums, part)), parts)

    def over(task: slice) -> tuple[Any, ...]:
        size = task.stop if is_sparse(X) else _task_rows(X, least)
        blocks = (slice(at, min(at + size, task.stop)) for at in range(task.start, task.stop, size))
        return total(terms(rows, rows_of(X, rows)) for rows in blocks)

    return total(thread_map(over, task_blocks(X, least))) if X.shape[0] else terms(slice(0), X)


def weighted_gram(X: Matrix, w: Floats) -> Floats:
    """Return X' diag(w) X for w >= 0."""
    return block_sums(X, lambda rows, block: (block_gram(block, w[rows]),))[0]


def block_gram(X: Matrix, w: Floats) -> Floats:
    """Return `weighted_gram` on this thread alone."""
    width = X.shape[1]
    if not isinstance(X, np.ndarray):
        return _compressed_gram(X.data, X.indices, X.indptr, width, w)
    if width <= _NARROW:
        return _narrow_gram(X, np.sqrt(w))
    some = X[:: max(len(X) // 16, 1)]
    if np.count_nonzero(some) < _SPARSE * some.size:
        return _sparse_gram(X, w)
    gram = np.zeros((width, width))
    for rows in row_blocks(len(X), max(_CACHED_CELLS // width, _FEWEST_ROWS)):
        scaled = X[rows] * np.sqrt(w[rows, None])
        gram += scaled.T @ scaled
    return gram


@vector_kernel
def _narrow_gram(X: Floats, root: Floats) -> Floats:
    """Return X' diag(root^2) X.

    It transposes 128 rows at a time, and takes dot products of two columns with four.
    """
    rows, width = X.shape
    padded = (width + 3) // 4 * 4
    tile, gram = np.zeros((padded, 136)), np.zeros((padded, padded))  # 136 spreads cache sets
    for start in range(0, rows, 128):
        count = min(128, rows - start)
        block, factor = X[start : start + count], root[start : start + count]
        for j in range(width):
            for i in range(count):
                tile[j, i] = block[i, j] * factor[i]
        for j in range(0, width, 2):
            for k in range(0, j + 2, 4):
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = 0.0
                for i in range(count):
                    a, b = tile[j, i], tile[j + 1, i]
                    c0, c1, c2, c3 = tile[k, i], tile[k + 1, i], tile[k + 2, i], tile[k + 3, i]
                    a0, a1, a2, a3 = a0 + a * c0, a1 + a * c1, a2 + a * c2, a3 + a * c3
                    b0, b1, b2, b3 = b0 + b * c0, b1 + b * c1, b2 + b * c2, b3 + b * c3
                for step, total in enumerate((a0, a1, a2, a3, b0, b1, b2, b3)):
                    gram[j + step // 4, k + step % 4] += total
    symmetric = np.empty((width, width))
    for j in range(width):
        for k in range(width):
            symmetric[j, k] = gram[max(j, k), min(j, k)]
    return symmetric


@kernel
def _sparse_gram(X: Floats, w: Floats) -> Floats:
    """Return X' diag(w) X from the entries that are not 0, which in a large factor are few."""
    width = X.shape[1]
    gram, used = np.zeros((width, width)), np.empty(width, np.int64)
    for i in range(len(X)):
        count = 0
        for j in range(width):
            if X[i, j] != 0:
                used[count] = j
                count += 1
        for a in range(count):
            weighted = w[i] * X[i, used[a]]
            for b in range(count):
                gram[used[a], used[b]] += weighted * X[i, used[b]]
    return gram


@kernel
def _compressed_gram(
    values: Floats, columns: Integers, starts: Integers, width: int, w: Floats
) -> Floats:
    """Return X' diag(w) X. Row i has `values` in `columns`, from ``starts[i]`` onward."""
    half = np.zeros((width, width))
    for i in range(len(w)):
        first = np.uint64(starts[i])  # an unsigned index needs no test for counting from the end
        for a in range(first, np.uint64(starts[i + 1])):
            row, weighted = np.uint64(columns[a]), w[i] * values[a]
            half[row, row] += weighted * values[a] / 2
            for b in range(first, a):
                half[row, np.uint64(columns[b])] += weighted * values[b]
    return half + half.T


@kernel
def _compressed_leverages(
    values: Floats, columns: Integers, starts: Integers, matrix: Floats
) -> Floats:
    """Return x' matrix x for each row x, held as in `_compressed_gram`."""
    out = np.zeros(len(starts) - 1)
    for i in range(len(out)):
        for a in range(starts[i], starts[i + 1]):
            total = 0.0
            for b in range(starts[i], starts[i + 1]):
                total += matrix[columns[a], columns[b]] * values[b]
            out[i] += values[a] * total
    return out


@kernel
def add_rows(sums: Floats, codes: Integers, X: Floats, factor: Floats) -> None:
    """Add ``factor[i] * X[i]`` to ``sums[codes[i]]`` for every row."""
    for i in range(X.shape[0]):
        for j in range(X.shape[1]):
            sums[codes[i], j] += factor[i] * X[i, j]


def cross_products(X: Matrix, factor: Floats, Z: Matrix) -> Floats:
    """Return X' diag(factor) Z."""
    if is_sparse(X) and is_sparse(Z):
        out = np.zeros((X.shape[1], Z.shape[1]))
        x, z = sparse(X), sparse(Z)
        _add_outer(out, factor, x.data, x.indices, x.indptr, z.data, z.indices, z.indptr)
        return out
    if is_sparse(X):
        return scaled_rows(X, factor).T @ Z[:]
    if is_sparse(Z):
        return cross_products(Z, factor, X).T
    if X.shape[1] < Z.shape[1]:
        return cross_products(Z, factor, X).T
    return block_sums(X, lambda rows, block: (block.T @ (Z[rows] * factor[rows, None]),))[0]


@kernel
def _add_outer(
    out: Floats,
    factor: Floats,
    x_values: Floats,
    x_columns: Integers,
    x_starts: Integers,
    z_values: Floats,
    z_columns: Integers,
    z_starts: Integers,
) -> None:
    """Add X' diag(factor) Z to `out`, each matrix held as in `_compressed_gram`."""
    for i in range(len(factor)):
        for a in range(x_starts[i], x_starts[i + 1]):
            row, weighted = np.uint64(x_columns[a]), factor[i] * x_values[a]
            for b in range(np.uint64(z_starts[i]), np.uint64(z_starts[i + 1])):
                out[row, np.uint64(z_columns[b])] += weighted * z_values[b]


def leverages(X: Matrix, matrix: Floats) -> Floats:
    """Return x' matrix x for each row x."""
    if not isinstance(X, np.ndarray):
        return _compressed_leverages(X.data, X.indices, X.indptr, np.ascontiguousarray(matrix))
    blocks = (X[rows] for rows in row_blocks(len(X), max(_CACHED_CELLS // X.shape[1], 256)))
    return np.concatenate([np.einsum("ij,ij->i", block @ matrix, block) for block in blocks])


def far_centre(X: Matrix) -> Floats:
    """Return the rough mean of each column that lies far from zero, and 0 for the others.

    Cross-products of such a column, a calendar year say, lose precision unless it is centred.
    A first column of ones is left alone.
    """
    mean, variance = column_moments(X[:: max(X.shape[0] // 256, 1)])
    far = np.abs(mean) > _FAR_FROM_ZERO * np.sqrt(variance)
    far[0] &= mean[0] != 1
    return np.where(far, mean, 0.0)


def solve_symmetric(matrix: Floats, right: Floats) -> Floats:
    """Solve a positive semi-definite system, whatever the scales of its variables."""
    if len(matrix) >= _LARGE_SYSTEM and (apart := _diagonal_block(matrix)).any():
        return _solve_by_elimination(matrix, right, apart)
    scale = _diagonal_scale(matrix)
    unit = matrix / scale / scale[:, None]
    unit.flat[:: len(unit) + 1] += 1e-15  # an empty direction gets no step
    scale = scale if right.ndim == 1 else scale[:, None]
    if len(unit) >= _LARGE_SYSTEM and right.size:
        _, solution, failed = scipy.linalg.lapack.dposv(unit.T, right / scale, lower=True)
        if not failed:
            return np.ascontiguousarray(solution) / scale
    try:
        return np.linalg.solve(unit, right / scale) / scale
    except np.linalg.LinAlgError:
        return np.linalg.pinv(unit, hermitian=True) @ (right / scale) / scale


def _diagonal_block(matrix: Floats) -> Flags:
    """Mark variables that have no cross-products with each other, if they are the majority.

    The dummies of one factor are such.
    """
    filled = matrix != 0
    counts = np.count_nonzero(filled, axis=1)
    apart = (counts < len(matrix) / 2) & (matrix.diagonal() > 0)
    apart &= counts - np.count_nonzero(filled[~apart], axis=0) == 1
    return apart & (2 * apart.sum() > len(matrix))


def _solve_by_elimination(matrix: Floats, right: Floats, apart: Flags) -> Floats:
    """Solve for the other variables first, by the Schur complement of the diagonal block."""
    rest, inverse = np.flatnonzero(~apart), apart / np.where(apart, matrix.diagonal(), 1)
    across = matrix[rest] * inverse
    complement = matrix[np.ix_(rest, rest)] * (1 + 1e-15 * np.eye(len(rest)))
    others = solve_symmetric(complement - across @ matrix[rest].T, right[rest] - across @ right)
    solution = right * (inverse if right.ndim == 1 else inverse[:, None]) - across.T @ others
    solution[rest] = others
    return solution


def inverse_symmetric(matrix: Floats) -> Floats:
    """Invert a matrix that `solve_symmetric` would take."""
    if len(matrix) >= _LARGE_SYSTEM:
        factor, failed = scipy.linalg.lapack.dpotrf(matrix.T, lower=True)
        if not failed:
            half = scipy.linalg.lapack.dpotri(factor, lower=True, overwrite_c=True)[0].T
            half.flat[:: len(half) + 1] /= 2
            return half + half.T
    return solve_symmetric(matrix, np.eye(len(matrix)))


def independent_columns(gram: Floats, tolerance: float = 1e-11) -> Flags:
    """Mark the columns that are not combinations of earlier ones, given their Gram matrix."""
    scale = _diagonal_scale(gram)
    unit = gram / scale / scale[:, None]
    factor, failed = scipy.linalg.lapack.dpotrf(unit, lower=True)
    if not failed and (np.diag(factor) ** 2 > tolerance).all():
        return np.ones(len(gram), bool)
    factor = np.zeros_like(unit)
    for j in range(len(unit)):
        rest = unit[j:, j] - factor[j:, :j] @ factor[j, :j]
        if rest[0] > tolerance:
            factor[j:, j] = rest / np.sqrt(rest[0])
    return np.diag(factor) > 0


def null_space(gram: Floats, kept: Flags) -> Floats:
    """Return, for each column not `kept`, a direction v with X v = 0 that involves it."""
    directions = np.eye(len(gram))[:, ~kept]
    directions[kept] = -solve_symmetric(gram[np.ix_(kept, kept)], gram[np.ix_(kept, ~kept)])
    size = np.abs(directions) * _diagonal_scale(gram)[:, None]
    directions[size < 1e-6 * size.max(axis=0, initial=0)] = 0
    return directions


def wald_statistic(estimate: Floats, vcov: Floats) -> float:
    """Return estimate' vcov^-1 estimate, or NaN where `vcov` is not of full rank."""
    if not (len(estimate) and np.isfinite(vcov).all() and independent_columns(vcov).all()):
        return np.nan
    return float(estimate @ solve_symmetric(vcov, estimate))


def _diagonal_scale(matrix: Floats) -> Floats:
    diagonal = matrix.diagonal()
    return np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
