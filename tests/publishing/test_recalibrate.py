import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import logit

import survweight as sw

FORMULA, PLAIN = "Surv(time, event) ~ age + sex + sbp", {"censoring": "~ 1"}


@pytest.fixture
def local():
    data = sw.datasets.simulate_cohort(2_000, seed=9)
    return data.assign(time=data["time"] * 0.7)


@pytest.mark.parametrize("slope", [True, False])
def test_a_binary_outcome_matches_statsmodels(slope, cohort, local):
    fit = sw.ipcw_glm("event ~ age + sex", cohort)
    new, score = sw.recalibrate(fit, local, slope=slope), logit(fit.predict(local).to_numpy())
    X = np.column_stack([np.ones(len(local)), score][: 1 + slope])
    outside = sm.GLM(local["event"], X, sm.families.Binomial(), offset=score * (not slope))
    outside = outside.fit(cov_type="HC0")
    np.testing.assert_allclose(new.predict(local), outside.fittedvalues, atol=1e-8)
    assert new.model.intercept.se == pytest.approx(outside.bse.iloc[0], 1e-5)
    assert new.coef["age"] == pytest.approx(new.model.slope.estimate * fit.coef["age"])


@pytest.mark.parametrize("model", [sw.ipcw_glm, sw.ipcw_mars, sw.cox])
def test_any_fit_loaded_recalibrated_and_saved(model, cohort, local, tmp_path):
    sw.save(model(FORMULA, cohort, tau=[3, 5], **PLAIN), tmp_path / "old")
    new = sw.recalibrate(sw.load(tmp_path / "old"), local)
    assert new.summary().at(5).calibration_slope.estimate == pytest.approx(1, abs=0.02)
    sw.save(new, tmp_path / "new")
    loaded = sw.load(tmp_path / "new")
    assert loaded.predict(cohort).equals(new.predict(cohort))
    assert (np.diff(loaded.predict(cohort)) >= 0).all()
    for fit in (new, loaded.at(5)):
        assert [fit.summary(rows).basis for rows in (local, cohort)] == ["training data"] * 2
    assert new.summary(sw.datasets.simulate_cohort(900, seed=1)).basis == "new data"


def test_resampling_refits_only_the_line(cohort, local):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5, **PLAIN)
    assert sw.recalibrate(fit, local).summary(cohort[:900]).basis == "training data"
    table = sw.validate(sw.recalibrate(fit, local), 10).to_frame()
    assert table.loc["auc", "apparent"] == pytest.approx(fit.summary(local).auc.estimate)
    assert sw.cross_validate(sw.recalibrate(fit, local), 3).auc.estimate == pytest.approx(
        table.loc["auc", "apparent"], abs=0.01
    )


def test_training_rows_cannot_pass_for_local_ones(cohort):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5, **PLAIN)
    with pytest.warns(sw.SurvweightWarning, match="original model was fitted to"):
        new = sw.recalibrate(fit, cohort)
    np.testing.assert_allclose(new.predict(), fit.predict(), atol=1e-7)
    with pytest.raises(sw.SurvweightError, match="original model was fitted to"):
        sw.validate(new, 2)


@pytest.mark.filterwarnings("ignore:.*too extreme")
def test_uniform_shrinkage(cohort):
    fit = sw.ipcw_glm("event ~ . - true_risk - time", cohort[:300])
    validation = sw.validate(fit, 20)
    shrunk = sw.recalibrate(fit, slope=validation)
    factor = validation.table.loc["calibration_slope", "corrected"]
    assert factor < 0.95
    np.testing.assert_allclose(shrunk.coef[1:], factor * fit.coef[1:])
    np.testing.assert_allclose(shrunk.equation().to_frame()["coefficient"], shrunk.coef)
    assert shrunk.predict().mean() == pytest.approx(cohort["event"][:300].mean())
    again = sw.validate(shrunk, 20).table.loc["calibration_slope", "corrected"]
    assert again == pytest.approx(1, abs=0.05)
    with pytest.raises(sw.SurvweightError, match="another model"):
        sw.recalibrate(fit.update(". ~ age"), slope=validation)


def test_imputed_local_data(cohort, local):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5, **PLAIN)
    frames = [local.assign(sbp=local["sbp"].mask(local.index % 4 == 0, v)) for v in (110, 150)]
    slopes = [sw.recalibrate(fit, frame).model.slope.estimate for frame in frames]
    assert sw.recalibrate(fit, frames).model.slope.estimate == pytest.approx(np.mean(slopes))


def test_refusals(cohort, local):
    fit = sw.ipcw_glm(FORMULA, cohort, tau=5, **PLAIN)
    new = sw.recalibrate(fit, local)
    for call, message in [
        (lambda: sw.recalibrate(fit), "needs data"),
        (lambda: sw.recalibrate(fit, local, slope=-1), "above 0"),
        (lambda: sw.recalibrate(fit, slope=0.9, weights="age"), "applies to local data"),
        (lambda: sw.recalibrate(fit, local.assign(age=110 - local["age"])), "reverse"),
        (lambda: new.update(tau=3), "recalibrate again"),
        (lambda: sw.tune(new, {"ridge": [1, 2]}), "Tune the original"),
    ]:
        with pytest.raises(sw.SurvweightError, match=message):
            call()
