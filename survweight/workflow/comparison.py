"""Several models side by side, with paired differences."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy

from survweight.base.checks import check_choice
from survweight.base.tables import P_VALUE, Block, Displayable, Heading, Table
from survweight.metrics.evaluation import ESTIMATES, Evaluation, Grouping
from survweight.metrics.pooling import combine
from survweight.metrics.records import Unsupported
from survweight.model.fit import Fit
from survweight.model.summary import Heads, Summary
from survweight.workflow.together import Panel, named, predict_together

_PAIRED = ("harrell_c", "auc", "brier")
_SHOWN = {
    "mean_risk": ("mean risk", ".4f"),
    "harrell_c": ("C", ".4f"),
    "auc": ("AUC", ".4f"),
    "brier": ("Brier", ".5f"),
    "calibration_slope": ("slope", ".2f"),
    "hosmer_lemeshow": ("HL", ".1f"),
    "k_calibration": ("K", ".1f"),
}


class Comparison(Displayable):
    """Models judged on the same rows, under one censoring model.

    Attributes
    ----------
    summaries : dict of Summary
        Each model's full statistics.
    fits : dict of Fit
        Those of the models that are fits.
    reference : str
        The model that `differences` are from.
    """

    def __init__(
        self, panel: Panel, fits: dict[str, Fit], grouping: Grouping, reference: str
    ) -> None:
        self.panel, self.fits, self.reference = panel, fits, reference
        self.title = f"Comparison of models: {panel.question.target}"
        self.summaries = {
            name: Summary(
                fits[name].heads(model=False) if name in fits else Heads(name, [], list, []),
                panel.basis,
                sets,
                grouping,
                len(sets) > 1,
            )
            for name, sets in panel.sets.items()
        }

    def to_frame(self) -> pd.DataFrame:
        """Return one row of statistics for each model."""
        rows = [
            [_mean_risk(summary), *(float(summary.statistic(name)) for name in list(_SHOWN)[1:])]
            for summary in self.summaries.values()
        ]
        return pd.DataFrame(rows, pd.Index(list(self.summaries), name="model"), list(_SHOWN))

    @cached_property
    def differences(self) -> pd.DataFrame:
        """Each model minus the reference in C, AUC and Brier score, with 95% limits."""
        rows = {}
        others = [name for name in self.summaries if name != self.reference]
        for statistic in _PAIRED:
            base = [_linearised(p.evaluation, statistic) for p in self.panel.sets[self.reference]]
            for name in others:
                pairs = []
                for part, (value, influence) in zip(self.panel.sets[name], base, strict=True):
                    own, own_influence = _linearised(part.evaluation, statistic)
                    se = part.evaluation.standard_error(statistic, own_influence - influence)
                    pairs.append((own - value, se))
                gap = combine(name, pairs, len(self.panel.first[0].risk))
                pvalue = 2 * scipy.special.ndtr(-abs(gap.estimate) / max(gap.se, 1e-300))
                rows[statistic, name] = (gap.estimate, gap.se, gap.lower, gap.upper, pvalue)
        index = pd.MultiIndex.from_tuples(list(rows), names=["statistic", "model"])
        return pd.DataFrame(
            list(rows.values()), index, ["difference", "se", "lower", "upper", "pvalue"]
        )

    def header_blocks(self) -> list[Block]:
        """Return the lines about the rows."""
        summary = self.summaries[self.reference]
        observed = f"Observed risk: {summary.observed_risk.estimate:.4f}"
        return ["\n".join([*summary.row_lines(), observed])]

    def table_blocks(self) -> list[Block]:
        """Return the statistics and their differences."""
        shown = self.to_frame().rename(columns={name: text for name, (text, _) in _SHOWN.items()})
        blocks: list[Block] = [
            Table(shown, f"Performance on {self.panel.basis}", dict(_SHOWN.values()))
        ]
        if len(self.summaries) > 1:
            gaps = self.differences.rename(index=lambda name: ESTIMATES[name].label, level=0)
            formats = dict.fromkeys(gaps.columns, ".5f") | {"pvalue": P_VALUE}
            blocks.append(
                Table(gaps, f"Differences from {self.reference}, with 95% intervals", formats)
            )
        return blocks

    def note_blocks(self) -> list[Block]:
        """Return the warnings about censoring."""
        return [f"Note: {note}" for note in self.summaries[self.reference].diagnostics.notes]

    def blocks(self) -> list[Block]:
        """Return the printed comparison."""
        return [
            Heading(self.title),
            *self.header_blocks(),
            *self.table_blocks(),
            *self.note_blocks(),
        ]


def _mean_risk(summary: Summary) -> float:
    try:
        evaluations = [part.evaluation for part in summary.prediction_sets]
        return float(np.mean([e.subjects.weigh(e.probabilities()).mean() for e in evaluations]))
    except Unsupported:
        return np.nan


def _linearised(evaluation: Evaluation, name: str) -> tuple[float, Any]:
    try:
        result = evaluation.linearised(name)
    except Unsupported:
        return np.nan, np.full(len(evaluation.risk), np.nan)
    return result.value, result.influence


def compare(
    models: Any,
    data: Any = None,
    *,
    reference: str | None = None,
    cuts: Any = None,
    groups: int = 10,
    df: int | str | None = None,
    **options: Any,
) -> Comparison:
    """Judge fits and outside risk scores on the same rows, under one censoring model.

    Parameters
    ----------
    models : dict or list
        Each is a `Fit`, the name of a column of scores, or an array of them.
    data : DataFrame or list of DataFrames, optional
        Test data. Without it, the fits are cross-validated on their shared training data.
    reference : str, optional
        The model that differences are from; the first by default.
    cuts, groups, df
        As in `Fit.summary`.
    **options
        `censoring`, `weights` and `cluster`, in place of those of the fits. Under "auto", one
        censoring model covers all their predictors. If no model is a fit, also
        ``outcome="Surv(time, event)"``, `tau` and perhaps `cause`.

    Returns
    -------
    Comparison
        With ``to_frame()``, `differences` and `summaries`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(10_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age", cohort[:5_000], tau=5)
    >>> result = sw.compare({"age only": fit, "truth": "true_risk"}, cohort[5_000:])
    >>> bool(result.differences.loc[("auc", "truth"), "difference"] > 0)
    True
    """
    models = named(models)
    reference = next(iter(models)) if reference is None else reference
    check_choice("reference", reference, models)
    grouping = Grouping.checked(cuts, groups, df, on_training_rows=data is None)
    fits = {name: model for name, model in models.items() if isinstance(model, Fit)}
    return Comparison(predict_together(models, data, **options), fits, grouping, reference)
