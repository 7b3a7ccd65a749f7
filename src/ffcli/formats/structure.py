"""Reading what a user names for its structure: a model with its shape arithmetic folded away, or a plain DAG."""

from __future__ import annotations

from ffcli.errors import Error, within
from ffcli.formats.source import Source
from ffcli.ir.graph import Graph
from ffcli.sp import Dag


def load_simplified(source: Source) -> Graph:
    """The model. An exported one is simplified, since the nodes that compute its sizes would hide its structure."""
    graph = source.load()
    if not source.is_exported:
        return graph
    from ffcli.rewrite.simplify import simplify

    with within(source.label):
        return simplify(graph)


def load_tidied(source: Source) -> Graph:
    """As `load_simplified`, but every layer stays: a batch norm is not folded into the weights before it."""
    graph = source.load()
    if not source.is_exported:
        return graph
    from ffcli.rewrite.simplify import tidy

    with within(source.label):
        return tidy(graph)


def load_dag(source: Source) -> Dag | None:
    """A plain DAG, if that is what the file holds."""
    from ffcli.formats.dag import is_node_link, read_graphml, read_node_link

    with within(source.label):
        if source.syntax != "xml" and not is_node_link(source.document):
            return None
        if source.settings or source.dims or source.input_shapes:
            raise Error("this is a plain DAG, which has nothing for --set, --dim or --input-shape to change")
        return read_graphml(source.data[:]) if source.syntax == "xml" else read_node_link(source.document)


def load_structure(source: Source) -> Graph | Dag:
    """What `sp-decompose` works on: a plain DAG, or else the simplified model."""
    dag = load_dag(source)
    return load_simplified(source) if dag is None else dag
