"""Risk sets: the steps of time at which subjects leave, within strata."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from survweight.data.follow_up import AT_TAU, CENSORED, FollowUp
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel, vector_kernel
from survweight.numerics.ranks import order_by_time


@dataclass(frozen=True, eq=False)
class Timeline:
    """The distinct moments at which follow-up ends, stratum by stratum.

    A row is at risk at its own step and at every earlier step of its stratum. At a tied time the
    events have one step and the censorings the next, so one timeline serves a model of either.
    Each stratum opens with an empty step, and all who outlast the horizon share its last.

    Attributes
    ----------
    step
        Of each row.
    time
        Of each step: -inf for an opening one, and inf beyond the horizon.
    starts
        The first step of each stratum, then the number of steps.
    stratum
        Of each row.
    """

    step: Integers
    time: Floats
    starts: Integers
    stratum: Integers

    @classmethod
    def of(cls, follow_up: FollowUp, horizon: float | None = np.inf) -> "Timeline":
        """Lay out follow-up as far as a horizon, in one stratum."""
        assert follow_up.time is not None
        rows = np.flatnonzero(follow_up.ended_by(horizon))
        time, censored = follow_up.time[rows], follow_up.status[rows] == CENSORED
        order, key = order_by_time(time, censored, follow_up.tie_tolerance(horizon))
        is_first = np.diff(key, prepend=-1) > 0
        times = np.concatenate([[-np.inf], time[order[is_first]], [np.inf]])
        step = np.full(len(follow_up), len(times) - 1, np.int32)
        step[rows[order]] = np.cumsum(is_first)
        return cls(step, times, np.array([0, len(times)]), np.zeros(len(step), np.int32))

    def stratified(self, strata: Integers | None) -> "Timeline":
        """Split a single stratum by codes from 0."""
        if strata is None:
            return self
        strata = strata.astype(np.int32)
        step, source, starts = _split(self.order, self.step, strata, int(strata.max()) + 1)
        return Timeline(step, self.time[source], starts, strata)

    def coarsened(self, follow_up: FollowUp, most: int) -> "Timeline":
        """Merge neighbouring steps, until no stratum has more than `most`.

        The rule is our own. Each stratum is cut where its risk set has shrunk by equal ratios.
        Events move to the middle of their cell and censorings to its nearer edge, so that as many
        pairs change order in one direction as in the other. A large tie keeps a step to itself.
        """
        if np.diff(self.starts).max() <= most:
            return self
        steps, inner, span = len(self.time), np.isfinite(self.time), (most - 4) // 2 * 2
        is_censoring = np.zeros(steps, np.int8)
        is_censoring[self.step] = follow_up.status == CENSORED
        leaving = np.bincount(self.step, minlength=steps).astype(float)
        at_risk = running_sums(leaving.copy(), self.starts, backward=True) + 0.5

        # Where each step opens and closes, on a scale from 0 to `span` with cells 2 wide.
        opens, closes = np.log(at_risk), np.log(at_risk - leaving * inner)
        first, last = opens[self.starts[:-1]], closes[self.starts[1:] - 1]
        scale, top = self.for_steps(span / np.maximum(first - last, 1e-9)), self.for_steps(first)
        opens, closes = (top - opens) * scale, (top - closes) * scale
        place = ((opens + closes) / 2 + is_censoring).astype(int) // 2 * 2 + 1 - is_censoring
        place = np.where(inner, place, np.where(self.time < 0, -1, span + 2))

        offset = self.for_steps(np.arange(len(first)) * (span + 4) + 1)
        used = np.bincount(offset + place) > 0
        merged = (np.cumsum(used) - 1).astype(np.int32)[offset + place]
        moments = (offset + closes)[inner].searchsorted(np.flatnonzero(used), "right")
        member = np.empty(len(moments), int)  # any one of those merged
        member[merged] = np.arange(steps)
        final = np.cumsum(inner)[self.starts[1:] - 1] - 1
        moments = np.minimum(moments, self.for_steps(final)[member])
        time = np.where(inner[member], self.time[inner][moments], self.time[member])
        starts = np.r_[merged[self.starts[:-1]], len(time)]
        return Timeline(merged[self.step], time, starts, self.stratum)

    @cached_property
    def order(self) -> Integers:
        """The rows, by step."""
        return _order_by_step(self.step, len(self.time))

    @property
    def is_stratified(self) -> bool:
        """Whether there are several strata."""
        return len(self.starts) > 2

    def for_steps(self, by_stratum: np.ndarray) -> np.ndarray:
        """Repeat each stratum's value for all its steps."""
        return np.repeat(by_stratum, np.diff(self.starts))

    def by(self, tau: float) -> Flags:
        """Mark the steps at or before tau."""
        return self.time <= tau * (1 + AT_TAU)

    def last_step(self, marked: Flags) -> Integers:
        """Return the last step of each stratum's opening run of `marked` steps."""
        counts = np.add.reduceat(marked, self.starts[:-1], dtype=np.int32)
        return (self.starts[:-1] + counts - 1).astype(np.int32)

    def last_before(self, tau: float) -> Integers:
        """Return each stratum's last step before tau."""
        return self.last_step(self.time < tau * (1 - AT_TAU))

    def leaving(self, mass: Floats) -> Floats:
        """Sum a value over the rows that leave at each step."""
        return _sum_by_step(self.step, np.asarray(mass, float), len(self.time))

    def at_risk(self, mass: Floats) -> Floats:
        """Sum a value over the rows at risk at each step."""
        return running_sums(self.leaving(mass), self.starts, backward=True)

    def cumulative(self, by_step: Floats) -> Floats:
        """Sum a value over each step and the earlier ones of its stratum."""
        return running_sums(by_step.copy(), self.starts)


