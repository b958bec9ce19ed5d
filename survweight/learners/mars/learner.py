"""Multivariate adaptive regression splines (Friedman, Ann Stat 1991, 19:1), with weights.

    logit risk(x) = sum_m b_m B_m(x)

Each B_m is a product of hinges max(0, x - t) or max(0, t - x), lines and indicators of levels. The
`forward` pass adds terms, the `backward` pass keeps the subset with the least

    GCV = exp(deviance / n) / (1 - df / n)^2

and b is a weighted logistic regression. Vock et al. (J Biomed Inform 2016, 61:119) choose the terms
by weighted least squares on y. The logit scale of our search, and its `complexity`, are our own.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from survweight.base.checks import check_integer, check_number
from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.learners.base import Learner, Trained, TrainingSet
from survweight.learners.mars.backward import TermSubset, prune
from survweight.learners.mars.complexity import Complexity
from survweight.learners.mars.forward import ForwardPass
from survweight.learners.mars.grid import KnotGrid
from survweight.learners.mars.model import MARSModel
from survweight.learners.outcomes import overall_risk
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.logistic import fit_logistic, outcome_worth

_MOST_TERMS = 500
_RIDGE_UNDER_SEPARATION = 1.0
_FINAL_TOLERANCE = 1e-5  # of the log odds; the Newton step that follows squares it
_UNSETTLED = (
    "The final logistic regression of MARS did not converge. Look for extreme values of the "
    "predictors, or lower max_terms."
)


@saved("mars")
@dataclass(frozen=True)
class MARS(Learner):
    """Multivariate adaptive regression splines, on the logit scale.

    It finds the predictors that matter, where their effects bend, and which of them interact.

    Its settings are those of :func:`~survweight.ipcw_mars`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_mars("Surv(time, event) ~ age + sbp + sex", cohort, tau=5)
    >>> importance = fit.model.importance()
    >>> max(importance, key=importance.get)
    'age'
    """

    degree: int = 2
    max_terms: int = 60
    penalty: float = 2.0

    title: ClassVar[str] = "Multivariate adaptive regression splines"

    def __post_init__(self) -> None:
        check_integer("degree", self.degree, 1, 10)
        check_integer("max_terms", self.max_terms, 2, _MOST_TERMS)
        check_number("penalty", self.penalty, closed=True)

    def fit(self, training: TrainingSet) -> Trained:
        """Grow the terms, prune them, and fit the logistic regression on those left."""
        known = np.flatnonzero(training.w)
        X, y, w = training.X.take(known, axis=0), training.y[known], training.w[known]
        chosen = self._select(X, y, w * outcome_worth(y, w), training.terms)

        ridge = 0.0 if chosen.ascent.converged else _RIDGE_UNDER_SEPARATION
        penalty = np.diag(ridge * chosen.basis.var(axis=0)) if ridge else None
        start = None if ridge else chosen.ascent.coef
        final = fit_logistic(
            chosen.basis, y, w, penalty=penalty, start=start, tolerance=_FINAL_TOLERANCE
        )
        coef = final.coef
        shares = _shares(chosen, coef, training.terms)
        model = MARSModel(
            training.terms,
            tuple(chosen.products),
            coef,
            shares,
            int(self.degree),
            float(self.penalty),
            ridge,
        )
        return Trained(
            model, notes=() if final.converged else (_UNSETTLED,), converged=final.converged
        )

    def _select(self, X: Floats, y: Floats, counts: Floats, terms: tuple[Term, ...]) -> TermSubset:
        grid = KnotGrid.learn(X, terms)
        options = np.bincount(grid.column[~grid.is_hinge], minlength=X.shape[1])
        rivals = max(np.count_nonzero(options), 1) * np.maximum(options - 1, 1)
        mean_risk = overall_risk(y, counts)
        subjects = 4 * mean_risk * (1 - mean_risk) * counts.sum()
        complexity = Complexity(self.penalty, rivals, subjects)
        forward = ForwardPass(X, y, counts, grid, complexity, self.degree)
        forward.run(self.max_terms)
        full = TermSubset.fit(forward.products, forward.basis.copy(), y, counts, forward.start)
        return prune(full, y, counts, complexity)


def _shares(chosen: TermSubset, coef: Floats, terms: tuple[Term, ...]) -> Floats:
    """Return each predictor's share of the Wald statistics for dropping all of its terms."""
    covariance, wald = chosen.covariance, np.zeros(len(terms))
    for k, term in enumerate(terms):
        columns = range(term.start, term.columns.stop)
        uses = np.array([any(p.column in columns for p in product) for product in chosen.products])
        if uses.any():
            wald[k] = coef[uses] @ solve_symmetric(covariance[np.ix_(uses, uses)], coef[uses])
    return wald / wald.sum() if wald.any() else wald
