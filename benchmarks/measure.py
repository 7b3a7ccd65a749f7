"""What the benchmarks share: whole-process CPU time and peak memory, and the rows that they report."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

FFCLI = [sys.executable, "-m", "ffcli"]

#: The yardstick for start-up: the least that a Typer command with one pydantic model costs.
MINIMAL_TYPER = [
    sys.executable,
    "-c",
    "import pydantic, typer\n"
    "class Value(pydantic.BaseModel):\n"
    "    size: int\n"
    "def main(size: int = 1):\n"
    "    print(Value(size=size))\n"
    "typer.run(main)",
]


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int


class Row(NamedTuple):
    """One figure: `ours / peer`, both measured in this run, held against a bound."""

    what: str
    ours: float
    peer: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def holds(self) -> bool:
        return (self.at_least or 0) <= self.ratio <= (self.at_most or float("inf"))


def process(*command: str | Path, repeats: int = 3) -> Usage:
    """The least CPU time (children included) and peak memory of a command over several runs."""
    runs = [_once([str(word) for word in command]) for _ in range(repeats)]
    return Usage(min(run.seconds for run in runs), min(run.peak_bytes for run in runs))


def ffcli(*arguments: str | Path, repeats: int = 3) -> Usage:
    return process(*FFCLI, *arguments, repeats=repeats)


def call(function: Callable[[], object], repeats: int = 3) -> float:
    """The least CPU time of a call in this process."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def reference_data() -> Path | None:
    folder = os.environ.get("FFCLI_REFERENCE_DATA")
    return Path(folder) if folder else None


# Linux hands a process's peak memory down to its children, so a small launcher does the measuring.
_LAUNCHER = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def _once(command: list[str]) -> Usage:
    # Installed programs have their bytecode cached, so this one must be let cache its own.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    done = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, *command], capture_output=True, text=True, env=env)
    if done.returncode:
        raise RuntimeError(f"{command} failed: {done.stderr}")
    seconds, peak = done.stdout.split()
    return Usage(float(seconds), int(peak))
