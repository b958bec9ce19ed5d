"""A risk model whose log odds are moved and stretched: logit(new risk) = a + b logit(risk)."""

from dataclasses import dataclass, replace

import numpy as np

from survweight.base.tables import Block, Table
from survweight.base.tags import saved
from survweight.errors import NotAvailableError
from survweight.formula.frame import Frame
from survweight.learners.base import Model
from survweight.learners.linear.coefficients import Coefficients
from survweight.learners.recalibration import Recalibration
from survweight.metrics.records import Estimate, estimates_table
from survweight.model.coherence import coherent
from survweight.model.risk_models import RiskModel
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import logit

LEAST_RISK = 1e-12


def scores(risks: Floats) -> Floats:
    """Return log odds that are finite even for a risk of 0 or 1."""
    return logit(np.clip(risks, LEAST_RISK, 1 - LEAST_RISK))


@saved("recalibrated")
@dataclass(frozen=True)
class Recalibrated(RiskModel):
    """The `original`, with an intercept and a slope for each target.

    One that was given, and not estimated, has no standard error.
    """

    original: RiskModel
    intercepts: tuple[Estimate, ...]
    slopes: tuple[Estimate, ...]
    causes: int = 1

    def __repr__(self) -> str:
        return repr(self.describe()[0])

    @property
    def intercept(self) -> Estimate:
        """That of a single target."""
        return self.intercepts[0]

    @property
    def slope(self) -> Estimate:
        """That of a single target."""
        return self.slopes[0]

    def adjusted(self, risks: Floats) -> Floats:
        """Return what becomes of the original's risks."""
        lines = map(Recalibration.straight, map(float, self.intercepts), map(float, self.slopes))
        columns = [line.risk(score) for line, score in zip(lines, scores(risks).T, strict=True)]
        return coherent(np.column_stack(columns), self.causes)

    def risks(self, frame: Frame, strict: bool = True) -> Floats:
        """Return the recalibrated risks."""
        return self.adjusted(self.original.risks(frame, strict))

    def at(self, target: int) -> "Recalibrated":
        """Return the model of one target."""
        own = slice(target, target + 1)
        return Recalibrated(self.original.at(target), self.intercepts[own], self.slopes[own])

    @property
    def models(self) -> tuple[Model, ...]:
        """Those of the original."""
        return self.original.models

    def coefficients(self) -> Coefficients:
        """Return the original's log odds ratios on the new scale, without standard errors."""
        parts = self.original.coefficients()
        if parts.ratio != "odds" or not parts.terms or parts.terms[0].kind != "intercept":
            raise NotAvailableError(
                "The recalibration cannot be folded into this model's coefficients. See fit.model "
                "for its intercept and slope, or use equation()."
            )
        estimate = self.slope.estimate * parts.estimate
        estimate[0] += self.intercept.estimate
        return replace(parts, estimate=estimate, vcov=parts.vcov * np.nan, df=None, selected=True)

    def term_tests(self) -> Table:
        """Return those of the original: a positive slope leaves each hypothesis as it was."""
        return self.original.term_tests()

    def importance(self) -> dict[str, float]:
        """Return that of the original, since the order of risks is the same."""
        return self.original.importance()

    def describe(self) -> list[Block]:
        """Return the intercept and the slope."""
        title = "New log odds = intercept + slope x original log odds"
        return [estimates_table([self.intercept, self.slope], title)]

    def method(self) -> str:
        """Describe the model for a paper."""
        return (
            f"{self.original.method()} Its log odds were then multiplied by "
            f"{self.slope.estimate:.3f}, and an intercept of {self.intercept.estimate:.3f} added."
        )
