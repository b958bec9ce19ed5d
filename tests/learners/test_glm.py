import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import survweight as sw
from survweight.errors import FormulaError, NotAvailableError, SettingError

FORMULA = "Surv(time, event) ~ age + sbp + smoking"


def test_without_censoring_it_is_ordinary_logistic_regression(cohort):
    fit = sw.ipcw_glm("I(event == 1) ~ age + sbp + offset(log(bmi))", cohort)
    X = sm.add_constant(cohort[["age", "sbp"]])
    model = sm.GLM(cohort["event"], X, sm.families.Binomial(), offset=np.log(cohort["bmi"]))
    expected = model.fit(cov_type="HC0", tol=1e-12)
    assert_allclose(fit.coef, expected.params, rtol=1e-9)
    assert_allclose(fit.vcov, expected.cov_params(), rtol=1e-6)
    assert_allclose(fit.confint(0.9), expected.conf_int(0.1), rtol=1e-6)
    assert_allclose(fit.odds_ratios()["pvalue"], expected.pvalues[1:], rtol=1e-4)
    limits = expected.get_prediction(X, offset=np.log(cohort["bmi"])).summary_frame()
    assert_allclose(fit.predict(cohort, interval=True), limits.drop(columns="mean_se"), rtol=1e-6)


def test_the_statsmodels_results_are_real_and_carry_our_covariance(cohort):
    fit = pickle.loads(pickle.dumps(sw.ipcw_glm(FORMULA, cohort, tau=5)))
    results = fit.statsmodels
    assert_allclose(results.params[fit.coef.index], fit.coef)
    assert_allclose(results.bse, fit.se)
    wald = results.wald_test(np.eye(5)[3:], scalar=True)
    assert_allclose(fit.anova().loc["smoking"], [2, wald.statistic, wald.pvalue])
    assert_allclose(results.fittedvalues, fit.predict()[fit.weights > 0])
    assert_allclose(results.model.fit().params, fit.coef, rtol=1e-7)
    assert "IPCW sandwich" in str(results.summary())


def test_badly_scaled_columns(cohort):
    data = cohort.assign(year=2000 + cohort.index % 9, tiny=cohort["sbp"] * 1e-12)
    raw = sw.ipcw_glm("Surv(time, event) ~ year + I(year^2) + tiny + I(age * 1e9)", data, tau=5)
    tidy = sw.ipcw_glm("Surv(time, event) ~ poly(year, 2) + sbp + age", data, tau=5)
    assert_allclose(raw.predict(interval=True), tidy.predict(interval=True), rtol=1e-6)


def test_an_aliased_term_is_named_and_changes_nothing(cohort):
    with pytest.warns(
        sw.SurvweightWarning, match=r"Aliased, so left out: I\(2 \* age - sbp\), ward"
    ):
        fit = sw.ipcw_glm(FORMULA + " + I(2 * age - sbp) + ward", cohort.assign(ward="A"), tau=5)
    expected = sw.ipcw_glm(FORMULA, cohort, tau=5)
    assert_allclose(fit.coef, [*expected.coef, np.nan, np.nan])
    assert_allclose(fit.se, [*expected.se, np.nan, np.nan])
    assert_allclose(fit.predict(interval=True), expected.predict(interval=True))


@pytest.mark.parametrize(
    ("level", "lost"),
    [("quit", ["smoking[quit]"]), ("never", ["Intercept", "smoking[quit]", "smoking[current]"])],
)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"event": 0}, "there are no events with smoking = {}"),
        ({"event": 0, "time": 1.0}, "No subject with smoking = {}"),
    ],
)
def test_a_level_without_events_or_known_status(cohort, level, lost, change, message):
    rows = cohort["smoking"] == level
    cohort.loc[rows, list(change)] = list(change.values())
    with pytest.warns(sw.SurvweightWarning, match=message.format(level)):
        fit = sw.ipcw_glm(FORMULA, cohort, tau=5, censoring="~ 1")
    assert fit.se.index[fit.se.isna()].tolist() == lost
    assert fit.odds_ratios()["pvalue"].isna().sum() == len(set(lost) - {"Intercept"})
    df, _, pvalue = fit.anova().loc["smoking"]
    assert np.isnan(pvalue) or (df, level) == (1, "quit")  # the other two levels still compare
    assert (fit.predict(interval=True)["upper"].isna() == rows).all()
    rest = sw.ipcw_glm(FORMULA, cohort[~rows], tau=5, censoring=1 / fit.weights[~rows].clip(1))
    assert_allclose(fit.coef[["age", "sbp"]], rest.coef[["age", "sbp"]], rtol=1e-6)


