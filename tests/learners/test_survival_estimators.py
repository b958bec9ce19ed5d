"""Estimators of scikit-survival and lifelines, against their own curves and against `cox`."""

import ast
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sksurv.ensemble import GradientBoostingSurvivalAnalysis, RandomSurvivalForest
from sksurv.linear_model import CoxnetSurvivalAnalysis, CoxPHSurvivalAnalysis
from sksurv.metrics import as_concordance_index_ipcw_scorer
from sksurv.svm import FastSurvivalSVM
from sksurv.tree import SurvivalTree
from sksurv.util import Surv

import survweight as sw
from survweight.errors import StorageError

FORMULA = "Surv(time, status) ~ a + b + group"


def simulated(rows=300, causes=1, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, rows))
    times = [rng.exponential(3, rows), rng.exponential(scale * np.exp(-0.7 * a))]
    times = np.array([*times, rng.exponential(np.exp(-b))][: causes + 1])
    data = {"a": a, "b": b, "group": rng.choice(["x", "y z"], rows)}
    return pd.DataFrame(data | {"time": times.min(axis=0), "status": times.argmin(axis=0)})


DATA = simulated()


def test_risks_are_one_minus_the_estimators_own_curves():
    forest = RandomSurvivalForest(5, min_samples_leaf=10)
    fit = sw.survival_model("Surv(time, status) ~ a + b", DATA, forest, tau=[0.3, 1], seed=4)
    assert forest.random_state is None
    forest.set_params(random_state=4).fit(
        DATA[["a", "b"]], Surv.from_arrays(DATA.status, DATA.time)
    )
    curves = forest.predict_survival_function(DATA[["a", "b"]])
    assert_allclose(fit.predict(), [1 - curve([0.3, 1]) for curve in curves])
    assert fit.update(n_estimators=2).at(1).model.estimator.n_estimators == 2


@pytest.mark.parametrize(
    "estimator",
    [
        CoxPHSurvivalAnalysis(),
        make_pipeline(StandardScaler(), CoxPHSurvivalAnalysis()),
        GridSearchCV(CoxPHSurvivalAnalysis(), {"alpha": [0]}, cv=2),
        GridSearchCV(as_concordance_index_ipcw_scorer(CoxPHSurvivalAnalysis(), 1), {}, cv=2),
    ],
    ids=["bare", "pipeline", "search", "scorer"],
)
def test_their_cox_model_is_ours(estimator):
    theirs = sw.survival_model(FORMULA, DATA, estimator, tau=1, cluster=DATA.index // 2)
    assert_allclose(theirs.predict(), sw.cox(FORMULA, DATA, tau=1).predict(), atol=1e-5)


def test_competing_events_are_not_taken_for_censoring():
    data, options = simulated(400, causes=2), {"tau": [0.2, 0.6], "cause": [1, 2]}
    theirs = sw.survival_model(FORMULA, data, CoxPHSurvivalAnalysis(), **options)
    assert_allclose(theirs.predict(), sw.cox(FORMULA, data, **options).predict(), atol=0.01)


def test_the_training_summary_and_cross_validation_are_not_flattered():
    noise = DATA.assign(a=simulated(seed=1).a)
    fit = sw.survival_model(FORMULA, noise, SurvivalTree(), tau=1)
    in_sample = sw.assess("Surv(time, status) ~ p", noise.assign(p=fit.predict()), tau=1)
    assert in_sample.auc.estimate > 0.8
    assert "cross-validated" in fit.summary().basis
    assert fit.summary().auc.estimate < 0.6
    assert sw.cross_validate(fit, folds=3).auc.estimate < 0.6
    assert pickle.loads(pickle.dumps(fit)).predict().equals(fit.predict())


@pytest.mark.parametrize(
    ("estimator", "corrected"),
    [
        (SurvivalTree(max_depth=1), False),
        (GradientBoostingSurvivalAnalysis(n_estimators=3, max_depth=1), True),
    ],
    ids=["tree", "boosting"],
)
def test_weights_are_honoured_even_by_an_estimator_that_drops_them(estimator, corrected):
    whole = simulated(1_500, scale=8)
    sample = whole[(whole.status == 1) | (whole.index % 5 == 0)]
    weights = np.where(sample.status == 1, 1, 5)
    fit = sw.survival_model(FORMULA, sample, estimator, tau=1, weights=weights)
    truth = 1 - np.exp(-np.exp(0.7 * whole.a) / 8)
    assert fit.predict(whole).mean() == pytest.approx(truth.mean(), abs=0.03)
    assert (fit.model.correction is not None) == corrected


@pytest.mark.parametrize(
    "estimator",
    [
        RandomSurvivalForest(2),
        GradientBoostingSurvivalAnalysis(n_estimators=2),
        make_pipeline(StandardScaler(), CoxPHSurvivalAnalysis()),
    ],
    ids=["forest", "boosting", "cox"],
)
def test_saving_needs_leave_to_write_follow_up_times(estimator, tmp_path):
    fit, path = sw.survival_model(FORMULA, DATA[:100], estimator, tau=1), tmp_path / "fit"
    with pytest.raises(StorageError, match="patient_data=True"):
        sw.save(fit, path)
    sw.save(fit, path, patient_data=True)
    with pytest.raises(StorageError, match="trusted=") as caught:
        sw.load(path)
    loaded = sw.load(path, trusted=ast.literal_eval(str(caught.value).split("trusted=")[1][:-1]))
    assert loaded.predict(DATA).equals(fit.predict(DATA))


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (FastSurvivalSVM(), {}, "FastSurvivalSVM has no predict_survival_function"),
        (LogisticRegression(), {}, "goes to ipcw_fit"),
        (CoxnetSurvivalAnalysis(), {}, "fit_baseline_model"),
        (CoxPHSurvivalAnalysis(), {"weights": 1 + DATA.index % 2}, "cannot take weights="),
        (SurvivalTree(), {"max_dept": 2}, "max_depth"),
        ("forest", {}, "must come from scikit-survival or lifelines"),
    ],
)
def test_refusals(estimator, options, message):
    with pytest.raises(sw.SurvweightError, match=message):
        sw.survival_model(FORMULA, DATA, estimator, tau=1, **options)


@pytest.mark.filterwarnings("ignore:Starting with pandas")
def test_lifelines(tmp_path):
    lifelines = pytest.importorskip("lifelines")
    data = DATA.assign(v=1 + DATA.index % 3)
    theirs = sw.survival_model(FORMULA, data, lifelines.CoxPHFitter(), tau=1, weights="v")
    ours = sw.cox(FORMULA, data, tau=1, weights="v")
    assert_allclose(theirs.model.estimator.params_, ours.coef, atol=1e-4)
    assert_allclose(theirs.predict(), ours.predict(), atol=0.01)  # lifelines interpolates
    with pytest.raises(StorageError, match="lifelines has no format"):
        sw.save(theirs, tmp_path / "fit", patient_data=True)

    stratified = theirs.update(estimator=lifelines.CoxPHFitter(strata="group_y_z"), weights=None)
    expected = sw.cox("Surv(time, status) ~ a + b + strata(group)", data, tau=1).predict()
    assert_allclose(stratified.predict(), expected, atol=0.02)
    weibull = sw.survival_model(FORMULA, data, lifelines.WeibullAFTFitter(), tau=1).predict()
    assert (weibull - (1 - np.exp(-np.exp(0.7 * data.a)))).abs().mean() < 0.05
    with pytest.raises(sw.SurvweightError, match="not a regression"):
        theirs.update(estimator=lifelines.KaplanMeierFitter())
