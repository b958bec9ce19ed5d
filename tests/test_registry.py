"""The simulated registry has the shape, the rates and the two kinds of cause that it claims."""

import numpy as np
import pytest

import survweight as sw
from survweight.datasets import simulate_registry
from survweight.errors import SettingError
from survweight.numerics.ranks import weighted_auc


def test_years_have_the_sizes_of_the_real_registry():
    years = [simulate_registry("angina", year) for year in (2007, 2008, 2009)]
    assert [data.shape for data in years] == [(18_993, 70), (22_023, 70), (20_289, 70)]
    assert years[1]["angina"].mean() == pytest.approx(0.0181, abs=1e-4)
    assert (years[1].iloc[:, 1:].nunique() == 2).sum() == 62
    assert not years[0].head(50).equals(years[1].head(50))


def test_endpoints_share_their_patients():
    stroke, shock = (simulate_registry(name, n=500, seed=2) for name in ("stroke", "shock"))
    assert stroke.iloc[:, 1:].equals(shock.iloc[:, 1:])
    assert shock.equals(simulate_registry("shock", n=500, seed=2))


def test_events_follow_the_true_risk():
    data = simulate_registry("angina", true_risk=True)
    top = data.nlargest(4000, "true_risk")
    assert top["angina"].mean() == pytest.approx(top["true_risk"].mean(), rel=0.15)


@pytest.mark.parametrize(("endpoint", "svm_wins"), [("dissection", True), ("shock", False)])
def test_the_cause_decides_which_model_wins(endpoint, svm_wins):
    train, test = simulate_registry(endpoint, n=8000), simulate_registry(endpoint, 2009, n=10_000)
    y, formula = test[endpoint].to_numpy(float), f"{endpoint} ~ ."
    svm = sw.op_svm(formula, train, cost=0.05, sigma=8).predict(test).to_numpy()
    # Least squares ranks much as logistic regression does, and rare findings cannot separate it.
    X, new = (np.column_stack([np.ones(len(d)), d.iloc[:, 1:]]) for d in (train, test))
    linear = new @ np.linalg.lstsq(X, train[endpoint].to_numpy(float), rcond=None)[0]
    w = np.ones(len(y))
    assert (weighted_auc(svm, y, w) > weighted_auc(linear, y, w)) == svm_wins


def test_bad_arguments_are_refused():
    with pytest.raises(SettingError, match="Did you mean 'stroke'"):
        simulate_registry("strok")
    with pytest.raises(SettingError, match="year must be"):
        simulate_registry(year=2010)
