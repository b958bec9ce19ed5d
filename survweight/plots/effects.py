"""How the risk depends on the predictors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from survweight.base.checks import check_choice, check_flag, check_integer
from survweight.data.outcome import read_outcome, response_parts
from survweight.errors import NotAvailableError, SettingError, listing
from survweight.formula.frame import Frame, as_data_frame, read_frame
from survweight.formula.values import Column, Factor, is_missing, label
from survweight.learners.svm import SVMModel
from survweight.model.fit import Fit, inside
from survweight.numerics.arrays import Flags, Floats
from survweight.plots.style import (
    GUIDE,
    Axes,
    axes,
    colour,
    finish,
    line_style,
    log_x,
    percent,
    plain,
)
from survweight.workflow.together import named

_FEW_VALUES = 10
_GRID = 100
_AVERAGED_ROWS = 300
_MOST_POINTS = 5_000
_MOST_ROWS = 30


def _fits(models: Any) -> dict[str, Fit]:
    fits = named(models)
    for fit in fits.values():
        inside(fit).one_target("This plot")
    return {
        name: fit.at(fit.tau[0]) if isinstance(fit.tau, list) else fit for name, fit in fits.items()
    }


def _predictors(*fits: Fit) -> list[str]:
    return list(dict.fromkeys(name for fit in fits for name in inside(fit).predictors))


def _complete_rows(fit: Fit, data: Any, names: list[str]) -> Frame:
    frame = read_frame(inside(fit).source.frames[0] if data is None else as_data_frame(data), names)
    missing = np.any([is_missing(column) for column in frame.columns.values()], axis=0)
    if missing.all():
        raise SettingError(f"No row has all of {listing(names)}. Pass data= that does.")
    return frame.take(np.flatnonzero(~missing))


def _typical(column: Column) -> Column:
    """Return one row: the commonest level, or the middle value that occurs."""
    if isinstance(column, Factor):
        return replace(column, codes=np.array([np.bincount(column.codes).argmax()]))
    return np.quantile(column, [0.5], method="lower")


def _sweep(column: Column) -> tuple[Any, list[str] | None]:
    """Return the values to try, and their labels if they are few."""
    if isinstance(column, Factor):
        levels = column.used_levels()
        return Factor(np.arange(len(levels)), levels), list(levels)
    distinct = np.unique(column)
    if len(distinct) <= _FEW_VALUES:
        return distinct, [label(value) for value in distinct]
    low, high = np.quantile(column, [0.01, 0.99])
    return np.linspace(low, high, _GRID), None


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
    pointwise 95% interval.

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
    check_flag("average", average)
    fits, at = _fits(models), at or {}
    first, names = next(iter(fits.values())), _predictors(*fits.values())
    for name in (predictor, *at):
        check_choice("A predictor", name, names)
    frame = _complete_rows(first, data, names)
    base, count = {name: _typical(column) for name, column in frame.columns.items()}, 1
    if average:
        rows = np.random.default_rng(0).permutation(len(frame))[:_AVERAGED_ROWS]
        base, count = frame.take(rows).columns, len(rows)
    base = base | read_frame(pd.DataFrame(dict(at), range(count)), at).columns
    values, labels = _sweep(frame.columns[predictor])
    grid, ax = _crossed(base, count, {predictor: values}), axes(ax)

    for number, (name, fit) in enumerate(fits.items()):
        risk = inside(fit).risk_model.risks(grid, strict=False).reshape(-1, count).mean(axis=1)
        try:
            limits = (
                None if average else np.array(inside(fit).risk_model.at(0).interval(grid, 0.95))
            )
        except NotAvailableError:
            limits = None
        shown = plain(name) if len(fits) > 1 else None
        if labels is None:
            ax.plot(values, risk, label=shown, **line_style(number))
            if limits is not None:
                ax.fill_between(values, *limits, color=colour(number), alpha=0.15, linewidth=0)
        else:
            x = np.arange(len(labels)) + _dodge(number, len(fits))
            errors = None if limits is None else np.abs(limits - risk)
            ax.errorbar(x, risk, errors, fmt="o", color=colour(number), label=shown)
    if labels is not None:
        step = -(-len(labels) // _MOST_ROWS)
        ax.set_xticks(
            range(0, len(labels), step), map(plain, labels[::step]), rotation=90 * (len(labels) > 8)
        )
        ax.set_xlim(-0.5, len(labels) - 0.5)
    ax.set_ylim(0, ax.get_ylim()[1] * (1.2 if len(fits) > 1 else 1))  # room for the legend
    percent(ax.yaxis)
    held = [
        f"{name} = {_text(column)}"
        for name, column in base.items()
        if name != predictor and (name in at or not average)
    ]
    title = "Averaged over subjects" if average else ""
    title += f"{', at' if average else 'At'} {listing(held, 3)}" if held else ""
    return finish(ax, predictor, inside(first).question.phrase.capitalize(), title)


def _text(column: Column) -> str:
    return column.levels[column.codes[0]] if isinstance(column, Factor) else f"{column[0]:.4g}"


def _dodge(number: int, count: int) -> float:
    return 0.6 * ((number + 0.5) / count - 0.5)


def _row_axes(ax: Axes | None, labels: list[str]) -> Axes:
    """Return axes with one labelled row for each item, the first at the top."""
    ax = axes(ax, 6, min(1.3 + 0.3 * len(labels), 60))
    ax.set_yticks(range(len(labels)), map(plain, labels))
    ax.set_ylim(len(labels) - 0.4, -0.6)
    return ax


def plot_odds_ratios(models: Any, *, terms: Any = None, ax: Axes | None = None) -> Axes:
    """Draw a forest plot of odds ratios with 95% intervals.

    Parameters
    ----------
    models : Fit or dict of Fit
    terms : list of str, optional
        The coefficients to show. By default all but the pieces of splines and polynomials,
        which mean nothing one by one.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ ns(age, 3) + sex + diabetes", cohort, tau=5)
    >>> [tick.get_text() for tick in sw.plot_odds_ratios(fit).get_yticklabels()]
    ['sex[male]', 'diabetes']
    """
    fits = _fits(models)
    tables = {name: fit.odds_ratios() for name, fit in fits.items()}
    available = list(dict.fromkeys(name for table in tables.values() for name in table.index))
    terms = terms if terms is None else list(terms) if is_list_like(terms) else [terms]
    for term in terms or ():
        check_choice("Each of terms", term, available)
    shown = list(
        terms or dict.fromkeys(name for fit in fits.values() for name in readable_coefficients(fit))
    )
    if not shown:
        raise NotAvailableError("Every term is a curve, with no one odds ratio. Use plot_effect().")
    ax = _row_axes(ax, shown)
    for number, (name, table) in enumerate(tables.items()):
        ratio, lower, upper, _ = table.reindex(shown).to_numpy().T
        y = np.arange(len(shown)) + _dodge(number, len(tables))
        style: dict[str, Any] = {
            "color": colour(number),
            "label": plain(name) if len(tables) > 1 else None,
        }
        ax.errorbar(ratio, y, xerr=[ratio - lower, upper - ratio], fmt="s", markersize=4, **style)
        for row in y[np.isnan(ratio) & np.isin(shown, table.index)]:
            ax.text(1, row, " not estimable", color=colour(number), va="center", fontsize="small")
    ax.axvline(1, **GUIDE)
    log_x(ax)
    return finish(ax, "Odds ratio, with 95% interval", "")


def readable_coefficients(fit: Fit) -> list[str]:
    """Return the coefficients that have a meaning of their own."""
    terms = inside(fit).risk_model.at(0).coefficients().terms
    pieces = [term for term in terms if term.kind == "numeric" and len(term.labels) > 1]
    curved = {term.name for term in pieces}
    return [
        name
        for term in terms
        if term.kind not in ("intercept", "smooth")
        and not any(part in term.name for part in curved)
        for name in term.labels
    ]


def plot_importance(models: Any, *, most: int = 20, ax: Axes | None = None) -> Axes:
    """Plot each predictor's share of the importance in a tree, forest or MARS.

    Parameters
    ----------
    models : Fit or dict of Fit
    most : int
        How many predictors to show.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> fit = sw.ipcw_forest("Surv(time, event) ~ age + sbp + sex", cohort, tau=5, trees=50)
    >>> sw.plot_importance(fit).get_yticklabels()[0].get_text()
    'age'
    """
    table = pd.DataFrame({name: fit.importance() for name, fit in _fits(models).items()})
    table = table / table.clip(lower=0).sum().replace(0, 1)
    check_integer("most", most, 1)
    table = table.loc[table.mean(axis=1).nlargest(most).index]
    ax, count = _row_axes(ax, list(table.index)), table.shape[1]
    for number, (name, shares) in enumerate(table.items()):
        y = np.arange(len(table)) + _dodge(number, count)
        ax.barh(
            y, shares, 0.6 / count, color=colour(number), label=plain(name) if count > 1 else None
        )
    percent(ax.xaxis)
    return finish(ax, "Share of importance", "", legend="lower right")


def plot_boundary(fit: Fit, data: Any = None, *, ax: Axes | None = None) -> Axes:
    """Map the predicted risk over two numeric predictors, with an SVM's boundary.

    For another learner, or an SVM whose cost is so low that no score reaches its boundary, the
    line shows where the risk equals its mean.

    Parameters
    ----------
    fit : Fit
        Of any learner, with exactly two predictors.
    data : DataFrame, optional
        The subjects to draw; the training data by default.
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
    outcome = recipe.formula.columns_in(*response_parts(recipe.formula).values())
    frame = _complete_rows(fit, data, [*names, *outcome])
    points = [column for name in names if isinstance(column := frame.columns[name], np.ndarray)]
    if len(names) != 2 or len(points) != 2:
        raise SettingError(
            f"A boundary needs exactly two numeric predictors, but the model has {listing(names)}. "
            "Use plot_effect()."
        )
    x, y = (np.linspace(values.min(), values.max(), 150) for values in points)
    grid, ax = _crossed({names[0]: x}, len(x), {names[1]: y}), axes(ax, 6, 5)
    risk = inside(fit).risk_model.risks(grid).reshape(len(y), len(x))
    shading = ax.contourf(x, y, risk, levels=9, cmap="Blues", alpha=0.55)
    percent(ax.figure.colorbar(shading, ax=ax, label="Predicted risk").ax.yaxis)
    surface, level, name = risk, float(np.mean(inside(fit).risk_model.risks(frame))), "Mean risk"
    if isinstance(fit.model, SVMModel):
        score = inside(fit).risk_model.at(0).score(grid).reshape(risk.shape)
        if score.min() < fit.model.boundary < score.max():
            surface, level, name = score, fit.model.boundary, "Boundary"
    if surface.min() < level < surface.max():
        ax.contour(x, y, surface, [level], colors="black", linewidths=1.2, linestyles="-")
        ax.plot([], [], color="black", linewidth=1.2, label=name)
    read, (target,) = read_outcome(recipe.formula, frame, recipe.question), recipe.question.targets

    def thinned(rows: Flags) -> tuple[Floats, Floats]:
        step = max(-(-int(rows.sum()) // _MOST_POINTS), 1)
        return points[0][rows][::step], points[1][rows][::step]

    others = thinned(~read.event(target) & ~read.unknown(target.tau))
    ax.scatter(*others, s=4, color="0.35", alpha=0.4, linewidths=0, label="No event")
    ax.scatter(*thinned(read.event(target)), s=26, color=colour(1), marker="x", label="Event")
    finish(ax, names[0], names[1], inside(fit).procedure.title, legend=None)
    ax.legend(fontsize="small", loc="upper left", framealpha=0.85)
    return ax
