"""Patients' values leave only when asked for, and a fit keeps a copy of its own."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import survweight as sw
from survweight.errors import StorageError

FORMULA = "Surv(time, event) ~ age + sbp"
SECRET = "Patient-Name"
DATA = sw.datasets.simulate_cohort(500, seed=4).assign(name=SECRET, income=123456.789)


def glm(data=DATA, **options):
    return sw.ipcw_glm(FORMULA, data, **{"tau": 5} | options)


def knn(data=DATA, **options):
    return sw.ipcw_knn(FORMULA, data, **{"tau": 5} | options)


def imputed():
    return sw.impute(DATA.assign(sbp=DATA["sbp"].mask(DATA.index % 5 == 0)), FORMULA, m=2)


@pytest.mark.parametrize(
    "make",
    [
        knn,
        lambda: sw.ipcw_svm(FORMULA, DATA, tau=5, cost=1.0, sigma=1.0),
        lambda: knn(imputed()),
        lambda: knn(tau=[3, 5]).at(3),
        lambda: sw.tune(knn(), {"k": [30, 60]}, folds=2),
        lambda: sw.stack([glm(), knn()], folds=2),
    ],
    ids=["knn", "svm", "pooled", "one horizon", "tuned", "stack"],
)
def test_a_model_made_of_rows_is_saved_only_on_request(make, tmp_path):
    fit, path = make(), tmp_path / "fit"
    with pytest.raises(StorageError, match="patient_data=True"):
        sw.save(fit, path)
    assert not list(tmp_path.iterdir())
    sw.save(fit, path, patient_data=True)
    loaded = sw.load(path)
    assert loaded.predict(DATA).equals(fit.predict(DATA))
    with pytest.raises(StorageError, match="patient_data=True"):
        sw.save(loaded, path)


@pytest.mark.parametrize(
    "make",
    [
        glm,
        lambda: glm(imputed()),
        lambda: glm(tau=[3, 5]).at(3),
        lambda: glm(censoring="~ age", weights="bmi").update(". ~ age"),
        lambda: sw.ipcw_tree(FORMULA, DATA, tau=5, validation=DATA[::2]),
        lambda: sw.stack([glm(), glm(ridge=50)], folds=2),
    ],
    ids=["plain", "pooled", "one horizon", "updated", "validation", "stack"],
)
def test_a_pickle_holds_no_column_that_the_model_never_used(make):
    fit = make()
    expected = str(fit), sw.cross_validate(fit, 2).brier.estimate
    for result in (fit.summary(), fit.summary(DATA[::2]), sw.cross_validate(fit, 2), fit):
        content = pickle.dumps(result)
        assert SECRET.encode() not in content
        assert np.float64(123456.789).tobytes() not in content
    copy = pickle.loads(content)
    assert (str(copy), sw.cross_validate(copy, 2).brier.estimate) == expected


@pytest.mark.parametrize("layout", ["frame", "repeated names", "dict", "arrow", "list", "imputed"])
@pytest.mark.parametrize("large", [False, True])
def test_changing_the_arrays_behind_the_data_does_not_reach_the_fit(layout, large, monkeypatch):
    if large:
        monkeypatch.setattr("survweight.formula.frame._SMALL_TABLE", 0)
    names = ["time", "event", "age", "sbp", "bmi"]
    matrix, index, weights = DATA[names].to_numpy(copy=True), np.arange(500), np.ones(500)
    data = pd.DataFrame(matrix, pd.Index(index, copy=False), names, copy=False)
    if layout == "repeated names":
        matrix = np.c_[matrix, matrix[:, :2]]
        data = pd.DataFrame(matrix, None, [*names, "spare", "spare"], copy=False)
    elif layout in ("dict", "arrow"):
        matrix = matrix.T.copy()
        data = dict(zip(names, matrix, strict=True))
        if layout == "arrow":
            data = pd.DataFrame(
                {k: pd.arrays.ArrowExtensionArray(pa.array(v)) for k, v in data.items()}, copy=False
            )
    elif layout != "frame":
        data = [data, data] if layout == "list" else sw.impute(data, FORMULA, m=2)
    fit, expected = glm(data, weights=weights), glm()
    matrix[:], index[:], weights[::2] = matrix[::-1] + 1, 7, 9
    assert_allclose(fit.summary().brier.estimate, expected.summary().brier.estimate)
    pd.testing.assert_series_equal(fit.predict(), expected.predict(), check_index_type=False)
    assert_allclose(fit.update(tau=4).coef, expected.update(tau=4).coef)
    if layout != "list":
        assert_allclose(*(sw.cross_validate(f, 2).predictions for f in (fit, expected)))
