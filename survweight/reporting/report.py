"""One self-contained HTML file about a fit or a comparison."""

import base64
import datetime
import html
import io
import os
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from survweight.base.files import as_path, replacing
from survweight.base.tables import Block, Heading, Table, render
from survweight.errors import DataError, NotAvailableError, SettingError
from survweight.learners.trees import TreeModel
from survweight.model import printing
from survweight.model.fit import Fit, inside
from survweight.model.summary import Summary, parts_of
from survweight.plots.censoring import plot_follow_up, plot_weights
from survweight.plots.effects import plot_importance, plot_odds_ratios
from survweight.plots.performance import (
    as_panel,
    plot_calibration,
    plot_decision_curve,
    plot_roc,
)
from survweight.plots.structure import plot_network, plot_tree
from survweight.reporting.methods import evaluation_methods, model_methods
from survweight.workflow.comparison import Comparison, compare
from survweight.workflow.decisions import DecisionCurve
from survweight.workflow.together import Panel

_LIBRARIES = ("survweight", "numpy", "scipy", "pandas", "patsy", "statsmodels", "numba")
_MOST_PLOTTED_COEFFICIENTS = 60
_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; }}
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: auto; padding: 1rem; }}
h1 {{ font-size: 1.6rem; }}
h2 {{ font-size: 1.2rem; margin-top: 2rem; border-bottom: 1px solid rgba(128, 128, 128, .4); }}
section {{ overflow-x: auto; }}
img {{ background: white; max-width: 100%; margin: .4rem .4rem .4rem 0; vertical-align: top; }}
@media print {{ table, img {{ break-inside: avoid; }} }}
</style>
</head>
<body>
<h1>{title}</h1>
{sections}
</body>
</html>
"""


def report(
    result: Any,
    path: str | os.PathLike[str],
    data: Any = None,
    *,
    title: str | None = None,
    **options: Any,
) -> Path:
    """Write a self-contained HTML report.

    It has the row counts, censoring diagnostics, the model, calibration, discrimination, net
    benefit, a methods paragraph and the software versions.

    Parameters
    ----------
    result : Fit, Summary, Comparison or dict of Fit
    path : str or Path
    data : DataFrame, optional
        Test data. Without it, a fit reports its training summary, and a dict is cross-validated.
    title : str, optional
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
    ...     sw.report(fit, f"{folder}/fit.html", cohort[2_000:]).name
    'fit.html'
    """
    target = as_path(path)
    if not isinstance(title, str | None):
        raise SettingError(f"title must be text; got {type(title).__name__}.")
    if isinstance(result, Summary | Comparison) and (data is not None or options):
        raise SettingError("A summary or comparison has its own data and options. Pass it alone.")
    if isinstance(result, Fit | Summary):
        fit = result if isinstance(result, Fit) else None
        summary = result.summary(data, **options) if isinstance(result, Fit) else result
        caption, question, _ = parts_of(summary)
        heading, sections = f"{caption.title}: {question.phrase}", _model_sections(fit, summary)
    else:
        comparison = result if isinstance(result, Comparison) else compare(result, data, **options)
        heading, sections = (
            f"Comparison of models: {comparison._panel.question.phrase}",
            _comparison_sections(comparison),
        )
    versions = {"Python": platform.python_version()} | {n: metadata.version(n) for n in _LIBRARIES}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    sections["Versions"] = [_html(f"Written on {datetime.date.today()} with {listed}.")]
    body = "\n".join(
        f"<section>\n<h2>{name}</h2>\n" + "\n".join(parts) + "\n</section>"
        for name, parts in sections.items()
        if any(parts)
    )
    with replacing(target) as file:
        file.write(_PAGE.format(title=html.escape(title or heading), sections=body).encode())
    return target


def _header(summary: Summary) -> list[Block]:
    caption, _, findings = parts_of(summary)
    return ["\n".join([*caption.lines, *printing.row_lines(findings)])]


def _notes(summary: Summary) -> list[Block]:
    caption, _, findings = parts_of(summary)
    return printing.note_blocks(caption, findings)


def _html(*blocks: Block) -> str:
    return render(blocks, "html")


def _figure(
    plot: Callable[..., Any], subject: Any, text: str, size: tuple[float, float] = (5, 3.6)
) -> str:
    """Return a plot as an embedded image, or nothing if it does not apply to the subject."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context("default"):
        figure, buffer = Figure(size, layout="constrained"), io.BytesIO()
        try:
            plot(subject, ax=figure.subplots())
        except (NotAvailableError, DataError):
            return ""
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    source = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{html.escape(text)}" src="data:image/svg+xml;base64,{source}">'


