"""The tree and the forest, against rpart, exhaustive search and known risks."""

import itertools
import json
import pickle
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, xlogy

from survweight.base.terms import Term
from survweight.datasets import load
from survweight.errors import FitError, SettingError
from survweight.learners.base import TrainingSet
from survweight.learners.trees import Forest, Tree
from survweight.learners.trees.growing import grow, limits
from survweight.learners.trees.pruning import GrownTree
from survweight.learners.trees.ranking import rank_predictors
from survweight.numerics.ranks import weighted_auc

RPART = json.loads((Path(__file__).parents[1] / "reference" / "trees.json").read_text())
quick = settings(derandomize=True, deadline=None, max_examples=40)


def training_set(predictors, y, w=None, **more):
    columns, terms = [], []
    for j, (name, values) in enumerate(pd.DataFrame(predictors).items()):
        factor = isinstance(values.dtype, pd.CategoricalDtype)
        levels = tuple(map(str, values.cat.categories)) if factor else ()
        terms.append(Term(name, "factor" if factor else "numeric", j, (name,), levels))
        columns.append(values.cat.codes if factor else values)
    X = np.ascontiguousarray(np.column_stack(columns), dtype=float)
    w = np.ones(len(X)) if w is None else np.asarray(w, float)
    return TrainingSet(X, np.asarray(y, float), w, tuple(terms), **more)


def rotterdam(weighted=False):
    data = load("rotterdam").astype({"year": "category"})
    w = 0.5 + data["pid"] * 37 % 101 / 64 if weighted else None
    predictors = data[["age", "size", "nodes", "pgr", "er", "year", "hormon"]]
    return training_set(predictors, data["death"], w)


def simulated(size, seed=0, levels=3, risk=lambda x, flag: expit(x + flag - 2)):
    """Return rows of which a third have no weight, and their true risks."""
    rng = np.random.default_rng(seed)
    x, flag = rng.normal(size=size), rng.integers(2, size=size)
    factor = pd.Categorical.from_codes(rng.integers(levels, size=size), range(levels))
    predictors = {"x": x, "flag": flag, "noise": rng.normal(size=size), "factor": factor}
    truth, w = risk(x, flag), rng.choice([0, 1.2, 1.8], size)
    return training_set(predictors, rng.random(size) < truth, w), truth


def step(x, flag):
    return np.where(x < 0, 0.05, np.where(flag, 0.7, 0.3))


def impurity(w, y, criterion):
    p = np.clip(w @ y / w.sum(), 0, 1)
    return w.sum() * (p * (1 - p) if criterion == "gini" else -xlogy(p, p) - xlogy(1 - p, 1 - p))


def rms(errors):
    return np.sqrt(np.mean(errors**2))


