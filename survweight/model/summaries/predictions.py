"""Risks for the rows of a sample, with what they rest on and what to judge them by."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from survweight.base.tags import saved
from survweight.censoring.working import WorkingModels
from survweight.data.follow_up import Target
from survweight.data.sample import Sample
from survweight.metrics.evaluation import Evaluation
from survweight.numerics.arrays import Floats, Integers


@saved("basis")
@dataclass(frozen=True)
class Basis:
    """What predictions were made for, in words and in fact.

    `held_out` says that no prediction used its own row's outcome.
    """

    text: str
    rows: Literal["training", "new", "mixed"]
    held_out: bool = True


IN_SAMPLE = Basis("training data", "training", held_out=False)
NEW_DATA = Basis("new data", "new")


@dataclass(frozen=True, eq=False)
class Predictions:
    """A column of risks for each target. With `folds`, a different model predicted each."""

    risks: Floats
    targets: tuple[Target, ...]
    working: WorkingModels
    basis: Basis
    folds: Integers | None = None

    @property
    def sample(self) -> Sample:
        """The rows."""
        return self.working.sample

    def judged_alone(self) -> "Predictions":
        """Return them with working models that allow for these risks."""
        return replace(self, working=self.working.judging([self.risks]))

    @cached_property
    def each(self) -> "list[Predictions]":
        """Those of each target."""
        if len(self.targets) == 1:
            return [self]
        columns = zip(self.risks.T, self.targets, strict=True)
        return [replace(self, risks=r.copy()[:, None], targets=(t,)) for r, t in columns]

    @cached_property
    def evaluation(self) -> Evaluation:
        """The statistics of a single target."""
        (target,), follow_up = self.targets, self.sample.follow_up
        return Evaluation(self.risks[:, 0], follow_up, target, self.working.response, self.folds)
