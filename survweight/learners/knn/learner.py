"""Weighted k-nearest neighbours (Vock et al., J Biomed Inform 2016, 61:119).

Over the k training rows nearest to x, by one of the `metrics`,

    risk(x) = sum w y / sum w

The tuning is our own. One search gives these sums at every k for rows left out. Each k's log odds
are recalibrated, and the k with the least weighted cross-entropy is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from survweight.base.checks import check_choice, check_flag, check_integer, check_number
from survweight.base.parallel import thread_map
from survweight.base.tags import saved
from survweight.errors import FitError, SettingError
from survweight.learners.base import Learner, Trained, TrainingSet
from survweight.learners.coordinates import Coordinates
from survweight.learners.knn import metrics
from survweight.learners.knn.model import DISTANCES, KNNModel
from survweight.learners.knn.neighbours import Neighbours, event_share, log_odds_ratio
from survweight.learners.recalibration import Recalibration
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Floats, Integers, weight_worth
from survweight.numerics.logistic import outcome_worth

_FOLDS = 5
_STEPS_PER_DOUBLING = 2
_LARGEST_SPATIAL_K = 2_000  # in several dimensions, a search takes time in proportion to k
_SCORED_PER_CLASS = 5_000
_MOST_COORDINATES = 3_000
_MOST_ENTRIES = 250_000_000


@saved("knn")
@dataclass(frozen=True, kw_only=True)
class KNN(Learner):
    """Weighted k-nearest neighbours.

    The risk is the weighted share of events among the k nearest training rows. Rows of unknown
    status count toward k, with weight 0. Rows tied at the k-th distance share the last places.

    Its settings are those of :func:`~survweight.ipcw_knn`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(2_000, seed=1)
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sbp", cohort, sw.KNN(k=100), tau=5)
    >>> fit.model.k, fit.model.metric
    (100, 'supervised')
    """

    title: ClassVar[str] = "k-nearest neighbours"
    takes_validation: ClassVar[bool] = True

    k: int | None = None
    metric: str = "supervised"
    calibrate: bool | None = None
    ridge: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.k is not None:
            check_integer("k", self.k, 1)
        check_choice("metric", self.metric, DISTANCES)
        if self.calibrate is not None:
            check_flag("calibrate", self.calibrate)
        if self.ridge is not None:
            check_number("ridge", self.ridge, 0, 1e6, closed=True)
            if self.metric != "supervised":
                raise SettingError(
                    f"ridge={self.ridge!r} applies only to metric='supervised'; "
                    f"leave it out with metric={self.metric!r}."
                )
        check_integer("seed", self.seed, 0)

    def fit(self, training: TrainingSet) -> Trained:
        """Place the rows in the metric's space, and choose k if it was not given."""
        return self.fit_targets([training])[0]

    def fit_targets(self, trainings: Sequence[TrainingSet]) -> list[Trained]:
        """Fit each target. Unless the metric is supervised, they hold one copy of the points."""
        self._check_size(trainings[0])
        X = trainings[0].X
        coordinates = Coordinates.learn(X, trainings[0].terms)
        if self.metric == "supervised":
            return [self._fit(one, self._supervise(one, coordinates)) for one in trainings]
        if self.metric == "mahalanobis":
            whitening = metrics.whitening(coordinates, X)
            space = _Placed(coordinates, whitening, metrics.place(coordinates, whitening, X))
        else:
            coordinates, gaps = metrics.without_large_factors(coordinates)
            space = _Placed(coordinates, None, coordinates.points(X), level_gaps=gaps)
        return [self._fit(training, space) for training in trainings]

    def _fit(self, training: TrainingSet, space: "_Placed") -> Trained:
        cross_fit = space.cross_fit
        model = KNNModel(
            int(self.k or 1),
            self.metric,
            space.ridge,
            space.coordinates,
            space.projection,
            space.points,
            np.where(training.w > 0, training.y, 0.0),
            training.w,
            level_gaps=space.level_gaps,
        )
        leave_out = _LeaveOut(training.groups, cross_fit)
        if self.k is None or self.calibrate:
            model = self._tune(model, leave_out, training.validation)
        held_out = partial(_held_out, model, leave_out)
        folds = None if cross_fit is None else cross_fit.folds
        return Trained(model, held_out, "leave-one-out predictions", folds=folds)

    def _check_size(self, training: TrainingSet) -> None:
        rows = len(training.X)
        if not training.terms:
            raise FitError("Nearest neighbours need a predictor; the formula has none.")
        if self.k is not None and self.k > rows:
            raise FitError(
                f"k={self.k} is more than the {rows:,} training rows. "
                "Lower it, or leave it out to have it tuned."
            )
        widths = {
            term.name: len(term.levels) if len(term.levels) > 2 else len(term.labels)
            for term in training.terms
        }
        if self.metric == "euclidean":
            large = (t.name for t in training.terms if len(t.levels) > metrics.MOST_INDICATORS)
            widths |= dict.fromkeys(large, 1)
        size, widest = sum(widths.values()), max(widths, key=widths.__getitem__)
        source = f"The predictors make {size:,} coordinates ({widths[widest]:,} from {widest})"
        if self.metric != "euclidean" and size > _MOST_COORDINATES:
            raise FitError(
                f"{source}; the {self.metric} metric takes at most {_MOST_COORDINATES:,}. "
                "Merge rare levels or drop predictors."
            )
        if self.metric != "supervised" and rows * size > _MOST_ENTRIES:
            raise FitError(
                f"{source} for each of {rows:,} rows; the {self.metric} metric holds at most "
                f"{_MOST_ENTRIES:,} values. Merge rare levels or use metric='supervised'."
            )

    def _supervise(self, training: TrainingSet, coordinates: Coordinates) -> "_Placed":
        X, y, w = training.X, training.y, training.w
        if self.ridge != 0:
            coordinates = metrics.with_bends(coordinates, X)
        folds = training.folds(_FOLDS, self.seed)
        parts = [
            metrics.outcome_moments(coordinates, X, y, w, np.flatnonzero((folds == fold) & (w > 0)))
            for fold in range(_FOLDS)
        ]
        rows = w.sum() * weight_worth(w)
        kept = metrics.worth_keeping(coordinates, np.sum(parts, axis=0), rows)
        if len(kept) < len(coordinates.source):
            at = np.r_[0, 1 + kept, -1]
            coordinates, parts = coordinates.take(kept), [part[np.ix_(at, at)] for part in parts]
        whole = np.sum(parts, axis=0)
        ridge = metrics.choose_ridge(whole, rows) if self.ridge is None else self.ridge
        directions = [metrics.canonical_direction(whole - part, ridge) for part in parts]
        cross_fit = _CrossFit(folds, metrics.place(coordinates, np.column_stack(directions), X))
        direction = metrics.canonical_direction(whole, ridge)[:, None]
        points = metrics.place(coordinates, direction, X)
        return _Placed(coordinates, direction, points, float(ridge), cross_fit)

    def _tune(
        self, model: KNNModel, leave_out: "_LeaveOut", validation: TrainingSet | None
    ) -> KNNModel:
        """Recalibrate and score every candidate k from one search, and keep the best."""
        ks = np.array([model.k], np.int64) if self.k else _candidate_ks(*model.points.shape)
        if validation is None:
            rows, w = _sample_known(model.points, model.y, model.w, self.seed)
            y, sums = model.y[rows], leave_out.sums(model, rows, leave_out.as_wide(ks))
        else:
            points = metrics.place(model.coordinates, model.projection, validation.X)
            rows, w = _sample_known(points, validation.y, validation.w, self.seed)
            y = validation.y[rows]
            sums = Neighbours(model.points, model.y, model.w, model.level_gaps).sums(
                points[rows], ks
            )

        links: list[Recalibration | None] = [None] * len(ks)
        if self.calibrate is None or self.calibrate:
            scores = np.ascontiguousarray(log_odds_ratio(sums, model.y, model.w).T)
            risks = np.empty_like(scores)
            for j, values in enumerate(scores):
                links[j] = link = Recalibration.learn(values, y, w)
                risks[j] = link.risk(values)
        else:
            risks = event_share(sums, ks, model.y, model.w).T
        loss, w = _cross_entropy(risks, y), w / w.sum()
        score = loss @ w
        best = np.flatnonzero(score <= score.min() + 1e-12 * abs(score.min()))[-1]
        excess = loss - loss[best] - (score - score[best])[:, None]
        se = np.sqrt(excess**2 @ w**2)
        path = TuningPath({"k": ks.astype(float)}, score, int(best), "Cross-entropy", se)
        return replace(
            model, k=int(ks[best]), recalibration=links[best], tuning=None if self.k else path
        )


