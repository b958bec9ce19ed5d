"""The model matrix of an additive model: ordinary columns, then each curve's basis."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from survweight.base.tags import saved
from survweight.base.terms import Term, column_labels
from survweight.learners.gam.splines import Splines
from survweight.numerics.arrays import Floats, Integers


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

    def offset(self, X: Floats) -> Floats:
        """Return the sum of the offsets."""
        return X[:, [term.start for term in self._of_kind("offset")]].sum(axis=1)

    def inputs(self, X: Floats) -> Iterator[Floats]:
        """Yield each curve's variable, NaN in the rows of other levels."""
        for term in self._of_kind("smooth"):
            levels = _level_numbers(term, X)
            for level in range(max(len(term.levels), 1)):
                yield np.where(levels == level, X[:, term.start], np.nan)

    def expand(self, X: Floats) -> Floats:
        """Return one column for each coefficient."""
        expanded = np.zeros((len(X), self.width))
        expanded[:, : self.ordinary_width] = X[:, : self.ordinary_width]
        for term, basis, columns in self.smooths():
            starts = columns.start + basis.values.shape[1] * _level_numbers(term, X)
            basis.fill(X[:, term.start], expanded, starts)
        return expanded

    def eta(self, X: Floats, coef: Floats) -> Floats:
        """Return ``expand(X) @ coef`` plus the offsets, from one spline for each curve."""
        eta = X[:, : self.ordinary_width] @ coef[: self.ordinary_width] + self.offset(X)
        for term, basis, columns in self.smooths():
            by_level = coef[columns].reshape(-1, basis.values.shape[1])
            curves = replace(basis, values=basis.values @ by_level.T)
            eta += curves.pick(X[:, term.start], _level_numbers(term, X))
        return eta

    def _of_kind(self, kind: str) -> list[Term]:
        return [term for term in self.terms if term.kind == kind]


def _level_numbers(smooth: Term, X: Floats) -> Integers:
    """Return which of a smooth's curves each row lies on."""
    return X[:, smooth.start + 1].astype(np.int64) if smooth.levels else np.zeros(len(X), np.int64)
