"""Checks of scalar arguments. Each message gives the parameter, the rule and the value."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real

import numpy as np

from survweight.errors import SettingError, did_you_mean, listing


def check_integer(name: str, value: object, least: int, most: int | None = None) -> None:
    """Require a whole number from `least` to `most`."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if whole and least <= int(str(value)) <= (math.inf if most is None else most):
        return
    rule = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    raise SettingError(f"{name} must be a whole number {rule}; got {_shown(value)}.")


def check_number(
    name: str, value: object, low: float = 0.0, high: float = math.inf, *, closed: bool = False
) -> None:
    """Require a finite number between `low` and `high`, which are allowed only if `closed`."""
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        number = float(value)
        if low < number < high or (closed and number in (low, high)):
            return
    rule = f"{'of at least' if closed else 'above'} {low:g}"
    if math.isfinite(high):
        rule += f" and {'at most' if closed else 'below'} {high:g}"
    raise SettingError(f"{name} must be a finite number {rule}; got {_shown(value)}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Require one of a few words."""
    if not (isinstance(value, str) and value in choices):
        allowed = ", ".join(repr(choice) for choice in choices)
        raise SettingError(
            f"{name} must be one of {allowed}; got {_shown(value)}.{did_you_mean(value, choices)}"
        )


def check_flag(name: str, value: object) -> None:
    """Require True or False."""
    if not isinstance(value, bool | np.bool_):
        raise SettingError(f"{name} must be True or False; got {_shown(value)}.")


def check_setting_names(settings: Iterable[str], names: list[str]) -> None:
    """Refuse a setting that a model does not have."""
    for name in settings:
        if name not in names:
            common = ["tau", "censoring", "augment", "strategy", "cause", "weights", "cluster"]
            advice = did_you_mean(name, names + common) or f" It has: {listing(names, 15)}."
            raise SettingError(f"This model has no setting {name!r}.{advice}")


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) < 80 else f"a {type(value).__name__}"
