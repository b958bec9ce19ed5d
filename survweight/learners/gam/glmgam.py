"""Statsmodels' GLMGam on our basis and weights. Importing this module imports statsmodels."""

from dataclasses import replace
from typing import Any

import numpy as np
from statsmodels.gam import generalized_additive_model as gam
from statsmodels.gam.smooth_basis import GenericSmoothers, UnivariateGenericSmoother
from statsmodels.genmod.families import Binomial

from survweight.learners.gam.design import AdditiveDesign
from survweight.learners.gam.selection import Problem
from survweight.learners.gam.splines import Splines
from survweight.learners.lean_statsmodels import LeanGLM
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.newton import Point
from survweight.terms import column_labels


class CurveSmoother(UnivariateGenericSmoother):
    """One curve. Its `x` is NaN in rows that belong to another level of ``by=``."""

    splines: Splines

    def transform(self, x_new: Floats) -> Floats:
        """Return the basis at new values."""
        return np.nan_to_num(self.splines(x_new))


class LeanGLMGamResults(gam.GLMGamResults):
    """Results whose effective degrees of freedom take no pass over the rows."""

    @property
    def edf(self) -> Floats:
        """The effective degrees of freedom of each coefficient."""
        return 1 - 2 * np.diag(self.normalized_cov_params @ self.model.penal.penalty_matrix())


class LeanGLMGam(gam.GLMGam, LeanGLM):
    """A logistic GLMGam that always honours its weights."""

    _results_class = LeanGLMGamResults

    def _fit_pirls(self, *arguments: Any, weights: Floats | None = None, **options: Any) -> Any:
        """Pass on `var_weights`, which statsmodels would ignore if a user refitted the model."""
        weights = self.var_weights if weights is None else weights
        return super()._fit_pirls(*arguments, weights=weights, **options)


def fit_glmgam(
    design: AdditiveDesign, X: Floats, problem: Problem, sp: Floats, kept: Flags, near: Point
) -> Any:
    """Let GLMGam take the last Newton step, and return its results.

    `X` holds the problem's rows before expansion, and `near` is the likelihood on the `kept`
    columns, so close to the optimum that it is quadratic to rounding error.
    """
    smoothers, alpha = [], []
    for (term, basis), x, penalty in zip(design.curves(), design.inputs(X), sp, strict=True):
        used = slice(None) if kept[term.columns].all() else kept[term.columns]
        columns = problem.X[:, term.columns][:, used]
        if columns.shape[1]:
            roughness = np.diag(problem.roughness[term.columns][used])
            smoother = CurveSmoother(x, columns, None, None, roughness, term.name)
            smoother.col_names = np.array(term.labels)[used].tolist()
            smoother.splines = Splines(basis.knots, basis.values[:, used])
            smoothers.append(smoother)
            alpha.append(penalty / 2)  # it penalises the log likelihood, not the deviance
    ordinary = np.flatnonzero(kept[: design.ordinary_width])
    labels = np.array(column_labels(design.ordinary_terms))[ordinary].tolist()
    model = LeanGLMGam(
        problem.y,
        problem.X.take(ordinary, axis=1) if labels else None,
        GenericSmoothers(np.array([smoother.x for smoother in smoothers]).T, smoothers),
        alpha,
        Binomial(),
        offset=problem.offset,
        var_weights=problem.w,
        hasconst=labels[:1] == ["Intercept"],
    )
    model.exog_names[: len(labels)] = labels
    # Separation can leave the information singular.
    information = near.information + np.diag(1e-14 * np.diag(near.information) + 1e-300)
    model.evaluate = lambda params: replace(
        near, score=near.score - information @ (params - near.coef), information=information
    )
    results = model.fit(
        near.coef, method="newton", tol=np.finfo(float).max, max_start_irls=0, ridge_factor=0
    )
    model.evaluate = None
    return results
