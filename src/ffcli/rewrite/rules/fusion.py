"""Rules that make one node of two which move data, where the sizes show that one is enough."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ffcli.ir.dim import Dim, at_most, symbols
from ffcli.ir.graph import Node
from ffcli.ir.op import OPERATORS
from ffcli.ir.sizes import broadcast
from ffcli.ir.tensor import axis_index, axis_indices
from ffcli.ops.movement import Slice
from ffcli.ops.pointwise import Pointwise
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Replacement, Rule, cases
from ffcli.rewrite.rules.cleanup import RESHAPE

_BROADCASTING = [name for name, kind in OPERATORS.items() if issubclass(kind, Pointwise) and kind.operands[1:]]
_REDUCTIONS = "reduce_sum | reduce_mean | reduce_prod | reduce_max | reduce_min | argmax | argmin"


def _slices(b: Builder, x: Value, inner: Value) -> Replacement:
    first: Any = inner.node.op
    second: Any = b.node.op
    ranges = first.ranges(x.rank)
    for axis, (start, end, step) in second.ranges(x.rank).items():
        if axis not in ranges:
            ranges[axis] = start, end, step
            continue
        offset, limit, stride = ranges[axis]
        bounds = [bound for bound in (offset, limit, start, end) if bound is not None]
        if stride != 1 or step < 0 or not all(at_most(0, bound) for bound in bounds):
            return None
        ends = [bound for bound in (limit, None if end is None else (offset or 0) + end) if bound is not None]
        last = b.draft.sizes.minimum(ends[0], ends[-1]) if ends else None
        ranges[axis] = (offset or 0) + (start or 0), last, step
    starts, ends, steps = map(list, zip(*ranges.values(), strict=True))
    return b.slice(x, axes=list(ranges), starts=starts, ends=ends, steps=None if set(steps) == {1} else steps)


def _tiling_slices(b: Builder, x: Value) -> Replacement:
    """The slices of one tensor that lie end to end along an axis, and cover it."""
    own = _run_of(b, x, b.node)
    if own is None or own.start != 0:
        return None
    runs: dict[Dim, Value] = {}
    for reader in b.draft.readers(x.name):
        if (run := _run_of(b, x, reader)) and run.axis == own.axis:
            runs.setdefault(run.start, run.part)
    parts, end = [own.part], own.part.shape[own.axis]
    while end in runs and runs[end] not in parts:
        parts.append(runs[end])
        end += parts[-1].shape[own.axis]
    sizes = [part.shape[own.axis] for part in parts]
    if len(parts) < 2 or end != x.shape[own.axis] or symbols(sizes):
        return None
    return dict(zip(parts, x.split(sizes, own.axis), strict=True))


class _Run(NamedTuple):
    """A slice of consecutive elements along one axis."""

    axis: int
    start: int
    part: Value


def _run_of(b: Builder, x: Value, node: Node) -> _Run | None:
    op = node.op
    if not isinstance(op, Slice) or len(op.axes) > 1 or node.operands[0] != x.name:
        return None
    ((axis, (start, _, step)),) = op.ranges(x.rank).items()
    if step != 1 or symbols([start, x.shape[axis]]):
        return None
    return _Run(axis, range(x.shape[axis])[start:].start, b.value(node.outputs[0].name))  # type: ignore[arg-type]


def _concats(b: Builder, operands: Sequence[Value], axis: int) -> Replacement:
    if any(x.type.shape is None for x in operands):
        return None
    along = axis_index(axis, operands[0].rank)
    parts: list[Value] = []
    for x in operands:
        if x.op == "concat" and x.uses == 1 and axis_index(vars(x.node.op)["axis"], x.rank) == along:
            parts += map(b.value, x.node.operands)
        elif x.shape[along] != 0:
            parts.append(x)
    return b.concat(*parts, axis=axis) if parts and parts != list(operands) else None


def _kept_axes(b: Builder, x: Value, reduced: Value, y: Value) -> Replacement:
    op: Any = reduced.node.op
    axes = axis_indices(op.reduced(x.rank), x.rank)
    if y.shape != tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)):
        return None
    return b.apply(op.model_copy(update={"keepdims": True}), [x])


def _implied_broadcasts(b: Builder, y: Value) -> Replacement:
    operands = list(map(b.value, b.node.operands))
    for place, operand in enumerate(operands):
        if operand.op == "broadcast":
            narrower = [*operands[:place], b.value(operand.node.inputs[0]), *operands[place + 1 :]]
            if _fill(narrower, y) and broadcast(*(x.shape for x in narrower)) == y.shape:
                return b.apply(b.node.op, narrower)
    return None


def _fill(operands: Sequence[Value], y: Value) -> bool:
    """Whether each size of `y` is one operand's own, so that nothing more has to be assumed of them."""
    return all(any(x.rank >= -axis and x.shape[axis] == y.shape[axis] for x in operands) for axis in range(-y.rank, 0))


MERGE_SLICES = Rule(
    "merge-slices", "Merge two slices.", ["inner = slice(x)", "slice(inner)"], _slices, where="inner.uses == 1"
)

SLICES_TO_SPLIT = Rule(
    "slices-to-split", "Turn the slices that cover a tensor along an axis into one split.", "slice(x)", _tiling_slices
)

MERGE_CONCATS = Rule(
    "merge-concats",
    "Merge concatenations along one axis, and drop their empty operands.",
    "concat(*operands, axis=axis)",
    _concats,
)

KEEP_REDUCED_AXES = Rule(
    "keep-reduced-axes",
    "Have a reduction keep its axes, where they are put back after it.",
    [f"reduced = ({_REDUCTIONS})(x, keepdims=False)", f"y = {RESHAPE}(reduced)"],
    _kept_axes,
    where="reduced.uses == 1",
)

DROP_BROADCASTS = cases(
    "drop-broadcasts",
    "Drop a broadcast that its reader does anyway.",
    {"match": f"y = ({' | '.join(_BROADCASTING)})(*_)", "replace": _implied_broadcasts},
    {"match": "y = broadcast(broadcast(x))", "replace": "broadcast(x, shape=y.shape)"},
)

RULES = [MERGE_SLICES, SLICES_TO_SPLIT, MERGE_CONCATS, KEEP_REDUCED_AXES, *DROP_BROADCASTS]
