"""Any survival estimator of scikit-survival or lifelines as a learner.

The risk is 1 - S(tau | x). With competing events a clone is fitted to each cause k, the others
counting as censoring, and -log S_k is that cause's cumulative hazard. If it rises by h_k over one
interval of a fine grid, and h is the sum over causes, the risk of cause c is

    sum over intervals of exp(-the sum of all earlier h) (1 - exp(-h)) h_c / h

which is exact where the causes' hazards keep their proportions within an interval.

An estimator can accept sampling weights and leave them out of its curves, as scikit-survival's
boosting does. So with weights its risks are checked as a classifier's are: see `correction`.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from survweight.base.checks import check_setting_names
from survweight.base.parallel import restored_warning_filters, row_blocks
from survweight.base.tables import Block
from survweight.base.tags import saved
from survweight.data.follow_up import AT_TAU, CENSORED
from survweight.errors import FitError, SettingError, StorageError
from survweight.learners.base import Model, Trained, TrainingSet
from survweight.learners.sklearn import survival_packages as packages
from survweight.learners.sklearn.correction import MeanCorrection, in_words
from survweight.learners.sklearn.outside import (
    BASIS,
    FOLDS,
    OutsideLearner,
    described,
    inputs,
    keep_groups_whole,
)
from survweight.learners.sklearn.parts import class_name, final_step, is_estimator
from survweight.numerics.arrays import Flags, Floats, Integers

_INTERVALS = 200
_BLOCK_ROWS = 4_096


@saved("survival-curves")
@dataclass(frozen=True, eq=False)
class OutsideCurves:
    """A fitted clone for each cause, and the `times` at which their curves are read.

    `columns` and `labels` are as in `EstimatorModel`.
    """

    estimators: tuple[Any, ...]
    columns: Integers
    labels: tuple[str, ...] | None
    times: Floats

    def risks(self, X: Floats, causes: Sequence[int], times: Sequence[int]) -> Floats:
        """Return a column of risks for each pair of positions in `estimators` and `times`."""
        out = np.empty((len(X), len(causes)))
        for rows in row_blocks(len(X), _BLOCK_ROWS):
            out[rows] = self._incidence(X[rows])[causes, :, times].T
        return out

    def _incidence(self, X: Floats) -> Floats:
        table = inputs(X, self.columns, self.labels)
        with restored_warning_filters():
            survival = np.array(
                [packages.survival_at(e, table, self.times) for e in self.estimators]
            )
        if np.isnan(survival).any():
            raise FitError(
                f"{class_name(self.estimators[0])} gave survival curves with missing values. Look "
                "for constant or extreme predictors, or choose another estimator."
            )
        if len(survival) == 1:
            return 1 - survival.clip(0, 1)  # an additive model's curve can pass 1
        survival = np.minimum.accumulate(survival.clip(1e-300, 1), axis=2)
        rises = np.diff(-np.log(survival), axis=2, prepend=0)
        total = rises.sum(axis=0)
        leaving = np.exp(total - total.cumsum(axis=1)) * -np.expm1(-total)
        return (rises * (leaving / np.maximum(total, 1e-300))).cumsum(axis=2).clip(0, 1)


@saved("survival-estimator-model")
@dataclass(frozen=True, eq=False, repr=False)
class SurvivalEstimatorModel(Model):
    """A fitted survival estimator, at one horizon and for one cause.

    Attributes
    ----------
    curves
        Shared by all targets.
    cause, time
        This target's positions in them.
    text
        How the estimator printed before it was fitted.
    correction
        How its risks are recalibrated, if it did not honour sampling weights.
    """

    curves: OutsideCurves
    cause: int
    time: int
    text: str
    correction: MeanCorrection | None = None

    @property
    def estimator(self) -> Any:
        """The fitted clone for its own cause."""
        return self.curves.estimators[self.cause]

    @property
    def holds_patient_data(self) -> bool:
        """True: these estimators keep every patient's follow-up time."""
        return True

    def check_savable(self) -> None:
        """Refuse a lifelines fitter, which holds code."""
        if packages.is_lifelines(self.estimator):
            raise StorageError(
                f"{class_name(self.estimator)} cannot be saved, because lifelines has no format "
                "that is free of code. Use cox or scikit-survival; or pickle the fit, which then "
                "holds the training rows."
            )

    def risk(self, X: Floats) -> Floats:
        """Return the risk for each row."""
        return self.risks([self], X)[:, 0]

    @classmethod
    def risks(cls, models: Sequence[Self], X: Floats) -> Floats:
        """Return a column of risks for each target of one fit."""
        risks = models[0].curves.risks(X, [m.cause for m in models], [m.time for m in models])
        for model, column in zip(models, risks.T, strict=True):
            if model.correction:
                column[:] = model.correction.risk(column)
        return risks

    def describe(self) -> list[Block]:
        """Return the estimator, what a search chose, and what was done with its curves."""
        return [*described(self.estimator, self.text), *self._further_steps()]

    def method(self) -> str:
        """Return the method in words."""
        fitted = f"Risk came from the survival curves of {' '.join(self.text.split())}."
        return " ".join([fitted, *self._further_steps()])

    def _further_steps(self) -> list[str]:
        causes = len(self.curves.estimators)
        combined = f"It was fitted to each of {causes} causes, whose hazards were then combined."
        return ([combined] if causes > 1 else []) + in_words(self.correction)


