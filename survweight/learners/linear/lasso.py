"""Logistic regression that selects whole terms: the group lasso, with an optional ridge.

    b minimises   deviance + lasso * sum over terms of sqrt(d) sd(X_t b_t) + b' S b

A term t has d independent columns, and sd is the standard deviation of its part of the log odds
over the training rows. For one column that is the lasso on a standardised coefficient (Tibshirani
1996). For a factor or a spline it is the standardised group lasso (Simon and Tibshirani 2012),
which does not depend on the reference level or the basis. S is the ridge penalty.

Each step minimises a quadratic model of the deviance, a term at a time, as in glmnet (Friedman,
Hastie and Tibshirani 2010). The model's curvature is kept for as long as it serves. In
cross-validation the folds step together, so that one pass over X serves them all, and each first
tries the curvature of all the rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal

import numpy as np
import scipy

from survweight.base.parallel import row_blocks, thread_map
from survweight.errors import FitError, SettingError
from survweight.learners.base import TrainingSet
from survweight.learners.linear.estimation import LinearFit
from survweight.learners.linear.predictor import LinearPredictor, uncentring
from survweight.learners.linear.regression import Regression
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import vector_kernel
from survweight.numerics.linalg import far_centre, task_blocks, weighted_gram
from survweight.numerics.logistic import LogisticLikelihood
from survweight.numerics.sparse import (
    Matrix,
    column_moments,
    columns_of,
    dense,
    is_sparse,
    less_centre,
    marked,
    rows_of,
    sparse,
)

_FOLDS = 10
_RATIO, _CANDIDATES = 0.8, 42  # the last penalty is 1e-4 of the first
_PATIENCE, _CLEAR_RISE = 4, 4.0  # the path ends so many penalties, and such deviance, past the best
_ROUGH, _EXACT = 0.05, 1e-13  # the gain in deviance from a step that needs no check
_CHEAP_CELLS = 1_000_000  # below these, checks are cheap and `_ROUGH` shrinks in proportion
_ROUGH_SHARE = 0.005  # of the last fall in held-out deviance, if that is more
_SETTLED = 1e-5  # the gain from a term's update at which a quadratic model is solved
_SPARE_TERMS = 128  # kept in the quadratic model, beyond those that must be
_SLOW, _SLOW_IN_FOLD = 0.05, 0.25  # a gain of this share of the last calls for new curvature
_LEAST_CURVATURE = 1e-5
_MOST_STEPS, _MOST_HALVINGS, _MOST_SWEEPS = 200, 30, 5_000
_UNSETTLED = "The lasso did not converge. Use a larger lasso=, or add ridge=."


def _whitening(X: Matrix, regression: Regression, centre: Floats) -> tuple[Matrix, Integers]:
    """Return axes on which each term's columns are uncorrelated, with mean 0 and variance 1.

    ``(X - centre) @ axes`` has those columns, and the second result counts them for each term.
    """
    mean, variance = column_moments(X)
    rest, spread = mean - centre, np.where(variance > 0, np.sqrt(variance), np.inf)
    rest[0], spread[0] = 0, 1
    values, rows, sizes = [], [], []
    for term in regression.terms:
        own, scale = term.columns, spread[term.columns]
        block = np.ones((1, int(scale[0] < np.inf)))
        if len(scale) > 1:
            Z = less_centre(X[:, own], centre[own])
            covariance = dense(Z.T @ Z) / X.shape[0] - np.outer(rest[own], rest[own])
            variances, block = np.linalg.eigh(covariance / np.outer(scale, scale))
            used = variances > 1e-11 * max(variances[-1], 1e-300)
            block = block[:, used] / np.sqrt(variances[used])
        for axis in block.T / scale:
            values.append(np.append(-rest[own] @ axis, axis))
            rows.append(np.append(0, np.arange(own.start, own.stop)))
        sizes += [block.shape[1]] if block.size else []
    starts = np.cumsum([0, *map(len, rows)])
    parts = np.concatenate(values), np.concatenate(rows), starts
    axes = scipy.sparse.csc_array(parts, (len(mean), len(rows)))
    return axes.toarray() if axes.nnz * 100 > len(mean) ** 2 else sparse(axes), np.array(sizes)


class _Solver:
    """Fits with different weights on one X, on their way down a path of penalties together.

    Fit 0 has all the rows, and term 0 is the intercept. Each fit has a row in `coef`, the last
    point evaluated, and in `estimate`, one step on from it. Both are on the `axes` of
    `_whitening`, which also gives `sizes`. `ridge` is on the columns of X.
    """

    def __init__(
        self, fits: list[LogisticLikelihood], axes: Matrix, sizes: Integers, ridge: Floats
    ) -> None:
        self.fits, self.axes, self.sizes, self.ridge = fits, axes, sizes, ridge
        self.starts = np.cumsum(sizes) - sizes
        self.charges = np.r_[0, np.sqrt(sizes[1:])]
        self.modelled = np.zeros(len(sizes), bool)  # the terms in `hessians`
        self.hessians: list[Floats] = []
        self.coarse: Floats | None = None  # X on the axes, in single precision
        self.coef = np.zeros((len(fits), sizes.sum()))
        y, w, offset = fits[0].y, fits[0].w, fits[0].offset
        self.coef[:, :1] = LogisticLikelihood(np.ones((len(y), 1)), y, w, offset).maximise().coef
        self.loss, self.score = self._evaluate(np.arange(len(fits)), self.coef)
        self.estimate = self.coef.copy()

    def entry_penalties(self, fits: Integers) -> Floats:
        """Return the `lasso` below which each term, if it is out, would enter any of `fits`."""
        return np.append(np.inf, 2 * self._norms(self.score[fits]).max(0)[1:] / self.charges[1:])

    def solve(self, lasso: float, tolerance: float, count: int = 1) -> bool:
        """Move the first `count` fits to the minimum for `lasso`, and say if all reached it."""
        fits, last_gain, reached = np.arange(count), np.full(count, np.inf), True
        stale = fits[:0]
        for _ in range(_MOST_STEPS):
            self._remodel(fits, stale, lasso)
            gain = self._step(fits, lasso, tolerance)
            fits, gain = fits[gain >= tolerance], gain[gain >= tolerance]
            if not len(fits):
                return reached
            coef, score = self.coef[0].copy(), self.score[0].copy()
            halvings = self._advance(fits, lasso)
            self._learn(self.coef[0] - coef, score - self.score[0])
            moved = halvings < _MOST_HALVINGS
            slow = gain > last_gain[fits] * np.where(fits, _SLOW_IN_FOLD, _SLOW)
            stale = fits[moved & ((halvings > 0) | slow)]
            last_gain[fits] = gain
            fits, reached = fits[moved], reached and bool(moved.all())
            if not len(fits):
                break
        return False

    @contextmanager
    def in_single_precision(self) -> Iterator[None]:
        """Evaluate at twice the speed for a while. On the axes, rounding is not magnified."""
        X = self.fits[0].X
        self.coarse = np.empty((len(X), self.axes.shape[1]), np.float32)
        for rows in row_blocks(len(X), 1_024):
            self.coarse[rows] = X[rows] @ self.axes
        yield
        self.coarse = None
        self.loss[:1], self.score[:1] = self._evaluate(np.arange(1), self.coef[:1])

    def raw(self, coef: Floats) -> Floats:
        """Return coefficients, or rows of them, for the columns of X."""
        return (self.axes @ coef.T).T

    def _norms(self, values: Floats) -> Floats:
        return np.sqrt(np.add.reduceat(values**2, self.starts, axis=1))

    def _evaluate(self, fits: Integers, coef: Floats) -> tuple[Floats, Floats]:
        """Return the loss without the lasso, and half its downward slope, for each of `fits`."""
        raw, chosen, offset = self.raw(coef), [self.fits[k] for k in fits], self.fits[0].offset
        whole, slopes = (chosen[0].X, raw) if self.coarse is None else (self.coarse, coef)

        def on(rows: slice) -> tuple[list[float], Floats]:
            X = rows_of(whole, rows)
            etas = np.ascontiguousarray(slopes.astype(X.dtype) @ X.T, float)
            etas = etas if offset is None else etas + offset[rows]
            losses = [fit.row_terms(eta, rows)[0] for fit, eta in zip(chosen, etas, strict=True)]
            return losses, np.array([fit.residual[rows] for fit in chosen], X.dtype) @ X

        parts = zip(*thread_map(on, task_blocks(whole)), strict=True)
        deviance, score = (np.sum(part, axis=0, dtype=float) for part in parts)
        score = score @ self.axes if self.coarse is None else score
        return deviance + raw**2 @ self.ridge, score - (raw * self.ridge) @ self.axes

    def _remodel(self, fits: Integers, stale: Integers, lasso: float) -> None:
        """Renew the curvature of the `stale` fits, or of all if one of `fits` needs a new term."""
        renew = 0 in stale
        if not self.modelled.all():
            entry = self.entry_penalties(fits)
            needed = self._norms(self.coef).any(axis=0) | (entry > lasso)
            if renew := renew or bool((needed & ~self.modelled).any()):
                needed[np.argsort(np.where(needed, np.inf, -entry))[:_SPARE_TERMS]] = True
                self.modelled = needed
        if renew:
            self.hessians = [self._hessian(0)] * len(self.fits)
        else:
            for k in stale:
                self.hessians[k] = self._hessian(k)

    def _hessian(self, k: int) -> Floats:
        fit, axes = self.fits[k], columns_of(self.axes, np.repeat(self.modelled, self.sizes))
        curvature = fit.row_terms(fit.eta(self.raw(self.coef[k])))[1]
        used = marked(axes != 0, axis=1)
        gram = weighted_gram(
            columns_of(fit.X, used), np.maximum(curvature, _LEAST_CURVATURE * fit.w)
        )
        gram.flat[:: len(gram) + 1] += self.ridge[used]
        axes = axes[np.flatnonzero(used)]
        gram = sparse(gram) if is_sparse(fit.X) else gram
        return np.ascontiguousarray(dense(axes.T @ (gram @ axes)))

    def _learn(self, step: Floats, change: Floats) -> None:
        """Make the shared curvature agree with fit 0's last `step` and `change` of slope (BFGS)."""
        columns, hessian = np.repeat(self.modelled, self.sizes), self.hessians[0]
        step, change = step[columns], change[columns]
        expected = hessian @ step
        if step @ change > step @ expected / 4 > _SETTLED:
            hessian += np.outer(change, change / (step @ change))
            hessian -= np.outer(expected, expected / (step @ expected))

    def _step(self, fits: Integers, lasso: float, tolerance: float) -> Floats:
        """Put the minimum of each quadratic model in `estimate`, and return the gains."""
        cells = np.ix_(fits, np.repeat(self.modelled, self.sizes))
        coef, score = self.coef[cells], self.score[cells]
        thresholds = lasso / 2 * self.charges[self.modelled]
        bounds = np.append(0, np.cumsum(self.sizes[self.modelled]))
        settled = min(tolerance / 1e3, _SETTLED)
        for i, k in enumerate(fits):
            _descend(self.hessians[k], score[i], coef[i], bounds, thresholds, settled)
        self.estimate[fits] = self.coef[fits]
        self.estimate[cells] = coef
        return ((coef - self.coef[cells]) * (self.score[cells] - score)).sum(axis=1)

    def _advance(self, fits: Integers, lasso: float) -> Integers:
        """Move toward `estimate`, halving each step until it goes downhill. Count the halvings."""
        ceiling = self.loss[fits] + lasso * self._norms(self.coef[fits]) @ self.charges
        trial, halvings, left = self.estimate[fits], np.zeros(len(fits), int), np.arange(len(fits))
        while len(left) and halvings.max() < _MOST_HALVINGS:
            loss, score = self._evaluate(fits[left], trial[left])
            rise = loss + lasso * self._norms(trial[left]) @ self.charges - ceiling[left]
            fell = rise <= 1e-12 * np.abs(ceiling[left])
            done, left = left[fell], left[~fell]
            self.coef[fits[done]] = trial[done]
            self.loss[fits[done]], self.score[fits[done]] = loss[fell], score[fell]
            trial[left] = (trial[left] + self.coef[fits[left]]) / 2
            halvings[left] += 1
        self.estimate[fits] = self.coef[fits]
        return halvings


