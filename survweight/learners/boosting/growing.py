"""LightGBM's trees for each fold, grown a few rounds at a time and read into plain arrays."""

import re
import threading
from dataclasses import replace
from typing import Any

import numpy as np

from survweight.learners.trees.nodes import Nodes
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.logistic import expit

_PARAMETERS = {
    "objective": "none",  # LightGBM's own logistic losses refuse an outcome outside [0, 1]
    "metric": "none",
    "extra_trees": True,  # random cut points give smooth effects, and favour no predictor
    "lambda_l2": 10.0,
    "max_delta_step": 2.0,
    "max_bin": 63,
    "max_cat_to_onehot": 8,
    "min_data_per_group": 20,
    "use_missing": False,
    "feature_pre_filter": False,
    "force_col_wise": True,  # left to itself, it chooses by timing
    "num_threads": 1,  # the folds share the threads, so that sums never depend on their number
    "verbosity": -1,
}


class _Silence(threading.local):
    """LightGBM keeps its log level for each thread, and sets it only on reading parameters."""

    kept = False

    def keep(self) -> None:
        """Stop it from printing on this thread."""
        if not self.kept:
            import lightgbm

            lightgbm.Dataset(np.zeros((1, 1)), params={"verbosity": -1}).construct()
            self.kept = True


_silence = _Silence()


class BinnedRows:
    """Training rows, and any `validation` rows, with the predictors binned once for all folds."""

    def __init__(
        self, X: Floats, factors: Integers, settings: dict[str, Any], validation: Floats | None
    ) -> None:
        import lightgbm

        self.parameters = _PARAMETERS | settings
        self.dataset = lightgbm.Dataset(
            X, params=self.parameters, categorical_feature=factors.tolist()
        ).construct()
        self.can_split = any(self.dataset.feature_num_bin(j) > 1 for j in range(X.shape[1]))
        self.validation = None
        if validation is not None:
            self.validation = self.dataset.create_valid(validation, params=self.parameters)


class FoldBooster:
    """Sequences of trees, each of which improves on a row of log odds in `start`.

    Each has its own row of weights in `w`, which are 0 in the fold that it leaves out. LightGBM
    takes the sequences for classes, so one call grows a tree for each. `added` holds what the trees
    so far add to the log odds: of the validation rows if there are any, or else the training rows.
    """

    def __init__(self, rows: BinnedRows, y: Floats, w: Floats, start: Floats, seed: int) -> None:
        import lightgbm

        self._y, self._w, self._start = (np.asarray(a, np.float32, "C") for a in (y, w, start))
        self._validates = rows.validation is not None
        self.added: Floats = np.zeros((len(w), 1))
        self._trees_after = [0]  # by round; one that finds no split adds no tree
        self._booster = None
        if rows.can_split:
            own = {"seed": seed, "num_class": len(w)}
            self._booster = lightgbm.Booster(rows.parameters | own, rows.dataset)
            if rows.validation is not None:
                self._booster.add_valid(rows.validation, "validation")

    def grow(self, rounds: int) -> None:
        """Add some rounds, and bring `added` up to date."""
        if self._booster is None:
            return
        _silence.keep()
        for _ in range(rounds):
            self._booster.update(fobj=self._derivatives)
            self._trees_after.append(self._booster.current_iteration())
        (self._booster.eval_valid if self._validates else self._booster.eval_train)(self._record)

    def _derivatives(self, added: Floats, _: Any) -> tuple[Floats, Floats]:
        with np.errstate(over="ignore"):
            risk = expit(added.T.astype(np.float32) + self._start)
        slopes, curvatures = self._w * (risk - self._y), self._w * risk * (1 - risk)
        return slopes.ravel(), curvatures.ravel()

    def _record(self, added: Floats, _: Any) -> list[Any]:
        self.added = added.T.reshape(len(self._w), -1).copy()
        return []

    def trees(self, rounds: int, width: int) -> tuple[list[Nodes | None], Floats]:
        """Return each sequence's trees of the first rounds, and the gains of each column."""
        count, kept = len(self._w), self._trees_after[rounds] if self._booster else 0
        if self._booster is None or not kept:
            return [None] * count, np.zeros(width)
        texts = tree_texts(self._booster, kept)
        nodes: list[Nodes | None] = [read_trees(texts[j::count]) for j in range(count)]
        return nodes, self._booster.feature_importance("gain", kept)


def tree_texts(booster: Any, rounds: int | None = None) -> list[str]:
    """Return each tree in LightGBM's text format, which is much quicker to make than its JSON."""
    return booster.model_to_string(rounds).partition("end of trees")[0].split("\nTree=")[1:]


def read_trees(texts: list[str]) -> Nodes:
    """Return the trees of some `tree_texts`, with each leaf's value as its `risk`."""
    text = "".join(texts)

    def read(name: str, kind: type = int) -> Any:
        return np.array(" ".join(re.findall(f"\n{name}=(.*)", text)).split(), kind)

    # Number all the splits, and then all the leaves. In its own tree, leaf j is written as ~j.
    leaves = read("num_leaves")
    splits, count = leaves - 1, leaves.sum() - len(leaves)
    first_split, first_leaf = splits.cumsum() - splits, count + leaves.cumsum() - leaves
    children, by_level = (
        np.array([read("left_child"), read("right_child")]),
        read("decision_type") % 2,
    )
    children = np.where(by_level, children[::-1], children)  # we send the listed levels right
    children = np.where(
        children < 0, first_leaf.repeat(splits) + ~children, first_split.repeat(splits) + children
    )
    order = np.concatenate([np.where(splits, first_split, first_leaf), children.T.ravel()])
    table = np.full((5, len(order)), [[-1.0], [-1], [0], [-1], [0]])
    table[:4, :count] = (
        len(leaves) + 2 * np.arange(count),
        read("split_feature"),
        np.nextafter(read("threshold", float), np.inf),
        by_level * by_level.cumsum() - 1,
    )
    table[4, count:] = read("leaf_value", float)
    left, column, threshold, subset, value = table[:, order]

    sizes = np.diff(read("cat_boundaries"))  # in words of 32 bits; each tree counts from 0 again
    sizes = sizes[sizes > 0, None]
    subsets = np.zeros((len(sizes), sizes.max(initial=1)), "<u4")
    subsets[np.arange(subsets.shape[1]) < sizes] = read("cat_threshold", np.uint32)
    roots, votes = np.arange(len(leaves)), np.ones(len(order))
    return Nodes(roots, left, column, threshold, subset, subsets.view(np.uint8), value, votes)


def mean_of_trees(parts: list[Nodes | None]) -> Nodes | None:
    """Return trees whose sum is the mean of the parts' sums."""
    grown = [part for part in parts if part is not None]
    if not grown:
        return None
    width = max(part.subsets.shape[1] for part in grown)
    return Nodes.join(
        [
            replace(
                part,
                risk=part.risk / len(parts),
                subsets=np.pad(part.subsets, [(0, 0), (0, width - part.subsets.shape[1])]),
            )
            for part in grown
        ]
    )
