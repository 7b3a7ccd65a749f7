"""Rewriting a graph until each node is one that a single ONNX node can stand for, at a given opset.

A lowering is a function of a builder, the opset, the operator and its operands. It gives the replacement, or None
where the node can be written as it is. An operator that has neither a lowering nor a row in the table is decomposed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from ffcli.errors import Error
from ffcli.formats.onnx.writing import complex_numbers
from ffcli.formats.onnx.writing.emitter import NEWEST_OPSET
from ffcli.formats.onnx.writing.nodes import needs_onnxruntime
from ffcli.ir.dim import Dim, product, symbols
from ffcli.ir.dtype import is_float
from ffcli.ir.graph import Graph
from ffcli.ir.op import OPERATORS, Op
from ffcli.ir.tensor import axis_index, axis_indices, integer_shape
from ffcli.ops.foreign import Onnx
from ffcli.ops.onnx.standard import schema_of
from ffcli.ops.onnx.table import TABLE
from ffcli.rewrite.draft import Draft
from ffcli.rewrite.engine import Engine
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.merging import merge_duplicates
from ffcli.rewrite.rule import Declined, Replacement, Rule
from ffcli.rewrite.rules.decompositions import DECOMPOSITIONS, rotations, visible_keys, widened
from ffcli.rewrite.rules.onnx_formulas import DECOMPOSE_ONNX, FORMULAS

Lowering: TypeAlias = Callable[..., Replacement]
F = TypeVar("F", bound=Lowering)

_FITS = "it can be written as it is"
_LOWERINGS: dict[str, list[Lowering]] = {}


def _lowers(*names: str) -> Callable[[F], F]:
    """Declare a lowering. Those of one operator are tried in the order that they are declared."""

    def declare(lowering: F) -> F:
        for name in names:
            _LOWERINGS.setdefault(name, []).append(lowering)
        return lowering

    return declare


def lower(graph: Graph, opset: int) -> Graph:
    """The graph with only nodes that can be written at `opset`. Every tensor that remains has its name."""
    draft = Draft(graph)
    if any("complex" in (tensor.type.dtype or "") for tensor in graph.tensors.values()):
        Engine(draft, complex_numbers.RULES).run()
    lowerings = {name: [_decomposed] for name in DECOMPOSITIONS if name not in TABLE} | _LOWERINGS
    if needs_onnxruntime(graph):  # which has these at any opset
        for name in ("gelu", "layer_norm", "rms_norm"):
            lowerings[name] = [_at_newest(lowering) for lowering in lowerings[name]]
    engine = Engine(draft, [_rule(name, opset, each) for name, each in lowerings.items() if name in OPERATORS])
    engine.run()
    for node in draft.nodes.values():
        if node.op.name in lowerings and engine.reasons[node.name] != _FITS:
            raise Error(f"it cannot be written as ONNX: {engine.reasons[node.name]}").within(str(node))
    if engine.applied:  # each layer has made its own mask, and its own table of rotations
        merge_duplicates(draft, spared=graph.tensors)
    return draft.result()


def _at_newest(lowering: Lowering) -> Lowering:
    return lambda b, opset, *arguments: lowering(b, NEWEST_OPSET, *arguments)


def _rule(name: str, opset: int, lowerings: Sequence[Lowering]) -> Rule:
    def replace(b: Builder, operands: Sequence[Value]) -> Replacement:
        for lowering in lowerings:
            if (result := lowering(b, opset, b.node.op, *operands)) is not None:
                return result
        raise Declined(_FITS)

    return Rule(f"lower-{name}", "", f"{name}(*operands)", replace, assumes=True, respells=True)


def _decomposed(b: Builder, opset: int, op: Op, *operands: Value) -> Replacement:
    return DECOMPOSITIONS[op.name].compiled.build(b, {"operands": operands})


def _with(b: Builder, op: Op, operands: Sequence[Value | None], **changes: Any) -> Value:
    """The same operator, with some attributes changed."""
    return b.apply(op.model_copy(update=changes), operands)[0]


def _onnx(b: Builder, opset: int, kind: str, *operands: Value, **attributes: Any) -> Value:
    return b.apply(Onnx.parse({"type": kind, "opset": opset, "attributes": attributes}, "field"), operands)[0]


def _since(first: int) -> Lowering:
    return lambda b, opset, op, *operands: _decomposed(b, opset, op, *operands) if opset < first else None


_lowers("gelu")(_since(20))
_lowers("silu")(_decomposed)  # runtimes fuse the two nodes, and few have Swish
_lowers("triu", "tril")(_since(14))


# Elementwise


@_lowers("linear", "conv", "conv_transpose", "max_pool", "avg_pool", "batch_norm")
def _unfused(b: Builder, opset: int, op: Op, *operands: Value) -> Replacement:
    return b.call(op.fused, _with(b, op, operands, activation=None)) if op.fused else None


@_lowers("noop", "dropout")
def _for_inference(b: Builder, opset: int, op: Any, x: Value) -> Replacement:
    """Dropout stays only where an ONNX file asked for it in training mode."""
    if op.name == "dropout" and op.rate and "opset" in b.draft.graph.metadata and opset >= 12:
        return None
    return x


@_lowers("scalar_add", "scalar_sub", "scalar_mul", "scalar_div", "scalar_pow")
def _on_integers(b: Builder, opset: int, op: Any, x: Value) -> Replacement:
    exact = op.name in ("scalar_add", "scalar_sub", "scalar_mul") and float(op.value).is_integer()
    return None if is_float(x.dtype) or exact else _with(b, op, [x.cast("float64")]).cast(x.dtype)


@_lowers("rsqrt")
def _rsqrt(b: Builder, opset: int, op: Op, x: Value) -> Replacement:
    return b.reciprocal(b.sqrt(x if is_float(x.dtype) else x.cast("float64"))).cast(x.dtype)


@_lowers("hard_swish")
def _hard_swish(b: Builder, opset: int, op: Op, x: Value) -> Replacement:
    return x * _onnx(b, opset, "HardSigmoid", x, alpha=1 / 6, beta=0.5) if opset < 14 else None


@_lowers("log1p")
def _log1p(b: Builder, opset: int, op: Op, x: Value) -> Replacement:
    """Kahan's correction: the error of rounding 1 + x cancels in the quotient."""
    shifted = x + 1
    corrected = b.where(b.equal(shifted, x), b.log(x), b.log(shifted) * (x / (shifted - 1)))
    return b.where(b.equal(shifted, 1), x, corrected)


