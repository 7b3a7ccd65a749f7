"""Writing each of our operators as one ONNX node. Lowering has left only the forms that one node can hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from onnx import helper

from ffcli.errors import Error
from ffcli.formats.onnx.writing.emitter import scalar, type_code
from ffcli.formats.onnx.writing.nodes import NodeWriter
from ffcli.ir.dim import Dim, Expr, exact_quotient, symbols
from ffcli.ir.dtype import is_float
from ffcli.ir.graph import Node
from ffcli.ir.tensor import Shape, axis_index
from ffcli.lazy import Array
from ffcli.ops.onnx.table import TABLE
from ffcli.ops.resampling import Resize
from ffcli.ops.window import per_axis
from ffcli.text import printable

F = TypeVar("F", bound=Callable[..., None])

#: The ends of a slice that is open.
_LAST, _FIRST = 2**63 - 1, -(2**63)

_WRITERS: dict[str, Callable[[NodeWriter, Node, Any], None]] = {}


def _writes(*names: str) -> Callable[[F], F]:
    def declare(function: F) -> F:
        _WRITERS.update(dict.fromkeys(names, function))
        return function

    return declare


def write_operator(w: NodeWriter, node: Node) -> None:
    """Write a node whose operator is one of ours."""
    op = node.op
    if op.name in _WRITERS:
        _WRITERS[op.name](w, node, op)
    elif op.name in TABLE:
        pairs = ((theirs, getattr(op, ours)) for ours, theirs in (TABLE[op.name].attributes or {}).items())
        w.write(node, **{theirs.name: value for theirs, value in pairs if value != theirs.default})
    else:
        raise Error(
            f"ONNX has no operator for {printable(op.title)}", hint="`ffcli extract` cuts out the parts around it"
        )


def _axes(w: NodeWriter, axes: Sequence[int], shape: Shape | None) -> tuple[int, ...]:
    """Axes could not be negative before opset 11."""
    if w.emitter.opset >= 11 or min(axes, default=0) >= 0:
        return tuple(axes)
    if shape is None:
        w.emitter.need(11, "a negative axis")
    return tuple(axis_index(axis, len(shape or ())) for axis in axes)


def _axis(w: NodeWriter, node: Node, axis: int) -> int:
    return _axes(w, [axis], w.operand_type(node).shape)[0]


# Elementwise


@_writes("scalar_add", "scalar_sub", "scalar_mul", "scalar_div", "scalar_pow")
def _with_scalar(w: NodeWriter, node: Node, op: Any) -> None:
    number = w.emitter.constant(scalar(op.value, node.outputs[0].dtype))
    w.write(node, TABLE[op.name.removeprefix("scalar_")].type, [*w.operands(node), number])


@_writes("max", "min")
def _extreme(w: NodeWriter, node: Node, op: Any) -> None:
    if w.operand_type(node, 0).shape != w.operand_type(node, 1).shape:
        w.emitter.need(8, f"a {op.name} that broadcasts")
    w.write(node)


@_writes("gelu")
def _gelu(w: NodeWriter, node: Node, op: Any) -> None:
    if w.emitter.opset >= 20 or not w.for_onnxruntime:
        w.write(node, approximate=op.approximate)
    else:
        _onnxruntimes(w, node, "FastGelu" if op.approximate == "tanh" else "Gelu", "com.microsoft")


def _onnxruntimes(w: NodeWriter, node: Node, kind: str, domain: str = "", **attributes: Any) -> None:
    """Write one of the runtime's own operators, some of which it keeps in ONNX's domain."""
    w.emitter.opsets.setdefault(domain, 1)
    proto = helper.make_node(kind, w.operands(node), [node.outputs[0].name], node.name, domain=domain, **attributes)
    w.emitter.nodes.append(proto)


@_writes("clip")
def _clip(w: NodeWriter, node: Node, op: Any) -> None:
    dtype = node.outputs[0].dtype
    if not is_float(dtype):
        w.emitter.need(12, "Clip of integers")
    w.write(node, min=scalar(op.min, dtype), max=scalar(op.max, dtype))


@_writes("cast")
def _cast(w: NodeWriter, node: Node, op: Any) -> None:
    if op.dtype == "bfloat16":
        w.emitter.need(13, "bfloat16")
    if op.dtype.startswith("float8"):
        w.write(node, to=type_code(op.dtype), saturate=0)
    else:
        w.write(node, to=type_code(op.dtype))


@_writes("dropout")
def _dropout(w: NodeWriter, node: Node, op: Any) -> None:
    w.write(node, ratio=scalar(op.rate, "float32"), training_mode=np.array(True), seed=op.seed or None)


# Layers


@_writes("linear")
def _linear(w: NodeWriter, node: Node, op: Any) -> None:
    """Gemm takes the weight either way round, so one that was transposed for us is read as it is stored."""
    x, weight, *bias = node.operands
    source = w.graph.producers[weight]
    swapped = source.op.name == "transpose" and vars(source.op)["perm"] in (None, (1, 0))
    inputs = [x, source.inputs[0] if swapped else weight, *bias]
    w.write(node, None, [w.tensor(name) for name in inputs], transB=None if swapped else 1)


def _window(w: NodeWriter, node: Node, op: Any) -> dict[str, Any]:
    shape = w.operand_type(node).shape
    rank = len(op.kernel) if shape is None else len(shape) - 2
    dilations = per_axis("dilation", op.dilation, rank)
    window: dict[str, Any] = {
        "kernel_shape": per_axis("kernel", op.kernel, rank),
        "strides": per_axis("stride", op.strides(), rank),
        "dilations": dilations if max(dilations) > 1 else None,
    }
    if not getattr(op, "same_padding", False):
        ends = op.padding if op.padding_end is None else op.padding_end
        return window | {"pads": per_axis("padding", op.padding, rank) + per_axis("padding", ends, rank)}
    return window | {"auto_pad": "SAME_UPPER"}


@_writes("conv")
def _conv(w: NodeWriter, node: Node, op: Any) -> None:
    w.write(node, group=op.groups, **_window(w, node, op))


@_writes("conv_transpose")
def _conv_transpose(w: NodeWriter, node: Node, op: Any) -> None:
    window = _window(w, node, op)
    extra = per_axis("output_padding", op.output_padding, len(window["strides"]))
    w.write(node, group=op.groups, output_padding=extra if any(extra) else None, **window)


@_writes("max_pool", "avg_pool")
def _pool(w: NodeWriter, node: Node, op: Any) -> None:
    shape = w.operand_type(node).shape
    rounds_up = op.ceil_mode and not op.same_padding and (shape is None or op.space(shape, True) != op.space(shape))
    counts_padding = getattr(op, "count_include_pad", False)
    w.write(node, ceil_mode=rounds_up or None, count_include_pad=counts_padding or None, **_window(w, node, op))


@_writes("einsum")
def _einsum(w: NodeWriter, node: Node, op: Any) -> None:
    """With the dots and the result spelt out, since runtimes differ on what is left implicit."""
    shapes = [w.operand_type(node, index).shape for index in range(len(node.operands))]
    if None in shapes:
        w.write(node, equation=op.equation)
        return
    terms, result = op.subscripts([len(shape or ()) for shape in shapes])
    w.write(node, equation=f"{','.join(terms)}->{result}")


@_writes("rnn", "gru", "lstm")
def _recurrent(w: NodeWriter, node: Node, op: Any) -> None:
    inputs, hidden = w.operands(node), node.outputs[0].shape[-1]
    if not isinstance(hidden, int):
        raise Error(f"its hidden size, {hidden}, is not fixed", hint="give it a value with --dim")
    if inputs[4:] and inputs[4]:
        inputs[4] = w.emitter.cast(inputs[4], "int32")
    activations = None
    if getattr(op, "nonlinearity", "tanh") == "relu":
        activations = ["Relu"] * (2 if op.direction == "bidirectional" else 1)
    w.write(
        node,
        None,
        inputs,
        hidden_size=hidden,
        direction=op.direction,
        activations=activations,
        linear_before_reset=getattr(op, "linear_before_reset", False) or None,
    )


@_writes("attention")
def _attention(w: NodeWriter, node: Node, op: Any) -> None:
    w.write(node, is_causal=op.causal or None, scale=op.scale, softcap=op.softcap)


@_writes("softmax", "log_softmax", "concat")
def _along_axis(w: NodeWriter, node: Node, op: Any) -> None:
    w.write(node, axis=_axis(w, node, op.axis))


@_writes("layer_norm", "rms_norm")
def _trailing_norm(w: NodeWriter, node: Node, op: Any) -> None:
    if w.emitter.opset >= (17 if op.name == "layer_norm" else 23) or not w.for_onnxruntime:
        w.write(node, axis=-len(op.axes), epsilon=op.eps)
    else:
        kind = "LayerNormalization" if op.name == "layer_norm" else "SimplifiedLayerNormalization"
        _onnxruntimes(w, node, kind, axis=-len(op.axes), epsilon=float(op.eps))


@_writes("batch_norm")
def _batch_norm(w: NodeWriter, node: Node, op: Any) -> None:
    w.write(node, epsilon=op.eps, momentum=None if op.momentum is None else 1 - op.momentum)


@_writes("instance_norm", "group_norm")
def _sample_norm(w: NodeWriter, node: Node, op: Any) -> None:
    w.write(node, epsilon=op.eps, num_groups=getattr(op, "num_groups", None))


# Reductions


@_writes("reduce_sum", "reduce_mean", "reduce_prod", "reduce_max", "reduce_min")
def _reduce(w: NodeWriter, node: Node, op: Any) -> None:
    x = w.operand_type(node)
    space = tuple(range(2, len(x.shape or ())))
    if op.axes == ():
        w.write(node, "Identity")
    elif op.name == "reduce_mean" and op.keepdims and len(space) > 1 and op.axes == space and is_float(x.dtype):
        w.write(node, "GlobalAveragePool")
    else:
        w.write(node, axes=op.axes and _axes(w, op.axes, x.shape), keepdims=op.keepdims)


@_writes("argmax", "argmin")
def _argmax(w: NodeWriter, node: Node, op: Any) -> None:
    w.write(node, axis=_axis(w, node, op.axis), keepdims=op.keepdims)


@_writes("cumsum", "cumprod")
def _cumsum(w: NodeWriter, node: Node, op: Any) -> None:
    w.write(node, axis=op.axis)


@_writes("topk")
def _topk(w: NodeWriter, node: Node, op: Any) -> None:
    w.write(node, k=w.sizes.vector([op.k]), axis=op.axis, largest=None if op.largest else 0)


@_writes("sort")
def _sort(w: NodeWriter, node: Node, op: Any) -> None:
    length = node.outputs[0].shape[op.axis]
    w.write(node, k=w.sizes.vector([length]), axis=op.axis, largest=None if op.descending else 0)


# Movement


@_writes("reshape", "flatten")
def _reshape(w: NodeWriter, node: Node, op: Any) -> None:
    x, y = w.operand_type(node).shape, node.outputs[0].type.shape
    if op.name == "flatten" and (op.start_axis, op.end_axis) == (1, -1) and len(x or "..") > 1:
        w.write(node, axis=1)
        return
    target = node.outputs[0].shape if y is not None or op.name == "flatten" else op.shape
    if (brief := _with_placeholders(w, x, target)) is not None:
        w.write(node, "Reshape", shape=brief)
    elif x is not None and (ones := _added_ones(x, target)):
        w.write(node, "Unsqueeze", axes=ones)
    elif x is not None and (ones := _added_ones(target, x)):
        w.write(node, "Squeeze", axes=ones)
    elif x is not None and len(target) == 2 and (axis := _flattening_axis(x, target[0])) is not None:
        w.write(node, "Flatten", axis=axis)
    else:
        hard = [axis for axis, size in enumerate(target) if not w.sizes.can_read(size)]
        others = [size for axis, size in enumerate(target) if axis not in hard]
        if len(hard) == 1 and _leave_a_rest(w, others) and not w.sizes.is_at_hand(target):
            w.write(node, "Reshape", shape=w.sizes.vector([-1 if a in hard else size for a, size in enumerate(target)]))
        else:
            literal = 0 in target or (w.emitter.opset >= 14 and -1 not in target)
            w.write(node, "Reshape", shape=w.sizes.vector(target), allowzero=literal or None)


def _with_placeholders(w: NodeWriter, x: Shape | None, target: Shape) -> list[int] | None:
    """The target as numbers alone, if ONNX's 0 for "as before" and -1 for "the rest" can stand for its formulas."""
    if 0 in target:
        return None
    brief, copied = [], []
    for axis, size in enumerate(target):
        if isinstance(size, int):
            brief.append(size)
        elif x is not None and axis < len(x) and x[axis] == size:
            brief.append(0)
            copied.append(size)
        else:
            brief.append(-1)
    return None if brief.count(-1) > 1 or (-1 in brief and not _leave_a_rest(w, copied)) else brief


