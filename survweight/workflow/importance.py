"""What a model's risks owe to each column, by permutation on rows that it never saw.

Row i takes one column from a donor row k, and its squared error rises by d(i, k). The importance is
the mean of d over all pairs (Breiman, Mach Learn 2001, 45:5; Fisher, Rudin and Dominici, JMLR 2019,
20:177), estimated from a few shuffles. Errors are those of the Brier score, so censoring is allowed
for as it is there.

A row counts twice in that mean, as a recipient and as a donor, and its influence is the sum of both
parts. Each pair's own square then appears twice in the variance, so it is taken off once, as for
two-way clusters (Cameron, Gelbach and Miller, J Bus Econ Stat 2011, 29:238). On new rows the fitted
model is taken as fixed.

In cross-validation each row also trains the models that judge the others. For a useless column, any
two rows in different folds then enter the mean twice, once in each role, so its variance is up to
double. We double it for every column, which is our own rule.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_integer
from survweight.base.parallel import row_blocks
from survweight.base.tables import Block, Displayable, Heading, Table
from survweight.data.question import LANDMARK, Question
from survweight.data.source import Data, Source
from survweight.errors import (
    DataError,
    FitError,
    SettingError,
    SurvweightError,
    did_you_mean,
    listing,
    warn,
)
from survweight.formula.frame import Frame
from survweight.metrics.evaluation import Grouping
from survweight.metrics.loss import weighted_mean
from survweight.metrics.pooling import combine
from survweight.metrics.records import Estimate
from survweight.model.fit import Fit, inside
from survweight.model.fitted import Fitted
from survweight.model.queries.variations import Coded, Variation
from survweight.model.recipe import Procedure
from survweight.model.risk_models import RiskModel
from survweight.model.summaries.by_target import by_target
from survweight.model.summaries.findings import Assessment
from survweight.model.summaries.imputed import as_in_use
from survweight.model.summaries.predictions import Predictions
from survweight.model.summaries.printing import row_lines
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by
from survweight.workflow.folds import Jobs, Resampler, failure_notes, split

_FOLDS = 5
_SHUFFLES = (2, 10)  # the least and the most by default, for about `_BATCH_ROWS` pairs
_MOST_SHUFFLES, _MOST_PAIRS = 1_000, 100_000_000
_BATCH_ROWS = 100_000
_LARGE = 50_000  # cells of a frame, whose matrices are then kept and not built for each shuffle


class Importance(Displayable):
    """How much the Brier score rises when each column is shuffled. Index it for an `Estimate`.

    Attributes
    ----------
    estimates : dict of Estimate
        By column, the largest first.
    basis : str
        What the predictions rest on.
    """

    def __init__(
        self, estimates: dict[str, Estimate], question: Question, basis: str, lines: list[str]
    ) -> None:
        self.estimates = dict(sorted(estimates.items(), key=lambda item: -item[1].estimate))
        self.basis, self._phrase, self._lines = basis, question.phrase, lines
        self._labels = {name: question.wording.label(name) for name in self.estimates}

    def __getitem__(self, column: str) -> Estimate:
        return self.estimates[column]

    def to_frame(self, labelled: bool = False) -> pd.DataFrame:
        """Return `estimate`, `se`, `lower` and `upper` by column, or by its label."""
        index = pd.Index(list(self._labels.values() if labelled else self._labels), name="column")
        return pd.DataFrame([estimate.numbers() for estimate in self.estimates.values()], index)

    def blocks(self) -> list[Block]:
        """Return the printed table."""
        table = self.to_frame(labelled=True)
        title = f"Rise in the Brier score on {self.basis}, with 95% intervals"
        return [
            Heading(f"Importance by permutation: {self._phrase}"),
            "\n".join(self._lines),
            Table(table, title, dict.fromkeys(table.columns, ".5f")),
        ]


@dataclass(frozen=True)
class _Part:
    """Some `rows`, predicted by the mean of `models`, each reading its own completed frame."""

    rows: Integers
    models: list[tuple[RiskModel, Frame]]
    coded: list[Coded] | None = None

    def ready(self, among: int) -> "_Part":
        """Return it with the matrices of its frames, if they are large. See `Coded.of`."""
        if len(self.rows) * len(self.models[0][1].columns) < _LARGE:
            return self
        return replace(
            self, coded=[Coded.of(*pair, among * len(self.models)) for pair in self.models]
        )

    def risks(self, names: tuple[str, ...] = (), donors: Integers | None = None) -> Floats:
        """Return risks by shuffle, row and target, with some columns taken from `donors`."""
        own = np.arange(len(self.rows))
        donors = own[None] if donors is None else donors
        total: Any = 0
        for j, (model, frame) in enumerate(self.models):
            if self.coded:
                shuffles = (Variation(_lent(frame, frame, names, d), names, d) for d in donors)
                total += np.array([self.coded[j].risks(model, one, False) for one in shuffles])
            else:
                copies = frame.take(np.tile(own, len(donors)))
                total += model.risks(_lent(copies, frame, names, donors.ravel()), strict=False)
        return total.reshape(*donors.shape, -1) / len(self.models)

    def among(self, kept: Flags) -> "_Part":
        """Return it with only the `kept` rows of the sample, numbered afresh."""
        own = np.flatnonzero(kept[self.rows])
        models = [(model, frame.take(own)) for model, frame in self.models]
        return _Part((np.cumsum(kept) - 1)[self.rows[own]], models)


def _lent(frame: Frame, lender: Frame, names: tuple[str, ...], rows: Integers) -> Frame:
    """Return a frame with some columns taken from `rows` of another."""
    columns = frame.columns | {name: lender.columns[name][rows] for name in names}
    texts = frame.texts | {n: lender.texts[n][rows] for n in names if n in lender.texts}
    return replace(frame, columns=columns, texts=texts)


@dataclass(frozen=True)
class _Replay:
    """Held-out predictions, and the parts that can make them again."""

    predictions: Predictions
    parts: list[_Part]
    inflation: float = 1.0  # of the variance

    def rise(self, names: tuple[str, ...], shuffles: int, seed: int) -> tuple[Floats, int]:
        """Return each target's estimate and error, and how many pairs could not be predicted."""
        risks, follow_up = self.predictions.risks, self.predictions.sample.follow_up
        responses = [part.evaluation.response for part in self.predictions.each]
        y = np.column_stack([response.y for response in responses])
        share = np.column_stack([r.w / r.w.sum() for r in responses]) / shuffles
        rng, lost = np.random.default_rng(seed), 0
        donors = np.empty((shuffles, len(risks)), np.intp)
        moved = np.empty((shuffles, *risks.shape))
        for part in self.parts:
            drawn = self._donors(part.rows, shuffles, rng)
            donors[:, part.rows] = part.rows[drawn]
            for batch in row_blocks(shuffles, max(_BATCH_ROWS // len(part.rows), 1)):
                found = part.risks(names, drawn[batch])
                lost += int(np.isnan(found).any(axis=2).sum())
                moved[batch, part.rows] = np.where(np.isnan(found), risks[part.rows], found)

        base, slope, results = moved**2 - risks**2, 2 * (risks - moved), []
        for j, response in enumerate(responses):
            mean = weighted_mean(response, base[..., j].mean(axis=0), slope[..., j].mean(axis=0))
            pairs = (share[:, j] * (base[..., j] + slope[..., j] * y[:, j] - mean.value)).ravel()
            variance = follow_up.variance(mean.influence + sums_by(donors.ravel(), pairs, len(y)))
            variance = max(variance - float(pairs @ pairs), variance / 2)
            results.append((mean.value, np.sqrt(self.inflation * variance)))
        return np.array(results), lost

    def _donors(self, rows: Integers, shuffles: int, rng: np.random.Generator) -> Integers:
        """Return positions in `rows`: within a stratum, and in proportion to any case weights."""
        follow_up = self.predictions.sample.follow_up
        strata = np.zeros(len(rows)) if follow_up.strata is None else follow_up.strata[rows]
        donors = np.empty((shuffles, len(rows)), np.intp)
        for members in (np.flatnonzero(strata == stratum) for stratum in np.unique(strata)):
            weights = follow_up.weights[rows[members]]
            for own in donors:
                if np.ptp(weights):
                    own[members] = rng.choice(members, len(members), p=weights / weights.sum())
                else:  # in a ring, nobody is their own donor
                    ring = rng.permutation(members)
                    own[ring] = np.roll(ring, 1)
        return donors


def _on_new_rows(fitted: Fitted, data: Data, options: dict[str, Any]) -> list[_Replay] | None:
    """Return a replay for each imputation that is to be pooled; None for the training data."""
    source = Source.read(data)
    _, sets = fitted.predictions_of(source, **options)
    if seen := [part.basis for part in sets if part.basis.rows != "new"]:
        whole = fitted.has_rows and len(sets[0].sample) == len(fitted.runs[0].sample)
        if whole and seen[0].rows == "training":
            return None
        raise DataError(
            "data holds rows that the model was trained on, which would make useless columns look "
            "important. Pass only new rows, or leave out data= to cross-validate."
        )
    in_use = as_in_use(source, fitted.procedure.formulas, [sets])[0]
    models = [(fitted.risk_model, part.sample.frame) for part in sets]
    teams = [models] if len(in_use) == 1 else [[model] for model in models]
    return [
        _Replay(own.judged_alone(), [_Part(np.arange(len(own.risks)), team)])
        for own, team in zip(in_use, teams, strict=True)
    ]


def _cross_validated(
    fitted: Fitted, count: int, seed: int, jobs: Jobs
) -> tuple[_Replay, list[str]]:
    """Return the replay of a refit for each fold, and notes on those that failed."""
    resampler = Resampler.of(fitted)
    folds = resampler.folds(count, seed)
    procedure = fitted.procedure.with_plan(resampler.working.censoring.plan)
    tasks = [(procedure, resampler, folds == fold) for fold in range(count)]
    results = jobs.map(_refit, tasks, len(folds), "Cross-validating")
    failures = [result for result in results if isinstance(result, str)]
    if len(failures) == count:
        raise FitError(f"No fold could be predicted. {failures[0]}")
    parts = [result for result in results if not isinstance(result, str)]
    risks = np.full((len(folds), len(fitted.question.targets)), np.nan)
    for part in parts:
        risks[part.rows] = part.risks()[0]
    predictions = resampler.judged(risks[None], folds, f"{count}-fold cross-validated predictions")
    kept = ~np.isnan(risks).any(axis=1)
    parts = [part.among(kept) for part in parts if kept[part.rows].any()]
    return _Replay(predictions[0], parts, inflation=2), failure_notes(failures, count, "folds")


def _refit(procedure: Procedure, resampler: Resampler, held: Flags) -> _Part | str:
    try:
        pairs = split(resampler.sample, resampler.imputer, held, procedure)
        models = [(procedure.resample_run(train).risk_model, test) for train, test in pairs]
        return _Part(np.flatnonzero(held), models)
    except SurvweightError as error:
        return str(error)


def _column_sets(fitted: Fitted, columns: Any) -> dict[str, tuple[str, ...]]:
    """Interpret ``columns=``."""
    known = [n for n in fitted.predictors if not (n == LANDMARK and fitted.question.landmarks)]
    if not known:
        raise SettingError(f'"{fitted.shown_formula}" has no predictor to shuffle.')
    given = known if columns is None else [columns] if isinstance(columns, str) else columns
    if isinstance(given, list | tuple):
        given = {str(name): name for name in given}
    sets = {}
    for label, names in given.items() if isinstance(given, Mapping) else ():
        sets[str(label)] = tuple(names) if isinstance(names, list | tuple) else (names,)
    if not (sets and all(sets.values())):
        raise SettingError(
            "columns must be a list of names, or a dict of those to shuffle together, such as "
            f'{{"lipids": ["hdl", "chol"]}}; got {columns!r}.'
        )
    for name in (name for names in sets.values() for name in names):
        if not (isinstance(name, str) and name in known):
            advice = did_you_mean(str(name), known) or f" It has: {listing(known, 15)}."
            raise SettingError(f"columns names {name!r}, which is no predictor of the fit.{advice}")
    return sets


def _rise(replay: _Replay, names: tuple[str, ...], shuffles: int, seed: int) -> tuple[Floats, int]:
    try:
        return replay.rise(names, shuffles, seed)
    except DataError as error:
        raise DataError(
            f"Shuffling {listing(names)} gives rows that the formula cannot take. Shuffle together "
            f'the columns that depend on each other, with columns={{"name": [...]}}. {error}'
        ) from None


def importance(
    fit: Fit,
    data: Data | None = None,
    *,
    columns: Any = None,
    repeats: int | None = None,
    folds: int | None = None,
    seed: int = 0,
    censoring: Any = None,
    augment: bool | str | None = None,
    weights: Any = None,
    cluster: Any = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Any:
    """Measure how much a model's Brier score rises when each column is shuffled.

    It works for any fit, and only on rows that the model did not learn from. A column is shuffled
    in every term that reads it.

    Parameters
    ----------
    fit : Fit
    data : DataFrame or list of DataFrames, optional
        New rows with the outcome. Without it, or given the training data, the model is refitted
        by cross-validation. Data with only some of the training rows are refused.
    columns : list or dict, optional
        Those to shuffle; every predictor by default. A dict names sets that move together, as
        correlated columns should: ``{"lipids": ["hdl", "chol"]}``.
    repeats : int, optional
        The number of shuffles: by default 10, falling to 2 for large data.
    folds : int, optional
        Of the cross-validation; 5 by default.
    censoring, augment, weights, cluster : optional
        For new rows, in place of those of the fit.
    seed, n_jobs, progress
        As in `cross_validate`.

    Returns
    -------
    Importance
        With ``to_frame()``, and an `Estimate` for each column. For several horizons or causes,
        `at` gives that of one.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(6_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ ns(age, 3) + sbp + sex", cohort[:3_000], tau=5)
    >>> result = sw.importance(fit, cohort[3_000:])
    >>> result.to_frame().index[0], result["age"].lower > 0
    ('age', True)
    """
    fitted, jobs = inside(fit), Jobs(n_jobs, progress)
    sets = _column_sets(fitted, columns)
    check_integer("seed", seed, 0)
    if repeats is not None:
        check_integer("repeats", repeats, 1, _MOST_SHUFFLES)
    options = {"censoring": censoring, "augment": augment, "weights": weights, "cluster": cluster}
    replays, notes = None if data is None else _on_new_rows(fitted, data, options), list[str]()
    if replays is None:
        if given := [name for name, value in options.items() if value is not None]:
            raise SettingError(f"{given[0]}= is for new rows. Change the fit's own with update().")
        replay, notes = _cross_validated(fitted, _FOLDS if folds is None else folds, seed, jobs)
        replays = [replay]
    elif folds is not None:
        raise SettingError(f"folds={folds!r} has no effect on new rows. Leave it out.")

    first = replays[0].predictions
    rows = len(first.risks)
    repeats = repeats or int(np.clip(_BATCH_ROWS // rows, *_SHUFFLES))
    if repeats * first.risks.size > _MOST_PAIRS and repeats > _SHUFFLES[0]:
        raise SettingError(
            f"repeats={repeats} would hold {repeats * first.risks.size:,} risks at once, and the "
            f"limit is {_MOST_PAIRS:,}. With so many rows, 2 repeats are enough."
        )
    for part in (part for replay in replays for part in replay.predictions.each):
        _ = part.evaluation.response  # fitted once, before the threads ask for it
    among = sum(len(replay.parts) for replay in replays)
    replays = [replace(one, parts=[part.ready(among) for part in one.parts]) for one in replays]
    tasks = [(replay, names, repeats, seed) for names in sets.values() for replay in replays]
    results = jobs.map(_rise, tasks, rows * repeats, "Shuffling")
    rises = np.reshape([rise for rise, _ in results], (len(sets), len(replays), -1, 2))
    lost = np.reshape([count for _, count in results], (len(sets), -1)).mean(axis=1)
    notes += [
        f"With {label} shuffled, {count / rows / repeats:.1%} of rows had a mix of levels that the "
        "model never saw, and kept their own risk."
        for label, count in zip(sets, lost, strict=True)
        if count
    ]
    for note in notes:
        warn(note)

    def result(j: int, question: Question) -> Importance:
        estimates = {
            label: combine(f"Importance of {label}", list(rise[:, j]), rows)
            for label, rise in zip(sets, rises, strict=True)
        }
        findings = Assessment([replay.predictions.each[j] for replay in replays], Grouping(), True)
        brier = f"Brier score before shuffling: {findings.statistic('brier').estimate:.5f}"
        lines = [f"Formula: {fitted.shown_formula}", *row_lines(findings), brier]
        return Importance(
            estimates, question, first.basis.text, lines + [f"Note: {n}" for n in notes]
        )

    question = fitted.question
    return by_target(question, [result(j, one) for j, one in enumerate(question.each())])
