"""The SVM family as learners: formulations, tuning, calibration and bad input."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

import survweight as sw
from survweight.base.terms import Term
from survweight.errors import DataError, FitError, SettingError
from survweight.learners.base import TrainingSet
from survweight.learners.coordinates import Coordinates
from survweight.learners.svm import OCSVM, OPSVM, SVM, procedure, tuning
from survweight.learners.svm.kernel import SVMKernel
from survweight.learners.svm.platt import Platt
from survweight.learners.svm.problem import MarginProblem
from survweight.learners.svm.solver import Solver
from survweight.numerics.logistic import expit
from survweight.numerics.ranks import weighted_auc


def training_set(X, y, w=None, **more):
    terms = tuple(Term(f"x{j}", "numeric", j, (f"x{j}",)) for j in range(X.shape[1]))
    w = np.ones(len(y)) if w is None else w
    return TrainingSet(np.ascontiguousarray(X, float), np.asarray(y, float), w, terms, **more)


def ring(n, seed=0):
    """Risk rises with the distance from the centre."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2))
    return training_set(X, rng.random(n) < expit((X**2).sum(axis=1) - 4.5))


def auc(score, rows):
    return weighted_auc(np.asarray(score), rows.y, rows.w)


def banana(events, seed):
    data = sw.datasets.load("banana").sample(frac=1, random_state=seed)
    pool, test = data.iloc[:4000], data.iloc[4000:]
    return pool[(pool["event"] == 0) | (pool["event"].cumsum() <= events)], test


@pytest.mark.parametrize(
    ("learner", "events_ask", "others_ask", "sensitive", "sign"),
    [  # (s, t) asks that s (f - t) >= 0
        (SVM(intercept=False, cost_sensitive=False), (1, 1), (-1, -1), False, 1),
        (SVM(), (1, 1), (-1, -1), True, 1),
        (OCSVM(), (1, 1), (1, 1), False, -1),
        (OCSVM(rows="non-events"), (0, 0), (1, 1), False, -1),
        (OPSVM(cost_sensitive=False), (-1, 1), (1, 1), False, -1),
        (OPSVM(), (-1, 1), (1, 1), True, -1),
    ],
)
def test_each_machine_solves_its_primal(learner, events_ask, others_ask, sensitive, sign):
    rng, n, cost = np.random.default_rng(5), 24, 3.0
    X, y, w = rng.normal(size=(n, 2)), np.arange(n) % 4 == 0, rng.uniform(0.5, 2, n)
    rows = training_set(X, y, w)
    model = replace(learner, cost=cost, sigma=0.9, tolerance=1e-8).fit(rows).model

    points = (X - X.mean(axis=0)) / X.std(axis=0)
    K = np.exp(-cdist(points, points, "sqeuclidean") / (2 * 0.9**2))
    features = np.linalg.cholesky(K + getattr(learner, "intercept", False))
    s, t = np.where(y[:, None], events_ask, others_ask).T
    gamma = w[~y].sum() / w.sum()
    price = cost * w * (np.where(y, gamma, 1 - gamma) if sensitive else 1)
    A = np.hstack([s[:, None] * features, np.eye(n)])
    best = minimize(
        lambda v: (v[:n] @ v[:n] / 2 + price @ v[n:], np.concatenate([v[:n], price])),
        np.concatenate([np.zeros(n), np.ones(n)]),
        jac=True,
        bounds=[(None, None)] * n + [(0, None)] * n,
        constraints={"type": "ineq", "fun": lambda v: A @ v - s * t, "jac": lambda v: A},
        method="SLSQP",
        options={"ftol": 1e-13, "maxiter": 500},
    )
    np.testing.assert_allclose(model.decision_function(X), sign * features @ best.x[:n], atol=1e-5)
    assert model.kkt_violation <= 1e-8
    assert abs(model.duality_gap) < 1e-6


def test_one_plus_class_without_events_is_one_class():
    rows = replace(ring(300), y=np.zeros(300))
    coordinates, kernel = Coordinates.learn(rows.X, rows.terms), SVMKernel("gaussian", 0.8)
    solutions = []
    for learner in (OPSVM(cost_sensitive=False), OCSVM(), OCSVM(rows="non-events")):
        problem = MarginProblem.build(learner.formulation(0.0), rows, coordinates)
        dual = problem.dual(0.5)
        Solver(1e-3, 10**6, 64).solve(problem.points, kernel, [], dual)
        solutions.append(problem.formulation.risk_sign * dual.coef)
    assert solutions[0].any()
    np.testing.assert_array_equal(solutions[0], solutions[1])
    np.testing.assert_array_equal(solutions[0], solutions[2])


