"""The sections of a report about a fitted model: its terms, its equation and its effects."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.tables import Table
from survweight.data.source import Source
from survweight.errors import NotAvailableError, listing
from survweight.formula.frame import Frame
from survweight.formula.values import Column, Factor, is_missing
from survweight.learners.bayesnet import BayesNetModel
from survweight.learners.linear.coefficients import LinearModel
from survweight.learners.trees import TreeModel
from survweight.metrics.records import Estimate
from survweight.model.fit import Fit, inside
from survweight.model.fitted import Fitted
from survweight.model.pooled import imputations
from survweight.model.queries.contrast import Groundwork, contrast
from survweight.model.queries.equation import Equation
from survweight.model.risk_models import Learned
from survweight.numerics.small_counts import inner_range
from survweight.plots.effects import plot_effect
from survweight.plots.importance import plot_importance
from survweight.plots.ratios import plot_odds_ratios
from survweight.plots.structure import plot_network, plot_tree
from survweight.plots.style import sentence
from survweight.reporting.cohorts import NO_PATIENTS
from survweight.reporting.disclosure import Disclosure, Exposure
from survweight.reporting.page import Absent, Part, attempt, is_given, picture
from survweight.reporting.targets import each_target
from survweight.workflow.importance import Importance, importance

_MOST_PLOTTED_COEFFICIENTS, _MOST_PANELS, _MOST_CONTRASTS = 40, 18, 30
_MOST_SHUFFLED = 100_000  # rows times predictors
_FEW_VALUES = 5


def model_parts(fit: Fit, exposure: Exposure, disclosure: Disclosure) -> list[Part]:
    """Show what was fitted, with its tests and its picture."""
    fitted = inside(fit)
    parts: list[Part] = [f"{fitted.procedure.title}\n" + "\n".join(fitted.caption().lines)]
    seen = set()
    for heading, one in each_target(fit, fitted.question):
        described = _described(one, exposure, disclosure)
        text = repr(described)
        if text not in seen:  # horizons can share a model
            parts += [*heading, *described, *_tests(one), *_drawn(one, exposure, disclosure)]
        seen.add(text)
    return parts


def _learned(fitted: Fitted) -> Any:
    """Return the learner's own model of the first target and imputation; None for a composite."""
    first = imputations(fitted.risk_model.at(0))[0]
    return first.model if isinstance(first, Learned) else None


def _withheld(fit: Fit, exposure: Exposure, disclosure: Disclosure) -> str:
    """Say why a model's numbers would be about a few people, if they would."""
    fitted, least = inside(fit), disclosure.least
    if exposure.small:
        return (
            f"Fewer than {least} people share a level of {listing(exposure.small)}, so its "
            "estimate would tell their outcomes. Merge rare levels, or set patient_data=True."
        )
    for model in fitted.risk_model.models if least > 1 and not fitted.has_own_rows else ():
        if isinstance(model, LinearModel):
            parts = model.coefficients
            if 0 < (np.isnan(parts.se) & ~np.isnan(parts.estimate)).mean() < 1:
                return (
                    "A term separates the outcomes, and without the original rows it is not known "
                    "of how many people. Set patient_data=True to print it."
                )
    return ""


def _described(fit: Fit, exposure: Exposure, disclosure: Disclosure) -> list[Part]:
    fitted = inside(fit)
    model, why = _learned(fitted), _withheld(fit, exposure, disclosure)
    if isinstance(model, TreeModel) and disclosure.is_small(model.counts.min()):
        why = f"A leaf may hold fewer than {disclosure.least} people."
    if (cuts := exposure.cuts) and not why:
        why = f"The levels of {listing(cuts)} show the most extreme patients. Give round breaks."
    if why and isinstance(model, LinearModel | TreeModel):
        return [Absent("the rules" if isinstance(model, TreeModel) else "the coefficients", why)]
    return list(fitted.risk_model.at(0).describe())


