"""A fitted regression, written so that a reader can compute a risk without this package."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.checks import check_flag
from survweight.base.tables import Block, Displayable, Heading, Verbatim, render
from survweight.errors import NotAvailableError, listing
from survweight.model.fitted import Fitted
from survweight.model.pooled import imputations
from survweight.model.queries.extremes import Extremes
from survweight.model.queries.steps import Index, Steps
from survweight.model.summaries.by_target import joined
from survweight.publishing.code import Program
from survweight.publishing.expressions import Symbol, compute, op
from survweight.publishing.printing import Lines, as_latex, as_text, term_name
from survweight.publishing.translation import total

_DIGITS = range(6, 18)
_DIGITS_WITHOUT_ROWS = 12
_ROUNDING = 1e-4  # of a linear predictor, that the printed digits may cause
_MOST_ROWS = 20_000
_LP, _BASELINE, _RISK = (Symbol(name, derived=True) for name in ("lp", "H0", "risk"))


class Equation(Displayable):
    """The formula for a patient's risk, with every knot and constant.

    It prints as text. `to_latex` is for a paper, and `to_python` and `to_r` give a standalone
    function ``risk`` whose results are those of ``predict``.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(2_000)
    >>> fit = sw.ipcw_glm("Surv(time, event) ~ rcs(age, 3) + sex", cohort, tau=5)
    >>> print(fit.equation().to_r())
    # Written by survweight...
    risk <- function(age, sex) {...
    """

    def __init__(self, fitted: Fitted, discreet: bool = False) -> None:
        """A `discreet` one, for a report, is text without the most extreme patients' values."""
        extremes = Extremes.of(fitted) if discreet else Extremes()
        steps, question, model = Steps(extremes.open_ends), fitted.question, fitted.risk_model
        self._question, self._imputations = question, len(imputations(model))
        self._title = f"{fitted.procedure.title}: {question.phrase}"
        self._holds_jumps = any(m.holds_patient_data for m in model.models)
        self._open, risks = list(extremes.open_ends), steps.risks(model)
        if names := dict.fromkeys(call.text for call in extremes.needed):
            raise NotAvailableError(
                f"The outer knots or constants of {listing(names)} "
                f"{'are' if fitted.has_own_rows else 'may be'} the values of the most extreme "
                "patients, and no risk can be computed without them. Refit with rcs(), or with "
                "round Boundary.knots or breaks. If those values may be shown, pass "
                "patient_data=True, or use fit.equation()."
            )
        self._indexes = [steps.index(model.at(j)) for j in range(len(risks))]
        self._program = Program(
            self._title,
            steps.inputs,
            steps.checks,
            {symbol: step for step, symbol in steps.symbols.items()},
            op("columns", *risks) if question.axes else risks[0],
            tuple(one.phrase for one in question.each()) if question.axes else (),
        )
        self._digits, self._gaps = _DIGITS_WITHOUT_ROWS, [np.nan] * len(risks)
        if fitted.has_own_rows if self._open else fitted.has_rows:  # others can lie beyond a knot
            frame = fitted.runs[0].sample.frame
            frame = frame.take(slice(None, None, -(-len(frame) // _MOST_ROWS)))
            self._measure(steps.values(frame), model.risks(frame, strict=False))

    @np.errstate(all="ignore")
    def _measure(self, values: dict[Symbol, Any], predicted: np.ndarray) -> None:
        """Check the program against the model, and find how many digits the text needs."""
        for symbol, step in self._program.steps.items():
            values[symbol] = compute(step, values)
        result = np.reshape(compute(self._program.result, values), (-1, predicted.shape[1]))
        if not (gap := np.abs(result - predicted).max()) < 1e-6:
            raise NotAvailableError(
                f"Written out, this model would give risks that differ by up to {gap:.2g} from "
                "those of predict(). Centre predictors that are far from 0, make the formula's "
                "expressions columns of the data, and fit again."
            )
        lps = [total(lp) for index in self._indexes for lp in (index.lp, *index.rivals.values())]
        exact = [compute(lp, values) for lp in lps]
        for self._digits in _DIGITS:
            pairs = zip(lps, exact, strict=True)
            if all(np.all(abs(compute(a, values, self._digits) - b) < _ROUNDING) for a, b in pairs):
                break
        for j, index in enumerate(self._indexes):
            if not index.rivals:
                risk = index.risk(total(index.lp), total(index.baseline or {}))
                self._gaps[j] = np.abs(compute(risk, values, self._digits) - predicted[:, j]).max()

    @property
    def columns(self) -> list[str]:
        """The columns that the exported ``risk`` takes, in the order of its arguments."""
        return list(self._program.inputs)

    def to_python(self, *, patient_data: bool = False) -> str:
        """Return a module that defines ``risk(age, sex, ...)``, and needs only NumPy.

        `patient_data` allows baseline hazards that give away patients' linear predictors.
        """
        return self._to_share(patient_data).to_python()

    def to_r(self, *, patient_data: bool = False) -> str:
        """Return the same as `to_python` as a script in R, which needs no package."""
        return self._to_share(patient_data).to_r()

    def _to_share(self, patient_data: bool) -> Program:
        check_flag("patient_data", patient_data)
        if self._holds_jumps and not patient_data:
            raise NotAvailableError(
                "With competing events, the code would list every jump of the baseline hazards, "
                "from which patients' linear predictors can be worked out. If it may, pass "
                "patient_data=True. Otherwise publish ipcw_glm with cause=."
            )
        return self._program

    def to_frame(self) -> pd.DataFrame:
        """Return the unrounded `coefficient` of each term of the linear predictor."""
        tables = [
            pd.DataFrame(
                {"coefficient": list(index.lp.values())},
                pd.Index([term_name(key, self._digits) for key in index.lp], name="term"),
            )
            for index in self._indexes
        ]
        return joined(self._question, tables)

    def blocks(self) -> list[Block]:
        """Return the equation of each target, and how to read it."""
        blocks: list[Block] = [Heading(self._title)]
        for caption, lines in self._parts:
            blocks += [*caption, Verbatim(as_text(lines, self._digits))]
        return [*blocks, self._notes()]

    def to_latex(self) -> str:
        """Return the equation for a paper. It needs the amsmath package."""
        parts = [render([Heading(self._title)], "latex")]
        for caption, lines in self._parts:
            parts += [render(caption, "latex"), as_latex(lines, self._digits)]
        return "\n\n".join(filter(None, [*parts, render([self._notes()], "latex")]))

    @cached_property
    def _parts(self) -> list[tuple[list[Block], Lines]]:
        pairs = zip(self._question.each(), self._indexes, strict=True)
        return [
            ([f"For the {one.phrase}:"] if self._question.axes else [], _lines(index))
            for one, index in pairs
        ]

    def _notes(self) -> str:
        first = self._indexes[0]
        notes = ["[...] is 1 if it is true, and otherwise 0."]
        if first.rivals:
            notes.append(
                "The hazard of the cause of interest is h0(t) exp(lp), and that of a competing "
                "cause k is its own baseline times exp(lp_k). The risk is the sum, over times up "
                "to tau, of the first hazard times the chance of no event before. That needs the "
                "table of baseline hazards, which is in the exported Python and R."
            )
            notes += [
                f"The log odds of that risk are then multiplied by {b:.6g}, and {a:.6g} is added."
                for a, b in first.lines
            ]
        elif first.baseline is not None:
            notes.append("H0 is the cumulative baseline hazard by tau.")
        if self._open:
            notes.append(
                "It holds within the range of the training data. Beyond that, predict() continues "
                f"{listing(self._open)} in a straight line, from outer knots that are not shown."
            )
        if self._imputations > 1:
            notes.append(
                f"The coefficients are the means over {self._imputations} imputations. predict() "
                "and the exported code average the imputations' risks instead."
            )
        if len(self._indexes) > 1 and first.baseline is None:
            notes.append(
                "Where these risks would fall with time or add up to over 1, predict() and the "
                "exported code take the nearest that do not."
            )
        if np.isfinite(gap := np.max(self._gaps)):
            notes.append(
                f"As printed, it is within {max(gap, 1e-6):.2g} of the risks that predict() gives "
                "the training rows."
            )
        return " ".join(notes)


def _lines(index: Index) -> Lines:
    """Return what is printed for one target, by the name on the left of each equals sign."""
    if index.rivals:
        return {_LP: index.lp, **{Symbol(f"lp_{k}", True): lp for k, lp in index.rivals.items()}}
    baseline = {} if index.baseline is None else {_BASELINE: index.baseline}
    return {_RISK: index.risk(_LP, _BASELINE), **baseline, _LP: index.lp}
