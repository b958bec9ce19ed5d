"""A convex combination of models, weighted by their held-out predictions."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import scipy

from survweight.base.tags import saved
from survweight.censoring.choice import CensoringPlan, LazyWeighting
from survweight.data.sample import Sample
from survweight.errors import FitError, SettingError
from survweight.model.fit import Fit
from survweight.model.recipe import Procedure, Recipe, Run, formulas_of
from survweight.model.risk_models import Stack
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import weighted_gram
from survweight.workflow.folds import Jobs, Population, check_fit, failure_notes
from survweight.workflow.together import check_one_question, named, shared_plan, shared_source


@saved("stacking")
@dataclass(frozen=True)
class Stacking:
    """The `Procedure` that cross-validates its members, and fits and averages them."""

    members: dict[str, Procedure]
    folds: int
    seed: int

    title: ClassVar[str] = "Stack"
    memorises: ClassVar[bool] = True

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        """The members' learners."""
        return tuple(recipe for member in self.members.values() for recipe in member.recipes)

    def with_plan(self, plan: CensoringPlan) -> Self:
        """Return it with another censoring model."""
        members = {name: member.with_plan(plan) for name, member in self.members.items()}
        return replace(self, members=members)

    def run(self, sample: Sample, inference: bool = True) -> Run:
        """Find the shares on the sample, and fit the members to it."""
        population = Population(sample, LazyWeighting(sample, self.recipes[0].plan))
        return self.runs(population, [sample], Jobs())[0]

    def runs(self, population: Population, samples: list[Sample], jobs: Jobs) -> list[Run]:
        """Find the shares once, and fit the members to each completed sample."""
        members, partition = list(self.members.values()), population.folds(self.folds, self.seed)
        risks, failures = population.held_out(members, [partition], jobs)
        for name, risk in zip(self.members, risks[:, 0], strict=True):
            if np.isnan(risk).all():
                raise FitError(f"{name} failed in every fold. Leave it out. {failures[0]}")
        judged, weighting = population.judged(risks[:, 0])
        w, y = weighting.weights().total, weighting.sample.subjects.outcome.event
        errors = weighted_gram(np.ascontiguousarray((judged - y).T), w / w.sum())
        shares = _least_on_simplex(errors)

        notes = failure_notes(failures, len(members) * self.folds, "stacking folds")
        held_out = shares @ risks[:, 0]
        if gaps := int(np.isnan(held_out).sum()):
            held_out = np.nan_to_num(held_out, nan=float(w @ y / w.sum()))
            notes.append(f"{gaps:,} row(s) had no held-out risk, and are judged by the mean risk.")
        resolved = self.with_plan(population.weighting.result.plan)
        runs: list[Run] = []
        for sample in samples:
            parts = {name: m.run(sample, inference=False) for name, m in resolved.members.items()}
            stack = Stack(
                {n: p.predictor for n, p in parts.items()}, shares, errors.diagonal().copy()
            )
            own = (f"{name}: {note}" for name, part in parts.items() for note in part.notes)
            first = next(iter(parts.values())).weighting
            shared = first if runs else population.weighting.result
            basis = f"{self.folds}-fold cross-validated predictions"
            given = partial(np.copy, held_out)
            runs.append(
                Run(stack, sample, shared, shared.weights.ipc, given, basis, (*notes, *own))
            )
        return runs


def _least_on_simplex(gram: Floats) -> Floats:
    """Minimise a' gram a over a >= 0 that sum to 1.

    The form is homogeneous, so the minimum with the sum merely pulled toward 1 is in the same
    direction, and that is a non-negative least squares problem.
    """
    values, vectors = np.linalg.eigh(gram / gram.diagonal().max())
    root = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T
    matrix = np.vstack([root, np.ones(len(gram))])
    shares = scipy.optimize.nnls(matrix, np.r_[np.zeros(len(gram)), 1.0])[0]
    return shares / shares.sum()


def stack(
    fits: Any, *, folds: int = 5, seed: int = 0, n_jobs: int | None = None, progress: bool = True
) -> Fit:
    """Average several models, with the shares that minimise the cross-validated Brier score.

    Parameters
    ----------
    fits : dict or list of Fit
        Fitted to the same data. They are fitted again to the rows that all of them can use,
        under one censoring model.
    folds : int
    seed, n_jobs, progress
        As in `cross_validate`.

    Returns
    -------
    Fit
        ``fit.model.shares`` holds the shares.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> formula = "Surv(time, event) ~ age + sbp + sex"
    >>> glm, tree = sw.ipcw_glm(formula, cohort, tau=5), sw.ipcw_tree(formula, cohort, tau=5)
    >>> print(f"{sw.stack({'glm': glm, 'tree': tree}).model.shares.sum():.6f}")
    1.000000
    """
    fits = {name: check_fit(fit) for name, fit in named(fits).items()}
    if len(fits) < 2:
        raise SettingError(f"A stack needs at least two fits; got {len(fits)}.")
    check_one_question(fits)
    source, members = shared_source(fits), {name: fit.procedure for name, fit in fits.items()}
    formulas = formulas_of(*members.values())
    plan = shared_plan(fits, formulas)
    procedure = Stacking(members, folds, seed).with_plan(plan)
    samples = source.samples(formulas, procedure.recipes[0].question, plan)
    population = Population.behind(source, LazyWeighting(samples[0], plan), [procedure])
    runs = procedure.runs(population, samples, Jobs(n_jobs, progress))
    return Fit.from_runs(procedure, source, runs)
