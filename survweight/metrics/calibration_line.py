"""Whether predicted risks p are too high or too extreme on the whole.

    observed / expected     the observed risk over the mean of p
    calibration intercept   a in logit P(event) = a + logit p
    calibration slope       b in logit P(event) = a + b logit p     (Cox, Biometrika 1958, 45:562)

The last two are logistic regressions of y, weighted by w.
"""

import numpy as np

from survweight.censoring.response import Response
from survweight.data.follow_up import FollowUp
from survweight.metrics.loss import in_doubt
from survweight.metrics.records import Linearised, Unsupported
from survweight.numerics.arrays import Floats, chosen
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import LogisticLikelihood, logit

_MOST_STEPS, _LONGEST_STEP = 60, 5.0


def observed_expected(risk: Floats, observed: Linearised, follow_up: FollowUp) -> Linearised:
    """Return the observed risk over the mean predicted one."""
    share = follow_up.weights / len(risk)
    expected = float(share @ risk)
    if expected == 0:
        raise Unsupported("every predicted risk is 0")
    ratio = observed.value / expected
    return Linearised(ratio, (observed.influence - ratio * share * (risk - expected)) / expected)


def calibration_slope(risk: Floats, response: Response) -> Linearised:
    """Return the slope of a weighted logistic regression of the outcome on the logit of risk."""
    value, terms, slope = _slope(risk, response)
    return Linearised(value, response.influence(terms, slope))


def _slope(risk: Floats, response: Response) -> tuple[float, Floats, Floats]:
    rows = chosen(in_doubt(risk, response))  # a right certainty says nothing
    X = np.stack(np.broadcast_arrays(1.0, logit(risk[rows])), axis=1)
    if not len(X) or np.ptp(X[:, 1]) < 1e-10:
        raise Unsupported("all predictions are equal")
    X[:, 1] -= (centre := X[:, 1].mean())
    likelihood = LogisticLikelihood(X, response.y[rows], response.w[rows])
    ascent = likelihood.maximise(start=np.array([centre, 1.0]))
    if not ascent.converged:
        raise Unsupported("the predictions separate events from non-events")
    terms, slope = np.zeros(len(risk)), np.zeros(len(risk))
    slope[rows] = X @ solve_symmetric(ascent.point.information, np.array([0.0, 1.0]))
    terms[rows] = likelihood.residual
    terms *= slope
    slope *= response.w
    return float(ascent.coef[1]), terms, slope


def calibration_intercept(risk: Floats, response: Response) -> Linearised:
    """Return the shift of the log odds that makes the mean risk equal the observed one."""
    value, terms, slope = _intercept(risk, response)
    return Linearised(value, response.influence(terms, slope))


def _intercept(risk: Floats, response: Response) -> tuple[float, Floats, Floats]:
    w = response.w * in_doubt(risk, response)
    total, events = float(w.sum()), float(w @ response.y)
    if not 0 < events < total:
        raise Unsupported("there are too few events or non-events to estimate the risk")
    # Newton's method on the logit of the mean risk, which is nearly straight in the shift.
    inner = np.where(w > 0, risk, 0.5)
    shift, goal, odds = (
        0.0,
        np.log(events / (total - events)),
        np.divide(inner, 1 - inner, out=inner),
    )
    low, high = -np.inf, np.inf
    for _ in range(_MOST_STEPS):
        moved = odds * np.exp(shift)
        rest = 1 / (1 + moved)
        moved *= rest
        mean, information = float(w @ moved), float(w @ np.multiply(moved, rest, out=rest))
        spread = mean * (total - mean) / total
        step = (goal - np.log(mean / (total - mean))) * spread / information if spread > 0 else -1
        if abs(step) < 1e-7:
            w /= information
            return float(shift + step), w * (response.y - moved), w
        low, high = (shift, high) if step > 0 else (low, shift)
        shift += min(max(step, -_LONGEST_STEP), _LONGEST_STEP)
        shift = shift if low < shift < high else (low + high) / 2
    raise Unsupported("the predictions are too near 0 or 1")
