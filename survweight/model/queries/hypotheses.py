"""Wald tests of a variable with all its interactions, and of non-linearity, as in `anova.rms`.

Each hypothesis says that C b = 0 for some rows C. A curve is straight when its coefficients give
no weight to what is left of its basis after a straight line is taken out. So the test is the same
for every basis of the same space. In an interaction, the curve must be straight at every level.
"""

import math
from functools import reduce

import numpy as np
import pandas as pd
import scipy

from survweight.errors import NotAvailableError
from survweight.formula.design import Design
from survweight.formula.layout import Piecewise, blank_value, crossings
from survweight.formula.syntax import Name, Node
from survweight.formula.values import Factor
from survweight.learners.linear.coefficients import Coefficients
from survweight.metrics.pooling import pooled_wald
from survweight.model.pooled import imputations
from survweight.model.recalibrated import Recalibrated
from survweight.model.risk_models import Learned, RiskModel
from survweight.numerics.arrays import Floats
from survweight.numerics.linalg import wald_statistic


def variable_tests(model: RiskModel) -> pd.DataFrame:
    """Return `df`, `chisq` and `pvalue` for each hypothesis about the model of one target."""
    if isinstance(model, Recalibrated):
        return variable_tests(model.original)
    members = imputations(model)
    first = members[0]
    if not isinstance(first, Learned):
        raise NotAvailableError("This fit has no tests of terms. Ask a fit that went into it.")
    if any(term.kind == "smooth" for term in first.design.terms):
        raise NotAvailableError(
            "A penalised curve has no exact test of non-linearity. Use ipcw_glm, with rcs() or "
            "ns() in place of s()."
        )
    parts = [member.coefficients() for member in members]
    hypotheses = _hypotheses(first.design, len(parts[0].estimate))
    rows = [_test(constraints, parts) for constraints in hypotheses.values()]
    return pd.DataFrame(rows, pd.Index(hypotheses, name="term"), ["df", "chisq", "pvalue"])


def _hypotheses(design: Design, size: int) -> dict[str, Floats]:
    """Return the rows C of each hypothesis, for the last `size` of the ordinary columns."""
    formula, layout = design.formula, crossings(design)
    width = layout[-1].columns.stop if layout else 0
    bends = [_bends(design, node) for node in formula.factors]
    found: dict[str, list[Floats]] = {
        f"{name}{part}": []
        for name in formula.predictors
        for part in ("", ": interactions", ": nonlinear")
    }
    totals: dict[str, list[Floats]] = {"All nonlinear": [], "All interactions": [], "All": []}
    for crossing in (crossing for crossing in layout if crossing.factors):
        whole = np.eye(math.prod(crossing.widths), width, crossing.columns.start)
        nodes = [formula.factors[j] for j in crossing.factors]
        variables = formula.columns_in(*nodes)
        totals["All"].append(whole)
        for name in variables:
            found[name].append(whole)
        if len(variables) > 1 and len(nodes) > 1:
            term = next(
                t for t in design.terms if t.start <= crossing.columns.start < t.columns.stop
            )
            for key in (*(f"{name}: interactions" for name in variables), term.name):
                found.setdefault(key, []).append(whole)
            totals["All interactions"].append(whole)
        for place, (j, node) in enumerate(zip(crossing.factors, nodes, strict=True)):
            if len(bends[j]):
                blocks = [
                    bends[j] if k == place else np.eye(w) for k, w in enumerate(crossing.widths)
                ]
                rows = reduce(np.kron, blocks[::-1]) @ whole
                found[f"{formula.columns_in(node)[0]}: nonlinear"].append(rows)
                totals["All nonlinear"].append(rows)
    totals = {f"({name})" if name in found else name: rows for name, rows in totals.items()}
    return {k: np.vstack(rows)[:, width - size :] for k, rows in (found | totals).items() if rows}


def _bends(design: Design, node: Node) -> Floats:
    """Return a row for each way in which a factor's columns can depart from a straight line."""
    formula, names = design.formula, design.formula.columns_in(node)
    if (curve := Piecewise.of(design, node)) is not None:
        x = curve.probes()
        basis, line = curve.basis(x), np.linalg.qr(np.vander(x - x.mean(), 2))[0]
        sizes = np.linalg.norm(basis, axis=0)
        curved = (basis - line @ (line.T @ basis)) / sizes
        _, singular, rows = np.linalg.svd(curved, full_matrices=False)
        return rows[singular > 1e-11] * sizes
    # In age + I(age^2), the second term is the bend.
    beside_plain = len(names) == 1 and Name(names[0], "") in set(formula.factors) - {node}
    if beside_plain and not isinstance(value := blank_value(design, node), Factor):
        return np.eye(np.size(value))
    return np.empty((0, 0))


def _test(constraints: Floats, parts: list[Coefficients]) -> tuple[int, float, float]:
    """Test C b = 0, among the coefficients that are not aliased."""
    used = constraints.any(axis=0) & ~np.isnan([part.estimate for part in parts]).all(axis=0)
    estimates = np.array([part.estimate[used] for part in parts])
    within = np.mean([part.vcov[np.ix_(used, used)] for part in parts], axis=0)
    if not used.any():
        return 0, np.nan, np.nan
    scale = np.nan_to_num(np.sqrt(within.diagonal()), nan=1.0)
    scaled = constraints[:, used] * scale
    lengths = np.linalg.norm(scaled, axis=1, keepdims=True)
    rows = scipy.linalg.orth((scaled / np.maximum(lengths, 1e-300)).T, 1e-9).T / scale
    estimates, within = estimates @ rows.T, rows @ within @ rows.T
    if len(parts) > 1:
        return len(rows), *pooled_wald(estimates, within)
    statistic = wald_statistic(estimates[0], within)
    return len(rows), statistic, float(scipy.special.chdtrc(len(rows), statistic))
