"""Chained equations with predictive mean matching. Every filled value is a donor's own.

Each incomplete column is regressed on the others, among the rows where it was observed. A gap
takes the value of a donor whose fitted mean is near the gap's mean under a posterior draw of the
coefficients (van Buuren and Groothuis-Oudshoorn, J Stat Softw 2011, 45:3). The outcome enters as
an indicator and a cumulative hazard (White and Royston, Stat Med 2009, 28:1982).

The first pass regresses each column only on those with fewer gaps (Raghunathan et al., Surv
Methodol 2001, 27:85). Random starting values would not do: two close measures that are missing
together would copy each other's noise for hundreds of cycles. If the gaps are nested, that pass is
already a draw from the right distribution.

Sampling weights and clusters enter as further predictors: see `_sampling_features`. Those, matching
several columns at once on their canonical variates, and `has_settled`, are our own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import scipy

from survweight.errors import FitError
from survweight.formula.values import Column, Factor, is_missing
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by
from survweight.numerics.linalg import independent_columns, weighted_gram

Donors: TypeAlias = dict[str, Integers]
"""For each incomplete column, the row that gives its value to each of its gaps."""

DONORS = 5

_MOST_MATCHED_DIMENSIONS = 3
_MOST_SITES = 30  # that get an indicator each
_SWAY, _SWAY_PVALUE = 0.02, 1e-3  # a share of a column's residual variance that matters
_RIDGE = 1e-5  # keeps a nearly collinear regression stable
_MOST_OFFERED = 2_000  # donors for new rows, which are searched once for each pattern of gaps
_DRIFT = 3.5  # standard errors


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


@dataclass(frozen=True)
class _Coding:
    """Turns a column into standardised numbers, or into indicators of the codes `used`."""

    used: Integers
    centre: Floats
    spread: Floats

    @classmethod
    def learn(cls, column: Column) -> "_Coding":
        if isinstance(column, Factor):
            shares = column.counts() / column.counts().sum()
            used = np.flatnonzero(shares)
            return cls(used, shares[used[1:]], np.sqrt(shares * (1 - shares))[used[1:]])
        values = column.reshape(len(column), -1)
        spread = np.nanstd(values, axis=0)
        return cls(np.arange(0), np.nanmean(values, axis=0), np.where(spread > 0, spread, np.inf))

    def known(self, column: Column) -> Flags:
        """Mark the rows whose values can predict others."""
        if isinstance(column, Factor):
            return np.isin(column.codes, self.used)
        return np.isfinite(column)

    def numbers(self, column: Column) -> Floats:
        if isinstance(column, Factor):
            return ((column.codes[:, None] == self.used[1:]) - self.centre) / self.spread
        values = (column.reshape(len(column), len(self.centre)) - self.centre) / self.spread
        return np.nan_to_num(values, posinf=0, neginf=0)


class ChainedEquations:
    """The imputation problem of some columns, given features of the outcome or none.

    The rows may have sampling `weights`, and codes from 0 of their `clusters`.

    Attributes
    ----------
    X
        The columns as numbers, then what stands for the sampling, the features, and ones.
    gaps
        The rows that each incomplete column lacks, from the column with fewest.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        features: Floats | None,
        weights: Floats | None = None,
        clusters: Integers | None = None,
    ) -> None:
        missing = {name: is_missing(column) for name, column in columns.items()}
        for name, rows in missing.items():
            if rows.all():
                raise FitError(f"{name} has no observed value to impute from. Leave it out.")
        self.columns = columns
        self._codings = {name: _Coding.learn(column) for name, column in columns.items()}
        blocks = [self._codings[name].numbers(column) for name, column in columns.items()]
        edges = np.cumsum([0, *(block.shape[1] for block in blocks)])
        self._places = {n: slice(*ends) for n, ends in zip(columns, pairwise(edges), strict=True)}
        outcome: Floats = np.empty((len(blocks[0]), 0))
        if features is not None and not np.isnan(features).all():
            outcome = _Coding.learn(features).numbers(features)
        pairs = zip(blocks, missing.values(), strict=True)
        incomplete = [(block, ~rows) for block, rows in pairs if rows.any()]
        sampling = _sampling_features(weights, clusters, outcome, incomplete)
        self.X = np.hstack([*blocks, sampling, outcome, np.ones((len(outcome), 1))])
        self._weights = None if weights is None else weights / weights.mean()
        self._sampling = slice(edges[-1], edges[-1] + sampling.shape[1])
        self._outcome = slice(self._sampling.stop, -1)
        by_count = sorted(missing, key=lambda name: missing[name].sum())
        self._observed = {name: ~missing[name] for name in by_count if missing[name].any()}
        self.gaps = {name: np.flatnonzero(~rows) for name, rows in self._observed.items()}

    @property
    def is_monotone(self) -> bool:
        """Whether each column's gaps lie within those of the next."""
        return not any((later & ~own).any() for own, later in pairwise(self._observed.values()))

    def _completed(self, donors: Donors) -> Floats:
        X = self.X.copy()
        for name, rows in donors.items():
            X[self.gaps[name], self._places[name]] = X[rows, self._places[name]]
        return X

    def _mask(self, names: list[str]) -> Flags:
        mask = np.zeros(self.X.shape[1], bool)
        for name in names:
            mask[self._places[name]] = True
        return mask

    def run(
        self, donors: Donors, passes: int, rng: np.random.Generator, nearest: int, watch: bool
    ) -> tuple[Donors, Floats]:
        """Continue from some donors, or start from none. Each gap draws from the `nearest`.

        If asked to `watch`, it also returns `_moments` after each pass.
        """
        X, donors, moments = self._completed(donors), dict(donors), []
        for _ in range(passes):
            for name, gaps in self.gaps.items():
                own, observed = self._places[name], self._observed[name]
                others = ~self._mask([name, *(n for n in self.gaps if n not in donors)])
                pool, gram = np.flatnonzero(observed), weighted_gram(X, observed.astype(float))
                fitted, drawn = _regress(gram, self._mask([name]), others, rng)
                offered = (X @ fitted)[pool]
                order = np.argsort(offered[:, 0])
                choices = rng.random((2, len(gaps)))
                chosen = _nearby(offered[order], (X @ drawn)[gaps], nearest, *choices)
                donors[name] = pool[order[chosen]]
                X[gaps, own] = X[donors[name], own]
            if watch:
                moments.append([self._moments(X, name) for name in self.gaps])
        return donors, np.array(moments)

    def swayed(self) -> list[str]:
        """Name the incomplete columns that the weights or clusters tell of, given all else."""
        X = self._completed(self.run({}, 1, np.random.default_rng(0), DONORS, watch=False)[0])
        sampling, names = np.zeros(X.shape[1], bool), []
        sampling[self._sampling] = True
        for name, observed in self._observed.items():
            gram, own = weighted_gram(X, observed.astype(float)), self._mask([name])
            (plain, fewer), (full, more) = (
                _residual(gram, own, ~own & used) for used in (~sampling, np.ones_like(sampling))
            )
            added, left = own.sum() * (more - fewer), own.sum() * (observed.sum() - more)
            if min(added, left, full) > 0 and plain - full > _SWAY * plain > 1e-9 * len(X):
                pvalue = scipy.special.fdtrc(added, left, (plain / full - 1) * left / added)
                names += [name] if pvalue < _SWAY_PVALUE else []
        return names

    def _moments(self, X: Floats, name: str) -> Floats:
        """Return the mean products of the filled values with each column of X, then their own.

        The first indicator of a factor stands for it.
        """
        rows, own = X[self.gaps[name]], self._places[name]
        values = rows[:, own.start] if own.stop > own.start else np.zeros(len(rows))
        return np.r_[values @ rows, values @ values] / len(rows)

    def statistics(self, name: str, moments: Floats) -> dict[str, Floats]:
        """Turn a column's `_moments`, along the last axis, into statistics of its filled values."""
        coding, mean = self._codings[name], moments[..., -2]
        centre, spread = (np.nan_to_num(np.r_[v, 0][0]) for v in (coding.centre, coding.spread))
        sd = np.sqrt(np.maximum(moments[..., -1] - mean**2, 0))
        found = {"mean": centre + spread * mean, "sd": spread * sd}
        features = self.X[self.gaps[name], self._outcome]
        if features.shape[1]:
            shared = moments[..., :-1][..., self._outcome] - mean[..., None] * features.mean(axis=0)
            features = features - features.mean(axis=0)
            inverse = np.linalg.pinv(features.T @ features / len(features), 1e-8)
            explained = np.maximum(np.sum(shared @ inverse * shared, axis=-1), 0)
            found["correlation"] = np.minimum(np.sqrt(explained) / np.maximum(sd, 1e-6), 1)
        return found

    def match_new(
        self,
        new: Mapping[str, Column],
        donors: Donors,
        rng: np.random.Generator,
        nearest: int,
        place: float,
    ) -> Integers:
        """Return, for each new row, one row of the completed data to take all its gaps from.

        The outcome plays no part, and nor does any other new row. Of the `nearest` donors, and
        of those tied with it, every row takes the one at `place`, from 0 to 1. Even places in
        the imputations thus cover the donors evenly.
        """
        X, names = self._completed(donors), list(new)
        weights = np.ones(len(X)) if self._weights is None else self._weights
        gram, seed = weighted_gram(X, weights), rng.integers(2**32)
        if self._weights is None:
            pool = rng.permutation(len(X))[:_MOST_OFFERED]
        else:  # new rows come from the population
            pool = rng.choice(len(X), _MOST_OFFERED, p=weights / len(X))
        X, known = X[pool], np.column_stack([self._codings[n].known(new[n]) for n in names])
        Z = np.ones((len(known), X.shape[1]))
        for name in names:
            Z[:, self._places[name]] = self._codings[name].numbers(new[name])
        chosen, lacking = np.zeros(len(Z), np.int64), np.flatnonzero(~known.all(axis=1))
        patterns, codes = np.unique(known[lacking], axis=0, return_inverse=True)
        for code, pattern in enumerate(patterns):
            rows = lacking[codes.ravel() == code]
            own = self._mask([name for name, has in zip(names, pattern, strict=True) if not has])
            others = self._mask(names) & ~own
            others[-1] = True
            fitted, drawn = _regress(gram, own, others, np.random.default_rng(seed))
            offered = X @ fitted
            order = np.lexsort([*X[:, own].T[:1], offered[:, 0].round(9)])
            found = _nearby(offered[order], Z[rows] @ drawn, nearest, place, place)
            chosen[rows] = pool[order[found]]
        return chosen

    def sources(self, name: str, donors: Donors) -> Integers:
        """Return the row from which every row takes its value of a column."""
        rows = np.arange(len(self.X))
        if name in donors:
            rows[self.gaps[name]] = donors[name]
        return rows


