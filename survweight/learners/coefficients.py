"""Named coefficients with their covariance, and the Wald inference that follows."""

from dataclasses import dataclass

import numpy as np
import scipy

from survweight.numerics.arrays import Floats
from survweight.tables import P_VALUE, Table
from survweight.terms import Term, column_labels


@dataclass(frozen=True)
class Coefficients:
    """Log odds ratios. `terms` name them, one label for each.

    An aliased coefficient has a NaN `estimate`. One without a valid standard error, aliased or
    separated, has NaN in its row and column of `vcov`. `df` holds the degrees of freedom of
    pooled estimates, and is None where they are taken as normal.
    """

    terms: tuple[Term, ...]
    estimate: Floats
    vcov: Floats
    df: Floats | None = None

    @property
    def labels(self) -> list[str]:
        """The name of each coefficient."""
        return column_labels(self.terms)

    @property
    def se(self) -> Floats:
        """The standard errors."""
        return np.sqrt(np.diag(self.vcov))

    @property
    def pvalue(self) -> Floats:
        """Two-sided Wald p-values."""
        df = np.inf if self.df is None else self.df
        return 2 * scipy.special.stdtr(df, -np.abs(self.estimate / self.se))

    def table(self) -> Table:
        """Return the coefficient table of a summary."""
        return Table(
            {"": self.labels, "coef": self.estimate, "se": self.se, "p": self.pvalue},
            formats={"p": P_VALUE},
        )
