"""The weighted classification tree."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from survweight.checks import check_choice, check_flag, check_integer, check_number
from survweight.errors import FitError
from survweight.learners.base import Trained, TrainingSet
from survweight.learners.trees import pruning
from survweight.learners.trees.growing import CRITERIA, grow, limits, rank_predictors
from survweight.learners.trees.nodes import Nodes, by_column, sum_by_term
from survweight.learners.trees.pruning import GrownTree
from survweight.learners.trees.rules import node_depths, node_rules, outline
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.parallel import thread_map
from survweight.tables import Block, Verbatim
from survweight.terms import Coding, Term, column_labels

_MOST_LINES = 80  # of rules in a summary
_SCORE_NAMES = {"brier": "weighted Brier score", "concordance": "Harrell's C"}


@dataclass(frozen=True, eq=False)
class TreeModel:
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
    min_leaf, criterion
        The settings used.
    pruned_by
        How the size was chosen, in words; empty without pruning.
    tuning
        The number of ``"leaves"`` in each subtree tried, its held-out ``"score"`` and the
        ``"se"`` of that; None without pruning.
    """

    nodes: Nodes
    counts: Integers
    gains: Floats
    terms: tuple[Term, ...]
    min_leaf: float
    criterion: str
    pruned_by: str = ""
    tuning: dict[str, Floats] | None = None

    def risk(self, X: Floats) -> Floats:
        """Return the risk in each row's leaf."""
        return self.nodes.mean_risk(X)

    def importance(self) -> dict[str, float]:
        """Return the fall in mean impurity from each term's splits.

        With the Gini criterion these add up to the fall in the training Brier score.
        """
        width = len(column_labels(self.terms))
        by_columns = self.nodes.sum_by_column(self.gains[self.nodes.splits], width)
        return sum_by_term(by_columns, self.terms)

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each node.

        The columns are the `rule` that leads to it, its `risk`, its `count` of subjects, its
        `depth`, and its `left` and `right` children, which are -1 at a leaf.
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
        if lines[-1] > _MOST_LINES:
            text += f" Shown to depth {depth}; print(fit.model.rules()) shows them all."
        return [text, Verbatim(self.rules(depth))]

    def method(self) -> str:
        """Return the method in words."""
        criterion = "Gini impurity" if self.criterion == "gini" else "information gain"
        grown = (
            f"A classification tree was grown by weighted {criterion}, with a weight of at least "
            f"{self.min_leaf:g} in each leaf"
        )
        if self.pruned_by:
            grown += f", and cost-complexity pruning was guided by {self.pruned_by}"
        return f"{grown}. It has {self._size()}; a leaf's risk is its weighted mean outcome."

    def _size(self) -> str:
        return "1 leaf" if self.nodes.leaf_count == 1 else f"{self.nodes.leaf_count:,} leaves"


