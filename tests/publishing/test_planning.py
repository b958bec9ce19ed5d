import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtri

import survweight as sw


def test_rileys_example():
    size = sw.sample_size(parameters=24, risk=0.174, r2=0.288)
    assert (size.n, size.to_frame()["n"].tolist()) == (662, [623, 662, 221])


def test_an_auc_gives_the_r2_of_a_simulation():
    rng = np.random.default_rng(0)
    y = rng.random(200_000) < 0.2
    p = sw.ipcw_glm("y ~ x", {"y": y, "x": rng.normal(y * 2**0.5 * ndtri(0.8))}).predict()
    gain = np.log(np.where(y, p / y.mean(), (1 - p) / (1 - y.mean()))).mean()
    assert sw.sample_size(9, risk=0.2, auc=0.8).r2 == pytest.approx(1 - np.exp(-2 * gain), 0.02)


def test_censoring_inflates_as_it_does_a_fitted_variance():
    rng, n = np.random.default_rng(0), 100_000
    event, lost = rng.exponential(1 / 0.1, n), rng.exponential(1 / 0.3, n)
    data = {
        "t": np.minimum(event, lost),
        "d": event < lost,
        "y": event < 3,
        "x": rng.normal(size=n),
    }
    censored = sw.ipcw_glm("Surv(t, d) ~ x", data, tau=3, censoring="~ 1")
    ratios = (censored.se / sw.ipcw_glm("y ~ x", data).se) ** 2
    size = sw.sample_size(10, rate=0.1, tau=3, follow_up=2.5, r2=0.1)
    plain = sw.sample_size(10, risk=size.risk, r2=0.1)
    found = (size.to_frame() / plain.to_frame())["n"]
    np.testing.assert_allclose(found, ratios[["x", "x", "Intercept"]], 0.03)
    assert size.events / size.n == pytest.approx(np.mean(data["d"] & data["y"]), 0.02)
    assert sw.sample_size(10, rate=0.1, risk=size.risk, follow_up=2.5, r2=0.1).n == size.n
    unknown = np.mean(lost < np.minimum(event, 3))
    assert sw.sample_size(10, rate=0.1, tau=3, censored=unknown, r2=0.1).n == pytest.approx(
        size.n, 0.02
    )


def test_censoring_after_the_horizon_costs_nothing():
    # All are followed for 6 years or until an event, which is 5.33 on average.
    plan = {"rate": 0.04, "tau": 5, "auc": 0.75}
    assert "48% are censored before" in " ".join(
        str(sw.sample_size(12, follow_up=5.33, **plan)).split()
    )
    binary = sw.sample_size(12, risk=1 - np.exp(-0.2), auc=0.75)
    assert sw.sample_size(12, censored=0, **plan).n == binary.n


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"risk": 0.1}, "one of r2= and auc="),
        ({"risk": 0.1, "r2": 0.6}, "below 0.478"),
        ({"risk": 10, "r2": 0.1}, "risk must be"),
        ({"rate": 0.1, "follow_up": 2, "r2": 0.1}, "both rate= and tau="),
        ({"rate": 0.1, "tau": 2, "follow_up": 20, "r2": 0.1}, "same unit"),
        ({"rate": 0.1, "tau": 2, "risk": 0.5, "r2": 0.1}, "only two"),
        ({"rate": 0.1, "tau": 2, "follow_up": 1, "censored": 0.1, "r2": 0.1}, "one of censored="),
        ({"risk": 0.1, "censored": 30, "r2": 0.1}, "censored must be"),
    ],
)
def test_bad_plans(arguments, message):
    with pytest.raises(sw.SurvweightError, match=message):
        sw.sample_size(10, **arguments)


def test_table_one_matches_pandas(mgus2):
    mgus2.attrs = {}
    formula = "Surv(time, status) ~ ns(age, 3) + log(creat)"
    table = sw.table_one(formula, mgus2, by="sex", tau=120).to_frame()
    women, cells = mgus2[mgus2["sex"] == "F"], table["sex = F"]
    assert cells["age", "median"] == "{:g} ({:g} to {:g})".format(
        *women["age"].quantile([0.5, 0.25, 0.75])
    )
    assert cells["creat", "missing"] == str(women["creat"].isna().sum())
    died = women["status"] == 2
    assert cells["Outcome", "cause 2"] == f"{died.sum()} ({died.mean():.1%})"
    lost = (women["status"] == 0) & (women["time"] < 120)
    assert cells["By tau = 120", "censored before"] == f"{lost.sum()} ({lost.mean():.1%})"


def test_weights_change_shares_and_not_counts():
    data = pd.DataFrame({"x": ["a", "b"] * 10, "w": [1, 3] * 10})
    assert sw.table_one("~ x", data, weights="w").to_frame()["All"]["x", "b"] == "10 (75.0%)"


def test_one_patient_cannot_be_read_from_the_table(cohort):
    data = cohort[:200].assign(site="large", disease="common")
    data.loc[0, ["site", "age"]] = "tiny", 987.0
    data.loc[1, "disease"] = "Fabry"
    formula = "Surv(time, event) ~ age + disease"
    text = str(sw.table_one(formula, data, by="site"))
    assert not any(secret in text for secret in ("987", "Fabry", "tiny", "198"))
    assert "1 row(s) in groups of under 5 are left out" in " ".join(text.split())
    assert "987" in str(sw.table_one(formula, data, by="site", min_count=1))


@settings(max_examples=25)
@given(st.lists(st.integers(0, 12), min_size=6, max_size=6))
def test_no_total_gives_away_a_hidden_count(counts):
    pairs = [(level, group) for level in "abc" for group in "xy"]
    data = pd.DataFrame(np.repeat(pairs, np.add(counts, [5, 5, 0, 0, 0, 0]), 0), columns=["v", "g"])
    cells = sw.table_one("~ v", data, by="g").to_frame().xs("v")
    hidden = cells == "*"
    assert not cells.stack().str.match(r"[1-4] ").any()
    assert 1 not in {*hidden.sum(axis=0), *hidden.sum(axis=1)}
