"""From a plan to a censoring model, by a test of whether censoring depends on the predictors.

The test is the Cox score test (Cox, J R Stat Soc B 1972, 34:187), robust if rows are weighted or
clustered. Two additions are our own. A term can hide among many idle ones, so each is also tested
alone, with Bonferroni's correction. And a level with few censorings has a score that is far from
normal, so the ridge is added to the variance V: U' inverse(V + ridge) U is then referred to the
scaled chi-squared distribution with its mean and variance (Satterthwaite, Biometrics 1946, 2:110).
"""

from dataclasses import replace

import numpy as np
import scipy

from survweight.base.tables import p_phrase
from survweight.censoring.covariates import RIDGE, Covariates
from survweight.censoring.models import CensoringModel, EstimatedCensoring, SuppliedCensoring
from survweight.censoring.plan import CensoringPlan
from survweight.censoring.positivity import check_strata
from survweight.data.follow_up import FollowUp
from survweight.data.question import LANDMARK
from survweight.data.sample import Sample
from survweight.errors import CensoringError, DataError, SurvweightError
from survweight.formula.design import Design
from survweight.formula.functions import strata
from survweight.formula.values import as_factor, as_numbers
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import independent_columns, inverse_symmetric, solve_symmetric
from survweight.survival.cox import CoxLikelihood
from survweight.survival.hazard import Hazard
from survweight.survival.timeline import Timeline

TEST_LEVEL = 0.01
WORKING_PERIODS = 1_024  # of time, in a stratum; a working model need not be exact
WORKING_TOLERANCE = 0.03  # of the last Newton step, whose error is about its square

_CENSORINGS_TO_TEST, _CENSORINGS_TO_FIT = 5, 2  # without the ridge, for each coefficient


def fit_censoring(
    sample: Sample, plan: CensoringPlan, tau: float | None, built: tuple[Design, Floats] | None
) -> CensoringModel:
    """Carry out a plan up to tau. `built` is a design and its matrix, reused if they fit."""
    follow_up = sample.follow_up
    follow_up.check_horizon(tau)
    if plan.column is not None:
        source = "" if plan.column.startswith("(") else f" in {plan.column}"
        description = f"probabilities supplied{source}, taken as known"
        given = _probabilities(sample, plan.column, tau)
        return SuppliedCensoring(sample, plan, description, probabilities=given)
    if tau is None or not follow_up.unknown(tau).any():
        return CensoringModel(sample, plan.resolved() if plan.tested else plan)
    if not plan.tested and plan.formula.factors:
        covariates = Covariates.learn(plan.formula, sample.frame, bool(plan.augment), built)
        return _as_given(sample, plan, tau, covariates)
    baseline = _kaplan_meier(sample, tau, None)
    marginal = EstimatedCensoring(sample, plan.resolved(), "Kaplan-Meier", hazard=baseline)
    if not plan.formula.factors:
        return marginal
    try:
        covariates = Covariates.learn(plan.formula, sample.frame, bool(plan.augment), built)
        _check_censorings(baseline, covariates, plan, _CENSORINGS_TO_TEST)
    except SurvweightError as error:
        why = f"Kaplan-Meier; dependence on the predictors not tested: {error}"
        return replace(marginal, description=why.rstrip("."))
    pvalue = dependence_pvalue(_likelihood(baseline, covariates, plan), covariates, follow_up)
    if pvalue >= TEST_LEVEL:
        why = f"Kaplan-Meier; dependence on the predictors not shown at 1% ({p_phrase(pvalue)})"
        return replace(marginal, description=why, pvalue=pvalue)
    why = f"Cox model {plan.formula.text}; dependence shown by a score test ({p_phrase(pvalue)})"
    model = EstimatedCensoring(sample, plan.resolved(plan.formula), why, pvalue, hazard=baseline)
    try:
        return _with_cox(model, covariates)
    except CensoringError as error:  # only under augment=False, which has no ridge
        why = "Kaplan-Meier, as the Cox model for censoring failed"
        note = f"{error} Kaplan-Meier weights were used, and may be biased."
        return replace(marginal, description=why, pvalue=pvalue, notes=(note,))


def _as_given(
    sample: Sample, plan: CensoringPlan, tau: float, covariates: Covariates
) -> CensoringModel:
    baseline = _kaplan_meier(sample, tau, covariates)
    description = f"{'Cox model' if covariates.terms else 'Kaplan-Meier'} {plan.formula.text}"
    try:
        _check_censorings(baseline, covariates, plan, _CENSORINGS_TO_FIT)
    except CensoringError as error:
        raise _cannot_fit(plan, str(error)) from None
    return _with_cox(EstimatedCensoring(sample, plan, description, hazard=baseline), covariates)


