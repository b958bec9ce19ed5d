"""The coefficients of one cause's hazard, their ridge penalty and their covariance.

The penalty adds ridge * sum of var(x) b^2 to the deviance, which is a normal prior. With
information I, the penalty's matrix S, and what a unit of weight is worth in subjects k,

    V = (I + S)^-1,    or with weights or clusters    V = (I + S)^-1 (M + S / k) (I + S)^-1

where M is the covariance of the score residuals (Lin and Wei, JASA 1989, 84:1074).

"auto" maximises the marginal likelihood (MacKay, Neural Comput 1992, 4:415) of the quadratic that
matches the log likelihood at the current b, and refits, until the ridge settles. For standardised
columns, with I's eigenvalues d and the parts z of I b + score along its eigenvectors, twice its log
is the sum of k z^2 / (d + ridge) - log(1 + d / ridge).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from survweight.data.follow_up import FollowUp
from survweight.learners.cox.columns import CoxColumns
from survweight.numerics.arrays import Flags, Floats, weight_worth
from survweight.numerics.linalg import far_centre, solve_symmetric, weighted_gram
from survweight.numerics.newton import Ascent, Point, ascend
from survweight.numerics.sparse import column_moments
from survweight.survival.covariance import covariance_of
from survweight.survival.cox import estimable, restricted
from survweight.survival.efron import EfronHazard, Slots
from survweight.survival.timeline import Timeline

_RIDGES = np.geomspace(1e-1, 1e6, 1_401)
_TOLERANCE = 1e-6  # in any row's log hazard, before a last step that squares it


@dataclass(frozen=True, eq=False)
class CoxRows:
    """What the hazards of all causes are fitted to. `X` is the covariates less `shift`."""

    follow_up: FollowUp
    whole_timeline: Timeline
    timeline: Timeline
    X: Floats
    shift: Floats
    offset: Floats | None

    @classmethod
    def of(cls, columns: CoxColumns, matrix: Floats, follow_up: FollowUp) -> "CoxRows":
        """Lay out all follow-up within the strata of the formula."""
        X = columns.covariates(matrix)
        shift = far_centre(X) if X.size else np.zeros(0)
        whole = Timeline.of(follow_up)
        line = whole.stratified(columns.stratum(matrix) if columns.strata_terms else None)
        X = X - shift if shift.any() else np.ascontiguousarray(X)
        return cls(follow_up, whole, line, X, shift, columns.offset(matrix))

    @property
    def is_robust(self) -> bool:
        """Whether the information cannot be trusted as the variance of the score."""
        return self.follow_up.case_weights is not None or self.follow_up.clusters is not None

    @cached_property
    def variances(self) -> Floats:
        """The variance of each column, exactly 0 for a constant."""
        return column_moments(self.X)[1]

    @cached_property
    def basis(self) -> Floats | None:
        """If columns outnumber rows, the directions that hold a ridge's solution; else None.

        They are the principal components of the standardised columns, on which the penalty is a
        plain sum of squares.
        """
        if self.X.shape[1] <= len(self.X) or not self.variances.any():
            return None
        scale = np.sqrt(np.where(self.variances > 0, self.variances, np.inf))
        _, d, directions = np.linalg.svd((self.X - self.X.mean(axis=0)) / scale, False)
        return (directions[d > 1e-8 * d[0]] / scale).T

    def slots(self, code: int) -> Slots:
        """Return the failures of the cause with this status."""
        return Slots.of(self.timeline, self.follow_up.status == code, self.follow_up.weights)

    def covariance(self, influences: Floats) -> Floats:
        """Return the covariance of some estimates, given each row's influence on them."""
        rows, width = len(influences), influences.shape[1]
        return covariance_of(influences.__getitem__, rows, width, self.follow_up.clusters)


