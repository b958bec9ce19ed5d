"""A column's type is learned once, in training, and replayed."""

import datetime
import io
import warnings
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import survweight as sw
from survweight.errors import DataError
from survweight.formula.design import Design
from survweight.formula.formula import bind
from survweight.formula.frame import read_frame, read_labels, snapshot


@pytest.fixture
def cohort():
    return sw.datasets.simulate_cohort(600, seed=5)


def fit(side, data, learner=sw.ipcw_glm, **options):
    return learner(f"Surv(time, event) ~ {side}", data, tau=5, censoring="~ 1", **options)


def cycle(values, data):
    return np.resize(np.array(values, object), len(data))


def learn(side, data):
    formula = bind(f"~ {side}", data, {})
    return Design.learn(formula, read_frame(data, formula.variables), "contrasts")


def replay(design, data, strict=True):
    """Return a row for each row of the data, of NaN where it is not usable."""
    X, usable = design.matrix(read_frame(data, design.formula.variables), strict)
    full = np.full((len(data), design.width), np.nan)
    full[slice(None) if usable is None else usable] = X
    return full


WORDS = ["250.00", "250.0", "401.9", "7", "0", "1", "V45.81", "TRUE", "FALSE", "True", "False"]
WORDS += ["Unknown", "NA", ".", "none", "", None, 7, 2.5]
SIDES = ["t", "factor(t)", "as.numeric(t)", "is.na(t)", "tolower(t)", "I(t == '{0}')"]
SIDES += ["I(t %in% c('{0}', 7))", "ifelse(t != '{0}', x, 0)", "I(t == '{0}' | x > mean(x))"]
SIDES += ["factor(t) * scale(x)", "interaction(t, x > 3)", "relevel(factor(t), 1)", "I(t == u)"]
SIDES += ["ifelse(is.na(t), 'gap', t)", "I(t > 1)", "twice(t) + cut(x, quantile(x))"]


@given(
    st.lists(st.sampled_from(WORDS), min_size=2, max_size=5, unique=True),
    st.lists(st.lists(st.integers(0, 11), min_size=1, max_size=3), min_size=2, max_size=2),
    st.sampled_from([object, "category", "str"]),
)
def test_predicting_a_subset_equals_the_subset_of_the_predictions(words, subsets, dtype):
    text = pd.Series(np.resize(np.array(words, object), 12))
    text = text.astype(dtype).where(text.notna())
    data = pd.DataFrame({"t": text, "u": text[::-1].array, "x": np.arange(12.0)})
    for side in SIDES:
        try:
            formula = bind(f"~ {side.format(words[0])}", data, {"twice": lambda t: t + t})
            frame = read_frame(data, formula.variables)
            gaps = [np.zeros(12, bool), *formula.incomplete_rows(frame, formula.factors).values()]
            complete = np.flatnonzero(~np.any(gaps, axis=0))
            if not len(complete):
                continue
            design, X = Design.learn(formula, frame.take(complete), "contrasts")
        except sw.SurvweightError:
            continue
        whole = replay(design, data)
        assert_array_equal(whole[complete], X, side)
        for rows in subsets:
            assert_array_equal(replay(design, data.iloc[rows]), whole[rows], side)


@pytest.mark.parametrize(
    ("side", "values"),
    [
        ('I(code == "250.00")', ["250.00", "V45.81", "401.9"]),
        ("code", ["TRUE", "FALSE", "Unknown"]),
        ("factor(code)", ["250.0", "250.00", "401.9"]),
        ("factor(code)", [900000000000207008, 900000000000207009, 44054006]),
    ],
)
def test_one_row_alone_has_the_risk_that_it_has_in_the_frame(side, values, cohort, tmp_path):
    data = cohort.assign(code=cycle(values, cohort))
    model = fit(f"age + {side}", data)
    by_hand = "I(code == 0)" if "==" in side else "factor(code)"
    expected = fit(f"age + {by_hand}", cohort.assign(code=cohort.index % 3)).predict()
    sw.save(model, tmp_path / "model")
    for each in (model, sw.load(tmp_path / "model")):
        assert_allclose([each.predict(data.iloc[[j]]).item() for j in range(3)], expected[:3])


