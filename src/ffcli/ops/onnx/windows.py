"""Convolutions and pools."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ffcli.errors import Error
from ffcli.ir.dim import Dim, ceil_divide, product
from ffcli.ir.factors import Factors
from ffcli.ir.op import Op, make_op, need_rank
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, np
from ffcli.ops.convolution import Conv, ConvTranspose
from ffcli.ops.onnx.call import (
    Call,
    along_batch,
    equivalent,
    factor_rule,
    integers,
    kernel,
    mac_rule,
    shape_rule,
    wrong_in_onnxruntime,
)
from ffcli.ops.onnx.operands import declare_operands, place_of
from ffcli.ops.onnx.running import by_operator, optional, output_shape
from ffcli.ops.pooling import AvgPool, MaxPool
from ffcli.ops.reduction import ReduceMax, ReduceMean
from ffcli.ops.window import Sweep

_CONVOLUTIONS = "Conv ConvInteger QLinearConv DeformConv ms.FusedConv ms.NhwcConv ms.QLinearConv"
_POOLS = "MaxPool AveragePool LpPool ms.QLinearAveragePool"

declare_operands("Conv ConvTranspose ms.FusedConv ms.NhwcConv", "x weight bias")
declare_operands("DeformConv", "x weight offsets bias")
declare_operands("ConvInteger", "x weight x_zero weight_zero")
declare_operands("QLinearConv ms.QLinearConv", "x+q weight+q y_scale y_zero bias")
declare_operands("ms.QLinearAveragePool ms.QLinearGlobalAveragePool", "x+q y_scale y_zero")


def _window(n: Call, kernel: tuple[int, ...]) -> dict[str, Any]:
    """The attributes that our operators give a window."""
    rank = len(kernel)
    pads = (n.get("pads") if n.get("auto_pad", "NOTSET") in ("NOTSET", "") else None) or (0,) * 2 * rank
    return {
        "kernel": kernel,
        "stride": n.get("strides") or (1,) * rank,
        "dilation": n.get("dilations") or (1,) * rank,
        "padding": pads[:rank],
        "padding_end": None if pads[:rank] == pads[rank:] else pads[rank:],
    }


def _same(n: Call) -> bool:
    return n.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _like_ours(n: Call) -> bool:
    return n.get("auto_pad") != "SAME_LOWER" and all(pad >= 0 for pad in n.get("pads", ()))


def sweeps(n: Call, space: Shape, kernel: Any) -> list[Sweep]:
    """How the node's window moves along each spatial dimension."""
    if len(space) != len(kernel):
        raise Error(f"the kernel has {len(kernel)} dimensions, but the input has {len(space)} after batch and channels")
    w = _window(n, kernel)
    columns = (space, kernel, w["stride"], w["dilation"], w["padding"], w["padding_end"] or w["padding"])
    return [Sweep(*row) for row in zip(*columns, strict=True)]


def _slid(n: Call, channels: Dim | None, kernel: Any) -> Shape:
    """The output's shape. Some of onnxruntime's operators have their channels last."""
    x, last = n.shape(), _channels_last(n)
    need_rank(x, 3)
    found = sweeps(n, x[1:-1] if last else x[2:], kernel)
    space = [ceil_divide(s.size, s.stride) if _same(n) else s.steps(bool(n.get("ceil_mode"))) for s in found]
    channels = x[-1 if last else 1] if channels is None else channels
    return (x[0], *space, channels) if last else (x[0], channels, *space)


def _channels_last(n: Call) -> bool:
    return bool(n.get("channels_last")) or n.type == "NhwcConv"


def _weight(n: Call) -> Shape:
    weight = n.shape(place_of(n, "weight"))
    need_rank(weight, 3, "the weight")
    return (weight[0], weight[-1], *weight[1:-1]) if n.type == "NhwcConv" else weight


def _check_channels(n: Call, expected: Dim) -> None:
    if shape := n.operand(0).shape:
        need_rank(shape, 3)
        found = shape[-1 if _channels_last(n) else 1]
        n.sizes.equal(found, expected, f"the input has {found} channels but the weight expects {expected}")


@equivalent("Conv")
def _conv(n: Call) -> Op | None:
    weight, groups = integers(_weight(n)), n.get("group", 1)
    if not _like_ours(n) or 0 in weight:
        return None
    _check_channels(n, weight[1] * groups)
    window = _window(n, weight[2:])
    return Conv(out_channels=weight[0], groups=groups, use_bias=n.has(2), same_padding=_same(n), **window)


@shape_rule(_CONVOLUTIONS)
def _conv_shape(n: Call) -> TensorType:
    weight = _weight(n)
    _check_channels(n, weight[1] * n.get("group", 1))
    shape = _slid(n, weight[0], weight[2:])
    return TensorType(shape, "int32") if n.type == "ConvInteger" else n.like(shape, place_of(n, "y_zero"))


