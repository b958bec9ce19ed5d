"""The parts of a model matrix in a Cox model: covariates, strata and offsets."""

from dataclasses import dataclass, replace

import numpy as np

from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.errors import DataError
from survweight.numerics.arrays import Floats, Integers


@saved("cox-columns")
@dataclass(frozen=True)
class CoxColumns:
    """How to read a model matrix.

    Attributes
    ----------
    terms
        Of the whole matrix, whose intercept a Cox model does not use.
    strata
        A row for each stratum, in rising order, with its level number in each ``strata()`` term.
        Without such terms there is one stratum.
    """

    terms: tuple[Term, ...]
    strata: Integers

    @classmethod
    def learn(cls, terms: tuple[Term, ...], X: Floats) -> "CoxColumns":
        """Find the strata that occur."""
        columns = cls(terms, np.zeros((1, 0), np.int64))
        if not columns.strata_terms:
            return columns
        found = np.unravel_index(np.unique(columns._keys(X)), columns._sizes)
        return cls(terms, np.column_stack(found))

    @property
    def covariate_terms(self) -> tuple[Term, ...]:
        """The terms that have coefficients, numbered as in `covariates`."""
        used = [term for term in self.terms if term.kind not in ("intercept", "strata", "offset")]
        return tuple(replace(term, start=term.start - used[0].start) for term in used)

    @property
    def strata_terms(self) -> tuple[Term, ...]:
        """The terms in ``strata()``."""
        return tuple(term for term in self.terms if term.kind == "strata")

    def covariates(self, X: Floats) -> Floats:
        """Return a view of the columns that have coefficients."""
        first = sum(term.kind == "intercept" for term in self.terms)
        return X[:, first : first + sum(len(term.labels) for term in self.covariate_terms)]

    def offset(self, X: Floats) -> Floats | None:
        """Return the sum of the offsets, if there are any."""
        columns = [term.start for term in self.terms if term.kind == "offset"]
        return X[:, columns].sum(axis=1) if columns else None

    def stratum(self, X: Floats) -> Integers:
        """Return each row's position in `strata`."""
        if not self.strata_terms:
            return np.zeros(len(X), np.intp)
        known, keys = np.ravel_multi_index(tuple(self.strata.T), self._sizes), self._keys(X)
        found = np.minimum(np.searchsorted(known, keys), len(known) - 1)
        if (unseen := keys[known[found] != keys]).size:
            name = self.name(np.array(np.unravel_index(unseen[0], self._sizes)))
            raise DataError(
                f"No training row had {name}, so that stratum has no baseline hazard. Merge "
                "strata, or drop those rows."
            )
        return found

    def name(self, levels: Integers) -> str:
        """Name a row of `strata`."""
        pairs = zip(self.strata_terms, levels, strict=True)
        return " and ".join(f"{term.name} = {term.levels[level]}" for term, level in pairs)

    @property
    def _sizes(self) -> list[int]:
        return [len(term.levels) for term in self.strata_terms]

    def _keys(self, X: Floats) -> Integers:
        codes = tuple(X[:, term.start].astype(np.intp) for term in self.strata_terms)
        return np.asarray(np.ravel_multi_index(codes, self._sizes))
