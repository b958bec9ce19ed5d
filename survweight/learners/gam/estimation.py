"""The coefficients of an additive model and their covariance, once its penalties are known."""

from dataclasses import replace

import numpy as np

from survweight.base.terms import Term
from survweight.learners.base import TrainingSet
from survweight.learners.gam.design import AdditiveDesign
from survweight.learners.gam.selection import Problem, Selection
from survweight.learners.linear.estimation import LinearFit, LinearPredictor, fit_linear
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import LogisticLikelihood


def estimate(
    training: TrainingSet,
    design: AdditiveDesign,
    X: Floats,
    problem: Problem,
    selection: Selection,
    worth: float,
) -> tuple[LinearFit, Floats]:
    """Return the fit, and the information at it. `X` holds the problem's rows before expansion."""
    from survweight.learners.gam.glmgam import fit_glmgam
    from survweight.learners.linear.lean_statsmodels import set_covariance

    penalty, size = problem.penalty(selection.sp), design.width
    kept, point = np.ones(size, bool), selection.point
    if point is not None and selection.residual is not None:
        results = fit_glmgam(design, X, problem, selection.sp, kept, point, worth)
        covariance = np.zeros((size, size))
        if training.score_covariance is not None:
            meat = training.score_covariance(problem.X, selection.residual) + np.diag(penalty)
            bread = solve_symmetric(point.information + np.diag(penalty), np.eye(size))
            covariance = bread @ meat @ bread.T
        valid = np.full(size, training.score_covariance is not None)
        terms, nothing_free = design.expanded_terms, np.zeros((size, 0))
        predictor = LinearPredictor(
            terms, results._results.params, np.zeros(size), covariance, nothing_free, valid
        )
        fit = LinearFit(predictor, (), True, results)
    else:  # the general route, which names aliasing and separation
        fit = fit_linear(_expanded(training, design, worth), np.diag(penalty), selection.start)
        kept = ~np.isnan(fit.predictor.estimate)
        coef, columns = fit.predictor.estimate[kept], problem.X.compress(kept, axis=1)
        point = LogisticLikelihood(columns, problem.y, problem.w, problem.offset).at(coef)
        if kept[design.ordinary_width :].any():
            settled = replace(point, score=penalty[kept] * coef)  # no step is left to take
            results = fit_glmgam(design, X, problem, selection.sp, kept, settled, worth)
            fit = replace(fit, statsmodels=results)
    fit = _without_broken_covariance(fit)
    set_covariance(fit.statsmodels, fit.predictor.coefficients.vcov[np.ix_(kept, kept)])
    fit.statsmodels.mle_retvals.update(converged=fit.converged, warnflag=int(not fit.converged))
    information = np.zeros((size, size))
    information[np.ix_(kept, kept)] = point.information
    return fit, information


def _expanded(training: TrainingSet, design: AdditiveDesign, worth: float) -> TrainingSet:
    """Return the training set with a basis in place of each smooth, and its weights scaled."""
    X, terms = design.expand(training.X), design.expanded_terms
    if any(term.kind == "offset" for term in training.terms):
        X = np.column_stack([X, design.offset(training.X)])
        terms += (Term("offset", "offset", design.width, ("offset",)),)
    return replace(training, X=X, w=worth * training.w, terms=terms)


def _without_broken_covariance(fit: LinearFit) -> LinearFit:
    """Withdraw the standard errors if rounding has left a variance that is not positive."""
    predictor = fit.predictor
    if not (np.diag(predictor.coefficients.vcov) <= 0).any():
        return fit
    size = len(predictor.estimate)
    predictor = replace(predictor, valid=np.zeros(size, bool), undetermined=np.eye(size))
    note = (
        "The fit is too ill-conditioned for standard errors. Look for extreme values in the "
        "variables of the smooths, and take logs of skewed ones."
    )
    return replace(fit, predictor=predictor, notes=(*fit.notes, note))
