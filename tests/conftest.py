import json
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import survweight as sw

matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def from_r():
    return json.loads((Path(__file__).parent / "reference" / "core.json").read_text())


@pytest.fixture(scope="session")
def spaced():
    """Pick the rows that core.R keeps."""
    return lambda x, count=40: np.asarray(x)[
        np.round(np.linspace(1, len(x), count)).astype(int) - 1
    ]


@pytest.fixture
def cohort():
    return sw.datasets.simulate_cohort(3_000, seed=5)


@pytest.fixture
def gbsg():
    return sw.datasets.load("gbsg")


@pytest.fixture
def rotterdam():
    return sw.datasets.load("rotterdam")


@pytest.fixture
def mgus2():
    data = sw.datasets.load("mgus2")
    progressed = data["pstat"] == 1
    return data.assign(
        time=data["ptime"].where(progressed, data["futime"]),
        status=np.where(progressed, 1, 2 * data["death"]),
    )
