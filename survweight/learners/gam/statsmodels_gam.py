"""The user's own GAM as a statsmodels GLMGam. Importing this module imports statsmodels."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.gam import generalized_additive_model as gam
from statsmodels.gam.smooth_basis import GenericSmoothers, UnivariateGenericSmoother

from survweight.base.terms import Term, column_labels
from survweight.formula.design import check_cells
from survweight.learners.gam.design import AdditiveDesign
from survweight.learners.gam.splines import Splines
from survweight.learners.linear.regression import Regression
from survweight.learners.linear.statsmodels_glm import (
    FinishedByStatsmodels,
    HonestResults,
    by_name,
    family_of,
)
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.sparse import Matrix, columns_of, dense


class CurveSmoother(UnivariateGenericSmoother):
    """One curve. Its `x` is NaN in rows that belong to another level of ``by=``.

    Its `basis` is empty until the model points it at its own matrix, which saves a copy.
    """

    def __init__(self, name: str, x: Floats, splines: Splines, penalty: Floats) -> None:
        super().__init__(x, np.empty((0, len(penalty))), None, None, np.diag(penalty), name)
        self.splines = splines

    def transform(self, x_new: Floats) -> Floats:
        """Return the basis at new values."""
        return np.nan_to_num(self.splines(x_new))


class DiagonalPenalty:
    """The penalty of a GLMGam, on the ordinary coefficients as well as the curves'.

    It is taken from the log likelihood, so it is half of that on the deviance.
    """

    def __init__(self, on_deviance: Floats) -> None:
        self.weights = on_deviance / 2

    def func(self, params: Floats) -> float:
        """Return its value."""
        return float(self.weights @ params**2)

    def deriv(self, params: Floats) -> Floats:
        """Return its gradient."""
        return 2 * self.weights * params

    def deriv2(self, params: Floats) -> Floats:
        """Return its second derivatives."""
        return np.diag(2 * self.weights)

    def penalty_matrix(self, alpha: Any = None) -> Floats:
        """Return the matrix of the quadratic form, which already holds each `alpha`."""
        return np.diag(self.weights)


class WeightedGAM(FinishedByStatsmodels, gam.GLMGam):
    """A logistic GLMGam on our bases, which honours its weights."""

    edf: Floats | None
    named = False

    @property
    def exog_names(self) -> list[str]:
        """The columns' labels. Asked for them sooner, statsmodels would search every column."""
        return self.data.xnames if self.named else []

    @classmethod
    def of(
        cls,
        rows: Regression,
        design: AdditiveDesign,
        expanded: Matrix,
        penalty: Floats,
        kept: Flags,
    ) -> Self:
        """Build it on the `kept` columns of the `expanded` matrix, with a `penalty` on each."""
        curves = []
        for (term, basis), x in zip(design.curves, design.inputs(rows.X), strict=True):
            if (used := kept[term.columns]).any():
                splines = replace(basis, values=basis.values[:, used])
                curves.append(
                    CurveSmoother(_input_name(term), x, splines, penalty[term.columns][used])
                )
        check_cells(*expanded.shape)
        expanded = dense(columns_of(expanded, kept))
        first = np.count_nonzero(kept[: design.ordinary_width])
        smoother = GenericSmoothers(np.array([curve.x for curve in curves]).T, curves)
        smoother.basis = (
            expanded  # GLMGam would copy the two parts into one matrix, so it gets all as one
        )
        model = cls(
            pd.Series(rows.y, rows.index, name="y", copy=False),
            None,
            smoother,
            alpha=0.5,
            family=family_of(rows.y, rows.w, penalised=False),
            offset=rows.offset,
            var_weights=rows.w,
            hasconst=False,
        )
        model.name_columns(np.array(column_labels(design.expanded_terms))[kept].tolist())
        model.named = True
        model.k_exog_linear, model.exog_linear = first, model.exog[:, :first]
        model.penal = DiagonalPenalty(penalty[kept])
        smoother.variable_names = [curve.variable_name for curve in curves]
        smoother.basis, smoother.col_names = model.exog[:, first:], model.exog_names[first:]
        for curve, mask in zip(curves, smoother.mask, strict=True):
            start = int(mask.argmax())
            curve.basis = smoother.basis[:, start : start + curve.dim_basis]
        return model

    def fit(self, *arguments: Any, **options: Any) -> Any:
        """Refit. GLMGam's own iteration ignores `var_weights` unless it is handed them."""
        if options.get("method", "pirls").lower() in ("pirls", "irls"):
            options.setdefault("weights", self.var_weights)
        return super().fit(*arguments, **options)

    def new_results(self, params: Floats, vcov: Floats) -> tuple[Any, type]:
        """Return a results object, and the class that attaches labels to its arrays."""
        return WeightedGAMResults(self, params, vcov, 1.0), gam.GLMGamResultsWrapper


class WeightedGAMResults(HonestResults, gam.GLMGamResults):
    """Results that read new data by column name."""

    @property
    def edf(self) -> Floats:
        """The effective degrees of freedom of each coefficient."""
        return self.model.edf

    def predict(self, exog: Any = None, exog_smooth: Any = None, **options: Any) -> Any:
        """Predict from the ordinary columns of the model matrix, and each curve's variable."""
        risk = super().predict(*self._by_name(exog, exog_smooth), **options)
        tables = [table for table in (exog, exog_smooth) if isinstance(table, pd.DataFrame)]
        return pd.Series(np.asarray(risk), tables[0].index) if tables else risk

    def get_prediction(self, exog: Any = None, exog_smooth: Any = None, **options: Any) -> Any:
        """Predict with intervals."""
        return super().get_prediction(*self._by_name(exog, exog_smooth), **options)

    def _by_name(self, exog: Any, exog_smooth: Any) -> tuple[Any, Any]:
        names = self.model.exog_names
        exog = by_name(exog, names if exog_smooth is None else names[: self.model.k_exog_linear])
        return exog, by_name(exog_smooth, self.model.smoother.variable_names)


def _input_name(curve: Term) -> str:
    """Return the column of which a curve is a plain smooth, or else the curve's own name."""
    plain = len(curve.variables) == 1 and curve.name.startswith(
        (f"s({curve.variables[0]})", f"s({curve.variables[0]},")
    )
    return curve.variables[0] if plain else curve.name
