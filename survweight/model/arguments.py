"""From what a user passes to a question, a censoring plan and a sample."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import pandas as pd

from survweight.censoring.choice import CensoringPlan
from survweight.data.outcome import read_tau
from survweight.data.sample import Question, Sample, as_column, read_sample, snapshot
from survweight.errors import DataError, SettingError, listing, warn
from survweight.formula.formula import Formula, Scope, bind, check_text, data_from_scope
from survweight.formula.frame import as_data_frame, column_names
from survweight.formula.values import label
from survweight.learners.base import Learner
from survweight.model.recipe import Recipe

Data: TypeAlias = pd.DataFrame | Mapping[str, Any] | list[pd.DataFrame]
"""A table, or a list of completed tables from multiple imputation."""


@dataclass(frozen=True)
class Source:
    """The package's own copy of the user's data.

    Attributes
    ----------
    frames
        One table, or one for each imputation. Arrays given as arguments are among the columns.
    imputation
        How `impute` made the frames, if it did.
    from_scope
        The columns were the caller's variables.
    """

    frames: list[pd.DataFrame]
    imputation: Any = None
    from_scope: bool = False

    @classmethod
    def read(cls, data: object) -> "Source":
        """Copy a table or a list of completed tables."""
        if not (isinstance(data, list | tuple) and data and isinstance(data[0], pd.DataFrame)):
            return cls([snapshot(as_data_frame(data))])
        frames = [snapshot(as_data_frame(frame, "Each item of data")) for frame in data]
        if not all(frame.index.equals(frames[0].index) for frame in frames):
            raise DataError(
                "A list of frames is taken as imputations of one data set, but these have "
                f"different rows ({listing(len(frame) for frame in frames)}). Give them one "
                "index, or join separate cohorts with pd.concat()."
            )
        return cls(frames, getattr(data, "imputation", None))

    @classmethod
    def gather(cls, data: object, formula: str, censoring: object, scope: Scope) -> "Source":
        """Read `data` or, without it, collect the caller's variables."""
        texts = [check_text(formula)]
        if data is not None:
            return data if isinstance(data, Source) else cls.read(data)
        if isinstance(censoring, str) and "~" in censoring:
            texts.append(censoring)
        return cls([snapshot(data_from_scope(texts, scope))], from_scope=True)

    def copy(self) -> "Source":
        """Return one that can take further columns."""
        return replace(self, frames=[frame.copy(deep=False) for frame in self.frames])

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return name in column_names(self.frames[0])

    def column(self, values: object, argument: str) -> str | None:
        """Return the name of the column that an argument means, adding it if need be."""
        return [as_column(frame, values, argument) for frame in self.frames][-1]

    def plan(self, censoring: object, scope: Scope, models: list[Formula]) -> CensoringPlan:
        """Interpret ``censoring=``."""
        return [CensoringPlan.read(censoring, frame, scope, models) for frame in self.frames][-1]

    def samples(
        self, formulas: Iterable[Formula], question: Question, plan: CensoringPlan
    ) -> list[Sample]:
        """Return the usable rows of each frame. The first formula gives the outcome."""
        formulas = list(formulas)
        needed = formulas if plan.tested else [*formulas, plan.formula]
        samples = [
            read_sample(frame, formulas[0], question, needed, plan.carried) for frame in self.frames
        ]
        for sample in samples:
            sample.subjects.outcome.check_horizon()
        return samples

    def samples_for(self, recipe: Recipe) -> list[Sample]:
        """Return the rows of each frame that a recipe can use."""
        return self.samples([recipe.formula], recipe.question, recipe.plan)


def read_call(
    formula: str,
    source: Source,
    scope: Scope,
    tau: object = None,
    cause: object = None,
    weights: object = None,
    cluster: object = None,
    censoring: object = "auto",
) -> tuple[Formula, Question, CensoringPlan]:
    """Interpret the arguments that every function with a formula shares."""
    question = Question(
        *read_tau(tau),
        None if cause is None else label(cause),
        source.column(weights, "weights"),
        source.column(cluster, "cluster"),
    )
    roles = [
        name for name in (question.weights, question.cluster, censoring) if isinstance(name, str)
    ]
    bound = bind(formula, source.frames[0], scope, not_in_dot=[*roles, "(censoring)"])
    return bound, question, source.plan(censoring, scope, [bound])


def read_recipe(
    learner: Learner,
    formula: str,
    data: object,
    options: Mapping[str, Any],
    scope: Scope,
    shown: str | None = None,
) -> tuple[Recipe, Source]:
    """Interpret the arguments of a model function."""
    validation = options.get("validation")
    if validation is not None and not learner.takes_validation:
        raise SettingError(
            "This model does not tune on validation= data. Leave it out; only the tree, the "
            "forest, kNN and the SVMs take it."
        )
    source = Source.gather(data, formula, options.get("censoring"), scope)
    shared = ("tau", "cause", "weights", "cluster", "censoring")
    given = {name: options[name] for name in shared if name in options}
    bound, question, plan = read_call(formula, source, scope, **given)
    validation = None if validation is None else snapshot(as_data_frame(validation, "validation"))
    shown, strategy = " ".join((shown or formula).split()), options.get("strategy", "ipcw")
    return Recipe(bound, shown, question, learner, strategy, plan, validation), source


def carry_over(
    source: Source,
    question: Question,
    plan: CensoringPlan,
    formulas: list[Formula],
    scope: Scope,
    censoring: object = None,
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
    if censoring is not None:
        plan = source.plan(censoring, scope, formulas)
    elif plan.tested or (plan.column is not None and not source.has(plan.column)):
        plan = CensoringPlan.automatic(formulas)
    return replace(question, weights=columns["weights"], cluster=columns["cluster"]), plan
