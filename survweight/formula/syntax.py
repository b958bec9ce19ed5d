"""A parser for R expressions. Python's spellings are accepted where they do not clash."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, NoReturn, TypeAlias

from survweight.errors import FormulaError

MOST_CHARACTERS = 100_000
MOST_NESTING = 50

_NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
_TOKEN = re.compile(
    rf"""(?P<space>\s+)
    | (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?L?)
    | (?:(?:splines|survival|rms|stats|mgcv|base|prodlim)::)?(?P<name>{_NAME})
    | `(?P<quoted>[^`]+)`
    | (?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    | (?P<symbol>%in%|%/%|%%|\*\*|//|[<>=!]=|&&|\|\||[-+*/:^~<>=!&|(),\[\]%])""",
    re.VERBOSE,
)
_SYNONYMS = {"**": "^", "&&": "&", "||": "|"}
_PYTHONS = {"//": "%/%", "%": "%%"}  # R's operations, at the precedence that Python gives them
_WORD_OPERATORS = {"and": "&", "or": "|", "not": "!"}
_WORD_VALUES = {
    **dict.fromkeys(("TRUE", "True"), True),
    **dict.fromkeys(("FALSE", "False"), False),
    **dict.fromkeys(("NULL", "None"), None),
    **dict.fromkeys(("NA", "np.nan"), float("nan")),
    **dict.fromkeys(("Inf", "np.inf"), float("inf")),
}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_PRECEDENCE = {
    **{"|": 1, "&": 2},
    **dict.fromkeys(COMPARISONS, 4),
    **{"+": 5, "-": 5, "*": 6, "/": 6, "//": 6, "%": 6},
    **{"%in%": 7, "%%": 7, "%/%": 7, ":": 8, "^": 10},
}
_PREFIX_PRECEDENCE = {"!": 3, "-": 9, "+": 9}


@dataclass(frozen=True)
class Literal:
    """A number, string, TRUE, FALSE or NULL. Every node keeps its `text` as it was typed."""

    value: float | str | bool | None
    text: str = field(compare=False)


@dataclass(frozen=True)
class Name:
    """A column or a constant."""

    name: str
    text: str = field(compare=False)


@dataclass(frozen=True)
class Call:
    """A function, or a prefix operator, applied to arguments."""

    function: str
    arguments: "tuple[Node, ...]"
    keywords: "tuple[tuple[str, Node], ...]"
    text: str = field(compare=False)


@dataclass(frozen=True)
class Chain:
    """Operators of one precedence, applied from the left. Flat, so long sums are not deep."""

    first: "Node"
    rest: "tuple[tuple[str, Node], ...]"
    text: str = field(compare=False)


Node: TypeAlias = Literal | Name | Call | Chain


def walk(node: Node) -> Iterator[Node]:
    """Yield a node and all below it, in reading order."""
    yield node
    if isinstance(node, Call):
        for child in (*node.arguments, *(value for _, value in node.keywords)):
            yield from walk(child)
    elif isinstance(node, Chain):
        for child in (node.first, *(operand for _, operand in node.rest)):
            yield from walk(child)


def names_in(*nodes: Node) -> list[str]:
    """Return the distinct variable names, in reading order."""
    found = (part.name for node in nodes for part in walk(node) if isinstance(part, Name))
    return list(dict.fromkeys(found))


def quote(name: str) -> str:
    """Return a column's name as a formula must spell it."""
    plain = re.fullmatch(_NAME, name) and name not in (".", *_WORD_VALUES, *_WORD_OPERATORS)
    if plain:
        return name
    escaped = name.replace("\\", "\\\\").replace('"', '\\"')
    return f'Q("{escaped}")' if "`" in name or not name else f"`{name}`"


@lru_cache(maxsize=256)
def parse_formula(text: str) -> tuple[Node | None, Node]:
    """Return the two sides of a formula. The left may be absent."""
    if len(text) > MOST_CHARACTERS:
        raise FormulaError(
            f"The formula has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. "
            "Write . for all other columns."
        )
    parser = _Parser(text)
    if not any(token.kind == "~" for token in parser.tokens):
        parser.fail('there is no "~" between an outcome and its predictors', 0)
    left = None if parser.next.kind == "~" else parser.expression()
    parser.expect("~")
    right = parser.expression()
    parser.expect("end")
    return left, right


class _Token(NamedTuple):
    kind: str  # an operator is its own kind
    text: str
    start: int
    stop: int


