"""The procedure behind ``fit.at()``."""

from dataclasses import dataclass, replace
from typing import Self

from survweight.base.tags import saved
from survweight.censoring.plan import CensoringPlan
from survweight.data.question import Question
from survweight.data.sample import Sample
from survweight.learners.tuning import TuningPath
from survweight.model.recipe import Procedure, Recipe, Run


@saved("selecting")
@dataclass(frozen=True)
class Selecting(Procedure):
    """The `Procedure` that fits every target of `whole`, and keeps the `targets` of `question`."""

    whole: Procedure
    question: Question
    targets: tuple[int, ...]

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        """Those of the whole."""
        return self.whole.recipes

    @property
    def asked(self) -> Question:
        """What is kept."""
        return self.question

    @property
    def title(self) -> str:
        """That of the whole."""
        return self.whole.title

    @property
    def tuning(self) -> TuningPath | None:  # type: ignore[override]
        """That of the whole."""
        return self.whole.tuning

    @property
    def memorises(self) -> bool:
        """Whether the whole can reproduce its training outcomes."""
        return self.whole.memorises

    @property
    def is_adjusted(self) -> bool:
        """Whether the whole is."""
        return self.whole.is_adjusted

    @property
    def is_borrowed(self) -> bool:
        """Whether the whole is."""
        return self.whole.is_borrowed

    def built_on(self, sample: Sample) -> bool:
        """Whether the whole is."""
        return self.whole.built_on(sample)

    def method(self) -> str:
        """That of the whole."""
        return self.whole.method()

    def with_plan(self, plan: CensoringPlan) -> Self:
        """Return it with another censoring model."""
        return replace(self, whole=self.whole.with_plan(plan))

    def run(self, sample: Sample, inference: bool = True) -> Run:
        """Fit the whole, and select."""
        return self.whole.run(sample, inference).select(self.targets)
