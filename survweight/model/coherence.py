"""Risks that never fall with time, and causes that add up to at most 1.

Each subject's risks are projected onto that set by least squares. The set is convex and holds the
true risks, so the projection moves no subject further from them. Rising curves come from pooling
adjacent violators (Barlow, Bartholomew, Bremner and Brunk 1972). The limit on the sum binds only at
the last horizon, where its Lagrange multiplier lowers every cause by one amount before the pooling.
"""

import numpy as np

from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import kernel


def coherent(risks: Floats, causes: int) -> Floats:
    """Project a matrix of rows by targets, which are cause by cause and within each by horizon."""
    if risks.shape[1] == 1:
        return risks
    curves = np.array(risks, float, order="C").reshape(len(risks), causes, risks.shape[1] // causes)
    _project(curves)
    return curves.reshape(risks.shape)


@kernel
def _project(curves: Floats) -> None:
    """Project each subject's causes by horizons in place. One with a NaN is left alone."""
    given = np.empty(curves.shape[1:])
    means, sizes = np.empty(curves.shape[2]), np.empty(curves.shape[2], np.int64)
    for i in range(len(curves)):
        out = curves[i]
        if np.isnan(out.sum()):
            continue
        for k in range(out.shape[0]):
            for j in range(out.shape[1]):
                given[k, j] = out[k, j]
        if _rising(given, 0.0, out, means, sizes) > 1:
            low, high = 0.0, float(out.shape[1])  # the sum falls to 0 as the multiplier rises
            for _ in range(60):
                middle = (low + high) / 2
                if _rising(given, middle, out, means, sizes) > 1:
                    low = middle
                else:
                    high = middle
            _rising(given, high, out, means, sizes)


@kernel
def _rising(given: Floats, lowering: float, out: Floats, means: Floats, sizes: Integers) -> float:
    """Fill `out` with the rising curves nearest to `given`, its last column less `lowering`.

    Returns the sum of their last values. `means` and `sizes` are room for the pooled blocks.
    """
    total, last = 0.0, given.shape[1] - 1
    for k in range(given.shape[0]):
        blocks = 0
        for j in range(last + 1):
            mean, size = given[k, j] - (lowering if j == last else 0.0), 1
            while blocks and means[blocks - 1] > mean:
                blocks -= 1
                mean = (mean * size + means[blocks] * sizes[blocks]) / (size + sizes[blocks])
                size += sizes[blocks]
            means[blocks], sizes[blocks] = mean, size
            blocks += 1
        j = 0
        for block in range(blocks):
            for _ in range(sizes[block]):
                out[k, j] = max(means[block], 0.0)
                j += 1
        total += out[k, last]
    return total
