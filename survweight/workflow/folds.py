"""Held-out predictions: the loop that cross-validation, tuning and stacking share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from survweight.base.checks import check_integer
from survweight.base.parallel import job_map
from survweight.censoring.choice import LazyWeighting
from survweight.data.sample import Sample
from survweight.errors import FitError, NotAvailableError, SettingError, SurvweightError
from survweight.model.arguments import Source
from survweight.model.fit import Fit
from survweight.model.recipe import Procedure, converged_run
from survweight.numerics.arrays import Floats, Integers, any_in_row
from survweight.numerics.folds import assign_folds
from survweight.workflow.imputation import Imputer

_ROWS_WORTH_THREADS = 2_000  # below this, threads only contend for the interpreter


@dataclass(frozen=True)
class Jobs:
    """How to run a loop of fits."""

    n_jobs: int | None = None
    progress: bool = False

    def map(
        self, function: Callable[..., Any], tasks: list[Any], rows: int, label: str
    ) -> list[Any]:
        """Run the tasks, each a fit to about `rows` rows."""
        light = rows < _ROWS_WORTH_THREADS
        return job_map(function, tasks, self.n_jobs, label, self.progress, light)


@dataclass(frozen=True)
class Population:
    """The rows to resample. With an `imputer`, `sample` has its gaps, filled anew in each fold."""

    sample: Sample
    weighting: LazyWeighting
    imputer: Imputer | None = None

    @classmethod
    def of(cls, fit: Fit) -> "Population":
        """Return the training rows of a fit."""
        weighting = check_fit(fit).runs[0].shared_weighting()
        return cls.behind(fit.source, weighting, [fit.procedure])

    @classmethod
    def behind(
        cls, source: Source, weighting: LazyWeighting, procedures: list[Procedure]
    ) -> "Population":
        """Return the rows of a weighting, which come from the first frame of `source`."""
        if len(source.frames) == 1 and source.imputation is None:
            return cls(weighting.sample, weighting)
        if source.imputation is None:
            raise NotAvailableError(
                "These imputations may have used every row's outcome, so resampling them would "
                "flatter the model. Fit it to the result of impute(), unchanged, which can be "
                "redone inside each fold."
            )
        sample = source.imputation.incomplete(source, weighting.sample, procedures)
        return cls(sample, weighting, source.imputation)

    def folds(self, count: int, seed: int) -> Integers:
        """Deal the rows into folds that share the events evenly and keep clusters whole."""
        outcome, groups = self.sample.subjects.outcome, self.sample.groups
        check_integer("folds", count, 2)
        check_integer("seed", seed, 0)
        units = len(outcome) if groups is None else len(np.unique(groups))
        if count > units:
            raise SettingError(
                f"folds={count} is more than the {units:,} independent rows or clusters. Use fewer."
            )
        return assign_folds(1 + outcome.event - outcome.unknown.astype(int), count, seed, groups)

    def held_out(
        self, procedures: list[Procedure], partitions: list[Integers], jobs: Jobs
    ) -> tuple[Floats, list[str]]:
        """Return risks by procedure, partition and row, NaN where there is none, and failures."""
        plan = self.weighting.result.plan
        cells = [
            (p, r, fold)
            for p in range(len(procedures))
            for r, folds in enumerate(partitions)
            for fold in np.unique(folds)
        ]
        resolved = [procedure.with_plan(plan) for procedure in procedures]
        sample = self.sample
        tasks = [(resolved[p], sample, self.imputer, partitions[r], fold) for p, r, fold in cells]
        results = jobs.map(_predict_fold, tasks, len(sample), "Cross-validating")
        risks = np.full((len(procedures), len(partitions), len(sample)), np.nan)
        for (p, r, fold), result in zip(cells, results, strict=True):
            if not isinstance(result, str):
                risks[p, r, partitions[r] == fold] = result
        failures = [result for result in results if isinstance(result, str)]
        if np.isnan(risks).all():
            why = failures[0] if failures else "Each held-out row has a level that the rest lack."
            raise FitError(f"No fold could be predicted. {why}")
        return risks, failures

    def judged(self, risks: Floats) -> tuple[Floats, LazyWeighting]:
        """Keep the rows for which every row of `risks` has a prediction, and count the others."""
        absent = any_in_row(np.isnan(risks).T)
        if absent.all():
            raise FitError("No row has a held-out prediction from every model. Simplify them.")
        if not absent.any():
            return risks, self.weighting
        reason = "in a failed fold, or with a level that its training rows lacked"
        sample = self.weighting.sample.without(absent, reason)
        return risks[:, ~absent], LazyWeighting(sample, self.weighting.result.plan)


def _predict_fold(
    procedure: Procedure, sample: Sample, imputer: Imputer | None, folds: Integers, fold: int
) -> Floats | str:
    train = sample.take(np.flatnonzero(folds != fold))
    test = sample.frame.take(np.flatnonzero(folds == fold))
    try:
        if imputer is not None:
            return imputer.held_out_risk(procedure, train, test)
        return converged_run(procedure, train).predictor.risk(test, strict=False)
    except SurvweightError as error:
        return str(error)


def failure_notes(failures: list[str], total: int, what: str) -> list[str]:
    """Say how many resamples failed, and the commonest reasons."""
    if not failures:
        return []
    reasons = (f"({count}) {reason}" for reason, count in Counter(failures).most_common(3))
    return [f"{len(failures):,} of {total:,} {what} failed and were left out. {' '.join(reasons)}"]


def check_fit(fit: object) -> Fit:
    """Require a fitted model."""
    if not isinstance(fit, Fit):
        raise SettingError(
            f"A fitted model is needed, such as ipcw_glm returns; got {type(fit).__name__}."
        )
    return fit