@dataclass(frozen=True)
class _CrossFit:
    """Column f of `lines` places every row along a direction learned without fold f."""

    folds: Integers
    lines: Floats


@dataclass(frozen=True)
class _Placed:
    """The training rows in a metric's space. All but `cross_fit` are fields of `KNNModel`."""

    coordinates: Coordinates
    projection: Floats | None
    points: Floats
    ridge: float = 0.0
    cross_fit: _CrossFit | None = None
    level_gaps: tuple[float, ...] = ()


@dataclass(frozen=True)
class _LeaveOut:
    """Searches from training rows that see no outcome of their own group, even by the metric."""

    groups: Integers | None
    cross_fit: _CrossFit | None

    def as_wide(self, ks: Integers) -> Integers:
        """Return the ks that reach as far, once a typical row's group is gone, as `ks` do.

        A recalibration holds only for neighbourhoods as wide as those it was learned on.
        """
        if self.groups is None:
            return ks
        sizes, rows = np.unique(self.groups, return_counts=True)[1], len(self.groups)
        left = (rows - sizes @ sizes / rows) / (rows - 1)
        return np.maximum(np.rint(ks * left), 1).astype(np.int64)

    def sums(self, model: KNNModel, rows: Integers, ks: Integers) -> Floats:
        """Return `Neighbours.sums` for these training rows."""
        if self.groups is None:
            codes = np.arange(len(model.w))
        else:
            codes = np.unique(self.groups, return_inverse=True)[1]

        def search(points: Floats, asked: Integers) -> Floats:
            neighbours = Neighbours(points, model.y, model.w, model.level_gaps)
            return neighbours.sums(points[asked], ks, (codes, codes[asked]))

        if self.cross_fit is None:
            return search(model.points, rows)
        folds, lines = self.cross_fit.folds[rows], self.cross_fit.lines
        sums = np.empty((len(rows), len(ks), 2))

        def search_fold(fold: int) -> None:
            sums[folds == fold] = search(lines[:, [fold]], rows[folds == fold])

        thread_map(search_fold, np.unique(folds))
        return sums


