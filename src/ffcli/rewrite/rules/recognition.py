"""Rules that find compound operators in the primitives that an exporter wrote. They expect a simplified graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.rule import Replacement, Rule, cases
from ffcli.rewrite.rules.attention import ATTENTION
from ffcli.rewrite.rules.cleanup import RESHAPE
from ffcli.rewrite.rules.experts import EXPERTS, ROWS
from ffcli.rewrite.rules.positions import read_number
from ffcli.rewrite.rules.rotary import ROTARY

_HALVED = "x * e * 0.5 | x * 0.5 * e | x * (e * 0.5)"
_TANH_SCALE = math.sqrt(2 / math.pi)

GELU = cases(
    "recognize-gelu",
    "Find GELU, written with erf or with tanh.",
    {"match": [f"e = erf(x / {math.sqrt(2)} | x * {math.sqrt(0.5)}) + 1", _HALVED], "replace": "gelu(x)"},
    {
        "match": [
            f"e = tanh((x + (x ** 3 | x * x * x) * 0.044715) * {_TANH_SCALE}"
            f" | x * {_TANH_SCALE} * (x * 0.044715 * x + 1)) + 1",
            _HALVED,
        ],
        "replace": "gelu(x, approximate='tanh')",
    },
)

SILU = cases(
    "recognize-silu",
    "Find x * sigmoid(x).",
    {"match": "x * sigmoid(x) | x / (exp(-x) + 1)", "replace": "silu(x)"},
)

HARD_SWISH = cases(
    "recognize-hard-swish",
    "Find x * clip(x + 3, 0, 6) / 6.",
    {"match": ["gate = clip(x + 3, min=0, max=6)", "x * gate / 6 | x * (gate / 6)"], "replace": "hard_swish(x)"},
)


def _first_cast(b: Builder, x: Value, wide: Value) -> Replacement:
    first = next(reader for reader in b.draft.readers(x.name) if reader.op == wide.node.op)
    return b.value(first.outputs[0].name)


SHARE_CASTS = Rule(
    "share-casts",
    "Widen a tensor once, where each use in a norm or a rotation has its own cast.",
    "wide = cast(x, dtype='float32')",
    _first_cast,
    where=["x.dtype in ['float16', 'bfloat16']", "x.uses > 1"],
)


def _in_single_precision(name: str) -> dict[str, object]:
    """The operator already works in single precision on a narrower input."""
    return {
        "match": ["wide = cast(x, dtype='float32')", f"h = {name}(wide, **attrs)", "y = cast(h)"],
        "where": ["y.dtype == x.dtype", "x.dtype in ['float16', 'bfloat16']", "h.uses == 1"],
        "replace": f"{name}(x, **attrs)",
    }


def _with_weight(name: str, more: str = "") -> dict[str, object]:
    return {
        "match": [f"h = {name}(x, affine=False, axes=axes, eps=eps)", "h * weight"],
        "where": [
            "h.uses == 1",
            "weight.shape == x.shape[-len(axes):]",
            "from_front(axes, x.rank) == order(x.rank)[-len(axes):]",
        ],
        "replace": f"{name}(x, weight, axes=axes, eps=eps{more})",
    }


def _normalized(x: str) -> list[str]:
    return [
        f"square = reduce_mean({x} ** 2 | {x} * {x}, axes=axes, keepdims=True) + number(eps)",
        "root = sqrt(square)",
        f"{x} / root | {x} * (rsqrt(square) | reciprocal(root) | 1 / root | square ** -0.5)",
    ]


SOFTMAX = cases(
    "recognize-softmax",
    "Find softmax, written with exp and a sum.",
    {
        "match": [
            "e = exp(x - reduce_max(x, axes=axes, keepdims=True))",
            "e / reduce_sum(e, axes=axes, keepdims=True)",
        ],
        "where": "len(axes) == 1",
        "replace": "softmax(x, axis=axes[0])",
    },
    _in_single_precision("softmax"),
)

LAYER_NORM = cases(
    "recognize-layer-norm",
    "Find layer norm, with its weight and bias.",
    {
        "match": ["mean = reduce_mean(x, axes=axes, keepdims=True)", *_normalized("(x - mean)")],
        "replace": "layer_norm(x, axes=axes, eps=eps, affine=False)",
    },
    _in_single_precision("layer_norm"),
    _with_weight("layer_norm", ", use_bias=False"),
    {
        "match": ["h = layer_norm(x, weight, axes=axes, eps=eps)", "h + bias"],
        "where": [
            "h.uses == 1",
            "bias.shape == weight.shape",
            "from_front(axes, x.rank) == order(x.rank)[-len(axes):]",
        ],
        "replace": "layer_norm(x, weight, bias, axes=axes, eps=eps)",
    },
)

RMS_NORM = cases(
    "recognize-rms-norm",
    "Find RMS norm, with its weight.",
    {
        "match": _normalized("x"),
        "replace": "rms_norm(x, axes=axes, eps=eps, affine=False)",
    },
    _in_single_precision("rms_norm"),
    _with_weight("rms_norm"),
    {
        "match": "rms_norm(x, weight + 1, zero_centered=False, **attrs)",
        "where": "weight.shape == x.shape[-weight.rank:]",
        "replace": "rms_norm(x, weight, zero_centered=True, **attrs)",
    },
    {
        "match": [
            "wide = cast(x, dtype='float32')",
            "h = rms_norm(wide, cast(weight, dtype='float32'), **attrs)",
            "y = cast(h)",
        ],
        "where": ["y.dtype == x.dtype", "weight.dtype == x.dtype", "x.dtype in ['float16', 'bfloat16']", "h.uses == 1"],
        "replace": "rms_norm(x, weight, **attrs)",
    },
)


def _grouped(b: Builder, x: Value, h: Value, ones: Value | None, zeros: Value | None, eps: float) -> Replacement:
    if ones and zeros and (read_number(ones), read_number(zeros)) != (1, 0):
        return None
    return b.group_norm(x, num_groups=h.shape[1], eps=eps, affine=False)


def _by_channel(b: Builder, x: Value, weight: Value, bias: Value, attrs: Mapping[str, Any]) -> Replacement:
    along_channels = (x.shape[1], *[1] * (x.rank - 2))
    if not {weight.shape, bias.shape} <= {along_channels, (1, *along_channels)}:
        return None
    return b.group_norm(x, weight.reshape(x.shape[1]), bias.reshape(x.shape[1]), **attrs)


GROUP_NORM = cases(
    "recognize-group-norm",
    "Find group norm, which exporters write as an instance norm between reshapes.",
    {
        "match": [
            f"groups = {RESHAPE}(x)",
            "h = instance_norm(groups, ones, zeros, eps=eps) | instance_norm(groups, eps=eps, affine=False)",
            f"y = {RESHAPE}(h)",
        ],
        "where": ["y.shape == x.shape", "h.shape[0] == x.shape[0]", "h.uses == 1"],
        "replace": _grouped,
    },
    {
        "match": ["h = group_norm(x, affine=False, **attrs)", "scaled = h * weight", "scaled + bias"],
        "where": ["h.uses == 1", "scaled.uses == 1"],
        "replace": _by_channel,
    },
)


def _gemm(b: Builder, left: Value, right: Value, addend: Sequence[Value], attributes: Mapping[str, Any]) -> Value:
    y = (left.swap() if attributes.get("transA") else left) @ (right.swap() if attributes.get("transB") else right)
    alpha, beta = (attributes.get(name, 1) for name in ("alpha", "beta"))
    y = y if alpha == 1 else y * alpha
    return y + (addend[0] if beta == 1 else addend[0] * beta) if addend and beta else y


LINEAR = cases(
    "recognize-linear",
    "Find a linear layer in Gemm, or in a product with a weight, with its bias.",
    {
        "match": "onnx(left, right, *addend, domain='', type='Gemm', attributes=attributes)",
        "where": "is_float(left)",
        "replace": _gemm,
    },
    {
        "match": "x @ (transpose(weight, perm=[1, 0]) | transpose(weight, perm=None))",
        "where": ["weight.op == 'weight'", "weight.rank == 2"],
        "replace": "linear(x, weight, out_features=weight.shape[0], use_bias=False)",
    },
    {
        "match": "x @ weight",
        "where": ["weight.op == 'weight'", "weight.rank == 2"],
        "replace": "linear(x, transpose(weight, perm=[1, 0]), out_features=weight.shape[1], use_bias=False)",
    },
    {
        "match": ["h = linear(x, weight, activation=None, **attrs)", "h + bias"],
        "where": ["bias.op in ['weight', 'constant']", "bias.shape == weight.shape[:1]", "h.uses == 1"],
        "replace": "linear(x, weight, bias, use_bias=True, **attrs)",
    },
)


def _unflattened(layer: str) -> list[dict[str, object]]:
    """Either reshape may have been merged with its neighbour, and then the other tells what the rows were."""
    match = [f"flat = {RESHAPE}(x)", f"h = {layer}(flat, weight, *rest, **attrs)", f"y = {RESHAPE}(h)"]
    where = ["flat.rank == 2", "weight.rank == 2", "h.uses == 1"]
    return [
        {
            "match": match,
            "where": [*where, "y.rank > 2", "y.shape[-1] == h.shape[-1]"],
            "replace": f"{layer}(reshape(x, shape=[*y.shape[:-1], flat.shape[-1]]), weight, *rest, **attrs)",
        },
        {
            "match": match,
            "where": [*where, "x.rank > 2", "x.shape[-1] == flat.shape[-1]"],
            "replace": f"reshape({layer}(x, weight, *rest, **attrs), shape=y.shape)",
        },
    ]


UNFLATTEN = cases(
    "recognize-batch",
    "Remove the reshapes that flatten [batch, seq] around a linear layer or a product with a matrix.",
    *_unflattened("linear"),
    *_unflattened("matmul"),
)

#: In this order a layer norm is found before the RMS norm that is part of it.
RECOGNITION = [
    SHARE_CASTS,
    *ATTENTION,
    *ROTARY,
    *SOFTMAX,
    *LAYER_NORM,
    *RMS_NORM,
    *GROUP_NORM,
    *GELU,
    *SILU,
    *HARD_SWISH,
    *LINEAR,
    *UNFLATTEN,
    *EXPERTS,
    ROWS,
]
