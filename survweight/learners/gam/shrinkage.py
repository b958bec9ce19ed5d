"""Penalties that keep an additive model safe in small samples, and intervals that allow for them.

Beside its roughness, each curve has a second penalty, on its straight line, so that it can vanish
(Marra and Wood 2011). The ordinary terms share one ridge penalty. All are chosen together, and
matter less as events accrue.

Two rules are our own. The ridge stops at a prior standard deviation of 0.2 in a standardised
coefficient, so that a treatment among useless terms is not shrunk to nothing. A 0/1 column is
standardised as if half of it were 1, so that a rare level gets no wider a prior than a common one.

A small sample often puts a penalty at infinity when far weaker ones fit almost as well, and the
usual interval then takes a straight or flat curve as certain. So each penalty in turn is averaged
over its posterior (Kass and Steffey 1989), and the covariance gains

    E[ V(t) - V(1) + (b(t) - b(1)) (b(t) - b(1))' ],

where t multiplies the penalty. The likelihood is taken as normal. The prior is half-Cauchy (Gelman
2006) in the standard deviation of the log odds that the penalty allows.
"""

from dataclasses import replace

import numpy as np

from survweight.learners.gam.design import AdditiveDesign
from survweight.learners.gam.selection import SmoothingProblem
from survweight.learners.linear.predictor import LinearPredictor
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import solve_symmetric

_LEAST_PRIOR_SD = 0.2
_CAUCHY_SCALE = 0.5
_SPREADS = (3e-3, 20.0)  # the range of standard deviations of the log odds to average over
_GRID_STEP = 0.1  # in their logarithm


def with_shrinkage(problem: SmoothingProblem, design: AdditiveDesign) -> SmoothingProblem:
    """Add a penalty for each curve's line, and last of all one for the ordinary terms."""
    curves, count = design.curves(), len(problem.strongest)
    owner, roughness = np.full(design.width, count + len(curves)), problem.roughness.copy()
    owner[roughness > 0] = problem.owner
    owner[[term.start for term, _ in curves]] = count + np.arange(len(curves))
    # The first term stays free, since it is the intercept or stands in for one.
    first = len(design.ordinary_terms[0].labels) if design.ordinary_terms else 1
    straight = first + np.flatnonzero(roughness[first:] == 0)
    roughness[straight] = [_scale(x) ** 2 for x in problem.X.take(straight, axis=1).T.copy()]
    strongest = np.r_[problem.strongest, np.full(len(curves), np.inf), _LEAST_PRIOR_SD**-2]
    return replace(problem, roughness=roughness, owner=owner[roughness > 0], strongest=strongest)


def _scale(column: Floats) -> float:
    if column.min() == column.max():
        return 0.0
    return 0.5 if ((column == 0) | (column == 1)).all() else float(column.std())


def allowing_for_choice(
    predictor: LinearPredictor, problem: SmoothingProblem, sp: Floats, information: Floats
) -> LinearPredictor:
    """Widen the covariance for the uncertainty of each penalty.

    `information` is that of the predictor's centred columns.
    """
    penalty, coef = problem.penalty(sp), np.nan_to_num(predictor.estimate)
    inverse = solve_symmetric(information + np.diag(penalty), np.eye(len(coef)))
    # The variance of each column once the first, usually the intercept, is allowed for.
    total = max(information[0, 0], 1e-300)
    variances = np.maximum(np.diag(information) / total - (information[0] / total) ** 2, 1e-300)
    covariance = predictor.covariance.copy()
    for owner in np.unique(problem.owner):
        columns = np.flatnonzero(problem.roughness)[problem.owner == owner]
        root = np.sqrt(penalty[columns])
        # On these axes the penalty is the identity, and `shares` is what the data decide of each.
        influence = root[:, None] * (inverse[columns] @ information[:, columns]) / root
        shares, axes = np.linalg.eigh((influence + influence.T) / 2)
        spread = np.sqrt(variances[columns] @ root**-2)
        most = problem.strongest[owner] / sp[owner]
        added = _added_variance(shares.clip(0, 1), axes.T @ (root * coef[columns]), spread, most)
        effect = inverse[:, columns] * root @ axes
        covariance += effect @ added @ effect.T
    return replace(predictor, covariance=covariance)


def _added_variance(shares: Floats, coef: Floats, spread: float, most: float) -> Floats:
    """Return the expectation on one penalty's axes, less any part that would narrow an interval.

    `spread` is the standard deviation that the chosen penalty allows, and t is at `most`.
    """
    low, high = np.log(np.array(_SPREADS) / spread) / _GRID_STEP
    ratio = np.exp(_GRID_STEP * np.arange(min(int(low), -20), max(int(high), 30)))
    ratio = ratio[ratio**-2 <= most * (1 + 1e-9)]
    t = ratio[:, None] ** -2
    determinants = shares + t * (1 - shares)
    change = (t - 1) / determinants  # by the Woodbury identity
    deviance = np.log(determinants / t).sum(axis=1) + change @ coef**2
    chance = np.exp((deviance.min() - deviance) / 2)
    chance *= ratio / (1 + (ratio * spread / _CAUCHY_SCALE) ** 2)
    chance /= chance.sum()
    moves = change * coef
    values, vectors = np.linalg.eigh(moves.T * chance @ moves - np.diag(chance @ change))
    return vectors * np.maximum(values, 0) @ vectors.T
