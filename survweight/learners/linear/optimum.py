"""The maximum of a logistic likelihood, and the directions in which it has none.

There is none along a direction that separates the outcomes (Albert and Anderson 1984), or that
moves only rows whose augmented outcome averages 0 or less, or 1 or more. Such rows are a corner.
Our own rule is to fit the other coefficients without them, which under separation changes
nothing, and then to move the corner alone as far as the bounded loss takes it.
"""

from dataclasses import dataclass

import numpy as np

from survweight.learners.linear import identification
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.linalg import inverse_symmetric, leverages, weighted_gram
from survweight.numerics.logistic import LogisticLikelihood, expit
from survweight.numerics.newton import Ascent
from survweight.numerics.sparse import columns_of, marked

# Newton's method squares the error, and two more steps follow a move this small.
_HANDOVER_TOLERANCE = 3e-3
_WIDE = 32  # columns; from here on, levels without events are likely and Newton steps are dear
_MOST_STEPS = 100
_HELD = 2.0  # a row is held by the bound on the loss if that at least halves its variance


@dataclass(frozen=True)
class Optimum:
    """Where the search ended.

    Attributes
    ----------
    coef
        One Newton step from the maximum if `is_interior`, and otherwise final.
    likelihood
        In it, the rows of a corner have no weight.
    determined
        The columns whose coefficients the other rows determine.
    runaway
        One column for each direction that moves only a corner.
    """

    coef: Floats
    likelihood: LogisticLikelihood
    determined: Flags
    runaway: Floats
    converged: bool

    @property
    def is_interior(self) -> bool:
        """Whether every coefficient has a finite estimate."""
        return self.converged and not self.runaway.size


def maximise(likelihood: LogisticLikelihood, penalty: Floats, start: Floats | None) -> Optimum:
    """Minimise deviance + coef' penalty coef."""
    Z, y, w = likelihood.X, likelihood.y, likelihood.w
    if start is None and Z.shape[1] > _WIDE:
        dummies = identification.runaway_dummies(Z, y, w) * (penalty.diagonal() == 0)
        start = likelihood.start(penalty) + identification.CERTAIN * dummies
    ascent = likelihood.maximise(penalty, start, _HANDOVER_TOLERANCE, _MOST_STEPS)
    held = _held_rows(likelihood, penalty, ascent)
    if ascent.unbounded or held.any():
        moving = np.abs(Z @ ascent.step) >= 1e-3 if ascent.unbounded else held
        others = LogisticLikelihood(Z, y, w * ~(held | moving), likelihood.offset)
        determined, runaway = identification.undetermined_directions(Z, others.w, penalty)
        if runaway.size and held.any():
            return _without_corner(likelihood, penalty, determined, runaway)
        if runaway.size:
            return Optimum(ascent.coef, likelihood, determined, runaway, converged=True)
        if ascent.unbounded:  # outliers so extreme that they hold back every step: leap past them
            ascent = likelihood.maximise(
                penalty, others.maximise(penalty).coef, _HANDOVER_TOLERANCE
            )
    size = Z.shape[1]
    return Optimum(
        ascent.coef, likelihood, np.ones(size, bool), np.empty((size, 0)), ascent.converged
    )


def binomial_information(likelihood: LogisticLikelihood, coef: Floats) -> Floats:
    """Return the information without the curvature that bounds the loss, which is not evidence."""
    if not likelihood.faded(coef).any():
        return likelihood.at(coef).information
    risk = expit(likelihood.eta(coef))
    return weighted_gram(likelihood.X, likelihood.w * risk * (1 - risk))


def _held_rows(likelihood: LogisticLikelihood, penalty: Floats, ascent: Ascent) -> Flags:
    """Mark the rows whose log odds the bound on the loss decides, and not the data."""
    point = ascent.point
    if not (faded := likelihood.faded(point.coef)).any():
        return faded
    by_data = inverse_symmetric(binomial_information(likelihood, point.coef) + penalty)
    by_both = inverse_symmetric(point.information + penalty)
    return leverages(likelihood.X, by_data - _HELD * by_both) > 0


def _without_corner(
    likelihood: LogisticLikelihood, penalty: Floats, determined: Flags, runaway: Floats
) -> Optimum:
    """Fit the rows that no `runaway` direction moves, and then the others along those alone."""
    Z, y, w, offset = likelihood.X, likelihood.y, likelihood.w, likelihood.offset
    corner = marked(identification.moved_by(Z, runaway), axis=1)
    others, coef = LogisticLikelihood(Z, y, w * ~corner, offset), np.zeros(Z.shape[1])
    converged = True
    if determined.any():
        rest = LogisticLikelihood(columns_of(Z, determined), y, others.w, offset)
        ascent = rest.maximise(penalty[np.ix_(determined, determined)], most_steps=_MOST_STEPS)
        coef[determined], converged = ascent.coef, ascent.converged or ascent.unbounded
        if ascent.unbounded and (moving := np.abs(rest.X @ ascent.step) >= 1e-3).any():
            wider = identification.undetermined_directions(Z, others.w * ~moving, penalty)
            if wider[1].shape[1] > runaway.shape[1]:  # the corner was hiding another
                return _without_corner(likelihood, penalty, *wider)
    moves = identification.along(Z, runaway)
    alone = LogisticLikelihood(moves, y, w * corner, likelihood.eta(coef))
    alone.plausible = likelihood.plausible
    coef += runaway @ alone.maximise(start=np.zeros(runaway.shape[1]), most_steps=_MOST_STEPS).coef
    return Optimum(coef, others, determined, runaway, converged)
