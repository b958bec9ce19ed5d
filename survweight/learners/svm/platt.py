"""Platt scaling: a logistic curve from scores to risks.

    maximise  sum of w [t log p + (1 - t) log(1 - p)],  p = 1 / (1 + exp(-intercept - slope s))
    t = y (E + 1) / (E + 2) + (1 - y) / (N + 2)

E and N are the effective numbers of events and non-events (Platt 1999, "Probabilistic outputs for
support vector machines"). Three rules are our own. The slope is kept positive, so that risks keep
the scores' order. The intercept is then refitted to y itself, so that the mean risk is right. And s
is the score only up to a knee k, beyond which it levels off:

    s = k + u / (1 + u / width),  u = score - k,  width = k - the median score

An outlier's score can lie far beyond all others, whatever its risk. The knee is at the third
highest non-event, as no risk near 1 can be checked past that, or lower down if that lowers the
deviance by more than 2.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from survweight.base.tags import saved
from survweight.numerics.arrays import Floats, weight_worth
from survweight.numerics.logistic import expit, fit_logistic

_LEAST_SLOPE = 1e-3  # log odds per standard deviation: flat in effect, yet it keeps the order
_BEYOND_KNEE = (0.0, 0.01, 0.03, 0.1, 0.2, 0.35)  # shares of the weight
_LAST_NON_EVENTS, _KNEE_PRICE = 3, 2.0


@saved("platt")
@dataclass(frozen=True)
class Platt:
    """The log odds of an event are `intercept` + `slope` x score, with a positive slope.

    Beyond any `knee`, a score counts for at most `width` more.
    """

    intercept: float
    slope: float
    knee: float | None = None
    width: float = 1.0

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
        start, ridge = np.array([np.log(events / others), 0.0]), np.diag([0.0, 1e-6])
        trials: list[tuple[Any, ...]] = []
        for knee, width in _knees(score, y, w, resolution):
            s = _levelled(score, knee, width)
            centre = np.average(s, weights=w)
            spread = max(np.sqrt(np.average((s - centre) ** 2, weights=w)), resolution)
            design = np.column_stack([np.ones(len(s)), (s - centre) / spread])
            coef = fit_logistic(design, target, w, penalty=ridge, start=start).coef
            eta = design @ coef if coef[1] > 0 else start[0]
            deviance = 2 * w @ (np.logaddexp(0, eta) - target * eta) + _KNEE_PRICE * bool(trials)
            trials.append((deviance, knee, width, centre, spread, coef[1]))
        _, knee, width, centre, spread, free_slope = min(trials)
        slope = max(shrinkage * free_slope, _LEAST_SLOPE) / spread
        offset = slope * (_levelled(score, knee, width) - centre)
        level = fit_logistic(np.ones((len(y), 1)), y, w, offset=offset, start=start[:1]).coef[0]
        return cls(float(level - slope * centre), float(slope), knee, width)

    def centred_at(self, score: float) -> "Platt":
        """Return the curve moved so that `score` takes the place of 0."""
        knee = None if self.knee is None else self.knee + score
        return replace(self, intercept=self.intercept - self.slope * score, knee=knee)

    def risk(self, score: Floats) -> Floats:
        """Return the risk at each score."""
        s = score if self.knee is None else _levelled(score, self.knee, self.width)
        return expit(self.intercept + self.slope * s)


def _knees(score: Floats, y: Floats, w: Floats, resolution: float) -> list[tuple[float, float]]:
    """Return the knees to try, from the highest, each with its width."""
    order = np.argsort(-score)
    *places, middle = np.searchsorted(np.cumsum(w[order]) / w.sum(), (*_BEYOND_KNEE, 0.5))
    highest = np.searchsorted(np.cumsum(1 - y[order])[:-1], _LAST_NON_EVENTS)
    knees = np.unique(score[order[np.maximum(places, highest)]])[::-1]
    least = max(0.1 * float(score.std()), resolution)
    return [(float(k), max(float(k - score[order[middle]]), least)) for k in knees]


def _levelled(score: Floats, knee: float, width: float) -> Floats:
    beyond = np.maximum(score - knee, 0)
    return np.minimum(score, knee) + beyond / (1 + beyond / width)
