"""Risks from an outcome that may leave [0, 1], as an augmented one does.

A mean of such an outcome over a few subjects is unbiased, but need not be a risk. Nor is a mean of
0 over a few labels believable. So a risk that rests on n subjects, in a sample whose mean risk is
m, is held between

    0.5 / (n + 0.5 / m)   and   1 - 0.5 / (n + 0.5 / (1 - m)).

The first is the risk of n subjects without an event, joined by enough subjects at the mean risk to
hold half an event. The rule is our own. It is Anscombe's half, scaled so that a small group without
events never gets more than the mean risk.
"""

from typing import TypeVar

import numpy as np

from survweight.errors import FitError
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit

_FARTHEST_LOG_ODDS = 36.0  # beyond this, a risk rounds to 1

SubjectCount = TypeVar("SubjectCount", float, Floats)


def risk_bounds(subjects: SubjectCount, mean_risk: float) -> tuple[SubjectCount, SubjectCount]:
    """Return the least and the greatest risk that so many subjects can vouch for."""
    return 0.5 / (subjects + 0.5 / mean_risk), 1 - 0.5 / (subjects + 0.5 / (1 - mean_risk))


def inner_risk(log_odds: Floats) -> Floats:
    """Return the risk, never rounded to 0 or 1."""
    return expit(np.clip(log_odds, -_FARTHEST_LOG_ODDS, _FARTHEST_LOG_ODDS))


def overall_risk(y: Floats, w: Floats) -> float:
    """Return the weighted mean outcome, which must lie strictly between 0 and 1."""
    mean = float(w @ y / w.sum())
    if not 0 < mean < 1:
        raise FitError(
            f"The overall risk is estimated as {mean:.3g}, so there is nothing to learn from: too "
            f"few subjects {'have' if mean <= 0 else 'escape'} the event. Choose another tau."
        )
    return mean
