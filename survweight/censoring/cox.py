"""The Cox model for censoring before tau, and its score test."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from survweight.censoring.influence import cluster_covariance
from survweight.censoring.timeline import ONES, Hazard, Timeline
from survweight.errors import CensoringError
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel, vector_kernel
from survweight.numerics.linalg import (
    block_gram,
    far_centre,
    independent_columns,
    solve_symmetric,
)
from survweight.numerics.newton import Point, ascend
from survweight.parallel import row_blocks, thread_map

_BLOCK_CELLS = 1 << 16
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
    """A fitted model. `residuals` are each row's score, before its case weight."""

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
                residuals *= self.case_weights[:, None]
            variance = cluster_covariance([(slice(None), residuals)], clusters)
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
        mass = hazard.relative * self.case_weights if weighted else hazard.relative

        def over_rows() -> tuple[Floats, Floats]:
            expected = hazard.cumulative()
            expected *= mass
            return (observed - expected) @ self.X, block_gram(self.X, expected)

        def over_risk_sets() -> Floats:
            return _gram_of_means(self.X, hazard, mass)

        jobs = (over_rows, over_risk_sets)
        big = self.X.size > _BLOCK_CELLS
        (score, gram), means = thread_map(lambda job: job(), jobs) if big else [j() for j in jobs]
        deviance = 2 * (hazard.log_risk_sets - (float(observed @ eta) if len(eta) else 0.0))
        return Point(coef, deviance, score, gram - means), gram

    def _residuals(self, hazard: Hazard) -> Floats:
        line, weights = self.line, self.case_weights
        residuals = np.empty(self.X.shape)  # NumPy asks for huge pages, which numba does not
        steps = (hazard.jump, hazard.scale, hazard.relative)
        _score_residuals(self.X, line.order, line.tie, line.starts, *steps, weights, residuals)
        return residuals


def _restricted(point: Point, kept: Flags) -> Point:
    information = point.information * np.outer(kept, kept)
    return Point(point.coef, point.deviance, point.score * kept, information)


def _gram_of_means(X: Floats, hazard: Hazard, mass: Floats) -> Floats:
    """Return the sum over censorings of the outer product of the risk set's mean covariates."""
    line, width = hazard.timeline, X.shape[1]
    size = max(_BLOCK_CELLS // width, 512)
    gram, total, means = np.zeros((width, width)), np.zeros(width), np.empty((size, width))
    for block in reversed(row_blocks(len(X), size)):
        steps = (hazard.jump, hazard.scale, mass, total, means)
        count = _scaled_means(block.start, block.stop, X, line.order, line.starts, *steps)
        gram += means[:count].T @ means[:count]
    return gram


@vector_kernel
def _scaled_means(
    first: int,
    stop: int,
    X: Floats,
    order: Integers,
    starts: Integers,
    jump: Floats,
    scale: Floats,
    mass: Floats,
    total: Floats,
    means: Floats,
) -> int:
    """Walk back over some positions, carrying `total`, and write one row for each jump."""
    count, stratum = 0, len(starts) - 1
    while starts[stratum] > stop:
        stratum -= 1
    for m in range(stop - 1, first - 1, -1):
        if m + 1 == starts[stratum]:
            stratum -= 1
            for j in range(X.shape[1]):
                total[j] = 0.0
        i, factor = order[m], np.sqrt(jump[m] * scale[m])
        for j in range(X.shape[1]):
            total[j] += mass[i] * X[i, j]
            means[count, j] = total[j] * factor
        count += jump[m] > 0
    return count


@kernel
def _score_residuals(
    X: Floats,
    order: Integers,
    tie: Integers,
    starts: Integers,
    jump: Floats,
    scale: Floats,
    relative: Floats,
    weights: Floats,
    out: Floats,
) -> None:
    width = X.shape[1]
    for stratum in range(len(starts) - 1):
        total, mean, passed = np.zeros(width), np.zeros(width), np.zeros(width)
        # Going back, park each risk set's mean in the row that holds its jump.
        for m in range(starts[stratum + 1] - 1, starts[stratum] - 1, -1):
            i = order[m]
            mass = relative[i] * weights[i] if len(weights) else relative[i]
            for j in range(width):
                total[j] += mass * X[i, j]
                out[i, j] = total[j] * scale[m]
        cumulative = 0.0
        for m in range(starts[stratum], starts[stratum + 1]):
            i = order[m]
            if jump[m] > 0:
                cumulative += jump[m]
                for j in range(width):
                    mean[j] = out[i, j]
                    passed[j] += jump[m] * mean[j]
            censored = 1.0 if tie[m] >= 0 else 0.0
            for j in range(width):
                expected = relative[i] * (cumulative * X[i, j] - passed[j])
                out[i, j] = censored * (X[i, j] - mean[j]) - expected
