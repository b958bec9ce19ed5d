"""Outside estimators against a simulated truth, and what they leave in files and in the process."""

import ast
import threading
import warnings
from dataclasses import replace

import joblib
import numpy as np
import pytest
import sklearn
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, KernelPCA
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    ExtraTreesClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.impute import KNNImputer
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

import survweight as sw
from survweight.base.parallel import job_map, restored_warning_filters
from survweight.base.terms import Term
from survweight.errors import FitError, StorageError
from survweight.learners.base import TrainingSet
from survweight.learners.sklearn.estimator import Estimator

FORMULA = "Surv(time, event) ~ age + sbp + smoking"
COHORT = sw.datasets.simulate_cohort(500, seed=1)
TERMS = (Term("a", "numeric", 0, ("a",)), Term("b", "numeric", 1, ("b",)))


def simulate(rows, seed):
    """Return a training set in which 60% of the non-events are lost, and the true risks."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 2))
    truth = 1 / (1 + np.exp(1.3 - X[:, 0]))
    y = (rng.random(rows) < truth).astype(float)
    return TrainingSet(X, y, np.where(y, 1, (rng.random(rows) < 0.4) / 0.4), TERMS), truth


class IgnoresWeights(ClassifierMixin, BaseEstimator):
    def fit(self, X, y, sample_weight=None):
        self.model_ = LogisticRegression().fit(X, y)
        return self

    def predict_proba(self, X):
        return self.model_.predict_proba(X)


class KeepsAFrame(IgnoresWeights):
    def fit(self, X, y, sample_weight=None):
        self.anything_ = {"rows": X.iloc[:7].astype("float32")}
        return super().fit(X, y)


@pytest.mark.parametrize(
    "estimator",
    [
        ExtraTreesClassifier(10),
        DecisionTreeClassifier(),
        LGBMClassifier(n_estimators=20, num_leaves=4, scale_pos_weight=4, verbose=-1, n_jobs=1),
        GaussianNB(priors=[0.5, 0.5]),
        GridSearchCV(LogisticRegression(), {"class_weight": ["balanced"]}, cv=2),
        IgnoresWeights(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_biased_probabilities_become_risks(estimator):
    training, (new, truth) = simulate(3_000, 0)[0], simulate(3_000, 1)
    trained = Estimator(estimator).fit(training)
    model, uncorrected = trained.model, replace(trained.model, correction=None)
    assert uncorrected.risk(new.X).mean() > truth.mean() + 0.03
    assert model.risk(new.X).mean() == pytest.approx(truth.mean(), abs=0.025)
    assert trained.held_out().mean() == pytest.approx(truth.mean(), abs=0.025)
    assert np.std(model.risk(new.X) - truth) < np.std(truth)
    assert "recalibrated" in model.describe()[-1]
    assert "recalibrated" in model.method()


@pytest.mark.parametrize("seed", range(5))
def test_an_unbiased_classifier_is_left_alone(seed):
    assert Estimator(LogisticRegression()).fit(simulate(100, seed)[0]).model.correction is None


def test_weights_that_cannot_be_routed_are_refused():
    search = GridSearchCV(make_pipeline(StandardScaler(), AdaBoostClassifier()), {}, cv=2)
    with warnings.catch_warnings(action="ignore"), pytest.raises(FitError, match="sample_weight"):
        Estimator(search).fit(simulate(100, 0)[0])


def test_a_classifier_that_cannot_be_checked_is_refused():
    training = replace(simulate(50, 0)[0], y=np.eye(50)[0], w=np.ones(50))
    with pytest.raises(FitError, match="LogisticRegression cannot be checked"):
        Estimator(LogisticRegression()).fit(training)


def test_held_out_risks_come_from_other_groups():
    training = replace(simulate(300, 0)[0], groups=np.arange(300) // 3)
    trained = Estimator(LogisticRegression()).fit(training)
    assert (np.ptp(trained.folds.reshape(-1, 3), axis=1) == 0).all()
    held = trained.folds == 2
    direct = LogisticRegression().fit(training.X[~held], training.y[~held], training.w[~held])
    assert_allclose(trained.held_out()[held], direct.predict_proba(training.X[held])[:, 1], 1e-3)


def test_the_training_summary_is_not_flattered():
    fit = sw.ipcw_fit(FORMULA, COHORT, RandomForestClassifier(15), tau=5)
    fresh = fit.summary(sw.datasets.simulate_cohort(4_000, seed=2)).harrell_c.estimate
    assert fit.harrell_c.estimate == pytest.approx(fresh, abs=0.12)
    assert "cross-validated" in str(fit)


def test_outcomes_that_are_all_fractions():
    training, truth = simulate(300, 0)
    training = replace(training, y=truth, w=np.ones(300))
    search = GridSearchCV(LogisticRegression(), {"C": [1e6]}, cv=2, scoring="neg_log_loss")
    model = Estimator(search).fit(training).model
    assert_allclose(model.risk(training.X), truth, atol=1e-3)
    for train, test in model.estimator.cv:  # each subject is two adjacent rows
        assert set(train // 2).isdisjoint(test // 2)


def test_lightgbm_gets_names_that_it_accepts(capfd):
    classifier = LGBMClassifier(n_estimators=2, verbose=-1, n_jobs=1)
    fit = sw.ipcw_fit(f"{FORMULA} + ns(bmi, 2) + I(hdl < 40)", COHORT, classifier, tau=5)
    assert "Fatal" not in "".join(capfd.readouterr())
    assert {"age", "smoking_current"} <= set(fit.model.estimator.feature_name_)
    picks = make_pipeline(
        make_column_transformer(("passthrough", ["smoking[current]"])), classifier
    )
    assert sw.ipcw_fit(FORMULA, COHORT, picks, tau=5).predict(COHORT).nunique() <= 2


def test_threads_that_leave_catch_warnings_out_of_turn_do_no_lasting_harm():
    entered, both_in, first_out = threading.Event(), threading.Event(), threading.Event()

    def task(first):
        assert first or entered.wait(10)
        with warnings.catch_warnings(action="ignore"):
            (entered if first else both_in).set()
            assert (both_in if first else first_out).wait(10)
        first_out.set()

    def guarded(first):
        with restored_warning_filters():
            task(first)

    before = list(warnings.filters)
    job_map(task, [(True,), (False,)], 2, "", False)
    assert warnings.filters == before
    for event in (entered, both_in, first_out):
        event.clear()
    joblib.Parallel(2, prefer="threads")(joblib.delayed(guarded)(first) for first in (True, False))
    assert warnings.filters == before


def test_cross_validation_leaves_the_process_as_it_was():
    classifier = LGBMClassifier(n_estimators=2, verbose=-1, n_jobs=1)
    fit = sw.ipcw_fit(FORMULA, COHORT, classifier, tau=5)

    def state():
        return list(warnings.filters), warnings.showwarning, sklearn.get_config(), np.geterr()

    before = state()
    sw.cross_validate(fit, 4, n_jobs=4)
    assert state() == before


def test_the_multiprocessing_back_end():
    with joblib.parallel_config("multiprocessing"):
        assert job_map(pow, [(2, 3), (3, 2), (4, 1)], 2, "", False) == [8, 9, 4]


def scaled(*steps):
    return make_pipeline(StandardScaler(), *steps)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (CalibratedClassifierCV(scaled(SVC()), cv=2), True),
        (make_pipeline(KNNImputer(), GaussianNB()), True),
        (scaled(KernelPCA(2), GaussianNB()), True),
        (scaled(PCA(), Nystroem(n_components=5), GaussianNB()), True),
        (BaggingClassifier(scaled(Nystroem(n_components=5), GaussianNB()), 2), True),
        (KeepsAFrame(), True),
        (CalibratedClassifierCV(scaled(LinearSVC()), cv=2), False),
        (scaled(PCA(), RBFSampler(n_components=5), GaussianNB()), False),
        (RandomForestClassifier(2), False),
        (HistGradientBoostingClassifier(max_iter=2), False),
        (LogisticRegression(), False),
    ],
)
def test_kept_rows_are_found_by_their_values(estimator, expected):
    assert Estimator(estimator).fit(simulate(150, 0)[0]).model.holds_patient_data is expected


def reopened(fit, path):
    """Save, and load by following the error's advice once."""
    sw.save(fit, path)
    with pytest.raises(StorageError, match="trusted=") as caught:
        sw.load(path)
    return sw.load(path, trusted=ast.literal_eval(str(caught.value).split("trusted=")[1][:-1]))


