"""Evaluated factors to a model matrix, through patsy."""

import itertools
import math
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import patsy

from survweight.base.checks import check_choice
from survweight.base.parallel import row_blocks
from survweight.base.tags import saved
from survweight.errors import FormulaError
from survweight.formula.functions import CONTRASTS
from survweight.numerics.arrays import Floats
from survweight.numerics.sparse import Entries, entries_of

MOST_COLUMNS = 5_000
MANY_LEVELS = 100

# Patsy fills a row-major matrix column by column, which is fast only while it fits the cache.
_BLOCK_CELLS = 400_000
_FEWEST_BLOCK_ROWS = 2_048
_ALREADY_CHECKED = patsy.NAAction("raise", [])


@saved("shape")
@dataclass(frozen=True)
class Shape:
    """What a factor of a term was on the training rows: `width` numbers, or `levels`."""

    name: str
    width: int = 1
    levels: tuple[str, ...] = ()
    contrast: str = "Treatment"

    def __post_init__(self) -> None:
        check_choice("contrast", self.contrast, CONTRASTS)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of its columns when it is numeric."""
        numbered = tuple(f"{self.name}[{j + 1}]" for j in range(self.width))
        return numbered if self.width > 1 else (self.name,)


@dataclass(frozen=True)
class ContrastCoder:
    """Patsy's plan for a list of terms, and the labels of each term's columns."""

    info: Any
    dtypes: dict[int, pd.CategoricalDtype]
    labels: tuple[tuple[str, ...], ...]

    def matrix(self, values: dict[int, np.ndarray], rows: int, spare: int) -> Floats:
        """Return the columns, given each factor's numbers or codes, and `spare` unfilled ones."""
        width = len(self.info.column_names)
        if not self.info.factor_infos:  # patsy cannot count the rows of an intercept alone
            return np.ones((rows, width + spare))
        if not spare and 0 < rows * width <= 2 * _BLOCK_CELLS:
            return self._block(values, slice(None))
        X = np.empty((rows, width + spare))
        for block in row_blocks(rows, max(_BLOCK_CELLS // width, _FEWEST_BLOCK_ROWS)):
            X[block, :width] = self._block(values, block)
        return X

    @cached_property
    def many_levelled(self) -> tuple[bool, ...]:
        """Whether each term is mostly zeros, because its dummies tell many levels apart."""

        def levels(subterm: Any) -> int:
            coded = (coding.matrix for coding in subterm.contrast_matrices.values())
            return math.prod(len(matrix) for matrix in coded if _one_to_a_row(matrix))

        by_term = self.info.term_codings.values()
        return tuple(any(levels(part) > MANY_LEVELS for part in parts) for parts in by_term)

    @cached_property
    def _tables(self) -> list[list[tuple[int, Entries | None, int]]]:
        """For each subterm, its factors: position, each level's entries if any, and columns."""

        def table(factor: Any, subterm: Any) -> tuple[int, Entries | None, int]:
            position = int(factor.name()[1:])
            if factor not in subterm.contrast_matrices:
                return position, None, self.info.factor_infos[factor].num_columns
            matrix = subterm.contrast_matrices[factor].matrix
            if not _one_to_a_row(matrix):
                return position, entries_of(matrix), matrix.shape[1]
            entries = (matrix != 0).argmax(axis=1)[:, None], matrix.sum(axis=1)[:, None]
            return position, entries, matrix.shape[1]

        subterms = itertools.chain(*self.info.term_codings.values())
        return [[table(factor, subterm) for factor in subterm.factors] for subterm in subterms]

    @cached_property
    def entries_in_row(self) -> int:
        """How many `entries` gives for each row."""
        return sum(
            math.prod(width if table is None else table[0].shape[1] for _, table, width in factors)
            for factors in self._tables
        )

    def entries(self, values: dict[int, np.ndarray], rows: int) -> list[Entries]:
        """Return what `matrix` would, less the dummies that a row's level leaves at 0."""
        parts, start = [], 0
        for factors in self._tables:
            (columns, product), stride = entries_of(np.ones((rows, 1)), start), 1
            for j, table, width in factors:  # the first varies fastest
                if table is None:
                    own, value = entries_of(values[j].reshape(rows, width))
                else:
                    own, value = table[0].take(values[j], axis=0), table[1].take(values[j], axis=0)
                shape = rows, own.shape[1] * columns.shape[1]
                columns = (stride * own[:, :, None] + columns[:, None]).reshape(shape)
                product = (value[:, :, None] * product[:, None]).reshape(shape)
                stride *= width
            parts.append((columns, product))
            start += stride
        return parts

    def _block(self, values: dict[int, np.ndarray], rows: slice) -> Floats:
        data = {f"x{j}": column[rows] for j, column in values.items()}
        for j, dtype in self.dtypes.items():
            data[f"x{j}"] = pd.Categorical.from_codes(values[j][rows], dtype=dtype, validate=False)
        return np.asarray(patsy.build_design_matrices([self.info], data, _ALREADY_CHECKED)[0])


@lru_cache(maxsize=32)
def contrast_coder(terms: tuple[tuple[int, ...], ...], shapes: tuple[Shape, ...]) -> ContrastCoder:
    """Plan the columns of `terms`, each a tuple of positions in `shapes`."""
    _check_width(terms, shapes)
    used = sorted({j for term in terms for j in term})
    dtypes = {j: pd.CategoricalDtype(shapes[j].levels) for j in used if len(shapes[j].levels) > 1}
    factors = {j: patsy.LookupFactor(f"x{j}") for j in used}
    shape_of = {factors[j]: shapes[j] for j in used}
    example = {
        f"x{j}": patsy.builtins.C([], getattr(patsy, shapes[j].contrast), levels=shapes[j].levels)
        if j in dtypes
        else np.zeros((1, shapes[j].width))
        for j in used
    }
    patsy_terms = [patsy.Term([factors[j] for j in term]) for term in terms]
    info = patsy.design_matrix_builders([patsy_terms], lambda: iter([example]), 0)[0]
    codings = OrderedDict((term, info.term_codings[term]) for term in patsy_terms)  # our order
    labels = tuple(
        tuple(label for subterm in subterms for label in _labels(subterm, shape_of))
        for subterms in codings.values()
    )
    names = [str(j) for j in range(sum(map(len, labels)))]
    return ContrastCoder(patsy.DesignInfo(names, info.factor_infos, codings), dtypes, labels)


def _one_to_a_row(contrasts: Floats) -> bool:
    return bool(np.count_nonzero(contrasts, axis=1).max() <= 1)


def _check_width(terms: tuple[tuple[int, ...], ...], shapes: tuple[Shape, ...]) -> None:
    widths = [math.prod(max(len(shapes[j].levels), shapes[j].width) for j in t) for t in terms]
    if sum(widths) > MOST_COLUMNS:
        widest = ":".join(shapes[j].name for j in terms[int(np.argmax(widths))])
        raise FormulaError(
            f"The model needs about {sum(widths):,} columns, {max(widths):,} of them for "
            f"{widest}, and the limit is {MOST_COLUMNS:,}. Merge levels or drop terms."
        )


def _labels(subterm: Any, shape_of: dict[Any, Shape]) -> list[str]:
    """Name a subterm's columns, the first factor varying fastest."""
    choices = []
    for factor in subterm.factors:
        shape = shape_of[factor]
        if factor not in subterm.contrast_matrices:
            choices.append(shape.labels)
            continue
        suffixes = subterm.contrast_matrices[factor].column_suffixes
        if shape.contrast == "Treatment":
            suffixes = [f"[{level}]" for level in shape.levels[-len(suffixes) :]]
        choices.append(tuple(shape.name + suffix for suffix in suffixes))
    combinations = itertools.product(*reversed(choices))
    return [":".join(reversed(names)) or "Intercept" for names in combinations]
