"""Do intervals cover when a subject appears at several landmarks?"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import survweight as sw

_MODEL = "Surv(start, stop, event) ~ marker + group + landmark"
_ASKED = {"id": "id", "landmarks": [0, 1, 2, 3], "tau": 2}
_YEARS, _SUBJECTS, _REPLICATES = 6, 1_500, 1_000
_STATISTICS = ["auc", "brier", "observed_risk"]


def simulate(subjects: int, seed: int, drop_out: float, dependence: float = 0.0) -> pd.DataFrame:
    """Return yearly rows. A marker drifts and drives the hazard; drop-out may follow the group."""
    rng, shape = np.random.default_rng(seed), (subjects, _YEARS)
    marker = rng.normal(size=(subjects, 1)) + 0.4 * rng.normal(size=shape).cumsum(axis=1)
    group, year = rng.integers(0, 2, (subjects, 1)), np.arange(_YEARS)
    wait = rng.exponential(size=shape) / (0.06 * np.exp(0.7 * marker + 0.4 * group))
    onset = np.where(wait < 1, year + wait, np.inf).min(axis=1, keepdims=True)
    end = rng.exponential(size=(subjects, 1)) / (drop_out * np.exp(dependence * group))
    stop = np.minimum(np.minimum(onset, end), year + 1)
    columns = {"id": np.arange(subjects)[:, None], "start": year, "stop": stop}
    columns |= {"event": stop == onset, "marker": marker, "group": group}
    kept = stop > year
    return pd.DataFrame({name: np.broadcast_to(v, shape)[kept] for name, v in columns.items()})


def _coverage(dependence: float) -> pd.Series:
    everyone = simulate(400_000, 0, 0.15, dependence)
    truth = sw.ipcw_glm(_MODEL, everyone, censoring="~ strata(group)", **_ASKED)
    values = pd.concat([truth.coef, truth.to_frame().loc[_STATISTICS, "estimate"]])
    rows = []
    for seed in range(1, _REPLICATES + 1):
        data = simulate(_SUBJECTS, seed, 0.15, dependence)
        judged = truth.summary(simulate(_SUBJECTS, _REPLICATES + seed, 0.15, dependence))
        fit = sw.ipcw_glm(_MODEL, data, **_ASKED)
        limits = pd.concat([fit.confint(), judged.to_frame().loc[_STATISTICS, ["lower", "upper"]]])
        rows.append(
            ((limits["lower"] <= values) & (values <= limits["upper"])).add_prefix("covers ")
        )
    return pd.DataFrame(rows).mean()


def tables() -> Iterator[sw.Table]:
    """Yield the coverage of the values that 400,000 subjects give."""
    table = pd.DataFrame({"Independent drop-out": _coverage(0), "Dependent": _coverage(0.8)})
    title = f"95% intervals at four landmarks ({_REPLICATES:,} cohorts of {_SUBJECTS:,} subjects)"
    yield sw.Table(table, title, dict.fromkeys(table, ".1%"))
