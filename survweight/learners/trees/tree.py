"""The weighted classification tree (Breiman, Friedman, Olshen and Stone 1984).

A node of weight W = sum w and mean outcome m = sum w y / W has the impurity

    W m (1 - m)                            Gini's, halved: the squared error of labels
    -W [m log m + (1 - m) log(1 - m)]      for information gain

and takes the split that lowers it most. With censoring weights this is the tree of Vock et al.
(J Biomed Inform 2016, 61:119). The fall in Gini's impurity is the fall in squared error for any y,
so an augmented outcome needs no change (Steingrimsson, Diao and Strawderman 2019). The tree is then
pruned and its risks shrunk; `pruning` gives those equations. By default y is first replaced by a
smooth estimate of risk, from `guide`.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from survweight.base.checks import check_choice, check_flag, check_integer, check_number
from survweight.base.parallel import thread_map
from survweight.base.tables import Block, Verbatim
from survweight.base.tags import saved
from survweight.base.terms import Term, column_labels
from survweight.errors import SettingError
from survweight.learners.base import Learner, Model, Trained, TrainingSet
from survweight.learners.outcomes import overall_risk
from survweight.learners.trees.growing import (
    CRITERIA,
    grow,
    limits,
    most_levels,
    total_weight,
)
from survweight.learners.trees.guide import guides
from survweight.learners.trees.nodes import Nodes, sum_by_term
from survweight.learners.trees.pruning import GrownTree
from survweight.learners.trees.ranking import rank_predictors
from survweight.learners.trees.rules import node_depths, node_rules, outline
from survweight.learners.trees.selection import SCORES, PruningJudge, PruningPath, best_path
from survweight.learners.trees.splitting import Ranked
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by

_FEW_LEVELS = 10  # a factor with more can crowd out real predictors by chance
_SMALLEST_LEAF = 5  # by default, so that no rule describes one or two patients
_SHRINKAGES = (0.0, 30.0, 100.0, 300.0)  # more would add leaves, and predict no better
_MOST_EXACT_ROWS = 100_000  # with more, a pruned tree cuts numbers at quantiles, and needs no guide
_SMALLEST_GUIDED_LEAF, _MOST_GUIDED_LEAVES = 10, 64
_LEAST_GUIDED_GAIN = 0.04  # chi-squared: two risks that are a fifth of a standard error apart
_MOST_LINES = 80  # of rules in a summary

_Way = tuple[float, bool]  # to grow a tree: `min_leaf`, and whether a factor's levels are charged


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
    guided
        Whether the splits, gains and risks come from a smooth estimate of risk.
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
    guided: bool = False

    @property
    def leaves(self) -> int:
        """The number of leaves."""
        return self.nodes.leaf_count

    def risk(self, X: Floats) -> Floats:
        """Return the risk in each row's leaf."""
        return self.nodes.mean_risk(X)

    def importance(self) -> dict[str, float]:
        """Return the fall in mean impurity from each term's splits.

        With the Gini criterion these add up to the variance of the leaves' risks before shrinkage.
        Without a guide, that is the fall in the training Brier score.
        """
        width = len(column_labels(self.terms))
        by_columns = self.nodes.sum_by_column(self.gains[self.nodes.splits], width)
        return sum_by_term(by_columns, self.terms)

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each node.

        The columns are the `rule` that leads to it, its `risk`, its `count` of subjects, its
        `depth`, its `left` and `right` children, which are -1 at a leaf, and its `observed` risk,
        which is the weighted mean outcome, with no guide or shrinkage.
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
        if self.guided:
            text += " Splits and risks follow a smooth model; guided=False uses the outcomes alone."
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
        if self.guided:
            risk = (
                "it was grown on the risks of a ridge logistic regression plus a random forest of "
                "its residuals, both refitted in any folds, and a leaf's risk is their mean"
            )
        if self.shrinkage:
            risk += f", after hierarchical shrinkage with a strength of {self.shrinkage:g} subjects"
        return f"{grown}. It has {self._size()}; {risk}."

    def _size(self) -> str:
        return "1 leaf" if self.nodes.leaf_count == 1 else f"{self.nodes.leaf_count:,} leaves"


