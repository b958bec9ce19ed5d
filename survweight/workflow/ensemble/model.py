"""A fitted ensemble."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from survweight.base.tables import Block, Table
from survweight.base.tags import saved
from survweight.errors import NotAvailableError
from survweight.model.risk_models import Stack
from survweight.numerics.arrays import Floats

_SQUASHED = (
    "with a ridge penalty chosen by marginal likelihood. Numeric main effects were bounded by a "
    "hyperbolic tangent and, where the events allowed, entered as natural splines with 2 degrees "
    "of freedom."
)
# The regressions' own descriptions would speak of standard errors, which no member has.
_REGRESSIONS = {
    "Cox": f"A Cox regression on all follow-up, {_SQUASHED}",
    "plain Cox": "A Cox regression on all follow-up, with a light, fixed ridge penalty. Numeric "
    "main effects were straight, with only wild values pulled in.",
    "ridge GLM": f"A weighted logistic regression, {_SQUASHED}",
    "GAM": "An additive logistic model, with penalised cubic splines of the continuous predictors "
    "and the other terms shrunk. The penalties were chosen by restricted maximum likelihood.",
}


class _OnDemand:
    """A field that may be given as a function, which is called when the field is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: Floats | Callable[[], Floats]) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: object, owner: type | None = None) -> Floats:
        if instance is None:
            raise AttributeError(self._name)  # which tells `dataclass` that there is no default
        if callable(value := vars(instance)[self._name]):
            value = vars(instance)[self._name] = value()
        return value


@saved("ensemble-model")
@dataclass(frozen=True, eq=False, repr=False)
class EnsembleModel(Stack):
    """A weighted mean of the members' risks.

    Attributes
    ----------
    members, shares
        One set of shares serves all targets, which keeps them coherent.
    cv_brier
        Each member's held-out Brier score, with a row for each target; after `at`, just that row.
    estimated
        Whether there were events enough to estimate the shares.
    """

    cv_brier: _OnDemand = _OnDemand()
    estimated: bool = False

    def at(self, target: int) -> "EnsembleModel":
        """Return the ensemble of one target."""
        members = {name: member.at(target) for name, member in self.members.items()}
        scores = self.cv_brier.reshape(-1, len(members))[target]
        return replace(self, members=members, cv_brier=scores)

    def _refuse(self, what: str) -> Any:
        raise NotAvailableError(
            f"An ensemble has no {what}. To see what drives its risks, use sw.importance(fit) or "
            "sw.plot_effect(fit, predictor)."
        )

    def to_frame(self) -> pd.DataFrame:
        """Return each member's held-out score and share."""
        return self._table().to_frame()

    def _table(self) -> Table:
        scores = self.cv_brier.reshape(-1, len(self.members)).mean(axis=0)
        columns = {"member": list(self.members), "held-out Brier": scores}
        formats = {"held-out Brier": ".5f", "share": ".3f"}
        return Table(columns | {"share": self.shares}, formats=formats)

    def describe(self) -> list[Block]:
        """Return the members, and how their shares were set."""
        return [self._table(), self._shares_in_words()]

    def _shares_in_words(self) -> str:
        if not self.estimated:
            how = "equal" if self.shares.min() == self.shares.max() else "fixed in advance"
            return f"The shares are {how}, as the events are too few to tell the members apart."
        return "The shares minimise the held-out Brier score, with a pull toward equal shares."

    def method(self) -> str:
        """Describe the model for a paper."""
        members = (
            f"Member {number} (share {share:.2f}): {_REGRESSIONS.get(name) or member.method()}"
            for number, ((name, member), share) in enumerate(
                zip(self.members.items(), self.shares, strict=True), 1
            )
        )
        averaged = f"The risks of {len(self.members)} models were averaged."
        return " ".join([averaged, self._shares_in_words(), *members])
