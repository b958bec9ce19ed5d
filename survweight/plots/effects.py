"""How the risk depends on the predictors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from survweight.base.checks import check_choice, check_flag, check_integer
from survweight.base.wording import Wording
from survweight.censoring.plan import CensoringPlan
from survweight.data.source import Source
from survweight.errors import DataError, NotAvailableError, SettingError, listing
from survweight.formula.frame import Frame, as_data_frame, read_frame
from survweight.formula.values import Column, Factor, is_missing, label
from survweight.learners.linear.coefficients import Coefficients
from survweight.learners.svm import SVMModel
from survweight.model.arguments import read_predictors, read_samples
from survweight.model.fit import Fit, inside
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.small_counts import FEWEST_SHOWN, inner_range, round_step
from survweight.plots.style import (
    GUIDE,
    Axes,
    axes,
    band,
    colour,
    finish,
    legend_above,
    line_style,
    log_x,
    percent,
    plain,
    risk_phrase,
    row_axes,
    sentence,
)
from survweight.workflow.importance import Importance
from survweight.workflow.together import named

_FEW_VALUES = 10
_GRID = 100
_AVERAGED_ROWS = 300
_MOST_POINTS = 5_000
_MOST_ROWS = 30
_MOST_SERIES = 24


def _fits(models: Any) -> dict[str, Fit]:
    """Return a fit for each model and target. Names say the target, unless all share one."""
    given, fits = named(models), {}
    for name, fit in given.items():
        question = inside(fit).question
        for one in question.each():
            fits[name, one] = fit.at(one.tau, cause=one.cause) if question.axes else fit
    if len(fits) > _MOST_SERIES:
        raise NotAvailableError(
            f"This plot would have {len(fits)} series, and the limit is {_MOST_SERIES}. Choose a "
            "horizon or cause with fit.at()."
        )
    if len({risk_phrase(one) for _, one in fits}) == 1:
        return {name: fit for (name, _), fit in fits.items()}
    return {
        f"{name}: {risk_phrase(one)}" if len(given) > 1 else sentence(risk_phrase(one)): fit
        for (name, one), fit in fits.items()
    }


def _risk_label(fits: Mapping[str, Fit]) -> str:
    phrases = {risk_phrase(inside(fit).question) for fit in fits.values()}
    return f"Predicted {phrases.pop() if len(phrases) == 1 else 'risk'}"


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


def _typical(column: Column) -> Column:
    """Return one row: the commonest level, or the median, rounded unless several people have it."""
    if isinstance(column, Factor):
        return replace(column, codes=np.array([np.bincount(column.codes).argmax()]))
    median, (low, high) = np.quantile(column, [0.5], method="lower"), inner_range(column, 0.01)
    if (
        (column == median).sum() >= FEWEST_SHOWN
        or len(np.unique(column)) <= _FEW_VALUES
        or low == high
    ):
        return median
    return np.round(median / round_step(high - low)) * round_step(high - low)


def _sweep(name: str, column: Column) -> tuple[Any, list[str] | None]:
    """Return the values to try, and their labels if they are few. Rare ones are left out."""
    if isinstance(column, Factor):
        codes = np.flatnonzero(column.counts() >= FEWEST_SHOWN)
        values, labels = replace(column, codes=codes), [column.levels[code] for code in codes]
    else:
        distinct, counts = np.unique(column, return_counts=True)
        low, high = inner_range(column, 0.01)
        if len(distinct) > _FEW_VALUES and low < high:
            return np.linspace(low, high, _GRID), None
        values = distinct[counts >= FEWEST_SHOWN]  # type: ignore[assignment]
        labels = [label(value) for value in distinct[counts >= FEWEST_SHOWN]]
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
    fits, at = _fits(models), at or {}
    first, names = next(iter(fits.values())), _predictors(*fits.values())
    for name in (predictor, *at):
        check_choice("A predictor", name, names)
    check_flag("average", average)
    if predictor in at:
        raise SettingError(f"{predictor} is on the axis, so at= cannot hold it. Leave it out.")
    frame, wording = _complete_rows(first, data, names), inside(first).question.wording
    base, count = {name: _typical(column) for name, column in frame.columns.items()}, 1
    if average:
        rows = np.random.default_rng(0).permutation(len(frame))[:_AVERAGED_ROWS]
        base, count = frame.take(rows).columns, len(rows)
    base = base | read_frame(pd.DataFrame(dict(at), range(count)), at).columns
    values, labels = _sweep(predictor, frame.columns[predictor])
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
            x = np.arange(len(labels)) + _dodge(number, len(fits))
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
    return finish(ax, wording.with_unit(predictor), _risk_label(fits), title)


def _text(column: Column) -> str:
    return column.levels[column.codes[0]] if isinstance(column, Factor) else f"{column[0]:.4g}"


def _dodge(number: int, count: int) -> float:
    return 0.6 * ((number + 0.5) / count - 0.5)


def plot_odds_ratios(models: Any, *, terms: Any = None, ax: Axes | None = None) -> Axes:
    """Draw a forest plot of odds ratios, or a Cox model's hazard ratios, with 95% intervals.

    The numbers are on the right, and each factor's reference level has a row.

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
    ['sex: female', 'sex: male', 'diabetes']
    """
    found = _coefficients(models)
    tables = {name: _ratio_rows(*own) for name, own in found.items()}
    rows = pd.concat(tables.values())
    rows = rows[~rows.index.duplicated()]
    rows = rows.iloc[np.argsort(pd.factorize(rows["term"])[0], kind="stable")]
    if terms is not None:
        terms = list(terms) if is_list_like(terms) else [terms]
        for term in terms or [None]:
            check_choice("Each of terms", term, list(rows.index))
        bases = dict(
            zip(rows["term"][rows["reference"]], rows.index[rows["reference"]], strict=True)
        )
        keys = (key for term in terms for key in (bases.get(rows.loc[term, "term"], term), term))
        rows = rows.loc[list(dict.fromkeys(keys))]
    if rows.empty:
        raise NotAvailableError("Every term is a curve, with no one ratio. Use plot_effect().")
    ax = row_axes(ax, list(rows["text"]), 7.2, 0.04 + 0.27 * len(tables))
    for number, (name, table) in enumerate(tables.items()):
        own = table.loc[rows.index.intersection(table.index, sort=False)]
        y = rows.index.get_indexer(own.index) + _dodge(number, len(tables))
        _draw_ratios(ax, own, y, number, plain(name) if len(tables) > 1 else None)
    ax.axvline(1, **GUIDE)
    log_x(ax)
    kinds = " or ".join(dict.fromkeys(parts.ratio for parts, _ in found.values()))
    return legend_above(finish(ax, sentence(f"{kinds} ratio, with 95% interval"), "", legend=None))


def _coefficients(models: Any) -> dict[str, tuple[Coefficients, Wording]]:
    """Return each fit's coefficients. Horizons that share them, as Cox's do, have one entry."""
    distinct = {}
    for name, fit in named(models).items():
        question = inside(fit).question
        if "tau" in question.axes:
            each = [inside(fit).risk_model.at(j).coefficients() for j in range(len(question.taus))]
            ratios = [parts.estimate[parts.is_ratio] for parts in each]
            if all(np.array_equal(own, ratios[0], equal_nan=True) for own in ratios):
                fit = fit.at(fit.tau[-1])
        distinct[name] = fit
    return {
        name: (inside(fit).risk_model.at(0).coefficients(), inside(fit).question.wording)
        for name, fit in _fits(distinct).items()
    }


def _ratio_rows(parts: Coefficients, wording: Wording) -> pd.DataFrame:
    """Return a row for each ratio and reference level, by the name of its coefficient."""
    numbers = dict(zip(parts.labels, np.transpose(list(parts.ratios(0.95).values())), strict=True))
    is_ratio, rows = dict(zip(parts.labels, parts.is_ratio, strict=True)), {}
    for term in parts.terms:
        levels = {f"{term.name}[{level}]": level for level in term.levels}
        column = term.variables[0] if len(term.variables) == 1 else ""
        recoded = term.name.startswith(("factor(", "relevel(", "C(", "cut(", "ordered("))
        title = wording.label(column) if column and (recoded or term.name == column) else term.name
        if term.kind == "factor" and set(term.labels) < set(levels):
            for key, level in levels.items():
                base = key not in term.labels
                rows[key] = (term.name, f"{title}: {level}", base, *numbers.get(key, (1, 1, 1)))
        elif term.kind == "factor" and set(term.labels) == set(levels):
            continue  # without an intercept these are odds, and compare nobody
        else:
            for key in filter(is_ratio.get, term.labels):
                text = wording.with_unit(column, per=True) if key == column else key
                rows[key] = (term.name, text, False, *numbers[key])
    columns = ["term", "text", "reference", "ratio", "lower", "upper"]
    return pd.DataFrame(list(rows.values()), list(rows), columns).astype({"reference": bool})


def _draw_ratios(ax: Axes, rows: pd.DataFrame, y: Floats, number: int, name: str | None) -> None:
    base, shade = rows["reference"].to_numpy(), colour(number)
    ratio, lower, upper = rows[["ratio", "lower", "upper"]].to_numpy(float).T
    errors = np.array([ratio - lower, upper - ratio])[:, ~base]
    ax.errorbar(ratio[~base], y[~base], xerr=errors, fmt="s", markersize=4, color=shade, label=name)
    ax.plot(ratio[base], y[base], "s", markersize=4, color=shade, markerfacecolor="white")
    for height, is_base, value, low, high in zip(y, base, ratio, lower, upper, strict=True):
        # A ratio for one unit can be 1.002, so the digits follow the width of the interval.
        width = high - low if high > low else abs(value - 1)
        digits = int(np.clip(np.ceil(0.5 - np.log10(width)), 2, 6)) if 0 < width < np.inf else 2
        first, *limits = (f"{v:.3g}" if v >= 100 else f"{v:.{digits}f}" for v in (value, low, high))
        text = first + ("" if np.isnan(low) else f" ({limits[0]} to {limits[1]})")
        text = "1 (reference)" if is_base else "not estimable" if np.isnan(value) else text
        style: dict[str, Any] = {"va": "center", "fontsize": "small", "color": name and shade}
        ax.text(1.02, height, text, transform=ax.get_yaxis_transform(), **style)


def plot_importance(models: Any, *, most: int = 20, ax: Axes | None = None) -> Axes:
    """Plot each predictor's importance by permutation, or its share in a learner's own measure.

    Parameters
    ----------
    models : result of `importance`, Fit, or a dict of either
        A fit must have a measure of its own, as a tree, a forest, boosting and MARS do.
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
    check_integer("most", most, 1)
    results = named(models)
    if not any(isinstance(result, Fit) for result in results.values()):
        return _plot_permutations(results, most, ax)
    fits = _fits(models)
    wording = inside(next(iter(fits.values()))).question.wording
    table = pd.DataFrame({name: fit.importance() for name, fit in fits.items()})
    table = table / table.clip(lower=0).sum().replace(0, 1)
    table = table.loc[table.mean(axis=1).nlargest(most).index]
    ax, count = row_axes(ax, [*map(wording.label, table.index)]), table.shape[1]
    for number, (name, shares) in enumerate(table.items()):
        y = np.arange(len(table)) + _dodge(number, count)
        ax.barh(
            y, shares, 0.6 / count, color=colour(number), label=plain(name) if count > 1 else None
        )
    percent(ax.xaxis)
    return finish(ax, "Share of importance", "", legend="lower right")


