"""Several models on the same rows, under one censoring model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from survweight.censoring.plan import CensoringPlan
from survweight.censoring.working import WorkingModels
from survweight.data.question import LANDMARK, Question
from survweight.data.sample import Sample
from survweight.data.source import Source
from survweight.errors import DataError, SettingError, listing, warn
from survweight.formula.formula import Formula, callers_scope
from survweight.formula.frame import column_names
from survweight.formula.syntax import quote
from survweight.metrics.evaluation import Grouping
from survweight.model.arguments import carry_over, columns_used, read_call, read_samples
from survweight.model.fit import Fit, inside
from survweight.model.fitted import Fitted
from survweight.model.scores import check_rising, read_scores
from survweight.model.summaries.findings import Assessment
from survweight.model.summaries.imputed import as_in_use
from survweight.model.summaries.predictions import NEW_DATA, Basis, Predictions
from survweight.model.summaries.printing import row_lines
from survweight.numerics.arrays import Floats
from survweight.workflow.folds import Jobs, Resampler, failure_notes

_FOLDS = 10
_AS_GIVEN = Basis("scores as given, not cross-validated", "training", held_out=False)


def named(models: object) -> dict[str, Any]:
    """Return a dict, a list or a single model as a dict with text keys."""
    if isinstance(models, Mapping):
        result = {str(name): model for name, model in models.items()}
    else:
        several = isinstance(models, Sequence) and all(isinstance(m, Fit | str) for m in models)
        items = list(models) if several and not isinstance(models, str) else [models]  # type: ignore[call-overload]
        names = [
            m
            if isinstance(m, str)
            else inside(m).procedure.title
            if isinstance(m, Fit)
            else "score"
            for m in items
        ]
        if len(set(names)) < len(names):
            names = [f"{j + 1}. {name}" for j, name in enumerate(names)]
        result = dict(zip(names, items, strict=True))
    if not result:
        raise SettingError('No models were given. Pass a dict such as {"glm": fit, "gam": gam}.')
    return result


def asked(fit: Fitted) -> tuple[Any, ...]:
    """Return what must be equal for two fits to be judged on the same rows."""
    question, response = fit.question, fit.recipe.formula.response
    return response, question.targets, question.tau_is_duration, question.id, question.landmarks


def check_one_question(fits: Mapping[str, Fitted]) -> None:
    """Require fits to predict the same outcome at the same horizons."""
    (first_name, first), *others = fits.items()

    def phrase(fit: Fitted) -> str:
        response = fit.recipe.formula.response
        when = f" ({listing(fit.question.landmark_values)})" if fit.question.landmarks else ""
        return f"the {fit.question.phrase}{when} from {response.text if response else ''}"

    for name, fit in others:
        if asked(fit) != asked(first):
            raise SettingError(
                f"{first_name} predicts {phrase(first)}, but {name} predicts {phrase(fit)}. "
                "Refit one with update(), or pass its predictions as a score."
            )


def _check_sampling(fits: Mapping[str, Fitted], options: Mapping[str, Any]) -> None:
    """Refuse to let the order of the fits decide how the rows are weighted or clustered."""
    for argument in ("weights", "cluster"):
        columns = {name: getattr(fit.question, argument) for name, fit in fits.items()}
        if options.get(argument) is None and len(set(columns.values())) > 1:
            found = listing(f"{name}: {column}" for name, column in columns.items())
            raise SettingError(
                f"The fits differ in {argument}= ({found}). Say by which to judge them all, with "
                f"{argument}= here."
            )


def shared_plan(fits: Mapping[str, Fitted], formulas: list[Formula]) -> CensoringPlan:
    """Return the censoring model that the fits were given, or else the automatic one."""
    plans = [fit.recipe.plan for fit in fits.values()]
    alike = len({plan.text for plan in plans}) == 1 and not plans[0].tested
    augment = plans[0].augment if len({plan.augment for plan in plans}) == 1 else "auto"
    return replace(plans[0] if alike else CensoringPlan.automatic(formulas), augment=augment)


def shared_source(fits: Mapping[str, Fitted]) -> Source:
    """Return the training data of fits that must share it."""
    (first_name, first), *others = fits.items()
    source = first.source.copy()
    for name, fit in others:
        frames, ours = fit.source.frames, source.frames
        same = len(frames) == len(ours) and frames[0].index.equals(ours[0].index)
        keys = column_names(frames[0])
        used = columns_used(fit.procedure.formulas, fit.question, fit.recipe.plan)
        for key in {keys[name] for name in used}:
            for theirs, own in zip(frames, ours, strict=False) if same else ():
                if key not in own:
                    own[key] = theirs[key].array
                same = same and own[key].equals(theirs[key])
        sampling = [(f.question.weights, f.question.cluster) for f in (first, fit)]
        if not same or sampling[0] != sampling[1]:
            raise DataError(
                f"{first_name} and {name} were fitted to different data, weights, clusters or "
                "probabilities of censoring. Fit them alike, or judge them on test data."
            )
    return source


@dataclass(frozen=True)
class Panel:
    """Each model's predictions: one set, or one for each imputation of the data, or else repeat."""

    sets: dict[str, list[Predictions]]
    question: Question
    imputed: bool = True

    @property
    def first(self) -> list[Predictions]:
        """The first model's predictions."""
        return next(iter(self.sets.values()))

    @property
    def basis(self) -> str:
        """What the predictions rest on, model by model if they differ."""
        texts = {name: sets[0].basis.text for name, sets in self.sets.items()}
        if len(set(texts.values())) == 1:
            return self.first[0].basis.text
        return "; ".join(f"{text} for {name}" for name, text in texts.items())

    def widening(self, *names: str) -> float:
        """Return the factor on the standard error of a difference in how some models rank rows.

        In cross-validation each row also trains the models that judge the others. Where one model
        ties a pair, the other can order it by noise at no cost, and two rows in different folds
        then count twice, once in each role. By our own rule the variance grows with the share of
        tied pairs, to double at a half. The Brier score charges for noise, and needs no factor.
        """
        parts = [self.sets[name][0] for name in names]
        if not any(part.basis.rows == "training" and part.basis.held_out for part in parts):
            return 1.0
        return min(1 + 2 * max(part.evaluation.tied_share() for part in parts), 2) ** 0.5

    def each(self) -> "list[Panel]":
        """Return the panel of each target."""
        return [
            Panel(
                {n: [part.each[j] for part in sets] for n, sets in self.sets.items()},
                one,
                self.imputed,
            )
            for j, one in enumerate(self.question.each())
        ]

    def row_lines(self) -> list[str]:
        """Describe the rows of a single target, and their weights."""
        return row_lines(Assessment(self.first, Grouping(), False))


