"""What each tensor is used as, which decides the values that make sense for it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from ffcli.ir.dtype import is_float, is_integer
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import TensorType, integer_shape
from ffcli.ops.attention import MultiHeadAttention
from ffcli.ops.indexing import Lookup


class Kind(IntEnum):
    """Of a tensor's several uses, the one that is latest here decides."""

    #: Only ever tested for NaN and infinity.
    EXTREME = 0
    PLAIN = 1
    SHIFT = 2
    GAIN = 3
    TABLE = 4
    #: A factor in a sum of `size` products.
    MATRIX = 5
    DIVISOR = 6
    #: An operand of an operator that may take it for a size or a position.
    OPAQUE = 7
    POSITIVE = 8
    #: The step between quantized values.
    STEP = 9
    MASK = 10
    #: An index into `size` entries.
    INDEX = 11


class Use(NamedTuple):
    kind: Kind = Kind.PLAIN
    size: float = 0

    def merged(self, other: Use) -> Use:
        if self.kind == other.kind == Kind.INDEX:
            return min(self, other)
        return max(self, other)


_RECTIFIERS = ("relu", "leaky_relu", "gelu", "silu", "hard_swish", "clip")
_PASSING = ("cast", "identity", "noop", "dropout")
_OF_WEIGHT = {"weight": Kind.GAIN, "running_var": Kind.POSITIVE}
_OF_OPERANDS = {
    "mul": (Kind.GAIN, Kind.GAIN),
    "add": (Kind.SHIFT, Kind.SHIFT),
    "sub": (Kind.SHIFT, Kind.SHIFT),
    "div": (Kind.PLAIN, Kind.DIVISOR),
    "mod": (Kind.PLAIN, Kind.DIVISOR),
    **dict.fromkeys(("sqrt", "rsqrt", "log"), (Kind.POSITIVE,)),
    **dict.fromkeys(("nan_to_num", "isnan", "isinf"), (Kind.EXTREME,)),
}
#: The places of the scales among the operands of ONNX's quantized operators.
_STEPS = {"QuantizeLinear": (1,), "DequantizeLinear": (1,), "QLinearConv": (1, 4, 6), "QLinearMatMul": (1, 4, 6)}


def uses(graph: Graph) -> dict[str, Use]:
    """The use of each tensor that is read, seen through the operators that only move or convert it."""
    found: dict[str, Use] = {}
    rectified: set[str] = set()
    for node in reversed(graph.nodes):
        later = [found[tensor.name] for tensor in node.outputs if tensor.name in found]
        halved = node.op.fused in _RECTIFIERS or any(t.name in rectified for t in node.outputs)
        if node.op.name in _RECTIFIERS or (halved and (_moves(node) or node.op.name in ("batch_norm", "add"))):
            rectified.update(node.operands)
        for place, use in _operand_uses(node, graph.operand_types(node), later, halved):
            name = node.operands[place]
            found[name] = use.merged(found.get(name, use))
    return found


def _moves(node: Node) -> bool:
    return node.op.family in ("movement", "parallel") or node.op.name in _PASSING


def _operand_uses(node: Node, types: list[TensorType], later: list[Use], halved: bool) -> Iterator[tuple[int, Use]]:
    """Each operand's uses, by its place. `later` are those of the results, and `halved` is whether a relu follows."""
    op, places = node.op, range(len(types))
    if isinstance(op, Lookup) and all(t.shape is not None for t in types):
        indices, table, axis = op.indexing(*(t.dims for t in types))
        size = types[table].dims[axis]
        yield indices, Use(Kind.INDEX, size if isinstance(size, int) else 1)
        yield from ((table, use) for use in (Use(Kind.TABLE), *later))
    elif op.name == "cast" and node.outputs[0].type.dtype == "bool":
        yield 0, Use(Kind.MASK)
    elif _moves(node):
        yield from ((place, use) for place in places for use in later or [Use()])
    else:
        yield from ((place, _own_use(node, types, place, halved)) for place in places)
        for use in later:
            if use.kind == Kind.POSITIVE and op.name in ("add", "scalar_add"):
                yield from ((place, use) for place in places)
            elif use.kind in (Kind.INDEX, Kind.OPAQUE):  # computed positions stay in range if their parts are small
                yield from ((place, Use(Kind.OPAQUE)) for place in places if is_integer(types[place].dtype))


def _own_use(node: Node, types: list[TensorType], place: int, halved: bool) -> Use:
    op = node.op
    role = op.operand_name(place)
    if op.family == "foreign":
        if place in _STEPS.get(op.title, ()):
            return Use(Kind.STEP)
        return Use(Kind.OPAQUE if is_integer(types[place].dtype) else Kind.PLAIN)
    if role.endswith("bias") or role == "running_mean":
        return Use(Kind.SHIFT)
    if op.family == "norm":
        return Use(_OF_WEIGHT.get(role, Kind.PLAIN))
    if op.family == "matrix" or (isinstance(op, MultiHeadAttention) and role == "weight"):
        return Use(Kind.MATRIX, _fan_in(node, types) / (1 + halved))
    if op.name in ("pow", "scalar_pow"):
        return Use(Kind.POSITIVE if _needs_positive(node, types, place) else Kind.PLAIN)
    return Use(_OF_OPERANDS[op.name][place]) if op.name in _OF_OPERANDS else Use()


def _needs_positive(node: Node, types: list[TensorType], place: int) -> bool:
    """A power has no value for a fractional exponent of a negative number, nor a negative one of an integer."""
    if place == 1:
        return not is_float(types[0].dtype)
    exponents = types[1].value if len(types) > 1 else (vars(node.op)["value"],)
    return exponents is None or any(isinstance(p, float) and not p.is_integer() for p in exponents)


def _fan_in(node: Node, types: list[TensorType]) -> float:
    """How many products go into each element of the result."""
    shapes = [integer_shape(t.shape) for t in (node.outputs[0].type, *types)]
    if shapes[0] is None or shapes[1] is None or None in shapes or isinstance(node.op, MultiHeadAttention):
        features = (types[0].shape or (1,))[-1]
        return features if isinstance(features, int) else 1
    macs = node.op.macs(*shapes)
    return macs / max(math.prod(shapes[0]), 1) if isinstance(macs, int) else 1
