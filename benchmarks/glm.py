"""The GLM beside glum and glmnet, and at several horizons."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
from glum import GeneralizedLinearRegressor

import survweight as sw
from benchmarks.harness import FORMULA, PREDICTORS, TAU, Race, best_time, run_r, weighted_rows
from survweight.base.parallel import as_worker


def _glum_races(rows: int, repeats: int, sites: int = 0) -> Iterator[Race]:
    """Glum gets only the rows of known status, with their weights, and keeps factors sparse."""
    data, names = sw.datasets.simulate_cohort(rows, seed=1), PREDICTORS + ["site"] * bool(sites)
    if sites:
        data["site"] = pd.Categorical(np.random.default_rng(1).integers(0, sites, rows))
    known = weighted_rows(data)
    X, y, w = known[names], known["y"].to_numpy(float), known["w"].to_numpy()

    def ours(censoring: str = "auto") -> sw.Fit:
        formula = f"Surv(time, event) ~ {' + '.join(names)}"
        fit = sw.ipcw_glm(formula, data, tau=TAU, censoring=censoring)
        assert fit.se.notna().all()
        assert fit.censoring == "~ 1"
        return fit

    def glum(in_one_call: bool) -> np.ndarray:
        model = GeneralizedLinearRegressor(
            family="binomial", alpha=0, drop_first=True, robust=True, gradient_tol=1e-6 * w.mean()
        ).fit(X, y, sample_weight=w, store_covariance_matrix=in_one_call)
        if not in_one_call:
            model.std_errors(X, y, sample_weight=w)
        return np.r_[model.intercept_, model.coef_]

    agreement = f"coefficients within {np.abs(ours().coef - glum(True)).max():.0e}"
    jobs = [ours, partial(ours, "~ 1"), partial(glum, True), partial(glum, False)]
    seconds, untested, *peer = _in_turns(jobs, repeats)
    job = f"GLM with standard errors, {rows:,} rows{f', {sites}-level factor' if sites else ''}"
    yield Race(job, seconds, "glum", min(peer), agreement)
    yield Race(f"{job}, censoring not tested", untested, "glum", min(peer), agreement)


def _in_turns(jobs: list[Callable[[], object]], repeats: int) -> list[float]:
    """Return each job's best time. Taking turns shares out the machine's slow spells."""
    return np.min([[best_time(job, repeats) for job in jobs] for _ in range(2)], axis=0).tolist()


def _horizon_races() -> Iterator[Race]:
    data, taus = sw.datasets.simulate_cohort(65_522, seed=1), [1, 2, 3, 4, 5]
    fit = partial(sw.ipcw_glm, FORMULA, data)
    jobs = [lambda: [fit(tau=tau) for tau in taus], partial(fit, tau=taus)]
    apart, together, common = _in_turns([*jobs, partial(fit, tau=taus, common_slopes=True)], 3)
    yield Race("GLM at five horizons", together, "five fits", apart)
    yield Race("The same with common slopes, and their test", common, "five fits", apart)


_GLMNET = """
X <- as.matrix(train[startsWith(names(train), "x")])
set.seed(1)
loadNamespace("glmnet")
seconds <- min(sapply(c("Newton", "modified.Newton"), function(steps) best(function() {
  model <<- glmnet::cv.glmnet(X, train$y, train$w, family = "binomial", type.logistic = steps,
                              nlambda = 42, lambda.min.ratio = 1e-4)
}, 1)))
risk <- predict(model, as.matrix(test[colnames(X)]), s = "lambda.min", type = "response")
list(seconds = seconds, error = sqrt(mean((risk - test$true_risk)^2)))
"""


def _lasso_race(rows: int, columns: int = 100) -> Race:
    """Choose the penalty by cross-validation, with 10 real effects among correlated ones.

    Both get one thread, ten folds and the same grid of penalties.
    """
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
    with as_worker():
        return Race(job, best_time(ours, 3), "cv.glmnet", peer["seconds"], accuracy)


def races() -> Iterator[Race]:
    """Time the default call, which includes the weights and the test of censoring."""
    yield from _glum_races(65_522, 15)
    yield from _glum_races(1_000_000, 1)
    yield from _glum_races(65_522, 3, sites=500)
    yield from _horizon_races()
    yield from map(_lasso_race, (2_000, 20_000, 65_000))
