import base64
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib import pyplot

import survweight as sw
from survweight.errors import SettingError
from survweight.metrics.records import with_limits

FORMULA = "Surv(time, event) ~ age + smoking"
HOSTILE = "<script>document.title = 'run'</script>"
# A page of our own that looks into the report once the browser has laid it out.
PROBE = """<iframe src="report.html" width="1000" height="800" onload="
  const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
  document.body.textContent = JSON.stringify({
    title: page.title, text: page.body.innerText, scripts: all('script').length,
    headings: all('h2').map(h => h.innerText), tables: all('table').map(t => t.offsetHeight),
    images: all('img').map(image => image.naturalWidth)})"></iframe>"""


SECTIONS = (
    "Participants, Table 1, Missing data, Model, Equation, Effects, Internal validation, External "
    "performance, Subgroups, Decision curves, Methods, Warnings, TRIPOD+AI checklist"
).split(", ")
DATA = sw.datasets.simulate_cohort(1_600, seed=2)
TRAIN, TEST = DATA[:900], DATA[900:]

pytestmark = pytest.mark.filterwarnings("ignore::survweight.SurvweightWarning")


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Write a report, and return its text by section. Figures are made, but not rendered."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)

    def write(result, data=None, **options):
        source = sw.report(result, tmp_path / "paper.html", data, **options).read_text("utf-8")
        sections = re.findall(r"<h2>(.*?)</h2>(.*?)</section>", source, re.DOTALL)
        assert [name for name, _ in sections] == SECTIONS
        words = (html.unescape(re.sub(r"<[^>]*>", " ", body)).split() for _, body in sections)
        return dict(zip(SECTIONS, map(" ".join, words), strict=True))

    return write


def glm(formula=FORMULA, data=TRAIN, **options):
    return sw.ipcw_glm(formula, data, **{"tau": 5} | options)


def loaded(fit, folder):
    sw.save(fit, folder / "fit")
    return sw.load(folder / "fit")


def limits(estimate):
    return with_limits(estimate.estimate, estimate.lower, estimate.upper)


def test_in_a_browser(cohort, tmp_path):
    browser = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if browser is None:
        assert not os.environ.get("CI"), "CI must install a browser"
        pytest.skip("no Chromium on PATH")
    cohort["smoking"] = cohort["smoking"].cat.rename_categories({"quit": HOSTILE})
    cohort.attrs = {"labels": {"age": HOSTILE + "$"}, "units": {"time": HOSTILE}}
    fit = sw.ipcw_glm(FORMULA, cohort[:2_000], tau=5)
    sw.report(fit, tmp_path / "report.html", cohort[2_000:], title=HOSTILE, by="smoking")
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
    assert page["headings"] == SECTIONS
    assert len(page["tables"]) > 12
    assert len(page["images"]) > 5
    assert min(page["tables"] + page["images"]) > 0
    assert (page["title"], page["scripts"]) == (HOSTILE, 0)
    assert f"smoking[{HOSTILE}]" in page["text"]
    assert f"{fit.summary(cohort[2_000:]).harrell_c.estimate:.4f}" in page["text"]
    source = (tmp_path / "report.html").read_text("utf-8")
    assert not re.search(r"""(src|href)=["'](?!data:|#)""", source)
    assert not any(b"<script" in base64.b64decode(x) for x in re.findall(r'base64,(.*?)"', source))


