"""The package as a whole: its layers, its imports and the processes that it runs in."""

import ast
import inspect
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import survweight as sw

PACKAGE = Path(sw.__file__).parent
# A module imports only from its own group's name or from earlier lines.
LAYERS = [
    "errors",
    "base",
    "numerics",
    "formula datasets",
    "data",
    "survival",
    "censoring",
    "metrics learners",
    "publishing",
    "model",
    "workflow",
    "plots storage",
    "reporting api",
    "__init__",
]
POSIX = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals or rlimit")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True, **options
    ).stdout


def test_imports_follow_the_layers():
    rank = {name: level for level, line in enumerate(LAYERS) for name in line.split()}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imports_of(path):
            top, *parts = module.split(".")
            if top == "survweight" and parts and parts[0] != own:
                assert rank[parts[0]] < rank[own], f"{path} imports {module}"
            assert top != "patsy" or own == "formula"


def test_importing_is_light():
    loaded = python("import sys, survweight; print(*sys.modules)").split()
    heavy = [
        "numba",
        "lightgbm",
        "statsmodels",
        "matplotlib",
        "sklearn",
        "joblib",
        "scipy.stats",
        "scipy.linalg",
    ]
    assert [name for name in heavy if name in loaded] == []


def test_every_public_name_has_an_example_and_is_in_the_reference():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    public = {name: getattr(sw, name) for name in sw.__all__ if name != "datasets"}
    public |= {name: getattr(sw.datasets, name) for name in sw.datasets.__all__}
    for name, value in public.items():
        assert ">>>" in inspect.getdoc(value), name
        assert name in reference


def threaded_fit(seed=0):
    data = sw.datasets.simulate_cohort(60_000, seed=seed)
    formula = "Surv(time, event) ~ . - true_risk"
    forest = sw.ipcw_forest(formula, data[:3_000], tau=5, trees=8, min_leaf=30)
    return sw.ipcw_glm(formula, data, tau=5).se.tolist(), forest.harrell_c.estimate


def test_fits_in_the_users_threads():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(threaded_fit, [0, 1, 0, 1])) == 2 * [threaded_fit(0), threaded_fit(1)]


@POSIX
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers():
    expected = threaded_fit()  # the parent's threads are running before the fork
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(target=lambda: answers.put(threaded_fit()), daemon=True)
    child.start()
    assert answers.get(timeout=120) == expected


def test_spawned_workers(cohort):
    arguments = ("Surv(time, event) ~ bs(age) + sex", cohort)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        fit = pool.apply(sw.ipcw_glm, arguments, {"tau": 5})
    assert str(fit) == str(sw.ipcw_glm(*arguments, tau=5))


def test_with_no_writable_cache(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "survweight", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in (tmp_path / "survweight").rglob("__init__.py"):
        (folder.parent / "__pycache__").touch()  # a file where the folder would go
    (tmp_path / "home").touch()
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    environment |= dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(tmp_path / "home"))
    code = (
        "import survweight as sw; data = {'t': [1, 2, 6], 'd': [1, 0, 0]};"
        "print(sw.__file__, sw.ipc_weights('Surv(t, d) ~ 1', data, tau=5).sum())"
    )
    location, total = python(code, cwd=tmp_path, env=environment).rsplit(maxsplit=1)
    assert (Path(location).is_relative_to(tmp_path), float(total)) == (True, 3)
    assert not list(tmp_path.rglob("*.nbi"))


@POSIX
@pytest.mark.parametrize(
    "job",
    [
        "sw.ipcw_svm(f, data, tau=5)",
        "sw.ipcw_forest(f, data, tau=5, trees=10_000, min_leaf=200)",
        "sw.validate(sw.ipcw_glm(f, data, tau=5), 100_000)",
    ],
)
def test_ctrl_c_stops_a_long_fit(job):
    code = f"""
import os, signal, threading, survweight as sw
signal.signal(signal.SIGINT, signal.default_int_handler)
f, data = "Surv(time, event) ~ . - true_risk", sw.datasets.simulate_cohort(400_000)
sw.ipcw_glm(f, data[:1_000], tau=5)
threading.Timer(2, os.kill, (os.getpid(), {int(signal.SIGINT)})).start()
try:
    {job}
except KeyboardInterrupt:
    print("stopped", sw.ipcw_glm(f, data[:1_000], tau=5).nobs)
"""
    assert python(code, timeout=120).split() == ["stopped", "1000"]


@POSIX
def test_limits_refuse_before_memory_runs_out():
    code = """
import resource, numpy as np, survweight as sw
data = sw.datasets.simulate_cohort(1_500_000)
data["a"], data["b"] = data.index % 1_900, data.index % 1_901
sw.ipcw_glm("event ~ age", data[:1_000])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
for side in ["factor(a):factor(b)", "C(a, Sum) + C(b, Sum)", "factor(time)", "(. - a - b)^9",
             "bs(age, df = 1e9)", "poly(age, 1e9)", "cut(age, 1e9)", "(" * 9_000 + "age"]:
    try:
        sw.ipcw_glm("event ~ " + side, data)
    except sw.SurvweightError:
        print("refused")
"""
    assert python(code, timeout=120).split() == ["refused"] * 8
