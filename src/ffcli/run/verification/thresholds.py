"""The sizes and magnitudes at which a model starts to behave differently.

A sliding window of 512 does nothing to 5 tokens, and a clip at 1,000 nothing to numbers near 1. Two models that
differ in such a number agree on small inputs, so a check has to find these numbers and go past them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import ml_dtypes

from ffcli.ir.dim import Dim, Expr, symbol, symbols, terms
from ffcli.ir.dtype import BITS, is_float, is_integer, numpy_dtype
from ffcli.ir.graph import Graph, Node
from ffcli.ir.ratio import Ratio
from ffcli.ir.tensor import integer_shape
from ffcli.ops.foreign import Onnx
from ffcli.ops.source import Input, Weight
from ffcli.ops.window import Windowed
from ffcli.run.compare import is_cast
from ffcli.run.inputs.uses import COMPARISONS, scalars
from ffcli.run.schedule import needed
from ffcli.run.whole import is_folded

#: A larger number stands for "no limit", as at the end of a slice.
_UNLIMITED = 1 << 24
_BOUNDING = (*COMPARISONS, "min", "max", "clip", "mod")
_ON_INTEGERS = (*_BOUNDING, "div", "scalar_div")
_ON_POSITIONS = (*_ON_INTEGERS, "add", "sub", "scalar_add", "scalar_sub")
#: The same in a subgraph, where nodes keep ONNX's names, and those that cut at a position.
_BOUNDING_INSIDE = ("Less", "Greater", "Equal", "Min", "Max", "Clip", "Mod", "Slice", "Trilu")
#: The attributes that count positions along the last axis but one.
_LENGTHS = ("window", "short_positions")


class Threshold(NamedTuple):
    """A node acts differently once `size` is more than `limit`."""

    size: Dim
    limit: int
    node: str
    #: False where it may mean nothing: a number in a subgraph, or the last position that a narrow type holds.
    certain: bool = True
    #: Whether it may switch a whole branch, as `if seq > 512` does. Then a size past a higher threshold hides it.
    switches: bool = False


class Magnitude(NamedTuple):
    """A node treats numbers beyond `size` differently, as a clip, a comparison or a narrow type does."""

    size: float
    of_integers: bool


def size_thresholds(graph: Graph) -> list[Threshold]:
    """The thresholds on sizes that are still symbolic."""
    found: dict[tuple[Dim, int], Threshold] = {}
    if graph.symbols:
        positions = position_symbols(graph)
        for node in needed(graph, graph.outputs):
            switches = node.op.name in COMPARISONS and integer_shape(node.outputs[0].type.shape) in ((), (1,))
            for size, count in (*_in_attributes(graph, node), *_on_positions(graph, node, positions), *_in_sizes(node)):
                if isinstance(size, Expr) and isinstance(count, int) and 1 <= abs(count) < _UNLIMITED:
                    threshold = Threshold(size, abs(count), node.name, certain=not is_cast(node), switches=switches)
                    found.setdefault((size, abs(count)), threshold)
        for node in needed(graph, graph.outputs):
            counts = [abs(x) for x in _in_subgraphs(graph, node) if isinstance(x, int) and 1 < abs(x) < _UNLIMITED]
            for size, count in itertools.product(map(symbol, graph.symbols), counts) if counts else ():
                found.setdefault((size, count), Threshold(size, count, node.name, certain=False, switches=True))
    return list(found.values())


def magnitudes(graph: Graph) -> set[Magnitude]:
    """Where the graph clips, compares, wraps or saturates the numbers that come from its inputs."""
    positions = position_symbols(graph)
    found: set[Magnitude] = set()
    for node in needed(graph, graph.outputs):
        if not node.operands or is_folded(node) or not positions.keys().isdisjoint(node.operands):
            continue
        of_integers = is_integer(graph.operand_types(node)[0].dtype)
        sizes = _limits_of_conversion(graph, node, of_integers=of_integers)
        if node.op.title.lower() in (_ON_INTEGERS if of_integers else _BOUNDING):
            sizes += scalars(graph, node)
        found.update(Magnitude(abs(size), of_integers) for size in sizes)
        reals = [vars(node.op).get(name) or 0 for name in ("softcap", "limit")]
        found.update(Magnitude(abs(size), False) for size in (*reals, *_reals_in_onnx(graph, node)))
    return {each for each in found if 0 < each.size < (1 << 32 if each.of_integers else _UNLIMITED)}


def highest_branch(graph: Graph) -> float:
    """The largest real number that the graph compares with. Beyond it lies a part that ordinary inputs never run."""
    found = [0.0]
    for node in needed(graph, graph.outputs):
        if node.op.name in COMPARISONS and is_float(graph.operand_types(node)[0].dtype):
            found += scalars(graph, node)
        elif isinstance(node.op, Onnx) and (node.op.runs_subgraphs or node.op.type.startswith("Tree")):
            found += _reals_in_onnx(graph, node)
    return max(abs(x) for x in found if abs(x) < _UNLIMITED)


def _reals_in_onnx(graph: Graph, node: Node) -> list[float]:
    """Any real attribute of an ONNX operator may be a bound, as those of a ThresholdedRelu and of a tree are."""
    if not isinstance(node.op, Onnx):
        return []
    numbers = [x for value in node.op.attributes.values() for x in _numbers(value)]
    return [x for x in (*numbers, *_in_subgraphs(graph, node)) if isinstance(x, float)]


def position_symbols(graph: Graph) -> dict[str, frozenset[str]]:
    """The tensors that hold positions or sizes, or what is computed from those, with the symbols that bound them."""
    found: dict[str, frozenset[str]] = {}
    activations: set[str] = set()
    for node in graph.nodes:
        made = [tensor.name for tensor in node.outputs]
        if node.op.title not in ("shape", "Size") and not activations.isdisjoint(node.operands):
            activations.update(made)
            continue
        if isinstance(node.op, Input | Weight) and is_float(node.op.dtype):
            activations.update(made)
        first = node.outputs[0].type
        if first.value is not None and None not in first.value:
            names = symbols(x.numerator if isinstance(x, Ratio) else x for x in first.value)
        else:
            names = frozenset().union(*(found.get(name, ()) for name in node.operands))
        if node.op.name in ("arange", "linspace"):
            names |= node.op.symbols()
        elif node.op.name == "cumsum" and first.shape:
            names |= symbols([first.shape[vars(node.op)["axis"]]])
        if names:
            found.update(dict.fromkeys(made, names))
    return found


def _on_positions(graph: Graph, node: Node, positions: dict[str, frozenset[str]]) -> Iterator[tuple[Dim, int]]:
    """Exporters write a window as arithmetic, such as `key > query - 512`."""
    names = frozenset().union(*(positions.get(name, ()) for name in node.operands))
    limits = scalars(graph, node) if names and node.op.name in _ON_POSITIONS else []
    if names and is_cast(node):
        limits = _limits_of_conversion(graph, node, of_integers=True)
    for name in sorted(names):
        yield from ((symbol(name), int(x)) for x in limits if math.isfinite(x))


def _limits_of_conversion(graph: Graph, node: Node, *, of_integers: bool) -> list[float]:
    """The magnitude past which a cast or a quantizer no longer keeps its operand's numbers."""
    source, target = graph.operand_types(node)[0].dtype, node.outputs[0].type.dtype
    if not is_cast(node):
        if node.op.operand_name(1) != "y_scale" or not is_integer(target):
            return []
        return [abs(step) * 2 ** (BITS[target or ""] or 0) for step in scalars(graph, node)]
    if source == target or target is None or (BITS[target] or 0) > 32:
        return []
    if is_integer(target):
        return [ml_dtypes.iinfo(numpy_dtype(target)).max]
    if of_integers and is_float(target) and (BITS[target] or 0) < 32:  # a half-precision twin is not made to overflow
        return [2 ** (ml_dtypes.finfo(numpy_dtype(target)).nmant + 1)]
    return []


