"""One set of odds ratios for several horizons, and a test of whether that holds.

    logit F(t | x) = a(t) + x'b + offset

The horizons' rows are stacked, and their estimating equations added (Scheike, Zhang and Gerds,
Biometrika 2008, 95:205). A subject's influence is the sum of those at each horizon, which follow
the working models.

The test is the generalised score test (Boos, Am Stat 1992, 46:327) of c = 0 in b(t) = b + c g(t).
With score U, information I, the sandwich's middle M, and J = [-I_cb inverse(I_bb), 1]:

    statistic = (J U)' inverse(J M J') (J U)

Our own rule is that g holds a line and a parabola in the rank of the horizon. With two or three
horizons that is any change at all; with more, it keeps the degrees of freedom from growing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, Literal

import numpy as np
import scipy

from survweight.base.parallel import thread_map
from survweight.base.tables import P_VALUE, Block, Table
from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.data.follow_up import FollowUp
from survweight.errors import SettingError
from survweight.formula.matrix import MANY_LEVELS
from survweight.learners.base import TrainingSet
from survweight.learners.linear.coefficients import Coefficients
from survweight.learners.linear.estimation import LinearFit, Solution
from survweight.learners.linear.predictor import LinearPredictor
from survweight.learners.linear.ridge import ridge_penalty
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.linalg import (
    independent_columns,
    solve_symmetric,
    task_blocks,
    wald_statistic,
    weighted_gram,
)
from survweight.numerics.logistic import expit
from survweight.numerics.sparse import Matrix, columns_of, dense, is_sparse, side_by_side, sparse
from survweight.survival.covariance import covariance_of
from survweight.survival.factored import Factored

_MOST_STACKED_CELLS = 1 << 30
_FEW_HORIZONS = 12  # beyond these, their dummies make the stacked matrix sparse
_DEGREE = 2
_NO_VARIANCE = 1e-9  # of a score, as a share of its column's information


@saved("slope-tests")
@dataclass(frozen=True)
class SlopeTests:
    """The test that an effect is the same at every horizon: for each term, and then for all."""

    names: tuple[str, ...]
    df: Integers
    chisq: Floats
    pvalue: Floats

    def table(self) -> Table:
        """Return them as printed."""
        columns = {"term": self.names, "df": self.df, "chisq": self.chisq, "pvalue": self.pvalue}
        title = "Do the odds ratios change between horizons?"
        return Table(columns, title, {"chisq": ".2f", "pvalue": P_VALUE})


@saved("common-slopes")
@dataclass(frozen=True)
class CommonSlopes:
    """What the models of one cause's horizons share. Resamples have no `tests`."""

    cause: str | None
    taus: tuple[float, ...]
    intercepts: Floats
    intercept_se: Floats
    tests: SlopeTests | None

    def describe(self, own: Coefficients) -> list[Block]:
        """Return every horizon's intercept above the slopes of one's `own`, and the tests."""
        count, labels = len(self.taus), tuple(f"Intercept[tau={tau:g}]" for tau in self.taus)
        terms = (replace(own.terms[0], labels=labels), *_shifted(own.terms[1:], count - 1))
        variances = np.r_[self.intercept_se, own.se[1:]] ** 2
        every = Coefficients(terms, np.r_[self.intercepts, own.estimate[1:]], np.diag(variances))
        title = "Slopes common to all horizons"
        title += "" if self.cause is None else f", for cause {self.cause}"
        return [replace(every.table(), title=title), *([self.tests.table()] if self.tests else [])]


def fit_common_slopes(
    trainings: Sequence[TrainingSet], ridge: float | Literal["auto"]
) -> tuple[LinearFit, list[LinearPredictor], CommonSlopes, float]:
    """Fit one cause. Return the stacked fit, each horizon's part, what they share, and the ridge.

    The ridge is that of the last horizon alone, and is added to the horizons' mean deviance.
    """
    last, count = trainings[-1], len(trainings)
    stacked = _stacked(trainings)
    size, penalty = ridge_penalty(last, ridge)
    penalty = count * np.r_[np.zeros(count), penalty[1:]]
    inference = last.influence is not None
    solution = Solution.of(stacked, np.diag(penalty), finished_by_statsmodels=inference)
    meat, tests = _meat_and_tests(solution, trainings) if inference else (None, None)
    fit = solution.fit(meat, repeats=count)
    parts = [_at_horizon(fit.predictor, horizon, count) for horizon in range(count)]
    intercepts = np.array([part.estimate[0] for part in parts])
    se = np.array([part.coefficients.se[0] for part in parts])
    taus = tuple(training.target.tau or 0.0 for training in trainings)
    return fit, parts, CommonSlopes(last.target.cause, taus, intercepts, se, tests), size


