"""A linear predictor on the logit scale: its estimation, covariance and predictions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from survweight.base.tags import saved
from survweight.base.terms import Term, column_labels
from survweight.errors import FitError
from survweight.learners.base import TrainingSet
from survweight.learners.linear import identification
from survweight.learners.linear.coefficients import Coefficients
from survweight.numerics.arrays import Flags, Floats, any_in_row, weight_worth
from survweight.numerics.linalg import far_centre, solve_symmetric
from survweight.numerics.logistic import LogisticLikelihood
from survweight.numerics.newton import Ascent, Point

# Newton's method squares the error, and two more steps follow a move this small.
_HANDOVER_TOLERANCE = 3e-3
_WIDE = 32  # columns; from here on, levels without events are likely and Newton steps are dear


@saved("linear-predictor")
@dataclass(frozen=True)
class LinearPredictor:
    """Coefficients, with what a prediction and its standard error need.

    Attributes
    ----------
    terms
        Name the columns.
    estimate
        NaN for an aliased column.
    centre
        Subtracted from a row before it meets `covariance`.
    covariance
        Of the coefficients of the centred columns. It is finite, and holds for every row that
        no direction in `undetermined` moves.
    undetermined
        One column for each direction in which the data leave the coefficients free.
    valid
        Which coefficients have a standard error.
    """

    terms: tuple[Term, ...]
    estimate: Floats
    centre: Floats
    covariance: Floats
    undetermined: Floats
    valid: Flags

    @property
    def coefficients(self) -> Coefficients:
        """The coefficients of the columns as given."""
        uncentre = _uncentring(self.centre)
        vcov = (
            uncentre @ self.covariance @ uncentre.T if self.centre.any() else self.covariance.copy()
        )
        vcov[~self.valid] = vcov[:, ~self.valid] = np.nan
        return Coefficients(self.terms, self.estimate, vcov)

    def eta(self, X: Floats) -> Floats:
        """Return the linear predictor."""
        return X @ np.nan_to_num(self.estimate)

    def standard_error(self, X: Floats) -> Floats:
        """Return its standard error, NaN for rows whose risk the data do not determine."""
        centred = X - self.centre
        variance = np.einsum("ij,ij->i", centred @ self.covariance, centred)
        if self.undetermined.size:
            variance[identification.moved_by(X, self.undetermined).any(axis=1)] = np.nan
        return np.sqrt(np.maximum(variance, 0))


@dataclass(frozen=True)
class LinearFit:
    """A linear predictor, with what the user must be told and statsmodels' results."""

    predictor: LinearPredictor
    notes: tuple[str, ...]
    converged: bool
    statsmodels: Any


def split_offset(X: Floats, terms: tuple[Term, ...]) -> tuple[Floats, Floats | None]:
    """Separate the offsets, which are the last columns, and add them up."""
    first = next((term.start for term in terms if term.kind == "offset"), None)
    if first is None:
        return X, None
    return np.ascontiguousarray(X[:, :first]), X[:, first:].sum(axis=1)


def fit_linear(
    training: TrainingSet, penalty: Floats | None = None, start: Floats | None = None
) -> LinearFit:
    """Fit the weighted logistic model through statsmodels, and find its covariance.

    `penalty` is added to the information and must leave the intercept alone. Its part in the
    covariance is the Bayesian one, which allows for the bias of shrinking, scaled by how much
    less unequal weights are worth than their sum.
    """
    terms = tuple(term for term in training.terms if term.kind != "offset")
    if not terms:
        raise FitError("The model has no coefficient to estimate. Add a term or an intercept.")
    known = np.flatnonzero(training.w > 0)
    X, offset = split_offset(training.X.take(known, axis=0), training.terms)
    y, w = training.y[known], training.w[known]
    size = X.shape[1]
    penalty = np.zeros((size, size)) if penalty is None else penalty
    centre = far_centre(X) if terms[0].kind == "intercept" else np.zeros(size)
    Z = X - centre if centre.any() else X

    kept, free = identification.undetermined_directions(Z, w, penalty)
    if not kept.any():
        raise FitError("Every column of the model is zero. Add an intercept or another term.")
    free = _without_noise(_uncentring(centre), free)
    valid, notes = _aliasing(training, terms, kept, free)
    if not kept.all():
        X, Z = (np.ascontiguousarray(matrix[:, kept]) for matrix in (X, Z))
    S, uncentre = penalty[np.ix_(kept, kept)], _uncentring(centre[kept])
    recentre = _uncentring(-centre[kept])

    likelihood = LogisticLikelihood(Z, y, w, offset)
    start = None if start is None or not kept.all() else recentre @ start
    ascent, determined, runaway = _maximise(likelihood, S, start)
    labels = [label for label, keep in zip(column_labels(terms), kept, strict=True) if keep]
    from survweight.learners.linear import lean_statsmodels

    evaluate = _uncentred(likelihood, S, centre[kept])
    results = lean_statsmodels.fit_glm(
        X, y, w, offset, labels, evaluate, uncentre @ ascent.coef, ascent.converged
    )
    params = results._results.params

    if ascent.unbounded:
        runaway = np.eye(size)[:, kept] @ _without_noise(uncentre, runaway)
        free, valid = np.hstack([free, runaway]), valid & ~any_in_row(runaway)
        notes.append(identification.separation_note(training, terms, any_in_row(runaway)))
    elif not ascent.converged:
        valid, free = np.zeros(size, bool), np.eye(size)
        notes.append(
            "The fit did not converge, so no standard errors are given. Look for extreme values "
            "of the predictors, use fewer terms, or set ridge= in ipcw_glm."
        )

    covariance = np.zeros((size, size))
    if training.score_covariance is None:
        valid = np.zeros(size, bool)
    else:
        information = likelihood.at(recentre @ params).information + S
        meat = training.score_covariance(Z, likelihood.residual) + S / weight_worth(w)
        inner, outer = np.ix_(determined, determined), np.flatnonzero(kept)[determined]
        half = solve_symmetric(information[inner], meat[inner])
        covariance[np.ix_(outer, outer)] = solve_symmetric(information[inner], half.T)
    estimate = np.full(size, np.nan)
    estimate[kept] = params
    predictor = LinearPredictor(
        terms, estimate, centre, (covariance + covariance.T) / 2, free, valid
    )
    lean_statsmodels.set_covariance(results, predictor.coefficients.vcov[np.ix_(kept, kept)])
    return LinearFit(predictor, tuple(notes), ascent.converged or ascent.unbounded, results)


