"""The rows and columns that a logistic regression is fitted to."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from survweight.base.terms import Term, column_labels
from survweight.errors import FitError
from survweight.learners.base import TrainingSet
from survweight.learners.linear import identification
from survweight.learners.linear.predictor import split_offset, uncentring
from survweight.numerics.arrays import Flags, Floats, any_in_row
from survweight.numerics.linalg import far_centre
from survweight.numerics.logistic import LogisticLikelihood
from survweight.numerics.sparse import Matrix, columns_of, less_centre, marked, rows_of


@dataclass(frozen=True)
class Regression:
    """The rows that have weight, with the offsets set apart from `X` and `terms`.

    They are the `weighted` among rows that the user knows as `all_labels`.
    """

    terms: tuple[Term, ...]
    X: Matrix
    y: Floats
    w: Floats
    offset: Floats | None
    all_labels: pd.Index | None
    weighted: Flags

    @classmethod
    def of(cls, training: TrainingSet) -> Self:
        """Select them. When they are the first rows, nothing is copied."""
        terms = tuple(term for term in training.terms if term.kind != "offset")
        if not terms:
            raise FitError("The model has no coefficient to estimate. Add a term or an intercept.")
        count = np.count_nonzero(weighted := training.w > 0)
        rows = slice(count) if weighted[:count].all() else np.flatnonzero(weighted)
        X, offset = split_offset(rows_of(training.X, rows), training.terms)
        return cls(terms, X, training.y[rows], training.w[rows], offset, training.index, weighted)

    @property
    def index(self) -> pd.Index | None:
        """The user's label for each row."""
        return None if self.all_labels is None else self.all_labels[self.weighted]

    @property
    def has_intercept(self) -> bool:
        """Whether the first column is the intercept."""
        return self.terms[0].kind == "intercept"

    def labels(self, kept: Flags) -> list[str]:
        """Return the names of some columns."""
        return [label for label, keep in zip(column_labels(self.terms), kept, strict=True) if keep]


@dataclass(frozen=True)
class Identified:
    """A regression on the columns that its rows determine, centred where precision needs it.

    Attributes
    ----------
    likelihood, penalty
        On the `kept` columns, less `centre`.
    centre, kept
        One entry for each column of the regression.
    free
        One column for each direction in which the raw coefficients can move to no effect.
    valid
        Which coefficients keep their meaning once the aliased columns go.
    notes
        What the user must be told of that.
    """

    likelihood: LogisticLikelihood
    penalty: Floats
    centre: Floats
    kept: Flags
    free: Floats
    valid: Flags
    notes: tuple[str, ...]

    @classmethod
    def of(cls, regression: Regression, training: TrainingSet, penalty: Floats | None) -> Self:
        """Centre the columns and drop the aliased ones. `training` has the unweighted rows too."""
        X, size = regression.X, regression.X.shape[1]
        penalty = np.zeros((size, size)) if penalty is None else penalty
        centre = far_centre(X) if regression.has_intercept else np.zeros(size)
        Z = less_centre(X, centre)
        kept, free = identification.undetermined_directions(Z, regression.w, penalty)
        if not kept.any():
            raise FitError("Every column of the model is zero. Add an intercept or another term.")
        free = identification.without_noise(uncentring(centre), free)
        valid, notes = _aliasing(training, regression.terms, kept, free)
        Z = columns_of(Z, kept)
        likelihood = LogisticLikelihood(Z, regression.y, regression.w, regression.offset)
        return cls(likelihood, penalty[np.ix_(kept, kept)], centre, kept, free, valid, notes)

    def raw(self, coef: Floats) -> Floats:
        """Return the coefficients of the kept columns as given, from those of the centred ones."""
        return uncentring(self.centre[self.kept]) @ coef

    def centred(self, coef: Floats) -> Floats:
        """Undo `raw`."""
        return uncentring(-self.centre[self.kept]) @ coef


def _aliasing(
    training: TrainingSet, terms: tuple[Term, ...], kept: Flags, free: Floats
) -> tuple[Flags, tuple[str, ...]]:
    """Return which coefficients keep their meaning once aliased columns go, and the notes."""
    if kept.all():
        return kept, ()
    # A dependency that holds in every row only repeats a column. One that holds only where
    # status is known changes what the other coefficients in it compare.
    hidden = marked(identification.moved_by(training.X[:, : len(kept)], free), axis=0)
    repeated = np.zeros(len(kept), bool)
    repeated[np.flatnonzero(~kept)[~hidden]] = True
    affected = any_in_row(free[:, hidden])
    notes = [identification.aliasing_note(terms, repeated)] if repeated.any() else []
    if affected.any():
        notes.append(identification.unknown_only_note(training, terms, affected))
    return kept & ~affected, tuple(notes)
