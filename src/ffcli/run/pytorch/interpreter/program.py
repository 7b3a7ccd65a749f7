"""A plan's step as a runner needs it: for each stage, the segments to run and the tensors to receive and send.

Nothing here needs PyTorch. A graph with no plan is one stage, one segment and one microbatch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ffcli.builder.binding import require_bound
from ffcli.ir.graph import Graph, mesh_size
from ffcli.ir.tensor import Layout
from ffcli.ops.source import Input, Weight
from ffcli.parallel.routes import summed, with_role
from ffcli.run.pytorch.interpreter.microbatches import Microbatches
from ffcli.run.whole import is_supplied
from ffcli.step.choices import Choices
from ffcli.step.mesh import DATA, DeviceMesh
from ffcli.step.model import Model
from ffcli.step.parameters import Replication, replication, shard_dimension
from ffcli.step.reading import read_sharding, read_step, strip
from ffcli.step.step import Step
from ffcli.step.workload import Workload


class PlacedTensor(NamedTuple):
    """A tensor in one layout."""

    name: str
    layout: Layout
    #: The dimension along which this is only a microbatch of the tensor, or None if it has all the samples.
    axis: int | None = None


class Task(NamedTuple):
    """One node, with what it reads and writes. None stands for an operand that is left out."""

    node_id: int
    reads: tuple[PlacedTensor | None, ...]
    writes: tuple[PlacedTensor, ...]


class SegmentProgram(NamedTuple):
    """Nodes that gather their weights, share their redistributions and are recomputed together."""

    tasks: Sequence[Task]
    #: The model's results that are made here, as the loss reads them.
    results: Sequence[PlacedTensor]
    is_recomputed: bool = False
    #: The values that are dropped after the forward pass, and gathered again for the backward pass.
    regathered: frozenset[tuple[str, Layout]] = frozenset()
    #: The weights that the backward pass has no use for.
    forward_only: frozenset[str] = frozenset()


class StageProgram(NamedTuple):
    """The segments of one pipeline stage, in order."""

    segments: Sequence[SegmentProgram]
    #: What it receives and hands on. The last stage hands on the model's results.
    inputs: tuple[PlacedTensor, ...]
    outputs: tuple[PlacedTensor, ...]


class ParameterStorage(NamedTuple):
    """How a weight's parameter is spread over the devices of a stage."""

    #: The weight's own name. It is read under another if it is padded.
    name: str
    #: The layout that nodes find it in.
    layout: Layout
    groups: Replication
    #: The dimension that `groups.shard_axes` shard.
    shard_dimension: int


