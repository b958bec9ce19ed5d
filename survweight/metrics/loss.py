"""Weighted means at tau: the observed risk, the Brier score and cross-entropy."""

import numpy as np

from survweight.censoring.weights import Weights
from survweight.metrics.records import Linearised, Unsupported
from survweight.numerics.arrays import Flags, Floats


def weighted_mean(values: Floats | Flags, weights: Weights) -> Linearised:
    """Return the mean of something that is known only where status is."""
    share = weights.total / weights.total.sum()
    mean = float(share @ values)
    return Linearised(mean, weights.influence(share * (values - mean)))


def brier(risk: Floats, weights: Weights) -> Linearised:
    """Return the mean squared error."""
    return weighted_mean((weights.subjects.outcome.event - risk) ** 2, weights)


def scaled_brier(brier: Linearised, observed: Linearised) -> Linearised:
    """Return the share by which the Brier score falls below that of one risk for all."""
    null = observed.value * (1 - observed.value)
    null_influence = (1 - 2 * observed.value) * observed.influence
    ratio = brier.value / null
    return Linearised(1 - ratio, (ratio * null_influence - brier.influence) / null)


def cross_entropy(risk: Floats, weights: Weights) -> Linearised:
    """Return the mean negative log likelihood."""
    return weighted_mean(-np.log(chance_of_outcome(risk, weights)), weights)


def chance_of_outcome(risk: Floats, weights: Weights) -> Floats:
    """Return the chance given to what happened, or 1 where that is unknown. None may be 0."""
    chance = np.where(weights.subjects.outcome.event, risk, 1 - risk * (weights.ipc > 0))
    if impossible := np.count_nonzero(chance == 0):
        raise Unsupported(f"a risk of exactly 0 or 1 was wrong for {impossible:,} subject(s)")
    return chance
