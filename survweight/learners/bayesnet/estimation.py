"""Weighted estimates of each node, with cross-validated evidence from the same pass.

With n1 and n0 the weights of events and non-events in a cell of a table, s1 and s0 their shares
among all rows with the cell's parents, and a the smoothing, the cell's evidence is

    log [(n1 s0 + a) / (n0 s1 + a)]

This smoothing, and the choice of a by the method of moments, are our own.

Estimates carry a leading axis: one for each fold, made without that fold, and last the whole.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from survweight.base.parallel import Item, Result, thread_map
from survweight.learners.base import TrainingSet
from survweight.learners.bayesnet import nodes
from survweight.learners.bayesnet.readings import ColumnReader, NodeLevels
from survweight.learners.bayesnet.structure import GaussianPlan, TablePlan
from survweight.numerics.arrays import Floats, Integers, weight_worth
from survweight.numerics.compiled import kernel

_THREADED_ROWS = 50_000
_TINY = 1e-9  # stands in for no smoothing, so that an empty cell is still defined
_TABLE_SMOOTHING_RANGE = (1.0, 100.0)
_REGRESSION_SMOOTHING = 5.0
_VARIANCE_SMOOTHING = 100.0


@dataclass(frozen=True)
class FoldedRows:
    """The rows of known status, sorted into parts: by fold, then non-events before events.

    A row with a fractional outcome appears in both classes. The weights sum to the effective
    sample size, so that smoothing and penalties count real information.
    """

    columns: ColumnReader
    known: Floats  # one row for each column of X, holding each subject once
    w: Floats
    part: Integers
    bounds: list[int]

    @classmethod
    def draw(cls, training: TrainingSet, folds: int, seed: int) -> "FoldedRows":
        """Sort a training set."""
        w, y = training.w, training.y
        known = w > 0
        classes = np.flatnonzero(known & (y < 1)), np.flatnonzero(known & (y > 0))
        rows = np.concatenate(classes)
        weights = w.take(rows) * np.concatenate([1 - y.take(classes[0]), y.take(classes[1])])
        part = np.repeat(np.array([0, 1], np.int8), [len(members) for members in classes])
        if folds > 1:
            part += 2 * training.folds(folds, seed).take(rows).astype(np.int8)
        order = np.argsort(part, kind="stable")
        part = part.take(order).astype(np.intp)
        values = np.ascontiguousarray(training.X.take(rows.take(order), axis=0).T)
        return cls(
            ColumnReader(values),
            values if len(rows) == known.sum() else training.X[known].T,
            weights.take(order) * weight_worth(w),
            part,
            np.searchsorted(part, np.arange(2 * folds + 1)).tolist(),
        )

    @property
    def folds(self) -> int:
        """The number of folds."""
        return len(self.bounds) // 2

    def fold_rows(self) -> list[slice]:
        """Return the rows of each fold."""
        return [slice(*ends) for ends in pairwise(self.bounds[::2])]

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a function that reads these rows, on threads if there are enough of them."""
        return thread_map(function, items, light=len(self.w) < _THREADED_ROWS)

    def pool(self, by_part: np.ndarray) -> Floats:
        """Turn sums by part into sums by estimate and class."""
        included = 1 - np.eye(self.folds + 1, self.folds)
        pooled = included @ by_part.reshape(self.folds, -1)
        return pooled.reshape(self.folds + 1, 2, *by_part.shape[1:])


def fit_table(
    plan: TablePlan, folded: FoldedRows, smoothing: float | None
) -> tuple[nodes.TableNode, Floats]:
    """Return the node, and each row's evidence from the other folds."""
    shape = tuple(axis.count for axis in plan.axes)
    size, cells = int(np.prod(shape)), nodes.cells(plan.axes, folded.columns)
    by_part = np.bincount(folded.part * size + cells, folded.w, 2 * folded.folds * size)
    counts = folded.pool(by_part.reshape(2 * folded.folds, -1, shape[-1]))
    classes = counts.sum(axis=-1, keepdims=True)
    shares = classes / np.maximum(classes.sum(axis=1, keepdims=True), _TINY)
    # Each cell gains rows at its parents' own risk, so that an empty one has a ratio of 1.
    prior = _table_smoothing(counts, shares) if smoothing is None else max(smoothing, _TINY)
    ratios = (counts[:, 1] * shares[:, 0] + prior) / (counts[:, 0] * shares[:, 1] + prior)
    log_ratios = np.log(ratios).reshape(-1, size)
    folds = enumerate(folded.fold_rows())
    held_out = np.concatenate([log_ratios[fold].take(cells[rows]) for fold, rows in folds])
    whole = log_ratios[-1].reshape(shape).copy()
    return nodes.TableNode(plan.names, plan.parents, plan.axes, whole), held_out


