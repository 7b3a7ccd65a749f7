"""The weights that FlexFlow shapes otherwise than PyTorch does, translated at the edge.

A graph "as FlexFlow has it" holds such weights, so it is not one that the assembler would make.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ffcli.builder.assembler import Assembler
from ffcli.builder.inference import infer
from ffcli.builder.stated import Stated
from ffcli.errors import within
from ffcli.formats.v1.initializers import without_kaiming_uniform
from ffcli.ir.graph import Graph, Node
from ffcli.ir.names import Names
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Parallel, Shape, Tensor, TensorType
from ffcli.ops.attention import MultiHeadAttention
from ffcli.ops.norm import LayerNorm
from ffcli.ops.parallel import ParallelOp
from ffcli.ops.source import Weight
from ffcli.parallel.redistribution import chain, redistributed


class ShardedShape(NamedTuple):
    """A tensor's shape and degrees, without its type and mesh axes."""

    shape: Shape | None
    degrees: Parallel

    @classmethod
    def of(cls, tensor: TensorType) -> ShardedShape:
        """Those of a tensor."""
        return cls(tensor.shape, tensor.degrees._replace(layout=None))


class ShardedWeight(NamedTuple):
    """A weight with the parallel operators that shard it, and the form in which FlexFlow wants the result."""

    weight: Weight
    nodes: list[Node]
    wanted: ShardedShape


def to_flexflow(graph: Graph, native: Collection[str]) -> tuple[Graph, set[str]]:
    """The graph as FlexFlow has it, and which of the `native` nodes can be given the weights that it wants."""
    kept = set(native)
    while True:
        stored = _stored(graph, kept)
        uses = _departures(graph, kept)
        stuck = {
            n.name for n, name, form in uses if name not in stored and form != ShardedShape.of(graph.tensors[name].type)
        }
        if not stuck:
            break
        kept -= stuck  # which may leave a weight that they share with others stuck in turn
    names = Names()
    names.reserve([*graph.tensors, *(node.name for node in graph.nodes)])
    chains = {name: _as_wanted(entry, names) for name, entry in stored.items()}
    renamed = {name: nodes[-1].outputs[0].name for name, nodes in chains.items() if name != nodes[-1].outputs[0].name}
    swaps: dict[str, list[Node]] = {node.name: [] for entry in stored.values() for node in entry.nodes}
    swaps |= {nodes[0].name: nodes for nodes in chains.values()}
    nodes = [new for node in graph.nodes for new in swaps.get(node.name, [_reading(node, renamed)])]
    return replace(graph, nodes=tuple(nodes)), kept


def from_flexflow(graph: Graph, native: Collection[str], *, lists_outputs: bool) -> Graph:
    """Assemble the graph that a file states, with its weights in either form."""
    found = _stored(graph, native).items()
    stored = {name: entry for name, entry in found if entry.wanted == ShardedShape.of(graph.tensors[name].type)}
    deferred = {node.name for entry in stored.values() for node in entry.nodes}
    assembler = Assembler(graph.mesh)
    assembler.names.reserve(node.name for node in graph.nodes)
    assembler.names.reserve(graph.tensors)
    renamed: dict[str, str] = {}
    for node in graph.nodes:
        if node.name not in deferred:
            if any(name in stored and name not in renamed for name in node.inputs):
                _add_weights(assembler, node, stored, renamed)
            inputs = [renamed.get(name, name) for name in node.inputs]
            stated = [Stated.of(tensor)._replace(parallel=tensor.type.parallel) for tensor in node.outputs]
            assembler.add(node.name, node.op, inputs, stated, scope=node.scope, stage=node.stage)
    return assembler.finish(graph.name, graph.outputs if lists_outputs else None, graph.plan)


