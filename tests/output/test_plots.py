from itertools import groupby

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import survweight as sw
from survweight.base.wording import Wording
from survweight.errors import DataError, NotAvailableError, SettingError
from survweight.numerics.small_counts import spread_counts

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


@pytest.fixture(scope="module")
def curves():
    data = sw.datasets.simulate_cohort(2_000, seed=4, competing=True)
    return sw.ipcw_glm(FORMULA, data, tau=[3, 5], cause=[1, 2])


@pytest.fixture(autouse=True)
def no_open_figures():
    yield
    pyplot.close("all")


def band_of(ax):
    """Return the lower and upper edge of the last shaded area, by x."""
    shaded = [part for part in ax.collections if isinstance(part, PolyCollection)]
    edge = pd.DataFrame(shaded[-1].get_paths()[0].vertices, columns=["x", "y"])
    return edge.groupby("x")["y"].agg(["min", "max"])


def test_calibration_shows_the_groups_of_hosmer_lemeshow(glm, tree, ax):
    assert sw.plot_calibration({"glm": glm, "tree": tree}, DATA, ax=ax) is ax
    for points, fit in zip(ax.containers, (glm, tree), strict=True):
        assert_allclose(
            points[0].get_xydata(), fit.hosmer_lemeshow.table[["predicted", "observed"]]
        )


def test_the_area_under_the_drawn_roc_curve_is_the_auc(tree, ax):
    x, y = sw.plot_roc(tree, patient_data=True, ax=ax).lines[0].get_data()
    assert -np.diff(x) @ (y[1:] + y[:-1]) / 2 == pytest.approx(tree.summary().auc.estimate)


def test_the_roc_curve_is_titled_with_any_horizon(glm, ax):
    binary = sw.ipcw_glm("event ~ age", DATA[:1_500])
    assert sw.plot_roc(binary, DATA[1_500:], ax=ax).get_title("left") == "ROC curve on new data"
    assert sw.plot_roc(glm).get_title("left").startswith("Risk by time = 5: ROC curve on")


def test_decision_curve(glm, ax):
    curve = sw.decision_curve(glm, DATA, thresholds=[0.02, 0.05, 0.1])
    drawn = [line.get_ydata() for line in sw.plot_decision_curve(curve, ax=ax).lines]
    assert_allclose(np.transpose(drawn), curve.table)
    assert_allclose(band_of(ax), curve.intervals.xs("Logistic regression", level=1).iloc[:, 2:])
    ax.clear()
    sw.plot_decision_curve({"glm": glm.summary(DATA)}, thresholds=curve.table.index, ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), drawn[0])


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
    largest = sw.plot_weights(glm, ax=ax).collections[0].get_offsets()[:, 1].max()
    assert largest == pytest.approx(glm.weights.nlargest(5).mean())
    ax.clear()
    heights = sw.plot_follow_up(glm, ax=ax).patches[-1].get_data().values
    assert heights.sum() == pytest.approx(len(DATA))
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


def test_the_calibration_curve_has_its_band(glm, ax):
    curve = glm.summary().calibration_curve()
    assert_allclose(band_of(sw.plot_calibration(glm, ax=ax)), curve[["lower", "upper"]])


def test_risks_over_time_are_predictions(curves, ax):
    patients = DATA[:2].set_axis(["Ann", "Bo"])
    risks = curves.predict(patients)
    lines = sw.plot_risk(curves.at(cause=2), patients).lines
    assert_allclose([line.get_ydata()[1:] for line in lines], risks[2])
    assert sw.plot_risk(curves, patients, ax=ax) is ax
    for panel, name in zip(ax.figure.axes, patients.index, strict=True):
        assert panel.get_title(loc="left") == name
        first, second = risks.loc[name, 1], risks.loc[name, 2]
        assert_allclose(band_of(panel)[1:].T, [first, first + second])
    bars = sw.plot_risk(curves.at(5), patients).patches
    assert_allclose([bar.get_width() for bar in bars], curves.at(5).predict(patients).T.stack())
    with pytest.raises(SettingError, match="1 to 12 patients"):
        sw.plot_risk(curves, DATA)
    with pytest.raises(DataError, match="Ann has no risk"):
        sw.plot_risk(curves, patients.assign(age=[np.nan, 50]))


