"""What `--machine` names: a preset with a count, or a JSON file."""

from __future__ import annotations

import os
from pathlib import Path

from ffcli.errors import within
from ffcli.formats.files import read_file
from ffcli.formats.graph_file import check_version
from ffcli.formats.json_text import parse_json
from ffcli.plan.machine import VERSION, Machine, preset_machine, read_machine


def load_machine(name: str | os.PathLike[str]) -> Machine:
    path = Path(name)
    if isinstance(name, str) and not os.path.lexists(path) and not path.suffix and len(path.parts) == 1:
        with within("--machine"):
            return preset_machine(name)
    with within(os.fspath(name)):
        document = parse_json(read_file(path))
        if isinstance(document, dict):
            check_version(document, VERSION)
        return read_machine(document)
