"""Risks from the nearest rows."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from survweight.learners.knn.line import LineIndex
from survweight.learners.knn.masses import row_masses
from survweight.learners.knn.space import SpaceIndex
from survweight.learners.outcomes import overall_risk, risk_bounds
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.logistic import leaves_unit_range

_FARTHEST = 1e6  # standard deviations; keeps a wild value from overflowing a distance


class Neighbours:
    """The training rows, ready to be searched. `level_gaps` is that of `SpaceIndex`."""

    def __init__(self, points: Floats, y: Floats, w: Floats, level_gaps: tuple[float, ...]) -> None:
        self._points, self._level_gaps = points, level_gaps
        self._masses = row_masses(y, w)
        self._known = w > 0
        self._index = _index(points, self._masses, level_gaps)

    @cached_property
    def _known_index(self) -> LineIndex | SpaceIndex:
        return _index(self._points[self._known], self._masses[self._known], self._level_gaps)

    def sums(
        self, queries: Floats, ks: Integers, groups: tuple[Integers, Integers] | None = None
    ) -> Floats:
        """Return the sums of w and of w y over the k nearest rows, shaped (queries, ks, 2).

        Rows tied at the k-th distance share the places that are left. A neighbourhood without
        weight widens to the nearest rows that have some. `ks` must ascend. `groups` holds codes
        from 0 for the rows and for the queries; a query does not see rows with its own code.
        """
        queries = np.clip(queries, -_FARTHEST, _FARTHEST)
        sums = self._index.sums(queries, ks, groups)
        empty = np.flatnonzero(sums[:, 0, 0] == 0)
        if len(empty):
            codes = None if groups is None else (groups[0][self._known], groups[1][empty])
            nearest = self._known_index.sums(queries[empty], np.ones(1, np.int64), codes)
            sums[empty] = np.where(sums[empty, :, :1] > 0, sums[empty], nearest)
        return sums


def shared_sums(
    points: Floats,
    level_gaps: tuple[float, ...],
    targets: Sequence[tuple[Floats, Floats, int]],
    queries: Floats,
) -> list[Floats]:
    """Return `Neighbours.sums` for each target's (y, w, k) from one search, without widening."""
    masses = [np.ones((len(points), 1)), *(row_masses(y, w)[:, 1:] for y, w, _ in targets)]
    ks, places = np.unique([k for _, _, k in targets], return_inverse=True)
    index = SpaceIndex(points, np.hstack(masses), level_gaps)
    sums = index.sums(np.clip(queries, -_FARTHEST, _FARTHEST), ks, None)
    return [sums[:, place, 2 * j : 2 * j + 2].copy() for j, place in enumerate(places)]


def _index(points: Floats, masses: Floats, level_gaps: tuple[float, ...]) -> LineIndex | SpaceIndex:
    if points.shape[1] == 1 and not level_gaps:
        return LineIndex(points, masses)
    return SpaceIndex(points, masses, level_gaps)


def event_share(sums: Floats, ks: Integers | int, y: Floats, w: Floats) -> Floats:
    """Return the weighted mean outcome, or that of all the rows where there is no weight.

    A share of labels stays as it is. A mean of an outcome that leaves [0, 1] is held inside.
    """
    mean_risk = overall_risk(y, w)
    weight, events = sums[..., 0], sums[..., 1]
    risk = np.divide(events, weight, out=np.full_like(weight, mean_risk), where=weight > 0)
    if leaves_unit_range(y):
        return np.clip(risk, *risk_bounds(np.asarray(ks, float), mean_risk))
    return np.clip(risk, 0.0, 1.0)


def log_odds_ratio(sums: Floats, y: Floats, w: Floats) -> Floats:
    """Return a neighbourhood's log odds less those of all the rows, `y` and `w`.

    It is kept finite by adding rows at the mean risk: enough to hold half an event.
    """
    risk = overall_risk(y, w)
    prior = 0.5 * w.mean() / min(risk, 1 - risk)
    events = np.clip(sums[..., 1], 0, sums[..., 0])
    others = sums[..., 0] - events
    return np.log((events / risk + prior) / (others / (1 - risk) + prior))
