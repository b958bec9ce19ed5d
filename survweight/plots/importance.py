"""How much each predictor matters to a model."""

from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_integer
from survweight.errors import SettingError
from survweight.model.fit import Fit, inside
from survweight.plots.series import fits_of
from survweight.plots.style import (
    GUIDE,
    Axes,
    colour,
    dodge,
    finish,
    percent,
    plain,
    row_axes,
)
from survweight.workflow.importance import Importance
from survweight.workflow.together import named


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
    fits = fits_of(models)
    wording = inside(next(iter(fits.values()))).question.wording
    table = pd.DataFrame({name: fit.importance() for name, fit in fits.items()})
    table = table / table.clip(lower=0).sum().replace(0, 1)
    table = table.loc[table.mean(axis=1).nlargest(most).index]
    ax, count = row_axes(ax, [*map(wording.label, table.index)]), table.shape[1]
    for number, (name, shares) in enumerate(table.items()):
        y = np.arange(len(table)) + dodge(number, count)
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
        y = np.arange(len(shown)) + dodge(number, count)
        style: dict[str, Any] = {
            "color": colour(number),
            "label": plain(name) if count > 1 else None,
        }
        ax.errorbar(rise, y, xerr=[rise - lower, upper - rise], fmt="o", markersize=4, **style)
    ax.axvline(0, **GUIDE)
    return finish(ax, "Rise in the Brier score, with 95% interval", "", legend="lower right")
