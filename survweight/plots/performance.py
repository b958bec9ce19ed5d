"""Calibration, ROC and decision curves."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from survweight.errors import DataError, NotAvailableError, SettingError, SurvweightError, listing
from survweight.formula.splines import ns
from survweight.metrics.evaluation import Evaluation, Grouping
from survweight.metrics.records import Unsupported
from survweight.metrics.threshold import positives
from survweight.model.by_target import ByTarget
from survweight.model.fit import Fit
from survweight.model.summary import Summary, parts_of
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit, fit_logistic, logit
from survweight.plots.style import (
    GUIDE,
    Axes,
    axes,
    colour,
    finish,
    line_style,
    percent,
    plain,
)
from survweight.workflow.comparison import Comparison
from survweight.workflow.decisions import TREAT_ALL, TREAT_NONE, DecisionCurve, decision_curve
from survweight.workflow.together import Panel, named, predict_together

_CHOOSE = "This plot needs one horizon and one cause. Choose with at(), as in fit.at(5)."
_SMOOTH_DF = 3
_FEWEST_DISTINCT_TO_SMOOTH = 30
_STRIP = 0.12  # of the axis, below zero, for the distribution of risk
_ROC_POINTS = 2_000


def as_panel(models: Any, data: Any, **options: Any) -> Panel:
    """Return the predictions to draw: on `data`, or those behind each model's own summary."""
    given = models.values() if isinstance(models, Mapping) else [models]
    judged = any(isinstance(model, Panel | Comparison | Summary) for model in given)
    if judged and (data is not None or options):
        raise SettingError("A summary or comparison has its own data and options. Pass it alone.")
    if isinstance(models, Panel | Comparison):
        return models if isinstance(models, Panel) else models._panel
    by_name = {"model": models} if isinstance(models, Summary | ByTarget) else named(models)
    if data is not None or not all(
        isinstance(m, Fit | Summary | ByTarget) for m in by_name.values()
    ):
        return _one_target(predict_together(by_name, data, **options))
    if unknown := set(options) - {"censoring", "augment", "weights", "cluster"}:
        raise SettingError(f"There is no argument {listing(sorted(unknown))} here.")
    summaries = {n: m.summary(**options) if isinstance(m, Fit) else m for n, m in by_name.items()}
    if any(isinstance(summary, ByTarget) for summary in summaries.values()):
        raise NotAvailableError(_CHOOSE)
    parts = {name: parts_of(summary) for name, summary in summaries.items()}
    return Panel({name: own[2].sets for name, own in parts.items()}, next(iter(parts.values()))[1])


def _one_target(panel: Panel) -> Panel:
    if panel.question.axes:
        raise NotAvailableError(_CHOOSE)
    return panel


def _evaluations(panel: Panel) -> dict[str, Evaluation]:
    """Return each model's first set of predictions, checked to be drawable."""
    evaluations = {name: sets[0].evaluation for name, sets in panel.sets.items()}
    for name, evaluation in evaluations.items():
        try:
            evaluation.need_both_outcomes()
        except Unsupported as reason:
            raise DataError(f"{name} cannot be plotted, because {reason}.") from None
    return evaluations


def _horizon(panel: Panel) -> str:
    taus = dict.fromkeys(sets[0].targets[0].tau for sets in panel.sets.values())
    times = " or ".join(f"{tau:g}" for tau in taus if tau is not None)
    return times and f" by {panel.first[0].sample.follow_up.time_name} = {times}"


def plot_calibration(
    models: Any, data: Any = None, *, groups: int = 10, ax: Axes | None = None, **options: Any
) -> Axes:
    """Plot observed against predicted risk.

    Points are quantile groups with 95% intervals, the curve is a weighted spline, and the strip
    below shows how the predictions are distributed.

    Parameters
    ----------
    models : Fit, Summary, Comparison, or a dict of fits, summaries or scores
    data : DataFrame, optional
        Without it, a fit shows the predictions of its training summary.
    groups : int
    ax : Axes, optional
    **options
        As in `compare`.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", sw.datasets.simulate_cohort(3_000), tau=5)
    >>> sw.plot_calibration(fit).get_xlabel()
    'Predicted risk by time = 5'
    """
    panel, grouping = as_panel(models, data, **options), Grouping.checked(None, groups, None)
    evaluations = _evaluations(panel)
    tests = {name: e.test("hosmer_lemeshow", grouping) for name, e in evaluations.items()}
    ax, top = axes(ax, 5.2, 5.4), 0.0
    for number, (name, test) in enumerate(tests.items()):
        if not test.groups:
            raise DataError(f"{name} cannot be plotted, because {test.reason}.")
        predicted, observed, se = (test.groups[key] for key in ("predicted", "observed", "se"))
        limits = _limits(observed, se, test.groups["n"])
        style: dict[str, Any] = {
            "color": colour(number),
            "markersize": 4.5,
            "linewidth": 1,
            "zorder": 3,
        }
        label = plain(name) if len(tests) > 1 else "Groups, with 95% intervals"
        marker = "os^Dv"[number % 5]
        ax.errorbar(
            predicted, observed, np.abs(limits - observed), fmt=marker, label=label, **style
        )
        curve = _smooth(evaluations[name])
        if curve is not None:
            ax.plot(*curve, label=None if len(tests) > 1 else "Smooth", **line_style(number))
        top = max(top, predicted.max(), float(np.nanmax(limits)))
    top = min(1.08 * top, 1.0)
    ax.plot([0, top], [0, top], label="Perfect calibration", **GUIDE)
    _draw_distributions(ax, [evaluation.risk for evaluation in evaluations.values()], top)
    ticks = [tick for tick in ax.get_xticks() if 0 <= tick <= top]
    ax.set(xticks=ticks, yticks=ticks, xlim=(0, top), ylim=(-_STRIP * top, top), aspect="equal")
    percent(ax.xaxis, ax.yaxis)
    title = f"Calibration on {panel.basis}"
    return finish(ax, f"Predicted risk{_horizon(panel)}", "Observed risk", title, "upper left")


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


