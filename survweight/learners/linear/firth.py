"""Firth's logistic regression, which is finite under separation and has less small-sample bias.

    b maximises   log likelihood + log det(I) / 2,   with I = sum of w p (1 - p) x x'

(Firth 1993; Heinze and Schemper 2002). That adds half an event and half a non-event, times its
leverage h, to each row, and so pulls risks toward 1/2. The intercept is therefore refitted with
the slopes held, so that the mean risk is the observed one (FLIC; Puhr et al. 2017). Weights are
first scaled to count as subjects.

For independent, unweighted rows the covariance is A^-1, where A is I with w + h for w, as in
logistf. Otherwise it is, by our own rule, the larger in each direction of the sandwich and of
A^-1 times the mean weight of a squared residual. Under separation the residuals vanish, and the
sandwich alone would claim near certainty.
"""

from dataclasses import replace

import numpy as np
import scipy

from survweight.learners.base import TrainingSet
from survweight.learners.linear.estimation import LinearFit, assemble, sandwich
from survweight.learners.linear.optimum import Optimum, binomial_information
from survweight.learners.linear.regression import Identified, Regression
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import inverse_symmetric, leverages, weighted_gram
from survweight.numerics.logistic import LogisticLikelihood, expit, outcome_worth
from survweight.numerics.newton import Point, ascend

_MOST_STEPS = 500  # A is not quite the second derivative, so the last digits come slowly


def fit_firth(training: TrainingSet) -> tuple[LinearFit, float | None]:
    """Return the fit with its intercept corrected, and the intercept before that."""
    regression = Regression.of(training)
    problem = Identified.of(regression, training, None)
    Z, y, w, offset = problem.likelihood.X, regression.y, regression.w, regression.offset
    likelihood = LogisticLikelihood(Z, y, w * outcome_worth(y, w), offset)
    ascent = ascend(
        lambda coef: _penalised_point(likelihood, coef),
        Z,
        likelihood.start(None),
        most_steps=_MOST_STEPS,
        restrain=likelihood.restrained,
    )
    covariance = None
    if training.score_covariance is not None:
        meat = information = ascent.point.information
        if training.groups is not None or (w != 1).any() or ((y != 0) & (y != 1)).any():
            r = likelihood.residual
            typical_weight = r @ r / (r @ (r / likelihood.w))
            meat = _larger(training.score_covariance(Z, r), typical_weight * information)
        covariance = sandwich(information, meat)
    params, uncorrected = problem.raw(ascent.coef), None
    if regression.has_intercept:
        uncorrected = float(params[0])
        shift = LogisticLikelihood(np.ones((len(y), 1)), y, w, likelihood.eta(ascent.coef))
        params[0] += shift.maximise(start=np.zeros(1)).coef[0]
    size = Z.shape[1]
    optimum = Optimum(
        ascent.coef, likelihood, np.ones(size, bool), np.empty((size, 0)), ascent.converged
    )
    return assemble(training, regression, problem, optimum, params, covariance), uncorrected


def _penalised_point(likelihood: LogisticLikelihood, coef: Floats) -> Point:
    Z, point = likelihood.X, likelihood.at(coef)
    information = binomial_information(likelihood, coef)
    sign, log_determinant = np.linalg.slogdet(information)
    if sign <= 0:  # a step so long that the risks round to 0 or 1
        return replace(point, deviance=np.inf)
    risk = expit(likelihood.eta(coef))
    variance = risk * (1 - risk)
    inverse = inverse_symmetric(information)
    leverage = np.maximum(likelihood.w * variance * leverages(Z, inverse), 0)
    return Point(
        coef,
        point.deviance - log_determinant,
        point.score + (leverage * (0.5 - risk)) @ Z,
        point.information + weighted_gram(Z, leverage * variance),
    )


def _larger(first: Floats, second: Floats) -> Floats:
    """Return the larger of two covariances along each axis that they share."""
    ratios, axes = scipy.linalg.eigh(first, second)
    root = second @ axes
    return root * np.maximum(ratios, 1) @ root.T
