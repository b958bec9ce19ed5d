"""Apparent performance, corrected for optimism.

Optimism is the mean, over bootstrap resamples, of a refit's performance on its own resample less
that on the original rows (Efron, JASA 1983, 78:316; Harrell, Lee and Mark, Stat Med 1996, 15:361).
The interval is the apparent one, shifted by as much (Noma et al., Stat Med 2021, 40:5691).
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_integer
from survweight.base.tables import Block, Displayable, Heading, Table
from survweight.censoring.response import Response
from survweight.data.question import Question
from survweight.data.sample import Sample
from survweight.errors import FitError, SurvweightError, warn
from survweight.metrics.evaluation import ESTIMATES, Evaluation
from survweight.metrics.records import Estimate
from survweight.model.fit import Fit, inside
from survweight.model.recipe import Procedure
from survweight.model.summaries.by_target import by_target, each_result
from survweight.model.summaries.predictions import IN_SAMPLE, Predictions
from survweight.model.summaries.printing import Caption
from survweight.numerics.arrays import Floats, Integers
from survweight.workflow.cross_validation import FOLDS, MOST_RESAMPLES, cross_validate
from survweight.workflow.folds import Jobs, Resampler, failure_notes

_CORRECTED = ("harrell_c", "auc", "brier", "calibration_slope", "observed_expected")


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

    _caption: Caption
    _question: Question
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
        lines = "\n".join([*self._caption.lines, f"Method: {self.method}"])
        notes = [f"Note: {note}" for note in self._caption.notes]
        return [
            Heading(f"{self._caption.title}: {self._question.phrase}"),
            lines,
            Table(shown, formats=formats),
            *notes,
        ]


def validate(
    fit: Fit,
    resamples: int = 200,
    *,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Any:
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
        For several horizons or causes, `at` gives that of one, and the tables are stacked.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(1_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ . - true_risk", cohort, tau=5)
    >>> table = sw.validate(fit, 20).to_frame()
    >>> bool(table.loc["harrell_c", "corrected"] < table.loc["harrell_c", "apparent"])
    True
    """
    check_integer("resamples", resamples, 2, MOST_RESAMPLES)
    check_integer("seed", seed, 0)
    fitted = inside(fit)
    resampler = Resampler.of(fitted)
    working, question = resampler.working, fitted.question
    risks = fitted.risk_model.risks(working.sample.frame)
    apparent = Predictions(risks, question.targets, working, IN_SAMPLE).judged_alone()
    estimates = [[part.evaluation.estimate(name) for name in _CORRECTED] for part in apparent.each]
    values = np.array(estimates, float)

    if fitted.procedure.memorises or resampler.imputer is not None:
        folds = min(FOLDS, resampler.units)
        repeats = min(max(resamples // folds, 1), MOST_RESAMPLES // FOLDS)
        held_out = cross_validate(
            fit, folds, repeats=repeats, seed=seed, n_jobs=n_jobs, progress=progress
        )
        estimates = [[getattr(one, name) for name in _CORRECTED] for one in each_result(held_out)]
        corrected, failures, total = np.array(estimates, float), held_out.failures, repeats * folds
        counts = np.full(values.shape, total - len(failures))
        why = "imputed data" if resampler.imputer else "a learner that can memorise its rows"
        method = f"{repeats} x {folds}-fold cross-validation, as the bootstrap misjudges {why}"
    else:
        procedure, total = fitted.procedure.with_plan(working.censoring.plan), resamples
        responses = [working.response(target).fixed() for target in question.targets]
        tasks = [(procedure, resampler.sample, responses, seed, k) for k in range(total)]
        results = Jobs(n_jobs, progress).map(_optimism, tasks, len(risks), "Bootstrapping")
        failures = [result for result in results if isinstance(result, str)]
        if len(failures) == total:
            raise FitError(f"Every resample failed. {failures[0]}")
        optimism = np.array([result for result in results if not isinstance(result, str)])
        counts = np.isfinite(optimism).sum(axis=0)
        corrected = values - np.nansum(optimism, axis=0) / np.where(counts, counts, np.nan)
        method = f"optimism bootstrap with {total:,} resamples"
        for note in failure_notes(failures, total, "resamples"):
            warn(note)

    caption = fitted.caption()._replace(notes=tuple(failure_notes(failures, total, "resamples")))
    tables = map(_table, values, corrected, estimates, counts)
    pairs = zip(question.each(), tables, strict=True)
    return by_target(question, [Validation(caption, *pair, method, failures) for pair in pairs])


def _table(
    apparent: Floats, corrected: Floats, estimates: list[Estimate], counts: Integers
) -> pd.DataFrame:
    columns = {"apparent": apparent, "optimism": apparent - corrected, "corrected": corrected}
    columns["lower"] = corrected + [estimate.lower - estimate.estimate for estimate in estimates]
    columns["upper"] = corrected + [estimate.upper - estimate.estimate for estimate in estimates]
    return pd.DataFrame(columns | {"resamples": counts}, pd.Index(_CORRECTED, name="statistic"))


def bootstrap_sample(sample: Sample, rng: np.random.Generator) -> Sample:
    """Draw rows, or whole clusters, with replacement. Copies stay linked for inner folds."""
    clusters = sample.follow_up.clusters
    units = len(sample) if clusters is None else int(clusters.max()) + 1
    copies: Integers = np.bincount(rng.integers(units, size=units), minlength=units)
    rows = np.repeat(np.arange(len(sample)), copies if clusters is None else copies[clusters])
    drawn = replace(sample.take(rows), copy_of=rows, kin=rows)
    if clusters is None:
        return drawn
    # Each draw is a cluster of its own, or a fit would take the copying for correlation.
    draw = (
        (copies.cumsum() - copies)[clusters[rows]] + np.arange(len(rows)) - rows.searchsorted(rows)
    )
    return replace(drawn, follow_up=replace(drawn.follow_up, clusters=draw), kin=clusters[rows])


def _optimism(
    procedure: Procedure, sample: Sample, responses: list[Response], seed: int, number: int
) -> Floats | str:
    """Return how much better a refit does on its resample than on the original rows, by target."""
    resample = bootstrap_sample(sample, np.random.default_rng([seed, number]))
    try:
        run = procedure.resample_run(resample)
        risks = run.risk_model.risks(sample.frame, strict=False)
    except SurvweightError as error:
        return str(error)
    if np.isnan(risks).any():
        return "The resample lacked a level of a factor. Merge rare levels."
    gaps = []
    for risk, response in zip(risks.T.copy(), responses, strict=True):
        own = Evaluation.of(risk[resample.copy_of], run.working.response(response.target).fixed())
        original = Evaluation.of(risk, response)
        gaps.append([own.value(name) - original.value(name) for name in _CORRECTED])
    return np.array(gaps)