def _shifted(terms: tuple[Term, ...], columns: int) -> tuple[Term, ...]:
    return tuple(replace(term, start=term.start + columns) for term in terms)


def _stacked(trainings: Sequence[TrainingSet]) -> TrainingSet:
    """Return the rows of each horizon in turn, with the horizon as a factor after the intercept."""
    first, count = trainings[0], len(trainings)
    X, rows = first.X, len(first.y)
    if count < 2:
        raise SettingError(
            "common_slopes=True needs several horizons, as in tau=[1, 3, 5]. For one, leave it out."
        )
    if first.terms[0].kind != "intercept":
        raise SettingError(
            "common_slopes=True needs an intercept. Remove the - 1 or 0 + from the formula."
        )
    cells = count * (X.size + rows * min(count, _FEW_HORIZONS))
    if cells > _MOST_STACKED_CELLS:
        raise SettingError(
            f"common_slopes=True would stack {count} horizons of {rows:,} rows into {cells:,} "
            f"numbers, and the limit is {_MOST_STACKED_CELLS:,}. Use fewer horizons or terms."
        )
    # The rows that never have weight come last, and once. They serve only to explain aliasing.
    parts = [*(np.flatnonzero(training.w) for training in trainings), np.flatnonzero(first.w == 0)]
    row, horizon = np.concatenate(parts), np.repeat([*range(count), 0], [*map(len, parts)])
    stack: Matrix
    if is_sparse(X) or count > _FEW_HORIZONS:
        leading = np.c_[np.ones(count), np.eye(count)[:, 1:]]
        stack = side_by_side([sparse(leading)[horizon], sparse(X[:, 1:])[row]])
    else:
        stack = np.c_[np.zeros((rows, count)), X[:, 1:]].take(row, axis=0)
        stack[:, 0] = stack[np.arange(len(row)), horizon] = 1
    pairs = list(zip([*trainings, first], parts, strict=True))
    levels = tuple(f"{training.target.tau:g}" for training in trainings)
    factor = Term("tau", "factor", 1, tuple(f"tau[{level}]" for level in levels[1:]), levels)
    return TrainingSet(
        stack,
        np.concatenate([training.y[own] for training, own in pairs]),
        np.concatenate([training.w[own] for training, own in pairs]),
        (first.terms[0], factor, *_shifted(first.terms[1:], count - 1)),
        index=None if first.index is None else first.index.take(row),
    )


def _own_columns(horizon: int, count: int, width: int) -> Floats:
    """Return the matrix that turns a row of one horizon's own columns into a stacked row."""
    matrix = np.delete(np.eye(width), np.s_[1:count], axis=0)
    matrix[0, horizon] = 1
    return matrix


def _at_horizon(whole: LinearPredictor, horizon: int, count: int) -> LinearPredictor:
    own, dummy = np.r_[0, count : len(whole.estimate)], horizon > 0

    def mapped(values: Floats) -> Floats:
        return np.concatenate([values[:1] + dummy * values[horizon], values[count:]])

    valid = whole.valid[own]
    valid[0] &= whole.valid[horizon]
    return LinearPredictor(
        (whole.terms[0], *_shifted(whole.terms[2:], 1 - count)),
        mapped(whole.estimate),
        whole.centre[own],
        mapped(mapped(whole.covariance).T),
        mapped(whole.undetermined),
        valid,
    )


