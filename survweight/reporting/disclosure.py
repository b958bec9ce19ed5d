"""What a report leaves out, so that nothing in it is about fewer than 5 people.

The rules are our own. They hide what is printed directly, and the simplest differences between
totals. They are no formal guarantee.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from survweight.data.sample import Sample
from survweight.formula.design import Design, special_kind
from survweight.formula.layout import arguments_of
from survweight.formula.syntax import Node
from survweight.formula.values import Factor
from survweight.model.fitted import Fitted
from survweight.model.queries.extremes import Extremes, learned_parts, value_of
from survweight.model.summaries.findings import Assessment
from survweight.model.summaries.summary import Summary, parts_of
from survweight.numerics.arrays import Integers

_NAMES_A_ROW = r"\b(?:in|such as) row \S"  # as `Frame.row_name` has it
# Messages reach the report as text, also from saved models. These quote a value or a small count,
# and each has a test that fails if it is reworded.
_REWRITES = {
    r"is \S+ in row .*?, but lay between .*? in the": "has values far outside those of the",
    r"the score runs from \S+ to [^\s,]+": "the score is not between 0 and 1",
}
_COUNT_OF_ROWS = re.compile(r"(?<![\d,.<])\d{1,3}(?= (?:\w+ )?row\(s\))")


@dataclass(frozen=True)
class Exposure:
    """The terms of a model that would show a few patients if it were written out.

    Attributes
    ----------
    small
        Those with a level, or a combination of levels, that few people have.
    cuts
        Those whose levels are named by the smallest or largest values in the data.
    """

    small: tuple[str, ...] = ()
    cuts: tuple[str, ...] = ()


@dataclass
class Disclosure:
    """The fewest people that anything shown may be about; 1 shows everything.

    So many `rows` are sure to be of that many people, who with landmarks have several each.
    `delicate` gathers the columns that have small groups, about which no warning is repeated.
    """

    least: int
    rows: int
    delicate: set[str] = field(default_factory=set)

    def is_small(self, count: float) -> bool:
        """Whether a count of rows must be hidden."""
        return 0 < count < self.rows

    @property
    def of_people(self) -> "Disclosure":
        """The same, for counts in which each row is another person."""
        return replace(self, rows=self.least)

    def count(self, count: int, total: int = 0) -> str:
        """Return "12", or "12 (3.4%)" of a total, or "<5"."""
        if self.is_small(count):
            return f"<{self.rows}"
        return f"{count:,}" + (f" ({count / total:.1%})" if total else "")

    def hides(self, summary: Summary) -> bool:
        """Whether a summary's statistics would tell the outcomes of a few people."""
        findings, counts = parts_of(summary).findings, summary.counts
        sizes = [counts.n, counts.events, counts.n - counts.events - counts.unknown]
        if not isinstance(findings, Assessment):
            return any(map(self.is_small, sizes))
        sample, (target,) = findings.sets[0].sample, findings.sets[0].targets
        people, event = sample.people, sample.follow_up.event(target)
        free = ~event & ~sample.follow_up.unknown(target.tau)
        sizes = [len(pd.unique(people[rows])) for rows in (..., event, free)]
        return any(map(self.of_people.is_small, sizes))

    @property
    def reason(self) -> str:
        """Why `hides` did."""
        return f"Fewer than {self.least} people had the event, or were known to be free of it."

    def reworded(self, text: str) -> str:
        """Return one of the package's messages without the single values that it quotes."""
        for pattern, replacement in _REWRITES.items() if self.least > 1 else ():
            text = re.sub(pattern, replacement, text)
        return _COUNT_OF_ROWS.sub(lambda found: self.count(int(found[0])), text)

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
        """Find a model's small groups and extreme breaks."""
        if self.least == 1:
            return Exposure()
        sample, small = fitted.runs[0].sample if fitted.has_own_rows else None, list[str]()
        designs = {
            part.design.formula.text: part.design for part in learned_parts(fitted.risk_model)
        }
        for design in designs.values():
            formula = design.formula
            if sample is None:
                self.delicate |= set(formula.predictors)
                continue
            for term in self._small_terms(design, sample):
                small.append(":".join(node.text for node in term))
                self.delicate |= set(formula.columns_in(*term))
        needed = Extremes.of(fitted).needed
        cuts = [c.text for c in needed if c.function == "cut" and "labels" not in arguments_of(c)]
        return Exposure(tuple(dict.fromkeys(small)), tuple(dict.fromkeys(cuts)))

    def _small_terms(self, design: Design, sample: Sample) -> Iterator[tuple[Node, ...]]:
        people = sample.people
        codes = {node: _codes(design, node, sample, self.rows) for node in design.formula.factors}
        for term in design.formula.terms:
            if columns := [own for node in term for own in codes[node]]:
                cells = pd.Series(people).groupby(columns).nunique()
                if self.of_people.is_small(cells.min()):
                    yield term


def _codes(design: Design, node: Node, sample: Sample, rows: int) -> list[Integers]:
    """Return the groups that a factor gives a risk of their own; none if it is continuous."""
    if (kind := special_kind(node)) and kind != "strata":
        by = [value for name, value in getattr(node, "keywords", ()) if name == "by"]
        return _codes(design, by[0], sample, rows) if by else []
    value = value_of(design, node, sample)
    if isinstance(value, Factor):
        return [value.codes]
    if np.shape(value) != (len(sample),):
        return []
    distinct, codes, counts = np.unique(np.asarray(value), return_inverse=True, return_counts=True)
    if len(distinct) == 2 or counts.max() > len(codes) - rows:  # a flag, or nearly constant
        return [codes]
    return []
