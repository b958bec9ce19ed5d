"""The functions that a formula can call.

A parameter annotated `Floats` receives numbers, whatever the column held. A function with a
`memory` fills it on the training rows and replays it on new ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import scipy

from survweight.base.tables import distinguishing_digits
from survweight.errors import SettingError, did_you_mean, listing
from survweight.formula import splines
from survweight.formula.screening import MOST_LEVELS
from survweight.formula.values import (
    LOGICAL,
    Column,
    Factor,
    as_factor,
    as_numbers,
    is_missing,
    label,
    labelled,
    logical,
)
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit, logit


@dataclass(frozen=True)
class Contrast:
    """The name of one of patsy's codings, and the level that it treats apart."""

    name: str
    reference: Any = None


@dataclass(frozen=True)
class Smooth:
    """The arguments of ``s()``, for the GAM to expand."""

    x: Floats
    by: Factor | None
    basis_size: int | None


def identity(x: Any) -> Any:
    """Protect arithmetic from the formula's own operators."""
    return x


def as_numeric(x: Floats) -> Floats:
    """Read a column as numbers."""
    return x


def concatenate(*values: Any) -> tuple[Any, ...]:
    """Join constants into a vector."""
    if any(isinstance(value, Factor | np.ndarray) for value in values):
        raise SettingError("c() joins constants, not columns.")
    return tuple(v for value in values for v in (value if isinstance(value, tuple) else [value]))


def sequence(start: float, to: float, by: float = 1.0) -> tuple[float, ...]:
    """Return evenly spaced constants, both ends included."""
    steps = (to - start) / by if by else -1
    if not 0 <= steps <= MOST_LEVELS:
        raise SettingError(f"a sequence must rise to its end in at most {MOST_LEVELS:,} steps.")
    return tuple((start + by * np.arange(int(steps + 1e-9) + 1)).tolist())


def log(x: Floats, base: float = np.e) -> Floats:
    """Return the logarithm."""
    return np.log(x) / np.log(base)


def round_(x: Floats, digits: float = 0) -> Floats:
    """Round half to even."""
    return np.round(x, int(digits))


def clip(x: Floats, low: float | None, high: float | None) -> Floats:
    """Limit to a range."""
    return np.clip(x, low, high)


def pmin(*values: Floats, na_rm: bool = False) -> Floats:
    """Return the smallest in each row."""
    return reduce(np.fmin if na_rm else np.minimum, values)


def pmax(*values: Floats, na_rm: bool = False) -> Floats:
    """Return the largest in each row."""
    return reduce(np.fmax if na_rm else np.maximum, values)


def is_na(x: Column) -> Factor:
    """Mark the missing values."""
    return logical(is_missing(x))


def ifelse(test: Floats, yes: Any, no: Any) -> Column:
    """Choose row by row."""
    branches = (yes, no)
    if not any(isinstance(b, str) or getattr(b, "levels", LOGICAL) != LOGICAL for b in branches):
        chosen = np.where(test != 0, *(as_numbers(branch, "a branch") for branch in branches))
        return np.where(np.isnan(test), np.nan, chosen)
    first, second = (
        Factor(np.zeros(1, int), (b,)) if isinstance(b, str) else as_factor(_per_row(b))
        for b in branches
    )
    later = np.where(second.codes < 0, -1, second.codes + len(first.levels))
    codes = np.where(np.isnan(test), -1, np.where(test != 0, first.codes, later))
    return replace(labelled(codes, first.levels + second.levels, False), declared=True)


def _per_row(value: Any) -> Column:
    return value if isinstance(value, Factor) else np.atleast_1d(np.asarray(value, float))


def change_case(change: Callable[[str], str], x: Column) -> Factor:
    """Apply `change` to each label."""
    text = as_factor(x)
    return labelled(text.codes, [change(level) for level in text.levels], text.declared)


def factor(x: Column, levels: Any = None, labels: Any = None, *, memory: dict[str, Any]) -> Factor:
    """Treat a column as categories, in the order of `levels` and renamed to `labels`."""
    result = _declared(x)
    if levels is None and labels is not None:  # labels must not shift when new data lack a level
        levels = memory.setdefault("levels", result.levels)
    if levels is not None:
        wanted = [label(level) for level in concatenate(levels)]
        if others := [level for level in result.used_levels() if level not in wanted]:
            raise SettingError(
                f"the levels leave out {listing(map(repr, others))}. Add them, or drop those rows."
            )
        result = result.relabelled(wanted)
    return result if labels is None else _with_labels(result, labels)


