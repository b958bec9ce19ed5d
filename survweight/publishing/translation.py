"""From a design and its coefficients to plain arithmetic on the user's columns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NoReturn, TypeAlias

import numpy as np

from survweight.errors import NotAvailableError, listing
from survweight.formula.design import Design, special_kind
from survweight.formula.functions import concatenate
from survweight.formula.layout import Piecewise, arguments_of, blank_value, crossings
from survweight.formula.syntax import Call, Chain, Name, Node, walk
from survweight.formula.values import LOGICAL, Factor, is_text, label, number_in
from survweight.learners.gam.design import AdditiveDesign
from survweight.numerics.arrays import Floats
from survweight.publishing.expressions import ELEMENTWISE, Applied, Expression, Symbol, op
from survweight.publishing.powers import as_powers

LinearForm: TypeAlias = dict[tuple[Expression, ...], float]
"""A coefficient for each product of simple functions. The empty product is the intercept."""

_UNARY = {
    **{r: name for name, r in ELEMENTWISE.items()},
    **{f"np.{name}": name for name in ELEMENTWISE},
    **{"as.integer": "trunc", "np.absolute": "abs", "plogis": "expit", "qlogis": "logit"},
}
_BINARY = {"np.minimum": "minimum", "np.maximum": "maximum", "np.power": "^"}
_UNCHANGED = ("I", "as.numeric", "offset")
_RELEVELLED = ("I", "factor", "as.factor", "ordered", "as.ordered", "C", "relevel")
_CASES = {"tolower": "lower", "toupper": "upper"}
_OPPOSITES = {"<": ">=", "<=": ">", "==": "!=", "!=": "==", ">=": "<", ">": "<="}
_CHOICES = ("ifelse", "np.where")


def product(factors: Iterable[Expression]) -> Expression:
    """Multiply from left to right."""
    return reduce(partial(op, "*"), factors)


def total(form: LinearForm) -> Applied:
    """Return a linear form as an expression."""
    terms = [product(key if c == 1 and key else (c, *key)) for key, c in form.items() if c]
    return op("total", *terms or [0.0])


def weighted_sum(forms: Sequence[LinearForm], weights: Sequence[float]) -> LinearForm:
    """Combine linear forms."""
    combined: LinearForm = {}
    for form, weight in zip(forms, weights, strict=True):
        for key, coefficient in form.items():
            combined[key] = combined.get(key, 0.0) + weight * coefficient
    return combined


@dataclass
class Translator:
    """Writes out one design. `checks` gathers what new values must satisfy, with a message.

    `open_ends` has, by their text, the B-splines to write without their first or last knot.
    """

    design: Design
    open_ends: dict[str, tuple[bool, bool]] = field(default_factory=dict)
    checks: dict[Expression, str] = field(default_factory=dict)
    _pieces: dict[int, tuple[list[Expression], Floats]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        design = self.design
        for part in (part for node in design.formula.factors for part in walk(node)):
            own = isinstance(part, Call) and part.function in design.formula.functions
            if own and "value" not in design.memories.get(part.text, {}):
                _refuse(part, "it calls a function of your own")
            column = design.column_types.get(part.name) if isinstance(part, Name) else None
            if column is not None and column.kind in ("date", "duration"):
                _refuse(part, f"it is a {column.kind}")

    def linear_form(self, coef: Floats, additive: AdditiveDesign | None = None) -> LinearForm:
        """Return the linear predictor, with its offsets and the curves of an `additive` model."""
        form: LinearForm = {(): 0.0}
        coef, factors = np.nan_to_num(coef), self.design.formula.factors
        for crossing in crossings(self.design):
            pieces = [
                self._factor(j, contrast)
                for j, contrast in zip(crossing.factors, crossing.contrasts, strict=True)
            ]
            _add(form, pieces, coef[crossing.columns])
        smooths = [j for j, node in enumerate(factors) if special_kind(node) == "smooth"]
        curves = additive.smooths() if additive else ()
        for j, (term, splines, columns) in zip(smooths, curves, strict=True):
            given = _given(factors[j])
            x, knots = self.number(given["x"]), splines.knots
            if splines.flat:
                x = op("minimum", op("maximum", x, splines.ends[0]), splines.ends[1])
            curve = Piecewise(given["x"], replace(splines, flat=False), knots, 3, "natural")
            pieces = [as_powers(curve, x)]
            if term.levels:
                pieces.append((self.indicators(given["by"], term.levels), np.eye(len(term.levels))))
            _add(form, pieces, coef[columns])
        for node in factors:
            if special_kind(node) == "offset":
                _add(form, [([self.number(node)], np.eye(1))], np.ones(1))
        return form

    def _factor(self, j: int, contrast: Floats | None) -> tuple[list[Expression], Floats]:
        """Return simple functions, and the matrix that combines them into a factor's columns."""
        node, levels = self.design.formula.factors[j], self.design.shapes[j].levels
        if levels:
            return self.indicators(node, levels), np.zeros((1, 1)) if contrast is None else contrast
        if j not in self._pieces:
            curve = Piecewise.of(self.design, node)
            open_ends = self.open_ends.get(node.text, (False, False))
            self._pieces[j] = (
                ([self.number(node)], np.eye(1))
                if curve is None
                else as_powers(curve, self.number(curve.argument), open_ends)
            )
        return self._pieces[j]

    def indicators(self, node: Node, levels: Sequence[str]) -> list[Expression]:
        """Return what is 1 at each level and otherwise 0, and require one of them."""
        found = [self._is(node, level) for level in levels]
        if tuple(levels) != LOGICAL:
            self.checks[_any(found)] = f"{node.text} must be one of: {listing(levels, 30)}."
        return found

    def number(self, node: Node) -> Expression:
        """Return the value of a node as a number, with 1 for true."""
        value = blank_value(self.design, node)
        if isinstance(value, float | int):
            return float(value)
        if isinstance(node, Name):
            return op("numbers", Symbol(node.name)) if is_text(value) else Symbol(node.name)
        if is_text(value) or (isinstance(value, np.ndarray) and value.ndim > 1):
            _refuse(node, "categories or a basis stand inside another expression")
        if isinstance(node, Chain):
            return self._chain(node)
        assert isinstance(node, Call)
        if node.function in ("-", "+", "!"):
            x = self.number(node.arguments[0])
            return x if node.function == "+" else op({"-": "negative", "!": "!"}[node.function], x)
        return self._call(node)

    def _chain(self, node: Chain) -> Expression:
        (sign, right), left = node.rest[0], node.first
        if sign in ("==", "!=") and isinstance(blank_value(self.design, left), str):
            left, right = right, left
        wanted = blank_value(self.design, right)
        if sign == "%in%" or (sign in ("==", "!=") and isinstance(wanted, str)):
            result = self._matches(left, concatenate(wanted))
            result = op("!", result) if sign == "!=" else result
        elif sign in ("==", "!=") and is_text(wanted):
            _refuse(node, "it compares two columns of text")
        else:
            result = op(sign, self.number(left), self.number(right))
        for sign, right in node.rest[1:]:
            if sign == "%in%":
                result = op("among", result, *concatenate(blank_value(self.design, right)))
            else:
                result = op(sign, result, self.number(right))
        return result

    def _matches(self, node: Node, wanted: tuple[Any, ...]) -> Expression:
        known = self.design.memories.get(f"levels of {node.text}", {}).get("vocabulary")
        if known is not None and known.closed and not known.rare:
            self.indicators(node, known.common)
        return _any([self._is(node, label(value)) for value in wanted])

    def _call(self, node: Call) -> Expression:
        name, given = node.function, _given(node)
        values = given.get("values", [given.get("x")])

        def setting(key: str, default: Any) -> Any:
            return blank_value(self.design, given[key]) if key in given else default

        if name in _UNCHANGED or name in _RELEVELLED:
            return self.number(given["x"])
        if name == "log" and "base" in given:
            return op(
                "/", op("log", self.number(given["x"])), op("log", self.number(given["base"]))
            )
        if name in _UNARY and not setting("digits", 0):
            return op(_UNARY[name], self.number(values[0]))
        if name in _BINARY:
            return op(_BINARY[name], *map(self.number, values))
        if name in ("pmin", "pmax"):
            kind = f"f{name[1:]}" if setting("na_rm", False) else f"{name[1:]}imum"
            return reduce(partial(op, kind), map(self.number, values))
        if name == "np.clip":
            x = self.number(given["x"])
            for key, kind in (("low", "maximum"), ("high", "minimum")):
                x = x if setting(key, None) is None else op(kind, x, self.number(given[key]))
            return x
        if name in ("scale", "center", "standardize"):
            memory = self.design.memories[node.text]
            x = op("-", self.number(given["x"]), memory["centre"])
            return x if memory["scale"] == 1 else op("/", x, memory["scale"])
        if name in ("is.na", "np.isnan"):
            return op("missing", self._subject(given["x"]))
        if name in _CHOICES:
            return op("ifelse", *(self.number(given[key]) for key in ("test", "yes", "no")))
        if name == "cut":  # with labels = FALSE
            steps = enumerate(self._intervals(node), 1)
            return total({(interval,): float(code) for code, interval in steps})
        _refuse(node, f"{name}() is not supported{' with digits' if 'digits' in given else ''}")

    def _subject(self, node: Node) -> Expression:
        """Return a value as it is: a number or text."""
        if not is_text(blank_value(self.design, node)):
            return self.number(node)
        if isinstance(node, Name):
            return Symbol(node.name)
        if isinstance(node, Call) and node.function in _CASES:
            inner = self._subject(_given(node)["x"])
            return op(_CASES[node.function], inner)
        _refuse(node, "categories stand inside another expression")

    def _is(self, node: Node, level: str) -> Expression:
        """Return what is 1 where a node has some level, and otherwise 0."""
        value = blank_value(self.design, node)
        if isinstance(value, str | float):
            return float(label(value) == level)
        name = node.function if isinstance(node, Call) else ""
        if name == "cut" and isinstance(value, Factor):
            return self._cut_is(node, value, level)
        if name in _RELEVELLED:
            return self._relabelled_is(node, level)
        if name in _CHOICES and is_text(value):
            test, yes, no = (_given(node)[key] for key in ("test", "yes", "no"))
            return op("ifelse", self.number(test), self._is(yes, level), self._is(no, level))
        if name in ("strata", "interaction"):
            columns = _given(node)["columns"]
            levels = level.split(", ") if len(columns) > 1 else [level]
            if len(levels) != len(columns):
                _refuse(node, f"a part of its level {level!r} holds a comma")
            return product(map(self._is, columns, levels))
        subject = self._subject(node)
        if is_text(value):
            return op("is", subject, level)
        number = number_in(level)
        if isinstance(value, Factor) and not isinstance(node, Name):
            return subject if number else _negated(subject)
        if isinstance(value, Factor) and number:
            return subject
        # A fraction is matched by its 15 digits, as it was when the model was fitted.
        return (
            op("is", subject, number) if number % 1 == 0 else op("is", op("text", subject), level)
        )

    def _relabelled_is(self, node: Node, level: str) -> Expression:
        given = _given(node)
        if "labels" not in given:
            return self._is(given["x"], level)
        levels = self.design.memories.get(node.text, {}).get("levels")
        levels = levels or concatenate(blank_value(self.design, given["levels"]))
        labels = concatenate(blank_value(self.design, given["labels"]))
        return _labelled(labels, level, lambda j: self._is(given["x"], label(levels[j])))

    def _cut_is(self, node: Node, blank: Factor, level: str) -> Expression:
        given, intervals = _given(node), self._intervals(node)
        labels = blank_value(self.design, given["labels"]) if "labels" in given else None
        return _labelled(labels or blank.levels, level, intervals.__getitem__)

    def _intervals(self, node: Node) -> list[Expression]:
        given, memory = _given(node), self.design.memories[node.text]
        right, closed = (
            blank_value(self.design, given[key]) if key in given else default
            for key, default in (("right", True), ("include_lowest", False))
        )
        x, edges = self.number(given["x"]), memory["breaks"].tolist()
        floor, ceiling = np.broadcast_to(memory["bounded"], 2) & np.isfinite([edges[0], edges[-1]])
        intervals: list[Expression] = []
        last = len(edges) - 2
        for j in range(last + 1):
            above = op(">" if right and not (closed and j == 0) else ">=", x, edges[j])
            below = op("<=" if right or (closed and j == last) else "<", x, edges[j + 1])
            sides = [
                side for side, kept in ((above, j or floor), (below, j < last or ceiling)) if kept
            ]
            intervals.append(reduce(partial(op, "&"), sides) if sides else 1.0)
        return intervals


