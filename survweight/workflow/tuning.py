"""Choosing a learner's settings by cross-validation."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from survweight.base.checks import check_choice, check_flag
from survweight.base.tags import saved
from survweight.censoring.plan import CensoringPlan
from survweight.data.sample import Sample
from survweight.errors import FitError, SettingError
from survweight.learners.tuning import TuningPath, cautious_choice
from survweight.metrics.evaluation import Grouping
from survweight.model.arguments import read_samples
from survweight.model.fit import Fit, inside
from survweight.model.fitted import Fitted
from survweight.model.recipe import Procedure, Recipe, Run
from survweight.model.summaries.predictions import Predictions
from survweight.workflow.folds import Jobs, Resampler, failure_notes

CRITERIA = {"brier": "Brier score", "c": "Harrell's C", "k": "K-calibration"}
_MOST_CANDIDATES = 1_000


@saved("tuning")
@dataclass(frozen=True)
class Tuning(Procedure):
    """The `Procedure` that tries every combination in `grid`, and fits the best.

    `recipe` holds the settings last chosen, and `tuning` the scores behind that choice.
    """

    recipe: Recipe
    grid: dict[str, tuple[Any, ...]]
    by: str
    folds: int
    one_se: bool
    seed: int
    tuning: TuningPath | None = None

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        """The chosen recipe."""
        return (self.recipe,)

    @property
    def title(self) -> str:
        """The kind of model, and the settings chosen."""
        assert self.tuning is not None
        best = self.tuning.chosen
        chosen = ", ".join(f"{name} = {self.tuning[name][best]}" for name in self.grid)
        return f"{self.recipe.title}, tuned to {chosen}"

    def with_plan(self, plan: CensoringPlan) -> Self:
        """Return it with another censoring model."""
        return replace(self, recipe=self.recipe.with_plan(plan))

    def run(self, sample: Sample, inference: bool = True) -> Run:
        """Tune on the sample, and fit to it."""
        resampler = Resampler.within(sample, self)
        return self.chosen(resampler, Jobs())[0].recipe.run(sample, inference)

    def chosen(self, resampler: Resampler, jobs: Jobs) -> tuple[Self, list[str]]:
        """Return it with the best settings for these rows, and notes on any failed folds."""
        combinations = list(itertools.product(*self.grid.values()))
        settings = [dict(zip(self.grid, values, strict=True)) for values in combinations]
        recipes = [
            replace(self.recipe, learner=self.recipe.learner.with_settings(s)) for s in settings
        ]
        candidates: list[Procedure] = list(recipes)
        folds = resampler.folds(self.folds, self.seed)
        risks, failures = resampler.held_out(candidates, [folds], jobs)
        usable = ~np.isnan(risks[:, 0]).all(axis=(1, 2))
        judged = resampler.judged(risks[usable, 0], folds, "")
        score, se, spread = np.full((3, len(recipes)), np.nan)
        score[usable], se[usable] = np.transpose([self._score(own) for own in judged])
        spread[usable] = [own.risks.var(axis=0).sum() for own in judged]
        if np.isnan(score).all():
            raise FitError(f"The {CRITERIA[self.by]} of no setting can be computed. Tune by Brier.")

        loss = -score if self.by == "c" else score
        best = int(np.nanargmin(loss))
        if self.one_se:
            best = cautious_choice(loss, se[best], spread)
        path = dict(zip(self.grid, zip(*combinations, strict=True), strict=True))
        notes = failure_notes(failures, len(recipes) * self.folds, "tuning folds")
        return replace(
            self, recipe=recipes[best], tuning=TuningPath(path, score, best, CRITERIA[self.by], se)
        ), notes

    def _score(self, predictions: Predictions) -> tuple[float, float]:
        """Return the criterion and its standard error, each averaged over the targets."""
        evaluations = [part.evaluation for part in predictions.each]
        if self.by == "k":
            tests = [evaluation.test("k_calibration", Grouping()) for evaluation in evaluations]
            pairs = [(test.statistic, math.sqrt(2 * test.df)) for test in tests]
        else:
            estimates = [
                e.estimate("harrell_c" if self.by == "c" else "brier") for e in evaluations
            ]
            pairs = [(estimate.estimate, estimate.se) for estimate in estimates]
        score, se = np.mean(pairs, axis=0)
        return score, se

    def method(self) -> str:
        """Describe the tuning for a paper."""
        count = math.prod(map(len, self.grid.values()))
        rule = " and the one-standard-error rule" if self.one_se else ""
        return (
            f"The setting(s) {', '.join(self.grid)} were chosen from {count} "
            f"candidates by the {self.folds}-fold cross-validated {CRITERIA[self.by]}{rule}."
        )


def tune(
    fit: Fit,
    grid: Mapping[str, Any],
    *,
    by: str = "brier",
    folds: int = 5,
    one_se: bool = False,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Fit:
    """Refit a model with the settings that do best in cross-validation.

    Resampling the result repeats the tuning in every resample.

    Parameters
    ----------
    fit : Fit
    grid : dict
        For each setting, the values to try. Every combination is tried.
    by : {"brier", "c", "k"}
        The weighted Brier score, Harrell's C or K-calibration; with several targets, its mean.
    folds : int
    one_se : bool
        Among settings within one standard error of the best, take the most cautious: the one
        whose held-out risks vary least.
    seed, n_jobs, progress
        As in `cross_validate`.

    Returns
    -------
    Fit
        Its `tuning` lists every candidate's `score` and `se`, and which was `chosen`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> tree = sw.ipcw_tree("Surv(time, event) ~ age + sbp", cohort, tau=5)
    >>> list(sw.tune(tree, {"min_leaf": [50, 100, 200]}).tuning.columns)
    ['min_leaf', 'score', 'se', 'chosen']
    """
    check_choice("by", by, CRITERIA)
    check_flag("one_se", one_se)
    fitted = inside(fit)
    if fitted.procedure.is_adjusted:
        raise SettingError("Tune the original fit, and recalibrate the result.")
    if len(fitted.procedure.recipes) > 1:
        raise SettingError("A stack has no settings. Tune its members, and stack the results.")
    procedure = Tuning(fitted.recipe, _checked_grid(grid), by, folds, one_se, seed)
    source, recipe = fitted.source.copy(), fitted.recipe
    resampler = Resampler.behind(source, fitted.runs[0].working, [recipe])
    procedure, notes = procedure.chosen(resampler, Jobs(n_jobs, progress))
    samples = read_samples(source, [recipe.formula], recipe.question, recipe.plan)
    return Fit(Fitted.from_runs(procedure, source, procedure.recipe.runs(samples), notes))


def _checked_grid(grid: object) -> dict[str, tuple[Any, ...]]:
    lists = (list, tuple, range, np.ndarray)
    if not (
        isinstance(grid, Mapping)
        and grid
        and all(isinstance(v, lists) and len(v) for v in grid.values())
    ):
        raise SettingError(
            f'grid must give a list for each setting, such as {{"min_leaf": [50, 100]}}; '
            f"got {grid!r}."
        )
    if (count := math.prod(map(len, grid.values()))) > _MOST_CANDIDATES:
        raise SettingError(
            f"grid has {count:,} combinations, and the limit is {_MOST_CANDIDATES:,}. Try fewer."
        )
    return {
        name: tuple(value.item() if isinstance(value, np.generic) else value for value in values)
        for name, values in grid.items()
    }
