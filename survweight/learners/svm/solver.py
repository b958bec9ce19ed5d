"""Runs dual problems to their optimum: on all cores, within a memory budget, interruptibly.

Most of the time goes on kernel values, so the rules here, which are our own, are about needing few:
a start from a pilot sample or from the folds' solutions, and single precision for the search.
None changes the optimum, which is always judged by the KKT conditions of every variable.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from survweight.base.parallel import serial_blas, thread_count, thread_map
from survweight.learners.svm.dual import Dual, optimise, shrink
from survweight.learners.svm.gram import SMALL_MATRIX, Gram, Scratch
from survweight.learners.svm.kernel import SVMKernel
from survweight.numerics.arrays import Floats

LEAST_MEMORY_MB = 32

_BYTES_PER_LANE = 8 * SMALL_MATRIX**2 + 2**21  # a dense subset, and tiles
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
        precisions = [self._precision(points, kernel, duals) for kernel in kernels]
        room = self._budget - self._lanes_beside_a_matrix * _BYTES_PER_LANE
        needs = [np.dtype(precision).itemsize * len(points) ** 2 for precision in precisions]
        stored = max((need for need in needs if need <= room and len(kernels) > 1), default=0)
        space = np.empty(stored, np.uint8)
        if stored == max(needs):
            scratch = Scratch(min(room - stored, len(duals) * stored))
        else:
            scratch = self._scratch(points, len(duals), stored)
        for index, (kernel, precision) in enumerate(zip(kernels, precisions, strict=True)):
            gram = Gram.of(kernel, points, precision, scratch, self._is_short(points))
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
        scratch = self._scratch(points, max(len(parts), 1))
        with serial_blas():
            gram = Gram.of(kernel, points, precision, scratch, self._is_short(points))
            _begin(gram, duals, fresh=True)
            self._solve_roughly(gram, parts)
            if whole is None:
                return
            if parts:
                self._follow(gram, whole, parts)
            if precision is np.float32:
                self._optimise(gram, [whole], self.tolerance)
                del gram
                gram = Gram.of(kernel, points, np.float64, scratch, self._is_short(points))
                _correct_rounding(gram, whole, kernel.rounding(points, whole.high - whole.low))
            self._optimise(gram, [whole], self.tolerance)

    @property
    def _budget(self) -> int:
        return int(self.memory_mb * 2**20)

    @property
    def _lanes_beside_a_matrix(self) -> int:
        """How many problems may be in hand beside a stored matrix; the same on every machine."""
        return max(self._budget // 8 // _BYTES_PER_LANE, 2)

    def _is_short(self, points: Floats) -> bool:
        """Whether there is no room for the copies of the points that one problem would make."""
        return _BYTES_PER_LANE + _SHRINKING_COPIES * points.nbytes > self._budget

    def _costly_lanes(self, nbytes: int) -> tuple[int, int]:
        """Return how many problems may be in hand with no stored matrix, and the bytes of each."""
        each = _BYTES_PER_LANE + _SHRINKING_COPIES * nbytes
        return max(self._budget // 2 // each, 1), each

    def _scratch(self, points: Floats, problems: int, taken: int = 0) -> Scratch:
        """Return the memory that is left by the problems in hand and `taken` bytes."""
        lanes, each = self._costly_lanes(points.nbytes)
        left = self._budget - taken - min(lanes, problems) * each
        return Scratch(min(left, problems * 8 * len(points) ** 2))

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
        size, few = len(gram.lifted), 2 * len(duals) <= thread_count()
        is_shared = size > _HUGE or (few and size > _LARGE)
        most = self._costly_lanes(gram.nbytes)[0] if gram.is_costly else self._lanes_beside_a_matrix
        lanes = 1 if is_shared else min(most, 2 * thread_count())
        waiting = (optimise(gram, dual, tolerance, self.max_iterations) for dual in duals)
        _take_turns(waiting, lanes)


def _take_turns(jobs: Iterable[Iterator[None]], lanes: int) -> None:
    """Run the jobs to their ends, with at most `lanes` of them begun and unfinished.

    They go round a step at a time, so three folds keep two threads busy. The threads report back
    often, so that Ctrl-C is heard.
    """
    waiting = deque(jobs)
    begun = deque(waiting.popleft() for _ in range(min(lanes, len(waiting))))

    def work(deadline: float) -> None:
        while time.monotonic() < deadline and (job := _take(begun)):
            is_finished = next(job, True)
            if following := _take(waiting) if is_finished else job:
                begun.append(following)

    while begun:
        thread_map(work, [time.monotonic() + _TURN_SECONDS] * min(len(begun), thread_count()))


def _take(jobs: deque[Iterator[None]]) -> Iterator[None] | None:
    try:
        return jobs.popleft()
    except IndexError:  # a test beforehand could be overtaken by another thread
        return None


def _begin(gram: Gram, duals: list[Dual], fresh: bool) -> None:
    """Work out the fitted values of every problem in one pass over the kernel matrix."""
    if fresh and len(gram.lifted) >= 10 * _PILOT_SIDE:
        for dual, coef in zip(duals, thread_map(partial(_pilot_start, gram), duals), strict=True):
            dual.coef = coef
    for dual, fitted in zip(duals, gram.product(np.array([d.coef for d in duals])), strict=True):
        dual.fitted, dual.iterations, dual.formed = fitted, 0, 0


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
