"""What a fit keeps of an imputation: enough to check it, and to repeat it inside each fold."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from survweight.data.chained import ChainedEquations, Donors, outcome_features
from survweight.data.question import Question
from survweight.data.sample import Sample
from survweight.data.source import (
    Source,
    outcome_columns,
)
from survweight.errors import (
    DataError,
    NotAvailableError,
    listing,
)
from survweight.formula.formula import Formula
from survweight.formula.frame import (
    Frame,
    read_frame,
)
from survweight.formula.values import Column, Factor, as_factor, is_missing
from survweight.model.refilled import with_gaps
from survweight.numerics.arrays import Floats


@dataclass(frozen=True)
class Imputer:
    """The settings of an imputation, and the incomplete columns that it started from.

    `weights` are any that it was given, and `notes` its warnings.
    """

    original: Frame
    uses_outcome: bool
    m: int
    cycles: int
    donors: int
    seed: int
    weights: Floats | None = None
    clustered: bool = False
    notes: tuple[str, ...] = ()

    def check_sampling(
        self, source: Source, sample: Sample, question: Question, formulas: list[Formula]
    ) -> None:
        """Refuse a fit whose weights or clusters it ignored, if they tell of what it filled."""
        known = (None, *self.original.columns)
        weighted = self.weights is None and question.weights not in known
        clustered = not self.clustered and question.cluster not in known
        if not (weighted or clustered):
            return
        sample, exact = with_gaps(source, sample, formulas)
        if not exact:
            return
        sample = sample.take(np.unique(sample.people, return_index=True)[1])
        if swayed := self._chain(sample, weighted, clustered).swayed():
            given = {"weights": question.weights} if weighted else {}
            given |= {"cluster": question.cluster} if clustered else {}
            call = ", ".join(f"{k}={'...' if v == f'({k})' else repr(v)}" for k, v in given.items())
            raise DataError(
                f"The values of {listing(swayed)} depend on the model's {' or '.join(given)}, "
                "which impute() was not told of, so the fit would be biased or its errors wrong. "
                f"Impute again, with impute(data, formula, {call})."
            )

    def _chain(self, sample: Sample, weighted: bool, clustered: bool) -> ChainedEquations:
        """Return the problem of an `incomplete` sample, with its own weights and clusters."""
        follow_up, clusters = sample.follow_up, sample.follow_up.clusters
        return ChainedEquations(
            {name: sample.frame.columns[name] for name in self.original.columns},
            outcome_features(follow_up.time, follow_up.status) if self.uses_outcome else None,
            follow_up.case_weights if weighted else None,
            pd.factorize(clusters)[0] if clustered and clusters is not None else None,
        )

    def match_new(
        self, chain: ChainedEquations, new: dict[str, Column], donors: Donors, number: int
    ) -> Donors:
        """Return the training row that gives each gap in new rows its value, in one imputation."""
        rng, place = np.random.default_rng([self.seed, number, 0, 1]), (number + 0.5) / self.m
        chosen = chain.match_new(new, donors, rng, self.donors, place)
        gaps = {name: is_missing(column) for name, column in new.items()}
        return {n: chain.sources(n, donors)[chosen[rows]] for n, rows in gaps.items() if rows.any()}

    def incomplete(self, source: Source, sample: Sample, formulas: list[Formula]) -> Sample:
        """Return a sample of the completed data with its gaps put back."""
        used = {name for formula in formulas for name in formula.predictors}
        if derived := source.varying(sorted(used - set(self.original.columns))):
            raise NotAvailableError(
                f"{derived[0]} was derived from imputed values, so it cannot be imputed again in "
                "each fold. Derive it inside the formula, with I()."
            )
        frame, index = sample.frame, self.original.index
        rows = positions = np.arange(len(frame)) if frame.positions is None else frame.positions
        if not frame.index.equals(index) and (
            not index.is_unique or (rows := index.get_indexer(frame.index[positions])).min() < 0
        ):
            raise NotAvailableError(_changed("The rows were"))
        raw = self.original.take(rows).columns
        present = [name for name in raw if source.has(name)]
        for name, column in read_frame(source.frames[0], present).take(positions).columns.items():
            if not _completes(column, raw[name]):
                raise NotAvailableError(_changed(f"{name}, or the order of the rows, was"))
            if isinstance(column, Factor):  # its levels may have been put in another order
                raw[name] = as_factor(raw[name]).relabelled(column.levels)
        return replace(sample, frame=replace(frame, columns=frame.columns | raw))

    def in_fold(
        self, train: Sample, test: Frame, formula: Formula
    ) -> Iterator[tuple[Sample, Frame]]:
        """Impute `train`, and fill `test` from it without the outcome on the formula's left."""
        chain = self._chain(train, self.weights is not None, self.clustered)
        columns, hidden = chain.columns, outcome_columns(formula)
        new = {name: test.columns[name] for name in columns if name not in hidden}
        for number in range(self.m):
            rng = np.random.default_rng([self.seed, number])
            donors = chain.run({}, 1 + self.cycles, rng, self.donors, watch=False)[0]
            own = {name: columns[name][chain.sources(name, donors)] for name in donors}
            theirs = self.match_new(chain, new, donors, number) if new else {}
            filled = {n: _with_values(new[n], columns[n][rows]) for n, rows in theirs.items()}
            yield (
                replace(train, frame=replace(train.frame, columns=train.frame.columns | own)),
                replace(test, columns=test.columns | filled),
            )


def _changed(what: str) -> str:
    return (
        f"{what} changed after impute(), so the gaps cannot be put back and imputed again in each "
        "fold. Make the change first, then impute."
    )


def _completes(column: Column, original: Column) -> bool:
    """Whether a column has the original's value wherever that has one."""
    if isinstance(column, Factor) and isinstance(original, Factor):
        same = column.relabelled(original.levels).codes == original.codes
    elif isinstance(column, Factor) or isinstance(original, Factor):
        return False
    else:
        same = column == original
    return bool((same | is_missing(original)).all())


def _with_values(column: Column, values: Column) -> Column:
    """Return a column with `values` in its gaps."""
    if isinstance(column, Factor):
        codes = column.codes.copy()
        codes[codes < 0] = as_factor(values).codes
        return replace(column, codes=codes)
    numbers = column.copy()
    numbers[np.isnan(numbers)] = np.asarray(values)
    return numbers
