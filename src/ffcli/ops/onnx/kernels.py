"""NumPy forms of the ONNX operators that the onnx package's reference gets wrong, or cannot run, in some opset.

Each takes the node and its operands, and returns the operator's outputs in order. `ffcli.ops.onnx.running` says
when they are used. The tests hold each, in every version, to onnxruntime.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import AttributeProto, helper

from ffcli.errors import CannotRun
from ffcli.ir.dtype import is_float, numpy_dtype
from ffcli.ir.op import Op, make_op
from ffcli.ir.piece import LEFT_OUT, Piece, Region
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import OMITTED, TensorType
from ffcli.lazy import Array
from ffcli.ops.onnx import rules
from ffcli.ops.onnx.call import Call, Rules
from ffcli.ops.onnx.onnxruntime import Unsupported
from ffcli.ops.onnx.standard import node_of, schema_of

kernel: Rules[Callable[[Call, Sequence[Array]], Sequence[Array]]] = Rules()


def by_operator(op: Op, arrays: Sequence[Array]) -> list[Array]:
    """The outputs of an operator of ours, in their own types."""
    types = [OMITTED if x is None else TensorType(x.shape, x.dtype.name.replace("object", "string")) for x in arrays]
    outputs = op.infer(Sizes(), types)
    at = Piece([LEFT_OUT if t is OMITTED else Region.of(t) for t in types], list(map(Region.of, outputs)))
    wide = [x.astype(float) if is_float(t.dtype) else x for x, t in zip(arrays, types, strict=True)]
    result = op.numpy(at, *wide)
    results = result if isinstance(result, tuple) else (result,)
    return [np.asarray(y).astype(numpy_dtype(t.dtype)) for y, t in zip(results, outputs, strict=True)]


def by_reference(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """All of an operator's outputs up to the node's last, from the onnx package."""
    from onnx.reference import ReferenceEvaluator

    feeds = {f"x{index}": array for index, array in enumerate(arrays) if array is not None}
    try:
        # The reference takes a missing attribute's default from the newest opset.
        node = node_of(replace(n, attributes={**_defaults(n), **n.attributes}))
        inputs, outputs = (list(map(helper.make_empty_tensor_value_info, side)) for side in (feeds, node.output))
        graph = helper.make_graph([node], "node", inputs, outputs)
        return list(ReferenceEvaluator(graph, opsets={n.domain: n.opset}).run(None, feeds))
    except NotImplementedError:
        raise Unsupported(f"the onnx package has no reference for {n.kind} as it is used here") from None
    except Exception as error:  # the reference has no exception of its own
        cause = str(error).strip().split("\n")[0][:200]
        raise CannotRun(f"the onnx package cannot run {n.kind}: {cause}") from None


def _defaults(n: Call) -> dict[str, Any]:
    found = {}
    for name, attribute in getattr(schema_of(n.domain, n.type, n.opset), "attributes", {}).items():
        if attribute.default_value.type in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING):
            found[name] = helper.get_attribute_value(attribute.default_value)
    return found


def _changed(n: Call, **attributes: Any) -> Call:
    """The node with other attributes. None takes one away."""
    merged = {**n.attributes, **attributes}
    return replace(n, attributes={name: value for name, value in merged.items() if value is not None})


def _optional(arrays: Sequence[Array], index: int) -> Array:
    """An operand, or None if it is left out or empty."""
    return arrays[index] if index < len(arrays) and arrays[index] is not None and arrays[index].size else None


def _output_shape(n: Call) -> tuple[int, ...]:
    return Region.of(rules.infer(replace(n, outputs=(0,)))[0]).size


@kernel("Softmax LogSoftmax Hardmax")
def _over_flattened_axes(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """Before opset 13 these act on all the dimensions from `axis` on, and the default is 1."""
    if n.opset >= 13:
        return by_reference(n, arrays)
    x, axis = arrays[0], n.axis(1)
    rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    return [by_reference(replace(_changed(n, axis=-1), opset=13), [rows])[0].reshape(x.shape)]


@kernel("QuantizeLinear DequantizeLinear")
def _quantization(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    return by_reference(replace(n, opset=max(n.opset, 19)), arrays)  # the reference starts at 19, which only added


@kernel("RoiAlign")
def _roi_align(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    if n.opset < 16:
        n = replace(_changed(n, coordinate_transformation_mode="output_half_pixel"), opset=16)
    return by_reference(n, arrays)


@kernel("GridSample")
def _grid_sample(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    mode = n.get("mode", "linear").removeprefix("bi")  # the names before opset 20
    if mode == "cubic" and n.get("padding_mode") == "border":
        raise Unsupported("the onnx package's cubic GridSample differs from onnxruntime's at a border")
    return by_reference(replace(_changed(n, mode=mode), opset=max(n.opset, 20)), arrays)


@kernel("Scatter")
def _scatter(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    return by_reference(replace(n, type="ScatterElements", opset=11), arrays)


@kernel("GroupNormalization")
def _group_norm(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """Before opset 21, the scale and the bias have an element for each group."""
    x, scale, bias = arrays
    repeats = x.shape[1] // len(scale)
    op = make_op("group_norm", {"num_groups": n["num_groups"], "eps": n.get("epsilon", 1e-5)})
    return by_operator(op, [x, np.repeat(scale, repeats).astype(x.dtype), np.repeat(bias, repeats).astype(x.dtype)])


@kernel("BatchNormalization")
def _batch_norm(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """Before opset 14, a node trains if it has more than one output. With `spatial` 0, weights vary by position."""
    if n.opset >= 14:
        return by_reference(n, arrays)
    if n.outputs != (0,):
        raise Unsupported(f"the onnx package cannot run BatchNormalization in training mode in opset {n.opset}")
    x = arrays[0]
    scale, bias, mean, variance = (w.reshape(*w.shape, *[1] * (x.ndim - 1 - w.ndim)) for w in arrays[1:])
    return [((x - mean) / np.sqrt(variance + n.get("epsilon", 1e-5)) * scale + bias).astype(x.dtype)]


@kernel("GlobalLpPool")
def _global_lp_pool(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    x, p = arrays[0], n.get("p", 2)
    return [((np.abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)).astype(x.dtype)]


def _windows(n: Call, sizes: Sequence[int]) -> list[tuple[int, int, int]]:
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
    for size, (stride, _, reach) in zip(space, _windows(n, sizes), strict=True):
        totals.append(max(0, (math.ceil(size / stride) - 1) * stride + reach - size))
    return _pads(n, totals)


def _padded(x: Array, pads: Sequence[tuple[int, int]], fill: float = 0) -> Array:
    """Negative padding crops."""
    x = np.pad(x, [(0, 0), (0, 0), *((max(a, 0), max(b, 0)) for a, b in pads)], constant_values=fill)
    return x[(..., *(slice(max(-a, 0), min(b, 0) or None) for a, b in pads))]


@kernel("Conv")
def _conv(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    x, weight, bias = arrays[0], arrays[1], _optional(arrays, 2)
    stride, dilation, _ = zip(*_windows(n, weight.shape[2:]), strict=True)
    window = {"kernel": weight.shape[2:], "stride": stride, "dilation": dilation, "use_bias": bias is not None}
    op = make_op("conv", {"out_channels": len(weight), "groups": n.get("group", 1), **window})
    x = _padded(x, _sliding_pads(n, x.shape[2:], weight.shape[2:]))
    return by_operator(op, [x, weight] if bias is None else [x, weight, bias])


@kernel("ConvTranspose")
def _conv_transpose(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """The whole result, with no padding, is cropped or extended to the output's shape."""
    x, weight, bias = arrays[0], arrays[1], _optional(arrays, 2)
    stride, dilation, _ = zip(*_windows(n, weight.shape[2:]), strict=True)
    groups = n.get("group", 1)
    window = {"kernel": weight.shape[2:], "stride": stride, "dilation": dilation, "use_bias": False}
    op = make_op("conv_transpose", {"out_channels": weight.shape[1] * groups, "groups": groups, **window})
    (y,) = by_operator(op, [x, weight])
    wanted, extras = _output_shape(n)[2:], n.get("output_padding") or (0,) * len(stride)
    totals = [max(0, whole + extra - size) for whole, extra, size in zip(y.shape[2:], extras, wanted, strict=True)]
    starts = [before for before, _ in _pads(n, totals)]
    y = _padded(y, [(-a, size + a - whole) for a, size, whole in zip(starts, wanted, y.shape[2:], strict=True)])
    return [y if bias is None else y + bias.reshape(-1, *[1] * len(stride))]


