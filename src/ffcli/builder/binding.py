"""Giving symbols values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import Error, unknown
from ffcli.ir.constraints import Condition
from ffcli.ir.dim import Dim, Expr, substitute
from ffcli.ir.graph import Graph, Node
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Tensor
from ffcli.text import listing, quote


def bind(graph: Graph, values: Mapping[str, Dim]) -> Graph:
    """The graph built again with the given symbols replaced, so that every rule checks the new sizes."""
    if not values:
        return graph
    present = set(graph.symbols)
    for name in values:
        if name not in present:
            hint = f"the model has {listing(graph.symbols)}" if graph.symbols else "the model has no symbolic size"
            raise unknown("symbol", name, graph.symbols, hint=hint)
    assembler = Assembler(graph.mesh)
    assembler.sizes.reserve(graph.symbols)
    _require(graph.constraints, values, assembler.sizes)
    known, seen = dict(values), set(values)
    for node in graph.nodes:
        stated = [_restated(tensor, known) for tensor in node.outputs]
        op = node.op.substitute(known)
        added = assembler.add(node.name, op, node.inputs, stated, scope=node.scope, stage=node.stage)
        known.update(_resolved(node, added, seen))
    if len(known) > len(values):
        assumed, assembler.sizes.constraints = assembler.sizes.constraints, {}
        _require(assumed, known, assembler.sizes)
    built = assembler.finish(graph.name, graph.outputs)
    return replace(graph, nodes=built.nodes, constraints=built.constraints)


def _require(constraints: Iterable[Condition], values: Mapping[str, Dim], sizes: Sizes) -> None:
    for constraint in constraints:
        given = ", ".join(f"{name}={values[name]}" for name in sorted(constraint.symbols) if name in values)
        sizes.require(constraint.substitute(values), f"{given} breaks the constraint {quote(str(constraint))}")


def _resolved(old: Node, new: Node, seen: set[str]) -> Iterator[tuple[str, Dim]]:
    """The fresh symbols that a node made for want of a formula, and that the values have now settled."""
    for before, after in zip(old.outputs, new.outputs, strict=True):
        for was, now in zip(before.type.shape or (), after.type.shape or (), strict=False):
            if isinstance(was, Expr) and not seen.issuperset(was.symbols):
                seen.update(was.symbols)
                if was.text in was.symbols and now != was:
                    yield was.text, now


def require_bound(graph: Graph, purpose: str, advice: str = "") -> None:
    """Refuse a graph that still has symbols, for a `purpose` such as "planning"."""
    if graph.symbols:
        flags = " ".join(f"--dim {name}=N" for name in graph.symbols[:6])
        raise Error(
            f"{purpose} needs every size as an integer, but there is no value for {listing(graph.symbols)}",
            hint=f"add {flags}{advice}",
        )


def _restated(tensor: Tensor, values: Mapping[str, Dim]) -> Stated:
    """The old shape as a hint, for the sizes that no rule can give again: fresh symbols and declared shapes."""
    shape = tensor.type.shape and tuple(substitute(size, values) for size in tensor.type.shape)
    return Stated.of(tensor)._replace(shape=shape, binding=False)
