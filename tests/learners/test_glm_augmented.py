"""The GLM and GAM on outcomes that leave [0, 1], and the statsmodels results of both."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import root
from scipy.special import expit
from statsmodels.gam.api import GLMGam
from statsmodels.gam.smooth_basis import GenericSmoothers, UnivariateGenericSmoother

import survweight as sw
from survweight.base.terms import Term
from survweight.errors import DataError
from survweight.learners.base import TrainingSet
from survweight.numerics.logistic import LogisticLikelihood

quick = settings(derandomize=True, deadline=None, max_examples=25)
FORMULA = "Surv(time, event) ~ age + sbp + smoking"
PAPER = {"tau": 5, "censoring": "~ 1"}


def robust(Z, r):
    return (Z.T * r**2) @ Z


def augmented(n=600, levels=3, seed=0, smooth=False, seen=0.5):
    """Return a training set whose outcome is known with chance `seen`, and the level numbers."""
    rng = np.random.default_rng(seed)
    g, x = rng.permutation(np.arange(n) % levels), rng.normal(size=n)
    risk = expit(x - 1)
    y = risk + (rng.random(n) < seen) / seen * ((rng.random(n) < risk) - risk)
    names = tuple(map(str, range(levels)))
    terms = (
        Term("Intercept", "intercept", 0, ("Intercept",)),
        Term("g", "factor", 1, tuple(f"g[{name}]" for name in names[1:]), names),
        Term("x", "smooth" if smooth else "numeric", levels, ("x",), variables=("x",)),
    )
    X = np.column_stack([np.ones(n), np.eye(levels)[g, 1:], x])
    return TrainingSet(X, y, np.ones(n), terms, score_covariance=robust), g


def test_it_solves_the_logistic_equations_and_gives_their_sandwich():
    training, _ = augmented()
    X, y = training.X, training.y
    assert y.min() < -0.5 < 1.5 < y.max()
    trained = sw.GLM().fit(training)
    coef = root(lambda b: (y - expit(X @ b)) @ X, np.zeros(4), tol=1e-13).x
    risk = expit(X @ coef)
    bread = np.linalg.inv((X.T * risk * (1 - risk)) @ X)
    assert_allclose(trained.model.coefficients.estimate, coef, atol=1e-9)
    assert_allclose(trained.model.coefficients.vcov, bread @ robust(X, y - risk) @ bread, atol=1e-9)
    assert_allclose(trained.statsmodels.value.model.fit().params, coef, atol=1e-6)
    assert "QuasiBinomial" in str(trained.statsmodels.value.summary())


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize(("mean", "words"), [(-0.3, "0 or less"), (-0.01, "0 or"), (1.1, "1 or")])
def test_a_level_whose_mean_is_no_risk_is_named_and_drags_nothing(level, mean, words):
    training, g = augmented()
    corner, y = g == level, training.y.copy()
    y[corner] += mean - y[corner].mean()
    trained = sw.GLM().fit(replace(training, y=y))
    assert trained.converged
    assert words in trained.notes[0]
    assert f"g = {level}" in trained.notes[0]
    risk, found = trained.model.risk(training.X), trained.model.coefficients
    assert ((risk > 0) & (risk < 1)).all()
    assert np.abs(risk[corner] - np.clip(mean, 0, 1)).mean() < 0.01
    assert (np.isnan(trained.model.log_odds(training.X)[1]) == corner).all()
    rest = sw.GLM().fit(replace(training, X=training.X[~corner], y=y[~corner], w=np.ones(400)))
    assert_allclose(found.estimate[-1], rest.model.coefficients.estimate[-1], rtol=1e-7)
    assert_allclose(found.se[-1], rest.model.coefficients.se[-1], rtol=1e-6)
    assert np.isnan(found.pvalue[max(level, 1)])


@quick
@given(st.integers(0, 10_000), st.sampled_from([60, 300]), st.integers(2, 12), st.booleans())
def test_small_cohorts_always_fit(seed, n, levels, smooth):
    training, _ = augmented(n, levels, seed, smooth)
    for learner in [sw.GAM()] if smooth else [sw.GLM(), sw.GLM(ridge="auto")]:
        trained = learner.fit(training)
        inner = learner.fit(replace(training, score_covariance=None))
        assert trained.converged
        assert inner.statsmodels is None
        assert_allclose(inner.model.risk(training.X), trained.model.risk(training.X), atol=1e-7)
        assert abs(trained.model.risk(training.X).mean() - training.mean_risk) < 0.12


@quick
@given(st.floats(-3, 4), st.floats(-14, 14))
def test_the_bounded_loss_is_convex_and_has_the_derivatives_it_claims(y, eta):
    likelihood = LogisticLikelihood(np.eye(2), np.array([y, 0.5]), np.ones(2))
    down, here, up, far = (likelihood.at(np.array([eta + h, 0])) for h in (-1e-5, 0, 1e-5, -1e6))
    assert (down.deviance - up.deviance) / 4e-5 == pytest.approx(here.score[0], abs=1e-6)
    assert (down.score - up.score)[0] / 2e-5 == pytest.approx(here.information[0, 0], abs=1e-4)
    assert here.information[0, 0] > 0
    assert far.deviance > -100


def test_the_ridge_follows_the_dispersion():
    """Seeing one outcome in four, and weighting it by 4, is worth a quarter of the rows."""
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(8_000), rng.normal(size=(8_000, 60))])
    risk = expit(X[:, 1:] @ rng.normal(0, 0.08, 60) - 1)
    y, seen = (rng.random(8_000) < risk) * 1.0, rng.random(8_000) < 0.25
    labels = tuple(f"x{j}" for j in range(60))
    terms = (Term("Intercept", "intercept", 0, ("Intercept",)), Term("x", "numeric", 1, labels))
    outcome = y.mean() + 4 * seen * (y - y.mean())
    ridge = sw.GLM(ridge="auto").fit(TrainingSet(X, outcome, np.ones(8_000), terms)).model.ridge
    assert 0.6 < ridge / (4 / 0.08**2) < 1.6


def test_the_matrix_is_not_copied():
    small, training = (augmented(n, 12)[0] for n in (600, 200_000))
    sw.GLM().fit(small)
    tracemalloc.start()
    sw.GLM().fit(replace(training, score_covariance=None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.75 * training.X.nbytes
    assert np.shares_memory(sw.GLM().fit(small).statsmodels.value.model.exog, small.X)


def test_stock_statsmodels_reaches_the_same_glm_from_a_cold_start(cohort):
    fit = sw.ipcw_glm(FORMULA, cohort, **PAPER)
    known = cohort[fit.weights > 0].assign(y=lambda d: 1.0 * ((d.event == 1) & (d.time <= 5)))
    X = sm.add_constant(pd.get_dummies(known[["age", "sbp", "smoking"]], drop_first=True) * 1.0)
    stock = sm.GLM(known["y"], X, sm.families.Binomial(), var_weights=fit.weights[known.index])
    assert_allclose(stock.fit(tol=1e-12).params, fit.coef, rtol=1e-8)


def test_stock_statsmodels_reaches_the_same_gam_from_a_cold_start(cohort):
    fit = sw.ipcw_gam("Surv(time, event) ~ sex + s(age)", cohort, sp=50, **PAPER)
    ours = fit.statsmodels.model
    curve = ours.smoother.smoothers[0]
    basis = UnivariateGenericSmoother(curve.x, curve.basis, None, None, curve.cov_der2)
    stock = GLMGam(
        ours.endog,
        ours.exog_linear,
        GenericSmoothers(curve.x[:, None], [basis]),
        alpha=0.5,
        family=sm.families.Binomial(),
        var_weights=ours.var_weights,
    )
    assert_allclose(stock.fit(weights=ours.var_weights, tol=1e-12).params, fit.coef, atol=1e-6)


@pytest.mark.parametrize("right", ["age + sbp", "age + s(sbp)"])
def test_results_keep_the_users_labels_and_read_columns_by_name(cohort, right):
    data = cohort.set_axis([f"patient {i}" for i in cohort.index])[::-1]
    fit = sw.ipcw_gam(f"Surv(time, event) ~ {right}", data, **PAPER)
    results, new = fit.statsmodels, data[["bmi", "sbp", "age"]][:5]
    assert_allclose(results.fittedvalues, fit.predict()[results.fittedvalues.index])
    assert results.params.index.equals(fit.coef.index)
    tables = (new, new) if "s(" in right else (new,)
    assert_allclose(results.predict(*tables)[new.index], fit.predict(new))
    assert_allclose(results.get_prediction(*tables).predicted_mean, fit.predict(new))
    with pytest.raises(DataError, match="missing: age"):
        results.predict(*(table.drop(columns="age") for table in tables))
    assert np.isnan([results.llf, results.aic, results.bic_llf, results.deviance]).all()


def test_a_real_likelihood_is_reported(cohort):
    results = sw.ipcw_glm("I(event == 1) ~ age", cohort).statsmodels
    stock = sm.GLM(cohort["event"], sm.add_constant(cohort["age"]), sm.families.Binomial()).fit()
    for name in ("llf", "llnull", "aic", "deviance", "null_deviance"):
        assert getattr(results, name) == pytest.approx(getattr(stock, name))
