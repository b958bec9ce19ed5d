"""What a summary reports of one target: computed from predictions, or read from a saved model."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from survweight.base.tags import saved
from survweight.censoring.models import Diagnostics
from survweight.data.follow_up import Target
from survweight.data.sample import Dropped, Sample
from survweight.errors import NotAvailableError, listing
from survweight.metrics.evaluation import ESTIMATES, TESTS, Grouping
from survweight.metrics.pooling import pool_estimates, pool_tests
from survweight.metrics.records import CalibrationTest, Estimate
from survweight.model.summaries.predictions import Basis, Predictions

NO_ROWS = "A loaded model holds no patient rows. Pass the data, or refit with update(data=...)."
NOT_SAVED = "the saved model does not hold it; pass the data"


@saved("counts")
@dataclass(frozen=True)
class Counts:
    """The rows behind a summary. `tau` is None for a binary outcome, and events are by tau.

    `statuses` lists the values of the outcome by what each was taken for.
    """

    n: int
    events: int
    competing: int
    unknown: int
    clusters: int
    weighted: bool
    dropped: Dropped
    tau: float | None
    statuses: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, sample: Sample, target: Target) -> "Counts":
        """Count the rows of a sample."""
        follow_up, clusters = sample.follow_up, sample.follow_up.clusters
        cause = follow_up.causes[follow_up.code(target) - 1]
        statuses = {
            "event": (cause,),
            "competing": tuple(other for other in follow_up.causes if other != cause),
            "no event" if target.tau is None else "censored": follow_up.censored_as,
        }
        return cls(
            len(follow_up),
            int(follow_up.event(target).sum()),
            int((follow_up.ended_by(target.tau) & follow_up.competing(target)).sum()),
            int(follow_up.unknown(target.tau).sum()),
            0 if clusters is None else int(np.count_nonzero(np.bincount(clusters))),
            follow_up.case_weights is not None,
            sample.dropped,
            target.tau,
            {role: values for role, values in statuses.items() if values},
        )

    def lines(self) -> list[str]:
        """Describe them."""
        parts = [f"n = {self.n:,}" + (f" in {self.clusters:,} clusters" if self.clusters else "")]
        parts.append(f"events = {self.events:,}")
        if self.competing:
            parts.append(f"competing events = {self.competing:,}")
        if self.tau is not None:
            parts.append(f"status unknown = {self.unknown:,} ({self.unknown / self.n:.1%})")
        lines = [", ".join(parts) + ("; with sampling weights" if self.weighted else "")]
        if self.statuses:
            roles = (f"{role} = {', '.join(values)}" for role, values in self.statuses.items())
            lines.append(f"Status read as: {'; '.join(roles)}")
        if self.dropped.rows:
            reasons = (f"{count:,} {reason}" for reason, count in self.dropped.reasons.items())
            lines.append(f"Rows dropped: {self.dropped.rows:,} ({listing(reasons)})")
        return lines


@saved("findings")
@dataclass(frozen=True)
class Findings:
    """Everything that a summary reports, with no patient's row."""

    basis: Basis
    counts: Counts
    diagnostics: Diagnostics
    statistics: dict[str, Estimate | CalibrationTest]

    @property
    def imputed(self) -> bool:
        """False: there are no sets of predictions to pool."""
        return False

    @property
    def sets(self) -> list[Predictions]:
        """Refuse."""
        raise NotAvailableError(NO_ROWS)

    def statistic(self, name: str) -> Any:
        """Return a statistic by the name of its attribute."""
        if name not in self.statistics:
            return Estimate(ESTIMATES[name].label, reason=NOT_SAVED)
        return self.statistics[name]

    def complete(self) -> "Findings":
        """Return itself."""
        return self


@dataclass(eq=False)
class Assessment:
    """Findings that are computed when first asked for.

    `sets` holds one target's predictions: one set, or one for each imputation or repeat.
    """

    sets: list[Predictions]
    grouping: Grouping
    imputed: bool
    _statistics: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def basis(self) -> Basis:
        """What the predictions rest on."""
        return self.sets[0].basis

    @cached_property
    def counts(self) -> Counts:
        """The numbers of rows and events."""
        return Counts.of(self.sets[0].sample, self.sets[0].targets[0])

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """The censoring model and its weights."""
        return self.sets[0].working.diagnostics(self.sets[0].targets[0])

    def statistic(self, name: str) -> Any:
        """Return a statistic by the name of its attribute."""
        if name not in self._statistics:
            evaluations = [part.evaluation for part in self.sets]
            result: Estimate | CalibrationTest
            if name in TESTS:
                grouping = self.grouping.on(self.basis.rows == "training")
                result = pool_tests(
                    [part.test(name, grouping) for part in evaluations], self.imputed
                )
            elif len(evaluations) == 1:
                result = evaluations[0].estimate(name)
            else:
                estimates = [evaluation.estimate(name) for evaluation in evaluations]
                result = pool_estimates(name, estimates, self.imputed, self.counts.n)
            self._statistics[name] = result
        return self._statistics[name]

    def complete(self) -> Findings:
        """Compute everything, and return it without the rows."""
        statistics = {name: self.statistic(name) for name in (*TESTS, *ESTIMATES)}
        return Findings(self.basis, self.counts, self.diagnostics, statistics)
