"""The right side of a formula as a list of terms, by R's rules."""

from collections.abc import Iterable
from typing import TypeAlias

from survweight.errors import FormulaError
from survweight.formula.syntax import Call, Chain, Literal, Name, Node

MOST_TERMS = 5_000
MOST_INTERACTING = 8

Product: TypeAlias = tuple[Node, ...]
"""The factors of one term. The intercept has none."""

_Terms: TypeAlias = dict[frozenset[Node], Product]  # an ordered set


def expand(right: Node, dot: Iterable[Product] = ()) -> tuple[Product, ...]:
    """Return the terms: the intercept, main effects as written, then interactions by order.

    `dot` holds the terms that ``.`` stands for.
    """
    expander = _Expander(_collect(dot))
    terms = sorted(expander.terms(right).values(), key=len)
    place = {factor: position for position, factor in enumerate(expander.seen)}
    ordered = (tuple(sorted(term, key=place.__getitem__)) for term in terms)
    return (*([()] if expander.intercept else []), *ordered)


def write(terms: Iterable[Product]) -> str:
    """Return a right side that expands to `terms`."""
    terms = list(terms)
    texts = [":".join(factor.text for factor in term) for term in terms if term]
    if () in terms:
        return " + ".join(texts) or "1"
    return " + ".join(["0", *texts])


def _collect(products: Iterable[Product]) -> _Terms:
    terms: _Terms = {}
    for product in products:
        factors = tuple(dict.fromkeys(product))
        terms.setdefault(frozenset(factors), factors)
        _check_count(len(terms))
        if len(factors) > MOST_INTERACTING:
            raise FormulaError(
                f"The formula has an interaction of more than {MOST_INTERACTING} factors, which "
                "is the limit. Write (a + b + c)^2 for all two-way interactions."
            )
    return terms


def _check_count(count: int, limit: int = MOST_TERMS) -> None:
    if count > limit:
        raise FormulaError(
            f"The formula expands to more than {MOST_TERMS:,} terms, which is the limit. "
            "Use fewer predictors or interactions."
        )


def _interact(left: _Terms, right: _Terms) -> _Terms:
    _check_count(len(left) * len(right), 20 * MOST_TERMS)  # few products coincide
    return _collect(a + b for a in left.values() for b in right.values())


class _Expander:
    def __init__(self, dot: _Terms) -> None:
        self.dot = dot
        self.intercept = True
        self.seen: dict[Node, None] = {}

    def terms(self, node: Node, adding: bool = True) -> _Terms:
        if isinstance(node, Literal):
            if node.value not in (0, 1):
                raise FormulaError(
                    f"{node.text} cannot be a term. Put arithmetic inside I(), and a column's "
                    "name bare or in `backticks`."
                )
            self.intercept = (node.value == 1) == adding
            return {}
        if isinstance(node, Name) and node.text == ".":
            self.seen.update(dict.fromkeys(factor for term in self.dot.values() for factor in term))
            return dict(self.dot)
        if isinstance(node, Call) and node.function in ("+", "-"):
            terms = self.terms(node.arguments[0], adding == (node.function == "+"))
            return terms if node.function == "+" else {}
        if isinstance(node, Chain) and node.rest[0][0] in ("+", "-", "*", "/", ":", "^", "%in%"):
            terms = self.terms(node.first, adding)
            for operator, operand in node.rest:
                terms = self.combine(terms, operator, operand, adding)
                _check_count(len(terms))
            return terms
        if isinstance(node, Chain) or (isinstance(node, Call) and node.function == "!"):
            raise FormulaError(
                f"To use the value of {node.text} as a predictor, write I({node.text}). "
                "Random effects are not supported; for correlated rows, pass cluster=."
            )
        self.seen.setdefault(node)
        return {frozenset([node]): (node,)}

    def combine(self, left: _Terms, operator: str, operand: Node, adding: bool) -> _Terms:
        if operator == "^":
            return self.power(left, operand)
        right = self.terms(operand, adding != (operator == "-"))
        if operator == "-":
            return {key: term for key, term in left.items() if key not in right}
        if operator == "+":
            left.update({key: term for key, term in right.items() if key not in left})
            return left
        if not (left and right) or operator in ("%%", "%/%"):
            raise FormulaError(
                f"In a formula, {operator} {operand.text} is not arithmetic. Put it inside I()."
            )
        if operator == "*":
            return left | right | _interact(left, right)
        if operator == "/":
            return left | _interact(_collect([sum(left.values(), ())]), right)
        if operator == "%in%":
            return _interact(left, _collect([sum(right.values(), ())]))
        return _interact(left, right)

    def power(self, terms: _Terms, exponent: Node) -> _Terms:
        order = exponent.value if isinstance(exponent, Literal) else None
        if not (isinstance(order, float) and order >= 1 and order.is_integer()):
            raise FormulaError(
                f"In a formula, ^{exponent.text} must be a whole number, the order of the "
                "interactions. For a power of a number, write I(x^0.5)."
            )
        if len(terms) == 1 and order > 1:  # R reads this as x, which is never what was meant
            base = write([*terms.values(), ()])
            raise FormulaError(
                f"In a formula, {base}^{exponent.text} means only {base}. For the power, "
                f"write I({base}^{exponent.text})."
            )
        result = terms
        for _ in range(min(int(order), MOST_INTERACTING + 1) - 1):
            result = result | _interact(result, terms)
        return result
