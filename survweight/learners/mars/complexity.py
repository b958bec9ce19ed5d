"""What a set of terms is charged for having been chosen from the data."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from survweight.learners.mars.basis import PieceProduct
from survweight.numerics.arrays import Floats

_FREE_RIVALS = 10  # with this many predictors or fewer, main effects are judged as by AIC


@dataclass(frozen=True)
class Complexity:
    """Degrees of freedom: 1 for each coefficient, and more for each choice that was searched for.

    A knot costs `penalty`. The best of N useless candidates lowers the deviance by about
    2 log N, so a product, or one of very many predictors or levels, costs about log N more.
    """

    penalty: float
    rivals: Floats  # for each column, the number of predictors times its own number of levels
    subjects: float  # how many the information is worth, if half of them had the event

    def search_cost(self, parent: PieceProduct) -> Floats:
        """Return the charge for multiplying `parent` by a piece of each column, knots aside."""
        alone, in_product, per_piece = self._costs
        return in_product + len(parent) * per_piece if parent else alone

    @cached_property
    def _costs(self) -> tuple[Floats, Floats, float]:
        logs = np.log(self.rivals)
        return np.maximum(logs - np.log(_FREE_RIVALS), 0), logs, logs.min()

    def df(self, products: Iterable[PieceProduct]) -> float:
        """Return the degrees of freedom of a model. The two hinges at a knot share its charge."""
        total, choices = 0.0, {}
        for product in products:
            total += 1
            if product:
                parent, last = product[:-1], product[-1]
                bends = last.shape in ("above", "below")
                charge = self.search_cost(parent)[last.column] + self.penalty * bends
                choices[parent, last.column, last.knot, bends] = charge
        return float(total + sum(choices.values()))

    def gcv(self, deviance: float, products: Iterable[PieceProduct]) -> float:
        """Return n log GCV, with the deviance for what is n log RSS in least squares."""
        left = 1 - self.df(products) / self.subjects
        # Past the pole the charge must keep rising, for pruning to find its way back.
        charge = -np.log(left) if left > 0.01 else -np.log(0.01) + (0.01 - left) / 0.01
        return float(deviance + 2 * self.subjects * charge)
