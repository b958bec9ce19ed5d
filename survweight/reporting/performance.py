"""The sections of a report that judge predictions: overall, in subgroups and for decisions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.tables import Table
from survweight.metrics.evaluation import ESTIMATES
from survweight.metrics.records import GROUP_FORMATS, Estimate, with_limits
from survweight.metrics.threshold import lowered
from survweight.model.summaries import printing
from survweight.model.summaries.by_target import each_result, question_of
from survweight.model.summaries.curves import performance_blocks
from survweight.model.summaries.findings import Assessment
from survweight.model.summaries.subgroups import COMPARED, Subgroups
from survweight.model.summaries.summary import Summary, parts_of
from survweight.plots.performance import plot_calibration, plot_decision_curve, plot_roc
from survweight.plots.series import panel_of
from survweight.reporting.cohorts import NO_PATIENTS
from survweight.reporting.disclosure import Disclosure
from survweight.reporting.page import Absent, Part, attempt, picture
from survweight.reporting.targets import each_target
from survweight.workflow.decisions import DecisionCurve
from survweight.workflow.validation import Validation

_MOST_COLUMNS = 4


def _cell(estimate: Estimate) -> str:
    if np.isnan(estimate.lower) and not np.isnan(estimate.estimate):
        return f"{estimate.estimate:.3f}"
    return with_limits(estimate.estimate, estimate.lower, estimate.upper)


def judged(summary: Any, disclosure: Disclosure, in_full: bool = True) -> list[Part]:
    """Give a summary's statistics; `in_full`, with its figures and groups."""
    question, parts = question_of(summary), list[Part]()
    if question.axes and not any(map(disclosure.hides, each_result(summary))):
        parts += performance_blocks(summary)
        if not in_full:
            return parts
    for heading, one in each_target(summary, question):
        if disclosure.hides(one):
            parts += [*heading, Absent("performance", disclosure.reason)]
            continue
        findings = parts_of(one).findings
        parts += [*heading, *printing.estimate_blocks(findings, everything=in_full)]
        if in_full:
            parts += [*figures({"model": one}, disclosure), *printing.test_blocks(findings)]
            parts += [*_groups(one, disclosure), *_sites(one, disclosure)]
    return parts


def figures(summaries: Mapping[str, Summary], disclosure: Disclosure) -> list[Part]:
    """Draw the calibration and the ROC curves of one target."""
    findings = parts_of(next(iter(summaries.values())))[2]
    if not isinstance(findings, Assessment):
        return [Absent("the calibration plot", f"{NO_PATIENTS} Pass the data.")]

    def roc(ax: Any) -> None:
        plot_roc(summaries, patient_data=disclosure.least == 1, ax=ax)
        ax.set_title("", loc="left")

    def both(figure: Any) -> None:
        left, right = figure.subplots(1, 2)
        plot_calibration(summaries, groups=findings.grouping.groups, ax=left)
        left.set_title("", loc="left")
        roc(right)

    basis = panel_of(summaries).basis
    caption = (
        f"Calibration, with the distribution of risks below it, and the ROC curve, on {basis}."
    )
    caption += " They show the first imputation or repeat." if len(findings.sets) > 1 else ""
    parts = attempt("the calibration plot", picture, both, caption, 6.9, 3.6)
    if isinstance(parts[0], Absent):  # a score that is no risk still has an ROC curve
        caption = f"The ROC curve on {basis}."
        parts += attempt("the ROC curve", picture, lambda f: roc(f.subplots()), caption, 3.6, 3.6)
    return parts


def _groups(summary: Summary, disclosure: Disclosure) -> list[Part]:
    """Return the strata of risk. Their counts of events are often small, and so are left out."""
    test = summary.k_calibration
    if not test.groups:
        return []
    table = test.table.drop(columns=["events"] * (disclosure.least > 1))
    shown = table[table["n"] >= disclosure.rows]
    note = [f"Strata that may be of fewer than {disclosure.least} people are left out."]
    return [
        Table(shown, f"Strata of {test.name}", GROUP_FORMATS),
        *note * (len(shown) < len(table)),
    ]


