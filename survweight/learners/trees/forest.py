"""The weighted random forest."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from survweight.checks import check_choice, check_integer, check_number
from survweight.errors import SettingError
from survweight.learners.base import Trained, TrainingSet
from survweight.learners.trees.bagging import Bagging, Stand
from survweight.learners.trees.growing import CRITERIA, limits
from survweight.learners.trees.nodes import Nodes, sum_by_term
from survweight.learners.trees.splitting import Limits
from survweight.numerics.arrays import Floats
from survweight.tables import Block, Table
from survweight.terms import Coding, Term

_MOST_TREES = 100_000


@dataclass(frozen=True, eq=False)
class ForestModel:
    """A fitted forest.

    Attributes
    ----------
    nodes
        All the trees.
    gains
        For each column, the out-of-bag gain of its splits; see `importance`.
    terms
        What the columns mean.
    min_leaf, mtry, criterion
        The settings used.
    tuning
        Each ``"min_leaf"`` tried and its held-out weighted Brier ``"score"``; None if
        `min_leaf` was given.
    """

    nodes: Nodes
    gains: Floats
    terms: tuple[Term, ...]
    min_leaf: float
    mtry: int
    criterion: str
    tuning: dict[str, Floats] | None = None

    def risk(self, X: Floats) -> Floats:
        """Return the mean over the trees of the risk in each row's leaf."""
        return self.nodes.mean_risk(X)

    def importance(self) -> dict[str, float]:
        """Return the gain from each term's splits that out-of-bag rows confirm.

        It is in units of the Brier score. For a predictor unrelated to the outcome and to the
        other predictors it averages 0, however many values that has, so it can be negative.
        """
        return sum_by_term(self.gains, self.terms)

    def describe(self) -> list[Block]:
        """Return the settings, and the terms in order of importance."""
        trees = len(self.nodes.roots)
        ranked = sorted(self.importance().items(), key=lambda item: -item[1])
        names, gains = zip(*ranked, strict=True)
        return [
            f"{trees:,} trees with a mean of {self.nodes.leaf_count / trees:,.1f} leaves; "
            f"min_leaf={self.min_leaf:g}{' (tuned)' if self.tuning else ''}, mtry={self.mtry}.",
            Table({"term": names, "importance": gains}, formats={"importance": ".5f"}),
        ]

    def method(self) -> str:
        """Return the method in words."""
        criterion = "Gini impurity" if self.criterion == "gini" else "information gain"
        tuned = ", chosen by the held-out weighted Brier score" if self.tuning else ""
        return (
            f"A random forest of {len(self.nodes.roots):,} probability trees was grown by weighted "
            f"{criterion}, each on a random half of the subjects, with {self.mtry} of "
            f"{len(self.gains)} predictors drawn at each split and a least leaf weight of "
            f"{self.min_leaf:g}{tuned}."
        )


@dataclass(frozen=True, kw_only=True)
class Forest:
    """A random forest of weighted probability trees, each grown on half of the subjects.

    Parameters
    ----------
    trees : int
        The number of trees, at least 2.
    min_leaf : float, optional
        The least weight in a leaf, which is about a number of subjects. A tree's subjects count
        twice, as they stand for the other half too. By default it is tuned on out-of-bag rows.
    mtry : int, optional
        The number of predictors drawn at each split. By default it is the square root of their
        number, rounded up.
    max_depth : int
        The most splits between a root and a leaf.
    criterion : {"gini", "information"}
        The impurity that splits lower.
    seed : int
        Fixes the halves and the predictors drawn.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000, seed=1)
    >>> forest = sw.Forest(trees=50)
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sbp + hdl", cohort, forest, tau=5)
    >>> importance = fit.model.importance()
    >>> max(importance, key=importance.get)
    'age'
    """

    trees: int = 500
    min_leaf: float | None = None
    mtry: int | None = None
    max_depth: int = 100
    criterion: str = "gini"
    seed: int = 0

    title: ClassVar[str] = "Random forest"
    coding: ClassVar[Coding] = "codes"
    special_terms: ClassVar[frozenset[str]] = frozenset()
    memorises: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_integer("trees", self.trees, 2, _MOST_TREES)
        if self.min_leaf is not None:
            check_number("min_leaf", self.min_leaf)
        if self.mtry is not None:
            check_integer("mtry", self.mtry, 1)
        check_integer("max_depth", self.max_depth, 1, 1_000)
        check_choice("criterion", self.criterion, CRITERIA)
        check_integer("seed", self.seed, 0)

    def fit(self, training: TrainingSet) -> Trained:
        """Grow the forest, first tuning `min_leaf` if it is not given."""
        width = training.X.shape[1]
        mtry = int(self.mtry or math.ceil(math.sqrt(width)))
        if mtry > width:
            raise SettingError(
                f"mtry must be at most the number of predictors, {width}; got {self.mtry}."
            )
        bagging = Bagging(training)
        min_leaf, tuning = (self.min_leaf, None) if self.min_leaf else self._tune(bagging, mtry)
        stand = bagging.grow(self._limits(bagging, min_leaf, mtry), self.trees, (self.seed, 0))
        model = ForestModel(
            stand.nodes, stand.gains, training.terms, float(min_leaf), mtry, self.criterion, tuning
        )
        return Trained(model, partial(np.copy, stand.out_of_bag), "out-of-bag predictions")

    def _limits(self, bagging: Bagging, min_leaf: float, mtry: int) -> Limits:
        w = bagging.data.w
        # By chance alone, each level of a factor adds about this many variances to its gain.
        level_cost = (w**2).sum() / w.sum()
        return limits(
            min_leaf / 2, self.max_depth, mtry, criterion=self.criterion, level_cost=level_cost
        )

    def _tune(self, bagging: Bagging, mtry: int) -> tuple[float, dict[str, Floats]]:
        """Halve the leaves of a small forest until its held-out Brier score has stopped falling."""
        total = bagging.data.w.sum()
        size = 2.0 ** max(math.floor(math.log2(min(total / 4, 8 * math.sqrt(total)))), 0)
        sizes, scores = [], []
        while size >= 1 and (len(scores) < 3 or np.argmin(scores) >= len(scores) - 2):
            pilot = bagging.grow(self._limits(bagging, size, mtry), 40, (self.seed, 1))
            sizes.append(size)
            scores.append(self._expected_brier(pilot, bagging.training))
            size /= 2
        path = {"min_leaf": np.array(sizes[::-1]), "score": np.array(scores[::-1])}
        return sizes[np.argmin(scores)], path

    def _expected_brier(self, pilot: Stand, training: TrainingSet) -> float:
        pairs = len(pilot.nodes.roots) // 2
        risk = pilot.out_of_bag
        variance = (pilot.out_of_bag_square - risk**2) * pairs / (pairs - 1)
        loss = training.y * (1 - 2 * risk) + risk**2 - variance * (1 / pairs - 1 / self.trees)
        return float(np.average(loss, weights=training.w))
