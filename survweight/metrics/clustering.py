"""A chi-squared test that took the rows as independent, corrected for their clusters.

Let some estimates have covariance V if rows are independent, and C given the clusters. The design
effects are the eigenvalues of M = inverse(V) C. With g of them, of mean e, and m clusters,

    X2 / (g e)  is about  F(d, d (m - 1)),    d = trace(M)^2 / trace(M^2)

(Rao and Scott, Ann Stat 1984, 12:46; Thomas and Rao, JASA 1987, 82:630). A Wald test with C itself
would reject nearly every true model unless the clusters far outnumbered the estimates.

Three details are our own. Unequal clusters count as Kish's effective number. The noise in C is
taken out of trace(M^2), as for a Wishart matrix. And directions in which a model was fitted to
these rows are left out of M, since it is there that a cluster's own level of risk shows.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from survweight.data.follow_up import FollowUp
from survweight.numerics.arrays import Floats, sums_by, weight_worth
from survweight.numerics.linalg import solve_symmetric


@dataclass(frozen=True)
class DesignEffect:
    """The mean design effect, d over the number of effects, and the clusters' number less one."""

    mean: float
    evenness: float
    freedom: float

    @classmethod
    def of(cls, V: Floats, C: Floats, fitted: Floats, follow_up: FollowUp) -> "DesignEffect":
        """Compare the two covariances. `fitted` has a column for each direction to leave out."""
        assert follow_up.clusters is not None
        sizes = sums_by(follow_up.clusters, follow_up.weights)
        freedom = max(sizes.sum() * weight_worth(sizes) - 1, 1e-3)
        kept = scipy.linalg.null_space(fitted.T) if fitted.size else np.eye(len(V))
        M = solve_symmetric(kept.T @ V @ kept, kept.T @ C @ kept) * (1 + 1 / freedom)
        total, squares, count = float(M.trace()), float(np.sum(M * M.T)), len(M)
        if freedom > 1:
            squares = (squares - total**2 / freedom) * freedom**2 / (freedom - 1) / (freedom + 2)
        even = np.clip(total**2 / max(squares, 1e-300), 1, count)
        return cls(total / count if total > 1e-9 else np.nan, float(even) / count, freedom)

    def corrected(self, statistic: float, df: int) -> float:
        """Return the value of chi-squared on `df` that has the corrected p-value."""
        top = max(df * self.evenness, 1)
        pvalue = scipy.special.fdtrc(top, top * self.freedom, statistic / self.mean / df)
        return float(scipy.special.chdtri(df, pvalue)) if pvalue > 1e-300 else statistic / self.mean
