"""The kinds of parallelism, and the mesh of devices that their degrees make.

Each kind in `PARALLELISMS` has one axis of the mesh. Two more groups of devices are laid over those: the devices
that share out the experts, and those that share out weights and optimizer state. Where such a group ends inside an
axis, the axis is cut in two there (`data_outer` and `data_inner`), so that every group is a set of whole axes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

from ffcli.ir.graph import Mesh, MeshAxis


class Parallelism(NamedTuple):
    """One kind of parallelism: the key of its degree among a plan's choices, its short name, and what it splits."""

    name: str
    label: str
    splits: Literal["layers", "batch", "sequence", "features"]


PIPELINE = Parallelism("pipeline", "PP", "layers")
DATA = Parallelism("data", "DP", "batch")
CONTEXT = Parallelism("context", "CP", "sequence")
TENSOR = Parallelism("tensor", "TP", "features")

#: Outermost first, so that the kinds which talk most have the closest devices.
PARALLELISMS = (PIPELINE, DATA, CONTEXT, TENSOR)
#: The kinds whose devices hold the same weights, and so may shard them.
REPLICATING = (DATA, CONTEXT)

_PARTS = {1: ("",), 2: ("_outer", "_inner"), 3: ("_outer", "_middle", "_inner")}


class Group(NamedTuple):
    """Devices that take part in one collective, and the distance between neighbours among them."""

    devices: int
    stride: int


class DeviceMesh:
    """A mesh, with the axes that serve each purpose."""

    def __init__(
        self,
        axes: Mesh,
        by_kind: Mapping[Parallelism, tuple[str, ...]] | None = None,
        expert_axes: tuple[str, ...] = (),
        unsharded_axes: tuple[str, ...] = (),
    ) -> None:
        self.axes = axes
        self.sizes = dict(axes)
        self._by_kind = by_kind or {}
        #: The axes that the experts are dealt out over.
        self.expert_axes = expert_axes
        #: Under hybrid sharding, the axes along which there are copies of the shards.
        self.unsharded_axes = unsharded_axes
        #: The axes within one stage, outermost first. Tensors are laid out over these.
        self.order = tuple(name for name, size in axes if size > 1 and name not in self.of(PIPELINE))
        self._strides: dict[str, int] = {}
        stride = 1
        for name, size in reversed(axes):
            self._strides[name] = stride
            stride *= size
        self._groups: dict[tuple[str, ...], Group] = {}

    def of(self, kind: Parallelism) -> tuple[str, ...]:
        """The axes of one kind of parallelism. It has none where its degree is 1."""
        return self._by_kind.get(kind, ())

    def size(self, axes: Iterable[str]) -> int:
        """The number of devices along some axes."""
        return math.prod(self.sizes[axis] for axis in axes)

    def group(self, axes: tuple[str, ...]) -> Group:
        """The devices along some axes. If those are not neighbours in the mesh, the stride is the mean one."""
        if axes not in self._groups:
            devices = self.size(axes)
            span = max((self._strides[axis] * self.sizes[axis] for axis in axes), default=1)
            self._groups[axes] = Group(devices, span // devices)
        return self._groups[axes]


@lru_cache(maxsize=1 << 12)
def device_mesh(degrees: tuple[int, ...], expert: int = 1, shard_group: int | None = None) -> DeviceMesh | None:
    """The mesh for a degree of each of `PARALLELISMS`, or None if the groups cannot be made of whole axes."""
    # A boundary is a number of consecutive devices at which an axis begins or ends.
    starts: dict[Parallelism, int] = {}
    devices = 1
    for kind, degree in reversed(list(zip(PARALLELISMS, degrees, strict=True))):
        starts[kind] = devices
        devices *= degree
    stage = starts[PIPELINE]
    shard_end = stage if shard_group is None else starts[REPLICATING[-1]] * shard_group
    boundaries = sorted({*starts.values(), devices, expert, shard_end}, reverse=True)
    if max(expert, shard_end) > stage or any(outer % inner for outer, inner in pairwise(boundaries)):
        return None

    axes: list[MeshAxis] = []
    by_kind: dict[Parallelism, tuple[str, ...]] = {}
    expert_axes: list[str] = []
    unsharded_axes: list[str] = []
    for kind, degree in zip(PARALLELISMS, degrees, strict=True):
        parts = [(outer, inner) for outer, inner in pairwise(boundaries) if 0 < inner // starts[kind] < degree]
        if not parts:
            continue
        by_kind[kind] = tuple(kind.name + suffix for suffix in _PARTS[len(parts)])
        for name, (outer, inner) in zip(by_kind[kind], parts, strict=True):
            axes.append(MeshAxis(name, outer // inner))
            if outer <= expert:
                expert_axes.append(name)
            if shard_end <= inner < stage:
                unsharded_axes.append(name)
    return DeviceMesh(tuple(axes) or (MeshAxis(DATA.name, 1),), by_kind, tuple(expert_axes), tuple(unsharded_axes))
