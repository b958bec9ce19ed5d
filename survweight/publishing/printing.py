"""Equations for people to read: as plain text, and as LaTeX."""

import re
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from survweight.base.tables import render
from survweight.formula.syntax import quote
from survweight.publishing.code import one_line
from survweight.publishing.expressions import Expression, Notation, Symbol
from survweight.publishing.translation import LinearForm, product

Lines: TypeAlias = Mapping[Symbol, Expression | LinearForm]


def term_name(key: tuple[Expression, ...], digits: int) -> str:
    """Name one product of a linear form."""
    return _text(digits).write(product(key)) if key else "Intercept"


def as_text(lines: Lines, digits: int) -> str:
    """Write each left side with its right side, a term to a line."""
    notation, rows = _text(digits), []
    for left, right in lines.items():
        name, (first, *others) = notation.write(left), _terms(right, notation)
        rows += [f"{name} = {first}", *(f"{' ' * len(name)} {term}" for term in others)]
    return "\n".join(rows)


def as_latex(lines: Lines, digits: int) -> str:
    """Write an ``align*`` environment, a term to a line."""

    def number(value: float) -> str:
        text = f"{value:.{digits}g}".replace("inf", r"\infty")
        return re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text)

    def words(text: str) -> str:
        escaped = render([one_line(text)], "latex").removeprefix("\\noindent ")
        return f"\\text{{{escaped}}}"

    notation, rows = Notation("latex", number, words, lambda symbol: words(symbol.name)), []
    for left, right in lines.items():
        first, *others = _terms(right, notation)
        rows += [f"{notation.write(left)} ={{}}& {first}", *(f"& {term}" for term in others)]
    return "{\\allowdisplaybreaks\n\\begin{align*}\n" + " \\\\\n".join(rows) + "\n\\end{align*}}"


def _text(digits: int) -> Notation:
    return Notation(
        "text",
        lambda value: f"{value:.{digits}g}",
        lambda text: f'"{one_line(text)}"',
        lambda symbol: one_line(symbol.name if symbol.derived else quote(symbol.name)),
    )


def _terms(right: Expression | LinearForm, notation: Notation) -> Iterator[str]:
    """Yield the terms of a sum, each but the first with its sign apart."""
    if not isinstance(right, dict):
        yield notation.write(right)
        return
    terms = [(c, key) for key, c in right.items() if c] or [(0.0, ())]
    for place, (coefficient, key) in enumerate(terms):
        sign = ("- " if coefficient < 0 else "+ ") if place else ""
        yield sign + notation.write(product((abs(coefficient) if place else coefficient, *key)))
