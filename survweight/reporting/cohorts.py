"""The sections of a report that describe people: who was analysed, Table 1, and missing values."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from survweight.base.tables import Table
from survweight.data.question import LANDMARK, Question
from survweight.data.sample import Sample
from survweight.data.source import Source
from survweight.errors import listing
from survweight.formula.formula import Formula
from survweight.formula.values import is_missing
from survweight.model.fit import Fit, inside
from survweight.model.refilled import with_gaps
from survweight.model.summaries.by_target import each_result, question_of
from survweight.model.summaries.findings import Assessment, Counts
from survweight.model.summaries.subgroups import Subgroups
from survweight.model.summaries.summary import Summary, parts_of
from survweight.numerics.arrays import Flags
from survweight.plots.censoring import plot_follow_up, plot_weights
from survweight.reporting.disclosure import Disclosure
from survweight.reporting.page import Absent, Part, attempt, picture
from survweight.workflow.paper.table_one import describe_samples
from survweight.workflow.recalibration import recalibration_of

NO_PATIENTS = "A loaded model holds no patient rows."

_MOST_COLUMNS = 5


@dataclass(frozen=True)
class Cohort:
    """The rows behind a `Summary` or `CurveSummary`, and their own table if that is known."""

    name: str
    summary: Any
    source: Source | None = None

    @classmethod
    def behind(cls, fit: Fit, summary: Any = None) -> "Cohort":
        """Return a fit's own rows, with its own summary unless another is given."""
        fitted = inside(fit)
        step = recalibration_of(fitted.procedure)
        name = "Recalibration data" if step and step.local else "Development data"
        summary = fitted.training_summary if summary is None else summary
        return cls(name, summary, fitted.source if fitted.has_rows else None)

    @property
    def last(self) -> Summary:
        """The summary of the first cause at the last horizon."""
        return each_result(self.summary)[len(self.question.taus) - 1]

    @property
    def question(self) -> Question:
        """What is predicted."""
        return question_of(self.summary)

    @property
    def has_rows(self) -> bool:
        """Whether it has more than a loaded model's record."""
        return isinstance(parts_of(self.last).findings, Assessment)

    @property
    def formulas(self) -> list[Formula]:
        """Those of the models that were judged."""
        return parts_of(self.last).findings.sets[0].working.formulas

    @property
    def predictors(self) -> list[str]:
        """The columns that those read."""
        names = dict.fromkeys(name for formula in self.formulas for name in formula.predictors)
        return [name for name in names if name != LANDMARK or not self.question.landmarks]

    @property
    def is_filled(self) -> bool:
        """Whether its gaps were imputed."""
        if self.source is None:
            return parts_of(self.last).findings.imputed
        return len(self.source.frames) > 1 or bool(self.source.filling)

    @cached_property
    def observed(self) -> tuple[Sample, bool]:
        """The rows with their gaps put back, and whether that could be done exactly."""
        sample, source = parts_of(self.last).findings.sets[0].sample, self.source
        if source is None or not self.is_filled:
            return sample, not self.is_filled
        return with_gaps(source, sample, self.formulas)


def _side_by_side(title: str, columns: dict[str, dict[str, str]], blank: str = "0") -> Table:
    """Join columns whose rows may differ, keeping each row after the one that came before it."""
    rows: list[str] = []
    for column in columns.values():
        place = 0
        for row in column:
            if row not in rows:
                rows.insert(place, row)
            place = rows.index(row) + 1
    cells = {name: [column.get(row, blank) for row in rows] for name, column in columns.items()}
    return Table({"": rows} | cells, title)


