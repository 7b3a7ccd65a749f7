import io
import re

import networkx as nx
import pytest

from ffcli.errors import Error
from ffcli.formats.dag import is_node_link, read_graphml, read_node_link
from ffcli.sp import Dag


def graph_of(names):
    graph = nx.DiGraph([names[:2], names[::2]])
    nx.set_node_attributes(graph, {names[0]: 2, names[1]: 0.5}, "cost")
    return graph, Dag(names, graph.edges, {names[0]: 2, names[1]: 0.5})


def graphml(body, keys="", default="directed"):
    return f'<graphml>{keys}<graph edgedefault="{default}">{body}</graph></graphml>'.encode()


@pytest.mark.parametrize("key", ["edges", "links"])
def test_node_link_json_from_networkx_keeps_its_ids_and_costs(key):
    graph, dag = graph_of((1, "1", "é"))
    data = nx.node_link_data(graph, edges=key)
    assert is_node_link(data)
    assert read_node_link(data) == dag


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_graphml_from_networkx_keeps_its_ids_and_costs(encoding):
    graph, dag = graph_of(("a", "1", "é"))
    file = io.BytesIO()
    nx.write_graphml_xml(graph, file, encoding=encoding)
    assert read_graphml(file.getvalue()) == dag


def test_a_cost_may_be_typed_as_text_or_under_another_case():
    assert read_node_link({"nodes": [{"id": 0, "Cost": " 256"}], "edges": []}).costs == (256,)


def test_a_graphml_key_gives_the_default_cost():
    keys = '<key id="k" for="node" attr.name="cost"><default>5</default></key>'
    body = '<node id="a"/><node id="b"><data key="k"> 2 </data></node>'
    assert read_graphml(graphml(body, keys)).costs == (5, 2)


@pytest.mark.parametrize(
    "value",
    [[], {}, {"nodes": []}, {"nodes": [{"name": "x", "op": "input"}]}, {"format": "ffcli", "edges": []}],
)
def test_a_model_is_not_taken_for_a_dag(value):
    assert not is_node_link(value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"directed": False}, "undirected"),
        ({"directed": "no"}, '"directed": expected true, found "no"'),
        ({"links": []}, "found both"),
        ({"nodes": 3}, '"nodes": expected a list, found 3'),
        ({"nodes": ["a"]}, 'nodes[0]: expected an object with "id", found "a"'),
        ({"nodes": [{"id": [0, 1], "cost": 1}]}, "a string or an integer, found [0, 1]"),
        ({"nodes": [{"id": 0, "cost": "slow"}]}, 'node 0: the cost must be a number, found "slow"'),
        ({"nodes": [{"id": 0, "cost": None}]}, "must be a number, found null"),
        ({"edges": [{"source": 0}]}, 'edges[0]: expected an object with "source" and "target"'),
        ({"edges": [{"source": 0, "target": [1]}]}, "there is no node [1]"),
    ],
)
def test_bad_node_link_json_is_refused_with_its_cause(change, message):
    with pytest.raises(Error, match=re.escape(message)):
        read_node_link({"nodes": [{"id": 0}], "edges": []} | change)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<graphml>", "not valid XML"),
        (b"<svg/>", 'root is "svg"'),
        (graphml('<node id="a"><graph/></node>'), "none nested"),
        (graphml("<hyperedge/>"), "hyperedge"),
        (graphml("<node/>"), 'has no "id"'),
        (graphml('<node id="a"/>', default="undirected"), "undirected"),
        (graphml('<edge source="a" target="b" directed="false"/>'), "undirected"),
        (graphml('<node id="a"/><edge source="a" target="b"/>'), 'there is no node "b"'),
        (graphml('<node id="a"><data key="cost">NaN</data></node>', '<key id="cost"/>'), "must be finite"),
    ],
)
def test_bad_graphml_is_refused_with_its_cause(data, message):
    with pytest.raises(Error, match=message):
        read_graphml(data)