@pytest.mark.parametrize("kernel", ["gaussian", "linear", "polynomial"])
def test_scores_follow_libsvm(kernel):
    from sklearn.svm import SVC

    rng = np.random.default_rng(1)
    X = rng.normal(size=(400, 3))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    y = rng.random(400) < expit(2 * X[:, 0] + X[:, 1] ** 2 - 1)
    ours = SVM(cost=1, sigma=2, kernel=kernel, cost_sensitive=False).fit(training_set(X, y)).model
    peer = {
        "gaussian": SVC(gamma=1 / 8),
        "linear": SVC(kernel="poly", degree=1, gamma=1 / 4),
        "polynomial": SVC(kernel="poly", degree=3, gamma=1 / 4, coef0=1),
    }[kernel].fit(X, y)
    # Only the penalty on our intercept differs.
    assert np.abs(ours.decision_function(X) - peer.decision_function(X)).mean() < 0.05


@pytest.mark.parametrize("learner", [SVM(), OCSVM(rows="non-events"), OPSVM()])
def test_a_fractional_outcome_is_an_event_and_a_non_event(learner):
    rows = ring(200)
    y = np.where(np.arange(200) % 3 == 0, 0.25, rows.y)
    nudged = np.vstack([rows.X, rows.X + 2e-6])  # so that the two do not become one variable
    doubled = training_set(nudged, np.repeat([1, 0], 200), np.r_[y, 1 - y])
    learner = replace(learner, cost=2, sigma=1, tolerance=1e-6)
    one, two = (learner.fit(each).model for each in (replace(rows, y=y), doubled))
    np.testing.assert_allclose(
        one.decision_function(rows.X), two.decision_function(rows.X), atol=1e-4
    )
    assert one.risk(rows.X).mean() == pytest.approx(y.mean(), abs=0.02)


def blended(n, seed=0):
    """Outcomes like the augmented blend: near 0 or 1, or else a risk. The truth comes second."""
    rows = ring(n, seed)
    risk = expit((rows.X**2).sum(axis=1) - 4.5)
    return replace(rows, y=np.where(np.arange(n) % 3, 0.9 * rows.y + 0.1 * risk, risk)), risk


@pytest.mark.parametrize("learner", [SVM(), OCSVM(), OCSVM(rows="non-events"), OPSVM()])
def test_outcomes_that_are_all_fractions_give_the_true_risk(learner):
    rows, risk = blended(900)
    trained = learner.fit(rows)
    assert np.abs(trained.model.risk(rows.X) - risk).mean() < 0.04  # a constant gives 0.15
    assert trained.held_out().mean() == pytest.approx(rows.mean_risk, abs=0.01)


def test_thinning_keeps_likely_events_and_the_mean_of_fractions(monkeypatch):
    monkeypatch.setattr(tuning, "MOST_TUNING_ROWS", 1000)
    rows, _ = blended(3000)
    sample = tuning.thinned(rows, seed=0)
    assert np.all(sample.w[rows.y > 0.5] == 1)
    assert sample.mean_risk == pytest.approx(rows.mean_risk, abs=0.005)


@pytest.mark.parametrize("learner", [SVM(), OCSVM(), OPSVM()])
@pytest.mark.parametrize("seed", range(2))
def test_units_do_not_matter(learner, seed):
    rng = np.random.default_rng(seed)
    rows, _ = blended(300, seed)
    rows = replace(rows, w=rng.uniform(0.5, 2, 300))
    noise = 1 + 1e-14 * rng.normal(size=300)  # as from working models in other units
    other = replace(
        rows, X=rows.X * [12, 1 / 38.67] + [0, 273.15], y=rows.y * noise, w=rows.w * noise
    )
    one, two = learner.fit(rows), learner.fit(other)
    np.testing.assert_array_equal(one.model.tuning["score"], two.model.tuning["score"])
    np.testing.assert_allclose(one.model.risk(rows.X), two.model.risk(other.X), atol=1e-9)
    np.testing.assert_allclose(one.held_out(), two.held_out(), atol=1e-9)


