"""From the user's names to the nodes of an acyclic graph."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeAlias

import numpy as np

from survweight.base.terms import Term
from survweight.errors import FitError, SettingError, did_you_mean, listing
from survweight.learners.bayesnet.nodes import Regressor, regressor_width
from survweight.learners.bayesnet.readings import NodeLevels, NodeScale, NormalScores, Standardised
from survweight.numerics.arrays import Floats, standard_deviation

DISTRIBUTIONS = ("discrete", "binned", "gaussian", "normal_scores")
MOST_CELLS = 1_000_000

_CONTINUOUS = ("gaussian", "normal_scores")
_MOST_DISCRETE_VALUES = 5
_DEFAULT_BINS = 5
_MOST_DESIGN_COLUMNS = 1_000

Parents: TypeAlias = Mapping[str, Sequence[tuple[str, ...]]]
"""Each child's parents by term name. A tuple of several is an interaction."""


@dataclass(frozen=True)
class NodeVariable:
    """A term's readings. It has `scales` if it is continuous, and `levels` if it is one column."""

    levels: NodeLevels | None
    scales: tuple[NodeScale, ...] = ()
    binned_as_parent: bool = False

    def as_parent(self) -> Regressor:
        """Return the readings that enter a child's regression."""
        if self.levels is not None and (self.binned_as_parent or not self.scales):
            return (self.levels,)
        return self.scales


@dataclass(frozen=True)
class TablePlan:
    """A `TableNode` before it is estimated."""

    names: tuple[str, ...]
    parents: tuple[str, ...]
    axes: tuple[NodeLevels, ...]


@dataclass(frozen=True)
class GaussianPlan:
    """A `GaussianNode` before it is estimated."""

    names: tuple[str, ...]
    parents: tuple[str, ...]
    responses: tuple[NodeScale, ...]
    regressors: tuple[Regressor, ...]
    common_covariance: bool


class NodeNames:
    """Finds the term that a name in a setting means."""

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self._terms = terms

    def _matches(self, name: str) -> list[str]:
        exact = [t.name for t in self._terms if t.name == name]
        alike = [t.name for t in self._terms if _squeeze(t.name) == _squeeze(name)]
        return exact or alike or [t.name for t in self._terms if t.variables == (name.strip(),)]

    def term(self, name: str, setting: str) -> str:
        """Return the name of the term written `name`, or else of the only term made from it."""
        matches = self._matches(name)
        if len(matches) > 1:
            raise SettingError(
                f"{setting} names {name!r}, which could be any of {listing(matches)}. "
                "Write the term as in the formula."
            )
        if not matches:
            known = [term.name for term in self._terms]
            raise SettingError(
                f"{setting} names {name!r}, which is not a predictor in the formula "
                f"({listing(known)}).{did_you_mean(name, known)}"
            )
        return matches[0]

    def keyed(self, mapping: Mapping[str, Any], setting: str) -> dict[str, Any]:
        """Return a setting keyed by term names."""
        keyed = {}
        for name, value in mapping.items():
            term = self.term(name, setting)
            if term in keyed:
                raise SettingError(f"{setting} names {term} twice. Keep one entry.")
            keyed[term] = value
        return keyed

    def parents(self, mapping: Mapping[str, Sequence[str]]) -> Parents:
        """Resolve the `parents` setting, where "a:b" is an interaction."""

        def resolve(parent: str) -> tuple[str, ...]:
            parts = [parent] if self._matches(parent) else parent.replace("*", ":").split(":")
            return _distinct(self.term(part, "parents") for part in parts)

        keyed = self.keyed(mapping, "parents")
        return {child: [resolve(parent) for parent in listed] for child, listed in keyed.items()}


def read_variable(
    term: Term, known: Floats, distribution: str | None, bins: Any, joint: bool
) -> NodeVariable:
    """Choose and learn a term's readings from the rows of known status, one row a column."""
    column, name = term.start, term.name
    if term.kind == "factor":
        if bins is not None or joint or distribution not in (None, "discrete"):
            raise SettingError(
                f"{name} is a factor, so its node is discrete. "
                "Take it out of bins, joint and distributions."
            )
        return NodeVariable(NodeLevels(column, len(term.levels)))
    if len(term.labels) > 1:
        if bins is not None or distribution not in (None, "gaussian"):
            raise SettingError(
                f"{name} has {len(term.labels)} columns, so its node is joint Gaussian. "
                "Put the plain variable in the formula to give it another distribution."
            )
        columns = range(column, term.columns.stop)
        return NodeVariable(None, tuple(_standardised(j, known[j]) for j in columns))

    ordered = np.sort(known[column])
    values = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    if distribution is None:
        if bins is not None and not joint:
            distribution = "binned"
        else:
            few = len(values) <= _MOST_DISCRETE_VALUES and not joint
            distribution = "discrete" if few else "normal_scores"
    if joint and distribution not in _CONTINUOUS:
        raise SettingError(f"{name} is in joint, so it cannot be {distribution!r}.")
    if distribution == "discrete":
        if bins is not None:
            raise SettingError(f"{name} is 'discrete', so it takes no bins. Make it 'binned'.")
        return NodeVariable(NodeLevels.between(column, values[:-1] + np.diff(values) / 2))
    if isinstance(bins, tuple):
        levels = NodeLevels.between(column, np.array(bins, float))
    else:
        levels = NodeLevels.quantiles(column, ordered, bins or _DEFAULT_BINS)
    if distribution == "binned":
        return NodeVariable(levels)
    if distribution == "gaussian":
        return NodeVariable(levels, (_standardised(column, ordered),), bins is not None)
    return NodeVariable(levels, (NormalScores.learn(column, ordered),), bins is not None)


