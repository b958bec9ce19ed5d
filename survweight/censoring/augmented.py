"""The augmented outcome, which uses the follow-up of the censored subjects.

It is the doubly robust censoring unbiased transformation (Rubin and van der Laan, Int J Biostat
2007, 3:4; Steingrimsson, Diao and Strawderman, JASA 2019, 114:370). Let Q(t) be the outcome
model's risk by tau for someone event-free after t, and W(t) = min(B, 1 / G(t-)). Every subject
gets weight 1 and the outcome

    Y* = Q(0) + sum over t <= min(V, tau) of W(t) (Q(t) - Q(t-))
              + 1(any event by tau) W(V) (y - Q(V))

Its mean given x is the true risk if the outcome model is right, or if G is right and the bound B
is not reached. With B = 1 it is y if status is known, and Q(V) if not.

The rest is our own. B = max(2, sqrt(events) / 5) limits the variance, and grows so that the bias
vanishes. To take linear time, the sum runs over a few dozen intervals, with G in each at its mean
on the log scale. Without covariates every time has its own interval, and the sum is exact.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from survweight.base.parallel import row_blocks, thread_map
from survweight.censoring.intervals import Intervals, augment, sensitivities
from survweight.censoring.response import Response, Weighted
from survweight.data.follow_up import CENSORED, FollowUp, Target
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by
from survweight.numerics.linalg import cross_products
from survweight.numerics.sparse import scaled_rows
from survweight.survival.hazard import NEARLY_ONE, Hazard, Influence

_INTERVALS = 32
_COARSE_INTERVALS = 6  # for the derivatives; standard errors are within 1% of those from 40
_BLOCK_ROWS = 8_192
_MOST_EXACT_CELLS = 1 << 22  # of kept derivatives; more are rounded to 3 digits, and averaged
_FAIR_CHANCE = 0.05
_MOST_WEIGHTING = 0.9  # of the blend, so that no row of unknown status is wasted


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """A hazard for each cause that has events, on the timeline of the censoring model."""

    hazards: dict[int, Hazard]

    @cached_property
    def relative(self) -> Floats:
        """Each row's relative hazard of each cause."""
        columns = [hazard.relative for hazard in self.hazards.values()]
        return np.column_stack(columns) if len(columns) > 1 else columns[0][:, None]

    @cached_property
    def drops(self) -> Floats:
        """Each cause's part, at each step, in the fall of the log baseline survival.

        Breslow's jumps are stretched so that, without covariates, the curves are Aalen-Johansen's.
        """
        hazards = list(self.hazards.values())
        at_risk = hazards[0].timeline.at_risk(hazards[0].weights)
        share = sum(hazard.failures for hazard in hazards) / np.maximum(at_risk, 1e-300)
        share = np.clip(share, 1e-300, NEARLY_ONE)
        return np.column_stack([hazard.jump * (-np.log1p(-share) / share) for hazard in hazards])


