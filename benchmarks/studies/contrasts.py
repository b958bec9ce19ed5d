"""Do the intervals of `contrast` cover the truth, and does `sample_size` give its shrinkage?"""

import warnings

import numpy as np
import pandas as pd
from scipy.special import logit

import survweight as sw

REPEATS, ROWS, TAU = 300, 800, 1.0
SIDES = {"x": 1.0}, {"x": 0.0}


def hazards(x, z):
    return 0.25 * np.exp(0.5 * x + 0.8 * z), 0.3 * np.exp(-0.3 * x + 0.3 * z)


def cohort(rng, dependent):
    z = rng.normal(size=ROWS)
    x = 0.5 * z + rng.normal(size=ROWS)
    lost = 0.5 * np.exp(0.6 * z * dependent)
    times = np.array([rng.exponential(1 / rate) for rate in (lost, *hazards(x, z))])
    return pd.DataFrame({"x": x, "z": z, "time": times.min(axis=0), "status": times.argmin(axis=0)})


def truth():
    z, weights = np.polynomial.hermite_e.hermegauss(40)
    pairs = (hazards(side["x"], z) for side in SIDES)
    risks = [np.average(a / (a + b) * -np.expm1(-TAU * (a + b)), weights=weights) for a, b in pairs]
    return {"risk_difference": risks[0] - risks[1], "risk_ratio": risks[0] / risks[1]}


def coverage():
    settings = {
        "GLM, independent censoring": (sw.ipcw_glm, "rcs(x, 3) + z", "~ 1"),
        "GLM, dependent censoring": (sw.ipcw_glm, "rcs(x, 3) + z", "~ z"),
        "Cause-specific Cox": (sw.cox, "x + z", "~ 1"),
    }
    rows = []
    for name, (model, right, censoring) in settings.items():
        rng, formula = np.random.default_rng(0), f"Surv(time, status) ~ {right}"
        cohorts = (cohort(rng, censoring != "~ 1") for _ in range(REPEATS))
        fits = (model(formula, data, tau=TAU, cause=1, censoring=censoring) for data in cohorts)
        tables = pd.concat(fit.contrast(*SIDES).to_frame() for fit in fits)
        for statistic, true in truth().items():
            found = tables.loc[statistic]
            covered = ((found["lower"] < true) & (true < found["upper"])).mean()
            summary = found["estimate"].mean(), found["estimate"].std(), found["se"].mean()
            rows.append([name, statistic.replace("_", " "), true, *summary, covered])
    columns = ["model", "of", "truth", "mean", "sd", "mean se", "coverage"]
    return sw.Table(
        dict(pd.DataFrame(rows, columns=columns).items()), formats=dict.fromkeys(columns, ".3f")
    )


def shrinkage():
    rng, names, rows = np.random.default_rng(0), [f"x{j}" for j in range(15)], []

    def draw(size, lost):
        X = rng.normal(size=(size, len(names)))
        event = rng.exponential(5 * np.exp(-0.7 * X[:, 0]))
        end = rng.exponential(1 / lost, size) if lost else np.inf
        return pd.DataFrame(X, columns=names).assign(time=np.minimum(event, end), d=event < end)

    test = draw(30_000, 0)
    test["y"] = test["time"] < TAU
    risk, auc = test["y"].mean(), sw.assess("y ~ x0", test).auc.estimate
    for lost in (0, 0.5, 1):
        rate = lost - np.log1p(-risk) / TAU
        censored = -np.expm1(-rate * TAU) * lost / rate
        n = sw.sample_size(len(names), risk=risk, auc=auc, censored=censored).n
        slopes = []
        for _ in range(REPEATS // 3):
            fit = sw.ipcw_glm("Surv(time, d) ~ .", draw(n, lost), tau=TAU, censoring="~ 1")
            slopes.append(
                sw.ipcw_glm("y ~ lp", {"y": test["y"], "lp": logit(fit.predict(test))}).coef["lp"]
            )
        rows.append([f"{-np.expm1(-lost * TAU) + 0:.0%}", n, np.mean(slopes)])
    columns = ["chance of censoring by tau", "n asked for", "mean calibration slope"]
    return sw.Table(dict(pd.DataFrame(rows, columns=columns).items()), formats={columns[2]: ".3f"})


def tables():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sw.SurvweightWarning)
        return [coverage(), shrinkage()]
