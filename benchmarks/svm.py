"""The SVMs against libsvm and scikit-learn-intelex, on the simulated registry."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import survweight as sw
from benchmarks.harness import Race, best_time
from survweight.numerics.ranks import weighted_auc

ENDPOINT = "no_reflow"  # 0.78% events
FORMULA = f"{ENDPOINT} ~ ."
COST, SIGMA = 1.0, float(np.sqrt(69 / 2))  # scikit-learn's own defaults


def races() -> Iterator[Race]:
    """Yield one solve, prediction and a tuned fit."""
    train, test = (sw.datasets.simulate_registry(ENDPOINT, year) for year in (2008, 2009))
    yield from intelex_races(train, test)
    yield tuned_race(train)


def intelex_races(train: pd.DataFrame, test: pd.DataFrame) -> Iterator[Race]:
    """Our fit includes three more solves, for Platt scaling; the peer's has none."""
    from sklearnex.svm import SVC

    peer, peer_seconds = min((_peer_fit(SVC, train) for _ in range(2)), key=lambda run: run[1])
    points = _standardised(test, train)
    fit = _our_fit(train)
    accuracy = _accuracy(fit, peer.decision_function(points), test)
    yield Race(
        "Cost-sensitive SVM, registry, one solve",
        best_time(lambda: _our_fit(train), 2),
        "scikit-learn-intelex",
        peer_seconds,
        4,
        accuracy,
    )
    yield Race(
        "SVM, predict the registry test set",
        best_time(lambda: fit.predict(test), 2),
        "scikit-learn-intelex",
        best_time(lambda: peer.decision_function(points), 2),
        2,
        accuracy,
    )


def tuned_race(train: pd.DataFrame) -> Race:
    """Time default `op_svm`, with its whole grid, against a single libsvm fit."""
    from sklearn.svm import SVC

    start = time.perf_counter()
    fit = sw.op_svm(FORMULA, train)
    seconds = time.perf_counter() - start
    note = f"{len(fit.model.tuning['score'])} settings, nested 3-fold"
    _, peer_seconds = _peer_fit(SVC, train)
    return Race("Fully tuned op_svm, registry", seconds, "libsvm, one fit", peer_seconds, 1, note)


def _our_fit(train: pd.DataFrame) -> Any:
    return sw.ipcw_svm(FORMULA, train, cost=COST, sigma=SIGMA)


def _peer_fit(machine: Any, train: pd.DataFrame) -> tuple[Any, float]:
    y = train[ENDPOINT].to_numpy()
    prices = {0: y.mean(), 1: 1 - y.mean()}
    peer = machine(C=COST, gamma=0.5 / SIGMA**2, class_weight=prices, cache_size=1024)
    points = _standardised(train, train)
    start = time.perf_counter()
    peer.fit(points, y)
    return peer, time.perf_counter() - start


def _standardised(data: pd.DataFrame, train: pd.DataFrame) -> np.ndarray:
    X, reference = (frame.drop(columns=ENDPOINT).to_numpy(float) for frame in (data, train))
    spread = reference.std(axis=0)
    return np.ascontiguousarray((X - reference.mean(axis=0)) / np.where(spread > 0, spread, 1))


def _accuracy(fit: Any, peer_score: np.ndarray, test: pd.DataFrame) -> str:
    y = test[ENDPOINT].to_numpy(float)
    ours, theirs = (
        weighted_auc(np.asarray(score), y, np.ones(len(y)))
        for score in (fit.predict(test), peer_score)
    )
    return f"test AUC {ours:.4f} against {theirs:.4f}"
