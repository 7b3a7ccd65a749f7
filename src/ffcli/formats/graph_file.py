"""ffcli's own graph file, read and written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ffcli.builder.assembler import Assembler
from ffcli.builder.origins import fresh_symbols
from ffcli.builder.stated import Stated
from ffcli.errors import Error, unknown, within
from ffcli.formats.graph_schema import VERSION, GraphFile, NodeEntry, OutputEntry
from ffcli.formats.json_layout import layout_json, one_line
from ffcli.ir.constraints import Condition
from ffcli.ir.dim import symbols
from ffcli.ir.dim_syntax import to_constraint
from ffcli.ir.fields import plain
from ffcli.ir.frozen import FrozenMap, thaw
from ffcli.ir.graph import MAX_NODES, Graph, MeshAxis, Node, TaskAxis
from ffcli.ir.op import Op, find_operator
from ffcli.ir.order import topological_order
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Parallel, Tensor
from ffcli.text import quote


def read_graph(document: dict[str, Any]) -> Graph:
    """The graph of a parsed graph file, with every shape inferred and any stated one checked."""
    check_version(document, VERSION)
    file = GraphFile.parse(document)
    if len(file.nodes) > MAX_NODES // 16:  # no operator has that many weights
        _check_count(file.nodes)
    entries = [_entry(fields, index) for index, fields in enumerate(file.nodes)]
    made: dict[tuple[str, str], Op] = {}
    ops = [_operator(entry, made) for entry in entries]
    stated = list(map(_outputs, entries, ops))

    assembler = Assembler(tuple(MeshAxis(axis.name, axis.size) for axis in file.mesh))
    assembler.names.reserve(entry.name for entry in entries)
    assembler.names.reserve(output.name for outputs in stated for output in outputs)
    assembler.sizes.reserve(symbols(size for outputs in stated for output in outputs for size in output.shape or ()))
    assembler.sizes.reserve(name for op in made.values() for name in op.symbols())
    with within("constraints"):
        for text in file.constraints:
            assembler.assume(to_constraint(text))
    written = list(assembler.sizes.constraints)
    for index in _order(entries, ops, stated):
        entry, op = entries[index], ops[index]
        assembler.add(entry.name, op, entry.inputs, stated[index], scope=entry.scope, stage=entry.stage, spelt=entry.op)
    with within("plan"):
        plan = None if file.plan is None else FrozenMap(file.plan)
    with within("metadata"):
        metadata = FrozenMap(file.metadata)
    graph = assembler.finish(file.name, file.outputs, plan)
    return replace(graph, constraints=_after(written, graph.constraints), metadata=metadata)


def _after(written: Sequence[Condition], found: Sequence[Condition]) -> tuple[Condition, ...]:
    """The file's own constraints as they are written, and then any that inference adds to them."""
    record = Sizes()
    for constraint in written:
        record.assume(constraint)
    return (*written, *(constraint for constraint in found if not record.implies(constraint)))


def check_version(document: dict[str, Any], known: int) -> None:
    """Refuse a file from a later release, before its new keys are taken for mistakes."""
    version = str(document.get("version", "")).strip().removesuffix(".0")
    if version.isascii() and version.isdigit() and (len(version) > 9 or int(version) > known):
        cause = f"the file has format version {version[:20]}, but this ffcli reads only up to version {known}"
        raise Error(cause, hint="it comes from a newer release: upgrade ffcli")


def to_json(graph: Graph) -> str:
    """The graph file: complete, in topological order, a line to a node."""
    attrs: dict[int, dict[str, Any]] = {}  # by identity: the assembler shares equal operators
    for node in graph.nodes:
        if id(node.op) not in attrs:
            attrs[id(node.op)] = node.op.attrs()
    document: dict[str, Any] = {"format": "ffcli", "version": VERSION, "name": graph.name}
    if graph.metadata:
        document["metadata"] = thaw(graph.metadata)
    if graph.plan is not None:
        document["plan"] = thaw(graph.plan)
    if graph.mesh:
        document["mesh"] = [axis._asdict() for axis in graph.mesh]
    if graph.constraints:
        document["constraints"] = list(map(str, graph.constraints))
    if made := fresh_symbols(graph):
        document["fresh_symbols"] = {name: node.name for name, node in made.items()}
    document["nodes"] = [_node_fields(node, attrs[id(node.op)]) for node in graph.nodes]
    return layout_json(document | {"outputs": graph.outputs})


