"""Every statistic of one set of predictions, each computed once and only when asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from pandas.api.types import is_list_like

from survweight.base.checks import check_choice, check_integer, check_number
from survweight.censoring.weights import Subjects, Weights
from survweight.errors import SettingError
from survweight.metrics import calibration, discrimination, loss
from survweight.metrics.calibration import HOSMER_LEMESHOW, K_CALIBRATION, DegreesOfFreedom
from survweight.metrics.records import CalibrationTest, Estimate, Linearised, Unsupported
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.ranks import dense_ranks

_MOST_GROUPS = 1_000
# BLAS can round a row differently by its position, which must not break a tie between equal rows.
_ROUNDING = 1e-13


class Kind(NamedTuple):
    """How an estimate is shown, and how its interval is formed."""

    label: str
    bounds: tuple[float, float] = (-np.inf, np.inf)
    log_scale: bool = False


ESTIMATES = {
    "harrell_c": Kind("Harrell's C", (0, 1)),
    "uno_c": Kind("Uno's C", (0, 1)),
    "auc": Kind("AUC", (0, 1)),
    "brier": Kind("Brier score", (0, 1)),
    "scaled_brier": Kind("Scaled Brier score", (-np.inf, 1)),
    "cross_entropy": Kind("Cross-entropy", (0, np.inf)),
    "calibration_slope": Kind("Calibration slope"),
    "observed_expected": Kind("Observed / expected", log_scale=True),
    "observed_risk": Kind("Observed risk", (0, 1)),
}
TESTS = {"hosmer_lemeshow": HOSMER_LEMESHOW, "k_calibration": K_CALIBRATION}

# riskRegression::Score takes the standard deviation of the influences with divisor n - 1.
_LIKE_SCORE = ("auc", "brier")


def check_cuts(cuts: Any, name: str = "cuts") -> tuple[float, ...]:
    """Require rising risks strictly between 0 and 1; a 0 or 1 at either end is dropped."""
    values = list(cuts) if is_list_like(cuts) else [cuts]
    for value in values:
        check_number(f"Each of {name}, being a risk,", value, 0, 1, closed=True)
    inner = tuple(float(value) for value in values if value not in (0, 1))
    if not 0 < len(inner) <= _MOST_GROUPS or any(a >= b for a, b in pairwise(values)):
        raise SettingError(
            f"{name} must be 1 to {_MOST_GROUPS:,} rising risks, such as [0.05, 0.1]; got {cuts!r}."
        )
    return inner


@dataclass(frozen=True)
class Grouping:
    """The settings of the two calibration tests."""

    cuts: tuple[float, ...] | None
    groups: int
    df: DegreesOfFreedom

    @classmethod
    def checked(cls, cuts: object, groups: int, df: object, on_training_rows: bool) -> "Grouping":
        """Check the user's settings. Fitting to the same rows costs two degrees of freedom."""
        check_integer("groups", groups, 2, _MOST_GROUPS)
        if df is None:
            df = "groups - 2" if on_training_rows else "groups"
        if isinstance(df, Integral):
            check_integer("df", df, 1)
        else:
            check_choice("df, unless a whole number,", df, ("groups", "groups - 2"))
        rule = int(df) if isinstance(df, Integral) else str(df)
        return cls(None if cuts is None else check_cuts(cuts), int(groups), rule)


class Evaluation:
    """Predictions beside outcomes. `get_weights` is called only if a statistic needs them."""

    def __init__(
        self, risk: Floats, subjects: Subjects, get_weights: Callable[[], Weights]
    ) -> None:
        self.risk, self.subjects, self._get_weights = risk, subjects, get_weights
        self._shared: dict[str, Linearised] = {}

    @property
    def weights(self) -> Weights:
        """The censoring weights of the evaluated rows."""
        return self._get_weights()

    @cached_property
    def _ranks(self) -> Integers:
        return dense_ranks(self.risk, _ROUNDING)

    def probabilities(self) -> Floats:
        """Return the predictions, for a statistic that needs them to be risks."""
        low, high = self.risk.min(), self.risk.max()
        if low < 0 or high > 1:
            raise Unsupported(
                f"the score runs from {low:g} to {high:g}, so it is not a probability"
            )
        return self.risk

    def tied_probabilities(self) -> Floats:
        """Return `probabilities`, with those that differ only by rounding made equal."""
        risk, count = self.probabilities(), self._ranks.max() + 1
        if count == len(risk):
            return risk
        lowest = np.ones(count)
        np.minimum.at(lowest, self._ranks, risk)
        return lowest[self._ranks]

    def need_both_outcomes(self) -> None:
        """Require an event and a known non-event."""
        outcome = self.subjects.outcome
        if not outcome.event.any():
            raise Unsupported("there are no events" + " by tau" * (outcome.time is not None))
        if (outcome.event | outcome.unknown).all():
            raise Unsupported("every subject of known status has the event")

    def linearised(self, name: str) -> Linearised:
        """Return an estimate with its influences, or raise `Unsupported`."""
        if name in self._shared:
            return self._shared[name]
        result = self._compute(name)
        if name in ("observed_risk", "brier"):  # others are built from these
            self._shared[name] = result
        return result

    def _compute(self, name: str) -> Linearised:
        if name == "harrell_c":
            return discrimination.harrell_c(self._ranks, self.subjects)
        if name == "brier":
            return loss.brier(self.probabilities(), self.weights)
        if name == "cross_entropy":
            return loss.cross_entropy(self.probabilities(), self.weights)
        if name == "observed_risk":
            return loss.weighted_mean(self.subjects.outcome.event, self.weights)
        self.need_both_outcomes()
        if name == "uno_c":
            return discrimination.uno_c(self._ranks, self.weights)
        if name == "auc":
            return discrimination.auc(self._ranks, self.weights)
        if name == "calibration_slope":
            return calibration.calibration_slope(self.probabilities(), self.weights)
        observed = self.linearised("observed_risk")
        if name == "scaled_brier":
            return loss.scaled_brier(self.linearised("brier"), observed)
        return calibration.observed_expected(self.probabilities(), observed, self.subjects)

    def value(self, name: str) -> float:
        """Return an estimate alone, or NaN."""
        if name == "harrell_c":
            return discrimination.harrell_c_value(self._ranks, self.subjects)
        try:
            return self.linearised(name).value
        except Unsupported:
            return np.nan

    def standard_error(self, name: str, influence: Floats) -> float:
        """Return the standard error of an estimate, or of a difference in it."""
        rows = len(influence)
        correction = rows / max(rows - 1, 1) if name in _LIKE_SCORE else 1.0
        return float(np.sqrt(correction * self.subjects.variance(influence)))

    def estimate(self, name: str) -> Estimate:
        """Return one of `ESTIMATES`."""
        kind = ESTIMATES[name]
        try:
            result = self.linearised(name)
        except Unsupported as reason:
            return Estimate(kind.label, reason=str(reason))
        se = self.standard_error(name, result.influence)
        return Estimate.wald(kind.label, result.value, se, kind.bounds, kind.log_scale)

    def test(self, name: str, grouping: Grouping) -> CalibrationTest:
        """Return one of `TESTS`."""
        try:
            risk = self.tied_probabilities()
            self.need_both_outcomes()
            if name == "k_calibration":
                return calibration.k_calibration(risk, self.weights, grouping.cuts, grouping.df)
            overall = self.linearised("observed_risk")
            return calibration.hosmer_lemeshow(
                risk, self.weights, overall, grouping.groups, grouping.df
            )
        except Unsupported as reason:
            return CalibrationTest(TESTS[name], reason=str(reason))
