"""A fitted nearest-neighbour model: the training rows, placed in the metric's space."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np

from survweight.base.tables import Block
from survweight.base.tags import saved
from survweight.learners.base import Model
from survweight.learners.coordinates import BEND, Coordinates
from survweight.learners.knn.metrics import place
from survweight.learners.knn.neighbours import Neighbours, event_share, log_odds_ratio, shared_sums
from survweight.learners.recalibration import Recalibration
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Floats

DISTANCES = {
    "supervised": "distance along the canonical direction of the predictors against the outcome",
    "euclidean": "Euclidean distance between standardised predictors",
    "mahalanobis": "Mahalanobis distance",
}
_FEWEST_SHARED_QUERIES = 256  # fewer would not pay for building an index


@saved("knn-model")
@dataclass(frozen=True, eq=False, repr=False)
class KNNModel(Model):
    """The training rows, and how to find a subject's neighbours among them.

    Attributes
    ----------
    k, metric, ridge
        The settings used, after tuning.
    coordinates, projection
        Standardise the predictors, then map them to where the metric is Euclidean.
    points, y, w
        One entry for each training row. `y` is 0 where `w` is.
    recalibration
        Turns a neighbourhood's log odds ratio into a risk. None for the plain share of events.
    tuning
        The path that chose `k`: "k", its held-out cross-entropy "score", and "se", the standard
        error of its difference from the best. None if `k` was given.
    level_gaps
        The squared distance between two levels of each large factor. Their level numbers are the
        last coordinates.
    """

    k: int
    metric: str
    ridge: float
    coordinates: Coordinates
    projection: Floats | None
    points: Floats
    y: Floats
    w: Floats
    recalibration: Recalibration | None = None
    tuning: TuningPath | None = None
    level_gaps: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "points", np.require(self.points, np.float64, ["C", "W"]))
        rows, size = len(self.points), len(self.coordinates.source)
        width = size if self.projection is None else self.projection.shape[-1]
        if not (
            self.points.shape == (rows, width)
            and self.y.shape == self.w.shape == (rows,)
            and len(self.level_gaps) <= width
            and 1 <= self.k <= rows
            and np.abs([self.points.min(), self.points.max()]).max() < 1e12
            and self.w.min() >= 0
            and 0 < self.w.sum() < np.inf
        ):
            raise ValueError("The points, outcomes and weights of a KNNModel do not agree.")

    @property
    def holds_patient_data(self) -> bool:
        """True: it keeps every training row's place and outcome."""
        return True

    @cached_property
    def _neighbours(self) -> Neighbours:
        return Neighbours(self.points, self.y, self.w, self.level_gaps)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the search index out of a pickle."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def risk(self, X: Floats) -> Floats:
        """Return the risk among each row's neighbours."""
        return self._risk_from(self._sums(place(self.coordinates, self.projection, X)))

    @classmethod
    def risks(cls, models: Sequence[Self], X: Floats) -> Floats:
        """Return a column for each target, from one search if the models have the same points."""
        first, *others = models
        alike = others and all(np.array_equal(first.points, other.points) for other in others)
        if not alike or first.points.shape[1] == 1 or len(X) < _FEWEST_SHARED_QUERIES:
            return super().risks(models, X)
        queries = place(first.coordinates, first.projection, X)
        targets = [(model.y, model.w, model.k) for model in models]
        found = shared_sums(first.points, first.level_gaps, targets, queries)
        for model, sums in zip(models, found, strict=True):
            if (empty := sums[:, 0] == 0).any():
                sums[empty] = model._sums(queries[empty])
        return np.column_stack([m._risk_from(s) for m, s in zip(models, found, strict=True)])

    def _sums(self, queries: Floats) -> Floats:
        return self._neighbours.sums(queries, np.array([self.k], np.int64))[:, 0]

    def _risk_from(self, sums: Floats) -> Floats:
        if self.recalibration is None:
            return event_share(sums, self.k, self.y, self.w)
        return self.recalibration.risk(log_odds_ratio(sums, self.y, self.w))

    def describe(self) -> list[Block]:
        """Return the settings used."""
        chosen = "" if self.tuning is None else " (tuned)"
        lines = [f"k = {self.k:,}{chosen} of {len(self.points):,} rows; {self.metric} metric"]
        if self.recalibration is not None:
            lines.append("Risks are recalibrated on held-out predictions.")
        return ["\n".join(lines)]

    def method(self) -> str:
        """Return the method in words."""
        ridge = f" (ridge penalty {self.ridge:.2g})" if self.ridge else ""
        text = (
            f"Risk was the weighted proportion of events among the {self.k:,} nearest training "
            f"subjects, by {DISTANCES[self.metric]}{ridge}"
        )
        if bends := np.count_nonzero(self.coordinates.level == BEND):
            text += f", with a change of slope at the mean in {bends} of the predictors"
        if self.recalibration is not None:
            text += (
                ", recalibrated by a weighted, piecewise linear logistic regression on "
                "held-out predictions"
            )
        if self.tuning is not None:
            text += ". The number of neighbours minimised the held-out cross-entropy"
        return text + "."
