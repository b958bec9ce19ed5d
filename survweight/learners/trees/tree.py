"""The weighted classification tree (Breiman, Friedman, Olshen and Stone 1984).

A node of weight W = sum w and mean outcome m = sum w y / W has the impurity

    W m (1 - m)                            Gini's, halved: the squared error of labels
    -W [m log m + (1 - m) log(1 - m)]      for information gain

and takes the split that lowers it most. With censoring weights this is the tree of Vock et al.
(J Biomed Inform 2016, 61:119). The fall in Gini's impurity is the fall in squared error for any y,
so an augmented outcome needs no change (Steingrimsson, Diao and Strawderman 2019). The tree is then
pruned and its risks shrunk; `pruning` gives those equations.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd

from survweight.base.checks import check_choice, check_flag, check_integer, check_number
from survweight.base.tables import Block, Verbatim
from survweight.base.tags import saved
from survweight.base.terms import Term, column_labels
from survweight.learners.base import Learner, Model, Trained, TrainingSet
from survweight.learners.outcomes import overall_risk
from survweight.learners.trees.growing import (
    CRITERIA,
    grow,
    limits,
    most_levels,
    total_weight,
)
from survweight.learners.trees.nodes import Nodes, by_column, sum_by_term
from survweight.learners.trees.pruning import GrownTree
from survweight.learners.trees.ranking import rank_predictors
from survweight.learners.trees.rules import node_depths, node_rules, outline
from survweight.learners.trees.selection import SCORES, PruningJudge, best_path
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Flags, Floats, Integers

_FEW_LEVELS = 10  # a factor with more can crowd out real predictors by chance
_SMALLEST_LEAF = 5  # by default, so that no rule describes one or two patients
_SHRINKAGES = (0.0, 30.0, 100.0, 300.0)  # more would add leaves, and predict no better
_MOST_EXACT_ROWS = 100_000  # with more, a pruned tree cuts numbers at quantiles
_MOST_LINES = 80  # of rules in a summary


@saved("tree-model")
@dataclass(frozen=True, eq=False, repr=False)
class TreeModel(Model):
    """A fitted tree. Node 0 is the root.

    Attributes
    ----------
    nodes
        The splits, and the risk in each node.
    counts
        Training subjects in each node, those of unknown status included.
    gains
        The fall in impurity, per unit of the whole tree's weight, from each node's split.
    terms
        What the columns mean.
    min_leaf, criterion, shrinkage
        The settings used.
    levels_charged
        Whether factors competed for a node with their gain less a charge for each level.
    pruned_by
        How the size was chosen, in words; empty without pruning.
    tuning
        The number of ``"leaves"`` in each subtree tried, its held-out ``"score"`` and the
        ``"se"`` of that; None without pruning.
    observed
        The weighted mean outcome in each node; None if that is its risk.
    """

    nodes: Nodes
    counts: Integers
    gains: Floats
    terms: tuple[Term, ...]
    min_leaf: float
    criterion: str
    levels_charged: bool = False
    pruned_by: str = ""
    tuning: TuningPath | None = None
    shrinkage: float = 0.0
    observed: Floats | None = None

    @property
    def leaves(self) -> int:
        """The number of leaves."""
        return self.nodes.leaf_count

    def risk(self, X: Floats) -> Floats:
        """Return the risk in each row's leaf."""
        return self.nodes.mean_risk(X)

    def importance(self) -> dict[str, float]:
        """Return the fall in mean impurity from each term's splits.

        With the Gini criterion these add up to the fall in the training Brier score that the
        leaves' observed risks would give.
        """
        width = len(column_labels(self.terms))
        by_columns = self.nodes.sum_by_column(self.gains[self.nodes.splits], width)
        return sum_by_term(by_columns, self.terms)

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each node.

        The columns are the `rule` that leads to it, its `risk`, its `count` of subjects, its
        `depth`, its `left` and `right` children, which are -1 at a leaf, and its `observed` risk,
        which is the weighted mean outcome before shrinkage.
        """
        left = self.nodes.left
        return pd.DataFrame(
            {
                "rule": node_rules(self.nodes, self.terms),
                "risk": self.nodes.risk,
                "count": self.counts,
                "depth": node_depths(self.nodes),
                "left": left,
                "right": left + (left >= 0),
                "observed": self.nodes.risk if self.observed is None else self.observed,
            }
        ).rename_axis("node")

    def rules(self, depth: int | None = None) -> str:
        """Return the tree as indented rules, whole or down to `depth`. A star marks a leaf."""
        if depth is not None:
            check_integer("depth", depth, 0)
        rules = node_rules(self.nodes, self.terms)
        return outline(self.nodes, rules, self.counts, len(rules) if depth is None else depth)

    def describe(self) -> list[Block]:
        """Return the rules, cut short for a large tree."""
        lines = np.cumsum(np.bincount(node_depths(self.nodes)))
        depth = int(np.count_nonzero(lines <= _MOST_LINES)) - 1
        text = f"{self._size()} (*), " + (
            f"pruned by {self.pruned_by}." if self.pruned_by else "not pruned."
        )
        if self.shrinkage:
            text += f" Risks are shrunk toward their parents' (shrinkage={self.shrinkage:g})."
        if lines[-1] > _MOST_LINES:
            text += f" Shown to depth {depth}; print(fit.model.rules()) shows them all."
        return [text, Verbatim(self.rules(depth))]

    def method(self) -> str:
        """Return the method in words."""
        criterion = CRITERIA[self.criterion]
        grown = (
            f"A classification tree was grown by weighted {criterion}, with a weight of at least "
            f"{self.min_leaf:g} in each leaf"
        )
        if self.levels_charged:
            grown += " and a factor's gain discounted for its number of levels"
        if self.pruned_by:
            grown += f", and cost-complexity pruning was guided by {self.pruned_by}"
        risk = "a leaf's risk is its weighted mean outcome"
        if self.shrinkage:
            risk += f", after hierarchical shrinkage with a strength of {self.shrinkage:g} subjects"
        return f"{grown}. It has {self._size()}; {risk}."

    def _size(self) -> str:
        return "1 leaf" if self.nodes.leaf_count == 1 else f"{self.nodes.leaf_count:,} leaves"


@saved("tree")
@dataclass(frozen=True, kw_only=True)
class Tree(Learner):
    """A classification tree (CART) with exact weighted splits, pruned by cross-validation.

    Its settings are those of :func:`~survweight.ipcw_tree`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000, seed=1)
    >>> tree = sw.Tree(max_depth=1)
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sbp", cohort, tree, tau=5)
    >>> fit.model.to_frame()["rule"].tolist()
    ['all', 'age < ...', 'age >= ...']
    """

    min_leaf: float | None = None
    min_gain: float = 0.0
    max_depth: int = 30
    criterion: str = "gini"
    prune: bool = True
    prune_by: str = "brier"
    one_se: bool = False
    folds: int = 5
    seed: int = 0
    shrinkage: float | None = None

    title: ClassVar[str] = "Classification tree"
    takes_validation: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.min_leaf is not None:
            check_number("min_leaf", self.min_leaf)
        check_number("min_gain", self.min_gain, 0, 1, closed=True)
        check_integer("max_depth", self.max_depth, 1, 1_000)
        check_choice("criterion", self.criterion, CRITERIA)
        check_flag("prune", self.prune)
        check_choice("prune_by", self.prune_by, SCORES)
        check_flag("one_se", self.one_se)
        check_integer("folds", self.folds, 2, 1_000)
        check_integer("seed", self.seed, 0)
        if self.shrinkage is not None:
            check_number("shrinkage", self.shrinkage, closed=True)

    def fit(self, training: TrainingSet) -> Trained:
        """Grow the tree, and prune it if asked."""
        columns = by_column(training.X)
        known = training.w > 0
        exact = not self.prune or known.sum() <= _MOST_EXACT_ROWS
        data = rank_predictors(training, np.flatnonzero(known), bool(exact))
        total, mean_risk = total_weight(data), overall_risk(training.y, training.w)

        def grow_on(min_leaf: float, charge_levels: bool, rows: Flags) -> GrownTree:
            rules = limits(
                data,
                min_leaf,
                self.max_depth,
                self.criterion,
                min_gain=self.min_gain,
                charge_levels=charge_levels,
            )
            grown = grow(data, rules, rows[known][None])
            return GrownTree.of(grown.nodes, grown.gain, grown.weight)

        sizes = [float(self.min_leaf)] if self.min_leaf else _leaf_sizes(total)
        charges = (False, True) if most_levels(data) > _FEW_LEVELS else (False,)
        ways = [(size, charge) for charge in charges for size in sizes]  # in order of preference
        if self.prune:
            judge = PruningJudge(training, columns, self.prune_by, self.folds, self.seed)
            shrinkages = _SHRINKAGES if self.shrinkage is None else [float(self.shrinkage)]
            paths = [judge.path(partial(grow_on, *way), shrinkages) for way in ways]
            chosen = best_path(paths)
            path = paths[chosen]
            tree, penalty, shrinkage = path.tree, path.penalty(self.one_se), path.shrinkage
            score_name = "Brier score" if self.prune_by == "brier" else "Harrell's C"
            tuning = path.tuning(self.one_se, score_name)
        else:
            chosen, tree, penalty, tuning = 0, grow_on(*ways[0], known), 0.0, None
            shrinkage = float(self.shrinkage or 0)
        min_leaf, levels_charged = ways[chosen]
        nodes, kept = tree.pruned(penalty)
        leaves = nodes.leaves(columns, np.ones((1, len(known)), np.bool_))[0]
        model = TreeModel(
            nodes=replace(nodes, risk=tree.shrunk(shrinkage, mean_risk)[kept]),
            counts=nodes.totals(np.bincount(leaves, minlength=len(kept))).astype(np.int64),
            gains=np.where(nodes.left >= 0, tree.gain[kept] / total, 0.0),
            terms=training.terms,
            min_leaf=min_leaf,
            criterion=self.criterion,
            levels_charged=levels_charged,
            pruned_by=self._pruning_in_words(training) if self.prune else "",
            tuning=tuning,
            shrinkage=shrinkage,
            observed=nodes.risk,
        )
        return Trained(model)

    def _pruning_in_words(self, training: TrainingSet) -> str:
        folds = f"in {self.folds}-fold cross-validation"
        rows = "on validation data" if training.validation else folds
        rule = ", with the one-standard-error rule" if self.one_se else ""
        return f"{SCORES[self.prune_by]} {rows}{rule}"


def _leaf_sizes(total: float) -> list[float]:
    """Return the values of `min_leaf` to try, starting with the one that suits weak signals."""
    sizes = {max(round(share * math.sqrt(total)), _SMALLEST_LEAF) for share in (2, 1 / 2, 1 / 8)}
    return sorted(map(float, sizes), reverse=True)
