"""The sizes and magnitudes at which a model starts to behave differently.

A sliding window of 512 does nothing to 5 tokens, and a clip at 1,000 nothing to numbers near 1. Two models that
differ in such a number agree on small inputs, so a check has to find these numbers and go past them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ffcli.ir.dim import Dim, Expr, symbol, symbols, terms
from ffcli.ir.dtype import is_float
from ffcli.ir.graph import Graph, Node
from ffcli.ir.ratio import Ratio
from ffcli.ops.foreign import Onnx
from ffcli.ops.source import Input, Weight
from ffcli.ops.window import Windowed
from ffcli.run.schedule import needed
from ffcli.run.uses import COMPARISONS, scalars

#: A larger number stands for "no limit", as at the end of a slice.
_UNLIMITED = 1 << 24
_BOUNDING = (*COMPARISONS, "min", "max", "clip")
_ON_POSITIONS = (*_BOUNDING, "add", "sub", "div", "mod", "scalar_add", "scalar_sub", "scalar_div")
#: The attributes that count positions along the last axis but one.
_LENGTHS = ("window", "short_positions")


class Threshold(NamedTuple):
    """A node acts differently once `size` is more than `limit`."""

    size: Dim
    limit: int
    node: str


def size_thresholds(graph: Graph) -> list[Threshold]:
    """The thresholds on sizes that are still symbolic."""
    found: dict[tuple[Dim, int], Threshold] = {}
    if graph.symbols:
        positions = position_symbols(graph)
        for node in needed(graph, graph.outputs):
            for size, count in (*_in_attributes(graph, node), *_on_positions(graph, node, positions), *_in_sizes(node)):
                if isinstance(size, Expr) and isinstance(count, int) and 1 <= abs(count) < _UNLIMITED:
                    found.setdefault((size, abs(count)), Threshold(size, abs(count), node.name))
    return list(found.values())


def magnitudes(graph: Graph) -> set[float]:
    """The bounds that the graph clips or compares its real numbers at."""
    found: set[float] = set()
    for node in needed(graph, graph.outputs):
        if node.op.name in _BOUNDING and is_float(graph.operand_types(node)[0].dtype):
            found.update(map(abs, scalars(graph, node)))
        found.update(vars(node.op).get(name) or 0 for name in ("softcap", "limit"))
    return {bound for bound in found if 0 < bound < _UNLIMITED}


def position_symbols(graph: Graph) -> dict[str, frozenset[str]]:
    """The tensors that hold positions or sizes, or what is computed from those, with the symbols that bound them."""
    found: dict[str, frozenset[str]] = {}
    activations: set[str] = set()
    for node in graph.nodes:
        made = [tensor.name for tensor in node.outputs]
        if node.op.name != "shape" and not activations.isdisjoint(node.operands):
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
    if node.op.name in _ON_POSITIONS:
        for name in sorted(frozenset().union(*(positions.get(name, ()) for name in node.operands))):
            yield from ((symbol(name), int(x)) for x in scalars(graph, node) if math.isfinite(x))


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
