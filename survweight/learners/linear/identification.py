"""Which coefficients the data cannot determine, and why, in the user's terms."""

import numpy as np

from survweight.base.terms import Term, column_labels
from survweight.errors import FitError, listing
from survweight.learners.base import TrainingSet
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.linalg import independent_columns, null_space, weighted_gram
from survweight.numerics.logistic import leaves_unit_range
from survweight.numerics.sparse import Matrix, columns_of, is_indicator, is_sparse, marked, sparse

CERTAIN = 22.0
"""Log odds at which a separated level no longer affects the other coefficients."""

_FEWEST_EVENTS, _MANY_COLUMNS = 2, 10  # for each coefficient, once there are so many


def crowding_notes(rows: int, columns: int, events: float) -> tuple[str, ...]:
    """Refuse an unpenalised model with more columns than rows, and warn of one with few events."""
    if columns > rows:
        raise FitError(
            f"The model has {columns:,} coefficients but only {rows:,} rows, so they cannot all be "
            'estimated. Set ridge="auto", or use fewer terms.'
        )
    if columns < _MANY_COLUMNS or events >= _FEWEST_EVENTS * columns:
        return ()
    return (
        f"The model has {columns:,} coefficients for about {events:,.0f} events, so its risks will "
        'be too extreme. Set ridge="auto", or use fewer terms.',
    )


def undetermined_directions(X: Matrix, w: Floats, penalty: Floats) -> tuple[Flags, Floats]:
    """Return the columns that rows of weight `w` determine, and the directions left free."""
    gram = weighted_gram(X, w) + penalty
    kept = independent_columns(gram)
    return kept, null_space(gram, kept)


def runaway_dummies(X: Matrix, y: Floats, w: Floats) -> Floats:
    """Return -1 for a 0/1 column that marks no events, 1 if it marks only events, else 0.

    Newton's method would take some twenty steps to find the same.
    """
    y = y.clip(0, 1)  # the bounded loss ignores an excess that far out
    events, others = np.array([w * y, w * (1 - y)]) @ X
    runaway = (others == 0).astype(float) - (events == 0)
    if runaway.any():
        runaway[runaway != 0] *= is_indicator(columns_of(X, runaway != 0))
    return runaway


def along(X: Matrix, directions: Floats) -> Matrix:
    """Return X @ directions, which is sparse if X is."""
    return X @ (sparse(directions) if is_sparse(X) else directions)


def moved_by(X: Matrix, directions: Floats) -> Matrix:
    """Mark, for each row and direction, whether moving that way changes the prediction."""
    return abs(along(X, directions)) > 1e-6 * along(abs(X), abs(directions))


def without_noise(matrix: Floats, directions: Floats) -> Floats:
    """Return matrix @ directions, with an exact 0 where the terms of a sum cancel."""
    return np.where(moved_by(matrix, directions), matrix @ directions, 0.0)


def aliasing_note(terms: tuple[Term, ...], aliased: Flags) -> str:
    """Name the columns that repeat earlier ones."""
    return (
        f"Aliased, so left out: {_names(terms, aliased)}. Each is constant, or a combination of "
        "earlier terms. Remove it from the formula."
    )


def unknown_only_note(training: TrainingSet, terms: tuple[Term, ...], affected: Flags) -> str:
    """Name what is seen only in rows that have no weight."""
    levels = _levels_without(training, training.w)
    cause = (
        f"No subject with {listing(levels)} has known status"
        if levels
        else ("Some patterns of the predictors occur only in subjects of unknown status")
    )
    return (
        f"{cause}, so their risk cannot be estimated and there is no standard error or p-value "
        f"for {_names(terms, affected)}. Merge rare levels, or use an earlier tau."
    )


def separation_note(training: TrainingSet, terms: tuple[Term, ...], affected: Flags) -> str:
    """Name the coefficients that run to infinity, and the levels that make them."""
    w, y = training.w, training.y
    unknown = set(_levels_without(training, w))
    nothing, everything = "there are no events", "there are only events"
    if leaves_unit_range(y):
        nothing, everything = "the estimated risk is 0 or less", "the estimated risk is 1 or more"
    causes = [
        f"{what} with {listing(levels)}"
        for what, weight in ((nothing, w * y), (everything, w * (1 - y)))
        if (levels := [name for name in _levels_without(training, weight) if name not in unknown])
    ]
    cause = "; ".join(causes) or "the predictors tell some outcomes with certainty"
    return (
        f"Separation: {cause}. There is no finite estimate, standard error or p-value for "
        f"{_names(terms, affected)}. Merge levels, drop the term, or set ridge= in ipcw_glm."
    )


def _names(terms: tuple[Term, ...], marked: Flags) -> str:
    return listing(np.array(column_labels(terms))[marked])


def _levels_without(training: TrainingSet, weight: Floats) -> list[str]:
    """Return "factor = level" for each dummy-coded level whose `weight` sums to 0 or less."""
    found = []
    for term in training.terms:
        if term.kind == "factor" and is_indicator(dummies := training.X[:, term.columns]).all():
            sums = weight @ dummies
            if len(sums) < len(term.levels):  # the reference level has no column
                sums = np.r_[weight[~marked(dummies != 0, axis=1)].sum(), sums]
            found += [f"{term.name} = {term.levels[j]}" for j in np.flatnonzero(sums <= 0)]
    return found
