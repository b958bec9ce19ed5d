"""Held-out predictions: the loop that cross-validation, tuning and stacking share."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from survweight.base.checks import check_flag, check_integer
from survweight.base.parallel import job_map, row_blocks
from survweight.censoring.working import WorkingModels
from survweight.data.question import Question
from survweight.data.sample import Sample
from survweight.data.source import Source
from survweight.errors import FitError, NotAvailableError, SettingError, SurvweightError
from survweight.formula.frame import Frame
from survweight.model.fitted import Fitted
from survweight.model.recipe import Procedure
from survweight.model.summaries.predictions import Basis, Predictions
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.folds import assign_folds
from survweight.workflow.imputer import Imputer

_ROWS_WORTH_THREADS = 2_000  # below this, threads only contend for the interpreter


@dataclass(frozen=True)
class Jobs:
    """How to run a loop of fits."""

    n_jobs: int | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        check_flag("progress", self.progress)

    def map(
        self, function: Callable[..., Any], tasks: list[Any], rows: int, label: str
    ) -> list[Any]:
        """Run the tasks, each a fit to about `rows` rows."""
        light = rows < _ROWS_WORTH_THREADS
        return job_map(function, tasks, self.n_jobs, label, self.progress, light)


@dataclass(frozen=True)
class Resampler:
    """The rows to resample. With an `imputer`, `sample` has its gaps, filled anew in each fold."""

    sample: Sample
    working: WorkingModels
    question: Question
    imputer: Imputer | None = None

    @classmethod
    def of(cls, fitted: Fitted) -> "Resampler":
        """Return the training rows of a fit."""
        return cls.behind(fitted.source, fitted.runs[0].working, [fitted.procedure])

    @classmethod
    def within(cls, sample: Sample, procedure: Procedure) -> "Resampler":
        """Return the rows of a resample, for a procedure that resamples them in turn."""
        return cls(sample, procedure.working_models(sample), procedure.asked)

    @classmethod
    def behind(
        cls, source: Source, working: WorkingModels, procedures: list[Procedure]
    ) -> "Resampler":
        """Return the rows of some working models, which come from the first frame of `source`."""
        question = procedures[0].asked
        formulas = [formula for procedure in procedures for formula in procedure.formulas]
        if source.imputation is None:
            if len(source.frames) == 1 and not source.filled_from_outcome(formulas):
                return cls(working.sample, working, question)
            raise NotAvailableError(
                "These imputations may have used every row's outcome, so resampling them would "
                "flatter the model. Fit it to the result of impute(), unchanged, which can be "
                "redone inside each fold."
            )
        sample = source.imputation.incomplete(source, working.sample, formulas)
        return cls(sample, working, question, source.imputation)

    @property
    def units(self) -> int:
        """The number of independent rows or clusters."""
        groups = self.sample.groups
        return len(self.sample) if groups is None else len(np.unique(groups))

    def folds(self, count: int, seed: int) -> Integers:
        """Deal the rows into folds that share the events evenly and keep clusters whole."""
        follow_up, targets = self.sample.follow_up, self.question.targets
        check_integer("folds", count, 2)
        check_integer("seed", seed, 0)
        if count > (units := self.units):
            raise SettingError(
                f"folds={count} is more than the {units:,} independent rows or clusters. Use fewer."
            )
        classes = 1 - follow_up.unknown(self.question.horizon).astype(int)
        for rank, target in enumerate(reversed(targets)):  # the earliest events are dealt first
            classes[follow_up.event(target)] = min(2 + rank, 127)
        return assign_folds(classes, count, seed, self.sample.groups)

    def held_out(
        self, procedures: list[Procedure], partitions: list[Integers], jobs: Jobs
    ) -> tuple[Floats, list[str]]:
        """Return risks by procedure, partition, row and target, NaN where there is none.

        The reasons for any failures come with them.
        """
        resolved = [
            one.with_plan(self.working.censoring.plan) if one.recipes[0].plan.tested else one
            for one in procedures
        ]
        # A fold is imputed once for all the procedures.
        teams = row_blocks(len(resolved), 1 if self.imputer is None else len(resolved))
        cells = [
            (team, r, fold)
            for team in teams
            for r, folds in enumerate(partitions)
            for fold in np.unique(folds)
        ]
        sample, failures = self.sample, []
        tasks = [(resolved[t], sample, self.imputer, partitions[r], fold) for t, r, fold in cells]
        results = jobs.map(_predict_fold, tasks, len(sample), "Cross-validating")
        shape = len(procedures), len(partitions), len(sample), len(self.question.targets)
        risks = np.full(shape, np.nan)
        for (team, r, fold), found in zip(cells, results, strict=True):
            for p, result in enumerate(found, team.start):
                if isinstance(result, str):
                    failures.append(result)
                else:
                    risks[p, r, partitions[r] == fold] = result
        if np.isnan(risks).all():
            why = failures[0] if failures else "Each held-out row has a level that the rest lack."
            raise FitError(f"No fold could be predicted. {why}")
        return risks, failures

    def judged(self, risks: Floats, folds: Integers, basis: str) -> list[Predictions]:
        """Return several models' risks on the rows that all predict, and count the other rows."""
        absent, working = np.asarray(np.isnan(risks).any(axis=(0, 2))), self.working
        if absent.all():
            raise FitError("No row has a held-out prediction from every model. Simplify them.")
        if absent.any():
            reason = "in a failed fold, or with a level that its training rows lacked"
            working = working.on(working.sample.without(absent, reason))
            risks, folds = risks[:, ~absent], folds[~absent]
        judging, rests_on = working.judging(risks), Basis(basis, "training")
        return [Predictions(own, self.question.targets, judging, rests_on, folds) for own in risks]


