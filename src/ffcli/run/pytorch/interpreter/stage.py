"""Running one stage's nodes on this device's shards of one microbatch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ffcli.ir.graph import Node
from ffcli.ir.shards import LEFT_OUT, LocalShards, Region
from ffcli.ops.attention import Attending
from ffcli.ops.experts import Experts
from ffcli.ops.unary import Dropout
from ffcli.parallel.routes import route, with_role
from ffcli.run.pytorch.all_to_all import dispatch_and_combine
from ffcli.run.pytorch.interpreter.devices import Devices
from ffcli.run.pytorch.interpreter.kernels import Kernels
from ffcli.run.pytorch.interpreter.microbatches import Microbatches
from ffcli.run.pytorch.interpreter.program import PlacedTensor, Program, SegmentProgram, StageProgram, Task
from ffcli.run.pytorch.interpreter.statistics import RunningStatistics
from ffcli.run.pytorch.interpreter.weights import StepWeights
from ffcli.step.stacks import STACKS


@dataclass(frozen=True)
class Feed:
    """What all the microbatches of a step share."""

    #: Inputs and supplied constants, whole. Only the shard that is read goes to the device.
    sources: Mapping[str, Tensor]
    weights: StepWeights
    statistics: RunningStatistics
    #: Gives a seed for a place in the step. With None, dropout is the identity.
    seed_of: Callable[..., int] | None = None


@dataclass(frozen=True, eq=False)
class _Deferred:
    """A tensor that each reader computes for itself, and again in the backward pass, so that it is never kept."""

    compute: Callable[..., list[Tensor]]
    #: The stored tensors that `compute` takes.
    tensors: tuple[Tensor, ...]

    @classmethod
    def of(cls, run: Callable[..., list[Tensor]], operands: Sequence[Any]) -> _Deferred:
        """The result of `run` on operands that may be deferred themselves."""
        distinct = {id(x): x if isinstance(x, cls) else cls(lambda x: [x], (x,)) for x in operands}
        order = [list(distinct).index(id(x)) for x in operands]
        parts = [(part.compute, len(part.tensors)) for part in distinct.values()]

        def compute(*tensors: Tensor) -> list[Tensor]:
            rest = iter(tensors)
            values = [part(*islice(rest, count))[0] for part, count in parts]
            return run(*(values[index] for index in order))

        return cls(compute, tuple(tensor for part in distinct.values() for tensor in part.tensors))

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors[0].dtype


class _RegatherHooks(torch.autograd.graph.saved_tensors_hooks):  # type: ignore[misc]
    """Within this context, autograd saves the way to make a tensor in place of each one that is `dropped`."""

    def __init__(self) -> None:
        # By storage, since operators save views of what they are given.
        self._makers: WeakKeyDictionary[Any, Callable[[], Tensor]] = WeakKeyDictionary()
        makers = self._makers

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if (make := makers.get(tensor.untyped_storage())) is None:
                kept = tensor.detach()  # the tensor itself may refer to the node that saves it
                return lambda: kept
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: make().as_strided(*view)

        super().__init__(pack, lambda packed: packed())

    def dropped(self, tensor: Tensor, make: Callable[[], Tensor]) -> None:
        """All who save the tensor share one call of `make`, whose result lives until the last has used it."""
        self._makers[tensor.untyped_storage()] = cache(make)


class StageRunner:
    """One stage, for a batch that is cut into the given microbatches."""

    def __init__(
        self, stage: StageProgram, program: Program, microbatches: Microbatches, devices: Devices, kernels: Kernels
    ) -> None:
        self.stage, self.program, self.microbatches = stage, program, microbatches
        self.devices, self.kernels = devices, kernels
        #: How each tensor that this stage computes or receives is made.
        self.made = {value.name: value for segment in stage.segments for task in segment.tasks for value in task.writes}
        for value in stage.inputs:
            if value.layout == program.produced_layout(value.name):
                self.made.setdefault(value.name, value)
        #: For each segment, what must outlive it.
        self.kept: list[set[PlacedTensor]] = []
        needed = set(stage.outputs)
        for segment in reversed(stage.segments):
            self.kept.insert(0, set(needed))
            read = (value for task in segment.tasks for value in task.reads if value)
            needed.update(self.made[value.name] for value in read if value.name in self.made)

    def forward(self, feed: Feed, index: int, received: Sequence[Tensor]) -> list[Tensor]:
        """The tensors that the stage hands on, for the microbatch of this index."""
        shards = dict(zip(self.stage.inputs, received, strict=True))
        for segment, kept in zip(self.stage.segments, self.kept, strict=True):
            run = _SegmentRun(self, segment, kept, feed, index)
            shards = run.checkpointed(shards) if segment.is_recomputed else run.plain(shards)
        return [shards[value] for value in self.stage.outputs]

    def region(self, value: PlacedTensor) -> Region:
        """Where this device's shard lies within a microbatch of a tensor."""
        model = self.program.model
        shape = self.microbatches.shape(model.info[value.name].shape, value.axis)
        return self.devices.region(shape, model.graph.tensors[value.name].dtype, value.layout)

    def empty_shard(self, value: PlacedTensor, device: torch.device | str) -> Tensor:
        """Room for this device's shard of a tensor."""
        region = self.region(value)
        return torch.empty(region.size, dtype=self.kernels.dtype(region.dtype), device=device)


