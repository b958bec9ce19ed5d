"""Bayesian networks against hand calculation, and their calibration against known risks."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import survweight as sw
from survweight.errors import FitError, SettingError
from survweight.learners.bayesnet import BayesNet

FORMULA = "Surv(time, event) ~ age + sex + sbp + bmi + hdl + chol + smoking + bp_med + diabetes"
PLAIN = {"smoothing": 0, "calibrate": False}


@pytest.fixture(scope="module")
def cohort():
    return sw.datasets.simulate_cohort(3_000, seed=1)


def test_two_tables_by_hand():
    # The censored second row has weight 0, the first has 1, and the other eight have 9/8.
    data = pd.DataFrame(
        {
            "time": [1, 2, 3, 3, 3, 6, 6, 6, 6, 6],
            "event": [1, 0, 1, 1, 1, 0, 0, 0, 0, 0],
            "a": list("uvuuvuuuvv"),
            "b": list("ssttssstst"),
        }
    )
    new = pd.DataFrame({"a": ["u"], "b": ["s"]})
    events, others = 1 + 3 * 9 / 8, 5 * 9 / 8
    naive = sw.ipcw_bayesnet("Surv(time, event) ~ a + b", data, tau=5, censoring="~ 1", **PLAIN)
    with_event = events * ((1 + 2 * 9 / 8) / events) * ((1 + 9 / 8) / events)
    without = others * (3 / 5) * (3 / 5)
    assert naive.predict(new).item() == pytest.approx(with_event / (with_event + without))
    linked = naive.update(parents={"b": ["a"]})
    assert linked.predict(new).item() == pytest.approx(1 / (1 + 2 * 9 / 8))


def test_smoothing_by_hand():
    data = pd.DataFrame({"y": [1, 1, 0, 0, 0, 0, 0, 0], "a": list("uuuvvvvv")})
    fit = sw.ipcw_bayesnet("y ~ a", data, smoothing=1, calibrate=False)
    odds = (1 / 3) * np.array([(2 * 0.75 + 1) / (0.25 + 1), 1 / (5 * 0.25 + 1)])
    np.testing.assert_allclose(fit.predict(data[2:4]), odds / (1 + odds))


def table_density(data, w, node, parents):
    w = pd.Series(w, data.index)
    total = w.groupby([data[p] for p in parents]).transform("sum") if parents else w.sum()
    return (w.groupby([data[name] for name in [node, *parents]]).transform("sum") / total).values


def gaussian_density(responses, design, w):
    root = np.sqrt(w)[:, None]
    residuals = responses - design @ np.linalg.lstsq(design * root, responses * root, rcond=None)[0]
    covariance = (residuals * w[:, None]).T @ residuals / w.sum()
    return scipy.stats.multivariate_normal(cov=covariance).pdf(residuals)


def indicators(data, *names):
    return pd.get_dummies(data[list(names)].astype(str), dtype=float).to_numpy()


def test_the_authors_network_matches_a_direct_calculation():
    cohort = sw.datasets.simulate_cohort(30_000, seed=1)
    fit = sw.ipcw_bayesnet(
        "Surv(time, event) ~ sex + age + bmi + smoking + diabetes + bp_med"
        " + log(sbp) + log(hdl) + log(chol)",
        cohort,
        tau=5,
        parents={
            "age": ["sex"],
            "bmi": ["age"],
            "smoking": ["age"],
            "diabetes": ["bmi"],
            "bp_med": ["age", "bmi", "diabetes"],
            "sbp": ["sex", "age", "bmi:bp_med", "smoking"],
            "hdl": ["sex", "age", "bmi", "diabetes"],
        },
        bins={"age": [50, 60, 70], "bmi": [25, 30]},
        distributions={"sbp": "gaussian", "hdl": "gaussian", "chol": "gaussian"},
        joint=[["hdl", "chol"]],
        **PLAIN,
    )
    data = cohort.assign(
        age=pd.cut(cohort["age"], [0, 50, 60, 70, 200], labels=False),
        bmi=pd.cut(cohort["bmi"], [0, 25, 30, 200], labels=False),
    )
    data["cell"] = 2 * data["bmi"] + data["bp_med"]
    y = ((data["event"] == 1) & (data["time"] <= 5)).to_numpy()
    weights = np.asarray(fit.weights)
    with_and_without = [
        w.sum()
        * table_density(data, w, "sex", [])
        * table_density(data, w, "age", ["sex"])
        * table_density(data, w, "bmi", ["age"])
        * table_density(data, w, "smoking", ["age"])
        * table_density(data, w, "diabetes", ["bmi"])
        * table_density(data, w, "bp_med", ["age", "bmi", "diabetes"])
        * gaussian_density(
            np.log(data[["sbp"]].values), indicators(data, "sex", "age", "cell", "smoking"), w
        )
        * gaussian_density(
            np.log(data[["hdl", "chol"]].values),
            indicators(data, "sex", "age", "bmi", "diabetes"),
            w,
        )
        for w in (weights * y, weights * ~y)
    ]
    expected = with_and_without[0] / sum(with_and_without)
    defined = np.isfinite(expected)  # a few combinations of parents have no events
    assert defined.mean() > 0.99
    np.testing.assert_allclose(fit.predict(cohort)[defined], expected[defined], atol=1e-6)
    assert {("diabetes", "log(chol)"), ("bp_med", "log(sbp)")} < set(fit.model.edges())
    assert len(fit.model.edges()) == 20
    assert "joint Gaussian" in repr(fit)


def test_continuous_parents_enter_linearly_or_binned(cohort):
    options = {"parents": {"sbp": ["age*sex"]}, "tau": 5, **PLAIN}
    options["distributions"] = {"age": "gaussian", "sbp": "gaussian"}
    fit = sw.ipcw_bayesnet("Surv(time, event) ~ age + sex + sbp", cohort, **options)
    y = ((cohort["event"] == 1) & (cohort["time"] <= 5)).to_numpy()
    age, sex = cohort[["age"]].to_numpy(), indicators(cohort, "sex")
    weights = np.asarray(fit.weights)
    for model, by_age in ((fit, age), (fit.update(bins={"age": [60]}), age > 60)):
        event, other = (
            w.sum()
            * table_density(cohort, w, "sex", [])
            * gaussian_density(age, np.ones_like(age), w)
            * gaussian_density(cohort[["sbp"]].to_numpy(), np.hstack([sex, sex * by_age]), w)
            for w in (weights * y, weights * ~y)
        )
        np.testing.assert_allclose(model.predict(cohort), event / (event + other), atol=1e-6)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.permutations("abc"), st.integers(0, 99))
def test_any_complete_graph_gives_each_cell_its_own_risk(order, seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.integers(2, size=(400, 4)), columns=list("abcy"))
    parents = {name: order[:j] for j, name in enumerate(order)}
    fit = sw.ipcw_bayesnet("y ~ a + b + c", data, parents=parents, **PLAIN)
    np.testing.assert_allclose(fit.predict(data), data.groupby(order)["y"].transform("mean"))


@pytest.mark.parametrize("options", [{}, {"calibrate": False}, PLAIN, {"smoothing": 1}])
def test_an_unseen_combination_says_nothing(options):
    cells = [("u", "s"), ("u", "t"), ("v", "s")]
    data = pd.DataFrame([(*c, i < 20) for c in cells for i in range(1_000)], columns=list("aby"))
    fit = sw.ipcw_bayesnet("y ~ a + b", data, parents={"b": "a"}, **options)
    assert fit.predict(pd.DataFrame({"a": ["v"], "b": ["t"]})).item() == pytest.approx(0.02, 0.02)


def test_learning_finds_a_chain_and_leaves_noise_alone():
    rng = np.random.default_rng(0)
    y = rng.random(3_000) < 0.3
    a = y + rng.normal(size=3_000)
    b = a + rng.normal(size=3_000)
    c = np.where(b + rng.normal(size=3_000) > 0, "high", "low")
    data = pd.DataFrame({"y": y, "a": a, "b": b, "c": c, "d": y + rng.normal(size=3_000)})
    model = sw.ipcw_bayesnet("y ~ a + c + b + d", data, parents="learn").model
    assert sorted(model.edges()) == [("a", "b"), ("b", "c")]
    assert model.names == ["a", "c", "b", "d"]
    assert "tree-augmented" in model.method()


def test_calibration_undoes_evidence_counted_many_times(cohort):
    copies = cohort.assign(**{f"age{j}": cohort["age"] for j in range(5)})
    once = sw.ipcw_bayesnet("Surv(time, event) ~ age", copies, tau=5, censoring="~ 1")
    many = once.update(". ~ . + age0 + age1 + age2 + age3 + age4")
    assert (many.predict(copies) - once.predict(copies)).abs().mean() < 0.005
    assert many.update(calibrate=False).predict(copies).mean() > 2 * once.predict(copies).mean()


def test_default_nodes_are_indifferent_to_skew_and_outliers(cohort):
    fit = sw.ipcw_bayesnet("Surv(time, event) ~ age + bmi", cohort, tau=5, censoring="~ 1")
    logged = fit.update(". ~ age + log(bmi)")
    np.testing.assert_allclose(logged.predict(cohort), fit.predict(cohort), atol=0.003)
    with pytest.warns(sw.SurvweightWarning, match="units"):
        wild = fit.predict(pd.DataFrame({"age": 60, "bmi": [cohort["bmi"].max(), 1e9]}))
    assert wild[0] == wild[1]


def test_a_spline_is_one_joint_node(cohort):
    fit = sw.ipcw_bayesnet("Surv(time, event) ~ age + bs(sbp)", cohort, tau=5, parents="learn")
    assert fit.model.names == ["age", "bs(sbp)"]
    assert np.corrcoef(fit.predict(cohort), cohort["true_risk"])[0, 1] > 0.8


def test_settings_are_copied_as_plain_data():
    listed = ["age"]
    network = BayesNet(parents={"sbp": listed}, bins={"age": np.array([-np.inf, 50, np.inf])})
    listed.append("sex")
    assert network == BayesNet(parents={"sbp": "age"}, bins={"age": (50.0,)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"parents": {"age": ["sex"], "sex": ["hdl"], "hdl": ["age"]}},
            "cycle: age -> hdl -> sex -> age",
        ),
        ({"parents": {"age": ["age"]}}, "cycle: age -> age"),
        ({"parents": {"age": ["hdl"]}, "joint": ["age", "hdl"]}, r"cycle: \(age, hdl\)"),
        ({"parents": {"age": ["sexx"]}}, "'sexx', which is not a predictor.*Did you mean 'sex'"),
        ({"parents": {"bmi": ["age"]}}, r"could be any of log\(bmi\), sqrt\(bmi\)"),
        ({"parents": {"sbp": ["age"], "bs(sbp)": []}}, r"names bs\(sbp\) twice"),
        ({"parents": {"sex": ["sbp"]}}, "cannot be a parent of the discrete node sex"),
        ({"parents": "lern"}, "Did you mean 'learn'"),
        ({"parents": ["age"]}, "parents must be a dict"),
        ({"parents": {"age": 3}}, "must be a list of predictors' names"),
        ({"bins": {"age": [60, 50]}}, "rising cut points"),
        ({"bins": {"age": 1}}, "whole number from 2"),
        ({"bins": {"sex": 2}}, "sex is a factor"),
        ({"distributions": {"age": "normal"}}, "must be one of"),
        ({"joint": [["age"]]}, "two or more names"),
        ({"joint": [["age", "hdl"], ["hdl", "sbp"]]}, "names hdl twice"),
        ({"smoothing": -1}, "smoothing must be"),
    ],
)
def test_bad_networks_are_refused_by_name(cohort, options, message):
    formula = "Surv(time, event) ~ age + sex + hdl + log(bmi) + sqrt(bmi) + bs(sbp)"
    with pytest.raises(SettingError, match=message):
        sw.ipcw_bayesnet(formula, cohort, tau=5, **options)


def test_a_huge_table_is_refused(cohort):
    names = ["age", "sbp", "hdl", "chol"]
    with pytest.raises(FitError, match="The table of sex would have"):
        sw.ipcw_bayesnet(
            FORMULA,
            cohort,
            tau=5,
            parents={"sex": names},
            distributions=dict.fromkeys(names, "discrete"),
        )


def test_normal_scores_keep_no_extreme_patients_value(cohort):
    small = cohort[:300].assign(bmi=np.random.default_rng(0).lognormal(size=300))
    knots = sw.ipcw_bayesnet("event ~ bmi", small).model.nodes[0].responses[0].knots
    assert (small["bmi"] <= knots[0]).sum() == (small["bmi"] >= knots[-1]).sum() == 5
