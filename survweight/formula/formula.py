"""A formula with its names resolved: which are columns, and which the caller supplied."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.tags import saved
from survweight.errors import DataError, FormulaError, did_you_mean, users_frame
from survweight.formula import algebra
from survweight.formula.algebra import Product
from survweight.formula.evaluation import BUILT_IN_CONSTANTS, Evaluator, as_constant
from survweight.formula.frame import Frame, absent_column, column_names, read_frame
from survweight.formula.functions import FUNCTIONS, Smooth
from survweight.formula.screening import MOST_LEVELS, check_not_identifier
from survweight.formula.syntax import Call, Chain, Name, Node, names_in, parse_formula, quote, walk
from survweight.formula.values import is_missing
from survweight.numerics.arrays import Flags

Scope = Mapping[str, Any]

_ABSENT = object()
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
_NOT_FUNCTIONS = ("Surv", "Hist", "+", "-", "!")
_TOLERATE_MISSING = ("is.na", "np.isnan", "ifelse", "np.where", "pmin", "pmax")
_REPLACED = {"cluster": "Pass cluster= instead.", "pspline": "Use s() in ipcw_gam, or ns()."}


def callers_scope() -> Scope:
    """Return the variables that the user's calling code can see."""
    frame = users_frame()[0]
    layers = [dict(frame.f_locals)]
    while frame.f_code.co_name in _COMPREHENSIONS and frame.f_back:
        frame = frame.f_back  # they have frames of their own, without the enclosing variables
        layers.append(dict(frame.f_locals))
    return ChainMap(*layers, frame.f_globals)


@lru_cache(maxsize=256)
def _terms(text: str) -> tuple[Product, ...]:
    return algebra.expand(parse_formula(text)[1])


@saved("formula")
@dataclass(frozen=True)
class Formula:
    """A formula that no longer depends on where it was written.

    Attributes
    ----------
    text
        With ``.`` written out.
    variables
        The columns that it reads.
    constants, functions
        What it took from the caller.
    """

    text: str
    variables: tuple[str, ...]
    constants: dict[str, Any] = field(default_factory=dict)
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A formula from a file must not reach the caller's functions when it is updated.
        for call in _foreign_calls([*filter(None, [self.response]), *self.factors]):
            if call.function not in self.functions:
                raise FormulaError(f"{call.text} calls a function that was not supplied.")

    @property
    def response(self) -> Node | None:
        """The left side."""
        return parse_formula(self.text)[0]

    @property
    def terms(self) -> tuple[Product, ...]:
        """The terms of the right side."""
        return _terms(self.text)

    @cached_property
    def factors(self) -> tuple[Node, ...]:
        """The distinct expressions that the terms are products of."""
        return tuple(dict.fromkeys(factor for term in self.terms for factor in term))

    @cached_property
    def predictors(self) -> tuple[str, ...]:
        """The columns that the right side reads."""
        return self.columns_in(*self.factors)

    def columns_in(self, *nodes: Node) -> tuple[str, ...]:
        """Return the columns that some expressions read."""
        return tuple(name for name in names_in(*nodes) if name in self._variable_set)

    @cached_property
    def _variable_set(self) -> frozenset[str]:
        return frozenset(self.variables)

    def with_terms(self, terms: Iterable[Product], response: Node | None = None) -> "Formula":
        """Return a formula of other terms, drawn from the same names."""
        text = f"{response.text if response else ''} ~ {algebra.write(terms)}".strip()
        changed = replace(self, text=text)
        sides = [*([response] if response else []), *changed.factors]
        return replace(changed, variables=self.columns_in(*sides))

    def evaluator(
        self, frame: Frame, memories: dict[str, Any] | None = None, strict: bool = True
    ) -> Evaluator:
        """Return an evaluator that replays `memories`, or without them learns its own."""
        learning = memories is None
        return Evaluator(frame, self.constants, self.functions, memories or {}, learning, strict)

    def incomplete_rows(
        self, frame: Frame, nodes: Iterable[Node], memories: dict[str, Any] | None = None
    ) -> dict[str, Flags]:
        """Return, by column, the rows in which its being missing leaves a node without value."""
        gaps: dict[str, Flags] = {}
        for node in nodes:
            missing = {
                name: rows
                for name in self.columns_in(node)
                if (rows := is_missing(frame.columns[name])).any()
            }
            if missing and _may_fill_gaps(node):
                value = self.evaluator(frame, memories, strict=False).value(node)
                parts = (value.x, value.by) if isinstance(value, Smooth) else (value,)
                unfilled = np.any([is_missing(part) for part in parts if part is not None], axis=0)
                missing = {name: rows & unfilled for name, rows in missing.items()}
            for name, rows in missing.items():
                gaps[name] = rows | gaps.get(name, False)
        return {name: rows for name, rows in gaps.items() if rows.any()}


