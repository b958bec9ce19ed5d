"""k-nearest neighbours against scikit-learn's brute-force search."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsRegressor

import survweight as sw
from benchmarks.harness import FORMULA, PREDICTORS, TAU, Race, best_time, cohort
from survweight.numerics.arrays import Floats

K = 500


def _standardise(data: pd.DataFrame, train: pd.DataFrame) -> Floats:
    """Return the coordinates that the Euclidean metric is documented to use."""
    known, new = (pd.get_dummies(d[PREDICTORS]).drop(columns="sex_female") for d in (train, data))
    known, new = known.astype(float), new.astype(float)
    variance = known.var(ddof=0)
    smoking = variance.index.str.startswith("smoking")
    variance[smoking] = variance[smoking].sum()
    return np.ascontiguousarray((new - known.mean()) / np.sqrt(variance))


def races() -> Iterator[Race]:
    """Time prediction alone, and with the fit. The peer's matrices and weights are ready made."""
    train, test = cohort()
    w = sw.ipc_weights("Surv(time, event) ~ 1", train, tau=TAU)
    targets = np.column_stack([w, w * ((train["event"] == 1) & (train["time"] <= TAU))])
    points, queries = _standardise(train, train), _standardise(test, train)
    peer = KNeighborsRegressor(K, algorithm="brute", n_jobs=-1)

    def fit() -> sw.Fit:
        return sw.ipcw_knn(FORMULA, train, tau=TAU, k=K, metric="euclidean")

    def peer_risk() -> Floats:
        means = peer.predict(queries)
        return means[:, 1] / means[:, 0]

    peer_fit_seconds = best_time(lambda: peer.fit(points, targets))
    peer_seconds = best_time(peer_risk, 1)
    fitted = fit()
    same = np.isclose(fitted.predict(test), peer_risk(), rtol=0, atol=1e-8).mean()
    accuracy = f"{same:.2%} of risks equal; the peer breaks ties by row order"
    name = "scikit-learn, brute force"
    yield Race(
        f"kNN, Euclidean, k = {K}, predict",
        best_time(lambda: fitted.predict(test), 3),
        name,
        peer_seconds,
        4,
        accuracy,
    )
    yield Race(
        f"kNN, Euclidean, k = {K}, fit and predict",
        best_time(lambda: fit().predict(test), 3),
        name,
        peer_fit_seconds + peer_seconds,
        4,
        accuracy,
    )

    def default_risk() -> pd.Series:
        return sw.ipcw_knn(FORMULA, train, tau=TAU).predict(test)

    ours, theirs = (
        np.sqrt(np.mean((risk - test["true_risk"]) ** 2)) for risk in (default_risk(), peer_risk())
    )
    yield Race(
        "kNN, default metric, tune, fit and predict",
        best_time(default_risk),
        f"{name}, Euclidean, k = {K}",
        peer_fit_seconds + peer_seconds,
        4,
        f"RMSE against the true risk {ours:.4f}; peer {theirs:.4f}",
    )
