"""Sequences and optionals. They have no shape, but what they hold is followed."""

from __future__ import annotations

from collections.abc import Sequence

from ffcli.errors import Error
from ffcli.ir import dim
from ffcli.ir.dim import Dim
from ffcli.ir.tensor import UNKNOWN, Contents, TensorType, axis_index, with_size
from ffcli.ir.values import MAX_ELEMENTS
from ffcli.ops.movement import Concat
from ffcli.ops.onnx.call import Call, dtype_of, known, shape_rule
from ffcli.ops.onnx.operands import declare_operands

declare_operands("SplitToSequence", "x sizes")
declare_operands("SequenceAt", "sequence indices")


def sequence(contents: Contents | None) -> TensorType:
    """The type of a sequence that holds these."""
    return TensorType(None, "sequence", contents=contents)


def listed(items: Sequence[TensorType], dtype: str | None = None) -> Contents:
    """What a sequence of just these items holds."""
    contents = Contents(None, dtype, 0)
    for item in items:
        contents = merged(contents, Contents(item.shape, item.dtype))
    return contents._replace(length=len(items), items=tuple(items) if len(items) <= MAX_ELEMENTS else None)


def merged(a: Contents, b: Contents) -> Contents:
    """What holds for the items of both."""
    if a.length == 0 or b.length == 0:
        return Contents(*(b if a.length == 0 else a)[:2])
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Contents(None, a.dtype or b.dtype)
    return Contents(tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)), a.dtype or b.dtype)


def any_item(n: Call, contents: Contents) -> TensorType:
    """The type of an item whose position is not known. A size that varies among the items is a fresh symbol."""
    return TensorType(None if contents.shape is None else n.filled(contents.shape), contents.dtype)


def _contents(n: Call) -> Contents:
    return n.operand(0).contents or Contents(None, None)


def _position(n: Call, index: int, default: int) -> int | None:
    position = n.elements(index)[0] if n.has(index) else default
    return position if isinstance(position, int) else None


def _longer(contents: Contents, change: int) -> Dim | None:
    return None if contents.length is None else contents.length + change


@shape_rule("SequenceEmpty SequenceConstruct")
def _construct(n: Call) -> TensorType:
    return sequence(listed(n.operands, dtype_of(n.get("dtype", 1))))


@shape_rule("SequenceInsert")
def _insert(n: Call) -> TensorType:
    contents, item = _contents(n), n.operand(1)
    if (items := contents.items) is not None and (at := _position(n, 2, len(items))) is not None:
        return sequence(listed([*items[:at], item, *items[at:]]))
    return sequence(merged(contents, Contents(item.shape, item.dtype))._replace(length=_longer(contents, 1)))


@shape_rule("SequenceErase")
def _erase(n: Call) -> TensorType:
    contents = _contents(n)
    if (items := contents.items) and (at := _position(n, 1, -1)) is not None:
        return sequence(listed([*items[:at], *items[at:][1:]], contents.dtype))
    return sequence(contents._replace(length=_longer(contents, -1), items=None))


@shape_rule("SequenceAt")
def _item_at(n: Call) -> TensorType:
    contents = _contents(n)
    if contents.items is None or (at := _position(n, 1, 0)) is None:
        return any_item(n, contents)
    if not -len(contents.items) <= at < len(contents.items):
        raise Error(f"position {at} is out of range for a sequence of {len(contents.items)}")
    return contents.items[at]


@shape_rule("SequenceLength")
def _length(n: Call) -> TensorType:
    count = _contents(n).length
    return TensorType((), "int64", value=None if count is None else (count,))


@shape_rule("SplitToSequence")
def _split(n: Call) -> TensorType:
    x, axis = n.shape(), n.axis()
    if n.has(1) and n.rank(1) == 1:
        parts = n.elements(1)
        if None in parts:
            return sequence(Contents((*x[:axis], None, *x[axis + 1 :]), n.dtype(), len(parts)))
        return sequence(listed([n.like(with_size(x, axis, part)) for part in n.dims(1)], n.dtype()))
    part = n.elements(1)[0] if n.has(1) else 1
    if not isinstance(part, int | dim.Expr):
        return sequence(Contents((*x[:axis], None, *x[axis + 1 :]), n.dtype()))
    kept, count = n.has(1) or bool(n.get("keepdims", 1)), dim.ceil_divide(x[axis], part)
    if isinstance(count, int) and count <= MAX_ELEMENTS:
        sizes = [dim.minimum(part, x[axis] - part * index) for index in range(count)]
        return sequence(listed([n.like([*x[:axis], *[size] * kept, *x[axis + 1 :]]) for size in sizes], n.dtype()))
    size = part if count * part == x[axis] else None
    return sequence(Contents((*x[:axis], *[size] * kept, *x[axis + 1 :]), n.dtype(), count))


@shape_rule("ConcatFromSequence")
def _concat(n: Call) -> TensorType:
    contents = _contents(n)
    if contents.shape is None:
        return TensorType(None, contents.dtype)
    shape = list(contents.shape)
    if n.get("new_axis"):
        shape.insert(axis_index(n["axis"], len(shape) + 1), contents.length)
    elif contents.items:
        return Concat(axis=n["axis"]).infer(n.sizes, contents.items)[0]
    else:
        size = shape[axis := axis_index(n["axis"], len(shape))]
        shape[axis] = None if size is None or contents.length is None else size * contents.length
    return TensorType(n.filled(shape), contents.dtype)


@shape_rule("Optional")
def _optional(n: Call) -> TensorType:
    if n.has(0):
        return TensorType(None, "optional", contents=listed(n.operands))
    kind = n["type"]["type"]
    held = Contents(None, "sequence") if kind.get("sequence") else Contents(kind["shape"], kind["dtype"])
    return TensorType(None, "optional", contents=held)


@shape_rule("OptionalGetElement")
def _element(n: Call) -> TensorType:
    if known(n.dtype()) != "optional":
        return n.operand(0)
    contents = n.operand(0).contents
    return UNKNOWN if contents is None else contents.items[0] if contents.items else any_item(n, contents)


@shape_rule("OptionalHasElement")
def _has_element(n: Call) -> TensorType:
    return TensorType((), "bool")
