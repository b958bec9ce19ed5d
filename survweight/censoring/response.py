"""What learners and statistics read: an outcome y and a weight w for one target.

The w-weighted mean of y, among any subjects, estimates their risk. Under inverse probability of
censoring weighting (Robins and Rotnitzky 1992; Vock et al., J Biomed Inform 2016, 61:119),

    y = 1(event by tau),    w = s 1(status known) / G(min(V, tau)- | x)

for follow-up V, case weight s and the chance G of being uncensored.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from survweight.base.parallel import thread_map
from survweight.data.follow_up import FollowUp, Target
from survweight.numerics.arrays import Flags, Floats, Integers, chosen
from survweight.numerics.linalg import add_rows, cross_products
from survweight.numerics.sparse import Matrix, is_sparse, scaled_rows
from survweight.survival.covariance import covariance_of, influence_blocks
from survweight.survival.factored import Factored, placed
from survweight.survival.hazard import Hazard, Influence
from survweight.survival.timeline import Timeline

STRATEGIES = {
    "ipcw": "inverse probability of censoring weights",
    "zero": "unknown status counted as no event",
    "discard": "rows of unknown status discarded",
    "split": "unknown status split between event and no event",
}


@dataclass(frozen=True, eq=False)
class Response:
    """An outcome and censoring weights that are taken as known.

    Subclasses add the influence of the models that they were estimated from.
    """

    follow_up: FollowUp
    target: Target
    y: Floats
    ipc: Floats

    @classmethod
    def from_probabilities(
        cls, follow_up: FollowUp, target: Target, uncensored: Floats | float = 1.0
    ) -> "Response":
        """Invert given probabilities of staying uncensored."""
        known = ~follow_up.unknown(target.tau)
        ipc = known / np.where(known, uncensored, 1.0)
        return cls(follow_up, target, follow_up.event(target).astype(float), ipc)

    @cached_property
    def w(self) -> Floats:
        """Censoring weight times case weight."""
        weights = self.follow_up.case_weights
        return self.ipc if weights is None else self.ipc * weights

    @cached_property
    def known(self) -> Integers:
        """The rows that have some weight."""
        return np.flatnonzero(self.ipc > 0)

    @property
    def is_marginal(self) -> bool:
        """Whether these are weights from one curve for everybody, or nobody was censored."""
        return bool((self.ipc == 1).all() and not self.follow_up.unknown(self.target.tau).any())

    @property
    def is_augmented(self) -> bool:
        """Whether `y` draws on an outcome model, and so leaves [0, 1]."""
        return False

    def fixed(self) -> "Response":
        """Return the same numbers, taken as known."""
        return Response(self.follow_up, self.target, self.y, self.ipc)

    def take(self, rows: Integers) -> "Response":
        """Return the numbers of some rows, taken as known."""
        return Response(self.follow_up.take(rows), self.target, self.y[rows], self.ipc[rows])

    def as_labels(self) -> "Response":
        """Return a response with y in [0, 1], for a learner that weighs two classes."""
        return self

    def as_weights(self) -> "Response":
        """Return a response with y of 0 or 1, for a statistic that needs the time of each event."""
        return self

    def influence(self, terms: Floats, slope: Floats) -> Floats:
        """Return each row's influence on the sum of `terms`.

        A term is w times a linear function of y, and `slope` is its derivative with respect to y.
        """
        return self._matrix(self.follow_up.ones[:, None], terms, slope, slice(None))[:, 0]

    def covariances(self, Z: Any, terms: Floats, slope: Floats) -> list[Floats]:
        """Return the covariance of the sum of ``terms[i] * Z[i]``, by rows and by any clusters.

        Z may be `Computed`. For the other arguments, see `influence`.
        """
        blocks, clusters = self._influences(Z, terms, slope, slice(None)), self.follow_up.clusters
        units = [None] if clusters is None else [None, clusters]
        return [covariance_of(blocks, len(self.y), Z.shape[1], codes) for codes in units]

    def score_influence(self, Z: Matrix, r: Floats) -> Any:
        """Return each row's influence on the sum of ``r[k] * Z[k]``, where r = w (y - risk).

        Both hold only the `known` rows. The result is an array, or `Factored` if Z is sparse.
        """
        rows = chosen(self.ipc > 0)
        if not is_sparse(Z):
            return self._matrix(Z, r, self.w[rows], rows)
        direct = Factored(placed(scaled_rows(Z, r), self.known, len(self.y)))
        indirect = self._through_models(Z, r, self.w[rows], rows)
        return sum((part.factored() for part in indirect), direct)

    def score_covariance(self, Z: Matrix, r: Floats) -> Floats:
        """Return the covariance of the sum in `score_influence`."""
        if is_sparse(Z):
            return self.score_influence(Z, r).covariance(self.follow_up.clusters)
        rows = chosen(self.ipc > 0)
        blocks = self._influences(Z, r, self.w[rows], rows)
        return covariance_of(blocks, len(self.y), Z.shape[1], self.follow_up.clusters)

    def _matrix(self, Z: Floats, r: Floats, slope: Floats, rows: Integers | slice) -> Floats:
        influences, out = self._influences(Z, r, slope, rows), np.empty((len(self.y), Z.shape[1]))
        thread_map(
            lambda block: np.copyto(out[block], influences(block)), influence_blocks(*out.shape)
        )
        return out

    def _influences(
        self, Z: Floats, r: Floats, slope: Floats, rows: Integers | slice
    ) -> Callable[[slice], Floats]:
        """Return what gives any block of influences. The arguments hold only `rows`."""
        indirect = self._through_models(Z, r, slope, rows)

        def influences(block: slice) -> Floats:
            if isinstance(rows, slice):
                out = Z[block] * r[block, None]
            else:
                out = np.zeros((block.stop - block.start, Z.shape[1]))
                own = slice(*np.searchsorted(rows, [block.start, block.stop]))
                add_rows(out, rows[own] - block.start, Z[own], r[own])
            for part in indirect:
                part.add_to(out, block)
            return out

        return influences

    def _through_models(
        self, Z: Floats, r: Floats, slope: Floats, rows: Integers | slice
    ) -> list[Influence]:
        return []


@dataclass(frozen=True, eq=False)
class Weighted(Response):
    """Weights from an estimated `hazard` of censoring, which each row has survived up to `step`."""

    hazard: Hazard
    step: Integers

    @classmethod
    def of(cls, follow_up: FollowUp, target: Target, hazard: Hazard) -> "Weighted":
        """Weight by a hazard that was fitted at least as far as the target's horizon."""
        assert target.tau is not None
        line = hazard.timeline
        step, last = line.step, line.last_before(target.tau)
        if (hazard.total_drop[line.starts[1:] - 1] > hazard.total_drop[last]).any():
            step = np.minimum(step, last[line.stratum] if line.is_stratified else last[0])
        ipc = hazard.total_drop.take(step)
        if hazard.is_cox:
            ipc *= hazard.relative
        np.exp(np.minimum(ipc, 690, out=ipc), out=ipc)
        ipc *= ~follow_up.unknown(target.tau)
        return cls(follow_up, target, follow_up.event(target).astype(float), ipc, hazard, step)

    @classmethod
    def kaplan_meier(cls, follow_up: FollowUp, target: Target, line: Timeline) -> "Weighted":
        """Weight by Kaplan-Meier within the strata of a timeline."""
        hazard = Hazard.kaplan_meier(line, follow_up.unknown(target.tau), follow_up.case_weights)
        return cls.of(follow_up, target, hazard)

    @property
    def is_marginal(self) -> bool:
        """Whether everybody shares one curve."""
        return not (self.hazard.is_cox or self.hazard.timeline.is_stratified)

    def among(self, members: Flags) -> "Weighted":
        """Return it with no weight for the other rows."""
        return replace(self, ipc=self.ipc * members)

    def _through_models(
        self, Z: Floats, r: Floats, slope: Floats, rows: Integers | slice
    ) -> list[Influence]:
        # A term is proportional to exp(relative hazard x the sum of the drops that it survived).
        hazard, step = self.hazard.for_columns(Z), self.step[rows]
        factor = r * hazard.relative[rows] if hazard.is_cox else r
        by_log_jump = hazard.at_risk_sums(Z, factor, step)
        by_log_jump *= hazard.period_slopes[:, None]
        by_coef = None
        if hazard.is_cox:
            X = hazard.X if isinstance(rows, slice) else hazard.X[rows]
            by_eta = factor * hazard.total_drop[step]
            by_coef = cross_products(X, by_eta, Z)
        return [hazard.influence(by_log_jump, by_coef)]


def naive_response(strategy: str, follow_up: FollowUp, target: Target) -> Response:
    """Return what one of the biased `STRATEGIES` trains on."""
    discarded = Response.from_probabilities(follow_up, target)
    y, unknown = discarded.y, discarded.ipc == 0
    if strategy == "discard" or not unknown.any():
        return discarded
    if strategy == "split":  # 1 - S(tau) / S(V): the share of events among those followed longer
        line = Timeline.of(follow_up, target.tau).stratified(follow_up.strata)
        w = Weighted.kaplan_meier(follow_up, target, line).w
        later = line.at_risk(w * y) / np.maximum(line.at_risk(w), 1e-300)
        y = np.where(unknown, later[line.step], y)
    return Response(follow_up, target, y, np.ones(len(y)))
