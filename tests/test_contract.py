"""What every learner must do. A new learner needs one line in LEARNERS."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import survweight as sw
from survweight.learners.base import TrainingSet
from survweight.model.fit import inside

LEARNERS = {
    "glm": sw.GLM(),
    "gam": sw.GAM(),
    "tree": sw.Tree(),
    "forest": sw.Forest(trees=40),
    "boost": sw.Boost(),
    "bayesnet": sw.BayesNet(),
    "knn": sw.KNN(),
    "mars": sw.MARS(),
    "svm": sw.SVM(),
    "oc_svm": sw.OCSVM(),
    "op_svm": sw.OPSVM(),
    "sklearn": LogisticRegression(max_iter=1_000),
}
DATA = sw.datasets.simulate_cohort(900, seed=11).set_axis([f"p{j // 2}" for j in range(900)])
NEW = sw.datasets.simulate_cohort(200, seed=12)


@pytest.fixture(params=LEARNERS)
def fit(request):
    side = ("s(age)" if request.param == "gam" else "age") + " + sbp + smoking"

    def fit(data=DATA, outcome="Surv(time, event)", side=side, tau=6, **options):
        return sw.ipcw_fit(f"{outcome} ~ {side}", data, LEARNERS[request.param], tau=tau, **options)

    return fit


def assert_risks(values):
    assert ((values >= 0) & (values <= 1)).all()


@pytest.mark.parametrize("strategy", ["ipcw", "zero", "discard", "split"])
def test_every_strategy_gives_risks_and_a_summary(fit, strategy):
    before = DATA.copy()
    model = fit(strategy=strategy)
    pd.testing.assert_frame_equal(DATA, before)
    assert_risks(model.predict(NEW))
    assert model.predict().index.equals(DATA.index)
    assert 0 < model.harrell_c.estimate < 1
    for name in ("Hosmer-Lemeshow", "K-calibration", "Harrell's C"):
        assert name in str(model)


@pytest.mark.parametrize("augment", [False, True])
def test_the_mean_risk_is_the_observed_one(fit, augment):
    # Discarding or zeroing the censored would be off by about half and a quarter.
    data = sw.datasets.simulate_cohort(2_500, seed=14)
    model = fit(data, augment=augment)
    observed = model.summary().observed_risk.estimate
    assert model.predict().mean() == pytest.approx(observed, rel=0.07)


def test_risks_never_fall_and_causes_sum_to_at_most_one(fit):
    competing = sw.datasets.simulate_cohort(900, seed=11, competing=True)
    model = fit(competing, tau=[4, 6], cause=[1, 2])
    risks = model.predict(NEW)
    assert (risks.xs(6, axis=1, level="tau") >= risks.xs(4, axis=1, level="tau")).all(axis=None)
    assert (risks.xs(6, axis=1, level="tau").sum(axis=1) <= 1 + 1e-12).all()
    assert_allclose(model.at(4, cause=2).predict(NEW), risks[2, 4])
    assert model.summary().at(6, cause=1).counts.competing > 0


def test_landmarks(fit):
    visits = sw.datasets.load("pbcseq").assign(sbp=lambda d: np.log(d["bili"]))
    options = {"id": "id", "landmarks": [0, 730], "tau": 1_500}
    model = fit(visits.assign(smoking=visits["sex"]), "Surv(day, futime, status == 2)", **options)
    assert model.predict().index.names == ["id", "landmark"]
    assert model.summary().auc.estimate > 0.7


def test_binary_outcome_and_competing_events(fit):
    assert_risks(fit(outcome="event", tau=None).predict(NEW))
    competing = sw.datasets.simulate_cohort(900, seed=11, competing=True)
    assert fit(competing, cause=2).summary().counts.competing > 0


def test_validation_data_is_used_or_refused(fit):
    model, held = fit(), sw.datasets.simulate_cohort(2_000, seed=13)
    if inside(model).recipe.learner.takes_validation:
        tuned = fit(validation=held)
        assert not tuned.tuning.equals(model.tuning)
        assert model.update(validation=held).predict(NEW).equals(tuned.predict(NEW))
    else:
        for call in (fit, model.update):
            with pytest.raises(sw.SurvweightError, match="does not tune on validation="):
                call(validation=held)


def test_a_tree_is_pruned_by_concordance_on_validation_data():
    held = sw.datasets.simulate_cohort(2_000, seed=13)
    formula = "Surv(time, event) ~ age + sbp"
    tree = sw.ipcw_tree(formula, DATA, tau=6, prune_by="concordance", validation=held)
    score = tree.tuning.query("chosen")["score"].item()
    assert score == pytest.approx(tree.summary(held).harrell_c.estimate, abs=0.01)


def test_one_prediction_for_each_row(fit):
    model = fit()
    new = NEW.assign(sbp=NEW["sbp"].mask(NEW.index == 3))
    new.loc[5, ["age", "sbp"]] = [500, -1e6]
    with pytest.warns(sw.SurvweightWarning, match="unit"):
        risk = model.predict(new)
    assert np.flatnonzero(risk.isna()).tolist() == [3]
    assert_risks(risk.dropna())
    assert_allclose(model.predict(new[7:8]), risk[7:8], rtol=1e-4)
    assert model.predict(new[:0]).empty


def test_results_do_not_depend_on_the_run_or_the_threads(fit, monkeypatch):
    expected = fit().predict(NEW)
    monkeypatch.setenv("SURVWEIGHT_THREADS", "1")
    assert fit().predict(NEW).equals(expected)


def test_weights_matter_but_not_their_scale(fit):
    plain = fit(censoring="~ 1").predict(NEW)
    heavy = 1 + 4 * ((DATA["event"] == 1) & (DATA["time"] <= 6)).to_numpy()
    moved = fit(weights=heavy, censoring="~ 1").predict(NEW)
    assert moved.mean() > 2 * plain.mean()
    assert_allclose(fit(weights=10 * heavy, censoring="~ 1").predict(NEW), moved, rtol=1e-3)


def test_outcomes_of_rows_without_weight_do_not_matter(fit):
    fitted = inside(fit())
    run, learner = fitted.runs[0], fitted.recipe.learner
    design, response = run.risk_model.design, run.working.response(fitted.question.targets[0])
    training = TrainingSet(design.matrix(run.sample.frame)[0], response.y, response.w, design.terms)
    flipped = replace(training, y=np.where(response.w > 0, response.y, 1.0))
    first, second = (learner.fit(rows).model.risk(training.X) for rows in (training, flipped))
    assert_allclose(first, second, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::survweight.SurvweightWarning")
def test_awkward_data(fit):
    small = DATA[:300].assign(constant=1.0, ward="A")
    assert_risks(fit(small, side="age + constant + ward").predict())
    assert_risks(fit(small, side="smoking").predict())
    rare = DATA[:200].assign(event=(np.arange(200) % 70 == 0).astype(int))
    model = fit(rare, outcome="event", tau=None)
    assert_risks(model.predict(NEW))
    assert str(model)


def test_pickling_and_saving(fit, tmp_path):
    model = fit()
    sw.save(model, tmp_path / "fit", patient_data=True)
    for copy in (pickle.loads(pickle.dumps(model)), sw.load(tmp_path / "fit")):
        assert copy.predict(NEW).equals(model.predict(NEW))
        assert str(copy) == str(model)
        assert copy.summary(NEW).to_frame().equals(model.summary(NEW).to_frame())
        assert_allclose(copy.update(data=DATA).predict(NEW), model.predict(NEW))


@pytest.mark.filterwarnings("ignore::survweight.SurvweightWarning")
def test_resampling_finds_nothing_in_noise(fit):
    rng = np.random.default_rng(3)
    noise = pd.DataFrame({"age": rng.normal(size=1_200), "sbp": rng.normal(size=1_200)})
    noise["smoking"] = rng.choice(list("abc"), 1_200)
    noise["time"], noise["event"] = rng.exponential(6, 1_200), rng.random(1_200) < 0.5
    corrected = sw.validate(fit(noise), 10).table.loc["harrell_c", "corrected"]
    assert corrected == pytest.approx(0.5, abs=0.05)
