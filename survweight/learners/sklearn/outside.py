"""What the adapters for other packages' classifiers and survival estimators share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from survweight.base.checks import check_integer, check_setting_names
from survweight.base.tables import Block, Verbatim
from survweight.base.terms import Coding
from survweight.errors import FitError, SettingError, listing
from survweight.learners.base import Learner, TrainingSet
from survweight.learners.sklearn.parts import all_parts, class_name, final_step
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.folds import assign_folds

FOLDS = 5  # for held-out risks; also scikit-learn's meaning of cv=None
BASIS = f"{FOLDS}-fold cross-validated predictions"

_RANDOM_SPLITS = {"int"} | {
    name
    for kind in ("", "Stratified")
    for name in (f"{kind}KFold", f"Repeated{kind}KFold", f"{kind}ShuffleSplit")
}


@dataclass(frozen=True)
class OutsideLearner(Learner):
    """Another package's `estimator`, of which only clones are fitted."""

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

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return it with some settings changed. The estimator's own count too."""
        from sklearn.base import clone  # safe from later changes, and free of any earlier fit

        ours = {name: settings[name] for name in ("estimator", "seed") if name in settings}
        theirs = {name: value for name, value in settings.items() if name not in ours}
        check_setting_names(theirs, list(self.estimator.get_params()))
        return replace(self, **{"estimator": clone(self.estimator).set_params(**theirs)} | ours)

    def seeded_clone(self) -> Any:
        """Return a clone in which `seed` stands in for each `random_state` that is None."""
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

    def predictors(self, training: TrainingSet) -> tuple[Integers, list[str]]:
        """Return the columns that the estimator sees, and their labels."""
        terms = [term for term in training.terms if term.kind != "intercept"]
        if not terms:
            raise FitError(f"{class_name(self.estimator)} needs a predictor; the formula has none.")
        columns = np.r_[tuple(term.columns for term in terms)]
        return columns, [label for term in terms for label in term.labels]

    def by_name_or_position(
        self, fit: Callable[[tuple[str, ...] | None], Any], labels: tuple[str, ...]
    ) -> tuple[Any, tuple[str, ...] | None]:
        """Return what `fit` gives with `labels` or, if that fails, with None; and which it was."""
        failures = []
        for names in (labels, None):  # a transformer may index its input as an array
            try:
                return fit(names), names
            except (MemoryError, SettingError):
                raise
            except Exception as error:
                failures.append(error)
        raise FitError(
            f"{class_name(self.estimator)} could not be fitted to the columns "
            f"{listing(labels)}: {failures[0]}"
        ) from failures[0]

    def cross_fitted(
        self, predict: Callable[[Flags, Floats], Floats], X: Floats, folds: Integers
    ) -> Floats:
        """Return each row's held-out risks. ``predict(used, X)`` fits to the `used` rows."""
        try:
            parts = [predict(folds != fold, X[folds == fold]) for fold in np.unique(folds)]
        except MemoryError:
            raise
        except Exception as error:
            raise FitError(
                f"The risks of {class_name(self.estimator)} cannot be checked, because it "
                f"fails when 1 of {FOLDS} folds is held out: {error}. With so few events or "
                "clusters, use ipcw_glm; in a search, give cv as a number or a splitter."
            ) from error
        return np.concatenate(parts)[np.argsort(np.argsort(folds, kind="stable"))]


def described(estimator: Any, text: str) -> list[Block]:
    """Return how an estimator printed, and what a search chose."""
    best = getattr(final_step(estimator), "best_params_", None)
    return [Verbatim(text), f"Chosen: {best}"] if best else [Verbatim(text)]


def plain_names(labels: list[str], awkward: re.Pattern[str]) -> tuple[str, ...]:
    """Return distinct names in which an underscore replaces whatever is `awkward`."""
    names = [awkward.sub("_", label.removesuffix("]")) for label in labels]
    if len(set(names)) < len(names):
        names = [f"{name}_{position}" for position, name in enumerate(names)]
    return tuple(names)


def inputs(X: Floats, columns: Integers, labels: tuple[str, ...] | None) -> Any:
    """Return some columns of a model matrix: as a DataFrame, if they have `labels`."""
    values = X.take(columns, axis=1)
    return values if labels is None else pd.DataFrame(values, columns=list(labels), copy=False)


def keep_groups_whole(estimator: Any, X: Any, y: Flags, groups: Integers, seed: int) -> None:
    """Give an estimator that cross-validates itself folds that never divide a group."""
    cv = estimator.get_params(deep=False).get("cv", False)
    if "Group" in class_name(cv):
        estimator.set_params(cv=list(cv.split(X, y, groups)))
    elif cv is None or class_name(cv) in _RANDOM_SPLITS:
        count = FOLDS if cv is None else cv if isinstance(cv, Integral) else cv.get_n_splits()
        folds = assign_folds(y.astype(int), max(int(count), 2), seed, groups)
        splits = [
            (np.flatnonzero(folds != f), np.flatnonzero(folds == f)) for f in np.unique(folds)
        ]
        estimator.set_params(cv=splits)
