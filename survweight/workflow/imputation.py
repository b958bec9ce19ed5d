"""Multiple imputation: of the user's data, and of new rows."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from survweight.base.checks import check_flag, check_integer
from survweight.base.parallel import job_map, serial_blas
from survweight.data.chained import DONORS, ChainedEquations, Donors, has_settled, outcome_features
from survweight.data.outcome import response_parts
from survweight.data.question import MOST_CAUSES
from survweight.data.source import (
    as_column,
    lazy_copy,
    only_columns,
    outcome_columns,
    record_filling,
)
from survweight.errors import (
    DataError,
    FormulaError,
    SettingError,
    listing,
    warn,
)
from survweight.formula.column_types import ColumnType, as_in_training
from survweight.formula.formula import Formula, bind, callers_scope
from survweight.formula.frame import (
    Frame,
    absent_column,
    as_data_frame,
    column_names,
    read_frame,
    read_labels,
    snapshot,
)
from survweight.formula.screening import check_factor
from survweight.formula.syntax import Name
from survweight.formula.values import Column, Factor, as_factor, as_numbers, is_missing, spelt_as
from survweight.numerics.arrays import Floats, Integers
from survweight.workflow.imputer import Imputer

_MOST_IMPUTATIONS, _MOST_CYCLES = 1_000, 10_000
_AUTOMATIC_CYCLES = (10, 20, 40, 80, 160)


class Imputations(list[pd.DataFrame]):
    """Completed data frames that remember how they were made. `impute` returns one.

    Attributes
    ----------
    iterations : int
        The cycles that were run after the first pass.
    trace : DataFrame
        By column, imputation and cycle: the `mean` and `sd` of the filled values, and their
        multiple `correlation` with the outcome. A factor counts as an indicator of its second
        level. `plot_trace` draws it.
    """

    def __init__(
        self,
        frames: list[pd.DataFrame],
        imputer: Imputer,
        table: pd.DataFrame,
        draws: list[Donors],
        trace: pd.DataFrame,
    ) -> None:
        super().__init__(frames)
        self.imputation, self._table, self._draws = imputer, table, draws
        self.iterations, self.trace = imputer.cycles, trace

    def __repr__(self) -> str:
        original = self.imputation.original
        counts = {name: int(is_missing(column).sum()) for name, column in original.columns.items()}
        filled = listing((f"{name} ({count:,})" for name, count in counts.items() if count), 20)
        return f"{len(self)} imputations of {len(original):,} rows. Filled: {filled or 'nothing'}."

    def to_frame(self) -> pd.DataFrame:
        """Return them in mice's long layout, numbered by `.imp`, with the index as `.id`."""
        long = pd.concat(self, ignore_index=True)
        long.insert(0, ".imp", np.repeat(np.arange(len(self)) + 1, [len(frame) for frame in self]))
        long.insert(1, ".id", [label for frame in self for label in frame.index])
        return long

    def fill(self, data: Any) -> list[pd.DataFrame]:
        """Fill the gaps of new rows from the training data, without their outcome.

        A row takes all its missing values from one training subject who is like it in the rest.
        What it gets does not depend on the other new rows.

        Parameters
        ----------
        data : DataFrame or dict
            Auxiliary columns may be absent.

        Returns
        -------
        list of DataFrame
            One for each imputation, for ``fit.predict``, ``fit.summary`` or `compare`.

        Examples
        --------
        >>> import survweight as sw
        >>> formula = "Surv(time, event) ~ age + hdl"
        >>> imputations = sw.impute(sw.datasets.simulate_cohort(3_000, missing=True), formula, m=5)
        >>> fit = sw.ipcw_glm(formula, imputations, tau=5)
        >>> 0 < fit.predict(imputations.fill({"age": 60, "hdl": None})).item() < 1
        True
        """
        data, original = as_data_frame(data), self.imputation.original
        keys, own_keys = column_names(data), column_names(self._table)
        if not (names := [name for name in original.columns if name in keys]):
            raise absent_column(next(iter(original.columns)), data)
        types = {name: ColumnType.learn(original, name) for name in names}
        read = as_in_training(read_frame(data, names), types).columns
        new = {name: _on_levels_of(original.columns[name], read[name]) for name in names}
        chain, frames = ChainedEquations(original.columns, None, self.imputation.weights), []
        for number, donors in enumerate(self._draws):
            with serial_blas():
                found = self.imputation.match_new(chain, new, donors, number)
            frames.append(lazy_copy(data))
            for name, rows in found.items():
                values = self._table[own_keys[name]].iloc[rows]
                frames[-1][keys[name]] = _spliced(data[keys[name]], is_missing(new[name]), values)
            record_filling(frames[-1], found, names)
        return frames