def _declared(x: Column) -> Factor:
    return replace(as_factor(x), declared=True)


def _with_labels(unlabelled: Factor, labels: Any) -> Factor:
    labels = concatenate(labels)
    if len(labels) != len(unlabelled.levels):
        raise SettingError(f"there are {len(labels)} labels for {len(unlabelled.levels)} levels.")
    return labelled(unlabelled.codes, labels, declared=True)


def relevel(x: Column, ref: Any, *, memory: dict[str, Any]) -> Factor:
    """Make `ref` the reference level."""
    result = _declared(x)
    if not memory:
        if label(ref) not in result.levels:
            advice = did_you_mean(label(ref), result.levels)
            raise SettingError(
                f"{label(ref)!r} is not a level.{advice or f' They are: {listing(result.levels)}.'}"
            )
        memory["reference"] = label(ref)
    return result.relabelled(list(dict.fromkeys([memory["reference"], *result.levels])))


def categorical(
    x: Column, contrast: Contrast | None = None, levels: Any = None, *, memory: dict[str, Any]
) -> Factor:
    """Patsy's ``C()``."""
    result = factor(x, levels, memory={})
    if contrast is None:
        return result
    if not isinstance(contrast, Contrast):
        raise SettingError(f"the coding must be one of {listing(CONTRASTS)}.")
    reference = contrast.reference
    if reference is not None:
        if not memory and isinstance(reference, float) and label(reference) not in result.levels:
            reference = result.levels[int(reference)]  # patsy also takes a position
        result = relevel(result, reference, memory=memory)
    return replace(result, contrast=contrast.name)


def strata(*columns: Column) -> Factor:
    """Return one level for each combination."""
    result, *others = map(_declared, columns)
    for other in others:
        size = len(other.levels)
        missing = is_missing(result) | is_missing(other)
        pairs = as_factor(np.where(missing, np.nan, result.codes * float(size) + other.codes))
        labels = (divmod(int(pair), size) for pair in pairs.levels)
        result = Factor(
            pairs.codes, tuple(f"{result.levels[a]}, {other.levels[b]}" for a, b in labels)
        )
    return result


def cut(
    x: Floats,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    *,
    memory: dict[str, Any],
) -> Column:
    """Divide into intervals: at `breaks`, or into that many of equal width."""
    counted = np.ndim(breaks) == 0
    if not memory:
        if counted:
            low, high = np.nanmin(x), np.nanmax(x)
            breaks = low + (high - low) * np.array(sequence(0, int(breaks))) / breaks
            breaks[[0, -1]] += np.array([-1, 1]) * (high - low) / 1000
        memory["breaks"] = np.sort(np.asarray(breaks, float))
        if len(memory["breaks"]) < 2 or not (np.diff(memory["breaks"]) > 0).all():
            raise SettingError(f"it needs distinct breaks; got {listing(memory['breaks'])}.")
    edges = memory["breaks"]
    codes = np.searchsorted(edges[1:-1], x, side="left" if right else "right")
    # Breaks that were learned from the data give end intervals that are open to new data.
    open_end = edges[0] if right else edges[-1]
    outside = (x < edges[0]) | (x > edges[-1]) | ((x == open_end) & (not include_lowest))
    if "bounded" not in memory:
        spans_data = (edges[0], edges[-1]) == (np.nanmin(x), np.nanmax(x))
        memory["bounded"] = not (counted or spans_data)
    if memory["bounded"] and outside.any():
        raise SettingError(
            f"{x[outside][0]:g} is in none of the intervals from {edges[0]:g} to {edges[-1]:g}. "
            "Start the breaks with -Inf and end them with Inf."
        )
    digits = distinguishing_digits(edges)
    texts = [f"{float(f'{edge:.{digits}g}'):.15g}".replace("inf", "Inf") for edge in edges]
    names = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in pairwise(texts)]
    if include_lowest:
        names[0 if right else -1] = f"[{names[0 if right else -1][1:-1]}]"
    result = Factor(np.where(np.isnan(x), -1, codes), tuple(names))
    if labels is False:
        return result.lookup(np.arange(1.0, len(edges)), np.nan)
    return result if labels is None else _with_labels(result, labels)


def scale(x: Floats, center: Any = True, scale: Any = True, *, memory: dict[str, Any]) -> Floats:
    """Centre and scale as R does; either may be TRUE, FALSE or a number."""
    if not memory:
        present = x[~np.isnan(x)]
        centre = float(present.mean() if center is True else center)
        spread = np.sqrt(((present - centre) ** 2).sum() / max(len(present) - 1, 1))
        memory.update(centre=centre, scale=float(spread if scale is True else scale) or 1.0)
    return (x - memory["centre"]) / memory["scale"]


