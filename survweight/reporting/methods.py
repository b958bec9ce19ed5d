"""Paragraphs for a paper's methods, which state what was really done."""

import datetime
import platform
from importlib import metadata
from typing import Any

import numpy as np

from survweight.base.tables import p_phrase
from survweight.censoring.choice import TEST_LEVEL
from survweight.censoring.models import Diagnostics
from survweight.censoring.response import STRATEGIES
from survweight.errors import listing
from survweight.model.fit import Fit, inside
from survweight.model.pooled import imputations
from survweight.model.summaries.by_target import each_result
from survweight.model.summaries.summary import parts_of
from survweight.reporting.cohorts import Cohort
from survweight.reporting.disclosure import Disclosure
from survweight.workflow.recalibration import recalibration_of
from survweight.workflow.validation import Validation

_LIBRARIES = ("survweight", "numpy", "scipy", "pandas", "patsy", "statsmodels", "numba")


def model_methods(fit: Fit, cohort: Cohort, disclosure: Disclosure) -> list[str]:
    """Describe how a model was developed on its own `cohort`."""
    fitted, counts, count = inside(fit), cohort.last.counts, disclosure.count
    question, recipes = fitted.question, fitted.procedure.recipes
    unit = "rows" if question.landmarks else "subjects"
    step = recalibration_of(fitted.procedure)
    verb = "recalibrated an existing model of" if step and step.local else "modelled"
    data = [
        f"We {verb} the {question.phrase}, with the formula {fit.formula}, in {counts.n:,} {unit}"
    ]
    data[0] += "." if question.axes else f" with {count(counts.events)} events."
    if question.landmarks:
        data.append(
            f"The landmarks were {listing((f'{t:g}' for t in question.landmarks), 100)}. Each "
            "subject gave a row at every landmark at which they were at risk, with their latest "
            "measurements, and time restarted there. One model was fitted to all those rows."
        )
    if counts.dropped.rows:
        reasons = "; ".join(f"{count(n)} {why}" for why, n in counts.dropped.reasons.items())
        data.append(f"A further {count(counts.dropped.rows)} were excluded ({reasons}).")
    data += _sampling(cohort)

    from_times, censoring = all(recipe.learner.models_times for recipe in recipes), []
    if counts.competing and not from_times:
        censoring.append("Those with competing events counted as known non-events.")
    if counts.unknown:
        unknown = count(counts.unknown, counts.n)
        censoring.append(f"Status at the {_horizon(cohort)} was unknown for {unknown}.")
        strategies = dict.fromkeys(recipe.strategy for recipe in recipes)
        if from_times:
            censoring += ["The model learned from the follow-up times themselves."]
            censoring += _censoring(cohort, "To judge its risks")
        elif list(strategies) == ["ipcw"]:
            censoring += _censoring(cohort, "To allow for that")
        else:
            trained = " and ".join(STRATEGIES[strategy] for strategy in strategies)
            censoring += [f"The model was trained with {trained}."]
            censoring += _censoring(cohort, "To judge its risks")
        if cohort.last.diagnostics.augmented and any(r.learner.needs_labels for r in recipes):
            censoring.append(
                "A learner that needs two classes got a blend of weights and imputation."
            )

    each = [fitted.risk_model.at(j).method() for j in range(len(question.targets))]
    if len(set(each)) == 1:
        model = [each[0]]
    else:
        shown = zip(question.each(), each, strict=True)
        model = [
            f"For the {q.phrase}: {text}" for q, text in shown if q.horizon == question.horizon
        ]
        model += ["Settings differed at earlier horizons."] * (len(question.taus) > 1)
    if len(question.targets) > 1 and not from_times:
        model.append(
            "Each subject's risks were projected onto curves that never fall with time, and that "
            "add up to at most 1 over causes."
        )
    model.append(fitted.procedure.method())
    paragraphs = (data, _imputation(fit), censoring, model)
    return [" ".join(filter(None, own)) for own in paragraphs if any(own)]


def _imputation(fit: Fit) -> list[str]:
    fitted = inside(fit)
    imputer = fitted.source.imputation if fitted.has_rows else None
    if imputer is None:
        if (count := len(imputations(fitted.risk_model))) == 1:
            return []
        return [
            f"Missing values had been imputed {count} times. The fit does not record by what "
            "method, which the authors must describe."
        ]
    cycles = (
        f"{imputer.cycles} cycles" if imputer.cycles else "one pass, as the gaps needed no more"
    )
    outcome = "and the outcome" if imputer.uses_outcome else "but not the outcome"
    if imputer.uses_outcome and fitted.question.horizon is not None:
        outcome += ", as an indicator and the cumulative hazard of each status"
    outcome += ", and allowed for the sampling weights" if imputer.weights is not None else ""
    outcome += ", and allowed for the clusters" if imputer.clustered else ""
    return [
        f"Missing predictors were imputed {imputer.m} times, by chained equations with predictive "
        f"mean matching ({imputer.donors} donors; {cycles}; seed {imputer.seed}). The imputation "
        f"used {listing(imputer.original.columns, 100)} {outcome}."
    ]


