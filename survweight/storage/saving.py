"""Saving and loading a fit."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pandas.api.types import is_list_like

from survweight.base.checks import check_flag
from survweight.base.files import as_path
from survweight.errors import SettingError, StorageError
from survweight.model.fit import Fit, inside
from survweight.storage.archive import read_archive, write_archive
from survweight.storage.codec import Decoder, Encoder, read_array
from survweight.storage.migration import from_format_1

_MODEL = "model.json"


def save(fit: Fit, path: str | os.PathLike[str], *, patient_data: bool = False) -> None:
    """Save a fit, with its training summary, as a zip of JSON and arrays.

    No patient's row is written unless you ask. A failed save leaves any earlier file as it was.

    Parameters
    ----------
    fit : Fit
    path : str or Path
    patient_data : bool
        Allow a model that keeps single patients' values, as kNN, the kernel SVMs and most Cox
        models of competing events do.

    Examples
    --------
    >>> import tempfile
    >>> import survweight as sw
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", sw.datasets.simulate_cohort(1_000), tau=5)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sw.save(fit, f"{folder}/fit.survweight")
    """
    target = as_path(path)
    check_flag("patient_data", patient_data)
    fitted = inside(fit)
    for model in fitted.risk_model.models:
        model.check_savable()
    if not patient_data and any(model.holds_patient_data for model in fitted.risk_model.models):
        raise StorageError(
            f"This model ({fitted.procedure.title}) keeps values of single patients, and so "
            "would its file. If it may, pass patient_data=True."
        )
    saved = fitted.without_rows()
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
    if not isinstance(functions, Mapping | None):
        raise SettingError('functions must be a dict by name, such as {"egfr": egfr}.')
    if not is_list_like(trusted):
        raise SettingError(f"trusted must be a list of the names of types; got {trusted!r}.")
    version, members = read_archive(as_path(path))
    decoder = Decoder(members, functions or {}, list(trusted))
    try:
        data = json.loads(members[_MODEL])
        if version == 1:
            data = from_format_1(data, lambda stored: read_array(members[stored["array"]]))
        saved = decoder.decode(data)
        fit = Fit(saved)
        repr(fit)  # reads every part, so that a faulty one is found now
    except StorageError:
        raise
    except Exception as error:  # whatever a class makes of faulty fields
        raise StorageError(
            f"{path} does not hold a valid model ({type(error).__name__}: {error}). "
            "Use the file that save() wrote."
        ) from error
    return fit
