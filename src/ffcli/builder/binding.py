"""Giving symbols values."""

from __future__ import annotations

from collections.abc import Mapping

from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import Error, listing, quote, unknown
from ffcli.ir.dim import Dim, substitute, symbols
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import Tensor


def bind(graph: Graph, values: Mapping[str, Dim]) -> Graph:
    """The graph built again with the given symbols replaced, so that every rule checks the new sizes."""
    if not values:
        return graph
    for name in values:
        if name not in graph.symbols:
            hint = f"the model has {listing(graph.symbols)}" if graph.symbols else "the model has no symbolic size"
            raise unknown("symbol", name, graph.symbols, hint=hint)
    assembler = Assembler(graph.mesh)
    assembler.sizes.reserve(graph.symbols)
    for constraint in graph.constraints:
        bound = constraint.substitute(values)
        given = ", ".join(f"{name}={values[name]}" for name in sorted(symbols(constraint)) if name in values)
        assembler.sizes.require(bound, f"{given} breaks the constraint {quote(str(constraint))}")
    for node in graph.nodes:
        stated = [_restated(tensor, values) for tensor in node.outputs]
        assembler.add(node.name, node.op.substitute(values), node.inputs, stated, scope=node.scope, stage=node.stage)
    return assembler.finish(graph.name, graph.outputs, graph.plan)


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
