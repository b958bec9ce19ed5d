"""A fitted Bayesian network."""

from dataclasses import dataclass, field

import numpy as np

from survweight.base.parallel import row_blocks, thread_map
from survweight.base.tables import Block, Table
from survweight.base.tags import saved
from survweight.learners.base import Model
from survweight.learners.bayesnet.nodes import NetworkNode
from survweight.learners.bayesnet.readings import ColumnReader
from survweight.learners.recalibration import Recalibration
from survweight.numerics.arrays import Floats

_BLOCK_ROWS = 32_768


@saved("bayes-net-model")
@dataclass(frozen=True, eq=False, repr=False)
class BayesNetModel(Model):
    """A network in which the outcome is a parent of every node.

    Attributes
    ----------
    nodes
        In formula order. Each has `names` (several if it is joint), `parents` and `distribution`.
    recalibration
        Turns the `evidence` into a risk. Unless `calibrated`, it just adds the prior log odds.
    learned
        Whether the edges were learned from the data.
    """

    nodes: tuple[NetworkNode, ...]
    recalibration: Recalibration = field(metadata={"tag": "link"})
    calibrated: bool
    learned: bool

    @property
    def names(self) -> list[str]:
        """The predictors, by term name."""
        return [name for node in self.nodes for name in node.names]

    def edges(self) -> list[tuple[str, str]]:
        """Return (parent, child) for each edge between predictors."""
        return [(parent, name) for n in self.nodes for name in n.names for parent in n.parents]

    def evidence(self, X: Floats) -> Floats:
        """Return each row's log likelihood ratio, event against no event."""
        total = np.zeros(len(X))

        def add_up(rows: slice) -> None:
            columns = ColumnReader(np.ascontiguousarray(X[rows].T))
            for node in self.nodes:
                total[rows] += node.log_ratio(columns)

        thread_map(add_up, row_blocks(len(X), _BLOCK_ROWS))
        return total

    def risk(self, X: Floats) -> Floats:
        """Return the probability of an event given each row."""
        return self.recalibration.risk(self.evidence(X))

    def describe(self) -> list[Block]:
        """Return the nodes and the calibration."""
        table = {
            "Node": [", ".join(node.names) for node in self.nodes],
            "Distribution": [node.distribution for node in self.nodes],
            "Parents": [", ".join(["outcome", *node.parents]) for node in self.nodes],
        }
        line = "Risks are recalibrated on cross-validated predictions."
        return [Table(table), line] if self.calibrated else [Table(table)]

    def method(self) -> str:
        """Return the method in words."""
        edges = ", ".join(f"{parent} to {child}" for parent, child in self.edges())
        if self.learned:
            network = f"a tree-augmented Bayesian network (learned edges: {edges or 'none'})"
        elif edges or len(self.nodes) < len(self.names):
            network = f"a Bayesian network (edges between predictors: {edges or 'none'})"
        else:
            network = "a naive Bayes model"
        text = f"Risk was estimated by {network}, fitted to the weighted data."
        if self.calibrated:
            text += (
                " Its cross-validated log likelihood ratio was recalibrated by a weighted, "
                "piecewise linear logistic regression."
            )
        return text
