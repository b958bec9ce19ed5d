"""Newton's method with step halving, for the logistic and the Cox likelihoods.

With score U, information I and a quadratic penalty S, a step from b is (I + S)^-1 (U - S b). It is
halved until the penalised deviance does not rise (Nocedal and Wright 2006, chapter 3).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import solve_symmetric
from survweight.numerics.sparse import Matrix

_MOST_HALVINGS = 30
_DRIFT = 0.5  # a linear predictor moves by about 1 a step on its way to infinity


@dataclass(frozen=True)
class Point:
    """A log likelihood and its derivatives at `coef`; `deviance` is -2 times its value."""

    coef: Floats
    deviance: float
    score: Floats
    information: Floats


@dataclass(frozen=True)
class Ascent:
    """Where Newton's method stopped.

    `point` is the last one evaluated and `step` leads on from it. If `unbounded`, the
    likelihood has levelled off while some linear predictors run to infinity along `step`.
    """

    point: Point
    step: Floats
    converged: bool
    unbounded: bool = False

    @property
    def coef(self) -> Floats:
        """The best estimate."""
        return self.point.coef + self.step if self.converged else self.point.coef


def ascend(
    evaluate: Callable[[Floats], Point],
    X: Matrix,
    start: Floats,
    *,
    penalty: Floats | None = None,
    tolerance: float = 1e-8,
    most_steps: int = 60,
    restrain: Callable[[Point, Floats, Floats], Floats] | None = None,
) -> Ascent:
    """Minimise deviance + coef' penalty coef until no row of X @ coef moves by `tolerance`.

    ``restrain(point, step, penalty)`` gives a safer step to try in place of Newton's.
    """
    S = np.zeros((len(start),) * 2) if penalty is None else penalty

    def objective(point: Point) -> float:
        return point.deviance + float(point.coef @ S @ point.coef)

    point, flat_steps = evaluate(start), 0
    for remaining in reversed(range(most_steps)):
        score = point.score - S @ point.coef
        step = solve_symmetric(point.information + S, score)
        gain = step @ score
        flat = max(1e-7, 1e-11 * abs(point.deviance))  # a gain too small to matter
        if gain < max(flat, tolerance**2 * X.shape[0]):  # only then is a pass over X worth it
            movement = np.abs(X @ step).max()
            if movement < tolerance:
                return Ascent(point, step, converged=True)
            flat_steps = flat_steps + 1 if gain < flat and movement > _DRIFT else 0
            if flat_steps == 3:
                return Ascent(point, step, converged=False, unbounded=True)
        if not remaining:
            break
        ceiling = objective(point) + 1e-10 * (1 + abs(objective(point)))
        move = step if restrain is None else restrain(point, step, S)
        trials = (evaluate(point.coef + move / 2**halved) for halved in range(_MOST_HALVINGS))
        better = next((trial for trial in trials if objective(trial) <= ceiling), None)
        if better is None:
            break
        point = better
    return Ascent(point, step, converged=False)