@saved("survival-estimator")
@dataclass(frozen=True)
class SurvivalEstimator(OutsideLearner):
    """An estimator of scikit-survival or lifelines, fitted to all follow-up.

    `survival_model` wraps an estimator in this class; use it directly to give one to `ipcw_fit`.

    Parameters
    ----------
    estimator
        It must have `predict_survival_function`. It is copied, never changed.
    seed : int
        Fixes the folds of the training summary, and stands in for each `random_state` that is None.

    Examples
    --------
    >>> import survweight as sw
    >>> from sksurv.tree import SurvivalTree
    >>> learner = sw.SurvivalEstimator(SurvivalTree(max_depth=2))
    >>> gbsg = sw.datasets.load("gbsg")
    >>> fit = sw.ipcw_fit("Surv(rfstime, status) ~ nodes + pgr", gbsg, learner, tau=1826)
    >>> fit.predict().nunique()
    4
    """

    title: ClassVar[str] = "Survival estimator"
    models_times: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (is_estimator(self.estimator) or packages.is_lifelines(self.estimator)):
            raise SettingError(
                "estimator must come from scikit-survival or lifelines, as RandomSurvivalForest() "
                f"or CoxPHFitter() does; got {self.estimator!r}."
            )

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return it with some settings changed. A scikit-survival estimator's own count too."""
        if not packages.is_lifelines(settings.get("estimator", self.estimator)):
            return super().with_settings(settings)
        check_setting_names(settings, ["estimator", "seed"])
        return replace(self, **{"estimator": self.seeded_clone()} | dict(settings))

    def seeded_clone(self) -> Any:
        """Return a copy to fit."""
        if packages.is_lifelines(self.estimator):
            return copy.deepcopy(self.estimator)
        return super().seeded_clone()

    def fit(self, training: TrainingSet) -> Trained:
        """Fit the model of one target."""
        return self.fit_targets([training])[0]

    def fit_targets(self, trainings: Sequence[TrainingSet]) -> list[Trained]:
        """Fit a clone to each cause, once for all horizons."""
        job = _Job(
            self, tuple(replace(t, score_covariance=None, influence=None) for t in trainings)
        )
        weighted = job.follow_up.case_weights is not None
        packages.require_curves(self.estimator)
        if weighted:
            packages.require_weights(self.estimator)
        unfitted = self.seeded_clone()
        text = class_name(unfitted) if packages.is_lifelines(unfitted) else repr(unfitted)

        def trained(j: int) -> Trained:
            correction = (
                MeanCorrection.if_needed(job.held_out[:, j], trainings[j]) if weighted else None
            )
            model = SurvivalEstimatorModel(
                job.curves, job.causes[j], job.times[j], text, correction
            )
            return Trained(model, partial(_column, job, j, correction), BASIS, folds=job.folds)

        return [*map(trained, range(len(trainings)))]


class _Job:
    """The fit to all rows, and the fits to the folds, each made when first needed.

    `causes` and `times` hold each target's positions in `codes` and `grid`.
    """

    def __init__(self, learner: SurvivalEstimator, trainings: tuple[TrainingSet, ...]) -> None:
        self.learner, self.training = learner, trainings[-1]
        assert self.training.follow_up is not None
        assert self.training.follow_up.time is not None
        self.follow_up, self.time = self.training.follow_up, self.training.follow_up.time
        taus = np.array([training.target.tau for training in trainings]) * (1 + AT_TAU)
        events = (self.time <= taus.max()) & (self.follow_up.status != CENSORED)
        self.codes = np.unique(self.follow_up.status[events]).tolist()
        self.grid = np.unique(taus)
        if len(self.codes) > 1:
            between = np.quantile(self.time[events], np.linspace(0, 1, _INTERVALS), method="lower")
            self.grid = np.union1d(taus, between)
        self.causes = [self.codes.index(self.follow_up.code(t.target)) for t in trainings]
        self.times = np.searchsorted(self.grid, taus).tolist()
        self.folds = self.training.folds(FOLDS, learner.seed)

    @cached_property
    def curves(self) -> OutsideCurves:
        columns, labels = self.learner.predictors(self.training)

        def fit(names: tuple[str, ...] | None) -> OutsideCurves:
            curves = self._fit(np.ones(len(self.time), bool), columns, names)
            curves.risks(self.training.X[:2], self.causes, self.times)  # a setting may forbid it
            return curves

        names = packages.names_for(self.learner.estimator, labels)
        return self.learner.by_name_or_position(fit, names)[0]

    @cached_property
    def held_out(self) -> Floats:
        def predict(used: Flags, X: Floats) -> Floats:
            curves = self._fit(used, self.curves.columns, self.curves.labels)
            return curves.risks(X, self.causes, self.times)

        return self.learner.cross_fitted(predict, self.training.X, self.folds)

    def _fit(self, used: Flags, columns: Integers, labels: tuple[str, ...] | None) -> OutsideCurves:
        follow_up, groups = self.follow_up, self.training.groups
        used = used & (follow_up.weights > 0)
        X = inputs(self.training.X[used], columns, labels)
        w = None if follow_up.case_weights is None else follow_up.case_weights[used]
        estimators = tuple(self.learner.seeded_clone() for _ in self.codes)
        with restored_warning_filters():
            for code, estimator in zip(self.codes, estimators, strict=True):
                event = follow_up.status[used] == code
                if groups is not None and not packages.is_lifelines(estimator):
                    keep_groups_whole(
                        final_step(estimator), X, event, groups[used], self.learner.seed
                    )
                packages.fit_in_place(estimator, X, self.time[used], event, w)
        return OutsideCurves(estimators, columns, labels, self.grid)


def _column(job: _Job, target: int, correction: MeanCorrection | None) -> Floats:
    risks = job.held_out[:, target]
    return correction.risk(risks) if correction else risks.copy()