def _check_count(nodes: Sequence[Any]) -> None:
    """Count the weights that are left out too. Validating every node would take seconds, so one of a kind is."""
    counts: dict[str, int] = {}
    total = 0
    for index, fields in enumerate(nodes):
        given = fields if isinstance(fields, dict) else {}
        inputs = given.get("inputs")
        kind = repr((given.get("op"), given.get("attrs"), isinstance(inputs, list) and len(inputs)))
        if kind not in counts:
            entry = _entry(fields, index)
            counts[kind] = 1 + len(_weights_left_out(entry, _operator(entry, {})))
        if (total := total + counts[kind]) > MAX_NODES:
            raise Error(f"with the weights that they leave out, the nodes are past the limit of {MAX_NODES:,}")


def _entry(fields: Any, index: int) -> NodeEntry:
    try:
        if not isinstance(fields, dict):
            raise Error(f'expected an object with a "name" and an "op", found {quote(fields)}')
        return NodeEntry.parse(fields)
    except Error as error:
        name = fields.get("name") if isinstance(fields, dict) else None
        raise error.within(f"node {quote(name)}" if isinstance(name, str) else f"nodes[{index}]") from None


def _operator(entry: NodeEntry, made: dict[tuple[str, str], Op]) -> Op:
    key = entry.op, repr(entry.attrs)
    if key not in made:
        with within(f"node {quote(entry.name)}"):
            kind = find_operator(entry.op)
        with within(f"node {quote(entry.name)} ({kind.name})"):
            made[key] = kind.parse_attributes(entry.attrs or {})
    return made[key]


def _weights_left_out(entry: NodeEntry, op: Op) -> Sequence[str]:
    return op.weight_names()[max(0, len(entry.inputs) - len(op.operands)) :]


def _outputs(entry: NodeEntry, op: Op) -> list[Stated]:
    listed = entry.outputs or [OutputEntry()] * op.output_count
    names = [entry.name] if len(listed) == 1 else [f"{entry.name}.{i}" for i in range(len(listed))]
    return [
        Stated(name if o.name is None else o.name, o.shape, o.dtype, _degrees(o), o.create_grad, o.declared)
        for name, o in zip(names, listed, strict=True)
    ]


def _degrees(output: OutputEntry) -> Parallel | None:
    if (parallel := output.parallel) is None:
        return None
    return Parallel(parallel.shard or (), parallel.sum, parallel.copies)


def _order(entries: Sequence[NodeEntry], ops: Sequence[Op], stated: Sequence[Sequence[Stated]]) -> list[int]:
    producer: dict[str, int] = {}
    for index, outputs in enumerate(stated):
        for output in outputs:
            producer.setdefault(output.name, index)
    # A node may read a weight that another leaves out, and so share it.
    for index, (entry, op) in enumerate(zip(entries, ops, strict=True)):
        for weight in _weights_left_out(entry, op):
            producer.setdefault(f"{entry.name}.{weight}", index)
    for entry, op in zip(entries, ops, strict=True):
        for name in entry.inputs:
            if name and name not in producer:
                raise _missing(name, entries, stated, producer).within(f"node {quote(entry.name)} ({op.name})")
    needs = [[producer[name] for name in entry.inputs if name] for entry in entries]
    return topological_order(needs, lambda index: entries[index].name)


def _missing(
    name: str, entries: Sequence[NodeEntry], stated: Sequence[Sequence[Stated]], tensors: dict[str, int]
) -> Error:
    for entry, outputs in zip(entries, stated, strict=True):
        if entry.name == name:
            names = one_line([output.name for output in outputs[:12]])
            return Error(f"{quote(name)} is a node, not a tensor", hint=f"its outputs are {names}")
    return unknown("tensor", name, tensors, hint='inputs name the outputs of nodes; a model\'s own are "input" nodes')


def _node_fields(node: Node, attrs: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": node.name, "op": node.op.name, "inputs": node.inputs, "attrs": attrs}
    fields["outputs"] = list(map(_tensor_fields, node.outputs))
    if node.scope:
        fields["scope"] = node.scope
    if node.mapping:
        fields["mapping"] = list(map(_axis_fields, node.mapping))
    if node.stage:
        fields["stage"] = node.stage
    if node.error:
        fields["error"] = node.error
    return fields


def _tensor_fields(tensor: Tensor) -> dict[str, Any]:
    shape, dtype, parallel = tensor.type[:3]
    fields: dict[str, Any] = {"name": tensor.name, "shape": plain(shape), "dtype": dtype}
    if parallel:
        fields["parallel"] = {"shard": parallel.shard, "sum": parallel.sum, "copy": parallel.copy}
        if parallel.layout:
            fields["layout"] = parallel.layout._asdict()
    if not tensor.create_grad:
        fields["create_grad"] = False
    if tensor.declared:
        fields["declared"] = True
    return fields


def _axis_fields(axis: TaskAxis) -> dict[str, Any]:
    return {key: value for key, value in axis._asdict().items() if key != "mesh_axes" or value}
