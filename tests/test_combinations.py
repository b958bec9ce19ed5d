"""Kinds of fit, crossed with kinds of question and with what can be done to a fit.

Each pairing of a fit with a question meets a few uses, in turn. A use must give a result that
passes its check and can be shown, or else a refusal that is listed in `REFUSALS`.
"""

import inspect
import io
import pickle
import re
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import survweight as sw
from survweight.base.tables import Displayable

pytestmark = pytest.mark.filterwarnings("ignore::survweight.errors.SurvweightWarning")
QUIET = {"progress": False}
ONE_USE_IN = 11


def _cohort():
    d = sw.datasets.load("mgus2").dropna().sample(800, random_state=0).reset_index(drop=True)
    status = np.select([d.pstat == 1, d.death == 1], ["myeloma", "death"], "censored")
    d = d.assign(time=d.ptime / 12, event=d.death | d.pstat, status=status, x=d.hgb)
    d = d.assign(days=pd.to_timedelta(d.time * 365, unit="D"), w=1 + d.index % 3)
    return d.assign(
        family=d.index % 150, site=[f"s{j % 102}" for j in d.index], half=d.index // 5 % 2
    )


def _visits():
    d = sw.datasets.load("pbcseq").query("day < 400")
    d = d.assign(start=d.day / 365, time=d.futime / 365, x=d.albumin, half=d.id % 2)
    return d.assign(sex=d.sex.astype(str).str.upper(), site=[f"s{j % 12}" for j in d.id])


COHORT, VISITS = _cohort(), _visits()
YEARS = [pd.Timedelta(days=730), pd.Timedelta(days=1825)]
QUESTIONS = {
    "one horizon": ("Surv(time, event)", {"tau": 5}),
    "a list of one": ("Surv(time, event)", {"tau": [3]}),
    "horizons": ("Surv(time, event)", {"tau": [2, 5]}),
    "causes": ("Surv(time, status)", {"tau": [5, 8], "cause": ["myeloma", "death"]}),
    "durations": ("Surv(days, event)", {"tau": YEARS}),
    "weights": ("Surv(time, event)", {"tau": 5, "weights": "w"}),
    "clusters": ("Surv(time, event)", {"tau": 5, "cluster": "family"}),
    "augmented": ("Surv(time, event)", {"tau": 8, "augment": True, "censoring": "~ age"}),
    "landmarks": (
        "Surv(start, time, status)",
        {"tau": [3, 5], "cause": 2, "id": "id", "landmarks": [0, 1]},
    ),
    "binary": ("event", {}),
}


@cache
def asked(question):
    left, options = QUESTIONS[question]
    stacked = "landmarks" in options
    data = VISITS if stacked else COHORT
    held = data.id > 200 if stacked else data.index >= 500

    def fit(function, right="age + sex + x", train=data[~held], **settings):
        return function(f"{left} ~ {right}", train, **options, **settings)

    def imputed():
        gaps = data[~held].assign(x=lambda d: d.x.mask(d.index % 9 == 0))
        formula = f"{left} ~ age + sex + x"
        return sw.impute(gaps, formula, 2, id=options.get("id"), iterations=2, **QUIET)

    patient = {"age": 60.0, "sex": "F", "x": data.x.median(), "site": "s3", "landmark": 1}
    other = fit(sw.ipcw_glm, "age")
    return SimpleNamespace(fit=fit, imputed=imputed, test=data[held], patient=patient, other=other)


def reloaded(fit):
    with tempfile.TemporaryDirectory() as folder:
        sw.save(fit, Path(folder) / "fit", patient_data=True)
        return sw.load(Path(folder) / "fit")


