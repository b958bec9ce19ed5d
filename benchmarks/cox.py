"""Cox regression beside R's coxph, and how its time grows with the rows."""

from collections.abc import Iterator

import numpy as np

import survweight as sw
from benchmarks.harness import FORMULA, RIGHT_SIDE, TAU, Race, best_time, run_r

_COXPH = """
library(survival)
seconds <- best(function() model <<- coxph({formula}, data{options}), 3)
list(seconds = seconds, z = (abs(coef(model)) / sqrt(diag(vcov(model))))[c("age", "sbp")])
"""

_CSC = """
library(riskRegression)
seconds <- best(function() {{
  model <- CSC(Hist(time, event) ~ {side}, data)
  risk <<- predictRisk(model, data, times = {tau}, cause = 1)
}}, 1)
list(seconds = seconds, risk = as.numeric(risk))
"""


def _against_coxph(job: str, options: str = "", **ours: str) -> Race:
    data = sw.datasets.simulate_cohort(65_522, seed=1).assign(family=lambda d: d.index // 3)
    peer = run_r(_COXPH.format(formula=FORMULA, options=options), data=data)
    fit = sw.cox(FORMULA, data, tau=TAU, **ours)
    # R reads a factor's levels in another order, so only the numeric terms are compared.
    z = (fit.coef / fit.se).abs()[["age", "sbp"]]
    agreement = f"z of age and sbp within {np.abs(z - peer['z']).max():.0e}"
    seconds = best_time(lambda: sw.cox(FORMULA, data, tau=TAU, **ours).se, 20)
    return Race(f"{job}, {len(data):,} rows", seconds, "coxph", peer["seconds"], agreement)


def _augmented_glm() -> Race:
    """Race two Cox fits, the augmented outcome and a GLM with errors against one Cox fit."""
    data = sw.datasets.simulate_cohort(65_522, seed=1, dependent_censoring=True)
    peer = run_r(_COXPH.format(formula=FORMULA, options=""), data=data)
    assert sw.ipcw_glm(FORMULA, data, tau=TAU).summary().diagnostics.augmented
    seconds = best_time(lambda: sw.ipcw_glm(FORMULA, data, tau=TAU).se, 20)
    return Race(f"Augmented GLM with errors, {len(data):,} rows", seconds, "coxph", peer["seconds"])


def _against_csc(rows: int = 10_000) -> Race:
    data = sw.datasets.simulate_cohort(rows, seed=1, competing=True)
    peer = run_r(_CSC.format(side=RIGHT_SIDE, tau=TAU), data=data)

    def ours() -> np.ndarray:
        return sw.cox(FORMULA, data, tau=TAU, cause=1).predict().to_numpy()

    agreement = f"risks within {np.abs(ours() - peer['risk']).max():.0e}"
    job = f"Cause-specific Cox and every row's risk, {rows:,} rows"
    return Race(job, best_time(ours), "CSC", peer["seconds"], agreement)


def _growth() -> Race:
    large = sw.datasets.simulate_cohort(1_000_000, seed=1)
    small, whole = (
        best_time(lambda data=data: sw.cox(FORMULA, data, tau=TAU).se, 3)
        for data in (large[:100_000], large)
    )
    return Race("Cox with errors, 1,000,000 rows", whole, "ours on 100,000 rows", small)


def races() -> Iterator[Race]:
    """Time the default call, from the table to the standard errors."""
    yield _against_coxph("Cox with errors")
    yield _against_coxph("Cox with clustered errors", ", cluster = family", cluster="family")
    yield _against_csc()
    yield _augmented_glm()
    yield _growth()
