"""A fitted model, as the user holds it."""

from collections import ChainMap
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_number
from survweight.base.tables import Block, Displayable
from survweight.censoring.choice import LazyWeighting
from survweight.censoring.strategies import STRATEGIES
from survweight.errors import NotAvailableError, warn
from survweight.formula.formula import callers_scope, data_from_scope, updated_text
from survweight.formula.frame import Frame, as_data_frame, read_frame
from survweight.metrics.evaluation import Grouping
from survweight.metrics.records import CalibrationTest, Estimate
from survweight.model.arguments import Data, Source, carry_over, read_recipe
from survweight.model.recipe import Procedure, Recipe, Run, formulas_of
from survweight.model.risk_models import Pooled, Predictor
from survweight.model.summary import NO_ROWS, Findings, Heads, Predictions, Summary


class Fit(Displayable):
    """A fitted model. It prints as its summary.

    Every model function returns one. Coefficients, tests and intervals belong to the GLM and
    the GAM; asking another model for them raises an error that says so.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age + sex", cohort, tau=5)
    >>> fit.nobs, fit.censoring
    (5000, '~ 1')
    >>> list(fit.predict({"age": 60, "sex": "male"}, interval=True).columns)
    ['risk', 'lower', 'upper']
    >>> list(fit.update(". ~ . + sbp").coef.index)
    ['Intercept', 'age', 'sex[male]', 'sbp']
    """

    def __init__(
        self,
        procedure: Procedure,
        predictor: Predictor,
        notes: tuple[str, ...],
        source: Source | None = None,
        runs: list[Run] | None = None,
        findings: Findings | None = None,
    ) -> None:
        """A fresh fit has its `source` and `runs`; a loaded one has `findings` instead."""
        self.procedure, self.predictor, self.notes = procedure, predictor, notes
        self._source, self._runs, self._findings = source, runs, findings

    @classmethod
    def of(cls, recipe: Recipe, source: Source) -> "Fit":
        """Fit a recipe to some data."""
        return cls.from_runs(recipe, source, recipe.runs(source.samples_for(recipe)))

    @classmethod
    def from_runs(
        cls, procedure: Procedure, source: Source, runs: list[Run], notes: Iterable[str] = ()
    ) -> "Fit":
        """Wrap one run, or pool one for each imputation, and issue their warnings."""
        notes = [*notes, *(note for run in runs for note in run.notes)]
        predictor = runs[0].predictor
        if len(runs) > 1:
            predictor = Pooled.of([run.predictor for run in runs], len(runs[0].sample))
        for note in dict.fromkeys([*notes, *runs[0].weighting.notes]):
            warn(note)
        return cls(procedure, predictor, tuple(dict.fromkeys(notes)), source, runs)

    @property
    def runs(self) -> list[Run]:
        """The training rows and by-products: one run, or one for each imputation."""
        if self._runs is None:
            raise NotAvailableError(NO_ROWS)
        return self._runs

    @property
    def source(self) -> Source:
        """The training data."""
        if self._source is None:
            raise NotAvailableError(NO_ROWS)
        return self._source

    @property
    def recipe(self) -> Recipe:
        """The formula, settings and question; for a stack, those of its first member."""
        return self.procedure.recipes[0]

    @property
    def formula(self) -> str:
        """The formula."""
        return "; ".join(dict.fromkeys(recipe.shown_formula for recipe in self.procedure.recipes))

    @property
    def tau(self) -> float | pd.Timedelta | None:
        """The horizon; None for a binary outcome."""
        question = self.recipe.question
        return pd.Timedelta(days=question.tau) if question.tau_is_duration else question.tau

    @property
    def model(self) -> Any:
        """The learner's own model: a tree's nodes, an SVM's support vectors."""
        return self.predictor.model

    @property
    def nobs(self) -> int:
        """The number of rows used, including those of unknown status."""
        return self.summary().counts.n if self._runs is None else len(self._runs[0].sample)

    @property
    def censoring(self) -> str:
        """The censoring model that was used, as a value for ``censoring=``."""
        if self._runs is None:
            return self.summary().diagnostics.formula
        return self._runs[0].weighting.plan.text

    @property
    def weights(self) -> pd.Series:
        """The censoring weights that it was trained with, on the index of the rows used."""
        run = self.runs[0]
        return pd.Series(run.weights, run.sample.frame.labels, name="weight", copy=True)

    @property
    def statsmodels(self) -> Any:
        """The statsmodels results of a GLM or GAM, carrying this package's covariance."""
        results = [run.statsmodels for run in self.runs]
        if results[0] is None:
            raise NotAvailableError("Only a GLM or a GAM is fitted through statsmodels.")
        return results[0] if len(results) == 1 else results

    @property
    def coef(self) -> pd.Series:
        """The log odds ratios."""
        parts = self.predictor.coefficients()
        return pd.Series(parts.estimate, parts.labels, name="coef", copy=True)

    @property
    def se(self) -> pd.Series:
        """Their standard errors, which allow for the estimated weights."""
        parts = self.predictor.coefficients()
        return pd.Series(parts.se, parts.labels, name="se")

    @property
    def vcov(self) -> pd.DataFrame:
        """Their covariance."""
        parts = self.predictor.coefficients()
        return pd.DataFrame(parts.vcov, parts.labels, parts.labels, copy=True)

    def confint(self, level: float = 0.95) -> pd.DataFrame:
        """Return Wald limits for the coefficients, as `lower` and `upper`."""
        check_number("level", level, 0, 1)
        parts = self.predictor.coefficients()
        return pd.DataFrame(np.transpose(parts.limits(level)), parts.labels, ["lower", "upper"])

    def odds_ratios(self, level: float = 0.95) -> pd.DataFrame:
        """Return `odds_ratio`, `lower`, `upper` and `pvalue` for all but intercept and smooths."""
        check_number("level", level, 0, 1)
        parts = self.predictor.coefficients()
        table = pd.DataFrame(parts.odds_ratios(level) | {"pvalue": parts.pvalue}, parts.labels)
        kinds = [term.kind for term in parts.terms for _ in term.labels]
        return table[~np.isin(kinds, ["intercept", "smooth"])]

    def anova(self) -> pd.DataFrame:
        """Return a Wald test of each term given all the others: `df`, `chisq` and `pvalue`."""
        return self.predictor.term_tests().to_frame()

    def importance(self) -> pd.Series:
        """Return the importance of each predictor in a tree, forest or MARS, largest first."""
        values = pd.Series(self.predictor.importance(), name="importance", dtype=float)
        return values.sort_values(ascending=False, kind="stable")

    @property
    def tuning(self) -> pd.DataFrame:
        """The settings that `tune`, or the learner itself, tried: `score` and `chosen`."""
        model = self.model[0] if isinstance(self.predictor, Pooled) else self.model
        path = getattr(self.procedure, "tuning", None) or getattr(model, "tuning", None)
        if path is None:
            raise NotAvailableError("This model was not tuned.")
        return path.to_frame()

    def predict(self, data: Any = None, *, interval: bool = False, level: float = 0.95) -> Any:
        """Predict the risk of the event by tau.

        Parameters
        ----------
        data : DataFrame, dict or list of DataFrames, optional
            The training data by default. Risks are averaged over a list of completed frames.
        interval : bool
            Also give pointwise limits (GLM and GAM).
        level : float
            Their confidence level.

        Returns
        -------
        Series, or DataFrame of `risk`, `lower` and `upper`
            One row for each row of `data`, on its index; NaN where a predictor is missing.
        """
        check_number("level", level, 0, 1)
        frames = self._frames(data)
        risk = np.mean([self.predictor.risk(frame) for frame in frames], axis=0)
        if not interval:
            return pd.Series(risk, frames[0].index, name="risk")
        if len(frames) > 1:
            raise NotAvailableError("Intervals need one frame of predictors. Pass it as data.")
        lower, upper = self.predictor.interval(frames[0], level)
        return pd.DataFrame({"risk": risk, "lower": lower, "upper": upper}, frames[0].index)

    def decision_function(self, data: Any = None) -> pd.Series:
        """Return an SVM's score for each row. A larger score means a higher risk."""
        frames = self._frames(data)
        score = np.mean([self.predictor.score(frame) for frame in frames], axis=0)
        return pd.Series(score, frames[0].index, name="score")

    def _frames(self, data: Any) -> list[Frame]:
        if data is None or (isinstance(data, list) and data and isinstance(data[0], pd.DataFrame)):
            tables = (self.source if data is None else Source.read(data)).frames
        else:
            tables = [as_data_frame(data)]
        names = [name for formula in formulas_of(self.procedure) for name in formula.predictors]
        return [read_frame(table, names) for table in tables]

    def summary(
        self,
        data: Data | None = None,
        *,
        cuts: Any = None,
        groups: int = 10,
        df: int | str | None = None,
        censoring: Any = None,
        weights: Any = None,
        cluster: Any = None,
    ) -> Summary:
        """Judge the model's calibration, discrimination and accuracy.

        Parameters
        ----------
        data : DataFrame or list of DataFrames, optional
            New data with the outcome. By default, the training data.
        cuts : sequence of float, optional
            Risks that bound the strata of K-calibration; 5, 10, 15 and 20% by default.
        groups : int
            Number of quantile groups for Hosmer-Lemeshow.
        df : int, "groups" or "groups - 2", optional
            Degrees of freedom of both tests: by default "groups - 2" on the training rows and
            "groups" on new data.
        censoring, weights, cluster : optional
            For `data`, in place of those of the fit. "auto" tests the new data afresh.

        Returns
        -------
        Summary
        """
        grouping = Grouping.checked(cuts, groups, df, on_training_rows=data is None)
        options = {"censoring": censoring, "weights": weights, "cluster": cluster}
        if data is None and all(value is None for value in options.values()):
            if grouping == Grouping.checked(None, 10, None, on_training_rows=True):
                return self._training_summary
            sets = self._training_sets
            return Summary(self.heads(), self.runs[0].basis, sets, grouping, len(sets) > 1)

        source = self.source.copy() if data is None else Source.read(data)
        formulas, recipe = formulas_of(self.procedure), self.recipe
        question, plan = carry_over(
            source, recipe.question, recipe.plan, formulas, callers_scope(), **options
        )
        sets = []
        for sample in source.samples(formulas, question, plan):
            sets.append(Predictions(self.predictor.risk(sample.frame), LazyWeighting(sample, plan)))
        basis = "training data" if data is None else "new data"
        return Summary(self.heads(model=data is None), basis, sets, grouping, len(sets) > 1)

    @cached_property
    def _training_sets(self) -> list[Predictions]:
        return [Predictions(run.training_risk(), run.shared_weighting()) for run in self.runs]

    @cached_property
    def _training_summary(self) -> Summary:
        if self._findings is not None:
            return Summary.from_findings(self.heads(), self._findings)
        grouping, sets = Grouping.checked(None, 10, None, True), self._training_sets
        return Summary(self.heads(), self.runs[0].basis, sets, grouping, len(sets) > 1)

    def heads(self, model: bool = True) -> Heads:
        """Return what a summary of this model prints above its statistics."""
        recipe, lines = self.recipe, [f"Formula: {self.formula}"]
        strategies = dict.fromkeys(STRATEGIES[part.strategy] for part in self.procedure.recipes)
        if list(strategies) != [STRATEGIES["ipcw"]] and recipe.question.tau is not None:
            lines.append(f"Trained with {' and '.join(strategies)}; judged with weights")
        if isinstance(self.predictor, Pooled):
            lines.append(f"Pooled over {len(self.predictor.members)} imputations")
        title = f"{self.procedure.title}: {recipe.question.target}"
        return Heads(title, lines, self.predictor.describe if model else list, list(self.notes))

    @property
    def hosmer_lemeshow(self) -> CalibrationTest:
        """That of ``summary()``."""
        return self._training_summary.hosmer_lemeshow

    @property
    def k_calibration(self) -> CalibrationTest:
        """That of ``summary()``."""
        return self._training_summary.k_calibration

    @property
    def harrell_c(self) -> Estimate:
        """That of ``summary()``."""
        return self._training_summary.harrell_c

    def to_frame(self) -> pd.DataFrame:
        """Return the statistics of ``summary()`` as a table."""
        return self._training_summary.to_frame()

    def blocks(self) -> list[Block]:
        """Return the printed summary."""
        return self._training_summary.blocks()

    def update(self, formula: str | None = None, data: Data | None = None, **changes: Any) -> "Fit":
        """Fit again with something changed.

        Parameters
        ----------
        formula : str, optional
            A new formula, in which ``.`` is the same side of the old one: ``". ~ . + bmi"``.
        data : DataFrame, optional
            Other training data.
        **changes
            Any argument of the function that made the fit, such as ``tau=10``.

        Returns
        -------
        Fit
        """
        recipe = self.recipe
        if len(self.procedure.recipes) > 1:
            raise NotAvailableError("Update the fits that went into the stack, and stack again.")
        text = recipe.formula.text if formula is None else updated_text(recipe.formula, formula)
        known = [{**f.constants, **f.functions} for f in (recipe.formula, recipe.plan.formula)]
        scope = ChainMap(*known, dict(callers_scope()))
        source = self.source.copy() if data is None else Source.read(data)
        if source.from_scope:
            old = dict(source.frames[0].items())
            source.frames[0] = source.frames[0].assign(
                **data_from_scope([text], ChainMap(old, scope))
            )
        question = recipe.question
        options = {"tau": self.tau, "cause": question.cause, "censoring": recipe.plan.text}
        options |= {"weights": question.weights, "cluster": question.cluster}
        options |= {"strategy": recipe.strategy, "validation": recipe.validation}
        options |= {name: changes.pop(name) for name in list(changes) if name in options}
        shown = recipe.shown_formula if formula is None else text
        learner = recipe.learner.with_settings(changes)
        return Fit.of(*read_recipe(learner, text, source, options, scope, shown))
