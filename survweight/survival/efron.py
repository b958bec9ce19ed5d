"""The Cox model with Efron's rule for ties (Efron, JASA 1977, 72:557), over all follow-up.

Each failure has a slot of its own in time. When d failures are tied, nobody knows their order, so
each is taken to leave a share 1 / d of itself at every one of their d slots, and each slot has
their mean weight v. With case weights s, e = exp(x'b + offset), and at each slot the sum R of s e
over those at risk and their mean m of x:

    log likelihood = sum over failures of s log e - sum over slots of v log R
    score          = sum over failures of s x - sum over slots of v m
    information    = sum over rows of s H x x' - sum over slots of v m m'

The baseline hazard jumps by v / R, and H is e times the sum of the jumps that a row is at risk for.
These are the estimates of R's `coxph` and `survfit`, with weights too. The working models use
Breslow's rule instead (see `cox`), under which their influence has a closed form.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import vector_kernel
from survweight.numerics.linalg import add_rows, weighted_gram
from survweight.numerics.newton import Point
from survweight.survival.cox import LARGEST_LOG_HAZARD
from survweight.survival.timeline import Timeline, running_sums


@dataclass(frozen=True, eq=False)
class Slots:
    """One slot for each failure, in order of time, and an empty one to open each stratum.

    Attributes
    ----------
    failures
        The rows that fail.
    weights
        Of each row.
    step, mass
        Of each slot: its step of the timeline, and v.
    starts, ties
        The first slot of each stratum, and of each step that has any; then the number of slots.
    place
        The last slot at which each row is at risk, plus the number of slots if it fails there.
    """

    timeline: Timeline
    failures: Integers
    weights: Floats
    step: Integers
    mass: Floats
    starts: Integers
    ties: Integers
    place: Integers

    @classmethod
    def of(cls, line: Timeline, failed: Flags, weights: Floats) -> "Slots":
        """Lay out the failures. A row of weight 0 is not one of them."""
        failures = np.flatnonzero(failed & (weights > 0))
        counts = np.bincount(line.step[failures], minlength=len(line.time))
        total = np.bincount(line.step[failures], weights[failures], len(line.time))
        counts[line.starts[:-1]] = 1
        edges = np.r_[0, np.cumsum(counts)]
        step = np.repeat(np.arange(len(counts)), counts)
        place = edges[1:][line.step] - 1
        place[failures] += len(step)
        ties = edges[np.r_[counts > 0, True]]
        mass = total[step] / counts[step]
        return cls(line, failures, weights, step, mass, edges[line.starts], ties, place)

    def at_risk(self, Z: Floats, factor: Floats) -> Floats:
        """Sum ``factor[i] * Z[i]`` over those at risk at each slot."""
        sums = np.zeros((2, len(self.step), Z.shape[1]))
        add_rows(sums.reshape(2 * len(self.step), Z.shape[1]), self.place, Z, factor)
        sums[0] += self.evened(sums[1])
        return running_sums(sums[0], self.starts, backward=True)

    def passed(self, by_slot: Floats) -> Floats:
        """Return, by `place`, the sum of a value over the slots that a row is at risk for."""
        sums = running_sums(by_slot.copy(), self.starts)
        return np.concatenate([sums, self.evened(sums.copy())])

    def evened(self, by_slot: Floats) -> Floats:
        """Replace the values of tied slots by their mean."""
        _even_out(by_slot if by_slot.ndim == 2 else by_slot[:, None], self.ties)
        return by_slot


@dataclass(frozen=True, eq=False)
class EfronHazard:
    """The hazard at `coef`. The baseline is that of a row whose x'b + offset is `level`."""

    slots: Slots
    X: Floats
    coef: Floats
    level: float
    log_relative: Floats

    @classmethod
    def at(cls, slots: Slots, X: Floats, offset: Floats | None, coef: Floats) -> "EfronHazard":
        """Evaluate it, with the baseline at the mean row."""
        eta = X @ coef if coef.any() else np.zeros(len(X))
        if offset is not None:
            eta += offset
        level = float(eta.mean())
        eta -= level
        return cls(slots, X, coef, level, eta.clip(-LARGEST_LOG_HAZARD, LARGEST_LOG_HAZARD, eta))

    @cached_property
    def _mass(self) -> Floats:
        return np.exp(self.log_relative) * self.slots.weights

    @cached_property
    def at_risk(self) -> Floats:
        """R at each slot."""
        return np.maximum(self.slots.at_risk(np.ones((len(self.X), 1)), self._mass)[:, 0], 1e-150)

    @cached_property
    def jump(self) -> Floats:
        """The baseline hazard at each slot."""
        return self.slots.mass / self.at_risk

    @cached_property
    def means(self) -> Floats:
        """The mean of X over those at risk at each slot."""
        return self.slots.at_risk(self.X, self._mass) / self.at_risk[:, None]

    @cached_property
    def point(self) -> Point:
        """The likelihood and its derivatives."""
        slots, failures = self.slots, self.slots.failures
        of_failures = slots.weights[failures] @ self.log_relative[failures]
        deviance = 2 * float(slots.mass @ np.log(self.at_risk) - of_failures)
        return Point(self.coef, deviance, self.score(), self.information())

    def score(self, g: Floats | None = None) -> Floats:
        """Return the score; or that of x g(t), given a function of time at each slot."""
        slots = self.slots
        observed, mass = slots.weights[slots.failures], slots.mass
        if g is not None:
            observed, mass = observed * g[slots.place[slots.failures] - len(g)], mass * g
        return observed @ self.X.take(slots.failures, axis=0) - mass @ self.means

    def information(self, g: Floats | float = 1.0) -> Floats:
        """Return the information, with each slot's part multiplied by g >= 0."""
        expected = self._mass * self.slots.passed(self.jump * g)[self.slots.place]
        return weighted_gram(self.X, expected) - weighted_gram(self.means, self.slots.mass * g)

    def martingale(self, by_slot: Floats) -> Floats:
        """Return each row's weight times the sum over slots of `by_slot` (dN - dH), by column."""
        slots = self.slots
        out = slots.passed(by_slot * self.jump[:, None]).take(slots.place, axis=0)
        out *= -self._mass[:, None]
        own = slots.evened(by_slot.copy())[slots.place[slots.failures] - len(by_slot)]
        out[slots.failures] += own * slots.weights[slots.failures, None]
        return out

    def score_residuals(self, g: Floats | None = None) -> Floats:
        """Return each row's influence on `score` (Lin and Wei, JASA 1989, 84:1074)."""
        column = np.ones((len(self.jump), 1)) if g is None else g[:, None]
        out = self.martingale(-column * self.means)
        out += self.X * self.martingale(column)
        return out


@vector_kernel
def _even_out(values: Floats, ties: Integers) -> None:
    """Replace the rows of each run by their mean. `ties` holds each first row, then their count."""
    for run in range(len(ties) - 1):
        first, stop = ties[run], ties[run + 1]
        if stop - first > 1:
            for row in range(first + 1, stop):
                for j in range(values.shape[1]):
                    values[first, j] += values[row, j]
            for j in range(values.shape[1]):
                values[first, j] /= stop - first
            for row in range(first + 1, stop):
                for j in range(values.shape[1]):
                    values[row, j] = values[first, j]
