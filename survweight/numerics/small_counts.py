"""Ranges and counts from which nobody can be singled out: each stands for at least 5 people."""

import numpy as np

from survweight.numerics.arrays import Floats, Integers

FEWEST_SHOWN = 5


def round_step(span: float) -> float:
    """Return a power of ten that divides a span into 20 to 200 parts."""
    return float(10 ** np.floor(np.log10(span / 20)))


def inner_range(values: Floats, tail: float, least: int = FEWEST_SHOWN) -> tuple[float, float]:
    """Return round limits with a `tail` share of the values, and `least` rows, beyond each."""
    ordered = np.sort(values)
    beyond = min(max(int(tail * len(values)), least - 1), (len(values) - 1) // 2)
    low, high = float(ordered[beyond]), float(ordered[-1 - beyond])
    if high - low <= 1e-9 * abs(high):
        return low, high
    step = round_step(high - low)
    return float(np.ceil(low / step - 1e-9) * step), float(np.floor(high / step + 1e-9) * step)


def run_ends(counts: Integers, least: int = 0) -> Integers:
    """Cut a sequence of counts into runs that each hold enough people; return where each stops.

    `least` can ask for more. What is left over joins the last run. With too few, there is no run.
    """
    total, ends, done, least = np.cumsum(counts), [0], 0, max(least, FEWEST_SHOWN)
    while len(total) and total[-1] - done >= least:
        ends.append(int(total.searchsorted(done + least)) + 1)
        done = total[ends[-1] - 1]
    if len(ends) > 1:
        ends[-1] = int(total.searchsorted(total[-1])) + 1
    return np.array(ends[1:], int)


def spread_counts(counts: Integers, least: int = 0) -> Floats:
    """Return a histogram in which each sparse stretch shares its people evenly among its bins."""
    heights, start = np.zeros(len(counts)), 0
    for stop in run_ends(counts, least):
        start += int(np.argmax(counts[start:stop] > 0))
        heights[start:stop], start = counts[start:stop].mean(), stop
    return heights
