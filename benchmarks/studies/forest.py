"""How well the forest predicts, on real cohorts and against the true risk."""

from collections.abc import Iterator

import survweight as sw
from benchmarks.risk_accuracy import late_recruits, real_data, simulated

LEARNERS = {"Forest": sw.Forest(), "GLM": sw.GLM()}


def tables() -> Iterator[sw.Table]:
    """Score the default forest, beside the GLM."""
    yield real_data(LEARNERS)
    yield simulated(LEARNERS)
    yield late_recruits("Forest", sw.Forest())