@pytest.mark.parametrize("side", ["code", "factor(code)", 'I(code == "{}")'])
@pytest.mark.parametrize("values", [["TRUE", "FALSE", "Unknown"], ["250.00", "V45.81", "E11"]])
def test_a_row_that_a_files_reader_retyped(side, values, cohort):
    data = cohort.assign(code=cycle(values, cohort))
    design, X = learn(side.format(values[0]), data)
    row = pd.read_csv(io.StringIO(data[:1].to_csv()))
    assert row["code"].dtype.kind in "bf"
    if side == "factor(code)" and values[0] == "250.00":
        with pytest.raises(DataError, match="Did you mean '250.00'"):
            replay(design, row)
    else:
        assert_array_equal(replay(design, row), X[:1])


@pytest.mark.parametrize(
    "side",
    ['I(g == "m")', 'I("m" != g)', 'I(g %in% c("m"))', 'ifelse(g == "m", age, 0)', "male(g)"],
)
@pytest.mark.parametrize("new", [["male", "female"], [1, 2], [True, False]])
def test_text_inside_an_expression_is_checked_like_a_factor(side, new, cohort):
    data = cohort.assign(g=cycle(["m", "f"], cohort))
    data.loc[0, "g"] = "unrecorded"
    formula = bind(f"~ {side}", data, {"male": lambda g: g == "m"})
    design, X = Design.learn(formula, read_frame(data, formula.variables), "contrasts")
    assert_array_equal(replay(design, data[:1]), X[:1])
    changed = pd.DataFrame({"g": new, "age": 50})
    with pytest.raises(
        DataError, match=f"g is '{new[0]}' in row 0, a level that the model was not"
    ):
        replay(design, changed)
    assert np.isfinite(replay(design, changed, strict=False)).all()


def test_text_is_checked_after_it_is_cleaned(cohort):
    design = learn('I(tolower(g) == "m")', cohort.assign(g=cycle(["m", "f"], cohort)))[0]
    assert replay(design, pd.DataFrame({"g": ["M", "F"]}))[:, 1].tolist() == [1, 0]


def test_a_long_list_of_codes_is_open_to_new_ones(cohort):
    codes = np.where(cohort.index % 2, "250.00", [f"V{j}" for j in cohort.index])
    design = learn('I(icd == "250.00")', cohort.assign(icd=codes))[0]
    assert replay(design, pd.DataFrame({"icd": ["250.0", "250.00"]}))[:, 1].tolist() == [0, 1]
    with pytest.raises(DataError, match="read them as text"):
        replay(design, pd.DataFrame({"icd": [250.0]}))


def test_a_saved_model_holds_no_patients_value(cohort, tmp_path):
    data = cohort.assign(note=cycle(["none", "other"], cohort))
    data.loc[3, ["note", "age"]] = ["Mrs Okafor", 103.217]
    sw.save(fit('age + I(note == "none")', data), tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"other" in content
    assert b"Okafor" not in content
    assert b"103.217" not in content


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        ("date", 2014, "x holds plain numbers, but the model was fitted on dates"),
        ("date", "2014-03-01", "x holds text, but the model was fitted on dates.*pd.to_datetime"),
        ("date", pd.Timedelta(days=3), "x holds durations, but the model was fitted on dates"),
        ("duration", 3, "x holds plain numbers, but the model was fitted on durations"),
        ("number", pd.Timedelta(days=20_000), "x holds durations, but .* plain numbers"),
        ("number", pd.Timestamp("1960-01-01"), "x holds dates, but .* plain numbers"),
        ("number", "high", "x must hold numbers, but has 'high'"),
        ("flag", 2, "x is '2' in row 0, but the model was fitted on True and False"),
        ("flag", "yes", "x is 'yes' in row 0, but the model was fitted on True and False"),
    ],
)
def test_a_column_of_another_kind_is_refused(trained, given, message, cohort):
    days = pd.to_timedelta(cohort["age"], unit="D")
    columns = {"number": cohort["age"], "duration": days, "flag": cohort["age"] > 55}
    x = (columns | {"date": pd.Timestamp("2014-01-01") + days})[trained]
    design = learn("I(x * 2)", cohort.assign(x=x))[0]
    with pytest.raises(DataError, match=message):
        replay(design, pd.DataFrame({"x": [given]}))
    for gap in (None, np.nan, pd.NaT):
        assert np.isnan(replay(design, pd.DataFrame({"x": [gap]}))).all()


