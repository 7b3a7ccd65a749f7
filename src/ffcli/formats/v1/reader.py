"""A parsed V1 file as a graph. No `__type` is needed, and an SP tree around the graph is ignored."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ffcli.errors import Error, LeaveOut, Notice, within
from ffcli.formats.v1 import annex
from ffcli.formats.v1.annex import Annex, NodeAnnex
from ffcli.formats.v1.fields import inverse_permutation
from ffcli.formats.v1.operators import OWN, Layer, read_layer
from ffcli.formats.v1.values import CREATE_GRAD, as_is, each, integer, member, pair, read_shape, word
from ffcli.formats.v1.weights import from_flexflow
from ffcli.ir.dim import Dim
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import MAX_NODES, Graph, MeshAxis, Node
from ffcli.ir.names import Names
from ffcli.ir.op import Op, make_op
from ffcli.ir.order import topological_order
from ffcli.ir.tensor import UNKNOWN, Tensor
from ffcli.ops.parallel import ParallelOp
from ffcli.ops.source import Weight
from ffcli.text import counted, listing, quote

#: A name that is made up grows along a chain of parallel operators, up to this length.
MAX_MADE_NAME = 200


class NodeSlot(NamedTuple):
    """One end of an edge: a node's number, and the name of one of its inputs or outputs."""

    node: int
    slot: str


class Entry(NamedTuple):
    """A node as the file has it."""

    name: str
    op: Op
    layer: Layer
    inputs: Sequence[NodeSlot | None]
    #: Each output's slot, with a tensor that has no name yet.
    outputs: Mapping[str, Tensor]


def read_v1(document: Any) -> Graph:
    """The graph of a V1 file, whether FlexFlow, this ffcli or ffcli 1.0 wrote it."""
    document = document.get("computation_graph", document)
    entries = _entries(member(document, "raw_graph", as_is))
    with within(annex.KEY):
        extra = annex.read_annex(document)
    if _shapes_show_inverted_transposes(entries) if extra is None else extra.version == 1:
        entries = {number: _with_transpose_inverted(entry) for number, entry in entries.items()}
    extra = extra or Annex()
    numbers = list(entries)
    places = {number: place for place, number in enumerate(numbers)}
    needs = [[places[end.node] for end in entry.inputs if end] for entry in entries.values()]
    order = topological_order(needs, lambda place: entries[numbers[place]].name or f"node {numbers[place]}")
    entries = {numbers[place]: entries[numbers[place]] for place in order}

    nodes = _nodes(entries, extra)
    mesh = tuple(MeshAxis(*axis) for axis in extra.mesh)
    plan = None if extra.plan is None else FrozenMap(extra.plan)
    stated = Graph(extra.name, nodes, extra.outputs or (), (), mesh, plan)
    native = {node.name for node, entry in zip(nodes, entries.values(), strict=True) if entry.layer.type != OWN}
    try:
        return from_flexflow(stated, native, lists_outputs=extra.outputs is not None)
    except Error as error:
        error.hint = None if isinstance(error.hint, LeaveOut) else error.hint
        raise


def _entries(raw: Any) -> dict[int, Entry]:
    bare = member(raw, "graph", as_is)
    numbers = member(bare, "nodes", each(integer))
    if len(numbers) > MAX_NODES:
        raise Error(f"{len(numbers):,} nodes are past the limit of {MAX_NODES:,}")
    labelled = member(raw, "node_labels", each(pair(integer, as_is)))
    labels = _by_node(numbers, [(NodeSlot(number, "label"), label) for number, label in labelled], "node_labels")
    outputs = _by_node(numbers, member(raw, "output_labels", each(pair(_output, as_is))), "output_labels")
    edges = member(bare, "edges", each(lambda edge: (_end(edge, "dst"), _end(edge, "src"))))
    inputs = _by_node(numbers, edges, "edges")
    for target, source in edges:
        if source.slot not in outputs.get(source.node, ()):
            cause = f"node {source.node} has no output {source.slot} in output_labels"
            raise Error(cause if source.node in outputs else f"there is no node {source.node}").within(
                f"the edge to {target.slot} of node {target.node}"
            )
    entries = {}
    for number in sorted(numbers):
        with within(f"node {number}"):
            if not labels[number]:
                raise Error("it has no entry in node_labels")
            entries[number] = _entry(labels[number]["label"], inputs[number], outputs[number])
    if mapped := sum(label["label"].get("mapping") is not None for label in labels.values()):
        warnings.warn(
            f'the "mapping" of {counted(mapped, "node")} to devices is left out: a graph holds which pieces share a '
            "device, which follows from their degrees, but not which device that is",
            Notice,
            3,
        )
    return entries


