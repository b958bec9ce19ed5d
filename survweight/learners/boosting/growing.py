"""LightGBM's trees for each fold, grown a few rounds at a time and read into plain arrays."""

import threading
from dataclasses import replace
from typing import Any

import numpy as np

from survweight.learners.trees.nodes import Nodes
from survweight.numerics.arrays import Flags, Floats, Integers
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
    """Training rows, with the predictors binned once for all folds."""

    def __init__(
        self, X: Floats, y: Floats, w: Floats, factors: Integers, settings: dict[str, Any]
    ) -> None:
        import lightgbm

        self.y, self.w, self.parameters = y, w, _PARAMETERS | settings
        self.dataset = lightgbm.Dataset(
            X, params=self.parameters, categorical_feature=factors.tolist()
        ).construct()
        self.can_split = any(self.dataset.feature_num_bin(j) > 1 for j in range(X.shape[1]))

    def take(self, rows: Flags) -> Any:
        """Return LightGBM's data set of some of the rows."""
        return self.dataset.subset(np.flatnonzero(rows).tolist()).construct()

    def bin(self, X: Floats) -> Any:
        """Return LightGBM's data set of other rows, in the same bins."""
        return self.dataset.create_valid(X, params=self.parameters).construct()


class FoldBooster:
    """Trees that improve on the log odds `start`, learning from the rows outside one fold.

    `watched` holds the rows on which it is judged, and `log_odds` their log odds so far.
    """

    def __init__(
        self,
        rows: BinnedRows,
        used: Flags,
        start: Floats,
        watched: Any,
        log_odds: Floats,
        seed: int,
    ) -> None:
        import lightgbm

        self._start, self._y, self._w = (
            values[used].astype(np.float32) for values in (start, rows.y, rows.w)
        )
        self._watched_start = self.log_odds = log_odds
        self._trees_after = [0]  # by round; one that finds no split adds no tree
        self._booster = None
        if rows.can_split:
            self._booster = lightgbm.Booster(rows.parameters | {"seed": seed}, rows.take(used))
            self._booster.add_valid(watched, "watched")

    def grow(self, rounds: int) -> None:
        """Add some rounds, and bring `log_odds` up to date."""
        if self._booster is None:
            return
        _silence.keep()
        for _ in range(rounds):
            self._booster.update(fobj=self._derivatives)
            self._trees_after.append(self._booster.current_iteration())
        self._booster.eval_valid(self._record)

    def _derivatives(self, added: Floats, _: Any) -> tuple[Floats, Floats]:
        with np.errstate(over="ignore"):
            risk = expit(added.astype(np.float32) + self._start)
        return self._w * (risk - self._y), self._w * risk * (1 - risk)

    def _record(self, added: Floats, _: Any) -> list[Any]:
        self.log_odds = self._watched_start + added
        return []

    def trees(self, rounds: int, width: int) -> tuple[Nodes | None, Floats]:
        """Return the trees of the first rounds, and the gain of the splits on each column."""
        if self._booster is None or not self._trees_after[rounds]:
            return None, np.zeros(width)
        count = self._trees_after[rounds]
        dump = self._booster.dump_model(count)["tree_info"]
        nodes = read_trees([tree["tree_structure"] for tree in dump])
        return nodes, self._booster.feature_importance("gain", count)


def read_trees(roots: list[dict[str, Any]]) -> Nodes:
    """Return the trees of LightGBM's `dump_model`, with each leaf's value as its `risk`."""
    nodes, level_sets = list(roots), list[list[int]]()
    table = []  # left, column, threshold, subset and value
    for node in nodes:  # it grows as children are found
        if "leaf_value" in node:
            table.append((-1, -1, 0.0, -1, node["leaf_value"]))
        elif node["decision_type"] == "<=":
            threshold = np.nextafter(node["threshold"], np.inf)
            table.append((len(nodes), node["split_feature"], threshold, -1, 0.0))
            nodes += [node["left_child"], node["right_child"]]
        else:  # LightGBM sends the listed levels left, and we send them right
            table.append((len(nodes), node["split_feature"], 0.0, len(level_sets), 0.0))
            level_sets.append([int(level) for level in str(node["threshold"]).split("||")])
            nodes += [node["right_child"], node["left_child"]]
    listed = np.zeros((len(level_sets), 1 + max(map(max, level_sets), default=0)), bool)
    for row, levels in zip(listed, level_sets, strict=True):
        row[levels] = True
    left, column, threshold, subset, value = np.array(table).T
    subsets = np.packbits(listed, axis=1, bitorder="little")
    return Nodes(
        np.arange(len(roots)), left, column, threshold, subset, subsets, value, np.ones(len(nodes))
    )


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
