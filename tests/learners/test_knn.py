"""k-nearest neighbours against brute force, and its calibration against known risks."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.spatial
from hypothesis import given, settings
from hypothesis import strategies as st

import survweight as sw
from survweight.base.terms import Term
from survweight.errors import FitError, SettingError
from survweight.learners.base import TrainingSet
from survweight.learners.knn import KNN, space


def numbers(X, y, w, **rest):
    terms = tuple(Term(f"x{j}", "numeric", j, (f"x{j}",)) for j in range(X.shape[1]))
    return TrainingSet(np.ascontiguousarray(X, float), np.array(y, float), w, terms, **rest)


def simulate(rows, columns, seed=0, levels=None):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    if levels:
        X = rng.integers(levels, size=(rows, columns)).astype(float)
    y = rng.random(rows) < 1 / (1 + np.exp(1 - X[:, 0] + X[:, 0].mean()))
    w = rng.uniform(1, 3, rows) * (rng.random(rows) < 0.6)
    y[:2], w[:2] = [True, False], 1
    return numbers(X, y, w)


def brute_force(distances, y, w, k):
    """One query's risk, with ties sharing the last places. Omitted rows are at infinity."""
    k = min(k, np.isfinite(distances).sum())
    radius = np.sort(distances)[k - 1]
    tied = np.abs(distances - radius) <= 1e-10
    inside = (distances < radius) & ~tied
    weights = w * (inside + tied * (k - inside.sum()) / tied.sum())
    if weights.sum() == 0:
        return brute_force(np.where(w > 0, distances, np.inf), y, w, 1)
    return weights @ y / weights.sum()


def distances(training, queries, metric):
    X, y, w = training.X, training.y, training.w
    if metric == "euclidean":
        scale = np.where(X.std(axis=0) > 0, X.std(axis=0), 1)
        return scipy.spatial.distance.cdist(queries / scale, X / scale)
    if metric == "mahalanobis":
        inverse = np.linalg.inv(np.atleast_2d(np.cov(X.T, bias=True)))
        return scipy.spatial.distance.cdist(queries, X, "mahalanobis", VI=inverse)
    design = np.column_stack([np.ones(len(X)), X]) * np.sqrt(w)[:, None]
    direction = np.linalg.lstsq(design, y * np.sqrt(w), rcond=None)[0][1:]
    return np.abs((queries @ direction)[:, None] - X @ direction)


@pytest.mark.parametrize("metric", ["euclidean", "mahalanobis", "supervised"])
@pytest.mark.parametrize(
    ("rows", "columns", "k", "levels"),
    [
        (300, 1, 7, None),
        (300, 3, 1, None),
        (300, 3, 300, None),
        (900, 2, 50, 4),
        (2_000, 40, 30, None),
        (20_000, 3, 100, None),  # large enough for boxes to be discarded
        (20_000, 4, 25, 14),
    ],
)
def test_matches_brute_force(metric, rows, columns, k, levels):
    training = simulate(rows, columns, levels=levels)
    queries = simulate(70, columns, seed=1, levels=levels).X
    ridge = 0 if metric == "supervised" else None
    model = KNN(k=k, metric=metric, ridge=ridge).fit(training).model
    expected = [
        brute_force(row, training.y, training.w, k) for row in distances(training, queries, metric)
    ]
    np.testing.assert_allclose(model.risk(queries), expected, atol=1e-9)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    rows=st.integers(8, 200),
    columns=st.integers(1, 3),
    levels=st.sampled_from([None, 2, 5]),
    k=st.integers(1, 200),
    groups=st.sampled_from([None, 2, 30]),
    seed=st.integers(0, 99),
)
def test_leave_one_out_matches_brute_force(rows, columns, levels, k, groups, seed):
    training, k = simulate(rows, columns, seed, levels), min(k, rows)
    codes = np.arange(rows) % (groups or rows)
    training = replace(training, groups=None if groups is None else 7 * codes - 3)
    apart = np.where(codes[:, None] == codes, np.inf, distances(training, training.X, "euclidean"))
    expected = [brute_force(row, training.y, training.w, k) for row in apart]
    held_out = KNN(k=k, metric="euclidean").fit(training).held_out()
    np.testing.assert_allclose(held_out, expected, atol=1e-9)


def test_leave_one_out_in_small_products_and_distant_boxes(monkeypatch):
    monkeypatch.setattr(space, "_PRODUCT_SIZE", 20_000)
    training = simulate(9_000, 2)
    codes = np.arange(9_000) // 3
    held_out = KNN(k=20, metric="euclidean").fit(replace(training, groups=codes)).held_out()
    apart = distances(training, training.X[:90], "euclidean")
    apart[codes[:90, None] == codes] = np.inf
    expected = [brute_force(row, training.y, training.w, 20) for row in apart]
    np.testing.assert_allclose(held_out[:90], expected, atol=1e-9)


