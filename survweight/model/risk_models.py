"""From new rows to risks for every target: one learner's models, a stack, or a part of either."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy

from survweight.base.parallel import row_blocks
from survweight.base.tables import Block, Table
from survweight.base.tags import saved
from survweight.errors import NotAvailableError
from survweight.formula.design import Design
from survweight.formula.frame import Frame
from survweight.learners.base import Model
from survweight.learners.linear.coefficients import Coefficients, LinearModel
from survweight.model.coherence import coherent
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit

_BLOCK_CELLS = 1 << 22  # of the design matrix, held at once while predicting


class RiskModel:
    """Risks for rows by targets. Every other method is for the result of `at`."""

    def risks(self, frame: Frame, strict: bool = True) -> Floats:
        """Return the risks: NaN in a row that is incomplete or, unless `strict`, unfamiliar."""
        raise NotImplementedError

    def at(self, target: int) -> "RiskModel":
        """Return what was fitted for one target, before its risks were made coherent."""
        raise NotImplementedError

    @property
    def models(self) -> tuple[Model, ...]:
        """Every learner's model in it."""
        raise NotImplementedError

    @property
    def model(self) -> Any:
        """What a user sees as ``fit.model``."""
        return self

    def describe(self) -> list[Block]:
        """Return what a summary prints about it."""
        raise NotImplementedError

    def method(self) -> str:
        """Describe it for a paper."""
        raise NotImplementedError

    def _refuse(self, what: str) -> Any:
        raise NotAvailableError(f"This fit has no {what}. Ask a fit that went into it.")

    def score(self, frame: Frame) -> Floats:
        """Return an SVM's score for each row."""
        return self._refuse("decision_function")

    def log_odds(self, frame: Frame) -> Floats:
        """Return the log odds of each row, and below them their standard errors."""
        return self._refuse("intervals")

    def interval(self, frame: Frame, level: float) -> tuple[Floats, Floats]:
        """Return pointwise limits for the risk."""
        eta, se = self.log_odds(frame)
        margin = scipy.special.ndtri((1 + level) / 2) * se
        return expit(eta - margin), expit(eta + margin)

    def coefficients(self) -> Coefficients:
        """Return the log odds ratios."""
        return self._refuse("coefficients")

    def term_tests(self) -> Table:
        """Return a test of each term."""
        return self._refuse("tests of terms")

    def importance(self) -> dict[str, float]:
        """Return the importance of each term."""
        return self._refuse("importance")


@saved("learned")
@dataclass(frozen=True)
class Learned(RiskModel):
    """One learner's model of each target, for so many `causes`, with the design that feeds them."""

    design: Design
    by_target: tuple[Model, ...]
    causes: int = 1

    def risks(self, frame: Frame, strict: bool = True) -> Floats:
        """Return the risks, made coherent across the targets."""
        models = self.by_target
        risks = self._by_row(lambda X: models[0].risks(models, X), frame, len(models), strict)
        return coherent(risks, self.causes)

    def at(self, target: int) -> "Learned":
        """Return the model of one target."""
        return Learned(self.design, (self.by_target[target],))

    @property
    def models(self) -> tuple[Model, ...]:
        """One for each target."""
        return self.by_target

    @property
    def model(self) -> Any:
        """The learner's model."""
        return self.by_target[0]

    def score(self, frame: Frame) -> Floats:
        """Return an SVM's score for each row."""
        return self._by_row(lambda X: self.model.decision_function(X)[:, None], frame, 1)[:, 0]

    def log_odds(self, frame: Frame) -> Floats:
        """Return the log odds of each row, and below them their standard errors."""
        model = self._linear("intervals")
        return self._by_row(lambda X: np.transpose(model.log_odds(X)), frame, 2).T

    def coefficients(self) -> Coefficients:
        """Return the log odds ratios."""
        return self._linear("coefficients").coefficients

    def term_tests(self) -> Table:
        """Return a test of each term."""
        return self._linear("tests of terms").term_tests()

    def importance(self) -> dict[str, float]:
        """Return the importance of each term."""
        return self.model.importance()

    def describe(self) -> list[Block]:
        """Return what a summary prints about the model."""
        return self.model.describe()

    def method(self) -> str:
        """Describe the model for a paper."""
        return self.model.method()

    def _linear(self, what: str) -> LinearModel:
        if not isinstance(self.model, LinearModel):
            raise NotAvailableError(
                f"This model has no {what}; only a GLM or a GAM has, or cox(). To see what drives "
                "its risks, use sw.importance(fit) or fit.contrast()."
            )
        return self.model

    def _by_row(
        self, function: Callable[[Floats], Floats], frame: Frame, width: int, strict: bool = True
    ) -> Floats:
        result = np.full((len(frame), width), np.nan)
        blocks = row_blocks(len(frame), _BLOCK_CELLS // max(self.design.cells_in_row, 8))
        for rows in blocks:
            part = frame if len(blocks) == 1 else frame.take(rows)
            X, usable = self.design.coded(part, strict)
            if X.shape[0]:
                result[rows][slice(None) if usable is None else usable] = function(X)
        return result


@saved("selected")
@dataclass(frozen=True)
class Selected(RiskModel):
    """Some targets of a risk model, with the very risks that the whole gives them."""

    whole: RiskModel
    targets: tuple[int, ...]

    def risks(self, frame: Frame, strict: bool = True) -> Floats:
        """Return those columns."""
        return self.whole.risks(frame, strict)[:, self.targets]

    def at(self, target: int) -> RiskModel:
        """Return what was fitted for one target."""
        return self.whole.at(self.targets[target])

    @property
    def models(self) -> tuple[Model, ...]:
        """Those of the whole."""
        return self.whole.models


@saved("stack")
@dataclass(frozen=True)
class Stack(RiskModel):
    """A weighted average of several risk models. One set of shares keeps the targets coherent."""

    members: dict[str, RiskModel]
    shares: Floats
    cv_brier: Floats

    def __repr__(self) -> str:
        return repr(self.describe()[0])

    def risks(self, frame: Frame, strict: bool = True) -> Floats:
        """Return the weighted mean of the members' risks."""
        pairs = zip(self.shares, self.members.values(), strict=True)
        total = sum(share * member.risks(frame, strict) for share, member in pairs if share > 0)
        return np.clip(total, 0, 1)

    def at(self, target: int) -> "Stack":
        """Return the stack of one target."""
        return replace(self, members={name: m.at(target) for name, m in self.members.items()})

    @property
    def models(self) -> tuple[Model, ...]:
        """Those of every member."""
        return tuple(model for member in self.members.values() for model in member.models)

    def describe(self) -> list[Block]:
        """Return each member's share."""
        columns = {"model": list(self.members), "share": self.shares}
        columns |= {"cross-validated Brier": self.cv_brier}
        return [Table(columns, formats={"share": ".3f", "cross-validated Brier": ".5f"})]

    def method(self) -> str:
        """Describe the model for a paper."""
        parts = zip(self.members.items(), self.shares, strict=True)
        members = (f"{name} (share {share:.2f}): {m.method()}" for (name, m), share in parts)
        return (
            "The risks of several models were averaged, with the non-negative shares that "
            f"minimised the cross-validated Brier score. {' '.join(members)}"
        )
