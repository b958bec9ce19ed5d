"""A boosted model, as plain arrays."""

from dataclasses import dataclass

import numpy as np

from survweight.base.parallel import row_blocks
from survweight.base.tables import Block
from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.learners.base import Model
from survweight.learners.boosting.start import StartFeatures
from survweight.learners.trees.nodes import Nodes, importance_table, sum_by_term
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import expit

_BLOCK_ROWS = 16_384


@saved("boost-sum")
@dataclass(frozen=True, eq=False)
class BoostedSum:
    """Log odds that are a regression plus a sum of trees, and the risk that they give.

    Attributes
    ----------
    features, coef
        The regression's columns, and its intercept and slopes.
    trees
        Each leaf's `risk` is what it adds to the log odds. None if no tree helped.
    bounds
        The least and the greatest risk that the training data can vouch for.
    """

    features: StartFeatures
    coef: Floats
    trees: Nodes | None
    bounds: tuple[float, float]

    def risk(self, X: Floats) -> Floats:
        """Return the risk of each row."""
        log_odds = np.empty(len(X))
        for rows in row_blocks(len(X), _BLOCK_ROWS):
            log_odds[rows] = (self.features.matrix(X[rows]) * self.coef).sum(axis=1)
        if self.trees is not None:
            log_odds += len(self.trees.roots) * self.trees.mean_risk(X)
        return expit(log_odds).clip(*self.bounds)


@saved("boost-model")
@dataclass(frozen=True, eq=False, repr=False)
class BoostModel(Model):
    """A fitted boosted model. It predicts without LightGBM.

    Attributes
    ----------
    total
        The mean of the folds' log odds.
    gains
        For each column, the deviance that it explains; see `importance`.
    terms
        What the columns mean.
    rounds, leaves, rate, folds, monotone
        The settings used.
    tuning
        Each number of ``"rounds"`` tried and its held-out Brier ``"score"``; None if `rounds`
        was given.
    """

    total: BoostedSum
    gains: Floats
    terms: tuple[Term, ...]
    rounds: int
    leaves: int
    rate: float
    folds: int
    monotone: dict[str, int]
    tuning: TuningPath | None = None

    def risk(self, X: Floats) -> Floats:
        """Return the risk of each row."""
        return self.total.risk(X)

    def importance(self) -> dict[str, float]:
        """Return the fall in training deviance, for each subject, that is owed to each term.

        It adds the term's part in the regression to the gains of its splits. The first can be
        negative among correlated terms.
        """
        return sum_by_term(self.gains, self.terms)

    def describe(self) -> list[Block]:
        """Return the settings, and the terms in order of importance."""
        settings = (
            f"Ridge regression, then {self.rounds:,} rounds{' (tuned)' if self.tuning else ''} of "
            f"trees with up to {self.leaves} leaves, at rate {self.rate:g}."
        )
        return [" ".join([settings, *self._constraints()]), importance_table(self.importance())]

    def method(self) -> str:
        """Return the method in words."""
        tuned = " (chosen by the held-out Brier score)" if self.tuning else ""
        fitted = (
            f"A ridge logistic regression was followed by {self.rounds:,} rounds{tuned} of "
            f"gradient boosting in LightGBM, with a learning rate of {self.rate:g} and trees of up "
            f"to {self.leaves} leaves, cut at random points. The log odds were averaged over "
            f"{self.folds} such fits, each leaving out one fold of the subjects."
        )
        return " ".join([fitted, *self._constraints()])

    def _constraints(self) -> list[str]:
        return [
            f"Risk could not {'fall' if sign > 0 else 'rise'} with {name}."
            for name, sign in self.monotone.items()
        ]
