"""Whether everybody had a chance of being followed to tau, and if not, who did not."""

import numpy as np

from survweight.base.terms import Term
from survweight.censoring.weights import Weights
from survweight.errors import CensoringError
from survweight.numerics.arrays import Flags, Floats
from survweight.survival.timeline import Hazard

_NEAR_ZERO = 0.01  # a chance of staying uncensored that is too small to weight by
_SAFE = 0.05  # the chance that a suggested horizon leaves
_TOLERATED_SHARE = 0.01  # of subjects; any continuous covariate has a far tail


def check_strata(weights: Weights, name: str, levels: tuple[str, ...]) -> None:
    """Refuse strata in which follow-up ends with a censoring before tau."""
    outcome = weights.subjects.outcome
    if weights.hazard is None or outcome.time is None:
        return
    line = weights.hazard.timeline
    last = line.starts[1:] - 1
    ended = np.flatnonzero(line.tie[last] >= 0)
    if len(ended):
        longest = outcome.time[line.order[last[ended]]]
        others = f", as in {len(ended) - 1} other strata" if len(ended) > 1 else ""
        raise CensoringError(
            f"In {name}, nobody at level {levels[ended[longest.argmin()]]!r} is followed to "
            f"tau={outcome.tau:g}{others}, so their risk cannot be estimated. The data support "
            f"a horizon of up to {longest.min():g}. Use that, or merge levels."
        )


def positivity_note(weights: Weights, X: Floats | None, terms: tuple[Term, ...]) -> str | None:
    """Return a warning if many subjects had almost no chance of being followed to tau."""
    hazard, outcome = weights.hazard, weights.subjects.outcome
    if hazard is None or outcome.time is None:
        return None
    if weights.cox is None and weights.ipc.max() < 1 / _NEAR_ZERO:
        return None
    line = hazard.timeline
    steps = _log_steps(hazard)
    at_tau = np.add.reduceat(steps, line.starts[:-1])[0 if line.strata is None else line.strata]
    hidden = at_tau * _relative(hazard) > -np.log(_NEAR_ZERO)
    if hidden.mean() < _TOLERATED_SHARE:
        return _outlier_note(weights, X, terms)
    blame = _at_fault(weights, hidden, X, terms)
    return (
        f"{hidden.mean():.0%} of subjects had under a {_NEAR_ZERO:.0%} chance of being followed "
        f"to tau={outcome.tau:g}{blame and f', mainly because of {blame}'}, so their risk cannot "
        f"be estimated. The data support a horizon of about "
        f"{_supported_horizon(hazard, steps, outcome.time, outcome.tau):g}. Use that"
        f"{blame and ', or leave those subjects out'}."
    )


def _outlier_note(weights: Weights, X: Floats | None, terms: tuple[Term, ...]) -> str | None:
    """Return a warning if the Cox model lets one unusual subject stand for very many."""
    largest = weights.ipc.max()
    if weights.cox is None or largest < max(1 / _SAFE, _TOLERATED_SHARE * len(weights.ipc)):
        return None
    return (
        f"One subject has a weight of {largest:.0f}, mainly because of an extreme "
        f"{_at_fault(weights, weights.ipc == largest, X, terms)}, and may sway the results. Check "
        "that value, or transform the variable, as with log(), in the model or in censoring=."
    )


def _relative(hazard: Hazard) -> Floats:
    return hazard.relative if len(hazard.relative) else np.ones(len(hazard.jump))


def _log_steps(hazard: Hazard) -> Floats:
    """Return the fall in log G at each position, for a relative hazard of 1."""
    return hazard.jump if len(hazard.relative) else -np.log1p(-np.minimum(hazard.jump, 1 - 1e-16))


def _at_fault(weights: Weights, hidden: Flags, X: Floats | None, terms: tuple[Term, ...]) -> str:
    """Name the term that most raises the hazard of the hidden subjects."""
    if weights.cox is None or X is None:
        return " and ".join(term.name for term in terms if term.kind == "strata")
    excess = (hidden / hidden.sum() - 1 / len(X)) @ X * weights.cox.coef
    term = max((t for t in terms if t.kind != "strata"), key=lambda t: excess[t.columns].sum())
    return " and ".join(term.variables)


def _supported_horizon(hazard: Hazard, steps: Floats, time: Floats, tau: float) -> float:
    """Return the last time that nearly everybody, in every stratum, has a safe chance to reach."""
    line, horizon, relative = hazard.timeline, tau, _relative(hazard)
    for start, stop in zip(line.starts, line.starts[1:], strict=False):
        rows = line.order[start:stop]
        high = np.quantile(relative[rows], 1 - _TOLERATED_SHARE / 2)
        unsafe = np.flatnonzero(np.cumsum(steps[start:stop]) * high > -np.log(_SAFE))
        if len(unsafe):
            horizon = min(horizon, time[rows[unsafe[0]]])
    unit = 10 ** (np.floor(np.log10(horizon)) - 2) if horizon > 0 else 1.0
    return float(np.floor(horizon / unit) * unit)
