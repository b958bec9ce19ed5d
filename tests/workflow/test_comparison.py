import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.duration.survfunc import SurvfuncRight

import survweight as sw
from survweight.errors import DataError, SettingError

OUTCOME = {"outcome": "Surv(time, event)", "tau": 5}


def kaplan_meier(rows):
    curve = SurvfuncRight(rows["time"], rows["event"])
    return 1 - curve.surv_prob[curve.surv_times <= 5][-1]


def test_models_share_their_rows_and_one_censoring_model():
    train, test = (
        sw.datasets.simulate_cohort(4_000, seed=s, dependent_censoring=True, missing=True)
        for s in (1, 2)
    )
    fits = {
        side: sw.ipcw_glm(f"Surv(time, event) ~ {side}", train, tau=5) for side in ("age", "hdl")
    }
    result = sw.compare(fits, test)
    for name, summary in result.summaries.items():
        assert summary.diagnostics.formula == "~ age + hdl"
        alone = fits[name].summary(test.dropna(subset="hdl"), censoring="~ age + hdl")
        pd.testing.assert_frame_equal(summary.to_frame(), alone.to_frame(), rtol=0.02, atol=2e-3)
    assert f"{test['hdl'].isna().sum():,} missing hdl" in str(result)


def test_scores_by_name_or_array_with_or_without_a_fit(cohort):
    fit = sw.ipcw_glm("Surv(time, event) ~ age", cohort, tau=5)
    with_fit = sw.compare({"a": fit, "b": "true_risk", "points": cohort["sbp"]}, cohort)
    scores = {"a": fit.predict().to_numpy(), "b": cohort["true_risk"][::-1], "points": "sbp"}
    alone = sw.compare(scores, cohort, **OUTCOME).to_frame()
    pd.testing.assert_frame_equal(with_fit.to_frame().iloc[:, :7], alone.iloc[:, :7])
    assert with_fit.to_frame().loc["points"].notna().tolist() == [False, True, True, *[False] * 8]
    assert str(sw.compare(fit, cohort))
    with pytest.raises(SettingError, match="outcome="):
        sw.compare(scores, cohort)
    with pytest.raises(DataError, match="Give risks between 0 and 1"):
        sw.nri(fit, "sbp", cohort)


def test_without_test_data_fits_are_cross_validated(cohort):
    fit = sw.ipcw_glm("Surv(time, event) ~ age + sbp", cohort, tau=5)
    result = sw.compare({"fit": fit, "truth": "true_risk"})
    assert result.summaries["fit"].predictions.equals(sw.cross_validate(fit).predictions)


def test_nri_is_the_papers_formula(cohort):
    old = sw.ipcw_glm("Surv(time, event) ~ age", cohort, tau=5, censoring="~ 1")
    result = sw.nri(old, "true_risk", cohort)
    cuts = [0, 0.05, 0.1, 0.15, 0.2, 1]
    before, after = (
        pd.cut(risk, cuts, labels=False) for risk in (old.predict(), cohort["true_risk"])
    )
    up, down, n, o = (
        cohort[after > before],
        cohort[after < before],
        len(cohort),
        kaplan_meier(cohort),
    )
    events = (len(up) * kaplan_meier(up) - len(down) * kaplan_meier(down)) / (n * o)
    others = (len(down) * (1 - kaplan_meier(down)) - len(up) * (1 - kaplan_meier(up))) / (
        n * (1 - o)
    )
    expected = [events, others, events + others, o * events + (1 - o) * others]
    assert_allclose(result.to_frame()["estimate"], expected)
    assert_allclose(result.table, pd.crosstab(before, after))
    assert result.observed.iloc[0, 0] == pytest.approx(
        kaplan_meier(cohort[(before == 0) & (after == 0)])
    )
    assert sw.nri(old, old, cohort).total.estimate == 0