def test_points_closer_than_single_precision_are_told_apart():
    training = simulate(3_000, 2)
    X = training.X * 1e-6 + np.where(np.arange(3_000) % 2, 1.0, -1.0)[:, None]
    training = replace(training, X=X)
    expected = [
        brute_force(row * 1e6, training.y, training.w, 10)
        for row in distances(training, X[:20], "euclidean")
    ]
    risk = KNN(k=10, metric="euclidean").fit(training).model.risk(X[:20])
    np.testing.assert_allclose(risk, expected, atol=1e-9)


def test_unknown_rows_take_places_and_an_empty_neighbourhood_widens():
    X = np.array([[0.0], [1], [2], [4], [8]])
    training = numbers(X, [1, 1, 1, 0, 1], np.array([0.0, 0, 1, 3, 1]))
    risks = [KNN(k=k, metric="euclidean").fit(training).model.risk(X[:1])[0] for k in range(1, 6)]
    assert risks == pytest.approx([1, 1, 1, 1 / 4, 2 / 5])


@pytest.mark.parametrize("metric", ["euclidean", "mahalanobis", "supervised"])
def test_row_order_does_not_matter_under_ties(metric):
    cohort = sw.datasets.simulate_cohort(1_500, seed=2)
    formula = "Surv(time, event) ~ age + sex + smoking"
    first, second = (
        sw.ipcw_knn(formula, data, tau=5, k=40, metric=metric).predict(cohort)
        for data in (cohort, cohort.sample(frac=1, random_state=0))
    )
    np.testing.assert_allclose(first, second, atol=1e-10)


@pytest.mark.parametrize("metric", ["mahalanobis", "supervised"])
def test_factors_act_as_their_indicators(metric):
    cohort = sw.datasets.simulate_cohort(1_500, seed=2)
    cohort["site"] = pd.Categorical(np.arange(1_500) % 4)
    dummies = pd.get_dummies(cohort, columns=["smoking", "site"], drop_first=True, dtype=float)
    options = {"tau": 5, "k": 40, "metric": metric, "censoring": "~ 1"}
    options |= {"ridge": 0} if metric == "supervised" else {}
    formula = "Surv(time, event) ~ . - true_risk"
    first, second = (sw.ipcw_knn(formula, d, **options).predict(d) for d in (cohort, dummies))
    np.testing.assert_allclose(first, second, atol=1e-9)


@pytest.mark.parametrize(("rows", "columns"), [(400, 0), (400, 1), (400, 30), (9_000, 2)])
@pytest.mark.parametrize("levels", [(40,), (17, 5, 60)])
def test_large_factors_need_no_indicators_to_be_as_far_apart(rows, columns, levels):
    base = simulate(rows, columns + 1)
    codes = np.random.default_rng(0).integers(levels, size=(rows, len(levels)))
    X = np.column_stack([base.X[:, :columns], codes])
    factors = tuple(
        Term(f"f{j}", "factor", j, (f"f{j}",), tuple(map(str, range(count))))
        for j, count in enumerate(levels, columns)
    )
    trained = KNN(k=25, metric="euclidean").fit(
        replace(base, X=X, terms=base.terms[:columns] + factors)
    )
    blocks = [*X[:, :columns].T[:, :, None], *(c[:, None] == np.unique(c) for c in codes.T)]
    points = np.hstack([block / np.sqrt(block.var(axis=0).sum()) for block in blocks])
    apart = scipy.spatial.distance.cdist(points[:60], points)
    expected = [brute_force(row, base.y, base.w, 25) for row in apart]
    np.testing.assert_allclose(trained.model.risk(X[:60]), expected, atol=1e-9)
    np.fill_diagonal(apart, np.inf)
    expected = [brute_force(row, base.y, base.w, 25) for row in apart]
    np.testing.assert_allclose(trained.held_out()[:60], expected, atol=1e-9)
    assert trained.model.points.shape[1] <= columns + 7


@pytest.mark.parametrize(
    ("shape", "bent"),
    [(np.square, [1]), (lambda x: 2 - np.abs(2 * x), [1]), (np.exp, []), (np.zeros_like, [])],
)
def test_the_supervised_metric_bends_only_where_the_risk_turns(shape, bent):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4_000, 3))
    truth = scipy.special.expit(X[:, 0] + 0.7 * shape(X[:, 1]) - 2)
    training = numbers(X + np.array([0, 50, 0]), rng.random(4_000) < truth, np.ones(4_000))
    model = KNN().fit(training).model
    assert model.coordinates.source[3:].tolist() == bent
    straight = KNN(ridge=0).fit(training).model
    errors = [np.std(one.risk(training.X) - truth) for one in (model, straight)]
    assert errors[0] < (0.6 if bent else 1.1) * errors[1]
    placed = model.coordinates.points(training.X) @ model.projection
    np.testing.assert_allclose(placed, model.points, atol=1e-9)
    assert len(straight.coordinates.source) == 3


