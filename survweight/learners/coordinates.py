"""Coordinates in which distances between subjects mean something."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.numerics.arrays import Floats, Integers, standard_deviation

BEND = -2
"""The `level` of a coordinate that is a number's distance from its centre."""


@saved("coordinates")
@dataclass(frozen=True)
class Coordinates:
    """Turns a matrix in the "codes" coding into standardised points.

    A number is centred and divided by its standard deviation. A factor of two levels is
    treated as a 0/1 number. A larger one becomes one indicator per level, all on one scale and
    with variances that sum to 1. So no level is special, and each predictor counts alike.
    """

    source: Integers  # the column of X behind each coordinate
    level: Integers  # the level that the coordinate indicates, -1 for a number, or `BEND`
    centre: Floats
    scale: Floats

    @classmethod
    def learn(cls, X: Floats, terms: tuple[Term, ...]) -> "Coordinates":
        """Learn the centres and scales from every row, whatever its weight."""
        parts: list[tuple[int, int, Any, Any]] = []
        for term in terms:
            if term.kind == "factor" and len(term.levels) > 2:
                codes = X[:, term.start].astype(np.int64)
                shares = np.bincount(codes, minlength=len(term.levels)) / len(X)
                spread = np.sqrt(shares @ (1 - shares))
                parts += [(term.start, j, share, spread) for j, share in enumerate(shares)]
            else:
                columns = range(term.columns.start, term.columns.stop)
                parts += [(j, -1, X[:, j].mean(), standard_deviation(X[:, j])) for j in columns]
        source, level, centre, scale = (np.array(values) for values in zip(*parts, strict=True))
        return cls(source, level, centre, np.where(scale > 0, scale, 1.0))

    def take(self, kept: Integers) -> "Coordinates":
        """Return some of the coordinates."""
        return Coordinates(self.source[kept], self.level[kept], self.centre[kept], self.scale[kept])

    def points(self, X: Floats) -> Floats:
        """Return one C-ordered row of coordinates for each row of X."""
        points = X.take(self.source, axis=1)
        indicators = self.level >= 0
        if indicators.any():
            points[:, indicators] = points[:, indicators] == self.level[indicators]
        points -= self.centre
        points[:, self.level == BEND] = np.abs(points[:, self.level == BEND])
        points /= self.scale
        return points
