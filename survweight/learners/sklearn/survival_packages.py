"""How to fit scikit-survival's and lifelines' estimators, and read their survival curves."""

import inspect
import re
from typing import Any

import numpy as np

from survweight.base.parallel import row_blocks
from survweight.errors import SettingError
from survweight.learners.sklearn.outside import plain_names
from survweight.learners.sklearn.parts import (
    class_name,
    final_step,
    is_pipeline,
    takes_weights,
    weight_keyword,
)
from survweight.numerics.arrays import Flags, Floats

_BLOCK_CELLS = 1 << 22  # of survival curves, held at once
_NOT_IN_A_NAME = re.compile(r"\W+")  # lifelines reads its columns' names as a formula
_TIME, _EVENT, _WEIGHT = "(time)", "(event)", "(weight)"


def is_lifelines(estimator: Any) -> bool:
    """Return whether its class is, or comes from, one of lifelines'."""
    return any(cls.__module__.startswith("lifelines.") for cls in type(estimator).__mro__)


def names_for(estimator: Any, labels: list[str]) -> tuple[str, ...]:
    """Return the names under which it gets the columns."""
    return plain_names(labels, _NOT_IN_A_NAME) if is_lifelines(estimator) else tuple(labels)


def require_curves(estimator: Any) -> None:
    """Refuse an estimator that gives no survival curve for a row of predictors."""
    if is_lifelines(estimator):
        if "duration_col" not in inspect.signature(estimator.fit).parameters:
            raise SettingError(
                f"{class_name(estimator)} is not a regression on one row a subject. Use a fitter "
                "such as CoxPHFitter or WeibullAFTFitter."
            )
        return
    inner = final_step(estimator)
    while _is_wrapper(inner):
        inner = final_step(inner.estimator)
    if not hasattr(inner, "predict_survival_function"):
        raise SettingError(
            f"{class_name(inner)} has no predict_survival_function, so it gives no risks. Use a "
            "survival estimator that has; a classifier goes to ipcw_fit, and a score to assess."
        )


def require_weights(estimator: Any) -> None:
    """Refuse an estimator that cannot be given sampling weights."""
    if is_lifelines(estimator):
        if "weights_col" in inspect.signature(estimator.fit).parameters:
            return
    elif takes_weights(final_step(estimator).fit):
        return
    raise SettingError(
        f"{class_name(final_step(estimator))} cannot take weights=. Use cox, or an estimator whose "
        "fit has sample_weight, outside any search."
    )


def fit_in_place(estimator: Any, X: Any, time: Floats, event: Flags, w: Floats | None) -> None:
    """Fit it to right-censored follow-up."""
    if is_lifelines(estimator):
        table = X.assign(**{_TIME: time, _EVENT: event}, **({} if w is None else {_WEIGHT: w}))
        options: dict[str, Any] = {} if w is None else {"weights_col": _WEIGHT}
        if w is not None and "robust" in inspect.signature(estimator.fit).parameters:
            options["robust"] = True  # its own standard errors are wrong otherwise
        estimator.fit(table, duration_col=_TIME, event_col=_EVENT, **options)
        return
    import sklearn

    y = np.empty(len(time), [("event", bool), ("time", float)])
    y["event"], y["time"] = event, time
    with sklearn.config_context(enable_metadata_routing=False):
        estimator.fit(X, y, **({} if w is None else {weight_keyword(estimator): w.copy()}))


def survival_at(estimator: Any, X: Any, times: Floats) -> Floats:
    """Return a fitted estimator's survival curves, by row and time."""
    if is_lifelines(estimator):
        curves = estimator.predict_survival_function(X, times=times)[X.index]  # strata reorder it
        return _stepped(curves.to_numpy(float).T, curves.index.to_numpy(float), times)
    if is_pipeline(estimator):
        X = estimator[:-1].transform(X) if len(estimator) > 1 else X
        return survival_at(estimator[-1], X, times)
    if _is_wrapper(estimator):
        fitted = estimator.best_estimator_ if "cv" in vars(estimator) else estimator.estimator_
        return survival_at(fitted, X, times)
    steps = estimator.unique_times_
    blocks = row_blocks(X.shape[0], max(_BLOCK_CELLS // len(steps), 1))
    parts = (estimator.predict_survival_function(X[rows], return_array=True) for rows in blocks)
    return np.vstack([_stepped(part, steps, times) for part in parts])


def _is_wrapper(estimator: Any) -> bool:
    """Return whether it is a search, or one of scikit-survival's ways to change a `score`."""
    is_search = "cv" in vars(estimator) and "estimator" in vars(estimator)
    return is_search or type(estimator).__module__ == "sksurv.metrics"


def _stepped(curves: Floats, steps: Floats, times: Floats) -> Floats:
    """Read step functions that start at 1."""
    last = np.searchsorted(steps, times, "right") - 1
    return np.where(last >= 0, curves[:, last], 1.0)