def _tests(fit: Fit) -> list[Part]:
    for nonlinear in (True, False):
        with suppress(NotAvailableError):
            tests = fit.anova(nonlinear=nonlinear).rename(columns={"pvalue": "p"})
            formats = {"df": ".3g", "chisq": ".2f", "p": "p"}
            return [Table(tests, "Wald tests, each given all other terms", formats)] * (
                bool(tests["chisq"].notna().any())
            )
    return []


def _drawn(fit: Fit, exposure: Exposure, disclosure: Disclosure) -> list[Part]:
    def tree(figure: Any) -> None:
        plot_tree(fit, patient_data=disclosure.least == 1, ax=figure.subplots())

    if isinstance(fit.model, TreeModel) and not (exposure.small or exposure.cuts):
        return picture(tree, "The tree.", 7, 0.5 + 0.36 * min(fit.model.leaves, 16))
    if isinstance(fit.model, BayesNetModel):
        return picture(lambda figure: plot_network(fit, ax=figure.subplots()), "The network.", 5, 4)
    return []


def equation_parts(fit: Fit, exposure: Exposure, disclosure: Disclosure) -> list[Part]:
    """Write out the model, unless that would show a patient."""

    def blocks() -> list[Part]:
        written = Equation(inside(fit), discreet=disclosure.least > 1).blocks()[1:]
        if why := _withheld(fit, exposure, disclosure):
            return [Absent("the equation", why)]
        return [*written, "fit.equation() gives the same as LaTeX, and as code in R and Python."]

    return attempt("the equation", blocks)


def effect_parts(fit: Fit, data: Any, exposure: Exposure, disclosure: Disclosure) -> list[Part]:
    """Show how the risk depends on each predictor. A loaded model takes its ranges from `data`."""
    fitted, parts = inside(fit), list[Part]()
    data = None if fitted.has_rows or data is None else Source.read(data).frames[0]
    has_rows = fitted.has_rows or data is not None
    if not fitted.predictors:
        return [Absent("effects", "The model has no predictor.")]
    if not has_rows:
        parts.append(Absent("the curves of risk", f"{NO_PATIENTS} Pass data for their ranges."))
    for heading, one in each_target(fit, fitted.question, last_only=True):
        own = attempt("the curves of risk", _curves, one, data) if has_rows else []
        if isinstance(_learned(fitted), LinearModel) and has_rows:
            own += attempt("the contrasts", _contrasts, one, data)
        if is_given(_described(one, exposure, disclosure)) and not exposure.small:
            own += _ratios(one)
        parts += [*heading, *own] if own else []
    return parts


def importance_parts(fit: Fit, data: Any, rows: int, options: dict[str, Any]) -> list[Part]:
    """Rank the predictors of a model that has no coefficients, by shuffling them in new rows."""
    fitted, what = inside(fit), "the importance of the predictors"
    if isinstance(_learned(fitted), LinearModel) or len(fitted.predictors) < 2:
        return []
    if rows * len(fitted.predictors) > _MOST_SHUFFLED:
        return [Absent(what, "With data this large it is slow. importance(fit, test) gives it.")]

    def drawn() -> list[Part]:
        result, parts = importance(fit, data, **options), list[Part]()
        for heading, one in each_target(result, fitted.question, last_only=True):
            parts += [*heading, *_importance(one, len(fitted.predictors))]
        return parts

    return attempt(what, drawn)


def _importance(result: Importance, rows: int) -> list[Part]:
    caption = f"How much worse the risks become when a predictor is shuffled, on {result.basis}."
    height = 0.7 + 0.22 * min(rows, 20)
    return picture(
        lambda figure: plot_importance(result, ax=figure.subplots()), caption, 5.5, height
    )


def _ratios(fit: Fit) -> list[Part]:
    with suppress(NotAvailableError):
        rows = inside(fit).risk_model.at(0).coefficients().is_ratio.sum()
        if 0 < rows <= _MOST_PLOTTED_COEFFICIENTS:
            caption = "The ratio of each term that has one, given all the others."
            return picture(
                lambda f: plot_odds_ratios(fit, ax=f.subplots()), caption, 6.5, 1 + 0.3 * rows
            )
    return []


