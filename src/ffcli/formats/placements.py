"""A plan's mesh and tensors as DTensor placements, for people who keep their own model code."""

from __future__ import annotations

from typing import Any

from ffcli.errors import Error
from ffcli.formats.json_layout import layout_json
from ffcli.formats.trainer_flags import trainer_flags
from ffcli.ir.graph import Graph
from ffcli.parallel.collectives import Placement
from ffcli.run.pytorch.spread import PIPELINE, Spread, dtensor_placements


def to_placements(graph: Graph) -> str:
    if not graph.mesh:
        hint = "`ffcli parallelize MODEL --machine M` makes a plan"
        raise Error("placements are on a mesh, and this graph has none", hint=hint)
    spread = Spread(graph)
    sizes = {name: size for name, size in graph.mesh if not (spread.is_plan and name == PIPELINE)}
    tensors = _tensors(spread, sizes)
    weights = spread.program.weights
    return layout_json(
        {
            "mesh": [axis._asdict() for axis in graph.mesh],
            "placement_axes": list(sizes),
            "weights": {name: entry for name, entry in tensors.items() if name in weights},
            "activations": {name: entry for name, entry in tensors.items() if name not in weights},
            **trainer_flags(spread),
        }
    )


def _tensors(spread: Spread, sizes: dict[str, int]) -> dict[str, dict[str, Any]]:
    """Every weight, input and computed tensor. An input is listed as its first reader takes it."""
    program, layouts = spread.program, spread.layouts
    stages: dict[str, set[int]] = {name: set() for name in ("", *program.graph.tensors)}
    read: dict[str, dict[Placement, None]] = {name: {} for name in stages}
    for node, wants, stage in zip(program.nodes, layouts.read, spread.stages, strict=True):
        for name in (*node.operands, *(tensor.name for tensor in node.outputs)):
            stages[name].add(stage)
        for name, want in zip(node.operands, wants, strict=True):
            read[name][spread.filled(want)] = None
    for name, placement in layouts.left.items():
        read[name][spread.filled(placement)] = None

    entries = {}
    for name, tensor in program.graph.tensors.items():
        if name in layouts.made or program.graph.producers[name].op.name == "input":
            made = spread.made(name) if name in layouts.made else next(iter(read[name]), spread.made(name))
            entries[name] = {
                "shape": list(program.data[name].shape),
                "dtype": tensor.dtype,
                "stages": sorted(stages[name]),
                "placements": dtensor_placements(made, sizes),
                "redistributed_to": [dtensor_placements(want, sizes) for want in read[name] if want != made],
            }
    return entries