@pytest.mark.parametrize("kernel", ["gaussian", "linear", "polynomial"])
def test_a_model_says_whether_it_holds_training_rows(kernel):
    rows = ring(200)
    trained = SVM(cost=1, sigma=2, kernel=kernel).fit(rows)
    model = trained.model
    holds = cdist(model.support, model.coordinates.points(rows.X)).min() < 1e-5
    assert model.holds_patient_data == holds == (kernel != "linear")
    np.testing.assert_array_equal(trained.folds, rows.folds(3, seed=0))


def test_a_large_model_predicts_closely_in_single_precision_and_row_by_row():
    pci = sw.datasets.simulate_registry("death", n=3000)
    rows = training_set(pci.iloc[:, 1:].to_numpy(), pci["death"])
    model = SVM(cost=1, sigma=6).fit(rows).model
    assert model.single_precision
    X = np.vstack([rows.X[:500], np.full(rows.X.shape[1], 1e300)])
    risk = model.risk(X)
    np.testing.assert_allclose(risk, replace(model, single_precision=False).risk(X), rtol=1e-4)
    np.testing.assert_allclose(risk[:5], [model.risk(X[[i]])[0] for i in range(5)], rtol=1e-12)
    strict = SVM(cost=1, sigma=6, tolerance=1e-7).fit(rows).model
    assert not strict.single_precision


def test_the_reference_level_does_not_matter():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.normal(size=300), "site": rng.choice(list("abcd"), 300)})
    data["y"] = rng.random(300) < expit(data["x"] + 2 * (data["site"] == "c") - 2)
    other = data.assign(site=pd.Categorical(data["site"], list("cadb")))
    scores = [
        sw.tc_svm("y ~ x + site", each, cost=3, sigma=1, tolerance=1e-8).decision_function(each)
        for each in (data, other)
    ]
    np.testing.assert_allclose(*scores, atol=1e-6)


@pytest.mark.parametrize("events", [5, 50])
def test_default_op_svm_finds_the_banana(events):
    train, test = banana(events, seed=events)
    fit = sw.op_svm("event ~ .", train)
    assert auc(fit.predict(test), training_set(test[["x1"]].to_numpy(), test["event"])) > 0.92


def test_ipcw_svm_recovers_the_true_risk_from_censored_data():
    cohort = sw.datasets.simulate_cohort(9000, seed=3)
    train, test = cohort.iloc[:4000], cohort.iloc[4000:]
    risk = sw.ipcw_svm("Surv(time, event) ~ . - true_risk", train, tau=5).predict(test)
    assert risk.mean() == pytest.approx(test["true_risk"].mean(), rel=0.2)
    assert risk.corr(test["true_risk"], method="spearman") > 0.85


def test_late_recruits_get_their_true_risk_when_entry_is_a_predictor():
    rng, n = np.random.default_rng(0), 2000
    data = pd.DataFrame({"x": rng.normal(size=n), "entry": rng.uniform(2010, 2018, n)})
    hazard = 0.05 * np.exp(0.7 * data["x"])
    onset, followed = rng.exponential(1 / hazard), 2019 - data["entry"]
    data = data.assign(time=np.minimum(onset, followed), event=onset <= followed)
    risk = sw.ipcw_svm("Surv(time, event) ~ x + entry", data, tau=5).predict(data)
    error = risk - (1 - np.exp(-5 * hazard))
    assert np.sqrt(np.mean(error**2)) < 0.05
    assert abs(error[followed < 5].mean()) < 0.03


@pytest.mark.parametrize("learner", [SVM(), OCSVM(), OPSVM()])
def test_default_risks_are_calibrated(learner):
    train, test = ring(1200), ring(20_000, seed=1)
    risk = learner.fit(train).model.risk(test.X)
    assert risk.mean() == pytest.approx(train.mean_risk, rel=0.15)
    assert np.abs(risk - expit((test.X**2).sum(axis=1) - 4.5)).mean() < 0.03


