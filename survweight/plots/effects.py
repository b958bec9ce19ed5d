"""How the predicted risk depends on one predictor, or on two."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_choice, check_flag
from survweight.censoring.plan import CensoringPlan
from survweight.data.source import Source
from survweight.errors import DataError, NotAvailableError, SettingError, listing
from survweight.formula.frame import Frame, as_data_frame, read_frame
from survweight.formula.values import Column, Factor, is_missing, label
from survweight.learners.svm import SVMModel
from survweight.model.arguments import read_predictors, read_samples
from survweight.model.fit import Fit, inside
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.small_counts import FEWEST_SHOWN, inner_range, round_step
from survweight.plots.series import fits_of, risk_label
from survweight.plots.style import (
    Axes,
    axes,
    band,
    colour,
    dodge,
    finish,
    line_style,
    percent,
    plain,
)

_FEW_VALUES = 10
_GRID = 100
_AVERAGED_ROWS = 300
_MOST_POINTS = 5_000
_MOST_ROWS = 30


def _predictors(*fits: Fit) -> list[str]:
    return list(dict.fromkeys(name for fit in fits for name in inside(fit).predictors))


def _complete_rows(fit: Fit, data: Any, names: list[str]) -> Frame:
    fitted = inside(fit)
    table = fitted.source.frames[0] if data is None else as_data_frame(data)
    frame = read_predictors(table, names, fitted.recipe.formula, fitted.question)
    missing = np.any([is_missing(column) for column in frame.columns.values()], axis=0)
    if missing.all():
        raise SettingError(f"No row has all of {listing(names)}. Pass data= that does.")
    return frame.take(np.flatnonzero(~missing))


def _typical(column: Column, least: int) -> Column:
    """Return one row: the commonest level, or the median, rounded unless several people have it."""
    if isinstance(column, Factor):
        return replace(column, codes=np.array([np.bincount(column.codes).argmax()]))
    median, (low, high) = (
        np.quantile(column, [0.5], method="lower"),
        inner_range(column, 0.01, least),
    )
    if (column == median).sum() >= least or len(np.unique(column)) <= _FEW_VALUES or low == high:
        return median
    return np.round(median / round_step(high - low)) * round_step(high - low)


def _sweep(name: str, column: Column, least: int) -> tuple[Any, list[str] | None]:
    """Return the values to try, and their labels if they are few. Rare ones are left out."""
    if isinstance(column, Factor):
        codes = np.flatnonzero(column.counts() >= least)
        values, labels = replace(column, codes=codes), [column.levels[code] for code in codes]
    else:
        distinct, counts = np.unique(column, return_counts=True)
        low, high = inner_range(column, 0.01, least)
        if len(distinct) > _FEW_VALUES and low < high:
            return np.linspace(low, high, _GRID), None
        values = distinct[counts >= least]  # type: ignore[assignment]
        labels = [label(value) for value in distinct[counts >= least]]
    if not labels:
        raise DataError(f"No value of {name} has {FEWEST_SHOWN} people. Pass data= with more rows.")
    return values, labels


def _crossed(base: dict[str, Column], count: int, varied: dict[str, Column]) -> Frame:
    """Return each of `count` base rows at each row of `varied`."""
    points = len(next(iter(varied.values())))
    columns = {name: column[np.tile(np.arange(count), points)] for name, column in base.items()}
    columns |= {name: v[np.repeat(np.arange(points), count)] for name, v in varied.items()}
    return Frame(columns, pd.RangeIndex(count * points))


def plot_effect(
    models: Any,
    predictor: str,
    data: Any = None,
    *,
    at: Mapping[str, Any] | None = None,
    average: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot the predicted risk against one predictor, for any learner.

    The other predictors are held at their median or commonest level. A GLM or GAM gets a
    pointwise 95% interval. Each horizon and cause has a curve.

    Parameters
    ----------
    models : Fit or dict of Fit
    predictor : str
        A column.
    data : DataFrame, optional
        Gives the range and the typical values; the training data by default.
    at : dict, optional
        Other values to hold some predictors at.
    average : bool
        Average over subjects instead (partial dependence), with no interval.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ ns(age, 3) + sex", cohort, tau=5)
    >>> sw.plot_effect(fit, "age", at={"sex": "male"}).get_xlabel()
    'age'
    """
    if not isinstance(at, Mapping | None):
        raise SettingError(f'at must be a dict such as {{"sex": "male"}}; got {at!r}.')
    fits, at = fits_of(models), at or {}
    first, names = next(iter(fits.values())), _predictors(*fits.values())
    for name in (predictor, *at):
        check_choice("A predictor", name, names)
    check_flag("average", average)
    if predictor in at:
        raise SettingError(f"{predictor} is on the axis, so at= cannot hold it. Leave it out.")
    frame, wording = _complete_rows(first, data, names), inside(first).question.wording
    least = inside(first).question.fewest_rows
    base, count = {name: _typical(column, least) for name, column in frame.columns.items()}, 1
    if average:
        rows = np.random.default_rng(0).permutation(len(frame))[:_AVERAGED_ROWS]
        base, count = frame.take(rows).columns, len(rows)
    base = base | read_frame(pd.DataFrame(dict(at), range(count)), at).columns
    values, labels = _sweep(predictor, frame.columns[predictor], least)
    grid, ax = _crossed(base, count, {predictor: values}), axes(ax)

    for number, (name, fit) in enumerate(fits.items()):
        risk = inside(fit).risk_model.risks(grid, strict=False).reshape(-1, count).mean(axis=1)
        try:
            limits = (
                None if average else np.array(inside(fit).risk_model.at(0).interval(grid, 0.95))
            )
        except NotAvailableError:
            limits = None
        if limits is not None:  # they are those of one target, before it was made coherent
            limits = np.array([np.minimum(limits[0], risk), np.maximum(limits[1], risk)])
        shown = plain(name) if len(fits) > 1 else None
        if labels is None:
            ax.plot(values, risk, label=shown, **line_style(number))
            if limits is not None:
                band(ax, values, limits[0], limits[1], number)
        else:
            x = np.arange(len(labels)) + dodge(number, len(fits))
            errors = None if limits is None else np.abs(limits - risk)
            ax.errorbar(x, risk, errors, fmt="o", color=colour(number), label=shown)
    if labels is not None:
        step = -(-len(labels) // _MOST_ROWS)
        ax.set_xticks(
            range(0, len(labels), step), map(plain, labels[::step]), rotation=90 * (len(labels) > 8)
        )
        ax.set_xlim(-0.5, len(labels) - 0.5)
    room = 1 + 0.08 * min(len(fits), 6) if len(fits) > 1 else 1  # for the legend
    ax.set_ylim(0, min(ax.get_ylim()[1] * room, 1))
    percent(ax.yaxis)
    held = [
        f"{wording.label(name)} = {_text(column)}"
        for name, column in base.items()
        if name != predictor and (name in at or not average)
    ]
    title = "Averaged over subjects" if average else ""
    title += f"{', at' if average else 'At'} {listing(held, 3)}" if held else ""
    return finish(ax, wording.with_unit(predictor), risk_label(fits), title)


def _text(column: Column) -> str:
    return column.levels[column.codes[0]] if isinstance(column, Factor) else f"{column[0]:.4g}"


def plot_boundary(
    fit: Fit, data: Any = None, *, patient_data: bool = False, ax: Axes | None = None
) -> Axes:
    """Map the predicted risk over two numeric predictors, with an SVM's boundary.

    For another learner, or an SVM whose cost is so low that no score reaches its boundary, the
    line shows where the risk equals its mean.

    Parameters
    ----------
    fit : Fit
        Of any learner, with exactly two predictors.
    data : DataFrame, optional
        The subjects to draw; the training data by default.
    patient_data : bool
        Mark single people. By default each mark is at the mean of at least 5 neighbours.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> fit = sw.tc_svm("event ~ x1 + x2", sw.datasets.load("banana").head(300))
    >>> sw.plot_boundary(fit).get_xlabel()
    'x1'
    """
    names, recipe = _predictors(fit), inside(fit).one_target("plot_boundary").recipe
    check_flag("patient_data", patient_data)
    table = inside(fit).source.frames[0] if data is None else as_data_frame(data)
    unweighted = replace(recipe.question, weights=None, cluster=None)
    (sample,) = read_samples(Source.read(table), [recipe.formula], unweighted, CensoringPlan())
    frame, read, (target,) = sample.frame, sample.follow_up, recipe.question.targets
    points = [column for name in names if isinstance(column := frame.columns[name], np.ndarray)]
    if len(names) != 2 or len(points) != 2:
        raise SettingError(
            f"A boundary needs exactly two numeric predictors, but the model has {listing(names)}. "
            "Use plot_effect()."
        )
    least = recipe.question.fewest_rows
    ranges = [(v.min(), v.max()) if patient_data else _frame_of(v, least) for v in points]
    x, y = (np.linspace(low, high, 150) for low, high in ranges)
    grid, ax = _crossed({names[0]: x}, len(x), {names[1]: y}), axes(ax, 6, 5)
    risk = inside(fit).risk_model.risks(grid).reshape(len(y), len(x))
    shading = ax.contourf(x, y, risk, levels=9, cmap="Blues", alpha=0.55)
    percent(ax.figure.colorbar(shading, ax=ax, label=plain(risk_label({"": fit}))).ax.yaxis)
    surface, level, name = risk, float(np.mean(inside(fit).risk_model.risks(frame))), "Mean risk"
    if isinstance(fit.model, SVMModel):
        score = inside(fit).risk_model.at(0).score(grid).reshape(risk.shape)
        if score.min() < fit.model.boundary < score.max():
            surface, level, name = score, fit.model.boundary, "Boundary"
    if surface.min() < level < surface.max():
        ax.contour(x, y, surface, [level], colors="black", linewidths=1.2, linestyles="-")
        ax.plot([], [], color="black", linewidth=1.2, label=name)

    def marks(rows: Flags) -> tuple[Floats, Floats]:
        people = np.transpose(points)[rows]
        if patient_data:
            shown = people[:: max(-(-len(people) // _MOST_POINTS), 1)]
        else:
            shown = _neighbourhoods(people, np.ptp([x, y], axis=1), least)
        return shown[:, 0], shown[:, 1]

    others = marks(~read.event(target) & ~read.unknown(target.tau))
    ax.scatter(*others, s=7, color="0.35", alpha=0.5, linewidths=0, label="No event")
    ax.scatter(*marks(read.event(target)), s=26, color=colour(1), marker="x", label="Event")
    title = inside(fit).procedure.title
    title += "" if patient_data else f" (a mark is {FEWEST_SHOWN}+ people)"
    wording = recipe.question.wording
    finish(ax, wording.with_unit(names[0]), wording.with_unit(names[1]), title, legend=None)
    ax.legend(fontsize="small", loc="upper left", framealpha=0.85)
    return ax


def _frame_of(values: Floats, least: int) -> tuple[float, float]:
    """Return limits for a map that are nobody's value."""
    low, high = inner_range(values, 0, least)
    margin = 0.05 * (high - low) or 1.0
    return low - margin, high + margin


def _neighbourhoods(people: Floats, spans: Floats, least: int) -> Floats:
    """Return the means of groups, made by halving along the wider axis while enough are left."""
    least = max(least, len(people) // _MOST_POINTS)
    means, groups = [], [people] if len(people) >= least else []
    while groups:
        group = groups.pop()
        if len(group) < 2 * least:
            means.append(group.mean(axis=0))
        else:
            widest = np.argmax(np.ptp(group, axis=0) / spans)
            groups += np.array_split(group[np.argsort(group[:, widest])], 2)
    return np.reshape(means, (-1, 2))
