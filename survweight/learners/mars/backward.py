"""The backward pass: drop terms one by one, and keep the model with the lowest GCV."""

from dataclasses import dataclass

import numpy as np

from survweight.learners.mars.basis import Product
from survweight.learners.mars.complexity import Complexity
from survweight.learners.mars.likelihood import FencedLikelihood
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.newton import Ascent

_HOPELESS = 30.0  # so far above the best n log GCV that smaller models cannot recover
_SURPRISE = 2.0  # a rise in deviance beyond its Wald estimate that calls for another look


@dataclass(frozen=True)
class Subset:
    """Some terms, with their columns and their logistic fit."""

    products: list[Product]
    basis: Floats
    ascent: Ascent

    @classmethod
    def fit(
        cls,
        products: list[Product],
        basis: Floats,
        likelihood: FencedLikelihood,
        start: Floats | None,
    ) -> "Subset":
        """Fit closely enough to compare deviances, and to tell separation."""
        return cls(products, basis, likelihood.maximise(basis, start, 0.2))

    @property
    def deviance(self) -> float:
        """The deviance at the optimum, which the last step would reach."""
        return self.ascent.point.deviance - float(self.ascent.step @ self.ascent.point.score)

    @property
    def covariance(self) -> Floats:
        """The inverse of the information."""
        return solve_symmetric(self.ascent.point.information, np.eye(len(self.products)))


def prune(full: Subset, likelihood: FencedLikelihood, complexity: Complexity) -> Subset:
    """Return the best of a nested sequence of subsets. The intercept, which is first, stays."""
    best = current = full
    lowest = complexity.gcv(full.deviance, full.products)
    while len(current.products) > 1:
        gcv, current = _drop_one(current, likelihood, complexity)
        if gcv <= lowest:
            lowest, best = gcv, current
        elif gcv > lowest + _HOPELESS:
            break
    return best


def _drop_one(
    subset: Subset, likelihood: FencedLikelihood, complexity: Complexity
) -> tuple[float, Subset]:
    """Return the GCV and the fit without the least useful term.

    Wald statistics rank the terms, and a refit checks the choice: under separation they are
    near zero for the very terms that matter most.
    """
    coef, covariance = subset.ascent.coef, subset.covariance
    rests = [subset.products[:j] + subset.products[j + 1 :] for j in range(len(coef))]
    charges = np.array([complexity.gcv(0, rest) for rest in rests])
    gcv = subset.deviance + coef**2 / np.abs(np.diag(covariance)) + charges
    gcv[0] = np.inf
    refitted: dict[int, Subset] = {}
    while (j := int(np.argmin(gcv))) not in refitted:
        moved = np.delete(coef - covariance[j] * coef[j] / covariance[j, j], j)
        start = moved if subset.ascent.converged else None
        refitted[j] = Subset.fit(rests[j], np.delete(subset.basis, j, axis=1), likelihood, start)
        expected, gcv[j] = gcv[j], refitted[j].deviance + charges[j]
        if gcv[j] < expected + _SURPRISE:
            break
    return float(gcv[j]), refitted[j]
