"""Any scikit-learn classifier as a learner, with the weights sure to reach it."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from survweight.checks import check_integer
from survweight.errors import FitError, SettingError, listing
from survweight.learners.base import Trained, TrainingSet
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.folds import assign_folds
from survweight.tables import Block, Verbatim
from survweight.terms import Coding

_DEFAULT_FOLDS = 5  # scikit-learn's meaning of cv=None


@dataclass(frozen=True, eq=False)
class EstimatorModel:
    """A fitted scikit-learn classifier.

    Attributes
    ----------
    estimator
        A fitted clone of the estimator that was given.
    columns
        The columns of the model matrix that it sees: all but the intercept.
    labels
        Their names if it takes a DataFrame, or None if it takes an array.
    """

    estimator: Any
    columns: Integers
    labels: tuple[str, ...] | None

    def risk(self, X: Floats) -> Floats:
        """Return the classifier's probability of an event."""
        if not len(X):
            return np.empty(0)
        probabilities = self.estimator.predict_proba(_inputs(X, self.columns, self.labels))
        risk = np.asarray(probabilities, np.float64)[:, 1]
        if not ((risk >= 0) & (risk <= 1 + 1e-6)).all():
            raise FitError(
                f"{_name(self.estimator)} gave probabilities that are missing or outside [0, 1]. "
                "Look for constant predictors, or choose another classifier."
            )
        return np.minimum(risk, 1.0)

    def describe(self) -> list[Block]:
        """Return the estimator, and what a search chose."""
        best = getattr(_final(self.estimator), "best_params_", None)
        return [Verbatim(repr(self.estimator)), *([f"Chosen: {best}"] if best else [])]

    def method(self) -> str:
        """Return the method in words."""
        estimator = " ".join(repr(self.estimator).split())
        return f"Risk was the class probability from {estimator}, fitted with sample weights."


