"""Any scikit-learn classifier as a learner, checked to give unbiased risks (see `correction`)."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from survweight.base.parallel import restored_warning_filters
from survweight.base.tables import Block
from survweight.base.tags import saved
from survweight.errors import FitError, SettingError
from survweight.learners.base import Model, Trained, TrainingSet
from survweight.learners.sklearn.correction import MeanCorrection, in_words
from survweight.learners.sklearn.kept_rows import keeps_rows
from survweight.learners.sklearn.outside import (
    BASIS,
    FOLDS,
    OutsideLearner,
    described,
    inputs,
    keep_groups_whole,
    plain_names,
)
from survweight.learners.sklearn.parts import (
    all_parts,
    class_name,
    classifiers,
    final_step,
    fit_weighted,
    gives_risks,
    inner_parts,
    is_estimator,
    require_weights,
    scores_by_accuracy,
)
from survweight.numerics.arrays import Flags, Floats, Integers

_AWKWARD_IN_NAMES = re.compile(r'[][{}<>,:"\s]+')  # LightGBM or XGBoost refuses each of these


@saved("estimator-model")
@dataclass(frozen=True, eq=False, repr=False)
class EstimatorModel(Model):
    """A fitted scikit-learn classifier.

    Attributes
    ----------
    estimator
        A fitted clone of the estimator that was given.
    columns
        The columns of the model matrix that it sees: all but the intercept.
    labels
        Their names if it takes a DataFrame, or None if it takes an array.
    text
        How it printed when fitted. A later scikit-learn may be unable to print it.
    correction
        How its probabilities are recalibrated, or None if they are risks as they stand.
    keeps_rows
        Whether training rows were found inside it.
    """

    estimator: Any
    columns: Integers
    labels: tuple[str, ...] | None
    text: str
    correction: MeanCorrection | None = None
    keeps_rows: bool = False

    @property
    def holds_patient_data(self) -> bool:
        """Whether training rows were found inside the estimator."""
        return self.keeps_rows

    def risk(self, X: Floats) -> Floats:
        """Return the classifier's probability of an event, recalibrated if it was biased."""
        if not len(X):
            return np.empty(0)
        with restored_warning_filters():
            probabilities = self.estimator.predict_proba(inputs(X, self.columns, self.labels))
        risk = np.asarray(probabilities, np.float64)[:, 1]
        if not ((risk >= 0) & (risk <= 1 + 1e-6)).all():
            raise FitError(
                f"{class_name(self.estimator)} gave probabilities that are missing or outside "
                "[0, 1]. Look for constant predictors, or choose another classifier."
            )
        risk = np.minimum(risk, 1.0)
        return self.correction.risk(risk) if self.correction else risk

    def describe(self) -> list[Block]:
        """Return the estimator, what a search chose, and any recalibration."""
        return [*described(self.estimator, self.text), *in_words(self.correction)]

    def method(self) -> str:
        """Return the method in words."""
        estimator = " ".join(self.text.split())
        fitted = f"Risk was the class probability from {estimator}, fitted with sample weights."
        return " ".join([fitted, *in_words(self.correction)])


