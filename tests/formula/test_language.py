import json
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import survweight as sw
from survweight.base.terms import column_labels
from survweight.errors import DataError, FormulaError
from survweight.formula.design import Design
from survweight.formula.formula import bind
from survweight.formula.frame import read_frame

MATRICES = json.loads((Path(__file__).parents[1] / "reference" / "core.json").read_text())[
    "matrices"
]


def learn(side, data, **scope):
    formula = bind(f"~ {side}", data, scope)
    return Design.learn(formula, read_frame(data, formula.variables), "contrasts")


def replay(design, data):
    return design.matrix(read_frame(data, design.formula.variables))[0]


def labels(side, data):
    return column_labels(learn(side, data)[0].terms)


@pytest.mark.parametrize("side", MATRICES)
def test_matrix_equals_r_and_replays_on_one_row(side, gbsg, spaced):
    design, X = learn(side, gbsg)
    assert_allclose(spaced(X, 12), MATRICES[side], rtol=1e-9, atol=1e-11)
    assert_allclose(replay(pickle.loads(pickle.dumps(design)), gbsg[7:8]), X[7:8], atol=1e-12)


def test_beyond_the_training_range(gbsg, from_r):
    far = pd.DataFrame({"age": [5, 100]})
    assert_allclose(
        replay(learn("0 + ns(age, 4)", gbsg)[0], far), from_r["outside"]["ns"], atol=1e-9
    )
    assert_allclose(replay(learn("0 + poly(age, 3)", gbsg)[0], far), from_r["outside"]["poly"])
    line = replay(learn("bs(age, 5)", gbsg)[0], pd.DataFrame({"age": [80 - 1e-6, 80, 90, 100]}))
    assert_allclose(line[3] - line[2], line[2] - line[1], atol=1e-12)
    assert_allclose((line[1] - line[0]) * 1e7, line[2] - line[1], atol=1e-5)
    for side in ("cut(age, 3)", "cut(age, quantile(age), include.lowest = TRUE)"):
        assert replay(learn(side, gbsg)[0], far)[:, -1].tolist() == [0, 1]


def test_rcs_in_a_small_sample(gbsg, from_r):
    assert_allclose(learn("0 + rcs(age, 4)", gbsg[:60])[1][:5], from_r["outside"]["rcs_small"])


@pytest.mark.parametrize(
    "side",
    [
        "C(grade) + np.log(size) + I(age ** 2)",
        "C(grade, Treatment(reference=2)) + center(age) + standardize(size)",
        "C(grade, Sum) + Q('age')",
        "C(grade, Helmert)",
        "C(grade, Poly)",
        "C(grade, Diff())",
        "C(grade, levels=[3, 1, 2])",
        "(age + size + nodes) ** 2",
        "bs(age, df=5, include_intercept=True, lower_bound=0, upper_bound=99) - 1",
        "cr(age, df=4) - 1",
        "cr(age, df=4, constraints='center')",
        "np.where(nodes > 2, np.sqrt(er), np.minimum(age, 50))",
    ],
)
def test_patsys_spellings(side, gbsg):
    expected = np.asarray(patsy.dmatrix(side.replace("reference=2", "reference=1"), gbsg))
    if "reference" in side:  # patsy reads a level first, as here
        expected = np.asarray(patsy.dmatrix(side, gbsg))
    assert_allclose(learn(side, gbsg)[1], expected, atol=1e-10)


def test_names_and_order():
    data = pd.DataFrame(
        {"ph.ecog": [0, 1, 2, 1], "blood pressure": [1, 5, 2, 8], "g": list("abab")}
    )
    data["lambda"], data["C"], data["log"], data[7] = [1, 2, 4, 3], [2, 3, 5, 7], [9, 4, 6, 1], 1.5
    assert labels("ph.ecog * g + `blood pressure` + lambda + log(log) + C(C > 3) + `7`", data) == [
        *["Intercept", "ph.ecog", "g[b]", "blood pressure", "lambda", "log(log)"],
        *["C(C > 3)[True]", "7", "ph.ecog:g[b]"],
    ]
    assert labels(". - g - log - `7` - C - lambda", data) == [
        "Intercept",
        "ph.ecog",
        "blood pressure",
    ]
    assert (
        learn("I(g == 'a^b' | g == 'a')", data.assign(g=["a^b", "a", "c", "c"]))[1][:, 1].sum() == 2
    )


