"""Gradient boosting of the log odds, from a ridge regression.

The log odds z(x) start as a regression (see `start`). Each round adds a small tree, `rate` times
Newton's step in each leaf for the loss w (log(1 + e^z) - y z):

    step = sum w (y - p) / (sum w p (1 - p) + 10),    p = 1 / (1 + e^-z)

(Friedman 2001; the trees are LightGBM's, Ke et al. 2017, with the random cut points of Geurts,
Ernst and Wehenkel 2006). The loss is convex for any y, so an augmented outcome needs no change.

One such sequence is grown for each fold, without that fold's rows, and all stop at the round with
the least held-out Brier score, which may be round 0, and is at most 0.4 events / `rate`. The model
is the mean of their log odds. These rules are our own: the mean costs no refit, and is steadier
than one sequence would be.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import ClassVar

import numpy as np

from survweight.base.checks import check_integer, check_number
from survweight.base.parallel import progress_bar, row_blocks, thread_map
from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.errors import FitError, SettingError, did_you_mean, listing
from survweight.learners.base import Learner, Trained, TrainingSet
from survweight.learners.boosting.growing import BinnedRows, FoldBooster, mean_of_trees
from survweight.learners.boosting.model import BoostedSum, BoostModel
from survweight.learners.boosting.start import StartFeatures, StartRegression
from survweight.learners.outcomes import overall_risk, risk_bounds
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Floats, Integers, sums_by
from survweight.numerics.logistic import expit, outcome_worth

_MOST_ROUNDS = 10_000
_ROUNDS_PER_LOOK = 5
_PATIENCE = 4  # looks without a better score, or a fifth of those made if that is more
_STEPS_PER_EVENT = 0.4  # rounds times rate
_LEAF_RANGE = (4, 31)
_FREE_LEVELS = 3
_ROWS_WORTH_THREADS = 2_000


@saved("boost")
@dataclass(frozen=True, kw_only=True)
class Boost(Learner):
    """Gradient-boosted trees that improve on a ridge logistic regression.

    Its settings are those of :func:`~survweight.ipcw_boost`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000, seed=1)
    >>> boost = sw.Boost(monotone={"age": 1})
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sbp + smoking", cohort, boost, tau=5)
    >>> importance = fit.model.importance()
    >>> max(importance, key=importance.get)
    'age'
    """

    rounds: int | None = None
    leaves: int | None = None
    rate: float = 0.2
    min_leaf: int = 20
    monotone: Mapping[str, int] | None = None
    folds: int = 5
    seed: int = 0

    title: ClassVar[str] = "Gradient boosting"
    takes_validation: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.rounds is not None:
            check_integer("rounds", self.rounds, 0, _MOST_ROUNDS)
        if self.leaves is not None:
            check_integer("leaves", self.leaves, 2, 1_024)
        check_number("rate", self.rate)
        check_number("rate", self.rate, 0, 1, closed=True)
        check_integer("min_leaf", self.min_leaf, 1, 10**9)
        check_integer("folds", self.folds, 2, 50)
        check_integer("seed", self.seed, 0)
        if self.monotone is not None:
            if not isinstance(self.monotone, Mapping) or not all(
                isinstance(sign, Real) and not isinstance(sign, bool) and sign in (-1, 0, 1)
                for sign in self.monotone.values()
            ):
                raise SettingError(
                    "monotone must give terms a direction of 1 (rising) or -1 (falling), as in "
                    f'{{"age": 1}}; got {self.monotone!r}.'
                )
            object.__setattr__(self, "monotone", {k: int(v) for k, v in self.monotone.items()})

    def fit(self, training: TrainingSet) -> Trained:
        """Grow a sequence of trees for each fold, and average them."""
        if self.rounds is not None and training.validation is not None:
            raise SettingError(
                f"validation= is for choosing the rounds, but rounds={self.rounds} is given. "
                "Leave out one of them."
            )
        monotone = dict(self.monotone or {})
        folds = training.folds(self.folds, self.seed)
        sequences = _Sequences(self, training, folds, _signs(monotone, training.terms))
        if self.rounds is None:
            tuning = _tune(sequences)
            rounds = int(tuning["rounds"][tuning.chosen])
        else:
            tuning, rounds = None, int(self.rounds)
            for done in range(0, rounds, _ROUNDS_PER_LOOK):  # in steps, to heed Ctrl-C
                sequences.grow(min(_ROUNDS_PER_LOOK, rounds - done))
        parts, gains = sequences.parts(rounds)
        coef = np.mean([part.coef for part in parts], axis=0)
        trees = mean_of_trees([part.trees for part in parts])
        model = BoostModel(
            BoostedSum(sequences.features, coef, trees, sequences.bounds),
            gains,
            training.terms,
            rounds,
            sequences.leaves,
            float(self.rate),
            len(parts),
            {name: sign for name, sign in monotone.items() if sign},
            tuning,
        )
        notes = []
        if tuning is not None and rounds == _MOST_ROUNDS:
            notes.append(f"Boosting was still improving after {rounds:,} rounds. Raise rate.")
        return Trained(
            model,
            partial(_held_out, parts, training.X, folds),
            f"{len(parts)}-fold cross-validated predictions",
            tuple(notes),
            folds=folds,
        )


class _Sequences:
    """Every fold's regression and trees, on the rows that have weight."""

    def __init__(
        self, settings: Boost, training: TrainingSet, folds: Integers, signs: Integers
    ) -> None:
        known = training.w > 0
        X, y, w = training.X[known], training.y[known], training.w[known]
        self._y, self._w, self._width = y, w * outcome_worth(y, w), X.shape[1]
        self._rate = float(settings.rate)
        mean_risk, subjects = overall_risk(y, w), float(self._w.sum())
        self.bounds = risk_bounds(subjects, mean_risk)
        events = subjects * min(mean_risk, 1 - mean_risk)
        self.leaves = int(settings.leaves or np.clip(round(np.sqrt(events) / 8), *_LEAF_RANGE))
        # Among a few dozen events, held-out scores can follow a chance pattern for ever.
        affordable = (
            _STEPS_PER_EVENT * events / self._rate if training.validation is None else np.inf
        )
        self.most_rounds = int(np.clip(affordable, _ROUNDS_PER_LOOK, _MOST_ROUNDS))
        # Rows of known status are dealt out first, so their folds are the lowest numbers.
        held = folds[known] == np.unique(folds[known])[:, None]
        if len(held) < 2:
            raise FitError("Boosting holds out whole clusters, so it needs at least 2; found 1.")

        level_counts = _level_counts(training.terms)
        self.features = StartFeatures.learn(training.X, level_counts)
        self._Z = self.features.matrix(X)
        regression = StartRegression(self._Z, y, self._w, signs[self.features.column])
        # By chance alone, the best split of a factor gains in proportion to its levels, and does
        # the more harm. The power is our own choice, from simulations.
        self._discount = (_FREE_LEVELS / level_counts.clip(min=_FREE_LEVELS)) ** 1.5
        parameters = {
            "learning_rate": self._rate,
            "num_leaves": self.leaves,
            # LightGBM counts the rows that are left out, too.
            "min_data_in_leaf": round(settings.min_leaf * len(held) / (len(held) - 1)),
            "monotone_constraints": signs.tolist() if signs.any() else None,
            "feature_contri": self._discount.tolist(),
        }
        self._validation = validation = training.validation
        binned = BinnedRows(
            X, np.flatnonzero(level_counts), parameters, validation.X if validation else None
        )
        threaded = len(y) >= _ROWS_WORTH_THREADS
        self._coefs = np.array(thread_map(regression.coefficients, ~held, light=not threaded))
        start = self._coefs @ self._Z.T
        teams = row_blocks(len(held), 1 if threaded else len(held))
        seeds = np.random.default_rng(settings.seed).integers(2**31, size=len(teams)).tolist()
        self._boosters = [
            FoldBooster(binned, y, self._w * ~held[team], start[team], seed)
            for team, seed in zip(teams, seeds, strict=True)
        ]
        # Each row is judged by the sequence that left it out, and a validation row by them all.
        if validation is None:
            self._judged, self._votes, self._start = (y, w), held, start
        else:
            self._judged, self._votes = (validation.y, validation.w), 1 / len(held)
            self._start = self._coefs @ self.features.matrix(validation.X).T

    def grow(self, rounds: int) -> None:
        """Add some rounds to each sequence."""
        thread_map(lambda booster: booster.grow(rounds), self._boosters)

    def brier_score(self) -> float:
        """Return that of the rows that are judged."""
        log_odds = self._start + np.vstack([booster.added for booster in self._boosters])
        (y, w), risk = self._judged, expit((self._votes * log_odds).sum(axis=0)).clip(*self.bounds)
        return float(w @ (y * (1 - 2 * risk) + risk**2) / w.sum())

    def parts(self, rounds: int) -> tuple[list[BoostedSum], Floats]:
        """Return each fold's model after some rounds, and the mean deviance owed to each column."""
        grown = [booster.trees(rounds, self._width) for booster in self._boosters]
        sequences = (trees for team, _ in grown for trees in team)
        parts = [
            BoostedSum(self.features, coef, trees, self.bounds)
            for coef, trees in zip(self._coefs, sequences, strict=True)
        ]
        # The regression's fall in deviance is split by the trapezoid rule along its slopes. A
        # split's gain is for a whole Newton step, of which a share r earns r (2 - r).
        y, w, coef = self._y, self._w, np.mean(self._coefs, axis=0)
        residuals = w * (2 * y - w @ y / w.sum() - expit(self._Z @ coef))
        by_slopes = sums_by(self.features.column, (coef * (residuals @ self._Z))[1:], self._width)
        split_gains = sum(gains for _, gains in grown) / self._discount
        by_splits = split_gains * self._rate * (2 - self._rate)
        return parts, (by_slopes + by_splits / (len(parts) - 1)) / w.sum()


