"""A convex combination of models, weighted by their held-out predictions.

The shares a >= 0, which sum to 1, minimise the cross-validated Brier score of the average (Breiman,
Mach Learn 1996, 24:49; van der Laan, Polley and Hubbard, Stat Appl Genet Mol Biol 2007, 6:25).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import scipy

from survweight.base.tags import saved
from survweight.censoring.plan import CensoringPlan
from survweight.data.question import Question
from survweight.data.sample import Sample
from survweight.errors import FitError, SettingError
from survweight.model.arguments import read_samples
from survweight.model.fit import Fit, inside
from survweight.model.fitted import Fitted
from survweight.model.recipe import HeldOut, Procedure, Recipe, Run
from survweight.model.risk_models import Stack
from survweight.model.summaries.predictions import Predictions
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import weighted_gram
from survweight.workflow.folds import Jobs, Resampler, failure_notes
from survweight.workflow.together import check_one_question, named, shared_plan, shared_source


@saved("stacking")
@dataclass(frozen=True)
class Stacking(Procedure):
    """The `Procedure` that cross-validates its members, and fits and averages them."""

    members: dict[str, Procedure]
    folds: int
    seed: int

    @property
    def title(self) -> str:
        """The kind of model."""
        return "Stack"

    @property
    def memorises(self) -> bool:
        """True: copies of a row would mislead its inner cross-validation."""
        return True

    @property
    def asked(self) -> Question:
        """What every member predicts."""
        return next(iter(self.members.values())).asked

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
        return self.runs(Resampler.within(sample, self), [sample], Jobs())[0]

    def runs(self, resampler: Resampler, samples: list[Sample], jobs: Jobs) -> list[Run]:
        """Find the shares once, and fit the members to each completed sample."""
        members, folds = list(self.members.values()), resampler.folds(self.folds, self.seed)
        risks, failures = resampler.held_out(members, [folds], jobs)
        for name, risk in zip(self.members, risks[:, 0], strict=True):
            if np.isnan(risk).all():
                raise FitError(f"{name} failed in every fold. Leave it out. {failures[0]}")
        basis = f"{self.folds}-fold cross-validated predictions"
        judged = resampler.judged(risks[:, 0], folds, basis)
        errors, brier = error_products(judged)
        shares = least_on_simplex(errors)

        notes = failure_notes(failures, len(members) * self.folds, "stacking folds")
        averaged = np.tensordot(shares, risks[:, 0], 1)
        if (gaps := np.isnan(averaged).any(axis=1)).any():
            averaged[gaps] = averaged[~gaps].mean(axis=0)
            notes.append(
                f"{gaps.sum():,} row(s) had no held-out risk, and are judged by the mean risk."
            )
        held_out = HeldOut(partial(np.copy, averaged), basis, folds, refilled=True)
        resolved, runs = self.with_plan(resampler.working.censoring.plan), []
        for number, sample in enumerate(samples):
            parts = {name: m.run(sample, inference=False) for name, m in resolved.members.items()}
            stack = Stack({name: part.risk_model for name, part in parts.items()}, shares, brier)
            own = (f"{name}: {note}" for name, part in parts.items() for note in part.notes)
            working = resampler.working.on(sample) if number else resampler.working
            weights = next(iter(parts.values())).weights
            runs.append(Run(stack, working, weights, held_out, (*notes, *own)))
        return runs


def error_products(judged: Sequence[Predictions]) -> tuple[Floats, Floats]:
    """Return the mean product of each two members' errors, and each one's Brier score."""
    products, constant = np.zeros((len(judged),) * 2), 0.0
    for parts in zip(*(member.each for member in judged), strict=True):
        response = parts[0].evaluation.response
        errors = np.hstack([part.risks for part in parts]) - response.y[:, None]
        share = response.w / response.w.sum() / len(judged[0].targets)
        products += weighted_gram(errors, share)
        constant += share @ (response.y * (1 - response.y))  # 0 unless y is augmented
    return products, products.diagonal() + constant


def least_on_simplex(gram: Floats) -> Floats:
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
    fitted = {name: inside(fit) for name, fit in named(fits).items()}
    if len(fitted) < 2:
        raise SettingError(f"A stack needs at least two fits; got {len(fitted)}.")
    check_one_question(fitted)
    source = shared_source(fitted)
    procedure = Stacking({name: fit.procedure for name, fit in fitted.items()}, folds, seed)
    plan = shared_plan(fitted, procedure.formulas)
    procedure = procedure.with_plan(plan)
    samples = read_samples(source, procedure.formulas, procedure.asked, plan)
    resampler = Resampler.behind(source, procedure.working_models(samples[0]), [procedure])
    runs = procedure.runs(resampler, samples, Jobs(n_jobs, progress))
    return Fit(Fitted.from_runs(procedure, source, runs))
