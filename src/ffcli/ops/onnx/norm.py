"""Normalizations and softmax, alone and fused."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ffcli.ir import dim
from ffcli.ir.factors import Factors, aligned, spec, words
from ffcli.ir.op import Op, make_op
from ffcli.ir.shards import LocalShards
from ffcli.ir.tensor import Shape, TensorType, spell_shape
from ffcli.lazy import Array, F, np
from ffcli.ops.norm import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RmsNorm
from ffcli.ops.onnx.call import (
    Call,
    along_batch,
    dtype_of,
    equivalent,
    factor_rule,
    kernel,
    shape_rule,
    torch_kernel,
)
from ffcli.ops.onnx.onnxruntime import Unsupported
from ffcli.ops.onnx.operands import declare_operands
from ffcli.ops.onnx.running import by_operator, by_reference

_ACROSS_AXES = "LayerNormalization RMSNormalization SimplifiedLayerNormalization"
_SKIPPING = "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization"

declare_operands(f"{_ACROSS_AXES} InstanceNormalization GroupNormalization ms.GroupNorm", "x gain bias")
declare_operands(_SKIPPING, "x skip gain bias skip_bias")
declare_operands("BatchNormalization", "x gain bias mean variance")
declare_operands("ms.QLinearSoftmax", "x+q y_scale y_zero")


def _eps(n: Call) -> float:
    return float(n.get("epsilon", 1e-5))


def _weights_span(n: Call, shape: Shape) -> bool:
    """Whether each weight has just this shape, and is not broadcast to it."""
    weights = [n.shape(index) for index in range(1, len(n.operands)) if n.has(index)]
    return all(len(w) == len(shape) and all(a == b or a != 1 for a, b in zip(w, shape, strict=True)) for w in weights)


@equivalent(_ACROSS_AXES)
def _layer_norm(n: Call) -> Op | None:
    axes = tuple(range(n.axis(-1) - n.rank(), 0))
    if not _weights_span(n, n.shape()[axes[0] :]) or n.dtype(0) != n.dtype(1):
        return None
    if n.type == "LayerNormalization":
        return LayerNorm(axes=axes, eps=_eps(n), use_bias=n.has(2))
    return RmsNorm(axes=axes, eps=_eps(n))


@shape_rule(_ACROSS_AXES)
def _layer_norm_shape(n: Call) -> list[TensorType]:
    x, axis = n.shape(), n.axis(-1)
    statistic = TensorType((*x[:axis], *[1] * (len(x) - axis)), dtype_of(n.get("stash_type", 1)))
    n.sizes.broadcast_to(n.shape(1), x, "the scale")
    return [n.like(x, 0 if n.type == "LayerNormalization" else 1), statistic, statistic]


@factor_rule(_ACROSS_AXES)
def _layer_norm_factors(n: Call) -> Factors:
    x = words(n.rank(), range(n.axis(-1), n.rank()))
    return Factors(spec([x[len(x) - len(tensor.shape or ()) :] for tensor in n.operands], [x] * 3))


@equivalent("BatchNormalization")
def _batch_norm(n: Call) -> Op | None:
    if n.get("training_mode") or not n.get("spatial", 1) or n.rank() < 2:
        return None
    # ONNX's momentum is the share of the old statistics, and ours that of the new.
    return BatchNorm(eps=_eps(n), momentum=round(1 - n.get("momentum", 0.9), 7), statistics="running")


@shape_rule("BatchNormalization")
def _batch_norm_shape(n: Call) -> list[TensorType]:
    return [n.like(n.operand(0).shape), *[n.like(n.operand(3).shape, 3)] * 4]


@equivalent("InstanceNormalization")
def _instance_norm(n: Call) -> Op:
    return InstanceNorm(eps=_eps(n), affine=True)


@equivalent("GroupNormalization")
def _group_norm(n: Call) -> Op | None:
    """Before opset 21, the weights had an entry for each group."""
    per_channel = n.opset >= 21 or dim.equal(n.shape(1)[0], n.shape()[1])
    return GroupNorm(num_groups=n["num_groups"], eps=_eps(n)) if per_channel else None


@shape_rule("ms.GatedRMSNorm ms.BranchwiseRMSNorm")
@shape_rule("GroupNormalization MeanVarianceNormalization LRN Softmax LogSoftmax ms.QLinearSoftmax ms.BiasSoftmax")
def _unchanged(n: Call) -> TensorType:
    return n.like(n.operand(0).shape)


@shape_rule("ms.GroupNorm ms.SkipGroupNorm")
def _fused_group_norm(n: Call) -> list[TensorType]:
    return [n.like(n.operand(0).shape)] * 2


@factor_rule("GroupNormalization ms.GroupNorm ms.SkipGroupNorm ms.BiasSplitGelu")
def _sample_factors(n: Call) -> Factors:
    return along_batch(n, {0: 0, 3: 0}, [(n.rank(), 0)] * 2)


@equivalent("Softmax LogSoftmax")
def _softmax(n: Call) -> Op | None:
    """Before opset 13, it was over all the axes from `axis` on."""
    axis = n.get("axis", -1 if n.opset >= 13 else 1)
    one_axis = n.opset >= 13 or axis == -1 or all(size == 1 for size in n.shape()[n.axis(1) + 1 :])
    return make_op(n.type, {"axis": axis}) if one_axis else None


@factor_rule("Softmax LogSoftmax")
def _softmax_factors(n: Call) -> Factors:
    return Factors(aligned(n.rank(), range(n.axis(-1 if n.opset >= 13 else 1), n.rank())))


@shape_rule(_SKIPPING)
def _skip_norm(n: Call) -> list[TensorType]:
    x, scale = n.sizes.broadcast(n.shape(), n.shape(1)), n.shape(2)
    n.sizes.equal(x[-1], scale[-1], f"the input has {x[-1]} features but the scale has shape {spell_shape(scale)}")
    statistic = TensorType((*x[:-1], 1), "float32")
    return [n.like(x), statistic, statistic, n.like(x)]


@factor_rule(_SKIPPING)
def _skip_norm_factors(n: Call) -> Factors:
    return Factors("... _, ... _, _, _, _ -> ... _, ... _, ... _, ... _")


@shape_rule("ms.EmbedLayerNormalization ms.QEmbedLayerNormalization")
def _embed_and_norm(n: Call) -> list[TensorType]:
    y = TensorType((*n.shape(), n.shape(2)[1]), "float32" if n.type.startswith("Q") else n.dtype(2))
    return [y, TensorType(n.shape()[:1], "int32"), y]


@factor_rule("ms.EmbedLayerNormalization")
def _embed_factors(n: Call) -> Factors:
    return along_batch(n, {0: 0, 1: 0, 7: 0, 8: 0}, [(3, 0), (1, 0), (3, 0)])


@kernel("Softmax LogSoftmax Hardmax")
def _softmax_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """Before opset 13 these act on all the dimensions from `axis` on, and the default is 1."""
    if n.opset >= 13:
        return by_reference(n, arrays)
    x, axis = arrays[0], n.axis(1)
    rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    return [by_reference(replace(n.changed(axis=-1), opset=13), [rows])[0].reshape(x.shape)]


@torch_kernel("Softmax LogSoftmax Hardmax")
def _softmax_pytorch(n: Call, at: LocalShards, x: Array) -> Array:
    """Softmax, LogSoftmax and Hardmax. Before opset 13 they run over all the dimensions from `axis` on."""
    if n.opset < 13:
        rows, axis = x.flatten(n.get("axis", 1)), -1
    else:
        rows, axis = x, n.get("axis", -1)
    if n.kind == "Hardmax":
        y = (0 * rows.sign()).scatter(axis, rows.argmax(axis, keepdim=True), 1)  # its gradient is zero
    else:
        y = rows.softmax(axis) if n.kind == "Softmax" else rows.log_softmax(axis)
    return y.reshape(x.shape)


@kernel("GroupNormalization")
def _group_norm_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """Before opset 21, the scale and the bias have an element for each group."""
    x, scale, bias = arrays
    repeats = x.shape[1] // len(scale)
    op = make_op("group_norm", {"num_groups": n["num_groups"], "eps": n.get("epsilon", 1e-5)})
    return by_operator(op, [x, np.repeat(scale, repeats).astype(x.dtype), np.repeat(bias, repeats).astype(x.dtype)])


@kernel("BatchNormalization")
def _batch_norm_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """Before opset 14, a node trains if it has more than one output. With `spatial` 0, weights vary by position."""
    if n.opset >= 14:
        return by_reference(n, arrays)
    if n.outputs != (0,):
        raise Unsupported(f"the onnx package cannot run BatchNormalization in training mode in opset {n.opset}")
    x = arrays[0]
    scale, bias, mean, variance = (w.reshape(*w.shape, *[1] * (x.ndim - 1 - w.ndim)) for w in arrays[1:])
    return [((x - mean) / np.sqrt(variance + n.get("epsilon", 1e-5)) * scale + bias).astype(x.dtype)]


@torch_kernel("LRN")
def _lrn_pytorch(n: Call, at: LocalShards, x: Array) -> Array:
    """An even window reaches further ahead in ONNX, and further back in PyTorch."""
    constants = n.get("alpha", 1e-4), n.get("beta", 0.75), n.get("bias", 1.0)
    return F.local_response_norm(x.flip(1), n["size"], *constants).flip(1)