def test_a_value_in_other_units_gets_its_risk_and_one_warning(cohort):
    data = cohort.assign(hdl=np.linspace(0.43, 3.9, len(cohort)))
    model = fit("age + hdl", data)
    new = data.assign(hdl=45)
    with pytest.warns(sw.SurvweightWarning) as caught:
        risk = model.predict(new, interval=True)["risk"]
    assert [str(warning.message) for warning in caught] == [
        "hdl is 45 in row 0, but lay between 0.4 and 4 in the training data. Are the units the "
        "same? Such a risk is an extrapolation."
    ]
    odds = np.exp(model.coef @ np.array([1, new["age"][0], 45]))
    assert risk[0] == pytest.approx(odds / (1 + odds))
    with pytest.warns(sw.SurvweightWarning, match="sbp is 1.2 in row 0"):
        fit("sbp", data).predict({"sbp": 1.2})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.predict({"age": [18, 105], "hdl": [0.2, 7]})
        replay(learn("hdl", data)[0], new, strict=False)


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float[pyarrow]"])
def test_single_precision_compares_as_in_pandas(dtype):
    typed = np.r_[np.arange(400, 1_400) / 100, np.arange(9_700, 9_999) / 1e7, 0, -5.7, 1e30]
    data = pd.DataFrame({"a1c": typed}).astype(dtype)
    assert_array_equal(read_frame(data, ["a1c"]).columns["a1c"][:-1], typed[:-1])
    single, cut = pd.Series(typed, dtype="float32"), np.float32(5.7)
    assert learn("I(a1c >= 5.7)", data)[1][:, 1].sum() == (single >= 5.7).sum()
    formula = bind("~ I(a1c > cut)", data, {"cut": cut})
    X = Design.learn(formula, read_frame(data, ["a1c"]), "contrasts")[1]
    assert X[:, 1].sum() == (single > cut).sum()


def from_stata(data, labels=None, **options):
    file = io.BytesIO()
    data.to_stata(file, write_index=False, value_labels=labels)
    return pd.read_stata(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    ("first", "message"),
    [(999, "age must hold numbers, but has 'Unknown'"), (50, "A value label in Stata")],
)
def test_a_value_label_does_not_make_a_factor_of_a_quantity(first, message, cohort):
    data = cohort[["time", "event"]].assign(age=np.r_[first, cohort["age"][1:]].astype(int))
    data = from_stata(data, {"age": {999: "Unknown"}})
    with pytest.raises(DataError, match=message):
        fit("age", data)


def test_statas_missing_values_are_missing(cohort):
    data = cohort[["time", "event", "age"]].assign(age=cohort["age"].mask(cohort.index < 3))
    assert_allclose(fit("age", from_stata(data, convert_missing=True)).coef, fit("age", data).coef)


def test_a_mark_among_one_digit_counts(cohort):
    counts = (cohort.index % 4).astype(str)
    found = fit("k", cohort.assign(k=counts.where(cohort.index > 0, ".")))
    assert_allclose(found.coef, fit("k", cohort.assign(k=cohort.index % 4)[1:]).coef)
    for mark in "?-":
        with pytest.raises(DataError, match=f"k must hold numbers, but has '[{mark}]'"):
            fit("k", cohort.assign(k=counts.where(cohort.index > 0, mark)))


def test_a_row_of_units_under_the_header_is_named(cohort):
    header, rows = (
        cohort[["time", "event", "sbp"]].to_csv(index=False, float_format="%g").split("\n", 1)
    )
    with pytest.raises(DataError, match="sbp holds numbers stored as text.*The cause is 'mmHg'"):
        fit("sbp", pd.read_csv(io.StringIO(f"{header}\n,,mmHg\n{rows}")))


def test_none_among_numbers_is_not_taken_for_missing(cohort):
    a_day = (cohort.index % 30).astype(str).where(cohort.index % 30 > 0, "none")
    with pytest.raises(DataError, match="cigarettes must hold numbers, but has 'none'"):
        fit("cigarettes", cohort.assign(cigarettes=a_day))


@pytest.mark.parametrize("dtype", [object, "datetime64[s]", "date32[pyarrow]"])
def test_a_date_that_means_still_open(dtype):
    dates = [datetime.date(9999, 12, 31), None, datetime.date(1970, 1, 3)]
    data = pd.DataFrame({"end": pd.Series(dates, dtype=dtype)})
    days = (dates[0] - datetime.date(1970, 1, 1)).days
    assert_array_equal(read_frame(data, ["end"]).columns["end"], [days, np.nan, 2])


