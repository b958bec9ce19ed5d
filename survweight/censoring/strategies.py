"""The four ways of treating subjects whose status at tau is unknown."""

import numpy as np

from survweight.censoring.weights import Weights
from survweight.numerics.arrays import Floats

STRATEGIES = {
    "ipcw": "inverse probability of censoring weights",
    "zero": "unknown status counted as no event",
    "discard": "rows of unknown status discarded",
    "split": "unknown status split between event and no event",
}


def apply_strategy(strategy: str, weights: Weights) -> tuple[Floats, Weights]:
    """Return the target and the weights that a learner trains on."""
    outcome = weights.subjects.outcome
    y = outcome.event.astype(float)
    if strategy == "ipcw" or not outcome.unknown.any():
        return y, weights
    if strategy == "discard":
        return y, weights.as_fixed((~outcome.unknown).astype(float))
    if strategy == "split":
        y = np.where(outcome.unknown, _risk_of_those_who_outlast(weights, y), y)
    return y, weights.as_fixed(np.ones(len(y)))


def _risk_of_those_who_outlast(weights: Weights, y: Floats) -> Floats:
    """Return 1 - S(tau) / S(V): the weighted share of events among those followed for longer."""
    backward = weights.subjects.timeline.order[::-1]
    w = Weights.kaplan_meier(weights.subjects).total[backward]
    risk = np.empty(len(y))
    risk[backward] = np.cumsum(w * y[backward]) / np.cumsum(w)
    return risk