def participants(cohorts: list[Cohort], disclosure: Disclosure) -> list[Part]:
    """Count who was excluded and analysed, and show how follow-up ended."""
    question, first = cohorts[0].question, cohorts[0].last.counts
    parts: list[Part] = [_side_by_side("", {c.name: _flow(c, disclosure) for c in cohorts})]
    notes = []
    if any(len(cohort.last.counts.dropped.reasons) > 1 for cohort in cohorts):
        notes.append("A row can be excluded for several reasons.")
    if first.statuses:
        roles = (f"{role} = {listing(values)}" for role, values in first.statuses.items())
        notes += [f"The status was read as: {'; '.join(roles)}."] * (len(question.causes) == 1)
    if question.landmarks:
        notes.append("A row is one subject at one landmark, so an event can count several times.")
    parts += [" ".join(notes)] if notes else []
    with_rows = [cohort for cohort in cohorts if cohort.has_rows]
    if question.landmarks and with_rows:
        columns = {cohort.name: _by_landmark(cohort, disclosure) for cohort in with_rows}
        parts.append(_side_by_side("Subjects at risk at each landmark", columns))
    for cohort in with_rows if question.horizon is not None else ():
        parts += attempt("the figure of follow-up", _follow_up, cohort, disclosure)
    return parts


def _flow(cohort: Cohort, disclosure: Disclosure) -> dict[str, str]:
    counts, question, count = cohort.last.counts, cohort.question, disclosure.count
    dropped, rows = counts.dropped, {}
    if not question.landmarks:
        about = disclosure.is_small(dropped.rows)  # or subtraction would give the hidden count
        supplied = f"<{counts.n + disclosure.least:,}" if about else f"{counts.n + dropped.rows:,}"
        rows = {"Rows supplied": supplied, "Excluded": count(dropped.rows)}
    rows |= {f"Excluded: {why}": count(number) for why, number in dropped.reasons.items()}
    rows["Rows analysed"] = count(counts.n)
    if counts.clusters:
        name = "Clusters" if question.cluster or not question.landmarks else "Subjects"
        rows[name] = f"{counts.clusters:,}"
    each: list[Counts] = [one.counts for one in each_result(cohort.summary)]
    for one, own in zip(question.each(), each, strict=True):
        if one.horizon == question.horizon or len(each) <= 6:
            name = f"Events, for the {one.phrase}" if question.axes else "Events"
            by = " by the horizon" if not question.axes and one.horizon is not None else ""
            rows[name + by] = count(own.events, own.n)
    horizon = "the last horizon" if len(question.taus) > 1 else "the horizon"
    if counts.competing and len(question.causes) == 1:
        rows[f"Competing events by {horizon}"] = count(counts.competing, counts.n)
    if counts.tau is not None:
        rows[f"Censored before {horizon}"] = count(counts.unknown, counts.n)
    return rows


def _by_landmark(cohort: Cohort, disclosure: Disclosure) -> dict[str, str]:
    times = np.asarray(cohort.observed[0].frame.columns[LANDMARK])
    return {
        f"{time:g}": disclosure.of_people.count(int((times == time).sum()))
        for time in cohort.question.landmarks
    }


def _follow_up(cohort: Cohort, disclosure: Disclosure) -> list[Part]:
    weighted = cohort.last.counts.unknown > 0 and not cohort.last.diagnostics.augmented

    def draw(figure: Any) -> None:
        axes = figure.subplots(1, 1 + weighted, squeeze=False)[0]
        plot_follow_up(cohort.summary, ax=axes[0])
        if weighted:
            plot_weights(cohort.last, patient_data=disclosure.least == 1, ax=axes[1])
        for ax in axes:
            ax.set_title("", loc="left")

    caption = f"{cohort.name}: when and how follow-up ended"
    return picture(draw, caption + (", and the censoring weights." if weighted else "."), 7, 2.5)


