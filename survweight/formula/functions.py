"""The functions that a formula can call.

A parameter annotated `Floats` receives numbers, whatever the column held, and one annotated
`bool` must be given TRUE or FALSE. Positional arguments are in R's order. A function with a
`memory` fills it on the training rows and replays it on new ones.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import scipy

from survweight.base.tables import distinguishing_digits
from survweight.errors import SettingError, did_you_mean, listing
from survweight.formula import splines, summaries
from survweight.formula.screening import MOST_LEVELS
from survweight.formula.values import (
    Column,
    Factor,
    LearnedConstant,
    as_factor,
    as_numbers,
    is_missing,
    is_text,
    label,
    labelled,
    logical,
    spelt_as,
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


def sequence(
    from_: float | None = None,
    to: float | None = None,
    by: float | None = None,
    length_out: float | None = None,
) -> tuple[float, ...]:
    """Return evenly spaced constants, as R's ``seq`` does."""
    start = from_
    if not all(isinstance(value, float | None) for value in (start, to, by, length_out)):
        raise SettingError("the ends, step and length of a sequence must be single numbers.")
    if length_out is None:
        if to is None and by is None:
            start, to = None, start
        start, to = (1.0 if end is None else end for end in (start, to))
        step = (1.0 if to >= start else -1.0) if by is None else by
        steps = (to - start) / step if step else -1
    elif start is not None and to is not None:
        if by is not None:
            raise SettingError("give by or length.out, not both.")
        steps = np.ceil(length_out) - 1
        step = (to - start) / max(steps, 1)
    else:
        steps, step = np.ceil(length_out) - 1, 1.0 if by is None else by
        if start is None:
            start = 1.0 if to is None else to - step * steps
    if not 0 <= steps <= MOST_LEVELS:
        raise SettingError(f"a sequence must reach its end in at most {MOST_LEVELS:,} steps.")
    values = [start, *(start + step * np.arange(1, int(steps + 1e-10) + 1)).tolist()]
    if to is not None and abs(values[-1] - to) <= 1e-10 * abs(step):
        values[-1] = to
    return tuple(values)


def log(x: Floats, base: float = math.e) -> Floats:
    """Return the logarithm."""
    return np.log(x) / np.log(base)


def round_(x: Floats, digits: float = 0) -> Floats:
    """Round as R does: to the nearer of the two decimals as they are stored, or else to even."""
    unit = 10.0 ** _whole("digits", digits)
    scaled = np.abs(x) * unit
    down, up = np.floor(scaled) / unit, np.ceil(scaled) / unit
    below, above = np.abs(x) - down, up - np.abs(x)
    nearer = np.where((below < above) | ((below == above) & (np.floor(scaled) % 2 == 0)), down, up)
    return np.where(scaled < 1e15, np.sign(x) * nearer, x)[()]


def numpy_round(x: Floats, digits: float = 0) -> Floats:
    """Round as NumPy does."""
    return np.round(x, _whole("digits", digits))


def _whole(name: str, value: Any) -> int:
    if not (isinstance(value, float | int) and value % 1 == 0):
        raise SettingError(f"{name} must be one whole number.")
    return int(value)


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
    if any(branch is None or isinstance(branch, tuple) for branch in branches):
        raise SettingError("each branch must be a column or a single value.")
    if not any(isinstance(branch, str) or is_text(branch) for branch in branches):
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


def factor(
    x: Column,
    levels: Any = None,
    labels: Any = None,
    *,
    ordered: bool = False,
    memory: dict[str, Any],
) -> Factor:
    """Treat a column as categories, in the order of `levels` and renamed to `labels`."""
    result = _declared(x)
    if levels is None and labels is not None:  # labels must not shift when new data lack a level
        levels = memory.setdefault("levels", result.levels)
    if levels is not None:
        wanted = [label(level) for level in concatenate(levels)]
        if len(set(wanted)) < len(wanted):
            raise SettingError(f"a level is repeated in {listing(wanted)}.")
        result = _declared(spelt_as(x, wanted))
        if others := [level for level in result.used_levels() if level not in wanted]:
            raise SettingError(
                f"the levels leave out {listing(map(repr, others))}. Add them, or drop those rows."
            )
        result = result.relabelled(wanted)
    result = result if labels is None else _with_labels(result, labels)
    return replace(result, contrast="Poly") if ordered else result


def ordered(x: Column, levels: Any = None, labels: Any = None, *, memory: dict[str, Any]) -> Factor:
    """Treat a column as ordered categories, which R codes by orthogonal polynomials."""
    return factor(x, levels, labels, ordered=True, memory=memory)


def _declared(x: Column) -> Factor:
    return replace(as_factor(x), declared=True)


def _with_labels(unlabelled: Factor, labels: Any) -> Factor:
    labels = concatenate(labels)
    if len(labels) != len(unlabelled.levels):
        raise SettingError(f"there are {len(labels)} labels for {len(unlabelled.levels)} levels.")
    return labelled(unlabelled.codes, labels, declared=True)


def relevel(x: Column, ref: Any, *, memory: dict[str, Any]) -> Factor:
    """Make `ref` the reference level. As in R, a number counts a factor's levels from 1."""
    if not memory and is_text(x) and isinstance(ref, float) and 1 <= ref <= len(x.levels):
        ref = x.levels[_whole("ref", ref) - 1]
    return _with_reference(x, ref, memory)


