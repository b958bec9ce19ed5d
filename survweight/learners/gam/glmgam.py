"""Statsmodels' GLMGam on our basis and weights. Importing this module imports statsmodels."""

from typing import Any

import numpy as np
import pandas as pd
from statsmodels.gam import generalized_additive_model as gam
from statsmodels.gam.gam_penalties import MultivariateGamPenalty
from statsmodels.gam.smooth_basis import GenericSmoothers, UnivariateGenericSmoother
from statsmodels.genmod.families import Binomial

from survweight.base.terms import column_labels
from survweight.learners.gam.design import AdditiveDesign
from survweight.learners.gam.selection import Problem
from survweight.learners.gam.splines import Splines
from survweight.learners.linear.lean_statsmodels import LeanGLM
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.newton import Point


class CurveSmoother(UnivariateGenericSmoother):
    """One curve. Its `x` is NaN in rows that belong to another level of ``by=``."""

    def __init__(self, name: str, x: Floats, splines: Splines, roughness: Floats) -> None:
        super().__init__(x, np.empty((0, len(roughness))), None, None, np.diag(roughness), name)
        self.splines = splines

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
    """A logistic GLMGam that honours its weights, on a matrix that already holds the bases.

    GLMGam's own constructor would copy that matrix twice and search it three times.
    """

    _results_class = LeanGLMGamResults

    def __init__(
        self, y: Floats, X: pd.DataFrame, curves: list[CurveSmoother], alpha: Floats, **options: Any
    ) -> None:
        smoother = GenericSmoothers(np.array([curve.x for curve in curves]).T, curves)
        first = X.shape[1] - smoother.dim_basis
        penal = MultivariateGamPenalty(smoother, alpha, start_idx=first)
        super(gam.GLMGam, self).__init__(y, X, Binomial(), penal=penal, hasconst=False, **options)
        self.smoother, self.k_smooths, self.alpha = smoother, len(curves), list(alpha)
        self.k_exog_linear, self.exog_linear = first, self.exog[:, :first]
        smoother.basis, smoother.col_names = self.exog[:, first:], list(X.columns[first:])
        for curve in curves:
            curve.basis = self.exog[:, first : first + curve.dim_basis]
            first += curve.dim_basis

    def _fit_pirls(self, *arguments: Any, weights: Floats | None = None, **options: Any) -> Any:
        """Pass on `var_weights`, which statsmodels would ignore if a user refitted the model."""
        weights = self.var_weights if weights is None else weights
        return super()._fit_pirls(*arguments, weights=weights, **options)


def fit_glmgam(
    design: AdditiveDesign,
    X: Floats,
    problem: Problem,
    sp: Floats,
    kept: Flags,
    near: Point,
    worth: float,
) -> Any:
    """Let GLMGam take the last Newton step, and return its results.

    `X` holds the problem's rows before expansion, and `near` is the likelihood on the `kept`
    columns, so close to the optimum that it may be taken as quadratic. The problem's weights were
    scaled by `worth`, and the results are those of the weights as the user knows them.
    """
    curves, alpha = [], []
    for (term, basis), x, penalty in zip(design.curves(), design.inputs(X), sp, strict=True):
        if (used := kept[term.columns]).any():
            splines = Splines(basis.knots, basis.values[:, used])
            curves.append(
                CurveSmoother(term.name, x, splines, problem.roughness[term.columns][used])
            )
            alpha.append(penalty / worth / 2)  # it penalises the log likelihood, not the deviance
    labels = pd.Index(column_labels(design.expanded_terms), dtype=object)
    frame = pd.DataFrame(
        problem.X if kept.all() else problem.X[:, kept], columns=labels[kept], copy=False
    )
    model = LeanGLMGam(
        problem.y,
        frame,
        curves,
        np.array(alpha),
        offset=problem.offset,
        var_weights=problem.w / worth,
    )
    # Separation can leave the information singular.
    information = (near.information + np.diag(1e-14 * np.diag(near.information) + 1e-300)) / worth
    model.evaluate = lambda params: Point(
        params,
        near.deviance / worth,
        near.score / worth - information @ (params - near.coef),
        information,
    )
    options = {"max_start_irls": 0, "ridge_factor": 0, "warn_convergence": False}
    results = model.fit(near.coef, method="newton", maxiter=1, **options)
    model.evaluate = None
    return results
