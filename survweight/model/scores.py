"""Weights, and the assessment of a risk score, with no model to fit."""

from typing import Any

import numpy as np
import pandas as pd

from survweight.censoring.choice import CensoringPlan, LazyWeighting
from survweight.errors import DataError, FormulaError
from survweight.formula.design import Design
from survweight.formula.formula import Formula, callers_scope
from survweight.formula.frame import Frame
from survweight.formula.values import LOGICAL
from survweight.metrics.evaluation import Grouping
from survweight.model.arguments import Data, Source, read_call
from survweight.model.summary import Heads, Predictions, Summary
from survweight.numerics.arrays import Floats


def ipc_weights(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    cause: Any = None,
    weights: Any = None,
) -> pd.Series:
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

    Examples
    --------
    >>> import survweight as sw
    >>> data = {"time": [1, 2, 2, 3, 4], "event": [1, 1, 0, 1, 1]}
    >>> sw.ipc_weights("Surv(time, event) ~ 1", data, tau=2.5).round(9).tolist()
    [1.0, 1.0, 0.0, 1.5, 1.5]
    """
    scope = callers_scope()
    source = Source.gather(data, formula, None, scope)
    if len(source.frames) > 1:
        raise DataError("ipc_weights takes one data frame. Call it on each imputation.")
    bound, question, _ = read_call(formula, source, scope, tau, cause, weights)
    plan = CensoringPlan.of(bound)
    (sample,) = source.samples([bound], question, plan)
    sample.subjects.outcome.check_learnable()
    frame = sample.frame
    result = np.full(len(frame.index), np.nan)
    rows = slice(None) if frame.positions is None else frame.positions
    result[rows] = LazyWeighting(sample, plan).weights().ipc
    return pd.Series(result, frame.index, name="weight")


def assess(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    cuts: Any = None,
    groups: int = 10,
    df: int | str | None = None,
) -> Summary:
    """Judge a risk score from anywhere.

    Parameters
    ----------
    formula : str
        The outcome on the left and the score on the right, larger for a higher risk. A score
        outside [0, 1] gets only C and the AUC; for a percentage write ``I(score / 100)``.
    data, tau, censoring, cause, weights, cluster
        As in `ipcw_glm`. "auto" tests whether censoring depends on the score.
    cuts, groups, df
        As in `Fit.summary`.

    Returns
    -------
    Summary

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(20_000)
    >>> summary = sw.assess("Surv(time, event) ~ true_risk", cohort, tau=5)
    >>> summary.observed_expected.lower < 1 < summary.observed_expected.upper
    True
    """
    grouping = Grouping.checked(cuts, groups, df, on_training_rows=False)
    scope = callers_scope()
    source = Source.gather(data, formula, censoring, scope)
    bound, question, plan = read_call(
        formula, source, scope, tau, cause, weights, cluster, censoring
    )
    sets = []
    for sample in source.samples([bound], question, plan):
        sets.append(Predictions(read_score(bound, sample.frame), LazyWeighting(sample, plan)))
    heads = Heads(f"Risk score: {question.target}", [f"Formula: {bound.text}"], list, [])
    return Summary(heads, "new data", sets, grouping, len(sets) > 1)


def read_score(formula: Formula, frame: Frame) -> Floats:
    """Evaluate a right side that must be one column of numbers."""
    design, X = Design.learn(formula, frame, "codes")
    if X.shape[1] != 1 or not set(design.terms[0].levels) <= set(LOGICAL):
        raise FormulaError(
            f'The right side of "{formula.text}" must be one numeric score. Put arithmetic '
            "inside I(), and use compare() for several scores."
        )
    return X[:, 0]
