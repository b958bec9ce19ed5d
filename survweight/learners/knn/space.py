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
    """Holds each distinct point once, with the total mass of its rows.

    The last coordinates are level numbers, one for each of `level_gaps`. Two points that differ
    in such a coordinate are that much further apart in squared distance.
    """

    def __init__(self, points: Floats, masses: Floats, level_gaps: tuple[float, ...]) -> None:
        self._level_gaps = np.array(level_gaps, np.float64)
        self._numbers = numbers = points.shape[1] - len(level_gaps)
        self._order, self._point_of_row = _arrange(points, numbers)
        starts = np.flatnonzero(np.diff(self._point_of_row, prepend=-1))
        self._row_masses = masses.take(self._order, axis=0)
        self._masses = np.add.reduceat(self._row_masses, starts)
        self._points = points.take(self._order.take(starts), axis=0)
        size, dimensions = self._points.shape
        placed = self._points[:, :numbers]
        # With (1, -2 q), a row (|x|^2, x) multiplies out to |x - q|^2 - |q|^2.
        self._lifted = np.zeros((-(-size // _BOX) * _BOX, dimensions + 1), np.float32)
        self._lifted[:size, 1:] = self._points
        self._lifted[:size, 0] = np.einsum("ij,ij->i", placed, placed)
        self._lifted[size:, 0] = _FAR
        self._corners = _corners(placed) if 0 < numbers <= _PRUNED_DIMENSIONS else None

    def sums(
        self, queries: Floats, ks: Integers, groups: tuple[Integers, Integers] | None
    ) -> Floats:
        """See `Neighbours.sums`."""
        omitted = Omitted.find(groups, self._order, len(queries))
        own_points = self._point_of_row.take(omitted.rows)
        own_masses = self._row_masses.take(omitted.rows, axis=0)
        block_size = 256 if self._corners is None else 32
        order = _box_order(queries, self._numbers, block_size)
        sums = np.empty((len(queries), len(ks), self._masses.shape[1] - 1))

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
        placed = np.ascontiguousarray(queries[:, : self._numbers])
        gaps = _gaps(low, high, placed.mean(axis=0))
        _, limits = self._screen(queries, self._take(np.argpartition(gaps, first)[:first]), wanted)
        limits = limits + np.einsum("ij,ij->i", placed, placed)
        boxes = np.flatnonzero(_reachable(low, high, placed, limits))
        return boxes, self._take(boxes)

    def _take(self, boxes: Integers) -> Floats:
        width = self._lifted.shape[1]
        return self._lifted.reshape(-1, _BOX, width).take(boxes, axis=0).reshape(-1, width)

    def _shortlist(
        self, queries: Floats, boxes: Integers, lifted: Floats, wanted: int
    ) -> tuple[Integers, Floats]:
        """Return each query's candidate points, ascending, and their exact squared distances."""
        rough, limits = self._screen(queries, lifted, wanted)
        masks, most = _flag(rough, limits.astype(np.float32))
        return _measure(self._points, self._level_gaps, queries, boxes, masks, most)

    def _screen(self, queries: Floats, lifted: Floats, wanted: int) -> tuple[Floats, Floats]:
        """Return rough values of |x - q|^2 - |q|^2, and a limit for each query.

        A query's `wanted` nearest points, and any tied with them, are sure to be under its limit.
        """
        placed = queries[:, : self._numbers]
        factors = np.ones((len(queries), 1 + self._numbers), np.float32)
        factors[:, 1:] = -2 * placed
        rough = factors @ lifted[:, : 1 + self._numbers].T
        for j, gap in enumerate(self._level_gaps.astype(np.float32), self._numbers):
            rough += gap * (queries[:, [j]].astype(np.float32) != lifted[:, 1 + j].copy())
        if wanted > len(lifted) - _BOX:
            return rough, np.full(len(queries), _FAR / 2)
        # The minima of disjoint sets of points bound an order statistic at a fraction of its cost.
        size = max(len(lifted) // (3 * wanted + _BOX), 1)
        sets = len(lifted) // size
        minima = rough[:, : size * sets].reshape(len(queries), size, sets).min(axis=1)
        minima.partition(wanted - 1, axis=1)
        bound = minima[:, wanted - 1].astype(np.float64)
        norms = np.einsum("ij,ij->i", placed, placed)
        # A point that matters has |x| <= |q| + radius, which bounds the error of its product.
        magnitude = (2 * np.sqrt(norms) + np.sqrt(np.abs(bound + norms))) ** 2
        error = (lifted.shape[1] + 4) * np.finfo(np.float32).eps * magnitude
        return rough, bound + 2 * error + 4 * TIE_TOLERANCE


def _arrange(points: Floats, numbers: int) -> tuple[Integers, Integers]:
    """Order the rows box by box with equal points adjacent, and number the distinct points."""
    key = np.einsum("ij,j->i", points, np.random.default_rng(0).normal(size=points.shape[1]))
    by_key = np.argsort(key)
    is_new = _differs_from_previous(points, by_key)
    distinct = by_key[is_new]
    place = np.arange(len(distinct))
    place[_box_order(points.take(distinct, axis=0), numbers, _BOX)] = place.copy()
    point_of_row = place.take(np.cumsum(is_new) - 1)
    order = np.argsort(point_of_row)
    return by_key.take(order), point_of_row.take(order)


def _box_order(points: Floats, numbers: int, size: int) -> Integers:
    """Order points as a k-d tree on their first `numbers` coordinates does, in runs of `size`."""
    order = np.arange(len(points))
    pending = [order] if 0 < numbers <= _PRUNED_DIMENSIONS else []
    while pending:
        rows = pending.pop()
        if len(rows) > size:
            values = _widest_coordinate(points, numbers, rows)
            cuts = _cuts(values, size)
            rows[:] = rows.take(np.argpartition(values, cuts))
            pending += np.split(rows, cuts)
    return order


def _cuts(values: Floats, size: int) -> list[int]:
    """Return where to part rows once they are in order of `values`, in multiples of `size`.

    A cut through a long tie, as in a flag, would leave both its values in many boxes. So the tie is
    parted from its neighbours, and the one run of rows that straddles its edge is set aside.
    """
    count = len(values)
    if count > 3 * size:
        median = np.partition(values, count // 2)[count // 2]
        first, stop = np.count_nonzero(values < median), np.count_nonzero(values <= median)
        if count / 4 < stop - first < count:
            start = int(first if first > count - stop else stop) // size * size
            return [start, start + size] if start + size < count else [start]
    return [-(-count // (2 * size)) * size]


@kernel
def _widest_coordinate(points: Floats, numbers: int, rows: Integers) -> Floats:
    """Return these rows' values of whichever of the first `numbers` coordinates varies most."""
    step = len(rows) // 64 + 1
    widest, most = 0, -1.0
    for j in range(numbers):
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
    """Mark the rows of `points`, taken in `order`, that are not copies of the one before."""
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
    """Return the squared distance from a point to each box, given by `_corners`."""
    gaps = np.zeros(low.shape[1])
    for j, x in enumerate(query):
        for box in range(len(gaps)):
            gaps[box] += max(low[j, box] - x, x - high[j, box], 0.0) ** 2
    return gaps


@vector_kernel
def _reachable(low: Floats, high: Floats, queries: Floats, limits: Floats) -> Flags:
    """Mark the boxes, given by `_corners`, within some query's limit of squared distance."""
    reached = np.zeros(low.shape[1], np.bool_)
    for i, limit in enumerate(limits):
        gaps = _gaps(low, high, queries[i])
        for box in range(len(gaps)):
            reached[box] |= gaps[box] <= limit
    return reached


@vector_kernel
def _flag(values: Floats, limits: Floats) -> tuple[Integers, int]:
    """Return a bit for each of `values` within its row's limit, and the most set in any row."""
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
    """Count the bits that are set in `mask`."""
    count = 0
    while mask:  # the compiler knows this loop, and makes it one instruction
        mask &= mask - 1
        count += 1
    return count


@vector_kernel
def _measure(
    points: Floats,
    level_gaps: Floats,
    queries: Floats,
    boxes: Integers,
    masks: Integers,
    width: int,
) -> tuple[Integers, Floats]:
    """Return the flagged points and their squared distances, padded with -1 and _FAR.

    `masks` comes from `_flag`, and its bits run through the points of `boxes`. `width` is the most
    that any query has. `level_gaps` is that of `SpaceIndex`.
    """
    numbers = points.shape[1] - len(level_gaps)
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
            for j in range(numbers):
                total += (points[point, j] - queries[i, j]) ** 2
            for j in range(numbers, points.shape[1]):
                total += level_gaps[j - numbers] if points[point, j] != queries[i, j] else 0.0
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
    """Return the sums of `Neighbours.sums` from each query's shortlist.

    Parameters
    ----------
    found, distances
        From `_measure`: a row of ascending point numbers for each query, and squared distances.
    ranking
        Sorts each row of `distances`.
    masses
        The count at each point, then w and w y for one target or more.
    own_points, own_masses, spans
        Query i must not see the rows at spans[i, 0]:spans[i, 1] of the first two.
    ks, tolerance
        The ascending numbers of neighbours, and the relative distance within which they tie.
    """
    width = masses.shape[1]
    sums = np.zeros((len(found), len(ks), width - 1))
    net = np.empty((found.shape[1], width))
    totals = np.zeros((found.shape[1] + 1, width))
    for i in range(len(found)):
        size, own = 0, spans[i, 0]
        while size < found.shape[1] and found[i, size] >= 0:
            point = found[i, size]
            for m in range(width):
                net[size, m] = masses[point, m]
            while own < spans[i, 1] and own_points[own] <= point:
                if own_points[own] == point:
                    for m in range(width):
                        net[size, m] -= own_masses[own, m]
                own += 1
            size += 1
        for rank in range(size):
            for m in range(width):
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
            for m in range(1, width):
                sums[i, j, m - 1] = totals[inner, m] + share * (totals[outer, m] - totals[inner, m])
    return sums
