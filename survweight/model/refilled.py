"""The risks that imputed training rows would get as new patients, who have no outcome to fill from.

By a rule of our own, each row's gaps are filled again from rows in other folds, without the
outcome, and its risk is the mean over the fills. Held-out predictions cannot be made again for
other values, so a learner that makes them is refitted for each fold, to predict the rows with gaps.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from survweight.base.parallel import serial_blas
from survweight.data.chained import DONORS, ChainedEquations
from survweight.data.sample import Sample
from survweight.data.source import Source
from survweight.errors import NotAvailableError, SurvweightError
from survweight.formula.formula import Formula
from survweight.formula.frame import Frame, read_frame
from survweight.formula.values import Column, Factor, is_missing
from survweight.model.recipe import Procedure, Run
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.folds import assign_folds

_FOLDS, _MOST_FOLDS = 5, 10
_MOST_LEVELS = 100  # of a complete factor that helps to choose donors


def with_gaps(source: Source, sample: Sample, formulas: list[Formula]) -> tuple[Sample, bool]:
    """Return imputed rows with their gaps put back, and whether that could be done exactly.

    If not, a gap is wherever the imputations differ.
    """
    if source.imputation is not None:
        with suppress(NotAvailableError):
            return source.imputation.incomplete(source, sample, formulas), True
    names = source.varying(dict.fromkeys(n for formula in formulas for n in formula.predictors))
    frame = sample.frame
    tables = [read_frame(table, names).take(frame.rows).columns for table in source.frames]
    agreed = {name: _where_agreed([table[name] for table in tables]) for name in names}
    return replace(sample, frame=replace(frame, columns=frame.columns | agreed)), False


def _where_agreed(columns: list[Column]) -> Column:
    first = columns[0]
    if not isinstance(first, Factor):
        return _blanked(first, (np.array(columns) != first).any(axis=0))
    codes = np.array([c.relabelled(first.levels).codes for c in columns if isinstance(c, Factor)])
    return _blanked(first, (codes != first.codes).any(axis=0))


def _blanked(column: Column, gaps: Flags) -> Column:
    if isinstance(column, Factor):
        return replace(column, codes=np.where(gaps, -1, column.codes))
    return np.where(gaps, np.nan, column)


def refilled_risks(procedure: Procedure, source: Source, runs: Sequence[Run]) -> Floats | None:
    """Return the risks of the training rows; None if the runs' own need no change."""
    formulas, sample, held_out = procedure.formulas, runs[0].sample, runs[0].held_out
    if len(runs) == 1 or (source.filling and not source.filled_from_outcome(formulas)):
        return None
    if held_out and held_out.refilled:
        return None
    if not all(run.sample.frame.labels.equals(sample.frame.labels) for run in runs):
        return None
    observed = with_gaps(source, sample, formulas)[0].frame.columns
    gaps = {
        name: is_missing(observed[name]) & ~is_missing(sample.frame.columns[name])
        for formula in formulas
        for name in formula.predictors
    }
    lacking = np.any([np.zeros(len(sample), bool), *gaps.values()], axis=0)
    if not lacking.any():
        return None

    folds = held_out.folds if held_out else None
    if folds is None or len(np.unique(folds)) > _MOST_FOLDS:
        folds = assign_folds(lacking * 1, _FOLDS if held_out else 2, 0, sample.groups)
    own = (r.held_out.risks() if r.held_out else r.risk_model.risks(r.sample.frame) for r in runs)
    risks = sum(own, np.zeros(())) / len(runs)
    procedure = procedure.with_plan(runs[0].working.censoring.plan)
    for turn, fold in enumerate(np.unique(folds[lacking])):
        rows, others = np.flatnonzero(lacking & (folds == fold)), np.flatnonzero(folds != fold)
        try:
            models = [run.risk_model for run in runs]
            if held_out:
                train = runs[turn % len(runs)].sample.take(others)
                models = [procedure.resample_run(train).risk_model] * len(runs)
            fills = (
                _refill(r.sample, gaps, rows, others, j, len(runs)) for j, r in enumerate(runs)
            )
            found = np.array([m.risks(f, strict=False) for m, f in zip(models, fills, strict=True)])
        except SurvweightError:  # as with a level that one fold holds whole
            found = np.full((1, len(rows), risks.shape[1]), np.nan)
        # A row that cannot be predicted so gets the mean risk, which flatters nothing.
        counts = np.isfinite(found).sum(axis=0)
        means = np.nansum(found, axis=0) / np.maximum(counts, 1)
        risks[rows] = np.where(counts > 0, means, risks.mean(axis=0))
    return risks


def _refill(
    sample: Sample, gaps: dict[str, Flags], rows: Integers, others: Integers, number: int, of: int
) -> Frame:
    """Return some completed `rows` with their gaps filled from `others`, in one of some fills."""
    frame, filled = sample.frame, [name for name in gaps if gaps[name].any()]
    columns = {
        name: column
        for name in gaps
        if not isinstance(column := frame.columns[name], Factor)
        or len(column.levels) <= _MOST_LEVELS
        or name in filled
    }
    weights = sample.follow_up.take(others).case_weights
    chain = ChainedEquations({name: c[others] for name, c in columns.items()}, None, weights)
    new = {name: _blanked(column[rows], gaps[name][rows]) for name, column in columns.items()}
    with serial_blas():
        found = chain.match_new(new, {}, np.random.default_rng(number), DONORS, (number + 0.5) / of)
    sources = {name: np.where(gaps[name][rows], others[found], rows) for name in filled}
    part = frame.take(rows)
    return replace(
        part,
        columns=part.columns | {name: frame.columns[name][own] for name, own in sources.items()},
        texts=part.texts
        | {n: frame.texts[n][own] for n, own in sources.items() if n in frame.texts},
    )
