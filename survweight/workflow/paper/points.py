"""A regression as whole points to add up, and the risk for each total.

A predictor's points are its part of the linear predictor, counted from its lowest, on a scale where
the widest part spans 100 (as in `rms::nomogram`). Predictors that interact share one part. The
choice of the values to list is our own: round numbers, with more wherever a straight line between
two of them would be wrong by over half a point.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from survweight.base.checks import check_choice, check_integer, check_number
from survweight.base.tables import Block, Displayable, Heading, Table
from survweight.errors import DataError, NotAvailableError, SettingError, listing, warn
from survweight.formula.frame import as_data_frame
from survweight.model.fit import Fit, inside
from survweight.model.fitted import Fitted
from survweight.model.queries.steps import Index, Steps
from survweight.numerics.arrays import Floats, Integers
from survweight.publishing.expressions import Expression, Symbol, compute, op, parts
from survweight.publishing.printing import term_name
from survweight.publishing.translation import LinearForm, product, total

_FEW_VALUES, _MOST_VALUES, _MOST_SCALES, _MOST_POINTS = 8, 16, 200, 1_000

Values = dict[Symbol, np.ndarray]


@dataclass(frozen=True, eq=False)
class Scale:
    """The exact `points` at some `values` of one predictor, `given` those it interacts with."""

    name: str
    given: dict[str, Any]
    values: np.ndarray
    labels: list[str]
    points: Floats
    title: str


@dataclass(frozen=True, repr=False, eq=False)
class Points(Displayable):
    """A points table.

    Attributes
    ----------
    risks : DataFrame
        The risk at each whole total, with a column for each horizon and stratum.
    largest_error, mean_error : float
        How far the risk from the table is from that of ``predict``, over the patients.
    """

    _title: str
    _scales: list[Scale]
    _totals: tuple[float, float]
    risks: pd.DataFrame
    largest_error: float
    mean_error: float

    def to_frame(self) -> pd.DataFrame:
        """Return whole `points`, by `predictor` and `value`."""
        keys = [(scale.title, text) for scale in self._scales for text in scale.labels]
        whole = np.rint(np.concatenate([scale.points for scale in self._scales])).astype(int)
        index = pd.MultiIndex.from_tuples(keys, names=["predictor", "value"])
        return pd.DataFrame({"points": whole}, index)

    def blocks(self) -> list[Block]:
        """Return the points, the risks of the totals that patients have, and the error."""
        table = self.to_frame().reset_index()
        table["predictor"] = table["predictor"].mask(table["predictor"].duplicated(), "")
        shown = self.risks.index.intersection(pd.Index(round_numbers(*self._totals, 15), dtype=int))
        risks = self.risks.loc[shown].rename_axis("total")
        return [
            Heading(self._title),
            Table(dict(table.items())),
            Table(risks, formats=dict.fromkeys(risks.columns, ".1%")),
            "Between two listed values, interpolate and round. The risk from whole points differs "
            f"from that of predict() by {self.mean_error:.2g} on average, and by at most "
            f"{self.largest_error:.2g}.",
        ]


def round_numbers(low: float, high: float, most: int) -> Floats:
    """Return at most so many multiples of 1, 2 or 5 times a power of 10, from `low` to `high`."""
    if not high > low:
        return np.array([low])
    unit = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(unit * k for k in (1, 2, 5, 10, 20) if (high - low) / (unit * k) < most)
    steps = np.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    return np.array([float(f"{value:.12g}") for value in steps * step])


def points(
    fit: Fit, data: Any = None, *, scale: int = 100, values: Mapping[str, Any] | None = None
) -> Points:
    """Turn a GLM, GAM or Cox model into whole points, and say what error the rounding adds.

    Parameters
    ----------
    fit : Fit
        Several horizons must share their coefficients, as a Cox model's do.
    data : DataFrame, optional
        The patients who set the range of each predictor, and on whom the error is measured. The
        training rows by default.
    scale : int
        The points that the most influential predictor spans.
    values : dict, optional
        For a numeric predictor, the values to list.

    Returns
    -------
    Points

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> table = sw.points(sw.ipcw_glm("Surv(time, event) ~ age + sex", cohort, tau=5))
    >>> int(table.to_frame()["points"].max()), table.largest_error < 0.02
    (100, True)
    """
    check_integer("scale", scale, 1, _MOST_POINTS)
    fitted, steps = inside(fit), Steps()
    indexes = _indexes(fitted, steps)
    patients, predicted = _patients(fitted, steps, data)
    listed = _listed(values, steps.inputs)
    shares = _shares(indexes[0].lp, list(steps.inputs))
    spread = max((np.ptp(compute(total(form), patients)) for _, form in shares), default=0.0)
    if not spread > 0:
        raise NotAvailableError(
            "Every patient has the same linear predictor, so there are no points."
        )
    for names, form in shares:
        listed |= _grids(names, form, patients, listed, steps.checks, spread / scale / 2)
    groups = [_scales(fitted, steps, names, form, listed) for names, form in shares]

    ranges = [np.concatenate([one.points for one in group]) for group in groups]
    unit, floor = max(map(np.ptp, ranges)) / scale, sum(part.min() for part in ranges)
    groups = [
        [replace(one, points=(one.points - part.min()) / unit) for one in group]
        for group, part in zip(groups, ranges, strict=True)
    ]
    totals = np.sum([_scored(group, patients) for group in groups], axis=0).astype(np.intp)
    whole = np.arange(sum(round(np.ptp(part) / unit) for part in ranges) + 1)

    columns, errors = {}, []
    for index, one, risks in zip(indexes, fitted.question.each(), predicted.T, strict=True):
        lp, baseline = index.lp[()] + floor + unit * whole, total(index.baseline or {})
        errors.append(abs(_risk(index, lp[totals], compute(baseline, patients)) - risks))
        for key, hazard in (index.baseline or {(): 0.0}).items():
            stratum = [term_name((test,), 6).removeprefix("[").removesuffix("]") for test in key]
            name = ", ".join([one.phrase if fitted.question.axes else "risk", *stratum])
            columns[name] = _risk(index, lp, np.array(hazard))
    return Points(
        f"Points for the {fitted.question.phrase}",
        [one for group in groups for one in group],
        (float(totals.min()), float(totals.max())),
        pd.DataFrame(columns, pd.Index(whole, name="total")),
        float(np.max(errors)),
        float(np.mean(errors)),
    )


def _indexes(fitted: Fitted, steps: Steps) -> list[Index]:
    indexes = [steps.index(fitted.risk_model.at(j)) for j in range(len(fitted.question.targets))]
    if indexes[0].rivals:
        raise NotAvailableError(
            "With competing events, a Cox model's risk depends on a score for each cause, so one "
            "total of points cannot give it. Use ipcw_glm with cause=."
        )
    first = indexes[0].lp
    for lp in (index.lp for index in indexes):
        if not all(math.isclose(lp.get(k, 0), first.get(k, 0)) for k in {*lp, *first} if k):
            fitted.one_target("A table of points")
    return indexes


def _patients(fitted: Fitted, steps: Steps, data: Any) -> tuple[Values, Floats]:
    """Return the values of the complete rows, and their risks."""
    frame = (
        fitted.runs[0].sample.frame if data is None else fitted.rows_to_predict(as_data_frame(data))
    )
    risks, values = fitted.risk_model.risks(frame), steps.values(frame)
    gaps = [compute(op("missing", name), values) for name in values]
    complete = ~np.any([*gaps, np.isnan(risks[:, 0])], axis=0)
    if not complete.any():
        raise DataError(f"No row has all of {listing(steps.inputs)}. Pass data that do.")
    if not complete.all():
        warn(f"{(~complete).sum():,} row(s) with a missing value have no points, and are left out.")
    return {name: column[complete] for name, column in values.items()}, risks[complete]


def _listed(values: Mapping[str, Any] | None, inputs: dict[str, str]) -> dict[str, np.ndarray]:
    if not isinstance(values, Mapping | None):
        raise SettingError(
            f'values must be a dict, such as {{"age": [40, 60, 80]}}; got {values!r}.'
        )
    for name, given in (values or {}).items():
        check_choice("A name in values", name, [n for n in inputs if inputs[n] == "numbers"])
        if not is_list_like(given) or not 2 <= len(set(given)) <= _MOST_SCALES:
            raise SettingError(
                f"values needs 2 to {_MOST_SCALES} numbers for {name}; got {given!r}."
            )
        for value in given:
            check_number(f"Each value of {name}", value, -math.inf)
    return {name: np.unique(np.array(list(given), float)) for name, given in (values or {}).items()}


def _names_in(*expressions: Expression) -> set[str]:
    return {part.name for one in expressions for part in parts(one) if isinstance(part, Symbol)}


def _shares(lp: LinearForm, order: list[str]) -> list[tuple[list[str], LinearForm]]:
    """Split a linear form into parts that have no predictor in common."""
    groups: list[tuple[set[str], LinearForm]] = []
    for key, coefficient in lp.items():
        names, form = _names_in(*key), {key: coefficient}
        for linked in [group for group in groups if group[0] & names]:
            groups.remove(linked)
            names, form = names | linked[0], linked[1] | form
        if names:
            groups.append((names, form))
    named = [(sorted(names, key=order.index), form) for names, form in groups]
    return sorted(named, key=lambda group: order.index(group[0][0]))


def _grids(
    names: list[str],
    form: LinearForm,
    patients: Values,
    listed: dict[str, np.ndarray],
    checks: Mapping[Expression, str],
    tolerance: float,
) -> dict[str, np.ndarray]:
    """Choose the values to list, for the predictors of one part that have none yet."""
    grids = {name: np.unique(patients[Symbol(name)]) for name in names if name not in listed}
    many = [n for n, grid in grids.items() if grid.dtype != object and len(grid) > _FEW_VALUES]
    if len(many) > 1:
        raise NotAvailableError(
            f"{many[0]} and {many[1]} interact, and both have many values. List a few for one of "
            f"them, as in values={{{many[1]!r}: [...]}}; each patient then takes the nearest."
        )
    for name in many:
        own = [check for check in checks if _names_in(check) == {name}]
        grids[name] = _grid(Symbol(name), total(form), patients, own, tolerance)
    return grids


@np.errstate(all="ignore")
def _grid(
    name: Symbol, part: Expression, patients: Values, checks: list[Expression], tolerance: float
) -> Floats:
    """Return round values across the range, close enough together to interpolate between."""
    x, exact = patients[name], compute(part, patients)

    def allowed(value: float) -> bool:
        try:
            tests = [compute(check, {name: np.float64(value)}) for check in checks]
            return all(tests) and np.isfinite(compute(part, patients | {name: value + 0 * x})).all()
        except ValueError:  # a term is infinite
            return False

    def end(value: float, outward: Any) -> float:
        units = 10.0 ** (math.floor(math.log10(np.ptp(x) / 5)) - np.arange(12))
        rounded = (float(f"{outward(value / unit) * unit:.12g}") for unit in units)
        return next(filter(allowed, rounded), value)

    low, high = end(x.min(), math.floor), end(x.max(), math.ceil)
    grid = np.union1d(round_numbers(low, high, _FEW_VALUES), [low, high])
    while len(grid) < _MOST_VALUES:
        right = np.searchsorted(grid, x).clip(1)
        a, b = grid[right - 1], grid[right]
        at_a, at_b = (compute(part, patients | {name: side}) for side in (a, b))
        error = abs(at_a + (at_b - at_a) * (x - a) / (b - a) - exact)
        if error[worst := np.argmax(error)] < tolerance:
            break
        a, b = a[worst], b[worst]
        digits = range(-math.floor(math.log10((b - a) / 2)), 18)
        near = (value for d in digits if a < (value := round(float(x[worst]), d)) < b)
        grid = np.union1d(grid, next(near, x[worst]))
        if not a < x[worst] < b:
            break
    return grid


def _scales(
    fitted: Fitted,
    steps: Steps,
    names: list[str],
    form: LinearForm,
    grids: dict[str, np.ndarray],
) -> list[Scale]:
    """Return a scale of the finest predictor for each combination of the others."""
    wording = fitted.question.wording
    name = max(names, key=lambda n: (grids[n].dtype != object, len(grids[n])))
    others = [other for other in names if other != name]
    if (count := math.prod(len(grids[other]) for other in others)) > _MOST_SCALES:
        raise NotAvailableError(
            f"{listing(names)} interact, and would need {count:,} scales, where the limit is "
            f"{_MOST_SCALES}. Use equation()."
        )
    checks = [check for check in steps.checks if _names_in(check) == {name}]
    scales = []
    for combination in itertools.product(*(grids[other] for other in others)):
        given = dict(zip(others, combination, strict=True))
        at = {Symbol(n): np.array([v], grids[n].dtype) for n, v in given.items()}
        at[Symbol(name)] = grids[name]
        with np.errstate(all="ignore"):
            terms = sum(c * compute(product(key), at) for key, c in form.items())
        if not (np.isfinite(terms).all() and all(compute(check, at).all() for check in checks)):
            raise SettingError(
                f"The model gives no risk at some of the values of {listing(names)}."
            )
        where = [f"{wording.label(n)} = {steps.shown(n, v)}" for n, v in given.items()]
        title = wording.with_unit(name) + (f", if {' and '.join(where)}" if where else "")
        labels = [steps.shown(name, value) for value in grids[name]]
        scales.append(Scale(name, given, grids[name], labels, np.asarray(terms), title))
    return scales


def _nearest(values: np.ndarray, grid: np.ndarray) -> Integers:
    """Return the position in a sorted grid of each value, or of the nearest number."""
    return np.searchsorted(grid if grid.dtype == object else (grid[1:] + grid[:-1]) / 2, values)


def _scored(scales: list[Scale], patients: Values) -> Floats:
    """Return the points of one part, as a reader of the printed table would find them."""
    x, chosen = patients[Symbol(scales[0].name)], {}
    for name in scales[0].given:
        column = patients[Symbol(name)]
        grid = np.unique(np.array([scale.given[name] for scale in scales], column.dtype))
        chosen[name] = grid[_nearest(column, grid)]
    found = np.zeros(len(x))
    for scale in scales:
        tests = [chosen[name] == value for name, value in scale.given.items()]
        own, whole = np.all([np.ones(len(x), bool), *tests], axis=0), np.rint(scale.points)
        if x.dtype == object:
            found[own] = whole[_nearest(x[own], scale.values)]
        else:
            found[own] = np.rint(np.interp(x[own], scale.values, whole))
    return found


@np.errstate(all="ignore")
def _risk(index: Index, lp: Floats, baseline: Floats) -> Floats:
    return compute(
        index.risk(Symbol("lp"), Symbol("H0")), {Symbol("lp"): lp, Symbol("H0"): baseline}
    )