@mac_rule(_CONVOLUTIONS)
def _conv_macs(n: Call, y: Shape) -> Dim:
    return product(y) * product(_weight(n)[1:])


@mac_rule("CausalConvWithState")
def _causal_conv_macs(n: Call, y: Shape) -> Dim:
    return product(y) * n.shape(1)[-1]


@equivalent("ConvTranspose")
def _conv_transpose(n: Call) -> Op | None:
    weight, groups = integers(_weight(n)), n.get("group", 1)
    if _same(n) or not _like_ours(n) or "output_shape" in n.attributes or 0 in weight:
        return None
    _check_channels(n, weight[0])
    window: dict[str, Any] = _window(n, weight[2:]) | {"output_padding": n.get("output_padding") or (0,)}
    return ConvTranspose(out_channels=weight[1] * groups, groups=groups, use_bias=n.has(2), **window)


def _spread(n: Call, kernel: Any) -> list[Dim]:
    """The spatial sizes that a transposed window gives."""
    found = sweeps(n, n.shape()[2:], kernel)
    extras = n.get("output_padding") or (0,) * len(found)
    return [
        s.size * s.stride if _same(n) else (s.size - 1) * s.stride + s.reach + extra - s.before - s.after
        for s, extra in zip(found, extras, strict=True)
    ]


@shape_rule("ConvTranspose")
def _conv_transpose_shape(n: Call) -> TensorType:
    weight = _weight(n)
    _check_channels(n, weight[0])
    space = n.get("output_shape", ())[2 - len(weight) :] or _spread(n, weight[2:])
    return n.like([n.shape()[0], weight[1] * n.get("group", 1), *space])


@mac_rule("ConvTranspose")
def _conv_transpose_macs(n: Call, y: Shape) -> Dim:
    return product(n.shape()) * product(_weight(n)[1:])


@equivalent("MaxPool AveragePool")
def _pool(n: Call) -> Op | None:
    if not _like_ours(n):
        return None
    window = _window(n, n["kernel_shape"])
    window.update(ceil_mode=bool(n.get("ceil_mode")), same_padding=_same(n))
    if n.type == "MaxPool":
        return MaxPool(**window)
    return AvgPool(count_include_pad=bool(n.get("count_include_pad")), **window)


@shape_rule(_POOLS)
def _pool_shape(n: Call) -> list[TensorType]:
    shape = _slid(n, None, n["kernel_shape"])
    return [n.like(shape), TensorType(shape, "int64")]


@shape_rule("MaxUnpool")
def _unpool(n: Call) -> TensorType:
    return n.like(n.sizes_in(2) if n.has(2) else [*n.shape()[:2], *_spread(n, n["kernel_shape"])])


@equivalent("GlobalAveragePool GlobalMaxPool")
def _global_pool(n: Call) -> Op:
    return (ReduceMax if "Max" in n.type else ReduceMean)(axes=tuple(range(2, n.rank())), keepdims=True)


@shape_rule("GlobalLpPool ms.QLinearGlobalAveragePool")
def _global_pool_shape(n: Call) -> TensorType:
    x = n.shape()
    ones = [1] * (len(x) - 2)
    return n.like([x[0], *ones, x[-1]] if _channels_last(n) else [*x[:2], *ones])


@factor_rule(f"{_CONVOLUTIONS} {_POOLS} ConvTranspose GlobalLpPool LRN ms.QLinearGlobalAveragePool")
def _window_factors(n: Call) -> Factors:
    """MaxPool's indices count through the whole batch, so with them it does not split."""
    batched = {"DeformConv": (0, 2, 4), "FusedConv": (0, 3)}.get(n.type, (0,))
    return along_batch(n, dict.fromkeys(batched, 0), [(n.rank(), 0)])


@kernel("GlobalLpPool")
def _global_lp_pool_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    x, p = arrays[0], n.get("p", 2)
    return [((np.abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)).astype(x.dtype)]


def _steps(n: Call, sizes: Sequence[int]) -> list[tuple[int, int, int]]:
    """For each spatial dimension of a kernel of these sizes: the stride, the dilation and the kernel's reach."""
    strides, dilations = (n.get(name) or (1,) * len(sizes) for name in ("strides", "dilations"))
    return [(s, d, d * (k - 1) + 1) for k, s, d in zip(sizes, strides, dilations, strict=True)]


