"""Machines as JSON: one machine's file, the list of presets, and a comparison."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ffcli.costs.devices import PRESETS
from ffcli.costs.machine import VERSION, Machine, preset_machine
from ffcli.formats.json_layout import layout_json

if TYPE_CHECKING:
    from ffcli.search.comparison import Row, TrainingRun
    from ffcli.step.workload import Workload


def machine_json(machine: Machine) -> str:
    """A complete machine file, with a key to a line, since people edit it."""
    return json.dumps({"version": VERSION} | machine.model_dump(), indent=2, ensure_ascii=False) + "\n"


def presets_json() -> str:
    """Every preset as a machine of eight devices, with where its figures and its curves come from."""
    entries = []
    for name, device in PRESETS.items():
        borrowed = {"kernels": device.kernels_from, "collectives": device.collectives_from}
        entries.append(
            {
                "name": name,
                "device": device.title,
                "source": device.source,
                "fitted_on": device.kernels_from,
                "borrowed": {part: lender for part, lender in borrowed.items() if lender != name},
                "assumed": device.assumed,
                "machine": preset_machine(f"{name}:8").model_dump(),
            }
        )
    return layout_json({"machines": entries})


def comparison_json(model: str, workload: Workload, run: TrainingRun | None, rows: Sequence[Row]) -> str:
    """The result of `compare-machines`."""
    document = {"model": model, "workload": workload.model_dump(mode="json", exclude={"batch"})}
    amount = {} if run is None else {run.unit: run.amount}
    return layout_json({**document, **amount, "rows": [row._asdict() for row in rows]})
