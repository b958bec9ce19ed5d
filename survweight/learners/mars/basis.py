"""The terms of a MARS model: products of hinges, lines and indicators of a level."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.numerics.arrays import Floats

PieceShape: TypeAlias = Literal["above", "below", "line", "level"]


@saved("piece")
@dataclass(frozen=True)
class Piece:
    """A function of one column.

    "above" is max(0, x - knot), "below" is max(0, knot - x), "line" is x - knot, and "level" is
    1 where x is the level number `knot`.
    """

    column: int
    shape: PieceShape
    knot: float

    def __call__(self, x: Floats) -> Floats:
        """Evaluate the piece on its column."""
        if self.shape == "level":
            return (x == self.knot).astype(float)
        distance = self.knot - x if self.shape == "below" else x - self.knot
        return distance if self.shape == "line" else np.maximum(distance, 0, out=distance)

    def label(self, terms: tuple[Term, ...]) -> str:
        """Return the piece as it is printed: ``h(age - 60)``, ``sex[male]``."""
        term = owner(terms, self.column)
        if self.shape == "level":
            return f"{term.name}[{term.levels[int(self.knot)]}]"
        name = term.labels[self.column - term.start]
        style = ".6g" if abs(self.knot) < 1e3 else ".12g"  # a date needs all its digits
        if self.shape == "below":
            return f"h({self.knot:{style}} - {name})"
        if self.knot == 0:
            return name if self.shape == "line" else f"h({name})"
        shifted = f"({name} {'-' if self.knot > 0 else '+'} {abs(self.knot):{style}})"
        return shifted if self.shape == "line" else f"h{shifted}"


PieceProduct: TypeAlias = tuple[Piece, ...]
"""One term. The empty product is the intercept."""


def owner(terms: tuple[Term, ...], column: int) -> Term:
    """Return the term of the formula that fills `column`."""
    return next(term for term in terms if term.start <= column < term.columns.stop)


def product_label(product: PieceProduct, terms: tuple[Term, ...]) -> str:
    """Return a term as it is printed."""
    return " * ".join(piece.label(terms) for piece in product) or "Intercept"


def evaluate(product: PieceProduct, X: Floats) -> Floats:
    """Return a term's value in each row."""
    values = product[0](X[:, product[0].column]) if product else np.ones(len(X))
    for piece in product[1:]:
        values *= piece(X[:, piece.column])
    return values
