"""Parameters, the weights that nodes compute with, and the way of their gradients back.

A *parameter* is what the optimizer updates: a DTensor with the weight's true shape and value, in the master type, and
sharded among replicas if the plan shards anything. A *weight* is what a node reads: gathered, cast, padded to equal
slices, and on the first device alone where the plan adds it once. `step/parameters.py` says when each collective runs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ffcli.parallel.routes import summed, with_role
from ffcli.run.pytorch.groups import local
from ffcli.run.pytorch.interpreter.devices import Axes, Devices
from ffcli.run.pytorch.interpreter.kernels import Kernels
from ffcli.run.pytorch.interpreter.program import Program


class Weights:
    """The conversions between parameters and weights on one device. Weights go by the names that nodes read."""

    def __init__(self, program: Program, devices: Devices, kernels: Kernels) -> None:
        self.program, self.devices, self.kernels = program, devices, kernels
        for name in program.storage:
            devices.prepare_mesh(self._merged_axes(name))

    def parameter(self, name: str, whole: Tensor) -> torch.nn.Parameter:
        """This device's parameter, given the whole value."""
        stored, trainable = self.program.storage[name], self.program.model.info[name].requires_grad
        layout = summed(stored.layout, self.devices.order)
        layout = with_role(layout, stored.groups.shard_axes, stored.shard_dimension, self.devices.order)
        shard = whole.detach()[self.shard_slices(name)].to(
            self.devices.device, self._master_type(name, trainable), copy=True
        )
        dtensor = self.devices.dtensor(shard.contiguous(), layout, whole.shape, self._merged_axes(name))
        return torch.nn.Parameter(dtensor, trainable)

    def shard_slices(self, name: str) -> tuple[slice, ...]:
        """Where this device's parameter lies in the whole weight."""
        stored = self.program.storage[name]
        spans = self._slice_spans(name)
        if axes := stored.groups.shard_axes:
            span = spans[stored.shard_dimension]
            length = math.ceil(len(span) / self.devices.size(axes))
            spans[stored.shard_dimension] = span[self.devices.index(axes) * length :][:length]
        return tuple(slice(span.start, span.stop) for span in spans)

    def gather(self, name: str, parameter: Tensor) -> Tensor:
        """The weight, with no gradient."""
        stored, devices = self.program.storage[name], self.devices
        weight = parameter.detach().to(self.kernels.dtype(self.program.model.graph.tensors[name].dtype))
        for dimension, size in enumerate(self.shard_shape(name)):
            weight = _resized(weight, dimension, size)
        if axes := stored.groups.shard_axes:
            dimension, shards = stored.shard_dimension, devices.size(axes)
            length, room = self._shard_lengths(name)
            weight = devices.all_gather(weight, dimension, axes)
            if length != room:
                weight = weight.unflatten(dimension, (shards, room)).narrow(dimension + 1, 0, length)
                weight = weight.flatten(dimension, dimension + 1)
            weight = _resized(weight, dimension, self.padded_shape(name)[dimension])
        return torch.zeros_like(weight) if devices.index(stored.layout.sum) else weight

    def scatter(self, name: str, gradient: Tensor) -> Tensor:
        """From a weight's gradient to this device's shard of its sum over the shard group, still with padding."""
        stored = self.program.storage[name]
        if not (axes := stored.groups.shard_axes):
            return gradient
        dimension, shards = stored.shard_dimension, self.devices.size(axes)
        length, room = self._shard_lengths(name)
        gradient = _resized(gradient, dimension, shards * length).unflatten(dimension, (shards, length))
        gradient = _resized(gradient, dimension + 1, room).flatten(dimension, dimension + 1)
        return self.devices.reduce_scatter(gradient, dimension, axes)

    def finish(self, name: str, scattered: Tensor) -> Tensor:
        """The parameter's gradient: the sum over the devices that have copies of it, without its padding."""
        total = self.devices.all_reduce(scattered.contiguous(), self.program.storage[name].groups.copy_axes)
        return total[tuple(slice(span.stop - span.start) for span in self.shard_slices(name))]

    def padded_shape(self, name: str) -> tuple[int, ...]:
        """The shape of the weight, which is the same on every device."""
        return self.program.storage[name].layout.local_shape(self.program.model.info[name].shape, self.devices.sizes)

    def shard_shape(self, name: str) -> tuple[int, ...]:
        """The shape in which its shards are sent, which is too."""
        stored, shape = self.program.storage[name], list(self.padded_shape(name))
        if stored.groups.shard_axes:
            shape[stored.shard_dimension] = self._shard_lengths(name)[1]
        return tuple(shape)

    def _master_type(self, name: str, trainable: bool) -> torch.dtype:
        kernels = self.kernels
        used = kernels.dtype(self.program.model.graph.tensors[name].dtype)
        if kernels.precision is None or not used.is_floating_point:
            return used
        return kernels.precision.stored_type(used, trainable=trainable)

    def _slice_spans(self, name: str) -> list[range]:
        """The part of the true weight that is in this device's slice. The last slices of a vocabulary have less."""
        stored, info = self.program.storage[name], self.program.model.info
        region = self.devices.region(info[name].shape, "", stored.layout)
        spans = zip(info[stored.name].shape, region.start, region.size, strict=True)
        return [range(whole)[start : start + size] for whole, start, size in spans]

    def _shard_lengths(self, name: str) -> tuple[int, int]:
        """The length of this slice's shards, as DTensor cuts them, and the length that all slices' are sent in."""
        stored = self.program.storage[name]
        dimension, shards = stored.shard_dimension, self.devices.size(stored.groups.shard_axes)
        lengths = len(self._slice_spans(name)[dimension]), self.padded_shape(name)[dimension]
        return math.ceil(lengths[0] / shards), math.ceil(lengths[1] / shards)

    def _merged_axes(self, name: str) -> list[Axes]:
        stored = self.program.storage[name]
        return [axes for axes in (stored.groups.shard_axes, *stored.layout.shard) if len(axes) > 1]


