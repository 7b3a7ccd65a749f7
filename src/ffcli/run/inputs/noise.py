"""Giving two models the same dropout masks and random numbers.

A node draws from the seed and a key, so two nodes that correspond must get one key. Names alone will not do: a
rewrite turns attention's own dropout into a node with a new name. What no rewrite changes is a node's depth, the
most drawing nodes on any path to it. Nodes of one depth are paired by name. If each model then has as many left
over, those share a key; otherwise they cannot correspond, and each has its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from ffcli.ir.graph import Graph, Node
from ffcli.ops.foreign import Onnx
from ffcli.ops.unary import Dropout
from ffcli.run.inputs.drawing import generator
from ffcli.run.schedule import needed
from ffcli.run.whole import Random


def generators(graphs: Sequence[Graph], seed: int, *, dropout: bool) -> list[dict[str, Random]]:
    """For each graph, a generator for each node that draws. Without `dropout`, dropouts get none."""
    levels = [_by_depth(graph, dropout) for graph in graphs]
    found: list[dict[str, Random]] = [{} for _ in graphs]
    for depth in {depth for level in levels for depth in level}:
        groups = [level[depth] for level in levels]
        paired = set.intersection(*groups)
        alike = len(set(map(len, groups))) == 1
        for group, own in zip(groups, found, strict=True):
            for name in group:
                key = "" if alike and name not in paired else name
                own[name] = partial(generator, seed, f"drawn at {depth} by {key}")
    return found


def has_dropout(graph: Graph) -> bool:
    """Whether the graph's outputs depend on a dropout that is switched on."""
    return any(_drops(graph, node) for node in needed(graph, graph.outputs))


def _drops(graph: Graph, node: Node) -> bool:
    op = node.op
    if isinstance(op, Onnx):  # a Dropout's third operand is `training_mode`
        if any(inner["type"] == "Dropout" and any(inner["inputs"][2:]) for inner in op.inner_nodes()):
            return True
        training = graph.operand_types(node)[2:3] if op.kind == "Dropout" and any(node.operands[2:]) else []
        return any(flag.value != (False,) for flag in training)
    return bool(op.rate if isinstance(op, Dropout) else vars(op).get("dropout"))


def _by_depth(graph: Graph, dropout: bool) -> defaultdict[int, set[str]]:
    levels: defaultdict[int, set[str]] = defaultdict(set)
    depths = {"": 0}
    for node in needed(graph, graph.outputs):
        depth = max((depths[name] for name in node.operands), default=0)
        random = isinstance(node.op, Onnx) and node.op.type.startswith(("Random", "Bernoulli", "Multinomial"))
        if random or (dropout and _drops(graph, node)):
            levels[depth].add(node.name)
            depth += 1
        depths.update((tensor.name, depth) for tensor in node.outputs)
    return levels