def _table_smoothing(counts: Floats, shares: Floats) -> Floats:
    """Return one over the variance of the cells' true log ratios, by the method of moments."""
    information = counts.sum(axis=1) * shares[:, 0] * shares[:, 1]
    surplus = counts[:, 1] * shares[:, 0] - counts[:, 0] * shares[:, 1]
    pearson = (surplus**2 / np.maximum(information, _TINY)).sum(axis=(1, 2))
    df = np.maximum((information > 0).sum(axis=2) - 1, 0).sum(axis=1)
    total = information.sum(axis=2)
    spread = (total - (information**2).sum(axis=2) / np.maximum(total, _TINY)).sum(axis=1)
    return np.clip(spread / np.maximum(pearson - df, _TINY), *_TABLE_SMOOTHING_RANGE)[:, None, None]


def fit_gaussian(
    plan: GaussianPlan, folded: FoldedRows, smoothing: float | None
) -> tuple[nodes.GaussianNode, Floats]:
    """Return the node, and each row's evidence from the other folds."""
    width = 1 + sum(map(nodes.regressor_width, plan.regressors)) + len(plan.responses)

    def design(rows: slice) -> Floats:
        return nodes.design(plan.regressors, plan.responses, folded.columns, rows)

    by_part = np.zeros((2 * folded.folds, width, width))
    for part, ends in enumerate(pairwise(folded.bounds)):
        for rows in nodes.design_blocks(slice(*ends), width):
            stacked = design(rows)
            by_part[part] += (stacked * folded.w[rows]) @ stacked.T
    coef, covariance = _regress(folded.pool(by_part), plan, smoothing)
    whitener, constant = nodes.whiten(coef, covariance)
    held_out = np.empty(len(folded.w))
    for fold, fold_rows in enumerate(folded.fold_rows()):
        for rows in nodes.design_blocks(fold_rows, width):
            held_out[rows] = nodes.gaussian_log_ratio(whitener[fold], constant[fold], design(rows))
    node = nodes.GaussianNode(
        plan.names,
        plan.parents,
        plan.responses,
        plan.regressors,
        coef[-1].copy(),
        covariance[-1].copy(),
    )
    return node, held_out


def _regress(moments: Floats, plan: GaussianPlan, smoothing: float | None) -> tuple[Floats, Floats]:
    """Return each class's coefficients and covariance, both drawn toward those of the pool."""
    q = moments.shape[-1] - len(plan.responses)
    sizes = moments[..., :1, :1]
    gram, cross = moments[..., :q, :q], moments[..., :q, q:]
    jitter = (1e-7 + 1e-13 * sizes.max()) * np.eye(q)  # the indicators of a parent are collinear
    pooled = np.linalg.solve(gram.sum(1, keepdims=True) + jitter, cross.sum(1, keepdims=True))
    penalty = (_REGRESSION_SMOOTHING if smoothing is None else smoothing) * np.eye(q) + jitter
    coef = pooled + np.linalg.solve(gram + penalty, cross - gram @ pooled)

    to_residuals = nodes.residual_map(coef)
    scatter = to_residuals @ moments @ to_residuals.swapaxes(-1, -2)
    common = scatter.sum(1, keepdims=True) / np.maximum(sizes.sum(1, keepdims=True), _TINY)
    prior = _VARIANCE_SMOOTHING if smoothing is None else max(smoothing, _TINY)
    if plan.common_covariance:
        covariance = np.repeat(common, 2, axis=1)
    else:
        covariance = (scatter + prior * common) / (sizes + prior)
    return coef, covariance + _TINY * np.eye(len(plan.responses))


def dependence(first: NodeLevels, second: NodeLevels, folded: FoldedRows) -> float:
    """Return the log likelihood that a link adds given the outcome, less the BIC penalty."""
    counts = np.zeros((2, first.count, second.count))
    _cross_tabulate(folded.part, folded.columns[first], folded.columns[second], folded.w, counts)
    rows, columns = counts.sum(2, keepdims=True), counts.sum(1, keepdims=True)
    expected = rows * columns / counts.sum((1, 2), keepdims=True)
    seen = counts > 0
    gain = counts[seen] @ np.log(counts[seen] / expected[seen])
    df = ((rows > 0).sum((1, 2)) - 1) @ ((columns > 0).sum((1, 2)) - 1)
    return float(gain - df * np.log(counts.sum()) / 2)


@kernel
def _cross_tabulate(
    part: Integers, first: Integers, second: Integers, w: Floats, counts: Floats
) -> None:
    """Add each row's `w` to `counts`, by its outcome and its levels in `first` and `second`.

    The outcome is the lowest bit of `part`, as in `FoldedRows`.
    """
    for i in range(len(w)):
        counts[part[i] & 1, np.uint64(first[i]), np.uint64(second[i])] += w[i]