@kernel("MaxPool AveragePool LpPool")
def _pool(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    x, sizes, space = arrays[0], n["kernel_shape"], _output_shape(n)[2:]
    windows, pads = _windows(n, sizes), _sliding_pads(n, x.shape[2:], sizes)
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


@kernel("Resize Upsample")
def _resize(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """One axis at a time. Coordinates are computed in float32, as runtimes do, since that decides their ties."""
    x, shape = arrays[0], _output_shape(n)
    if n.get("antialias"):
        return by_reference(n, arrays)
    axes = [axis % x.ndim for axis in n.get("axes") or range(x.ndim)]
    roi = None
    if n.type == "Upsample" or n.opset < 11:
        scales = n.get("scales") or arrays[1]
        n = _changed(n, coordinate_transformation_mode="asymmetric", nearest_mode="by scale")
    elif (sizes := _optional(arrays, 3)) is None:
        roi, scales = _optional(arrays, 1), arrays[2]
    else:
        roi, scales = _optional(arrays, 1), sizes.astype(np.float32) / np.take(x.shape, axes).astype(np.float32)
        if (policy := n.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
    cropping = n.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if shape == x.shape and not cropping:
        return [x]
    y, outside = x if n.get("mode", "nearest") == "nearest" else x.astype(float), np.zeros((), bool)
    for place, axis in enumerate(axes):
        size, scale = x.shape[axis], np.float32(scales[place])
        if scale != 1 or cropping:
            span = (0, 1) if roi is None else (roi[place], roi[place + len(axes)])
            coordinates = _coordinates(n, size, shape[axis], scale, np.array(span, np.float32))
            y = _sampled(n, y, axis, coordinates, scale)
            outside = outside | ((coordinates < 0) | (coordinates > size - 1)).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return [(np.where(outside, n.get("extrapolation_value", 0.0), y) if cropping else y).astype(x.dtype)]


def _coordinates(n: Call, old: int, new: int, scale: Array, span: Array) -> Array:
    """Where each output position lies in the input."""
    at, last = np.arange(new, dtype=np.float32), max(new - 1, 1)
    match n.get("coordinate_transformation_mode", "half_pixel"):
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (old - 1) / last
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "tf_crop_and_resize":
            if new == 1:
                return at + span.mean() * (old - 1)
            return span[0] * (old - 1) + at * (span[1] - span[0]) * (old - 1) / last
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + (at + 0.5) / scale - 0.5
        case "pytorch_half_pixel" if new == 1:
            return at
    return (at + 0.5) / scale - 0.5


def _sampled(n: Call, x: Array, axis: int, at: Array, scale: Array) -> Array:
    last, mode = x.shape[axis] - 1, n.get("mode", "nearest")
    if mode == "nearest":
        picks = {"floor": np.floor(at), "ceil": np.ceil(at), "round_prefer_floor": np.ceil(at - 0.5)}
        picks |= {"round_prefer_ceil": np.floor(at + 0.5), "by scale": picks["ceil" if scale < 1 else "floor"]}
        return np.take(x, np.clip(picks[n.get("nearest_mode", "round_prefer_floor")], 0, last).astype(int), axis)
    taps = np.floor(at).astype(int) + np.array([-1, 0, 1, 2] if mode == "cubic" else [0, 1])[:, None]
    d, a = np.abs(taps - at), n.get("cubic_coeff_a", -0.75)
    weights = 1 - d
    if mode == "cubic":  # Keys' cubic convolution
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
        if n.get("exclude_outside"):
            weights = np.where((taps < 0) | (taps > last), 0, weights)
            weights /= weights.sum(0)
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
    return sum(np.take(x, np.clip(tap, 0, last), axis) * weight for tap, weight in zip(taps, weights, strict=True))


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}


@kernel("RNN GRU LSTM")
def _recurrent(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """The reference ignores `sequence_lens`, `clip` and the activations."""
    padded: list[Array] = [*arrays, *[None] * 5]
    x, w, r, bias, lengths, *states, peepholes = padded[:8]
    usual = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}[n.type]
    names = [name.lower() for name in n.get("activations") or usual * 2]
    if unusual := set(names) - set(_ACTIVATIONS):
        raise Unsupported(f"the onnx package cannot run {n.kind} with the activation {min(unusual)}")
    if n.get("layout"):
        x, states = x.swapaxes(0, 1), [None if state is None else state.swapaxes(0, 1) for state in states]
    (steps, batch, _), directions, hidden = x.shape, len(w), r.shape[-1]
    h, c = (np.zeros((directions, batch, hidden)) if state is None else state.astype(float) for state in states)
    bias = np.zeros((directions, 2 * w.shape[1])) if bias is None else bias
    peepholes = np.zeros((directions, 3 * hidden)) if peepholes is None else peepholes
    lengths = np.full(batch, steps) if lengths is None else lengths
    y = np.zeros((steps, directions, batch, hidden))
    for d in range(directions):
        input_bias, state_bias = np.split(bias[d].astype(float), 2)
        fed, recurrence = x.astype(float) @ w[d].T.astype(float) + input_bias, r[d].T.astype(float)
        activations = [_ACTIVATIONS[name] for name in names[d * len(usual) :][: len(usual)]]
        for t in reversed(range(steps)) if d or n.get("direction") == "reverse" else range(steps):
            new_h, new_c = _cell(n, activations, fed[t], h[d], c[d], recurrence, state_bias, peepholes[d])
            live = t < lengths
            h[d, live], c[d, live], y[t, d, live] = new_h[live], new_c[live], new_h[live]
    h[:, lengths == 0] = c[:, lengths == 0] = 0
    results = [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)] if n.get("layout") else [y, h, c]
    return [array.astype(x.dtype) for array in results]


def _cell(
    n: Call, activations: Sequence[Any], fed: Array, h: Array, c: Array, r: Array, bias: Array, peepholes: Array
) -> tuple[Array, Array]:
    """One step: the new hidden and cell states. `fed` is the input's part of the gates."""

    def gate(which: int, x: Array) -> Array:
        return activations[which](np.clip(x, -n.get("clip", math.inf), n.get("clip", math.inf)))

    recurred, size = h @ r + bias, h.shape[-1]
    if n.type == "RNN":
        return gate(0, fed + recurred), c
    if n.type == "GRU":
        update, reset = np.split(gate(0, (fed + recurred)[:, : 2 * size]), 2, -1)
        reset_last = n.get("linear_before_reset")
        past = reset * recurred[:, -size:] if reset_last else (reset * h) @ r[:, -size:] + bias[-size:]
        return (1 - update) * gate(1, fed[:, -size:] + past) + update * h, c
    (i, o, f, candidate), (peep_i, peep_o, peep_f) = np.split(fed + recurred, 4, -1), np.split(peepholes, 3)
    i = gate(0, i + peep_i * c)
    c = (1 - i if n.get("input_forget") else gate(0, f + peep_f * c)) * c + i * gate(1, candidate)
    return gate(0, o + peep_o * c) * activations[2](c), c
