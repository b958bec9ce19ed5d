"""Choosing a tree's size, its leaves' size and its shrinkage on held-out rows.

Subtrees are cross-validated as in Breiman, Friedman, Olshen and Stone (1984). The loss of a risk p
is y (1 - 2 p) + p^2: the Brier score, written so that it is linear in an augmented outcome y.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from survweight.base.parallel import thread_map
from survweight.errors import FitError
from survweight.learners.base import TrainingSet
from survweight.learners.trees.pruning import GrownTree
from survweight.learners.trees.splitting import ROUNDING
from survweight.learners.tuning import TuningPath, cautious_choice
from survweight.numerics.arrays import Flags, Floats, Integers, sums_by

SCORES = {"brier": "the weighted Brier score", "concordance": "Harrell's C"}
_SPARED_GAIN = 0.01  # of the best subtree's gain over the root


@dataclass(frozen=True)
class PruningPath:
    """A tree's subtrees from the root upwards, and how each did in each fold."""

    tree: GrownTree
    shrinkage: float
    penalties: Floats
    leaves: Integers
    losses: Floats  # subtrees by folds; C is negated, so that less is always better
    fold_weights: Floats

    def choice(self, one_se: bool = False) -> int:
        """Return the smallest subtree with nearly the least loss, or within its standard error.

        Shrunk risks make late splits harmless, so the very least loss often comes at the end of a
        long, flat run of leaves that would only lengthen the rules. This rule is our own.
        """
        loss, se = _mean_and_error(self.losses, self.fold_weights)
        best = np.argmin(loss)
        margin = max(se[best] if one_se else 0.0, _SPARED_GAIN * (loss[0] - loss[best]))
        return cautious_choice(loss, margin + ROUNDING * abs(loss[best]))

    def penalty(self, one_se: bool) -> float:
        """Return the penalty that gives the chosen subtree."""
        return float(self.penalties[self.choice(one_se)])

    def tuning(self, one_se: bool, score_name: str) -> TuningPath:
        """Return the path as a model keeps it."""
        loss, se = _mean_and_error(self.losses, self.fold_weights)
        leaves = {"leaves": self.leaves.astype(np.float64)}
        return TuningPath(leaves, np.abs(loss), self.choice(one_se), score_name, se)


class PruningJudge:
    """Scores pruned trees by cross-validation, or on validation rows if there are any.

    Validation rows are dealt into folds too, which gives their score a standard error. `samples`
    marks, among the training rows that have weight, those of each tree to grow: first the whole.
    """

    def __init__(self, training: TrainingSet, score: str, folds: int, seed: int) -> None:
        self.training, self.score, self.mean_risk = training, score, training.mean_risk
        self.data = data = training.validation or training
        fold_of = data.folds(folds, seed)
        weights = sums_by(fold_of, data.w)
        self.held_out = [fold_of == fold for fold in np.flatnonzero(weights)]
        self.fold_weights = weights[weights > 0]
        if len(self.held_out) < 2 and not training.validation:
            raise FitError(
                "The tree cannot be cross-validated: the subjects of known status all fall in one "
                "fold, as they do in a single cluster. Leave out cluster=, or use prune=False."
            )
        known = np.flatnonzero(training.w > 0)
        left_out = [] if training.validation else self.held_out
        self.samples = [np.ones(len(known), bool), *(~rows.take(known) for rows in left_out)]

    def path(
        self, grown: list[GrownTree], shrinkages: Sequence[float], most_leaves: float = np.inf
    ) -> PruningPath:
        """Score the subtrees of the first of the trees `grown` on `samples`.

        The Brier score always chooses among `shrinkages`, because C cannot see calibration.
        """
        whole, trees = grown[0], grown[1:] or grown * len(self.held_out)
        penalties, leaves = whole.candidates()
        penalties, leaves = penalties[leaves <= most_leaves], leaves[leaves <= most_leaves]
        folds = list(zip(trees, self.held_out, strict=True))
        briers = np.dstack(thread_map(lambda f: self._briers(*f, penalties, shrinkages), folds))
        least = (briers @ self.fold_weights).min(axis=1)
        best = cautious_choice(least, ROUNDING * np.abs(least).max())
        losses, shrinkage = briers[best], shrinkages[best]
        if self.score == "concordance":
            found = thread_map(lambda f: self._concordances(*f, penalties, shrinkage), folds)
            losses = -np.column_stack(found)
        usable = np.isfinite(losses).all(axis=0)
        if not usable.any():
            raise FitError(
                "No fold has a pair of subjects that Harrell's C can compare. Use fewer folds, "
                "or prune_by='brier'."
            )
        weights = self.fold_weights[usable]
        return PruningPath(whole, shrinkage, penalties, leaves, losses[:, usable], weights)

    def _briers(
        self, tree: GrownTree, held_out: Flags, penalties: Floats, shrinkages: Sequence[float]
    ) -> Floats:
        """Return the mean of y (1 - 2 p) + p^2 in one fold, as shrinkages by penalties."""
        data = self.data
        rows, leaves = self._route(tree, held_out & (data.w > 0))
        shares = data.w[rows] / data.w[rows].sum()
        weight, events = (
            tree.nodes.totals(sums_by(leaves, values, len(tree.gain)))
            for values in (shares, shares * data.y[rows])
        )
        risks = (tree.shrunk(shrinkage, self.mean_risk) for shrinkage in shrinkages)
        by_node = (events + p * (p * weight - 2 * events) for p in risks)
        return np.array([tree.sums_over_leaves(loss, penalties) for loss in by_node])

    def _concordances(
        self, tree: GrownTree, held_out: Flags, penalties: Floats, shrinkage: float
    ) -> Floats:
        concordance = self.data.concordance
        if concordance is None:
            raise FitError("Harrell's C is not available for this outcome. Use prune_by='brier'.")
        rows, leaves = self._route(tree, held_out)
        risk = tree.shrunk(shrinkage, self.mean_risk)
        return np.array([concordance(rows, tree.inherited(risk, at)[leaves]) for at in penalties])

    def _route(self, tree: GrownTree, members: Flags) -> tuple[Integers, Integers]:
        rows = np.flatnonzero(members)
        return rows, tree.nodes.leaves(self.data.X.T, members[None])[0, rows]


def best_path(paths: list[PruningPath]) -> int:
    """Return the first path whose best subtree is not clearly beaten by another's."""
    losses = np.array([path.losses[path.choice()] for path in paths])
    return first_not_worse(losses, paths[0].fold_weights)


def first_not_worse(losses: Floats, weights: Floats) -> int:
    """Return the first candidate within one standard error of its difference from the best.

    `losses` has a row for each candidate, in order of preference, and a column for each
    held-out subject or fold. In a small sample the very least loss is mostly luck.
    """
    best = losses[np.argmin(_mean_and_error(losses, weights)[0])]
    excess, se = _mean_and_error(losses - best, weights)
    return cautious_choice(excess, se + ROUNDING * np.abs(best).max())


def _mean_and_error(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return each row's weighted mean and its standard error, which is 0 for a single column."""
    shares, count = weights / weights.sum(), len(weights)
    mean = (values * shares).sum(axis=1)
    squares = (((values - mean[:, None]) * shares) ** 2).sum(axis=1)
    return mean, np.sqrt(squares * count / max(count - 1, 1))
