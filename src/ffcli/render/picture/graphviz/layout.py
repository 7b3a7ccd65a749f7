"""Running Graphviz in a child process that can be stopped: the system's if there is one, or else pygraphviz's."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from ffcli.errors import Error

DEFAULT_SECONDS = 60.0
MAX_SECONDS = 86_400.0
_DOTS_PER_INCH = 144
#: A PNG that would be longer than this on either side is scaled down.
MAX_PIXELS = 12_000
_PNG_FLAGS = (f"-Gdpi={_DOTS_PER_INCH}", f"-Gsize={MAX_PIXELS // _DOTS_PER_INCH}")

_BUNDLED = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
graph.graph_attr.update(setting[2:].split("=") for setting in sys.argv[2:])
sys.stdout.buffer.write(graph.draw(format=sys.argv[1][2:], prog="dot"))
"""

_ADVICE = "fold the picture: leave out --expand, lower --depth, or choose one scope with --focus"


@contextmanager
def _mortal_process_group() -> Iterator[int | None]:
    """A process group that is killed when the block ends or this process dies, even by SIGKILL.

    Its leader is a shell that waits on a pipe from this process, which the system closes however the process ends.
    """
    if os.name != "posix":
        yield None
        return
    watcher = ["/bin/sh", "-c", "read -r line; kill -s KILL 0"]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(watcher, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0) as leader:
        yield leader.pid


class Graphviz:
    """Layouts that share one time limit."""

    def __init__(self, seconds: float) -> None:
        if not 0 < seconds <= MAX_SECONDS:
            raise Error(f"the time limit must be more than 0 and at most {MAX_SECONDS:g} seconds, found {seconds:g}")
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def lay_out(self, dot: str, kind: Literal["svg", "png", "pdf", "json0"]) -> bytes:
        """Old versions of Graphviz fail on some graphs with clusters, so the bundled one gets a turn after them."""
        flags = [f"-T{kind}", *(_PNG_FLAGS if kind == "png" else ())]
        bundled = [sys.executable, "-P", "-c", _BUNDLED]
        for program in [[system], bundled] if (system := shutil.which("dot")) else [bundled]:
            try:
                return self._run([*program, *flags], dot)
            except subprocess.CalledProcessError as error:
                lines = error.stderr.decode(errors="replace").strip().splitlines()
                complaint = lines[-1] if lines else f"it ended with status {error.returncode}"
            except OSError as error:
                complaint = str(error)
        raise Error(f"Graphviz could not lay the picture out: {complaint}", hint=_ADVICE)

    def _run(self, command: list[str], dot: str) -> bytes:
        left = self._deadline - time.monotonic()
        try:
            with _mortal_process_group() as group:
                return subprocess.run(
                    command, input=dot.encode(), capture_output=True, timeout=left, check=True, process_group=group
                ).stdout
        except subprocess.TimeoutExpired:
            cause = f"the layout was stopped at its time limit of {self._seconds:g} s"
            raise Error(cause, hint=f"{_ADVICE}; or raise --time-limit, or use export-html") from None
