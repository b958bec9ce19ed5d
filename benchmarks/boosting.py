"""Boosting against LightGBM's own cross-validation, which is not charged for a final fit."""

from collections.abc import Iterator
from functools import partial

import lightgbm
import numpy as np
import pandas as pd

import survweight as sw
from benchmarks.harness import FORMULA, PREDICTORS, TAU, Race, best_time, cohort, weighted_rows
from survweight.base.parallel import thread_count


def cross_validate(rows: pd.DataFrame, leaves: int, rate: float) -> lightgbm.CVBooster:
    """Choose the rounds by five folds, with our size of tree, rate, bins and patience."""
    parameters = {
        "objective": "binary",
        "num_leaves": leaves,
        "learning_rate": rate,
        "max_bin": 63,
        "early_stopping_round": 20,
        "force_col_wise": True,
        "num_threads": thread_count(),
        "verbosity": -1,
    }
    dataset = lightgbm.Dataset(rows[PREDICTORS], rows["y"], weight=rows["w"])
    return lightgbm.cv(parameters, dataset, 10_000, return_cvbooster=True)["cvbooster"]


def _heat(rows: int, seed: int) -> tuple[float, ...]:
    """Return our seconds and the peer's, then each one's error against the true risk."""
    train, test = cohort(rows, seed)
    job = partial(sw.ipcw_boost, FORMULA, train, tau=TAU)
    fit = job()
    peer = partial(cross_validate, weighted_rows(train), fit.model.leaves, fit.model.rate)
    risks = fit.predict(test), np.mean(peer().predict(test[PREDICTORS]), axis=0)
    errors = (np.sqrt(np.mean((risk - test["true_risk"]) ** 2)) for risk in risks)
    return best_time(job, 2), best_time(peer, 2), *errors


def races() -> Iterator[Race]:
    """Tune and fit, at four sizes. Where the rounds stop is luck, so each has three cohorts."""
    for rows in (667, 4_000, 13_334, 87_363):
        seconds, peer_seconds, ours, theirs = np.mean([_heat(rows, s) for s in (1, 2, 3)], axis=0)
        yield Race(
            f"Boosting, tuned, {rows * 3 // 4:,} rows",
            seconds,
            "lightgbm.cv",
            peer_seconds,
            f"RMSE against true risk {ours:.4f}; peer {theirs:.4f}",
        )
