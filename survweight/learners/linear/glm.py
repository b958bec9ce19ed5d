"""Weighted logistic regression: its settings, and the fitted model.

    logit F(tau | x) = x'b + offset

The equations are in `estimation`, `ridge`, `lasso`, `firth` and `common_slopes`.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from survweight.base.checks import check_flag, check_number
from survweight.base.tables import Block
from survweight.base.tags import saved
from survweight.base.terms import Coding, Term
from survweight.errors import SettingError, listing
from survweight.learners.base import Learner, Trained, TrainingSet
from survweight.learners.linear.coefficients import Coefficients, LinearModel
from survweight.learners.linear.common_slopes import CommonSlopes, fit_common_slopes
from survweight.learners.linear.estimation import fit_linear
from survweight.learners.linear.firth import fit_firth
from survweight.learners.linear.identification import crowding_notes
from survweight.learners.linear.lasso import fit_lasso
from survweight.learners.linear.predictor import LinearPredictor, split_offset
from survweight.learners.linear.ridge import ridge_penalty
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit
from survweight.numerics.sparse import Matrix


@saved("glm-model")
@dataclass(frozen=True, repr=False)
class GLMModel(LinearModel):
    """A fitted logistic regression.

    Attributes
    ----------
    predictor
    terms
        Describe the matrix, offsets included.
    ridge, lasso
        The penalties used.
    tuning
        The search for `lasso`.
    firth
        Whether the likelihood had Firth's penalty.
    firth_intercept
        The intercept of that fit, before it was corrected for prediction.
    common
        What it shares with the other horizons, if their slopes are common.
    """

    predictor: LinearPredictor
    terms: tuple[Term, ...]
    ridge: float
    lasso: float = 0.0
    tuning: TuningPath | None = None
    firth: bool = False
    firth_intercept: float | None = None
    common: CommonSlopes | None = None

    @property
    def coefficients(self) -> Coefficients:
        """The log odds ratios."""
        return replace(self.predictor.coefficients, selected=self.lasso > 0)

    def risk(self, X: Matrix) -> Floats:
        """Return the risk for each row."""
        return expit(self._eta(*split_offset(X, self.terms)))

    def log_odds(self, X: Matrix) -> tuple[Floats, Floats]:
        """Return the log odds for each row, and its standard error: NaN after a lasso."""
        X, offset = split_offset(X, self.terms)
        se = np.full(X.shape[0], np.nan) if self.lasso else self.predictor.standard_error(X)
        return self._eta(X, offset), se

    def _eta(self, X: Matrix, offset: Floats | None) -> Floats:
        eta = self.predictor.eta(X)
        return eta if offset is None else eta + offset

    def describe(self) -> list[Block]:
        """Return the coefficient table, and what any penalty did."""
        own = self.coefficients
        blocks: list[Block] = self.common.describe(own) if self.common else [own.table()]
        if self.ridge:
            blocks.append(
                f"Ridge penalty {self.ridge:.3g}: the coefficients are shrunk toward zero."
            )
        if self.lasso:
            estimate, terms = self.predictor.estimate, self.predictor.terms[1:]
            out = [term.name for term in terms if not estimate[term.columns].any()]
            blocks.append(
                f"Lasso penalty {self.lasso:.3g}{self._how_chosen()}: {len(terms) - len(out)} of "
                f"{len(terms)} terms were kept.{f' Left out: {listing(out)}.' if out else ''} "
                "Ordinary intervals and p-values do not hold after selection, so none is given."
            )
        if self.firth:
            blocks.append("Fitted by Firth's penalised likelihood.")
        if self.firth_intercept is not None:
            blocks.append(
                f"The intercept was corrected from {self.firth_intercept:.4g}, so that the mean "
                "risk is the observed one."
            )
        return blocks

    def method(self) -> str:
        """Describe the fit for a paper."""
        sentences = ["The model was a weighted logistic regression."]
        if self.common:
            sentences.append(
                f"It was fitted to {len(self.common.taus)} horizons at once, with an intercept for "
                "each and common slopes, and with subjects as clusters."
            )
        if self.ridge:
            sentences.append(
                f"It had a ridge penalty of {self.ridge:.3g} on the standardised coefficients."
            )
        if self.lasso:
            sentences.append(
                f"Whole terms were selected by a group lasso penalty of {self.lasso:.3g}"
                f"{self._how_chosen()}. No standard errors were computed."
            )
        elif self.firth:
            sentences.append("It was fitted by Firth's penalised likelihood, with Wald intervals.")
        else:
            sentences.append("Standard errors are of the sandwich type.")
        if self.firth_intercept is not None:
            sentences.append("The intercept was then refitted to give the observed mean risk.")
        return " ".join(sentences)

    def _how_chosen(self) -> str:
        return "" if self.tuning is None else ", chosen by cross-validation"


@saved("glm")
@dataclass(frozen=True)
class GLM(Learner):
    """Logistic regression.

    Its settings are those of :func:`~survweight.ipcw_glm`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(2_000)
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sbp", cohort, sw.GLM(ridge=5), tau=5)
    >>> list(fit.coef.index)
    ['Intercept', 'age', 'sbp']
    """

    ridge: float | Literal["auto"] = 0.0
    lasso: float | Literal["auto"] = 0.0
    firth: bool = False
    common_slopes: bool = False

    title: ClassVar[str] = "Logistic regression"
    coding: ClassVar[Coding] = "sparse"
    special_terms: ClassVar[frozenset[str]] = frozenset({"offset"})
    memorises: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_flag("firth", self.firth)
        check_flag("common_slopes", self.common_slopes)
        for name, penalty in (("ridge", self.ridge), ("lasso", self.lasso)):
            if not (isinstance(penalty, str) and penalty == "auto"):
                check_number(f'{name}, unless "auto",', penalty, closed=True)
            if penalty and self.firth:
                raise SettingError(
                    f"firth=True is a penalty of its own, and cannot go with {name}={penalty!r}. "
                    "Use one of them."
                )
        if self.common_slopes and (self.lasso or self.firth):
            other = "firth=True" if self.firth else f"lasso={self.lasso!r}"
            raise SettingError(
                f"common_slopes=True cannot go with {other}. Use ridge=, or fit each horizon "
                "on its own with common_slopes=False."
            )

    def fit_targets(self, trainings: Sequence[TrainingSet]) -> list[Trained]:
        """Fit each target alone or, with common slopes, each cause's horizons together."""
        last = trainings[-1]
        notes: tuple[str, ...] = ()
        if not (self.ridge or self.lasso or self.firth):
            rows, columns = last.X.shape
            notes = crowding_notes(rows, columns, last.mean_risk * np.count_nonzero(last.w))
        fits = self._in_common(trainings) if self.common_slopes else super().fit_targets(trainings)
        return [replace(fit, notes=(*fit.notes, *notes)) for fit in fits]

    def _in_common(self, trainings: Sequence[TrainingSet]) -> list[Trained]:
        trained = []
        for _, of_cause in itertools.groupby(trainings, lambda training: training.target.cause):
            fit, predictors, common, ridge = fit_common_slopes(list(of_cause), self.ridge)
            models = [GLMModel(p, trainings[0].terms, ridge, common=common) for p in predictors]
            first = fit.trained(models[0])
            trained += [replace(first, model=model) for model in models]
        return trained

    def fit(self, training: TrainingSet) -> Trained:
        """Fit the regression."""
        if self.common_slopes:
            return self.fit_targets([training])[0]
        terms = training.terms
        if self.firth:
            fit, intercept = fit_firth(training)
            return fit.trained(
                GLMModel(fit.predictor, terms, 0.0, firth=True, firth_intercept=intercept)
            )
        ridge, penalty = ridge_penalty(training, self.ridge)
        if self.lasso:
            fit, lasso, path = fit_lasso(training, self.lasso, penalty)
            return fit.trained(GLMModel(fit.predictor, terms, ridge, float(lasso), path))
        fit = fit_linear(training, np.diag(penalty))
        return fit.trained(GLMModel(fit.predictor, terms, ridge))
