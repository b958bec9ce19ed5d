"""The two kinds of per-row value, numbers and factors, and the conversions between them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from survweight.errors import DataError
from survweight.numerics.arrays import Flags, Floats, Integers, any_in_row

_FLOATS = (float, np.floating)
LOGICAL = ("False", "True")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
COMMA_NUMBER = re.compile(r"[+-]?\d[\d.' \u00a0\u202f]*,[\d,.]+")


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

    def used_levels(self) -> tuple[str, ...]:
        """Return the levels that occur."""
        seen = np.zeros(len(self.levels) + 1, bool)
        seen[self.codes[:1_000]] = True
        if not seen[:-1].all():
            seen[self.codes] = True
        return tuple(level for level, used in zip(self.levels, seen, strict=False) if used)


Column: TypeAlias = Floats | Factor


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


def _collation(level: str) -> tuple[str, str]:
    """Sort as R does in an English locale: by letter first, then lower case first."""
    return level.casefold(), level.swapcase()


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
    return "Correct it, or make it missing with na_values= when you read the file."
