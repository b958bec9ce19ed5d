"""One set of odds ratios for several horizons, and the test of it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import survweight as sw
from survweight.errors import NotAvailableError, SettingError
from survweight.learners.linear import common_slopes
from survweight.model.fit import inside

FORMULA = "Surv(time, death) ~ age + size + nodes"
COMMON = {"tau": [1000, 2000, 3000], "common_slopes": True}
R = json.loads((Path(__file__).parents[1] / "reference" / "common_slopes.json").read_text())


@pytest.fixture
def sample(rotterdam):
    rows = rotterdam.set_index("pid", drop=False).loc[R["pid"]]
    return rows.assign(time=rows["dtime"] + rows["pid"] / 1e4)


def stacked(table):
    return np.r_[table.iloc[0], table.iloc[1:, 0]]


def test_it_equals_a_fit_stacked_by_hand_in_r(sample, monkeypatch):
    monkeypatch.setattr("survweight.censoring.response.Weighted._through_models", lambda *_: [])
    fit = sw.ipcw_glm(FORMULA, sample, censoring="~ 1", **COMMON)
    assert_allclose(stacked(fit.coef), R["coef"], rtol=1e-8)
    assert_allclose(stacked(fit.se), R["se"], rtol=1e-6)
    tests = fit.proportional_odds()
    assert tests["df"].to_dict() == {"age": 2, "size": 4, "nodes": 2, "GLOBAL": 8}
    assert_allclose(tests["chisq"], R["chisq"], rtol=1e-6)


@pytest.mark.parametrize(
    ("censoring", "augment", "error"), [("~ 1", False, 1e-4), ("~ year", True, 0.02)]
)
def test_errors_are_the_derivatives_by_each_clusters_weight(sample, censoring, augment, error):
    data = sample.assign(group=np.arange(len(sample)) % 15)
    options = COMMON | {"censoring": censoring, "augment": augment}
    fit = sw.ipcw_glm(FORMULA, data, cluster="group", **options)

    def derivative(group):
        moved = sw.ipcw_glm(FORMULA, data, weights=1 + 1e-4 * (data["group"] == group), **options)
        return (moved.coef - fit.coef) / 1e-4

    assert_allclose(fit.se, sum(derivative(g) ** 2 for g in range(15)) ** 0.5, rtol=error)


@pytest.mark.parametrize("ridge", [0, 30, "auto"])
def test_horizons_that_repeat_one_outcome_give_the_fit_of_one(sample, ridge):
    options = {"censoring": "~ 1", "ridge": ridge}
    formula = f"{FORMULA} + year + offset(grade / 5)"
    one = sw.ipcw_glm(formula, sample, tau=2000.5, **options)
    fit = sw.ipcw_glm(formula, sample, tau=[2000.5, 2000.6, 2000.7], common_slopes=True, **options)
    assert_allclose(fit.at(2000.6).coef, one.coef, rtol=1e-6)
    assert_allclose(fit.at(2000.6).se, one.se, rtol=1e-6)
    assert_allclose(*(f.predict(interval=True) for f in (fit.at(2000.7), one)), rtol=1e-6)
    assert fit.proportional_odds()["pvalue"].isna().all()


def simulated(seed, drift):
    """The odds by t are t^(1 + drift z) exp(x / 2) / 8, and censoring depends on x."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=600), rng.integers(0, 2, 600)
    event = np.exp((rng.logistic(size=600) + np.log(8) - x / 2) / (1 + drift * z))
    end = rng.exponential(12 * np.exp(-x / 2))
    data = pd.DataFrame({"x": x, "z": z, "time": np.minimum(event, end), "event": event < end})
    return sw.ipcw_glm("Surv(time, event) ~ x + z", data, tau=[1, 2, 4, 6], common_slopes=True)


def test_the_test_keeps_its_size_and_finds_the_term_that_drifts():
    null = np.array([simulated(seed, 0).proportional_odds()["chisq"] for seed in range(80)])
    assert_allclose(null.mean(axis=0), [2, 2, 4], atol=1)  # three standard errors of the last
    pvalue = simulated(0, 1.0).proportional_odds()["pvalue"]
    assert pvalue["z"] < 1e-3 < pvalue["x"]


def test_each_cause_has_its_own_slopes_and_all_is_printed_and_saved(mgus2, tmp_path):
    options = {"tau": [60, 120], "common_slopes": True, "censoring": "~ 1"}
    fit = sw.ipcw_glm("Surv(time, status) ~ age + sex", mgus2, cause=[1, 2], **options)
    alone = fit.update(cause=2)
    assert_allclose(fit.at(cause=2).coef, alone.coef)
    assert_allclose(fit.proportional_odds().loc[2], alone.proportional_odds())
    assert_allclose(fit.at(120, cause=2).proportional_odds(), alone.proportional_odds())
    assert repr(fit).count("change between horizons?") == repr(fit).count("age  ") / 2 == 2
    assert alone.at(60).statsmodels.bse["age"] == pytest.approx(alone.se.loc["age", 60])
    sw.save(fit, tmp_path / "fit")
    assert repr(sw.load(tmp_path / "fit")) == repr(fit)


def test_imputations_and_resamples(sample):
    fit = sw.ipcw_glm(FORMULA, sample, **COMMON)
    pooled = sw.ipcw_glm(FORMULA, [sample, sample], **COMMON)
    assert_allclose(pooled.proportional_odds(), fit.proportional_odds(), rtol=1e-3)
    assert "change between horizons?" in repr(pooled)
    fitted = inside(fit)
    quick = fitted.procedure.resample_run(fitted.runs[0].sample)
    assert_allclose(quick.risk_model.risks(quick.sample.frame), fit.predict())


def test_sparse_stacks_equal_dense_ones(sample, monkeypatch):
    dense = sw.ipcw_glm(FORMULA, sample, **COMMON)
    monkeypatch.setattr(common_slopes, "_FEW_HORIZONS", 2)
    assert_allclose(sw.ipcw_glm(FORMULA, sample, **COMMON).se, dense.se)


def test_aliased_and_separated_terms_are_named_and_not_tested(sample):
    data = sample.assign(safe=(sample["death"] == 0) & (sample["pid"] % 9 == 0))
    with pytest.warns(sw.SurvweightWarning):
        fit = sw.ipcw_glm(f"{FORMULA} + I(2 * age) + safe", data, censoring="~ 1", **COMMON)
    assert [note.split()[0] for note in fit.notes] == ["Aliased,", "Separation:"]
    assert fit.proportional_odds()["df"].tolist() == [2, 4, 2, 0, 0, 8]


def test_mistaken_calls(sample, monkeypatch):
    for options, words in [
        ({"tau": 2000}, "several horizons"),
        ({"lasso": "auto"}, "lasso='auto'"),
        ({"firth": True}, "firth=True"),
        ({"common_slopes": "yes"}, "common_slopes"),
    ]:
        with pytest.raises(SettingError, match=words):
            sw.ipcw_glm(FORMULA, sample, **COMMON | options)
    with pytest.raises(SettingError, match="intercept"):
        sw.ipcw_glm(f"{FORMULA} - 1", sample, **COMMON)
    with pytest.raises(NotAvailableError, match="common_slopes=True"):
        sw.ipcw_glm(FORMULA, sample, tau=[1000, 2000]).proportional_odds()
    monkeypatch.setattr(common_slopes, "_MOST_STACKED_CELLS", 1_000)
    with pytest.raises(SettingError, match="3 horizons of 994 rows"):
        sw.ipcw_glm(FORMULA, sample, **COMMON)
