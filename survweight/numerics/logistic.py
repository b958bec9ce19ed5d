"""The weighted logistic likelihood and its maximum.

A row with log odds z, risk p and outcome y has the loss log(1 + exp(z)) - y z, whose slope is
p - y (McCullagh and Nelder 1989, section 4.4). An augmented outcome can lie outside [0, 1]. The
loss is then still convex, but falls without end wherever the mean of y is outside too.

Our own rule bounds it. Write y = c + e, with c the nearest value in [0, 1]. Once the excess e has
pushed z a distance 2 t beyond the plausible range, it counts only in part:

    slope = p - c - e (1 - t^2)^2   for 0 < t < 1,   and p - c beyond.

That slope still rises with z, so the loss is convex. It is the logistic loss for every y in
[0, 1], and for every plausible z: odds within a factor of 400 of the mean odds, or of 1.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from survweight.numerics.arrays import Flags, Floats, weight_worth
from survweight.numerics.compiled import kernel, vector_kernel
from survweight.numerics.linalg import block_gram, block_sums, solve_symmetric, weighted_gram
from survweight.numerics.newton import Ascent, Point, ascend
from survweight.numerics.sparse import Matrix, dense, is_sparse, rows_of

_THINNING = 8
_FEWEST_THINNED_ROWS_PER_COLUMN = 150
_PLAUSIBLE = 6.0  # log odds, from the mean or from 0
_FADING = 2.0  # log odds beyond those, over which an excess ceases to count
_LONGEST_MOVE = 4.0  # in one step, of the log odds of a row with an excess


def expit(eta: Floats) -> Floats:
    """Return the risk for a linear predictor."""
    return 1 / (1 + np.exp(np.minimum(-eta, 700)))


def logit(risk: Floats) -> Floats:
    """Return the log odds of a risk strictly between 0 and 1."""
    return np.log(risk / (1 - risk))


def leaves_unit_range(y: Floats) -> bool:
    """Return whether some outcome is below 0 or above 1, as an augmented one is."""
    return bool(y.min(initial=0) < 0 or y.max(initial=1) > 1)


def outcome_worth(y: Floats, w: Floats) -> float:
    """Return the factor that makes weights count as subjects with a binomial outcome.

    It is `weight_worth`, divided for an augmented outcome by its dispersion: its variance over
    m (1 - m), where m is its mean. The dispersion is at least 1, because imputed values vary
    little but share the errors of the model that made them.
    """
    if not leaves_unit_range(y):
        return weight_worth(w)
    mean = w @ y / w.sum()
    variance = w @ (y - mean) ** 2 / w.sum()
    dispersion = variance / (mean * (1 - mean)) if 0 < mean < 1 else 1.0
    return weight_worth(w) / max(float(dispersion), 1.0)


class LogisticLikelihood:
    """The likelihood of y with weights w. It remembers its last point.

    `plausible` holds the least and greatest plausible log odds, or None if y is in [0, 1].
    """

    def __init__(self, X: Matrix, y: Floats, w: Floats, offset: Floats | None = None) -> None:
        self.X, self.y, self.w, self.offset = X, y, w, offset
        self.residual = np.empty(len(y))  # w (y - risk) at the last point
        self._last: Point | None = None
        self.plausible: tuple[float, float] | None = None
        if leaves_unit_range(y):
            mean = float(logit(np.clip(w @ y.clip(0, 1) / w.sum(), 1e-9, 1 - 1e-9)))
            self.plausible = (min(mean, 0) - _PLAUSIBLE, max(mean, 0) + _PLAUSIBLE)

    def eta(self, coef: Floats, rows: slice = slice(None)) -> Floats:
        """Return the log odds of some rows."""
        eta = rows_of(self.X, rows) @ coef
        return eta if self.offset is None else eta + self.offset[rows]

    def row_terms(self, eta: Floats, rows: slice = slice(None)) -> tuple[float, Floats]:
        """Return the deviance of rows with log odds `eta`, and each one's curvature.

        It also fills their part of `residual`.
        """
        y, w, residual = self.y[rows], self.w[rows], self.residual[rows]
        odds = np.exp(-np.abs(eta))  # of the less likely outcome, so it never overflows
        loss, curvature = _row_terms(eta, odds, np.log1p(odds), y, w, residual)
        if self.plausible is not None:
            loss += _fade(eta, y, w, *self.plausible, residual, curvature)
        return 2 * loss, curvature

    def faded(self, coef: Floats) -> Flags:
        """Mark the rows whose excess no longer counts in full."""
        if self.plausible is None:
            return np.zeros(len(self.y), bool)
        (low, high), eta = self.plausible, self.eta(coef)
        return (self.w > 0) & (((self.y < 0) & (eta < low)) | ((self.y > 1) & (eta > high)))

    def at(self, coef: Floats) -> Point:
        """Evaluate the likelihood and its derivatives."""
        if self._last is None or not np.array_equal(coef, self._last.coef):
            self._last = Point(coef, *block_sums(self.X, partial(self._on, coef)))
        return self._last

    def _on(self, coef: Floats, rows: slice, X: Matrix) -> tuple[float, Floats, Floats]:
        deviance, curvature = self.row_terms(self.eta(coef, rows), rows)
        return deviance, self.residual[rows] @ X, block_gram(X, curvature)

    def restrained(self, point: Point, step: Floats, penalty: Floats) -> Floats:
        """Return a Newton step, damped until no row with an excess leaps (Marquardt 1963).

        An excess pushes as hard where the curvature is nearly 0, and would throw its rows so far
        that halving could not bring them back.
        """
        if self.plausible is None or np.abs(self.X @ step).max() <= _LONGEST_MOVE:
            return step
        (low, high), eta = self.plausible, self.eta(point.coef)
        near = (low - 2 * _LONGEST_MOVE < eta) & (eta < high + 2 * _LONGEST_MOVE)
        watched = near & (self.w > 0) & ((self.y < 0) | (self.y > 1))
        score, damping = point.score - penalty @ point.coef, 1e-5
        while np.abs(self.X @ step)[watched].max(initial=0) > _LONGEST_MOVE:
            step = solve_symmetric(point.information + penalty + damping * self._gram, score)
            damping *= 4
        return step

    @cached_property
    def _gram(self) -> Floats:
        return weighted_gram(self.X, self.w)

    def maximise(
        self,
        penalty: Floats | None = None,
        start: Floats | None = None,
        tolerance: float = 1e-8,
        most_steps: int = 60,
    ) -> Ascent:
        """Minimise deviance + coef' penalty coef."""
        start = self.start(penalty) if start is None else start
        return ascend(
            self.at,
            self.X,
            start,
            penalty=penalty,
            tolerance=tolerance,
            most_steps=most_steps,
            restrain=self.restrained,
        )

    def start(self, penalty: Floats | None) -> Floats:
        """Return a few steps' progress on every eighth row, or the intercept-only fit."""
        rows, columns = self.X.shape
        thin = slice(None, None, _THINNING)
        rarer = min(self.y[thin].sum(), (1 - self.y[thin]).sum())
        if rows > _THINNING * _FEWEST_THINNED_ROWS_PER_COLUMN * columns and rarer > 10 * columns:
            offset = None if self.offset is None else self.offset[thin]
            X, y, w = (values[thin].copy() for values in (self.X, self.y, self.w))
            thinned = LogisticLikelihood(X, y, w * _THINNING, offset)
            return thinned.maximise(penalty, tolerance=0.1, most_steps=5).coef
        start = np.zeros(columns)
        if (dense(self.X[:, :1]) == 1).all():
            start[0] = logit(np.clip(self.w @ self.y / self.w.sum(), 1e-9, 1 - 1e-9))
            start[0] = start[0] if self.plausible is None else np.clip(start[0], *self.plausible)
            start[0] -= 0 if self.offset is None else self.offset.mean()
        return start


