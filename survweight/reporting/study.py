"""What a report is about, and which of it goes into each section."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from survweight.base.tables import Heading
from survweight.model.fit import Fit, inside
from survweight.model.summaries import printing
from survweight.model.summaries.by_target import each_result
from survweight.model.summaries.curves import CurveSummary
from survweight.model.summaries.subgroups import Subgroups
from survweight.model.summaries.summary import Summary, parts_of
from survweight.plots.series import summaries_of
from survweight.reporting import cohorts, methods, performance, specification
from survweight.reporting.cohorts import Cohort
from survweight.reporting.disclosure import Disclosure
from survweight.reporting.page import Absent, Part, is_given
from survweight.reporting.targets import MOST_TARGETS, each_target

_INTERNAL, _EXTERNAL = "Internal validation", "External performance"


@dataclass
class Study:
    """The fits and their summaries. A single fit has an empty name.

    Attributes
    ----------
    development, test
        The rows that the models learned from, and any others on which they were judged.
    comparison
        Of several models, on the last of those.
    data, sampling
        The test data as the user gave it, and the arguments that say how to weight it.
    """

    title: str
    fits: dict[str, Fit] = field(default_factory=dict)
    development: Cohort | None = None
    test: Cohort | None = None
    validation: Any = None
    subgroups: Subgroups | None = None
    comparison: Any = None
    data: Any = None
    sampling: dict[str, Any] = field(default_factory=dict)

    @property
    def cohorts(self) -> list[Cohort]:
        """Those that there are."""
        return [cohort for cohort in (self.development, self.test) if cohort]

    @property
    def cross_validated(self) -> Any:
        """The validation, if it holds predictions."""
        return self.validation if isinstance(self.validation, Summary | CurveSummary) else None

    @property
    def judged(self) -> Cohort:
        """The least optimistic predictions that there are."""
        last = self.cohorts[-1]
        if self.test is None and self.cross_validated is not None:
            return replace(last, summary=self.cross_validated)
        return last

    @property
    def lacking(self) -> set[str]:
        """The sections whose figures are not what their names promise."""
        bases = [c and parts_of(c.last).findings.basis for c in (self.development, self.test)]
        internal = self.validation is not None or (bases[0] and bases[0].held_out)
        external = bases[1] and bases[1].rows == "new"
        return {name for name, met in ((_INTERNAL, internal), (_EXTERNAL, external)) if not met}

    def sections(self, thresholds: Any, disclosure: Disclosure) -> dict[str, list[Part]]:
        """Return all but the warnings and the checklist."""
        judged = {"model": self.judged.summary}
        if self.comparison is not None:
            judged = summaries_of(self.comparison, None, {})
        subgroups: list[Part] = [
            Absent("subgroups", "Report on one fit, and name a column in by=.")
        ]
        if self.subgroups is not None:
            subgroups = performance.subgroup_parts(self.subgroups, disclosure)
        return {
            "Participants": cohorts.participants(self.cohorts, disclosure),
            "Table 1": cohorts.baseline(self.cohorts, self.subgroups, disclosure),
            "Missing data": cohorts.missing_data(self.cohorts, disclosure),
            **self._models(disclosure),
            _INTERNAL: self._internal(disclosure),
            _EXTERNAL: self._external(disclosure),
            "Subgroups": subgroups,
            "Decision curves": performance.decisions(judged, thresholds, disclosure),
            "Methods": [*self._methods(disclosure), methods.software()],
        }

    def _models(self, disclosure: Disclosure) -> dict[str, list[Part]]:
        sections: dict[str, list[Part]] = {"Model": [], "Equation": [], "Effects": []}
        for name, fit in self.fits.items():
            exposure = disclosure.inspect(inside(fit))
            parts = (
                specification.model_parts(fit, exposure, disclosure),
                specification.equation_parts(fit, exposure, disclosure),
                specification.effect_parts(fit, self.data, exposure, disclosure),
            )
            for section, own in zip(sections.values(), parts, strict=True):
                if name and is_given(own):
                    section.append(Heading(name))
                section += [_named(name, part) for part in own]
        test = self.test
        if (
            "" in self.fits
            and test
            and _EXTERNAL not in self.lacking
            and not disclosure.hides(test.last)
        ):
            arguments = self.data, test.last.counts.n, self.sampling
            sections["Effects"] += specification.importance_parts(self.fits[""], *arguments)
        why = "This report is of predictions alone, without the fit that made them."
        return {
            name: parts or [Absent(f"the {name.lower()}", why)] for name, parts in sections.items()
        }

    def _internal(self, disclosure: Disclosure) -> list[Part]:
        if self.comparison is not None and self.test is None:
            return self._compared(disclosure)
        if self.development is None:
            return [Absent("internal validation", "Report on one fit, and pass validation=.")]
        own, parts = self.development.summary, list[Part]()
        if self.cross_validated is not None:
            parts = performance.judged(self.cross_validated, disclosure)
        elif self.validation is not None:
            parts = performance.corrected(self.validation, own, disclosure)
        elif _INTERNAL in self.lacking:
            parts = [Absent("a correction for optimism", "Pass validation=validate(fit).")]
        if self.judged is self.development or self.validation is None:
            in_full = self.judged is self.development
            parts += [
                *performance.optimism_note(own),
                *performance.judged(own, disclosure, in_full),
            ]
        return parts

    def _external(self, disclosure: Disclosure) -> list[Part]:
        if self.test is None:
            return [Absent("performance in other patients", "No test data were given.")]
        parts: list[Part] = []
        if _EXTERNAL in self.lacking:
            parts.append("These data include training rows, so this is no external validation.")
        if self.comparison is not None:
            return parts + self._compared(disclosure)
        return parts + performance.judged(self.test.summary, disclosure)

    def _compared(self, disclosure: Disclosure) -> list[Part]:
        parts: list[Part] = []
        for heading, one in each_target(self.comparison, self.judged.question):
            if disclosure.hides(one.summaries[one.reference]):
                parts += [*heading, Absent("performance", disclosure.reason)]
            else:
                parts += [
                    *heading,
                    *one.table_blocks(),
                    *performance.in_columns(one.summaries, "Each model, with 95% intervals"),
                    *performance.figures(one.summaries, disclosure),
                ]
        return parts

    def _methods(self, disclosure: Disclosure) -> list[Part]:
        parts: list[Part] = []
        for name, fit in self.fits.items():
            own = methods.model_methods(fit, Cohort.behind(fit), disclosure)
            parts += [Heading(name), *own] if name else own
        if self.validation is not None:
            parts.append(methods.validation_methods(self.validation, self.fits[""]))
        if self.comparison is not None:
            parts += [
                Heading("The comparison"),
                "All models were judged on the same subjects under one censoring model, and "
                "differences are paired.",
            ]
        anew = list(self.fits) != [""] or self.test is not None
        anew = anew or self.judged.last.diagnostics != Cohort.behind(self.fits[""]).last.diagnostics
        parts.append(methods.evaluation_methods(self.judged, disclosure, anew))
        if self.subgroups is not None:
            parts.append(
                f"Each subgroup of {self.judged.question.wording.label(self.subgroups.by)} was "
                "judged as if it were all the data. The p-values are not adjusted for their number."
            )
        return parts

    def warnings(self, issued: Iterable[str], disclosure: Disclosure) -> list[Part]:
        """Return each warning once, after its source. Some were `issued` by `sections`."""
        found: dict[str, str] = {}
        for name, fit in self.fits.items():
            for note in _notes_of(inside(fit).training_summary):
                found.setdefault(note, f"Fitting {name}".strip())
        if self.validation is not None:
            for one in each_result(self.validation):
                found |= {note: "Validation" for note in one._caption.notes if note not in found}
        compared = {} if self.comparison is None else summaries_of(self.comparison, None, {})
        for summary in (self.judged.summary, *compared.values()):
            found |= {note: self.judged.name for note in _notes_of(summary) if note not in found}
        for level, summary in (self.subgroups or {}).items():
            name = (
                "A subgroup"
                if any(map(disclosure.hides, each_result(summary)))
                else f"Subgroup {level}"
            )
            found |= {note: name for note in _notes_of(summary) if note not in found}
        found |= {note: "Writing this report" for note in issued if note not in found}
        lines = (f"{source}: {disclosure.message(note, True)}" for note, source in found.items())
        return list(dict.fromkeys(lines))

    def opening(self, disclosure: Disclosure) -> list[Part]:
        """Say what the report holds, and what it leaves out."""
        lines = [
            f"Counts, marks and knots about fewer than {disclosure.least} people are withheld."
        ]
        if disclosure.least == 1:
            lines = [
                "This report was written with patient_data=True, and can show single patients."
            ]
        elif not all(inside(fit).has_own_rows for fit in self.fits.values()):
            lines.append("Without the model's original rows, rare levels in it cannot be found.")
        question = self.judged.question
        if len(question.taus) > 1 and len(question.targets) > MOST_TARGETS:
            lines.append(
                "Most tables and figures are for the last horizon; fit.at() gives another."
            )
        return [" ".join(lines)]


def _named(name: str, part: Part) -> Part:
    return (
        replace(part, what=f"{part.what} of {name}") if name and isinstance(part, Absent) else part
    )


def _notes_of(summary: Any) -> list[str]:
    each = [parts_of(one) for one in each_result(summary)]
    return [*each[0][0].notes, *(note for *_, own in each for note in printing.notes_on(own))]
