"""Fitting a generalised additive model (Wood 2017, chapter 6).

    logit F(tau | x) = z'a + f_1(x_1) + f_2(x_2) + ... + offset

The fit minimises the weighted deviance plus, for each curve, sp times the integral of f''^2. See
`selection` for the choice of sp, and `shrinkage` for what guards a small sample.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import numpy as np

from survweight.base.checks import check_choice, check_flag, check_number
from survweight.base.tags import saved
from survweight.base.terms import Coding, Term
from survweight.errors import FitError, SettingError, listing
from survweight.learners.base import Learner, Trained, TrainingSet
from survweight.learners.gam.criteria import Prior
from survweight.learners.gam.design import AdditiveDesign, smooth_input
from survweight.learners.gam.estimation import estimate
from survweight.learners.gam.model import Curve, GAMModel
from survweight.learners.gam.selection import Selection, SmoothingProblem, select_penalties
from survweight.learners.gam.shrinkage import (
    allowing_for_choice,
    design_effect,
    effective_events,
    tail_share,
    with_shrinkage,
)
from survweight.learners.gam.significance import smooth_test
from survweight.learners.gam.splines import Splines, guarded_basis, penalised_basis
from survweight.learners.linear.coefficients import Coefficients
from survweight.learners.linear.regression import Regression
from survweight.numerics.arrays import Floats
from survweight.numerics.logistic import outcome_worth
from survweight.numerics.sparse import Matrix

_BASIS_SIZE = 10
_MOST_SPLINES = 2_000
_SLIGHT_CLUSTERING = 1.1  # a design effect that is not worth a second search
_UNSETTLED = (
    "The smoothing parameters did not settle, and the last ones tried were used. Use fewer "
    "smooths or a smaller k, or fix them with sp=."
)


@saved("gam")
@dataclass(frozen=True)
class GAM(Learner):
    """Generalised additive model: logistic regression with smooth terms.

    In the formula, ``s(x)`` is a penalised cubic regression spline with 10 knots, ``s(x, k=6)``
    has 6, and ``s(x, by=group) + group`` fits one curve for each level of a factor.

    Its settings are those of :func:`~survweight.ipcw_gam`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_gam("Surv(time, event) ~ s(age) + s(sbp) + sex", cohort, tau=5)
    >>> [curve.name for curve in fit.model.curves]
    ['s(age)', 's(sbp)']
    """

    criterion: Literal["reml", "aic"] = "reml"
    sp: float | Sequence[float] | None = None
    shrink: bool | None = None

    title: ClassVar[str] = "Generalised additive model"
    coding: ClassVar[Coding] = "sparse"
    special_terms: ClassVar[frozenset[str]] = frozenset({"offset", "smooth"})
    memorises: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_choice("criterion", self.criterion, ("reml", "aic"))
        if self.shrink is not None:
            check_flag("shrink", self.shrink)
        if self.shrink and self.sp is not None:
            raise SettingError("shrink=True chooses the penalties, and sp= fixes them. Use one.")
        if isinstance(self.sp, list | tuple) or np.ndim(self.sp) == 1:  # type: ignore[arg-type]
            values = list(self.sp)  # type: ignore[arg-type]
            for value in values:
                check_number("Each value of sp", value, closed=True)
            object.__setattr__(self, "sp", tuple(map(float, values)))
        elif self.sp is not None:
            check_number("sp", self.sp, closed=True)

    def fit(self, training: TrainingSet) -> Trained:
        """Choose the penalties, and fit the model under them."""
        rows = Regression.of(training)
        # Scaled to their worth, weights give the criteria and the bias allowance the right size.
        worth = outcome_worth(rows.y, rows.w)
        by_default = self.sp is None and self.criterion == "reml"
        shrink = by_default if self.shrink is None else bool(self.shrink)
        tail = tail_share(effective_events(rows.y, worth * rows.w), len(rows.y))
        basis_of = partial(guarded_basis, tail=tail) if shrink else penalised_basis
        design, roughness = _learn_design(rows.X, training.terms, basis_of)
        curves = [term for term, _ in design.curves]
        plain = _problem(rows, design, roughness, worth)
        problem = with_shrinkage(plain, design) if shrink else plain
        selection = self._selection(problem, curves, worth)
        clusters = None if training.follow_up is None else training.follow_up.clusters
        if shrink and clusters is not None:
            effect = design_effect(problem, selection, clusters[training.w > 0])
            if effect > _SLIGHT_CLUSTERING:
                worth /= effect
                problem = with_shrinkage(replace(plain, w=plain.w / effect), design)
                selection = self._selection(problem, curves, worth)
        fit, information, influence = estimate(training, rows, design, problem, selection)
        if not selection.converged:
            fit = replace(fit, notes=(*fit.notes, _UNSETTLED), converged=False)

        coefficients = fit.predictor.coefficients
        summaries = tuple(
            _summarise(term, float(sp / worth), coefficients, information, influence)
            for term, sp in zip(curves, selection.sp[: len(curves)], strict=True)
        )
        if shrink and fit.predictor.valid.any():
            widened = allowing_for_choice(fit.predictor, problem, selection.sp, information)
            fit = replace(fit, predictor=widened)
        criterion = self.criterion if self.sp is None else "fixed"
        return fit.trained(GAMModel(design, fit.predictor, summaries, criterion, shrink))

    def _selection(self, problem: SmoothingProblem, curves: list[Term], worth: float) -> Selection:
        """Return the smoothing parameters, each curve's first, to go with the scaled weights."""
        if self.sp is None:
            return select_penalties(problem, self.criterion)
        if isinstance(self.sp, tuple) and len(self.sp) != len(curves):
            raise SettingError(
                f"sp must be one number, or one for each of the model's {len(curves)} curves "
                f"({listing(term.name for term in curves)}); got {len(self.sp)}."
            )
        return Selection(worth * np.full(len(curves), self.sp, float))