@pytest.mark.parametrize("metric", ["supervised", "euclidean", "mahalanobis"])
@pytest.mark.parametrize("k", [None, 2])
def test_several_targets_get_the_risks_of_separate_fits(metric, k):
    first, second = simulate(600, 3), simulate(600, 3, seed=1)
    trainings, learner = [first, replace(second, X=first.X)], KNN(k=k, metric=metric)
    models = [trained.model for trained in learner.fit_targets(trainings)]
    apart = [learner.fit(training).model.risk(second.X) for training in trainings]
    np.testing.assert_allclose(models[0].risks(models, second.X).T, apart, atol=1e-12)
    assert (models[0].points is models[1].points) == (metric != "supervised")


def test_supervised_leave_one_out_does_not_see_the_outcome_through_the_metric():
    rng = np.random.default_rng(0)
    y = rng.random(400) < 0.3
    training = numbers(rng.normal(size=(400, 150)), y, np.ones(400))
    trained = KNN(k=30, ridge=0).fit(training)
    assert np.corrcoef(trained.model.risk(training.X), y)[0, 1] > 0.5
    assert abs(np.corrcoef(trained.held_out(), y)[0, 1]) < 0.15
    fresh = KNN().fit(training).model.risk(rng.normal(size=(500, 150)))
    assert fresh.std() < 0.08


def test_tuning_path_is_the_leave_one_out_loss_of_each_k():
    training = simulate(600, 2)
    model = KNN(metric="euclidean", calibrate=False).fit(training).model
    y, w = training.y, training.w
    for k, score in zip(model.tuning["k"], model.tuning["score"], strict=True):
        risk = KNN(k=int(k), metric="euclidean").fit(training).held_out().clip(1e-6, 1 - 1e-6)
        assert score == pytest.approx(-w @ np.log(np.where(y, risk, 1 - risk)) / w.sum())
    assert model.k == model.tuning["k"][model.tuning["score"].argmin()]
    assert KNN(k=5, calibrate=True).fit(training).model.tuning is None


def test_tunes_on_validation_rows_if_given():
    training, validation = simulate(600, 2), simulate(400, 2, seed=1)
    model = KNN().fit(replace(training, validation=validation)).model
    risk, y, w = model.risk(validation.X), validation.y, validation.w
    loss = -w @ np.log(np.where(y, risk, 1 - risk)) / w.sum()
    assert model.tuning["score"].min() == pytest.approx(loss)


@pytest.mark.parametrize("metric", ["euclidean", "mahalanobis", "supervised"])
def test_constant_predictors_give_the_mean_risk(metric):
    training = replace(simulate(200, 2), X=np.full((200, 2), 0.1))
    risk = KNN(metric=metric).fit(training).model.risk(np.array([[0.1, 0.1], [5, -1e30]]))
    np.testing.assert_allclose(risk, training.mean_risk, atol=1e-3)


def test_threads_and_pickling_change_nothing(monkeypatch):
    training = simulate(3_000, 3)
    trained = KNN().fit(training)
    size, risk = len(pickle.dumps(trained.model)), trained.model.risk(training.X)
    assert len(pickle.dumps(trained.model)) == size
    monkeypatch.setenv("SURVWEIGHT_THREADS", "1")
    again = pickle.loads(pickle.dumps(KNN().fit(training)))
    np.testing.assert_array_equal(again.model.risk(training.X), risk)
    np.testing.assert_array_equal(again.held_out(), trained.held_out())
    assert trained.model.risk(training.X[:0]).shape == (0,)


def test_a_few_large_clusters_do_not_bias_the_calibration():
    cohort = sw.datasets.simulate_cohort(4_000, seed=1).assign(site=np.arange(4_000) % 2)
    fit = sw.ipcw_knn("Surv(time, event) ~ age + sbp", cohort, tau=5, cluster="site")
    assert fit.summary(cohort).observed_expected.estimate == pytest.approx(1, abs=0.06)
    assert "leave-one-out" in repr(fit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be a whole number"),
        ({"metric": "euclidian"}, "Did you mean 'euclidean'"),
        ({"calibrate": "yes"}, "calibrate must be True or False"),
        ({"metric": "euclidean", "ridge": 1}, "applies only to metric='supervised'"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(SettingError, match=message):
        KNN(**options)


def test_sizes_that_cannot_work_are_refused():
    training = simulate(50, 1)
    with pytest.raises(FitError, match="k=51 is more than the 50 training rows"):
        KNN(k=51).fit(training)
    wide = Term("id", "factor", 0, ("id",), tuple(map(str, range(4_000))))
    with pytest.raises(FitError, match="4,000 from id"):
        KNN().fit(replace(training, terms=(wide,)))


def test_it_declares_its_patient_data_and_its_folds():
    training = simulate(200, 2)
    supervised, euclidean = KNN().fit(training), KNN(metric="euclidean").fit(training)
    assert supervised.model.holds_patient_data
    np.testing.assert_array_equal(supervised.folds, training.folds(5, 0))
    assert euclidean.folds is None


def test_a_damaged_model_is_refused():
    model = KNN(k=5).fit(simulate(50, 2)).model
    for damage in ({"k": 51}, {"w": model.w[:-1]}, {"points": model.points * np.nan}):
        with pytest.raises(ValueError, match="do not agree"):
            replace(model, **damage)
