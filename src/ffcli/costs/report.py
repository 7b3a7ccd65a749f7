"""A priced step, node by node and moment by moment, for pictures."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ffcli.costs.hardware import Hardware
from ffcli.costs.schedule import StepMemory
from ffcli.costs.step import price_step
from ffcli.ir.graph import Graph
from ffcli.ir.names import common_prefix
from ffcli.ops.experts import Experts
from ffcli.parallel.routes import Redistribution, redistributions
from ffcli.step.instructions import Kernel, LocalTensor, element_bytes
from ffcli.step.lowering import LoweredSegment
from ffcli.step.parameters import footprint, replication
from ffcli.step.reading import origins
from ffcli.step.step import Step


class PricedCollective(NamedTuple):
    """One collective of a redistribution's forward pass, for one microbatch."""

    kind: str
    axes: tuple[str, ...]
    #: The larger of what a device holds before and after.
    bytes: float
    #: Its whole time, of which computation may hide some.
    seconds: float


class TimelineSpan(NamedTuple):
    """A stretch of one device's time: a segment's pass, or what ends the step."""

    #: `forward`, `backward` (with any recomputation and the loss), `gradient_sync` or `update`.
    phase: str
    #: The scope that the segment's nodes share, or its last node's name. None for what ends the step.
    label: str | None
    start: float
    seconds: float
    #: The part of `seconds` in which it waits for collectives on activations.
    waiting: float
    #: The most that is live within it.
    memory: StepMemory