def _problem(
    rows: Regression, design: AdditiveDesign, roughness: Floats, worth: float
) -> SmoothingProblem:
    """Return the problem with one smoothing parameter for each curve."""
    sizes = [len(term.labels) for term, _ in design.curves]
    owner = np.repeat(np.arange(len(sizes)), sizes)[roughness[design.ordinary_width :] > 0]
    offset = np.zeros(len(rows.y)) if rows.offset is None else rows.offset
    X, prior = design.expand(rows.X), Prior.flat(len(sizes))
    return SmoothingProblem(
        X, rows.y, worth * rows.w, offset, roughness, owner, prior, roughness == 0
    )


def _learn_design(
    X: Matrix, terms: tuple[Term, ...], basis_of: Callable[[Floats, int], tuple[Splines, Floats]]
) -> tuple[AdditiveDesign, Floats]:
    """Place the knots, and return the design with the roughness of each of its columns."""
    smooths = [term for term in terms if term.kind == "smooth"]
    sizes = [term.basis_size or _BASIS_SIZE for term in smooths]
    copies = [max(len(term.levels), 1) for term in smooths]
    counts = [(size - 1) * times for size, times in zip(sizes, copies, strict=True)]
    if sum(counts) > _MOST_SPLINES:
        raise FitError(
            f"The smooths need {sum(counts):,} coefficients, and the limit is {_MOST_SPLINES:,}. "
            f"The largest is {smooths[np.argmax(counts)].name}, with {max(counts):,}. Use a "
            "smaller k, fewer smooths, or fewer levels in by=."
        )
    bases = [basis_of(smooth_input(term, X)[0], k) for term, k in zip(smooths, sizes, strict=True)]
    design = AdditiveDesign(terms, tuple(basis for basis, _ in bases))
    tiled = [np.tile(rough, times) for (_, rough), times in zip(bases, copies, strict=True)]
    return design, np.concatenate([np.zeros(design.ordinary_width), *tiled])


def _summarise(
    term: Term, sp: float, coefficients: Coefficients, information: Floats, influence: Floats
) -> Curve:
    """Count a curve's degrees of freedom and test it. `influence` maps unpenalised to fitted."""
    used = term.start + np.flatnonzero(~np.isnan(coefficients.estimate[term.columns]))
    edf = float(influence[used, used].sum())
    df = 2 * edf - float(np.sum(influence[used] * influence[:, used].T))
    df = min(max(df, 1.0), len(used))
    vcov = coefficients.vcov[np.ix_(used, used)]
    if not len(used) or np.isnan(vcov).any():
        return Curve(term.name, sp, edf, df, np.nan, np.nan)
    test = smooth_test(coefficients.estimate[used], vcov, information[np.ix_(used, used)], df)
    return Curve(term.name, sp, edf, df, *test)
