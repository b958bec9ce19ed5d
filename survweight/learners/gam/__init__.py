"""The generalised additive model."""

from survweight.learners.gam.learner import GAM
from survweight.learners.gam.model import GAMModel

__all__ = ["GAM", "GAMModel"]
