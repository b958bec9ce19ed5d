"""Resampling, tuning and imputation at several horizons and causes, plain and augmented."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import survweight as sw
from survweight.model.fit import inside
from survweight.workflow.validation import bootstrap_sample

FORMULA = "Surv(time, event) ~ age + sbp + diabetes"
DATA = sw.datasets.simulate_cohort(2_000, seed=2, competing=True, dependent_censoring=True)
DATA["site"] = DATA.index % 3
TARGETS = {"tau": [2, 5], "cause": [1, 2]}


@pytest.fixture(scope="module", params=[False, True], ids=["weights", "augmented"])
def fit(request):
    fit = sw.ipcw_glm(FORMULA, DATA, censoring="~ age", augment=request.param, **TARGETS)
    assert fit.summary().at(5, cause=1).diagnostics.augmented == request.param
    return fit


def test_cross_validation_by_hand(fit):
    result = sw.cross_validate(fit, by="site")
    parts = [
        fit.update(data=DATA.drop(rows.index)).predict(rows) for _, rows in DATA.groupby("site")
    ]
    risks = pd.concat(parts).sort_index()
    pd.testing.assert_frame_equal(result.predictions, risks)
    y = ((DATA["event"] == 2) & (DATA["time"] <= 5)).groupby(DATA["site"]).sum()
    assert result.at(5, cause=2).sites["events"].tolist() == y.tolist()
    assert result.sites.shape == (2 * 2 * 3, 5)
    assert np.isfinite(result.sites).all(axis=None)
    assert result.failures == []
    scores = DATA.join(risks.set_axis(list("abcd"), axis=1))
    augment = result.at(5, cause=1).diagnostics.augmented
    judged = sw.assess(
        "Surv(time, event) ~ a + b + c + d", scores, censoring="~ age", augment=augment, **TARGETS
    )
    assert_allclose(result.brier, judged.brier, rtol=0.01 if augment else 1e-9)
    assert "left out" in str(result)


def test_one_target_is_resampled_as_a_part_of_the_whole(fit):
    whole, one = sw.cross_validate(fit, by="site"), sw.cross_validate(fit.at(2, cause=2), by="site")
    assert_allclose(one.predictions, whole.at(2, cause=2).predictions)
    whole, one = sw.validate(fit, 2), sw.validate(fit.at(2, cause=2), 2)
    assert_allclose(one.table["optimism"], whole.at(2, cause=2).table["optimism"], atol=1e-9)


def test_repeats_have_bands_and_an_integrated_score(fit):
    single = [sw.cross_validate(fit, 2, seed=seed) for seed in (0, 1)]
    result = sw.cross_validate(fit, 2, repeats=2)
    expected = np.mean([one.integrated_brier[2].estimate for one in single])
    assert result.integrated_brier[2].estimate == pytest.approx(expected)
    auc = result.to_frame().xs("auc", level="statistic")
    assert (auc["band_lower"] < auc["lower"]).all()


def test_the_bootstrap_by_hand(fit):
    gaps = []
    for number in range(2):
        sample = bootstrap_sample(inside(fit).runs[0].sample, np.random.default_rng([0, number]))
        refit = fit.update(data=DATA.iloc[sample.frame.positions])
        gaps.append(refit.to_frame()["estimate"] - refit.summary(DATA).to_frame()["estimate"])
    table = sw.validate(fit, 2).to_frame()
    assert len(table) == 4 * 5
    assert_allclose(table["apparent"], fit.to_frame()["estimate"][table.index])
    # A summary's outcome model also holds the predictions; the bootstrap's is the fit's own.
    close = 0.02 if fit.summary().at(5, cause=1).diagnostics.augmented else 1e-8
    assert_allclose(table["optimism"], (sum(gaps) / 2)[table.index], atol=close)


def test_tuning_scores_are_means_over_the_targets(fit):
    tuned = sw.tune(fit, {"ridge": [0, 300]}, folds=2)
    scores = [sw.cross_validate(fit.update(ridge=r), 2).brier["estimate"].mean() for r in (0, 300)]
    assert_allclose(tuned.tuning["score"], scores, rtol=0.002)
    assert tuned.predict().equals(fit.update(ridge=[0, 300][np.argmin(scores)]).predict())
    assert sw.cross_validate(tuned.at(5), 2).auc.shape == (2, 4)
    assert sw.tune(fit.at(2, cause=1), {"ridge": [0, 300]}, folds=2).predict().ndim == 1


def test_a_memorising_learner_is_validated_by_target():
    tree = sw.ipcw_tree(FORMULA, DATA, min_leaf=100, prune=False, augment=True, **TARGETS)
    result = sw.validate(tree, 10)
    corrected = result.table.xs("auc", level="statistic")["corrected"]
    assert_allclose(corrected, sw.cross_validate(tree).auc["estimate"])
    assert "cross-validation" in result.method


def test_few_clusters_are_validated_with_as_many_folds():
    tree = sw.ipcw_tree(FORMULA, DATA, tau=5, cause=1, min_leaf=100, prune=False, cluster="site")
    assert sw.validate(tree, 6).method.startswith("2 x 3-fold")


def test_imputation(fit):
    gappy = DATA.assign(sbp=DATA["sbp"].mask(DATA.index % 4 == 0))
    frames = sw.impute(gappy, FORMULA, m=2)
    pooled, fits = fit.update(data=frames), [fit.update(data=frame) for frame in frames]
    assert_allclose(pooled.coef, (fits[0].coef + fits[1].coef) / 2)
    assert_allclose(pooled.predict(DATA), (fits[0].predict(DATA) + fits[1].predict(DATA)) / 2)
    assert_allclose(pooled.at(5, cause=2).se, pooled.se[2, 5])
    assert (pooled.se[1, 5] ** 2 >= (fits[0].se[1, 5] ** 2 + fits[1].se[1, 5] ** 2) / 2).all()
    risks = sw.cross_validate(pooled, 2).predictions
    assert (risks[1, 2] <= risks[1, 5]).all()
    assert_allclose(risks.mean(), fit.predict().mean(), rtol=0.1)
    assert pooled.predict(frames.fill(gappy[:3])).notna().all(axis=None)
    tuned = sw.tune(pooled, {"ridge": [0, 300]}, folds=2)
    expected = sw.cross_validate(pooled.update(ridge=300), 2).brier["estimate"].mean()
    assert tuned.tuning["score"].iloc[1] == pytest.approx(expected, rel=0.002)


def test_censoring_exactly_at_an_early_horizon_adds_no_weight_there():
    data = {"time": [1, 1.5, 2, 2, 3, 6], "event": [0, 1, 0, 0, 1, 0]}
    weights = sw.ipc_weights("Surv(time, event) ~ 1", data, tau=[2, 5])
    assert_allclose(weights[2], [0, 1.2, 1.2, 1.2, 1.2, 1.2])
    assert_allclose(weights[5], [0, 1.2, 0, 0, 2.4, 2.4])
