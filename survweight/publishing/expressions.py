"""Arithmetic as a tree, which can be computed, or written in any of four notations.

A user's text is only ever a leaf, and each notation escapes its leaves.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from survweight.publishing import helpers

Language: TypeAlias = Literal["python", "r", "text", "latex"]


@dataclass(frozen=True)
class Symbol:
    """One of the user's columns, or a value that an earlier step `derived`."""

    name: str
    derived: bool = False


@dataclass(frozen=True)
class Applied:
    """One of the `OPERATIONS`, applied to arguments."""

    name: str
    arguments: "tuple[Expression, ...]"


Expression: TypeAlias = float | str | Symbol | Applied


def op(name: str, *arguments: Expression) -> Applied:
    """Apply an operation."""
    return Applied(name, arguments)


_SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(1, 6)


class Operation(NamedTuple):
    """How to compute something, and a template for each language.

    In a template, ``{all}`` is every argument and ``{rest}`` all but the first. The result binds
    as tightly as `binds`. An argument is bracketed if it binds less than its entry in `needs`.
    """

    compute: Callable[..., Any]
    python: str
    r: str
    text: str
    latex: str
    binds: int = _ATOM
    needs: tuple[int, ...] = ()


def _function(compute: Callable[..., Any], python: str, r: str, text: str = "") -> Operation:
    latex = rf"\operatorname{{{{{text or r}}}}}"
    python, r, text, latex = (f"{name}({{all}})" for name in (python, r, text or r, latex))
    return Operation(compute, python, r, text, latex)


def _infix(compute: Callable[..., Any], binds: int, *signs: str) -> Operation:
    python, r, text, latex = (f"{{0}} {sign} {{1}}" for sign in signs)
    return Operation(compute, python, r, text, latex, binds, (binds, binds + 1))


def _comparison(sign: str, text: str, latex: str) -> Operation:
    return Operation(
        partial(lambda sign, x, y: helpers._compare(x, sign, y), sign),
        f'_compare({{0}}, "{sign}", {{1}})',
        f"({{0}} {sign} {{1}})",
        f"[{{0}} {text} {{1}}]",
        f"[{{0}} {latex} {{1}}]",
    )


_SAME_NAME = "exp expm1 log log2 log10 log1p sqrt abs sign floor trunc sin cos tan tanh round"
ELEMENTWISE = {name: name for name in _SAME_NAME.split()} | {"ceil": "ceiling"}
"""R's name for each function of one number, by NumPy's."""

