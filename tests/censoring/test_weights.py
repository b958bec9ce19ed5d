import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import survweight as sw
from survweight.errors import DataError, FitError, SettingError

NULL = "Surv(time, event) ~ 1"


def table(time, event, **others):
    return pd.DataFrame({"time": time, "event": event, **others})


def risk(data, tau, **options):
    return sw.ipcw_glm(NULL, data, tau=tau, **options).predict().iloc[0]


@pytest.mark.parametrize(
    ("time", "event", "tau", "weights", "expected"),
    [
        ([1, 2, 2, 3, 4], [1, 1, 0, 1, 1], 2.5, [1, 1, 0, 1.5, 1.5], 0.4),
        ([1, 2, 3, 5, 5, 5], [1, 0, 1, 0, 0, 0], 5, [1, 0, 1.25, 1.25, 1.25, 1.25], 0.375),
        ([1, 2, 4, 4], [1, 0, 1, 0], 4, [1, 0, 1.5, 1.5], 0.625),
        ([1, 2, 3, 4, 6, 7], [1, 0, 1, 0, 0, 0], 5, [1, 0, 1.25, 0, 1.875, 1.875], 0.375),
        ([1, 2, 6, 7], [1, 1, 1, 1], 5, [1, 1, 1, 1], 0.5),
        ([0, 0, 2, 6], [1, 0, 1, 0], 5, [1, 0, 1.5, 1.5], 0.625),
        ([1, 2, 65.1 - 60.1], [1, 0, 0], 5, [1, 0, 2], 1 / 3),
        ([0.1 + 0.2, 0.3, 1], [1, 0, 0], 1, [1, 0, 2], 1 / 3),
    ],
)
def test_by_hand(time, event, tau, weights, expected):
    data = table(time, event, half=0.5)
    assert_allclose(sw.ipc_weights(NULL, data, tau=tau), weights)
    assert risk(data, tau) == pytest.approx(expected)
    assert sw.assess("Surv(time, event) ~ half", data, tau=tau).brier.estimate == pytest.approx(
        0.25
    )


@pytest.mark.parametrize("function", [sw.ipc_weights, sw.ipcw_glm])
@pytest.mark.parametrize(
    ("time", "event", "tau", "error", "message"),
    [
        ([1, -2, 6], [1, 0, 0], 5, DataError, "time is -2 in row 1"),
        ([1, 2, 3], [1, 0, 0], 1825, FitError, "tau=1825 is past the longest follow-up (time = 3)"),
        (
            [7, 8, 9, 20],
            [1, 1, 0, 1],
            1.5,
            FitError,
            "no events by tau=1.5; the first is at time = 7",
        ),
        ([1, 2, 3, 6], [1, 2, 1, 0], 5, DataError, "cause=1"),
        ([1, 2, 3, 6], [1, 2, 1, 2], 5, DataError, "Surv(time, event == 2)"),
        ([1, 2, 3, 6], [1, 0, 1, 0], None, SettingError, "Give the horizon as tau="),
        *[
            ([1, 2, 3, 6], [1, 0, 1, 0], tau, SettingError, "tau must be a positive, finite number")
            for tau in (-1, 0, np.nan, np.inf, "5", True, [1, -5])
        ],
    ],
)
def test_refusals(function, time, event, tau, error, message):
    with pytest.raises(error, match=re.escape(message)):
        function(NULL, table(time, event), tau=tau)


