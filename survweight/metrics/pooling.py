"""One answer from several: across imputations, or across repeats of cross-validation.

Rubin's rules (1987) add the variance between m imputations, times 1 + 1/m, to the mean variance
within them, with the degrees of freedom of Barnard and Rubin (Biometrika 1999, 86:948). The tests
are D1 (Li, Raghunathan and Rubin, JASA 1991, 86:1065) and D2 (Li et al., Stat Sin 1991, 1:65).
"""

from dataclasses import replace

import numpy as np
import scipy

from survweight.metrics.evaluation import ESTIMATES, Kind
from survweight.metrics.records import Z_95, CalibrationTest, Estimate
from survweight.metrics.smooth import DISTANCES
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import solve_symmetric, wald_statistic

DIFFERENCE_COLUMNS = ["difference", "se", "lower", "upper", "pvalue"]


def rubin(
    estimates: Floats, variances: Floats, complete_df: float
) -> tuple[Floats, Floats, Floats]:
    """Return the pooled estimate, its variance and Barnard and Rubin's degrees of freedom.

    Both arrays have one row for each imputation.
    """
    count = len(estimates)
    between = (1 + 1 / count) * estimates.var(axis=0, ddof=1)
    total = variances.mean(axis=0) + between
    missing = between / np.maximum(total, 1e-300)
    observed = (complete_df + 1) / (complete_df + 3) * complete_df * (1 - missing)
    df = (count - 1) * observed / (count - 1 + missing**2 * observed)
    return estimates.mean(axis=0), total, df


def pooled_wald(estimates: Floats, within: Floats) -> tuple[float, float]:
    """Return the statistic and p-value that several coefficients are 0 (Li et al.'s D1).

    `estimates` has one row for each imputation, and `within` is their mean covariance.
    """
    count, size = estimates.shape
    between = np.atleast_2d(np.cov(estimates.T))
    statistic = wald_statistic(estimates.mean(axis=0), within)
    if np.isnan(statistic):
        return np.nan, np.nan
    increase = max((1 + 1 / count) * np.trace(solve_symmetric(within, between)) / size, 1e-9)
    spare = size * (count - 1)
    if spare > 4:
        df = 4 + (spare - 4) * (1 + (1 - 2 / spare) / increase) ** 2
    else:
        df = spare * (1 + 1 / size) * (1 + 1 / increase) ** 2 / 2
    statistic /= 1 + increase
    return statistic, float(scipy.special.fdtrc(size, min(df, 1e9), statistic / size))


def pooled_pvalue(statistics: Floats, df: float) -> float:
    """Combine chi-squared statistics across imputations (Li, Meng, Raghunathan and Rubin's D2)."""
    count = len(statistics)
    if not np.isfinite(statistics).all():
        return np.nan if np.isnan(statistics).any() else 0.0
    increase = (1 + 1 / count) * np.sqrt(statistics).var(ddof=1)
    ratio = (statistics.mean() / df - (count + 1) / (count - 1) * increase) / (1 + increase)
    denominator = df ** (-3 / count) * (count - 1) * (1 + 1 / max(increase, 1e-6)) ** 2
    return float(scipy.special.fdtrc(df, denominator, max(ratio, 0.0)))


def combine(
    label: str,
    parts: list[tuple[float, float]],
    rows: int,
    kind: Kind | None = None,
    imputed: bool = True,
) -> Estimate:
    """Average pairs of estimate and error. Imputations add their spread; repeats do not."""
    value, se, df = _pooled(parts, rows, imputed)
    _, bounds, log_scale = kind or Kind(label)
    return Estimate.wald(label, value, se, bounds, log_scale, df)


def difference_row(
    parts: list[tuple[float, float]], rows: int, imputed: bool = True
) -> tuple[float, ...]:
    """Return `DIFFERENCE_COLUMNS` from pairs of difference and error, as `combine` pools them."""
    value, se, df = _pooled(parts, rows, imputed)
    gap = Estimate.wald("", value, se, df=df)
    pvalue = 2 * scipy.special.stdtr(df, -abs(value) / max(se, 1e-12))  # less is rounding
    return gap.estimate, gap.se, gap.lower, gap.upper, float(pvalue)


def _pooled(parts: list[tuple[float, float]], rows: int, imputed: bool) -> tuple[float, ...]:
    values, errors = np.transpose(parts)
    value, variance, df = values.mean(), np.mean(errors**2), np.inf
    if imputed and len(parts) > 1:
        value, variance, df = map(float, rubin(values, errors**2, rows - 1))
    return value, np.sqrt(variance), df


def pool_estimates(name: str, parts: list[Estimate], imputed: bool, rows: int) -> Estimate:
    """Return one of `ESTIMATES` from its value in each imputation or repeat."""
    if failed := next((part for part in parts if part.reason), None):
        return failed
    pairs = [(part.estimate, part.se) for part in parts]
    pooled = combine(parts[0].name, pairs, rows, ESTIMATES[name], imputed)
    if name not in DISTANCES:
        return pooled
    # Their intervals are lopsided, so Rubin's rule is applied to each arm.
    below, above = (
        Z_95
        * _pooled(
            [(p.estimate, (getattr(p, end) - p.estimate) / Z_95) for p in parts], rows, imputed
        )[1]
        for end in ("lower", "upper")
    )
    value = pooled.estimate
    return replace(pooled, lower=max(float(value - below), 0), upper=min(float(value + above), 1))


def pool_tests(parts: list[CalibrationTest], imputed: bool) -> CalibrationTest:
    """Return the middle test. Across imputations, the statistic and p-value use them all."""
    if failed := next((part for part in parts if part.reason), None):
        return failed
    middle = sorted(parts, key=lambda part: part.pvalue)[len(parts) // 2]
    alike = np.array([part.statistic for part in parts if part.df == middle.df])
    if not imputed or len(alike) < 2:
        return middle
    return replace(
        middle,
        statistic=float(alike.mean()),
        pvalue=pooled_pvalue(alike, middle.df),
        pooled_over=len(alike),
    )