@dataclass(frozen=True)
class Estimator:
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
    special_terms: ClassVar[frozenset[str]] = frozenset()
    memorises: ClassVar[bool] = True  # it cannot be known, and this is the safe answer

    estimator: Any
    seed: int = 0

    def __post_init__(self) -> None:
        check_integer("seed", self.seed, 0, 2**32 - 1)
        if isinstance(self.estimator, type):
            raise SettingError(
                f"estimator must be an instance, not a class: write {self.estimator.__name__}()."
            )
        if not _is_estimator(self.estimator):
            raise SettingError(
                "estimator must be a model class such as Tree(), or a scikit-learn classifier "
                f"with fit and get_params; got {self.estimator!r}."
            )
        if not any(_is_search(part) for part in _deciders(self.estimator)):
            _require_probabilities(self.estimator)  # a search may swap the classifier
        _require_weights(self.estimator)

    def fit(self, training: TrainingSet) -> Trained:
        """Fit a clone to the rows of known status."""
        terms = [term for term in training.terms if term.kind != "intercept"]
        if not terms:
            raise FitError(f"{_name(self.estimator)} needs a predictor; the formula has none.")
        columns = np.r_[tuple(term.columns for term in terms)]
        labels = tuple(label for term in terms for label in term.labels)
        rows, y, w, groups = _whole_outcomes(training)
        for part in _deciders(self.estimator):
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
                return Trained(EstimatorModel(estimator, columns, names), notes=self._notes())
        raise FitError(
            f"{_name(self.estimator)} could not be fitted to the columns "
            f"{listing(labels)}: {failures[0]}"
        ) from failures[0]

    def _notes(self) -> tuple[str, ...]:
        return tuple(
            f"{_name(part)} has class_weight={part.class_weight!r}, so its probabilities are not "
            "risks. Remove it, or wrap the classifier in CalibratedClassifierCV."
            for part in [_final(self.estimator)]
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
    if training.groups is not None:
        groups = training.groups[rows]
    else:
        groups = rows if len(rows) > known.sum() else None
    return rows, y, training.w[rows] * shares[rows, y], groups


def _fit_clone(
    template: Any, X: Any, y: Integers, w: Floats, groups: Integers | None, seed: int
) -> Any:
    import sklearn

    estimator = sklearn.clone(template)
    _seed(estimator, seed)
    if groups is not None:
        _keep_groups_whole(_final(estimator), X, y, groups, seed)
    routed = _uses_routing(estimator)
    with sklearn.config_context(enable_metadata_routing=routed):
        if routed:
            _request_weights(estimator)
        keyword = "sample_weight" if routed else _weight_keyword(estimator)
        estimator.fit(X, y, **{keyword: w.copy()})
    return estimator


def _seed(estimator: Any, seed: int) -> None:
    for part in _parts(estimator):
        if part.get_params(deep=False).get("random_state", seed) is None:
            part.set_params(random_state=seed)
        splitter = getattr(part, "cv", None)
        if getattr(splitter, "random_state", seed) is None and getattr(splitter, "shuffle", True):
            splitter.random_state = seed  # type: ignore[union-attr]


def _keep_groups_whole(estimator: Any, X: Any, y: Integers, groups: Integers, seed: int) -> None:
    """Give an estimator that cross-validates itself folds that never divide a group."""
    cv = estimator.get_params(deep=False).get("cv", False)
    if "Group" in _name(cv):
        estimator.set_params(cv=list(cv.split(X, y, groups)))
    elif cv is None or _name(cv) in ("int", "KFold", "StratifiedKFold"):
        count = cv if isinstance(cv, Integral) else getattr(cv, "n_splits", _DEFAULT_FOLDS)
        folds = assign_folds(y, int(count), seed, groups)
        splits = [
            (np.flatnonzero(folds != f), np.flatnonzero(folds == f)) for f in np.unique(folds)
        ]
        estimator.set_params(cv=splits)


def _weight_keyword(estimator: Any) -> str:
    if not _is_pipeline(estimator):
        return "sample_weight"
    name, step = estimator.steps[-1]
    return f"{name}__{_weight_keyword(step)}"


def _uses_routing(estimator: Any) -> bool:
    """Return whether to use metadata routing: the only way to weight a pipeline's scores."""
    import sklearn

    try:
        for part in _parts(estimator):
            getattr(part, "get_metadata_routing", lambda: None)()
    except NotImplementedError:
        return False
    final = _final(estimator)
    if sklearn.get_config()["enable_metadata_routing"] and final is not estimator:
        return True  # the user may have sent weights to a transformer too
    nested = list(_deciders(final))[1:]
    return bool(nested) and (
        not _takes_weights(final.fit) or not all(_takes_weights(part.fit) for part in nested)
    )


def _request_weights(estimator: Any) -> None:
    """Send weights to classifiers and their scorers, and to transformers only on request."""
    deciders = {id(part) for part in _deciders(estimator)}
    for part in _parts(estimator):
        wanted = id(part) in deciders
        for method in ("fit", "score"):
            setter = getattr(part, f"set_{method}_request", None)
            if setter is None or not _takes_weights(getattr(part, method, None)):
                continue
            if wanted or not _request(part, method):
                setter(sample_weight=wanted)
        if _scoring(part) is not None:
            part.set_params(scoring=_routed_scoring(_scoring(part), wanted))


def _routed_scoring(scoring: Any, wanted: bool) -> Any:
    from sklearn.metrics import get_scorer

    if isinstance(scoring, list | tuple | set):
        scoring = {name: name for name in scoring}
    if isinstance(scoring, Mapping):
        return {name: _routed_scoring(one, wanted) for name, one in scoring.items()}
    scorer = get_scorer(scoring)
    if hasattr(scorer, "set_score_request"):
        scorer.set_score_request(sample_weight=wanted)
    return scorer


def _require_probabilities(estimator: Any) -> None:
    if not hasattr(estimator, "predict_proba"):
        raise SettingError(
            f"{_name(_final(estimator))} gives no probabilities (it has no predict_proba), so no "
            "risks. Use a classifier that does, or wrap it in CalibratedClassifierCV."
        )


def _require_weights(estimator: Any) -> None:
    """Refuse an estimator of which any part that decides the risk would go unweighted."""

    def refuse(subject: str, remedy: str) -> SettingError:
        return SettingError(f"{subject}, so censoring would bias the risks. {remedy}")

    if _name(_final(estimator)) == "FrozenEstimator":
        raise refuse("FrozenEstimator would ignore the weights", "Pass the unfrozen classifier.")
    for part in _deciders(estimator):
        name = _name(part)
        passes_on = _is_pipeline(part) or (list(_children(part)) and _takes_keywords(part.fit))
        if not (_takes_weights(part.fit) or passes_on):
            ours = " For nearest neighbours, use ipcw_knn." * ("Neighbors" in name)
            raise refuse(
                f"{name} cannot take weights (its fit has no sample_weight)",
                f"Choose a classifier that can.{ours}",
            )
        if _request(part, "fit") is False:
            raise refuse(
                f"{name} would ignore the weights", "Remove set_fit_request(sample_weight=False)."
            )
        scoring = _scoring(part)
        for scorer in scoring.values() if isinstance(scoring, Mapping) else [scoring]:
            if callable(scorer) and not _takes_weights(getattr(scorer, "_score_func", None)):
                raise refuse(
                    f"The scoring of {name} would ignore the weights",
                    "Name a scorer, or use make_scorer on a metric that takes sample_weight.",
                )
        if _is_search(part) and not (_uses_routing(estimator) or _weights_scores_unrouted(part)):
            raise refuse(
                f"{name} would score {_name(_final(part.estimator))} without weights",
                "Search over the bare classifier, with scikit-learn 1.7 or later.",
            )


def _weights_scores_unrouted(search: Any) -> bool:
    return _takes_weights(search.estimator.fit) and hasattr(
        search, "_check_scorers_accept_sample_weight"
    )


def _refuse_if_deaf(part: Any, width: int, seed: int) -> None:
    """Refuse a classifier from outside scikit-learn that accepts weights but does not use them."""
    from sklearn import clone

    if type(part).__module__.startswith("sklearn.") or not _takes_weights(part.fit):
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
            f"{_name(part)} accepts sample_weight but ignores it: opposite weights gave the same "
            "probabilities, so censoring would bias the risks. Choose a classifier that uses it."
        )