class _Parser:
    """Precedence climbing, with R's precedences."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [*self._scan(), _Token("end", "", len(text), len(text))]
        self.position = 0
        self.depth = 0

    def _scan(self) -> Iterator[_Token]:
        start = 0
        while start < len(self.text):
            match = _TOKEN.match(self.text, start)
            if match is None or match.lastgroup is None:
                character = self.text[start]
                if character in "\"'`":
                    self.fail(f"this {character} is never closed", start)
                advice = "Name a column by itself, in `backticks` if it has odd characters"
                self.fail(f"{character!r} has no meaning here. {advice}", start)
            kind, text = match.lastgroup, match[match.lastgroup]
            if kind == "symbol" or (kind == "name" and text in _WORD_OPERATORS):
                kind = _WORD_OPERATORS.get(text) or _SYNONYMS.get(text, text)
            if kind != "space":
                yield _Token(kind, text, start, match.end())
            start = match.end()

    def fail(self, problem: str, at: int) -> NoReturn:
        start = max(at - 60, 0)
        excerpt = re.sub(r"\s", " ", self.text[start : at + 30])
        raise FormulaError(
            f"The formula cannot be read: {problem}.\n    {excerpt}\n    {' ' * (at - start)}^"
        )

    @property
    def next(self) -> _Token:
        return self.tokens[self.position]

    def take(self) -> _Token:
        self.position += 1
        return self.tokens[self.position - 1]

    def expect(self, kind: str) -> None:
        token = self.next
        if token.kind != kind:
            wanted = "an operator" if kind == "end" else repr(kind)
            found = "the end" if token.kind == "end" else repr(token.text)
            advice = {
                "=": ". To compare, write ==",
                "name": ". Put a name that has spaces in `backticks`",
                "[": ". Take a subset before the call, outside the formula",
            }.get(token.kind, "")
            self.fail(f"expected {wanted} but found {found}{advice}", token.start)
        self.position += 1

    def since(self, start: int) -> str:
        return self.text[start : self.tokens[self.position - 1].stop]

    def expression(self, loosest: int = 0) -> Node:
        self.depth += 1
        if self.depth > MOST_NESTING:
            advice = "Compute this part as a column of its own"
            self.fail(f"it is nested more than {MOST_NESTING} deep. {advice}", self.next.start)
        start = self.next.start
        node = self.operand()
        while (level := _PRECEDENCE.get(self.next.kind, -1)) >= loosest:
            rest: list[tuple[str, Node]] = []
            while _PRECEDENCE.get(self.next.kind) == level:
                if rest and self.next.kind in COMPARISONS:
                    self.fail("join comparisons with &, as in a < x & x < b", self.next.start)
                operator = self.take().kind
                operand = self.expression(level + (operator != "^"))
                rest.append((_PYTHONS.get(operator, operator), operand))
            node = Chain(node, tuple(rest), self.since(start))
        self.depth -= 1
        return node

    def operand(self) -> Node:
        token = self.take()
        if token.kind in _PREFIX_PRECEDENCE:
            operand = self.expression(_PREFIX_PRECEDENCE[token.kind])
            return Call(token.kind, (operand,), (), self.since(token.start))
        if token.kind == "(":
            inner = self.expression()
            self.expect(")")
            return inner
        if token.kind == "[":
            return self.call("c", "]", token.start)
        if token.kind == "number":
            return Literal(float(token.text.rstrip("L")), token.text)
        if token.kind == "string":
            return Literal(re.sub(r"\\(.)", r"\1", token.text[1:-1]), token.text)
        if token.kind == "quoted":
            return Name(token.text, self.since(token.start))
        if token.kind != "name":
            found = "the end" if token.kind == "end" else repr(token.text)
            self.fail(f"expected a name or a number but found {found}", token.start)
        if self.next.kind == "(":
            self.take()
            return self.call(token.text, ")", token.start)
        if token.text in _WORD_VALUES:
            return Literal(_WORD_VALUES[token.text], token.text)
        return Name(token.text, token.text)

    def call(self, function: str, closer: str, start: int) -> Node:
        arguments: list[Node] = []
        keywords: list[tuple[str, Node]] = []
        while self.next.kind != closer:
            if self.next.kind == "name" and self.tokens[self.position + 1].kind == "=":
                if self.next.text in dict(keywords):
                    self.fail(f"{self.next.text} is given twice", self.next.start)
                keyword = self.take().text
                self.take()
                keywords.append((keyword, self.expression()))
            else:
                arguments.append(self.expression())
            if self.next.kind != ",":
                break
            self.take()
        self.expect(closer)
        if function == "Q":
            if keywords or len(arguments) != 1 or not isinstance(arguments[0], Literal):
                self.fail("Q() takes one column's name, in quotes", start)
            return Name(str(arguments[0].value), self.since(start))
        return Call(function, tuple(arguments), tuple(keywords), self.since(start))
