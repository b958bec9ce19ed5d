"""Every public function, timed once on data unlike the cohort that the other benchmarks use."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import survweight as sw
from benchmarks.harness import one_time

SHAPES = {
    "300 x 3": (300, 3, False),
    "65k x 3": (65_000, 3, False),
    "65k x 100": (65_000, 100, False),
    "65k, 500 levels": (65_000, 3, True),
    "1M x 3": (1_000_000, 3, False),
    "1M x 100": (1_000_000, 100, False),
}
_LEARNERS = {
    "glm": sw.ipcw_glm,
    "gam": sw.ipcw_gam,
    "tree": sw.ipcw_tree,
    "forest, 100 trees": partial(sw.ipcw_forest, trees=100),
    "bayesnet": sw.ipcw_bayesnet,
    "knn": sw.ipcw_knn,
    "mars": sw.ipcw_mars,
    "cox": sw.cox,
    "boost": sw.ipcw_boost,
    "ensemble": sw.ipcw_ensemble,
    "svm, untuned": partial(sw.ipcw_svm, cost=1, sigma=4),
}
_MOST_SVM_ROWS = 65_000

Jobs = Iterator[tuple[str, Callable[[], object]]]


def claims(rows: int, predictors: int, sites: bool, seed: int) -> pd.DataFrame:
    """Return skewed numbers, counts and text, with follow-up in whole months."""
    rng = np.random.default_rng(seed)
    kinds = (
        lambda: rng.lognormal(0, 0.6, rows),
        lambda: rng.poisson(2, rows),
        lambda: pd.Series(["none", "mild", "severe"]).take(rng.integers(3, size=rows)).array,
        lambda: rng.random(rows) < 0.2,
        lambda: rng.normal(size=rows),
    )
    data = pd.DataFrame({f"x{j}": kinds[j % len(kinds)]() for j in range(predictors)})
    eta = 0.8 * np.log(data["x0"]) + 0.2 * data["x1"] + 0.6 * (data["x2"] == "severe")
    if sites:
        site = rng.integers(500, size=rows)
        data["site"], eta = [f"site {code}" for code in site], eta + 0.3 * np.sin(site)
    onset, end = rng.exponential(400 / np.exp(eta)), rng.uniform(0, 120, rows)
    return data.assign(months=np.ceil(np.minimum(onset, end)), died=onset <= end)


def _jobs(shape: tuple[int, int, bool], folder: Path) -> Jobs:
    train, test = claims(*shape, seed=1), claims(*shape, seed=2)
    formula, fits = "Surv(months, died) ~ .", {}
    for name, function in _LEARNERS.items():
        if "svm" in name and len(train) > _MOST_SVM_ROWS:
            continue
        text = formula + " - x0 + s(x0)" * (name == "gam")
        yield (
            f"{name}: fit",
            lambda f=function, n=name, t=text: fits.update({n: f(t, train, tau=60)}),
        )
        fit = fits[name] if name in ("glm", "cox") else fits.pop(name)
        yield f"{name}: predict all", partial(fit.predict, test)
        yield f"{name}: predict one", partial(fit.predict, test[:1])
        yield f"{name}: summary", partial(str, fit)
        yield (
            f"{name}: save and load",
            lambda f=fit: (sw.save(f, folder / "f", patient_data=True), sw.load(folder / "f")),
        )
    glm, gappy = fits["glm"], train.assign(x0=train["x0"].mask(train.index % 3 == 0))
    yield "ipc_weights", partial(sw.ipc_weights, "Surv(months, died) ~ 1", train, tau=60)
    yield "summary on new data", lambda: str(glm.summary(test))
    yield "update", partial(glm.update, tau=48)
    yield "compare", lambda: str(sw.compare(fits, test))
    yield "nri", partial(sw.nri, *fits.values(), test)
    yield "decision_curve", partial(sw.decision_curve, fits, test)
    yield "cross_validate, 5 folds", lambda: str(sw.cross_validate(glm, 5))
    yield "validate, 10 resamples", partial(sw.validate, glm, 10)
    yield "tune, 2 settings", partial(sw.tune, glm, {"ridge": [1, 100]})
    yield "stack", partial(sw.stack, [glm, glm.update(". ~ . - x1")])
    yield "impute, m = 5", partial(sw.impute, gappy, formula, m=5)
    yield from _curves_and_landmarks(formula, train, test)
    yield from _publishing(formula, glm, train, test)
    yield "lasso", partial(glm.update, lasso="auto")
    yield "firth", partial(glm.update, firth=True)
    yield "proportional_hazards", fits["cox"].proportional_hazards
    yield "importance", partial(sw.importance, glm, test)
    yield "plot_calibration", lambda: sw.plot_calibration(glm, test, ax=Figure().subplots())
    yield "plot_effect", lambda: sw.plot_effect(glm, "x0", ax=Figure().subplots())
    yield "report", partial(sw.report, glm, folder / "report.html", test)


def _curves_and_landmarks(formula: str, train: pd.DataFrame, test: pd.DataFrame) -> Jobs:
    curves, taus, fit = {}, [12, 24, 36, 48, 60], partial(sw.ipcw_glm, formula, train)
    yield "pseudo_outcomes", partial(sw.pseudo_outcomes, formula, train, tau=60)
    yield "glm, augmented", partial(fit, tau=60, augment=True, censoring="~ x0 + x1")
    yield "glm, five horizons", lambda: curves.update(glm=fit(tau=taus))
    yield "the same, summary on new data", lambda: str(curves["glm"].summary(test))
    yield "the same, common slopes", partial(fit, tau=taus, common_slopes=True)
    yield "plot_over_time", lambda: sw.plot_over_time(curves, test, ax=Figure().subplots())
    visits = train.assign(id=train.index // 2, seen=train.index % 2 * 0.5)
    visits[["months", "died"]] = visits.groupby("id")[["months", "died"]].transform("first")
    repeated, asked = "Surv(seen, months, died) ~ .", {"id": "id", "landmarks": [0, 12], "tau": 48}
    yield "glm, two landmarks", partial(sw.ipcw_glm, repeated, visits, **asked)


def _publishing(formula: str, glm: sw.Fit, train: pd.DataFrame, test: pd.DataFrame) -> Jobs:
    yield "summary by subgroup", lambda: str(glm.summary(test, by="x2"))
    yield "ICI and a threshold", lambda: ((s := glm.summary(test)).ici, s.at_threshold(0.2))
    yield "equation", lambda: (str(equation := glm.equation()), equation.to_r())
    yield "contrast", lambda: str(glm.contrast({"x0": 2}, {"x0": 1}))
    yield "points", partial(sw.points, glm)
    yield "recalibrate", partial(sw.recalibrate, glm, test)
    yield "table_one", partial(sw.table_one, formula, train, by="x2")


def time_shape(shape: tuple[int, int, bool]) -> Iterator[tuple[str, float]]:
    """Yield each job's seconds."""
    matplotlib.use("Agg")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", sw.SurvweightWarning)
        for name, job in _jobs(shape, Path(folder)):
            yield name, one_time(job)


def tables() -> Iterator[sw.Table]:
    """Yield the seconds of every job at every shape."""
    dict(time_shape((3_000, 40, False)))  # loads the compiled code
    table = pd.DataFrame({name: dict(time_shape(shape)) for name, shape in SHAPES.items()})
    yield sw.Table(table, "Seconds, by rows and predictors", dict.fromkeys(table, ".3f"))
