"""Formulas for compound `onnx` nodes: ONNX's norms and attention in forms that ours lack, and onnxruntime's norms.

A formula takes a builder, the node's attributes and its operands, with None for one that is left out. It gives every
output that the operator can have, and those that the node does not use are collected as dead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ffcli.ir.dim import at_most, product
from ffcli.ir.tensor import axis_index
from ffcli.ops.foreign import Onnx
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Declined, Replacement, Rule
from ffcli.rewrite.rules.decompositions import affine, standardized, widened

Attributes: TypeAlias = Mapping[str, Any]
Results: TypeAlias = Sequence[Value | None]
F = TypeVar("F", bound=Callable[..., Results])


class Formula(NamedTuple):
    #: What `--only` and `--keep` call it: our operator of the same kind where there is one.
    called: str
    results: Callable[..., Results]


#: By the ONNX type, after its domain where that is not ONNX's own.
FORMULAS: dict[str, Formula] = {}


def _decomposes(kinds: str, called: str) -> Callable[[F], F]:
    def declare(formula: F) -> F:
        for kind in kinds.replace("ms.", "com.microsoft.").split():
            FORMULAS[kind] = Formula(called, formula)
        return formula

    return declare


def formulas_rule(called: Collection[str]) -> Rule:
    """The rule for the operators that are called by any of these names."""

    def replace(b: Builder, operands: Sequence[Value | None]) -> Replacement:
        op = _operator(b)
        if op.kind not in FORMULAS or FORMULAS[op.kind].called not in called:
            return None
        try:
            results = FORMULAS[op.kind].results(b, op.attributes, *operands)
        except (LookupError, TypeError, AttributeError):  # a graph file may give the node anything
            raise Declined(f"its operands or attributes are not those that {op.kind} takes") from None
        replaced = {}
        for place, tensor in zip(op.outputs, b.node.outputs, strict=True):
            if (result := results[place]) is not None:
                replaced[b.value(tensor.name)] = result.cast(tensor.dtype)
            elif b.draft.uses(tensor.name):
                raise Declined(f"there is no formula for its output {place}")
        return replaced

    about = "The norms, attention and rotary embeddings that are kept as onnx nodes, with all of their outputs."
    return Rule("decompose-onnx", about, "onnx(*operands)", replace, assumes=True)


def _operator(b: Builder) -> Onnx:
    op = b.node.op
    assert isinstance(op, Onnx)
    return op


def _trailing_axes(x: Value, first: int) -> range:
    return range(axis_index(first, x.rank), x.rank)


def _scaled(y: Value, weight: Value | None, bias: Value | None = None) -> Value:
    """With a weight and a bias that broadcast as they are."""
    y = y * weight.cast(y.dtype) if weight else y
    return y + bias.cast(y.dtype) if bias else y


def _unit_rms(b: Builder, x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value]:
    """The result, and the reciprocal of the root mean square."""
    x = widened(x)
    reciprocal = b.rsqrt((x * x).reduce("mean", axes) + eps)
    return x * reciprocal, reciprocal


@_decomposes("LayerNormalization", "layer_norm")
def _layer_norm(b: Builder, a: Attributes, x: Value, weight: Value, bias: Value | None = None) -> Results:
    y, mean, rstd = standardized(b, x, _trailing_axes(x, a.get("axis", -1)), a.get("epsilon", 1e-5))
    return _scaled(y, weight, bias), mean, rstd


@_decomposes("RMSNormalization SimplifiedLayerNormalization", "rms_norm")
def _rms_norm(b: Builder, a: Attributes, x: Value, weight: Value) -> Results:
    y, reciprocal = _unit_rms(b, x, _trailing_axes(x, a.get("axis", -1)), a.get("epsilon", 1e-5))
    return _scaled(y, weight), reciprocal


@_decomposes("ms.SkipLayerNormalization", "layer_norm")
def _skip_layer_norm(
    b: Builder,
    a: Attributes,
    x: Value,
    skip: Value,
    weight: Value,
    bias: Value | None = None,
    shift: Value | None = None,
) -> Results:
    total = _scaled(widened(x) + widened(skip), None, shift)
    y, mean, rstd = standardized(b, total, [-1], a.get("epsilon", 1e-12))
    return _scaled(y, weight, bias), mean, rstd, total


@_decomposes("ms.SkipSimplifiedLayerNormalization", "rms_norm")
def _skip_rms_norm(
    b: Builder, a: Attributes, x: Value, skip: Value, weight: Value, shift: Value | None = None
) -> Results:
    total = _scaled(widened(x) + widened(skip), None, shift)
    y, reciprocal = _unit_rms(b, total, [-1], a.get("epsilon", 1e-12))
    return _scaled(y, weight), None, reciprocal, total


@_decomposes("ms.GatedRMSNorm", "rms_norm")
def _gated_rms_norm(b: Builder, a: Attributes, x: Value, weight: Value, gate: Value) -> Results:
    (width,) = weight.shape
    heads = x.reshape(*x.shape[:-1], x.shape[-1] // width, width)
    y = _scaled(_unit_rms(b, heads, [-1], a.get("epsilon", 1e-5))[0], weight).reshape(*x.shape)
    gate = widened(gate)
    opened = b.sigmoid(gate)
    return [y * (opened if a.get("activation") == "sigmoid" else gate * opened)]


@_decomposes("ms.BranchwiseRMSNorm", "rms_norm")
def _branchwise_rms_norm(b: Builder, a: Attributes, x: Value, weight: Value | None = None) -> Results:
    count = a.get("num_branches")
    branches = x.reshape(*x.shape[:-1], count, x.shape[-1] // count) if count else x
    if weight and weight.shape != branches.shape[-1:]:
        weight = weight.reshape(*branches.shape[-2:])
    return [_scaled(_unit_rms(b, branches, [-1], a.get("epsilon", 1e-5))[0], weight).reshape(*x.shape)]


def _embedded(b: Builder, a: Attributes, operands: Sequence[Value | None]) -> Results:
    """The operands are those of EmbedLayerNormalization."""
    ids, segments, words, positions, kinds, weight, bias, mask, places = [*operands, None, None][:9]
    assert ids is not None
    total = widened(b.take(words, ids)) + widened(b.take(positions, places or b.arange(end=ids.shape[1])))
    if segments and kinds:
        total = total + widened(b.take(kinds, segments))
    y = _scaled(standardized(b, total, [-1], a.get("epsilon", 1e-12))[0], weight, bias)
    if mask is None:
        return y, b.full(shape=ids.shape[:1], value=0, dtype="int32"), total
    return y, b.equal(mask, 1).cast("int32").reduce("sum", [1], keepdims=False), total


@_decomposes("ms.EmbedLayerNormalization", "layer_norm")
def _embed_layer_norm(b: Builder, a: Attributes, *operands: Value | None) -> Results:
    return _embedded(b, a, operands)


@_decomposes("ms.QEmbedLayerNormalization", "layer_norm")
def _quantized_embed_layer_norm(b: Builder, a: Attributes, *operands: Any) -> Results:
    tables = []
    for codes, scale, zero in zip(operands[2:7], operands[8:13], operands[13:18], strict=True):
        tables.append(codes and (codes.cast("float32") - zero.cast("float32")) * scale)
    return _embedded(b, a, [*operands[:2], *tables, operands[7]])


@_decomposes("BatchNormalization", "batch_norm")
def _batch_norm(
    b: Builder, a: Attributes, x: Value, weight: Value, bias: Value, old_mean: Value, old_variance: Value
) -> Results:
    """Before opset 14, asking for the statistics is what says that it trains."""
    op, wide = _operator(b), widened(x if x.rank > 1 else x.unsqueeze(1))
    kept = [1] if a.get("spatial", 1) else list(range(1, wide.rank))
    pooled = [axis for axis in range(wide.rank) if axis not in kept]
    eps, momentum = a.get("epsilon", 1e-5), a.get("momentum", 0.9)
    if not a.get("training_mode", op.opset < 14 and op.outputs != (0,)):
        mean, variance = (old.cast(wide.dtype).along(kept, wide) for old in (old_mean, old_variance))
        return [affine((wide - mean) * b.rsqrt(variance + eps), kept, weight, bias).reshape(*x.shape)]
    mean = wide.reduce("mean", pooled)
    centered = wide - mean
    variance = (centered * centered).reduce("mean", pooled)
    y = affine(centered * b.rsqrt(variance + eps), kept, weight, bias).reshape(*x.shape)
    running = []
    for old, new in ((old_mean, mean), (old_variance, variance)):
        running.append(old.cast(wide.dtype) * momentum + new.reshape(*old.shape) * (1 - momentum))
    # The last is the variance in ONNX's specification, and the reciprocal of its root in onnxruntime.
    return y, *running, mean.reshape(*old_mean.shape), None


@_decomposes("GroupNormalization", "group_norm")
def _group_norm(b: Builder, a: Attributes, x: Value, weight: Value, bias: Value) -> Results:
    """Before opset 21, the weights had an entry for each group."""
    grouped = _group_standardized(b, x, 1, a["num_groups"], a.get("epsilon", 1e-5))
    if weight.shape == x.shape[1:2]:
        return [affine(grouped.reshape(*x.shape), [1], weight, bias)]
    return [affine(grouped, [1], weight, bias).reshape(*x.shape)]


def _group_standardized(b: Builder, x: Value, axis: int, groups: int, eps: float) -> Value:
    """Each group of each sample standardized, with the axis of channels split into groups and their members."""
    grouped = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return standardized(b, grouped, [other for other in range(1, grouped.rank) if other != axis], eps)[0]


@_decomposes("ms.GroupNorm ms.SkipGroupNorm", "group_norm")
def _fused_group_norm(
    b: Builder,
    a: Attributes,
    x: Value,
    weight: Value,
    bias: Value,
    skip: Value | None = None,
    shift: Value | None = None,
) -> Results:
    axis, total = x.rank - 1 if a.get("channels_last", 1) else 1, widened(x)
    if skip:
        total = total + (widened(skip).along([0, axis], total) if skip.rank == 2 else widened(skip))
    total = affine(total, [axis], None, shift)
    y = _group_standardized(b, total, axis, a["groups"], a.get("epsilon", 1e-5)).reshape(*x.shape)
    y = affine(y, [axis], weight, bias)
    return y * b.sigmoid(y) if a.get("activation") else y, total


@_decomposes("MeanVarianceNormalization", "MeanVarianceNormalization")
def _mean_variance_norm(b: Builder, a: Attributes, x: Value) -> Results:
    axes = a.get("axes", (0, 1, 2, 3) if a.get("across_channels") else (0, 2, 3))
    x = widened(x)
    centered = x - x.reduce("mean", axes)
    if not a.get("normalize_variance", 1):
        return [centered]
    return [centered / (b.sqrt((centered * centered).reduce("mean", axes)) + 1e-9)]


def _over_norm(b: Builder, x: Value, kind: str, axis: int) -> Value:
    """x over its norm, or x itself where that is 0."""
    if kind == "L2":
        norm = b.sqrt((x * x).reduce("sum", [axis]))
    else:
        norm = b.abs(x).reduce("sum", [axis]) if kind == "L1" else x.reduce("max", [axis])
    return x / b.where(b.equal(norm, 0), 1, norm)


@_decomposes("LpNormalization", "LpNormalization")
def _lp_norm(b: Builder, a: Attributes, x: Value) -> Results:
    return [_over_norm(b, widened(x), "L1" if a.get("p") == 1 else "L2", a.get("axis", -1))]


@_decomposes("ai.onnx.ml.Normalizer", "Normalizer")
def _normalizer(b: Builder, a: Attributes, x: Value) -> Results:
    return [_over_norm(b, x.cast("float32"), a.get("norm", "MAX"), -1)]


@_decomposes("LRN", "LRN")
def _local_response_norm(b: Builder, a: Attributes, x: Value) -> Results:
    x, size = widened(x), a["size"]
    batch, channels, *space = x.shape
    squares = (x * x).reshape(batch, 1, channels, product(space))
    padded = b.pad(squares, before=[0, 0, (size - 1) // 2, 0], after=[0, 0, size // 2, 0])
    mean = b.avg_pool(padded, kernel=[size, 1], stride=[1, 1]).reshape(*x.shape)
    return [x / (mean * a.get("alpha", 1e-4) + a.get("bias", 1.0)) ** a.get("beta", 0.75)]


def _over_trailing_axes(b: Builder, name: str, x: Value, first: int) -> Value:
    axis = axis_index(first, x.rank)
    flat: Value = b.call(name, x.reshape(*x.shape[:axis], product(x.shape[axis:])), axis=-1)
    return flat.reshape(*x.shape)


@_decomposes("Softmax", "softmax")
@_decomposes("LogSoftmax", "log_softmax")
def _softmax(b: Builder, a: Attributes, x: Value) -> Results:
    """Before opset 13, it was over all the axes from `axis` on."""
    op = _operator(b)
    name = FORMULAS[op.kind].called
    if op.opset >= 13:
        return [b.call(name, x, axis=a.get("axis", -1))]
    return [_over_trailing_axes(b, name, x, a.get("axis", 1))]


@_decomposes("ms.BiasSoftmax", "softmax")
def _bias_softmax(b: Builder, a: Attributes, x: Value, bias: Value) -> Results:
    return [_over_trailing_axes(b, "softmax", x + bias, a.get("axis", 1))]


@_decomposes("ms.BiasGelu ms.FastGelu ms.QuickGelu", "gelu")
def _gelu(b: Builder, a: Attributes, x: Value, bias: Value | None = None) -> Results:
    kind = _operator(b).type
    if kind == "QuickGelu":
        return [x * b.sigmoid(x * a.get("alpha", 1.702))]
    return [b.gelu(_scaled(x, None, bias), approximate="tanh" if kind == "FastGelu" else "none")]


def _by_head(x: Value, heads: int | None) -> Value:
    """`[batch, heads, positions, features]`, from that or from `[batch, positions, heads * features]`."""
    return x if x.rank == 4 or not heads else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swap(1, 2)


def _packed_like(y: Value, x: Value) -> Value:
    return y if x.rank == 4 else y.swap(1, 2).reshape(*x.shape[:2], y.shape[1] * y.shape[3])


@_decomposes("RotaryEmbedding", "rotary_embedding")
def _rotary_embedding(b: Builder, a: Attributes, x: Value, cos: Value, sin: Value, at: Value | None = None) -> Results:
    heads = _by_head(x, a.get("num_heads"))
    *rows, features = heads.shape
    half = (a.get("rotary_embedding_dim") or features) // 2
    cos, sin = ((b.take(table, at) if at else table).unsqueeze(1) for table in (cos, sin))
    turned, *rest = [heads] if 2 * half == features else heads.split([2 * half, features - 2 * half], -1)
    if a.get("interleaved"):
        first, second = turned.reshape(*rows, half, 2).split([1, 1], -1)
        cos, sin = cos.unsqueeze(-1), sin.unsqueeze(-1)
    else:
        first, second = turned.split([half, half], -1)
    y = b.concat(first * cos - second * sin, second * cos + first * sin, axis=-1).reshape(*rows, 2 * half)
    return [_packed_like(b.concat(y, *rest, axis=-1) if rest else y, x)]


@_decomposes("Attention", "attention")
def _attention(b: Builder, a: Attributes, query: Value, key: Value, value: Value, *more: Value | None) -> Results:
    mask, old_keys, old_values, lengths = [*more, None, None, None, None][:4]
    if lengths or max(a.get("left_window_size", -1), a.get("right_window_size", -1)) >= 0:
        raise Declined("there is no formula for it with lengths or a window")
    heads = _by_head(query, a.get("q_num_heads"))
    key, value = (_by_head(x, a.get("kv_num_heads")) for x in (key, value))
    if old_keys and old_values:
        key, value = b.concat(old_keys, key, axis=2), b.concat(old_values, value, axis=2)
    queries, keys = heads.shape[2], key.shape[2]
    if mask and mask.dtype != "bool":
        mask = mask.cast(query.dtype)
    if mask and at_most(keys, mask.shape[-1]) is False:  # the keys that a short mask leaves out are not seen
        after = [*[0] * (mask.rank - 1), keys - mask.shape[-1]]
        mask = b.pad(mask, before=[0] * mask.rank, after=after, value=0 if mask.dtype == "bool" else -math.inf)
    causal = bool(a.get("is_causal"))
    if causal and old_keys:  # the queries come after the cache
        past = old_keys.shape[2]
        seen = b.greater_equal(b.arange(start=past, end=past + queries).unsqueeze(1), b.arange(end=keys))
        if mask:
            seen = b.logical_and(seen, mask) if mask.dtype == "bool" else b.where(seen, mask, -math.inf)
        mask, causal = seen, False
    options = {"causal": causal, "scale": a.get("scale"), "softcap": a.get("softcap") or None}
    return _packed_like(b.attention(heads, key, value.cast(query.dtype), mask, **options), query), key, value, None


#: The names that `--only` and `--keep` take for these.
FORMULA_NAMES = tuple(dict.fromkeys(formula.called for formula in FORMULAS.values()))
DECOMPOSE_ONNX = formulas_rule(FORMULA_NAMES)
