import json
from pathlib import Path

import numpy as np
import pytest

import survweight as sw

FROM_R = json.loads((Path(__file__).parents[1] / "reference" / "publishing.json").read_text())
RIGHT = "rcs(age, 4) * meno + rcs(size, 3) * pol(nodes, 2) + hormon"
OLD, YOUNG = {"age": 70}, {"age": 50}


@pytest.fixture
def data(gbsg):
    return gbsg.assign(meno=np.where(gbsg["meno"] == 1, "post", "pre"))


@pytest.mark.parametrize("kind", ["glm", "cox"])
def test_contrast_and_anova_match_rms(kind, data):
    if kind == "glm":
        fit = sw.ipcw_glm(f"status ~ {RIGHT}", data)
        ratio = fit.contrast(OLD, YOUNG).odds_ratio
    else:
        fit = sw.cox(f"Surv(rfstime, status) ~ {RIGHT}", data, tau=1826, censoring="~ 1")
        ratio = fit.contrast(OLD, YOUNG).hazard_ratio
    rms = FROM_R[kind]
    found = [np.log(ratio.estimate), ratio.se / ratio.estimate]
    np.testing.assert_allclose(found, rms["contrast"], rtol=1e-6)

    def row(start, after=0):
        return after + next(j for j, name in enumerate(rms["rows"]) if name.startswith(start))

    places = {"hormon": row("hormon"), "rcs(age, 4):meno": row("age * meno"), "All": -1}
    places |= {"All nonlinear": row("TOTAL NONLINEAR"), "All interactions": row("TOTAL INTER")}
    for name in ("age", "size", "nodes"):
        places |= {
            f"{name}{part}": row(name, j)
            for j, part in enumerate(["", ": interactions", ": nonlinear"])
        }
    table, rows = fit.anova(nonlinear=True).loc[list(places)], list(places.values())
    assert table["df"].tolist() == np.array(rms["df"])[rows].tolist()
    np.testing.assert_allclose(table["chisq"], np.array(rms["chisq"])[rows], rtol=1e-5)


@pytest.mark.parametrize(
    "bases",
    [
        ["rcs(age, c(35, 50, 60, 70))", "ns(age, knots = c(50, 60), Boundary.knots = c(35, 70))"],
        ["poly(age, 3)", "bs(age)", "(age + I(age^2) + I(age^3))", "pol(age, 3)"],
    ],
)
def test_nonlinearity_does_not_depend_on_the_basis(bases, data):
    tables = [sw.ipcw_glm(f"status ~ {b} * meno", data).anova(nonlinear=True) for b in bases]
    for table in tables[1:]:
        np.testing.assert_allclose(
            table.loc["age: nonlinear"], tables[0].loc["age: nonlinear"], 1e-5
        )


def test_mean_risks_are_those_of_predict_at_each_horizon(data):
    data["w"] = 1 + data["grade"]
    formula = "Surv(rfstime, status) ~ ns(age, 2) * meno + nodes"
    for model in (sw.ipcw_glm, sw.cox, sw.ipcw_tree):
        right = formula.replace("ns(age, 2) *", "age +") if model is sw.ipcw_tree else formula
        fit = model(right, data, tau=[730, 1826], weights="w", censoring="~ 1")
        old, young = (np.average(fit.predict(data.assign(**s)), 0, data["w"]) for s in (OLD, YOUNG))
        for effect in (
            fit.contrast(OLD, YOUNG),
            fit.contrast(OLD, YOUNG, data.drop(columns="age")),
        ):
            np.testing.assert_allclose(effect.risk_difference["estimate"], old - young, atol=1e-12)
            assert effect.at(730).risk_ratio.estimate == pytest.approx(old[0] / young[0])
            assert np.isnan(effect.at(730).risk_ratio.se) == (model is sw.ipcw_tree)


