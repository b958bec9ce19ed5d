"""Censoring that depends on the patient, and rows that were sampled or clustered."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import survweight as sw
from survweight.errors import CensoringError, DataError, FormulaError

FORMULA = "Surv(time, event) ~ age + diabetes"


def test_the_default_is_the_paper_unless_the_data_refute_it(cohort):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5)
    assert fit.censoring == "~ 1"
    assert (fit.weights == sw.ipc_weights("Surv(time, event) ~ 1", cohort, tau=5)).all()
    assert "dependence on the predictors not shown" in str(fit)


def test_the_default_removes_the_bias_of_dependent_censoring():
    data = sw.datasets.simulate_cohort(800_000, dependent_censoring=True)  # chance is 0.7% here
    fit = sw.ipcw_glm("Surv(time, event) ~ ns(age, 3) + diabetes", data, tau=5)
    truth = data["true_risk"].mean()
    assert fit.censoring == "~ ns(age, 3) + diabetes"
    assert fit.predict().mean() == pytest.approx(truth, rel=0.02)
    assert fit.update(censoring="~ 1").predict().mean() > 1.1 * truth


def test_smooths_and_codes_are_tested_as_plain_terms():
    data = sw.datasets.simulate_cohort(3_000, dependent_censoring=True)
    expected = sw.ipcw_glm("Surv(time, event) ~ age + smoking", data, tau=5)
    for fit in (
        sw.ipcw_tree("Surv(time, event) ~ age + smoking", data, tau=5),
        sw.ipcw_gam("Surv(time, event) ~ s(age) + smoking", data, tau=5),
    ):
        assert fit.censoring == "~ age + smoking"
        assert_allclose(fit.weights, expected.weights)


@pytest.mark.parametrize(
    "censoring", ["~ 1", "~ strata(sex)", "~ age + sex", "~ age + strata(sex)"]
)
def test_errors_equal_the_infinitesimal_jackknife(censoring):
    """Differentiate every estimate numerically, with respect to each cluster's weight."""
    data = sw.datasets.simulate_cohort(400, seed=3, dependent_censoring=True, competing=True)
    data = data.assign(
        time=np.ceil(data["time"] * 3) / 3, family=data.index % 25, s=1.0 + data.index % 3
    )
    data["score"] = data["true_risk"].round(2) + 0.01
    names = ["harrell_c", "uno_c", "auc", "brier", "scaled_brier", "cross_entropy"]
    names += ["calibration_slope", "observed_expected", "observed_risk"]

    def results(weights):
        options = {
            "tau": 5,
            "cause": 1,
            "censoring": censoring,
            "augment": False,
            "weights": weights,
            "cluster": "family",
        }
        fit = sw.ipcw_glm("Surv(time, event) ~ age + sex", data, **options)
        summary = sw.assess("Surv(time, event) ~ score", data, cuts=[0.06], **options)
        statistics = summary.to_frame().loc[names]
        statistics.loc[["auc", "brier"], "se"] *= np.sqrt(399 / 400)
        strata = summary.k_calibration.table
        coarse = data["age"].gt(60) * 0.1 + 0.02
        moved = sw.nri(coarse, "score", data, outcome="Surv(time, event)", **options).to_frame()
        return np.array(
            [
                [*fit.coef, *statistics["estimate"], *strata["observed"], *moved["estimate"]],
                [*fit.se, *statistics["se"], *strata["se"], *moved["se"]],
            ]
        )

    estimates, errors = results(data["s"])
    slopes = [
        (results(data["s"] * (1 + 1e-4 * (data["family"] == family)))[0] - estimates) / 1e-4
        for family in range(25)
    ]
    assert_allclose(errors, np.linalg.norm(slopes, axis=0), rtol=1e-3)


def test_uno_error_allows_for_the_weights(cohort):
    data = cohort[:500].assign(family=cohort.index[:500] % 20)

    def uno(weights):
        formula = "Surv(time, event) ~ true_risk"
        return sw.assess(
            formula, data, tau=5, censoring="~ 1", weights=weights, cluster="family"
        ).uno_c

    base = uno(None)
    slopes = [
        (uno(1 + 1e-6 * (data["family"] == k)).estimate - base.estimate) / 1e-6 for k in range(20)
    ]
    assert base.se == pytest.approx(np.linalg.norm(slopes), rel=1e-4)


def test_whole_number_weights_equal_repeated_rows(cohort):
    copies = 1 + cohort.index.to_numpy() % 3
    options = {"tau": 5, "censoring": "~ age + strata(sex)", "augment": False}
    weighted = sw.ipcw_glm(FORMULA, cohort, weights=10 * copies, **options)
    repeated = cohort.loc[cohort.index.repeat(copies)]
    clustered = sw.ipcw_glm(FORMULA, repeated, cluster=repeated.index, **options)
    assert_allclose(weighted.coef, clustered.coef)
    assert_allclose(weighted.vcov, clustered.vcov, rtol=1e-6)
    unweighted = ["hosmer_lemeshow", "ici", "e50", "e90"]  # in their deciles and knots
    ours, theirs = (
        f.to_frame().drop(unweighted)[["estimate", "se"]] for f in (weighted, clustered)
    )
    assert_allclose(ours.drop("k_calibration"), theirs.drop("k_calibration"), rtol=2e-4)
    assert_allclose(ours, theirs, rtol=0.01)  # K's correction for clusters is approximate


