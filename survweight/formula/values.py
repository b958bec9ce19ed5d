"""The two kinds of per-row value, numbers and factors, and the conversions between them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import pandas as pd

from survweight.errors import DataError
from survweight.numerics.arrays import Flags, Floats, Integers, any_in_row

_FLOATS = (float, np.floating)
LOGICAL = ("False", "True")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
COMMA_NUMBER = re.compile(r"[+-]?\d[\d.' \u00a0\u202f]*,[\d,.]+")

# The Unicode collation that R uses in an English locale: these symbols, then digits, then letters.
_SYMBOLS = " _-\u2013\u2014,;:!?.'\u2019\"()[]{}@*/\\&#%`^°+±\u00d7<=>|~\u2212≤≥$£€"
_BASE_LETTERS = str.maketrans(
    {symbol: chr(rank) for rank, symbol in enumerate(_SYMBOLS)}
    | dict.fromkeys(map(chr, range(0x300, 0x370)), "")  # accents
    | {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "æ": "ae", "œ": "oe"}
)


@dataclass(frozen=True)
class Factor:
    """Labelled values. A code indexes `levels`, and is -1 where the value is missing.

    `declared` says that the user made it a factor, so that its levels are beyond doubt.
    """

    codes: Integers
    levels: tuple[str, ...]
    declared: bool = True
    contrast: str = "Treatment"

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Factor":
        return replace(self, codes=self.codes[rows])

    def lookup(self, by_level: Sequence[Any] | np.ndarray, missing: Any) -> np.ndarray:
        """Return each row's entry in a table that has one for each level."""
        return np.array([*by_level, missing])[self.codes]

    def relabelled(self, levels: Sequence[str]) -> "Factor":
        """Return the same values on other levels. Those with no such level go missing."""
        if tuple(levels) == self.levels:
            return self
        position = {level: code for code, level in enumerate(levels)}
        codes = self.lookup([position.get(level, -1) for level in self.levels], -1)
        return replace(self, codes=codes, levels=tuple(levels))

    def counts(self) -> Integers:
        """Return the number of rows at each level."""
        return np.bincount(self.codes.astype(np.intp) + 1, minlength=len(self.levels) + 1)[1:]

    def used_levels(self) -> tuple[str, ...]:
        """Return the levels that occur."""
        if self[:1_000].counts().all():  # as is usual, and spares a count of every row
            return self.levels
        return tuple(compress(self.levels, self.counts()))


Column: TypeAlias = Floats | Factor


class LearnedConstant(float):
    """A constant that was computed from the training rows, and not typed."""


def learned(value: Any) -> Any:
    """Mark a number, or each in a vector, as `LearnedConstant`."""
    if isinstance(value, tuple):
        return tuple(map(learned, value))
    return LearnedConstant(value) if isinstance(value, float) else value


def is_text(value: object) -> TypeGuard[Factor]:
    """Say whether a value is a factor other than one of False and True."""
    return isinstance(value, Factor) and value.levels != LOGICAL


def label(value: object) -> str:
    """Return the text of a level: 2 and 2.0 are both "2"."""
    if isinstance(value, _FLOATS):
        return f"{value + 0.0:.15g}"
    return unicodedata.normalize("NFC", str(value).strip())  # an accent has two encodings


def labelled(codes: Integers, values: Sequence[object], declared: bool) -> Factor:
    """Return a factor of `values[codes]`. Equal labels merge, and blank ones are missing."""
    labels = tuple(map(label, values))
    levels = list(filter(None, dict.fromkeys(labels)))
    if not declared:
        levels.sort(key=_collation)
    return Factor(codes, labels, declared).relabelled(levels)


def _collation(level: str) -> tuple[str, str, str]:
    """Sort as R does in an English locale: by letter, then by accent, then lower case first."""
    folded = unicodedata.normalize("NFKD", level).casefold()
    return folded.translate(_BASE_LETTERS), folded, level.swapcase()


def number_in(text: str) -> float:
    """Return the number that a label spells, with True as 1 and False as 0; or else NaN."""
    if text.capitalize() in LOGICAL:
        return float(LOGICAL.index(text.capitalize()))
    return float(text) if NUMBER.fullmatch(text) else np.nan


def spelt_as(column: Column, levels: Sequence[str]) -> Factor:
    """Return a column as a factor, in which a number or flag takes the one level that spells it.

    A file's reader turns "250.00" into 250, and "TRUE" into True, if the other rows allow it.
    """
    factor = as_factor(column)
    if is_text(column) or set(factor.levels) <= set(levels):
        return factor
    spellings: dict[float, list[str]] = {}
    for level in levels:
        spellings.setdefault(number_in(level), []).append(level)
    found = [(own, spellings.get(number_in(own), [])) for own in factor.levels]
    return replace(factor, levels=tuple(ways[0] if len(ways) == 1 else own for own, ways in found))


def logical(true: Flags, missing: Flags | bool = False) -> Factor:
    """Return flags as a factor of False and True."""
    codes = np.asarray(true).astype(np.int8)
    return Factor(np.where(missing, np.int8(-1), codes) if np.any(missing) else codes, LOGICAL)


def is_missing(column: Column) -> Flags:
    """Mark the rows that have no value."""
    if isinstance(column, Factor):
        return column.codes < 0
    return any_in_row(np.isnan(column)) if np.ndim(column) == 2 else np.isnan(column)


def as_factor(column: Column) -> Factor:
    """Return a column as a factor; numbers become levels in rising order."""
    if isinstance(column, Factor):
        return column
    if not isinstance(column, np.ndarray) or column.ndim != 1:
        raise TypeError("a factor must be made from one column of the data")
    codes, values = pd.factorize(column, sort=True)
    return labelled(codes, values.tolist(), declared=True)


def as_numbers(column: Column, name: str) -> Floats:
    """Return a column as numbers; a factor's labels must be numbers, or False and True."""
    if not isinstance(column, Factor):
        return column
    if column.levels == LOGICAL:
        return column.lookup([0.0, 1.0], np.nan)
    numbers = [float(level) if NUMBER.fullmatch(level) else np.nan for level in column.levels]
    if np.isnan(numbers).any():
        for level in column.used_levels():
            if not NUMBER.fullmatch(level):
                remedy = _remedy(level, name, wordy=not re.search(r"\d", "".join(column.levels)))
                raise DataError(f"{name} must hold numbers, but has {level!r}. {remedy}")
    return column.lookup(numbers, np.nan)


def _remedy(text: str, name: str, wordy: bool) -> str:
    if wordy:
        return f"To make a number of a category, compare it: {name} == {text!r}."
    if COMMA_NUMBER.fullmatch(text):
        return 'Say what the comma is when you read the file: decimal="," or thousands=",".'
    if text[0] in "<>≤≥":
        return "Replace values beyond a detection limit with the number that you want used."
    return (
        "Correct it, or make it missing: with na_values= when you read the file, or with "
        'pd.to_numeric(..., errors="coerce").'
    )
