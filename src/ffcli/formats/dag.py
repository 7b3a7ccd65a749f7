"""Read plain DAGs: networkx's node-link JSON, and GraphML."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ffcli.errors import Error
from ffcli.sp import Dag
from ffcli.text import quote

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from xml.etree.ElementTree import Element

_UNDIRECTED = "the graph is undirected, and a DAG needs directed edges"


def is_node_link(value: object) -> bool:
    """Whether parsed JSON is meant as a plain DAG. A model's file has `nodes` too, but they have an `op`."""
    if not isinstance(value, dict) or "format" in value:
        return False
    nodes = value.get("nodes")
    first = nodes[0] if isinstance(nodes, list) and nodes and isinstance(nodes[0], dict) else {}
    if "op" in first and "id" not in first:
        return False
    return "id" in first or any(key in value for key in ("edges", "links", "directed"))


def read_node_link(value: object) -> Dag:
    """The DAG in parsed node-link JSON. Ids keep their type, and other attributes than `cost` are ignored."""
    if not isinstance(value, dict):
        raise Error(f'expected an object with "nodes" and "edges", found {quote(value)}')
    directed = value.get("directed", True)
    if directed is False:
        raise Error(_UNDIRECTED, hint='set "directed" to true if each edge runs from its source to its target')
    if directed is not True:
        raise Error(f'"directed": expected true, found {quote(directed)}')
    if "edges" in value and "links" in value:
        raise Error('expected "edges" or "links", found both')
    nodes = _records(value, "nodes", "id")
    edges = _records(value, "links" if "links" in value else "edges", "source", "target")
    return _dag(nodes, [(edge["source"], edge["target"]) for edge in edges])


def _records(value: Mapping[str, Any], key: str, *fields: str) -> list[dict[str, Any]]:
    if key not in value:
        raise Error(f"{quote(key)} is missing", hint='a plain DAG has "nodes", and "edges" or "links"')
    records = value[key]
    if not isinstance(records, list):
        raise Error(f"{quote(key)}: expected a list, found {quote(records)}")
    required = set(fields)
    for place, record in enumerate(records):
        if not (isinstance(record, dict) and record.keys() >= required):
            wanted = " and ".join(map(quote, fields))
            raise Error(f"{key}[{place}]: expected an object with {wanted}, found {quote(record)}")
    return records


def _dag(nodes: list[dict[str, Any]], edges: Iterable[tuple[Any, Any]]) -> Dag:
    costs = {
        node["id"]: _number(cost)
        for node in nodes
        if isinstance(node["id"], str | int)  # `Dag` refuses any other id, in its own words
        for key, cost in node.items()
        if _is_cost(key)
    }
    return Dag([node["id"] for node in nodes], edges, costs)


def _is_cost(key: str) -> bool:
    return key.strip().lower() == "cost"


def _number(value: Any) -> Any:
    """A number written as text is that number. `Dag` judges whatever else is there."""
    if isinstance(value, str):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
    return value


def read_graphml(data: bytes) -> Dag:
    """The DAG in a GraphML document. Ids are strings, and costs are the node attribute named `cost`.

    networkx's reader will not do: it invents the nodes that edges name, and merges repeated ones.
    """
    from xml.etree.ElementTree import ParseError, fromstring

    try:
        # A shell that writes UTF-16 leaves the declaration saying UTF-8. It is ignored in text, but not in bytes.
        encoding = json.detect_encoding(data)
        root = fromstring(data if encoding == "utf-8" else data.decode(encoding))
    except (ParseError, LookupError, ValueError) as error:
        raise Error(f"not valid XML: {error}") from None
    graph = _only_graph(root)
    keys = [
        key
        for key in root.findall("{*}key")
        if _is_cost(key.get("attr.name", key.get("id", ""))) and key.get("for", "all") in ("node", "all")
    ]
    nodes = [_graphml_node(node, keys) for node in graph.findall("{*}node")]
    edges = graph.findall("{*}edge")
    directed = "false" if graph.get("edgedefault", "").strip().lower() == "undirected" else "true"
    marks = [edge.get("directed", directed) for edge in edges] or [directed]
    if any(mark.strip().lower() not in ("true", "1") for mark in marks):
        raise Error(_UNDIRECTED, hint='write edgedefault="directed", and no edge with directed="false"')
    return _dag(nodes, [(_attribute(edge, "source"), _attribute(edge, "target")) for edge in edges])


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _only_graph(root: Element) -> Element:
    if _tag(root) != "graphml":
        raise Error(f"expected GraphML, found XML whose root is {quote(_tag(root))}")
    graphs = root.findall(".//{*}graph")
    if len(graphs) != 1:
        raise Error(f"expected one <graph> with none nested in it, found {len(graphs)}")
    if graphs[0].find("{*}hyperedge") is not None:
        raise Error("expected edges that join two nodes, found a <hyperedge>")
    return graphs[0]


def _attribute(element: Element, name: str) -> str:
    value = element.get(name)
    if value is None:
        raise Error(f"<{_tag(element)}> with attributes {quote(element.attrib)} has no {quote(name)}")
    return value


def _graphml_node(node: Element, keys: list[Element]) -> dict[str, Any]:
    """networkx writes one key for each type of value, so several may be named `cost`."""
    ids = [key.get("id") for key in keys]
    given = [data for data in node.findall("{*}data") if data.get("key") in ids]
    costs = given or [default for key in keys for default in key.findall("{*}default")]
    return {"id": _attribute(node, "id")} | ({"cost": costs[0].text or ""} if costs else {})
