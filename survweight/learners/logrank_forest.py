"""A random forest that learns from when events happen, and not only from whether they do.

It is grown on each subject's log-rank score (LeBlanc and Crowley, JASA 1993, 88:457),

    M = d - H(V),

where V is follow-up, cut at twice the horizon, d marks the event by then, and H is the Nelson-Aalen
hazard of the whole sample. After a competing event a subject stays at risk, as in Gray's test. The
forest only orders the subjects. Their risks come from a rising curve, fitted to the outcome at the
horizon against out-of-bag predictions, so they rest on no assumption of proportional hazards.

The cut, the size of the leaves and the second step are our own rules.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from survweight.base.tags import saved
from survweight.learners.base import Learner, Model, Trained, TrainingSet
from survweight.learners.outcomes import overall_risk
from survweight.learners.recalibration import Recalibration
from survweight.learners.trees import Forest
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.logistic import logit, outcome_worth
from survweight.survival.timeline import Timeline

_REACH = 2.0  # horizons
_LEAF = 0.35  # times the square root of the subjects, over that of the share with an event


@saved("logrank-forest-model")
@dataclass(frozen=True, eq=False, repr=False)
class LogRankForestModel(Model):
    """A `forest` that orders the subjects, and the `link` from its log odds to the risk."""

    forest: Model
    link: Recalibration

    def risk(self, X: Floats) -> Floats:
        """Return the risk of each row."""
        return self.link.risk(logit(self.forest.risk(X)))

    def method(self) -> str:
        """Return the method in words."""
        return (
            f"{self.forest.method()} The trees' outcome was the log-rank score, from follow-up to "
            "twice the horizon, and out-of-bag predictions were calibrated to the risk."
        )


@dataclass(frozen=True)
class LogRankForest(Learner):
    """A forest of so many `trees` on log-rank scores. The outcome must have follow-up times."""

    trees: int = 200
    seed: int = 0

    title: ClassVar[str] = "Survival forest"

    def fit(self, training: TrainingSet) -> Trained:
        """Grow the forest, and calibrate it."""
        assert training.follow_up is not None
        weights, (event, scores) = training.follow_up.weights, log_rank_scores(training)
        risk, share = overall_risk(training.y, training.w), float(weights @ event) / len(event)
        # On this scale, the log odds of a leaf's mean move about as its log hazard does.
        y = risk + risk * (1 - risk) * scores / share
        leaf = math.ceil(_LEAF * math.sqrt(len(y) / share))
        forest = Forest(trees=self.trees, min_leaf=leaf, seed=self.seed)
        grown = forest.fit(replace(training, y=y, w=weights))
        assert grown.held_out is not None
        score = logit(grown.held_out())
        subjects = training.w * outcome_worth(training.y, training.w)
        link = Recalibration.learn(score, training.y, subjects)
        return Trained(
            LogRankForestModel(grown.model, link), partial(link.risk, score), grown.basis
        )


def log_rank_scores(training: TrainingSet) -> tuple[Flags, Floats]:
    """Return d and M."""
    follow_up, target = training.follow_up, training.target
    assert follow_up is not None
    assert target.tau is not None
    reach = replace(target, tau=_REACH * target.tau)
    line, event = Timeline.of(follow_up, reach.tau), follow_up.event(reach)
    line = replace(line, step=np.where(follow_up.competing(target), len(line.time) - 1, line.step))
    at_risk = line.at_risk(follow_up.weights)
    jumps = line.leaving(follow_up.weights * event) / np.maximum(at_risk, 1e-300)
    return event, event - line.cumulative(jumps)[line.step]
