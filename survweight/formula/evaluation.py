"""Evaluation of parsed expressions on a frame. No text is ever run as Python."""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from survweight.errors import DataError, FormulaError, SettingError, did_you_mean, listing
from survweight.formula.frame import Frame, read_column
from survweight.formula.functions import CONTRASTS, FUNCTIONS, Contrast, concatenate, sequence
from survweight.formula.syntax import COMPARISONS, Call, Chain, Literal, Name, Node
from survweight.formula.values import (
    LOGICAL,
    Factor,
    as_factor,
    as_numbers,
    is_missing,
    label,
    logical,
)
from survweight.numerics.arrays import Floats

BUILT_IN_CONSTANTS: dict[str, Any] = {
    **{"T": True, "F": False, "pi": np.pi, "np.pi": np.pi},
    **{name: Contrast(name) for name in CONTRASTS},
}
_ON_NUMBERS: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power},
    **{"%%": np.mod, "%/%": np.floor_divide, "==": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
}


@dataclass(frozen=True)
class Evaluator:
    """Evaluates expressions on `frame`.

    `memories` holds what each call has learned, by its text. While `learning`, calls fill it;
    otherwise they replay it.
    """

    frame: Frame
    constants: Mapping[str, Any]
    functions: Mapping[str, Callable[..., Any]]
    memories: dict[str, dict[str, Any]]
    learning: bool

    def value(self, node: Node) -> Any:
        """Return a column, a matrix of columns, or a constant."""
        if isinstance(node, Literal):
            return node.value
        if isinstance(node, Name):
            for names in (self.constants, self.frame.columns):
                if node.name in names:
                    return names[node.name]
            return BUILT_IN_CONSTANTS[node.name]
        try:
            with np.errstate(all="ignore"):  # the caller looks for values that are not finite
                return self._chain(node) if isinstance(node, Chain) else self._call(node)
        except (DataError, FormulaError):
            raise
        except SettingError as error:
            raise FormulaError(f"In {node.text}, {error}") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormulaError(f"{node.text} cannot be computed: {error}") from error

    def numbers(self, node: Node) -> Floats:
        """Return the value of a node that must be numeric."""
        return _numbers(self.value(node), node.text)

    def _chain(self, node: Chain) -> Any:
        left, name = self.value(node.first), node.first.text
        for symbol, operand in node.rest:
            right = self.value(operand)
            if symbol == ":":
                left = sequence(left, right)
            elif symbol == "%in%":
                left = self._matches(left, concatenate(right), name)
            elif symbol in ("==", "!=") and any(isinstance(side, str) for side in (left, right)):
                column, text = (right, left) if isinstance(left, str) else (left, right)
                equal = self._matches(column, (text,), name)
                left = equal if symbol == "==" else _negate(as_numbers(equal, name))
            elif symbol in ("==", "!=") and _is_text(left) and _is_text(right):
                equal = right.relabelled(left.levels).codes == left.codes
                left = logical(equal == (symbol == "=="), is_missing(left) | is_missing(right))
            else:
                left = _operate(symbol, _numbers(left, name), _numbers(right, operand.text))
        return left

    def _matches(self, column: Any, wanted: tuple[Any, ...], name: str) -> Factor:
        values = as_factor(column)
        labels = {label(value) for value in wanted}
        for text in (label(value) for value in wanted if isinstance(value, str)):
            self._check_spelling(text, labels, values, name)
        return logical(values.lookup([v in labels for v in values.levels], False), values.codes < 0)

    def _check_spelling(self, text: str, wanted: set[str], values: Factor, name: str) -> None:
        variants = [v for v in values.levels if v.casefold() == text.casefold() and v not in wanted]
        if variants and not (values.declared and text in values.levels):
            raise DataError(
                f"{name} has {variants[0]!r}, which differs from {text!r} only by case. Correct "
                f"it, or compare tolower({name})."
            )
        if self.learning and text not in values.levels:
            advice = did_you_mean(text, values.levels) or f" It holds: {listing(values.levels)}."
            raise DataError(f"{name} is never {text!r}.{advice}")

    def _call(self, node: Call) -> Any:
        if node.function in ("-", "+", "!"):
            operand = self.numbers(node.arguments[0])
            if node.function == "!":
                return _negate(operand)
            return -operand if node.function == "-" else operand
        if node.function in self.functions:
            return self._call_users(node)
        function = FUNCTIONS[node.function]
        signature = _signature(node.function)
        keywords = {keyword.lower().replace(".", "_"): value for keyword, value in node.keywords}
        extra = {}
        if "memory" in signature.parameters:
            extra["memory"] = self._memory(node)
        try:
            bound = signature.bind(*node.arguments, **keywords, **extra)
        except TypeError as error:
            names = [name for name in signature.parameters if name != "memory"]
            raise SettingError(f"{error}. Its arguments are: {', '.join(names)}.") from None
        for name, given in bound.arguments.items():
            evaluate = (
                self.numbers if signature.parameters[name].annotation == Floats else self.value
            )
            if name != "memory":
                is_list = isinstance(given, tuple)
                bound.arguments[name] = tuple(map(evaluate, given)) if is_list else evaluate(given)
        return function(*bound.args, **bound.kwargs)

    def _memory(self, node: Call) -> dict[str, Any]:
        if self.learning:
            return self.memories.setdefault(node.text, {})
        return self.memories.get(node.text, {})

    def _call_users(self, node: Call) -> Any:
        memory = self._memory(node)
        if memory:
            return memory["value"]
        function = self.functions[node.function]
        arguments = [self.value(argument) for argument in node.arguments]
        keywords = {keyword: self.value(value) for keyword, value in node.keywords}

        def on(rows: slice) -> Any:
            positional = [_for_user(argument, rows) for argument in arguments]
            return function(*positional, **{k: _for_user(v, rows) for k, v in keywords.items()})

        result = on(slice(None))
        per_row = any(isinstance(v, Factor | np.ndarray) for v in (*arguments, *keywords.values()))
        if np.ndim(result) == 0 or not per_row or len(result) != len(self.frame):
            memory["value"] = as_constant(result)  # a summary, which new data must not change
            return memory["value"]
        for count in (1, len(self.frame) // 2) if self.learning and len(self.frame) > 1 else ():
            if not _same(np.asarray(on(slice(count))), np.asarray(result)[:count]):
                raise FormulaError(
                    f"The value of {node.text} for one row depends on the other rows, so it "
                    "would change on new data. Make it a column first, or build it from "
                    "mean(), sd(), quantile() or scale(), which remember the training data."
                )
        if np.ndim(result) == 2:
            return np.asarray(result, float)
        return read_column(pd.Series(result), node.text)


def as_constant(value: Any) -> Any:
    """Return a Python or NumPy scalar, or a flat sequence of them, as the formula's own type."""
    if value is None or isinstance(value, str):
        return value
    if np.ndim(value) == 1:
        return tuple(as_constant(item) for item in value)
    return bool(value) if np.asarray(value).dtype == bool else float(value)


@cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(FUNCTIONS[name])


def _numbers(value: Any, name: str) -> Any:
    if isinstance(value, Factor):
        return as_numbers(value, name)
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, float | int):
        return np.float64(value)
    raise FormulaError(
        f"{name} must be a column of the data or a single number. Values for each row come from "
        "the data alone, so add it as a column."
    )


