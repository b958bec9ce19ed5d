"""The knots and constants of a model that are the values of its most extreme patients.

A number is extreme if the user did not type it, and fewer than 5 people lie at or beyond it.

Within the data, a B-spline is the same function wherever its outer knots lie, so it can be written
without them. A natural spline cannot: its second derivative is 0 at an outer knot, so any exact
form of the outer piece gives the knot away, and one with another knot gives other risks.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from survweight.data.sample import Sample
from survweight.formula.design import Design, special_kind
from survweight.formula.layout import Piecewise, arguments_of
from survweight.formula.syntax import Call, Node, walk
from survweight.learners.gam.model import GAMModel
from survweight.model.fitted import Fitted
from survweight.model.pooled import Pooled
from survweight.model.recalibrated import Recalibrated
from survweight.model.risk_models import Learned, RiskModel, Selected, Stack
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.small_counts import FEWEST_SHOWN

_NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")
_PLACES = ("knots", "boundary_knots", "lower_bound", "upper_bound")
_PLACES_OR_COUNTS = ("parms", "breaks")
_SPANNING = ("bs", "ns", "cr", "s", "cut")  # their outer knots are near the ends of the data
_CUT_MARGIN = 0.01  # of the range: cut() widens its outer breaks


@dataclass
class Extremes:
    """Where a model holds extreme values.

    Attributes
    ----------
    needed
        The calls that cannot be written out without them.
    open_ends
        For each other one, a B-spline, whether its first and its last knot are extreme.
    """

    needed: list[Call] = field(default_factory=list)
    open_ends: dict[str, tuple[bool, bool]] = field(default_factory=dict)

    @classmethod
    def of(cls, fitted: Fitted) -> "Extremes":
        """Find them. Without the model's rows, presume any knot that spans the data."""
        found, sample = cls(), fitted.runs[0].sample if fitted.has_own_rows else None
        tails: dict[str, Floats] = {}
        for part in learned_parts(fitted.risk_model):
            for call, knots in _constants(part):
                if knots is None:
                    found.needed.append(call)
                    continue
                if sample is None:
                    extreme = np.isin(knots, knots[[0, -1]]) & (call.function in _SPANNING)
                else:
                    if call.text not in tails:
                        tails[call.text] = _tails(part.design, call, sample)
                    extreme = _in_tails(knots, tails[call.text], call.function == "cut")
                extreme &= np.isfinite(knots) & ~np.isin(knots, _typed(part.design, call))
                if call.function == "bs" and extreme.any() and not extreme[1:-1].any():
                    found.open_ends[call.text] = bool(extreme[0]), bool(extreme[-1])
                elif extreme.any():
                    found.needed.append(call)
        return found


def learned_parts(model: RiskModel) -> Iterator[Learned]:
    """Yield every learner's part of a risk model."""
    if isinstance(model, Learned):
        yield model
    elif isinstance(model, Selected | Recalibrated):
        yield from learned_parts(model.whole if isinstance(model, Selected) else model.original)
    elif isinstance(model, Pooled | Stack):
        for member in model.members if isinstance(model, Pooled) else model.members.values():
            yield from learned_parts(member)


def value_of(design: Design, node: Node, sample: Sample) -> Any:
    """Evaluate part of a formula on some rows."""
    frame = design.as_in_training(sample.frame)
    return design.formula.evaluator(frame, design.memories, strict=False).value(node)


def _constants(part: Learned) -> Iterator[tuple[Call, Floats | None]]:
    """Yield each call that has knots or breaks, with them; and each minimum or maximum."""
    design, factors = part.design, part.design.formula.factors
    for call in (node for factor in factors for node in walk(factor) if isinstance(node, Call)):
        if call.function in ("min", "max") and len(call.arguments) == 1:
            yield call, None
        elif call.function == "cut":
            yield call, design.memories[call.text]["breaks"]
        elif (curve := Piecewise.of(design, call)) and curve.kind != "polynomial":
            yield call, curve.knots
    smooths = [f for f in factors if isinstance(f, Call) and special_kind(f) == "smooth"]
    for model in (model for model in part.models if isinstance(model, GAMModel)):
        yield from zip(smooths, (basis.knots for basis in model.design.bases), strict=True)


def _typed(design: Design, call: Call) -> list[float]:
    """Return the knots that are written as numbers in the formula."""
    places = [
        node
        for name, node in arguments_of(call).items()
        if name in _PLACES or (name in _PLACES_OR_COUNTS and isinstance(node, Call))
    ]
    texts = (node.text for node in places if not design.formula.columns_in(node))
    return [float(number) for text in texts for number in _NUMBER.findall(text)]


def _tails(design: Design, call: Call, sample: Sample) -> Floats:
    """Return the least value, the two with just enough people at or beyond them, and the most."""
    x = pd.Series(np.asarray(value_of(design, arguments_of(call)["x"], sample), float))
    by_person = x.groupby(sample.people)
    low, high = by_person.min().nsmallest(FEWEST_SHOWN), by_person.max().nlargest(FEWEST_SHOWN)
    return np.array([low.min(), low.max(), high.min(), high.max()])


def _in_tails(knots: Floats, tails: Floats, is_cut: bool) -> Flags:
    least, low, high, most = tails
    nearest = knots.clip(least, most)
    is_near = np.abs(knots - nearest) <= _CUT_MARGIN * (most - least) * is_cut
    return is_near & ((nearest < low) | (nearest > high))
