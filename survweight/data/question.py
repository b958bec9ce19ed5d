"""What is predicted: horizons, causes, and the columns that say how rows were sampled."""

import datetime
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from survweight.base.tags import saved
from survweight.base.wording import Wording
from survweight.data.follow_up import AT_TAU, Target
from survweight.errors import SettingError, listing
from survweight.formula.values import label
from survweight.numerics.small_counts import FEWEST_SHOWN

MOST_HORIZONS, MOST_CAUSES, MOST_LANDMARKS = 200, 20, 100

LANDMARK = "landmark"
"""The name by which a formula knows the time of prediction."""

_DURATIONS = (datetime.timedelta, np.timedelta64)


@saved("question")
@dataclass(frozen=True)
class Question:
    """Every pairing of a cause with a horizon, and how the rows were sampled.

    Attributes
    ----------
    taus
        Rising; in days if `tau_is_duration`.
    causes
        As the user gave them.
    axes
        Which of "cause" and "tau" were given as lists, and so label the results.
    weights, cluster, id
        Names of columns.
    landmarks
        The times from which risks are predicted, rising and in the unit of `taus`.
    wording
        The user's labels and units.
    rivals
        Causes that were named but are no longer asked about, and so are known not to be censoring.
    """

    taus: tuple[float | None, ...] = (None,)
    causes: tuple[Any, ...] = (None,)
    axes: tuple[str, ...] = ()
    tau_is_duration: bool = False
    weights: str | None = None
    cluster: str | None = None
    id: str | None = None
    landmarks: tuple[float, ...] = ()
    wording: Wording = field(default_factory=Wording, compare=False)
    rivals: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def read(
        cls, tau: Any, cause: Any, weights: str | None = None, cluster: str | None = None
    ) -> "Question":
        """Interpret ``tau=`` and ``cause=``, each a value or a list."""
        taus = [_read_tau(value) for value in _values("tau", tau, MOST_HORIZONS)]
        if len({is_duration for _, is_duration in taus}) > 1:
            raise SettingError(f"tau mixes durations with plain numbers: {tau!r}. Use one kind.")
        causes = _values("cause", cause, MOST_CAUSES)
        for name, keys in (("tau", [t for t, _ in taus]), ("cause", [*map(label, causes)])):
            if repeated := [key for j, key in enumerate(keys) if key in keys[:j]]:
                raise SettingError(f"{name} holds {repeated[0]} twice. Give each once.")
        axes = tuple(name for name, v in (("cause", cause), ("tau", tau)) if is_list_like(v))
        rising = tuple(sorted((value for value, _ in taus), key=lambda value: value or 0))
        return cls(rising, tuple(causes), axes, taus[0][1], weights, cluster)

    def at_landmarks(self, id: object, landmarks: Any) -> "Question":
        """Interpret ``id=`` and ``landmarks=``."""
        if id is None and landmarks is None:
            return self
        if landmarks is None:
            raise SettingError(
                f"id={id!r} needs landmarks=, the times from which to predict. To mark rows that "
                "are only correlated, use cluster=."
            )
        if not isinstance(id, str):
            found = "nothing" if id is None else type(id).__name__
            raise SettingError(
                f"landmarks= needs id=, the name of the column of subjects; got {found}."
            )
        times = []
        for value in _values("landmarks", landmarks, MOST_LANDMARKS):
            time, is_duration = _as_number(value)
            if not math.isfinite(time) or (time and is_duration != self.tau_is_duration):
                kind = "durations" if self.tau_is_duration else "finite numbers"
                raise SettingError(f"landmarks must be {kind}, as tau is; got {value!r}.")
            if time in times:
                raise SettingError(f"landmarks holds {value} twice. Give each once.")
            times.append(time)
        return replace(self, id=id, landmarks=tuple(sorted(times)))

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that ask it."""
        names = ("tau", "cause", "weights", "cluster", "id")
        landmarks = self.landmark_values or None
        return {name: getattr(self, name) for name in names} | {"landmarks": landmarks}

    def _as_typed(self, times: tuple[Any, ...]) -> list[Any]:
        if self.tau_is_duration:
            return [pd.Timedelta(days=time) for time in times]
        whole = all(isinstance(time, float) and time.is_integer() for time in times)
        return [int(time) if whole else time for time in times]

    @property
    def landmark_values(self) -> list[Any]:
        """The landmarks as a value of ``landmarks=``."""
        return self._as_typed(self.landmarks)

    @cached_property
    def targets(self) -> tuple[Target, ...]:
        """Cause by cause, and within each by horizon."""
        causes = [None if cause is None else label(cause) for cause in self.causes]
        return tuple(Target(tau, cause) for cause in causes for tau in self.taus)

    @property
    def named_causes(self) -> tuple[str, ...]:
        """Every value of the status that the user has called a cause."""
        own = (label(cause) for cause in self.causes if cause is not None)
        return tuple(dict.fromkeys([*self.rivals, *own]))

    @property
    def horizon(self) -> float | None:
        """The last tau."""
        return self.taus[-1]

    @property
    def fewest_rows(self) -> int:
        """How many rows must be of `FEWEST_SHOWN` people, who have at most one at each landmark."""
        return (FEWEST_SHOWN - 1) * max(len(self.landmarks), 1) + 1

    @property
    def tau(self) -> Any:
        """The horizons as a value of ``tau=``."""
        taus = [pd.Timedelta(days=t) if self.tau_is_duration else t for t in self.taus]
        return taus if "tau" in self.axes else taus[0]

    @property
    def cause(self) -> Any:
        """The causes as a value of ``cause=``."""
        return list(self.causes) if "cause" in self.axes else self.causes[0]

    @cached_property
    def index(self) -> pd.Index:
        """A label for each target."""
        taus = self._as_typed(self.taus)
        if self.axes == ("cause",):
            return pd.Index(self.causes, name="cause")
        if "cause" not in self.axes:
            return pd.Index(taus, name="tau")
        return pd.MultiIndex.from_product([self.causes, taus], names=self.axes)

    def select(self, tau: Any = None, cause: Any = None) -> tuple["Question", tuple[int, ...]]:
        """Return the question of one horizon, one cause or both, and where its targets are here."""
        if tau is None and cause is None:
            raise SettingError("Say which tau or cause, as in at(3) or at(3, cause=1).")
        taus, causes = list(range(len(self.taus))), list(range(len(self.causes)))
        if tau is not None:
            if self.horizon is None:
                raise SettingError("A binary outcome has no horizon. Use the fit as it is.")
            wanted, is_duration = _read_tau(tau)
            taus = [j for j in taus if math.isclose(self.taus[j] or 0, wanted or 0, rel_tol=AT_TAU)]
            if not taus or is_duration != self.tau_is_duration:
                spelling = "pd.Timedelta(days={:.10g})" if self.tau_is_duration else "{:.10g}"
                known = listing(map(spelling.format, self.taus), 12)
                raise SettingError(f"There is no tau={tau!r} here, only {known}. Use one of those.")
        if cause is not None:
            causes = [k for k in causes if label(self.causes[k]) == label(cause)]
            if self.causes == (None,):
                raise SettingError("This fit was made without cause=. Leave it out here too.")
            if not causes:
                raise SettingError(
                    f"There is no cause={cause!r} here, only {listing(self.causes)}. Use one of "
                    "those."
                )
        given = {"tau": tau, "cause": cause}
        question = replace(
            self,
            taus=tuple(self.taus[j] for j in taus),
            causes=tuple(self.causes[k] for k in causes),
            axes=tuple(axis for axis in self.axes if given[axis] is None),
            rivals=self.named_causes,
        )
        return question, tuple(k * len(self.taus) + j for k in causes for j in taus)

    def each(self) -> "list[Question]":
        """Return a question for each target."""
        pairs = ((tau, cause) for cause in self.causes for tau in self.taus)
        return [replace(self, taus=(tau,), causes=(cause,), axes=()) for tau, cause in pairs]

    @property
    def phrase(self) -> str:
        """What is predicted, in words."""
        causes = [None if cause is None else label(cause) for cause in self.causes]
        what = " and of ".join(map(self.wording.event, causes))
        if self.horizon is None:
            return f"risk of {what or 'a binary outcome'}"
        taus = [tau for tau in self.taus if tau is not None]
        plain = f"risk of {what or 'an event'} by tau = {listing((f'{t:g}' for t in taus), 12)}"
        since = " after each landmark" if self.landmarks else ""
        return (self.wording.risk(taus, causes, self.tau_is_duration) or plain) + since


def _values(name: str, given: Any, most: int) -> list[Any]:
    if not is_list_like(given):
        plain = isinstance(given, np.number | np.bool_) and not isinstance(given, _DURATIONS)
        return [given.item() if plain else given]
    if not 0 < len(given) <= most:
        raise SettingError(f"{name} must hold from 1 to {most} values; got {len(given):,}.")
    if any(value is None or is_list_like(value) for value in given):
        raise SettingError(f"{name} must be one value or a flat list of them; got {given!r}.")
    return [_values(name, value, most)[0] for value in given]


def _as_number(time: object) -> tuple[float, bool]:
    """Return a time as a number or NaN, and whether it was a duration, which is now in days."""
    if isinstance(time, _DURATIONS):
        return pd.Timedelta(time) / pd.Timedelta(days=1), True
    return float(time) if isinstance(time, Real) and not isinstance(time, bool) else math.nan, False


def _read_tau(tau: object) -> tuple[float | None, bool]:
    if tau is None:
        return None, False
    number, is_duration = _as_number(tau)
    if not 0 < number < math.inf:
        raise SettingError(
            f"tau must be a positive, finite number in the unit of the follow-up time; got {tau!r}."
        )
    return number, is_duration
