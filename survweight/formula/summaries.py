"""The functions of a formula that take a statistic of the training rows, such as the mean.

Each keeps it in `memory`, so that a new row's value does not depend on the rows that come with it.
Their arguments follow the rules of `functions`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy

from survweight.errors import SettingError
from survweight.formula.values import Factor, learned
from survweight.numerics.arrays import Floats


def scale(x: Floats, center: Any = True, scale: Any = True, *, memory: dict[str, Any]) -> Floats:
    """Centre and scale as R does; either may be TRUE, FALSE or a number."""
    if not memory:
        if np.ndim(x) != 1:
            raise SettingError("it takes one column. Scale before you expand into a basis.")
        present = x[~np.isnan(x)]
        centre = float(present.mean() if center is True else center)
        spread = np.sqrt(((present - centre) ** 2).sum() / max(len(present) - 1, 1))
        memory.update(centre=centre, scale=float(spread if scale is True else scale) or 1.0)
    return (x - memory["centre"]) / memory["scale"]


def center(x: Floats, *, memory: dict[str, Any]) -> Floats:
    """Subtract the mean."""
    return scale(x, True, False, memory=memory)


def standardize(
    x: Floats, center: bool = True, rescale: bool = True, ddof: float = 0, *, memory: dict[str, Any]
) -> Floats:
    """Centre and scale as patsy does."""
    spread = np.nanstd(x, ddof=ddof) if rescale and not memory else False
    return scale(x, center, spread, memory=memory)


def _remembered(
    statistic: Callable[[Floats], Any],
    values: Sequence[Floats],
    na_rm: bool,
    memory: dict[str, Any],
) -> Any:
    """Return a statistic of the training rows, also when predicting."""
    if not memory:
        pooled = np.concatenate([np.ravel(value) for value in values])
        if not na_rm and np.isnan(pooled).any():
            raise SettingError("some values are missing. Write na.rm = TRUE.")
        result = np.asarray(statistic(pooled[~np.isnan(pooled)]), float).tolist()
        memory["value"] = tuple(result) if isinstance(result, list) else result
    return learned(memory["value"])


def summarise(
    statistic: Callable[[Floats], Any], x: Floats, *, na_rm: bool = True, memory: dict[str, Any]
) -> float:
    """Return a statistic of one column."""
    return _remembered(statistic, [x], na_rm, memory)


def summarise_all(
    statistic: Callable[[Floats], Any], *values: Floats, na_rm: bool = True, memory: dict[str, Any]
) -> float:
    """Return one statistic of all the arguments together, as R's min, max and sum do."""
    return _remembered(statistic, values, na_rm, memory)


def summarise_like_r(
    statistic: Callable[[Floats], Any], x: Floats, na_rm: bool = True, *, memory: dict[str, Any]
) -> float:
    """Return a statistic whose second argument in R is na.rm."""
    return _remembered(statistic, [x], na_rm, memory)


def mean(x: Floats, trim: float = 0, na_rm: bool = True, *, memory: dict[str, Any]) -> float:
    """Return the mean, without the share `trim` of the values at each end."""
    if isinstance(trim, bool) or not (isinstance(trim, float | int) and 0 <= trim < 0.5):
        raise SettingError("the second argument is trim, a share from 0 to below 0.5.")
    trimmed = partial(scipy.stats.trim_mean, proportiontocut=trim) if trim else np.mean
    return _remembered(trimmed, [x], na_rm, memory)


def quantile(
    x: Floats, probs: Any = (0, 0.25, 0.5, 0.75, 1), na_rm: bool = True, *, memory: dict[str, Any]
) -> Any:
    """Return quantiles of the training rows."""
    if isinstance(probs, Factor | np.ndarray):
        raise SettingError("probs must be constants, as in c(0.25, 0.75), and not a column.")
    return _remembered(partial(np.quantile, q=probs), [x], na_rm, memory)