def _in_subgraphs(graph: Graph, node: Node) -> Iterator[float]:
    """The constants that the nodes in a node's subgraphs compare with, clip at or cut at."""
    if not isinstance(node.op, Onnx) or not node.op.runs_subgraphs:
        return
    captured = zip(reversed(node.op.captures), reversed(graph.operand_types(node)), strict=False)
    constants: dict[str, object] = {name: tensor.value for name, tensor in captured}
    inner_nodes = list(node.op.inner_nodes())
    for inner in inner_nodes:
        if inner["type"] == "Constant":
            for value in inner.get("attributes", {}).values():
                constants[inner["outputs"][0]] = value["tensor"].get("value") if isinstance(value, Mapping) else value
    for inner in inner_nodes:
        if inner["type"].startswith(_BOUNDING_INSIDE):
            for name in inner["inputs"]:
                yield from _numbers(constants.get(name))


def _numbers(value: object) -> list[float]:
    """The finite numbers in an attribute or a constant."""
    items = value if isinstance(value, tuple) else (value,)
    return [x for x in items if isinstance(x, int | float) and math.isfinite(x)]


def _in_attributes(graph: Graph, node: Node) -> Iterator[tuple[Dim, Dim | None]]:
    op, types = node.op, graph.operand_types(node)
    if not types or not (shape := types[0].shape):
        return
    attributes = vars(op)
    if isinstance(op, Onnx):
        lengths = [size for size in shape[1:] if isinstance(size, Expr)]
        yield from ((size, value) for name, value in op.attributes.items() if "window" in name for size in lengths)
        if op.kind == "Trilu":
            yield from ((size, int(x)) for x in scalars(graph, node) for size in shape[-2:])
    elif isinstance(op, Windowed):
        yield from ((sweep.size, sweep.reach + sweep.stride) for sweep in op.sweeps(shape))
    elif op.name == "slice":
        for axis, *bounds in zip(attributes["axes"], attributes["starts"], attributes["ends"], strict=True):
            yield from ((shape[axis], bound) for bound in bounds)
    elif op.name in ("tril", "triu"):
        yield from ((size, attributes["diagonal"]) for size in shape[-2:])
    else:
        yield from ((shape[-2], attributes[name]) for name in _LENGTHS if name in attributes)


def _in_sizes(node: Node) -> Iterator[tuple[Dim, Dim]]:
    """A size such as `min(seq, 512)` or `seq // 64`."""
    pending = [x for t in node.outputs for x in (*(t.type.shape or ()), *(t.type.value or ())) if isinstance(x, Expr)]
    while pending:
        for atom in (atom for monomial, _ in terms(pending.pop()) for atom in monomial):
            formulas = [arg for arg in atom.args if isinstance(arg, Expr)]
            pending += formulas
            for formula in formulas:
                offset = sum(coefficient for monomial, coefficient in terms(formula) if not monomial)
                yield from ((formula - offset, arg - offset) for arg in atom.args if isinstance(arg, int))
