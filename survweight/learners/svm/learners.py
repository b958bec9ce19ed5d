"""The settings of each support vector machine.

Each finds the sum of kernels f that minimises |f|^2 / 2 + cost * sum of w * loss, where the loss of
a row with outcome y is y p1 L1 + (1 - y) p0 L0, and [u] is max(u, 0):

    machine          L0, non-events   L1, events   score
    two-class        [1 + f]          [1 - f]       f      Cortes and Vapnik (1995)
    one-class        [1 - f]          [1 - f]      -f      Schoelkopf et al. (2001)
    one-plus-class   [1 - f]          [f - 1]      -f      see below

The prices p0 and p1 are 1 or, if cost-sensitive, the other class's share of the weight. The weights
w are those of Vock et al. (2016, J Biomed Inform 61:119, section 3.5). The one-plus-class machine
is from "Predicting complications of percutaneous coronary intervention using a novel support vector
method" (2013).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from survweight.base.checks import check_choice, check_flag, check_integer, check_number
from survweight.base.tags import saved
from survweight.errors import FitError, SettingError
from survweight.learners.base import Learner, Trained, TrainingSet
from survweight.learners.coordinates import Coordinates
from survweight.learners.svm.kernel import KERNELS, MOST_DEGREE, SVMKernel
from survweight.learners.svm.problem import Formulation, MarginProblem, with_rounded_outcomes
from survweight.learners.svm.procedure import SVMFitter, split
from survweight.learners.svm.solver import LEAST_MEMORY_MB, Solver
from survweight.learners.svm.tuning import SVMGrid, default_costs, default_sigmas

_MOST_ROWS = 2_000_000
_COPIES = 4  # of the points: the data as kept and as read, the points, and the lifted points
_MOST_VALUES = 100
_RANGES = {"cost": (1e-12, 1e9), "sigma": (1e-4, 1e6)}  # beyond these, rounding swamps the scores


@dataclass(frozen=True, kw_only=True)
class KernelMachine(Learner):
    """The settings that every support vector machine has. They are described in `ipcw_svm`."""

    cost: float | Sequence[float] | None = None
    sigma: float | Sequence[float] | None = None
    one_se: bool = True
    kernel: str = "gaussian"
    degree: int = 3
    memory_mb: float = 512
    tolerance: float = 1e-3
    max_iterations: int = 20_000_000
    seed: int = 0

    takes_validation: ClassVar[bool] = True
    needs_labels: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for name in ("cost", "sigma"):
            object.__setattr__(self, name, _checked_values(name, getattr(self, name)))
        check_flag("one_se", self.one_se)
        check_choice("kernel", self.kernel, KERNELS)
        check_integer("degree", self.degree, 1, MOST_DEGREE)
        check_number("memory_mb", self.memory_mb, LEAST_MEMORY_MB, closed=True)
        check_number("tolerance", self.tolerance, 1e-10, 0.01, closed=True)
        check_integer("max_iterations", self.max_iterations, 1)
        check_integer("seed", self.seed, 0)

    def fit(self, training: TrainingSet) -> Trained:
        """Tune, solve and calibrate."""
        if self.kernel != "polynomial" and self.degree != KernelMachine.degree:
            raise SettingError(
                f'degree={self.degree} has no effect unless kernel="polynomial". Add that, or '
                f"leave degree at {KernelMachine.degree}."
            )
        one_cost = self.cost is not None and len(np.unique(self.cost)) == 1
        if one_cost and self.one_se != type(self).one_se:
            raise SettingError(
                f"one_se={self.one_se} chooses among costs, so it has no effect with "
                f"cost={self.cost}. Give several costs, or leave one_se at {not self.one_se}."
            )
        if (rows := np.count_nonzero(training.w)) > _MOST_ROWS:
            raise FitError(
                f"An SVM takes at most {_MOST_ROWS:,} rows of known status, as its time grows "
                f"with their square; got {rows:,}. Sample the non-events and give them weights."
            )
        training = with_rounded_outcomes(training)
        folds = split(training, self.seed)
        coordinates = Coordinates.learn(training.X, training.terms)
        problem = MarginProblem.build(self.formulation(training.mean_risk), training, coordinates)
        spare = self.memory_mb - (training.X.nbytes + _COPIES * problem.points.nbytes) / 2**20
        solver = Solver(self.tolerance, self.max_iterations, max(spare, LEAST_MEMORY_MB))
        grid = self.grid(problem)
        return SVMFitter(training, coordinates, problem, grid, folds, solver).run(self.seed)

    def formulation(self, event_share: float) -> Formulation:
        """Return what the machine asks of each class."""
        raise NotImplementedError

    def grid(self, problem: MarginProblem) -> SVMGrid:
        """Return the settings to choose among."""
        sigmas = default_sigmas(problem, self.kernel) if self.sigma is None else self.sigma
        costs = default_costs(problem, self.kernel) if self.cost is None else self.cost
        constant = float(problem.formulation.intercept)
        kernels = (
            SVMKernel(self.kernel, float(s), self.degree, constant) for s in np.unique(sigmas)
        )
        return SVMGrid(tuple(kernels), tuple(float(cost) for cost in np.unique(costs)), self.one_se)


@saved("svm")
@dataclass(frozen=True, kw_only=True)
class SVM(KernelMachine):
    """The two-class support vector machine, which puts a margin between events and non-events.

    Its settings are those of :func:`~survweight.ipcw_svm`.

    Examples
    --------
    >>> import survweight as sw
    >>> banana = sw.datasets.load("banana").head(500)
    >>> fit = sw.ipcw_fit("event ~ x1 + x2", banana, sw.SVM(cost=10, sigma=0.7))
    >>> fit.model.kkt_violation < 0.001
    True
    """

    one_se: bool = False
    cost_sensitive: bool = True
    intercept: bool = True

    title: ClassVar[str] = "Support vector machine"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("cost_sensitive", self.cost_sensitive)
        check_flag("intercept", self.intercept)

    def formulation(self, event_share: float) -> Formulation:
        """Ask for f <= -1 at non-events and f >= 1 at events."""
        label, others, events = _class_prices(self.cost_sensitive, event_share)
        return Formulation(f"{label}two-class", (-others, events), 0, 1, 1, self.intercept)


@saved("ocsvm")
@dataclass(frozen=True, kw_only=True)
class OCSVM(KernelMachine):
    """The one-class support vector machine, which gives a high risk to unusual subjects.

    Its settings are those of :func:`~survweight.oc_svm`.

    Examples
    --------
    >>> import survweight as sw
    >>> pci = sw.datasets.simulate_registry("dissection", n=2000)
    >>> sw.oc_svm("dissection ~ .", pci, rows="non-events", sigma=5).model.machine
    'one-class (non-events only)'
    """

    rows: str = "all"

    title: ClassVar[str] = "One-class support vector machine"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("rows", self.rows, ("all", "non-events"))
        if self.kernel == "linear" and self.rows == "all":
            raise SettingError(
                "kernel='linear' gives every subject the same score when rows='all', because "
                "the rows surround the origin. Use kernel='gaussian'."
            )

    def formulation(self, event_share: float) -> Formulation:
        """Ask for f >= 1 at the chosen rows."""
        if self.rows == "all":
            return Formulation("one-class", (1, 1), 1, 0, -1)
        return Formulation("one-class (non-events only)", (1, 0), 1, 0, -1)


@saved("opsvm")
@dataclass(frozen=True, kw_only=True)
class OPSVM(KernelMachine):
    """The one-plus-class support vector machine, for rare events among unusual subjects.

    It learns where the non-events lie, as a one-class machine does, and is penalised for each
    event that falls inside that region.

    Its settings are those of :func:`~survweight.op_svm`.

    Examples
    --------
    >>> import survweight as sw
    >>> pci = sw.datasets.simulate_registry("dissection", n=2000)
    >>> fit = sw.ipcw_fit("dissection ~ .", pci, sw.OPSVM(cost=[0.1, 1], sigma=[4, 8]))
    >>> fit.model.tuning["sigma"]
    array([4., 4., 8., 8.])
    """

    cost_sensitive: bool = True

    title: ClassVar[str] = "One-plus-class support vector machine"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("cost_sensitive", self.cost_sensitive)

    def formulation(self, event_share: float) -> Formulation:
        """Ask for f >= 1 at non-events and f <= 1 at events."""
        label, others, events = _class_prices(self.cost_sensitive, event_share)
        return Formulation(f"{label}one-plus-class", (others, -events), 1, 0, -1)


def _class_prices(cost_sensitive: bool, event_share: float) -> tuple[str, float, float]:
    """Return a prefix for the machine's name, and the prices for non-events and events."""
    return ("cost-sensitive ", event_share, 1 - event_share) if cost_sensitive else ("", 1.0, 1.0)


def _checked_values(name: str, value: Any) -> Any:
    """Return None or a number as it is, and a sequence of numbers as a tuple."""
    if value is None:
        return None
    if isinstance(value, np.ndarray):
        value = value.tolist()
    several = isinstance(value, Iterable) and not isinstance(value, str)
    values = tuple(value) if several else (value,)
    if not 1 <= len(values) <= _MOST_VALUES:
        raise SettingError(
            f"{name} must hold from 1 to {_MOST_VALUES} values; got {len(values):,}."
        )
    for number in values:
        check_number(name, number, *_RANGES[name], closed=True)
    return tuple(float(number) for number in values) if several else value
