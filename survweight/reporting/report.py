"""One self-contained HTML file about a fit or a comparison, in the order of TRIPOD+AI."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from survweight.base.checks import check_flag
from survweight.base.files import as_path, replacing
from survweight.data.source import Source
from survweight.errors import SettingError, SurvweightWarning, listing, warn
from survweight.metrics.evaluation import check_cuts
from survweight.model.fit import Fit, inside
from survweight.model.summaries.by_target import each_result, question_of
from survweight.model.summaries.predictions import IN_SAMPLE, Predictions
from survweight.model.summaries.subgroups import Subgroups, by_subgroup
from survweight.model.summaries.summary import Summary, parts_of
from survweight.numerics.small_counts import FEWEST_SHOWN
from survweight.plots.series import summaries_of
from survweight.reporting.checklist import checklist
from survweight.reporting.cohorts import Cohort
from survweight.reporting.disclosure import Disclosure
from survweight.reporting.page import Absent, Part, as_page
from survweight.reporting.study import Study
from survweight.workflow.comparison import Comparison, compare
from survweight.workflow.together import named
from survweight.workflow.validation import Validation

_OF_THE_TESTS = {"cuts", "groups", "df"}
_OF_A_SUMMARY = _OF_THE_TESTS | {"censoring", "augment", "weights", "cluster"}
_MOST_THRESHOLDS = 19  # `DecisionCurve.short_table` thins out any more


def report(
    result: Any,
    path: str | os.PathLike[str],
    data: Any = None,
    *,
    validation: Any = None,
    by: Any = None,
    thresholds: Any = None,
    title: str | None = None,
    patient_data: bool = False,
    **options: Any,
) -> Path:
    """Write the statistical part of a paper as one HTML file, in the order of TRIPOD+AI.

    It has the participants, Table 1, missing data, the model with its equation and effects,
    internal and external performance, subgroups, decision curves, methods, every warning, and the
    checklist's items that are left to the authors. A part that cannot be given says why.

    Parameters
    ----------
    result : Fit, Summary, Comparison or dict of Fit
    path : str or Path
    data : DataFrame or list of DataFrames, optional
        Test data. Without it, a fit is judged on its training rows, and a dict is cross-validated.
    validation : optional
        What `validate` or `cross_validate` gave for this fit.
    by : str or array, optional
        Subgroups in which to judge a fit: of `data` or, without it, of the training rows.
    thresholds : sequence of float, optional
        Rising risks at which to tabulate net benefit, sensitivity, specificity, PPV and NPV.
    title : str, optional
    patient_data : bool
        Also show counts, marks, levels and knots that are about fewer than 5 people.
    **options
        Passed to `Fit.summary` or `compare`, such as `cuts`.

    Returns
    -------
    Path

    Examples
    --------
    >>> import tempfile
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(3_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age + sex", cohort[:2_000], tau=5)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/paper.html"
    ...     sw.report(fit, path, cohort[2_000:], validation=sw.validate(fit, 20), by="sex").name
    'paper.html'
    """
    target = as_path(path)
    check_flag("patient_data", patient_data)
    if not isinstance(title, str | None):
        raise SettingError(f"title must be text; got {type(title).__name__}.")
    if (
        thresholds is not None
        and len(thresholds := check_cuts(thresholds, "thresholds")) > _MOST_THRESHOLDS
    ):
        raise SettingError(f"thresholds takes at most {_MOST_THRESHOLDS}; got {len(thresholds):,}.")
    with warnings.catch_warnings(record=True) as caught:  # they belong in the report too
        warnings.simplefilter("always", SurvweightWarning)
        study = _read(result, data, validation, by, options)
        rows = study.judged.question.fewest_rows
        disclosure = Disclosure(1, 1) if patient_data else Disclosure(FEWEST_SHOWN, rows)
        sections = study.sections(thresholds, disclosure)
    own = dict.fromkeys(str(w.message) for w in caught if w.category is SurvweightWarning)
    for message in own:
        warn(message)
    for other in (w for w in caught if w.category is not SurvweightWarning):
        warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)

    sections["Warnings"] = study.warnings(own, disclosure) or ["There were none."]
    sections = {name: [_screened(p, disclosure) for p in parts] for name, parts in sections.items()}
    sections["TRIPOD+AI checklist"] = checklist(sections, study.lacking)
    with replacing(target) as file:
        file.write(as_page(title or study.title, study.opening(disclosure), sections).encode())
    return target


def _screened(part: Part, disclosure: Disclosure) -> Part:
    """Keep single values out of the reasons for which something is not available."""
    if isinstance(part, Absent):
        return replace(part, why=disclosure.message(part.why))
    return disclosure.reworded(part) if isinstance(part, str) else part


def _read(result: Any, data: Any, validation: Any, by: Any, options: dict[str, Any]) -> Study:
    """Interpret the arguments, and compute the summaries."""
    if isinstance(result, Fit):
        return _of_fit(result, data, validation, by, options)
    if validation is not None or by is not None:
        raise SettingError(
            f"validation= and by= need one fit; got {type(result).__name__}. Pass the fit itself."
        )
    first = each_result(result)[0]
    if isinstance(first, Validation):
        raise SettingError("Pass the fit first, as in report(fit, path, validation=validate(fit)).")
    if isinstance(first, Summary | Subgroups | Comparison) and (data is not None or options):
        raise SettingError("A summary or comparison has its own data and options. Pass it alone.")
    if isinstance(first, Summary | Subgroups):
        groups = result if isinstance(result, Subgroups) else None
        summary = result if groups is None else groups.overall
        title = parts_of(each_result(summary)[0]).caption.title
        return _of_summary(title, summary, None, subgroups=groups)
    if isinstance(first, Comparison):
        comparison, fits, source = result, first.fits if first is result else {}, None
    else:
        comparison = compare(result, data, **options)
        fits = {name: model for name, model in named(result).items() if isinstance(model, Fit)}
        source = Source.read(data) if data is not None else inside(next(iter(fits.values()))).source
    summary = summaries_of(comparison, None, {})[each_result(comparison)[0].reference]
    parts = {"fits": fits, "comparison": comparison, "data": data}
    return _of_summary("Comparison of models", summary, source, **parts)


def _of_summary(title: str, summary: Any, source: Source | None, **parts: Any) -> Study:
    study = Study(f"{title}: {question_of(summary).phrase}", **parts)
    if parts_of(each_result(summary)[0]).findings.basis.rows == "training":
        return replace(study, development=Cohort("Development data", summary, source))
    return replace(study, test=Cohort("Test data", summary, source))


def _of_fit(fit: Fit, data: Any, validation: Any, by: Any, options: dict[str, Any]) -> Study:
    if unknown := set(options) - _OF_A_SUMMARY:
        raise SettingError(f"There is no argument {listing(sorted(unknown))} here.")
    fitted = inside(fit)
    if validation is not None:
        _check_validation(fit, validation)
    title = f"{fitted.procedure.title}: {fitted.question.phrase}"
    study = Study(title, {"": fit}, Cohort.behind(fit), validation=validation, data=data)
    if data is not None:
        study.test = Cohort("Test data", fit.summary(data, **options), Source.read(data))
        study.sampling = {name: options[name] for name in options.keys() - _OF_THE_TESTS}
    elif options and study.cross_validated is not None:
        raise SettingError(
            f"Without test data, {listing(options)} would have no effect on a result of "
            "cross_validate. Pass it to that function or to the fit."
        )
    else:
        study.development = Cohort.behind(fit, fit.summary(**options))
    if by is not None:
        study.subgroups = by_subgroup(
            study.judged.summary, study.judged.source or fitted.source, by
        )
    return study


def _check_validation(fit: Fit, validation: Any) -> None:
    """Refuse what is no internal validation, or is that of another fit."""
    fitted, first = inside(fit), each_result(validation)[0]
    basis = parts_of(first).findings.basis if isinstance(first, Summary) else None
    if not (
        isinstance(first, Validation) or (basis and basis.rows == "training" and basis.held_out)
    ):
        found = f"a summary of {basis.text}" if basis else type(validation).__name__
        raise SettingError(
            f"validation must be the result of validate(fit) or cross_validate(fit); got {found}. "
            "Test data go third, as data=."
        )
    same = question_of(validation) == fitted.question and first._caption[:2] == fitted.caption()[:2]
    if same and fitted.has_rows:
        run = fitted.runs[0]
        if isinstance(first, Validation):
            risks = fitted.risk_model.risks(run.sample.frame)
            own = Predictions(risks, fitted.question.targets, run.working, IN_SAMPLE).each[0]
            pair = own.evaluation.value("harrell_c"), first.table.loc["harrell_c", "apparent"]
            same = bool(np.isclose(*pair, rtol=0, atol=1e-6, equal_nan=True))
        else:
            same = bool(first.predictions.index.isin(run.sample.frame.labels).all())
    if not same:
        raise SettingError(
            "validation= is that of another model, horizon or data set. Run validate() or "
            "cross_validate() on this fit."
        )
