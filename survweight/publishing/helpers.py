"""The functions that exported Python calls. Their source is copied into it, so they need only
NumPy. `helpers.R` has the same for R. True is 1, false is 0, and NaN is missing.
"""

import numpy as np


def _numbers(x: object) -> np.ndarray:
    """Read a number, or a column of them."""
    x = np.asarray(x)
    if x.dtype == object:
        gaps = np.array([str(value) in ("<NA>", "") for value in x.flat], bool)
        x = np.where(gaps.reshape(x.shape), np.nan, x)
    return x.astype(float)


def _text(x: object) -> np.ndarray:
    """Read a label, or a column of them. A missing one becomes empty."""
    from unicodedata import normalize

    def label(value: object) -> str:
        if isinstance(value, float | np.floating):
            return "" if np.isnan(value) else f"{value + 0.0:.15g}"
        if value is None or type(value).__name__ == "NAType":
            return ""
        return normalize("NFC", str(value).strip())

    return np.vectorize(label, otypes=[object])(np.asarray(x, object))


def _lower(x: np.ndarray) -> np.ndarray:
    return np.vectorize(str.lower, otypes=[object])(x)


def _upper(x: np.ndarray) -> np.ndarray:
    return np.vectorize(str.upper, otypes=[object])(x)


def _missing(x: np.ndarray) -> np.ndarray:
    x = np.asarray(x)
    return 1.0 * (x == "" if x.dtype == object else np.isnan(x))


def _among(x: np.ndarray, *values: object) -> np.ndarray:
    return np.where(_missing(x), np.nan, np.any([x == value for value in values], axis=0))


def _compare(x: np.ndarray, sign: str, y: np.ndarray) -> np.ndarray:
    results = {"<": x < y, "<=": x <= y, "==": x == y, "!=": x != y, ">=": x >= y, ">": x > y}
    return np.where(np.isnan(x) | np.isnan(y), np.nan, results[sign])


def _not(x: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(x), np.nan, x == 0)


def _both(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where((x == 0) | (y == 0), 0.0, np.where(np.isnan(x) | np.isnan(y), np.nan, 1.0))


def _either(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _not(_both(_not(x), _not(y)))


def _ifelse(test: np.ndarray, yes: np.ndarray, no: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(test), np.nan, np.where(test != 0, yes, no))


def _require(known: np.ndarray, message: str) -> None:
    if np.any(known == 0):
        raise ValueError(message)


def _total(*terms: np.ndarray) -> np.ndarray:
    if any(np.isinf(term).any() for term in terms):
        raise ValueError("A term is infinite. Check the values given.")
    return np.asarray(sum(terms), float)


def _expit(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-x, 700)))


def _logit(p: np.ndarray) -> np.ndarray:
    return np.log(p / (1 - p))


def _columns(*risks: np.ndarray) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*risks), axis=-1)


def _coherent(risks: np.ndarray, causes: float) -> np.ndarray:
    """Return the nearest risks that never fall with time, and add up to at most 1 over causes."""
    given = risks.reshape(*risks.shape[:-1], int(causes), -1)
    size = given.shape[-1]

    def rising(lowering: np.ndarray) -> np.ndarray:
        values, curves = given.copy(), np.zeros(given.shape)
        values[..., -1] -= lowering[..., None]
        for first in range(size):
            means = values[..., first:].cumsum(axis=-1) / np.arange(1, size - first + 1)
            least = np.minimum.accumulate(means[..., ::-1], axis=-1)[..., ::-1]
            curves[..., first:] = np.maximum(curves[..., first:], least)
        return curves

    low = np.zeros(given.shape[:-2])
    high = np.where(rising(low)[..., -1].sum(axis=-1) > 1, float(size), 0.0)
    for _ in range(60 if high.any() else 0):
        middle = (low + high) / 2
        over = rising(middle)[..., -1].sum(axis=-1) > 1
        low, high = np.where(over, middle, low), np.where(over, high, middle)
    return rising(high).reshape(risks.shape)


def _incidence(periods: list, horizons: float, stratum: np.ndarray, *lps: np.ndarray) -> np.ndarray:
    """Return risks by cause and, within it, by horizon, from each cause's log relative hazard.

    A period has its stratum, the first horizon that it counts for, each cause's baseline hazard,
    and for each pair of causes how much of the second's comes before the first's within it.
    """
    columns, causes = _columns(stratum, *lps), len(lps)
    rows = columns.reshape(-1, causes + 1)
    risks = np.zeros((len(rows), causes, int(horizons)))
    for number in np.unique(rows[:, 0]):
        own = rows[:, 0] == number
        relative, free, risk = np.exp(rows[own, 1:]), np.ones((own.sum(), 1)), risks[own]
        for _, horizon, *values in (period for period in periods if period[0] == number):
            lags = np.reshape(values[causes:], (causes, causes))
            chance = values[:causes] * relative / (1 + relative @ lags.T)
            total = chance.sum(axis=1, keepdims=True)
            risk[:, :, int(horizon) - 1 :] += (free * chance / np.maximum(total, 1))[:, :, None]
            free = free * np.maximum(1 - total, 0)
        risks[own] = risk
    risks[np.isnan(rows).any(axis=1)] = np.nan
    return risks.reshape(*columns.shape[:-1], -1)