@dataclass(frozen=True, eq=False)
class Augmented(Response):
    """Y*, with a weight of 1 in every row.

    Attributes
    ----------
    censoring, outcome
        The working models.
    bound
        B.
    reused
        Whether several statistics will need its derivatives.
    """

    censoring: Hazard
    outcome: OutcomeModel
    bound: float
    reused: bool

    @classmethod
    def of(
        cls,
        follow_up: FollowUp,
        target: Target,
        censoring: Hazard,
        outcome: OutcomeModel,
        bound: float | None = None,
        reused: bool = False,
    ) -> "Augmented":
        """Work out Y* for a target that has events."""
        if bound is None:
            bound = weight_bound(follow_up, target, censoring)
        rows = len(follow_up)
        y, ones = np.empty(rows), follow_up.ones
        result = cls(follow_up, target, y, ones, censoring, outcome, bound, reused)
        shared = not any(hazard.is_cox for hazard in (censoring, *outcome.hazards.values()))
        intervals = result._intervals(None if shared else _INTERVALS)

        def fill(block: slice) -> None:
            augment(*result._arguments(block, intervals, shared, y[block]))

        thread_map(fill, row_blocks(rows, rows if shared else _BLOCK_ROWS))
        return result

    @property
    def is_marginal(self) -> bool:
        """False: Y* depends on more than one curve."""
        return False

    @property
    def is_augmented(self) -> bool:
        """True."""
        return True

    def _reach(self) -> Floats:
        """Return B G(tau): below 1, a subject's weight would be cut before tau.

        It is 0 where G is below that of everyone who did reach tau. A Cox model gives a fair chance
        to those recruited just too late, of whom only the events have a weight.
        """
        if np.isinf(self.bound):
            return np.full(len(self.y), np.inf)
        chance = chance_to_reach(self.censoring, self.target)
        least = chance[~self.follow_up.ended_before(self.target.tau)].min(initial=1.0)
        return np.where(chance >= least, self.bound * chance, 0.0)

    def as_labels(self) -> Response:
        """Blend weighting with imputation, in shares that depend on x alone and so add no bias."""
        share = _MOST_WEIGHTING * np.clip(self._reach() - 0.5, 0, 1)
        plain = Weighted.of(self.follow_up, self.target, self.censoring)
        imputed = Augmented.of(self.follow_up, self.target, self.censoring, self.outcome, 1.0).y
        weighted = np.where(share > 0, plain.ipc, 0) * share
        ipc = weighted + 1 - share
        y = (weighted * plain.y + (1 - share) * imputed) / ipc
        return Response(self.follow_up, self.target, np.clip(y, 0, 1), ipc)

    def as_weights(self) -> Response:
        """Return the plain weights of those who had a fair chance to reach tau."""
        fair = chance_to_reach(self.censoring, self.target) >= min(1 / self.bound, _FAIR_CHANCE)
        return Weighted.of(self.follow_up, self.target, self.censoring).among(fair)

    @cached_property
    def _ending(self) -> Integers:
        """1 after the target's event, 0 after another by tau, and otherwise -1."""
        follow_up = self.follow_up
        any_event = follow_up.ended_by(self.target.tau) & (follow_up.status != CENSORED)
        return follow_up.event(self.target).astype(np.int8) - ~any_event

    def _intervals(self, count: int | None) -> Intervals:
        assert self.target.tau is not None
        return Intervals.along(self.censoring, self.outcome.drops, self.target.tau, count)

    def _arguments(self, rows: slice, intervals: Intervals, *last: Any) -> tuple[Any, ...]:
        """Return the arguments of either kernel."""
        line = self.censoring.timeline
        cause = list(self.outcome.hazards).index(self.follow_up.code(self.target))
        of_rows = (line.step, line.stratum, self._ending, self.outcome.relative)
        return (
            *(values[rows] for values in (*of_rows, self.censoring.relative)),
            *intervals.tables,
            cause,
            float(np.log(self.bound)),
            *last,
        )

    @cached_property
    def _coarse(self) -> Intervals:
        return self._intervals(_COARSE_INTERVALS)

    @cached_property
    def _kept(self) -> dict[int, Floats]:
        return {}

    def _sensitivities(self, rows: slice) -> Floats:
        """Return dY* / d log(hazard in an interval) by row, model (censoring last), interval."""
        if rows.start in self._kept:
            return self._kept[rows.start].astype(float, copy=False)
        out = np.zeros((rows.stop - rows.start, len(self.outcome.hazards) + 1, _COARSE_INTERVALS))
        sensitivities(*self._arguments(rows, self._coarse, out))
        if not self.reused:
            return out
        exact = len(self.y) * out[0].size <= _MOST_EXACT_CELLS
        self._kept[rows.start] = out if exact else out.clip(-6e4, 6e4).astype(np.float16)
        return self._sensitivities(rows)

    def _through_models(
        self, Z: Floats, r: Floats, slope: Floats, rows: Integers | slice
    ) -> list[Influence]:
        hazards = [h.for_columns(Z) for h in (*self.outcome.hazards.values(), self.censoring)]
        line, coarse, width = self.censoring.timeline, self._coarse, Z.shape[1]

        by_eta = np.empty((len(hazards), Z.shape[0]))

        def derivatives(block: slice) -> dict[int, Floats]:
            by_y, table = scaled_rows(Z[block], slope[block]), self._sensitivities(block)
            flat, stratum = table.reshape(len(table), -1), line.stratum[block]
            totals = flat.reshape(-1, _COARSE_INTERVALS) @ np.ones(_COARSE_INTERVALS)
            by_eta[:, block] = totals.reshape(len(table), -1).T * slope[block]
            if not line.is_stratified:
                return {0: flat.T @ by_y}
            return {s: flat[stratum == s].T @ by_y[stratum == s] for s in np.unique(stratum)}

        by_scale = np.zeros((len(line.starts) - 1, len(hazards) * _COARSE_INTERVALS, width))
        blocks = row_blocks(Z.shape[0], _BLOCK_ROWS)
        for batch in row_blocks(len(blocks), 32):
            for scales in thread_map(derivatives, blocks[batch]):
                for stratum, part in scales.items():
                    by_scale[stratum] += part
        pairs = zip(hazards, by_eta, strict=True)
        by_coef = [cross_products(hazard.X, eta, Z) for hazard, eta in pairs]
        by_model = by_scale.reshape(len(by_scale), len(hazards), _COARSE_INTERVALS, width)
        return [
            hazard.influence(_by_period(hazard, coarse, by_model[:, m]), by_coef[m])
            for m, hazard in enumerate(hazards)
        ]


def _by_period(hazard: Hazard, coarse: Intervals, by_scale: Floats) -> Floats:
    """Share out derivatives by stratum and interval among the periods, by their failures."""
    line, periods = hazard.timeline, hazard.periods
    first = periods.first_steps[:-1]
    stratum = line.for_steps(np.arange(len(line.starts) - 1))[first]
    interval = coarse.of_step[first]
    failures = periods.sums(hazard.failures * coarse.active)
    share = failures / np.maximum(sums_by(interval, failures)[interval], 1e-300)
    if not hazard.is_cox:
        share *= hazard.period_slopes / np.maximum(periods.sums(hazard.drop), 1e-300)
    return by_scale[stratum, interval - coarse.starts[stratum]] * share[:, None]


def weight_bound(follow_up: FollowUp, target: Target, censoring: Hazard) -> float:
    """Return B. Kaplan-Meier weights need none."""
    events = np.count_nonzero(follow_up.event(target))
    return max(2.0, float(np.sqrt(events)) / 5) if censoring.is_cox else np.inf


def chance_to_reach(censoring: Hazard, target: Target) -> Floats:
    """Return G(tau- | x) for each row."""
    assert target.tau is not None
    line = censoring.timeline
    drop = censoring.total_drop[line.last_before(target.tau)]
    return np.exp(-drop[line.stratum] * censoring.relative)


def rests_on_outcome_model(follow_up: FollowUp, target: Target, censoring: Hazard) -> Flags:
    """Mark those for whom bounded weights make up under half of the subjects that reach tau."""
    bound = weight_bound(follow_up, target, censoring)
    return chance_to_reach(censoring, target) < 0.5 / bound
