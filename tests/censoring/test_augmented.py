"""The augmented outcome: its identities, its errors, and the registries that it is for."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import survweight as sw
from survweight.censoring.augmented import Augmented
from survweight.model.fit import inside
from survweight.survival.timeline import Timeline

NULL = "Surv(time, event) ~ 1"
BY_HAND = pd.DataFrame({"time": [1, 2, 2, 3, 4, 5, 6, 7], "event": [1, 0, 1, 0, 1, 0, 1, 0]})


def registry(n, seed=0, competing=False):
    """Recruit for 8 years and close after 9, so half cannot be followed for 5."""
    rng = np.random.default_rng(seed)
    x, entry = rng.normal(size=n), rng.uniform(0, 8, n)
    rate, other = 0.05 * np.exp(0.6 * x), 0.04 * competing * np.exp(-0.3 * x)
    onset = rng.exponential(size=n) / (rate + other)
    end = np.minimum(9 - entry, rng.exponential(25, n) * np.exp(-0.4 * x))
    cause = np.where(rng.random(n) * (rate + other) < rate, 1, 2)
    columns = {"time": np.minimum(onset, end), "event": cause * (onset <= end), "x": x}
    risk = rate / (rate + other) * -np.expm1(-5 * (rate + other))
    return pd.DataFrame(columns | {"entry": entry, "risk": risk})


def response_of(fit):
    return inside(fit).runs[0].working.response(inside(fit).question.targets[0])


def test_by_hand():
    expected = [1, 0.25, 1, 0.25, 1.375, -0.125, -0.125, -0.125]
    assert_allclose(sw.pseudo_outcomes(NULL, BY_HAND, tau=5.5), expected)
    competing = BY_HAND.assign(event=[1, 0, 2, 0, 1, 0, 1, 0])
    expected[2] = 0
    assert_allclose(sw.pseudo_outcomes(NULL, competing, tau=5.5, cause=1), expected, atol=1e-15)
    own = response_of(sw.ipcw_glm(NULL, BY_HAND, tau=5.5, augment=True))
    bounded = Augmented.of(own.follow_up, own.target, own.censoring, own.outcome, bound=1.0)
    assert_allclose(bounded.y, [1, 0.25, 1, 0.25, 1, 0, 0, 0], atol=1e-15)


def test_without_covariates_it_is_rs_pseudo_value(mgus2, spaced):
    path = Path(__file__).parents[1] / "reference" / "follow_up.json"
    ours = sw.pseudo_outcomes("Surv(time, status) ~ 1", mgus2, tau=[60, 120], cause=[1, 2])
    for cause, expected in json.loads(path.read_text())["pseudo"].items():
        assert_allclose(spaced(ours[int(cause)]), expected, atol=1e-12)


@given(st.integers(0, 2**16), st.booleans())
def test_with_no_censoring_before_tau_it_is_the_outcome(seed, competing):
    data = registry(150, seed, competing)
    data = data[(data["event"] > 0) | (data["time"] > 3)]
    # Later censoring gives the working models something to fit.
    ours = sw.pseudo_outcomes(NULL + "+ x", data, tau=[3, 5], cause=1, censoring="~ entry")
    assert_allclose(ours[3], (data["event"] == 1) & (data["time"] <= 3), atol=1e-12)


def exact_sum(data, response, tau):
    """Y* from its definition, with a term for every subject at every event time."""
    outcome, censoring = response.outcome, response.censoring
    line = censoring.timeline
    steps = np.flatnonzero((line.time <= tau) & (outcome.drops.sum(axis=1) > 0))
    times = line.time[steps]
    drops = outcome.drops[steps] * outcome.relative[:, None, :]  # row, time, cause
    total = drops.sum(axis=2)
    hazards = drops / total[..., None] * -np.expm1(-total)[..., None]
    S = np.exp(-np.cumsum(total, axis=1))
    F = np.cumsum(S * np.exp(total) * hazards[..., 0], axis=1)
    Q = (F[:, -1:] - F) / S
    W = np.minimum(response.bound, 1 / response.G(times))
    V, status = data[["time"]].to_numpy(), data[["event"]].to_numpy()
    y = F[:, -1].copy()
    for k in range(hazards.shape[2]):
        dM = ((times == V) & (status == k + 1)) - (times <= V) * hazards[..., k]
        y += (W * ((k == 0) - Q) * dM).sum(axis=1)
    return y


@pytest.mark.parametrize("competing", [False, True])
def test_the_intervals_and_merged_times_stay_near_the_exact_sum(competing, monkeypatch):
    data = registry(3_000, 1, competing)
    fit = sw.ipcw_glm("Surv(time, event) ~ x + entry", data, tau=5, cause=1)
    ours = response_of(fit)
    monkeypatch.setattr(Timeline, "coarsened", lambda line, *_: line)
    fit = fit.update()
    response, working = response_of(fit), inside(fit).runs[0].working
    assert len(ours.censoring.timeline.time) < len(response.censoring.timeline.time) / 2
    vars(response)["G"] = lambda times: working.censoring.uncensored(working.sample.frame, times)
    error = pd.Series(ours.y - exact_sum(data, response, 5))
    for name in ("x", "entry"):
        assert error.groupby(pd.qcut(data[name], 5), observed=True).mean().abs().max() < 1e-3


@pytest.mark.parametrize(
    ("censoring", "competing"), [("~ x + entry", False), ("~ x + entry", True), ("~ 1", False)]
)
def test_errors_follow_both_working_models(censoring, competing):
    # The jackknife over 60 groups refits both models, so it sees all that they add.
    data = registry(6_000, 2, competing).assign(group=np.arange(6_000) % 60)
    options = {"tau": 5, "cause": 1, "censoring": censoring, "augment": True}
    formula = "Surv(time, event) ~ x + entry"
    fit = sw.ipcw_glm(formula, data, cluster="group", **options)
    refits = [sw.ipcw_glm(formula, data[data["group"] != g], **options).coef for g in range(60)]
    assert_allclose(fit.se, np.std(refits, axis=0) * np.sqrt(59), rtol=0.06)


def test_whole_number_weights_equal_repeated_rows():
    data = registry(800, 3, competing=True).assign(copies=1 + np.arange(800) % 3)
    formula, options = "Surv(time, event) ~ 1", {"tau": 5, "cause": 1}
    weighted = sw.pseudo_outcomes(formula, data, weights="copies", **options)
    repeated = sw.pseudo_outcomes(formula, data.loc[data.index.repeat(data["copies"])], **options)
    assert_allclose(weighted, repeated.groupby(level=0).first(), atol=1e-12)


def test_a_group_that_was_recruited_late_gets_no_false_effect():
    data = registry(20_000).assign(late=lambda d: d["entry"] > 5)
    fit = sw.ipcw_glm("Surv(time, event) ~ x + late", data, tau=5)
    assert fit.odds_ratios().iloc[1, 0] == pytest.approx(1, abs=0.12)
    assert "had little chance of being followed to tau, mainly because of late" in " ".join(
        str(fit).split()
    )
    with pytest.warns(sw.SurvweightWarning, match="late"):
        assert fit.update(augment=False).coef.iloc[2] > 1


def test_a_model_that_is_wrong_for_late_recruits_is_judged_wrong():
    data = registry(20_000, 4)
    data["wrong"] = data["risk"].mask(data["entry"] > 6, 0.95)
    order = np.argsort(data["wrong"].to_numpy(), kind="stable")
    risk = data["risk"].to_numpy()[order]
    true_auc = risk @ (np.cumsum(1 - risk) - (1 - risk) / 2) / (risk.sum() * (1 - risk).sum())
    summary = sw.assess("Surv(time, event) ~ wrong", data, tau=5, censoring="~ entry + x")
    true_brier = (data["risk"] * (1 - 2 * data["wrong"]) + data["wrong"] ** 2).mean()
    assert summary.auc.estimate == pytest.approx(true_auc, abs=0.02)
    assert summary.brier.estimate == pytest.approx(true_brier, abs=0.01)
    default = sw.assess("Surv(time, event) ~ wrong", data, tau=5)
    assert default.auc.estimate == pytest.approx(true_auc, abs=0.03)
    assert default.hosmer_lemeshow.pvalue < 1e-6


@pytest.mark.filterwarnings("ignore::survweight.SurvweightWarning")
@pytest.mark.parametrize("trouble", ["outlier", "code", "empty level", "80 levels"])
def test_the_working_models_are_neither_misled_nor_stopped(trouble):
    data = registry(6_000, 5).assign(z=np.random.default_rng(0).normal(size=6_000))
    if trouble == "outlier":
        data.loc[0, "z"] = 1e6
    elif trouble == "code":
        data.loc[::30, "z"] = 999
    else:
        count = 80 if trouble == "80 levels" else 3
        data["z"] = pd.Categorical(data.index % count, range(count + 1))
    fit = sw.ipcw_glm("Surv(time, event) ~ x + entry + z", data, tau=5)
    assert fit.summary().diagnostics.augmented
    error = (fit.predict() - data["risk"]).groupby(data["entry"] // 2).mean()
    assert error.abs().max() < 0.03


def test_one_extreme_subject_does_not_carry_the_risk():
    data = registry(3_000, 6)
    data.loc[0, ["x", "time", "event"]] = [20, 4.5, 1]
    fit = sw.ipcw_glm(NULL, data, tau=5, censoring="~ x")
    assert fit.predict().iloc[0] == pytest.approx(data["risk"].mean(), abs=0.02)


def test_flchain_keeps_the_effect_of_kappa():
    flchain = sw.datasets.load("flchain")
    fit = sw.ipcw_glm("Surv(futime, death) ~ age + sex + kappa + lambda", flchain, tau=2922)
    marginal = fit.update(censoring="~ 1")
    assert fit.summary().diagnostics.augmented
    assert fit.coef["kappa"] == pytest.approx(marginal.coef["kappa"], abs=0.03)


def test_the_default_under_kaplan_meier_is_plain_weighting(cohort):
    fit = sw.ipcw_glm("Surv(time, event) ~ age + sbp", cohort, tau=5)
    assert fit.coef.equals(fit.update(augment=False).coef)
    assert (fit.update(augment=True).weights == 1).all()


def test_the_censoring_curve_of_any_row():
    data = registry(20_000, 7).query("entry < 4")
    working = inside(sw.ipcw_glm("Surv(time, event) ~ x", data, tau=5)).runs[0].working
    times, x = np.array([1.0, 3.0, 5.0]), data[["x"]].to_numpy()
    error = working.censoring.uncensored(working.sample.frame, times) - np.exp(
        -times * np.exp(0.4 * x) / 25
    )
    assert np.abs(error).mean(axis=0).max() < 0.01


def test_k_takes_its_variances_at_the_predicted_risks():
    risk, events = np.array([0.03, 0.08, 0.3]), np.array([6, 90, 300])
    event = (np.arange(1_000) < events[:, None]).ravel()
    data = pd.DataFrame({"time": np.where(event, 1.0, 9), "event": event, "p": risk.repeat(1_000)})
    data.loc[2_999, "time"] = 4  # censored after every event, so that Y* is y
    ours = sw.assess(NULL + "+ p", data, tau=5, censoring="~ 1", augment=True).k_calibration
    pearson = (events - 1_000 * risk) ** 2 / (1_000 * risk * (1 - risk))
    assert ours.statistic == pytest.approx(pearson.sum())
