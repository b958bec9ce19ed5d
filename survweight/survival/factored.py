"""Influences on the coefficients of a many-level factor, without a number for each row and level.

A subject acts on the score directly, in a few columns, and through the working models, in all of
them. But the second part is a sum of a few rows of some tables (see `hazard`). So the influences
are D + A T, with D and A sparse, and their covariance is

    D'D + D'A T + (D'A T)' + T' A'A T.
"""

from dataclasses import dataclass

import numpy as np

from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.linalg import cross_products, weighted_gram
from survweight.numerics.sparse import Matrix, Sparse, from_entries, side_by_side, sparse


@dataclass(frozen=True, eq=False)
class Factored:
    """The matrix `direct` + the sum of ``loadings @ table`` over the `products`."""

    direct: Sparse
    products: tuple[tuple[Sparse, Floats], ...] = ()

    @classmethod
    def of(cls, *products: tuple[Sparse, Floats]) -> "Factored":
        """Return a sum of products, with no direct part."""
        loadings, table = products[0]
        return cls(sparse((loadings.shape[0], table.shape[1])), products)

    def __add__(self, other: "Factored") -> "Factored":
        return Factored(self.direct + other.direct, self.products + other.products)

    def __matmul__(self, matrix: Floats) -> "Factored":
        products = tuple((loadings, table @ matrix) for loadings, table in self.products)
        return Factored(self.direct @ sparse(matrix), products)

    def covariance(self, clusters: Integers | None) -> Floats:
        """Sum the rows within clusters, and return their cross-products."""
        direct = _by_cluster(self.direct, clusters)
        ones = np.ones(direct.shape[0])
        gram = weighted_gram(direct, ones)
        if not self.products:
            return gram
        loadings = _by_cluster(side_by_side([part[0] for part in self.products]), clusters)
        table = np.vstack([part[1] for part in self.products])
        half = sparse(loadings.T) @ loadings / 2 @ table
        half += cross_products(loadings, ones, direct)
        half = table.T @ half
        return gram + half + half.T


def placed(X: Matrix, rows: Integers, size: int) -> Sparse:
    """Return `size` rows, with each row of X added to the one that `rows` names."""
    return sparse(from_entries([(rows[:, None], np.ones((len(rows), 1)))], size).T) @ X


def _by_cluster(X: Sparse, clusters: Integers | None) -> Sparse:
    return X if clusters is None else placed(X, clusters, clusters.max() + 1)
