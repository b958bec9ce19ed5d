"""The working models of a sample, fitted when first needed, and the responses that they give."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from survweight.censoring.augmented import Augmented, OutcomeModel
from survweight.censoring.choice import WORKING_PERIODS, WORKING_TOLERANCE, fit_censoring
from survweight.censoring.covariates import RIDGE, Covariates
from survweight.censoring.models import CensoringModel, Diagnostics, EstimatedCensoring
from survweight.censoring.plan import CensoringPlan
from survweight.censoring.positivity import balance_note
from survweight.censoring.response import Response
from survweight.data.follow_up import Target
from survweight.data.sample import Sample
from survweight.errors import warn
from survweight.formula.design import Design, special_kind
from survweight.formula.formula import Formula, covariates_of
from survweight.numerics.arrays import Floats
from survweight.survival.cox import CoxLikelihood
from survweight.survival.hazard import Hazard

_MOST_SCORES = 24


@dataclass(eq=False)
class WorkingModels:
    """A censoring model and, if the outcome is augmented, an outcome model, both up to `horizon`.

    Attributes
    ----------
    formulas
        Of the models that are fitted or judged. Their terms join those of the censoring model in
        the outcome model.
    scores
        Predictions under judgement, which join them too.
    parent
        Working models of the same rows, whose censoring model this shares.
    """

    sample: Sample
    plan: CensoringPlan
    horizon: float | None
    formulas: list[Formula]
    scores: tuple[Floats, ...] = ()
    parent: "WorkingModels | None" = None
    _censoring: CensoringModel | None = field(default=None, init=False)
    _responses: dict[Target, Response] = field(default_factory=dict, init=False)

    def fit(self, built: tuple[Design, Floats] | None = None) -> CensoringModel:
        """Fit the censoring model now, and leave its warnings to the caller."""
        self._censoring = fit_censoring(self.sample, self.plan, self.horizon, built)
        return self._censoring

    @property
    def censoring(self) -> CensoringModel:
        """The censoring model."""
        if self.parent is not None:
            return self.parent.censoring
        if self._censoring is None:
            for note in self.fit().warnings(Target(self.horizon)):
                warn(note)
        assert self._censoring is not None
        return self._censoring

    def judging(self, scores: Iterable[Floats]) -> "WorkingModels":
        """Return those by which to judge some predictions, each a matrix of rows by targets."""
        return replace(self, scores=tuple(scores), parent=self.parent or self)

    def on(self, sample: Sample) -> "WorkingModels":
        """Return those of other rows, with the choice of censoring model kept."""
        return WorkingModels(sample, self.censoring.plan, self.horizon, self.formulas)

    def response(self, target: Target) -> Response:
        """Return what learners and statistics read for a target."""
        censoring, follow_up = self.censoring, self.sample.follow_up
        if self.parent is not None and not censoring.augments:
            return self.parent.response(target)
        if target not in self._responses:
            if (
                isinstance(censoring, EstimatedCensoring)
                and censoring.augments
                and follow_up.event(target).any()
                and follow_up.unknown(target.tau).any()
            ):
                response: Response = Augmented.of(
                    follow_up, target, censoring.hazard, self.outcome, reused=bool(self.scores)
                )
            else:
                response = censoring.weights(target)
            self._responses[target] = response
        return self._responses[target]

    def release(self) -> None:
        """Forget the augmented outcomes of a finished fit. Its predictions are judged by others."""
        self._responses = {key: one for key, one in self._responses.items() if not one.is_augmented}
        vars(self).pop("outcome", None)

    def diagnostics(self, target: Target) -> Diagnostics:
        """Return the record of the censoring model."""
        censoring, remarks = self.censoring, ""
        if censoring.kind in ("kaplan-meier", "supplied") and not (
            censoring.augments or self.plan.tested
        ):
            names = dict.fromkeys(name for formula in self.formulas for name in formula.predictors)
            remarks = balance_note(self.response(target), self.sample.frame, names)
        return censoring.diagnostics(target, (remarks,) if remarks else ())

    @cached_property
    def _covariates(self) -> Covariates:
        if self.parent is not None:
            return self.parent._covariates
        censoring = self.censoring
        assert isinstance(censoring, EstimatedCensoring)
        formula, own = covariates_of([censoring.plan.formula, *self.formulas]), censoring.covariates
        if own is not None and own.design.formula.terms == formula.terms:
            return own
        terms = [term for term in formula.terms if not any(map(special_kind, term))]
        frame = self.sample.frame
        return Covariates.learn(formula.with_terms(terms), frame, True, None).held(frame)

    @cached_property
    def outcome(self) -> OutcomeModel:
        """A Cox model for each cause, within the strata of the censoring model."""
        censoring, follow_up = self.censoring, self.sample.follow_up
        assert isinstance(censoring, EstimatedCensoring)
        X = (
            self._covariates.with_scores(_joined(self.scores))
            if self.scores
            else self._covariates.X
        )
        ended, line, hazards = follow_up.ended_by(self.horizon), censoring.hazard.timeline, {}
        for code in range(1, len(follow_up.causes) + 1):
            failed = ended & (follow_up.status == code)
            if failed.any():
                hazard = Hazard.kaplan_meier(line, failed, follow_up.case_weights, WORKING_PERIODS)
                if X.shape[1]:
                    hazard = CoxLikelihood(hazard, X, RIDGE).maximise(WORKING_TOLERANCE)[0]
                hazards[code] = hazard
        return OutcomeModel(hazards)


def _joined(scores: Iterable[Floats]) -> Floats:
    """Put scores side by side. Of very many, as in tuning, an even spread stands for all."""
    matrix = np.hstack(list(scores), dtype=float)
    return np.ascontiguousarray(matrix[:, :: -(-matrix.shape[1] // _MOST_SCORES)])
