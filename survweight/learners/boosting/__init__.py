"""Gradient boosting, on LightGBM."""

from survweight.learners.boosting.learner import Boost
from survweight.learners.boosting.model import BoostModel

__all__ = ["Boost", "BoostModel"]
