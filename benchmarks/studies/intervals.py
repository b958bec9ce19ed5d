"""How often the intervals of the validation measures, and the bands, hold the truth."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import survweight as sw

_RUNS, _ROWS, _POPULATION = 1_000, 1_500, 1_000_000
_NOISE_RUNS = 300
_TAUS = [1, 2, 3, 4, 5]
_THRESHOLD = 0.25
_MEASURES = ("sensitivity", "specificity", "ppv", "npv", "net_benefit")
_SCORES = " + ".join(f"p{tau}" for tau in _TAUS)
_SETTINGS = {
    "Independent censoring": {"dependence": 0.0, "competing": 0.0},
    "Competing events": {"dependence": 0.0, "competing": 0.08},
    "Dependent censoring": {"dependence": 0.7, "competing": 0.0},
}


def _cohort(rows: int, seed: int, dependence: float, competing: float) -> pd.DataFrame:
    """Return exponential times, with `true` risks by the last horizon and too extreme scores."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    rate = 0.05 * np.exp(0.8 * x)
    ending = rng.exponential(1 / (rate + competing))
    cause = np.where(rng.random(rows) < rate / (rate + competing), 1, 2)
    lost = rng.exponential(1 / (0.1 * np.exp(dependence * x)))
    data = pd.DataFrame({"ending": ending, "cause": cause, "time": np.minimum(ending, lost)})
    data["event"], data["group"] = cause * (ending < lost), rng.integers(2, size=rows)
    for tau in _TAUS:
        data["true"] = rate / (rate + competing) * -np.expm1(-(rate + competing) * tau)
        data[f"p{tau}"] = expit(1.2 * logit(data["true"]) + 0.5)
    return data


def _at_last_horizon(summary: sw.Summary) -> dict[str, sw.Estimate]:
    rule = summary.at_threshold(_THRESHOLD)
    found = [summary.calibration_intercept, *(getattr(rule, name) for name in _MEASURES)]
    return {estimate.name: estimate for estimate in found}


def _coverage(setting: dict[str, float]) -> pd.Series:
    everybody = _cohort(_POPULATION, 0, **setting)
    everybody["ending"] = everybody["ending"].clip(upper=_TAUS[-1] + 1)
    everybody["cause"] *= everybody["ending"] <= _TAUS[-1]
    whole = sw.assess(f"Surv(ending, cause) ~ {_SCORES}", everybody, tau=_TAUS, cause=1)
    curves = {name: getattr(whole, name)["estimate"] for name in ("auc", "brier", "observed_risk")}
    truth = {name: found.estimate for name, found in _at_last_horizon(whole.at(5)).items()}
    error = (everybody["p5"] - everybody["true"]).abs()
    truth |= {"ICI": error.mean(), "E50": error.median(), "E90": error.quantile(0.9)}
    truth |= {"Integrated Brier score": whole.integrated_brier.estimate}
    truth |= {"ICI of the true risks": 0.0}
    held = defaultdict(list)
    for seed in range(1, _RUNS + 1):
        data = _cohort(_ROWS, seed, **setting)
        result = sw.assess(f"Surv(time, event) ~ {_SCORES}", data, tau=_TAUS, cause=1, by="group")
        summary, last = result.overall, result.overall.at(5)
        for name, curve in curves.items():
            band = summary.band(name)
            label = f"Band: {getattr(last, name).name}"
            held[label].append(curve.between(band["lower"], band["upper"]).all())
        found = {"Integrated Brier score": summary.integrated_brier, **_at_last_horizon(last)}
        found |= {"ICI": last.ici, "E50": last.e50, "E90": last.e90}
        found["ICI of the true risks"] = sw.assess(
            "Surv(time, event) ~ true", data, tau=5, cause=1
        ).ici
        for name, estimate in found.items():
            held[name].append(estimate.lower <= truth[name] <= estimate.upper)
        lower, upper = last.calibration_curve([_THRESHOLD]).iloc[0, 1:]
        held["Calibration curve at 25%"].append(
            lower <= expit((logit(_THRESHOLD) - 0.5) / 1.2) <= upper
        )
        gap = result.at(5).differences.loc["auc"].iloc[0]
        held["Difference in AUC between subgroups"].append(gap["lower"] <= 0 <= gap["upper"])
    return pd.DataFrame(held).mean()


def _noise_wins() -> pd.Series:
    """Return how often `compare` finds that adding noise makes a model significantly better."""
    rng, wins = np.random.default_rng(0), []
    for _ in range(_NOISE_RUNS):
        data = pd.DataFrame({"g": rng.integers(2, size=1_000), "noise": rng.normal(size=1_000)})
        data["y"] = rng.random(1_000) < 0.15 + 0.2 * data["g"]
        gaps = sw.compare(
            [sw.ipcw_glm(f"y ~ {side}", data) for side in ("g", "g + noise")]
        ).differences
        wins.append(
            {
                "AUC": gaps.loc["auc", "lower"].item() > 0,
                "Brier score": gaps.loc["brier", "upper"].item() < 0,
            }
        )
    return pd.DataFrame(wins).mean()


def tables() -> Iterator[sw.Table]:
    """Yield the coverage in each setting, and the false alarms of `compare`."""
    table = pd.DataFrame({name: _coverage(setting) for name, setting in _SETTINGS.items()})
    title = f"Coverage of 95% limits in {_RUNS} cohorts of {_ROWS:,}"
    yield sw.Table(table, title, dict.fromkeys(table, ".1%"))
    title = f"Adding noise to a binary predictor, cross-validated in {_NOISE_RUNS} cohorts of 1,000"
    yield sw.Table(
        _noise_wins().to_frame("Significantly better"), title, {"Significantly better": ".1%"}
    )
