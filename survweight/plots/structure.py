"""The inside of a model: a tree, a network, a tuning path."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_flag, check_integer
from survweight.errors import NotAvailableError
from survweight.learners.bayesnet import BayesNetModel
from survweight.learners.trees import TreeModel
from survweight.model.fit import Fit, inside
from survweight.plots.style import Axes, axes, colour, finish, log_x, plain

_DEEPEST_DRAWN = 7


def _model(fit: Fit, kind: type, maker: str) -> Any:
    fitted = inside(fit).one_target("This plot")
    model = fitted.risk_model.at(0).models[0] if len(fitted.procedure.recipes) == 1 else None
    if not isinstance(model, kind):
        raise NotAvailableError(
            f"This plot needs a fit from {maker}; got: {fitted.procedure.title}."
        )
    return model


def plot_tree(
    fit: Fit, *, depth: int = 4, patient_data: bool = False, ax: Axes | None = None
) -> Axes:
    """Draw a tree from left to right, with the rule, risk and count of each node.

    Parameters
    ----------
    fit : Fit
        From `ipcw_tree`.
    depth : int
        Splits to show, up to 7. A node that splits further ends in an ellipsis.
    patient_data : bool
        Also show the risk and count of a node with fewer than 5 people.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> fit = sw.ipcw_tree("Surv(time, event) ~ age + sbp", cohort, tau=5)
    >>> len(sw.plot_tree(fit, depth=1).texts)
    3
    """
    from matplotlib import colormaps

    check_integer("depth", depth, 1, _DEEPEST_DRAWN)
    check_flag("patient_data", patient_data)
    nodes = _model(fit, TreeModel, "ipcw_tree").to_frame()
    if not patient_data:  # a node's sibling is hidden too, or subtraction would give it away
        for left, right in nodes.loc[nodes["left"] >= 0, ["left", "right"]].to_numpy():
            if nodes.loc[[left, right], "count"].min() < inside(fit).question.fewest_rows:
                nodes.loc[[left, right], "risk"] = np.nan
    heights: dict[int, float] = {}
    ends: list[int] = []

    def place(node: int) -> float:
        left, right, level = nodes.loc[node, ["left", "right", "depth"]]
        if left < 0 or level == depth:
            heights[node] = len(ends)
            ends.append(node)
        else:
            heights[node] = (place(left) + place(right)) / 2
        return heights[node]

    place(0)
    shown = nodes.loc[list(heights)]
    levels = shown["depth"].max() + 1
    ax = axes(ax, 1.7 * levels + 0.4, 0.56 * len(ends) + 0.5)
    for node, row in shown.iterrows():
        x, y = row["depth"], heights[node]
        if node not in ends:
            low, high = heights[row["left"]], heights[row["right"]]
            ax.plot([x, x + 0.5], [y, y], color="0.55", linewidth=0.9)
            ax.plot(
                [x + 1, x + 0.5, x + 0.5, x + 1],
                [low, low, high, high],
                color="0.55",
                linewidth=0.9,
            )
        more = " \N{HORIZONTAL ELLIPSIS}" if node in ends and row["left"] >= 0 else ""
        rule = textwrap.shorten(row["rule"], 26, placeholder="\N{HORIZONTAL ELLIPSIS}")
        hidden = np.isnan(row["risk"])
        shade = colormaps["Blues"](
            0.04 + 0.46 * np.nan_to_num(row["risk"]) / max(shown["risk"].max(), 1e-12)
        )
        box = {
            "boxstyle": "round,pad=0.35",
            "facecolor": shade,
            "edgecolor": "0.55",
            "linewidth": 0.6,
        }
        numbers = "not shown" if hidden else f"{row['risk']:.1%}, n = {row['count']:,}"
        text = plain(f"{rule}\n{numbers}{more}")
        ax.text(x, y, text, ha="center", va="center", fontsize="small", color="black", bbox=box)
    ax.set(xlim=(-0.5, levels - 0.5), ylim=(len(ends) - 0.5, -0.5))
    ax.set_axis_off()
    return ax


def plot_network(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw a Bayesian network. Grey arrows lead from the outcome, a parent of every node.

    Parameters
    ----------
    fit : Fit
        From `ipcw_bayesnet`.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> fit = sw.ipcw_bayesnet("Surv(time, event) ~ age + sbp", cohort, tau=5, parents="learn")
    >>> sw.plot_network(fit).axison
    False
    """
    model, ax = _model(fit, BayesNetModel, "ipcw_bayesnet"), axes(ax, 6, 5.2)
    angles = np.pi / 2 - 2 * np.pi * np.arange(len(model.names)) / len(model.names)
    places = dict(zip(model.names, np.c_[np.cos(angles), np.sin(angles)], strict=True))

    def node(place: Any, text: str, fill: str) -> Any:
        box = {"boxstyle": "round,pad=0.4", "facecolor": fill, "edgecolor": "0.4", "linewidth": 0.7}
        options: dict[str, Any] = {"ha": "center", "va": "center", "color": "black", "zorder": 5}
        return ax.text(place[0], place[1], plain(text), bbox=box, **options).get_bbox_patch()

    label = inside(fit).question.wording.label
    boxes = {name: node(place, label(name), "#DCEBF5") for name, place in places.items()}
    centre = node((0, 0), "outcome", "#FBE3CF")
    arrows = [((0, 0), centre, name, "0.8", 0.0) for name in places]
    arrows += [(places[a], boxes[a], b, colour(0), 0.22) for a, b in model.edges()]
    for start, box, end, shade, bend in arrows:
        style = {"arrowstyle": "-|>", "color": shade, "patchA": box, "patchB": boxes[end]}
        style["connectionstyle"] = f"arc3,rad={bend}"
        ax.annotate("", places[end], start, arrowprops=style, zorder=6 if bend else 5.5)
    ax.set(xlim=(-1.35, 1.35), ylim=(-1.2, 1.2), aspect="equal")
    ax.set_axis_off()
    return ax


