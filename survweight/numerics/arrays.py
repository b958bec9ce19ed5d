"""Names for the array types used throughout, and a few small operations on them."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating]
Integers: TypeAlias = NDArray[np.integer]
Flags: TypeAlias = NDArray[np.bool_]


def any_in_row(matrix: NDArray[Any]) -> Flags:
    """Mark the rows that hold anything but zeros."""
    return np.asarray(matrix.any(axis=1))


def chosen(flags: Flags) -> Integers | slice:
    """Return what picks out the marked rows, without a copy if they are all."""
    return slice(None) if flags.all() else np.flatnonzero(flags)


def sums_by(codes: Integers, values: Floats, size: int = 0) -> Floats:
    """Return the sum of `values` for each code from 0, with at least `size` entries."""
    return np.bincount(codes, values, size).astype(float, copy=False)


def standard_deviation(values: Floats) -> float:
    """Return it with divisor n. That of a constant is exactly 0."""
    return float((values - values[0]).std())


def weight_worth(w: Floats) -> float:
    """Return the factor that makes weights sum to their effective sample size.

    Unequal weights hold less information than their sum claims.
    """
    return float(w.sum() / (w @ w))
