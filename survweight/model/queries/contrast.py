"""The effect of changing some predictors: on one patient's odds, and on a cohort's mean risk.

With model rows x1 and x0, the log odds ratio is (x1 - x0)'b, as in `rms::contrast`. The mean risks
m1 and m0 come from giving every patient one set of values and then the other (Lane and Nelder,
Biometrics 1982, 38:613). Their covariance is

    G V G' + sum of s^2 (p - m)(p - m)'

for gradients G, the covariance V of b, and each patient's share s and pair of risks p. The second
part is the cohort's own sampling error (Graubard and Korn, Biometrics 1999, 55:652). The parts are
uncorrelated, as residuals have mean 0 given the predictors. Rubin's rules pool imputations.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from survweight.base.checks import check_choice
from survweight.base.tables import Block, Displayable, Heading
from survweight.data.follow_up import FollowUp
from survweight.data.sample import Sample
from survweight.data.source import Source
from survweight.errors import DataError, NotAvailableError, SettingError, listing, warn
from survweight.formula.frame import Frame, column_names, read_frame, read_labels
from survweight.formula.values import Column, Factor, as_numbers, is_missing, label
from survweight.learners.cox import CoxModel
from survweight.learners.cox.averages import mean_risk_covariance, refitted
from survweight.learners.cox.estimation import CauseFit
from survweight.learners.gam.model import GAMModel
from survweight.learners.linear.glm import GLMModel
from survweight.learners.linear.identification import moved_by
from survweight.learners.linear.predictor import LinearPredictor, split_offset
from survweight.metrics.pooling import rubin
from survweight.metrics.records import Estimate, estimates_table
from survweight.model.fitted import Fitted
from survweight.model.pooled import imputations
from survweight.model.queries.variations import Coded, Variation
from survweight.model.recalibrated import scores
from survweight.model.risk_models import Learned, RiskModel
from survweight.model.summaries.by_target import by_target
from survweight.numerics.arrays import Floats


@dataclass(frozen=True, repr=False, eq=False)
class Effect(Displayable):
    """One set of predictors' values against another.

    Attributes
    ----------
    odds_ratio, hazard_ratio : Estimate
        For one patient. A Cox model has the second, and other models the first.
    risk, reference_risk : Estimate
        The cohort's mean risk, if everybody had the first set of values, or the second.
    risk_difference, risk_ratio : Estimate
        Between those two.
    """

    _title: str
    _notes: tuple[str, ...]
    _is_hazard: bool
    _ratio: Estimate
    risk: Estimate
    reference_risk: Estimate
    risk_difference: Estimate
    risk_ratio: Estimate

    @property
    def odds_ratio(self) -> Estimate:
        """The ratio of one patient's odds."""
        if self._is_hazard:
            raise NotAvailableError("A Cox model has no odds ratio. Use hazard_ratio.")
        return self._ratio

    @property
    def hazard_ratio(self) -> Estimate:
        """The ratio of one patient's hazards."""
        if not self._is_hazard:
            raise NotAvailableError("Only a Cox model has a hazard ratio. Use odds_ratio.")
        return self._ratio

    @property
    def _estimates(self) -> dict[str, Estimate]:
        names = ("risk", "reference_risk", "risk_difference", "risk_ratio")
        ratio = "hazard_ratio" if self._is_hazard else "odds_ratio"
        return {name: getattr(self, name) for name in (ratio, *names)}

    def to_frame(self) -> pd.DataFrame:
        """Return `estimate`, `se`, `lower` and `upper`, by the name of each attribute."""
        table = estimates_table(list(self._estimates.values())).to_frame()
        return table.set_axis(pd.Index(self._estimates, name="statistic"))

    def blocks(self) -> list[Block]:
        """Return the printed result."""
        table = estimates_table(list(self._estimates.values()))
        return [Heading(self._title), table, " ".join(self._notes)]


@dataclass
class Groundwork:
    """What contrasts over a fit's training rows share: a typical row and, by imputation, more."""

    typical: Frame | None = None
    coded: dict[int, Coded] = field(default_factory=dict)
    fits: dict[int, list[CauseFit]] = field(default_factory=dict)


