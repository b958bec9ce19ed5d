"""The tree against rpart, and the forest against ranger."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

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
from survweight.base.parallel import thread_count

_TREE_LEAF, _FOREST_LEAF, _TREES = 100, 30, 200

# For a 0/1 outcome, least squares makes the Gini splits and is each peer's fastest way to them.
_RPART = """
fit <- function() {{
  tree <- rpart::rpart(y ~ {right_side}, train, w, method = "anova", cp = 0, xval = {folds},
                       minbucket = {leaf}, maxcompete = 0, maxsurrogate = 0)
  path <- tree$cptable
  if ({folds} > 0) rpart::prune(tree, path[which.min(path[, "xerror"]), "CP"]) else tree
}}
set.seed(1)
model <- fit()
risk <- function() unname(predict(model, test))
list(fit = best(fit), predict = best(risk), risk = risk())
"""
_RANGER = """
fit <- function() ranger::ranger(
  y ~ {right_side}, train, case.weights = train$w, num.trees = {trees}, min.bucket = {leaf},
  min.node.size = 2 * {leaf}, mtry = 3, num.threads = {threads}, seed = 1, verbose = FALSE)
model <- fit()
risk <- function() predict(model, test, num.threads = {threads})$predictions
list(fit = best(fit, 2), predict = best(risk, 3), risk = risk())
"""


def races() -> Iterator[Race]:
    """Time fitting and prediction on the cohort, with leaves of the same size on both sides."""
    train, test = cohort()
    known = weighted_rows(train)
    row_weight = known["w"].mean()  # the peers count rows of known status; we count weight
    peer = partial(_run_peer, known, test)
    tree = partial(sw.ipcw_tree, FORMULA, train, tau=TAU, min_leaf=_TREE_LEAF * row_weight)
    forest = partial(
        sw.ipcw_forest, FORMULA, train, tau=TAU, trees=_TREES, min_leaf=_FOREST_LEAF * row_weight
    )
    jobs = [
        (
            "Tree, leaves of 100",
            partial(tree, prune=False),
            "rpart",
            2,
            peer(_RPART, leaf=_TREE_LEAF, folds=0),
        ),
        ("Tree, with 5-fold pruning", tree, "rpart", 2, peer(_RPART, leaf=_TREE_LEAF, folds=5)),
        (
            "Forest, 200 trees, leaves of 30",
            forest,
            "ranger",
            4,
            peer(_RANGER, leaf=_FOREST_LEAF, trees=_TREES, threads=thread_count()),
        ),
    ]
    for job, fit, name, goal, theirs in jobs:
        predict = partial(fit().predict, test)
        ours, peers = (
            np.sqrt(np.mean((test["true_risk"] - risk) ** 2))
            for risk in (predict(), theirs["risk"])
        )
        accuracy = f"RMS error against the true risk {ours:.4f}; {name} {peers:.4f}"
        yield Race(job, best_time(fit), name, theirs["fit"], goal, accuracy)
        yield Race(f"{job}: predict", best_time(predict), name, theirs["predict"], goal)


def _run_peer(train: pd.DataFrame, test: pd.DataFrame, code: str, **settings: int) -> dict:
    return run_r(code.format(right_side=RIGHT_SIDE, **settings), train=train, test=test)
