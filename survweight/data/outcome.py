"""The left side of a formula, read into a `FollowUp`. Nothing about a status is guessed."""

from typing import Any

import numpy as np

from survweight.data.follow_up import CENSORED, FollowUp
from survweight.data.question import MOST_CAUSES, Question
from survweight.errors import DataError, FormulaError, SettingError, did_you_mean, listing
from survweight.formula.formula import Formula
from survweight.formula.frame import Frame
from survweight.formula.syntax import Call, Chain, Literal, Node, walk
from survweight.formula.values import LOGICAL, NUMBER, Factor, as_factor, label
from survweight.numerics.arrays import Floats

# These can only mean that no event was seen. They are used only if every other value is a cause.
NO_EVENT = {"0", "false", "no", "none", "no event", "alive", "censor", "censored"}
DEATH = {"death", "dead", "died"}  # ends the risk of every other event, and so always competes

_SYNONYMS = {"cens.code": "censored", "entry": "start"}  # of prodlim's Hist
_KINDS = [Literal(kind, "") for kind in ("right", "mstate", "counting")]


def response_parts(formula: Formula) -> dict[str, Node]:
    """Return the expressions for "event" and, in a ``Surv``, "time", "start" and "censored"."""
    left = formula.response
    if left is None:
        raise FormulaError(
            f'"{formula.text}" has no outcome. Put Surv(time, event), or a binary column, '
            "before the ~."
        )
    if not (isinstance(left, Call) and left.function in ("Surv", "Hist")):
        return {"event": left}
    parts = {_SYNONYMS.get(key, key): node for key, node in left.keywords}
    if parts.pop("type", _KINDS[0]) not in _KINDS:
        raise FormulaError(
            f"{left.text} describes left or interval censoring, which is not supported. Use "
            "Surv(time, event), with the time at which the event was found."
        )
    slots = ["time", "event"]
    if "start" not in parts and len(left.arguments) + len(parts.keys() - {"censored"}) > 2:
        slots.insert(1, "time2")
    unnamed = [name for name in slots if name not in parts]
    if len(left.arguments) != len(unnamed) or parts.keys() - {*slots, "start", "censored"}:
        raise FormulaError(
            f"{left.text} must be written Surv(time, event) or Surv(start, stop, event)."
        )
    parts |= zip(unnamed, left.arguments, strict=True)
    if "time2" in parts:
        parts["start"], parts["time"] = parts["time"], parts.pop("time2")
    return parts


def refuse_late_entry(formula: Formula) -> None:
    """Refuse ``Surv(start, stop, event)`` where every row is taken for a subject."""
    if "start" in response_parts(formula) and formula.response is not None:
        raise FormulaError(
            f"{formula.response.text} describes repeated measurements, late entry or age as the "
            "time scale. A risk is predicted from a given moment, so fit or assess with id=, the "
            "column of subjects, and landmarks=, the times or ages from which to predict. Or "
            "count time from entry, as in Surv(stop - start, event)."
        )


def read_outcome(formula: Formula, frame: Frame, question: Question) -> FollowUp:
    """Evaluate the left side on complete rows."""
    parts, tau = response_parts(formula), question.horizon
    name, status = parts["event"].text, status_values(formula, frame)
    if (status.codes < 0).any():
        raise DataError(f"{name} cannot be computed for some rows. Correct or drop them.")
    causes = list(dict.fromkeys(t.cause for t in question.targets if t.cause is not None))
    if "time" not in parts:
        if tau is not None or causes:
            raise SettingError(
                f"tau= and cause= need Surv(time, event), but the outcome is {name}. Leave "
                "them out for a binary outcome."
            )
        return _coded(status, *_zero_and_one(status, name, "{}"), None, "", name)

    time = parts["time"]
    if tau is None:
        raise SettingError(f"Give the horizon as tau=, in the unit of {time.text}.")
    _check_units(formula, frame, time, tau, question.tau_is_duration)
    times = _checked_times(formula.evaluator(frame).numbers(time), time.text, frame)
    censored = named_censoring(formula, frame)
    if censored is None and not causes:
        roles = _zero_and_one(status, name, f"Surv({time.text}, {{}})")
    else:
        if status.levels == LOGICAL:  # it may be asked for as 0 and 1
            spelt = [*causes, *(censored or ())]
            status = status if set(spelt) & set(LOGICAL) else Factor(status.codes, ("0", "1"))
        roles = _named_roles(status, causes, question.rivals, censored, name, time.text)
    return _coded(status, *roles, times, time.text, name)


def status_values(formula: Formula, frame: Frame) -> Factor:
    """Return the values of the event, before any is given a meaning."""
    event = response_parts(formula)["event"]
    values = formula.evaluator(frame).value(event)
    if np.shape(getattr(values, "codes", values)) != (len(frame),):
        raise FormulaError(f"The outcome {event.text} must be one column of the data.")
    if not isinstance(values, Factor) and ((values == 1) | (values == 0)).all():
        return Factor(values.astype(np.int8), ("0", "1"))
    return as_factor(values)


