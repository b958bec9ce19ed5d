"""On predictors that mean nothing, internal validation should find a C of 0.5."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

import survweight as sw

_ROWS, _PREDICTORS, _COHORTS, _RESAMPLES = 600, 8, 10, 30
_LEARNERS = {
    "GLM": sw.GLM(),
    "GAM": sw.GAM(),
    "Tree": sw.Tree(),
    "Tree, unpruned": sw.Tree(prune=False, min_leaf=5),
    "Forest": sw.Forest(trees=50),
    "BayesNet": sw.BayesNet(parents="learn"),
    "KNN": sw.KNN(),
    "MARS": sw.MARS(),
    "SVM": sw.SVM(),
    "OPSVM": sw.OPSVM(),
}


def _one_cohort(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(_ROWS, _PREDICTORS))).add_prefix("x")
    data = data.assign(time=rng.exponential(6, _ROWS), event=rng.random(_ROWS) < 0.5)
    rows = {}
    for name, learner in _LEARNERS.items():
        side = " + ".join(f"s(x{j})" for j in range(_PREDICTORS)) if name == "GAM" else "."
        fit = sw.ipcw_fit(f"Surv(time, event) ~ {side}", data, learner, tau=5)
        c = sw.validate(fit, _RESAMPLES).table.loc["harrell_c"]
        held_out = sw.cross_validate(fit, 5).harrell_c.estimate
        rows[name] = {
            "apparent": c["apparent"],
            "cross_validate": held_out,
            "validate": c["corrected"],
        }
    return pd.DataFrame(rows).T


def tables() -> Iterator[sw.Table]:
    """Yield the mean C over several cohorts."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sw.SurvweightWarning)
        means = sum(_one_cohort(seed) for seed in range(_COHORTS)) / _COHORTS
    title = f"Harrell's C on noise ({_COHORTS} cohorts of {_ROWS}, {_PREDICTORS} predictors)"
    yield sw.Table(means, title, dict.fromkeys(means, ".3f"))
