"""Whether everybody had a chance of being followed to tau, and if not, who did not."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from survweight.censoring.augmented import chance_to_reach
from survweight.censoring.covariates import Covariates
from survweight.censoring.response import Response, Weighted
from survweight.data.follow_up import FollowUp, Target
from survweight.data.question import LANDMARK
from survweight.errors import CensoringError, listing
from survweight.formula.frame import Frame
from survweight.formula.values import Column, Factor, as_factor
from survweight.numerics.arrays import Flags, sums_by
from survweight.survival.hazard import Hazard

_NEAR_ZERO = 0.01  # a chance of staying uncensored that is too small to weight by
_SAFE = 0.05  # the chance that a suggested horizon leaves
_TOLERATED_SHARE = 0.01  # of subjects; any continuous covariate has a far tail
_FAR_RATIO, _FAR_ERRORS, _FEWEST_TO_BALANCE = 1.25, 3, 20
_RANGES = 10


def check_strata(hazard: Hazard, tau: float, name: str, levels: tuple[str, ...]) -> None:
    """Refuse strata in which follow-up ends with a censoring before tau."""
    line = hazard.timeline
    last = line.starts[1:] - 1
    ended = np.flatnonzero(hazard.failures[last] > 0)
    if len(ended):
        longest = line.time[last[ended]]
        others = f", as in {len(ended) - 1} other strata" if len(ended) > 1 else ""
        if name == LANDMARK:
            raise CensoringError(
                f"Nobody is followed for tau={tau:g} after landmark {levels[ended[0]]}. Leave that "
                f"landmark out, or use a horizon of up to {longest.min():g}."
            )
        raise CensoringError(
            f"In {name}, nobody at level {levels[ended[longest.argmin()]]!r} is followed to "
            f"tau={tau:g}{others}, so their risk cannot be estimated within strata. The data "
            f"support a horizon of up to {longest.min():g}. Use that, merge levels, or give the "
            "variable as an ordinary term."
        )


def reach_note(
    follow_up: FollowUp, target: Target, hazard: Hazard, covariates: Covariates | None
) -> str:
    """Return a warning if many subjects had almost no chance of being followed to tau."""
    assert target.tau is not None
    if not hazard.is_cox and hazard.total_drop.max() < -np.log(_NEAR_ZERO):
        return ""
    hidden = chance_to_reach(hazard, target) < _NEAR_ZERO
    if hidden.mean() < _TOLERATED_SHARE:
        return _outlier_note(Weighted.of(follow_up, target, hazard), covariates)
    blame = at_fault(hazard, hidden, covariates)
    return (
        f"{hidden.mean():.0%} of subjects had under a {_NEAR_ZERO:.0%} chance of being followed "
        f"to tau={target.tau:g}{blame and f', mainly because of {blame}'}, so weights cannot "
        f"estimate their risk. The data support a horizon of about "
        f"{_supported_horizon(hazard, target.tau):g}. Use that, or augment=True."
    )


def _outlier_note(response: Weighted, covariates: Covariates | None) -> str:
    """Return a warning if the Cox model lets one unusual subject stand for very many."""
    hazard, ipc, largest = response.hazard, response.ipc, response.ipc.max()
    if not hazard.is_cox or largest < max(1 / _SAFE, _TOLERATED_SHARE * len(ipc)):
        return ""
    return (
        f"One subject has a weight of {largest:.0f}, mainly because of an extreme "
        f"{at_fault(hazard, ipc == largest, covariates)}, and may sway the results. Check "
        "that value, or leave augment= at its default."
    )


def at_fault(hazard: Hazard, hidden: Flags, covariates: Covariates | None) -> str:
    """Name the term that most raises the censoring hazard of the `hidden` subjects."""
    if covariates is None or not hazard.is_cox:
        return "" if covariates is None else covariates.strata_name
    excess = (hidden / hidden.sum() - 1 / len(hidden)) @ hazard.X * hazard.coef
    term = max(covariates.terms, key=lambda term: excess[term.columns].sum())
    return " and ".join(term.variables)


def _supported_horizon(hazard: Hazard, tau: float) -> float:
    """Return the last time that nearly everybody, in every stratum, has a safe chance to reach."""
    line, horizon = hazard.timeline, tau
    for stratum, steps in enumerate(map(slice, line.starts, line.starts[1:])):
        relative = hazard.relative[line.stratum == stratum]
        high = np.quantile(relative, 1 - _TOLERATED_SHARE / 2) if len(relative) else 0.0
        unsafe = hazard.total_drop[steps] * high > -np.log(_SAFE)
        horizon = line.time[steps][unsafe].min(initial=horizon)
    unit = 10 ** (np.floor(np.log10(horizon)) - 2) if horizon > 0 else 1.0
    return float(np.floor(horizon / unit) * unit)


def balance_note(response: Response, frame: Frame, names: Iterable[str]) -> str:
    """Name the levels and ranges whose weights do not add up to their count, as good weights do."""
    found, weights = [], response.follow_up.weights
    for name in names:
        groups = _ranges(frame.columns[name])
        codes = groups.codes + 1  # missing values get code 0
        count = sums_by(codes, weights, len(groups.levels) + 1)[1:]
        total, square = (
            sums_by(codes, values, len(count) + 1)[1:]
            for values in (response.w, (response.w - weights) ** 2)
        )
        far = (total > _FAR_RATIO * count) | (count > _FAR_RATIO * total)
        far &= (count >= _FEWEST_TO_BALANCE) & ((total - count) ** 2 > _FAR_ERRORS**2 * square)
        far |= (count >= _FEWEST_TO_BALANCE) & (total > 2 * count)
        found += [
            (
                abs(total[j] - count[j]),
                f"{name} {groups.levels[j]} ({total[j]:,.0f} for {count[j]:,.0f})",
            )
            for j in np.flatnonzero(far)
        ]
    if not found:
        return ""
    return (
        "The weights sum to far from the number of subjects for "
        f"{listing(text for _, text in sorted(found, reverse=True))}, so risks there may be "
        "biased. The default censoring= and augment= allow for that."
    )


def _ranges(column: Column) -> Factor:
    """Return the levels of a column, or its tenths."""
    if not isinstance(column, Factor):
        present = column[~np.isnan(column)]
        if len(np.unique(present)) > 2 * _RANGES:
            edges = np.unique(np.quantile(present, np.arange(1, _RANGES) / _RANGES))
            names = [f"from {a:.4g} to {b:.4g}" for a, b in pairwise(edges)]
            codes = np.where(np.isnan(column), -1, edges.searchsorted(column))
            return Factor(codes, (f"up to {edges[0]:.4g}", *names, f"above {edges[-1]:.4g}"))
    factor = as_factor(column)
    return Factor(factor.codes.astype(np.int64), tuple(f"= {level}" for level in factor.levels))
