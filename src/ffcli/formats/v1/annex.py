"""What a graph has beyond V1, under a top-level key that FlexFlow does not read."""

from __future__ import annotations

from typing import Any

from ffcli.formats.graph_file import check_version
from ffcli.formats.v1.values import Json
from ffcli.ir.fields import Count, Natural, Record
from ffcli.ir.frozen import thaw
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import Op, make_op
from ffcli.ops.constant import Constant
from ffcli.ops.parallel import ParallelOp
from ffcli.ops.source import Input, Weight

KEY = "ffcli"
#: ffcli 1.0 wrote no version, which reads as 1. Its files have their transposes inverted.
VERSION = 2


class NodeAnnex(Record):
    """What V1 cannot say of one node."""

    #: The names of its outputs, and the indices of those whose shapes no rule can check.
    outputs: tuple[str, ...] = ()
    declared: tuple[Natural, ...] = ()
    scope: tuple[str, ...] = ()
    stage: Natural = 0
    mesh_axes: tuple[str, ...] = ()
    #: An input's default.
    default: dict[str, Any] | None = None

    def complete(self, op: Op) -> Op:
        """The operator with the attributes that V1's own struct has no key for."""
        if self.mesh_axes and isinstance(op, ParallelOp):
            return op.model_copy(update={"mesh_axes": self.mesh_axes})
        if self.default is not None and isinstance(op, Input):
            return make_op(op.name, op.attrs() | {"default": self.default})
        return op


class Annex(Record):
    """The value of the `ffcli` key."""

    version: Count = 1
    name: str = "model"
    outputs: tuple[str, ...] | None = None
    mesh: tuple[tuple[str, Count], ...] = ()
    plan: dict[str, Any] | None = None
    #: By node number.
    nodes: dict[int, NodeAnnex] = {}  # noqa: RUF012


def read_annex(document: Json) -> Annex | None:
    """A V1 document's annex, if it has one."""
    if KEY not in document:
        return None
    if isinstance(document[KEY], dict):
        check_version(document[KEY], VERSION)
    return Annex.parse(document[KEY])


def needs_annex(graph: Graph) -> bool:
    """Whether pure V1 would lose more of a graph than its scopes and the names of its inner tensors."""
    if graph.mesh or graph.plan is not None:
        return True
    read = {name for node in graph.nodes for name in node.inputs}
    unread = []
    for node in graph.nodes:
        if node.stage:
            return True
        if isinstance(node.op, Input) and (node.op.default is not None or node.outputs[0].name != node.name):
            return True
        for index, tensor in enumerate(node.outputs):
            if tensor.name not in read and not isinstance(node.op, Weight | Constant):
                if tensor.name != (node.name if len(node.outputs) == 1 else f"{node.name}.{index}"):
                    return True
                unread.append(tensor.name)
    return tuple(unread) != graph.outputs


def write_annex(graph: Graph) -> Json:
    """The value of the key."""
    nodes = {str(number): fields for number, node in enumerate(graph.nodes) if (fields := _node_fields(node))}
    plan = graph.plan and thaw(graph.plan)
    return {"version": VERSION, "outputs": graph.outputs} | _given(
        name=graph.name, mesh=graph.mesh, plan=plan, nodes=nodes
    )


def _node_fields(node: Node) -> Json:
    names = [tensor.name for tensor in node.outputs]
    return _given(
        outputs=names != [node.name] and names,
        declared=[index for index, tensor in enumerate(node.outputs) if tensor.declared],
        scope=node.scope,
        stage=node.stage,
        mesh_axes=isinstance(node.op, ParallelOp) and node.op.mesh_axes,
        default=isinstance(node.op, Input) and node.op.attrs().get("default"),
    )


def _given(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value}
