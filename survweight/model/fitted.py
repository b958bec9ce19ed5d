"""The inside of a `Fit`: how it was made, what it predicts, and the rows behind it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.tables import Block
from survweight.base.tags import saved
from survweight.censoring.response import STRATEGIES
from survweight.censoring.working import WorkingModels
from survweight.data.follow_up import Target
from survweight.data.overlap import Fingerprints
from survweight.data.question import Question
from survweight.data.sample import Sample
from survweight.data.source import Source
from survweight.errors import DataError, NotAvailableError, SettingError, listing, warn
from survweight.formula.formula import callers_scope
from survweight.formula.frame import Frame
from survweight.formula.values import Factor
from survweight.metrics.evaluation import Grouping
from survweight.metrics.over_time import OverTime
from survweight.model.arguments import carry_over, columns_used, read_predictors, read_samples
from survweight.model.pooled import Pooled
from survweight.model.recipe import Procedure, Recipe, Run
from survweight.model.refilled import refilled_risks
from survweight.model.risk_models import RiskModel, Selected
from survweight.model.selecting import Selecting
from survweight.model.summaries.by_target import each_result
from survweight.model.summaries.curves import over_time_of, summarise, summary_of
from survweight.model.summaries.findings import NO_ROWS, Findings
from survweight.model.summaries.predictions import IN_SAMPLE, NEW_DATA, Basis, Predictions
from survweight.model.summaries.printing import Caption
from survweight.model.summaries.summary import parts_of
from survweight.numerics.arrays import Floats

_LONGER, _FEWER = 5, 0.3  # follow-up this much longer, with this share of the expected events


@saved("training-record")
@dataclass(frozen=True)
class TrainingRecord:
    """What a saved model remembers of its training rows. It holds none of them.

    Attributes
    ----------
    findings, over_time
        The training summary, by target and by cause.
    digest, factors
        Recognise the whole training set: see `Fingerprints`.
    typical_time
        The median follow-up, to one digit.
    """

    findings: tuple[Findings, ...]
    over_time: dict[str, OverTime] = field(default_factory=dict)
    digest: str = ""
    factors: tuple[str, ...] = ()
    typical_time: float | None = None


@saved("fitted")
@dataclass(frozen=True, eq=False)
class Fitted:
    """A fresh fit has its training data and runs; a loaded one has a `record` instead."""

    procedure: Procedure
    risk_model: RiskModel
    notes: tuple[str, ...]
    record: TrainingRecord | None = None
    _source: Source | None = field(default=None, metadata={"saved": False})
    _runs: tuple[Run, ...] = field(default=(), metadata={"saved": False})

    @classmethod
    def of(cls, recipe: Recipe, source: Source) -> "Fitted":
        """Fit a recipe to some data."""
        samples = read_samples(source, [recipe.formula], recipe.question, recipe.plan)
        runs = recipe.runs(samples)
        if recipe.validation is not None and all(
            m.tuning is None for m in runs[0].risk_model.models
        ):
            raise SettingError(
                "validation= is for tuning, but these settings leave nothing to tune. Leave it "
                "out, and judge the fit on those data with fit.summary()."
            )
        return cls.from_runs(recipe, source, runs)

    @classmethod
    def from_runs(
        cls, procedure: Procedure, source: Source, runs: list[Run], notes: Iterable[str] = ()
    ) -> "Fitted":
        """Wrap one run, or pool one for each imputation, and issue their warnings."""
        if imputer := source.imputation:
            imputer.check_sampling(source, runs[0].sample, procedure.asked, procedure.formulas)
            notes = [*imputer.notes, *notes]
        censoring: tuple[str, ...] = ()
        if not all(recipe.defers_censoring for recipe in procedure.recipes):
            censoring = runs[0].working.censoring.warnings(Target(procedure.asked.horizon))
        notes = tuple(dict.fromkeys([*notes, *(n for run in runs for n in run.notes), *censoring]))
        for note in notes:
            warn(note)
        for run in runs:
            run.working.release()
        risk_model = runs[0].risk_model
        if len(runs) > 1:
            risk_model = Pooled(tuple(run.risk_model for run in runs), len(runs[0].sample))
        return cls(procedure, risk_model, notes, None, source, tuple(runs))

    def __getstate__(self) -> dict[str, Any]:
        """Keep out of a pickle the columns that the model never used."""
        recipe = self.procedure.recipes[0]
        used = columns_used(self.procedure.formulas, recipe.question, recipe.plan)
        return vars(self) | {"_source": self._source and self._source.only(used)}

    @property
    def has_rows(self) -> bool:
        """Whether it holds its training data, as a loaded fit does not."""
        return bool(self._runs)

    @property
    def has_own_rows(self) -> bool:
        """Whether it holds the rows that its coefficients were learned from."""
        return self.has_rows and not self.procedure.is_borrowed

    @property
    def runs(self) -> tuple[Run, ...]:
        """The training rows and by-products: one run, or one for each imputation."""
        if not self._runs:
            raise NotAvailableError(NO_ROWS)
        return self._runs

    @property
    def source(self) -> Source:
        """The training data."""
        if self._source is None:
            raise NotAvailableError(NO_ROWS)
        return self._source

    @property
    def question(self) -> Question:
        """What it predicts."""
        return self.procedure.asked

    @cached_property
    def recipe(self) -> Recipe:
        """The formula and settings, for its own targets; in a stack, those of the first member."""
        return replace(self.procedure.recipes[0], question=self.question)

    @cached_property
    def predictors(self) -> list[str]:
        """The columns that its risks depend on."""
        return list(dict.fromkeys(n for f in self.procedure.formulas for n in f.predictors))

    def rows_to_predict(self, data: pd.DataFrame) -> Frame:
        """Read the predictors from a user's table."""
        return read_predictors(data, self.predictors, self.recipe.formula, self.question)

    @property
    def shown_formula(self) -> str:
        """The formula as it was typed."""
        return "; ".join(dict.fromkeys(recipe.shown_formula for recipe in self.procedure.recipes))

    def one_target(self, what: str) -> "Fitted":
        """Require a single horizon and cause."""
        if len(self.question.targets) > 1:
            raise NotAvailableError(
                f"{what} needs one horizon and one cause, but this fit gives the "
                f"{self.question.phrase}. Choose with fit.at()."
            )
        return self

    def select(self, tau: Any, cause: Any) -> "Fitted":
        """Return the fit of some targets."""
        question, targets = self.question.select(tau, cause)
        record = self.record and replace(
            self.record, findings=tuple(self.record.findings[j] for j in targets)
        )
        return replace(
            self,
            procedure=Selecting(self.procedure, question, targets),
            risk_model=Selected(self.risk_model, targets),
            record=record,
            _runs=tuple(run.select(targets) for run in self._runs),
        )

    def caption(self, model: bool = True) -> Caption:
        """Return what a summary of this model prints above its statistics."""
        lines = [f"Formula: {self.shown_formula}"]
        if self.question.landmarks:
            times = listing((f"{time:g}" for time in self.question.landmarks), 12)
            lines.append(f"Landmarks: {times}, with a row for each {self.question.id} at risk then")
        strategies = dict.fromkeys(recipe.strategy for recipe in self.procedure.recipes)
        if list(strategies) != ["ipcw"] and self.question.horizon is not None:
            trained = " and ".join(STRATEGIES[strategy] for strategy in strategies)
            lines.append(f"Trained with {trained}; judged with weights")
        if isinstance(first := self.risk_model.at(0), Pooled):
            lines.append(f"Pooled over {len(first.members)} imputations")
        describe = self._describe if model else None
        return Caption(self.procedure.title, tuple(lines), self.notes, describe)

    def _describe(self, target: int) -> list[Block]:
        return self.risk_model.at(target).describe()

    @cached_property
    def training_sets(self) -> list[Predictions]:
        """The predictions by which the training rows are judged: held out, if there are such."""
        sets, refilled = [], self._refilled
        for run in self.runs:
            risks, basis, folds = refilled, IN_SAMPLE, None
            if held_out := run.held_out:
                basis, folds = Basis(held_out.basis, "training"), held_out.folds
            if risks is None:
                risks = held_out.risks() if held_out else run.risk_model.risks(run.sample.frame)
            else:
                basis = replace(basis, text=f"{basis.text} (gaps filled without the outcome)")
            own = Predictions(risks, self.question.targets, run.working, basis, folds)
            sets.append(own.judged_alone())
        return sets

    @cached_property
    def _refilled(self) -> Floats | None:
        return refilled_risks(self.procedure, self.source, self.runs)

    @cached_property
    def training_summary(self) -> Any:
        """The summary that the fit prints."""
        if self.record is not None:
            findings, over_time = self.record.findings, self.record.over_time
            return summary_of(self.caption(), self.question, findings, over_time)
        return summarise(self.caption(), self.question, self.training_sets, Grouping())

    def predictions_of(self, source: Source, **options: Any) -> tuple[Question, list[Predictions]]:
        """Predict each frame of data with an outcome. `options` are those of `carry_over`."""
        formulas = self.procedure.formulas
        question, plan = carry_over(
            source, self.question, self.recipe.plan, formulas, callers_scope(), **options
        )
        return question, [
            self.predictions(WorkingModels(sample, plan, question.horizon, formulas), number)
            for number, sample in enumerate(read_samples(source, formulas, question, plan))
        ]

    def predictions(self, working: WorkingModels, imputation: int = 0) -> Predictions:
        """Predict some rows. Training rows among them are named, and held out if they can be."""
        sample, targets = working.sample, self.question.targets
        risks = self.risk_model.risks(sample.frame)
        self._check_units(sample, risks)
        if self.procedure.built_on(sample):
            return Predictions(risks, targets, working, IN_SAMPLE)
        if self.record is not None:
            digest = self._fingerprints(sample, self.record.factors).digest()
            basis = IN_SAMPLE if digest == self.record.digest else NEW_DATA
            return Predictions(risks, targets, working, basis)

        own = imputation if imputation < len(self.runs) else 0
        found = self._training_prints[own].find(self._fingerprints(sample, self._factors))
        if (found < 0).any() and (filled := self.source.varying(self.predictors)):
            names = [name for name in self.predictors if name not in filled]  # however filled here
            factors = [name for name in self._factors if name in names]
            ours, theirs = (
                Fingerprints.of(s, names, factors) for s in (self.runs[0].sample, sample)
            )
            found = np.where(found < 0, ours.find(theirs), found)
        seen = found >= 0
        if not seen.any():
            return Predictions(risks, targets, working, NEW_DATA)
        training, folds = self.training_sets[own], None
        if training.basis.held_out or self._refilled is not None:
            risks[seen] = training.risks[found[seen]]
        if seen.all():
            folds = None if training.folds is None else training.folds[found]
            return Predictions(risks, targets, working, training.basis, folds)
        text = f"data that include {seen.sum():,} training row(s)"
        text += f", with their {training.basis.text}" if training.basis.held_out else ""
        return Predictions(risks, targets, working, Basis(text, "mixed", training.basis.held_out))

    @property
    def origin(self) -> tuple[str, ...]:
        """The digest of its training set, and then the factors that went into that."""
        if self.record is not None:
            return (self.record.digest, *self.record.factors)
        return (self._training_prints[0].digest(), *self._factors)

    @cached_property
    def _factors(self) -> tuple[str, ...]:
        columns = self.runs[0].sample.frame.columns
        return tuple(name for name in self.predictors if isinstance(columns[name], Factor))

    def _fingerprints(self, sample: Sample, factors: tuple[str, ...]) -> Fingerprints:
        return Fingerprints.of(sample, self.predictors, factors)

    @cached_property
    def _training_prints(self) -> list[Fingerprints]:
        return [self._fingerprints(run.sample, self._factors) for run in self.runs]

    @property
    def _typical_time(self) -> float | None:
        if self.record is not None:
            return self.record.typical_time or self.question.horizon
        return float(f"{self.runs[0].sample.follow_up.typical_time:.1g}")

    def _check_units(self, sample: Sample, risks: Floats) -> None:
        """Refuse follow-up that is in a smaller unit than the model's."""
        follow_up, usual, last = sample.follow_up, self._typical_time, self.question.targets[-1]
        if last.tau is None or usual is None or follow_up.typical_time < _LONGER * usual:
            return
        events, expected = int(follow_up.event(last).sum()), float(np.sum(risks[:, -1]))
        if events < _FEWER * expected - 1:
            raise DataError(
                f"The median of {follow_up.time_name} is {follow_up.typical_time:.3g} here, but "
                f"was about {usual:g} in training, and there are {events:,} events by "
                f"tau={last.tau:g} where the model expects {expected:,.0f}. "
                "Is follow-up in another unit? Convert it."
            )

    def without_rows(self) -> "Fitted":
        """Return what `save` writes."""
        if self.record is not None:
            return self
        summary = self.training_summary
        record = TrainingRecord(
            tuple(parts_of(one).findings.complete() for one in each_result(summary)),
            over_time_of(summary),
            self._training_prints[0].digest(),
            self._factors,
            self._typical_time,
        )
        return Fitted(self.procedure, self.risk_model, self.notes, record)
