"""Prediction from landmarks, on tables with several rows for each subject."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import survweight as sw
from survweight.model.fit import inside

VISITS = sw.datasets.load("pbcseq")
SIDE = "log(bili) + albumin + sex + landmark"
FORMULA = f"Surv(day, futime, status) ~ {SIDE}"
ASKED = {"id": "id", "landmarks": [0, 365, 730, 1461], "tau": 1000.5, "cause": 2}


def fit_to(visits=VISITS, formula=FORMULA, **changes):
    return sw.ipcw_glm(formula, visits, **ASKED | changes)


def stacked_by_hand(visits, landmarks):
    parts = [
        visits[(visits["day"] <= s) & (visits["futime"] > s)]
        .sort_values("day")
        .drop_duplicates("id", keep="last")
        .assign(landmark=s)
        for s in landmarks
    ]
    return pd.concat(parts).sort_values(["id", "landmark"]).reset_index(drop=True)


def as_intervals(visits):
    following = visits.groupby("id")["day"].shift(-1)
    return visits.assign(
        futime=following.fillna(visits["futime"]), status=visits["status"] * following.isna()
    )


def test_it_equals_a_model_stacked_by_hand_in_r():
    path = Path(__file__).parents[1] / "reference" / "follow_up.json"
    expected, fit = json.loads(path.read_text())["landmarks"], fit_to(censoring="~ 1")
    assert fit.nobs == expected["rows"]
    assert_allclose(fit.coef, expected["coef"], rtol=1e-8)
    assert_allclose(fit.predict()[7], expected["risks"], rtol=1e-8)


@pytest.mark.parametrize("terms", ["1", "log(bili) + albumin"])
def test_the_subject_is_the_cluster_and_the_landmark_a_stratum(terms):
    by_hand = sw.ipcw_glm(
        f"Surv(futime - landmark, status) ~ {SIDE}",
        stacked_by_hand(VISITS, ASKED["landmarks"]),
        tau=1000.5,
        cause=2,
        cluster="id",
        censoring=f"~ {terms} + strata(landmark)",
    )
    fit = fit_to(censoring=f"~ {terms}")
    assert_allclose(fit.vcov, by_hand.vcov, rtol=1e-7)
    pd.testing.assert_frame_equal(fit.to_frame(), by_hand.to_frame(), rtol=1e-7)


def test_layout_order_and_units_do_not_matter():
    expected = fit_to().predict()
    for visits in (as_intervals(VISITS), VISITS.sample(frac=1, random_state=0)):
        pd.testing.assert_series_equal(fit_to(visits).predict(), expected)
    days = VISITS.assign(**{c: pd.to_timedelta(VISITS[c], "D") for c in ("day", "futime")})
    timed = fit_to(
        days, landmarks=pd.to_timedelta(ASKED["landmarks"], "D"), tau=pd.Timedelta(days=1000.5)
    )
    assert_allclose(timed.predict(), expected)
    assert_allclose(timed.update().predict(), expected)
    years = fit_to(
        formula=FORMULA.replace("day, futime", "day / 365, futime / 365"),
        landmarks=np.array(ASKED["landmarks"]) * (1 / 365),
        tau=1000.5 / 365,
    )
    assert_allclose(years.predict(), expected, rtol=1e-6)


@given(st.integers(0, 2**16), st.sampled_from(ASKED["landmarks"]), st.booleans())
def test_nothing_measured_after_a_landmark_reaches_it(seed, landmark, intervals):
    rng, visits = np.random.default_rng(seed), VISITS[VISITS["id"] < 40]
    visits = as_intervals(visits) if intervals else visits
    later = visits["day"] > landmark
    changed = visits.assign(bili=visits["bili"].mask(later, rng.uniform(1, 20, len(visits))))
    changed["albumin"] = changed["albumin"].mask(later & (rng.random(len(visits)) < 0.5))
    before, after = (FIT.predict(table).loc[:, :landmark] for table in (visits, changed))
    pd.testing.assert_series_equal(before, after)


FIT = fit_to()


def test_no_subject_straddles_a_fold():
    # A subject's code is a predictor that gives their outcome away to any model that has met them.
    rng = np.random.default_rng(0)
    visits = VISITS.assign(code=rng.permutation(400)[VISITS["id"]])
    options = ASKED | {"landmarks": [0, 60, 120, 180, 240], "min_leaf": 1, "trees": 50}
    forest = sw.ipcw_forest("Surv(day, futime, status) ~ code", visits, **options)
    assert forest.summary(visits).auc.estimate < 0.62  # out of bag
    assert sw.cross_validate(forest, 5).auc.estimate < 0.62
    stacked = stacked_by_hand(visits, options.pop("landmarks"))
    options.pop("id")
    leaky = sw.ipcw_forest("Surv(futime - landmark, status) ~ code", stacked, **options)
    assert leaky.summary().auc.estimate > 0.95


def test_late_entry_with_age_as_the_time_scale():
    rng, n = np.random.default_rng(1), 40_000
    entry = rng.uniform(40, 70, n)
    onset = np.log(np.exp(0.1 * entry) + rng.exponential(size=n) * 0.1 / 1e-4) / 0.1  # Gompertz
    end = entry + rng.uniform(2, 15, n)
    data = pd.DataFrame({"entry": entry, "exit": np.minimum(onset, end), "dead": onset <= end})
    formula, ages = "Surv(entry, exit, dead) ~ factor(landmark)", np.array([50, 60, 70])
    fit = sw.ipcw_glm(formula, data.reset_index(), id="index", landmarks=ages, tau=5)
    truth = -np.expm1(-1e-3 * (np.exp(0.1 * (ages + 5)) - np.exp(0.1 * ages)))
    assert_allclose(fit.predict({"landmark": ages}), truth, atol=0.015)
    absent = ~((data["entry"].to_numpy()[:, None] <= ages) & (ages < data[["exit"]].values)).any(1)
    assert f"{absent.sum():,} at risk at no landmark" in str(fit)


def test_a_prediction_for_one_visit_or_for_a_table_of_them(tmp_path):
    stacked = stacked_by_hand(VISITS, ASKED["landmarks"])
    risks = FIT.predict(VISITS.drop(columns="status"))
    assert risks.index.equals(pd.MultiIndex.from_frame(stacked[["id", "landmark"]]))
    assert_allclose(FIT.predict(stacked), risks)
    sw.save(FIT, tmp_path / "fit")
    assert sw.load(tmp_path / "fit").predict(VISITS).equals(risks)
    with pytest.raises(sw.SurvweightError, match="Add a column 'landmark'"):
        FIT.predict({"bili": 1, "albumin": 3, "sex": "f"})


def test_weights_clusters_and_gaps_follow_the_visit():
    visits = VISITS.assign(centre=VISITS["id"] // 6, weight=1 + VISITS["id"] % 3)
    fit = fit_to(visits, FORMULA + " + chol", weights="weight", cluster="centre")
    stacked = stacked_by_hand(visits, ASKED["landmarks"]).dropna(subset="chol")
    follow_up = inside(fit).runs[0].sample.follow_up
    assert_allclose(follow_up.weights, stacked["weight"] / stacked["weight"].mean())
    assert follow_up.clusters.tolist() == pd.factorize(stacked["centre"])[0].tolist()
    assert fit.summary().counts.dropped.rows == FIT.nobs - len(stacked)


def changed(visits, row, **values):
    visits = visits.astype({"day": float, "status": float, "id": float})
    visits.loc[row, list(values)] = list(values.values())
    return visits


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"visits": changed(VISITS, 0, futime=300)}, "The rows of id = 1.0 overlap: row 0 runs"),
        ({"visits": changed(VISITS, 0, status=0)}, "id = 1.0 disagree: they end at 400"),
        ({"visits": changed(VISITS, 1, day=0)}, "two rows with day = 0"),
        ({"visits": changed(VISITS, 1, day=401)}, "day cannot be after futime"),
        ({"visits": changed(as_intervals(VISITS), 0, status=2)}, "has an event (status) at 192"),
        ({"visits": changed(VISITS, 1, day=np.nan)}, "day is missing in 1 row(s), such as row 1"),
        ({"visits": changed(VISITS, 1, status=np.nan)}, "status is missing in 1 row(s)"),
        ({"visits": changed(VISITS, 1, id=np.nan)}, "id is missing in 1 row(s)"),
        ({"visits": VISITS.assign(landmark=1)}, "landmarks= makes its own"),
        ({"visits": VISITS.assign(p=0.5), "censoring": "p"}, "there are landmarks"),
        ({"cluster": "stage"}, "has several values of stage"),
        ({"landmarks": [0, 6000]}, "Nobody is at risk at landmark 6000"),
        ({"landmarks": [0, 5000]}, "Nobody is followed for tau=1000.5 after landmark 5000"),
        ({"landmarks": [0, 0]}, "holds 0 twice"),
        ({"landmarks": ["1"]}, "landmarks must be finite numbers"),
        ({"landmarks": range(101)}, "from 1 to 100 values"),
        ({"landmarks": None}, "id='id' needs landmarks="),
        ({"id": None}, "landmarks= needs id="),
        ({"id": "patient"}, "no column 'patient'"),
        ({"id": None, "landmarks": None, "formula": FORMULA[:-11]}, "late entry or age as the"),
        ({"formula": "Surv(futime, status) ~ bili"}, "write Surv(0, time, event)"),
        ({"formula": FORMULA + " + I(futime - day)"}, "futime is part of the outcome"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(sw.SurvweightError, match=re.escape(message)):
        fit_to(**changes)
