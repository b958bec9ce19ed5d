"""Judging a model on folds or sites that it was not fitted to."""

from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_integer
from survweight.base.tables import Block, Table
from survweight.censoring.response import Weighted
from survweight.data.sample import Sample
from survweight.errors import DataError, SettingError, warn
from survweight.formula.frame import read_labels
from survweight.formula.values import Factor
from survweight.metrics.evaluation import Evaluation, Grouping
from survweight.model.fit import Fit, inside
from survweight.model.fitted import Fitted
from survweight.model.summaries.by_target import each_result
from survweight.model.summaries.curves import summarise
from survweight.model.summaries.predictions import Predictions
from survweight.survival.timeline import Timeline
from survweight.workflow.folds import Jobs, Resampler, failure_notes

FOLDS, MOST_RESAMPLES = 10, 100_000

_BY_SITE = ("harrell_c", "calibration_slope", "observed_expected")


def cross_validate(
    fit: Fit,
    folds: int = FOLDS,
    *,
    repeats: int = 1,
    by: Any = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
    cuts: Any = None,
    groups: int = 10,
    df: int | str | None = None,
) -> Any:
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
        Leave out one level of this column, such as a site, at a time. A cluster with rows at
        that site is left out of training whole.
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
        With the further attributes `failures`, the reason for each failed fold, and `sites`, the
        performance at each site with ``by=``.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ ns(age, 3) + sbp + sex", cohort, tau=5)
    >>> sw.cross_validate(fit, 5).basis
    '5-fold cross-validated predictions'
    """
    grouping, fitted = Grouping.checked(cuts, groups, df), inside(fit)
    check_integer("repeats", repeats, 1, MOST_RESAMPLES // FOLDS)
    check_integer("seed", seed, 0)
    resampler, sites = Resampler.of(fitted), None
    if by is None:
        partitions = [resampler.folds(folds, seed + repeat) for repeat in range(repeats)]
        basis = f"{folds}-fold cross-validated predictions"
        basis += f" ({repeats} repeats)" if repeats > 1 else ""
    elif (folds, repeats, seed) != (FOLDS, 1, 0):
        raise SettingError("by= sets the folds itself. Leave out folds=, repeats= and seed=.")
    else:
        name, sites = _sites(fitted, by, resampler.sample)
        partitions, basis = [sites.codes], f"predictions with each {name} left out"
    risks, failures = resampler.held_out([fitted.procedure], partitions, Jobs(n_jobs, progress))

    sets = [
        resampler.judged(risk[None], partition, basis)[0]
        for risk, partition in zip(risks[0], partitions, strict=True)
        if not np.isnan(risk).all()
    ]
    notes = failure_notes(failures, sum(len(np.unique(p)) for p in partitions), "folds")
    for note in notes:
        warn(note)
    tables = [None if sites is None else _site_table(sites.levels, part) for part in sets[0].each]
    blocks: list[list[Block]] = [[] if table is None else [table] for table in tables]
    caption = fitted.caption()._replace(notes=tuple(notes), model=blocks.__getitem__)
    result = summarise(caption, fitted.question, sets, grouping, imputed=False)
    for summary, table in zip(each_result(result), tables, strict=True):
        summary.failures, summary.sites = failures, table and table.to_frame()
    return result


def _sites(fitted: Fitted, by: Any, sample: Sample) -> tuple[str, Factor]:
    source, frame = fitted.source.copy(), sample.frame
    name = source.column(by, "by") or ""
    sites = read_labels(source.frames[0], name)
    sites = sites[frame.rows]
    sites = sites.relabelled(sites.used_levels())
    if sites.codes.min() < 0:
        raise DataError(f"{name} is missing in {frame.row_name(sites.codes.argmin())}. Fill it in.")
    if len(sites.levels) < 2:
        raise DataError(f"{name} is {sites.levels[0]!r} in every row, so none can be left out.")
    return "site" if name == "(by)" else name, sites


def _site_table(sites: tuple[str, ...], predictions: Predictions) -> Table:
    rows, whole = [], predictions.evaluation
    for code in range(len(sites)):
        members = np.flatnonzero(predictions.folds == code)
        events = int(whole.follow_up.event(whole.target)[members].sum())
        values = [np.nan] * len(_BY_SITE)
        if events:
            response, tau = whole.response.take(members), whole.target.tau
            own = response.follow_up
            if whole.response.is_marginal and tau and not own.ended_before(tau).all():
                response = Weighted.kaplan_meier(own, whole.target, Timeline.of(own, tau)).fixed()
            evaluation = Evaluation.of(whole.risk[members], response)
            values = [evaluation.value(name) for name in _BY_SITE]
        rows.append((len(members), events, *values))
    table = pd.DataFrame(rows, pd.Index(sites, name="left out"), ["n", "events", *_BY_SITE])
    return Table(table, formats=dict.fromkeys(_BY_SITE, ".3f"))