def _plot_permutations(results: dict[str, Any], most: int, ax: Axes | None) -> Axes:
    for result in results.values():
        if not isinstance(result, Importance):
            raise SettingError(
                "plot_importance needs a fit, or what importance() gives for one horizon and cause "
                f"(choose with .at()); got {type(result).__name__}."
            )
    tables = {name: result.to_frame(labelled=True) for name, result in results.items()}
    shown = pd.concat(tables.values())["estimate"].groupby(level=0).mean().nlargest(most).index
    ax, count = row_axes(ax, list(shown)), len(tables)
    for number, (name, table) in enumerate(tables.items()):
        rise, _, lower, upper = table.reindex(shown).to_numpy().T
        y = np.arange(len(shown)) + _dodge(number, count)
        style: dict[str, Any] = {
            "color": colour(number),
            "label": plain(name) if count > 1 else None,
        }
        ax.errorbar(rise, y, xerr=[rise - lower, upper - rise], fmt="o", markersize=4, **style)
    ax.axvline(0, **GUIDE)
    return finish(ax, "Rise in the Brier score, with 95% interval", "", legend="lower right")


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
    ranges = [(v.min(), v.max()) if patient_data else _frame_of(v) for v in points]
    x, y = (np.linspace(low, high, 150) for low, high in ranges)
    grid, ax = _crossed({names[0]: x}, len(x), {names[1]: y}), axes(ax, 6, 5)
    risk = inside(fit).risk_model.risks(grid).reshape(len(y), len(x))
    shading = ax.contourf(x, y, risk, levels=9, cmap="Blues", alpha=0.55)
    percent(ax.figure.colorbar(shading, ax=ax, label=plain(_risk_label({"": fit}))).ax.yaxis)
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
            shown = _neighbourhoods(people, np.ptp([x, y], axis=1))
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


def _frame_of(values: Floats) -> tuple[float, float]:
    """Return limits for a map that are nobody's value."""
    low, high = inner_range(values, 0)
    margin = 0.05 * (high - low) or 1.0
    return low - margin, high + margin


def _neighbourhoods(people: Floats, spans: Floats) -> Floats:
    """Return the means of groups, made by halving along the wider axis while enough are left."""
    least = max(FEWEST_SHOWN, len(people) // _MOST_POINTS)
    means, groups = [], [people] if len(people) >= least else []
    while groups:
        group = groups.pop()
        if len(group) < 2 * least:
            means.append(group.mean(axis=0))
        else:
            widest = np.argmax(np.ptp(group, axis=0) / spans)
            groups += np.array_split(group[np.argsort(group[:, widest])], 2)
    return np.reshape(means, (-1, 2))
