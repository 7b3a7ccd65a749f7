"""Each compound operator as a formula in simpler ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ffcli.ir.dim import Dim, maximum, product
from ffcli.ir.dtype import BITS, is_float
from ffcli.ir.tensor import axis_indices
from ffcli.lazy import np
from ffcli.ops.attention import ApplyRotary, Attention, MultiHeadAttention, RotaryEmbedding
from ffcli.ops.experts import Experts
from ffcli.ops.matrix import Linear
from ffcli.ops.movement import Triu
from ffcli.ops.norm import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RmsNorm, Softmax
from ffcli.ops.source import Linspace
from ffcli.ops.unary import FakeQuantize, Gelu, NanToNum
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Replacement, Rule

F = TypeVar("F", bound=Callable[..., Any])

#: The rule for each compound operator. Every other operator is a primitive.
DECOMPOSITIONS: dict[str, Rule] = {}


def decomposes(*names: str) -> Callable[[F], F]:
    """Declare a formula, which takes a builder, the operator and its operands. Its docstring describes the rule."""

    def declare(formula: F) -> F:
        def replace(b: Builder, operands: Sequence[Value]) -> Replacement:
            results = formula(b, b.node.op, *operands)
            pairs = zip(results if isinstance(results, tuple) else [results], b.node.outputs, strict=False)
            return [result.cast(tensor.dtype) for result, tensor in pairs]

        for name in names:
            about = formula.__doc__ or ""
            DECOMPOSITIONS[name] = Rule(f"decompose-{name}", about, f"{name}(*operands)", replace, assumes=True)
        return formula

    return declare


def widened(x: Value) -> Value:
    """PyTorch works on narrow floats in single precision, where squares and sums do not overflow."""
    return x.cast("float32") if is_float(x.dtype) and (BITS[x.dtype] or 0) < 32 else x


def _activated(b: Builder, x: Value, activation: str | None) -> Value:
    return b.call(activation, x) if activation else x


@decomposes("triu", "tril")
def _triangle(b: Builder, op: Triu, x: Value) -> Value:
    """Select by comparing each element's row and column."""
    rows, columns = x.shape[-2:]
    diagonal = b.arange(start=op.diagonal, end=rows + op.diagonal).unsqueeze(1)
    keeps = b.greater_equal if op.name == "triu" else b.less_equal
    return b.where(keeps(b.arange(end=columns), diagonal), x, 0)


@decomposes("nan_to_num")
def _nan_to_num(b: Builder, op: NanToNum, x: Value) -> Value:
    """Select a number for NaN and for each infinity."""
    if not is_float(x.dtype):
        return b.identity(x)
    low, high = op.bounds(x.dtype)
    finite = b.where(b.isinf(x), b.where(b.less(x, 0), b.number(low, x.dtype), high), x)
    return b.where(b.isnan(x), op.nan, finite)


