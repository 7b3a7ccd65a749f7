"""What each tensor is used as, which decides the values that make sense for it.

Random numbers will not do for every input: an index must be in range, a mask must leave each query a key, and a
variance must be positive. Names cannot be trusted to tell, so this is a backward dataflow analysis. Each operator gives
its operands a `Use`, operators that only move data pass their results' uses back, and a tensor's several uses merge.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from ffcli.ir.dtype import is_float, is_integer
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import TensorType, integer_shape
from ffcli.ops.attention import MultiHeadAttention
from ffcli.ops.foreign import Onnx
from ffcli.ops.indexing import Lookup
from ffcli.ops.source import Full


class Kind(IntEnum):
    """Of a tensor's several uses, the one that is latest here decides."""

    #: Only ever taken as true or false.
    TRUTH = 0
    #: Only ever tested for NaN and infinity.
    EXTREME = 1
    PLAIN = 2
    SHIFT = 3
    GAIN = 4
    TABLE = 5
    #: A factor in a sum of `size` products.
    MATRIX = 6
    DIVISOR = 7
    #: An operand of an operator that may take it for a size or a position.
    OPAQUE = 8
    POSITIVE = 9
    #: How many times a loop runs.
    COUNT = 10
    #: How many of `size` positions count.
    LENGTH = 11
    #: The step between quantized values.
    STEP = 12
    #: Zeros and ones, which arithmetic turns into what hides a score from a softmax.
    MASK = 13
    #: An index into `size` entries.
    INDEX = 14


class Use(NamedTuple):
    """What a tensor is read as. `size` goes with some kinds, as `Kind` says."""

    kind: Kind = Kind.PLAIN
    size: float = 0
    #: The numbers that it is compared with, which random values would seldom hit.
    marks: frozenset[float] = frozenset()
    #: Whether any of its uses takes it as true or false.
    tested: bool = False

    def merged(self, other: Use) -> Use:
        """The use that serves both."""
        pick = min if self.kind == other.kind and self.kind in (Kind.INDEX, Kind.LENGTH) else max
        kind, size = pick(self[:2], other[:2])
        return Use(kind, size, self.marks | other.marks, self.tested or other.tested)


COMPARISONS = ("equal", "less", "less_equal", "greater", "greater_equal")

#: A score that is lower by this much is hidden from a softmax.
_HIDING = 1000
_RECTIFIERS = ("relu", "leaky_relu", "gelu", "silu", "hard_swish", "clip")
_ADDING = ("add", "where", "min", "max", "clip")
_PASSING = ("cast", "identity", "noop", "dropout")
_OF_WEIGHT = {"weight": Kind.GAIN, "running_var": Kind.POSITIVE}
_OF_ONNX_OPERANDS = {"divisor": Kind.DIVISOR, "trip_count": Kind.COUNT}
#: Numbers that tie in an operator, which random ones never do. Each is planted in several elements.
_TIES = {"round": (0.5, 1.5, -2.5), "argmax": (99.0,), "argmin": (-99.0,), **dict.fromkeys(COMPARISONS, (0.5,))}
_OF_OPERANDS = {
    "mul": (Kind.GAIN, Kind.GAIN),
    "add": (Kind.SHIFT, Kind.SHIFT),
    "sub": (Kind.SHIFT, Kind.SHIFT),
    "div": (Kind.PLAIN, Kind.DIVISOR),
    "mod": (Kind.PLAIN, Kind.DIVISOR),
    **dict.fromkeys(("sqrt", "rsqrt", "log"), (Kind.POSITIVE,)),
    **dict.fromkeys(("nan_to_num", "isnan", "isinf"), (Kind.EXTREME,)),
}


