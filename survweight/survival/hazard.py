"""An estimated hazard of one kind of failure, and each subject's influence through it.

With case weights s, relative hazards e = exp(x'b) and d failures at a step, the baseline jumps by
d / (sum of s e at risk) (Breslow, J R Stat Soc B 1972, 34:216). Subject i's martingale
increment there is dM_i = 1(i fails) - 1(i at risk) e_i jump.

Let a quantity T have derivative a with respect to the log of each jump, and g with respect to b.
With m the mean of x over a risk set and I the information, its derivative by log s_i is

    s_i [ sum over steps of (a / d - m'E) dM_i  +  M_i x_i'E ],    E = inverse(I) (g - sum of a m)

(Reid and Crepeau, Biometrika 1985, 72:1). Kaplan-Meier is the case with no x.

Those sums need a table with a row for each step. To bound its size, neighbouring steps can be
merged into periods, within which a / d and m are taken as constant. That shortcut is our own.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel, vector_kernel
from survweight.numerics.linalg import block_sums, cross_products, solve_symmetric
from survweight.numerics.sparse import Matrix, Sparse, from_entries, is_sparse, scaled_rows
from survweight.survival.factored import Factored
from survweight.survival.timeline import Timeline, running_sums

_MOST_STEPS = 1 << 13  # in a stratum; beyond it they are merged
_MOST_PERIODS = 1 << 11  # which moves a standard error by a few parts in 1e9
_SPARSE_PERIODS = 256  # beside a many-level factor, when a table has very many columns
NEARLY_ONE = 1 - 1e-16


@dataclass(frozen=True, eq=False)
class Periods:
    """Runs of neighbouring steps.

    Attributes
    ----------
    first_steps
        The first step of each period, then the number of steps.
    starts
        The first period of each stratum, then the number of periods.
    """

    first_steps: Integers
    starts: Integers

    @classmethod
    def along(cls, line: Timeline, most: int | None = None) -> "Periods":
        """Give each stratum's opening step a period, and its other steps at most `most`."""
        sizes = np.diff(line.starts)
        if sizes.max() <= (most or _MOST_STEPS):
            return cls(np.arange(len(line.time) + 1), line.starts)
        stride = -(-sizes // (most or _MOST_PERIODS))
        starts = np.r_[0, np.cumsum(1 - (1 - sizes) // stride)]
        stratum = np.repeat(np.arange(len(sizes)), np.diff(starts))
        place = np.arange(starts[-1]) - starts[stratum]
        first = line.starts[stratum] + np.maximum(1 + (place - 1) * stride[stratum], 0)
        return cls(np.r_[first, len(line.time)], starts)

    @property
    def are_steps(self) -> bool:
        """Whether nothing is merged."""
        return bool(self.starts[-1] == self.first_steps[-1])

    @cached_property
    def of_step(self) -> Integers:
        """The period of each step."""
        return np.repeat(np.arange(self.starts[-1], dtype=np.int32), np.diff(self.first_steps))

    def sums(self, by_step: Floats) -> Floats:
        """Add up a value within each period."""
        return by_step if self.are_steps else np.add.reduceat(by_step, self.first_steps[:-1])


@dataclass(frozen=True, eq=False)
class Hazard:
    """The hazard of the rows marked `failed`.

    Attributes
    ----------
    weights, relative
        Each row's case weight and relative hazard.
    failures, jump
        At each step, the sum of the failures' weights, and the baseline hazard.
    X, coef, information
        Of a Cox model, the information including any penalty. Kaplan-Meier has no columns.
    """

    timeline: Timeline
    periods: Periods
    failed: Flags
    weights: Floats
    relative: Floats
    failures: Floats
    jump: Floats
    X: Floats
    coef: Floats = field(default_factory=lambda: np.zeros(0))
    information: Floats = field(default_factory=lambda: np.zeros((0, 0)))

    @classmethod
    def kaplan_meier(
        cls, line: Timeline, failed: Flags, weights: Floats | None, most_periods: int | None = None
    ) -> "Hazard":
        """Estimate one curve for each stratum."""
        ones, no_columns = np.broadcast_to(1.0, len(failed)), np.empty((len(failed), 0))
        weights = ones if weights is None else weights
        failures = line.leaving(weights * failed)
        jump = _jump(failures, line.at_risk(weights))
        periods = Periods.along(line, most_periods)
        return cls(line, periods, failed, weights, ones, failures, jump, no_columns)

    def given(self, X: Floats, coef: Floats, relative: Floats) -> "Hazard":
        """Return Breslow's estimate for the same failures, given relative hazards."""
        jump = _jump(self.failures, self.timeline.at_risk(self.weights * relative))
        return replace(self, relative=relative, jump=jump, X=X, coef=coef)

    def for_columns(self, Z: Matrix) -> "Hazard":
        """Return it with periods few enough for tables as wide as Z."""
        if not is_sparse(Z):
            return self
        return replace(self, periods=Periods.along(self.timeline, _SPARSE_PERIODS))

    @property
    def is_cox(self) -> bool:
        """Whether it has covariates."""
        return self.X.shape[1] > 0

    @property
    def drop(self) -> Floats:
        """The fall in the log of the baseline survival curve at each step."""
        return self.jump if self.is_cox else -np.log1p(-np.minimum(self.jump, NEARLY_ONE))

    @cached_property
    def total_drop(self) -> Floats:
        """Minus the log of the baseline survival curve, just after each step."""
        return self.timeline.cumulative(self.drop)

    @cached_property
    def _total_jump(self) -> Floats:
        return self.total_drop if self.is_cox else self.timeline.cumulative(self.jump)

    def expected(self, rows: slice = slice(None)) -> Floats:
        """Return some rows' cumulative hazards over their time at risk."""
        return self._total_jump.take(self.timeline.step[rows]) * self.relative[rows]

    @cached_property
    def period_failures(self) -> Floats:
        """The sum of the failures' weights in each period."""
        return self.periods.sums(self.failures)

    @cached_property
    def period_slopes(self) -> Floats:
        """By period, the derivative of `drop` with respect to the log of `jump`."""
        jump = self.jump
        return self.periods.sums(jump if self.is_cox else jump / (1 - jump.clip(0, NEARLY_ONE)))

    @cached_property
    def _period_jumps(self) -> Floats:
        return self.periods.sums(self.jump)

    @cached_property
    def _share(self) -> Floats:
        """The share of its period's hazard that has passed by the end of each step."""
        return _shares_passed(self.jump.copy(), self.periods.first_steps)

    def at_risk_sums(self, Z: Matrix, factor: Floats, step: Integers) -> Floats:
        """Sum ``factor[i] * Z[i]`` over each period's risk set, for rows that leave at `step`."""
        return running_sums(self._all_leavers(Z, factor, step), self.periods.starts, backward=True)

    def _all_leavers(self, Z: Matrix, factor: Floats, step: Integers) -> Floats:
        def terms(rows: slice, block: Matrix) -> tuple[Floats]:
            return (self.leavers(block, factor[rows], step[rows]),)

        return block_sums(Z, terms, len(self.period_failures))[0]

    def leavers(self, Z: Matrix, factor: Floats, step: Integers) -> Floats:
        """Return the table by period whose backward running sums are `at_risk_sums`."""
        if is_sparse(Z):
            return cross_products(self._leavers(factor, step), np.ones(len(step)), Z)
        kept, given = np.zeros((2, self.periods.starts[-1], Z.shape[1]))
        _add_leavers(kept, given, *self._places(step), Z, factor)
        kept[:-1] += given[1:]
        return kept

    def _places(self, step: Integers) -> tuple[Integers, Floats]:
        return _look_up(step, self.periods.of_step, self._share)

    def _leavers(self, factor: Floats, step: Integers) -> Sparse:
        """Return a matrix of rows by periods that shares out `factor` as `_add_leavers` does."""
        own, part = self.periods.of_step[step, None], self._share[step, None]
        shares = [(own - (part < 1), (1 - part) * factor[:, None]), (own, part * factor[:, None])]
        return from_entries(shares, self.periods.starts[-1])

    @cached_property
    def means(self) -> Floats:
        """The mean of X over each period's risk set, or 0 in a period without failures."""
        mass = self.weights * self.relative
        return self.means_from(self._all_leavers(self.X, mass, self.timeline.step))

    def means_from(self, leavers: Floats) -> Floats:
        """Return `means`, given the `leavers` of X, which are overwritten."""
        sums = running_sums(leavers, self.periods.starts, backward=True)
        sums *= self._per_failure(self._period_jumps)[:, None]
        return sums

    def _per_failure(self, by_period: Floats | float) -> Floats:
        failures = self.period_failures
        return np.divide(by_period, failures, out=np.zeros(len(failures)), where=failures > 0)

    def influence(self, by_log_jump: Floats, by_coef: Floats | None = None) -> "Influence":
        """Return the influence on some quantities, one in each column, given their derivatives.

        `by_log_jump` has a row for each period, and is overwritten. `by_coef` has one for each
        coefficient, and holds the baseline fixed.
        """
        effect = None
        if self.is_cox and by_coef is not None:
            effect = solve_symmetric(self.information, by_coef - self.means.T @ by_log_jump)
        by_log_jump *= self._per_failure(1.0)[:, None]
        return self._integral(by_log_jump, effect)

    def score_residuals(self) -> "Influence":
        """Return each row's influence on the score of the partial likelihood."""
        return self._integral(np.zeros(self.means.shape), np.eye(self.X.shape[1]))

    def _integral(self, on_failure: Floats, effect: Floats | None) -> "Influence":
        if effect is not None:
            on_failure -= self.means @ effect
        compensator = running_sums(on_failure * self._period_jumps[:, None], self.periods.starts)
        return Influence(self, on_failure, compensator, effect)

    def _residuals(self, rows: slice = slice(None)) -> Floats:
        """Return some rows' s M."""
        return self.weights[rows] * (self.failed[rows] - self.expected(rows))


@dataclass(frozen=True, eq=False)
class Influence:
    """The formula at the head of this module, as tables that give any block of rows.

    Attributes
    ----------
    on_failure, compensator
        By period: a / d - m'E, and its cumulative sum weighted by the jumps.
    effect
        For a Cox model, E.
    """

    hazard: Hazard
    on_failure: Floats
    compensator: Floats
    effect: Floats | None

    def add_to(self, out: Floats, rows: slice) -> None:
        """Add the influences of some rows to `out`, which has a row for each."""
        hazard = self.hazard
        own = hazard.failed[rows], hazard.weights[rows], hazard.relative[rows]
        places = hazard._places(hazard.timeline.step[rows])
        _add_martingale(out, *own, *places, self.on_failure, self.compensator)
        if self.effect is not None:
            out += (hazard.X[rows] @ self.effect) * hazard._residuals(rows)[:, None]

    def factored(self) -> Factored:
        """Return the influences of all rows, without multiplying out the tables."""
        hazard, step = self.hazard, self.hazard.timeline.step
        observed = hazard.periods.of_step[step, None], (hazard.weights * hazard.failed)[:, None]
        products = [
            (from_entries([observed], len(self.on_failure)), self.on_failure),
            (hazard._leavers(-hazard.weights * hazard.relative, step), self.compensator),
        ]
        if self.effect is not None:
            products.append((scaled_rows(hazard.X[:], hazard._residuals()), self.effect))
        return Factored.of(*products)


def _jump(failures: Floats, at_risk: Floats) -> Floats:
    return np.divide(failures, np.maximum(at_risk, 1e-300, out=at_risk), out=at_risk)


@kernel
def _shares_passed(jump: Floats, first_steps: Integers) -> Floats:
    """Replace each step's `jump` by `Hazard._share`, which is 1 in a period without hazard."""
    for period in range(len(first_steps) - 1):
        first, stop, passed = first_steps[period], first_steps[period + 1], 0.0
        for step in range(first, stop):
            passed += jump[step]
            jump[step] = passed
        for step in range(first, stop):
            jump[step] = jump[step] / passed if passed > 0 else 1.0
    return jump


@kernel
def _look_up(step: Integers, period: Integers, share: Floats) -> tuple[Integers, Floats]:
    """Return each row's period and share. Within the kernels below, each would wait for memory."""
    periods, shares = np.empty(len(step), np.int32), np.empty(len(step))
    for i in range(len(step)):
        periods[i], shares[i] = period[np.uint32(step[i])], share[np.uint32(step[i])]
    return periods, shares


@vector_kernel
def _add_leavers(
    kept: Floats, given: Floats, period: Integers, share: Floats, Z: Floats, factor: Floats
) -> None:
    """Add ``factor[i] * Z[i]`` to the rows of `kept` and `given` for the `period` that i leaves in.

    A row that is at risk for only a `share` of its last period keeps that share there. The rest
    is to be given to the period before, so that backward sums count the row by that share.
    """
    for i in range(len(period)):
        own, part, rest = np.uint64(period[i]), share[i] * factor[i], (1 - share[i]) * factor[i]
        for j in range(Z.shape[1]):
            kept[own, j] += part * Z[i, j]
        for j in range(Z.shape[1]):
            given[own, j] += rest * Z[i, j]


@vector_kernel
def _add_martingale(
    out: Floats,
    failed: Flags,
    weights: Floats,
    relative: Floats,
    period: Integers,
    share: Floats,
    on_failure: Floats,
    compensator: Floats,
) -> None:
    """Add to each row of `out` its weight times the sum over steps of `on_failure` dM.

    The next five arguments are by row, and the tables by period.
    """
    for i in range(len(period)):
        part = share[i]
        own, before = np.uint64(period[i]), np.uint64(period[i] - (part < 1))
        observed, mass = weights[i] * failed[i], weights[i] * relative[i]
        for j in range(out.shape[1]):
            passed = part * compensator[own, j] + (1 - part) * compensator[before, j]
            out[i, j] += observed * on_failure[own, j] - mass * passed
