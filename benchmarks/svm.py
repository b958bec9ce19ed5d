"""The SVMs against scikit-learn-intelex in single precision, on simulated data.

The peer gets standardised float32 arrays and the same kernel, costs and class weights. It stops at
100 times our tolerance, which leaves its AUC much the same, and has the faster of no cache and one
that holds every kernel value. Our times run from a formula and a DataFrame.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import survweight as sw
from benchmarks.harness import Race, best_time, one_time
from survweight.base.parallel import thread_count
from survweight.learners.base import TrainingSet
from survweight.learners.svm.tuning import FOLDS
from survweight.numerics.logistic import expit
from survweight.numerics.ranks import weighted_auc

PEER = "scikit-learn-intelex, float32"
COSTS = (1, 8, 64)
FORMULA = "y ~ ."

_CACHES_MB = (1, 2048)
_PEER_TOLERANCE = 0.1


def races() -> Iterator[Race]:
    """Yield fits at three costs, predictions and a tuned fit."""
    yield from fixed_races("registry", *registry("no_reflow"))
    yield from fixed_races("30 normal predictors", *normal_predictors())
    # Where risk rises steadily, as for "no_reflow", op_svm predicts worse than a two-class machine.
    yield tuned_race(*registry("dissection"))


def registry(endpoint: str) -> list[pd.DataFrame]:
    """Return a year to train on and the next to test on."""
    years = (sw.datasets.simulate_registry(endpoint, year) for year in (2008, 2009))
    return [data.rename(columns={endpoint: "y"}) for data in years]


def normal_predictors() -> list[pd.DataFrame]:
    """Return our hardest case: no zeros to skip, and at a high cost most variables are free."""
    rng = np.random.default_rng(2)
    X = rng.normal(size=(20_000, 30))
    risk = expit(X[:, 0] + X[:, 1] * X[:, 2] + X[:, 3] ** 2 / 2 - 2)
    data = pd.DataFrame(X).add_prefix("x").assign(y=rng.binomial(1, risk))
    return [data.iloc[:10_000], data.iloc[10_000:]]


def fixed_races(name: str, train: pd.DataFrame, test: pd.DataFrame) -> Iterator[Race]:
    """Race a fit at each cost, and its predictions.

    Our fit solves four problems, three of them folds for Platt scaling. It is raced against the
    same four, and against the peer's single solve, which gives scores but no risks.
    """
    X, new, y = _standardised(train, train), _standardised(test, train), train["y"].to_numpy()
    sigma = float(np.sqrt(X.shape[1] / 2))  # scikit-learn's default
    for cost in COSTS:
        fit_ours = partial(sw.ipcw_svm, FORMULA, train, cost=cost, sigma=sigma)
        fit, ours = fit_ours(), one_time(fit_ours)
        peers = [_peer(y, cost, sigma, cache) for cache in _CACHES_MB]
        times = [one_time(partial(peer.fit, X, y)) for peer in peers]
        solve, peer = min(times), peers[np.argmin(times)]
        folds = one_time(partial(_peer_folds, X, y, cost, sigma, peer.cache_size))
        accuracy = _accuracy(fit, peer.decision_function(new), test)
        job = f"SVM, {name}, cost {cost}"
        yield Race(f"{job}: fit with Platt's folds", ours, PEER, solve + folds, accuracy)
        yield Race(f"{job}: the same, against no folds", ours, PEER, solve, accuracy)
        theirs = best_time(partial(peer.decision_function, new), 1)
        ours = best_time(partial(fit.predict, test), 1)
        yield Race(f"{job}: predict", ours, PEER, theirs, accuracy)


def tuned_race(train: pd.DataFrame, test: pd.DataFrame) -> Race:
    """Race default `op_svm` against a search of its grid, on its folds, and a final fit.

    The peer has no one-plus-class machine, so it fits the cost-sensitive two-class one. It is
    spared our nested folds. Its whole search takes minutes, so three settings are timed (each cost
    once, from a narrow kernel to a wide one), and its final fit takes the setting that we chose.
    """
    fits = []
    ours = one_time(lambda: fits.append(sw.op_svm(FORMULA, train)))
    model = fits[0].model
    X, y = _standardised(train, train), train["y"].to_numpy()
    costs, sigmas = (np.unique(model.tuning[name]) for name in ("cost", "sigma"))
    timed = zip(costs, sigmas[[1, 5, 8]], strict=True)
    search = len(sigmas) * sum(one_time(partial(_peer_folds, X, y, *point)) for point in timed)
    peer = _peer(y, model.cost, model.sigma)
    theirs = search + one_time(partial(peer.fit, X, y))
    accuracy = _accuracy(fits[0], peer.decision_function(_standardised(test, train)), test)
    settings = len(costs) * len(sigmas)
    job = f"Tuned op_svm, dissection, {settings} settings (peer: scaled up from {len(costs)})"
    return Race(job, ours, PEER, theirs, accuracy)


def _peer(y: np.ndarray, cost: float, sigma: float, cache_mb: float = _CACHES_MB[0]) -> Any:
    from sklearnex.svm import SVC

    prices = {0: y.mean(), 1: 1 - y.mean()}
    return SVC(
        C=cost,
        gamma=0.5 / sigma**2,
        class_weight=prices,
        cache_size=cache_mb,
        tol=_PEER_TOLERANCE,
        n_jobs=thread_count(),
    )


def _peer_folds(
    X: np.ndarray, y: np.ndarray, cost: float, sigma: float, cache_mb: float = _CACHES_MB[0]
) -> None:
    """Fit and score each of our folds, with the cost scaled up as ours is."""
    folds = TrainingSet(X, y, np.ones(len(y)), ()).folds(FOLDS, seed=0)
    for held in (folds == fold for fold in range(FOLDS)):
        peer = _peer(y, cost * FOLDS / (FOLDS - 1), sigma, cache_mb)
        peer.fit(X[~held], y[~held]).decision_function(X[held])


def _standardised(data: pd.DataFrame, train: pd.DataFrame) -> np.ndarray:
    X, reference = (frame.drop(columns="y").to_numpy(float) for frame in (data, train))
    spread = reference.std(axis=0)
    X = (X - reference.mean(axis=0)) / np.where(spread > 0, spread, 1)
    return np.ascontiguousarray(X, np.float32)


def _auc(score: Any, y: Any) -> float:
    return weighted_auc(np.asarray(score, float), np.asarray(y, float), np.ones(len(y)))


def _accuracy(fit: Any, peer_score: np.ndarray, test: pd.DataFrame) -> str:
    ours, theirs = (_auc(score, test["y"]) for score in (fit.predict(test), peer_score))
    return f"test AUC {ours:.4f} against {theirs:.4f}"
