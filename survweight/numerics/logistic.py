"""The weighted logistic likelihood and its maximum."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from survweight.base.parallel import thread_map
from survweight.numerics.arrays import Floats
from survweight.numerics.compiled import vector_kernel
from survweight.numerics.linalg import block_gram, task_blocks
from survweight.numerics.newton import Ascent, Point, ascend

_THINNING = 8
_FEWEST_THINNED_ROWS_PER_COLUMN = 150


def expit(eta: Floats) -> Floats:
    """Return the risk for a linear predictor."""
    return 1 / (1 + np.exp(np.minimum(-eta, 700)))


def logit(risk: Floats) -> Floats:
    """Return the log odds of a risk strictly between 0 and 1."""
    return np.log(risk / (1 - risk))


class LogisticLikelihood:
    """The likelihood of y in [0, 1] with weights w. It remembers its last point."""

    def __init__(self, X: Floats, y: Floats, w: Floats, offset: Floats | None = None) -> None:
        self.X, self.y, self.w, self.offset = X, y, w, offset
        self.residual = np.empty(len(y))  # w (y - risk) at the last point
        self._last: Point | None = None

    def at(self, coef: Floats) -> Point:
        """Evaluate the likelihood and its derivatives."""
        if self._last is None or not np.array_equal(coef, self._last.coef):
            parts = thread_map(lambda rows: self._on(rows, coef), task_blocks(self.X))
            deviance, score, information = (reduce(add, part) for part in zip(*parts, strict=True))
            self._last = Point(coef, deviance, score, information)
        return self._last

    def _on(self, rows: slice, coef: Floats) -> tuple[float, Floats, Floats]:
        X, y, w, residual = self.X[rows], self.y[rows], self.w[rows], self.residual[rows]
        eta = X @ coef if self.offset is None else X @ coef + self.offset[rows]
        odds = np.exp(-np.abs(eta))  # of the less likely outcome, so it never overflows
        loss, variance = _row_terms(eta, odds, np.log1p(odds), y, w, residual)
        return 2 * loss, residual @ X, block_gram(X, variance)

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
            self.at, self.X, start, penalty=penalty, tolerance=tolerance, most_steps=most_steps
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
        if (self.X[:, 0] == 1).all():
            start[0] = logit(np.clip(self.w @ self.y / self.w.sum(), 1e-9, 1 - 1e-9))
            start[0] -= 0 if self.offset is None else self.offset.mean()
        return start


@vector_kernel
def _row_terms(
    eta: Floats, odds: Floats, log_sum: Floats, y: Floats, w: Floats, residual: Floats
) -> tuple[float, Floats]:
    """Fill `residual`, and return the total loss and each row's weighted variance."""
    loss = 0.0
    variance = np.empty(len(eta))
    for i in range(len(eta)):
        larger = 1 / (1 + odds[i])
        smaller = odds[i] * larger
        loss += w[i] * (max(eta[i], 0.0) - y[i] * eta[i] + log_sum[i])
        residual[i] = w[i] * (y[i] - 1 + smaller if eta[i] > 0 else y[i] - smaller)
        variance[i] = w[i] * larger * smaller
    return loss, variance


@dataclass(frozen=True)
class LogisticFit:
    """The optimum. `information` and `deviance` leave out the penalty."""

    coef: Floats
    information: Floats
    deviance: float
    converged: bool


def fit_logistic(
    X: Floats,
    y: Floats,
    w: Floats,
    *,
    offset: Floats | None = None,
    penalty: Floats | None = None,
    start: Floats | None = None,
    tolerance: float = 1e-8,
) -> LogisticFit:
    """Minimise deviance + coef' penalty coef, for X of full rank and y in [0, 1]."""
    X, y, w = (np.require(values, float, ["C", "W"]) for values in (X, y, w))
    ascent = LogisticLikelihood(X, y, w, offset).maximise(penalty, start, tolerance)
    point = ascent.point
    return LogisticFit(ascent.coef, point.information, point.deviance, ascent.converged)
