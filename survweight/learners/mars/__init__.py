"""Multivariate adaptive regression splines."""

from survweight.learners.mars.learner import MARS
from survweight.learners.mars.model import MARSModel

__all__ = ["MARS", "MARSModel"]
