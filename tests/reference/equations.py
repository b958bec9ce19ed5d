"""Run exported functions in R and store their answers: python tests/reference/equations.py"""

import hashlib
import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import survweight as sw

NAMES = ["lambda", "ph.ecog", 'a"b', "âge", "x\\y", "two\nlines", "if", "lp", "np", "c", "2nd", "`"]
LEVELS = ['"); stop("x', "a\\b", "é\u202e😀", "two\nlines", "it's {0}", "#$%&"]


def patients():
    data = sw.datasets.load("gbsg")
    data.attrs = {}
    return data.assign(
        meno=np.where(data["meno"] == 1, "post", "pre"),
        treated=data["hormon"] == 1,
        er=data["er"].mask(data.index % 9 == 0),
        cause=data["status"] * (1 + (data.index % 3 == 0)),
    )


def new_rows(data):
    """Some patients, with values beyond every knot and with gaps."""
    new = data.iloc[:12].astype({"age": float}).reset_index(drop=True)
    new.loc[0, ["age", "size", "pgr", "nodes"]] = [95, 150, 3000, 60]
    new.loc[1, ["age", "size"]] = [15, 1]
    new.loc[2, "age"], new.loc[3, "meno"] = np.nan, None
    return new


def awkward():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(300, len(NAMES))), columns=NAMES)
    return data.assign(**{"a b": rng.choice(LEVELS, 300), "y": rng.integers(2, size=300)})


def cases():
    """Return, by name, a function that gives a fit and rows to predict."""
    data, left = patients(), "Surv(rfstime, status) ~ "
    rivals, plain = "Surv(rfstime, cause) ~ ", {"censoring": "~ 1"}
    completed = [data.fillna({"er": value}) for value in (0, 50, 400)]

    def glm(right, rows=data, tau=1826):
        return sw.ipcw_glm(left + right, rows, tau=tau, **plain)

    fits = {
        "splines": lambda: glm("rcs(age, 4) * meno + bs(size, 5) + ns(log(pgr + 1), 3) + treated"),
        "expressions": lambda: glm(
            "poly(age, 2) + scale(size) + I(nodes > median(nodes) & meno != 'pre') + ordered(grade)"
            " + cut(pgr, c(-Inf, 10, 100, Inf)) + ifelse(is.na(er), 0, pmin(er, 200))"
            " + offset(-0.1 * sqrt(nodes))"
        ),
        "gam": lambda: sw.ipcw_gam(
            left + "s(age, k = 5, by = meno) + meno + s(pgr, k = 4)", data, tau=1826, sp=2, **plain
        ),
        "horizons": lambda: glm("rcs(age, 5) * meno + size", tau=[1400, 1450, 1500]),
        "one horizon": lambda: glm("rcs(age, 5) * meno + size", tau=[1400, 1450, 1500]).at(1450),
        "causes": lambda: sw.ipcw_glm(
            rivals + "age + nodes + meno", data, tau=[900, 1826], cause=[1, 2], **plain
        ),
        "pooled": lambda: glm("ns(age, 2) + log(er + 1) + meno", completed),
        "cox": lambda: sw.cox(
            left + "rcs(age, 3) + offset(size / 99) + strata(meno, grade > 2)",
            data,
            tau=[730, 1826],
            **plain,
        ),
        "competing cox": lambda: sw.cox(
            rivals + "age + nodes + strata(meno)", data, tau=[730, 1826], cause=[2, 1], **plain
        ),
        "recalibrated": lambda: sw.recalibrate(
            sw.cox(left + "age + nodes + meno", data[::2], tau=1826, **plain), data[1::2]
        ),
    }
    found = {name: lambda fit=fit: (fit(), new_rows(data)) for name, fit in fits.items()}
    return found | {"text": lambda: (sw.ipcw_glm("y ~ .", awkward()), awkward()[:12])}


def shape_of(code):
    """Identify code, apart from its titles and the digits that vary between machines."""
    lines = [line for line in code.splitlines() if not line.lstrip().startswith(("#", "`colnames"))]
    return hashlib.sha256(re.sub(r"\d+\.\d+(e-?\d+)?", "", "".join(lines)).encode()).hexdigest()


def in_r(code, columns):
    script = """
        source("risk.R")
        risks <- do.call(risk, unname(jsonlite::fromJSON("new.json", simplifyMatrix = FALSE)))
        cat(jsonlite::toJSON(unname(as.matrix(risks)), digits = NA, na = "null"))
    """
    values = [column.astype(object).where(column.notna(), None).tolist() for column in columns]
    with tempfile.TemporaryDirectory() as folder:
        files = {"risk.R": code, "new.json": json.dumps(values), "run.R": script}
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        return json.loads(subprocess.check_output(["Rscript", "run.R"], cwd=folder))


if __name__ == "__main__":
    answers = {}
    for name, case in cases().items():
        fit, new = case()
        equation = fit.equation()
        code = equation.to_r(patient_data=True)
        columns = [new[column] for column in equation.columns]
        answers[name] = {"code": shape_of(code), "risks": in_r(code, columns)}
    Path(__file__).with_suffix(".json").write_text(json.dumps(answers) + "\n")
