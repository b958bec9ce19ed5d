"""A result for each of several horizons and causes."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import pandas as pd

from survweight.base.tables import Block, Displayable
from survweight.data.question import Question
from survweight.metrics.records import CalibrationTest, Estimate
from survweight.metrics.threshold import Classification

Result = TypeVar("Result", bound=Displayable)


def joined(question: Question, values: Sequence[Any]) -> Any:
    """Return one value for each target as one thing, labelled by the question's axes.

    Series become the columns of a table, tables are stacked, and statistics become rows.
    """
    if not question.axes:
        return values[0]
    first, index = values[0], question.index
    if isinstance(first, pd.Series):
        return pd.concat(values, axis=1).set_axis(index, axis=1)
    if isinstance(first, pd.DataFrame):
        return pd.concat(values, keys=list(index), names=list(index.names))
    if isinstance(first, Estimate | CalibrationTest):
        return pd.DataFrame([value.numbers() for value in values], index)
    if isinstance(first, Classification):
        return ByTarget(question, values)
    return dict(zip(index, values, strict=True))


class ByTarget(Displayable, Generic[Result]):
    """Results by horizon and cause. `at` gives one; an attribute comes for all at once."""

    def __init__(self, question: Question, results: Sequence[Result]) -> None:
        self._question, self._results = question, list(results)

    def at(self, tau: Any = None, *, cause: Any = None) -> Any:
        """Return the result for one horizon, one cause, or one of each."""
        question, targets = self._question.select(tau, cause)
        results = [self._results[j] for j in targets]
        return self._part(question, results) if question.axes else results[0]

    def _part(self, question: Question, results: list[Result]) -> "ByTarget[Result]":
        return ByTarget(question, results)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        values = [getattr(result, name) for result in self._results]
        if callable(values[0]):
            return lambda *a, **k: joined(self._question, [value(*a, **k) for value in values])
        if all(isinstance(value, str | list | None) and value == values[0] for value in values):
            return values[0]
        return joined(self._question, values)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._results[0])})

    def blocks(self) -> list[Block]:
        """Return each result in turn."""
        return [block for result in self._results for block in result.blocks()]


def by_target(question: Question, results: Sequence[Result]) -> Any:
    """Return the only result if neither tau nor cause was a list, and otherwise them all."""
    return ByTarget(question, results) if question.axes else results[0]


def each_result(result: Any) -> list[Any]:
    """Return the results in a `ByTarget`, or a single one in a list."""
    return result._results if isinstance(result, ByTarget) else [result]


def question_of(result: Any) -> Question:
    """Return what a summary, a validation or a `ByTarget` is about."""
    return result._question
