"""Penalties that keep an additive model safe in small samples, and intervals that allow for them.

Beside its roughness, each curve has a second penalty, on its straight line, so that it can go
(Marra and Wood 2011). The ordinary terms share one ridge penalty. Each penalty is 1 / s^2, where s
is the standard deviation that it allows in the log odds. All are chosen together.

A few dozen events cannot settle two penalties a curve: left free, REML drops real effects and keeps
chance bends. These rules against that are our own, chosen on simulations and on the tuning cohorts
of `benchmarks.cohorts`.

- Among q predictors, a typical effect has s = 1.1 / sqrt(q), and a typical bend 0.3 of that.
- Each s has a `Prior` about those values, of firmness (40 / events for each curve)^2.
  So they are nearly fixed when events are few, and left to REML when they are many.
- A curve loses its bends unless they fit better than chance would. It then loses its line too, if
  that is within half a standard error of flat. A higher hurdle would cost real effects.
- The ridge stops at the typical s, so that a treatment among useless terms is not shrunk to
  nothing. A 0/1 column is standardised as if half of it were 1, so that a rare level gets no wider
  a prior than a common one.
- The knots leave out the rows at each end among which a tenth of an event is expected.
- With clusters, the penalties are chosen again, with the weights divided by the `design_effect`.

A small sample often puts a penalty at infinity when far weaker ones fit almost as well, and the
usual interval then takes a straight or flat curve as certain. So each penalty in turn is averaged
over its posterior (Kass and Steffey 1989), and the covariance gains

    E[ V(t) - V(1) + (b(t) - b(1)) (b(t) - b(1))' ],

where t multiplies the penalty. The likelihood is taken as normal. Here the prior on s is a vague
half-Cauchy (Gelman 2006), so that the intervals do not lean on the rules above.
"""

from dataclasses import replace

import numpy as np
import scipy

from survweight.learners.gam.criteria import Prior
from survweight.learners.gam.design import AdditiveDesign
from survweight.learners.gam.selection import Selection, SmoothingProblem
from survweight.learners.linear.predictor import LinearPredictor
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.linalg import inverse_symmetric, weighted_gram
from survweight.numerics.small_counts import FEWEST_SHOWN
from survweight.numerics.sparse import column_moments, dense, is_indicator

_JOINT_SD = 1.1  # of the log odds, from the straight effects of all predictors
_BEND_SHARE = 0.3
_PRIOR_EVENTS = 40  # for each curve
_TAIL_EVENTS, _LONGEST_TAIL = 0.1, 0.05
_BEND_HURDLE, _LINE_HURDLE = 1.0, 0.25
_CAUCHY_SCALE = 1.0
_SPREADS = (3e-3, 20.0)  # the range of standard deviations of the log odds to average over
_GRID_STEP = 0.1  # in their logarithm


def effective_events(y: Floats, w: Floats) -> float:
    """Return the events, or non-events if fewer, under weights that count as subjects."""
    return max(float(min(w @ y, w @ (1 - y))), 1.0)


def tail_share(events: float, rows: int) -> float:
    """Return the share of rows, at each end, that lie beyond a curve's knots.

    It holds enough rows that the outer knots single nobody out, and so can be published.
    """
    return min(max(_TAIL_EVENTS / events, (FEWEST_SHOWN - 1) / rows), _LONGEST_TAIL)


def with_shrinkage(problem: SmoothingProblem, design: AdditiveDesign) -> SmoothingProblem:
    """Add a penalty for each curve's line, and last of all one for the ordinary terms.

    The curves must have the scale that `guarded_basis` gives them.
    """
    curves = design.curves
    count, lines = len(curves), [term.start for term, _ in curves]
    owner, roughness = np.full(design.width, 2 * count), problem.roughness.copy()
    owner[roughness > 0] = problem.owner
    owner[lines] = count + np.arange(count)
    roughness[lines] = [basis.values.any() for _, basis in curves]
    # The first term stays free, since it is the intercept or stands in for one.
    first = len(design.ordinary_terms[0].labels) if design.ordinary_terms else 0
    ordinary = slice(first, design.ordinary_width)
    X = problem.X[:, ordinary].copy()
    variances = column_moments(X)[1]
    roughness[ordinary] = np.where(is_indicator(X) & (variances > 0), 0.25, variances)

    predictors = int(np.count_nonzero(roughness[ordinary])) + len(design.bases)
    typical = _JOINT_SD / np.sqrt(max(predictors, 1))
    firmness = (_PRIOR_EVENTS * count / effective_events(problem.y, problem.w)) ** 2
    kinds = [count, count, 1]  # bends, lines and the ridge
    prior = Prior(
        np.full(sum(kinds), firmness),
        np.repeat([_BEND_SHARE * typical, typical, typical], kinds),
        np.repeat([np.inf, np.inf, typical**-2], kinds),
        np.repeat([_BEND_HURDLE, _LINE_HURDLE, 0], kinds),
        np.r_[np.full(count, -1), np.arange(count), -1],
    )
    owner = owner[roughness > 0]
    return replace(problem, roughness=roughness, owner=owner, prior=prior, exact=False)


def design_effect(problem: SmoothingProblem, selection: Selection, clusters: Integers) -> float:
    """Return the factor by which clustering raises the variance of the penalised scores.

    It is a mean over the directions that the fit uses (Rao and Scott, Ann Stat 1984, 12:46).
    """
    if selection.point is None or selection.residual is None:
        return 1.0
    places = (clusters, np.arange(len(clusters)))
    sums = scipy.sparse.csr_array((selection.residual, places)) @ problem.X
    penalised = selection.point.information + np.diag(problem.penalty(selection.sp))
    # Clusters that differ only in their overall risk say no less about effects within them.
    free = problem.roughness == 0
    metric = inverse_symmetric(penalised)
    metric[np.ix_(free, free)] -= inverse_symmetric(penalised[np.ix_(free, free)])
    apart = weighted_gram(problem.X, selection.residual**2)
    return float(np.sum(metric * dense(sums.T @ sums)) / max(np.sum(metric * apart), 1e-12))


def allowing_for_choice(
    predictor: LinearPredictor, problem: SmoothingProblem, sp: Floats, information: Floats
) -> LinearPredictor:
    """Widen the covariance for the uncertainty of each penalty.

    `information` is that of the predictor's centred columns.
    """
    penalty, coef = problem.penalty(sp), np.nan_to_num(predictor.estimate)
    inverse = inverse_symmetric(information + np.diag(penalty))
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
        most = problem.prior.strongest[owner] / sp[owner]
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