def _is_text(value: Any) -> bool:
    return isinstance(value, Factor) and value.levels != LOGICAL


def _negate(values: Floats) -> Factor:
    return logical(values == 0, np.isnan(values))


def _operate(symbol: str, left: Floats, right: Floats) -> Any:
    if {np.ndim(left), np.ndim(right)} == {1, 2}:  # a column acts on each column of a basis
        left, right = (side.reshape(len(side), -1) for side in (left, right))
    if symbol in ("&", "|"):  # as in R, one side can settle it although the other is missing
        settles = [
            (side != 0) & ~np.isnan(side) if symbol == "|" else side == 0 for side in (left, right)
        ]
        settled = settles[0] | settles[1]
        return logical(settled == (symbol == "|"), ~settled & np.isnan(left * 0 + right * 0))
    result = _ON_NUMBERS[symbol](left, right)
    if symbol in COMPARISONS:
        return logical(result, np.isnan(left) | np.isnan(right))
    return result


def _for_user(value: Any, rows: slice) -> Any:
    """Return an argument as a user's function expects it: a column as a Series of its own."""
    if isinstance(value, Factor):
        if value.levels == LOGICAL and (value.codes >= 0).all():
            return pd.Series(value.codes[rows] == 1)
        return pd.Series(value[rows].lookup(value.levels, None))
    if isinstance(value, np.ndarray):
        return pd.Series(value[rows], copy=True) if value.ndim == 1 else value[rows].copy()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    if first.dtype.kind in "fiub" and second.dtype.kind in "fiub":
        return np.allclose(first, second, rtol=1e-9, atol=1e-12, equal_nan=True)
    return bool((first.astype(str) == second.astype(str)).all())
