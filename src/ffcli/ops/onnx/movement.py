"""Operators that reshape, cut, join, pad and repeat tensors."""

from __future__ import annotations

from ffcli.errors import Error
from ffcli.ir import dim
from ffcli.ir.dim import Dim, Expr, product
from ffcli.ir.factors import Factors, spec, words
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.tensor import Element, Shape, TensorType, axis_indices, with_size
from ffcli.ir.values import is_small, to_array
from ffcli.lazy import Array, np
from ffcli.ops.movement import Broadcast, Concat, Pad, Slice, Split, Tril, Triu, slice_length
from ffcli.ops.onnx.call import (
    Call,
    Unknown,
    equivalent,
    factor_rule,
    known,
    shape_rule,
    torch_kernel,
)
from ffcli.ops.onnx.operands import declare_operands
from ffcli.ops.reshaping import Flatten, Reshape, Squeeze, Unsqueeze

#: Exporters write an index at least this large for "to the end", so no size is taken to reach it.
OPEN_END = 2**31 - 1

declare_operands("Reshape Expand CenterCropPad", "x shape")
declare_operands("Slice", "x starts ends axes steps")
declare_operands("Split", "x sizes")
declare_operands("Squeeze Unsqueeze", "x axes")
declare_operands("Pad", "x pads values axes")
declare_operands("Tile", "x repeats")
declare_operands("Trilu", "x offset")
declare_operands("ms.QLinearConcat", "y_scale y_zero" + " x+q" * 32)


def _target(n: Call) -> list[Element]:
    copies = not n.get("allowzero")
    return [n.shape()[axis] if size == 0 and copies else size for axis, size in enumerate(n.elements(1, "shape"))]


@equivalent("Reshape")
def _reshape(n: Call) -> Op:
    return Reshape(shape=tuple(map(known, _target(n))))  # type: ignore[arg-type]


@shape_rule("Reshape")
def _reshape_shape(n: Call) -> TensorType:
    target = _target(n)
    if n.operand(0).shape is None:
        return n.like(n.filled([None if size == -1 else size for size in target]))
    if -1 not in target and target.count(None) == 1:
        target[target.index(None)] = -1
    shape = n.filled(target)
    rest = product(n.shape()) // product(size for size in shape if size != -1)
    return n.like([rest if size == -1 else size for size in shape])


@equivalent("Flatten")
def _flatten(n: Call) -> Op:
    x, axis = n.shape(), n.get("axis", 1)
    if not -len(x) <= axis <= len(x):
        raise Error(f"axis {axis} is out of range for a tensor of rank {len(x)}")
    return Flatten() if axis == 1 < len(x) else Reshape(shape=(product(x[:axis]), product(x[axis:])))


@equivalent("Squeeze")
def _squeeze(n: Call) -> Op:
    if n.given(1, "axes") and (axes := n.ints(1, "axes")):
        return Squeeze(axes=axes)
    for size in n.shape():
        if dim.equal(size, 1) is None:
            n.sizes.at_least(size, 2, "with no axes, the rank of the result depends on which sizes are 1")
    return Squeeze(axes=tuple(axis for axis, size in enumerate(n.shape()) if size == 1))


@equivalent("Unsqueeze")
def _unsqueeze(n: Call) -> Op:
    return Unsqueeze(axes=n.ints(1, "axes"))


@shape_rule("Squeeze Unsqueeze")
def _along_unknown_axes(n: Call) -> TensorType:
    count = len(n.elements(1, "axes")) if n.given(1, "axes") else known(None)
    return n.like(n.filled([None] * (n.rank() + (count if n.type == "Unsqueeze" else -count))))


@equivalent("Concat")
def _concat(n: Call) -> Op | None:
    return None if len(_not_vacant(n)) < len(n.operands) else Concat(axis=n.get("axis", 1))


def _not_vacant(n: Call) -> list[TensorType]:
    """The operands, less the empty vectors that PyTorch starts a cache with, whatever the rank of the rest."""
    wide = any(len(tensor.shape or ()) > 1 for tensor in n.operands)
    return [tensor for tensor in n.operands if not (wide and tensor.shape == (0,))]


@shape_rule("Concat")
def _concat_shape(n: Call) -> TensorType:
    return Concat(axis=n["axis"]).infer(n.sizes, _not_vacant(n))[0]


@shape_rule("ms.QLinearConcat")
def _quantized_concat(n: Call) -> TensorType:
    return Concat(axis=n["axis"]).infer(n.sizes, n.operands[2::3])[0]


@equivalent("Expand")
def _expand(n: Call) -> Op:
    return Broadcast(shape=n.dims(1))


@shape_rule("Expand")
def _expand_shape(n: Call) -> TensorType:
    return n.like(n.sizes.broadcast(n.shape(), n.sizes_in(1)))


@equivalent("Split")
def _split(n: Call) -> Op:
    if n.given(1, "split") and (parts := n.dims(1, "split")):
        return Split(sizes=parts, axis=n.get("axis", 0))
    size, count = n.shape()[n.axis()], len(n.outputs)
    if n.opset < 18:
        part = n.sizes.divide(size, count, f"axis {n.axis()} has size {size}, which {count} outputs do not divide")
    else:
        part = dim.ceil_divide(size, count)
    return Split(sizes=(*[part] * (count - 1), size - part * (count - 1)), axis=n.get("axis", 0))