def test_labels_by_position_and_interval_numbers(gbsg):
    design, X = learn(
        "factor(grade, labels = c('z', 'y', 'x')) + cut(age, 3, labels = FALSE)", gbsg
    )
    assert_allclose(
        X[:, 1:],
        np.c_[gbsg["grade"] == 2, gbsg["grade"] == 3, pd.cut(gbsg["age"], 3, labels=False) + 1],
    )
    assert_allclose(replay(design, gbsg[gbsg["grade"] == 3]), X[gbsg["grade"] == 3])
    assert labels("interaction(meno, hormon)", gbsg)[-1] == "interaction(meno, hormon)[1, 1]"


def test_small_integers_do_not_overflow():
    data = pd.DataFrame({"age": np.array([90, 100], np.int8)})
    assert learn("I(age^2)", data)[1][:, 1].tolist() == [8100, 10000]


def test_the_callers_constants_and_functions_are_captured(cohort):
    my_knots, shift = np.array([50, 60]), 3

    def root(x):
        return np.sqrt(x)

    fit = sw.ipcw_glm(
        "Surv(time, event) ~ ns(age, knots=my_knots) + root(sbp + shift)", cohort, tau=5
    )
    plain = sw.ipcw_glm(
        "Surv(time, event) ~ ns(age, knots=c(50, 60)) + sqrt(sbp + 3)", cohort, tau=5
    )
    my_knots[0], shift = 45, 100
    assert_allclose(fit.predict(cohort[:shift]), plain.predict(cohort[:shift]))
    assert_allclose(fit.update(tau=4).coef, plain.update(tau=4).coef)


def test_a_function_of_all_rows_is_learned_or_refused(gbsg):
    design, X = learn("I(age - middle(age))", gbsg, middle=lambda x: x.median())
    assert_allclose(replay(design, gbsg[:1]), X[:1])
    with pytest.raises(FormulaError, match="depends on the other rows"):
        learn("demean(age)", gbsg, demean=lambda x: x - x.mean())


def test_without_data_variables_come_from_the_caller(cohort):
    time, event, age, sbp, bmi = (
        cohort[c].to_numpy() for c in ["time", "event", "age", "sbp", "bmi"]
    )
    formula = "Surv(time, event) ~ age + bs(sbp)"
    bare, framed = sw.ipcw_glm(formula, tau=5), sw.ipcw_glm(formula, cohort, tau=5)
    assert_allclose(bare.coef, framed.coef)
    assert_allclose(bare.update(". ~ . + bmi").coef, framed.update(". ~ . + bmi").coef)
    with pytest.raises(DataError, match="no column 'sbp'"):
        bare.predict({"age": 50})
    sbp = sbp[:-1]
    with pytest.raises(DataError, match="sbp has 2,999 values but time has 3,000"):
        sw.ipcw_glm(formula, tau=5)
    assert len(time) == len(event) == len(age) == len(bmi)


@pytest.mark.parametrize("side", ["weight", "log(weight)", "I(age * weight)", "pmin(age, weight)"])
def test_the_callers_variable_never_stands_in_for_a_column(side, gbsg):
    with pytest.raises((DataError, FormulaError), match="weight"):
        learn(side, gbsg, weight=np.ones(len(gbsg)))


