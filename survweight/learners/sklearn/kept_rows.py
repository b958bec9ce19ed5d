"""Whether a fitted estimator has kept training rows, judged by the numbers that it holds."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.contents import contents
from survweight.learners.sklearn.parts import is_estimator, is_pipeline

_MATCHING_SHARE = 0.9  # not all, since a transformer may round differently when it is replayed
_DECLARED_ROWS = {"support_vectors_", "n_samples_fit_"}


def keeps_rows(estimator: Any, X: Any) -> bool:
    """Return whether it holds a table made of the values in X, as given or as transformed.

    Kernel machines and nearest neighbours also declare their rows, which finds them where their
    inputs cannot be replayed, as at the top of a stack.
    """
    held = contents(estimator)
    if any(is_estimator(part) and _DECLARED_ROWS & set(vars(part)) for part in held):
        return True
    tables = [_distinct(part) for part in held if _is_table(part)]
    tables = [values for values in tables if len(values) > 1]
    return bool(tables) and any(
        np.isin(values, seen).mean() >= _MATCHING_SHARE
        for seen in map(_distinct, _inputs_of_parts(estimator, X))
        for values in tables
    )


def _is_table(value: Any) -> bool:
    from scipy.sparse import issparse

    if isinstance(value, pd.DataFrame):
        return all(dtype.kind == "f" for dtype in value.dtypes)
    numbers = (isinstance(value, np.ndarray) or issparse(value)) and value.dtype.kind == "f"
    return numbers and value.ndim == 2 and value.shape[0] > 1


def _distinct(table: Any) -> np.ndarray:
    """Return its different values in single precision, to which some estimators convert."""
    from scipy.sparse import issparse

    with np.errstate(over="ignore"):
        return np.unique(np.asarray(table.tocsr().data if issparse(table) else table, np.float32))


def _inputs_of_parts(estimator: Any, X: Any) -> Iterator[Any]:
    """Yield X, and what it becomes after each step of each pipeline inside."""
    yield X
    for pipeline in filter(is_pipeline, contents(estimator)):
        rows = X if hasattr(pipeline, "feature_names_in_") else np.asarray(X)
        with suppress(Exception):  # it is an unfitted template, or is fed by an earlier step
            for _, step in pipeline.steps:
                if is_estimator(step):
                    yield from _inputs_of_parts(step, rows)
                    rows = step.transform(rows)
