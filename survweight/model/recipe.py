"""The one path from a sample to a fitted model."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, Self

import pandas as pd

from survweight.base.checks import check_choice
from survweight.base.parallel import serial_blas
from survweight.base.tags import saved
from survweight.censoring.choice import CensoringPlan, LazyWeighting, Weighting, estimate_weights
from survweight.censoring.strategies import STRATEGIES, apply_strategy
from survweight.censoring.weights import Subjects
from survweight.data.sample import Question, Sample, read_sample
from survweight.errors import FitError, FormulaError, warn
from survweight.formula.design import Design, special_kind
from survweight.formula.formula import Formula
from survweight.learners.base import Learner, TrainingSet
from survweight.metrics.discrimination import harrell_c_value
from survweight.model.risk_models import Predictor, Single
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.ranks import dense_ranks

_MISPLACED = {
    "smooth": "Use ipcw_gam, or write ns(x, 3).",
    "offset": "Only ipcw_glm and ipcw_gam take offsets.",
    "strata": "To stratify the censoring model, pass it in censoring=.",
}


@dataclass(frozen=True)
class Run:
    """One pass along the path: the predictor, and the rows and by-products behind it.

    `weights` are the censoring weights that the strategy trained with. For the other fields,
    see `Trained`.
    """

    predictor: Predictor
    sample: Sample
    weighting: Weighting
    weights: Floats
    held_out: Callable[[], Floats] | None = None
    basis: str = "training data"
    notes: tuple[str, ...] = ()
    converged: bool = True
    statsmodels: Any = None

    def shared_weighting(self) -> LazyWeighting:
        """Return its weighting in the form that statistics take, with nothing left to estimate."""
        return LazyWeighting(self.sample, self.weighting.plan, self.weighting)

    def training_risk(self) -> Floats:
        """Return the risks by which the training rows are judged."""
        return self.held_out() if self.held_out else self.predictor.risk(self.sample.frame)


class Procedure(Protocol):
    """Everything needed to fit a model again, on other rows."""

    @property
    def recipes(self) -> "tuple[Recipe, ...]":
        """The learners in it. They share one outcome, question and censoring model."""

    @property
    def title(self) -> str:
        """The kind of model."""

    @property
    def memorises(self) -> bool:
        """Whether it can reproduce its training outcomes."""

    def with_plan(self, plan: CensoringPlan) -> Self:
        """Return it with another censoring model."""

    def run(self, sample: Sample, inference: bool = True) -> Run:
        """Fit. Without `inference`, standard errors are skipped."""


def converged_run(procedure: Procedure, sample: Sample) -> Run:
    """Fit to a resample, where a fit that has not converged counts as a failure."""
    run = procedure.run(sample, inference=False)
    if not run.converged:
        raise FitError("The fit did not converge.")
    return run


def formulas_of(*procedures: Procedure) -> list[Formula]:
    """Return the formula of every learner in some procedures."""
    return [recipe.formula for procedure in procedures for recipe in procedure.recipes]


@saved("recipe")
@dataclass(frozen=True)
class Recipe:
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

    @property
    def memorises(self) -> bool:
        """Whether the learner can reproduce its training outcomes."""
        return self.learner.memorises

    def with_plan(self, plan: CensoringPlan) -> Self:
        """Return it with another censoring model."""
        return replace(self, plan=plan)

    def run(self, sample: Sample, inference: bool = True, design: Design | None = None) -> Run:
        """Weight the rows, build their matrix and fit. A `design` is replayed, not learned."""
        sample.subjects.outcome.check_learnable()
        with serial_blas():
            if design is None:
                design, X = Design.learn(self.formula, sample.frame, self.learner.coding)
            else:
                X = design.matrix(sample.frame)[0]
            weighting = estimate_weights(sample, self.plan, (design, X))
            y, weights = apply_strategy(self.strategy, weighting.weights)
        training = TrainingSet(
            X,
            y,
            weights.total,
            design.terms,
            sample.groups,
            weights.score_covariance if inference else None,
            partial(_concordance, sample.subjects),
            self._validation_set(design),
            sample.frame.labels,
        )
        with nullcontext() if self.learner.threads_itself else serial_blas():
            trained = self.learner.fit(training)
        return Run(
            Single(design, trained.model),
            sample,
            weighting,
            weights.ipc,
            trained.held_out,
            trained.basis if trained.held_out else "training data",
            trained.notes,
            trained.converged,
            trained.statsmodels,
        )

    def runs(self, samples: list[Sample]) -> list[Run]:
        """Fit to each imputation. They share the first one's design and censoring formula."""
        first = self.run(samples[0])
        assert isinstance(first.predictor, Single)
        resolved, design = self.with_plan(first.weighting.plan), first.predictor.design
        return [first, *(resolved.run(sample, design=design) for sample in samples[1:])]

    def _validation_set(self, design: Design) -> TrainingSet | None:
        if self.validation is None:
            return None
        plan = self.plan if self.plan.column is None else CensoringPlan.automatic([self.formula])
        weighted = self.question.weights in self.validation.columns
        question = replace(
            self.question, weights=self.question.weights if weighted else None, cluster=None
        )
        sample = read_sample(self.validation, self.formula, question, [self.formula, plan.formula])
        if sample.dropped.rows:
            warn(f"{sample.dropped.rows:,} incomplete row(s) of the validation data were dropped.")
        y, weights = apply_strategy("ipcw", estimate_weights(sample, plan).weights)
        X, concordance = design.matrix(sample.frame)[0], partial(_concordance, sample.subjects)
        return TrainingSet(X, y, weights.total, design.terms, concordance=concordance)


def _concordance(subjects: Subjects, rows: Integers, risk: Floats) -> float:
    return harrell_c_value(dense_ranks(risk), subjects.take(rows))
