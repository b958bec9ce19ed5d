"""Data frames as people really hold them."""

import io
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import survweight as sw
from survweight.errors import DataError, FormulaError, SettingError

FORMULA = "Surv(time, event) ~ age + sbp + smoking"


def fit(data, formula=FORMULA, tau=5, **options):
    return sw.ipcw_glm(formula, data, tau=tau, **options)


def risks(data, formula=FORMULA, **options):
    return fit(data, formula, **options).predict().to_numpy()


NUMBERS = {
    **{name: name for name in ["int16", "uint8", "float32", "Int64", "Float64", "object"]},
    "arrow": "int64[pyarrow]",
    "sparse": pd.SparseDtype(float),
}


@pytest.mark.parametrize("dtype", NUMBERS.values(), ids=NUMBERS)
def test_numeric_types(cohort, dtype):
    changed = cohort.astype({"sbp": dtype, "event": dtype})
    assert_allclose(risks(changed), risks(cohort))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.map(Decimal),
        lambda x: x.map("{:.1f}".format),
        lambda x: x.map(" {:.1f} ".format).astype("string"),
        lambda x: pd.to_timedelta(x, unit="D"),
        lambda x: pd.Timestamp("1970-01-01") + pd.to_timedelta(x, unit="D"),
        lambda x: (pd.Timestamp("2000-01-01") + pd.to_timedelta(x, unit="D")).dt.date,
        lambda x: pd.Timestamp("2000-01-01", tz="UTC") + pd.to_timedelta(x, unit="D"),
        lambda x: (pd.Timestamp("2000-01-01") + pd.to_timedelta(x, unit="D")).dt.to_period("D"),
        lambda x: pd.to_timedelta(x, unit="D").astype("duration[s][pyarrow]"),
    ],
)
def test_numbers_in_other_clothes(cohort, convert):
    assert_allclose(risks(cohort.assign(sbp=convert(cohort["sbp"]))), risks(cohort), rtol=1e-7)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(object),
        lambda x: x.astype("string[python]"),
        lambda x: x.astype(str).astype(pd.ArrowDtype(pa.string())),
        lambda x: x.astype(str).astype(pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))),
        lambda x: " " + x.astype(str),
        lambda x: x.cat.add_categories("pipe").cat.as_ordered(),
        lambda x: x.cat.rename_categories([10, 20, 30]),
        lambda x: x.cat.codes.astype(str),
        lambda x: pd.cut(x.cat.codes, [-1, 0, 1, 2]),
    ],
)
def test_factor_types(cohort, convert):
    assert_allclose(risks(cohort.assign(smoking=convert(cohort["smoking"]))), risks(cohort))


@pytest.mark.parametrize("dtype", [bool, "boolean", "bool[pyarrow]", object, "category", str])
def test_logical_types(cohort, dtype):
    formula = "Surv(time, event) ~ age + diabetes"
    changed = cohort.astype({"event": bool, "diabetes": bool}).astype(
        {"event": dtype, "diabetes": dtype}
    )
    assert_allclose(risks(changed, formula), risks(cohort, formula))
    assert_allclose(fit(changed, formula).predict(cohort), fit(cohort, formula).predict(changed))


def test_status_as_text(cohort):
    data = cohort.assign(status=np.where(cohort["event"], "dead", "alive"))
    assert_allclose(risks(data, FORMULA.replace("event", 'status == "dead"')), risks(cohort))
    with pytest.raises(DataError, match=re.escape('Surv(time, status == "dead")')):
        fit(data, FORMULA.replace("event", "status"))
    with pytest.raises(DataError, match="status is never 'deaf'. Did you mean 'dead'?"):
        fit(data, FORMULA.replace("event", 'status == "deaf"'))
    data.loc[data["event"].idxmax(), "status"] = "Dead"
    with pytest.raises(DataError, match="'Dead', which differs from 'dead' only by case"):
        fit(data, FORMULA.replace("event", 'status == "dead"'))