@_lowers("expm1")
def _expm1(b: Builder, opset: int, op: Op, x: Value) -> Replacement:
    """Near zero it goes through tanh, which does not cancel there."""
    half = b.tanh(x * 0.5)
    return b.where(b.less(b.abs(x), 1), half * 2 / (1 - half), b.exp(x) - 1)


@_lowers("atan2")
def _atan2(b: Builder, opset: int, op: Op, y: Value, x: Value) -> Replacement:
    def is_negative(number: Value) -> Value:  # as -0 is
        return b.less(number + b.reciprocal(number), 0)

    angle = b.atan(b.where(b.equal(y, 0), y, y / x))
    turn = b.where(is_negative(y), b.number(-math.pi, y.dtype), math.pi)
    return b.where(is_negative(x), angle + turn, angle)


@_lowers("mod")
def _mod(b: Builder, opset: int, op: Op, x: Value, divisor: Value) -> Replacement:
    """On floats, ONNX has only the remainder with the sign of the dividend."""
    if not is_float(x.dtype):
        return None
    rest = _onnx(b, max(opset, 10), "Mod", x, divisor, fmod=1)
    return b.where(b.less(b.sign(rest) * b.sign(divisor), 0), rest + divisor, rest)


@_lowers("less_equal", "greater_equal")
def _or_equal(b: Builder, opset: int, op: Op, left: Value, right: Value) -> Replacement:
    if opset >= 12:
        return None
    return b.logical_or(b.call(op.name.removesuffix("_equal"), left, right), b.equal(left, right))