def _held_out(model: KNNModel, leave_out: _LeaveOut) -> Floats:
    y, w = model.y, model.w
    rows, ks = np.arange(len(w)), np.array([model.k], np.int64)
    if model.recalibration is None:
        return event_share(leave_out.sums(model, rows, ks)[:, 0], model.k, y, w)
    sums = leave_out.sums(model, rows, leave_out.as_wide(ks))[:, 0]
    return model.recalibration.risk(log_odds_ratio(sums, y, w))


def _candidate_ks(rows: int, dimensions: int) -> Integers:
    largest = max(rows - 1 if dimensions == 1 else min(rows - 1, _LARGEST_SPATIAL_K), 1)
    smallest = min(max(int(np.sqrt(rows) / 4), 3), largest)
    steps = int(np.log2(largest / smallest) * _STEPS_PER_DOUBLING) + 2
    return np.unique(np.geomspace(smallest, largest, steps).round().astype(np.int64))


def _sample_known(points: Floats, y: Floats, w: Floats, seed: int) -> tuple[Integers, Floats]:
    """Return rows to score, and weights for them that sum to the effective sample size.

    A large class is sampled evenly along the first coordinate, which adds almost no noise
    when that is the supervised direction.
    """
    phase = np.random.default_rng(seed).random()
    rows, weights = [], []
    for members in (np.flatnonzero((w > 0) & (y > 0.5)), np.flatnonzero((w > 0) & (y <= 0.5))):
        drawn = members
        if len(members) > _SCORED_PER_CLASS:
            places = (np.arange(_SCORED_PER_CLASS) + phase) * len(members) / _SCORED_PER_CLASS
            drawn = members[np.argsort(points[members, 0], kind="stable")][places.astype(np.intp)]
        if len(members):
            rows.append(drawn)
            weights.append(w[drawn] * w[members].sum() / w[drawn].sum())
    return np.concatenate(rows), np.concatenate(weights) * outcome_worth(y, w)


def _cross_entropy(risk: Floats, y: Floats) -> Floats:
    risk = np.clip(risk, 1e-6, 1 - 1e-6)  # a plain share can be exactly 0 or 1
    return -(y * np.log(risk) + (1 - y) * np.log(1 - risk))
