"""How training rows become the variables of a dual problem."""

from dataclasses import dataclass

import numpy as np

from survweight.base.parallel import row_blocks
from survweight.learners.base import TrainingSet
from survweight.learners.coordinates import Coordinates
from survweight.learners.svm.dual import Dual
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by


@dataclass(frozen=True)
class Formulation:
    """What sets one member of the family apart. Each pair is (non-events, events).

    A row asks that f(x) be at least its class's `target` if the `price` is positive, and at most
    that if it is negative. Each unit by which it misses costs cost x weight x |price|.
    """

    name: str
    price: tuple[float, float]
    target: tuple[float, float]
    risk_sign: float  # the score is this times f
    intercept: bool = False


@dataclass(frozen=True)
class Problem:
    """One variable for each distinct point in each class, with its rows' weights summed.

    A row with a fractional outcome has an entry in both classes. A row of weight 0 has none.
    """

    formulation: Formulation
    points: Floats
    is_event: Flags
    entry_row: Integers
    entry_variable: Integers
    entry_weight: Floats

    @classmethod
    def build(
        cls, formulation: Formulation, training: TrainingSet, coordinates: Coordinates
    ) -> "Problem":
        """Make the variables, in an order that does not depend on the order of the rows."""
        weights = np.column_stack([training.w * (1 - training.y), training.w * training.y])
        rows, classes = np.nonzero((training.w > 0)[:, None] & (weights > 0))
        first, variable = _distinct(np.column_stack([training.X[rows], classes]))
        # Sorted, similar points would share a subset and the solver would see one region at a time.
        order = np.random.default_rng(0).permutation(len(first))
        first, variable = first[order], np.argsort(order)[variable]
        points = coordinates.points(training.X[rows[first]])
        return cls(formulation, points, classes[first] == 1, rows, variable, weights[rows, classes])

    def weights(self, rows: Flags | None = None) -> Floats:
        """Return each variable's weight among the marked training rows."""
        weight = self.entry_weight if rows is None else self.entry_weight * rows[self.entry_row]
        return sums_by(self.entry_variable, weight, len(self.points))

    def bounds(self, rows: Flags | None = None) -> Floats:
        """Return each variable's signed bound at cost 1, when training on the marked rows.

        Each class keeps the total weight that it has among all rows. A fold's problem is then an
        estimate of the whole one, so its best cost is the same and its scores are on that scale.
        """
        classes, weights = self.is_event.astype(np.intp), self.weights(rows)
        whole, part = (np.bincount(classes, each, 2) for each in (self.weights(), weights))
        inflation = np.divide(whole, part, out=np.zeros(2), where=part > 0)
        return weights * (inflation * self.formulation.price)[classes]

    def dual(self, cost: float, rows: Flags | None = None) -> Dual:
        """Return the problem of training on the marked rows."""
        others, events = self.formulation.target
        return Dual.start(np.where(self.is_event, events, others), cost * self.bounds(rows))


def _distinct(matrix: Floats) -> tuple[Integers, Integers]:
    """Return the index and inverse that `np.unique` gives for rows, without its three copies."""
    order = np.argsort(matrix.view(f"V{matrix.strides[0]}").ravel(), kind="stable")
    is_new = np.ones(len(order), bool)
    for block in row_blocks(len(order) - 1, 4096):
        is_new[1:][block] = (matrix[order[1:][block]] != matrix[order[block]]).any(axis=1)
    inverse = np.empty(len(order), np.intp)
    inverse[order] = np.cumsum(is_new) - 1
    return order[is_new], inverse
