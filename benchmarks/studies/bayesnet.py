"""Error and calibration of Bayesian networks."""

from collections.abc import Iterator

import survweight as sw
from benchmarks.risk_accuracy import late_recruits, real_data, simulated

LEARNERS = {
    "Naive Bayes, default": sw.BayesNet(),
    "Naive Bayes, not recalibrated": sw.BayesNet(calibrate=False),
    "Tree-augmented": sw.BayesNet(parents="learn"),
}


def tables() -> Iterator[sw.Table]:
    """Score each setting on real cohorts, and against the true risk."""
    yield real_data(LEARNERS)
    yield simulated(LEARNERS)
    yield late_recruits("Naive Bayes", sw.BayesNet())
