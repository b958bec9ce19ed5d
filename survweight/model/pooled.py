"""A risk model for each imputation, used as one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy

from survweight.base.tables import Block, Table
from survweight.base.tags import saved
from survweight.errors import NotAvailableError
from survweight.formula.frame import Frame
from survweight.learners.base import Model
from survweight.learners.linear.coefficients import Coefficients, LinearModel
from survweight.learners.linear.common_slopes import SlopeTests
from survweight.learners.linear.glm import GLMModel
from survweight.metrics.pooling import pooled_pvalue, pooled_wald, rubin
from survweight.model.risk_models import Learned, RiskModel, Selected
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit


@saved("pooled")
@dataclass(frozen=True)
class Pooled(RiskModel):
    """One risk model for each imputation of `rows` subjects."""

    members: tuple[RiskModel, ...]
    rows: int

    def risks(self, frame: Frame, strict: bool = True) -> Floats:
        """Return the mean of the members' risks."""
        return np.mean([member.risks(frame, strict) for member in self.members], axis=0)

    def at(self, target: int) -> "Pooled":
        """Return the pool of one target."""
        return replace(self, members=tuple(member.at(target) for member in self.members))

    @property
    def models(self) -> tuple[Model, ...]:
        """Those of every member."""
        return tuple(model for member in self.members for model in member.models)

    @property
    def model(self) -> tuple[Any, ...]:
        """The model of each imputation."""
        return tuple(member.model for member in self.members)

    def score(self, frame: Frame) -> Floats:
        """Refuse: each imputation's SVM has a scale of its own."""
        raise NotAvailableError("A pooled fit has no decision_function. Use predict().")

    def interval(self, frame: Frame, level: float) -> tuple[Floats, Floats]:
        """Return limits by Rubin's rules on the log odds."""
        eta, se = np.stack([member.log_odds(frame) for member in self.members], axis=1)
        centre, variance, df = rubin(eta, se**2, self.rows - 1)
        margin = scipy.special.stdtrit(df, (1 + level) / 2) * np.sqrt(variance)
        return expit(centre - margin), expit(centre + margin)

    def coefficients(self) -> Coefficients:
        """Return the coefficients by Rubin's rules."""
        if self._has_smooths:  # each imputation places its own knots
            raise NotAvailableError("A pooled GAM has no coefficients. Use anova() or predict().")
        parts = [member.coefficients() for member in self.members]
        estimates = np.array([part.estimate for part in parts])
        within = np.array([part.vcov for part in parts])
        residual_df = max(self.rows - estimates.shape[1], 1)
        estimate, _, df = rubin(estimates, within.diagonal(axis1=1, axis2=2), residual_df)
        vcov = within.mean(axis=0) + (1 + 1 / len(parts)) * np.cov(estimates.T)
        return Coefficients(parts[0].terms, estimate, vcov, df, ratio=parts[0].ratio)

    @property
    def _has_smooths(self) -> bool:
        """Whether the formula has a term in ``s()``."""
        first = self.members[0]
        return isinstance(first, Learned) and any(t.kind == "smooth" for t in first.design.terms)

    def term_tests(self) -> Table:
        """Pool each term's test: from its coefficients or, in a GAM, from its statistics."""
        tables = [member.term_tests().to_frame() for member in self.members]
        table = pd.concat(tables).groupby(level=0, sort=False).mean()
        for name, df in table["df"].items():
            if self._has_smooths:
                statistics = np.array([part.loc[name, "chisq"] for part in tables])
                table.loc[name, "pvalue"] = pooled_pvalue(statistics, df)
            else:
                table.loc[name, ["chisq", "pvalue"]] = self._wald_test(str(name))
        return Table(table, formats={"df": ".3g"})

    def _wald_test(self, name: str) -> tuple[float, float]:
        parts = [member.coefficients() for member in self.members]
        columns = next(term.columns for term in parts[0].terms if term.name == name)
        estimates = np.array([part.estimate[columns] for part in parts])
        within = np.mean([part.vcov[columns, columns] for part in parts], axis=0)
        kept = ~np.isnan(estimates).all(axis=0)
        return (
            pooled_wald(estimates[:, kept], within[np.ix_(kept, kept)])
            if kept.any()
            else (np.nan, np.nan)
        )

    def importance(self) -> dict[str, float]:
        """Return the mean importance of each term."""
        parts = [member.importance() for member in self.members]
        return {name: float(np.mean([p.get(name, 0.0) for p in parts])) for name in parts[0]}

    def describe(self) -> list[Block]:
        """Return the pooled coefficients, or else the first imputation's model."""
        if not isinstance(self.model[0], LinearModel):
            return ["The model of the first imputation:", *self.members[0].describe()]
        table = self.term_tests() if self._has_smooths else self.coefficients().table()
        first, *others = (
            [block for block in member.describe() if isinstance(block, str)]
            for member in self.members
        )
        remarks = [text for text in first if all(text in texts for texts in others)]
        return [table, *([tests.table()] if (tests := slope_tests(self.model)) else []), *remarks]

    def method(self) -> str:
        """Describe the model for a paper."""
        return (
            f"{self.members[0].method()} It was fitted to each of {len(self.members)} imputed data "
            "sets; risks were averaged, and estimates were pooled by Rubin's rules."
        )


def imputations(model: RiskModel) -> list[RiskModel]:
    """Return the risk model of each imputation; if there are none, the model itself."""
    if isinstance(model, Selected):
        return [Selected(member, model.targets) for member in imputations(model.whole)]
    return list(model.members) if isinstance(model, Pooled) else [model]


def slope_tests(models: Sequence[object]) -> SlopeTests | None:
    """Pool the tests of each imputation's model, if they have any."""
    shared = [model.common for model in models if isinstance(model, GLMModel)]
    parts = [common.tests for common in shared if common and common.tests]
    if len(parts) < 2:
        return parts[0] if parts else None
    df, chisq = np.max([part.df for part in parts], axis=0), np.array([p.chisq for p in parts])
    pvalue = np.array([pooled_pvalue(*pair) for pair in zip(chisq.T, df, strict=True)])
    return SlopeTests(parts[0].names, df, chisq.mean(axis=0), pvalue)