@_lowers("logical_not", "logical_and", "logical_or")
def _on_truth_values(b: Builder, opset: int, op: Op, *operands: Value) -> Replacement:
    return None if operands[0].dtype == "bool" else b.apply(op, [x.cast("bool") for x in operands])


@_lowers("bitwise_and", "bitwise_or", "bitwise_xor")
def _bitwise(b: Builder, opset: int, op: Op, left: Value, right: Value) -> Replacement:
    if left.dtype != "bool":
        return None
    if op.name == "bitwise_xor":
        return b.logical_not(b.equal(left, right))
    return b.logical_and(left, right) if op.name == "bitwise_and" else b.logical_or(left, right)


# Products


@_lowers("linear")
def _linear(b: Builder, opset: int, op: Op, x: Value, weight: Value, bias: Value | None = None) -> Replacement:
    """Gemm takes only matrices, and at first it needed a bias."""
    if len(x.type.shape or ()) == 2 and is_float(x.dtype) and (bias or opset >= 11):
        return None
    swapped = weight.op == "transpose" and vars(weight.node.op)["perm"] in (None, (1, 0))
    y = x @ (b.value(weight.node.inputs[0]) if swapped else weight.swap())
    return y + bias if bias else y


@_lowers("conv", "max_pool", "avg_pool")
def _padded_to_fit(b: Builder, opset: int, op: Any, x: Value, *weights: Value) -> Replacement:
    """onnxruntime works out the padding only for a window with no holes and no gaps between its places."""
    if not op.same_padding or x.type.shape is None:
        return None
    sweeps = op.sweeps(x.shape)
    before, after = tuple(sweep.before for sweep in sweeps), tuple(sweep.after for sweep in sweeps)
    if all(sweep.dilation == 1 and sweep.kernel >= sweep.stride for sweep in sweeps):
        return None
    plain = {"same_padding": False} | ({} if op.name == "conv" else {"ceil_mode": False})
    if op.name == "conv" and not symbols((*before, *after)):
        return _with(b, op, [x, *weights], padding=before, padding_end=after, **plain)

    def slid(values: Value, fill: float) -> Value:
        padded = b.pad(values, before=(0, 0, *before), after=(0, 0, *after), value=fill)
        return _with(b, op, [padded, *weights], padding=(0,), padding_end=None, **plain)

    if op.name == "avg_pool" and not op.count_include_pad:
        return slid(x, 0) / slid(b.full(shape=(1, 1, *x.shape[2:]), value=1, dtype=x.dtype), 0)
    return slid(x, -math.inf if op.name == "max_pool" else 0)


@_lowers("embedding")
def _embedding(b: Builder, opset: int, op: Any, indices: Value, table: Value) -> Replacement:
    rows = b.take(table, indices)
    return rows.reduce(op.aggregation, [-2], keepdims=False) if op.aggregation else rows


@_lowers("grouped_matmul")
def _grouped_matmul(b: Builder, opset: int, op: Op, left: Value, right: Value, ends: Value) -> Replacement:
    """A product for each group, on the rows that are sliced out for it as the model runs."""
    (rows, _), (groups, _, features) = left.shape, right.shape
    if not isinstance(groups, int):
        raise Error("its number of groups is not fixed")
    zero, ends = b.constant(value=[0], dtype="int64"), b.call("sort", b.max(ends.cast("int64"), 0))[0]
    bounds = [zero, *ends.split([1] * groups, 0)]
    parts = []
    for group in range(groups):
        own = _onnx(b, max(opset, 10), "Slice", left, bounds[group], bounds[group + 1], zero)
        parts.append(own @ b.take(right, b.number(group, "int64")))
    padded = b.concat(*parts, b.full(shape=[rows, features], dtype=left.dtype), axis=0)
    return b.take(padded, b.arange(end=rows))


