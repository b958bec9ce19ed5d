"""A fitted Cox model, at one horizon and for one cause.

    F(tau | x) = 1 - exp(-H(tau) exp((x - centre)'b + offset))

where H is the cumulative baseline hazard of the row's stratum. With competing events the risk
depends on every cause's hazard: see `incidence`. Any hazard that a stratum has `borrowed` then
comes last, with the causes in fixed proportion.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from survweight.base.tables import Block
from survweight.base.tags import saved
from survweight.learners.cox.columns import CoxColumns
from survweight.learners.cox.incidence import JointBaseline
from survweight.learners.cox.uncertainty import Uncertainty
from survweight.learners.linear.coefficients import Coefficients, LinearModel
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.logistic import logit
from survweight.survival.cox import LARGEST_LOG_HAZARD


@saved("cox-hazard")
@dataclass(frozen=True)
class CauseHazard:
    """The relative hazard of one cause, exp(x'b + offset - level).

    Attributes
    ----------
    cause
        As the data mark it.
    estimate
        b, with NaN for an aliased column.
    level
        The mean of x'b + offset in training, which is where the baseline hazard applies.
    covariance, valid
        Of b, finite throughout; and which coefficients have a standard error.
    ridge
        The penalty used.
    events
        How many it was fitted to.
    """

    cause: str
    estimate: Floats
    level: float
    covariance: Floats
    valid: Flags
    ridge: float
    events: int

    def relative(self, columns: CoxColumns, X: Floats) -> Floats:
        """Return the relative hazard of each row of a model matrix."""
        eta, offset = columns.covariates(X) @ np.nan_to_num(self.estimate), columns.offset(X)
        eta = eta - self.level if offset is None else eta + offset - self.level
        return np.exp(eta.clip(-LARGEST_LOG_HAZARD, LARGEST_LOG_HAZARD))


@saved("cox-model")
@dataclass(frozen=True, repr=False)
class CoxModel(LinearModel):
    """A fitted Cox model. It keeps no event times.

    Attributes
    ----------
    columns
        The terms and the strata.
    hazards, cause
        One for each cause in the data, and the position of this model's among them.
    taus, horizon
        Those of the whole fit, and the position of this model's among them.
    baseline
        This cause's cumulative baseline hazard by this horizon, in each stratum.
    joint
        All causes' baseline hazards if there are competing events, and otherwise None.
    robust, tuned
        Whether the covariance is a sandwich, and whether the ridge was chosen from the data.
    uncertainty
        What intervals need, or None if the fit has no standard errors.
    borrowed
        By stratum and cause, the hazard that is taken from other strata, if any is: see
        `borrowing`. It is part of `baseline`, but not of `joint`.
    """

    columns: CoxColumns
    hazards: tuple[CauseHazard, ...]
    cause: int
    taus: tuple[float, ...]
    horizon: int
    baseline: Floats
    joint: JointBaseline | None
    robust: bool
    tuned: bool
    uncertainty: Uncertainty | None = None
    borrowed: Floats | None = None

    @property
    def hazard(self) -> CauseHazard:
        """That of its own cause."""
        return self.hazards[self.cause]

    @property
    def holds_patient_data(self) -> bool:
        """Whether the baseline hazards of competing events give away linear predictors."""
        return self.joint is not None and self.joint.singles_out

    @property
    def coefficients(self) -> Coefficients:
        """The log hazard ratios."""
        hazard = self.hazard
        vcov = np.where(np.outer(hazard.valid, hazard.valid), hazard.covariance, np.nan)
        return Coefficients(self.columns.covariate_terms, hazard.estimate, vcov, ratio="hazard")

    def risk(self, X: Floats) -> Floats:
        """Return the risk for each row."""
        return self.risks([self], X)[:, 0]

    @classmethod
    def risks(cls, models: Sequence[Self], X: Floats) -> Floats:
        """Return a column of risks for each target of one fit."""
        first = models[0]
        return _risks(models, first._relative(X), first.columns.stratum(X))

    def log_odds(self, X: Floats) -> tuple[Floats, Floats]:
        """Return the log odds of each row's risk, and its standard error."""
        relative, stratum = self._relative(X), self.columns.stratum(X)
        risk = _risks([self], relative, stratum)[:, 0].clip(1e-300, 1 - 1e-16)
        se = np.full(len(X), np.nan)
        if self.uncertainty is not None:
            x = self.columns.covariates(X)
            se = self.uncertainty.standard_error(self.cause, x, relative, stratum)
            se[((self.baseline == 0) | self._borrows)[stratum]] = np.nan
        return logit(risk), se / (risk * (1 - risk))

    @property
    def _borrows(self) -> Flags:
        """Mark the strata that borrow some of this cause's hazard."""
        if self.borrowed is None:
            return np.zeros(len(self.baseline), bool)
        return self.borrowed[:, self.cause] > 0

    def _relative(self, X: Floats) -> Floats:
        return np.column_stack([hazard.relative(self.columns, X) for hazard in self.hazards])

    def describe(self) -> list[Block]:
        """Return the table of hazard ratios, and what they rest on."""
        hazard, strata = self.hazard, self._strata_name
        what = "Hazard ratios"
        if self.joint is not None:
            what = f"Cause-specific hazard ratios for cause {hazard.cause}"
        sentences = [f"{what}, from all follow-up ({hazard.events:,} events)."]
        if strata:
            sentences.append(f"Stratified by {strata} ({len(self.baseline):,} strata).")
        if self._borrows.any():
            sentences.append(self._borrowing)
        if self.robust:
            sentences.append("Standard errors are robust.")
        if hazard.ridge:
            sentences.append(
                f"Ridge penalty {hazard.ridge:.3g}: the coefficients are shrunk toward zero."
            )
        if self.joint is not None:
            sentences.append("The risk also depends on the hazards of the competing events.")
        if not len(hazard.estimate):
            return ["There is no covariate, and so no hazard ratio.", *sentences[1:]]
        return [self.coefficients.table(), " ".join(sentences)]

    @property
    def _strata_name(self) -> str:
        return " and ".join(name for term in self.columns.strata_terms for name in term.variables)

    @property
    def _borrowing(self) -> str:
        return (
            f"In {self._borrows.sum():,} of the strata, with no event or no follow-up to the "
            "horizon, the baseline hazard was completed in proportion to that of the others."
        )

    def method(self) -> str:
        """Describe the fit for a paper."""
        strata = self._strata_name
        sentences = [
            "The model was a Cox regression on all follow-up, with Efron's rule for ties"
            + (f", stratified by {strata}." if strata else ".")
        ]
        if self._borrows.any():
            sentences.append(self._borrowing)
        if self.joint is not None:
            sentences.append(
                f"One was fitted to the hazard of each of {len(self.hazards)} causes, and they "
                "were combined into absolute risks by the product-limit formula."
            )
        if self.hazard.ridge:
            sentences.append(
                f"It had a ridge penalty of {self.hazard.ridge:.3g} on the standardised "
                f"coefficients{', chosen by marginal likelihood' if self.tuned else ''}."
            )
        kind = "of the sandwich type" if self.robust else "from the information matrix"
        return " ".join([*sentences, f"Standard errors are {kind}."])


def _risks(models: Sequence[CoxModel], relative: Floats, stratum: Integers) -> Floats:
    """Return a column of risks for each model, given relative hazards by row and cause."""
    if models[0].joint is None:
        baselines = np.column_stack([model.baseline for model in models])
        return -np.expm1(-relative * baselines[stratum])
    own = models[0].joint.risks(relative, stratum)
    risks = own[:, [model.cause for model in models], [model.horizon for model in models]]
    for risk, model in zip(risks.T, models, strict=True):
        if model.borrowed is not None:
            hazards, free = relative * model.borrowed[stratum], 1 - own[..., model.horizon].sum(1)
            total = np.maximum(hazards.sum(axis=1), 1e-300)
            risk -= free.clip(0) * np.expm1(-total) * hazards[:, model.cause] / total
    return risks
