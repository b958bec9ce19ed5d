"""Any scikit-learn classifier as a learner, with the weights sure to reach it."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from survweight.base.checks import check_integer, check_setting_names
from survweight.base.tables import Block, Verbatim
from survweight.base.tags import saved
from survweight.base.terms import Coding
from survweight.errors import FitError, SettingError, listing
from survweight.learners.base import Learner, Model, Trained, TrainingSet
from survweight.learners.sklearn.parts import (
    all_parts,
    class_name,
    deciders,
    final_step,
    fit_weighted,
    inner_parts,
    is_estimator,
    require_weights,
    takes_weights,
)
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.folds import assign_folds

_DEFAULT_FOLDS = 5  # scikit-learn's meaning of cv=None


@saved("estimator-model")
@dataclass(frozen=True, eq=False)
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
    """

    estimator: Any
    columns: Integers
    labels: tuple[str, ...] | None
    text: str

    def risk(self, X: Floats) -> Floats:
        """Return the classifier's probability of an event."""
        if not len(X):
            return np.empty(0)
        probabilities = self.estimator.predict_proba(_inputs(X, self.columns, self.labels))
        risk = np.asarray(probabilities, np.float64)[:, 1]
        if not ((risk >= 0) & (risk <= 1 + 1e-6)).all():
            raise FitError(
                f"{class_name(self.estimator)} gave probabilities that are missing or outside "
                "[0, 1]. Look for constant predictors, or choose another classifier."
            )
        return np.minimum(risk, 1.0)

    def describe(self) -> list[Block]:
        """Return the estimator, and what a search chose."""
        best = getattr(final_step(self.estimator), "best_params_", None)
        return [Verbatim(self.text), *([f"Chosen: {best}"] if best else [])]

    def method(self) -> str:
        """Return the method in words."""
        estimator = " ".join(self.text.split())
        return f"Risk was the class probability from {estimator}, fitted with sample weights."


