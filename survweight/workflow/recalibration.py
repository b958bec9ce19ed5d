"""Updating a model for a new population, and shrinking one that is overfitted.

    logit(new risk) = a + b logit(risk)

Both are estimated by weighted logistic regression, or b is fixed (Steyerberg et al., Stat Med 2004,
23:2567). Uniform shrinkage fixes b at the calibration slope that validation expects in new
patients, and estimates a again on the development data (van Houwelingen and le Cessie, Stat Med
1990, 9:1303).
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from survweight.base.checks import check_number
from survweight.base.tags import saved
from survweight.censoring.plan import CensoringPlan
from survweight.censoring.response import Response
from survweight.censoring.working import WorkingModels
from survweight.data.overlap import Fingerprints
from survweight.data.question import Question
from survweight.data.sample import Sample
from survweight.data.source import Data, Source
from survweight.errors import FitError, NotAvailableError, SettingError
from survweight.formula.formula import callers_scope
from survweight.learners.linear.estimation import sandwich
from survweight.metrics.pooling import combine
from survweight.metrics.records import Estimate
from survweight.model.arguments import carry_over, read_samples
from survweight.model.fit import Fit, inside
from survweight.model.fitted import Fitted
from survweight.model.recalibrated import Recalibrated, scores
from survweight.model.recipe import HeldOut, Procedure, Recipe, Run
from survweight.model.risk_models import RiskModel
from survweight.model.selecting import Selecting
from survweight.model.summaries.by_target import each_result, question_of
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit, fit_logistic
from survweight.workflow.validation import Validation

_OVERLAP = (
    "These data include rows that the original model was fitted to, so they cannot validate it. "
    "Recalibrate on new patients, or shrink with recalibrate(fit, slope=validate(fit))."
)


@saved("recalibrating")
@dataclass(frozen=True)
class Recalibrating(Procedure):
    """The `Procedure` that recalibrates the result of `whole`.

    Attributes
    ----------
    slopes
        For each target, if they are not to be estimated.
    local
        The rows are not those of the original, which is kept as `frozen` and never refitted.
    origin
        Recognises the original's own training set: its digest, then its factors. Until the fit is
        saved, `prints` recognises any part of that set too.
    overlaps
        The local rows include some of that set.
    """

    whole: Procedure
    question: Question
    plan: CensoringPlan
    slopes: tuple[float, ...] | None
    local: bool = False
    origin: tuple[str, ...] = ()
    overlaps: bool = False
    frozen: RiskModel | None = field(default=None, metadata={"saved": False})
    prints: Fingerprints | None = field(default=None, metadata={"saved": False})

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        """Those of the original, with the sampling and censoring of these rows."""
        sampling: dict[str, Any] = {"weights": self.asked.weights, "cluster": self.asked.cluster}
        return tuple(
            replace(recipe, question=replace(recipe.question, **sampling), plan=self.plan)
            for recipe in self.whole.recipes
        )

    @property
    def asked(self) -> Question:
        """What the original predicts."""
        return self.question

    @property
    def title(self) -> str:
        """The kind of model."""
        return f"{self.whole.title}, {'recalibrated' if self.local else 'shrunk'}"

    @property
    def memorises(self) -> bool:
        """Whether what is refitted can reproduce its training outcomes."""
        return not self.local and self.whole.memorises

    @property
    def is_adjusted(self) -> bool:
        """True."""
        return True

    @property
    def is_borrowed(self) -> bool:
        """Whether the original was fitted to other rows."""
        return self.local or self.whole.is_borrowed

    def built_on(self, sample: Sample) -> bool:
        """Whether these include rows that the original was fitted to."""
        if not self.origin:
            return self.whole.built_on(sample)
        names = [name for formula in self.formulas for name in formula.predictors]
        digest, *factors = self.origin
        found = Fingerprints.of(sample, names, factors)
        shared = self.prints is not None and bool((self.prints.find(found) >= 0).any())
        return shared or found.digest() == digest or self.whole.built_on(sample)

    def method(self) -> str:
        """Describe the step for a paper."""
        what = "intercept and slope were" if self.slopes is None else "intercept was"
        rows = "local data" if self.local else "development data"
        return f"{self.whole.method()} The {what} estimated on the {rows}.".strip()

    def with_plan(self, plan: CensoringPlan) -> Self:
        """Return it with another censoring model."""
        whole = self.whole if self.local else self.whole.with_plan(plan)
        return replace(self, whole=whole, plan=plan)

    def run(self, sample: Sample, inference: bool = True) -> Run:
        """Fit the original again unless it is frozen, and then the line."""
        if not self.local:
            run = self.whole.run(sample, inference=False)
            return self.after(run.risk_model, run.working, run.held_out, inference)
        if self.overlaps or self.frozen is None:
            raise NotAvailableError(_OVERLAP if self.overlaps else "Recalibrate the fit again.")
        return self.after(self.frozen, self.working_models(sample), None, inference)

    def after(
        self, original: RiskModel, working: WorkingModels, held_out: HeldOut | None, inference: bool
    ) -> Run:
        """Fit a line to each target's risks: those that were held out, if there are any."""
        sample, targets = working.sample, self.question.targets
        for target in targets:
            sample.follow_up.check_learnable(target)
        risks = held_out.risks() if held_out else original.risks(sample.frame)
        judging = working.judging([risks])
        responses = [judging.response(target) for target in targets]
        slopes = self.slopes or [None] * len(targets)
        lines = map(partial(_line, inference=inference), scores(risks).T, responses, slopes)
        intercepts, fitted_slopes = zip(*lines, strict=True)
        model = Recalibrated(original, intercepts, fitted_slopes, len(self.question.causes))
        held_out = held_out and replace(held_out, risks=partial(model.adjusted, risks))
        return Run(model, working, tuple(response.ipc for response in responses), held_out)