@_lowers("solve_triangular")
def _solve_triangular(b: Builder, opset: int, op: Any, matrix: Value, right: Value) -> Replacement:
    """Substitution, a row at a time."""
    count = matrix.shape[-1]
    if not isinstance(count, int):
        raise Error("its number of rows is not fixed")
    rows, targets = matrix.split([1] * count, -2), right.split([1] * count, -2)
    solved: Value | None = None
    for index in reversed(range(count)) if op.upper else range(count):
        before, diagonal, after = rows[index].split([index, 1, count - index - 1], -1)
        rest = targets[index].broadcast(*b.node.outputs[0].shape[:-2], *targets[index].shape[-2:])
        if solved:
            rest = rest - (after if op.upper else before) @ solved
        row = rest if op.unit_diagonal else rest / diagonal
        solved = row if solved is None else b.concat(*((row, solved) if op.upper else (solved, row)), axis=-2)
    return solved


@_lowers("rnn", "gru", "lstm")
def _recurrent(b: Builder, opset: int, op: Any, *operands: Any) -> Replacement:
    """onnxruntime has the layers only with the batch second."""
    if not op.batch_first:
        return None
    given = [operands[0].swap(0, 1), *operands[1:5], *(state and state.swap(0, 1) for state in operands[5:])]
    y, *last = b.apply(op.model_copy(update={"batch_first": False}), given)
    return [y.permute(2, 0, 1, 3), *(state.swap(0, 1) for state in last)]


# Norms and attention


def _affine(b: Builder, x: Value, shape: Sequence[Dim], weights: Sequence[Value], count: int) -> list[Value]:
    """ONNX's norms always have a weight, and most have a bias. Both have the type of the input."""
    neutral = [b.full(shape=shape, value=value, dtype=x.dtype) for value in (1, 0)[len(weights) : count]]
    return [*(weight.cast(x.dtype) for weight in weights), *neutral]


def _has_own(x: Value, weights: Sequence[Value], count: int) -> bool:
    return len(weights) >= count and all(weight.dtype == x.dtype for weight in weights)


@_lowers("layer_norm", "rms_norm")
def _trailing_norm(b: Builder, opset: int, op: Any, x: Value, *weights: Value) -> Replacement:
    count = len(op.axes)
    if getattr(op, "zero_centered", False) and weights and opset >= 23:
        return _with(b, op, [x, (widened(weights[0]) + 1).cast(x.dtype)], zero_centered=False)
    if (
        x.type.shape is None
        and sorted(op.axes) == list(range(-count, 0))
        and weights
        and not vars(op).get("zero_centered")
    ):
        return None
    trailing = sorted(axis_indices(op.axes, x.rank)) == list(range(x.rank - count, x.rank))
    if not trailing or opset < (17 if op.name == "layer_norm" else 23) or x.dtype == "float64":
        return _decomposed(b, opset, op, x, *weights)
    if _has_own(x, weights, 1):
        return None
    given = _affine(b, x, x.shape[-count:], weights, 1)
    changes = {"use_bias": len(given) > 1} if op.name == "layer_norm" else {"zero_centered": False}
    return _with(b, op, [x, *given], affine=True, **changes)


@_lowers("instance_norm", "group_norm")
def _sample_norm(b: Builder, opset: int, op: Any, x: Value, *weights: Value) -> Replacement:
    if op.name == "group_norm" and opset < 21:
        return _decomposed(b, opset, op, x, *weights)
    return None if _has_own(x, weights, 2) else _with(b, op, [x, *_affine(b, x, x.shape[1:2], weights, 2)], affine=True)


@_lowers("batch_norm")
def _batch_norm(b: Builder, opset: int, op: Any, x: Value, *weights: Value) -> Replacement:
    if op.statistics == "batch":
        return _decomposed(b, opset, op, x, *weights)
    if _has_own(x, weights, 4):
        return None
    statistics = [weight.cast(x.dtype) for weight in weights[-2:]]
    return _with(b, op, [x, *_affine(b, x, x.shape[1:2], weights[:-2], 2), *statistics], affine=True)


@_lowers("softmax", "log_softmax")
def _softmax(b: Builder, opset: int, op: Any, x: Value) -> Replacement:
    """Before opset 13, it was over all the axes from `axis` on."""
    if opset >= 13 or op.axis == -1 or product(x.shape[axis_index(op.axis, x.rank) + 1 :]) == 1:
        return None
    return _with(b, op, [x.swap(op.axis, -1)], axis=-1).swap(op.axis, -1)


