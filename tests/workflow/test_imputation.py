from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

import survweight as sw
from survweight.errors import DataError, FitError, NotAvailableError

FORMULA = "Surv(time, event) ~ age + ns(bmi, 3) + hdl + smoking"


@pytest.fixture
def gappy():
    data = sw.datasets.simulate_cohort(2_000, seed=3, missing=True).astype({"hdl": "Int64"})
    data.loc[data.index % 9 == 0, "smoking"] = np.nan
    return data.set_axis(data.index // 2)


def test_only_gaps_change_and_they_take_observed_values(gappy):
    before = gappy.copy()
    frames = sw.impute(gappy, FORMULA, m=3)
    pd.testing.assert_frame_equal(gappy, before)
    for frame in frames:
        assert (frame.dtypes == gappy.dtypes).all()
        assert frame.isna().any().loc[lambda gaps: gaps].index.tolist() == ["chol"]
        pd.testing.assert_frame_equal(frame.mask(gappy.isna().to_numpy()), gappy)
        assert frame["bmi"].isin(gappy["bmi"]).all()
    assert not frames[0].equals(frames[1])
    assert frames[2].equals(sw.impute(gappy, FORMULA, m=3)[2])


def test_associations_and_spread_survive():
    rng = np.random.default_rng(0)
    group = rng.integers(3, size=6_000)
    y = rng.random(6_000) < 0.3
    data = pd.DataFrame(
        {
            "y": y,
            "group": np.array(list("abc"))[group],
            "z": rng.normal(size=6_000) + 2 * (group == 1),
        }
    )
    data["x"] = y + rng.normal(size=6_000)
    gaps = rng.random(6_000) < 0.5
    filled = sw.impute(data.assign(x=data["x"].mask(gaps)), "y ~ x", m=2)[0][gaps]
    assert_allclose(filled.groupby("y")["x"].agg(["mean", "std"]), [[0, 1], [1, 1]], atol=0.12)
    assert filled["x"].nunique() > 1_500  # with one binary predictor, donors are all tied
    filled = sw.impute(data.assign(group=data["group"].mask(gaps)), "y ~ group + z + x", m=2)[0][
        gaps
    ]
    assert_allclose(filled.groupby("group")["z"].mean(), [0, 2, 0], atol=0.15)


def test_pooling_follows_rubins_rules_on_shared_knots(gappy):
    frames = list(sw.impute(gappy, FORMULA, m=4))
    pooled = sw.ipcw_glm(FORMULA, frames, tau=5)
    knots, ends = (
        np.quantile(frames[0]["bmi"], [1 / 3, 2 / 3]),
        np.quantile(frames[0]["bmi"], [0, 1]),
    )
    fixed = FORMULA.replace("ns(bmi, 3)", "ns(bmi, knots=knots, Boundary.knots=ends)")
    fits = [sw.ipcw_glm(fixed, frame, tau=5, censoring=pooled.censoring) for frame in frames]
    assert len(knots) == len(ends)
    coef = np.array([fit.coef for fit in fits])
    assert_allclose(pooled.coef, coef.mean(axis=0))
    assert_allclose(
        pooled.vcov, np.mean([fit.vcov for fit in fits], axis=0) + 1.25 * np.cov(coef.T)
    )
    assert_allclose(
        pooled.predict(frames[0]), np.mean([fit.predict(frames[0]) for fit in fits], axis=0)
    )
    new = list(sw.impute(sw.datasets.simulate_cohort(900, seed=4, missing=True), FORMULA, m=4))
    for frame in new:
        frame.attrs.clear()  # as if they came from elsewhere
    each = [pooled.summary(frame, censoring="~ 1").harrell_c for frame in new]
    c = np.array([(one.estimate, one.se) for one in each])
    assert pooled.summary(new, censoring="~ 1").harrell_c.se ** 2 == pytest.approx(
        np.mean(c[:, 1] ** 2) + 1.25 * c[:, 0].var(ddof=1)
    )
    assert pooled.anova().loc["hdl", "pvalue"] == pytest.approx(
        pooled.odds_ratios().loc["hdl", "pvalue"], abs=0.01
    )


def test_identical_frames_pool_to_the_single_fit(cohort):
    single, pooled = (sw.ipcw_glm(FORMULA, data, tau=5) for data in (cohort, [cohort] * 3))
    assert_allclose(pooled.se, single.se)
    assert_allclose(pooled.anova(), single.anova(), rtol=1e-4, atol=1e-12)
    assert_allclose(pooled.predict(cohort, interval=True), single.predict(interval=True), rtol=2e-3)
    columns = ["estimate", "se", "pvalue"]
    assert_allclose(pooled.to_frame()[columns], single.to_frame()[columns], rtol=1e-4)


def test_the_whole_workflow_takes_imputed_data(gappy, tmp_path):
    frames = sw.impute(gappy, FORMULA, m=2, iterations=2)
    gam = sw.ipcw_gam("Surv(time, event) ~ s(age) + hdl", frames, tau=5)
    tree = sw.tune(sw.ipcw_tree(FORMULA, frames, tau=5), {"min_leaf": [50, 100]}, folds=2)
    stack = sw.stack({"gam": gam, "tree": tree}, folds=2)
    for fit in (gam, tree, stack):
        assert "Pooled over 2 imputations" in str(fit)
        sw.save(fit, tmp_path / "fit")
        assert sw.load(tmp_path / "fit").predict(frames).equals(fit.predict())
        assert sw.report(fit, tmp_path / "fit.html", frames).stat().st_size > 10_000
    assert sw.compare([gam, tree], frames).differences.notna().all(axis=None)
    assert sw.nri(gam, tree, frames).total.se > 0
    assert "imputed data" in sw.validate(gam, 10).method


def test_cross_validation_never_imputes_a_row_from_its_own_outcome():
    rng = np.random.default_rng(1)
    y = rng.random(2_000) < 0.3
    data = pd.DataFrame(
        {"y": y, "x": np.where(rng.random(2_000) < 0.9, np.nan, 3 * y + rng.normal(size=2_000))}
    )
    frames = sw.impute(data, "y ~ x", m=3)
    fit = sw.ipcw_glm("y ~ x", frames)
    assert sw.ipcw_glm("y ~ x", frames[0]).harrell_c.estimate > 0.9
    gaps = data["x"].isna()
    held_out = data.assign(risk=sw.cross_validate(fit, 5).predictions)[gaps]
    assert sw.assess("y ~ risk", held_out).auc.estimate == pytest.approx(0.5, abs=0.04)

    with pytest.raises(NotAvailableError, match="would flatter the model"):
        sw.cross_validate(sw.ipcw_glm("y ~ x", list(frames)))
    for frame in frames:
        frame["double"] = 2 * frame["x"]
    with pytest.raises(NotAvailableError, match="double was derived from imputed values"):
        sw.cross_validate(sw.ipcw_glm("y ~ double", frames))


def test_refusals(gappy):
    with pytest.raises(FitError, match="bmi has no observed value"):
        sw.impute(gappy.assign(bmi=np.nan), FORMULA)
    with pytest.raises(DataError, match="different rows"):
        sw.ipcw_glm(FORMULA, [gappy, gappy[:100]], tau=5)
    commas = gappy["bmi"].map("{:.1f}".format, "ignore").str.replace(".", ",")
    with pytest.raises(DataError, match="bmi must hold numbers, but has"):
        sw.impute(gappy.assign(bmi=commas), "event ~ age + bmi")
    with pytest.raises(DataError, match="time holds .* different values, too many for a status"):
        sw.impute(gappy, "time ~ age + bmi")
    with pytest.raises(sw.SurvweightError, match="names no column to fill"):
        sw.impute(gappy, "event ~ 1")


def binary(n=2_000, seed=0, missing=0.5):
    """The log odds are x - 1 + z / 2. Returns the data whole, and with gaps in x."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    whole = pd.DataFrame({"y": 1 * (rng.random(n) < expit(x - 1 + z / 2)), "x": x, "z": z})
    return whole, whole.assign(x=whole["x"].mask(rng.random(n) < missing))


@pytest.mark.parametrize("alone", [0, 0.05], ids=["nested", "not nested"])
@pytest.mark.parametrize("noise", [0, 0.15], ids=["two units", "close measures"])
def test_close_measures_that_are_missing_together_keep_their_effect(noise, alone):
    whole, data = binary(4_000)
    rng = np.random.default_rng(1)
    data["twin"] = 2.2 * (data["x"] + noise * rng.normal(size=len(data)))
    for name in ("x", "twin"):
        data[name] = data[name].mask(rng.random(len(data)) < alone)
    frames = sw.impute(data, "y ~ x + twin + z", m=5)
    assert frames.iterations >= 10 if alone else frames.iterations == 0
    complete_cases = sw.ipcw_glm("y ~ x + z", data).coef["x"]
    assert sw.ipcw_glm("y ~ x + z", frames).coef["x"] == pytest.approx(complete_cases, abs=0.1)
    assert frames[0]["x"].corr(frames[0]["twin"]) > 0.97
    assert frames[0]["x"].std() == pytest.approx(whole["x"].std(), rel=0.05)


def slow_to_settle():
    """Two close measures that lack the same rows, where a marker of both happens to be known."""
    rng = np.random.default_rng(2)
    truth = rng.normal(size=3_000)
    spreads = {"a": 0.1, "b": 0.1, "marker": 0.5}
    data = pd.DataFrame({k: truth + s * rng.normal(size=3_000) for k, s in spreads.items()})
    data.loc[:999, ["a", "b"]] = np.nan
    data.loc[1_900:, "marker"] = np.nan
    return data


@pytest.mark.filterwarnings("ignore:.*after 160 cycles")
def test_chains_run_until_they_settle(monkeypatch):
    data = slow_to_settle()
    frames = sw.impute(data, "~ a + b + marker", m=5)
    assert frames.iterations > 10
    found = np.mean([frame[:1_000].corr().loc["a", "marker"] for frame in frames])
    assert found == pytest.approx(data.corr().loc["a", "marker"], abs=0.06)
    monkeypatch.setattr("survweight.workflow.imputation._AUTOMATIC_CYCLES", (10,))
    with pytest.warns(sw.SurvweightWarning, match="still drifting after 10 cycles"):
        frames = sw.impute(data.assign(y=data.index % 2), "~ a + b + marker", m=5)
    with pytest.warns(sw.SurvweightWarning, match="still drifting"):
        assert "still drifting" in sw.ipcw_glm("y ~ a", frames).notes[0]


def test_the_trace_is_of_the_filled_values(gappy):
    from matplotlib.figure import Figure

    frames = sw.impute(gappy, "event ~ age + bmi + hdl + smoking", m=3, iterations=4)
    filled = frames[2][gappy["hdl"].isna()].astype({"hdl": float})
    hdl = filled["hdl"]
    expected = [hdl.mean(), hdl.std(ddof=0), abs(hdl.corr(filled["event"]))]
    assert_allclose(frames.trace.loc[("hdl", 3, 4)], expected)
    lines = sw.plot_trace(frames, statistic="sd", ax=Figure().subplots()).lines
    assert len(lines) == 3 + 1
    assert_allclose(lines[2].get_xydata()[-1], [4, expected[1]])
    with pytest.raises(sw.SurvweightError, match="column, being one with gaps,.*got 'age'"):
        sw.plot_trace(frames, "age")
    with pytest.raises(NotAvailableError, match="used no outcome"):
        sw.plot_trace(sw.impute(gappy, "~ age + bmi", m=2), statistic="correlation")
    with pytest.raises(NotAvailableError, match="nothing to trace"):
        sw.plot_trace(sw.impute(gappy, "event ~ age", m=2))


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.sort_values("z"),
        lambda frame: frame.query("z > -1"),
    ],
)
def test_frames_sorted_or_subset_in_place_are_resampled_rightly(change):
    data = binary(missing=0.2)[1]
    frames = sw.impute(data, "y ~ x + z", m=2)
    data, frames[:] = change(data), map(change, frames)
    found, expected = (
        sw.cross_validate(sw.ipcw_glm("y ~ x + z", d), 3).predictions
        for d in (frames, sw.impute(data, "y ~ x + z", m=2))
    )
    pd.testing.assert_series_equal(found, expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.sort_values("z", ignore_index=True),
        lambda frame: frame.eval("x = 10 * x"),
        lambda frame: frame.rename(index=str),
    ],
)
def test_frames_changed_past_recognition_are_not_resampled(change):
    frames = sw.impute(binary(300)[1], "y ~ x + z", m=2)
    frames[:] = map(change, frames)
    with pytest.raises(NotAvailableError, match=r"changed after impute\(\)"):
        sw.cross_validate(sw.ipcw_glm("y ~ x + z", frames))


def test_an_outcome_on_the_right_or_one_frame_alone_does_not_leak_into_folds():
    data = binary(missing=0.7)[1]
    frames = sw.impute(data, "~ x + y", m=3)
    held_out = data.assign(risk=sw.cross_validate(sw.ipcw_glm("y ~ x", frames), 3).predictions)
    auc = sw.assess("y ~ risk", held_out[data["x"].isna()]).auc.estimate
    assert auc == pytest.approx(0.5, abs=0.05)
    with pytest.raises(NotAvailableError, match="would flatter the model"):
        sw.validate(sw.ipcw_glm("y ~ x", frames[0]))
    assert sw.cross_validate(sw.ipcw_glm("y ~ z", frames[0]), 2).counts.n == len(data)


@pytest.mark.parametrize(
    "names",
    [
        (".imp", ".id"),
        (".imp ", " .id"),
        ("_mi_m", "_mi_id"),
        ("_Imputation_", None),
        ("_IMPUTATION_", None),
        ("Imputation_", None),
    ],
)
def test_stacked_imputations_are_pooled(names):
    data = binary(400)[1].assign(w=1 + np.arange(400) % 3)
    frames = sw.impute(data, "y ~ x + z", m=4)
    expected = sw.ipcw_glm("y ~ x + z", frames, weights="w")
    original = data.assign(**{".imp": 0, ".id": data.index})
    long = pd.concat([original, frames.to_frame()], ignore_index=True)
    long = long.sample(frac=1, random_state=0) if names[1] else long.drop(columns=".id")
    long = long.rename(columns={".imp": names[0], ".id": names[1]})
    for table in (long, long[long[names[0]] > 0]):
        fit = sw.ipcw_glm("y ~ . - w", table, weights=table["w"])
        assert fit.nobs == 400
        assert_allclose(fit.se, expected.se)
        scores = {"name": "x", "series": table["x"], "array": table["x"].to_numpy()}
        table.attrs.clear()  # as if they came from elsewhere
        judged = sw.compare(scores, table, outcome="y").summaries.values()
        assert len({summary.auc.estimate for summary in judged}) == 1
    assert sw.ipcw_glm("y ~ . - w", long[long[names[0]] == 2]).nobs == 400
    with pytest.raises(DataError, match="they hold different subjects"):
        sw.ipcw_glm("y ~ x", long[(long[names[0]] == 0) | (long["z"] > 0)])


def test_different_cohorts_of_one_length_are_not_pooled():
    cohorts = [sw.datasets.simulate_cohort(600, seed=seed) for seed in (1, 2)]
    fit = sw.ipcw_glm("Surv(time, event) ~ age", cohorts[0], tau=5)
    for call in (
        lambda: fit.update(data=cohorts),
        lambda: fit.summary(cohorts),
        lambda: sw.ipcw_glm("event ~ age", cohorts),
    ):
        with pytest.raises(DataError, match="frames 1 and 2 have different outcomes"):
            call()
    some_imputed = cohorts[0].assign(event=cohorts[0]["event"].mask(cohorts[0].index < 30, 1))
    assert sw.ipcw_glm("event ~ age", [cohorts[0], some_imputed]).nobs == 600


def test_test_data_filled_from_their_own_outcome_are_refused():
    train, test = (binary(seed=seed)[1] for seed in (1, 2))
    fit = sw.ipcw_glm("y ~ x + z", train)
    together = sw.impute(pd.concat([train, test], ignore_index=True), "y ~ x + z", m=2)
    for frames in (
        sw.impute(test, "y ~ x + z", m=2),
        sw.impute(test, "~ x + z + y", m=2)[0],
        [frame[2_000:] for frame in together],
        [frame.assign(score=frame["x"]) for frame in together],
    ):
        for call in (
            fit.summary,
            lambda d: sw.compare([fit, "z"], d),
            lambda d: sw.assess("y ~ x", d),
        ):
            with pytest.raises(DataError, match=r"gaps in x were filled from each row's own out"):
                call(frames)
    with pytest.raises(DataError, match="gaps in score were filled"):
        sw.assess("y ~ score", frames)
    assert fit.update("y ~ z").summary(frames).counts.n == 4_000
    for frame in frames:
        frame.attrs.clear()
    assert fit.summary(frames).counts.n == 4_000


def test_test_data_filled_without_the_outcome_are_judged_by_the_risks_that_patients_get():
    train, test = (binary(3_000, seed)[1] for seed in (1, 2))
    imputations = sw.impute(train, "y ~ x + z", m=10)
    fit = sw.ipcw_glm("y ~ x + z", imputations)
    best = sw.assess("y ~ I(ifelse(is.na(x), 0, x) + z / 2)", test).auc.estimate
    for frames in (imputations.fill(test), sw.impute(test, "~ x + z", m=10)):
        summary = fit.summary(frames)
        assert_allclose(summary.predictions, fit.predict(frames))
        assert summary.auc.estimate == pytest.approx(best, abs=0.02)
        assert summary.calibration_slope.estimate == pytest.approx(1, abs=0.15)
        compared = sw.compare({"fit": fit, "z": "z"}, frames).summaries["fit"]
        assert compared.auc.estimate == summary.auc.estimate


@pytest.mark.parametrize("learner", [sw.ipcw_glm, partial(sw.ipcw_forest, trees=30, min_leaf=50)])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_training_summary_is_what_new_patients_with_gaps_would_give(learner, elsewhere):
    data = binary(1_500, missing=0.7)[1]
    frames = sw.impute(data, "y ~ x + z", m=8)
    if elsewhere:
        frames = [pd.DataFrame(frame.to_dict("list")) for frame in frames]
    fit = learner("y ~ x + z", frames)
    best = sw.assess("y ~ I(ifelse(is.na(x), 0, x) + z / 2)", data).auc.estimate
    assert best - 0.05 < fit.summary().auc.estimate < best + 0.01
    assert learner("y ~ x + z", frames[0]).summary().auc.estimate > best + 0.04
    assert_allclose(fit.summary(frames[1]).predictions, fit.summary().predictions)


@pytest.mark.parametrize("sites", [0, 6, 200])
def test_weights_and_sites_that_tell_of_the_gaps_are_used_or_asked_for(sites):
    whole, rng = binary(4_000)[0], np.random.default_rng(1)
    group = (whole["x"] + rng.normal(0, 0.5, 4_000)).rank().sub(1) * (sites or 2) // 4_000
    high = group >= (sites or 2) / 2
    whole = whole.assign(site=group, w=np.where(high, 4.0, 1.0), idle=1 + whole.index % 3)
    data = whole.assign(x=whole["x"].mask(rng.random(4_000) < np.where(high, 0.75, 0.1)))
    sampling = {"cluster": "site"} if sites else {"weights": "w"}
    ignoring = sw.impute(data, "y ~ x + z", m=5)
    with pytest.raises(DataError, match=r"impute\(data, formula, (weights='w'|cluster='site')\)"):
        sw.ipcw_glm("y ~ x + z", ignoring, **sampling)
    assert sw.ipcw_glm("y ~ x + z", ignoring, weights="idle", cluster="idle").nobs == 4_000
    frames = sw.impute(data, "y ~ x + z", m=5, **sampling)
    truth, found, biased = (
        sw.ipcw_glm("y ~ x + z", d, **sampling) for d in (whole, frames, list(ignoring))
    )
    assert_allclose(found.coef, truth.coef, atol=0.12)
    assert abs(biased.coef - truth.coef).max() > 0.3
    assert sw.cross_validate(found, 2).counts.n == 4_000


def test_a_new_patient_is_filled_from_those_like_them():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"male": rng.random(3_000) < 0.5, "height": rng.normal(170, 8, 3_000)})
    data["kg"] = data["height"] - 100 + 10 * data["male"] + rng.normal(0, 5, 3_000)
    data["lb"], data["y"] = 2.2 * data["kg"], rng.random(3_000) < 0.3
    data.loc[:500, ["kg", "lb"]] = np.nan
    imputations = sw.impute(data, "y ~ male + height + kg + lb")

    def fills(**patient):
        return pd.concat(imputations.fill(patient))

    both = fills(male=True, height=180, kg=None, lb=np.nan)
    assert both["kg"].mean() == pytest.approx(90, abs=2.5)
    assert 3 < both["kg"].std() < 8
    assert_allclose(both["lb"], 2.2 * both["kg"], rtol=0.02)
    assert_allclose(fills(male=None, height=None, kg=None, lb=132)["kg"], 60, atol=2.5)
    assert fills(male=False, kg=None)["kg"].mean() == pytest.approx(70, abs=1)  # all donors tie
    assert fills(male=None, height=160, kg=80)["male"].mean() > 0.9
    with pytest.raises(DataError, match="no column 'male'"):
        imputations.fill({"age": 3})


GAPPY = sw.datasets.simulate_cohort(500, seed=8, missing=True)
NEW = sw.datasets.simulate_cohort(30, seed=9, missing=True)
NEW.loc[::4, "smoking"] = np.nan


@pytest.fixture(scope="module")
def trained():
    imputations = sw.impute(GAPPY, FORMULA, m=2, iterations=1)
    fit = sw.ipcw_glm(FORMULA, imputations, tau=5)
    return imputations, fit, fit.predict(imputations.fill(NEW))


@settings(max_examples=15)
@given(st.lists(st.integers(0, 29), min_size=1, max_size=6), st.booleans())
def test_a_rows_fill_depends_on_neither_the_other_rows_nor_the_storage(trained, rows, as_records):
    imputations, fit, expected = trained
    new = NEW.iloc[rows].drop(columns=["time", "event"])
    if as_records:
        new = new.astype(object).where(new.notna(), None).to_dict("records")
    assert expected.notna().all()
    assert_allclose(fit.predict(imputations.fill(new)), expected.iloc[rows])


def test_filling_never_overwrites_a_value(trained):
    imputations, fit, _ = trained
    frames = imputations.fill({"age": 60, "bmi": 25, "hdl": None, "smoking": "pipe"})
    assert frames[0]["smoking"].item() == "pipe"
    with pytest.raises(DataError, match="pipe"):
        fit.predict(frames)
    assert fit.predict(imputations.fill(NEW[:0])).empty
    for frame in imputations.fill(NEW):
        pd.testing.assert_frame_equal(frame.mask(NEW.isna()), NEW)


def test_visits_are_filled_from_the_subjects_final_outcome():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1_500)
    exit = 1 + rng.exponential(4 * np.exp(-x))
    late = pd.DataFrame({"id": range(1_500), "start": 1, "stop": exit.clip(0, 4), "x": x})
    late["event"] = 1 * (exit < 4)
    whole = pd.concat([late.assign(start=0, stop=1, event=0), late], ignore_index=True)
    visits = whole.assign(x=whole["x"].mask(rng.random(3_000) < 0.4))
    formula, options = "Surv(start, stop, event) ~ x", {"id": "id", "landmarks": [0, 1], "tau": 2}
    fit = sw.ipcw_glm(formula, sw.impute(visits, formula, m=3, id="id"), **options)
    assert_allclose(fit.coef, sw.ipcw_glm(formula, whole, **options).coef, atol=0.1)
    held_out = sw.cross_validate(fit, 2)
    assert held_out.counts.n == 3_000
    assert held_out.auc.estimate == pytest.approx(fit.summary().auc.estimate, abs=0.02)
    with pytest.raises(sw.SurvweightError, match="needs id="):
        sw.impute(visits, formula)


def test_training_subjects_are_recognised_however_their_gaps_were_filled(trained):
    imputations, fit, _ = trained
    again = sw.impute(GAPPY, FORMULA, m=2, iterations=1, seed=1)
    for data in (imputations[1], again, imputations.fill(GAPPY[::-1].reset_index())):
        assert fit.summary(data).basis == "training data (gaps filled without the outcome)"
    assert fit.summary(imputations.fill(NEW)).basis == "new data"
