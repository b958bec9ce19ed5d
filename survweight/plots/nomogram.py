"""A regression as scales to read with a ruler."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from survweight.errors import NotAvailableError
from survweight.model.fit import Fit, inside
from survweight.numerics.arrays import Floats
from survweight.plots.style import Axes, axes, colour, plain, sentence
from survweight.workflow.paper.points import Scale, points, round_numbers

_MOST_ROWS = 60
_RISKS = (0.5, 0.1, 0.9, 0.01, 0.05, 0.2, 0.3, 0.7, 0.4, 0.6, 0.8, 0.02, 0.95, 0.99, 0.005, 0.001)
_FINER_RISKS = (0.15, 0.25, 0.03, 0.075, 0.002, 0.0005, 0.0001)
_CHARACTER = 1.05  # its width, where a scale runs from 0 to 100
_TICK = 0.1


def plot_nomogram(
    fit: Fit, data: Any = None, *, values: Mapping[str, Any] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a nomogram of a GLM, GAM or Cox model.

    Read each predictor's points off the top scale, add them up, and read the risk below the
    total. A curve that turns back continues on a line of its own.

    Parameters
    ----------
    fit, data, values
        As in `points`.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> ax = sw.plot_nomogram(sw.ipcw_glm("Surv(time, event) ~ age + sex", cohort, tau=5))
    >>> [text.get_text() for text in ax.get_yticklabels()]
    ['Points', 'age', 'sex', 'Total points', 'Risk']
    """
    table = points(fit, data, values=values)
    rows = [("Points", [_ruler(0, 100, round_numbers(0, 100, 11))], "black")]
    rows += [(scale.title, _runs(scale), colour(0)) for scale in table._scales]
    step = np.diff(round_numbers(0, max(table._totals[1], 10), 14))[0]
    top = max(np.ceil(table._totals[1] / step), 1) * step
    rows.append(("Total points", [_ruler(0, top, np.arange(0, top + step / 2, step))], "black"))
    for name, risks in table.risks.loc[: int(top)].items():
        rows.append((sentence(str(name)), [_risk_ticks(risks.to_numpy(), top)], colour(1)))
    if len(rows) > _MOST_ROWS:
        raise NotAvailableError(
            f"The nomogram would have {len(rows)} scales, and the limit is {_MOST_ROWS}. Use "
            "points() or equation()."
        )

    heights = np.cumsum([0, *(0.35 + 0.65 * len(runs) for _, runs, _ in rows)])
    ax = axes(ax, 9, 0.9 + 0.5 * heights[-1])
    of_levels = {scale.title for scale in table._scales if _is_short(scale)}
    for (title, runs, shade), y in zip(rows, heights, strict=False):
        for number, run in enumerate(runs):
            _draw(ax, y + 0.65 * number, run, shade, title in of_levels)
            if number:
                ax.plot([run[0][0]] * 2, y + 0.65 * np.array([number - 1, number]), c=shade, lw=0.6)
    ax.set_yticks(heights[:-1], [plain(textwrap.fill(title, 28)) for title, _, _ in rows])
    ax.set(xlim=(-4, 104), ylim=(heights[-1] - 0.4, -0.7), xticks=[])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set_title(plain(sentence(inside(fit).question.phrase)), loc="left", fontsize="medium")
    ax.set_xlabel(
        f"Whole points change a risk by {100 * table.mean_error:.1f} percentage points on average, "
        f"and by at most {100 * table.largest_error:.1f}.",
        fontsize="small",
    )
    return ax


def _ruler(low: float, high: float, ticks: Floats) -> list[tuple[float, str]]:
    return [(100 * (tick - low) / (high - low), f"{tick:g}") for tick in ticks]


def _risk_ticks(risks: Floats, top: float) -> list[tuple[float, str]]:
    """Place round risks along the totals, the roundest first."""
    places = 100 * np.arange(len(risks)) / top
    inside = [risk for risk in (*_RISKS, *_FINER_RISKS) if risks[0] <= risk <= risks[-1]]
    if len(inside) < 3:
        inside = round_numbers(risks[0], risks[-1], 6).tolist()
    return [(float(np.interp(risk, risks, places)), f"{100 * risk:.6g}%") for risk in inside]


def _is_short(scale: Scale) -> bool:
    """Whether its values are categories, or as few."""
    return scale.values.dtype == object or len(scale.values) <= 5


def _runs(scale: Scale) -> list[list[tuple[float, str]]]:
    """Split a scale where it turns back, so that each line reads one way."""
    ticks = list(zip(scale.points.tolist(), scale.labels, strict=True))
    if _is_short(scale):
        return [ticks]
    moves = np.flatnonzero(abs(np.diff(scale.points)) > 1e-9)
    turns = moves[1:][np.diff(np.sign(np.diff(scale.points)[moves])) != 0]
    runs = [ticks[a : b + 1] for a, b in pairwise([0, *turns, len(ticks) - 1])]
    runs[1:] = [[(run[0][0], ""), *run[1:]] for run in runs[1:]]
    # Earlier labels have first claim on the room: the ends, and then round numbers.
    return [[r[0], r[-1], *sorted(r[1:-1], key=lambda tick: tick[1][-1] != "0")] for r in runs]


def _draw(ax: Axes, y: float, ticks: Sequence[tuple[float, str]], shade: str, every: bool) -> None:
    """Draw one line. A label with no room above is left out or, to show `every` one, goes below."""
    places = [x for x, _ in ticks]
    ax.plot([min(places), max(places)], [y, y], color=shade, linewidth=1.2)
    taken: dict[int, list[tuple[float, float]]] = {-1: [], 1: []}
    for x, text in (tick for tick in ticks if tick[1]):
        half = _CHARACTER * (len(text) + 0.6) / 2
        crowds = {s: sum(abs(x - a) <= half + b for a, b in others) for s, others in taken.items()}
        if crowds[-1] and not every:
            continue
        side = 1 if crowds[-1] else -1
        taken[side].append((x, half))
        ax.plot([x, x], [y, y + side * _TICK], color=shade, linewidth=0.9)
        place, align = (
            y + side * (1.3 * _TICK + 0.22 * crowds[side]),
            "top" if side > 0 else "bottom",
        )
        ax.text(x, place, plain(text), ha="center", va=align, fontsize=8)
