"""Running stages that are not a chain, which `torch.distributed.pipelining` has no place for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ffcli.run.pytorch.interpreter.program import PlacedTensor, StageProgram
from ffcli.run.pytorch.interpreter.stage import StageRunner
from ffcli.run.pytorch.schedule import Forward


class BranchSchedule:
    """Each microbatch goes forward and then back, and a tensor goes straight to the stages that read it.

    Every device goes through all the stages in one order, and skips what is not its own. So each send meets its
    receive, and stages that need nothing of each other run side by side.
    """

    def __init__(
        self, stages: Sequence[StageProgram], runners: Mapping[int, StageRunner], group: dist.ProcessGroup
    ) -> None:
        self.stages, self.own, self.group = stages, list(runners), group
        self.runner = runners[self.own[0]]
        self.makers = {value: number for number, stage in enumerate(stages[:-1]) for value in stage.outputs}

    def step(self, forwards: Sequence[Forward]) -> list[Tensor]:
        """As `PipelineSchedule.step`."""
        losses = []
        for index in range(self.runner.microbatches.count):
            losses += self._microbatch(index, dict(zip(self.own, forwards, strict=True)))
        return losses

    def _microbatch(self, index: int, forwards: Mapping[int, Forward]) -> list[Tensor]:
        made: dict[PlacedTensor, Tensor] = {}
        received: dict[tuple[int, PlacedTensor], Tensor] = {}
        losses: list[Tensor] = []
        for number, stage in enumerate(self.stages):
            for value in stage.inputs:
                if (shard := self._pass(value, made.get(value), self.makers[value], number)) is not None:
                    received[number, value] = shard.requires_grad_(self._has_gradient(value))
            if number in forwards:
                results = forwards[number](index, [received[number, value] for value in stage.inputs])
                if number == len(self.stages) - 1:
                    losses += results
                else:
                    made.update(zip(stage.outputs, results, strict=True))

        seeds = {len(self.stages) - 1: [(loss, torch.ones_like(loss)) for loss in losses]}
        for number in reversed(range(len(self.stages))):
            if pairs := [pair for pair in seeds.pop(number, ()) if pair[0].requires_grad]:
                torch.autograd.backward(*zip(*pairs, strict=True))
            for value in filter(self._has_gradient, self.stages[number].inputs):
                own, maker = received.pop((number, value), None), self.makers[value]
                sent = None if own is None else torch.zeros_like(own) if own.grad is None else own.grad
                if (gradient := self._pass(value, sent, number, maker)) is not None:
                    seeds.setdefault(maker, []).append((made[value], gradient))
        return [loss.detach() for loss in losses]

    def _has_gradient(self, value: PlacedTensor) -> bool:
        return torch.is_grad_enabled() and self.runner.program.model.info[value.name].requires_grad

    def _pass(self, value: PlacedTensor, shard: Tensor | None, source: int, target: int) -> Tensor | None:
        """Move a shard or its gradient from one stage to another. Only the target's device gets a result."""
        pipeline_rank = self.runner.program.pipeline_rank
        if source in self.own:
            assert shard is not None
            if target in self.own:
                return shard.detach()
            dist.send(shard.detach().contiguous(), group=self.group, group_dst=pipeline_rank(target))
        elif target in self.own:
            shard = self.runner.empty_shard(value, self.runner.devices.device)
            dist.recv(shard, group=self.group, group_src=pipeline_rank(source))
            return shard
        return None
