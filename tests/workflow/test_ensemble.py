"""The ensemble against its members, a general solver, log-rank scores and simulated truths."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import survweight as sw
from survweight.censoring import working
from survweight.data.follow_up import FollowUp, Target
from survweight.errors import FitError, FormulaError, NotAvailableError, SettingError
from survweight.learners.base import TrainingSet
from survweight.learners.logrank_forest import log_rank_scores
from survweight.model.fit import inside
from survweight.workflow.ensemble import learner

FORMULA = "Surv(time, event) ~ a + b + c + g"


def simulate(rows, seed, interaction=0.0, slope=0.7):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, 3)), columns=list("abc"))
    hazard = np.exp(slope * data["a"] + interaction * data["b"] * data["c"] - 1)
    event, censoring = rng.exponential(1 / hazard), rng.exponential(3, rows)
    return data.assign(
        g=rng.choice(list("xyz"), rows),
        time=np.minimum(event, censoring),
        event=(event <= censoring).astype(int),
        truth=1 - np.exp(-hazard),
    )


DATA, NEW = simulate(400, 0), simulate(1_000, 1)


@pytest.fixture(scope="module")
def fit():
    return sw.ipcw_ensemble(FORMULA, DATA, tau=1)


def formulas(fit):
    members = inside(fit).risk_model.members.items()
    return {name: member.design.formula.text for name, member in members}


def error(risk, data):
    return np.sqrt(np.mean((risk - data["truth"]) ** 2))


def test_it_is_the_mean_of_members_that_can_be_fitted_alone(fit):
    texts, table = formulas(fit), fit.model.to_frame()
    events = (DATA["event"] * (DATA["time"] <= 1)).sum()
    plain = 1 / (1 + (events / 80) ** 1.5)
    assert list(table.index) == ["Cox", "plain Cox", "GAM", "forest", "boosting"]
    assert_allclose(table["share"], np.where(table.index == "plain Cox", plain, (1 - plain) / 4))
    assert "ns(" not in texts["plain Cox"]
    alone = {
        "Cox": sw.cox(texts["Cox"], DATA, tau=1, ridge="auto"),
        "GAM": sw.ipcw_gam(texts["GAM"], DATA, tau=1),
        "boosting": sw.ipcw_boost(texts["boosting"], DATA, tau=1),
    }
    forest = fit.model.members["forest"].risks(inside(fit).rows_to_predict(NEW))[:, 0]
    total = forest + sum(member.predict(NEW) for member in alone.values())
    straight = sw.cox(texts["plain Cox"], DATA, tau=1, ridge=5 / 4).predict(NEW)
    assert_allclose(fit.predict(NEW), plain * straight + (1 - plain) * total / 4, atol=1e-5)
    scores = [sw.cross_validate(alone[name], 5).brier.estimate for name in ("Cox", "GAM")]
    scores.append(alone["boosting"].summary().brier.estimate)
    assert_allclose(table["held-out Brier"][list(alone)], scores, rtol=1e-5)
    assert "held-out predictions" in str(fit)
    assert "The shares are fixed in advance" in str(fit)
    assert error(fit.predict(NEW), NEW) < 0.08


def test_shares_go_to_the_trees_when_the_regressions_are_wrong():
    data, new = simulate(1_000, 0, 1.2), simulate(1_000, 1, 1.2)
    fit = sw.ipcw_ensemble(FORMULA, data, tau=1)
    assert fit.model.to_frame()["share"][["forest", "boosting"]].sum() > 0.75
    assert error(fit.predict(new), new) < 0.6 * error(
        sw.cox(FORMULA, data, tau=1).predict(new), new
    )

    risks = inside(fit).runs[0].held_out.risks.func.__self__._filled[:, :, 0].T
    w, y = fit.weights.to_numpy(), (data["event"] * (data["time"] <= 1)).to_numpy()
    pull = np.average((risks.T - y) ** 2, axis=1, weights=w).mean() * (w @ w) / w.sum() ** 2
    best = minimize(
        lambda a: (
            np.average((risks @ a - y) ** 2, weights=w) + pull * np.sum((a - 0.2) ** 2) / 0.15**2
        ),
        np.full(5, 0.2),
        bounds=[(0, 1)] * 5,
        constraints={"type": "eq", "fun": lambda a: a.sum() - 1},
        tol=1e-14,
    )
    assert_allclose(fit.model.shares, best.x, atol=1e-4)


def test_with_few_events_it_keeps_up_with_a_cox_model_that_is_right():
    def skewed(rows, seed):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame(np.exp(0.7 * rng.normal(size=(rows, 3))), columns=list("abc"))
        hazard = np.exp(data @ [0.8, 0.5, -0.5] - 3)
        time = rng.exponential(1 / hazard)
        return data.assign(time=time.clip(max=2), event=time < 2, truth=1 - np.exp(-hazard))

    new, formula, errors = skewed(2_000, 99), "Surv(time, event) ~ a + b + c", []
    for data in (skewed(200, seed) for seed in range(8)):
        fits = sw.ipcw_ensemble(formula, data, tau=1), sw.cox(formula, data, tau=1)
        errors.append([error(fit.predict(new), new) for fit in fits])
    ours, cox = np.mean(errors, axis=0)
    assert ours < 1.1 * cox


def test_a_wild_value_cannot_flatten_the_plain_cox_member(fit):
    wild = fit.update(data=DATA.assign(a=DATA["a"].mask(DATA.index == DATA["time"].idxmax(), 999)))
    risk = wild.model.members["plain Cox"].risks(inside(wild).rows_to_predict(NEW))[:, 0]
    assert error(risk, NEW) < 0.7 * NEW["truth"].std()


def test_log_rank_scores_by_hand():
    # Hazards of 1/5 and 1/3 at times 1 and 3. The second cause stays at risk, and the
    # event at 9 is past twice the horizon.
    follow_up = FollowUp(np.array([1, 0, 1, 2, 1]), np.array([1.0, 2, 3, 2.5, 9]), ("1", "2"))
    rows = TrainingSet(np.zeros((5, 1)), np.zeros(5), np.ones(5), (), follow_up=follow_up)
    event, scores = log_rank_scores(replace(rows, target=Target(2, "1")))
    assert event.tolist() == [True, False, True, False, False]
    assert_allclose(scores, event - np.array([3, 3, 8, 8, 8]) / 15)


def test_the_training_summary_finds_nothing_in_noise():
    rng, found = np.random.default_rng(0), []
    for seed in range(4):
        noise = pd.DataFrame(rng.normal(size=(250, 20))).add_prefix("x")
        data = noise.join(simulate(250, seed, slope=0)[["time", "event"]])
        summary = sw.ipcw_ensemble("Surv(time, event) ~ .", data, tau=1).summary()
        found.append((summary.auc.estimate, summary.scaled_brier.estimate))
    auc, scaled_brier = np.mean(found, axis=0)
    assert auc < 0.55
    assert -0.03 < scaled_brier < 0.005


def test_one_censoring_model_serves_all_members_and_folds_wait_for_the_summary(monkeypatch):
    calls, fit_censoring = [], working.fit_censoring
    monkeypatch.setattr(working, "fit_censoring", lambda *a: calls.append(1) or fit_censoring(*a))
    fit = sw.ipcw_ensemble(FORMULA, DATA, tau=1, censoring="~ a", folds=3)
    fit.predict(NEW)
    assert len(calls) == 1
    assert "augmented" in str(fit)
    assert len(calls) == 4


def test_terms_reach_the_members_that_can_use_them():
    side = "s(a, k = 6, by = g) + g + bs(b + 1, df = 4) + log(c + 9) * g"
    texts = formulas(sw.ipcw_ensemble(f"Surv(time, event) ~ {side}", DATA, tau=1))
    for name in ("Cox", "GAM"):
        assert "bs(b + 1, df = 4)" in texts[name]
        assert "g:log(c + 9)" in texts[name]
    assert "s(a, k = 6, by = g)" in texts["GAM"]
    assert "ns(np.tanh((a - " in texts["Cox"]
    assert texts["forest"].endswith("~ a + g + I(b + 1) + log(c + 9)")


def test_the_library_suits_the_data():
    wide = DATA[:150].assign(**{f"x{j}": np.roll(DATA["c"][:150], j + 1) for j in range(30)})
    texts = formulas(sw.ipcw_ensemble("Surv(time, event) ~ . - truth", wide, tau=1))
    assert list(texts) == ["Cox", "plain Cox", "naive Bayes", "forest", "boosting"]
    assert "ns(" not in texts["Cox"]
    sites = NEW.assign(site=pd.Categorical(np.arange(1_000) % 120))
    texts = formulas(sw.ipcw_ensemble("Surv(time, event) ~ a + site", sites, tau=1))
    assert ["site" in text for text in texts.values()] == [False, False, False, True, True]
    for binary in (
        sw.ipcw_ensemble("event ~ a + b", DATA),
        sw.ipcw_ensemble(FORMULA, DATA, tau=1, strategy="zero"),
    ):
        assert list(formulas(binary)) == ["ridge GLM", "GAM", "forest", "boosting"]


def test_several_horizons_and_causes():
    data = DATA.assign(event=DATA["event"] * (1 + (DATA["b"] > 0.3)))
    fit = sw.ipcw_ensemble(FORMULA, data, tau=[0.5, 1], cause=[1, 2])
    risks = fit.predict(NEW).to_numpy().reshape(-1, 2, 2)
    assert (np.diff(risks) >= -1e-12).all()
    assert (risks.sum(axis=1) <= 1 + 1e-12).all()
    assert np.corrcoef(risks[:, 1, 1], NEW["b"])[0, 1] > 0.4
    one = fit.at(1, cause=2)
    assert_allclose(one.predict(NEW), risks[:, 1, 1])
    scores = one.model.to_frame()["held-out Brier"]
    assert scores.min() - 0.01 < one.summary().brier.estimate < scores @ one.model.shares


def test_update_resampling_and_saving(fit, tmp_path):
    assert "b" not in formulas(fit.update(". ~ . - b"))["forest"].split("~")[1]
    assert not fit.update(seed=1).predict(NEW).equals(fit.predict(NEW))
    fresh = fit.update()  # its members have not been cross-validated yet
    pickled = pickle.loads(pickle.dumps(fresh))
    sw.save(fresh, tmp_path / "fit")
    for copy in (pickled, sw.load(tmp_path / "fit")):
        assert copy.predict(NEW).equals(fit.predict(NEW))
        assert str(copy) == str(fit)
    held = sw.cross_validate(fit, by=np.arange(400) % 2).predictions
    assert_allclose(held[::2], fit.update(data=DATA[1::2]).predict(DATA[::2]), atol=1e-6)


def test_imputation_weights_and_clusters():
    gaps = DATA.assign(a=DATA["a"].mask(DATA.index % 7 == 0))
    pooled = sw.ipcw_ensemble(FORMULA, sw.impute(gaps, FORMULA, m=2), tau=1)
    assert (pooled.nobs, len(pooled.model)) == (400, 2)
    assert "boosting" in str(pooled)
    heavy = 1 + 3 * DATA["event"] * (DATA["time"] <= 1)
    weighted = sw.ipcw_ensemble(FORMULA, DATA, tau=1, weights=heavy, censoring="~ 1")
    observed = weighted.summary().observed_risk.estimate
    assert np.average(weighted.predict(), weights=heavy) == pytest.approx(observed, abs=0.03)
    copies = simulate(80, 0, slope=0).loc[np.repeat(np.arange(80), 8)]
    clustered = sw.ipcw_ensemble(FORMULA, copies, tau=1, cluster=copies.index.to_numpy())
    assert clustered.summary().auc.estimate < 0.68


def test_a_level_seen_once_is_still_judged():
    data = DATA.assign(g=DATA["g"].mask(DATA.index == 3, "rare"))
    assert sw.ipcw_ensemble(FORMULA, data, tau=1).summary().counts.n == 400


def test_a_member_that_fails_is_left_out_with_a_warning(monkeypatch):
    def refuse(self, training):
        raise FitError("No curve fits.")

    monkeypatch.setattr(sw.GAM, "fit", refuse)
    monkeypatch.setattr(sw.GAM, "fit_targets", refuse)
    monkeypatch.setattr(learner, "EVENTS_FOR_SHARES", 0)
    with pytest.warns(sw.SurvweightWarning, match="GAM could not be fitted.*No curve fits"):
        fit = sw.ipcw_ensemble(FORMULA, DATA, tau=1)
    assert list(fit.model.members) == ["Cox", "plain Cox", "forest", "boosting"]
    assert fit.model.shares.sum() == pytest.approx(1)


@pytest.mark.filterwarnings("ignore::survweight.SurvweightWarning")
@settings(max_examples=8)
@given(st.integers(30, 120), st.integers(0, 1_000), st.sampled_from([1e-6, 1, 1e9]))
def test_small_samples_and_outliers_give_sane_risks(rows, seed, scale):
    data = simulate(rows, seed).assign(c=1.0)
    data["a"] = scale * data["a"].mask(data.index == 0, 999)
    fit = sw.ipcw_ensemble(FORMULA, data, tau=1)
    risks = fit.predict(data.assign(b=data["b"] * 1e4))
    assert risks.between(1e-4, 1 - 1e-4).all()
    assert fit.summary().brier.estimate < 0.35


def test_refusals(fit):
    with pytest.raises(FormulaError, match="cannot hold offset"):
        fit.update(". ~ . + offset(b)")
    with pytest.raises(FormulaError, match="has no predictor"):
        fit.update(". ~ 1")
    with pytest.raises(SettingError, match="folds must be"):
        fit.update(folds=1)
    with pytest.raises(NotAvailableError, match=r"use sw.importance"):
        fit.importance()
    with pytest.raises(NotAvailableError, match="not tuned"):
        _ = fit.tuning
