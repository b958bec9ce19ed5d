"""k-nearest neighbours against scikit-learn's brute-force search."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsRegressor

import survweight as sw
from benchmarks.harness import FORMULA, PREDICTORS, TAU, Race, best_time, cohort
from survweight.base.parallel import thread_count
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
    """Time prediction alone, and with the fit. The peer's matrices and weights are ready made.

    Both sides search all nine predictors, and the peer has whichever float type is faster.
    """
    train, test = cohort()
    w = sw.ipc_weights("Surv(time, event) ~ 1", train, tau=TAU)
    targets = np.column_stack([w, w * ((train["event"] == 1) & (train["time"] <= TAU))])

    def run_peer(kind: type) -> tuple[float, float, str, Floats]:
        points, queries = (_standardise(rows, train).astype(kind) for rows in (train, test))
        peer, means = KNeighborsRegressor(K, algorithm="brute", n_jobs=thread_count()), []
        fitting = best_time(lambda: peer.fit(points, targets))
        predicting = best_time(lambda: means.append(peer.predict(queries)), 1)
        return predicting, fitting, kind.__name__, means[0][:, 1] / means[0][:, 0]

    predicting, fitting, kind, peer_risk = min(map(run_peer, (np.float32, np.float64)))
    fit = partial(sw.ipcw_knn, FORMULA, train, tau=TAU, k=K, metric="euclidean")
    predict = partial(fit().predict, test)
    same = np.isclose(predict(), peer_risk, rtol=0, atol=1e-8).mean()
    accuracy = f"{same:.2%} of risks equal; the peer breaks ties by row order"
    job, peer = f"kNN, Euclidean, k = {K}", f"scikit-learn, brute force, {kind}"
    yield Race(f"{job}, predict", best_time(predict, 3), peer, predicting, accuracy)
    both = best_time(lambda: fit().predict(test), 3)
    yield Race(f"{job}, fit and predict", both, peer, fitting + predicting, accuracy)