class TestSplits:
    @pytest.mark.parametrize("criterion", ["gini", "information"])
    @pytest.mark.parametrize("weighted", [False, True])
    def test_every_node_is_rparts(self, criterion, weighted):
        size = {"min_leaf": 0.1, "max_depth": 4} if weighted else {"min_leaf": 60}
        model = Tree(prune=False, criterion=criterion, **size).fit(rotterdam(weighted)).model
        expected, nodes = RPART["weighted_" * weighted + criterion], model.nodes
        order = np.lexsort([model.observed.round(9), model.counts])
        names = np.array([term.name for term in model.terms] + ["<leaf>"])
        cuts = np.where((nodes.left >= 0) & (nodes.subset < 0), nodes.threshold, np.nan)
        assert model.counts[order].tolist() == expected["count"]
        assert names[nodes.column[order]].tolist() == expected["variable"]
        np.testing.assert_allclose(model.observed[order], expected["risk"], atol=1e-12)
        np.testing.assert_array_equal(cuts[order], np.array(expected["cut"], float))

    @quick
    @given(st.integers(0, 10**6), st.sampled_from(["gini", "information"]))
    def test_root_split_is_the_best_of_all_cuts_and_subsets(self, seed, criterion):
        data, _ = simulated(60, seed, levels=6)
        data = replace(data, y=np.random.default_rng(seed).random(60) ** 3)
        X, y, w = data.X[data.w > 0], data.y[data.w > 0], data.w[data.w > 0]
        subsets = (s for size in (1, 2, 3) for s in itertools.combinations(range(6), size))
        sides = [X[:, j] < cut for j in range(3) for cut in X[:, j]]
        sides += [np.isin(X[:, 3], subset) for subset in subsets]
        least = min(
            impurity(w[side], y[side], criterion) + impurity(w[~side], y[~side], criterion)
            for side in sides
            if 0 < side.sum() < len(side)
        )
        model = Tree(min_leaf=0.1, max_depth=1, prune=False, criterion=criterion).fit(data).model
        assert model.gains[0] * w.sum() == pytest.approx(impurity(w, y, criterion) - least)

    def test_deep_splits_among_many_distinct_values_are_the_best(self):
        data, _ = simulated(15_000)
        x, y, w = (part[data.w > 0] for part in (data.X[:, 0], data.y, data.w))
        nodes = Tree(min_leaf=50, prune=False).fit(training_set({"x": x}, y, w)).model.nodes
        reaching = {0: np.argsort(x)}
        for node in nodes.splits:
            rows = reaching[node]
            left, events = np.cumsum(w[rows]), np.cumsum((w * y)[rows])
            right, others = left[-1] - left[:-1], events[-1] - events[:-1]
            fit = events[:-1] ** 2 / left[:-1] + others**2 / right
            fit[np.minimum(left[:-1], right) < 50] = 0
            cut = np.searchsorted(x[rows], nodes.threshold[node])
            assert fit[cut - 1] == pytest.approx(fit.max(), rel=1e-9)
            reaching |= {nodes.left[node]: rows[:cut], nodes.left[node] + 1: rows[cut:]}
        assert len(nodes.splits) > 100

    @quick
    @given(st.integers(0, 10**6), st.floats(0.5, 60), st.integers(2, 40))
    def test_leaves_hold_their_weighted_mean_in_any_row_order(self, seed, min_leaf, levels):
        data, _ = simulated(300, seed, levels)
        tree = Tree(min_leaf=min_leaf, prune=False)
        model = tree.fit(data).model
        leaf = model.nodes.leaves(data.X.T.copy(), np.ones((1, 300), bool))[0]
        weight = np.bincount(leaf, data.w)[leaf]
        assert weight.min() >= min_leaf - 1e-6
        means = np.bincount(leaf, data.w * data.y)[leaf] / weight
        np.testing.assert_allclose(model.observed[leaf], means)
        mixed = (means > 0) & (means < 1)
        np.testing.assert_allclose(model.risk(data.X)[mixed], means[mixed])
        np.testing.assert_array_equal(model.counts[leaf], np.bincount(leaf)[leaf])
        backwards = replace(data, X=data.X[::-1].copy(), y=data.y[::-1], w=data.w[::-1])
        np.testing.assert_allclose(tree.fit(backwards).model.risk(data.X), model.risk(data.X))

    @pytest.mark.parametrize("values", [(1.0, np.nextafter(1, 2)), (1.6e308, 1.7e308), (0, 5e-324)])
    def test_extreme_neighbours_are_parted(self, values):
        data = training_set({"x": values}, [0, 1])
        risk = Tree(min_leaf=1, prune=False).fit(data).model.risk(data.X)
        assert risk.tolist() == [0.25, 0.75]

    @pytest.mark.parametrize("heavier", [0, 1])
    def test_a_level_without_weight_goes_to_the_heavier_side(self, heavier):
        data = training_set(
            {"f": pd.Categorical(list("abc"))}, [0, 1, 0], [2 - heavier, 1 + heavier, 0]
        )
        risk = Tree(min_leaf=1, prune=False).fit(data).model.risk(data.X)
        assert risk[2] == risk[heavier] != risk[1 - heavier]

    def test_min_gain_is_a_share_of_the_roots_impurity(self):
        first = RPART["subtrees"]["cp"][0]
        for min_gain, leaves in [(first * 0.999, 2), (first * 1.001, 1)]:
            model = Tree(min_gain=min_gain, prune=False).fit(rotterdam()).model
            assert model.nodes.leaf_count == leaves

    def test_pausing_for_interrupts_changes_nothing(self, monkeypatch):
        data, forest = simulated(500)[0], Forest(trees=4, min_leaf=10)
        expected = forest.fit(data).model.risk(data.X)
        monkeypatch.setattr("survweight.learners.trees.growing._VISITS_PER_CALL", 1)
        np.testing.assert_array_equal(forest.fit(data).model.risk(data.X), expected)


