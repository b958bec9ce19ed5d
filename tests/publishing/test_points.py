import numpy as np
import pytest
from matplotlib import pyplot

import survweight as sw

FORMULA = "Surv(rfstime, status) ~ rcs(age, 4) + log(nodes) * meno + factor(grade)"


@pytest.fixture
def data(gbsg):
    gbsg.attrs = {}
    return gbsg.assign(meno=np.where(gbsg["meno"] == 1, "post", "$pre$"))


@pytest.mark.parametrize("model", [sw.ipcw_glm, sw.cox])
@pytest.mark.parametrize("scale", [10, 100])
def test_the_stated_error_is_that_of_a_reader_of_the_table(model, scale, data):
    fit = model(FORMULA, data, tau=1826, censoring="~ 1")
    result = sw.points(fit, scale=scale)
    table = result.to_frame()["points"]

    def read(title, name):
        rows = table.xs(title)
        return np.rint(np.interp(data[name], rows.index.astype(float), rows))

    nodes = [read(f"nodes, if meno = {level}", "nodes") for level in ("post", "$pre$")]
    totals = read("age", "age") + read("grade", "grade") + np.where(data["meno"] == "post", *nodes)
    errors = np.abs(result.risks["risk"].to_numpy()[totals.astype(int)] - fit.predict())
    assert (result.largest_error, result.mean_error) == pytest.approx((errors.max(), errors.mean()))
    assert (table.min(), table.max()) == (0, scale)
    assert result.mean_error < 1 / scale


def test_steps_strata_and_horizons(data):
    formula = "Surv(rfstime, status) ~ cut(age, c(20, 45, 80)) + I(nodes > 3) + strata(meno)"
    result = sw.points(sw.cox(formula, data, tau=[730, 1826], censoring="~ 1"))
    assert result.risks.shape[1] == 4
    assert result.largest_error < 0.01


def test_two_continuous_predictors_that_interact(data):
    fit = sw.ipcw_glm("status ~ age * size", data)
    with pytest.raises(sw.SurvweightError, match="age and size interact"):
        sw.points(fit)
    coarse, fine = (sw.points(fit, values={"size": range(0, 121, step)}) for step in (40, 5))
    assert fine.mean_error < coarse.mean_error / 2


def test_what_one_total_cannot_give(data, mgus2):
    with pytest.raises(sw.SurvweightError, match="fit.at"):
        sw.points(sw.ipcw_glm(FORMULA, data, tau=[730, 1826], censoring="~ 1"))
    with pytest.raises(sw.SurvweightError, match="competing events"):
        sw.points(sw.cox("Surv(time, status) ~ age", mgus2, tau=120, cause=1, censoring="~ 1"))


def test_a_ruler_on_the_nomogram_gives_the_risk(data):
    fit = sw.ipcw_glm("status ~ nodes + meno", data)
    ax = sw.plot_nomogram(fit)
    ax.figure.canvas.draw()
    rows = [{} for _ in ax.get_yticks()]
    for text in ax.texts:
        x, y = text.get_position()
        rows[np.abs(ax.get_yticks() - y).argmin()][text.get_text()] = x
    _, nodes, meno, totals, risks = rows
    place = np.interp(
        nodes["10"] + meno["post"],
        *zip(*sorted((int(t), x) for t, x in totals.items()), strict=True),
    )
    xs, ps = np.transpose(sorted((x, float(text[:-1]) / 100) for text, x in risks.items()))
    expected = fit.predict({"nodes": 10, "meno": "post"}).item()
    assert np.interp(place, xs, ps) == pytest.approx(expected, abs=0.005)
    pyplot.close(ax.figure)


def test_common_slopes_share_one_table(data):
    fit = sw.ipcw_glm(FORMULA, data, tau=[730, 1826], common_slopes=True, censoring="~ 1")
    result = sw.points(fit)
    assert (result.risks.shape[1], result.mean_error < 0.01) == (2, True)
    ratios = fit.contrast({"age": 70}, {"age": 50}).odds_ratio
    np.testing.assert_allclose(ratios.iloc[0], ratios.iloc[1])
    assert str(fit.equation()).count("lp = ") == 2
