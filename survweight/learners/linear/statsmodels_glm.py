"""The user's own fit as a statsmodels model. Importing this module imports statsmodels.

Statsmodels' Newton method finishes the fit from our starting values. It gets its derivatives
through the `loglike`, `score` and `hessian` that any subclass may supply.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.base.model import LikelihoodModel
from statsmodels.genmod import generalized_linear_model as glm
from statsmodels.genmod.families import Binomial

from survweight.errors import DataError, listing
from survweight.formula.design import check_cells
from survweight.learners.linear.regression import Regression
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.newton import Point
from survweight.numerics.sparse import columns_of, dense


class QuasiBinomial(Binomial):
    """The binomial estimating equations with no likelihood behind them, as in R.

    Weights are not counts, and an augmented outcome is not a share of successes.
    """

    def loglike_obs(self, endog: Floats, *_: Any, **__: Any) -> Floats:
        """Return NaN, and so leave `llf`, `aic` and `bic` undefined."""
        return np.full(len(endog), np.nan)

    def starting_mu(self, y: Floats) -> Floats:
        """Return risks to start from, wherever y lies."""
        return super().starting_mu(np.clip(y, 0, 1))


def family_of(y: Floats, w: Floats, penalised: bool) -> Binomial:
    """Return the binomial family if its likelihood is the one maximised, or else the quasi one."""
    plain = not penalised and (w == 1).all() and ((y == 0) | (y == 1)).all()
    return Binomial() if plain else QuasiBinomial()


def by_name(table: Any, names: list[str]) -> Any:
    """Return the columns `names` of a DataFrame, dict or labelled row. An array stays as it is."""
    if isinstance(table, pd.Series):
        table = table.to_frame() if [table.name] == names else table.to_frame().T
    elif isinstance(table, Mapping):
        table = pd.DataFrame({name: pd.Series(values) for name, values in table.items()})
    elif not isinstance(table, pd.DataFrame):
        return table
    table = table if "Intercept" in table else table.assign(Intercept=1.0)
    if missing := [name for name in names if name not in table]:
        raise DataError(
            f"Statsmodels needs the columns of the model matrix, and these are missing: "
            f"{listing(missing)}. To predict from the original columns, use fit.predict(data)."
        )
    return table[names].astype(float)


class FinishedByStatsmodels(glm.GLM):
    """What our GLM and GAM add to statsmodels' own. The matrix has full rank."""

    evaluate: Callable[[Floats], Point] | None = None

    def initialize(self) -> None:
        """Count the degrees of freedom without a singular value decomposition."""
        self.wnobs, columns = self.exog.shape
        self.df_model, self.df_resid = columns - 1, self.wnobs - columns

    def name_columns(self, labels: list[str]) -> None:
        """Label the coefficients, and mark the intercept, which ``hasconst=False`` did not seek."""
        self.data.xnames = labels
        if labels[0] == "Intercept":
            self.k_constant, self.data.k_constant, self.data.const_idx = 1, 1, 0

    # The one private name that we touch: statsmodels would keep, and pickle, a scratch copy of X.
    _tmp_like_exog = property(
        lambda self: np.empty_like(self.exog), lambda self, _: None, lambda self: None
    )

    def loglike(self, params: Floats, *arguments: Any, **options: Any) -> float:
        """Return the log likelihood."""
        if self.evaluate is None:
            return super().loglike(params, *arguments, **options)
        return -self.evaluate(params).deviance / 2

    def score(self, params: Floats, *arguments: Any, **options: Any) -> Floats:
        """Return its gradient."""
        if self.evaluate is None:
            return super().score(params, *arguments, **options)
        return self.evaluate(params).score

    def hessian(self, params: Floats, *arguments: Any, **options: Any) -> Floats:
        """Return its second derivatives, loaded so that rounding cannot leave them singular."""
        if self.evaluate is None:
            return super().hessian(params, *arguments, **options)
        information = self.evaluate(params).information
        return -information - np.diag(1e-14 * np.diag(information) + 1e-300)

    def finish(self, start: Floats, evaluate: Callable[[Floats], Point]) -> Floats:
        """Return the coefficients after the last Newton step.

        The caller judges convergence, on the log odds. Statsmodels would judge it on the
        coefficients, and so by their units.
        """
        self.evaluate = evaluate
        options = {"disp": False, "ridge_factor": 0, "warn_convergence": False}
        params = LikelihoodModel.fit(self, start, "newton", maxiter=1, **options).params
        self.evaluate = None
        return params

    def results(self, params: Floats, vcov: Floats, converged: bool) -> Any:
        """Return results whose every standard error, test and interval rests on `vcov`."""
        results, wrapper = self.new_results(params, vcov)
        results.cov_type = "IPCW sandwich"
        results.cov_kwds = {"description": "Standard errors allow for the censoring models."}
        results.method, results.fit_history = "newton", {"iteration": 1}
        results.converged, results.mle_retvals = converged, {"converged": converged}
        return wrapper(results)

    def new_results(self, params: Floats, vcov: Floats) -> tuple[Any, type]:
        """Return a results object, and the class that attaches labels to its arrays."""
        return WeightedGLMResults(self, params, vcov, 1.0), glm.GLMResultsWrapper


class WeightedGLM(FinishedByStatsmodels):
    """A logistic GLM on the rows that have weight, under their own labels."""

    @classmethod
    def of(cls, regression: Regression, kept: Flags, penalised: bool) -> Self:
        """Build it on the `kept` columns."""
        X, y, w, index = regression.X, regression.y, regression.w, regression.index
        check_cells(*X.shape)
        model = cls(
            y if index is None else pd.Series(y, index, name="y", copy=False),
            dense(columns_of(X, kept)),
            family=family_of(y, w, penalised),
            offset=regression.offset,
            var_weights=w,
            hasconst=False,
        )
        model.name_columns(regression.labels(kept))
        return model


class HonestResults(glm.GLMResults):
    """Results that offer no deviance for a likelihood-ratio test where there is no likelihood."""

    @property
    def deviance(self) -> float:
        """The deviance, or NaN."""
        return np.nan if isinstance(self.family, QuasiBinomial) else super().deviance

    @property
    def null_deviance(self) -> float:
        """That of the intercept alone, or NaN."""
        return np.nan if isinstance(self.family, QuasiBinomial) else super().null_deviance

    @property
    def llnull(self) -> float:
        """The log likelihood of the intercept alone, or NaN."""
        return np.nan if isinstance(self.family, QuasiBinomial) else super().llnull


class WeightedGLMResults(HonestResults):
    """Results that read new data by column name."""

    def predict(self, exog: Any = None, *arguments: Any, **options: Any) -> Any:
        """Predict from rows of the model matrix."""
        return super().predict(by_name(exog, self.model.exog_names), *arguments, **options)

    def get_prediction(self, exog: Any = None, *arguments: Any, **options: Any) -> Any:
        """Predict with intervals."""
        return super().get_prediction(by_name(exog, self.model.exog_names), *arguments, **options)
