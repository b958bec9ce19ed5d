"""The columns of a working model, made safe against outliers and sparse levels.

These rules are our own. A working model only has to be roughly right, but it must never be steered
by a few rows. So each many-valued column is clipped at its 1st and 99th percentiles and
standardised, and a ridge gives each coefficient a standard normal prior.

With a many-level factor the columns are sparse, and the model is the same. An interaction with such
a factor is clipped and scaled as a whole, and not centred, which would fill it.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from survweight.base.parallel import thread_map
from survweight.base.terms import Term
from survweight.formula.design import Design
from survweight.formula.formula import Formula
from survweight.formula.frame import Frame
from survweight.formula.functions import strata
from survweight.formula.values import Factor
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import kernel, vector_kernel
from survweight.numerics.computed import Computed
from survweight.numerics.linalg import task_blocks
from survweight.numerics.sparse import Matrix, dense, is_sparse, less_centre, side_by_side

RIDGE = 1.0

_TAIL = 0.01
_FENCE = 3  # times the range from the 10th to the 90th percentile; a common 999 code lies beyond


@dataclass(frozen=True, eq=False)
class Covariates:
    """A design without its intercept and strata, and the scaling that was applied to it.

    Attributes
    ----------
    terms
        Those that have columns in `X`, numbered as there.
    limits
        For each column its lower and upper bound, centre and scale, as four rows.
    X
        If it is dense, it is `Computed` from the `model_matrix`, which suits a single test.
    model_matrix
        None once they are `held`.
    """

    design: Design
    terms: tuple[Term, ...]
    limits: Floats
    X: Matrix
    strata: Factor | None
    model_matrix: "Matrix | None"

    @classmethod
    def learn(
        cls, formula: Formula, frame: Frame, guarded: bool, built: tuple[Design, Matrix] | None
    ) -> "Covariates":
        """Build the columns; from `built` if it is that design. Only `guarded` ones are cut."""
        if built is None or not _serves(built[0], formula):
            built = Design.learn(formula, frame, "sparse")
        design, X = built
        used = [term for term in design.terms if term.kind not in ("intercept", "strata")]
        by_column = X.tocsc() if is_sparse(X) else X  # type: ignore[union-attr]

        def limits_of(term: Term) -> list[tuple[float, ...]]:
            if term.kind == "factor":  # left as they are, which keeps them sparse
                return [(-np.inf, np.inf, 0.0, 1.0)] * len(term.labels)
            if term in design.many_levelled:
                values = np.asarray(by_column[:, term.columns].data)
                return [_shared_limits(values, guarded)] * len(term.labels)
            fenced = term.kind == "numeric" and len(term.labels) == 1
            return [_limits(one, guarded, fenced) for one in _columns(term, frame, by_column)]

        found = thread_map(limits_of, used, light=len(task_blocks(X)) == 1)
        limits = np.array([column for term in found for column in term]).reshape(-1, 4).T.copy()
        terms = tuple(replace(term, start=term.start - 1) for term in used)
        return cls(design, terms, limits, _scaled(X, 1, limits), _strata(design, X), X)

    def held(self, frame: Frame) -> "Covariates":
        """Return them for a model to keep, without the model matrix of their `frame`.

        A large `X` is then computed from single columns, most of which the frame already has.
        """
        X, raw = self.X, self.model_matrix
        if isinstance(X, Computed) and raw is not None:
            if X.is_small:
                X = X.whole()
            else:
                used = (replace(term, start=term.start + 1) for term in self.terms)
                columns = [_compact(one) for term in used for one in _columns(term, frame, raw)]
                X = Computed(X.shape, partial(_stacked_rows, columns, self.limits))
        return replace(self, X=X, model_matrix=None)

    def replay(self, frame: Frame) -> tuple[Matrix, Factor | None]:
        """Return the columns and the strata of other complete rows."""
        X = self.design.coded(frame)[0]
        return _scaled(X, 1, self.limits), _strata(self.design, X)

    @property
    def strata_name(self) -> str:
        """The strata, as the user wrote them."""
        return " + ".join(term.name for term in self.design.terms if term.kind == "strata")

    def with_scores(self, scores: Floats) -> Matrix:
        """Return `X` and the scores under judgement, which are overwritten.

        A risk is put on the scale of a log hazard.
        """
        for score in scores.T:
            if score.min() >= 0 and score.max() <= 1:
                score[:] = np.log(-np.log1p(-np.clip(score, 1e-4, 1 - 1e-4)))
        limits = np.array([_limits(score, True, False) for score in scores.T]).T.copy()
        _scale(scores, 0, limits, scores)
        if not isinstance(self.X, Computed):
            return side_by_side([self.X, scores])
        shape = len(scores), self.X.shape[1] + scores.shape[1]
        return Computed(shape, partial(_joined_rows, self.X, scores))


def _serves(design: Design, formula: Formula) -> bool:
    """Return whether a design is the one that a working model would learn for a formula."""
    coding = "sparse" if design.many_levelled else "contrasts"
    return (design.coding, design.formula.terms) == (coding, formula.terms)


def _strata(design: Design, X: Matrix) -> Factor | None:
    terms = [term for term in design.terms if term.kind == "strata"]
    factors = [Factor(dense(X[:, t.columns])[:, 0].astype(np.int64), t.levels) for t in terms]
    return strata(*factors) if factors else None


def _columns(term: Term, frame: Frame, X: Matrix) -> list[Floats]:
    """Return a term's columns of the model matrix: the frame's own, if it is a plain number."""
    own = frame.columns.get(term.name)
    if term.variables == (term.name,) and term.kind == "numeric" and isinstance(own, np.ndarray):
        return [own]
    return list(dense(X[:, term.columns]).T)


def _compact(column: Floats) -> np.ndarray:
    """Return a column that refers to no matrix, and a dummy in one byte a row."""
    if column.flags.c_contiguous:
        return column
    flags = column == 1
    return flags if (flags == column).all() else column.copy()


def _limits(column: Floats, guarded: bool, fenced: bool) -> tuple[float, ...]:
    """Return the bounds, centre and scale of a column. One of two values is scaled by its range."""
    values = np.sort(column)
    last = len(values) - 1
    low, high = values[0], values[last]
    if values.searchsorted(low, "right") >= values.searchsorted(high):
        return -np.inf, np.inf, low, (high - low) or 1.0
    if not guarded:
        return -np.inf, np.inf, values[last // 2], values.std()
    tail, tenth = int(np.ceil(_TAIL * last)), last // 10
    if values[tail] < values[last - tail]:
        low, high = values[tail], values[last - tail]
    if fenced and (reach := _FENCE * (values[last - tenth] - values[tenth])) > 0:
        low, high = max(low, values[tenth] - reach), min(high, values[last - tenth] + reach)
    values.clip(low, high, out=values)
    values -= (mean := values.mean())
    return low, high, mean, float(values @ values / len(values)) ** 0.5 or 1.0


def _shared_limits(values: Floats, guarded: bool) -> tuple[float, ...]:
    """Return limits that leave 0 alone, for all the columns of a term with these other values."""
    if not len(values):
        return -np.inf, np.inf, 0.0, 1.0
    low, high = _limits(values, guarded, False)[:2]
    size = np.sqrt(np.mean(values.clip(low, high) ** 2))
    return min(low, 0), max(high, 0), 0.0, size or 1.0


def _scaled(X: Matrix, first: int, limits: Floats) -> Matrix:
    """Return the columns of X from `first`, clipped and scaled."""
    if not isinstance(X, np.ndarray):
        X, (low, high, centre, scale) = X[:, first : first + limits.shape[1]], limits
        is_full = np.bincount(X.indices, minlength=X.shape[1]) == X.shape[0]
        shift = np.where(is_full, centre, np.clip(0, low, high))  # so that a 0 stays 0
        _scale_entries(X.data, X.indices, np.array([low, high, shift, scale]))
        return less_centre(X, (centre - shift) / scale)
    return Computed((len(X), limits.shape[1]), partial(_scaled_rows, X, first, limits))


def _scaled_rows(X: Floats, first: int, limits: Floats, rows: slice | Integers) -> Floats:
    block = X[rows]
    return _scale(block, first, limits, np.empty((len(block), limits.shape[1])))


def _stacked_rows(columns: list[np.ndarray], limits: Floats, rows: slice | Integers) -> Floats:
    """Return what `_scaled_rows` would, stored by column, which spares a transposition."""
    block = np.empty((len(columns), len(columns[0][rows])))
    for out, column, own in zip(block, columns, limits.T, strict=True):
        _scale_column(column[rows], own, out)
    return block.T


def _joined_rows(X: Computed, scores: Floats, rows: slice | Integers) -> Floats:
    return np.vstack([X[rows].T, scores[rows].T]).T


@kernel
def _scale_entries(values: Floats, columns: Integers, limits: Floats) -> None:
    """Clip and scale, in place, `values` that lie in `columns`."""
    for k, j in enumerate(columns):
        values[k] = (min(max(values[k], limits[0, j]), limits[1, j]) - limits[2, j]) / limits[3, j]


@vector_kernel
def _scale_column(values: np.ndarray, limits: Floats, out: Floats) -> None:
    """Fill `out` with the `values` of one column, given its four `limits`, as `_scale` would."""
    low, high, centre, inverse = limits[0], limits[1], limits[2], 1 / limits[3]
    for i in range(len(out)):
        out[i] = (min(max(values[i], low), high) - centre) * inverse


@vector_kernel
def _scale(X: Floats, first: int, limits: Floats, out: Floats) -> Floats:
    """Fill `out` with the columns of X from `first`, clipped and scaled by `Covariates.limits`."""
    inverse = 1 / limits[3]
    for i in range(len(X)):
        for j in range(out.shape[1]):
            value = min(max(X[i, first + j], limits[0, j]), limits[1, j])
            out[i, j] = (value - limits[2, j]) * inverse[j]
    return out