def test_performance_over_time_has_the_simultaneous_bands(curves, glm):
    test = sw.datasets.simulate_cohort(2_000, seed=5, competing=True)
    panels, summary = sw.plot_over_time(curves, test).figure.axes, curves.summary(test)
    for panel, name in zip(panels, ("auc", "brier"), strict=True):
        assert_allclose(panel.lines[0].get_ydata(), getattr(summary, name).loc[1, "estimate"])
        assert_allclose(band_of(panel), summary.band(name).loc[2, ["lower", "upper"]])
    both = sw.compare({"a": curves, "b": curves}, test)
    legend = sw.plot_over_time(both, statistics="auc").get_legend()
    assert legend.texts[-1].get_text() == "b: cause 2"
    with pytest.raises(NotAvailableError, match="needs several horizons"):
        sw.plot_over_time(glm)


@pytest.mark.parametrize("data", [None, DATA[:1_500]], ids=["own rows", "given rows"])
@pytest.mark.parametrize(
    "plot", [sw.plot_calibration, sw.plot_roc, sw.plot_decision_curve, sw.plot_weights]
)
def test_each_horizon_has_its_own_label(plot, data, glm):
    options = {"thresholds": [0.05, 0.1]} if plot is sw.plot_decision_curve else {}
    panels = plot({"early": glm.update(tau=2), "late": glm}, data, **options).figure.axes
    texts = [ax.get_xlabel() + ax.get_title(loc="left") for ax in panels]
    assert [("time = 2" in text, "time = 5" in text) for text in texts] == [(1, 0), (0, 1)]


def test_every_plot_takes_several_targets_or_says_what_to_do(curves, tree):
    assert len(sw.plot_calibration(curves).figure.axes) == 4
    assert len(sw.plot_weights(curves).figure.axes) == 2
    assert len(sw.plot_decision_curve(sw.decision_curve(curves, thresholds=0.1)).figure.axes) == 4
    assert len(sw.plot_follow_up(curves).patches) == 4
    assert len(sw.plot_odds_ratios(curves).containers) == 4
    names = [line.get_label() for line in sw.plot_effect(curves.at(cause=2), "age").lines]
    assert names == ["Risk of cause 2 by time = 3", "Risk of cause 2 by time = 5"]
    trees = tree.update(tau=[3, 5])
    assert len(sw.plot_importance(trees).containers) == 2
    for plot in (sw.plot_tree, sw.plot_tuning, sw.plot_network, sw.plot_boundary):
        with pytest.raises(NotAvailableError, match=r"fit\.at\(\)"):
            plot(trees)


def test_subgroups(glm):
    legend = sw.plot_roc(glm, by="sex").get_legend()
    assert (
        f"sex = male: AUC {glm.summary(by='sex')['male'].auc.estimate:.3f}"
        in legend.texts[1].get_text()
    )
    assert len(sw.plot_decision_curve(glm.summary(by="sex"), thresholds=0.1).figure.axes) == 2


def test_unknown_arguments_are_refused(glm, curves):
    extra = {"plot_effect": ["age"], "plot_risk": [DATA[:1]]}
    for name in (name for name in sw.__all__ if name.startswith("plot_")):
        with pytest.raises((TypeError, SettingError), match="banana"):
            getattr(sw, name)(glm, *extra.get(name, []), banana=1)
    with pytest.raises(SettingError, match="Pass it alone"):
        sw.plot_decision_curve(sw.decision_curve(glm, DATA), banana=1)
    with pytest.raises(SettingError, match="Pass it alone"):
        sw.plot_calibration(glm.summary(), DATA)
    with pytest.raises(SettingError, match="at= cannot hold it"):
        sw.plot_effect(glm, "age", at={"age": 50})


def test_the_effect_in_a_network(ax):
    fit = sw.ipcw_bayesnet(FORMULA, DATA, tau=5)
    at = {"sbp": 140, "smoking": "quit"}
    age, risk = sw.plot_effect(fit, "age", at=at, ax=ax).lines[0].get_data()
    assert_allclose(risk, fit.predict({"age": age, **at}))


