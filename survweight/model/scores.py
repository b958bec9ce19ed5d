"""Weights, pseudo-outcomes and the assessment of a risk score, with no model to fit."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from survweight.censoring.plan import CensoringPlan
from survweight.censoring.response import Response
from survweight.censoring.working import WorkingModels
from survweight.data.question import Question
from survweight.data.source import Data, Source
from survweight.errors import DataError, FormulaError, SettingError
from survweight.formula.design import Design, special_kind
from survweight.formula.formula import Formula, callers_scope, covariates_of
from survweight.formula.frame import Frame
from survweight.formula.values import LOGICAL
from survweight.metrics.evaluation import Grouping
from survweight.model.arguments import read_call, read_samples
from survweight.model.summaries.by_target import joined
from survweight.model.summaries.curves import summarise
from survweight.model.summaries.imputed import as_in_use
from survweight.model.summaries.predictions import NEW_DATA, Predictions
from survweight.model.summaries.printing import Caption
from survweight.model.summaries.subgroups import by_subgroup
from survweight.numerics.arrays import Floats


def ipc_weights(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    cause: Any = None,
    weights: Any = None,
) -> Any:
    """Compute inverse probability of censoring weights.

    Parameters
    ----------
    formula : str
        ``Surv(time, event)`` on the left, and the censoring model on the right: ``1`` for
        Kaplan-Meier, ``strata(site)``, or covariates for a Cox model.
    data : DataFrame, optional
        Without it, variables come from the calling code.
    tau : float or Timedelta
        The horizon.
    cause : int or str, optional
        The status of interest, when others are competing events.
    weights : str or array, optional
        Sampling weights, used to estimate the censoring model. The result is not multiplied
        by them.

    Returns
    -------
    Series
        On the index of `data`: 0 where status at tau is unknown, NaN for an incomplete row.
        With a list for `tau` or `cause`, a DataFrame with a column for each.

    Examples
    --------
    >>> import survweight as sw
    >>> data = {"time": [1, 2, 2, 3, 4], "event": [1, 1, 0, 1, 1]}
    >>> sw.ipc_weights("Surv(time, event) ~ 1", data, tau=2.5).round(9).tolist()
    [1.0, 1.0, 0.0, 1.5, 1.5]
    """
    scope = callers_scope()
    source = Source.gather(data, formula, None, scope)
    bound, question, _ = read_call(formula, source, scope, tau=tau, cause=cause, weights=weights)
    plan = replace(CensoringPlan.of(bound), augment=False)
    return _for_each_row(source, bound, question, plan, "weight", lambda response: response.ipc)


def pseudo_outcomes(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    cause: Any = None,
    censoring: Any = "auto",
    weights: Any = None,
) -> Any:
    """Compute the augmented outcome: a number for every subject whose mean is the risk by `tau`.

    It stands in for the event indicator in any regression, with a weight of 1 for censored
    subjects too. Values below 0 and above 1 are to be expected. With no covariates they equal the
    pseudo-values of R's ``survival::pseudo``.

    Parameters
    ----------
    formula : str
        ``Surv(time, event)`` on the left, and the outcome model on the right. Both working models
        are fitted within any ``strata()``.
    data, tau, cause, censoring, weights
        As in `ipcw_glm`.

    Returns
    -------
    Series
        On the index of `data`, NaN for an incomplete row. With a list for `tau` or `cause`, a
        DataFrame with a column for each.

    Examples
    --------
    >>> import survweight as sw
    >>> data = {"time": [1, 2, 2, 3, 4, 5, 6, 7], "event": [1, 0, 1, 0, 1, 0, 1, 0]}
    >>> sw.pseudo_outcomes("Surv(time, event) ~ 1", data, tau=5.5).round(9).tolist()
    [1.0, 0.25, 1.0, 0.25, 1.375, -0.125, -0.125, -0.125]
    """
    scope = callers_scope()
    source = Source.gather(data, formula, censoring, scope)
    bound, question, plan = read_call(
        formula,
        source,
        scope,
        tau=tau,
        cause=cause,
        weights=weights,
        censoring=censoring,
        augment=True,
    )
    strata = [term for term in bound.terms if "strata" in map(special_kind, term)]
    if strata:  # a test would say nothing of strata, so a stratified model is taken as it is
        merged = covariates_of([plan.formula, bound.with_terms(strata)])
        plan = plan.resolved(merged)
    return _for_each_row(
        source, bound, question, plan, "pseudo_outcome", lambda response: response.y
    )


def _for_each_row(
    source: Source,
    formula: Formula,
    question: Question,
    plan: CensoringPlan,
    name: str,
    part: Callable[[Response], Floats],
) -> Any:
    """Return a part of each target's response, on the index of the data."""
    if len(source.frames) > 1:
        raise DataError("This function takes one data frame. Call it on each imputation.")
    (sample,) = read_samples(source, [formula], question, plan)
    working, frame, series = (
        WorkingModels(sample, plan, question.horizon, [formula]),
        sample.frame,
        [],
    )
    for target in question.targets:
        sample.follow_up.check_learnable(target)
        values = np.full(len(frame.index), np.nan)
        values[frame.rows] = part(working.response(target))
        series.append(pd.Series(values, frame.index, name=name))
    return joined(question, series)