def _uncentring(centre: Floats) -> Floats:
    """Return the matrix that turns coefficients of centred columns into those of raw ones."""
    matrix = np.eye(len(centre))
    matrix[0] -= centre
    return matrix


def _without_noise(matrix: Floats, directions: Floats) -> Floats:
    """Return matrix @ directions, with an exact 0 where the terms of a sum cancel."""
    return np.where(identification.moved_by(matrix, directions), matrix @ directions, 0.0)


def _aliasing(
    training: TrainingSet, terms: tuple[Term, ...], kept: Flags, free: Floats
) -> tuple[Flags, list[str]]:
    """Return which coefficients keep their meaning once aliased columns go, and the notes."""
    if kept.all():
        return kept, []
    # A dependency that holds in every row only repeats a column. One that holds only where
    # status is known changes what the other coefficients in it compare.
    hidden = identification.moved_by(training.X[:, : len(kept)], free).any(axis=0)
    repeated = np.zeros(len(kept), bool)
    repeated[np.flatnonzero(~kept)[~hidden]] = True
    affected = any_in_row(free[:, hidden])
    notes = [identification.aliasing_note(terms, repeated)] if repeated.any() else []
    if affected.any():
        notes.append(identification.unknown_only_note(training, terms, affected))
    return kept & ~affected, notes


def _maximise(
    likelihood: LogisticLikelihood, penalty: Floats, start: Floats | None
) -> tuple[Ascent, Flags, Floats]:
    """Return the ascent, the columns that stay finite, and the directions that run away."""
    Z, y, w = likelihood.X, likelihood.y, likelihood.w
    if start is None and Z.shape[1] > _WIDE:
        dummies = identification.runaway_dummies(Z, y, w) * (penalty.diagonal() == 0)
        start = likelihood.start(penalty) + identification.CERTAIN * dummies
    ascent = likelihood.maximise(penalty, start, _HANDOVER_TOLERANCE)
    if ascent.unbounded:
        settled = w * (np.abs(Z @ ascent.step) < 1e-3)
        determined, runaway = identification.undetermined_directions(Z, settled, penalty)
        if runaway.size:
            return ascent, determined, runaway
        # Not separation, but outliers so extreme that they hold back every step. Leap past them.
        others = LogisticLikelihood(Z, y, settled, likelihood.offset).maximise(penalty)
        ascent = likelihood.maximise(penalty, others.coef, _HANDOVER_TOLERANCE)
    return replace(ascent, unbounded=False), np.ones(Z.shape[1], bool), np.empty((Z.shape[1], 0))


def _uncentred(
    likelihood: LogisticLikelihood, penalty: Floats, centre: Floats
) -> Callable[[Floats], Point]:
    """Return the penalised likelihood as a function of the raw columns' coefficients."""
    recentre = _uncentring(-centre)

    def evaluate(params: Floats) -> Point:
        point = likelihood.at(recentre @ params)
        information = point.information + penalty
        information = recentre.T @ information @ recentre if centre.any() else information
        information.flat[:: len(params) + 1] *= 1 + 1e-14  # separation can make it singular
        information.flat[:: len(params) + 1] += 1e-300
        score = recentre.T @ (point.score - penalty @ point.coef)
        return replace(point, score=score, information=information)

    return evaluate