def named_censoring(formula: Formula, frame: Frame) -> list[str] | None:
    """Return the values given as ``censored =``, or None without that argument."""
    node = response_parts(formula).get("censored")
    if node is None:
        return None
    values: Any = formula.evaluator(frame).value(node)
    return [label(value) for value in (values if isinstance(values, tuple) else [values])]


def _coded(
    status: Factor,
    causes: list[str],
    censored: list[str],
    times: Floats | None,
    time_name: str,
    name: str,
) -> FollowUp:
    by_level = [causes.index(v) + 1 if v in causes else CENSORED for v in status.levels]
    codes = np.array(by_level, np.int8)[status.codes]
    return FollowUp(codes, times, tuple(causes), tuple(censored), time_name, name)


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


def _literal(level: str) -> str:
    return level if NUMBER.fullmatch(level) else f'"{level}"'


def _zero_and_one(status: Factor, name: str, wrapper: str) -> tuple[list[str], list[str]]:
    """Return the value that marks the event, and the one that marks its absence."""
    levels = status.used_levels()
    for absent, present in (("0", "1"), LOGICAL):
        if set(levels) <= {absent, present}:
            return [present], [absent]
    likely = [level for level in levels if level.casefold() not in NO_EVENT] or levels
    literal = _literal(likely[-1] if len(levels) == 2 else likely[0])
    remedy = f"Say which value is the event, as in {wrapper.format(f'{name} == {literal}')}."
    if len(levels) > MOST_CAUSES:
        remedy = "The time comes first, as in Surv(time, event)."
    elif wrapper != "{}" and len(levels) > 2:
        remedy = (
            f"If they are competing events, say which one to predict, as in cause={literal}. "
            f"If the others only end follow-up, write {wrapper.format(f'{name} == {literal}')}."
        )
    raise DataError(f"{name} must be 0 or 1, but holds {listing(levels)}. {remedy}")


def _named_roles(
    status: Factor,
    causes: list[str],
    rivals: tuple[str, ...],
    censored: list[str] | None,
    name: str,
    time_name: str,
) -> tuple[list[str], list[str]]:
    """Return the values that mark events, those asked for first, and those that mark censoring."""
    levels = status.used_levels()
    for role, level in (
        *(("cause", v) for v in causes),
        *(("censored", v) for v in censored or ()),
    ):
        if level not in status.levels:
            advice = did_you_mean(level, levels) or f" It holds {listing(levels)}."
            raise DataError(f"{role}={level!r} is not a value of {name}.{advice}")
    if len(levels) > MOST_CAUSES + 1:
        raise DataError(
            f"{name} holds {len(levels):,} different values, and the limit is {MOST_CAUSES} "
            "causes. Merge them, and check that the time comes first in Surv(time, event)."
        )
    if censored is None:
        censored = _evident_censoring(levels, [*causes, *rivals], name, time_name)
    if both := [cause for cause in causes if cause in censored]:
        raise SettingError(f"cause={both[0]!r} marks censoring in {name}. Choose an event.")
    others = [level for level in levels if level not in (*causes, *censored)]
    for level in others:
        if same := [v for v in (*causes, *censored) if v.casefold() == level.casefold()]:
            raise DataError(f"{name} has both {same[0]!r} and {level!r}. Write tolower({name}).")
    if not causes and len(others) > 1:
        raise DataError(
            f"Besides censoring, {name} holds {listing(others)}. Say which to predict, as in "
            f"cause={_literal(others[0])}, or add those that only end follow-up to censored = c()."
        )
    return [*causes, *others] or ["an event"], censored


def _evident_censoring(
    levels: tuple[str, ...], causes: list[str], name: str, time_name: str
) -> list[str]:
    """Return 0 among numbers, or the values that remain if all say that nothing happened."""
    if "0" in levels and all(NUMBER.fullmatch(level) for level in levels):
        return ["0"]
    others = [level for level in levels if level not in causes and level.casefold() not in DEATH]
    evident = [level for level in others if level.casefold() in NO_EVENT]
    if others and evident == others:
        return others
    doubt = (
        f"{listing(repr(v) for v in others if v not in evident)} could be censoring or a "
        "competing event"
        if evident
        else "none is clearly censoring"
    )
    example = ", ".join(map(_literal, evident or others[:1] or levels[:1]))
    raise DataError(
        f"{name} holds {listing(levels)}, and {doubt}. List every value that only ends follow-up, "
        f"as in Surv({time_name}, {name}, censored = c({example})); the rest then compete. Write "
        "censored = c() if nobody was censored."
    )
