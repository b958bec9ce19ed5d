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
from survweight.numerics.logistic import LogisticLikelihood, outcome_worth
from survweight.numerics.sparse import column_moments


def ridge_penalty(training: TrainingSet, ridge: float | Literal["auto"]) -> tuple[float, Floats]:
    """Return the ridge used, and the penalty on the square of each coefficient."""
    width = sum(len(term.labels) for term in training.terms if term.kind != "offset")
    if not ridge:
        return 0.0, np.zeros(width)
    variances = column_moments(training.X)[1][:width]
    if ridge == "auto":
        rows = Regression.of(training)
        likelihood = LogisticLikelihood(rows.X, rows.y, rows.w, rows.offset)
        ridge = likeliest_ridge(likelihood, variances, outcome_worth(rows.y, rows.w))[0]
    return float(ridge), ridge * variances


def likeliest_ridge(
    likelihood: LogisticLikelihood,
    variances: Floats,
    worth: float = 1.0,
    *,
    fixed: Floats | float = 0.0,
    prior: tuple[float, float] = (0.0, 1.0),
    bounds: tuple[float, float] = (1e-2, 1e6),
    tolerance: float = 1e-3,
) -> tuple[float, Floats]:
    """Return the ridge, and coefficients near its own. Each may bear a `fixed` penalty too.

    `prior` holds a number of imagined coefficients, and the square of each.
    """
    ridge, coef, (imagined, square) = 10.0, None, prior
    for _ in range(50):
        penalty = np.diag(ridge * variances + fixed)
        ascent = likelihood.maximise(penalty, coef, tolerance)
        coef, information = ascent.coef, ascent.point.information
        df = np.diag(solve_symmetric(information + penalty, information))[variances > 0]
        size = max(worth * variances @ coef**2 + imagined * square, 1e-300)
        ridge, before = float(np.clip((df.sum() + imagined) / size, *bounds)), ridge
        if abs(ridge / before - 1) < tolerance:
            break
    return ridge, ascent.coef
