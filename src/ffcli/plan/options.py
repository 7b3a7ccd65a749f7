"""The ways in which a node may be laid out on the data and tensor axes."""

from __future__ import annotations

from typing import NamedTuple

from ffcli.ir.tensor import Role
from ffcli.ops.indexing import Lookup
from ffcli.parallel.collectives import Placement, ordered, slices
from ffcli.parallel.splits import COPY, Split
from ffcli.plan.choices import Choices
from ffcli.plan.program import Data, Task


class Option(NamedTuple):
    read: tuple[Placement, ...]
    made: tuple[Placement, ...]
    #: The split along the tensor axis. Along the data axis it is the batch's wherever that can be split.
    split: Split


def node_options(task: Task, choices: Choices, *, substantial: bool = True) -> list[Option]:
    """A node's options. Copies come first, where they are allowed."""
    copy = task.splits.allowed[COPY]
    along_data = task.batch or copy
    splits = [copy, *_dividing(task, choices)] if choices.tensor > 1 and substantial else [copy]
    return [
        Option(
            tuple(placed(choices, *roles) for roles in zip(along_data.inputs, split.inputs, strict=True)),
            tuple(placed(choices, *roles) for roles in zip(along_data.outputs, split.outputs, strict=True)),
            split,
        )
        for split in (splits if choices.mixed else _in_megatron_style(task, splits, choices))
    ]


def placed(choices: Choices, data: Role, tensor: Role) -> Placement:
    roles = (("data", data, choices.data), ("tensor", tensor, choices.tensor))
    return ordered((axis, role) for axis, role, size in roles if size > 1)


def weight_options(weight: Data, choices: Choices) -> list[Placement]:
    """How a weight that several nodes read may be held for them."""
    sliced = [axis for axis, size in enumerate(weight.shape) if choices.tensor > 1 and size % choices.tensor == 0]
    return [placed(choices, "copy", "copy"), *(placed(choices, "copy", axis) for axis in sliced)]


def stored(weight: Data, placement: Placement, choices: Choices) -> Placement:
    """How a weight is stored: with `shard_weights`, sliced along the first dimension that the data axis divides."""
    if choices.shard_weights and ("data", "copy") in placement:
        rest = [pair for pair in placement if pair[0] != "data"]
        for axis, size in enumerate(weight.shape):
            already = slices(tuple(pair for pair in rest if pair[1] == axis), choices.sizes)
            if size % (already * choices.data) == 0:
                return ordered([*rest, ("data", axis)])
    return placement


def left(placement: Placement) -> Placement:
    """How an output is left: slices and copies stay, as a loss can work on them, but partial sums are added up."""
    return ordered((axis, "copy" if role == "sum" else role) for axis, role in placement)


def is_layer(task: Task) -> bool:
    """Whether a node multiplies by a weight, or looks each sample's indices up in one."""
    looks_up = isinstance(task.op, Lookup) and task.outputs[0].scaled
    return (task.macs > 0 or looks_up) and any(operand.weight for operand in task.operands)


def slices_weight(task: Task, split: Split) -> bool:
    return any(
        x.weight and len(x.shape) > 1 and isinstance(role, int)
        for x, role in zip(task.operands, split.inputs, strict=True)
    )


def _dividing(task: Task, choices: Choices) -> list[Split]:
    found = []
    for split in task.splits.allowed.values():
        degrees = {task.batch.name: choices.data} if task.batch else {}
        degrees[split.name] = degrees.get(split.name, 1) * choices.tensor
        if split == task.batch:
            divides = choices.shares_batch
        else:
            divides = split.size is None or (isinstance(split.size, int) and split.size % choices.tensor == 0)
        if split.name != COPY and divides and task.splits.contiguous(degrees):
            found.append(split)
    return found


def _in_megatron_style(task: Task, splits: list[Split], choices: Choices) -> list[Split]:
    """Tensor parallelism proper: layers slice their weights, and with sequence parallelism norms are sliced too.

    Which way each is sliced is still the search's to find. A layer whose outputs do not divide is left free.
    """
    if is_layer(task):
        slicing = [split for split in splits if slices_weight(task, split)]
        by_columns = any(isinstance(split.outputs[0], int) for split in slicing) or task.op.family == "attention"
        return slicing if slicing and by_columns else splits
    if choices.sequence_parallel and is_norm(task):
        return [split for split in splits if split.size is not None] or splits
    return splits


def is_norm(task: Task) -> bool:
    return task.op.family == "norm" and task.op.saves == "operands"
