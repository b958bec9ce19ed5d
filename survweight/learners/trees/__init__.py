"""The classification tree and the random forest, which share their growing and routing code."""

from survweight.learners.trees.forest import Forest, ForestModel
from survweight.learners.trees.tree import Tree, TreeModel

__all__ = ["Forest", "ForestModel", "Tree", "TreeModel"]
