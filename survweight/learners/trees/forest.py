"""The weighted random forest (Breiman, Mach Learn 2001, 45:5), on the trees of `tree`.

Let tree t put x in a leaf with the risk r_t, whose rows of known status have the mean weight v_t:

    risk(x) = sum_t v_t r_t / sum_t v_t

Censoring weights are smaller for events, so the plain mean would be too high. A tree can fence off
its few events and leave a wide region at 0. So in a node of weight W and mean outcome m, a split
moves its children's risks by only a share of the differences in their mean outcomes:

    share = 1 / (1 + (2 / E)^2),    E = W m (1 - m), which is about its number of events.

The 2 falls in proportion where a tree's least leaf is under 16. These rules, the tuning of the leaf
size and the dealing of subjects into parts (`bagging`) are our own.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from survweight.base.checks import check_choice, check_integer, check_number
from survweight.base.tables import Block
from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.errors import SettingError
from survweight.learners.base import Learner, Model, Trained, TrainingSet
from survweight.learners.outcomes import overall_risk, risk_bounds
from survweight.learners.trees.bagging import Bagging
from survweight.learners.trees.growing import CRITERIA, limits, total_weight
from survweight.learners.trees.nodes import Nodes, importance_table, sum_by_term
from survweight.learners.trees.selection import first_not_worse
from survweight.learners.trees.splitting import Limits
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Floats, Integers

_MOST_TREES = 100_000
_MOST_NODES = 300_000_000
_PILOT_TREES = 40  # halved from `_MANY_ROWS`, where the rows average out the noise
_MANY_ROWS = 10_000


@saved("forest-model")
@dataclass(frozen=True, eq=False, repr=False)
class ForestModel(Model):
    """A fitted forest.

    Attributes
    ----------
    nodes
        All the trees.
    gains
        For each column, the out-of-bag gain of its splits; see `importance`.
    terms
        What the columns mean.
    min_leaf, mtry, parts, criterion
        The settings used.
    tuning
        Each ``"min_leaf"`` tried and its held-out weighted Brier ``"score"``; None if
        `min_leaf` was given.
    bounds
        The least and the greatest risk that it gives.
    """

    nodes: Nodes
    gains: Floats
    terms: tuple[Term, ...]
    min_leaf: float
    mtry: int
    parts: int
    criterion: str
    tuning: TuningPath | None = None
    bounds: tuple[float, float] = (0.0, 1.0)

    def risk(self, X: Floats) -> Floats:
        """Return the mean risk of each row's leaves, by their votes."""
        return np.clip(self.nodes.mean_risk(X), *self.bounds)

    def importance(self) -> dict[str, float]:
        """Return the gain from each term's splits that out-of-bag rows confirm.

        It is in units of the Brier score. For a predictor unrelated to the outcome and to the
        other predictors it averages 0, however many values that has, so it can be negative.
        """
        return sum_by_term(self.gains, self.terms)

    def describe(self) -> list[Block]:
        """Return the settings, and the terms in order of importance."""
        trees = len(self.nodes.roots)
        return [
            f"{trees:,} trees with a mean of {self.nodes.leaf_count / trees:,.1f} leaves; "
            f"min_leaf={self.min_leaf:g}{' (tuned)' if self.tuning else ''}, mtry={self.mtry}.",
            importance_table(self.importance()),
        ]

    def method(self) -> str:
        """Return the method in words."""
        criterion = CRITERIA[self.criterion]
        tuned = ", chosen by the held-out weighted Brier score" if self.tuning else ""
        return (
            f"A random forest of {len(self.nodes.roots):,} probability trees was grown by weighted "
            f"{criterion}, each on a random 1/{self.parts} of the subjects, with {self.mtry} of "
            f"{len(self.gains)} predictors drawn at each split and a least leaf weight of "
            f"{self.min_leaf:g}{tuned}. Splits of nodes with very few events were shrunk, and leaf "
            "risks were averaged in proportion to the mean weight of each leaf's subjects."
        )


