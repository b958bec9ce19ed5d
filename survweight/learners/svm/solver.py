"""Runs dual problems to their optimum: on all cores, within a memory budget, interruptibly."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from survweight.learners.svm.dual import MOST_DENSE, Dual, improve
from survweight.learners.svm.kernel import Gram, Kernel
from survweight.numerics.arrays import Floats
from survweight.parallel import serial_blas, thread_map

LEAST_MEMORY_MB = 32

_BYTES_PER_LANE = 8 * MOST_DENSE**2 + 2**21  # a dense subset, and tiles
_LITTLE_STORE = 2**26  # for a single kernel, storing more costs more than it saves
_MANY_POINTS = 50_000  # past this, the threads share one problem's products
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
        """Solve every problem for each kernel in turn, starting from the last solutions."""
        spare = int(self.memory_mb * 2**20) - self._lanes * _BYTES_PER_LANE
        worthwhile = len(kernels) > 1 or 4 * len(points) ** 2 <= _LITTLE_STORE
        space = np.empty(min(spare, 8 * len(points) ** 2) if worthwhile else 0, np.uint8)
        for index, kernel in enumerate(kernels):
            gram = Gram(kernel, *kernel.factors(points, self._precision(points, kernel, duals)))
            with serial_blas():
                gram.store(space)
                for dual in duals:
                    dual.iterations = 0
                    if index == 0 and _mostly_at_bounds(gram, dual):
                        dual.coef = dual.low + dual.high
                self._optimise(gram, duals)
            yield kernel

    def solve(self, points: Floats, kernel: Kernel, duals: list[Dual]) -> None:
        """Solve every problem for one kernel."""
        for _ in self.along(points, [kernel], duals):
            pass

    def finish(self, points: Floats, kernel: Kernel, dual: Dual) -> bool:
        """Check a solution in double precision, improve it if need be, and say if it holds."""
        with serial_blas():
            self._optimise(Gram(kernel, *kernel.factors(points)), [dual])
        return self._holds(dual)

    @property
    def _lanes(self) -> int:
        """How many problems may be in hand at once. It must not depend on the machine."""
        return max(int(self.memory_mb * 2**20) // 8 // _BYTES_PER_LANE, 2)

    def _holds(self, dual: Dual) -> bool:
        return dual.violation() <= dual.allowance(self.tolerance)

    def _optimise(self, gram: Gram, duals: list[Dual]) -> None:
        fitted = gram.product(np.array([dual.coef for dual in duals]))
        for dual, values in zip(duals, fitted, strict=True):
            dual.fitted = values
        lanes = self._lanes if len(gram.left) <= _MANY_POINTS else 1
        waiting = list(duals)
        while waiting:
            batch, waiting = waiting[:lanes], waiting[lanes:]
            finished = thread_map(partial(self._take_turn, gram), batch)
            waiting += [dual for dual, done in zip(batch, finished, strict=True) if not done]
        self.solved += len(duals)
        self.failed += sum(not self._holds(dual) for dual in duals)

    def _take_turn(self, gram: Gram, dual: Dual) -> bool:
        """Work briefly, so that Ctrl-C is heard, and say whether the problem is finished."""
        deadline = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < deadline:
            steps = self.max_iterations - dual.iterations
            if steps <= 0 or not improve(gram, dual, dual.allowance(self.tolerance), steps):
                return True
        return False

    def _precision(self, points: Floats, kernel: Kernel, duals: list[Dual]) -> type:
        """Return single precision, which is twice as fast, if its rounding does not matter."""
        if kernel.name != "gaussian":
            return np.float64
        error = _SINGLE_ROUNDING * (1 + np.einsum("ij,ij->i", points, points) / kernel.sigma**2)
        size = max(np.linalg.norm(dual.high - dual.low) for dual in duals)
        harmless = error.max() < 0.01 and error.mean() * size < 10 * self.tolerance
        return np.float32 if harmless else np.float64


def _mostly_at_bounds(gram: Gram, dual: Dual) -> bool:
    """Guess, by solving a sample of a large problem, whether its bounds are a better start than 0.

    One pass over the kernel matrix then starts every such problem at once.
    """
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
