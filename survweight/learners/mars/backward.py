"""The backward pass: drop terms one by one, and keep the model with the lowest GCV."""

from dataclasses import dataclass

import numpy as np

from survweight.learners.mars.basis import PieceProduct
from survweight.learners.mars.complexity import Complexity
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import LogisticLikelihood
from survweight.numerics.newton import Ascent

_HOPELESS = 30.0  # so far above the best n log GCV that smaller models cannot recover
_SURPRISE = 2.0  # a rise in deviance beyond its Wald estimate that calls for another look


@dataclass(frozen=True)
class TermSubset:
    """Some terms, with their columns and their logistic fit."""

    products: list[PieceProduct]
    basis: Floats
    ascent: Ascent

    @classmethod
    def fit(
        cls,
        products: list[PieceProduct],
        basis: Floats,
        y: Floats,
        w: Floats,
        start: Floats | None,
    ) -> "TermSubset":
        """Fit closely enough to compare deviances, and to tell separation."""
        return cls(products, basis, LogisticLikelihood(basis, y, w).maximise(None, start, 0.2))

    @property
    def deviance(self) -> float:
        """The deviance at the optimum, which the last step would reach."""
        return self.ascent.point.deviance - float(self.ascent.step @ self.ascent.point.score)

    @property
    def covariance(self) -> Floats:
        """The inverse of the information."""
        return solve_symmetric(self.ascent.point.information, np.eye(len(self.products)))


def prune(full: TermSubset, y: Floats, w: Floats, complexity: Complexity) -> TermSubset:
    """Return the best of a nested sequence of subsets. The intercept, which is first, stays."""
    best = current = full
    lowest = complexity.gcv(full.deviance, full.products)
    while len(current.products) > 1:
        gcv, current = _drop_one(current, y, w, complexity, lowest + _HOPELESS)
        if gcv <= lowest:
            lowest, best = gcv, current
        elif gcv > lowest + _HOPELESS:
            break
    return best


def _drop_one(
    subset: TermSubset, y: Floats, w: Floats, complexity: Complexity, hopeless: float
) -> tuple[float, TermSubset]:
    """Return the GCV and the fit without the least useful term.

    Wald statistics rank the terms, and a refit checks the choice: under separation they are
    near zero for the very terms that matter most. If they put every GCV above `hopeless`, no
    term is dropped, and the GCV is infinite.
    """
    coef, covariance = subset.ascent.coef, subset.covariance
    rests = [subset.products[:j] + subset.products[j + 1 :] for j in range(len(coef))]
    charges = np.array([complexity.gcv(0, rest) for rest in rests])
    gcv = subset.deviance + coef**2 / np.abs(np.diag(covariance)) + charges
    gcv[0] = np.inf
    if gcv.min() > hopeless:
        return np.inf, subset
    refitted: dict[int, TermSubset] = {}
    while (j := int(np.argmin(gcv))) not in refitted:
        moved = np.delete(coef - covariance[j] * coef[j] / covariance[j, j], j)
        start = moved if subset.ascent.converged else None
        refitted[j] = TermSubset.fit(rests[j], np.delete(subset.basis, j, axis=1), y, w, start)
        expected, gcv[j] = gcv[j], refitted[j].deviance + charges[j]
        if gcv[j] < expected + _SURPRISE:
            break
    return float(gcv[j]), refitted[j]