class StepWeights:
    """The weights for one step. Their gradients are added up in the master type, and reach the parameters at its end.

    With `at_once`, each gradient goes to its parameter by autograd instead, for a caller's own `backward()`.
    """

    def __init__(self, weights: Weights, parameters: Mapping[str, Tensor], *, at_once: bool = False) -> None:
        self.weights, self.parameters, self.at_once = weights, parameters, at_once
        self.is_sharded = weights.program.choices.shard_weights
        self._gathered: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}

    def value(self, name: str) -> Tensor:
        """A weight with no gradient. Unless weights are sharded, it is made once a step."""
        if name in self._gathered:
            return self._gathered[name]
        with torch.no_grad():
            weight = self.weights.gather(name, local(self.parameters[name]))
        if not self.is_sharded:
            self._gathered[name] = weight
        return weight

    def use(self, name: str) -> Tensor:
        """A weight for one segment to compute with."""
        return _GatheredWeight.apply(local(self.parameters[name]), self, name)

    def take_gradient(self, name: str, gradient: Tensor) -> Tensor | None:
        """Receive the gradient of one use. Returns what autograd should give the parameter."""
        gradient = gradient.to(self.parameters[name].dtype)
        if self.is_sharded or self.at_once:
            gradient = self.weights.scatter(name, gradient)
        if self.at_once:
            return self.weights.finish(name, gradient.clone())
        if name in self._gradients:
            self._gradients[name] += gradient
        else:  # a copy, since autograd may give one tensor to several nodes
            self._gradients[name] = gradient.clone(memory_format=torch.contiguous_format)
        return None

    def finish(self, tied: Mapping[str, dist.ProcessGroup]) -> None:
        """Reduce the gradients, and add them to the parameters'. `tied` has the other stages that hold a weight."""
        self._gathered.clear()
        for name, parameter in self.parameters.items():
            gradient = self._gradients.pop(name, None)
            if name in tied and parameter.requires_grad:
                gradient = self._zeros(name) if gradient is None else gradient
                dist.all_reduce(gradient, group=tied[name])
            if gradient is not None:
                scattered = gradient if self.is_sharded else self.weights.scatter(name, gradient)
                _accumulate(parameter, self.weights.finish(name, scattered))

    def _zeros(self, name: str) -> Tensor:
        shape = self.weights.shard_shape(name) if self.is_sharded else self.weights.padded_shape(name)
        return local(self.parameters[name]).new_zeros(shape)


class _GatheredWeight(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, shard: Tensor, weights: StepWeights, name: str) -> Tensor:
        ctx.weights, ctx.name = weights, name
        return weights.value(name).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.weights.take_gradient(ctx.name, gradient), None, None


def _accumulate(parameter: Any, shard: Tensor) -> None:
    if parameter.grad is not None:
        local(parameter.grad).add_(shard)
    elif isinstance(parameter, DTensor):
        like = {"shape": parameter.shape, "stride": parameter.stride()}
        parameter.grad = DTensor.from_local(shard.contiguous(), parameter.device_mesh, parameter.placements, **like)
    else:
        parameter.grad = shard.contiguous()


def _resized(tensor: Tensor, dimension: int, size: int) -> Tensor:
    """Cut short, or padded with zeros, along one dimension."""
    missing = size - tensor.shape[dimension]
    if missing <= 0:
        return tensor.narrow(dimension, 0, size)
    return torch.nn.functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - dimension) + [0, missing])