def contrast(
    fitted: Fitted, values: Any, reference: Any, data: Any = None, shared: Groundwork | None = None
) -> Any:
    """Compare two sets of values, for each target. See `Fit.contrast`."""
    sides = _checked(values, reference, fitted.predictors)
    members, question = imputations(fitted.risk_model), fitted.question
    trained = [run.sample for run in fitted.runs] if fitted.has_rows else [None] * len(members)
    if data is None:
        cohorts = [(run.sample.frame, run.sample.follow_up) for run in fitted.runs]
    else:
        cohorts = [_cohort(fitted, table, sides[0]) for table in Source.read(data).frames]
    shared = shared if data is None else None
    typical = (shared and shared.typical) or _typical(cohorts[0][0], fitted.predictors)
    if shared:
        shared.typical = typical
    patients = [_set(typical, side) for side in sides]
    held = [f"{name} = {_shown(typical.columns[name])}" for name in _modifiers(fitted, sides[0])]

    parts = []
    for k in range(max(len(members), len(cohorts))):
        (frame, design), own = cohorts[k % len(cohorts)], k % len(members)
        model, kept = members[own], shared or Groundwork()
        if own not in kept.coded:
            kept.coded[own] = Coded.of(model, frame, len(members))
            kept.fits[own] = _cox_fits(model.at(0), trained[own])
        pairs = zip(sides, patients, strict=True)
        varied = [Variation(_set(frame, side), side, patient) for side, patient in pairs]
        parts.append(
            _of_imputation(model, kept.fits[own], kept.coded[own], patients, varied, design)
        )
    rows = len(cohorts[0][0])
    title = " against ".join(listing(f"{k} = {label(v)}" for k, v in s.items()) for s in sides)
    results = [
        _result(f"{title}: {one.phrase}", fitted.risk_model.at(j), each, rows, held)
        for j, (one, each) in enumerate(zip(question.each(), np.swapaxes(parts, 0, 1), strict=True))
    ]
    return by_target(question, results)


def _checked(values: Any, reference: Any, predictors: list[str]) -> list[dict[str, Any]]:
    for side in (values, reference):
        if not isinstance(side, Mapping) or not side:
            raise SettingError(
                f'A contrast takes two dicts, as in ({{"age": 70}}, {{"age": 50}}); got {side!r}.'
            )
        for name, value in side.items():
            check_choice("A predictor", name, predictors)
            if is_list_like(value) or pd.isna(value) or value == "":
                raise SettingError(f"{name} must be given one value; got {value!r}.")
    if lone := [name for name in (*values, *reference) if (name in values) != (name in reference)]:
        raise SettingError(f"{lone[0]} is on only one side of the contrast. Give it on both.")
    return [dict(values), {name: reference[name] for name in values}]


def _cohort(fitted: Fitted, table: pd.DataFrame, given: dict[str, Any]) -> tuple[Frame, FollowUp]:
    """Read the rows to average over, with their weights and clusters but no outcome."""
    question, present = fitted.question, column_names(table)
    table = table.copy(deep=False)
    for name, value in given.items():
        table[present.get(name, name)] = value
    frame = fitted.rows_to_predict(table)
    weights: Floats = np.ones(len(frame))
    clusters = None
    if question.weights in present:
        name = str(question.weights)
        weights = as_numbers(read_frame(table, [name]).columns[name], name)[frame.rows]
        if (weights < 0).any() or np.isinf(weights).any():
            raise DataError(f"{name} must be finite and at least 0. Correct it, or drop the rows.")
    elif question.weights == "(weights)":
        raise DataError(
            "The model's weights= were an array, so those of these rows are unknown. Put them in "
            'a column named "(weights)", with 1 throughout if the rows count equally.'
        )
    elif question.weights is not None:
        warn(f"The data have no column {question.weights!r}, so their rows count equally.")
    usable = (weights > 0) & ~np.isnan(fitted.risk_model.risks(frame)).any(axis=1)
    if group := next((name for name in (question.cluster, question.id) if name in present), None):
        clusters = read_labels(table, group).codes[frame.rows]
        usable &= clusters >= 0
    if not usable.any():
        raise DataError(
            f"No row of data has all of {listing(fitted.predictors)}. Pass some that do."
        )
    if not usable.all():
        warn(f"{(~usable).sum():,} incomplete row(s) were left out of the mean risks.")
    design = FollowUp(np.zeros(len(frame), np.int8), case_weights=weights, clusters=clusters)
    return frame.take(np.flatnonzero(usable)), design.take(np.flatnonzero(usable))