def _sampling_features(
    weights: Floats | None,
    clusters: Integers | None,
    outcome: Floats,
    incomplete: list[tuple[Floats, Flags]],
) -> Floats:
    """Return predictors that stand for how the rows were sampled.

    They are the weight, its log, and that times each feature of the `outcome`. A few clusters have
    an indicator each. With more, each `incomplete` column, given with its observed rows, has the
    best linear prediction from the other members of a row's cluster.
    """
    parts = [outcome[:, :0]]
    if weights is not None and np.ptp(weights):
        logs = np.log(np.maximum(weights, weights[weights > 0].min()))
        parts += [np.c_[weights, logs], (logs - logs.mean())[:, None] * outcome]
    if clusters is not None and clusters.max() < _MOST_SITES:
        parts.append(clusters[:, None] == np.arange(1, clusters.max() + 1))
    elif clusters is not None:
        count = clusters.max() + 1
        for values, observed in ((x, rows) for block, rows in incomplete for x in block.T):
            mates = sums_by(clusters, observed * 1.0, count)[clusters] - observed
            total = sums_by(clusters, values, count)[clusters] - values  # a gap holds 0, the mean
            alike = np.clip(values @ total / max(observed @ mates, 1), 0, 0.99)  # correlation
            parts.append((total * alike / (1 + (mates - 1) * alike))[:, None])
    features = np.hstack(parts)
    return _Coding.learn(features).numbers(features) if features.size else features


