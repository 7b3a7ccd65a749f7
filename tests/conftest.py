"""Fixtures for every test: the reference data, the command line, and seeded properties."""

import gc
import io
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from ffcli.__main__ import main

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


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Tests neither read the user's cache of traces nor depend on the width of their terminal."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FFCLI_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("COLUMNS", raising=False)
        yield


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("FFCLI_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FFCLI_REFERENCE_DATA does not name the folder of reference data")
    return Path(folder).resolve()


@pytest.fixture
def cli(monkeypatch, capsysbinary):
    """Run the program in this process: `cli("infer-shapes", "-", stdin=graph)`."""

    def run(*arguments, stdin=b""):
        if isinstance(stdin, dict):
            stdin = json.dumps(stdin)
        data = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "argv", ["ffcli", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        with pytest.raises(SystemExit) as stop:
            main()
        gc.unfreeze()
        gc.set_threshold(700, 10, 10)
        out, err = capsysbinary.readouterr()
        return Result(stop.value.code or 0, out, err.decode())

    return run


class Result(NamedTuple):
    code: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.data)
