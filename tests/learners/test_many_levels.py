"""A many-level factor is held sparse, and gives the answers that dense columns give."""

import pickle
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import survweight as sw
from survweight.formula import matrix
from survweight.formula.design import Design
from survweight.model.fit import inside
from survweight.numerics.linalg import inverse_symmetric, solve_symmetric, weighted_gram
from survweight.numerics.sparse import sparse

pytestmark = pytest.mark.filterwarnings("ignore::survweight.SurvweightWarning")
FORMULA = "Surv(time, event) ~ age + year + site"


def registry(n=4_000, sites=110, seed=0, dependent=False):
    rng = np.random.default_rng(seed)
    site, age = rng.permutation(np.arange(n) % sites), rng.normal(size=n)
    event = rng.exponential(8 * np.exp(-0.5 * age + rng.normal(0, 0.3, sites)[site]))
    censoring = rng.exponential(12 * np.exp(dependent * rng.normal(0, 0.5, sites)[site]))
    columns = {"time": np.minimum(event, censoring), "event": 1 * (event <= censoring), "age": age}
    columns |= {"site": pd.Categorical(site), "year": rng.integers(2000, 2020, n)}
    columns |= {"sex": rng.choice(["F", "M"], n), "grade": rng.choice(["a", "b", "c"], n)}
    return pd.DataFrame(columns | {"family": rng.integers(0, n // 3, n), "v": rng.random(n) + 0.5})


@contextmanager
def sparse_above(levels):
    before, matrix.MANY_LEVELS = matrix.MANY_LEVELS, levels
    matrix.contrast_coder.cache_clear()
    try:
        yield
    finally:
        matrix.MANY_LEVELS = before
        matrix.contrast_coder.cache_clear()


def both(data, formula=FORMULA, **options):
    """Return the sparse fit and the dense one."""
    fits = []
    for levels, coding in ((20, "sparse"), (10**6, "contrasts")):
        with sparse_above(levels):
            fits.append(sw.ipcw_glm(formula, data, **{"tau": 5} | options))
            assert inside(fits[-1]).risk_model.design.coding == coding
            fits[-1].summary()
    return fits


@pytest.mark.parametrize(
    "right",
    ["site * sex + ns(age, 2)", "0 + site + offset(age)", "C(grade, Sum) * site + site:ns(age, 2)"],
)
def test_the_columns_are_those_of_patsy(right):
    fitted = inside(sw.ipcw_glm(f"event ~ {right}", registry(300, 25), ridge=5))
    with sparse_above(20):
        arguments = fitted.recipe.formula, fitted.runs[0].sample.frame
        ours, theirs = (Design.learn(*arguments, coding)[1] for coding in ("sparse", "contrasts"))
    assert_allclose(ours.toarray(), theirs, rtol=1e-15)


@pytest.mark.parametrize(
    "options",
    [
        {"censoring": "~ 1"},
        {"censoring": "~ age + strata(sex)", "augment": False, "cluster": "family"},
        {"censoring": "~ age + site", "augment": False},
        {"censoring": "~ site + strata(sex)", "cause": 1},
        {"weights": "v", "cluster": "family"},
        {"ridge": "auto"},
        {"firth": True},
    ],
)
def test_it_equals_the_dense_fit(options):
    data = registry(sites=30, dependent=True)
    if "cause" in options:
        data["event"] *= 1 + (data["v"] > 1.2)
    ours, dense = both(data, **options)
    assert ours.censoring == dense.censoring != ("~ 1" if "censoring" not in options else "")
    assert_allclose(ours.coef, dense.coef, rtol=1e-5, atol=1e-7)
    assert_allclose(ours.se, dense.se, rtol=3e-4)
    assert_allclose(*(fit.predict(data[:50], interval=True) for fit in (ours, dense)), rtol=1e-3)
    assert_allclose(*(fit.to_frame()[["estimate", "se"]] for fit in (ours, dense)), 1e-4, 1e-9)


def test_common_slopes_equal_the_dense_ones():
    data = registry(2_000, 25, dependent=True)
    ours, dense = both(data, tau=[2, 5], common_slopes=True, cluster="family")
    assert_allclose(ours.se, dense.se, rtol=3e-4)
    assert_allclose(ours.proportional_odds()["chisq"], dense.proportional_odds()["chisq"], 1e-3)


@pytest.mark.parametrize("lasso", [3, "auto"])
def test_the_lasso_equals_the_dense_one(lasso):
    ours, dense = both(registry(2_000, 25), f"{FORMULA} + grade", lasso=lasso, ridge=1)
    assert ours.coef["site[3]"] != 0
    assert_allclose(ours.coef, dense.coef, atol=1e-5)


@pytest.mark.parametrize("augment", [False, True])
def test_empty_separated_and_aliased_levels_are_named_as_in_a_dense_fit(augment):
    data = registry(1_500, 30).assign(region=lambda d: d.site.cat.codes < 9)
    data.loc[data.site.isin([3, 4, 7]), "event"] = 0
    data.loc[data.site == 7, "time"] = 1.0
    ours, dense = both(data, f"{FORMULA} + region", censoring="~ 1", augment=augment)
    assert ours.notes == dense.notes
    assert augment or "site = 3" in " ".join(ours.notes)
    assert_allclose(ours.se, dense.se, rtol=1e-3)
    assert_allclose(*(fit.predict(interval=True) for fit in (ours, dense)), atol=1e-4)


def test_statsmodels_is_built_when_asked_for_and_the_fit_can_be_stored(tmp_path):
    data = registry()
    fit = sw.ipcw_glm(FORMULA, data, tau=5)
    assert inside(fit).risk_model.design.coding == "sparse"
    results = pickle.loads(pickle.dumps(fit)).statsmodels
    assert fit.statsmodels is fit.statsmodels
    assert_allclose(results.bse, fit.se)
    assert_allclose(results.model.fit(tol=1e-12).params, fit.coef, atol=1e-7)
    sw.save(fit, tmp_path / "fit")
    assert_allclose(sw.load(tmp_path / "fit").predict(data), fit.predict())
    assert fit.predict(data[:2].assign(age=np.nan)).isna().all()
    pooled = sw.ipcw_glm(FORMULA, [data, data], tau=5)
    assert_allclose(pooled.se, fit.se, rtol=1e-6)


@pytest.mark.parametrize("right", ["age + site", "age * site"])
def test_censoring_by_site_is_found_and_not_invented(right):
    def model(dependent):
        data = registry(dependent=dependent)
        return sw.ipcw_glm(f"Surv(time, event) ~ {right}", data, tau=5, ridge=5).censoring

    assert (model(False), "site" in model(True)) == ("~ 1", True)


@pytest.mark.parametrize("fit", [sw.ipcw_glm, sw.ipcw_tree])
def test_memory_is_not_rows_times_levels(fit):
    rows, sites = 50_000, 500
    fit(FORMULA, registry(dependent=True), tau=5).summary()
    data = registry(rows, sites, dependent=True)
    tracemalloc.start()
    fit(FORMULA, data, tau=5, cluster="family").predict(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.85 * 8 * rows * sites


@given(seed=st.integers(0, 1_000), factors=st.integers(1, 2), columns=st.integers(1, 3))
@settings(max_examples=10)
def test_large_systems_are_solved_whatever_their_pattern(seed, factors, columns):
    rng = np.random.default_rng(seed)
    dummies = [np.eye(140)[rng.permutation(900) % 140, 1:] for _ in range(factors)]
    X = np.hstack([np.ones((900, 1)), *dummies, 1e4 * rng.normal(size=(900, 3))])
    X, w = X[:, rng.permutation(X.shape[1])], rng.random(900) + 0.1
    gram, truth = weighted_gram(sparse(X), w), rng.normal(size=(X.shape[1], columns)).squeeze()
    assert_allclose(gram, X.T * w @ X, atol=1e-6)
    assert_allclose(solve_symmetric(gram, gram @ truth), truth, atol=1e-6)
    assert_allclose(inverse_symmetric(gram) @ (gram @ truth), truth, atol=1e-6)
