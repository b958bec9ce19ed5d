"""What all plots share: axes, colours and plain text."""

from typing import TYPE_CHECKING, Any, TypeAlias

from survweight.errors import SettingError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes: TypeAlias = Any  # matplotlib is imported only when something is drawn

__all__ = ["GUIDE", "Axes", "axes", "colour", "finish", "line_style", "log_x", "percent", "plain"]

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_DASHES = ("-", "--", "-.", ":")

GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 0.9, "zorder": 1}


def axes(ax: Axes | None, width: float = 6.0, height: float = 4.0) -> Axes:
    """Return the user's axes, or those of a new figure."""
    from matplotlib.axes import Axes

    if not isinstance(ax, Axes | None):
        raise SettingError(f"ax must be one matplotlib Axes; got {type(ax).__name__}.")
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def colour(number: int) -> str:
    """Return the colour of a series."""
    return _COLOURS[number % len(_COLOURS)]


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
    ax.set_title(plain(title), loc="left", fontsize="medium")
    if legend and ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small", loc=legend)
    return ax
