"""The forms of a model that the planner considers: one that splits well, and algebraic variants of that."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ffcli.ir.graph import Graph
from ffcli.ops.norm import BatchNorm
from ffcli.plan.materialize import strip
from ffcli.rewrite.catalogue import Catalogue
from ffcli.rewrite.decompose import decompose_ops
from ffcli.rewrite.substitute import apply_rules, substitute


class Variant(NamedTuple):
    rule: str
    graph: Graph


def prepared(model: Graph, devices: int) -> Graph:
    """The model with no parallel operator, and with nothing in a form that hides how it can be split."""
    graph = strip(model)
    if model.plan is None:
        # A fused query-key-value projection cannot be sliced by heads through its split.
        graph = substitute(graph, ["recognize", "split-linear"])
    # A batch norm needs the whole batch. Its parts do not, and splitting them gives synchronized batch norm.
    if devices > 1 and any(isinstance(node.op, BatchNorm) and node.op.statistics == "batch" for node in graph.nodes):
        graph = decompose_ops(graph, only=["batch_norm"])
    return graph


def variants(graph: Graph, sliced: bool) -> Iterator[Variant]:
    """The graph after each algebraic rule that changes it. `sliced` says that there is a tensor axis."""
    catalogue = Catalogue()
    for name in dict.fromkeys(rule.name for rule in catalogue.select(["algebraic"])):
        if sliced and name == "merge-linears":
            continue  # it would undo what `prepared` did
        if (outcome := apply_rules(graph, catalogue.select([name]))).applied:
            yield Variant(name, outcome.graph)
