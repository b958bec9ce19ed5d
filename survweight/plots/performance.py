"""Calibration, ROC and decision curves."""

from typing import Any

import numpy as np

from survweight.base.checks import check_flag
from survweight.errors import DataError, SettingError
from survweight.metrics.evaluation import Grouping
from survweight.metrics.threshold import lowered, positives
from survweight.model.fit import Fit, inside
from survweight.model.summaries.by_target import each_result
from survweight.model.summaries.summary import Summary
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit, logit
from survweight.numerics.small_counts import FEWEST_SHOWN, run_ends, spread_counts
from survweight.plots.series import by_panel, evaluations_of, panel_of, summaries_of
from survweight.plots.style import (
    GUIDE,
    Axes,
    band,
    colour,
    finish,
    line_style,
    panels,
    percent,
    plain,
    risk_phrase,
    sentence,
)
from survweight.workflow.decisions import TREAT_ALL, TREAT_NONE, DecisionCurve
from survweight.workflow.together import asked, named, predict_together

_FEWEST_DISTINCT_TO_SMOOTH = 20
_STRIP = 0.12  # of the axis, below zero, for the distribution of risk
_ROC_POINTS = 2_000


def plot_calibration(
    models: Any, data: Any = None, *, groups: int = 10, ax: Axes | None = None, **options: Any
) -> Axes:
    """Plot observed against predicted risk.

    Points are quantile groups with 95% intervals, the curve is `Summary.calibration_curve` with its
    pointwise band, and the strip below shows how the predictions are distributed. Nothing is drawn
    for fewer than 5 people. Each horizon and cause has a panel.

    Parameters
    ----------
    models : Fit, Summary, Comparison, Subgroups, or a dict of fits, summaries or scores
    data : DataFrame, optional
        Without it, a fit shows the predictions of its training summary.
    groups : int
        Fewer are used if they would have under 5 people each.
    ax : Axes, optional
        Panels share out its place.
    **options
        As in `compare`; or `by`, for the subgroups of one fit.

    Returns
    -------
    Axes
        The first panel. All are in ``ax.figure.axes``.

    Examples
    --------
    >>> import survweight as sw
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", sw.datasets.simulate_cohort(3_000), tau=5)
    >>> sw.plot_calibration(fit).get_xlabel()
    'Predicted risk by time = 5'
    """
    grouping, each = (
        Grouping.checked(None, groups, None),
        by_panel(summaries_of(models, data, options)),
    )
    drawn = panels(ax, len(each), 5.2, 5.4)
    for own, summaries in zip(drawn, each, strict=True):
        _calibration(own, summaries, grouping)
    return drawn[0]


