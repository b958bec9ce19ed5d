"""Every statistic of one set of predictions, each computed once and only when asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from pandas.api.types import is_list_like

from survweight.base.checks import check_choice, check_integer, check_number
from survweight.censoring.response import Response
from survweight.data.follow_up import FollowUp, Target
from survweight.errors import SettingError
from survweight.metrics import calibration, calibration_line, discrimination, loss
from survweight.metrics.calibration import HOSMER_LEMESHOW, K_CALIBRATION, DegreesOfFreedom
from survweight.metrics.records import ROUNDING, CalibrationTest, Estimate, Linearised, Unsupported
from survweight.metrics.smooth import DISTANCES, CalibrationCurve
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.ranks import dense_ranks

NOT_REACHED = "nobody was followed to tau"

_MOST_GROUPS = 1_000
_NEARLY_A_RISK = 1e-9  # a score this far outside [0, 1] is there by rounding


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
    "calibration_intercept": Kind("Calibration intercept"),
    "calibration_slope": Kind("Calibration slope"),
    "observed_expected": Kind("Observed / expected", log_scale=True),
    "observed_risk": Kind("Observed risk", (0, 1)),
    "ici": Kind("Integrated calibration index", (0, 1)),
    "e50": Kind("E50", (0, 1)),
    "e90": Kind("E90", (0, 1)),
}
TESTS = {"hosmer_lemeshow": HOSMER_LEMESHOW, "k_calibration": K_CALIBRATION}

# riskRegression::Score takes the standard deviation of the influences with divisor n - 1.
_LIKE_SCORE = ("auc", "brier")


def check_cuts(cuts: Any, name: str = "cuts") -> tuple[float, ...]:
    """Require rising risks strictly between 0 and 1; a 0 or 1 at either end is dropped."""
    values = list(cuts) if is_list_like(cuts) else [cuts]
    values = [float(f"{v:.14g}") if isinstance(v, float) else v for v in values]  # as from arange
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

    cuts: tuple[float, ...] | None = None
    groups: int = 10
    df: DegreesOfFreedom | None = None

    @classmethod
    def checked(cls, cuts: object, groups: int, df: Any) -> "Grouping":
        """Check the user's settings."""
        check_integer("groups", groups, 2, _MOST_GROUPS)
        if isinstance(df, Integral):
            check_integer("df", df, 1)
            df = int(df)
        elif df is not None:
            check_choice("df, unless a whole number,", df, ("groups", "groups - 2"))
        return cls(None if cuts is None else check_cuts(cuts), int(groups), df)

    def on(self, training_rows: bool) -> "Grouping":
        """Settle the default: fitting to the same rows costs two degrees of freedom."""
        return replace(self, df=self.df or ("groups - 2" if training_rows else "groups"))


