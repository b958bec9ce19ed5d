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
        pd.testing.assert_frame_equal(summary.to_frame(), alone.to_frame(), rtol=0.02)
    assert f"{test['hdl'].isna().sum():,} missing hdl" in str(result)


def test_scores_by_name_or_array_with_or_without_a_fit(cohort):
    fit = sw.ipcw_glm("Surv(time, event) ~ age", cohort, tau=5)
    with_fit = sw.compare({"a": fit, "b": "true_risk", "points": cohort["sbp"]}, cohort)
    scores = {"a": fit.predict().to_numpy(), "b": cohort["true_risk"][::-1], "points": "sbp"}
    pd.testing.assert_frame_equal(
        with_fit.to_frame(), sw.compare(scores, cohort, **OUTCOME).to_frame()
    )
    assert with_fit.to_frame().loc["points"].notna().tolist() == [False, True, True, *[False] * 4]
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
