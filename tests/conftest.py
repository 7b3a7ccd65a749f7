"""Fixtures for every test: the reference data, the command line, and seeded properties."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("FFCLI_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FFCLI_REFERENCE_DATA does not name the folder of reference data")
    return Path(folder).resolve()
