"""A simulated primary-care cohort, followed for cardiovascular events."""

import numpy as np
import pandas as pd

from survweight.base.checks import check_flag, check_integer, check_number
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit

_STUDY_YEARS = 9.0
_DROP_OUT_RATE = 0.089
_EVENT_RATE = 0.0033
_MISSING_BMI, _MISSING_LIPIDS = 0.08, 0.41


def simulate_cohort(
    n: int = 87_363,
    *,
    seed: int = 0,
    tau: float = 5.0,
    missing: bool = False,
    dependent_censoring: bool = False,
    competing: bool = False,
) -> pd.DataFrame:
    """Simulate a cohort shaped like that of Vock et al. (J Biomed Inform 2016, 61:119).

    Five-year risk is about 5.5%, status at five years is known for about half, and Harrell's C
    of the true risk is about 0.80. Age, blood pressure and BMI act non-linearly, and diabetes
    and smoking matter more in the young.

    Parameters
    ----------
    n : int
        Number of subjects.
    seed : int
        The same seed gives the same subjects, whatever the options.
    tau : float
        Horizon of the `true_risk` column, in years.
    missing : bool
        Remove about 8% of `bmi` and 41% of `hdl` and `chol`, more often in the young.
    dependent_censoring : bool
        Make the old and those with diabetes drop out sooner.
    competing : bool
        Add death from other causes, as `event` 2.

    Returns
    -------
    DataFrame
        `time` (years), `event`, the predictors `age`, `sex`, `sbp`, `bmi`, `hdl`, `chol`,
        `smoking`, `bp_med` and `diabetes`, and `true_risk`. Leave `true_risk` out of a model:
        write ``~ . - true_risk``.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(20_000, seed=1)
    >>> print(f"{cohort['true_risk'].mean():.2f}")
    0.06
    """
    check_integer("n", n, 1)
    check_integer("seed", seed, 0)
    check_number("tau", tau)
    check_flag("missing", missing)
    check_flag("dependent_censoring", dependent_censoring)
    check_flag("competing", competing)
    rng = np.random.default_rng(seed)
    data = _subjects(n, rng)
    age, diabetes = data["age"].to_numpy(), data["diabetes"].to_numpy()

    event_rate = _EVENT_RATE * np.exp(_log_hazard_ratio(data))
    other_rate = 0.009 * np.exp(0.08 * (age - 54)) if competing else np.zeros(n)
    any_rate = event_rate + other_rate
    event_time = rng.exponential(size=n) / any_rate
    cause = np.where(rng.random(n) * any_rate <= event_rate, 1, 2)
    drop_out = rng.exponential(size=n) / _DROP_OUT_RATE
    if dependent_censoring:
        # Scaling the whole cumulative hazard keeps the hazards proportional.
        drop_out = drop_out / (1.5 * np.exp(0.03 * (age - 54) + 0.6 * diabetes))
        censoring_time = np.minimum(drop_out, _STUDY_YEARS)
    else:
        censoring_time = np.minimum(drop_out, rng.uniform(3.4, _STUDY_YEARS, n))

    data.insert(0, "time", np.minimum(event_time, censoring_time))
    data.insert(1, "event", np.where(event_time <= censoring_time, cause, 0))
    data["true_risk"] = event_rate / any_rate * -np.expm1(-any_rate * tau)
    if missing:
        youth = np.exp(-0.02 * (age - 54))
        data.loc[rng.random(n) < _MISSING_BMI * youth, "bmi"] = np.nan
        data.loc[rng.random(n) < _MISSING_LIPIDS * youth, ["hdl", "chol"]] = np.nan
    return data


def _subjects(n: int, rng: np.random.Generator) -> pd.DataFrame:
    male = rng.random(n) < 0.41
    age = np.minimum(np.round(40 + 15.2 * rng.weibull(1.3, n)), 95)
    decades = (age - 54) / 10
    heaviness = rng.normal(size=n)
    bmi = 15 + 13 * np.exp(0.41 * heaviness + 0.04 * (male - 0.41))
    diabetes = rng.random(n) < expit(-2.82 + 0.4 * decades + 0.7 * heaviness)
    bp_med = rng.random(n) < expit(-0.37 + 0.75 * decades + 0.45 * heaviness + 1.6 * diabetes)
    draw = rng.random(n)
    current = expit(-1.78 - 0.35 * decades)
    smoking = np.where(draw < current, 2, draw < current + expit(-2.1 + 0.3 * decades))
    pressure = 0.027 * decades + 0.024 * heaviness + 0.02 * male + 0.01 * bp_med
    lipids = rng.normal(size=(2, n))
    hdl = 54 * np.exp(-0.24 * male - 0.085 * heaviness - 0.07 * diabetes + 0.24 * lipids[0])
    chol = 198 * np.exp(-0.02 * male - 0.09 * diabetes + 0.04 * lipids[0] + 0.182 * lipids[1])
    return pd.DataFrame(
        {
            "age": age,
            "sex": pd.Categorical.from_codes(male.astype(int), ["female", "male"]),
            "sbp": np.round(122 * np.exp(pressure + 0.101 * rng.normal(size=n))),
            "bmi": np.round(bmi, 1),
            "hdl": np.round(hdl),
            "chol": np.round(chol),
            "smoking": pd.Categorical.from_codes(smoking, ["never", "quit", "current"]),
            "bp_med": bp_med.astype(int),
            "diabetes": diabetes.astype(int),
        }
    )


def _log_hazard_ratio(data: pd.DataFrame) -> Floats:
    decades = (data["age"] - 54) / 10
    ratio = (
        0.95 * decades
        - 0.06 * decades**2
        + 0.3 * (data["sex"] == "male")
        + 0.25 * np.logaddexp(0, (data["sbp"] - 130) / 9)
        + 0.4 * np.logaddexp(0, (104 - data["sbp"]) / 7)
        + 1.5 * np.log(data["bmi"] / 27) ** 2
        - 0.55 * np.log(data["hdl"] / 48)
        + 0.5 * np.log(data["chol"] / 196)
        + 0.15 * (data["smoking"] == "quit")
        + (0.65 - 0.15 * decades) * (data["smoking"] == "current")
        + 0.3 * data["bp_med"]
        + (0.7 - 0.15 * decades) * data["diabetes"]
    )
    return ratio.to_numpy()