def plan_nodes(
    variables: Mapping[str, NodeVariable], parents: Parents, joint: Sequence[tuple[str, ...]]
) -> list[TablePlan | GaussianPlan]:
    """Return the nodes in formula order. A joint node has the parents of all its members."""
    node_of: dict[str, tuple[str, ...]] = {name: (name,) for name in variables}
    for members in joint:
        for name in members:
            if len(node_of[name]) > 1:
                raise SettingError(f"joint names {name} twice. Keep it in one group.")
            node_of[name] = members
    links = {
        node: _distinct(link for name in node for link in parents.get(name, ()))
        for node in node_of.values()
    }
    sources = {node: _distinct(name for link in links[node] for name in link) for node in links}
    _refuse_cycles({node: [node_of[name] for name in sources[node]] for node in links})
    return [
        _plan_gaussian(node, sources[node], links[node], variables)
        if variables[node[0]].scales
        else _plan_table(node, sources[node], variables)
        for node in links
    ]


def spanning_forest(names: Sequence[str], gains: Floats) -> Parents:
    """Give each name at most one parent, for the greatest total of positive gains (Prim)."""
    best, source = np.zeros(len(names)), np.full(len(names), -1)
    parents = {}
    for _ in names:
        new = int(best.argmax())  # with no link on offer, the first name left starts a new tree
        if source[new] >= 0:
            parents[names[new]] = [(names[source[new]],)]
        best[new] = -1
        better = (best >= 0) & (gains[new] > best)
        best[better], source[better] = gains[new, better], new
    return parents


def _refuse_cycles(graph: Mapping[tuple[str, ...], Sequence[tuple[str, ...]]]) -> None:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        path = " -> ".join(n[0] if len(n) == 1 else f"({', '.join(n)})" for n in error.args[1])
        raise SettingError(f"parents has a cycle: {path}. Remove one of these edges.") from None


def _plan_table(
    node: tuple[str, ...], parents: tuple[str, ...], variables: Mapping[str, NodeVariable]
) -> TablePlan:
    axes = []
    for name in (*parents, *node):
        levels = variables[name].levels
        if levels is None:
            raise SettingError(
                f"{name} has several columns, so it cannot be a parent of the discrete node "
                f"{node[0]}. Put the plain variable in the formula."
            )
        axes.append(levels)
    size = math.prod(axis.count for axis in axes)
    if size > MOST_CELLS:
        raise FitError(
            f"The table of {node[0]} would have {size:,} cells; the limit is {MOST_CELLS:,}. "
            "Give it fewer parents, or them fewer levels."
        )
    return TablePlan(node, parents, tuple(axes))


def _plan_gaussian(
    node: tuple[str, ...],
    parents: tuple[str, ...],
    links: Sequence[tuple[str, ...]],
    variables: Mapping[str, NodeVariable],
) -> GaussianPlan:
    regressors: list[Regressor] = []
    for link in _distinct([*((name,) for name in parents), *links]):
        products: list[Regressor] = [()]
        for name in link:
            products = [
                (*so_far, one) for so_far in products for one in variables[name].as_parent()
            ]
        regressors += products
    responses = tuple(scale for name in node for scale in variables[name].scales)
    width = sum(map(regressor_width, regressors)) + len(responses)
    if width > _MOST_DESIGN_COLUMNS:
        raise FitError(
            f"The regression of {listing(node)} would have {width:,} columns; the limit is "
            f"{_MOST_DESIGN_COLUMNS:,}. Give it fewer parents, or them fewer levels."
        )
    # A spline basis is far from normal: a covariance for each class would give wild ratios.
    return GaussianPlan(node, parents, responses, tuple(regressors), len(responses) > len(node))


def _standardised(column: int, values: Floats) -> Standardised:
    return Standardised(column, float(values.mean()), standard_deviation(values) or 1.0)


def _distinct(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(items))


def _squeeze(name: str) -> str:
    return "".join(name.replace("`", "").split())
