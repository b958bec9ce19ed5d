"""Normal draws that are the same in every run."""

from functools import lru_cache

import numpy as np

from survweight.numerics.arrays import Floats


def normal_draws(covariance: Floats, count: int) -> Floats:
    """Return `count` draws, one in each column, with mean 0 and a covariance of any rank."""
    values, vectors = np.linalg.eigh(covariance)
    root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
    return root @ _standard(len(covariance), count)


@lru_cache(maxsize=8)
def _standard(size: int, count: int) -> Floats:
    """Return draws whose sample covariance is exactly the identity, which lessens their error."""
    draws = np.random.default_rng(0).standard_normal((size, count))
    draws -= draws.mean(axis=1, keepdims=True)
    return np.linalg.solve(np.linalg.cholesky(draws @ draws.T / count), draws)
