"""Calling positive those whose risk reaches a threshold t.

With a response (y, w) and T = 1(p >= t), each measure is a ratio of w-weighted sums:

    sensitivity   T y / y                        specificity   (1 - T)(1 - y) / (1 - y)
    PPV           T y / T                        NPV           (1 - T)(1 - y) / (1 - T)
    net benefit   T (y - t) / (1 - t), over 1    (Vickers and Elkin, Med Decis Making 2006, 26:565)

The shares get Wilson's interval (JASA 1927, 22:209), at the sample size that their standard error
implies. Unlike Wald's, it keeps a width at 0 and 1.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from survweight.base.tables import Block, Displayable
from survweight.censoring.response import Response
from survweight.metrics.evaluation import Evaluation
from survweight.metrics.loss import weighted_mean
from survweight.metrics.pooling import combine
from survweight.metrics.records import (
    ROUNDING,
    Z_95,
    Estimate,
    Linearised,
    Unsupported,
    estimates_table,
)
from survweight.numerics.arrays import Flags, Floats, sums_by

_SHARES = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "positive": "Share called positive",
}


def lowered(thresholds: Floats | float) -> Floats:
    """Return thresholds that a risk still reaches if it falls short only by rounding."""
    return thresholds - ROUNDING * np.abs(thresholds)


def positives(risk: Floats, response: Response, thresholds: Floats) -> tuple[Floats, Floats]:
    """Return the shares of all subjects who are true and false positives at rising thresholds."""
    passed = np.searchsorted(lowered(thresholds), risk, side="right")
    share = response.w / response.w.sum()
    events = share * response.y
    true, false = (
        np.cumsum(sums_by(passed, part, len(thresholds) + 1)[::-1])[-2::-1]
        for part in (events, share - events)
    )
    return true, false


def net_benefits(risk: Floats, response: Response, thresholds: Floats) -> Floats:
    """Return the net benefit at each of some rising thresholds."""
    true, false = positives(risk, response, thresholds)
    return true - false * thresholds / (1 - thresholds)


def net_benefit(risk: Floats, response: Response, threshold: float) -> Linearised:
    """Return the net benefit at one threshold, with its influences."""
    slope = (risk >= lowered(threshold)) / (1 - threshold)
    return weighted_mean(response, -threshold * slope, slope)


@dataclass(frozen=True, repr=False, eq=False)
class Classification(Displayable):
    """How well a threshold sorts subjects. Those at or above it are called positive.

    Attributes
    ----------
    sensitivity, specificity, ppv, npv, net_benefit : Estimate
    positive : Estimate
        The share of all subjects who are called positive.
    """

    title: str
    threshold: float
    sensitivity: Estimate
    specificity: Estimate
    ppv: Estimate
    npv: Estimate
    positive: Estimate
    net_benefit: Estimate

    @classmethod
    def of(
        cls, title: str, sets: list[Evaluation], threshold: float, imputed: bool
    ) -> "Classification":
        """Pool the evaluations of each imputation or repeat."""
        found, rows = {}, len(sets[0].risk)
        for name, label in (_SHARES | {"net_benefit": "Net benefit"}).items():
            try:
                results, counts = zip(*(_measure(name, e, threshold) for e in sets), strict=True)
            except Unsupported as reason:
                found[name] = Estimate(label, reason=str(reason))
                continue
            pairs = zip(sets, results, strict=True)
            parts = [(r.value, e.standard_error(name, r.influence)) for e, r in pairs]
            pooled = combine(label, parts, rows, imputed=imputed)
            found[name] = _wilson(pooled, float(np.mean(counts))) if name in _SHARES else pooled
        return cls(title, threshold, **found)

    def _estimates(self) -> dict[str, Estimate]:
        return {name: getattr(self, name) for name in (*_SHARES, "net_benefit")}

    def to_frame(self) -> pd.DataFrame:
        """Return each measure as a row."""
        found = self._estimates()
        table = estimates_table(list(found.values())).to_frame()
        return table.set_axis(pd.Index(list(found), name="statistic"))

    def blocks(self) -> list[Block]:
        """Return the table, and why any measure is missing."""
        found = list(self._estimates().values())
        shown = [estimate for estimate in found if not estimate.reason]
        missing = [block for estimate in found if estimate.reason for block in estimate.blocks()]
        return [estimates_table(shown, self.title), *missing]


def _measure(name: str, evaluation: Evaluation, threshold: float) -> tuple[Linearised, float]:
    """Return a measure, and the number of subjects in its denominator."""
    response, called = evaluation.response, evaluation.risk >= lowered(threshold)
    everybody = np.ones(len(called))
    if name == "net_benefit":
        return net_benefit(evaluation.probabilities(), response, threshold), len(called)
    if name == "positive":  # it needs no outcome
        share = response.follow_up.weights / len(called)
        value = float(share @ called)
        return Linearised(value, share * (called - value)), len(called)
    side = called if name in ("sensitivity", "ppv") else ~called
    right, sign = (response.y, 1) if side is called else (1 - response.y, -1)
    if name in ("ppv", "npv"):
        if not response.ipc[side].any():
            where = "at or above" if name == "ppv" else "below"
            raise Unsupported(f"nobody of known status is {where} the threshold")
        return _ratio(response, side, right, sign, side * everybody, 0)
    evaluation.need_both_outcomes()
    return _ratio(response, side, right, sign, right, sign)


def _ratio(
    response: Response, side: Flags, right: Floats, sign: int, bottom: Floats, bottom_slope: int
) -> tuple[Linearised, float]:
    """Divide the sum of `right` on one `side` by that of `bottom`; the signs are slopes in y."""
    total = float(response.w @ bottom)
    if not total > 0:  # an augmented sum can stray
        raise Unsupported("there are too few events or non-events")
    share = response.w / total
    value = float(share @ (side * right))
    slope = share * (side * sign - value * bottom_slope)
    influence = response.influence(share * (side * right - value * bottom), slope)
    return Linearised(value, influence), 1 / float((share * bottom) @ (share * bottom))


def _wilson(wald: Estimate, count: float) -> Estimate:
    """Return a share with Wilson's limits. At 0 or 1 they rest on the effective `count`."""
    share = min(max(wald.estimate, 0.0), 1.0)
    spread = share * (1 - share)
    at_edge = spread * count < 0.5 or wald.se == 0  # under half a subject from it
    k = Z_95**2 / (count if at_edge else spread / wald.se**2)
    centre, margin = share + k / 2, np.sqrt(k * spread + k**2 / 4)
    lower, upper = np.clip(np.array([centre - margin, centre + margin]) / (1 + k), 0, 1).tolist()
    return Estimate(wald.name, share, wald.se, min(lower, share), max(upper, share))
