"""The compiled search for exact splits, which grows trees depth first.

Predictors arrive as ranks. A node's rows are added up by rank, which puts them in order without
a sort, and every cut between two ranks that the node holds is tried.
"""

import math
from typing import NamedTuple

import numpy as np

from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel

ROUNDING = 1e-10
"""Gains or weights that differ by less than this share are equal, whatever the row order."""

_SCATTERED = 16  # a node with less than one row in this many
_SMALL_NODE = 8  # least leaves
_DENSE = 8  # a node with a row for every so many ranks tallies them all

TABLE_RANKS = 2_048
"""Columns are tallied together while their ranks add up to no more, and so stay in the cache."""


class Ranked(NamedTuple):
    """Training rows, with each predictor as ranks, or as level numbers."""

    ranks: Integers  # one row for each column of X
    by_row: Integers  # the same, transposed
    values: Floats  # the value of each rank, or the lower edge of its bin, column after column
    starts: Integers  # where each column begins in `values`
    is_factor: Flags
    is_binned: Flags
    w: Floats
    wy: Floats
    worth: float  # turns weights into counts of subjects with a 0/1 outcome


class Limits(NamedTuple):
    """When to split, and how to choose among splits."""

    min_weight: float
    min_gain: float  # as a share of the root's impurity
    max_depth: int
    information: bool  # or else Gini
    tries: int  # predictors to draw at each node; all of them, in order, if there are no more
    level_cost: float  # off a factor's gain for each level past two, in units of chi-squared


class Growth(NamedTuple):
    """Trees being grown. The first seven arrays become those of `Nodes`."""

    left: Integers
    column: Integers
    threshold: Floats
    subset: Integers
    subsets: Integers
    risk: Floats
    vote: Floats
    gain: Floats
    weight: Floats
    cut: Floats
    rows: Integers  # each node owns a stretch of these
    pending: Integers  # a stack of (node, start, stop, depth)
    seeds: Integers  # one for each tree, so that no tree depends on another's outcomes
    least_gain: Floats  # for the tree in hand


class Workspace(NamedTuple):
    """Scratch arrays. `table`, `sums`, `marks` and `marked_words` are zero between uses."""

    table: Floats  # w and wy at every rank of some columns, one column after another
    places: Integers  # each of those columns, and where it starts in `table`
    sums: Floats  # w and wy at each of `present`
    marks: Integers  # a bit for each rank in use
    marked_words: Integers  # a bit for each word of `marks` in use
    ranks_before: Integers  # how many ranks in use come before each word of `marks`
    present: Integers  # the ranks that a node holds, in the order to be cut
    node_w: Floats  # w and wy of a node's rows, side by side
    spare: Integers
    order: Integers  # of the predictors
    random_state: Integers


@kernel
def grow_some(
    data: Ranked,
    limits: Limits,
    trees: Growth,
    space: Workspace,
    waiting: int,
    size: int,
    sets: int,
    most_visits: int,
) -> tuple[int, int, int]:
    """Split pending nodes until about `most_visits` values have been read.

    The first four arguments are described by their classes. `waiting`, `size` and `sets` count the
    pending nodes, nodes and subsets that `trees` holds, and are returned for the next call.
    """
    pending, visits = trees.pending, 0
    while waiting and visits < most_visits:
        waiting -= 1
        node, start, stop, depth = (
            pending[waiting, 0], pending[waiting, 1], pending[waiting, 2], pending[waiting, 3]
        )  # fmt: skip
        rows = trees.rows[start:stop]
        visits += len(rows) * limits.tries
        weight, events = _gather(data.w, data.wy, rows, space.node_w)
        trees.risk[node], trees.vote[node] = events / weight, weight / len(rows)
        trees.weight[node] = weight
        trees.left[node] = trees.column[node] = trees.subset[node] = -1
        trees.threshold[node] = trees.cut[node] = trees.gain[node] = 0.0
        if depth == 0:
            space.random_state[0] = trees.seeds[node]
            for k in range(len(space.order)):
                space.order[k] = k
            trees.least_gain[0] = limits.min_gain * _impurity(weight, events, limits.information)
        if depth == limits.max_depth or weight < 2 * limits.min_weight or not 0 < events < weight:
            continue
        bits = trees.subsets[sets]
        j, gain, below, above = _best_split(
            data, limits, space, rows, weight, events, trees.least_gain[0], bits
        )
        if j < 0:
            continue
        trees.left[node], trees.column[node], trees.gain[node] = size, j, gain
        ranks = _column(data.ranks, data.by_row, j, len(rows))
        if data.is_factor[j]:
            trees.subset[node] = sets
            middle = start + _part(rows, ranks, -1, bits, space.spare)
            sets += 1
        else:
            values = data.values[data.starts[j] : data.starts[j + 1]]
            trees.cut[node], trees.threshold[node] = _halfway(
                values, below, above, data.is_binned[j]
            )
            middle = start + _part(rows, ranks, above, bits, space.spare)
        for child, first, last in ((size + 1, middle, stop), (size, start, middle)):
            pending[waiting, 0], pending[waiting, 1] = child, first
            pending[waiting, 2], pending[waiting, 3] = last, depth + 1
            waiting += 1
        size += 2
    return waiting, size, sets


