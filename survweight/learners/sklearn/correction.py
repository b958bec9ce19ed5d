"""The check that an outside estimator's probabilities are risks, and the remedy if not.

A classifier can accept weights and still not give risks: pure leaves ignore the weights, and class
weights or priors move every probability. So each row gets a probability p from a fit to the other
folds, and the classifier is taken as it stands only if

    |sum w (y - p)| <= sqrt(sum w^2 (y - mean y)^2),

that is, if its mean is within one standard error of the observed risk. Otherwise the held-out p
are mapped to risks by a rising logistic curve (Platt 1999), which every prediction then follows.
The margin is our own rule: a classifier that honours the weights is far inside it, since it was
fitted to nearly the same outcomes, and a bias inside it is less than the data can show.
"""

from dataclasses import dataclass

import numpy as np

from survweight.base.tags import saved
from survweight.learners.base import TrainingSet
from survweight.learners.recalibration import Recalibration
from survweight.numerics.arrays import Floats, weight_worth
from survweight.numerics.logistic import logit


@saved("estimator-correction")
@dataclass(frozen=True, eq=False)
class MeanCorrection:
    """The map from a biased classifier's probabilities to risks.

    Attributes
    ----------
    curve
        From the log odds of a probability to risk.
    margin
        Probabilities are kept this far from 0 and 1, where log odds are infinite.
    predicted, observed
        The mean held-out probability, and the risk that it should have been.
    """

    curve: Recalibration
    margin: float
    predicted: float
    observed: float

    @classmethod
    def if_needed(cls, held_out: Floats, training: TrainingSet) -> "MeanCorrection | None":
        """Return a correction, or None if the held-out mean is right."""
        known = training.w > 0
        p, y, w = held_out[known], training.y[known], training.w[known]
        if abs(w @ (y - p)) <= np.linalg.norm(w * (y - training.mean_risk)):
            return None
        # 0 goes a step below the least other probability, so as not to flatten the curve.
        distance = np.minimum(p, 1 - p)
        margin = float(max(distance[distance > 0].min(initial=0.1) / 2, 1e-12))
        curve = Recalibration.learn(logit(p.clip(margin, 1 - margin)), y, w * weight_worth(w))
        return cls(curve, margin, float(w @ p / w.sum()), training.mean_risk)

    def risk(self, probability: Floats) -> Floats:
        """Return the risk for each of the classifier's probabilities."""
        return self.curve.risk(logit(probability.clip(self.margin, 1 - self.margin)))


def in_words(correction: MeanCorrection | None) -> list[str]:
    """Return the sentence that reports a correction, if there is one."""
    if correction is None:
        return []
    return [
        f"Its cross-validated probabilities averaged {correction.predicted:.3g} against "
        f"an observed risk of {correction.observed:.3g}, so they were recalibrated."
    ]