class TestPruning:
    def test_subtrees_are_those_of_rparts_cp_table(self):
        data = rotterdam()
        model = Tree(min_leaf=60, prune=False).fit(data).model
        tree = GrownTree.of(model.nodes, model.gains, data.y.var() * model.counts / len(data.y))
        steps = np.unique(tree.collapse[tree.collapse > 0])[::-1]
        np.testing.assert_allclose(steps, RPART["subtrees"]["cp"][:-1], rtol=1e-8)
        splits = [tree.pruned(penalty)[0].leaf_count - 1 for penalty in [*steps, 0]]
        assert splits == RPART["subtrees"]["splits"]

    @quick
    @given(st.integers(0, 10**6), st.floats(1e-5, 1e-2))
    def test_pruning_minimises_cost_complexity(self, seed, penalty):
        model = Tree(min_leaf=3, prune=False).fit(simulated(400, seed)[0]).model

        def best(node):
            left = model.nodes.left[node]
            return (
                0 if left < 0 else max(model.gains[node] - penalty + best(left) + best(left + 1), 0)
            )

        tree = GrownTree.of(model.nodes, model.gains, model.counts / 400)
        nodes, kept = tree.pruned(penalty)
        assert model.gains[kept[nodes.splits]].sum() - penalty * len(nodes.splits) == pytest.approx(
            best(0)
        )

    def test_scores_are_cross_validated_brier_scores(self):
        data, _ = simulated(3_000, risk=step)
        tuning = Tree(min_leaf=50, max_depth=1, seed=3, shrinkage=40).fit(data).model.tuning
        folds, risks = data.folds(5, 3), np.empty((2, 3_000))
        for fold in range(5):
            rest = replace(data, w=data.w * (folds != fold))
            stump = Tree(min_leaf=50, max_depth=1, prune=False, shrinkage=40).fit(rest).model
            risks[0, folds == fold] = rest.mean_risk
            risks[1, folds == fold] = stump.risk(data.X[folds == fold])
        assert list(tuning) == ["leaves", "score", "se"]
        assert tuning["leaves"].tolist() == [1, 2]
        np.testing.assert_allclose(tuning["score"], (risks - data.y) ** 2 @ data.w / data.w.sum())

    @pytest.mark.parametrize("prune_by", ["brier", "concordance"])
    def test_one_standard_error_rule_finds_the_true_tree(self, prune_by):
        data, truth = simulated(6_000, risk=step)
        data = replace(data, concordance=lambda i, risk: weighted_auc(risk, data.y[i], data.w[i]))
        model = Tree(prune_by=prune_by, one_se=True).fit(data).model
        assert model.nodes.leaf_count == 3
        assert rms(model.risk(data.X) - truth) < 0.04

    def test_shrinkage_by_hand(self):
        y = np.r_[np.arange(40) < 4, np.arange(20) < 10, np.arange(20) < 14]
        data = training_set({"x": np.repeat([0, 1, 2], [40, 20, 20])}, y)
        risk = Tree(min_leaf=20, prune=False, shrinkage=40).fit(data).model.risk(data.X)
        upper = 0.35 + (0.6 - 0.35) * 80 / 120
        assert risk[[0, 40, 60]] == pytest.approx([0.7 - upper, upper - 0.05, upper + 0.05])
        assert risk.mean() == pytest.approx(y.mean())

    def test_shrinkage_helps_a_smooth_truth_and_spares_a_certain_one(self):
        (new, truth), samples = simulated(2_000, seed=99), [simulated(600, s)[0] for s in range(12)]
        tuned, plain = (
            rms(np.array([tree.fit(data).model.risk(new.X) - truth for data in samples]))
            for tree in (Tree(guided=False), Tree(shrinkage=0))
        )
        assert tuned < plain
        certain = simulated(600, risk=lambda x, flag: flag)[0]
        assert Tree(guided=False).fit(certain).model.shrinkage == 0

    def test_folds_without_comparable_pairs_are_refused(self):
        data = replace(simulated(100)[0], concordance=lambda rows, risk: np.nan)
        with pytest.raises(FitError, match="fewer folds"):
            Tree(prune_by="concordance").fit(data)

    def test_copies_in_one_group_do_not_vouch_for_each_other(self):
        rng, groups = np.random.default_rng(0), np.repeat(np.arange(300), 6)
        data = training_set({"x": rng.random(300)[groups]}, rng.integers(2, size=300)[groups])
        assert Tree(min_leaf=6).fit(data).model.nodes.leaf_count > 50
        assert Tree(min_leaf=6).fit(replace(data, groups=groups)).model.nodes.leaf_count < 10

    def test_a_large_sample_is_cut_at_quantiles_and_loses_little(self, monkeypatch):
        data, truth = simulated(6_000, risk=step)
        monkeypatch.setattr("survweight.learners.trees.tree._MOST_EXACT_ROWS", 1_000)
        model = Tree(one_se=True).fit(data).model
        assert model.leaves == 3
        assert rms(model.risk(data.X) - truth) < 0.04

    def test_small_leaves_are_taken_for_a_small_group_at_high_risk(self):
        data, _ = simulated(8_000, risk=lambda x, flag: np.where(x > 2.5, 0.9, 0.03))
        assert Tree().fit(data).model.risk(np.array([[2.8, 0, 0, 0]])) > 0.75


