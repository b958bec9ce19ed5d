"""Several models on the same rows, under one censoring model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from survweight.censoring.choice import CensoringPlan, LazyWeighting
from survweight.data.sample import Question
from survweight.errors import DataError, SettingError, listing, warn
from survweight.formula.formula import Formula, callers_scope
from survweight.formula.frame import column_names
from survweight.formula.syntax import quote
from survweight.model.arguments import Source, carry_over, read_call
from survweight.model.fit import Fit
from survweight.model.recipe import formulas_of
from survweight.model.scores import read_score
from survweight.model.summary import Counts, Diagnostics, Predictions, row_lines
from survweight.workflow.folds import Jobs, Population, failure_notes

_FOLDS = 10


def named(models: object) -> dict[str, Any]:
    """Return a dict, a list or a single model as a dict with text keys."""
    if isinstance(models, Mapping):
        result = {str(name): model for name, model in models.items()}
    else:
        several = isinstance(models, Sequence) and all(isinstance(m, Fit | str) for m in models)
        items = list(models) if several and not isinstance(models, str) else [models]  # type: ignore[call-overload]
        names = [
            m if isinstance(m, str) else m.procedure.title if isinstance(m, Fit) else "score"
            for m in items
        ]
        if len(set(names)) < len(names):
            names = [f"{j + 1}. {name}" for j, name in enumerate(names)]
        result = dict(zip(names, items, strict=True))
    if not result:
        raise SettingError('No models were given. Pass a dict such as {"glm": fit, "gam": gam}.')
    return result


def check_one_question(fits: Mapping[str, Fit]) -> None:
    """Require fits to predict the same outcome at the same horizon."""
    (first_name, first), *others = fits.items()

    def asked(fit: Fit) -> tuple[Any, ...]:
        return fit.recipe.formula.response, fit.tau, fit.recipe.question.cause

    def phrase(fit: Fit) -> str:
        response = fit.recipe.formula.response
        return f"the {fit.recipe.question.target} from {response.text if response else ''}"

    for name, fit in others:
        if asked(fit) != asked(first):
            raise SettingError(
                f"{first_name} predicts {phrase(first)}, but {name} predicts {phrase(fit)}. "
                "Refit one with update(), or pass its predictions as a score."
            )


def shared_plan(fits: Mapping[str, Fit], formulas: list[Formula]) -> CensoringPlan:
    """Return the censoring model that the fits were given, or else the automatic one."""
    plans = {fit.recipe.plan.text: fit.recipe.plan for fit in fits.values()}
    if len(plans) == 1 and "auto" not in plans:
        return next(iter(plans.values()))
    return CensoringPlan.automatic(formulas)


def shared_source(fits: Mapping[str, Fit]) -> Source:
    """Return the training data of fits that must share it."""
    (first_name, first), *others = fits.items()
    source = first.source.copy()
    for name, fit in others:
        frames, ours = fit.source.frames, source.frames
        same = len(frames) == len(ours) and frames[0].index.equals(ours[0].index)
        keys = column_names(frames[0])
        question, plan = fit.recipe.question, fit.recipe.plan
        used = [name for formula in formulas_of(fit.procedure) for name in formula.variables]
        used += filter(None, [question.weights, question.cluster, plan.column])
        for key in {keys[name] for name in used}:
            for theirs, own in zip(frames, ours, strict=False) if same else ():
                if key not in own:
                    own[key] = theirs[key].array
                same = same and own[key].equals(theirs[key])
        sampling = [(f.recipe.question.weights, f.recipe.question.cluster) for f in (first, fit)]
        if not same or sampling[0] != sampling[1]:
            raise DataError(
                f"{first_name} and {name} were fitted to different data, weights, clusters or "
                "probabilities of censoring. Fit them alike, or judge them on test data."
            )
    return source


@dataclass(frozen=True)
class Panel:
    """Each model's predictions: one set, or one for each imputation of the data."""

    sets: dict[str, list[Predictions]]
    basis: str
    question: Question = field(default_factory=Question)

    @property
    def first(self) -> list[Predictions]:
        """The first model's predictions."""
        return next(iter(self.sets.values()))

    def row_lines(self) -> list[str]:
        """Describe the rows and their weights."""
        weighting = self.first[0].weighting
        return row_lines(Counts.of(weighting), Diagnostics.of(weighting))


def predict_together(
    models: Mapping[str, Any],
    data: Any,
    outcome: str | None = None,
    tau: Any = None,
    cause: Any = None,
    **options: Any,
) -> Panel:
    """Predict the rows that every model can: new `data`, or else held-out training rows."""
    if unknown := set(options) - {"censoring", "weights", "cluster"}:
        raise SettingError(f"There is no argument {listing(sorted(unknown))} here.")
    for name, model in models.items():
        if not isinstance(model, Fit | str) and np.ndim(model) != 1:
            raise SettingError(
                f"{name} must be a fit, a column's name or one score for each row; got "
                f"{type(model).__name__}."
            )
    fits = {name: model for name, model in models.items() if isinstance(model, Fit)}
    if fits:
        check_one_question(fits)
    if (outcome is None) == (not fits) or (fits and (tau is not None or cause is not None)):
        raise SettingError(
            'Give outcome="Surv(time, event)" and tau= when all the models are outside scores, '
            "and only then: fits bring their own."
        )
    scope = callers_scope()
    source = shared_source(fits) if data is None and fits else Source.read(data)
    scores = {}
    for name, model in models.items():
        if name not in fits:
            column = source.column(model, f"score {name}") or ""
            scores[name] = Formula(f"~ {quote(column)}", (column,))
    formulas = [*formulas_of(*(fit.procedure for fit in fits.values())), *scores.values()]
    if fits:
        question, plan = next(iter(fits.values())).recipe.question, shared_plan(fits, formulas)
    else:
        bound, question, _ = read_call(f"{outcome} ~ 1", source, scope, tau, cause)
        formulas, plan = [bound, *formulas], CensoringPlan.automatic(formulas)
    question, plan = carry_over(source, question, plan, formulas, scope, **options)

    sets: dict[str, list[Predictions]] = {name: [] for name in models}
    samples = source.samples(formulas, question, plan)
    for sample in samples[:1] if data is None else samples:
        weighting = LazyWeighting(sample, plan)
        risks = {name: read_score(score, sample.frame) for name, score in scores.items()}
        if data is None:
            risks, weighting = _held_out(fits, risks, source, weighting)
        else:
            risks |= {name: fit.predictor.risk(sample.frame) for name, fit in fits.items()}
        for name, risk in risks.items():
            sets[name].append(Predictions(risk, weighting))
    basis = f"{_FOLDS}-fold cross-validated predictions" if data is None else "new data"
    return Panel(sets, basis, question)


def _held_out(
    fits: Mapping[str, Fit], scores: dict[str, Any], source: Source, weighting: LazyWeighting
) -> tuple[dict[str, Any], LazyWeighting]:
    procedures = [fit.procedure for fit in fits.values()]
    population = Population.behind(source, weighting, procedures)
    folds = [population.folds(_FOLDS, seed=0)]
    risks, failures = population.held_out(procedures, folds, Jobs(progress=True))
    for note in failure_notes(failures, _FOLDS * len(fits), "folds"):
        warn(note)
    judged, weighting = population.judged(np.vstack([risks[:, 0], *scores.values()]))
    return dict(zip([*fits, *scores], judged, strict=True)), weighting
