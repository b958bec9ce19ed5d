"""What a model does for decisions: reclassification across strata, and net benefit."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_choice
from survweight.base.tables import Block, Displayable, Heading, Table
from survweight.errors import DataError
from survweight.metrics import calibration, reclassification
from survweight.metrics.evaluation import check_cuts
from survweight.metrics.group_risks import observed_alone
from survweight.metrics.pooling import DIFFERENCE_COLUMNS, combine, difference_row
from survweight.metrics.records import Estimate, Linearised, Unsupported, estimates_table
from survweight.metrics.threshold import net_benefit, net_benefits
from survweight.model.summaries.by_target import by_target
from survweight.model.summaries.predictions import Predictions
from survweight.numerics.arrays import Floats
from survweight.numerics.ranks import count_below
from survweight.workflow.together import Panel, named, predict_together

_NRI_LABELS = {
    "events": "Events",
    "non_events": "Non-events",
    "total": "Sum",
    "weighted": "Sum weighted by risk",
}
TREAT_ALL, TREAT_NONE = "treat all", "treat none"
_THRESHOLDS, _PRINTED_THRESHOLDS = 100, 10


def _probabilities(name: str, part: Predictions) -> Floats:
    try:
        return part.evaluation.probabilities()
    except Unsupported as reason:
        raise DataError(f"For {name}, {reason}. Give risks between 0 and 1.") from None


@dataclass(frozen=True, repr=False, eq=False)
class Reclassification(Displayable):
    """The censored net reclassification improvement of a new model over an old one.

    Attributes
    ----------
    events, non_events, total, weighted : Estimate
        For each kind of subject; their sum; and their sum weighted by how common each kind is.
    table : DataFrame
        Subjects by their stratum under the old model (rows) and the new (columns).
    observed : DataFrame
        The observed risk in each of those cells.
    """

    events: Estimate
    non_events: Estimate
    total: Estimate
    weighted: Estimate
    table: pd.DataFrame
    observed: pd.DataFrame
    panel: Panel

    def _estimates(self) -> Table:
        estimates = [getattr(self, name) for name in _NRI_LABELS]
        return estimates_table(estimates, f"Improvement on {self.panel.basis}, with 95% intervals")

    def to_frame(self) -> pd.DataFrame:
        """Return the four estimates."""
        return self._estimates().to_frame().set_axis(pd.Index(list(_NRI_LABELS), name="nri"))

    def blocks(self) -> list[Block]:
        """Return the printed result."""
        reason = self.total.reason
        return [
            Heading(f"Net reclassification: {self.panel.question.phrase}"),
            "\n".join(self.panel.row_lines()),
            f"Not available, because {reason}." if reason else self._estimates(),
            Table(self.table, "Subjects, by risk under the old model (rows) and the new"),
            Table(self.observed, "Their observed risk", dict.fromkeys(self.observed, ".3f")),
        ]


def nri(old: Any, new: Any, data: Any = None, *, cuts: Any = None, **options: Any) -> Any:
    """Measure how much better `new` sorts subjects into strata of risk than `old` does.

    Parameters
    ----------
    old, new : Fit, str or array
        Fits, or outside risks as a column's name or an array.
    data : DataFrame, optional
        Test data. Without it, the fits are cross-validated.
    cuts : sequence of float, optional
        Risks that bound the strata; 5, 10, 15 and 20% by default. Empty strata vanish.
    **options
        As in `compare`.

    Returns
    -------
    Reclassification

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(20_000)
    >>> old = sw.ipcw_glm("Surv(time, event) ~ sbp", cohort[:10_000], tau=5)
    >>> sw.nri(old, old.update(". ~ . + age"), cohort[10_000:]).total.lower > 0
    True
    """
    edges = np.array(calibration.DEFAULT_CUTS if cuts is None else check_cuts(cuts))
    panel = predict_together({"old": old, "new": new}, data, **options)
    return by_target(panel.question, [_reclassify(one, edges) for one in panel.each()])


def _reclassify(panel: Panel, edges: Floats) -> Reclassification:
    pooled = np.concatenate([_probabilities(n, p) for n, sets in panel.sets.items() for p in sets])
    edges = calibration.occupied(calibration.without_rounding(pooled, edges), edges)[1]
    parts: dict[str, list[tuple[float, float]]] = {name: [] for name in _NRI_LABELS}
    strata, reason = [], ""
    for before, after in zip(panel.sets["old"], panel.sets["new"], strict=True):
        risks = (_probabilities("old", before), _probabilities("new", after))
        strata.append(
            [count_below(edges, calibration.without_rounding(risk, edges)) for risk in risks]
        )
        evaluation = before.evaluation
        try:
            evaluation.need_both_outcomes()
            overall = evaluation.linearised("observed_risk")
            forms = reclassification.net_reclassification(
                strata[-1][0], strata[-1][1], evaluation.response, overall
            )
        except Unsupported as error:
            reason = str(error)
            continue
        for name, form in forms.items():
            se = evaluation.standard_error(name, form.influence) * panel.widening("old", "new")
            parts[name].append((form.value, se))
    rows = len(panel.first[0].risks)
    events, non_events, total, weighted = (
        Estimate(label, reason=reason) if reason else combine(label, parts[name], rows)
        for name, label in _NRI_LABELS.items()
    )

    labels = pd.Index(calibration.interval_labels(edges), name="old")
    size = len(labels)
    cells, codes = np.unique(strata[0][0] * size + strata[0][1], return_inverse=True)
    counts, observed = np.zeros(size**2, int), np.full(size**2, np.nan)
    counts[cells] = np.bincount(codes)
    observed[cells] = observed_alone(codes, panel.first[0].evaluation.response).clip(0, 1)
    table, risk = (
        pd.DataFrame(v.reshape(size, size), labels, labels.rename("new"))
        for v in (counts, observed)
    )
    return Reclassification(events, non_events, total, weighted, table, risk, panel)


@dataclass(frozen=True, repr=False, eq=False)
class DecisionCurve(Displayable):
    """Net benefit by threshold of risk.

    Attributes
    ----------
    table : DataFrame
        A column for each model, then "treat all" and "treat none".
    intervals : DataFrame
        By threshold and model: `estimate`, `se`, and pointwise 95% limits.
    differences : DataFrame
        By threshold, each model minus "treat all" and minus the `reference` model, with 95% limits
        and p-values. The difference from "treat none" is the net benefit itself.
    """

    table: pd.DataFrame
    panel: Panel
    reference: str

    @classmethod
    def of(
        cls, panel: Panel, thresholds: Any = None, reference: str | None = None
    ) -> "DecisionCurve":
        """Compute it from predictions."""
        if taken := {TREAT_ALL, TREAT_NONE, "threshold"} & set(panel.sets):
            raise DataError(f"{taken.pop()!r} is the name of another column. Rename that model.")
        reference = next(iter(panel.sets)) if reference is None else reference
        check_choice("reference", reference, panel.sets)
        if thresholds is None:
            risk = panel.first[0].evaluation.value("observed_risk")
            top = next((t for t in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5) if t >= 4 * risk), 0.8)
            thresholds = np.round(top * np.arange(1, _THRESHOLDS + 1) / _THRESHOLDS, 10)
        points = np.array(check_cuts(thresholds, "thresholds"))

        def benefit(name: str, parts: list[Predictions], of_all: bool = False) -> Floats:
            risks = (np.ones(len(p.risks)) if of_all else _probabilities(name, p) for p in parts)
            pairs = zip(risks, (part.evaluation.response for part in parts), strict=True)
            return np.mean([net_benefits(r, w, points) for r, w in pairs], axis=0)

        columns = {name: benefit(name, parts) for name, parts in panel.sets.items()}
        columns[TREAT_ALL] = benefit(TREAT_ALL, panel.first, of_all=True)
        columns[TREAT_NONE] = np.zeros(len(points))
        return cls(pd.DataFrame(columns, pd.Index(points, name="threshold")), panel, reference)

    def _linearised(self, name: str, threshold: float) -> list[Linearised]:
        pairs: list[tuple[Floats, Predictions]]
        if name == TREAT_ALL:
            pairs = [(np.ones(len(part.risks)), part) for part in self.panel.first]
        else:
            pairs = [(_probabilities(name, part), part) for part in self.panel.sets[name]]
        return [net_benefit(risk, part.evaluation.response, threshold) for risk, part in pairs]

    def _pooled(self, name: str, results: list[Linearised]) -> tuple[float, ...]:
        sets = self.panel.sets.get(name, self.panel.first)
        pairs = [
            (result.value, part.evaluation.standard_error("net_benefit", result.influence))
            for part, result in zip(sets, results, strict=True)
        ]
        return difference_row(pairs, len(sets[0].risks), self.panel.imputed)

    def _intervals(self, thresholds: pd.Index, names: list[str]) -> pd.DataFrame:
        index = pd.MultiIndex.from_product([thresholds, names], names=["threshold", "model"])
        rows = [self._pooled(name, self._linearised(name, t))[:4] for t, name in index]
        return pd.DataFrame(rows, index, ["estimate", "se", "lower", "upper"])

    def _differences(self, thresholds: pd.Index) -> pd.DataFrame:
        rows, names = {}, list(self.panel.sets)
        for t in thresholds:
            found = {name: self._linearised(name, t) for name in (*names, TREAT_ALL)}
            for name, other in product(names, (TREAT_ALL, self.reference)):
                if name != other:
                    pairs = zip(found[name], found[other], strict=True)
                    gaps = [
                        Linearised(a.value - b.value, a.influence - b.influence) for a, b in pairs
                    ]
                    rows[t, name, other] = self._pooled(name, gaps)
        index = pd.MultiIndex.from_tuples(list(rows), names=["threshold", "model", "against"])
        return pd.DataFrame(list(rows.values()), index, DIFFERENCE_COLUMNS)

    @cached_property
    def intervals(self) -> pd.DataFrame:
        """The net benefit of each model, and of treating all, with its error and limits."""
        return self._intervals(self.table.index, [*self.panel.sets, TREAT_ALL])

    @cached_property
    def differences(self) -> pd.DataFrame:
        """Paired differences in net benefit."""
        return self._differences(self.table.index)

    def to_frame(self) -> pd.DataFrame:
        """Return `table`."""
        return self.table.copy()

    @property
    def _printed(self) -> pd.Index:
        step = max(len(self.table) // _PRINTED_THRESHOLDS, 1)
        return self.table.index[step - 1 :: step]

    def _wide(self, long: pd.DataFrame, title: str, heading: str) -> Table:
        """Lay out values with their limits: a row for each threshold, a column for the rest."""
        columns: dict[str, list[Any]] = {"threshold": list(self._printed)}
        for (_, *names), (value, _, lower, upper, *_) in zip(
            long.index, long.to_numpy(), strict=True
        ):
            cell = f"{value:.4f} ({lower:.4f}, {upper:.4f})"
            columns.setdefault(heading.format(*names), []).append(cell)
        return Table(columns, title, {"threshold": ".3g"})

    def short_table(self) -> Table:
        """Return the net benefit at about ten of the thresholds."""
        found = self._intervals(self._printed, [*self.panel.sets, TREAT_ALL])
        return self._wide(found, f"Net benefit on {self.panel.basis}, with 95% intervals", "{}")

    def blocks(self) -> list[Block]:
        """Return the printed result."""
        return [
            Heading(f"Decision curve: {self.panel.question.phrase}"),
            "\n".join(self.panel.row_lines()),
            self.short_table(),
            self._wide(self._differences(self._printed), "Differences", "{} - {}"),
        ]


def decision_curve(
    models: Any,
    data: Any = None,
    *,
    thresholds: Any = None,
    reference: str | None = None,
    **options: Any,
) -> Any:
    """Compute the net benefit of treating by predicted risk, against treating all and none.

    Parameters
    ----------
    models : Fit, dict or list
        As in `compare`.
    data : DataFrame, optional
        Test data. Without it, the fits are cross-validated.
    thresholds : sequence of float, optional
        Rising risks at which one would treat. By default 100, up to a few times the mean risk.
    reference : str, optional
        The model that differences are from; the first by default.
    **options
        As in `compare`.

    Returns
    -------
    DecisionCurve
        With `table`, `intervals` and `differences`.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(10_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ age + sbp", cohort[:5_000], tau=5)
    >>> curve = sw.decision_curve({"glm": fit}, cohort[5_000:], thresholds=[0.05, 0.1])
    >>> curve.to_frame().idxmax(axis=1).tolist()
    ['glm', 'glm']
    """
    panel = predict_together(named(models), data, **options)
    return by_target(
        panel.question, [DecisionCurve.of(one, thresholds, reference) for one in panel.each()]
    )
