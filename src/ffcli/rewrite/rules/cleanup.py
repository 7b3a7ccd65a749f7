"""Rules that take away what only an exporter would have written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ffcli.ir.dim import symbols
from ffcli.ir.op import OPERATORS
from ffcli.ir.tensor import OMITTED, TensorType
from ffcli.ir.values import MAX_ELEMENTS, fold, is_known, is_small
from ffcli.ops.movement import Transpose
from ffcli.ops.reshaping import Reshaping
from ffcli.rewrite.formula import WITH_SCALAR, Builder, Value
from ffcli.rewrite.rule import Replacement, Rule, cases

#: A pattern's word for any operator that changes only the shape.
RESHAPE = f"({' | '.join(name for name, kind in OPERATORS.items() if issubclass(kind, Reshaping))})"
#: Casts that lose nothing, so that casting back restores every value.
_WIDENINGS = [("float16", "float32"), ("bfloat16", "float32"), ("float32", "float64"), ("int32", "int64")]


def _fold(b: Builder) -> Replacement:
    if not all(is_small(tensor.type) for tensor in b.node.outputs):
        return None
    # An operand may have become a constant since the node was inferred.
    operands = [b.value(name).type if name else OMITTED for name in b.node.operands]
    types = fold(b.node.op, operands, [tensor.type for tensor in b.node.outputs])
    if not all(_is_constant(b, tensor) for tensor in types):
        return None
    return [b.constant(shape=tensor.shape, dtype=tensor.dtype, value=tensor.value) for tensor in types]


def _is_constant(b: Builder, tensor: TensorType) -> bool:
    """A size that depends on data is not a constant: it comes from the node that finds it."""
    return is_known(tensor) and symbols(tensor.value or ()) <= b.draft.given_symbols


def _whole_slice(b: Builder, x: Value, y: Value, steps: tuple[int, ...] | None) -> Replacement:
    return x if x.shape == y.shape and all(step > 0 for step in steps or ()) else None


def _order(transposed: Value) -> tuple[int, ...]:
    """The permutation that made a tensor, spelt out."""
    op = transposed.node.op
    assert isinstance(op, Transpose)
    return op.order(transposed.rank)


def _same_order(b: Builder, x: Value, y: Value) -> Replacement:
    moved = [axis for axis in _order(y) if x.shape[axis] != 1]
    return x if x.shape == y.shape and moved == sorted(moved) else None


def _merged_transposes(b: Builder, x: Value, t: Value, y: Value) -> Replacement:
    return x.permute(*(_order(t)[axis] for axis in _order(y)))


def _merged_reshapes(b: Builder, x: Value, y: Value) -> Replacement:
    return x.reshape(*y.shape) if symbols(y.shape) <= b.draft.given_symbols | symbols(x.shape) else None


def _swapped(b: Builder, x: Value, y: Value) -> Replacement:
    return x.reshape(*y.shape[:-2], y.shape[-1], y.shape[-2]).swap()


def _without_mask(b: Builder, x: Value, y: Value, settings: Sequence[Value | None]) -> Replacement:
    trains = settings[1] if settings[1:] else None
    return {y: x} if trains is None or trains.type.value == (False,) else None


def _item_as_slice(b: Builder, x: Value, parts: Value, at: Value, attributes: Mapping[str, Any]) -> Replacement:
    items, position = parts.type.contents and parts.type.contents.items, (at.type.value or [None])[0]
    if not items or not isinstance(position, int):
        return None
    axis, item = attributes.get("axis", 0), items[position]
    if len(item.dims) < x.rank:
        start = position % len(items)
        return b.squeeze(b.slice(x, axes=[axis], starts=[start], ends=[start + 1]), axes=[axis])
    start = sum(earlier.dims[axis] for earlier in items[:position])
    return b.slice(x, axes=[axis], starts=[start], ends=[start + item.dims[axis]])


FOLD = Rule(
    "fold-constants",
    f"Replace what follows from constants and sizes by a constant of at most {MAX_ELEMENTS:,} elements.",
    "_(x, *_)",
    _fold,
)

DROP_NO_OPS = cases(
    "drop-no-ops",
    "Drop identities, and casts, reshapes, slices, pads and arithmetic that change nothing.",
    {"match": "(identity | noop | concat)(x) | dropout(x, rate=0) | clip(x, min=None, max=None)", "replace": "x"},
    {"match": "split(x, sizes=sizes)", "where": "len(sizes) == 1", "replace": "x"},
    {"match": "cast(x, dtype=dtype)", "where": "x.dtype == dtype", "replace": "x"},
    {
        "match": "cast(cast(x, dtype=wide), dtype=narrow)",
        "where": ["x.dtype == narrow", f"[narrow, wide] in {_WIDENINGS}"],
        "replace": "x",
    },
    {"match": f"y = {RESHAPE}(x) | broadcast(x)", "where": "x.shape == y.shape", "replace": "x"},
    {"match": "y = pad(x, before=p, after=p)", "where": "x.shape == y.shape", "replace": "x"},
    {"match": "x * 1 | x / 1 | x + 0 | x - 0 | x ** 1", "replace": "x"},
    {"match": "y = slice(x, steps=steps)", "replace": _whole_slice},
    {"match": "y = transpose(x)", "replace": _same_order},
    {"match": "y = where(1, x, _) | where(0, _, x)", "where": "x.shape == y.shape", "replace": "x"},
    {"match": "logical_and(x, 1) | logical_or(x, 0)", "where": "x.dtype == 'bool'", "replace": "x"},
    {"match": "logical_not(logical_not(x))", "where": "x.dtype == 'bool'", "replace": "x"},
)

INLINE_SCALARS = cases(
    "inline-scalars",
    "Write arithmetic with a scalar constant as one node.",
    *(
        {
            "match": f"y = {name}(x, number(c))",
            "where": [f"y.op == '{name}'", "is_float(x)"],
            "replace": f"{twin}(x, value=c)",
        }
        for name, twin in WITH_SCALAR.items()
    ),
)

MERGE_TRANSPOSES = cases(
    "merge-transposes",
    "Merge two transposes, or a transpose and the reshapes that flatten its batch.",
    {"match": ["t = transpose(x)", "y = transpose(t)"], "replace": _merged_transposes},
    {
        "match": [f"flat = {RESHAPE}(x)", f"y = {RESHAPE}(transpose(flat, perm=[0, 2, 1]))"],
        "where": ["y.rank > 3", "y.shape[-2:] == [flat.shape[2], flat.shape[1]]"],
        "replace": _swapped,
    },
)

MERGE_RESHAPES = Rule(
    "merge-reshapes",
    "Merge two reshapes, flattens, squeezes or unsqueezes.",
    f"y = {RESHAPE}({RESHAPE}(x))",
    _merged_reshapes,
)

DROP_MASKS = Rule(
    "drop-unused-masks",
    "Drop an ONNX Dropout that is not in training mode, and whose mask nothing reads.",
    "y, mask = onnx(x, *settings, domain='', type='Dropout')",
    _without_mask,
    where="mask.uses == 0",
)

SLICE_SEQUENCES = Rule(
    "slice-sequences",
    "Turn a fixed item of an ONNX SplitToSequence into a slice.",
    [
        "parts = onnx(x, *_, domain='', type='SplitToSequence', attributes=attributes)",
        "onnx(parts, at, domain='', type='SequenceAt')",
    ],
    _item_as_slice,
)

RULES = [FOLD, *DROP_NO_OPS, DROP_MASKS, SLICE_SEQUENCES, *INLINE_SCALARS, *MERGE_TRANSPOSES, MERGE_RESHAPES]