def _line(
    score: Floats, response: Response, slope: float | None, inference: bool
) -> tuple[Estimate, Estimate]:
    """Return the intercept and the slope."""
    score, y, w = (values[response.known] for values in (score, response.y, response.w))
    if slope is None and np.ptp(score) < 1e-9:
        raise FitError("Every patient has the same risk, so there is no slope. Use slope=False.")
    X = np.column_stack([np.ones(len(y)), score] if slope is None else [np.ones(len(y))])
    offset = (slope or 0.0) * score
    fit = fit_logistic(X, y, w, offset=offset)
    if not fit.converged:
        raise FitError("The recalibration did not converge. With few events, use slope=False.")
    if slope is None and fit.coef[1] <= 0:
        raise FitError(
            f"The calibration slope is {fit.coef[1]:.3g}, which would reverse the order of the "
            "risks. Check how the columns are coded or, with few events, use slope=False."
        )
    se = np.full(len(fit.coef), np.nan)
    if inference:
        meat = response.score_covariance(X, w * (y - expit(X @ fit.coef + offset)))
        se = np.sqrt(sandwich(fit.information, meat).diagonal())
    return (
        Estimate.wald("intercept", fit.coef[0], se[0]),
        Estimate.wald("slope", fit.coef[1], se[1]) if slope is None else Estimate("slope", slope),
    )


def recalibration_of(procedure: Procedure) -> Recalibrating | None:
    """Return a procedure's recalibration, if it has one. One on local data comes first."""
    steps = []
    while isinstance(procedure, Recalibrating | Selecting):
        steps += [procedure] if isinstance(procedure, Recalibrating) else []
        procedure = procedure.whole
    return max(steps, key=lambda step: step.local, default=None)


def recalibrate(
    fit: Fit,
    data: Data | None = None,
    *,
    slope: Any = True,
    censoring: Any = None,
    augment: bool | str | None = None,
    weights: Any = None,
    cluster: Any = None,
) -> Fit:
    """Move and stretch a model's log odds, to suit a new population or to undo overfitting.

    Parameters
    ----------
    fit : Fit
        Any model, fresh or loaded.
    data : DataFrame or list of DataFrames, optional
        Local patients with their outcomes. Leave it out to shrink a fit on its own rows.
    slope : bool, float or Validation
        True estimates the slope, and False keeps it at 1, so that only the intercept moves. A
        number fixes it. The result of ``validate(fit)`` fixes it at the corrected calibration
        slope, or at 1 if that is less: uniform shrinkage.
    censoring, augment, weights, cluster : optional
        For `data`, as in `Fit.summary`.

    Returns
    -------
    Fit
        It predicts from the same columns. ``fit.model`` has its `intercept` and `slope`. Its own
        summary is of the rows that set those, so judge it with `validate` or on other data.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(4_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age + sex", cohort[:2_000], tau=5)
    >>> sw.recalibrate(fit, cohort[2_000:], slope=False).model.slope.estimate
    1.0
    """
    fitted = inside(fit)
    if isinstance(each_result(data)[0], Validation):
        raise SettingError("data must be a table. To shrink, write slope=validate(fit).")
    slopes = _slopes(slope, fitted)
    options = {"censoring": censoring, "augment": augment, "weights": weights, "cluster": cluster}
    if data is not None:
        return _on_local_rows(fitted, Source.read(data), slopes, options)
    if isinstance(slope, bool | np.bool_):
        raise SettingError(
            "recalibrate needs data, the local patients. To shrink the fit on its own rows, give "
            "slope=validate(fit)."
        )
    if given := [name for name, value in options.items() if value is not None]:
        raise SettingError(f"{given[0]}= applies to local data, but none were given. Leave it out.")
    procedure = Recalibrating(fitted.procedure, fitted.question, fitted.recipe.plan, slopes)
    runs = [procedure.after(r.risk_model, r.working, r.held_out, True) for r in fitted.runs]
    return _pooled(procedure, fitted, fitted.source, runs, [])


