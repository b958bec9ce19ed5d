"""Weighted Bayesian networks."""

from survweight.learners.bayesnet.learner import BayesNet
from survweight.learners.bayesnet.model import BayesNetModel

__all__ = ["BayesNet", "BayesNetModel"]
