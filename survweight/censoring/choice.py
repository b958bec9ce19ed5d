"""From the user's `censoring=` to weights: the choice of a censoring model, and its fitting."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.censoring.positivity import check_strata, positivity_note
from survweight.censoring.weights import Weights
from survweight.data.sample import Sample, as_column
from survweight.errors import CensoringError, DataError, FormulaError, SurvweightError, warn
from survweight.formula.design import Design, special_kind
from survweight.formula.formula import Formula, Scope, bind, covariates_of
from survweight.formula.functions import strata
from survweight.formula.syntax import parse_formula
from survweight.formula.values import Factor, as_numbers
from survweight.metrics.records import p_phrase
from survweight.numerics.arrays import Floats, Integers
from survweight.survival.cox import CoxLikelihood
from survweight.survival.timeline import Hazard

TEST_LEVEL = 0.01
_CENSORINGS_PER_COLUMN_TO_TEST = 5
_CENSORINGS_PER_COLUMN_TO_FIT = 2

_NO_COVARIATES = Formula("~ 1", ())


@saved("censoring-plan")
@dataclass(frozen=True)
class CensoringPlan:
    """The censoring model to use.

    With `tested`, `formula` is used only if the data refute independent censoring. With
    `column`, the user supplies the probabilities.
    """

    formula: Formula = _NO_COVARIATES
    tested: bool = False
    column: str | None = None

    def __post_init__(self) -> None:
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
    def carried(self) -> list[str]:
        """Columns that it needs, but not in every row."""
        return [] if self.column is None else [self.column]


@dataclass(frozen=True)
class Weighting:
    """Estimated weights, the plan that they came to, and what the user should know of it."""

    weights: Weights
    plan: CensoringPlan
    description: str
    notes: tuple[str, ...] = ()
    pvalue: float | None = None  # of the score test, if one chose the plan


class LazyWeighting:
    """A weighting that is estimated when first needed, and shared from then on."""

    def __init__(self, sample: Sample, plan: CensoringPlan, done: Weighting | None = None) -> None:
        self.sample, self._plan, self._done = sample, plan, done

    @cached_property
    def result(self) -> Weighting:
        """The weighting."""
        if self._done is not None:
            return self._done
        weighting = estimate_weights(self.sample, self._plan)
        for note in weighting.notes:
            warn(note)
        return weighting

    def weights(self) -> Weights:
        """Return the weights."""
        return self.result.weights


def estimate_weights(
    sample: Sample, plan: CensoringPlan, built: tuple[Design, Floats] | None = None
) -> Weighting:
    """Carry out a plan. `built` is a design and its matrix, used if they are the ones needed."""
    subjects, outcome = sample.subjects, sample.subjects.outcome
    outcome.check_horizon()
    if plan.column is not None:
        weights = Weights.from_probabilities(subjects, _probabilities(sample, plan.column))
        source = "" if plan.column.startswith("(") else f" in {plan.column}"
        return Weighting(weights, plan, f"probabilities supplied{source}, taken as known")
    if not outcome.unknown.any():
        resolved = CensoringPlan() if plan.tested else plan
        return Weighting(Weights.kaplan_meier(subjects), resolved, "none before tau")
    if not plan.formula.factors:
        return _marginal(sample, "")
    if not plan.tested:
        return _modelled(sample, plan, *_covariates(sample, plan.formula, built))
    try:
        return _chosen(sample, plan, *_covariates(sample, plan.formula, built))
    except SurvweightError as error:
        return _marginal(sample, f"; dependence on the predictors not tested: {error}")


def _covariates(
    sample: Sample, formula: Formula, built: tuple[Design, Floats] | None
) -> tuple[tuple[Term, ...], Floats]:
    reusable = built and built[0].coding == "contrasts" and built[0].formula.terms == formula.terms
    design, X = built if built and reusable else Design.learn(formula, sample.frame, "contrasts")
    return design.terms, X


def _marginal(sample: Sample, why: str, notes: tuple[str, ...] = ()) -> Weighting:
    weights = Weights.kaplan_meier(sample.subjects)
    note = positivity_note(weights, None, ())
    description = f"Kaplan-Meier{why}".rstrip(".")
    return Weighting(weights, CensoringPlan(), description, (*notes, *filter(None, [note])))


def _chosen(sample: Sample, plan: CensoringPlan, terms: tuple[Term, ...], X: Floats) -> Weighting:
    """Keep the paper's weights unless the score test refutes their assumption."""
    subjects = sample.subjects
    _check_enough(sample, X, _CENSORINGS_PER_COLUMN_TO_TEST)
    likelihood = CoxLikelihood(
        X, subjects.timeline, subjects.outcome.unknown, subjects.kernel_weights
    )
    test = likelihood.score_test(subjects.clusters)
    evidence = p_phrase(test.pvalue)
    if test.pvalue >= TEST_LEVEL:
        why = f"; dependence on the predictors not shown at 1% ({evidence})"
        return replace(_marginal(sample, why), pvalue=test.pvalue)
    try:
        weights = _cox_weights(sample, likelihood)
    except CensoringError as error:
        note = (
            f"Censoring depends on the predictors (score test {evidence}), but the censoring "
            f"model failed: {error}. Kaplan-Meier weights were used, and may be biased. Give a "
            "simpler model as censoring=, and check for a predictor, such as the date of entry, "
            "that fixes the length of follow-up."
        )
        fallback = _marginal(sample, ", as the Cox model for censoring failed", (note,))
        return replace(fallback, pvalue=test.pvalue)
    description = f"Cox model {plan.formula.text}; dependence shown by a score test ({evidence})"
    notes = tuple(filter(None, [positivity_note(weights, X, terms)]))
    return Weighting(weights, CensoringPlan(plan.formula), description, notes, test.pvalue)


