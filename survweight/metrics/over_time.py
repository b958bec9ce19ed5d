"""Statistics across horizons, from the influences on each.

A simultaneous band is estimate +- c se, where c is the 95th percentile of the largest |z| among
normal variables with the correlation of the estimates (Montiel Olea and Plagborg-Moller, J Appl
Econom 2019, 34:1). It is formed on the logit scale: early horizons have few events, and a
symmetric band misses too often there. The integrated Brier score is the trapezoid mean from the
first horizon to the last (Graf et al., Stat Med 1999, 18:2529).
"""

from dataclasses import dataclass

import numpy as np

from survweight.base.tags import saved
from survweight.metrics.evaluation import ESTIMATES, Evaluation
from survweight.metrics.pooling import combine
from survweight.metrics.records import Z_95, Estimate, Unsupported
from survweight.numerics.arrays import Floats, sums_by
from survweight.numerics.draws import normal_draws
from survweight.numerics.logistic import expit

BANDED = ("auc", "brier", "observed_risk")

_DRAWS = 20_000
_WIDEST = 4.0  # margin, in distances from 0 or 1; an augmented estimate can lie nearer


@saved("over-time")
@dataclass(frozen=True)
class OverTime:
    """For one cause: the integrated Brier score, and the factor c of each `BANDED` statistic."""

    integrated_brier: Estimate
    band_factors: dict[str, float]

    @classmethod
    def of(cls, sets: list[list[Evaluation]], imputed: bool) -> "OverTime":
        """Combine the evaluations at every horizon, in each imputation or repeat."""
        factors = {name: _band_factor(name, sets) for name in BANDED}
        label = "Integrated Brier score"
        try:
            parts = [_integrated(evaluations) for evaluations in sets]
        except Unsupported as reason:
            return cls(Estimate(label, reason=str(reason)), factors)
        rows = len(sets[0][0].risk)
        return cls(combine(label, parts, rows, ESTIMATES["brier"], imputed), factors)

    def limits(self, name: str, at_horizon: Estimate) -> tuple[float, float, float]:
        """Return one horizon's estimate, and the band there."""
        value, margin = at_horizon.estimate, self.band_factors[name] * at_horizon.se
        if not margin / _WIDEST < min(value, 1 - value):
            return value, max(value - margin, 0.0), min(value + margin, 1.0)
        spread = np.array([-margin, margin]) / (value * (1 - value))
        lower, upper = expit(np.log(value / (1 - value)) + spread).tolist()
        return value, lower, upper


def _integrated(evaluations: list[Evaluation]) -> tuple[float, float]:
    gaps = np.diff(np.array([evaluation.target.tau for evaluation in evaluations], float))
    if not len(gaps):
        raise Unsupported("there is only one horizon")
    shares = (np.r_[0, gaps] + np.r_[gaps, 0]) / (2 * gaps.sum())
    scores = [evaluation.linearised("brier") for evaluation in evaluations]
    influence = shares @ np.array([score.influence for score in scores])
    value = float(shares @ [score.value for score in scores])
    return value, evaluations[0].standard_error("brier", influence)


def _band_factor(name: str, sets: list[list[Evaluation]]) -> float:
    covariance = sum(_covariance(name, evaluations) for evaluations in sets)
    se = np.sqrt(np.maximum(np.diag(covariance), 1e-300))
    largest = np.abs(normal_draws(covariance / se / se[:, None], _DRAWS)).max(axis=0)
    return max(float(np.quantile(largest, 0.95)), Z_95)


def _covariance(name: str, evaluations: list[Evaluation]) -> Floats:
    """Return the covariance across horizons; 0 where the statistic is not available."""
    clusters, rows = evaluations[0].follow_up.clusters, []
    for evaluation in evaluations:
        try:
            influence = evaluation.linearised(name).influence
        except Unsupported:
            influence = np.zeros(len(evaluation.risk))
        rows.append(influence if clusters is None else sums_by(clusters, influence))
    influences = np.array(rows)
    return influences @ influences.T