def _with_reference(x: Column, ref: Any, memory: dict[str, Any]) -> Factor:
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
            position = _whole("the reference", reference)  # patsy also takes one
            reference = result.levels[position]
        result = _with_reference(result, reference, memory)
    return replace(result, contrast=contrast.name)


def strata(*columns: Column) -> Factor:
    """Return one level for each combination that occurs. The last column varies fastest."""
    return _crossed(columns, first_fastest=False)


def interaction(*columns: Column, lex_order: bool = False) -> Factor:
    """Return one level for each combination that occurs. The first column varies fastest."""
    return _crossed(columns, first_fastest=not lex_order)


def _crossed(columns: tuple[Column, ...], first_fastest: bool) -> Factor:
    result, *others = map(_declared, columns)
    for other in others:
        slow, fast = (other, result) if first_fastest else (result, other)
        size = len(fast.levels)
        missing = is_missing(slow) | is_missing(fast)
        pairs = as_factor(np.where(missing, np.nan, slow.codes * float(size) + fast.codes))
        codes = (divmod(int(pair), size) for pair in pairs.levels)
        names = ((slow.levels[a], fast.levels[b]) for a, b in codes)
        labels = (f"{b}, {a}" if first_fastest else f"{a}, {b}" for a, b in names)
        result = Factor(pairs.codes, tuple(labels))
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
    if not memory:
        memory.update(_learn_breaks(x, breaks))
    edges = memory["breaks"]
    codes = np.searchsorted(edges[1:-1], x, side="left" if right else "right")
    below = x <= edges[0] if right and not include_lowest else x < edges[0]
    above = x >= edges[-1] if not right and not include_lowest else x > edges[-1]
    has_floor, has_ceiling = np.broadcast_to(memory["bounded"], 2)
    if (outside := (below & has_floor) | (above & has_ceiling)).any():
        value = x[outside][0]
        raise SettingError(
            f"{value:g} is in none of the intervals from {edges[0]:g} to {edges[-1]:g}. "
            + (
                "Add include.lowest = TRUE."
                if value in edges
                else "Start the breaks with -Inf and end them with Inf."
            )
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


def _learn_breaks(x: Floats, breaks: Any) -> dict[str, Any]:
    """Return the breaks, and whether each end is a bound: not so if it came from the data."""
    low, high = np.nanmin(x), np.nanmax(x)
    if isinstance(breaks, Factor | np.ndarray):
        raise SettingError("breaks must be constants, as in c(-Inf, 50, Inf), and not a column.")
    if isinstance(breaks, tuple):
        edges, first, last = np.sort(np.asarray(breaks, float)), min(breaks), max(breaks)
        ends = ((first, low), (last, high))
        bounded = tuple(
            not (isinstance(end, LearnedConstant) and end == extreme) for end, extreme in ends
        )
    else:
        count = splines.count("the number of intervals", breaks, 2)
        edges, bounded = low + (high - low) * np.arange(count + 1) / count, (False, False)
        edges[[0, -1]] += np.array([-1, 1]) * (high - low) / 1000
    if len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise SettingError(f"it needs distinct breaks; got {listing(edges)}.")
    return {"breaks": edges, "bounded": bounded}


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
    **{"var": partial(np.var, ddof=1), "np.std": np.std, "np.mean": np.mean},
    **{"np.median": np.median, "np.min": np.min, "np.max": np.max},
}
_ELEMENTWISE: dict[str, Callable[..., Floats]] = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "trunc", "sin", "cos", "tanh")},
    **{"ceiling": np.ceil, "as.integer": np.trunc, "plogis": expit, "qlogis": logit},
    "qnorm": lambda p: scipy.special.ndtri(p),
    **{
        f"np.{name}": f
        for name, f in vars(np).items()
        if isinstance(f, np.ufunc) and f.nout == 1 and f.signature is None  # matmul mixes rows
    },
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(elementwise, function) for name, function in _ELEMENTWISE.items()},
    **{name: partial(summaries.summarise, statistic) for name, statistic in _SUMMARIES.items()},
    **{name: partial(_contrast, name) for name in CONTRASTS},
    **{name: partial(summaries.summarise_all, getattr(np, name)) for name in ("min", "max", "sum")},
    **{"mean": summaries.mean, "median": partial(summaries.summarise_like_r, np.median)},
    "sd": partial(summaries.summarise_like_r, partial(np.std, ddof=1)),
    **{"bs": splines.bs, "ns": splines.ns, "rcs": splines.rcs, "cr": splines.cr},
    **{"poly": splines.poly, "pol": splines.pol, "lsp": splines.lsp, "s": smooth},
    **{"cut": cut, "strata": strata, "interaction": interaction, "offset": as_numeric},
    **{"factor": factor, "as.factor": factor, "C": categorical, "relevel": relevel},
    **{"ordered": ordered, "as.ordered": ordered},
    **{"scale": summaries.scale, "center": summaries.center},
    "standardize": summaries.standardize,
    **{"I": identity, "as.numeric": as_numeric, "c": concatenate, "seq": sequence},
    **{"log": log, "round": round_, "np.round": numpy_round, "np.clip": clip},
    **{"pmin": pmin, "pmax": pmax, "ifelse": ifelse, "np.where": ifelse},
    **{"is.na": is_na, "np.isnan": is_na},
    **{"quantile": summaries.quantile, "np.quantile": summaries.quantile},
    **{"tolower": partial(change_case, str.lower), "toupper": partial(change_case, str.upper)},
}
