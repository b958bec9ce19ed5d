"""What to fit, and the one path from a sample to a fitted model."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from survweight.base.checks import check_choice
from survweight.base.parallel import serial_blas
from survweight.base.tags import saved
from survweight.censoring.plan import CensoringPlan
from survweight.censoring.response import STRATEGIES, Response, naive_response
from survweight.censoring.working import WorkingModels
from survweight.data.follow_up import FollowUp, Target
from survweight.data.question import Question
from survweight.data.sample import Sample, read_sample
from survweight.errors import FitError, FormulaError, SettingError, warn
from survweight.formula.design import Design, special_kind
from survweight.formula.formula import Formula
from survweight.learners.base import Deferred, Learner, Trained, TrainingSet
from survweight.learners.tuning import TuningPath
from survweight.metrics.discrimination import harrell_c_value
from survweight.model.coherence import coherent
from survweight.model.risk_models import Learned, RiskModel, Selected
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.ranks import dense_ranks

_MISPLACED = {
    "smooth": "Use ipcw_gam, or write ns(x, 3).",
    "offset": "Only ipcw_glm, ipcw_gam and cox take offsets.",
    "strata": "Only cox takes strata. To stratify the censoring model, pass it in censoring=.",
}


@dataclass(frozen=True)
class HeldOut:
    """Risks for the training rows that were made without their outcomes. See `Trained`.

    If `refilled`, any gaps in those rows were filled without their outcomes too.
    """

    risks: Callable[[], Floats]
    basis: str
    folds: Integers | None = None
    refilled: bool = False


@dataclass(frozen=True)
class Run:
    """One pass along the path: the risk model, and the rows and by-products behind it.

    `weights` and `statsmodels` have an entry for each target. The weights are the censoring
    weights that the learner was given.
    """

    risk_model: RiskModel
    working: WorkingModels
    weights: tuple[Floats, ...]
    held_out: HeldOut | None = None
    notes: tuple[str, ...] = ()
    converged: bool = True
    statsmodels: tuple[Deferred, ...] = ()

    @property
    def sample(self) -> Sample:
        """The training rows."""
        return self.working.sample

    def select(self, targets: tuple[int, ...]) -> "Run":
        """Return the part that concerns some targets."""
        held_out = self.held_out
        return replace(
            self,
            risk_model=Selected(self.risk_model, targets),
            weights=tuple(self.weights[j] for j in targets),
            held_out=held_out and replace(held_out, risks=partial(_take, held_out.risks, targets)),
            statsmodels=self.statsmodels and tuple(self.statsmodels[j] for j in targets),
        )


def _take(risks: Callable[[], Floats], targets: tuple[int, ...]) -> Floats:
    return risks()[:, targets]


class Procedure:
    """Everything needed to fit a model again, on other rows."""

    tuning: TuningPath | None = None

    @property
    def recipes(self) -> "tuple[Recipe, ...]":
        """The learners in it. They share one outcome and one censoring plan."""
        raise NotImplementedError

    @property
    def asked(self) -> Question:
        """What its risks are of."""
        return self.recipes[0].question

    @property
    def formulas(self) -> list[Formula]:
        """The formula of each learner."""
        return [recipe.formula for recipe in self.recipes]

    @property
    def title(self) -> str:
        """The kind of model."""
        raise NotImplementedError

    @property
    def memorises(self) -> bool:
        """Whether it can reproduce its training outcomes."""
        return any(recipe.learner.memorises for recipe in self.recipes)

    @property
    def is_adjusted(self) -> bool:
        """Whether its risks were changed after fitting, so that its recipes alone lose them."""
        return False

    @property
    def is_borrowed(self) -> bool:
        """Whether its learners were fitted to other rows than those that it is run on."""
        return False

    def built_on(self, sample: Sample) -> bool:
        """Whether these rows trained an earlier model that it builds on."""
        return False

    def method(self) -> str:
        """Describe for a paper what it does beyond fitting its learners."""
        return ""

    def with_plan(self, plan: CensoringPlan) -> Self:
        """Return it with another censoring model."""
        raise NotImplementedError

    def working_models(self, sample: Sample) -> WorkingModels:
        """Return the working models that it calls for, not yet fitted."""
        recipe = self.recipes[0]
        return WorkingModels(sample, recipe.plan, recipe.question.horizon, self.formulas)

    def run(self, sample: Sample, inference: bool = True) -> Run:
        """Fit. Without `inference`, standard errors are skipped."""
        raise NotImplementedError

    def resample_run(self, sample: Sample) -> Run:
        """Fit to a resample, where a fit that has not converged counts as a failure."""
        run = self.run(sample, inference=False)
        if not run.converged:
            raise FitError("The fit did not converge.")
        return run


class Composite(Learner):
    """A learner made of others, each with a formula and a design of its own."""

    def run(self, recipe: "Recipe", working: WorkingModels) -> Run:
        """Fit to the rows of some working models, which are not yet fitted."""
        raise NotImplementedError


@saved("recipe")
@dataclass(frozen=True)
class Recipe(Procedure):
    """The `Procedure` of one learner. `shown_formula` is the formula as it was typed."""

    formula: Formula
    shown_formula: str
    question: Question
    learner: Learner
    strategy: str
    plan: CensoringPlan
    validation: pd.DataFrame | None = field(default=None, metadata={"saved": False})

    def __post_init__(self) -> None:
        check_choice("strategy", self.strategy, STRATEGIES)
        if self.learner.models_times and self.question.horizon is None:
            raise SettingError(
                f"{self.learner.title} needs follow-up times and a horizon. Write "
                "Surv(time, event) on the left of the formula, and give tau=."
            )
        if self.learner.models_times and self.strategy != "ipcw":
            raise SettingError(
                f"{self.learner.title} learns from the follow-up times, so "
                f"strategy={self.strategy!r} would have no effect. Leave it out."
            )
        for node in self.formula.factors:
            kind = special_kind(node)
            if kind is not None and kind not in self.learner.special_terms:
                raise FormulaError(f"This model cannot hold {node.text}. {_MISPLACED[kind]}")
        if self.learner.coding == "codes" and not self.formula.factors:
            raise FormulaError(
                f'"{self.shown_formula}" has no predictor. For one risk for all, use ipcw_glm.'
            )

    @property
    def recipes(self) -> "tuple[Recipe, ...]":
        """Itself."""
        return (self,)

    @property
    def title(self) -> str:
        """The kind of model."""
        return self.learner.title

    def with_plan(self, plan: CensoringPlan) -> Self:
        """Return it with another censoring model."""
        return replace(self, plan=plan)

    @property
    def defers_censoring(self) -> bool:
        """Whether the default censoring model can wait until the risks are judged."""
        return self.plan.tested and not self.learner.needs_response

    def run(
        self,
        sample: Sample,
        inference: bool = True,
        design: Design | None = None,
        shared: WorkingModels | None = None,
    ) -> Run:
        """Build the matrix and the responses, and fit.

        A `design` is replayed, not learned, and `shared` working models are already fitted.
        """
        targets, working = self.question.targets, shared or self.working_models(sample)
        for target in targets:
            sample.follow_up.check_learnable(target)
        if isinstance(self.learner, Composite):
            return self.learner.run(self, working)
        with serial_blas():
            if design is None:
                design, X = Design.learn(self.formula, sample.frame, self.learner.coding)
            else:
                X = design.coded(sample.frame)[0]
            if not shared and not self.defers_censoring:
                working.fit((design, X))
            responses = [self._response(working, target, self.strategy) for target in targets]
        trained = self._fit(design, X, sample, responses, inference)

        again = Deferred(partial(self._fit_again, design, working))
        has_results = trained[0].statsmodels is not None
        results = [Deferred(partial(_results, again, j)) for j in range(len(targets))]
        causes, first = len(self.question.causes), trained[0]
        columns = [part.held_out for part in trained if part.held_out]
        held_out = HeldOut(partial(_side_by_side, columns, causes), first.basis, first.folds)
        return Run(
            Learned(design, tuple(part.model for part in trained), causes),
            working,
            tuple(response.ipc for response in responses),
            held_out if len(columns) == len(targets) else None,
            self._notes([part.notes for part in trained]),
            all(part.converged for part in trained),
            tuple(results) if has_results else (),
        )

    def _fit(
        self, design: Design, X: Floats, sample: Sample, responses: list[Response], inference: bool
    ) -> list[Trained]:
        pairs = zip(responses, self._validation_sets(design), strict=True)
        trainings = [
            replace(_training_set(design, X, sample, response, inference), validation=validation)
            for response, validation in pairs
        ]
        with nullcontext() if self.learner.threads_itself else serial_blas():
            return self.learner.fit_targets(trainings)

    def _fit_again(self, design: Design, working: WorkingModels) -> list[Trained]:
        """Repeat a fit, for the by-products that are too large to keep."""
        sample = working.sample
        responses = [self._response(working, one, self.strategy) for one in self.question.targets]
        return self._fit(design, design.coded(sample.frame)[0], sample, responses, True)

    def runs(self, samples: list[Sample]) -> list[Run]:
        """Fit to each imputation. They share the first one's design and censoring formula."""
        first = self.run(samples[0])
        if len(samples) == 1:
            return [first]
        resolved = self.with_plan(first.working.censoring.plan)
        design = first.risk_model.design if isinstance(first.risk_model, Learned) else None
        return [first, *(resolved.run(sample, design=design) for sample in samples[1:])]

    def _response(self, working: WorkingModels, target: Target, strategy: str) -> Response:
        if not self.learner.needs_response:
            follow_up = working.sample.follow_up
            return Response(
                follow_up, target, follow_up.event(target) * 1.0, np.ones(len(follow_up))
            )
        if strategy != "ipcw":
            return naive_response(strategy, working.sample.follow_up, target)
        response = working.response(target)
        return response.as_labels() if self.learner.needs_labels else response

    def _notes(self, by_target: list[tuple[str, ...]]) -> tuple[str, ...]:
        """Return each note once, naming its target unless it concerns them all."""
        return tuple(
            dict.fromkeys(
                note
                if all(note in others for others in by_target)
                else f"For the {one.phrase}: {note}"
                for one, notes in zip(self.question.each(), by_target, strict=True)
                for note in notes
            )
        )

    def _validation_sets(self, design: Design) -> list[TrainingSet | None]:
        if self.validation is None:
            return [None] * len(self.question.targets)
        plan = self.plan if self.plan.column is None else CensoringPlan.automatic([self.formula])
        question = replace(self.question, cluster=None)
        sample = read_sample(self.validation, self.formula, question, [self.formula, plan.formula])
        if sample.dropped.rows:
            warn(f"{sample.dropped.rows:,} incomplete row(s) of the validation data were dropped.")
        working, X = self.with_plan(plan).working_models(sample), design.matrix(sample.frame)[0]
        responses = (self._response(working, target, "ipcw") for target in question.targets)
        return [_training_set(design, X, sample, response, False) for response in responses]


def _training_set(
    design: Design, X: Floats, sample: Sample, response: Response, inference: bool
) -> TrainingSet:
    return TrainingSet(
        X,
        response.y,
        response.w,
        design.terms,
        sample.groups,
        response.score_covariance if inference else None,
        partial(_concordance, sample.follow_up, response.target),
        index=sample.frame.labels,
        follow_up=sample.follow_up,
        target=response.target,
        influence=response.score_influence if inference else None,
    )


def _results(trained: Deferred, target: int) -> Any:
    return trained.value[target].statsmodels


def _concordance(follow_up: FollowUp, target: Target, rows: Integers, risk: Floats) -> float:
    return harrell_c_value(dense_ranks(risk), follow_up.take(rows), target)


def _side_by_side(columns: list[Callable[[], Floats]], causes: int) -> Floats:
    return coherent(np.column_stack([column() for column in columns]), causes)