FITS = {
    "glm": lambda q: q.fit(sw.ipcw_glm),
    "lasso": lambda q: q.fit(sw.ipcw_glm, lasso=2.0),
    "firth": lambda q: q.fit(sw.ipcw_glm, firth=True),
    "common slopes": lambda q: q.fit(sw.ipcw_glm, common_slopes=True),
    "sparse": lambda q: q.fit(sw.ipcw_glm, "age + sex + x + site", ridge=50.0),
    "gam": lambda q: q.fit(sw.ipcw_gam, "s(age) + sex + x"),
    "cox": lambda q: q.fit(sw.cox),
    "stratified": lambda q: q.fit(sw.cox, "age + x + strata(sex)"),
    "boosting": lambda q: q.fit(sw.ipcw_boost, rounds=5, leaves=2),
    "forest": lambda q: q.fit(sw.ipcw_forest, trees=30, min_leaf=20),
    "stack": lambda q: sw.stack([q.fit(sw.ipcw_glm), q.other], folds=2, **QUIET),
    "tuned": lambda q: sw.tune(q.fit(sw.ipcw_glm), {"ridge": [1, 30]}, folds=2, **QUIET),
    "recalibrated": lambda q: sw.recalibrate(q.fit(sw.ipcw_glm), q.test, slope=False),
    "imputed": lambda q: q.fit(sw.ipcw_glm, train=q.imputed()),
    "imputed cox": lambda q: q.fit(sw.cox, train=q.imputed()),
    "loaded": lambda q: reloaded(q.fit(sw.ipcw_glm)),
}


def last_target(fit):
    given = {"tau": fit.tau, "cause": fit.cause}
    return {name: value[-1] for name, value in given.items() if isinstance(value, list)}


def one(fit):
    return fit.at(**last_target(fit)) if last_target(fit) else fit


def predicts_alike(copy, fit, q):
    assert_allclose(copy.predict(q.test), fit.predict(q.test), atol=1e-7)
    return copy


def intervals(fit, q):
    limits = fit.predict(q.test, interval=True)
    assert_allclose(limits["risk"], fit.predict(q.test))
    assert limits["lower"].notna().all(axis=None) == one(fit).se.notna().all()


def selection(fit, q):
    assert_allclose(one(fit).predict(q.test), pd.DataFrame(fit.predict(q.test)).iloc[:, -1])
    whole = fit.summary(q.test)
    part = whole.at(**last_target(fit)) if last_target(fit) else whole
    assert_allclose(one(fit).summary(q.test).auc.estimate, part.auc.estimate, atol=0.01)


def comparison(fit, q):
    result = sw.compare({"a": one(fit), "b": one(q.other)}, q.test)
    alone = one(fit).summary(q.test).harrell_c.estimate
    assert_allclose(result.summaries["a"].harrell_c.estimate, alone)
    return result


def equation(fit, q):
    written, module = fit.equation(), {}
    exec(written.to_python(patient_data=True), module)
    values = [q.patient[name] for name in inspect.signature(module["risk"]).parameters]
    assert_allclose(np.ravel(module["risk"](*values)), np.ravel(fit.predict(q.patient)))
    return written


def contrast(fit, q):
    effect = one(fit).contrast({"age": 70}, {"age": 50}, q.test)
    old, young = (one(fit).predict(q.test.assign(age=age)) for age in (70, 50))
    assert_allclose(effect.risk_difference.estimate, (old - young).mean(), atol=0.01)
    return effect


USES = {
    "intervals": intervals,
    "subgroups": lambda fit, q: fit.summary(q.test, by="sex"),
    "threshold": lambda fit, q: fit.summary(q.test).at_threshold(0.3),
    "at": selection,
    "update": lambda fit, q: predicts_alike(fit.update(), fit, q),
    "update of a part": lambda fit, q: one(fit).update(". ~ . - x"),
    "compare": comparison,
    "nri": lambda fit, q: sw.nri(q.other, fit, q.test, cuts=[0.3]),
    "decision curve": lambda fit, q: sw.decision_curve(fit, q.test),
    "cross_validate": lambda fit, q: sw.cross_validate(fit, 3, **QUIET),
    "sites": lambda fit, q: sw.cross_validate(one(fit), by="half", **QUIET),
    "validate": lambda fit, q: sw.validate(fit, 10, **QUIET),
    "tune": lambda fit, q: sw.tune(fit, {"ridge": [1, 9]}, folds=2, **QUIET),
    "stack": lambda fit, q: reloaded(sw.stack([one(fit), one(q.other)], folds=2, **QUIET)),
    "importance": lambda fit, q: sw.importance(fit, q.test, repeats=2, **QUIET),
    "contrast": contrast,
    "anova": lambda fit, q: fit.anova(),
    "equation": equation,
    "points": lambda fit, q: sw.points(one(fit), q.test),
    "recalibrate": lambda fit, q: reloaded(sw.recalibrate(fit, q.test, slope=False)),
    "save": lambda fit, q: predicts_alike(reloaded(fit), fit, q),
    "save a part": lambda fit, q: predicts_alike(reloaded(one(fit)), one(fit), q),
    "pickle": lambda fit, q: predicts_alike(pickle.loads(pickle.dumps(fit)), fit, q),
    "plot_calibration": lambda fit, q: sw.plot_calibration(fit, q.test),
    "plot_effect": lambda fit, q: sw.plot_effect(fit, "age", q.test),
    "plot_risk": lambda fit, q: sw.plot_risk(fit, q.patient),
}

