"""The infinitesimal jackknife: influences are summed within clusters, squared and added."""

from collections.abc import Callable

import numpy as np

from survweight.base.parallel import row_blocks, thread_map
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.linalg import add_rows, block_gram

_BLOCK_CELLS = 1 << 16


def influence_blocks(rows: int, width: int) -> list[slice]:
    """Split the rows into as many as are worth holding at once."""
    return row_blocks(rows, max(_BLOCK_CELLS // max(width, 1), 2_048))


def covariance_of(
    influences: Callable[[slice], Floats], rows: int, width: int, clusters: Integers | None
) -> Floats:
    """Return the covariance of `width` estimates, given the influences of any block of rows."""
    blocks = influence_blocks(rows, width)
    if clusters is not None:
        sums = np.zeros((clusters.max() + 1, width))
        for block in blocks:
            add_rows(sums, clusters[block], influences(block), np.ones(block.stop - block.start))
        return sums.T @ sums

    def over(some: list[slice]) -> Floats:
        grams = (block_gram(influences(block), np.ones(block.stop - block.start)) for block in some)
        return sum(grams, np.zeros((width, width)))

    tasks = [blocks[part] for part in row_blocks(len(blocks), -(-len(blocks) // 16))]
    return sum(thread_map(over, tasks), np.zeros((width, width)))
