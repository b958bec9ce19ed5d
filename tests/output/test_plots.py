import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import survweight as sw
from survweight.errors import NotAvailableError, SettingError

DATA = sw.datasets.simulate_cohort(3_000, seed=4)
FORMULA = "Surv(time, event) ~ age + sbp + smoking"


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def glm():
    return sw.ipcw_glm(FORMULA, DATA, tau=5)


@pytest.fixture(scope="module")
def tree():
    return sw.ipcw_tree(FORMULA, DATA, tau=5)


def test_calibration_shows_the_groups_of_hosmer_lemeshow(glm, tree, ax):
    assert sw.plot_calibration({"glm": glm, "tree": tree}, DATA, ax=ax) is ax
    for points, fit in zip(ax.containers, (glm, tree), strict=True):
        assert_allclose(
            points[0].get_xydata(), fit.hosmer_lemeshow.table[["predicted", "observed"]]
        )


def test_the_area_under_the_drawn_roc_curve_is_the_auc(tree, ax):
    x, y = sw.plot_roc(tree, ax=ax).lines[0].get_data()
    assert -np.diff(x) @ (y[1:] + y[:-1]) / 2 == pytest.approx(tree.summary().auc.estimate)


def test_decision_curve(glm, ax):
    curve = sw.decision_curve(glm, DATA)
    drawn = [line.get_ydata() for line in sw.plot_decision_curve(curve, ax=ax).lines]
    assert_allclose(np.transpose(drawn), curve.table)
    ax.clear()
    from_summary = sw.plot_decision_curve({"glm": glm.summary(DATA)}, ax=ax).lines[0]
    assert_allclose(from_summary.get_ydata(), drawn[0])


def test_effects_are_predictions(glm, ax):
    age, risk = (
        sw.plot_effect(glm, "age", at={"smoking": "quit", "sbp": 150}, ax=ax).lines[0].get_data()
    )
    assert_allclose(risk, glm.predict({"age": age, "smoking": "quit", "sbp": 150}))
    ax.clear()
    means = sw.plot_effect(glm, "smoking", DATA[:200], average=True, ax=ax).lines[0].get_ydata()
    expected = [
        glm.predict(DATA[:200].assign(smoking=level)).mean()
        for level in DATA["smoking"].cat.categories
    ]
    assert_allclose(np.array(means, float), expected)
    with pytest.raises(SettingError, match="Did you mean 'sbp'?"):
        sw.plot_effect(glm, "SBP", ax=ax)


def test_odds_ratios(glm, ax):
    points = sw.plot_odds_ratios(glm, ax=ax).containers[0][0]
    assert_allclose(np.array(points.get_xdata(), float), glm.odds_ratios()["odds_ratio"])


def test_weights_and_follow_up(glm, ax):
    assert sw.plot_weights(glm, ax=ax).collections[0].get_offsets()[:, 1].max() == glm.weights.max()
    ax.clear()
    assert sw.plot_follow_up(glm, ax=ax).patches[-1].get_data().values.sum() == len(DATA)
    with pytest.raises(NotAvailableError, match="binary outcome"):
        sw.plot_weights(sw.ipcw_glm("event ~ age", DATA), ax=ax)


def test_tree_importance_and_tuning(tree, glm):
    assert len(sw.plot_tree(tree, depth=7).texts) == 2 * tree.model.leaves - 1
    assert sum(bar.get_width() for bar in sw.plot_importance(tree).patches) == pytest.approx(1)
    assert sw.plot_tuning(tree).collections[-1].get_offsets()[0, 0] == tree.model.leaves
    tuned = sw.tune(tree, {"criterion": ["gini", "information"], "min_leaf": [50, 100]}, folds=2)
    assert len(sw.plot_tuning(tuned).containers) == 2
    with pytest.raises(NotAvailableError, match="needs a fit from ipcw_tree"):
        sw.plot_tree(glm)
    pyplot.close("all")


def test_network(ax):
    fit = sw.ipcw_bayesnet(FORMULA, DATA, tau=5, parents={"sbp": ["age"]})
    arrows = [text for text in sw.plot_network(fit, ax=ax).texts if not text.get_text()]
    assert len(arrows) == 3 + 1


def test_the_boundary_is_where_the_score_is_zero(glm, ax):
    fit = sw.tc_svm("event ~ x1 + x2", sw.datasets.load("banana")[:400], cost=10, sigma=0.7)
    x1, x2 = sw.plot_boundary(fit, ax=ax).collections[1].get_paths()[0].vertices.T
    assert fit.decision_function({"x1": x1, "x2": x2}).abs().max() < 0.05
    with pytest.raises(SettingError, match="exactly two numeric predictors"):
        sw.plot_boundary(glm, ax=ax)


def test_labels_are_never_read_as_mathematics():
    bad = r"_$\nonsense{$"
    data = DATA.assign(**{bad: DATA["age"], "g": np.where(DATA["age"] > 60, bad, "young")})
    formula = f"Surv(time, event) ~ `{bad}` + g"
    fits = {bad: sw.ipcw_glm(formula, data, tau=5), "tree": sw.ipcw_tree(formula, data, tau=5)}
    plots = [
        *(plot(fits, data) for plot in (sw.plot_calibration, sw.plot_roc, sw.plot_decision_curve)),
        *(sw.plot_effect(fits, name) for name in (bad, "g")),
        sw.plot_odds_ratios(fits[bad]),
        *(plot(fits["tree"]) for plot in (sw.plot_tree, sw.plot_importance)),
        sw.plot_network(sw.ipcw_bayesnet(formula, data, tau=5)),
    ]
    for ax in plots:
        ax.figure.canvas.draw()  # invalid mathematics would raise
    assert any("nonsense" in text.get_text() for text in plots[0].get_legend().texts)
    pyplot.close("all")
