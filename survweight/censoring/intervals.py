"""The sum behind the augmented outcome, and its derivatives, over intervals of time.

Within an interval the causes keep constant shares of the hazard. With h the total hazard of an
interval and c the share of the cause of interest,

    Q(start) = c (1 - exp(-h)) + exp(-h) Q(end),    Q(tau) = 0.
"""

import math
from dataclasses import dataclass

import numpy as np

from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel
from survweight.survival.hazard import Hazard
from survweight.survival.timeline import running_sums

_SMALL_HAZARD = 1 / 16  # up to here the series is exact to rounding
_SERIES = tuple(1 / math.factorial(k) for k in range(8, 0, -1))


@dataclass(frozen=True, eq=False)
class Intervals:
    """Runs of steps up to tau, with the baseline curves along them. "Loss" is -log G.

    Attributes
    ----------
    of_step, active
        The interval of each step, and whether the step is at or before tau.
    ends
        The last step of each interval.
    starts
        The first interval of each stratum, then the number of intervals.
    within
        By step and cause, the hazard from the start of the interval to the end of the step.
    loss, loss_before
        By step, just after it and just before it.
    mean_loss
        By step, the mean of `loss_before` over the hazard in `within`.
    """

    of_step: Integers
    active: Flags
    ends: Integers
    starts: Integers
    within: Floats
    loss: Floats
    loss_before: Floats
    mean_loss: Floats

    @classmethod
    def along(cls, censoring: Hazard, drops: Floats, tau: float, count: int | None) -> "Intervals":
        """Cut each stratum where its risk set has shrunk by equal ratios; or at every step."""
        line = censoring.timeline
        active = line.by(tau)
        opens = np.ones(len(active), bool)
        if count is not None:
            size = np.log(np.maximum(line.at_risk(np.ones(len(line.step))), 1))
            first, last = size[line.starts[:-1]], size[line.last_step(active)]
            shrunk = (line.for_steps(first) - size) / line.for_steps(np.maximum(first - last, 1e-9))
            level = np.minimum(shrunk * count, count - 1).astype(np.int64)
            opens[1:] = level[1:] != level[:-1]
            opens[line.starts[:-1]] = True
        of_step = (np.cumsum(opens) - 1).astype(np.int32)
        firsts = np.r_[np.flatnonzero(opens), len(opens)]

        loss = line.cumulative(censoring.drop * active)
        before = np.r_[0, loss[:-1]]
        before[line.starts[:-1]] = 0
        within = drops * active[:, None]
        moment = running_sums(within.sum(axis=1) * before, firsts)
        hazard = running_sums(within, firsts).sum(axis=1)
        mean = np.divide(moment, hazard, out=before.copy(), where=hazard > 0)
        starts = np.r_[of_step[line.starts[:-1]], len(firsts) - 1].astype(np.int64)
        return cls(of_step, active, firsts[1:] - 1, starts, within, loss, before, mean)

    @property
    def tables(self) -> tuple:
        """The arguments of the kernels that come from here."""
        losses = (self.loss, self.loss_before, self.mean_loss)
        return self.of_step, self.ends, self.starts, self.within, *losses


@kernel
def _risk_per_hazard(h: float) -> float:
    """Return (1 - exp(-h)) / h. Most h are small, and the series takes a third of the time."""
    if h > _SMALL_HAZARD:
        return -np.expm1(-h) / h
    value = 0.0
    for coefficient in _SERIES:
        value = coefficient - h * value
    return value


@kernel
def _earlier_risk(later: float, own: float, total: float) -> float:
    """Return Q before a stretch, given Q after it, the cause's hazard in it and that of all."""
    rate = _risk_per_hazard(total)
    return rate * own + (1 - rate * total) * later


@kernel
def _weight(loss: float, log_bound: float) -> float:
    return np.exp(min(loss, log_bound))


