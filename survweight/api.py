"""The model functions. Each hands its learner to the one fitting path."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

from survweight.errors import SettingError
from survweight.formula.formula import callers_scope
from survweight.learners.bayesnet import BayesNet
from survweight.learners.gam import GAM
from survweight.learners.knn import KNN
from survweight.learners.linear.glm import GLM
from survweight.learners.mars import MARS
from survweight.learners.sklearn.estimator import Estimator
from survweight.learners.svm import OCSVM, OPSVM, SVM
from survweight.learners.trees import Forest, Tree
from survweight.model.arguments import Data, read_recipe
from survweight.model.fit import Fit

Function = TypeVar("Function", bound=Callable[..., Fit])

_SHARED_DEFAULTS = {
    **{"tau": None, "censoring": "auto", "strategy": "ipcw"},
    **{"cause": None, "weights": None, "cluster": None},
}
_SHARED_HELP = """\
formula : str
    ``Surv(time, event) ~ predictors``, or a binary outcome on the left, in R's syntax.
data : DataFrame or list of DataFrames, optional
    A list holds multiple imputations, and the fits are pooled. Without `data`, variables come
    from the calling code.
tau : float or Timedelta
    The horizon, in the unit of `time`. Leave it out for a binary outcome.
censoring : str or array
    "auto" uses Kaplan-Meier weights unless a score test (p < 0.01) shows that censoring depends
    on the predictors, and then a Cox model. Or a formula: ``"~ 1"``, ``"~ strata(site)"``,
    ``"~ age + sex"``. Or your own probabilities of staying uncensored until min(time, tau).
strategy : {"ipcw", "zero", "discard", "split"}
    How training treats subjects censored before tau. All but "ipcw" are biased, and are there
    for comparison.
cause : int or str, optional
    The status to predict, when others are competing events.
weights : str or array, optional
    Sampling weights. Only their ratios matter.
cluster : str or array, optional
    Marks correlated rows, for standard errors and folds.
"""
_VALIDATION_HELP = """\
validation : DataFrame, optional
    Data to tune on, in place of cross-validation.
"""
_RETURNS_HELP = "\nReturns\n-------\nFit\n\n"


def _settings_help(learner: type) -> str:
    """Return the entries under "Parameters" in the docstrings of a class and its bases."""
    pattern = r"^Parameters\n-+\n(.*?)\n*(?:^\w[\w ]*\n-{3,}$|\Z)"
    docstrings = (inspect.cleandoc(vars(base).get("__doc__") or "") for base in learner.__mro__)
    found = (re.search(pattern, text, re.DOTALL | re.MULTILINE) for text in docstrings)
    return "".join(match[1] + "\n" for match in found if match)


def _shows_settings(learner: Any = None, **defaults: Any) -> Callable[[Function], Function]:
    """Show the shared arguments and the learner's settings to help() and tab completion."""

    def decorate(function: Function) -> Function:
        own = {f.name: f.default for f in dataclasses.fields(learner)} if learner else {}
        if learner and learner.takes_validation:
            own["validation"] = None
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in (_SHARED_DEFAULTS | own | defaults).items()
        ]
        signature = inspect.signature(function)
        *leading, rest = (p.replace(annotation=p.empty) for p in signature.parameters.values())
        parameters = leading + keywords + ([] if learner else [rest])
        vars(function)["__signature__"] = signature.replace(parameters=parameters)

        entries = _SHARED_HELP + (_settings_help(learner) if learner else _ESTIMATOR_HELP)
        entries += _VALIDATION_HELP if "validation" in own else ""
        section = f"Parameters\n----------\n{entries}{_RETURNS_HELP}Examples\n"
        text = inspect.cleandoc(function.__doc__ or "").replace("Examples\n", section, 1)
        function.__doc__ = textwrap.indent(text, "    ").lstrip()
        return function

    return decorate


_ESTIMATOR_HELP = """\
estimator : learner or scikit-learn classifier
    Such as ``Tree(min_leaf=100)``, or a classifier or pipeline that takes `sample_weight` and
    has `predict_proba`. It is cloned, never changed.
**options
    Settings of the estimator to change.
"""


def _fit(learner: Any, formula: str, data: Data | None, options: dict[str, Any]) -> Fit:
    """Split the options into the shared ones and the learner's, and fit."""
    shared = [*_SHARED_DEFAULTS, "validation"]
    settings = {name: value for name, value in options.items() if name not in shared}
    learner = learner.with_settings(settings)
    return Fit.of(*read_recipe(learner, formula, data, options, callers_scope()))


@_shows_settings(GLM)
def ipcw_glm(formula: str, data: Data | None = None, **options: Any) -> Fit:
    """Fit a logistic regression for the risk of an event by `tau`.

    Standard errors allow for the estimation of the weights. Aliased and separated terms are
    named, and get no p-value.

    Examples
    --------
    >>> import survweight as sw
    >>> flchain = sw.datasets.load("flchain")
    >>> fit = sw.ipcw_glm("Surv(futime, death) ~ age + sex", flchain, tau=3652, censoring="~ 1")
    >>> fit.odds_ratios().round(2)
            odds_ratio  lower  upper  pvalue
    age           1.14   1.13   1.15     0.0
    sex[M]        1.59   1.39   1.81     0.0
    """
    return _fit(GLM(), formula, data, options)