def _slopes(slope: Any, fitted: Fitted) -> tuple[float, ...] | None:
    count, results = len(fitted.question.targets), each_result(slope)
    if isinstance(slope, bool | np.bool_):
        return None if slope else (1.0,) * count
    if not isinstance(results[0], Validation):
        check_number("slope, unless True, False or the result of validate(),", slope)
        return (float(slope),) * count
    own = fitted.caption()
    if [question_of(r).targets[0] for r in results] != list(fitted.question.targets) or any(
        (r._caption.title, r._caption.lines[0]) != (own.title, own.lines[0]) for r in results
    ):
        raise SettingError(
            "slope= is the validation of another model. Pass validate() of this fit."
        )
    slopes = [float(result.table.loc["calibration_slope", "corrected"]) for result in results]
    if not np.min(slopes) > 0:
        raise FitError(
            f"The corrected calibration slope is {np.min(slopes):.3g}, so no shrinkage would "
            "leave a useful model. Use fewer terms, or ridge=."
        )
    return tuple(min(value, 1.0) for value in slopes)


def _on_local_rows(
    fitted: Fitted, source: Source, slopes: tuple[float, ...] | None, options: dict[str, Any]
) -> Fit:
    formulas = fitted.procedure.formulas
    question, plan = carry_over(
        source, fitted.question, fitted.recipe.plan, formulas, callers_scope(), **options
    )
    first, *others = read_samples(source, formulas, question, plan)
    working = WorkingModels(first, plan, question.horizon, formulas)
    working.fit()
    workings = [working, *map(working.on, others)]
    sets = [fitted.predictions(one, number) for number, one in enumerate(workings)]
    overlaps = any(part.basis.rows != "new" for part in sets)
    procedure = Recalibrating(
        fitted.procedure, question, plan, slopes, True, fitted.origin, overlaps, fitted.risk_model
    )
    if fitted.has_rows and not overlaps:
        prints = Fingerprints.of(fitted.runs[0].sample, fitted.predictors, fitted.origin[1:])
        procedure = replace(procedure, prints=prints)
    runs = []
    for part in sets:
        held_out = None
        if overlaps and part.basis.held_out:
            held_out = HeldOut(part.risks.copy, part.basis.text, part.folds)
        runs.append(procedure.after(fitted.risk_model, part.working, held_out, True))
    return _pooled(procedure, fitted, source, runs, [_OVERLAP] if overlaps else [])


def _pooled(
    procedure: Recalibrating, original: Fitted, source: Source, runs: list[Run], notes: list[str]
) -> Fit:
    """Return the fit with one line for all imputations, by Rubin's rules."""
    models = [run.risk_model for run in runs if isinstance(run.risk_model, Recalibrated)]

    def pool(by_run: list[tuple[Estimate, ...]]) -> tuple[Estimate, ...]:
        return tuple(
            combine(parts[0].name, [(p.estimate, p.se) for p in parts], len(runs[0].sample))
            for parts in zip(*by_run, strict=True)
        )

    intercepts, slopes = pool([m.intercepts for m in models]), pool([m.slopes for m in models])
    model = Recalibrated(original.risk_model, intercepts, slopes, models[0].causes)
    runs = [replace(run, risk_model=model) for run in runs]
    fitted = Fitted.from_runs(procedure, source, runs, notes)
    notes = list(dict.fromkeys([*original.notes, *fitted.notes]))
    return Fit(replace(fitted, risk_model=model, notes=tuple(notes)))