def test_labels_are_given_once_and_saved(gbsg, tmp_path):
    gbsg.attrs["labels"] = {"age": "Age", "grade": "Grade"}
    gbsg.attrs["units"] = {"age": "years", "rfstime": "days"}
    gbsg.attrs["events"] = {"status": "recurrence"}
    sw.save(sw.cox("Surv(rfstime, status) ~ age + factor(grade)", gbsg, tau=1826), tmp_path / "fit")
    fit, bare = sw.load(tmp_path / "fit"), sw.datasets.load("gbsg")
    assert "5-year risk of recurrence" in str(fit).splitlines()[0]
    assert sw.plot_calibration(fit, bare).get_xlabel() == "Predicted 5-year risk of recurrence"
    assert sw.plot_effect(fit, "age", bare).get_xlabel() == "Age (years)"
    assert sw.plot_follow_up(fit, bare).get_xlabel() == "Time (years)"
    ax = sw.plot_odds_ratios(fit)
    assert ax.get_xlabel() == "Hazard ratio, with 95% interval"
    ticks = [tick.get_text() for tick in ax.get_yticklabels()]
    assert ticks == ["Age (per year)", "Grade: 1", "Grade: 2", "Grade: 3"]
    numbers = "{:.2f} ({:.2f} to {:.2f})".format(*fit.hazard_ratios().iloc[1])
    assert [text.get_text() for text in ax.texts][1:3] == ["1 (reference)", numbers]
    chosen = sw.plot_odds_ratios(fit, terms="factor(grade)[3]").get_yticklabels()
    assert [tick.get_text() for tick in chosen] == ["Grade: 1", "Grade: 3"]


@pytest.mark.parametrize(
    ("unit", "tau", "expected"),
    [
        ("days", 1825, "5-year risk"),
        ("Days", 30, "30-day risk"),
        ("months", 18, "18-month risk"),
        ("month", 12, "1-year risk"),
        ("cycles", 6, "risk by 6 cycles"),
        (None, 5, ""),
    ],
)
def test_horizons_in_words(unit, tau, expected):
    wording = Wording.read({"units": {"t": unit}, "labels": "not ours"}, "t")
    assert wording.risk([tau], [None], False) == expected


def test_no_figure_singles_anybody_out(ax):
    data = DATA[:400].assign(age=DATA["age"] + np.random.default_rng(0).random(len(DATA)))
    data["group"] = np.where(data.index < 3, "rare", np.where(data.index % 2, "a", "b"))
    fit = sw.ipcw_glm("Surv(time, event) ~ age + sbp", data, tau=5, censoring="~ 1")
    times = data["time"][(data["event"] == 1) & (data["time"] < 5)]
    for plot, private in ((sw.plot_weights, times), (sw.plot_boundary, data["age"])):
        shown, asked = (
            np.concatenate(
                [c.get_offsets()[:, 0] for c in plot(fit, patient_data=flag).collections]
            )
            for flag in (False, True)
        )
        assert not np.isin(private, shown).any()
        assert np.isin(times if plot is sw.plot_weights else private[times.index], asked).all()
    ages = sw.plot_effect(fit, "age").lines[0].get_xdata()
    assert not np.isin(data["age"], ages).any()
    assert min((data["age"] <= ages[0]).sum(), (data["age"] >= ages[-1]).sum()) >= 5
    assert len(sw.plot_roc(fit).lines[0].get_xdata()) <= (fit.weights > 0).sum() / 5 + 1
    for patch in sw.plot_follow_up(fit).patches:
        values, _, baseline = patch.get_data()
        runs = (sum(run) for _, run in groupby(values - baseline, key=lambda v: round(v, 9)))
        assert all(people < 1e-9 or people > 4.999 for people in runs)
    third = fit.predict().nlargest(3).min()
    assert np.isnan(sw.plot_decision_curve(fit, data, thresholds=third).lines[0].get_ydata()).all()
    assert len(sw.plot_calibration(fit, groups=200).containers[0][0].get_xdata()) in range(70, 81)
    ridged = fit.update(". ~ . + group", ridge=1)
    assert [t.get_text() for t in sw.plot_effect(ridged, "group").get_xticklabels()] == ["a", "b"]
    data["event"] = data.index < 2
    tree = sw.ipcw_tree("event ~ group", data, min_leaf=1, prune=False)
    assert "n = 3" not in " ".join(t.get_text()[-5:] for t in sw.plot_tree(tree).texts)
    assert any(t.get_text().endswith("n = 3") for t in sw.plot_tree(tree, patient_data=True).texts)


@given(st.lists(st.integers(0, 7), max_size=20))
def test_sparse_bars_are_pooled(counts):
    heights = spread_counts(np.array(counts, int))
    assert heights.sum() == pytest.approx(sum(counts) if sum(counts) >= 5 else 0)
    assert all(height == 0 or sum(run) > 4.999 for height, run in groupby(heights))
