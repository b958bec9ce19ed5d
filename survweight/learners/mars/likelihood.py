"""A logistic likelihood that has a maximum even where the outcome leaves [0, 1].

A row's loss, log(1 + exp(z)) - y z, falls without end as its log odds z fall if y < 0. So a term
that isolates such rows would gain any amount of deviance. Here a row with y < 0 also pays
|y| (L - z)^2 / 2 once z is below L, the log odds of the least risk that the whole sample can vouch
for; likewise above. The rule is our own. The loss stays convex, and is the usual one for labels and
for any fit that stays within those bounds.
"""

import numpy as np

from survweight.learners.outcomes import overall_risk, risk_bounds
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import weighted_gram
from survweight.numerics.logistic import LogisticLikelihood, logit
from survweight.numerics.newton import Ascent, Point, ascend


class FencedLikelihood:
    """The likelihood of any terms, for one outcome `y` and weights `w` that count subjects."""

    def __init__(self, y: Floats, w: Floats) -> None:
        self.y, self.w, self.mean_risk = y, w, overall_risk(y, w)
        self._fence = logit(np.array(risk_bounds(float(w.sum()), self.mean_risk)))
        self._overshoot = w * (y - np.clip(y, 0, 1))

    def maximise(
        self,
        basis: Floats,
        start: Floats | None,
        tolerance: float,
        most_steps: int = 60,
        penalty: Floats | None = None,
    ) -> Ascent:
        """Minimise deviance + coef' penalty coef. The first column of `basis` is the intercept."""
        plain = LogisticLikelihood(basis, self.y, self.w)
        if not self._overshoot.any():
            return plain.maximise(penalty, start, tolerance, most_steps)
        if start is None:
            start = np.pad(logit(np.array([self.mean_risk])), (0, basis.shape[1] - 1))
        return ascend(
            lambda coef: self._fenced(plain.at(coef), basis),
            basis,
            start,
            penalty=penalty,
            tolerance=tolerance,
            most_steps=most_steps,
        )

    def _fenced(self, point: Point, basis: Floats) -> Point:
        log_odds = basis @ point.coef
        beyond = log_odds - np.clip(log_odds, *self._fence)
        rows = np.flatnonzero(beyond * self._overshoot > 0)
        if not len(rows):
            return point
        force, beyond = np.abs(self._overshoot[rows]), beyond[rows]
        return Point(
            point.coef,
            point.deviance + float(force @ beyond**2),
            point.score - (force * beyond) @ basis[rows],
            point.information + weighted_gram(basis[rows], force),
        )
