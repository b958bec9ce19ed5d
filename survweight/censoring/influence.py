"""Each subject's influence on a weighted sum, through the estimated censoring curve too.

With u_i the weighted terms, e_i the relative hazards and s_i the case weights, each censoring
time j has q_j = scale_j * (sum of u_i e_i over rows that outlast it). Subject i contributes

    u_i + s_i * (q at its own censoring time - e_i * sum of q_j jump_j while at risk).
"""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from survweight.base.parallel import row_blocks
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import vector_kernel
from survweight.numerics.linalg import add_rows, block_gram
from survweight.survival.timeline import Hazard

Blocks: TypeAlias = Iterable[tuple[Integers, Floats]]
"""Pieces of a matrix with one row for each subject: which subjects, and their rows."""

_BLOCK_CELLS = 1 << 16


def block_rows(width: int) -> int:
    """Return how many rows of influence to hold at once."""
    return max(_BLOCK_CELLS // width, 512)


def cluster_covariance(blocks: Blocks, clusters: Integers | None) -> Floats:
    """Return the sum of the outer products of the influences, first summed within clusters."""
    if clusters is None:
        return np.asarray(sum(block_gram(block, np.ones(len(block))) for _, block in blocks))
    sums = None
    for rows, block in blocks:
        sums = np.zeros((clusters.max() + 1, block.shape[1])) if sums is None else sums
        add_rows(sums, clusters[rows], block, np.ones(len(block)))
    assert sums is not None
    return sums.T @ sums


def influence_blocks(
    hazard: Hazard, known: Integers, Z: Floats, r: Floats
) -> Iterator[tuple[Integers, Floats]]:
    """Yield the influences on the sum of ``r[k] * Z[k]``, whose rows are the subjects `known`."""
    line, width = hazard.timeline, Z.shape[1]
    slot = np.empty(len(line.order), np.int32)
    slot[known] = np.arange(len(known), dtype=np.int32)
    factor = r * hazard.relative[known] if len(hazard.relative) else r
    if line.strata is None:
        totals = (factor @ Z)[None]
    else:
        totals = np.zeros((len(line.starts) - 1, width))
        add_rows(totals, line.strata[known], Z, factor)
    state = np.zeros((3, width))
    curve = (hazard.jump, hazard.scale, hazard.case_weights, hazard.relative)
    for block in row_blocks(len(line.order), block_rows(width)):
        out = np.empty((block.stop - block.start, width))
        _walk(
            block.start, line.order, line.tie, line.starts, *curve, slot, Z, r, totals, state, out
        )
        yield line.order[block], out


@vector_kernel
def _walk(
    first: int,
    order: Integers,
    tie: Integers,
    starts: Integers,
    jump: Floats,
    scale: Floats,
    weights: Floats,
    relative: Floats,
    slot: Integers,
    Z: Floats,
    r: Floats,
    totals: Floats,
    state: Floats,
    out: Floats,
) -> None:
    """Fill `out` for the positions from `first`; `state` carries the running sums across calls."""
    outlasting, q, passed = state[0], state[1], state[2]
    stratum = 0
    while starts[stratum] < first:
        stratum += 1
    for row in range(len(out)):
        m = first + row
        if m == starts[stratum]:
            for j in range(Z.shape[1]):
                outlasting[j], passed[j] = totals[stratum, j], 0.0
            stratum += 1
        i = order[m]
        s = weights[i] if len(weights) else 1.0
        e = relative[i] if len(relative) else 1.0
        if tie[m] < 0:
            k = slot[i]
            for j in range(Z.shape[1]):
                u = r[k] * Z[k, j]
                out[row, j] = u - s * e * passed[j]
                outlasting[j] -= u * e
        elif jump[m] > 0:
            for j in range(Z.shape[1]):
                q[j] = outlasting[j] * scale[m]
                passed[j] += q[j] * jump[m]
                out[row, j] = s * (q[j] - e * passed[j])
        else:
            for j in range(Z.shape[1]):
                out[row, j] = s * (q[j] - e * passed[j])