class Evaluation:
    """Predictions of one target beside the outcomes.

    `respond` is called only if a statistic needs a response. With `folds`, ranks are compared only
    within each.
    """

    def __init__(
        self,
        risk: Floats,
        follow_up: FollowUp,
        target: Target,
        respond: Callable[[Target], Response],
        folds: Integers | None = None,
    ) -> None:
        self.risk, self.follow_up, self.target, self.folds = risk, follow_up, target, folds
        self._respond = respond
        self._shared: dict[str, Linearised] = {}

    @classmethod
    def of(cls, risk: Floats, response: Response) -> "Evaluation":
        """Judge by a response that is at hand."""
        return cls(risk, response.follow_up, response.target, lambda _: response)

    @property
    def response(self) -> Response:
        """The outcome and weights of the evaluated rows."""
        return self._respond(self.target)

    @cached_property
    def _ranks(self) -> Integers:
        return dense_ranks(self.risk, ROUNDING)

    def tied_share(self) -> float:
        """Return the share of pairs, within any folds, that have one prediction."""
        folds = np.zeros(len(self.risk), int) if self.folds is None else self.folds
        ties = np.unique(folds * np.int64(len(folds)) + self._ranks, return_counts=True)[1]
        sizes = np.bincount(folds)
        return int(ties @ (ties - 1)) / max(int(sizes @ (sizes - 1)), 1)

    def probabilities(self) -> Floats:
        """Return the predictions, for a statistic that needs them to be risks."""
        low, high = self.risk.min(), self.risk.max()
        if low < -_NEARLY_A_RISK or high > 1 + _NEARLY_A_RISK:
            raise Unsupported(
                f"the score runs from {low:g} to {high:g}, so it is not a probability"
            )
        return self.risk if low >= 0 and high <= 1 else self.risk.clip(0, 1)

    def tied_probabilities(self) -> Floats:
        """Return `probabilities`, with those that differ only by rounding made equal."""
        risk, count = self.probabilities(), self._ranks.max() + 1
        if count == len(risk):
            return risk
        lowest = np.ones(count)
        np.minimum.at(lowest, self._ranks, risk)
        return lowest[self._ranks]

    @cached_property
    def _lacking(self) -> str:
        event, tau = self.follow_up.event(self.target), self.target.tau
        if not event.any():
            return "there are no events" + ("" if tau is None else " by tau")
        if not (event | self.follow_up.unknown(tau)).all():
            return ""
        unreached = self.follow_up.ended_before(tau).all()
        return NOT_REACHED if unreached else "every subject of known status has the event"

    def need_both_outcomes(self) -> None:
        """Require an event and a known non-event."""
        if self._lacking:
            raise Unsupported(self._lacking)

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
            return discrimination.harrell_c(self._ranks, self.follow_up, self.target, self.folds)
        if name == "brier":
            return loss.brier(self.probabilities(), self.response)
        if name == "cross_entropy":
            return loss.cross_entropy(self.probabilities(), self.response)
        if name == "observed_risk":
            return loss.weighted_mean(self.response)
        self.need_both_outcomes()
        if name == "uno_c":
            return discrimination.uno_c(self._ranks, self.response, self.folds)
        if name == "auc":
            return discrimination.auc(self._ranks, self.response, self.folds)
        if name == "calibration_slope":
            return calibration_line.calibration_slope(self.probabilities(), self.response)
        if name == "calibration_intercept":
            return calibration_line.calibration_intercept(self.probabilities(), self.response)
        observed = self._observed_risk()
        if name == "scaled_brier":
            return loss.scaled_brier(self.linearised("brier"), observed)
        return calibration_line.observed_expected(self.probabilities(), observed, self.follow_up)

    @cached_property
    def calibration_curve(self) -> CalibrationCurve:
        """Observed risk as a smooth function of predicted risk."""
        self.need_both_outcomes()
        return CalibrationCurve.of(self.tied_probabilities(), self.response)

    def _observed_risk(self) -> Linearised:
        observed = self.linearised("observed_risk")
        if not 0 < observed.value < 1:  # an augmented mean can stray, if events are very few
            raise Unsupported("there are too few events or non-events to estimate the risk")
        return observed

    def value(self, name: str) -> float:
        """Return an estimate alone, or NaN."""
        if name == "harrell_c":
            return discrimination.harrell_c_value(
                self._ranks, self.follow_up, self.target, self.folds
            )
        try:
            if name in DISTANCES:
                return self.calibration_curve.distance(name)
            return self.linearised(name).value
        except Unsupported:
            return np.nan

    def correction(self, name: str) -> float:
        """Return the factor by which a statistic's variance exceeds its sum of squares."""
        rows = len(self.risk)
        return rows / max(rows - 1, 1) if name in _LIKE_SCORE else 1.0

    def standard_error(self, name: str, influence: Floats) -> float:
        """Return the standard error of an estimate, or of a difference in it."""
        return float(np.sqrt(self.correction(name) * self.follow_up.variance(influence)))

    def estimate(self, name: str) -> Estimate:
        """Return one of `ESTIMATES`."""
        kind = ESTIMATES[name]
        try:
            if name in DISTANCES:
                return self.calibration_curve.estimate(name, kind.label)
            result = self.linearised(name)
        except Unsupported as reason:
            return Estimate(kind.label, reason=str(reason))
        se = self.standard_error(name, result.influence)
        return Estimate.wald(kind.label, result.value, se, kind.bounds, kind.log_scale)

    def test(self, name: str, grouping: Grouping) -> CalibrationTest:
        """Return one of `TESTS`."""
        try:
            risk, df = self.tied_probabilities(), grouping.df or "groups"
            self.need_both_outcomes()
            if name == "k_calibration":
                return calibration.k_calibration(risk, self.response, grouping.cuts, df)
            overall = self._observed_risk()
            return calibration.hosmer_lemeshow(risk, self.response, overall, grouping.groups, df)
        except Unsupported as reason:
            return CalibrationTest(TESTS[name], reason=str(reason))
