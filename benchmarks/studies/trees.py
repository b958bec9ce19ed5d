"""How near the tree and the forest come to the true risk, beside rpart and ranger."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import survweight as sw
from benchmarks.harness import FORMULA, RIGHT_SIDE, TAU, run_r, weighted_rows

_COHORTS = {2_000: 20, 65_000: 3}  # how many to simulate at each size
_TEST_ROWS = 10_000
_TREES = 200

_OURS = {
    "Tree()": sw.Tree(),
    "Tree(one_se=True)": sw.Tree(one_se=True),
    'Tree(criterion="information")': sw.Tree(criterion="information"),
    'Tree(prune_by="concordance")': sw.Tree(prune_by="concordance"),
    f"Forest(trees={_TREES})": sw.Forest(trees=_TREES),
}
_PEERS = f"""
model <- y ~ {RIGHT_SIDE}
pruned <- function(data, leaf) {{
  tree <- rpart::rpart(model, data, weights = w, cp = 0, minbucket = leaf,
                       maxcompete = 0, maxsurrogate = 0)
  best <- which.min(tree$cptable[, "xerror"])
  list(error = tree$cptable[best, "xerror"], tree = rpart::prune(tree, tree$cptable[best, "CP"]))
}}
forest <- function(data, leaf) {{
  fit <- ranger::ranger(model, data, case.weights = data$w, num.trees = {_TREES},
                        min.bucket = leaf, verbose = FALSE)
  list(error = weighted.mean((fit$predictions - data$y)^2, data$w), forest = fit)
}}
least <- function(fits) fits[[which.min(sapply(fits, `[[`, "error"))]]
error <- function(risk) mean((risk - test$true_risk)^2)
set.seed(1)
do.call(rbind, lapply(split(train, train$cohort), function(data) {{
  trees <- lapply(c(7, 30, 100), pruned, data = data)
  forests <- lapply(c(1, 10, 30, 100), forest, data = data)
  data.frame(
    "rpart, defaults" = error(predict(rpart::rpart(model, data, weights = w), test)),
    "rpart, cp tuned" = error(predict(trees[[1]]$tree, test)),
    "rpart, cp and minbucket tuned" = error(predict(least(trees)$tree, test)),
    "ranger, default leaves" = error(predict(forests[[1]]$forest, test)$predictions),
    "ranger, min.bucket tuned" = error(predict(least(forests)$forest, test)$predictions),
    check.names = FALSE, row.names = NULL)
}}))
"""


def tables() -> Iterator[sw.Table]:
    """Yield the root mean squared error of each method at each size."""
    test = sw.datasets.simulate_cohort(_TEST_ROWS, seed=1_000)
    errors = pd.DataFrame(
        {
            f"{rows:,} rows, {count} cohorts": _errors(rows, count, test)
            for rows, count in _COHORTS.items()
        }
    )
    yield sw.Table(
        errors.rename_axis("Method"),
        "Trees and forests: RMS error against the true risk",
        dict.fromkeys(errors, ".4f"),
    )


def _errors(rows: int, count: int, test: pd.DataFrame) -> pd.Series:
    cohorts = [sw.datasets.simulate_cohort(rows, seed=seed) for seed in range(count)]

    def squared_error(data: pd.DataFrame, learner: sw.Tree | sw.Forest) -> float:
        risk = sw.ipcw_fit(FORMULA, data, learner, tau=TAU).predict(test)
        return np.mean((risk - test["true_risk"]) ** 2)

    ours = [{name: squared_error(data, way) for name, way in _OURS.items()} for data in cohorts]
    known = pd.concat(weighted_rows(data).assign(cohort=i) for i, data in enumerate(cohorts))
    peers = pd.DataFrame(run_r(_PEERS, train=known, test=test)).filter(regex="^(rpart|ranger)")
    return pd.DataFrame(ours).join(peers).mean() ** 0.5
