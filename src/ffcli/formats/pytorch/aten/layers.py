"""Matrix products, attention and normalizations."""

from __future__ import annotations

import string
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from ffcli.formats.pytorch.aten.spectral import conjugate
from ffcli.formats.pytorch.aten.table import aten
from ffcli.formats.pytorch.lowering import Lowering, Operand, Unsupported
from ffcli.ir.dim import Dim
from ffcli.ir.tensor import Tensor, with_size

#: What `rms_norm` adds by default: the machine epsilon of the type that it computes in.
_EPSILON = {"float64": 2.0**-52}
_SINGLE_EPSILON = 2.0**-23


@aten("linear")
def linear(c: Lowering, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, weight, bias = c.cast(x), c.cast(weight), c.optional(bias)
    if len(weight.shape) == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return c.op("linear", x, weight, bias, out_features=weight.shape[0], use_bias=bias is not None)
    y = c.op("matmul", x, c.permute(weight, range(len(weight.shape))[::-1]))
    return y if bias is None else c.add(y, bias)


@aten("matmul linalg_matmul mm bmm mv dot _int_mm")
def matmul(c: Lowering, a: Tensor, b: Tensor, out_dtype: Any = None) -> Tensor:
    return c.op("matmul", c.cast(a), c.cast(b))


@aten("linalg_multi_dot chain_matmul")
def chain_of_products(c: Lowering, tensors: Sequence[Tensor]) -> Tensor:
    """From left to right. PyTorch may choose a cheaper order."""
    return reduce(partial(matmul, c), tensors)


@aten("vdot")
def vdot(c: Lowering, a: Tensor, b: Tensor) -> Tensor:
    return matmul(c, conjugate(c, a), b)


@aten("addmm baddbmm addmv addbmm")
def add_product(c: Lowering, x: Tensor, a: Tensor, b: Tensor, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    y = einsum(c, "bij,bjk->ik", [a, b]) if c.name == "addbmm" else matmul(c, a, b)
    y = c.mul(y, alpha)
    return y if beta == 0 else c.add(y, c.mul(c.cast(x), beta))


@aten("outer ger")
def outer(c: Lowering, a: Tensor, b: Tensor) -> Tensor:
    return c.mul(c.unsqueeze(c.cast(a), 1), c.cast(b))


@aten("addr")
def add_outer(c: Lowering, x: Tensor, a: Tensor, b: Tensor, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    return c.add(c.mul(c.cast(x), beta), c.mul(outer(c, a, b), alpha))


@aten("linalg_vecdot")
def vecdot(c: Lowering, a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return c.reduce("sum", c.mul(conjugate(c, c.cast(a)), c.cast(b)), [dim])


@aten("linalg_cross cross")
def cross(c: Lowering, a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        dim = a.shape.index(3) if c.name == "cross" else -1

    def turned(x: Tensor, order: list[int]) -> Tensor:
        return c.op("take", x, c.op("constant", value=order, dtype="int64"), axis=dim)

    ahead, behind = [1, 2, 0], [2, 0, 1]
    return c.sub(c.mul(turned(a, ahead), turned(b, behind)), c.mul(turned(a, behind), turned(b, ahead)))


@aten("kron")
def kron(c: Lowering, a: Tensor, b: Tensor) -> Tensor:
    rank = max(len(a.shape), len(b.shape))
    a, b = (c.unsqueeze(c.cast(x), *range(rank - len(x.shape))) for x in (a, b))
    blocks = c.mul(c.unsqueeze(a, *range(1, 2 * rank, 2)), c.unsqueeze(b, *range(0, 2 * rank, 2)))
    return c.reshape(blocks, [m * n for m, n in zip(a.shape, b.shape, strict=True)])


@aten("einsum")
def einsum(c: Lowering, equation: str, tensors: Sequence[Tensor], path: Any = None) -> Tensor:
    return c.op("einsum", *map(c.cast, tensors), equation=equation)


@aten("tensordot")
def tensordot(c: Lowering, a: Tensor, b: Tensor, a_axes: Sequence[int], b_axes: Sequence[int]) -> Tensor:
    left, right = string.ascii_lowercase[: len(a.shape)], list(string.ascii_uppercase[: len(b.shape)])
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        right[b_axis] = left[a_axis]
    kept = [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    return einsum(c, f"{left},{''.join(right)}->{''.join(kept)}", [a, b])


@aten("inner")
def inner(c: Lowering, a: Tensor, b: Tensor) -> Tensor:
    return tensordot(c, a, b, [-1], [-1])


@aten("bilinear")
def bilinear(c: Lowering, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = einsum(c, "...i,oij,...j->...o", [a, weight, b])
    return y if bias is None else c.add(y, c.cast(bias))


@aten("_grouped_mm transformers::grouped_mm_fallback")
def grouped_mm(c: Lowering, a: Tensor, b: Tensor, ends: Any = None, bias: Any = None, dtype: Any = None) -> Tensor:
    if bias is not None:
        raise Unsupported("it has a bias")
    return matmul(c, a, b) if ends is None else c.op("grouped_matmul", c.cast(a), c.cast(b), ends)


@aten("linalg_solve_triangular")
def solve_triangular(
    c: Lowering, matrix: Tensor, right: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if left:
        return c.op("solve_triangular", matrix, right, upper=upper, unit_diagonal=unitriangular)
    matrix, right = (c.move(x, [-1], [-2]) for x in (matrix, right))
    return c.move(solve_triangular(c, matrix, right, not upper, True, unitriangular), [-1], [-2])


# Attention


@aten("scaled_dot_product_attention")
def attention(
    c: Lowering,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: Operand | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    query, key, value = map(c.cast, (query, key, value))
    if isinstance(scale, Tensor):
        query, scale = c.mul(query, c.cast(scale)), 1
    if attn_mask is not None and attn_mask.dtype != "bool":
        attn_mask = c.cast(attn_mask)
    rank = max(len(x.shape) for x in (query, key, value))
    query, key, value = (c.unsqueeze(x, *range(3 - len(x.shape))) for x in (query, key, value))
    if query.shape[-3] == 1:
        query = c.broadcast(query, with_size(query.shape, -3, key.shape[-3]))
    y = c.op("attention", query, key, value, attn_mask, causal=causal, scale=scale, dropout=dropout)
    return y if rank > 2 else c.squeeze(y, 0)


@aten("_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention")
def flash_attention(
    c: Lowering, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, causal: bool = False, *debug: bool, **rest: Any
) -> Tensor:
    return attention(c, q, k, v, dropout=dropout, causal=causal, **rest)


@aten("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def biased_attention(
    c: Lowering, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, log_sum_exp: bool, *options: Any, **rest: Any
) -> Tensor:
    return attention(c, q, k, v, bias, *options[:2], **rest)


# Normalizations


def _affine(c: Lowering, weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    """Both weights or neither, as our normalizations take them."""
    if weight is not None:
        return [weight, bias or c.full(weight.shape, 0, weight.dtype)]
    return [] if bias is None else [c.full(bias.shape, 1, bias.dtype), bias]


@aten("layer_norm native_layer_norm")
def layer_norm(
    c: Lowering, x: Tensor, shape: Sequence[Dim], weight: Any = None, bias: Any = None, eps: float = 1e-5, *cudnn: bool
) -> Tensor:
    weights = [weight] if weight and not bias else _affine(c, weight, bias)
    attrs = {"axes": list(range(-len(shape), 0)), "eps": eps, "affine": bool(weights), "use_bias": bias is not None}
    return c.op("layer_norm", c.cast(x), *weights, **attrs)


@aten("rms_norm _fused_rms_norm")
def rms_norm(c: Lowering, x: Tensor, shape: Sequence[Dim], weight: Any = None, eps: float | None = None) -> Tensor:
    eps = _EPSILON.get(x.dtype, _SINGLE_EPSILON) if eps is None else eps
    return c.op("rms_norm", c.cast(x), weight, axes=list(range(-len(shape), 0)), eps=eps, affine=weight is not None)


@aten("group_norm")
def group_norm(
    c: Lowering, x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *cudnn: bool
) -> Tensor:
    weights = _affine(c, weight, bias)
    return c.op("group_norm", c.cast(x), *weights, num_groups=groups, eps=eps, affine=bool(weights))


@aten("native_group_norm")
def native_group_norm(c: Lowering, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
    *_, groups, eps = rest
    return group_norm(c, x, groups, weight, bias, eps)


@aten("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional cudnn_batch_norm")
def batch_norm(
    c: Lowering,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool = True,
) -> Tensor:
    weights = _affine(c, weight, bias)
    attrs = {"eps": eps, "momentum": momentum, "affine": bool(weights)}
    if training or mean is None:
        return c.op("batch_norm", x, *weights, **attrs)
    return c.op("batch_norm", x, *weights, mean, variance, statistics="running", **attrs)


@aten("_native_batch_norm_legit_no_training")
def frozen_batch_norm(c: Lowering, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Tensor:
    return batch_norm(c, x, weight, bias, mean, variance, False, *rest)


@aten("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(c: Lowering, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
    return batch_norm(c, x, weight, bias, None, None, *rest)


@aten("instance_norm")
def instance_norm(c: Lowering, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Tensor:
    from_input, momentum, eps, _ = rest
    if not from_input:
        return batch_norm(c, x, weight, bias, mean, variance, False, momentum, eps)
    weights = _affine(c, weight, bias)
    return c.op("instance_norm", x, *weights, eps=eps, affine=bool(weights))
