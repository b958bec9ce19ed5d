"""Start-up, small inputs, growth and memory."""

import compileall
import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Iterator
from itertools import pairwise

import survweight as sw
from benchmarks.harness import FORMULA, TAU, best_time, one_time

_FIRST_SUMMARY = f"""
import time, survweight as sw, statsmodels.genmod.generalized_linear_model, numba
data = sw.datasets.simulate_cohort(300)
start = time.perf_counter()
str(sw.ipcw_glm("Surv(time, event) ~ age + sbp + sex", data, tau={TAU}))
print(time.perf_counter() - start)
"""
_PEAK = """
import re, pathlib, survweight as sw
def resident(field):  # Linux only
    return int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
str(sw.ipcw_glm({formula!r}, sw.datasets.simulate_cohort(50_000, {options}), tau=5))
data = sw.datasets.simulate_cohort(10_000_000, {options})
pathlib.Path("/proc/self/clear_refs").write_text("5")  # restarts this process's record of its peak
before = resident("VmRSS")
fit = sw.ipcw_glm({formula!r}, data, tau=5)
str(fit)
print(1024 * (resident("VmHWM") - before) / (8 * len(data) * len(fit.coef)))
"""


def _python(code: str, **environment: str) -> float:
    command = [sys.executable, "-W", "ignore", "-c", code]
    return float(subprocess.check_output(command, env=os.environ | environment))


def _import_time(module: str) -> float:
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return min(_python(code) for _ in range(7))


def _glm_with_summary(rows: int, repeats: int, formula: str = FORMULA) -> float:
    data = sw.datasets.simulate_cohort(rows, seed=1)
    return best_time(lambda: str(sw.ipcw_glm(formula, data, tau=TAU)), repeats)


def _rows() -> Iterator[tuple[str, float]]:
    compileall.compile_dir(sw.__path__[0], quiet=1)  # as pip does when it installs
    yield "Import, over that of pandas", _import_time("survweight") / _import_time("pandas")
    with tempfile.TemporaryDirectory() as cache:
        first, later = (_python(_FIRST_SUMMARY, NUMBA_CACHE_DIR=cache) for _ in range(2))
    yield "Compiling for a first GLM summary, s", first - later
    yield "Loading that compiled code in a later process, s", later
    small = _glm_with_summary(300, 50, "Surv(time, event) ~ age + bs(sbp) + sex")
    yield "GLM with its printed summary, 300 rows, ms", 1e3 * small
    times = [_glm_with_summary(rows, 3) for rows in (10**4, 10**5, 10**6, 10**7)]
    for power, (fewer, more) in enumerate(pairwise(times), 4):
        yield f"The same, time at {10 ** (power + 1):,} rows over {10**power:,}", more / fewer
    for name, options in (("Kaplan-Meier weights", ""), ("augmented", "dependent_censoring=True")):
        peak = _python(_PEAK.format(formula=FORMULA, options=options))
        yield f"Peak memory at 10,000,000 rows over the design matrix, {name}", peak
    yield from _large_svm()


def _large_svm() -> Iterator[tuple[str, float]]:
    """Fit rows whose kernel matrix would take 160 GB."""
    data = sw.datasets.simulate_registry("no_reflow", n=200_000)
    tracemalloc.start()
    seconds = one_time(lambda: sw.op_svm("no_reflow ~ .", data, memory_mb=512))
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    yield "Tuned op_svm at 200,000 rows and memory_mb=512, peak MB", peak
    yield "The same, s", seconds


def tables() -> Iterator[sw.Table]:
    """Yield the figures."""
    what, measured = zip(*_rows(), strict=True)
    yield sw.Table({"": what, "Measured": measured}, formats={"Measured": ".2f"})
