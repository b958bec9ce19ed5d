"""Tables of how close, and how well calibrated, some learners' risks are on new subjects."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

import survweight as sw
from benchmarks.harness import FORMULA, TAU
from survweight.learners.base import Learner
from survweight.numerics.logistic import fit_logistic, logit

_COHORTS = {2_000: 20, 65_000: 3}
_REAL_DATA = {
    "flchain": ("Surv(futime, death) ~ age + sex + kappa + `lambda` + creatinine + mgus", 3650),
    "rotterdam": ("Surv(dtime, death) ~ age + size + grade + nodes + pgr + er + hormon", 1826),
    "gbsg": ("Surv(rfstime, status) ~ age + size + grade + nodes + pgr + er + hormon", 1095),
    "mgus2": ("Surv(futime, death) ~ age + sex + hgb + creat + mspike", 60),
}
_FOLDS = 5


def simulated(title: str, learners: Mapping[str, Learner]) -> sw.Table:
    """Return means over simulated cohorts, scored against the true risk."""
    test = sw.datasets.simulate_cohort(20_000, seed=1_000)
    truth = test["true_risk"].to_numpy()
    rows = []
    for size, count in _COHORTS.items():
        for seed in range(count):
            train = sw.datasets.simulate_cohort(size, seed=seed)
            for name, learner in learners.items():
                risk = sw.ipcw_fit(FORMULA, train, learner, tau=TAU).predict(test).to_numpy()
                inside = risk.clip(1e-6, 1 - 1e-6)
                design = np.column_stack([np.ones(len(risk)), logit(inside)])
                rows.append(
                    {
                        "Rows": size,
                        "Learner": name,
                        "RMSE": np.sqrt(np.mean((risk - truth) ** 2)),
                        "Mean / true": risk.mean() / truth.mean(),
                        "Slope": fit_logistic(design, truth, np.ones(len(risk))).coef[1],
                    }
                )
    means = pd.DataFrame(rows).groupby(["Rows", "Learner"], sort=False).mean()
    formats = {"RMSE": ".4f", "Mean / true": ".2f", "Slope": ".2f"}
    return sw.Table(means, f"{title}: against the true risk", formats)


def real_data(title: str, learners: Mapping[str, Learner]) -> sw.Table:
    """Return cross-validated performance on the shipped data, with Kaplan-Meier weights."""
    rows = []
    for source, (formula, tau) in _REAL_DATA.items():
        data = sw.datasets.load(source)
        data = data.dropna(subset=[name for name in data if name in formula.split()])
        folds = np.random.default_rng(0).permutation(len(data)) % _FOLDS
        options = {"tau": tau, "censoring": "~ 1"}
        for name, learner in learners.items():
            risk = pd.concat(
                sw.ipcw_fit(formula, data[folds != f], learner, **options).predict(data[folds == f])
                for f in range(_FOLDS)
            )
            summary = sw.assess(f"{formula.split('~')[0]}~ risk", data.assign(risk=risk), **options)
            rows.append(
                {
                    "Data": source,
                    "Learner": name,
                    "Brier": summary.brier.estimate,
                    "Observed / expected": summary.observed_expected.estimate,
                    "Slope": summary.calibration_slope.estimate,
                    "Hosmer-Lemeshow p": summary.hosmer_lemeshow.pvalue,
                }
            )
    formats = {
        "Brier": ".4f",
        "Observed / expected": ".2f",
        "Slope": ".2f",
        "Hosmer-Lemeshow p": "p",
    }
    frame = pd.DataFrame(rows).set_index(["Data", "Learner"])
    return sw.Table(frame, f"{title}: {_FOLDS}-fold cross-validation on real data", formats)