def _sites(summary: Summary, disclosure: Disclosure) -> list[Part]:
    sites: pd.DataFrame | None = vars(summary).get("sites")
    if sites is None:
        return []
    sizes = np.c_[sites["n"], sites["events"], sites["n"] - sites["events"]]
    hidden = ((sizes > 0) & (sizes < disclosure.rows)).any(axis=1)
    shown = sites[~hidden].drop(columns=["events"] * bool(hidden.any()))
    shown = shown.rename(columns=lambda name: ESTIMATES[name].label if name in ESTIMATES else name)
    formats = dict.fromkeys(shown.columns.difference(["n", "events"]), ".3f")
    parts: list[Part] = [Table(shown, "Performance in each group that was left out", formats)]
    return parts + [Absent(f"{hidden.sum()} of the groups", disclosure.reason)] * bool(hidden.any())


def corrected(validation: Any, apparent: Any, disclosure: Disclosure) -> list[Part]:
    """Give the result of `validate`, for the fit whose own summary is `apparent`."""
    question, parts = question_of(apparent), list[Part]()
    pairs = zip(each_target(validation, question), each_target(apparent, question), strict=True)
    one: Validation
    for (heading, one), (_, own) in pairs:
        table = one.table.drop(["auc"] * (question.horizon is None))  # it is C
        columns: dict[str, Any] = {"": [ESTIMATES[name].label for name in table.index]}
        columns |= {"apparent": table["apparent"], "optimism": table["optimism"]}
        rows = table[["corrected", "lower", "upper"]].to_numpy()
        columns["corrected (95% interval)"] = [with_limits(*row) for row in rows]
        title = f"Corrected by {one.method}"
        shown = Table(columns, title, {"apparent": ".3f", "optimism": "z.4f"})
        parts += [
            *heading,
            Absent("validation", disclosure.reason) if disclosure.hides(own) else shown,
        ]
    return parts


def optimism_note(summary: Any) -> list[Part]:
    """Warn the reader if predictions were made by a model that had seen their outcomes."""
    basis = parts_of(each_result(summary)[0]).findings.basis
    return [] if basis.held_out else [f"These rest on {basis.text}, and so are optimistic."]


def _statistics(summary: Summary) -> list[str]:
    return [name for name in COMPARED if name != "auc" or summary.counts.tau is not None]


def in_columns(
    summaries: Mapping[str, Summary], title: str, first: Mapping[str, list[str]] | None = None
) -> list[Part]:
    """Lay out the main statistics below some `first` rows, in as many tables as a page needs."""
    rows = dict(first or {})
    for name in _statistics(next(iter(summaries.values()))):
        rows[ESTIMATES[name].label] = [_cell(getattr(own, name)) for own in summaries.values()]
    table = pd.DataFrame(rows, list(summaries)).T
    return [
        Table(table.iloc[:, start : start + _MOST_COLUMNS], "" if start else title)
        for start in range(0, len(summaries), _MOST_COLUMNS)
    ]


def subgroup_parts(groups: Subgroups, disclosure: Disclosure) -> list[Part]:
    """Compare the subgroups that are large enough to show."""
    question, parts = question_of(groups.overall), optimism_note(groups.overall)
    name = question.wording.label(groups.by)
    if groups.missing:
        parts.append(f"In no subgroup, for lack of {name}: {disclosure.count(groups.missing)}.")
    for heading, one in each_target(groups, question):
        shown = {level: own for level, own in one.items() if not disclosure.hides(own)}
        parts += [*heading, *(_subgroups(one, shown, name, disclosure) if shown else [])]
        if hidden := len(one) - len(shown):
            parts.append(Absent(f"{hidden} of the {len(one)} subgroups", disclosure.reason))
    return parts


