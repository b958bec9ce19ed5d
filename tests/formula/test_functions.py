"""Each function and operator gives R's value, and uses or refuses every argument."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose

import survweight as sw
from survweight.errors import FormulaError
from survweight.formula.design import Design
from survweight.formula.formula import bind
from survweight.formula.frame import read_frame
from survweight.formula.values import as_numbers

R = json.loads((Path(__file__).parents[1] / "reference" / "formula.json").read_text("utf-8"))
DATA = pd.DataFrame(R["data"])


def value(expression, data=DATA, **scope):
    formula = bind(f"~ I({expression})", data, scope)
    return formula.evaluator(read_frame(data, formula.variables)).value(formula.factors[0])


def learn(side, data=DATA, **scope):
    formula = bind(f"~ {side}", data, scope)
    return Design.learn(formula, read_frame(data, formula.variables), "contrasts")


def replay(design, data):
    return design.matrix(read_frame(data, design.formula.variables))[0]


@pytest.mark.parametrize("expression", R["numbers"])
def test_numbers_equal_rs(expression):
    found = np.atleast_1d(as_numbers(value(expression), expression))
    assert_allclose(found, R["numbers"][expression], rtol=1e-13)
    assert len(found) == len(R["numbers"][expression])


@pytest.mark.parametrize("expression", R["levels"])
def test_levels_equal_rs(expression):
    found, expected = value(expression), R["levels"][expression]
    spelt = [level.replace(", ", ".") for level in found.levels]
    spelt = [level.replace("True", "TRUE").replace("False", "FALSE") for level in spelt]
    assert spelt == [level.replace(", ", ",").strip() for level in expected["levels"]]
    assert found.codes.tolist() == expected["codes"]


@pytest.mark.parametrize("side", R["matrices"])
def test_matrices_equal_rs(side):
    design, X = learn(side)
    assert_allclose(X, R["matrices"][side], rtol=1e-10, atol=1e-12)
    assert_allclose(replay(design, DATA[5:6]), X[5:6], atol=1e-12)


def test_text_is_sorted_as_in_r():
    words = pd.DataFrame({"word": sorted(R["sorted"])})
    assert list(value("word", words).levels) == R["sorted"]


def test_rounding_equals_rs_and_numpys():
    data = pd.DataFrame({"x": R["rounding"]["x"]})
    assert value("round(x, 1)", data).tolist() == R["rounding"]["one"]
    assert value("round(x, 2)", data).tolist() == R["rounding"]["two"]
    assert value("np.round(x, 1)", data).tolist() == data["x"].round(1).tolist()


@pytest.mark.parametrize(
    "text", ["x * 365 / 365.25 // 10", "2 * x % 7", "-x // 4 * 3", "x % 9 / 2"]
)
def test_pythons_operators_have_pythons_precedence(text):
    assert_allclose(value(text), np.asarray(patsy.dmatrix(f"0 + I({text})", DATA))[:, 0])


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ("cut(k, c(0, 1, 3))", "0 is in none of the intervals from 0 to 3. Add include.lowest"),
        ("cut(k, c(0, median(k), max(k)))", "0 is in none of the intervals"),
        ("cut(k, c(0, 1, 3), right = FALSE)", "3 is in none of the intervals"),
        ("cut(x, 2.5)", "must be a whole number"),
        ("cut(x, z)", "breaks must be constants"),
        ("cut(x, 3, right = 'no')", "right must be TRUE or FALSE; got 'no'"),
        ("I(x - mean(x, TRUE))", "the second argument is trim"),
        ("I(x - mean(x, z))", "the second argument is trim"),
        ("I(x - median(x, z))", "na.rm must be TRUE or FALSE; got z"),
        ("I(x / sd(x, 2))", "na.rm must be TRUE or FALSE; got 2"),
        ("I(x / var(x, z))", "too many positional arguments"),
        ("I(x / np.std(x, 1))", "too many positional arguments"),
        ("I(x / np.max(x, 0))", "too many positional arguments"),
        ("I(x - quantile(x, 0.1, 0.9))", "na.rm must be TRUE or FALSE; got 0.9"),
        ("I(x - mean(ifelse(flag, x, NA), na.rm = FALSE))", "some values are missing"),
        ("max(0, x - 50)", "write pmax() or pmin()"),
        ("I(k %in% c(1, NA))", "Write is.na(k) |"),
        ("poly(x, 2, 3)", "too many positional arguments"),
        ("round(x, 0.5)", "digits must be one whole number"),
        ("ns(x, df = 4, knots = 55)", "df asks for 3 inner knot(s), but knots has 1"),
        ("bs(x, df = 6, knots = 55)", "df asks for 3 inner knot(s), but knots has 1"),
        ("cr(x, df = 6, knots = 55)", "df asks for 4 inner knot(s), but knots has 1"),
        ("bs(x, Boundary.knots = c(0, 99), lower_bound = 5)", "not both"),
        ("rcs(x, 3, nk = 4)", "not also as nk"),
        ("ns(x, df = 2, df = 3)", "df is given twice"),
        ("ns(x, knots = z)", "knots must be at most 200 constants"),
        ("pmin(x, z, na.rm = TRUE, na_rm = FALSE)", "given twice"),
        ("Q('x', base = 2)", "Q() takes one column's name"),
        ("ifelse(flag, c(1, 2), 0)", "each branch must be a column or a single value"),
        ("scale(poly(x, 2))", "it takes one column"),
        ("C(k, Treatment(1.5))", "must be one whole number"),
        ("factor(k, levels = c(0, 0, 1, 2, 3))", "a level is repeated"),
        ("cut(x, seq(0, 99, 9, length.out = 3))", "not both"),
        ("ns(pmax(x - 70, 0), 3)", "of the values are 0, so every knot would fall there"),
        ("I(x + 1:24)", "must be a column of the data or a single number"),
        ("I(1:24 + 1)", "does not give a value for each row"),
        ("log(1:24)", "does not give a value for each row"),
        ("I(x - np.matmul(x, x))", "no function np.matmul"),
    ],
)
def test_an_argument_that_cannot_be_used_is_refused(side, message):
    with pytest.raises(sw.SurvweightError, match=re.escape(message)):
        learn(side)


def test_cut_is_open_only_at_an_end_that_came_from_the_data():
    typed = learn("cut(k, c(0, 1, 3), include.lowest = TRUE)")[0]
    half = learn("cut(k, c(0, 1, max(k)), include.lowest = TRUE)")[0]
    assert replay(half, pd.DataFrame({"k": [4]})).tolist() == [[1, 1]]
    for design, k in [(typed, -50), (typed, 4), (half, -50)]:
        with pytest.raises(FormulaError, match=f"{k} is in none of the intervals"):
            replay(design, pd.DataFrame({"k": [k]}))


@pytest.mark.parametrize("function", [pd.Series.cumsum, pd.Series.cummax, pd.Series.rank])
def test_a_function_that_looks_at_earlier_rows_is_refused(function):
    with pytest.raises(FormulaError, match="depends on the other rows"):
        learn("running(x)", running=function)


def test_hist_passes_through_like_surv():
    formula = bind("prodlim::Hist(z, k) ~ . - site", DATA, {})
    assert (formula.response.function, formula.predictors) == ("Hist", ("x", "flag", "g"))
