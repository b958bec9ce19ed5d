"""Chained equations with predictive mean matching. Every filled value is a donor's own."""

from collections.abc import Mapping

import numpy as np
import scipy

from survweight.formula.values import Column, Factor, is_missing
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.linalg import independent_columns, weighted_gram

_MOST_MATCHED_DIMENSIONS = 3
_RIDGE = 1e-5  # keeps a nearly collinear regression stable


def outcome_features(time: Floats | None, status: Integers) -> Floats:
    """Return an indicator of each status, and its Nelson-Aalen hazard at each subject's time."""
    indicators = (status[:, None] == np.unique(status[status >= 0])).astype(float)
    indicators[status < 0] = np.nan
    if time is None:
        return indicators
    known = ~np.isnan(time) & (status >= 0)
    _, rank, leaving = np.unique(time[known], return_inverse=True, return_counts=True)
    at_risk = np.cumsum(leaving[::-1])[::-1]
    hazards = np.full(indicators.shape, np.nan)
    for j in range(indicators.shape[1]):
        hazards[known, j] = np.cumsum(np.bincount(rank, indicators[known, j]) / at_risk)[rank]
    return np.hstack([indicators, hazards])


def _numeric(column: Column) -> Floats:
    """Return standardised numbers or indicators, with 0, the mean, where a value is missing."""
    if isinstance(column, Factor):
        used = np.flatnonzero(np.bincount(column.codes + 1)[1:])
        values = np.where(column.codes[:, None] < 0, np.nan, column.codes[:, None] == used[1:])
    else:
        values = column.reshape(len(column), -1)
    if np.isnan(values).all():
        return values[:, :0]
    spread = np.nanstd(values, axis=0)
    values = (values - np.nanmean(values, axis=0)) / np.where(spread > 0, spread, np.inf)
    return np.nan_to_num(values)


class ChainedEquations:
    """The imputation problem. Only the rows that `teach` fit regressions and give values."""

    def __init__(self, columns: Mapping[str, Column], given: Floats | None, teach: Flags) -> None:
        blocks = {name: _numeric(column) for name, column in columns.items()}
        fixed = [np.ones((len(teach), 1)), *([] if given is None else [_numeric(given)])]
        self.X = np.hstack([*blocks.values(), *fixed])
        stops = np.cumsum([block.shape[1] for block in blocks.values()])
        self.targets = {}
        for (name, block), stop in zip(blocks.items(), stops, strict=True):
            missing = is_missing(columns[name])
            if missing.any():
                own = slice(stop - block.shape[1], stop)
                self.targets[name] = (own, np.flatnonzero(missing), teach & ~missing)

    def draw(self, rng: np.random.Generator, iterations: int, donors: int) -> dict[str, Integers]:
        """Return, for each incomplete column, the row from which every row takes its value."""
        X = self.X.copy()
        source: dict[str, Integers] = {}
        for name, (own, gaps, observed) in self.targets.items():
            source[name] = np.arange(len(X))
            source[name][gaps] = rng.choice(np.flatnonzero(observed), len(gaps))
            X[gaps, own] = X[source[name][gaps], own]
        for _ in range(iterations if len(self.targets) > 1 else 1):
            for name, (own, gaps, observed) in self.targets.items():
                if own.stop > own.start:
                    source[name][gaps] = _match(X, own, gaps, observed, rng, donors)
                    X[gaps, own] = X[source[name][gaps], own]
        return source


def _match(
    X: Floats, own: slice, gaps: Integers, observed: Flags, rng: np.random.Generator, donors: int
) -> Integers:
    """Pick a donor for each gap: donors by their fitted means, gaps by a posterior draw's."""
    pool = np.flatnonzero(observed)
    gram = weighted_gram(X, observed.astype(float))
    others = np.ones(len(gram), bool)
    others[own] = False
    others[others] = independent_columns(gram[np.ix_(others, others)], 1e-8)
    inner = gram[np.ix_(others, others)]
    root = np.linalg.inv(np.linalg.cholesky(inner + _RIDGE * np.diag(inner.diagonal()))).T
    projected = root.T @ gram[others, own]
    # Turn a factor's indicators so that the residuals are white and the best predicted lead.
    residual = gram[own, own] - projected.T @ projected
    spreads, axes = np.linalg.eigh(residual / max(len(pool) - others.sum(), 1))
    projected = projected @ axes / np.sqrt(np.maximum(spreads, 1e-12))
    leading = np.linalg.svd(projected, full_matrices=False)[2][:_MOST_MATCHED_DIMENSIONS]
    projected = projected @ leading.T
    freedom = max(len(pool) - others.sum(), 1)
    noise = rng.normal(size=projected.shape) * np.sqrt(freedom / rng.chisquare(freedom))

    coef = np.zeros((len(gram), 2, projected.shape[1]))
    coef[others, 0], coef[others, 1] = root @ projected, root @ (projected + noise)
    means = (X @ coef.reshape(len(gram), -1)).reshape(len(X), 2, -1)
    order = np.argsort(means[pool, 0, 0])
    return pool[order[_nearby(means[pool[order], 0], means[gaps, 1], rng, donors)]]


def _nearby(offered: Floats, wanted: Floats, rng: np.random.Generator, donors: int) -> Integers:
    """Return one of the nearest rows of `offered`, sorted by first column, for each of `wanted`."""
    donors = min(donors, len(offered))
    pick, line = rng.integers(donors, size=len(wanted)), offered[:, 0]
    if offered.shape[1] > 1:
        nearest = scipy.spatial.KDTree(offered).query(wanted, np.arange(1, donors + 1))[1]
        chosen = nearest[np.arange(len(wanted)), pick]
    else:  # the nearest are a run, which slides up while its next value is nearer than its first
        order = np.argsort(wanted[:, 0])
        midpoints = (line[: len(line) - donors] + line[donors:]) / 2
        chosen = np.empty(len(wanted), np.int64)
        chosen[order] = np.searchsorted(midpoints, wanted[order, 0])
        chosen += pick
    # With discrete predictors many donors share one mean, and all of them must get their turn.
    starts = np.r_[0, np.flatnonzero(np.diff(line) > 1e-9 * np.ptp(line)) + 1, len(line)]
    run = np.repeat(np.arange(len(starts) - 1), np.diff(starts))[chosen]
    return rng.integers(starts[run], starts[run + 1])