@dataclass(frozen=True, kw_only=True)
class Tree:
    """A classification tree (CART) with exact weighted splits, pruned by cross-validation.

    Parameters
    ----------
    min_leaf : float, optional
        The least weight in a leaf. Censoring weights add up to the number of subjects, so this
        is about a number of subjects. By default it is the square root of the total weight.
    min_gain : float
        Make no split that lowers impurity by less than this share of the root's impurity.
    max_depth : int
        The most splits between the root and a leaf.
    criterion : {"gini", "information"}
        The impurity that splits lower.
    prune : bool
        Cut the tree back to the size that does best on held-out rows.
    prune_by : {"brier", "concordance"}
        Judge sizes by the weighted Brier score or by Harrell's C.
    one_se : bool
        Take the smallest tree within one standard error of the best. It is easier to read, and
        further from the true risk.
    folds : int
        Folds of the cross-validation.
    seed : int
        Fixes the folds.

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

    title: ClassVar[str] = "Classification tree"
    coding: ClassVar[Coding] = "codes"
    special_terms: ClassVar[frozenset[str]] = frozenset()
    memorises: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.min_leaf is not None:
            check_number("min_leaf", self.min_leaf)
        check_number("min_gain", self.min_gain, 0, 1, closed=True)
        check_integer("max_depth", self.max_depth, 1, 1_000)
        check_choice("criterion", self.criterion, CRITERIA)
        check_flag("prune", self.prune)
        check_choice("prune_by", self.prune_by, _SCORE_NAMES)
        check_flag("one_se", self.one_se)
        check_integer("folds", self.folds, 2, 1_000)
        check_integer("seed", self.seed, 0)

    def fit(self, training: TrainingSet) -> Trained:
        """Grow the tree, and prune it if asked."""
        columns = by_column(training.X)
        data, known = rank_predictors(training, columns), training.w > 0
        total = float(data.w.sum())
        min_leaf = float(self.min_leaf or np.ceil(np.sqrt(total)))
        rules = limits(
            min_leaf, self.max_depth, len(columns), criterion=self.criterion, min_gain=self.min_gain
        )

        def grow_on(rows: Flags) -> GrownTree:
            members = rows[known]
            return GrownTree.of(*grow(data, rules, members[None]), data.w[members].sum())

        penalty, tuning = 0.0, None
        if self.prune:
            judged = training.validation or training
            folds = judged.folds(self.folds, self.seed)
            held_out = [folds == fold for fold in np.unique(folds[judged.w > 0])]
            if training.validation:
                whole = grow_on(known)
                trees, judged_columns = [whole] * len(held_out), by_column(judged.X)
            else:
                _require_folds(len(held_out))
                whole, *trees = thread_map(grow_on, [known, *(~rows for rows in held_out)])
                judged_columns = columns
            penalty, tuning = self._choose(whole, trees, held_out, judged, judged_columns)
        else:
            whole = grow_on(known)
        nodes, gains = whole.pruned(penalty)
        leaves = nodes.leaves(columns, np.ones((1, len(known)), np.bool_))[0]
        model = TreeModel(
            nodes=nodes,
            counts=nodes.totals(np.bincount(leaves, minlength=len(gains))).astype(np.int64),
            gains=gains / total,
            terms=training.terms,
            min_leaf=min_leaf,
            criterion=self.criterion,
            pruned_by=self._pruning_in_words(training) if self.prune else "",
            tuning=tuning,
        )
        return Trained(model)

    def _choose(
        self,
        whole: GrownTree,
        trees: list[GrownTree],
        held_out: list[Flags],
        judged: TrainingSet,
        columns: Floats,
    ) -> tuple[float, dict[str, Floats]]:
        """Score each of `trees` on its held-out rows. Return the penalty to use, and the path."""
        penalties, sizes = whole.candidates()
        by_brier = self.prune_by == "brier"
        path = pruning.brier_path if by_brier else pruning.concordance_path

        def score_fold(fold: int) -> Floats:
            rows = np.flatnonzero(held_out[fold])
            leaves = trees[fold].nodes.leaves(columns, held_out[fold][None])[0, rows]
            return path(trees[fold], penalties, judged, rows, leaves)

        scores = np.array(thread_map(score_fold, range(len(trees))))
        usable = np.isfinite(scores).all(axis=1)
        if not usable.any():
            raise FitError(
                f"The {_SCORE_NAMES[self.prune_by]} cannot be worked out in any of {self.folds} "
                "folds, as they hold too few events. Use fewer folds, or prune=False."
            )
        weights = np.array([judged.w[rows].sum() for rows in held_out])
        score, se = pruning.pool_folds(scores[usable], weights[usable])
        choice = pruning.smallest_good(score if by_brier else -score, se, self.one_se)
        return penalties[choice], {"leaves": sizes.astype(np.float64), "score": score, "se": se}

    def _pruning_in_words(self, training: TrainingSet) -> str:
        rows = (
            "on validation data"
            if training.validation
            else f"in {self.folds}-fold cross-validation"
        )
        rule = ", with the one-standard-error rule" if self.one_se else ""
        return f"{_SCORE_NAMES[self.prune_by]} {rows}{rule}"


def _require_folds(count: int) -> None:
    if count < 2:
        raise FitError(
            "The subjects of known status all fall in one fold, as they do when there is one "
            "cluster, so the tree cannot be cross-validated. Leave out cluster=, or use prune=False."
        )
