"""What happened to each subject, and what that means at the horizon."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from survweight.errors import FitError
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.ranks import order_by_time

CENSORED, EVENT, COMPETING = 0, 1, 2

_TIE = 1.5e-8  # times closer than this share of tau are tied; R's survival package agrees
_AT_TAU = 1.2e-7  # the rounding error of single precision, in which Stata stores times


@dataclass(frozen=True)
class Outcome:
    """Follow-up and how it ended. A binary outcome is one in which everybody reaches tau.

    Attributes
    ----------
    status
        `CENSORED`, `EVENT` or `COMPETING`.
    time
        None for a binary outcome.
    time_name, event_name
        As the user wrote them.
    """

    status: Integers
    time: Floats | None = None
    tau: float = 1.0
    time_name: str = ""
    event_name: str = ""

    def __len__(self) -> int:
        return len(self.status)

    def take(self, rows: Integers) -> "Outcome":
        """Return the given rows."""
        time = None if self.time is None else self.time[rows]
        return replace(self, status=self.status[rows], time=time)

    @property
    def tie_tolerance(self) -> float:
        """The largest gap between two times that is only rounding error."""
        return _TIE * self.tau

    @cached_property
    def early(self) -> Flags:
        """Follow-up ended before tau."""
        if self.time is None:
            return np.zeros(len(self), bool)
        return self.time < self.tau * (1 - _AT_TAU)

    @cached_property
    def by_tau(self) -> Flags:
        """Follow-up ended at or before tau."""
        if self.time is None:
            return np.ones(len(self), bool)
        return self.time <= self.tau * (1 + _AT_TAU)

    @cached_property
    def event(self) -> Flags:
        """The event happened by tau."""
        return self.by_tau & (self.status == EVENT)

    @cached_property
    def unknown(self) -> Flags:
        """Censored before tau."""
        return self.early & (self.status == CENSORED)

    @cached_property
    def sequence(self) -> tuple[Integers, Integers]:
        """The rows by time, and keys: an event is comparable with every later, larger key.

        After a competing event a subject stays comparable, as a non-case.
        """
        time = np.zeros(len(self)) if self.time is None else self.time
        competing = self.status == COMPETING
        if competing.any():
            time = np.where(competing, 2 * time.max() + self.tau, time)
        return order_by_time(time, self.status != EVENT, self.tie_tolerance)

    def check_horizon(self) -> None:
        """Require that somebody was followed as far as tau."""
        if self.time is not None and self.early.all():
            raise FitError(
                f"tau={self.tau:g} is past the longest follow-up ({self.time_name} = "
                f"{self.time.max():g}). Are both in the same unit?"
            )

    def check_learnable(self) -> None:
        """Require both events and known non-events."""
        self.check_horizon()
        if not self.event.any():
            if self.time is None or not (self.status == EVENT).any():
                raise FitError(f"There are no events: {self.event_name} never marks one.")
            raise FitError(
                f"There are no events by tau={self.tau:g}; the first is at {self.time_name} = "
                f"{self.time[self.status == EVENT].min():g}. Use a later tau, in the same unit."
            )
        if (self.event | self.unknown).all():
            remedy = "" if self.time is None else f" by tau={self.tau:g}. Use an earlier tau"
            raise FitError(
                f"Every subject of known status has the event ({self.event_name}){remedy}."
            )
