"""Weighted logistic regression."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from survweight.base.checks import check_number
from survweight.base.tables import Block
from survweight.base.tags import saved
from survweight.base.terms import Coding, Term
from survweight.learners.base import Learner, Trained, TrainingSet
from survweight.learners.linear.coefficients import Coefficients, LinearModel
from survweight.learners.linear.estimation import fit_linear
from survweight.learners.linear.predictor import LinearPredictor, split_offset
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import expit, fit_logistic, outcome_worth

_RIDGE_RANGE = (1e-2, 1e6)


@saved("glm-model")
@dataclass(frozen=True, repr=False)
class GLMModel(LinearModel):
    """A fitted logistic regression. `terms` describe the matrix, offsets included."""

    predictor: LinearPredictor
    terms: tuple[Term, ...]
    ridge: float

    @property
    def coefficients(self) -> Coefficients:
        """The log odds ratios."""
        return self.predictor.coefficients

    def risk(self, X: Floats) -> Floats:
        """Return the risk for each row."""
        return expit(self._eta(*split_offset(X, self.terms)))

    def log_odds(self, X: Floats) -> tuple[Floats, Floats]:
        """Return the log odds for each row, and its standard error."""
        X, offset = split_offset(X, self.terms)
        return self._eta(X, offset), self.predictor.standard_error(X)

    def _eta(self, X: Floats, offset: Floats | None) -> Floats:
        eta = self.predictor.eta(X)
        return eta if offset is None else eta + offset

    def describe(self) -> list[Block]:
        """Return the coefficient table."""
        shrunk = f"Ridge penalty {self.ridge:.3g}: the coefficients are shrunk toward zero."
        return [self.coefficients.table(), *([shrunk] if self.ridge else [])]

    def method(self) -> str:
        """Describe the fit for a paper."""
        penalty = f", with a ridge penalty of {self.ridge:.3g} on the standardised coefficients"
        return (
            f"The model was a weighted logistic regression{penalty if self.ridge else ''}. "
            "Standard errors are of the sandwich type."
        )


@saved("glm")
@dataclass(frozen=True)
class GLM(Learner):
    """Logistic regression.

    Parameters
    ----------
    ridge : float or "auto"
        Adds `ridge` times the sum of the squared standardised coefficients to the deviance,
        for many predictors with few events. "auto" maximises the marginal likelihood.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(2_000)
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sbp", cohort, sw.GLM(ridge=5), tau=5)
    >>> list(fit.coef.index)
    ['Intercept', 'age', 'sbp']
    """

    ridge: float | Literal["auto"] = 0.0

    title: ClassVar[str] = "Logistic regression"
    coding: ClassVar[Coding] = "contrasts"
    special_terms: ClassVar[frozenset[str]] = frozenset({"offset"})
    memorises: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not (isinstance(self.ridge, str) and self.ridge == "auto"):
            check_number('ridge, unless "auto",', self.ridge, closed=True)

    def fit(self, training: TrainingSet) -> Trained:
        """Fit the regression."""
        ridge, penalty = 0.0, None
        if self.ridge:
            X, offset = split_offset(training.X, training.terms)
            variances = np.where(np.ptp(X, axis=0) > 0, X.var(axis=0), 0.0)
            ridge = (
                _likeliest_ridge(X, offset, training, variances)
                if self.ridge == "auto"
                else float(self.ridge)
            )
            penalty = np.diag(ridge * variances)
        fit = fit_linear(training, penalty)
        model = GLMModel(fit.predictor, training.terms, ridge)
        return fit.trained(model)


def _likeliest_ridge(
    X: Floats, offset: Floats | None, training: TrainingSet, variances: Floats
) -> float:
    """Iterate ridge = effective df / squared size, the fixed point of the marginal likelihood."""
    known = training.w > 0
    X, y, w = X[known], training.y[known], training.w[known]
    offset = None if offset is None else offset[known]
    worth = outcome_worth(y, w)
    ridge, coef = 10.0, None
    for _ in range(50):
        penalty = np.diag(ridge * variances)
        fit = fit_logistic(X, y, w, offset=offset, penalty=penalty, start=coef, tolerance=1e-3)
        coef = fit.coef
        df = np.diag(solve_symmetric(fit.information + penalty, fit.information))[variances > 0]
        size = max(worth * variances @ coef**2, 1e-300)
        ridge, before = float(np.clip(df.sum() / size, *_RIDGE_RANGE)), ridge
        if abs(ridge / before - 1) < 1e-3:
            break
    return ridge
