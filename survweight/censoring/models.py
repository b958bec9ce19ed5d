"""Models of G(t | x), the chance of being uncensored, fitted once up to the last horizon."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from survweight.base.tags import saved
from survweight.censoring import positivity
from survweight.censoring.augmented import rests_on_outcome_model, weight_bound
from survweight.censoring.covariates import Covariates
from survweight.censoring.plan import CensoringPlan
from survweight.censoring.response import Response, Weighted
from survweight.data.follow_up import AT_TAU, Target
from survweight.data.sample import Sample
from survweight.errors import NotAvailableError
from survweight.formula.frame import Frame
from survweight.numerics.arrays import Floats, weight_worth
from survweight.survival.hazard import Hazard

CensoringKind: TypeAlias = Literal["none", "supplied", "kaplan-meier", "cox"]


@saved("diagnostics")
@dataclass(frozen=True)
class Diagnostics:
    """The record of a censoring model at one target.

    Attributes
    ----------
    formula, description, kind
        The model as a value of ``censoring=``, in words, and by type.
    pvalue
        Of the test that chose it, under "auto".
    largest_weight, effective_n
        How uneven the weights are, after any bound.
    bound
        B, if the outcome was augmented; infinite under Kaplan-Meier.
    modelled_share, modelled_because
        The share of subjects whose risk rests mainly on the outcome model, and the variable that
        keeps them from reaching tau.
    """

    formula: str
    description: str
    pvalue: float | None
    largest_weight: float
    effective_n: float
    notes: tuple[str, ...]
    kind: CensoringKind
    bound: float | None = None
    modelled_share: float = 0.0
    modelled_because: str = ""

    @property
    def augmented(self) -> bool:
        """Whether the outcome was augmented."""
        return self.bound is not None

    def lines(self) -> list[str]:
        """Describe it."""
        lines = [f"Censoring: {self.description}"]
        if self.bound is None:
            uneven = f"largest {self.largest_weight:.2f}, effective n = {self.effective_n:,.0f}"
            return [*lines, f"Weights: {uneven}"]
        limit = (
            "unbounded weights" if np.isinf(self.bound) else f"weights of at most {self.bound:.3g}"
        )
        lines.append(
            "Outcome: augmented (doubly robust), so censored subjects count for as long as they "
            f"were followed; {limit}"
        )
        if not self.modelled_share:
            return [*lines, "Nobody's risk rests mainly on the outcome model"]
        share = f"{self.modelled_share:.1%}" if self.modelled_share >= 0.001 else "Under 0.1%"
        return [
            *lines,
            f"{share} of subjects had little chance of being followed to tau, mainly because of "
            f"{self.modelled_because}, so their risk rests mainly on a Cox model of the outcome",
        ]


@dataclass(frozen=True, eq=False)
class CensoringModel:
    """The model for follow-up in which nobody is censored before the horizon.

    Attributes
    ----------
    plan
        What the user's plan came to, with any choice made.
    pvalue
        Of the test that chose it.
    """

    sample: Sample
    plan: CensoringPlan
    description: str = "none before tau"
    pvalue: float | None = None

    @property
    def kind(self) -> CensoringKind:
        """Its type."""
        return "none"

    @property
    def augments(self) -> bool:
        """Whether the outcome is to be augmented."""
        return False

    def uncensored(self, frame: Frame, times: Floats) -> Floats:
        """Return G(t- | x), for any complete rows by any times up to the horizon."""
        return np.ones((len(frame), len(times)))

    def weights(self, target: Target) -> Response:
        """Return the inverse probability weights."""
        return Response.from_probabilities(self.sample.follow_up, target)

    def warnings(self, target: Target) -> tuple[str, ...]:
        """Return what the user must be told at once."""
        return ()

    def diagnostics(self, target: Target, remarks: tuple[str, ...] = ()) -> Diagnostics:
        """Return its record, with any further notes."""
        response = self.weights(target)
        uneven = float(response.ipc.max()), response.w.sum() * weight_worth(response.w)
        notes = (*self.warnings(target), *remarks)
        return Diagnostics(self.plan.text, self.description, self.pvalue, *uneven, notes, self.kind)


@dataclass(frozen=True, eq=False, kw_only=True)
class SuppliedCensoring(CensoringModel):
    """The user's own G(min(V, tau)-) for each row."""

    probabilities: Floats

    @property
    def kind(self) -> CensoringKind:
        """Its type."""
        return "supplied"

    def uncensored(self, frame: Frame, times: Floats) -> Floats:
        """Refuse."""
        raise NotAvailableError("Supplied probabilities hold for one time in each training row.")

    def weights(self, target: Target) -> Response:
        """Return their inverses."""
        return Response.from_probabilities(self.sample.follow_up, target, self.probabilities)


