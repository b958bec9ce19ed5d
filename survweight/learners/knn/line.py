"""Neighbours in one dimension: a window of the sorted rows, summed from running totals."""

import numpy as np

from survweight.base.parallel import row_blocks, thread_map
from survweight.learners.knn.masses import TIE_TOLERANCE, Omitted, running_totals
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import kernel

_WINDOWS_PER_BLOCK = 32_768


class LineIndex:
    """Sums the masses of the k nearest rows in O(log n), whatever k."""

    def __init__(self, points: Floats, masses: Floats) -> None:
        self._order = np.argsort(points[:, 0])
        self._line = points[:, 0].take(self._order)
        self._masses = masses.take(self._order, axis=0)
        self._totals = running_totals(self._masses)

    def sums(
        self, queries: Floats, ks: Integers, groups: tuple[Integers, Integers] | None
    ) -> Floats:
        """See `Neighbours.sums`."""
        omitted = Omitted.find(groups, self._order, len(queries))
        own_line = self._line.take(omitted.rows)
        own_totals = running_totals(self._masses.take(omitted.rows, axis=0))
        order = np.argsort(queries[:, 0])  # adjacent queries then read the same memory
        sums = np.empty((len(queries), len(ks), 2))

        def search(block: slice) -> None:
            rows = order[block]
            sums[rows] = _window_sums(
                self._line,
                self._totals,
                own_line,
                own_totals,
                omitted.spans.take(rows, axis=0),
                queries[rows, 0],
                ks,
                TIE_TOLERANCE,
            )

        thread_map(search, row_blocks(len(queries), _WINDOWS_PER_BLOCK // len(ks)))
        return sums


@kernel
def _window_sums(
    line: Floats,
    totals: Floats,
    own_line: Floats,
    own_totals: Floats,
    spans: Integers,
    queries: Floats,
    ks: Integers,
    tolerance: float,
) -> Floats:
    """Return the sums of `Neighbours.sums` for points on a line.

    Parameters
    ----------
    line, totals
        The sorted rows, and the running totals of their count, w and w y.
    own_line, own_totals, spans
        The same for the omitted rows. Query i must not see those at spans[i, 0]:spans[i, 1].
    queries, ks, tolerance
        Places on the line, numbers of neighbours, and the relative distance within which they tie.
    """
    sums = np.zeros((len(queries), len(ks), 2))
    n = len(line)
    for i, x in enumerate(queries):
        first, last = spans[i, 0], spans[i, 1]
        for j in range(len(ks)):
            k = min(ks[j], n - (last - first))
            if k < 1:
                continue
            # Find the shortest window that holds k rows besides the omitted ones.
            size, most = k, k + last - first
            while size < most:
                middle = (size + most) // 2
                start, radius = _window(line, x, middle)
                a, b = _within(line, 0, n, start, start + middle, x, radius)
                c, d = _within(own_line, first, last, first, last, x, radius)
                if (b - a) - (d - c) >= k:
                    most = middle
                else:
                    size = middle + 1
            start, radius = _window(line, x, size)
            slack = tolerance * (1 + radius)
            inner = _net(
                line, totals, own_line, own_totals, start, size, first, last, x, radius - slack
            )
            outer = _net(
                line, totals, own_line, own_totals, start, size, first, last, x, radius + slack
            )
            share = (k - inner[0]) / (outer[0] - inner[0])
            sums[i, j, 0] = inner[1] + share * (outer[1] - inner[1])
            sums[i, j, 1] = inner[2] + share * (outer[2] - inner[2])
    return sums


@kernel
def _window(line: Floats, x: float, size: int) -> tuple[int, float]:
    """Return where the `size` rows of the sorted `line` nearest to x start, and their radius."""
    low, high = 0, len(line) - size
    while low < high:
        middle = (low + high) // 2
        if x - line[middle] > line[middle + size] - x:
            low = middle + 1
        else:
            high = middle
    return low, max(x - line[low], line[low + size - 1] - x)


@kernel
def _net(
    line: Floats,
    totals: Floats,
    own_line: Floats,
    own_totals: Floats,
    start: int,
    size: int,
    first: int,
    last: int,
    x: float,
    radius: float,
) -> tuple[float, float, float]:
    """Return the masses within `radius` of x, less those of the omitted rows `first`:`last`.

    The window of `size` rows from `start` is a first guess. The rest is as in `_window_sums`.
    """
    a, b = _within(line, 0, len(line), start, start + size, x, radius)
    c, d = _within(own_line, first, last, first, last, x, radius)
    return (
        totals[b, 0] - totals[a, 0] - (own_totals[d, 0] - own_totals[c, 0]),
        totals[b, 1] - totals[a, 1] - (own_totals[d, 1] - own_totals[c, 1]),
        totals[b, 2] - totals[a, 2] - (own_totals[d, 2] - own_totals[c, 2]),
    )


@kernel
def _within(
    line: Floats, first: int, last: int, start: int, stop: int, x: float, radius: float
) -> tuple[int, int]:
    """Return the part of line[first:last] within `radius` of x. It is likely near start:stop."""
    if radius < 0:
        return first, first
    return (
        _first_past(line, first, last, start, x, np.nextafter(-radius, -np.inf)),
        _first_past(line, first, last, stop, x, radius),
    )


@kernel
def _first_past(line: Floats, low: int, high: int, guess: int, x: float, offset: float) -> int:
    """Return the first position in low:high with line - x > offset, or else `high`.

    `guess` is a position that is probably close to it.
    """
    if guess - 2 >= low and line[guess - 2] - x <= offset:
        low = guess - 1
    if guess + 1 < high and line[guess + 1] - x > offset:
        high = guess + 1
    while low < high:
        middle = (low + high) // 2
        if line[middle] - x > offset:
            high = middle
        else:
            low = middle + 1
    return low
