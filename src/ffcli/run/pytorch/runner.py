"""One process's part in a training step."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import torch

from ffcli.ops.source import Input, Weight
from ffcli.run.pytorch.branches import Branches
from ffcli.run.pytorch.devices import Devices
from ffcli.run.pytorch.kernels import Kernels
from ffcli.run.pytorch.pipeline import Pipeline
from ffcli.run.pytorch.script import Script
from ffcli.run.pytorch.spread import Spread
from ffcli.run.pytorch.stage import Feed, Objective, StageModule
from ffcli.run.pytorch.weights import Weights
from ffcli.run.whole import is_supplied


class Runner:
    """The stages that this process runs. The parameters are the caller's."""

    def __init__(self, spread: Spread, dtype: torch.dtype | None) -> None:
        self.spread, self.devices = spread, Devices(spread)
        self.kernels = Kernels(self.devices.device, dtype)
        self.script = Script(spread, spread.microbatches)
        self.weights = Weights(self.script, self.devices, self.kernels)
        numbers = range(self.devices.host, spread.stage_count, spread.choices.pipeline)
        self.stages = [StageModule(self.script, number, self.devices, self.kernels) for number in numbers]
        self.pipeline = Pipeline(self.stages) if spread.is_chain else Branches(self.stages)
        nodes = [node for node in spread.program.graph.nodes if is_supplied(node.op)]
        self.inputs = [node.outputs[0].name for node in nodes if isinstance(node.op, Input)]
        #: Constants whose values the graph lacks.
        self.constants = [node.outputs[0].name for node in nodes if not isinstance(node.op, Input | Weight)]

    @cached_property
    def undivided(self) -> StageModule:
        """The one stage of a plan with no pipeline, for the whole batch at once."""
        return StageModule(Script(self.spread, 1), 0, self.devices, self.kernels)

    def pieces(self, parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: self.weights.piece(name, parameter) for name, parameter in parameters.items()}

    def step(
        self, sources: Mapping[str, torch.Tensor], parameters: Mapping[str, torch.Tensor], objective: Objective
    ) -> list[torch.Tensor]:
        """Run every microbatch forward and back, and only then send the weights' gradients on to the parameters."""
        pieces = self.pieces(parameters)
        leaves = {name: piece.detach().requires_grad_(piece.requires_grad) for name, piece in pieces.items()}
        losses = self.pipeline.step(Feed(sources, leaves, objective))
        self.weights.add_up_tied(leaves)
        for name, leaf in leaves.items():
            if leaf.grad is not None:
                pieces[name].backward(leaf.grad)
                leaf.grad = None
        return losses