def running_sums(values: Floats, starts: Integers, backward: bool = False) -> Floats:
    """Replace a vector, or each column, by its cumulative sums within runs of rows.

    `starts` holds the first row of each run, then the number of rows.
    """
    _run(values if values.ndim == 2 else values[:, None], starts, backward)
    return values


@vector_kernel
def _run(values: Floats, starts: Integers, backward: bool) -> None:
    for run in range(len(starts) - 1):
        first, stop, total = starts[run], starts[run + 1], 0.0
        for count in range(stop - first):
            row = np.uint64(stop - 1 - count if backward else first + count)
            if values.shape[1] == 1:  # a total kept in a register is several times faster
                total += values[row, 0]
                values[row, 0] = total
            elif count:
                before = row + np.uint64(1) if backward else row - np.uint64(1)
                for j in range(values.shape[1]):
                    values[row, j] += values[before, j]


@kernel
def _sum_by_step(step: Integers, mass: Floats, steps: int) -> Floats:
    sums = np.zeros(steps)
    for row, s in enumerate(step):
        sums[s] += mass[row]
    return sums


@kernel
def _order_by_step(step: Integers, steps: int) -> Integers:
    """Sort the rows by `step`, whose values are below `steps`, by counting."""
    place = np.zeros(steps + 1, np.int32)
    for s in step:
        place[s + 1] += 1
    for s in range(steps):
        place[s + 1] += place[s]
    order = np.empty(len(step), np.int32)
    for row in range(len(step)):
        order[place[step[row]]] = row
        place[step[row]] += 1
    return order


@kernel
def _split(
    order: Integers, step: Integers, strata: Integers, count: int
) -> tuple[Integers, Integers, Integers]:
    """Number the steps afresh within each of `count` strata; `order` sorts the rows by `step`.

    Returns each row's new step, the old step behind each new one, and the strata's starts.
    Steps 1, 1, 2 in strata 0, 1, 0 become 1, 4, 2, with starts 0, 3, 5.
    """
    new, last = np.empty(len(step), np.int32), np.zeros(count, np.int32)
    starts = np.zeros(count + 1, np.int64)
    for row in order:
        stratum = strata[row]
        if step[row] != last[stratum]:
            last[stratum] = step[row]
            starts[stratum + 1] += 1
        new[row] = starts[stratum + 1]
    for stratum in range(count):
        starts[stratum + 1] += starts[stratum] + 1
    source = np.zeros(starts[count], np.int32)
    for row in range(len(step)):
        new[row] += starts[strata[row]]
        source[new[row]] = step[row]
    return new, source, starts
