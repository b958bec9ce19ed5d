"""A regression's risk model as steps of arithmetic."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from survweight.errors import NotAvailableError
from survweight.formula.design import Design, special_kind
from survweight.formula.frame import Frame
from survweight.formula.values import as_factor, as_numbers, label
from survweight.learners.base import Model
from survweight.learners.cox import CoxModel
from survweight.learners.gam.model import GAMModel
from survweight.learners.linear.glm import GLMModel
from survweight.model.pooled import Pooled
from survweight.model.recalibrated import LEAST_RISK, Recalibrated
from survweight.model.risk_models import Learned, RiskModel, Selected
from survweight.numerics.arrays import Floats
from survweight.publishing.expressions import Expression, Symbol, op
from survweight.publishing.translation import LinearForm, Translator, product, total, weighted_sum


@dataclass(frozen=True)
class Index:
    """What turns a patient into one target's risk, as a paper would give it.

    Attributes
    ----------
    lp
        The linear predictor. Alone, it is the log odds.
    baseline
        A Cox model's cumulative baseline hazard.
    rivals
        With competing events, the `lp` of each other cause's hazard.
    lines
        The intercept and slope of each recalibration that could not be folded into `lp`.
    """

    lp: LinearForm
    baseline: LinearForm | None = None
    rivals: dict[str, LinearForm] = field(default_factory=dict)
    lines: tuple[tuple[float, float], ...] = ()

    def risk(self, lp: Expression, baseline: Expression = 0.0) -> Expression:
        """Return the risk, if there are no `rivals`, given the values of the two forms."""
        risk: Expression = op("expit", lp) if self.baseline is None else op("hazard", baseline, lp)
        for intercept, slope in self.lines:
            risk = _moved(risk, intercept, slope)
        return risk


@dataclass
class Steps:
    """Gathers the named steps of a calculation, each of them once. See `Translator`."""

    open_ends: dict[str, tuple[bool, bool]] = field(default_factory=dict)
    symbols: dict[Expression, Symbol] = field(default_factory=dict)
    _translators: dict[int, Translator] = field(default_factory=dict)
    _counts: dict[str, int] = field(default_factory=dict)

    @property
    def checks(self) -> dict[Expression, str]:
        """What a patient's values must satisfy."""
        return {k: v for one in self._translators.values() for k, v in one.checks.items()}

    @property
    def inputs(self) -> dict[str, str]:
        """For each column, "text" or "numbers"."""
        designs = (one.design for one in self._translators.values())
        types = {name: d.column_types.get(name) for d in designs for name in d.formula.predictors}
        return {name: "text" if t and t.kind == "text" else "numbers" for name, t in types.items()}

    def shown(self, name: str, value: object) -> str:
        """Return one of a column's `values` as the user knows it."""
        types = (one.design.column_types.get(name) for one in self._translators.values())
        is_flag = any(column is not None and column.kind == "logical" for column in types)
        return label(bool(value) if is_flag else value)

    def values(self, frame: Frame) -> dict[Symbol, np.ndarray]:
        """Return the `inputs` of some rows, ready for `compute`."""
        values = {}
        for translator in self._translators.values():
            frame = translator.design.as_in_training(frame)
        for name, kind in self.inputs.items():
            if kind == "text":
                text = as_factor(frame.columns[name])
                values[Symbol(name)] = np.array([*text.levels, ""], object)[text.codes]
            else:
                values[Symbol(name)] = as_numbers(frame.columns[name], name)
        return values

    def risks(self, model: RiskModel) -> list[Expression]:
        """Return each target's risk, exactly as the model predicts it."""
        if isinstance(model, Selected):
            whole = self.risks(model.whole)
            return [whole[j] for j in model.targets]
        if isinstance(model, Pooled):
            by_target = zip(*map(self.risks, model.members), strict=True)
            return [op("/", op("total", *risks), float(len(risks))) for risks in by_target]
        if isinstance(model, Recalibrated):
            kept = (
                op("minimum", op("maximum", risk, LEAST_RISK), 1 - LEAST_RISK)
                for risk in self.risks(model.original)
            )
            risks = list(map(_moved, kept, map(float, model.intercepts), map(float, model.slopes)))
            return self._coherent(risks, model.causes)
        if not isinstance(model, Learned):
            raise _no_equation()
        return self._coherent([self._risk(model.design, m) for m in model.by_target], model.causes)

    def index(self, model: RiskModel) -> Index:
        """Describe the model of one target. Imputations are pooled on the scale of `lp`."""
        if isinstance(model, Pooled):
            return _pooled([self.index(member) for member in model.members])
        if isinstance(model, Recalibrated):
            inner, (a, b) = self.index(model.original), (float(model.intercept), float(model.slope))
            if inner.baseline is None:
                return Index(weighted_sum([{(): 1.0}, inner.lp], [a, b]))
            return Index(inner.lp, inner.baseline, inner.rivals, (*inner.lines, (a, b)))
        if not isinstance(model, Learned):
            raise _no_equation()
        return self._index(model.design, model.model)

    def _index(self, design: Design, model: Model) -> Index:
        if not isinstance(model, GLMModel | GAMModel | CoxModel):
            raise _no_equation()
        translator = self._translator(design)
        if not isinstance(model, CoxModel):
            additive = model.design if isinstance(model, GAMModel) else None
            return Index(translator.linear_form(model.predictor.estimate, additive))
        lps, intercepts = {}, [0.0] * (design.terms[0].kind == "intercept")
        for hazard in model.hazards:
            lps[hazard.cause] = translator.linear_form(np.r_[intercepts, hazard.estimate])
            lps[hazard.cause][()] -= hazard.level
        lp = lps.pop(model.hazard.cause)
        return Index(lp, self._by_stratum(design, model, model.baseline), lps)

    def _translator(self, design: Design) -> Translator:
        if id(design) not in self._translators:
            self._translators[id(design)] = Translator(design, self.open_ends)
        return self._translators[id(design)]

    def _by_stratum(self, design: Design, model: CoxModel, values: Floats) -> LinearForm:
        translator, terms = self._translator(design), model.columns.strata_terms
        nodes = [node for node in design.formula.factors if special_kind(node) == "strata"]
        tests = [translator.indicators(n, t.levels) for n, t in zip(nodes, terms, strict=True)]
        keys = [
            tuple(t[k] for t, k in zip(tests, row, strict=True)) for row in model.columns.strata
        ]
        if len(terms) > 1:
            names = " and ".join(term.name for term in terms)
            seen = op("total", *map(product, keys))
            translator.checks[seen] = f"No training row had this combination of {names}."
        return dict(zip(keys, values.tolist(), strict=True))

    def _risk(self, design: Design, model: Model) -> Expression:
        index = self._index(design, model)
        lp = self._named("lp", total(index.lp))
        if index.baseline is None:
            return index.risk(lp)
        assert isinstance(model, CoxModel)
        if model.joint is None:
            return index.risk(lp, self._named("H0", total(index.baseline)))
        joint, horizons = model.joint, len(model.taus)
        periods = [
            op("row", s + 1.0, h + 1.0, *np.r_[joint.jumps[p], joint.lags[p].ravel()].tolist())
            for s, edges in enumerate(joint.edges)
            for h, ends in enumerate(pairwise(edges))
            for p in range(*ends)
        ]
        numbers = self._by_stratum(design, model, np.arange(1.0, len(joint.edges) + 1))
        lps = [self._named("lp", total(index.rivals.get(h.cause, index.lp))) for h in model.hazards]
        table, stratum = self._named("periods", op("table", *periods)), total(numbers)
        risks = self._named("risks", op("incidence", table, float(horizons), stratum, *lps))
        own = [op("column", risks, k * horizons + model.horizon + 1.0) for k in range(len(lps))]
        if model.borrowed is None:
            return own[model.cause]
        hazards = [
            op("*", self._named("H0", total(self._by_stratum(design, model, h))), op("exp", lp))
            for h, lp in zip(model.borrowed.T, lps, strict=True)
        ]
        rest = self._named("borrowed", op("maximum", op("total", *hazards), 1e-300))
        free, share = op("-", 1.0, op("total", *own)), op("/", hazards[model.cause], rest)
        return op("+", own[model.cause], product([free, op("hazard", rest, 0.0), share]))

    def _coherent(self, risks: list[Expression], causes: int) -> list[Expression]:
        if len(risks) == 1:
            return risks
        table = self._named("risks", op("coherent", op("columns", *risks), float(causes)))
        return [op("column", table, j + 1.0) for j in range(len(risks))]

    def _named(self, name: str, expression: Expression) -> Symbol:
        if expression not in self.symbols:
            count = self._counts[name] = self._counts.get(name, 0) + 1
            self.symbols[expression] = Symbol(name if count == 1 else f"{name}_{count}", True)
        return self.symbols[expression]


def _moved(risk: Expression, intercept: float, slope: float) -> Expression:
    return op("expit", op("+", intercept, op("*", slope, op("logit", risk))))


def _pooled(parts: list[Index]) -> Index:
    """Average the linear predictors, and the logs of the baseline hazards."""
    shares, first = [1 / len(parts)] * len(parts), parts[0]
    baselines: dict[tuple[Expression, ...], list[float]] = {}
    for key, value in (item for part in parts for item in (part.baseline or {}).items()):
        baselines.setdefault(key, []).append(value)
    means = {key: float(np.prod(np.power(v, 1 / len(v)))) for key, v in baselines.items()}
    return Index(
        weighted_sum([part.lp for part in parts], shares),
        None if first.baseline is None else means,
        {cause: weighted_sum([p.rivals[cause] for p in parts], shares) for cause in first.rivals},
    )


def _no_equation() -> NotAvailableError:
    return NotAvailableError(
        "Only a GLM, a GAM or a Cox model can be written as an equation or as points. Share "
        "this model as a file, with save()."
    )