class _SegmentRun:
    """One segment for one microbatch. A tensor is redistributed for its first reader, and freed after its last."""

    def __init__(
        self, runner: StageRunner, segment: SegmentProgram, kept: set[PlacedTensor], feed: Feed, index: int
    ) -> None:
        self.runner, self.segment, self.kept, self.feed, self.index = runner, segment, kept, feed, index
        self.program, self.devices, self.microbatches = runner.program, runner.devices, runner.microbatches
        self.hooks: _RegatherHooks | None = None

    def plain(self, shards: dict[PlacedTensor, Tensor]) -> dict[PlacedTensor, Tensor]:
        if self.segment.regathered or self.feed.weights.is_sharded:
            self.hooks = _RegatherHooks()
        with self.hooks or nullcontext():
            shards = self._run(shards)
        self.hooks = None
        return shards

    def checkpointed(self, shards: dict[PlacedTensor, Tensor]) -> dict[PlacedTensor, Tensor]:
        """Weights that the backward pass has no use for are gathered ahead, so that recomputation does not."""
        ahead = {
            PlacedTensor(name, self.program.produced_layout(name)): self.feed.weights.use(name)
            for name in sorted(self.segment.forward_only)
        }
        stack = STACKS[self.program.model.workload.stack]
        with set_checkpoint_early_stop(stack.stops_recomputing_early):
            return checkpoint(lambda: self._run(shards | ahead), use_reentrant=False)  # type: ignore[no-any-return]

    def _run(self, shards: dict[PlacedTensor, Tensor]) -> dict[PlacedTensor, Tensor]:
        tasks, results = self.segment.tasks, self.segment.results
        last_use = {value.name: task.node_id for task in tasks for value in (*task.reads, *task.writes) if value}
        for value in results:
            last_use.pop(value.name, None)
        live: dict[str, dict[PlacedTensor, Tensor]] = {}
        while shards:
            value, shard = shards.popitem()
            live.setdefault(value.name, {})[value] = shard
        for task in tasks:
            outputs = self._compute(task, [value and self._read(value, live) for value in task.reads])
            live.update({value.name: {value: shard} for value, shard in zip(task.writes, outputs, strict=True)})
            del outputs
            for name in {value.name for value in (*task.reads, *task.writes) if value}:
                if last_use.get(name) == task.node_id:
                    live[name] = {value: shard for value, shard in live[name].items() if value in self.kept}
        for value in results:
            self._read(value, live)
        return {value: shard for held in live.values() for value, shard in held.items() if value in self.kept}

    def _read(self, want: PlacedTensor, live: dict[str, dict[PlacedTensor, Tensor]]) -> Tensor:
        name, program = want.name, self.program
        held = live.setdefault(name, {})
        if want in held:
            return held[want]
        if name not in program.model.makers and name not in program.storage:
            sources, node = self.feed.sources, program.model.graph.producers[name]
            whole = sources[name] if name in sources else self.runner.kernels.source(node)
            shard = self.devices.local_shard(self.microbatches.share(whole, want.axis, self.index), want.layout)
            held[want] = self.runner.kernels.tensor(shard, program.model.graph.tensors[name].dtype)
            return held[want]

        have = self.runner.made.get(name) or PlacedTensor(name, program.produced_layout(name))
        if have not in held:
            held[have] = self.feed.weights.use(name)
            if self.hooks and self.feed.weights.is_sharded and program.storage[name].groups.shard_axes:
                self.hooks.dropped(held[have], partial(self.feed.weights.value, name))
        shard = held[have]
        if isinstance(shard, _Deferred):
            shard = held[have] = shard.compute(*shard.tensors)[0]
        if have.axis != want.axis:
            shard, have = self._microbatch_of(shard, have, want.axis)
        held[want] = self.devices.redistribute(shard, have.layout, want.layout)
        if self.hooks and (name, want.layout) in self.segment.regathered:
            transitions = route(have.layout, want.layout, self.devices.order)
            self.hooks.dropped(held[want], partial(self.devices.apply_transitions, shard.detach(), transitions))
        return held[want]

    def _microbatch_of(self, shard: Tensor, have: PlacedTensor, axis: int | None) -> tuple[Tensor, PlacedTensor]:
        """A shard has its part of every microbatch only if no axes but the data axes slice its samples."""
        assert axis is not None and have.axis is None
        layout, slicing = have.layout, have.layout.shard[axis]
        if slicing not in ((), self.program.data_axes):
            layout = with_role(layout, slicing, "copy", self.devices.order)
            shard = self.devices.redistribute(shard, have.layout, layout)
        share = self.microbatches.share(shard, axis, self.index, one_replica=bool(layout.shard[axis]))
        return share, PlacedTensor(have.name, layout, axis)

    def _compute(self, task: Task, operands: Sequence[Tensor]) -> list[Tensor]:
        node, statistics = self.program.model.nodes[task.node_id], self.feed.statistics
        at = LocalShards(
            [self._region(task, value) for value in task.reads], [self._region(task, x) for x in task.writes]
        )
        if (result := statistics.evaluate(task, node.op, at, operands)) is not None:
            return [result]
        seed = None
        draws_a_mask = isinstance(node.op, Dropout) or bool(getattr(node.op, "dropout", 0))
        if self.feed.seed_of and draws_a_mask:
            # Devices with copies of a shard, or terms of it, draw the same mask.
            seed = self.feed.seed_of(task.node_id, self.index, *at.output.start)
            at = at._replace(random=partial(np.random.default_rng, seed))
        run = partial(_run_node, self.runner.kernels, node, at, seed)

        if self._is_deferred(task):
            return [_Deferred.of(run, operands)]
        if any(isinstance(x, _Deferred) for x in operands):
            fused = _Deferred.of(run, operands)
            results = list(checkpoint(fused.compute, *fused.tensors, use_reentrant=False))
        elif isinstance(node.op, Experts) and self.program.mesh.expert_axes:
            results = [self._dispatched(run, at, operands)]
        elif isinstance(node.op, Attending) and self.program.choices.recompute == "selective":
            results = list(checkpoint(run, *operands, use_reentrant=False))
        else:
            results = run(*operands)
        statistics.observe(task, self.index, operands[0], results[0])
        return results

    def _is_deferred(self, task: Task) -> bool:
        """The elementwise parts of a batch norm are one kernel to the plan, which stores none of their results."""
        kind, result = self.program.model.kinds[task.node_id], task.writes[0]
        is_read_later = result in self.kept or result.name in self.program.sharding.results
        return kind.traits.in_batch_norm and kind.op.family == "elementwise" and not is_read_later

    def _dispatched(self, run: Callable[..., list[Tensor]], at: LocalShards, operands: Sequence[Tensor]) -> Tensor:
        tokens, chosen, scores, *weights = operands
        first, count = at.operands[3].start[0], len(weights[0])

        def own_experts(rows: Tensor, numbers: Tensor, ones: Tensor) -> Tensor:
            return run(rows, numbers + first, ones, *weights)[0]

        rows, chosen, scores = (x.reshape(-1, x.shape[-1]) for x in (tokens, chosen, scores))
        group = self.devices.groups[self.program.mesh.expert_axes]
        return dispatch_and_combine(own_experts, rows, chosen, scores, count, group).view(tokens.shape)

    def _region(self, task: Task, value: PlacedTensor | None) -> Region:
        if value is None:
            return LEFT_OUT
        within = self.runner.region(value)
        if self.microbatches.reduces_over_batch(self.program.model.nodes[task.node_id]):
            return within
        return self.microbatches.in_batch(within, value.axis, self.index)


def _run_node(kernels: Kernels, node: Node, at: LocalShards, seed: int | None, *operands: Tensor) -> list[Tensor]:
    if seed is not None:
        torch.manual_seed(seed)
    elif isinstance(node.op, Dropout) and node.op.rate and operands[0].requires_grad:
        # A mask that keeps everything, so that recomputation runs as far as it does with a real one.
        return [operands[0] * operands[0].new_ones(())]
    return kernels.run(node, at, operands)
