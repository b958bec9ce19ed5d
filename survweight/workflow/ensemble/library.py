"""The members of an ensemble, and the formula that each of them gets.

The rules are our own, chosen on simulations and on the tuning cohorts of `benchmarks.cohorts`.
They look at the predictors and at the number of events, never at who had them.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from survweight.data.sample import Sample
from survweight.formula.algebra import Product
from survweight.formula.design import special_kind
from survweight.formula.formula import Formula, covariates_of
from survweight.formula.frame import Frame
from survweight.formula.syntax import Call, Name, Node, parse_formula
from survweight.formula.values import Factor
from survweight.learners.base import Learner
from survweight.learners.bayesnet import BayesNet
from survweight.learners.boosting import Boost
from survweight.learners.boosting.start import robust_scales
from survweight.learners.cox.learner import CoarseCox
from survweight.learners.gam import GAM
from survweight.learners.linear.glm import GLM
from survweight.learners.logrank_forest import LogRankForest
from survweight.learners.trees import Forest
from survweight.model.recipe import Recipe
from survweight.numerics.arrays import Floats

_BASES = ("bs", "ns", "rcs", "cr", "poly", "pol", "lsp")
_MANY_VALUES = 20
_MOST_LEVELS = 100  # a factor with more is left to the trees
_MOST_CURVES = 100
_MOST_GAM_COLUMNS = 300
_SAMPLED_ROWS = 10_000
_TREES, _TREE_ROWS = (50, 200), 10_000_000  # in a large sample, few trees are steady enough
# Events for each column, or for each curve:
_GAM_FROM, _BAYES_UP_TO, _BEND_FROM, _FULL_BASIS_FROM = 4, 12, 10, 40
EVENTS_FOR_SHARES = 500
# The other members all shrink and bend, and with few events they often err together.
_PLAIN, _PLAIN_HALF = "plain Cox", 80  # the events at which its share is a half
_PLAIN_FROM, _PLAIN_IN_FULL = 1, 4  # events for each column
_PLAIN_SD = 2.0  # of the log hazard from all columns, under its ridge
_FENCE = 4.0  # times as far from the median as the 5th or 95th percentile


@dataclass(frozen=True)
class _Number:
    """A numeric predictor of over two values. One that `can_bend` has many, well spread."""

    median: float
    reach: float
    fences: tuple[float, float]
    can_bend: bool


@dataclass(frozen=True)
class _Predictors:
    """A formula, and what its terms hold in some rows."""

    formula: Formula
    frame: Frame

    @cached_property
    def raw(self) -> Formula:
        """Each predictor once, without the splines and interactions that trees find themselves."""
        plain = covariates_of([self.formula])
        return _written(self.formula, [(_without_basis(node),) for node in plain.factors])

    @cached_property
    def _values(self) -> dict[Node, object]:
        nodes = dict.fromkeys(covariates_of([self.formula]).factors + self.raw.factors)
        evaluator = self.formula.evaluator(self.frame)
        return {node: evaluator.value(node) for node in nodes}

    def _width(self, node: Node) -> int:
        value = self._values.get(node)
        if isinstance(value, Factor):
            return len(value.used_levels()) - 1
        return value.shape[1] if isinstance(value, np.ndarray) and value.ndim == 2 else 1

    @cached_property
    def terms(self) -> list[Product]:
        """Those that a regression can afford."""
        wide = {node for node in self._values if self._width(node) >= _MOST_LEVELS}
        return [term for term in self.formula.terms if term and wide.isdisjoint(term)]

    @cached_property
    def columns(self) -> int:
        """About how many columns they fill, before any is made a curve."""
        return sum(prod(map(self._width, term)) for term in self.terms)

    @cached_property
    def numbers(self) -> dict[Node, _Number]:
        """Those that stand alone, bare or in ``s()``, and whose shape is thus ours to choose."""
        terms = covariates_of([self.formula]).terms
        paired = {node for term in terms if len(term) > 1 for node in term}
        shaped = {_without_basis(n) for n in self._values if _without_basis(n) != n}
        found, step = {}, -(-len(self.frame) // _SAMPLED_ROWS)
        for node in (term[0] for term in terms if len(term) == 1):
            value = self._values[node]
            if node in paired | shaped or not isinstance(value, np.ndarray) or value.ndim != 1:
                continue
            x = value[::step].astype(float)
            if np.isfinite(x).all() and (distinct := len(np.unique(x))) > 2:
                (lower, median, upper), reach = robust_scales(x)
                spread = distinct >= _MANY_VALUES and lower < median < upper
                low, high = np.maximum(_FENCE * abs(np.quantile(x, [0.05, 0.95]) - median), reach)
                fences = float(median - low), float(median + high)
                found[node] = _Number(float(median), float(reach), fences, bool(spread))
        return found if len(found) <= _MOST_CURVES else {}

    @cached_property
    def curves(self) -> list[Node]:
        """The numbers that could be given a curve."""
        return [node for node, number in self.numbers.items() if number.can_bend]

    def regression(self, bend: bool) -> Formula:
        """Return a formula in which no outlier can decide a slope, with a bend in each curve."""
        texts = {}
        for node, number in self.numbers.items():
            text = f"np.tanh(({node.text} - {number.median!r}) / {number.reach:.3g})"
            texts[node] = f"ns({text}, 2)" if bend and number.can_bend else text
        return self._without_smooths(texts)

    def plain(self) -> Formula:
        """Return a formula of straight lines, which end only at wild values."""
        fences = {node: "{:.15g}, {:.15g}".format(*x.fences) for node, x in self.numbers.items()}
        return self._without_smooths({n: f"np.clip({n.text}, {fences[n]})" for n in fences})

    def _without_smooths(self, texts: Mapping[Node, str]) -> Formula:
        straight = covariates_of([_written(self.formula, self.terms)]).terms
        return _written(self.formula, [term for term in straight if term], texts)

    def additive(self, knots: int) -> Formula:
        """Return a formula with a smooth of each curve. The user's own smooths stay as they are."""
        smooths = [node for node in self.formula.factors if special_kind(node)]
        taken = set(self.formula.columns_in(*smooths))
        free = (node for node in self.curves if taken.isdisjoint(self.formula.columns_in(node)))
        return _written(self.formula, self.terms, {n: f"s({n.text}, k = {knots})" for n in free})


