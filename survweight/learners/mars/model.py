"""A fitted MARS model."""

from dataclasses import dataclass

import numpy as np

from survweight.base.parallel import row_blocks
from survweight.base.tables import Block, Table
from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.errors import listing
from survweight.learners.base import Model
from survweight.learners.mars.basis import PieceProduct, evaluate, product_label
from survweight.learners.outcomes import inner_risk
from survweight.numerics.arrays import Floats

_BLOCK_ROWS = 8192


@saved("mars-model")
@dataclass(frozen=True, eq=False, repr=False)
class MARSModel(Model):
    """The log odds are the sum of `coef` times `products`, of which the first is the intercept.

    `ridge` is 0 unless the terms separated the outcomes. `shares` has one value for each of
    `terms`, the formula's predictors; see `importance`.
    """

    terms: tuple[Term, ...]
    products: tuple[PieceProduct, ...]
    coef: Floats
    shares: Floats
    degree: int
    penalty: float
    ridge: float

    def risk(self, X: Floats) -> Floats:
        """Return the risk for each row."""
        eta = np.zeros(len(X))
        for rows in row_blocks(len(X), _BLOCK_ROWS):
            for product, coef in zip(self.products, self.coef, strict=True):
                eta[rows] += coef * evaluate(product, X[rows])
        return inner_risk(eta)

    def importance(self) -> dict[str, float]:
        """Return each predictor's share of the Wald statistics for dropping all of its terms."""
        return {
            term.name: float(share) for term, share in zip(self.terms, self.shares, strict=True)
        }

    def table(self) -> Table:
        """Return the terms and their coefficients, on the logit scale."""
        labels = [product_label(product, self.terms) for product in self.products]
        return Table({"term": labels, "coef": self.coef})

    def describe(self) -> list[Block]:
        """Return the terms. They were chosen from the data, so they get no p-values."""
        legend = "Coefficients are on the logit scale, and h(u) is max(0, u)."
        unused = [name for name, share in self.importance().items() if share == 0]
        lines = [legend, *([f"Not used: {listing(unused, 20)}."] if unused else [])]
        if self.ridge:
            lines.append("The terms separate some outcomes, so a ridge penalty keeps them finite.")
        return [self.table(), "\n".join(lines)]

    def method(self) -> str:
        """Describe the fit for a paper."""
        products = f"products of up to {self.degree} predictors"
        ridge = f" with a ridge penalty of {self.ridge:g}" if self.ridge else ""
        return (
            "The model was a multivariate adaptive regression spline on the logit scale, with "
            f"{products if self.degree > 1 else 'no interactions'}. Terms were added by weighted "
            "least squares on the working response, and pruned by generalised cross-validation "
            f"with a penalty of {self.penalty:g} per knot. The coefficients of the "
            f"{len(self.products)} that remained came from a weighted logistic regression{ridge}."
        )
