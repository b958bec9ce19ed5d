"""The Cox model for one kind of failure (Cox, J R Stat Soc B 1972, 34:187), with Breslow's ties.

With case weights s, and d failures and a mean m of x in the risk set of each step:

    log likelihood = sum over failures of s x'b + sum over steps of d log(jump), up to a constant
    score          = sum over rows of s M x,  M being the martingale residual
    information    = sum over rows of s (cumulative hazard) x x' - sum over steps of d m m'
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.linalg import block_gram, block_sums, independent_columns
from survweight.numerics.newton import Ascent, Point, ascend
from survweight.numerics.sparse import Matrix, is_sparse
from survweight.survival.covariance import covariance_of
from survweight.survival.hazard import Hazard

_CONSTANT = 1e-9  # a column whose variation within risk sets is this small a share of its size
LARGEST_LOG_HAZARD = 300


@dataclass(frozen=True, eq=False)
class CoxLikelihood:
    """The partial likelihood of the failures of `baseline`, given roughly centred columns.

    `ridge` times each squared coefficient is added to the deviance. Without it, constant and
    aliased columns keep a coefficient of 0.
    """

    baseline: Hazard
    X: Floats
    ridge: float = 0.0

    @cached_property
    def null(self) -> tuple[Point, Flags]:
        """The likelihood at 0, and the columns that can be estimated."""
        coef = np.zeros(self.X.shape[1])
        point, gram = self._point(replace(self.baseline, coef=coef), 0.0)
        kept = estimable(point.information, gram.diagonal(), penalised=bool(self.ridge))
        return restricted(point, kept), kept

    def score_variance(self, clusters: Integers | None) -> Floats:
        """Return the variance of the score at 0, robustly (Lin and Wei, JASA 1989, 84:1074)."""
        residuals = replace(self.baseline, X=self.X).score_residuals()
        if is_sparse(self.X):
            return residuals.factored().covariance(clusters)

        def influences(rows: slice) -> Floats:
            out = np.zeros((rows.stop - rows.start, self.X.shape[1]))
            residuals.add_to(out, rows)
            return out

        return covariance_of(influences, len(self.X), self.X.shape[1], clusters)

    def maximise(self, tolerance: float = 1e-4) -> tuple[Hazard, Ascent]:
        """Return the fitted hazard. A level that never fails rightly gets a hazard near 0."""
        null, kept = self.null

        def evaluate(coef: Floats) -> Point:
            return restricted(self._point(*self._hazard(coef))[0], kept) if coef.any() else null

        penalty = self.ridge * np.eye(len(kept))
        ascent = ascend(
            evaluate, self.X, null.coef, penalty=penalty, tolerance=tolerance, most_steps=40
        )
        information = ascent.point.information + penalty
        return replace(self._hazard(ascent.coef)[0], information=information), ascent

    def _hazard(self, coef: Floats) -> tuple[Hazard, float]:
        """Return the hazard at some coefficients, and the failures' sum of s x'b."""
        eta, baseline = self.X @ coef, self.baseline
        eta.clip(-LARGEST_LOG_HAZARD, LARGEST_LOG_HAZARD, out=eta)
        of_failures = float((baseline.weights * baseline.failed) @ eta)
        return baseline.given(self.X, coef, np.exp(eta, out=eta)), of_failures

    def _point(self, hazard: Hazard, of_failures: float) -> tuple[Point, Floats]:
        """Return the likelihood there, and the information without the risk sets' means."""

        def terms(rows: slice, X: Matrix) -> tuple[Floats, Floats, Floats]:
            weights = hazard.weights[rows]
            expected = hazard.expected(rows) * weights
            leavers = hazard.leavers(X, weights * hazard.relative[rows], hazard.timeline.step[rows])
            return (weights * hazard.failed[rows] - expected) @ X, block_gram(X, expected), leavers

        score, gram, leavers = block_sums(self.X, terms, len(hazard.period_failures))
        information = gram - block_gram(hazard.means_from(leavers), hazard.period_failures)
        of_jumps = hazard.failures @ np.log(np.maximum(hazard.jump, 1e-300))
        return Point(hazard.coef, -2 * float(of_jumps + of_failures), score, information), gram


def estimable(information: Floats, size: Floats, penalised: bool) -> Flags:
    """Mark the columns that vary within risk sets and, unless `penalised`, repeat no others.

    `size` is what the information's diagonal would be without subtracting the risk sets' means.
    """
    kept = information.diagonal() > _CONSTANT * size
    if penalised or not kept.any():
        return kept
    return independent_columns(information * np.outer(kept, kept), _CONSTANT)


def restricted(point: Point, kept: Flags) -> Point:
    """Return a point from which Newton's method moves only the `kept` coefficients."""
    information = point.information * np.outer(kept, kept)
    return Point(point.coef, point.deviance, point.score * kept, information)