def _meat_and_tests(
    solution: Solution, trainings: Sequence[TrainingSet]
) -> tuple[Floats, SlopeTests]:
    """Return M for the kept columns of the stack, and the tests."""
    count, terms, optimum = len(trainings), solution.regression.terms, solution.optimum
    owner = np.repeat(np.arange(len(terms)), [len(term.labels) for term in terms])
    owner = owner[solution.problem.kept]
    narrow = np.array([len(term.labels) < MANY_LEVELS for term in terms])
    tested = (owner > 1) & narrow[owner] & optimum.determined
    powers = np.vander(np.linspace(-1, 1, count), min(count, _DEGREE + 1), increasing=True)
    trends = np.linalg.qr(powers)[0][:, 1:]
    score, information, meat = _widened(solution, trainings, tested, trends)

    width = len(owner)
    used = optimum.determined
    used = independent_columns(information[:width, :width] * np.outer(used, used))
    J = np.eye(len(score))[width:]
    nuisance = np.flatnonzero(used)
    J[:, nuisance] = -solve_symmetric(
        information[np.ix_(nuisance, nuisance)], information[nuisance, width:]
    ).T
    score, variance = J @ score, J @ meat @ J.T
    varies = variance.diagonal() > _NO_VARIANCE * information.diagonal()[width:]
    term_of = np.tile(owner[tested], trends.shape[1])
    chosen = [*(term_of == j for j in range(2, len(terms))), np.ones(len(score), bool)]
    df, chisq = np.transpose([_test(score, variance, some & varies) for some in chosen])
    chisq = chisq if optimum.converged else np.full(len(df), np.nan)
    names = (*(term.name for term in terms[2:]), "GLOBAL")
    tests = SlopeTests(names, df.astype(int), chisq, scipy.special.chdtrc(df, chisq))
    return meat[:width, :width], tests


def _widened(
    solution: Solution, trainings: Sequence[TrainingSet], tested: Flags, trends: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return U, I and M for the stacked columns, followed by the `tested` ones times each trend.

    `trends` has a row for each horizon.
    """
    likelihood, count, width = solution.likelihood, len(trainings), len(tested)
    risk = expit(likelihood.eta(solution.coef))
    curvature, own = likelihood.w * risk * (1 - risk), np.ones(width, bool)
    own[1:count] = False
    bounds = np.cumsum([0, *(np.count_nonzero(training.w) for training in trainings)])

    def at(horizon: int) -> tuple[Floats, Floats, tuple[Any, Floats]]:
        training = trainings[horizon]
        assert training.influence is not None
        rows = slice(bounds[horizon], bounds[horizon + 1])
        Z, residual = columns_of(likelihood.X[rows], own), likelihood.residual[rows]
        Z = Z if is_sparse(training.X) else dense(Z)
        stack = _own_columns(horizon, count, width)
        widen = np.hstack([stack, np.kron(trends[horizon], stack[:, tested])])
        information = widen.T @ weighted_gram(Z, curvature[rows]) @ widen
        return residual @ Z @ widen, information, (training.influence(Z, residual), widen)

    parts = thread_map(at, range(count), light=len(task_blocks(likelihood.X)) == 1)
    score, information, influences = zip(*parts, strict=True)
    meat = _covariance_of_sum(influences, trainings[0].follow_up)
    return reduce(add, score), reduce(add, information), meat


def _covariance_of_sum(
    products: Sequence[tuple[Any, Floats]], follow_up: FollowUp | None
) -> Floats:
    """Return the covariance for the influences ``sum(influence @ matrix)``."""
    clusters, (first, matrix) = None if follow_up is None else follow_up.clusters, products[0]
    if isinstance(first, Factored):
        return reduce(add, (part @ matrix for part, matrix in products)).covariance(clusters)
    matrices = np.vstack([matrix for _, matrix in products])

    def influences(rows: slice) -> Floats:
        return np.hstack([part[rows] for part, _ in products]) @ matrices

    return covariance_of(influences, len(first), matrix.shape[1], clusters)


def _test(score: Floats, variance: Floats, chosen: Flags) -> tuple[int, float]:
    """Return the degrees of freedom and the statistic for the `chosen` scores."""
    used = np.flatnonzero(chosen)
    if len(used):
        used = used[independent_columns(variance[np.ix_(used, used)], _NO_VARIANCE)]
    return len(used), wald_statistic(score[used], variance[np.ix_(used, used)])
