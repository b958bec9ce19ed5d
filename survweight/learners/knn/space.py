"""Exact neighbours in several dimensions.

A block of nearby queries first discards the boxes of points that are out of its reach. A single
precision matrix product then shortlists the rest, with a margin for its rounding error, and
only the shortlist is measured in double precision.
"""

import numpy as np

from survweight.base.parallel import row_blocks, thread_map
from survweight.learners.knn.masses import TIE_TOLERANCE, Omitted
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel, vector_kernel

_BOX = 128  # points in a box
_PRODUCT_SIZE = 2**23  # entries of one matrix product: 32 MB a thread
_WORD = 64  # flags in one integer
_FAR = 1e37  # squared distance to the padding of the last box
_PRUNED_DIMENSIONS = 24  # with more, hardly any box is out of reach


class SpaceIndex:
    """Holds each distinct point once, with the total mass of its rows."""

    def __init__(self, points: Floats, masses: Floats) -> None:
        self._order, self._point_of_row = _arrange(points)
        starts = np.flatnonzero(np.diff(self._point_of_row, prepend=-1))
        self._row_masses = masses.take(self._order, axis=0)
        self._masses = np.add.reduceat(self._row_masses, starts)
        self._points = points.take(self._order.take(starts), axis=0)
        size, dimensions = self._points.shape
        # With (-2 q, 1), a row (x, |x|^2) multiplies out to |x - q|^2 - |q|^2.
        self._lifted = np.zeros((-(-size // _BOX) * _BOX, dimensions + 1), np.float32)
        self._lifted[:size, :-1] = self._points
        self._lifted[:size, -1] = np.einsum("ij,ij->i", self._points, self._points)
        self._lifted[size:, -1] = _FAR
        self._corners = _corners(self._points) if dimensions <= _PRUNED_DIMENSIONS else None

    def sums(
        self, queries: Floats, ks: Integers, groups: tuple[Integers, Integers] | None
    ) -> Floats:
        """See `Neighbours.sums`."""
        omitted = Omitted.find(groups, self._order, len(queries))
        own_points = self._point_of_row.take(omitted.rows)
        own_masses = self._row_masses.take(omitted.rows, axis=0)
        block_size = 256 if self._corners is None else 32
        order = _box_order(queries, block_size)
        sums = np.empty((len(queries), len(ks), 2))

        def search(block: slice) -> None:
            rows = order[block]
            near, spans = queries.take(rows, axis=0), omitted.spans.take(rows, axis=0)
            wanted = int(ks[-1] + np.diff(spans).max())
            boxes, lifted = self._in_reach(near, wanted)
            for part in row_blocks(len(rows), max(_PRODUCT_SIZE // len(lifted), 1)):
                found, distances = self._shortlist(near[part], boxes, lifted, wanted)
                sums[rows[part]] = _nearest_sums(
                    found,
                    distances,
                    np.argsort(distances, axis=1),
                    self._masses,
                    own_points,
                    own_masses,
                    spans[part],
                    ks,
                    TIE_TOLERANCE,
                )

        thread_map(search, row_blocks(len(queries), block_size))
        return sums

    def _in_reach(self, queries: Floats, wanted: int) -> tuple[Integers, Floats]:
        """Return the boxes that may hold any query's `wanted` nearest points, and their points."""
        boxes = np.arange(len(self._lifted) // _BOX)
        first = 4 * (wanted // _BOX + 2)
        if self._corners is None or 4 * first > len(boxes):
            return boxes, self._lifted
        low, high = self._corners
        gaps = _gaps(low, high, queries.mean(axis=0))
        _, limits = _screen(queries, self._take(np.argpartition(gaps, first)[:first]), wanted)
        limits = limits + np.einsum("ij,ij->i", queries, queries)
        boxes = np.flatnonzero(_reachable(low, high, queries, limits))
        return boxes, self._take(boxes)

    def _take(self, boxes: Integers) -> Floats:
        width = self._lifted.shape[1]
        return self._lifted.reshape(-1, _BOX, width).take(boxes, axis=0).reshape(-1, width)

    def _shortlist(
        self, queries: Floats, boxes: Integers, lifted: Floats, wanted: int
    ) -> tuple[Integers, Floats]:
        """Return each query's candidate points, ascending, and their exact squared distances."""
        rough, limits = _screen(queries, lifted, wanted)
        masks, most = _flag(rough, limits.astype(np.float32))
        return _measure(self._points, queries, boxes, masks, most)


def _screen(queries: Floats, lifted: Floats, wanted: int) -> tuple[Floats, Floats]:
    """Return rough values of |x - q|^2 - |q|^2, and a limit for each query.

    A query's `wanted` nearest points, and any tied with them, are sure to be under its limit.
    """
    factors = np.ones((len(queries), lifted.shape[1]), np.float32)
    factors[:, :-1] = -2 * queries
    rough = factors @ lifted.T
    if wanted > len(lifted) - _BOX:
        return rough, np.full(len(queries), _FAR / 2)
    # The minima of disjoint sets of points bound an order statistic at a fraction of its cost.
    sets = min(3 * wanted + _BOX + 1, len(lifted))
    minima = _strided_minima(rough, sets)
    minima.partition(wanted - 1, axis=1)
    bound = minima[:, wanted - 1].astype(np.float64)
    norms = np.einsum("ij,ij->i", queries, queries)
    # A point that matters has |x| <= |q| + radius, which bounds the error of its product.
    magnitude = (2 * np.sqrt(norms) + np.sqrt(np.abs(bound + norms))) ** 2
    error = (lifted.shape[1] + 4) * np.finfo(np.float32).eps * magnitude
    return rough, bound + 2 * error + 4 * TIE_TOLERANCE


def _arrange(points: Floats) -> tuple[Integers, Integers]:
    """Order the rows box by box with equal points adjacent, and number the distinct points."""
    key = np.einsum("ij,j->i", points, np.random.default_rng(0).normal(size=points.shape[1]))
    by_key = np.argsort(key)
    is_new = _differs_from_previous(points, by_key)
    distinct = by_key[is_new]
    place = np.arange(len(distinct))
    if points.shape[1] <= _PRUNED_DIMENSIONS:
        place[_box_order(points.take(distinct, axis=0), _BOX)] = place.copy()
    point_of_row = place.take(np.cumsum(is_new) - 1)
    order = np.argsort(point_of_row)
    return by_key.take(order), point_of_row.take(order)


def _box_order(points: Floats, size: int) -> Integers:
    """Order points as a k-d tree does, so that each run of `size` is compact."""
    order = np.arange(len(points))
    pending = [order] if points.shape[1] <= _PRUNED_DIMENSIONS else []
    while pending:
        rows = pending.pop()
        if len(rows) > size:
            half = -(-len(rows) // (2 * size)) * size
            rows[:] = rows.take(np.argpartition(_widest_coordinate(points, rows), half))
            pending += [rows[:half], rows[half:]]
    return order


@kernel
def _widest_coordinate(points: Floats, rows: Integers) -> Floats:
    """Return these rows' values of the coordinate that varies most in a sample of them."""
    step = len(rows) // 64 + 1
    widest, most = 0, -1.0
    for j in range(points.shape[1]):
        count = total = squares = 0.0
        for i in range(0, len(rows), step):
            count += 1
            total += points[rows[i], j]
            squares += points[rows[i], j] ** 2
        if squares - total**2 / count > most:
            widest, most = j, squares - total**2 / count
    values = np.empty(len(rows))
    for i, row in enumerate(rows):
        values[i] = points[row, widest]
    return values


@kernel
def _differs_from_previous(points: Floats, order: Integers) -> Flags:
    differs = np.ones(len(order), np.bool_)
    for i in range(1, len(order)):
        j = 0
        while j < points.shape[1] and points[order[i], j] == points[order[i - 1], j]:
            j += 1
        differs[i] = j < points.shape[1]
    return differs


def _corners(points: Floats) -> tuple[Floats, Floats]:
    """Return the lowest and highest corner of each box, one column a box."""
    starts = np.arange(0, len(points), _BOX)
    low, high = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
    return np.ascontiguousarray(low.T), np.ascontiguousarray(high.T)


@vector_kernel
def _gaps(low: Floats, high: Floats, query: Floats) -> Floats:
    """Return the squared distance from a point to each box."""
    gaps = np.zeros(low.shape[1])
    for j, x in enumerate(query):
        for box in range(len(gaps)):
            gaps[box] += max(low[j, box] - x, x - high[j, box], 0.0) ** 2
    return gaps


@vector_kernel
def _reachable(low: Floats, high: Floats, queries: Floats, limits: Floats) -> Flags:
    reached = np.zeros(low.shape[1], np.bool_)
    for i, limit in enumerate(limits):
        gaps = _gaps(low, high, queries[i])
        for box in range(len(gaps)):
            reached[box] |= gaps[box] <= limit
    return reached


@vector_kernel
def _strided_minima(values: Floats, sets: int) -> Floats:
    """Return, for each row, the minimum over columns j, j + sets, j + 2 sets and so on."""
    minima = np.full((len(values), sets), np.inf, np.float32)
    for i in range(len(values)):
        least = minima[i]
        for start in range(0, values.shape[1], sets):
            part = values[i, start : start + sets]
            for j in range(len(part)):
                least[j] = min(least[j], part[j])
    return minima


@vector_kernel
def _flag(values: Floats, limits: Floats) -> tuple[Integers, int]:
    """Return a bit for each value within its row's limit, and the most that are set in a row."""
    masks = np.empty((len(values), values.shape[1] // _WORD), np.int64)
    most = 0
    for i, limit in enumerate(limits):
        row, count = values[i], 0
        for word in range(masks.shape[1]):
            mask = 0
            for bit in range(_WORD):
                mask |= int(row[np.uint64(word * _WORD + bit)] <= limit) << bit
            masks[i, word] = mask
            count += _bit_count(mask)
        most = max(most, count)
    return masks, most


@kernel
def _bit_count(mask: int) -> int:
    count = 0
    while mask:  # the compiler knows this loop, and makes it one instruction
        mask &= mask - 1
        count += 1
    return count


@vector_kernel
def _measure(
    points: Floats, queries: Floats, boxes: Integers, masks: Integers, width: int
) -> tuple[Integers, Floats]:
    """Return the flagged points and their squared distances, padded with -1 and _FAR."""
    found = np.full((len(queries), width), -1, np.int32)
    distances = np.full((len(queries), width), _FAR)
    for i in range(len(queries)):
        size = 0
        for word in range(masks.shape[1]):
            mask = masks[i, word]
            while mask:
                column = word * _WORD + _bit_count((mask & -mask) - 1)
                found[i, size] = boxes[column // _BOX] * _BOX + column % _BOX
                mask &= mask - 1
                size += 1
        for place in range(size):
            point, total = found[i, place], 0.0
            for j in range(points.shape[1]):
                total += (points[point, j] - queries[i, j]) ** 2
            distances[i, place] = total
    return found, distances


@kernel
def _nearest_sums(
    found: Integers,
    distances: Floats,
    ranking: Integers,
    masses: Floats,
    own_points: Integers,
    own_masses: Floats,
    spans: Integers,
    ks: Integers,
    tolerance: float,
) -> Floats:
    sums = np.zeros((len(found), len(ks), 2))
    net = np.empty((found.shape[1], 3))
    totals = np.zeros((found.shape[1] + 1, 3))
    for i in range(len(found)):
        size, own = 0, spans[i, 0]
        while size < found.shape[1] and found[i, size] >= 0:
            point = found[i, size]
            for m in range(3):
                net[size, m] = masses[point, m]
            while own < spans[i, 1] and own_points[own] <= point:
                if own_points[own] == point:
                    for m in range(3):
                        net[size, m] -= own_masses[own, m]
                own += 1
            size += 1
        for rank in range(size):
            for m in range(3):
                totals[rank + 1, m] = totals[rank, m] + net[ranking[i, rank], m]
        rank = 0
        for j in range(len(ks)):
            k = min(ks[j], totals[size, 0])
            if k < 1:
                continue
            while totals[rank + 1, 0] < k:
                rank += 1
            radius = np.sqrt(distances[i, ranking[i, rank]])
            slack = tolerance * (1 + radius)
            inner, outer = rank, rank + 1
            while inner > 0 and np.sqrt(distances[i, ranking[i, inner - 1]]) > radius - slack:
                inner -= 1
            while outer < size and np.sqrt(distances[i, ranking[i, outer]]) <= radius + slack:
                outer += 1
            share = (k - totals[inner, 0]) / (totals[outer, 0] - totals[inner, 0])
            for m in (1, 2):
                sums[i, j, m - 1] = totals[inner, m] + share * (totals[outer, m] - totals[inner, m])
    return sums
