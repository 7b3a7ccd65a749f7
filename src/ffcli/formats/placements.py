"""A plan's mesh and tensors as DTensor placements, and its settings for trainers, for those who keep their own code."""

from __future__ import annotations

from typing import Any

from ffcli.errors import Error
from ffcli.formats.json_layout import layout_json
from ffcli.formats.trainers import trainer_settings
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import Layout
from ffcli.run.pytorch.interpreter.program import Program, dtensor_placements
from ffcli.step.mesh import PIPELINE


def to_placements(graph: Graph) -> str:
    """The document that `export-placements` prints."""
    if not graph.mesh:
        hint = "`ffcli parallelize MODEL --machine M` makes a plan"
        raise Error("placements are on a mesh, and this graph has none", hint=hint)
    program = Program(graph)
    sizes = {name: size for name, size in graph.mesh if name not in program.mesh.of(PIPELINE)}
    weights, activations = _tensors(program, sizes)
    return layout_json(
        {
            "mesh": [axis._asdict() for axis in graph.mesh],
            "placement_axes": list(sizes),
            "weights": weights,
            "activations": activations,
            **trainer_settings(graph, program.step),
        }
    )


def _tensors(program: Program, sizes: dict[str, int]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Every weight; and every input and computed tensor. An input is listed as its first reader takes it."""
    model, step = program.model, program.step
    stages: dict[str, set[int]] = {name: set() for name in model.info}
    read: dict[str, dict[Layout, None]] = {name: {} for name in model.info}
    for node_id, (node, layouts) in enumerate(zip(model.nodes, program.sharding.nodes, strict=True)):
        stage = step.pipeline.stage_of_node(node_id) if step else 0
        for name in (*node.operands, *(tensor.name for tensor in node.outputs)):
            stages[name].add(stage)
        for name, layout in zip(node.operands, layouts.inputs, strict=True):
            read[name][program.replicated_elsewhere(layout)] = None
    for name, layout in program.sharding.results.items():
        read[name][program.replicated_elsewhere(layout)] = None

    def entry(name: str, made: Layout, listed_as: str) -> dict[str, Any]:
        return {
            "shape": list(model.info[listed_as].shape),
            "dtype": model.graph.tensors[name].dtype,
            "stages": sorted(stages[name]),
            "placements": dtensor_placements(made, sizes),
            "redistributed_to": [dtensor_placements(want, sizes) for want in read[name] if want != made],
        }

    weights = {}
    for name, node in model.weights.items():  # one that the plan pads is listed as it is, and DTensor cuts it unevenly
        stored = (
            program.replicated_elsewhere(step.stored_layout(name))
            if step and name in model.readers
            else program.produced_layout(name)
        )
        weights[node.outputs[0].name] = entry(name, stored, node.outputs[0].name)
    activations = {
        name: entry(name, next(iter(read[name]), program.produced_layout(name)), name) for name in program.inputs
    }
    outputs = {result: output for output, result in model.results.items()}
    for name in model.makers:
        activations[outputs.get(name, name)] = entry(name, program.produced_layout(name), outputs.get(name, name))
    return weights, activations
