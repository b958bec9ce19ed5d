"""What a report leaves out, so that nothing in it is about fewer than 5 people.

The rules are our own. They hide what is printed directly, and the simplest differences between
totals. They are no formal guarantee.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from survweight.data.sample import Sample
from survweight.formula.design import Design, special_kind
from survweight.formula.layout import Piecewise, arguments_of
from survweight.formula.syntax import Call, Node, walk
from survweight.formula.values import Factor
from survweight.model.fitted import Fitted
from survweight.model.pooled import imputations
from survweight.model.recalibrated import Recalibrated
from survweight.model.risk_models import Learned, RiskModel, Stack
from survweight.model.summaries.findings import Assessment
from survweight.model.summaries.summary import Summary, parts_of
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.small_counts import FEWEST_SHOWN
from survweight.workflow.recalibration import recalibration_of

_NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
_NAMES_A_ROW = r"\b(?:in|such as) row \S"  # as `Frame.row_name` has it
# Messages reach the report as text, also from saved models. These quote a value or a small count,
# and each has a test that fails if it is reworded.
_REWRITES = {
    r"is \S+ in row .*?, but lay between .*? in the": "has values far outside those of the",
    r"the score runs from \S+ to [^\s,]+": "the score is not between 0 and 1",
    r"(?<![\d,.])[1-4](?= (?:\w+ )?row\(s\))": f"<{FEWEST_SHOWN}",
}
_CUT_MARGIN = 0.01  # of the range: cut() widens its outer breaks, and rounds their labels


@dataclass(frozen=True)
class Exposure:
    """The terms of a model that would show a few patients if it were written out.

    Attributes
    ----------
    small
        Those with a level, or a combination of levels, that few people have.
    extreme
        Those whose knots or constants are the smallest or largest values in the data.
    """

    small: tuple[str, ...] = ()
    extreme: tuple[str, ...] = ()


@dataclass
class Disclosure:
    """The fewest people that anything shown may be about; 1 shows everything.

    `delicate` gathers the columns that have small groups, about which no warning is repeated.
    """

    least: int
    delicate: set[str] = field(default_factory=set)

    def is_small(self, count: float) -> bool:
        """Whether a count must be hidden."""
        return 0 < count < self.least

    def count(self, count: int, total: int = 0) -> str:
        """Return "12", or "12 (3.4%)" of a total, or "<5"."""
        if self.is_small(count):
            return f"<{self.least}"
        return f"{count:,}" + (f" ({count / total:.1%})" if total else "")

    def hides(self, summary: Summary) -> bool:
        """Whether a summary's statistics would tell the outcomes of a few people."""
        findings, counts = parts_of(summary).findings, summary.counts
        sizes = [counts.n, counts.events, counts.n - counts.events - counts.unknown]
        if isinstance(findings, Assessment):
            sample, (target,) = findings.sets[0].sample, findings.sets[0].targets
            people = _people(sample)
            sizes += [
                len(np.unique(people[rows])) for rows in (..., sample.follow_up.event(target))
            ]
        return any(map(self.is_small, sizes))

    @property
    def reason(self) -> str:
        """Why `hides` did."""
        return f"Fewer than {self.least} people had the event, or were known to be free of it."

    def reworded(self, text: str) -> str:
        """Return one of the package's messages without the single values that it quotes."""
        for pattern, replacement in _REWRITES.items() if self.least > 1 else ():
            text = re.sub(pattern, replacement, text)
        return text

    def message(self, text: str, is_warning: bool = False) -> str:
        """Withhold the sentences that name a row or, in a warning, a column with a small group."""
        if self.least == 1:
            return text
        names = [rf"(?<!\w){re.escape(name)}(?!\w)" for name in self.delicate if is_warning]
        pattern = re.compile("|".join([_NAMES_A_ROW, *names]))
        pieces = re.split(r"(?<=\.) (?=[A-Z])|(?<=^Separation:) ", self.reworded(text))
        marked = [j for j, piece in enumerate(pieces) if pattern.search(piece)]
        if marked:  # a level's name can hold a full stop, so only the closing advice follows
            withheld = f"[Withheld, as it may be about fewer than {self.least} people.]"
            pieces = [*pieces[: marked[0]], withheld, *pieces[marked[-1] + 1 :][-1:]]
        return " ".join(pieces)

    def inspect(self, fitted: Fitted) -> Exposure:
        """Find a model's small groups and extreme knots. Without its rows, presume the knots."""
        sample = fitted.runs[0].sample if has_own_rows(fitted) else None
        small: list[str] = []
        extreme: list[str] = []
        for design in _designs(fitted.risk_model) if self.least > 1 else ():
            formula = design.formula
            extreme += [n.text for n in formula.factors if self._is_extreme(design, n, sample)]
            if sample is None:
                self.delicate |= set(formula.predictors)
                continue
            for term in self._small_terms(design, sample):
                small.append(":".join(node.text for node in term))
                self.delicate |= set(formula.columns_in(*term))
        return Exposure(tuple(dict.fromkeys(small)), tuple(dict.fromkeys(extreme)))

    def _small_terms(self, design: Design, sample: Sample) -> Iterator[tuple[Node, ...]]:
        people = _people(sample)
        codes = {node: _codes(design, node, sample) for node in design.formula.factors}
        for term in design.formula.terms:
            if columns := [own for node in term for own in codes[node]]:
                cells = pd.Series(people).groupby(columns).nunique()
                if self.is_small(cells.min()):
                    yield term

    def _is_extreme(self, design: Design, node: Node, sample: Sample | None) -> bool:
        """Whether a factor shows a number that the user did not type, with few people beyond it."""
        calls = [part for part in walk(node) if isinstance(part, Call)]
        if any(c.function in ("min", "max") and len(c.arguments) == 1 for c in calls):
            return True
        typed, curve = _numbers([node.text]), Piecewise.of(design, node)
        is_cut = isinstance(node, Call) and node.function == "cut"
        if curve is not None and curve.kind != "polynomial":
            shown, is_range = curve.knots[[0, -1]], calls[0].function in ("bs", "ns", "cr")
        elif special_kind(node) == "smooth" or is_cut:
            levels = (level for t in design.terms if t.name == node.text for level in t.levels)
            shown, is_range = _numbers(levels) if is_cut else np.array([np.nan]), True
        else:
            return False
        shown = np.setdiff1d(shown, typed)
        if sample is None or not len(shown):
            return is_range and len(shown) > 0
        x = np.asarray(_value(design, _first_argument(calls[0]), sample), float)
        shown = np.array([x.min(), x.max()]) if np.isnan(shown).any() else shown
        margin, people = _CUT_MARGIN * np.ptp(x) * is_cut, _people(sample)
        near = shown[(shown >= x.min() - margin) & (shown <= x.max() + margin)]
        sides = (rows for k in near.clip(x.min(), x.max()) for rows in (x <= k, x >= k))
        return any(self.is_small(len(np.unique(people[rows]))) for rows in sides)