@kernel
def augment(
    step: Integers,
    stratum: Integers,
    ending: Integers,
    relative: Floats,
    censoring_relative: Floats,
    interval: Integers,
    ends: Integers,
    starts: Integers,
    within: Floats,
    loss: Floats,
    loss_before: Floats,
    mean_loss: Floats,
    cause: int,
    log_bound: float,
    shared: bool,
    out: Floats,
) -> None:
    """Fill `out` with Y*.

    The first five arguments are by row: `ending` is y after an event by tau and otherwise -1, and
    `relative` has a column for each cause, of which `cause` is wanted. The next seven are
    `Intervals.tables`. If `shared`, all rows of a stratum have the same curves.
    """
    causes = relative.shape[1]
    risk, passed = np.empty(len(ends)), np.empty(len(ends))  # Q and the sum, as an interval opens
    done = np.zeros(len(starts), np.bool_)
    for i in range(len(step)):
        first, stop, s = starts[stratum[i]], starts[stratum[i] + 1], step[i]
        own, e = interval[s], censoring_relative[i]
        if not done[stratum[i]]:
            later = 0.0
            for j in range(stop - 1, first - 1, -1):
                total = 0.0
                for k in range(causes):
                    total += relative[i, k] * within[ends[j], k]
                later = _earlier_risk(later, relative[i, cause] * within[ends[j], cause], total)
                risk[j] = later
            passed[first] = risk[first]
            for j in range(first, stop - 1 if shared else own):
                weight = _weight(e * mean_loss[ends[j]], log_bound)
                passed[j + 1] = passed[j] + weight * (risk[j + 1] - risk[j])
            done[stratum[i]] = shared

        total = 0.0
        for k in range(causes):
            total += relative[i, k] * (within[ends[own], k] - within[s, k])
        rest = relative[i, cause] * (within[ends[own], cause] - within[s, cause])
        at_exit = _earlier_risk(risk[own + 1] if own + 1 < stop else 0.0, rest, total)
        out[i] = passed[own] + _weight(e * mean_loss[s], log_bound) * (at_exit - risk[own])
        if ending[i] >= 0:
            out[i] += _weight(e * loss_before[s], log_bound) * (ending[i] - at_exit)


@kernel
def sensitivities(
    step: Integers,
    stratum: Integers,
    ending: Integers,
    relative: Floats,
    censoring_relative: Floats,
    interval: Integers,
    ends: Integers,
    starts: Integers,
    within: Floats,
    loss: Floats,
    loss_before: Floats,
    mean_loss: Floats,
    cause: int,
    log_bound: float,
    out: Floats,
) -> None:
    """Add to ``out[i, k, j]`` the derivative of Y* by the log of hazard k in interval j.

    The arguments are those of `augment`. The last k is censoring, and j counts within a stratum.
    A row's exit splits its own interval, so it has one more piece than there are intervals.
    """
    causes, most = relative.shape[1], out.shape[2] + 2
    hazard, total, rate = np.empty((most, causes)), np.empty(most), np.empty(most)
    risk, survival, weight = np.empty(most), np.empty(most), np.empty(most)
    for i in range(len(step)):
        first, s, e = starts[stratum[i]], step[i], censoring_relative[i]
        own, pieces = interval[s] - first, starts[stratum[i] + 1] - first + 1
        risk[pieces] = 0.0
        for p in range(pieces - 1, -1, -1):
            end = s if p == own else ends[first + p - (p > own)]
            total[p] = 1e-300
            for k in range(causes):
                hazard[p, k] = relative[i, k] * (within[end, k] - (p == own + 1) * within[s, k])
                total[p] += hazard[p, k]
            rate[p] = _risk_per_hazard(total[p])
            survival[p] = 1 - rate[p] * total[p]
            risk[p] = rate[p] * hazard[p, cause] + survival[p] * risk[p + 1]
            weight[p] = _weight(e * mean_loss[end], log_bound) if p <= own else 0.0
        at_event = _weight(e * loss_before[s], log_bound) if ending[i] >= 0 else 0.0

        # Y* is linear in the values of Q, so carry its derivative by Q forward in time.
        by_risk = 1.0
        for p in range(pieces):
            by_risk -= weight[p] + (at_event if p == own + 1 else 0.0)
            share = hazard[p, cause] / total[p]
            for k in range(causes):
                by_share = share * ((k == cause) * total[p] - hazard[p, k]) * rate[p]
                by_total = hazard[p, k] * survival[p] * (share - risk[p + 1])
                out[i, k, p - (p > own)] += by_risk * (by_share + by_total)
            by_risk = by_risk * survival[p] + weight[p]

        # A term whose weight is below the bound grows with all the loss before it.
        later = 0.0
        for p in range(own, -1, -1):
            end = s if p == own else ends[first + p]
            opening = loss[ends[first + p - 1]] if p else 0.0
            if p == own and e * loss_before[s] < log_bound:
                later = at_event * (ending[i] - risk[p + 1])
            out[i, causes, p] += e * later * ((loss_before[s] if p == own else loss[end]) - opening)
            if e * mean_loss[end] < log_bound:
                term = weight[p] * (risk[p + 1] - risk[p])
                out[i, causes, p] += e * term * (mean_loss[end] - opening)
                later += term