def test_complete_separation_gives_no_p_value():
    data = pd.DataFrame(
        {"x": np.arange(40.0) ** 1.1, "z": np.arange(40) % 3, "y": np.arange(40) > 20}
    )
    with pytest.warns(sw.SurvweightWarning, match="Separation"):
        fit = sw.ipcw_glm("y ~ x + z", data)
    assert fit.odds_ratios().isna().all(axis=None)
    assert fit.statsmodels.pvalues.isna().all()
    assert "Note: Separation" in str(fit)
    assert np.isfinite(fit.update(ridge=1).se).all()


@pytest.mark.parametrize("outlier", [1e4, 1e7, 1e12])
def test_an_outlier_is_not_separation(outlier):
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=200), outlier]
    y = rng.random(201) < expit(x)
    assert_allclose(
        sw.ipcw_glm("y ~ x").coef, sw.ipcw_glm("y ~ x", {"x": x[:-1], "y": y[:-1]}).coef
    )


def test_ridge_equals_scikit_learn(cohort):
    fit = sw.ipcw_glm("Surv(time, event) ~ age + sbp + bmi", cohort, tau=5, ridge=40)
    X = cohort[["age", "sbp", "bmi"]]
    y = (cohort["event"] == 1) & (cohort["time"] <= 5)
    peer = LogisticRegression(C=1 / 40, tol=1e-12, solver="newton-cholesky")
    peer.fit(X / X.std(ddof=0), y, sample_weight=fit.weights)
    assert_allclose(fit.coef[1:] * X.std(ddof=0), peer.coef_[0], rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*too extreme")
def test_automatic_ridge_helps_with_many_predictors_and_few_events():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(4_000, 40))).add_prefix("x")
    truth = expit(data @ rng.normal(0, 0.15, 40) - 2.5)
    data["y"] = rng.random(4_000) < truth
    errors = [
        ((sw.ipcw_glm("y ~ .", data[:500], ridge=ridge).predict(data) - truth) ** 2).mean()
        for ridge in (0, "auto")
    ]
    assert errors[1] < errors[0] / 2


def test_update(cohort):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5)
    changed = fit.update(". ~ . - sbp + bmi", cohort[:2_000], tau=4, strategy="discard", ridge=2)
    formula = "Surv(time, event) ~ age + smoking + bmi"
    expected = sw.ipcw_glm(formula, cohort[:2_000], tau=4, strategy="discard", ridge=2)
    assert changed.formula == formula
    assert_allclose(changed.coef, expected.coef)
    assert "Intercept" not in fit.update("~ . - 1").update("~ . + bmi").coef


def test_mistaken_calls(cohort):
    with pytest.raises(SettingError, match="no setting 'rigde'. Did you mean 'ridge'?"):
        sw.ipcw_glm(FORMULA, cohort, tau=5, rigde=1)
    with pytest.raises(SettingError, match="Did you mean 'discard'?"):
        sw.ipcw_glm(FORMULA, cohort, tau=5, strategy="discrad")
    with pytest.raises(SettingError, match="need Surv"):
        sw.ipcw_glm("event ~ age", cohort, tau=5)
    with pytest.raises(FormulaError, match="Use ipcw_gam"):
        sw.ipcw_glm("event ~ s(age)", cohort)
    with pytest.raises(NotAvailableError, match="only a GLM or a GAM"):
        sw.ipcw_tree(FORMULA, cohort, tau=5).confint()