@kernel
def _best_split(
    data: Ranked,
    limits: Limits,
    space: Workspace,
    rows: Integers,
    weight: float,
    events: float,
    least_gain: float,
    bits: Integers,
) -> tuple[int, float, int, int]:
    """Return the best column (or -1), its gain, and the ranks on either side of its cut.

    The node holds `rows`, whose w sum to `weight` and wy to `events`. A split must gain at least
    `least_gain`, and a factor's levels are left in `bits`. If no predictor drawn can split the
    node, more are drawn until one can, unless the node is small and so loses little as a leaf.
    """
    order, sums, present = space.order, space.sums, space.present
    variance = events / weight * (1 - events / weight)
    best, best_gain, below, above = -1, 0.0, 0, 0
    to_beat = max(least_gain * (1 - ROUNDING), weight * variance * ROUNDING**2)
    drawn = tallied = place = 0
    for tried in range(len(order)):
        if tried >= limits.tries and (best >= 0 or weight < _SMALL_NODE * limits.min_weight):
            break
        while drawn < max(limits.tries, tried + 1):
            if limits.tries < len(order):
                other = drawn + _draw(space.random_state, len(order) - drawn)
                order[drawn], order[other] = order[other], order[drawn]
            drawn += 1
        j = order[tried]
        distinct = data.starts[j + 1] - data.starts[j]
        if distinct <= _DENSE * len(rows):
            if tried >= tallied:
                tallied, place = tried + _tally_dense(data, order[tried:drawn], rows, space), 0
            count = _collect(space.table[place : place + 2 * distinct], sums, present)
            place += 2 * distinct
        else:
            ranks = _column(data.ranks, data.by_row, j, len(rows))
            count = _tally_sparse(ranks, rows, distinct, space)
        cost = 0.0
        if data.is_factor[j] and count > 2:
            _sort_by_risk(present[:count], sums)
            cost = limits.level_cost * (0.5 if limits.information else variance) * (count - 2)
        cut, gain, left_weight = _best_cut(sums[:count], weight, events, limits, to_beat + cost)
        if cut > 0:
            best, best_gain, to_beat = j, gain, (gain - cost) * (1 + ROUNDING)
            below, above = present[cut - 1], present[cut]
            if data.is_factor[j]:
                right_is_heavier = 2 * left_weight < weight * (1 - ROUNDING)
                _write_subset(bits, present[:count], cut, right_is_heavier)
        for k in range(count):
            sums[k, 0] = sums[k, 1] = 0.0
    return best, best_gain, below, above


@kernel
def _column(ranks: Integers, by_row: Integers, j: int, size: int) -> Integers:
    """Return column `j` from whichever layout a node of `size` rows reads with less traffic.

    `ranks` and `by_row` are those of `Ranked`. A small node's rows lie far apart, and each costs a
    line of the cache. By row, that line also holds the other columns, which its children will want.
    """
    return by_row[:, j] if size * _SCATTERED < len(by_row) else ranks[j]


@kernel
def _halfway(values: Floats, below: int, above: int, is_binned: bool) -> tuple[int, float]:
    """Return the first rank past the middle of ranks `below` and `above`, and the threshold.

    `values` is one column's part of `Ranked.values`. If it `is_binned`, no bin is cut through.
    """
    low, high = values[below], values[above]
    middle = low / 2 + high / 2
    threshold = middle if middle > low else high
    while above - below > 1:
        probe = (below + above) // 2
        below, above = (probe, above) if values[probe] < threshold else (below, probe)
    return above, values[above] if is_binned else threshold


