"""The weighted Bayesian network (Vock et al., J Biomed Inform 2016, 61:119).

The outcome E is a parent of every node, so Bayes' rule gives

    logit risk(x) = logit P(E) + sum_j log [P(x_j | parents, E) / P(x_j | parents, not E)]

Each P is a table or a Gaussian regression, fitted with the weight w y among events and w (1 - y)
among the rest. Smoothing, normal scores and the recalibration of the sum are our own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Any, ClassVar

import numpy as np

from survweight.base.checks import check_choice, check_flag, check_integer, check_number
from survweight.base.tags import saved
from survweight.base.terms import Term
from survweight.errors import SettingError
from survweight.learners.base import Learner, Trained, TrainingSet
from survweight.learners.bayesnet import structure
from survweight.learners.bayesnet.estimation import FoldedRows, dependence, fit_gaussian, fit_table
from survweight.learners.bayesnet.model import BayesNetModel
from survweight.learners.bayesnet.nodes import NetworkNode
from survweight.learners.recalibration import Recalibration
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import logit

_FOLDS = 5


@saved("bayes-net")
@dataclass(frozen=True, kw_only=True)
class BayesNet(Learner):
    """A Bayesian network in which the outcome is a parent of every predictor.

    A node is named by its term, ``"log(sbp)"``, or by its variable if only one term uses it.

    Its settings are those of :func:`~survweight.ipcw_bayesnet`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(2_000, seed=1)
    >>> network = sw.BayesNet(parents={"sbp": ["age", "sex"]})
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sex + log(sbp)", cohort, network, tau=5)
    >>> fit.model.edges()
    [('age', 'log(sbp)'), ('sex', 'log(sbp)')]
    """

    title: ClassVar[str] = "Bayesian network"
    memorises: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = True

    parents: Mapping[str, Sequence[str]] | str | None = None
    distributions: Mapping[str, str] | None = None
    bins: Mapping[str, int | Sequence[float]] | None = None
    joint: Sequence[Sequence[str]] | None = None
    smoothing: float | None = None
    calibrate: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        # Containers are copied as plain data, which can be saved and which the caller cannot alter.
        if isinstance(self.parents, str):
            check_choice("parents, if not a dict,", self.parents, ["learn"])
        elif self.parents is not None:
            entries = _entries("parents", self.parents, '{"sbp": ["age", "sex"]}')
            self._set("parents", {k: _names(f"parents[{k!r}]", v) for k, v in entries.items()})
        if self.distributions is not None:
            entries = _entries("distributions", self.distributions, '{"sbp": "gaussian"}')
            for name, value in entries.items():
                check_choice(f"distributions[{name!r}]", value, structure.DISTRIBUTIONS)
            self._set("distributions", entries)
        if self.bins is not None:
            entries = _entries("bins", self.bins, '{"age": [50, 60, 70], "bmi": 4}')
            self._set("bins", {k: _bins(f"bins[{k!r}]", v) for k, v in entries.items()})
        if self.joint is not None:
            self._set("joint", _groups(self.joint))
        if self.smoothing is not None:
            check_number("smoothing", self.smoothing, 0, 1e9, closed=True)
        check_flag("calibrate", self.calibrate)
        check_integer("seed", self.seed, 0)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def fit(self, training: TrainingSet) -> Trained:
        """Estimate each node from the weighted rows, then calibrate their combined evidence."""
        names = structure.NodeNames(training.terms)
        joint = [tuple(names.term(name, "joint") for name in group) for group in self.joint or ()]
        in_joint = {name for group in joint for name in group}
        distributions = names.keyed(self.distributions or {}, "distributions")
        bins = names.keyed(self.bins or {}, "bins")
        parents = names.parents(self.parents) if isinstance(self.parents, Mapping) else {}

        folded = FoldedRows.draw(training, _FOLDS if self.calibrate else 1, self.seed)

        def read(term: Term) -> tuple[str, structure.NodeVariable]:
            chosen = distributions.get(term.name), bins.get(term.name), term.name in in_joint
            return term.name, structure.read_variable(term, folded.known, *chosen)

        def estimate(
            plan: structure.TablePlan | structure.GaussianPlan,
        ) -> tuple[NetworkNode, Floats]:
            if isinstance(plan, structure.TablePlan):
                return fit_table(plan, folded, self.smoothing)
            return fit_gaussian(plan, folded, self.smoothing)

        variables = dict(folded.each(read, training.terms))
        if self.parents == "learn":
            free = {name: one for name, one in variables.items() if name not in in_joint}
            parents = _learn_tree(free, folded)

        fitted = folded.each(estimate, structure.plan_nodes(variables, parents, joint))
        if self.calibrate:
            evidence = sum((held_out for _, held_out in fitted), np.zeros(len(folded.w)))
            link = Recalibration.learn(evidence, (folded.part & 1).astype(float), folded.w)
        else:
            link = Recalibration.straight(float(logit(np.array(training.mean_risk))))
        nodes, learned = tuple(node for node, _ in fitted), self.parents == "learn"
        return Trained(BayesNetModel(nodes, link, bool(self.calibrate), learned))


def _learn_tree(
    variables: Mapping[str, structure.NodeVariable], folded: FoldedRows
) -> structure.Parents:
    """Link the predictors that depend on each other most, given the outcome."""
    levels = {name: one.levels for name, one in variables.items() if one.levels is not None}
    axes = list(levels.values())
    pairs = [
        (i, j)
        for i, j in combinations(range(len(axes)), 2)
        if axes[i].count * axes[j].count <= min(len(folded.w), structure.MOST_CELLS)
    ]
    gains = np.zeros((len(axes), len(axes)))
    found = folded.each(lambda pair: dependence(axes[pair[0]], axes[pair[1]], folded), pairs)
    for (i, j), gain in zip(pairs, found, strict=True):
        gains[i, j] = gains[j, i] = gain
    return structure.spanning_forest(list(levels), gains)


def _entries(setting: str, value: object, example: str) -> dict[str, Any]:
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise SettingError(f"{setting} must be a dict such as {example}; got {value!r}.")
    return dict(value)


def _as_tuple(value: Any) -> tuple[Any, ...] | None:
    """Return the items of a list, array or the like, and None for anything else."""
    if isinstance(value, set | frozenset):
        return tuple(sorted(value, key=str))
    return tuple(value) if np.iterable(value) and not isinstance(value, str | Mapping) else None


def _names(setting: str, value: object) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else _as_tuple(value)
    if names is None or not all(isinstance(name, str) for name in names):
        raise SettingError(f"{setting} must be a list of predictors' names; got {value!r}.")
    return tuple(map(str, names))


def _groups(value: object) -> tuple[tuple[str, ...], ...]:
    items = _as_tuple(value)
    if items and all(isinstance(item, str) for item in items):
        items = (items,)
    groups = tuple(_names("Each group in joint", item) for item in items or ())
    if items is None or any(len(group) < 2 for group in groups):
        raise SettingError(
            f'joint needs groups of two or more names, such as [["hdl", "chol"]]; got {value!r}.'
        )
    return groups


def _bins(setting: str, value: Any) -> int | tuple[float, ...]:
    cuts = _as_tuple(value)
    if cuts is None:
        check_integer(f"{setting}, if not a list of cut points,", value, 2, 1_000)
        return int(value)
    cuts = tuple(cut for cut in cuts if cut not in (-np.inf, np.inf))  # as written for R's cut()
    for cut in cuts:
        check_number(f"Each cut point in {setting}", cut, -np.inf)
    if not cuts or any(low >= high for low, high in pairwise(cuts)):
        raise SettingError(f"{setting} must hold rising cut points; got {value!r}.")
    return tuple(map(float, cuts))
