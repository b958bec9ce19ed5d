"""Weighted logistic regression with a quadratic penalty S, and its sandwich covariance.

    b solves   sum of w (y - p) x = S b,   with p = expit(x'b + offset)
    V = A^-1 (M + S / k) A^-1,             with A = sum of w p (1 - p) x x' + S

M is the covariance of the sum, which allows for clusters and for the estimation of w and y
(Blanche, Holt and Scheike 2023). S / k is the Bayesian allowance for the bias of shrinking (Wood
2017, section 6.10), where k is what a unit of weight is worth in subjects.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from survweight.learners.base import Model, Trained, TrainingSet
from survweight.learners.linear import identification
from survweight.learners.linear.optimum import Optimum, binomial_information, maximise
from survweight.learners.linear.predictor import LinearPredictor, uncentring
from survweight.learners.linear.regression import Identified, Regression
from survweight.numerics.arrays import Flags, Floats, any_in_row
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import outcome_worth
from survweight.numerics.newton import Point

NOT_CONVERGED = (
    "The fit did not converge, so no standard errors are given. Look for extreme values of the "
    "predictors, use fewer terms, or set ridge= in ipcw_glm."
)


@dataclass(frozen=True)
class LinearFit:
    """A linear predictor, with what the user must be told, and the statsmodels model if any."""

    predictor: LinearPredictor
    notes: tuple[str, ...]
    converged: bool
    statsmodels_model: Any = None

    def trained(self, model: Model) -> Trained:
        """Return a learner's `model` with statsmodels' results, which carry our covariance."""
        results = None
        if self.statsmodels_model is not None:
            coefficients = self.predictor.coefficients
            kept = ~np.isnan(coefficients.estimate)
            params, vcov = coefficients.estimate[kept], coefficients.vcov[np.ix_(kept, kept)]
            results = self.statsmodels_model.results(params, vcov, self.converged)
        return Trained(model, notes=self.notes, converged=self.converged, statsmodels=results)


def fit_linear(
    training: TrainingSet,
    penalty: Floats | None = None,
    start: Floats | None = None,
    statsmodels_model: Callable[[Flags], Any] | None = None,
) -> LinearFit:
    """Fit the model. If standard errors are wanted, statsmodels takes the last step.

    `penalty` must leave the intercept alone. ``statsmodels_model(kept)`` builds the model on the
    columns that are not aliased; the default is a GLM.
    """
    regression = Regression.of(training)
    problem = Identified.of(regression, training, penalty)
    start = problem.centred(start) if start is not None and problem.kept.all() else None
    optimum = maximise(problem.likelihood, problem.penalty, start)
    evaluate = partial(_raw_point, problem, optimum)
    params = problem.raw(optimum.coef)
    if training.score_covariance is None:
        if optimum.is_interior:
            point = evaluate(params)
            params = params + solve_symmetric(point.information, point.score)
        return assemble(training, regression, problem, optimum, params, None)

    from survweight.learners.linear.statsmodels_glm import WeightedGLM

    if statsmodels_model is None:
        model = WeightedGLM.of(regression, problem.kept, penalised=problem.penalty.any())
    else:
        model = statsmodels_model(problem.kept)
    params = model.finish(params, evaluate)
    coef, likelihood = problem.centred(params), optimum.likelihood
    likelihood.at(coef)  # for its residuals
    meat = training.score_covariance(likelihood.X, likelihood.residual)
    if problem.penalty.any():
        meat = meat + problem.penalty / outcome_worth(regression.y, regression.w)
    bread = binomial_information(likelihood, coef) + problem.penalty
    covariance = sandwich(bread, meat, optimum.determined)
    fit = assemble(training, regression, problem, optimum, params, covariance)
    return replace(fit, statsmodels_model=model)


def sandwich(bread: Floats, meat: Floats, determined: Flags | None = None) -> Floats:
    """Return bread^-1 meat bread^-1 on the `determined` columns, and 0 on the others."""
    determined = np.ones(len(bread), bool) if determined is None else determined
    inner, covariance = np.ix_(determined, determined), np.zeros(bread.shape)
    half = solve_symmetric(bread[inner], meat[inner])
    covariance[inner] = solve_symmetric(bread[inner], half.T)
    return (covariance + covariance.T) / 2


def assemble(
    training: TrainingSet,
    regression: Regression,
    problem: Identified,
    optimum: Optimum,
    params: Floats,
    covariance: Floats | None,
) -> LinearFit:
    """Put the kept columns' results back among all the columns, and say which have no error."""
    kept, free, valid, notes = problem.kept, problem.free, problem.valid, problem.notes
    size = len(kept)
    if not optimum.converged:
        valid, free, notes = np.zeros(size, bool), np.eye(size), (*notes, NOT_CONVERGED)
    elif optimum.runaway.size:
        runaway = np.zeros((size, optimum.runaway.shape[1]))
        runaway[kept] = identification.without_noise(
            uncentring(problem.centre[kept]), optimum.runaway
        )
        lost = any_in_row(runaway)
        free, valid = np.hstack([free, runaway]), valid & ~lost
        notes += (identification.separation_note(training, regression.terms, lost),)
    estimate, whole = np.full(size, np.nan), np.zeros((size, size))
    estimate[kept] = params
    if covariance is None:
        valid = np.zeros(size, bool)
    else:
        whole[np.ix_(kept, kept)] = covariance
    predictor = LinearPredictor(regression.terms, estimate, problem.centre, whole, free, valid)
    return LinearFit(predictor, notes, optimum.converged)


def _raw_point(problem: Identified, optimum: Optimum, params: Floats) -> Point:
    """Return the penalised likelihood as a function of the raw columns' coefficients."""
    centre, point = problem.centre[problem.kept], optimum.likelihood.at(problem.centred(params))
    score = point.score - problem.penalty @ point.coef
    information = point.information + problem.penalty
    if not optimum.is_interior:  # no step is left to take
        score, information = np.zeros(len(params)), np.eye(len(params))
    elif centre.any():
        recentre = uncentring(-centre)
        score, information = recentre.T @ score, recentre.T @ information @ recentre
    return Point(params, point.deviance, score, information)
