"""An average of a small library of learners, which needs no settings."""

from survweight.workflow.ensemble.learner import Ensemble
from survweight.workflow.ensemble.model import EnsembleModel

__all__ = ["Ensemble", "EnsembleModel"]
