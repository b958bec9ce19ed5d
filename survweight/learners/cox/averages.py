"""The influence of each training row on a Cox model's mean risk over some patients.

A risk depends on each cause's coefficients and baseline hazard (Ozenne, Scheike, Staerk and Gerds,
Biom J 2020, 62:751). For relative hazard e_k, it moves with cause k's baseline at time t by

    e_k [1(k is the cause) S(t) - (F(tau) - F(t))]

With one cause that is e S(tau) at every time. With several, we take its mean over each of
some dozens of periods, so that the cost is not patients times events.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from survweight.base.parallel import row_blocks
from survweight.data.follow_up import FollowUp
from survweight.learners.cox.borrowing import Borrowing
from survweight.learners.cox.estimation import CauseFit, CoxRows
from survweight.learners.cox.model import CoxModel
from survweight.learners.cox.uncertainty import risk_slopes
from survweight.numerics.arrays import Floats

_PERIODS = 48


def refitted(model: CoxModel, matrix: Floats, follow_up: FollowUp) -> list[CauseFit]:
    """Return the fit of each cause, given the rows that a model was fitted to."""
    rows = CoxRows.of(model.columns, matrix, follow_up)
    return [CauseFit.of(rows, follow_up.causes.index(h.cause) + 1, h.ridge) for h in model.hazards]


def mean_risk_covariance(
    model: CoxModel, fits: list[CauseFit], cohorts: Sequence[Floats], shares: Floats
) -> Floats:
    """Return the covariance of the mean risks of some `cohorts`, each a model matrix.

    `fits` are the model `refitted`, at any horizon. `shares` weigh a cohort's rows.
    """
    rows, tau = fits[0].rows, model.taus[model.horizon]
    line, strata = rows.timeline, len(model.baseline)
    steps = [fit.hazard.slots.step for fit in fits]
    times = np.concatenate([line.time[step][line.by(tau)[step]] for step in steps])
    times = np.r_[0.0, times[np.isfinite(times)]]  # each stratum opens at minus infinity
    count = 1 if len(fits) == 1 else _PERIODS
    period = np.searchsorted(np.quantile(times, np.arange(1, count) / count), line.time)
    cell = line.for_steps(np.arange(strata)) * count + period
    jumps = [fit.hazard.jump * line.by(tau)[step] for fit, step in zip(fits, steps, strict=True)]
    baselines: Any = np.array(
        [np.bincount(cell[s], jump, strata * count) for s, jump in zip(steps, jumps, strict=True)]
    ).reshape(len(fits), strata, count)
    borrowings = [Borrowing.of(fit, tau) for fit in fits]
    if model.borrowed is not None:  # a last period, which no row's own cell is
        baselines = np.dstack([baselines, model.borrowed.T])

    influences = np.zeros((len(rows.X), len(cohorts)))
    for j, cohort in enumerate(cohorts):
        by_baseline, by_coef = _slopes(model, baselines, cohort, shares, rows.shift)
        for k, (fit, step) in enumerate(zip(fits, steps, strict=True)):
            hazard, slope = fit.hazard, by_baseline[k, :, :count].ravel()[cell[step]]
            slope *= line.by(tau)[step]
            influences[:, j] += hazard.martingale((slope / hazard.at_risk)[:, None])[:, 0]
            by_coef[k] -= slope * hazard.jump @ hazard.means
            if model.borrowed is not None and (borrowing := borrowings[k]):
                direct, through_coef = borrowing.influence(by_baseline[k, :, -1], rows.X)
                influences[:, j] += direct
                by_coef[k] += through_coef
            if rows.X.size:
                influences[:, j] += fit.influence @ by_coef[k]
    return rows.covariance(influences)


def _slopes(
    model: CoxModel, baselines: Floats, cohort: Floats, shares: Floats, shift: Floats
) -> tuple[Floats, Floats]:
    """Differentiate the mean risk by `baselines` (cause, stratum, period) and by coefficients."""
    by_baseline, by_coef = np.zeros(baselines.shape), np.zeros((len(baselines), len(shift)))
    for block in row_blocks(len(cohort), 4_096):
        X, stratum = cohort[block], model.columns.stratum(cohort[block])
        relative = np.column_stack([part.relative(model.columns, X) for part in model.hazards])
        hazards = relative[..., None] * baselines[:, stratum].swapaxes(0, 1)
        by_log = risk_slopes(hazards, model.cause) * shares[block, None, None]
        np.add.at(by_baseline.swapaxes(0, 1), stratum, by_log)
        by_coef += by_log.sum(axis=2).T @ (model.columns.covariates(X) - shift)
    return by_baseline / np.where(baselines > 0, baselines, np.inf), by_coef
