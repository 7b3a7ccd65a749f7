"""This process's place on a plan's mesh, and the redistribution of its shards."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, placement_types

from ffcli.ir.shards import Region
from ffcli.ir.tensor import Layout
from ffcli.parallel.routes import Transition, adjoint, route
from ffcli.run.pytorch.all_to_all import all_to_all
from ffcli.run.pytorch.groups import device_mesh, own_device, require_group
from ffcli.run.pytorch.interpreter.program import Program, dtensor_placements
from ffcli.step.mesh import PIPELINE

Axes = tuple[str, ...]


class Devices:
    """This process's coordinates on the mesh, its process groups, and the collectives on them.

    A plan for one device needs no process group.
    """

    def __init__(self, program: Program) -> None:
        #: The size of every axis that has more than one device, and the names of those within a stage.
        self.sizes = {name: size for name, size in program.mesh.axes if size > 1}
        self.order = program.mesh.order
        if self.sizes:
            require_group(program.devices)
        self.device = own_device()
        self.coordinates: dict[str, int] = {}
        #: For any axes, the processes that differ from this one only along those.
        self.groups: dict[Axes, dist.ProcessGroup] = {}
        if self.sizes:
            mesh = device_mesh(self.sizes)
            self.coordinates = {axis: mesh.get_local_rank(axis) for axis in self.sizes}
            self.groups = {(axis,): mesh.get_group(axis) for axis in self.sizes}
            for count in range(2, len(self.order) + 1):
                for axes in itertools.combinations(self.order, count):
                    self.groups[axes] = _group(dist.group.WORLD, tuple(self.sizes.items()), axes)
        self.pipeline_rank = self.index(program.mesh.of(PIPELINE))

    def size(self, axes: Sequence[str]) -> int:
        """The number of devices along some axes."""
        return math.prod(self.sizes[axis] for axis in axes)

    def index(self, axes: Sequence[str]) -> int:
        """This device's number among those along some axes, which are given outermost first."""
        index = 0
        for axis in axes:
            index = index * self.sizes[axis] + self.coordinates[axis]
        return index

    def region(self, shape: tuple[int, ...], dtype: str, layout: Layout) -> Region:
        """The part of a tensor that this device has."""
        size = layout.local_shape(shape, self.sizes)
        start = tuple(self.index(axes) * length for axes, length in zip(layout.shard, size, strict=True))
        return Region(shape, start, size, dtype)

    def local_shard(self, whole: Tensor, layout: Layout) -> Tensor:
        """This device's shard of a tensor that every device has. Of partial sums, the first has the value."""
        for dimension, axes in enumerate(layout.shard):
            if axes:
                whole = whole.tensor_split(self.size(axes), dimension)[self.index(axes)]
        return torch.zeros_like(whole) if self.index(layout.sum) else whole

    def redistribute(self, shard: Tensor, have: Layout, want: Layout) -> Tensor:
        """Redistribute. In the backward pass, the gradient of copies is partial sums."""
        transitions = route(have, want, self.order)
        return _Redistribute.apply(shard, self, transitions) if transitions else shard

    def apply_transitions(self, shard: Tensor, transitions: Sequence[Transition]) -> Tensor:
        """Carry out transitions, with no regard for gradients."""
        for axes, before, after, _ in transitions:
            if isinstance(before, int) and isinstance(after, int):
                shard = all_to_all(shard, before, after, self.groups[axes])
            elif isinstance(before, int) and after == "copy":
                shard = self.all_gather(shard, before, axes)
            elif isinstance(before, int):  # slices become partial sums, by zeros in the others' places
                zeros, own = torch.zeros_like(shard), self.index(axes)
                shard = torch.cat([shard if i == own else zeros for i in range(self.size(axes))], before)
            elif before == "sum" and isinstance(after, int):
                shard = self.reduce_scatter(shard, after, axes)
            elif before == "sum":
                shard = self.all_reduce(shard.clone(memory_format=torch.contiguous_format), axes)
            else:
                assert after is not None
                shard = self.local_shard(shard, Layout.of(shard.ndim, [(axis, after) for axis in axes]))
        return shard.contiguous()

    def all_gather(self, shard: Tensor, dimension: int, axes: Axes) -> Tensor:
        """Join the slices of a dimension that the devices along `axes` have."""
        rows = shard.movedim(dimension, 0).contiguous()
        whole = rows.new_empty(self.size(axes) * len(rows), *rows.shape[1:])
        dist.all_gather_single(whole, rows, self.groups[axes])
        return whole.movedim(0, dimension).contiguous()

    def reduce_scatter(self, term: Tensor, dimension: int, axes: Axes) -> Tensor:
        """Sum the terms that the devices along `axes` have, and keep this device's slice of a dimension."""
        rows = term.movedim(dimension, 0).contiguous()
        shard = rows.new_empty(len(rows) // self.size(axes), *rows.shape[1:])
        dist.reduce_scatter_single(shard, rows, group=self.groups[axes])
        return shard.movedim(0, dimension).contiguous()

    def all_reduce(self, term: Tensor, axes: Axes) -> Tensor:
        """Sum the terms that the devices along `axes` have, in place."""
        if axes:
            dist.all_reduce(term, group=self.groups[axes])
        return term

    def dtensor(self, shard: Tensor, layout: Layout, shape: Sequence[int], merged: Sequence[Axes] = ()) -> Tensor:
        """A shard as a DTensor on the mesh of its stage, or as it is where a stage is one device.

        Each run of axes in `merged` becomes one, so that DTensor cuts an uneven size once and not axis by axis.
        """
        if not self.order:
            return shard
        sizes, names = self._merged_mesh(merged)
        roles = [(names[axis], role) for axis, role in layout.roles.items()]
        within_stage = {name: size for name, size in sizes.items() if name in map(names.get, self.order)}
        entries = dtensor_placements(Layout.of(len(shape), dict.fromkeys(roles)), within_stage)
        placements = [getattr(placement_types, entry.pop("type"))(**entry) for entry in entries]
        whole, mesh = torch.empty(shape, device="meta"), device_mesh(sizes)[tuple(within_stage)]
        return DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=whole.stride())

    def prepare_mesh(self, merged: Sequence[Axes]) -> None:
        """Every process must call this ahead of `dtensor`, whichever stage it runs."""
        if self.order:
            device_mesh(self._merged_mesh(merged)[0])

    def _merged_mesh(self, merged: Sequence[Axes]) -> tuple[dict[str, int], dict[str, str]]:
        """The sizes of the mesh with some axes merged, and each axis's name in it."""
        names = {axis: axis for axis in self.sizes}
        for axes in merged:
            if f",{','.join(axes)}," in f",{','.join(self.order)},":
                names.update(dict.fromkeys(axes, "+".join(axes)))
        sizes: dict[str, int] = {}
        for axis, name in names.items():
            sizes[name] = sizes.get(name, 1) * self.sizes[axis]
        return sizes, names


class _Redistribute(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, shard: Tensor, devices: Devices, transitions: Sequence[Transition]) -> Tensor:
        ctx.devices, ctx.transitions = devices, transitions
        return devices.apply_transitions(shard.detach(), transitions)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.devices.apply_transitions(gradient, adjoint(ctx.transitions)), None, None


@cache
def _group(world: dist.ProcessGroup, sizes: tuple[tuple[str, int], ...], axes: Axes) -> dist.ProcessGroup:
    names, shape = zip(*sizes, strict=True)
    ranks = torch.arange(world.size()).view(shape).movedim(tuple(map(names.index, axes)), tuple(range(-len(axes), 0)))
    return dist.new_subgroups_by_enumeration(ranks.reshape(-1, math.prod(ranks.shape[-len(axes) :])).tolist())[0]