def validation_methods(validation: Any, fit: Fit) -> str:
    """Describe a result of `validate` or `cross_validate`."""
    first, step = each_result(validation)[0], recalibration_of(inside(fit).procedure)
    how = f"was by {first.method}" if isinstance(first, Validation) else f"used {first.basis}"
    again = "The model was fitted afresh each time"
    if step is not None and step.local:
        again = "Only the recalibration was fitted afresh each time"
    elif step is not None:
        again += ", but with the same shrinkage"
    imputed = ", after imputing again" if _imputation(fit) else ""
    return (
        f"Internal validation {how}. {again}{imputed}. The choice of censoring model, and choices "
        "that the analyst made by looking at the data, were not repeated."
    )


def evaluation_methods(cohort: Cohort, disclosure: Disclosure, with_censoring: bool) -> str:
    """Describe how predictions were judged, and if asked, how that cohort's censoring was met."""
    summary = cohort.last
    counts, basis = summary.counts, parts_of(summary).findings.basis
    size = f"{disclosure.count(counts.n)} {'rows' if cohort.question.landmarks else 'subjects'}"
    size += "" if cohort.question.axes else f", {disclosure.count(counts.events)} events"
    sentences = [
        f"Performance was measured on {summary.basis} ({size})"
        + ("." if basis.held_out else ", and so is optimistic.")
    ]
    if with_censoring and cohort.is_filled and basis.rows != "training":
        averaged = len(parts_of(summary).findings.sets) == 1
        sentences.append(
            "Their gaps were filled without their outcomes, and each subject was given the mean "
            "risk over the fills."
            if averaged
            else "Their statistics were pooled over the imputations by Rubin's rules."
        )
    if counts.unknown:
        sentences.append(
            "Harrell's C used all follow-up. The other statistics refer to the horizon, and allow "
            "for censoring."
        )
        sentences += _censoring(cohort, "To do so") if with_censoring else []
        if summary.diagnostics.formula == "~ 1" and not summary.diagnostics.augmented:
            estimator = "Aalen-Johansen" if counts.competing else "Kaplan-Meier"
            sentences.append(f"Observed risks in groups are {estimator} estimates.")
    sentences += _sampling(cohort) if with_censoring else []
    for test in (summary.hosmer_lemeshow, summary.k_calibration):
        how = f"{len(test.cuts) + 1} quantile groups"
        if test is summary.k_calibration:
            how = f"strata cut at {', '.join(f'{100 * cut:.3g}%' for cut in test.cuts)}"
        if not test.reason and not cohort.question.axes:
            sentences.append(f"{test.name} used {how}, on {test.df:g} df.")
    sentences.append(
        "Intervals are 95% Wald intervals from influence functions, with the predictions taken as "
        "fixed."
    )
    return " ".join(sentences)


def software() -> str:
    """Name the versions that were used."""
    versions = {n: metadata.version(n) for n in _LIBRARIES} | {"Python": platform.python_version()}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"This report was written on {datetime.date.today()} with {listed}."


def _horizon(cohort: Cohort) -> str:
    return "last horizon" if len(cohort.question.taus) > 1 else "horizon"


def _censoring(cohort: Cohort, purpose: str) -> list[str]:
    found: Diagnostics = cohort.last.diagnostics
    formula = found.formula
    if found.kind == "supplied":
        source = "were supplied by the analyst, and taken as known"
    elif found.kind == "cox":
        source = f"came from a Cox model ({formula}) of censoring before the {_horizon(cohort)}"
    else:
        source = "came from a Kaplan-Meier estimate" + (f" ({formula})" if formula != "~ 1" else "")
    source += ", within each landmark" if cohort.question.landmarks else ""
    chances, test = f"The probabilities of remaining uncensored {source}.", []
    if found.pvalue is not None:
        finding = "showed" if found.pvalue < TEST_LEVEL else "did not show"
        test.append(
            f"At the {TEST_LEVEL:.0%} level, a score test {finding} that censoring depended on "
            f"the predictors ({p_phrase(found.pvalue)})."
        )
    if found.bound is None:
        allowed = (
            ", and standard errors allow for their estimation" if found.kind != "supplied" else ""
        )
        return [
            f"{purpose}, we used inverse probability of censoring weights (Vock et al. 2016).",
            *test,
            chances,
            f"The weights were not capped. The largest was {found.largest_weight:.2f}{allowed}.",
        ]
    bound = "not bounded" if np.isinf(found.bound) else f"bounded at {found.bound:.3g}"
    share = f"{found.modelled_share:.1%}" if found.modelled_share >= 0.001 else "under 0.1%"
    rests = (
        f"For {share} of the subjects, who had little chance of being followed so long (mainly "
        f"because of {found.modelled_because}), the risk rests mainly on that outcome model."
        if found.modelled_share
        else "Nobody's risk rests mainly on that outcome model."
    )
    return [
        f"{purpose}, we used a doubly robust, augmented outcome (Rubin and van der Laan 2007), in "
        "which censored subjects count for as long as they were followed.",
        *test,
        chances,
        f"Their inverses were {bound}, and a working Cox model of the outcome supplied the rest.",
        rests,
        "Standard errors allow for both working models.",
    ]


def _sampling(cohort: Cohort) -> list[str]:
    counts, question = cohort.last.counts, cohort.question
    units = "subjects" if question.landmarks and not question.cluster else "clusters"
    weighted = ["Sampling weights were applied throughout."] * counts.weighted
    clustered = [f"Standard errors allow for the rows being from {counts.clusters:,} {units}."]
    return weighted + clustered * bool(counts.clusters)
