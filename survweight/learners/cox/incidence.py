"""Absolute risks from a Cox model of each cause (Benichou and Gail, Biometrics 1990, 46:813).

With relative hazard e_k and baseline jumps a_k for cause k, the risk of cause c is

    F_c(tau) = sum over times t <= tau of S(t-) e_c a_c(t),    S(t) = S(t-) (1 - sum of e_k a_k(t))

as in R's `riskRegression::CSC`. Where an extreme subject's jumps add up to over 1, they are scaled
to 1, so that the risks stay probabilities. Only the order of the jumps matters, so no time is kept.

That sum would cost rows times events. So, by a rule of our own, many small jumps are merged into a
period, in which those who enter it fail of cause c with chance

    e_c A_c / (1 + sum of L_ck e_k),    L_ck = sum of a_c(t) (a_k's sum before t) / A_c

where A sums a over the period. This is exact for one jump, and otherwise right to second order.

A lone jump is 1 over the sum of e among those at risk, so two neighbours give away the e of the
patient who left between them. Periods of ten events do not, but are less exact.
"""

from dataclasses import dataclass

import numpy as np

from survweight.base.parallel import row_blocks, thread_map
from survweight.base.tags import saved
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import vector_kernel
from survweight.survival.timeline import Timeline, running_sums

_PERIODS = 1_024  # in a stratum with more event times; merging moves a risk by under about 1e-5
_FEWEST_EVENTS = 10  # in a period whose jumps cannot be worked out from A and L


@saved("cox-periods")
@dataclass(frozen=True)
class JointBaseline:
    """The baseline hazards of all causes, period by period within each stratum.

    Attributes
    ----------
    jumps, lags
        A by period and cause, and L by period and two causes.
    edges
        For each stratum its first period, and then the end of those up to each horizon.
    singles_out
        Whether its periods are so short as to give away patients' relative hazards.
    """

    jumps: Floats
    lags: Floats
    edges: Integers
    singles_out: bool = True

    @classmethod
    def of(
        cls, line: Timeline, jumps: Floats, events: Integers, taus: list[float], coarse: bool
    ) -> "JointBaseline":
        """Merge `jumps`, which has a column for each cause and, like `events`, a row for each step.

        If `coarse`, as far as is needed to single nobody out.
        """
        span = sum((~line.by(tau)).astype(np.int64) for tau in taus)  # the horizons already passed
        used = np.flatnonzero(jumps.any(axis=1) & line.by(taus[-1]))
        stratum, jumps = line.for_steps(np.arange(len(line.starts) - 1))[used], jumps[used]
        cell = stratum * len(taus) + np.asarray(span)[used]
        starts = np.searchsorted(stratum, np.arange(len(line.starts)))

        totals = np.column_stack([np.bincount(stratum, column) for column in jumps.T])
        # Half by hazard and half by count, since a subject at high risk meets only early jumps.
        share = (jumps / np.maximum(totals, 1e-300)[stratum]).mean(axis=1)
        share = (share + 1 / np.diff(starts)[stratum]) / 2
        bucket = np.floor(running_sums(share.copy(), starts) * _PERIODS)
        alone = (np.diff(starts) <= _PERIODS)[stratum] | (share * _PERIODS > 1)
        opens = alone | np.r_[True, alone[:-1] | (np.diff(bucket) != 0) | (np.diff(cell) != 0)]
        first = np.flatnonzero(opens)
        sizes = np.add.reduceat(events[used], first)
        short = sizes < _FEWEST_EVENTS
        if coarse:
            first = first[_long_enough(sizes, cell[first])]

        before = running_sums(jumps.copy(), np.r_[first, len(used)]) - jumps
        merged = np.add.reduceat(jumps, first)
        lags = np.stack([np.add.reduceat(a[:, None] * before, first) for a in jumps.T], axis=1)
        lags /= np.maximum(merged, 1e-300)[:, :, None]
        cells = np.arange(len(starts) - 1)[:, None] * len(taus) + np.arange(len(taus) + 1)
        singles_out = not coarse and bool((short[1:] & short[:-1]).any())
        return cls(merged, lags, np.searchsorted(cell[first], cells), singles_out)

    def risks(self, relative: Floats, stratum: Integers) -> Floats:
        """Return risks by row, cause and horizon, given relative hazards by row and cause."""
        out = np.empty((*relative.shape, self.edges.shape[1] - 1))
        order = np.argsort(stratum, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(stratum[order])) + 1)
        tiles = [group[rows] for group in groups for rows in row_blocks(len(group), 512)]

        def fill(rows: Integers) -> None:
            e, edges = relative[rows].T.copy(), self.edges[stratum[rows[0]]]
            out[rows] = _accumulate(e, self.jumps, self.lags, edges).transpose(2, 1, 0)

        thread_map(fill, tiles)
        return out.clip(0, 1, out)


def _long_enough(sizes: Integers, cell: Integers) -> list[int]:
    """Return the periods that open longer ones, each of enough events or else its cell's last."""
    opening, held = [0], 0
    for period, size in enumerate(sizes.tolist()):
        if held >= _FEWEST_EVENTS or cell[period] != cell[opening[-1]]:
            opening.append(period)
            held = 0
        held += size
    return opening


@vector_kernel
def _accumulate(relative: Floats, jumps: Floats, lags: Floats, edges: Integers) -> Floats:
    """Return risks by horizon, cause and row, for `relative` by cause and row in one stratum.

    `jumps` and `lags` are those of `JointBaseline`, and `edges` is that stratum's row of its edges.
    """
    causes, rows = relative.shape
    out = np.zeros((len(edges) - 1, causes, rows))
    risk, chance = np.zeros((causes, rows)), np.empty((causes, rows))
    free, total = np.ones(rows), np.empty(rows)
    for horizon in range(len(edges) - 1):
        for period in range(edges[horizon], edges[horizon + 1]):
            for i in range(rows):
                total[i] = 0.0
            for c in range(causes):
                for i in range(rows):
                    chance[c, i] = 1.0
                for k in range(causes):
                    lag = lags[period, c, k]
                    for i in range(rows):
                        chance[c, i] += lag * relative[k, i]
                jump = jumps[period, c]
                for i in range(rows):
                    chance[c, i] = jump * relative[c, i] / chance[c, i]
                    total[i] += chance[c, i]
            for i in range(rows):
                entering = free[i] / max(total[i], 1.0)
                free[i] = free[i] * max(1 - total[i], 0.0)
                total[i] = entering
            for c in range(causes):
                for i in range(rows):
                    risk[c, i] += total[i] * chance[c, i]
        for c in range(causes):
            for i in range(rows):
                out[horizon, c, i] = risk[c, i]
    return out
