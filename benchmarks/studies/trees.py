"""How well the tree predicts, beside rpart pruned to its best cross-validated score."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import survweight as sw
from benchmarks import cohorts
from benchmarks.harness import run_r
from benchmarks.risk_accuracy import late_recruits, real_data, simulated

LEARNERS = {
    "Default": sw.Tree(),
    "one_se=True": sw.Tree(one_se=True),
    "guided=False": sw.Tree(guided=False),
    "shrinkage=0": sw.Tree(shrinkage=0),
}
# Least squares on a 0/1 outcome makes the Gini splits, and prunes by the Brier score.
_RPART = """
set.seed(1)
tree <- rpart::rpart(y ~ . - w - new, rows[!rows$new & rows$w > 0, ], w, cp = 0,
                     maxcompete = 0, maxsurrogate = 0)
best <- tree$cptable[which.min(tree$cptable[, "xerror"]), "CP"]
unname(predict(rpart::prune(tree, best), rows[rows$new == 1, ]))
"""


def rpart(train: pd.DataFrame, test: pd.DataFrame, cohort: cohorts.Cohort) -> np.ndarray:
    """Return the risks of rpart, given Kaplan-Meier weights."""
    w = sw.ipc_weights("Surv(time, event) ~ 1", train, tau=cohort.tau)
    y = (train["event"] * (train["time"] <= cohort.tau)).astype(int)
    rows = pd.concat([train.assign(y=y, w=w, new=0)[[*test, "y", "w", "new"]], test.assign(new=1)])
    labels = {name: "level" + rows[name].cat.codes.astype(str) for name in cohort.factors}
    return np.clip(run_r(_RPART, rows=rows.assign(**labels)), 0, 1)


def tables() -> Iterator[sw.Table]:
    """Score the tree on real cohorts, and against the true risk."""
    yield real_data(LEARNERS, {"rpart, best cp": rpart})
    yield simulated(LEARNERS)
    yield late_recruits("Tree", sw.Tree())
