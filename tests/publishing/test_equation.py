import json
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import survweight as sw
from survweight.model.fit import inside
from survweight.model.queries.equation import Equation

REFERENCE = Path(__file__).parents[1] / "reference"
SCRIPT = runpy.run_path(str(REFERENCE / "equations.py"))
CASES, DATA = SCRIPT["cases"](), SCRIPT["patients"]()
NEW = SCRIPT["new_rows"](DATA)
pytestmark = pytest.mark.filterwarnings("ignore::survweight.errors.SurvweightWarning")


def exported(equation):
    module = {}
    exec(equation.to_python(patient_data=True), module)
    return module["risk"]


def check_python(fit, new):
    equation, expected = fit.equation(), fit.predict(new).to_numpy()
    risk = exported(equation)
    np.testing.assert_allclose(risk(*(new[c] for c in equation.columns)), expected, atol=1e-9)
    np.testing.assert_allclose(risk(*new[equation.columns].iloc[5]), expected[5], atol=1e-9)
    return equation, expected


@pytest.mark.parametrize("name", CASES)
def test_python_and_r_give_the_risks_of_predict(name):
    equation, expected = check_python(*CASES[name]())
    from_r = json.loads((REFERENCE / "equations.json").read_text())[name]
    code = equation.to_r(patient_data=True)
    assert SCRIPT["shape_of"](code) == from_r["code"], "Run reference/equations.py."
    found = np.array(from_r["risks"], float).reshape(expected.shape)
    np.testing.assert_allclose(found, expected, atol=1e-7)
    assert "lp" in str(equation)
    assert equation.to_latex().count("{align*}") >= 2
    assert equation.to_frame()["coefficient"].notna().all()


@pytest.mark.parametrize(
    "right",
    [
        "0 + meno:age + C(grade, Sum):lsp(size, c(20, 40))",
        "cr(age, df = 4) + bs(size, degree = 1, df = 3) + bs(nodes, degree = 0, knots = 3)",
        "bs(pgr, 9) + ns(x = age, knots = quantile(age, c(.3, .6))):pol(size, 2)",
        "bs(age, knots = c(50, 50, 60)) + poly(size, 3, raw = TRUE) + I(2 * size)",
        "factor(grade, labels = c('low', 'high', 'high')) + relevel(meno, 'pre')",
        "factor(size %% 2 / 3)",
        "interaction(meno, treated) + cut(age, 3) + cut(size, c(0, 20, 200), labels = FALSE)",
        "cut(age, quantile(age), c('a', 'b', 'c', 'd'), include.lowest = TRUE, right = FALSE)",
        "I(grade %in% 2:3) + I(toupper(meno) == 'PRE') + ifelse(age > 60, 'old', meno)",
        "I(-(age - 50)^2 / 9 - (size - nodes)) + log(size, 2) + I(2^-grade) + I(!treated | er > 9)",
        "np.clip(age, 40, None) + center(size) + pmax(er, 3, na.rm = TRUE) + round(nodes / 2)",
    ],
)
def test_every_kind_of_term(right):
    check_python(sw.ipcw_glm(f"status ~ {right}", DATA), NEW)


def in_a_report(fit):
    return Equation(inside(fit), discreet=True)


def as_printed(equation, rows):
    text = str(equation).split("lp = ")[1].split("\n\n")[0]
    code = text.replace("^", "**").replace(" = ", " == ").replace("[", "(").replace("]", ")")
    code = compile(f"({code})", "", "eval")
    lp = np.array([eval(code, {"log": np.log}, row) for row in rows.to_dict("records")])
    return expit(lp)


def test_the_printed_text_is_enough_to_compute_a_risk():
    fit = sw.ipcw_glm("status ~ rcs(age, 4) * meno + ns(pgr, 3) + log(nodes)", DATA)
    found = as_printed(fit.equation(), DATA[::20])
    np.testing.assert_allclose(found, fit.predict(DATA[::20]), atol=3e-5)


