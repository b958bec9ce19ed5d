"""The dual problem: minimise b'Kb / 2 - t'b, each b[i] lying between 0 and its own bound.

With no equality constraint, any subset of the variables is a problem of the same form. So a step
takes the variables furthest from optimal and solves for them alone. Once a subset is small its
kernel matrix is formed, and a compiled loop optimises two variables at a time.
"""

from dataclasses import dataclass

import numpy as np

from survweight.learners.svm.kernel import Gram
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import kernel, vector_kernel

MOST_DENSE = 1024  # a power of 2, for the mask below

_INDEX_BITS = MOST_DENSE - 1
_LEAST_DENSE = 256
_ROOM = 1.5  # a dense subset's size, over the number of variables inside their bounds
_DENSE_STEPS = 5000
_SUBSET_SIZE = 2048
_SUBSET_ROUNDS = 24
_REDUCTION = 0.1  # a subset is solved until its violation is this share of what it was
_LEAST_SPREAD = 0.01


@dataclass
class Dual:
    """One problem and its current solution `coef`, with `fitted` = K coef."""

    target: Floats
    low: Floats
    high: Floats
    coef: Floats
    fitted: Floats
    iterations: int = 0

    @classmethod
    def start(cls, target: Floats, bound: Floats) -> "Dual":
        """Begin at zero. A variable whose bound is 0 stays there, but is still fitted."""
        low, high = np.minimum(bound, 0), np.maximum(bound, 0)
        return cls(target, low, high, np.zeros(len(bound)), np.zeros(len(bound)))

    def among(self, rows: Integers) -> "Dual":
        """Return the problem in some variables, the others staying as they are."""
        return Dual(
            self.target[rows], self.low[rows], self.high[rows], self.coef[rows], self.fitted[rows]
        )

    def violation(self) -> float:
        """Return the largest violation of the KKT conditions."""
        return _violation(self.target, self.low, self.high, self.coef, self.fitted)

    def allowance(self, tolerance: float) -> float:
        """Return the violation to stop at: less if the scores barely vary, to keep their order."""
        spread = _spread(self.fitted, self.low, self.high)
        return tolerance * min(max(spread, _LEAST_SPREAD), 1.0)

    def is_optimal(self, tolerance: float) -> bool:
        """Say whether the KKT conditions hold closely enough."""
        return self.violation() <= self.allowance(tolerance)

    def duality_gap(self) -> float:
        """Return the primal objective less the dual, as a share of the primal."""
        residual = self.target - self.fitted
        loss = np.maximum(self.low * residual, self.high * residual)
        primal = self.coef @ self.fitted / 2 + loss.sum()
        return float((loss - self.coef * residual).sum() / primal) if primal > 0 else 0.0


def improve(gram: Gram, dual: Dual, allowance: float, most_steps: int) -> bool:
    """Optimise one subset of the variables; return False if there was nothing to do."""
    violation = dual.violation()
    if not violation > allowance:
        return False
    inside = _count_inside(dual.low, dual.high, dual.coef)
    if len(dual.coef) > 2 * _SUBSET_SIZE:
        size = _SUBSET_SIZE
    else:
        size = min(max(_LEAST_DENSE, int(_ROOM * inside)), MOST_DENSE)
    rows = _most_promising(dual, size)
    part, block = dual.among(rows), gram.among(rows)
    goal = max(_REDUCTION * violation, allowance / 2)
    if len(rows) <= MOST_DENSE:
        residual = part.target - part.fitted
        steps = min(most_steps, _DENSE_STEPS)
        part.iterations = _descend(
            block.dense(), part.low, part.high, part.coef, residual, goal, steps
        )
    else:
        for _ in range(_SUBSET_ROUNDS):
            if not improve(block, part, goal, most_steps - part.iterations):
                break
    change = part.coef - dual.coef[rows]
    moved = np.flatnonzero(change)
    dual.fitted += gram.combine(rows[moved], change[moved])
    dual.coef[rows] = part.coef
    dual.iterations += part.iterations
    return len(moved) > 0


@kernel
def _pull(residual: float, coef: float, low: float, high: float) -> float:
    """Return a variable's KKT violation, or minus its distance from one if a bound holds it."""
    up = residual if coef < high else -np.inf
    down = -residual if coef > low else -np.inf
    return up if up > down else down


@kernel
def _violation(target: Floats, low: Floats, high: Floats, coef: Floats, fitted: Floats) -> float:
    worst = 0  # the bits of a number that is not negative, as in `_tagged`
    for i in range(len(coef)):
        pull = _pull(target[i] - fitted[i], coef[i], low[i], high[i])
        worst = max(worst, int(np.float64(pull).view(np.int64)))
    return np.int64(worst).view(np.float64)


