"""The summary of several horizons and causes, and the one way in which any summary is made."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from survweight.base.checks import check_choice
from survweight.base.tables import P_VALUE, Block, Heading, Table
from survweight.base.wording import plural
from survweight.data.question import Question
from survweight.errors import NotAvailableError
from survweight.metrics.evaluation import ESTIMATES, TESTS, Grouping
from survweight.metrics.over_time import BANDED, OverTime
from survweight.metrics.records import estimates_table, with_limits
from survweight.model.summaries import printing
from survweight.model.summaries.by_target import ByTarget, joined
from survweight.model.summaries.findings import Assessment
from survweight.model.summaries.predictions import Predictions
from survweight.model.summaries.printing import AnyFindings, Caption
from survweight.model.summaries.summary import Summary, parts_of

_SHOWN = {"harrell_c": "C", "calibration_slope": "slope", "observed_expected": "O/E"}


class CurveSummary(ByTarget[Summary]):
    """The statistics at each horizon and for each cause.

    `at` gives the `Summary` of one. Any attribute of a `Summary`, such as `auc`, is here a table
    with a row for each.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> summary = sw.ipcw_glm("Surv(time, event) ~ age + sbp", cohort, tau=[1, 3, 5]).summary()
    >>> summary.auc.index.tolist()
    [1, 3, 5]
    >>> summary.at(1).brier.estimate < summary.integrated_brier.estimate
    True
    """

    def __init__(
        self,
        question: Question,
        results: Sequence[Summary],
        saved: dict[str, OverTime] | None = None,
    ) -> None:
        """`saved` holds, by cause, what a loaded model cannot compute."""
        super().__init__(question, results)
        self._saved = saved

    def _part(self, question: Question, results: list[Summary]) -> "CurveSummary":
        return CurveSummary(question, results, self._saved)

    @cached_property
    def _over_time(self) -> dict[str, OverTime]:
        """By the text of the cause."""
        found, horizons = {}, len(self._question.taus)
        for k, cause in enumerate(map(str, self._question.causes)):
            parts = [parts_of(s).findings for s in self._results[k * horizons : (k + 1) * horizons]]
            if isinstance(parts[0], Assessment):
                sets = [
                    [p.evaluation for p in ps] for ps in zip(*(f.sets for f in parts), strict=True)
                ]
                found[cause] = OverTime.of(sets, parts[0].imputed)
            elif self._saved is not None:
                found[cause] = self._saved[cause]
        return found

    @property
    def integrated_brier(self) -> Any:
        """The mean Brier score from the first horizon to the last; with causes, a dict of them."""
        if "tau" not in self._question.axes:
            raise NotAvailableError("integrated_brier needs several horizons, as in tau=[1, 3, 5].")
        scores = [part.integrated_brier for part in self._over_time.values()]
        by_cause = dict(zip(self._question.causes, scores, strict=True))
        return by_cause if "cause" in self._question.axes else scores[0]

    def band(self, statistic: str) -> pd.DataFrame:
        """Return "auc", "brier" or "observed_risk" with limits that hold at all horizons at once.

        The columns are `estimate`, `lower` and `upper`. Each cause has a 95% band of its own.
        """
        check_choice("statistic", statistic, BANDED)
        columns = ["estimate", "lower", "upper"]
        return pd.DataFrame(self._band(statistic), self._question.index, columns)

    def _band(self, name: str) -> list[tuple[float, float, float]]:
        found = [getattr(summary, name) for summary in self._results]
        if "tau" not in self._question.axes:
            return [(e.estimate, e.lower, e.upper) for e in found]
        causes = [str(cause) for cause in self._question.causes for _ in self._question.taus]
        return [self._over_time[c].limits(name, e) for c, e in zip(causes, found, strict=True)]

    def to_frame(self) -> pd.DataFrame:
        """Return every statistic of every target, with `band` as `band_lower` and `band_upper`."""
        tables = [summary.to_frame() for summary in self._results]
        if "tau" in self._question.axes:
            bands = zip(*map(self._band, BANDED), strict=True)
            for table, own in zip(tables, bands, strict=True):
                for end, name in ((1, "band_lower"), (2, "band_upper")):
                    limits = pd.Series([band[end] for band in own], BANDED)
                    table.insert(len(table.columns) - 3, name, limits)
        return joined(self._question, tables)

    def blocks(self) -> list[Block]:
        """Return the printed summary."""
        caption, findings = (
            parts_of(self._results[0]).caption,
            [parts_of(s).findings for s in self._results],
        )
        rows = printing.row_lines(findings[len(self._question.taus) - 1])
        rows[0] = f"At the last horizon: {rows[0]}" if len(self._question.taus) > 1 else rows[0]
        blocks: list[Block] = [
            Heading(f"{caption.title}: {self._question.phrase}"),
            "\n".join([*caption.lines, *rows]),
        ]
        described: dict[str, list[Block]] = {}
        for one, summary in zip(self._question.each(), self._results, strict=True):
            if caption.model and (model := caption.model(summary._target)):
                text = repr(model)  # a model that all targets share is shown once
                heading = Heading(f"Model of the {one.phrase}")
                described[text] = model if text in described else [heading, *model]
        blocks += [block for model in described.values() for block in model]
        return [*blocks, *performance_blocks(self), *printing.note_blocks(caption, *findings)]


def performance_blocks(summary: CurveSummary) -> list[Block]:
    """Return the tables of statistics by target."""
    question, findings = summary._question, [parts_of(one).findings for one in summary._results]
    times, unit = question.wording.clock([t for t in question.taus if t], question.tau_is_duration)
    labels: dict[str, Any] = {}
    if "cause" in question.axes:
        labels["cause"] = [str(target.cause) for target in question.targets]
    if "tau" in question.axes:
        labels[plural(unit) or "tau"] = [f"{time:g}" for time in times] * len(question.causes)
    banded = {
        ESTIMATES[name].label: [with_limits(*row) for row in summary._band(name)] for name in BANDED
    }
    others: dict[str, Any] = {"events": [part.counts.events for part in findings]}
    others |= {
        text: [part.statistic(name).estimate for part in findings] for name, text in _SHOWN.items()
    }
    formats = dict.fromkeys(_SHOWN.values(), ".3f")
    for name, p in (("hosmer_lemeshow", "HL p"), ("k_calibration", "K p")):
        tests = [part.statistic(name) for part in findings]
        others |= {TESTS[name]: [test.statistic for test in tests], p: [t.pvalue for t in tests]}
        formats |= {TESTS[name]: ".1f", p: P_VALUE}
    kind = "simultaneous 95% bands" if "tau" in question.axes else "95% intervals"
    title = f"Performance on {findings[0].basis.text}, with {kind}"
    blocks: list[Block] = [
        Table(labels | banded, title),
        Table(labels | others, "Harrell's C and calibration", formats),
    ]
    if len(question.taus) > 1:
        scores = estimates_table([part.integrated_brier for part in summary._over_time.values()])
        if "cause" in question.axes:
            names = [f"Integrated Brier score, cause {cause}" for cause in question.causes]
            scores = Table(dict(scores.columns) | {"": names}, formats=scores.formats)
        blocks.append(scores)
    return blocks


def over_time_of(summary: Any) -> dict[str, OverTime]:
    """Return what `save` must keep of a summary beyond the findings of each target."""
    has_any = isinstance(summary, CurveSummary) and "tau" in summary._question.axes
    return summary._over_time if has_any else {}


def summary_of(
    caption: Caption,
    question: Question,
    findings: Sequence[AnyFindings],
    saved: dict[str, OverTime] | None = None,
) -> Any:
    """Return a `Summary`, or a `CurveSummary` if tau or cause was a list."""
    parts = enumerate(zip(question.each(), findings, strict=True))
    summaries = [Summary(caption, one, own, target) for target, (one, own) in parts]
    return CurveSummary(question, summaries, saved) if question.axes else summaries[0]


def summarise(
    caption: Caption,
    question: Question,
    sets: list[Predictions],
    grouping: Grouping,
    imputed: bool = True,
) -> Any:
    """Return the summary of predictions: one set, or one for each imputation or else repeat."""
    by_target = zip(*(part.each for part in sets), strict=True)
    findings = [Assessment(list(own), grouping, imputed and len(own) > 1) for own in by_target]
    return summary_of(caption, question, findings)
