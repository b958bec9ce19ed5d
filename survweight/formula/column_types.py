"""What each column was in training, and new columns read as the same."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal

import numpy as np

from survweight.base.tags import saved
from survweight.errors import DataError, warn
from survweight.formula.frame import Frame
from survweight.formula.reading import ColumnKind, unmarked
from survweight.formula.values import (
    Column,
    Factor,
    as_factor,
    as_numbers,
    is_missing,
    logical,
    number_in,
)
from survweight.numerics.arrays import Floats

# Our own rule for "far outside". Changes of unit multiply by 10 or more, or shift by several
# ranges, and the tail of a new sample from the same population does neither.
_RANGES_BEYOND = 2
_TIMES_SMALLER = 5
_WIDEST_RATIO = 40  # a column that spans more comes near 0 in any unit

_DESCRIPTIONS: dict[ColumnKind, str] = {
    "number": "plain numbers",
    "logical": "True and False",
    "text": "text",
    "date": "dates",
    "duration": "durations",
}
_REMEDIES: dict[ColumnKind, str] = {
    "date": "Convert it with pd.to_datetime(), giving the format.",
    "duration": "Convert it with pd.to_timedelta(), giving the unit.",
}


@saved("column")
@dataclass(frozen=True)
class ColumnType:
    """The kind of a training column and, for a quantity, its rough range.

    `low` and `high` are rounded outward to one figure, so that they are no patient's values.
    """

    kind: ColumnKind
    low: float = 0.0
    high: float = 0.0

    @classmethod
    def learn(cls, frame: Frame, name: str) -> "ColumnType":
        """Describe a column of the training rows."""
        kind, column = frame.kinds[name], frame.columns[name]
        if isinstance(column, Factor) or kind == "date":
            return cls(kind)
        low, high = np.fmin.reduce(column), np.fmax.reduce(column)
        if not np.isfinite([low, high]).all():
            return cls(kind)
        return cls(kind, _one_figure(low, ROUND_FLOOR), _one_figure(high, ROUND_CEILING))

    def read(self, frame: Frame, name: str) -> Column:
        """Return a column of new rows as this kind, each value by itself."""
        column, found = frame.columns[name], frame.kinds[name]
        if found == self.kind:
            return column
        column = frame.texts.get(name, column)
        if is_missing(column).all():  # an empty column has no type of its own
            gaps = np.full(len(column), np.nan)
            if self.kind == "logical":
                return logical(gaps == 1, True)
            return as_factor(gaps) if self.kind == "text" else gaps
        if {found, self.kind} & {"date", "duration"}:
            raise DataError(
                f"{name} holds {_DESCRIPTIONS[found]}, but the model was fitted on "
                f"{_DESCRIPTIONS[self.kind]}. "
                + _REMEDIES.get(self.kind, "Give it as it was in the training data.")
            )
        if self.kind == "text":  # numbers are matched to levels where the levels are known
            return column
        if self.kind == "number":
            return as_numbers(unmarked(column), name) if isinstance(column, Factor) else column
        return _flags(unmarked(as_factor(column)), name, frame)

    def far_outside(self, values: Floats) -> np.ndarray:
        """Return the rows whose values suggest another unit."""
        margin = _RANGES_BEYOND * (self.high - self.low)
        far = (values > self.high + margin) | (values < self.low - margin)
        if self.high <= _WIDEST_RATIO * self.low:
            far |= (values > 0) & (values < self.low / _TIMES_SMALLER)
        return np.flatnonzero(far)


def _one_figure(value: float, rounding: str) -> float:
    exact = Decimal(repr(float(value)))
    return float(exact.quantize(Decimal(1).scaleb(exact.adjusted()), rounding))


def _flags(factor: Factor, name: str, frame: Frame) -> Factor:
    numbers = factor.lookup([number_in(level) for level in factor.levels], 0.0)
    if len(bad := np.flatnonzero(~np.isin(numbers, (0, 1)))):
        raise DataError(
            f"{name} is {factor.levels[factor.codes[bad[0]]]!r} in {frame.row_name(bad[0])}, but "
            "the model was fitted on True and False. Give those, or 1 and 0."
        )
    return logical(numbers == 1, is_missing(factor))


def as_in_training(frame: Frame, types: Mapping[str, ColumnType]) -> Frame:
    """Return a frame whose columns have the kinds that they had in training."""
    known = {name: types[name] for name in types if name in frame.kinds}
    return replace(
        frame,
        columns=frame.columns | {name: known[name].read(frame, name) for name in known},
        kinds=frame.kinds | {name: known[name].kind for name in known},
    )


def warn_of_units(frame: Frame, types: Mapping[str, ColumnType]) -> None:
    """Warn of values far outside the training range, once for each reading of the user's data."""
    findings = []
    for name, known in types.items():
        values = frame.columns[name]
        if isinstance(values, Factor) or name in frame.warned_of or known.low == known.high:
            continue
        if len(far := known.far_outside(values)):
            frame.warned_of.add(name)
            findings.append(
                f"{name} is {values[far[0]]:g} in {frame.row_name(far[0])}, but lay between "
                f"{known.low:g} and {known.high:g}{' days' if known.kind == 'duration' else ''} "
                "in the training data."
            )
    if findings:
        warn(f"{' '.join(findings)} Are the units the same? Such a risk is an extrapolation.")