@decomposes("linspace")
def _linspace(b: Builder, op: Linspace) -> Value:
    """Count the first half up from the start and the rest down from the end, so that both ends are exact."""
    dtype = "float32" if is_float(op.dtype) and op.dtype != "float64" else "float64"
    index = b.arange(end=op.steps)
    step = (op.end - op.start) / b.number(maximum(op.steps - 1, 1), dtype)
    up, down = op.start + index.cast(dtype) * step, op.end - (op.steps - 1 - index).cast(dtype) * step
    return b.where(b.less(index, maximum(op.steps // 2, 1)), up, down)


@decomposes("fake_quantize_per_tensor_affine")
def _fake_quantize(b: Builder, op: FakeQuantize, x: Value) -> Value:
    """(clip(round(x / scale) + zero_point) - zero_point) * scale"""
    # PyTorch multiplies by a single-precision reciprocal, which decides the ties; it sends NaN to the floor.
    scale = np.float32(op.scale)
    low, high = op.quant_min - op.zero_point, op.quant_max - op.zero_point
    steps = b.round(widened(x) * float(np.float32(1) / scale))
    return b.where(b.isnan(steps), low, b.clip(steps, min=low, max=high)) * float(scale)


@decomposes("gelu")
def _gelu(b: Builder, op: Gelu, x: Value) -> Value:
    """x/2 * (1 + erf(x / sqrt(2))), or the same through tanh."""
    x = widened(x)
    if op.approximate == "tanh":
        return x * 0.5 * (1 + b.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * 0.5 * (1 + b.erf(x / math.sqrt(2)))


@decomposes("silu")
def _silu(b: Builder, op: object, x: Value) -> Value:
    """x * sigmoid(x)"""
    return x * b.sigmoid(x)


@decomposes("softmax", "log_softmax")
def _softmax(b: Builder, op: Softmax, x: Value) -> Value:
    """Take the maximum away, and then exp(x) / sum(exp(x)) or its logarithm."""
    x = widened(x)
    shifted = x - x.reduce("max", [op.axis])
    powers = b.exp(shifted)
    total = powers.reduce("sum", [op.axis])
    return powers / total if op.name == "softmax" else shifted - b.log(total)


@decomposes("linear")
def _linear(b: Builder, op: Linear, x: Value, weight: Value, bias: Value | None = None) -> Value:
    """activation(x @ transpose(weight) + bias)"""
    y = x @ weight.swap()
    return _activated(b, y + bias if bias else y, op.activation)


def standardized(b: Builder, x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """The result, the mean, and the reciprocal of the standard deviation."""
    x = widened(x)
    mean = x.reduce("mean", axes)
    centered = x - mean
    rstd = b.rsqrt((centered * centered).reduce("mean", axes) + eps)
    return centered * rstd, mean, rstd


def affine(y: Value, axes: Sequence[int], weight: Value | None = None, bias: Value | None = None) -> Value:
    y = y * weight.cast(y.dtype).along(axes, y) if weight else y
    return y + bias.cast(y.dtype).along(axes, y) if bias else y


@decomposes("layer_norm")
def _layer_norm(b: Builder, op: LayerNorm, x: Value, *weights: Value) -> Value:
    """(x - mean) * rsqrt(variance + eps) * weight + bias"""
    return affine(standardized(b, x, op.axes, op.eps)[0], op.axes, *weights)


@decomposes("rms_norm")
def _rms_norm(b: Builder, op: RmsNorm, x: Value, *weights: Value) -> Value:
    """x * rsqrt(mean(x * x) + eps) * weight"""
    x = widened(x)
    if op.zero_centered:
        weights = tuple(weight.cast(x.dtype) + 1 for weight in weights)
    return affine(x * b.rsqrt((x * x).reduce("mean", op.axes) + op.eps), axis_indices(op.axes, x.rank), *weights)


@decomposes("batch_norm")
def _batch_norm(b: Builder, op: BatchNorm, x: Value, *weights: Value) -> Value:
    """Standardize each channel, by the batch's statistics or by the running ones."""
    if op.statistics == "batch":
        y = standardized(b, x, [0, *range(2, x.rank)], op.eps)[0]
    else:
        y = widened(x)
        mean, variance = (weight.cast(y.dtype).along([1], y) for weight in weights[-2:])
        y = (y - mean) * b.rsqrt(variance + op.eps)
    return _activated(b, affine(y, [1], *weights[: 2 * op.affine]), op.activation)


@decomposes("instance_norm")
def _instance_norm(b: Builder, op: InstanceNorm, x: Value, *weights: Value) -> Value:
    """Standardize each channel of each sample."""
    return affine(standardized(b, x, range(2, x.rank), op.eps)[0], [1], *weights)


@decomposes("group_norm", "native_group_norm")
def _group_norm(b: Builder, op: GroupNorm, x: Value, *weights: Value) -> tuple[Value, ...]:
    """Standardize each group of channels of each sample."""
    batch, channels, *space = x.shape
    grouped = x.reshape(batch, op.num_groups, channels // op.num_groups, *space)
    y, mean, rstd = standardized(b, grouped, range(2, grouped.rank), op.eps)
    return affine(y.reshape(*x.shape), [1], *weights), *(s.reshape(batch, op.num_groups) for s in (mean, rstd))


@decomposes("attention")
def _attention(b: Builder, op: Attention, query: Value, key: Value, value: Value, *rest: Value) -> Value:
    """softmax(query @ transpose(key) * scale + mask) @ value, with zeros for a query that sees no key."""
    sinks, mask = op.sinks_and_mask(rest)
    query, key, value = (_repeated(widened(x), query.shape[-3]) for x in (query, key, value))
    scores = query @ key.swap() * _scale(b, op, query)
    if op.softcap:
        scores = b.tanh(scores / op.softcap) * op.softcap
    shape = scores.shape
    if mask:
        mask = _fitted(mask, shape)
        scores = b.where(mask, scores, -math.inf) if mask.dtype == "bool" else scores + mask.cast(scores.dtype)
    if op.causal or op.window:
        scores = b.where(visible_keys(b, op, *shape[-2:]), scores, -math.inf)
    weights = _softmax_with_sinks(b, scores, sinks) if sinks else b.softmax(scores, axis=-1)
    if (mask or op.window) and not sinks:
        weights = b.where(b.equal(scores.reduce("max", [-1]), -math.inf), 0, weights)
    return (b.dropout(weights, rate=op.dropout) if op.dropout else weights) @ value


def _softmax_with_sinks(b: Builder, scores: Value, sinks: Value) -> Value:
    """Each head's sink takes its share of the weight, and is then left out."""
    sinks = sinks.cast(scores.dtype).unsqueeze(1, 2)
    top: Value = b.max(scores.reduce("max", [-1]), sinks)
    powers = b.exp(scores - top)
    return powers / (powers.reduce("sum", [-1]) + b.exp(sinks - top))


def _repeated(x: Value, heads: Dim) -> Value:
    """With each head once for every query head in its group."""
    *batch, own, positions, features = x.shape
    if own in (heads, 1):
        return x
    copies = x.unsqueeze(-3).broadcast(*batch, own, heads // own, positions, features)
    return copies.reshape(*batch, heads, positions, features)


def _scale(b: Builder, op: Attention, query: Value) -> Value | float:
    if op.scale is not None:
        return op.scale
    features = query.shape[-1]
    return features**-0.5 if isinstance(features, int) and features else b.rsqrt(b.number(features, query.dtype))


def _fitted(mask: Value, scores: Sequence[Dim]) -> Value:
    """The mask, with any size that is only assumed to be the scores' cut to it, so that it cannot widen them."""
    undecided = [axis for axis in range(-mask.rank, 0) if mask.shape[axis] not in (1, scores[axis])]
    if not undecided:
        return mask
    return mask.builder.slice(mask, axes=undecided, starts=[0] * len(undecided), ends=[scores[a] for a in undecided])


def visible_keys(b: Builder, op: Attention, queries: Dim, keys: Dim) -> Value:
    """Which keys each query sees, by their positions alone."""
    distance = b.arange(end=queries).unsqueeze(1) - b.arange(end=keys)
    if not op.window:
        return b.greater_equal(distance, 0)
    near = b.less(distance, op.window)
    return b.logical_and(b.greater_equal(distance, 0), near) if op.causal else near


@decomposes("multi_head_attention")
def _multi_head_attention(b: Builder, op: MultiHeadAttention, *operands: Value) -> Value:
    """Unpack the four projections, and put attention between them."""
    inputs, weight, biases = operands[:3], operands[3], operands[4:]
    shapes = op.projections(*(x.shape for x in inputs))
    parts = weight.swap().split([product(shape) for shape in shapes], axis=1)
    heads = [x.unsqueeze(-3) @ w.reshape(op.num_heads, *s) for x, w, s in zip(inputs, parts, shapes, strict=False)]
    if biases:
        shifts = biases[0].swap().unsqueeze(1).split(op.head_sizes, axis=2)
        heads = [x + shift for x, shift in zip(heads, shifts, strict=True)]
    if op.add_zero_attn:
        heads[1:] = [b.pad(x, before=[0] * x.rank, after=[*[0] * (x.rank - 2), 1, 0]) for x in heads[1:]]
    attended = b.attention(*heads, dropout=op.dropout).swap(-3, -2)
    width = op.num_heads * op.head_sizes[2]
    y = attended.reshape(*attended.shape[:-2], width) @ parts[3].reshape(width, op.embed_dim)
    return y + biases[1] if biases else y


def rotations(b: Builder, op: RotaryEmbedding, x: Value) -> tuple[Value, Value]:
    """The cosine and the sine for each position and pair of features."""
    positions, half = x.shape[-2], x.shape[-1] // 2
    # Angles reach the length of the sequence, where single precision would leave them few good digits.
    if op.frequencies:
        frequencies = b.constant(value=op.frequencies, dtype="float64")
    else:
        frequencies = b.exp(b.arange(end=half, dtype="float64") / half * -math.log(op.theta))
    if op.long_frequencies:
        is_long = b.greater(b.number(positions, "int64"), op.short_positions)
        frequencies = b.where(is_long, b.constant(value=op.long_frequencies, dtype="float64"), frequencies)
    angles = b.arange(end=positions, dtype="float64").unsqueeze(1) * frequencies
    waves = (b.cos(angles), b.sin(angles))
    cos, sin = ((wave if op.magnitude == 1 else wave * op.magnitude).cast(x.dtype) for wave in waves)
    return cos, sin


@decomposes("rotary_embedding")
def _rotary_embedding(b: Builder, op: RotaryEmbedding, x: Value) -> Value:
    """Rotate each pair of features by its position times its frequency."""
    cos, sin = rotations(b, op, x)
    half = x.shape[-1] // 2
    if op.interleaved:
        first, second = x.reshape(*x.shape[:-1], half, 2).split([1, 1], axis=-1)
        cos, sin = cos.unsqueeze(-1), sin.unsqueeze(-1)
    else:
        first, second = x.split([half, half], axis=-1)
    return b.concat(first * cos - second * sin, second * cos + first * sin, axis=-1).reshape(*x.shape)


@decomposes("experts")
def _experts(b: Builder, op: Experts, x: Value, indices: Value, scores: Value, *weights: Value) -> Value:
    """Every expert on every token, weighed by a score that is zero where it was not chosen."""
    named = dict(zip(op.weight_names(), weights, strict=True))
    tokens = product(x.shape[:-1])

    def project(rows: Value, name: str) -> Value:
        """To `[experts, tokens, outputs]`."""
        y = rows @ named[name].swap()
        return y + named[f"{name}_bias"].unsqueeze(1) if op.use_bias else y

    rows = x.reshape(tokens, x.shape[-1])
    hidden = _expert_activation(b, op, project(rows, "gate_proj" if op.gated else "up_proj"))
    if op.gated:
        up = project(rows, "up_proj")
        up = b.clip(up, min=-op.limit, max=op.limit) if op.limit else up
        hidden = hidden * (up + op.up_offset if op.up_offset else up)
    routed = (tokens, indices.shape[-1])
    chosen = b.equal(b.arange(end=op.experts).unsqueeze(1, 2), indices.cast("int64").reshape(*routed))
    shares = b.where(chosen, scores.reshape(*routed), 0).reduce("sum", [-1]).cast(x.dtype)
    return (project(hidden, "down_proj") * shares).reduce("sum", [0], keepdims=False).reshape(*x.shape)


def _expert_activation(b: Builder, op: Experts, x: Value) -> Value:
    x = b.clip(x, max=op.limit) if op.limit else x
    (y,) = b.apply(op.activation_op(), [x if op.alpha == 1 else x * op.alpha])
    y = y if op.alpha == 1 else y / op.alpha
    return y * y if op.hidden_activation == "relu2" else y


@decomposes("apply_rotary")
def _apply_rotary(b: Builder, op: ApplyRotary, x: Value, cos: Value, sin: Value) -> Value:
    """x * cos + turned * sin, where each pair (a, b) of features is turned into (-b, a)."""
    half = x.shape[-1] // 2
    pairs = x.reshape(*x.shape[:-1], half, 2) if op.interleaved else x
    first, second = pairs.split([1, 1] if op.interleaved else [half, half], axis=-1)
    return x * cos + b.concat(-second, first, axis=-1).reshape(*x.shape) * sin
