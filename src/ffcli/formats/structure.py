"""Reading what a user names for its structure: a model with its shape arithmetic folded away, or a plain DAG."""

from __future__ import annotations

from ffcli.errors import Error, within
from ffcli.formats.source import Source
from ffcli.ir.graph import Graph
from ffcli.sp import Dag


def load_simplified(source: Source) -> Graph:
    """The model. One from ONNX is simplified, since the nodes that compute its sizes would hide its structure."""
    graph = source.load()
    if source.syntax != "onnx":
        return graph
    from ffcli.rewrite.simplify import simplify

    with within(source.label):
        return simplify(graph)


def load_structure(source: Source) -> Graph | Dag:
    """A plain DAG if that is what the file holds, and otherwise `load_simplified`."""
    from ffcli.formats.dag import is_node_link, read_graphml, read_node_link

    with within(source.label):
        if source.syntax == "xml" or is_node_link(source.document):
            if source.settings or source.dims or source.input_shapes:
                raise Error("this is a plain DAG, which has nothing for --set, --dim or --input-shape to change")
            return read_graphml(source.data) if source.syntax == "xml" else read_node_link(source.document)
    return load_simplified(source)