@_lowers("attention")
def _attention(b: Builder, opset: int, op: Any, query: Value, key: Value, value: Value, *more: Value) -> Replacement:
    """ONNX's takes one batch axis, which does not broadcast, and a mask with a row for each query."""
    batched = query.rank == key.rank == value.rank == 4 and query.shape[0] == key.shape[0] == value.shape[0]
    if opset < 23 or op.use_sinks or not batched or (op.scale is not None and op.scale <= 0):
        return _decomposed(b, opset, op, query, key, value, *more)
    rows = (query.shape[-2], key.shape[-2])
    if op.window:
        seen = visible_keys(b, op, *rows)
        if more:
            seen = b.logical_and(seen, more[0]) if more[0].dtype == "bool" else b.where(seen, more[0], -math.inf)
        return _with(b, op, [query, key, value, seen], window=None, causal=False)
    if not more or more[0].shape[-2:] == rows:
        return None
    return _with(b, op, [query, key, value, more[0].broadcast(*more[0].shape[:-2], *rows)])


@_lowers("rotary_embedding")
def _rotary_embedding(b: Builder, opset: int, op: Any, x: Value) -> Replacement:
    if opset < 23 or x.rank != 4 or x.dtype == "float64":
        return _decomposed(b, opset, op, x)
    batch, _, positions, _ = x.shape
    cos, sin = rotations(b, op, x)
    places = b.arange(end=positions).broadcast(batch, positions)
    return _onnx(b, opset, "RotaryEmbedding", x, cos, sin, places, interleaved=int(op.interleaved))


# Movement


@_lowers("take", "gather", "scatter", "gather_nd", "scatter_nd")
def _wide_indices(b: Builder, opset: int, op: Op, x: Value, indices: Value, *updates: Value) -> Replacement:
    if indices.type.dtype in (None, "int64") or (indices.dtype == "int32" and not op.name.endswith("_nd")):
        return None
    return b.apply(op, [x, indices.cast("int64"), *updates])


@_lowers("reverse")
def _reverse(b: Builder, opset: int, op: Any, x: Value) -> Replacement:
    return b.slice(x, axes=[op.axis], starts=[None], ends=[None], steps=[-1])


@_lowers("slice")
def _slice(b: Builder, opset: int, op: Any, x: Value) -> Replacement:
    """Going backwards from before the first element, Python gives nothing and ONNX gives that element."""
    for place, step in enumerate(op.steps or ()):
        axis, start, end = op.axes[place], op.starts[place], op.ends[place]
        if step > 0 or start in (None, -1) or x.type.shape is None or b.draft.sizes.at_most(-x.shape[axis], start):
            continue
        mirrored = {"starts": -1 - start, "ends": None if end is None else -1 - end, "steps": -step}
        changes = {name: (*vars(op)[name][:place], new, *vars(op)[name][place + 1 :]) for name, new in mirrored.items()}
        return _with(b, op, [b.reverse(x, axis=axis)], **changes)
    return None


@_lowers("slice_scatter")
def _slice_scatter(b: Builder, opset: int, op: Any, x: Value, updates: Value) -> Replacement:
    """The first of the axes is scattered along, with rows in which the other axes have been written."""
    bounds = {name: vars(op)[name] or (1,) * len(op.axes) for name in ("starts", "ends", "steps")}
    first = {name: values[:1] for name, values in bounds.items()}
    axis = axis_index(op.axes[0], x.rank)
    if op.axes[1:]:
        others = {name: values[1:] for name, values in bounds.items()}
        updates = b.slice_scatter(b.slice(x, axes=[axis], **first), updates, axes=op.axes[1:], **others)
    positions = b.slice(b.arange(end=x.shape[axis]), axes=[0], **first)
    return b.scatter(x, positions.along([axis], x).broadcast(*updates.shape), updates, axis=axis)


