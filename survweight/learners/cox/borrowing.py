"""The baseline hazard of a stratum whose own rows cannot give it by the horizon.

Its own estimate stops where its follow-up does, and is 0 if it has no event. By a rule of our own,
it then borrows from a model in which the strata differ only by a factor: stratum s has the baseline
r_s H(t), under the coefficients already fitted. With O_s events by tau, and E_s expected under H,

    r_s = (O_s + 1/2) / (E_s + 1/2),    dH(t) = events at t / sum over those at risk of r exp(x'b)

which is a gamma frailty (Klein, Biometrics 1992, 48:795) of variance 2, solved by turns. A stratum
whose follow-up ends at t_s adds r_s (H(tau) - H(t_s)) to its own estimate. One with no event takes
r_s H(tau), which is about half an event if many were expected. No other stratum changes.
"""

from dataclasses import dataclass

import numpy as np

from survweight.learners.cox.estimation import CauseFit
from survweight.numerics.arrays import Floats, Integers, sums_by
from survweight.survival.timeline import Timeline

_PRIOR = 0.5  # events, both seen and expected
_MOST_TURNS, _TOLERANCE = 200, 1e-10


@dataclass(frozen=True, eq=False)
class Borrowing:
    """The model that the strata borrow from, for one cause and one horizon.

    Attributes
    ----------
    line, jump
        The timeline of all strata together, and dH at each step.
    stratum, failed, mass
        Of each row: its stratum, its weight if it had the event by tau, and weight times exp(x'b).
    factor, since
        Of each stratum: r, and the step after which it borrows.
    """

    line: Timeline
    jump: Floats
    stratum: Integers
    failed: Floats
    mass: Floats
    factor: Floats
    since: Integers

    @classmethod
    def of(cls, fit: CauseFit, tau: float) -> "Borrowing | None":
        """Fit it, unless no stratum needs it."""
        rows, slots = fit.rows, fit.hazard.slots
        if not rows.timeline.is_stratified:
            return None
        stratum, count = rows.timeline.stratum, len(rows.timeline.starts) - 1
        failed = np.zeros(len(stratum))
        failed[slots.failures] = slots.weights[slots.failures]
        failed *= rows.follow_up.ended_by(tau)
        seen = sums_by(stratum, failed, count)
        followed = sums_by(stratum, ~rows.follow_up.ended_before(tau) * 1.0, count)
        if (seen * followed).all() or not seen.any():
            return None
        line, since = rows.whole_timeline, np.zeros(count, np.int32)
        np.maximum.at(since, stratum, line.step)
        mass = slots.weights * np.exp(fit.hazard.log_relative)
        events, factor = line.leaving(failed), np.ones(count)
        for _ in range(_MOST_TURNS):
            jump = events / np.maximum(line.at_risk(mass * factor[stratum]), 1e-150)
            expected = sums_by(stratum, mass * line.cumulative(jump)[line.step], count)
            before, factor = factor, (seen + _PRIOR) / (expected + _PRIOR)
            factor /= factor.mean()  # as it is at the solution, which turns alone near slowly
            if np.abs(np.log(factor / before)).max() < _TOLERANCE:
                break
        since = np.where(seen > 0, np.where(followed > 0, len(jump) - 1, since), 0)
        return cls(line, jump, stratum, failed, mass, factor, since)

    @property
    def hazard(self) -> Floats:
        """What each stratum adds to its cumulative baseline hazard."""
        total = self.line.cumulative(self.jump)
        return self.factor * (total[-1] - total[self.since])

    def influence(self, slope: Floats, X: Floats) -> tuple[Floats, Floats]:
        """Return each row's influence on ``slope @ hazard`` at the true b, and its slope in b.

        The model is a Poisson regression on log r and log dH. Its information is solved by turns
        for the sum's gradient, which gives a weight to each stratum and each step.
        """
        line, stratum, count = self.line, self.stratum, len(self.factor)
        rate, events = self.mass * self.factor[stratum], line.leaving(self.failed)
        expected = rate * line.cumulative(self.jump)[line.step]
        size = sums_by(stratum, expected, count) + _PRIOR * self.factor
        opening = sums_by(self.since, slope * self.factor, len(self.jump))
        borrowers, by_stratum = np.cumsum(opening) - opening, np.zeros(count)
        for _ in range(_MOST_TURNS):
            by_step = self.jump * (borrowers - line.at_risk(rate * by_stratum[stratum]))
            by_step /= np.where(events > 0, events, 1.0)
            passed = rate * line.cumulative(by_step * self.jump)[line.step]
            before = by_stratum
            by_stratum = (slope * self.hazard - sums_by(stratum, passed, count)) / size
            by_stratum -= self.factor @ by_stratum / count
            if np.abs(by_stratum - before).max() <= _TOLERANCE * np.abs(by_stratum).max():
                break
        fitted = passed + by_stratum[stratum] * expected
        return self.failed * (by_stratum[stratum] + by_step[line.step]) - fitted, -fitted @ X
