"""Error and calibration of k-nearest neighbours."""

from collections.abc import Iterator

import survweight as sw
from benchmarks.risk_accuracy import late_recruits, real_data, simulated

LEARNERS = {
    "kNN, default": sw.KNN(),
    "kNN, supervised, plain shares": sw.KNN(calibrate=False),
    "kNN, Euclidean": sw.KNN(metric="euclidean"),
    "kNN, Euclidean, plain shares": sw.KNN(metric="euclidean", calibrate=False),
}


def tables() -> Iterator[sw.Table]:
    """Score each setting on real cohorts, and against the true risk."""
    yield real_data(LEARNERS)
    yield simulated(LEARNERS)
    yield late_recruits("kNN", sw.KNN())