def split(
    sample: Sample, imputer: Imputer | None, held: Flags, procedure: Procedure
) -> Iterable[tuple[Sample, Frame]]:
    """Return the rows to train on and the `held` rows: once, or once for each imputation."""
    test = sample.frame.take(np.flatnonzero(held))
    if sample.groups is not None:  # a cluster can span folds that the user chose, such as sites
        held = np.isin(sample.groups, sample.groups[held])
        if held.all():
            raise FitError(
                "Every cluster has rows in the held-out fold, so none is left to train on."
            )
    train = sample.take(np.flatnonzero(~held))
    return imputer.in_fold(train, test, procedure.formulas[0]) if imputer else [(train, test)]


def _predict_fold(
    procedures: list[Procedure], sample: Sample, imputer: Imputer | None, folds: Integers, fold: int
) -> list[Floats | str]:
    """Return each procedure's risks for one fold, or why it has none."""
    try:
        by_imputation = [
            [_predict(procedure, *completed) for procedure in procedures]
            for completed in split(sample, imputer, folds == fold, procedures[0])
        ]
    except SurvweightError as error:
        return [str(error)] * len(procedures)
    return [_mean(results) for results in zip(*by_imputation, strict=True)]


def _predict(procedure: Procedure, train: Sample, test: Frame) -> Floats | str:
    try:
        return procedure.resample_run(train).risk_model.risks(test, strict=False)
    except SurvweightError as error:
        return str(error)


def _mean(results: tuple[Any, ...]) -> Floats | str:
    failures = [result for result in results if isinstance(result, str)]
    return failures[0] if failures else np.mean(results, axis=0)


def failure_notes(failures: list[str], total: int, what: str) -> list[str]:
    """Say how many resamples failed, and the commonest reasons."""
    if not failures:
        return []
    reasons = (f"({count}) {reason}" for reason, count in Counter(failures).most_common(3))
    return [f"{len(failures):,} of {total:,} {what} failed and were left out. {' '.join(reasons)}"]
