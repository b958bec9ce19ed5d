"""Statistics whose errors no reference value would show, derived again by other means."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import chi2

import survweight as sw

FORMULA = "Surv(time, event) ~ risk"
OPTIONS = {"tau": 5, "censoring": "~ 1"}


def simulate(n, seed=0, low=0.15):
    """The risk is true at 5, and the status of about half is unknown."""
    rng = np.random.default_rng(seed)
    risk = rng.uniform(low, 0.7, n)
    onset, end = 5 * rng.exponential(size=n) / -np.log1p(-risk), rng.exponential(5, n)
    return pd.DataFrame({"time": np.minimum(onset, end), "event": onset < end, "risk": risk})


def kaplan_meier(rows):
    """Return the risk at 5, and Greenwood's variance. No times are tied."""
    rows = rows.sort_values("time")
    at_risk = np.arange(len(rows), 0, -1)[rows["event"] & (rows["time"] <= 5)]
    alive = np.prod(1 - 1 / at_risk)
    return 1 - alive, alive**2 * np.sum(1 / (at_risk * (at_risk - 1)))


def by_group(data, groups):
    rows = [
        (
            len(part),
            part["risk"].mean(),
            *kaplan_meier(part),
            (part["event"] & (part["time"] <= 5)).sum(),
        )
        for _, part in data.groupby(groups, observed=True)
    ]
    return np.transpose(rows)


def test_hosmer_lemeshow_is_inflated_for_censoring():
    data = simulate(2_000)
    n, m, o, v, _ = by_group(data, pd.qcut(data["risk"], 10))
    inflation = n * v / (o * (1 - o))
    assert inflation.min() > 1.3
    expected = np.sum(n * (o - m) ** 2 / (m * (1 - m) * inflation))
    assert sw.assess(FORMULA, data, **OPTIONS).hosmer_lemeshow.statistic == pytest.approx(expected)


def test_a_group_with_few_events_borrows_the_overall_inflation():
    data = simulate(300, low=0.01)
    n, m, o, v, events = by_group(data, pd.qcut(data["risk"], 5))
    assert 0 < (events < 5).sum() < 5
    risk, variance = kaplan_meier(data)
    inflation = np.full(5, 300 * variance / (risk * (1 - risk)))
    own = events >= 5
    inflation[own] = (n * v)[own] / (o * (1 - o))[own]
    found = sw.assess(FORMULA, data, groups=5, **OPTIONS).hosmer_lemeshow.statistic
    assert found == pytest.approx(np.sum(n * (o - m) ** 2 / (m * (1 - m) * inflation)))


def test_k_calibration_divides_by_greenwoods_variance():
    data, cuts = simulate(2_000), [0.25, 0.4, 0.6]
    _, m, o, v, _ = by_group(data, pd.cut(data["risk"], [0, *cuts, 1]))
    found = sw.assess(FORMULA, data, cuts=cuts, **OPTIONS).k_calibration
    assert found.statistic == pytest.approx(np.sum((o - m) ** 2 / v))


def test_p_values_are_on_the_degrees_of_freedom_that_are_shown():
    fit, cuts = sw.ipcw_glm(FORMULA, simulate(2_000), **OPTIONS), [0.25, 0.4, 0.6]
    for summary, df in (
        (fit.summary(cuts=cuts), (8, 2)),
        (fit.summary(simulate(2_000, 1), cuts=cuts), (10, 4)),
        (fit.summary(cuts=cuts, df=7), (7, 7)),
    ):
        for test, own in zip((summary.hosmer_lemeshow, summary.k_calibration), df, strict=True):
            assert test.df == own
            assert test.pvalue == pytest.approx(chi2.sf(test.statistic, own))


def test_the_interval_of_a_ratio_is_symmetric_on_the_log_scale():
    found = sw.assess(FORMULA, simulate(400).eval("risk = risk / 2"), **OPTIONS).observed_expected
    margin = 1.959964 * found.se / found.estimate
    assert_allclose(
        np.log([found.lower, found.upper]), np.log(found.estimate) + np.r_[-margin, margin], 1e-5
    )


def test_validate_shifts_the_apparent_interval_by_the_optimism():
    data = simulate(300).join(
        pd.DataFrame(np.random.default_rng(1).normal(size=(300, 6))).add_prefix("x")
    )
    fit = sw.ipcw_glm("Surv(time, event) ~ .", data, **OPTIONS)
    table = sw.validate(fit, 10).table
    assert table.loc["auc", "optimism"] > 0.02
    limits = fit.to_frame().loc[table.index, ["lower", "upper"]]
    assert_allclose(table[["lower", "upper"]], limits.sub(table["optimism"], axis=0))


def test_cross_validated_limits_are_those_of_cross_validation():
    tree = sw.ipcw_tree(FORMULA, simulate(600), min_leaf=40, prune=False, **OPTIONS)
    table = sw.validate(tree, 10).table
    expected = sw.cross_validate(tree).to_frame().loc[table.index, ["estimate", "lower", "upper"]]
    assert_allclose(table[["corrected", "lower", "upper"]], expected)


def test_repeats_of_cross_validation_add_no_variance_and_give_the_middle_test():
    fit = sw.ipcw_glm(FORMULA, simulate(400), **OPTIONS)
    single = [sw.cross_validate(fit, 2, seed=seed) for seed in range(3)]
    repeated = sw.cross_validate(fit, 2, repeats=3)
    errors = np.array([one.calibration_slope.se for one in single])
    assert repeated.calibration_slope.se == pytest.approx(np.sqrt(np.mean(errors**2)))
    pvalues = [one.hosmer_lemeshow.pvalue for one in single]
    assert repeated.hosmer_lemeshow.pvalue == np.median(pvalues)