@pytest.mark.parametrize("dtype", [None, object, "timestamp[us, tz=Europe/Berlin][pyarrow]"])
def test_a_difference_of_dates_is_exact_across_daylight_saving(dtype):
    entry = pd.Series(pd.date_range("2014-01-01 09:17", periods=400))
    data = pd.DataFrame({"entry": entry, "exit": entry + pd.Timedelta(days=180)})
    data = data.apply(lambda column: column.dt.tz_localize("Europe/Berlin"))
    assert (learn("I(exit - entry)", data.astype(dtype) if dtype else data)[1][:, 1] == 180).all()


def test_dates_in_two_zones_are_subtracted_as_instants():
    entry = pd.Series(pd.date_range("2014-01-01", periods=3, tz="Asia/Tokyo"))
    data = pd.DataFrame({"entry": entry, "exit": entry.dt.tz_convert("UTC")})
    assert (learn("I(exit - entry)", data)[1][:, 1] == 0).all()


@pytest.mark.parametrize("library", ["pyarrow", "polars"])
def test_tables_of_other_libraries(library, cohort):
    module = pytest.importorskip(library)
    table = module.table(cohort) if library == "pyarrow" else module.from_pandas(cohort)
    expected = fit("age + smoking", cohort).predict()
    assert_allclose(fit("age + smoking", table).predict(table), expected)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("patient_id", lambda rows: pd.Categorical(rows.map("P{}".format))),
        ("patient_id", lambda rows: (rows // 20).map("P{}".format)),
        ("patient_id", lambda rows: (rows // 3).where(rows > 0)),
        ("patient_id", lambda rows: pd.Categorical(rows // 3)),
        ("PatientNo", lambda rows: rows // 3),
        ("surname", lambda rows: (rows // 4).map("Name{}".format)),
    ],
)
def test_the_dot_refuses_an_identifier_that_is_categorical_or_repeated(name, make, cohort):
    data = cohort[["time", "event", "age"]].assign(**{name: make(cohort.index)})
    with pytest.raises(DataError, match=rf"{name} looks like an identifier.* \. - {name}"):
        fit(".", data, sw.ipcw_forest)


def test_the_dot_keeps_a_factor_of_many_common_levels(cohort):
    data = pd.DataFrame({"hospital": (cohort.index % 30).map("H{}".format)})
    assert bind("~ .", data, {}).predictors == ("hospital",)


@pytest.mark.parametrize(
    ("values", "levels", "codes"),
    [
        (["1.10", "1.1", None, " ", "1.1"], ("1.1", "1.10"), [1, 0, -1, -1, 0]),
        ([10**17 + 1, 10**17], (str(10**17), str(10**17 + 1)), [1, 0]),
        (pd.array([10**17 + 1, None, 9], "Int64"), ("9", str(10**17 + 1)), [1, -1, 0]),
        ([10**20 + 1, 10**20], (str(10**20), str(10**20 + 1)), [1, 0]),
        (
            [2e15 + 1, 2e15, np.nan, 1.5],
            ("1.5", "2" + "0" * 15, f"{2 * 10**15 + 1}"),
            [2, 1, -1, 0],
        ),
        (pd.Categorical(["a", "z", None], ["z", "unused", "a"]), ("z", "a"), [1, 0, -1]),
        ([True, False], ("False", "True"), [1, 0]),
    ],
)
def test_labels_are_exact(values, levels, codes):
    labels = read_labels(pd.DataFrame({"id": values}), "id")
    assert (labels.levels, labels.codes.tolist()) == (levels, codes)


def test_identifiers_that_lost_digits_are_refused():
    with pytest.raises(DataError, match="id holds 100000000000000000 .* lost its last digits"):
        read_labels(pd.DataFrame({"id": [10**17 + 1, None, 10**17]}), "id")


def test_a_snapshot_shares_nothing_with_the_arrays_behind_a_frame():
    numbers, index = np.arange(3.0), np.array([5, 3, 9])
    columns = {"plain": numbers, "arrow": pd.arrays.ArrowExtensionArray(pa.array(numbers))}
    data = pd.DataFrame(columns, index=pd.Index(index, copy=False), copy=False)
    copy = snapshot(data)
    numbers[0], index[0] = 7, 7
    assert data.iloc[0].tolist() == [7, 7]
    assert (copy.index[0], copy.iloc[0].tolist()) == (5, [0, 0])
