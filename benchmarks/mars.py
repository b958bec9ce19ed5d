"""MARS against earth. Weights slow earth by orders of magnitude, so it is timed without them."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import survweight as sw
from benchmarks.harness import (
    FORMULA,
    RIGHT_SIDE,
    TAU,
    Race,
    best_time,
    cohort,
    run_r,
    weighted_rows,
)

R_SETUP = f"""
suppressMessages(library(earth))
form <- y ~ {RIGHT_SIDE}
weighted_risk <- function(model, train, test) {{
  refit <- suppressWarnings(glm.fit(model$bx, train$y, train$w, family = quasibinomial()))
  plogis(drop(model.matrix(model, test) %*% refit$coefficients))
}}
"""
"""Defines the risks of a weighted logistic regression on the terms that earth chose."""

_PEER = """
lapply(1:2, function(degree) {
  fit <- function() earth(form, train, degree = degree, glm = list(family = binomial))
  model <- fit()
  list(
    fit = best(fit, 3),
    predict = best(function() predict(model, test, type = "response")),
    error = sqrt(mean((weighted_risk(model, train, test) - test$true_risk)^2))
  )
})
"""


def races() -> Iterator[Race]:
    """Fit with and without interactions, and predict the test set."""
    train, test = cohort()
    peers = run_r(R_SETUP + _PEER, train=weighted_rows(train), test=test)
    for degree, peer in enumerate(peers, start=1):
        job = partial(sw.ipcw_mars, FORMULA, train, tau=TAU, degree=degree)
        predict = partial(job().predict, test)
        error = np.sqrt(np.mean((predict() - test["true_risk"]) ** 2))
        accuracy = f"RMSE against true risk {error:.4f}; peer {peer['error']:.4f}"
        name, rival = f"MARS, degree {degree}", "earth with its GLM, no weights"
        yield Race(name, best_time(job), rival, peer["fit"], accuracy)
        yield Race(f"{name}, predict", best_time(predict), rival, peer["predict"], accuracy)
