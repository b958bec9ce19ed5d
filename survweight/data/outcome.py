"""The left side of a formula, read into an `Outcome`."""

import datetime
import math
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from survweight.data.follow_up import CENSORED, COMPETING, EVENT, Outcome
from survweight.errors import DataError, FormulaError, SettingError, did_you_mean, listing
from survweight.formula.formula import Formula
from survweight.formula.frame import Frame
from survweight.formula.syntax import Call, Chain, Literal, Node, walk
from survweight.formula.values import LOGICAL, Factor, as_factor, label
from survweight.numerics.arrays import Floats, Integers

_CENSORED_WORDS = {"0", "false", "censor", "censored", "censoring", "cens", "alive", "none", "no"}
_CENSORED_WORDS |= {"no event", "event-free", "event free", "lost", "lost to follow-up"}
_MOST_STATUSES = 20
_DURATIONS = (datetime.timedelta, np.timedelta64)


def response_parts(formula: Formula) -> dict[str, Node]:
    """Return the expressions for "event" and, in a ``Surv``, "time" and perhaps "censored"."""
    left = formula.response
    if left is None:
        raise FormulaError(
            f'"{formula.text}" has no outcome. Put Surv(time, event), or a binary column, '
            "before the ~."
        )
    if not (isinstance(left, Call) and left.function == "Surv"):
        return {"event": left}
    parts = dict(left.keywords)
    if parts.get("type") in (Literal("right", ""), Literal("mstate", "")):
        del parts["type"]
    unnamed = [name for name in ("time", "event") if name not in parts]
    if len(left.arguments) > len(unnamed) or {"time2", "type"} & set(parts):
        raise FormulaError(
            f"{left.text} describes delayed entry or interval censoring, which is not supported. "
            "Use one row per subject and Surv(time, event), with time counted from the moment "
            "of prediction."
        )
    if len(left.arguments) < len(unnamed) or set(parts) - {"time", "event", "censored"}:
        raise FormulaError(f"{left.text} must be written Surv(time, event).")
    return parts | dict(zip(unnamed, left.arguments, strict=True))


def read_tau(tau: object) -> tuple[float | None, bool]:
    """Return tau as a number, and whether it was a duration, in which case it is now in days."""
    if tau is None:
        return None, False
    is_duration = isinstance(tau, _DURATIONS)
    number = pd.Timedelta(tau) / pd.Timedelta(days=1) if is_duration else tau
    if isinstance(number, bool) or not (isinstance(number, Real) and 0 < float(number) < math.inf):
        raise SettingError(
            f"tau must be a positive, finite number in the unit of the follow-up time; got {tau!r}."
        )
    return float(number), is_duration


def read_outcome(
    formula: Formula, frame: Frame, tau: float | None, is_duration: bool, cause: str | None
) -> Outcome:
    """Evaluate the left side on complete rows."""
    parts = response_parts(formula)
    evaluator = formula.evaluator(frame)
    event = parts["event"]
    values = evaluator.value(event)
    if np.shape(getattr(values, "codes", values)) != (len(frame),):
        raise FormulaError(f"The outcome {event.text} must be one column of the data.")
    if "time" not in parts:
        if tau is not None or cause is not None:
            raise SettingError(
                f"tau= and cause= need Surv(time, event), but the outcome is {event.text}. Leave "
                "them out for a binary outcome."
            )
        return Outcome(_binary_status(values, event.text, "{}"), event_name=event.text)

    time = parts["time"]
    if tau is None:
        raise SettingError(f"Give the horizon as tau=, in the unit of {time.text}.")
    _check_units(formula, frame, time, tau, is_duration)
    times = _checked_times(evaluator.numbers(time), time.text, frame)
    if cause is None:
        status = _binary_status(values, event.text, f"Surv({time.text}, {{}})")
    else:
        censored = evaluator.value(parts["censored"]) if "censored" in parts else None
        status = _competing_status(as_factor(values), cause, censored, event.text, time.text)
    return Outcome(status, times, tau, time.text, event.text)


