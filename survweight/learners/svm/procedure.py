"""From a formulation and a grid to a calibrated model: tune, solve, then scale the scores.

The curve from scores to risks is fitted to out-of-fold scores (Platt 1999). Centring each fold's
scores, and shrinking the slope for the luck of tuning, are our own rules; see `_platt` and
`GridChoice`.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from survweight.errors import DataError, FitError
from survweight.learners.base import Trained, TrainingSet
from survweight.learners.coordinates import Coordinates
from survweight.learners.svm import tuning
from survweight.learners.svm.dual import Dual
from survweight.learners.svm.kernel import MANY_POINTS, SVMKernel
from survweight.learners.svm.model import SVMModel, kernel_sum
from survweight.learners.svm.platt import Platt
from survweight.learners.svm.problem import MarginProblem, rounded
from survweight.learners.svm.solver import Solver
from survweight.learners.svm.tuning import FOLDS, MOST_TUNING_ROWS, GridChoice, SVMGrid
from survweight.numerics.arrays import Flags, Floats, Integers

_ROUNDING = 1e-10  # of a score, relative to the summed sizes of its coefficients


@dataclass(frozen=True)
class SVMFitter:
    """Everything that one fit works from."""

    training: TrainingSet
    coordinates: Coordinates
    problem: MarginProblem
    grid: SVMGrid
    folds: Integers
    solver: Solver

    def run(self, seed: int) -> Trained:
        """Return the model, with out-of-fold risks for its training summary."""
        choice, tuned_by = self._tune(seed)
        kernel, cost = self.grid[choice.best]
        whole = self.problem.dual(cost)
        parts = self._solve_folds(choice.best, whole)
        converged = whole.is_optimal(self.solver.tolerance)
        platt = self._platt(parts, choice.shrinkage).centred_at(self._mean_score(whole, parts))
        model = SVMModel(
            self.problem.formulation.name,
            self.coordinates,
            kernel,
            cost,
            *self._expansion(kernel, whole),
            platt,
            whole.iterations,
            whole.violation(),
            whole.duality_gap(),
            None if choice.scores is None else self.grid.record(choice.scores, choice.best),
            tuned_by,
            self._suits_single_precision(kernel, whole),
        )
        notes = []
        if not converged:
            notes.append(
                f"The SVM did not converge in {whole.iterations:,} iterations: its KKT violation "
                f"is {model.kkt_violation:.2g}. Lower the cost, or raise max_iterations."
            )
        elif self.solver.failed:
            notes.append(
                f"{self.solver.failed} of the {self.solver.solved} SVMs used for tuning and "
                "calibration did not converge. Lower the cost, or raise max_iterations."
            )
        nested = choice.scores is not None and self.training.validation is None
        basis = f"{'nested ' if nested else ''}{FOLDS}-fold cross-validated predictions"
        rows = TrainingSet(self.training.X, self.training.y, self.training.w, self.training.terms)
        held_out = partial(replace(self, training=rows)._held_out, choice, parts)  # this pickles
        return Trained(model, held_out, basis, tuple(notes), converged, folds=self.folds)

    def _held_out(self, choice: GridChoice, best_parts: list[Dual]) -> Floats:
        """Predict each fold from the others, with settings and a curve that they alone chose."""
        solved = {choice.best: best_parts}
        risk = np.empty(len(self.folds))
        for fold, point in enumerate(choice.for_fold):
            if point not in solved:
                solved[point] = self._solve_folds(point)
            rows, kernel, dual = self.folds == fold, self.grid[point][0], solved[point][fold]
            expansion = self._expansion(kernel, dual)
            score = kernel_sum(self.coordinates, kernel, *expansion, self.training.X[rows])
            platt = self._platt(solved[point], choice.shrinkage, ~rows)
            risk[rows] = platt.centred_at(self._mean(dual, rows)).risk(score)
        return risk

    def _tune(self, seed: int) -> tuple[GridChoice, str]:
        """Return the choice, and words for what it was made on."""
        if len(self.grid) == 1:
            return GridChoice(), ""
        problem, sample = self.problem, ""
        if len(problem.points) > MOST_TUNING_ROWS < np.count_nonzero(self.training.w):
            rows = tuning.thinned(self.training, seed)
            problem = MarginProblem.build(problem.formulation, rows, self.coordinates)
            sample = f", from a weighted sample of {MOST_TUNING_ROWS:,} rows"
        rule = "by AUC (one-standard-error rule)" if self.grid.one_se else "by AUC"
        validation = self.training.validation
        if validation is None:
            choice = tuning.tune_by_folds(problem, self.grid, self.folds, self.solver)
            return choice, f"{rule} in {FOLDS}-fold cross-validation{sample}"
        known = validation.w > 0
        y, w = validation.y[known], validation.w[known]
        if not (w @ y > 0 and w @ (1 - y) > 0):
            raise DataError(
                "validation needs both events and non-events. Leave it out to tune by "
                "cross-validation."
            )
        points = rounded(self.coordinates.points(validation.X[known]))
        choice = tuning.tune_by_validation(problem, self.grid, points, y, w, self.solver)
        return choice, f"{rule} on validation data{sample}"

    def _solve_folds(self, point: int, whole: Dual | None = None) -> list[Dual]:
        """Return the solution without each fold. `whole` is solved with their help."""
        kernel, cost = self.grid[point]
        parts = [self.problem.dual(cost, self.folds != fold) for fold in range(FOLDS)]
        self.solver.solve(self.problem.points, kernel, parts, whole)
        return parts

    def _platt(self, parts: list[Dual], shrinkage: float, rows: Flags | None = None) -> Platt:
        """Fit a curve to the marked rows' out-of-fold scores, each less the mean of its fold.

        The level of the scores can differ between folds by more than they vary within one.
        """
        problem = self.problem
        kept = slice(None) if rows is None else rows[problem.rows]
        variable, used = problem.variable[kept], problem.rows[kept]
        fold = self.folds[used]
        scores = problem.formulation.risk_sign * np.array([dual.fitted for dual in parts])
        centred = scores[fold, variable] - self._held_out_means(parts)[fold]
        y, w = self.training.y[used], self.training.w[used]
        # Coefficients are all 0 if the classes cancel at every point.
        least = min((parts[0].high - parts[0].low).sum(), 1.0)
        resolution = _ROUNDING * max(np.abs(parts[0].coef).sum(), least)
        return Platt.learn(centred, y, w, shrinkage, resolution)

    def _held_out_means(self, parts: list[Dual]) -> Floats:
        return np.array([self._mean(dual, self.folds == k) for k, dual in enumerate(parts)])

    def _mean_score(self, whole: Dual, parts: list[Dual]) -> float:
        """Estimate the mean score that the final model will give to new subjects.

        That of the folds' models is the first guess. But the mean on the training rows is known,
        and the folds show how far new subjects lie from it. With more rows that gap narrows.
        """
        outside = self._held_out_means(parts).mean()
        inside = np.mean([self._mean(dual, self.folds != k) for k, dual in enumerate(parts)])
        limits = self._mean(whole) + (outside - inside) * np.array([0.5, 1.0])
        return float(np.clip(outside, limits.min(), limits.max()))

    def _mean(self, dual: Dual, rows: Flags | None = None) -> float:
        mean = np.average(dual.fitted, weights=self.problem.weights(rows).sum(axis=0))
        return float(self.problem.formulation.risk_sign * mean)

    def _suits_single_precision(self, kernel: SVMKernel, dual: Dual) -> bool:
        """Say whether predicting in it would save time, and err by less than the solver may."""
        if np.count_nonzero(dual.coef) < MANY_POINTS:
            return False
        rounding = kernel.rounding(self.problem.points, dual.coef)
        return rounding < dual.allowance(self.solver.tolerance)

    def _expansion(self, kernel: SVMKernel, dual: Dual) -> tuple[Floats, Floats]:
        """Return the support vectors and their coefficients in the score."""
        used = dual.coef != 0
        support = self.problem.points[used]
        coef = self.problem.formulation.risk_sign * dual.coef[used]
        if kernel.name != "linear":
            return support, coef
        # The sum of the vectors gives the slopes, and the origin makes up the intercept.
        return np.array([coef @ support, np.zeros(support.shape[1])]), np.array([1, coef.sum() - 1])


def split(training: TrainingSet, seed: int) -> Integers:
    """Return the folds, each of which must hold events and non-events."""
    folds = training.folds(FOLDS, seed)
    for name, share in (("events", training.y), ("non-events", 1 - training.y)):
        present = (training.w > 0) & (share > 0)
        if len(np.unique(folds[present])) < FOLDS:
            found = f"the data have {np.count_nonzero(present):,}"
            if training.groups is not None:
                count = len(np.unique(training.groups[present]))
                found += f", in {count:,} cluster{'' if count == 1 else 's'}"
            raise FitError(
                f"An SVM is calibrated on {FOLDS} folds that each need {name}; {found}. "
                "Use more data, or logistic regression."
            )
    return folds