class TestGuide:
    @pytest.mark.parametrize(
        "risk",
        [lambda x, flag: expit(x + flag - 1), lambda x, flag: expit(x * (2 * flag - 1) - 1)],
        ids=["additive", "interaction"],
    )
    def test_it_brings_the_tree_nearer_a_smooth_truth(self, risk):
        new, truth = simulated(2_000, 99, risk=risk)
        samples = [simulated(3_000, seed, risk=risk)[0] for seed in range(6)]
        guided, plain = (
            rms(np.array([tree.fit(data).model.risk(new.X) - truth for data in samples]))
            for tree in (Tree(), Tree(guided=False))
        )
        assert guided < 0.9 * plain

    def test_the_mean_is_kept_and_observed_risks_are_the_outcomes_own(self):
        data = simulated(2_000)[0]
        model = Tree().fit(data).model
        leaf, risk = model.nodes.leaves(data.X.T.copy(), data.w[None] >= 0)[0], model.risk(data.X)
        means = np.bincount(leaf, data.w * data.y)[leaf] / np.bincount(leaf, data.w)[leaf]
        assert model.guided
        assert "ridge" in model.method()
        np.testing.assert_allclose(model.observed[leaf], means)
        assert np.average(risk, weights=data.w) == pytest.approx(data.mean_risk, abs=1e-4)

    def test_held_out_scores_find_no_gain_in_noise(self):
        rng, gains = np.random.default_rng(0), []
        for _ in range(10):
            X = pd.DataFrame(rng.normal(size=(300, 20))).add_prefix("x")
            model = Tree(guided=True).fit(training_set(X, rng.random(300) < 0.3)).model
            gains.append(model.tuning.score[0] - model.tuning.score[-1])
        assert np.mean(gains) < 0.0005

    def test_importance_is_less_fooled_by_many_values(self):
        samples = [simulated(1_000, s, 8, lambda x, flag: 0.2 + 0.1 * flag)[0] for s in range(30)]
        guided, plain = (
            pd.DataFrame(tree.fit(data).model.importance() for data in samples).mean()
            for tree in (Tree(), Tree(guided=False))
        )
        assert (
            guided.drop("flag").sum() / guided["flag"]
            < plain.drop("flag").sum() / plain["flag"] / 2
        )

    def test_a_sharp_truth_or_a_given_setting_gets_plain_cart(self):
        sharp = simulated(3_000, risk=lambda x, flag: expit(9 * np.sin(10 * x)))[0]
        default, plain = (Tree(guided=guided).fit(sharp).model for guided in (None, False))
        assert default.rules() == plain.rules()
        data = simulated(1_000)[0]
        for setting in ({"min_leaf": 20}, {"shrinkage": 0}, {"prune": False}):
            assert not Tree(**setting).fit(data).model.guided
        assert Tree(min_leaf=20, guided=True).fit(data).model.guided
        with pytest.raises(SettingError, match="prune=False"):
            Tree(guided=True, prune=False)


