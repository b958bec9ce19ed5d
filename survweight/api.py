"""The model functions. Each hands its learner to the one fitting path."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, ParamSpec

from survweight.base.checks import check_setting_names
from survweight.data.source import Data
from survweight.errors import SettingError
from survweight.formula.formula import callers_scope
from survweight.learners.base import Learner
from survweight.learners.bayesnet import BayesNet
from survweight.learners.boosting import Boost
from survweight.learners.cox import Cox
from survweight.learners.gam import GAM
from survweight.learners.knn import KNN
from survweight.learners.linear.glm import GLM
from survweight.learners.mars import MARS
from survweight.learners.sklearn.estimator import Estimator
from survweight.learners.sklearn.survival import SurvivalEstimator
from survweight.learners.svm import OCSVM, OPSVM, SVM
from survweight.learners.trees import Forest, Tree
from survweight.model.arguments import NO_VALIDATION, SHARED_ARGUMENTS, read_recipe
from survweight.model.fit import Fit
from survweight.model.fitted import Fitted
from survweight.workflow.ensemble import Ensemble

Arguments = ParamSpec("Arguments")


def _model_function(function: Callable[Arguments, Fit]) -> Callable[Arguments, Fit]:
    """Answer a misspelt argument with the nearest real one, in place of Python's TypeError."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Fit:
        if "validation" in keywords and "validation" not in names:
            raise SettingError(NO_VALIDATION)
        check_setting_names(keywords, names)
        return function(*arguments, **keywords)

    return checked


def _fit(make: Callable[..., Learner], /, formula: str, data: Data | None, **arguments: Any) -> Fit:
    """Make a learner from those of a function's arguments that are its settings, and fit it."""
    names = [name for name in (*SHARED_ARGUMENTS, "validation") if name in arguments]
    shared = {name: arguments.pop(name) for name in names}
    recipe, source = read_recipe(make(**arguments), formula, data, callers_scope(), **shared)
    return Fit(Fitted.of(recipe, source))