def test_net_benefit_by_hand(cohort):
    cohort["risk"] = cohort["true_risk"].round(2)
    thresholds = [0.02, 0.1, 0.3]
    table = sw.decision_curve(
        "risk", cohort, thresholds=thresholds, censoring="~ 1", **OUTCOME
    ).table
    w = sw.ipc_weights("Surv(time, event) ~ 1", cohort, tau=5)
    y, o = (cohort["event"] == 1) & (cohort["time"] <= 5), kaplan_meier(cohort)
    for t in thresholds:
        own = (w * (cohort["risk"] >= t) * np.where(y, 1, -t / (1 - t))).mean()
        assert_allclose(table.loc[t], [own, o - (1 - o) * t / (1 - t), 0])


def test_net_benefit_has_paired_intervals(cohort):
    y, t = cohort["event"].to_numpy(), 0.1
    scores = {"a": cohort["age"] / 500, "b": cohort["true_risk"]}
    curve = sw.decision_curve(scores, cohort, outcome="event", thresholds=[t], reference="b")
    gains = {n: (p >= t) * (y - t) / (1 - t) for n, p in (scores | {"treat all": 1}).items()}

    def mean_and_error(values):
        return [values.mean(), np.std(values) / len(y) ** 0.5]

    for name, gain in gains.items():
        assert_allclose(curve.intervals.loc[t, name][:2], mean_and_error(gain))
    for name, other in [("a", "treat all"), ("a", "b"), ("b", "treat all")]:
        found = curve.differences.loc[t, name, other]
        assert_allclose(found[:2], mean_and_error(gains[name] - gains[other]))
    assert "a - b" in str(curve)
    with pytest.raises(SettingError, match="reference"):
        sw.decision_curve(scores, cohort, outcome="event", reference="c")


def test_net_benefit_is_that_of_a_summary():
    data = sw.datasets.simulate_cohort(3_000, dependent_censoring=True)
    summary = sw.assess("Surv(time, event) ~ true_risk", data, tau=5, censoring="~ age")
    curve = sw.decision_curve("true_risk", data, thresholds=[0.1], censoring="~ age", **OUTCOME)
    expected = list(summary.at_threshold(0.1).net_benefit.numbers().values())
    assert_allclose(curve.intervals.iloc[0], expected)
    assert curve.table.iloc[0, 0] == pytest.approx(expected[0])


def test_tests_come_with_their_degrees_of_freedom(cohort):
    result = sw.compare("true_risk", cohort, **OUTCOME)
    test, row = result.summaries["true_risk"].k_calibration, result.to_frame().iloc[0]
    assert [row["k_calibration_df"], row["k_calibration_pvalue"]] == [test.df, test.pvalue]
    assert f"{test.pvalue:.4f}" in str(result)


def test_the_order_of_fits_never_chooses_the_weights(cohort):
    cohort["w"] = 1 + 3 * (cohort["age"] > 60)
    plain = sw.ipcw_glm("Surv(time, event) ~ age", cohort[:1_500], tau=5)
    fits, test = {"plain": plain, "weighted": plain.update(weights="w")}, cohort[1_500:]
    for call in (sw.compare, sw.decision_curve, lambda both, data: sw.nri(*both.values(), data)):
        with pytest.raises(SettingError, match="differ in weights="):
            call(fits, test)
    forward, backward = (
        sw.compare(dict(order), test, weights="w").to_frame().sort_index()
        for order in (fits.items(), reversed(fits.items()))
    )
    pd.testing.assert_frame_equal(forward, backward)


def test_each_row_says_what_it_rests_on(cohort):
    fit = sw.ipcw_glm("Surv(time, event) ~ age", cohort, tau=5)
    lines = str(sw.compare({"given": "true_risk", "glm": fit})).splitlines()
    given, glm = (next(line for line in lines if line.startswith(n)) for n in ("given", "glm"))
    assert given.endswith("scores as given, not cross-validated")
    assert glm.endswith("10-fold cross-validated predictions")
    assert "Performance" in lines
    assert sw.compare({"glm": fit}, cohort[:2_000]).summaries["glm"].basis == "training data"
    assert "not cross-validated for old" in str(sw.nri("true_risk", fit))


