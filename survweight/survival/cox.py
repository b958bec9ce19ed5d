"""The Cox model for censoring before tau, and its score test."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from survweight.base.parallel import row_blocks, thread_map
from survweight.censoring.influence import block_rows, cluster_covariance
from survweight.errors import CensoringError
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import vector_kernel
from survweight.numerics.linalg import (
    block_gram,
    far_centre,
    independent_columns,
    solve_symmetric,
    task_blocks,
)
from survweight.numerics.newton import Point, ascend
from survweight.survival.timeline import ONES, Hazard, Timeline

_CONSTANT = 1e-9  # a column whose variation within risk sets is this small a share of its size
_LARGEST_LOG_HAZARD = 300


@dataclass(frozen=True)
class ScoreTest:
    """A chi-squared test that censoring does not depend on the covariates."""

    statistic: float
    df: int

    @property
    def pvalue(self) -> float:
        """The p-value; 1 where there is nothing to test."""
        return float(scipy.special.chdtrc(self.df, self.statistic)) if self.df else 1.0


@dataclass(frozen=True)
class CoxFit:
    """A fitted model. `residuals` are the rows' scores before case weights, in timeline order."""

    coef: Floats
    hazard: Hazard
    information: Floats
    residuals: Floats


class CoxLikelihood:
    """Breslow's partial likelihood. Constant and aliased columns keep a coefficient of 0."""

    def __init__(self, X: Floats, line: Timeline, censored: Flags, case_weights: Floats) -> None:
        centre = far_centre(X)
        self.X = X - centre if centre.any() else X
        self.line, self.censored, self.case_weights = line, censored, case_weights

    @cached_property
    def _null(self) -> tuple[Point, Flags]:
        """The likelihood at 0, and the columns that can be estimated."""
        point, gram = self._evaluate(np.zeros(self.X.shape[1]))
        varies = point.information.diagonal() > _CONSTANT * gram.diagonal()
        kept = independent_columns(point.information * np.outer(varies, varies), _CONSTANT)
        return _restricted(point, kept), kept

    def score_test(self, clusters: Integers | None) -> ScoreTest:
        """Test all coefficients at once; robustly, if rows are weighted or clustered."""
        point, kept = self._null
        variance = point.information
        if clusters is not None or len(self.case_weights):
            residuals = self._residuals(self._hazard(point.coef)[0])
            if len(self.case_weights):
                residuals *= self.case_weights[self.line.order, None]
            variance = cluster_covariance([(self.line.order, residuals)], clusters)
            kept = independent_columns(variance * np.outer(kept, kept), _CONSTANT)
        score = point.score[kept]
        statistic = score @ solve_symmetric(variance[np.ix_(kept, kept)], score)
        return ScoreTest(float(statistic), int(kept.sum()))

    def fit(self) -> CoxFit:
        """Maximise it. A level that is never censored rightly gets a hazard near 0."""
        null, kept = self._null

        def evaluate(coef: Floats) -> Point:
            return _restricted(self._evaluate(coef)[0], kept) if coef.any() else null

        ascent = ascend(evaluate, self.X, null.coef, tolerance=1e-4, most_steps=40)
        if not (ascent.converged or ascent.unbounded):
            raise CensoringError("its Cox fit did not converge")
        hazard = self._hazard(ascent.coef)[0]
        return CoxFit(ascent.coef, hazard, ascent.point.information, self._residuals(hazard))

    def _hazard(self, coef: Floats) -> tuple[Hazard, Floats]:
        if coef.any():
            eta = self.X @ coef
            eta -= np.median(eta[:: max(len(eta) // 256, 1)])
            relative = np.exp(np.clip(eta, -_LARGEST_LOG_HAZARD, _LARGEST_LOG_HAZARD, out=eta))
        else:
            eta, relative = ONES, np.ones(len(self.X))
        return Hazard.along(self.line, self.case_weights, relative), eta

    def _evaluate(self, coef: Floats) -> tuple[Point, Floats]:
        hazard, eta = self._hazard(coef)
        weighted = len(self.case_weights) > 0
        observed = self.censored * self.case_weights if weighted else self.censored
        mass = self._mass(hazard)

        def over_rows() -> tuple[Floats, Floats]:
            expected = hazard.cumulative()
            expected *= mass
            return (observed - expected) @ self.X, block_gram(self.X, expected)

        def over_risk_sets() -> Floats:
            """Sum, over censorings, the outer product of the risk set's mean covariates."""
            means = np.zeros((self.X.shape[1],) * 2)
            for block, sums in _risk_sets(self.X, hazard, mass):
                factor = hazard.jump[block] * hazard.scale[block]
                if 2 * np.count_nonzero(jumps := factor > 0) < len(factor):  # tied times are few
                    sums, factor = sums[jumps], factor[jumps]
                means += block_gram(sums, factor)
            return means

        jobs: list[Callable[[], Any]] = [over_rows, over_risk_sets]
        light = len(task_blocks(self.X)) == 1
        (score, gram), means = thread_map(lambda job: job(), jobs, light)
        deviance = 2 * (hazard.log_risk_sets - (float(observed @ eta) if len(eta) else 0.0))
        return Point(coef, deviance, score, gram - means), gram

    def _residuals(self, hazard: Hazard) -> Floats:
        """Return each row's score, before its case weight, in the order of the timeline."""
        line, width = self.line, self.X.shape[1]
        residuals, state = np.empty(self.X.shape), np.zeros((3, width))
        for block, sums in _risk_sets(self.X, hazard, self._mass(hazard)):
            residuals[block] = sums
        for block in row_blocks(len(residuals), block_rows(width)):
            rows = line.order[block]
            curve = (
                line.tie[block],
                hazard.jump[block],
                hazard.scale[block],
                hazard.relative[rows],
            )
            X = self.X.take(rows, axis=0)
            _score_residuals(X, block.start, line.starts, *curve, state, residuals[block])
        return residuals

    def _mass(self, hazard: Hazard) -> Floats:
        return hazard.relative * self.case_weights if len(self.case_weights) else hazard.relative


def _restricted(point: Point, kept: Flags) -> Point:
    information = point.information * np.outer(kept, kept)
    return Point(point.coef, point.deviance, point.score * kept, information)


def _risk_sets(X: Floats, hazard: Hazard, mass: Floats) -> Iterator[tuple[slice, Floats]]:
    """Yield, from the last positions back, the sum of mass * X over those still at risk."""
    line, total = hazard.timeline, np.zeros(X.shape[1])
    for block in reversed(row_blocks(len(X), block_rows(X.shape[1]))):
        rows = line.order[block]  # gathered first, since a tight loop overlaps the cache misses
        sums = X.take(rows, axis=0)
        _sum_backward(sums, mass[rows], block.start, line.starts, total)
        yield block, sums


@vector_kernel
def _sum_backward(X: Floats, mass: Floats, first: int, starts: Integers, total: Floats) -> None:
    """Replace each row by the sum of mass * X from it to the end of its stratum.

    X holds the positions from `first`, and `total` carries the sum over those after them.
    """
    stratum = len(starts) - 1
    while starts[stratum] > first + len(X):
        stratum -= 1
    for row in range(len(X) - 1, -1, -1):
        if first + row + 1 == starts[stratum]:
            stratum -= 1
            for j in range(X.shape[1]):
                total[j] = 0.0
        for j in range(X.shape[1]):
            total[j] += mass[row] * X[row, j]
            X[row, j] = total[j]


@vector_kernel
def _score_residuals(
    X: Floats,
    first: int,
    starts: Integers,
    tie: Integers,
    jump: Floats,
    scale: Floats,
    relative: Floats,
    state: Floats,
    out: Floats,
) -> None:
    """Turn the risk sets' sums in `out` into residuals; `state` carries over from earlier rows."""
    mean, passed, cumulative = state[0], state[1], state[2, 0]
    stratum = 0
    while starts[stratum] < first:
        stratum += 1
    for row in range(len(X)):
        if first + row == starts[stratum]:
            stratum, cumulative = stratum + 1, 0.0
            for j in range(X.shape[1]):
                passed[j] = 0.0
        if jump[row] > 0:
            cumulative += jump[row]
            for j in range(X.shape[1]):
                mean[j] = out[row, j] * scale[row]
                passed[j] += jump[row] * mean[j]
        censored = 1.0 if tie[row] >= 0 else 0.0
        for j in range(X.shape[1]):
            expected = relative[row] * (cumulative * X[row, j] - passed[j])
            out[row, j] = censored * (X[row, j] - mean[j]) - expected
    state[2, 0] = cumulative
