"""Saving and loading a fit."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from survweight.base.files import as_path
from survweight.base.tags import saved
from survweight.errors import StorageError
from survweight.model.fit import Fit
from survweight.model.recipe import Procedure
from survweight.model.risk_models import Predictor
from survweight.model.summary import Findings
from survweight.storage.archive import read_archive, write_archive
from survweight.storage.codec import Decoder, Encoder, read_array
from survweight.storage.migration import from_format_1
from survweight.workflow.folds import check_fit

_MODEL = "model.json"


@saved("saved-fit")
@dataclass(frozen=True)
class SavedFit:
    """All that a file holds."""

    procedure: Procedure
    predictor: Predictor
    notes: tuple[str, ...]
    findings: Findings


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
    encoder = Encoder()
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
    version, members = read_archive(as_path(path))
    decoder = Decoder(members, functions or {}, list(trusted))
    try:
        data = json.loads(members[_MODEL])
        if version == 1:
            data = from_format_1(data, lambda stored: read_array(members[stored["array"]]))
        saved = decoder.decode(data)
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
