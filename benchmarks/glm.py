"""The GLM beside glum and glmnet, and what dependent censoring adds to it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from glum import GeneralizedLinearRegressor

import survweight as sw
from benchmarks.harness import FORMULA, PREDICTORS, TAU, Race, best_time, run_r, weighted_rows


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


_GLMNET = """
X <- as.matrix(train[startsWith(names(train), "x")])
set.seed(1)
seconds <- best(function() model <<- glmnet::cv.glmnet(X, train$y, train$w, family = "binomial"), 1)
risk <- predict(model, as.matrix(test[colnames(X)]), s = "lambda.min", type = "response")
list(seconds = seconds, error = sqrt(mean((risk - test$true_risk)^2)))
"""


def _lasso_race(rows: int = 20_000, columns: int = 100) -> Race:
    """Choose the penalty by cross-validation, with 10 real effects among correlated ones."""
    rng = np.random.default_rng(1)
    X = rng.normal(size=(rows + 5_000, columns)) + 0.6 * rng.normal(size=(rows + 5_000, 1))
    risk = 1 / (1 + np.exp(2 - X[:, :10] @ rng.normal(0, 0.3, 10)))
    event, censoring = rng.exponential(TAU / -np.log1p(-risk)), rng.exponential(15, len(X))
    data = pd.DataFrame(X).add_prefix("x")
    formula = f"Surv(time, event) ~ {' + '.join(data.columns)}"
    data = data.assign(time=np.minimum(event, censoring), event=event <= censoring, true_risk=risk)
    train, test = data[:rows], data[rows:]

    def ours() -> sw.Fit:
        return sw.ipcw_fit(formula, train, sw.GLM(lasso="auto"), tau=TAU)

    peer = run_r(_GLMNET, train=weighted_rows(train), test=test)
    error = np.sqrt(np.mean((ours().predict(test) - test["true_risk"]) ** 2))
    accuracy = f"RMSE against true risk {error:.4f}; peer {peer['error']:.4f}"
    job = f"Lasso with its penalty chosen, {rows:,} rows and {columns} columns"
    return Race(job, best_time(ours, 3), "cv.glmnet", peer["seconds"], 4, accuracy)


def races() -> Iterator[Race]:
    """Time the default call, which includes the weights and the test of censoring."""
    yield from _race(65_522, 10)
    yield from _race(1_000_000, 2)
    yield _lasso_race()
