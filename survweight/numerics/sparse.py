"""Matrices that may be sparse, and the operations whose spelling differs if they are.

A model matrix with a many-level factor is a SciPy CSR array. Products, row slices and `shape` are
written as for NumPy, but `len` and `X[:, j]` are not available.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import scipy

from survweight.base.parallel import row_blocks
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by
from survweight.numerics.computed import Computed

Sparse: TypeAlias = "scipy.sparse.csr_array"
Matrix: TypeAlias = "Floats | Sparse"
Entries: TypeAlias = tuple[Integers, Floats]
"""Columns and the values in them, as two matrices with a row for each row."""


def is_sparse(X: Matrix) -> bool:
    """Return whether it is a CSR array."""
    return not isinstance(X, np.ndarray | Computed)


def dense(X: Matrix) -> Floats:
    """Return it as a NumPy array."""
    return X if isinstance(X, np.ndarray) else X.toarray()


def sparse(X: Matrix) -> Sparse:
    """Return it as a CSR array."""
    return scipy.sparse.csr_array(X)


def from_entries(parts: Sequence[Entries], width: int) -> Sparse:
    """Return the matrix that has these entries. A column may occur once in a row, or with a 0."""
    values = np.concatenate([part[1] for part in parts], axis=1, dtype=float)
    kind = np.int32 if values.size < 1 << 31 else np.int64
    columns = np.concatenate([part[0] for part in parts], axis=1, dtype=kind)
    starts = np.arange(len(values) + 1, dtype=kind) * values.shape[1]
    X = scipy.sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(values), width))
    X.eliminate_zeros()
    return X


def entries_of(block: Floats, first: int = 0) -> Entries:
    """Return the entries of some dense columns that start at column `first`."""
    return np.broadcast_to(first + np.arange(block.shape[1]), block.shape), block


def side_by_side(parts: Sequence[Matrix]) -> Matrix:
    """Join the columns of several matrices. The result is sparse if any of them is."""
    if not any(map(is_sparse, parts)):
        return np.hstack(parts)
    return sparse(scipy.sparse.hstack([*map(sparse, parts)], format="csr"))


def rows_of(X: Matrix, rows: Integers | slice) -> Matrix:
    """Return some rows. If they are all of them, as a slice, nothing is copied."""
    if isinstance(X, Computed):
        return X[rows]
    if isinstance(rows, slice):
        return X if rows.indices(X.shape[0]) == (0, X.shape[0], 1) else X[rows]
    return X[rows] if is_sparse(X) else X.take(rows, axis=0)


def columns_of(X: Matrix, kept: Flags) -> Matrix:
    """Return the `kept` columns. If they are all of them, nothing is copied."""
    if kept.all():
        return X
    return X[:, np.flatnonzero(kept)] if is_sparse(X) else X.compress(kept, axis=1)


def scaled_rows(X: Matrix, factor: Floats) -> Matrix:
    """Return each row times its `factor`."""
    if isinstance(X, np.ndarray):
        return X * factor[:, None]
    values = X.data * np.repeat(factor, np.diff(X.indptr))
    return scipy.sparse.csr_array((values, X.indices, X.indptr), X.shape)


def less_centre(X: Matrix, centre: Floats) -> Matrix:
    """Return X - centre. A sparse matrix fills only where the centre is not 0."""
    if not centre.any():
        return X
    if not is_sparse(X):
        return X - centre
    return X - sparse(np.ones((X.shape[0], 1))) @ sparse(centre[None])


def marked(flags: Matrix, axis: int) -> Flags:
    """Mark the rows (axis 1) or the columns (axis 0) that hold any True."""
    return np.asarray(flags.sum(axis=axis) > 0 if is_sparse(flags) else flags.any(axis=axis))


def is_indicator(X: Matrix) -> Flags:
    """Mark the columns that hold only 0 and 1."""
    if isinstance(X, np.ndarray):
        return np.asarray(((X == 0) | (X == 1)).all(axis=0))
    return np.bincount(X.indices[(X.data != 0) & (X.data != 1)], minlength=X.shape[1]) == 0


def column_moments(X: Matrix) -> tuple[Floats, Floats]:
    """Return each column's mean and variance. That of a constant is exactly 0."""
    if isinstance(X, np.ndarray):
        mean, squares = X[0] + 0.0, np.zeros(X.shape[1])
        blocks = row_blocks(len(X), 32_768 // max(X.shape[1], 1) + 1)  # each stays in the cache
        mean += sum(np.einsum("ij->j", X[rows] - mean) for rows in blocks) / len(X)
        for centred in (X[rows] - mean for rows in blocks):
            squares += np.einsum("ij,ij->j", centred, centred)
        return mean, squares / len(X)
    rows, width = X.shape
    mean = sums_by(X.indices, X.data, width) / rows
    zeros = rows - np.bincount(X.indices, minlength=width)
    squares = sums_by(X.indices, (X.data - mean[X.indices]) ** 2, width) + zeros * mean**2
    first = dense(X[:1])[0]
    varies = sums_by(X.indices, X.data != first[X.indices], width) + zeros * (first != 0) > 0
    return mean, varies * squares / rows