def _without_basis(node: Node) -> Node:
    if not (isinstance(node, Call) and node.function in _BASES and node.arguments):
        return node
    x = node.arguments[0]
    return x if isinstance(x, Name) else parse_formula(f"~ I({x.text})")[1]


def _written(
    formula: Formula, terms: list[Product], texts: Mapping[Node, str] | None = None
) -> Formula:
    """Return a formula with an intercept and these terms, some of their parts written anew."""
    assert formula.response is not None
    parts = (":".join((texts or {}).get(node, node.text) for node in term) for term in terms)
    return replace(formula, text=f"{formula.response.text} ~ {' + '.join(parts) or 1}")


def library(
    recipe: Recipe, sample: Sample, events: int, seed: int
) -> tuple[dict[str, Recipe], dict[str, float]]:
    """Return the members that suit so many events, and the shares of any that are not equal."""
    predictors = _Predictors(recipe.formula, sample.frame)
    columns, curves = max(predictors.columns, 1), len(predictors.curves)
    has_times = recipe.question.horizon is not None and recipe.strategy == "ipcw"
    members: dict[str, tuple[Learner, Formula]] = {}
    reserved = {}
    if predictors.terms:
        formula = predictors.regression(bend=events >= _BEND_FROM * curves)
        if has_times:
            members["Cox"] = CoarseCox(ridge="auto"), formula
            if _PLAIN_FROM * columns <= events < EVENTS_FOR_SHARES:
                ridge = max(columns / _PLAIN_SD**2, 1.0)
                members[_PLAIN] = CoarseCox(ridge=ridge), predictors.plain()
                trust = min(events / (_PLAIN_IN_FULL * columns), 1)
                reserved[_PLAIN] = trust / (1 + (events / _PLAIN_HALF) ** 1.5)
        else:
            members["ridge GLM"] = GLM(ridge="auto"), formula
        rich = events >= _FULL_BASIS_FROM * curves and columns + 9 * curves <= _MOST_GAM_COLUMNS
        affordable = events >= _GAM_FROM * columns and columns + 4 * curves <= _MOST_GAM_COLUMNS
        if affordable or any(map(special_kind, recipe.formula.factors)):
            members["GAM"] = GAM(), predictors.additive(knots=10 if rich else 5)
    if events < _BAYES_UP_TO * columns:
        members["naive Bayes"] = BayesNet(seed=seed), predictors.raw
    trees = int(np.clip(_TREE_ROWS // len(sample), *_TREES))
    forest = LogRankForest(trees, seed) if has_times else Forest(trees=trees, seed=seed)
    members["forest"] = forest, predictors.raw
    members["boosting"] = Boost(seed=seed), predictors.raw
    recipes = {
        name: replace(recipe, learner=learner, formula=formula)
        for name, (learner, formula) in members.items()
    }
    return recipes, reserved


def fixed_shares(members: Collection[str], reserved: Mapping[str, float]) -> Floats:
    """Give some members their `reserved` shares, and the others equal parts of the rest."""
    shares = np.array([reserved.get(name, 0.0) for name in members])
    shares[shares == 0] = (1 - shares.sum()) / max(np.sum(shares == 0), 1)
    return shares / shares.sum()
