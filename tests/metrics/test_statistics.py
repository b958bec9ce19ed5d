import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logit
from sklearn.metrics import log_loss, roc_auc_score

import survweight as sw
from survweight.censoring.response import Weighted
from survweight.data.follow_up import FollowUp, Target
from survweight.errors import FormulaError, SettingError
from survweight.metrics.group_risks import observed_risks
from survweight.survival.timeline import Timeline

FORMULA = "Surv(time, event) ~ risk"


def assess(time, event, risk, tau, **options):
    return sw.assess(FORMULA, {"time": time, "event": event, "risk": risk}, tau=tau, **options)


def test_auc_by_hand():
    summary = assess([1, 2, 3, 4, 6, 7], [1, 0, 1, 0, 0, 0], [0.9, 0.5, 0.2, 0.5, 0.3, 0.1], 5)
    assert summary.auc.estimate == pytest.approx(13 / 18)


@pytest.mark.parametrize("risk", [[0.9, 0.5, 0.1], [3e-9, 2e-9, 1e-9]])
def test_c_does_not_depend_on_the_scale(risk):
    assert assess([1, 2, 3], [1, 1, 1], risk, 2.5).harrell_c.estimate == 1


def test_what_the_data_cannot_support_has_a_reason():
    summary = assess([1, 2, 3], [0, 0, 1], [0.1, 0.2, 0.3], 2.5)
    assert np.isnan(summary.harrell_c.estimate)
    assert summary.harrell_c.reason == "no pair of subjects is comparable"
    table = summary.to_frame()
    assert (table["estimate"].isna() == (table["reason"] != "")).all()
    assert "because there are no events by tau" in str(summary)


ROWS = st.lists(
    st.tuples(st.integers(0, 7), st.integers(0, 2), st.integers(0, 5), st.integers(1, 3)),
    max_size=25,
).map(
    lambda rows: pd.DataFrame(
        [(1, 1, 2, 1), (6, 0, 3, 1), *rows], columns=["time", "event", "risk", "s"]
    )
)


@given(ROWS)
def test_against_brute_force(data):
    data["risk"] /= 5
    options = {"tau": 5, "cause": 1, "weights": "s"}
    summary = sw.assess(FORMULA, data, censoring="~ 1", **options)
    time, status, risk, s = data.to_numpy().T
    later = (time > time[:, None]) | ((time == time[:, None]) & (status == 0)) | (status == 2)
    pairs = later * np.outer(s * (status == 1), s)
    credit = (np.sign(risk[:, None] - risk) + 1) / 2
    assert summary.harrell_c.estimate == pytest.approx((pairs * credit).sum() / pairs.sum())
    w, y = sw.ipc_weights("Surv(time, event) ~ 1", data, **options) * s, (status == 1) & (time <= 5)
    assert summary.auc.estimate == pytest.approx(roc_auc_score(y, risk, sample_weight=w))
    assert summary.brier.estimate == pytest.approx(np.average((y - risk) ** 2, weights=w))
    table = summary.to_frame()
    assert (table["estimate"].isna() == (table["reason"] != "")).all()
    assert str(summary)


