"""Multiple imputation, and doing it again inside each fold."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from survweight.base.checks import check_integer
from survweight.base.parallel import job_map
from survweight.data.outcome import response_parts
from survweight.data.sample import Sample
from survweight.data.source import Source, lazy_copy
from survweight.errors import DataError, FitError, NotAvailableError, listing
from survweight.formula.formula import bind, callers_scope
from survweight.formula.frame import Frame, as_data_frame, column_names, read_frame
from survweight.formula.screening import check_factor
from survweight.formula.syntax import Name
from survweight.formula.values import Column, Factor, as_factor, is_missing
from survweight.model.recipe import Procedure
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.workflow.chained import ChainedEquations, outcome_features

_MOST_IMPUTATIONS = 1_000


@dataclass(frozen=True)
class Imputer:
    """The settings of an imputation, and the incomplete columns that it started from."""

    original: Frame
    m: int
    iterations: int
    donors: int
    seed: int

    def draw(self, chain: ChainedEquations, number: int) -> dict[str, Integers]:
        """Return the donors of one imputation."""
        return chain.draw(np.random.default_rng([self.seed, number]), self.iterations, self.donors)

    def incomplete(self, source: Source, sample: Sample, procedures: list[Procedure]) -> Sample:
        """Return a sample of the completed data with its gaps put back."""
        formulas = [formula for procedure in procedures for formula in procedure.formulas]
        used = {name for formula in formulas for name in formula.predictors}
        others = sorted(used - set(self.original.columns))
        keys = column_names(source.frames[0])
        first, *rest = ([frame[keys[name]] for name in others] for frame in source.frames)
        for name, column, *versions in zip(others, first, *rest, strict=True):
            if not all(column.equals(version) for version in versions):
                raise NotAvailableError(
                    f"{name} was derived from imputed values, so it cannot be imputed again in "
                    "each fold. Derive it inside the formula, with I()."
                )
        positions = sample.frame.positions
        raw = self.original if positions is None else self.original.take(positions)
        columns = sample.frame.columns | raw.columns
        return replace(sample, frame=replace(sample.frame, columns=columns))

    def held_out_risks(self, procedure: Procedure, train: Sample, test: Frame) -> Floats:
        """Fit to imputations of `train`, and predict `test`, whose outcomes play no part."""
        names, outcome = list(self.original.columns), train.follow_up
        features = outcome_features(outcome.time, outcome.status)
        own = _chain(
            {n: train.frame.columns[n] for n in names}, features, np.ones(len(train), bool)
        )
        joined = {name: _join(train.frame.columns[name], test.columns[name]) for name in names}
        blind = _chain(joined, None, np.arange(len(train) + len(test)) < len(train))
        risks = []
        for number in range(self.m):
            filled = {n: train.frame.columns[n][rows] for n, rows in self.draw(own, number).items()}
            frame = replace(train.frame, columns=train.frame.columns | filled)
            model = procedure.resample_run(replace(train, frame=frame)).risk_model
            donors = self.draw(blind, self.m + number)
            filled = {name: joined[name][rows[len(train) :]] for name, rows in donors.items()}
            risks.append(model.risks(replace(test, columns=test.columns | filled), strict=False))
        return np.mean(risks, axis=0)


class Imputations(list[pd.DataFrame]):
    """Completed data frames that remember how they were made."""

    def __init__(self, frames: list[pd.DataFrame], imputation: Imputer) -> None:
        super().__init__(frames)
        self.imputation = imputation

    def __repr__(self) -> str:
        columns = self.imputation.original.columns.items()
        counts = {name: int(is_missing(column).sum()) for name, column in columns}
        filled = listing((f"{name} ({count:,})" for name, count in counts.items() if count), 20)
        return f"{len(self)} imputations of {len(self[0]):,} rows. Filled: {filled or 'nothing'}."


def impute(
    data: pd.DataFrame,
    formula: str,
    m: int = 20,
    *,
    iterations: int = 10,
    donors: int = 5,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> list[pd.DataFrame]:
    """Fill missing predictors by chained equations with predictive mean matching.

    Pass the result as the `data` of any model. Each filled value is copied from a similar
    subject, so numbers and factors keep their types and ranges.

    Parameters
    ----------
    data : DataFrame
    formula : str
        Its right side lists the columns to fill and to fill from; add auxiliary ones freely. A
        ``Surv`` on the left adds the event indicator and the cumulative hazard. For test data,
        leave the left side out, so that no row is filled from its own outcome.
    m : int
        Number of completed frames.
    iterations : int
        Cycles through the incomplete columns.
    donors : int
        Each gap draws from this many nearest subjects.
    seed, n_jobs, progress
        As in `cross_validate`.

    Returns
    -------
    list of DataFrame

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000, missing=True)
    >>> formula = "Surv(time, event) ~ age + hdl + bmi"
    >>> sw.ipcw_glm(formula, sw.impute(cohort, formula, m=5), tau=5).nobs
    3000
    """
    check_integer("m", m, 2, _MOST_IMPUTATIONS)
    check_integer("iterations", iterations, 1)
    check_integer("donors", donors, 1)
    check_integer("seed", seed, 0)
    data = lazy_copy(as_data_frame(data))
    bound = bind(formula, data, callers_scope())
    frame, features = read_frame(data, bound.variables), None
    if bound.response is not None:
        parts, evaluator = response_parts(bound), bound.evaluator(frame)
        time = evaluator.numbers(parts["time"]) if "time" in parts else None
        features = outcome_features(time, as_factor(evaluator.value(parts["event"])).codes)
    columns = {name: frame.columns[name] for name in bound.predictors}
    for name, column in columns.items():
        if isinstance(column, Factor):
            as_written = Name(name, name) in bound.factors  # else a function decides what it is
            factor = column if as_written else replace(column, declared=True)
            check_factor(factor, name, f"factor({name})")
        elif np.isinf(column).any():
            row = frame.row_name(np.isinf(column).argmax())
            raise DataError(f"{name} is infinite in {row}. Correct it, or make it missing.")

    imputer = Imputer(replace(frame, columns=columns), m, iterations, donors, seed)
    chain = _chain(columns, features, np.ones(len(frame), bool))
    draws = job_map(imputer.draw, [(chain, k) for k in range(m)], n_jobs, "Imputing", progress)
    frames, keys = [lazy_copy(data) for _ in draws], column_names(data)
    for completed, draw in zip(frames, draws, strict=True):
        for name, rows in draw.items():
            completed[keys[name]] = data[keys[name]].array.take(rows)
    return Imputations(frames, imputer)


def _chain(columns: dict[str, Column], features: Floats | None, teach: Flags) -> ChainedEquations:
    for name, column in columns.items():
        if is_missing(column)[teach].all():
            raise FitError(f"{name} has no observed value to impute from. Leave it out.")
    return ChainedEquations(columns, features, teach)


def _join(first: Column, second: Column) -> Column:
    if isinstance(first, Factor) and isinstance(second, Factor):
        return replace(first, codes=np.concatenate([first.codes, second.codes]))
    return np.concatenate([np.asarray(first), np.asarray(second)])
