"""Subjects in the order in which they leave the risk set, and the hazard of censoring."""

from dataclasses import dataclass

import numpy as np

from survweight.data.follow_up import Outcome
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import kernel
from survweight.numerics.ranks import order_by_time

ONES = np.empty(0)
"""Stands for a factor of 1 in every row, in the kernels of this package."""


@dataclass(frozen=True)
class Timeline:
    """Rows by stratum, then time. At a tied time events leave before censorings.

    Nothing after tau matters, so rows that reach it come last in their stratum, unsorted.

    Attributes
    ----------
    order
        The row at each position.
    tie
        At each position, a code shared by the rows censored at one time; -1 if status is known.
    starts
        The first position of each stratum, then the number of rows.
    strata
        The stratum of each row, or None if there is one.
    """

    order: Integers
    tie: Integers
    starts: Integers
    strata: Integers | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> "Timeline":
        """Order the rows of a censored outcome."""
        assert outcome.time is not None
        early = np.flatnonzero(outcome.early)
        order, key = order_by_time(
            outcome.time[early], outcome.unknown[early], outcome.tie_tolerance
        )
        tie = np.full(len(outcome), -1, np.int32)
        tie[: len(early)] = (key >> 1) | ((key & 1) - 1)  # even keys become -1
        order = np.concatenate([early[order], np.flatnonzero(~outcome.early)])
        return cls(order, tie, np.array([0, len(outcome)]))

    def stratified(self, strata: Integers) -> "Timeline":
        """Split a single stratum by codes 0, 1, ..., each of which occurs."""
        narrow = strata.astype(np.min_scalar_type(strata.max()))  # small types sort by radix
        positions = np.argsort(narrow[self.order], kind="stable")
        starts = np.r_[0, np.cumsum(np.bincount(strata))]
        return Timeline(self.order[positions], self.tie[positions], starts, strata)


@dataclass(frozen=True)
class Hazard:
    """The baseline hazard of censoring along a timeline.

    Attributes
    ----------
    relative
        Each row's relative hazard; `ONES` for Kaplan-Meier.
    jump
        The hazard at each censoring time, held at the first position censored then; else 0.
    scale
        There, one over the risk set. For Kaplan-Meier, one over those who outlast that time.
    log_risk_sets
        The sum over censorings of the log risk set, for the Cox likelihood.
    """

    timeline: Timeline
    case_weights: Floats
    relative: Floats
    jump: Floats
    scale: Floats
    log_risk_sets: float

    @classmethod
    def along(cls, line: Timeline, case_weights: Floats, relative: Floats = ONES) -> "Hazard":
        """Estimate it: by Breslow's method if there are relative hazards."""
        steps = _steps(line.order, line.tie, line.starts, case_weights, relative)
        return cls(line, case_weights, relative, *steps)

    def cumulative(self) -> Floats:
        """Return the baseline cumulative hazard over each row's time at risk."""
        return _accumulate(self.timeline.order, self.timeline.starts, self.jump, False)

    def uncensored(self) -> Floats:
        """Return G(min(V, tau)-) for each row of known status; others' values mean nothing."""
        if len(self.relative):
            return np.exp(-self.cumulative() * self.relative)
        return _accumulate(self.timeline.order, self.timeline.starts, self.jump, True)


@kernel
def _steps(
    order: Integers, tie: Integers, starts: Integers, weights: Floats, relative: Floats
) -> tuple[Floats, Floats, float]:
    jump, scale = np.zeros(len(order)), np.zeros(len(order))
    log_risk_sets = 0.0
    for stratum in range(len(starts) - 1):
        at_risk = leaving = outlasting = 0.0
        for m in range(starts[stratum + 1] - 1, starts[stratum] - 1, -1):
            weight = weights[order[m]] if len(weights) else 1.0
            at_risk += weight * relative[order[m]] if len(relative) else weight
            if tie[m] >= 0:
                leaving += weight
                if m > starts[stratum] and tie[m - 1] == tie[m]:
                    continue
                jump[m] = leaving / at_risk
                if len(relative):
                    scale[m] = 1 / at_risk
                    log_risk_sets += leaving * np.log(at_risk)
                elif outlasting > 0:
                    scale[m] = 1 / outlasting
            leaving, outlasting = 0.0, at_risk
    return jump, scale, log_risk_sets


@kernel
def _accumulate(order: Integers, starts: Integers, jump: Floats, product: bool) -> Floats:
    by_row = np.empty(len(order))
    for stratum in range(len(starts) - 1):
        value = 1.0 if product else 0.0
        for m in range(starts[stratum], starts[stratum + 1]):
            value = value * (1 - jump[m]) if product else value + jump[m]
            by_row[order[m]] = value
    return by_row
