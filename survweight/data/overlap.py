"""Recognising the same subjects: training rows among new ones, and imputations of one cohort."""

import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from survweight.data.sample import Sample
from survweight.errors import DataError
from survweight.formula.values import Column, Factor, as_factor
from survweight.numerics.arrays import Floats, Integers


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """A number for each row, equal for rows with the same outcome and predictors.

    Those `without_outcome` are equal for rows with the same predictors.
    """

    values: Floats
    labels: pd.Index
    without_outcome: "Fingerprints | None" = None

    @classmethod
    def of(cls, sample: Sample, names: Iterable[str], factors: Iterable[str]) -> "Fingerprints":
        """Mix the columns, rounded to single precision so that a trip through a file is no change.

        The columns in `factors` count by their labels, however they are stored here.
        """
        follow_up, factors = sample.follow_up, set(factors)
        columns = {name: sample.frame.columns[name] for name in names}
        columns |= {name: as_factor(columns[name]) for name in factors}
        causes = ("1" if cause == "True" else cause for cause in follow_up.causes)
        outcome: dict[str, Column] = {"(status)": Factor(follow_up.status, ("", *causes))}
        outcome |= {} if follow_up.time is None else {"(time)": follow_up.time}
        predictors = cls(_mixed(columns, len(sample)), sample.frame.labels)
        return cls(predictors.values + _mixed(outcome, len(sample)), predictors.labels, predictors)

    def digest(self) -> str:
        """Return a code for the whole set of rows, in any order, from which none can be read."""
        return hashlib.sha256(np.sort(self.values).tobytes()).hexdigest()

    @cached_property
    def _distinct(self) -> tuple[pd.Index, Integers, Integers]:
        values, first, counts = np.unique(self.values, return_index=True, return_counts=True)
        return pd.Index(values), first, counts

    def find(self, other: "Fingerprints") -> Integers:
        """Return the position here of each of the other rows, or -1 for a new one.

        Once some are found, the rest are sought by their predictors alone, since a later extract
        of the same subjects differs in the follow-up of those who were censored.
        """
        found = self._find(other)
        rest = np.flatnonzero(found < 0)
        if 0 < len(rest) < len(found) and self.without_outcome and other.without_outcome:
            sought = Fingerprints(other.without_outcome.values[rest], other.labels[rest])
            found[rest] = self.without_outcome._find(sought)
        return found

    def _find(self, other: "Fingerprints") -> Integers:
        """Match equal values.

        With few distinct values, new subjects equal old ones by chance: about as often as the old
        equal each other (Good, Biometrika 1953, 40:237). Matches count only if they are clearly
        more common than that, or if the rows' labels match as well.
        """
        if np.array_equal(self.values, other.values):
            return np.arange(len(self.values))
        distinct, first, counts = self._distinct
        ours, theirs = distinct.to_numpy(), np.sort(other.values)  # quicker than hashing
        if (ours.take(ours.searchsorted(theirs), mode="clip") != theirs).all():
            return np.full(len(other.values), -1)
        place = distinct.get_indexer(other.values)
        found = np.where(place < 0, -1, first[place])
        labelled = np.full(len(found), -1)
        if self.labels.is_unique:
            labelled = self.labels.get_indexer(other.labels)
            labelled[self.values[labelled] != other.values] = -1
        if (labelled >= 0).all():
            return labelled
        chance = 1 - np.count_nonzero(counts == 1) / len(self.values)
        rows = min(len(found), len(self.values))
        if (found >= 0).mean() <= chance + 4 * np.sqrt(2 * chance * (1 - chance) / rows) + 1 / rows:
            return np.full(len(found), -1)
        return np.where(labelled >= 0, labelled, found)


def check_one_cohort(samples: list[Sample]) -> None:
    """Refuse to pool frames whose outcomes agree little more than those of strangers would.

    Some may differ, since an outcome can be imputed too.
    """
    if len(samples) < 2:
        return
    first, *others = (_outcomes(sample) for sample in samples)
    for number, other in enumerate(others, 2):
        ours, theirs = first.align(other, join="inner")
        differing = int((ours != theirs).sum())
        if differing:
            chance = 1 - (ours.value_counts() * theirs.value_counts()).sum() / len(ours) ** 2
            if differing > chance * len(ours) / 2:
                raise DataError(
                    "Several frames are taken as imputations of one data set, but frames 1 and "
                    f"{number} have different outcomes in {differing:,} of {len(ours):,} rows. "
                    "Join separate cohorts with pd.concat(), or put the rows in one order."
                )


def _outcomes(sample: Sample) -> pd.Series:
    """Return a number for each row's outcome, by its position in the user's frame."""
    values = pd.Series(Fingerprints.of(sample, (), ()).values, sample.frame.positions)
    return values[~values.index.duplicated()]


def _mixed(columns: dict[str, Column], rows: int) -> Floats:
    values = np.zeros(rows)
    for name, column in sorted(columns.items()):
        if isinstance(column, Factor):
            values += column.lookup([_number(name + level) for level in column.levels], 0.0)
        else:
            single = column.clip(-1e38, 1e38).astype(np.float32)
            single[np.isnan(single)] = 0
            values += single.view(np.int32) * np.float64(_number(name) / 2**31)
    return values


def _number(text: str) -> float:
    """Return an arbitrary number from 1 to 2 that is the same in every process."""
    return 1 + zlib.crc32(text.encode()) / 2**32 + 2**-40 * np.pi
