"""This device's weights: parameters that an optimizer can update, and the pieces that stages compute with."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.distributed as dist

from ffcli.errors import Error, within
from ffcli.ir.tensor import spell_shape
from ffcli.lazy import Array
from ffcli.ops.source import Weight
from ffcli.parallel.collectives import Placement, adjoint, steps
from ffcli.plan.options import left, stored
from ffcli.run.pytorch.devices import Devices, local, steps_between
from ffcli.run.pytorch.kernels import Kernels
from ffcli.run.pytorch.script import Script
from ffcli.run.values import generator
from ffcli.text import quote


class Weights:
    """A parameter holds its weight's true value, in slices or copies, and gets its true gradient.

    So one that the plan stores as partial sums is a replicated parameter, which only the first device adds.
    With `shard_optimizer` a parameter is sliced over the data axis, and gathered once a step.
    """

    def __init__(self, script: Script, devices: Devices, kernels: Kernels) -> None:
        self.spread, self.program, self.devices, self.kernels = script.spread, script.program, devices, kernels
        hosts: dict[str, set[int]] = {name: set() for name in self.program.graph.tensors}
        for number, stage in enumerate(script.stages):
            for value in stage.weights:
                hosts[value.name].add(self.spread.host(number))
        self.names = [name for name, holders in hosts.items() if devices.host in holders]
        shared = {name: tuple(sorted(h)) for name, h in hosts.items() if len(h) > 1 and self.program.data[name].learns}
        groups = {holders: self._group(holders) for holders in sorted(set(shared.values()))}
        self._tied = {name: groups[holders] for name, holders in shared.items() if devices.host in holders}

    def placement(self, name: str) -> Placement:
        """How a weight's parameter is placed."""
        data, choices, placement = self.program.data[name], self.spread.choices, left(self.spread.made(name))
        return stored(data, placement, choices._replace(shard_weights=choices.shard_optimizer and data.learns))

    def parameter(self, name: str, values: Mapping[str, Array], seed: int) -> torch.nn.Parameter:
        """The whole weight is drawn and then cut, so that it is the same under every plan."""
        op, data = self.program.graph.producers[name].op, self.program.data[name]
        assert isinstance(op, Weight)
        whole = values[name] if name in values else op.initializer.draw(generator(seed, name), data.shape)
        piece = self.devices.cut(self.whole(name, whole).detach(), self.placement(name))
        piece = piece.clone(memory_format=torch.contiguous_format)
        return torch.nn.Parameter(self.devices.distributed(piece, self.placement(name)), data.learns)

    def whole(self, name: str, array: Array) -> torch.Tensor:
        """A value that the caller gives for a source, checked and converted."""
        with within(str(self.program.graph.producers[name])):
            tensor = self.kernels.tensor(array, self.program.graph.tensors[name].dtype)
        if tuple(tensor.shape) != (shape := self.program.data[name].shape):
            cause = f"{quote(name)} must be {spell_shape(shape)}, but is {spell_shape(tuple(tensor.shape))}"
            raise Error(cause, hint="every process gives the whole tensor, and takes its own piece of it")
        return tensor

    def piece(self, name: str, parameter: torch.Tensor) -> torch.Tensor:
        """A weight as the plan stores it. Its backward pass adds up the gradients of its copies."""
        held, used = self.placement(name), self.spread.made(name)
        gathering = steps(held, left(used))
        forward = [*gathering, *steps_between(used, "sum", "copy", "sum")]
        copies = tuple(pair for pair in used if pair in held)
        backward = [*steps_between(copies, "copy", "sum", "copy"), *adjoint(gathering)]
        return self.devices.exchange(local(parameter), forward, backward)

    def add_up_tied(self, pieces: Mapping[str, torch.Tensor]) -> None:
        """Sum the gradients of weights that several stages hold."""
        for name, group in self._tied.items():
            if pieces[name].grad is None:
                pieces[name].grad = torch.zeros_like(pieces[name])
            dist.all_reduce(pieces[name].grad, group=group)

    def _group(self, hosts: tuple[int, ...]) -> dist.ProcessGroup:
        width = self.spread.devices // self.spread.choices.pipeline
        return dist.new_subgroups_by_enumeration([[host * width + i for host in hosts] for i in range(width)])[0]
