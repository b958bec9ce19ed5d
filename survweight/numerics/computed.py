"""A tall dense matrix that is never held whole."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from survweight.base.parallel import row_blocks, thread_map
from survweight.numerics.arrays import Floats, Integers

_BLOCK_CELLS = 1 << 17
_MOST_KEPT_ROWS = 750_000


@dataclass(frozen=True, eq=False)
class Computed:
    """A matrix whose rows are worked out whenever they are sliced. `rows` must pickle.

    It has products with a vector, and `block_sums` and `cross_products` read it a block at a time.
    """

    shape: tuple[int, int]
    rows: Callable[[slice | Integers], Floats]

    __array_ufunc__ = None  # so that vector @ matrix comes here

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Integers) -> Floats:
        return self.rows(rows)

    def __matmul__(self, vector: Floats) -> Floats:
        return self._filled(np.empty(len(self)), lambda block: block @ vector)

    def __rmatmul__(self, vector: Floats) -> Floats:
        return np.sum(thread_map(lambda rows: vector[rows] @ self[rows], self._blocks), axis=0)

    @property
    def is_small(self) -> bool:
        """Whether it is worth holding, if it will be read again and again."""
        return len(self) <= _MOST_KEPT_ROWS

    def whole(self) -> Floats:
        """Return it as an array."""
        return self._filled(np.empty(self.shape), lambda block: block)

    @property
    def _blocks(self) -> list[slice]:
        return row_blocks(len(self), _BLOCK_CELLS // max(self.shape[1], 1))

    def _filled(self, out: Floats, function: Callable[[Floats], Floats]) -> Floats:
        thread_map(lambda rows: np.copyto(out[rows], function(self[rows])), self._blocks)
        return out
