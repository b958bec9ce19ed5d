"""Public data sets, and simulated ones whose true risks are known."""

from survweight.datasets.cohort import simulate_cohort
from survweight.datasets.public import load
from survweight.datasets.registry import simulate_registry

__all__ = ["load", "simulate_cohort", "simulate_registry"]
