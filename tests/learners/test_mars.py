"""MARS against a brute-force search, the GLM and known truths."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

import survweight as sw
from survweight.base.terms import Term
from survweight.errors import SettingError
from survweight.learners.mars.backward import TermSubset, prune
from survweight.learners.mars.basis import Piece, evaluate
from survweight.learners.mars.complexity import Complexity
from survweight.learners.mars.forward import ForwardPass
from survweight.learners.mars.grid import KnotGrid

TERMS = (
    *(Term(name, "numeric", j, (name,)) for j, name in enumerate(["x", "tied", "flag"])),
    Term("g", "factor", 3, ("g",), ("a", "b", "c")),
)
quick = settings(derandomize=True, deadline=None, max_examples=10)


def mixed_rows(seed, n=600):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=n), *(rng.integers(0, top, n) for top in (7, 2, 3))])
    eta = np.abs(X[:, 0]) * (1 + X[:, 2]) - 0.4 * X[:, 1] + (X[:, 3] == 1) - 0.5
    return X, (rng.random(n) < expit(eta)).astype(float), rng.uniform(0.5, 1.5, n)


def simulated(log_odds, n=10_000, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 4)), columns=list("abcd"))
    data["risk"] = expit(log_odds(data))
    return data.assign(y=(rng.random(n) < data["risk"]).astype(int))


def error(fit, data):
    return np.sqrt(np.mean((fit.predict(data) - data["risk"]) ** 2))


def candidates(grid, X):
    shapes = np.where(grid.is_level, "level", "above")
    pieces = map(Piece, grid.column, shapes, grid.knot)
    return np.column_stack([evaluate((piece,), X) for piece in pieces])


@quick
@given(st.integers(0, 10_000))
def test_running_sums_equal_direct_products(seed):
    X, y, w = mixed_rows(seed)
    grid = KnotGrid.learn(X, TERMS)
    parent = np.maximum(X[:, 0], 0)
    H, columns = candidates(grid, X), np.column_stack([y, w])
    for width in (1, 2):
        expected = H.T * parent @ columns[:, :width]
        assert_allclose(grid.products(parent, columns, width), expected, atol=1e-9)
    u, inside = w * parent**2, H.T * parent > 0
    expected = [u @ H, u @ H**2, inside @ y, inside @ w]
    assert_allclose(grid.moments(parent, w, columns), expected, atol=1e-9)


@quick
@given(st.integers(0, 10_000), st.booleans())
def test_each_forward_step_is_the_best_by_least_squares(seed, hold_weights):
    X, y, w = mixed_rows(seed)
    grid = KnotGrid.learn(X, TERMS)
    forward = ForwardPass(X, y, w, grid, Complexity(2.0, np.full(4, 4), 600), degree=2)
    H = candidates(grid, X)
    for _ in range(3):
        if hold_weights:  # so that every sum comes from updating
            forward.moved = -np.inf
        root = np.sqrt(forward.variance)
        basis, response = forward.basis * root[:, None], forward.residual / root

        def profit(columns, charge, basis=basis, response=response, root=root):
            matrix = np.column_stack([basis, columns * root[:, None]])
            coef, _, rank, _ = np.linalg.lstsq(matrix, response, rcond=1e-9)
            added = rank - basis.shape[1]
            return np.sum((matrix @ coef) ** 2) - 2 * (added + charge) if added else -np.inf

        best = max(
            profit(H[:, [grid.line[j], j]] * branch.values[:, None], branch.cost[j] - 1)
            for branch in forward.branches
            for j in np.flatnonzero(branch.allowed)
        )
        steps = (forward._best(branch, pairs=True) for branch in forward.branches)
        found, products = max(steps, key=lambda step: step[0])
        assert found == pytest.approx(best, abs=1e-6)
        columns = np.column_stack([evaluate(product, X) for product in products])
        charge = forward.complexity.df(products) - len(products)
        assert profit(columns, charge) == pytest.approx(best, abs=1e-6)
        forward._add(products)


def test_pruning_finds_the_best_of_all_subsets():
    X, y, w = mixed_rows(3)
    pieces = [Piece(0, "above", 0), Piece(0, "below", 0), Piece(0, "above", 1)]
    pieces += [Piece(1, "line", 3), Piece(1, "above", 4), Piece(3, "level", 2)]
    complexity = Complexity(2.0, np.full(4, 4), 600)

    def fitted(chosen):
        products = [(), *((piece,) for piece in chosen)]
        basis = np.column_stack([evaluate(product, X) for product in products])
        return TermSubset.fit(products, basis, y, w, None)

    subsets = [fitted(some) for k in range(7) for some in itertools.combinations(pieces, k)]
    best = min(subsets, key=lambda subset: complexity.gcv(subset.deviance, subset.products))
    assert 1 < len(best.products) < 7
    assert prune(fitted(pieces), y, w, complexity).products == best.products


def test_the_printed_terms_refitted_as_a_glm_give_the_same_risks():
    cohort = sw.datasets.simulate_cohort(20_000, seed=2)
    fit = sw.ipcw_mars("Surv(time, event) ~ . - true_risk", cohort, tau=5, censoring="~ 1")
    table = fit.model.table().to_frame()
    names = {name: cohort[name].to_numpy() for name in cohort} | {"h": lambda u: np.maximum(u, 0)}
    for factor in ("sex", "smoking"):
        levels = cohort[factor].cat.categories
        names |= {level: level for level in levels}
        names[factor] = {level: (cohort[factor] == level).to_numpy(float) for level in levels}
    columns = {f"t{j}": eval(label, names) for j, label in enumerate(table.index[1:])}
    glm = sw.ipcw_glm(
        "Surv(time, event) ~ .", cohort[["time", "event"]].assign(**columns), tau=5, censoring="~ 1"
    )
    assert_allclose(table["coef"], glm.coef, rtol=1e-6)
    assert_allclose(fit.predict(), glm.predict(), atol=1e-9)
    assert "h(sbp - " in repr(fit)


def test_it_finds_a_knot_without_bias_and_mostly_leaves_out_noise():
    knots, shares, errors = [], [], []
    for seed in range(8):
        data = simulated(lambda d: 1.5 * np.maximum(d["a"] - 0.5, 0) - 2, seed=seed)
        fit = sw.ipcw_mars("y ~ a + b + c + d", data)
        knots.append(fit.model.products[1][0].knot)
        shares.append(fit.importance()["a"])
        errors.append(error(fit, data))
    assert np.mean(knots) == pytest.approx(0.5, abs=0.08)
    assert np.mean(shares) > 0.98
    assert np.median(errors) < 0.012
    assert fit.importance().sum() == pytest.approx(1)


def test_a_rare_outcome_that_is_additive_in_log_odds_needs_no_products():
    data = simulated(lambda d: d["a"] + 0.7 * d["b"] - 3.7, n=30_000)
    fit = sw.ipcw_mars("y ~ a + b", data)
    assert max(map(len, fit.model.products)) == 1
    assert error(fit, data) < 0.005


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_predictors_that_matter_only_together(seed):
    data = simulated(lambda d: d["c"] * d["d"] - 1, seed=seed)
    fit = sw.ipcw_mars("y ~ a + b + c + d", data)
    assert error(fit, data) < 0.03
    assert max(map(len, fit.update(degree=1).model.products)) == 1
    assert len(fit.update(max_terms=2).model.products) <= 2


def test_three_way_products_need_degree_three():
    data = simulated(lambda d: 3 * np.maximum(d[["a", "b", "c"]], 0).prod(axis=1) - 2)
    fit = sw.ipcw_mars("y ~ a + b + c + d", data)
    assert error(fit.update(degree=3), data) < error(fit, data) / 2


def test_a_large_factor_of_noise_does_not_crowd_out_a_real_level():
    rng = np.random.default_rng(0)
    site = rng.integers(0, 200, 20_000)
    data = simulated(lambda d: d["a"] + 2 * (site == 0) - 2, n=20_000)
    fit = sw.ipcw_mars("y ~ a + site", data.assign(site=pd.Categorical(site)))
    levels = [label for label in fit.model.table().to_frame().index if "site" in label]
    assert "site[0]" in levels
    assert len(levels) < 4


def test_separable_outcomes_get_finite_coefficients():
    data = simulated(lambda d: 1e3 * d["a"], n=400)
    fit = sw.ipcw_mars("y ~ a + b", data.assign(y=(data["a"] > 0).astype(int)))
    risk = fit.predict({"a": [-1, 1], "b": [0, 0]})
    assert 0 < risk[0] < 0.01
    assert 0.99 < risk[1] < 1
    assert "ridge penalty" in fit.model.method()


def test_units_and_row_order_do_not_matter():
    data = simulated(lambda d: np.abs(d["a"]) + d["b"] * d["c"] - 2, n=3000)
    fit = sw.ipcw_mars("y ~ a + b + c", data)
    moved = data.assign(a=1e6 + data["a"], b=data["b"] / 1e6)[::-1]
    assert_allclose(fit.update(data=moved).predict()[::-1], fit.predict(), atol=1e-7)


@pytest.mark.parametrize("setting", [{"degree": 0}, {"max_terms": 501}, {"penalty": -1}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(SettingError, match=f"{next(iter(setting))} must be"):
        sw.MARS(**setting)
