"""The contract between the fitting path and a learner."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.folds import assign_folds
from survweight.tables import Block
from survweight.terms import Coding, Term


@dataclass(frozen=True)
class TrainingSet:
    """One row per subject, ready to learn from. A learner must not write to the arrays.

    Attributes
    ----------
    X
        Finite, float64 and C-ordered.
    y
        In [0, 1]. It means nothing where `w` is 0.
    w
        Censoring weight times case weight, the case weights having mean 1. Rows of unknown
        status stay in, with weight 0. Events and non-events both have some weight.
    terms
        What the columns of `X` mean.
    groups
        Rows with one code (a cluster, or bootstrap copies of a subject) are not independent,
        so none may help to predict another in a held-out prediction.
    score_covariance
        ``score_covariance(Z, r)`` is the covariance of the sum of ``r[i] * Z[i]``, allowing for
        estimated weights and clusters. `Z` and `r` hold only the rows with ``w > 0``, and `r`
        includes `w`. It is None when no standard errors are wanted.
    concordance
        ``concordance(rows, risk)`` is Harrell's C of `risk` on those rows.
    validation
        Rows to tune on in place of cross-validation.
    """

    X: Floats
    y: Floats
    w: Floats
    terms: tuple[Term, ...]
    groups: Integers | None = None
    score_covariance: Callable[[Floats, Floats], Floats] | None = None
    concordance: Callable[[Integers, Floats], float] | None = None
    validation: "TrainingSet | None" = None

    def folds(self, count: int, seed: int) -> Integers:
        """Give each row a fold, spreading the events and keeping groups whole."""
        classes = np.where(self.w > 0, 1 + (self.y == 1), 0)
        return assign_folds(classes, count, seed, self.groups)

    @property
    def mean_risk(self) -> float:
        """The weighted mean of `y`."""
        return float(self.w @ self.y / self.w.sum())


class Model(Protocol):
    """A fitted model: a frozen dataclass of plain data, which is what gets saved.

    Plain data is None, numbers, text, tuples, dicts with text keys, numeric arrays and other
    such dataclasses. It holds no patient rows unless the model is made of them.
    """

    def risk(self, X: Floats) -> Floats:
        """Return a risk in [0, 1] for each row."""

    def describe(self) -> list[Block]:
        """Return what a summary prints about the model."""

    def method(self) -> str:
        """Return a sentence or two for a paper's methods, with the settings really used."""


@dataclass(frozen=True)
class Trained:
    """A model, and the by-products of fitting it that are not saved with it.

    Attributes
    ----------
    held_out
        Gives, when first needed, a risk for every training row that was made without that
        row's outcome. It must pickle, as a `functools.partial` of a top-level function does.
    basis
        What a training summary is computed on, such as ``"out-of-bag predictions"``.
    notes
        What the user must be warned of. The fitting path issues and prints them.
    converged
        False makes a resample count as failed.
    statsmodels
        The results object, for models that statsmodels fits.
    """

    model: Model
    held_out: Callable[[], Floats] | None = None
    basis: str = "training data"
    notes: tuple[str, ...] = ()
    converged: bool = True
    statsmodels: Any = None


class Learner(Protocol):
    """A frozen dataclass of settings, checked when it is made."""

    title: ClassVar[str]
    """Heads the summary: "Logistic regression"."""

    coding: ClassVar[Coding]

    special_terms: ClassVar[frozenset[str]]
    """Which of "offset" and "smooth" it can take."""

    memorises: ClassVar[bool]
    """Whether it can chase single training rows, whose copies mislead the optimism bootstrap."""

    takes_validation: ClassVar[bool]
    """Whether it tunes on `TrainingSet.validation` when there is one."""

    def fit(self, training: TrainingSet) -> Trained:
        """Learn a model."""
