"""The forest plot of odds ratios or hazard ratios."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from survweight.base.checks import check_choice
from survweight.base.wording import Wording
from survweight.errors import NotAvailableError
from survweight.learners.linear.coefficients import Coefficients
from survweight.model.fit import inside
from survweight.numerics.arrays import Floats
from survweight.plots.series import fits_of
from survweight.plots.style import (
    GUIDE,
    Axes,
    colour,
    dodge,
    finish,
    legend_above,
    log_x,
    plain,
    row_axes,
    sentence,
)
from survweight.workflow.together import named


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
        y = rows.index.get_indexer(own.index) + dodge(number, len(tables))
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
        for name, fit in fits_of(distinct).items()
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