def _check_units(formula: Formula, frame: Frame, time: Node, tau: float, duration: bool) -> None:
    converted = any(
        (isinstance(part, Chain) and part.rest[0][0] in "*/")
        or (isinstance(part, Call) and part.function == "as.numeric")
        for part in walk(time)
    )
    temporal = not converted and not frame.temporal.isdisjoint(formula.columns_in(time))
    if temporal and not duration:
        raise SettingError(
            f"{time.text} is a duration, so tau needs a unit too; got {tau:g}. Write "
            "tau=pd.Timedelta(days=...)."
        )
    if duration and not temporal:
        raise SettingError(
            f"tau is a duration, but {time.text} holds plain numbers. Give tau as a number in "
            "their unit."
        )


def _checked_times(times: Floats, name: str, frame: Frame) -> Floats:
    if np.shape(times) != (len(frame),):
        raise FormulaError(f"The follow-up time {name} must be one column of the data.")
    if not (times.min() >= 0 and times.max() < np.inf):
        bad = np.flatnonzero(~((times >= 0) & (times < np.inf)))
        raise DataError(
            f"{name} is {times[bad[0]]:g} in {frame.row_name(bad[0])}, but follow-up must be "
            f"finite and at least 0. Correct or drop the {len(bad):,} such row(s)."
        )
    return times


def _binary_status(values: Any, name: str, wrapper: str) -> Integers:
    if not isinstance(values, Factor):
        event = values == 1
        if (event | (values == 0)).all():
            return event.astype(np.int8)
    factor = as_factor(values)
    levels = factor.used_levels()
    if (factor.codes < 0).any():
        raise DataError(f"{name} cannot be computed for some rows. Correct or drop them.")
    if set(levels) <= {"0", "1"} or factor.levels == LOGICAL:
        return factor.lookup([level in ("1", "True") for level in factor.levels], False).astype(
            np.int8
        )
    likely = [level for level in levels if level.casefold() not in _CENSORED_WORDS] or levels
    chosen = likely[-1] if len(levels) == 2 else likely[0]
    literal = f'"{chosen}"' if isinstance(values, Factor) else chosen
    remedy = f"Say which value is the event, as in {wrapper.format(f'{name} == {literal}')}."
    if len(levels) > _MOST_STATUSES:
        remedy = "The time comes first, as in Surv(time, event)."
    elif wrapper != "{}" and len(levels) > 2:
        remedy = (
            f"If they are competing events, say which one to predict, as in cause={literal}. "
            f"If the others only end follow-up, write {wrapper.format(f'{name} == {literal}')}."
        )
    raise DataError(f"{name} must be 0 or 1, but holds {listing(levels)}. {remedy}")


def _competing_status(
    factor: Factor, cause: str, censored: Any, name: str, time_name: str
) -> Integers:
    levels = factor.levels
    wanted = "True" if levels == LOGICAL and cause == "1" else cause
    if censored is None:
        ends = [level for level in levels if level.casefold() in _CENSORED_WORDS]
    else:
        ends = [label(value) for value in (censored if isinstance(censored, tuple) else [censored])]
    for role, level in (("cause", wanted), *(("censored", end) for end in ends)):
        if level not in levels:
            advice = did_you_mean(level, levels) or f" It holds {listing(levels)}."
            raise DataError(f"{role}={level!r} is not a value of {name}.{advice}")
    if not ends and censored is None:  # never conclude that nobody was censored
        raise DataError(
            f"{name} holds {listing(levels)}, and none is clearly censoring. Say which is, as in "
            f'Surv({time_name}, {name}, censored = "{levels[0]}"), or write censored = c() if '
            "nobody was censored."
        )
    if wanted in ends:
        raise SettingError(f"cause={cause!r} marks censoring in {name}. Choose an event.")
    if variants := [v for v in levels if v != wanted and v.casefold() == wanted.casefold()]:
        raise DataError(f"{name} has both {wanted!r} and {variants[0]!r}. Write tolower({name}).")
    status = [EVENT if v == wanted else CENSORED if v in ends else COMPETING for v in levels]
    return factor.lookup(status, CENSORED).astype(np.int8)
