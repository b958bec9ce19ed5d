"""Fitting an ensemble: its members, their held-out risks and their shares.

With the mean products E of the members' held-out errors, the shares a >= 0 sum to 1 and minimise

    a' E a + B |a - equal shares|^2 / (n s^2)

The first part is the Brier score of the average, as in `stacking`. The second is a normal prior of
standard deviation s on each share, where B is the members' mean Brier score and n the effective
number of subjects.

With few events, fixed shares predict as well, and then nothing need be cross-validated
until a summary is asked for. So those are kept, unless the trees do better on rows that they never
saw than any other member does on its own training rows. The prior and this rule are our own.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from survweight.base.checks import check_integer
from survweight.base.parallel import progress_bar, serial_blas
from survweight.base.tags import saved
from survweight.censoring.working import WorkingModels
from survweight.data.question import Question
from survweight.data.sample import Sample
from survweight.errors import FitError, SurvweightError
from survweight.model.recipe import Composite, HeldOut, Recipe, Run
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.logistic import outcome_worth
from survweight.workflow.ensemble.library import EVENTS_FOR_SHARES, fixed_shares, library
from survweight.workflow.ensemble.model import EnsembleModel
from survweight.workflow.folds import Jobs, Resampler
from survweight.workflow.stacking import error_products, least_on_simplex

_SHARE_SD = 0.15
_MANY_ROWS = 20_000
_BASIS = "held-out predictions"


@saved("ensemble")
@dataclass(frozen=True, kw_only=True)
class Ensemble(Composite):
    """An average of Cox regression, a GAM, naive Bayes, a forest and boosting.

    Which of them take part depends on the number of events for each column.

    Parameters
    ----------
    folds : int, optional
        In which the regressions are cross-validated: by default 5, or 3 from 20,000 rows.
    seed : int
        Fixes the folds and the trees.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(2_000)
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sbp", cohort, sw.Ensemble(), tau=5)
    >>> list(fit.model.members)
    ['Cox', 'plain Cox', 'GAM', 'forest', 'boosting']
    """

    folds: int | None = None
    seed: int = 0

    title: ClassVar[str] = "Ensemble"
    special_terms: ClassVar[frozenset[str]] = frozenset({"smooth"})

    def __post_init__(self) -> None:
        if self.folds is not None:
            check_integer("folds", self.folds, 2, 50)
        check_integer("seed", self.seed, 0)

    def run(self, recipe: Recipe, working: WorkingModels) -> Run:
        """Fit the members that suit the rows, and share out the risk among them."""
        sample, question = working.sample, recipe.question
        with serial_blas():
            working.fit()
        events = _events(sample, question)
        recipes, reserved = library(recipe, sample, events, self.seed)
        resampler = Resampler(sample, working, question)
        usual = min(5 if len(sample) < _MANY_ROWS else 3, resampler.units)
        folds = resampler.folds(self.folds or usual, self.seed)
        runs, notes = _fit_members(recipes, working)
        fitted = [recipes[name] for name in runs]
        risks = _MemberRisks(fitted, list(runs.values()), resampler, folds)

        estimated = events >= EVENTS_FOR_SHARES or risks.trees_are_far_ahead()
        shares = risks.shares() if estimated else fixed_shares(runs, reserved)
        members = {name: run.risk_model for name, run in runs.items()}
        return Run(
            EnsembleModel(members, shares, risks.brier_scores, estimated),
            working,
            runs[next(reversed(runs))].weights,
            HeldOut(partial(risks.average, shares), _BASIS, folds),
            tuple(notes),
        )


def _units(sample: Sample, rows: Flags) -> int:
    """Count some rows, or the clusters that they belong to."""
    return int(rows.sum()) if sample.groups is None else len(np.unique(sample.groups[rows]))


def _events(sample: Sample, question: Question) -> int:
    """Count the independent events, or non-events if fewer, of the target that has the most."""
    follow_up, counts = sample.follow_up, []
    for target in question.targets:
        event = follow_up.event(target)
        sides = (event, ~event & ~follow_up.unknown(target.tau))
        counts.append(min(_units(sample, side) for side in sides))
    return max(counts)


def _fit_members(
    recipes: dict[str, Recipe], working: WorkingModels
) -> tuple[dict[str, Run], list[str]]:
    """Return the runs of those that could be fitted, and what the user must be told."""
    runs, notes, errors = {}, [], []
    with progress_bar("Ensemble", len(recipes)) as bar:
        for name, recipe in recipes.items():
            bar.set_postfix_str(name, refresh=False)
            try:
                runs[name] = _converged_run(recipe, working)
            except FitError as error:
                errors.append(error)
                notes.append(f"The ensemble's {name} could not be fitted, and is left out. {error}")
            bar.update()
    if not runs:
        raise errors[-1]
    return runs, notes


def _converged_run(recipe: Recipe, working: WorkingModels) -> Run:
    run = recipe.run(working.sample, inference=False, shared=working)
    if not run.converged:
        raise FitError("It did not converge.")
    return run


@dataclass(frozen=True, eq=False)
class _MemberRisks:
    """The members' risks for rows that they did not learn from, made when first needed."""

    recipes: list[Recipe]
    runs: list[Run]
    resampler: Resampler
    folds: Integers

    @cached_property
    def _risks(self) -> Floats:
        """By member, row and target. A member with held-out risks of its own is not refitted."""
        working, folds = self.resampler.working, self.folds
        risks = np.full((len(self.runs), len(folds), len(self.resampler.question.targets)), np.nan)
        for own, run in zip(risks, self.runs, strict=True):
            if run.held_out is not None:
                own[:] = run.held_out.risks()
        if refitted := [j for j, run in enumerate(self.runs) if run.held_out is None]:
            recipes = [self.recipes[j] for j in refitted]
            tasks = [(recipes, working, folds == fold) for fold in np.unique(folds)]
            results = Jobs(progress=True).map(_predict_fold, tasks, len(folds), "Cross-validating")
            for (_, _, rows), result in zip(tasks, results, strict=True):
                risks[np.ix_(refitted, rows)] = result
        return risks

    @cached_property
    def _filled(self) -> Floats:
        """Where a member has no risk, as for a level that its fold lacked, the others' mean."""
        risks = np.ma.masked_invalid(self._risks)
        return np.where(risks.mask, risks.mean(axis=0).filled(risks.mean(axis=(0, 1))), risks.data)

    @cached_property
    def _errors(self) -> list[tuple[Floats, Floats]]:
        """For each target, E and the Brier scores."""
        judged = self.resampler.judged(self._filled, self.folds, _BASIS)
        return [error_products(parts) for parts in zip(*(own.each for own in judged), strict=True)]

    def trees_are_far_ahead(self) -> bool:
        """Whether some held-out risks beat the apparent ones of every member that has none."""
        working = self.resampler.working
        responses = [working.response(target) for target in self.resampler.question.targets]

        def loss(risks: Floats) -> float:
            return sum(r.w @ (r.y - risk) ** 2 for r, risk in zip(responses, risks.T, strict=True))

        frame = working.sample.frame
        held_out = [loss(run.held_out.risks()) for run in self.runs if run.held_out]
        apparent = [loss(run.risk_model.risks(frame)) for run in self.runs if not run.held_out]
        return min(held_out, default=np.inf) < min(apparent, default=-np.inf)

    def brier_scores(self) -> Floats:
        """Return those of each target and member; NaN for one that failed in a whole fold."""
        absent = np.isnan(self._risks.sum(axis=2))
        failed = np.any([absent[:, self.folds == k].all(axis=1) for k in np.unique(self.folds)], 0)
        return np.where(failed, np.nan, [scores for _, scores in self._errors])

    def shares(self) -> Floats:
        """Return the shares that minimise the penalised score."""
        products, scores = (np.mean(part, axis=0) for part in zip(*self._errors, strict=True))
        response = self.resampler.working.response(self.resampler.question.targets[-1])
        subjects = self.resampler.units * response.w.mean() * outcome_worth(response.y, response.w)
        # Among shares that sum to 1, |a - equal shares|^2 is |a|^2 less a constant.
        pull = scores.mean() / (subjects * _SHARE_SD**2)
        return least_on_simplex(products + pull * np.eye(len(products)))

    def average(self, shares: Floats) -> Floats:
        """Return the ensemble's own held-out risks."""
        return np.tensordot(shares, self._filled, 1).clip(0, 1)


def _predict_fold(recipes: list[Recipe], whole: WorkingModels, held: Flags) -> Floats:
    """Refit some members and their working models without the `held` rows, and predict those."""
    working = whole.on(whole.sample.take(np.flatnonzero(~held)))
    test = whole.sample.frame.take(np.flatnonzero(held))
    risks = np.full((len(recipes), len(test), len(recipes[0].question.targets)), np.nan)
    with suppress(SurvweightError):
        working.fit()
        for own, recipe in zip(risks, recipes, strict=True):
            with suppress(SurvweightError):
                own[:] = _converged_run(recipe, working).risk_model.risks(test, strict=False)
    return risks
