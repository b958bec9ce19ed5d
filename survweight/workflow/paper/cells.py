"""The cells of a baseline table: counts and quartiles by group, none about only a few people.

Small counts are hidden, and so are enough others that no row's or column's total gives one away.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from survweight.numerics.arrays import Flags, Floats, Integers

HIDDEN = "*"


@dataclass(frozen=True)
class Groups:
    """Each row's group, from 0, and weight. With several groups, a first column holds them all.

    Unless that column is `published`, no cell need be hidden for the sake of another group's.
    """

    codes: Integers
    count: int
    weights: Floats
    least: int
    published: bool = True

    def take(self, rows: Any) -> "Groups":
        """Return the groups of some rows."""
        return replace(self, codes=self.codes[rows], weights=self.weights[rows])

    @property
    def members(self) -> list[Flags]:
        """The rows of each column."""
        each = [self.codes == code for code in range(self.count)] if self.count > 1 else []
        return [np.ones(len(self.codes), bool), *each]

    def sizes(self, marked: Flags | bool = True) -> list[str]:
        """Return how many of each column's rows are `marked`."""
        sizes = [(rows & marked).sum() for rows in self.members]
        return [f"<{self.least}" if 0 < size < self.least else f"{size:,}" for size in sizes]

    def counts(self, codes: Integers, levels: int) -> list[list[str]]:
        """Return "n (%)" by level and column."""
        n, mass = (
            np.column_stack([np.bincount(codes[r], w[r], levels) for r in self.members])
            for w in (np.ones(len(codes)), self.weights)
        )
        share = mass / np.maximum(mass.sum(axis=0), 1e-300)
        return [
            [HIDDEN if hide else f"{k:,.0f} ({p:.1%})" for k, p, hide in zip(*row, strict=True)]
            for row in zip(n, share, _hidden(n, self.least, self.published), strict=True)
        ]

    def quartiles(self, values: Floats) -> list[str]:
        """Return "median (quartiles)". A quantile needs `least` values on each side."""
        cells = []
        for rows in self.members:
            if rows.sum() < (2 * self.least if self.least > 1 else 1):
                cells.append(HIDDEN if rows.any() else "")
                continue
            low, middle, high = map(figure, _quartiles(values[rows], self.weights[rows]))
            enough = self.least == 1 or rows.sum() >= 4 * self.least
            cells.append(f"{middle} ({low} to {high})" if enough else middle)
        return cells


def _hidden(counts: np.ndarray, least: int, in_rows: bool = True) -> Flags:
    """Mark small counts, then others until none is the only one hidden in its row or column."""
    hidden = (counts > 0) & (counts < least)
    lines = [*zip(hidden.T, counts.T, strict=True)]
    lines += zip(hidden, counts, strict=True) if in_rows and counts.shape[1] > 1 else ()
    while line := next(((h, n) for h, n in lines if h.sum() == 1 < len(h)), None):
        marks, sizes = line
        marks[np.argmin(np.where(marks, np.inf, np.where(sizes > 0, sizes, 1e300)))] = True
    return hidden


def _quartiles(values: Floats, weights: Floats) -> Floats:
    """Return R's default quantiles. With weights, each value stands at the middle of its own."""
    order = np.argsort(values)
    places = np.cumsum(weights[order]) - weights[order] / 2
    wanted = places[0] + np.array([0.25, 0.5, 0.75]) * (places[-1] - places[0])
    return np.interp(wanted, places, values[order])


def figure(value: float) -> str:
    """Return three significant digits or, from 100, a whole number."""
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
