"""The one solver: minimise b'Kb / 2 - t'b, each b[i] lying between 0 and its own bound.

With no equality constraint, any subset of the variables is a problem of the same form. So the
solver takes the variables furthest from optimal, solves for them alone, and repeats. Once a
subset is small its kernel matrix is formed, and a compiled loop optimises two variables at a time.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from survweight.learners.svm.kernel import Gram, Kernel
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.compiled import kernel, vector_kernel
from survweight.parallel import serial_blas, thread_map

LEAST_MEMORY_MB = 32

_DENSE_SIZE = 256
_MOST_DENSE = 1024
_ROOM = 1.5
_SUBSET_SIZE = 2048
_REDUCTION = 0.1  # a subset is solved until its violation is this share of what it was
_DENSE_STEPS = 20 * _DENSE_SIZE
_SUBSET_ROUNDS = 24
_TURN_SECONDS = 0.2
_LEAST_SPREAD = 0.01
_SINGLE_ROUNDING = float(np.finfo(np.float32).eps)
_WORKSPACE_BYTES = 8 * 2**20
_INDEX_BITS = 1023  # a mask that holds any position in a dense subset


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
        parts = self.target, self.low, self.high, self.coef, self.fitted
        return Dual(*(part[rows] for part in parts))

    def violation(self) -> float:
        """Return the largest violation of the KKT conditions."""
        return _violation(self.target, self.low, self.high, self.coef, self.fitted)

    def allowance(self, tolerance: float) -> float:
        """Return the violation to stop at: less if the scores barely vary, as their order counts."""
        spread = _spread(self.fitted, self.low, self.high)
        return tolerance * min(max(spread, _LEAST_SPREAD), 1.0)

    def duality_gap(self) -> float:
        """Return the primal objective less the dual, as a share of the primal."""
        residual = self.target - self.fitted
        loss = np.maximum(self.low * residual, self.high * residual)
        primal = self.coef @ self.fitted / 2 + loss.sum()
        return float((loss - self.coef * residual).sum() / primal) if primal > 0 else 0.0


@dataclass
class Solver:
    """Solves batches of problems within one memory budget, and counts failures."""

    tolerance: float
    max_iterations: int
    memory_mb: float
    solved: int = 0
    failed: int = 0

    def along(
        self, points: Floats, kernels: Sequence[Kernel], duals: list[Dual]
    ) -> Iterator[Kernel]:
        """Solve every problem for each kernel in turn, starting from the last solutions."""
        budget = int(self.memory_mb * 2**20) - _WORKSPACE_BYTES
        space = np.empty(min(max(budget, 0), 8 * len(points) ** 2), np.uint8)
        for kernel in kernels:
            gram = Gram(kernel, *kernel.factors(points, self._precision(points, kernel, duals)))
            gram.store(space)
            converged = _optimise(gram, duals, self.tolerance, self.max_iterations)
            self.solved += len(duals)
            self.failed += converged.count(False)
            yield kernel

    def solve(self, points: Floats, kernel: Kernel, duals: list[Dual]) -> None:
        """Solve every problem, in place."""
        for _ in self.along(points, [kernel], duals):
            pass

    def finish(self, points: Floats, kernel: Kernel, dual: Dual) -> bool:
        """Check a solution in double precision, improve it if need be, and say if it holds."""
        spent = dual.iterations
        gram = Gram(kernel, *kernel.factors(points))
        (converged,) = _optimise(gram, [dual], self.tolerance, self.max_iterations - spent)
        dual.iterations += spent
        return converged

    def _precision(self, points: Floats, kernel: Kernel, duals: list[Dual]) -> type:
        """Return single precision, which is twice as fast, if its rounding does not matter."""
        if kernel.name != "gaussian":
            return np.float64
        error = _SINGLE_ROUNDING * (1 + np.einsum("ij,ij->i", points, points) / kernel.sigma**2)
        size = max(np.linalg.norm(dual.high - dual.low) for dual in duals)
        harmless = error.max() < 0.01 and error.mean() * size < 10 * self.tolerance
        return np.float32 if harmless else np.float64


def _optimise(gram: Gram, duals: list[Dual], tolerance: float, max_iterations: int) -> list[bool]:
    """Optimise problems that share a kernel matrix, in place, and say which converged.

    Each starts from its `coef`, which may be the solution for another kernel.
    """
    with serial_blas():
        fitted = gram.product(np.array([dual.coef for dual in duals]))
        for dual, values in zip(duals, fitted, strict=True):
            dual.fitted, dual.iterations = values, 0
        turn = partial(_take_turn, gram, tolerance, max_iterations)
        running = duals
        while running:
            finished = thread_map(turn, running)
            running = [dual for dual, done in zip(running, finished, strict=True) if not done]
    return [dual.violation() <= dual.allowance(tolerance) for dual in duals]


def _take_turn(gram: Gram, tolerance: float, max_iterations: int, dual: Dual) -> bool:
    """Work briefly, so that Ctrl-C is heard, and say whether the problem is finished."""
    deadline = time.monotonic() + _TURN_SECONDS
    while time.monotonic() < deadline:
        allowance = dual.allowance(tolerance)
        if dual.iterations >= max_iterations or not _improve(gram, dual, allowance):
            return True
    return False


def _improve(gram: Gram, dual: Dual, allowance: float) -> bool:
    """Optimise one subset of the variables; return False if there was nothing to do."""
    violation = dual.violation()
    if not violation > allowance:
        return False
    inside = _count_inside(dual.low, dual.high, dual.coef)
    if len(dual.coef) > 2 * _SUBSET_SIZE:
        size = _SUBSET_SIZE
    else:
        size = min(max(_DENSE_SIZE, int(_ROOM * inside)), _MOST_DENSE)
    rows = _most_promising(dual, size)
    part, block = dual.among(rows), gram.among(rows)
    goal = max(_REDUCTION * violation, allowance / 2)
    if len(rows) <= _MOST_DENSE:
        residual = part.target - part.fitted
        part.iterations = _descend(block.dense(), part.low, part.high, part.coef, residual, goal)
    else:
        for _ in range(_SUBSET_ROUNDS):
            if not _improve(block, part, goal):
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
    worst = 0
    for i in range(len(coef)):
        pull = _pull(target[i] - fitted[i], coef[i], low[i], high[i])
        worst = max(worst, np.float64(pull).view(np.int64))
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
    rank, rising, count = _rankings(dual.target, dual.low, dual.high, dual.coef, dual.fitted, size)
    if count <= size:
        return np.flatnonzero(dual.low < dual.high)
    risers, fallers = np.flatnonzero(rising == 1), np.flatnonzero(rising == 0)
    share = min(max(size // 2, size - len(fallers)), len(risers))
    sides = (risers, share), (fallers, size - share)
    chosen = [side[np.argpartition(rank[side], most - 1)[:most]] for side, most in sides if most]
    return np.sort(np.concatenate(chosen))


@kernel
def _rankings(
    target: Floats, low: Floats, high: Floats, coef: Floats, fitted: Floats, size: int
) -> tuple[Floats, Integers, int]:
    """Return ranks (lowest first), directions (1 up, 0 down, -1 fixed) and the number movable."""
    rank, rising = np.empty(len(coef)), np.empty(len(coef), np.int8)
    head_start = 1e6 if _count_inside(low, high, coef) <= 0.75 * size else 0.0
    count = 0
    for i in range(len(coef)):
        residual, inside = target[i] - fitted[i], (low[i] < coef[i]) & (coef[i] < high[i])
        rank[i] = -_pull(residual, coef[i], low[i], high[i]) - head_start * inside
        rising[i] = (residual > 0 if inside else coef[i] < high[i]) if low[i] < high[i] else -1
        count += low[i] < high[i]
    return rank, rising, count


@kernel
def _count_inside(low: Floats, high: Floats, coef: Floats) -> int:
    count = 0
    for i in range(len(coef)):
        count += (low[i] < coef[i]) & (coef[i] < high[i])
    return count


@kernel
def _tagged(value: float, index: int) -> int:
    """Pack a number and its position into an integer, since only integer maxima vectorise."""
    return (np.float64(value).view(np.int64) & ~_INDEX_BITS) | index


@kernel
def _clip(value: float, low: float, high: float) -> float:
    value = value if value > low else low
    return value if value < high else high


@kernel
def _descend(
    K: Floats, low: Floats, high: Floats, coef: Floats, residual: Floats, goal: float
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
    for steps in range(_DENSE_STEPS):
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
    return _DENSE_STEPS