def predict_together(
    models: Mapping[str, Any],
    data: Any,
    outcome: str | None = None,
    tau: Any = None,
    cause: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    **options: Any,
) -> Panel:
    """Predict the rows that every model can: those of `data`, or else held-out training rows."""
    if unknown := set(options) - {"censoring", "augment", "weights", "cluster"}:
        raise SettingError(f"There is no argument {listing(sorted(unknown))} here.")
    fits = {name: inside(model) for name, model in models.items() if isinstance(model, Fit)}
    given_here = {"tau": tau, "cause": cause, "id": id, "landmarks": landmarks}
    if (outcome is None) == (not fits) or (
        fits and any(v is not None for v in given_here.values())
    ):
        raise SettingError(
            'Give outcome="Surv(time, event)" and tau= when all the models are outside scores, '
            "and only then: fits bring their own."
        )
    if fits:
        check_one_question(fits)
    scope = callers_scope()
    source = shared_source(fits) if data is None and fits else Source.read(data)
    _check_sampling(fits, options)
    question = next(iter(fits.values())).question if fits else Question.read(tau, cause)
    count = len(question.targets)
    outside = _OutsideScores(source, bool(question.landmarks) or landmarks is not None)
    scores = {n: outside.formula(n, m, count) for n, m in models.items() if n not in fits}
    formulas = [*(f for fit in fits.values() for f in fit.procedure.formulas), *scores.values()]
    if fits:
        plan = shared_plan(fits, formulas)
    else:
        bound, question, _ = read_call(f"{outcome} ~ 1", source, scope, **given_here)
        check_rising(tau, question)
        formulas, plan = [bound, *formulas], CensoringPlan.automatic(formulas)
    question, plan = carry_over(source, question, plan, formulas, scope, **options)

    sets: dict[str, list[Predictions]] = {name: [] for name in models}
    refitted = [fit.recipe.plan for fit in fits.values() if data is None]
    samples = read_samples(source, formulas, question, plan, *refitted)
    for number, sample in enumerate(samples[:1] if data is None else samples):
        working = WorkingModels(outside.placed(sample), plan, question.horizon, formulas)
        frame = working.sample.frame
        given = {name: read_scores(score, frame, count) for name, score in scores.items()}
        if data is None:
            found = _held_out(fits, given, source, working)
        else:
            found = {name: fit.predictions(working, number) for name, fit in fits.items()}
            seen = any(part.basis.rows != "new" for part in found.values())
            basis = _AS_GIVEN if seen else NEW_DATA
            found |= {n: Predictions(r, question.targets, working, basis) for n, r in given.items()}
            judging = working.judging(part.risks for part in found.values())
            found = {name: replace(part, working=judging) for name, part in found.items()}
        for name, part in found.items():
            sets[name].append(part)
    in_use = as_in_use(source, formulas, list(sets.values()))
    return Panel(dict(zip(sets, in_use, strict=True)), question)


