"""Runs dual problems to their optimum: on all cores, within a memory budget, interruptibly.

Most of the time goes on kernel values, so the rules here, which are our own, are about needing few:
a start from a pilot sample or from the folds' solutions, and single precision for the search.
None changes the optimum, which is always judged by the KKT conditions of every variable.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from survweight.base.parallel import serial_blas, thread_count, thread_map
from survweight.learners.svm.dual import MOST_DENSE, Dual, optimise, shrink
from survweight.learners.svm.kernel import Gram, SVMKernel
from survweight.numerics.arrays import Floats

LEAST_MEMORY_MB = 32

_BYTES_PER_LANE = 8 * MOST_DENSE**2 + 2**21  # a dense subset, and tiles
_SHRINKING_COPIES = 3  # of the lifted points, for each problem in hand
_LENIENCY = 10  # rough solutions feed only an AUC or a curve, so they need fewer digits
# Past these sizes the threads share one problem's products: if the problems are few, and always.
_LARGE, _HUGE = 10_000, 50_000
_TURN_SECONDS = 0.2

_PILOT_SIDE = 500  # points that push the score up, and as many that push it down
_PILOT_TOLERANCE, _PILOT_STEPS = 0.1, 20_000
_MOST_FREE = 0.75  # of a pilot's support vectors; with more, it has only memorised its sample
_DOUBT = 0.5  # the likely error of the folds' mean score, in standard deviations between folds
_UNDECIDED = 0.25  # of a variable's range; a mean further from its resting place is in doubt
_ROUNDING_SAFETY = 3


@dataclass
class Solver:
    """Solves batches of problems that share their points, in place.

    `solved` counts the rough problems, and `failed` those of them that did not converge.
    """

    tolerance: float
    max_iterations: int
    memory_mb: float
    solved: int = 0
    failed: int = 0

    def along(
        self, points: Floats, kernels: Sequence[SVMKernel], duals: list[Dual]
    ) -> Iterator[SVMKernel]:
        """Solve roughly for each kernel in turn, starting from the last solutions."""
        spare = self._budget - self._lanes_beside_a_matrix * _BYTES_PER_LANE
        space = np.empty(min(spare, 8 * len(points) ** 2) if len(kernels) > 1 else 0, np.uint8)
        for index, kernel in enumerate(kernels):
            gram = Gram.of(kernel, points, self._precision(points, kernel, duals))
            with serial_blas():
                gram.store(space)
                _begin(gram, duals, fresh=index == 0)
                self._solve_roughly(gram, duals)
            yield kernel

    def solve(
        self, points: Floats, kernel: SVMKernel, parts: list[Dual], whole: Dual | None = None
    ) -> None:
        """Solve `parts`, the problems without each fold, roughly; then `whole` to the tolerance."""
        duals = parts if whole is None else [*parts, whole]
        precision = self._precision(points, kernel, duals)
        with serial_blas():
            gram = Gram.of(kernel, points, precision)
            _begin(gram, duals, fresh=True)
            self._solve_roughly(gram, parts)
            if whole is None:
                return
            if parts:
                self._follow(gram, whole, parts)
            if precision is np.float32:
                self._optimise(gram, [whole], self.tolerance)
                del gram
                gram = Gram.of(kernel, points, np.float64)
                _correct_rounding(gram, whole, kernel.rounding(points, whole.high - whole.low))
            self._optimise(gram, [whole], self.tolerance)

    @property
    def _budget(self) -> int:
        return int(self.memory_mb * 2**20)

    @property
    def _lanes_beside_a_matrix(self) -> int:
        """How many problems may be in hand beside a stored matrix; the same on every machine."""
        return max(self._budget // 8 // _BYTES_PER_LANE, 2)

    def _precision(self, points: Floats, kernel: SVMKernel, duals: list[Dual]) -> type:
        """Choose single precision, twice as fast, if it is good enough for a rough solution."""
        widths = np.array([dual.high - dual.low for dual in duals])
        is_enough = kernel.rounding(points, widths) < _LENIENCY * self.tolerance
        return np.float32 if is_enough else np.float64

    def _solve_roughly(self, gram: Gram, duals: list[Dual]) -> None:
        self._optimise(gram, duals, _LENIENCY * self.tolerance)
        self.solved += len(duals)
        self.failed += sum(not dual.is_optimal(_LENIENCY * self.tolerance) for dual in duals)

    def _follow(self, gram: Gram, whole: Dual, parts: list[Dual]) -> None:
        """Move `whole` to the mean of `parts`, and solve for the variables they leave in doubt."""
        coef = np.mean([part.coef for part in parts], axis=0).clip(whole.low, whole.high)
        scores = np.array([part.fitted for part in parts])
        mean, doubt = scores.mean(axis=0), _DOUBT * np.sqrt(scores.var(axis=0).mean())
        rest = whole.best_reply(mean)
        loose = whole.best_reply(mean - doubt) != whole.best_reply(mean + doubt)
        loose |= np.abs(coef - rest) > _UNDECIDED * (whole.high - whole.low)
        start, goal = np.where(loose, coef, rest), parts[0].allowance(_LENIENCY * self.tolerance)
        for _ in shrink(gram, whole, loose, start, goal, self.max_iterations):
            pass

    def _optimise(self, gram: Gram, duals: list[Dual], tolerance: float) -> None:
        size, few = len(gram.lifted), len(duals) < 2 * thread_count()
        if size > _HUGE or (few and size > _LARGE):
            lanes = 1
        elif gram.is_costly:
            each = _BYTES_PER_LANE + _SHRINKING_COPIES * gram.lifted.nbytes
            lanes = max(self._budget // each, 1)
        else:
            lanes = self._lanes_beside_a_matrix
        lanes = min(lanes, 3 * thread_count())
        waiting = (optimise(gram, dual, tolerance, self.max_iterations) for dual in duals)
        running: list[Iterator[None]] = []
        while running := running + list(islice(waiting, lanes - len(running))):
            finished = thread_map(_take_turn, running)
            running = [steps for steps, done in zip(running, finished, strict=True) if not done]


def _take_turn(steps: Iterator[None]) -> bool:
    """Work briefly, so that Ctrl-C is heard, and say whether the problem is finished."""
    deadline = time.monotonic() + _TURN_SECONDS
    return all(time.monotonic() < deadline for _ in steps)


def _begin(gram: Gram, duals: list[Dual], fresh: bool) -> None:
    """Work out the fitted values of every problem in one pass over the kernel matrix."""
    if fresh and len(gram.lifted) >= 10 * _PILOT_SIDE:
        for dual in duals:
            dual.coef = _pilot_start(gram, dual)
    for dual, fitted in zip(duals, gram.product(np.array([d.coef for d in duals])), strict=True):
        dual.fitted, dual.iterations = fitted, 0


def _pilot_start(gram: Gram, dual: Dual) -> Floats:
    """Return the start that the solution for a weighted sample suggests, or else zeros."""
    kink, shares = dual.low + dual.high, np.zeros(len(dual.coef))
    for side in (np.flatnonzero(kink > 0), np.flatnonzero(kink < 0)):
        shares[side[:_PILOT_SIDE]] = max(len(side) / _PILOT_SIDE, 1)  # the order is random
    rows = np.flatnonzero(shares)
    shares = shares[rows]
    pilot = Dual.start(dual.level, dual.margin, dual.low[rows] * shares, dual.high[rows] * shares)
    for _ in optimise(gram.among(rows), pilot, _PILOT_TOLERANCE, _PILOT_STEPS):
        pass
    used = pilot.coef != 0
    if shares @ pilot.is_free() >= _MOST_FREE * (shares @ used):
        return np.zeros(len(dual.coef))
    return dual.best_reply(gram.combine(rows[used], pilot.coef[used]))


def _correct_rounding(gram: Gram, dual: Dual, rounding: float) -> None:
    """Compute afresh each score that is near enough to its KKT limit for `rounding` to matter."""
    near = np.flatnonzero(dual.pulls().max(axis=0) > -_ROUNDING_SAFETY * rounding)
    used = np.flatnonzero(dual.coef)
    dual.fitted[near] = gram.combine(used, dual.coef[used], near)
