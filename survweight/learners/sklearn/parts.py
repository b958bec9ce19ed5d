"""What is inside a scikit-learn estimator, and how weights reach each part of it."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from survweight.errors import SettingError
from survweight.numerics.arrays import Floats, Integers


def fit_weighted(estimator: Any, X: Any, y: Integers, w: Floats) -> None:
    """Fit in place, with the weights sent to every classifier and scorer inside."""
    import sklearn

    routed = _uses_routing(estimator)
    with sklearn.config_context(enable_metadata_routing=routed):
        if routed:
            _request_weights(estimator)
        keyword = "sample_weight" if routed else _weight_keyword(estimator)
        estimator.fit(X, y, **{keyword: w.copy()})


def _weight_keyword(estimator: Any) -> str:
    if not _is_pipeline(estimator):
        return "sample_weight"
    name, step = estimator.steps[-1]
    return f"{name}__{_weight_keyword(step)}"


def _uses_routing(estimator: Any) -> bool:
    """Return whether to use metadata routing: the only way to weight a pipeline's scores."""
    import sklearn

    try:
        for part in all_parts(estimator):
            getattr(part, "get_metadata_routing", lambda: None)()
    except NotImplementedError:
        return False
    final = final_step(estimator)
    if sklearn.get_config()["enable_metadata_routing"] and final is not estimator:
        return True  # the user may have sent weights to a transformer too
    nested = list(deciders(final))[1:]
    return bool(nested) and (
        not takes_weights(final.fit) or not all(takes_weights(part.fit) for part in nested)
    )


def _request_weights(estimator: Any) -> None:
    """Send weights to classifiers and their scorers, and to transformers only on request."""
    deciding = {id(part) for part in deciders(estimator)}
    for part in all_parts(estimator):
        wanted = id(part) in deciding
        for method in ("fit", "score"):
            setter = getattr(part, f"set_{method}_request", None)
            if setter is None or not takes_weights(getattr(part, method, None)):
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


def require_weights(estimator: Any) -> None:
    """Refuse an estimator of which any part that decides the risk would go unweighted."""

    def refuse(subject: str, remedy: str) -> SettingError:
        return SettingError(f"{subject}, so censoring would bias the risks. {remedy}")

    if class_name(final_step(estimator)) == "FrozenEstimator":
        raise refuse("FrozenEstimator would ignore the weights", "Pass the unfrozen classifier.")
    routed = _uses_routing(estimator)
    calibrated = class_name(final_step(estimator)) == "CalibratedClassifierCV"
    for part in deciders(estimator):
        name = class_name(part)
        passes_on = _is_pipeline(part) or (list(inner_parts(part)) and _takes_keywords(part.fit))
        if not (takes_weights(part.fit) or passes_on):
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
            if callable(scorer) and not takes_weights(getattr(scorer, "_score_func", None)):
                raise refuse(
                    f"The scoring of {name} would ignore the weights",
                    "Name a scorer, or use make_scorer on a metric that takes sample_weight.",
                )
        if getattr(part, "probability", None) is True and "SVC" in name and not calibrated:
            raise refuse(
                f"{name}(probability=True) would ignore the weights in its probabilities",
                f"Use CalibratedClassifierCV({name}()), or ipcw_svm.",
            )
        if routed or _is_pipeline(part):
            continue
        if _is_search(part) and not _weights_scores_unrouted(part):
            raise refuse(
                f"{name} would score {class_name(final_step(part.estimator))} without weights",
                "Search over the bare classifier, with scikit-learn 1.7 or later.",
            )
        if any(_is_pipeline(inner) for inner in deciders(part)):
            raise refuse(
                f"{name} would not pass the weights to the pipeline inside it",
                "Put the pipeline on the outside.",
            )


def _weights_scores_unrouted(search: Any) -> bool:
    return takes_weights(search.estimator.fit) and hasattr(
        search, "_check_scorers_accept_sample_weight"
    )


def all_parts(estimator: Any) -> Iterator[Any]:
    """Yield an estimator and all those inside it, including the candidates of a search."""
    yield estimator
    for child in inner_parts(estimator):
        yield from all_parts(child)


def deciders(estimator: Any) -> Iterator[Any]:
    """Yield the parts that model the outcome, as against those that prepare the predictors."""
    yield estimator
    children = _found_in(estimator.steps[-1]) if _is_pipeline(estimator) else inner_parts(estimator)
    for child in children:
        predicts = hasattr(child, "predict") or hasattr(child, "predict_proba")
        if predicts or _is_pipeline(child) or _is_search(child):
            yield from deciders(child)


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
    return final_step(estimator.steps[-1][1]) if _is_pipeline(estimator) else estimator


def _request(part: Any, method: str) -> Any:
    """Return what the user asked, by set_fit_request or the like, about sample weights."""
    requests = getattr(getattr(part, "_metadata_request", None), method, None)
    return getattr(requests, "requests", {}).get("sample_weight")


def _scoring(part: Any) -> Any:
    """Return the scoring of a part that cross-validates."""
    settings = part.get_params(deep=False)
    return settings.get("scoring") if "cv" in settings else None


def is_estimator(value: Any) -> bool:
    """Return whether this is an instance that follows scikit-learn's conventions."""
    return hasattr(value, "fit") and hasattr(value, "get_params") and not isinstance(value, type)


def _is_pipeline(part: Any) -> bool:
    return hasattr(part, "steps") and hasattr(part, "named_steps")


def _is_search(part: Any) -> bool:
    return hasattr(part, "_run_search")


def takes_weights(function: Any) -> bool:
    """Return whether a function names sample_weight among its parameters."""
    return function is not None and "sample_weight" in inspect.signature(function).parameters


def _takes_keywords(function: Any) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def class_name(value: Any) -> str:
    """Return what a message calls an estimator."""
    return type(value).__name__
