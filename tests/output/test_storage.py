import hashlib
import io
import json
import os
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import survweight as sw
from survweight.base import tags
from survweight.errors import NotAvailableError, SettingError, StorageError
from survweight.storage import archive

FORMULA = "Surv(time, event) ~ ns(age, 3) + I(sbp - mean(sbp)) + smoking"
SAVED = Path(__file__).parents[1] / "saved"
DATA = sw.datasets.simulate_cohort(1_500, seed=2)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "fit.survweight"
    sw.save(sw.ipcw_glm(FORMULA, DATA, tau=5), path)
    return path


def members_of(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def repack(source, target, change, sign=True, compression=zipfile.ZIP_STORED):
    members = members_of(source)
    change(members)
    manifest = json.loads(members.pop("manifest.json"))
    if sign:
        manifest["sha256"] = {
            name: hashlib.sha256(data).hexdigest() for name, data in members.items()
        }
    with zipfile.ZipFile(target, "w", compression) as file:
        for name, data in {"manifest.json": json.dumps(manifest), **members}.items():
            file.writestr(name, data)
    return target


def edit(name, old, new):
    def change(members):
        assert old in members[name]
        members[name] = members[name].replace(old, new)

    return change


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("format-*/*.survweight")), ids=lambda path: path.stem
)
def test_files_of_earlier_releases_open_whole(path):
    if any(name.endswith(".skops") for name in members_of(path)):
        pytest.importorskip("sklearn", "1.9")  # the version that wrote it
    cox = ["linear_model.coxph.BreslowEstimator", "linear_model.coxph.CoxPHSurvivalAnalysis"]
    trusted = [f"sksurv.{name}" for name in (*cox, "functions.StepFunction")]
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    fit, data = sw.load(path, trusted=trusted), sw.datasets.load("rotterdam")
    assert_allclose(fit.predict(data[::150]), expected["risks"], rtol=1e-4)
    assert_allclose(fit.to_frame()["estimate"], np.array(expected["statistics"], float), rtol=1e-12)
    assert str(fit).startswith(expected["title"])


def test_no_patient_rows_are_saved(tmp_path):
    sizes = []
    for rows in (3_000, 30_000):
        data = sw.datasets.simulate_cohort(rows).assign(name="Patient-Name")
        data.index = "Record-" + data.index.astype(str)
        sw.save(sw.ipcw_glm(FORMULA, data, tau=5, weights=data["bmi"]), tmp_path / "fit")
        content = (tmp_path / "fit").read_bytes()
        assert b"Patient-Name" not in content
        assert b"Record-" not in content
        sizes.append(len(content))
    assert abs(sizes[1] - sizes[0]) < 500
    with pytest.raises(NotAvailableError, match="holds no patient rows"):
        sw.load(tmp_path / "fit").predict()


def test_a_users_function_must_be_passed(tmp_path):
    def cube(x):
        return x**3

    fit = sw.ipcw_glm("Surv(time, event) ~ cube(age)", DATA, tau=5)
    sw.save(fit, tmp_path / "fit")
    with pytest.raises(StorageError, match=r"functions=\{'cube': cube\}"):
        sw.load(tmp_path / "fit")
    assert sw.load(tmp_path / "fit", {"cube": cube}).predict(DATA).equals(fit.predict())


def test_scikit_learn_types_need_trust(tmp_path):
    steps = FunctionTransformer(np.copy), LogisticRegression()
    for estimator in (make_pipeline(*steps), HistGradientBoostingClassifier(max_iter=3)):
        fit = sw.ipcw_fit(FORMULA, DATA, estimator, tau=5)
        sw.save(fit, tmp_path / "fit")
        with pytest.raises(StorageError, match="trusted=") as caught:
            sw.load(tmp_path / "fit")
        trusted = json.loads(str(caught.value).split("trusted=")[1][:-1].replace("'", '"'))
        assert sw.load(tmp_path / "fit", trusted=trusted).predict(DATA).equals(fit.predict())