@pytest.mark.parametrize(
    ("side", "message"),
    [
        ("agee", "no column 'agee'. Did you mean 'age'?"),
        (". - pidd", "no column 'pidd'. Did you mean 'pid'?"),
        (".", "pid looks like an identifier"),
        ("age^2", "write I(age^2)"),
        ("age > 50", "write I(age > 50)"),
        ("age + (1 | grade)", "pass cluster="),
        ("2 * age", "2 cannot be a term"),
        ("age +", "expected a name or a number but found the end"),
        ("log(age", "expected ')'"),
        ("age size", "`backticks`"),
        ("gbsg$age", "'$' has no meaning"),
        ("I(grade = 1)", "Its arguments are: x"),
        ("I(1 < age < 2)", "join comparisons with &"),
        ("lg(age)", "Did you mean 'log'?"),
        ("log(pgr)", "log(pgr) is -inf in row 0"),
        ("bs(age, df = 2)", "df must be a whole number from 3"),
        ("ns(age, knots = 99)", "one is at 99"),
        ("cut(age, c(30, 50))", "in none of the intervals"),
        ("factor(grade, levels = 1:2)", "leave out '3'"),
        ("relevel(grade, 7)", "'7' is not a level"),
        ("mean(age)", "does not give a value for each row"),
        ("s(age):size", "cannot be part of an interaction"),
        ("log(" * 60 + "age" + ")" * 60, "nested more than 50 deep"),
        ("age + " * 20_000 + "age", "the limit is 100,000"),
        ("*".join(f"log(age + {k})" for k in range(40)), "limit"),
        ("factor(pgr):factor(er)", "the limit is 5,000"),
        ("I(age %in% 1:1e12)", "at most 2,000 steps"),
    ],
    ids=lambda text: text[:25],
)
def test_mistakes_are_explained(side, message, gbsg):
    with pytest.raises(sw.SurvweightError, match=re.escape(message)):
        learn(side, gbsg)


ARITHMETIC = st.recursive(
    st.sampled_from(["a", "b", "2.0", "0.5"]),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from([" + ", " - ", " * ", " / "]), inner).map("".join),
        inner.map("({})".format),
        inner.map("-{}".format),
        inner.map("abs({})^-b^2".format),
    ),
    max_leaves=8,
)


@given(ARITHMETIC)
def test_arithmetic_follows_the_usual_precedence(expression):
    data = pd.DataFrame({"a": [1.7, 3.1], "b": [0.6, 1.3]})
    formula = bind(f"~ I({expression})", data, {})
    found = formula.evaluator(read_frame(data, "ab")).value(formula.factors[0])
    columns = {name: data[name].to_numpy() for name in data}
    python = re.sub(r"(\d\.\d)", r"number(\1)", expression.replace("^", "**"))
    with np.errstate(all="ignore"):
        expected = eval(python, {"number": np.float64, **columns})
    assert_allclose(found, expected, rtol=1e-12)


TERMS = st.recursive(
    st.sampled_from("abcd"),
    lambda inner: st.tuples(inner, st.sampled_from("+*:/"), inner).map(
        lambda p: f"({' '.join(p)})"
    ),
    max_leaves=7,
)


@given(TERMS)
def test_term_algebra_agrees_with_patsy(side):
    terms = bind(f"~ {side}", pd.DataFrame(columns=list("abcd")), {}).terms
    expected = patsy.ModelDesc.from_formula(side).rhs_termlist
    assert {frozenset(f.text for f in term) for term in terms} == {
        frozenset(f.name() for f in term.factors) for term in expected
    }


PIECES = [*"age grade 1 0 -2 'x' ( ) , + - * / : ^ %in% == & ! = . TRUE NA NULL ` ~".split()]
PIECES += [
    f"{name}(" for name in "I c bs ns rcs poly cut factor C ifelse s scale mean strata".split()
]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=7), min_size=20, max_size=20))
def test_any_text_gives_a_matrix_or_our_own_error(texts):
    data = pd.DataFrame({"age": np.arange(30.0) ** 1.5, "grade": list("abc") * 10})
    for pieces in texts:
        text = " ".join(pieces)
        try:
            X = learn(text + ")" * (text.count("(") - text.count(")")), data)[1]
        except sw.SurvweightError:
            continue
        assert len(X) == 30
        assert np.isfinite(X).all()
