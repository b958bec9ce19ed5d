"""How training rows become the variables of a dual problem.

A row with weight w and outcome y counts as an event of weight w y and a non-event of weight
w (1 - y). The hinge loss is linear in these, so its mean is right whenever that of y is.
"""

from dataclasses import dataclass, replace

import numpy as np

from survweight.base.parallel import row_blocks
from survweight.learners.base import TrainingSet
from survweight.learners.coordinates import Coordinates
from survweight.learners.svm.dual import Dual
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by

_BINARY_PLACES = 20
_BLOCK = 4096  # rows


@dataclass(frozen=True)
class Formulation:
    """What sets one member of the family apart.

    `price` is a pair, for non-events and events. A class with a positive price asks that
    f(x) >= level + margin, and one with a negative price that f(x) <= level - margin. Each unit by
    which a row misses costs cost x weight x |price|.
    """

    name: str
    price: tuple[float, float]
    level: float
    margin: float
    risk_sign: float  # the score is this times f
    intercept: bool = False


@dataclass(frozen=True)
class MarginProblem:
    """One variable for each distinct point, with its rows' weights summed in each class.

    Attributes
    ----------
    rows
        The training rows of positive weight.
    variable, class_weights
        For each of those, its place in `points`, and its weights as a non-event (row 0) and as an
        event (row 1).
    """

    formulation: Formulation
    points: Floats
    rows: Integers
    variable: Integers
    class_weights: Floats

    @classmethod
    def build(
        cls, formulation: Formulation, training: TrainingSet, coordinates: Coordinates
    ) -> "MarginProblem":
        """Make the variables, in an order that depends on neither units nor the rows' order."""
        rows = np.flatnonzero(training.w > 0)

        def points_at(chosen: Integers) -> Floats:
            points = np.empty((len(chosen), len(coordinates.source)))
            for block in row_blocks(len(chosen), _BLOCK):
                points[block] = coordinates.points(training.X[chosen[block]])
            return rounded(points)

        first, variable = _distinct(points_at(rows))
        # Sorted, similar points would share a subset and the solver would see one region at a time.
        order = np.random.default_rng(0).permutation(len(first))
        y, w = training.y[rows], training.w[rows]
        weights = np.array([w * (1 - y), w * y])
        points = points_at(rows[first[order]])  # afresh, so that only one copy is ever held
        return cls(formulation, points, rows, np.argsort(order)[variable], weights)

    def weights(self, rows: Flags | None = None) -> Floats:
        """Return each variable's weight in each class, among the marked training rows."""
        weights = self.class_weights if rows is None else self.class_weights * rows[self.rows]
        return np.array([sums_by(self.variable, each, len(self.points)) for each in weights])

    def dual(self, cost: float, rows: Flags | None = None) -> Dual:
        """Return the problem of training on the marked rows.

        Each class keeps the total weight that it has among all rows. A fold's problem is then an
        estimate of the whole one, so its best cost is the same and its scores are on that scale.
        """
        weights = self.weights(rows)
        whole, part = self.class_weights.sum(axis=1), weights.sum(axis=1)
        inflation = np.divide(whole, part, out=np.zeros(2), where=part > 0)
        bounds = weights * (cost * inflation * self.formulation.price)[:, None]
        low, high = np.minimum(bounds, 0).sum(axis=0), np.maximum(bounds, 0).sum(axis=0)
        return Dual.start(self.formulation.level, self.formulation.margin, low, high)


def rounded(values: Floats) -> Floats:
    """Round in place to about a millionth, so that a change of units changes no bit.

    The solver stops short of the exact optimum, at a place that the last bit of any input can
    move. That is enough to swap two settings whose AUCs are close but whose risks are not.
    """
    values *= 2.0**_BINARY_PLACES
    np.rint(values, out=values)
    values /= 2.0**_BINARY_PLACES
    values += 0.0  # turns -0 into 0
    return values


def with_rounded_outcomes(training: TrainingSet) -> TrainingSet:
    """Round `y` and `w` too: they can come from working models that saw the units."""
    fraction, exponent = np.frexp(training.w)
    y = rounded(np.where(training.w > 0, training.y, 0.0))
    return replace(training, y=y, w=np.ldexp(rounded(fraction), exponent))


def _distinct(matrix: Floats) -> tuple[Integers, Integers]:
    """Return the index and inverse that `np.unique` gives for rows, without its three copies."""
    order = np.argsort(matrix.view(f"V{matrix[0].nbytes}").ravel(), kind="stable")
    is_new = np.ones(len(order), bool)
    for block in row_blocks(len(order) - 1, _BLOCK):
        is_new[1:][block] = (matrix[order[1:][block]] != matrix[order[block]]).any(axis=1)
    inverse = np.empty(len(order), np.intp)
    inverse[order] = np.cumsum(is_new) - 1
    return order[is_new], inverse