def assess(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | str = "auto",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    by: Any = None,
    cuts: Any = None,
    groups: int = 10,
    df: int | str | None = None,
) -> Any:
    """Judge a risk score from anywhere.

    Parameters
    ----------
    formula : str
        The outcome on the left and the score on the right, larger for a higher risk. A score
        outside [0, 1] gets only C and the AUC; for a percentage write ``I(score / 100)``. With a
        list for `tau` or `cause`, give a score for each: cause by cause, and by rising horizon.
    data, tau, censoring, augment, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`. "auto" tests whether censoring depends on the score.
    by, cuts, groups, df
        As in `Fit.summary`.

    Returns
    -------
    Summary, or CurveSummary if `tau` or `cause` is a list; Subgroups with `by`

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(20_000)
    >>> summary = sw.assess("Surv(time, event) ~ true_risk", cohort, tau=5)
    >>> summary.observed_expected.lower < 1 < summary.observed_expected.upper
    True
    """
    grouping, scope = Grouping.checked(cuts, groups, df), callers_scope()
    source = Source.gather(data, formula, censoring, scope)
    shared = {"tau": tau, "cause": cause, "weights": weights, "cluster": cluster}
    shared |= {"id": id, "landmarks": landmarks, "censoring": censoring, "augment": augment}
    bound, question, plan = read_call(formula, source, scope, **shared)
    check_rising(tau, question)
    sets = []
    for sample in read_samples(source, [bound], question, plan):
        scores = read_scores(bound, sample.frame, len(question.targets))
        working = WorkingModels(sample, plan, question.horizon, [bound])
        sets.append(Predictions(scores, question.targets, working, NEW_DATA))
    sets = [part.judged_alone() for part in as_in_use(source, [bound], [sets])[0]]
    whole = summarise(Caption("Risk score", (f"Formula: {bound.text}",)), question, sets, grouping)
    return by_subgroup(whole, source, by)


def check_rising(tau: Any, question: Question) -> None:
    """Require horizons in the order in which their scores will be read."""
    if "tau" in question.axes and list(tau) != sorted(tau):
        raise SettingError(f"tau must rise, with the scores in the same order; got {tau!r}.")


def read_scores(formula: Formula, frame: Frame, count: int) -> Floats:
    """Evaluate a right side that must be `count` columns of numbers."""
    design, X = Design.learn(formula, frame, "codes")
    if X.shape[1] != count or any(set(term.levels) - set(LOGICAL) for term in design.terms):
        wanted = (
            "one numeric score" if count == 1 else f"{count} numeric scores, one for each target"
        )
        raise FormulaError(
            f'The right side of "{formula.text}" must be {wanted}. Put arithmetic '
            "inside I(), and use compare() for several models."
        )
    return X
