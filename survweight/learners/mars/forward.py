"""The forward pass: add the term that most lowers the weighted residual sum of squares.

The least squares are those of a Newton step of the logistic fit, so a gain is a score statistic
and terms are chosen for the logit scale. While the fit moves little the weights are held, and
each candidate's residual sums are updated for the new terms alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from survweight.base.parallel import Item, Result, thread_map
from survweight.learners.mars.basis import Piece, PieceProduct, evaluate
from survweight.learners.mars.complexity import Complexity
from survweight.learners.mars.grid import KnotGrid
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.linalg import weighted_gram
from survweight.numerics.logistic import LogisticLikelihood, expit

_FEWEST_OUTCOMES = 10  # events, and non-events, on each side of a knot and under a product
_FEWEST_IN_LEVEL = 3  # the same, for a level or a flag on its own
_STALE = 0.3  # root mean square change in the log odds at which the weights are renewed
_MOST_OPENED = 8
_SPARE_COLUMNS = 20
_LEAST_VARIANCE = 1e-3  # relative to that at the mean risk; keeps separated rows in the fit
_ALIASED = 1e-8  # the share of a candidate's sum of squares that must be new
_THREADED_ENTRIES = 30_000


@dataclass
class _Branch:
    """A term that may be multiplied further, and sums for its product h with each candidate.

    `square`, `with_line` and `with_residual` are inner products of what the model leaves of h:
    with itself, with the like remainder of the same variable's line, and with the residual.
    """

    product: PieceProduct
    values: Floats
    allowed: Flags
    mostly_above: Flags
    cost: Floats
    floor: Floats  # a `square` below this is rounding error
    square: Floats
    with_line: Floats
    with_residual: Floats


class ForwardPass:
    """Grows a model from the intercept. The weights are taken as counts of subjects."""

    eta: Floats  # the log odds at the last refit
    variance: Floats  # the working weights there
    turn: Floats  # triangular; the axes, ``turn @ basis.T``, are orthonormal under those weights
    residual: Floats  # of the least squares, times the working weights
    outcomes: Floats  # each row's count of events and of non-events
    moved: float  # the weighted sum of squared changes in the log odds since they were set
    branches: list[_Branch]

    def __init__(
        self,
        X: Floats,
        y: Floats,
        w: Floats,
        grid: KnotGrid,
        complexity: Complexity,
        degree: int,
    ) -> None:
        self.X, self.y, self.w = X, y, w
        self.grid, self.complexity, self.degree = grid, complexity, degree
        self.products: list[PieceProduct] = [()]
        self._room = np.ones((len(X), _SPARE_COLUMNS))  # `basis`, then columns to write in
        self.coef: Floats | None = None
        self._refit()
        self.branches = self._sprout(0)

    def run(self, most_terms: int) -> None:
        """Add terms until `most_terms` is reached, or two steps in a row would not pay."""
        paid, opened = True, self.degree == 1
        while (room := most_terms - len(self.products)) > 0:
            steps = (self._best(branch, pairs=room > 1) for branch in self.branches)
            profit, products = max(steps, key=lambda step: step[0])
            if profit <= 0 and not paid:  # one loss is borne, in case it opens the way to a gain
                break
            paid = profit > 0
            if not (paid or opened):
                products, opened = self._openings()[: room // 2] or products, True
            if not self._add(products):
                break

    def _openings(self) -> list[PieceProduct]:
        """Return straight terms for the likeliest unused predictors.

        A product can only grow from a term in the model, so without these two predictors that
        matter only together would be found by luck.
        """
        root, grid = self.branches[0], self.grid
        usable = np.flatnonzero(root.allowed & ~grid.is_hinge & (root.square > root.floor))
        ranked = usable[np.argsort(-(root.with_residual[usable] ** 2) / root.square[usable])]
        used = {product[0].column for product in self.products if len(product) == 1}
        best_of: dict[int, int] = {}
        for candidate in ranked:
            best_of.setdefault(grid.column[candidate], candidate)
        unused = [candidate for column, candidate in best_of.items() if column not in used]
        affordable = int(self.complexity.subjects / (4 * _FEWEST_OUTCOMES))
        return [(grid.straight_piece(j),) for j in unused[: min(_MOST_OPENED, affordable)]]

    @property
    def start(self) -> Floats | None:
        """The coefficients at the last refit, and 0 for the terms added since."""
        if self.coef is None:
            return None
        return np.pad(self.coef, (0, len(self.products) - len(self.coef)))

    @property
    def basis(self) -> Floats:
        """A view with one column for each term."""
        return self._room[:, : len(self.products)]

    def _write(self, column: int, values: Floats) -> None:
        if column == self._room.shape[1]:
            self._room = np.pad(self._room, [(0, 0), (0, _SPARE_COLUMNS)])
        self._room[:, column] = values

    def _best(self, branch: _Branch, pairs: bool) -> tuple[float, list[PieceProduct]]:
        """Return the gain less the charge of a branch's best step, and the terms of that step."""
        grid, line = self.grid, self.grid.line
        new = branch.square > branch.floor
        inverse = np.divide(1, branch.square, out=np.zeros(len(new)), where=new)
        # A hinge is judged together with its variable's line, unless the model holds that.
        slope = np.where(grid.is_hinge, branch.with_line * inverse[line], 0)
        square = branch.square - slope * branch.with_line
        score = branch.with_residual - slope * branch.with_residual[line]
        paired = grid.is_hinge & new[line]
        usable = branch.allowed & (square > branch.floor) & (pairs | ~paired)
        if not usable.any():
            return -np.inf, []
        gain = np.divide(score**2, square, out=np.full(len(new), -np.inf), where=usable)
        profit = gain - 2 * branch.cost + paired * (branch.with_residual**2 * inverse - 2)[line]
        best = int(np.argmax(profit))
        above = Piece(int(grid.column[best]), "above", float(grid.knot[best]))
        below = Piece(above.column, "below", above.knot)
        if not grid.is_hinge[best]:
            pieces = [grid.straight_piece(best)]
        elif paired[best]:
            pieces = [above, below]
        else:  # either gives the same fit; this one leaves the bulk of the rows on the line
            pieces = [below if branch.mostly_above[best] else above]
        return float(profit[best]), [(*branch.product, piece) for piece in pieces]

    def _add(self, products: list[PieceProduct]) -> bool:
        """Put terms into the model, and return whether any was new to it."""
        before, axes = len(self.products), []
        for product in products:
            values = evaluate(product, self.X)
            coef = self.turn @ ((self.variance * values) @ self.basis) @ self.turn
            rest = values - self.basis @ coef
            square = self.variance @ rest**2
            if square > 1e-2 * _ALIASED * (self.variance @ values**2):
                self._write(len(self.products), values)
                self.products.append(product)
                self.turn = np.pad(self.turn, (0, 1))
                self.turn[-1] = np.append(-coef, 1) / np.sqrt(square)
                axes.append(rest / np.sqrt(square))
        added = np.reshape(axes, (-1, len(self.X)))
        steps = added @ self.residual
        self.moved += float(steps @ steps)
        if self.moved > _STALE**2 * self.variance.sum():
            start = self.coef
            self._refit()
            self._reconsider(before, start)
            self.branches = self._sprout(0)
        elif len(added):
            self.residual -= self.variance * (steps @ added)
            weighted = np.ascontiguousarray((added * self.variance).T)
            self._each(lambda branch: self._project(branch, weighted, steps), self.branches)
            self.branches += self._sprout(before)
        return len(added) > 0

    def _reconsider(self, first: int, start: Floats | None) -> None:
        """Choose the form of the terms from `first` on again, under the weights that they led to.

        Under the weights from before it, a strong straight effect looks bent or multiplied, and a
        true knot is pulled towards the high risks.
        """
        *parent, piece = self.products[first]
        if not parent and piece.shape in ("line", "level"):
            return
        last = self.turn[first:] @ self.basis.T
        residual = self.residual + self.variance * (last @ (self.variance * self.eta) @ last)
        self._write(len(self.products), residual / self.variance)
        steps = []
        for term in sorted({0, self.products.index(tuple(parent))}):
            branch = self._branch(term, self.turn[:first])
            branch.allowed &= self.grid.column == piece.column
            steps.append(self._best(branch, pairs=len(last) > 1))
        _, products = max(steps, key=lambda step: step[0])
        if products and products != self.products[first:]:
            self.products[first:] = products
            for column, product in enumerate(products, first):
                self._write(column, evaluate(product, self.X))
            self.coef = start
            self._refit()

    def _refit(self) -> None:
        """Refit the logistic model, and take the working weights and residuals from it."""
        basis, y, w = self.basis.copy(), self.y, self.w
        likelihood = LogisticLikelihood(basis, y, w)
        self.coef = likelihood.maximise(None, self.start, 0.5, most_steps=8).coef
        self.eta = basis @ self.coef
        p, mean = expit(self.eta), w @ y / w.sum()
        self.variance = w * np.maximum(p * (1 - p), _LEAST_VARIANCE * mean * (1 - mean))
        # Averaging seen and expected outcomes admits a small group that has far more events than
        # expected, and a large one that has far fewer.
        events = w * (y + p) / 2
        self.outcomes = np.column_stack([events, w - events])
        gram = weighted_gram(basis, self.variance)
        root = np.linalg.cholesky(gram + 1e-13 * np.diag(np.diag(gram)))
        self.turn = scipy.linalg.lapack.dtrtri(root, lower=True)[0]
        residual = w * (y - p)
        step = self.turn @ (residual @ basis) @ self.turn
        self.residual = residual - self.variance * (basis @ step)
        self.moved = 0.0

    def _sprout(self, first: int) -> list[_Branch]:
        """Return a branch for each term from `first` on that may be multiplied further."""
        terms = range(first, len(self.products))
        parents = [j for j in terms if len(self.products[j]) < self.degree]
        if not parents:
            return []
        self._write(len(self.products), self.residual / self.variance)
        return self._each(lambda j: self._branch(j, self.turn), parents)

    def _branch(self, term: int, turn: Floats) -> _Branch:
        """Work out a term's sums on some axes. The working residual must follow the basis."""
        grid, product, values = self.grid, self.products[term], self._room[:, term].copy()
        moments = grid.moments(values, self.variance, self.outcomes)
        total, square, above = moments[0], moments[1], moments[2:]
        below = ((values != 0) @ self.outcomes)[:, None] - above
        whole = (above + below).min(axis=0) >= (_FEWEST_OUTCOMES if product else 0)
        fewest = np.where(grid.is_hinge | bool(product), _FEWEST_OUTCOMES, _FEWEST_IN_LEVEL)
        sides = np.minimum(above, below).min(axis=0) >= fewest
        allowed = np.where(grid.is_continuous_line, whole, sides)
        for piece in product:
            allowed &= grid.column != piece.column
        sums = grid.products(values * self.variance, self._room, len(self.products) + 1)
        along = sums[:, :-1] @ turn.T
        with_line = square + (grid.knot - grid.knot[grid.line]) * total
        search = self.complexity.search_cost(product)[grid.column]
        return _Branch(
            product,
            values,
            allowed,
            mostly_above=above.sum(axis=0) > below.sum(axis=0),
            cost=1 + search + self.complexity.penalty * grid.is_hinge,
            floor=_ALIASED * square,
            square=square - np.einsum("ij,ij->i", along, along),
            with_line=with_line - np.einsum("ij,ij->i", along, along[grid.line]),
            with_residual=sums[:, -1].copy(),
        )

    def _project(self, branch: _Branch, weighted: Floats, steps: Floats) -> None:
        """Take the new terms' part out of a branch's sums."""
        along = self.grid.products(branch.values, weighted, len(steps))
        branch.square -= np.einsum("ij,ij->i", along, along)
        branch.with_line -= np.einsum("ij,ij->i", along, along[self.grid.line])
        branch.with_residual -= along @ steps

    def _each(self, function: Callable[[Item], Result], items: list[Item]) -> list[Result]:
        return thread_map(function, items, light=len(self.grid.cells) < _THREADED_ENTRIES)