def _tune(sequences: _Sequences) -> TuningPath:
    """Grow the sequences until their held-out score has stopped improving."""
    scores, best = [sequences.brier_score()], 0
    with progress_bar("Boosting", None) as bar:
        for look in range(1, sequences.most_rounds // _ROUNDS_PER_LOOK + 1):
            sequences.grow(_ROUNDS_PER_LOOK)
            bar.update(_ROUNDS_PER_LOOK)
            scores.append(sequences.brier_score())
            best = look if scores[look] < scores[best] else best
            if look - best >= max(_PATIENCE, look // 5):
                break
    tried = {"rounds": _ROUNDS_PER_LOOK * np.arange(len(scores))}
    return TuningPath(tried, np.array(scores), best, "Brier score")


def _held_out(parts: list[BoostedSum], X: Floats, folds: Integers) -> Floats:
    risk = np.empty(len(X))
    for fold, part in enumerate(parts):
        rows = folds % len(parts) == fold  # a fold without a model of its own taught none of them
        risk[rows] = part.risk(X[rows])
    return risk


def _level_counts(terms: tuple[Term, ...]) -> Integers:
    """Return the levels of each column: 0 for a number, and for two levels, which act as one."""
    return np.array(
        [len(term.levels) if len(term.levels) > 2 else 0 for term in terms for _ in term.labels]
    )


def _signs(monotone: Mapping[str, int], terms: tuple[Term, ...]) -> Integers:
    """Return the direction in which each column may move the risk, or 0 for either."""
    signs, by_name = np.zeros(terms[-1].columns.stop, int), {term.name: term for term in terms}
    for name, sign in monotone.items():
        if name not in by_name:
            advice = did_you_mean(name, by_name) or f" Its terms are: {listing(by_name, 15)}."
            raise SettingError(f"monotone names {name!r}, which is not in the formula.{advice}")
        term = by_name[name]
        if sign and (len(term.levels) > 2 or len(term.labels) > 1):
            raise SettingError(
                f"monotone needs a single number or a factor of two levels, and {name} has "
                f"{len(term.levels) or len(term.labels)} levels or columns. Enter it as one number."
            )
        signs[term.columns] = sign
        for other in terms:
            shared = set(term.variables) & set(other.variables)
            if sign and shared and not monotone.get(other.name):
                raise SettingError(
                    f"monotone cannot hold for {name} while {other.name} also reads "
                    f"{listing(sorted(shared))}. Drop that term, or give it a direction too."
                )
    return signs
