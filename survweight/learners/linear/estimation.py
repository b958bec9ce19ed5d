"""Weighted logistic regression with a quadratic penalty S, and its sandwich covariance.

    b solves   sum of w (y - p) x = S b,   with p = expit(x'b + offset)
    V = A^-1 (M + S / k) A^-1,             with A = sum of w p (1 - p) x x' + S

M is the covariance of the sum, which allows for clusters and for the estimation of w and y
(Blanche, Holt and Scheike 2023). S / k is the Bayesian allowance for the bias of shrinking (Wood
2017, section 6.10), where k is what a unit of weight is worth in subjects.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from survweight.learners.base import Deferred, Model, Trained, TrainingSet
from survweight.learners.linear import identification
from survweight.learners.linear.optimum import Optimum, binomial_information, maximise
from survweight.learners.linear.predictor import LinearPredictor, uncentring
from survweight.learners.linear.regression import Identified, Regression
from survweight.numerics.arrays import Flags, Floats, any_in_row
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import LogisticLikelihood, outcome_worth
from survweight.numerics.newton import Point
from survweight.numerics.sparse import is_sparse

NOT_CONVERGED = (
    "The fit did not converge, so no standard errors are given. Look for extreme values of the "
    "predictors, use fewer terms, or set ridge= in ipcw_glm."
)


@dataclass(frozen=True)
class LinearFit:
    """A linear predictor, with what the user must be told.

    Attributes
    ----------
    statsmodels_model
        The model that took the last step, if it was kept.
    build_model
        Otherwise builds it, with a dense matrix, if it is ever asked for.
    """

    predictor: LinearPredictor
    notes: tuple[str, ...]
    converged: bool
    statsmodels_model: Any = None
    build_model: Callable[[], Any] | None = None

    def trained(self, model: Model) -> Trained:
        """Return a learner's `model` with statsmodels' results, which carry our covariance."""
        has_results = self.statsmodels_model is not None or self.build_model is not None
        results = Deferred(self._results) if has_results else None
        return Trained(model, notes=self.notes, converged=self.converged, statsmodels=results)

    def _results(self) -> Any:
        model = self.statsmodels_model if self.build_model is None else self.build_model()
        coefficients = self.predictor.coefficients
        kept = ~np.isnan(coefficients.estimate)
        params, vcov = coefficients.estimate[kept], coefficients.vcov[np.ix_(kept, kept)]
        return model.results(params, vcov, self.converged)


@dataclass(frozen=True)
class Solution:
    """The coefficients of the kept columns, before they have standard errors."""

    training: TrainingSet
    regression: Regression
    problem: Identified
    optimum: Optimum
    params: Floats
    statsmodels_model: Any

    @classmethod
    def of(
        cls,
        training: TrainingSet,
        penalty: Floats | None = None,
        start: Floats | None = None,
        statsmodels_model: Callable[[Flags], Any] | None = None,
        finished_by_statsmodels: bool = False,
    ) -> Self:
        """Solve the equations; see `fit_linear`. Statsmodels cannot finish a sparse fit."""
        regression = Regression.of(training)
        problem = Identified.of(regression, training, penalty)
        start = problem.centred(start) if start is not None and problem.kept.all() else None
        optimum = maximise(problem.likelihood, problem.penalty, start)
        evaluate = partial(_raw_point, problem, optimum)
        params, model = problem.raw(optimum.coef), None
        if finished_by_statsmodels and not is_sparse(regression.X):
            unlabelled = replace(regression, all_labels=None)
            build = statsmodels_model or partial(_glm, unlabelled, bool(problem.penalty.any()))
            model = build(problem.kept)
            params = model.finish(params, evaluate)
            model = model if statsmodels_model else None  # a GLM is cheap to build again
        elif optimum.is_interior:
            point = evaluate(params)
            params = params + solve_symmetric(point.information, point.score)
        return cls(training, regression, problem, optimum, params, model)

    @cached_property
    def likelihood(self) -> LogisticLikelihood:
        """That of the centred columns, with its residuals at the solution."""
        self.optimum.likelihood.at(self.coef)
        return self.optimum.likelihood

    @cached_property
    def coef(self) -> Floats:
        """The coefficients of the centred columns."""
        return self.problem.centred(self.params)

    def fit(self, meat: Floats | None, repeats: int = 1) -> LinearFit:
        """Add the errors that follow from M, if given. A subject has up to `repeats` rows."""
        regression, problem, optimum = self.regression, self.problem, self.optimum
        if meat is None:
            return assemble(self.training, regression, problem, optimum, self.params, None)
        if penalised := bool(problem.penalty.any()):
            meat = meat + problem.penalty * repeats / outcome_worth(regression.y, regression.w)
        bread = binomial_information(self.likelihood, self.coef) + problem.penalty
        covariance = sandwich(bread, meat, optimum.determined)
        fit = assemble(self.training, regression, problem, optimum, self.params, covariance)
        if self.statsmodels_model is None:
            return replace(fit, build_model=partial(_glm, regression, penalised, problem.kept))
        return replace(fit, statsmodels_model=self.statsmodels_model)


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
    covariance = training.score_covariance
    solution = Solution.of(training, penalty, start, statsmodels_model, covariance is not None)
    if covariance is None:
        return solution.fit(None)
    return solution.fit(covariance(solution.likelihood.X, solution.likelihood.residual))


def _glm(regression: Regression, penalised: bool, kept: Flags) -> Any:
    from survweight.learners.linear.statsmodels_glm import WeightedGLM

    return WeightedGLM.of(regression, kept, penalised)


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
        score = score + centre * score[0]  # the chain rule, through `uncentring(-centre)`
        information += np.outer(centre, information[0])
        information += np.outer(information[:, 0], centre)
    return Point(params, point.deviance, score, information)
