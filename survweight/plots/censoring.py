"""Follow-up, and the weights that come of it."""

from typing import Any

import numpy as np

from survweight.base.checks import check_flag
from survweight.censoring.response import Response
from survweight.data.follow_up import CENSORED
from survweight.data.question import Question
from survweight.errors import DataError, NotAvailableError, SettingError
from survweight.metrics.records import Unsupported
from survweight.model.summaries.by_target import each_result, question_of
from survweight.model.summaries.summary import Summary, parts_of
from survweight.numerics.arrays import Floats
from survweight.numerics.small_counts import inner_range, spread_counts
from survweight.plots.series import by_panel, summaries_of
from survweight.plots.style import (
    GUIDE,
    Axes,
    axes,
    colour,
    finish,
    panels,
    plain,
    risk_phrase,
    sentence,
    time_axis,
)

_MOST_POINTS = 3_000
_TIME_SLICES, _MARKS_IN_A_SLICE = 60, 8


def _weights(name: str, summary: Summary) -> tuple[Response, Floats, float]:
    """Return a model's weights, the follow-up times and tau."""
    try:
        weights = parts_of(summary).findings.sets[0].evaluation.response.as_weights()
    except Unsupported as reason:
        raise DataError(f"{name} cannot be plotted, because {reason}.") from None
    if weights.follow_up.time is None or weights.target.tau is None:
        raise NotAvailableError(f"{name} has a binary outcome, with no follow-up or weights.")
    return weights, weights.follow_up.time, weights.target.tau


def _clock(question: Question) -> tuple[float, str]:
    """Return the factor that puts follow-up in the unit that reads best, and the label."""
    (shown,), label = time_axis(question)
    return shown / (question.horizon or 1), label


def _of_first_cause(summaries: dict[str, Any]) -> dict[str, Any]:
    """Return summaries of one cause each, since all causes have the same weights."""
    return {
        name: own.at(cause=question_of(own).causes[0]) if "cause" in question_of(own).axes else own
        for name, own in summaries.items()
    }


def _rows(summary: Summary) -> str:
    return "the new data" if parts_of(summary).findings.basis.rows == "new" else "the training data"


def plot_weights(
    models: Any, data: Any = None, *, patient_data: bool = False, ax: Axes | None = None
) -> Axes:
    """Plot the censoring weights against the time that they refer to.

    One curve means Kaplan-Meier weights. A spread means that they depend on covariates. Each mark
    is the mean of at least 5 people with similar times and weights.

    Parameters
    ----------
    models, data, ax
        As in `plot_calibration`.
    patient_data : bool
        Mark single people, which shows when each had an event.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", sw.datasets.simulate_cohort(3_000), tau=5)
    >>> sw.plot_weights(fit).get_ylabel()
    'Censoring weight'
    """
    check_flag("patient_data", patient_data)
    each = by_panel(_of_first_cause(summaries_of(models, data, {})))
    drawn = panels(ax, len(each))
    for own, summaries in zip(drawn, each, strict=True):
        for number, (name, summary) in enumerate(summaries.items()):
            weights, time, tau = _weights(name, summary)
            scale, x_label = _clock(parts_of(summary).question)
            rows = weights.known
            points = np.minimum(time[rows], tau), weights.ipc[rows]
            least = parts_of(summary).question.fewest_rows
            x, y = _single(*points) if patient_data else _grouped(*points, least)
            label = plain(name) if len(summaries) > 1 else None
            own.scatter(
                scale * x, y, 11, color=colour(number), alpha=0.6, linewidths=0, label=label
            )
        own.axhline(1, **GUIDE)
        title = f"Weights for the {risk_phrase(parts_of(summary).question)}, in {_rows(summary)}"
        finish(own, x_label, "Censoring weight", title, "upper left")
    return drawn[0]


def _single(time: Floats, weight: Floats) -> tuple[Floats, Floats]:
    points = np.unique(time + 1j * weight)
    largest = points[np.argsort(points.imag)[-50:]]  # thinning must not hide these
    points = np.union1d(points[:: -(-len(points) // _MOST_POINTS)], largest)
    return points.real, points.imag


def _grouped(time: Floats, weight: Floats, least: int) -> tuple[Floats, Floats]:
    """Return the means of groups: by time, then by weight, the largest weights on their own."""
    order, groups = np.argsort(time, kind="stable"), []
    early = order[time[order] < time.max(initial=0)]
    enough = min(len(early), len(order) - len(early)) >= least
    early, last = (early, order[len(early) :]) if enough else (order, order[:0])
    slices = int(np.clip(np.sqrt(len(early)), 1, min(max(len(early) // least, 1), _TIME_SLICES)))
    for rows in (*np.array_split(early, slices), last):
        rows = rows[np.argsort(weight[rows], kind="stable")]
        count = min(len(rows) // least, _MARKS_IN_A_SLICE)
        if count > 1:
            groups += [*np.array_split(rows[:-least], count - 1), rows[-least:]]
        elif count:
            groups.append(rows)
    return np.array([time[g].mean() for g in groups]), np.array([weight[g].mean() for g in groups])


def plot_follow_up(model: Any, data: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot when follow-up ended, and how.

    Where a kind of ending is sparse, bars are averaged over at least 5 people. With several
    horizons, the last is shown.

    Parameters
    ----------
    model : Fit or Summary
    data, ax
        As in `plot_calibration`.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", sw.datasets.simulate_cohort(3_000), tau=5)
    >>> sw.plot_follow_up(fit).get_ylabel()
    'Subjects'
    """
    (name, whole), *others = summaries_of(model, data, {}).items()
    if others and any(own.counts != whole.counts for _, own in others):
        raise SettingError("plot_follow_up draws one set of subjects. Pass one fit or summary.")
    summary = each_result(whole)[-1]
    (weights, time, tau), question = _weights(name, summary), parts_of(summary).question
    outcome, ax, (scale, x_label) = weights.follow_up, axes(ax), _clock(question)
    kinds, asked = {}, np.zeros(len(time), bool)
    for number, target in enumerate(question_of(whole).targets[:: len(question_of(whole).taus)]):
        rows = outcome.status == outcome.code(target)
        kinds[sentence(question.wording.event(target.cause) or "event")] = rows, colour(number + 1)
        asked |= rows
    censored = outcome.status == CENSORED
    kinds["Competing event"] = ~asked & ~censored, colour(len(kinds) + 1)
    kinds["Censored before the horizon (status unknown)"] = outcome.unknown(tau), "0.65"
    kinds["Censored later"] = censored & ~outcome.unknown(tau), colour(0)
    least = question.fewest_rows
    end = max(inner_range(time, 0, least)[1], tau)  # the longest follow-up is one person's
    width = tau / np.ceil(36 * tau / end) if end < 200 * tau else end / 200  # tau is an edge
    edges = width * np.arange(end // width + 2)
    below = np.zeros(len(edges) - 1)
    for label, (rows, shade) in kinds.items():
        heights = spread_counts(np.histogram(np.minimum(time[rows], end), edges)[0], least)
        if heights.any():
            ax.stairs(
                below + heights,
                scale * edges,
                baseline=below,
                fill=True,
                color=shade,
                label=plain(label),
            )
            below = below + heights
    ax.axvline(scale * tau, ymax=0.66, color="0.3", linestyle="--", linewidth=1, label="Horizon")
    ax.set_ylim(0, 1.5 * max(below.max(), 1))
    return finish(ax, x_label, "Subjects", f"End of follow-up in {_rows(summary)}", "upper left")