class PlanReport:
    """The figures of a plan. Names are those of the plan's graph."""

    def __init__(self, graph: Graph, step: Step, hardware: Hardware) -> None:
        self.graph, self.step, self.hardware = graph, step, hardware
        self.schedule = price_step(step, hardware)

    @cached_property
    def dtypes(self) -> dict[str, str]:
        """The type that each tensor is trained in."""
        info = self.step.model.info
        return {name: info[origin].dtype for name, origin in self._origins.items() if name}

    @cached_property
    def seconds(self) -> dict[str, float]:
        """Each node's share of one device's forward, recomputed and backward passes in a whole step.

        A segment also spends time that is no one kernel's: accumulating gradients, routing tokens, and waiting for
        launches. That is spread over its nodes in proportion, so that they add up to what the plan says.
        """
        partition, seconds = self.step.pipeline.partition, {}
        of_kind = {kind: self._seconds_in_segment(kind) for kind in set(partition.kinds)}
        for number, kind in enumerate(partition.kinds):
            counterparts = partition.counterparts(number)
            for name, time in of_kind[kind].items():
                seconds[counterparts[name]] = self.step.microbatches * time
        return seconds

    def _seconds_in_segment(self, kind: int) -> dict[str, float]:
        """For one microbatch, by the names of the nodes in the one segment of that kind that was lowered."""
        lowered, cost = self.step.examples[kind], self.schedule.segments[kind]
        kernels: dict[str, float] = defaultdict(float)
        for instruction in (*lowered.forward, *lowered.recompute, *lowered.backward):
            if isinstance(instruction, Kernel) and instruction.node is not None:
                kernels[instruction.node] += self.hardware.kernel_seconds(instruction)
        whole = cost.forward + cost.recompute + cost.backward + self._storing_gradients(kind)
        scale = whole / (sum(kernels.values()) or 1)
        return {name: scale * time for name, time in kernels.items()}

    def _storing_gradients(self, kind: int) -> float:
        state = self.schedule.states[kind]
        return state.accumulating if self.step.microbatches > 1 else state.casting

    @cached_property
    def bytes(self) -> dict[str, float]:
        """What one device keeps for each node: a weight with its gradient and state, or activations in flight."""
        step, model, pipeline = self.step, self.step.model, self.step.pipeline
        held: dict[str, float] = defaultdict(float)
        for name, node in model.weights.items():
            if name in model.readers:
                parameter = step.parameter(name)
                shards = step.mesh.size(replication(parameter, step.choices, step.mesh).shard_axes)
                held[node.name] = sum(footprint(parameter, step.workload, step.choices, shards))
        for number, kind in enumerate(pipeline.partition.kinds):
            counterparts = pipeline.partition.counterparts(number)
            chunk, rank = divmod(pipeline.stage_of[number], pipeline.degree)
            in_flight = self.schedule.in_flight(rank)[chunk]
            for tensor, reader in _saved_activations(step.examples[kind]):
                # A tensor from an earlier segment is charged to its reader, and the loss's to the segment's first node.
                owner = counterparts.get(tensor.name) or counterparts[reader or next(iter(counterparts))]
                held[owner] += in_flight * tensor.resident
        return dict(held)

    @cached_property
    def collectives(self) -> dict[str, list[PricedCollective]]:
        """The collectives of each redistribution, by the name of the tensor that it ends in."""
        return {run.result: self._sent(run) for run in redistributions(self.graph)}

    @cached_property
    def timeline(self) -> list[TimelineSpan]:
        """One microbatch going forward and back through the stage in which memory peaks, and the end of the step.

        A step has `step.microbatches` of those, so the spans do not add up to its time.
        """
        schedule, step = self.schedule, self.step
        peak, time = schedule.peak(), schedule.time()
        first, spans, clock = step.pipeline.stage_of.index(peak.stage), [], 0.0
        for moment, memory in schedule.walk(peak.stage):
            number = first + moment.segment
            kind = step.pipeline.partition.kinds[number]
            cost = schedule.segments[kind]
            if moment.phase == "forward":
                computing, waiting = cost.forward, cost.forward_collectives
            else:
                computing = cost.recompute + cost.backward + cost.loss + self._storing_gradients(kind)
                waiting = cost.backward_collectives
            spans.append(TimelineSpan(moment.phase, self._label(number), clock, computing + waiting, waiting, memory))
            clock += computing + waiting
        persistent = schedule.persistent(step.pipeline.ranks[peak.rank])
        spans.append(TimelineSpan("gradient_sync", None, clock, time.gradient_sync, time.gradient_sync, persistent))
        spans.append(TimelineSpan("update", None, clock + time.gradient_sync, time.optimizer, 0.0, persistent))
        return spans

    @cached_property
    def _origins(self) -> dict[str, str]:
        return origins(self.graph)

    def _label(self, number: int) -> str:
        nodes = [self.step.model.nodes[node_id] for node_id in self.step.segments[number].nodes]
        return ".".join(common_prefix([node.scope for node in nodes])) or nodes[-1].name

    def _sent(self, run: Redistribution) -> list[PricedCollective]:
        """Around a mixture of experts, the graph's gather and reduction stand for all-to-alls of the routed tokens."""
        step, mesh = self.step, self.step.mesh
        info = step.model.info[self._origins[run.source]]
        size = math.prod(info.shape) * element_bytes(info.dtype) / (step.microbatches if info.batched else 1)
        neighbours = (self.graph.producers[run.source], *self.graph.consumers[run.result])
        mixture = (
            next((node for node in neighbours if isinstance(node.op, Experts)), None) if mesh.expert_axes else None
        )
        sent = []
        for transition in run.transitions:
            is_routing = mixture and not info.from_weights and set(transition.axes) <= set(mesh.expert_axes)
            if transition.kind and not is_routing:
                sent.append(self._timed(transition.kind, transition.axes, size / transition.share(mesh.sizes)))
        if mixture and (run.source == mixture.outputs[0].name or run.result == mixture.inputs[0]):
            node_id = step.model.makers[self._origins[mixture.outputs[0].name]][0]
            shards = mesh.size(axis for axes in step.sharding.nodes[node_id].inputs[0].shard for axis in axes)
            chosen = step.model.kinds[node_id].operands[1].shape[-1]
            sent.append(self._timed("all_to_all", mesh.expert_axes, size * chosen / shards))
        return sent

    def _timed(self, kind: str, axes: tuple[str, ...], size: float) -> PricedCollective:
        return PricedCollective(
            kind, axes, size, self.hardware.network.seconds(kind, size, *self.step.mesh.group(axes))
        )


def _saved_activations(lowered: LoweredSegment) -> Iterator[tuple[LocalTensor, str | None]]:
    """What a segment's backward pass reads of its forward pass, each with the node that reads it first."""
    seen: set[LocalTensor] = set()
    for instruction in (*lowered.recompute, *lowered.backward):
        for read in instruction.reads:
            tensor = read.base or read
            if tensor not in seen and tensor.use == "activations":
                seen.add(tensor)
                yield tensor, instruction.node
        seen.update(instruction.writes)
