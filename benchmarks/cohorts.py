"""Real cohorts from the SurvSet package, and one way to score any method on them.

Each cohort is split into five folds and judged at one horizon, the smaller of the 70th
percentile of event times and the 75th of follow-up. The score is the scaled Brier score of the
held-out risks (Graf et al. 1999), in points:

    100 (1 - sum w (y - risk)^2 / sum w (y - mean risk)^2),    w = known status / G(min(V, tau)-)

G is the Kaplan-Meier curve of censoring in the whole cohort. It uses no predictor and none of
survweight's code, so every method meets the same y and w. Its price is that, where censoring
follows a predictor such as the year of entry, it flatters methods that assume it does not.

SurvSet (Drysdale 2022) gives each cohort's source, which `Cohort.source` keeps.

    score(ours(sw.ipcw_glm, ridge="auto"), TUNING).mean()
"""

import re
import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from time import process_time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import survweight as sw

TUNING = tuple(
    "prostate LeukSurv actg rdata grace TRACE whas500 uis cost GBSG2 rott2 Framingham".split()
)
"""The only real cohorts on which defaults may be chosen."""

HELD_BACK = tuple(
    "hepatoCellular vlbw Pbc3 zinc cancer phpl04K8a Melanoma smarto dataDIVAT3 mgus pbc ova "
    "colon".split()
)
"""Never used to choose a default. Of SurvSet's other medical cohorts with one row a subject, one
kind of event, 200 to 5,000 rows and at most 100 columns, the thirteen with the fewest events by
the horizon for each column. Melanoma is no longer a fair test: poor scores there twice prompted
changes to the GAM's guards and the ensemble's plain Cox member."""

KEPT = Path(tempfile.gettempdir()) / "survweight-cohorts"
"""Where the peers' trials are kept. Delete it to run them again."""

_FOLDS = 5
_RARE_LEVEL = 5  # rows; a level with fewer could be absent from a training set
_MANY_VALUES = 20


@dataclass(frozen=True, eq=False)
class Cohort:
    """A cohort without gaps. `data` holds `time`, `event`, and the `numbers` and `factors`."""

    name: str
    source: str
    data: pd.DataFrame
    tau: float
    numbers: tuple[str, ...]
    factors: tuple[str, ...]

    @property
    def formula(self) -> str:
        """Every predictor, as a main effect."""
        return f"Surv(time, event) ~ {' + '.join(self.numbers + self.factors)}"

    @property
    def smooth_formula(self) -> str:
        """The same, with s() around each many-valued number."""
        many = self.data.nunique() >= _MANY_VALUES
        numbers = tuple(f"s({name})" if many[name] else name for name in self.numbers)
        return f"Surv(time, event) ~ {' + '.join(numbers + self.factors)}"

    def folds(self, seed: int = 0) -> np.ndarray:
        """Give each row a fold, spreading the events by the horizon evenly."""
        rows = np.random.default_rng(seed).permutation(len(self.data))
        rows = rows[np.argsort(self._outcome()[rows], kind="stable")]
        return np.argsort(rows) % _FOLDS

    @property
    def events(self) -> int:
        """The number seen by the horizon."""
        return int(self._outcome().sum())

    def matrix(self, rows: pd.DataFrame) -> np.ndarray:
        """Return the predictors of some rows for a peer, with factors as indicator columns."""
        predictors = rows[list(self.numbers + self.factors)]
        return pd.get_dummies(predictors, drop_first=True).to_numpy(float)

    def scaled_brier(self, risk: np.ndarray) -> float:
        """Return the points that a risk for each row scores."""
        y, w = self._outcome(), self._weights()
        return float(100 * (1 - w @ (y - risk) ** 2 / (w @ (y - np.average(y, weights=w)) ** 2)))

    def _outcome(self) -> np.ndarray:
        return ((self.data["event"] == 1) & (self.data["time"] <= self.tau)).to_numpy(float)

    def _weights(self) -> np.ndarray:
        from sksurv.nonparametric import kaplan_meier_estimator

        time, event = self.data["time"].to_numpy(), self.data["event"].to_numpy(bool)
        steps, uncensored = kaplan_meier_estimator(event, time, reverse=True)
        just_before = np.append(1, uncensored)[np.searchsorted(steps, time.clip(max=self.tau))]
        return (event | (time >= self.tau)) / just_before


Method = Callable[[pd.DataFrame, pd.DataFrame, Cohort], ArrayLike]
"""``method(train, test, cohort)`` gives each test row's risk by ``cohort.tau``."""


@cache
def load(name: str) -> Cohort:
    """Return a cohort. Gaps get the median; blanks and rare levels of a factor, its commonest."""
    from SurvSet.data import SurvLoader

    found = SurvLoader().load_dataset(name)
    raw = found["df"].reset_index(drop=True).rename(columns=lambda c: re.sub(r"\W", "_", c))
    numbers = {c: raw[c].astype(float).fillna(raw[c].median()) for c in raw.filter(regex="^num_")}
    factors = {c: _common_levels(raw[c]) for c in raw.filter(regex="^fac_")}
    varying = {c: values for c, values in (numbers | factors).items() if values.nunique() > 1}
    time, event = raw["time"].astype(float), raw["event"].astype(int)
    return Cohort(
        name,
        found["ref"],
        pd.DataFrame({"time": time, "event": event, **varying}),
        tau=float(min(time[event == 1].quantile(0.7), time.quantile(0.75))),
        numbers=tuple(c for c in numbers if c in varying),
        factors=tuple(c for c in factors if c in varying),
    )


