"""Tests of proportional hazards and of common slopes, for each cause and over any imputations."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy

from survweight.base.checks import check_choice, check_flag
from survweight.data.question import Question
from survweight.errors import NotAvailableError
from survweight.learners.cox import Cox
from survweight.learners.cox.proportionality import TRANSFORMS, proportionality_tests
from survweight.metrics.pooling import pooled_pvalue
from survweight.model.fitted import Fitted
from survweight.model.pooled import slope_tests
from survweight.model.risk_models import Learned
from survweight.model.summaries.by_target import joined


def proportional_hazards(fitted: Fitted, transform: str, robust: bool | None) -> pd.DataFrame:
    """Return `df`, `chisq` and `pvalue` by term. The horizon plays no part."""
    check_choice("transform", transform, TRANSFORMS)
    if robust is not None:
        check_flag("robust", robust)

    def table(target: int) -> pd.DataFrame:
        tests = []
        for run in fitted.runs:
            learned = run.risk_model.at(target)
            if not (isinstance(learned, Learned) and isinstance(fitted.recipe.learner, Cox)):
                raise NotAvailableError("Only a Cox model assumes proportional hazards. Use cox().")
            model, X = learned.model, learned.design.coded(run.sample.frame)[0]
            sandwich = model.robust if robust is None else robust
            tests.append(proportionality_tests(model, X, run.sample.follow_up, transform, sandwich))
        df, chisq = np.array([list(test.values()) for test in tests]).T
        pvalue = scipy.special.chdtrc(df[:, 0], chisq[:, 0])
        if len(tests) > 1:
            pvalue = [pooled_pvalue(*pair) for pair in zip(chisq, df[:, 0], strict=True)]
        columns = {"df": df[:, 0].astype(int), "chisq": chisq.mean(axis=1), "pvalue": pvalue}
        return pd.DataFrame(columns, pd.Index(list(tests[0]), name="term"))

    return _by_cause(fitted.question, table)


def proportional_odds(fitted: Fitted) -> pd.DataFrame:
    """Return `df`, `chisq` and `pvalue` by term."""

    def table(target: int) -> pd.DataFrame:
        model = fitted.risk_model.at(target).model
        tests = slope_tests(model if isinstance(model, tuple) else [model])
        if tests is None:
            raise NotAvailableError(
                "Only ipcw_glm with several horizons and common_slopes=True assumes proportional "
                "odds. Fit that, and ask it."
            )
        return tests.table().to_frame()

    return _by_cause(fitted.question, table)


def _by_cause(question: Question, table: Callable[[int], pd.DataFrame]) -> pd.DataFrame:
    """Stack the table of each cause's first target."""
    by_cause = replace(question, axes=tuple(axis for axis in question.axes if axis != "tau"))
    return joined(by_cause, [*map(table, range(0, len(question.targets), len(question.taus)))])
