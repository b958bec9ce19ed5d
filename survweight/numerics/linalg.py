"""Cross-products of tall matrices, and their rank."""

import numpy as np

from survweight.numerics.arrays import Flags, Floats


def weighted_gram(X: Floats, w: Floats) -> Floats:
    """Return X' diag(w) X for w >= 0."""
    scaled = X * np.sqrt(w)[:, None]
    return scaled.T @ scaled


def independent_columns(gram: Floats, tolerance: float = 1e-11) -> Flags:
    """Mark the columns that are not combinations of earlier ones, given their Gram matrix."""
    size = len(gram)
    factor = np.zeros((size, size))
    kept = np.zeros(size, bool)
    for j in range(size):
        rest = gram[j:, j] - factor[j:, :j] @ factor[j, :j]
        if rest[0] > tolerance * gram[j, j]:
            factor[j:, j] = rest / np.sqrt(rest[0])
            kept[j] = True
    return kept
