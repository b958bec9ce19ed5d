"""The user's ``censoring=`` and ``augment=``, interpreted."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import pandas as pd

from survweight.base.checks import check_flag
from survweight.base.tags import saved
from survweight.data.source import as_column
from survweight.errors import FormulaError, SettingError
from survweight.formula.design import special_kind
from survweight.formula.formula import Formula, Scope, bind, covariates_of
from survweight.formula.syntax import parse_formula

_NO_COVARIATES = Formula("~ 1", ())


@saved("censoring-plan")
@dataclass(frozen=True)
class CensoringPlan:
    """The censoring model to use.

    With `tested`, `formula` is used only if the data refute independent censoring. With
    `column`, the user supplies the probabilities. `augment` is the user's argument.
    """

    formula: Formula = _NO_COVARIATES
    tested: bool = False
    column: str | None = None
    augment: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if not (isinstance(self.augment, str) and self.augment == "auto"):
            check_flag('augment, unless "auto",', self.augment)
        if self.insists_on_augmenting and self.column is not None:
            raise SettingError(
                "augment=True needs the whole censoring curve, but censoring= holds one "
                "probability for each subject. Give it a formula instead."
            )
        if "~" in (self.column or ""):  # `text` would be read as a formula
            raise FormulaError(f"A column of probabilities cannot be named {self.column!r}.")

    @classmethod
    def automatic(cls, models: Iterable[Formula]) -> "CensoringPlan":
        """Return the default plan for these models' predictors."""
        return cls(covariates_of(models), tested=True)

    @classmethod
    def read(
        cls, censoring: object, data: pd.DataFrame, scope: Scope, models: list[Formula]
    ) -> "CensoringPlan":
        """Interpret the user's argument. Probabilities are added to `data` as a column."""
        if censoring is None or (isinstance(censoring, str) and censoring == "auto"):
            return cls.automatic(models)
        if not (isinstance(censoring, str) and "~" in censoring):
            if isinstance(censoring, str) and censoring not in data.columns:
                raise FormulaError(
                    'censoring= must be "auto", a formula such as "~ 1" or "~ age + '
                    f'strata(site)", or a column of probabilities; got {censoring!r}.'
                )
            return cls(column=as_column(data, censoring, "censoring"))
        if parse_formula(censoring)[0] is not None:
            raise FormulaError(f'censoring= takes no outcome: start "{censoring}" at the ~.')
        predictors = {name for model in models for name in model.predictors}
        others = [str(name).strip() for name in data.columns if str(name).strip() not in predictors]
        return cls.of(bind(censoring, data, scope, not_in_dot=others))

    @classmethod
    def of(cls, formula: Formula) -> "CensoringPlan":
        """Return the plan that uses the right side of a formula."""
        for node in formula.factors:
            if special_kind(node) in ("smooth", "offset"):
                raise FormulaError(
                    f"The censoring model cannot hold {node.text}. For a curve, use ns(x, 3)."
                )
        return cls(formula.with_terms([(), *filter(None, formula.terms)]))

    @property
    def text(self) -> str:
        """The plan as a value of ``censoring=``."""
        return "auto" if self.tested else self.column or self.formula.text

    @property
    def insists_on_augmenting(self) -> bool:
        """Whether the outcome is augmented under Kaplan-Meier too."""
        return self.augment != "auto" and bool(self.augment)

    def resolved(self, formula: Formula = _NO_COVARIATES) -> "CensoringPlan":
        """Return the plan that uses `formula` without a test."""
        return replace(self, formula=formula, tested=False)

    @property
    def carried(self) -> list[str]:
        """Columns that it needs, but not in every row."""
        return [] if self.column is None else [self.column]