@saved("tree")
@dataclass(frozen=True, kw_only=True)
class Tree(Learner):
    """A classification tree (CART) with weighted splits, pruned by cross-validation.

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
    guided: bool | None = None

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
        if self.guided is not None:
            check_flag("guided", self.guided)
        if self.guided and not self.prune:
            raise SettingError(
                "guided=True needs the held-out rows that pruning uses. Leave out prune=False."
            )

    def fit(self, training: TrainingSet) -> Trained:
        """Grow the tree, and prune it if asked."""
        known = np.flatnonzero(training.w > 0)
        mean_risk, guided, tuning = overall_risk(training.y, training.w), False, None
        if self.prune:
            judge = PruningJudge(training, self.prune_by, self.folds, self.seed)
            found = self._guided_path(judge, known)
            guided = found is not None
            path, (min_leaf, levels_charged) = found or self._plain_path(judge, known)
            tree, penalty, shrinkage = path.tree, path.penalty(self.one_se), path.shrinkage
            score_name = "Brier score" if self.prune_by == "brier" else "Harrell's C"
            tuning = path.tuning(self.one_se, score_name)
        else:
            data = rank_predictors(training, known, exact=True)
            min_leaf, levels_charged = way = self._ways(data)[0]
            tree = self._grow(data, np.ones(len(known), bool), way, self.min_gain)
            penalty, shrinkage = 0.0, float(self.shrinkage or 0)
        nodes, kept = tree.pruned(penalty)
        leaves = nodes.leaves(training.X.T, np.ones((1, len(training.w)), np.bool_))[0]
        observed = nodes.risk
        if guided:
            events = sums_by(leaves[known], training.w[known] * training.y[known], len(kept))
            observed = nodes.totals(events) / tree.weight[kept]
        model = TreeModel(
            nodes=replace(nodes, risk=tree.shrunk(shrinkage, mean_risk)[kept]),
            counts=nodes.totals(np.bincount(leaves, minlength=len(kept))).astype(np.int64),
            gains=np.where(nodes.left >= 0, tree.gain[kept] / tree.weight[0], 0.0),
            terms=training.terms,
            min_leaf=min_leaf,
            criterion=self.criterion,
            levels_charged=levels_charged,
            pruned_by=self._pruning_in_words(training) if self.prune else "",
            tuning=tuning,
            shrinkage=shrinkage,
            observed=observed,
            guided=guided,
        )
        return Trained(model)

    def _guided_path(self, judge: PruningJudge, known: Integers) -> tuple[PruningPath, _Way] | None:
        """Return the path of a guided tree, unless none is wanted or a plain one is better."""
        unset = self.min_leaf is None and self.shrinkage is None
        by_default = unset and len(known) <= _MOST_EXACT_ROWS
        if not (by_default if self.guided is None else self.guided):
            return None
        data = rank_predictors(judge.training, known, exact=False)
        total = total_weight(data)
        min_leaf = self.min_leaf or max(round(math.sqrt(total) / 4), _SMALLEST_GUIDED_LEAF)
        way = float(min_leaf), most_levels(data) > 2
        min_gain = max(self.min_gain, _LEAST_GUIDED_GAIN / (total * data.worth))
        pairs = zip(
            guides(judge.training, data, judge.samples, self.seed), judge.samples, strict=True
        )
        grown = thread_map(lambda pair: self._grow(*pair, way, min_gain), pairs)
        path = judge.path(grown, [float(self.shrinkage or 0)], _MOST_GUIDED_LEAVES)
        # A guide blurs a sharp truth, which the smallest plain leaves are the likeliest to show.
        if self.guided is None and best_path([path, self._path(judge, data, self._ways(data)[-1])]):
            return None
        return path, way

    def _plain_path(self, judge: PruningJudge, known: Integers) -> tuple[PruningPath, _Way]:
        data = rank_predictors(judge.training, known, len(known) <= _MOST_EXACT_ROWS)
        ways = self._ways(data)
        paths = [self._path(judge, data, way) for way in ways]
        chosen = best_path(paths)
        return paths[chosen], ways[chosen]

    def _path(self, judge: PruningJudge, data: Ranked, way: _Way) -> PruningPath:
        grown = thread_map(lambda rows: self._grow(data, rows, way, self.min_gain), judge.samples)
        return judge.path(grown, _SHRINKAGES if self.shrinkage is None else [float(self.shrinkage)])

    def _ways(self, data: Ranked) -> list[_Way]:
        """Return the ways to grow a plain tree, in order of preference."""
        sizes = [float(self.min_leaf)] if self.min_leaf else _leaf_sizes(total_weight(data))
        charges = (False, True) if most_levels(data) > _FEW_LEVELS else (False,)
        return [(size, charge) for charge in charges for size in sizes]

    def _grow(self, data: Ranked, rows: Flags, way: _Way, min_gain: float) -> GrownTree:
        rules = limits(
            data, way[0], self.max_depth, self.criterion, min_gain=min_gain, charge_levels=way[1]
        )
        grown = grow(data, rules, rows[None])
        return GrownTree.of(grown.nodes, grown.gain, grown.weight)

    def _pruning_in_words(self, training: TrainingSet) -> str:
        folds = f"in {self.folds}-fold cross-validation"
        rows = "on validation data" if training.validation else folds
        rule = ", with the one-standard-error rule" if self.one_se else ""
        return f"{SCORES[self.prune_by]} {rows}{rule}"


def _leaf_sizes(total: float) -> list[float]:
    """Return the values of `min_leaf` to try, starting with the one that suits weak signals."""
    sizes = {max(round(share * math.sqrt(total)), _SMALLEST_LEAF) for share in (2, 1 / 2, 1 / 8)}
    return sorted(map(float, sizes), reverse=True)
