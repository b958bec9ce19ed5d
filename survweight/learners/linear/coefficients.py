"""Named coefficients with their covariance, and the Wald inference that follows."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy

from survweight.base.tables import P_VALUE, Table
from survweight.base.terms import Term, column_labels
from survweight.errors import NotAvailableError
from survweight.learners.base import Model
from survweight.numerics.arrays import Flags, Floats
from survweight.numerics.linalg import wald_statistic

_BASIS_COLUMN = re.compile(r"(^|:)(bs|ns|rcs|lsp|poly?)\(")


@dataclass(frozen=True)
class Coefficients:
    """Log odds ratios or log hazard ratios, as `ratio` says. `terms` have a label for each.

    An aliased coefficient has a NaN `estimate`. One without a valid standard error, aliased or
    separated, has NaN in its row and column of `vcov`. `df` holds the degrees of freedom of
    pooled estimates, and is None where they are taken as normal. If they were `selected`, by a
    lasso, none has a standard error.
    """

    terms: tuple[Term, ...]
    estimate: Floats
    vcov: Floats
    df: Floats | None = None
    selected: bool = False
    ratio: Literal["odds", "hazard"] = "odds"

    @property
    def labels(self) -> list[str]:
        """The name of each coefficient."""
        return column_labels(self.terms)

    @property
    def is_ratio(self) -> Flags:
        """Mark the coefficients that compare two patients, and so have a ratio.

        The intercept does not. Nor does a piece of a spline or polynomial, alone or in an
        interaction, because no patient can change in one piece while the others stay.
        """
        numeric = [term for term in self.terms if term.kind == "numeric"]
        uses: Counter[tuple[str, ...]] = Counter(
            t.variables for t in numeric if len(t.variables) == 1
        )
        curved = {term.name for term in numeric if len(term.labels) > 1 or uses[term.variables] > 1}

        def compares(term: Term, label: str) -> bool:
            if term.kind == "interaction":
                inside = any(f":{name}:" in f":{term.name}:" for name in curved)
                return not (inside or _BASIS_COLUMN.search(label))
            return term.kind not in ("intercept", "smooth") and term.name not in curved

        return np.array([compares(t, label) for t in self.terms for label in t.labels], bool)

    @property
    def se(self) -> Floats:
        """The standard errors."""
        return np.sqrt(np.diag(self.vcov))

    @property
    def pvalue(self) -> Floats:
        """Two-sided Wald p-values."""
        df = np.inf if self.df is None else self.df
        return 2 * scipy.special.stdtr(df, -np.abs(self.estimate / self.se))

    def limits(self, level: float) -> tuple[Floats, Floats]:
        """Return the lower and upper Wald limits."""
        df = np.inf if self.df is None else self.df
        margin = scipy.special.stdtrit(df, (1 + level) / 2) * self.se
        return self.estimate - margin, self.estimate + margin

    def odds_ratios(self, level: float) -> dict[str, Floats]:
        """Return `ratios`, which must be of odds."""
        if self.ratio != "odds":
            raise NotAvailableError("A Cox model has no odds ratios. Use hazard_ratios().")
        return self.ratios(level)

    def hazard_ratios(self, level: float) -> dict[str, Floats]:
        """Return `ratios`, which must be of hazards."""
        if self.ratio != "hazard":
            raise NotAvailableError("Only a Cox model has hazard ratios. Use odds_ratios().")
        return self.ratios(level)

    def ratios(self, level: float) -> dict[str, Floats]:
        """Return the odds or hazard ratios and their limits, NaN where they have no meaning."""
        shown = (
            self.estimate if self.selected else np.where(np.isnan(self.se), np.nan, self.estimate)
        )
        with np.errstate(over="ignore"):
            ratios = np.where(self.is_ratio, np.exp([shown, *self.limits(level)]), np.nan)
        return dict(zip((f"{self.ratio}_ratio", "lower", "upper"), ratios, strict=True))

    def table(self) -> Table:
        """Return the coefficient table of a summary."""
        ratio, lower, upper = self.ratios(0.95).values()
        name = f"{self.ratio} ratio"
        if self.selected:
            kept = np.flatnonzero(self.estimate)
            labels = np.array(self.labels)[kept].tolist()
            return Table({"": labels, "coef": self.estimate[kept], name: ratio[kept]})
        columns = {"": self.labels, "coef": self.estimate, "se": self.se}
        columns |= {name: ratio, "lower 95%": lower, "upper 95%": upper}
        columns |= {"z" if self.df is None else "t": self.estimate / self.se, "p": self.pvalue}
        return Table(columns, formats={"z": ".2f", "t": ".2f", "p": P_VALUE})

    def term_test(self, term: Term) -> tuple[int, float]:
        """Return the degrees of freedom and Wald statistic for all of a term's coefficients."""
        positions = np.arange(len(self.estimate))[term.columns]
        positions = positions[~np.isnan(self.estimate[positions])]
        vcov = self.vcov[np.ix_(positions, positions)]
        return len(positions), wald_statistic(self.estimate[positions], vcov)

    def term_tests(self) -> Table:
        """Return a Wald test of each term, given all the others."""
        terms = [term for term in self.terms if term.kind != "intercept"]
        df, chisq = np.array([self.term_test(term) for term in terms]).reshape(-1, 2).T
        pvalue = scipy.special.chdtrc(df, chisq)
        names = [term.name for term in terms]
        return Table({"term": names, "df": df.astype(int), "chisq": chisq, "pvalue": pvalue})


class LinearModel(Model):
    """A model with coefficients, tests of its terms and intervals for its risks."""

    @property
    def coefficients(self) -> Coefficients:
        """The coefficients, with their covariance."""
        raise NotImplementedError

    def log_odds(self, X: Floats) -> tuple[Floats, Floats]:
        """Return the log odds of each row's risk, and its standard error."""
        raise NotImplementedError

    def term_tests(self) -> Table:
        """Return a test of each term, given all the others."""
        return self.coefficients.term_tests()
