"""Smoothing parameters that minimise REML or AIC.

Each round makes one pass over the rows to expand the criterion about the current coefficients,
then minimises that expansion, which involves only small matrices. The expansion allows for how
the information moves with the coefficients, so the rounds settle where the exact criterion is
stationary: the answer of mgcv's nested iteration, without its refit at every trial value. The
criteria are in `criteria`.

A problem that need not be `exact` skips that allowance, as mgcv's ``bam`` does, and stops sooner.
"""

from dataclasses import dataclass, replace

import numpy as np

from survweight.learners.gam.criteria import Expansion, Prior, cholesky, inverse_and_log_det
from survweight.learners.linear.identification import (
    CERTAIN,
    runaway_dummies,
    undetermined_directions,
)
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.linalg import (
    block_sums,
    far_centre,
    independent_columns,
    leverages,
)
from survweight.numerics.logistic import LogisticLikelihood, expit
from survweight.numerics.newton import Point
from survweight.numerics.sparse import Matrix, columns_of, dense, less_centre, marked, rows_of

_MOST_ROUNDS = 200
_MOST_HALVINGS = 40
_FREE_MOVES = 25  # beyond these the criterion is flat or has rival minima, and moves are reined in
_LONGEST_STEP = 1e50  # keeps squares finite
_LIGHT = 4.0  # the smoothing parameter that a penalised straight column starts from
_TOLERANCE = 1e-3  # on the last step, in standard errors
_ROUGHLY = 5e-3  # or, if it need not be exact, on its root mean square in the log odds
_STALE = 3e-3  # root mean square change in the log odds at which the drift is worked out again
# A penalty lies between these multiples of the information: no effect, and a straight line.
_WEAKEST, _STRONGEST = 1e-4, 1e6


@dataclass(frozen=True)
class SmoothingProblem:
    """A logistic likelihood with a diagonal penalty. Its weights count as subjects."""

    X: Matrix
    y: Floats
    w: Floats
    offset: Floats
    roughness: Floats  # of each column; 0 where it is not penalised
    owner: Integers  # for each penalised column, the smoothing parameter that it takes
    prior: Prior
    straight: Flags  # the ordinary columns, and each curve's line
    exact: bool = True

    def penalty(self, sp: Floats) -> Floats:
        """Return the penalty on the square of each coefficient."""
        penalty = self.roughness.copy()
        penalty[self.roughness > 0] *= sp[self.owner]
        return penalty

    def part(self, rows: Flags, columns: Flags) -> "SmoothingProblem":
        """Return the problem on some rows, and on columns that include all the penalised ones."""
        if rows.all() and columns.all():
            return self
        X = columns_of(rows_of(self.X, np.flatnonzero(rows)), columns)
        y, w, offset = self.y[rows], self.w[rows], self.offset[rows]
        return replace(
            self,
            X=X,
            y=y,
            w=w,
            offset=offset,
            roughness=self.roughness[columns],
            straight=self.straight[columns],
        )


@dataclass(frozen=True)
class Selection:
    """Smoothing parameters, and what their search leaves for the final fit.

    If the data determine every coefficient, `point` is the likelihood one small step from the
    optimum, and `residual` holds w (y - risk) there. If not, there may be coefficients to `start`
    from.
    """

    sp: Floats
    converged: bool = True
    point: Point | None = None
    residual: Floats | None = None
    start: Floats | None = None


def select_penalties(problem: SmoothingProblem, criterion: str) -> Selection:
    """Choose the smoothing parameters. One that no column takes is 0."""
    sp = np.zeros(len(problem.prior.typical))
    used, owner = np.unique(problem.owner, return_inverse=True)
    if not len(used):
        return Selection(sp)
    problem = replace(problem, owner=owner, prior=problem.prior.take(used))
    centre = far_centre(problem.X)
    if centre.any() and (dense(problem.X[:, :1]) == 1).all():
        found = _select(replace(problem, X=less_centre(problem.X, centre)), criterion)
        found = Selection(found.sp, found.converged)  # the point is in other coordinates
    else:
        found = _select(problem, criterion)
    sp[used] = found.sp
    return replace(found, sp=sp)


