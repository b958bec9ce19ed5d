"""The GLM beside glum, and what dependent censoring adds to it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from glum import GeneralizedLinearRegressor

import survweight as sw
from benchmarks.harness import FORMULA, PREDICTORS, TAU, Race, best_time, weighted_rows


def _ours(data: pd.DataFrame) -> sw.Fit:
    fit = sw.ipcw_glm(FORMULA, data, tau=TAU)
    assert fit.se.notna().all()
    return fit


def _race(rows: int, repeats: int) -> Iterator[Race]:
    data = sw.datasets.simulate_cohort(rows, seed=1)
    known = weighted_rows(data)
    X, y, w = known[PREDICTORS], known["y"].to_numpy(float), known["w"].to_numpy()

    def glum() -> np.ndarray:
        model = GeneralizedLinearRegressor(
            family="binomial", alpha=0, drop_first=True, gradient_tol=1e-6 * w.mean()
        ).fit(X, y, sample_weight=w)
        model.std_errors(X, y, sample_weight=w, robust=True)
        return np.r_[model.intercept_, model.coef_]

    fit = _ours(data)
    assert fit.censoring == "~ 1"
    agreement = f"coefficients within {np.abs(fit.coef - glum()).max():.0e}"
    # Taking turns gives both the same share of the machine's slow spells.
    turns = [(best_time(lambda: _ours(data), repeats), best_time(glum, repeats)) for _ in range(4)]
    seconds, peer = np.min(turns, axis=0)
    yield Race(f"GLM with standard errors, {rows:,} rows", seconds, "glum", peer, 2, agreement)

    dependent = sw.datasets.simulate_cohort(rows, seed=1, dependent_censoring=True)
    assert _ours(dependent).censoring != "~ 1"
    cox = best_time(lambda: _ours(dependent), 4 * repeats)
    yield Race(f"GLM with Cox weights, {rows:,} rows", cox, "our row above", seconds, 0.33)


def races() -> Iterator[Race]:
    """Time the default call, which includes the weights and the test of censoring."""
    yield from _race(65_522, 10)
    yield from _race(1_000_000, 2)