def _modelled(sample: Sample, plan: CensoringPlan, terms: tuple[Term, ...], X: Floats) -> Weighting:
    """Fit the censoring model that the user asked for."""
    subjects, line = sample.subjects, sample.subjects.timeline
    strata_terms = [term for term in terms if term.kind == "strata"]
    if strata_terms:
        combined = strata(*(Factor(X[:, t.start].astype(np.int64), t.levels) for t in strata_terms))
        line, X = (
            line.stratified(combined.codes),
            np.ascontiguousarray(X[:, : strata_terms[0].start]),
        )
        weights = Weights.from_hazard(subjects, Hazard.along(line, subjects.kernel_weights))
        check_strata(weights, " + ".join(term.name for term in strata_terms), combined.levels)
        description = f"Kaplan-Meier {plan.formula.text}"
    if X.shape[1] > 1:
        try:
            _check_enough(sample, X, _CENSORINGS_PER_COLUMN_TO_FIT)
            likelihood = CoxLikelihood(X, line, subjects.outcome.unknown, subjects.kernel_weights)
            weights = _cox_weights(sample, likelihood)
        except CensoringError as error:
            raise CensoringError(
                f"The censoring model {plan.formula.text} cannot be fitted: {error}. Use fewer "
                'terms in censoring=, or "~ 1".'
            ) from None
        description = f"Cox model {plan.formula.text}"
    notes = tuple(filter(None, [positivity_note(weights, X, terms)]))
    return Weighting(weights, plan, description, notes)


def _check_enough(sample: Sample, X: Floats, per_column: int) -> None:
    censorings, columns = int(sample.subjects.outcome.unknown.sum()), X.shape[1] - 1
    if censorings < per_column * columns:
        raise CensoringError(
            f"{censorings:,} censoring(s) before tau are too few for {columns:,} coefficient(s)"
        )


def _cox_weights(sample: Sample, likelihood: CoxLikelihood) -> Weights:
    cox = likelihood.fit()
    weights = Weights.from_hazard(sample.subjects, cox.hazard, cox)
    if weights.ipc.max() > 10 * len(sample):
        raise CensoringError(
            f"it gives one subject a weight of {weights.ipc.max():.3g}, far more than all "
            "subjects together should have"
        )
    return weights


def _probabilities(sample: Sample, name: str) -> Floats:
    values = as_numbers(sample.frame.columns[name], name)
    bad: Integers = np.flatnonzero(
        ~((values > 0) & (values <= 1) | sample.subjects.outcome.unknown)
    )
    if len(bad):
        raise DataError(
            f"{name} is {values[bad[0]]:g} in {sample.frame.row_name(bad[0])}, but must be above "
            "0 and at most 1: the probability of staying uncensored until min(time, tau), and "
            "not its inverse."
        )
    return values