def uses(graph: Graph) -> dict[str, Use]:
    """The use of each tensor that is read, seen through the operators that only move or convert it."""
    found: dict[str, Use] = {}
    rectified: set[str] = set()
    scores: set[str] = set()
    for node in reversed(graph.nodes):
        op, made = node.op, [tensor.name for tensor in node.outputs]
        halved = op.fused in _RECTIFIERS or not rectified.isdisjoint(made)
        if op.name in _RECTIFIERS or (halved and (_moves(node) or op.name in ("batch_norm", "add"))):
            rectified.update(node.operands)
        scored = not scores.isdisjoint(made)
        if op.title.lower().endswith(("softmax", "attention")) or (scored and (_moves(node) or op.name in _ADDING)):
            scores.update(node.operands)
        later = [found[name] for name in made if name in found]
        for place, use in _operand_uses(graph, node, later, halved, scored):
            name = node.operands[place]
            found[name] = use.merged(found.get(name, use))
    return found


def scalars(graph: Graph, node: Node) -> list[float]:
    """The single numbers that an elementwise node computes with, as attributes or as constant operands."""
    found = [vars(node.op).get(name) for name in ("value", "min", "max")]
    for name, tensor in zip(node.operands, graph.operand_types(node), strict=True):
        if tensor.value and len(set(tensor.value)) == 1:
            found.append(tensor.value[0])
        elif name and isinstance(source := graph.producers[name].op, Full):
            found.append(source.value)
    return [x for x in found if isinstance(x, int | float) and not math.isnan(x)]


def _moves(node: Node) -> bool:
    return node.op.family in ("movement", "parallel") or node.op.name in _PASSING


def _operand_uses(graph: Graph, node: Node, later: list[Use], halved: bool, scored: bool) -> Iterator[tuple[int, Use]]:
    """Each operand's uses, by its place.

    `later` are those of the results. `halved` is whether a relu follows, and `scored` whether a softmax does.
    """
    op, types = node.op, graph.operand_types(node)
    places = range(len(types))
    if isinstance(op, Lookup) and all(t.shape is not None for t in types):
        indices, table, axis = op.indexing(*(t.dims for t in types))
        yield indices, Use(Kind.INDEX, _entries(graph, node.operands[table], axis))
        yield from ((table, use) for use in (Use(Kind.TABLE), *later))
    elif op.name == "cast" and node.outputs[0].type.dtype == "bool":
        yield 0, Use(Kind.TRUTH, tested=True)
    elif _moves(node):
        yield from ((place, use) for place in places for use in later or [Use()])
    elif op.name in COMPARISONS:
        yield from _compared(node, types, scalars(graph, node))
    elif op.name in ("min", "max", "clip") and is_integer(types[0].dtype):
        marks = Use(marks=frozenset(filter(math.isfinite, scalars(graph, node))))
        for use in later or [Use()]:  # the bound of a size may be too large to try
            yield from ((place, use if use.kind == Kind.OPAQUE else use.merged(marks)) for place in places)
    elif op.title.lower() in _TIES and is_float(types[0].dtype):
        yield 0, Use(marks=frozenset(_TIES[op.title.lower()]))
    elif _makes_a_mask(graph, node, later, scored):
        yield from ((place, Use(Kind.MASK)) for place in places)
    else:
        yield from ((place, _own_use(node, types, place, halved)) for place in places)
        for use in later:
            if use.kind == Kind.POSITIVE and op.name in ("add", "scalar_add"):
                yield from ((place, use) for place in places)
            elif use.kind in (Kind.INDEX, Kind.OPAQUE):  # computed positions stay in range if their parts are small
                yield from ((place, Use(Kind.OPAQUE)) for place in places if is_integer(types[place].dtype))


def _entries(graph: Graph, table: str, axis: int) -> int:
    """A table's size along an axis, without the padding that a plan may have given it."""
    while graph.producers[table].op.family == "parallel" or _is_padding(graph.producers[table]):
        table = graph.producers[table].operands[0]
    size = graph.tensors[table].shape[axis]
    return size if isinstance(size, int) else 1


def _is_padding(node: Node) -> bool:
    widths = (*vars(node.op).get("before", ()), *vars(node.op).get("after", ()))
    return node.op.name == "pad" and all(isinstance(width, int) and width >= 0 for width in widths)


