"""A fitted linear predictor x'b, and its standard error sqrt(x' V x)."""

from dataclasses import dataclass

import numpy as np

from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.learners.linear import identification
from survweight.learners.linear.coefficients import Coefficients
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.linalg import leverages
from survweight.numerics.sparse import Matrix, dense, is_sparse, less_centre, marked


@saved("linear-predictor")
@dataclass(frozen=True)
class LinearPredictor:
    """Coefficients, with what a prediction and its standard error need.

    Attributes
    ----------
    terms
        Name the columns.
    estimate
        NaN for an aliased column.
    centre
        Subtracted from a row before it meets `covariance`.
    covariance
        Of the coefficients of the centred columns. It is finite, and holds for every row that
        no direction in `undetermined` moves.
    undetermined
        One column for each direction in which the data leave the coefficients free.
    valid
        Which coefficients have a standard error.
    """

    terms: tuple[Term, ...]
    estimate: Floats
    centre: Floats
    covariance: Floats
    undetermined: Floats
    valid: Flags

    @property
    def coefficients(self) -> Coefficients:
        """The coefficients of the columns as given."""
        vcov = self.covariance.copy()
        if self.centre.any():  # multiply by `uncentring` on either side
            vcov[0] -= self.centre @ vcov
            vcov[:, 0] -= vcov @ self.centre
        vcov[~self.valid] = vcov[:, ~self.valid] = np.nan
        return Coefficients(self.terms, self.estimate, vcov)

    def eta(self, X: Matrix) -> Floats:
        """Return the linear predictor."""
        return X @ np.nan_to_num(self.estimate)

    def standard_error(self, X: Matrix) -> Floats:
        """Return its standard error, NaN for rows whose risk the data do not determine."""
        variance = leverages(less_centre(X, self.centre), self.covariance)
        if self.undetermined.size:
            variance[marked(identification.moved_by(X, self.undetermined), axis=1)] = np.nan
        return np.sqrt(np.maximum(variance, 0))


def split_offset(X: Matrix, terms: tuple[Term, ...]) -> tuple[Matrix, Floats | None]:
    """Separate the offsets, which are the last columns, and add them up."""
    first = next((term.start for term in terms if term.kind == "offset"), None)
    if first is None:
        return X, None
    others = X[:, :first] if is_sparse(X) else np.ascontiguousarray(X[:, :first])
    return others, dense(X[:, first:]).sum(axis=1)


def uncentring(centre: Floats) -> Floats:
    """Return the matrix that turns coefficients of centred columns into those of raw ones."""
    matrix = np.eye(len(centre))
    matrix[0] -= centre
    return matrix
