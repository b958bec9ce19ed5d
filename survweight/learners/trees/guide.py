"""A smooth estimate of risk, for a tree to learn in place of the noisy outcome.

A tree that copies a better model can afford many more splits than one that sees only the outcomes.
The form of the guide is our own:

    guide(x) = p(x) + g f(x)

p is the ridge regression that boosting starts from, with a square for each number, and f is a small
forest of its residuals, which finds steps and interactions. g is the slope of held-out residuals
on f, kept from 0 to 1.5, so the forest counts only as far as other subjects bear it out. Each fold
of the cross-validation has a guide made without it; g and the size of the ridge are all they share.
"""

import math

import numpy as np

from survweight.base.parallel import thread_map
from survweight.learners.base import TrainingSet
from survweight.learners.boosting.start import StartFeatures, StartRegression
from survweight.learners.trees.growing import grow, limits, total_weight
from survweight.learners.trees.nodes import Nodes
from survweight.learners.trees.splitting import Ranked
from survweight.numerics.arrays import Flags, Floats, weight_worth
from survweight.numerics.logistic import expit

_TREES, _FEWEST_TREES = 60, 10  # in all, and for each fold
_PARTS = 3
_MOST_TRUST = 1.5
_LEAST_SHARE = 0.25  # of p, and of 1 - p, that the forest must leave
_SQUARE_SCALE = 0.35  # so a curve is shrunk more than a slope
_FEW_VALUES, _MOST_SQUARES = 5, 100


def guides(training: TrainingSet, data: Ranked, samples: list[Flags], seed: int) -> list[Ranked]:
    """Return `data` with a guide as its outcome, once for each of `samples`.

    `data` ranks the rows that have weight, and each sample marks some of them. The first has them
    all. Any others are the folds' training rows, and the mean of their guides is the first's.
    """
    sets = [training, training.validation] if training.validation else [training]
    X, y, w = map(
        np.concatenate,
        zip(*((s.X[s.w > 0], s.y[s.w > 0], s.w[s.w > 0]) for s in sets), strict=True),
    )
    Z, own, folds = _features(data, X), slice(len(data.w)), samples[1:] or samples
    regression = StartRegression(Z[own], y[own], data.w * data.worth, np.zeros(Z.shape[1] - 1, int))
    trees = max(_TREES // len(folds), _FEWEST_TREES)

    def parts(fold: int) -> tuple[Floats, Floats, Floats]:
        p, held = expit(Z @ regression.coefficients(folds[fold])), w.copy()
        held[own] *= ~folds[fold]
        # Trees split only where the mean outcome is between 0 and 1.
        residuals = _with_outcome(data, 0.5 + (y - p)[own] / 4)
        forest = _forest(residuals, folds[fold], trees, np.random.default_rng([seed, fold]))
        f = 4 * (forest.mean_risk(X) - 0.5)
        return p[own], f[own], np.array([held @ (f * (y - p)), held @ f**2])

    p, f, sums = map(np.array, zip(*thread_map(parts, range(len(folds))), strict=True))
    trust = np.clip(sums[:, 0].sum() / max(sums[:, 1].sum(), 1e-300), 0, _MOST_TRUST)
    by_fold = np.clip(p + trust * f, _LEAST_SHARE * p, 1 - _LEAST_SHARE * (1 - p))
    return [
        _with_outcome(data, guide + np.average(y[own] - guide, weights=data.w * rows))
        for guide, rows in zip([by_fold.mean(axis=0), *by_fold], samples, strict=False)
    ]


def _features(data: Ranked, X: Floats) -> Floats:
    """Return the columns of the regression, as learned from the first rows, those of `data`."""
    values = np.diff(data.starts)
    features = StartFeatures.learn(X[: len(data.w)], values * (data.is_factor & (values > 2)))
    Z = features.matrix(X)
    curved = 1 + np.flatnonzero((~data.is_factor & (values > _FEW_VALUES))[features.column])
    if len(curved) > _MOST_SQUARES:
        return Z
    return np.hstack([Z, _SQUARE_SCALE * (Z[:, curved] ** 2 - 1)])


def _forest(data: Ranked, rows: Flags, trees: int, rng: np.random.Generator) -> Nodes:
    """Grow trees on random parts of some `rows`, with the forest's usual settings."""
    min_leaf, mtry = math.sqrt(total_weight(data)) / _PARTS, math.ceil(math.sqrt(len(data.ranks)))
    bags = (rng.integers(_PARTS, size=(trees, len(rows)), dtype=np.uint8) == 0) & rows
    bags[np.arange(trees), rng.choice(np.flatnonzero(rows), trees)] = True  # so none is empty
    rules = limits(data, min_leaf, 30, "gini", mtry=mtry, charge_levels=True)
    return grow(data, rules, bags, int(rng.integers(2**63))).nodes


def _with_outcome(data: Ranked, y: Floats) -> Ranked:
    """Swap the outcome. One that varies less than labels do makes each subject worth more."""
    mean = data.w @ y / data.w.sum()
    variance = data.w @ (y - mean) ** 2 / data.w.sum()
    worth = weight_worth(data.w) * max(mean * (1 - mean), 1e-12) / max(variance, 1e-24)
    return data._replace(wy=data.w * y, worth=float(worth))
