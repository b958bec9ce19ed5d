"""Risks for many variations of the same rows, each with other values of a few predictors.

A term's columns depend only on its own predictors, row by row. So if the terms that read the
changed predictors read no others, their new columns are those of the rows that lend the values, and
the rest of the matrix stands. In any other case the matrix is built again.
"""

from collections.abc import Callable, Collection
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from survweight.base.parallel import row_blocks
from survweight.formula.design import Design
from survweight.formula.frame import Frame
from survweight.model.coherence import coherent
from survweight.model.queries.extremes import learned_parts
from survweight.model.risk_models import Learned, RiskModel
from survweight.numerics.arrays import Floats, Integers

_MOST_CELLS = 1 << 27  # of all the matrices that are kept
_BLOCK_CELLS, _FEWEST_ROWS = 1 << 18, 4_096


@dataclass(frozen=True)
class Variation:
    """The rows as `frame`, whose columns `names` come from other rows of theirs, or one patient."""

    frame: Frame
    names: Collection[str]
    lenders: Integers | Frame


@dataclass(frozen=True)
class Coded:
    """The matrix of some rows, under each design of a risk model for which one is kept."""

    matrices: tuple[tuple[Design, Floats], ...] = ()

    @classmethod
    def of(cls, model: RiskModel, frame: Frame, among: int = 1) -> "Coded":
        """Build those that fit in memory, which is shared `among` so many frames."""
        designs = {id(part.design): part.design for part in learned_parts(model)}
        matrices, room = [], _MOST_CELLS // among
        for design in designs.values():
            if design.coding != "sparse" and (cells := len(frame) * design.width) <= room:
                X, usable = design.coded(frame, strict=False)
                if usable is None:
                    matrices.append((design, X))
                    room -= cells
        return cls(tuple(matrices))

    def matrix(self, design: Design, variation: Variation) -> Floats:
        """Return the matrix of a variation."""
        rows_of = self._rows(design, variation)
        return rows_of(slice(None)) if rows_of else design.matrix(variation.frame)[0]

    def risks(self, model: RiskModel, variation: Variation, strict: bool = True) -> Floats:
        """Return the risks of a variation."""

        def quicker(part: Learned) -> RiskModel:
            rows_of = self._rows(part.design, variation)
            return _FromRows(part, rows_of) if rows_of else part

        return _with_parts(model, quicker).risks(variation.frame, strict)

    def _rows(self, design: Design, variation: Variation) -> Callable[[slice], Floats] | None:
        """Return what gives some rows of a variation's matrix, if it need not be built."""
        X, names = (
            next((X for own, X in self.matrices if own is design), None),
            set(variation.names),
        )
        terms = [term for term in design.terms if names.intersection(term.variables)]
        read = {name for term in terms for name in term.variables}
        if X is None or read != names.intersection(design.formula.predictors):
            return None
        columns = [j for term in terms for j in range(term.start, term.columns.stop)]
        if isinstance(lenders := variation.lenders, Frame):
            lent = np.broadcast_to(design.matrix(lenders)[0][:, columns], (len(X), len(columns)))
        else:
            lent = X[:, columns][lenders]

        def rows_of(rows: slice) -> Floats:
            block = X[rows].copy()
            block[:, columns] = lent[rows]
            return block

        return rows_of


@dataclass(frozen=True)
class _FromRows(RiskModel):
    """A learner's models, with the rows of the matrix for the one frame that they will be given."""

    part: Learned
    rows_of: Callable[[slice], Floats]

    def risks(self, frame: Frame, strict: bool = True) -> Floats:
        models, size = self.part.models, max(_BLOCK_CELLS // self.part.design.width, _FEWEST_ROWS)
        found = [models[0].risks(models, self.rows_of(b)) for b in row_blocks(len(frame), size)]
        return coherent(np.concatenate(found), self.part.causes)


def _with_parts(value: Any, change: Callable[[Learned], RiskModel]) -> Any:
    """Return a copy of a risk model, or of one of its fields, with each learner's part changed."""
    if isinstance(value, Learned):
        return change(value)
    if isinstance(value, RiskModel):
        clone = copy(value)
        vars(clone).update(_with_parts(vars(value), change))
        return clone
    if isinstance(value, dict):
        return {name: _with_parts(item, change) for name, item in value.items()}
    return tuple(_with_parts(item, change) for item in value) if type(value) is tuple else value
