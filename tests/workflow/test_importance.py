"""Permutation importance against all pairs, a closed form, and its own sampling error."""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import survweight as sw
from survweight.errors import DataError, SettingError

FORMULA = "Surv(time, event) ~ x + z"


@sw.saved("test.line")
@dataclass(frozen=True)
class Line(sw.Model):
    def risk(self, X):
        return 0.1 + 0.8 * X[:, 0]


@dataclass(frozen=True)
class Truth(sw.Learner):
    def fit(self, training):
        return sw.Trained(Line())


def simulate(rows, seed):
    """The risk by time 1 is 0.1 + 0.8 x, so shuffling x adds twice its variance, 0.64 / 6."""
    rng = np.random.default_rng(seed)
    x = rng.random(rows)
    event, censoring = rng.exponential(-1 / np.log(0.9 - 0.8 * x)), rng.exponential(2, rows)
    time, status = np.minimum(event, censoring), (event <= censoring).astype(int)
    return pd.DataFrame({"x": x, "z": rng.normal(size=rows), "time": time, "event": status})


TRAIN, TEST, RISE = simulate(400, 3), simulate(300, 1), 0.64 / 6
TRUTH = sw.ipcw_fit(FORMULA, TRAIN, Truth(), tau=1, censoring="~ 1")


def test_against_all_pairs():
    fit = sw.ipcw_glm("Surv(time, event) ~ ns(x, 2) + x:z", TRAIN, tau=1, censoring="~ 1")
    test = TEST[:60]
    w = sw.ipc_weights("Surv(time, event) ~ 1", test, tau=1).to_numpy()
    y = (test["event"] * (test["time"] <= 1)).to_numpy()
    errors = np.array([(fit.predict(test.assign(x=x)) - y) ** 2 for x in test["x"]])
    rises = (errors - errors.diagonal()).sum(axis=0) / 59
    found = sw.importance(fit, test, repeats=1_000)
    assert found["x"].estimate == pytest.approx(np.average(rises, weights=w), rel=0.03)
    assert (found.basis, list(found.to_frame().index)) == ("new data", ["x", "z"])
    assert "Rise in the Brier score on new data" in str(found)


@pytest.mark.parametrize(
    "options", [{"repeats": 1}, {"repeats": 10}, {"augment": True}, {"weights": "s"}]
)
def test_errors_match_the_sampling_spread(options):
    found = []
    for seed in range(120):
        test = simulate(200, 10 + seed).assign(s=lambda d: np.where(d["z"] > 0, 1, 4))
        found.append(sw.importance(TRUTH, test, columns="x", seed=seed, **options)["x"].numbers())
    table = pd.DataFrame(found)
    assert table["estimate"].mean() == pytest.approx(RISE, abs=0.008)
    assert table["se"].mean() == pytest.approx(table["estimate"].std(), rel=0.17)


def test_weights_choose_the_donors_and_clusters_widen_the_interval():
    test = simulate(6_000, 2)
    weights = np.where(test["x"] < 0.5, 1, 1e-6)
    assert sw.importance(TRUTH, test, weights=weights)["x"].estimate == pytest.approx(
        RISE / 4, abs=0.008
    )
    copies = TEST.loc[np.repeat(TEST.index, 9)]
    clustered = sw.importance(TRUTH, copies, cluster=copies.index.to_numpy())["x"]
    assert clustered.se == pytest.approx(sw.importance(TRUTH, TEST)["x"].se, rel=0.15)


@settings(max_examples=10)
@given(st.integers(0, 1_000), st.integers(1, 5))
def test_an_unused_column_gets_exactly_nothing(seed, repeats):
    options = {"seed": seed, "repeats": repeats}
    found = sw.importance(TRUTH, TEST, columns={"z": "z", "x": "x", "both": ["x", "z"]}, **options)
    assert (found["z"].estimate, found["z"].se) == (0, 0)
    assert found["both"].estimate == found["x"].estimate


def test_training_rows_are_never_passed_off_as_new(tmp_path):
    forest = sw.ipcw_forest(FORMULA, TRAIN, tau=1, trees=30, min_leaf=3)
    found = sw.importance(forest)
    assert found.basis == "5-fold cross-validated predictions"
    assert found["z"].lower < 0 < 0.04 < found["x"].lower
    assert sw.importance(forest, TRAIN[::-1]).to_frame().equals(found.to_frame())
    sw.save(forest, tmp_path / "fit")
    loaded = sw.load(tmp_path / "fit")
    for fit, data in [(forest, TRAIN[:200]), (forest, pd.concat([TEST, TRAIN])), (loaded, TRAIN)]:
        with pytest.raises(DataError, match="rows that the model was trained on"):
            sw.importance(fit, data)
    assert sw.importance(loaded, TEST).to_frame().equals(sw.importance(forest, TEST).to_frame())


