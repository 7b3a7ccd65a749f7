"""Running a step's microbatches through this process's pipeline stages, with `torch.distributed.pipelining`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import pipelining

from ffcli.errors import Error

#: From a microbatch's index and the tensors received, to the tensors sent on. The last stage returns the loss alone.
Forward = Callable[[int, Sequence[torch.Tensor]], Sequence[torch.Tensor]]


class StageSignature(NamedTuple):
    """What a stage receives and sends, as meta tensors. Those that require a gradient get one back."""

    number: int
    inputs: tuple[torch.Tensor, ...]
    outputs: tuple[torch.Tensor, ...]


def accumulate_gradients(forward: Forward, microbatches: int) -> list[torch.Tensor]:
    """Gradient accumulation with no pipeline: each microbatch goes forward and then back. Returns their losses."""
    losses = []
    for index in range(microbatches):
        (loss,) = forward(index, ())
        if loss.requires_grad:
            loss.backward()
        losses.append(loss.detach())
    return losses


class PipelineSchedule:
    """The 1F1B schedule, interleaved where a process has several stages.

    Where PyTorch has no such schedule for the number of microbatches, all go forward and then all go back.
    """

    def __init__(
        self, signatures: Sequence[StageSignature], microbatches: int, group: dist.ProcessGroup, device: torch.device
    ) -> None:
        self.microbatches, ranks = microbatches, group.size()
        self._modules = [_StageModule(signature) for signature in signatures]
        count = ranks * len(signatures)
        stages = [
            # Given the signature, PyTorch does not run the stage to find it.
            pipelining.PipelineStage(module, number, count, device, inputs, outputs, group=group)
            for module, (number, inputs, outputs) in zip(self._modules, signatures, strict=True)
        ]
        if len(stages) == 1:
            kind = pipelining.Schedule1F1B if microbatches >= ranks else pipelining.ScheduleGPipe
        elif microbatches >= ranks and microbatches % (microbatches // ranks) == 0:
            kind = pipelining.ScheduleInterleaved1F1B
        else:
            kind = pipelining.ScheduleLoopedBFS
        own = stages[0] if len(stages) == 1 else stages
        self._schedule = kind(own, microbatches, loss_fn=lambda outputs, target: outputs[0], scale_grads=False)

    def step(self, forwards: Sequence[Forward]) -> list[torch.Tensor]:
        """Run every microbatch forward, and back unless gradients are off. The last stage gets their losses."""
        losses: list[torch.Tensor] = []
        indices = torch.arange(self.microbatches)
        run = self._schedule.step if torch.is_grad_enabled() else self._schedule.eval
        for module, forward in zip(self._modules, forwards, strict=True):
            module.run = forward
        try:
            run(microbatch=indices, target=indices, losses=losses, return_outputs=False)
        except RuntimeError as error:
            if isinstance(error.__cause__, Error):
                raise error.__cause__ from None
            raise
        finally:
            for module in self._modules:
                module.run = None
        return [loss.detach() for loss in losses]


class _StageModule(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, signature: StageSignature) -> None:
        super().__init__()
        self.signature = signature
        self.run: Forward | None = None

    def forward(self, *received: torch.Tensor, microbatch: torch.Tensor) -> Any:
        assert self.run
        outputs = []
        for output, stated in zip(self.run(int(microbatch), received), self.signature.outputs, strict=True):
            if output.requires_grad != stated.requires_grad:  # as after frozen layers; the next stage cannot know
                output = output.detach().requires_grad_(stated.requires_grad)
            outputs.append(output.contiguous())
        return tuple(outputs)
