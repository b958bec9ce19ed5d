"""The calibration intercept and curve, and the measures at a threshold."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from statsmodels.stats.proportion import proportion_confint

import survweight as sw
from survweight.errors import DataError, SettingError

FORMULA = "Surv(time, event) ~ true_risk"
SHARES = ["sensitivity", "specificity", "ppv", "npv"]


def test_intercept_curve_and_distances_equal_r(gbsg, horizons_from_r):
    summary = sw.assess("status ~ p", gbsg.assign(p=expit(np.log(gbsg["nodes"]) - 1.5)))
    found = summary.calibration_intercept
    assert_allclose([found.estimate, found.se], horizons_from_r["intercept"], rtol=1e-6)
    assert_allclose(summary.calibration_curve([0.2, 0.5, 0.8]), horizons_from_r["curve"], rtol=1e-6)
    distances = [summary.ici, summary.e50, summary.e90]
    assert_allclose([e.estimate for e in distances], horizons_from_r["distances"], rtol=1e-6)
    assert all(0 <= e.lower < e.estimate < e.upper for e in distances)


@pytest.mark.parametrize("dependent", [False, True])
def test_a_known_miscalibration_is_found(dependent):
    data = sw.datasets.simulate_cohort(20_000, seed=1, dependent_censoring=dependent)
    data["high"] = expit(logit(data["true_risk"]) + 0.5)
    right, wrong = (
        sw.assess(f"Surv(time, event) ~ {p}", data, tau=5) for p in ("true_risk", "high")
    )
    assert right.diagnostics.augmented == dependent
    assert right.ici.lower == 0
    assert wrong.ici.lower < (data["high"] - data["true_risk"]).mean() < wrong.ici.upper
    assert wrong.calibration_intercept.lower < -0.5 < wrong.calibration_intercept.upper


def test_with_few_distinct_risks_the_curve_joins_the_groups():
    data = {
        "p": np.repeat([0.1, 0.3, 0.5], 100),
        "y": np.arange(300) % 100 < np.repeat([20, 25, 70], 100),
    }
    assert sw.assess("y ~ p", data).ici.estimate == pytest.approx((0.1 + 0.05 + 0.2) / 3)
    constant = sw.assess("y ~ p", data | {"p": np.full(300, 0.5)})
    assert constant.e90.estimate == pytest.approx(0.5 - 115 / 300)
    with pytest.raises(DataError, match="not a probability"):
        sw.assess("y ~ I(100 * p)", data).calibration_curve()


@settings(max_examples=30)
@given(st.lists(st.tuples(st.floats(-30, 30), st.booleans()), max_size=12))
def test_the_intercept_solves_its_equation_however_extreme_the_risks(rows):
    score, y = np.transpose([(0, True), (1, False), *rows])
    p = expit(score)
    shift = sw.assess("y ~ p", {"y": y, "p": p}).calibration_intercept.estimate
    assert expit(logit(p) + shift).sum() == pytest.approx(y.sum(), abs=1e-6)


def test_a_threshold_by_hand():
    # Weights: 1 before the censoring at 2, then 5/4. The events by tau are the first and third.
    data = {"time": [1, 2, 3, 6, 7, 8], "event": [1, 0, 1, 0, 0, 0]}
    data["true_risk"] = [0.9, 0.5, 0.1, 0.2, 0.1, 0.1]
    found = sw.assess(FORMULA, data, tau=5).at_threshold(0.2).to_frame()["estimate"]
    assert_allclose(found, [1 / 2.25, 2 / 3, 1 / 2.25, 2 / 3, 1 / 2, (1 - 1.25 / 4) / 6])


@pytest.mark.parametrize("threshold", [0.1, 0.0001])
def test_without_censoring_shares_have_wilsons_interval(cohort, threshold):
    y, called = cohort["event"] == 1, cohort["true_risk"] >= threshold
    found = sw.assess("event ~ true_risk", cohort).at_threshold(threshold)
    pairs = [(called, y), (~called, ~y), (y, called), (~y, ~called)]
    for name, (right, among) in zip(SHARES, pairs, strict=True):
        share = getattr(found, name)
        if not among.any():
            assert share.reason == "nobody of known status is below the threshold"
            continue
        limits = proportion_confint(right[among].sum(), among.sum(), method="wilson")
        expected = [right[among].mean(), *limits]
        assert_allclose([share.estimate, share.lower, share.upper], expected, atol=1e-12)


@pytest.mark.parametrize(("censoring", "tolerance"), [("~ 1", 1e-4), ("~ age", 0.02)])
def test_errors_are_derivatives_with_respect_to_the_weights(censoring, tolerance):
    data = sw.datasets.simulate_cohort(1_200, seed=3, competing=True, dependent_censoring=True)
    data["site"] = np.arange(len(data)) % 8

    def measures(weights):
        options = {"cause": 1, "censoring": censoring, "cluster": "site", "weights": weights}
        summary = sw.assess(FORMULA, data, tau=5, **options)
        found = summary.at_threshold(0.08)
        each = [getattr(found, name) for name in (*SHARES, "positive", "net_benefit")]
        return pd.DataFrame([e.numbers() for e in (*each, summary.calibration_intercept)])

    base = measures(np.ones(len(data)))
    moved = [measures(1 + 1e-6 * (data["site"] == site))["estimate"] for site in range(8)]
    slopes = (np.array(moved) - base["estimate"].to_numpy()) / 1e-6
    assert_allclose(base["se"], np.linalg.norm(slopes, axis=0), rtol=tolerance)


def test_thresholds_of_points_and_bad_thresholds(cohort):
    risk = sw.assess(FORMULA, cohort, tau=5, censoring="~ 1")
    points = sw.assess("Surv(time, event) ~ I(100 * true_risk)", cohort, tau=5, censoring="~ 1")
    assert points.at_threshold(10).ppv == risk.at_threshold(0.1).ppv
    assert "Net benefit: not available" in str(points.at_threshold(10))
    for bad in (10, 0, "0.1", [0.1, 0.2], np.nan):
        with pytest.raises(SettingError, match="threshold, being a risk"):
            risk.at_threshold(bad)


def test_imputations_widen_the_intervals(cohort):
    noise = np.random.default_rng(0).normal(0, 0.3, 3)
    frames = [cohort.assign(true_risk=expit(logit(cohort["true_risk"]) + e)) for e in noise]
    pooled, each = sw.assess(FORMULA, frames, tau=5), [sw.assess(FORMULA, f, tau=5) for f in frames]
    for pick in (
        lambda s: s.ici,
        lambda s: s.calibration_intercept,
        lambda s: s.at_threshold(0.1).ppv,
    ):
        assert pick(pooled).estimate == pytest.approx(np.mean([pick(s).estimate for s in each]))
        assert pick(pooled).se > np.mean([pick(s).se for s in each])
        assert pick(pooled).upper > np.mean([pick(s).upper for s in each])
    widths = [s.calibration_curve([0.1]).eval("upper - lower").item() for s in (pooled, *each)]
    assert widths[0] > np.mean(widths[1:])
