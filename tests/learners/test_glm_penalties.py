"""The lasso against glmnet and its optimality conditions, and Firth's fit against logistf."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit, logit

import survweight as sw
from survweight.base.terms import Term
from survweight.errors import SettingError
from survweight.learners.base import TrainingSet

R = json.loads((Path(__file__).parents[1] / "reference" / "glm.json").read_text())
NET = "death ~ age + meno + grade + nodes + pgr + er + hormon + chemo"


@pytest.fixture(scope="module")
def sample():
    data = sw.datasets.load("rotterdam")[::6]
    assert data["pid"].tolist() == R["pid"]
    return data.assign(v=1 + data["pid"] % 3)


def grouped(seed, n, sizes, augmented=False):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, sum(sizes))) + rng.normal(size=(n, 1))])
    risk = expit(X[:, 1] - 1)
    y = (rng.random(n) < risk) * 1.0
    y = risk + 2 * (rng.random(n) < 0.5) * (y - risk) if augmented else y
    terms = [Term("Intercept", "intercept", 0, ("Intercept",))]
    for t, size in enumerate(sizes):
        labels = tuple(f"t{t}.{j}" for j in range(size))
        terms.append(Term(f"t{t}", "numeric", terms[-1].columns.stop, labels))
    return TrainingSet(X, y, np.ones(n), tuple(terms))


def test_the_lasso_and_the_elastic_net_equal_glmnet(sample):
    fit = sw.ipcw_glm(NET, sample, lasso=20)
    assert_allclose(fit.coef, R["lasso"], rtol=1e-5)
    assert 0 < (fit.coef == 0).sum() < 7
    assert_allclose(fit.update(lasso=10, ridge=30).coef, R["net"], rtol=1e-5)
    weighted = sw.ipcw_glm(NET + " + offset(age / 50)", sample, lasso=20, weights="v")
    assert_allclose(weighted.coef, R["weighted"], rtol=1e-5)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 10_000), st.sampled_from([3, 100]), st.floats(12, 60), st.booleans())
def test_the_group_lasso_meets_its_optimality_conditions(seed, copies, lasso, augmented):
    training = grouped(seed, 150, [1, 3] * copies, augmented)
    trained = sw.GLM(lasso=lasso).fit(training)
    coef, X = trained.model.predictor.estimate, training.X
    slope = 2 * (training.y - expit(X @ coef)) @ X
    assert trained.converged
    assert slope[0] == pytest.approx(0, abs=1e-4)
    for term in training.terms[1:]:
        b, charge = coef[term.columns], lasso * len(term.labels) ** 0.5
        covariance = np.atleast_2d(np.cov(X[:, term.columns].T, ddof=0))
        if b.any():
            wanted = charge * covariance @ b / np.sqrt(b @ covariance @ b)
            assert_allclose(slope[term.columns], wanted, atol=1e-4)
        else:
            assert (
                slope[term.columns] @ np.linalg.solve(covariance, slope[term.columns]) <= charge**2
            )


def test_the_held_out_deviance_is_that_of_refitting_each_fold():
    training = grouped(0, 400, [1] * 12)
    model = sw.GLM(lasso="auto").fit(training).model
    folds, total = training.folds(10, 0), 0.0
    for fold in range(10):
        held = folds == fold
        part = replace(training, w=~held / np.mean(~held))
        risk = sw.GLM(lasso=model.lasso).fit(part).model.risk(training.X[held])
        total -= 2 * np.log(np.where(training.y[held], risk, 1 - risk)).sum()
    assert model.tuning.score.min() == pytest.approx(total / 400, rel=1e-3)
    assert model.tuning["lasso"][model.tuning.chosen] == model.lasso


def test_the_shortcuts_of_a_large_sample_leave_the_least_deviance_alone(monkeypatch):
    training = grouped(1, 4_000, [1, 3] * 5)
    training.X[:, 3] = 1e4 * training.X[:, 2] + training.X[:, 3]  # nearly collinear in one term
    monkeypatch.setattr("survweight.learners.linear.lasso._CHEAP_CELLS", 1)
    fitted = sw.GLM(lasso="auto", ridge=5).fit(training).model
    quick = fitted.tuning
    monkeypatch.setattr("survweight.learners.linear.lasso._CHEAP_CELLS", 1e12)
    exact = sw.GLM(lasso="auto", ridge=5).fit(training).model.tuning
    assert quick.chosen == exact.chosen
    assert quick.score.min() == pytest.approx(exact.score.min(), rel=1e-4)
    assert_allclose(quick.score[: exact.chosen], exact.score[: exact.chosen], rtol=1e-3)
    given = sw.GLM(lasso=fitted.lasso, ridge=5).fit(training).model
    assert_allclose(fitted.risk(training.X), given.risk(training.X), atol=1e-7)


def test_terms_leave_whole_and_nothing_is_tested_after_selection(cohort, tmp_path):
    rng = np.random.default_rng(0)
    data = cohort.assign(z=rng.normal(size=len(cohort)), g=rng.choice(list("abcd"), len(cohort)))
    fit = sw.ipcw_glm("Surv(time, event) ~ ns(age, 3) + g + ns(z, 4) + sbp", data, tau=5, lasso=60)
    assert (fit.coef.filter(like="age") != 0).all()
    assert (fit.coef.filter(regex=r"^g|\(z") == 0).all()
    assert fit.se.isna().all()
    assert fit.anova()["pvalue"].isna().all()
    assert fit.predict(interval=True)[["lower", "upper"]].isna().all(axis=None)
    assert fit.odds_ratios().loc["sbp", "odds_ratio"] == pytest.approx(np.exp(fit.coef["sbp"]))
    assert "2 of 4 terms were kept" in " ".join(str(fit).split())
    tuned = fit.update(lasso="auto")
    sw.save(tuned, tmp_path / "lasso.swm")
    pd.testing.assert_frame_equal(sw.load(tmp_path / "lasso.swm").tuning, tuned.tuning)


def test_the_lasso_ignores_the_reference_level_units_and_constants(sample):
    fit = sw.ipcw_glm("death ~ size + age", sample, lasso=10)
    other = 'death ~ relevel(size, ">50") + I(1e6 + age / 12) + one'
    moved = sw.ipcw_glm(other, sample.assign(one=0.1), lasso=10)
    assert_allclose(moved.predict(), fit.predict(), atol=1e-6)
    assert sw.ipcw_glm("death ~ 1", sample, lasso="auto").predict().iloc[0] == pytest.approx(
        sample["death"].mean()
    )


def test_firth_equals_logistf_under_separation(sample):
    few = sample[:80].assign(high=lambda d: 1 * ((d["death"] == 1) & (d["age"] > 65)))
    fit = sw.ipcw_glm("death ~ age + pgr + high", few, firth=True)
    assert_allclose([fit.model.firth_intercept, *fit.coef[1:]], R["firth"]["coef"], rtol=1e-6)
    assert_allclose(fit.se, R["firth"]["se"], rtol=1e-6)
    assert_allclose(fit.coef, R["firth"]["corrected"], rtol=1e-6)
    assert_allclose(fit.predict(), R["firth"]["risk"], rtol=1e-6)


def test_firth_adds_half_an_event_to_each_group_and_keeps_an_honest_error():
    data = pd.DataFrame({"x": [0] * 30 + [1] * 10, "y": [1] * 6 + [0] * 34, "id": range(40)})
    for options in ({}, {"cluster": "id"}):
        fit = sw.ipcw_glm("y ~ x", data, firth=True, **options)
        assert fit.coef["x"] == pytest.approx(logit(0.5 / 11) - logit(6.5 / 31))
        assert fit.se["x"] == pytest.approx((1 / np.array([0.5, 10.5, 6.5, 24.5])).sum() ** 0.5)
        assert fit.predict().mean() == pytest.approx(0.15)


def test_firth_is_the_plain_fit_in_a_large_censored_cohort(cohort):
    plain = sw.ipcw_glm("Surv(time, event) ~ age + sbp", cohort, tau=5)
    firth = plain.update(firth=True)
    assert (np.abs(firth.coef - plain.coef) < 0.1 * plain.se).all()
    assert_allclose(firth.se, plain.se, rtol=0.15)


def test_a_piece_of_a_curve_has_no_odds_ratio(cohort):
    formula = "event ~ ns(age, 3) * sex + sbp + I(sbp^2) + poly(bmi, 2):smoking + log(hdl) * sex"
    ratios = sw.ipcw_glm(formula, cohort).odds_ratios()["odds_ratio"].dropna()
    assert set(ratios.index) == {"sex[male]", "log(hdl)", "sex[male]:log(hdl)"}


def test_mistaken_settings(sample):
    with pytest.raises(SettingError, match="cannot go with lasso='auto'"):
        sw.GLM(lasso="auto", firth=True)
    with pytest.raises(SettingError, match='lasso, unless "auto", must be'):
        sw.GLM(lasso=True)
    with pytest.raises(SettingError, match="True or False"):
        sw.GLM(firth="yes")
    with pytest.raises(SettingError, match="needs an intercept"):
        sw.ipcw_glm("death ~ 0 + age", sample, lasso=1)


def test_more_coefficients_than_rows_need_a_penalty():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 40))).add_prefix("x")
    data["y"] = data.index % 2
    with pytest.raises(sw.SurvweightError, match="41 coefficients but only 30 rows"):
        sw.ipcw_glm("y ~ .", data)
    assert sw.ipcw_glm("y ~ .", data, ridge="auto").predict().between(0.05, 0.95).all()


@pytest.mark.parametrize("function", [sw.ipcw_glm, sw.cox])
def test_under_two_events_a_coefficient_get_a_warning(function):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(600, 15))).add_prefix("x")
    data = data.assign(died=data.index < 25, time=np.where(data.index < 25, rng.random(600), 2))
    with pytest.warns(sw.SurvweightWarning, match="coefficients for about 25 events"):
        function("Surv(time, died) ~ .", data, tau=1.5)
    assert function("Surv(time, died) ~ .", data, tau=1.5, ridge="auto").notes == ()