def test_cross_validated_intervals_cover_a_useless_column():
    scores = []
    for seed in range(60):
        fit = sw.ipcw_glm("event ~ z", simulate(150, seed))
        found = sw.importance(fit, seed=seed, repeats=3)["z"]
        scores.append(found.estimate / found.se)
    assert 0.6 < np.std(scores) < 1.05


def test_several_targets_and_imputation():
    fit = sw.ipcw_glm(FORMULA, TRAIN, tau=[0.5, 1])
    both = sw.importance(fit, TEST)
    assert_allclose(both.at(1).to_frame(), sw.importance(fit.at(1), TEST).to_frame())
    assert both.to_frame().shape == (4, 4)
    imputed = sw.impute(TRAIN.assign(z=TRAIN["z"].mask(TRAIN.index % 5 == 0)), FORMULA, m=2)
    pooled = sw.ipcw_glm(FORMULA, imputed, tau=1)
    filled = imputed.fill(TEST.assign(z=TEST["z"].mask(TEST.index % 5 == 0)))
    for data in (None, filled, [TEST, TEST.assign(z=-TEST["z"])]):
        found = sw.importance(pooled, data)["x"]
        assert found.lower < RISE < found.upper


def test_landmarks_stay_in_place():
    visits = TRAIN.assign(start=0.0, id=TRAIN.index)
    formula = "Surv(start, time, event) ~ x + landmark"
    fit = sw.ipcw_glm(formula, visits, tau=1, id="id", landmarks=[0, 0.5])
    found = sw.importance(fit)
    assert list(found.estimates) == ["x"]
    assert found["x"].lower < RISE < found["x"].upper


def test_rows_that_cannot_be_predicted_are_counted():
    data = TRAIN.assign(g=np.where(TRAIN.index == 0, "c", np.where(TRAIN["z"] > 0, "a", "b")))
    found = sw.importance(sw.ipcw_glm("Surv(time, event) ~ x + g", data, tau=1, ridge=1))
    assert "n = 399" in str(found)
    nested = TRAIN.assign(g=TRAIN["z"] > 0, h=TRAIN["z"] > 1)
    with pytest.warns(sw.SurvweightWarning, match="mix of levels that the model never saw"):
        sw.importance(sw.ipcw_glm("Surv(time, event) ~ interaction(g, h)", nested, tau=1))
    ordered = sw.ipcw_glm("Surv(time, event) ~ log(u - x)", TRAIN.eval("u = x + 0.1 + z**2"), tau=1)
    with pytest.raises(DataError, match="Shuffle together the columns"):
        sw.importance(ordered)


def test_the_plot_shows_the_intervals():
    found = sw.importance(sw.ipcw_glm(FORMULA, TRAIN, tau=1), TEST)
    ax = sw.plot_importance(found)
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["x", "z"]
    drawn = np.array(ax.containers[0].lines[2][0].get_segments())[:, :, 0]
    assert_allclose(drawn, found.to_frame()[["lower", "upper"]])
    ax.figure.clear()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TEST, {"columns": ["xx"]}, "'xx', which is no predictor"),
        (TEST, {"columns": []}, "columns must be"),
        (TEST, {"columns": 3}, "columns must be"),
        (TEST, {"repeats": 0}, "repeats must be"),
        (TEST, {"folds": 3}, "no effect on new rows"),
        (None, {"weights": "x"}, "is for new rows"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(SettingError, match=message):
        sw.importance(TRUTH, data, **options)


@pytest.mark.filterwarnings("ignore::survweight.SurvweightWarning")
def test_kept_matrices_give_the_risks_of_rebuilt_ones(cohort, monkeypatch):
    formula = "Surv(time, event) ~ ns(age, 2) + I(age > 60) + smoking + sbp * sex + I(hdl / bmi)"
    options = {"data": cohort[:800], "tau": [3, 5], "censoring": "~ 1"}
    fits = [sw.ipcw_glm(formula, **options), sw.cox(f"{formula} + strata(sex)", **options)]
    fit = sw.stack(fits, folds=2).at(5)
    sets = {"age": "age", "smoking": "smoking", "sbp": "sbp", "both": ["hdl", "bmi"], "hdl": "hdl"}
    rebuilt = sw.importance(fit, cohort[800:1_200], columns=sets, repeats=2).to_frame()
    monkeypatch.setattr(sys.modules["survweight.workflow.importance"], "_LARGE", 0)
    kept = sw.importance(fit, cohort[800:1_200], columns=sets, repeats=2).to_frame()
    pd.testing.assert_frame_equal(kept, rebuilt, rtol=1e-9)
