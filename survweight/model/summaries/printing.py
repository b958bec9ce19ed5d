"""How findings print: the parts of a summary, which the report lays out too."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from survweight.base.tables import P_VALUE, Block, Table
from survweight.metrics.evaluation import ESTIMATES, TESTS
from survweight.metrics.records import estimates_table
from survweight.metrics.smooth import DISTANCES
from survweight.model.summaries.findings import NOT_SAVED, Assessment, Findings

AnyFindings: TypeAlias = Findings | Assessment

_FEW_CLUSTERS = 20


class Caption(NamedTuple):
    """What a summary prints besides its findings. `model` describes the model of a target."""

    title: str
    lines: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    model: Callable[[int], list[Block]] | None = None


def row_lines(findings: AnyFindings) -> list[str]:
    """Describe the rows and, for a censored outcome, their weights."""
    counts = findings.counts
    return counts.lines() + ([] if counts.tau is None else findings.diagnostics.lines())


def estimate_blocks(findings: AnyFindings, everything: bool = False) -> list[Block]:
    """Return the table of estimates; with `everything`, also those that take a smooth curve."""
    hidden = [*(("uno_c", "auc") if findings.counts.tau is None else ())]  # they equal Harrell's C
    hidden += [] if everything else DISTANCES
    estimates = [findings.statistic(name) for name in ESTIMATES if name not in hidden]
    estimates = [estimate for estimate in estimates if estimate.reason != NOT_SAVED]
    shown = [estimate for estimate in estimates if not estimate.reason]
    title = f"Performance on {findings.basis.text}, with 95% intervals"
    return [estimates_table(shown, title), *unavailable(estimates)]


def test_blocks(findings: AnyFindings) -> list[Block]:
    """Return the table of calibration tests."""
    tests = [findings.statistic(name) for name in TESTS]
    shown = [test for test in tests if not test.reason]
    columns = {
        "": [test.name + (" (pooled)" if test.pooled_over > 1 else "") for test in shown],
        "statistic": [test.statistic for test in shown],
        "df": [test.df for test in shown],
        "p": [test.pvalue for test in shown],
    }
    table = Table(columns, formats={"statistic": ".2f", "p": P_VALUE})
    return [*([table] if shown else []), *unavailable(tests)]


def notes_on(findings: AnyFindings) -> list[str]:
    """Return what a reader of the findings must be told."""
    notes, clusters = list(findings.diagnostics.notes), findings.counts.clusters
    if 0 < clusters < _FEW_CLUSTERS:
        notes.append(f"With only {clusters} clusters, standard errors are too small.")
    if findings.statistic("harrell_c").upper < 0.5:
        notes.append(
            "The score runs backwards: those with higher values had fewer events. If it is a "
            "probability of survival, judge I(1 - score)."
        )
    return notes


def note_blocks(caption: Caption, *findings: AnyFindings) -> list[Block]:
    """Return each note once."""
    notes = [*caption.notes, *(note for part in findings for note in notes_on(part))]
    return [f"Note: {note}" for note in dict.fromkeys(notes)]


def unavailable(statistics: list[Any]) -> list[Block]:
    """Say why some statistics are missing."""
    by_reason: dict[str, list[str]] = {}
    for statistic in statistics:
        if statistic.reason:
            by_reason.setdefault(statistic.reason, []).append(statistic.name)
    return [
        f"Not available, because {why}: {', '.join(names)}." for why, names in by_reason.items()
    ]