def _typical(frame: Frame, names: list[str]) -> Frame:
    """Return one row, of each column's commonest level or its middle value."""
    columns: dict[str, Column] = {}
    for name in names:
        column = frame.columns[name]
        known = column[~is_missing(column)] if not is_missing(column).all() else column
        if isinstance(known, Factor):
            columns[name] = replace(
                known, codes=np.array([np.bincount(known.codes + 1).argmax() - 1])
            )
        else:
            columns[name] = np.quantile(known, [0.5], method="lower")
    kinds = {name: frame.kinds[name] for name in names if name in frame.kinds}
    return Frame(columns, pd.RangeIndex(1), kinds=kinds, warned_of=frame.warned_of)


def _set(frame: Frame, values: dict[str, Any]) -> Frame:
    """Give every row the same value of some columns."""
    one = read_frame(pd.DataFrame([values]), values).take(np.zeros(len(frame), np.intp))
    texts = {name: text for name, text in frame.texts.items() if name not in values}
    return replace(
        frame,
        columns=frame.columns | one.columns,
        kinds=frame.kinds | one.kinds,
        texts=texts | one.texts,
        warned_of=frame.warned_of,
    )


def _shown(column: Column) -> str:
    return column.lookup(column.levels, "NA")[0] if isinstance(column, Factor) else f"{column[0]:g}"


def _modifiers(fitted: Fitted, changed: dict[str, Any]) -> list[str]:
    """Return the other predictors on which one patient's ratio can depend."""
    names = fitted.predictors
    if all(_is_regression(member.at(0)) for member in imputations(fitted.risk_model)):
        formula = fitted.recipe.formula
        read = (formula.columns_in(*term) for term in formula.terms)
        names = [name for term in read if not changed.keys().isdisjoint(term) for name in term]
    return [name for name in dict.fromkeys(names) if name not in changed]


def _is_regression(model: RiskModel) -> bool:
    return isinstance(model, Learned) and isinstance(model.model, GLMModel | GAMModel | CoxModel)


def _cox_fits(part: RiskModel, trained: Sample | None) -> list[CauseFit]:
    """Return the fit of each cause, if this is a Cox model with its rows."""
    if trained is None or not (isinstance(part, Learned) and isinstance(part.model, CoxModel)):
        return []
    return refitted(part.model, part.design.matrix(trained.frame)[0], trained.follow_up)


def _of_imputation(
    model: RiskModel,
    fits: list[CauseFit],
    coded: Coded,
    patients: list[Frame],
    varied: list[Variation],
    design: FollowUp,
) -> Floats:
    """Return by target the values, then the variances, of what `_result` pools."""
    shares, results = design.weights / design.weights.sum(), []
    own = np.concatenate([model.risks(patient) for patient in patients])
    risks = np.stack([coded.risks(model, one) for one in varied])
    cohorts: list[Floats] = []
    for j in range(risks.shape[2]):
        means, part = risks[:, :, j] @ shares, model.at(j)
        ratio, covariance = (np.diff(scores(own[::-1, j]))[0], np.nan), np.full((2, 2), np.nan)
        if _is_regression(part):
            assert isinstance(part, Learned)
            if not cohorts:  # every target has the same design
                pair = np.vstack([part.design.matrix(patient)[0] for patient in patients])
                cohorts = [coded.matrix(part.design, one) for one in varied]
            if isinstance(part.model, CoxModel):
                ratio, covariance = _of_cox(part.model, pair, cohorts, shares, fits)
            else:
                ratio, covariance = _of_logistic(part.model, pair, cohorts, shares)
            if np.isinf(ratio[1]):  # the data do not determine the effect, so no value means much
                results.append(np.full((2, 5), np.nan))
                continue
        with np.errstate(divide="ignore", invalid="ignore"):
            combinations = np.array([[1, 0], [0, 1], [1, -1], [1, -1] / means])
            values = [*means, means[0] - means[1], np.log(means[0] / means[1])]
            sampled = combinations @ (risks[:, :, j] - means[:, None]) * shares
            variances = ((combinations @ covariance) * combinations).sum(axis=1)
        variances += [design.variance(influence) for influence in sampled]
        results.append(np.array([[ratio[0], *values], [ratio[1], *variances]]))
    return np.array(results)


