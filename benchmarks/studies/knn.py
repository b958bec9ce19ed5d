"""Error and calibration of k-nearest neighbours, beside the GLM."""

from collections.abc import Iterator

import survweight as sw
from benchmarks.risk_accuracy import real_data, simulated

LEARNERS = {
    "kNN, default": sw.KNN(),
    "kNN, supervised, plain shares": sw.KNN(calibrate=False),
    "kNN, Euclidean": sw.KNN(metric="euclidean"),
    "kNN, Euclidean, plain shares": sw.KNN(metric="euclidean", calibrate=False),
    "GLM": sw.GLM(),
}


def tables() -> Iterator[sw.Table]:
    """Score each setting against the true risk, and on the shipped data."""
    yield simulated("k-nearest neighbours", LEARNERS)
    yield real_data("k-nearest neighbours", LEARNERS)
