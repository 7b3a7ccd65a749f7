"""Running Graphviz in a child process that can be stopped: the system's if there is one, or else pygraphviz's."""

from __future__ import annotations

import shutil
import subprocess
import sys
import time
from typing import Literal

from ffcli.errors import Error

DEFAULT_SECONDS = 60.0
MAX_SECONDS = 86_400.0
_DOTS_PER_INCH = 144
#: A PNG that would be longer than this on either side is scaled down.
MAX_PIXELS = 12_000

_BUNDLED = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
graph.graph_attr.update(setting[2:].split("=") for setting in sys.argv[2:])
sys.stdout.buffer.write(graph.draw(format=sys.argv[1][2:], prog="dot"))
"""

_ADVICE = "fold the picture: leave out --expand, lower --depth, or choose one scope with --focus"


def lay_out(dot: str, kind: Literal["svg", "png"], seconds: float = DEFAULT_SECONDS) -> bytes:
    """Old versions of Graphviz fail on some graphs with clusters, so the bundled one gets a turn after them."""
    if not 0 < seconds <= MAX_SECONDS:
        raise Error(f"the time limit must be more than 0 and at most {MAX_SECONDS:g} seconds, found {seconds:g}")
    settings = [f"-Gdpi={_DOTS_PER_INCH}", f"-Gsize={MAX_PIXELS // _DOTS_PER_INCH}"] if kind == "png" else []
    system = shutil.which("dot")
    deadline = time.monotonic() + seconds
    complaint = ""
    for program in [[system]] * bool(system) + [[sys.executable, "-P", "-c", _BUNDLED]]:
        command = [*filter(None, program), f"-T{kind}", *settings]
        try:
            done = subprocess.run(command, input=dot.encode(), capture_output=True, timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            cause = f"the layout was stopped at its time limit of {seconds:g} s"
            raise Error(cause, hint=f"{_ADVICE}; or raise --time-limit, or use export-html") from None
        except OSError as error:
            complaint = str(error)
            continue
        if done.returncode == 0 and done.stdout:
            return done.stdout
        complaint = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
        complaint = complaint or f"it ended with status {done.returncode}"
    raise Error(f"Graphviz could not lay the picture out: {complaint}", hint=_ADVICE)
