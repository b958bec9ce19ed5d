"""Tables of how close, and how well calibrated, some learners' risks are on new subjects."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

import survweight as sw
from benchmarks import cohorts
from benchmarks.harness import FORMULA, TAU
from survweight.numerics.logistic import fit_logistic, logit

_COHORTS = {2_000: 20, 65_000: 2}
_REGISTRIES, _REGISTRY_ROWS = 5, 5_000
_TREND = "0.6 * a + 0.4 * flag - 0.08 * (entry - 5)"
_LOG_HAZARDS = {
    "Flat": "0.6 * a + 0.4 * flag",
    "Trend": _TREND,
    "Year as a factor": _TREND,
    "Crossing hazards": "0.6 * a + 0.4 * flag",
    "Strong": "0.8 * a - 0.5 * b + 0.5 * flag",
    "U-shape": "0.5 * a + 0.3 * (b**2 - 1) + 0.4 * flag * a",
}


def simulated(learners: Mapping[str, sw.Learner]) -> sw.Table:
    """Return means over simulated cohorts, scored against the true risk."""
    test = sw.datasets.simulate_cohort(20_000, seed=1_000)
    truth = test["true_risk"].to_numpy()

    def scores(size: int, seed: int, learner: sw.Learner) -> tuple[float, float]:
        train = sw.datasets.simulate_cohort(size, seed=seed)
        risk = sw.ipcw_fit(FORMULA, train, learner, tau=TAU).predict(test).to_numpy()
        design = np.column_stack([np.ones(len(risk)), logit(risk.clip(1e-6, 1 - 1e-6))])
        return _rmse(risk, truth), fit_logistic(design, truth, np.ones(len(risk))).coef[1]

    table = pd.DataFrame(index=pd.Index(learners, name="Learner"))
    for size, count in _COHORTS.items():
        table[[f"RMSE, {size:,} rows", f"Slope, {size:,} rows"]] = [
            np.mean([scores(size, seed, learner) for seed in range(count)], axis=0)
            for learner in learners.values()
        ]
    formats = {name: ".4f" if "RMSE" in name else ".2f" for name in table}
    return sw.Table(table, "Error and calibration slope against the true risk", formats)


def real_data(
    learners: Mapping[str, sw.Learner], peers: Mapping[str, cohorts.Method] | None = None
) -> sw.Table:
    """Return the mean and the least points above Cox regression, on both sets of real cohorts."""
    methods = {
        name: cohorts.ours(sw.ipcw_fit, estimator=learner) for name, learner in learners.items()
    } | dict(peers or {})
    table = pd.DataFrame(index=pd.Index(methods, name="Learner"))
    for label, names in (("12 tuning", cohorts.TUNING), ("13 held back", cohorts.HELD_BACK)):
        table[[f"Mean, {label}", f"Worst, {label}"]] = [
            cohorts.score(method, names).agg(["mean", "min"]).to_list()
            for method in methods.values()
        ]
    title = "Real cohorts: points of scaled Brier score above Cox regression"
    return sw.Table(table, title, dict.fromkeys(table, "+.1f"))


def registry(design: str, seed: int, censored: bool = True) -> pd.DataFrame:
    """Simulate ten years of recruitment that close in year 11, so that 40% cannot reach `TAU`."""
    rng, rows = np.random.default_rng(seed), _REGISTRY_ROWS
    data = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    data["flag"], data["entry"] = rng.integers(2, size=rows), rng.uniform(0, 10, rows)
    by_tau = 0.3 * np.exp(data.eval(_LOG_HAZARDS[design]))  # the cumulative hazard
    shape = np.where(data["flag"], 0.6, 1.6) if design == "Crossing hazards" else 1
    onset = TAU * (rng.exponential(size=rows) / by_tau) ** (1 / shape)
    end = np.minimum(11 - data["entry"], rng.exponential(40, rows)) if censored else 11
    if design == "Year as a factor":
        data["entry"] = data["entry"].astype(int).astype("category")
    return data.assign(
        time=np.minimum(onset, end), event=onset <= end, true_risk=-np.expm1(-by_tau)
    )


def late_recruits(name: str, learner: sw.Learner) -> sw.Table:
    """Return the error with date of entry as a predictor, beside that with nobody censored."""

    def error(design: str, censored: bool) -> float:
        test = registry(design, 1_000)
        trains = (registry(design, seed, censored) for seed in range(_REGISTRIES))
        formula = "Surv(time, event) ~ a + b + flag + entry"
        fits = (sw.ipcw_fit(formula, train, learner, tau=TAU) for train in trains)
        return float(np.mean([_rmse(fit.predict(test), test["true_risk"]) for fit in fits]))

    errors = {design: [error(design, True), error(design, False)] for design in _LOG_HAZARDS}
    table = pd.DataFrame(errors, pd.Index(["Fixed study end", "None"], name="Censoring"))
    title = f"{name}: RMSE with date of entry as a predictor, {_REGISTRY_ROWS:,} rows"
    return sw.Table(table, title, dict.fromkeys(table, ".3f"))


def _rmse(risk: np.ndarray | pd.Series, truth: np.ndarray | pd.Series) -> float:
    return float(np.sqrt(np.mean((risk - truth) ** 2)))
