"""The values that text had in training, where an expression and not a term reads it.

``I(sex == "m")`` is False for "male", so new text must be checked as a factor's levels are. The
rules are our own. A few levels, or levels that are all common, form a closed list, and a new
value is refused. A long list with rare entries, such as diagnosis codes, is open: new values
are to be expected. No rare value is kept, since it could tell of one patient. In a closed list,
a one-byte checksum stands for it, which a great many other texts share.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from survweight.base.tags import saved
from survweight.errors import DataError, did_you_mean, listing
from survweight.formula.frame import Frame
from survweight.formula.screening import FEW_LEVELS
from survweight.formula.values import NUMBER, Column, Factor, is_text, label, spelt_as
from survweight.numerics.small_counts import FEWEST_SHOWN


@saved("vocabulary")
@dataclass(frozen=True)
class Vocabulary:
    """A closed list of `common` levels and checksums of `rare` ones, or else an open list.

    `takes_numbers` says of an open list that it has numbers, each written as Python would.
    """

    closed: bool
    common: tuple[str, ...] = ()
    rare: tuple[int, ...] = ()
    takes_numbers: bool = False

    @classmethod
    def learn(cls, text: Factor) -> "Vocabulary":
        """Describe the training rows' text."""
        counts = dict(zip(text.levels, text.counts(), strict=True))
        rare = [level for level, count in counts.items() if count < FEWEST_SHOWN]
        if rare and len(counts) > FEW_LEVELS:
            exact = {label(float(level)) == level for level in counts if NUMBER.fullmatch(level)}
            return cls(closed=False, takes_numbers=exact == {True})
        common = tuple(level for level in counts if level not in rare)
        return cls(True, common, tuple(sorted(set(map(_checksum, rare)))))

    def read(self, column: Column, name: str, frame: Frame, strict: bool) -> Factor:
        """Return new rows as text. If `strict`, refuse what cannot belong to the list."""
        text = spelt_as(column, self.common)
        if not strict or (not self.closed and (is_text(column) or self.takes_numbers)):
            return text
        known = {*self.common}
        new = [v not in known and _checksum(v) not in self.rare for v in text.levels]
        if len(rows := np.flatnonzero(text.lookup(new, False))):
            raise unseen_level(name, text, rows[0], frame, self.common, is_text(column))
        return text


def _checksum(level: str) -> int:
    return zlib.crc32(level.encode(errors="replace")) % 256


def unseen_level(
    name: str, factor: Factor, row: int, frame: Frame, known: tuple[str, ...], was_text: bool
) -> DataError:
    """Return the error for a row whose level the training data lacked."""
    level = factor.levels[factor.codes[row]]
    advice = did_you_mean(level, known) or (f" It knows: {listing(known)}." if known else "")
    if not was_text:
        advice += ' If these are codes from a file, read them as text, with dtype="str".'
    return DataError(
        f"{name} is {level!r} in {frame.row_name(row)}, a level that the model was not fitted "
        f"on.{advice}"
    )
