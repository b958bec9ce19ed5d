"""Timing, the shared workloads, and the bridge to R."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

import survweight as sw

TAU = 5
PREDICTORS = ["age", "sex", "sbp", "bmi", "hdl", "chol", "smoking", "bp_med", "diabetes"]
RIGHT_SIDE = " + ".join(PREDICTORS)
FORMULA = f"Surv(time, event) ~ {RIGHT_SIDE}"

_R_PRELUDE = """
best <- function(job, repeats = 5) min(replicate(repeats, {
  start <- Sys.time(); job(); as.numeric(Sys.time() - start, units = "secs")
}))
"""


@dataclass(frozen=True)
class Race:
    """One job timed here and in a peer."""

    job: str
    seconds: float
    peer: str
    peer_seconds: float
    accuracy: str = ""


def best_time(job: Callable[[], object], repeats: int = 5) -> float:
    """Return the fastest of several warm runs, in seconds."""
    job()
    return min(one_time(job) for _ in range(repeats))


def one_time(job: Callable[[], object]) -> float:
    """Return the seconds that one run takes."""
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def cohort(rows: int = 87_363, seed: int = 1, **options: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a simulated cohort split 75/25 into training and test rows."""
    data = sw.datasets.simulate_cohort(rows, seed=seed, **options)
    return data.iloc[: rows * 3 // 4], data.iloc[rows * 3 // 4 :]


def weighted_rows(data: pd.DataFrame) -> pd.DataFrame:
    """Return a peer's best case: the rows of known status, with `y` and `w` worked out."""
    w = sw.ipc_weights("Surv(time, event) ~ 1", data, tau=TAU)
    y = ((data["event"] == 1) & (data["time"] <= TAU)).astype(int)
    return data.assign(y=y, w=w)[w > 0]


def run_r(code: str, **frames: pd.DataFrame) -> Any:
    """Run R code that sees each frame by name, and return its last value through JSON.

    In the code, ``best(function() ...)`` gives the fastest of several runs in seconds.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        script = [_R_PRELUDE]
        for label, frame in frames.items():
            frame.to_csv(folder / f"{label}.csv", index=False)
            script.append(f'{label} <- read.csv("{label}.csv", stringsAsFactors = TRUE)')
        script.append(f"answer <- {{\n{code}\n}}")
        script.append('jsonlite::write_json(answer, "answer.json", auto_unbox = TRUE, digits = NA)')
        (folder / "job.R").write_text("\n".join(script))
        subprocess.run(["Rscript", "job.R"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return json.loads((folder / "answer.json").read_text())


def race_table(races: Iterable[Race]) -> sw.Table:
    """Lay out races with their ratios."""
    rows = [
        {
            "Job": race.job,
            "survweight, s": race.seconds,
            "Peer": race.peer,
            "Peer, s": race.peer_seconds,
            "Ratio": race.peer_seconds / race.seconds,
            "Accuracy": race.accuracy,
        }
        for race in races
    ]
    formats = {"survweight, s": ".3g", "Peer, s": ".3g", "Ratio": ".1f"}
    return sw.Table(pd.DataFrame(rows).set_index("Job"), formats=formats)
