"""Two-class, one-class and one-plus-class support vector machines, on one dual solver."""

from survweight.learners.svm.learners import OCSVM, OPSVM, SVM
from survweight.learners.svm.model import SVMModel

__all__ = ["OCSVM", "OPSVM", "SVM", "SVMModel"]
