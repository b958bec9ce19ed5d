"""A tree's splits in words."""

import numpy as np

from survweight.base.terms import Term, column_labels
from survweight.learners.trees.nodes import Nodes
from survweight.numerics.arrays import Integers


def node_rules(nodes: Nodes, terms: tuple[Term, ...]) -> tuple[str, ...]:
    """Return the condition that leads from its parent to each node of one tree."""
    labels = column_labels(terms)
    factors = {term.start: term for term in terms if term.kind == "factor"}
    rules = ["all"] * len(nodes.left)
    # The levels of each factor that can still reach a node: its rule names no others.
    reaching = {0: {j: np.arange(len(term.levels)) for j, term in factors.items()}}
    for node in nodes.splits.tolist():
        j, left, levels = int(nodes.column[node]), int(nodes.left[node]), reaching.pop(node)
        if j in factors:
            bits = np.unpackbits(nodes.subsets[nodes.subset[node]], bitorder="little")
            for side in (0, 1):
                sent = levels[j][bits[levels[j]] == side]
                rules[left + side] = _levels_rule(factors[j], sent)
                reaching[left + side] = levels | {j: sent}
        else:
            cut = nodes.threshold[node]
            text = format(cut, ".7g" if abs(cut) < 1e5 else ".15g")
            rules[left], rules[left + 1] = f"{labels[j]} < {text}", f"{labels[j]} >= {text}"
            reaching[left] = reaching[left + 1] = levels
    return tuple(rules)


def _levels_rule(factor: Term, codes: Integers) -> str:
    names = [factor.levels[code] for code in codes]
    if len(names) == 1:
        return f"{factor.name} = {names[0]}"
    return f"{factor.name} in {{{', '.join(names)}}}"


def node_depths(nodes: Nodes) -> Integers:
    """Return the number of splits above each node."""
    depths = np.zeros(len(nodes.left), np.int64)
    level = nodes.roots
    while len(level):
        parents = level[nodes.left[level] >= 0]
        level = np.concatenate([nodes.left[parents], nodes.left[parents] + 1])
        depths[level] = np.tile(depths[parents], 2) + 1
    return depths


def outline(nodes: Nodes, rules: tuple[str, ...], counts: Integers, depth: int) -> str:
    """Return one line for each node down to `depth`, indented beneath its parent."""
    leaves_below = nodes.totals(nodes.left < 0)
    width = max(len(f"{counts[0]:,}"), len("subjects"))
    lines = [f"{'risk':>6}  {'subjects':>{width}}    rule"]
    pending = [(0, 0)]
    while pending:
        node, level = pending.pop()
        left = int(nodes.left[node])
        rule = "|  " * max(level - 1, 0) + rules[node]
        if left >= 0 and level < depth:
            pending += [(left + 1, level + 1), (left, level + 1)]
        elif left >= 0:
            rule += f"  (splits into {leaves_below[node]:,.0f} leaves)"
        mark = "*" if left < 0 else " "
        lines.append(f"{nodes.risk[node]:6.1%}  {counts[node]:{width},} {mark}  {rule}")
    return "\n".join(lines)
