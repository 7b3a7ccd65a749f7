"""The step: everything that one device does to train on one batch.

    model + workload + strategy  ->  the step  ->  time | peak memory | a run | a trainer's settings

A step is a pipeline of stages, each a list of segments. For every microbatch, a segment gathers its weights if they
are sharded, runs its block of instructions forward, and later runs it backward and reduces its gradients. Tensors that
cross stages are sent. At the end gradients are reduced over their copies and the optimizer runs.

Nothing is unrolled: a repeated layer is lowered once, and microbatches are counted.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ffcli.ir.tensor import Layout
from ffcli.parallel.routes import with_role
from ffcli.step.choices import Choices
from ffcli.step.instructions import Collective, element_bytes
from ffcli.step.lowering import LoweredSegment, lower
from ffcli.step.mesh import PIPELINE
from ffcli.step.parameters import Parameter, exchanges, footprint, replication, shard_dimension, storage
from ffcli.step.segments import Pipeline
from ffcli.step.sharding import Sharding


class Message(NamedTuple):
    """A collective that each device of a stage takes part in, so many `times` a step."""

    kind: str
    axes: tuple[str, ...]
    #: The larger of what a device holds before and after, and the width of each.
    elements: float
    element_bytes: float
    stage: int
    times: int
    #: `activations`, `experts`, `loss`, `weights`, `gradients` or `stages`.
    purpose: str
    #: The node, the weight or the tensor that it is for. The loss has none.
    name: str | None

    @property
    def bytes(self) -> float:
        return self.elements * self.element_bytes


class Step:
    """One training step of a sharded model."""

    def __init__(self, sharding: Sharding, pipeline: Pipeline, choices: Choices) -> None:
        self.sharding, self.pipeline, self.choices = sharding, pipeline, choices
        self.model, self.mesh, self.workload = sharding.model, sharding.mesh, sharding.model.workload
        self.segments = pipeline.partition.segments
        self.microbatches = choices.microbatches(self.model.batch.size)

    @cached_property
    def examples(self) -> list[LoweredSegment]:
        """Each kind of segment, lowered, with the names of the first segment of that kind."""
        return [lower(segment, self.sharding, self.choices) for segment in self.pipeline.partition.examples]

    def lowered(self, number: int) -> LoweredSegment:
        """One segment, lowered, with its own names."""
        return lower(self.segments[number], self.sharding, self.choices)

    def parameter(self, name: str) -> Parameter:
        """One of the model's weights that a node reads."""
        partition = self.pipeline.partition
        number = partition.segment_of[self.model.readers[name][-1][0]]
        parameter = self.examples[partition.kinds[number]].parameters[self.segments[number].weights.index(name)]
        return parameter._replace(name=name)

    def stored_layout(self, name: str) -> Layout:
        """How a weight is stored. Slices are equal, so one that no shard group divides is shown whole."""
        layout = self.sharding.made(name)
        assert layout is not None
        if not self.choices.shard_weights:
            return layout
        parameter = self.parameter(name)
        axes = replication(parameter, self.choices, self.mesh).shard_axes
        dimension = shard_dimension(parameter.shape, self.mesh.size(axes))
        if not axes or dimension is None or parameter.shape[dimension] % self.mesh.size(axes):
            return layout
        return with_role(layout, axes, dimension, self.mesh.order)

    def messages(self) -> Iterator[Message]:
        """All the communication of a step."""
        segments = [self.lowered(number) for number in range(len(self.segments))]
        for lowered, stage in zip(segments, self.pipeline.stage_of, strict=True):
            for instruction in (*lowered.forward, *lowered.recompute, *lowered.backward):
                if isinstance(instruction, Collective):
                    yield self._message(instruction, stage)
            for parameter in lowered.parameters:
                yield from self._parameter_messages(parameter, stage)
        yield from self._stage_messages()
        yield from self._tied_messages(segments)

    def _message(self, collective: Collective, stage: int) -> Message:
        purpose = "loss" if collective.node is None else "experts" if collective.experts_per_token else "activations"
        kind, axes, width = collective.kind, collective.axes, element_bytes(collective.dtype)
        return Message(kind, axes, collective.elements, width, stage, self.microbatches, purpose, collective.node)

    def _parameter_messages(self, parameter: Parameter, stage: int, only: str | None = None) -> Iterator[Message]:
        groups = replication(parameter, self.choices, self.mesh)
        shards = self.mesh.size(groups.shard_axes)
        for kind, axes, elements, width, phase in exchanges(parameter, self.workload, self.choices, groups, shards):
            if only in (None, phase):
                times = 1 if phase == "update" else self.microbatches
                purpose = "weights" if kind == "all_gather" else "gradients"
                yield Message(kind, axes, elements, width, stage, times, purpose, parameter.name)

    def _stage_messages(self) -> Iterator[Message]:
        axes, count = self.mesh.of(PIPELINE), self.microbatches
        for name, source, target, kind, output in self.pipeline.transfers:
            if (source - target) % self.pipeline.degree:
                tensor = self.examples[kind].outputs[output]
                for stage in (source, target) if tensor.requires_grad else (source,):
                    yield Message(
                        "send", axes, tensor.elements, element_bytes(tensor.dtype), stage, count, "stages", name
                    )

    def _tied_messages(self, segments: list[LoweredSegment]) -> Iterator[Message]:
        """Each rank that holds a tied weight updates its own copy, with the sum of all their gradients."""
        pipeline = self.pipeline
        for name, readers in pipeline.tied_weights.items():
            last_on_rank = {pipeline.stage_of[reader] % pipeline.degree: reader for reader in readers}
            for reader in last_on_rank.values():
                stage = pipeline.stage_of[reader]
                parameter = segments[reader].parameters[self.segments[reader].weights.index(name)]
                if not parameter.trainable:
                    continue
                if not parameter.is_owned:
                    yield from self._parameter_messages(parameter._replace(is_owned=True), stage, "update")
                shards = self.mesh.size(replication(parameter, self.choices, self.mesh).shard_axes)
                width = storage(parameter, self.workload).gradient
                elements = math.ceil(footprint(parameter, self.workload, self.choices, shards).gradients / width)
                yield Message("all_reduce", self.mesh.of(PIPELINE), elements, width, stage, 1, "gradients", name)
