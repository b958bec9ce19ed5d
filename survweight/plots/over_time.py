"""Risks and performance from one horizon to the next."""

from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_choice
from survweight.data.question import Question
from survweight.errors import DataError, NotAvailableError, SettingError
from survweight.formula.values import label
from survweight.metrics.evaluation import ESTIMATES
from survweight.metrics.over_time import BANDED
from survweight.model.fit import Fit, inside
from survweight.model.summaries.by_target import question_of
from survweight.model.summaries.curves import CurveSummary
from survweight.numerics.arrays import Floats
from survweight.plots.series import summaries_of
from survweight.plots.style import (
    GUIDE,
    MOST_PANELS,
    Axes,
    axes,
    band,
    colour,
    finish,
    legend_above,
    line_style,
    panels,
    percent,
    plain,
    risk_phrase,
    row_axes,
    sentence,
    time_axis,
)

_MOST_PATIENTS = 24
_MOST_BANDS = 4
_AT_HORIZONS: dict[str, Any] = {"marker": "o", "markersize": 3, "markevery": slice(1, None)}


def plot_risk(fit: Fit, patients: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the predicted risks of some patients over time, stacked by cause.

    With one cause, each patient has a curve; up to four get the pointwise 95% intervals of a model
    that has them. With several causes, each patient has a panel. With one horizon, each has a bar.
    Straight lines join the horizons, at which alone the model predicts.

    Parameters
    ----------
    fit : Fit
    patients : DataFrame or dict
        Up to 24 rows, or 12 if each has a panel. The index names them.
    ax : Axes, optional
        Panels share out its place.

    Returns
    -------
    Axes
        The first panel. All are in ``ax.figure.axes``.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", cohort, tau=[1, 3, 5])
    >>> len(sw.plot_risk(fit, {"age": [50, 70]}).lines)
    2
    """
    question = inside(fit).question
    if patients is None:
        raise SettingError("Say whose risks to draw, as in plot_risk(fit, data.head(3)).")
    table = pd.DataFrame(fit.predict(patients))
    names = [_patient(key, table.index.names) for key in table.index]
    stacked = len(question.causes) > 1 and len(question.taus) > 1
    if not 0 < len(names) <= (most := MOST_PANELS if stacked else _MOST_PATIENTS):
        raise SettingError(
            f"plot_risk draws 1 to {most} patients here; got {len(names):,}. Choose some rows."
        )
    for row in np.flatnonzero(table.isna().any(axis=1))[:1]:
        raise DataError(f"{names[row]} has no risk, because a predictor is missing. Fill it in.")
    risks = table.to_numpy().reshape(len(names), len(question.causes), len(question.taus))
    if len(question.taus) == 1:
        return _bars(risks[:, :, 0], names, question, ax)
    times, x_label = time_axis(question)
    times, risks = np.r_[0, times], np.pad(risks, [(0, 0), (0, 0), (1, 0)])
    each = panels(ax, len(names), 3.6, 3.2) if stacked else [axes(ax)]
    if stacked:
        for own, name, by_cause in zip(each, names, risks, strict=True):
            shades = [colour(k) for k in range(len(by_cause))]
            own.stackplot(times, by_cause, labels=_causes(question), colors=shades, alpha=0.85)
            own.set_ylim(0, min(1.15 * risks.sum(axis=1).max(), 1) or 1)
            finish(own, x_label, "Predicted risk", name, own is each[0] and "upper left")
    else:
        limits = _limits(fit, patients) if len(names) <= _MOST_BANDS else None
        for number, (name, (risk,)) in enumerate(zip(names, risks, strict=True)):
            each[0].plot(times, risk, label=plain(name), **line_style(number), **_AT_HORIZONS)
            if limits is not None:
                band(each[0], times[1:], limits[0, number], limits[1, number], number)
        what = question.wording.event(question.targets[0].cause)
        each[0].set_ylim(bottom=0)
        title = "" if limits is None else "With pointwise 95% intervals"
        finish(each[0], x_label, f"Predicted risk{what and f' of {what}'}", title, "upper left")
    for own in each:
        own.set_xlim(0, 1.01 * times[-1])
        percent(own.yaxis)
    return each[0]


def _patient(key: Any, levels: Any) -> str:
    if isinstance(key, tuple):
        return ", ".join(
            f"{name or ''} {label(part)}".strip() for name, part in zip(levels, key, strict=True)
        )
    return key if isinstance(key, str) else f"{levels[0] or 'Row'} {label(key)}"


def _causes(question: Question) -> list[str]:
    return [plain(sentence(question.wording.event(label(cause)))) for cause in question.causes]


def _limits(fit: Fit, patients: Any) -> Floats | None:
    try:
        table = fit.predict(patients, interval=True)
    except NotAvailableError:
        return None
    return np.array([table["lower"], table["upper"]])


def _bars(risks: Floats, names: list[str], question: Question, ax: Axes | None) -> Axes:
    ax, left = row_axes(ax, names), np.cumsum(risks, axis=1) - risks
    causes = _causes(question) if len(question.causes) > 1 else [""]
    for k, cause in enumerate(causes):
        ax.barh(range(len(names)), risks[:, k], 0.6, left[:, k], color=colour(k), label=cause)
    percent(ax.xaxis)
    return legend_above(finish(ax, f"Predicted {risk_phrase(question)}", "", legend=None))


def plot_over_time(
    models: Any,
    data: Any = None,
    *,
    statistics: Any = ("auc", "brier"),
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot the AUC and the Brier score at each horizon, with simultaneous 95% bands.

    The dotted line is the Brier score of giving everybody the observed risk.

    Parameters
    ----------
    models, data, **options
        As in `plot_calibration`. Each model needs several horizons.
    statistics : str or list of str
        A panel for each: "auc", "brier" or "observed_risk".
    ax : Axes, optional
        Panels share out its place.

    Returns
    -------
    Axes
        The first panel. All are in ``ax.figure.axes``.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", cohort[:2_000], tau=[1, 3, 5])
    >>> [ax.get_ylabel() for ax in sw.plot_over_time(fit, cohort[2_000:]).figure.axes]
    ['AUC', 'Brier score']
    """
    statistics = list(statistics) if isinstance(statistics, list | tuple) else [statistics]
    for statistic in statistics or [None]:
        check_choice("Each of statistics", statistic, BANDED)
    series = _by_cause(summaries_of(models, data, options))
    questions = [question_of(summary) for summary in series.values()]
    if len({(q.wording.time, q.tau_is_duration) for q in questions}) > 1:
        raise SettingError("These models count time in different columns. Plot each alone.")
    taus = sorted({tau for question in questions for tau in question.taus if tau is not None})
    times, x_label = time_axis(questions[0], taus)
    each = panels(ax, len(statistics), 4.4, 3.6)
    for own, statistic in zip(each, statistics, strict=True):
        no_model = {}
        for number, (name, summary) in enumerate(series.items()):
            x = times[np.searchsorted(taus, np.array(question_of(summary).taus))]
            estimate, lower, upper = summary.band(statistic).to_numpy().T
            shown = plain(name) if len(series) > 1 and own is each[0] else None
            own.plot(x, estimate, label=shown, marker="o", markersize=3, **line_style(number))
            band(own, x, lower, upper, number)
            observed = summary.observed_risk["estimate"].to_numpy()
            no_model[observed.round(3).tobytes()] = x, observed * (1 - observed)
        if statistic == "brier":
            for number, line in enumerate(no_model.values()):
                own.plot(*line, linestyle=":", label=None if number else "No model", **GUIDE)
        if statistic == "auc":
            own.axhline(0.5, **GUIDE)
            own.set_ylim(min(own.get_ylim()[0], 0.48), 1)
        else:
            own.set_ylim(bottom=0)
        if statistic == "observed_risk":
            percent(own.yaxis)
        basis = " or ".join(dict.fromkeys(summary.basis for summary in series.values()))
        title = f"On {basis}, with 95% bands" if own is each[0] else ""
        finish(own, x_label, ESTIMATES[statistic].label, title)
    return each[0]


def _by_cause(summaries: dict[str, Any]) -> dict[str, CurveSummary]:
    """Return a named summary for each model and cause."""
    series = {}
    for name, summary in summaries.items():
        question = question_of(summary)
        if len(question.taus) < 2:
            raise NotAvailableError(
                f"{name} gives only the {question.phrase}, but plot_over_time needs several "
                "horizons. Refit with a list, as in fit.update(tau=[1, 3, 5])."
            )
        if "cause" not in question.axes:
            series[name] = summary
        for cause in question.causes if "cause" in question.axes else ():
            what = question.wording.event(label(cause))
            shown = f"{name}: {what}" if len(summaries) > 1 else sentence(what)
            series[shown] = summary.at(cause=cause)
    return series