class Program:
    """What the devices do for one graph."""

    def __init__(self, graph: Graph) -> None:
        require_bound(graph, "PyTorch")
        self.graph, self.devices = graph, mesh_size(graph.mesh)
        self.step: Step | None = None
        #: Whether the plan is for LoRA, whose adapters are in no graph. The weights themselves are then trained.
        self.lacks_adapters = False
        if graph.plan is None:
            model = Model(strip(graph), Workload(batch_axes={}, loss="none"))
            self.sharding = read_sharding(graph, model, DeviceMesh(graph.mesh))
            self.choices = Choices()
        else:
            self.step = read_step(graph)
            if self.step.workload.lora:
                self.step = read_step(graph, {"lora": None, "lora_targets": None, "base_bits": None})
                self.lacks_adapters = True
            self.sharding, self.choices = self.step.sharding, self.step.choices
        self.model, self.mesh = self.sharding.model, self.sharding.mesh
        self.microbatch_count = self.step.microbatches if self.step else 1

        degree = self.choices.pipeline
        used = self.step.pipeline.stage_count if self.step and degree > 1 else 1
        self.is_chain = degree == 1 or not self.choices.branches
        #: In a chain every pipeline rank runs as many stages, so the last may only hand tensors on.
        self.stage_count = math.ceil(used / degree) * degree if self.is_chain else max(used, degree)

        supplied = [node for node in self.model.graph.nodes if is_supplied(node.op)]
        self.inputs = [node.outputs[0].name for node in supplied if isinstance(node.op, Input)]
        #: Constants whose values are too large for a graph file.
        self.constants = [node.outputs[0].name for node in supplied if not isinstance(node.op, Input | Weight)]

    def pipeline_rank(self, stage: int) -> int:
        """The pipeline rank that runs a stage. With interleaving, each runs several."""
        return stage % self.choices.pipeline

    def replicated_elsewhere(self, layout: Layout) -> Layout:
        """A layout with Replicate on every axis that it has no role on.

        Such a tensor is on that axis's first device alone, for which DTensor has no placement.
        """
        roles, order = layout.roles, self.mesh.order
        unused = [axis for axis in roles if axis not in order]
        layout = with_role(layout, unused, None, order)
        return with_role(layout, [axis for axis in order if axis not in roles], "copy", order)

    def produced_layout(self, name: str) -> Layout:
        """How a tensor is made, or a weight is held once gathered. Every device has the whole of another source."""
        return self.replicated_elsewhere(self.sharding.made(name) or Layout.of(len(self.model.info[name].shape)))

    @cached_property
    def storage(self) -> dict[str, ParameterStorage]:
        """For each weight that is used, by the name that it is read under."""
        found = {}
        for name, node in self.model.weights.items():
            layout = self.produced_layout(name)
            groups, dimension = Replication((), layout.copy), None
            if self.step and name in self.model.readers:
                parameter = self.step.parameter(name)
                groups = replication(parameter, self.choices, self.mesh)
                dimension = shard_dimension(parameter.shape, self.mesh.size(groups.shard_axes))
            if dimension is None:  # a scalar cannot be sharded
                groups = Replication((), layout.copy)
            if name in self.model.readers or name in self.model.results:
                found[name] = ParameterStorage(node.outputs[0].name, layout, groups, dimension or 0)
        return found

    @cached_property
    def microbatches(self) -> Microbatches:
        """The microbatches of a training step."""
        return Microbatches(self.model, self.microbatch_count, self.choices.data)

    def stages(self, microbatches: Microbatches) -> list[StageProgram]:
        """The stages, for a batch that is cut into these microbatches."""
        results = {name: self._result(name, microbatches) for name in self.model.results.values()}
        by_stage: list[list[SegmentProgram]] = [[] for _ in range(self.stage_count)]
        for stage, segment in self._segments(microbatches, results):
            by_stage[stage].append(segment)
        if from_sources := [value for name, value in results.items() if name not in self.model.makers]:
            by_stage[-1].append(SegmentProgram((), from_sources))

        made_in: dict[PlacedTensor, int] = {}
        made_as: dict[str, PlacedTensor] = {}
        read_in: dict[PlacedTensor, set[int]] = {}
        for stage, segments in enumerate(by_stage):
            for segment in segments:
                for task in segment.tasks:
                    for value in task.reads:
                        if value and value.name in made_as:
                            read_in.setdefault(made_as[value.name], set()).add(stage)
                    made_as.update((value.name, value) for value in task.writes)
                    made_in.update(dict.fromkeys(task.writes, stage))
                for value in segment.results:
                    made_in[value] = stage
                    read_in.setdefault(value, set()).add(self.stage_count - 1)

        def received(stage: int) -> tuple[PlacedTensor, ...]:
            """A chain hands on all that later stages need. A branch's tensors go straight to their readers."""
            wanted = (
                v for v, readers in read_in.items() if stage in readers or (self.is_chain and max(readers) > stage)
            )
            return tuple(value for value in wanted if made_in[value] < stage)

        def sent(stage: int) -> tuple[PlacedTensor, ...]:
            if stage == self.stage_count - 1:
                return tuple(results[self.model.results[name]] for name in self.graph.outputs)
            if self.is_chain:
                return received(stage + 1)
            return tuple(value for value, readers in read_in.items() if made_in[value] == stage < max(readers))

        return [StageProgram(segments, received(stage), sent(stage)) for stage, segments in enumerate(by_stage)]

    def _result(self, name: str, microbatches: Microbatches) -> PlacedTensor:
        layout = self.replicated_elsewhere(self.sharding.results.get(name) or self.produced_layout(name))
        return PlacedTensor(name, summed(layout, self.mesh.order), microbatches.axis_of(name))

    def _segments(
        self, microbatches: Microbatches, results: Mapping[str, PlacedTensor]
    ) -> Iterator[tuple[int, SegmentProgram]]:
        def segment(node_ids: Sequence[int]) -> SegmentProgram:
            tasks = [self._task(node_id, microbatches) for node_id in node_ids]
            return SegmentProgram(tasks, [results[x.name] for task in tasks for x in task.writes if x.name in results])

        if self.step is None:
            yield 0, segment(range(len(self.model.nodes)))
            return
        for number, planned in enumerate(self.step.segments):
            block = self.step.lowered(number)
            described = segment(planned.nodes)._replace(
                is_recomputed=bool(block.recompute),
                regathered=frozenset((name, self.replicated_elsewhere(want)) for name, want in block.regathered),
                forward_only=frozenset(p.name for p in block.parameters if not p.is_needed_backward),
            )
            yield min(self.step.pipeline.stage_of[number], self.stage_count - 1), described

    def _task(self, node_id: int, microbatches: Microbatches) -> Task:
        node, layouts = self.model.nodes[node_id], self.sharding.nodes[node_id]
        reads = zip(node.operands, layouts.inputs, microbatches.read(node), strict=True)
        writes = zip(node.outputs, layouts.outputs, microbatches.made(node), strict=True)
        return Task(
            node_id,
            tuple(
                PlacedTensor(name, self.replicated_elsewhere(layout), axis) if name else None
                for name, layout, axis in reads
            ),
            tuple(
                PlacedTensor(tensor.name, self.replicated_elsewhere(layout), axis) for tensor, layout, axis in writes
            ),
        )

    @property
    def data_axes(self) -> tuple[str, ...]:
        """The mesh axes that slice the batch."""
        return self.mesh.of(DATA)


def dtensor_placements(layout: Layout, sizes: Mapping[str, int]) -> list[dict[str, Any]]:
    """For each mesh axis, the name of a class in `torch.distributed.tensor.placement_types` and its arguments.

    DTensor slices a dimension in the mesh's order. An axis that slices inside a later one is a strided shard.
    """
    roles, order = layout.roles, list(sizes)
    found: list[dict[str, Any]] = []
    for index, axis in enumerate(order):
        role = roles.get(axis, "copy")
        if not isinstance(role, int):
            found.append({"type": "Partial" if role == "sum" else "Replicate"})
            continue
        outer = layout.shard[role][: layout.shard[role].index(axis)]
        factor = math.prod(sizes[other] for other in outer if other in order[index:])
        strided = {"type": "_StridedShard", "dim": role, "split_factor": factor}
        found.append(strided if factor > 1 else {"type": "Shard", "dim": role})
    return found