def test_the_numbers_are_those_of_the_parts(written):
    fit = glm("Surv(time, event) ~ rcs(age, 3) + sex")
    validation, groups = sw.validate(fit, 5), fit.summary(TEST, by="sex")
    text = written(fit, TEST, validation=validation, by="sex", thresholds=[0.05])
    events = [((rows["event"] == 1) & (rows["time"] <= 5)).sum() for rows in (TRAIN, TEST)]
    assert f"horizon {events[0]} ({events[0] / 900:.1%}) {events[1]} (" in text["Participants"]
    quartiles = (
        "{:g} ({:g} to {:g})".format(*d["age"].quantile([0.5, 0.25, 0.75])) for d in (TRAIN, TEST)
    )
    assert f"age median {' '.join(quartiles)}" in text["Table 1"]
    assert " ".join(str(fit.equation()).split("\n\n")[1].split()) in text["Equation"]
    assert f"male against female {np.exp(fit.coef['sex[male]']):.2f}" in text["Effects"]
    corrected = validation.table.loc["auc", ["corrected", "lower", "upper"]]
    assert with_limits(*corrected) in text["Internal validation"]
    assert f"AUC {groups.overall.auc.estimate:.4f}" in text["External performance"]
    assert f"AUC {limits(groups['female'].auc)} {limits(groups['male'].auc)}" in text["Subgroups"]
    assert limits(groups.overall.at_threshold(0.05).ppv) in text["Decision curves"]
    assert "bootstrap with 5 resamples" in text["Methods"]
    left, _ = text["TRIPOD+AI checklist"].split("This report has material for")
    assert "Ethical approval" in left
    assert "23a" not in left
    assert "Not given" not in " ".join(text.values())


def test_what_was_not_done_is_not_claimed(written):
    text = written(glm(), DATA)
    assert "Not given: a correction for optimism" in text["Internal validation"]
    assert "no external validation" in text["External performance"]
    assert text["TRIPOD+AI checklist"].split("This report has")[0].count("23a") == 3
    assert "optimistic" in written(glm())["Decision curves"]


