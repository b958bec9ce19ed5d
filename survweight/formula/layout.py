"""How the columns of a design are built, for code that must take a fitted model apart."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from survweight.formula.design import Design, coding_plan
from survweight.formula.evaluation import parameter_name
from survweight.formula.frame import Frame
from survweight.formula.functions import FUNCTIONS
from survweight.formula.syntax import Call, Name, Node
from survweight.numerics.arrays import Floats

_BASES = ("bs", "ns", "rcs", "cr", "lsp", "poly", "pol")


@dataclass(frozen=True)
class Crossing:
    """Adjacent `columns` that hold every product of some factors' columns, the first fastest.

    `factors` are positions in the design's shapes. A categorical one has a matrix of levels by
    columns in `contrasts`, and a numeric one has None.
    """

    columns: slice
    factors: tuple[int, ...]
    contrasts: tuple[Floats | None, ...]
    widths: tuple[int, ...]


def crossings(design: Design) -> list[Crossing]:
    """Return the layout of the ordinary columns: all but smooths, strata and offsets."""
    coder, start, found = coding_plan(design.formula, design.coding, design.shapes)[0], 0, []
    for parts in coder.info.term_codings.values() if coder else ():
        for part in parts:
            factors = tuple(int(factor.name().removeprefix("x")) for factor in part.factors)
            coded = (part.contrast_matrices.get(factor) for factor in part.factors)
            contrasts = tuple(None if one is None else one.matrix for one in coded)
            widths = tuple(
                design.shapes[j].width if matrix is None else matrix.shape[1]
                for j, matrix in zip(factors, contrasts, strict=True)
            )
            stop = start + math.prod(widths)
            found.append(Crossing(slice(start, stop), factors, contrasts, widths))
            start = stop
    return found


def arguments_of(call: Call) -> dict[str, Any]:
    """Return the arguments given to one of the package's functions, by parameter."""
    keywords = {parameter_name(keyword): value for keyword, value in call.keywords}
    signature = inspect.signature(FUNCTIONS[call.function])
    return signature.bind_partial(*call.arguments, **keywords).arguments


def blank_value(design: Design, node: Node) -> Any:
    """Evaluate a node on a row of gaps. That gives a constant's value, or a column's type."""
    names = design.formula.columns_in(node)
    blank = {name: np.full(1, np.nan) for name in names}
    frame = Frame(dict(blank), pd.RangeIndex(1), kinds=dict.fromkeys(names, "number"))
    types = design.column_types
    frame.columns.update({name: types[name].read(frame, name) for name in names if name in types})
    return design.formula.evaluator(frame, design.memories, strict=False).value(node)


@dataclass(frozen=True)
class Piecewise:
    """A `basis` of piecewise polynomials in one `argument`.

    Attributes
    ----------
    knots
        Where the pieces meet, with repeats. Beyond the outer ones, a spline is straight. For a
        polynomial they only mark a typical range.
    kind
        A "natural" spline is as smooth at its outer knots as within. A "clamped" one is not.
    """

    argument: Node
    basis: Callable[[Floats], Floats]
    knots: Floats
    degree: int
    kind: str

    @classmethod
    def of(cls, design: Design, node: Node) -> "Piecewise | None":
        """Describe a factor of the design, unless it is no spline or polynomial."""
        if not (isinstance(node, Call) and node.function in _BASES):
            return None
        given, memory = dict(arguments_of(node)), design.memories.get(node.text, {})
        argument = given.pop("x")
        on_grid = replace(node, arguments=(Name("(x)", "x"),), keywords=tuple(given.items()))

        def basis(x: Floats) -> Floats:
            columns: Any = {name: np.full(len(x), np.nan) for name in design.formula.predictors}
            frame = Frame(columns | {"(x)": x}, pd.RangeIndex(len(x)))
            return design.formula.evaluator(frame, design.memories, strict=False).value(on_grid)

        if node.function in ("poly", "pol"):
            centre, spread = (memory["shifts"][0], memory["norms"][1]) if memory else (0.0, 1.0)
            degree = basis(np.zeros(1)).shape[1]
            return cls(argument, basis, centre + np.array([-spread, spread]), degree, "polynomial")
        if node.function == "lsp":
            knots = np.unique(blank_value(design, given["parms"]))
            return cls(argument, basis, knots, 1, "natural")
        degree = int(blank_value(design, given["degree"])) if "degree" in given else 3
        kind = "clamped" if node.function == "bs" else "natural"
        return cls(argument, basis, memory["knots"], degree, kind)

    def probes(self) -> Floats:
        """Return enough values of the argument to determine every piece."""
        edges = np.unique(self.knots)
        if self.kind != "polynomial":
            span = np.ptp(edges) or abs(edges[0]) or 1.0
            edges = np.r_[edges[0] - span, edges, edges[-1] + span]
        count = self.degree + 2
        shares = (1 - np.cos(np.pi * (np.arange(count) + 0.5) / count)) / 2  # Chebyshev's nodes
        return (edges[:-1, None] + np.diff(edges)[:, None] * shares).ravel()
