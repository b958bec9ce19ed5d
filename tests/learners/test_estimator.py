"""The scikit-learn adapter against direct, weighted calls to scikit-learn."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import sklearn
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import brier_score_loss, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit, StratifiedKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import survweight as sw
from survweight.base.terms import Term
from survweight.errors import FitError, SettingError
from survweight.learners.base import TrainingSet
from survweight.learners.sklearn.estimator import Estimator


@pytest.fixture(scope="module")
def training():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(400), rng.normal(size=(400, 2))])
    y = (rng.random(400) < 1 / (1 + np.exp(1 - X[:, 1]))).astype(float)
    w = rng.uniform(1, 2, 400) * (1 + 2 * y) * (rng.random(400) < 0.7)
    terms = (
        Term("Intercept", "intercept", 0, ("Intercept",)),
        Term("a", "numeric", 1, ("a",)),
        Term("b", "numeric", 2, ("b",)),
    )
    return TrainingSet(X, y, w, terms)


@pytest.fixture(params=[False, True], ids=["unrouted", "routed"])
def _routing(request):
    with sklearn.config_context(enable_metadata_routing=request.param):
        yield
        assert sklearn.get_config()["enable_metadata_routing"] is request.param


def known(training):
    rows = training.w > 0
    return training.X[rows, 1:], training.y[rows], training.w[rows]


def scaled(classifier):
    return Pipeline([("scale", StandardScaler()), ("model", classifier)])


def exact_logistic():
    return LogisticRegression(C=1e12, tol=1e-10, solver="newton-cholesky")


class Deaf(ClassifierMixin, BaseEstimator):
    def fit(self, X, y, sample_weight=None):
        self.risk_ = np.mean(y)
        return self

    def predict_proba(self, X):
        return np.tile([1 - self.risk_, self.risk_], (len(X), 1))


class Swallows(Deaf):
    def fit(self, X, y, **ignored):
        return super().fit(X, y)


class Listens(Deaf):
    def fit(self, X, y, sample_weight=None):
        self.risk_ = np.average(y, weights=sample_weight)
        return self


@pytest.mark.usefixtures("_routing")
@pytest.mark.parametrize(
    ("estimator", "keyword"),
    [
        (GaussianNB(), "sample_weight"),
        (Listens(), "sample_weight"),
        (scaled(LogisticRegression()), "model__sample_weight"),
        (scaled(scaled(GaussianNB())), "model__model__sample_weight"),
        (scaled(AdaBoostClassifier(n_estimators=3, random_state=0)), "model__sample_weight"),
        (BaggingClassifier(GaussianNB(), n_estimators=3, random_state=0), "sample_weight"),
        (CalibratedClassifierCV(LinearSVC(random_state=0), cv=2), "sample_weight"),
        (VotingClassifier([("a", GaussianNB())], voting="soft"), "sample_weight"),
        (StackingClassifier([("a", GaussianNB())], cv=2), "sample_weight"),
        (StackingClassifier([("a", GaussianNB())], LogisticRegression(), cv=2), "sample_weight"),
    ],
)
def test_equals_a_direct_weighted_fit(training, estimator, keyword):
    X, y, w = known(training)
    before = pickle.dumps(estimator)
    model = Estimator(estimator).fit(training).model
    assert pickle.dumps(estimator) == before
    with sklearn.config_context(enable_metadata_routing=False):
        expected = clone(estimator).fit(X, y, **{keyword: w}).predict_proba(training.X[:, 1:])
        uncorrected = replace(model, correction=None)
        np.testing.assert_allclose(uncorrected.risk(training.X), expected[:, 1], atol=1e-9)


@pytest.mark.usefixtures("_routing")
@pytest.mark.parametrize("scoring", ["neg_brier_score", ["neg_brier_score"], None])
@pytest.mark.parametrize("form", ["bare", "pipeline inside", "pipeline outside", "candidates"])
def test_a_search_weights_both_fits_and_scores(training, form, scoring):
    options = {"scoring": scoring, "cv": 3, "refit": scoring[0] if type(scoring) is list else True}
    identity = FunctionTransformer()
    bare = GridSearchCV(GaussianNB(), {"var_smoothing": [1e-9]}, **options)
    estimator = {
        "bare": bare,
        "pipeline inside": GridSearchCV(make_pipeline(identity, GaussianNB()), {}, **options),
        "pipeline outside": make_pipeline(identity, bare),
        "candidates": GridSearchCV(
            scaled(LogisticRegression()), {"model": [GaussianNB()]}, **options
        ),
    }[form]
    fitted = Estimator(estimator).fit(training).model.estimator
    X, y, w = known(training)
    scores = []
    for train, test in StratifiedKFold(3).split(X, y):
        risk = GaussianNB().fit(X[train], y[train], w[train]).predict_proba(X[test])[:, 1]
        scores.append(-brier_score_loss(y[test], risk, sample_weight=w[test]))
    search = fitted[-1] if form == "pipeline outside" else fitted
    assert search.best_score_ == pytest.approx(np.mean(scores))


def test_a_pipeline_inside_a_calibrator_is_weighted(training):
    inside, bare = (
        Estimator(CalibratedClassifierCV(one, cv=2)).fit(training).model.risk(training.X)
        for one in (make_pipeline(FunctionTransformer(), GaussianNB()), GaussianNB())
    )
    np.testing.assert_allclose(inside, bare)


def test_a_transformer_gets_weights_on_request(training):
    X, _, w = known(training)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=True), GaussianNB())
        fitted = Estimator(pipeline).fit(training).model.estimator
    np.testing.assert_allclose(fitted[0].mean_, np.average(X, axis=0, weights=w))


@pytest.mark.parametrize("strategy", ["ipcw", "split", "zero", "discard"])
def test_logistic_regression_equals_the_glm(strategy):
    cohort = sw.datasets.simulate_cohort(1_500, seed=1)
    formula = "Surv(time, event) ~ age + smoking"
    fit = sw.ipcw_fit(formula, cohort, scaled(exact_logistic()), tau=5, strategy=strategy)
    glm = sw.ipcw_glm(formula, cohort, tau=5, strategy=strategy)
    np.testing.assert_allclose(fit.predict(cohort), glm.predict(cohort), atol=1e-6)
    assert "LogisticRegression" in repr(fit)


@pytest.mark.parametrize("cv", [None, 3, KFold(3), GroupKFold(3), ShuffleSplit(3)])
def test_a_search_keeps_groups_whole(training, cv):
    groups = np.arange(400) % 40
    search = GridSearchCV(GaussianNB(), {}, cv=cv)
    fitted = Estimator(search).fit(replace(training, groups=groups)).model.estimator
    groups = groups[training.w > 0]
    assert len(fitted.cv) == (3 if cv else 5)
    assert all(set(groups[train]).isdisjoint(groups[test]) for train, test in fitted.cv)


def test_seed_fills_only_an_unset_random_state(training):
    def risk(seed, **options):
        forest = scaled(RandomForestClassifier(3, **options))
        model = Estimator(forest, seed).fit(training).model
        return replace(model, correction=None).risk(training.X).tolist()

    assert risk(1) == risk(1) == risk(2, random_state=1) != risk(2)
    search = GridSearchCV(GaussianNB(), {}, cv=KFold(3, shuffle=True))
    assert Estimator(search, 7).fit(training).model.estimator.cv.random_state == 7
    assert search.cv.random_state is None


def test_columns_by_name_or_by_position(training):
    by_name = make_pipeline(make_column_transformer(("passthrough", ["a"])), GaussianNB())
    by_position = make_pipeline(FunctionTransformer(lambda X: X[:, :1]), GaussianNB())
    first, second = (Estimator(one).fit(training).model for one in (by_name, by_position))
    assert (first.labels, second.labels) == (("a", "b"), None)
    np.testing.assert_allclose(first.risk(training.X), second.risk(training.X))


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (KNeighborsClassifier(), "KNeighborsClassifier cannot take weights.*ipcw_knn"),
        (scaled(scaled(KNeighborsClassifier())), "KNeighborsClassifier cannot take weights"),
        (CalibratedClassifierCV(KNeighborsClassifier()), "KNeighborsClassifier cannot"),
        (GridSearchCV(scaled(GaussianNB()), {"model": [KNeighborsClassifier()]}), "KNeighbors"),
        (GridSearchCV(GaussianNB(), {}, scoring=lambda model, X, y: 0), "scoring of GridSearchCV"),
        (GridSearchCV(GaussianNB(), {}, scoring=make_scorer(lambda y, p: 0)), "scoring of Grid"),
        (GridSearchCV(DecisionTreeClassifier(), {}, refit=False), "gives no probabilities"),
        (Swallows(), "Swallows cannot take weights"),
        (scaled(LinearSVC()), "LinearSVC gives no probabilities"),
        (LinearRegression(), "LinearRegression gives no probabilities"),
        (GaussianNB, r"write GaussianNB\(\)"),
        ("forest", "got 'forest'"),
    ],
)
def test_refusals_name_the_estimator(training, estimator, message):
    with pytest.raises(SettingError, match=message):
        Estimator(estimator).fit(training)


def test_a_failed_fit_lists_the_columns(training):
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["c"])), GaussianNB())
    with pytest.raises(FitError, match="could not be fitted to the columns a, b"):
        Estimator(pipeline).fit(training)