def _leave_a_rest(w: NodeWriter, sizes: Sequence[Dim]) -> bool:
    """The rest cannot be found beside a size of 0, which one that depends on data may well be."""
    return 0 not in sizes and -1 not in sizes and symbols(sizes) <= w.given_symbols


def _added_ones(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 that make one shape into another, if that is all that they differ by."""
    rest, added = list(short), []
    for axis, size in enumerate(long):
        if rest and rest[0] == size:
            del rest[0]
        elif size == 1:
            added.append(axis)
        else:
            return None
    return None if rest else added


def _flattening_axis(x: Shape, rows: Dim) -> int | None:
    count: Dim = 1
    for axis, size in enumerate(x):
        if count == rows:
            return axis
        count = count * size
    return None


@_writes("squeeze", "unsqueeze")
def _squeeze(w: NodeWriter, node: Node, op: Any) -> None:
    counted_in = w.operand_type(node) if op.name == "squeeze" else node.outputs[0].type
    if op.axes:
        w.write(node, axes=_axes(w, op.axes, counted_in.shape))
    else:
        w.write(node, "Identity")


@_writes("broadcast")
def _broadcast(w: NodeWriter, node: Node, op: Any) -> None:
    """A size that the input has already need not be computed."""
    x, y = w.operand_type(node).shape, node.outputs[0].type.shape
    target = op.shape
    if x is not None and y is not None:
        padded = (1,) * (len(y) - len(x)) + x
        target = tuple(1 if isinstance(new, Expr) and old == new else new for old, new in zip(padded, y, strict=True))
        if symbols(target) and w.sizes.is_at_hand(y):
            target = y
        elif not all(map(w.sizes.can_read, target)) and all(map(w.sizes.can_read, op.shape)):
            target = op.shape
    w.write(node, shape=w.sizes.vector(target))


@_writes("split")
def _split(w: NodeWriter, node: Node, op: Any) -> None:
    axis = _axis(w, node, op.axis)
    if symbols(op.sizes) and len(set(op.sizes)) == 1:
        w.write(node, axis=axis, num_outputs=len(op.sizes) if w.emitter.opset >= 18 else None)
    else:
        w.write(node, axis=axis, split=w.sizes.vector(op.sizes))


@_writes("slice")
def _slice(w: NodeWriter, node: Node, op: Any) -> None:
    x = w.operand_type(node).shape
    starts, ends = [], []
    for axis, start, end, step in zip(op.axes, op.starts, op.ends, op.steps or [1] * len(op.axes), strict=True):
        size = None if x is None else x[axis]
        starts.append((0 if step > 0 else -1) if start is None else _from_the_end(w, start, size))
        ends.append((_LAST if step > 0 else _FIRST) if end is None else _from_the_end(w, end, size))
    steps = op.steps if op.steps and set(op.steps) != {1} else None
    w.write(node, starts=w.sizes.vector(starts), ends=w.sizes.vector(ends), axes=_axes(w, op.axes, x), steps=steps)


def _from_the_end(w: NodeWriter, index: Dim, size: Dim | None) -> Dim:
    """An index as a number, where it is a fixed distance from the end."""
    if isinstance(index, int) or size is None or not isinstance(distance := index - size, int):
        return index
    if distance >= 0:
        return _LAST - 1  # onnxruntime takes the very last for the front, when going backwards
    return distance if w.sizes.facts.at_most(0, index) else index


@_writes("pad")
def _pad(w: NodeWriter, node: Node, op: Any) -> None:
    if op.mode == "wrap":
        w.emitter.need(19, "padding that wraps")
    value = scalar(op.value, node.outputs[0].dtype) if op.mode == "constant" and op.value else None
    w.write(node, pads=w.sizes.vector([*op.before, *op.after]), mode=op.mode, value=value)


@_writes("upsample")
def _upsample(w: NodeWriter, node: Node, op: Any) -> None:
    shape = node.outputs[0].shape
    _resize(w, node, Resize(shape=shape, scales=op.scales(len(shape)), coordinates="asymmetric", rounding="floor"))


@_writes("resize")
def _resize(w: NodeWriter, node: Node, op: Any) -> None:
    opset, scales = w.emitter.opset, op.scales or _exact_scales(w.operand_type(node).shape, op.shape)
    factors = np.array(scales or (), np.float32)
    if opset < 11:
        nearest = op.mode == "nearest" and (op.rounding == "floor" or min(scales or [1]) < 1)
        if not scales or op.coordinates != "asymmetric" or not (op.mode == "linear" or nearest) or op.antialias:
            w.emitter.need(11, "this form of Resize")
        w.write(node, "Upsample" if opset < 10 else "Resize", scales=factors, mode=op.mode)
        return
    if op.scales and _is_borderline(w.operand_type(node).shape, op.shape, factors):
        scales, factors = None, factors[:0]
    if op.coordinates == "half_pixel_symmetric":
        w.emitter.need(19, "this form of Resize")
    w.write(
        node,
        roi=np.zeros(0, np.float32) if opset < 13 else None,
        scales=factors if scales or opset < 13 else None,
        sizes=None if scales else w.sizes.vector(op.shape),
        mode=op.mode,
        coordinate_transformation_mode=op.coordinates,
        nearest_mode=op.rounding if op.mode == "nearest" else None,
        cubic_coeff_a=op.cubic_coefficient if op.mode == "cubic" else None,
        exclude_outside=(op.exclude_outside and (op.mode == "cubic" or op.antialias) and op.mode != "nearest") or None,
        antialias=(op.antialias and op.mode != "nearest") or None,
    )


def _is_borderline(x: Shape | None, y: Shape, scales: Array) -> bool:
    """Whether the sizes say what the scales do, and more safely: 10 * 0.7 is 7 to a runtime, and 6 to the checker."""
    resized = [(old, new, float(scale)) for old, new, scale in zip(x or (), y, scales, strict=False) if scale != 1]
    if not all(isinstance(old, int) and isinstance(new, int) for old, new, _ in resized):
        return False
    gaps = [new - old * scale for old, new, scale in resized]  # type: ignore[operator]
    return any(gap > 0 for gap in gaps) and all(abs(gap) < 1e-3 for gap in gaps)


def _exact_scales(x: Shape | None, y: Shape) -> list[int] | None:
    """Whole scales, which need no nodes where the sizes are formulas."""
    scales = [exact_quotient(new, old) for old, new in zip(x or (), y, strict=False)]
    return scales if x and all(isinstance(scale, int) and scale for scale in scales) else None  # type: ignore[return-value]


@_writes("grid_sample")
def _grid_sample(w: NodeWriter, node: Node, op: Any) -> None:
    if len(node.outputs[0].type.shape or "nchw") != 4:
        w.emitter.need(20, "GridSample of anything but images")
    mode = "bilinear" if op.mode == "linear" and w.emitter.opset < 20 else op.mode
    w.write(node, mode=mode, padding_mode=op.padding, align_corners=op.align_corners)


@_writes("gather_nd")
def _gather_nd(w: NodeWriter, node: Node, op: Any) -> None:
    w.write(node, batch_dims=op.batch_axes or None)


@_writes("scatter", "scatter_nd")
def _scatter(w: NodeWriter, node: Node, op: Any) -> None:
    if op.reduce in ("max", "min"):
        w.emitter.need(18, f"a scatter that takes the {op.reduce}")
    reduction = {"sum": "add", "prod": "mul"}.get(op.reduce, op.reduce)
    kind = "Scatter" if op.name == "scatter" and w.emitter.opset < 11 and not reduction else None
    w.write(node, kind, axis=getattr(op, "axis", None), reduction=reduction)


@_writes("nonzero")
def _nonzero(w: NodeWriter, node: Node, op: Any) -> None:
    """ONNX has a row for each axis, where we have one for each element."""
    w.write(node, "Transpose", [w.emitter.helper(TABLE[op.name].type, *w.operands(node), dtype="int64")])


@_writes("triu", "tril")
def _triangle(w: NodeWriter, node: Node, op: Any) -> None:
    w.write(node, k=w.sizes.scalar(op.diagonal) or None, upper=op.name == "triu")


# Sources


@_writes("full")
def _full(w: NodeWriter, node: Node, op: Any) -> None:
    if op.dtype == "bfloat16":
        w.emitter.need(20, "a tensor filled with bfloat16")
    shape = w.emitter.tensor(w.sizes.vector(op.shape))
    w.write(node, None, [shape], value=scalar(op.value, op.dtype).reshape(1))


@_writes("arange")
def _arange(w: NodeWriter, node: Node, op: Any) -> None:
    bounds = []
    for bound in (op.start, op.end, op.step):
        if isinstance(bound, int):
            bounds.append(w.emitter.constant(scalar(bound, op.dtype)))
        else:
            bounds.append(w.emitter.cast(w.emitter.tensor(w.sizes.scalar(bound)), op.dtype))
    w.write(node, None, bounds)