@given(ROWS)
def test_the_risk_in_each_group_is_that_of_its_own_weights(data):
    time, status, group, s = data.to_numpy().T
    follow_up = FollowUp(status, time * 1.0, ("1", "2"), case_weights=s / s.mean())
    target, line = Target(5.0, "1"), Timeline.of(follow_up, 5.0)
    codes = np.unique(group // 2, return_inverse=True)[1]
    risks, covariance = observed_risks(codes, Weighted.kaplan_meier(follow_up, target, line))
    own = Weighted.kaplan_meier(follow_up, target, line.stratified(codes))
    for code in range(len(risks)):
        share = (codes == code) / (follow_up.weights @ (codes == code))
        terms = share * own.w * own.y
        influence = own.influence(terms, share * own.w) - share * follow_up.weights * terms.sum()
        expected = [terms.sum(), influence @ influence]
        assert_allclose([risks[code], covariance[code, code]], expected, atol=1e-10)


@pytest.mark.parametrize("augment", [False, True])
class TestCalibrationWithClusters:
    def pvalues(self, data, augment, **options):
        judged = sw.assess(FORMULA, data, tau=5, censoring="~ 1", augment=augment, **options)
        return [judged.hosmer_lemeshow.pvalue, judged.k_calibration.pvalue]

    def draw(self, seed, n=1_500):
        rng = np.random.default_rng(seed)
        rate = 0.035 * rng.lognormal(0, 0.6, n)
        onset, end = rng.exponential(1 / rate), rng.exponential(10, n)
        columns = {"time": np.minimum(onset, end), "event": onset <= end}
        return pd.DataFrame(columns | {"risk": -np.expm1(-5 * rate), "id": np.arange(n)})

    def test_copies_of_a_subject_add_nothing(self, augment):
        data = self.draw(0)
        copies = self.pvalues(pd.concat([data] * 3), augment, cluster="id")
        assert_allclose(copies, self.pvalues(data, augment), atol=0.02)

    def test_a_dozen_hospitals_keep_the_level(self, augment):
        site = np.arange(1_500) % 12
        found = np.array([self.pvalues(self.draw(s), augment, cluster=site) for s in range(60)])
        assert (found < 0.05).mean() < 0.1 < (found < 0.3).mean()


def test_without_censoring_the_statistics_are_the_classical_ones():
    rng = np.random.default_rng(1)
    risk = rng.uniform(0.15, 0.7, 2_000)
    y = rng.random(2_000) < risk**1.2
    summary = sw.assess("y ~ risk")
    groups = pd.DataFrame({"y": y, "p": risk}).groupby(pd.qcut(risk, 10), observed=True)
    o, e, n = groups["y"].sum(), groups["p"].sum(), groups.size()
    assert summary.hosmer_lemeshow.statistic == pytest.approx(
        ((o - e) ** 2 / (e * (1 - e / n))).sum()
    )
    assert summary.harrell_c.estimate == pytest.approx(roc_auc_score(y, risk))
    assert summary.uno_c.estimate == pytest.approx(summary.auc.estimate)
    assert summary.cross_entropy.estimate == pytest.approx(log_loss(y, risk))
    assert summary.scaled_brier.estimate == pytest.approx(1 - np.mean((y - risk) ** 2) / y.var())
    assert summary.observed_expected.estimate == pytest.approx(y.mean() / risk.mean())
    slope = sm.Logit(y, sm.add_constant(logit(risk))).fit(disp=False, cov_type="HC0")
    found = summary.calibration_slope
    assert_allclose([found.estimate, found.se], [slope.params[1], slope.bse[1]], rtol=1e-6)


def test_degrees_of_freedom(cohort):
    fit = sw.ipcw_glm("Surv(time, event) ~ age + sbp", cohort, tau=5)
    assert (fit.hosmer_lemeshow.df, fit.k_calibration.df) == (8, 3)
    new = fit.summary(sw.datasets.simulate_cohort(3_000), groups=6, cuts=[0.05, 0.1])
    assert (new.hosmer_lemeshow.df, new.k_calibration.df) == (6, 3)
    assert fit.summary(cohort, df="groups - 2").hosmer_lemeshow.pvalue == fit.hosmer_lemeshow.pvalue
    assert fit.summary(df=7).k_calibration.df == 7
    for options in ({"cuts": [5, 10]}, {"cuts": [0.2, 0.1]}, {"groups": 1}, {"df": "paper"}):
        with pytest.raises(SettingError, match=next(iter(options))):
            fit.summary(**options)


def test_few_distinct_predictions(cohort):
    two = sw.ipcw_glm("Surv(time, event) ~ diabetes", cohort, tau=5)
    assert "only 2 usable group" in two.hosmer_lemeshow.reason
    assert np.isnan(two.k_calibration.pvalue)
    assert two.summary(sw.datasets.simulate_cohort(3_000)).k_calibration.df == 2
    one = sw.ipcw_glm("Surv(time, event) ~ 1", cohort, tau=5).summary(
        sw.datasets.simulate_cohort(3_000)
    )
    assert (one.hosmer_lemeshow.df, one.harrell_c.estimate) == (1, 0.5)
    assert one.calibration_slope.reason == "all predictions are equal"


def test_rounding_error_does_not_split_ties(cohort):
    cohort["risk"] = np.where(cohort["age"] > 60, 0.15, 0.03)
    noisy = cohort.assign(risk=cohort["risk"] * (1 + 4e-16 * (cohort.index % 3)))
    found, expected = (sw.assess(FORMULA, data, tau=5).to_frame() for data in (noisy, cohort))
    pd.testing.assert_frame_equal(found, expected)


def test_strata_are_closed_on_the_right_and_merged_until_they_have_events(cohort):
    cohort["risk"] = cohort["true_risk"].round(2).clip(0.01, 0.9)
    test = sw.assess(FORMULA, cohort, tau=5, cuts=[0.05, 0.101, 0.102, 0.85]).k_calibration
    assert test.table["n"].iloc[0] == (cohort["risk"] <= 0.05).sum()
    assert test.table["events"].min() >= 5
    assert test.cuts == (0.05, 0.101)
    rare = sw.assess("Surv(time, event) ~ I(true_risk / 100)", cohort, tau=5).k_calibration
    assert len(rare.table) >= 3


def test_a_score_that_is_not_a_probability(cohort):
    points = sw.assess("Surv(time, event) ~ I(100 * true_risk)", cohort, tau=5)
    assert (
        points.auc.estimate
        == sw.assess("Surv(time, event) ~ true_risk", cohort, tau=5).auc.estimate
    )
    assert "not a probability" in points.brier.reason
    with pytest.raises(FormulaError, match="one numeric score"):
        sw.assess("Surv(time, event) ~ smoking", cohort, tau=5)


def test_counts_do_not_overflow():
    n = 150_000
    summary = assess(np.arange(n), np.ones(n), -np.arange(n), n / 2)
    assert summary.harrell_c.estimate == pytest.approx(1)


def test_subjects_may_outlast_the_training_data(cohort):
    fit = sw.ipcw_glm("Surv(time, event) ~ age", cohort, tau=5)
    longer = cohort.assign(time=cohort["time"].mask(cohort["time"] > 5, 50))
    assert fit.summary(longer).brier.estimate == pytest.approx(fit.summary().brier.estimate)