def _residual(gram: Floats, own: Flags, others: Flags) -> tuple[float, int]:
    """Return the residual sum of squares of some columns on others, and the rank of those."""
    kept = np.flatnonzero(others)[independent_columns(gram[np.ix_(others, others)], 1e-8)]
    shared = gram[np.ix_(kept, own)]
    explained = np.sum(shared * np.linalg.solve(gram[np.ix_(kept, kept)], shared))
    return float(gram.diagonal()[own].sum() - explained), len(kept)


def has_settled(moments: Floats, gaps: Floats) -> Flags:
    """Mark the columns that show no drift. `moments` is by chain, pass, column and moment.

    The last fifth of the passes is compared with the fifth before the middle, against the spread
    between the chains, and at least that of a mean of so many `gaps`. Chains need not mix: ones
    that stay apart because each started at a valid draw are sound.
    """
    chains, passes = moments.shape[:2]
    middle, width = passes // 2 + 1, passes // 5
    change = moments[:, -width:].mean(axis=(0, 1)) - moments[:, middle - width : middle].mean(
        (0, 1)
    )
    spread = np.maximum(moments[:, middle:].var(axis=0, ddof=1).mean(axis=0), 1 / gaps[:, None])
    return (np.abs(change) <= _DRIFT * np.sqrt(2 * spread / chains)).all(axis=1)


