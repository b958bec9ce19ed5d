"""The augmented outcome on real cohorts that are censored on purpose, and on simulated ones."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, logit

import survweight as sw
from benchmarks import cohorts

_CENSORED = 0.45
_PATTERNS = {
    "Independent": "",
    "Faster for those at high risk": "",
    "A fixed study end, and a treatment that grows common": " + treated",
    "A fixed study end, and date of entry as a predictor": " + entry",
}
_LEARNERS: dict[str, Callable[..., sw.Fit]] = {
    "GLM": partial(sw.ipcw_glm, ridge=1.0),
    "Forest": partial(sw.ipcw_forest, trees=200),
}


def _censor(data: pd.DataFrame, pattern: str, tau: float, rng: np.random.Generator) -> pd.DataFrame:
    """Leave 45% of the rows with unknown status at tau, in one of the `_PATTERNS`."""
    if "fixed" in pattern:  # the first recruits always reach tau
        end = lambda scale: tau * (1 - data["entry"]) * (1 + scale)  # noqa: E731
    else:
        draws = rng.exponential(size=len(data)) / np.exp(("high" in pattern) * data["score"])
        end = lambda scale: tau * scale * draws  # noqa: E731
    needed = data["time"].clip(upper=tau)
    ends = end(brentq(lambda scale: (end(scale) < needed).mean() - _CENSORED, 1e-3, 1e3))
    seen = data["event"] * (data["time"] <= ends)
    return data.assign(time=np.minimum(data["time"], ends), event=seen)


def _losses(name: str, learner: str, seed: int) -> pd.Series:
    cohort, fit, rng = cohorts.load(name), _LEARNERS[learner], np.random.default_rng(seed)
    tau, complete = cohort.tau, (cohort.data["event"] == 1) | (cohort.data["time"] >= cohort.tau)
    data, folds = cohort.data[complete].copy(), cohort.folds(seed)[complete]
    score = logit(sw.ipcw_glm(cohort.formula, data, tau=tau, ridge="auto").predict())
    data["score"], data["entry"] = (score - score.mean()) / score.std(), rng.random(len(data))
    data["treated"] = rng.random(len(data)) < expit(6 * data["entry"] - 3)
    y = (data["event"] == 1) & (data["time"] <= tau)

    def points(tables: list[pd.DataFrame], extra: str, **options: object) -> float:
        risks = [
            fit(cohort.formula + extra, table, tau=tau, **options).predict(data[folds == fold])
            for fold, table in enumerate(tables)
        ]
        return 100 * (1 - ((y - pd.concat(risks)) ** 2).mean() / y.var(ddof=0))

    whole = [data[folds != fold] for fold in np.unique(folds)]
    best = {extra: points(whole, extra) for extra in set(_PATTERNS.values())}
    losses = {}
    for pattern, extra in _PATTERNS.items():
        censored = [_censor(table, pattern, tau, rng) for table in whole]
        for augment in (False, "auto", True):
            lost = best[extra] - points(censored, extra, augment=augment)
            losses[pattern, f"{learner}, {augment}"] = lost
    return pd.Series(losses)


def _real_cohorts() -> sw.Table:
    means = [
        pd.DataFrame(_losses(name, learner, seed) for name in cohorts.TUNING for seed in seeds)
        .mean()
        .unstack(sort=False)
        for learner, seeds in (("GLM", range(3)), ("Forest", range(1)))
    ]
    table = pd.concat(means, axis=1).rename_axis("Censoring")
    title = "Points of scaled Brier score lost to censoring, by learner and the value of augment"
    return sw.Table(table, title, dict.fromkeys(table, ".1f"))


_MODEL, _TAU, _ROWS, _REPLICATES = "Surv(time, event) ~ x + group + entry", 5, 3_000, 1_000
_SCENARIOS = {
    "Both right": {},
    "Censoring model right": {"proportional": False},
    "Outcome model right": {"curved": True},
    "Outcome model right; 40% cannot be followed": {"closed": True},
    "Outcome model wrong; 40% cannot be followed": {"closed": True, "proportional": False},
}


def simulate(
    rows: int, seed: int, proportional: bool = True, curved: bool = False, closed: bool = False
) -> pd.DataFrame:
    """Return a registry in which censoring depends on the predictors.

    Without `proportional`, events come early in one group and late in the other. With `curved`,
    drop-out is U-shaped in x. With `closed`, the last 40% of recruits cannot reach tau.
    """
    rng = np.random.default_rng(seed)
    x, group, entry = rng.uniform(-1.7, 1.7, rows), rng.integers(0, 2, rows), rng.random(rows)
    by_tau = 0.22 * np.exp(0.5 * x + 0.45 * group)
    shape = 1.0 if proportional else np.where(group, 0.5, 2.0)
    onset = _TAU * (rng.exponential(size=rows) / by_tau) ** (1 / shape)
    end = rng.exponential(14, rows) / np.exp(0.4 * x + 0.4 * group + curved * 0.5 * (x**2 - 1))
    if closed:
        end = np.minimum(end, 11 - 10 * entry)
    columns = {"time": np.minimum(onset, end), "event": onset <= end, "risk": -np.expm1(-by_tau)}
    return pd.DataFrame(columns | {"x": x, "group": group, "entry": entry})


def _scenario(options: dict[str, bool]) -> pd.Series:
    import statsmodels.api as sm

    everyone = simulate(1_000_000, 0, **options)
    risk = everyone["risk"]
    X = sm.add_constant(everyone[["x", "group", "entry"]])
    truth = sm.GLM(risk, X, sm.families.Binomial()).fit().params.to_numpy()
    ordered = np.sort(risk)
    auc = ordered @ np.cumsum(1 - ordered) / (risk.sum() * (1 - risk).sum())
    statistics = pd.Series({"auc": auc, "brier": (risk * (1 - risk)).mean()})
    rows = []
    for seed in range(1, _REPLICATES + 1):
        data = simulate(_ROWS, seed, **options)
        fit = sw.ipcw_glm(_MODEL, data, tau=_TAU)
        judged = sw.assess("Surv(time, event) ~ risk", data, tau=_TAU, censoring=fit.censoring)
        limits = fit.confint()
        row = ((limits["lower"] <= truth) & (truth <= limits["upper"])).add_prefix("covers ")
        for name, value in statistics.items():
            row[f"covers {name}"] = (
                getattr(judged, name).lower <= value <= getattr(judged, name).upper
            )
        row["Hosmer-Lemeshow rejects"] = judged.hosmer_lemeshow.pvalue < 0.05
        row["K-calibration rejects"] = judged.k_calibration.pvalue < 0.05
        row["relative bias of group"] = fit.coef["group"] / truth[2] - 1
        rows.append(row.astype(float))
    return pd.DataFrame(rows).mean()


def _coverage() -> sw.Table:
    table = pd.DataFrame({name: _scenario(options) for name, options in _SCENARIOS.items()})
    title = f"95% intervals, and 5% tests of the true risks ({_REPLICATES:,} cohorts of {_ROWS:,})"
    return sw.Table(table, title, dict.fromkeys(table, ".1%"))


def _date_of_entry() -> sw.Table:
    learners = [sw.GLM(), sw.GAM(), sw.Tree(), sw.Forest(), sw.Boost(), sw.MARS(), sw.KNN()]
    learners += [sw.BayesNet(), sw.SVM(intercept=True)]
    rows = []
    for seed in range(3):
        train, test = (simulate(5_000, 2 * seed + j, closed=True) for j in range(2))
        for learner in learners:
            for column, augment in (("plain weights", False), ("default", "auto")):
                fit = sw.ipcw_fit(_MODEL, train, learner, tau=_TAU, augment=augment)
                error = np.sqrt(((fit.predict(test) - test["risk"]) ** 2).mean())
                rows.append((type(learner).__name__, column, error))
    errors = pd.DataFrame(rows, columns=["Learner", "", "error"])
    table = errors.pivot_table("error", "Learner", "", "max", sort=False)
    title = "Distance from the true risk (RMSE; the worst of 3 cohorts of 5,000)"
    return sw.Table(table, title, dict.fromkeys(table, ".3f"))


def tables() -> Iterator[sw.Table]:
    """Run the three studies."""
    for study in (_real_cohorts, _date_of_entry, _coverage):
        with warnings.catch_warnings(action="ignore", category=sw.SurvweightWarning):
            table = study()
        yield table
