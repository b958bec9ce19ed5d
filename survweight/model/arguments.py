"""From what a user passes to a question, a censoring plan and samples."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from survweight.base.wording import Wording
from survweight.censoring.plan import CensoringPlan
from survweight.data.landmarks import Visits, with_landmark_column
from survweight.data.outcome import response_parts
from survweight.data.overlap import check_one_cohort
from survweight.data.question import LANDMARK, Question
from survweight.data.sample import Sample, read_sample
from survweight.data.source import Source, only_columns
from survweight.errors import DataError, SettingError, listing, warn
from survweight.formula.formula import Formula, Scope, bind
from survweight.formula.frame import Frame, as_data_frame, column_names, read_frame, snapshot
from survweight.learners.base import Learner
from survweight.model.recipe import Recipe

SHARED_ARGUMENTS = tuple(
    "tau censoring augment strategy cause weights cluster id landmarks".split()
)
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
    id: object = None,
    landmarks: object = None,
    censoring: object = "auto",
    augment: Any = "auto",
) -> tuple[Formula, Question, CensoringPlan]:
    """Interpret the arguments that every function with a formula shares."""
    sampling = source.column(weights, "weights"), source.column(cluster, "cluster")
    question = Question.read(tau, cause, *sampling).at_landmarks(id, landmarks)
    roles = [name for name in (*sampling, id, censoring) if isinstance(name, str)]
    columns = with_landmark_column(source.frames[0], question)
    bound = bind(formula, columns, scope, not_in_dot=[*roles, "(censoring)"])
    parts = {role: node.text.strip("`") for role, node in response_parts(bound).items()}
    wording = Wording.read(source.frames[0].attrs, parts.get("time", ""), parts["event"])
    question = replace(question, wording=wording)
    plan = _read_plan(source, question, censoring, scope, [bound])
    return bound, question, replace(plan, augment=augment)


def _read_plan(
    source: Source, question: Question, censoring: object, scope: Scope, models: list[Formula]
) -> CensoringPlan:
    frames = [with_landmark_column(frame, question) for frame in source.frames]
    plan = [CensoringPlan.read(censoring, frame, scope, models) for frame in frames][-1]
    if plan.column is not None and question.landmarks:
        raise SettingError(
            "Probabilities given as censoring= hold from one moment, but there are landmarks. Give "
            "censoring= as a formula."
        )
    return plan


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
    """Return every column of the user's that an analysis reads."""
    names = [name for formula in (*formulas, plan.formula) for name in formula.variables]
    names += filter(None, [question.weights, question.cluster, question.id, plan.column])
    return [name for name in names if name != LANDMARK or not question.landmarks]


def read_predictors(
    data: pd.DataFrame, names: list[str], outcome: Formula, question: Question
) -> Frame:
    """Read the rows to predict: each as it is or, from a table of visits, at each landmark."""
    present = column_names(data)
    if question.landmarks and LANDMARK not in present:
        parts = response_parts(outcome)
        layout = [str(question.id), *outcome.columns_in(parts["start"], parts["time"])]
        if all(name in present for name in layout):
            return Visits.read(data, names, outcome, question).stacked()
        if LANDMARK in names:
            raise DataError(
                f"This model predicts from a landmark. Add a column {LANDMARK!r} with the time of "
                f"each prediction, or pass a table of visits with {listing(layout)}."
            )
    return read_frame(data, names)


def read_samples(
    source: Source,
    formulas: list[Formula],
    question: Question,
    plan: CensoringPlan,
    *others: CensoringPlan,
) -> list[Sample]:
    """Return the rows of each frame that suit every plan. The first formula gives the outcome."""
    if plan.column is not None and len(question.taus) > 1:
        raise SettingError(
            "Probabilities given as censoring= hold for one horizon, but tau has several. Give "
            "censoring= as a formula."
        )
    source.detach(columns_used(formulas, question, plan))
    needed = [*formulas, *(one.formula for one in (plan, *others) if not one.tested)]
    carried = [name for one in (plan, *others) for name in one.carried]
    samples = [read_sample(data, formulas[0], question, needed, carried) for data in source.frames]
    check_one_cohort(samples)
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
            advice = f"Pass {argument}= for these rows, or {argument}=False if they have none."
            if inherited == f"({argument})":  # no table has that column, so its lack says nothing
                raise DataError(f"The model was fitted with an array as {argument}=. {advice}")
            warn(
                f"The model was fitted with {argument}=, but this data has no column "
                f"{inherited!r}, so it is judged without. {advice}"
            )
            given = False
        if given is not None:
            inherited = None if given is False else source.column(given, argument)
        columns[argument] = inherited
    augment = plan.augment if augment is None else augment
    if censoring is not None:
        plan = _read_plan(source, question, censoring, scope, formulas)
    elif plan.tested or (plan.column is not None and not source.has(plan.column)):
        plan = CensoringPlan.automatic(formulas)
    question = replace(question, weights=columns["weights"], cluster=columns["cluster"])
    return question, replace(plan, augment=augment)