@vector_kernel
def _descend(
    hessian: Floats,
    score: Floats,
    coef: Floats,
    bounds: Integers,
    thresholds: Floats,
    tolerance: float,
) -> None:
    """Minimise d' hessian d / 2 - score' d + sum of thresholds[t] |(coef + d)_t|, in place.

    Term t has the columns from ``bounds[t]`` to ``bounds[t + 1]``. Each update treats its block
    of `hessian` as a multiple of the identity that is at least as large. It stops when no update
    gains `tolerance`. `coef` ends as coef + d, and `score` as the slope there.
    """
    steepness, target = np.zeros(len(thresholds)), np.empty(len(coef))
    for t in range(len(thresholds)):
        for j in range(bounds[t], bounds[t + 1]):
            total = 0.0
            for k in range(bounds[t], bounds[t + 1]):
                total += abs(hessian[j, k])
            steepness[t] = max(steepness[t], total)
    for _ in range(_MOST_SWEEPS):
        largest = 0.0
        for t in range(len(thresholds)):
            square = 0.0
            for j in range(bounds[t], bounds[t + 1]):
                target[j] = steepness[t] * coef[j] + score[j]
                square += target[j] ** 2
            share = 1 - thresholds[t] / square**0.5 if square > thresholds[t] ** 2 else 0.0
            for j in range(bounds[t], bounds[t + 1]):
                new = share * target[j] / steepness[t] if share > 0 else 0.0
                move, coef[j] = new - coef[j], new
                if move != 0:
                    largest = max(largest, steepness[t] * move**2)
                    for k in range(len(coef)):
                        score[k] -= move * hessian[j, k]
        if largest < tolerance:
            return


