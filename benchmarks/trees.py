"""The tree against rpart, and the forest against ranger."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

import survweight as sw
from benchmarks.harness import (
    PREDICTORS,
    TAU,
    Race,
    best_time,
    cohort,
    run_r,
    weighted_rows,
)
from survweight.base.parallel import thread_count

_TREE_LEAF, _FOREST_LEAF, _PARTS = 100, 10, 3  # leaves in rows of known status

# For a 0/1 outcome, least squares makes the Gini splits and is each peer's fastest way to them.
_RPART = """
fit <- function() {{
  tree <- rpart::rpart(y ~ . - w, train, w, method = "anova", cp = 0, xval = {folds},
                       minbucket = {leaf}, minsplit = 2 * {leaf}, maxcompete = 0, maxsurrogate = 0)
  path <- tree$cptable
  if ({folds} > 0) rpart::prune(tree, path[which.min(path[, "xerror"]), "CP"]) else tree
}}
test$w <- 1
risk <- function() unname(predict(model, test))
"""
# Like ours, each tree sees a third of the rows and is scored on the rest. ranger draws that third
# with replacement, which is its fast and unbiased way to use weights.
_RANGER = """
x <- data.matrix(train[names(test)])
new <- data.matrix(test)
fit <- function() ranger::ranger(
  x = x, y = train$y, case.weights = train$w, num.trees = {trees}, sample.fraction = 1 / {parts},
  min.bucket = {leaf}, min.node.size = 2 * {leaf}, mtry = ceiling(sqrt(ncol(x))),
  num.threads = {threads}, seed = 1, verbose = FALSE)
risk <- function() predict(model, new, num.threads = {threads}, verbose = FALSE)$predictions
"""
_TIMED = """
set.seed(1)
list(fit = best(function() model <<- fit(), {repeats}),
     predict = best(function() risks <<- risk(), {repeats}), risk = risks)
"""


class Course:
    """Training and test rows on which both sides grow leaves of the same size."""

    def __init__(
        self, train: pd.DataFrame, test: pd.DataFrame, predictors: list[str], repeats: int
    ) -> None:
        self.test, self.predictors, self.repeats = test, predictors, repeats
        self.known = weighted_rows(train)[[*predictors, "y", "w"]]
        self.row_weight = self.known["w"].mean()  # the peers count rows; we count weight
        formula = f"Surv(time, event) ~ {' + '.join(predictors)}"
        self.fit = partial(sw.ipcw_fit, formula, train, tau=TAU)

    def tree(self, job: str, folds: int) -> Iterator[Race]:
        """Race a tree, pruned by cross-validation unless `folds` is 0."""
        ours = sw.Tree(min_leaf=_TREE_LEAF * self.row_weight, prune=folds > 0)
        return self._race(job, ours, "rpart", _RPART.format(leaf=_TREE_LEAF, folds=folds))

    def forest(self, job: str, trees: int, leaf: int) -> Iterator[Race]:
        """Race a forest with at least `leaf` of a tree's own rows in each leaf."""
        ours = sw.Forest(trees=trees, min_leaf=leaf * _PARTS * self.row_weight, parts=_PARTS)
        code = _RANGER.format(trees=trees, leaf=leaf, parts=_PARTS, threads=thread_count())
        return self._race(job, ours, "ranger", code)

    def _race(self, job: str, learner: sw.Learner, peer: str, code: str) -> Iterator[Race]:
        code += _TIMED.format(repeats=self.repeats)
        theirs = run_r(code, train=self.known, test=self.test[self.predictors])
        fit = partial(self.fit, learner)
        predict = partial(fit().predict, self.test)
        ours, peers = (
            np.sqrt(np.mean((self.test["true_risk"] - risk) ** 2))
            for risk in (predict(), theirs["risk"])
        )
        accuracy = f"RMS error against the true risk {ours:.4f}; {peer} {peers:.4f}"
        fitting, predicting = (best_time(step, self.repeats) for step in (fit, predict))
        yield Race(job, fitting, peer, theirs["fit"], accuracy)
        yield Race(f"{job}: predict", predicting, peer, theirs["predict"])


def wide_course(rows: int) -> Course:
    """Return the cohort with its nine predictors among 100: numbers, counts and flags of noise."""
    rng, size = np.random.default_rng(0), rows + 20_000
    kinds = (
        partial(rng.lognormal, 0, 0.6),
        partial(rng.poisson, 2),
        partial(rng.binomial, 1, 0.2),
        partial(rng.normal, 0, 1),
    )
    noise = {f"x{j}": kinds[j % 4](size).round(4) for j in range(100 - len(PREDICTORS))}
    data = sw.datasets.simulate_cohort(size, seed=2).join(pd.DataFrame(noise))
    return Course(data[:rows], data[rows:], [*PREDICTORS, *noise], 1)


def races() -> Iterator[Race]:
    """Time fitting and prediction on the cohort, and on the same with 91 columns of noise."""
    course = Course(*cohort(), PREDICTORS, 3)
    yield from course.tree("Tree, leaves of 100", 0)
    yield from course.tree("Tree, with 5-fold pruning", 5)
    yield from course.forest("Forest, 200 trees", 200, _FOREST_LEAF)
    yield from wide_course(65_000).forest("Forest, 100 trees, 100 predictors", 100, _FOREST_LEAF)