def _given(node: Node) -> dict[str, Any]:
    assert isinstance(node, Call)
    return arguments_of(node)


def _labelled(labels: Sequence[Any], level: str, test: Callable[[int], Expression]) -> Expression:
    """Join the tests of every position that bears a label."""
    return _any([test(j) for j, name in enumerate(labels) if label(name) == level])


def _negated(test: Expression) -> Expression:
    if isinstance(test, Applied) and test.name in _OPPOSITES:
        return op(_OPPOSITES[test.name], *test.arguments)
    return op("!", test)


def _any(tests: list[Expression]) -> Expression:
    """Return what is 1 where one of some exclusive tests holds."""
    if len(tests) < 2:
        return tests[0] if tests else 0.0
    matches = [t.arguments for t in tests if isinstance(t, Applied) and t.name in ("is", "among")]
    if len(matches) == len(tests) and len({match[0] for match in matches}) == 1:
        return op("among", matches[0][0], *(value for match in matches for value in match[1:]))
    return op("total", *dict.fromkeys(tests))


def _add(form: LinearForm, pieces: list[tuple[list[Expression], Floats]], coef: Floats) -> None:
    """Add the products of some factors' columns, the first varying fastest, to a form."""
    table = coef.reshape([matrix.shape[1] for _, matrix in pieces], order="F")
    for _, matrix in pieces:
        table = np.tensordot(table, matrix, (0, 1))
    for place in zip(*np.nonzero(table.T)[::-1], strict=True) if pieces else [()]:
        chosen = (functions[k] for (functions, _), k in zip(pieces, place, strict=True))
        key = tuple(function for function in chosen if function != 1.0)
        form[key] = form.get(key, 0.0) + float(table[place])


def _refuse(node: Node, reason: str) -> NoReturn:
    raise NotAvailableError(
        f"{node.text} cannot be written out, because {reason}. Make it a column of numbers or "
        "labels in the data, and fit again."
    )