def _shapes_show_inverted_transposes(entries: Mapping[int, Entry]) -> bool:
    """Whether ffcli 1.0 wrote this file: some transpose has the stated type only when inverted, and none only as is.

    One program wrote the whole file, so the answer also holds for transposes whose own sizes cannot tell.
    """
    only_inverted = False
    for entry in entries.values():
        if entry.layer.type == "transpose" and (end := entry.inputs[0]):
            before = _axes(entries[end.node].outputs[end.slot])
            (after,) = map(_axes, entry.outputs.values())
            perm = vars(entry.op)["perm"]
            if len(before) == len(perm):
                upright = after == [before[axis] for axis in perm]
                inverted = after == [before[axis] for axis in inverse_permutation(perm)]
                if upright and not inverted:
                    return False
                only_inverted |= inverted and not upright
    return only_inverted


def _axes(tensor: Tensor) -> list[tuple[Dim, int]]:
    """The size and the number of slices of each axis."""
    return list(zip(tensor.type.shape or (), tensor.type.degrees.shard, strict=False))


def _with_transpose_inverted(entry: Entry) -> Entry:
    if entry.layer.type != "transpose":
        return entry
    return entry._replace(op=make_op("transpose", {"perm": inverse_permutation(vars(entry.op)["perm"])}))


def _output(value: Any) -> NodeSlot:
    return NodeSlot(member(value, "node", integer), member(value, "slot_name", word).upper())


def _end(edge: Any, side: str) -> NodeSlot:
    return NodeSlot(member(edge, f"{side}Node", integer), member(edge, f"{side}Slot", word).upper())


def _by_node(numbers: Sequence[int], items: Sequence[tuple[NodeSlot, Any]], key: str) -> dict[int, dict[str, Any]]:
    grouped: dict[int, dict[str, Any]] = {}
    for number in numbers:
        if number in grouped:
            raise Error(f"nodes: {number} is listed twice")
        grouped[number] = {}
    for (number, slot), value in items:
        if number not in grouped:
            raise Error(f"{key}: there is no node {number}")
        if slot in grouped[number]:
            raise Error(f"{key}: the {slot} of node {number} is given twice")
        grouped[number][slot] = value
    return grouped


def _entry(label: Any, inputs: Mapping[str, NodeSlot], outputs: Mapping[str, Any]) -> Entry:
    op_attrs = member(label, "op_attrs", as_is)
    name = label.get("name")
    if not isinstance(name, str | None):
        raise Error(f"name: expected a string or null, found {quote(name)}")
    op, layer = read_layer(op_attrs, len(inputs))
    if layer.type == OWN:  # an optional input that is left out has no edge
        op, layer = read_layer(op_attrs, len(inputs) + _gaps(inputs))
    # Outputs may be numbered in any operator, and need no label if nothing reads them.
    slots = [f"OUTPUT_{i}" if f"OUTPUT_{i}" in outputs else slot for i, slot in enumerate(layer.outputs)]
    _check_slots("input", inputs, layer.inputs)
    _check_slots("output", outputs, slots)
    if layer.type != OWN and (absent := [slot for slot in layer.inputs if slot not in inputs]):
        raise Error(f"{layer.type} needs an edge to its {absent[0]} slot")
    tensors = {slot: _tensor(outputs, slot) for slot in slots}
    return Entry(name or "", op, layer, [inputs.get(slot) for slot in layer.inputs], tensors)


