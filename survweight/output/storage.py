"""Saving and loading a fit.

The names of the saved classes and of their fields are part of the file format. Changing one
needs a new `FORMAT`, and a migration of the older JSON in `load`.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from survweight.errors import StorageError
from survweight.fit import Fit
from survweight.fitting import Procedure, Recipe
from survweight.learners.bayesnet import BayesNet, BayesNetModel
from survweight.learners.estimator import Estimator, EstimatorModel
from survweight.learners.gam import GAM, GAMModel
from survweight.learners.glm import GLM, GLMModel
from survweight.learners.knn import KNN, KNNModel
from survweight.learners.mars import MARS, MARSModel
from survweight.learners.svm import OCSVM, OPSVM, SVM, SVMModel
from survweight.learners.trees import Forest, ForestModel, Tree, TreeModel
from survweight.output.archive import read_archive, write_archive
from survweight.output.codec import Decoder, Encoder, reachable_classes
from survweight.output.files import as_path
from survweight.predictors import Predictor
from survweight.summary import Findings
from survweight.workflow.folds import check_fit
from survweight.workflow.stacking import Stacking
from survweight.workflow.tuning import Tuning

_MODEL = "model.json"


@dataclass(frozen=True)
class SavedFit:
    """All that a file holds."""

    procedure: Procedure
    predictor: Predictor
    notes: tuple[str, ...]
    findings: Findings


@cache
def _classes() -> dict[str, type]:
    """Return the only classes that a file can ask for."""
    return reachable_classes(
        [
            *(SavedFit, Recipe, Tuning, Stacking),
            *(GLM, GLMModel, GAM, GAMModel, MARS, MARSModel, BayesNet, BayesNetModel),
            *(Tree, TreeModel, Forest, ForestModel, KNN, KNNModel),
            *(SVM, OCSVM, OPSVM, SVMModel, Estimator, EstimatorModel),
        ]
    )


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    """Save a fit, with its training summary, as a zip of JSON and arrays.

    No patient rows are saved, except where the model is made of them: kNN keeps every training
    row, and an SVM its support vectors. A failed save leaves any earlier file as it was.

    Parameters
    ----------
    fit : Fit
    path : str or Path

    Examples
    --------
    >>> import tempfile
    >>> import survweight as sw
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", sw.datasets.simulate_cohort(1_000), tau=5)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sw.save(fit, f"{folder}/fit.survweight")
    """
    target = as_path(path)
    saved = SavedFit(check_fit(fit).procedure, fit.predictor, fit.notes, fit.summary().findings())
    encoder = Encoder(_classes())
    text = json.dumps(encoder.encode(saved), allow_nan=False, separators=(",", ":"))
    write_archive(target, {_MODEL: text.encode(), **encoder.members})


def load(
    path: str | os.PathLike[str],
    functions: Mapping[str, Callable[..., Any]] | None = None,
    trusted: Iterable[str] = (),
) -> Fit:
    """Load a saved fit. No code from the file is run.

    Parameters
    ----------
    path : str or Path
    functions : dict, optional
        Your own functions that the formula calls, by name.
    trusted : list of str
        For a scikit-learn estimator, the types to allow besides those that skops holds safe.

    Returns
    -------
    Fit
        It predicts, prints its training summary and is judged on new data as before.

    Examples
    --------
    >>> import tempfile
    >>> import survweight as sw
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", sw.datasets.simulate_cohort(1_000), tau=5)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sw.save(fit, f"{folder}/fit.survweight")
    ...     sw.load(f"{folder}/fit.survweight").coef.equals(fit.coef)
    True
    """
    members = read_archive(as_path(path))
    decoder = Decoder(_classes(), members, functions or {}, list(trusted))
    try:
        saved = decoder.decode(json.loads(members[_MODEL]))
        fit = Fit(saved.procedure, saved.predictor, saved.notes, findings=saved.findings)
        repr(fit)  # reads every part, so that a faulty one is found now
    except StorageError:
        raise
    except Exception as error:  # whatever a class makes of faulty fields
        raise StorageError(
            f"{path} does not hold a valid model ({type(error).__name__}: {error}). "
            "Use the file that save() wrote."
        ) from error
    return fit
