"""The learners on outcomes that are not labels: augmented ones, and fractions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit

import survweight as sw
from survweight.base.terms import Term
from survweight.errors import FitError
from survweight.learners.base import TrainingSet
from survweight.learners.outcomes import risk_bounds
from survweight.learners.recalibration import Recalibration
from survweight.numerics.logistic import outcome_worth

TERMS = (
    Term("a", "numeric", 0, ("a",)),
    Term("b", "numeric", 1, ("b",)),
    Term("g", "factor", 2, ("g",), tuple("uvwxyz")),
)
LEARNERS = {
    "tree": sw.Tree(),
    "information tree": sw.Tree(criterion="information"),
    "unpruned tree": sw.Tree(prune=False),
    "forest": sw.Forest(trees=60),
    "information forest": sw.Forest(trees=60, criterion="information"),
    "knn": sw.KNN(),
    "euclidean knn": sw.KNN(metric="euclidean"),
    "plain knn": sw.KNN(calibrate=False),
    "mars": sw.MARS(),
}


def augmented(rows, seed, bound):
    """Labels seen with chance 1 / `bound`, weighted up about a wrong guess; and the true risks."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=(rows, 2)), rng.integers(6, size=rows)])
    truth, guess = expit(1.2 * X[:, 0] + 0.5 * (X[:, 2] == 1) - 2), 0.3
    label, seen = rng.random(rows) < truth, rng.random(rows) < 1 / bound
    return TrainingSet(X, guess + seen * bound * (label - guess), np.ones(rows), TERMS), truth


@pytest.mark.parametrize("name", LEARNERS)
def test_an_augmented_outcome_gives_the_true_risk(name):
    training, (new, truth) = augmented(5_000, 0, 2)[0], augmented(2_000, 1, 2)
    risk = LEARNERS[name].fit(training).model.risk(new.X)
    assert risk.mean() == pytest.approx(truth.mean(), abs=0.025)  # clipping y would add 0.1
    assert np.sqrt(np.mean((risk - truth) ** 2)) < (0.09 if "tree" in name else 0.06)


@pytest.mark.parametrize("name", LEARNERS)
@settings(max_examples=6)
@given(seed=st.integers(0, 999), bound=st.sampled_from([2, 10, 50]))
def test_risks_stay_strictly_inside_the_unit_interval(name, seed, bound):
    training = augmented(400, seed, bound)[0]
    y = np.select([training.X[:, 2] == 0, training.X[:, 2] == 1], [-1, 2], training.y)
    trained = LEARNERS[name].fit(replace(training, y=y - y.mean() + 0.3))
    risks = [trained.model.risk(training.X), trained.model.risk(training.X * [1e4, -1e4, 1])]
    risks = np.concatenate([*risks, trained.held_out()] if trained.held_out else risks)
    assert 0 < risks.min() <= risks.max() < 1
    assert trained.converged


@pytest.mark.parametrize("name", ["tree", "forest", "knn", "mars"])
def test_an_overall_risk_below_zero_is_refused(name):
    training = augmented(200, 0, 2)[0]
    with pytest.raises(FitError, match=r"overall risk is estimated as -0\.01"):
        LEARNERS[name].fit(replace(training, y=training.y - training.y.mean() - 0.01))


def test_bounds_by_hand():
    assert risk_bounds(45.0, 0.1) == pytest.approx((0.5 / 50, 1 - 0.5 / (45 + 5 / 9)))


def test_recalibration_keeps_the_mean_of_an_augmented_outcome():
    training, truth = augmented(20_000, 0, 5)
    y, w, score = training.y, training.w, logit(truth) / 2
    risk = Recalibration.learn(score, y, w * outcome_worth(y, w)).risk(score)
    assert risk.mean() == pytest.approx(y.mean(), abs=1e-4)
    assert np.abs(risk - truth).mean() < 0.02
    assert Recalibration.learn(score, y - 1, w).risk(score).min() > 0


@pytest.mark.parametrize("parents", [None, {"a": ["g", "b"]}, {"g": ["a"]}])
def test_the_network_reads_a_fraction_as_an_event_and_a_non_event(parents):
    training, truth = augmented(500, 0, 2)
    X, w = training.X, np.linspace(0.5, 1.5, 500)
    split = TrainingSet(
        np.vstack([X, X]), np.repeat([1.0, 0], 500), np.r_[w * truth, w * (1 - truth)], TERMS
    )
    gaussian = {"a": "gaussian", "b": "gaussian"}
    network = sw.BayesNet(parents=parents, distributions=gaussian, smoothing=0, calibrate=False)
    np.testing.assert_allclose(
        network.fit(replace(training, y=truth, w=w)).model.risk(X),
        network.fit(split).model.risk(X),
        atol=1e-6,
    )


def test_the_default_network_is_calibrated_on_fractions():
    training, truth = augmented(5_000, 0, 1)
    y = np.where(training.X[:, 1] > 0, truth, np.round(training.y))
    risk = sw.BayesNet().fit(replace(training, y=y)).model.risk(training.X)
    assert risk.mean() == pytest.approx(y.mean(), abs=0.003)
    assert np.sqrt(np.mean((risk - truth) ** 2)) < 0.025


@pytest.mark.parametrize(
    "learner", [sw.Tree(), sw.Forest(trees=60), sw.KNN(), sw.MARS(), sw.BayesNet()]
)
def test_every_year_of_entry_gets_its_risk_though_the_last_cannot_reach_tau(learner):
    rng = np.random.default_rng(0)
    x, entry = rng.normal(size=5_000), rng.uniform(0, 10, 5_000)
    hazard = 0.06 * np.exp(0.6 * x)
    onset, end = rng.exponential(1 / hazard), np.minimum(11 - entry, rng.exponential(40, 5_000))
    columns = {"time": np.minimum(onset, end), "event": onset <= end, "year": entry.astype(int)}
    data = pd.DataFrame(columns | {"x": x})
    risk = sw.ipcw_fit("Surv(time, event) ~ x + C(year)", data, learner, tau=5).predict(data)
    error = risk + np.expm1(-5 * hazard)
    assert np.sqrt(np.mean(error**2)) < 0.07
    assert error.groupby(data["year"]).mean().abs().max() < 0.08
