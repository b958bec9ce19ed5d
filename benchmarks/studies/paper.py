"""The IPCW paper's study: five learners by four strategies, on a simulated cohort of its size."""

import re
import time
from collections.abc import Iterator

import survweight as sw
from benchmarks.harness import FORMULA, TAU, cohort

_ADDITIVE = re.sub(r"\b(age|sbp|bmi|hdl|chol)\b", r"s(\1)", FORMULA)


def _study(rows: int) -> sw.Table:
    train, test = cohort(rows)
    fits = {
        "GLM": sw.ipcw_glm(FORMULA, train, tau=TAU),
        "GAM": sw.ipcw_gam(_ADDITIVE, train, tau=TAU),
        "tree": sw.ipcw_tree(FORMULA, train, tau=TAU),
        "network": sw.ipcw_bayesnet(FORMULA, train, tau=TAU, parents="learn"),
        "kNN": sw.ipcw_knn(FORMULA, train, tau=TAU),
    }
    strategies = ("ipcw", "discard", "zero", "split")
    models = {(name, s): fit.update(strategy=s) for s in strategies for name, fit in fits.items()}
    comparison = sw.compare({", ".join(key): fit for key, fit in models.items()}, test)
    table = comparison.to_frame()[["mean_risk", "k_calibration", "harrell_c"]]
    table["cNRI of IPCW over it"] = [
        sw.nri(fit, fits[name], test).total.estimate for (name, _), fit in models.items()
    ]
    table.columns = ["Mean risk", "K", "C", table.columns[-1]]
    title = (
        f"On {len(test):,} test subjects, whose true mean risk is {test['true_risk'].mean():.1%}"
    )
    return sw.Table(table, title, dict(zip(table, (".1%", ".1f", ".3f", ".3f"), strict=True)))


def tables() -> Iterator[sw.Table]:
    """Run the study, and say how long it took."""
    _study(5_000)  # loads the compiled code
    start = time.perf_counter()
    table = _study(87_363)
    title = f"{table.title}; the whole study took {time.perf_counter() - start:.1f} s"
    yield sw.Table(table.columns, title, table.formats)
