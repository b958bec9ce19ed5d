"""Inverse probability of censoring weights, and the standard errors of sums that use them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from survweight.base.parallel import row_blocks
from survweight.censoring.influence import (
    Blocks,
    block_rows,
    cluster_covariance,
    influence_blocks,
)
from survweight.data.follow_up import Outcome
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.linalg import solve_symmetric
from survweight.survival.cox import CoxFit
from survweight.survival.timeline import ONES, Hazard, Timeline


@dataclass(frozen=True)
class Subjects:
    """An outcome, with how its rows were sampled.

    `case_weights` have mean 1, and `clusters` are codes from 0. Either may be None.
    """

    outcome: Outcome
    case_weights: Floats | None = None
    clusters: Integers | None = None

    def __len__(self) -> int:
        return len(self.outcome)

    def take(self, rows: Integers) -> "Subjects":
        """Return the given rows, with the case weights scaled to mean 1 again."""
        weights = None if self.case_weights is None else self.case_weights[rows]
        clusters = None if self.clusters is None else self.clusters[rows]
        scaled = None if weights is None else weights / weights.mean()
        return Subjects(self.outcome.take(rows), scaled, clusters)

    @cached_property
    def timeline(self) -> Timeline:
        """The rows in order of time."""
        return Timeline.of(self.outcome)

    @property
    def kernel_weights(self) -> Floats:
        """The case weights as the kernels take them."""
        return ONES if self.case_weights is None else self.case_weights

    def weigh(self, values: Floats | float = 1.0) -> Floats:
        """Multiply by the case weights."""
        if self.case_weights is not None:
            return values * self.case_weights
        return values if isinstance(values, np.ndarray) else np.full(len(self), values)

    def variance(self, influence: Floats) -> float:
        """Return the variance of an estimate, given each subject's influence on it."""
        sums = influence if self.clusters is None else np.bincount(self.clusters, influence)
        return float(sums @ sums)


@dataclass(frozen=True)
class Weights:
    """Censoring weights, 0 where status is unknown, with the model that gave them.

    Without a `hazard` they are taken as known, and add nothing to standard errors.
    """

    subjects: Subjects
    ipc: Floats
    hazard: Hazard | None = None
    cox: CoxFit | None = None

    @classmethod
    def from_probabilities(cls, subjects: Subjects, uncensored: Floats | float) -> "Weights":
        """Invert the probabilities of staying uncensored."""
        known = ~subjects.outcome.unknown
        return cls(subjects, known / np.where(known, uncensored, 1.0))

    @classmethod
    def kaplan_meier(cls, subjects: Subjects, strata: Integers | None = None) -> "Weights":
        """Estimate the censoring curve by Kaplan-Meier, within strata if there are any."""
        if not subjects.outcome.unknown.any():
            return cls(subjects, np.ones(len(subjects)))
        line = subjects.timeline if strata is None else subjects.timeline.stratified(strata)
        return cls.from_hazard(subjects, Hazard.along(line, subjects.kernel_weights))

    @classmethod
    def from_hazard(
        cls, subjects: Subjects, hazard: Hazard, cox: CoxFit | None = None
    ) -> "Weights":
        """Turn an estimated hazard of censoring into weights."""
        uncensored = np.maximum(hazard.uncensored(), 1e-300)  # only keeps 0 / 0 out of unknown rows
        return cls(
            subjects, np.divide(~subjects.outcome.unknown, uncensored, uncensored), hazard, cox
        )

    @property
    def is_marginal(self) -> bool:
        """Whether everybody shares one estimated censoring curve, or nobody was censored."""
        if self.hazard is None:
            return bool((self.ipc == 1).all())
        return self.cox is None and self.hazard.timeline.strata is None

    @cached_property
    def total(self) -> Floats:
        """Censoring weight times case weight."""
        return self.subjects.weigh(self.ipc)

    @cached_property
    def known(self) -> Integers:
        """The rows that have some weight."""
        return np.flatnonzero(self.ipc > 0)

    def as_fixed(self, ipc: Floats) -> "Weights":
        """Return other weights for the same subjects, to be taken as known."""
        return replace(self, ipc=ipc, hazard=None, cox=None)

    def score_covariance(self, Z: Floats, r: Floats) -> Floats:
        """Return the covariance of the sum of ``r[k] * Z[k]`` over the `known` rows."""
        return cluster_covariance(self._influences(Z, r), self.subjects.clusters)

    def influence(self, terms: Floats) -> Floats:
        """Return each subject's influence on the sum of `terms`, which include the weights."""
        if self.hazard is None:
            return terms
        influence = np.empty(len(terms))
        for rows, block in self._influences(np.ones((len(self.known), 1)), terms[self.known]):
            influence[rows] = block[:, 0]
        return influence

    def _influences(self, Z: Floats, r: Floats) -> Blocks:
        if self.hazard is None:
            blocks = row_blocks(len(Z), block_rows(Z.shape[1]))
            return ((self.known[rows], Z[rows] * r[rows, None]) for rows in blocks)
        through_curve = influence_blocks(self.hazard, self.known, Z, r)
        if self.cox is None:
            return through_curve
        return self._with_coefficients(self.cox, through_curve, Z, r)

    def _with_coefficients(self, cox: CoxFit, blocks: Blocks, Z: Floats, r: Floats) -> Blocks:
        """Add the influence through the Cox coefficients to blocks in timeline order."""
        order, weights = cox.hazard.timeline.order, self.subjects.case_weights
        position = np.empty(len(order), np.int32)
        position[order] = np.arange(len(order), dtype=np.int32)
        # For a row of known status, the derivative of its log weight with respect to the
        # coefficients is minus its score residual.
        slope = np.zeros((cox.residuals.shape[1], Z.shape[1]))
        for part in row_blocks(len(Z), block_rows(Z.shape[1])):
            residuals = cox.residuals.take(position[self.known[part]], axis=0)
            slope -= residuals.T @ (Z[part] * r[part, None])
        effect, start = solve_symmetric(cox.information, slope), 0
        for rows, block in blocks:
            extra = cox.residuals[start : start + len(rows)] @ effect
            block += extra if weights is None else extra * weights[rows, None]
            start += len(rows)
            yield rows, block