def _select(problem: SmoothingProblem, criterion: str) -> Selection:
    """Set aside aliased columns and separated rows, and search from the straight fit."""
    straight = problem.straight
    light = _LIGHT * problem.roughness[straight]
    X = columns_of(problem.X, straight)
    runaway = np.zeros(len(light))
    runaway[light == 0] = runaway_dummies(columns_of(X, light == 0), problem.y, problem.w)
    rows = foreseen = ~marked(columns_of(X, runaway != 0) != 0, axis=1)
    while True:
        w = problem.w * rows
        kept, _ = undetermined_directions(X, w, np.diag(light))
        if not (kept.any() and w @ problem.y > 0 and w @ (1 - problem.y) > 0):
            return Selection(np.ones(problem.owner.max() + 1))  # no row is left to judge by
        Z = columns_of(X, kept)
        line = LogisticLikelihood(Z, problem.y, w, problem.offset).maximise(
            np.diag(light[kept]), tolerance=0.1
        )
        separated = rows & (np.abs(Z @ line.step) > 1e-3)
        if not (line.unbounded and separated.any()):
            break
        rows = rows & ~separated
    columns = ~straight
    columns[straight] = kept
    start = np.zeros(columns.sum())
    start[straight[columns]] = line.coef
    selection = _iterate(problem.part(rows, columns), start, criterion)
    if line.converged and rows.all() and columns.all():
        return selection
    if selection.point is None or not line.converged or rows is not foreseen:
        return Selection(selection.sp, selection.converged)
    start = np.zeros(len(columns))
    start[columns] = selection.point.coef
    start[straight] += CERTAIN * runaway
    return Selection(selection.sp, start=start)


def _iterate(problem: SmoothingProblem, start: Floats, criterion: str) -> Selection:
    likelihood = LogisticLikelihood(problem.X, problem.y, problem.w, problem.offset)
    rough = problem.roughness > 0
    roughness = problem.roughness[rough]
    membership = np.eye(problem.owner.max() + 1)[problem.owner]
    point = straight = likelihood.at(start)
    search = _Search(np.diag(point.information)[rough], problem)
    drift: Floats = np.zeros(len(start))
    mass = max(np.abs(likelihood.residual).sum() / 2, 1e-300)  # about the sum of w p (1 - p)
    moved, near = np.inf, _TOLERANCE**2 if problem.exact else mass * _ROUGHLY**2
    trusted = True  # whether the likelihood is near enough to its expansion
    for rounds_done in range(_MOST_ROUNDS):
        if trusted:
            profiled = _profile(point, drift, rough)
            search.move(Expansion(criterion, *profiled, roughness, membership, problem.prior))
        penalty = problem.penalty(np.exp(search.rho))
        covariance, _ = inverse_and_log_det(point.information + np.diag(penalty))
        score = point.score - penalty * point.coef
        step = covariance @ score
        if step @ score < near and rounds_done > 1 and trusted:
            if not independent_columns(point.information + np.diag(penalty)).all():
                return Selection(np.exp(search.rho))  # too ill-conditioned for an unchecked step
            if likelihood.faded(point.coef).any():  # perhaps a corner, which must be set aside
                return Selection(np.exp(search.rho), start=point.coef)
            return Selection(np.exp(search.rho), True, point, likelihood.residual)
        point, trusted = _advance(likelihood, penalty, point, step, straight)
        moved += float(np.sqrt(abs(step @ score) / mass))
        # The first step is long, and the drift can wait for it.
        if problem.exact and rounds_done and trusted and moved > _STALE:
            drift, moved = _drift(problem, point, penalty, criterion), 0.0
    return Selection(np.exp(search.rho), converged=False)