def test_tuning_on_noise_does_not_flatter_the_summary_or_spread_the_risks():
    tuned, honest, spread = [], [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rows = training_set(rng.normal(size=(240, 4)), rng.random(240) < 0.2)
        trained = SVM().fit(rows)
        tuned.append(trained.model.tuning["score"].max())
        honest.append(auc(trained.held_out(), rows))
        spread.append(trained.model.risk(rng.normal(size=(500, 4))).std())
    assert np.mean(tuned) > 0.55
    assert np.mean(honest) == pytest.approx(0.5, abs=0.03)
    assert np.mean(spread) < 0.03


def test_held_out_risks_stay_on_one_scale_when_the_folds_differ_in_level():
    pci = sw.datasets.simulate_registry("dissection", n=3000)
    rows = training_set(pci.iloc[:, 1:].to_numpy(), pci["dissection"])
    trained = SVM(cost=1, sigma=6).fit(rows)
    risk = pickle.loads(pickle.dumps(trained.held_out))()
    assert risk.mean() == pytest.approx(rows.mean_risk, rel=0.2)
    assert auc(risk, rows) > 0.75


@pytest.mark.parametrize("learner", [SVM(), OCSVM(), OPSVM()])
@pytest.mark.parametrize("seed", range(3))
def test_risk_never_falls_as_the_score_rises_with_three_events(learner, seed):
    X = np.random.default_rng(seed).normal(size=(200, 3))
    trained = learner.fit(training_set(X, np.arange(200) < 3))
    risk = trained.model.risk(X)[np.argsort(trained.model.decision_function(X))]
    assert np.all(np.diff(risk) >= 0)
    assert risk[0] < risk[-1] < 1
    assert np.isfinite(trained.held_out()).all()


def test_platt_recovers_a_curve_and_never_reverses_it():
    score, w = np.linspace(-3, 3, 20_000), np.ones(20_000)
    curve = Platt.learn(score, expit(2 * score - 1), w, 1.0, 1e-10)
    assert (curve.intercept, curve.slope) == pytest.approx((-1, 2), abs=0.01)
    reverse = Platt.learn(score, expit(-score - 1), w, 1.0, 1e-10)
    assert 0 < reverse.slope < 0.001
    assert reverse.risk(score).mean() == pytest.approx(expit(-score - 1).mean())


def test_outliers_get_the_risk_that_outliers_have():
    rng = np.random.default_rng(0)
    score = np.r_[rng.normal(size=5_000), rng.uniform(5, 15, 50)]
    truth = expit(np.minimum(score, 1.5) - 0.5)  # 0.73 at most
    curve = Platt.learn(score, 1.0 * (rng.random(5_050) < truth), np.ones(5_050), 1.0, 1e-10)
    assert curve.risk(np.array([-1, 0, 1])) == pytest.approx([0.18, 0.38, 0.62], abs=0.04)
    assert 0.7 < curve.risk(np.array([1e3])) < 0.9  # a straight line gives over 0.99 from 7 on
    assert (np.diff(curve.centred_at(2).risk(np.sort(score))) > 0).all()
    assert curve.centred_at(2).risk(score + 2) == pytest.approx(curve.risk(score))


def test_an_odd_but_harmless_patient_is_not_given_certain_relapse(gbsg):
    formula = "Surv(rfstime, status) ~ age + size + grade + nodes + pgr + er + meno + hormon"
    fit = sw.op_svm(formula, gbsg, tau=1826)
    highest = gbsg.assign(risk=fit.predict()).nlargest(40, "risk")
    observed = sw.assess("Surv(rfstime, status) ~ risk", highest, tau=1826).observed_risk
    assert fit.predict(gbsg[:1].assign(pgr=5_000, age=21)).item() < min(observed.upper, 0.95)


def test_one_se_is_refused_where_there_is_no_choice_of_cost():
    with pytest.raises(SettingError, match="one_se=False chooses among costs"):
        OPSVM(cost=[1], one_se=False).fit(ring(100))


def test_validation_data_choose_the_settings():
    rows, validation = ring(400), ring(600, seed=1)
    learner = OPSVM(cost=[10, 0.1], sigma=[0.05, 1], one_se=False)
    model = learner.fit(replace(rows, validation=validation)).model
    grid = model.tuning
    for sigma, cost, score in zip(grid["sigma"], grid["cost"], grid["score"], strict=True):
        alone = OPSVM(cost=cost, sigma=sigma).fit(rows).model
        assert alone.tuning is None
        assert score == pytest.approx(
            auc(alone.decision_function(validation.X), validation), abs=0.01
        )
    best = grid["score"].argmax()
    assert (model.sigma, model.cost) == (grid["sigma"][best], grid["cost"][best])
    assert "validation data" in model.method()
    with pytest.raises(DataError, match="validation needs both"):
        learner.fit(replace(rows, validation=replace(validation, y=np.zeros(600))))


def test_the_one_standard_error_rule_prefers_a_low_cost():
    kernels = tuple(SVMKernel("gaussian", sigma) for sigma in (1, 2, 4))
    scores = np.array([0.70, 0.79, 0.78, 0.80, 0.79, 0.75])  # the error is 0.027
    assert tuning.SVMGrid(kernels, (1, 10), True).pick(scores, events=100) == 4
    assert tuning.SVMGrid(kernels, (1, 10), False).pick(scores, events=100) == 3


def test_many_rows_are_tuned_on_a_sample_and_fitted_whole(monkeypatch):
    for module in (tuning, procedure):
        monkeypatch.setattr(module, "MOST_TUNING_ROWS", 500)
    rows = ring(1500)
    sample = tuning.thinned(rows, seed=0)
    assert np.count_nonzero(sample.w) == 500
    assert np.all(sample.w[rows.y == 1] == 1)
    assert sample.w.sum() == pytest.approx(1500)
    model = OPSVM().fit(rows).model
    assert "sample of 500 rows" in model.method()
    assert len(model.support) > 500


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    rows, risks = ring(5200), []
    for threads in ("1", "3"):
        monkeypatch.setenv("SURVWEIGHT_THREADS", threads)
        risks.append(SVM(cost=1, sigma=[1, 2], memory_mb=48).fit(rows).model.risk(rows.X))
    np.testing.assert_array_equal(*risks)


def test_non_convergence_is_reported():
    data = sw.datasets.load("banana").head(400)
    with pytest.warns(sw.SurvweightWarning, match="did not converge in 10 iterations"):
        fit = sw.tc_svm("event ~ .", data, cost=100, sigma=0.5, max_iterations=10)
    assert fit.model.kkt_violation > 0.1


@pytest.mark.parametrize("learner", [SVM(), SVM(kernel="linear"), OCSVM(), OPSVM()])
def test_constant_predictors_give_the_mean_risk(learner):
    rows = training_set(np.ones((100, 2)), np.arange(100) < 20)
    trained = learner.fit(rows)
    np.testing.assert_allclose(trained.model.risk(rows.X), 0.2, atol=1e-3)
    np.testing.assert_allclose(trained.held_out(), 0.2, atol=0.01)


@pytest.mark.parametrize("kernel", ["gaussian", "linear", "polynomial"])
def test_absurd_inputs_still_give_a_risk(kernel):
    model = SVM(cost=1, sigma=2, kernel=kernel).fit(ring(200)).model
    risk = model.risk(np.array([[1e300, -1e300], [0.0, 1e12]]))
    assert np.all((risk >= 0) & (risk <= 1))


def test_too_few_events_or_clusters_are_refused():
    X = ring(60).X
    with pytest.raises(FitError, match="each need events; the data have 2"):
        OPSVM().fit(training_set(X, np.arange(60) < 2))
    with pytest.raises(FitError, match="have 10, in 1 cluster"):
        OPSVM().fit(training_set(X, np.arange(60) < 10, groups=np.arange(60) // 10))


@pytest.mark.parametrize(
    ("learner", "settings", "message"),
    [
        (SVM, {"cost": 0}, "cost must be a finite number"),
        (SVM, {"cost": "1"}, "got '1'"),
        (OPSVM, {"sigma": [1, np.nan]}, "sigma must be a finite number"),
        (OPSVM, {"sigma": []}, "from 1 to 100 values"),
        (OPSVM, {"kernel": "rbf"}, "kernel must be one of"),
        (OPSVM, {"memory_mb": 1}, "memory_mb must be"),
        (OPSVM, {"cost_sensitive": "yes"}, "True or False"),
        (OCSVM, {"rows": "nonevents"}, "Did you mean 'non-events'"),
        (OCSVM, {"kernel": "linear"}, "the same score"),
    ],
)
def test_bad_settings_are_refused(learner, settings, message):
    with pytest.raises(SettingError, match=message):
        learner(**settings)


def test_a_damaged_model_is_refused():
    model = SVM(cost=1, sigma=1).fit(ring(200)).model
    with pytest.raises(ValueError, match="do not match"):
        replace(model, dual_coef=model.dual_coef[1:])
    with pytest.raises(ValueError, match="kernel"):
        replace(model.kernel, name="cubic")