def _subgroups(
    groups: Subgroups, shown: dict[str, Summary], name: str, disclosure: Disclosure
) -> list[Part]:
    counts = [own.counts for own in shown.values()]
    whole = groups.overall.counts
    rows: dict[str, list[str]] = {}
    rest = whole.n - sum(c.n for c in counts), whole.events - sum(c.events for c in counts)
    # Otherwise, subtraction from the whole would tell the outcomes of a few.
    if len(shown) == len(groups) and not any(map(disclosure.is_small, rest)):
        rows = {"n": [f"{c.n:,}" for c in counts], "Events": [f"{c.events:,}" for c in counts]}
        rows["Observed risk"] = [_cell(own.observed_risk) for own in shown.values()]
    statistics = _statistics(groups.overall)
    title = f"Performance by {name} on {groups.overall.basis}, with 95% intervals"
    parts = in_columns(shown, title, rows)
    for level, own in shown.items():
        absent = printing.unavailable([getattr(own, statistic) for statistic in statistics])
        parts += [f"{name} = {level}: {text}" for text in absent]
    labels, (reference, *others) = [ESTIMATES[s].label for s in statistics], shown
    if len(groups) == len(shown) == 2:
        gaps = groups.differences.xs(others[0], level=1).loc[statistics]
        cells = [with_limits(*row) for row in gaps[["difference", "lower", "upper"]].to_numpy()]
        columns = {"": labels, "difference": cells, "p": gaps["pvalue"]}
        parts.append(Table(columns, f"{others[0]} minus {reference}", {"p": "p"}))
    elif others:
        tests = groups.tests.loc[statistics].set_axis(labels).rename(columns={"pvalue": "p"})
        parts.append(Table(tests, "Tests that all subgroups are equal", {"chisq": ".2f", "p": "p"}))
    if 1 < len(shown) <= _MOST_COLUMNS:
        parts += figures({f"{name} = {level}": own for level, own in shown.items()}, disclosure)
    return parts


def decisions(summaries: Mapping[str, Any], thresholds: Any, disclosure: Disclosure) -> list[Part]:
    """Give the decision curve of each target, and what treating at some `thresholds` would do."""
    first = next(iter(summaries.values()))
    if not isinstance(parts_of(each_result(first)[0]).findings, Assessment):
        return [Absent("the decision curve", f"{NO_PATIENTS} Pass the data.")]
    parts = list[Part]()
    for each in zip(*(each_target(s, question_of(first)) for s in summaries.values()), strict=True):
        own = {name: one for name, (_, one) in zip(summaries, each, strict=True)}
        parts += each[0][0]
        if disclosure.hides(each[0][1]):
            parts.append(Absent("the decision curve", disclosure.reason))
        else:
            parts += attempt("the decision curve", _decisions, own, thresholds, disclosure)
    return parts


def _decisions(
    summaries: dict[str, Summary], thresholds: Any, disclosure: Disclosure
) -> list[Part]:
    panel = panel_of(summaries)
    curve = DecisionCurve.of(panel)
    caption = "Net benefit of treating those whose risk reaches a threshold, with 95% bands."
    parts = optimism_note(next(iter(summaries.values())))
    parts += picture(lambda f: plot_decision_curve(curve, ax=f.subplots()), caption, 5.5, 3.2)
    wanted = np.asarray(curve.table.index[9::10] if thresholds is None else thresholds)
    safe = np.ones(len(wanted), bool)
    for sets in panel.sets.values():
        below = np.sort(sets[0].risks[:, 0]).searchsorted(lowered(wanted))
        fewer = np.minimum(below, len(sets[0].risks) - below)
        safe &= (fewer == 0) | (fewer >= disclosure.rows)
    if safe.any():
        parts.append(DecisionCurve.of(panel, wanted[safe]).short_table())
    for name, summary in summaries.items() if thresholds is not None and safe.any() else ():
        found = {f"{t:g}": summary.at_threshold(t).to_frame() for t in wanted[safe].tolist()}
        cells = {
            t: table[["estimate", "lower", "upper"]].apply(lambda row: with_limits(*row), axis=1)
            for t, table in found.items()
        }
        table = pd.DataFrame(cells).T[["sensitivity", "specificity", "ppv", "npv"]]
        table = table.rename(columns={"ppv": "PPV", "npv": "NPV"}).rename_axis("threshold")
        parts.append(Table(table, f"Classification by {'the ' * (len(summaries) == 1)}{name}"))
    if not safe.all():
        parts.append(f"Thresholds with under {disclosure.least} people on one side are left out.")
    return parts
