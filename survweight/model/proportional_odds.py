"""The test of a GLM's common slopes, for each cause and over any imputations."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from survweight.data.question import Question
from survweight.errors import NotAvailableError
from survweight.learners.linear.common_slopes import SlopeTests
from survweight.learners.linear.glm import GLMModel
from survweight.metrics.pooling import pooled_pvalue
from survweight.model.by_target import joined
from survweight.model.risk_models import RiskModel


def slope_tests(models: Sequence[object]) -> SlopeTests | None:
    """Pool the tests of each imputation's model, if they have any."""
    shared = [model.common for model in models if isinstance(model, GLMModel)]
    parts = [common.tests for common in shared if common and common.tests]
    if len(parts) < 2:
        return parts[0] if parts else None
    df, chisq = np.max([part.df for part in parts], axis=0), np.array([p.chisq for p in parts])
    pvalue = np.array([pooled_pvalue(*pair) for pair in zip(chisq.T, df, strict=True)])
    return SlopeTests(parts[0].names, df, chisq.mean(axis=0), pvalue)


def proportional_odds(question: Question, risk_model: RiskModel) -> pd.DataFrame:
    """Return `df`, `chisq` and `pvalue` by term."""

    def table(target: int) -> pd.DataFrame:
        model = risk_model.at(target).model
        tests = slope_tests(model if isinstance(model, tuple) else [model])
        if tests is None:
            raise NotAvailableError(
                "Only ipcw_glm with several horizons and common_slopes=True assumes proportional "
                "odds. Fit that, and ask it."
            )
        return tests.table().to_frame()

    by_cause = replace(question, axes=tuple(axis for axis in question.axes if axis != "tau"))
    return joined(by_cause, [*map(table, range(0, len(question.targets), len(question.taus)))])
