"""Reading the step that a parallel graph stands for, and checking that a plan's choices are those that it can run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import Error, within
from ffcli.ir.frozen import thaw
from ffcli.ir.graph import Graph, mesh_size
from ffcli.ir.op import make_op
from ffcli.ir.tensor import Layout
from ffcli.ops.attention import Attending
from ffcli.ops.experts import Experts
from ffcli.ops.parallel import ParallelOp
from ffcli.parallel.routes import redistributions, summed, with_role
from ffcli.step.choices import Choices, Pins
from ffcli.step.mesh import CONTEXT, PARALLELISMS, PIPELINE, TENSOR, DeviceMesh
from ffcli.step.model import Model
from ffcli.step.segments import Partition, Pipeline
from ffcli.step.sharding import NodeLayouts, Sharding, expert_layouts
from ffcli.step.step import Step
from ffcli.step.workload import Workload
from ffcli.text import listing


def read_step(graph: Graph, changes: Mapping[str, Any] | None = None) -> Step:
    """The step of a plan. `changes` replace keys of its workload."""
    if graph.plan is None:
        raise Error("this graph is not a plan", hint="`ffcli parallelize MODEL --machine M` makes one")
    record = thaw(graph.plan)
    with within("plan.workload"):
        workload = Workload.parse(record.get("workload", {}))
    model = Model(strip(graph), workload.changed(changes or {}))
    if workload.batch not in (None, model.batch.size):
        cause = f"batch is {workload.batch}, but the graph's is {model.batch.size}"
        raise Error(cause, hint="plan again with another --dim").within("plan.workload")
    nodes = {node.name: node for node in graph.nodes}
    stages = [nodes[node.name].stage for node in model.nodes]
    _check_stages(graph, stages)
    laid_out = read_sharding(graph, model, DeviceMesh(graph.mesh))
    with within("plan.choices"):
        choices = _read_choices(record.get("choices", {}), graph, laid_out, stages)
        sharding = _as_gathered(laid_out, choices)
        _check_weights(laid_out, sharding, choices)

    labels = []
    for node_id, kind in enumerate(model.kinds):
        weights = tuple(sharding.made(name) for name in model.operands[node_id] if name in model.weights)
        labels.append((kind, sharding.nodes[node_id], weights))
    partition = Partition.by_stages(model, stages, labels)
    stage_of = [stages[segment.nodes[0]] for segment in partition.segments]
    return Step(sharding, Pipeline(partition, stage_of, choices.pipeline, choices.branches), choices)


def origins(graph: Graph) -> dict[str, str]:
    """For each tensor, the name that it has once the parallel operators are stripped."""
    origin = {"": ""}
    for node in graph.nodes:
        for tensor in node.outputs:
            origin[tensor.name] = origin[node.inputs[0]] if isinstance(node.op, ParallelOp) else tensor.name
    renamed = {name: name for name in graph.outputs if origin[name] == name}
    for name in graph.outputs:
        if graph.producers[origin[name]].operands:
            renamed.setdefault(origin[name], name)
    return {name: renamed.get(source, source) for name, source in origin.items()}


def strip(graph: Graph) -> Graph:
    """The graph without its parallel operators, mesh and stages. Outputs keep their names."""
    if not graph.mesh and not any(isinstance(node.op, ParallelOp) or node.stage for node in graph.nodes):
        return replace(graph, plan=None) if graph.plan else graph
    names = origins(graph)
    assembler, results = Assembler(), set(graph.outputs)
    assembler.sizes.reserve(graph.symbols)
    for constraint in graph.constraints:
        assembler.assume(constraint)
    for node in graph.nodes:
        inputs = [names[name] for name in node.inputs]
        if not isinstance(node.op, ParallelOp):
            outputs = [Stated.of(tensor)._replace(name=names[tensor.name]) for tensor in node.outputs]
            assembler.add(node.name, node.op, inputs, outputs, scope=node.scope)
        elif (name := node.outputs[0].name) in results and names[name] != name:
            assembler.add(node.name, make_op("identity"), inputs, [Stated(name)], scope=node.scope)
    built = assembler.finish(graph.name, graph.outputs)
    return replace(graph, nodes=built.nodes, constraints=built.constraints, mesh=(), plan=None)


def read_sharding(graph: Graph, model: Model, mesh: DeviceMesh) -> Sharding:
    """The layouts of any graph with a mesh, as written: weights are as they are stored. `model` is it, stripped."""
    written = {node.name: node for node in graph.nodes}

    def layout(name: str) -> Layout:
        return graph.tensors[name].type.layout if name else Layout.of(1)

    nodes = []
    for stripped in model.nodes:
        node = written[stripped.name]
        operands = [node.outputs[0].name] if isinstance(node.op, ParallelOp) else node.operands
        nodes.append(NodeLayouts(tuple(map(layout, operands)), tuple(layout(tensor.name) for tensor in node.outputs)))
    weights = {name: layout(name) for name in model.weights}
    for run in redistributions(graph):
        if run.source in weights:
            weights[run.source] = run.have
    results = {}
    for output, result in model.results.items():
        if result == output and result in model.makers:
            results[result] = layout(output)
        elif result in model.makers:  # the loss reads the padded logits as they are made
            node_id, slot = model.makers[result]
            results[result] = summed(nodes[node_id].outputs[slot], mesh.order)
    return Sharding(model, mesh, nodes, weights, results)


def _as_gathered(laid_out: Sharding, choices: Choices) -> Sharding:
    """The sharding in the step's terms: weights once FSDP has gathered them, and tokens before they are dispatched."""
    model, mesh = laid_out.model, choices.mesh
    nodes = list(laid_out.nodes)
    for node_id, kind in enumerate(model.kinds):
        if isinstance(kind.op, Experts) and mesh.expert_axes:
            nodes[node_id] = expert_layouts(kind, choices)
    weights = {}
    for name, stored in laid_out.weights.items():
        wanted = [nodes[node_id].inputs[slot] for node_id, slot in model.readers.get(name, ())]
        gathered = []
        for axis, role in stored.roles.items():
            may_shard = model.info[name].holds_experts or axis not in mesh.of(TENSOR)
            if isinstance(role, int) and may_shard and all(axis in layout.copy for layout in wanted):
                gathered.append(axis)
        weights[name] = with_role(stored, gathered, "copy", mesh.order) if gathered else stored
    results = dict(laid_out.results)
    if model.logits in results and not choices.loss_parallel and model.logits not in model.graph.outputs:
        padded = results[model.logits]
        results[model.logits] = with_role(padded, padded.shard[-1], "copy", mesh.order)
    return Sharding(model, mesh, nodes, weights, results)