@dataclass(frozen=True, eq=False)
class CauseFit:
    """The fitted hazard of one cause.

    Attributes
    ----------
    kept
        The columns that are not aliased. The others have a coefficient of 0.
    ascent
        Its last point has the information, which is 0 in the other columns. With a ridge it is
        on `CoxRows.basis`, if there is one.
    """

    rows: CoxRows
    hazard: EfronHazard
    kept: Flags
    ascent: Ascent
    ridge: float

    @classmethod
    def of(cls, rows: CoxRows, code: int, ridge: float | Literal["auto"]) -> "CauseFit":
        """Fit the cause with this status."""
        slots, basis = rows.slots(code), rows.basis if ridge else None
        if basis is None:
            variances = rows.variances if ridge else np.ones(rows.X.shape[1])
            kept, ascent, size = _maximise(slots, rows.X, rows.offset, variances, ridge)
            coef = ascent.coef
        else:
            unit = np.ones(basis.shape[1])
            _, ascent, size = _maximise(slots, rows.X @ basis, rows.offset, unit, ridge)
            kept, coef = rows.variances > 0, basis @ ascent.coef
        return cls(rows, EfronHazard.at(slots, rows.X, rows.offset, coef), kept, ascent, size)

    @property
    def converged(self) -> bool:
        """Whether the likelihood reached its top, even if only in the limit."""
        return self.ascent.converged or self.ascent.unbounded

    @cached_property
    def runaway(self) -> Floats:
        """The direction in which coefficients run to infinity; all 0 if none does."""
        if self.ridge or not self.ascent.unbounded:
            return np.zeros(len(self.kept))
        step = self.ascent.step
        movement = np.abs(step) * np.ptp(self.rows.X, axis=0)
        return np.where(movement > 1e-3 * movement.max(), step, 0.0)

    @cached_property
    def _penalty(self) -> Floats:
        return self.ridge * self.rows.variances if self.ridge else np.zeros(len(self.kept))

    @cached_property
    def inverse(self) -> Floats:
        """(I + S)^-1, with 0 for the aliased columns."""
        information = self.ascent.point.information
        if self.ridge and (basis := self.rows.basis) is not None:
            unit = np.eye(len(information))  # outside the basis, only the prior speaks
            gained = solve_symmetric(information + self.ridge * unit, unit) - unit / self.ridge
            prior = self.kept / np.where(self.kept, self._penalty, 1.0)
            return basis @ gained @ basis.T + np.diag(prior)
        inner, inverse = np.ix_(self.kept, self.kept), np.zeros((len(self.kept),) * 2)
        matrix = (information + np.diag(self._penalty))[inner]
        inverse[inner] = solve_symmetric(matrix, np.eye(len(matrix)))
        return (inverse + inverse.T) / 2

    @cached_property
    def influence(self) -> Floats:
        """Each row's influence on the coefficients."""
        return self.hazard.score_residuals() @ self.inverse

    @cached_property
    def covariance(self) -> Floats:
        """V."""
        if not self.rows.is_robust:
            return self.inverse
        prior = weighted_gram(self.inverse, self._penalty / weight_worth(self.hazard.slots.weights))
        return self.rows.covariance(self.influence) + prior


def _maximise(
    slots: Slots,
    X: Floats,
    offset: Floats | None,
    variances: Floats,
    ridge: float | Literal["auto"],
) -> tuple[Flags, Ascent, float]:
    """Return the columns that can be estimated, the top of the likelihood, and the ridge used."""
    null = EfronHazard.at(slots, X, offset, np.zeros(X.shape[1]))
    size = null.point.information.diagonal() + slots.mass @ null.means**2
    kept = estimable(null.point.information, size, penalised=bool(ridge)) & (variances > 0)
    start = restricted(null.point, kept)

    def evaluate(coef: Floats) -> Point:
        if np.array_equal(coef, start.coef):
            return start
        return restricted(EfronHazard.at(slots, X, offset, coef).point, kept)

    def climb(ridge: float, tolerance: float) -> Ascent:
        penalty = np.diag(ridge * variances)
        return ascend(evaluate, X, start.coef, penalty=penalty, tolerance=tolerance)

    if ridge == "auto":
        worth, ridge = weight_worth(slots.weights), np.inf
        for _ in range(30):
            ridge, before = _likeliest(start, variances, worth), ridge
            if abs(np.log(ridge) - np.log(before)) < 0.02:
                break
            start = climb(ridge, 1e-2).point
    return kept, climb(float(ridge), _TOLERANCE), float(ridge)


def _likeliest(point: Point, variances: Floats, worth: float) -> float:
    """Return the ridge of the largest marginal likelihood; of equals, the largest ridge."""
    scale = np.sqrt(np.where(variances > 0, variances, 1.0))
    d, vectors = np.linalg.eigh(point.information / scale / scale[:, None])
    z = ((point.information @ point.coef + point.score) / scale) @ vectors
    d, ridges = np.maximum(d, 0), _RIDGES[::-1, None]
    evidence = (worth * z**2 / (d + ridges) - np.log1p(d / ridges)).sum(axis=1)
    return float(ridges[evidence.argmax(), 0])
