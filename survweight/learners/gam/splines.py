"""Cubic regression splines: natural cubic splines, described by their values at the knots.

They are mgcv's ``bs = "cr"``. The roughness of a spline f is the integral of f''(x)^2.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from survweight.base.tags import saved
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import kernel

_REACH = 0.5


@saved("splines")
@dataclass(frozen=True)
class Splines:
    """Natural cubic splines on shared knots. Beyond the end knots they are straight.

    If they are `flat`, they go on so only as far as a `reach` below and above, and then stay level.
    """

    knots: Floats
    values: Floats  # one row per knot, one column per spline
    flat: bool = False
    reach: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        shaped = self.knots.ndim == 1 and self.values.ndim == 2
        if not (shaped and 2 <= len(self.knots) == len(self.values)):
            raise ValueError("A spline needs at least two knots, and a value at each.")

    @property
    def ends(self) -> tuple[float, float]:
        """Where they become level."""
        below, above = self.reach if self.flat else (np.inf, np.inf)
        return float(self.knots[0] - below), float(self.knots[-1] + above)

    def __call__(self, x: Floats) -> Floats:
        """Return one row for each x, and one column for each spline."""
        out = np.empty((len(x), self.values.shape[1]))
        self.fill(x, out, np.zeros(len(x), np.int64))
        return out

    def fill(self, x: Floats, out: Floats, starts: Integers) -> None:
        """Write the splines at ``x[i]`` into row i of `out`, from column ``starts[i]`` on."""
        _check_range(starts, out.shape[1] - self.values.shape[1])
        _fill(self._within(x), np.array(self.knots, float), self._pieces(), out, starts)

    def pick(self, x: Floats, chosen: Integers) -> Floats:
        """Return spline number ``chosen[i]`` at ``x[i]``."""
        _check_range(chosen, self.values.shape[1] - 1)
        return _pick(self._within(x), np.array(self.knots, float), self._pieces(), chosen)

    def _within(self, x: Floats) -> Floats:
        return np.asarray(x, float).clip(*self.ends)

    def _pieces(self) -> Floats:
        """Return the cubic of each interval about its left knot, with a line at either end."""
        gaps = np.diff(self.knots)[:, None]
        slopes = np.diff(self.values, axis=0) / gaps
        second = np.zeros(self.values.shape)
        if len(self.knots) > 2:
            second[1:-1] = np.linalg.solve(_overlaps(gaps[:, 0]), np.diff(slopes, axis=0))
        pieces = np.zeros((len(self.knots) + 1, 4, self.values.shape[1]))
        pieces[1:, 0] = self.values
        pieces[1:-1, 1] = slopes - gaps * (2 * second[:-1] + second[1:]) / 6
        pieces[1:-1, 2] = second[:-1] / 2
        pieces[1:-1, 3] = np.diff(second, axis=0) / (6 * gaps)
        pieces[0, :2] = pieces[1, :2]
        pieces[-1, 1] = slopes[-1] + gaps[-1] * second[-2] / 6
        return pieces


_NO_CURVE = Splines(np.array([0.0, 1.0]), np.zeros((2, 1)))


def penalised_basis(x: Floats, size: int) -> tuple[Splines, Floats]:
    """Return the basis of a smooth of `x`, and the roughness of each of its splines.

    The span, knots and penalty are those of mgcv's ``s(x, bs = "cr", k = size)``, in coordinates
    where the penalty is diagonal. The first spline is a straight line, of roughness 0. Each
    averages 0 over `x`. Few distinct values give a smaller basis.
    """
    distinct, counts = np.unique(x, return_counts=True)
    if len(distinct) == 1:
        return _NO_CURVE, np.zeros(1)
    knots = _knots(distinct, size)
    size = len(knots)
    unit_knots = (knots - knots[0]) / (knots[-1] - knots[0])
    cardinal = Splines(knots, np.eye(size))(distinct)
    values, roughness = unit_knots[:, None], np.zeros(1)
    if size > 2:
        waves, wave_roughness = _waves(unit_knots, 1.0)
        # mgcv's scaling, so that a smoothing parameter means the same here as there.
        penalty_norm = np.linalg.norm(waves * wave_roughness @ waves.T, 1)
        scale = np.linalg.norm(cardinal, np.inf) ** 2 / penalty_norm
        values, roughness = np.column_stack([values, waves]), np.append(0, scale * wave_roughness)
    return Splines(knots, values - counts @ cardinal @ values / len(x)), roughness


def guarded_basis(x: Floats, size: int, tail: float) -> tuple[Splines, Floats]:
    """Return a basis that a few extreme values cannot bend, and the roughness of each spline.

    Its knots leave out a share `tail` of the values at each end. It runs straight on for half a
    knot's distance from the median, and is then flat. Between each pair of knots f''^2 is weighted
    by their squared distance, so the curve is stiffest where values are sparse. Over `x`, each
    spline has mean 0 and variance 1. The first is the line; the others' 1 / roughness sums to 1, so
    that under a smoothing parameter sp they add 1 / sp to the variance of the log odds.
    """
    x = np.sort(x)
    inner, median = _distinct(x.clip(*_inner_range(x, tail)))[0], x[len(x) // 2]
    if len(inner) == 1:
        return _NO_CURVE, np.zeros(1)
    knots = _knots(inner, size)
    reach = float(_REACH * (median - knots[0])), float(_REACH * (knots[-1] - median))
    unit_knots = (knots - knots[0]) / (knots[-1] - knots[0])
    values, roughness = unit_knots[:, None], np.zeros(1)
    if len(knots) > 2:
        waves, wave_roughness = _waves(unit_knots, np.diff(unit_knots) ** 2)
        values, roughness = np.column_stack([values, waves]), np.append(0, wave_roughness)
    distinct, counts = _distinct(x)
    columns, shares = Splines(knots, values, True, reach)(distinct), counts / len(x)
    mean = shares @ columns
    variance = shares @ (columns - mean) ** 2
    roughness /= variance
    roughness *= np.sum(1 / roughness[1:])
    return Splines(knots, (values - mean) / np.sqrt(variance), True, reach), roughness


def _inner_range(x: Floats, tail: float) -> tuple[float, float]:
    """Return the ends of some sorted values, once each `tail` is left out.

    Ties at the median shorten the tails, so a variable that is mostly 0 keeps its other values.
    """
    median = x[len(x) // 2]
    sides = np.array([x.searchsorted(median), len(x) - x.searchsorted(median, "right")])
    below, above = np.minimum(np.ceil(2 * tail * sides).astype(int), sides // 2)
    return x[below], x[-1 - above]


def _distinct(x: Floats) -> tuple[Floats, Integers]:
    """Return the distinct values among sorted ones, and their counts."""
    edges = np.flatnonzero(np.r_[True, x[1:] != x[:-1], True])
    return x[edges[:-1]], np.diff(edges)


def _knots(distinct: Floats, size: int) -> Floats:
    """Return up to `size` evenly spaced quantiles of some sorted values."""
    places = np.linspace(0, len(distinct) - 1, min(size, len(distinct)))
    return np.interp(places, np.arange(len(distinct)), distinct)


def _waves(knots: Floats, stiffness: Floats | float) -> tuple[Floats, Floats]:
    """Return the penalty's eigenvectors, smoothest first, and their positive eigenvalues.

    The penalty integrates `stiffness` times f''^2, with one stiffness for each interval.
    Integrating second derivatives keeps the smoothest waves accurate where an outlier makes the
    knots very uneven. Decomposing the penalty itself would lose them to rounding.
    """
    gaps = np.diff(knots)
    root = np.linalg.solve(np.linalg.cholesky(_overlaps(gaps * stiffness)), _overlaps(gaps)).T
    ramps = np.maximum(knots[:, None] - knots[1:-1], 0)
    curved = scipy.linalg.null_space(np.vander(knots, 2).T)
    vectors, singular, _ = np.linalg.svd(curved.T @ ramps @ root)
    waves = curved @ vectors
    signs = np.where(waves[0] < 0, -1, 1)  # LAPACK builds differ in their choice
    return waves * signs, np.maximum(singular, 1e-15 * singular[0]) ** -2


def _overlaps(gaps: Floats) -> Floats:
    """Return B such that the integral of f''^2 is d' B d, for f'' = d at the inner knots."""
    beside = np.diag(gaps[1:-1] / 6, 1)
    return np.diag((gaps[:-1] + gaps[1:]) / 3) + beside + beside.T


