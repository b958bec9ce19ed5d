"""The Bayesian network against our own GLM, as no other package fits one with these weights."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import survweight as sw
from benchmarks.harness import FORMULA, TAU, Race, best_time, cohort


def races() -> Iterator[Race]:
    """Time the default network's fit and prediction."""
    for rows in (87_363, 1_333_334):
        train, test = cohort(rows)
        jobs = [partial(f, FORMULA, train, tau=TAU) for f in (sw.ipcw_bayesnet, sw.ipcw_glm)]
        fits = [job() for job in jobs]
        errors = [np.sqrt(np.mean((fit.predict(test) - test["true_risk"]) ** 2)) for fit in fits]
        accuracy = "RMSE against the true risk {:.4f}; GLM {:.4f}".format(*errors)
        repeats = 15 if rows < 100_000 else 3
        for step, pair in (("fit", jobs), ("predict", [partial(f.predict, test) for f in fits])):
            ours, glm = (best_time(job, repeats) for job in pair)
            name = f"Bayesian network, {len(train):,} rows, {step}"
            yield Race(name, ours, "ipcw_glm", glm, accuracy)