def test_noise_is_seldom_significantly_better():
    rng, better = np.random.default_rng(0), 0
    for _ in range(25):
        data = pd.DataFrame({"g": rng.integers(2, size=1_000), "noise": rng.normal(size=1_000)})
        data["y"] = rng.random(1_000) < 0.15 + 0.2 * data["g"]
        fits = [sw.ipcw_glm(f"y ~ {side}", data) for side in ("g", "g + noise")]
        better += sw.compare(fits).differences.loc["auc", "lower"].item() > 0
    assert better <= 2


def test_noise_that_only_breaks_ties_must_be_stronger_in_cross_validation():
    # Either sign of its coefficient gains, so a plain z of 1.96 is reached in 5% of data sets.
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": rng.integers(2, size=1_000), "z": rng.normal(size=1_000)})
    data["y"] = rng.random(1_000) < 0.2 + 0.2 * data["g"] + 0.03 * data["z"]
    fits = [sw.ipcw_glm(f"y ~ {side}", data) for side in ("g", "g + z")]
    result = sw.compare(fits)
    fixed = sw.compare({n: s.predictions for n, s in result.summaries.items()}, data, outcome="y")
    assert_allclose(result.differences.loc["brier"], fixed.differences.loc["brier"])
    tied = sw.compare({"g": "g", "z": data["g"] + data["z"] / 99}, data, outcome="y")
    ratio = result.differences.loc["auc", "se"].item() / tied.differences.loc["auc", "se"].item()
    assert ratio == pytest.approx(2**0.5, rel=0.1)
    untied = sw.compare([fits[1], sw.ipcw_glm("y ~ z", data)])
    fixed = sw.compare({n: s.predictions for n, s in untied.summaries.items()}, data, outcome="y")
    assert_allclose(untied.differences["se"], fixed.differences["se"], rtol=0.1)


def test_nri_drops_cuts_that_hold_nobody(cohort):
    cohort["old"], cohort["new"] = cohort["age"] / 1_000, cohort["true_risk"].clip(upper=0.3)
    result = sw.nri("old", "new", cohort, cuts=[0.05, 0.1, 0.5, 0.9], **OUTCOME)
    assert list(result.table) == ["[0, 0.05]", "(0.05, 0.1]", "(0.1, 1]"]


def test_rounding_of_risks_and_thresholds_is_ignored(cohort):
    cohort["risk"] = np.where(cohort["age"] > 70, 1, np.where(cohort["age"] > 50, 0.15, 0.05))
    cohort["noisy"] = cohort["risk"] * (1 + 4e-16 * (cohort.index % 3 - 1))
    typed, computed = [0.05, 0.1, 0.15, 0.2], np.arange(0.05, 0.21, 0.05)
    assert computed[2] > 0.15
    expected = sw.decision_curve("risk", cohort, thresholds=typed, **OUTCOME)
    found = sw.decision_curve("noisy", cohort, thresholds=computed, **OUTCOME)
    assert_allclose(found.table, expected.table)
    assert_allclose(found.intervals, expected.intervals)
    assert sw.nri("risk", "noisy", cohort, cuts=computed, **OUTCOME).total.estimate == 0
    assert_allclose(*sw.compare(["risk", "noisy"], cohort, **OUTCOME).to_frame()["brier"])