def test_competing_events():
    data = table([1, 2, 3, 6], [1, 2, 1, 0])
    assert risk(data, 5, cause=1) == pytest.approx(0.5)
    assert risk(data.assign(event=data["event"] == 1), 5) == pytest.approx(0.625)
    words = data.assign(event=["relapse", "death", "relapse", "censored"])
    assert risk(words, 5, cause="relapse") == pytest.approx(0.5)
    with pytest.raises(DataError, match="'relapse' could be censoring or a competing event"):
        risk(words, 5, cause="death")
    assert risk(words, 5, cause=["relapse", "death"]).tolist() == pytest.approx([0.5, 0.25])
    with pytest.raises(DataError, match="Did you mean 'relapse'?"):
        risk(words, 5, cause="relaps")
    moved = words.replace("censored", "moved")
    with pytest.raises(DataError, match="none is clearly censoring"):
        risk(moved, 5, cause="relapse")
    fit = sw.ipcw_glm('Surv(time, event, censored = "moved") ~ 1', moved, tau=5, cause="death")
    assert fit.predict().iloc[0] == pytest.approx(0.25)
    with pytest.raises(DataError, match="none is clearly censoring"):
        risk(table([1, 2, 3, 6], [1, 2, 1, 2]), 5, cause=2)


def product_limit(time, status, weight, tau, start=-1):
    """Aalen-Johansen risk of cause 1 after `start`, and Greenwood's sum."""
    alive, incidence, greenwood = 1.0, 0.0, 0.0
    for t in np.unique(time[(time <= tau) & (time > start)]):
        at_risk, leaving = weight[time >= t].sum(), weight[(time == t) & (status > 0)].sum()
        incidence += alive * weight[(time == t) & (status == 1)].sum() / at_risk
        greenwood += leaving / (at_risk * (at_risk - leaving))
        alive *= 1 - leaving / at_risk
    return incidence, greenwood


def subjects(statuses):
    row = st.tuples(st.integers(0, 7), st.sampled_from(statuses), st.integers(1, 4))
    rows = st.lists(row, max_size=25).map(lambda rows: [(1, 1, 1), (6, 0, 2), *rows])
    return rows.map(lambda rows: pd.DataFrame(rows, columns=["time", "event", "s"]))


@given(subjects([0, 1, 2]))
def test_weights_sum_to_n_and_give_aalen_johansen(data):
    time, status, s = data.to_numpy().T
    w = sw.ipc_weights(NULL, data, tau=5, cause=1, weights="s") * s
    assert w.sum() == pytest.approx(s.sum())
    mean = w[(status == 1) & (time <= 5)].sum() / s.sum()
    assert mean == pytest.approx(product_limit(time, status, s, 5)[0])


@given(subjects([0, 1]))
def test_the_variance_is_greenwoods(data):
    time, status, _ = data.to_numpy().T
    expected, greenwood = product_limit(time, status, np.ones(len(data)), 5)
    fit = sw.ipcw_glm(NULL, data, tau=5)
    assert fit.se.iloc[0] * expected == pytest.approx(np.sqrt(greenwood))


@given(subjects([0, 1]), st.randoms(use_true_random=False), st.sampled_from([1 / 365.25, 7, 1e9]))
def test_order_units_and_the_time_after_tau_do_not_matter(data, random, unit):
    expected = sw.ipc_weights(NULL, data, tau=5)
    late = data["time"] > 5
    changed = data.assign(time=data["time"].mask(late, 1e12), event=data["event"].mask(late, 1))
    changed = changed.assign(time=changed["time"] * unit).sample(
        frac=1, random_state=random.randrange(99)
    )
    assert_allclose(sw.ipc_weights(NULL, changed, tau=5 * unit).sort_index(), expected)


@given(subjects([0, 1]))
def test_the_other_strategies(data):
    time, status, _ = data.to_numpy().T
    event, unknown = (status == 1) & (time <= 5), (status == 0) & (time < 5)
    assume(unknown.any())
    assert risk(data, 5, strategy="zero") == pytest.approx(event.mean())
    assert risk(data, 5, strategy="discard") == pytest.approx(event[~unknown].mean())
    split = sw.ipcw_glm(NULL, data, tau=5, strategy="split")
    later = [product_limit(time, status, np.ones(len(data)), 5, t)[0] for t in time[unknown]]
    assert_allclose(split.statsmodels.model.endog[unknown], later, atol=1e-12)
    assert split.predict().iloc[0] == pytest.approx(risk(data, 5))
    assert split.summary().observed_risk.estimate == pytest.approx(risk(data, 5))