@dataclass(frozen=True, eq=False, kw_only=True)
class EstimatedCensoring(CensoringModel):
    """Kaplan-Meier or a Cox model, perhaps in strata. `covariates` are None for one curve."""

    hazard: Hazard
    covariates: Covariates | None = None
    notes: tuple[str, ...] = ()

    @property
    def kind(self) -> CensoringKind:
        """Its type."""
        return "cox" if self.hazard.is_cox else "kaplan-meier"

    @property
    def augments(self) -> bool:
        """Whether the outcome is to be augmented."""
        return self.plan.insists_on_augmenting or (self.hazard.is_cox and bool(self.plan.augment))

    def uncensored(self, frame: Frame, times: Floats) -> Floats:
        """Return G(t- | x), for any complete rows by any times up to the horizon."""
        if self.sample.follow_up.strata is not None:
            raise NotAvailableError("Each landmark has its own censoring curve.")
        hazard, line = self.hazard, self.hazard.timeline
        drops = [hazard.total_drop[line.last_step(line.time < t * (1 - AT_TAU))] for t in times]
        stratum, relative = np.zeros(len(frame), int), np.ones(len(frame))
        if self.covariates is not None:
            X, strata = self.covariates.replay(frame)
            relative = np.exp(X @ hazard.coef)
            if strata is not None and self.covariates.strata is not None:
                stratum = strata.relabelled(self.covariates.strata.levels).codes
        curves = np.exp(-np.transpose(drops)[stratum] * relative[:, None])
        return np.where(stratum[:, None] < 0, np.nan, curves)

    def weights(self, target: Target) -> Response:
        """Return the inverse probability weights."""
        return Weighted.of(self.sample.follow_up, target, self.hazard)

    def warnings(self, target: Target) -> tuple[str, ...]:
        """Return the ways in which plain weights fail these data."""
        if self.augments:
            return ()
        notes = [positivity.reach_note(self.sample.follow_up, target, self.hazard, self.covariates)]
        if self.hazard.is_cox and self.covariates is not None:
            names = self.covariates.design.formula.predictors
            notes.append(positivity.balance_note(self.weights(target), self.sample.frame, names))
        return tuple(filter(None, [*self.notes, *notes]))

    def diagnostics(self, target: Target, remarks: tuple[str, ...] = ()) -> Diagnostics:
        """Return its record, with any further notes."""
        if not self.augments:
            return super().diagnostics(target, remarks)
        follow_up = self.sample.follow_up
        bound = weight_bound(follow_up, target, self.hazard)
        modelled = rests_on_outcome_model(follow_up, target, self.hazard)
        because = (
            positivity.at_fault(self.hazard, modelled, self.covariates) if modelled.any() else ""
        )
        return Diagnostics(
            self.plan.text,
            self.description,
            self.pvalue,
            min(float(self.weights(target).ipc.max()), bound),
            len(follow_up) * weight_worth(follow_up.weights),
            remarks,
            self.kind,
            bound,
            float(modelled @ follow_up.weights / len(follow_up)),
            because,
        )
