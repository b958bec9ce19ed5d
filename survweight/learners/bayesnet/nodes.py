"""The two kinds of node. Each gives log P(x | parents, event) - log P(x | parents, no event)."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from survweight.base.parallel import row_blocks
from survweight.base.tags import saved
from survweight.learners.bayesnet.readings import (
    ColumnReader,
    NodeLevels,
    NodeReading,
    NodeScale,
    NormalScores,
)
from survweight.numerics.arrays import Floats, Integers

Regressor: TypeAlias = tuple[NodeReading, ...]
"""A parent, or the parents of an interaction. It fills one column for each cell of its levels."""

_BLOCK_ENTRIES = 2**20


@saved("table-node")
@dataclass(frozen=True, eq=False)
class TableNode:
    """A discrete or binned node. `log_ratios` has an axis for each parent, then its own."""

    names: tuple[str, ...]
    parents: tuple[str, ...]
    axes: tuple[NodeLevels, ...]
    log_ratios: Floats

    @property
    def distribution(self) -> str:
        """The node's kind, in words."""
        count = self.axes[-1].count
        return "table, 1 level" if count == 1 else f"table, {count} levels"

    def log_ratio(self, columns: ColumnReader) -> Floats:
        """Return each row's evidence for an event."""
        return self.log_ratios.take(cells(self.axes, columns))


@saved("gaussian-node")
@dataclass(frozen=True, eq=False)
class GaussianNode:
    """One or more numbers that are jointly normal about a regression on their parents.

    `coef` is shaped (2, design columns, responses) and `covariance` (2, responses, responses),
    non-events first. Both are on the scales of `responses`.
    """

    names: tuple[str, ...]
    parents: tuple[str, ...]
    responses: tuple[NodeScale, ...]
    regressors: tuple[Regressor, ...]
    coef: Floats
    covariance: Floats

    @property
    def distribution(self) -> str:
        """The node's kind, in words."""
        kind = "joint Gaussian" if len(self.responses) > 1 else "Gaussian"
        ranked = any(isinstance(scale, NormalScores) for scale in self.responses)
        return f"{kind} on normal scores" if ranked else kind

    def log_ratio(self, columns: ColumnReader) -> Floats:
        """Return each row's evidence for an event."""
        whitener, constant = whiten(self.coef, self.covariance)
        evidence = np.empty(columns.rows)
        for rows in design_blocks(slice(0, columns.rows), whitener.shape[-1]):
            stacked = design(self.regressors, self.responses, columns, rows)
            evidence[rows] = gaussian_log_ratio(whitener, constant, stacked)
        return evidence


NetworkNode: TypeAlias = TableNode | GaussianNode


def cells(
    axes: tuple[NodeLevels, ...], columns: ColumnReader, rows: slice = slice(None)
) -> Integers:
    """Return each row's position in a flattened table."""
    position = columns[axes[0]][rows]
    for axis in axes[1:]:
        position = position * axis.count + columns[axis][rows]
    return position


def regressor_width(regressor: Regressor) -> int:
    """Return the number of design columns that a regressor fills."""
    return math.prod(reading.count for reading in regressor if isinstance(reading, NodeLevels))


def design_blocks(rows: slice, width: int) -> list[slice]:
    """Split rows so that the design of each part is small."""
    parts = row_blocks(rows.stop - rows.start, _BLOCK_ENTRIES // width)
    return [slice(rows.start + part.start, rows.start + part.stop) for part in parts]


def design(
    regressors: tuple[Regressor, ...],
    responses: tuple[NodeScale, ...],
    columns: ColumnReader,
    rows: slice,
) -> Floats:
    """Return the intercept, the regressors and the responses, with one column for each subject."""
    size = rows.stop - rows.start
    stacked = np.empty((1 + sum(map(regressor_width, regressors)) + len(responses), size))
    stacked[0] = 1
    at = 1
    for regressor in (*regressors, *((scale,) for scale in responses)):
        axes = tuple(reading for reading in regressor if isinstance(reading, NodeLevels))
        part = stacked[at : at + regressor_width(regressor)]
        part[:] = cells(axes, columns, rows) == np.arange(len(part))[:, None] if axes else 1
        for reading in regressor:
            if not isinstance(reading, NodeLevels):
                part *= columns[reading][rows]
        at += len(part)
    return stacked


def residual_map(coef: Floats) -> Floats:
    """Return the matrices that turn a `design` into residuals."""
    size = coef.shape[-1]
    identity = np.broadcast_to(np.eye(size), (*coef.shape[:-2], size, size))
    return np.concatenate([-coef.swapaxes(-1, -2), identity], axis=-1)


def whiten(coef: Floats, covariance: Floats) -> tuple[Floats, Floats]:
    """Return the maps from a `design` to standard normal residuals, and the log ratio at zero."""
    root = np.linalg.cholesky(covariance)
    log_size = np.log(np.diagonal(root, axis1=-2, axis2=-1)).sum(axis=-1)
    return np.linalg.solve(root, residual_map(coef)), log_size[..., 0] - log_size[..., 1]


def gaussian_log_ratio(whitener: Floats, constant: Floats, stacked: Floats) -> Floats:
    """Return the log density among events less that among non-events."""
    residuals = whitener.reshape(-1, len(stacked)) @ stacked
    residuals *= residuals
    return np.repeat([0.5, -0.5], whitener.shape[1]) @ residuals + constant
