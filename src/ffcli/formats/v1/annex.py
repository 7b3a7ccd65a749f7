"""What a graph has beyond V1, under a top-level key that FlexFlow does not read."""

from __future__ import annotations

from typing import Any

from ffcli.formats.v1.values import Json
from ffcli.ir.fields import Count, Natural, Record
from ffcli.ir.frozen import thaw
from ffcli.ir.graph import Graph, Node
from ffcli.ops.parallel import ParallelOp

KEY = "ffcli"


class NodeAnnex(Record):
    #: The names of its outputs, and the indices of those whose shapes no rule can check.
    outputs: tuple[str, ...] = ()
    declared: tuple[Natural, ...] = ()
    scope: tuple[str, ...] = ()
    stage: Natural = 0
    mesh_axes: tuple[str, ...] = ()


class Annex(Record):
    name: str = "model"
    outputs: tuple[str, ...] = ()
    mesh: tuple[tuple[str, Count], ...] = ()
    plan: dict[str, Any] | None = None
    #: By node number.
    nodes: dict[int, NodeAnnex] = {}  # noqa: RUF012


def write_annex(graph: Graph) -> Json:
    nodes = {str(number): fields for number, node in enumerate(graph.nodes) if (fields := _node_fields(node))}
    plan = graph.plan and thaw(graph.plan)
    return _given(name=graph.name, outputs=graph.outputs, mesh=graph.mesh, plan=plan, nodes=nodes)


def _node_fields(node: Node) -> Json:
    names = [tensor.name for tensor in node.outputs]
    return _given(
        outputs=names != [node.name] and names,
        declared=[index for index, tensor in enumerate(node.outputs) if tensor.declared],
        scope=node.scope,
        stage=node.stage,
        mesh_axes=isinstance(node.op, ParallelOp) and node.op.mesh_axes,
    )


def _given(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value}