@_shows_settings(GAM)
def ipcw_gam(formula: str, data: Data | None = None, **options: Any) -> Fit:
    """Fit an additive logistic model, with terms ``s(x)``, ``s(x, k=)`` and ``s(x, by=)``.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_gam("Surv(time, event) ~ s(age) + s(sbp) + sex", cohort, tau=5)
    >>> sorted(fit.anova().index)
    ['s(age)', 's(sbp)', 'sex']
    """
    return _fit(GAM(), formula, data, options)


@_shows_settings(Tree)
def ipcw_tree(formula: str, data: Data | None = None, **options: Any) -> Fit:
    """Grow and prune a weighted classification tree. It prints as rules.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_tree("Surv(time, event) ~ age + sbp + smoking", cohort, tau=5)
    >>> fit.importance().index[0]
    'age'
    """
    return _fit(Tree(), formula, data, options)


@_shows_settings(Forest)
def ipcw_forest(formula: str, data: Data | None = None, **options: Any) -> Fit:
    """Grow a weighted random forest. Its training summary is out-of-bag.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(2_000)
    >>> fit = sw.ipcw_forest("Surv(time, event) ~ age + sbp + sex", cohort, tau=5, trees=50)
    >>> fit.summary().basis
    'out-of-bag predictions'
    """
    return _fit(Forest(), formula, data, options)


@_shows_settings(BayesNet)
def ipcw_bayesnet(formula: str, data: Data | None = None, **options: Any) -> Fit:
    """Fit a Bayesian network: naive Bayes, your own graph, or a learned one.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> formula = "Surv(time, event) ~ age + sex + sbp"
    >>> fit = sw.ipcw_bayesnet(formula, cohort, tau=5, parents={"sbp": ["age", "sex"]})
    >>> fit.harrell_c.estimate > 0.7
    True
    """
    return _fit(BayesNet(), formula, data, options)


@_shows_settings(KNN)
def ipcw_knn(formula: str, data: Data | None = None, **options: Any) -> Fit:
    """Predict from the nearest neighbours. The training summary leaves each subject out.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_knn("Surv(time, event) ~ age + sbp + sex", cohort, tau=5, k=200)
    >>> fit.harrell_c.estimate > 0.7
    True
    """
    return _fit(KNN(), formula, data, options)


@_shows_settings(MARS)
def ipcw_mars(formula: str, data: Data | None = None, **options: Any) -> Fit:
    """Fit multivariate adaptive regression splines. It prints its hinge terms.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_mars("Surv(time, event) ~ age + sbp + sex", cohort, tau=5)
    >>> fit.harrell_c.estimate > 0.7
    True
    """
    return _fit(MARS(), formula, data, options)


@_shows_settings(SVM)
def ipcw_svm(formula: str, data: Data | None = None, **options: Any) -> Fit:
    """Fit a weighted two-class support vector machine with an intercept.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(1_000)
    >>> fit = sw.ipcw_svm("Surv(time, event) ~ age + sbp", cohort, tau=5)
    >>> len(fit.decision_function(cohort))
    1000
    """
    return _fit(SVM(), formula, data, options)


@_shows_settings(SVM, intercept=False)
def tc_svm(formula: str, data: Data | None = None, **options: Any) -> Fit:
    """Fit a two-class support vector machine with no intercept.

    Examples
    --------
    >>> import survweight as sw
    >>> banana = sw.datasets.load("banana").head(500)
    >>> sw.tc_svm("event ~ x1 + x2", banana).harrell_c.estimate > 0.9
    True
    """
    return _fit(SVM(intercept=False), formula, data, options)


@_shows_settings(OCSVM)
def oc_svm(formula: str, data: Data | None = None, **options: Any) -> Fit:
    """Fit a one-class support vector machine, which gives unusual subjects a high risk.

    Examples
    --------
    >>> import survweight as sw
    >>> banana = sw.datasets.load("banana").head(500)
    >>> len(sw.oc_svm("event ~ x1 + x2", banana).predict())
    500
    """
    return _fit(OCSVM(), formula, data, options)


@_shows_settings(OPSVM)
def op_svm(formula: str, data: Data | None = None, **options: Any) -> Fit:
    """Fit the one-plus-class support vector machine, for rare events among unusual subjects.

    Examples
    --------
    >>> import survweight as sw
    >>> banana = sw.datasets.load("banana").head(1_000)
    >>> rare = banana[(banana["event"] == 0) | (banana.index < 30)]
    >>> sw.op_svm("event ~ .", rare).summary(banana).auc.estimate > 0.85
    True
    """
    return _fit(OPSVM(), formula, data, options)


@_shows_settings()
def ipcw_fit(formula: str, data: Data | None = None, estimator: Any = None, **options: Any) -> Fit:
    """Fit one of the package's model classes, or any scikit-learn classifier.

    Examples
    --------
    >>> import survweight as sw
    >>> from sklearn.linear_model import LogisticRegression
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sex", cohort, LogisticRegression(), tau=5)
    >>> fit.harrell_c.estimate > 0.7
    True
    """
    if isinstance(estimator, type):
        estimator = estimator()
    if not hasattr(estimator, "fit"):
        raise SettingError(
            "estimator must be a model such as Tree(), or a scikit-learn classifier; "
            f"got {estimator!r}."
        )
    return _fit(
        estimator if hasattr(estimator, "coding") else Estimator(estimator), formula, data, options
    )
