"""Default grids, and the choice of sigma and cost by AUC.

    AUC = sum over i, j of w_i y_i w_j (1 - y_j) [s_i > s_j] / (sum(w y) sum(w (1 - y)))

for held-out scores s, with ties counting one half; y may be a fraction. Its standard error is that
of Hanley and McNeil (1982, Radiology 143:29). The grids are our own: they follow the distances
between rows and the total weight, so that one default suits any size and event rate.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import scipy

from survweight.base.parallel import progress_bar
from survweight.learners.base import TrainingSet
from survweight.learners.svm.dual import Dual
from survweight.learners.svm.kernel import SVMKernel
from survweight.learners.svm.problem import MarginProblem
from survweight.learners.svm.solver import Solver
from survweight.learners.tuning import TuningPath, cautious_choice
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.ranks import weighted_auc

FOLDS = 3
MOST_TUNING_ROWS = 25_000

_SIGMA_COUNT = 10
# The bounds of the non-events, summed. Two classes cancel most of each other's pull, so a
# margin between them needs more behind it.
_ONE_CLASS_TOTALS = (3.0, 30.0, 300.0)
_TWO_CLASS_TOTALS = (20.0, 200.0, 2000.0, 20000.0)


@dataclass(frozen=True)
class SVMGrid:
    """Every pairing of a kernel with a cost, both rising, numbered kernel by kernel."""

    kernels: tuple[SVMKernel, ...]
    costs: tuple[float, ...]
    one_se: bool

    def __len__(self) -> int:
        return len(self.kernels) * len(self.costs)

    def __getitem__(self, point: int) -> tuple[SVMKernel, float]:
        return self.kernels[point // len(self.costs)], self.costs[point % len(self.costs)]

    def pick(self, scores: Floats, events: float) -> int:
        """Return the best point, or the best at the lowest cost within a standard error of it."""
        top = scores.max()
        margin = _standard_error(top, events) if self.one_se else 0.0
        table = scores.reshape(-1, len(self.costs))
        cost = cautious_choice(-table.max(axis=0), margin)
        return int(table[:, cost].argmax() * len(self.costs) + cost)

    def record(self, scores: Floats, chosen: int) -> TuningPath:
        """Return the grid with its scores, as a model keeps it."""
        sigmas = np.repeat([kernel.sigma for kernel in self.kernels], len(self.costs))
        settings = {"sigma": sigmas, "cost": np.tile(self.costs, len(self.kernels))}
        return TuningPath(settings, scores, chosen, "AUC")


@dataclass(frozen=True)
class GridChoice:
    """The outcome of tuning.

    Attributes
    ----------
    best
        The point of the grid to use.
    for_fold
        For each fold, a point that was chosen without the outcomes of that fold.
    scores
        The AUC at each point.
    shrinkage
        The share of the best point's lead over an AUC of 0.5 that is not the luck of choosing.
    """

    best: int = 0
    for_fold: tuple[int, ...] = (0,) * FOLDS
    scores: Floats | None = None
    shrinkage: float = 1.0


def default_sigmas(problem: MarginProblem, kernel: str) -> Floats:
    """Return widths on the scale of the distances between the points."""
    if kernel == "linear":
        return np.ones(1)
    sample = problem.points[:2000]  # they are in random order
    distances = scipy.spatial.distance.cdist(sample[:100], sample)
    apart = distances > 0
    if not apart.any():
        return np.ones(1)
    typical = distances[apart].mean()
    if kernel == "polynomial":
        return np.geomspace(typical, 4 * typical, 3)
    # With many predictors even neighbours are far apart, and a narrow kernel would see none.
    nearest = np.median(np.where(apart, distances, np.inf).min(axis=1))
    return np.geomspace(max(typical / 15, nearest), 2 * typical, _SIGMA_COUNT)


def default_costs(problem: MarginProblem, kernel: str) -> Floats:
    """Return costs that span the same range of smoothness whatever the size and event rate."""
    total = abs(problem.formulation.price[0]) * problem.class_weights[0].sum()
    if kernel == "linear":
        total *= problem.points.shape[1]
    two_class = problem.formulation.margin > 0
    return np.array(_TWO_CLASS_TOTALS if two_class else _ONE_CLASS_TOTALS) / total


def thinned(training: TrainingSet, seed: int) -> TrainingSet:
    """Return a sample to tune on, which keeps the rarer class and is weighted back to the whole."""
    known = np.flatnonzero(training.w > 0)
    is_event = training.y[known] > 0.5
    classes = sorted((known[is_event], known[~is_event]), key=len)
    kept = min(len(classes[0]), MOST_TUNING_ROWS // 2)
    rng, w = np.random.default_rng(seed), np.zeros(len(training.w))
    for rows, count in zip(classes, (kept, MOST_TUNING_ROWS - kept), strict=True):
        if count:
            sample = rng.permutation(rows)[:count]
            w[sample] = training.w[sample] * (training.w[rows].sum() / training.w[sample].sum())
    return replace(training, w=w)


def tune_by_folds(
    problem: MarginProblem, grid: SVMGrid, folds: Integers, solver: Solver
) -> GridChoice:
    """Choose by cross-validation, and repeat the choice within each fold's training rows.

    With three folds the inner models are those trained on a single fold, each serving twice.
    """
    members = [folds == fold for fold in range(FOLDS)]
    tested = [problem.weights(rows) for rows in members]
    places = [np.flatnonzero(weights.any(axis=0)) for weights in tested]
    outcomes = [_outcome(weights[:, at]) for weights, at in zip(tested, places, strict=True)]

    def auc(dual: Dual, fold: int) -> float:
        return _auc(problem.formulation.risk_sign * dual.fitted[places[fold]], *outcomes[fold])

    without = [[problem.dual(cost, ~rows) for rows in members] for cost in grid.costs]
    alone = [[problem.dual(cost, rows) for rows in members] for cost in grid.costs]
    duals = [dual for batch in without + alone for dual in batch]
    outer, inner = np.zeros((2, len(grid), FOLDS))
    for first, _ in _sweep(problem, grid, duals, solver):
        for point, (large, small) in enumerate(zip(without, alone, strict=True), first):
            outer[point] = [auc(dual, fold) for fold, dual in enumerate(large)]
            for fold, trained, scored in permutations(range(FOLDS)):
                inner[point, fold] += auc(small[trained], scored) / (FOLDS - 1)

    scores = outer.mean(axis=1)
    events = _events(*_outcome(problem.class_weights))
    best = grid.pick(scores, events)
    # On half the rows a higher cost shows about half its lead, so it gets half the margin.
    for_fold = tuple(grid.pick(column, 4 * events) for column in inner.T)
    lead, honest_lead = scores[best] - 0.5, outer[for_fold, range(FOLDS)].mean() - 0.5
    # The inner choices rest on few rows, so they can fall short by more than luck could add.
    luck = np.clip(lead - honest_lead, 0, 2 * _standard_error(scores[best], events))
    shrinkage = float(1 - luck / lead) if lead > luck else 0.0
    return GridChoice(best, for_fold, scores, shrinkage)


def tune_by_validation(
    problem: MarginProblem, grid: SVMGrid, points: Floats, y: Floats, w: Floats, solver: Solver
) -> GridChoice:
    """Choose by the AUC at other points."""
    duals = [problem.dual(cost) for cost in grid.costs]
    scores = np.empty(len(grid))
    for first, kernel in _sweep(problem, grid, duals, solver):
        coef = problem.formulation.risk_sign * np.array([dual.coef for dual in duals])
        used = coef.any(axis=0)
        for point, score in enumerate(
            kernel.sums(problem.points[used], coef[:, used], points), first
        ):
            scores[point] = _auc(score, y, w)
    best = grid.pick(scores, _events(y, w))
    return GridChoice(best, (best,) * FOLDS, scores)


def _sweep(
    problem: MarginProblem, grid: SVMGrid, duals: list[Dual], solver: Solver
) -> Iterator[tuple[int, SVMKernel]]:
    """Solve for each kernel, and yield it with the number of its first point in the grid."""
    with progress_bar("Tuning the SVM", len(grid)) as bar:
        for index, kernel in enumerate(solver.along(problem.points, grid.kernels, duals)):
            yield index * len(grid.costs), kernel
            bar.update(len(grid.costs))


def _outcome(class_weights: Floats) -> tuple[Floats, Floats]:
    """Return y and w, from the weights as a non-event and as an event."""
    w = class_weights.sum(axis=0)
    return class_weights[1] / w, w


def _auc(score: Floats, y: Floats, w: Floats) -> float:
    """Return the AUC, counting as tied the scores too close to give different risks."""
    return weighted_auc(score + score.std(), y, w)


def _standard_error(auc: float, events: float) -> float:
    """Return Hanley and McNeil's error for an AUC, when the other class is much the larger."""
    return float(np.sqrt(max(auc**2 * (1 - auc) / (1 + auc), 0) / events))


def _events(y: Floats, w: Floats) -> float:
    """Return the effective size of the smaller class, a fraction counting as that much of a row."""
    return float(min((w @ share) ** 2 / (w**2 @ share) for share in (y, 1 - y)))
