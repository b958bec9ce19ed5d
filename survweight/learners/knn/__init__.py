"""Weighted k-nearest neighbours."""

from survweight.learners.knn.learner import KNN
from survweight.learners.knn.model import KNNModel

__all__ = ["KNN", "KNNModel"]
