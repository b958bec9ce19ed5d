"""From what a user passes to a question, a censoring plan and samples."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from survweight.censoring.plan import CensoringPlan
from survweight.data.question import Question
from survweight.data.sample import Sample, read_sample
from survweight.data.source import Source, only_columns
from survweight.errors import DataError, SettingError, warn
from survweight.formula.formula import Formula, Scope, bind
from survweight.formula.frame import as_data_frame, column_names, snapshot
from survweight.learners.base import Learner
from survweight.model.recipe import Recipe

SHARED_ARGUMENTS = ("tau", "cause", "censoring", "augment", "strategy", "weights", "cluster")
"""Those of every model function, which with "validation" are no settings of the learner."""

NO_VALIDATION = (
    "This model does not tune on validation= data. Leave it out; only a learner that would "
    "otherwise cross-validate, such as the tree, takes it."
)


def read_call(
    formula: str,
    source: Source,
    scope: Scope,
    *,
    tau: object = None,
    cause: object = None,
    weights: object = None,
    cluster: object = None,
    censoring: object = "auto",
    augment: Any = "auto",
) -> tuple[Formula, Question, CensoringPlan]:
    """Interpret the arguments that every function with a formula shares."""
    sampling = source.column(weights, "weights"), source.column(cluster, "cluster")
    question = Question.read(tau, cause, *sampling)
    roles = [name for name in (*sampling, censoring) if isinstance(name, str)]
    bound = bind(formula, source.frames[0], scope, not_in_dot=[*roles, "(censoring)"])
    return bound, question, replace(_read_plan(source, censoring, scope, [bound]), augment=augment)


def _read_plan(
    source: Source, censoring: object, scope: Scope, models: list[Formula]
) -> CensoringPlan:
    return [CensoringPlan.read(censoring, frame, scope, models) for frame in source.frames][-1]


def read_recipe(
    learner: Learner,
    formula: str,
    data: object,
    scope: Scope,
    *,
    shown: str | None = None,
    strategy: str = "ipcw",
    validation: object = None,
    **shared: Any,
) -> tuple[Recipe, Source]:
    """Interpret the arguments of a model function."""
    if validation is not None and not learner.takes_validation:
        raise SettingError(NO_VALIDATION)
    source = Source.gather(data, formula, shared.get("censoring"), scope)
    bound, question, plan = read_call(formula, source, scope, **shared)
    held = None
    if validation is not None:
        held = as_data_frame(validation, "validation")
        if question.weights is not None and question.weights not in column_names(held):
            raise DataError(
                "The model has weights=, but the validation data have none, so tuning would aim "
                "at another population. Put the weights in a column of both tables, and pass its "
                "name."
            )
        held = snapshot(only_columns(held, columns_used([bound], question, plan)))
    shown = " ".join((shown or formula).split())
    return Recipe(bound, shown, question, learner, strategy, plan, held), source


def columns_used(formulas: Iterable[Formula], question: Question, plan: CensoringPlan) -> list[str]:
    """Return every column that an analysis reads."""
    names = [name for formula in (*formulas, plan.formula) for name in formula.variables]
    return [*names, *filter(None, [question.weights, question.cluster, plan.column])]


def read_samples(
    source: Source, formulas: list[Formula], question: Question, plan: CensoringPlan
) -> list[Sample]:
    """Return the usable rows of each frame. The first formula gives the outcome."""
    if plan.column is not None and len(question.taus) > 1:
        raise SettingError(
            "Probabilities given as censoring= hold for one horizon, but tau has several. Give "
            "censoring= as a formula."
        )
    source.detach(columns_used(formulas, question, plan))
    needed = formulas if plan.tested else [*formulas, plan.formula]
    samples = [
        read_sample(frame, formulas[0], question, needed, plan.carried) for frame in source.frames
    ]
    for sample in samples:
        sample.follow_up.check_horizon(question.horizon)
    return samples


def carry_over(
    source: Source,
    question: Question,
    plan: CensoringPlan,
    formulas: list[Formula],
    scope: Scope,
    *,
    censoring: object = None,
    augment: Any = None,
    weights: object = None,
    cluster: object = None,
) -> tuple[Question, CensoringPlan]:
    """Return the question and plan for other data: the fit's own, unless the user gives others."""
    columns = {}
    for argument, given in (("weights", weights), ("cluster", cluster)):
        inherited = getattr(question, argument)
        if given is None and inherited is not None and not source.has(inherited):
            warn(
                f"The model was fitted with {argument}=, but this data has no column "
                f"{inherited!r}, so it is judged without. Pass {argument}= if it needs them."
            )
            inherited = None
        columns[argument] = inherited if given is None else source.column(given, argument)
    augment = plan.augment if augment is None else augment
    if censoring is not None:
        plan = _read_plan(source, censoring, scope, formulas)
    elif plan.tested or (plan.column is not None and not source.has(plan.column)):
        plan = CensoringPlan.automatic(formulas)
    question = replace(question, weights=columns["weights"], cluster=columns["cluster"])
    return question, replace(plan, augment=augment)