def fit_lasso(
    training: TrainingSet, lasso: float | Literal["auto"], ridge: Floats
) -> tuple[LinearFit, float, TuningPath | None]:
    """Return the fit, the penalty used and the search for it. `ridge` is the diagonal of S."""
    regression = Regression.of(training)
    if not regression.has_intercept:
        raise SettingError("lasso= needs an intercept. Remove the - 1 or 0 + from the formula.")
    size, y, w, offset = regression.X.shape[1], regression.y, regression.w, regression.offset
    centre = far_centre(training.X[:, :size])
    X, held = less_centre(regression.X, centre), _held_out(training) if lasso == "auto" else []
    # Each fold's weights keep their total, so that a penalty means the same in it.
    weights = [w, *(w * ~rows * (w.sum() / (w @ ~rows)) for rows in held)]
    fits = [LogisticLikelihood(X, y, own, offset) for own in weights]
    solver = _Solver(fits, *_whitening(training.X[:, :size], regression, centre), ridge)
    highest = solver.entry_penalties(np.arange(1))[1:].max(initial=1e-8) * (1 + 1e-9)
    candidates, path = highest * _RATIO ** np.arange(_CANDIDATES), None
    if lasso == "auto":
        large = not is_sparse(X) and X.size >= _CHEAP_CELLS
        with solver.in_single_precision() if large else nullcontext():
            path = _cross_validate(solver, candidates, held)
        lasso = float(candidates[path.chosen])
    else:
        for easier in candidates[candidates > lasso][::3]:
            solver.solve(easier, 1.0)
    converged = solver.solve(lasso, _EXACT * max(len(y) / 1e3, 1))
    predictor = LinearPredictor(
        regression.terms,
        uncentring(centre) @ solver.raw(solver.coef[0]),
        centre=np.zeros(size),
        covariance=np.zeros((size, size)),
        undetermined=np.zeros((size, 0)),
        valid=np.zeros(size, bool),
    )
    return LinearFit(predictor, () if converged else (_UNSETTLED,), converged), lasso, path