@_model_function
def ipcw_glm(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    ridge: float | Literal["auto"] = 0.0,
    lasso: float | Literal["auto"] = 0.0,
    firth: bool = False,
    common_slopes: bool = False,
) -> Fit:
    """Fit a logistic regression for the risk of an event by `tau`.

    Standard errors allow for the estimation of the weights. Aliased and separated terms are
    named, and get no p-value.

    Parameters
    ----------
    formula : str
        ``Surv(time, event) ~ predictors``, or a binary outcome on the left, in R's syntax.
    data : DataFrame or list of DataFrames, optional
        A list holds multiple imputations, and the fits are pooled. Without `data`, variables come
        from the calling code.
    tau : float, Timedelta or list
        The horizon, in the unit of `time`, or several. Leave it out for a binary outcome.
    censoring : str or array
        "auto" uses Kaplan-Meier unless a score test (p < 0.01) shows that censoring depends on the
        predictors, and then a Cox model. Or a formula: ``"~ 1"``, ``"~ strata(site)"``,
        ``"~ age + sex"``. Or your own probabilities of staying uncensored until min(time, tau).
    augment : bool or "auto"
        Train and judge on the doubly robust outcome, which uses the follow-up of the censored
        subjects, in place of plain weights. "auto" does so whenever censoring has a Cox model.
    strategy : {"ipcw", "zero", "discard", "split"}
        How training treats subjects censored before tau. All but "ipcw" are biased, and are there
        for comparison.
    cause : int, str or list, optional
        The status to predict, or several, when others are competing events.
    weights : str or array, optional
        Sampling weights. Only their ratios matter.
    cluster : str or array, optional
        Marks correlated rows, for standard errors and folds.
    id : str, optional
        With ``Surv(start, stop, event)``, the column that says whose row it is.
    landmarks : list, optional
        The times from which to predict, for repeated measurements or late entry. Each uses the
        subject's latest row, `tau` counts from it, and the formula knows it as ``landmark``.
    ridge : float or "auto"
        Adds `ridge` times the sum of the squared standardised coefficients to the deviance,
        for many predictors with few events. "auto" maximises the marginal likelihood.
    lasso : float or "auto"
        Adds `lasso` times the sum of their absolute values, which drops weak terms. A factor or
        a spline enters or leaves whole. "auto" minimises the deviance in 10-fold
        cross-validation. With `ridge`, it is the elastic net. There are no standard errors.
    firth : bool
        Uses Firth's penalised likelihood, whose estimates are finite under separation. The
        intercept is then corrected, so that the mean risk is the observed one.
    common_slopes : bool
        With several horizons, fits one set of odds ratios and an intercept for each horizon.
        ``fit.proportional_odds()`` tests that. It can go with `ridge`, but not `lasso` or `firth`.

    Returns
    -------
    Fit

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
    return _fit(GLM, **locals())


@_model_function
def ipcw_gam(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    criterion: Literal["reml", "aic"] = "reml",
    sp: float | Sequence[float] | None = None,
    shrink: bool | None = None,
) -> Fit:
    """Fit an additive logistic model, with terms ``s(x)``, ``s(x, k=)`` and ``s(x, by=)``.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    criterion : {"reml", "aic"}
        What the smoothing parameters minimise. "aic" is the weighted AIC (UBRE) of the IPCW
        paper. It gives rougher curves, which are further from the true risk on average.
    sp : float or sequence of float, optional
        Fixes the smoothing parameters instead: one for all curves, or one for each in the order
        printed. They mean what they do in mgcv with ``bs = "cr"``; 0 is no penalty.
    shrink : bool, optional
        Whether all terms are shrunk as far as the events call for, curves are flat over their few
        most extreme values, and intervals allow for the choice of the penalties. By default it is
        on, unless `sp` is given or `criterion` is "aic". False gives mgcv's model.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_gam("Surv(time, event) ~ s(age) + s(sbp) + sex", cohort, tau=5)
    >>> sorted(fit.anova().index)
    ['s(age)', 's(sbp)', 'sex']
    """
    return _fit(GAM, **locals())


@_model_function
def cox(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    ridge: float | Literal["auto"] = 0.0,
) -> Fit:
    """Fit a Cox regression to all follow-up, and predict the risk of an event by `tau`.

    It equals R's ``coxph`` with ``survfit``. With competing events each cause has a Cox model,
    and the risks are those of ``riskRegression::CSC``. The formula may hold ``strata()`` and
    ``offset()``. With `weights` or `cluster`, standard errors are robust.

    Parameters
    ----------
    formula, data, tau, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    censoring, augment
        As in `ipcw_glm`, but used only to judge the risks.
    ridge : float or "auto"
        Adds `ridge` times the sum of the squared standardised coefficients to the deviance,
        for many predictors with few events. "auto" maximises the marginal likelihood.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> fit = sw.cox("Surv(futime, death) ~ age + sex", sw.datasets.load("flchain"), tau=3652)
    >>> fit.hazard_ratios().round(2)
            hazard_ratio  lower  upper  pvalue
    age             1.12   1.11   1.12     0.0
    sex[M]          1.49   1.37   1.63     0.0
    """
    return _fit(Cox, **locals())


@_model_function
def ipcw_tree(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    min_leaf: float | None = None,
    min_gain: float = 0.0,
    max_depth: int = 30,
    criterion: str = "gini",
    prune: bool = True,
    prune_by: str = "brier",
    one_se: bool = False,
    folds: int = 5,
    seed: int = 0,
    shrinkage: float | None = None,
    guided: bool | None = None,
    validation: Data | None = None,
) -> Fit:
    """Grow and prune a weighted classification tree. It prints as rules.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    min_leaf : float, optional
        The least weight in a leaf. Censoring weights add up to the number of subjects, so this
        is about a number of subjects. By default it is twice the square root of the total
        weight; with pruning, a quarter or a sixteenth of that is taken if it is clearly better.
        The default is never under 5. In a guided tree it is a quarter of the root, and 10 or more.
    min_gain : float
        Make no split that lowers impurity by less than this share of the root's impurity.
    max_depth : int
        The most splits between the root and a leaf.
    criterion : {"gini", "information"}
        The impurity that splits lower.
    prune : bool
        Cut the tree back to the size that does best on held-out rows.
    prune_by : {"brier", "concordance"}
        Judge sizes by the weighted Brier score or by Harrell's C.
    one_se : bool
        Take the smallest tree within one standard error of the best. It is easier to read, and
        further from the true risk.
    folds : int
        Folds of the cross-validation.
    seed : int
        Fixes the folds and the guide.
    shrinkage : float, optional
        Draws each risk toward its parent's: the split of a node with this many subjects keeps
        half of its effect. By default it is chosen along with the size, and is 0 without pruning
        or with a guide.
    guided : bool, optional
        Grow the tree, to at most 64 leaves, on the risks of a smooth model in place of the noisy
        outcomes. False is plain CART. By default a pruned tree is guided, unless `min_leaf` or
        `shrinkage` is given, over 100,000 rows have a known status, or CART is clearly better.
    validation : DataFrame, optional
        Data to tune on, in place of cross-validation.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_tree("Surv(time, event) ~ age + sbp + smoking", cohort, tau=5)
    >>> fit.importance().index[0]
    'age'
    """
    return _fit(Tree, **locals())


@_model_function
def ipcw_forest(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    trees: int = 500,
    min_leaf: float | None = None,
    mtry: int | None = None,
    parts: int = 3,
    max_depth: int = 100,
    criterion: str = "gini",
    seed: int = 0,
    validation: Data | None = None,
) -> Fit:
    """Grow a weighted random forest. Its training summary is out-of-bag.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    trees : int
        The number of trees, at least 2.
    min_leaf : float, optional
        The least weight in a leaf, which is about a number of subjects. A tree's subjects count
        `parts` times, as they stand for the whole sample. By default it is tuned out of bag.
    mtry : int, optional
        The number of predictors drawn at each split. By default it is the square root of their
        number, rounded up.
    parts : int
        Each tree is grown on one of this many random parts of the subjects. 2 is much like the
        bootstrap. More suit weak, smooth signals.
    max_depth : int
        The most splits between a root and a leaf.
    criterion : {"gini", "information"}
        The impurity that splits lower.
    seed : int
        Fixes the parts and the predictors drawn.
    validation : DataFrame, optional
        Data to tune on, in place of cross-validation.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(2_000)
    >>> fit = sw.ipcw_forest("Surv(time, event) ~ age + sbp + sex", cohort, tau=5, trees=50)
    >>> fit.summary().basis
    'out-of-bag predictions'
    """
    return _fit(Forest, **locals())


@_model_function
def ipcw_boost(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    rounds: int | None = None,
    leaves: int | None = None,
    rate: float = 0.2,
    min_leaf: int = 20,
    monotone: Mapping[str, int] | None = None,
    folds: int = 5,
    seed: int = 0,
    validation: Data | None = None,
) -> Fit:
    """Boost small trees on top of a ridge regression. Its training summary is cross-validated.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    rounds : int, optional
        The number of trees in a sequence. By default it is chosen by cross-validation.
    leaves : int, optional
        The most leaves in a tree; 2 allows no interactions. By default it rises with the number
        of events, from 4 to 31.
    rate : float
        The share of each tree's step that is taken, at most 1.
    min_leaf : int
        About the fewest rows in a leaf.
    monotone : dict, optional
        For some terms, 1 if risk may not fall as the term rises, or -1 if it may not rise:
        ``{"age": 1}``. A factor of two levels rises from its first level to its second.
    folds : int
        The number of sequences that are averaged, each leaving out one fold.
    seed : int
        Fixes the folds and the cut points.
    validation : DataFrame, optional
        Data to tune on, in place of cross-validation.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_boost("Surv(time, event) ~ age + sbp", cohort, tau=5, monotone={"age": 1})
    >>> fit.importance().index[0]
    'age'
    """
    return _fit(Boost, **locals())


@_model_function
def ipcw_ensemble(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    folds: int | None = None,
    seed: int = 0,
) -> Fit:
    """Average Cox regression, a GAM, naive Bayes, a forest and boosting, for the best predictions.

    It needs no settings, and finds curves and interactions itself. It prints each member's
    held-out score and share, and its training summary rests on held-out predictions.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    folds : int, optional
        In which the regressions are cross-validated: by default 5, or 3 from 20,000 rows.
    seed : int
        Fixes the folds and the trees.

    Returns
    -------
    Fit
        ``fit.model.to_frame()`` has the members' scores and shares.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(2_000)
    >>> fit = sw.ipcw_ensemble("Surv(time, event) ~ age + sbp + sex", cohort, tau=5)
    >>> list(fit.model.to_frame().index)
    ['Cox', 'plain Cox', 'GAM', 'forest', 'boosting']
    """
    return _fit(Ensemble, **locals())


@_model_function
def ipcw_bayesnet(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    parents: Mapping[str, Sequence[str]] | str | None = None,
    distributions: Mapping[str, str] | None = None,
    bins: Mapping[str, int | Sequence[float]] | None = None,
    joint: Sequence[Sequence[str]] | None = None,
    smoothing: float | None = None,
    calibrate: bool = True,
    seed: int = 0,
) -> Fit:
    """Fit a Bayesian network: naive Bayes, your own graph, or a learned one.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    parents : dict or "learn", optional
        Each node's parents among the predictors: ``{"sbp": ["age", "sex"]}``. A continuous node
        is a regression on its parents, in which ``"bmi:bp_med"`` adds an interaction. "learn"
        finds a tree-augmented network. By default there are none: naive Bayes.
    distributions : dict, optional
        "discrete", "binned", "gaussian" or "normal_scores" for any node. By default, factors
        and numbers with at most 5 values are discrete, and other numbers are Gaussian after a
        transformation to normal scores.
    bins : dict, optional
        Cut points, closed on the right, or a number of equal groups: ``{"age": [50, 60, 70]}``.
        The node is binned, unless it is stated to be continuous: then only its children see bins.
    joint : list of lists, optional
        Continuous nodes that are jointly Gaussian: ``[["log(hdl)", "log(chol)"]]``.
    smoothing : float, optional
        Draws events and non-events toward their pooled distribution, with the force of about
        this many events in each cell. 0 is maximum likelihood. By default it suits each node.
    calibrate : bool
        Recalibrate the risks on cross-validated predictions. Without it, a network that lacks
        an edge counts the same evidence twice, and its risks are too extreme.
    seed : int
        Seeds the folds of the calibration.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> formula = "Surv(time, event) ~ age + sex + sbp"
    >>> fit = sw.ipcw_bayesnet(formula, cohort, tau=5, parents={"sbp": ["age", "sex"]})
    >>> fit.harrell_c.estimate > 0.7
    True
    """
    return _fit(BayesNet, **locals())


@_model_function
def ipcw_knn(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    k: int | None = None,
    metric: str = "supervised",
    calibrate: bool | None = None,
    ridge: float | None = None,
    seed: int = 0,
    validation: Data | None = None,
) -> Fit:
    """Predict from the nearest neighbours. The training summary leaves each subject out.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    k : int, optional
        Number of neighbours. By default, the one with the least leave-one-out cross-entropy.
    metric : {"supervised", "euclidean", "mahalanobis"}
        "supervised" measures distance along the canonical direction of the predictors against
        the outcome, allowing for any clear U-shape. "euclidean" standardises each predictor;
        "mahalanobis" also decorrelates.
    calibrate : bool, optional
        Recalibrate the shares on leave-one-out predictions. Plain shares can be exactly 0, and
        are too low for those at the highest risk. By default True if `k` is tuned, else False.
    ridge : float, optional
        Penalty that steadies the supervised direction; 0 gives the plain canonical direction,
        without U-shapes. By default it is chosen by marginal likelihood.
    seed : int
        Seeds the folds of the supervised metric, and the sample that large data are tuned on.
    validation : DataFrame, optional
        Data to tune on, in place of cross-validation.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_knn("Surv(time, event) ~ age + sbp + sex", cohort, tau=5, k=200)
    >>> fit.harrell_c.estimate > 0.7
    True
    """
    return _fit(KNN, **locals())


@_model_function
def ipcw_mars(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    degree: int = 2,
    max_terms: int = 60,
    penalty: float = 2.0,
) -> Fit:
    """Fit multivariate adaptive regression splines. It prints its hinge terms.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    degree : int
        The most predictors in one term. 1 gives an additive model.
    max_terms : int
        The most terms before pruning, the intercept included; up to 500. The search ends sooner
        once new terms stop paying for themselves.
    penalty : float
        Degrees of freedom that generalised cross-validation charges for each knot. A larger
        value gives fewer bends.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_mars("Surv(time, event) ~ age + sbp + sex", cohort, tau=5)
    >>> fit.harrell_c.estimate > 0.7
    True
    """
    return _fit(MARS, **locals())


@_model_function
def ipcw_svm(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    cost: float | Sequence[float] | None = None,
    sigma: float | Sequence[float] | None = None,
    one_se: bool = False,
    kernel: str = "gaussian",
    degree: int = 3,
    memory_mb: float = 512,
    tolerance: float = 0.001,
    max_iterations: int = 20000000,
    seed: int = 0,
    cost_sensitive: bool = True,
    intercept: bool = True,
    validation: Data | None = None,
) -> Fit:
    """Fit a weighted two-class support vector machine with an intercept.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    cost_sensitive : bool
        Multiply the cost for each class by the share of the other, so that both count equally.
    intercept : bool
        Give the score an intercept, by adding 1 to the kernel.
    cost : float or sequence of float, optional
        The price of a margin error; a larger one follows the data more closely. Several values
        are tuned over by AUC. By default, three or four that suit the number of rows and events.
    sigma : float or sequence of float, optional
        The kernel's width, in standard deviations of the predictors. Several values are tuned
        over by AUC. By default, ten that suit the distances between rows (three for the
        polynomial kernel, and just 1 for the linear).
    one_se : bool
        Tune to the lowest cost whose best AUC is within one standard error of the best of all.
        With few events the lead of a higher cost is mostly luck.
    kernel : {"gaussian", "linear", "polynomial"}
        ``exp(-|x - z|^2 / (2 sigma^2))``, ``x'z / sigma^2`` or ``(1 + x'z / sigma^2)^degree``.
    degree : int
        Of the polynomial kernel.
    memory_mb : float
        Megabytes for the fit. Kernel values that do not fit are computed again when needed.
        Whatever the budget, a fit needs up to five times the size of its predictors.
    tolerance : float
        The largest KKT violation to accept. It is tightened, up to 100-fold, in step with the
        standard deviation of the scores when that is below 1.
    max_iterations : int
        Steps after which the solver gives up on a problem, with a warning.
    seed : int
        Decides the folds.
    validation : DataFrame, optional
        Data to tune on, in place of cross-validation.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(1_000)
    >>> fit = sw.ipcw_svm("Surv(time, event) ~ age + sbp", cohort, tau=5)
    >>> len(fit.decision_function(cohort))
    1000
    """
    return _fit(SVM, **locals())


@_model_function
def tc_svm(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    cost: float | Sequence[float] | None = None,
    sigma: float | Sequence[float] | None = None,
    one_se: bool = False,
    kernel: str = "gaussian",
    degree: int = 3,
    memory_mb: float = 512,
    tolerance: float = 0.001,
    max_iterations: int = 20000000,
    seed: int = 0,
    cost_sensitive: bool = True,
    intercept: bool = False,
    validation: Data | None = None,
) -> Fit:
    """Fit a two-class support vector machine with no intercept.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    cost_sensitive : bool
        Multiply the cost for each class by the share of the other, so that both count equally.
    intercept : bool
        Give the score an intercept, by adding 1 to the kernel.
    cost : float or sequence of float, optional
        The price of a margin error; a larger one follows the data more closely. Several values
        are tuned over by AUC. By default, three or four that suit the number of rows and events.
    sigma : float or sequence of float, optional
        The kernel's width, in standard deviations of the predictors. Several values are tuned
        over by AUC. By default, ten that suit the distances between rows (three for the
        polynomial kernel, and just 1 for the linear).
    one_se : bool
        Tune to the lowest cost whose best AUC is within one standard error of the best of all.
        With few events the lead of a higher cost is mostly luck.
    kernel : {"gaussian", "linear", "polynomial"}
        ``exp(-|x - z|^2 / (2 sigma^2))``, ``x'z / sigma^2`` or ``(1 + x'z / sigma^2)^degree``.
    degree : int
        Of the polynomial kernel.
    memory_mb : float
        Megabytes for the fit. Kernel values that do not fit are computed again when needed.
        Whatever the budget, a fit needs up to five times the size of its predictors.
    tolerance : float
        The largest KKT violation to accept. It is tightened, up to 100-fold, in step with the
        standard deviation of the scores when that is below 1.
    max_iterations : int
        Steps after which the solver gives up on a problem, with a warning.
    seed : int
        Decides the folds.
    validation : DataFrame, optional
        Data to tune on, in place of cross-validation.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> banana = sw.datasets.load("banana").head(500)
    >>> sw.tc_svm("event ~ x1 + x2", banana).harrell_c.estimate > 0.9
    True
    """
    return _fit(SVM, **locals())


@_model_function
def oc_svm(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    cost: float | Sequence[float] | None = None,
    sigma: float | Sequence[float] | None = None,
    one_se: bool = True,
    kernel: str = "gaussian",
    degree: int = 3,
    memory_mb: float = 512,
    tolerance: float = 0.001,
    max_iterations: int = 20000000,
    seed: int = 0,
    rows: str = "all",
    validation: Data | None = None,
) -> Fit:
    """Fit a one-class support vector machine, which gives unusual subjects a high risk.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    rows : {"all", "non-events"}
        The rows that show what is usual. Tuning and calibration use the outcomes of all.
    cost : float or sequence of float, optional
        The price of a margin error; a larger one follows the data more closely. Several values
        are tuned over by AUC. By default, three or four that suit the number of rows and events.
    sigma : float or sequence of float, optional
        The kernel's width, in standard deviations of the predictors. Several values are tuned
        over by AUC. By default, ten that suit the distances between rows (three for the
        polynomial kernel, and just 1 for the linear).
    one_se : bool
        Tune to the lowest cost whose best AUC is within one standard error of the best of all.
        With few events the lead of a higher cost is mostly luck.
    kernel : {"gaussian", "linear", "polynomial"}
        ``exp(-|x - z|^2 / (2 sigma^2))``, ``x'z / sigma^2`` or ``(1 + x'z / sigma^2)^degree``.
    degree : int
        Of the polynomial kernel.
    memory_mb : float
        Megabytes for the fit. Kernel values that do not fit are computed again when needed.
        Whatever the budget, a fit needs up to five times the size of its predictors.
    tolerance : float
        The largest KKT violation to accept. It is tightened, up to 100-fold, in step with the
        standard deviation of the scores when that is below 1.
    max_iterations : int
        Steps after which the solver gives up on a problem, with a warning.
    seed : int
        Decides the folds.
    validation : DataFrame, optional
        Data to tune on, in place of cross-validation.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> banana = sw.datasets.load("banana").head(500)
    >>> len(sw.oc_svm("event ~ x1 + x2", banana).predict())
    500
    """
    return _fit(OCSVM, **locals())


@_model_function
def op_svm(
    formula: str,
    data: Data | None = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    cost: float | Sequence[float] | None = None,
    sigma: float | Sequence[float] | None = None,
    one_se: bool = True,
    kernel: str = "gaussian",
    degree: int = 3,
    memory_mb: float = 512,
    tolerance: float = 0.001,
    max_iterations: int = 20000000,
    seed: int = 0,
    cost_sensitive: bool = True,
    validation: Data | None = None,
) -> Fit:
    """Fit the one-plus-class support vector machine, for rare events among unusual subjects.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    cost_sensitive : bool
        Multiply the cost for each class by the share of the other, so that both count equally.
    cost : float or sequence of float, optional
        The price of a margin error; a larger one follows the data more closely. Several values
        are tuned over by AUC. By default, three or four that suit the number of rows and events.
    sigma : float or sequence of float, optional
        The kernel's width, in standard deviations of the predictors. Several values are tuned
        over by AUC. By default, ten that suit the distances between rows (three for the
        polynomial kernel, and just 1 for the linear).
    one_se : bool
        Tune to the lowest cost whose best AUC is within one standard error of the best of all.
        With few events the lead of a higher cost is mostly luck.
    kernel : {"gaussian", "linear", "polynomial"}
        ``exp(-|x - z|^2 / (2 sigma^2))``, ``x'z / sigma^2`` or ``(1 + x'z / sigma^2)^degree``.
    degree : int
        Of the polynomial kernel.
    memory_mb : float
        Megabytes for the fit. Kernel values that do not fit are computed again when needed.
        Whatever the budget, a fit needs up to five times the size of its predictors.
    tolerance : float
        The largest KKT violation to accept. It is tightened, up to 100-fold, in step with the
        standard deviation of the scores when that is below 1.
    max_iterations : int
        Steps after which the solver gives up on a problem, with a warning.
    seed : int
        Decides the folds.
    validation : DataFrame, optional
        Data to tune on, in place of cross-validation.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> banana = sw.datasets.load("banana").head(1_000)
    >>> rare = banana[(banana["event"] == 0) | (banana.index < 30)]
    >>> sw.op_svm("event ~ .", rare).summary(banana).auc.estimate > 0.85
    True
    """
    return _fit(OPSVM, **locals())


def survival_model(
    formula: str,
    data: Data | None = None,
    estimator: Any = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    **settings: Any,
) -> Fit:
    """Fit a survival estimator of scikit-survival or lifelines, and predict its risk by `tau`.

    Its training summary rests on 5-fold cross-validation. With competing events, a copy is fitted
    to each cause and their hazards are combined.

    Parameters
    ----------
    formula, data, tau, censoring, augment, cause, weights, cluster, id, landmarks
        As in `cox`.
    estimator
        One with `predict_survival_function`; from scikit-survival, also inside a pipeline or a
        search. It is copied, never changed.
    **settings
        `seed`, or settings of a scikit-survival estimator to change.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> from sksurv.ensemble import RandomSurvivalForest
    >>> forest, gbsg = RandomSurvivalForest(10, min_samples_leaf=20), sw.datasets.load("gbsg")
    >>> fit = sw.survival_model("Surv(rfstime, status) ~ nodes + pgr", gbsg, forest, tau=1826)
    >>> fit.summary().basis
    '5-fold cross-validated predictions'
    """
    shared = {name: value for name, value in locals().items() if name in SHARED_ARGUMENTS}
    learner = SurvivalEstimator(estimator).with_settings(settings)
    return _fit(lambda: learner, formula, data, **shared)


def ipcw_fit(
    formula: str,
    data: Data | None = None,
    estimator: Any = None,
    *,
    tau: Any = None,
    censoring: Any = "auto",
    augment: bool | Literal["auto"] = "auto",
    strategy: str = "ipcw",
    cause: Any = None,
    weights: Any = None,
    cluster: Any = None,
    id: str | None = None,
    landmarks: Any = None,
    validation: Data | None = None,
    **settings: Any,
) -> Fit:
    """Fit one of the package's model classes, your own `Learner`, or any scikit-learn classifier.

    Parameters
    ----------
    formula, data, tau, censoring, augment, strategy, cause, weights, cluster, id, landmarks
        As in `ipcw_glm`.
    estimator : Learner or scikit-learn classifier
        Such as ``Tree(min_leaf=100)``, or a classifier or pipeline that takes `sample_weight` and
        has `predict_proba`. It is cloned, never changed.
    validation : DataFrame, optional
        Data to tune on, for a learner that would otherwise cross-validate.
    **settings
        Settings of the estimator to change.

    Returns
    -------
    Fit

    Examples
    --------
    >>> import survweight as sw
    >>> from sklearn.linear_model import LogisticRegression
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> fit = sw.ipcw_fit("Surv(time, event) ~ age + sex", cohort, LogisticRegression(), tau=5)
    >>> fit.harrell_c.estimate > 0.7
    True
    """
    shared = {name: value for name, value in locals().items() if name in SHARED_ARGUMENTS}
    learner = _as_learner(estimator).with_settings(settings)
    return _fit(lambda: learner, formula, data, validation=validation, **shared)


def _as_learner(estimator: Any) -> Learner:
    estimator = estimator() if isinstance(estimator, type) else estimator
    if not callable(getattr(estimator, "fit", None)):
        raise SettingError(
            "estimator must be a model such as Tree(), or a scikit-learn classifier; "
            f"got {estimator!r}."
        )
    return estimator if isinstance(estimator, Learner) else Estimator(estimator)