def test_landmarks(cohort):
    options = {"tau": 2, "id": "id", "landmarks": [0, 1]}
    cohort["id"], outcome = cohort.index, "Surv(0, time, event)"
    fit = sw.ipcw_glm(f"{outcome} ~ age + landmark", cohort, **options)
    beside_a_fit = sw.compare({"fit": fit, "score": "true_risk"}).summaries["score"]
    alone = sw.compare({"score": "true_risk"}, cohort, outcome=outcome, **options).summaries[
        "score"
    ]
    assert alone.counts == beside_a_fit.counts
    assert alone.brier.estimate == pytest.approx(beside_a_fit.brier.estimate, rel=0.01)
    assert len(sw.compare([fit, fit.update(". ~ . + sbp")]).differences) == 3
    with pytest.raises(SettingError, match=r"landmark \(0, 2\)"):
        sw.compare([fit, fit.update(landmarks=[0, 2])], cohort)


def test_a_score_for_each_subject_and_landmark(cohort):
    options = {"tau": 2, "id": "id", "landmarks": [0, 1], "censoring": "~ 1", "augment": False}
    cohort["id"], outcome = cohort.index, "Surv(0, time, event)"
    fit, test = sw.ipcw_glm(f"{outcome} ~ age + landmark", cohort[::2], **options), cohort[1::2]
    score = fit.predict(test).sample(frac=1, random_state=0)
    table = sw.compare({"fit": fit, "score": score}, test).to_frame()
    assert_allclose(table.loc["score"], table.loc["fit"])
    alone = sw.compare({"score": score}, test, outcome=outcome, **options).to_frame()
    assert_allclose(alone.loc["score"], table.loc["fit"])

    fewer = sw.compare({"fit": fit, "score": score.iloc[7:]}, test).summaries["fit"].counts
    assert (fewer.n, fewer.dropped.reasons["missing (score score)"]) == (len(score) - 7, 7)
    beside_folds = sw.compare({"fit": fit, "score": fit.predict()}).summaries["score"]
    assert beside_folds.brier.estimate == pytest.approx(fit.summary().brier.estimate)

    for wrong, error, message in [
        (score.to_numpy(), SettingError, "the subject and 'landmark'"),
        (pd.concat([score, score]), DataError, "several values"),
        (fit.predict(), DataError, "no value for any subject"),
        (score.astype(str), DataError, "must be numbers"),
    ]:
        with pytest.raises(error, match=message):
            sw.compare({"fit": fit, "score": wrong}, test)


@pytest.mark.filterwarnings("ignore::survweight.SurvweightWarning")
def test_each_fit_is_cross_validated_with_its_own_censoring_model():
    data = sw.datasets.simulate_cohort(4_000, seed=3, dependent_censoring=True).assign(p=0.9)
    default = sw.ipcw_glm("Surv(time, event) ~ age", data, tau=5)
    fits = {"default": default, "plain": default.update(augment=False)}
    fits |= {name: default.update(censoring=name) for name in ("~ 1", "~ diabetes", "p")}
    for name, summary in sw.compare(fits).summaries.items():
        assert_allclose(summary.predictions, sw.cross_validate(fits[name], 10).predictions)


def test_new_rows_must_say_how_they_were_sampled_if_the_fit_had_an_array(cohort):
    cohort["w"], cohort["y"] = 1 + 4.0 * (cohort["age"] > 60), cohort["true_risk"] > 0.1
    train, test = cohort[::2], cohort[1::2]
    fit = sw.ipcw_glm("y ~ sbp", train, weights=train["w"])
    for call in (
        fit.summary,
        lambda d: sw.compare([fit, "age"], d),
        lambda d: sw.importance(fit, d),
    ):
        with pytest.raises(sw.SurvweightError, match="weights=False if they have none"):
            call(test)
    with pytest.raises(sw.SurvweightError, match="those of these rows are unknown"):
        fit.contrast({"sbp": 150}, {"sbp": 120}, test)
    surveyed, external = (fit.summary(test, weights=w).observed_risk.estimate for w in ("w", False))
    assert surveyed == pytest.approx(np.average(test["y"], weights=test["w"]))
    assert external == pytest.approx(test["y"].mean())