@pytest.mark.parametrize("call", ["open('{}', 'w')", "np.save('{}', age)", "os.mkdir('{}')"])
def test_a_stored_formula_cannot_call_python(original, tmp_path, call):
    marker = tmp_path / "marker.npy"
    text = call.format(marker.as_posix()).encode()
    path = repack(original, tmp_path / "fit", edit("model.json", b"ns(age, 3)", text))
    with pytest.raises(StorageError, match="calls a function that was not supplied"):
        sw.load(path).update(data=DATA)
    as_column = edit("model.json", b'"column":null', b'"column":"~ ' + text + b'"')
    with pytest.raises(StorageError, match="cannot be named"):
        sw.load(repack(original, tmp_path / "fit", as_column)).update(data=DATA)
    assert not marker.exists()


def as_objects(members):
    buffer = io.BytesIO()
    np.save(buffer, np.array([None], object))
    members["0.npy"] = buffer.getvalue()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (edit("model.json", b'"tau":5.0', b'"tau":9.0'), {"sign": False}, "was altered"),
        (edit("manifest.json", b'"format": 2', b'"format": 99'), {}, "Upgrade survweight"),
        (edit("model.json", b'"type":"glm"', b'"type":"Popen"'), {}, "not hold a valid model"),
        (edit("model.json", b'"Treatment"', b'"dmatrix"'), {}, "not hold a valid model"),
        (lambda members: members.update({"model.json": b"[" * 100_000}), {}, "valid model"),
        (as_objects, {}, "does not hold numbers"),
        (lambda members: None, {"compression": zipfile.ZIP_DEFLATED}, "compressed"),
    ],
)
def test_faulty_files(original, tmp_path, change, options, message):
    with pytest.raises(StorageError, match=message):
        sw.load(repack(original, tmp_path / "fit", change, **options))


def test_oversized_files(original, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MOST_BYTES", 1_000)
    with pytest.raises(StorageError, match="over the limit"):
        sw.load(original)
    with pytest.raises(StorageError, match="over the limit"):
        sw.save(sw.ipcw_glm(FORMULA, DATA, tau=5), tmp_path / "fit")


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_damage_is_noticed_or_harmless(original, place, mask, cut):
    content = bytearray(original.read_bytes())
    at = int(place * len(content))
    content[at] ^= mask
    damaged = original.with_name("damaged")
    damaged.write_bytes(content[:at] if cut else content)
    try:
        fit = sw.load(damaged)
    except StorageError:
        return
    assert not cut
    assert str(fit) == str(sw.load(original))


def test_a_failed_save_leaves_the_old_file(original, tmp_path, monkeypatch):
    path = tmp_path / "fit"
    path.write_bytes(b"old")

    def full(_):
        raise OSError("No space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        sw.save(sw.load(original), path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("fit", b"old")]
    with pytest.raises(SettingError, match="folder that does not exist"):
        sw.save(sw.load(original), tmp_path / "missing" / "fit")


def test_every_saved_tag_and_field_is_in_a_kept_file():
    kept = set()

    def note(entry):
        if "fields" in entry:
            kept.update((entry["type"], key) for key in ["", *entry["fields"]])
        return entry

    for path in (SAVED / f"format-{archive.FORMAT}").glob("*.survweight"):
        json.loads(members_of(path)["model.json"], object_hook=note)
    ours = {tag: kind for tag, kind in tags.CLASSES.items() if "." not in tag}
    wanted = {(tag, key) for tag, kind in ours.items() for key in ["", *tags.field_tags(kind)]}
    assert wanted == kept, sorted(wanted ^ kept)


@sw.saved("tests.constant")
@dataclass(frozen=True)
class Constant(sw.Model):
    level: float = field(metadata={"tag": "value"})

    def risk(self, X):
        return np.full(len(X), self.level)


@sw.saved("tests.mean")
@dataclass(frozen=True)
class Mean(sw.Learner):
    def fit(self, training):
        return sw.Trained(Constant(training.mean_risk))


def test_a_users_own_learner_is_saved_under_its_tags(tmp_path):
    fit = sw.ipcw_fit(FORMULA, DATA, Mean(), tau=[3, 5])
    sw.save(fit, tmp_path / "fit")
    assert sw.load(tmp_path / "fit").predict(DATA).equals(fit.predict())
    text = members_of(tmp_path / "fit")["model.json"]
    assert (b'"tests.constant","fields":{"value"' in text, b"Constant" in text) == (True, False)