class TestTreeDisplay:
    def model(self):
        smoking = pd.Categorical(["never", "quit", "now", "now"] * 2, ["never", "quit", "now"])
        predictors = {"age": [40] * 4 + [61] * 4, "smoking": smoking}
        data = training_set(predictors, [0, 0, 0, 0, 0.5, 0.6, 1, 1], [1, 1, 2, 0, 1, 1, 1, 1])
        return Tree(min_leaf=1, prune=False).fit(data).model

    def test_rules(self):
        assert self.model().rules().splitlines() == [
            "  risk  subjects    rule",
            " 38.8%         8    all",
            "  9.5%         4 *  age < 50.5",
            " 77.5%         4    age >= 50.5",
            " 55.0%         2    |  smoking in {never, quit}",
            " 50.0%         1 *  |  |  smoking = never",
            " 60.0%         1 *  |  |  smoking = quit",
            " 82.2%         2 *  |  smoking = now",
        ]

    def test_frame(self):
        frame = self.model().to_frame()
        assert frame["depth"].tolist() == [0, 1, 1, 2, 2, 3, 3]
        assert frame.loc[2].tolist() == [
            "age >= 50.5",
            pytest.approx(0.775),
            4,
            1,
            3,
            4,
            pytest.approx(0.775),
        ]
        assert frame.loc[1, ["risk", "observed"]].tolist() == [0.5 / (4 + 0.5 / 0.3875), 0]
        assert frame.loc[1, ["left", "right"]].tolist() == [-1, -1]

    def test_a_large_tree_is_cut_short_in_a_summary(self):
        model = Tree(min_leaf=5, prune=False).fit(rotterdam()).model
        text, rules = model.describe()
        assert "rules()" in text
        assert "(splits into" in rules.text
        assert rules.text.count("\n") <= 80 < model.rules().count("\n") == len(model.counts)

    def test_importance_adds_up_to_the_fall_in_brier_score(self):
        data = rotterdam()
        model = Tree(min_leaf=100, shrinkage=0).fit(data).model
        fall = data.y.var() - np.mean((model.risk(data.X) - data.y) ** 2)
        assert sum(model.importance().values()) == pytest.approx(fall)


