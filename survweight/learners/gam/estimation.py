"""The coefficients of an additive model and their covariance, once its penalties are known.

They are those of `linear.estimation`, with each curve's basis as columns and a diagonal penalty.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from survweight.base.terms import Term
from survweight.learners.base import TrainingSet
from survweight.learners.gam.design import AdditiveDesign
from survweight.learners.gam.selection import Selection, SmoothingProblem
from survweight.learners.linear.estimation import LinearFit, fit_linear, sandwich
from survweight.learners.linear.optimum import binomial_information
from survweight.learners.linear.predictor import LinearPredictor, uncentring
from survweight.learners.linear.regression import Regression
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import LogisticLikelihood
from survweight.numerics.newton import Point
from survweight.numerics.sparse import Matrix, is_sparse, less_centre, side_by_side


def estimate(
    training: TrainingSet,
    rows: Regression,
    design: AdditiveDesign,
    problem: SmoothingProblem,
    selection: Selection,
) -> tuple[LinearFit, Floats, Floats]:
    """Return the fit, the information I in its centred columns, and (I + penalty)^-1 I.

    `rows` are not expanded.
    """
    penalty, size = problem.penalty(selection.sp), design.width
    worth = problem.w.sum() / rows.w.sum()
    inference = training.score_covariance is not None
    build = partial(_statsmodels_model, rows, design, problem.X, penalty / worth)
    if selection.point is not None and selection.residual is not None:
        information = selection.point.information
        model = build(np.ones(size, bool)) if inference and not is_sparse(rows.X) else None
        params = _last_step(selection.point, penalty, model)
        covariance: Floats = np.zeros((size, size))
        if training.score_covariance is not None:
            meat = training.score_covariance(problem.X, selection.residual) + np.diag(penalty)
            covariance = sandwich(information + np.diag(penalty), meat)
        valid, nothing_free = np.full(size, inference), np.zeros((size, 0))
        predictor = LinearPredictor(
            design.expanded_terms, params, np.zeros(size), covariance, nothing_free, valid
        )
        fit = LinearFit(predictor, (), True, model)
    else:  # the general route, which names aliasing and separation
        expanded = _expanded(training, design)
        fit = fit_linear(expanded, np.diag(penalty / worth), selection.start, build)
        centre, kept = fit.predictor.centre, ~np.isnan(fit.predictor.estimate)
        likelihood = LogisticLikelihood(
            less_centre(problem.X, centre), problem.y, problem.w, problem.offset
        )
        coef = uncentring(-centre) @ np.nan_to_num(fit.predictor.estimate)
        information = binomial_information(likelihood, coef)
        information = information * np.outer(kept, kept)
    influence = solve_symmetric(information + np.diag(penalty), information)
    kept = ~np.isnan(fit.predictor.estimate)
    if fit.statsmodels_model is not None:
        fit.statsmodels_model.edf = np.diag(influence)[kept]
    elif inference:  # statsmodels needs a dense matrix, so it waits until it is asked for
        fit = replace(fit, build_model=partial(build, kept, np.diag(influence)[kept]))
    return _without_broken_covariance(fit), information, influence


def _last_step(near: Point, penalty: Floats, model: Any) -> Floats:
    """Return the optimum, from so `near` it that the likelihood may be taken as quadratic."""
    score, information = near.score - penalty * near.coef, near.information + np.diag(penalty)
    if model is None:
        return near.coef + solve_symmetric(information, score)

    def evaluate(params: Floats) -> Point:
        return Point(params, near.deviance, score - information @ (params - near.coef), information)

    return model.finish(near.coef, evaluate)


def _statsmodels_model(
    rows: Regression,
    design: AdditiveDesign,
    expanded: Matrix,
    penalty: Floats,
    kept: Flags,
    edf: Floats | None = None,
) -> Any:
    """Return a GLMGam or, since that needs a curve, perhaps a GLM."""
    from survweight.learners.gam.statsmodels_gam import WeightedGAM
    from survweight.learners.linear.statsmodels_glm import WeightedGLM

    if kept[design.ordinary_width :].any():
        model = WeightedGAM.of(rows, design, expanded, penalty, kept)
        model.edf = edf
        return model
    return WeightedGLM.of(
        replace(rows, terms=design.expanded_terms, X=expanded), kept, bool(penalty.any())
    )


def _expanded(training: TrainingSet, design: AdditiveDesign) -> TrainingSet:
    """Return the training set with a basis in place of each smooth."""
    X, terms = design.expand(training.X), design.expanded_terms
    if any(term.kind == "offset" for term in training.terms):
        X = side_by_side([X, design.offset(training.X)[:, None]])
        terms += (Term("offset", "offset", design.width, ("offset",)),)
    return replace(training, X=X, terms=terms)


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
