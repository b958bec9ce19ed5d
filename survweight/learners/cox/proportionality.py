"""The test of proportional hazards (Grambsch and Therneau, Biometrika 1994, 81:515).

It is the score test for adding x g(t) to the model, where g is a rising function of time less its
mean over the events. With that score u, and the information weighted by 1, g and g^2,

    statistic = u' W^-1 u,    W = I_gg - I_g (I + S)^-1 I_g

on the columns of one term or of all, as in R's `cox.zph`. S is the matrix of any ridge penalty.
The robust W is the covariance of the rows' influences on u, allowing for the estimated b.
"""

import numpy as np
import scipy

from survweight.base.terms import Term
from survweight.data.follow_up import FollowUp
from survweight.errors import SettingError
from survweight.learners.cox.estimation import CoxRows
from survweight.learners.cox.model import CoxModel
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.linalg import solve_symmetric, wald_statistic
from survweight.survival.efron import EfronHazard
from survweight.survival.hazard import Hazard
from survweight.survival.timeline import Timeline

TRANSFORMS = ("km", "rank", "identity", "log")


def proportionality_tests(
    model: CoxModel, matrix: Floats, follow_up: FollowUp, transform: str, robust: bool
) -> dict[str, tuple[int, float]]:
    """Return the degrees of freedom and statistic of each term, and then of all together."""
    rows, own = CoxRows.of(model.columns, matrix, follow_up), model.hazard
    code = follow_up.causes.index(own.cause) + 1
    slots = rows.slots(code)
    hazard = EfronHazard.at(slots, rows.X, rows.offset, np.nan_to_num(own.estimate))

    of_failures = _transformed(follow_up, follow_up.status == code, transform)[slots.failures]
    of_failures = (of_failures - of_failures.min()) / (np.ptp(of_failures) or 1.0)
    by_step = np.zeros(len(rows.timeline.time))
    by_step[rows.timeline.step[slots.failures]] = of_failures
    g, mean = by_step[slots.step], of_failures.mean()  # centred below, as weights must be >= 0

    kept = np.flatnonzero(own.valid)
    plain, linear, square = (hazard.information(g**k)[np.ix_(kept, kept)] for k in range(3))
    linear, square = linear - mean * plain, square - 2 * mean * linear + mean**2 * plain
    slope = solve_symmetric(plain + np.diag(own.ridge * rows.variances[kept]), linear)
    score, variance = hazard.score(g - mean)[kept], square - linear @ slope
    if robust:
        residuals = hazard.score_residuals(g - mean)[:, kept]
        variance = rows.covariance(residuals - hazard.score_residuals()[:, kept] @ slope)

    def test(term: Term | None) -> tuple[int, float]:
        columns = np.arange(len(own.valid))[slice(None) if term is None else term.columns]
        used = np.flatnonzero(np.isin(kept, columns))
        return len(used), wald_statistic(score[used], variance[np.ix_(used, used)])

    return {term.name: test(term) for term in model.columns.covariate_terms} | {
        "GLOBAL": test(None)
    }


def _transformed(follow_up: FollowUp, failed: Flags, transform: str) -> Floats:
    """Return g at the end of each row's follow-up."""
    assert follow_up.time is not None
    if transform == "km":  # just before that time, and without weights or strata
        line = Timeline.of(follow_up)
        curve = Hazard.kaplan_meier(line, failed, np.ones(len(failed)))
        return -np.expm1(-curve.total_drop[line.step - 1])
    if transform == "rank":
        return scipy.stats.rankdata(follow_up.time)
    if transform == "identity":
        return follow_up.time
    if (follow_up.time[failed] == 0).any():
        raise SettingError(
            f'transform="log" cannot take the events at {follow_up.time_name} = 0. Use "km".'
        )
    return np.log(np.where(failed, follow_up.time, 1.0))
