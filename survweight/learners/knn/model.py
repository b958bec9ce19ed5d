"""A fitted nearest-neighbour model: the training rows, placed in the metric's space."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from survweight.learners.coordinates import Coordinates
from survweight.learners.knn.metrics import place
from survweight.learners.knn.neighbours import Neighbours, smoothed_risk
from survweight.numerics.arrays import Floats
from survweight.tables import Block

DISTANCES = {
    "supervised": "distance along the canonical direction of the predictors against the outcome",
    "euclidean": "Euclidean distance between standardised predictors",
    "mahalanobis": "Mahalanobis distance",
}


@dataclass(frozen=True, eq=False)
class KNNModel:
    """The training rows, and how to find a subject's neighbours among them.

    Attributes
    ----------
    k, metric, smoothing, ridge
        The settings used, after tuning.
    coordinates, projection
        Standardise the predictors, then map them to where the metric is Euclidean.
    points, y, w
        One entry for each training row. `y` is 0 where `w` is.
    tuning
        The path that chose `k`: "k", its held-out cross-entropy "score", and "se", the standard
        error of its difference from the best. None if `k` was given.
    """

    k: int
    metric: str
    smoothing: float
    ridge: float
    coordinates: Coordinates
    projection: Floats | None
    points: Floats
    y: Floats
    w: Floats
    tuning: dict[str, Floats] | None = None

    def __post_init__(self) -> None:
        rows, size = len(self.points), len(self.coordinates.source)
        width = size if self.projection is None else self.projection.shape[-1]
        if not (
            self.points.shape == (rows, width)
            and self.y.shape == self.w.shape == (rows,)
            and 1 <= self.k <= rows
            and np.abs([self.points.min(), self.points.max()]).max() < 1e12
            and self.w.min() >= 0
            and 0 < self.w.sum() < np.inf
        ):
            raise ValueError("The points, outcomes and weights of a KNNModel do not agree.")

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(np.require(self.points, np.float64, "CW"), self.y, self.w)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the search index out of a pickle."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def risk(self, X: Floats) -> Floats:
        """Return the weighted share of events among each row's neighbours."""
        queries = place(self.coordinates, self.projection, X)
        sums = self._neighbours.sums(queries, np.array([self.k], np.int64))[:, 0]
        mean_risk = float(self.w @ self.y / self.w.sum())
        return smoothed_risk(sums, mean_risk, self.smoothing * smoothing_unit(self.y, self.w))

    def describe(self) -> list[Block]:
        """Return the settings used."""
        chosen = "" if self.tuning is None else " (tuned)"
        lines = [f"k = {self.k:,}{chosen} of {len(self.points):,} rows; {self.metric} metric"]
        if self.smoothing:
            lines.append(f"Smoothing toward the mean risk: {self.smoothing:g} events")
        return ["\n".join(lines)]

    def method(self) -> str:
        """Return the method in words."""
        ridge = f" (ridge penalty {self.ridge:.2g})" if self.ridge else ""
        text = (
            f"Risk was the weighted proportion of events among the {self.k:,} nearest training "
            f"subjects, by {DISTANCES[self.metric]}{ridge}"
        )
        if self.smoothing:
            text += f", shrunk toward the mean risk by a prior worth {self.smoothing:g} events"
        if self.tuning is not None:
            text += ". The number of neighbours minimised the held-out cross-entropy"
        return text + "."


def smoothing_unit(y: Floats, w: Floats) -> float:
    """Return the weight of rows that holds one event on average, or one non-event if rarer."""
    mean_risk = w @ y / w.sum()
    return float(w.mean() / min(mean_risk, 1 - mean_risk))
