"""Whether the intervals of common slopes cover, and the test of them keeps its size."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

import survweight as sw

_DRAWS = 1_000
_SCENARIOS = {
    "300 rows, independent censoring": (300, False, 0.0),
    "600 rows, censoring depends on x": (600, True, 0.0),
    "3,000 rows, censoring depends on x": (3_000, True, 0.0),
    "600 rows, the effect of z grows": (600, False, 0.4),
}


def tables() -> Iterator[sw.Table]:
    """Yield the study."""
    rates = pd.DataFrame({name: _rates(*scenario) for name, scenario in _SCENARIOS.items()}).T
    yield sw.Table(
        rates,
        title=f"Common slopes at four horizons: tests at 5% and 95% intervals, {_DRAWS:,} draws",
        formats=dict.fromkeys(rates, ".1%"),
    )


def _rates(n: int, dependent: bool, drift: float) -> pd.Series:
    """The odds by t are t^(1 + drift z) exp(x / 2) / 8. A factor of four levels has no effect."""
    rng, results = np.random.default_rng(n), []
    for _ in range(_DRAWS):
        x, z, group = rng.normal(size=n), rng.integers(0, 2, n), rng.choice(list("abcd"), n)
        event = np.exp((rng.logistic(size=n) + np.log(8) - x / 2) / (1 + drift * z))
        end = rng.exponential(12 * np.exp(-dependent * x / 2))
        data = pd.DataFrame({"x": x, "z": z, "group": group})
        data = data.assign(time=np.minimum(event, end), event=event < end)
        with warnings.catch_warnings(action="ignore", category=sw.SurvweightWarning):
            fit = sw.ipcw_glm(
                "Surv(time, event) ~ x + z + group", data, tau=[1, 2, 4, 6], common_slopes=True
            )
        rejected = (fit.proportional_odds()["pvalue"] < 0.05).add_prefix("Rejects: ")
        covers = abs(fit.coef.loc["x", 1] - 0.5) < 1.96 * fit.se.loc["x", 1]
        results.append({**rejected, "Covers x": np.nan if drift else covers})
    return pd.DataFrame(results).astype(float).mean()
