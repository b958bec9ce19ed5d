"""From new rows to risks: one model, the average over imputations, or a stack."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy

from survweight.base.parallel import row_blocks
from survweight.base.tables import Block, Table
from survweight.base.tags import saved
from survweight.errors import NotAvailableError
from survweight.formula.design import Design
from survweight.formula.frame import Frame
from survweight.learners.base import Model
from survweight.learners.gam import GAMModel
from survweight.learners.linear.coefficients import Coefficients
from survweight.learners.linear.glm import GLMModel
from survweight.metrics.pooling import pooled_pvalue, pooled_wald, rubin
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit

_BLOCK_CELLS = 1 << 22  # of the design matrix, held at once while predicting
_LINEAR = "a GLM or a GAM"


@saved("single")
@dataclass(frozen=True)
class Single:
    """A model, with the design that feeds it."""

    design: Design
    model: Model

    def risk(self, frame: Frame, strict: bool = True) -> Floats:
        """Return a risk for each row: NaN if it is incomplete or, unless `strict`, unfamiliar."""
        return self._by_row(self.model.risk, frame, strict)[0]

    def score(self, frame: Frame) -> Floats:
        """Return an SVM's score for each row."""
        return self._by_row(self._part("decision_function", "an SVM"), frame)[0]

    def interval(self, frame: Frame, level: float) -> tuple[Floats, Floats]:
        """Return pointwise limits for the risk."""
        eta, se = self.link(frame)
        margin = scipy.special.ndtri((1 + level) / 2) * se
        return expit(eta - margin), expit(eta + margin)

    def link(self, frame: Frame) -> Floats:
        """Return the log odds of each row, and below them their standard errors."""
        return self._by_row(self._part("log_odds", _LINEAR, "intervals"), frame, outputs=2)

    def coefficients(self) -> Coefficients:
        """Return the log odds ratios."""
        return self._part("coefficients", _LINEAR)

    def term_tests(self) -> Table:
        """Return a test of each term."""
        return self._part("term_tests", _LINEAR, "tests of terms")()

    def importance(self) -> dict[str, float]:
        """Return the importance of each term."""
        return self._part("importance", "a tree, a forest or MARS")()

    def describe(self) -> list[Block]:
        """Return what a summary prints about the model."""
        return self.model.describe()

    def method(self) -> str:
        """Describe the model for a paper."""
        return self.model.method()

    def _part(self, name: str, owner: str, what: str = "") -> Any:
        if not hasattr(self.model, name):
            raise NotAvailableError(f"This model has no {what or name}; only {owner} has.")
        return getattr(self.model, name)

    def _by_row(
        self, function: Callable[[Floats], Any], frame: Frame, strict: bool = True, outputs: int = 1
    ) -> Floats:
        result = np.full((outputs, len(frame)), np.nan)
        blocks = row_blocks(len(frame), _BLOCK_CELLS // max(self.design.width, 8))
        for rows in blocks:
            part = frame if len(blocks) == 1 else frame.take(rows)
            X, usable = self.design.matrix(part, strict)
            if len(X):
                result[:, rows][:, slice(None) if usable is None else usable] = function(X)
        return result


@saved("pooled")
@dataclass(frozen=True)
class Pooled:
    """One predictor for each imputation of `rows` subjects."""

    members: "tuple[Single | Stack, ...]"
    rows: int

    @classmethod
    def of(cls, members: "list[Predictor]", rows: int) -> "Pooled":
        """Pool predictors, none of which is itself pooled."""
        return cls(tuple(member for member in members if not isinstance(member, Pooled)), rows)

    @property
    def model(self) -> tuple[Any, ...]:
        """The models."""
        return tuple(member.model for member in self.members)

    def risk(self, frame: Frame, strict: bool = True) -> Floats:
        """Return the mean of the members' risks."""
        return np.mean([member.risk(frame, strict) for member in self.members], axis=0)

    def score(self, frame: Frame) -> Floats:
        """Refuse: each imputation's SVM has a scale of its own."""
        raise NotAvailableError("A pooled fit has no decision_function. Use predict().")

    def interval(self, frame: Frame, level: float) -> tuple[Floats, Floats]:
        """Return limits by Rubin's rules on the log odds."""
        eta, se = np.stack([member.link(frame) for member in self.members], axis=1)
        centre, variance, df = rubin(eta, se**2, self.rows - 1)
        margin = scipy.special.stdtrit(df, (1 + level) / 2) * np.sqrt(variance)
        return expit(centre - margin), expit(centre + margin)

    def coefficients(self) -> Coefficients:
        """Return the coefficients by Rubin's rules."""
        if self.has_smooths:  # each imputation places its own knots
            raise NotAvailableError("A pooled GAM has no coefficients. Use anova() or predict().")
        parts = [member.coefficients() for member in self.members]
        estimates = np.array([part.estimate for part in parts])
        within = np.array([part.vcov for part in parts])
        residual_df = max(self.rows - estimates.shape[1], 1)
        estimate, _, df = rubin(estimates, within.diagonal(axis1=1, axis2=2), residual_df)
        vcov = within.mean(axis=0) + (1 + 1 / len(parts)) * np.cov(estimates.T)
        return Coefficients(parts[0].terms, estimate, vcov, df)

    @property
    def has_smooths(self) -> bool:
        """Whether the formula has a term in ``s()``."""
        first = self.members[0]
        return isinstance(first, Single) and any(t.kind == "smooth" for t in first.design.terms)

    def term_tests(self) -> Table:
        """Pool each term's test: from its coefficients or, in a GAM, from its statistics."""
        tables = [member.term_tests().to_frame() for member in self.members]
        table = pd.concat(tables).groupby(level=0, sort=False).mean()
        for name, df in table["df"].items():
            if self.has_smooths:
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
        if not isinstance(self.model[0], GLMModel | GAMModel):
            return ["The model of the first imputation:", *self.members[0].describe()]
        return [self.term_tests() if self.has_smooths else self.coefficients().table()]

    def method(self) -> str:
        """Describe the model for a paper."""
        return (
            f"{self.members[0].method()} It was fitted to each of {len(self.members)} imputed data "
            "sets; risks were averaged, and estimates were pooled by Rubin's rules."
        )


@saved("stack")
@dataclass(frozen=True)
class Stack:
    """A weighted average of the risks of several models."""

    members: "dict[str, Predictor]"
    shares: Floats
    cv_brier: Floats

    @property
    def model(self) -> "Stack":
        """The stack itself, for its `members` and `shares`."""
        return self

    def risk(self, frame: Frame, strict: bool = True) -> Floats:
        """Return the weighted mean of the members' risks."""
        pairs = zip(self.shares, self.members.values(), strict=True)
        total = sum(share * member.risk(frame, strict) for share, member in pairs if share > 0)
        return np.clip(total, 0, 1)

    def describe(self) -> list[Block]:
        """Return each member's share."""
        columns = {"model": list(self.members), "share": self.shares}
        columns |= {"cross-validated Brier": self.cv_brier}
        return [Table(columns, formats={"share": ".3f", "cross-validated Brier": ".5f"})]

    def method(self) -> str:
        """Describe the model for a paper."""
        parts = zip(self.members.items(), self.shares, strict=True)
        members = (f"{name} (share {share:.2f}): {m.method()}" for (name, m), share in parts)
        return (
            "The risks of several models were averaged, with the non-negative shares that "
            f"minimised the cross-validated Brier score. {' '.join(members)}"
        )

    def _refuse(self, *_: object) -> Any:
        raise NotAvailableError("A stack gives only risks. Ask one of the fits that went into it.")

    score = link = interval = coefficients = term_tests = importance = _refuse


Predictor: TypeAlias = Single | Pooled | Stack
