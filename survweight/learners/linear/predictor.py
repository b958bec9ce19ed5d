"""A fitted linear predictor x'b, and its standard error sqrt(x' V x)."""

from dataclasses import dataclass

import numpy as np

from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.learners.linear import identification
from survweight.learners.linear.coefficients import Coefficients
from survweight.numerics.arrays import Flags, Floats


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
        uncentre = uncentring(self.centre)
        vcov = (
            uncentre @ self.covariance @ uncentre.T if self.centre.any() else self.covariance.copy()
        )
        vcov[~self.valid] = vcov[:, ~self.valid] = np.nan
        return Coefficients(self.terms, self.estimate, vcov)

    def eta(self, X: Floats) -> Floats:
        """Return the linear predictor."""
        return X @ np.nan_to_num(self.estimate)

    def standard_error(self, X: Floats) -> Floats:
        """Return its standard error, NaN for rows whose risk the data do not determine."""
        centred = X - self.centre
        variance = np.einsum("ij,ij->i", centred @ self.covariance, centred)
        if self.undetermined.size:
            variance[identification.moved_by(X, self.undetermined).any(axis=1)] = np.nan
        return np.sqrt(np.maximum(variance, 0))


def split_offset(X: Floats, terms: tuple[Term, ...]) -> tuple[Floats, Floats | None]:
    """Separate the offsets, which are the last columns, and add them up."""
    first = next((term.start for term in terms if term.kind == "offset"), None)
    if first is None:
        return X, None
    return np.ascontiguousarray(X[:, :first]), X[:, first:].sum(axis=1)


def uncentring(centre: Floats) -> Floats:
    """Return the matrix that turns coefficients of centred columns into those of raw ones."""
    matrix = np.eye(len(centre))
    matrix[0] -= centre
    return matrix
