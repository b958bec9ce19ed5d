"""The columns of a working model, made safe against outliers and sparse levels.

These rules are our own. A working model only has to be roughly right, but it must never be steered
by a few rows. So each many-valued column is clipped at its 1st and 99th percentiles and
standardised, and a ridge gives each coefficient a standard normal prior.

With a many-level factor the columns are sparse, and the model is the same. An interaction with such
a factor is clipped and scaled as a whole, and not centred, which would fill it.
"""

from dataclasses import dataclass, replace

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
    """

    design: Design
    terms: tuple[Term, ...]
    limits: Floats
    X: Matrix
    strata: Factor | None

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
            columns = by_column[:, term.columns]
            if term in design.many_levelled:
                return [_shared_limits(np.asarray(columns.data), guarded)] * len(term.labels)
            fenced = term.kind == "numeric" and len(term.labels) == 1
            return [_limits(column, guarded, fenced) for column in dense(columns).T]

        found = thread_map(limits_of, used, light=len(task_blocks(X)) == 1)
        limits = np.array([column for term in found for column in term]).reshape(-1, 4).T.copy()
        terms = tuple(replace(term, start=term.start - 1) for term in used)
        return cls(design, terms, limits, _scaled(X, 1, limits), _strata(design, X))

    def replay(self, frame: Frame) -> tuple[Matrix, Factor | None]:
        """Return the columns and the strata of other complete rows."""
        X = self.design.coded(frame)[0]
        return _scaled(X, 1, self.limits), _strata(self.design, X)

    @property
    def strata_name(self) -> str:
        """The strata, as the user wrote them."""
        return " + ".join(term.name for term in self.design.terms if term.kind == "strata")

    def with_scores(self, scores: Floats) -> Matrix:
        """Return `X` and the scores under judgement, each risk on the scale of a log hazard."""
        scores = scores.astype(float, order="C")
        for score in scores.T:
            if score.min() >= 0 and score.max() <= 1:
                score[:] = np.log(-np.log1p(-np.clip(score, 1e-4, 1 - 1e-4)))
        limits = np.array([_limits(score, True, False) for score in scores.T]).T.copy()
        return side_by_side([self.X, _scaled(scores, 0, limits)])


def _serves(design: Design, formula: Formula) -> bool:
    """Return whether a design is the one that a working model would learn for a formula."""
    coding = "sparse" if design.many_levelled else "contrasts"
    return (design.coding, design.formula.terms) == (coding, formula.terms)


def _strata(design: Design, X: Matrix) -> Factor | None:
    terms = [term for term in design.terms if term.kind == "strata"]
    factors = [Factor(dense(X[:, t.columns])[:, 0].astype(np.int64), t.levels) for t in terms]
    return strata(*factors) if factors else None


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
    out = np.empty((len(X), limits.shape[1]))
    thread_map(lambda rows: _scale(X[rows], first, limits, out[rows]), task_blocks(X))
    return out


@kernel
def _scale_entries(values: Floats, columns: Integers, limits: Floats) -> None:
    """Clip and scale, in place, `values` that lie in `columns`."""
    for k, j in enumerate(columns):
        values[k] = (min(max(values[k], limits[0, j]), limits[1, j]) - limits[2, j]) / limits[3, j]


@vector_kernel
def _scale(X: Floats, first: int, limits: Floats, out: Floats) -> None:
    """Fill `out` with the columns of X from `first`, clipped and scaled by `Covariates.limits`."""
    inverse = 1 / limits[3]
    for i in range(len(X)):
        for j in range(out.shape[1]):
            value = min(max(X[i, first + j], limits[0, j]), limits[1, j])
            out[i, j] = (value - limits[2, j]) * inverse[j]