def _compared(node: Node, types: list[TensorType], constants: list[float]) -> Iterator[tuple[int, Use]]:
    """An integer that is compared with a whole row, as in `arange(n) < lengths[:, None]`, is a length."""
    row = (node.outputs[0].type.shape or (1,))[-1]
    for place, tensor in enumerate(types):
        single = (tensor.shape or (1,))[-1] == 1
        if is_integer(tensor.dtype) and single and isinstance(row, int) and row > 1 and not constants:
            yield place, Use(Kind.LENGTH, row)
        else:
            ties = _TIES[node.op.name] if is_float(tensor.dtype) else ()
            yield place, Use(marks=frozenset(filter(math.isfinite, constants or ties)))


def _makes_a_mask(graph: Graph, node: Node, later: list[Use], scored: bool) -> bool:
    """Exporters write a mask of zeros and ones into scores as `(1 - mask) * -10000`, or as `bool(1 - mask)`."""
    masks = any(use.kind == Kind.MASK for use in later)
    if node.op.name in ("mul", "scalar_mul"):
        return masks or (scored and any(abs(x) >= _HIDING for x in scalars(graph, node)))
    if node.op.name in ("add", "sub", "scalar_add", "scalar_sub"):
        return (masks or any(use.tested for use in later)) and any(abs(x) == 1 for x in scalars(graph, node))
    return masks and node.op.name == "neg"


def _own_use(node: Node, types: list[TensorType], place: int, halved: bool) -> Use:
    op = node.op
    role = op.operand_name(place)
    if isinstance(op, Onnx):
        return Use(_onnx_use(op, types[place], place))
    if role == "lengths" and (steps := integer_shape(types[0].shape)):
        return Use(Kind.LENGTH, steps[bool(vars(op).get("batch_first"))])
    if op.name == "experts" and place == 1:
        return Use(Kind.INDEX, vars(op)["experts"])
    if role.endswith("bias") or role == "running_mean":
        return Use(Kind.SHIFT)
    if op.family == "norm":
        return Use(_OF_WEIGHT.get(role, Kind.PLAIN))
    if op.family == "matrix" or (isinstance(op, MultiHeadAttention) and role == "weight"):
        return Use(Kind.MATRIX, _fan_in(node, types) / (1 + halved))
    if op.name in ("pow", "scalar_pow"):
        return Use(Kind.POSITIVE if _needs_positive(node, types, place) else Kind.PLAIN)
    return Use(_OF_OPERANDS[op.name][place]) if op.name in _OF_OPERANDS else Use()


def _onnx_use(op: Onnx, tensor: TensorType, place: int) -> Kind:
    """By the operand's declared name. An integer that is not declared to be data may be a size or a position."""
    from ffcli.ops.onnx.operands import SETTING, names_of, uses_of

    names, declared = names_of(op.kind), uses_of(op.kind)
    name = names[place] if place < len(names) else ""
    if name.endswith("_scale"):
        return Kind.STEP
    if name in _OF_ONNX_OPERANDS:
        return _OF_ONNX_OPERANDS[name]
    is_data = place < len(declared) and not declared[place] & SETTING
    return Kind.OPAQUE if is_integer(tensor.dtype) and not is_data else Kind.PLAIN


def _needs_positive(node: Node, types: list[TensorType], place: int) -> bool:
    """A power has no value for a fractional exponent of a negative number, nor a negative one of an integer."""
    if place == 1:
        return not is_float(types[0].dtype)
    exponents = types[1].value if len(types) > 1 else (vars(node.op)["value"],)
    return exponents is None or any(isinstance(p, float) and not p.is_integer() for p in exponents)


def _fan_in(node: Node, types: list[TensorType]) -> float:
    """How many products go into each element of the result. It is the same whatever values symbols are given."""
    if node.op.name in ("conv", "conv_transpose") and (kernel := integer_shape(types[1].shape)):
        steps = vars(node.op)["stride"] if node.op.name == "conv_transpose" else ()
        return max(1.0, math.prod(kernel) / vars(node.op)["out_channels"] / math.prod(steps))
    features = (types[0].shape or (1,))[-1]
    return features if isinstance(features, int) else 1