@kernel
def _gather(w: Floats, wy: Floats, rows: Integers, node_w: Floats) -> tuple[float, float]:
    """Copy `w` and `wy` at a node's `rows` side by side into `node_w`, and return their sums."""
    weight = events = 0.0
    for i in range(len(rows)):
        a, b = w[rows[i]], wy[rows[i]]
        node_w[2 * i], node_w[2 * i + 1] = a, b
        weight += a
        events += b
    return weight, events


@kernel
def _tally_dense(data: Ranked, columns: Integers, rows: Integers, space: Workspace) -> int:
    """Add a node's `rows` into `space.table` for the first few `columns`, and say how many.

    Those with too many ranks for the node are passed over. Alone, a column with few values would
    wait on each sum before it could make the next.
    """
    table, places, node_w = space.table, space.places, space.node_w
    by_row = len(rows) * _SCATTERED < len(data.by_row)  # as in `_column`
    passed = count = used = 0
    while passed < len(columns):
        j = columns[passed]
        distinct = data.starts[j + 1] - data.starts[j]
        if distinct <= _DENSE * len(rows):
            if count and used + distinct > TABLE_RANKS:
                break
            places[count, 0], places[count, 1] = j, 2 * used
            count, used = count + 1, used + distinct
        passed += 1
    for i in range(len(rows)):
        row, a, b = rows[i], node_w[2 * i], node_w[2 * i + 1]
        for k in range(count):
            rank = data.by_row[row, places[k, 0]] if by_row else data.ranks[places[k, 0], row]
            place = places[k, 1] + np.uint64(2) * rank
            table[place] += a
            table[place + np.uint64(1)] += b
    return passed


