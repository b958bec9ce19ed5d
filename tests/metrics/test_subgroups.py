import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import survweight as sw
from survweight.errors import DataError, SettingError

SCORE = "Surv(time, event) ~ true_risk"


@pytest.mark.parametrize("dependent", [False, True])
def test_a_subgroup_is_judged_as_if_it_were_all_the_data(dependent):
    train, test = (
        sw.datasets.simulate_cohort(4_000, seed=s, dependent_censoring=dependent, missing=True)
        for s in (1, 2)
    )
    fit = sw.ipcw_glm("Surv(time, event) ~ age * sex + hdl", train, tau=5)
    result = fit.summary(test, by="sex")
    for level in ("female", "male"):
        alone = fit.summary(test[test["sex"] == level])
        assert result[level].diagnostics.augmented == dependent
        pd.testing.assert_frame_equal(
            result[level].to_frame(), alone.to_frame(), rtol=0.01, atol=1e-4
        )
    assert result.overall.auc == fit.summary(test).auc
    women, men = result.auc.to_numpy()
    gap = result.differences.loc["auc", "male"]
    assert_allclose(gap[:2], [men[0] - women[0], np.hypot(men[1], women[1])])
    assert gap["pvalue"] == pytest.approx(result.tests.loc["auc", "pvalue"])
    assert result.differences_from("male").loc["auc", "female"]["upper"] == -gap["lower"]


def test_training_rows_keep_their_held_out_predictions(cohort):
    forest = sw.ipcw_forest("Surv(time, event) ~ age + sbp", cohort, tau=5, trees=30, min_leaf=50)
    result, whole = forest.summary(by=cohort["age"] > 60), forest.summary()
    assert result[True].basis == whole.basis
    assert result[True].predictions.equals(whole.predictions[cohort["age"] > 60])


def test_clusters_that_span_subgroups(cohort):
    twice = pd.concat([cohort.assign(copy=k, id=cohort.index) for k in (0, 1)], ignore_index=True)
    twice["true_risk"] **= 1 + 0.2 * twice["copy"]
    result = sw.assess(SCORE, twice, tau=5, censoring="~ 1", cluster="id", by="copy")
    scores = {"a": "true_risk", "b": cohort["true_risk"] ** 1.2}
    paired = sw.compare(scores, cohort, outcome="Surv(time, event)", tau=5, censoring="~ 1")
    assert_allclose(result.differences.loc["brier", "1"], paired.differences.loc["brier", "b"])


def test_subgroups_that_are_the_clusters(cohort):
    options = {"tau": 5, "censoring": "~ 1", "by": "smoking"}
    clustered = sw.assess(SCORE, cohort, cluster="smoking", **options)
    assert_allclose(clustered.differences, sw.assess(SCORE, cohort, **options).differences)


def test_by_landmark(cohort):
    cohort["id"] = cohort.index
    formula = "Surv(0, time, event) ~ age + ns(landmark, 2)"
    fit = sw.ipcw_glm(formula, cohort, tau=2, id="id", landmarks=[0, 0.5, 1], censoring="~ age")
    result = fit.summary(by="landmark")
    assert [own.counts.n for own in result.values()] == [
        (cohort["time"] > s).sum() for s in (0, 0.5, 1)
    ]
    later = cohort[cohort["time"] > 1].assign(p=result[1].predictions.to_numpy())
    alone = sw.assess("Surv(time - 1, event) ~ p", later, tau=2, censoring="~ age")
    assert result[1].auc.estimate == pytest.approx(alone.auc.estimate, abs=1e-3)
    apart = np.hypot(result[0].auc.se, result[0.5].auc.se)
    assert result.differences.loc["auc", "0.5"]["se"] < 0.8 * apart  # most events are in both


def test_a_subgroup_that_cannot_be_judged_spoils_no_other(cohort):
    cohort["era"] = np.where(cohort.index % 3, "early", "late")
    cohort.loc[:2, "era"], cohort.loc[3, "era"] = None, "one person"
    cut = (cohort["era"] == "late") & (cohort["time"] > 3)
    cohort.loc[cut, ["time", "event"]] = 3, 0
    result = sw.assess(
        "Surv(time, event) ~ I(true_risk / 2) + true_risk", cohort, tau=[2, 5], by="era"
    )
    late = result["late"]
    assert late.at(5).auc.reason == "nobody was followed to tau"
    assert late.at(2).auc.estimate > 0.6 < late.at(5).harrell_c.estimate
    assert result.at(2).tests.loc["auc", "df"] == 1
    assert result.auc.index.names == ["era", "tau"]
    assert result.missing == 3
    assert "In no subgroup: 3 row(s) with missing era" in str(result)
    assert "not estimable" in str(late)
    assert result.to_frame().loc["early"]["estimate"].notna().all()
    assert result.at_threshold(0.1).loc["late"].loc[5]["estimate"].isna().any()


def test_imputations(cohort):
    frames = [cohort.assign(old=cohort["age"] > limit) for limit in (58, 60, 62)]
    result = sw.assess(SCORE, frames, tau=5, by="old")
    each = [sw.assess(SCORE, frame, tau=5, by="old").differences for frame in frames]
    assert_allclose(
        result.differences["difference"], np.mean([t["difference"] for t in each], axis=0)
    )
    assert (result.differences["se"] > np.mean([t["se"] for t in each], axis=0)).all()
    assert result.tests["pvalue"].between(0, 1).all()


def test_refusals(cohort):
    with pytest.raises(SettingError, match="at most 100. Group them first"):
        sw.assess(SCORE, cohort, tau=5, by="time")
    with pytest.raises(DataError, match="Did you mean 'sex'"):
        sw.assess(SCORE, cohort, tau=5, by="Sex")
    with pytest.raises(DataError, match="in every row"):
        sw.assess(SCORE, cohort.assign(ward="A"), tau=5, by="ward")
    result = sw.assess(SCORE, cohort, tau=5, by="sex")
    assert "F" not in result
    with pytest.raises(SettingError, match="no level 'F', only female, male"):
        result["F"]
