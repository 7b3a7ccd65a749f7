"""Leaving the graph that a person would have drawn."""

from __future__ import annotations

from itertools import chain

from ffcli.ir.dim import symbols
from ffcli.ir.graph import Graph
from ffcli.rewrite.draft import Draft
from ffcli.rewrite.engine import Engine
from ffcli.rewrite.rules import cleanup


def simplify(graph: Graph) -> Graph:
    """Fold shape arithmetic and constants, and drop no-ops and dead nodes. Inputs, outputs and constraints stay."""
    return tidy(graph)


def tidy(graph: Graph) -> Graph:
    """Fold shape arithmetic and constants, and drop no-ops and dead nodes. Every layer stays, so it trains the same."""
    draft = Draft(graph)
    clean(draft)
    return draft.result()


def clean(draft: Draft) -> None:
    _drop_settled_inputs(draft)
    draft.collect(list(draft.nodes))
    Engine(draft, cleanup.RULES).run()


def _drop_settled_inputs(draft: Draft) -> None:
    """A size that depends on data is a true dependence, so a node keeps an edge to where that size first appears."""
    origins: dict[str, str] = {}
    for node in draft.in_order():
        if len(node.operands) < len(node.inputs):
            shapes = (draft.tensors[name].type.shape or () for name in node.operands if name)
            needed = sorted(node.op.symbols() - draft.given_symbols - symbols(chain.from_iterable(shapes)))
            sources = list(dict.fromkeys(origins.get(name, "") for name in needed))
            if all(sources) and len(sources) <= node.op.settled:
                draft.rewire(node, [*node.operands, *sources])
        for tensor in node.outputs:
            for name in symbols(tensor.type.shape or ()):
                origins.setdefault(name, tensor.name)
