"""What the columns of a design matrix mean: all that a learner knows of the formula."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from survweight.base.tags import saved

Coding: TypeAlias = Literal["contrasts", "sparse", "codes"]
"""How predictors become columns.

``"contrasts"`` is R's model matrix, with its intercept and interactions. ``"sparse"`` is the
same, but a SciPy CSR array if a term has over 100 levels. ``"codes"`` has no intercept and
each predictor once: a factor is one column of level numbers 0, 1, ...
"""

TermKind: TypeAlias = Literal[
    "intercept", "numeric", "factor", "interaction", "smooth", "offset", "strata"
]


@saved("term")
@dataclass(frozen=True)
class Term:
    """One term of a formula and the adjacent columns that it fills.

    Attributes
    ----------
    name
        As the user wrote it: ``"bs(sbp)"``, ``"age:sex"``.
    kind
        A ``"smooth"`` holds the raw values of ``s(x)``, then, with ``by=``, a column of level
        numbers. ``"strata"`` holds level numbers, and ``"offset"`` its values.
    start
        Position of the first column.
    labels
        One name for each column.
    levels
        Level labels of a factor, of strata, or of a smooth's ``by=``, in order.
    variables
        The data columns that the term reads.
    basis_size
        ``k`` of a smooth, if given.
    """

    name: str
    kind: TermKind
    start: int
    labels: tuple[str, ...]
    levels: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    basis_size: int | None = None

    @property
    def columns(self) -> slice:
        """The term's columns in the matrix."""
        return slice(self.start, self.start + len(self.labels))


def column_labels(terms: tuple[Term, ...]) -> list[str]:
    """Return the name of each column of the matrix."""
    return [label for term in terms for label in term.labels]