def _may_fill_gaps(node: Node) -> bool:
    return any(
        (isinstance(part, Call) and part.function in _TOLERATE_MISSING)
        or (isinstance(part, Chain) and part.rest[0][0] in "&|")
        for part in walk(node)
    )


def covariates_of(formulas: Iterable[Formula]) -> Formula:
    """Return a one-sided formula with every predictor of the given ones, smooths made linear."""
    terms: list[Product] = [()]
    variables: list[str] = []
    constants: dict[str, Any] = {}
    functions: dict[str, Callable[..., Any]] = {}
    for formula in formulas:
        variables += formula.variables
        constants |= formula.constants
        functions |= formula.functions
        for term in formula.terms:
            special = term[0] if term and isinstance(term[0], Call) else None
            if special and special.function in ("s", "offset") and special.arguments:
                by = [value for keyword, value in special.keywords if keyword == "by"]
                terms += [(_as_factor_of_term(part),) for part in (special.arguments[0], *by)]
            else:
                terms.append(term)
    merged = Formula("~ 1", tuple(variables), constants, functions).with_terms(terms)
    return merged.with_terms(merged.terms)  # written again, without repeats


def _as_factor_of_term(node: Node) -> Node:
    plain = isinstance(node, Name) or (isinstance(node, Call) and node.function[0].isalpha())
    return node if plain else Call("I", (node,), (), f"I({node.text})")


def check_text(text: object) -> str:
    """Require a formula to be given as a string."""
    if not isinstance(text, str):
        raise FormulaError(
            'The formula must be a string such as "Surv(time, event) ~ age + sex"; '
            f"got {type(text).__name__}."
        )
    return text


def updated_text(old: Formula, change: str) -> str:
    """Return the text of `change`, with ``.`` standing for the same side of `old`."""
    left, right = parse_formula(check_text(change))
    left = old.response if left is None or left.text == "." else left
    dotted = any(part.text == "." for part in walk(right))
    if dotted and () not in old.terms:
        right = parse_formula(f"~ 0 + {right.text}")[1]
    terms = algebra.expand(right, [term for term in old.terms if term])
    return f"{left.text if left else ''} ~ {algebra.write(terms)}".strip()


def data_from_scope(texts: Iterable[str], scope: Scope) -> pd.DataFrame:
    """Gather the caller's variables that have one value for each row, as R does without data."""
    sides = [side for text in texts for side in parse_formula(text) if side]
    columns: dict[str, Any] = {}
    for name in names_in(*sides):
        value = _look_up(name, scope)
        if name == ".":
            raise FormulaError("A formula with . needs data=, to say which columns it stands for.")
        if _is_vector(value) and len(value) == len(next(iter(columns.values()), value)):
            columns[name] = value
        elif not columns or (value is _ABSENT and name not in BUILT_IN_CONSTANTS):
            raise DataError(
                f"No data was given, and the calling code has no variable {name!r} with a value "
                f"for each row.{did_you_mean(name, set(scope) - {name})} Pass data=."
            )
        elif _is_vector(value) and (len(value) > MOST_LEVELS or _stands_alone(name, sides)):
            first, reference = next(iter(columns.items()))
            raise DataError(f"{name} has {len(value):,} values but {first} has {len(reference):,}.")
    indexes = [column.index for column in columns.values() if isinstance(column, pd.Series)]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise DataError(
            f"The variables {', '.join(columns)} do not share one index, so their rows may not "
            "match. Put them in one DataFrame and pass it as data=."
        )
    return pd.DataFrame(columns, index=indexes[0] if indexes else None)


