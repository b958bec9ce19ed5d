"""Newton's method for the weighted, optionally penalised, logistic likelihood."""

from dataclasses import dataclass

import numpy as np
import scipy

from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import weighted_gram


@dataclass(frozen=True)
class LogisticFit:
    """The optimum. `information` and `deviance` leave out the penalty."""

    coef: Floats
    information: Floats
    deviance: float
    converged: bool


def expit(eta: Floats) -> Floats:
    """Return the risk for a linear predictor."""
    return scipy.special.expit(eta)


def fit_logistic(
    X: Floats,
    y: Floats,
    w: Floats,
    *,
    offset: Floats | None = None,
    penalty: Floats | None = None,
    start: Floats | None = None,
) -> LogisticFit:
    """Minimise deviance + coef' penalty coef, for X of full rank and y in [0, 1]."""
    S = np.zeros((X.shape[1],) * 2) if penalty is None else penalty
    coef = np.zeros(X.shape[1]) if start is None else start
    base = 0.0 if offset is None else offset

    def deviance(b: Floats) -> float:
        eta = X @ b + base
        return float(2 * w @ (np.logaddexp(0, eta) - y * eta))

    for _ in range(30):
        p = expit(X @ coef + base)
        information = weighted_gram(X, w * p * (1 - p))
        step = np.linalg.lstsq(information + S, X.T @ (w * (y - p)) - S @ coef)[0]
        before = deviance(coef) + coef @ S @ coef
        while deviance(coef + step) + (coef + step) @ S @ (coef + step) > before * (1 + 1e-12):
            step = step / 2
        coef = coef + step
        if np.abs(X @ step).max() < 1e-8:
            return LogisticFit(coef, information, deviance(coef), True)
    return LogisticFit(coef, information, deviance(coef), False)