def _common_levels(column: pd.Series) -> pd.Series:
    labels = column.astype(str).str.strip().replace("", np.nan)
    common = labels.map(labels.value_counts()) >= _RARE_LEVEL
    return labels.where(common, labels.mode()[0]).astype("category")


class Trial(NamedTuple):
    """Each row's risk from the other folds, and the CPU seconds to fit and predict one fold."""

    risk: np.ndarray
    seconds: float


def trial(method: Method, name: str, seed: int = 0) -> Trial:
    """Cross-validate a method on a cohort. The method never sees a test row's outcome.

    The peers are slow and do not change with this package, so their trials are kept in `KEPT`.
    """
    if method not in PEERS.values():
        return _cross_validate(method, load(name), seed)
    path = KEPT / f"{method.__name__}-{name}-{seed}.npz"
    if not path.exists():
        KEPT.mkdir(parents=True, exist_ok=True)
        np.savez(path, **_cross_validate(method, load(name), seed)._asdict())
    with np.load(path) as kept:
        return Trial(kept["risk"], float(kept["seconds"]))


def _cross_validate(method: Method, cohort: Cohort, seed: int) -> Trial:
    folds, risk, seconds = cohort.folds(seed), np.empty(len(cohort.data)), []
    for fold in range(_FOLDS):
        test = cohort.data[folds == fold].drop(columns=["time", "event"])
        start = process_time()
        risk[folds == fold] = method(cohort.data[folds != fold], test, cohort)
        seconds.append(process_time() - start)
    if not ((risk >= 0) & (risk <= 1)).all():
        raise ValueError(f"On {cohort.name}, some risks are missing or outside 0 to 1.")
    return Trial(risk, float(np.median(seconds)))  # the first fold may pay for imports


def above_cox(risk: np.ndarray, name: str, seed: int = 0) -> float:
    """Return the points by which some held-out risks beat those of plain Cox regression."""
    return load(name).scaled_brier(risk) - load(name).scaled_brier(trial(cox, name, seed).risk)


def score(method: Method, cohorts: Iterable[str] = TUNING, seed: int = 0) -> pd.Series:
    """Return a method's points above plain Cox regression in each cohort; `seed` sets the folds."""
    return pd.Series({c: above_cox(trial(method, c, seed).risk, c, seed) for c in cohorts})


def ours(
    fit: Callable[..., sw.Fit], *, smooth: bool = False, printed: bool = False, **settings: Any
) -> Method:
    """Make a method of a fitting function such as `sw.ipcw_glm`.

    `smooth` is for the GAM, and `printed` makes it pay for its training summary too.
    """

    def method(train: pd.DataFrame, test: pd.DataFrame, cohort: Cohort) -> ArrayLike:
        formula = cohort.smooth_formula if smooth else cohort.formula
        with warnings.catch_warnings(action="ignore", category=sw.SurvweightWarning):
            model = fit(formula, train, tau=cohort.tau, **settings)
            if printed:
                str(model)
            return model.predict(test)

    return method


def cox(train: pd.DataFrame, test: pd.DataFrame, cohort: Cohort) -> np.ndarray:
    """scikit-survival's Cox model, with just enough ridge to survive an aliased column."""
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sksurv.linear_model import CoxPHSurvivalAnalysis

    model = make_pipeline(StandardScaler(), CoxPHSurvivalAnalysis(alpha=1e-3, ties="efron"))
    return _scikit_survival_risk(model, train, test, cohort)


def survival_forest(train: pd.DataFrame, test: pd.DataFrame, cohort: Cohort) -> np.ndarray:
    """scikit-survival's random survival forest, at its defaults."""
    from sksurv.ensemble import RandomSurvivalForest

    model = RandomSurvivalForest(random_state=0)
    return _scikit_survival_risk(model, train, test, cohort)


def _scikit_survival_risk(
    model: Any, train: pd.DataFrame, test: pd.DataFrame, cohort: Cohort
) -> np.ndarray:
    from sksurv.util import Surv

    model.fit(cohort.matrix(train), Surv.from_arrays(train["event"] == 1, train["time"]))
    curves = model.predict_survival_function(cohort.matrix(test))
    return 1 - np.array([curve(cohort.tau) for curve in curves]).clip(0, 1)


def survival_boost(train: pd.DataFrame, test: pd.DataFrame, cohort: Cohort) -> np.ndarray:
    """hazardous' SurvivalBoost, at its defaults."""
    from hazardous import SurvivalBoost

    outcome = pd.DataFrame({"event": train["event"], "duration": train["time"]})
    model = SurvivalBoost(show_progressbar=False, random_state=0).fit(cohort.matrix(train), outcome)
    return model.predict_cumulative_incidence(cohort.matrix(test), np.array([cohort.tau]))[:, 1, 0]


PEERS: dict[str, Method] = {
    "Cox": cox,
    "Random survival forest": survival_forest,
    "SurvivalBoost": survival_boost,
}