@pytest.mark.parametrize(
    "estimator",
    [
        GridSearchCV(
            HistGradientBoostingClassifier(max_iter=2),
            {"max_depth": [2]},
            scoring="neg_log_loss",
            cv=2,
        ),
        VotingClassifier([("a", scaled(GaussianNB(priors=[0.5, 0.5])))], voting="soft"),
        StackingClassifier([("a", GaussianNB())], cv=2),
        LGBMClassifier(n_estimators=2, verbose=-1, n_jobs=1),  # the fit holds types that this lacks
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_saving_and_loading(estimator, tmp_path):
    fit = sw.ipcw_fit(FORMULA, COHORT, estimator, tau=5)
    loaded = reopened(fit, tmp_path / "fit")
    assert loaded.predict(COHORT).equals(fit.predict(COHORT))
    assert str(loaded) == str(fit)


def test_one_message_lists_all_of_xgboosts_types(tmp_path):
    estimator = pytest.importorskip("xgboost").XGBClassifier(n_estimators=2, n_jobs=1)
    fit = sw.ipcw_fit(FORMULA, COHORT, estimator, tau=5)
    assert reopened(fit, tmp_path / "fit").predict(COHORT).equals(fit.predict(COHORT))


def test_the_users_own_requests_survive_saving(tmp_path):
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=True), GaussianNB())
        fit = sw.ipcw_fit(FORMULA, COHORT, pipeline, tau=5)
        again = reopened(fit, tmp_path / "fit").update(data=COHORT)
    assert_allclose(again.model.estimator[0].mean_, fit.model.estimator[0].mean_)


def test_an_estimator_that_could_not_be_loaded_is_not_saved(tmp_path):
    pipeline = make_pipeline(FunctionTransformer(lambda X: X + 1), GaussianNB())
    with pytest.raises(StorageError, match="<lambda>"):
        sw.save(sw.ipcw_fit(FORMULA, COHORT, pipeline, tau=5), tmp_path / "fit")
