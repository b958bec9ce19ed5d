"""The ridge regression from which boosting starts.

Trees need many events to learn a straight line, and most clinical effects are nearly straight.
Each number x enters as tanh((x - median) / 4 s), standardised, where s is its standard deviation as
judged from its quartiles. That is nearly straight in the bulk of the data, and lets no outlier
decide a slope or get an absurd risk. Each level of a factor has an indicator, left unscaled so that
a rare level is shrunk the most. These rules are our own. All the slopes share one penalty, that of
the greatest marginal likelihood. Few events often put that far too high, so three imagined slopes
join the q real ones, each of size 1.3 / sqrt(q).
"""

from dataclasses import dataclass, replace

import numpy as np

from survweight.base.tags import saved
from survweight.learners.linear.ridge import likeliest_ridge
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.logistic import LogisticLikelihood, logit
from survweight.numerics.sparse import columns_of

_REACH = 4.0  # standard deviations
_QUARTILE_RANGE = 1.349  # of a standard normal
_MOST_LEVELS = 30  # a factor with more is left to the trees
_MOST_FEATURES = 1_000  # with more, the regression would take longer than the trees
_INTERCEPT_RIDGE = 0.1  # towards the overall risk; it keeps a fold without events finite
_RIDGE_RANGE = (1.0, 1e5)
_PRIOR_SLOPES, _JOINT_SD = 3, 1.3
_ROUGHLY = 0.05  # the trees mend what is left
_SAMPLED_ROWS = 10_000


def robust_scales(X: Floats) -> tuple[Floats, Floats]:
    """Return the three quartiles of a vector or of each column, and its 4 s."""
    quartiles = lower, _, upper = np.quantile(X, [0.25, 0.5, 0.75], axis=0)
    deviation = np.where(upper > lower, (upper - lower) / _QUARTILE_RANGE, X.std(axis=0))
    return quartiles, _REACH * np.where(deviation > 0, deviation, 1)


@saved("boost-features")
@dataclass(frozen=True, eq=False)
class StartFeatures:
    """The columns of the regression, besides its intercept.

    Feature j reads `column[j]` of X. It marks `level[j]`, or where that is -1, is
    tanh((x - `median[j]`) / `reach[j]`). Then it loses `centre[j]` and is multiplied by `scale[j]`.
    """

    column: Integers
    level: Integers
    median: Floats
    reach: Floats
    centre: Floats
    scale: Floats

    @classmethod
    def learn(cls, X: Floats, level_counts: Integers) -> "StartFeatures":
        """Choose the features. `level_counts` is 0 for each column that is taken as a number."""
        pairs = [
            (j, level)
            for j, count in enumerate(level_counts)
            if count <= _MOST_LEVELS
            for level in (range(count) if count else [-1])
        ]
        pairs = pairs if len(pairs) <= _MOST_FEATURES else []
        column, level = np.array(pairs, int).reshape(-1, 2).T
        sampled = X[np.random.default_rng(0).permutation(len(X))[:_SAMPLED_ROWS]]
        quartiles, reaches = robust_scales(sampled)
        median, reach = quartiles[1, column], reaches[column]
        unscaled = cls(column, level, median, reach, np.zeros(len(column)), np.ones(len(column)))
        values = unscaled.matrix(sampled)[:, 1:]
        low, high = values.min(axis=0), values.max(axis=0)
        two_valued = ((values == low) | (values == high)).all(axis=0)
        # A step of sqrt(2) bears the same penalty as the two indicators of a factor would.
        spread = np.where(two_valued, (high - low) / np.sqrt(2), values.std(axis=0))
        spread[level >= 0] = 1
        scale = np.divide(1, spread, out=np.zeros(len(column)), where=spread > 0)
        return replace(unscaled, centre=values.mean(axis=0), scale=scale)

    def matrix(self, X: Floats) -> Floats:
        """Return a column of ones, then the features."""
        values = X.take(self.column, axis=1)
        bent = np.tanh((values - self.median) / self.reach)
        values = np.where(self.level < 0, bent, values == self.level)
        return np.column_stack([np.ones(len(X)), (values - self.centre) * self.scale])


class StartRegression:
    """The regression of y on a matrix Z of `StartFeatures`, with weights that count as subjects.

    `signs` holds 1 or -1 for each feature whose slope may have only that sign, and 0 for the rest.
    """

    def __init__(self, Z: Floats, y: Floats, w: Floats, signs: Integers) -> None:
        self.Z, self._y, self._w, self._signs = Z, y, w, np.r_[0, signs]
        self._mean = float(logit(w @ y / w.sum()))
        self._offset, slopes = np.full(len(y), self._mean), np.arange(Z.shape[1]).clip(max=1)
        fixed, likelihood = (
            _INTERCEPT_RIDGE * (1 - slopes),
            LogisticLikelihood(Z, y, w, self._offset),
        )
        prior = (_PRIOR_SLOPES, _JOINT_SD**2 / max(slopes.sum(), 1))
        ridge, self._start = likeliest_ridge(
            likelihood, slopes, fixed=fixed, prior=prior, bounds=_RIDGE_RANGE, tolerance=_ROUGHLY
        )
        self._penalty = ridge * slopes + fixed

    def coefficients(self, rows: Flags) -> Floats:
        """Fit to some rows. A feature whose slope has the forbidden sign is left out."""
        Z, y, w, offset = self.Z[rows], self._y[rows], self._w[rows], self._offset[rows]
        penalty = self._penalty * rows.mean()  # or the mean of the folds would be shrunk too far
        kept = np.ones(Z.shape[1], bool)
        while True:
            coef, likelihood = (
                np.zeros(len(kept)),
                LogisticLikelihood(columns_of(Z, kept), y, w, offset),
            )
            coef[kept] = likelihood.maximise(
                np.diag(penalty[kept]), self._start[kept], _ROUGHLY
            ).coef
            if (coef * self._signs >= 0).all():
                coef[0] += self._mean
                return coef
            kept[np.argmin(coef * self._signs)] = False