# fmt: off
OPERATIONS: dict[str, Operation] = {
    **{name: _function(getattr(np, name), f"np.{name}", r) for name, r in ELEMENTWISE.items()},
    "+": _infix(np.add, _SUM, "+", "+", "+", "+"),
    "-": _infix(np.subtract, _SUM, "-", "-", "-", "-"),
    "*": _infix(np.multiply, _PRODUCT, "*", "*", "*", r"\cdot"),
    "/": _infix(np.divide, _PRODUCT, "/", "/", "/", "/"),
    "^": Operation(np.power, "{0} ** {1}", "{0}^{1}", "{0}^{1}", "{{{0}}}^{{{1}}}", _POWER,
                   (_ATOM, _ATOM)),
    "%%": _function(np.mod, "np.mod", "`%%`", "mod"),
    "%/%": _function(np.floor_divide, "np.floor_divide", "`%/%`", "div"),
    "negative": Operation(np.negative, "-{0}", "-{0}", "-{0}", "-{0}", _SIGN, (_POWER,)),
    "excess": Operation(partial(np.maximum, 0.0), "np.maximum({0}, 0)", "pmax({0}, 0)",
                        "max({0}, 0)", "({0})_+"),
    "minimum": _function(np.minimum, "np.minimum", "pmin", "min"),
    "maximum": _function(np.maximum, "np.maximum", "pmax", "max"),
    "fmin": _function(np.fmin, "np.fmin", "", "min")._replace(r="pmin({all}, na.rm = TRUE)"),
    "fmax": _function(np.fmax, "np.fmax", "", "max")._replace(r="pmax({all}, na.rm = TRUE)"),
    "<": _comparison("<", "<", "<"),
    "<=": _comparison("<=", "<=", r"\le"),
    "==": _comparison("==", "=", "="),
    "!=": _comparison("!=", "!=", r"\ne"),
    ">=": _comparison(">=", ">=", r"\ge"),
    ">": _comparison(">", ">", ">"),
    "is": Operation(helpers._among, "_among({all})", ".among({all})", "[{0} = {1}]", "[{0} = {1}]"),
    "among": Operation(helpers._among, "_among({all})", ".among({all})", "[{0} in {rest}]",
                       r"[{0} \in \{{{rest}\}}]"),
    "missing": Operation(helpers._missing, "_missing({0})", "is.na({0})", "[{0} is missing]",
                         r"[{0} \text{{ is missing}}]"),
    "!": Operation(helpers._not, "_not({0})", "(!{0})", "[not {0}]", r"[\text{{not }} {0}]"),
    "&": Operation(helpers._both, "_both({all})", "({0} & {1})", "[{0} and {1}]",
                   r"[{0} \text{{ and }} {1}]"),
    "|": Operation(helpers._either, "_either({all})", "({0} | {1})", "[{0} or {1}]",
                   r"[{0} \text{{ or }} {1}]"),
    "ifelse": _function(helpers._ifelse, "_ifelse", ".ifelse", "ifelse"),
    "lower": _function(helpers._lower, "_lower", "tolower"),
    "upper": _function(helpers._upper, "_upper", "toupper"),
    "numbers": Operation(helpers._numbers, "_numbers({0})", ".numbers({0})", "{0}", "{0}"),
    "text": Operation(helpers._text, "_text({0})", ".text({0})", "{0}", "{0}"),
    "expit": Operation(helpers._expit, "_expit({0})", "stats::plogis({0})",
                       "1 / (1 + exp(-{0}))", r"\frac{{1}}{{1 + \exp(-{0})}}", _PRODUCT, (_POWER,)),
    "hazard": Operation(lambda baseline, lp: -np.expm1(-baseline * np.exp(lp)),
                        "-np.expm1(-{0} * np.exp({1}))", "-expm1(-{0} * exp({1}))",
                        "1 - exp(-{0} * exp({1}))", r"1 - \exp(-{0} \cdot \exp({1}))", _SUM),
    "logit": _function(helpers._logit, "_logit", "stats::qlogis", "logit"),
    "total": _function(helpers._total, "_total", ".total", "sum"),
    # These are only written as code.
    "require": _function(helpers._require, "_require", ".require"),
    "columns": _function(helpers._columns, "_columns", "cbind"),
    "coherent": _function(helpers._coherent, "_coherent", ".coherent"),
    "incidence": _function(helpers._incidence, "_incidence", ".incidence"),
    "table": Operation(lambda *rows: rows, "[{all}]", "list({all})", "", ""),
    "row": Operation(lambda *values: values, "[{all}]", "c({all})", "", ""),
    "column": Operation(lambda x, j: x[..., int(j) - 1], "{0}[..., {1} - 1]", "{0}[, {1}]", "", ""),
}
# fmt: on


def parts(expression: Expression) -> Iterator[Expression]:
    """Yield an expression and all below it."""
    yield expression
    if isinstance(expression, Applied):
        for argument in expression.arguments:
            yield from parts(argument)


def compute(expression: Expression, values: Mapping[Symbol, Any], digits: int = 17) -> Any:
    """Return the value of an expression whose constants are rounded to so many digits."""
    if isinstance(expression, Applied):
        arguments = (compute(argument, values, digits) for argument in expression.arguments)
        return OPERATIONS[expression.name].compute(*arguments)
    if isinstance(expression, Symbol):
        return values[expression]
    return expression if isinstance(expression, str) else np.float64(f"{expression:.{digits}g}")


@dataclass(frozen=True)
class Notation:
    """A language, with the way that it writes each kind of leaf."""

    language: Language
    number: Callable[[float], str]
    string: Callable[[str], str]
    symbol: Callable[[Symbol], str]

    def write(self, expression: Expression, needs: int = 0) -> str:
        """Write an expression, in brackets if it binds less tightly than its place `needs`."""
        if isinstance(expression, Symbol):
            return self.symbol(expression)
        if isinstance(expression, str):
            return self.string(expression)
        if isinstance(expression, Applied):
            operation = OPERATIONS[expression.name]
            places = (*operation.needs, *[0] * len(expression.arguments))
            texts = list(map(self.write, expression.arguments, places))
            template, binds = getattr(operation, self.language), operation.binds
            text = template.format(*texts, all=", ".join(texts), rest=", ".join(texts[1:]))
        else:
            text = self.number(float(expression))
            binds = _SIGN if expression < 0 else _ATOM
        return f"({text})" if binds < needs else text
