"""What happened to each subject, and what that means for one horizon and one cause."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from survweight.errors import FitError
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.ranks import order_by_time

CENSORED = 0

AT_TAU = 1.2e-7
"""Times within this share of tau are at tau: the rounding of Stata's single precision."""

_TIE = 1.5e-8  # times closer than this share of the time scale are tied, as in R's survival


@dataclass(frozen=True)
class Target:
    """The event of one `cause` by one horizon. A binary outcome has neither."""

    tau: float | None = None
    cause: str | None = None


@dataclass(frozen=True, eq=False)
class FollowUp:
    """How long each subject was followed, how that ended, and how the rows were sampled.

    Attributes
    ----------
    status
        `CENSORED`, or k for the cause ``causes[k - 1]``.
    time
        None for a binary outcome, in which everybody's status is known.
    causes, censored_as
        The user's values that mark each kind of event, and those that mark censoring.
    time_name, event_name
        As the user wrote them.
    case_weights
        Sampling weights with mean 1, if there are any.
    clusters
        Codes from 0 of the rows that are not independent.
    strata
        Codes from 0 of rows that never share a risk set, such as those of one landmark.
    """

    status: Integers
    time: Floats | None = None
    causes: tuple[str, ...] = ("1",)
    censored_as: tuple[str, ...] = ("0",)
    time_name: str = ""
    event_name: str = ""
    case_weights: Floats | None = None
    clusters: Integers | None = None
    strata: Integers | None = None
    _sequences: dict[int, tuple[Integers, Integers]] = field(
        default_factory=dict, init=False, repr=False
    )

    def __len__(self) -> int:
        return len(self.status)

    def take(self, rows: Integers) -> "FollowUp":
        """Return the given rows, with the case weights scaled to mean 1 again."""
        weights = None if self.case_weights is None else self.case_weights[rows]
        return replace(
            self,
            status=self.status[rows],
            time=None if self.time is None else self.time[rows],
            case_weights=None if weights is None else weights / weights.mean(),
            clusters=None if self.clusters is None else self.clusters[rows],
            strata=None if self.strata is None else self.strata[rows],
        )

    @cached_property
    def ones(self) -> Floats:
        """A 1 for each row, for all to share."""
        return np.ones(len(self))

    @property
    def weights(self) -> Floats:
        """The case weights, or ones."""
        return self.ones if self.case_weights is None else self.case_weights

    def variance(self, influence: Floats) -> float:
        """Return the variance of an estimate, given each row's influence on it."""
        sums = influence if self.clusters is None else np.bincount(self.clusters, influence)
        return float(sums @ sums)

    def code(self, target: Target) -> int:
        """Return the status of a target's cause."""
        return 1 if target.cause is None else self.causes.index(target.cause) + 1

    def ended_before(self, tau: float | None) -> Flags:
        """Mark those whose follow-up ended before tau."""
        if self.time is None or tau is None:
            return np.zeros(len(self), bool)
        return self.time < tau * (1 - AT_TAU)

    def ended_by(self, tau: float | None) -> Flags:
        """Mark those whose follow-up ended at or before tau."""
        if self.time is None or tau is None:
            return np.ones(len(self), bool)
        return self.time <= tau * (1 + AT_TAU)

    def event(self, target: Target) -> Flags:
        """Mark those who were seen to have the target's event."""
        return self.ended_by(target.tau) & (self.status == self.code(target))

    def competing(self, target: Target) -> Flags:
        """Mark those whose follow-up ended in another kind of event, at any time."""
        return (self.status != CENSORED) & (self.status != self.code(target))

    def unknown(self, tau: float | None) -> Flags:
        """Mark those who were censored before tau."""
        return self.ended_before(tau) & (self.status == CENSORED)

    @cached_property
    def typical_time(self) -> float:
        """The median follow-up of a spread of rows, which a code such as 9999 cannot move."""
        if self.time is None:
            return 1.0
        some = self.time[:: max(len(self) // 1_000, 1)]
        return float(np.median(some[some > 0])) if some.any() else 1.0

    def tie_tolerance(self, tau: float | None = None) -> float:
        """Return the largest gap that is only rounding error, among times up to tau."""
        return _TIE * (self.typical_time if tau is None or np.isinf(tau) else tau)

    def sequence(self, target: Target) -> tuple[Integers, Integers]:
        """Return the rows by time, and keys: an event is comparable with every later, larger key.

        After a competing event a subject stays comparable, as a non-case.
        """
        code = self.code(target)
        if code not in self._sequences:
            time = np.zeros(len(self)) if self.time is None else self.time
            competing = self.competing(target)
            if competing.any():
                time = np.where(competing, 2 * time.max() + self.typical_time, time)
            self._sequences[code] = order_by_time(time, self.status != code, self.tie_tolerance())
        return self._sequences[code]

    def check_horizon(self, tau: float | None) -> None:
        """Require that somebody was followed as far as tau."""
        if self.time is not None and self.ended_before(tau).all():
            raise FitError(
                f"tau={tau:g} is past the longest follow-up ({self.time_name} = "
                f"{self.time.max():g}). Are both in the same unit?"
            )

    def check_learnable(self, target: Target) -> None:
        """Require both events and known non-events."""
        self.check_horizon(target.tau)
        event, ever = self.event(target), self.status == self.code(target)
        events = "events" if target.cause is None else f"events of cause {target.cause}"
        if not event.any():
            if self.time is None or not ever.any():
                raise FitError(f"There are no {events}: {self.event_name} never marks one.")
            raise FitError(
                f"There are no {events} by tau={target.tau:g}; the first is at {self.time_name} = "
                f"{self.time[ever].min():g}. Use a later tau, in the same unit."
            )
        if (event | self.unknown(target.tau)).all():
            remedy = "" if self.time is None else f" by tau={target.tau:g}. Use an earlier tau"
            raise FitError(
                f"Every subject of known status has the event ({self.event_name}){remedy}."
            )
