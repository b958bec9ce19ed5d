"""What resampling, tuning, imputation and the choice of censoring model allow for chance."""

import numpy as np
import pandas as pd
import pytest

import survweight as sw
from survweight.model.fit import inside
from survweight.workflow.validation import bootstrap_sample

FORMULA = "Surv(time, event) ~ age + sbp"


def test_the_bootstrap_draws_clusters_whole(cohort):
    family = cohort.index % 500
    sample = inside(sw.ipcw_glm(FORMULA, cohort, tau=5, cluster=family)).runs[0].sample
    rows = bootstrap_sample(sample, np.random.default_rng(0)).frame.positions
    copies = pd.Series(np.bincount(rows, minlength=len(cohort))).groupby(family)
    assert (copies.nunique() == 1).all()
    assert copies.first().sum() == 500
    assert (copies.first() == 0).mean() == pytest.approx(np.exp(-1), abs=0.05)


def test_the_cautious_choice_is_the_last_within_one_standard_error(cohort):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5)
    table = sw.tune(fit, {"ridge": [0, 100, 300, 1e3, 3e3, 1e5]}, folds=2, one_se=True).tuning
    best = table.loc[table["score"].idxmin()]
    within = table[table["score"] <= best["score"] + best["se"]]
    assert 1 < len(within) < len(table)
    assert table["chosen"].idxmax() == within.index[-1]


def test_imputations_differ_by_the_error_of_the_imputation_model():
    """With 150 values known, a mean is uncertain by 1 / sqrt(150) however many are filled."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=3_000)
    data = pd.DataFrame(
        {"z": z, "x": np.where(np.arange(3_000) < 150, z + rng.normal(size=3_000), np.nan)}
    )
    means = [frame["x"].mean() for frame in sw.impute(data, "~ x + z", m=60)]
    assert np.std(means) == pytest.approx(1 / np.sqrt(150), rel=0.3)


def test_copies_of_a_subject_are_no_evidence_that_censoring_depends_on_anything(cohort):
    data = cohort[:400]
    options = {"tau": 5, "cluster": "id", "augment": False}
    once, tenfold = (
        sw.ipcw_glm(FORMULA, rows.reset_index(names="id"), **options).summary().diagnostics.pvalue
        for rows in (data, data.loc[data.index.repeat(10)])
    )
    assert tenfold == pytest.approx(once)


def test_each_terms_own_test_of_censoring_is_corrected_for_their_number():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(1_000, 20))).add_prefix("x")
    onset, end = rng.exponential(8, 1_000), rng.exponential(8 * np.exp(0.25 * data["x0"]))
    data = data.assign(time=np.minimum(onset, end), event=onset < end)
    alone, among = (
        sw.ipcw_glm(f"Surv(time, event) ~ {side}", data, tau=5).summary().diagnostics.pvalue
        for side in ("x0", ".")
    )
    assert among / alone == pytest.approx(2 * 20, rel=0.01)


def test_the_chance_of_being_uncensored_is_taken_just_before_each_time():
    data = {"time": [1, 2, 2, 3, 6], "event": [0, 0, 1, 1, 0]}
    working = inside(sw.ipcw_glm("Surv(time, event) ~ 1", data, tau=5)).runs[0].working
    found = working.censoring.uncensored(working.sample.frame, np.array([1, 2, 2.5]))
    assert found[0].tolist() == pytest.approx([1, 4 / 5, 4 / 5 * 2 / 3])
