"""What a neighbour search adds up, and which rows it leaves out."""

from dataclasses import dataclass

import numpy as np

from survweight.numerics.arrays import Floats, Integers

TIE_TOLERANCE = 1e-11
"""A distance d is tied with the k-th distance r if |d - r| <= TIE_TOLERANCE (1 + r)."""


def row_masses(y: Floats, w: Floats) -> Floats:
    """Return 1, w and w y for each row.

    They are rounded up to a multiple of the last bit of the largest possible sum, which makes every
    sum exact. So the order of rows cannot matter, and taking rows away again leaves a true zero.
    """
    unit = 2 * np.spacing(max(w.sum(), w @ np.abs(y)))
    return np.column_stack(
        [np.ones(len(w)), np.ceil(w / unit) * unit, np.ceil(w * y / unit) * unit]
    )


def running_totals(masses: Floats) -> Floats:
    """Return the sums of masses[:i], for i from 0 to the number of rows."""
    totals = np.zeros((len(masses) + 1, masses.shape[1]))
    np.cumsum(masses, axis=0, out=totals[1:])
    return totals


@dataclass(frozen=True)
class Omitted:
    """Query i must not see the rows at positions rows[spans[i, 0]:spans[i, 1]], which ascend."""

    rows: Integers
    spans: Integers

    @classmethod
    def find(
        cls, groups: tuple[Integers, Integers] | None, order: Integers, queries: int
    ) -> "Omitted":
        """Match the queries' groups to those of the rows, which an index holds in `order`."""
        if groups is None:
            return cls(np.empty(0, np.int64), np.zeros((queries, 2), np.int64))
        of_rows, of_queries = groups[0].take(order), groups[1]
        asked = np.zeros(max(of_rows.max(), of_queries.max()) + 1, bool)
        asked[of_queries] = True
        rows = np.flatnonzero(asked.take(of_rows))
        codes = of_rows.take(rows)
        sizes = np.bincount(codes, minlength=len(asked))
        stops = np.cumsum(sizes).take(of_queries)
        rows = np.sort(codes * len(order) + rows) % len(order)
        return cls(rows, np.column_stack([stops - sizes.take(of_queries), stops]))
