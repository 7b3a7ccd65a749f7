"""A plan as a `torch.nn.Module`."""

# ruff: noqa: E402 (the advice on installing torch has to come ahead of importing it)

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ffcli.run.pytorch import require_torch

require_torch()

import torch
import torch.distributed as dist

from ffcli.errors import Error, Notice, unknown
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import spell_shape
from ffcli.lazy import Array
from ffcli.ops.unary import Dropout
from ffcli.run.pytorch.devices import steps_between
from ffcli.run.pytorch.runner import Runner
from ffcli.run.pytorch.script import Value
from ffcli.run.pytorch.spread import DATA, Spread
from ffcli.run.pytorch.stage import Feed
from ffcli.text import listing, quote


class PlanModule(torch.nn.Module):  # type: ignore[misc]
    """This process's part of a plan, with DTensors for parameters. A graph with no mesh runs in one process.

    Weights are drawn by their initializers from `seed`, unless `values` has a whole tensor for them. With
    `dtype`, every floating-point tensor has that type. The process group is started if it has not been.
    """

    def __init__(
        self, plan: Graph, *, seed: int = 0, dtype: torch.dtype | None = None, values: Mapping[str, Array] | None = None
    ) -> None:
        super().__init__()
        self._runner = runner = Runner(Spread(plan), dtype)
        values = values or {}
        _check_names("value", values, runner.constants, sorted(runner.spread.program.weights))
        self._constants = {name: runner.weights.whole(name, values[name]) for name in runner.constants}
        self._paths = {
            name: _register(self, name, runner.weights.parameter(name, values, seed)) for name in runner.weights.names
        }
        if any(node.op.rate if isinstance(node.op, Dropout) else getattr(node.op, "dropout", 0) for node in plan.nodes):
            warnings.warn("the model has dropout, which runs as the identity", Notice, 2)

    def forward(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> Any:
        """The outputs for a whole batch, as DTensors: one, or a tuple. Every process gives the whole inputs."""
        runner, devices = self._runner, self._runner.devices
        if runner.spread.stage_count > 1:
            raise Error("a plan with pipeline stages has no forward pass of its own", hint="call train_step")
        if len(inputs) > len(runner.inputs):
            raise Error(f"{len(inputs)} inputs are given, but the model has {listing(map(quote, runner.inputs))}")
        sources = self._sources(dict(zip(runner.inputs, inputs, strict=False)) | named)
        pieces = runner.undivided(microbatch=0, feed=Feed(sources, runner.pieces(self._weights())))
        # DTensor gives each copy the whole gradient, where the plan's backward pass expects partial sums.
        return _one_or_all(
            [
                devices.distributed(devices.exchange(piece, (), steps_between(at, "copy", "copy", "sum")), at)
                for piece, (_, at, _, _) in zip(pieces, runner.undivided.stage.outputs, strict=True)
            ]
        )

    def train_step(
        self,
        inputs: Mapping[str, torch.Tensor],
        loss_fn: Callable[[Any, Any], torch.Tensor],
        target: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Run a whole batch forward and back, in the plan's microbatches and stages, and add to the gradients.

        `loss_fn(output, target)` is given plain tensors with one replica's samples of one microbatch, and returns
        their mean loss. Every process gets the mean of those losses, which is what the gradients are of.
        """
        runner, spread = self._runner, self._runner.spread
        terms = spread.microbatches * math.prod(spread.sizes.values())
        if target is not None:
            target = self._own_target(target.to(runner.devices.device))

        def objective(pieces: Sequence[torch.Tensor], index: int) -> torch.Tensor:
            outputs = list(map(self._for_loss, pieces, runner.script.outputs))
            axis = None if target is None or runner.script.outputs[0].axis is None else 0
            share = runner.script.microbatches.share(target, axis, index, one_replica=True)
            return loss_fn(_one_or_all(outputs), share) / terms

        losses = runner.step(self._sources(inputs), self._weights(), objective)
        total = sum(losses, torch.zeros((), dtype=torch.float64, device=runner.devices.device))
        if spread.devices > 1:
            dist.all_reduce(total)
        return total

    def _weights(self) -> dict[str, torch.Tensor]:
        return {name: self.get_parameter(path) for name, path in self._paths.items()}

    def _sources(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        _check_names("input", inputs, self._runner.inputs)
        return self._constants | {name: self._runner.weights.whole(name, tensor) for name, tensor in inputs.items()}

    def _by_replica(self, output: str) -> tuple[tuple[str, int], ...]:
        """The placement in which each data-parallel replica has its own samples of an output."""
        spread = self._runner.spread
        axis = spread.program.batch.axes.get(output)
        return ((DATA, axis),) if axis is not None and spread.choices.data > 1 else ()

    def _for_loss(self, piece: torch.Tensor, value: Value) -> torch.Tensor:
        want = self._runner.spread.filled(self._by_replica(value.name))
        return self._runner.devices.move(piece, value.placement, want)

    def _own_target(self, target: torch.Tensor) -> torch.Tensor:
        """A target has the samples along its first dimension, if the first output has samples at all."""
        program, first = self._runner.spread.program, self._runner.script.outputs[0].name
        if first in program.batch.axes and (not target.ndim or len(target) % program.batch.size):
            shape = spell_shape(tuple(target.shape))
            raise Error(f"the target must have the batch's {program.batch.size} samples first, but is {shape}")
        return self._runner.devices.cut(target, ((DATA, 0),) if self._by_replica(first) else ())


def _one_or_all(tensors: Sequence[torch.Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _check_names(noun: str, given: Mapping[str, Any], needed: Sequence[str], optional: Sequence[str] = ()) -> None:
    known = dict.fromkeys((*needed, *optional))
    for name in given:
        if name not in known:
            raise unknown(noun, name, known)
    if missing := [quote(name) for name in needed if name not in given]:
        raise Error(f"no {noun} is given for {listing(missing)}")


def _register(root: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> str:
    """Put a parameter where its dotted name says, and return its path. A part that is taken gets an underscore."""
    module, path = root, []
    *scopes, last = (part or "_" for part in name.split("."))
    for scope in scopes:
        while hasattr(module, scope) and not isinstance(getattr(module, scope), torch.nn.Module):
            scope += "_"
        if not hasattr(module, scope):
            module.add_module(scope, torch.nn.Module())
        module = getattr(module, scope)
        path.append(scope)
    while hasattr(module, last):
        last += "_"
    module.register_parameter(last, parameter)
    return ".".join([*path, last])
