"""A graph as V1 text, laid out as FlexFlow prints it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache

from ffcli import sp
from ffcli.analysis.structure import decompose
from ffcli.builder.binding import require_bound
from ffcli.errors import Notice
from ffcli.formats.json_layout import Verbatim, indented_json
from ffcli.formats.v1 import annex
from ffcli.formats.v1.fields import Site
from ffcli.formats.v1.operators import MAX_AXES, MAX_NAME_BYTES, Layer, native_layer, own_layer
from ffcli.formats.v1.values import CREATE_GRAD, Json, tagged, variant, write_parallel_shape, write_shape
from ffcli.formats.v1.weights import to_flexflow
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import TensorType
from ffcli.ops.parallel import ParallelOp
from ffcli.sp.tree import walk
from ffcli.text import counted, listing


def to_v1(graph: Graph, *, sp_decomposition: bool = False) -> str:
    """The graph in FlexFlow's V1 format, alone or wrapped with its series-parallel tree."""
    require_bound(graph, "V1", "; `ffcli sp-decompose` and `ffcli export-json` take sizes that are symbols")
    graph, native = to_flexflow(graph, _native_layers(graph, graph.nodes))
    layers = _native_layers(
        graph, (node for node in graph.nodes if node.name in native or node.op.family == "parallel")
    )
    own = [node for node in graph.nodes if node.name not in layers]
    if not own and annex.needs_annex(graph) and not annex.needs_annex(reordered := _with_outputs_last(graph)):
        graph = reordered
    document = _computation_graph(graph, layers | {node.name: own_layer(node.op, len(node.inputs)) for node in own})
    if own or annex.needs_annex(graph):
        document[annex.KEY] = annex.write_annex(graph)
    if own:
        warnings.warn(_what_flexflow_cannot_load(graph, own), Notice, 2)
    if sp_decomposition:
        document = tagged("JsonSPModelExport", computation_graph=document, sp_decomposition=_tree(graph))
    return indented_json(document)


def _with_outputs_last(graph: Graph) -> Graph:
    """The graph with the nodes that end it in the order of its outputs, which is how pure V1 can say that order."""
    last = {}
    for name in graph.outputs:
        node = graph.producers[name]
        if not any(graph.consumers[tensor.name] for tensor in node.outputs):
            last[node.name] = node
    return replace(graph, nodes=(*(node for node in graph.nodes if node.name not in last), *last.values()))


def _what_flexflow_cannot_load(graph: Graph, own: list[Node]) -> str:
    count = f"{counted(len(own), 'node')} ({listing(sorted({node.op.name for node in own}), 6)})"
    message = f'FlexFlow cannot load {count} that V1 has no form for, written as "type": "ffcli"'
    # An operator that V1 has would be a puzzle in that list, without the limit that it passes.
    if any(len(tensor.type.shape or ()) > MAX_AXES for tensor in graph.tensors.values()):
        message += f"; it holds {MAX_AXES} axes in a tensor"
    if any(map(_has_long_name, own)):
        message += f"; it holds {MAX_NAME_BYTES} bytes in a name"
    return message


def _has_long_name(node: Node) -> bool:
    return len(node.name.encode("utf-8", "surrogatepass")) > MAX_NAME_BYTES


def _native_layers(graph: Graph, nodes: Iterable[Node]) -> dict[str, Layer]:
    """By name, those of the nodes that V1 can say."""
    known: dict[tuple[object, ...], Layer | None] = {}  # models repeat their layers
    layers = {}
    for node in nodes:
        operands, outputs = graph.operand_types(node), [tensor.type for tensor in node.outputs]
        key = (id(node.op), len(node.inputs), *operands, *outputs)
        if key not in known:
            known[key] = native_layer(Site(node.op, operands, outputs), len(node.inputs))
        if (layer := known[key]) and not _has_long_name(node):
            layers[node.name] = layer
    return layers


def _computation_graph(graph: Graph, layers: Mapping[str, Layer]) -> Json:
    parallel = any(isinstance(node.op, ParallelOp) for node in graph.nodes)
    prefix, op_attrs = ("Parallel", "PCGOperatorAttrs") if parallel else ("", "ComputationGraphOpAttrs")

    @cache
    def tensor_attrs(tensor: TensorType, create_grad: bool) -> Json:
        shape = write_parallel_shape(tensor) if parallel else write_shape(tensor)
        return tagged(f"{prefix}TensorAttrs", create_grad=CREATE_GRAD.write(create_grad), shape=shape)

    outputs: dict[str, Json] = {}
    edges, node_labels, output_labels = [], [], []
    for number, node in enumerate(graph.nodes):
        layer = layers[node.name]
        label = tagged(f"{prefix}LayerAttrs", name=node.name, op_attrs=variant(op_attrs, layer.type, layer.value))
        node_labels.append([number, label])
        edges += [
            _edge(outputs[name], number, slot) for name, slot in zip(node.inputs, layer.inputs, strict=True) if name
        ]
        for tensor, slot in zip(node.outputs, layer.outputs, strict=True):
            outputs[tensor.name] = tagged("V1KwargGraphOutput", node=number, slot_name=slot)
            output_labels.append([outputs[tensor.name], tensor_attrs(tensor.type, tensor.create_grad)])
    bare = tagged("V1KwargDataflowGraph", edges=edges, nodes=[*range(len(graph.nodes))], outputs=[*outputs.values()])
    raw = tagged("V1LabelledKwargDataflowGraph", graph=bare, node_labels=node_labels, output_labels=output_labels)
    return tagged(f"V1{prefix}ComputationGraph", raw_graph=raw)


def _edge(output: Json, node: int, slot: str) -> Json:
    return tagged("V1KwargGraphEdge", srcNode=output["node"], srcSlot=output["slot_name"], dstNode=node, dstSlot=slot)


def _tree(graph: Graph) -> Verbatim | None:
    """Binary and right-associative. It is on one line, since indenting it would take quadratic space."""
    result = decompose(graph)
    if result.tree is None:
        return None
    if result.method == "synchronize":
        growth = result.critical_path.tree / (result.critical_path.graph or 1)
        warnings.warn(
            f"the graph is not series-parallel, so the tree was synchronized (critical path x {growth:.3f}); "
            "`ffcli sp-decompose` shows the orderings that were added",
            Notice,
            3,
        )
    numbers: dict[sp.Node, int] = {node.name: number for number, node in enumerate(graph.nodes)}
    words = []
    after_child = False
    for event, item in walk(sp.to_binary(result.tree, "right")):
        if event == "exit":
            words.append(f', "type": "{item.kind}"}}')
        else:
            if after_child:
                words.append(', "right_child": ')
            words.append('{"left_child": ' if event == "enter" else f'{{"type": "leaf", "value": {numbers[item]}}}')
        after_child = event != "enter"
    return Verbatim("".join(words))
