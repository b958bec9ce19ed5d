import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import survweight as sw
from survweight.errors import DataError, FitError, SettingError
from survweight.learners.base import TrainingSet
from survweight.model.fit import inside
from survweight.workflow.folds import Resampler
from survweight.workflow.validation import bootstrap_sample

FORMULA = "Surv(time, event) ~ ns(age, 3) + scale(sbp) + smoking"


def test_each_fold_learns_its_own_weights_and_knots(cohort):
    cohort["site"] = np.array(list("abc"))[cohort.index % 3]
    result = sw.cross_validate(sw.ipcw_glm(FORMULA, cohort, tau=5), by="site")
    for site, rows in cohort.groupby("site"):
        by_hand = sw.ipcw_glm(FORMULA, cohort.drop(rows.index), tau=5, censoring="~ 1")
        assert_allclose(result.predictions[rows.index], by_hand.predict(rows))
        there = by_hand.summary(rows)
        expected = [there.harrell_c.estimate, there.observed_expected.estimate]
        assert_allclose(result.sites.loc[site, ["harrell_c", "observed_expected"]], expected)
    assert isinstance(result, sw.Summary)


def test_a_rows_own_outcome_never_reaches_its_prediction(cohort):
    cohort["site"] = cohort.index % 3
    changed = cohort.assign(event=cohort["event"].mask(cohort["site"] == 0, 1))

    def held_out(data):
        tree = sw.ipcw_tree("Surv(time, event) ~ age + sbp", data, tau=5, censoring="~ 1")
        glm = sw.ipcw_glm(FORMULA, data, tau=5, censoring="~ 1")
        stack = sw.stack([glm, sw.tune(tree, {"min_leaf": [30, 200]})])
        return sw.cross_validate(stack, by="site").predictions[data["site"] == 0]

    assert held_out(cohort).equals(held_out(changed))


def test_folds_share_the_events_and_keep_clusters_whole(cohort):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5)
    events = np.bincount(
        Resampler.of(inside(fit)).folds(7, 0)[cohort.eval("event == 1 and time <= 5")]
    )
    assert np.ptp(events) <= 1
    family = cohort.index // 4
    folds = Resampler.of(inside(fit.update(cluster=family))).folds(7, 0)
    assert (pd.Series(folds).groupby(family).nunique() == 1).all()
    with pytest.raises(SettingError, match="more than the 3 independent"):
        sw.cross_validate(fit.update(cluster=cohort.index % 3))


def test_bootstrap_copies_never_straddle_an_inner_fold(cohort):
    fitted = inside(sw.ipcw_glm(FORMULA, cohort, tau=5))
    sample = fitted.runs[0].sample
    resample = bootstrap_sample(sample, np.random.default_rng(0))
    y = resample.follow_up.event(fitted.question.targets[0]).astype(float)
    inner = TrainingSet(np.empty((len(y), 0)), y, np.ones(len(y)), (), resample.groups).folds(5, 0)
    outer = Resampler.within(resample, fitted.procedure).folds(5, 0)
    for folds in (inner, outer):
        assert (pd.Series(folds).groupby(resample.frame.positions).nunique() == 1).all()


def test_each_draw_of_a_cluster_is_a_cluster_but_stays_in_a_fold_with_its_copies(cohort):
    fit = sw.ipcw_glm(FORMULA, cohort[:300], tau=5, cluster=np.arange(300) % 60)
    resample = bootstrap_sample(inside(fit).runs[0].sample, np.random.default_rng(0))
    assert np.bincount(resample.follow_up.clusters).tolist() == [5] * 60
    assert (pd.Series(resample.groups).groupby(resample.copy_of % 60).nunique() == 1).all()


def test_the_bootstrap_by_hand(cohort):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5, censoring="~ 1")
    gaps = []
    for number in range(3):
        rows = bootstrap_sample(
            inside(fit).runs[0].sample, np.random.default_rng([4, number])
        ).frame.positions
        refit = fit.update(data=cohort.iloc[rows])
        gaps.append(refit.to_frame()["estimate"] - refit.summary(cohort).to_frame()["estimate"])
    table = sw.validate(fit, 3, seed=4).to_frame()
    assert_allclose(table["optimism"], (sum(gaps) / 3)[table.index], atol=1e-8)
    assert_allclose(table["apparent"], fit.to_frame()["estimate"][table.index])


def test_a_learner_that_memorises_is_cross_validated_and_says_so(cohort):
    forest = sw.ipcw_forest("Surv(time, event) ~ bmi + chol", cohort, tau=5, trees=20, min_leaf=2)
    result = sw.validate(forest, 10)
    assert "cross-validation" in str(result)
    assert result.table.loc["auc", "apparent"] > 0.8 > 0.6 > result.table.loc["auc", "corrected"]


def test_lost_levels_and_failed_resamples_are_counted(cohort):
    cohort["ward"] = np.where(cohort.index == 7, "rare", "common")
    with pytest.warns(sw.SurvweightWarning):
        fit = sw.ipcw_glm(FORMULA + " + ward", cohort, tau=5)
    with pytest.warns(sw.SurvweightWarning, match=r"\d+ of 20 resamples failed.*lacked a level"):
        result = sw.validate(fit, 20)
    assert (result.table["resamples"] == 20 - len(result.failures)).all()
    counts = sw.cross_validate(fit).counts
    assert (counts.n, counts.dropped.rows) == (2_999, 1)

    site = np.where(cohort["event"] == 1, 0, 1 + cohort.index % 2)
    site[cohort.index[cohort["time"] > 5][:50]] = 0
    with pytest.warns(sw.SurvweightWarning, match="1 of 3 folds failed.*no events"):
        assert len(sw.cross_validate(sw.ipcw_glm(FORMULA, cohort, tau=5), by=site).failures) == 1
    with pytest.raises(FitError, match="No fold could be predicted"):
        sw.cross_validate(sw.ipcw_glm(FORMULA, cohort, tau=5), by="smoking")


