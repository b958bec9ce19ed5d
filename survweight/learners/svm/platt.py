"""Platt scaling: a logistic curve from scores to risks.

    maximise  sum of w [t log p + (1 - t) log(1 - p)],  p = 1 / (1 + exp(-intercept - slope score))
    t = y (E + 1) / (E + 2) + (1 - y) / (N + 2)

E and N are the effective numbers of events and non-events (Platt 1999, "Probabilistic outputs for
support vector machines"). Two rules are our own. The slope is kept positive, so that risks keep the
scores' order. The intercept is then refitted to y itself, so that the mean risk is right.
"""

from dataclasses import dataclass

import numpy as np

from survweight.base.tags import saved
from survweight.numerics.arrays import Floats, weight_worth
from survweight.numerics.logistic import expit, fit_logistic

_LEAST_SLOPE = 1e-3  # log odds per standard deviation: flat in effect, yet it keeps the order


@saved("platt")
@dataclass(frozen=True)
class Platt:
    """The log odds of an event are `intercept` + `slope` x score, with a positive slope."""

    intercept: float
    slope: float

    @classmethod
    def learn(
        cls, score: Floats, y: Floats, w: Floats, shrinkage: float, resolution: float
    ) -> "Platt":
        """Fit by weighted likelihood, then multiply the slope by `shrinkage`.

        Differences in score well below `resolution` are rounding error, and are not magnified.
        """
        # Platt's targets, a little inside 0 and 1, keep the slope finite under separation.
        w = w * weight_worth(w)
        events, others = w @ y, w @ (1 - y)
        target = y * (events + 1) / (events + 2) + (1 - y) / (others + 2)
        centre = np.average(score, weights=w)
        spread = max(np.sqrt(np.average((score - centre) ** 2, weights=w)), resolution)
        z = (score - centre) / spread
        design = np.column_stack([np.ones(len(z)), z])
        start = np.array([np.log(events / others), 0.0])
        ridge = np.diag([0.0, 1e-6])
        free_slope = fit_logistic(design, target, w, penalty=ridge, start=start).coef[1]
        slope = max(shrinkage * free_slope, _LEAST_SLOPE)
        level = fit_logistic(np.ones((len(z), 1)), y, w, offset=slope * z, start=start[:1]).coef[0]
        return cls(float(level - slope * centre / spread), float(slope / spread))

    def centred_at(self, score: float) -> "Platt":
        """Return the curve moved so that `score` takes the place of 0."""
        return Platt(self.intercept - self.slope * score, self.slope)

    def risk(self, score: Floats) -> Floats:
        """Return the risk at each score."""
        return expit(self.intercept + self.slope * score)
