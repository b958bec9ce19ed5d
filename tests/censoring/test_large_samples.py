"""What changes when the rows are many: merged times, and matrices that are never held whole."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import survweight as sw
from survweight.data.follow_up import FollowUp
from survweight.survival.hazard import Hazard
from survweight.survival.timeline import Timeline

FORMULA = "Surv(time, event) ~ age + sex + sbp + bmi + hdl + chol + smoking + bp_med + diabetes"


@pytest.fixture
def as_if_large(monkeypatch):
    def lower_the_limits():
        monkeypatch.setattr("survweight.numerics.computed._MOST_KEPT_ROWS", 0)
        monkeypatch.setattr("survweight.censoring.augmented._MOST_EXACT_CELLS", 0)
        monkeypatch.setattr("survweight.formula.frame._SMALL_TABLE", 0)

    return lower_the_limits


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("", {}),
        (" + ns(age, 2):sex", {"tau": [2, 5], "censoring": "~ age + log(sbp) + strata(sex)"}),
        ("", {"augment": False, "cluster": "site", "weights": "copies"}),
        (" + factor(site)", {"censoring": "~ age + sex", "ridge": 1}),
    ],
)
@pytest.mark.filterwarnings("ignore::survweight.SurvweightWarning")
def test_computed_matrices_give_the_same_fit_and_summary(terms, options, as_if_large):
    data = sw.datasets.simulate_cohort(4_000, dependent_censoring=True)
    data = data.assign(site=data.index % 110, copies=1 + data.index % 3)

    def results():
        fit = pickle.loads(pickle.dumps(sw.ipcw_glm(FORMULA + terms, data, **{"tau": 5} | options)))
        return fit.coef, fit.se, fit.update().coef, fit.summary().to_frame().select_dtypes(float)

    *exact, summary = results()
    as_if_large()
    *ours, rounded = results()
    assert_allclose(ours, exact, atol=1e-9)
    assert_allclose(rounded, summary, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("dependent", [False, True])
def test_a_fit_keeps_no_matrix(dependent, as_if_large):
    data = sw.datasets.simulate_cohort(60_000, dependent_censoring=dependent)
    as_if_large()
    sw.ipcw_glm(FORMULA, data, tau=5)
    tracemalloc.start()
    fit = sw.ipcw_glm(FORMULA, data, tau=5)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    most = 1.5 if int(pd.__version__[0]) >= 3 else 1.9  # pandas 2 must copy the whole table
    assert kept < most * 8 * len(data) * len(fit.coef)
    assert_allclose(fit.statsmodels.params, fit.coef, rtol=1e-14)
    assert_allclose(fit.statsmodels.bse, fit.se, rtol=1e-14)


@given(st.integers(0, 2**16), st.booleans(), st.sampled_from([2.0, 99.0]))
def test_merged_times_keep_both_curves_and_large_ties(seed, stratified, horizon):
    rng, n = np.random.default_rng(seed), 6_000
    onset, end = rng.exponential(4, n), np.where(rng.random(n) < 0.3, 1.0, rng.exponential(3, n))
    onset[rng.random(n) < 0.1] = 1.0
    follow_up = FollowUp((onset <= end).astype(np.int8), np.minimum(onset, end))
    strata = rng.choice(3, n, p=[0.6, 0.39, 0.01]) if stratified else None
    exact = Timeline.of(follow_up, horizon).stratified(strata)
    merged = exact.coarsened(follow_up, 500)
    assert np.diff(merged.starts).max() <= 500
    assert all((np.diff(run) >= 0).all() for run in np.split(merged.time, merged.starts[1:-1]))
    for status in (0, 1):
        failed = follow_up.ended_by(horizon) & (follow_up.status == status)
        curves = []
        for line in (exact, merged):
            drop = Hazard.kaplan_meier(line, failed, None).total_drop
            steps = [line.last_before(1), line.last_step(line.by(1)), line.last_step(line.by(2))]
            curves.append(np.exp(-drop[steps]))
        assert_allclose(*curves, atol=0.003 if horizon == 2 and not stratified else 0.02)