def _gaps(inputs: Mapping[str, NodeSlot]) -> int:
    """How many of the numbered slots before the last one have no edge."""
    digits = (slot.removeprefix("INPUT_") for slot in inputs)
    indices = [int(text) for text in digits if text.isdecimal() and len(text) <= 4]
    return max(0, max(indices, default=-1) + 1 - len(inputs))


def _check_slots(side: str, found: Mapping[str, object], known: Sequence[str]) -> None:
    if strangers := sorted(found.keys() - set(known)):
        raise Error(f"it has no {side} slot {quote(strangers[0])}", hint=f"its {side}s are: {listing(known) or 'none'}")


def _tensor(labels: Mapping[str, Any], slot: str) -> Tensor:
    if slot not in labels:
        return Tensor("", UNKNOWN)
    with within(f"output {slot}"):
        label = labels[slot]
        return Tensor("", member(label, "shape", read_shape), member(label, "create_grad", CREATE_GRAD.read))


def _nodes(entries: Mapping[int, Entry], extra: Annex) -> tuple[Node, ...]:
    """The nodes as the file states them, with names that are unique."""
    pool = Names()
    pool.reserve(name for fields in extra.nodes.values() for name in fields.outputs)
    names = _node_names(entries, pool)
    nothing = NodeAnnex()
    tensors: dict[NodeSlot | None, str] = {None: ""}
    nodes = []
    for number, entry in entries.items():
        name, fields = names[number], extra.nodes.get(number, nothing)
        count = len(entry.outputs)
        listed = fields.outputs or ([name] if count == 1 else [pool.claim(f"{name}.{i}") for i in range(count)])
        if len(listed) != count:
            raise Error(f"{annex.KEY}: node {number} has {count} outputs, but {len(listed)} are named")
        outputs = []
        for index, (slot, tensor) in enumerate(entry.outputs.items()):
            tensors[NodeSlot(number, slot)] = listed[index]
            outputs.append(Tensor(listed[index], tensor.type, tensor.create_grad, index in fields.declared))
        with within(f"{annex.KEY}: node {number}"):
            op = fields.complete(entry.op)
        inputs = tuple(tensors[end] for end in entry.inputs)
        nodes.append(Node(name, op, inputs, tuple(outputs), fields.scope, stage=fields.stage))
    return tuple(nodes)


def _node_names(entries: Mapping[int, Entry], pool: Names) -> dict[int, str]:
    """The first node with a name keeps it. A weight with none is named for its use, as `fc.bias`."""
    first = {entry.name: number for number, entry in reversed(list(entries.items())) if entry.name}
    pool.reserve(first)
    names = {number: name for name, number in first.items()}
    uses = _first_uses(entries)
    for number, entry in entries.items():
        if number not in names and (entry.name or not isinstance(entry.op, Weight | ParallelOp)):
            names[number] = pool.claim(entry.name or entry.op.name)
    for number, entry in entries.items():
        if number not in names:
            user, index = uses.get(number, (number, 0))
            if isinstance(entry.op, ParallelOp) and entry.inputs and entry.inputs[0]:
                stem = f"{names[entry.inputs[0].node]}.{entry.op.name}"
            elif user in names:
                stem = f"{names[user]}.{entries[user].op.operand_name(index).replace(' ', '_')}"
            else:
                stem = entry.op.name
            names[number] = pool.claim(stem[-MAX_MADE_NAME:])
    return names


def _first_uses(entries: Mapping[int, Entry]) -> dict[int, tuple[int, int]]:
    """For each node, the first one that reads it, past any parallel operators, and the index of that operand."""
    uses: dict[int, tuple[int, int]] = {}
    for number, entry in reversed(list(entries.items())):
        passes_on = isinstance(entry.op, ParallelOp) and number in uses
        for index, end in enumerate(entry.inputs):
            if end:
                uses[end.node] = uses[number] if passes_on else (number, index)
    return uses