@kernel
def _collect(table: Floats, sums: Floats, present: Integers) -> np.int64:
    """Move one column's part of the `table` into `present` and `sums`, and count its ranks."""
    count = np.uint64(0)
    for rank in range(len(table) // 2):
        weight, events = table[2 * rank], table[2 * rank + 1]
        table[2 * rank] = table[2 * rank + 1] = 0.0
        present[count], sums[count, 0], sums[count, 1] = rank, weight, events
        count += np.uint64(weight > 0)
    return np.int64(count)


@kernel
def _tally_sparse(ranks: Integers, rows: Integers, distinct: int, space: Workspace) -> np.int64:
    """Fill `present` and `sums` for a node's `rows`, and return the number of ranks present.

    `ranks` is one column, with `distinct` values, of which it skips up to 4,096 at a time.
    A rank's place in `present` is the number of marks before its own, so nothing as long as
    the list of all ranks has to pass through the cache.
    """
    sums, present, node_w, node_ranks = space.sums, space.present, space.node_w, space.spare
    marks, marked_words, ranks_before = space.marks, space.marked_words, space.ranks_before
    one, six, low_bits = np.uint64(1), np.uint64(6), np.uint64(63)
    for i in range(len(rows)):  # a loop this short keeps many fetches from memory in flight
        node_ranks[i] = ranks[rows[i]]
    for i in range(len(rows)):
        word = node_ranks[i] >> six
        marks[word] |= one << (node_ranks[i] & low_bits)
        marked_words[word >> six] |= one << (word & low_bits)
    count = np.uint64(0)
    for group in range(distinct // 4096 + 1):
        words, marked_words[group] = marked_words[group], 0
        while words:
            word = np.uint64(64 * group) + _count_bits(~words & (words - one))
            words &= words - one
            bits, ranks_before[word] = marks[word], count
            while bits:
                present[count] = (word << six) + _count_bits(~bits & (bits - one))
                bits &= bits - one
                count += one
    for i in range(len(rows)):
        word, lower = node_ranks[i] >> six, (one << (node_ranks[i] & low_bits)) - one
        place = ranks_before[word] + _count_bits(marks[word] & lower)
        sums[place, 0] += node_w[2 * i]
        sums[place, 1] += node_w[2 * i + 1]
    for k in range(count):
        marks[present[k] >> six] = 0
    return np.int64(count)


@kernel
def _count_bits(bits: np.uint64) -> np.uint64:
    """Count the set bits, in the standard form that the compiler turns into one instruction."""
    pairs, fours = np.uint64(0x5555555555555555), np.uint64(0x3333333333333333)
    bits = bits - (bits >> np.uint64(1) & pairs)
    bits = (bits & fours) + (bits >> np.uint64(2) & fours)
    bits = (bits + (bits >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return bits * np.uint64(0x0101010101010101) >> np.uint64(56)


@kernel
def _sort_by_risk(levels: Integers, sums: Floats) -> None:
    """Shell-sort a factor's `levels`, and their `sums` of w and wy, by risk.

    The best subset of levels is a cut in this order (Breiman et al. 1984).
    """
    gap = len(levels)
    while gap > 1:
        gap = gap // 3 | 1
        for i in range(gap, len(levels)):
            level, weight, events, k = levels[i], sums[i, 0], sums[i, 1], i
            while k >= gap:
                other = k - gap
                ours, theirs = events * sums[other, 0], sums[other, 1] * weight
                tied = abs(ours - theirs) <= ROUNDING * abs(ours)
                if (levels[other] < level) if tied else (theirs < ours):
                    break
                levels[k], sums[k, 0], sums[k, 1] = levels[other], sums[other, 0], sums[other, 1]
                k = other
            levels[k], sums[k, 0], sums[k, 1] = level, weight, events


@kernel
def _best_cut(
    sums: Floats, weight: float, events: float, limits: Limits, to_beat: float
) -> tuple[int, float, float]:
    """Return how many ranks go left (0 if no cut beats `to_beat`), the gain and their weight.

    `sums` has w and wy at each rank in order, and `weight` and `events` are their totals.
    """
    cut, best_gain, best_weight = 0, 0.0, 0.0
    left = left_events = 0.0
    whole = _impurity(weight, events, True) if limits.information else 0.0
    for k in range(len(sums) - 1):
        left += sums[k, 0]
        left_events += sums[k, 1]
        right = weight - left
        if right < limits.min_weight:
            break
        if left < limits.min_weight:
            continue
        squared = (left_events * weight - events * left) ** 2
        spread = left * right * weight
        if limits.information:
            # Information gain is at most Pearson's statistic, which is free of logarithms.
            if squared * weight**2 <= to_beat * spread * events * (weight - events):
                continue
            # A child whose mean outcome leaves [0, 1] is credited as pure, and no more.
            credited = min(max(left_events, events - right, 0.0), left, events)
            gain = whole - _impurity(left, credited, True)
            gain -= _impurity(right, events - credited, True)
        elif squared <= to_beat * spread:
            continue
        else:
            gain = squared / spread
        if gain > to_beat:
            cut, best_gain, best_weight, to_beat = k + 1, gain, left, gain * (1 + ROUNDING)
    return cut, best_gain, best_weight


@kernel
def _impurity(weight: float, events: float, information: bool) -> float:
    """Return a node's cross-entropy if `information`, or else its squared error: half of Gini's.

    `weight` and `events` are its sums of w and wy.
    """
    others = weight - events
    if events <= 0 or others <= 0:
        return 0.0
    if information:
        return events * math.log(weight / events) + others * math.log(weight / others)
    return events * others / weight


@kernel
def _write_subset(bits: Integers, levels: Integers, cut: int, right_is_heavier: bool) -> None:
    """Set the `bits` of the levels that go right: the node's `levels` from `cut` on.

    Levels that are not in the node go to the heavier side.
    """
    for byte in range(len(bits)):
        bits[byte] = 255 * right_is_heavier
    for k in range(len(levels)):
        if (k >= cut) != right_is_heavier:
            bits[levels[k] >> 3] ^= 1 << (levels[k] & 7)


@kernel
def _part(rows: Integers, ranks: Integers, above: int, bits: Integers, spare: Integers) -> np.int64:
    """Move the `rows` that go left to the front, by way of `spare`, and count them.

    Rows go right if their rank in the column `ranks` is at least `above`. For a factor, `above`
    is -1 and `bits` marks the levels that do.
    """
    kept = moved = np.uint64(0)
    for row in rows:
        rank = ranks[row]
        right = np.uint64(rank >= above if above >= 0 else bits[rank >> 3] >> (rank & 7) & 1)
        rows[kept] = spare[moved] = row
        kept += np.uint64(1) - right
        moved += right
    for i in range(moved):
        rows[kept + i] = spare[i]
    return np.int64(kept)


@kernel
def _draw(state: Integers, count: int) -> np.int64:
    """Return a whole number below `count`, advancing the `state` of Knuth's 64-bit generator."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return np.int64(state[0] >> np.uint64(33)) * count >> 31