def _stands_alone(name: str, sides: list[Node]) -> bool:
    chains = (part for side in sides for part in walk(side) if isinstance(part, Chain))
    operands = (
        o for chain in chains for o in (chain.first, *(o for s, o in chain.rest if s != "%in%"))
    )
    return Name(name, name) in (*sides, *operands)


def bind(text: str, data: pd.DataFrame, scope: Scope, not_in_dot: Collection[str] = ()) -> Formula:
    """Resolve every name of a formula: to a column of `data`, else to a constant in `scope`."""
    left, right = parse_formula(check_text(text))
    columns = column_names(data)
    sides = [right] if left is None else [left, right]
    written = names_in(*sides)
    if "." in written:
        taken = {*not_in_dot, *(names_in(left) if left else ())}
        swept = [(Name(name, quote(name)),) for name in columns if name not in taken]
        terms = algebra.expand(right, swept)
        text = f"{left.text if left else ''} ~ {algebra.write(terms)}".strip()
    factors = [factor for term in _terms(text) for factor in term]
    used = [*([left] if left else []), *factors]
    bare = {node.name for node in used if isinstance(node, Name)}

    constants, needed = {}, names_in(*used)
    for name in written:
        if name in columns or (name == "." and name not in needed):
            continue
        value = _look_up(name, scope)
        if name in bare or name not in needed:
            raise absent_column(name, data)
        if _is_constant(value):
            constants[name] = as_constant(value)
        elif name not in BUILT_IN_CONSTANTS:
            raise absent_column(name, data)
    variables = tuple(name for name in needed if name in columns)
    implicit = [name for name in variables if name not in written]
    for name, column in read_frame(data, implicit).columns.items():
        check_not_identifier(column, name, quote(name))
    return Formula(text, variables, constants, _callers_functions(used, scope))


def _foreign_calls(nodes: Iterable[Node]) -> list[Call]:
    """Return the calls of functions that the package does not define."""
    calls = (part for node in nodes for part in walk(node) if isinstance(part, Call))
    return [c for c in calls if c.function not in FUNCTIONS and c.function not in _NOT_FUNCTIONS]


def _callers_functions(nodes: Iterable[Node], scope: Scope) -> dict[str, Callable[..., Any]]:
    functions = {}
    for call in _foreign_calls(nodes):
        name = call.function
        functions[name] = _look_up(name, scope)
        if not callable(functions[name]):
            known = ["Surv", "Hist", *(known for known in FUNCTIONS if not known.startswith("np."))]
            advice = _REPLACED.get(name) or did_you_mean(name, known).strip()
            raise FormulaError(
                f"There is no function {name}(), which {call.text} calls. "
                + (advice or "Define it before the call, or make this a column.")
            )
    return functions


def _look_up(name: str, scope: Scope) -> Any:
    if name in scope:
        return scope[name]
    first, *attributes = name.split(".")
    value = scope.get(first, _ABSENT)
    for attribute in attributes:
        value = _ABSENT if value is _ABSENT else getattr(value, attribute, _ABSENT)
    return value


def _is_vector(value: Any) -> bool:
    kinds = (list, tuple, range, pd.Series, pd.Index, pd.api.extensions.ExtensionArray)
    return isinstance(value, kinds) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _is_constant(value: Any) -> bool:
    scalars = (Real, str, np.bool_)
    if _is_vector(value):
        return len(value) <= MOST_LEVELS and all(isinstance(item, scalars) for item in value)
    return isinstance(value, scalars)
