"""Running stages that are not a chain, which `torch.distributed.pipelining` has no place for."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from ffcli.run.pytorch.script import Value
from ffcli.run.pytorch.spread import PIPELINE
from ffcli.run.pytorch.stage import Feed, StageModule


class Branches:
    """Each microbatch goes forward and then back, and a tensor goes straight to the stages that read it.

    Every device goes through all the stages in one order, and skips what is not its own. So each send meets its
    receive, and stages that need nothing of each other run side by side.
    """

    def __init__(self, modules: Sequence[StageModule]) -> None:
        self.modules, self.any = {module.number: module for module in modules}, modules[0]
        self.script, self.group = self.any.script, self.any.devices.lines[PIPELINE].get_group()
        self.makers = {v: number for number, stage in enumerate(self.script.stages[:-1]) for v in stage.outputs}

    def step(self, feed: Feed) -> list[torch.Tensor]:
        """As `Pipeline.step`."""
        return [loss for index in range(self.script.microbatches.count) for loss in self._microbatch(index, feed)]

    def _microbatch(self, index: int, feed: Feed) -> list[torch.Tensor]:
        stages, data = self.script.stages, self.script.program.data
        made: dict[Value, torch.Tensor] = {}
        received: dict[tuple[int, Value], torch.Tensor] = {}
        losses: list[torch.Tensor] = []
        for number, stage in enumerate(stages):
            for value in stage.inputs:
                if (piece := self._pass(value, made.get(value), self.makers[value], number)) is not None:
                    received[number, value] = piece.requires_grad_(data[value.name].learns)
            if module := self.modules.get(number):
                results = module(*(received[number, value] for value in stage.inputs), microbatch=index, feed=feed)
                if module.is_last:
                    losses += results
                else:
                    made.update(zip(stage.outputs, results, strict=True))

        seeds = {len(stages) - 1: [(loss, torch.ones_like(loss)) for loss in losses]}
        for number in reversed(range(len(stages))):
            if pairs := [pair for pair in seeds.pop(number, ()) if pair[0].requires_grad]:
                torch.autograd.backward(*zip(*pairs, strict=True))
            for value in (value for value in stages[number].inputs if data[value.name].learns):
                own, maker = received.pop((number, value), None), self.makers[value]
                sent = None if own is None else torch.zeros_like(own) if own.grad is None else own.grad
                if (gradient := self._pass(value, sent, number, maker)) is not None:
                    seeds.setdefault(maker, []).append((made[value], gradient))
        return [loss.detach() for loss in losses]

    def _pass(self, value: Value, piece: torch.Tensor | None, source: int, target: int) -> torch.Tensor | None:
        """Move a piece or its gradient from one stage to another. Only the target's device gets a result."""
        host = self.script.spread.host
        if source in self.modules:
            assert piece is not None
            if target in self.modules:
                return piece.detach()
            dist.send(piece.detach(), group=self.group, group_dst=host(target))
        elif target in self.modules:
            piece = self.any.blank(value, self.any.kernels.device)
            dist.recv(piece, group=self.group, group_src=host(source))
            return piece
        return None