@saved("estimator")
@dataclass(frozen=True)
class Estimator(Learner):
    """A scikit-learn classifier, pipeline or search, fitted to the weighted rows.

    `ipcw_fit` wraps an estimator in this class; use it directly only to set `seed`.

    Parameters
    ----------
    estimator : classifier
        It must take `sample_weight` and have `predict_proba`. It is cloned, never changed, and
        gets the model matrix without its intercept, as a DataFrame if it accepts one.
    seed : int
        Stands in for each `random_state` that is None.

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
        """Fit a clone to the rows of known status."""
        # Checked here, not on creation: a later scikit-learn may be unable to list the parameters
        # of a saved estimator that it can still predict with.
        if not list(inner_parts(final_step(self.estimator))):  # a wrapper may only know once fitted
            _require_probabilities(self.estimator)
        require_weights(self.estimator)
        terms = [term for term in training.terms if term.kind != "intercept"]
        if not terms:
            raise FitError(f"{class_name(self.estimator)} needs a predictor; the formula has none.")
        columns = np.r_[tuple(term.columns for term in terms)]
        labels = tuple(label for term in terms for label in term.labels)
        rows, y, w, groups = _whole_outcomes(training)
        for part in deciders(self.estimator):
            _refuse_if_deaf(part, len(columns), self.seed)

        failures = []
        for names in (labels, None):  # some estimators reject a DataFrame, or brackets in a name
            X = _inputs(training.X.take(rows, axis=0), columns, names)
            try:
                estimator = _fit_clone(self.estimator, X, y, w, groups, self.seed)
            except MemoryError:
                raise
            except Exception as error:
                failures.append(error)
            else:
                _require_probabilities(estimator)
                model = EstimatorModel(estimator, columns, names, repr(estimator))
                return Trained(model, notes=self._notes())
        raise FitError(
            f"{class_name(self.estimator)} could not be fitted to the columns "
            f"{listing(labels)}: {failures[0]}"
        ) from failures[0]

    def _notes(self) -> tuple[str, ...]:
        return tuple(
            f"{class_name(part)} has class_weight={part.class_weight!r}, so its probabilities "
            "are not risks. Remove it, or wrap the classifier in CalibratedClassifierCV."
            for part in [final_step(self.estimator)]
            if getattr(part, "class_weight", None) is not None
        )


def _inputs(X: Floats, columns: Integers, labels: tuple[str, ...] | None) -> Any:
    values = X.take(columns, axis=1)
    return values if labels is None else pd.DataFrame(values, columns=list(labels), copy=False)


def _whole_outcomes(training: TrainingSet) -> tuple[Integers, Integers, Floats, Integers | None]:
    """Return rows, outcomes, weights and groups, with a fractional outcome as two tied rows."""
    shares = np.column_stack([1 - training.y, training.y])
    known = training.w > 0
    rows, y = np.nonzero((shares > 0) & known[:, None])
    groups = None if training.groups is None else training.groups[rows]
    if groups is None and len(rows) > known.sum():
        groups = rows
    return rows, y, training.w[rows] * shares[rows, y], groups


def _fit_clone(
    template: Any, X: Any, y: Integers, w: Floats, groups: Integers | None, seed: int
) -> Any:
    from sklearn import clone

    estimator = clone(template)
    _seed(estimator, seed)
    if groups is not None:
        _keep_groups_whole(final_step(estimator), X, y, groups, seed)
    fit_weighted(estimator, X, y, w)
    return estimator


def _seed(estimator: Any, seed: int) -> None:
    for part in all_parts(estimator):
        if part.get_params(deep=False).get("random_state", seed) is None:
            part.set_params(random_state=seed)
        splitter = getattr(part, "cv", None)
        if getattr(splitter, "random_state", seed) is None and getattr(splitter, "shuffle", True):
            splitter.random_state = seed  # type: ignore[union-attr]


def _keep_groups_whole(estimator: Any, X: Any, y: Integers, groups: Integers, seed: int) -> None:
    """Give an estimator that cross-validates itself folds that never divide a group."""
    cv = estimator.get_params(deep=False).get("cv", False)
    if "Group" in class_name(cv):
        estimator.set_params(cv=list(cv.split(X, y, groups)))
    elif cv is None or class_name(cv) in ("int", "KFold", "StratifiedKFold"):
        count = cv if isinstance(cv, Integral) else getattr(cv, "n_splits", _DEFAULT_FOLDS)
        folds = assign_folds(y, int(count), seed, groups)
        splits = [
            (np.flatnonzero(folds != f), np.flatnonzero(folds == f)) for f in np.unique(folds)
        ]
        estimator.set_params(cv=splits)


def _require_probabilities(estimator: Any) -> None:
    if not hasattr(estimator, "predict_proba"):
        raise SettingError(
            f"{class_name(final_step(estimator))} gives no probabilities (it has no "
            "predict_proba), so no risks. Use a classifier that does, or wrap it in "
            "CalibratedClassifierCV."
        )


def _refuse_if_deaf(part: Any, width: int, seed: int) -> None:
    """Refuse a classifier from outside scikit-learn that accepts weights but does not use them."""
    from sklearn import clone

    if type(part).__module__.startswith("sklearn.") or not takes_weights(part.fit):
        return
    X = np.repeat(np.random.default_rng(0).random((100, width)), 2, axis=0)
    y = np.arange(200) % 2
    risks = []
    for odds in (4.0, 0.25):  # each point has both outcomes, so only the weights set its risk
        probe = clone(part)
        _seed(probe, seed)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                probe.fit(X, y, sample_weight=odds**y)
                risks.append(probe.predict_proba(X))
        except Exception:  # it needs its real inputs, so this shows nothing
            return
    if np.array_equal(*risks):
        raise SettingError(
            f"{class_name(part)} accepts sample_weight but ignores it: opposite weights gave the "
            "same probabilities, so censoring would bias the risks. Choose one that uses it."
        )
