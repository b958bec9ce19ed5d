"""A simulated registry of coronary interventions, with rare complications."""

import numpy as np
import pandas as pd
import scipy

from survweight.base.checks import check_choice, check_flag, check_integer
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit

_PROCEDURES = {2007: 18_993, 2008: 22_023, 2009: 20_289}

# Each endpoint's rate, and whether it strikes unusual patients or follows a rising risk.
_ENDPOINTS = {
    "stroke": (0.0002, "unusual"),
    "death": (0.0011, "unusual"),
    "tamponade": (0.0011, "unusual"),
    "emergency_cabg": (0.0018, "unusual"),
    "pulmonary_edema": (0.0019, "unusual"),
    "perforation": (0.0028, "unusual"),
    "acute_closure": (0.0037, "unusual"),
    "dissection": (0.0057, "unusual"),
    "side_branch_occlusion": (0.0063, "rising"),
    "vt_vf": (0.0073, "rising"),
    "no_reflow": (0.0078, "rising"),
    "shock": (0.009, "rising"),
    "angina": (0.0181, "rising"),
}

# Prevalences of the yes/no predictors, under the hidden trait that makes each more likely.
_FINDINGS = {
    "acuity": {
        "urgent": 0.42, "salvage": 0.01, "ad_hoc": 0.8, "cardiac_arrest": 0.02,
        "unstable_angina": 0.4, "primary_pci": 0.15, "onset_0_6h": 0.11, "onset_6_12h": 0.03,
        "onset_12_24h": 0.04, "onset_over_24h": 0.12, "infarct_vessel": 0.28,
        "shock_on_arrival": 0.02, "recurrent_vt": 0.01, "post_infarct_angina": 0.06,
        "lytic_therapy": 0.02, "iv_heparin": 0.36, "lmw_heparin": 0.1, "balloon_pump": 0.01,
        "intubated": 0.015, "thrombus": 0.15,
    },
    "frailty": {
        "hypertension": 0.84, "insulin_diabetes": 0.13, "other_diabetes": 0.23,
        "heart_failure": 0.15, "peripheral_disease": 0.17, "dialysis": 0.02, "valve_disease": 0.04,
        "gi_bleed": 0.015, "copd": 0.19, "cerebrovascular": 0.15, "atrial_fibrillation": 0.1,
        "previous_arrest": 0.015, "surgery_refused": 0.02, "diuretic": 0.3, "warfarin": 0.06,
        "calcium_antagonist": 0.2,
    },
    "burden": {
        "staged": 0.07, "previous_mi": 0.35, "previous_pci": 0.45, "aspirin": 0.92,
        "ace_inhibitor": 0.46, "beta_blocker": 0.72, "clopidogrel": 0.5, "thienopyridine": 0.04,
        "left_main": 0.05, "graft_lesion": 0.07, "graft_stenosis": 0.12, "ostial": 0.09,
        "calcified": 0.2, "total_occlusion": 0.03,
    },
    "none": {
        "male": 0.66, "smoker": 0.27, "stable_angina": 0.2, "atypical_angina": 0.08,
        "noncardiac_surgery": 0.015, "bivalirudin": 0.05, "no_aspirin": 0.015,
        "no_ace_inhibitor": 0.03, "no_beta_blocker": 0.04, "no_statin": 0.025,
        "no_clopidogrel": 0.01, "prior_statin": 0.65,
    },
}  # fmt: skip
_LOADING = 0.55


