"""Recalibration, and the default risks of the learners that rest on it."""

import numpy as np
import pytest
import scipy.special

import survweight as sw
from survweight.learners.recalibration import Recalibration

FORMULA = "Surv(time, event) ~ . - true_risk"
LEARNERS = {"knn": sw.KNN(), "naive": sw.BayesNet(), "tree": sw.BayesNet(parents="learn")}


def test_recovers_a_line_and_never_reverses_the_order():
    score, w = np.linspace(-4, 4, 2_001), np.full(2_001, 1e4)
    truth = scipy.special.expit(0.6 * score - 2)
    np.testing.assert_allclose(Recalibration.learn(score, truth, w).risk(score), truth, atol=1e-4)
    flat = Recalibration.learn(-score, truth, w).risk(-score)
    assert (np.diff(flat) < 0).all()
    np.testing.assert_allclose(flat, truth.mean(), rtol=0.01)


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize(("rows", "fits", "error"), [(2_000, 6, 0.05), (65_000, 1, 0.035)])
def test_default_risks_match_the_true_risk(name, rows, fits, error):
    test = sw.datasets.simulate_cohort(10_000, seed=99)
    cohorts = (sw.datasets.simulate_cohort(rows, seed=seed) for seed in range(fits))
    models = (sw.ipcw_fit(FORMULA, data, LEARNERS[name], tau=5) for data in cohorts)
    risks = np.array([model.predict(test) for model in models])
    truth = test["true_risk"].to_numpy()
    assert risks.min() > 0
    assert risks.mean() == pytest.approx(truth.mean(), rel=0.08)
    assert np.sqrt(((risks - truth) ** 2).mean()) < error
    fifths = np.argsort(risks, axis=1).reshape(fits, 5, -1)
    predicted = np.sort(risks, axis=1).reshape(fits, 5, -1)
    np.testing.assert_allclose(predicted.mean((0, 2)), truth[fifths].mean((0, 2)), 0.1, 0.005)


@pytest.mark.parametrize("name", LEARNERS)
def test_default_risks_are_calibrated_on_real_data(name):
    data = sw.datasets.load("flchain")
    formula = "Surv(futime, death) ~ age + sex + kappa + `lambda`"
    fit = sw.ipcw_fit(formula, data[::2], LEARNERS[name], tau=3650, censoring="~ 1")
    summary = fit.summary(data[1::2])
    assert summary.calibration_slope.estimate == pytest.approx(1, abs=0.12)
    assert summary.observed_expected.estimate == pytest.approx(1, abs=0.08)
