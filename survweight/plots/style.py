"""What all plots share: axes, colours and plain text."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from survweight.base.wording import plural
from survweight.data.question import Question
from survweight.errors import NotAvailableError, SettingError
from survweight.numerics.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes: TypeAlias = Any  # matplotlib is imported only when something is drawn

__all__ = [
    "GUIDE",
    "MOST_PANELS",
    "Axes",
    "axes",
    "band",
    "colour",
    "dodge",
    "finish",
    "legend_above",
    "line_style",
    "log_x",
    "panels",
    "percent",
    "plain",
    "risk_phrase",
    "row_axes",
    "sentence",
    "time_axis",
]

MOST_PANELS = 12

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_DASHES = ("-", "--", "-.", ":")

GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 0.9, "zorder": 1}


def axes(ax: Axes | None, width: float = 6.0, height: float = 4.0) -> Axes:
    """Return the user's axes, or those of a new figure."""
    import matplotlib.axes

    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    elif not isinstance(ax, matplotlib.axes.Axes):
        raise SettingError(
            f"ax must be one matplotlib Axes; got {type(ax).__name__}. Panels share out its place."
        )
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def panels(ax: Axes | None, count: int, width: float = 6.0, height: float = 4.0) -> list[Axes]:
    """Return axes of the given size in a new figure, or ones that share the place of the user's."""
    if count > MOST_PANELS:
        raise NotAvailableError(
            f"This plot would need {count} panels, and the limit is {MOST_PANELS}. Choose a "
            "horizon or cause with fit.at(), or fewer subgroups."
        )
    across = 2 if count == 4 else min(count, 3)
    down, shrunk = -(-count // across), 0.85 if count > 2 else 1.0
    first = axes(ax, width * across * shrunk, height * down * shrunk)
    if count == 1:
        return [first]
    if (place := first.get_subplotspec()) is None:
        raise SettingError(
            f"This plot has {count} panels, so ax must be a subplot. Use subplots()."
        )
    grid = place.subgridspec(down, across)
    first.set_subplotspec(grid[0])
    return [first, *(axes(first.figure.add_subplot(grid[j])) for j in range(1, count))]


def row_axes(ax: Axes | None, labels: list[str], width: float = 6, each: float = 0.3) -> Axes:
    """Return axes with one labelled row for each item, the first at the top."""
    ax = axes(ax, width, min(1.3 + each * len(labels), 60))
    ax.set_yticks(range(len(labels)), map(plain, labels))
    ax.set_ylim(len(labels) - 0.4, -0.6)
    return ax


def band(ax: Axes, x: Any, lower: Any, upper: Any, number: int) -> None:
    """Shade the limits of a series."""
    ax.fill_between(x, lower, upper, color=colour(number), alpha=0.14, linewidth=0)


def sentence(text: str) -> str:
    """Capitalise the first letter, and leave the others as the user wrote them."""
    return text[:1].upper() + text[1:]


def risk_phrase(question: Question) -> str:
    """Return "5-year risk" or, if follow-up has no known unit, "risk by time = 5"."""
    wording, causes = question.wording, list(dict.fromkeys(t.cause for t in question.targets))
    taus, causes = [tau for tau in question.taus if tau], causes if len(causes) == 1 else []
    what = "".join(f" of {name}" for name in map(wording.event, causes) if name)
    if len(taus) != 1:
        return f"risk{what}"
    time = "time since the landmark" if question.landmarks else wording.label(wording.time)
    known = wording.risk(taus, causes, question.tau_is_duration)
    return known or f"risk{what} by {time or 'tau'} = {taus[0]:g}"


def time_axis(question: Question, taus: Sequence[float] = ()) -> tuple[Floats, str]:
    """Return the horizons, or other times, in the unit that reads best; and their label."""
    wording = question.wording
    times, unit = wording.clock(taus or [t for t in question.taus if t], question.tau_is_duration)
    name = "Time since the landmark" if question.landmarks else wording.labels.get(wording.time)
    return np.array(times), f"{name or 'Time'} ({plural(unit)})" if unit else name or wording.time


def colour(number: int) -> str:
    """Return the colour of a series."""
    return _COLOURS[number % len(_COLOURS)]


def dodge(number: int, count: int) -> float:
    """Return how far to move a series, so that `count` of them share one tick."""
    return 0.6 * ((number + 0.5) / count - 0.5)


def line_style(number: int) -> dict[str, Any]:
    """Return a series' colour, with dashes that keep it apart in grey print."""
    return {"color": colour(number), "linestyle": _DASHES[number % len(_DASHES)], "linewidth": 1.6}


def plain(text: object) -> str:
    """Stop matplotlib from reading text as mathematics, or hiding it from a legend."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def percent(*which: Any) -> None:
    """Label some axes' ticks as percentages."""
    from matplotlib.ticker import FuncFormatter

    for axis in which:
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:.6g}%"))


def log_x(ax: Axes) -> None:
    """Put the x axis on a log scale, with plain ticks that suit its range."""
    from matplotlib import ticker

    ax.set_xscale("log")
    low, high = ax.get_xlim()
    steps = (1.0,) if high > 300 * low else (1, 2, 5) if high > 10 * low else (1, 1.5, 2, 3, 5, 7)
    narrow = high < 2.2 * low
    ax.xaxis.set_major_locator(ticker.AutoLocator() if narrow else ticker.LogLocator(subs=steps))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def finish(ax: Axes, x: str, y: str, title: str = "", legend: Any = "best") -> Axes:
    """Label the axes, and add a legend if anything has a label."""
    ax.set_xlabel(plain(x))
    ax.set_ylabel(plain(y))
    inches = ax.get_position(original=True).width * ax.figure.bbox.width / ax.figure.dpi
    lines = textwrap.wrap(title, max(int(15 * inches), 30), max_lines=3, placeholder=" ...")
    ax.set_title(plain("\n".join(lines)), loc="left", fontsize="medium")
    if legend and ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small", loc=legend)
    return ax


def legend_above(ax: Axes) -> Axes:
    """Add a legend that hides no row, if anything has a label."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small", ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return ax
