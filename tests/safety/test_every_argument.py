"""Every argument of every public function changes the result, or is refused.

Functions and methods are found by inspection. An argument is tried with its values in `OTHER`, or
else with ones that follow from its default. A new argument that fails here needs a line there.
"""

import inspect
import typing
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.text import Text
from sklearn.linear_model import LogisticRegression

import survweight as sw

pytestmark = pytest.mark.filterwarnings("ignore::survweight.SurvweightWarning")


def cohort(seed):
    rng = np.random.default_rng(seed)
    age, sbp = rng.normal(size=(2, 240))
    sex = rng.choice(["f", "m"], 240)
    time = rng.exponential(16 * np.exp(-age - 2 * (sbp > 0) * (age > -0.5) - (sex == "m")))
    end = rng.exponential(15, 240)
    columns = {"time": np.minimum(time, end), "event": 1 * (time < end), "age": age, "sbp": sbp}
    columns |= {"sex": sex, "w": rng.uniform(1, 4, 240), "family": np.arange(240) // 3}
    columns |= {"score": 1 / (1 + np.exp(-age)), "gappy": np.where(sbp > 1, np.nan, age + sbp)}
    return pd.DataFrame(columns)


DATA, NEW = cohort(0), cohort(1)
FORMULA = "Surv(time, event) ~ age + sbp + sex"


@cache
def fitted(name="ipcw_glm", formula=FORMULA, **options):
    return getattr(sw, name)(formula, DATA, **{"tau": 4} | options)


def glm():
    return fitted()


def smaller():
    return fitted(formula="Surv(time, event) ~ sbp + sex")


def curves():
    return fitted(tau=(2, 3, 4))


def tree():
    return fitted("ipcw_tree", min_leaf=10, prune=False)


def imputations():
    return sw.impute(DATA, "event ~ age + gappy", m=2, iterations=2)


def outside_cox():
    return pytest.importorskip("sksurv.linear_model").CoxPHSurvivalAnalysis()


def saved_file():
    sw.save(glm(), "saved")
    return "saved"


# What to call with: by argument, then by function. A function among the values is called first.
USUAL = {
    "formula": FORMULA,
    "tau": 4,
    **dict.fromkeys(["self", "fit", "model", "result", "new"], glm),
    "old": smaller,
    "models": lambda: {"a": glm(), "b": smaller()},
    "fits": lambda: {"a": glm(), "b": smaller()},
    "path": "written",
    "predictor": "age",
    "grid": {"ridge": [0, 30]},
    "imputations": imputations,
}
SVM = {"cost": 1.0, "sigma": 1.0}
CALLS = {
    "assess": {"formula": "Surv(time, event) ~ score"},
    "cross_validate": {"folds": 2},
    "impute": {"formula": "event ~ age + gappy", "m": 2},
    "ipcw_boost": {"leaves": 4, "folds": 2},
    "importance": {"data": NEW, "repeats": 2},
    "ipcw_ensemble": {"folds": 2},
    "ipcw_fit": {"estimator": LogisticRegression()},
    "ipcw_forest": {"trees": 10, "min_leaf": 5},
    "ipcw_gam": {"formula": "Surv(time, event) ~ s(age) + s(sbp) + sex"},
    "ipcw_tree": {"min_leaf": 5},
    **dict.fromkeys(["ipcw_svm", "tc_svm", "oc_svm", "op_svm"], SVM),
    "load": {"path": saved_file},
    "plot_boundary": {"fit": lambda: fitted(formula="Surv(time, event) ~ age + sbp")},
    "plot_importance": {"models": tree},
    "plot_network": {"fit": lambda: fitted("ipcw_bayesnet")},
    "plot_over_time": {"models": curves},
    "plot_risk": {"fit": curves, "patients": NEW[:2]},
    "plot_tree": {"fit": tree},
    "plot_tuning": {"fit": lambda: fitted("ipcw_tree")},
    "recalibrate": {"data": cohort(2)},
    "sample_size": {"parameters": 10, "risk": 0.2, "r2": 0.2},
    "stack": {"folds": 2},
    "survival_model": {"estimator": outside_cox},
    "tune": {"folds": 2, "grid": {"ridge": [0, 1, 3, 10]}},
    "validate": {"resamples": 2},
    "Fit.at": {"self": curves, "tau": 4},
    "Fit.anova": {"self": lambda: fitted(formula="Surv(time, event) ~ ns(age, 3) + sex")},
    "Fit.contrast": {"values": {"age": 1}, "reference": {"age": 0}},
    "Fit.decision_function": {"self": lambda: fitted("ipcw_svm", **SVM)},
    "Fit.hazard_ratios": {"self": lambda: fitted("cox")},
    "Fit.proportional_hazards": {"self": lambda: fitted("cox")},
}

# Other values to try: by argument, or by (function, argument).
OTHER = {
    "data": [NEW],
    "tau": [3],
    "censoring": ["~ age"],
    "augment": [True],
    "strategy": ["zero"],
    "cause": [2],
    "weights": ["w"],
    "cluster": ["family"],
    "id": ["family"],
    "landmarks": [[0, 1]],
    "validation": [NEW],
    "seed": [1, 2, 3],
    "by": ["sex"],
    "cuts": [[0.3, 0.5]],
    "df": [3],
    "level": [0.8],
    "thresholds": [[0.2, 0.3]],
    "reference": ["b"],
    "formula": ["Surv(time, event) ~ age"],
    "title": ["Another title"],
    "ridge": [30.0],
    "lasso": [10.0],
    "iterations": [2],
    "estimator": [LogisticRegression(C=0.01)],
    "parents": [{"age": ["sex"]}],
    "distributions": [{"age": "binned"}],
    "bins": [3],
    "joint": [[["age", "sbp"]]],
    "smoothing": [20.0],
    "rounds": [3],
    "monotone": [{"sbp": -1}],
    "mtry": [1, 3],
    "max_depth": [1],
    "min_leaf": [50],
    "min_gain": [0.02],
    "max_terms": [3],
    "penalty": [20.0],
    "sp": [100.0],
    "shrink": [True, False],
    "shrinkage": [0.0, 50.0],
    "guided": [True],
    "calibrate": [True, False],
    "k": [7],
    "metric": ["euclidean"],
    "kernel": ["linear"],
    "tolerance": [0.5],
    "max_iterations": [5],
    "rows": ["events", "non-events"],
    "prune_by": ["concordance"],
    "criterion": ["entropy", "gcv", "aic"],
    "at": [{"sbp": 2}],
    "most": [1],
    "depth": [1],
    "terms": [["age"]],
    "column": ["age"],
    "statistic": ["sd"],
    "columns": [["age"]],
    "values": [{"age": [-1, 0, 1]}],
    "statistics": ["auc"],
    "auc": [0.7],
    "rate": [0.1],
    "follow_up": [2.0],
    "transform": ["log"],
    "robust": [True],
    "min_count": [60],
    ("importance", "data"): [DATA],
    ("importance", "folds"): [3],
    ("sample_size", "censored"): [0.2],
    ("sample_size", "shrinkage"): [0.95],
    ("sample_size", "optimism"): [0.005],
    ("tune", "by"): ["c"],
}

# What else an argument needs before it can matter.
GIVEN = {
    **{
        (name, "one_se"): {"cost": [0.1, 0.3, 1, 3, 10]}
        for name in ("ipcw_svm", "tc_svm", "op_svm")
    },
    ("oc_svm", "one_se"): {"cost": None, "sigma": 0.5},
}

# These say how the work is done, or allow what would be refused. Nonsense is still refused.
SAME_RESULT = {"n_jobs", "progress", "memory_mb", "patient_data", "functions", "trusted"}


def public():
    functions = {name: getattr(sw, name) for name in sw.__all__ if name != "saved"}  # a decorator
    functions |= {f"Fit.{name}": value for name, value in vars(sw.Fit).items() if name[0] != "_"}
    return {name: value for name, value in functions.items() if inspect.isfunction(value)}


def parameters(name):
    return inspect.signature(public()[name]).parameters


def usual(name):
    """Return the arguments of a quick, ordinary call."""
    own = parameters(name)
    needed = {key for key, value in own.items() if value.default is value.empty}
    if "formula" in needed:
        needed |= {"data", "tau"} & set(own)
    known = USUAL | {"data": DATA}
    return {key: known[key] for key in needed if key in known} | CALLS.get(name, {})


def other_values(name, key):
    if (name, key) in OTHER or key in OTHER:
        return OTHER.get((name, key), OTHER.get(key))
    parameter = parameters(name)[key]
    value = usual(name).get(key, parameter.default)
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, max(value // 2, 1), 4 * value]
    if isinstance(value, float):
        return [value / 2 or 0.1]
    if typing.get_origin(parameter.annotation) is typing.Literal:
        return list(typing.get_args(parameter.annotation))
    return []


def content(result):
    """Return everything that a user could see of a result."""
    if isinstance(result, Axes):
        shown = []
        for artist in result.figure.findobj():
            shown += [artist.get_text()] if isinstance(artist, Text) else []
            for read in ("get_xydata", "get_offsets", "get_verts", "get_paths"):
                shown += [repr(getattr(artist, read)())] if hasattr(artist, read) else []
        return shown
    if isinstance(result, sw.Fit):  # not its title, which may repeat a setting that had no effect
        return content([result.predict(NEW), result.to_frame(), getattr(result, "tuning", None)])
    if isinstance(result, pd.DataFrame | pd.Series):
        return result.to_csv(float_format="%.9g")
    if isinstance(result, list | tuple):
        return [content(part) for part in result]
    if isinstance(result, Path):
        return result.read_bytes()
    return str(result), content(result.to_frame()) if hasattr(result, "to_frame") else None


def call(name, /, **changes):
    arguments = usual(name) | changes
    arguments = {k: v() if inspect.isfunction(v) else v for k, v in arguments.items()}
    try:
        result = public()[name](**arguments)
        if "ax" in changes:
            return result is changes["ax"]
        return content(result)
    finally:
        pyplot.close("all")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", public())
def test_each_argument_changes_the_result_or_is_refused(name):
    optional = [key for key, value in parameters(name).items() if value.default is not value.empty]
    optional = [key for key in optional if key not in SAME_RESULT]
    plain = call(name) if optional else None

    def matters(key):
        given = GIVEN.get((name, key), {})
        expected, accepted = call(name, **given) if given else plain, False
        for value in (values := other_values(name, key)):
            with suppress(sw.SurvweightError):
                if call(name, **given, **{key: value}) != expected:
                    return True
                accepted = True
        return bool(values) and not accepted

    if "ax" in optional:
        optional.remove("ax")
        assert call(name, ax=pyplot.subplots()[1])
    assert [key for key in optional if not matters(key)] == []


@pytest.mark.parametrize("name", public())
def test_nonsense_is_refused_in_each_argument(name):
    outcomes = {}
    for key, parameter in parameters(name).items():
        if key == "self":
            continue
        try:
            call(name, **{"banana" if parameter.kind is parameter.VAR_KEYWORD else key: object()})
            outcomes[key] = "accepted"
        except sw.SurvweightError:
            pass
        except Exception as error:
            if "unexpected keyword argument 'banana'" not in str(error):
                outcomes[key] = repr(error)
    assert outcomes == {}
