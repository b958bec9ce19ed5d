"""The GAM against mgcv, SciPy's splines, statsmodels' own iteration and known truths."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.interpolate import CubicSpline
from scipy.special import expit, logit
from scipy.stats import f, norm

import survweight as sw
from survweight.errors import FitError, SettingError
from survweight.learners.gam.criteria import Expansion, Prior
from survweight.learners.gam.shrinkage import _added_variance
from survweight.learners.gam.splines import Splines, guarded_basis, penalised_basis
from survweight.model.fit import inside

MGCV = json.loads((Path(__file__).parents[1] / "reference" / "gam.json").read_text())
MAIN = "Surv(dtime, death) ~ size + hormon + s(age) + s(nodes, k=6)"
BY_SIZE = MAIN + " + s(log1p(pgr), k=5, by=size)"
HORIZON = {"tau": 3000.5, "censoring": "~ 1"}
quick = settings(derandomize=True, deadline=None, max_examples=25)


@pytest.fixture(scope="module")
def rotterdam():
    return sw.datasets.load("rotterdam")


def binary_data(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n)})
    data["g"] = rng.choice(["a", "b", "c"], n)
    data["risk"] = expit(np.sin(2 * data["x"]) - 1)
    return data.assign(y=(rng.random(n) < data["risk"]).astype(int))


def assert_matches_mgcv(fit, expected, tolerance):
    eta = logit(fit.predict(pd.DataFrame(MGCV["new"])))
    assert_allclose(eta, expected["eta"], atol=tolerance)
    assert_allclose(fit.coef[:4], expected["coef"], atol=tolerance)
    assert_allclose([curve.edf for curve in fit.model.curves], expected["edf"], atol=tolerance)
    assert_allclose([curve.df for curve in fit.model.curves], expected["df"], atol=tolerance)


def test_fixed_penalties_match_mgcv_in_and_beyond_the_range(rotterdam):
    fit = sw.ipcw_gam(BY_SIZE, rotterdam, sp=[200, 30, 5, 50, 500], **HORIZON)
    assert_matches_mgcv(fit, MGCV["fixed"], 1e-8)


@pytest.mark.parametrize("criterion", ["reml", "aic"])
def test_chosen_penalties_match_mgcv(rotterdam, criterion):
    fit = sw.ipcw_gam(MAIN, rotterdam, criterion=criterion, **HORIZON, shrink=False)
    assert_allclose([curve.sp for curve in fit.model.curves], MGCV[criterion]["sp"], rtol=5e-4)
    assert_matches_mgcv(fit, MGCV[criterion], 5e-4)


def test_intervals_and_tests_match_mgcv_without_censoring(rotterdam):
    formula = "chemo ~ s(pgr, k=5) + s(er) + offset(-age / 20) + s(year, k=6)"
    fit = sw.ipcw_gam(formula, rotterdam, sp=[3000, 500, 40])
    limits = logit(fit.predict(rotterdam.iloc[[0, 499, 1499, 2981]], interval=True))
    assert_allclose(limits["risk"], MGCV["plain"]["eta"], atol=1e-8)
    se = (limits["upper"] - limits["lower"]) / (2 * norm.ppf(0.975))
    assert_allclose(se, MGCV["plain"]["se"], rtol=1e-7)
    assert_allclose(fit.anova()["pvalue"], MGCV["plain"]["pvalue"], atol=2e-5)  # mgcv's accuracy


def test_fixing_the_chosen_penalties_gives_the_same_fit(rotterdam):
    chosen = sw.ipcw_gam(BY_SIZE, rotterdam, **HORIZON, shrink=False)
    fixed = chosen.update(sp=[curve.sp for curve in chosen.model.curves])
    assert_allclose(chosen.predict(), fixed.predict(), atol=1e-7)
    assert_allclose(chosen.se, fixed.se, rtol=1e-3)


def test_an_overwhelming_penalty_gives_the_glm_and_its_errors(rotterdam):
    gam = sw.ipcw_gam(MAIN, rotterdam, sp=1e14, **HORIZON)
    glm = sw.ipcw_glm("Surv(dtime, death) ~ size + hormon + age + nodes", rotterdam, **HORIZON)
    assert_allclose(gam.predict(interval=True), glm.predict(interval=True), atol=1e-7)
    assert_allclose(gam.anova(), glm.anova(), rtol=1e-5, atol=1e-12)


def test_no_penalty_gives_the_natural_spline_glm():
    data = binary_data()
    gam = sw.ipcw_gam("y ~ s(x, k=5)", data, sp=0)
    assert_allclose(gam.predict(), sw.ipcw_glm("y ~ ns(x, df=4)", data).predict(), atol=1e-7)


def test_without_smooths_it_is_the_glm():
    data = binary_data()
    assert_allclose(
        sw.ipcw_gam("y ~ x + g", data, shrink=False).vcov, sw.ipcw_glm("y ~ x + g", data).vcov
    )


@pytest.mark.parametrize("sp", [None, 20])
def test_statsmodels_results_are_a_working_glmgam(rotterdam, sp):
    from statsmodels.gam.generalized_additive_model import GLMGam

    fit = sw.ipcw_gam(MAIN, rotterdam, sp=sp, **HORIZON)
    results = pickle.loads(pickle.dumps(fit.statsmodels))
    known = rotterdam[fit.weights > 0]
    assert isinstance(results.model, GLMGam)
    assert_allclose(results.params, fit.coef)
    assert_allclose(results.bse, fit.se)
    assert_allclose(results.edf[4:].sum(), sum(curve.edf for curve in fit.model.curves))
    assert_allclose(results.edf[:4], 1, atol=1e-9 if sp else 0.5)
    risk = results.predict(results.model.exog_linear, known[["age", "nodes"]])
    assert_allclose(risk, fit.predict(known))
    assert np.isfinite(results.partial_values(0)).all()
    assert "s(nodes, k=6).5" in str(results.summary())
    from_scratch = results.model.fit(tol=1e-12).params
    assert_allclose((from_scratch - fit.coef) / fit.se, 0, atol=1e-3)


def test_each_level_gets_its_own_curve():
    rng = np.random.default_rng(1)
    data = binary_data(9000)
    truth = np.where(data["g"] == "b", np.sin(2 * data["x"]), 0)
    data["y"] = (rng.random(len(data)) < expit(truth)).astype(int)
    fit = sw.ipcw_gam("y ~ s(x, by=g) + g", data, shrink=False)
    pvalue = fit.anova()["pvalue"]
    assert pvalue["s(x, by=g)[b]"] < 1e-20
    assert pvalue[["s(x, by=g)[a]", "s(x, by=g)[c]"]].min() > 0.01
    x, curve, se = fit.model.effect("s(x, by=g)[b]", np.linspace(-2, 2, 9))
    assert (np.abs(curve - np.sin(2 * x)) < 3 * se).all()
    assert se.max() < 0.2


def test_the_shrinkage_penalties_nearly_minimise_the_exact_laplace_criterion():
    data = binary_data(600).assign(t=lambda d: 1 * (d["z"] > 0), u=lambda d: d["z"] ** 2)
    data["y"] = 1 * (np.random.default_rng(1).random(600) < expit(logit(data["risk"]) + data["u"]))
    fit = sw.ipcw_gam("y ~ u + t + s(x, k=6)", data)
    X, y, chosen = fit.statsmodels.model.exog, data["y"], 2 * fit.statsmodels.model.penal.weights
    assert chosen[1] / chosen[2] == pytest.approx(data["u"].var(ddof=0) / 0.25)

    def reml(penalty):
        coef = np.zeros(8)
        for _ in range(12):
            risk = expit(X @ coef)
            hessian = (X.T * risk * (1 - risk)) @ X + np.diag(penalty)
            coef += np.linalg.solve(hessian, (y - risk) @ X - penalty * coef)
        deviance = -2 * np.log(np.where(y, risk, 1 - risk)).sum() + penalty @ coef**2
        sd = np.sqrt([1 / penalty[2], 1 / penalty[3], np.sum(1 / penalty[4:])])
        ratio, df = (
            sd / (1.1 / np.sqrt(3) * np.array([2, 1, 0.3])),
            2 * (40 / min(y.sum(), (1 - y).sum())) ** 2,
        )
        prior = -2 * np.log(ratio * f.pdf(ratio, df, df)).sum()
        return deviance + prior + np.linalg.slogdet(hessian)[1] - np.log(penalty[1:]).sum()

    for columns in ([1, 2], [3], [4, 5, 6, 7]):
        for factor in (0.8, 1.25):
            moved = chosen * np.where(np.isin(range(8), columns), factor, 1)
            assert reml(moved) > reml(chosen)


def with_noise(n, columns, seed=0):
    noise = {f"n{j}": binary_data(n, seed + j + 100)["x"] for j in range(columns)}
    return binary_data(n, seed).assign(**noise), " + ".join(f"s({name})" for name in noise)


def test_useless_curves_fade_and_a_level_without_events_keeps_a_risk():
    data, noise = with_noise(20_000, 4)
    data.loc[data["g"] == "c", "y"] = 0
    fit = sw.ipcw_gam(f"y ~ s(x) + g + {noise}", data)
    edf = np.array([curve.edf for curve in fit.model.curves])
    assert edf[0] > 5
    assert edf.min() < 0.1
    limits = fit.predict(interval=True)[data["g"] == "c"]
    assert 1e-5 < limits["risk"].mean() < 0.002
    assert limits.notna().all(axis=None)
    _, curve, se = fit.model.effect(fit.model.curves[edf.argmin()].name)
    assert np.abs(curve).max() < 0.01 < 0.03 < se.max()  # removed, but not known to be zero


def test_with_few_events_useless_curves_are_removed_and_a_real_one_is_not():
    edf = []
    for seed in range(10):
        data, noise = with_noise(150, 4, seed)
        data["y"] = 1 * (np.random.default_rng(seed).random(150) < expit(data["z"] - 1.2))
        edf.append([curve.edf for curve in sw.ipcw_gam(f"y ~ s(z) + {noise}", data).model.curves])
    assert np.min(edf, axis=0)[0] > 0.7
    assert np.mean(np.array(edf)[:, 1:] < 1e-4) > 0.15


@pytest.mark.parametrize(
    ("scores", "correlation", "follows", "expected"),
    [
        ([2.9, 3.1], 0, [-1, -1], [True, False]),  # the standard error of a score is 3
        ([2.9, 3.1], 0, [1, -1], [False, False]),
        ([2.9, 0.1], 0, [1, -1], [True, True]),
        ([9.0, 9.001], 0.999, [-1, -1], [True, False]),  # each is needless only given the other
    ],
)
def test_columns_go_when_their_score_is_below_chance(scores, correlation, follows, expected):
    prior = Prior(*np.ones((4, 2)), np.array(follows))
    information, ones = 9 * np.array([[1, correlation], [correlation, 1]]), np.ones(2)
    expansion = Expansion("reml", information, np.array(scores), 0 * ones, ones, np.eye(2), prior)
    assert expansion.needless(-3 * ones).tolist() == expected


def test_copies_in_a_cluster_count_once():
    data = binary_data(3000)
    copies = data.loc[data.index.repeat(6)]
    once = sw.ipcw_gam("y ~ s(x) + s(z) + g", data)
    clustered = once.update(data=copies, cluster=copies.index.to_numpy())
    apart = once.update(data=copies)
    near, far = (np.abs(fit.predict(data) - once.predict()).mean() for fit in (clustered, apart))
    assert near < 0.002 < far / 3  # not 0, as the flat ends hold fewer distinct subjects


@pytest.mark.filterwarnings("ignore:.*an extrapolation")
def test_with_few_events_noise_curves_give_no_absurd_risk():
    for seed in range(5):
        data, noise = with_noise(150, 12, seed)
        data[["n0", "n1", "n2"]] = np.exp(1.5 * data[["n0", "n1", "n2"]])
        fit = sw.ipcw_gam(f"y ~ {noise}", data)
        assert fit.predict().std() < 0.14
        wild = data.assign(n0=1e3 * data["n0"], n1=-data["n1"])
        assert fit.predict(wild).between(0.05, 0.8).all()


@pytest.mark.filterwarnings("ignore:.*an extrapolation")
def test_the_most_extreme_patients_neither_shape_the_curve_nor_reach_its_equation():
    data = binary_data(200).assign(y=lambda d: d["y"] | (d["x"] > 1.5))
    ends = [data["x"].idxmin(), data["x"].idxmax()]
    moved = data.assign(x=data["x"].mask(data.index.isin(ends), 50 * data["x"]))
    fit = sw.ipcw_gam("y ~ s(x)", data)
    further = moved.assign(x=moved["x"].mask(data.index.isin(ends), 50 * moved["x"]))
    refit = fit.update(data=moved)
    assert_allclose(fit.update(data=further).predict(), refit.predict(), atol=1e-12)
    assert_allclose(fit.predict(further), fit.predict(moved), atol=1e-12)
    assert_allclose(refit.predict(data), fit.predict(), atol=0.02)
    assert not np.isin(fit.model.design.bases[0].knots, data["x"][ends]).any()
    exec(fit.equation().to_python(), exported := {})
    assert_allclose(exported["risk"](moved["x"]), fit.predict(moved), atol=1e-9)


def test_a_variable_that_is_nearly_always_zero_keeps_its_effect():
    data = binary_data(300).assign(x=lambda d: np.maximum(d["x"] - d["x"].quantile(0.96), 0))
    data["y"] = 1 * ((data["x"] > 0) | (data.index < 3))
    risk = sw.ipcw_gam("y ~ s(x)", data).predict()
    assert risk[data["x"] > 0].mean() > 0.5


def test_the_widening_is_the_posterior_mean_squared_error():
    """One coefficient, seen as 3 with variance 1, under a prior of variance 1."""

    def expectation(value):
        def density(sd):
            return norm.pdf(3, scale=np.hypot(1, sd)) / (1 + sd**2)

        return quad(lambda sd: value(sd) * density(sd), 0, 20)[0] / quad(density, 0, 20)[0]

    error = expectation(lambda sd: (share := sd**2 / (1 + sd**2)) + (3 * share - 1.5) ** 2)
    added = _added_variance(np.array([0.5]), np.array([1.5]), 1.0, np.inf)
    assert 0.5 + 0.25 * added[0, 0] == pytest.approx(error, rel=0.01)


def test_intervals_cover_in_small_samples():
    covered = []
    for seed in range(40):
        data = binary_data(250, seed)
        limits = sw.ipcw_gam("y ~ s(x) + s(z)", data).predict(interval=True)
        covered.append(data["risk"].between(limits["lower"], limits["upper"]).mean())
    assert 0.93 < np.mean(covered) < 0.99


def test_units_and_the_scale_of_case_weights_do_not_matter():
    data = binary_data().assign(v=lambda d: 1 + (d["g"] == "a"))
    fit = sw.ipcw_gam("y ~ s(x) + z", data, weights="v")
    moved = data.assign(x=1e4 + data["x"] / 1e3, z=1e8 + 50 * data["z"], v=10 * data["v"])
    assert_allclose(fit.update(data=moved).predict(), fit.predict(), atol=1e-5)


@pytest.mark.filterwarnings("ignore:Separation")
@pytest.mark.parametrize("options", [{}, {"cluster": "pair"}, {"shrink": False}, {"sp": 5}])
def test_a_factor_of_many_levels_is_held_sparse_to_the_same_effect(options, monkeypatch):
    data = binary_data(3000).assign(pair=np.arange(3000) // 2, year=2000 + np.arange(3000) % 7)
    data["site"] = pd.Categorical(np.arange(3000) % 110)
    data.loc[data["site"] == 3, "y"] = 0
    formula = "y ~ s(x, k=5, by=g) + g + site + s(z, k=4) + offset(z / 9)"
    formula += " + year" if "cluster" not in options else ""
    fit = sw.ipcw_gam(formula, data, **options)
    assert inside(fit).risk_model.design.coding == "sparse"
    monkeypatch.setattr(sw.GAM, "coding", "contrasts")
    dense = sw.ipcw_gam(formula, data, **options)
    assert_allclose(fit.predict(data, interval=True), dense.predict(data, interval=True), atol=1e-5)
    assert_allclose(fit.anova()["pvalue"], dense.anova()["pvalue"], atol=1e-4)
    assert_allclose(fit.statsmodels.edf, dense.statsmodels.edf, atol=1e-4)


def test_a_level_without_events_is_named_and_leaves_the_curve_alone():
    data = binary_data()
    data.loc[data["g"] == "a", "y"] = 0
    with pytest.warns(sw.SurvweightWarning, match="no events with g = a"):
        fit = sw.ipcw_gam("y ~ s(x) + g", data, shrink=False)
    assert np.isnan(fit.anova().loc["g", "pvalue"])
    assert fit.anova().loc["s(x)", "pvalue"] < 1e-6
    others = data[data["g"] != "a"]
    alone = sw.ipcw_gam("y ~ s(x) + g", others, shrink=False)
    assert np.abs(fit.predict(others) - alone.predict()).mean() < 0.005  # the knots differ


def test_a_separated_curve_gets_no_p_value():
    data = binary_data()
    data.loc[data["g"] == "c", "y"] = 0
    with pytest.warns(sw.SurvweightWarning, match="no events with g = c"):
        fit = sw.ipcw_gam("y ~ s(x, by=g) + g", data, shrink=False)
    assert fit.anova()["pvalue"].isna().tolist() == [True, False, False, True]


def test_a_line_repeated_by_a_smooth_is_named():
    data = binary_data()
    with pytest.warns(sw.SurvweightWarning, match=r"Aliased, so left out: s\(x\)\.1\."):
        fit = sw.ipcw_gam("y ~ x + s(x)", data, shrink=False)
    assert_allclose(fit.predict(), sw.ipcw_gam("y ~ s(x)", data, shrink=False).predict(), atol=1e-4)
    assert np.isfinite(fit.model.effect("s(x)")).all()


@pytest.mark.parametrize("values", [2, 3, 5])
def test_few_distinct_values_shrink_the_basis(values):
    data = binary_data().assign(x=lambda d: np.arange(len(d)) % values)
    fit = sw.ipcw_gam("y ~ s(x)", data, sp=0)
    assert_allclose(fit.predict(), data.groupby("x")["y"].transform("mean"), atol=1e-8)
    assert 1 - 1e-6 < fit.update(sp=None, shrink=False).model.curves[0].edf < values - 1 + 1e-6


def test_a_wild_value_does_not_spoil_the_rest_of_the_curve():
    data = binary_data(4000)
    data.loc[0, "x"] = 999
    fit = sw.ipcw_gam("y ~ s(x)", data)
    assert np.abs(fit.predict() - data["risk"])[1:].mean() < 0.025


@pytest.mark.parametrize("sp", [-1, "1", [1, np.nan], [[1]], True, {"s(x)": 1}])
def test_bad_penalties_are_refused(sp):
    with pytest.raises(SettingError, match="sp must be a finite number of at least 0"):
        sw.GAM(sp=sp)


def test_mistakes_are_named():
    data = binary_data()
    with pytest.raises(SettingError, match=r"2 curves \(s\(x\), s\(z\)\); got 3"):
        sw.ipcw_gam("y ~ s(x) + s(z)", data, sp=[1, 2, 3])
    with pytest.raises(SettingError, match="Did you mean 'reml'"):
        sw.GAM(criterion="REML")
    with pytest.raises(SettingError, match="sp= fixes them"):
        sw.GAM(sp=1, shrink=True)
    sites = data.assign(g=pd.Categorical(np.arange(len(data)) % 300))
    with pytest.raises(FitError, match=r"limit is 2,000. The largest is s\(x, by=g\)"):
        sw.ipcw_gam("y ~ s(x, by=g)", sites)
    with pytest.raises(ValueError, match="a value at each"):
        Splines(np.arange(4.0), np.zeros((3, 2)))


@pytest.mark.parametrize("right", ["0 + s(x)", "0 + g + s(x)", "1", "s(x) + offset(z / 9)"])
def test_shrinkage_leaves_a_well_determined_model_nearly_alone(right):
    fit = sw.ipcw_gam(f"y ~ {right}", binary_data(4000))
    assert np.abs(fit.predict() - fit.update(shrink=False).predict()).mean() < 0.01
    assert fit.se.notna().all()


@quick
@given(st.integers(0, 10_000), st.integers(3, 12))
def test_the_basis_is_natural_splines_whose_roughness_is_the_squared_curvature(seed, size):
    x = np.random.default_rng(seed).gamma(2, size=60)
    basis, roughness = penalised_basis(x, size)
    spline = CubicSpline(basis.knots, basis.values, bc_type="natural")
    assert_allclose(basis(x), spline(x), atol=1e-9)
    assert_allclose(basis(x).mean(axis=0), 0, atol=1e-9)
    mixed = np.random.default_rng(seed).normal(size=(2, size - 1))
    ends, inner = basis.knots[[0, -1]], basis.knots[1:-1]
    areas = [quad(lambda t, b=b: (spline(t, 2) @ b) ** 2, *ends, points=inner)[0] for b in mixed]
    penalties = mixed**2 @ roughness
    assert areas[0] / areas[1] == pytest.approx(penalties[0] / penalties[1], rel=1e-6)


@quick
@given(st.integers(0, 10_000), st.integers(3, 12))
def test_the_guarded_basis_is_standardised_and_stiffest_between_distant_knots(seed, size):
    x = np.random.default_rng(seed).gamma(2, size=60)
    basis, roughness = guarded_basis(x, size, 0.04)
    knots = basis.knots
    spline = CubicSpline(knots, basis.values, bc_type="natural")
    assert_allclose(knots[[0, -1]], np.sort(x)[[3, -4]])
    within, reach = x.clip(knots[0], knots[-1]), (knots[[0, -1]] - np.sort(x)[30]) / 2
    beyond = (x - within).clip(*reach)[:, None]
    assert_allclose(basis(x), spline(within) + beyond * spline(within, 1), atol=1e-8)
    assert_allclose([basis(x).mean(axis=0) + 1, basis(x).var(axis=0)], 1)
    assert np.sum(1 / roughness[1:]) == pytest.approx(1)
    mixed = np.random.default_rng(seed).normal(size=(2, size - 1))
    left, right = spline(knots[:-1], 2) @ mixed.T, spline(knots[1:], 2) @ mixed.T
    areas = np.diff(knots) ** 3 @ (left**2 + left * right + right**2)
    penalties = mixed**2 @ roughness
    assert areas[0] / areas[1] == pytest.approx(penalties[0] / penalties[1], rel=1e-6)


@quick
@given(st.integers(0, 10_000), st.sampled_from(["reml", "aic"]))
def test_the_criteria_have_the_derivatives_they_claim(seed, criterion):
    rng = np.random.default_rng(seed)
    X, membership = rng.normal(size=(20, 6)), np.eye(3)[[0, 0, 0, 1, 1, 2]]
    target, drift = 3 * rng.normal(size=(2, 6))
    prior, roughness = Prior(*rng.uniform(0.2, 3, (4, 3)), np.full(3, -1)), rng.uniform(1, 9, 6)
    expansion = Expansion(criterion, X.T @ X, target, drift, roughness, membership, prior)
    rho = rng.normal(size=3)
    _, gradient, hessian = expansion.derivatives(rho)
    for j, step in enumerate(1e-5 * np.eye(3)):
        up, down = expansion.derivatives(rho + step), expansion.derivatives(rho - step)
        assert (up[0] - down[0]) / 2e-5 == pytest.approx(gradient[j], abs=1e-6)
        assert_allclose((up[1] - down[1]) / 2e-5, hessian[j], atol=1e-6)


@quick
@given(st.integers(0, 10_000), st.sampled_from([60, 200]), st.sampled_from(["reml", "aic"]))
@pytest.mark.filterwarnings("ignore::survweight.errors.SurvweightWarning")
def test_small_skewed_samples_give_a_calibrated_mean(seed, n, criterion):
    data = binary_data(n, seed).assign(z=lambda d: np.exp(2 * d["z"]))
    fit = sw.ipcw_gam("y ~ s(x) + s(z) + g", data, criterion=criterion)
    assert fit.predict().mean() == pytest.approx(data["y"].mean(), abs=1e-4)
