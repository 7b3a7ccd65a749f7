"""Cutting the arguments of a module's `forward` by data-parallel replica and by microbatch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ffcli.errors import Error
from ffcli.ops.source import Input
from ffcli.step.model import Model


class Replica(NamedTuple):
    """This process's data-parallel replica, and what its inputs are moved to."""

    rank: int
    degree: int
    device: torch.device
    compute_type: torch.dtype


def batch_axes(model: Model) -> dict[str, int | None]:
    """For each of a plan's inputs in order, the dimension that has the samples, or None if all samples share it."""
    axes: dict[str, int | None] = {}
    for node in model.graph.nodes:
        if isinstance(node.op, Input):
            name = node.outputs[0].name
            is_known = bool(model.batch.inputs) and (name in model.batch.inputs or name in model.readers)
            axes[name] = model.batch.inputs.get(name) if is_known else 0
    return axes


class Batch:
    """One call's arguments, which every process has whole.

    `axes` is from `batch_axes`. An argument that the plan does not know, such as a padding mask, is cut if its first
    dimension is as long as the batch. With no `microbatch` size, a replica takes all its samples at once.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        axes: Mapping[str, int | None],
        replica: Replica,
        microbatch: int | None,
    ) -> None:
        self.replica, self._positional, self._keywords = replica, len(args), list(kwargs)
        names = [*axes, *[""] * len(args)][: len(args)] + self._keywords
        self._values = [*args, *kwargs.values()]
        self._axes = [axes.get(name, 0) for name in names]
        self.size = _count_samples(names, self._values, axes)
        samples = replica.degree * (microbatch or 1)
        if not self.size or self.size % samples:
            hint = "drop a short last batch, or fill it up with samples whose targets are -100"
            raise Error(f"the plan needs a multiple of {samples} samples, but the batch has {self.size}", hint=hint)
        self.microbatches = self.size // samples if microbatch else 1
        #: Batches with the same signature take the same path through the module.
        self.signature = repr((names, tree_map_only(Tensor, lambda x: (x.shape, x.dtype), self._values)))

    def microbatch(self, index: int) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments for one of this replica's microbatches."""
        values = []
        for value, axis in zip(self._values, self._axes, strict=True):
            values.append(tree_map_only(Tensor, partial(self._input, axis, index), value))
        return values[: self._positional], dict(zip(self._keywords, values[self._positional :], strict=True))

    def share(self, x: Tensor, axis: int, index: int) -> Tensor:
        """Microbatch i of a tensor, on the device: the ith run of this replica's samples."""
        runs = x.tensor_split(self.replica.degree * self.microbatches, axis)
        return runs[self.replica.rank * self.microbatches + index].to(self.replica.device)

    def _input(self, axis: int | None, index: int, x: Tensor) -> Tensor:
        if axis is not None and x.ndim > axis and x.shape[axis] == self.size:
            x = self.share(x, axis, index)
        return x.to(self.replica.device, self.replica.compute_type if x.is_floating_point() else None)


def _count_samples(names: Sequence[str], values: Sequence[Any], axes: Mapping[str, int | None]) -> int:
    """The size of the batch: by an input that the plan knows, and failing that by the first tensor."""
    for name, value in zip(names, values, strict=True):
        axis = axes.get(name)
        if axis is not None and isinstance(value, Tensor) and value.ndim > axis:
            return int(value.shape[axis])
    return next((len(x) for x in tree_leaves(values) if isinstance(x, Tensor) and x.ndim), 0)
