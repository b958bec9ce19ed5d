"""Cox regression against R, against the jackknife, and on awkward data."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logit, ndtri

import survweight as sw
from survweight.learners.cox import incidence
from survweight.learners.cox.estimation import CoxRows
from survweight.learners.cox.learner import CoarseCox

R = json.loads((Path(__file__).parents[1] / "reference" / "cox.json").read_text())
quietly = pytest.mark.filterwarnings("ignore::survweight.errors.SurvweightWarning")


def load(name):
    d = sw.datasets.load(name)
    d["v"] = 1.0 + np.arange(1, len(d) + 1) % 4
    if name == "gbsg":
        return d.assign(years=np.ceil(d.rfstime / 365), family=d.pid % 100)
    if name == "rotterdam":
        d["size"] = pd.Categorical(d["size"].astype(str), ["20-50", "<=20", ">50"])
        first = d.recur == 1
        d = d.assign(family=d.pid % 200, time=d.rtime.where(first, d.dtime))
        return d.assign(status=np.where(first, 1, 2 * d.death))
    if name == "mgus2":
        first = d.pstat == 1
        return d.assign(time=d.ptime.where(first, d.futime), status=np.where(first, 1, 2 * d.death))
    return d


def risk_se(fit, data):
    limits = fit.predict(data, interval=True)
    risk = limits["risk"]
    return ((logit(limits["upper"]) - logit(risk)) / ndtri(0.975) * risk * (1 - risk)).to_numpy()


def simulated(rows, columns=2, causes=1, seed=0, effect=0.5):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    times = [rng.exponential(np.exp(-effect * X[:, k % columns])) for k in range(causes)]
    times = np.column_stack([rng.exponential(3, rows), *times])
    data = pd.DataFrame(X).add_prefix("x")
    return data.assign(time=times.min(axis=1), status=times.argmin(axis=1))


SINGLE = {
    "plain": ("flchain", "Surv(futime, death) ~ age + sex + kappa + lambda", [1000, 4000], {}),
    "ties": ("gbsg", "Surv(years, status) ~ age + factor(grade) + nodes + hormon", [2, 5], {}),
    "strata": (
        *("rotterdam", "Surv(dtime, death) ~ age + size + nodes + strata(meno) + strata(chemo)"),
        *([1000, 3000], {}),
    ),
    "offset": ("gbsg", "Surv(rfstime, status) ~ age + offset(nodes / 20)", [500, 1500], {}),
    "weights": (
        *("gbsg", "Surv(years, status) ~ age + nodes + strata(meno)"),
        *([2, 5], {"weights": "v"}),
    ),
    "clusters": (
        *("rotterdam", "Surv(dtime, death) ~ age + nodes + strata(meno)"),
        *([1000, 3000], {"cluster": "family"}),
    ),
    "both": (
        *("gbsg", "Surv(years, status) ~ age + nodes"),
        *([2, 5], {"weights": "v", "cluster": "family"}),
    ),
}


@pytest.mark.parametrize("case", SINGLE)
def test_equals_coxph_survfit_and_cox_zph(case, spaced):
    name, formula, taus, options = SINGLE[case]
    data, expected = load(name), R[case]
    fit = sw.cox(formula, data, tau=taus, **options)
    assert_allclose(fit.at(taus[0]).coef, expected["coef"], rtol=1e-7)
    assert_allclose(fit.at(taus[1]).se, expected["se"], rtol=1e-5)
    limits = fit.predict(data.iloc[spaced(range(len(data)), 6)], interval=True)
    assert_allclose(limits["risk"], expected["risk"], rtol=1e-7)
    if not options:  # survfit's errors ignore weights and clusters in the baseline
        assert_allclose(limits["lower"], expected["lower"], rtol=1e-5)
        assert_allclose(limits["upper"], expected["upper"], rtol=1e-5)
    for transform, chisq in expected["zph"].items():
        assert_allclose(fit.proportional_hazards(transform, robust=False).chisq, chisq, rtol=1e-5)


@pytest.mark.parametrize(
    ("case", "side", "taus"),
    [
        ("mgus2", "age + sex", [60, 240]),
        ("mgus2_strata", "age + strata(sex)", [60, 240]),
        ("rotterdam", "age + nodes + grade", [1000, 3000]),
    ],
)
def test_equals_csc(case, side, taus, spaced):
    data = load(case.split("_")[0])
    fit = sw.cox(f"Surv(time, status) ~ {side}", data, tau=taus, cause=[1, 2])
    new = data.iloc[spaced(range(len(data)), 6)]
    for cause, expected in enumerate(R[case], 1):
        assert_allclose(fit.at(taus[0], cause=cause).coef, expected["coef"], rtol=1e-5)
        assert_allclose(fit.at(taus[0], cause=cause).se, expected["se"], rtol=1e-5)
        assert_allclose(fit.at(cause=cause).predict(new), expected["risk"], atol=1e-6)
        assert_allclose(fit.proportional_hazards().loc[cause].chisq, expected["zph"], rtol=1e-4)
    alone = fit.update(tau=taus[0], cause=2)
    assert_allclose(alone.predict(new), fit.predict(new)[2, taus[0]], atol=1e-6)


def test_ridge_equals_coxph(gbsg):
    fit = sw.cox("Surv(rfstime, status) ~ age + nodes + pgr", gbsg, tau=1000, ridge=30)
    assert_allclose(fit.coef, R["ridge"]["coef"], rtol=1e-6)
    assert_allclose(fit.se, R["ridge"]["se"], rtol=1e-5)


@pytest.mark.parametrize(("causes", "tolerance"), [(1, 1e-4), (2, 0.05)])
def test_robust_errors_of_risks_equal_the_infinitesimal_jackknife(causes, tolerance):
    data = simulated(300, causes=causes, seed=3)
    data = data.assign(family=data.index % 25, v=1.0 + data.index % 3, site=data.index % 2)
    data["time"] = np.ceil(data["time"] * 40) / 40
    options = {"tau": 0.6, "cause": 1, "cluster": "family"}

    def fitted(v):
        return sw.cox("Surv(time, status) ~ x0 + x1 + strata(site)", data, weights=v, **options)

    fit, new = fitted(data.v), data[:6]
    moved = [fitted(data.v * (1 + 1e-5 * (data.family == k))).predict(new) for k in range(25)]
    influences = (np.array(moved) - fit.predict(new).to_numpy()) / 1e-5
    assert_allclose(risk_se(fit, new), np.linalg.norm(influences, axis=0), rtol=tolerance)


def test_copies_in_one_cluster_do_not_fool_the_test_of_proportional_hazards():
    data = simulated(400).assign(subject=range(400))
    once, copies = (
        sw.cox("Surv(time, status) ~ x0 + x1", d, tau=1, cluster="subject")
        for d in (data, pd.concat([data] * 4))
    )
    robust = once.proportional_hazards().chisq
    assert_allclose(robust, once.proportional_hazards(robust=False).chisq, rtol=0.3)
    assert_allclose(copies.proportional_hazards().chisq, robust, rtol=0.2)  # not 4 times


def test_merging_small_jumps_hardly_moves_a_risk(monkeypatch):
    data = simulated(6_000, causes=3, effect=1)
    merged = sw.cox("Surv(time, status) ~ x0 + x1", data, tau=[0.2, 1], cause=[1, 2, 3])
    assert len(merged.model[1, 1].joint.jumps) < 1_500
    monkeypatch.setattr(incidence, "_PERIODS", 10**9)
    assert_allclose(merged.predict(data[:500]), merged.update().predict(data[:500]), atol=5e-6)


def test_a_contrast_over_one_patient_has_that_patients_error_among_many_strata():
    data = simulated(600, causes=2).assign(site=lambda d: d.index % 20)
    fit = sw.cox("Surv(time, status) ~ x0 + strata(site)", data, tau=0.8, cause=1)
    effect = fit.contrast({"x0": 1}, {"x0": 0}, data[3:4])
    assert effect.risk.se == pytest.approx(risk_se(fit, data[3:4].assign(x0=1))[0], rel=0.3)


def test_without_covariates_it_is_aalen_johansen():
    data = simulated(300, causes=2)
    fit = sw.cox("Surv(time, status) ~ 1", data, tau=0.7, cause=2)
    assert fit.predict().iloc[0] == pytest.approx(fit.summary().observed_risk.estimate)
    assert risk_se(fit, data[:1]) == pytest.approx(fit.summary().observed_risk.se, rel=0.03)
    assert "no covariate" in str(fit)


@quietly
@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(8, 40), st.integers(1, 60), st.sampled_from([0, "auto"]))
def test_any_small_wide_collinear_or_separated_data_give_coherent_risks(seed, rows, width, ridge):
    data = simulated(rows, width, causes=2, seed=seed, effect=seed % 7)
    data = data.assign(twin=2 * data.x0, flat=1.0, tell=-data.time * (seed % 2), far=1e9 + data.x0)
    data.loc[:2, ["time", "status"]] = [[0.001, 1], [0.001, 2], [9.0, 0]]
    if not ridge and width + 4 > rows:
        with pytest.raises(sw.SurvweightError, match=f"but only {rows} rows"):
            sw.cox("Surv(time, status) ~ .", data, tau=1, cause=1)
        return
    fit = sw.cox("Surv(time, status) ~ .", data, tau=[0.01, 1], cause=[1, 2], ridge=ridge)
    risks = fit.predict(pd.concat([data, data * 3]))
    assert (risks >= 0).all(axis=None)
    assert (risks[1, 1] + risks[2, 1] <= 1 + 1e-12).all()
    if ridge:
        assert all("Aliased" in note for note in fit.notes)
        assert np.isfinite(fit.se.loc[["x0", "twin"]]).all(axis=None)


def test_the_short_cut_for_wide_data_changes_nothing(monkeypatch):
    data = simulated(40, 70)
    short = sw.cox("Surv(time, status) ~ .", data, tau=1, ridge=20)
    monkeypatch.setattr(CoxRows, "basis", None)
    assert_allclose(short.coef, short.update().coef, atol=1e-8)
    assert_allclose(short.vcov, short.update().vcov, atol=1e-7)


def test_the_chosen_ridge_is_that_of_the_true_prior():
    rng = np.random.default_rng(0)
    X, coef = rng.normal(size=(600, 80)), rng.normal(0, 0.1, 80)
    data = pd.DataFrame(X).add_prefix("x").assign(time=rng.exponential(np.exp(-X @ coef)), dead=1)
    fit = sw.cox("Surv(time, dead) ~ .", data, tau=1, ridge="auto")
    assert fit.model.hazard.ridge == pytest.approx(1 / np.mean(coef**2), rel=0.35)
    assert np.linalg.norm(fit.coef - coef) < np.linalg.norm(fit.update(ridge=0).coef - coef)


def test_aliased_and_separated_terms_are_named_and_harm_no_other():
    data = simulated(300)
    data["rare"] = (data.status == 0) & (data.index < 40)
    with pytest.warns(sw.SurvweightWarning) as caught:
        fit = sw.cox("Surv(time, status) ~ x0 + twin + rare", data.assign(twin=2 * data.x0), tau=1)
    assert [str(w.message)[:7] for w in caught] == ["Aliased", "Separat"]
    assert fit.hazard_ratios()["hazard_ratio"].isna().tolist() == [False, True, True]
    rest = sw.cox("Surv(time, status) ~ x0", data[~data.rare], tau=1)
    assert fit.se["x0"] == pytest.approx(rest.se["x0"], rel=1e-5)
    limits = fit.predict(interval=True)
    assert limits["upper"].isna().equals(data.rare)
    assert_allclose(limits[~data.rare], rest.predict(interval=True), rtol=1e-5)


def sites(rows, causes=1, seed=0):
    """Sites 0 to 2 have hazards 1, 3 and 0.5 times exp(x0 / 2). Site 1 closes at time 0.1."""
    data = simulated(rows, 1, causes, seed).assign(site=np.arange(rows) % 3)
    data["time"] /= np.array([1, 3, 0.5])[data.site]
    closed = (data.site == 1) & (data.time > 0.1)
    return data.assign(time=data.time.mask(closed, 0.1), status=data.status.mask(closed, 0))


@pytest.mark.parametrize("causes", [1, 2])
def test_a_stratum_that_is_not_followed_to_tau_gets_its_true_risk(causes):
    data, formula = sites(12_000, causes), "Surv(time, status) ~ x0 + strata(site)"
    fit = sw.cox(formula, data, tau=[0.05, 0.3], cause=1)
    new = pd.DataFrame({"x0": [0, 0, -1, 0], "site": [0, 1, 1, 2]})
    rate = causes * np.array([1, 3, 0.5])[new.site] * np.exp(new.x0 / 2)
    truth = -np.expm1(-np.outer(rate, fit.tau)) / causes  # site 1's own rows give under half
    assert_allclose(fit.predict(new), truth, atol=0.025)
    limits = fit.predict(new, interval=True)["upper"]
    assert limits.isna().to_numpy().T.tolist() == [[0, 0, 0, 0], [0, 1, 1, 0]]
    assert ["In 1 of the strata" in str(m.describe()) for m in fit.model.values()] == [False, True]
    exec(fit.equation().to_python(patient_data=True), module := {})
    assert_allclose(module["risk"](new.x0, new.site), fit.predict(new), atol=1e-9)


def test_a_stratum_with_no_event_gets_about_half_of_one():
    data = simulated(2_000).assign(site=lambda d: d.index % 2)
    safe = pd.DataFrame({"time": 2.0, "status": 0, "site": 2}, range(100))
    fit = sw.cox("Surv(time, status) ~ strata(site)", pd.concat([data, safe]), tau=1)
    others = sw.cox("Surv(time, status) ~ strata(site)", data, tau=1)
    assert fit.predict({"site": 2}).item() == pytest.approx(0.5 / 100, rel=0.02)
    assert_allclose(fit.predict(data), others.predict())
    assert not fit.notes


@pytest.mark.parametrize(("causes", "tolerance"), [(1, 3e-3), (2, 0.03)])
def test_a_contrasts_error_allows_for_what_strata_borrow(causes, tolerance):
    data = sites(450, causes).assign(family=lambda d: d.index % 16)
    data.loc[(data.site == 2) & (data.status == 1) & (data.time < 0.3), "status"] = 0

    def fitted(v):
        formula = "Surv(time, status) ~ x0 + strata(site)"
        return sw.cox(formula, data, tau=0.3, cause=1, cluster="family", weights=v)

    fit, new = fitted(None), pd.DataFrame({"x0": 0.5, "site": [1, 2]})
    moved = [fitted(1 + 1e-5 * (data.family == k)).predict(new) for k in range(16)]
    jackknife = np.linalg.norm((np.array(moved) - fit.predict(new).to_numpy()) / 1e-5, axis=0)
    effect = fit.contrast({"site": 1}, {"site": 2}, new[:1])
    assert effect.risk.se == pytest.approx(jackknife[0], rel=tolerance)
    assert effect.reference_risk.se == pytest.approx(jackknife[1], abs=1e-3)


def test_a_stratum_that_was_never_seen_is_refused():
    data = simulated(300)
    data = data.assign(a=data.index % 3 == 0, b=data.index % 3 == 1)
    fit = sw.cox("Surv(time, status) ~ x0 + strata(a) + strata(b)", data, tau=1)
    with pytest.raises(sw.SurvweightError, match="no baseline hazard"):
        fit.predict({"x0": 0, "a": True, "b": True})


def test_ratios_are_of_hazards_and_not_of_pieces_of_curves(gbsg):
    fit = sw.cox("Surv(rfstime, status) ~ ns(age, 3) + poly(nodes, 2) + hormon", gbsg, tau=1000)
    ratios = fit.hazard_ratios()
    assert ratios["hazard_ratio"].dropna().to_dict() == {"hormon": np.exp(fit.coef["hormon"])}
    assert len(ratios) == 6
    assert "hazard ratio" in str(fit)
    assert "odds" not in str(fit)
    assert fit.anova()["df"].tolist() == [3, 2, 1]
    assert fit.anova().loc["hormon", "pvalue"] == pytest.approx(ratios.loc["hormon", "pvalue"])


def test_imputations_are_pooled():
    data = simulated(300)
    frames = [data.assign(x1=data.x1 + 0.3 * simulated(300, seed=k).x1) for k in (1, 2, 3)]
    pooled, *each = (sw.cox("Surv(time, status) ~ x0 + x1", d, tau=1) for d in (frames, *frames))
    coef = np.array([fit.coef for fit in each])
    variance = np.mean([fit.se**2 for fit in each], axis=0) + 4 / 3 * coef.var(axis=0, ddof=1)
    assert_allclose(pooled.hazard_ratios()["hazard_ratio"], np.exp(coef.mean(axis=0)))
    assert_allclose(pooled.se**2, variance)
    assert pooled.proportional_hazards()["pvalue"].between(0, 1).all()
    assert pooled.predict(data, interval=True).notna().all(axis=None)


def test_landmarks_equal_rows_stacked_by_hand():
    data = simulated(300).assign(subject=range(300), entry=0.0)
    options = {"tau": 0.5, "id": "subject", "landmarks": [0, 0.3]}
    fit = sw.cox("Surv(entry, time, status) ~ x0 + strata(landmark)", data, **options)
    stacked = pd.concat(data.assign(s=s, time=data.time - s).query("time > 0") for s in (0, 0.3))
    by_hand = sw.cox("Surv(time, status) ~ x0 + strata(s)", stacked, tau=0.5, cluster="subject")
    assert_allclose([fit.coef, fit.se], [by_hand.coef, by_hand.se])
    late = fit.predict({"x0": 1, "landmark": 0.3})
    assert_allclose(late, by_hand.predict({"x0": 1, "s": 0.3}))


def test_it_is_refitted_in_folds_and_stacks():
    data = simulated(400, causes=2)
    options = {"tau": 0.5, "cause": 1}
    cox, glm = (f("Surv(time, status) ~ x0 + x1", data, **options) for f in (sw.cox, sw.ipcw_glm))
    held_out = sw.cross_validate(cox, folds=3).predictions
    assert 0 < (held_out - cox.predict()).abs().mean() < 0.05
    assert sw.stack({"cox": cox, "glm": glm}, folds=3).predict().corr(cox.predict()) > 0.95


@pytest.mark.parametrize("causes", [1, 2])
def test_a_saved_model_predicts_the_same_and_holds_no_times(causes, tmp_path):
    data = simulated(200, causes=causes).assign(site=lambda d: d.index % 2)
    fit = sw.cox("Surv(time, status) ~ x0 + strata(site)", data, tau=[0.3, 0.8], cause=1)
    sw.save(fit, path := tmp_path / "cox.survweight", patient_data=causes > 1)
    assert sw.load(path).predict(data, interval=True).equals(fit.predict(interval=True))
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        numbers = np.concatenate([np.load(io.BytesIO(archive.read(n))).ravel() for n in names])
    assert not np.isin(data[["time", "x0"]], numbers).any()


def test_lone_jumps_give_patients_away_and_so_are_saved_only_on_request(tmp_path):
    data, formula = simulated(200, causes=2), "Surv(time, status) ~ x0 + x1"
    fit = sw.cox(formula, data, tau=0.8, cause=1)
    hazard, jumps = fit.model.hazard, fit.model.joint.jumps[:, 0]
    relative = np.exp(data[["x0", "x1"]].to_numpy() @ hazard.estimate - hazard.level)
    assert np.isclose(-np.diff(1 / jumps[jumps > 0])[:, None], relative, 1e-9).sum() > 10
    with pytest.raises(sw.SurvweightError, match="patient_data=True"):
        sw.save(fit, tmp_path / "fit")

    coarse = sw.ipcw_fit(formula, data, CoarseCox(), tau=0.8, cause=1)
    assert len(coarse.model.joint.jumps) <= len(jumps) // 10 + 1
    assert_allclose(coarse.predict(), fit.predict(), atol=0.01)
    assert not coarse.model.holds_patient_data
    large = simulated(5_000, causes=2).round({"time": 1})
    sw.save(sw.cox(formula, large, tau=0.8, cause=1), tmp_path / "fit")


def test_refusals(gbsg):
    formula = "Surv(rfstime, status) ~ age"
    cox, glm = sw.cox(formula, gbsg, tau=900), sw.ipcw_glm(formula, gbsg, tau=900)
    for message, call in {
        "needs follow-up times": lambda: sw.cox("status ~ age", gbsg),
        "would have no effect": lambda: cox.update(strategy="zero"),
        "ridge": lambda: cox.update(ridge=-1),
        "Use hazard_ratios": cox.odds_ratios,
        "Use odds_ratios": glm.hazard_ratios,
        "Only a Cox model assumes": glm.proportional_hazards,
        "transform": lambda: cox.proportional_hazards("sqrt"),
    }.items():
        with pytest.raises(sw.SurvweightError, match=message):
            call()
