"""A gentle correction of log odds that are already roughly right.

    logit risk = a + b s + sum_j c_j max(0, s - t_j)

is fitted to held-out scores s by weighted logistic regression, with knots t at the median score of
events and of non-events, and normal priors that draw b to 1 and c to 0. The rule is our own.
"""

from dataclasses import dataclass

import numpy as np

from survweight.base.tags import saved
from survweight.learners.outcomes import inner_risk
from survweight.numerics.arrays import Floats, sums_by
from survweight.numerics.logistic import fit_logistic, logit

_SLOPE_PRECISION = 4.0  # of a normal prior about 1, which matters only with few events
_BEND_PRECISION = 10.0  # of a normal prior about 0, for each change of slope
_LEAST_SLOPE = 1e-3
_LEAST_RISK = 1e-12
_STEPS = 64


@saved("recalibration")
@dataclass(frozen=True, eq=False)
class Recalibration:
    """A rising broken line from a score to log odds. It never changes the order of risks.

    The log odds are `intercept` + `slope` x score, plus `bends[j]` x the excess over `knots[j]`.
    """

    intercept: float
    slope: float
    knots: Floats
    bends: Floats

    @classmethod
    def straight(cls, intercept: float, slope: float = 1.0) -> "Recalibration":
        """Return a line without bends."""
        return cls(float(intercept), float(slope), np.empty(0), np.empty(0))

    @classmethod
    def learn(cls, score: Floats, y: Floats, w: Floats) -> "Recalibration":
        """Fit held-out scores on a log odds scale. `w` must sum to the effective sample size.

        `y` may leave [0, 1]. Should its mean be outside too, it is first moved just inside.
        """
        x, y, w = _merge(score, y, w)
        mean = w @ y / w.sum()
        mean_risk = np.clip(mean, _LEAST_RISK, 1 - _LEAST_RISK)
        y, start = y + (mean_risk - mean), logit(mean_risk)
        # One knot at the median of each class; a knot at either end would bend nothing.
        events = w * np.clip(y, 0, 1)
        medians = [
            np.searchsorted(np.cumsum(part), part.sum() / 2) for part in (events, w - events)
        ]
        for knots in (np.unique(x[[m for m in medians if 0 < m < len(x) - 1]]), np.empty(0)):
            X = np.column_stack([np.ones(len(x)), x, np.maximum(x[:, None] - knots, 0)])
            penalty = np.diag([0, _SLOPE_PRECISION, *[_BEND_PRECISION] * len(knots)])
            flat = np.r_[start, -1, np.zeros(len(knots))]
            coef = fit_logistic(X, y, w, offset=x, penalty=penalty, start=flat).coef
            if (1 + np.cumsum(coef[1:]) >= _LEAST_SLOPE).all():
                return cls(float(coef[0]), float(1 + coef[1]), knots, coef[2:])
        level = fit_logistic(X[:, :1], y, w, offset=_LEAST_SLOPE * x, start=flat[:1]).coef[0]
        return cls.straight(level, _LEAST_SLOPE)

    def risk(self, score: Floats) -> Floats:
        """Return the risk at each score."""
        log_odds = self.intercept + self.slope * score
        for knot, bend in zip(self.knots, self.bends, strict=True):
            log_odds += bend * np.maximum(score - knot, 0)
        return inner_risk(log_odds)


def _merge(score: Floats, y: Floats, w: Floats) -> tuple[Floats, Floats, Floats]:
    """Merge rows of nearly equal score, in rising order, so that a fit takes no time."""
    steps = np.rint(np.arcsinh(score) * _STEPS).astype(np.intp)
    steps -= steps.min()
    totals = sums_by(steps, w)
    filled = totals > 0
    x, events = (np.bincount(steps, w * values)[filled] / totals[filled] for values in (score, y))
    return x, events, totals[filled]
