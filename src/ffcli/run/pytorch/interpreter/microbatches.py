"""Which nodes work on one microbatch at a time, and which samples that is."""

from __future__ import annotations

from collections.abc import Sequence

from ffcli.ir.graph import Node
from ffcli.ir.shards import Region
from ffcli.ir.tensor import Role
from ffcli.lazy import Array
from ffcli.ops.indexing import Lookup
from ffcli.parallel.splits import Split
from ffcli.step.model import Model


class Microbatches:
    """Microbatch i is the ith of `count` equal runs within each data-parallel replica's samples.

    A node that cannot be split along the batch, as some that make masks cannot, works on all of it. So do
    the nodes that it reads samples from.
    """

    def __init__(self, model: Model, count: int, replicas: int) -> None:
        self.count, self.replicas = count, replicas
        self._splits: dict[str, Split] = {}
        self._axes = model.batch.axes if count > 1 else {}
        wanted: dict[str, set[int | None]] = {}
        for node in reversed(model.nodes if count > 1 else ()):
            split = model.batch.splits.get(node.name)
            if split and _can_share(node, split, wanted):
                self._splits[node.name] = split
            for name, axis in zip(node.operands, self.read(node), strict=True):
                wanted.setdefault(name, set()).add(axis)

    def read(self, node: Node) -> list[int | None]:
        """For each operand, the dimension along which the node takes only a microbatch, if there is one."""
        split = self._splits.get(node.name)
        return _dimensions(split.inputs) if split else [None] * len(node.operands)

    def made(self, node: Node) -> list[int | None]:
        """As `read`, for each output."""
        split = self._splits.get(node.name)
        return _dimensions(split.outputs) if split else [None] * len(node.outputs)

    def axis_of(self, name: str) -> int | None:
        """The dimension along which a tensor has the samples, if the batch is cut at all."""
        return self._axes.get(name)

    def reduces_over_batch(self, node: Node) -> bool:
        """Whether a node adds samples up, as a batch norm's mean does. To it, the microbatch is the batch."""
        return node.name in self._splits and "sum" in self._splits[node.name].outputs

    def share(self, tensor: Array, axis: int | None, index: int, *, one_replica: bool = False) -> Array:
        """A microbatch of a PyTorch tensor that has every replica's samples, or those of one."""
        if axis is None:
            return tensor
        runs = tensor.unflatten(axis, (1 if one_replica else self.replicas, self.count, -1))
        return runs.select(axis + 1, index).flatten(axis, axis + 1)

    def shape(self, whole: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
        """The shape of one microbatch of a tensor, over all replicas."""
        return tuple(size // self.count if i == axis else size for i, size in enumerate(whole))

    def in_batch(self, region: Region, axis: int | None, index: int) -> Region:
        """Where a region of one replica's part of a microbatch lies in the whole batch."""
        if axis is None:
            return region
        logical, start = list(region.logical), list(region.start)
        run = logical[axis] // self.replicas
        replica, offset = divmod(start[axis], run)
        start[axis] = (replica * self.count + index) * run + offset
        logical[axis] *= self.count
        return region._replace(logical=tuple(logical), start=tuple(start))


def _can_share(node: Node, split: Split, wanted: dict[str, set[int | None]]) -> bool:
    if isinstance(node.op, Lookup) and "sum" in split.outputs:
        return False  # its indices count in the whole batch
    made = zip(node.outputs, _dimensions(split.outputs), strict=True)
    return all(axis is None or wanted.get(tensor.name, {axis}) == {axis} for tensor, axis in made)


def _dimensions(roles: Sequence[Role]) -> list[int | None]:
    return [role if isinstance(role, int) else None for role in roles]
