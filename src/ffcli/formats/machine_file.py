"""The machine that `--machine` names: a preset, or a JSON file."""

from __future__ import annotations

import os
from pathlib import Path

from ffcli.costs.machine import VERSION, Machine, preset_machine, read_machine
from ffcli.errors import within
from ffcli.formats.files import Name, label, read_file
from ffcli.formats.graph_file import check_version
from ffcli.formats.json_text import parse_json


def names_a_file(name: Name) -> bool:
    """Whether `name` is a file's, and not a preset's."""
    path = Path(name)
    return (
        not isinstance(name, str) or name == "-" or os.path.lexists(path) or bool(path.suffix) or len(path.parts) != 1
    )


def load_machine(name: Name) -> Machine:
    """The machine for `h100:8`, `8xH100` or a file's name."""
    if not names_a_file(name):
        with within("--machine"):
            return preset_machine(str(name))
    with within(label(name)):
        document = parse_json(read_file(name))
        if isinstance(document, dict):
            check_version(document, VERSION)
        return read_machine(document)
