"""The three metrics, each a linear map under which it is Euclidean.

With z the standardised predictors, S their covariance and c their covariance with y, a row lies at

    z                            Euclidean
    S^(-1/2) z                   Mahalanobis
    z' (S + ridge I)^(-1) c      supervised, with S and c weighted

The last is the canonical direction against the outcome. Two additions to it are our own. The ridge
maximises the marginal likelihood. And as no direction can order a U-shaped risk, |z_j| joins the
coordinates if the regression's slopes on the two sides of z_j = 0 clearly have opposite signs.
"""

import numpy as np
import scipy

from survweight.base.parallel import row_blocks
from survweight.learners.coordinates import BEND, Coordinates
from survweight.numerics.arrays import Floats, Integers

MOST_INDICATORS = 16

_BLOCK_ENTRIES = 2**19
_NEGLIGIBLE_VARIANCE = 1e-10  # relative to the largest
_MOST_BENDS = 200  # to be tried; with more numbers than this, none is
_CLEAR_SLOPE = 3.0  # standard errors
_RIDGES = 10.0 ** np.arange(-5, 1.01, 0.25)


def place(coordinates: Coordinates, projection: Floats | None, X: Floats) -> Floats:
    """Return the standardised points, times `projection` if there is one."""
    if projection is None:
        return coordinates.points(X)
    numbers, indicators = _split(coordinates)
    points = np.empty((len(X), projection.shape[1]))
    effects = projection / coordinates.scale[:, None]
    for rows in row_blocks(len(X), _BLOCK_ENTRIES // max(X.shape[1], projection.shape[1])):
        points[rows] = _centred(coordinates, numbers, X[rows]) @ effects[numbers]
        for column, block in indicators.items():  # a look-up, in place of a column for each level
            table = effects[block] - coordinates.centre[block] @ effects[block]
            points[rows] += table.take(X[rows, column].astype(np.intp), axis=0)
    return points


def without_large_factors(coordinates: Coordinates) -> tuple[Coordinates, tuple[float, ...]]:
    """Swap each large factor's indicators for its level number, as one of the last coordinates.

    Also return the squared distance between any two levels of each, which is all that their
    indicators would have told the Euclidean metric.
    """
    large = np.bincount(coordinates.source)[coordinates.source] > MOST_INDICATORS
    firsts = np.flatnonzero(large & (coordinates.level == 0))
    added = (0, len(firsts))
    narrow = Coordinates(
        np.append(coordinates.source[~large], coordinates.source[firsts]),
        np.pad(coordinates.level[~large], added, constant_values=-1),
        np.pad(coordinates.centre[~large], added),
        np.pad(coordinates.scale[~large], added, constant_values=1),
    )
    return narrow, tuple((2 / coordinates.scale[firsts] ** 2).tolist())


def with_bends(coordinates: Coordinates, X: Floats) -> Coordinates:
    """Append a bend for each number that has more than two values in a spread of the rows."""
    numbers, some = _split(coordinates)[0], X[:: len(X) // 1_000 + 1]
    numbers = numbers[
        np.flatnonzero([len(set(some[:, j])) > 2 for j in coordinates.source[numbers]])
    ]
    if len(numbers) > _MOST_BENDS:
        return coordinates
    size = len(coordinates.source)
    bent = coordinates.take(np.append(np.arange(size), numbers))
    bent.level[size:] = BEND
    return bent


def worth_keeping(coordinates: Coordinates, moments: Floats, effective_rows: float) -> Integers:
    """Return the coordinates other than bends, and the bends at which the risk clearly turns."""
    bends, kept = np.flatnonzero(coordinates.level == BEND), coordinates.level != BEND
    if len(bends) and effective_rows > 2 * len(kept):
        lines = np.searchsorted(coordinates.source[kept], coordinates.source[bends])
        covariance = _covariance(moments)
        inverse = np.linalg.inv(covariance[:-1, :-1] + _RIDGES[0] * np.eye(len(kept)))
        coef = inverse @ covariance[-1, :-1]
        noise = max(covariance[-1, -1] - coef @ covariance[-1, :-1], 1e-12)
        side = np.array([[-1], [1]])
        outwards = coef[bends] + side * coef[lines]
        spread = inverse[bends, bends] + inverse[lines, lines] + 2 * side * inverse[bends, lines]
        t = outwards / np.sqrt(spread * noise / (effective_rows - len(kept)))
        kept[bends] = (t.min(axis=0) > _CLEAR_SLOPE) | (t.max(axis=0) < -_CLEAR_SLOPE)
    return np.flatnonzero(kept)


def whitening(coordinates: Coordinates, X: Floats) -> Floats:
    """Return the map that gives Mahalanobis distances, leaving out collinear directions."""
    moments = outcome_moments(coordinates, X, np.zeros(len(X)), np.ones(len(X)), np.arange(len(X)))
    variances, axes = np.linalg.eigh(_covariance(moments)[:-1, :-1])
    kept = variances > _NEGLIGIBLE_VARIANCE * max(variances[-1], 1.0)
    return axes[:, kept] / np.sqrt(variances[kept]) if kept.any() else np.zeros((len(axes), 1))


def outcome_moments(
    coordinates: Coordinates, X: Floats, y: Floats, w: Floats, rows: Integers
) -> Floats:
    """Return the weighted cross-products of (1, coordinates, y) over `rows`.

    Indicators are left uncentred, which keeps them sparse and changes no covariance.
    """
    numbers, indicators = _split(coordinates)
    size = len(coordinates.source) + 2
    dense_at = np.r_[0, 1 + numbers, size - 1]
    moments = np.zeros((size, size))
    for part in row_blocks(len(rows), _BLOCK_ENTRIES // X.shape[1]):
        block = X.take(rows[part], axis=0)
        weights, outcomes = w.take(rows[part]), y.take(rows[part])
        dense = np.column_stack(
            [np.ones(len(block)), _centred(coordinates, numbers, block), outcomes]
        )
        weighted = np.ascontiguousarray(dense.T) * weights
        moments[np.ix_(dense_at, dense_at)] += weighted @ dense
        factors = [
            (slice(at.start + 1, at.stop + 1), block[:, column].astype(np.intp), at.stop - at.start)
            for column, at in indicators.items()
        ]
        for at, codes, levels in factors:
            totals = np.array([np.bincount(codes, values, levels) for values in weighted])
            moments[dense_at, at] += totals
            moments[at, dense_at] += totals.T
            for other_at, other_codes, other_levels in factors:
                cells = np.bincount(
                    codes * other_levels + other_codes, weights, levels * other_levels
                )
                moments[at, other_at] += cells.reshape(levels, other_levels)
    scale = np.r_[1, coordinates.scale, 1]
    return moments / np.outer(scale, scale)


def choose_ridge(moments: Floats, effective_rows: float) -> float:
    """Return the penalty of greatest marginal likelihood for the regression of y on the points."""
    covariance = _covariance(moments)
    variances, axes = np.linalg.eigh(covariance[:-1, :-1])
    variances = np.maximum(variances, 0)
    explained = (covariance[-1, :-1] @ axes) ** 2 / (variances + _RIDGES[:, None])
    residual = np.maximum(covariance[-1, -1] - explained.sum(axis=1), 1e-12)
    complexity = np.log1p(variances / _RIDGES[:, None]).sum(axis=1)
    return float(_RIDGES[np.argmin(effective_rows * np.log(residual) + complexity)])


def canonical_direction(moments: Floats, ridge: float) -> Floats:
    """Return the combination of coordinates most correlated with y, scaled to variance 1."""
    direction = np.zeros(len(moments) - 2)
    if moments[0, 0] > 0:
        covariance = _covariance(moments)
        among = covariance[:-1, :-1]
        penalised = among + max(ridge, _NEGLIGIBLE_VARIANCE) * np.eye(len(among))
        solution = scipy.linalg.lu_solve(scipy.linalg.lu_factor(penalised), covariance[-1, :-1])
        variance = solution @ among @ solution
        if variance > 1e-24:  # otherwise only rounding error relates the predictors to y
            direction = solution / np.sqrt(variance)
    return direction


def _covariance(moments: Floats) -> Floats:
    means = moments[0, 1:] / moments[0, 0]
    return moments[1:, 1:] / moments[0, 0] - np.outer(means, means)


def _split(coordinates: Coordinates) -> tuple[Integers, dict[int, slice]]:
    """Return which coordinates are numbers, and the run of indicators of each factor's column."""
    starts = np.flatnonzero(coordinates.level == 0)
    sizes = np.bincount(coordinates.source)
    runs = {
        int(column): slice(start, start + sizes[column])
        for start, column in zip(starts, coordinates.source[starts], strict=True)
    }
    return np.flatnonzero(coordinates.level < 0), runs


def _centred(coordinates: Coordinates, numbers: Integers, X: Floats) -> Floats:
    values = X[:, coordinates.source[numbers]] - coordinates.centre[numbers]
    bends = values[:, np.count_nonzero(coordinates.level == -1) :]  # they come last
    np.abs(bends, out=bends)
    return values
