"""Batch normalization's running statistics, which training keeps and evaluation uses.

A graph's batch norm has only the batch's statistics. Where the batch is split, the plan has it in parts, of which
two take the mean and the variance.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ffcli.ir.shards import LocalShards
from ffcli.ir.tensor import Layout
from ffcli.ops.norm import BatchNorm
from ffcli.parallel.routes import route
from ffcli.run.pytorch.interpreter.devices import Devices
from ffcli.run.pytorch.interpreter.program import Program, Task

DEFAULT_MOMENTUM = 0.1


class TrackedNorm(NamedTuple):
    """One batch norm. Its buffers are named after it, as PyTorch's are."""

    name: str
    channels: int
    #: None asks for the plain mean of all batches' statistics.
    momentum: float | None
    #: How many numbers a microbatch has in each channel.
    per_channel: int
    #: The ids of the nodes that take the mean and the variance. They are one where it is not in parts.
    mean: int
    variance: int


def find_norms(program: Program) -> list[TrackedNorm]:
    """The batch norms that use the batch's statistics."""
    model, norms = program.model, []
    record: Mapping[str, Any] = program.graph.plan or {}
    momenta = record.get("batch_norm_momentum", {})
    means: dict[str, int] = {}
    for node_id, (node, kind) in enumerate(zip(model.nodes, model.kinds, strict=True)):
        shape = kind.operands[0].shape
        if isinstance(node.op, BatchNorm) and node.op.statistics == "batch":
            name, momentum, mean = node.name, node.op.momentum, node_id
        elif kind.traits.in_batch_norm and node.op.name == "reduce_mean" and ".reduce_mean" in node.name:
            name = node.name.rpartition(".reduce_mean")[0]
            momentum, mean = momenta.get(name, DEFAULT_MOMENTUM), means.setdefault(name, node_id)
            if mean == node_id:
                continue
        else:
            continue
        count = math.prod(shape) // max(shape[1], 1) // program.microbatch_count
        norms.append(TrackedNorm(name, shape[1], momentum, count, mean, node_id))
    return norms


class RunningStatistics:
    """The norms of one step. `buffers` has each one's running mean, running variance and number of batches, whole."""

    def __init__(self, buffers: Mapping[TrackedNorm, Sequence[Tensor]], devices: Devices, *, training: bool) -> None:
        self.buffers, self.devices, self.training = buffers, devices, training
        self._norms = {node_id: norm for norm in buffers for node_id in (norm.mean, norm.variance)}
        #: For each norm, microbatch and statistic, this device's shard and its layout.
        self._seen: dict[tuple[TrackedNorm, int, int], tuple[Tensor, Layout]] = {}

    def evaluate(self, task: Task, op: object, at: LocalShards, operands: Sequence[Tensor]) -> Tensor | None:
        """In evaluation, a node's result by the running statistics. None for a node that runs as always."""
        if self.training or task.node_id not in self._norms:
            return None
        norm, layout = self._norms[task.node_id], task.writes[0].layout
        mean, variance, _ = self.buffers[norm]
        if isinstance(op, BatchNorm):
            channels = Layout((layout.shard[1],))
            running = (self.devices.local_shard(x, channels).to(operands[0].dtype) for x in (mean, variance))
            return op.model_copy(update={"statistics": "running"}).pytorch(at, *operands, *running)
        whole = (mean if task.node_id == norm.mean else variance).view(1, -1, *[1] * (len(layout.shard) - 2))
        return self.devices.local_shard(whole, layout).to(operands[0].dtype)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def observe(self, task: Task, microbatch: int, operand: Tensor, result: Tensor) -> None:
        """In training, note what a node found. Noting it again, in recomputation, changes nothing."""
        if not self.training or task.node_id not in self._norms:
            return
        norm, layout = self._norms[task.node_id], task.writes[0].layout
        if norm.mean != norm.variance:
            by_channel = layout._replace(shard=(layout.shard[1],))
            self._seen[norm, microbatch, int(task.node_id == norm.variance)] = result.detach().flatten(), by_channel
            return
        wide = operand.to(torch.promote_types(operand.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, [0, *range(2, operand.ndim)], correction=0)
        for which, shard in enumerate((mean, variance)):
            self._seen[norm, microbatch, which] = shard, layout._replace(shard=(layout.shard[1],))

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def update(self, samples_scale: int = 1) -> None:
        """Bring the buffers up to date, microbatch by microbatch. Each had `samples_scale` times the plan's samples."""
        order = self.devices.order
        for (norm, _, which), (shard, layout) in sorted(self._seen.items(), key=lambda item: item[0][1:]):
            running, batches = self.buffers[norm][which], self.buffers[norm][2]
            whole = self.devices.apply_transitions(shard, route(layout, Layout(((),), copy=order), order)).to(
                running.dtype
            )
            count = norm.per_channel * samples_scale
            if which == 0:
                batches += 1
            elif count > 1:
                whole = whole * count / (count - 1)
            running.lerp_(whole, 1 / int(batches) if norm.momentum is None else norm.momentum)
        self._seen.clear()