def _pads(n: Call, totals: Sequence[int]) -> list[tuple[int, int]]:
    """The padding before and after each spatial dimension. `totals` are what `auto_pad` would share out."""
    auto = n.get("auto_pad", "NOTSET")
    if auto == "SAME_UPPER":
        return [(total // 2, total - total // 2) for total in totals]
    if auto == "SAME_LOWER" or n.get("output_shape"):
        return [(total - total // 2, total // 2) for total in totals]
    pads = (auto != "VALID" and n.get("pads")) or (0,) * 2 * len(totals)
    return list(zip(pads[: len(totals)], pads[len(totals) :], strict=True))


def _sliding_pads(n: Call, space: Sequence[int], sizes: Sequence[int]) -> list[tuple[int, int]]:
    totals = []
    for size, (stride, _, reach) in zip(space, _steps(n, sizes), strict=True):
        totals.append(max(0, (math.ceil(size / stride) - 1) * stride + reach - size))
    return _pads(n, totals)


def _padded(x: Array, pads: Sequence[tuple[int, int]], fill: float = 0) -> Array:
    """Negative padding crops."""
    x = np.pad(x, [(0, 0), (0, 0), *((max(a, 0), max(b, 0)) for a, b in pads)], constant_values=fill)
    return x[(..., *(slice(max(-a, 0), min(b, 0) or None) for a, b in pads))]


@kernel("Conv")
def _conv_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    x, weight, bias = arrays[0], arrays[1], optional(arrays, 2)
    stride, dilation, _ = zip(*_steps(n, weight.shape[2:]), strict=True)
    window = {"kernel": weight.shape[2:], "stride": stride, "dilation": dilation, "use_bias": bias is not None}
    op = make_op("conv", {"out_channels": len(weight), "groups": n.get("group", 1), **window})
    x = _padded(x, _sliding_pads(n, x.shape[2:], weight.shape[2:]))
    return by_operator(op, [x, weight] if bias is None else [x, weight, bias])


@kernel("ConvTranspose")
def _conv_transpose_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """The whole result, with no padding, is cropped or extended to the output's shape."""
    x, weight, bias = arrays[0], arrays[1], optional(arrays, 2)
    stride, dilation, _ = zip(*_steps(n, weight.shape[2:]), strict=True)
    groups = n.get("group", 1)
    window = {"kernel": weight.shape[2:], "stride": stride, "dilation": dilation, "use_bias": False}
    op = make_op("conv_transpose", {"out_channels": weight.shape[1] * groups, "groups": groups, **window})
    (y,) = by_operator(op, [x, weight])
    wanted, extras = output_shape(n)[2:], n.get("output_padding") or (0,) * len(stride)
    totals = [max(0, whole + extra - size) for whole, extra, size in zip(y.shape[2:], extras, wanted, strict=True)]
    starts = [before for before, _ in _pads(n, totals)]
    y = _padded(y, [(-a, size + a - whole) for a, size, whole in zip(starts, wanted, y.shape[2:], strict=True)])
    return [y if bias is None else y + bias.reshape(-1, *[1] * len(stride))]


@kernel("MaxPool AveragePool LpPool")
def _pool_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    x, sizes, space = arrays[0], n["kernel_shape"], output_shape(n)[2:]
    windows, pads = _steps(n, sizes), _sliding_pads(n, x.shape[2:], sizes)
    beyond = []  # how far a last window runs past the padding
    for size, steps, (stride, _, reach), pad in zip(x.shape[2:], space, windows, pads, strict=True):
        beyond.append((0, max(0, (steps - 1) * stride + reach - size - sum(pad))))

    def seen(array: Array, fill: float, past: float) -> Array:
        """What each point of the kernel sees, stacked."""
        array, taps = _padded(_padded(array, pads, fill), beyond, past), []
        for point in itertools.product(*map(range, sizes)):
            moves = zip(point, windows, space, strict=True)
            taps.append(array[(..., *(slice(k * d, k * d + s * (m - 1) + 1, s) for k, (s, d, _), m in moves))])
        return np.stack(taps)

    wide = x.astype(float)
    if n.type == "LpPool":
        return [((seen(np.abs(wide), 0, 0) ** n.get("p", 2)).sum(0) ** (1 / n.get("p", 2))).astype(x.dtype)]
    if n.type == "AveragePool":
        counts = seen(np.ones_like(wide[:1, :1]), n.get("count_include_pad", 0), 0).sum(0)
        return [(seen(wide, 0, 0).sum(0) / counts).astype(x.dtype)]
    places = np.arange(x.size).reshape(x.shape)
    if n.get("storage_order"):  # the spatial dimensions count in column-major order
        places = places.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    taps = seen(wide, -math.inf, -math.inf)
    return [taps.max(0).astype(x.dtype), np.take_along_axis(seen(places, -1, -1), taps.argmax(0)[None], 0)[0]]


@wrong_in_onnxruntime("MaxPool AveragePool LpPool")
def _is_dilated_and_padded_to_fit(n: Call) -> bool:
    """onnxruntime pads such a pool as if there were no dilation, against the specification and ONNX's own tests."""
    return _same(n) and max(n.get("dilations") or [1]) > 1
