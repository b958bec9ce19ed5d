"""Which horizons and causes a report treats one by one."""

from collections.abc import Iterator
from typing import Any

from survweight.base.tables import Heading
from survweight.data.question import Question
from survweight.plots.style import sentence

MOST_TARGETS = 4
"""With more, only each cause's last horizon gets figures and tables of its own."""


def each_target(
    result: Any, question: Question, last_only: bool = False
) -> Iterator[tuple[list[Heading], Any]]:
    """Yield a heading, if there are several targets, and that target's part of any result."""
    if not question.axes:
        yield [], result
        return
    for one in question.each():
        if one.horizon == question.horizon or not (
            last_only or len(question.targets) > MOST_TARGETS
        ):
            yield [Heading(sentence(one.phrase))], result.at(one.tau, cause=one.cause)