@saved("estimator")
@dataclass(frozen=True)
class Estimator(OutsideLearner):
    """A scikit-learn classifier, pipeline or search, fitted to the weighted rows.

    It is also fitted to five folds. Their held-out probabilities give the training summary, and
    recalibrate the classifier if their mean is not the observed risk.

    `ipcw_fit` wraps an estimator in this class; use it directly only to set `seed`.

    Parameters
    ----------
    estimator : classifier
        It must take `sample_weight` and have `predict_proba`. It is cloned, never changed, and
        gets the model matrix without its intercept, as a DataFrame if it accepts one.
    seed : int
        Fixes the folds, and stands in for each `random_state` that is None.

    Examples
    --------
    >>> import survweight as sw
    >>> from sklearn.naive_bayes import GaussianNB
    >>> cohort = sw.datasets.simulate_cohort(2_000, seed=1)
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sbp", cohort, GaussianNB(), tau=5)
    >>> fit.model.estimator.feature_names_in_.tolist()
    ['age', 'sbp']
    """

    title: ClassVar[str] = "scikit-learn classifier"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_estimator(self.estimator):
            raise SettingError(
                "estimator must be a model class such as Tree(), or a scikit-learn classifier "
                f"with fit and get_params; got {self.estimator!r}."
            )

    def fit(self, training: TrainingSet) -> Trained:
        """Fit a clone to the rows of known status, and check it on held-out rows."""
        # Checked here, not on creation: a later scikit-learn may be unable to list the parameters
        # of a saved estimator that it can still predict with.
        if not list(inner_parts(final_step(self.estimator))):  # a wrapper may only know once fitted
            _require_probabilities(self.estimator)
        require_weights(self.estimator)
        folds = training.folds(FOLDS, self.seed)
        with restored_warning_filters():
            model = self._fit_all(training)
            held_out = self._held_out(model, training, folds)
            kept = keeps_rows(model.estimator, inputs(training.X, model.columns, model.labels))
        correction = MeanCorrection.if_needed(held_out, training)
        return Trained(
            replace(model, correction=correction, keeps_rows=kept),
            partial(np.copy, correction.risk(held_out) if correction else held_out),
            BASIS,
            folds=folds,
        )

    def _fit_all(self, training: TrainingSet) -> EstimatorModel:
        columns, labels = self.predictors(training)
        fit = partial(self._fit_clone, training, training.w > 0, columns)
        estimator, names = self.by_name_or_position(fit, _names_for(self.estimator, labels))
        _require_probabilities(estimator)
        return EstimatorModel(estimator, columns, names, repr(self.seeded_clone()))

    def _held_out(self, model: EstimatorModel, training: TrainingSet, folds: Integers) -> Floats:
        def predict(others: Flags, X: Floats) -> Floats:
            part = self._fit_clone(training, others & (training.w > 0), model.columns, model.labels)
            return replace(model, estimator=part).risk(X)

        return self.cross_fitted(predict, training.X, folds)

    def seeded_clone(self) -> Any:
        """Return a clone in which a search with no `scoring` uses the Brier score.

        scikit-learn's default is accuracy, which cannot tell risk models apart.
        """
        estimator = super().seeded_clone()
        for part in classifiers(estimator):
            if gives_risks(part) and scores_by_accuracy(part):
                part.set_params(scoring="neg_brier_score")
        return estimator

    def _fit_clone(
        self, training: TrainingSet, used: Flags, columns: Integers, labels: tuple[str, ...] | None
    ) -> Any:
        """Fit to the `used` rows. One whose outcome is a fraction enters once in each class."""
        shares = np.column_stack([1 - training.y, training.y])
        rows, y = np.nonzero((shares > 0) & used[:, None])
        X = inputs(training.X.take(rows, axis=0), columns, labels)
        estimator = self.seeded_clone()
        if training.groups is not None or len(rows) > used.sum():
            groups = rows if training.groups is None else training.groups[rows]
            keep_groups_whole(final_step(estimator), X, training.y[rows] > 0.5, groups, self.seed)
        fit_weighted(estimator, X, y, training.w[rows] * shares[rows, y])
        return estimator


def _names_for(estimator: Any, labels: list[str]) -> tuple[str, ...]:
    """Return the labels, or plainer names if they go straight to another package's classifier."""
    from sklearn.compose import ColumnTransformer

    native = all(type(part).__module__.startswith("sklearn.") for part in classifiers(estimator))
    if native or any(isinstance(part, ColumnTransformer) for part in all_parts(estimator)):
        return tuple(labels)
    return plain_names(labels, _AWKWARD_IN_NAMES)


def _require_probabilities(estimator: Any) -> None:
    if not gives_risks(estimator):
        raise SettingError(
            f"{class_name(final_step(estimator))} gives no probabilities (it has no "
            "predict_proba), so no risks. Use a classifier that does, or wrap it in "
            "CalibratedClassifierCV."
        )
