"""Do intervals cover, and do tests hold their level, when the truth is known?"""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from scipy.special import expit

import survweight as sw
from benchmarks.harness import FORMULA, TAU

_MODEL = "Surv(time, event) ~ age + diabetes + marker"
_TRUTH = np.array([-2.8, 0.8, 0.7, 0.4])
_ROWS, _REPLICATES = 5_000, 1_000
_STATISTICS = ["uno_c", "auc", "brier", "calibration_slope", "observed_expected"]
_SCENARIOS = {
    "independent censoring": {},
    "dependent censoring": {"dependent": True},
    "competing events": {"competing": True},
}


def simulate(
    rows: int, seed: int, dependent: bool = False, competing: bool = False
) -> pd.DataFrame:
    """Return a cohort whose risk at tau is exactly logistic, with half its status unknown."""
    rng = np.random.default_rng(seed)
    age, diabetes = rng.uniform(-1.7, 1.7, rows), (rng.random(rows) < 0.2).astype(int)
    marker = 0.4 * age + rng.normal(size=rows)
    risk = expit(np.c_[np.ones(rows), age, diabetes, marker] @ _TRUTH)
    other = (1 - risk) * expit(-2 + 0.7 * age) * competing
    onset = TAU * rng.exponential(size=rows) / -np.log1p(-risk - other)
    cause = np.where(rng.random(rows) * (risk + other) < risk, 1, 2)
    end = rng.exponential(size=rows) / (0.14 * np.exp(dependent * (0.4 * age + 0.5 * diabetes)))
    columns = {"time": np.minimum(onset, end), "event": cause * (onset <= end), "risk": risk}
    return pd.DataFrame(columns | {"age": age, "diabetes": diabetes, "marker": marker})


def _covers(interval: pd.DataFrame, truth: np.ndarray) -> pd.Series:
    return (interval["lower"] <= truth) & (truth <= interval["upper"])


def _scenario(options: dict[str, bool]) -> pd.Series:
    shared = {"tau": TAU, "cause": 1}
    score = "Surv(time, event) ~ risk"
    covariates = "~ age + diabetes" if options.get("dependent") else "~ 1"
    population = sw.assess(score, simulate(2_000_000, 0, **options), censoring=covariates, **shared)
    true_values = population.to_frame().loc[_STATISTICS, "estimate"].to_numpy()
    rows = []
    for seed in range(1, _REPLICATES + 1):
        train, test = simulate(_ROWS, seed, **options), simulate(_ROWS, -seed % 2**32, **options)
        fit = sw.ipcw_glm(_MODEL, train, **shared)
        new = sw.assess(score, test, censoring=covariates, **shared)
        row = _covers(fit.confint(), _TRUTH).add_prefix("covers ").to_dict()
        row["covers a risk"] = _covers(
            fit.predict(test[:1], interval=True), test["risk"][:1]
        ).item()
        row |= _covers(new.to_frame().loc[_STATISTICS], true_values).add_prefix("covers ").to_dict()
        for basis, summary in (("training", fit), ("new", new)):
            row[f"HL rejects, {basis} data"] = summary.hosmer_lemeshow.pvalue < 0.05
            row[f"K rejects, {basis} data"] = summary.k_calibration.pvalue < 0.05
        rows.append(row | {"auto keeps Kaplan-Meier": fit.censoring == "~ 1"})
    return pd.DataFrame(rows).mean()


def _bias() -> sw.Table:
    rows = []
    for seed in range(20):
        data = sw.datasets.simulate_cohort(200_000, seed=seed, dependent_censoring=True)
        fits = {
            name: sw.ipcw_glm(FORMULA, data, tau=TAU, censoring=name) for name in ("auto", "~ 1")
        }
        rows.append(
            {
                name: fit.predict().mean() / data["true_risk"].mean() - 1
                for name, fit in fits.items()
            }
        )
    errors = pd.DataFrame(rows).agg(["mean", "std", "min", "max"]).T.rename_axis("censoring")
    title = "Relative error of the mean risk under dependent censoring (20 cohorts of 200,000)"
    return sw.Table(errors, title, dict.fromkeys(errors, ".1%"))


