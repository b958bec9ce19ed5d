"""One pandas column of any type, read into numbers or a factor."""

import datetime
from dataclasses import replace
from numbers import Real
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from pandas.api import types
from pandas.io.stata import StataMissingValue

from survweight.errors import DataError, warn
from survweight.formula.screening import FEW_LEVELS
from survweight.formula.values import (
    LOGICAL,
    NUMBER,
    Column,
    Factor,
    as_numbers,
    labelled,
    logical,
)
from survweight.numerics.arrays import Floats, Integers

ColumnKind: TypeAlias = Literal["number", "logical", "text", "date", "duration"]

# What R, SAS, Stata, Excel, SQL and pandas write for a missing number. None can be a quantity.
_MISSING_MARKS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "."}
_NUMERIC_OBJECTS = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
_TEMPORAL_OBJECTS: dict[str, ColumnKind] = {
    **dict.fromkeys(("date", "datetime", "datetime64"), "date"),
    **dict.fromkeys(("timedelta", "timedelta64"), "duration"),
}
_LONG_CODE = 1e15  # integers from here on are codes, which floats would merge
_LARGEST_EXACT_POWER_OF_TEN = 22


def without_stata_missing(series: pd.Series) -> pd.Series:
    """Replace the objects that ``read_stata(convert_missing=True)`` leaves by plain gaps."""
    if series.dtype == object and types.infer_dtype(series).startswith("mixed"):
        return series.mask([isinstance(value, StataMissingValue) for value in series])
    return series


def read_column(series: pd.Series, name: str) -> tuple[Column, ColumnKind]:
    """Return a column as numbers, with NaN for missing, or as a factor; and what it held.

    Text stays text, whatever it spells. Dates and durations become days.
    """
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        if dtype.categories.dtype.kind != "b":
            return _categories(series, name), "text"
        series = series.astype("boolean")
    held = types.infer_dtype(series, skipna=True) if types.is_object_dtype(dtype) else ""
    if isinstance(dtype, pd.PeriodDtype):
        return _days_since_1970(series.dt.to_timestamp()), "date"
    if dtype.kind == "M" or _TEMPORAL_OBJECTS.get(held) == "date":
        return _days_since_1970(series), "date"
    if dtype.kind == "m" or _TEMPORAL_OBJECTS.get(held) == "duration":
        return _durations(series) / np.timedelta64(1, "D"), "duration"
    if series.dtype.kind == "b" or held == "boolean":
        flags = series.astype(object if isinstance(dtype, pd.SparseDtype) else "boolean")
        return logical(flags.to_numpy(bool, na_value=False), flags.isna().to_numpy()), "logical"
    if held in _NUMERIC_OBJECTS or (types.is_numeric_dtype(dtype) and dtype.kind != "c"):
        numbers = _numbers(series)
        whole = dtype.kind in "iu" or held == "integer"
        if not (whole and (np.abs(numbers) >= _LONG_CODE).any()):
            return numbers, "number"
    try:
        codes, distinct = pd.factorize(series)
    except (TypeError, NotImplementedError):  # lists and the like, refused just below
        codes, distinct = None, series[~series.map(types.is_hashable)]
    values = distinct.tolist()
    if values and (codes is None or isinstance(values[0], complex | bytes | tuple)):
        raise DataError(
            f"{name} holds values of type {type(values[0]).__name__}. Convert them to numbers "
            "or text."
        )
    return _factor(codes, values, name, declared=False), "text"


def _numbers(series: pd.Series) -> Floats:
    dtype = series.dtype
    plain = isinstance(dtype, np.dtype) and dtype.kind != "O"
    numbers = np.asarray(series, float) if plain else series.to_numpy(float, na_value=np.nan)
    stored = dtype if plain else series.iloc[:0].to_numpy().dtype
    return _as_typed(numbers, stored) if stored in (np.float16, np.float32) else numbers