def plot_tuning(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Plot the score of each setting that was tried, and ring the chosen one.

    Parameters
    ----------
    fit : Fit
        From `tune`, or from a learner that tuned itself.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> sw.plot_tuning(sw.ipcw_knn("Surv(time, event) ~ age + sbp", cohort, tau=5)).get_xlabel()
    'k'
    """
    if inside(fit).procedure.tuning is None:
        inside(fit).one_target("plot_tuning")
    path, ax = fit.tuning.reset_index(drop=True), axes(ax)
    first, *others = path.columns[: path.columns.get_loc("score")]
    numeric = pd.api.types.is_any_real_numeric_dtype(path[first])
    path["x"] = path[first] if numeric else [plain(value) for value in path[first]]
    path["line"] = [
        ", ".join(
            f"{name} = {value:.3g}" if isinstance(value, float) else f"{name} = {value}"
            for name, value in row.items()
        )
        for _, row in path[others].astype(object).iterrows()
    ]
    for number, (name, line) in enumerate(path.groupby("line", sort=False)):
        line = line.sort_values("x") if numeric else line
        errors = line.get("se") if not others and len(line) < 30 else None
        style: dict[str, Any] = {"color": colour(number), "markersize": 3.5, "elinewidth": 0.6}
        ax.errorbar(line["x"], line["score"], errors, fmt="o-", label=plain(name) or None, **style)
    chosen = path[path["chosen"]]
    ax.scatter(
        chosen["x"],
        chosen["score"],
        130,
        facecolors="none",
        edgecolors="0.3",
        label="Chosen",
        zorder=5,
    )
    if numeric and path["x"].min() > 0 and path["x"].max() > 20 * path["x"].min():
        log_x(ax)
    return finish(ax, first, path.attrs["score"], "Tuning, on held-out predictions")