def _kaplan_meier(sample: Sample, tau: float, covariates: Covariates | None) -> Hazard:
    """Estimate G within each landmark, and within the strata of the formula."""
    follow_up, parts = sample.follow_up, {}
    if follow_up.strata is not None:
        parts[LANDMARK] = as_factor(sample.frame.columns[LANDMARK])
    if covariates is not None and covariates.strata is not None:
        parts[covariates.strata_name] = covariates.strata
    combined = strata(*parts.values()) if len(parts) > 1 else next(iter(parts.values()), None)
    line = Timeline.of(follow_up, tau).stratified(None if combined is None else combined.codes)
    hazard = Hazard.kaplan_meier(line, follow_up.unknown(tau), follow_up.case_weights)
    if combined is not None:
        check_strata(hazard, tau, " and ".join(parts), combined.levels)
    return hazard


def _check_censorings(
    baseline: Hazard, covariates: Covariates, plan: CensoringPlan, per_column: int
) -> None:
    censorings, columns = int(baseline.failed.sum()), covariates.X.shape[1]
    least = per_column * columns if not plan.augment else per_column if plan.tested else 0
    if censorings < least:
        raise CensoringError(
            f"{censorings:,} censoring(s) before tau are too few for {columns:,} coefficient(s)"
        )


def _likelihood(baseline: Hazard, covariates: Covariates, plan: CensoringPlan) -> CoxLikelihood:
    return CoxLikelihood(
        baseline.for_columns(covariates.X), covariates.X, RIDGE if plan.augment else 0
    )


def _with_cox(model: EstimatedCensoring, covariates: Covariates) -> CensoringModel:
    """Add covariates to a Kaplan-Meier model."""
    covariates, baseline = covariates.held(model.sample.frame), model.hazard
    model = replace(model, covariates=covariates)
    if not covariates.X.shape[1]:
        return model
    if model.plan.augment:
        line = baseline.timeline.coarsened(model.sample.follow_up, WORKING_PERIODS)
        baseline = Hazard.kaplan_meier(line, baseline.failed, baseline.weights)
        likelihood = _likelihood(baseline, covariates, model.plan)
        return replace(model, hazard=likelihood.maximise(WORKING_TOLERANCE)[0])
    hazard, ascent = _likelihood(baseline, covariates, model.plan).maximise()
    if not (ascent.converged or ascent.unbounded):
        raise _cannot_fit(model.plan, "its Cox fit did not converge")
    log_weights = hazard.expected()[~hazard.failed]
    if log_weights.max() > np.log(10 * len(hazard.failed)):
        weight = np.exp(min(log_weights.max(), 700))
        raise _cannot_fit(
            model.plan,
            f"it gives one subject a weight of {weight:.3g}, far more than all subjects together "
            "should have",
        )
    return replace(model, hazard=hazard)


def _cannot_fit(plan: CensoringPlan, why: str) -> CensoringError:
    return CensoringError(
        f"The censoring model {plan.formula.text} cannot be fitted: {why}. Use fewer terms, or an "
        "augmented outcome, as the model functions do by default."
    )


def dependence_pvalue(
    likelihood: CoxLikelihood, covariates: Covariates, follow_up: FollowUp
) -> float:
    """Test that no term affects censoring. Without a ridge, this is the plain score test."""
    point, kept = likelihood.null
    variance = point.information
    if follow_up.clusters is not None or follow_up.case_weights is not None:
        variance = likelihood.score_variance(follow_up.clusters) * np.outer(kept, kept)
    overall = _score_pvalue(point.score, variance, likelihood.ridge)
    if not likelihood.ridge or len(covariates.terms) < 2:
        return overall
    alone = min(
        _score_pvalue(point.score[term.columns], variance[term.columns, term.columns], RIDGE)
        for term in covariates.terms
    )
    return min(2 * overall, 2 * len(covariates.terms) * alone, 1.0)


def _score_pvalue(score: Floats, variance: Floats, ridge: float) -> float:
    if ridge:
        inverse = inverse_symmetric(variance + ridge * np.eye(len(score)))
        shares, statistic = np.eye(len(score)) - ridge * inverse, score @ inverse @ score
    else:
        kept = independent_columns(variance, 1e-9)
        shares = np.eye(kept.sum())
        statistic = score[kept] @ solve_symmetric(variance[np.ix_(kept, kept)], score[kept])
    if shares.trace() < 1e-9:
        return 1.0
    scale = np.vdot(shares, shares) / shares.trace()
    return float(scipy.special.chdtrc(shares.trace() / scale, statistic / scale))


def _probabilities(sample: Sample, name: str, tau: float | None) -> Floats:
    values = as_numbers(sample.frame.columns[name], name)
    bad = np.flatnonzero(~((values > 0) & (values <= 1) | sample.follow_up.unknown(tau)))
    if len(bad):
        raise DataError(
            f"{name} is {values[bad[0]]:g} in {sample.frame.row_name(bad[0])}, but must be above "
            "0 and at most 1: the probability of staying uncensored until min(time, tau), and "
            "not its inverse."
        )
    return values
