"""Spline and polynomial bases that equal R's inside the training range.

Each takes a `memory`, filled on the training rows and replayed on new ones.
"""

from typing import Any

import numpy as np
import scipy

from survweight.errors import SettingError
from survweight.numerics.arrays import Floats

_MOST_COLUMNS = 200
_TIED_END = 0.05  # Hmisc moves an outer knot inward when this share sits at the extreme


def bs(
    x: Floats,
    df: float | None = None,
    knots: Any = None,
    degree: float = 3,
    intercept: bool = False,
    boundary_knots: Any = None,
    *,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    memory: dict[str, Any],
) -> Floats:
    """B-splines, continued in a straight line beyond the boundary knots."""
    order, full = count("degree", degree, 0), bool(intercept or include_intercept)
    if not memory:
        fewest = order + full
        inner = None if df is None else count("df", df, max(fewest, 1)) - fewest
        if boundary_knots is not None and (lower_bound, upper_bound) != (None, None):
            raise SettingError("give Boundary.knots, or lower_bound and upper_bound, not both.")
        bounds = (lower_bound, upper_bound) if boundary_knots is None else boundary_knots
        memory["knots"] = _place_knots(x, inner, knots, bounds)
    spline = _basis_spline(memory["knots"], order)
    return _evaluate(spline, spline.c[:, (not full) :], x)


def ns(
    x: Floats,
    df: float | None = None,
    knots: Any = None,
    intercept: bool = False,
    boundary_knots: Any = (None, None),
    *,
    memory: dict[str, Any],
) -> Floats:
    """Natural cubic splines."""
    if not memory:
        fewest = 1 + bool(intercept)
        inner = None if df is None else count("df", df, fewest) - fewest
        memory["knots"] = _place_knots(x, inner, knots, boundary_knots)
    spline = _basis_spline(memory["knots"], 3)
    kept = slice(int(not intercept), None)
    curvature = spline(memory["knots"][[0, -1]], nu=2)[:, kept]
    straight_ended = np.linalg.qr(curvature.T, mode="complete")[0][:, 2:]
    return _evaluate(spline, spline.c[:, kept] @ straight_ended, x)


def rcs(x: Floats, parms: Any = None, *, nk: float | None = None, memory: dict[str, Any]) -> Floats:
    """Restricted cubic splines as in rms. `parms` is the number of knots, or the knots."""
    if not memory:
        if parms is not None and nk is not None:
            raise SettingError("give the knots or their number once, not also as nk.")
        parms = next(given for given in (parms, nk, 5) if given is not None)
        given = np.ndim(parms) > 0
        knots = (
            _knots(parms)
            if given
            else _rms_knots(_present(x), count("the number of knots", parms, 3))
        )
        memory["knots"] = np.unique(np.asarray(knots, float))
        if len(memory["knots"]) < 3:
            raise SettingError("it needs 3 distinct knots. Give them, or use a plain term.")
    knots = memory["knots"]
    cubes = np.maximum(x[:, None] - knots, 0) ** 3 / (knots[-1] - knots[0]) ** 2
    share = (knots[-1] - knots[:-2]) / (knots[-1] - knots[-2])
    return np.c_[x, cubes[:, :-2] - cubes[:, [-2]] * share + cubes[:, [-1]] * (share - 1)]


def lsp(x: Floats, parms: Any) -> Floats:
    """Linear splines as in rms: x, and its excess over each of the knots in `parms`."""
    return np.c_[x, np.maximum(x[:, None] - _knots(parms), 0)]


def pol(x: Floats, parms: float = 2) -> Floats:
    """Plain powers as in rms, up to the degree `parms`."""
    return poly(x, parms, raw=True, memory={})


def poly(x: Floats, degree: float = 1, *, raw: bool = False, memory: dict[str, Any]) -> Floats:
    """Polynomials, orthonormal on the training rows unless `raw`."""
    order = count("degree", degree, 1)
    if raw:
        return x[:, None] ** np.arange(1, order + 1)
    if not memory:
        present = _present(x)
        if order >= (distinct := len(np.unique(present))):
            raise SettingError(f"degree must be below the number of distinct values, {distinct}.")
        memory.update(shifts=np.zeros(order), norms=np.full(order + 1, np.sqrt(len(present))))
        _recur(present, memory["shifts"], memory["norms"], learn=True)
    return _recur(x, memory["shifts"], memory["norms"], learn=False)


def _recur(x: Floats, shifts: Floats, norms: Floats, learn: bool) -> Floats:
    """Run the three-term recurrence, filling in its constants if `learn`."""
    columns = [np.zeros_like(x), np.full_like(x, 1 / norms[0])]
    for j in range(len(shifts)):
        if learn:
            shifts[j] = x @ columns[-1] ** 2
        column = (x - shifts[j]) * columns[-1] - norms[j] * columns[-2]
        if learn:
            norms[j + 1] = np.linalg.norm(column)
        columns.append(column / norms[j + 1])
    return np.column_stack(columns[2:])


