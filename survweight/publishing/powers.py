"""Any spline or polynomial as a sum of powers that a reader can compute by hand.

A spline becomes 1, x and max(x - knot, 0)^p, as rms prints it (Harrell, Regression Modeling
Strategies, section 2.4). Where knots are so uneven that those terms would cancel to nothing but
rounding error, our own rule gives each interval powers of the distance travelled within it.

A B-spline can be left open at an end. Its outer piece then runs on, and that knot appears nowhere.
"""

from collections import Counter
from itertools import pairwise

import numpy as np

from survweight.errors import NotAvailableError
from survweight.formula.layout import Piecewise
from survweight.numerics.arrays import Floats
from survweight.publishing.expressions import Expression, Symbol, compute, op

_MOST_CANCELLATION = 1e6
_NOISE, _TOLERANCE = 1e-12, 1e-7  # as shares of a column's largest value
_X = Symbol("x")


def as_powers(
    curve: Piecewise, x: Expression, open_ends: tuple[bool, bool] = (False, False)
) -> tuple[list[Expression], Floats]:
    """Return simple functions of `x`, and the matrix that combines them into the basis."""
    probes = curve.probes()
    beyond = np.array([probes < curve.knots[0], probes > curve.knots[-1]])
    probes = probes[~beyond[list(open_ends)].any(axis=0)]
    values = [compute(power, {_X: probes}) for power in _powers(curve, _X, *open_ends)]
    powers, basis = np.column_stack(np.broadcast_arrays(*values)), curve.basis(probes)
    sizes, largest = np.abs(powers).max(axis=0), np.abs(basis).max(axis=0)
    scaled = np.linalg.lstsq(powers / sizes, basis, rcond=None)[0]
    scaled[np.abs(scaled) < _NOISE * largest] = 0
    if (np.abs(powers / sizes @ scaled - basis) > _TOLERANCE * largest).any():
        raise NotAvailableError(
            f"The curve of {curve.argument.text} cannot be written out accurately. Use fewer "
            "knots or a lower degree, or transform it first, as with log()."
        )
    return _powers(curve, x, *open_ends), scaled / sizes[:, None]


def _powers(curve: Piecewise, x: Expression, open_low: bool, open_high: bool) -> list[Expression]:
    degree, repeats = curve.degree, Counter(curve.knots.tolist())
    knots = sorted(repeats)
    if curve.kind == "polynomial":
        centred = _less(x, float(f"{np.mean(knots):.4g}"))
        return [1.0, *(_power(centred, p) for p in range(1, degree + 1))]
    gaps, outer = np.diff(knots), (knots[0], knots[-1])
    knots = knots[open_low : len(knots) - open_high]

    def up_to(highest: int, part: Expression) -> list[Expression]:
        return [_power(part, p) for p in range(1, highest + 1)]

    if len(gaps) and (gaps.sum() / gaps.min()) ** degree > _MOST_CANCELLATION:
        below = up_to(degree if open_low else 1, op("minimum", _less(x, knots[0]), 0.0))
        above = up_to(degree if open_high else 1, op("excess", _less(x, knots[-1])))
        within = [op("minimum", op("excess", _less(x, a)), b - a) for a, b in pairwise(knots)]
        return [1.0, *below, *above, *(power for part in within for power in up_to(degree, part))]
    powers = [1.0, *(up_to(degree, _less(x, knots[0] if knots else 0.0)) if open_low else [x])]
    for knot in knots:
        clamped = curve.kind == "clamped" and knot in outer
        lowest = 2 if clamped else max(degree + 1 - repeats[knot], 0)
        excess = op("excess", _less(x, knot))
        powers += [_power(excess, p) if p else op(">=", x, knot) for p in range(lowest, degree + 1)]
    return powers


def _less(x: Expression, constant: float) -> Expression:
    return op("-" if constant > 0 else "+", x, abs(constant)) if constant else x


def _power(x: Expression, exponent: int) -> Expression:
    return x if exponent == 1 else op("^", x, float(exponent))
