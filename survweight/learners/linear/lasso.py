"""Logistic regression that selects whole terms: the group lasso, with an optional ridge.

    b minimises   deviance + lasso * sum over terms of sqrt(d) sd(X_t b_t) + b' S b

A term t has d independent columns, and sd is the standard deviation of its part of the log odds
over the training rows. For one column that is the lasso on a standardised coefficient (Tibshirani
1996). For a factor or a spline it is the standardised group lasso (Simon and Tibshirani 2012),
which does not depend on the reference level or the basis. S is the ridge penalty.

Each step minimises a quadratic model of the deviance, a term at a time, as in glmnet (Friedman,
Hastie and Tibshirani 2010). The model's curvature is kept for as long as it serves, and in
cross-validation each fold first tries that of all the rows.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
import scipy

from survweight.base.parallel import thread_map
from survweight.errors import FitError, SettingError
from survweight.learners.base import TrainingSet
from survweight.learners.linear.estimation import LinearFit
from survweight.learners.linear.predictor import LinearPredictor
from survweight.learners.linear.regression import Regression
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import vector_kernel
from survweight.numerics.linalg import far_centre, weighted_gram
from survweight.numerics.logistic import LogisticLikelihood
from survweight.numerics.sparse import (
    Matrix,
    Sparse,
    column_moments,
    columns_of,
    dense,
    is_sparse,
    less_centre,
    sparse,
)

_FOLDS = 10
_RATIO, _CANDIDATES = 0.8, 42  # the last penalty is 1e-4 of the first
_PATIENCE, _CLEAR_RISE = (
    4,
    4.0,
)  # the path ends this many penalties, and this deviance, past the best
_ROUGH, _EXACT = 0.05, 1e-13  # the gain in deviance from a step that needs no check
_CHEAP_CELLS = 1_000_000  # below these, checks are cheap and `_ROUGH` shrinks in proportion
_SETTLED = 1e-5  # the gain from a term's update at which a quadratic model is solved
_SPARE_TERMS = 128  # kept in the quadratic model, beyond those that must be
_LEAST_CURVATURE = 1e-5
_MOST_STEPS, _MOST_HALVINGS, _MOST_SWEEPS = 200, 30, 5_000
_UNSETTLED = "The lasso did not converge. Use a larger lasso=, or add ridge=."


@dataclass(frozen=True)
class _Whitening:
    """Coordinates in which each term's columns are uncorrelated, with mean 0 and variance 1.

    ``(X - mean) @ axes`` is the new matrix, and `sizes` counts each term's columns in it.
    """

    mean: Floats
    axes: Sparse
    sizes: Integers

    @classmethod
    def of(cls, X: Matrix, regression: Regression) -> Self:
        (mean, variance), blocks = column_moments(X), [np.ones((1, 1))]
        mean[0], spread = 0, np.where(variance > 0, np.sqrt(variance), np.inf)
        centre = far_centre(X) if is_sparse(X) else mean
        for term in regression.terms[1:]:
            own, scale = term.columns, spread[term.columns]
            correlation = np.isfinite(scale)[:, None] * 1.0
            if len(scale) > 1:
                Z, rest = less_centre(X[:, own], centre[own]), (mean - centre)[own]
                covariance = dense(Z.T @ Z) / X.shape[0] - np.outer(rest, rest)
                correlation = covariance / np.outer(scale, scale)
            variances, axes = np.linalg.eigh(correlation)
            used = variances > 1e-11 * max(variances[-1], 1e-300)
            blocks.append(axes[:, used] / np.sqrt(variances[used]) / scale[:, None])
        sizes = np.array([block.shape[1] for block in blocks])
        axes_by_term = scipy.sparse.block_diag([*map(scipy.sparse.coo_array, blocks)])
        return cls(mean, sparse(axes_by_term), sizes[sizes > 0])

    def of_rows(self, X: Matrix) -> Matrix:
        """Return some rows in the new coordinates."""
        if not is_sparse(X):
            return np.ascontiguousarray((X - self.mean) @ self.axes)
        centre, axes = far_centre(X), dense(self.axes)
        axes[0] -= (self.mean - centre) @ axes
        return _Product(less_centre(X, centre), axes)

    def raw(self, coef: Floats) -> Floats:
        """Return the coefficients of the columns as given."""
        raw = self.axes @ coef
        raw[0] -= self.mean @ raw
        return raw


@dataclass(frozen=True)
class _Product:
    """The matrix ``X @ axes``, left as its factors because it is dense where X is sparse."""

    X: Sparse
    axes: Floats

    __array_ufunc__ = None  # makes NumPy leave ``vector @ product`` to this class

    @property
    def shape(self) -> tuple[int, int]:
        return self.X.shape[0], self.axes.shape[1]

    def __getitem__(self, rows: Flags) -> "_Product":
        return _Product(self.X[rows], self.axes)

    def __matmul__(self, coef: Floats) -> Floats:
        return self.X @ (self.axes @ coef)

    def __rmatmul__(self, by_row: Floats) -> Floats:
        return (by_row @ self.X) @ self.axes


def _gram(Z: Matrix, w: Floats, columns: Flags) -> Floats:
    if not isinstance(Z, _Product):
        return weighted_gram(columns_of(Z, columns), w)
    axes = columns_of(Z.axes, columns)
    return axes.T @ (sparse(weighted_gram(Z.X, w)) @ axes)


class _Solver:
    """One set of rows on its way down a path of penalties. The first term is the intercept.

    `coef` is the last point evaluated, and `estimate` is one step on from it.
    """

    def __init__(self, likelihood: LogisticLikelihood, sizes: Integers, ridge: Sparse) -> None:
        self.likelihood, self.sizes, self.ridge = likelihood, sizes, ridge
        self.starts = np.cumsum(sizes) - sizes
        self.charges = np.r_[0, np.sqrt(sizes[1:])]
        self.modelled = np.zeros(len(sizes), bool)  # the terms in `hessian`
        self.hessian: Floats = np.empty((0, 0))
        self.coef = np.zeros(sizes.sum())
        y, w, offset = likelihood.y, likelihood.w, likelihood.offset
        self.coef[:1] = LogisticLikelihood(np.ones((len(y), 1)), y, w, offset).maximise().coef
        self._accept(self.coef, *self._loss(self.coef))

    def entry_penalties(self) -> Floats:
        """Return the `lasso` below which each term, if it is out, would enter."""
        return np.r_[np.inf, 2 * self._norms(self.score)[1:] / self.charges[1:]]

    def solve(self, lasso: float, tolerance: float) -> bool:
        """Move to the minimum for `lasso`, and say whether it was reached."""
        last_gain, stale = np.inf, False
        for _ in range(_MOST_STEPS):
            entry = self.entry_penalties()
            needed = (self._norms(self.coef) > 0) | (entry > lasso)
            if stale or (needed & ~self.modelled).any():
                self._remodel(needed, entry)
            step, gain = self._step(lasso, tolerance)
            if gain < tolerance:
                self.estimate = self.coef + step
                return True
            ceiling = self.loss + lasso * self.charges @ self._norms(self.coef)
            for halvings in range(_MOST_HALVINGS):
                trial = self.coef + step / 2**halvings
                loss, curvature = self._loss(trial)
                rise = loss + lasso * self.charges @ self._norms(trial) - ceiling
                if rise <= 1e-12 * abs(ceiling):
                    break
            else:
                return False
            self._accept(trial, loss, curvature)
            stale, last_gain = halvings > 0 or gain > last_gain / 20, gain
        return False

    def _norms(self, values: Floats) -> Floats:
        return np.sqrt(np.add.reduceat(values**2, self.starts))

    def _loss(self, coef: Floats) -> tuple[float, Floats]:
        deviance, curvature = self.likelihood.row_terms(self.likelihood.eta(coef))
        return deviance + coef @ (self.ridge @ coef), curvature

    def _accept(self, coef: Floats, loss: float, curvature: Floats) -> None:
        self.coef, self.estimate, self.loss, self.curvature = coef, coef, loss, curvature
        self.score = self.likelihood.residual @ self.likelihood.X - self.ridge @ coef

    def _remodel(self, needed: Flags, entry: Floats) -> None:
        self.modelled = needed.copy()
        self.modelled[np.argsort(np.where(needed, np.inf, -entry))[:_SPARE_TERMS]] = True
        columns, Z = np.repeat(self.modelled, self.sizes), self.likelihood.X
        curvature = np.maximum(self.curvature, _LEAST_CURVATURE * self.likelihood.w)
        self.hessian = _gram(Z, curvature, columns)
        self.hessian += self.ridge[columns][:, columns].toarray()

    def _step(self, lasso: float, tolerance: float) -> tuple[Floats, float]:
        columns = np.repeat(self.modelled, self.sizes)
        coef, thresholds = self.coef[columns], lasso / 2 * self.charges[self.modelled]
        bounds = np.r_[0, np.cumsum(self.sizes[self.modelled])]
        _descend(
            self.hessian,
            self.score[columns],
            coef,
            bounds,
            thresholds,
            min(tolerance / 1e3, _SETTLED),
        )
        step = np.zeros(len(columns))
        step[columns] = coef - self.coef[columns]
        return step, float(step[columns] @ self.hessian @ step[columns])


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
    size = regression.X.shape[1]
    whitening = _Whitening.of(training.X[:, :size], regression)
    axes, Z = whitening.axes, whitening.of_rows(regression.X)
    penalty = sparse(axes.T @ (axes * ridge[:, None]))
    likelihood = LogisticLikelihood(Z, regression.y, regression.w, regression.offset)
    solver, path = _Solver(likelihood, whitening.sizes, penalty), None
    highest = solver.entry_penalties()[1:].max(initial=1e-8) * (1 + 1e-9)
    candidates = highest * _RATIO ** np.arange(_CANDIDATES)
    if lasso == "auto":
        path = _cross_validate(solver, candidates, training.folds(_FOLDS, 0)[training.w > 0])
        lasso = float(candidates[path.chosen])
    else:
        for easier in candidates[candidates > lasso][::3]:
            solver.solve(easier, 1.0)
    converged = solver.solve(lasso, _EXACT * max(Z.shape[0] / 1e3, 1))
    predictor = LinearPredictor(
        regression.terms,
        whitening.raw(solver.coef),
        centre=np.zeros(size),
        covariance=np.zeros((size, size)),
        undetermined=np.zeros((size, 0)),
        valid=np.zeros(size, bool),
    )
    return LinearFit(predictor, () if converged else (_UNSETTLED,), converged), lasso, path


def _cross_validate(whole: _Solver, candidates: Floats, folds: Integers) -> TuningPath:
    """Follow the path in every fold, until the held-out deviance has clearly turned upward."""
    Z, y, w, offset = (getattr(whole.likelihood, name) for name in ("X", "y", "w", "offset"))
    held = [folds == fold for fold in np.unique(folds)]
    if len(held) < 2:
        raise FitError('lasso="auto" needs at least 2 clusters to cross-validate. Give a number.')
    weights = np.array([w[rows].sum() for rows in held])
    # Each fold's weights keep their total, so that a penalty means the same in it.
    solvers = [
        _Solver(
            LogisticLikelihood(Z, y, w * ~rows * w.sum() / (w.sum() - weight), offset),
            whole.sizes,
            whole.ridge,
        )
        for rows, weight in zip(held, weights, strict=True)
    ]
    judges = [
        LogisticLikelihood(Z[rows], y[rows], w[rows], None if offset is None else offset[rows])
        for rows in held
    ]

    tolerance = _ROUGH * min(Z.shape[0] * Z.shape[1] / _CHEAP_CELLS, 1)

    def held_out_deviance(fold: int, lasso: float) -> float:
        solvers[fold].solve(lasso, tolerance)
        return judges[fold].row_terms(judges[fold].eta(solvers[fold].estimate))[0]

    deviances: list[list[float]] = []
    for lasso in candidates:
        before = whole.hessian
        whole.solve(lasso, tolerance)
        if whole.hessian is not before:
            for solver in solvers:
                solver.modelled, solver.hessian = whole.modelled, whole.hessian
        deviances.append(thread_map(partial(held_out_deviance, lasso=lasso), range(len(held))))
        totals = np.sum(deviances, axis=1)
        if totals.argmin() < len(totals) - _PATIENCE and totals[-1] > totals.min() + _CLEAR_RISE:
            break
    score = totals / w.sum()
    variance = (np.array(deviances) / weights - score[:, None]) ** 2 @ weights / w.sum()
    se = np.sqrt(variance / (len(held) - 1))
    return TuningPath(
        {"lasso": candidates[: len(score)]}, score, int(score.argmin()), "Deviance", se
    )
