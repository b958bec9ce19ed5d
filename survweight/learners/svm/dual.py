"""The dual problem that every machine shares, and the steps that solve it.

    minimise  b'Kb / 2 - level * sum(b) + margin * sum(|b - kink|),  with low <= b <= high

There is one variable for each point, and the fitted score is f = Kb. A point pays `high` for each
unit by which f is below level + margin, and -`low` for each unit by which it is above
level - margin; kink = low + high. For a plain event or non-event one bound is 0, the kink lies on
the other, and this is the usual dual of a machine with no free intercept (Steinwart, Hush and
Scovel 2011, JMLR 12:141). The kink is our own: it spares a fractional outcome a second variable.

With no equality constraint, any subset of the variables is a problem of the same form. So the
solver is one recursion: choose a subset, solve it, and update the scores of the rest. The subset is
either the variables furthest from optimal, or all but those that a bound holds firmly (the
decomposition and shrinking of Joachims 1999, "Making large-scale SVM learning practical"). Once a
subset's kernel matrix fits in memory, it is formed and two variables are optimised at a time.

At a high cost thousands of variables lie between their bounds, and small subsets of them undo each
other's work. The subset then grows to hold them all, as in an active-set method.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

import numpy as np

from survweight.learners.svm.gram import SMALL_MATRIX, Gram
from survweight.numerics.arrays import Flags, Floats, Integers
from survweight.numerics.compiled import kernel

_MOST_DENSE = 2**14  # a power of 2, for the mask below
_INDEX_BITS = _MOST_DENSE - 1
_LEAST_DENSE = 256
_ROOM = 1.5  # a dense subset's size, over the number of free variables
_MOST_FREE = 0.75  # of a dense subset, if it is to take all the free variables
_SUBSETS = 16  # a dense subset holds at least one in this many of the variables, if it can
_CROWDING = 2  # free variables to a place, at which a small subset, or the largest, stops paying
_DENSE_STEPS = 5000  # between returns to Python
_PARTNERS = 1024  # tried in one step; in a larger subset they take turns
_STEPS_PER_VARIABLE = 10  # of a large subset, before it is chosen afresh
_REDUCTION = 0.2  # a dense subset is solved until its violation is this share of what it was
_DEEP_REDUCTION = 0.01  # the same for a large one, which costs more to form
_OVERSHOOT = 0.8  # a subset aims a little past the goal, so that rounding does not undo it
_SHRUNK_SHARE = 0.7  # shrinking must leave fewer variables than this; a fold's leaves two thirds
_VALUES_PER_STEP = 1000  # kernel values that take about as long as one step
_LEAST_SPREAD = 0.01


@dataclass
class Dual:
    """One problem and its current solution `coef`, with `fitted` = K coef."""

    level: float
    margin: float
    low: Floats
    high: Floats
    coef: Floats
    fitted: Floats
    iterations: int = 0
    formed: int = 0  # kernel values in the dense subsets so far

    @classmethod
    def start(cls, level: float, margin: float, low: Floats, high: Floats) -> "Dual":
        """Begin at zero. A variable with both bounds at 0 stays there, but is still fitted."""
        return cls(float(level), float(margin), low, high, np.zeros(len(low)), np.zeros(len(low)))

    def among(self, rows: Integers) -> "Dual":
        """Return the problem in some variables, the others staying as they are."""
        low, high, coef, fitted = (a[rows] for a in (self.low, self.high, self.coef, self.fitted))
        return replace(self, low=low, high=high, coef=coef, fitted=fitted)

    def pulls(self) -> Floats:
        """Return how fast the objective falls as each variable rises (row 0) or falls (row 1).

        At the optimum none is positive: these are the KKT conditions.
        """
        return _pulls(self.level, self.margin, self.low, self.high, self.coef, self.fitted)

    def is_free(self) -> Flags:
        """Mark the variables that rest at neither a bound nor the kink."""
        at_kink = (self.coef == self.low + self.high) & (self.margin > 0)
        return (self.low < self.coef) & (self.coef < self.high) & ~at_kink

    def violation(self) -> float:
        """Return the largest violation of the KKT conditions."""
        return float(self.pulls().max(initial=0.0))

    def allowance(self, tolerance: float) -> float:
        """Return the violation to stop at: less if the scores barely vary, to keep their order."""
        scores = self.fitted[self.low < self.high]
        return tolerance * min(max(float(scores.std()), _LEAST_SPREAD), 1.0) if len(scores) else 0.0

    def is_optimal(self, tolerance: float) -> bool:
        """Say whether the KKT conditions hold closely enough."""
        return self.violation() <= self.allowance(tolerance)

    def best_reply(self, scores: Floats) -> Floats:
        """Return where each variable would rest if the solution had these scores."""
        below, above = scores <= self.level + self.margin, scores > self.level - self.margin
        return self.high * below + self.low * above

    def duality_gap(self) -> float:
        """Return the primal objective less the dual, as a share of the primal."""
        residual = self.level - self.fitted
        loss = self.high @ np.maximum(self.margin + residual, 0)
        loss -= self.low @ np.maximum(self.margin - residual, 0)
        half_norm = self.coef @ self.fitted / 2
        reward = self.high - self.low - np.abs(self.coef - (self.low + self.high))
        dual = self.level * self.coef.sum() + self.margin * reward.sum() - half_norm
        return float(1 - dual / (half_norm + loss)) if half_norm + loss > 0 else 0.0


def optimise(gram: Gram, dual: Dual, tolerance: float, most_steps: int) -> Iterator[None]:
    """Solve in place, pausing after each dense subset so that the caller can be interrupted."""
    while (yield from _improve(gram, dual, dual.allowance(tolerance), most_steps)):
        pass


def shrink(
    gram: Gram, dual: Dual, loose: Flags, start: Floats, goal: float, most_steps: int
) -> Iterator[None]:
    """Move to `start`, solve for the `loose` variables, and only then update the others' scores.

    Some of the others may have been left out wrongly, which makes further steps futile. So the
    steps stop short of `goal` once they have cost about as much as that update.
    """

    def change_in_scores(coef: Floats, at: Integers) -> Floats:
        moved = np.flatnonzero(coef != dual.coef)
        return gram.combine(moved, coef[moved] - dual.coef[moved], at)

    rows, rest, coef = np.flatnonzero(loose), np.flatnonzero(~loose), start.copy()
    part = dual.among(rows)
    part.coef, part.fitted = coef[rows], part.fitted + change_in_scores(coef, rows)
    block, worth = gram.among(rows), len(rows) * len(rest) // _VALUES_PER_STEP
    most_steps = min(most_steps, dual.iterations + max(worth, _DENSE_STEPS))
    while (yield from _improve(block, part, _OVERSHOOT * goal, most_steps)):
        pass
    del block
    coef[rows], dual.fitted[rows] = part.coef, part.fitted
    dual.fitted[rest] += change_in_scores(coef, rest)
    dual.coef, dual.iterations, dual.formed = coef, part.iterations, part.formed


def _improve(gram: Gram, dual: Dual, goal: float, most_steps: int) -> Generator[None, None, bool]:
    """Optimise one subset of the variables; return False if there was nothing to do."""
    pulls, steps = dual.pulls(), most_steps - dual.iterations
    violation = pulls.max(initial=0.0)
    if not violation > goal or steps <= 0:
        return False
    # No score is likely to move by more than the worst violation.
    loose = np.maximum(*pulls) > -violation
    if gram.is_costly and len(loose) > SMALL_MATRIX and loose.mean() < _SHRUNK_SHARE:
        start = dual.coef.copy()
        yield from shrink(gram, dual, loose, start, goal, most_steps)
        return bool((dual.coef != start).any())

    is_free = dual.is_free()
    rows = _most_promising(pulls, is_free, _subset_size(gram, int(is_free.sum()), dual.formed))
    part = dual.among(rows)
    reduction = _DEEP_REDUCTION if len(rows) > SMALL_MATRIX else _REDUCTION
    goal = max(reduction * violation, _OVERSHOOT * goal)
    steps = min(steps, max(_STEPS_PER_VARIABLE * len(rows), _DENSE_STEPS))
    gram.with_dense(rows, lambda K: _solve_dense(K, part, goal, steps))

    change = part.coef - dual.coef[rows]
    moved = np.flatnonzero(change)
    if gram.is_costly and len(rows) > SMALL_MATRIX:
        rest = np.delete(np.arange(len(dual.coef)), rows)
        dual.fitted[rest] += gram.combine(rows[moved], change[moved], rest)
        dual.fitted[rows] = part.fitted
    else:
        dual.fitted += gram.combine(rows[moved], change[moved])
    dual.coef[rows], dual.iterations = part.coef, part.iterations
    dual.formed += len(rows) ** 2
    yield
    return len(moved) > 0


def _solve_dense(K: Floats, dual: Dual, goal: float, most_steps: int) -> None:
    """Take up to `most_steps` more steps on a problem whose kernel matrix is `K`."""
    residual = dual.level - dual.fitted
    for done in range(0, most_steps, _DENSE_STEPS):
        limit = min(most_steps - done, _DENSE_STEPS)
        steps = _descend(K, dual.margin, dual.low, dual.high, dual.coef, residual, goal, limit)
        dual.iterations += steps
        if steps < limit:
            break
    dual.fitted = dual.level - residual


def _subset_size(gram: Gram, free: int, formed: int) -> int:
    """Return a size with room for all the `free` variables, if that will pay and memory allows.

    Most that are free at the start soon settle. So subsets stay small until the kernel values
    `formed` for them would have paid for a large one.
    """
    points, wanted = len(gram.lifted), int(_ROOM * free)
    most = min(gram.most_dense, _MOST_DENSE)
    suits_large = _CROWDING * SMALL_MATRIX < free <= _CROWDING * most
    if not suits_large or formed < min(wanted, most) ** 2:
        return min(max(_LEAST_DENSE, wanted, points // _SUBSETS), SMALL_MATRIX)
    if gram.stored is not None and points <= _MOST_DENSE and wanted > min(most, points / 2):
        return points
    return min(wanted, most)


def _most_promising(pulls: Floats, is_free: Flags, size: int) -> Integers:
    """Return a dense subset: half that most want to rise, and half that most want to fall.

    Moves of one kind alone would soon push every score too far. Free variables come first while
    they are few, because they must answer every other move.
    """
    up, down = pulls
    if size >= len(up):
        return np.arange(len(up))
    free = np.flatnonzero(is_free)
    if len(free) > _MOST_FREE * size:
        free, is_free = free[:0], np.zeros_like(is_free)
    risers = np.flatnonzero((up >= down) & (up > -np.inf) & ~is_free)
    fallers = np.flatnonzero((up < down) & ~is_free)
    room = size - len(free)
    share = min(max(room // 2, room - len(fallers)), len(risers))
    chosen = [
        side if len(side) <= most else side[np.argpartition(-pull[side], most)[:most]]
        for side, pull, most in ((risers, up, share), (fallers, down, room - share))
    ]
    return np.sort(np.concatenate([free, *chosen]))


@kernel
def _pull(
    residual: float, margin: float, low: float, high: float, coef: float
) -> tuple[float, float]:
    """Return one variable's pulls up and down.

    `residual` is its level - f. The other arguments are its part of the fields of `Dual`.
    """
    kink = low + high
    up = residual + (margin if coef < kink else -margin)
    down = -residual + (margin if coef > kink else -margin)
    return up if coef < high else -np.inf, down if coef > low else -np.inf


@kernel
def _pulls(
    level: float, margin: float, low: Floats, high: Floats, coef: Floats, fitted: Floats
) -> Floats:
    """Do the work of `Dual.pulls`, whose fields these are."""
    pulls = np.empty((2, len(coef)))
    for i in range(len(coef)):
        pulls[0, i], pulls[1, i] = _pull(level - fitted[i], margin, low[i], high[i], coef[i])
    return pulls


@kernel
def _tagged(value: float, index: int) -> int:
    """Put `index` in the last bits of `value`, as an integer that sorts as positive values do.

    A search for the largest then vectorises, which one over floating-point numbers does not.
    """
    return (int(np.float64(value).view(np.int64)) & ~_INDEX_BITS) | index


@kernel
def _clip(value: float, low: float, high: float) -> float:
    value = value if value > low else low
    return value if value < high else high


@kernel
def _settle(
    residual: float, inverse: float, margin: float, low: float, high: float, coef: float
) -> float:
    """Return the best value of one variable, along which the curvature is 1 / `inverse`.

    The other arguments are as in `_pull`.
    """
    lowest, highest = coef + (residual - margin) * inverse, coef + (residual + margin) * inverse
    return _clip(_clip(low + high, lowest, highest), low, high)


@kernel
def _descend(
    K: Floats,
    margin: float,
    low: Floats,
    high: Floats,
    coef: Floats,
    residual: Floats,
    goal: float,
    most_steps: int,
) -> int:
    """Optimise the worst violator with its best partner until `goal`; return the steps taken.

    Single steps would crawl when the kernel is wide, as all its columns are then much alike.

    K : the kernel matrix of at most `_MOST_DENSE` variables
    margin, low, high : as in `Dual`
    coef, residual : the solution and level - f, both updated in place
    goal, most_steps : the violation, and the number of steps, at which to stop
    """
    size = len(coef)
    diagonal = np.empty(size)
    for k in range(size):
        diagonal[k] = max(K[k, k], 1e-100)
    i = j = steps = 0
    step_i = step_j = 0.0
    while True:
        best, row_i, row_j = 0, K[i], K[j]
        for k in range(size):
            residual[k] -= step_i * row_i[k] + step_j * row_j[k]
            up, down = _pull(residual[k], margin, low[k], high[k], coef[k])
            best = max(best, _tagged(up if up > down else down, k))
        i = best & _INDEX_BITS
        up, down = _pull(residual[i], margin, low[i], high[i], coef[i])
        if max(up, down) <= goal or steps == most_steps:
            return steps
        steps += 1

        row_i, inverse, pull_i = K[i], 1 / diagonal[i], up if up > down else -down
        best, first = i, min(steps * _PARTNERS % size, max(size - _PARTNERS, 0))
        for place in range(min(size, _PARTNERS)):  # the gain from moving it, if i follows freely
            at = np.uint64(
                first + place
            )  # a signed index could wrap round, and would not vectorise
            share = row_i[at] * inverse
            slope = residual[at] - share * pull_i
            curvature = _clip(diagonal[at] - share * row_i[at], 1e-12 * diagonal[at], np.inf)
            new = _settle(slope, 1 / curvature, margin, low[at], high[at], coef[at])
            move, kink = new - coef[at], low[at] + high[at]
            gain = move * (slope - 0.5 * curvature * move)
            gain -= margin * (abs(new - kink) - abs(coef[at] - kink))
            best = max(best, _tagged(gain if first + place != i else -1.0, first + place))
        j = best & _INDEX_BITS

        # The optimum of the pair: place j, then i given j, then j given i. Meanwhile i keeps to
        # its side of the kink, where `pull_i` holds.
        new_j, cross = coef[j], row_i[j]
        if j != i:
            curvature = max(diagonal[j] - cross * inverse * cross, 1e-12 * diagonal[j])
            slope = residual[j] - cross * inverse * pull_i
            new_j = _settle(slope, 1 / curvature, margin, low[j], high[j], coef[j])
        floor, kink, ceiling = low[i], low[i] + high[i], high[i]
        if margin > 0:
            is_under = coef[i] < kink if up > down else coef[i] <= kink
            floor, ceiling = (floor, kink) if is_under else (kink, ceiling)
        new_i = _clip(coef[i] + (pull_i - cross * (new_j - coef[j])) * inverse, floor, ceiling)
        step_i, step_j = new_i - coef[i], 0.0
        coef[i] = new_i
        if j != i:
            slope = residual[j] - cross * step_i
            new_j = _settle(slope, 1 / diagonal[j], margin, low[j], high[j], coef[j])
            step_j = new_j - coef[j]
            coef[j] = new_j
