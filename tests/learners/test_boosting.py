"""Boosting against LightGBM's own predictions, a general solver, and simulated truths."""

import pickle
import sys
from dataclasses import replace

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

import survweight as sw
from survweight.base.parallel import serial_blas
from survweight.base.terms import Term
from survweight.errors import FitError, SettingError
from survweight.learners.base import TrainingSet
from survweight.learners.boosting import Boost
from survweight.learners.boosting.growing import (
    BinnedRows,
    FoldBooster,
    mean_of_trees,
    read_trees,
    tree_texts,
)
from survweight.learners.boosting.start import StartRegression

FORMULA = "Surv(time, event) ~ age + sex + sbp + smoking"
COHORT = sw.datasets.simulate_cohort(1_500, seed=3)
TERMS = (
    *(Term(name, "numeric", j, (name,), variables=(name,)) for j, name in enumerate("abc")),
    Term("g", "factor", 3, ("g",), tuple(map(str, range(40))), ("g",)),
)


def simulate(rows, seed):
    """Return a training set and its true risks: a slope, a U, noise, and a 40-level factor."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=(rows, 3)), rng.integers(0, 40, rows)])
    truth = expit(-2.5 + X[:, 0] + 1.2 * np.abs(X[:, 1]) + 1.5 * (X[:, 3] % 3 == 0))
    return TrainingSet(X, (rng.random(rows) < truth) * 1.0, np.ones(rows), TERMS), truth


def error(model, rows, truth):
    return np.sqrt(np.mean((model.risk(rows.X) - truth) ** 2))


def test_the_arrays_predict_as_lightgbm_does():
    training, parts, expected = simulate(1_500, 0)[0], [], []
    X = training.X.round(1)
    for levels in (8, 40):  # so that the sets of levels differ in width
        dataset = lightgbm.Dataset(X[X[:, 3] < levels], training.y[X[:, 3] < levels])
        parameters = {"verbosity": -1, "num_threads": 1, "min_data_per_group": 10}
        booster = lightgbm.train(parameters, dataset.set_categorical_feature([3]), 4)
        parts.append(read_trees(tree_texts(booster)))
        expected.append(booster.predict)
    trees = mean_of_trees([*parts, None])
    assert (trees.subset >= 0).any()
    cuts = trees.threshold[(trees.column == 0) & (np.abs(trees.threshold) > 1e-30)]
    X[: 2 * len(cuts), 0] = np.r_[cuts, np.nextafter(cuts, -np.inf)]
    total = len(trees.roots) * trees.mean_risk(X)
    assert_allclose(total, (expected[0](X) + expected[1](X)) / 3, atol=1e-12)


def test_one_round_is_newtons_step_even_outside_0_and_1():
    X = np.repeat([[0.0], [1.0]], 50, axis=0)
    y, w = np.tile([-0.25, 0.0], 50) + X[:, 0] * np.tile([1.75, 0], 50), np.full(100, 2.0)
    rows = BinnedRows(X, np.array([], int), {"learning_rate": 0.5, "num_leaves": 2}, None)
    booster = FoldBooster(rows, y, np.array([w, w * (np.arange(100) % 2)]), np.zeros((2, 100)), 0)
    booster.grow(1)
    steps = 0.5 * 100 * (np.array([-0.125, 0.75]) - 0.5) / (100 / 4 + 10)
    assert_allclose(booster.added[0, [0, -1]], steps, rtol=1e-6)
    # The second sequence sees only outcomes of 0, and a split would gain it nothing.
    assert not booster.added[1].any()


def test_a_sequence_learns_nothing_from_the_rows_that_it_leaves_out():
    training, added = simulate(600, 0)[0], []
    used = np.arange(600) % 3 != np.arange(3)[:, None]
    for y in (training.y, np.where(used[0], training.y, 1 - training.y)):
        rows = BinnedRows(training.X, np.array([3]), {"num_leaves": 4}, None)
        booster = FoldBooster(rows, y, used, np.zeros((3, 600)), 0)
        booster.grow(1)
        added.append(booster.added)
    assert added[0][0].any()
    assert (added[0] == added[1]).all(axis=1).tolist() == [True, False, False]


def test_the_start_is_a_ridge_regression_whose_penalty_suits_the_signal():
    rng = np.random.default_rng(0)
    Z = np.column_stack([np.ones(2_000), rng.normal(size=(2_000, 30))])
    slopes = rng.normal(size=30)
    y = (rng.random(2_000) < expit(Z[:, 1:] @ (0.15 * slopes / slopes.std()))) * 1.0
    coef = StartRegression(Z, y, np.ones(2_000), np.zeros(30, int)).coefficients(y >= 0)
    best = LogisticRegression(C=0.15**2, tol=1e-8).fit(Z[:, 1:], y)  # the true prior
    assert_allclose(coef[1:], best.coef_[0], atol=0.01)


@pytest.mark.parametrize("augmented", [False, True])
def test_it_finds_what_the_regression_cannot(augmented):
    training, new = simulate(4_000, 0)[0], simulate(2_000, 1)
    if augmented:  # noise of mean 0 takes most outcomes outside [0, 1]
        noise = np.random.default_rng(0).normal(0, 0.3, 4_000)
        training = replace(training, y=training.y + noise)
    model = Boost().fit(training).model
    assert error(model, *new) < 0.1 < 0.16 < error(Boost(rounds=0).fit(training).model, *new)
    assert model.risk(new[0].X).mean() == pytest.approx(new[1].mean(), abs=0.02)
    importance = model.importance()
    assert importance["c"] < 0.2 * min(importance[name] for name in "abg")


def test_importances_add_up_to_the_deviance_explained():
    training = simulate(3_000, 0)[0]
    model = Boost(rounds=40).fit(training).model

    def deviance(risk):
        return -2 * np.mean(training.y * logit(risk) + np.log1p(-risk))

    explained = deviance(training.mean_risk) - deviance(model.risk(training.X))
    assert sum(model.importance().values()) == pytest.approx(explained, rel=0.1)


@pytest.mark.parametrize("rows", [800, 3_300])  # the folds share a booster, or have one each
def test_the_tuning_score_is_that_of_the_held_out_risks_or_the_validation_rows(rows):
    training, validation = simulate(rows, 0)[0], simulate(500, 1)[0]
    training = replace(training, w=np.arange(rows) % 3 * 1.0)
    trained = Boost().fit(training)
    path = trained.model.tuning
    brier = np.average((training.y - trained.held_out()) ** 2, weights=training.w)
    assert path.score[path.chosen] == path.score.min() == pytest.approx(brier)
    fixed = Boost(rounds=trained.model.rounds).fit(training).model
    assert_array_equal(fixed.risk(training.X), trained.model.risk(training.X))
    model = Boost().fit(replace(training, validation=validation)).model
    assert model.tuning.score.min() == pytest.approx(error(model, validation, validation.y) ** 2)


def test_few_events_limit_the_rounds_unless_there_are_validation_rows():
    def band(rows):
        X = np.random.default_rng(rows).random((rows, 4)) * [1, 0, 0, 0]
        return TrainingSet(X, 1.0 * (np.abs(X[:, 0] - 0.5) < 0.1), np.ones(rows), TERMS)

    training, boost = band(100), Boost(min_leaf=5)
    assert 2 * training.y.sum() - 5 < boost.fit(training).model.rounds <= 2 * training.y.sum()
    assert boost.fit(replace(training, validation=band(500))).model.rounds > 2 * training.y.sum()


def test_copies_of_a_subject_do_not_predict_each_other():
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(150), 10)
    X, y = simulate(150, 0)[0].X[subject], (rng.random(150) < 0.4)[subject] * 1.0
    copies = TrainingSet(X, y, np.ones(1_500), TERMS)
    grouped = Boost(rounds=60).fit(replace(copies, groups=subject)).held_out()
    assert np.corrcoef(grouped, y)[0, 1] < 0.2
    assert np.corrcoef(Boost(rounds=60).fit(copies).held_out(), y)[0, 1] > 0.6
    with pytest.raises(FitError, match="needs at least 2"):
        Boost().fit(replace(copies, groups=np.zeros(1_500, int)))


@settings(max_examples=10)
@given(st.integers(0, 1_000), st.sampled_from([-1, 1]), st.sampled_from([-1, 1]))
def test_monotone_holds_everywhere_even_against_the_data(seed, first, second):
    training = simulate(400, seed)[0]
    model = Boost(rounds=30, monotone={"a": first, "b": second}).fit(training).model
    for column, sign in enumerate([first, second]):
        X = np.repeat(training.X[:20], 50, axis=0)
        X[:, column] = np.tile(np.linspace(-6, 6, 50), 20)
        assert (sign * np.diff(model.risk(X).reshape(20, 50)) >= -1e-12).all()


@settings(max_examples=15)
@given(st.integers(4, 120), st.integers(0, 1_000), st.booleans())
def test_tiny_samples_and_wild_values_give_sane_risks(rows, seed, constant):
    X = simulate(rows, seed)[0].X * (not constant)
    y = np.r_[3.0, np.full(rows - 1, -1 / rows)]
    trained = Boost(rounds=20, min_leaf=2).fit(TrainingSet(X, y, np.ones(rows), TERMS))
    risks = np.r_[trained.held_out(), trained.model.risk(X * [1e50, -1e50, 1, 1])]
    assert ((risks > 1e-4) & (risks < 1 - 1e-4)).all()


def test_the_threads_do_not_matter_but_the_seed_does(monkeypatch, capfd):
    training, risks = simulate(3_000, 0)[0], []
    for threads, seed in [(1, 0), (3, 0), (3, 1)]:
        monkeypatch.setenv("SURVWEIGHT_THREADS", str(threads))
        with serial_blas():  # as on the fitting path
            model = Boost(rounds=20, seed=seed).fit(training).model
        risks.append(model.risk(training.X).tolist())
    assert risks[0] == risks[1] != risks[2]
    assert capfd.readouterr() == ("", "")


def test_a_saved_model_predicts_without_lightgbm(tmp_path, monkeypatch, capfd):
    fit = sw.ipcw_fit(FORMULA, COHORT, Boost(rounds=10, monotone={"age": 1, "sex": 1}), tau=5)
    assert capfd.readouterr() == ("", "")
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    sw.save(fit, tmp_path / "fit")
    for copy in (sw.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        assert copy.predict(COHORT).equals(fit.predict(COHORT))
        assert str(copy) == str(fit)
    assert "Risk could not fall with age" in fit.model.describe()[0]


@pytest.mark.parametrize(
    ("side", "options", "message"),
    [
        ("age", {"monotone": {"agee": 1}}, "'agee', which is not in the formula. Did you mean"),
        ("age", {"monotone": {"age": "up"}}, "direction of 1"),
        ("age", {"monotone": ["age"]}, "direction of 1"),
        ("smoking", {"monotone": {"smoking": 1}}, "smoking has 3 levels"),
        ("age + log(age)", {"monotone": {"age": 1}}, r"log\(age\) also reads age"),
        ("age + log(age)", {"monotone": {"age": 1, "log(age)": 0}}, "also reads age"),
        ("age", {"rate": 0}, "rate must be"),
        ("age", {"rate": 1.5}, "rate must be"),
        ("age", {"rounds": 5, "validation": COHORT}, "Leave out one"),
    ],
)
def test_refusals(side, options, message):
    with pytest.raises(SettingError, match=message):
        sw.ipcw_fit(f"Surv(time, event) ~ {side}", COHORT, Boost(), tau=5, **options)


def test_a_useless_factor_of_many_levels_does_not_crowd_out_the_rest():
    (training, _), (new, truth) = simulate(4_000, 0), simulate(2_000, 1)
    site = Term("site", "factor", 4, ("site",), tuple(map(str, range(150))))
    wider, new_wider = (
        replace(rows, X=np.c_[rows.X, np.arange(len(rows.X)) % 150], terms=(*TERMS, site))
        for rows in (training, new)
    )
    plain = error(Boost(rounds=60).fit(training).model, new, truth)
    assert error(Boost(rounds=60).fit(wider).model, new_wider, truth) < 1.15 * plain
