"""Runs dual problems to their optimum: on all cores, within a memory budget, interruptibly."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from survweight.base.parallel import serial_blas, thread_count, thread_map
from survweight.learners.svm.dual import MOST_DENSE, Dual, improve
from survweight.learners.svm.kernel import Gram, Kernel
from survweight.numerics.arrays import Floats

LEAST_MEMORY_MB = 32

_BYTES_PER_LANE = 8 * MOST_DENSE**2 + 2**21  # a dense subset, and tiles
_LENIENCY = 10  # rough solutions feed only an AUC or a curve, so they need fewer digits
# Past these sizes the threads share one problem's products: if the problems are few, and always.
_SOME_POINTS, _MANY_POINTS = 10_000, 50_000
_FINAL_ROUNDING = 0.01  # the share of the tolerance that rounding may take in a final solution
_PILOT_SIDE = 500
_TURN_SECONDS = 0.2
_SINGLE_ROUNDING = float(np.finfo(np.float32).eps)


@dataclass
class Solver:
    """Solves batches of problems that share their points, in place, and counts the failures."""

    tolerance: float
    max_iterations: int
    memory_mb: float
    solved: int = 0
    failed: int = 0

    def along(
        self, points: Floats, kernels: Sequence[Kernel], duals: list[Dual]
    ) -> Iterator[Kernel]:
        """Solve roughly for each kernel in turn, starting from the last solutions."""
        spare = int(self.memory_mb * 2**20) - self._lanes * _BYTES_PER_LANE
        space = np.empty(min(spare, 8 * len(points) ** 2) if len(kernels) > 1 else 0, np.uint8)
        for index, kernel in enumerate(kernels):
            gram = _gram(points, kernel, duals, _LENIENCY * self.tolerance)
            with serial_blas():
                gram.store(space)
                _begin(gram, duals, fresh=index == 0)
                self._optimise(gram, duals, _LENIENCY * self.tolerance)
            yield kernel

    def solve(self, points: Floats, kernel: Kernel, exact: list[Dual], rough: list[Dual]) -> None:
        """Solve some problems to the full tolerance, and others roughly."""
        rounding = _FINAL_ROUNDING * self.tolerance if len(points) > _SOME_POINTS else 0.0
        gram = _gram(points, kernel, exact or rough, rounding)
        with serial_blas():
            _begin(gram, exact + rough, fresh=True)
            self._optimise(gram, exact, self.tolerance)
            if rough and gram.lifted.dtype == np.float64:
                del gram
                gram = _gram(points, kernel, rough, _LENIENCY * self.tolerance)
            self._optimise(gram, rough, _LENIENCY * self.tolerance)

    @property
    def _lanes(self) -> int:
        """How many problems may be in hand at once; the same on every machine."""
        return max(int(self.memory_mb * 2**20) // 8 // _BYTES_PER_LANE, 2)

    def _optimise(self, gram: Gram, duals: list[Dual], tolerance: float) -> None:
        size, few = len(gram.lifted), len(duals) < 2 * thread_count()
        lanes = 1 if size > _MANY_POINTS or (few and size > _SOME_POINTS) else self._lanes
        waiting = list(duals)
        while waiting:
            batch, waiting = waiting[:lanes], waiting[lanes:]
            finished = thread_map(partial(self._take_turn, gram, tolerance), batch)
            waiting += [dual for dual, done in zip(batch, finished, strict=True) if not done]
        self.solved += len(duals)
        self.failed += sum(not dual.is_optimal(tolerance) for dual in duals)

    def _take_turn(self, gram: Gram, tolerance: float, dual: Dual) -> bool:
        """Work briefly, so that Ctrl-C is heard, and say whether the problem is finished."""
        deadline = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < deadline:
            steps = self.max_iterations - dual.iterations
            if steps <= 0 or not improve(gram, dual, dual.allowance(tolerance), steps):
                return True
        return False


def _gram(points: Floats, kernel: Kernel, duals: list[Dual], rounding: float) -> Gram:
    """Use single precision, twice as fast, if it would move the scores by less than `rounding`."""
    error = _SINGLE_ROUNDING * (1 + np.einsum("ij,ij->i", points, points) / kernel.sigma**2)
    effect = max(np.linalg.norm(error * (dual.high - dual.low)) for dual in duals)
    single = kernel.name == "gaussian" and error.max() < 0.01 and effect < rounding
    return Gram(kernel, kernel.lift(points, np.float32 if single else np.float64))


def _begin(gram: Gram, duals: list[Dual], fresh: bool) -> None:
    """Work out the fitted values of every problem in one pass over the kernel matrix."""
    for dual in duals:
        if fresh and _mostly_at_bounds(gram, dual):
            dual.coef = dual.low + dual.high
    for dual, fitted in zip(duals, gram.product(np.array([d.coef for d in duals])), strict=True):
        dual.fitted, dual.iterations = fitted, 0


def _mostly_at_bounds(gram: Gram, dual: Dual) -> bool:
    """Guess from a sample whether a large problem starts better at its bounds than at 0."""
    if len(dual.coef) < 10 * _PILOT_SIDE:
        return False
    bound, shares = dual.low + dual.high, np.zeros(len(dual.coef))
    for side in (np.flatnonzero(bound > 0), np.flatnonzero(bound < 0)):
        shares[side[:_PILOT_SIDE]] = max(len(side) / _PILOT_SIDE, 1)  # the order is random
    rows = np.flatnonzero(shares)
    pilot, block = Dual.start(dual.target[rows], (bound * shares)[rows]), gram.among(rows)
    for _ in range(20):
        improve(block, pilot, 0.1, 1000)
    return bool(shares[rows] @ (pilot.coef == pilot.low + pilot.high) > 0.5 * shares.sum())
