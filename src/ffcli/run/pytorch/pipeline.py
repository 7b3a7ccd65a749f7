"""Running a step's microbatches through this device's stages, with `torch.distributed.pipelining`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import pipelining

from ffcli.run.pytorch.script import Value
from ffcli.run.pytorch.spread import PIPELINE
from ffcli.run.pytorch.stage import Feed, StageModule


class Pipeline:
    """With one stage there is nothing to schedule: each microbatch goes forward and then back."""

    def __init__(self, modules: Sequence[StageModule]) -> None:
        self.modules, script = modules, modules[0].script
        self.count = script.microbatches.count
        self.schedule = _schedule(list(map(_stage, modules)), self.count) if len(script.stages) > 1 else None

    def step(self, feed: Feed) -> list[torch.Tensor]:
        """Add each microbatch's gradients to the feed's weights. Returns their losses, if the last stage is here."""
        losses: list[torch.Tensor] = []
        if self.schedule:
            indices = torch.arange(self.count)
            self.schedule.step(microbatch=indices, feed=feed, target=indices, losses=losses, return_outputs=False)
            return [loss.detach() for loss in losses]
        for index in range(self.count):
            (loss,) = self.modules[0](microbatch=index, feed=feed)
            if loss.requires_grad:
                loss.backward()
            losses.append(loss.detach())
        return losses


def _stage(module: StageModule) -> Any:
    """Shapes are given, so that PyTorch does not run the stage to find them."""
    script, kernels = module.script, module.kernels

    def example(value: Value) -> torch.Tensor:
        return module.blank(value, "meta").requires_grad_(script.program.data[value.name].learns)

    inputs, outputs = (tuple(map(example, values)) for values in (module.stage.inputs, module.stage.outputs))
    group = module.devices.lines[PIPELINE].get_group()
    return pipelining.PipelineStage(
        module, module.number, len(script.stages), kernels.device, inputs, outputs, group=group
    )


def _schedule(stages: Sequence[Any], count: int) -> Any:
    """One forward, one backward, where PyTorch has that for so many microbatches; else all forward, then all back."""
    options = {"loss_fn": lambda outputs, target: outputs[0], "scale_grads": False}
    hosts = stages[0].group_size
    if len(stages) == 1:
        return (pipelining.Schedule1F1B if count >= hosts else pipelining.ScheduleGPipe)(stages[0], count, **options)
    in_rounds = count >= hosts and count % (count // hosts) == 0
    return (pipelining.ScheduleInterleaved1F1B if in_rounds else pipelining.ScheduleLoopedBFS)(stages, count, **options)
