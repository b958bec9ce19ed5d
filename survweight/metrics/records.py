"""What a statistic returns: an estimate with an interval, or a test with its table."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import scipy

from survweight.base.tables import Block, Displayable, Table, format_value, p_phrase
from survweight.base.tags import saved
from survweight.numerics.arrays import Floats

GROUP_FORMATS = dict.fromkeys(("predicted", "observed", "se"), ".4f")

Z_95 = 1.959963984540054

ROUNDING = 1e-13
"""Risks that differ by this share are equal: BLAS can round a row differently by its position."""


class Unsupported(Exception):
    """The data cannot support a statistic. The message is the reason that the user sees."""


@dataclass(frozen=True)
class Linearised:
    """A value, and each subject's influence on it."""

    value: float
    influence: Floats


@saved("estimate")
@dataclass(frozen=True, repr=False)
class Estimate(Displayable):
    """A statistic with its standard error and 95% interval.

    Attributes
    ----------
    estimate, se, lower, upper : float
        NaN where the data cannot support them.
    reason : str
        Why, in that case; otherwise empty.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> c = sw.assess("Surv(time, event) ~ true_risk", cohort, tau=5).harrell_c
    >>> c.lower < c.estimate < c.upper
    True
    """

    name: str
    estimate: float = np.nan
    se: float = np.nan
    lower: float = np.nan
    upper: float = np.nan
    reason: str = ""

    @classmethod
    def wald(
        cls,
        name: str,
        estimate: float,
        se: float,
        bounds: tuple[float, float] = (-np.inf, np.inf),
        log_scale: bool = False,
        df: float = np.inf,
    ) -> "Estimate":
        """Return an estimate with a Wald interval, kept within `bounds`."""
        margin = np.array([-se, se]) * (Z_95 if df == np.inf else scipy.special.stdtrit(df, 0.975))
        limits = estimate * np.exp(margin / estimate) if log_scale else estimate + margin
        return cls(name, float(estimate), float(se), *limits.clip(*bounds).tolist())

    def __float__(self) -> float:
        return self.estimate

    def numbers(self) -> dict[str, float]:
        """Return the estimate, its error and its limits by name."""
        return {name: getattr(self, name) for name in ("estimate", "se", "lower", "upper")}

    def to_frame(self) -> pd.DataFrame:
        """Return it as a table of one row."""
        return estimates_table([self]).to_frame()

    def blocks(self) -> list[Block]:
        """Return one line."""
        if self.reason:
            return [f"{self.name}: not available, because {self.reason}."]
        value, se, lower, upper = map(
            format_value, (self.estimate, self.se, self.lower, self.upper)
        )
        return [f"{self.name} = {value} (se {se}; 95% interval {lower} to {upper})"]


@saved("calibration-test")
@dataclass(frozen=True, repr=False, eq=False)
class CalibrationTest(Displayable):
    """A chi-squared comparison of predicted with observed risk, in groups.

    Attributes
    ----------
    statistic, df, pvalue : float
        NaN where the data cannot support them.
    reason : str
        Why, in that case; otherwise empty.
    cuts : tuple of float
        The risks at which the groups were cut.
    pooled_over : int
        The number of imputations that the test combines.

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(5_000)
    >>> test = sw.assess("Surv(time, event) ~ true_risk", cohort, tau=5).hosmer_lemeshow
    >>> test.df, list(test.table.columns)
    (10, ['n', 'events', 'predicted', 'observed', 'se'])
    """

    name: str
    statistic: float = np.nan
    df: float = np.nan
    pvalue: float = np.nan
    reason: str = ""
    cuts: tuple[float, ...] = ()
    groups: dict[str, Any] = field(default_factory=dict)
    pooled_over: int = 1

    @property
    def table(self) -> pd.DataFrame:
        """Subjects, events, mean predicted risk, observed risk and its error, by group."""
        return self.group_table().to_frame() if self.groups else pd.DataFrame()

    def to_frame(self) -> pd.DataFrame:
        """Return `table`."""
        return self.table

    def group_table(self, title: str = "") -> Table:
        """Return the groups, ready to print."""
        return Table(self.groups, title, GROUP_FORMATS)

    def __float__(self) -> float:
        return self.statistic

    def numbers(self) -> dict[str, float]:
        """Return the statistic, its degrees of freedom and its p-value by name."""
        return {name: getattr(self, name) for name in ("statistic", "df", "pvalue")}

    def blocks(self) -> list[Block]:
        """Return the test and its groups."""
        line = f"{self.name} = {self.statistic:.2f} on {self.df:g} df, {p_phrase(self.pvalue)}"
        line += f", pooled over {self.pooled_over} imputations" if self.pooled_over > 1 else ""
        if self.reason:
            line = f"{self.name}: not available, because {self.reason}."
        return [line, self.group_table()] if self.groups else [line]


def estimates_table(estimates: list[Estimate], title: str = "") -> Table:
    """Lay out estimates, one to a row."""
    numbers = ("estimate", "se", "lower", "upper")
    columns = {"": [estimate.name for estimate in estimates]}
    columns |= {name: [getattr(estimate, name) for estimate in estimates] for name in numbers}
    return Table(columns, title, dict.fromkeys(numbers, ".4f"))


def with_limits(value: float, lower: float, upper: float) -> str:
    """Return "0.712 (0.690, 0.734)", or nothing for NaN."""
    return "" if np.isnan(value) else f"{value:.3f} ({lower:.3f}, {upper:.3f})"