def _read_choices(written: Any, graph: Graph, laid_out: Sharding, stages: Sequence[int]) -> Choices:
    """The choices as written. Those that are left out come from the graph, or have their defaults."""
    model, given = laid_out.model, Pins.parse(written).given
    built_in: dict[str, Any] = {}
    for kind in PARALLELISMS:
        built_in[kind.name] = math.prod(size for name, size in graph.mesh if name.partition("_")[0] == kind.name)
    if math.prod(built_in.values()) != mesh_size(graph.mesh) or not graph.mesh:
        kinds, found = listing(kind.name for kind in PARALLELISMS), listing(dict(graph.mesh)) or "none"
        raise Error(f"a plan's mesh has axes from {kinds}, in that order, not {found}")
    if not given.get("branches"):
        built_in["interleave"] = math.ceil((max(stages) + 1) / built_in[PIPELINE.name])
    built_in |= _evident_choices(laid_out, built_in[CONTEXT.name] > 1)
    for key, value in built_in.items():
        if given.setdefault(key, value) != value:
            raise _disagreement(key, given[key], value)

    given.setdefault("microbatch", model.batch.size // given["data"])
    if given.get("shard_weights"):
        given.setdefault("shard_optimizer", True)
    if not given.get("shard_optimizer"):
        given.pop("shard_group", None)
    Pins.parse(given).check(mesh_size(graph.mesh), model.batch.size)
    choices = Choices(**given)
    if choices.shard_optimizer and choices.shard_group is None:
        choices = choices._replace(shard_group=choices.replicas)
    if choices.mesh.axes != tuple(axis for axis in graph.mesh if axis.size > 1 or len(graph.mesh) == 1):
        expected = listing(f"{name} {size}" for name, size in choices.mesh.axes)
        hint = "to change a degree, run `ffcli parallelize PLAN --pin ...`"
        raise Error(f"these choices need a mesh of {expected}, in that order, which is not the graph's", hint=hint)
    _check_microbatches(choices, model)
    return choices


def _evident_choices(laid_out: Sharding, has_context: bool) -> dict[str, Any]:
    """The choices that the nodes' layouts show."""
    model, mesh = laid_out.model, laid_out.mesh
    found: dict[str, Any] = {}
    if model.logits in model.graph.outputs and model.logits in laid_out.results:
        found["loss_parallel"] = bool(laid_out.results[model.logits].shard[-1])
    elif model.logits is None:
        found["loss_parallel"] = False
    for kind, layouts in zip(model.kinds, laid_out.nodes, strict=True):
        if isinstance(kind.op, Experts):
            found["expert"] = mesh.size(layouts.inputs[len(kind.op.operands)].shard[0])
        elif isinstance(kind.op, Attending) and has_context and found.get("context_style") != "ulysses":
            whole_sequence = not any(axis.startswith(CONTEXT.name) for axis in layouts.inputs[0].shard[-2])
            is_split = any(
                axis.startswith(CONTEXT.name) for layout in layouts.inputs for axes in layout.shard for axis in axes
            )
            if is_split:
                found["context_style"] = "ulysses" if whole_sequence else "ring"
    return {"expert": 1} | found


def _check_weights(laid_out: Sharding, gathered: Sharding, choices: Choices) -> None:
    """The graph stores weights in shards exactly if the choices say so, as far as their sizes divide."""
    is_sharded = laid_out.weights != gathered.weights
    if is_sharded and not choices.shard_weights:
        raise _disagreement("shard_weights", False, True)
    if choices.shard_weights and not is_sharded:
        shards, model = choices.shard_group or 1, laid_out.model
        for name, layout in gathered.weights.items():
            shape = layout.local_shape(model.info[name].shape, gathered.mesh.sizes)
            if (
                shards > 1
                and len(layout.copy) == len(gathered.mesh.order)
                and any(size % shards == 0 for size in shape)
            ):
                raise _disagreement("shard_weights", True, False)


def _disagreement(key: str, stated: object, actual: object) -> Error:
    stated, actual = str(stated).lower(), str(actual).lower()
    hint = f"to change it, run `ffcli parallelize PLAN --pin {key}={stated}`"
    return Error(f"{key} is {stated}, but the graph is laid out for {actual}", hint=hint)


def _check_microbatches(choices: Choices, model: Model) -> None:
    count = choices.microbatches(model.batch.size)
    if count > 1 and model.mixing_node:
        hint = f"microbatch must be {choices.microbatch * count}"
        raise Error(f"microbatch is {choices.microbatch}, but {model.mixing_node} needs the whole batch", hint=hint)
    if choices.interleave > 1 and count % choices.pipeline:
        raise Error(
            f"microbatch is {choices.microbatch}, which makes {count} in a step, "
            f"but interleaving needs a multiple of pipeline, {choices.pipeline}"
        )


def _check_stages(graph: Graph, stages: Sequence[int]) -> None:
    if max(stages) > 4 * len(stages):
        raise Error(f"stage {max(stages)} is far past the number of operators, {len(stages)}")
    for producer, node in graph.edges():
        if producer.stage > node.stage and producer.operands:
            raise Error(f"{node} is in stage {node.stage}, but reads from the later stage {producer.stage}")
    for tensor in graph.tensors.values():
        if tensor.type.parallel and tensor.type.parallel.role_on(PIPELINE.name) is not None:
            raise Error(f"{graph.producers[tensor.name]} uses the pipeline axis, which is for stages alone")