def test_few_clusters_are_pointed_out(cohort):
    assert "only 3 clusters" in str(sw.ipcw_glm(FORMULA, cohort, tau=5, cluster="smoking"))


def test_weights_are_matched_by_index_checked_and_counted(cohort):
    s = pd.Series(1.0 + cohort.index % 3)
    expected = sw.ipcw_glm(FORMULA, cohort, tau=5, weights=s.to_numpy())
    assert_allclose(sw.ipcw_glm(FORMULA, cohort, tau=5, weights=s[::-1]).coef, expected.coef)
    with pytest.raises(DataError, match="weights=False if they have none"):
        expected.summary(cohort)
    with pytest.raises(DataError, match="index of weights="):
        sw.ipcw_glm(FORMULA, cohort, tau=5, weights=s[1:])
    with pytest.raises(DataError, match="s is -1 in row 0"):
        sw.ipcw_glm(FORMULA, cohort.assign(s=s - 2), tau=5, weights="s")
    assert "Rows dropped: 1,000 (1,000 s of 0)" in str(
        sw.ipcw_glm(FORMULA, cohort.assign(s=s - 1), tau=5, weights="s")
    )


def test_the_users_own_probabilities(cohort):
    expected = sw.ipcw_glm(FORMULA, cohort, tau=5, censoring="~ sex", augment=False)
    cohort["g"] = 1 / expected.weights.where(expected.weights > 0)
    for given in ("g", cohort["g"].to_numpy()):
        fit = sw.ipcw_glm(FORMULA, cohort, tau=5, censoring=given)
        assert_allclose(fit.coef, expected.coef)
        assert "taken as known" in str(fit.update(". ~ . + sbp"))
    with pytest.raises(DataError, match="not its inverse"):
        sw.ipcw_glm(FORMULA, cohort, tau=5, censoring=expected.weights)
    with pytest.raises(FormulaError, match="censoring= must be"):
        sw.ipcw_glm(FORMULA, cohort, tau=5, censoring="cox")


def test_too_few_censorings(cohort):
    data = cohort.drop(cohort.query("event == 0 and time < 5").index[3:])
    with pytest.raises(
        CensoringError, match="censoring model ~ age \\+ sbp cannot be fitted: 3 cens"
    ):
        sw.ipcw_glm(FORMULA, data, tau=5, censoring="~ age + sbp", augment=False)
    fit = sw.ipcw_glm(FORMULA, data, tau=5)
    assert fit.censoring == "~ 1"
    assert "too few" in fit.summary().diagnostics.description


def test_a_level_that_is_never_censored(cohort):
    data = cohort.query("not (diabetes == 1 and event == 0 and time < 5)")
    fit = sw.ipcw_glm(FORMULA, data, tau=5)
    assert fit.censoring == "~ age + diabetes"
    assert_allclose(fit.weights[data["diabetes"] == 1], 1, atol=1e-6)
    assert np.isfinite(fit.se).all()


def staggered(jitter):
    """Entry from 2010 to 2017, and a study that ends in 2020."""
    rng = np.random.default_rng(0)
    year = rng.integers(2010, 2018, 4_000)
    end, onset = 2020 - year + jitter * rng.uniform(-1, 1, 4_000), rng.exponential(20, 4_000)
    columns = {"time": np.minimum(end, onset), "event": onset < end, "year": year}
    return pd.DataFrame(columns).assign(age=rng.normal(size=4_000))


def warnings_of(*arguments, **options):
    with pytest.warns(sw.SurvweightWarning):
        fit = sw.ipcw_glm(*arguments, augment=False, **options)
    return fit, " ".join(fit.notes)


def test_plain_weights_name_the_variable_its_levels_and_a_horizon_that_works():
    fit, notes = warnings_of("Surv(time, event) ~ age + year", staggered(1), tau=6)
    assert "mainly because of year" in notes
    assert "far from the number of subjects for year = 201" in notes
    horizon = float(notes.split("about ")[1].split(". Use")[0])
    assert 2 < horizon < 4.5
    assert "because of year" in " ".join(str(fit).split())
    assert not fit.update(tau=horizon).summary().diagnostics.notes


def test_kaplan_meier_by_request_names_the_levels_that_it_fails():
    fit = sw.ipcw_glm("Surv(time, event) ~ age + year", staggered(1), tau=6, censoring="~ 1")
    (note,) = fit.summary().diagnostics.notes
    assert "year = 2017" in note
    assert "age" not in note


def test_an_outlier_that_gets_a_huge_weight_is_named():
    data = sw.datasets.load("flchain")[1::2]
    fit, notes = warnings_of("Surv(futime, death) ~ age + sex + kappa", data, tau=3650)
    assert "weight of 62, mainly because of an extreme kappa" in notes
    assert fit.update(censoring="~ age + sex + log(kappa)").weights.max() < 10


def test_a_stratum_that_ends_before_tau():
    with pytest.raises(CensoringError, match=r"strata\(year\), nobody at level '2017'.*up to 3"):
        sw.ipc_weights("Surv(time, event) ~ strata(year)", staggered(0), tau=6)
