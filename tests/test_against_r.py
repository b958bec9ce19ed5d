"""Whole analyses of real data, beside the answers that reference/core.R stored."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import chi2

import survweight as sw
from survweight.metrics.pooling import pooled_pvalue, pooled_wald, rubin

TAU = 3000.5


def pair(estimate):
    return [estimate.estimate, estimate.se]


@pytest.fixture(params=["gbsg", "rotterdam", "mgus2", "flchain"])
def analysis(request, from_r):
    expected = from_r["analyses"][request.param]
    data = sw.datasets.load(request.param)
    data = data.dropna(subset=data.columns.intersection(["hgb", "creatinine"]))
    fit = sw.ipcw_glm(expected["formula"], data, tau=expected["tau"], censoring="~ 1")
    return fit, data, expected


def test_weights_coefficients_and_errors(analysis, spaced):
    fit, _, expected = analysis
    assert_allclose(spaced(fit.weights), expected["weights"], rtol=1e-11)
    assert_allclose(fit.coef, expected["coef"], rtol=1e-8)
    if expected["se"]:
        assert_allclose(fit.se, expected["se"], rtol=1e-6)


def test_statistics(analysis):
    fit, _, expected = analysis
    summary = fit.summary()
    assert_allclose(pair(summary.harrell_c), expected["harrell_c"], rtol=1e-6)
    assert_allclose(summary.uno_c.estimate, expected["uno_c"][0], rtol=1e-6)
    assert_allclose(summary.uno_c.se, expected["uno_c"][1], rtol=0.01)  # R fixes the weights
    for name in ("auc", "brier"):
        assert_allclose(getattr(summary, name).estimate, expected[name][0], rtol=1e-7)
        assert_allclose(getattr(summary, name).se, expected[name][1], rtol=1e-3)
    groups = summary.hosmer_lemeshow.table
    assert_allclose(groups["observed"], expected["decile_risk"], rtol=1e-9)
    assert_allclose(groups["se"], expected["decile_se"], rtol=1e-9)


def test_paired_differences(analysis):
    fit, data, expected = analysis
    result = sw.compare({"age": expit(data["age"] / 40 - 2), "fit": fit}, data).differences
    for name in ("auc", "brier"):
        difference, se = expected[f"{name}_difference"]
        assert_allclose(result.loc[(name, "fit"), "difference"], difference, rtol=1e-6)
        assert_allclose(result.loc[(name, "fit"), "se"], se, rtol=1e-3)


def test_flchain():
    data = sw.datasets.load("flchain")
    formula = "Surv(futime, death) ~ age + sex + log(creatinine)"
    fit = sw.ipcw_glm(formula, data, tau=4000.5, censoring="~ 1")
    summary = fit.summary()
    assert (fit.nobs, summary.counts.events, summary.counts.unknown) == (6524, 1735, 996)
    assert_allclose(fit.weights.max(), 1.24133718, atol=1e-8)
    assert_allclose(fit.coef, [-9.885399033, 0.129118813, 0.180501436, 1.355471240], atol=1e-9)
    assert_allclose(fit.se, [0.29490066, 0.00402034, 0.08060502, 0.17288462], atol=1e-8)
    assert_allclose(pair(fit.harrell_c), [0.781266653, 0.005379757], atol=1e-9)
    assert_allclose(pair(summary.auc), [0.820304834, 0.006371309], atol=1e-9)
    assert_allclose(summary.brier.estimate, 0.138751942, atol=1e-9)
    assert_allclose(summary.brier.se, 0.002743271, atol=3e-8)
    assert_allclose(fit.k_calibration.statistic, 12.6531236, atol=1e-7)
    assert fit.k_calibration.table["n"].tolist() == [863, 1393, 690, 510, 3068]


@pytest.mark.parametrize(
    ("key", "side", "sampled"),
    [
        ("cox", "age + size + nodes", False),
        ("cox_strata", "age + nodes + strata(meno)", False),
        ("cox_sampled", "age + size + nodes", True),
        ("strata", "strata(size)", False),
    ],
)
def test_censoring_models(rotterdam, from_r, spaced, key, side, sampled):
    weights = 1 + rotterdam["pid"] % 3 if sampled else None
    found = sw.ipc_weights(f"Surv(dtime, death) ~ {side}", rotterdam, tau=TAU, weights=weights)
    assert_allclose(spaced(found), from_r["censoring"][key], rtol=1e-8)


@pytest.mark.parametrize("key", ["score", "robust_score"])
def test_score_test(rotterdam, from_r, key):
    weights = 1 + rotterdam["pid"] % 3 if key == "robust_score" else None
    formula = "Surv(dtime, death) ~ age + size + nodes"
    fit = sw.ipcw_glm(formula, rotterdam, tau=TAU, weights=weights, augment=False)
    statistic = chi2.isf(fit.summary().diagnostics.pvalue, 4)
    assert_allclose(statistic, from_r["censoring"][key], rtol=1e-8)


def test_errors_under_cox_weights(rotterdam, from_r):
    formula = "Surv(dtime + pid / 1e4, death) ~ age + nodes"
    fit = sw.ipcw_glm(formula, rotterdam, tau=TAU, censoring="~ age + nodes", augment=False)
    assert_allclose(fit.coef, from_r["censoring"]["wglm_coef"], rtol=1e-7)
    assert_allclose(fit.se, from_r["censoring"]["wglm_se"], rtol=1e-5)


def test_sampling_weights_and_clusters(rotterdam, from_r):
    options = {"weights": 1 + rotterdam["pid"] % 3, "cluster": rotterdam["pid"] // 4}
    summary = sw.assess(
        "Surv(dtime, death) ~ nodes", rotterdam, tau=TAU, censoring="~ 1", **options
    )
    assert_allclose(pair(summary.observed_risk), from_r["sampling"]["risk"], rtol=1e-9)
    assert_allclose(pair(summary.harrell_c), from_r["sampling"]["harrell_c"], rtol=1e-9)


def test_competing_events(mgus2, from_r):
    formula = "Surv(time, status) ~ plogis(mspike - 4)"
    summary = sw.assess(formula, mgus2, tau=120.5, cause=1, censoring="~ 1")
    assert_allclose(pair(summary.harrell_c), from_r["competing"]["harrell_c"], rtol=1e-9)
    for name in ("auc", "brier"):
        assert_allclose(getattr(summary, name).estimate, from_r["competing"][name][0], rtol=1e-9)
        assert_allclose(getattr(summary, name).se, from_r["competing"][name][1], rtol=1e-3)


def test_aalen_johansen(mgus2):
    fit = sw.ipcw_glm("Surv(time, status) ~ 1", mgus2, tau=120, cause=1)
    risk = fit.predict().iloc[0]
    assert_allclose(
        [risk, fit.se.iloc[0] * risk * (1 - risk)], [0.063722168, 0.006796848], atol=1e-9
    )
    assert_allclose(pair(fit.summary().observed_risk), [0.063722168, 0.006796848], atol=1e-9)


def test_rubins_rules(from_r):
    r = from_r["pooling"]
    estimate, variance, df = rubin(
        np.array(r["estimates"]), np.array(r["variances"]), r["complete_df"]
    )
    assert_allclose(
        [estimate, np.sqrt(variance), df], [r["estimate"], r["se"], r["df"]], rtol=1e-10
    )


def test_pooled_tests(from_r):
    r = from_r["pooling"]
    estimates = np.array(r["estimates"])
    within = np.array([[0.05, 0.01], [0.01, 0.04]])
    assert_allclose(pooled_wald(np.c_[estimates, estimates[::-1] ** 2], within)[1], r["d1"])
    assert_allclose(pooled_pvalue(15 * estimates, 3), r["d2"])