@_lowers("pad")
def _pad(b: Builder, opset: int, op: Any, x: Value) -> Replacement:
    """Cropping comes before wrapping or mirroring. Two nodes make that order plain to every runtime."""
    if op.mode == "constant" or min(integer_shape((*op.before, *op.after)) or [0]) >= 0:
        return None
    added = {side: tuple(max(width, 0) for width in vars(op)[side]) for side in ("before", "after")}
    removed = {side: [min(width, 0) for width in vars(op)[side]] for side in ("before", "after")}
    return _with(b, op, [b.pad(x, **removed)], **added)


@_lowers("resize")
def _resize(b: Builder, opset: int, op: Any, x: Value) -> Replacement:
    """Adaptive pooling, and what onnxruntime interpolates only in images, is a product with a matrix on each axis."""
    if op.mode == "nearest" or x.type.shape is None:
        return None
    axes = op.resized_axes(x.shape)
    in_space = x.rank == 2 or (min(axes, default=2) >= 2 and x.rank in ((4,) if op.mode == "cubic" else (3, 4, 5)))
    channels_last = op.mode == "linear" and x.rank == 4 and set(axes) <= {1, 2}
    if op.mode != "area" and (in_space or channels_last or symbols(s[a] for s in (x.shape, op.shape) for a in axes)):
        return None
    y = x if is_float(x.dtype) else x.cast("float64")
    for axis in axes:
        old, new = x.shape[axis], op.shape[axis]
        if op.mode != "area":
            y = (y.swap(axis, -1) @ b.constant(value=op.matrix(axis, old, new), dtype=y.dtype)).swap(axis, -1)
        elif new == 1:
            y = y.reduce("mean", [axis])
        else:
            y = (y.swap(axis, -1) @ _overlaps(b, old, new, y.dtype)).swap(axis, -1)
    return y if is_float(x.dtype) else b.round(y).cast(x.dtype)


def _overlaps(b: Builder, old: Dim, new: Dim, dtype: str) -> Value:
    """Each output's equal share of the inputs that it overlaps, as `[old, new]`."""
    inputs, outputs = b.arange(end=old).unsqueeze(1), b.arange(end=new)
    overlaps = b.logical_and(b.greater((inputs + 1) * new, outputs * old), b.less(inputs * new, (outputs + 1) * old))
    return overlaps.cast(dtype) / overlaps.cast(dtype).reduce("sum", [0])


@_lowers("grid_sample")
def _grid_sample(b: Builder, opset: int, op: Op, x: Value, grid: Value) -> Replacement:
    """A signal is sampled as an image of one row."""
    if len(x.type.shape or ()) != 3:
        return None
    points = b.pad(grid.unsqueeze(1), before=[0] * 4, after=[0, 0, 0, 1])
    return b.squeeze(b.apply(op, [x.unsqueeze(2), points])[0], axes=[2])


@_lowers("onnx")
def _before_its_time(b: Builder, opset: int, op: Any, *operands: Value) -> Replacement:
    """An operator that the opset does not have yet."""
    if op.domain or op.opset <= opset or op.kind not in FORMULAS or schema_of("", op.type, opset):
        return None
    return DECOMPOSE_ONNX.compiled.build(b, {"operands": operands})


@_lowers("onnx")
def _real_signal(b: Builder, opset: int, op: Any, *operands: Value) -> Replacement:
    """PyTorch gives STFT a real signal without its last axis. onnxruntime takes that, but ONNX's checker does not."""
    if op.kind != "STFT" or len(operands[0].type.shape or ()) != 2:
        return None
    return b.apply(op, [operands[0].unsqueeze(2), *operands[1:]])


@_lowers("cumprod")
def _cumprod(b: Builder, opset: int, op: Any, x: Value) -> Replacement:
    """Before opset 26, by doubling: each round multiplies by the running product so many places back."""
    axis = axis_index(op.axis, x.rank)
    if opset >= 26 or not isinstance(length := x.shape[axis], int):
        return None
    y, distance = x, 1
    while distance < length:
        shift = [distance * (other == axis) for other in range(x.rank)]
        y = y * b.pad(y, before=shift, after=[-width for width in shift], value=1)
        distance *= 2
    return y
