"""Evaluation of parsed expressions on a frame. No text is ever run as Python."""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from keyword import iskeyword
from typing import Any

import numpy as np
import pandas as pd

from survweight.errors import DataError, FormulaError, SettingError, did_you_mean, listing
from survweight.formula.frame import Frame
from survweight.formula.functions import CONTRASTS, FUNCTIONS, Contrast, concatenate, sequence
from survweight.formula.reading import read_column
from survweight.formula.syntax import COMPARISONS, Call, Chain, Literal, Name, Node, names_in
from survweight.formula.values import (
    LOGICAL,
    Column,
    Factor,
    as_factor,
    as_numbers,
    is_missing,
    is_text,
    label,
    learned,
    logical,
    number_in,
)
from survweight.formula.vocabulary import Vocabulary
from survweight.numerics.arrays import Floats

BUILT_IN_CONSTANTS: dict[str, Any] = {
    **{"T": True, "F": False, "pi": np.pi, "np.pi": np.pi},
    **{name: Contrast(name) for name in CONTRASTS},
}
_MILLISECONDS_A_DAY = 86_400_000
_ON_NUMBERS: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power},
    **{"%%": np.mod, "%/%": np.floor_divide, "==": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
}


@dataclass(frozen=True)
class Evaluator:
    """Evaluates expressions on `frame`.

    `memories` holds what each call has learned, by its text. While `learning`, calls fill it;
    otherwise they replay it. If `strict`, text that the training rows lack is refused: in the
    formula while learning, and afterwards in the data.
    """

    frame: Frame
    constants: Mapping[str, Any]
    functions: Mapping[str, Callable[..., Any]]
    memories: dict[str, dict[str, Any]]
    learning: bool
    strict: bool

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
            elif symbol in ("==", "!=") and (isinstance(left, str) or isinstance(right, str)):
                if isinstance(left, str):
                    left, right, name = right, left, operand.text
                equal = self._matches(left, (right,), name)
                left = equal if symbol == "==" else _negate(as_numbers(equal, name))
            elif symbol in ("==", "!=") and self._are_texts({name: left, operand.text: right}):
                left, right = self._text(left, name), self._text(right, operand.text)
                equal = right.relabelled(left.levels).codes == left.codes
                left = logical(equal == (symbol == "=="), is_missing(left) | is_missing(right))
            else:
                sides = [(left, name), (right, operand.text)]
                left = _on_numbers(partial(_operate, symbol), sides)
                if symbol == "-" and self._is_date(node.first) and self._is_date(operand):
                    # Days since 1970 are rounded, and 365 days must not come out as 364.999...
                    left = np.round(left * _MILLISECONDS_A_DAY) / _MILLISECONDS_A_DAY
            name = node.text
        return left

    def _is_date(self, node: Node) -> bool:
        return isinstance(node, Name) and self.frame.kinds.get(node.name) == "date"

    def _are_texts(self, values: dict[str, Any]) -> bool:
        """Say whether all of some expressions are text, or were in training."""
        return all(is_text(v) or "vocabulary" in self._known(name) for name, v in values.items())

    def _known(self, name: str) -> dict[str, Any]:
        return self.memories.get(f"levels of {name}", {})

    def _text(self, column: Column, name: str) -> Factor:
        """Return text that an expression reads, and learn or check its vocabulary."""
        if self.learning:
            vocabulary = Vocabulary.learn(as_factor(column))
            self.memories[f"levels of {name}"] = {"vocabulary": vocabulary}
        elif known := self._known(name):
            return known["vocabulary"].read(column, name, self.frame, self.strict)
        return as_factor(column)

    def _matches(self, column: Any, wanted: tuple[Any, ...], name: str) -> Factor:
        if any(isinstance(value, float) and np.isnan(value) for value in wanted):
            raise SettingError(f"NA matches nothing. Write is.na({name}) | ... instead.")
        labels = {label(value) for value in wanted}
        if self._are_texts({name: column}):
            values = self._text(column, name)
            labels |= {label(value).upper() for value in wanted if isinstance(value, bool)}
            found = [level in labels for level in values.levels]
            words = [label(value) for value in wanted if isinstance(value, str)]
        else:
            values = as_factor(column)
            held, numbers = [number_in(v) for v in values.levels], [number_in(v) for v in labels]
            found = np.isin(held, numbers).tolist()
            words = [v for v in wanted if isinstance(v, str) and not np.isin(number_in(v), held)]
        for word in words:
            self._check_spelling(word, labels, values, name)
        return logical(values.lookup(found, False), is_missing(values))

    def _check_spelling(self, text: str, wanted: set[str], values: Factor, name: str) -> None:
        variants = [v for v in values.levels if v.casefold() == text.casefold() and v not in wanted]
        vocabulary = self._known(name).get("vocabulary")
        checked = not self.learning and vocabulary is not None and vocabulary.closed
        if variants and not checked and not (values.declared and text in values.levels):
            raise DataError(
                f"{name} has {variants[0]!r}, which differs from {text!r} only by case. Correct "
                f"it, or compare tolower({name})."
            )
        if self.learning and self.strict and text not in values.levels:
            advice = did_you_mean(text, values.levels) or f" It holds: {listing(values.levels)}."
            raise DataError(f"{name} is never {text!r}.{advice}")

    def _call(self, node: Call) -> Any:
        if node.function in _PREFIXES:
            operand = node.arguments[0]
            return _on_numbers(_PREFIXES[node.function], [(self.value(operand), operand.text)])
        if node.function in self.functions:
            return self._call_users(node)
        function = FUNCTIONS[node.function]
        signature = _signature(node.function)
        keywords = {parameter_name(keyword): value for keyword, value in node.keywords}
        if len(keywords) < len(node.keywords):
            raise SettingError("an argument is given twice.")
        extra = {}
        if "memory" in signature.parameters:
            extra["memory"] = self._memory(node)
        try:
            bound = signature.bind(*node.arguments, **keywords, **extra)
        except TypeError as error:
            names = [name.rstrip("_") for name in signature.parameters if name != "memory"]
            raise SettingError(f"{error}. Its arguments are: {', '.join(names)}.") from None
        of_constants = not any(name in self.frame.columns for name in names_in(node))

        def evaluate(given: Node, parameter: inspect.Parameter) -> Any:
            value = self.value(given)
            if parameter.annotation == Floats:
                return _numbers(value, given.text, vectors=of_constants)
            return _flag(value, parameter.name, given) if parameter.annotation is bool else value

        for name, given in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                bound.arguments[name] = tuple(evaluate(each, parameter) for each in given)
            elif name != "memory":
                bound.arguments[name] = evaluate(given, parameter)
        result = function(*bound.args, **bound.kwargs)
        return _constant(result) if of_constants else result

    def _memory(self, node: Call) -> dict[str, Any]:
        if self.learning:
            return self.memories.setdefault(node.text, {})
        return self.memories.get(node.text, {})

    def _call_users(self, node: Call) -> Any:
        memory = self._memory(node)
        if "value" in memory:
            return memory["value"]
        function = self.functions[node.function]

        def evaluate(given: Node) -> Any:
            value = self.value(given)
            if self._are_texts({given.text: value}) and not memory.get("gives text"):
                return self._text(value, given.text)
            return value

        arguments = [evaluate(argument) for argument in node.arguments]
        keywords = {keyword: evaluate(value) for keyword, value in node.keywords}

        def on(rows: slice) -> Any:
            positional = [_for_user(argument, rows) for argument in arguments]
            return function(*positional, **{k: _for_user(v, rows) for k, v in keywords.items()})

        result = on(slice(None))
        per_row = any(isinstance(v, Factor | np.ndarray) for v in (*arguments, *keywords.values()))
        if np.ndim(result) == 0 or not per_row or len(result) != len(self.frame):
            memory["value"] = as_constant(result)  # a summary, which new data must not change
            return learned(memory["value"]) if per_row else memory["value"]
        half = len(self.frame) // 2
        for rows in (slice(1), slice(half), slice(half, None)) if self.learning and half else ():
            if not _same(np.asarray(on(rows)), np.asarray(result)[rows]):
                raise FormulaError(
                    f"The value of {node.text} for one row depends on the other rows, so it "
                    "would change on new data. Make it a column first, or build it from "
                    "mean(), sd(), quantile() or scale(), which remember the training data."
                )
        if np.ndim(result) == 2:
            return np.asarray(result, float)
        column = read_column(pd.Series(result), node.text)[0]
        if self.learning and is_text(column):  # its result is checked, so it may clean new text
            memory["gives text"] = True
        return column


