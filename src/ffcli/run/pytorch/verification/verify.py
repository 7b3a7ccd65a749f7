"""Verifying a plan on PyTorch: in processes started here, or in those that torchrun has started."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace

from ffcli.errors import CannotRun, Error, Notice
from ffcli.ir.graph import Graph, mesh_size
from ffcli.run.budget import check_budget, elements, memory_bytes
from ffcli.run.inputs.sizing import bind_all
from ffcli.run.pytorch import require_torch
from ffcli.run.pytorch.interpreter.program import Program
from ffcli.run.pytorch.verification.launch import explained, launch
from ffcli.run.pytorch.verification.verdict import TorchVerdict
from ffcli.text import listing, quote
from ffcli.units import spell_bytes

MAX_PROCESSES = 32
#: What a process takes with torch loaded and no tensor made.
_PROCESS_BYTES = 400 << 20
#: A float64 and its gradient.
_ELEMENT_BYTES = 16


def verify_on_torch(graph: Graph, *, seed: int = 0, timeout: float = math.inf) -> TorchVerdict | None:
    """Run one training step with a process for each device, and compare it with a single process's.

    Under torchrun, every process but the first gets None.
    """
    require_torch()
    if not graph.mesh:
        hint = "`ffcli parallelize MODEL --machine M` makes a plan; --backend numpy needs no mesh"
        raise CannotRun("PyTorch runs a graph on its mesh, and this one has none", hint=hint)
    (graph,), dims = bind_all([graph])
    in_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    _check_room(graph, int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if in_torchrun else mesh_size(graph.mesh))
    program = _program(graph)
    if in_torchrun:
        verdict = _under_torchrun(graph, seed)
    else:
        verdict = launch(program.devices, "ffcli.run.pytorch.verification.check:check", (graph, seed), timeout)[0]
    if verdict is None:
        return None
    if verdict.blank:
        names = listing(map(quote, verdict.blank), 4)
        warnings.warn(f"no element of the gradient of {names} is finite, so agreement there shows little", Notice, 2)
    if verdict.traffic_agrees is False:
        warnings.warn("the collectives that ran are not those that were priced", Notice, 2)
    return replace(verdict, dims=dims, notes=tuple(_departures(program)))


def _program(graph: Graph) -> Program:
    for node in graph.nodes:
        if any(t.type.shape is None or not all(isinstance(size, int) for size in t.shape) for t in node.outputs):
            cause = "PyTorch needs every shape in advance, and this node's is unknown or depends on the values"
            raise CannotRun(cause, hint="use --backend numpy").within(str(node))
    return Program(graph)


def _under_torchrun(graph: Graph, seed: int) -> TorchVerdict | None:
    from ffcli.run.pytorch.verification.check import check_under_torchrun

    if (started := int(os.environ["WORLD_SIZE"])) != mesh_size(graph.mesh):
        raise Error(f"the plan is for {mesh_size(graph.mesh)} devices, but torchrun started {started} processes")
    try:
        return check_under_torchrun(graph, seed)
    except RuntimeError as error:
        raise explained(error, int(os.environ["RANK"])) from None


def _check_room(graph: Graph, processes: int) -> None:
    """Refuse what this machine cannot hold. The estimate has every tensor kept for the backward pass."""
    advice = "plan for fewer devices with the same pins, run under torchrun on several nodes, or use --backend numpy"
    if processes > MAX_PROCESSES:
        raise CannotRun(
            f"the plan needs {processes} processes, past the limit of {MAX_PROCESSES} on one machine", hint=advice
        )
    tensors = [t.type for node in graph.nodes if node.op.family != "parallel" for t in node.outputs]
    pieces = sum(elements(t) * t.degrees.sum * t.degrees.copy for t in tensors)
    weights = sum(elements(node.outputs[0].type) for node in graph.nodes if node.op.name == "weight")
    held = _ELEMENT_BYTES * (sum(map(elements, tensors)) + pieces + weights * processes)
    need, have = processes * _PROCESS_BYTES + held, memory_bytes()
    if need > have:
        cause = f"{processes} processes need about {spell_bytes(need)} of memory"
        smaller = "plan a smaller model: --set changes a configuration, and --dim a symbolic size"
        hint = smaller if 2 * held > need else advice
        raise CannotRun(f"{cause}, but this machine has {spell_bytes(have)}", hint=hint)
    check_budget([graph])


def _departures(program: Program) -> Iterator[str]:
    stages = program.stages(program.microbatches)
    early = [quote(value.name) for stage in stages[:-1] for segment in stage.segments for value in segment.results]
    if early:
        yield f"The last stage has the loss, so outputs of earlier ones were sent to it: {listing(early, 4)}."
    made = (*program.sharding.weights.values(), *(x for node in program.sharding.nodes for x in node.outputs))
    if any(len(layout.roles) < len(program.mesh.order) for layout in made):
        yield "DTensor cannot put a tensor on an axis's first device alone, so such tensors ran as copies."
    if program.mesh.expert_axes:
        yield "Devices also tell each other how many tokens each expert gets, which is neither priced nor counted."
    if program.lacks_adapters:
        yield "LoRA's adapters are not in the graph, so the weights were trained, and no collective has a price."