def center(x: Floats, *, memory: dict[str, Any]) -> Floats:
    """Subtract the mean."""
    return scale(x, True, False, memory=memory)


def standardize(
    x: Floats, center: bool = True, rescale: bool = True, ddof: float = 0, *, memory: dict[str, Any]
) -> Floats:
    """Centre and scale as patsy does."""
    spread = np.nanstd(x, ddof=ddof) if rescale and not memory else False
    return scale(x, center, spread, memory=memory)


def summarise(
    statistic: Callable[[Floats], Any], x: Floats, na_rm: bool = True, *, memory: dict[str, Any]
) -> float:
    """Return a statistic of the training rows, also when predicting."""
    if not memory:
        memory["value"] = float(statistic(x[~np.isnan(x)]))
    return memory["value"]


def quantile(
    x: Floats, probs: Any = (0, 0.25, 0.5, 0.75, 1), na_rm: bool = True, *, memory: dict[str, Any]
) -> Any:
    """Return quantiles of the training rows."""
    if not memory:
        values = np.nanquantile(x, probs)
        memory["value"] = tuple(values.tolist()) if np.ndim(values) else float(values)
    return memory["value"]


def smooth(
    x: Floats, *, k: float | None = None, by: Column | None = None, bs: str = "cr"
) -> Smooth:
    """Mark a smooth term of a GAM."""
    if bs != "cr":
        raise SettingError(f'the only basis is bs = "cr"; got {bs!r}.')
    if by is not None and not isinstance(by, Factor):
        raise SettingError("by= must be a factor. Write by = factor(...).")
    return Smooth(x, by, None if k is None else splines.count("k", k, 3))


def elementwise(function: Callable[..., Floats], *values: Floats) -> Floats:
    """Apply one of NumPy's functions of numbers."""
    if len(values) != (wanted := getattr(function, "nin", 1)):
        raise SettingError(f"it takes {wanted} argument(s); got {len(values)}.")
    return np.asarray(function(*values), float)[()]


def _contrast(name: str, reference: Any = None) -> Contrast:
    if reference is not None and name != "Treatment":
        raise SettingError("only Treatment takes an argument. Order the levels with levels=.")
    return Contrast(name, reference)


CONTRASTS = ("Treatment", "Sum", "Helmert", "Poly", "Diff")
_SUMMARIES: dict[str, Callable[[Floats], Any]] = {
    **{"mean": np.mean, "median": np.median, "min": np.min, "max": np.max, "sum": np.sum},
    **{"sd": partial(np.std, ddof=1), "var": partial(np.var, ddof=1), "np.std": np.std},
    **{"np.mean": np.mean, "np.median": np.median, "np.min": np.min, "np.max": np.max},
}
_ELEMENTWISE: dict[str, Callable[..., Floats]] = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "trunc", "sin", "cos", "tanh")},
    **{"ceiling": np.ceil, "as.integer": np.trunc, "plogis": expit, "qlogis": logit},
    "qnorm": lambda p: scipy.special.ndtri(p),
    **{f"np.{name}": f for name, f in vars(np).items() if isinstance(f, np.ufunc) and f.nout == 1},
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(elementwise, function) for name, function in _ELEMENTWISE.items()},
    **{name: partial(summarise, statistic) for name, statistic in _SUMMARIES.items()},
    **{name: partial(_contrast, name) for name in CONTRASTS},
    **{"bs": splines.bs, "ns": splines.ns, "rcs": splines.rcs, "cr": splines.cr},
    **{
        "poly": splines.poly,
        "s": smooth,
        "cut": cut,
        "strata": strata,
        "interaction": strata,
        "offset": as_numeric,
    },
    **{"factor": factor, "as.factor": factor, "C": categorical, "relevel": relevel},
    **{"scale": scale, "center": center, "standardize": standardize},
    **{"I": identity, "as.numeric": as_numeric, "c": concatenate, "seq": sequence},
    **{"log": log, "round": round_, "np.round": round_, "np.clip": clip},
    **{"pmin": pmin, "pmax": pmax, "ifelse": ifelse, "np.where": ifelse},
    **{"is.na": is_na, "np.isnan": is_na, "quantile": quantile, "np.quantile": quantile},
    **{"tolower": partial(change_case, str.lower), "toupper": partial(change_case, str.upper)},
}