def test_the_methods_say_what_was_done(written):
    data = sw.datasets.simulate_cohort(
        3_000, dependent_censoring=True, competing=True, missing=True
    )
    fit = glm(FORMULA + " + bmi", data, cause=1, cluster=data.index // 2)
    text, found = written(fit), fit.summary().diagnostics
    assert f"bmi, excluded {data['bmi'].isna().sum()} (" in text["Missing data"]
    for phrase in (
        "a Cox model (~ age + smoking + bmi)",
        "score test showed",
        "augmented outcome",
        f"bounded at {found.bound:.3g}",
        f"For {found.modelled_share:.1%} of the subjects",
        "competing events",
        "clusters",
        "missing bmi",
        "is optimistic",
    ):
        assert phrase in text["Methods"]
    methods = written(fit.update(strategy="discard", censoring="~ 1"))["Methods"]
    assert "discarded" in methods
    assert "inverse probability" in methods
    assert "Cox" not in methods


def test_imputed_data_are_described_as_they_were_observed(written):
    train, test = (d.assign(sbp=d["sbp"].mask(d["sbp"] > 140)) for d in (TRAIN, TEST))
    imputed = sw.impute(train, FORMULA + " + sbp", m=3)
    fit = glm(FORMULA + " + sbp", imputed)
    text = written(fit, imputed.fill(test), validation=sw.cross_validate(fit, 2))
    assert f"sbp median {train['sbp'].median():.0f} (" in text["Table 1"]
    assert f"sbp, imputed {train['sbp'].isna().sum()} (" in text["Missing data"]
    assert "at least" in text["Missing data"]
    assert "imputed 3 times, by chained equations" in text["Methods"]
    assert "2-fold cross-validated" in text["Internal validation"]
    assert "does not record by what method" in written(fit.update(data=list(imputed)))["Methods"]


def test_landmarks_describe_subjects_at_the_first(written):
    visits = sw.datasets.load("pbcseq")
    formula = "Surv(day, futime, status) ~ log(bili) + sex + landmark"
    text = written(glm(formula, visits, tau=1095, cause=2, id="id", landmarks=[0, 730]), by="sex")
    first = visits[visits["day"] == 0]
    assert f"Patients n 312 bili median {first['bili'].median():.3g}" in text["Table 1"]
    assert f"0 312 730 {(first['futime'] > 730).sum()}" in text["Participants"]
    assert "The landmarks were 0, 730." in text["Methods"]


def test_several_horizons_and_causes(written):
    data = sw.datasets.simulate_cohort(2_500, competing=True)
    fit = glm("Surv(time, event) ~ age", data, tau=[2, 3, 5], cause=[1, 2])
    text = written(fit, validation=sw.validate(fit, 2), by="sex")
    assert text["Equation"].count("lp =") == 6
    assert limits(fit.summary(by="sex").at(5, cause=2)["male"].auc) in text["Subgroups"]
    assert "Integrated Brier score, cause 2" in text["Internal validation"]


@pytest.mark.parametrize(
    ("make", "has_equation", "phrase"),
    [
        (lambda: sw.cox(FORMULA, TRAIN, tau=[3, 5]), True, "follow-up times themselves"),
        (lambda: sw.ipcw_gam("event ~ age", TRAIN), True, "additive"),
        (lambda: sw.recalibrate(glm(data=DATA[:500]), DATA[500:900]), True, "We recalibrated"),
        (lambda: sw.ipcw_tree(FORMULA, TRAIN, tau=5), False, "tree"),
        (lambda: sw.ipcw_bayesnet(FORMULA, TRAIN, tau=5), False, "Bayes"),
        (lambda: sw.stack([glm(), glm(ridge=9)], folds=2), False, "were averaged"),
    ],
    ids=["cox", "binary", "recalibrated", "tree", "network", "stack"],
)
def test_other_kinds_of_fit(make, has_equation, phrase, written):
    text = written(make(), TEST)
    assert ("lp =" in text["Equation"]) == has_equation != ("Not given" in text["Equation"])
    assert ("shuffled" in text["Effects"]) != has_equation or "recalibrated" in phrase
    assert phrase in text["Methods"]


def test_comparisons_summaries_and_loaded_models(written, tmp_path):
    fits = {"glm": sw.ipcw_glm("event ~ age", TRAIN), "tree": sw.ipcw_tree("event ~ age", TRAIN)}
    text = written(fits | {"points": np.arange(len(TEST))}, TEST)
    assert "Differences from glm" in text["External performance"]
    assert "the equation of tree" in text["Equation"]
    assert "censor" not in text["Participants"].lower()
    assert "cross-validated" in written(sw.compare(fits))["Internal validation"]
    assert "Not given" in written(sw.assess("event ~ true_risk", TEST))["Model"]
    text = written(loaded(glm(), tmp_path))
    assert "Hosmer-Lemeshow" in text["Internal validation"]
    assert "holds no patient rows" in text["Table 1"]
    assert "Contrasts" in written(loaded(glm(), tmp_path), TEST)["Effects"]


def test_arguments_are_used_or_refused(written, tmp_path):
    fit = glm()
    for options, message in [
        ({"validation": sw.validate(glm(data=TEST), 2)}, "another model"),
        ({"validation": sw.cross_validate(glm(data=TEST), 2)}, "another model"),
        ({"validation": sw.validate(glm(tau=4), 2)}, "another model"),
        ({"validation": fit.summary(TEST)}, "a summary of new data"),
        ({"validation": sw.cross_validate(fit, 2), "groups": 5}, "no effect"),
        ({"thresholds": [10]}, "thresholds"),
        ({"patient_data": "no"}, "patient_data"),
        ({"grops": 5}, "grops"),
    ]:
        with pytest.raises(SettingError, match=message):
            written(fit, **options)
    with pytest.raises(SettingError, match="need one fit"):
        written(fit.summary(), by="sex")
    assert not list(tmp_path.iterdir())
    assert "(0.07, 1]" in written(fit, cuts=[0.07])["Internal validation"]


def test_a_rare_level_and_its_outcome_stay_out(written, tmp_path):
    site = np.where(np.arange(900) % 2, "north", "south").astype(object)
    site[np.flatnonzero((TRAIN["event"] == 1) & (TRAIN["time"] < 5))[-1]] = "St. Kilda"
    data = TRAIN.assign(site=site, age=TRAIN["age"].mask(TRAIN.index.isin([7, 8])))
    fit = glm("Surv(time, event) ~ age + site", data)
    assert "only events with site = St. Kilda" in fit.notes[0]
    text = written(fit, by="site")
    for sections in (text, written(loaded(fit, tmp_path))):
        assert not re.search("Kilda|only events|Intercept", " ".join(sections.values()))
        assert "Separation: [Withheld" in sections["Warnings"]
    assert "Excluded <5" in text["Participants"]
    assert "900" not in text["Participants"]
    assert "Events" not in text["Subgroups"]  # subtraction would give the one patient's outcome
    assert "Not given: the table by site" in text["Table 1"]
    text = written(fit, by="site", patient_data=True)
    assert all("Kilda" in text[name] for name in ("Table 1", "Model", "Equation", "Warnings"))


@pytest.mark.parametrize(
    ("term", "withheld"),
    [
        ("ns(x, 2)", True),
        ("s(x)", False),
        ("bs(x, 4)", False),
        ("cut(x, 2)", True),
        ("I(x - max(x))", True),
        ("rcs(x, 4)", False),
        ("ns(x, 2, Boundary.knots = c(0, 1000))", False),
        ("ns(floor(x / 100), 2)", False),  # many people share each end
    ],
)
def test_knots_at_a_patients_value_stay_out(term, withheld, written):
    x = np.random.default_rng(0).uniform(100, 999, 900)
    x[0] = 999.875
    fit = (sw.ipcw_gam if term == "s(x)" else sw.ipcw_glm)(f"event ~ {term}", TRAIN.assign(x=x))
    text = written(fit)
    assert ("Not given" in text["Equation"]) == withheld
    assert "999.87" not in " ".join(text.values())
    if term == "ns(x, 2)":
        assert "999.875" in written(fit, patient_data=True)["Equation"]


def test_the_rule_counts_people_and_not_their_landmarks(written):
    data = TRAIN.assign(id=TRAIN.index, start=0.0, clinic=np.where(TRAIN.index % 2, "a", "b"))
    data.loc[data["time"].nlargest(2).index, ["clinic", "age"]] = "Kilda", 140
    data.loc[data["time"].nlargest(5).index[2:], "sbp"] = np.nan
    options = {"tau": 2, "id": "id", "landmarks": [0, 0.5, 1]}
    fit = glm("Surv(start, time, event) ~ age + sbp + clinic", data, **options)
    text = written(fit)
    assert "Kilda" not in " ".join(text.values())  # 6 rows, of 2 people
    assert "missing sbp <13" in text["Participants"]  # 9 rows, of 3
    assert "Kilda" not in [x.get_text() for x in sw.plot_effect(fit, "clinic").get_xticklabels()]
    pyplot.close("all")


def test_messages_quote_no_patient(written):
    test = TEST.assign(age=TEST["age"].mask(TEST.index == 1_000, 7_777))
    with pytest.warns(sw.SurvweightWarning, match="7777 in row 1000"):
        text = written(glm(), test)
    assert "age has values far outside" in text["Warnings"]
    assert "7777" not in " ".join(text.values())
    of_a_score = " ".join(written(sw.assess("event ~ age", test)).values())
    assert "7777" not in of_a_score
    assert "the score is not between 0 and 1" in of_a_score


def test_messages_give_no_small_count(written):
    text = written(glm(), DATA[len(TRAIN) - 3 :])
    assert "These rest on data that include <5 training row(s)" in text["Decision curves"]


def test_a_few_events_give_no_statistics(written):
    early = TEST[(TEST["event"] == 1) & (TEST["time"] <= 5)]
    text = written(glm(), TEST.drop(early.index[3:]))
    for name in ("External performance", "Decision curves"):
        assert text[name].startswith("Not given")
    assert "<5 events" in text["Methods"]
