"""Attention and rotary embeddings: ONNX's own, and onnxruntime's fused ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ffcli.ir import dim
from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, torch
from ffcli.ops.attention import Attention
from ffcli.ops.onnx.call import (
    Call,
    along_batch,
    equivalent,
    factor_rule,
    mac_rule,
    shape_rule,
    torch_kernel,
)
from ffcli.ops.onnx.operands import declare_operands

declare_operands("Attention", "query key value mask past_key past_value lengths")
declare_operands("ms.Attention", "x weight bias mask past score_term")
declare_operands("ms.QAttention", "x weight bias x_scale weight_scale mask x_zero weight_zero past")
declare_operands("ms.MultiHeadAttention", "query key value bias mask score_term past_key past_value")
declare_operands(
    "ms.GroupQueryAttention",
    "query key value past_key past_value lengths total_size cos sin positions score_mask "
    "sink_bias key_scale value_scale query_gain key_gain query_lengths",
)
declare_operands("RotaryEmbedding", "x cos sin positions")
declare_operands("ms.RotaryEmbedding", "x positions cos sin")


class Heads(NamedTuple):
    """The sizes of one attention, however its operands are packed. `keys` counts those in the cache too."""

    batch: Dim
    heads: Dim
    key_heads: Dim
    queries: Dim
    keys: Dim
    key_size: Dim
    value_size: Dim

    def merged(self) -> Shape:
        return (self.batch, self.queries, self.heads * self.value_size)

    def caches(self, length: Dim | None = None) -> list[Shape]:
        length = self.keys if length is None else length
        return [(self.batch, self.key_heads, length, size) for size in (self.key_size, self.value_size)]

    def scores(self) -> Shape:
        return (self.batch, self.heads, self.queries, self.keys)


def _by_head(shape: Shape, heads: Dim | None) -> Shape:
    """`[batch, heads, positions, features]`, from that or from `[batch, positions, heads * features]`."""
    return shape if len(shape) == 4 or heads is None else (shape[0], heads, shape[1], shape[2] // heads)


def _cached(n: Call, index: int) -> Dim:
    return n.shape(index)[-2] if n.has(index) else 0


def _standard(n: Call) -> Heads:
    query = _by_head(n.shape(0), n.get("q_num_heads"))
    key, value = (_by_head(n.shape(index), n.get("kv_num_heads")) for index in (1, 2))
    n.sizes.equal(query[3], key[3], f"the query has {query[3]} features but the key has {key[3]}")
    keys = key[2] + (0 if n.domain else _cached(n, 4))
    return Heads(query[0], query[1], key[1], query[2], keys, key[3], value[3])


def _projecting(n: Call) -> Heads:
    (batch, positions, _), heads = n.shape(), n["num_heads"]
    _, key, value = n.get("qkv_hidden_sizes") or [n.shape(1)[1] // 3] * 3
    past = _cached(n, 8 if n.type == "QAttention" else 4)
    keys = past if n.get("past_present_share_buffer") else past + positions
    return Heads(batch, heads, heads, positions, keys, key // heads, value // heads)


def _multi_head(n: Call) -> Heads:
    query, heads = n.shape(), n["num_heads"]
    size = query[-1] if len(query) == 5 else query[2] // heads
    if n.has(2):
        _, _, keys, value_size = _by_head(n.shape(2), heads)
    else:
        keys, value_size = n.shape(1 if n.has(1) else 0)[1], size  # the values are packed with the keys or queries
    keys = _cached(n, 6) if n.has(8) else keys + _cached(n, 6)
    return Heads(query[0], heads, heads, query[1], keys, size, value_size)


def _grouped(n: Call) -> Heads:
    (batch, positions, features), heads, key_heads = n.shape(), n["num_heads"], n["kv_num_heads"]
    size = features // (heads if n.has(1) else heads + 2 * key_heads)
    total = n.operand(6).value
    keys = total[0] if total and isinstance(total[0], int | dim.Expr) else _cached(n, 3) + positions
    return Heads(batch, heads, key_heads, positions, keys, size, size)


_HEADS: dict[str, Callable[[Call], Heads]] = {
    "Attention": _standard,
    "ai.onnx.preview.FlexAttention": _standard,
    "com.microsoft.Attention": _projecting,
    "com.microsoft.QAttention": _projecting,
    "com.microsoft.MultiHeadAttention": _multi_head,
    "com.microsoft.GroupQueryAttention": _grouped,
}


@equivalent("Attention")
def _attention(n: Call) -> Op | None:
    understood = {"is_causal", "scale", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode", "softmax_precision"}
    extras = {name for name in n.attributes if name not in understood and n[name] != (-1 if "window" in name else 0)}
    if extras or n.rank() != 4 or len({n.dtype(index) for index in range(3)}) > 1:
        return None
    if n.has(3) and (n.dtype(3) not in ("bool", n.dtype()) or dim.equal(n.shape(3)[-1], n.shape(1)[2]) is False):
        return None  # ONNX pads a short mask
    return Attention(causal=bool(n.get("is_causal")), scale=n.get("scale"))


@shape_rule("Attention ai.onnx.preview.FlexAttention")
def _attention_shape(n: Call) -> list[TensorType]:
    h = _standard(n)
    y = h.merged() if n.rank() == 3 else (h.batch, h.heads, h.queries, h.value_size)
    keys, values = h.caches()
    return [n.like(y), n.like(keys, 1), n.like(values, 2), n.like(h.scores())]


@shape_rule("ms.Attention ms.QAttention")
def _projecting_shape(n: Call) -> list[TensorType]:
    h, features, rows = _projecting(n), n.shape()[2], n.shape(1)[0]
    n.sizes.equal(features, rows, f"the input has {features} features but the weight expects {rows}")
    return [n.like(shape, 2 if n.type == "QAttention" else 0) for shape in (h.merged(), (2, *h.caches()[0]))]


@shape_rule("ms.MultiHeadAttention")
def _multi_head_shape(n: Call) -> list[TensorType]:
    h = _multi_head(n)
    return [n.like(shape) for shape in (h.merged(), *h.caches(), h.scores())]


@shape_rule("ms.GroupQueryAttention")
def _grouped_shape(n: Call) -> list[TensorType]:
    """The cache keeps its length if it is a window, or has room for all the positions, as an operand's value tells."""
    h = _grouped(n)
    length = _cached(n, 3)
    if not n.get("sliding_window_cache"):
        length = n.sizes.maximum(length, n.sizes_in(6)[0])
    caches = [n.like(shape, 3 if n.has(3) else 0) for shape in h.caches(length)]
    return [n.like(h.merged()), *caches, n.like(h.scores())]