@vector_kernel
def _row_terms(
    eta: Floats, odds: Floats, log_sum: Floats, y: Floats, w: Floats, residual: Floats
) -> tuple[float, Floats]:
    """Return the total loss, and each row's w p (1 - p).

    `eta` holds the log odds, `odds` is exp(-|eta|) and `log_sum` is log(1 + odds). `residual` is
    filled with w (y - p).
    """
    loss = 0.0
    variance = np.empty(len(eta))
    for i in range(len(eta)):
        larger = 1 / (1 + odds[i])
        smaller = odds[i] * larger
        loss += w[i] * (max(eta[i], 0.0) - y[i] * eta[i] + log_sum[i])
        residual[i] = w[i] * (y[i] - 1 + smaller if eta[i] > 0 else y[i] - smaller)
        variance[i] = w[i] * larger * smaller
    return loss, variance


@kernel
def _fade(
    eta: Floats, y: Floats, w: Floats, low: float, high: float, residual: Floats, curvature: Floats
) -> float:
    """Return what fading adds to the loss, and amend `residual` and `curvature` to match.

    Log odds `eta` are plausible from `low` to `high`.
    """
    added = 0.0
    for i in range(len(eta)):
        if eta[i] < low and y[i] < 0:
            excess, beyond = w[i] * y[i], low - eta[i]
        elif eta[i] > high and y[i] > 1:
            excess, beyond = w[i] * (y[i] - 1), eta[i] - high
        else:
            continue
        t = min(beyond / _FADING, 1.0)
        added += abs(excess) * (beyond - _FADING * (t - 2 * t**3 / 3 + t**5 / 5))
        residual[i] -= excess * (1 - (1 - t * t) ** 2)
        curvature[i] += abs(excess) * 4 * t * (1 - t * t) / _FADING
    return added


@dataclass(frozen=True)
class LogisticFit:
    """The optimum. `information` and `deviance` leave out the penalty."""

    coef: Floats
    information: Floats
    deviance: float
    converged: bool


def fit_logistic(
    X: Matrix,
    y: Floats,
    w: Floats,
    *,
    offset: Floats | None = None,
    penalty: Floats | None = None,
    start: Floats | None = None,
    tolerance: float = 1e-8,
) -> LogisticFit:
    """Minimise deviance + coef' penalty coef, for X of full rank."""
    y, w = (np.require(values, float, ["C", "W"]) for values in (y, w))
    X = X if is_sparse(X) else np.require(X, float, ["C", "W"])
    ascent = LogisticLikelihood(X, y, w, offset).maximise(penalty, start, tolerance)
    point = ascent.point
    return LogisticFit(ascent.coef, point.information, point.deviance, ascent.converged)
