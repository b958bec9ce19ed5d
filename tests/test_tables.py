import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import survweight as sw

AWKWARD = "<b>$1 & 5%_|{x}\\"


@pytest.fixture(scope="module")
def results():
    data = sw.datasets.simulate_cohort(2_000)
    data["g"] = np.where(data["age"] > 60, AWKWARD, "0 plain")
    fit = sw.ipcw_glm("Surv(time, event) ~ 0 + g + sbp", data, tau=5)
    tree = sw.ipcw_tree("Surv(time, event) ~ g", data, tau=5)
    models = {AWKWARD: fit, "tree": tree}
    labelled = [
        fit,
        tree,
        sw.compare(models, data),
        sw.decision_curve(models, data),
        sw.stack(models),
    ]
    others = [
        fit.summary(data),
        fit.harrell_c,
        fit.k_calibration,
        sw.nri(fit, tree, data),
        sw.validate(fit, 3),
    ]
    return labelled, others


def parse(html):
    return ElementTree.fromstring(html.replace("<br>", "<br/>"))


def test_every_result_exports(results):
    for result in (*results[0], *results[1]):
        assert isinstance(result.to_frame(), pd.DataFrame)
        numbers = set(re.findall(r"\d\.\d{3,}", str(result)))
        assert numbers
        for text in (result._repr_html_(), result.to_markdown(), result.to_latex()):
            assert all(number in text for number in numbers)
        assert not re.search(r"color:(?!inherit)|background", result.to_html())  # any theme


def test_labels_stay_text(results):
    for result in results[0]:
        assert AWKWARD in str(result)
        assert AWKWARD in "".join(parse(result.to_html()).itertext())
        assert r"\textless{}b\textgreater{}\$1" in result.to_latex()
    assert r"\<b\>\$1 \& 5%\_\|{x}\\" in results[0][0].to_markdown()


@given(st.text(st.characters(codec="ascii", categories=["L", "N", "P", "S", "Zs"]), min_size=1))
def test_any_label_keeps_the_tables_shape(label):
    table = sw.Table({"label": [label], "n": [1_200]}, title=label)
    assert [cell.text for cell in parse(table.to_html()).iter("td")] == [label, "1,200"]
    row = table.to_markdown().splitlines()[-1]
    assert re.sub(r"\\.", "", row).count("|") == 3
    assert re.sub(r"\\(.)", r"\1", row) == f"| {label} | 1,200 |"
    bare = re.sub(
        r"\\ensuremath\{\\sim\}|\\text[a-z]+\{\}|\\[&%$#_{}]",
        "",
        table.to_latex().splitlines()[-3][:-2],
    )
    assert (bare.count("&"), set(bare) & set("\\%$#_~^")) == (1, set())


def test_a_data_frame_and_its_formats():
    frame = pd.DataFrame(
        {"x": [0.123456, np.nan], "pvalue": [1e-9, 0.5]}, pd.Index(["a", "b"], name="term")
    )
    assert str(sw.Table(frame)).splitlines() == [
        "term       x   pvalue",
        "a     0.1235  <0.0001",
        "b              0.5000",
    ]