class TestForest:
    def test_risk_is_the_mean_of_walking_each_tree(self):
        data, _ = simulated(600, levels=20)
        model = Forest(trees=61, min_leaf=10).fit(data).model
        nodes = model.nodes

        def walk(node, x):
            while nodes.left[node] >= 0:
                value = x[nodes.column[node]]
                if nodes.subset[node] < 0:
                    right = value >= nodes.threshold[node]
                else:
                    right = np.unpackbits(nodes.subsets[nodes.subset[node]], bitorder="little")[
                        int(value)
                    ]
                node = nodes.left[node] + int(right)
            return node

        leaves = np.array([[walk(root, x) for root in nodes.roots] for x in data.X[:30]])
        expected = np.average(nodes.risk[leaves], axis=1, weights=nodes.vote[leaves])
        assert len(nodes.roots) == 61
        many = model.risk(np.tile(data.X[:30], (600, 1)))
        np.testing.assert_allclose(many, np.tile(expected.clip(*model.bounds), 600))
        assert model.risk(data.X[:0]).shape == (0,)

    @pytest.mark.parametrize("trees", [2, 3, 20])
    @pytest.mark.parametrize("group_size", [1, 5])
    def test_out_of_bag_risks_never_see_their_own_group(self, trees, group_size):
        groups = np.arange(400) // group_size * 7 if group_size > 1 else None
        data, forest = replace(simulated(400)[0], groups=groups), Forest(trees=trees, min_leaf=4)
        first = np.flatnonzero(data.w)[0] // group_size
        own = np.arange(400) // group_size == first
        before = forest.fit(data).held_out()
        after = forest.fit(replace(data, y=np.where(own, 1 - data.y, data.y))).held_out()
        assert ((before >= 0) & (before <= 1)).all()
        np.testing.assert_array_equal(*np.clip([before[own], after[own]], 0.1, 0.9))  # past bounds
        assert (before != after).any()

    def test_defaults_are_calibrated_and_beat_one_tree(self):
        data, truth = simulated(5_000)
        trained = pickle.loads(pickle.dumps(Forest(trees=100).fit(data)))
        assert trained.held_out().mean() == pytest.approx(data.mean_risk, abs=0.005)
        tree = Tree(guided=False).fit(data).model
        assert rms(trained.held_out() - truth) < rms(tree.risk(data.X) - truth)
        assert list(trained.model.tuning) == ["min_leaf", "score"]
        assert trained.model.min_leaf in trained.model.tuning["min_leaf"]

    def test_light_events_do_not_inflate_the_risk_of_small_leaves(self):
        data, truth = simulated(4_000)
        data = replace(data, w=np.where(data.y == 1, 1.0, 3.0))
        odds = truth / (1 - truth) / 3
        trained = Forest(trees=90, min_leaf=30).fit(data)
        for risk in (trained.held_out(), trained.model.risk(simulated(4_000, seed=1)[0].X)):
            assert np.mean(risk) == pytest.approx(np.mean(odds / (1 + odds)), rel=0.06)

    def test_a_low_risk_region_is_not_fenced_off_at_zero(self):
        data, truth = simulated(6_000, risk=lambda x, flag: np.where(x < 1, 0.02, 0.3))
        risk = Forest(trees=90, min_leaf=48).fit(data).held_out()
        assert np.mean(risk < truth / 5) < 0.01
        assert np.average(risk, weights=data.w) == pytest.approx(data.mean_risk, rel=0.05)

    def test_tuning_follows_the_sharpness_of_the_truth(self):
        sharp, _ = simulated(5_000, risk=lambda x, flag: expit(9 * np.sin(20 * x)))
        flat, _ = simulated(5_000, risk=lambda x, flag: np.full(len(x), 0.3))
        sizes = [Forest(trees=2).fit(data).model.min_leaf for data in (sharp, flat)]
        assert sizes[0] < 20 < 60 < sizes[1]

    def test_importance_is_not_fooled_by_many_values(self):
        data, _ = simulated(6_000, levels=50)
        importance = Forest(trees=100, min_leaf=5).fit(data).model.importance()
        assert importance["x"] > importance["flag"] > 0.002
        assert max(abs(importance["noise"]), abs(importance["factor"])) < importance["flag"] / 3

    @quick
    @given(st.integers(0, 10**6), st.sampled_from([0, 0.3, 0.9]))
    def test_binned_ranks_route_rows_as_their_values_do(self, seed, share_zero):
        data, _ = simulated(6_000, seed)
        data.X[np.random.default_rng(seed).random(6_000) < share_zero, 0] = 0
        data.X[:, 2] = data.X[:, 2].round(1)
        rows = np.flatnonzero(data.w)
        ranked = rank_predictors(data, rows, exact=False)
        in_bag = np.arange(len(rows))[None] % 3 == 0
        nodes, _, weight, cut = grow(ranked, limits(ranked, 4, 30, "gini"), in_bag)
        everyone = np.ones_like(in_bag)
        leaves = nodes.leaves(data.X[rows].T.copy(), everyone)
        assert ranked.is_binned.tolist() == [True, False, False, False]
        assert ranked.ranks[0].max() < 256
        np.testing.assert_array_equal(nodes.leaves(ranked.ranks, everyone, cut), leaves)
        in_leaves = np.bincount(leaves[in_bag], ranked.w[in_bag[0]], len(weight))
        np.testing.assert_allclose(nodes.totals(in_leaves), weight)

    def test_a_subject_without_weight_is_out_of_every_bag_unless_its_group_is_in(self):
        data, forest = simulated(600)[0], Forest(trees=9, min_leaf=20)
        groups = np.arange(600) // 2
        for these, alone in [
            (None, data.w == 0),
            (groups, np.bincount(groups, data.w)[groups] == 0),
        ]:
            trained = forest.fit(replace(data, groups=these))
            same = trained.held_out() == trained.model.risk(data.X)
            assert same[alone].all()
            assert not same[~alone & (trained.held_out() > trained.model.bounds[0])].any()

    def test_parts_without_events_or_weight(self):
        data = training_set({"x": range(6)}, [1, 0, 0, 0, 0, 0], [3, 3, 0, 0, 0, 0])
        trained = Forest(trees=50).fit(data)
        np.testing.assert_allclose(trained.model.risk(data.X), 0.5)
        assert trained.held_out()[:2].tolist() == list(trained.model.bounds)

    def test_as_many_groups_as_parts_gives_each_its_own_tree(self):
        groups = np.repeat(np.arange(10), 3)
        data = training_set({"x": np.ones(30)}, groups / 10, groups=groups)
        others = (4.5 - groups / 10) / 9
        np.testing.assert_allclose(Forest(trees=60, parts=20).fit(data).held_out(), others)

    def test_sizes_beyond_reach_are_refused(self):
        data, _ = simulated(6_000)
        with pytest.raises(SettingError, match="number of predictors, 4; got 5"):
            Forest(mtry=5).fit(data)
        with pytest.raises(SettingError, match="fewer trees or a larger min_leaf"):
            Forest(trees=100_000, min_leaf=1).fit(data)


