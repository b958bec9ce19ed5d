"""R-style clinical risk prediction from censored follow-up and for rare events."""

from survweight import datasets
from survweight.api import (
    cox,
    ipcw_bayesnet,
    ipcw_boost,
    ipcw_ensemble,
    ipcw_fit,
    ipcw_forest,
    ipcw_gam,
    ipcw_glm,
    ipcw_knn,
    ipcw_mars,
    ipcw_svm,
    ipcw_tree,
    oc_svm,
    op_svm,
    survival_model,
    tc_svm,
)
from survweight.base.tables import Table
from survweight.base.tags import saved
from survweight.errors import SurvweightError, SurvweightWarning
from survweight.learners.base import Learner, Model, Trained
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
from survweight.metrics.records import CalibrationTest, Estimate
from survweight.model.fit import Fit
from survweight.model.scores import assess, ipc_weights, pseudo_outcomes
from survweight.model.summaries.curves import CurveSummary
from survweight.model.summaries.summary import Summary
from survweight.plots.censoring import plot_follow_up, plot_weights
from survweight.plots.effects import plot_boundary, plot_effect
from survweight.plots.importance import plot_importance
from survweight.plots.imputation import plot_trace
from survweight.plots.nomogram import plot_nomogram
from survweight.plots.over_time import plot_over_time, plot_risk
from survweight.plots.performance import plot_calibration, plot_decision_curve, plot_roc
from survweight.plots.ratios import plot_odds_ratios
from survweight.plots.structure import plot_network, plot_tree, plot_tuning
from survweight.reporting.report import report
from survweight.storage.saving import load, save
from survweight.workflow.comparison import compare
from survweight.workflow.cross_validation import cross_validate
from survweight.workflow.decisions import decision_curve, nri
from survweight.workflow.ensemble import Ensemble
from survweight.workflow.importance import importance
from survweight.workflow.imputation import impute
from survweight.workflow.paper.points import points
from survweight.workflow.paper.sample_size import sample_size
from survweight.workflow.paper.table_one import table_one
from survweight.workflow.recalibration import recalibrate
from survweight.workflow.stacking import stack
from survweight.workflow.tuning import tune
from survweight.workflow.validation import validate

__version__ = "0.2.0"

__all__ = [
    "GAM",
    "GLM",
    "KNN",
    "MARS",
    "OCSVM",
    "OPSVM",
    "SVM",
    "BayesNet",
    "Boost",
    "CalibrationTest",
    "Cox",
    "CurveSummary",
    "Ensemble",
    "Estimate",
    "Estimator",
    "Fit",
    "Forest",
    "Learner",
    "Model",
    "Summary",
    "SurvivalEstimator",
    "SurvweightError",
    "SurvweightWarning",
    "Table",
    "Trained",
    "Tree",
    "assess",
    "compare",
    "cox",
    "cross_validate",
    "datasets",
    "decision_curve",
    "importance",
    "impute",
    "ipc_weights",
    "ipcw_bayesnet",
    "ipcw_boost",
    "ipcw_ensemble",
    "ipcw_fit",
    "ipcw_forest",
    "ipcw_gam",
    "ipcw_glm",
    "ipcw_knn",
    "ipcw_mars",
    "ipcw_svm",
    "ipcw_tree",
    "load",
    "nri",
    "oc_svm",
    "op_svm",
    "plot_boundary",
    "plot_calibration",
    "plot_decision_curve",
    "plot_effect",
    "plot_follow_up",
    "plot_importance",
    "plot_network",
    "plot_nomogram",
    "plot_odds_ratios",
    "plot_over_time",
    "plot_risk",
    "plot_roc",
    "plot_trace",
    "plot_tree",
    "plot_tuning",
    "plot_weights",
    "points",
    "pseudo_outcomes",
    "recalibrate",
    "report",
    "sample_size",
    "save",
    "saved",
    "stack",
    "survival_model",
    "table_one",
    "tc_svm",
    "tune",
    "validate",
]