@vector_kernel
def _spread(fitted: Floats, low: Floats, high: Floats) -> float:
    count = total = squares = 0.0
    for i in range(len(fitted)):
        used = 1.0 if low[i] < high[i] else 0.0
        count += used
        total += used * fitted[i]
        squares += used * fitted[i] * fitted[i]
    count = max(count, 1.0)
    return np.sqrt(max(squares / count - (total / count) ** 2, 0.0))


def _most_promising(dual: Dual, size: int) -> Integers:
    """Return up to `size` variables: half that most want to rise, half that most want to fall.

    Moves of one kind alone would soon push every score too far. Variables inside their bounds
    come first, while they are few, because they must answer every other move.
    """
    rank, inside, risers, fallers = _sort_out(
        dual.target, dual.low, dual.high, dual.coef, dual.fitted, size
    )
    room = size - len(inside)
    share = min(max(room // 2, room - len(fallers)), len(risers))
    chosen = [
        side if len(side) <= most else side[np.argpartition(rank[side], most)[:most]]
        for side, most in ((risers, share), (fallers, room - share))
    ]
    return np.sort(np.concatenate([inside, *chosen]))


@kernel
def _sort_out(
    target: Floats, low: Floats, high: Floats, coef: Floats, fitted: Floats, size: int
) -> tuple[Floats, Integers, Integers, Integers]:
    """Return ranks, lowest first, and the variables that come first, would rise and would fall."""
    rank = np.empty(len(coef))
    lists, counts = np.empty((3, len(coef)), np.int64), np.zeros(3, np.int64)
    few = _count_inside(low, high, coef) <= 0.75 * size
    for i in range(len(coef)):
        residual = target[i] - fitted[i]
        rank[i] = -_pull(residual, coef[i], low[i], high[i])
        kind = 1 + (coef[i] == high[i])
        if low[i] < coef[i] < high[i]:
            kind = 0 if few else 1 + (residual < 0)
        lists[kind, counts[kind]] = i
        counts[kind] += low[i] < high[i]
    return rank, lists[0, : counts[0]], lists[1, : counts[1]], lists[2, : counts[2]]


@kernel
def _count_inside(low: Floats, high: Floats, coef: Floats) -> int:
    count = 0
    for i in range(len(coef)):
        count += (low[i] < coef[i]) & (coef[i] < high[i])
    return count


@kernel
def _tagged(value: float, index: int) -> int:
    """Pack a number and its position into an integer, since only integer maxima vectorise."""
    return (int(np.float64(value).view(np.int64)) & ~_INDEX_BITS) | index


@kernel
def _clip(value: float, low: float, high: float) -> float:
    value = value if value > low else low
    return value if value < high else high


@kernel
def _descend(
    K: Floats,
    low: Floats,
    high: Floats,
    coef: Floats,
    residual: Floats,
    goal: float,
    most_steps: int,
) -> int:
    """Optimise the worst violator with its best partner until `goal`; return the steps taken.

    Single steps would crawl when the kernel is wide, as all its columns are then much alike.
    """
    size = len(coef)
    diagonal = np.empty(size)
    for k in range(size):
        diagonal[k] = max(K[k, k], 1e-100)
    i = j = 0
    step_i = step_j = 0.0
    for steps in range(most_steps):
        best, row_i, row_j = 0, K[i], K[j]
        for k in range(size):
            residual[k] -= step_i * row_i[k] + step_j * row_j[k]
            best = max(best, _tagged(_pull(residual[k], coef[k], low[k], high[k]), k))
        i = best & _INDEX_BITS
        if _pull(residual[i], coef[i], low[i], high[i]) <= goal:
            return steps

        best, row_i, inverse, residual_i = 0, K[i], 1 / diagonal[i], residual[i]
        for k in range(size):  # the gain from moving k, if i follows freely
            share = row_i[k] * inverse
            slope = residual[k] - share * residual_i
            curvature = _clip(diagonal[k] - share * row_i[k], 1e-12 * diagonal[k], np.inf)
            move = _clip(slope / curvature, low[k] - coef[k], high[k] - coef[k])
            gain = move * (slope - 0.5 * curvature * move)
            best = max(best, _tagged(gain if k != i else -1.0, k))
        j = best & _INDEX_BITS

        # The exact optimum of the pair in its box: place j, then i given j, then j given i.
        new_j, cross = coef[j], row_i[j]
        if j != i:
            curvature = max(diagonal[j] - cross * inverse * cross, 1e-12 * diagonal[j])
            move = (residual[j] - cross * inverse * residual_i) / curvature
            new_j = _clip(coef[j] + move, low[j], high[j])
        new_i = _clip(coef[i] + (residual_i - cross * (new_j - coef[j])) * inverse, low[i], high[i])
        step_i, step_j = new_i - coef[i], 0.0
        coef[i] = new_i
        if j != i:
            new_j = _clip(coef[j] + (residual[j] - cross * step_i) / diagonal[j], low[j], high[j])
            step_j = new_j - coef[j]
            coef[j] = new_j
    return most_steps
