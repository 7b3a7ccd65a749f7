"""Machines as JSON: the preset or the file that `--machine` names, and the list of presets."""

from __future__ import annotations

import os
from pathlib import Path

from ffcli.errors import within
from ffcli.formats.files import Name, label, read_file
from ffcli.formats.graph_file import check_version
from ffcli.formats.json_layout import layout_json
from ffcli.formats.json_text import parse_json
from ffcli.plan.machine import PRESETS, VERSION, Machine, Preset, preset_machine, read_machine


def load_machine(name: Name) -> Machine:
    path = Path(name)
    is_file = name == "-" or os.path.lexists(path) or path.suffix or len(path.parts) != 1
    if isinstance(name, str) and not is_file:
        with within("--machine"):
            return preset_machine(name)
    with within(label(name)):
        document = parse_json(read_file(name))
        if isinstance(document, dict):
            check_version(document, VERSION)
        return read_machine(document)


def presets_json() -> str:
    def entry(name: str, preset: Preset) -> dict[str, object]:
        notes = {"device": preset.device, "source": preset.source, "fitted_on": preset.fitted_on}
        return {"name": name, **notes, "machine": preset_machine(f"{name}:8").model_dump()}

    return layout_json({"machines": [entry(*item) for item in PRESETS.items()]})
