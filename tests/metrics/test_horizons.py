import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit, ndtri

import survweight as sw
from survweight.errors import FormulaError, NotAvailableError, SettingError

OUTCOME = "Surv(time, status)"
FORMULA = "Surv(time, event) ~ age + sbp"
TAUS = [2, 3, 5]


def risks(x, causes=1):
    return np.tile(expit(x.to_numpy()[:, None] + np.arange(1, 4) / 2 - 2), causes)


def check_against_score(data, x, expected, **question):
    scores = {"other": risks(data["age"] / 50 - 2, len(expected)), "risk": risks(x, len(expected))}
    options = {"tau": expected[0]["tau"], "censoring": "~ 1", **question}
    columns = {f"p{j}": column for j, column in enumerate(scores["risk"].T)}
    summary = sw.assess(f"{OUTCOME} ~ {' + '.join(columns)}", data.assign(**columns), **options)
    gaps = sw.compare(scores, data, outcome=OUTCOME, **options).differences
    for name in ("auc", "brier"):
        for found, key in (
            (getattr(summary, name), name),
            (gaps.xs(name, level="statistic"), f"{name}_difference"),
        ):
            value, se = np.vstack([part[key] for part in expected]).T
            assert_allclose(found.iloc[:, 0], value, rtol=1e-9)
            assert_allclose(found["se"], se, rtol=1e-3)


def test_each_horizon_equals_score(gbsg, horizons_from_r):
    data = gbsg.assign(time=gbsg["rfstime"])
    check_against_score(data, np.log(data["nodes"]), [horizons_from_r["gbsg"]])


def test_each_cause_equals_score(mgus2, horizons_from_r):
    data = mgus2.dropna(subset="mspike")
    check_against_score(data, data["mspike"] - 2, horizons_from_r["mgus2"], cause=[1, 2])


def test_integrated_brier_score_and_bands_by_hand():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"time": rng.exponential(4, 800), "status": 1, "x": rng.normal(size=800)})
    data[["a", "b", "c"]] = p = risks(data["x"])
    summary = sw.assess(f"{OUTCOME} ~ a + b + c", data, tau=TAUS)
    errors = ((data[["time"]].to_numpy() <= TAUS) - p) ** 2
    each = errors @ [1 / 6, 1 / 2, 1 / 3]
    found = summary.integrated_brier
    assert_allclose([found.estimate, found.se], [each.mean(), each.std(ddof=1) / 800**0.5])
    draws = rng.multivariate_normal(np.zeros(3), np.corrcoef(errors.T), 100_000)
    band, table = summary.band("brier"), summary.brier
    logit_se = table["se"] / (table["estimate"] * (1 - table["estimate"]))
    factors = (logit(band["upper"]) - logit(band["lower"])) / 2 / logit_se
    assert_allclose(factors, np.quantile(np.abs(draws).max(axis=1), 0.95), rtol=0.015)
    assert ndtri(0.975) < factors.min() < ndtri(1 - 0.025 / 3)
    assert_allclose(summary.to_frame().xs("brier", level="statistic")["band_lower"], band["lower"])


def test_a_horizon_before_any_event_spoils_no_other(cohort):
    summary = sw.assess("Surv(time, event) ~ I(true_risk / 99) + true_risk", cohort, tau=[1e-6, 5])
    band = summary.band("auc")
    assert band.iloc[0].isna().all()
    assert band.iloc[1]["lower"] == pytest.approx(summary.at(5).auc.lower, abs=5e-3)
    assert "Integrated Brier score" in str(summary)


def test_the_workflow_takes_several_targets():
    train, test = (sw.datasets.simulate_cohort(2_000, seed=s, competing=True) for s in (1, 2))
    new = sw.ipcw_glm(FORMULA, train, tau=TAUS, cause=[1, 2], censoring="~ 1")
    old = new.update(". ~ age")
    one = {"old": old.at(3, cause=2), "new": new.at(3, cause=2)}
    calls = [
        lambda fits: sw.compare(fits, test),
        lambda fits: sw.nri(*fits.values(), test),
        lambda fits: sw.decision_curve(fits, test, thresholds=[0.02, 0.05]),
        lambda fits: fits["new"].summary(test).at_threshold(0.05),
    ]
    for call in calls:
        whole, expected = call({"old": old, "new": new}), call(one).to_frame()
        pd.testing.assert_frame_equal(whole.at(3, cause=2).to_frame(), expected)
        assert_allclose(whole.to_frame().sort_index().loc[2, 3].loc[expected.index], expected)
        assert "cause 2 by tau = 3" in str(whole)


def test_a_saved_fit_keeps_its_bands(cohort, tmp_path):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=TAUS)
    sw.save(fit, tmp_path / "fit")
    loaded = sw.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(loaded.to_frame(), fit.to_frame())
    assert loaded.summary().integrated_brier == fit.summary().integrated_brier
    with pytest.raises(NotAvailableError, match="Pass the data"):
        loaded.summary().at_threshold(0.1)


def test_refusals(cohort):
    with pytest.raises(FormulaError, match="3 numeric scores"):
        sw.assess("Surv(time, event) ~ true_risk", cohort, tau=TAUS)
    with pytest.raises(SettingError, match="tau must rise"):
        sw.compare({"a": ["age", "sbp"]}, cohort, outcome="Surv(time, event)", tau=[5, 2])
    with pytest.raises(SettingError, match="statistic must be one of"):
        sw.ipcw_glm(FORMULA, cohort, tau=TAUS).summary().band("uno_c")
