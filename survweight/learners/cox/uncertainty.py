"""The standard error of a risk from Cox models, by the delta method.

A risk depends on each cause's coefficients b, and on its baseline hazard A in each period. If g is
the risk's derivative by log A, and m the mean of x over the risk sets behind A, the risk's error is

    sum of g (error of log A at the true b)  +  q'(error of b),    q = sum of g (x - m)

Without weights or clusters the two parts are independent, and the variance of A at the true b is
the sum of v / R^2 over its slots (Tsiatis, Ann Stat 1981, 9:93), as in R's `survfit`. Otherwise all
covariances come from each row's influence.

With one cause a single period is exact. With competing events g changes slowly over time, and by a
rule of our own is held constant within a few periods, so that little has to be stored.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from survweight.base.tags import saved
from survweight.learners.cox.estimation import CauseFit
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by
from survweight.numerics.linalg import add_rows

_MOST_PERIODS, _EVENTS_A_PERIOD = 16, 10
_FEWEST_ROWS = 10  # in a smaller stratum, m would come close to giving away a patient's x


@saved("cox-uncertainty")
@dataclass(frozen=True)
class Uncertainty:
    """What the standard errors at one horizon need.

    Attributes
    ----------
    strata
        Those, in rising order, that have events and are large enough for an interval.
    baseline, means
        A and m, by each of those strata, cause and period.
    of_baseline, between
        By stratum: the covariance of log A at the true b, and its covariance with b.
    of_coef
        The covariance of all causes' b, side by side.
    runaway
        By cause, the direction in which b runs to infinity, if it does.
    """

    strata: Integers
    baseline: Floats
    means: Floats
    of_baseline: Floats
    between: Floats
    of_coef: Floats
    runaway: Floats

    @classmethod
    def at_each(cls, taus: list[float], fits: list[CauseFit]) -> "list[Uncertainty]":
        """Return one for each horizon, given the fit of each cause."""
        rows = fits[0].rows
        blocks = [fit.covariance for fit in fits]
        of_coef = scipy.linalg.block_diag(*blocks) if len(fits) > 1 else blocks[0]
        sandwich = None
        if rows.is_robust:
            sandwich = _Sandwich.of(fits)
            if len(fits) > 1:
                cause = np.repeat(np.arange(len(fits)), rows.X.shape[1])
                of_coef += (sandwich.on_coef.T @ sandwich.on_coef) * (cause[:, None] != cause)
        return [cls._at(tau, fits, of_coef, sandwich) for tau in taus]

    @classmethod
    def _at(
        cls, tau: float, fits: list[CauseFit], of_coef: Floats, sandwich: "_Sandwich | None"
    ) -> "Uncertainty":
        rows = fits[0].rows
        strata, cell, periods = _cells(tau, fits)
        shape = len(strata), len(fits), periods
        sums = np.zeros((len(fits), len(strata) * periods + 1, rows.X.shape[1] + 2))
        for total, fit in zip(sums, fits, strict=True):
            hazard = fit.hazard
            by_slot = np.column_stack([np.ones(len(hazard.jump)), 1 / hazard.at_risk, hazard.means])
            add_rows(total, cell[hazard.slots.step], by_slot, hazard.jump)
        sums = sums[:, :-1].reshape(len(fits), len(strata), periods, sums.shape[2]).swapaxes(0, 1)
        baseline = sums[..., 0].copy()
        inverse = np.divide(1, baseline, out=np.zeros(shape), where=baseline > 0)
        means = sums[..., 2:] * inverse[..., None] + rows.shift

        size = len(fits) * periods
        between: Floats
        if sandwich is None:
            variance = (sums[..., 1] * inverse * inverse).reshape(-1, size, 1)
            of_baseline = variance * np.eye(size)
            between = np.zeros((len(strata), size, len(of_coef)))
        else:
            period = np.where(cell < len(strata) * periods, cell % periods, -1)
            scale = inverse.reshape(-1, size)
            of_baseline, between = sandwich.covariances(fits, strata, period, scale)
        runaway = np.array([fit.runaway for fit in fits])
        return cls(strata, baseline, means, of_baseline, between, of_coef, runaway)

    def standard_error(self, cause: int, X: Floats, relative: Floats, stratum: Integers) -> Floats:
        """Return that of each row's risk, or NaN. `relative` has a column for each cause."""
        variance = np.full(len(X), np.nan)
        for s, rows in zip(range(len(self.strata)), _members(stratum, self.strata), strict=True):
            g = risk_slopes(relative[rows, :, None] * self.baseline[s], cause)
            q = g.sum(axis=2)[..., None] * X[rows, None] - np.einsum(
                "ikj,kjp->ikp", g, self.means[s]
            )
            drifts = np.abs((q * self.runaway).sum(axis=2)) > 1e-3 * np.abs(g).sum(axis=2)
            g = g.reshape(len(rows), self.between.shape[1])
            q = q.reshape(len(rows), self.between.shape[2])
            total = (g * (g @ self.of_baseline[s] + 2 * q @ self.between[s].T)).sum(axis=1)
            total += (q * (q @ self.of_coef)).sum(axis=1)
            variance[rows] = np.where(drifts[:, cause], np.nan, np.maximum(total, 0))
        return np.sqrt(variance)