def as_constant(value: Any) -> Any:
    """Return a Python or NumPy scalar, or a flat sequence of them, as the formula's own type."""
    if value is None or isinstance(value, str):
        return value
    if np.ndim(value) == 1:
        return tuple(map(as_constant, value.to_numpy() if isinstance(value, pd.Series) else value))
    if isinstance(value, np.float32):
        return float(str(value))  # the decimal that it stands for, as in a column
    return bool(value) if np.asarray(value).dtype == bool else float(value)


def parameter_name(keyword: str) -> str:
    """Return Python's spelling of an R argument's name."""
    name = keyword.lower().replace(".", "_")
    return f"{name}_" if iskeyword(name) else name


@cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(FUNCTIONS[name])


def _flag(value: Any, name: str, given: Node) -> bool:
    if not (isinstance(value, bool | float) and value in (0, 1)):
        raise SettingError(f"{name.replace('_', '.')} must be TRUE or FALSE; got {given.text}.")
    return bool(value)


def _on_numbers(operation: Callable[..., Any], operands: list[tuple[Any, str]]) -> Any:
    """Apply an operator to columns and numbers, or else to vectors of constants, as in 0:3 / 3."""
    if any(isinstance(value, Factor | np.ndarray) for value, _ in operands):
        return operation(*(_numbers(value, name) for value, name in operands))
    return _constant(operation(*(_numbers(value, name, vectors=True) for value, name in operands)))


def _constant(result: Any) -> Any:
    """Return what was computed from constants alone in a form that cannot pass for a column."""
    if isinstance(result, Factor):
        if result.levels == LOGICAL:
            return as_constant(result.codes == 1)
        return as_constant(result.lookup(result.levels, "").tolist())
    return as_constant(result) if isinstance(result, np.ndarray) else result


def _numbers(value: Any, name: str, vectors: bool = False) -> Any:
    if vectors and isinstance(value, tuple):
        return np.array(value, float)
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


def _negate(values: Floats) -> Factor:
    return logical(values == 0, np.isnan(values))


_PREFIXES: dict[str, Callable[[Floats], Any]] = {"-": np.negative, "+": np.positive, "!": _negate}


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
        if value.levels == LOGICAL:
            flags, missing = pd.Series(value.codes[rows] == 1), value.codes[rows] < 0
            return flags.astype("boolean").mask(missing) if missing.any() else flags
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
