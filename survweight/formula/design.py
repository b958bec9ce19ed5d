"""An encoding of the predictors, learned once and replayed on any rows."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from survweight.base.tags import saved
from survweight.base.terms import Coding, Term, TermKind
from survweight.errors import DataError, FormulaError
from survweight.formula.column_types import ColumnType, as_in_training, warn_of_units
from survweight.formula.evaluation import Evaluator
from survweight.formula.formula import Formula
from survweight.formula.frame import Frame
from survweight.formula.functions import Smooth
from survweight.formula.matrix import MOST_COLUMNS, ContrastCoder, Shape, contrast_coder
from survweight.formula.screening import check_factor
from survweight.formula.syntax import Call, Name, Node
from survweight.formula.values import Factor, as_numbers, is_text, spelt_as
from survweight.formula.vocabulary import unseen_level
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.sparse import Matrix, dense, entries_of, from_entries

MOST_CELLS = 1 << 32

_SPECIAL: dict[str, TermKind] = {"s": "smooth", "strata": "strata", "offset": "offset"}


def special_kind(node: Node) -> TermKind | None:
    """Return the kind of a factor that is not coded as an ordinary predictor."""
    return _SPECIAL.get(node.function) if isinstance(node, Call) else None


@saved("design")
@dataclass(frozen=True)
class Design:
    """All that turns data into a model matrix.

    Attributes
    ----------
    coding
        It is "sparse" only if that was asked for and some term has many levels.
    shapes
        One for each factor of the formula.
    memories
        Knots, means, vocabularies and the like, by the text of the expression that learned them.
    terms
        The columns. Smooths, strata and offsets come last, in that order.
    column_types
        What each column of the data was. New data are read as the same.
    """

    formula: Formula
    coding: Coding
    shapes: tuple[Shape, ...]
    memories: dict[str, dict[str, Any]]
    terms: tuple[Term, ...]
    column_types: dict[str, ColumnType] = field(default_factory=dict)

    @classmethod
    def learn(cls, formula: Formula, frame: Frame, coding: Coding) -> tuple["Design", Matrix]:
        """Learn the encoding from complete rows, and return it with their matrix as `coded`."""
        evaluator = formula.evaluator(frame)
        values = [_per_row_value(evaluator, node) for node in formula.factors]
        shapes = tuple(map(_shape, formula.factors, values))
        memories = {text: memory for text, memory in evaluator.memories.items() if memory}
        read = [name for name in formula.predictors if name in frame.kinds]
        types = {name: ColumnType.learn(frame, name) for name in read}
        terms = _lay_out(formula, coding, shapes, values)
        design = cls(formula, coding, shapes, memories, terms, types)
        if coding == "sparse" and not design.many_levelled:
            design = replace(design, coding="contrasts")
        return design, design._build(frame, values, strict=True)[0]

    def matrix(self, frame: Frame, strict: bool = True) -> tuple[Floats, Flags | None]:
        """Return what `coded` does, as a dense matrix whatever the coding."""
        X, usable = self.coded(frame, strict)
        check_cells(*X.shape)
        return dense(X), usable

    def coded(self, frame: Frame, strict: bool = True) -> tuple[Matrix, Flags | None]:
        """Return the matrix of the usable rows, and which those are (None for all).

        A row with a missing value is not usable. Nor, unless `strict` makes it an error, is one
        with a level that the training rows lacked. `strict` is for the user's new data, and also
        warns of values far outside the training range.
        """
        frame = self.as_in_training(frame)
        gaps = self.formula.incomplete_rows(frame, self.formula.factors, self.memories)
        usable = ~np.any(list(gaps.values()), axis=0) if gaps else None
        complete = frame if usable is None else frame.take(np.flatnonzero(usable))
        if not len(complete):
            return np.empty((0, self.width)), usable
        evaluator = self.formula.evaluator(complete, self.memories, strict)
        values = [_per_row_value(evaluator, node) for node in self.formula.factors]
        X, seen = self._build(complete, values, strict)
        if strict:
            warn_of_units(complete, self.column_types)
        if usable is None or seen is None:
            return X, seen if usable is None else usable
        usable[usable] = seen
        return X, usable

    def as_in_training(self, frame: Frame) -> Frame:
        """Return new rows with each predictor read as the kind of column that it was."""
        return as_in_training(frame, self.column_types)

    @cached_property
    def width(self) -> int:
        """The number of columns."""
        return sum(len(term.labels) for term in self.terms)

    @cached_property
    def many_levelled(self) -> tuple[Term, ...]:
        """The terms that are better held sparse."""
        coder = coding_plan(self.formula, self.coding, self.shapes)[0]
        pairs = zip(self.terms, coder.many_levelled if coder else (), strict=False)
        return tuple(term for term, many in pairs if many)

    @cached_property
    def cells_in_row(self) -> int:
        """The numbers that `coded` holds for each row."""
        coder = coding_plan(self.formula, self.coding, self.shapes)[0]
        if coder is None or self.coding != "sparse":
            return self.width
        return coder.entries_in_row + self.width - sum(map(len, coder.labels))

    def _build(self, frame: Frame, values: list[Any], strict: bool) -> tuple[Matrix, Flags | None]:
        check_cells(len(frame), self.cells_in_row)
        arrays, seen = {}, None
        for j, (shape, value) in enumerate(zip(self.shapes, values, strict=True)):
            arrays[j], unseen = _encode(shape, value, frame, strict)
            if unseen is not None:
                seen = ~unseen if seen is None else seen & ~unseen
        if seen is not None:
            arrays = {j: array[seen] for j, array in arrays.items()}
        rows = len(frame) if seen is None else int(seen.sum())
        coder, as_they_are = coding_plan(self.formula, self.coding, self.shapes)
        uncoded = [arrays[j] if arrays[j].ndim == 2 else arrays[j][:, None] for j in as_they_are]
        X: Floats
        if coder is None:
            start, X = 0, np.empty((rows, self.width))
        else:
            start = sum(map(len, coder.labels))
            coded = {j: array for j, array in arrays.items() if j not in as_they_are}
            if self.coding == "sparse":
                others = [entries_of(np.hstack(uncoded), start)] if uncoded else []
                return from_entries(coder.entries(coded, rows) + others, self.width), seen
            X = coder.matrix(coded, rows, self.width - start)
        if uncoded:
            _stack(uncoded, X[:, start:])
        return X, seen


def check_cells(rows: int, columns: int) -> None:
    """Refuse a matrix that is too large to build."""
    if rows * columns > MOST_CELLS:
        raise DataError(
            f"A matrix of {rows:,} rows and {columns:,} columns is over the limit of "
            f"{MOST_CELLS * 8 >> 30} GiB. Use fewer rows or terms."
        )


def _stack(parts: list[np.ndarray], out: Floats) -> None:
    """Put columns side by side, a cache-sized block of rows at a time."""
    step = max(50_000 // out.shape[1], 1_024)
    for start in range(0, len(out), step):
        rows = slice(start, start + step)
        np.concatenate([part[rows] for part in parts], axis=1, out=out[rows])


def _per_row_value(evaluator: Evaluator, node: Node) -> Any:
    value = evaluator.value(node)
    column = value.x if isinstance(value, Smooth) else value
    column = column.codes if isinstance(column, Factor) else column
    if not isinstance(column, np.ndarray) or column.shape[:1] != (len(evaluator.frame),):
        raise FormulaError(
            f"{node.text} does not give a value for each row. Every term must use a column of "
            "the data. For the larger or smaller value in each row, write pmax() or pmin()."
        )
    if isinstance(value, Smooth) != (special_kind(node) == "smooth"):
        raise FormulaError(f"In {node.text}, s() must stand alone as a term.")
    return value


def _shape(node: Node, value: Any) -> Shape:
    name = node.name if isinstance(node, Name) else node.text
    factor = value.by if isinstance(value, Smooth) else value
    if not isinstance(factor, Factor):
        is_basis = isinstance(value, np.ndarray) and value.ndim == 2
        return Shape(name, value.shape[1] if is_basis else 1)
    check_factor(factor, name, f"factor({node.text})")
    return Shape(name, 1, factor.used_levels(), factor.contrast)


def coding_plan(
    formula: Formula, coding: Coding, shapes: tuple[Shape, ...]
) -> tuple[ContrastCoder | None, list[int]]:
    """Return the coder of the contrast columns, and the factors that follow them uncoded."""
    kinds = [special_kind(node) for node in formula.factors]
    uncoded = [None] if coding == "codes" else []
    as_they_are = [
        j for k in (*uncoded, *_SPECIAL.values()) for j, kind in enumerate(kinds) if kind == k
    ]
    if coding == "codes":
        return None, as_they_are
    position = {node: j for j, node in enumerate(formula.factors)}
    terms = tuple(tuple(position[node] for node in term) for term in _ordinary_terms(formula))
    return (contrast_coder(terms, shapes) if terms else None), as_they_are


def _ordinary_terms(formula: Formula) -> list[tuple[Node, ...]]:
    for term in formula.terms:
        if len(term) > 1 and (special := next(filter(special_kind, term), None)):
            advice = " Write s(x, by = factor)." if special_kind(special) == "smooth" else ""
            raise FormulaError(f"{special.text} cannot be part of an interaction.{advice}")
    return [term for term in formula.terms if not any(map(special_kind, term))]


def _lay_out(
    formula: Formula, coding: Coding, shapes: tuple[Shape, ...], values: list[Any]
) -> tuple[Term, ...]:
    coder, as_they_are = coding_plan(formula, coding, shapes)
    shape_of = dict(zip(formula.factors, shapes, strict=True))
    terms: list[Term] = []

    def add(nodes: tuple[Node, ...], labels: tuple[str, ...], size: int | None = None) -> None:
        levels = shape_of[nodes[0]].levels if len(nodes) == 1 else ()
        kind: TermKind = "interaction" if nodes else "intercept"
        if len(nodes) == 1:
            kind = special_kind(nodes[0]) or ("factor" if levels else "numeric")
        name = ":".join(shape_of[node].name for node in nodes) or "Intercept"
        start = terms[-1].columns.stop if terms else 0
        terms.append(Term(name, kind, start, labels, levels, formula.columns_in(*nodes), size))

    for nodes, labels in zip(_ordinary_terms(formula), coder.labels if coder else (), strict=False):
        add(nodes, labels)
    for j in as_they_are:
        smooth = values[j] if isinstance(values[j], Smooth) else None
        by = (f"{shapes[j].name}[by]",) if smooth and smooth.by is not None else ()
        add((formula.factors[j],), shapes[j].labels + by, smooth.basis_size if smooth else None)
    if terms and terms[-1].columns.stop > MOST_COLUMNS:
        raise FormulaError(f"The model has over {MOST_COLUMNS:,} columns, the limit. Drop terms.")
    return tuple(terms)


def _encode(
    shape: Shape, value: Any, frame: Frame, strict: bool
) -> tuple[np.ndarray, Flags | None]:
    """Return a factor as numbers or as codes of the training levels, and its unseen rows."""
    if isinstance(value, Smooth):
        x = _finite(shape.name, value.x, frame)
        if value.by is None:
            return x, None
        codes, unseen = _encode(shape, value.by, frame, strict)
        return np.c_[x, codes], unseen
    if not shape.levels:
        numbers = _finite(shape.name, as_numbers(value, shape.name), frame)
        if numbers.size != len(frame) * shape.width:
            raise FormulaError(f"{shape.name} no longer gives {shape.width} column(s).")
        return numbers, None
    factor = spelt_as(value, shape.levels)
    codes = factor.relabelled(shape.levels).codes
    if codes.min() >= 0:
        return codes, None
    row = int(np.argmin(codes))
    if factor.codes[row] < 0:
        raise DataError(f"{shape.name} has no value in {frame.row_name(row)}. Drop that row.")
    if strict:
        raise unseen_level(shape.name, factor, row, frame, shape.levels, is_text(value))
    return codes, codes < 0


def _finite(name: str, numbers: Floats, frame: Frame) -> Floats:
    if numbers.min() > -1e100 and numbers.max() < 1e100:  # beyond that, squares overflow
        return numbers
    bad = np.argwhere(~(np.abs(numbers) < 1e100))
    raise DataError(
        f"{name} is {numbers[tuple(bad[0])]:g} in {frame.row_name(bad[0, 0])}, and is not a "
        f"usable number in {len(np.unique(bad[:, 0])):,} row(s) in all. Correct the values or "
        "the expression (log(x + 1), say), or drop those rows."
    )
