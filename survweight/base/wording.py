"""The user's own words for columns, units and events, read from ``DataFrame.attrs``.

    data.attrs["labels"] = {"age": "Age at surgery"}
    data.attrs["units"] = {"age": "years", "time": "days"}
    data.attrs["events"] = {"status": "death"}      # or {"status": {1: "relapse", 2: "death"}}

A fit reads them once and keeps them, so that its plots, tables and report all agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from survweight.base.tags import saved

_IN_A_YEAR = {"hour": 8766.0, "day": 365.25, "week": 365.25 / 7, "month": 12.0, "year": 1.0}
_ROUND_YEARS = 1e-3  # so that both 1825 and 1827 days are 5 years


@saved("wording")
@dataclass(frozen=True)
class Wording:
    """Labels and units by column, the unit of follow-up, and the name of each cause.

    In `events`, the key "" names the event of an outcome that has only one.
    """

    labels: dict[str, str] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    events: dict[str, str] = field(default_factory=dict)
    time: str = ""

    @classmethod
    def read(cls, attrs: Mapping[Any, Any], time: str = "", event: str = "") -> "Wording":
        """Read a table's `attrs`, given the outcome's time and status as the user wrote them."""
        labels, units, events = (_by_text(attrs.get(key)) for key in ("labels", "units", "events"))
        names = events.get(event)
        by_cause = {"": names} if isinstance(names, str) else _by_text(names)
        return cls(_texts(labels), _texts(units), _texts(by_cause), time)

    def label(self, column: str) -> str:
        """Return "Age at surgery", or the column's own name."""
        return self.labels.get(column, column)

    def with_unit(self, column: str, per: bool = False) -> str:
        """Return "Age at surgery (years)" or, for a ratio, "Age at surgery (per year)"."""
        unit = self.units.get(column)
        if unit and per:
            unit = f"per {unit[:-1] if unit[:-1] in _IN_A_YEAR else unit}"
        return self.label(column) + (f" ({unit})" if unit else "")

    def event(self, cause: str | None) -> str:
        """Return the name of a cause, or of the only event; empty if there is none."""
        if cause is None:
            return next((self.events[key] for key in ("", "1", "True") if key in self.events), "")
        return self.events.get(cause, f"cause {cause}" if cause.isdecimal() else cause)

    def clock(self, taus: Sequence[float], in_days: bool = False) -> tuple[list[float], str]:
        """Return horizons in the unit that reads best, and that unit in the singular, if known.

        Days, weeks and months become years when every horizon is a whole number of those.
        """
        unit = "day" if in_days else self.units.get(self.time, "").strip()
        if unit.lower().removesuffix("s") not in _IN_A_YEAR:
            return list(taus), unit
        unit = unit.lower().removesuffix("s")
        years = [tau / _IN_A_YEAR[unit] for tau in taus]
        if all(abs(y - round(y)) <= _ROUND_YEARS * y for y in years):
            return [float(round(y)) for y in years], "year"
        return list(taus), unit

    def risk(self, taus: Sequence[float], causes: Sequence[str | None], in_days: bool) -> str:
        """Return "5-year risk of death"; empty if follow-up has no known unit."""
        times, unit = self.clock(taus, in_days)
        if not unit:
            return ""
        what = " and of ".join(filter(None, map(self.event, causes)))
        of, shown = what and f" of {what}", [f"{time:g}" for time in times]
        if len(shown) == 1 and unit in _IN_A_YEAR:
            return f"{shown[0]}-{unit} risk{of}"
        shown = shown if len(shown) <= 12 else [*shown[:3], "...", shown[-1]]
        return f"risk{of} by {', '.join(shown)} {plural(unit)}"


def plural(unit: str) -> str:
    """Return a unit from `Wording.clock` as it follows a number."""
    return f"{unit}s" if unit in _IN_A_YEAR else unit


def _by_text(given: object) -> dict[str, Any]:
    """Return a dict with text keys. Other libraries use `attrs` too, so anything else is empty."""
    if not isinstance(given, Mapping):
        return {}
    return {f"{k:.15g}" if isinstance(k, float) else str(k).strip(): v for k, v in given.items()}


def _texts(given: dict[str, Any]) -> dict[str, str]:
    return {key: value for key, value in given.items() if isinstance(value, str) and value}
