"""The record of a search over settings, and the rule that chooses among them.

The one-standard-error rule (Breiman, Friedman, Olshen and Stone 1984, section 3.4.3) takes the
most cautious candidate whose loss is within one standard error of the least.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from survweight.base.tags import saved
from survweight.numerics.arrays import Floats


@saved("tuning-path")
@dataclass(frozen=True, eq=False)
class TuningPath(Mapping[str, Any]):
    """The candidates that were tried. As a mapping, it holds the settings, "score" and "se".

    Attributes
    ----------
    settings
        For each setting, its value in every candidate.
    score, se
        Each candidate's held-out score, and perhaps its standard error.
    chosen
        The position of the candidate that was used.
    score_name
        Such as "Brier score".
    """

    settings: dict[str, Any]
    score: Floats
    chosen: int
    score_name: str
    se: Floats | None = None

    def _columns(self) -> dict[str, Any]:
        return self.settings | {"score": self.score} | ({} if self.se is None else {"se": self.se})

    def __getitem__(self, name: str) -> Any:
        return self._columns()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns())

    def __len__(self) -> int:
        return len(self._columns())

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each candidate."""
        path = pd.DataFrame(self._columns())
        path["chosen"] = path.index == self.chosen
        path.attrs["score"] = self.score_name
        return path


def cautious_choice(loss: Floats, margin: Floats | float, boldness: Floats | None = None) -> int:
    """Return the least bold candidate whose loss is within `margin` of the least.

    Without `boldness`, earlier candidates are the more cautious. A loss of NaN never wins.
    """
    close = np.flatnonzero(loss <= np.nanmin(loss) + margin)
    return int(close[0 if boldness is None else np.argmin(boldness[close])])