def cr(
    x: Floats,
    df: float | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: str | None = None,
    *,
    memory: dict[str, Any],
) -> Floats:
    """Patsy's natural cubic regression splines."""
    import patsy

    if constraints not in (None, "center"):
        raise SettingError(f'constraints must be "center" or left out; got {constraints!r}.')

    def basis(**options: Any) -> Floats:
        low, *inner, high = memory["knots"]
        values = np.where(np.isnan(x), low, x)
        columns = patsy.cr(values, knots=inner, lower_bound=low, upper_bound=high, **options)
        return np.where(np.isnan(x)[:, None], np.nan, columns)

    if not memory:
        sized = df is not None or knots is None
        inner = count("df", df, 3) - 2 + bool(constraints) if sized else None
        memory["knots"] = _place_knots(np.unique(x), inner, knots, (lower_bound, upper_bound))
        memory["means"] = np.nanmean(basis(), axis=0, keepdims=True)
    return basis(constraints=memory["means"] if constraints else None)


def count(name: str, value: Any, least: int) -> int:
    """Return an argument that sets the size of a basis, as an integer."""
    if not (isinstance(value, float | int) and least <= value <= _MOST_COLUMNS and value % 1 == 0):
        shown = f"{value:g}" if isinstance(value, float) else repr(value)
        raise SettingError(
            f"{name} must be a whole number from {least} to {_MOST_COLUMNS}; got {shown}."
        )
    return int(value)


def _present(x: Floats) -> Floats:
    return x[np.isfinite(x)]


def _knots(given: Any) -> Floats:
    if not isinstance(given, tuple | float) or np.size(given) > _MOST_COLUMNS:
        raise SettingError(f"knots must be at most {_MOST_COLUMNS} constants, as in c(40, 60).")
    return np.atleast_1d(np.asarray(given, float))


def _place_knots(x: Floats, number: int | None, knots: Any, bounds: Any) -> Floats:
    """Return the lower boundary, the inner knots and the upper boundary.

    `number` is how many inner knots the degrees of freedom ask for, if they were given.
    """
    x = _present(x)
    low, high = bounds
    low, high = float(x.min() if low is None else low), float(x.max() if high is None else high)
    if not low < high:
        raise SettingError(
            f"a spline needs a range of values, but they run from {low:g} to {high:g}."
        )
    if knots is not None:
        inner = np.sort(_knots(knots))
        if number not in (None, len(inner)):
            raise SettingError(
                f"df asks for {number} inner knot(s), but knots has {len(inner)}. Leave df out."
            )
    elif number:
        inner = np.quantile(x[(x >= low) & (x <= high)], np.arange(1, number + 1) / (number + 1))
        for end in (low, high):
            if (inner == end).all():
                raise SettingError(
                    f"{np.mean(x == end):.0%} of the values are {end:g}, so every knot would fall "
                    "there. Give knots= among the other values, or use a simpler term."
                )
        # As R does, move knots off a boundary that many rows share.
        inner[inner == low] += (inner[inner > low].min() - low) / 8
        inner[inner == high] -= (high - inner[inner < high].max()) / 8
    else:
        inner = np.empty(0)
    outside = inner[~((inner > low) & (inner < high))]
    if len(outside):
        raise SettingError(
            f"the knots must lie strictly between {low:g} and {high:g}, but one is at "
            f"{outside[0]:g}. Give other knots=, or a smaller df."
        )
    return np.r_[low, inner, high]


def _basis_spline(knots: Floats, degree: int) -> Any:
    padded = np.r_[[knots[0]] * degree, knots, [knots[-1]] * degree]
    return scipy.interpolate.BSpline(padded, np.eye(len(padded) - degree - 1), degree)


def _evaluate(spline: Any, coefficients: Floats, x: Floats) -> Floats:
    spline = scipy.interpolate.BSpline.construct_fast(
        spline.t, np.ascontiguousarray(coefficients), spline.k
    )
    inside = np.clip(x, spline.t[0], spline.t[-1])
    basis = spline(inside)
    beyond = np.flatnonzero(inside != x)
    if len(beyond) and spline.k:
        basis[beyond] += spline(inside[beyond], nu=1) * (x - inside)[beyond, None]
    return basis


def _rms_knots(x: Floats, number: int) -> Floats:
    """Place knots by Harrell's rule, with its provisions for ties and small samples."""
    values, counts = np.unique(x, return_counts=True)
    if len(values) - 2 <= number:
        return values[1:-1]
    tail = 0.1 if number == 3 else 0.05 if number < 7 else 0.025
    crowded = counts / len(x) >= _TIED_END
    tied_low, tied_high = (crowded[end] and not crowded[1:-1].any() for end in (0, -1))
    ends = values[[1, -2]][[tied_low, tied_high]]
    x = np.sort(x[((x > values[1]) | (not tied_low)) & ((x < values[-2]) | (not tied_high))])
    left = number - len(ends)
    knots = np.quantile(x, np.linspace(tail if left > 2 else 0.5, 1 - tail, left))
    if left > 1 and 5 <= len(x) < 100:
        knots[0], knots[-1] = knots[0] if tied_low else x[4], knots[-1] if tied_high else x[-5]
    return np.r_[ends, knots]
