"""A fitted support vector machine. `learners` and `platt` give the sources.

score(x) = sum over support vectors i of dual_coef[i] K(support[i], x)
risk(x) = 1 / (1 + exp(-intercept - slope score(x))), which levels off at the highest scores
"""

from dataclasses import dataclass

import numpy as np

from survweight.base.parallel import row_blocks, serial_blas
from survweight.base.tables import Block
from survweight.base.tags import saved
from survweight.learners.base import Model
from survweight.learners.coordinates import Coordinates
from survweight.learners.svm.kernel import SVMKernel
from survweight.learners.svm.platt import Platt
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Floats

_BLOCK_ENTRIES = 4_000_000
_FURTHEST = 1e9  # standard deviations; further out, squares and powers could overflow


@saved("svm-model")
@dataclass(frozen=True, eq=False, repr=False)
class SVMModel(Model):
    """A weighted sum of kernels, and the curve that turns it into a risk.

    Attributes
    ----------
    machine
        Which member of the family it is, in words.
    support, dual_coef
        The score is the sum of ``dual_coef[i] * kernel(support[i], x)``. The support vectors are
        training rows in standardised `coordinates`; a linear kernel keeps only their sum.
    iterations, kkt_violation, duality_gap
        Steps that the solver took, and how near the optimum it ended. The gap is relative.
    tuning
        "sigma", "cost" and "score" (the AUC) at each point of the grid; None if not tuned.
    tuned_by
        How the choice was made, in words.
    single_precision
        Whether kernel values are computed in it when predicting. They are for a large model whose
        scores it moves by less than the solver's tolerance.
    """

    machine: str
    coordinates: Coordinates
    kernel: SVMKernel
    cost: float
    support: Floats
    dual_coef: Floats
    platt: Platt
    iterations: int
    kkt_violation: float
    duality_gap: float
    tuning: TuningPath | None = None
    tuned_by: str = ""
    single_precision: bool = False

    def __post_init__(self) -> None:
        if self.support.shape != (len(self.dual_coef), len(self.coordinates.source)):
            raise ValueError("The support vectors do not match their coefficients or coordinates.")

    @property
    def holds_patient_data(self) -> bool:
        """Whether it keeps support vectors, as every kernel but the linear does."""
        return self.kernel.name != "linear"

    @property
    def sigma(self) -> float:
        """The kernel's width, in standard deviations."""
        return self.kernel.sigma

    @property
    def boundary(self) -> float:
        """The score that divides the classes, or that bounds the region of usual subjects."""
        return 0.0 if self.machine.endswith("two-class") else -1.0

    def decision_function(self, X: Floats) -> Floats:
        """Return a score for each row, larger for a higher risk."""
        dtype = np.float32 if self.single_precision else np.float64
        return kernel_sum(self.coordinates, self.kernel, self.support, self.dual_coef, X, dtype)

    def risk(self, X: Floats) -> Floats:
        """Return a risk for each row."""
        return self.platt.risk(self.decision_function(X))

    def describe(self) -> list[Block]:
        """Return the settings used and the state of the solver."""
        lines = [f"{self.machine.capitalize()} machine with {self._settings()}"]
        if self.tuning is not None:
            lines.append(f"Chosen from {len(self.tuning['score'])} settings {self.tuned_by}")
        vectors = "" if self.kernel.name == "linear" else f"{len(self.support):,} support vectors; "
        lines.append(
            f"{vectors}{self.iterations:,} iterations; KKT violation {self.kkt_violation:.1e}; "
            f"duality gap {self.duality_gap:.1e}"
        )
        return ["\n".join(lines)]

    def method(self) -> str:
        """Return sentences for a paper's methods."""
        text = (
            f"We fitted a {self.machine} support vector machine to standardised predictors, "
            f"with {self._settings()}"
        )
        if self.tuning is not None:
            text += f", chosen from {len(self.tuning['score'])} settings {self.tuned_by}"
        return f"{text}. Scores became risks by Platt scaling of out-of-fold scores."

    def _settings(self) -> str:
        sigma = f"sigma {self.sigma:.3g}"
        kernel = {
            "gaussian": f"a Gaussian kernel ({sigma})",
            "polynomial": f"a polynomial kernel (degree {self.kernel.degree}, {sigma})",
            "linear": "a linear kernel" + ("" if self.sigma == 1 else f" ({sigma})"),
        }[self.kernel.name]
        intercept = ", an intercept" if self.kernel.constant else ""
        return f"{kernel}{intercept} and cost {self.cost:.3g}"


def kernel_sum(
    coordinates: Coordinates,
    kernel: SVMKernel,
    support: Floats,
    coef: Floats,
    X: Floats,
    dtype: type = np.float64,
) -> Floats:
    """Return the sum of coef[i] * kernel(support[i], x) for each row x of X."""
    origin = kernel.origin(support)
    left = kernel.lift(support, origin, dtype)
    total = np.empty(len(X))
    with serial_blas():
        for rows in row_blocks(len(X), max(_BLOCK_ENTRIES // left.shape[1], 1)):
            points = coordinates.points(X[rows]).clip(-_FURTHEST, _FURTHEST)
            total[rows] = kernel.product(left, coef, kernel.lift(points, origin, dtype))
    return total