def test_two_groups_give_the_textbook_errors(data):
    effect = sw.ipcw_glm("status ~ hormon", data).contrast({"hormon": 1}, {"hormon": 0})
    n, p = data.groupby("hormon")["status"].agg(["size", "mean"]).to_numpy().T
    assert effect.risk_difference.se == pytest.approx(np.sqrt(sum(p * (1 - p) / n)))
    assert effect.risk_ratio.se == pytest.approx(p[1] / p[0] * np.sqrt(sum((1 - p) / p / n)))


@pytest.mark.parametrize("cause", [None, 1])
def test_a_cox_models_errors_match_the_jackknife(cause, mgus2):
    data = mgus2.assign(group=np.arange(len(mgus2)) % 40)
    data["status"] = data["status"] if cause else data["death"]
    formula, sides = "Surv(time, status) ~ age + strata(sex)", ({"age": 80}, {"age": 60})
    options = {"tau": 120, "cause": cause, "censoring": "~ 1"}
    effect = sw.cox(formula, data, cluster="group", **options).contrast(*sides)
    means = []
    for group in range(40):
        rows = data[data["group"] != group]
        fit = sw.cox(formula, rows, **options)
        means.append([fit.predict(rows.assign(**side)).mean() for side in sides])
    old, young = np.transpose(means)
    found = [effect.risk.se, effect.risk_difference.se, effect.risk_ratio.se]
    np.testing.assert_allclose(found, np.std([old, old - young, old / young], 1) * 39**0.5, 0.06)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_cox_model_with_few_competing_events_has_errors():
    cohort = sw.datasets.simulate_cohort(600, competing=True)
    fit = sw.cox("Surv(time, event) ~ age + strata(sex)", cohort, tau=5, cause=1)
    assert 0 < fit.contrast({"age": 70}, {"age": 50}).risk_difference.se < 0.1


def test_imputations_and_a_gam_agree_with_their_coefficients(data):
    rng = np.random.default_rng(0)
    frames = [data.assign(size=data["size"] + rng.normal(0, 9, len(data))) for _ in range(3)]
    for fit in (
        sw.ipcw_glm("status ~ size + age", frames),
        sw.ipcw_gam("status ~ size + s(age)", data),
    ):
        ratio = fit.contrast({"size": 21}, {"size": 20}).odds_ratio
        expected = fit.odds_ratios().loc["size"].iloc[:3]
        np.testing.assert_allclose([ratio.estimate, ratio.lower, ratio.upper], expected, 1e-5)
    pooled = sw.ipcw_glm("status ~ ns(size, 3) + age", frames)
    np.testing.assert_allclose(pooled.anova(nonlinear=True).loc["size"], pooled.anova().iloc[0])


def test_what_the_data_do_not_determine_has_no_ratio(data):
    with pytest.warns(sw.SurvweightWarning):
        fit = sw.ipcw_glm("status ~ age + months", data.assign(months=12 * data["age"]))
    effect = fit.contrast({"months": 720}, {"months": 600})
    assert effect.odds_ratio.reason
    assert effect.risk_difference.reason


@pytest.mark.parametrize(
    ("values", "reference", "message"),
    [
        ({"agee": 70}, YOUNG, "Did you mean 'age'"),
        ({"age": 70, "meno": "pre"}, YOUNG, "meno is on only one side"),
        ({"age": [60, 70]}, YOUNG, "one value"),
        ({"meno": "Pre"}, {"meno": "post"}, "not fitted on"),
        (70, 50, "two dicts"),
    ],
)
def test_bad_contrasts(values, reference, message, data):
    with pytest.raises(sw.SurvweightError, match=message):
        sw.ipcw_glm("status ~ age + meno", data).contrast(values, reference)


def test_median_follow_up_matches_survfit(data):
    table = sw.table_one("Surv(rfstime, status) ~ age", data, by="meno").to_frame()
    np.testing.assert_allclose(table.iloc[-1].astype(float), FROM_R["follow_up"], atol=0.5)
