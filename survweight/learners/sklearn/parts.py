"""What is inside a scikit-learn estimator, and how weights are sent to each part of it.

Whether the parts then use the weights is not decided here, but from their held-out risks.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from survweight.errors import SettingError
from survweight.numerics.arrays import Floats, Integers

_WEIGHT = "sample_weight"


def fit_weighted(estimator: Any, X: Any, y: Integers, w: Floats) -> None:
    """Fit in place, with the weights sent to every classifier and scorer inside."""
    import sklearn

    routed = _uses_routing(estimator)
    with sklearn.config_context(enable_metadata_routing=routed):
        if routed:
            _request_weights(estimator)
        estimator.fit(X, y, **{_WEIGHT if routed else weight_keyword(estimator): w.copy()})


def weight_keyword(estimator: Any) -> str:
    """Return the argument of `fit` that takes weights to the last step of a pipeline."""
    if not is_pipeline(estimator):
        return _WEIGHT
    name, step = estimator.steps[-1]
    return f"{name}__{weight_keyword(step)}"


def _uses_routing(estimator: Any) -> bool:
    """Return whether to use metadata routing: the only way to weight a pipeline's scores."""
    import sklearn
    from sklearn.utils.metadata_routing import get_routing_for_object

    try:
        for part in all_parts(estimator):
            get_routing_for_object(part)
    except NotImplementedError:  # AdaBoost
        return False
    final = final_step(estimator)
    if sklearn.get_config()["enable_metadata_routing"] and final is not estimator:
        return True  # the user may have sent weights to a transformer too
    return not all(takes_weights(part.fit) for part in classifiers(final))


def _request_weights(estimator: Any) -> None:
    """Send weights to classifiers and their scorers, and to transformers only on request."""
    deciding = {id(part) for part in classifiers(estimator)}
    for part in all_parts(estimator):
        wanted = id(part) in deciding
        for method in ("fit", "score"):
            setter = getattr(part, f"set_{method}_request", None)
            if setter is None or not takes_weights(getattr(part, method, None)):
                continue
            if wanted or not part.get_metadata_routing().consumes(method, [_WEIGHT]):
                setter(sample_weight=wanted)
        settings = part.get_params(deep=False)
        if "cv" in settings and settings.get("scoring") is not None:
            part.set_params(scoring=_routed_scoring(part, settings["scoring"], wanted))


def _routed_scoring(part: Any, scoring: Any, wanted: bool) -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import get_scorer

    if isinstance(scoring, list | tuple | set):
        scoring = {name: name for name in scoring}
    if isinstance(scoring, Mapping):
        return {name: _routed_scoring(part, one, wanted) for name, one in scoring.items()}
    scorer = get_scorer(scoring)
    X, y = [[0.0], [1.0]], [0, 1]
    try:
        scorer.set_score_request(sample_weight=wanted)
        if wanted:  # in a search, a scorer that fails only gives every candidate a score of NaN
            scorer(LogisticRegression().fit(X, y), X, y, sample_weight=[1.0, 1.0])
    except (AttributeError, TypeError) as error:
        if wanted:
            raise SettingError(
                f"The scoring of {class_name(part)} cannot take weights, so censoring would bias "
                "its choice. Name a scorer, or use make_scorer on a metric with sample_weight."
            ) from error
    return scorer


def require_weights(estimator: Any) -> None:
    """Refuse an estimator that holds a classifier to which weights cannot be sent."""
    if class_name(final_step(estimator)) == "FrozenEstimator":
        raise SettingError(
            "FrozenEstimator cannot be fitted, so no rows can be held out from it. Pass the "
            "unfrozen classifier, or judge its risks with assess."
        )
    for part in classifiers(estimator):
        if not (takes_weights(part.fit) or list(inner_parts(part))):
            raise SettingError(
                f"{class_name(part)} cannot take weights (its fit has no sample_weight), so "
                "censoring would bias the risks. Choose a classifier that can; for nearest "
                "neighbours, use ipcw_knn."
            )


def all_parts(estimator: Any) -> Iterator[Any]:
    """Yield an estimator and all those inside it, including the candidates of a search."""
    yield estimator
    for child in inner_parts(estimator):
        yield from all_parts(child)


def classifiers(estimator: Any) -> Iterator[Any]:
    """Yield the parts that model the outcome, as against those that prepare the predictors."""
    yield estimator
    children = _found_in(estimator.steps[-1]) if is_pipeline(estimator) else inner_parts(estimator)
    for child in children:
        if any(hasattr(part, "predict") or gives_risks(part) for part in all_parts(child)):
            yield from classifiers(child)


def inner_parts(estimator: Any) -> Iterator[Any]:
    """Yield the estimators among this one's own settings."""
    return _found_in(estimator.get_params(deep=False))


def _found_in(value: Any) -> Iterator[Any]:
    if is_estimator(value):
        if class_name(value) != "FrozenEstimator":  # a clone shares it, and it is not fitted again
            yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _found_in(item)


def final_step(estimator: Any) -> Any:
    """Return the last step of a pipeline, however nested, or else the estimator."""
    return final_step(estimator.steps[-1][1]) if is_pipeline(estimator) else estimator


def is_estimator(value: Any) -> bool:
    """Return whether this is an instance that follows scikit-learn's conventions."""
    return hasattr(value, "fit") and hasattr(value, "get_params") and not isinstance(value, type)


def gives_risks(estimator: Any) -> bool:
    """Return whether it has predict_proba, which is how scikit-learn declares probabilities."""
    return hasattr(estimator, "predict_proba")


def scores_by_accuracy(part: Any) -> bool:
    """Return whether it cross-validates itself, and has been left to score by accuracy."""
    from sklearn.base import ClassifierMixin

    settings = part.get_params(deep=False)
    if "cv" not in settings or settings.get("scoring", "") not in (None, "warn"):
        return False
    inner = settings.get("estimator")  # with a score of its own, that is what a search would use
    return inner is None or getattr(type(final_step(inner)), "score", None) is ClassifierMixin.score


def is_pipeline(part: Any) -> bool:
    """Return whether it is a `Pipeline`."""
    from sklearn.pipeline import Pipeline

    return isinstance(part, Pipeline)


def takes_weights(function: Any) -> bool:
    """Return whether it has an argument `sample_weight`."""
    return function is not None and _WEIGHT in inspect.signature(function).parameters


def class_name(value: Any) -> str:
    """Return what a message calls an estimator."""
    return type(value).__name__