def test_durations_and_dates(cohort):
    entry = pd.Timestamp("2001-02-03")
    data = cohort.assign(entry=entry, exit=entry + pd.to_timedelta(cohort["time"] * 365, unit="D"))
    formula, tau = FORMULA.replace("time", "exit - entry"), pd.Timedelta(days=5 * 365)
    assert_allclose(risks(data, formula, tau=tau), risks(cohort))
    data["time"] = data["exit"] - data["entry"]
    assert fit(data, tau=tau).update(". ~ . - age").tau == tau
    with pytest.raises(SettingError, match="tau needs a unit"):
        fit(data)
    with pytest.raises(SettingError, match="time holds plain numbers"):
        fit(cohort, tau=tau)


def test_missing_rows_are_dropped_once_counted_and_aligned(cohort):
    data = cohort.set_axis(np.arange(len(cohort)) // 2).astype({"sbp": "Int64"})
    data.iloc[3, data.columns.get_loc("sbp")] = pd.NA
    data.iloc[[3, 8], data.columns.get_loc("time")] = np.nan
    formula = "Surv(time, event) ~ age + bs(sbp) + I(sbp > 140)"
    found, expected = fit(data, formula), fit(cohort.drop([3, 8]), formula)
    assert_allclose(found.coef, expected.coef)
    assert found.weights.index.tolist() == np.delete(data.index, [3, 8]).tolist()
    assert "Rows dropped: 2 (2 missing time, 1 missing sbp)" in str(found)
    predicted = found.predict(data)
    assert predicted.index.equals(data.index)
    assert np.flatnonzero(predicted.isna()).tolist() == [3]
    assert found.predict(data.iloc[[3]], interval=True).isna().all(axis=None)
    assert found.predict(data[:0]).empty
    weights = sw.ipc_weights("Surv(time, event) ~ 1", data, tau=5)
    assert np.flatnonzero(weights.isna()).tolist() == [3, 8]


def test_a_formula_may_handle_its_own_missing_values(cohort):
    data = cohort.assign(bmi=cohort["bmi"].where(cohort.index % 5 > 0))
    found = fit(data, "Surv(time, event) ~ ifelse(is.na(bmi), median(bmi), bmi) + is.na(bmi)")
    by_hand = data.assign(filled=data["bmi"].fillna(data["bmi"].median()), gap=data["bmi"].isna())
    assert found.nobs == len(data)
    assert_allclose(
        found.predict(data[:1]), fit(by_hand, "Surv(time, event) ~ filled + gap").predict()[:1]
    )


@pytest.mark.parametrize("word", ["NA", ".", "", " ", "n/a"])
def test_a_word_for_missing_among_numbers(cohort, word):
    text = (
        cohort["sbp"].map("{:.1f}".format if not word.strip() else "{:.0f}".format).astype(object)
    )
    text[4] = word
    assert_allclose(fit(cohort.assign(sbp=text)).coef, fit(cohort.drop(4)).coef)


@pytest.mark.parametrize(
    ("spell", "message"),
    [
        ("{:.0f}".format, r"sbp holds numbers stored as text, such as '\d+'. Write as.numeric"),
        (lambda x: f"{x:.0f},5", r"sbp must hold numbers, but has '\d+,5'.*decimal="),
        (lambda x: "<100" if x < 100 else f"{x:.0f}", "sbp must hold numbers, but has '<100'"),
        ("{:.0f} mmHg".format, r"sbp must hold numbers, but has '\d+ mmHg'"),
        (lambda x: f"{x % 28 + 1:.0f}/03/2020", "sbp holds dates as text"),
        (lambda x: [x], "sbp holds values of type list"),
    ],
)
def test_numbers_as_text_never_become_dummies(cohort, spell, message):
    with pytest.raises(DataError, match=message):
        fit(cohort.assign(sbp=cohort["sbp"].map(spell)))


def test_text_becomes_numbers_where_only_numbers_make_sense(cohort):
    text = cohort.assign(sbp=cohort["sbp"].map("{:.0f}".format))
    formula = "Surv(time, event) ~ as.numeric(sbp) + log(sbp)"
    assert_allclose(risks(text, formula), risks(cohort, formula))
    assert_allclose(fit(cohort).predict(text), risks(cohort))


def test_variants_of_a_level(cohort):
    data = cohort.astype({"smoking": object})
    row = (data["smoking"] == "quit").idxmax()
    data.loc[row, "smoking"] = "quit "
    with pytest.warns(sw.SurvweightWarning, match="smoking has both 'quit ' and 'quit'"):
        assert_allclose(risks(data), risks(cohort))
    data.loc[row, "smoking"] = "Quit"
    with pytest.raises(DataError, match="smoking has both 'quit' and 'Quit'"):
        fit(data)
    assert_allclose(risks(data, FORMULA.replace("smoking", "tolower(smoking)")), risks(cohort))


def test_the_encoding_of_an_accent_does_not_make_a_level(cohort):
    spelt = np.where(cohort.index % 2, "arr\u00eat", "arre\u0302t")
    data = cohort.assign(
        smoking=cohort["smoking"].astype(str).mask(cohort["smoking"] == "quit", spelt)
    )
    assert_allclose(risks(data), risks(cohort))
    data.loc[0, "smoking"] = "never."
    with pytest.raises(DataError, match="both 'never' and 'never.'"):
        fit(data)


def test_new_data_is_matched_by_label(cohort):
    model = fit(cohort)
    few = (
        cohort[cohort["smoking"] == "current"]
        .astype({"smoking": str})
        .astype({"smoking": "category"})
    )
    assert_allclose(model.predict(few), model.predict()[few.index])
    assert_allclose(model.predict(cohort.loc[5]), model.predict()[[5]])
    with pytest.raises(DataError, match="smoking is 'curent' in row 0.*Did you mean 'current'?"):
        model.predict({"age": 50, "sbp": 120, "smoking": "curent"})
    with pytest.raises(DataError, match="no column 'sbp'. Did you mean 'SBP'?"):
        model.predict(cohort.rename(columns={"sbp": "SBP"}))


@pytest.mark.parametrize("spell", [int, "P{:05}".format])
def test_an_identifier_swept_in_by_the_dot(cohort, spell):
    with pytest.raises(DataError, match=r"key .* \. - key"):
        fit(cohort.assign(key=cohort.index.map(spell)), "Surv(time, event) ~ .")


def test_the_dot_leaves_out_weights_and_clusters(cohort):
    data = cohort[["time", "event", "age"]].assign(
        w=1 + cohort["diabetes"], family=cohort.index // 2
    )
    found = fit(data, "Surv(time, event) ~ .", weights="w", cluster="family")
    assert found.coef.index.tolist() == ["Intercept", "age"]


def test_files_read_the_wrong_way_are_recognised(cohort):
    def read(text):
        return pd.read_csv(io.StringIO(text))

    with pytest.raises(DataError, match="sep=';'"):
        fit(read(cohort.to_csv(sep=";", index=False)))
    with pytest.raises(DataError, match="skiprows="):
        fit(read("Export" + "," * 11 + "\n" + cohort.to_csv(index=False)))
    assert_allclose(risks(read(cohort.to_csv(index=False).replace(",", ", "))), risks(cohort))


def test_later_changes_to_the_data_do_not_reach_the_fit(cohort):
    expected, model = (
        fit(cohort.copy()).harrell_c.estimate,
        fit(cohort, weights=np.ones(len(cohort))),
    )
    assert "(weights)" not in cohort
    cohort.loc[:, "age"] = 50.0
    cohort.iloc[:, 0] = 1.0
    assert model.harrell_c.estimate == pytest.approx(expected)
    assert_allclose(model.update().coef, model.coef)


def test_what_is_not_data(cohort):
    with pytest.raises(DataError, match="pd.read_csv"):
        fit("cohort.csv")
    with pytest.raises(FormulaError, match="must be a string"):
        sw.ipcw_glm(cohort, FORMULA, tau=5)
    with pytest.raises(DataError, match="2 columns named 'age'"):
        fit(pd.concat([cohort, cohort["age"]], axis=1))
    with pytest.raises(DataError, match="3,000 of 3,000 have missing age"):
        fit(cohort.assign(age=np.nan))
    with pytest.raises(DataError, match="no rows"):
        fit(cohort[:0])