def _departures(graph: Graph, native: Collection[str]) -> Iterator[tuple[Node, str, ShardedShape]]:
    """Each use of a tensor that FlexFlow has a rule of its own for, and the form that the rule gives."""
    for node in graph.nodes:
        if not isinstance(node.op, LayerNorm | MultiHeadAttention) or node.name not in native:
            continue
        x = graph.tensors[node.inputs[0]].type
        if isinstance(node.op, MultiHeadAttention) and node.op.use_bias:
            yield node, node.inputs[4], ShardedShape((sum(node.op.head_sizes),), Parallel((1,), copy=x.degrees.pieces))
        elif isinstance(node.op, LayerNorm) and x.shape is not None:
            with within(str(node)):
                normalized = node.op.affine_axes(len(x.shape))
            rest = [axis for axis in range(len(x.shape)) if axis not in normalized]
            degrees = Parallel(tuple(x.degrees.shard[axis] for axis in rest), copy=x.degrees.copy)
            yield from (
                (node, name, ShardedShape(tuple(x.shape[axis] for axis in rest), degrees)) for name in node.inputs[1:]
            )


def _stored(graph: Graph, native: Collection[str]) -> dict[str, ShardedWeight]:
    """The tensors whose form can be changed: weights that every use wants in the same form."""
    wishes: dict[str, list[ShardedShape]] = defaultdict(list)
    for _, name, form in _departures(graph, native):
        wishes[name].append(form)
    uses = Counter(graph.outputs) + Counter(name for node in graph.nodes for name in node.inputs)
    found = {}
    for name, forms in wishes.items():
        nodes = [graph.producers[name]]
        while isinstance(op := nodes[-1].op, ParallelOp) and op.raises and [uses[x] for x in nodes[-1].inputs] == [1]:
            nodes.append(graph.producers[nodes[-1].inputs[0]])
        if isinstance(op, Weight) and not nodes[-1].inputs and len(set(forms)) == 1 and len(forms) == uses[name]:
            found[name] = ShardedWeight(op, nodes[::-1], forms[0])
    return found


def _as_wanted(stored: ShardedWeight, names: Names) -> list[Node]:
    first, (shape, degrees) = stored.nodes[0], stored.wanted
    weight = stored.weight.model_copy(update={"shape": shape, "initializer": without_kaiming_uniform(stored.weight)})
    tensor = replace(first.outputs[0], type=TensorType(shape, weight.dtype))
    nodes = [replace(first, op=weight, outputs=(tensor,))]
    for op in chain(tensor.type.degrees, degrees, ()):
        name = names.claim(f"{first.name}.{op.name}")
        spread = Tensor(name, tensor.type._replace(parallel=redistributed(op, tensor.type, (), Sizes())))
        nodes.append(Node(name, op, (tensor.name,), (spread,), first.scope, stage=first.stage))
        tensor = spread
    return nodes


def _add_weights(
    assembler: Assembler, node: Node, stored: Mapping[str, ShardedWeight], renamed: dict[str, str]
) -> None:
    """Add the stored weights that a node reads, in the shapes and layouts that its own rule derives."""
    given = [None if name in stored else assembler.tensors[name].type for name in node.inputs]
    with within(str(node)):
        missing = infer(node.op, given, assembler.mesh, assembler.sizes).missing
    for index, _, right in missing:
        if (name := node.inputs[index]) not in renamed:
            first = stored[name].nodes[0]
            weight = stored[name].weight.model_copy(update={"shape": right.shape})
            stated = Stated(first.outputs[0].name, create_grad=first.outputs[0].create_grad)
            whole = assembler.add(first.name, weight, (), [stated], scope=first.scope, stage=first.stage).outputs[0]
            steps = chain(whole.type.degrees, right.degrees, assembler.mesh)
            renamed[name] = assembler.redistribute(whole.name, steps, first.scope, first.stage)


def _reading(node: Node, renamed: Mapping[str, str]) -> Node:
    if renamed.keys().isdisjoint(node.inputs):
        return node
    return replace(node, inputs=tuple(renamed.get(name, name) for name in node.inputs))
