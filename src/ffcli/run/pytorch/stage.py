"""One stage of a plan as a `torch.nn.Module` on this device's pieces."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from ffcli.ir.piece import LEFT_OUT, Piece, Region
from ffcli.ops.attention import Attending
from ffcli.parallel.collectives import steps
from ffcli.run.pytorch.devices import Devices
from ffcli.run.pytorch.kernels import Kernels
from ffcli.run.pytorch.regather import Regathering
from ffcli.run.pytorch.script import Action, Block, Script, Value
from ffcli.run.pytorch.spread import DATA

#: From this device's pieces of the outputs of a microbatch, and its index, to this device's term of the loss.
Objective = Callable[[Sequence[torch.Tensor], int], torch.Tensor]


@dataclass(frozen=True)
class Feed:
    """What all the microbatches of a step share."""

    #: Inputs and supplied constants, whole.
    sources: Mapping[str, torch.Tensor]
    #: This device's pieces of the weights, as they are stored.
    weights: Mapping[str, torch.Tensor]
    objective: Objective | None = None
    #: The script's fixed values, once they are made.
    fixed: dict[Value, torch.Tensor] = field(default_factory=dict)


class StageModule(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, script: Script, number: int, devices: Devices, kernels: Kernels) -> None:
        super().__init__()
        self.script, self.number, self.devices, self.kernels = script, number, devices, kernels
        self.stage = script.stages[number]

    def forward(self, *received: torch.Tensor, microbatch: int | torch.Tensor, feed: Feed) -> tuple[torch.Tensor, ...]:
        """The tensors to hand on. Given an objective, the last stage returns the loss alone."""
        index = int(microbatch)
        pieces = dict(zip(self.stage.inputs, received, strict=True))
        pieces.update((value, feed.weights[value.name]) for value in self.stage.weights)
        hooks = Regathering() if self.script.regathered else None
        for block in self.stage.blocks:
            if block.recomputed:
                pieces = checkpoint(self._run, block, pieces, index, feed, None, use_reentrant=False)
            else:
                with hooks or nullcontext():
                    pieces = self._run(block, pieces, index, feed, hooks)
        outputs = tuple(pieces[value].contiguous() for value in self.stage.outputs)
        return (feed.objective(outputs, index),) if feed.objective and self.is_last else outputs

    @property
    def is_last(self) -> bool:
        return self.number == len(self.script.stages) - 1

    def region(self, value: Value) -> Region:
        """Where this device's piece lies within a microbatch of a tensor."""
        program = self.script.program
        shape = self.script.microbatches.shape(program.data[value.name].shape, value.axis)
        return self.devices.region(shape, program.graph.tensors[value.name].dtype, value.placement)

    def blank(self, value: Value, device: torch.device | str) -> torch.Tensor:
        """Room for this device's piece of a tensor."""
        region = self.region(value)
        return torch.empty(region.size, dtype=self.kernels.dtype(region.dtype), device=device)

    def _run(
        self, block: Block, given: Mapping[Value, torch.Tensor], index: int, feed: Feed, hooks: Regathering | None
    ) -> dict[Value, torch.Tensor]:
        pieces = dict(given)
        for action, spent in block.actions:
            if action.writes[0] in feed.fixed:
                results = [feed.fixed[value] for value in action.writes]
            else:
                results = self._act(action, [value and pieces[value] for value in action.reads], index, feed, hooks)
            pieces.update(zip(action.writes, results, strict=True))
            if action.writes[0] in self.script.fixed and self.script.microbatches.count > 1:
                feed.fixed.update(zip(action.writes, results, strict=True))
            for value in spent:
                del pieces[value]
        return pieces

    def _act(
        self, action: Action, operands: Sequence[torch.Tensor], index: int, feed: Feed, hooks: Regathering | None
    ) -> list[torch.Tensor]:
        result, microbatches = action.writes[0], self.script.microbatches
        if action.kind == "compute":
            return self._compute(action, operands, index)
        if action.kind == "cut":
            whole = feed.sources[result.name] if result.name in feed.sources else self.kernels.source(action.node)
            return [self.devices.cut(microbatches.share(whole, result.axis, index), result.placement)]
        if action.kind == "share":
            sliced = (DATA, result.axis) in result.placement
            return [microbatches.share(operands[0], result.axis, index, one_replica=sliced)]
        assert action.reads[0]
        have = action.reads[0].placement
        moved = self.devices.move(operands[0], have, result.placement)
        if hooks and result in self.script.regathered:
            hooks.dropped(moved, partial(self.devices.take, operands[0].detach(), steps(have, result.placement)))
        return [moved]

    def _compute(self, action: Action, operands: Sequence[torch.Tensor], index: int) -> list[torch.Tensor]:
        node, microbatches = action.node, self.script.microbatches

        def region(value: Value | None) -> Region:
            if value is None:
                return LEFT_OUT
            within = self.region(value)
            return within if microbatches.pools(node) else microbatches.in_batch(within, value.axis, index)

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            return self.kernels.run(node, at, tensors)

        at = Piece(list(map(region, action.reads)), list(map(region, action.writes)))
        if self.script.spread.choices.recompute == "selective" and isinstance(node.op, Attending):
            return list(checkpoint(run, *operands, use_reentrant=False))
        return run(*operands)
