import json
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def horizons_from_r():
    return json.loads((Path(__file__).parents[1] / "reference" / "horizons.json").read_text())
