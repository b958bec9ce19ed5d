"""The ridge penalty on standardised coefficients, and its size by marginal likelihood.

The penalty, ridge * sum of var(x) b^2, is that of a normal prior. The marginal likelihood is
stationary where ridge = effective df / (k sum of var(x) b^2) (MacKay 1992), with k what a unit of
weight is worth in subjects.
"""

from typing import Literal

import numpy as np

from survweight.learners.base import TrainingSet
from survweight.learners.linear.regression import Regression
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import fit_logistic, outcome_worth
from survweight.numerics.sparse import column_moments

_RANGE = (1e-2, 1e6)


def ridge_penalty(training: TrainingSet, ridge: float | Literal["auto"]) -> tuple[float, Floats]:
    """Return the ridge used, and the penalty on the square of each coefficient."""
    width = sum(len(term.labels) for term in training.terms if term.kind != "offset")
    if not ridge:
        return 0.0, np.zeros(width)
    variances = column_moments(training.X)[1][:width]
    size = _likeliest(Regression.of(training), variances) if ridge == "auto" else float(ridge)
    return size, size * variances


def _likeliest(rows: Regression, variances: Floats) -> float:
    worth = outcome_worth(rows.y, rows.w)
    ridge, coef = 10.0, None
    for _ in range(50):
        penalty = np.diag(ridge * variances)
        fit = fit_logistic(
            rows.X, rows.y, rows.w, offset=rows.offset, penalty=penalty, start=coef, tolerance=1e-3
        )
        coef = fit.coef
        df = np.diag(solve_symmetric(fit.information + penalty, fit.information))[variances > 0]
        size = max(worth * variances @ coef**2, 1e-300)
        ridge, before = float(np.clip(df.sum() / size, *_RANGE)), ridge
        if abs(ridge / before - 1) < 1e-3:
            break
    return ridge
