"""Error and calibration of Bayesian networks, beside the GLM."""

from collections.abc import Iterator

import survweight as sw
from benchmarks.risk_accuracy import real_data, simulated

LEARNERS = {
    "Naive Bayes, default": sw.BayesNet(),
    "Naive Bayes, not recalibrated": sw.BayesNet(calibrate=False),
    "Tree-augmented": sw.BayesNet(parents="learn"),
    "GLM": sw.GLM(),
}


def tables() -> Iterator[sw.Table]:
    """Score each setting against the true risk, and on the shipped data."""
    yield simulated("Bayesian networks", LEARNERS)
    yield real_data("Bayesian networks", LEARNERS)
