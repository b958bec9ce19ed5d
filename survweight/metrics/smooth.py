"""The calibration curve, and its distance from the diagonal.

The curve c(p) is a weighted logistic regression of the outcome on a restricted cubic spline of
logit(p). ICI, E50 and E90 are the mean, median and 90th percentile of |c(p) - p| over all subjects
(Austin and Steyerberg, Stat Med 2019, 38, sim.8281).

The rest is our own. Knots lie at quantiles of the events' risks, since events carry the
information. Noise alone gives a distance above 0, so a Wald interval would never hold the 0 of a
calibrated model. The limits are percentiles of the distance among curves drawn from the fit's
covariance. The lower one is then extended to the smallest multiple of the fitted c(p) - p from
which noise could have made the estimate, with a chance of 2.5%.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from survweight.censoring.response import Response
from survweight.formula.splines import rcs
from survweight.metrics.records import Estimate, Unsupported
from survweight.numerics.arrays import Floats
from survweight.numerics.draws import normal_draws
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import LogisticLikelihood, expit, logit

DISTANCES = {"ici": None, "e50": 0.5, "e90": 0.9}
"""The quantile that each is, if it is not the mean."""

_KNOT_SHARES = ((0.05, 0.35, 0.65, 0.95), (0.1, 0.5, 0.9))  # those of rms
_EVENTS_FOR_A_BEND = 10
_LEAST_RISK = 1e-6
_BINS, _DRAWS, _MULTIPLES = 50, 600, 5


@dataclass(frozen=True, eq=False)
class CalibrationCurve:
    """Observed risk as a smooth function of the predicted `risk` of rows with case `weights`."""

    basis: Callable[[Floats], Floats]
    coef: Floats
    covariance: Floats
    risk: Floats
    weights: Floats

    @classmethod
    def of(cls, risk: Floats, response: Response) -> "CalibrationCurve":
        """Fit the most flexible curve that the events support."""
        rows, score = response.known, _log_odds(risk)
        event = response.follow_up.event(response.target)
        rarer = min(event.sum(), len(rows) - event.sum())
        for basis in _bases(score[rows], score[event], int(rarer)):
            X = np.ascontiguousarray(basis(score[rows]))
            likelihood = LogisticLikelihood(X, response.y[rows], response.w[rows])
            ascent = likelihood.maximise(most_steps=25)
            if ascent.converged:
                bread = solve_symmetric(ascent.point.information, np.eye(X.shape[1]))
                covariance = bread @ response.score_covariance(X, likelihood.residual) @ bread
                return cls(basis, ascent.coef, covariance, risk, response.follow_up.weights)
        raise Unsupported("there are too few events or non-events to fit a calibration curve")

    def log_odds(self, risk: Floats) -> tuple[Floats, Floats]:
        """Return the observed log odds at some predicted risks, and their variances."""
        X = self.basis(_log_odds(risk))
        return X @ self.coef, np.maximum(((X @ self.covariance) * X).sum(axis=1), 0)

    @cached_property
    def _errors(self) -> tuple[Floats, Floats, Floats]:
        """Each row's c(p) - p; its means in bins of equal weight; and draws of their noise."""
        X = self.basis(_log_odds(self.risk))
        fitted, order = expit(X @ self.coef), np.argsort(self.risk)
        gap, weight = fitted - self.risk, self.weights[order]
        # A heavy row can fill several bins, so they are cut from running sums.
        parts = np.c_[gap, X * (fitted * (1 - fitted))[:, None]][order] * weight[:, None]
        mass = np.r_[0, np.cumsum(weight)]
        edges = np.linspace(0, mass[-1], _BINS + 1)
        sums = [np.interp(edges, mass, np.r_[0, np.cumsum(part)]) for part in parts.T]
        means = np.diff(sums) / edges[1]
        return gap, means[0], normal_draws(self.covariance, _DRAWS).T @ means[1:]

    def distance(self, name: str) -> float:
        """Return one of `DISTANCES`."""
        size, share = np.abs(self._errors[0]), DISTANCES[name]
        if share is None:
            return float(np.average(size, weights=self.weights))
        return float(weighted_quantiles(size, np.array([share]), self.weights)[0])

    def estimate(self, name: str, label: str) -> Estimate:
        """Return one of `DISTANCES` with its interval. The error is its spread under noise."""
        (_, gap, noise), share, value = self._errors, DISTANCES[name], self.distance(name)

        def size(gaps: Floats) -> Floats:
            if share is None:
                return np.abs(gaps).mean(axis=-1)
            return np.sort(np.abs(gaps))[..., int(share * _BINS) + np.array([-1, 0])].mean(axis=-1)

        seen, around = float(size(gap)), size(gap + noise)
        low, high = np.quantile(around, [0.025, 0.975]) + (value - seen)
        reach = 1.5 * float(np.quantile(size(noise), 0.975))
        multiples = np.linspace(1 - reach / max(seen, reach, 1e-300), 1, _MULTIPLES)
        unusual = np.quantile(size(multiples[:, None, None] * gap + noise), 0.975, axis=1)
        least = value * np.interp(seen, np.maximum.accumulate(unusual), multiples)
        lower, upper = np.clip([min(low, least), max(high, value)], 0, 1).tolist()
        return Estimate(label, value, float(around.std()), lower, upper)


def weighted_quantiles(values: Floats, shares: Floats, weights: Floats | None) -> Floats:
    """Return quantiles that, under equal weights, are R's default ones."""
    if weights is None:
        return np.interp(shares * (len(values) - 1), np.arange(len(values)), np.sort(values))
    order = np.argsort(values)
    below = np.cumsum(weights[order]) - weights[order]
    return np.interp(shares * below[-1], below, values[order])


def _log_odds(risk: Floats) -> Floats:
    return logit(np.clip(risk, _LEAST_RISK, 1 - _LEAST_RISK))


def _bases(score: Floats, of_events: Floats, rarer: int) -> Iterator[Callable[[Floats], Floats]]:
    """Yield splines of 4 and 3 knots, a line and a constant, as far as the scores allow."""
    distinct, centre = np.unique(score.round(9)), float(np.mean(of_events))
    for shares in _KNOT_SHARES:
        count = len(shares)
        knots = distinct if len(distinct) == count else np.unique(np.quantile(of_events, shares))
        if len(distinct) >= count == len(knots) and rarer >= _EVENTS_FOR_A_BEND * (count - 1):
            yield partial(_spline_basis, centre, knots)
    if len(distinct) > 1:
        yield partial(_power_basis, centre, 1)
    yield partial(_power_basis, centre, 0)


def _spline_basis(centre: float, knots: Floats, x: Floats) -> Floats:
    return np.c_[np.ones(len(x)), rcs(x - centre, memory={"knots": knots - centre})]


def _power_basis(centre: float, degree: int, x: Floats) -> Floats:
    return np.vander(x - centre, degree + 1, increasing=True)