def _as_typed(numbers: Floats, stored: np.dtype) -> Floats:
    """Return short floats as the decimals that they stand for: 5.7, and not 5.6999998."""
    precision, typed = np.finfo(stored).precision, numbers
    with np.errstate(all="ignore"):
        leading = np.floor(np.log10(np.abs(numbers)))
        for digits in (precision + 1, precision):
            scale = 10 ** np.clip(digits - 1 - leading, 0, _LARGEST_EXACT_POWER_OF_TEN)
            decimals = np.round(numbers * scale) / scale
            typed = np.where(decimals.astype(stored) == numbers, decimals, typed)
    return typed


def _days_since_1970(series: pd.Series) -> Floats:
    """Count on the local clock, on which a day is a day across a change of daylight saving."""
    if series.dtype == object:
        series = series.map(
            lambda at: at.replace(tzinfo=None) if isinstance(at, datetime.datetime) else at
        )
    elif zone := time_zone(series):  # for an Arrow column, pandas 2.2 would give the time in UTC
        in_arrow = isinstance(series.dtype, pd.ArrowDtype)
        series = series.astype(pd.DatetimeTZDtype("us", zone)) if in_arrow else series
        series = series.dt.tz_localize(None)
    moments = series.astype("datetime64[us]").to_numpy()  # nanoseconds end in 2262
    return (moments - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def time_zone(series: pd.Series) -> str | None:
    """Return the name of a column's time zone, if it has one."""
    dtype = series.dtype
    zone = getattr(dtype.pyarrow_dtype if isinstance(dtype, pd.ArrowDtype) else dtype, "tz", None)
    return None if zone is None else str(zone)


def _durations(series: pd.Series) -> np.ndarray:
    plain = isinstance(series.dtype, np.dtype) and series.dtype.kind == "m"
    return (series if plain else series.astype("timedelta64[us]")).to_numpy()


def _categories(series: pd.Series, name: str) -> Factor:
    categories = series.dtype.categories
    short_floats = categories.dtype == np.float32
    values = (_numbers(categories.to_series()) if short_floats else categories).tolist()
    factor = _factor(series.array.codes, values, name, declared=True)
    # One value label in Stata or SPSS turns a quantity into ordered or partly named categories.
    numbers = sum(isinstance(value, Real) for value in values)
    doubtful = 0 < numbers < len(values) or (series.dtype.ordered and numbers > FEW_LEVELS)
    return replace(factor, declared=not doubtful)


def _factor(codes: Integers, values: list[object], name: str, declared: bool) -> Factor:
    factor = labelled(codes, values, declared)
    if len(factor.levels) < len(values):
        texts = {value for value in values if isinstance(value, str) and value.strip()}
        for text in sorted(texts):
            if text != text.strip() and text.strip() in texts:
                warn(f"{name} has both {text!r} and {text.strip()!r}; they were read as one level.")
                break
    return factor


def unmarked(text: Factor) -> Factor:
    """Return text with the marks that stand for a missing number, such as NA, made missing."""
    return text.relabelled([v for v in text.levels if v.casefold() not in _MISSING_MARKS])


def read_text(text: Factor) -> tuple[Column, ColumnKind]:
    """Recognise True and False, and numbers whose being text cannot be meant as codes.

    This looks at all rows, so it only proposes a type for training. See `ColumnType`.
    """
    present = unmarked(text)
    levels = present.levels
    if levels and all(level.capitalize() in LOGICAL for level in levels):
        spelt = tuple(level.capitalize() for level in levels)
        return Factor(present.codes, spelt).relabelled(LOGICAL), "logical"
    if levels and all(NUMBER.fullmatch(level) for level in levels):
        explained = len(levels) < len(text.levels) or any("." in level for level in levels)
        distinct = len(set(map(float, levels))) == len(levels)  # 250.0 and 250.00 are codes
        if explained and distinct:
            return as_numbers(present, "text"), "number"
    return text, "text"
