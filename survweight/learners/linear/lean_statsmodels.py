"""Statsmodels' GLM, relieved of its slow steps. Importing this module imports statsmodels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.genmod.families import Binomial
from statsmodels.genmod.generalized_linear_model import GLM

from survweight.numerics.arrays import Floats
from survweight.numerics.newton import Point


class LeanGLM(GLM):
    """A logistic GLM of full rank that takes its derivatives from `evaluate` while fitting."""

    evaluate: Callable[[Floats], Point] | None = None

    def initialize(self) -> None:
        """Count the degrees of freedom without a singular value decomposition.

        Pass ``hasconst=False``, which spares statsmodels its search for the intercept.
        """
        if self.data.xnames[0] == "Intercept":
            self.k_constant, self.data.k_constant, self.data.const_idx = 1, 1, 0
        self.wnobs, columns = self.exog.shape
        self.df_model, self.df_resid = columns - 1, self.wnobs - columns

    @property
    def _tmp_like_exog(self) -> Floats:
        """Scratch space, made on demand: statsmodels would keep and pickle it."""
        return np.empty_like(self.exog)

    @_tmp_like_exog.setter
    def _tmp_like_exog(self, _: Floats) -> None:
        pass

    @_tmp_like_exog.deleter
    def _tmp_like_exog(self) -> None:
        pass

    def loglike(self, params: Floats, scale: float | None = None) -> float:
        """Return the log likelihood."""
        if self.evaluate is None:
            return super().loglike(params, scale)
        return -self.evaluate(params).deviance / 2

    def score(self, params: Floats, scale: float | None = None) -> Floats:
        """Return its gradient."""
        return self.evaluate(params).score if self.evaluate else super().score(params, scale)

    def hessian(self, params: Floats, scale: float | None = None, observed: Any = None) -> Floats:
        """Return its second derivatives."""
        if self.evaluate is None:
            return super().hessian(params, scale, observed)
        return -self.evaluate(params).information

    def predict(self, params: Floats, *arguments: Any, **options: Any) -> Any:
        """Predict, except while fitting, when the result is used only for a scale that is 1."""
        return None if self.evaluate else super().predict(params, *arguments, **options)


def fit_glm(
    X: Floats,
    y: Floats,
    w: Floats,
    offset: Floats | None,
    labels: list[str],
    evaluate: Callable[[Floats], Point],
    start: Floats,
    converged: bool,
) -> Any:
    """Let statsmodels take the last Newton step from `start`, and return its results."""
    model = LeanGLM(
        y,
        pd.DataFrame(X, columns=pd.Index(labels, dtype=object), copy=False),
        family=Binomial(),
        offset=offset,
        var_weights=w,
        hasconst=False,
    )
    model.evaluate = evaluate
    # The caller judges convergence, on the linear predictor. Statsmodels would judge it on the
    # coefficients, and so by their units.
    results = model.fit(start, method="newton", maxiter=1, ridge_factor=0, warn_convergence=False)
    results.mle_retvals.update(converged=converged, warnflag=int(not converged))
    model.evaluate = None
    return results


def set_covariance(results: Any, vcov: Floats) -> None:
    """Make `vcov` the source of every standard error, test and interval of `results`."""
    inner = results._results
    inner.cov_params_default = vcov
    inner.cov_type = "IPCW sandwich"
    inner.cov_kwds = {"description": "Standard errors allow for the estimated censoring weights."}