def test_repeats_are_averaged(cohort):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5)
    single = [sw.cross_validate(fit, 3, seed=seed).brier.estimate for seed in (0, 1)]
    assert single[0] != single[1]
    assert sw.cross_validate(fit, 3, repeats=2).brier.estimate == pytest.approx(np.mean(single))


@pytest.mark.parametrize(
    ("by", "statistic"), [("brier", "brier"), ("c", "harrell_c"), ("k", "k_calibration")]
)
def test_tuning_scores_are_those_of_cross_validation(cohort, by, statistic):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5)
    tuned = sw.tune(fit, {"ridge": [0, 10, 300]}, by=by)
    scores = [
        float(sw.cross_validate(fit.update(ridge=r), 5).to_frame().loc[statistic, "estimate"])
        for r in (0, 10, 300)
    ]
    assert_allclose(tuned.tuning["score"], scores)
    best = (0, 10, 300)[np.argmax(scores) if by == "c" else np.argmin(scores)]
    assert tuned.coef.equals(fit.update(ridge=best).coef)
    assert f"tuned to ridge = {best}" in str(tuned)


def test_the_one_standard_error_rule_is_cautious(cohort):
    tuned = sw.tune(sw.ipcw_glm(FORMULA, cohort, tau=5), {"ridge": [0, 30, 1e5]}, one_se=True)
    assert tuned.tuning.query("chosen")["ridge"].item() == 30


def test_tuning_a_scikit_learn_estimator_and_bad_grids(cohort):
    from sklearn.linear_model import LogisticRegression

    fit = sw.ipcw_fit(FORMULA, cohort, LogisticRegression(), tau=5)
    assert sw.tune(fit, {"C": [1e-6, 10]}).model.estimator.C == 10
    for grid in ({"CC": [1]}, {"C": 1}, {}, {"C": range(2_000)}):
        with pytest.raises(SettingError):
            sw.tune(fit, grid)


def test_stacking_against_a_general_solver(cohort):
    fits = {
        side: sw.ipcw_glm(f"Surv(time, event) ~ {side}", cohort, tau=5)
        for side in ("age", "sbp + diabetes + bmi", "hdl")
    }
    stack = sw.stack(fits)
    P = np.column_stack([sw.cross_validate(fit, 5).predictions for fit in fits.values()])
    y = (cohort["event"] == 1) & (cohort["time"] <= 5)
    best = minimize(
        lambda a: stack.weights @ (P @ a - y) ** 2,
        np.ones(3) / 3,
        bounds=[(0, 1)] * 3,
        constraints={"type": "eq", "fun": lambda a: a.sum() - 1},
        tol=1e-12,
    )
    assert_allclose(stack.model.shares, best.x, atol=1e-5)
    expected = sum(
        share * fit.predict() for share, fit in zip(stack.model.shares, fits.values(), strict=True)
    )
    assert_allclose(stack.predict(cohort), expected)
    assert "cross-validated" in stack.summary().basis


def test_only_like_fits_are_stacked(cohort):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5)
    with pytest.raises(SettingError, match="tau = 4"):
        sw.stack([fit, fit.update(tau=4)])
    for other in (cohort[:2_000], cohort.assign(age=cohort["age"] + 1)):
        with pytest.raises(DataError, match="different data"):
            sw.stack([fit, fit.update(data=other)])


@pytest.mark.parametrize("argument", ["weights", "cluster", "censoring"])
def test_arrays_given_as_arguments_must_match_too(cohort, argument):
    values = [1 / (1 + cohort.index.to_numpy() % count / 100) for count in (30, 31)]
    first, second = (sw.ipcw_glm(FORMULA, cohort, tau=5, **{argument: v}) for v in values)
    assert sw.stack([first, first.update(". ~ age")]).nobs == len(cohort)
    with pytest.raises(DataError, match="different data"):
        sw.stack([first, second])


def everything(cohort, **options):
    data = cohort.assign(bmi=cohort["bmi"].mask(cohort.index % 5 == 0))
    forest = sw.ipcw_forest("Surv(time, event) ~ age + sbp", cohort, tau=5, trees=10, min_leaf=20)
    return [
        sw.cross_validate(forest, 3, **options).to_frame(),
        sw.validate(sw.ipcw_glm(FORMULA, cohort, tau=5), 4, **options).to_frame(),
        sw.tune(forest, {"min_leaf": [20, 50]}, folds=2, **options).tuning,
        sw.impute(data, "Surv(time, event) ~ age + bmi", m=2, **options)[1],
    ]


@pytest.mark.parametrize("backend", ["threading", "loky", "dask"])
def test_every_back_end_equals_a_serial_run(cohort, backend):
    expected = everything(cohort, n_jobs=1)
    if backend == "dask":
        from distributed import Client, LocalCluster

        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
            with joblib.parallel_config(backend="dask"):
                found = everything(cohort, n_jobs=2)
            assert (
                sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 0
            )
    else:
        with joblib.parallel_config(backend=backend):
            found = everything(cohort, n_jobs=2)
    for left, right in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(left, right, check_exact=True)
