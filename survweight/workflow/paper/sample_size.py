"""How many patients a new model needs (Riley et al., Stat Med 2019, 38:1276).

With P parameters, risk p and Cox-Snell R2, whose largest possible value is M, n is the largest of

    P / ((S - 1) log(1 - R2 / S))    for the expected shrinkage S that is asked for
    the same                         for S = R2 / (R2 + optimism x M)
    p (1 - p) (1.96 / margin)^2      for the overall risk

An AUC gives R2 if the log odds are normal with one variance in both classes (Riley, Van Calster
and Collins, Stat Med 2021, 40:859). We integrate where they simulate.

The allowance for censoring is our own. Events come at rate r and censoring at rate c, so that mean
follow-up is 1 / (r + c). With J = r (exp((c - r) tau) - 1) / (c - r), censoring weights multiply
the variance of a coefficient near 0 by (1 - p) J / p + p exp(c tau), which scales the first two
sizes. The third is scaled by Greenwood's variance over the binomial one.

Only censoring before tau costs anything, so c is better found from the share of unknown status,
which is c (1 - exp(-(r + c) tau)) / (r + c). A mean follow-up overstates that share if most
censoring comes after tau, so the result says what share it took.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy

from survweight.base.checks import check_integer, check_number
from survweight.base.tables import Block, Displayable, Heading, Table
from survweight.errors import SettingError
from survweight.numerics.logistic import expit

_MOST_LOST = 5  # the cumulative hazard of censoring by tau


@dataclass(frozen=True, repr=False, eq=False)
class SampleSize(Displayable):
    """The least number of patients, and what each criterion asks for.

    Attributes
    ----------
    n : int
    events, events_per_parameter : float
        Those expected to be seen by the horizon.
    risk, r2 : float
        The overall risk and Cox-Snell R2 that were assumed.
    inflation : float
        How many times more patients censoring makes necessary, for the first two criteria.
    censored : float
        The share taken to be of unknown status at the horizon.
    """

    n: int
    events: float
    events_per_parameter: float
    risk: float
    r2: float
    inflation: float
    censored: float
    _criteria: dict[str, int]

    def to_frame(self) -> pd.DataFrame:
        """Return `n` by criterion."""
        index = pd.Index(self._criteria, name="criterion")
        return pd.DataFrame({"n": list(self._criteria.values())}, index)

    def blocks(self) -> list[Block]:
        """Return the printed result."""
        note = (
            f"That is about {self.events:,.0f} events, or {self.events_per_parameter:.1f} for each "
            f"parameter, given a risk of {self.risk:.3g} and a Cox-Snell R2 of {self.r2:.3g}."
        )
        if self.inflation > 1:
            note += (
                f" It assumes that {self.censored:.0%} are censored before the horizon, which "
                f"multiplies the first two sizes by {self.inflation:.2f}."
            )
        return [Heading(f"At least {self.n:,} patients"), Table(self.to_frame()), note]


def sample_size(
    parameters: int,
    *,
    risk: float | None = None,
    r2: float | None = None,
    auc: float | None = None,
    rate: float | None = None,
    follow_up: float | None = None,
    censored: float | None = None,
    tau: float | None = None,
    shrinkage: float = 0.9,
    optimism: float = 0.05,
    margin: float = 0.05,
) -> SampleSize:
    """Return the least number of patients with which to develop a model of the risk by a horizon.

    Parameters
    ----------
    parameters : int
        Every coefficient that will be tried, other than the intercept.
    risk : float, optional
        The overall risk by the horizon. Any two of `risk`, `rate` and `tau` give the third.
    r2, auc : float
        One of them: the Cox-Snell R2 or the AUC that the model should reach, for the status at
        the horizon if nobody were censored.
    rate : float, optional
        Events for each unit of time at risk.
    follow_up : float, optional
        The mean time until an event or censoring.
    censored : float, optional
        In place of `follow_up`, the share of patients whose status at the horizon will be unknown.
        With neither, nobody is censored.
    tau : float, optional
        The horizon.
    shrinkage : float
        The least expected calibration slope.
    optimism : float
        The most by which Nagelkerke's R2 may be overstated.
    margin : float
        Half the width of the 95% interval for the overall risk.

    Returns
    -------
    SampleSize

    Examples
    --------
    >>> import survweight as sw
    >>> sw.sample_size(parameters=24, risk=0.174, r2=0.288).n
    662
    """
    check_integer("parameters", parameters, 1)
    for name, value in (("shrinkage", shrinkage), ("optimism", optimism), ("margin", margin)):
        check_number(name, value, 0, 1)
    risk, lost = _risk_and_loss(risk, rate, follow_up, censored, tau)
    events, mean_exp = -math.log1p(-risk), scipy.special.exprel  # the mean of exp(x u) over u
    for_slopes, for_risk, seen = 1.0, 1.0, float(events * mean_exp(-lost - events))
    if lost:
        scale = (1 - risk) / risk * events
        for_slopes = float(scale * mean_exp(lost - events) + risk * math.exp(lost))
        for_risk = float(scale * mean_exp(lost + events))
    most = -math.expm1(-2 * float(_entropy(risk)))
    if (r2 is None) == (auc is None):
        raise SettingError("Give one of r2= and auc=, to say how well the model should predict.")
    if r2 is None:
        r2 = _r2_of(auc, risk)
    check_number(f"With a risk of {risk:.3g}, the Cox-Snell r2", r2, 0, most)
    if r2 >= shrinkage:
        raise SettingError(f"shrinkage={shrinkage} must be above r2, which is {r2:.3g}. Raise it.")

    def to_shrink_by(factor: float) -> float:
        return for_slopes * parameters / ((factor - 1) * math.log1p(-r2 / factor))

    sizes = {
        f"Calibration slope of at least {shrinkage:g}": to_shrink_by(shrinkage),
        f"Optimism in R2 of at most {optimism:g}": to_shrink_by(r2 / (r2 + optimism * most))
        if r2 + optimism * most < 1
        else 0.0,
        f"Overall risk within {margin:g}": for_risk * risk * (1 - risk) * (1.96 / margin) ** 2,
    }
    criteria = {name: math.ceil(size) for name, size in sizes.items()}
    n = max(criteria.values())
    return SampleSize(
        n, n * seen, n * seen / parameters, risk, r2, for_slopes, _unknown(lost, events), criteria
    )


def _risk_and_loss(
    risk: float | None,
    rate: float | None,
    follow_up: float | None,
    censored: float | None,
    tau: float | None,
) -> tuple[float, float]:
    """Return the risk, and the cumulative hazard of censoring by tau."""
    for name, value in (("risk", risk), ("rate", rate), ("follow_up", follow_up), ("tau", tau)):
        if value is not None:
            check_number(name, value, 0, 1 if name == "risk" else math.inf)
    if rate is not None and tau is not None:
        implied = -math.expm1(-rate * tau)
        if risk is not None and not math.isclose(risk, implied, rel_tol=0.02):
            raise SettingError(
                f"rate={rate:g} and tau={tau:g} give a risk of {implied:.3g}, but risk={risk:g}. "
                "Give only two of the three."
            )
        check_number("The risk that rate and tau give", implied, 0, 1)
        risk = risk or implied
    elif risk is not None and follow_up is None and (rate or tau):
        raise SettingError("rate= or tau= has no effect beside risk=. Add follow_up=, or drop it.")
    if risk is None:
        raise SettingError("Give the overall risk as risk=, or give both rate= and tau=.")
    events = -math.log1p(-risk)  # the cumulative hazard by tau
    if censored is not None:
        if follow_up is not None:
            raise SettingError("Give one of censored= and follow_up=, which say the same thing.")
        check_number("censored", censored, 0, _unknown(_MOST_LOST, events), closed=True)
        return risk, scipy.optimize.brentq(lambda x: _unknown(x, events) - censored, 0, _MOST_LOST)
    if follow_up is None:
        return risk, 0.0
    if rate is None and tau is None:
        raise SettingError("follow_up= needs a time scale. Add rate= or tau=, in the same unit.")
    tau = events / rate if rate is not None else tau
    assert tau is not None
    lost = tau / follow_up - events
    if lost < -1e-9:
        raise SettingError(
            f"follow_up={follow_up:g} is longer than the mean time to an event, "
            f"{tau / events:.3g}. Check that both have the same unit."
        )
    if lost > _MOST_LOST:
        raise SettingError(
            f"With follow_up={follow_up:g}, under 1% would be followed to the horizon of "
            f"{tau:.3g}. Check the units, or choose an earlier horizon."
        )
    return risk, max(lost, 0.0)


def _unknown(lost: float, events: float) -> float:
    """Return the share censored before tau, given the two cumulative hazards by then."""
    return float(lost * scipy.special.exprel(-lost - events))


def _entropy(risk: np.ndarray | float) -> np.ndarray:
    return scipy.special.entr(risk) + scipy.special.entr(1 - risk)


def _r2_of(auc: float | None, risk: float) -> float:
    check_number("auc", auc, 0.5, 1)
    apart = math.sqrt(2) * scipy.special.ndtri(auc)
    z, weights = np.polynomial.hermite_e.hermegauss(96)
    log_odds = math.log(risk / (1 - risk)) + apart * z + np.array([[-0.5], [0.5]]) * apart**2
    left = np.array([1 - risk, risk]) @ _entropy(expit(log_odds)) @ weights / weights.sum()
    return -math.expm1(-2 * float(_entropy(risk) - left))
