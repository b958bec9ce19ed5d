import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import survweight as sw

FORMULA = "Surv(time, event) ~ age + smoking"
HOSTILE = "<script>document.title = 'run'</script>"
# A page of our own that looks into the report once the browser has laid it out.
PROBE = """<iframe src="report.html" width="1000" height="800" onload="
  const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
  document.body.textContent = JSON.stringify({
    title: page.title, text: page.body.innerText, scripts: all('script').length,
    headings: all('h2').map(h => h.innerText), tables: all('table').map(t => t.offsetHeight),
    images: all('img').map(image => image.naturalWidth)})"></iframe>"""


def text_of(path):
    return re.sub(r"<[^>]*>", " ", path.read_text(encoding="utf-8"))


def test_in_a_browser(cohort, tmp_path):
    browser = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if browser is None:
        assert not os.environ.get("CI"), "CI must install a browser"
        pytest.skip("no Chromium on PATH")
    cohort["smoking"] = cohort["smoking"].cat.rename_categories({"quit": HOSTILE})
    fit = sw.ipcw_glm(FORMULA, cohort[:2_000], tau=5)
    sw.report(fit, tmp_path / "report.html", cohort[2_000:], title=HOSTILE)
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "probe.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, check=True, text=True, timeout=120).stdout
    page = json.loads(
        re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1].replace("&lt;", "<").replace("&gt;", ">")
    )
    assert page["headings"] == [
        "Data",
        "Censoring",
        "Model",
        "Performance",
        "Calibration",
        "Net benefit",
        "Methods",
        "Versions",
    ]
    assert (len(page["tables"]), len(page["images"])) == (7, 6)
    assert min(page["tables"] + page["images"]) > 0
    assert (page["title"], page["scripts"]) == (HOSTILE, 0)
    assert f"smoking[{HOSTILE}]" in page["text"]
    assert f"{fit.summary(cohort[2_000:]).harrell_c.estimate:.4f}" in page["text"]


def test_the_methods_say_what_was_done(tmp_path):
    data = sw.datasets.simulate_cohort(
        4_000, dependent_censoring=True, competing=True, missing=True
    )
    fit = sw.ipcw_glm(FORMULA + " + bmi", data, tau=5, cause=1, cluster=data.index // 2)
    text = text_of(sw.report(fit, tmp_path / "report.html"))
    for phrase in (
        "a Cox model (~ age + smoking + bmi)",
        "score test showed",
        "competing events",
        "clusters",
        "missing bmi",
        "is optimistic",
    ):
        assert phrase in text
    text = text_of(
        sw.report(fit.update(strategy="discard", censoring="~ 1"), tmp_path / "report.html")
    )
    assert "discarded" in text
    assert "Cox" not in text
    assert not re.search(r"""(src|href)=["'](?!data:)""", (tmp_path / "report.html").read_text())


def test_comparisons_binary_outcomes_and_loaded_models(cohort, tmp_path):
    path = tmp_path / "report.html"
    fits = {"glm": sw.ipcw_glm("event ~ age", cohort), "tree": sw.ipcw_tree("event ~ age", cohort)}
    text = text_of(sw.report(fits | {"points": np.arange(len(cohort))}, path, cohort))
    assert "Differences from glm" in text
    assert "Censoring" not in text
    assert "Methods" in text_of(sw.report(sw.assess("event ~ true_risk", cohort), path))
    sw.save(fits["tree"], tmp_path / "tree")
    assert "Hosmer-Lemeshow" in text_of(sw.report(sw.load(tmp_path / "tree"), path))
