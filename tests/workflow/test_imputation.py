import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import survweight as sw
from survweight.errors import DataError, FitError, NotAvailableError

FORMULA = "Surv(time, event) ~ age + ns(bmi, 3) + hdl + smoking"


@pytest.fixture
def gappy():
    data = sw.datasets.simulate_cohort(2_000, seed=3, missing=True).astype({"hdl": "Int64"})
    data.loc[data.index % 9 == 0, "smoking"] = np.nan
    return data.set_axis(data.index // 2)


def test_only_gaps_change_and_they_take_observed_values(gappy):
    before = gappy.copy()
    frames = sw.impute(gappy, FORMULA, m=3)
    pd.testing.assert_frame_equal(gappy, before)
    for frame in frames:
        assert (frame.dtypes == gappy.dtypes).all()
        assert frame.isna().any().loc[lambda gaps: gaps].index.tolist() == ["chol"]
        pd.testing.assert_frame_equal(frame.mask(gappy.isna().to_numpy()), gappy)
        assert frame["bmi"].isin(gappy["bmi"]).all()
    assert not frames[0].equals(frames[1])
    assert frames[2].equals(sw.impute(gappy, FORMULA, m=3)[2])


def test_associations_and_spread_survive():
    rng = np.random.default_rng(0)
    group = rng.integers(3, size=6_000)
    y = rng.random(6_000) < 0.3
    data = pd.DataFrame(
        {
            "y": y,
            "group": np.array(list("abc"))[group],
            "z": rng.normal(size=6_000) + 2 * (group == 1),
        }
    )
    data["x"] = y + rng.normal(size=6_000)
    gaps = rng.random(6_000) < 0.5
    filled = sw.impute(data.assign(x=data["x"].mask(gaps)), "y ~ x", m=2)[0][gaps]
    assert_allclose(filled.groupby("y")["x"].agg(["mean", "std"]), [[0, 1], [1, 1]], atol=0.12)
    assert filled["x"].nunique() > 1_500  # with one binary predictor, donors are all tied
    filled = sw.impute(data.assign(group=data["group"].mask(gaps)), "y ~ group + z + x", m=2)[0][
        gaps
    ]
    assert_allclose(filled.groupby("group")["z"].mean(), [0, 2, 0], atol=0.15)


def test_pooling_follows_rubins_rules_on_shared_knots(gappy):
    frames = list(sw.impute(gappy, FORMULA, m=4))
    pooled = sw.ipcw_glm(FORMULA, frames, tau=5)
    knots, ends = (
        np.quantile(frames[0]["bmi"], [1 / 3, 2 / 3]),
        np.quantile(frames[0]["bmi"], [0, 1]),
    )
    fixed = FORMULA.replace("ns(bmi, 3)", "ns(bmi, knots=knots, Boundary.knots=ends)")
    fits = [sw.ipcw_glm(fixed, frame, tau=5, censoring=pooled.censoring) for frame in frames]
    assert len(knots) == len(ends)
    coef = np.array([fit.coef for fit in fits])
    assert_allclose(pooled.coef, coef.mean(axis=0))
    assert_allclose(
        pooled.vcov, np.mean([fit.vcov for fit in fits], axis=0) + 1.25 * np.cov(coef.T)
    )
    assert_allclose(
        pooled.predict(frames[0]), np.mean([fit.predict(frames[0]) for fit in fits], axis=0)
    )
    c = np.array([(fit.harrell_c.estimate, fit.harrell_c.se) for fit in fits])
    assert pooled.harrell_c.se**2 == pytest.approx(
        np.mean(c[:, 1] ** 2) + 1.25 * c[:, 0].var(ddof=1)
    )
    assert pooled.anova().loc["hdl", "pvalue"] == pytest.approx(
        pooled.odds_ratios().loc["hdl", "pvalue"], abs=0.01
    )


def test_identical_frames_pool_to_the_single_fit(cohort):
    single, pooled = (sw.ipcw_glm(FORMULA, data, tau=5) for data in (cohort, [cohort] * 3))
    assert_allclose(pooled.se, single.se)
    assert_allclose(pooled.anova(), single.anova(), rtol=1e-4, atol=1e-12)
    assert_allclose(pooled.predict(cohort, interval=True), single.predict(interval=True), rtol=2e-3)
    columns = ["estimate", "se", "pvalue"]
    assert_allclose(pooled.to_frame()[columns], single.to_frame()[columns], rtol=1e-4)


def test_the_whole_workflow_takes_imputed_data(gappy, tmp_path):
    frames = sw.impute(gappy, FORMULA, m=2, iterations=2)
    gam = sw.ipcw_gam("Surv(time, event) ~ s(age) + hdl", frames, tau=5)
    tree = sw.tune(sw.ipcw_tree(FORMULA, frames, tau=5), {"min_leaf": [50, 100]}, folds=2)
    stack = sw.stack({"gam": gam, "tree": tree}, folds=2)
    for fit in (gam, tree, stack):
        assert "Pooled over 2 imputations" in str(fit)
        sw.save(fit, tmp_path / "fit")
        assert sw.load(tmp_path / "fit").predict(frames).equals(fit.predict())
        assert sw.report(fit, tmp_path / "fit.html", frames).stat().st_size > 10_000
    assert sw.compare([gam, tree], frames).differences.notna().all(axis=None)
    assert sw.nri(gam, tree, frames).total.se > 0
    assert "imputed data" in sw.validate(gam, 10).method


def test_cross_validation_never_imputes_a_row_from_its_own_outcome():
    rng = np.random.default_rng(1)
    y = rng.random(2_000) < 0.3
    data = pd.DataFrame(
        {"y": y, "x": np.where(rng.random(2_000) < 0.9, np.nan, 3 * y + rng.normal(size=2_000))}
    )
    frames = sw.impute(data, "y ~ x", m=3)
    fit = sw.ipcw_glm("y ~ x", frames)
    assert fit.harrell_c.estimate > 0.9
    gaps = data["x"].isna()
    held_out = data.assign(risk=sw.cross_validate(fit, 5).predictions)[gaps]
    assert sw.assess("y ~ risk", held_out).auc.estimate == pytest.approx(0.5, abs=0.04)

    with pytest.raises(NotAvailableError, match="would flatter the model"):
        sw.cross_validate(sw.ipcw_glm("y ~ x", list(frames)))
    for frame in frames:
        frame["double"] = 2 * frame["x"]
    with pytest.raises(NotAvailableError, match="double was derived from imputed values"):
        sw.cross_validate(sw.ipcw_glm("y ~ double", frames))


def test_refusals(gappy):
    with pytest.raises(FitError, match="bmi has no observed value"):
        sw.impute(gappy.assign(bmi=np.nan), FORMULA)
    with pytest.raises(DataError, match="different rows"):
        sw.ipcw_glm(FORMULA, [gappy, gappy[:100]], tau=5)
    commas = gappy["bmi"].map("{:.1f}".format, "ignore").str.replace(".", ",")
    with pytest.raises(DataError, match="bmi must hold numbers, but has"):
        sw.impute(gappy.assign(bmi=commas), "event ~ age + bmi")
