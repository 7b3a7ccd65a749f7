"""Rules for inference, which fold what surrounds a layer into the layer.

The arithmetic on the weights stays in the graph, as nodes on the original weights, and an export evaluates it. The
result computes the same but would not train the same, so these are no part of `tidy`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ffcli.ir.dim import Dim, product
from ffcli.ir.dtype import is_float
from ffcli.ir.tensor import integer_shape
from ffcli.ops.window import per_axis
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Replacement, Rule
from ffcli.rewrite.rules.decompositions import widened

_LAYER = "h = (conv | conv_transpose | linear | batch_norm | matmul)(*_)"


class _Layer(NamedTuple):
    """A layer with fixed weights, whose result only one node reads."""

    result: Value
    x: Value
    weight: Value
    bias: Value | None
    #: The axis of the result that the bias runs along.
    axis: int

    @property
    def channels(self) -> Dim:
        return self.result.shape[self.axis]


def _is_fixed(x: Value) -> bool:
    return x.name in x.builder.draft.fixed


def _layer(b: Builder, h: Value) -> _Layer | None:
    op: Any = h.node.op
    if h.uses != 1 or op.fused or h.type.shape is None or not is_float(h.type.dtype):
        return None
    x, *weights = map(b.value, h.node.operands)
    if _is_fixed(x) or not weights or not all(map(_is_fixed, weights)) or h.type.parallel:
        return None
    if op.name == "batch_norm" and len(weights) < 4:
        return None
    if op.name == "matmul" and weights[0].rank != 2:
        return None
    axis = h.rank - 1 if op.name in ("linear", "matmul") else 1
    return _Layer(h, x, weights[0], weights[1] if weights[1:] else None, axis)


def _per_channel(layer: _Layer, c: Value) -> Value | None:
    """A fixed tensor as a vector, if it varies only along the layer's channels and widens nothing."""
    if not _is_fixed(c) or c.rank > layer.result.rank:
        return None
    shape = (1,) * (layer.result.rank - c.rank) + c.shape
    if product(shape) != shape[layer.axis] or shape[layer.axis] not in (1, layer.channels):
        return None
    return widened(c.reshape(shape[layer.axis]))