@dataclass(frozen=True)
class _Sandwich:
    """Each cluster's influence `on_coef`. A row's `cell` is its cluster within its stratum."""

    on_coef: Floats
    cell: Integers
    stratum: Integers
    cluster: Integers

    @classmethod
    def of(cls, fits: list[CauseFit]) -> "_Sandwich":
        rows = fits[0].rows
        clusters, stratum = rows.follow_up.clusters, rows.timeline.stratum
        on_coef = np.hstack([fit.influence for fit in fits]) if len(fits) > 1 else fits[0].influence
        if clusters is None:
            return cls(on_coef, np.arange(len(stratum)), stratum, np.arange(len(stratum)))
        count = int(clusters.max()) + 1
        if not rows.timeline.is_stratified:  # which saves a sort
            return cls(_summed(on_coef, clusters), clusters, np.zeros(count, int), np.arange(count))
        keys, cell = np.unique(stratum.astype(np.int64) * count + clusters, return_inverse=True)
        return cls(_summed(on_coef, clusters), cell, keys // count, keys % count)

    def covariances(
        self, fits: list[CauseFit], strata: Integers, period: Integers, scale: Floats
    ) -> tuple[Floats, Floats]:
        """Return `of_baseline` and `between`, given each step's period and each stratum's 1 / A."""
        size = scale.shape[1]
        marks: Flags = period[:, None] == np.arange(size // len(fits))
        parts = [
            f.hazard.martingale(marks[f.hazard.slots.step] / f.hazard.at_risk[:, None])
            for f in fits
        ]
        on_baseline = _summed(np.hstack(parts), self.cell)
        own = np.empty((len(strata), size, size))
        between = np.empty((len(strata), size, self.on_coef.shape[1]))
        for s, cells in enumerate(_members(self.stratum, strata)):
            part = on_baseline[cells] * scale[s]
            own[s], between[s] = part.T @ part, part.T @ self.on_coef.take(self.cluster[cells], 0)
        return own, between


def _cells(tau: float, fits: list[CauseFit]) -> tuple[Integers, Integers, int]:
    """Cut the strata that get intervals into periods with equal numbers of events.

    Returns those strata; for each step, its stratum's position among them times the number of
    periods plus its period, or else one past the last; and the number of periods.
    """
    line = fits[0].rows.timeline
    by_tau, steps = line.by(tau), len(line.time)
    events = by_tau * sum(
        sums_by(line.step[f.hazard.slots.failures], np.ones(len(f.hazard.slots.failures)), steps)
        for f in fits
    )
    total = np.add.reduceat(events, line.starts[:-1])
    used = (total > 0) & (np.bincount(line.stratum) >= _FEWEST_ROWS)
    counts = np.clip(total // _EVENTS_A_PERIOD, 1, _MOST_PERIODS if len(fits) > 1 else 1)
    periods = int(counts.max())
    cell = line.for_steps((np.cumsum(used) - 1) * periods)
    if periods > 1:
        place = (line.cumulative(events) - events) * line.for_steps(counts / np.maximum(total, 1))
        cell = cell + np.minimum(place, periods - 1).astype(np.int64)
    cell = np.where(by_tau & line.for_steps(used), cell, used.sum() * periods)
    return np.flatnonzero(used), cell, periods


def risk_slopes(hazards: Floats, cause: int) -> Floats:
    """Return g, given the `hazards` of rows by cause and period, each constant within a period."""
    total = np.maximum(hazards.sum(axis=1), 1e-300)
    entering = np.exp(-(np.cumsum(total, axis=1) - total).clip(0))
    share, leaving = hazards[:, cause] / total, -np.expm1(-total)
    gain = entering * leaving * share
    later = gain[:, ::-1].cumsum(axis=1)[:, ::-1] - gain
    g = hazards * (entering * share * np.exp(-total) - later)[:, None]
    shares = hazards / total[:, None]
    return g + gain[:, None] * (np.eye(hazards.shape[1])[cause][:, None] - shares)


def _members(codes: Integers, wanted: Integers) -> list[Integers]:
    """Return the positions of each wanted code."""
    order = np.argsort(codes, kind="stable")
    starts, stops = (np.searchsorted(codes[order], wanted, side) for side in ("left", "right"))
    return [order[start:stop] for start, stop in zip(starts, stops, strict=True)]


def _summed(values: Floats, codes: Integers) -> Floats:
    sums = np.zeros((codes.max() + 1, values.shape[1]))
    add_rows(sums, codes, values, np.ones(len(codes)))
    return sums
