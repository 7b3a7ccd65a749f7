"""Tensors and mappings in as few characters as a label has room for."""

from __future__ import annotations

from collections.abc import Sequence

from ffcli.ir.graph import TaskAxis
from ffcli.ir.tensor import Role, TensorType
from ffcli.render.picture.steps import Port

#: A longer formula would make its edge's label wider than the picture.
MAX_FORMULA = 24


def port(tensor: TensorType) -> Port:
    """`[batch/2, 512]` for two slices along the batch, with a second line for partial sums and copies."""
    pieces = tensor.degrees
    if tensor.shape is None:
        return Port(("unknown shape" if tensor.lacks_shape else str(tensor.dtype),))
    sizes = (_size(str(size), slices) for size, slices in zip(tensor.shape, pieces.shard, strict=True))
    replicas = ((pieces.sum, "partial sums"), (pieces.copy, "copies"))
    lines = (f"[{', '.join(sizes)}]", ", ".join(f"{count} {noun}" for count, noun in replicas if count > 1))
    return Port(tuple(filter(None, lines)), "sums" if pieces.sum > 1 else "pieces" if pieces.pieces > 1 else "whole")


def _size(text: str, slices: int) -> str:
    if len(text) > MAX_FORMULA:
        text = text[: MAX_FORMULA - 1].rstrip() + "…"
    if slices == 1:
        return text
    return f"({text})/{slices}" if " " in text else f"{text}/{slices}"


def task_axis(axis: TaskAxis) -> str:
    """`tensor 4: copy, axis 0 → axis 2`: the role of each operand, then of each output."""
    return f"{' '.join(axis.mesh_axes)} {axis.degree}-way: {_roles(axis.inputs)} → {_roles(axis.outputs)}".lstrip()


def _roles(roles: Sequence[Role]) -> str:
    return ", ".join(f"axis {role}" if isinstance(role, int) else role for role in roles)