def _model_parts(fit: Fit) -> list[str]:
    parts = [_html(*inside(fit).risk_model.at(0).describe())]
    try:
        count = len(fit.coef)
    except NotAvailableError:
        count = 0
    if 1 < count <= _MOST_PLOTTED_COEFFICIENTS:
        if any(
            len(term.labels) > 1 and term.kind != "smooth"
            for term in inside(fit).risk_model.at(0).coefficients().terms
        ):
            parts.append(_html(Table(fit.anova(), "Wald test of each term", {"df": ".3g"})))
        parts.append(
            _figure(plot_odds_ratios, fit, "Odds ratios", (6.5, 1.3 + 0.27 * min(count, 25)))
        )
    if isinstance(fit.model, TreeModel):
        height = 0.5 + 0.56 * min(fit.model.leaves, 16)
        parts.append(_figure(plot_tree, fit, "The tree", (9, height)))
    parts.append(_figure(plot_network, fit, "The network", (6, 5)))
    parts.append(_figure(plot_importance, fit, "Importance of the predictors"))
    return parts


def _shared_sections(panel: Panel) -> dict[str, list[str]]:
    """Return the figures that a fit and a comparison both get."""
    rows = Panel({"data": panel.first}, panel.question)
    try:
        curve = DecisionCurve.of(panel)
        benefit = [
            _figure(plot_decision_curve, curve, "Decision curve", (6, 4)),
            _html(curve.short_table()),
        ]
    except DataError as error:
        benefit = [_html(str(error))]
    return {
        "Censoring": [
            _figure(plot_follow_up, rows, "When and how follow-up ended"),
            _figure(plot_weights, rows, "Censoring weights over time"),
        ],
        "Calibration": [
            _figure(plot_calibration, panel, "Observed against predicted risk", (5.2, 5.4))
        ],
        "Discrimination": [_figure(plot_roc, panel, "ROC curve", (5.2, 5.2))],
        "Net benefit": benefit,
    }


def _model_sections(fit: Fit | None, summary: Summary) -> dict[str, list[str]]:
    training = fit.summary() if fit else summary
    data = _header(training)
    if fit and parts_of(summary)[2].basis.rows != "training":
        data = [
            Heading("Training data"),
            *data,
            Heading("Test data"),
            "\n".join(printing.row_lines(parts_of(summary)[2])),
        ]
    try:
        figures = _shared_sections(as_panel({"model": summary}, None))
    except NotAvailableError:  # a loaded model, with no data
        figures = {}
    tests = (summary.hosmer_lemeshow, summary.k_calibration)
    groups = [test.group_table(f"Groups of {test.name}") for test in tests if test.groups]
    notes = dict.fromkeys([*_notes(training), *_notes(summary)])
    return {
        "Data": [_html(*data, *notes)],
        "Censoring": figures.get("Censoring", []),
        "Model": _model_parts(fit) if fit else [],
        "Performance": [
            _html(*printing.estimate_blocks(parts_of(summary)[2])),
            *figures.get("Discrimination", []),
        ],
        "Calibration": [
            _html(*printing.test_blocks(parts_of(summary)[2])),
            *figures.get("Calibration", []),
            _html(*groups),
        ],
        "Net benefit": figures.get("Net benefit", []),
        "Methods": [_html(*([model_methods(fit)] if fit else []), evaluation_methods(summary))],
    }


def _comparison_sections(comparison: Comparison) -> dict[str, list[str]]:
    figures, models, methods = _shared_sections(comparison._panel), [], []
    for name, fit in comparison.fits.items():
        about = [Heading(f"{name}: {inside(fit).procedure.title}"), *_header(fit.summary())]
        models += [_html(*about, *_notes(fit.summary())), *_model_parts(fit)]
        methods.append(f"{name}. {model_methods(fit)}")
    reference = comparison.summaries[comparison.reference]
    methods.append(
        "All models were judged on the same subjects under one censoring model, and differences "
        f"are paired. For {comparison.reference}: {evaluation_methods(reference)}"
    )
    return {
        "Data": [_html(*comparison.header_blocks(), *comparison.note_blocks())],
        "Censoring": figures["Censoring"],
        "Performance": [_html(*comparison.table_blocks()), *figures["Discrimination"]],
        "Calibration": figures["Calibration"],
        "Net benefit": figures["Net benefit"],
        "Models": models,
        "Methods": [_html(*methods)],
    }
