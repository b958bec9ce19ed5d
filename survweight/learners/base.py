"""The contract between the fitting path and a learner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from survweight.base.checks import check_setting_names
from survweight.base.tables import Block
from survweight.base.terms import Coding, Term
from survweight.data.follow_up import FollowUp, Target
from survweight.errors import NotAvailableError
from survweight.learners.tuning import TuningPath
from survweight.numerics.arrays import Floats, Integers
from survweight.numerics.folds import assign_folds


@dataclass(frozen=True)
class TrainingSet:
    """One row per subject, ready to learn one target from. A learner must not write to the arrays.

    Attributes
    ----------
    X
        Finite, float64 and C-ordered; perhaps a CSR array if the learner's `coding` is "sparse".
    y
        The outcome, whose weighted mean given X is the risk. It means nothing where `w` is 0.
        An augmented outcome runs below 0 and above 1, and so can its mean over a few rows. It
        stays in [0, 1] for a learner that `needs_labels`.
    w
        Censoring weight times case weight, the case weights having mean 1. Rows of unknown
        status stay in, perhaps with weight 0.
    terms
        What the columns of `X` mean.
    groups
        Rows with one code (a cluster, or bootstrap copies of a subject) are not independent,
        so none may help to predict another in a held-out prediction.
    score_covariance
        ``score_covariance(Z, r)`` is the covariance of the sum of ``r[i] * Z[i]``, allowing for
        clusters and for the estimation of `w` and `y`. `Z` and `r` hold only the rows with
        ``w > 0``, and `r` is ``w * (y - risk)``. It is None when no standard errors are wanted.
    concordance
        ``concordance(rows, risk)`` is Harrell's C of `risk` on those rows.
    validation
        Rows to tune on in place of cross-validation.
    index
        The user's label for each row.
    follow_up, target
        What `y` was made from, for a learner that models the times themselves.
    influence
        ``influence(Z, r)`` has each subject's influence on the sum in `score_covariance`, in a
        row for every subject and before clusters are summed. It is `Factored` if `Z` is sparse.
    """

    X: Floats
    y: Floats
    w: Floats
    terms: tuple[Term, ...]
    groups: Integers | None = None
    score_covariance: Callable[[Floats, Floats], Floats] | None = None
    concordance: Callable[[Integers, Floats], float] | None = None
    validation: "TrainingSet | None" = None
    index: pd.Index | None = None
    follow_up: FollowUp | None = None
    target: Target = Target()  # noqa: RUF009 (it is frozen)
    influence: Callable[[Floats, Floats], Any] | None = None

    def folds(self, count: int, seed: int) -> Integers:
        """Give each row a fold, spreading the events and keeping groups whole."""
        classes = np.where(self.w > 0, 1 + (self.y > 0.5), 0)
        return assign_folds(classes, count, seed, self.groups)

    @property
    def mean_risk(self) -> float:
        """The weighted mean of `y`."""
        return float(self.w @ self.y / self.w.sum())


class Model:
    """What a learner fits, for one target. Subclass it with a frozen dataclass, and write `risk`.

    Mark the subclass with `saved` to let `save` store it.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> import numpy as np
    >>> import survweight as sw
    >>> @dataclass(frozen=True)
    ... class Constant(sw.Model):
    ...     value: float
    ...     def risk(self, X):
    ...         return np.full(len(X), self.value)
    >>> Constant(0.25).risk(np.zeros((2, 1))).tolist()
    [0.25, 0.25]
    """

    tuning: TuningPath | None = None

    def __repr__(self) -> str:
        parts: tuple[Any, ...] = fields(self) if is_dataclass(self) else ()
        return f"<{type(self).__name__}: {', '.join(part.name for part in parts)}>"

    @property
    def holds_patient_data(self) -> bool:
        """Whether it keeps training rows, so that `save` must be told to write them."""
        return False

    def check_savable(self) -> None:
        """Raise a `StorageError` that says why, if `save` cannot store it."""

    def risk(self, X: Floats) -> Floats:
        """Return a risk in [0, 1] for each row."""
        raise NotImplementedError

    @classmethod
    def risks(cls, models: "Sequence[Self]", X: Floats) -> Floats:
        """Return a column of risks for each target's model. Override it to share their work."""
        return np.column_stack([model.risk(X) for model in models])

    def describe(self) -> list[Block]:
        """Return what a summary prints about the model."""
        return []

    def method(self) -> str:
        """Return a sentence or two for a paper's methods, with the settings really used."""
        return ""

    def importance(self) -> dict[str, float]:
        """Return the importance of each term."""
        raise NotAvailableError(
            "This model has no importance of its own. Use sw.importance(fit), which suits any fit "
            "and can be passed to plot_importance."
        )

    def decision_function(self, X: Floats) -> Floats:
        """Return a score that rises with the risk."""
        raise NotAvailableError("This model has no decision_function; only an SVM has.")


