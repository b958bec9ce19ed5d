"""The GAM's error against the true risk, and whether its tests and intervals keep their word."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit

import survweight as sw
from benchmarks.cohorts import TUNING, ours, score
from benchmarks.gam import FORMULA, R_FORMULA
from benchmarks.harness import TAU, run_r, weighted_rows

_PEERS = f"""
suppressMessages(library(mgcv))
cr <- {R_FORMULA}
thin_plate <- as.formula(gsub(', bs = "cr"', "", deparse1(cr)))
lapply(unname(split(train, train$draw)), function(d) suppressWarnings({{
  error <- function(form, scaled) {{
    d$v <- if (scaled) d$w * sum(d$w) / sum(d$w^2) else d$w
    environment(form) <- environment()
    model <- do.call(gam, list(form, quasibinomial, d, weights = d$v, scale = 1, method = "REML"))
    mean((predict(model, test, type = "response") - test$true_risk)^2)
  }}
  list(
    "mgcv, cubic" = error(cr, FALSE), "mgcv, thin plate" = error(thin_plate, FALSE),
    "mgcv, cubic, weights scaled as here" = error(cr, TRUE)
  )
}}))
"""


def tables() -> Iterator[sw.Table]:
    """Yield the accuracy and the inference studies."""
    yield _cohorts()
    errors = {"2,000 rows, 10 draws": _errors(2_000, 10)}
    yield sw.Table(
        pd.DataFrame(errors),
        title="GAM: root mean squared error against the true risk (mgcv by REML)",
        formats=dict.fromkeys(errors, ".5f"),
    )
    sizes = ((1_000, 1_000), (10_000, 400))
    rates = {f"{n:,} rows, {draws:,} draws": _inference(n, draws) for n, draws in sizes}
    yield sw.Table(
        pd.DataFrame(rates),
        title="GAM: tests and intervals under censoring",
        formats=dict.fromkeys(rates, ".1%"),
    )


def _cohorts() -> sw.Table:
    methods = {"default": {}, "shrink=False": {"shrink": False}}
    points = pd.DataFrame(
        {name: score(ours(sw.ipcw_gam, smooth=True, **o), TUNING) for name, o in methods.items()}
    )
    return sw.Table(
        points.agg(["mean", "min"]).set_axis(["Mean", "Worst cohort"]).T,
        title="GAM: points of scaled Brier score above Cox regression, on twelve real cohorts",
        formats={"Mean": "+.2f", "Worst cohort": "+.2f"},
    )


def _errors(n: int, draws: int) -> pd.Series:
    test = sw.datasets.simulate_cohort(10_000, seed=0)
    trains = [sw.datasets.simulate_cohort(n, seed=seed + 1) for seed in range(draws)]

    def error(train: pd.DataFrame, settings: dict) -> float:
        fit = sw.ipcw_gam(FORMULA, train, tau=TAU, **settings)
        return ((fit.predict(test) - test["true_risk"]) ** 2).mean()

    methods = {"default": {}, "shrink=False": {"shrink": False}, "AIC": {"criterion": "aic"}}
    own = {f"survweight, {name}": [error(t, o) for t in trains] for name, o in methods.items()}
    stacked = pd.concat(weighted_rows(train).assign(draw=j) for j, train in enumerate(trains))
    peers = pd.DataFrame(run_r(_PEERS, train=stacked, test=test))
    return pd.DataFrame(own).join(peers).mean() ** 0.5


def _inference(n: int, draws: int) -> dict[str, float]:
    """Simulate about 12% events and half of statuses unknown, with one curve and one null."""
    rng = np.random.default_rng(n)
    rejected, covered = [], []
    for _ in range(draws):
        data = pd.DataFrame({"x": rng.normal(size=n), "noise": rng.normal(size=n)})
        risk = expit(np.sin(1.5 * data["x"]) - 2.2)
        event, censoring = rng.exponential(TAU / -np.log1p(-risk)), rng.exponential(7, n)
        data = data.assign(time=np.minimum(event, censoring), event=event <= censoring)
        fit = sw.ipcw_gam("Surv(time, event) ~ s(x) + s(noise)", data, tau=TAU, censoring="~ 1")
        limits = fit.predict(data[:200], interval=True)
        rejected.append(fit.anova().loc["s(noise)", "pvalue"] < 0.05)
        covered.append(risk[:200].between(limits["lower"], limits["upper"]).mean())
    return {
        "A null smooth is rejected at 5%": float(np.mean(rejected)),
        "A 95% interval covers the true risk": float(np.mean(covered)),
    }