@pytest.mark.parametrize(
    "term",
    ["bs(x)", "bs(x, 6) * meno", "bs(x, 4, degree = 1)", "bs(pmax(x, 40), 5)", "bs(x, knots = k)"],
)
def test_a_report_writes_a_b_spline_without_its_outer_knots(term, tmp_path):
    k = [50, 50.2, 60]  # noqa: F841 (the formula reads it)
    data = DATA.assign(x=DATA["age"] + np.random.default_rng(0).random(len(DATA)))
    fit = sw.ipcw_glm(f"status ~ {term}", data)
    np.testing.assert_allclose(as_printed(in_a_report(fit), data), fit.predict(), atol=3e-5)
    sw.save(fit, tmp_path / "fit")
    for equation in map(in_a_report, (fit, sw.load(tmp_path / "fit"))):
        shown = f"{equation} {equation.to_latex()} {equation.to_frame().index.tolist()}"
        numbers = np.array(re.findall(r"\d+\.\d+", shown), float)
        assert not np.isclose(numbers[:, None], [data.x.min(), data.x.max()], 1e-4).any()


@pytest.mark.parametrize("term", ["ns(size, 3)", "cr(age, 3)", "cut(age, 3, labels = FALSE)"])
def test_extreme_values_that_the_risks_need_are_shown_only_on_request(term):
    data = DATA.assign(size=DATA["size"].clip(None, 50))  # one patient has the least, which is 3
    fit = sw.ipcw_glm(f"status ~ {term}", data[::2] if "age" in term else data)
    for own in (fit, *([sw.recalibrate(fit, data[1::2], slope=False)] if "age" in term else [])):
        with pytest.raises(sw.SurvweightError, match="most extreme patients"):
            in_a_report(own)
        assert "lp =" in str(own.equation())


def test_one_persons_landmarks_do_not_make_a_crowd():
    data = DATA.assign(start=0, age=DATA["age"].clip(35, 70))
    data.loc[data["rfstime"].idxmax(), "age"] = 90
    options = {"tau": 900, "id": "pid", "landmarks": range(0, 600, 100), "censoring": "~ 1"}
    with pytest.raises(sw.SurvweightError, match="most extreme patients"):
        in_a_report(sw.ipcw_glm("Surv(start, rfstime, status) ~ ns(age, 2)", data, **options))


@settings(max_examples=15)
@given(st.text(min_size=1, max_size=8).map(lambda text: f"a{text}b"))
def test_any_name_or_level_stays_text(text):
    data = pd.DataFrame({"y": DATA["status"], text: np.where(DATA["treated"], text, "other")})
    equation, _ = check_python(sw.ipcw_glm("y ~ .", data), data[:9])
    latex = re.sub(r"\\[{}$%&#]", "", equation.to_latex())
    assert latex.count("{") == latex.count("}")
    assert not set("$%#") & set(latex)


def test_exported_code_refuses_what_predict_refuses():
    risk = exported(sw.ipcw_glm("status ~ meno + log(nodes)", DATA).equation())
    assert isinstance(risk("pre", 2), float)
    with pytest.raises(ValueError, match="meno must be one of: post, pre"):
        risk("Pre", 2)
    with np.errstate(all="ignore"), pytest.raises(ValueError, match="infinite"):
        risk("pre", 0)


def test_a_loaded_fit(tmp_path):
    sw.save(CASES["expressions"]()[0], tmp_path / "fit")
    check_python(sw.load(tmp_path / "fit"), NEW)


def test_baseline_jumps_are_exported_only_on_request():
    equation = CASES["competing cox"]()[0].equation()
    for export in (equation.to_r, equation.to_python):
        with pytest.raises(sw.SurvweightError, match="patient_data=True"):
            export()


def test_refusals():
    def double(x):
        return 2 * x

    dated = DATA.assign(day=pd.to_datetime(DATA["age"], unit="D"))
    for fit, message in [
        (sw.ipcw_glm("status ~ double(age)", DATA), r"double\(age\) cannot be written out"),
        (sw.ipcw_glm("status ~ day", dated), "it is a date"),
        (sw.ipcw_glm("status ~ qnorm(age / 100)", DATA), r"qnorm\(\) is not supported"),
        (sw.ipcw_tree("status ~ age", DATA), "Only a GLM, a GAM or a Cox model"),
    ]:
        with pytest.raises(sw.SurvweightError, match=message):
            fit.equation()