@dataclass(frozen=True)
class Deferred:
    """Something too costly to `build` unless it is asked for."""

    build: Callable[[], Any]

    @cached_property
    def value(self) -> Any:
        """What was built."""
        built = self.build()
        return built.value if isinstance(built, Deferred) else built


@dataclass(frozen=True)
class Trained:
    """A model, and the by-products of fitting it that are not saved with it.

    Attributes
    ----------
    model
    held_out
        Gives, when first needed, a risk for every training row that was made without that
        row's outcome. It must pickle, as a `functools.partial` of a top-level function does.
    basis
        What `held_out` gives, such as ``"out-of-bag predictions"``.
    folds
        If a different model predicted each fold of rows, the folds. Ranks are compared only
        within one.
    notes
        What the user must be warned of. The fitting path issues and prints them.
    converged
        False makes a resample count as failed.
    statsmodels
        The results object, for models that statsmodels fits. It may be `Deferred`. Since it holds
        `X`, it is not kept: if the user asks for it, the learner is fitted again.

    Examples
    --------
    >>> import survweight as sw
    >>> sw.Trained(sw.Model(), notes=("Check the units of age.",)).converged
    True
    """

    model: Model
    held_out: Callable[[], Floats] | None = None
    basis: str = "held-out predictions"
    notes: tuple[str, ...] = ()
    converged: bool = True
    statsmodels: Any = None
    folds: Integers | None = None


class Learner:
    """A way to fit a model. Subclass it with a frozen dataclass of settings, and write `fit`.

    Attributes
    ----------
    title : str
        Heads the summary: "Logistic regression".
    coding : {"codes", "contrasts", "sparse"}
        One column for each predictor, or R's model matrix. With "sparse", that is a SciPy CSR
        array if a term has over 100 levels.
    special_terms : frozenset
        Which of "offset", "smooth" and "strata" it can take.
    memorises : bool
        Whether it can chase single training rows, whose copies mislead the optimism bootstrap.
    takes_validation : bool
        Whether it tunes on `TrainingSet.validation` when there is one.
    needs_labels : bool
        Whether `TrainingSet.y` must lie in [0, 1], so that both classes have weights of 0 or more.
    models_times : bool
        Whether it learns from `TrainingSet.follow_up`, and not from `y` and `w`.
    needs_response : bool
        Whether it reads `y` and `w` at all. If not, they ignore censoring.
    threads_itself : bool
        Whether it runs outside code that should keep all of BLAS's threads.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> import numpy as np
    >>> import survweight as sw
    >>> @dataclass(frozen=True)
    ... class Constant(sw.Model):
    ...     value: float
    ...     def risk(self, X):
    ...         return np.full(len(X), self.value)
    >>> @dataclass(frozen=True)
    ... class Mean(sw.Learner):
    ...     def fit(self, training):
    ...         return sw.Trained(Constant(training.mean_risk))
    >>> cohort = sw.datasets.simulate_cohort(1_000)
    >>> sw.ipcw_fit("Surv(time, event) ~ age", cohort, Mean(), tau=5).predict().nunique()
    1
    """

    title: ClassVar[str] = "Model"
    coding: ClassVar[Coding] = "codes"
    special_terms: ClassVar[frozenset[str]] = frozenset()
    memorises: ClassVar[bool] = True
    takes_validation: ClassVar[bool] = False
    needs_labels: ClassVar[bool] = False
    models_times: ClassVar[bool] = False
    needs_response: ClassVar[bool] = True
    threads_itself: ClassVar[bool] = False

    def fit(self, training: TrainingSet) -> Trained:
        """Learn a model of one target."""
        raise NotImplementedError

    def fit_targets(self, trainings: Sequence[TrainingSet]) -> list[Trained]:
        """Learn a model of each target, all from one `X`. Override it to share their work."""
        return [self.fit(training) for training in trainings]

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return it with some settings changed."""
        learner: Any = self
        if not settings:
            return self
        check_setting_names(settings, [field.name for field in fields(learner)])
        return replace(learner, **settings)