def _smooth(evaluation: Evaluation) -> tuple[Floats, Floats] | None:
    """Regress the outcome on a spline of the logit of risk, if the risks vary enough."""
    weights = evaluation.response
    x = logit(np.clip(evaluation.risk[weights.known], 1e-6, 1 - 1e-6))
    y = weights.y[weights.known]
    if len(np.unique(x)) < _FEWEST_DISTINCT_TO_SMOOTH:
        return None
    low, high = np.quantile(x, [0.005, 0.995])
    grid = np.linspace(low, high, 200)
    memory: dict[str, Any] = {}
    try:  # knots go where the events are, since they carry the information
        ns(np.r_[x[y > 0.5], grid[[0, -1]]], _SMOOTH_DF, memory=memory)
    except SurvweightError:
        return None
    X, at = (np.c_[np.ones(len(v)), ns(v, memory=memory)] for v in (x, grid))
    fit = fit_logistic(X, y, weights.w[weights.known], tolerance=1e-4)
    return (expit(grid), expit(at @ fit.coef)) if fit.converged else None


def _draw_distributions(ax: Axes, risks: list[Floats], top: float) -> None:
    edges, floor = np.linspace(0, top, 81), -_STRIP * top
    counts = [np.histogram(risk, edges)[0] for risk in risks]
    for number, count in enumerate(counts):
        heights = floor * (1 - 0.85 * count / max(np.max(counts), 1))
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


def plot_roc(models: Any, data: Any = None, *, ax: Axes | None = None, **options: Any) -> Axes:
    """Plot the ROC curve at tau, weighted for censoring.

    Parameters
    ----------
    models, data, ax, **options
        As in `plot_calibration`.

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
    panel = as_panel(models, data, **options)
    evaluations, ax = _evaluations(panel), axes(ax, 5.2, 5.2)
    for number, (name, evaluation) in enumerate(evaluations.items()):
        scores = np.unique(evaluation.risk)
        thresholds = scores[:: -(-len(scores) // _ROC_POINTS)]
        true, false = positives(evaluation.risk, evaluation.response, thresholds)
        auc = evaluation.estimate("auc")
        label = plain(f"{name}: AUC {auc.estimate:.3f} ({auc.lower:.3f} to {auc.upper:.3f})")
        ax.plot(
            np.r_[false / false[0], 0], np.r_[true / true[0], 0], label=label, **line_style(number)
        )
    ax.plot([0, 1], [0, 1], **GUIDE)
    ax.set(xlim=(-0.01, 1), ylim=(0, 1.01), aspect="equal")
    title = f"ROC curve{_horizon(panel).replace('by', 'at', 1)} on {panel.basis}"
    return finish(ax, "1 - specificity", "Sensitivity", title, "lower right")


def plot_decision_curve(
    models: Any, data: Any = None, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """Plot net benefit against the threshold of risk at which one would treat.

    Parameters
    ----------
    models, data, **options
        As in `decision_curve`; or `models` is its result, summaries or a `Comparison`.
    ax : Axes, optional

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
    judged = models.values() if isinstance(models, Mapping) else [models]
    if any(isinstance(model, Summary | Comparison) for model in judged):
        models = DecisionCurve.of(as_panel(models, None), **options)
    curve = models if isinstance(models, DecisionCurve) else decision_curve(models, data, **options)
    table, ax = curve.table, axes(ax)
    for number, name in enumerate(curve.panel.sets):
        ax.plot(table[name], label=plain(name), **line_style(number))
    ax.plot(table[TREAT_ALL], label="Treat all", **GUIDE)
    ax.plot(table[TREAT_NONE], label="Treat none", linestyle=":", **GUIDE)
    top = max(table.max(axis=None), 1e-4)
    ax.set(xlim=(0, table.index[-1]), ylim=(-0.15 * top, 1.08 * top))
    percent(ax.xaxis)
    x = f"Threshold of risk{_horizon(curve.panel)}"
    return finish(ax, x, "Net benefit", f"Decision curve on {curve.panel.basis}", "upper right")
