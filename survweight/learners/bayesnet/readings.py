"""How a network reads a column: as a level, or as a number on some scale."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import scipy

from survweight.base.tags import saved
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.ranks import count_below

_KNOT_SCORES = np.linspace(-3, 3, 13)
_EXTREMES = 4  # at each end; a saved knot there could point to one patient
_FARTHEST = 1e6  # standard deviations; keeps a wild value from overflowing a density


@saved("levels")
@dataclass(frozen=True, eq=False)
class NodeLevels:
    """A factor's own levels or, with `cuts`, intervals that are closed on the right."""

    column: int
    count: int
    cuts: Floats | None = None

    @classmethod
    def between(cls, column: int, cuts: Floats) -> "NodeLevels":
        """Bin at the given cuts."""
        return cls(column, len(cuts) + 1, cuts)

    @classmethod
    def quantiles(cls, column: int, ordered: Floats, count: int) -> "NodeLevels":
        """Bin sorted values into `count` equal groups, or as near as ties allow."""
        count = min(count, len(ordered))
        cuts = ordered[(np.arange(1, count) * len(ordered) - 1) // count]
        below_top = ordered[max(np.searchsorted(ordered, ordered[-1]) - 1, 0)]
        return cls.between(column, np.unique(np.minimum(cuts, below_top)))

    def read(self, values: Floats) -> Integers:
        """Return level numbers."""
        return values.astype(np.intp) if self.cuts is None else count_below(self.cuts, values)


@saved("standardised")
@dataclass(frozen=True, eq=False)
class Standardised:
    """A number less its mean, over its standard deviation."""

    column: int
    centre: float
    spread: float

    def read(self, values: Floats) -> Floats:
        """Return standardised values."""
        return np.clip((values - self.centre) / self.spread, -_FARTHEST, _FARTHEST)


@saved("normal-scores")
@dataclass(frozen=True, eq=False)
class NormalScores:
    """A rising map that makes a number about standard normal. It is flat past its end knots.

    Its derivative multiplies the density of events and non-events alike, so it cancels.
    """

    column: int
    knots: Floats
    scores: Floats

    @classmethod
    def learn(cls, column: int, ordered: Floats) -> "NormalScores":
        """Map quantiles of sorted values to the normal quantiles of their mid-ranks."""
        n = len(ordered)
        places = (scipy.special.ndtr(_KNOT_SCORES) * n).astype(np.intp)
        inner = ordered[np.clip(places, *np.clip([_EXTREMES, n - 1 - _EXTREMES], 0, n - 1))]
        knots = np.unique(inner if inner[0] < inner[-1] else ordered[places])
        ranks = np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")
        return cls(column, knots, scipy.special.ndtri(ranks / (2 * n)))

    def read(self, values: Floats) -> Floats:
        """Return the scores, joined by straight lines between knots."""
        slopes = np.append(np.diff(self.scores) / np.diff(self.knots), 0.0)
        values = np.clip(values, self.knots[0], self.knots[-1])
        piece = count_below(self.knots[1:], values)
        return self.scores.take(piece) + slopes.take(piece) * (values - self.knots.take(piece))


NodeScale: TypeAlias = Standardised | NormalScores
NodeReading: TypeAlias = NodeLevels | NodeScale


class ColumnReader:
    """Some rows of the predictors, each column read at most once in each way."""

    def __init__(self, by_column: Floats) -> None:
        self.rows = by_column.shape[1]
        self._by_column = by_column
        self._read: dict[NodeReading, Floats | Integers] = {}

    def __getitem__(self, reading: NodeReading) -> np.ndarray:
        if reading not in self._read:
            self._read[reading] = reading.read(self._by_column[reading.column])
        return self._read[reading]
