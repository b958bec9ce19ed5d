"""Internal validation: cross-validation and the optimism bootstrap."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_integer
from survweight.base.tables import Block, Displayable, Heading, Table
from survweight.censoring.choice import CensoringPlan, LazyWeighting
from survweight.censoring.weights import Weights
from survweight.data.sample import Sample
from survweight.errors import DataError, FitError, SurvweightError, warn
from survweight.formula.frame import read_frame
from survweight.formula.values import Factor, as_factor
from survweight.metrics.evaluation import ESTIMATES, Evaluation, Grouping
from survweight.model.fit import Fit
from survweight.model.recipe import Procedure, converged_run
from survweight.model.summary import Heads, Predictions, Summary
from survweight.numerics.arrays import Floats, Integers
from survweight.workflow.folds import Jobs, Population, failure_notes

_CORRECTED = ("harrell_c", "auc", "brier", "calibration_slope", "observed_expected")
_BY_SITE = ("harrell_c", "calibration_slope", "observed_expected")
_FOLDS = 10
_MOST_RESAMPLES = 100_000


class CrossValidation(Summary):
    """The `Summary` of held-out predictions.

    Attributes
    ----------
    failures : list of str
        Why each failed fold failed.
    sites : DataFrame or None
        With ``by=``, the performance at each site when it was left out.
    """

    failures: list[str]
    sites: pd.DataFrame | None


def cross_validate(
    fit: Fit,
    folds: int = _FOLDS,
    *,
    repeats: int = 1,
    by: Any = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    cuts: Any = None,
    groups: int = 10,
    df: int | str | None = None,
) -> CrossValidation:
    """Judge a model on rows that it was not fitted to.

    Weights, knots, scaling, tuning and imputation are learned again in every fold. Folds share
    the events evenly, and keep the fit's clusters whole.

    Parameters
    ----------
    fit : Fit
    folds : int
    repeats : int
        Estimates are averaged over this many random partitions; each test is the middle one.
    by : str or array, optional
        Leave out one level of this column, such as a site, at a time.
    seed : int
    n_jobs : int, optional
        Parallel workers; all cores by default. They are threads, unless
        ``joblib.parallel_config`` chooses processes or Dask. Results do not depend on either.
    progress : bool
        Show a progress bar if the job is long.
    cuts, groups, df
        As in `Fit.summary`.

    Returns
    -------
    Summary
        With the further attributes `failures` and `sites`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ ns(age, 3) + sbp + sex", cohort, tau=5)
    >>> sw.cross_validate(fit, 5).basis
    '5-fold cross-validated predictions'
    """
    grouping = Grouping.checked(cuts, groups, df, on_training_rows=True)
    check_integer("repeats", repeats, 1, _MOST_RESAMPLES // _FOLDS)
    population, sites = Population.of(fit), None
    if by is None:
        partitions = [population.folds(folds, seed + repeat) for repeat in range(repeats)]
        basis = f"{folds}-fold cross-validated predictions" + f" ({repeats} repeats)" * (
            repeats > 1
        )
    else:
        name, sites = _sites(fit, by, population.sample)
        partitions, basis = [sites.codes], f"predictions with each {name} left out"
    risks, failures = population.held_out([fit.procedure], partitions, Jobs(n_jobs, progress))

    judged = [population.judged(risk[None]) for risk in risks[0] if not np.isnan(risk).all()]
    notes = failure_notes(failures, sum(len(np.unique(p)) for p in partitions), "folds")
    for note in notes:
        warn(note)
    table = None if sites is None else _site_table(sites, risks[0, 0], population.weighting)
    heads = fit.heads(model=False)._replace(notes=notes, model=table.blocks if table else list)
    sets = [Predictions(risk[0], weighting) for risk, weighting in judged]
    result = CrossValidation(heads, basis, sets, grouping)
    result.failures, result.sites = failures, table.to_frame() if table else None
    return result


def _sites(fit: Fit, by: Any, sample: Sample) -> tuple[str, Factor]:
    source = fit.source.copy()
    name = source.column(by, "by") or ""
    frame = read_frame(source.frames[0], [name])
    if sample.frame.positions is not None:
        frame = frame.take(sample.frame.positions)
    sites = as_factor(frame.columns[name])
    sites = sites.relabelled(sites.used_levels())
    if sites.codes.min() < 0:
        raise DataError(f"{name} is missing in {frame.row_name(sites.codes.argmin())}. Fill it in.")
    if len(sites.levels) < 2:
        raise DataError(f"{name} is {sites.levels[0]!r} in every row, so none can be left out.")
    return "site" if name == "(by)" else name, sites


def _site_table(sites: Factor, risk: Floats, weighting: LazyWeighting) -> Table:
    rows = []
    for code in range(len(sites.levels)):
        members = np.flatnonzero((sites.codes == code) & ~np.isnan(risk))
        events = int(weighting.sample.subjects.outcome.event[members].sum())
        values = [np.nan] * len(_BY_SITE)
        if events:
            subjects = weighting.sample.subjects.take(members)
            plan = weighting.result.plan
            weights = Weights(subjects, weighting.weights().ipc[members])
            if plan == CensoringPlan() and not subjects.outcome.early.all():
                weights = Weights.kaplan_meier(subjects)
            values = _values(risk[members], weights, _BY_SITE)
        rows.append((len(members), events, *values))
    table = pd.DataFrame(rows, pd.Index(sites.levels, name="left out"), ["n", "events", *_BY_SITE])
    return Table(table, formats=dict.fromkeys(_BY_SITE, ".3f"))


def _values(risk: Floats, weights: Weights, names: tuple[str, ...] = _CORRECTED) -> list[float]:
    fixed = weights.as_fixed(weights.ipc)  # no standard errors are wanted
    evaluation = Evaluation(risk, weights.subjects, lambda: fixed)
    return [evaluation.value(name) for name in names]


@dataclass(frozen=True, repr=False, eq=False)
class Validation(Displayable):
    """Performance corrected for optimism.

    Attributes
    ----------
    table : DataFrame
        By statistic: `apparent`, `optimism`, `corrected`, its `lower` and `upper` 95% limits,
        and the number of `resamples` behind it.
    method : str
        The method that was used.
    failures : list of str
        Why each failed resample failed.
    """

    heads: Heads
    table: pd.DataFrame
    method: str
    failures: list[str]

    def to_frame(self) -> pd.DataFrame:
        """Return `table`."""
        return self.table.copy()

    def blocks(self) -> list[Block]:
        """Return the printed result."""
        shown = self.table.rename(index=lambda name: ESTIMATES[name].label).rename_axis("")
        formats = dict.fromkeys(shown.columns.drop("resamples"), ".4f")
        lines = "\n".join([*self.heads.lines, f"Method: {self.method}"])
        notes = [f"Note: {note}" for note in self.heads.notes]
        return [Heading(self.heads.title), lines, Table(shown, formats=formats), *notes]


def validate(
    fit: Fit,
    resamples: int = 200,
    *,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Validation:
    """Correct a model's apparent performance for optimism, by the bootstrap as in rms.

    The bootstrap misjudges a learner that can memorise its training rows, and cannot keep
    outcomes out of imputation. Those fits get repeated 10-fold cross-validation with as many
    refits, and the result says so.

    Parameters
    ----------
    fit : Fit
    resamples : int
        Number of refits. Clusters are resampled whole.
    seed, n_jobs, progress
        As in `cross_validate`.

    Returns
    -------
    Validation

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(1_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ . - true_risk", cohort, tau=5)
    >>> table = sw.validate(fit, 20).to_frame()
    >>> bool(table.loc["harrell_c", "corrected"] < table.loc["harrell_c", "apparent"])
    True
    """
    check_integer("resamples", resamples, 2, _MOST_RESAMPLES)
    check_integer("seed", seed, 0)
    population, jobs = Population.of(fit), Jobs(n_jobs, progress)
    weighting = population.weighting
    risk = fit.predictor.risk(weighting.sample.frame)
    apparent = Evaluation(risk, weighting.sample.subjects, weighting.weights)
    estimates = [apparent.estimate(name) for name in _CORRECTED]
    values = np.array([estimate.estimate for estimate in estimates])

    if fit.procedure.memorises or population.imputer is not None:
        repeats = max(resamples // _FOLDS, 1)
        held_out = cross_validate(fit, repeats=repeats, seed=seed, n_jobs=n_jobs, progress=progress)
        estimates = [held_out.statistic(name) for name in _CORRECTED]
        corrected = np.array([estimate.estimate for estimate in estimates])
        failures, total = held_out.failures, repeats * _FOLDS
        counts = np.full(len(values), total - len(failures))
        why = "imputed data" if population.imputer else "a learner that can memorise its rows"
        method = f"{repeats} x {_FOLDS}-fold cross-validation, as the bootstrap misjudges {why}"
    else:
        procedure, total = fit.procedure.with_plan(weighting.result.plan), resamples
        tasks = [
            (procedure, population.sample, weighting.weights().ipc, seed, k) for k in range(total)
        ]
        results = jobs.map(_optimism, tasks, len(risk), "Bootstrapping")
        failures = [result for result in results if isinstance(result, str)]
        if len(failures) == total:
            raise FitError(f"Every resample failed. {failures[0]}")
        optimism = np.array([result for result in results if not isinstance(result, str)])
        counts = np.isfinite(optimism).sum(axis=0)
        corrected = values - np.nansum(optimism, axis=0) / np.where(counts, counts, np.nan)
        method = f"optimism bootstrap with {total:,} resamples"
        for note in failure_notes(failures, total, "resamples"):
            warn(note)

    table = pd.DataFrame(
        {"apparent": values, "optimism": values - corrected, "corrected": corrected},
        pd.Index(_CORRECTED, name="statistic"),
    )
    table["lower"] = corrected + [estimate.lower - estimate.estimate for estimate in estimates]
    table["upper"] = corrected + [estimate.upper - estimate.estimate for estimate in estimates]
    table["resamples"] = counts
    heads = fit.heads(model=False)._replace(notes=failure_notes(failures, total, "resamples"))
    return Validation(heads, table, method, failures)


def bootstrap_sample(sample: Sample, rng: np.random.Generator) -> Sample:
    """Draw rows, or whole clusters, with replacement. Copies stay linked for inner folds."""
    clusters = sample.subjects.clusters
    units = len(sample) if clusters is None else int(clusters.max()) + 1
    copies: Integers = np.bincount(rng.integers(units, size=units), minlength=units)
    rows = np.repeat(np.arange(len(sample)), copies if clusters is None else copies[clusters])
    return replace(sample.take(rows), copy_of=rows)


def _optimism(
    procedure: Procedure, sample: Sample, ipc: Floats, seed: int, number: int
) -> Floats | str:
    """Return how much better a refit does on its resample than on the original rows."""
    resample = bootstrap_sample(sample, np.random.default_rng([seed, number]))
    try:
        run = converged_run(procedure, resample)
        risk = run.predictor.risk(sample.frame, strict=False)
    except SurvweightError as error:
        return str(error)
    if np.isnan(risk).any():
        return "The resample lacked a level of a factor. Merge rare levels."
    on_resample = _values(risk[resample.copy_of], run.weighting.weights)
    return np.subtract(on_resample, _values(risk, Weights(sample.subjects, ipc)))