def _curves(fit: Fit, data: Any) -> list[Part]:
    names = inside(fit).predictors
    shown = names[:_MOST_PANELS]
    across = min(len(shown), 3)
    down = -(-len(shown) // across)

    def draw(figure: Any) -> None:
        axes = figure.subplots(down, across, squeeze=False).ravel()
        for ax, name in zip(axes, shown, strict=False):
            plot_effect(fit, name, data, ax=ax)
        figure.supylabel(axes[0].get_ylabel(), fontsize="medium")
        top = max(ax.get_ylim()[1] for ax in axes[: len(shown)])
        for ax in axes:
            ax.set(ylabel="", ylim=(0, top))
            ax.set_title("", loc="left")
        for ax in axes[len(shown) :]:
            ax.remove()

    caption = (
        "Risk by each predictor, with the others at their median or commonest level. Any bands "
        "and bars are pointwise 95% intervals."
    )
    others = [f"Only the first {_MOST_PANELS} of {len(names)} predictors are drawn."]
    figure = picture(draw, caption, 0.4 + 2.2 * across, 0.3 + 1.7 * down)
    return [*figure, *others * (len(names) > len(shown))]


def _contrasts(fit: Fit, data: pd.DataFrame | None) -> list[Part]:
    fitted, rows, shared = inside(fit), [], Groundwork()
    frame = fitted.runs[0].sample.frame if data is None else fitted.rows_to_predict(data)
    pairs = list(_comparisons(frame, fitted.predictors, fitted.question.fewest_rows))
    for name, value, reference in pairs[:_MOST_CONTRASTS]:
        effect = contrast(fitted, {name: value}, {name: reference}, data, shared)
        ratio = effect.to_frame().index[0]
        shown = (f"{v:g}" if isinstance(v, float) else v for v in (value, reference))
        rows.append(
            {
                "": fitted.question.wording.with_unit(name),
                "Comparison": " against ".join(shown),
                sentence(ratio.replace("_", " ")): _interval(getattr(effect, ratio), 1, ".2f"),
                "Risk difference, %": _interval(effect.risk_difference, 100, ".1f"),
            }
        )
    if not rows:
        return []
    table = Table(pd.DataFrame(rows).to_dict("list"), "Contrasts, with 95% intervals")
    note = (
        "A number's upper quartile, rounded, is compared with its lower one, and each level with "
        "the first. A ratio is for a patient with typical values of any predictors that "
        "interact. A difference is between the cohort's mean risks, if everybody had one value "
        "or the other. Neither need be causal."
    )
    more = f" Only the first {_MOST_CONTRASTS} are shown." if len(pairs) > _MOST_CONTRASTS else ""
    return [table, note + more]


def _comparisons(frame: Frame, names: list[str], least: int) -> Iterator[tuple[str, Any, Any]]:
    """Yield each predictor with a value and its reference, none of them a rare one."""
    for name in (name for name in names if name not in frame.temporal):
        column: Column = frame.columns[name][~is_missing(frame.columns[name])]
        if isinstance(column, Factor):
            values, counts = list[Any](column.levels), column.counts()
        else:
            distinct, counts = np.unique(column, return_counts=True)
            values = distinct.tolist()
            if len(values) > _FEW_VALUES:
                low, high = inner_range(column, 0.25, least)
                yield from [(name, float(f"{high:z.12g}"), float(f"{low:z.12g}"))] * (low < high)
                continue
        common = np.flatnonzero(counts >= least)
        yield from ((name, values[j], values[common[0]]) for j in common[1:])


def _interval(estimate: Estimate, scale: float, style: str) -> str:
    value, low, high = (
        format(scale * v, f"z{style}") for v in (float(estimate), estimate.lower, estimate.upper)
    )
    if np.isnan(estimate.estimate):
        return "not estimable"
    return value if np.isnan(estimate.lower) else f"{value} ({low} to {high})"
