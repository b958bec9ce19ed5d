"""A result says truly what it was computed on, and training rows are never passed off as new."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingClassifier

import survweight as sw
from survweight.errors import DataError

FORMULA = "Surv(time, event) ~ age + sbp + bmi + smoking"
TRAIN = sw.datasets.simulate_cohort(1_500, seed=1)
NEW = sw.datasets.simulate_cohort(3_000, seed=2)


@pytest.fixture(scope="module")
def forest():
    return sw.ipcw_forest(FORMULA, TRAIN, tau=5, trees=50, min_leaf=10, censoring="~ 1")


def test_cross_validating_one_binary_predictor_loses_nothing():
    rng = np.random.default_rng(0)
    g = rng.integers(2, size=300)
    time, end = rng.exponential(np.where(g, 3, 9)), rng.exponential(12, 300)
    data = {"g": g, "time": np.minimum(time, end), "event": time < end}
    fit = sw.ipcw_glm("Surv(time, event) ~ g", data, tau=3)
    held_out, apparent = sw.cross_validate(fit, repeats=3), fit.summary()
    for name in ("auc", "harrell_c", "uno_c"):
        found, expected = getattr(held_out, name), getattr(apparent, name)
        assert found.estimate == pytest.approx(expected.estimate, abs=0.01)
        assert found.se == pytest.approx(expected.se, rel=0.2)


def test_one_risk_for_all_has_no_discrimination_in_folds():
    fit = sw.ipcw_glm("y ~ 1", {"y": np.arange(30) % 3 == 0})
    assert sw.cross_validate(fit, 4).auc.estimate == pytest.approx(0.5)
    assert "use fewer folds" in sw.cross_validate(fit, 30).auc.reason


def test_a_patient_at_several_hospitals_is_never_on_both_sides():
    rng = np.random.default_rng(1)
    patients = pd.DataFrame({"y": rng.random(400) < 0.4, "x": rng.normal(size=400)})
    data = patients.loc[patients.index.repeat(3)].reset_index(names="id")
    data["hospital"] = rng.integers(5, size=len(data))
    fit = sw.ipcw_forest("y ~ x", data, trees=20, min_leaf=2, cluster="id")
    assert sw.cross_validate(fit, by="hospital").auc.estimate == pytest.approx(0.5, abs=0.07)
    assert fit.summary().auc.estimate == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(
    "disguise",
    [
        lambda data: data,
        lambda data: data.sample(frac=1, random_state=0, ignore_index=True),
        lambda data: data.astype({"age": "float32", "smoking": str, "event": bool}),
        lambda data: data.to_dict("list"),
    ],
)
def test_training_rows_are_judged_out_of_bag_in_any_disguise(forest, disguise):
    found = forest.summary(disguise(TRAIN))
    assert found.basis == forest.summary().basis
    assert "out-of-bag" in found.basis
    assert found.harrell_c.estimate == pytest.approx(forest.harrell_c.estimate)


def test_other_options_subsets_and_mixtures(forest):
    out_of_bag = forest.summary().predictions
    assert_allclose(forest.summary(censoring="~ age").predictions, out_of_bag)
    old = TRAIN.query("age > 60")
    assert_allclose(forest.summary(old.reset_index()).predictions, out_of_bag[old.index])
    mixed = forest.summary(pd.concat([NEW, TRAIN[:100]], ignore_index=True))
    assert "include 100 training row" in mixed.basis
    assert_allclose(mixed.predictions, np.r_[forest.predict(NEW), out_of_bag[:100]])
    assert forest.summary(NEW).basis == "new data"


def test_training_rows_with_longer_follow_up_are_still_training_rows(forest):
    """A registry is extracted again, or follow-up is cut off at the horizon."""
    cut = TRAIN.assign(
        time=TRAIN["time"].clip(upper=5), event=TRAIN["event"] * (TRAIN["time"] <= 5)
    )
    later = TRAIN.assign(time=TRAIN["time"] + (TRAIN["event"] == 0))
    for data in (cut, later):
        assert_allclose(forest.summary(data).predictions, forest.summary().predictions)


def test_new_patients_who_equal_old_ones_by_chance_are_new():
    for formula, tau in (("event ~ sex + smoking", None), ("Surv(time, event) ~ round(age)", 5)):
        fit = sw.ipcw_glm(formula, TRAIN, tau=tau)
        assert fit.summary(NEW).basis == fit.summary(NEW[:40]).basis == "new data"
        assert fit.summary(TRAIN[:700]).basis == "training data"


def test_a_loaded_model_knows_its_training_data(forest, tmp_path):
    sw.save(forest, tmp_path / "fit")
    loaded = sw.load(tmp_path / "fit")
    assert (loaded.summary(TRAIN[::-1]).basis, loaded.summary(NEW).basis) == (
        "training data",
        "new data",
    )


def test_an_outside_classifier_is_judged_on_held_out_rows():
    fit = sw.ipcw_fit(FORMULA, TRAIN, HistGradientBoostingClassifier(max_iter=20), tau=5)
    in_sample = sw.assess("Surv(time, event) ~ p", TRAIN.assign(p=fit.predict()), tau=5)
    honest = fit.summary(NEW).harrell_c.estimate
    assert in_sample.harrell_c.estimate > honest + 0.1
    assert 0.6 < fit.harrell_c.estimate < honest + 0.03
    assert fit.summary(TRAIN).basis == fit.summary().basis != "training data"


def test_validation_data_are_weighted_like_the_training_data():
    train, held = (data.assign(w=np.where(data["event"] == 1, 5.0, 1.0)) for data in (TRAIN, NEW))
    options = {"tau": 5, "censoring": "~ 1"}
    for weights, validation in ((train["w"], held), ("w", NEW)):
        with pytest.raises(DataError, match="validation data have none"):
            sw.ipcw_knn(FORMULA, train, weights=weights, validation=validation, **options)
    fit = sw.ipcw_knn(FORMULA, train, weights="w", validation=held, **options)
    assert fit.summary(held).observed_expected.estimate == pytest.approx(1, abs=0.15)


def test_a_pooled_test_says_so(cohort):
    gappy = cohort.assign(sbp=cohort["sbp"].mask(cohort.index % 3 == 0))
    fit = sw.ipcw_glm(FORMULA, sw.impute(gappy, FORMULA, m=3), tau=5)
    assert "pooled over 3 imputations" in str(fit.hosmer_lemeshow)
    assert "Hosmer-Lemeshow (pooled)" in str(fit)
    assert "pooled" not in str(sw.cross_validate(fit, 2, repeats=2).hosmer_lemeshow)