# What a message may say, and which "fit/question/use" it may say it to.
REFUSALS = {
    "needs several horizons": "common slopes/(?!horizons|causes|durations|landmarks)|/update of",
    "needs follow-up times": "(cox|stratified)/binary",
    "has no (intervals|tests)": "(boosting|forest|stack|recalibrated)/.*/(intervals|anova)",
    "Only a GLM, a GAM or a Cox": "(boosting|forest|stack)/.*/(equation|points)",
    "a score for each cause": "(cox|stratified)/(causes|landmarks)/points",
    "no setting|penalty of its own": "(gam|boosting|forest|stack|firth)/.*/tune",
    "and (stack|recalibrate) (again|the result)": "(stack|recalibrated)/.*/(update|tune)",
    "fitted to different data": "(imputed|recalibrated).*/stack",
    "holds no patient rows": "loaded/.*/(update|cross_validate|sites|validate|tune|stack)",
    "lacked a level": "sparse/.*/validate",
}


def attempt(name, function, *arguments):
    try:
        result = function(*arguments)
    except sw.SurvweightError as error:
        pairs = REFUSALS.items()
        if not any(re.search(text, str(error)) and re.search(to, name) for text, to in pairs):
            raise AssertionError(f"{name} was refused") from error
        return None
    finally:
        pyplot.close("all")
    if isinstance(result, Displayable):
        assert len(result.to_frame()), name
        for text in (str(result), result.to_markdown(), result.to_latex(), result.to_html()):
            assert not re.search(r"\b(nan|None)\b|Timedelta|np\.float", text), name
    return result


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("kind", FITS)
def test_a_use_works_or_is_refused_for_a_known_reason(kind, question):
    q, name = asked(question), f"{kind}/{question}"
    if (fit := attempt(name, FITS[kind], q)) is not None:
        turn = (list(FITS).index(kind) + list(QUESTIONS).index(question)) % ONE_USE_IN
        for use in list(USES)[turn::ONE_USE_IN]:
            attempt(f"{name}/{use}", USES[use], fit, q)


def test_a_part_of_a_fit_remembers_which_words_were_causes():
    q = asked("causes")
    fit = q.fit(sw.ipcw_glm)
    for part in (fit.at(5, cause="death"), reloaded(fit.at(cause="death")).at(5)):
        assert part.summary(q.test).counts == fit.summary(q.test).at(5, cause="death").counts


def test_a_table_of_visits_read_with_the_wrong_separator_is_diagnosed():
    misread = pd.read_csv(io.StringIO(VISITS.to_csv(sep=";", index=False)))
    with pytest.raises(sw.SurvweightError, match="sep=';'"):
        asked("landmarks").fit(sw.ipcw_glm, train=misread)


def test_at_says_when_there_is_nothing_to_choose():
    with pytest.raises(sw.SurvweightError, match="without cause="):
        asked("horizons").other.at(5, cause=1)
    with pytest.raises(sw.SurvweightError, match="has no horizon"):
        asked("binary").other.at(5)
    with pytest.raises(sw.SurvweightError, match=r"only pd.Timedelta\(days=730\)"):
        asked("durations").other.at(2)


def test_visits_on_calendar_dates_need_an_origin():
    entry = pd.Timestamp("2000-01-01") + pd.to_timedelta(VISITS.id, unit="D")
    seen, left = (entry + pd.to_timedelta(VISITS[name], unit="D") for name in ("day", "futime"))
    dated = VISITS.assign(entry=entry, seen=seen, left=left)
    options = {"id": "id", "landmarks": [0, YEARS[0]], "tau": YEARS[1], "cause": 2}
    with pytest.raises(sw.SurvweightError, match="as in seen - entry"):
        sw.cox("Surv(seen, left, status) ~ x", dated, **options)
    fit = sw.cox("Surv(seen - entry, left - entry, status) ~ x", dated, **options)
    in_years = fit.update("Surv(start, time, status) ~ .", VISITS, landmarks=[0, 2], tau=5)
    assert_allclose(fit.predict(), in_years.predict())
