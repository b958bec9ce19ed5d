"""Any scikit-learn classifier as a learner, checked to give unbiased risks.

A classifier can accept weights and still not give risks: pure leaves ignore the weights, and class
weights or priors move every probability. So each row gets a probability p from a fit to the other
folds, and the classifier is taken as it stands only if

    |sum w (y - p)| <= sqrt(sum w^2 (y - mean y)^2),

that is, if its mean is within one standard error of the observed risk. Otherwise the held-out p
are mapped to risks by a rising logistic curve (Platt 1999), which every prediction then follows.
The margin is our own rule: a classifier that honours the weights is far inside it, since it was
fitted to nearly the same outcomes, and a bias inside it is less than the data can show.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from survweight.base.checks import check_integer, check_setting_names
from survweight.base.parallel import restored_warning_filters
from survweight.base.tables import Block, Verbatim
from survweight.base.tags import saved
from survweight.base.terms import Coding
from survweight.errors import FitError, SettingError, listing
from survweight.learners.base import Learner, Model, Trained, TrainingSet
from survweight.learners.recalibration import Recalibration
from survweight.learners.sklearn.kept_rows import keeps_rows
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
)
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.folds import assign_folds
from survweight.numerics.logistic import logit

_FOLDS = 5  # for the check; also scikit-learn's meaning of cv=None
_AWKWARD_IN_NAMES = re.compile(r'[][{}<>,:"\s]+')  # LightGBM or XGBoost refuses each of these


@saved("estimator-correction")
@dataclass(frozen=True, eq=False)
class MeanCorrection:
    """The map from a biased classifier's probabilities to risks.

    Attributes
    ----------
    curve
        From the log odds of a probability to risk.
    margin
        Probabilities are kept this far from 0 and 1, where log odds are infinite.
    predicted, observed
        The mean held-out probability, and the risk that it should have been.
    """

    curve: Recalibration
    margin: float
    predicted: float
    observed: float

    @classmethod
    def if_needed(cls, held_out: Floats, training: TrainingSet) -> "MeanCorrection | None":
        """Return a correction, or None if the held-out mean is right."""
        known = training.w > 0
        p, y, w = held_out[known], training.y[known], training.w[known]
        if abs(w @ (y - p)) <= np.linalg.norm(w * (y - training.mean_risk)):
            return None
        # 0 goes a step below the least other probability, so as not to flatten the curve.
        distance = np.minimum(p, 1 - p)
        margin = float(max(distance[distance > 0].min(initial=0.1) / 2, 1e-12))
        curve = Recalibration.learn(logit(p.clip(margin, 1 - margin)), y, w * w.sum() / (w @ w))
        return cls(curve, margin, float(w @ p / w.sum()), training.mean_risk)

    def risk(self, probability: Floats) -> Floats:
        """Return the risk for each of the classifier's probabilities."""
        return self.curve.risk(logit(probability.clip(self.margin, 1 - self.margin)))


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
            probabilities = self.estimator.predict_proba(_inputs(X, self.columns, self.labels))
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
        blocks: list[Block] = [Verbatim(self.text)]
        if best := getattr(final_step(self.estimator), "best_params_", None):
            blocks.append(f"Chosen: {best}")
        return blocks + self._correction_in_words()

    def method(self) -> str:
        """Return the method in words."""
        estimator = " ".join(self.text.split())
        fitted = f"Risk was the class probability from {estimator}, fitted with sample weights."
        return " ".join([fitted, *self._correction_in_words()])

    def _correction_in_words(self) -> list[str]:
        if self.correction is None:
            return []
        return [
            f"Its cross-validated probabilities averaged {self.correction.predicted:.3g} against "
            f"an observed risk of {self.correction.observed:.3g}, so they were recalibrated."
        ]