def _check_range(positions: Integers, last: int) -> None:
    """Guard the kernels, which do not check their indices."""
    if positions.min(initial=0) < 0 or positions.max(initial=0) > last:
        raise ValueError("A level number is outside the levels of the smooth.")


@kernel
def _piece(x: float, knots: Floats) -> int:
    """Return the number of `knots` up to x, which is its row of `Splines._pieces`."""
    piece = 0
    for j in range(len(knots)):  # knots are few, and counting has no branch to mispredict
        piece += knots[j] <= x
    return piece


@kernel
def _fill(x: Floats, knots: Floats, pieces: Floats, out: Floats, starts: Integers) -> None:
    """Do the work of `Splines.fill`. `pieces` is indexed by interval, power and spline."""
    for i in range(len(x)):
        k = _piece(x[i], knots)
        t, row = x[i] - knots[max(k - 1, 0)], out[i, starts[i] :]
        for j in range(pieces.shape[2]):
            upper = pieces[k, 2, j] + t * pieces[k, 3, j]
            row[j] = pieces[k, 0, j] + t * (pieces[k, 1, j] + t * upper)


@kernel
def _pick(x: Floats, knots: Floats, pieces: Floats, chosen: Integers) -> Floats:
    """Do the work of `Splines.pick`, with `pieces` as in `_fill`."""
    out = np.empty(len(x))
    for i in range(len(x)):
        k, j = _piece(x[i], knots), chosen[i]
        t = x[i] - knots[max(k - 1, 0)]
        upper = pieces[k, 2, j] + t * pieces[k, 3, j]
        out[i] = pieces[k, 0, j] + t * (pieces[k, 1, j] + t * upper)
    return out
