"""Follow-up, and the weights that come of it."""

from typing import Any

import numpy as np

from survweight.censoring.response import Response
from survweight.data.follow_up import CENSORED
from survweight.errors import NotAvailableError
from survweight.numerics.arrays import Floats
from survweight.plots.performance import as_panel
from survweight.plots.style import GUIDE, Axes, axes, colour, finish, plain
from survweight.workflow.together import Panel

_MOST_POINTS = 3_000


def _censored(panel: Panel) -> dict[str, tuple[Response, Floats]]:
    """Return each model's weights and follow-up times."""
    found = {}
    for name, sets in panel.sets.items():
        weights = sets[0].evaluation.response.as_weights()
        if weights.follow_up.time is None:
            raise NotAvailableError(f"{name} has a binary outcome, with no follow-up or weights.")
        found[name] = weights, weights.follow_up.time
    return found


def _rows(panel: Panel) -> str:
    return "the new data" if panel.first[0].basis.rows == "new" else "the training data"


def plot_weights(models: Any, data: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot each subject's censoring weight against the time that it refers to.

    One curve means Kaplan-Meier weights. A spread means that they depend on covariates.

    Parameters
    ----------
    models, data, ax
        As in `plot_calibration`.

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
    panel = as_panel(models, data)
    found, ax = _censored(panel), axes(ax)
    for number, (name, (weights, time)) in enumerate(found.items()):
        outcome, tau, rows = weights.follow_up, weights.target.tau or 0.0, weights.known
        points = np.unique(np.minimum(time[rows], tau) + 1j * weights.ipc[rows])
        largest = points[np.argsort(points.imag)[-50:]]  # thinning must not hide these
        points = np.union1d(points[:: -(-len(points) // _MOST_POINTS)], largest)
        label = plain(name) if len(found) > 1 else None
        ax.scatter(
            points.real, points.imag, 9, color=colour(number), alpha=0.5, linewidths=0, label=label
        )
    ax.axhline(1, **GUIDE)
    x = f"{outcome.time_name}, up to tau = {tau:g}"
    return finish(ax, x, "Censoring weight", f"Weights in {_rows(panel)}", "upper left")


def plot_follow_up(model: Any, data: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot when follow-up ended, and how.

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
    panel = as_panel(model, data)
    weights, time = next(iter(_censored(panel).values()))
    outcome, target, tau, ax = (
        weights.follow_up,
        weights.target,
        weights.target.tau or 0.0,
        axes(ax),
    )
    censored = outcome.status == CENSORED
    kinds = {
        "Event": (outcome.status == outcome.code(target), colour(1)),
        "Competing event": (outcome.competing(target), colour(2)),
        "Censored before tau (status unknown)": (outcome.unknown(tau), "0.65"),
        "Censored later": (censored & ~outcome.unknown(tau), colour(0)),
    }
    width = tau / np.ceil(36 * tau / time.max())  # so that tau is an edge
    width = max(width, time.max() / 200)
    edges = width * np.arange(time.max() // width + 2)
    below = np.zeros(len(edges) - 1)
    for label, (rows, shade) in kinds.items():
        if rows.any():
            above = below + np.histogram(time[rows], edges)[0]
            ax.stairs(above, edges, baseline=below, fill=True, color=shade, label=label)
            below = above
    ax.axvline(
        tau,
        ymax=0.72,
        color="0.3",
        linestyle="--",
        linewidth=1,
        label=f"tau = {tau:g}",
    )
    ax.set_ylim(0, 1.4 * below.max())
    return finish(
        ax, outcome.time_name, "Subjects", f"End of follow-up in {_rows(panel)}", "upper left"
    )
