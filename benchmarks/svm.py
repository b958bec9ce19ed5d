"""The SVMs against scikit-learn-intelex in single precision, on simulated data.

The peer gets standardised float32 arrays, the same kernel, costs and class weights, and a cache
that holds every kernel value it computes. Our times run from a formula and a DataFrame.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

import survweight as sw
from benchmarks.harness import Race, best_time, one_time
from survweight.learners.base import TrainingSet
from survweight.learners.svm.tuning import FOLDS
from survweight.numerics.ranks import weighted_auc

PEER = "scikit-learn-intelex, float32"
COSTS = (1, 8, 64)
FORMULA = "y ~ ."


def races() -> Iterator[Race]:
    """Yield fits at three costs, predictions and a tuned fit."""
    train, test = registry()
    yield from fixed_races("registry", train, test)
    yield tuned_race(train, test)


def registry(endpoint: str = "no_reflow", **options: Any) -> list[pd.DataFrame]:
    """Return a year to train on and the next to test on; "no_reflow" has 0.78% events."""
    years = (sw.datasets.simulate_registry(endpoint, year, **options) for year in (2008, 2009))
    return [data.rename(columns={endpoint: "y"}) for data in years]


def fixed_races(name: str, train: pd.DataFrame, test: pd.DataFrame) -> Iterator[Race]:
    """Race a fit at each cost, and its predictions.

    Our fit solves four problems, three of them folds for Platt scaling. It is raced against the
    same four, and against the peer's single solve, which gives scores but no risks.
    """
    X, new, y = _standardised(train, train), _standardised(test, train), train["y"].to_numpy()
    sigma = float(np.sqrt(X.shape[1] / 2))  # scikit-learn's default
    for cost in COSTS:
        fit_ours = partial(sw.ipcw_svm, FORMULA, train, cost=cost, sigma=sigma)
        fit, peer = fit_ours(), _peer(y, cost, sigma)
        ours = min(one_time(fit_ours) for _ in range(2))
        solve = min(one_time(partial(peer.fit, X, y)) for _ in range(2))
        folds = one_time(partial(_peer_fold_auc, X, y, cost, sigma))
        accuracy = _accuracy(fit, peer.decision_function(new), test)
        job = f"SVM, {name}, cost {cost}"
        yield Race(f"{job}: fit with Platt's folds", ours, PEER, solve + folds, 2, accuracy)
        yield Race(f"{job}: the same, against no folds", ours, PEER, solve, 2, accuracy)
        theirs = best_time(partial(peer.decision_function, new), 1)
        ours = best_time(partial(fit.predict, test), 1)
        yield Race(f"{job}: predict", ours, PEER, theirs, 2, accuracy)


def tuned_race(train: pd.DataFrame, test: pd.DataFrame) -> Race:
    """Race default `op_svm` against a search of its grid, on its folds, and a final fit.

    The peer has no one-plus-class machine, so it tunes the cost-sensitive two-class one. It is
    spared our nested folds.
    """
    fit = sw.op_svm(FORMULA, train)
    ours = one_time(partial(sw.op_svm, FORMULA, train))
    X, y = _standardised(train, train), train["y"].to_numpy()
    grid = list(product(*(np.unique(fit.model.tuning[name]) for name in ("cost", "sigma"))))
    chosen = []

    def search() -> None:
        cost, sigma = max(grid, key=lambda point: _peer_fold_auc(X, y, *point))
        chosen.append(_peer(y, cost, sigma).fit(X, y))

    theirs = one_time(search)
    accuracy = _accuracy(fit, chosen[0].decision_function(_standardised(test, train)), test)
    return Race(f"Tuned op_svm, registry, {len(grid)} settings", ours, PEER, theirs, 10, accuracy)


def _peer(y: np.ndarray, cost: float, sigma: float) -> Any:
    from sklearnex.svm import SVC

    prices = {0: y.mean(), 1: 1 - y.mean()}
    return SVC(C=cost, gamma=0.5 / sigma**2, class_weight=prices, cache_size=2048)


def _peer_fold_auc(X: np.ndarray, y: np.ndarray, cost: float, sigma: float) -> float:
    """Fit and score each of our folds, with the cost scaled up as ours is."""
    folds = TrainingSet(X, y, np.ones(len(y)), ()).folds(FOLDS, seed=0)
    aucs = []
    for held in (folds == fold for fold in range(FOLDS)):
        peer = _peer(y, cost * FOLDS / (FOLDS - 1), sigma).fit(X[~held], y[~held])
        aucs.append(_auc(peer.decision_function(X[held]), y[held]))
    return float(np.mean(aucs))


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
