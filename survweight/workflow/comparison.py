"""Several models side by side, with paired differences."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_choice
from survweight.base.tables import P_VALUE, Block, Displayable, Heading, Table
from survweight.metrics.evaluation import ESTIMATES, TESTS, Evaluation, Grouping
from survweight.metrics.pooling import DIFFERENCE_COLUMNS, difference_row
from survweight.metrics.records import Unsupported
from survweight.model.fit import Fit, inside
from survweight.model.summaries.by_target import by_target
from survweight.model.summaries.curves import summarise
from survweight.model.summaries.printing import Caption, note_blocks
from survweight.model.summaries.summary import Summary, parts_of
from survweight.workflow.together import Panel, named, predict_together

_PAIRED = ("harrell_c", "auc", "brier")
_ESTIMATES = ("harrell_c", "auc", "brier", "calibration_slope")
_FIRST_TABLE = {
    "mean_risk": ("mean risk", ".4f"),
    "harrell_c": ("C", ".4f"),
    "auc": ("AUC", ".4f"),
    "brier": ("Brier", ".5f"),
    "calibration_slope": ("slope", ".2f"),
}
_SECOND_TABLE = {
    "hosmer_lemeshow": ("Hosmer-Lemeshow", ".1f"),
    "hosmer_lemeshow_df": ("HL df", "g"),
    "hosmer_lemeshow_pvalue": ("HL p", P_VALUE),
    "k_calibration": ("K-calibration", ".1f"),
    "k_calibration_df": ("K df", "g"),
    "k_calibration_pvalue": ("K p", P_VALUE),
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
        self._panel, self.fits, self.reference = panel, fits, reference
        self.summaries = {
            name: summarise(
                inside(fits[name]).caption(model=False) if name in fits else Caption(name),
                panel.question,
                sets,
                grouping,
            )
            for name, sets in panel.sets.items()
        }

    def to_frame(self) -> pd.DataFrame:
        """Return one row of statistics for each model. The tests' df and p-values come last."""
        rows = [
            {"mean_risk": _mean_risk(summary)}
            | {name: float(getattr(summary, name)) for name in (*_ESTIMATES, *TESTS)}
            | {
                f"{n}_{part}": getattr(getattr(summary, n), part)
                for n in TESTS
                for part in ("df", "pvalue")
            }
            for summary in self.summaries.values()
        ]
        return pd.DataFrame(rows, pd.Index(list(self.summaries), name="model"))

    @cached_property
    def differences(self) -> pd.DataFrame:
        """Each model minus the reference in C, AUC and Brier score, with 95% limits."""
        rows = {}
        others = [name for name in self.summaries if name != self.reference]
        for statistic in _PAIRED:
            base = [_linearised(p.evaluation, statistic) for p in self._panel.sets[self.reference]]
            for name in others:
                pairs = []
                for part, (value, influence) in zip(self._panel.sets[name], base, strict=True):
                    own, own_influence = _linearised(part.evaluation, statistic)
                    se = part.evaluation.standard_error(statistic, own_influence - influence)
                    se *= 1 if statistic == "brier" else self._panel.widening(name, self.reference)
                    pairs.append((own - value, se))
                rows[statistic, name] = difference_row(pairs, len(self._panel.first[0].risks))
        index = pd.MultiIndex.from_tuples(list(rows), names=["statistic", "model"])
        return pd.DataFrame(list(rows.values()), index, DIFFERENCE_COLUMNS)

    def header_blocks(self) -> list[Block]:
        """Return the lines about the rows."""
        summary = self.summaries[self.reference]
        observed = f"Observed risk: {summary.observed_risk.estimate:.4f}"
        return ["\n".join([*self._panel.row_lines(), observed])]

    def table_blocks(self) -> list[Block]:
        """Return the statistics and their differences."""
        frame, bases = self.to_frame(), [summary.basis for summary in self.summaries.values()]
        first, second = (
            frame[list(table)].rename(columns={name: text for name, (text, _) in table.items()})
            for table in (_FIRST_TABLE, _SECOND_TABLE)
        )
        title, is_binary = f"Performance on {bases[0]}", self._panel.question.horizon is None
        first = first.drop(columns=["AUC"] if is_binary else [])  # it is C
        if len(set(bases)) > 1:
            title, first["rests on"] = "Performance", bases
        blocks: list[Block] = [
            Table(first, title, dict(_FIRST_TABLE.values())),
            Table(second, "Tests of calibration", dict(_SECOND_TABLE.values())),
        ]
        if len(self.summaries) > 1:
            gaps = self.differences.drop("auc", level=0) if is_binary else self.differences
            gaps = gaps.rename(index=lambda name: ESTIMATES[name].label, level=0)
            formats = dict.fromkeys(gaps.columns, ".5f") | {"pvalue": P_VALUE}
            blocks.append(
                Table(gaps, f"Differences from {self.reference}, with 95% intervals", formats)
            )
        return blocks

    def note_blocks(self) -> list[Block]:
        """Return the warnings."""
        return note_blocks(
            Caption(""), *(parts_of(own).findings for own in self.summaries.values())
        )

    def blocks(self) -> list[Block]:
        """Return the printed comparison."""
        return [
            Heading(f"Comparison of models: {self._panel.question.phrase}"),
            *self.header_blocks(),
            *self.table_blocks(),
            *self.note_blocks(),
        ]


def _mean_risk(summary: Summary) -> float:
    try:
        evaluations = [part.evaluation for part in parts_of(summary).findings.sets]
        return float(
            np.mean([(e.follow_up.weights * e.probabilities()).mean() for e in evaluations])
        )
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
) -> Any:
    """Judge fits and outside risk scores on the same rows, under one censoring model.

    Parameters
    ----------
    models : dict or list
        Each is a `Fit`, the name of a column of scores, or an array of them. For
        several targets, a score is a list of names or a table with a column for each. With
        landmarks, it can be indexed by subject and landmark, as the result of `Fit.predict` is.
    data : DataFrame or list of DataFrames, optional
        Test data. Without it, the fits are cross-validated on their shared training data.
    reference : str, optional
        The model that differences are from; the first by default.
    cuts, groups, df
        As in `Fit.summary`.
    **options
        `censoring`, `augment`, `weights` and `cluster`, in place of those of the fits. Under
        "auto", one censoring model covers all their predictors. If no model is a fit, also
        ``outcome="Surv(time, event)"``, `tau` and perhaps `cause`, `id` and `landmarks`.

    Returns
    -------
    Comparison
        With ``to_frame()``, `differences` and `summaries`. For several targets, `at`
        gives the comparison of one, and those tables are stacked.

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
    grouping = Grouping.checked(cuts, groups, df)
    fits = {name: model for name, model in models.items() if isinstance(model, Fit)}
    panel = predict_together(models, data, **options)
    return by_target(
        panel.question,
        [Comparison(one, _at(fits, one), grouping, reference) for one in panel.each()],
    )


def _at(fits: dict[str, Fit], panel: Panel) -> dict[str, Fit]:
    tau, cause = panel.question.tau, panel.question.cause
    return {
        n: fit.at(tau, cause=cause) if inside(fit).question.axes else fit for n, fit in fits.items()
    }
