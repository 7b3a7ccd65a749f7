"""Cutting a part out of a graph, as a graph of its own."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ffcli.analysis.parts import find_scope, find_tensor, leaving
from ffcli.analysis.stored import stored_nodes
from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import Error
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import Op, make_op
from ffcli.ir.tensor import Parallel, Tensor
from ffcli.ir.values import is_known
from ffcli.ops.source import Held, Input
from ffcli.parallel.redistribution import chain
from ffcli.text import quote


def extract(
    graph: Graph,
    *,
    inputs: str | Iterable[str] = (),
    outputs: str | Iterable[str] = (),
    scope: str | Iterable[str] = (),
) -> Graph:
    """The part that computes `outputs` from `inputs`, within `scope`. These are `--to`, `--from` and `--scope`.

    Names, weights and values are kept. A tensor that enters the scopes becomes an input too, and by default the
    outputs are the tensors that leave them, or else the model's outputs that depend on `inputs`.
    """
    cuts, wanted = (list(dict.fromkeys(find_tensor(graph, x) for x in _each(side))) for side in (inputs, outputs))
    scoped = {node.name for name in _each(scope) for node in find_scope(graph, name)}
    if not (cuts or wanted or scoped):
        raise Error("no part is named", hint="give --from, --to or --scope")
    return extract_nodes(graph, scoped, cuts, wanted)


def extract_nodes(graph: Graph, scoped: set[str], cuts: Sequence[str] = (), wanted: Sequence[str] = ()) -> Graph:
    """The same, with the nodes of the scopes by name, where none stands for all."""
    inside = scoped | stored_nodes(graph) if scoped else {node.name for node in graph.nodes}
    for name in wanted:
        if graph.producers[name].name not in inside:
            raise Error(f"{quote(name)} is not computed in the scope")
    wanted = wanted or _default_outputs(graph, cuts, scoped)

    read, nodes = set(wanted), []
    for node in reversed(graph.nodes):
        if node.name in inside and any(t.name in read and t.name not in cuts for t in node.outputs):
            nodes.append(node)
            read.update(filter(None, node.inputs))
    for name in cuts:
        if name not in read:
            raise Error(f"no output of the part depends on {quote(name)}", hint="--from names a tensor before --to")
    return _assembled(graph, nodes[::-1], read, cuts, wanted)


def _each(names: str | Iterable[str]) -> Iterable[str]:
    return [names] if isinstance(names, str) else names


def _default_outputs(graph: Graph, cuts: Collection[str], scoped: Collection[str]) -> list[str]:
    found = list(graph.outputs)
    if scoped:
        nodes, stored = [node for node in graph.nodes if node.name in scoped], stored_nodes(graph)
        found = leaving(graph, nodes) or [tensor.name for tensor in nodes[-1].outputs]
        # Exporters compute a size or a constant in the first scope that needs it, and later ones reuse it.
        computed = [x for x in found if graph.producers[x].name not in stored and not is_known(graph.tensors[x].type)]
        found = computed or found
    reached = set(cuts)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(tensor.name for tensor in node.outputs)
    return [name for name in found if name in reached] or found


def _assembled(graph: Graph, nodes: list[Node], read: set[str], cuts: Sequence[str], outputs: Sequence[str]) -> Graph:
    assembler = Assembler(graph.mesh)
    assembler.sizes.reserve(graph.symbols)
    assembler.names.reserve([*graph.tensors, *(node.name for node in nodes)])
    kept = {node.name for node in nodes}
    entering = [name for name in graph.tensors if name in read and graph.producers[name].name not in kept]
    renamed = {}
    for name in dict.fromkeys((*cuts, *entering)):
        tensor = graph.tensors[name]
        op = _stand_in(graph.producers[name].op, tensor, is_cut=name in cuts)
        assembler.add(assembler.names.unused(name) if name in kept else name, op, (), [Stated(name)])
        if parallel := tensor.type.parallel:  # an input is written in one piece
            renamed[name] = assembler.redistribute(
                name, chain(Parallel((1,) * len(tensor.shape)), parallel, graph.mesh)
            )
    for node in nodes:
        # A node may be needed for one output while another is cut, and then gives that one a new name.
        made = [replace(t, name=assembler.names.unused(t.name)) if t.name in cuts else t for t in node.outputs]
        assembler.copy(replace(node, outputs=tuple(made), stage=0), [renamed.get(name, name) for name in node.inputs])
    symbols = set(assembler.finish(graph.name, outputs).symbols)
    for constraint in graph.constraints:
        if constraint.symbols <= symbols:
            assembler.assume(constraint)
    return replace(assembler.finish(graph.name, outputs), values=graph.values, metadata=graph.metadata)


def _stand_in(producer: Op, tensor: Tensor, is_cut: bool) -> Op:
    """An input, or a constant for a tensor of sizes, which shapes in the part may be computed from."""
    kind = tensor.type
    if isinstance(producer, Input):
        return producer
    if kind.dtype is None:
        raise Error(f"{quote(tensor.name)} cannot be an input, since its type is unknown", hint="cut somewhere else")
    if is_known(kind) and not is_cut:
        return make_op("constant", {"shape": tensor.shape, "dtype": kind.dtype, "value": kind.value})
    holds = kind.contents and Held(shape=kind.contents.shape, dtype=kind.contents.dtype)
    return Input(shape=kind.shape, dtype=kind.dtype, holds=holds)
