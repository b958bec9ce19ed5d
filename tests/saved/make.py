"""Write a saved model of each kind that the current format lacks. No file is ever rewritten."""

import json
import warnings
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sksurv.linear_model import CoxPHSurvivalAnalysis

import survweight as sw
from survweight.storage.archive import FORMAT

SIDE = "age + size + nodes + meno"
FORMULA = f"Surv(dtime, death) ~ {SIDE}"


def fits():
    data = sw.datasets.load("rotterdam")[::6]
    options = {"data": data, "tau": 2500}
    rich = (
        "Surv(dtime, death) ~ bs(age) + ns(nodes, knots = knots) + rcs(pgr, 3) + poly(year, 2) + "
        "C(size, Sum) * meno + cut(er, 2) + scale(grade) + relevel(factor(chemo), 1) + "
        "offset(hormon / mean(age))"
    )
    knots = [1, 4]  # noqa: F841 (the formula reads it)
    glm, tree = sw.ipcw_glm(FORMULA, **options), sw.ipcw_tree(FORMULA, **options)
    gappy = data.assign(age=data["age"].mask(data["pid"] % 4 == 0))
    competing = f"Surv(dtime, death * (1 + recur)) ~ {SIDE}"
    curves = sw.ipcw_glm(competing, data, tau=[1500, 2500], cause=[1, 2], augment=True)
    labelled = data.copy()
    labelled.attrs = {"labels": {"age": "Age"}, "units": {"dtime": "days"}}
    network = {"parents": {"nodes": ["age", "size"]}, "distributions": {"age": "gaussian"}}
    return {
        "glm": sw.ipcw_glm(
            rich, **options, censoring="~ age + strata(meno)", weights="grade", cluster="year"
        ),
        "competing": sw.ipcw_glm(competing, **options, cause=2),
        "gam": sw.ipcw_gam(
            "Surv(dtime, death) ~ s(age, by = size, k = 4) + size + s(nodes)", **options
        ),
        "gam_levelled": sw.ipcw_gam("Surv(dtime, death) ~ s(nodes, k = 4)", **options),
        "tree": tree,
        "tree_guided": tree.update(guided=True),
        "forest": sw.ipcw_forest(FORMULA, **options, trees=5),
        "bayesnet": sw.ipcw_bayesnet(FORMULA, **options, **network),
        "knn": sw.ipcw_knn(FORMULA, **options),
        "mars": sw.ipcw_mars(FORMULA, **options),
        "ipcw_svm": sw.ipcw_svm(FORMULA, **options),
        "oc_svm": sw.oc_svm(f"death ~ {SIDE}", data),
        "op_svm": sw.op_svm(f"death ~ {SIDE}", data),
        "svm_levelled": sw.op_svm(f"death ~ {SIDE}", data[:150], cost=1),
        "estimator": sw.ipcw_fit(FORMULA, data, LogisticRegression(max_iter=999), tau=2500),
        "corrected": sw.ipcw_fit(FORMULA, data, GaussianNB(priors=[0.1, 0.9]), tau=2500),
        "tuned": sw.tune(glm, {"ridge": [0, 10]}),
        "stack": sw.stack({"glm": glm, "tree": tree}),
        "pooled": sw.ipcw_glm(FORMULA, sw.impute(gappy, FORMULA, m=2), tau=2500),
        "curves": curves,
        "selected": curves.at(2500, cause=2),
        "common_slopes": sw.ipcw_glm(FORMULA, labelled, tau=[1000, 2500], common_slopes=True),
        "text": glm.update(". ~ age + I(size == '>50')"),
        "lasso": glm.update(lasso="auto"),
        "firth": glm.update(firth=True),
        "landmarks": sw.ipcw_glm(
            f"Surv(0, dtime, death) ~ {SIDE}", **options, id="pid", landmarks=[0, 500]
        ),
        "cox": sw.cox(f"{FORMULA} + strata(chemo)", **options),
        "cox_borrowed": sw.cox(f"{FORMULA} + strata(year > 1991)", data, tau=3500),
        "cox_competing": sw.cox(competing, **options, cause=2, ridge="auto"),
        "boost": sw.ipcw_boost(FORMULA, **options, rounds=3),
        "ensemble": sw.ipcw_ensemble(FORMULA, data[:200], tau=2500),
        "ensemble_competing": sw.ipcw_ensemble(competing, data[::2], tau=2500, cause=2),
        "knn_euclidean": sw.ipcw_knn(FORMULA, **options, metric="euclidean"),
        "recalibrated": sw.recalibrate(glm, sw.datasets.load("rotterdam")[1::6]),
        "survival_model": sw.survival_model(FORMULA, data, CoxPHSurvivalAnalysis(), tau=2500),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", sw.SurvweightWarning)
    folder = Path(__file__).parent / f"format-{FORMAT}"
    folder.mkdir(exist_ok=True)
    record = folder / "expected.json"
    expected = json.loads(record.read_text()) if record.exists() else {}
    for name, fit in fits().items():
        if name in expected:
            continue
        sw.save(fit, folder / f"{name}.survweight", patient_data=True)
        statistics = fit.to_frame()["estimate"]
        expected[name] = {
            "title": str(fit).splitlines()[0],
            "risks": fit.predict(sw.datasets.load("rotterdam")[::150]).to_numpy().tolist(),
            "statistics": statistics.astype(object).where(statistics.notna(), None).tolist(),
        }
    record.write_text(json.dumps(expected) + "\n")
