"""The planner's public functions, which join it to the readers of machines."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ffcli.formats.machine_file import load_machine
from ffcli.ir.graph import Graph
from ffcli.search import DEFAULT_BUDGET, planner
from ffcli.step.axes import EVERY_INPUT
from ffcli.step.choices import Pins


def parallelize(
    model: Graph,
    machine: str | os.PathLike[str],
    *,
    pins: Mapping[str, Any] | None = None,
    budget: int = DEFAULT_BUDGET,
    stack: str | None = None,
    precision: str | None = None,
    optimizer: str | None = None,
    loss: str | None = None,
    lora: int | None = None,
    lora_targets: str | Sequence[str] | None = None,
    base_bits: int | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
    headroom: int | None = None,
    ignore_memory: bool = False,
) -> Graph:
    """A plan for training `model` on a machine such as `"h100:64"` or a machine file. Its figures are in `.plan`.

    The keyword arguments are the command's flags.
    """
    given = _workload(stack, precision, optimizer, loss, lora, lora_targets, base_bits, batch_axis)
    workload, target = planner.workload_for(model, given), load_machine(machine)
    chosen = Pins.of(pins or {})
    return planner.parallelize(
        model, target, workload, chosen, budget, headroom=headroom, ignore_memory=ignore_memory
    ).plan


def cost(
    plan: Graph,
    machine: str | os.PathLike[str] | None = None,
    *,
    stack: str | None = None,
    precision: str | None = None,
    optimizer: str | None = None,
    loss: str | None = None,
    lora: int | None = None,
    lora_targets: str | Sequence[str] | None = None,
    base_bits: int | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
    headroom: int | None = None,
) -> Graph:
    """A plan priced again: as it is, on another machine with as many devices, or for another workload."""
    given = _workload(stack, precision, optimizer, loss, lora, lora_targets, base_bits, batch_axis)
    return planner.cost(plan, None if machine is None else load_machine(machine), given, headroom)


def _workload(*values: Any) -> dict[str, Any]:
    keys = ("stack", "precision", "optimizer", "loss", "lora", "lora_targets", "base_bits", "batch_axes")
    given = dict(zip(keys, values, strict=True))
    if isinstance(given["batch_axes"], int):
        given["batch_axes"] = {EVERY_INPUT: given["batch_axes"]}
    return given