def _calibration(ax: Axes, summaries: dict[str, Summary], grouping: Grouping) -> Axes:
    evaluations, top, alone = evaluations_of(summaries), 0.0, len(summaries) == 1
    panel = panel_of(summaries)
    least = panel.question.fewest_rows
    for number, (name, evaluation) in enumerate(evaluations.items()):
        groups = max(min(grouping.groups, len(evaluation.risk) // least), 2)
        test = evaluation.test("hosmer_lemeshow", Grouping(groups=groups))
        if not test.groups:
            raise DataError(f"{name} cannot be plotted, because {test.reason}.")
        table = test.table.dropna().query(f"n >= {least}")
        if table.empty:
            raise DataError(
                f"{name} cannot be plotted, because no group has {FEWEST_SHOWN} people."
            )
        n, _, predicted, observed, se = table.to_numpy().T
        limits = _limits(observed, se, n)
        style: dict[str, Any] = {"markersize": 4.5, "linewidth": 1, "zorder": 3}
        style |= {"color": colour(number), "fmt": "os^Dv"[number % 5]}
        label = "Groups, with 95% intervals" if alone else plain(name)
        ax.errorbar(predicted, observed, np.abs(limits - observed), label=label, **style)
        top = max(top, predicted.max(), float(np.nanmax(limits)))
        smooth = len(np.unique(evaluation.risk)) >= _FEWEST_DISTINCT_TO_SMOOTH
        if smooth and not np.isnan(evaluation.value("ici")):
            curve, label = summaries[name].calibration_curve(), "Smooth, with 95% band"
            ax.plot(curve["observed"], label=label if alone else None, **line_style(number))
            band(ax, curve.index, curve["lower"], curve["upper"], number)
    top = min(np.ceil(108 * top) / 100 if top > 0.1 else 1.08 * top, 1.0)
    ax.plot([0, top], [0, top], label="Perfect calibration", **GUIDE)
    _draw_distributions(ax, [evaluation.risk for evaluation in evaluations.values()], top, least)
    ax.set_xlim(0, top)
    ticks = [tick for tick in ax.get_xticks() if 0 <= tick <= top]
    ax.set(xticks=ticks, yticks=ticks, xlim=(0, top), ylim=(-_STRIP * top, top), aspect="equal")
    percent(ax.xaxis, ax.yaxis)
    x, title = f"Predicted {risk_phrase(panel.question)}", f"Calibration on {panel.basis}"
    return finish(ax, x, "Observed risk", title, "upper left")


def _limits(observed: Floats, se: Floats, n: Floats) -> Floats:
    """Return 95% limits on the logit scale, or exact binomial ones for a risk of 0 or 1."""
    inner = np.clip(observed, 1e-12, 1 - 1e-12)
    margin = 1.96 * se / (inner * (1 - inner))
    lower, upper = expit(logit(inner) - margin), expit(logit(inner) + margin)
    edge = 0.025 ** (1 / n)
    at_zero, at_one = observed < 1e-9, observed > 1 - 1e-9
    return np.array(
        [
            np.where(at_one, edge, lower * ~at_zero),
            np.where(at_zero, 1 - edge, np.maximum(upper, at_one)),
        ]
    )


def _draw_distributions(ax: Axes, risks: list[Floats], top: float, least: int) -> None:
    edges, floor = np.linspace(0, top, 81), -_STRIP * top
    counts = [spread_counts(np.histogram(risk, edges)[0], least) for risk in risks]
    for number, count in enumerate(counts):
        heights = floor * (1 - 0.85 * count / max(float(np.max(counts)), 1.0))
        fill = len(risks) == 1
        ax.stairs(
            heights,
            edges,
            baseline=floor,
            fill=fill,
            color=colour(number),
            alpha=0.4 if fill else 0.9,
        )
    ax.axhline(0, color="0.8", linewidth=0.6, zorder=0)


def plot_roc(
    models: Any,
    data: Any = None,
    *,
    patient_data: bool = False,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot the ROC curve at tau, weighted for censoring.

    Parameters
    ----------
    models, data, ax, **options
        As in `plot_calibration`.
    patient_data : bool
        Draw a step for each person. By default each segment spans at least 5.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", sw.datasets.simulate_cohort(3_000), tau=5)
    >>> sw.plot_roc(fit).get_ylabel()
    'Sensitivity'
    """
    check_flag("patient_data", patient_data)
    each = by_panel(summaries_of(models, data, options))
    drawn = panels(ax, len(each), 5.2, 5.2)
    for own, summaries in zip(drawn, each, strict=True):
        panel = panel_of(summaries)
        for number, (name, evaluation) in enumerate(evaluations_of(summaries).items()):
            scores = np.unique(evaluation.risk)
            if not patient_data:
                known = evaluation.risk[evaluation.response.known]
                counts = np.bincount(scores.searchsorted(known), minlength=len(scores))
                least = max(len(known) // _ROC_POINTS, panel.question.fewest_rows)
                scores = scores[np.r_[0, run_ends(counts, least)[:-1]]]
            thresholds = scores[:: -(-len(scores) // _ROC_POINTS)]
            true, false = positives(evaluation.risk, evaluation.response, thresholds)
            auc = summaries[name].auc
            label = plain(f"{name}: AUC {auc.estimate:.3f} ({auc.lower:.3f} to {auc.upper:.3f})")
            x, y = (np.r_[part / part[0], 0].clip(0, 1) for part in (false, true))
            own.plot(x, y, label=label, **line_style(number))
        own.plot([0, 1], [0, 1], **GUIDE)
        own.set(xlim=(-0.01, 1), ylim=(0, 1.01), aspect="equal")
        question, title = panel.question, f"ROC curve on {panel.basis}"
        if question.horizon is not None or question.wording.event(question.cause):
            title = f"{sentence(risk_phrase(question))}: {title}"
        finish(own, "1 - specificity", "Sensitivity", title, "lower right")
    return drawn[0]


def plot_decision_curve(
    models: Any, data: Any = None, *, thresholds: Any = None, ax: Axes | None = None, **options: Any
) -> Axes:
    """Plot net benefit against the threshold of risk at which one would treat.

    Bands are pointwise 95% intervals. A curve has a gap where it would treat 1 to 4 people.

    Parameters
    ----------
    models, data, thresholds, **options
        As in `decision_curve`; or `models` is its result, summaries, subgroups or a `Comparison`.
    ax : Axes, optional
        Each horizon, cause and subgroup has a panel, and they share out its place.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", sw.datasets.simulate_cohort(3_000), tau=5)
    >>> sw.plot_decision_curve(fit).get_ylabel()
    'Net benefit'
    """
    curves = each_result(models)
    if not isinstance(curves[0], DecisionCurve):
        each = by_panel(_held_out(models, data, options), lambda s: (s.counts.n, s.counts.events))
        for summaries in each:
            evaluations_of(summaries)
        curves = [DecisionCurve.of(panel_of(summaries), thresholds) for summaries in each]
    elif data is not None or thresholds is not None or options:
        raise SettingError("A decision curve has its own data and options. Pass it alone.")
    drawn = panels(ax, len(curves))
    for own, curve in zip(drawn, curves, strict=True):
        _decision_curve(own, curve)
    return drawn[0]


def _held_out(models: Any, data: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return `summaries_of`, but with fits cross-validated as `decision_curve` has them."""
    given = named(models) if isinstance(models, Fit | dict | list | tuple) else {}
    fits = [model for model in given.values() if isinstance(model, Fit)]
    if data is not None or "by" in options or not fits or len(fits) < len(given):
        return summaries_of(models, data, options)
    groups: dict[Any, dict[str, Fit]] = {}
    for name, fit in given.items():
        groups.setdefault(asked(inside(fit)), {})[name] = fit
    judged = (
        summaries_of(predict_together(own, None, **options), None, {}) for own in groups.values()
    )
    return {name: summary for own in judged for name, summary in own.items()}


def _decision_curve(ax: Axes, curve: DecisionCurve) -> None:
    table, panel = curve.table, curve.panel
    thresholds = table.index.to_numpy()
    top = max(table.max(axis=None), 1e-4)
    for number, (name, sets) in enumerate(panel.sets.items()):
        risk = np.sort(sets[0].risks[:, 0])
        treated = len(risk) - risk.searchsorted(lowered(thresholds))
        shown = np.where((treated > 0) & (treated < panel.question.fewest_rows), np.nan, 1.0)
        limits = curve.intervals.xs(name, level="model")
        ax.plot(table[name] * shown, label=plain(name), **line_style(number))
        band(ax, thresholds, limits["lower"] * shown, limits["upper"] * shown, number)
        top = max(top, limits["upper"].max())
    ax.plot(table[TREAT_ALL], label="Treat all", **GUIDE)
    ax.plot(table[TREAT_NONE], label="Treat none", linestyle=":", **GUIDE)
    ax.set(xlim=(0, thresholds[-1]), ylim=(-0.15 * top, 1.04 * top))
    percent(ax.xaxis)
    x, title = f"Threshold of {risk_phrase(panel.question)}", f"Decision curve on {panel.basis}"
    finish(ax, x, "Net benefit", title, "upper right")