def _imputation() -> sw.Table:
    rows = []
    for seed in range(400):
        data = simulate(3_000, seed)
        rng = np.random.default_rng([seed, 1])
        data.loc[
            rng.random(len(data)) < expit(-0.3 - 0.5 * data["age"] - data["event"]), "marker"
        ] = np.nan
        data["diabetes"] = pd.Categorical(data["diabetes"].mask(rng.random(len(data)) < 0.15))
        fit = sw.ipcw_glm(_MODEL, sw.impute(data, _MODEL, m=10, seed=seed), tau=TAU)
        rows.append([_covers(fit.confint(), _TRUTH), fit.coef - _TRUTH])
    coverage, bias = (pd.DataFrame(part).mean() for part in zip(*rows, strict=True))
    table = pd.DataFrame({"truth": _TRUTH, "bias": bias, "coverage": coverage})
    title = "Pooled intervals with 38% of marker and 15% of diabetes missing (400 cohorts of 3,000)"
    return sw.Table(table, title, {"truth": ".1f", "bias": ".3f", "coverage": ".1%"})


def _hospitals(count: int, spread: float, seed: int) -> pd.DataFrame:
    """Return patients whose hospitals' log hazards have a `spread`; `risk` averages over it."""
    rng, rows = np.random.default_rng(seed), 3_000
    hospital, x = np.arange(rows) % count, rng.normal(size=rows)
    rate = 0.035 * np.exp(0.6 * x)
    onset = rng.exponential(size=rows) / rate / rng.lognormal(0, spread, count)[hospital]
    end, (z, mass) = rng.exponential(10, rows), np.polynomial.hermite_e.hermegauss(30)
    risk = -np.expm1(-TAU * np.outer(rate, np.exp(spread * z))) @ mass / mass.sum()
    columns = {"time": np.minimum(onset, end), "event": onset <= end, "risk": risk}
    return pd.DataFrame(columns | {"hospital": hospital})


def _clusters() -> sw.Table:
    def rejects(data: pd.DataFrame) -> dict[str, bool]:
        found = {}
        for outcome, augment in (("weights", False), ("augmented", True)):
            options = {"cluster": "hospital", "censoring": "~ 1", "augment": augment}
            judged = sw.assess("Surv(time, event) ~ risk", data, tau=TAU, **options)
            found[f"HL, {outcome}"] = judged.hosmer_lemeshow.pvalue < 0.05
            found[f"K, {outcome}"] = judged.k_calibration.pvalue < 0.05
        return found

    rates = {
        f"{count} hospitals, {kind}": pd.DataFrame(
            rejects(_hospitals(count, spread, seed)) for seed in range(_REPLICATES)
        ).mean()
        for kind, spread in (("alike", 0), ("unalike", 0.4))
        for count in (5, 12, 100)
    }
    table = pd.DataFrame(rates).T
    title = f"5% tests of the true risks with cluster= ({_REPLICATES:,} cohorts of 3,000)"
    return sw.Table(table, title, dict.fromkeys(table, ".1%"))


def _coverage() -> sw.Table:
    table = pd.DataFrame({name: _scenario(options) for name, options in _SCENARIOS.items()})
    title = f"95% intervals and 5% tests of a true model ({_REPLICATES:,} cohorts of {_ROWS:,})"
    return sw.Table(table, title, dict.fromkeys(table, ".1%"))


def tables() -> Iterator[sw.Table]:
    """Run the simulations."""
    studies: list[Callable[[], sw.Table]] = [_coverage, _clusters, _bias, _imputation]
    for study in studies:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sw.SurvweightWarning)
            table = study()
        yield table