def baseline(cohorts: list[Cohort], groups: Subgroups | None, disclosure: Disclosure) -> list[Part]:
    """Describe the rows that were analysed, side by side; then the last cohort's subgroups."""
    parts: list[Part] = [Absent(c.name.lower(), NO_PATIENTS) for c in cohorts if not c.has_rows]
    if not (cohorts := [cohort for cohort in cohorts if cohort.has_rows]):
        return parts
    last = cohorts[-1]
    samples = {c.name: c.observed[0].take(np.flatnonzero(_at_baseline(c))) for c in cohorts}
    title = "Those analysed" + (", at the first landmark" if last.question.landmarks else "")
    parts += attempt("Table 1", _table, title, samples, last, None, disclosure)
    for cohort in cohorts:
        if cohort.source is None or (cohort.is_filled and len(cohort.source.frames) == 1):
            parts.append(f"{cohort.name}: any imputed values count here as known.")
        elif not cohort.observed[1]:
            parts.append(f"{cohort.name}: a value counts as missing if its imputations differ.")
    return parts if groups is None else parts + _by_subgroup(last, groups, disclosure)


def _table(
    title: str, samples: dict[str, Sample], cohort: Cohort, by: str | None, disclosure: Disclosure
) -> list[Part]:
    names, wording = [name for name in cohort.predictors if name != by], cohort.question.wording
    cells, notes = describe_samples(
        samples, names, cohort.formulas, wording, disclosure.least, has_total=by is not None
    ).blocks()
    assert isinstance(cells, Table)
    return [replace(cells, title=title), notes]


def _at_baseline(cohort: Cohort) -> Flags:
    sample, landmarks = cohort.observed[0], cohort.question.landmarks
    if not landmarks:
        return np.ones(len(sample), bool)
    return np.asarray(sample.frame.columns[LANDMARK]) == landmarks[0]


def _by_subgroup(cohort: Cohort, groups: Subgroups, disclosure: Disclosure) -> list[Part]:
    whole, split, first = cohort.observed[0], groups._splits[0], _at_baseline(cohort)
    name = cohort.question.wording.label(groups.by)
    what = f"the table by {name}"
    if len(groups) > _MOST_COLUMNS or len(split.units) != len(whole):
        return [Absent(what, "It would not fit here. table_one(by=) makes it.")]
    rows = {level: own[first[own]] for level, own in zip(groups, split.rows, strict=True)}
    shown = {level: whole.take(own) for level, own in rows.items() if len(own) >= disclosure.least}
    if disclosure.of_people.is_small(first.sum() - sum(map(len, shown.values()))):
        why = f"Subtracting it from the whole would describe under {disclosure.least} people."
        return [Absent(what, why)]
    title = f"{cohort.name}, by {name}"
    return (
        attempt(what, _table, title, shown, cohort, groups.by, disclosure) if len(shown) > 1 else []
    )


def missing_data(cohorts: list[Cohort], disclosure: Disclosure) -> list[Part]:
    """Count the gaps in each column, and say what was done about them."""
    columns = {cohort.name: _gaps(cohort, disclosure) for cohort in cohorts}
    lines = []
    for cohort in cohorts:
        dropped = any(why.startswith("missing ") for why in cohort.last.counts.dropped.reasons)
        done = ["gaps were imputed"] * cohort.is_filled + [
            "incomplete rows were excluded"
        ] * dropped
        nothing = "no value was missing" if cohort.source else "no row was excluded for a gap"
        lines.append(f"{cohort.name}: {', and other '.join(done) or nothing}.")
    if not any(columns.values()):
        return ["\n".join(lines)]
    return [_side_by_side("Rows with a missing value", columns), "\n".join(lines)]


def _gaps(cohort: Cohort, disclosure: Disclosure) -> dict[str, str]:
    counts, label, rows = cohort.last.counts, cohort.question.wording.label, {}
    total = counts.n + counts.dropped.rows
    if cohort.has_rows:
        sample, exact = cohort.observed
        for name in cohort.predictors:
            if gaps := int(is_missing(sample.frame.columns[name]).sum()):
                text = disclosure.count(gaps, total)
                floor = "at least " if not exact and not disclosure.is_small(gaps) else ""
                rows[f"{label(name)}, imputed"] = floor + text
    for why, count in counts.dropped.reasons.items():
        if why.startswith("missing "):
            rows[f"{label(why.removeprefix('missing '))}, excluded"] = disclosure.count(
                count, total
            )
    return rows