def _scaled_weight(layer: _Layer, scale: Value) -> Value:
    op: Any = layer.result.node.op
    weight = widened(layer.weight)
    if op.name == "matmul" or scale.shape == (1,):
        return weight * scale
    if op.name != "conv_transpose":
        return weight * scale.along([0], weight)
    inputs, outputs, *kernel = weight.shape
    grouped = weight.reshape(op.groups, inputs // op.groups, outputs, *kernel)
    return (grouped * scale.reshape(op.groups, 1, outputs, *[1] * len(kernel))).reshape(*weight.shape)


def _rebuilt(b: Builder, layer: _Layer, scale: Value | None, shift: Value | None, **changes: Any) -> Value:
    """The layer times `scale` plus `shift`, as one node."""
    node = layer.result.node
    b.stem = f"{node.name}.folded_weight"
    weight = _scaled_weight(layer, scale).cast(layer.weight.dtype) if scale else layer.weight
    b.stem = f"{node.name}.folded_bias"
    bias = layer.bias and widened(layer.bias)
    bias = bias * scale if bias and scale else bias
    bias = bias + shift if bias and shift else bias or shift
    if "use_bias" in vars(node.op):
        changes["use_bias"] = bias is not None
    operands = [layer.x, weight]
    if bias:
        operands.append(bias.broadcast(layer.channels).cast(layer.weight.dtype))
    b.stem = node.name
    return b.apply(node.op.model_copy(update=changes), [*operands, *map(b.value, node.operands[3:])])[0]


def _batch_norm(b: Builder, h: Value, weights: Sequence[Value]) -> Replacement:
    op: Any = b.node.op
    layer = _layer(b, h)
    if layer is None or layer.axis != 1 or h.op == "matmul" or not all(map(_is_fixed, weights)):
        return None
    wide = widened(layer.weight).dtype
    *affine, mean, variance = (weight.cast(wide) for weight in weights)
    deviation = b.sqrt(variance + op.eps)
    scale = affine[0] / deviation if affine else b.reciprocal(deviation)
    b.stem = f"{h.node.name}.folded_bias"
    shift = affine[1] - mean * scale if affine else -(mean * scale)
    return _rebuilt(b, layer, scale, shift, activation=op.activation)


def _arithmetic(b: Builder, h: Value, c: Value | None) -> Replacement:
    op: Any = b.node.op
    name, layer = op.name.removeprefix("scalar_"), _layer(b, h)
    if layer is None or (name in ("add", "sub") and h.op == "matmul"):
        return None
    # Scaling a matrix that other layers share would store it twice.
    if name in ("mul", "div") and layer.weight.rank == 2 and not _is_unshared(layer.weight):
        return None
    if c is not None:
        c = _per_channel(layer, c)
    elif op.value and math.isfinite(op.value):
        c = b.constant(value=[op.value], dtype=widened(layer.weight).dtype)
    if c is None:
        return None
    if name in ("mul", "div"):
        return _rebuilt(b, layer, c if name == "mul" else b.reciprocal(c), None)
    return _rebuilt(b, layer, None, c if name == "add" else -c)


def _is_unshared(weight: Value) -> bool:
    while weight.uses == 1 and weight.node.op.view:
        weight = weight.builder.value(weight.node.inputs[0])
    return weight.uses == 1


def _biased_product(b: Builder, h: Value, bias: Value) -> Replacement:
    layer = _layer(b, h)
    if layer is None or h.rank != 2 or _per_channel(layer, bias) is None:
        return None
    vector = bias.reshape(product(bias.shape)).broadcast(layer.channels)
    return b.linear(layer.x, layer.weight.swap(), vector, out_features=layer.channels)


def _padded_window(b: Builder, x: Value, padded: Value, weights: Sequence[Value]) -> Replacement:
    op: Any = b.node.op
    pad: Any = padded.node.op
    before, after = integer_shape(pad.before), integer_shape(pad.after)
    if before is None or after is None or any(before[:2] + after[:2]) or min(before + after) < 0:
        return None
    if pad.value != (-math.inf if op.name == "max_pool" else 0) or op.same_padding or vars(op).get("ceil_mode"):
        return None
    rank = x.rank - 2
    own = per_axis("padding", op.padding, rank), per_axis("padding", op.padding_end or op.padding, rank)
    starts, ends = (tuple(map(sum, zip(*pair, strict=True))) for pair in zip(own, (before[2:], after[2:]), strict=True))
    changes: dict[str, Any] = {"padding": starts, "padding_end": None if starts == ends else ends}
    if op.name != "conv":  # runtimes take no window that could lie wholly in the padding
        kernel = per_axis("kernel", op.kernel, rank)
        if any(max(start, end) >= size for start, end, size in zip(starts, ends, kernel, strict=True)):
            return None
    if op.name == "avg_pool":
        if any(map(any, own)) and not op.count_include_pad:
            return None
        changes["count_include_pad"] = True
    return b.apply(op.model_copy(update=changes), [x, *weights])


FOLD_BATCH_NORM = Rule(
    "fold-batch-norm",
    "Fold a batch norm on running statistics into the weights of the convolution or linear layer before it.",
    [_LAYER, "batch_norm(h, *weights, statistics='running')"],
    _batch_norm,
)

FOLD_ARITHMETIC = [
    Rule(
        "fold-arithmetic",
        "Fold a fixed scale or shift of each channel into the weights of the layer before it.",
        match,
        replacement,
    )
    for match, replacement in (
        (
            [_LAYER, "h + c | h - c | h * c | h / c | (scalar_add | scalar_sub | scalar_mul | scalar_div)(h)"],
            _arithmetic,
        ),
        (["h = matmul(_, _)", "h + bias"], _biased_product),
    )
]

FOLD_PADDING = Rule(
    "fold-padding",
    "Fold a pad into the padding of the convolution or pool after it.",
    ["padded = pad(x, mode='constant')", "(conv | max_pool | avg_pool)(padded, *weights)"],
    _padded_window,
)

RULES = [FOLD_BATCH_NORM, *FOLD_ARITHMETIC, FOLD_PADDING]