class _Search:
    """The log smoothing parameters, with a limit on each one's move that stops it cycling."""

    def __init__(self, information: Floats, problem: SmoothingProblem) -> None:
        balance = np.log(np.maximum(information, 1e-8) / problem.roughness[problem.roughness > 0])
        by_owner = [balance[problem.owner == j] for j in range(problem.owner.max() + 1)]
        self.low = np.array([part.min() + np.log(_WEAKEST) for part in by_owner])
        self.high = np.array([part.max() + np.log(_STRONGEST) for part in by_owner])
        self.high = np.minimum(self.high, np.log(problem.prior.strongest))
        self.low = np.minimum(self.low, self.high + np.log(_WEAKEST))
        self.rho = np.minimum([np.median(part) + 1 for part in by_owner], self.high)
        self.reach = self.high - self.low
        self.last_move, self.moves = np.zeros(len(by_owner)), 0

    def move(self, expansion: Expansion) -> None:
        """Go towards the minimum of `expansion`."""
        low = np.maximum(self.low, self.rho - self.reach)
        high = np.minimum(self.high, self.rho + self.reach)
        best = expansion.minimum(self.rho, low, high)
        # Removal is judged once, so that it cannot cycle, and not on the first, crude expansion.
        if self.moves == 1 and expansion.prior.hurdle.any():
            gone = expansion.needless(best)
            best[gone] = low[gone] = high[gone] = self.low[gone] = self.high[gone]
            best = expansion.minimum(best, low, high)
        move = best - self.rho
        cycling = (move * self.last_move < 0) & (np.abs(move) > np.abs(self.last_move) / 2)
        self.moves += 1
        growth = 1.3 if self.moves < _FREE_MOVES else 0.7
        self.reach = np.where(cycling, np.abs(move) / 2, growth * self.reach)
        self.rho, self.last_move = self.rho + move, move


def _profile(point: Point, drift: Floats, rough: Flags) -> tuple[Floats, Floats, Floats]:
    """Return the information, target and drift once the unpenalised columns are eliminated."""
    order, free = np.argsort(rough, kind="stable"), np.count_nonzero(~rough)
    root = cholesky(point.information[np.ix_(order, order)])
    sides = np.column_stack([point.information @ point.coef + point.score, drift])[order]
    absorbed = np.linalg.solve(root[:free, :free], sides[:free])
    target, drift = (sides[free:] - root[free:, :free] @ absorbed).T
    return root[free:, free:] @ root[free:, free:].T, target, drift


def _advance(
    likelihood: LogisticLikelihood, penalty: Floats, point: Point, step: Floats, straight: Point
) -> tuple[Point, bool]:
    """Halve a Newton step until it lowers the penalised deviance, and say if it stayed whole.

    After a rise in the penalty almost anything beats the last point, so a step must also beat the
    `straight` fit, which the penalties barely touch.
    """
    before = point.deviance + float(penalty @ point.coef**2)
    ceiling = min(before, straight.deviance + float(penalty @ straight.coef**2))
    ceiling += 1e-10 * abs(ceiling)  # an augmented outcome can make it negative
    step = step * min(1, _LONGEST_STEP / max(np.abs(step).max(), 1))
    step = likelihood.restrained(point, step, np.diag(penalty))
    for halvings in range(_MOST_HALVINGS):
        trial = likelihood.at(point.coef + step / 2**halvings)
        if trial.deviance + penalty @ trial.coef**2 <= ceiling:
            return trial, halvings == 0
        if before > ceiling:
            return likelihood.at(straight.coef), False
    return likelihood.at(point.coef), False


def _drift(problem: SmoothingProblem, point: Point, penalty: Floats, criterion: str) -> Floats:
    """Return the slope, in the coefficients, of the criterion's charge for complexity."""
    sensitivity = inverse_and_log_det(point.information + np.diag(penalty))[0]
    if criterion == "aic":
        sensitivity = 2 * sensitivity * penalty @ sensitivity

    def on(rows: slice, X: Matrix) -> tuple[Floats]:
        p = expit(X @ point.coef + problem.offset[rows])
        return (problem.w[rows] * p * (1 - p) * (1 - 2 * p) * leverages(X, sensitivity) @ X,)

    return block_sums(problem.X, on)[0]
