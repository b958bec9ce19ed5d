"""The GAM against mgcv's fastest fitter, with the same bases and criterion."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import survweight as sw
from benchmarks.harness import TAU, Race, best_time, cohort, run_r, weighted_rows
from survweight.base.parallel import thread_count

SMOOTHED = ["age", "sbp", "bmi", "hdl", "chol"]
_OTHERS = "sex + smoking + bp_med + diabetes"
FORMULA = f"Surv(time, event) ~ {' + '.join(f's({x})' for x in SMOOTHED)} + {_OTHERS}"
R_FORMULA = "y ~ " + " + ".join([*(f's({x}, bs = "cr")' for x in SMOOTHED), _OTHERS])

_PEER = f"""
suppressMessages(library(mgcv))
fit <- function(threads) suppressWarnings(
  bam({R_FORMULA}, binomial, train, weights = w, discrete = TRUE, nthreads = threads)
)
model <- fit(1)
list(
  fit = min(sapply(unique(c(1, threads$count)), function(k) best(function() fit(k)))),
  predict = best(function() predict(model, test, type = "response")),
  interval = best(function() predict(model, test, se.fit = TRUE)),
  error = sqrt(mean((predict(model, test, type = "response") - test$true_risk)^2))
)
"""


def races() -> Iterator[Race]:
    """Fit five smooths with penalties selected, and predict the test set."""
    train, test = cohort()
    threads = pd.DataFrame({"count": [thread_count()]})
    peer = run_r(_PEER, train=weighted_rows(train), test=test, threads=threads)
    fit = sw.ipcw_gam(FORMULA, train, tau=TAU)
    error = np.sqrt(np.mean((fit.predict(test) - test["true_risk"]) ** 2))
    accuracy = f"RMSE against true risk {error:.4f}; peer {peer['error']:.4f}"
    jobs = {
        "fit": ("GAM, 5 smooths, penalties selected", lambda: sw.ipcw_gam(FORMULA, train, tau=TAU)),
        "predict": ("GAM, predict the test set", lambda: fit.predict(test)),
        "interval": ("GAM, predict with intervals", lambda: fit.predict(test, interval=True)),
    }
    for key, (name, job) in jobs.items():
        yield Race(name, best_time(job), "mgcv::bam(discrete = TRUE)", peer[key], accuracy)