@shape_rule("Split")
def _split_shape(n: Call) -> list[TensorType]:
    parts = n.sizes_in(1, "split") if n.given(1, "split") else known(None)
    return [n.like(with_size(n.shape(), n.axis(), part)) for part in parts]


def _slice_axes(n: Call) -> tuple[int, ...]:
    return n.ints(3, "axes") if n.given(3, "axes") else tuple(range(len(n.elements(1, "starts"))))


def _bounds(size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim | None, Dim | None]:
    """ONNX's start and end, as Python reads them."""
    if isinstance(end, int) and (end >= OPEN_END or (end <= -OPEN_END and step < 0)):
        return _bounds(size, start, 0, step)[0], None
    if isinstance(start, int) and (start <= -OPEN_END if step > 0 else start >= OPEN_END):
        return None, end
    if step < 0 and start != -1 and not dim.at_most(0, start):
        start = -dim.minimum(-start, size)  # backwards, ONNX starts no earlier than the first element
    return start, end


@equivalent("Slice")
def _slice(n: Call) -> Op:
    axes = _slice_axes(n)
    steps = n.ints(4) if n.has(4) else (1,) * len(axes)
    sizes = [n.shape()[axis] for axis in axis_indices(axes, n.rank())]
    bounds = [_bounds(*row) for row in zip(sizes, n.dims(1, "starts"), n.dims(2, "ends"), steps, strict=True)]
    starts, ends = (tuple(pair[side] for pair in bounds) for side in (0, 1))
    return Slice(axes=axes, starts=starts, ends=ends, steps=None if set(steps) <= {1} else steps)


@shape_rule("Slice")
def _slice_shape(n: Call) -> TensorType:
    shape: list[Dim | None] = list(x := n.shape())
    try:
        axes = axis_indices(_slice_axes(n), len(x))
        steps = n.elements(4) if n.has(4) else (1,) * len(axes)
        rows = zip(axes, n.elements(1, "starts"), n.elements(2, "ends"), steps, strict=True)
    except Unknown:
        return n.like(n.filled([None] * len(x)))
    for axis, start, end, step in rows:
        shape[axis] = None
        if isinstance(start, int | Expr) and isinstance(end, int | Expr) and isinstance(step, int):
            shape[axis] = slice_length(n.sizes, x[axis], *_bounds(x[axis], start, end, step), step)
    return n.like(n.filled(shape))


def _pads(n: Call) -> list[list[Element]]:
    axes = axis_indices(n.ints(3), n.rank()) if n.has(3) else range(n.rank())
    pads = n.elements(1, "pads")
    sides = [dict(zip(axes, side, strict=True)) for side in (pads[: len(axes)], pads[len(axes) :])]
    return [[side.get(axis, 0) for axis in range(n.rank())] for side in sides]


@equivalent("Pad")
def _pad(n: Call) -> Op:
    before, after = (tuple(map(known, side)) for side in _pads(n))
    return Pad(before=before, after=after, mode=n.get("mode", "constant"), value=n.number(2, "value", 0))  # type: ignore[arg-type]


@shape_rule("Pad")
def _pad_shape(n: Call) -> TensorType:
    rows = zip(n.shape(), *_pads(n), strict=True)
    return n.like(n.filled([None if None in row else sum(row) for row in rows]))


@shape_rule("Tile")
def _tile(n: Call) -> TensorType:
    repeats = n.sizes_in(1)
    result = n.like([size * times for size, times in zip(n.shape(), repeats, strict=True)])
    if n.operand(0).value is None or not is_small(result) or dim.symbols(repeats):
        return result
    return result._replace(value=tuple(np.tile(to_array(n.operand(0), symbolic=True), n.ints(1)).flat))


@factor_rule("Tile")
def _tile_factors(n: Call) -> Factors:
    x = words(n.rank(), [axis for axis, times in enumerate(n.elements(1)) if times != 1])
    return Factors(spec([x, ["_"]], [x]), linear=[[0]])


@torch_kernel("Tile")
def _tile_pytorch(n: Call, at: LocalShards, x: Array, repeats: Array) -> Array:
    return x.repeat(repeats.tolist())


@equivalent("Trilu")
def _trilu(n: Call) -> Op:
    return (Triu if n.get("upper", 1) else Tril)(diagonal=n.dims(1)[0] if n.has(1) else 0)


@shape_rule("CenterCropPad")
def _center_crop(n: Call) -> TensorType:
    axes = axis_indices(n.get("axes", tuple(range(n.rank()))), n.rank())
    return n.like(replaced(n.shape(), axes, n.sizes_in(1)))


def replaced(shape: Shape, axes: tuple[int, ...], sizes: Shape) -> Shape:
    """The shape with other sizes along some axes."""
    new = dict(zip(axes, sizes, strict=True))
    return tuple(new.get(axis, size) for axis, size in enumerate(shape))