@pytest.mark.parametrize("learner", [Tree(), Forest(trees=120)], ids=["tree", "forest"])
class TestBoth:
    def test_threads_change_nothing(self, learner, monkeypatch):
        data, risks = simulated(1_500)[0], []
        for threads in "13":
            monkeypatch.setenv("SURVWEIGHT_THREADS", threads)
            risks.append(learner.fit(data).model.risk(data.X))
        np.testing.assert_array_equal(*risks)

    def test_a_noise_factor_of_many_levels_does_not_hide_the_signal(self, learner):
        data, _ = simulated(4_000, levels=500)
        new, truth = simulated(2_000, seed=1, levels=500)
        assert rms(learner.fit(data).model.risk(new.X) - truth) < truth.std() / 2

    def test_validation_rows_replace_held_out_ones(self, learner):
        data, _ = simulated(2_000, risk=step)
        opposite, _ = simulated(2_000, seed=1, risk=lambda x, flag: 0.7 - step(x, flag))
        same, _ = simulated(2_000, seed=1, risk=step)
        fits = [learner.fit(replace(data, validation=rows)).model for rows in (opposite, same)]
        assert fits[0].nodes.leaf_count < fits[1].nodes.leaf_count / 2

    def test_a_group_without_events_gets_a_small_risk_above_zero(self, learner):
        data, _ = simulated(2_000, risk=lambda x, flag: 0.6 * flag)
        data = training_set({"flag": data.X[:, 1]}, data.y, data.w)
        trained = learner.fit(data)
        assert 0 < trained.model.risk(data.X).min() < 0.005
        assert trained.held_out is None or trained.held_out().min() > 0

    def test_constant_predictors_give_the_mean(self, learner):
        data = training_set({"x": np.ones(200)}, np.arange(200) % 4 == 0)
        model = learner.fit(data).model
        np.testing.assert_allclose(model.risk(data.X), 0.25, atol=0.002)
        assert model.importance() == {"x": 0}

    def test_a_factor_of_2000_levels_takes_no_dense_memory(self, learner):
        data = simulated(20_000, levels=2_000)[0]
        learner.fit(simulated(100)[0]).model.risk(data.X[:1] * 0)  # compiles
        tracemalloc.start()
        learner.fit(data).model.risk(data.X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20_000 * 2_000 * 8 / 10

    def test_a_single_cluster_is_refused(self, learner):
        with pytest.raises(FitError, match="cluster="):
            learner.fit(replace(simulated(100)[0], groups=np.zeros(100, int)))

    @pytest.mark.parametrize(
        "setting", [{"min_leaf": 0}, {"max_depth": 0}, {"criterion": "entropy"}, {"seed": -1}]
    )
    def test_bad_settings_are_named(self, learner, setting):
        with pytest.raises(SettingError, match=next(iter(setting))):
            replace(learner, **setting)


class TestDamagedNodes:
    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("left", 0),
            ("left", 10**6),
            ("left", 2),
            ("column", -1),
            ("subset", 10**6),
            ("roots", -1),
            ("risk", np.nan),
            ("vote", 0),
        ],
    )
    def test_values_out_of_range_are_refused(self, name, value):
        nodes = Tree(prune=False).fit(rotterdam()).model.nodes
        damaged = getattr(nodes, name).copy()
        damaged[0] = value
        with pytest.raises(ValueError, match="A tree's"):
            replace(nodes, **{name: damaged})

    def test_wrong_shapes_are_refused(self):
        data = rotterdam()
        nodes = Tree(prune=False).fit(data).model.nodes
        with pytest.raises(ValueError, match="one value for each node"):
            replace(nodes, threshold=nodes.threshold[1:])
        with pytest.raises(ValueError, match="X has only 2"):
            nodes.mean_risk(data.X[:, :2])
