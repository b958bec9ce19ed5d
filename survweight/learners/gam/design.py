"""The model matrix of an additive model: ordinary columns, then each curve's basis."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from survweight.base.tags import saved
from survweight.base.terms import Term, column_labels
from survweight.learners.gam.splines import Splines
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.sparse import Matrix, dense, is_sparse, side_by_side


@saved("additive-design")
@dataclass(frozen=True)
class AdditiveDesign:
    """Expands each smooth among `terms` into one curve, or one for each level of its ``by=``."""

    terms: tuple[Term, ...]
    bases: tuple[Splines, ...]  # one for each smooth

    def smooths(self) -> Iterator[tuple[Term, Splines, slice]]:
        """Yield each smooth with its basis, and the expanded columns of all its curves."""
        start = self.ordinary_width
        for term, basis in zip(self._of_kind("smooth"), self.bases, strict=True):
            stop = start + basis.values.shape[1] * max(len(term.levels), 1)
            yield term, basis, slice(start, stop)
            start = stop

    @cached_property
    def curves(self) -> list[tuple[Term, Splines]]:
        """Each curve as a term of the expanded matrix, with its basis."""
        curves = []
        for term, basis, columns in self.smooths():
            size = basis.values.shape[1]
            names = [f"{term.name}[{level}]" for level in term.levels] or [term.name]
            for name, start in zip(names, range(columns.start, columns.stop, size), strict=True):
                labels = tuple(f"{name}.{j + 1}" for j in range(size))
                curves.append((Term(name, "smooth", start, labels, (), term.variables), basis))
        return curves

    @cached_property
    def ordinary_terms(self) -> tuple[Term, ...]:
        """The terms that come first, and are not expanded."""
        return tuple(term for term in self.terms if term.kind not in ("smooth", "offset"))

    @cached_property
    def expanded_terms(self) -> tuple[Term, ...]:
        """The terms of the expanded matrix."""
        return self.ordinary_terms + tuple(term for term, _ in self.curves)

    @cached_property
    def ordinary_width(self) -> int:
        """The number of their columns."""
        return len(column_labels(self.ordinary_terms))

    @cached_property
    def width(self) -> int:
        """The number of coefficients."""
        return max((columns.stop for *_, columns in self.smooths()), default=self.ordinary_width)

    def offset(self, X: Matrix) -> Floats:
        """Return the sum of the offsets."""
        return dense(X[:, [term.start for term in self._of_kind("offset")]]).sum(axis=1)

    def inputs(self, X: Matrix) -> Iterator[Floats]:
        """Yield each curve's variable, NaN in the rows of other levels."""
        for term in self._of_kind("smooth"):
            x, levels = smooth_input(term, X)
            for level in range(max(len(term.levels), 1)):
                yield np.where(levels == level, x, np.nan)

    def expand(self, X: Matrix) -> Matrix:
        """Return one column for each coefficient. It is sparse if X is."""
        ordinary = X[:, : self.ordinary_width]
        apart = self.ordinary_width if is_sparse(X) else 0
        expanded = np.zeros((X.shape[0], self.width - apart))
        for term, basis, columns in self.smooths():
            x, levels = smooth_input(term, X)
            basis.fill(x, expanded, columns.start - apart + basis.values.shape[1] * levels)
        if is_sparse(X):
            return side_by_side([ordinary, expanded])
        expanded[:, : self.ordinary_width] = ordinary
        return expanded

    def eta(self, X: Matrix, coef: Floats) -> Floats:
        """Return ``expand(X) @ coef`` plus the offsets, from one spline for each curve."""
        eta = X[:, : self.ordinary_width] @ coef[: self.ordinary_width] + self.offset(X)
        for term, basis, columns in self.smooths():
            by_level = coef[columns].reshape(-1, basis.values.shape[1])
            curves = replace(basis, values=basis.values @ by_level.T)
            eta += curves.pick(*smooth_input(term, X))
        return eta

    def _of_kind(self, kind: str) -> list[Term]:
        return [term for term in self.terms if term.kind == kind]


def smooth_input(smooth: Term, X: Matrix) -> tuple[Floats, Integers]:
    """Return a smooth's variable, and which of its curves each row lies on."""
    own = dense(X[:, smooth.start : smooth.start + 2])
    return own[:, 0], own[:, 1].astype(np.int64) if smooth.levels else np.zeros(len(own), np.int64)