def _of_logistic(
    model: GLMModel | GAMModel, pair: Floats, cohorts: list[Floats], shares: Floats
) -> tuple[tuple[float, float], Floats]:
    """Return the log odds ratio with its variance, and the covariance of the mean risks."""

    def columns(X: Floats) -> Floats:
        if isinstance(model, GAMModel):
            return model.design.expand(X)
        return split_offset(X, model.terms)[0]

    eta, rows = model.log_odds(pair)[0], columns(pair)
    risks = map(model.risk, cohorts)
    slopes = [shares * p * (1 - p) @ columns(X) for p, X in zip(risks, cohorts, strict=True)]
    covariance = _covariance(model.predictor, np.array([rows[0] - rows[1], *slopes]))
    if model.coefficients.selected or not model.predictor.valid.any():
        covariance *= np.nan
    elif np.isnan(covariance[0, 0]):
        covariance[0, 0] = np.inf
    return (eta[0] - eta[1], covariance[0, 0]), covariance[1:, 1:]


def _covariance(predictor: LinearPredictor, G: Floats) -> Floats:
    """Return the covariance of G b, with NaN for a row that the data do not determine."""
    centred = G - np.outer(G[:, 0], predictor.centre)
    G = np.where(np.abs(G) > 1e-7 * np.abs(G).max(), G, 0)  # a separated level's risk stays at 0
    centred[moved_by(G, predictor.undetermined).any(axis=1)] = np.nan
    return centred @ predictor.covariance @ centred.T


def _of_cox(
    model: CoxModel, pair: Floats, cohorts: list[Floats], shares: Floats, fits: list[CauseFit]
) -> tuple[tuple[float, float], Floats]:
    """Return the log hazard ratio with its variance, and the covariance of the mean risks."""
    hazard, columns = model.hazard, model.columns
    change = np.diff(columns.covariates(pair), axis=0)[0]
    ratio = -np.diff(np.log(hazard.relative(columns, pair)))[0], change @ hazard.covariance @ change
    if not hazard.valid[change != 0].all():
        ratio = np.nan, np.inf
    elif np.ptp(columns.stratum(pair)):
        ratio = np.nan, np.nan
    if not fits or np.isinf(ratio[1]):
        return ratio, np.full((2, 2), np.nan)
    return ratio, mean_risk_covariance(model, fits, cohorts, shares)


def _result(title: str, model: RiskModel, parts: Floats, rows: int, held: list[str]) -> Effect:
    """Pool the imputations. Each has values and variances, with the two ratios as logs."""
    (values, variances), df = parts[0], np.full(5, np.inf)
    if len(parts) > 1:
        values, variances, df = rubin(parts[:, 0], parts[:, 1], rows - 1)
    first = imputations(model)[0]
    is_hazard = _is_regression(first) and isinstance(first.model, CoxModel)
    ratio = "Hazard ratio" if is_hazard else "Odds ratio"
    names = [ratio, "Mean risk", "Mean risk at the reference", "Risk difference", "Risk ratio"]
    estimates = []
    for j, (name, value, se) in enumerate(zip(names, values, np.sqrt(variances), strict=True)):
        if not np.isfinite(value):
            reason = "a level has no events, columns repeat each other, or the strata differ"
            estimates.append(Estimate(name, reason=reason))
        elif j in (0, 4):
            size = np.exp(value)
            estimates.append(Estimate.wald(name, size, size * se, log_scale=True, df=df[j]))
        else:
            estimates.append(Estimate.wald(name, value, se, (-1.0 * (j == 3), 1.0), df=df[j]))
    notes = [f"Mean risks are over {rows:,} rows, each with its own other predictors."]
    if held:
        notes.append(f"The {ratio.lower()} depends on others too, and is at {listing(held, 12)}.")
    if reason := next((estimate.reason for estimate in estimates if estimate.reason), ""):
        notes.append(f"A row is blank because {reason}.")
    if any(np.isnan(estimate.se) and not estimate.reason for estimate in estimates):
        notes.append(
            "Standard errors need a GLM, GAM or Cox model whose coefficients have them, and a Cox "
            "model's mean risks also need its training rows."
        )
    return Effect(title, tuple(notes), is_hazard, *estimates)
