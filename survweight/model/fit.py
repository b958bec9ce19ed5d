"""A fitted model, as the user holds it."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_flag, check_number
from survweight.base.tables import Block, Displayable
from survweight.data.source import Data, Source
from survweight.errors import NotAvailableError, SettingError
from survweight.formula.formula import callers_scope, data_from_scope, updated_text
from survweight.formula.frame import Frame, as_data_frame
from survweight.learners.linear.coefficients import Coefficients
from survweight.metrics.evaluation import Grouping
from survweight.model.arguments import read_recipe
from survweight.model.fitted import Fitted
from survweight.model.queries.assumptions import proportional_hazards, proportional_odds
from survweight.model.queries.contrast import contrast
from survweight.model.queries.equation import Equation
from survweight.model.queries.hypotheses import variable_tests
from survweight.model.risk_models import RiskModel
from survweight.model.summaries.by_target import each_result, joined
from survweight.model.summaries.curves import summarise
from survweight.model.summaries.imputed import as_in_use
from survweight.model.summaries.subgroups import by_subgroup


class Fit(Displayable):
    """A fitted model. It prints as its summary.

    Every model function returns one. Coefficients, tests and intervals belong to the GLM, the
    GAM and Cox regression; asking another model for them raises an error that says so.

    If `tau` or `cause` was a list, results gain an axis for it: a Series becomes a table with a
    column for each target, and tables are stacked. `at` gives the fit of one target.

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

    def __init__(self, fitted: Fitted) -> None:
        self._fitted = fitted

    def _each(self, function: Callable[[RiskModel], Any]) -> Any:
        question, model = self._fitted.question, self._fitted.risk_model
        return joined(question, [function(model.at(j)) for j in range(len(question.targets))])

    def _of_coefficients(self, function: Callable[[Coefficients], Any]) -> Any:
        return self._each(lambda model: function(model.coefficients()))

    def at(self, tau: Any = None, *, cause: Any = None) -> "Fit":
        """Return the fit of one horizon, one cause, or one of each. Its risks are those here."""
        return Fit(self._fitted.select(tau, cause))

    @property
    def formula(self) -> str:
        """The formula."""
        return self._fitted.shown_formula

    @property
    def tau(self) -> Any:
        """The horizon, or the list of them; None for a binary outcome."""
        return self._fitted.question.tau

    @property
    def cause(self) -> Any:
        """The cause, or the list of them, if any was named."""
        return self._fitted.question.cause

    @property
    def notes(self) -> tuple[str, ...]:
        """The warnings that fitting gave."""
        return self._fitted.notes

    @property
    def model(self) -> Any:
        """The learner's own model: a tree's nodes, an SVM's support vectors."""
        return self._each(lambda model: model.model)

    @property
    def nobs(self) -> int:
        """The number of rows used, including those of unknown status."""
        if self._fitted.has_rows:
            return len(self._fitted.runs[0].sample)
        return each_result(self.summary())[0].counts.n

    @property
    def censoring(self) -> str:
        """The censoring model that was used, as a value for ``censoring=``."""
        if self._fitted.has_rows:
            return self._fitted.runs[0].working.censoring.plan.text
        return each_result(self.summary())[0].diagnostics.formula

    @property
    def weights(self) -> Any:
        """The censoring weights that it was trained with, on the index of the rows used.

        Under an augmented outcome they are 1, except for a learner that weighs two classes.
        """
        run = self._fitted.runs[0]
        labels = run.sample.frame.labels
        series = [pd.Series(weights, labels, name="weight", copy=True) for weights in run.weights]
        return joined(self._fitted.question, series)

    @property
    def statsmodels(self) -> Any:
        """The statsmodels results of a GLM or GAM, carrying this package's covariance."""
        by_run = [[one.value for one in run.statsmodels] for run in self._fitted.runs]
        if not by_run[0]:
            raise NotAvailableError(
                "Only a GLM or a GAM is fitted through statsmodels, and not with lasso= or firth=."
            )
        results = by_run[0] if len(by_run) == 1 else [*map(list, zip(*by_run, strict=True))]
        return joined(self._fitted.question, results)

    @property
    def coef(self) -> Any:
        """The log odds ratios, or a Cox model's log hazard ratios."""
        return self._of_coefficients(
            lambda c: pd.Series(c.estimate, c.labels, name="coef", copy=True)
        )

    @property
    def se(self) -> Any:
        """Their standard errors, which allow for the estimated working models."""
        return self._of_coefficients(lambda c: pd.Series(c.se, c.labels, name="se"))

    @property
    def vcov(self) -> pd.DataFrame:
        """Their covariance."""
        return self._of_coefficients(lambda c: pd.DataFrame(c.vcov, c.labels, c.labels, copy=True))

    def confint(self, level: float = 0.95) -> pd.DataFrame:
        """Return Wald limits for the coefficients, as `lower` and `upper`."""
        check_number("level", level, 0, 1)
        return self._of_coefficients(
            lambda c: pd.DataFrame(np.transpose(c.limits(level)), c.labels, ["lower", "upper"])
        )

    def odds_ratios(self, level: float = 0.95) -> pd.DataFrame:
        """Return `odds_ratio`, `lower`, `upper` and `pvalue` for all but intercept and smooths."""
        return self._ratios(Coefficients.odds_ratios, level)

    def hazard_ratios(self, level: float = 0.95) -> pd.DataFrame:
        """Return a Cox model's `hazard_ratio`, `lower`, `upper` and `pvalue`."""
        return self._ratios(Coefficients.hazard_ratios, level)

    def _ratios(self, kind: Callable[[Coefficients, float], dict[str, Any]], level: float) -> Any:
        check_number("level", level, 0, 1)

        def table(parts: Coefficients) -> pd.DataFrame:
            ratios = pd.DataFrame(kind(parts, level) | {"pvalue": parts.pvalue}, parts.labels)
            kinds = [term.kind for term in parts.terms for _ in term.labels]
            return ratios[~np.isin(kinds, ["intercept", "smooth"])]

        return self._of_coefficients(table)

    def anova(self, *, nonlinear: bool = False) -> pd.DataFrame:
        """Return a Wald test of each term given all the others: `df`, `chisq` and `pvalue`.

        With `nonlinear`, test each variable as rms does: with all its interactions, then those
        alone, and then whether its curve is a straight line.
        """
        check_flag("nonlinear", nonlinear)
        return self._each(variable_tests if nonlinear else lambda m: m.term_tests().to_frame())

    def contrast(
        self, values: Mapping[str, Any], reference: Mapping[str, Any], data: Any = None
    ) -> Any:
        """Compare two sets of predictors' values, such as ``{"age": 70}`` and ``{"age": 50}``.

        Parameters
        ----------
        values, reference : dict
            A value for each of the same predictors. For the odds or hazard ratio, any other that
            interacts with them is held at its median or commonest level.
        data : DataFrame or list of DataFrames, optional
            The cohort to average risks over; the training rows by default.

        Returns
        -------
        Effect
            With `odds_ratio` (`hazard_ratio` for a Cox model), `risk_difference` and `risk_ratio`.
        """
        return contrast(self._fitted, values, reference, data)

    def equation(self) -> Equation:
        """Write out a GLM, GAM or Cox model: as text, `to_latex()`, `to_python()` or `to_r()`.

        It has every knot. The outer ones of ``bs`` and ``ns`` are the range of the training data.
        """
        return Equation(self._fitted)

    def proportional_hazards(
        self, transform: str = "km", *, robust: bool | None = None
    ) -> pd.DataFrame:
        """Test whether a Cox model's hazard ratios change over time, as R's ``cox.zph`` does.

        Parameters
        ----------
        transform : {"km", "rank", "identity", "log"}
            The scale of time on which to look for a trend.
        robust : bool, optional
            Allow for weights and clusters, which ``cox.zph`` does not. By default, if it has any.

        Returns
        -------
        DataFrame
            `df`, `chisq` and `pvalue` for each term, and for all together as "GLOBAL".
        """
        return proportional_hazards(self._fitted, transform, robust)

    def proportional_odds(self) -> pd.DataFrame:
        """Test whether the odds ratios of a GLM with `common_slopes` change between horizons.

        Returns
        -------
        DataFrame
            `df`, `chisq` and `pvalue` for each term, and for all together as "GLOBAL".
        """
        return proportional_odds(self._fitted)

    def importance(self) -> Any:
        """Return the importance of each predictor in a tree, forest or MARS, largest first."""
        return self._each(
            lambda model: pd.Series(model.importance(), name="importance", dtype=float).sort_values(
                ascending=False, kind="stable"
            )
        )

    @property
    def tuning(self) -> pd.DataFrame:
        """The settings that `tune`, or the learner itself, tried: `score` and `chosen`."""
        procedure = self._fitted.procedure
        if procedure.tuning is not None:
            return procedure.tuning.to_frame()

        def own(model: RiskModel) -> pd.DataFrame:
            if len(procedure.recipes) > 1 or (path := model.models[0].tuning) is None:
                raise NotAvailableError("This model was not tuned.")
            return path.to_frame()

        return self._each(own)

    def predict(self, data: Any = None, *, interval: bool = False, level: float = 0.95) -> Any:
        """Predict the risk of the event by tau.

        Parameters
        ----------
        data : DataFrame, dict or list of DataFrames, optional
            The training data by default. Risks are averaged over a list of completed frames. For
            a fit with landmarks, either rows with a column ``landmark``, or a table of visits,
            which gives a row for each subject at each landmark.
        interval : bool
            Also give pointwise limits (GLM, GAM, Cox). With several targets they are those of each
            target's own regression, stretched if need be to hold the coherent risk.
        level : float
            Their confidence level.

        Returns
        -------
        Series, or DataFrame of `risk`, `lower` and `upper`
            One row for each row of `data`, on its index; NaN where a predictor is missing. With
            several targets, `risk`, `lower` and `upper` each have a column for every target. To
            fill the gaps from imputed training data, pass ``imputations.fill(data)``.
        """
        check_number("level", level, 0, 1)
        check_flag("interval", interval)
        if level != 0.95 and not interval:
            raise SettingError(f"level={level} has no effect without interval=True. Add that.")
        question, model, frames = self._fitted.question, self._fitted.risk_model, self._frames(data)
        index = frames[0].labels
        risks = sum((model.risks(frame) for frame in frames[1:]), model.risks(frames[0])) / len(
            frames
        )
        if not interval and not question.axes:
            return pd.Series(risks[:, 0], index, name="risk")
        if not interval:
            return pd.DataFrame(risks, index, question.index)
        if len(frames) > 1:
            raise NotAvailableError("Intervals need one frame of predictors. Pass it as data.")
        limits = [model.at(j).interval(frames[0], level) for j in range(risks.shape[1])]
        lower, upper = np.transpose(limits, (1, 2, 0))
        parts = {
            "risk": risks,
            "lower": np.minimum(lower, risks),
            "upper": np.maximum(upper, risks),
        }
        if not question.axes:
            return pd.DataFrame({name: part[:, 0] for name, part in parts.items()}, index)
        return pd.concat(
            {k: pd.DataFrame(v, index, question.index) for k, v in parts.items()}, axis=1
        )

    def decision_function(self, data: Any = None) -> Any:
        """Return an SVM's score for each row. A larger score means a higher risk."""
        frames = self._frames(data)
        return self._each(
            lambda model: pd.Series(
                np.mean([model.score(frame) for frame in frames], axis=0),
                frames[0].labels,
                name="score",
            )
        )

    def _frames(self, data: Any) -> list[Frame]:
        if data is None or (isinstance(data, list) and data and isinstance(data[0], pd.DataFrame)):
            tables = (self._fitted.source if data is None else Source.read(data)).frames
        else:
            tables = [as_data_frame(data)]
        return [self._fitted.rows_to_predict(table) for table in tables]

    def summary(
        self,
        data: Data | None = None,
        *,
        by: Any = None,
        cuts: Any = None,
        groups: int = 10,
        df: int | str | None = None,
        censoring: Any = None,
        augment: bool | str | None = None,
        weights: Any = None,
        cluster: Any = None,
    ) -> Any:
        """Judge the model's calibration, discrimination and accuracy.

        Parameters
        ----------
        data : DataFrame or list of DataFrames, optional
            New data with the outcome. By default, the training data. Training rows in it are
            recognised, and judged by their held-out predictions if the learner makes any.
        by : str or array, optional
            Also judge each subgroup, as in ``summary(test, by="sex")["F"].auc``.
        cuts : sequence of float, optional
            Risks that bound the strata of K-calibration; 5, 10, 15 and 20% by default.
        groups : int
            Number of quantile groups for Hosmer-Lemeshow.
        df : int, "groups" or "groups - 2", optional
            Degrees of freedom of both tests: by default "groups - 2" on the training rows and
            "groups" on new data.
        censoring, augment, weights, cluster : optional
            For `data`, in place of those of the fit. "auto" tests the new data afresh, and
            False says that they have no weights or clusters.

        Returns
        -------
        Summary, or CurveSummary if `tau` or `cause` was a list; Subgroups with `by`
        """
        fitted, grouping = self._fitted, Grouping.checked(cuts, groups, df)
        options = {
            "censoring": censoring,
            "augment": augment,
            "weights": weights,
            "cluster": cluster,
        }
        if data is None and all(value is None for value in options.values()):
            if grouping == Grouping() and by is None:
                return fitted.training_summary
            whole = summarise(fitted.caption(), fitted.question, fitted.training_sets, grouping)
            return by_subgroup(whole, fitted.source, by)

        source = fitted.source.copy() if data is None else Source.read(data)
        question, sets = fitted.predictions_of(source, **options)
        (in_use,) = as_in_use(source, fitted.procedure.formulas, [sets])
        sets = [part.judged_alone() for part in in_use]
        whole = summarise(fitted.caption(model=data is None), question, sets, grouping)
        return by_subgroup(whole, source, by)

    @property
    def hosmer_lemeshow(self) -> Any:
        """That of ``summary()``."""
        return self._fitted.training_summary.hosmer_lemeshow

    @property
    def k_calibration(self) -> Any:
        """That of ``summary()``."""
        return self._fitted.training_summary.k_calibration

    @property
    def harrell_c(self) -> Any:
        """That of ``summary()``."""
        return self._fitted.training_summary.harrell_c

    def to_frame(self) -> pd.DataFrame:
        """Return the statistics of ``summary()`` as a table."""
        return self._fitted.training_summary.to_frame()

    def blocks(self) -> list[Block]:
        """Return the printed summary."""
        return self._fitted.training_summary.blocks()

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
        fitted, recipe = self._fitted, self._fitted.recipe
        if fitted.procedure.is_adjusted:
            raise NotAvailableError("Update the original fit, and recalibrate again.")
        if len(fitted.procedure.recipes) > 1:
            raise NotAvailableError("Update the fits that went into the stack, and stack again.")
        text = recipe.formula.text if formula is None else updated_text(recipe.formula, formula)
        known = [{**f.constants, **f.functions} for f in (recipe.formula, recipe.plan.formula)]
        scope = ChainMap(*known, dict(callers_scope()))
        source = fitted.source.copy() if data is None else Source.read(data)
        if source.from_scope:
            old = dict(source.frames[0].items())
            source.frames[0] = source.frames[0].assign(
                **data_from_scope([text], ChainMap(old, scope))
            )
        question, plan = recipe.question, recipe.plan
        moved = "tau" in changes and not np.array_equal(changes["tau"], question.tau)
        if plan.column is not None and moved and "censoring" not in changes:
            raise SettingError(
                f"The probabilities given as censoring= hold for tau={question.tau}. Pass new ones "
                'with the new tau, or censoring="auto".'
            )
        shared = question.arguments | {"strategy": recipe.strategy}
        shared |= {"censoring": plan.text, "augment": plan.augment, "validation": recipe.validation}
        shared |= {name: changes.pop(name) for name in list(changes) if name in shared}
        shown = recipe.shown_formula if formula is None else text
        learner = recipe.learner.with_settings(changes)
        new, source = read_recipe(learner, text, source, scope, shown=shown, **shared)
        if new.formula.response == recipe.formula.response:
            new = replace(new, question=replace(new.question, rivals=question.named_causes))
        return Fit(Fitted.of(new, source))


def inside(fit: object) -> Fitted:
    """Require a fitted model, and return its inside, for the package's own use."""
    if not isinstance(fit, Fit):
        raise SettingError(
            f"A fitted model is needed, such as ipcw_glm returns; got {type(fit).__name__}."
        )
    return fit._fitted
