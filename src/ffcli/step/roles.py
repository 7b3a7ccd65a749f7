"""Recognizing the parts of a model that trainers treat specially: its head, its routers, its batch norms."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from ffcli.errors import Error, unknown
from ffcli.ir.dtype import is_float
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import OPERATORS
from ffcli.ops.experts import Experts
from ffcli.ops.pointwise import Pointwise
from ffcli.step.workload import Workload

#: The name of the `slice` node that takes a vocabulary's padding off the logits ends in this.
UNPADDED = ".unpadded"

_HEAD_NAME = re.compile(r"(?i)logit|head|classifier|score|(^|[./])fc($|[./])")
#: How many nodes a search for a router's `topk` passes, at most.
_ROUTER_REACH = 12


def before_unpadding(graph: Graph, output: str) -> str:
    """The tensor that an output is, with any padding of its vocabulary still on it."""
    node = graph.producers[output]
    return node.inputs[0] if node.op.name == "slice" and node.name.endswith(UNPADDED) else output


def head_of(graph: Graph, output: str) -> list[Node]:
    """The nodes from a product to this output, if only elementwise ones and views of it alone lie between."""
    path = [graph.producers[output]]
    while path[-1].op.family != "matrix":
        node = path[-1]
        varying = [name for name in node.operands if name and graph.producers[name].operands]
        if not (node.op.view or isinstance(node.op, Pointwise)) or len(varying) != 1:
            return []
        path.append(graph.producers[varying[0]])
    return path[::-1] if path[-1].op.name in ("linear", "matmul") else []


def find_logits(graph: Graph, results: Sequence[str], loss: str) -> tuple[str | None, set[str]]:
    """The result that cross-entropy reads under this `--loss`, and the names of the nodes of its head.

    Logits are what a last linear layer makes, where it has an output for each row of an embedding table, or is
    named as a head. A loss that is asked for takes the first result in floating point if none is such.
    """
    floats = [name for name in results if is_float(graph.tensors[name].dtype) and graph.tensors[name].shape]
    floats = [name for name in floats if graph.producers[name].operands]
    for name in floats:
        head = head_of(graph, name)
        if head and not head[0].op.fused and _is_head(graph, head, name):
            return (None if loss == "none" else name), {node.name for node in head}
    if loss in ("auto", "none"):
        return None, set()
    if not floats:
        raise Error(f"a {loss} loss needs an output in floating point", hint="use --loss none")
    return floats[0], {node.name for node in head_of(graph, floats[0])}


def _is_head(graph: Graph, head: Sequence[Node], output: str) -> bool:
    if any(_HEAD_NAME.search(name) for name in (output, head[0].name, *head[0].operands[1:])):
        return True
    classes = graph.tensors[output].shape[-1]
    tables = (node.operands[1] for node in graph.nodes if node.op.name == "embedding")
    return any(graph.tensors[table].shape[0] == classes for table in tables)


def adapted_layers(graph: Graph, workload: Workload, head: Collection[str]) -> set[str]:
    """The names of the nodes that LoRA adapts: its targets, or else every linear layer but the head and routers."""
    if not workload.lora:
        return set()
    layers = [node for node in graph.nodes if node.op.name == "linear"]
    if workload.lora_targets is None:
        adapted = {node.name for node in layers if node.name not in head and not _is_router(graph, node)}
        if not adapted:
            raise Error("LoRA adapts linear layers, but the model has none besides its head")
        return adapted
    adapted = set()
    for target in workload.lora_targets:
        named = {node.name for node in layers if any(_is_called(name, target) for name in _names_of(node))}
        if not named:
            known = dict.fromkeys(_names_of(node)[0].rpartition(".")[2] for node in layers)
            raise unknown("linear layer", target, known).within("lora_targets")
        adapted |= named
    return adapted


def _names_of(layer: Node) -> tuple[str, ...]:
    """What a user may know a layer as: its weight's module, its scope, or the node's own name."""
    module = layer.operands[1].partition(".weight")[0]
    return module, ".".join(layer.scope), layer.name


def _is_called(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def stays_whole(graph: Graph, node: Node) -> bool:
    """Whether a product's outputs are all needed together at once, so that trainers do not slice its weight.

    That is so of a router, and of a projection from one norm down to a latent vector with a norm of its own.
    """
    if node.op.name != "linear":
        return False
    if _is_router(graph, node):
        return True
    readers = list(graph.consumers[node.outputs[0].name])
    if len(readers) == 1 and readers[0].op.name == "split":
        readers = [reader for part in readers[0].outputs for reader in graph.consumers[part.name]]
    return _is_norm(graph.producers[node.operands[0]]) and any(map(_is_norm, readers))


def _is_norm(node: Node) -> bool:
    return node.op.family == "norm" and node.op.saves == "operands"


def _is_router(graph: Graph, layer: Node) -> bool:
    """Whether a layer's output is ranked by `topk` before any other product or norm."""
    pending = list(graph.consumers[layer.outputs[0].name])
    for _ in range(_ROUTER_REACH):
        if not pending:
            break
        node = pending.pop(0)
        if node.op.name == "topk":
            return True
        if node.op.family not in ("matrix", "attention") and not _is_norm(node):
            pending += graph.consumers[node.outputs[0].name]
    return False


def expert_weights(graph: Graph) -> set[str]:
    """The tensors that hold experts along their first axis: their weights, and what those are views of."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Experts):
            found.update(node.operands[len(node.op.operands) :])
        elif node.op.view and node.outputs[0].name in found:
            (source,) = node.operands
            if graph.tensors[source].shape[:1] == node.outputs[0].shape[:1]:
                found.add(source)
    return found


def is_fusible(graph: Graph, node: Node) -> bool:
    """Whether it is an activation function that only a product with another tensor reads, as in SwiGLU."""
    if not isinstance(node.op, Pointwise) or node.op.view or len(node.operands) != 1 or node.op.saves == "mask":
        return False
    output = node.outputs[0]
    readers = graph.consumers[output.name]
    if len(readers) != 1 or output.name in graph.outputs:
        return False
    return isinstance(readers[0].op, Pointwise) and readers[0].outputs[0].type.shape == output.type.shape


def batch_norm_parts(graph: Graph, pooling: Iterable[Node]) -> set[str]:
    """The names of the nodes that spell `(x - mean) * rsqrt(variance + eps) * weight` over the batch.

    `pooling` has the nodes that add the samples up. A mean that no variance follows is no batch norm.
    """
    parts: set[str] = set()
    for mean in pooling:
        if mean.op.name != "reduce_mean":
            continue
        centered = _reader(graph, mean, "sub")
        square = centered and _reader(graph, centered, "mul", squares=True)
        variance = square and _reader(graph, square, "reduce_mean")
        normalized = centered and _reader(graph, centered, "mul")
        if not (centered and square and variance and normalized and variance.op == mean.op):
            continue
        parts.update(node.name for node in (mean, centered, square, variance))
        scaled = _reader(graph, normalized, "mul")
        if scaled:
            parts.add(normalized.name)
            if _reader(graph, scaled, "add"):
                parts.add(scaled.name)
    return parts


def _reader(graph: Graph, node: Node, operator: str, *, squares: bool = False) -> Node | None:
    """The first node with this operator that reads a node's output: twice if `squares`, and else once."""
    name = node.outputs[0].name
    for reader in graph.consumers[name]:
        if type(reader.op) is OPERATORS[operator] and reader.operands.count(name) == 1 + squares:
            return reader
    return None