@mac_rule(" ".join(_HEADS))
def _attention_macs(n: Call, y: Shape) -> Dim:
    h = _HEADS[n.kind](n)
    if n.get("sliding_window_cache"):  # the keys that have left the cache are not there to be multiplied
        h = h._replace(keys=n.sizes.minimum(h.keys, _cached(n, 3) + h.queries))
    projections = product(n.shape()) * n.shape(1)[1] if _HEADS[n.kind] is _projecting else 0
    return projections + product(h.scores()) * (h.key_size + h.value_size)


@factor_rule("Attention ms.MultiHeadAttention ms.GroupQueryAttention ms.Attention")
def _attention_factors(n: Call) -> Factors | None:
    if n.kind == "Attention":
        batched = [0, 1, 2, 4, 5, 6]
        if n.has(3) and n.rank(3) == 4:  # a mask of lower rank is the same for every sample
            batched.append(3)
        return along_batch(n, dict.fromkeys(batched, 0), [(n.rank(), 0), *[(4, 0)] * 3])
    if n.type == "Attention":
        packed_mask = n.has(3) and n.shape(3)[0] != n.shape()[0]
        return None if packed_mask else along_batch(n, {0: 0, 3: 0, 4: 1, 5: 0}, [(3, 0), (5, 1)])
    batched = [0, 1, 2, 4, 5, 6, 7] if n.type == "MultiHeadAttention" else [0, 1, 2, 3, 4, 5, 9, 10, 16]
    return along_batch(n, dict.fromkeys(batched, 0), [(3, 0), *[(4, 0)] * 3])


@shape_rule("RotaryEmbedding ms.RotaryEmbedding")
def _rotary(n: Call) -> TensorType:
    return n.like(n.operand(0).shape)


@factor_rule("RotaryEmbedding ms.RotaryEmbedding")
def _rotary_factors(n: Call) -> Factors:
    batched = (0, 1) if n.domain else (0, 3) if n.has(3) else (0, 1, 2)
    return along_batch(n, dict.fromkeys(batched, 0), [(n.rank(), 0)])


@torch_kernel("RotaryEmbedding")
def _rotary_pytorch(n: Call, at: LocalShards, x: Array, cos: Array, sin: Array, positions: Array = None) -> Array:
    heads = x.transpose(1, 2) if x.ndim == 4 else x.unflatten(-1, (n["num_heads"], -1))
    width = n.get("rotary_embedding_dim") or heads.shape[-1]
    cos, sin = ((wave if positions is None else wave[positions])[:, :, None, : width // 2] for wave in (cos, sin))
    pairs, axis = ((-1, 2), -1) if n.get("interleaved") else ((2, -1), -2)
    a, b = heads[..., :width].unflatten(-1, pairs).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    y = torch.cat([turned, heads[..., width:]], -1)
    return y.transpose(1, 2) if x.ndim == 4 else y.flatten(-2)