def _parts(estimator: Any) -> Iterator[Any]:
    """Yield an estimator and all those inside it, including the candidates of a search."""
    yield estimator
    for child in _children(estimator):
        yield from _parts(child)


def _deciders(estimator: Any) -> Iterator[Any]:
    """Yield the parts that model the outcome, as against those that prepare the predictors."""
    yield estimator
    children = _found_in(estimator.steps[-1]) if _is_pipeline(estimator) else _children(estimator)
    for child in children:
        if hasattr(child, "predict") or _is_pipeline(child) or _is_search(child):
            yield from _deciders(child)


def _children(estimator: Any) -> Iterator[Any]:
    return _found_in(estimator.get_params(deep=False))


def _found_in(value: Any) -> Iterator[Any]:
    if _is_estimator(value):
        if _name(value) != "FrozenEstimator":  # a clone shares it, and it is not fitted again
            yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _found_in(item)


def _final(estimator: Any) -> Any:
    return _final(estimator.steps[-1][1]) if _is_pipeline(estimator) else estimator


def _request(part: Any, method: str) -> Any:
    """Return what the user asked, by set_fit_request or the like, about sample weights."""
    requests = getattr(getattr(part, "_metadata_request", None), method, None)
    return getattr(requests, "requests", {}).get("sample_weight")


def _scoring(part: Any) -> Any:
    """Return the scoring of a part that cross-validates."""
    settings = part.get_params(deep=False)
    return settings.get("scoring") if "cv" in settings else None


def _is_estimator(value: Any) -> bool:
    return hasattr(value, "fit") and hasattr(value, "get_params") and not isinstance(value, type)


def _is_pipeline(part: Any) -> bool:
    return hasattr(part, "steps") and hasattr(part, "named_steps")


def _is_search(part: Any) -> bool:
    return hasattr(part, "_run_search")


def _takes_weights(function: Any) -> bool:
    return function is not None and "sample_weight" in inspect.signature(function).parameters


def _takes_keywords(function: Any) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def _name(value: Any) -> str:
    return type(value).__name__