@saved("forest")
@dataclass(frozen=True, kw_only=True)
class Forest(Learner):
    """A random forest of weighted probability trees, each grown on a part of the subjects.

    Its settings are those of :func:`~survweight.ipcw_forest`.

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
    parts: int = 3
    max_depth: int = 100
    criterion: str = "gini"
    seed: int = 0

    title: ClassVar[str] = "Random forest"
    takes_validation: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_integer("trees", self.trees, 2, _MOST_TREES)
        if self.min_leaf is not None:
            check_number("min_leaf", self.min_leaf)
        if self.mtry is not None:
            check_integer("mtry", self.mtry, 1)
        check_integer("parts", self.parts, 2, 20)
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
        bagging = Bagging(training, self.parts)
        min_leaf, tuning = (self.min_leaf, None) if self.min_leaf else self._tune(bagging, mtry)
        most_nodes = self.trees * min(len(bagging.rows), 2 * bagging.data.w.sum() / min_leaf)
        if most_nodes > _MOST_NODES:
            raise SettingError(
                f"trees={self.trees} with min_leaf={min_leaf:g} could make {most_nodes:,.0f} "
                f"nodes, and the limit is {_MOST_NODES:,}. Use fewer trees or a larger min_leaf."
            )
        stand = bagging.grow(self._limits(bagging, min_leaf, mtry), self.trees, (self.seed, 0))
        # A row's leaves together hold more subjects than one leaf, and fewer than the sample.
        reach = math.sqrt(min_leaf * total_weight(bagging.data))
        bounds = risk_bounds(reach, overall_risk(training.y, training.w))
        model = ForestModel(
            stand.nodes,
            stand.gains,
            training.terms,
            float(min_leaf),
            mtry,
            bagging.parts,
            self.criterion,
            tuning,
            bounds,
        )
        held_out = partial(_out_of_bag, model, training.X, bagging.rows, stand.out_of_bag)
        return Trained(model, held_out, "out-of-bag predictions")

    def _limits(self, bagging: Bagging, min_leaf: float, mtry: int) -> Limits:
        in_part = min_leaf / bagging.parts
        return limits(
            bagging.data, in_part, self.max_depth, self.criterion, mtry=mtry, charge_levels=True
        )

    def _tune(self, bagging: Bagging, mtry: int) -> tuple[float, TuningPath]:
        """Try leaf sizes in small forests, doubling and halving until the best is not at an end."""
        judged = bagging.training.validation or bagging.training
        weights, total = judged.w[judged.w > 0], total_weight(bagging.data)
        usual = float(math.ceil(math.sqrt(total)))
        losses: dict[float, Floats] = {}
        wanted = {usual, *_neighbours(usual, total)}
        while wanted:
            losses |= {size: self._pilot_losses(bagging, size, mtry) for size in wanted}
            sizes = sorted(losses)
            scores = np.array([np.average(losses[size], weights=weights) for size in sizes])
            best = sizes[np.argmin(scores)]
            wanted = set() if sizes[0] < best < sizes[-1] else _neighbours(best, total)
            wanted = {size for size in wanted if not sizes[0] <= size <= sizes[-1]}
        preferred = sorted(sizes, key=lambda size: (abs(round(math.log2(size / usual))), -size))
        choice = first_not_worse(np.array([losses[size] for size in preferred]), weights)
        size = preferred[choice]
        tried = {"min_leaf": np.array(sizes)}
        return size, TuningPath(tried, scores, sizes.index(size), "Brier score")

    def _pilot_losses(self, bagging: Bagging, min_leaf: float, mtry: int) -> Floats:
        """Return each held-out row's squared error, as it would be with very many trees.

        Multiplying the errors of two independent forests leaves out the noise of having few
        trees, which would count against small leaves.
        """
        validation = bagging.training.validation
        judged = validation or bagging.training
        known, rules = judged.w > 0, self._limits(bagging, min_leaf, mtry)
        trees = _PILOT_TREES if bagging.known.sum() < _MANY_ROWS else _PILOT_TREES // 2
        pilots = (bagging.grow(rules, trees, (self.seed, stream)) for stream in (1, 2))
        first, second = (
            pilot.nodes.mean_risk(judged.X[known])
            if validation
            else pilot.out_of_bag[bagging.known]
            for pilot in pilots
        )
        return judged.y[known] * (1 - first - second) + first * second


def _out_of_bag(model: ForestModel, X: Floats, dealt: Integers, of_dealt: Floats) -> Floats:
    """Return every row's risk from the trees that never saw it: all of them, if it is not dealt."""
    risk = np.empty(len(X))
    risk[dealt] = np.clip(of_dealt, *model.bounds)
    others = np.delete(np.arange(len(X)), dealt)
    risk[others] = model.risk(X[others])
    return risk


def _neighbours(size: float, total: float) -> set[float]:
    """Return half and twice a leaf size, but not a size so large that no tree could split."""
    return {float(math.ceil(size / 2)), 2 * size if 4 * size < total else size}