@dataclass
class _OutsideScores:
    """Makes columns of `source` from scores that are no fits.

    A score for each subject at each landmark has no row in a table of visits. Its column holds
    zeros until the rows are stacked, and the score waits in `stacked`.
    """

    source: Source
    has_landmarks: bool
    stacked: dict[str, pd.Series] = field(default_factory=dict)

    def formula(self, name: str, score: Any, count: int) -> Formula:
        """Return the formula of an outside score: a column for each of `count` targets."""
        if isinstance(score, pd.DataFrame):
            parts = [column for _, column in score.items()]
        elif isinstance(score, list | tuple) and all(isinstance(part, str) for part in score):
            parts = list(score)
        else:
            parts = list(np.transpose(score)) if np.ndim(score) == 2 else [score]
        if len(parts) != count or not (isinstance(parts[0], str) or np.ndim(parts[0]) == 1):
            each = (
                "a column's name or one score for each row"
                if count == 1
                else f"{count} columns of scores"
            )
            raise SettingError(f"{name} must be a fit, or {each}; got {type(score).__name__}.")
        labels = [f"score {name}" + (f" {j + 1}" if count > 1 else "") for j in range(count)]
        columns = [self._column(part, label) for part, label in zip(parts, labels, strict=True)]
        return Formula(f"~ {' + '.join(map(quote, columns))}", tuple(columns))

    def _column(self, score: Any, label: str) -> str:
        visits = self.source.frames[0].index
        if not self.has_landmarks or isinstance(score, str):
            return self.source.column(score, label) or ""
        if not (isinstance(score, pd.Series) and score.index.names[1:] == [LANDMARK]):
            try:
                return self.source.column(score, label) or ""
            except (DataError, SettingError):
                raise SettingError(
                    f"The {len(score):,} values of {label} do not match the {len(visits):,} rows "
                    "of the data. Give one for each row, or a Series whose index has two levels, "
                    f"the subject and {LANDMARK!r}, as that of predict() does."
                ) from None
        if not score.index.is_unique:
            twice = score.index[score.index.duplicated()].tolist()[0]
            raise DataError(f"{label} has several values for {twice}. Keep one.")
        if not is_numeric_dtype(score):
            raise DataError(f"{label} must be numbers; got {score.dtype}. Convert it.")
        name = self.source.column(np.zeros(len(visits)), label) or ""
        self.stacked[name] = score
        return name

    def placed(self, sample: Sample) -> Sample:
        """Give a sample the scores that waited, and count out the rows that have none."""
        for name, score in self.stacked.items():
            frame = sample.frame
            values = score.reindex(frame.labels).to_numpy(float, na_value=np.nan)
            if np.isnan(values).all():
                raise DataError(
                    f"{name[1:-1]} has no value for any subject and landmark of the data, such as "
                    f"{frame.labels[:1].tolist()[0]}. Index it by those."
                )
            sample = replace(sample, frame=replace(frame, columns=frame.columns | {name: values}))
            sample = sample.without(np.isnan(values), f"missing {name}")
        return sample


def _held_out(
    fits: Mapping[str, Fitted], scores: dict[str, Floats], source: Source, working: WorkingModels
) -> dict[str, Predictions]:
    procedures = [f.procedure.with_plan(f.runs[0].working.censoring.plan) for f in fits.values()]
    resampler = Resampler.behind(source, working, procedures)
    folds = resampler.folds(_FOLDS, seed=0)
    risks, failures = resampler.held_out(procedures, [folds], Jobs(progress=True))
    for note in failure_notes(failures, _FOLDS * len(fits), "folds"):
        warn(note)
    basis = f"{_FOLDS}-fold cross-validated predictions"
    judged = resampler.judged(np.array([*risks[:, 0], *scores.values()]), folds, basis)
    found = dict(zip([*fits, *scores], judged, strict=True))
    return found | {name: replace(found[name], basis=_AS_GIVEN) for name in scores}