def _held_out(training: TrainingSet) -> list[Flags]:
    """Mark the rows of each fold, among those that have weight."""
    folds = training.folds(_FOLDS, 0)[training.w > 0]
    held = [folds == fold for fold in np.flatnonzero(np.bincount(folds))]
    if len(held) < 2:
        raise FitError('lasso="auto" needs at least 2 clusters to cross-validate. Give a number.')
    return held


def _cross_validate(solver: _Solver, candidates: Floats, held: list[Flags]) -> TuningPath:
    """Follow the path in every fold, until the held-out deviance has clearly turned upward."""
    X, y, w, offset = (getattr(solver.fits[0], name) for name in ("X", "y", "w", "offset"))
    judges = [
        LogisticLikelihood(rows_of(X, i), y[i], w[i], None if offset is None else offset[i])
        for i in map(np.flatnonzero, held)
    ]
    tolerance = _ROUGH * min(X.shape[0] * X.shape[1] / _CHEAP_CELLS, 1)
    deviances: list[list[float]] = []
    for lasso in candidates:
        # While the deviance falls fast, the least is far off and a rougher answer will do.
        fall = sum(deviances[-2]) - sum(deviances[-1]) if len(deviances) > 1 else 0
        solver.solve(lasso, max(tolerance, _ROUGH_SHARE * fall), len(solver.fits))
        pairs = zip(judges, solver.raw(solver.estimate[1:]), strict=True)
        deviances.append([judge.row_terms(judge.eta(coef))[0] for judge, coef in pairs])
        totals = np.sum(deviances, axis=1)
        if totals.argmin() < len(totals) - _PATIENCE and totals[-1] > totals.min() + _CLEAR_RISE:
            break
    score, weights = totals / w.sum(), np.array([judge.w.sum() for judge in judges])
    variance = (np.array(deviances) / weights - score[:, None]) ** 2 @ weights / w.sum()
    se = np.sqrt(variance / (len(held) - 1))
    return TuningPath(
        {"lasso": candidates[: len(score)]}, score, int(score.argmin()), "Deviance", se
    )
