"""Leaving the graph that a person would have drawn."""

from __future__ import annotations

from ffcli.ir.graph import Graph
from ffcli.rewrite.draft import Draft
from ffcli.rewrite.engine import Engine
from ffcli.rewrite.rules import cleanup


def simplify(graph: Graph) -> Graph:
    """Fold shape arithmetic and constants, and drop no-ops and dead nodes. Inputs, outputs and constraints stay."""
    draft = Draft(graph)
    tidy(draft)
    return draft.result()


def tidy(draft: Draft) -> None:
    for node in draft.in_order():
        # The edge to a size that depends on data is a true dependence.
        if len(node.operands) < len(node.inputs) and node.op.symbols() <= draft.given_symbols:
            draft.rewire(node, node.operands)
    draft.collect(list(draft.nodes))
    Engine(draft, cleanup.RULES).run()
