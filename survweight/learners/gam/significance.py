"""The test that a smooth is zero everywhere (Wood, Biometrika 2013, 100:221)."""

from functools import cache

import numpy as np
import scipy

from survweight.numerics.arrays import Floats

_QUADRATURE_NODES = 24


def smooth_test(coef: Floats, vcov: Floats, gram: Floats, rank: float) -> tuple[float, float]:
    """Return a Wald statistic on the `rank` most variable directions of a curve, and its p-value.

    The other directions are penalised to nearly nothing, and would only dilute the test. `gram`
    is the weighted cross-product of the smooth's columns, and `rank` may be fractional.
    """
    spread, axes = np.linalg.eigh(gram)
    root = (axes * np.sqrt(np.maximum(spread, 0))).T
    variances, directions = np.linalg.eigh(root @ vcov @ root.T)
    usable = np.flatnonzero(variances > 1e-14 * variances[-1])[::-1]
    if not len(usable):
        return np.nan, np.nan
    z = directions[:, usable].T @ root @ coef / np.sqrt(variances[usable])
    whole, part = divmod(min(max(rank, 1), len(z)), 1)
    k = int(whole)
    if part == 0:
        statistic = float(z[:k] @ z[:k])
        return statistic, float(scipy.special.chdtrc(k, statistic))
    # The cross term gives the statistic the mean and variance of a chi-squared on `rank` df. Its
    # sign is that of an eigenvector, which is arbitrary, so both signs are averaged.
    statistic = float(z[:k] @ z[:k] + part * z[k] ** 2)
    cross = np.sqrt(2 * part * (1 - part)) * z[k - 1] * z[k]
    tails = [_tail(max(statistic + sign * cross, 0), k, part) for sign in (1, -1)]
    return statistic, float(np.mean(tails))


def _tail(statistic: float, k: int, part: float) -> float:
    """Return P(chi2(k - 1) + a chi2(1) + b chi2(1) > statistic), the null distribution.

    The sum is a chi2(k + 1) times a factor that depends only on the direction of the normal
    vector behind it. Averaging over directions keeps small tails accurate.
    """
    nodes, weights = _quadrature()
    a, b = (1 + part + np.array([1, -1]) * np.sqrt(1 - part**2)) / 2
    in_plane = a * np.cos(nodes) ** 2 + b * np.sin(nodes) ** 2
    if k == 1:
        return float(weights @ scipy.special.chdtrc(2, statistic / in_plane) / weights.sum())
    factor = np.cos(nodes)[:, None] ** 2 + np.sin(nodes)[:, None] ** 2 * in_plane
    density = np.outer(weights * np.sin(nodes) * np.cos(nodes) ** (k - 2), weights)
    return float(np.average(scipy.special.chdtrc(k + 1, statistic / factor), weights=density))


@cache
def _quadrature() -> tuple[Floats, Floats]:
    """Return Gauss-Legendre nodes on a quarter turn, and their relative weights."""
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODES)
    return (nodes + 1) * np.pi / 4, weights
