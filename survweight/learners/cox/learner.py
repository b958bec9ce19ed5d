"""Cox regression (Cox, J R Stat Soc B 1972, 34:187): its settings, and the way to a model.

    hazard of cause k at t = baseline of k in the row's stratum at t * exp(x'b_k + offset)

The equations are in `survweight.survival.efron`, `estimation`, `incidence` and `borrowing`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from survweight.base.checks import check_number
from survweight.base.tags import saved
from survweight.base.terms import Coding, Term, column_labels
from survweight.data.follow_up import CENSORED
from survweight.errors import listing
from survweight.learners.base import Learner, Trained, TrainingSet
from survweight.learners.cox.borrowing import Borrowing
from survweight.learners.cox.columns import CoxColumns
from survweight.learners.cox.estimation import CauseFit, CoxRows
from survweight.learners.cox.incidence import JointBaseline
from survweight.learners.cox.model import CauseHazard, CoxModel
from survweight.learners.cox.uncertainty import Uncertainty
from survweight.learners.linear.identification import aliasing_note, crowding_notes
from survweight.numerics.arrays import Floats, sums_by


@saved("cox")
@dataclass(frozen=True)
class Cox(Learner):
    """Cox regression on all follow-up, with Efron's rule for ties.

    Its settings are those of :func:`~survweight.cox`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(2_000)
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sbp", cohort, sw.Cox(ridge="auto"), tau=5)
    >>> list(fit.coef.index)
    ['age', 'sbp']
    """

    ridge: float | Literal["auto"] = 0.0

    title: ClassVar[str] = "Cox regression"
    coding: ClassVar[Coding] = "contrasts"
    special_terms: ClassVar[frozenset[str]] = frozenset({"offset", "strata"})
    memorises: ClassVar[bool] = False
    models_times: ClassVar[bool] = True
    needs_response: ClassVar[bool] = False
    coarse: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not (isinstance(self.ridge, str) and self.ridge == "auto"):
            check_number('ridge, unless "auto",', self.ridge, closed=True)

    def fit(self, training: TrainingSet) -> Trained:
        """Fit the model of one target."""
        return self.fit_targets([training])[0]

    def fit_targets(self, trainings: Sequence[TrainingSet]) -> list[Trained]:
        """Fit each cause's hazard once, for all horizons."""
        first, follow_up = trainings[0], trainings[0].follow_up
        assert follow_up is not None
        taus = sorted({training.target.tau or 0.0 for training in trainings})
        columns = CoxColumns.learn(first.terms, first.X)
        rows = CoxRows.of(columns, first.X, follow_up)
        line = rows.timeline
        count = int((follow_up.status == follow_up.code(first.target)).sum())
        crowded = () if self.ridge else crowding_notes(len(rows.X), rows.X.shape[1], count)

        seen = follow_up.ended_by(taus[-1]) & (follow_up.weights > 0)
        codes = [
            int(k) for k in np.flatnonzero(np.bincount(follow_up.status[seen])) if k != CENSORED
        ]
        names = [follow_up.causes[code - 1] for code in codes]
        fits = [CauseFit.of(rows, code, self.ridge) for code in codes]
        inference, converged = first.score_covariance is not None, all(f.converged for f in fits)
        uncertainties = Uncertainty.at_each(taus, fits) if inference and converged else None
        hazards = tuple(_hazard(f, name, inference) for f, name in zip(fits, names, strict=True))
        jumps = [sums_by(f.hazard.slots.step, f.hazard.jump, len(line.time)) for f in fits]
        joint = None
        if len(fits) > 1:
            failures = np.concatenate([fit.hazard.slots.failures for fit in fits])
            events = np.bincount(line.step[failures], minlength=len(line.time))
            joint = JointBaseline.of(line, np.column_stack(jumps), events, taus, self.coarse)
        notes = _notes(fits, names, columns.covariate_terms)
        borrowed = {tau: _borrowed(fits, tau) for tau in taus}

        def trained(training: TrainingSet) -> Trained:
            cause, tau = codes.index(follow_up.code(training.target)), training.target.tau or 0.0
            baseline = line.cumulative(jumps[cause])[line.last_step(line.by(tau))]
            if (extra := borrowed[tau]) is not None:
                baseline = baseline + extra[:, cause]
            model = CoxModel(
                *(columns, hazards, cause, tuple(taus), taus.index(tau), baseline, joint),
                robust=rows.is_robust,
                tuned=self.ridge == "auto",
                uncertainty=uncertainties[taus.index(tau)] if uncertainties else None,
                borrowed=extra,
            )
            return Trained(model, notes=(*notes, *crowded), converged=converged)

        return [trained(training) for training in trainings]


@dataclass(frozen=True)
class CoarseCox(Cox):
    """For an ensemble: with competing events it is less exact, but holds no patient's values."""

    coarse: ClassVar[bool] = True


def _hazard(fit: CauseFit, cause: str, inference: bool) -> CauseHazard:
    coef, inference = fit.hazard.coef, inference and fit.converged
    return CauseHazard(
        cause,
        np.where(fit.kept, coef, np.nan),
        fit.hazard.level + float(fit.rows.shift @ coef),
        fit.covariance if inference else np.zeros((len(coef),) * 2),
        fit.kept & (fit.runaway == 0) & inference,
        fit.ridge,
        len(fit.hazard.slots.failures),
    )


def _notes(fits: list[CauseFit], causes: list[str], terms: tuple[Term, ...]) -> tuple[str, ...]:
    """Return what went wrong, naming the cause unless it concerns them all."""
    by_cause: list[list[str]] = []
    for fit in fits:
        notes = [] if fit.kept.all() else [aliasing_note(terms, ~fit.kept)]
        if fit.runaway.any():
            notes.append(
                "Separation: the likelihood rises without limit, as when a level has no events. "
                "There is no finite estimate, standard error or p-value for "
                f"{listing(np.array(column_labels(terms))[fit.runaway != 0])}. Merge levels, drop "
                'the term, or set ridge="auto".'
            )
        if not fit.converged:
            notes.append(
                "The fit did not converge, so no standard errors are given. Look for extreme "
                'values of the predictors, use fewer terms, or set ridge="auto".'
            )
        by_cause.append(notes)
    return tuple(
        note
        if all(note in all_ for all_ in by_cause)
        else f"In the hazard of cause {cause}: {note}"
        for cause, notes in zip(causes, by_cause, strict=True)
        for note in notes
    )


def _borrowed(fits: list[CauseFit], tau: float) -> Floats | None:
    """Return what each stratum borrows of each cause's baseline hazard, if any does."""
    borrowed = np.zeros((len(fits[0].rows.timeline.starts) - 1, len(fits)))
    for k, fit in enumerate(fits):
        if borrowing := Borrowing.of(fit, tau):
            borrowed[:, k] = borrowing.hazard
    return borrowed if borrowed.any() else None