def _on_levels_of(original: Column, column: Column) -> Column:
    """Give a new column the codes of the original. An unknown level gets a further code."""
    if not isinstance(original, Factor):
        return column
    factor = spelt_as(column, original.levels)
    return factor.relabelled(list(dict.fromkeys([*original.levels, *factor.levels])))


def _spliced(series: pd.Series, gaps: np.ndarray, values: pd.Series) -> Any:
    """Return a column with `values` in its gaps, in a type that holds both."""
    parts = [series[~gaps], values]
    if gaps.all():
        return values.array
    if series.dtype != values.dtype:
        parts = [part.astype(object) for part in parts]
    order: Integers = np.argsort(np.argsort(gaps, kind="stable"))
    return pd.concat(parts).iloc[order].infer_objects().array


def impute(
    data: pd.DataFrame,
    formula: str,
    m: int = 20,
    *,
    id: str | None = None,
    weights: Any = None,
    cluster: Any = None,
    iterations: int | Literal["auto"] = "auto",
    donors: int = DONORS,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Imputations:
    """Fill missing predictors by chained equations with predictive mean matching.

    Pass the result as the `data` of any model. Each filled value is copied from a similar
    subject, so numbers and factors keep their types and ranges.

    Parameters
    ----------
    data : DataFrame
    formula : str
        Its right side lists the columns to fill and to fill from; add auxiliary ones freely. A
        ``Surv`` on the left adds an indicator and the cumulative hazard of each status.
    m : int
        Number of completed frames.
    id : str, optional
        With ``Surv(start, stop, event)``, the column of subjects. Each row is filled from the
        subject's final status, and the time from its start until then.
    weights, cluster : str or array, optional
        Those that the model will have. They help to predict the gaps.
    iterations : int or "auto"
        Cycles through the incomplete columns, after a first pass by sequential regression.
        "auto" runs 10, and doubles that until the filled values stop drifting. Nested gaps need
        none.
    donors : int
        Each gap draws from this many nearest subjects.
    seed, n_jobs, progress
        As in `cross_validate`.

    Returns
    -------
    list of DataFrame
        Its method ``fill(new)`` fills test data or a new patient from these data, and
        ``to_frame()`` gives mice's long layout. `iterations` and `trace` describe the chains.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000, missing=True)
    >>> formula = "Surv(time, event) ~ age + hdl + bmi"
    >>> sw.ipcw_glm(formula, sw.impute(cohort, formula, m=5), tau=5).nobs
    3000
    """
    check_integer("m", m, 2, _MOST_IMPUTATIONS)
    if not (isinstance(iterations, str) and iterations == "auto"):
        check_integer('iterations, unless "auto",', iterations, 1, _MOST_CYCLES)
    check_integer("donors", donors, 1)
    check_integer("seed", seed, 0)
    check_flag("progress", progress)
    data = lazy_copy(as_data_frame(data))
    roles = [name for name in (weights, cluster) if isinstance(name, str)]
    bound = bind(formula, data, callers_scope(), not_in_dot=roles)
    table = snapshot(only_columns(data, bound.predictors))
    original = _checked(read_frame(table, bound.predictors), bound)
    case_weights, clusters = _sampling(data.copy(deep=False), weights, cluster)
    chain = ChainedEquations(original.columns, _outcome(bound, data, id), case_weights, clusters)
    draws, moments, notes = _run(chain, m, iterations, donors, seed, n_jobs, progress)
    for note in notes:
        warn(note)

    frames, keys = [lazy_copy(data) for _ in draws], column_names(data)
    for completed, draw in zip(frames, draws, strict=True):
        for name in draw:
            completed[keys[name]] = data[keys[name]].array.take(chain.sources(name, draw))
        record_filling(completed, draw, bound.variables)
    settings = bound.response is not None, m, moments.shape[1] - 1, donors, seed
    imputer = Imputer(original, *settings, case_weights, clusters is not None, notes)
    return Imputations(frames, imputer, table, draws, _trace(chain, moments))


def _checked(frame: Frame, formula: Formula) -> Frame:
    if not frame.columns:
        raise FormulaError(f'"{formula.text}" names no column to fill. List them after the ~.')
    for name, column in frame.columns.items():
        if isinstance(column, Factor):
            as_written = Name(name, name) in formula.factors  # else a function decides what it is
            factor = column if as_written else replace(column, declared=True)
            check_factor(factor, name, f"factor({name})")
        elif np.isinf(column).any():
            row = frame.row_name(np.isinf(column).argmax())
            raise DataError(f"{name} is infinite in {row}. Correct it, or make it missing.")
    return frame


def _sampling(
    data: pd.DataFrame, weights: Any, cluster: Any
) -> tuple[Floats | None, Integers | None]:
    """Read the weights and clusters. A row that lacks one, which no model uses, is still filled."""
    values, codes = None, None
    if name := as_column(data, weights, "weights"):
        values = as_numbers(read_frame(data, [name]).columns[name], name)
        values = np.where(np.isnan(values), 0, values)
        if not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
            raise DataError(
                f"{name} runs from {values.min():g} to {values.max():g}, but weights must be "
                "finite, at least 0 and not all 0. Correct it."
            )
    if name := as_column(data, cluster, "cluster"):
        codes = pd.factorize(read_labels(data, name).codes)[0]
    return values, codes


def _outcome(formula: Formula, data: pd.DataFrame, id: str | None) -> Floats | None:
    parts = {} if formula.response is None else response_parts(formula)
    if ("start" in parts) != (id is not None):
        raise SettingError(
            "Surv(start, stop, event) needs id=, the column of subjects, and no other outcome "
            f'takes it; got id={id!r} with "{formula.text}".'
        )
    if not parts:
        return None
    evaluator = formula.evaluator(read_frame(data, outcome_columns(formula)))
    time = evaluator.numbers(parts["time"]) if "time" in parts else None
    status = as_factor(evaluator.value(parts["event"]))
    if len(status.used_levels()) > MOST_CAUSES + 1:
        raise DataError(
            f"{parts['event'].text} holds {len(status.used_levels()):,} different values, too many "
            "for a status. Write the outcome as Surv(time, event), or as a binary column."
        )
    if id is None or time is None:
        return outcome_features(time, status.codes)
    subjects = read_labels(data, id).codes
    subjects = np.where(subjects < 0, -1 - np.arange(len(data)), subjects)
    last = pd.Series(time).fillna(-np.inf).groupby(subjects).transform("idxmax").to_numpy(int)
    return outcome_features(time[last] - evaluator.numbers(parts["start"]), status.codes[last])


def _run(
    chain: ChainedEquations,
    m: int,
    iterations: int | str,
    nearest: int,
    seed: int,
    n_jobs: int | None,
    progress: bool,
) -> tuple[list[Donors], Floats, tuple[str, ...]]:
    """Return each chain's donors, its moments after every pass, and any warning."""
    automatic = isinstance(iterations, str) and not chain.is_monotone
    totals = _AUTOMATIC_CYCLES if automatic else [0 if isinstance(iterations, str) else iterations]
    draws: list[Donors] = [{} for _ in range(m)]
    history, done = [], 0
    gaps = np.array([len(rows) for rows in chain.gaps.values()], float)
    for total in totals:
        tasks = [
            (draw, 1 + total - done, np.random.default_rng([seed, k, done]), nearest, True)
            for k, draw in enumerate(draws)
        ]
        results = job_map(chain.run, tasks, n_jobs, "Imputing", progress)
        draws, done = [draw for draw, _ in results], 1 + total
        history.append(np.array([moments for _, moments in results]))
        moments = np.concatenate(history, axis=1)
        if not automatic or (settled := has_settled(moments, gaps)).all():
            return draws, moments, ()
    drifting = listing(name for name, fine in zip(chain.gaps, settled, strict=True) if not fine)
    note = (
        f"The values filled into {drifting} were still drifting after {total} cycles. Look at "
        "plot_trace(), and raise iterations= or leave out a column that repeats another."
    )
    return draws, moments, (note,)


def _trace(chain: ChainedEquations, moments: Floats) -> pd.DataFrame:
    chains, passes = moments.shape[:2]
    levels = [list(chain.gaps), range(1, chains + 1), range(passes)]
    parts = [chain.statistics(name, moments[:, :, j]) for j, name in enumerate(chain.gaps)]
    columns = {key: np.ravel([part[key] for part in parts]) for key in (parts[0] if parts else ())}
    index = pd.MultiIndex.from_product(levels, names=["column", "imputation", "cycle"])
    return pd.DataFrame(columns, index)
