"""Cox regression: hazard ratios, and absolute risks with or without competing events."""

from survweight.learners.cox.learner import Cox
from survweight.learners.cox.model import CoxModel

__all__ = ["Cox", "CoxModel"]
