"""Nothing about the outcome is guessed, and a reading that would bias every risk is refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import survweight as sw
from survweight.errors import DataError, SettingError

FORMULA = "Surv(time, event) ~ age"


@pytest.mark.parametrize(
    "outcome",
    [
        "Surv(time, cnsr, censored = 1)",
        "Surv(time, cnsr > 0, censored = TRUE)",
        "Surv(time, cnsr > 0, censored = 1)",
        "Hist(time, cnsr, cens.code = 1)",
        'Surv(time, word, censored = "left")',
        "Surv(time, reasons, censored = c(1, 2))",
    ],
)
def test_the_value_named_as_censoring_is_censoring(cohort, outcome):
    cnsr = 1 - cohort["event"]
    data = cohort.assign(
        cnsr=cnsr, word=np.where(cnsr, "left", "died"), reasons=cnsr * (1 + cohort.index % 2)
    )
    expected = sw.ipcw_glm(FORMULA, cohort, tau=5).coef
    assert_allclose(sw.ipcw_glm(f"{outcome} ~ age", data, tau=5).coef, expected)


@pytest.mark.parametrize("other", ["LTFU", "withdrawn", "alive with disease", ".", "unknown"])
def test_a_third_word_is_not_guessed_to_compete(cohort, other):
    status = np.where(cohort["event"], "dead", np.where(cohort.index % 2, "alive", other))
    data = cohort.assign(status=status)
    with pytest.raises(DataError, match="could be censoring or a competing event"):
        sw.ipcw_glm("Surv(time, status) ~ age", data, tau=5, cause="dead")
    fit = sw.ipcw_glm(f'Surv(time, status, censored = c("alive", "{other}")) ~ age', data, tau=5)
    assert_allclose(fit.coef, sw.ipcw_glm(FORMULA, cohort, tau=5).coef)
    assert f"event = dead; censored = alive, {other}" in " ".join(str(fit).split())


def test_each_summary_says_what_the_statuses_were_taken_for():
    data = sw.datasets.simulate_cohort(1_000, competing=True)
    fit = sw.ipcw_glm(FORMULA, data, tau=5, cause=2)
    score = sw.assess("Surv(time, event) ~ age", data, tau=5, cause=2)
    for result in (fit, score, sw.cross_validate(fit, 2)):
        assert "event = 2; competing = 1; censored = 0" in str(result)


def test_new_data_with_a_status_that_training_lacked(cohort):
    data = cohort.assign(status=np.where(cohort["event"], "dead", "alive"))
    fit = sw.ipcw_glm("Surv(time, status) ~ age", data, tau=5, cause="dead")
    with pytest.raises(DataError, match="'LTFU' could be censoring"):
        fit.summary(data.assign(status=data["status"].mask(data.index % 9 == 0, "LTFU")))
    with pytest.raises(DataError, match="must be 0 or 1, but holds 1, 2"):
        fit.update(FORMULA, cause=None).summary(cohort.assign(event=cohort["event"] + 1))


@pytest.mark.parametrize("column", ["time", "event", "age", "w", "family"])
@pytest.mark.parametrize("status", [0, 1])
def test_a_column_that_is_blank_for_one_kind_of_outcome(cohort, column, status):
    data = cohort.assign(w=1.0, family=cohort.index // 2)
    fit = sw.ipcw_glm(FORMULA, data, tau=5, weights="w", cluster="family")
    data[column] = data[column].mask(data["event"] == status)
    with pytest.raises(sw.SurvweightError, match=column):
        fit.update(data=data)
    if (column, status) != ("event", 1):  # that leaves a summary of no events, which says so
        with pytest.raises(DataError, match=f"{column} is missing in"):
            fit.summary(data)


def test_a_date_of_death_that_is_blank_for_the_living(cohort):
    entry = pd.Timestamp("2010-01-01")
    death = (entry + pd.to_timedelta(365 * cohort["time"], "D")).where(cohort["event"] == 1)
    data, tau = cohort.assign(entry=entry, death=death), pd.Timedelta(days=1_500)
    for event in ("event", "!is.na(death)"):
        with pytest.raises(DataError, match="death is missing in"):
            sw.ipcw_glm(f"Surv(death - entry, {event}) ~ age", data, tau=tau)


def test_a_blank_among_words_for_the_censored(cohort):
    data = cohort.assign(status=np.where(cohort["event"], "dead", ""))
    for outcome, cause in (("status", "dead"), ('status == "dead"', None)):
        with pytest.raises(DataError, match="status"):
            sw.ipcw_glm(f"Surv(time, {outcome}) ~ age", data, tau=5, cause=cause)


def test_a_survival_probability_given_as_a_risk(cohort):
    forward, backward = (
        sw.assess(f"Surv(time, event) ~ {score}", cohort, tau=5)
        for score in ("true_risk", "I(1 - true_risk)")
    )
    assert backward.auc.estimate == pytest.approx(1 - forward.auc.estimate)
    assert "runs backwards" in str(backward)
    assert "runs backwards" not in str(forward)
    curve = "Surv(time, event) ~ I(1 - true_risk / 2) + I(1 - true_risk)"
    assert "runs backwards" in str(sw.assess(curve, cohort, tau=[3, 5]))


@pytest.mark.parametrize("tau", [5, [2, 5]])
@pytest.mark.parametrize("factor", [365.25, 12])
def test_test_times_in_a_smaller_unit(cohort, tmp_path, tau, factor):
    fit, new = sw.ipcw_glm(FORMULA, cohort, tau=tau), sw.datasets.simulate_cohort(2_000, seed=6)
    sw.save(fit, tmp_path / "fit")
    for model in (fit, sw.load(tmp_path / "fit")):
        with pytest.raises(DataError, match="another unit"):
            model.summary(new.assign(time=new["time"] * factor))


def test_test_times_in_a_larger_unit(cohort):
    fit = sw.ipcw_glm(FORMULA, cohort.assign(time=cohort["time"] * 365), tau=1_825)
    with pytest.raises(sw.SurvweightError, match="same unit"):
        fit.summary(cohort)


def test_probabilities_of_censoring_hold_for_one_horizon(cohort):
    uncensored = np.exp(-0.1 * cohort["time"].clip(upper=2))
    fit = sw.ipcw_glm(FORMULA, cohort, tau=2, censoring=uncensored)
    for tau in (6, [2, 6]):
        with pytest.raises(SettingError, match="hold for tau=2"):
            fit.update(tau=tau)
    fresh = fit.update(tau=6, censoring="auto")
    assert_allclose(fresh.coef, sw.ipcw_glm(FORMULA, cohort, tau=6).coef)


def test_death_competes_without_being_named(mgus2):
    words = mgus2.assign(status=np.array(["censor", "pcm", "Death"])[mgus2["status"]])
    formula = "Surv(time, status) ~ age"
    expected = sw.ipcw_glm(formula, mgus2, tau=120, cause=1).coef
    assert sw.ipcw_glm(formula, words, tau=120, cause="pcm").coef.equals(expected)
    with pytest.raises(sw.SurvweightError, match="'pcm' could be censoring or a competing"):
        sw.ipcw_glm(formula, words, tau=120, cause="Death")
    with pytest.raises(sw.SurvweightError, match="could be censoring or a competing"):
        sw.table_one(formula, words.assign(status=words["status"].mask(words.index < 9, "LTFU")))