def _regress(gram: Floats, own: Flags, others: Flags, rng: np.random.Generator) -> Floats:
    """Return the coefficients that give what to match on: as fitted, then as drawn.

    `gram` is that of the rows to fit, and its last column is of ones.
    """
    if not own.any():  # a factor of one level
        return np.zeros((2, len(gram), 1))
    others = others.copy()
    others[others] = independent_columns(gram[np.ix_(others, others)], 1e-8)
    inner, rows = gram[np.ix_(others, others)], gram[-1, -1]
    root = np.linalg.inv(np.linalg.cholesky(inner + _RIDGE * np.diag(inner.diagonal()))).T
    projected, freedom = root.T @ gram[np.ix_(others, own)], max(rows - others.sum(), 1)
    # Turn several columns so that the residuals are white and the best predicted lead.
    spreads, axes = np.linalg.eigh((gram[np.ix_(own, own)] - projected.T @ projected) / freedom)
    projected = projected @ axes / np.sqrt(np.maximum(spreads, 1e-12))
    leading = np.linalg.svd(projected, full_matrices=False)[2][:_MOST_MATCHED_DIMENSIONS]
    projected = projected @ leading.T
    noise = rng.normal(size=projected.shape) * np.sqrt(freedom / rng.chisquare(freedom))
    coef = np.zeros((2, len(gram), projected.shape[1]))
    coef[:, others] = root @ projected, root @ (projected + noise)
    return coef / np.sqrt(1 + np.sum(projected**2, axis=0) / rows)


def _nearby(
    offered: Floats, wanted: Floats, nearest: int, rank: Floats | float, tie: Floats | float
) -> Integers:
    """Return a row of `offered`, which is sorted by its first column, for each of `wanted`.

    `rank` chooses among the `nearest` rows, and `tie` among rows equal to that. Both are in [0, 1).
    """
    nearest, line = min(nearest, len(offered)), offered[:, 0]
    pick = np.multiply(rank, nearest).astype(int)
    if offered.shape[1] > 1:
        found = scipy.spatial.KDTree(offered).query(wanted, np.arange(1, nearest + 1))[1]
        chosen = found[np.arange(len(wanted)), pick]
    else:  # the nearest are a run, which slides up while its next value is nearer than its first
        order = np.argsort(wanted[:, 0])
        midpoints = (line[: len(line) - nearest] + line[nearest:]) / 2
        chosen = np.empty(len(wanted), np.int64)
        chosen[order] = np.searchsorted(midpoints, wanted[order, 0])
        chosen += pick
    # With discrete predictors many donors share one mean, and all of them must get their turn.
    starts = np.r_[0, np.flatnonzero(np.diff(line) > 1e-9) + 1, len(line)]
    run = np.repeat(np.arange(len(starts) - 1), np.diff(starts))[chosen]
    return starts[run] + (tie * np.diff(starts)[run]).astype(int)
