"""Means at tau of something linear in the outcome: the observed risk, and two losses.

With a response (y, w) and predicted risks p, each is the w-weighted mean of

    observed risk    y
    Brier score      p^2 + y (1 - 2p)               (Graf et al., Stat Med 1999, 18:2529)
    cross-entropy    -y log p - (1 - y) log(1 - p)

Written so, they hold for an augmented y too.
"""

import numpy as np

from survweight.censoring.response import Response
from survweight.metrics.records import Linearised, Unsupported
from survweight.numerics.arrays import Flags, Floats


def weighted_mean(
    response: Response,
    base: Floats | float = 0.0,
    slope: Floats | float = 1.0,
    members: Flags | None = None,
) -> Linearised:
    """Return the mean of ``base + slope * y``, over all rows or some; NaN if none has weight."""
    share = response.w if members is None else response.w * members
    if not share.any():
        return Linearised(np.nan, np.full(len(share), np.nan))
    share, terms = share / share.sum(), base + slope * response.y
    terms -= (mean := float(share @ terms))
    terms *= share
    share *= slope
    return Linearised(mean, response.influence(terms, share))


def brier(risk: Floats, response: Response) -> Linearised:
    """Return the mean squared error."""
    return weighted_mean(response, risk**2, 1 - 2 * risk)


def scaled_brier(brier: Linearised, observed: Linearised) -> Linearised:
    """Return the share by which the Brier score falls below that of one risk for all."""
    null = observed.value * (1 - observed.value)
    null_influence = (1 - 2 * observed.value) * observed.influence
    ratio = brier.value / null
    return Linearised(1 - ratio, (ratio * null_influence - brier.influence) / null)


def cross_entropy(risk: Floats, response: Response) -> Linearised:
    """Return the mean negative log likelihood."""
    doubtful = in_doubt(risk, response)
    with np.errstate(divide="ignore"):
        without = np.where(doubtful, -np.log1p(-risk), 0)
        return weighted_mean(response, without, np.where(doubtful, -np.log(risk) - without, 0))


def in_doubt(risk: Floats, response: Response) -> Flags:
    """Mark the rows that have weight and an uncertain prediction. No certain one may be wrong."""
    counted, certain = response.ipc > 0, (risk == 0) | (risk == 1)
    if wrong := np.count_nonzero(counted & certain & (np.abs(response.y - risk) > 1e-9)):
        raise Unsupported(f"a risk of exactly 0 or 1 was wrong for {wrong:,} subject(s)")
    return counted & ~certain
