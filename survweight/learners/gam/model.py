"""A fitted generalised additive model."""

from dataclasses import dataclass

import numpy as np

from survweight.base.checks import check_choice
from survweight.base.parallel import row_blocks
from survweight.base.tables import P_VALUE, Block, Table
from survweight.base.tags import saved
from survweight.learners.gam.design import AdditiveDesign
from survweight.learners.linear.coefficients import Coefficients, LinearModel
from survweight.learners.linear.predictor import LinearPredictor
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit
from survweight.numerics.sparse import Matrix

_BLOCK_CELLS = 1 << 19
_HOW_CHOSEN = {
    "reml": "chosen by restricted maximum likelihood",
    "aic": "chosen by weighted AIC",
    "fixed": "fixed in advance",
}
_SHRUNK = (
    "All terms were shrunk toward zero as far as the number of events called for; intervals "
    "allow for the choice of the penalties."
)
_GUARDED = (
    " Each penalty had a prior whose weight fell as events accrued, and each curve levelled off "
    "beyond the most extreme values of its variable."
)


@saved("curve")
@dataclass(frozen=True)
class Curve:
    """One fitted smooth function, and the test that it is zero everywhere.

    `sp` is its smoothing parameter and `edf` its effective degrees of freedom. `df`, those of
    the test, are a little larger to allow for the bias of smoothing.
    """

    name: str
    sp: float
    edf: float
    df: float
    chisq: float
    pvalue: float


@saved("gam-model")
@dataclass(frozen=True, repr=False)
class GAMModel(LinearModel):
    """A fitted additive model. `criterion` is "reml", "aic" or "fixed".

    If it is `shrunk`, the curves' straight lines and the ordinary terms were penalised too.
    """

    design: AdditiveDesign
    predictor: LinearPredictor
    curves: tuple[Curve, ...]
    criterion: str
    shrunk: bool = False

    @property
    def coefficients(self) -> Coefficients:
        """The log odds ratios of the ordinary terms, then the coefficients of each basis."""
        return self.predictor.coefficients

    def risk(self, X: Matrix) -> Floats:
        """Return the risk for each row."""
        return expit(self._eta(X))

    def log_odds(self, X: Matrix) -> tuple[Floats, Floats]:
        """Return the log odds for each row, and its standard error."""
        se = np.empty(X.shape[0])
        for rows in row_blocks(len(se), _BLOCK_CELLS // self.design.width + 1):
            se[rows] = self.predictor.standard_error(self.design.expand(X[rows]))
        return self._eta(X), se

    def _eta(self, X: Matrix) -> Floats:
        return self.design.eta(X, np.nan_to_num(self.predictor.estimate))

    def effect(self, name: str, x: Floats | None = None) -> tuple[Floats, Floats, Floats]:
        """Return `x`, the curve `name` at `x` on the logit scale, and its standard error.

        A smooth averages 0 over the training rows of known status. By default `x` is 200 points
        between its outer knots.
        """
        curves = {term.name: (term, basis) for term, basis in self.design.curves}
        check_choice("name", name, curves)
        term, basis = curves[name]
        x = np.linspace(basis.knots[0], basis.knots[-1], 200) if x is None else np.asarray(x, float)
        columns, coefficients = basis(x), self.coefficients
        vcov = coefficients.vcov[term.columns, term.columns]
        aliased = np.isnan(coefficients.estimate[term.columns])
        vcov[aliased] = vcov[:, aliased] = np.nan if aliased.all() else 0
        variance = np.einsum("ij,ij->i", columns @ vcov, columns)
        curve = columns @ np.nan_to_num(coefficients.estimate[term.columns])
        return x, curve, np.sqrt(np.maximum(variance, 0))

    def term_tests(self) -> Table:
        """Return a Wald test of each ordinary term and of each curve."""
        ordinary = self._ordinary().term_tests().columns
        fields = {"term": "name", "df": "df", "chisq": "chisq", "pvalue": "pvalue"}
        columns = {
            column: [*ordinary[column], *(getattr(curve, field) for curve in self.curves)]
            for column, field in fields.items()
        }
        return Table(columns, formats={"df": ".3g"})

    def smooth_table(self) -> Table:
        """Return the size, smoothing parameter and test of each curve."""
        columns: dict[str, list] = {
            "smooth": [curve.name for curve in self.curves],
            "k": [len(basis.knots) for _, basis in self.design.curves],
        }
        for field in ("sp", "edf", "df", "chisq", "pvalue"):
            columns[field] = [getattr(curve, field) for curve in self.curves]
        formats = {"sp": ".3g", "edf": ".2f", "df": ".2f", "chisq": ".2f", "pvalue": P_VALUE}
        return Table(columns, formats=formats)

    def describe(self) -> list[Block]:
        """Return the ordinary coefficients and the smooths."""
        blocks: list[Block] = [self._ordinary().table()] if self.design.ordinary_terms else []
        if self.curves:
            blocks += [self.smooth_table(), f"Penalties were {_HOW_CHOSEN[self.criterion]}."]
        return [*blocks, _SHRUNK] if self.shrunk else blocks

    def method(self) -> str:
        """Describe the fit for a paper."""
        smooths = (
            " Smooth terms were penalised cubic regression splines, with penalties "
            f"{_HOW_CHOSEN[self.criterion]}."
        )
        if any(basis.flat for basis in self.design.bases):
            smooths += _GUARDED
        return (
            "The model was a weighted generalised additive model with a logit link."
            f"{smooths if self.curves else ''}{f' {_SHRUNK}' if self.shrunk else ''} "
            "Standard errors are of the sandwich type."
        )

    def _ordinary(self) -> Coefficients:
        every, first = self.coefficients, slice(self.design.ordinary_width)
        return Coefficients(
            self.design.ordinary_terms, every.estimate[first], every.vcov[first, first]
        )