def has_own_rows(fitted: Fitted) -> bool:
    """Whether a fit holds the rows that its coefficients were learned from."""
    step = recalibration_of(fitted.procedure)
    return fitted.has_rows and not (step and step.local)


def _people(sample: Sample) -> Integers:
    """Return a code for each row's subject, who has several rows if there are landmarks."""
    labels = sample.frame.own_labels
    return np.arange(len(sample)) if labels is None else pd.factorize(labels.get_level_values(0))[0]


def _designs(model: RiskModel) -> list[Design]:
    model = imputations(model.at(0))[0]
    if isinstance(model, Recalibrated):
        return _designs(model.original)
    if isinstance(model, Stack):
        return [design for member in model.members.values() for design in _designs(member)]
    return [model.design] if isinstance(model, Learned) else []


def _value(design: Design, node: Node, sample: Sample) -> Any:
    frame = design.as_in_training(sample.frame)
    return design.formula.evaluator(frame, design.memories, strict=False).value(node)


def _first_argument(call: Call) -> Node:
    return call.arguments[0] if call.arguments else arguments_of(call)["x"]


def _codes(design: Design, node: Node, sample: Sample) -> list[Integers]:
    """Return the groups that a factor gives a risk of their own; none if it is continuous."""
    if (kind := special_kind(node)) and kind != "strata":
        by = [value for name, value in getattr(node, "keywords", ()) if name == "by"]
        return _codes(design, by[0], sample) if by else []
    value = _value(design, node, sample)
    if isinstance(value, Factor):
        return [value.codes]
    if np.shape(value) != (len(sample),):
        return []
    distinct, codes, counts = np.unique(np.asarray(value), return_inverse=True, return_counts=True)
    if len(distinct) == 2 or counts.max() > len(codes) - FEWEST_SHOWN:  # a flag, or nearly constant
        return [codes]
    return []


def _numbers(texts: Iterable[str]) -> Floats:
    return np.array([float(number) for text in texts for number in _NUMBER.findall(text)])