@saved("estimator")
@dataclass(frozen=True)
class Estimator(Learner):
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
    coding: ClassVar[Coding] = "contrasts"
    needs_labels: ClassVar[bool] = True
    threads_itself: ClassVar[bool] = True

    estimator: Any
    seed: int = 0

    def __post_init__(self) -> None:
        check_integer("seed", self.seed, 0, 2**32 - 1)
        if isinstance(self.estimator, type):
            raise SettingError(
                f"estimator must be an instance, not a class: write {self.estimator.__name__}()."
            )
        if not is_estimator(self.estimator):
            raise SettingError(
                "estimator must be a model class such as Tree(), or a scikit-learn classifier "
                f"with fit and get_params; got {self.estimator!r}."
            )

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return it with some settings changed. The estimator's own count too."""
        from sklearn.base import clone  # safe from later changes, and free of any earlier fit

        ours = {name: settings[name] for name in ("estimator", "seed") if name in settings}
        theirs = {name: value for name, value in settings.items() if name not in ours}
        check_setting_names(theirs, list(self.estimator.get_params()))
        return replace(self, **{"estimator": clone(self.estimator).set_params(**theirs)} | ours)

    def fit(self, training: TrainingSet) -> Trained:
        """Fit a clone to the rows of known status, and check it on held-out rows."""
        # Checked here, not on creation: a later scikit-learn may be unable to list the parameters
        # of a saved estimator that it can still predict with.
        if not list(inner_parts(final_step(self.estimator))):  # a wrapper may only know once fitted
            _require_probabilities(self.estimator)
        require_weights(self.estimator)
        folds = training.folds(_FOLDS, self.seed)
        with restored_warning_filters():
            model = self._fit_all(training)
            held_out = self._held_out(model, training, folds)
            kept = keeps_rows(model.estimator, _inputs(training.X, model.columns, model.labels))
        correction = MeanCorrection.if_needed(held_out, training)
        return Trained(
            replace(model, correction=correction, keeps_rows=kept),
            partial(np.copy, correction.risk(held_out) if correction else held_out),
            f"{_FOLDS}-fold cross-validated predictions",
            folds=folds,
        )

    def _fit_all(self, training: TrainingSet) -> EstimatorModel:
        terms = [term for term in training.terms if term.kind != "intercept"]
        if not terms:
            raise FitError(f"{class_name(self.estimator)} needs a predictor; the formula has none.")
        columns = np.r_[tuple(term.columns for term in terms)]
        labels = _names_for(self.estimator, [label for term in terms for label in term.labels])
        failures = []
        for names in (labels, None):  # a transformer may index its input as an array
            try:
                estimator = self._fit_clone(training, training.w > 0, columns, names)
            except (MemoryError, SettingError):
                raise
            except Exception as error:
                failures.append(error)
            else:
                _require_probabilities(estimator)
                return EstimatorModel(estimator, columns, names, repr(self._seeded_clone()))
        raise FitError(
            f"{class_name(self.estimator)} could not be fitted to the columns "
            f"{listing(labels)}: {failures[0]}"
        ) from failures[0]

    def _held_out(self, model: EstimatorModel, training: TrainingSet, folds: Integers) -> Floats:
        probability = np.empty(len(folds))
        for fold in np.unique(folds):
            held, others = folds == fold, (folds != fold) & (training.w > 0)
            try:
                part = self._fit_clone(training, others, model.columns, model.labels)
                probability[held] = replace(model, estimator=part).risk(training.X[held])
            except MemoryError:
                raise
            except Exception as error:
                raise FitError(
                    f"The risks of {class_name(self.estimator)} cannot be checked, because it "
                    f"fails when 1 of {_FOLDS} folds is held out: {error}. With so few events or "
                    "clusters, use ipcw_glm; in a search, give cv as a number or a splitter."
                ) from error
        return probability

    def _fit_clone(
        self, training: TrainingSet, used: Flags, columns: Integers, labels: tuple[str, ...] | None
    ) -> Any:
        """Fit to the `used` rows. One whose outcome is a fraction enters once in each class."""
        shares = np.column_stack([1 - training.y, training.y])
        rows, y = np.nonzero((shares > 0) & used[:, None])
        X = _inputs(training.X.take(rows, axis=0), columns, labels)
        estimator = self._seeded_clone()
        if training.groups is not None or len(rows) > used.sum():
            groups = rows if training.groups is None else training.groups[rows]
            _keep_groups_whole(final_step(estimator), X, training.y[rows] > 0.5, groups, self.seed)
        fit_weighted(estimator, X, y, training.w[rows] * shares[rows, y])
        return estimator

    def _seeded_clone(self) -> Any:
        from sklearn import clone

        estimator = clone(self.estimator)
        for part in all_parts(estimator):
            settings = part.get_params(deep=False)
            if settings.get("random_state", self.seed) is None:
                part.set_params(random_state=self.seed)
            splitter = settings.get("cv")
            unseeded = getattr(splitter, "random_state", self.seed) is None
            if unseeded and getattr(splitter, "shuffle", True):
                splitter.random_state = self.seed
        return estimator


def _names_for(estimator: Any, labels: list[str]) -> tuple[str, ...]:
    """Return the labels, or plainer names if they go straight to another package's classifier."""
    from sklearn.compose import ColumnTransformer

    native = all(type(part).__module__.startswith("sklearn.") for part in classifiers(estimator))
    if native or any(isinstance(part, ColumnTransformer) for part in all_parts(estimator)):
        return tuple(labels)
    names = [_AWKWARD_IN_NAMES.sub("_", label.removesuffix("]")) for label in labels]
    if len(set(names)) < len(names):
        names = [f"{name}_{position}" for position, name in enumerate(names)]
    return tuple(names)


def _inputs(X: Floats, columns: Integers, labels: tuple[str, ...] | None) -> Any:
    values = X.take(columns, axis=1)
    return values if labels is None else pd.DataFrame(values, columns=list(labels), copy=False)


def _keep_groups_whole(estimator: Any, X: Any, y: Flags, groups: Integers, seed: int) -> None:
    """Give an estimator that cross-validates itself folds that never divide a group."""
    cv = estimator.get_params(deep=False).get("cv", False)
    if "Group" in class_name(cv):
        estimator.set_params(cv=list(cv.split(X, y, groups)))
    elif cv is None or class_name(cv) in ("int", "KFold", "StratifiedKFold"):
        count = cv if isinstance(cv, Integral) else getattr(cv, "n_splits", _FOLDS)
        folds = assign_folds(y.astype(int), int(count), seed, groups)
        splits = [
            (np.flatnonzero(folds != f), np.flatnonzero(folds == f)) for f in np.unique(folds)
        ]
        estimator.set_params(cv=splits)


def _require_probabilities(estimator: Any) -> None:
    if not gives_risks(estimator):
        raise SettingError(
            f"{class_name(final_step(estimator))} gives no probabilities (it has no "
            "predict_proba), so no risks. Use a classifier that does, or wrap it in "
            "CalibratedClassifierCV."
        )