def simulate_registry(
    endpoint: str = "stroke", year: int = 2008, *, n: int | None = None, seed: int = 0,
    true_risk: bool = False,
) -> pd.DataFrame:  # fmt: skip
    """Simulate one year of a registry of percutaneous coronary interventions.

    The sizes and event rates follow the Michigan BMC2 registry, on which the one-plus-class SVM
    was developed. The patients and the causes of their complications are invented.

    Parameters
    ----------
    endpoint : str
        The complication. These strike patients who are unusual in any direction: ``"stroke"``
        (0.02%), ``"death"``, ``"tamponade"`` (0.11%), ``"emergency_cabg"`` (0.18%),
        ``"pulmonary_edema"`` (0.19%), ``"perforation"`` (0.28%), ``"acute_closure"`` (0.37%) and
        ``"dissection"`` (0.57%). For these the log odds rise steadily with the predictors:
        ``"side_branch_occlusion"`` (0.63%), ``"vt_vf"`` (0.73%), ``"no_reflow"`` (0.78%),
        ``"shock"`` (0.9%) and ``"angina"`` (1.81%).
    year : int
        2007 (18,993 procedures, for tuning), 2008 (22,023, for training) or 2009 (20,289, for
        testing). The years hold different patients from one population.
    n : int, optional
        A number of procedures to use in place of the year's own.
    seed : int
        The same seed, year and `n` give the same patients, whatever the endpoint.
    true_risk : bool
        Add a `true_risk` column. Leave it out of a model: write ``~ . - true_risk``.

    Returns
    -------
    DataFrame
        The endpoint as 0 or 1, then 7 measurements and 62 yes/no predictors. The number of
        events is the expected one, rounded, so that even the rarest endpoint has some.

    Examples
    --------
    >>> import survweight as sw
    >>> pci = sw.datasets.simulate_registry("stroke")
    >>> pci.shape, int(pci["stroke"].sum())
    ((22023, 70), 4)
    """
    check_choice("endpoint", endpoint, _ENDPOINTS)
    check_integer("year", year, min(_PROCEDURES), max(_PROCEDURES))
    n = _PROCEDURES[year] if n is None else n
    check_integer("n", n, 1)
    check_integer("seed", seed, 0)
    check_flag("true_risk", true_risk)
    data = _patients(n, np.random.default_rng([seed, year]))
    number = list(_ENDPOINTS).index(endpoint)
    risk = _risk(data, endpoint, number)

    # Systematic sampling gives each patient exactly their risk, and fixes the total.
    rng = np.random.default_rng([seed, year, number + 1])
    order = rng.permutation(n)
    events = np.empty(n, np.int64)
    events[order] = np.diff(np.floor(np.cumsum(risk[order]) + 0.5), prepend=0)
    data.insert(0, endpoint, events)
    return data.assign(true_risk=risk) if true_risk else data


def _patients(n: int, rng: np.random.Generator) -> pd.DataFrame:
    acuity, frailty, burden = rng.normal(size=(3, n))

    def following(trait: Floats) -> Floats:
        """Return a standard normal variable that is correlated with `trait`."""
        return _LOADING * trait + np.sqrt(1 - _LOADING**2) * rng.normal(size=n)

    columns = {
        "age": np.round(65 + 12 * following(frailty)).clip(21, 100),
        "bmi": np.round(29.8 * np.exp(0.2 * rng.normal(size=n)), 1),
        "creatinine": np.round(np.exp(0.33 * following(frailty)), 2),
        "hemoglobin": np.round(13.5 - 1.8 * following(frailty), 1),
        "ejection_fraction": np.round(52 - 11 * following(acuity)).clip(10, 80),
        "lvedp": np.round(16 * np.exp(0.38 * following(acuity))),
        "vessels": 1 + np.digitize(following(burden), [0.0, 0.85]),
    }
    traits = {"acuity": acuity, "frailty": frailty, "burden": burden}
    for trait, findings in _FINDINGS.items():
        for name, share in findings.items():
            liability = following(traits[trait]) if trait in traits else rng.normal(size=n)
            columns[name] = (liability > -scipy.special.ndtri(share)).astype(np.int64)
    return pd.DataFrame(columns)


def _risk(data: pd.DataFrame, endpoint: str, number: int) -> Floats:
    rate, cause = _ENDPOINTS[endpoint]
    values = data.to_numpy(float)
    z = _standardised(values)
    if cause == "unusual":
        # Measurements count at both extremes, and rare findings count more than common ones.
        counts = np.where(np.arange(z.shape[1]) < 7, 4.0, 1.0)
        log_odds = 1.5 * _standardised(np.log1p(z**2 @ counts))
    else:
        effects = np.random.default_rng(number)  # the same in every year, and for every seed
        slopes = effects.normal(0.3, 1, z.shape[1]) * (effects.random(z.shape[1]) < 0.3)
        log_odds = 1.1 * _standardised(z @ slopes)
    level = scipy.optimize.brentq(lambda a: expit(a + log_odds).mean() - rate, -40, 10)
    return expit(level + log_odds)


def _standardised(values: Floats) -> Floats:
    spread = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(spread > 0, spread, 1.0)
