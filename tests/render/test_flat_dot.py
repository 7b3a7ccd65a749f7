"""The drawings of `export-model-arch`, as Graphviz reads them."""

from xml.etree import ElementTree

import networkx as nx
import pygraphviz

import ffcli
from ffcli.render.flat_dot import flat_dot, preprocessed_dot


def test_there_is_an_edge_for_each_operand():
    b = ffcli.GraphBuilder()
    x = b.input([2])
    b.add(x, x)
    drawn = pygraphviz.AGraph(flat_dot(b.build()))
    assert [edge.attr["label"] for edge in drawn.edges()] == ["left", "right"]


def test_a_label_has_the_shape_and_the_degrees():
    b = ffcli.GraphBuilder()
    b.replicate(b.repartition(b.input(["batch", 4]), 1, 2), 3, name="y")
    drawn = pygraphviz.AGraph(flat_dot(b.build()))
    lines = drawn.get_node("n2").attr["label"].split("\\n")
    assert lines == ["y", "replicate", "degree=3", "float32 [batch, 4]", "2 slices of axis 1", "3 copies"]


def test_a_name_is_shown_as_it_was_typed():
    name = 'a"]; \\N <b>&amp; {x|y}\\'
    b = ffcli.GraphBuilder()
    b.input([2], name=name)
    svg = ElementTree.fromstring(pygraphviz.AGraph(flat_dot(b.build())).draw(format="svg", prog="dot"))
    assert svg.find(".//{*}text").text == name


def test_the_preprocessed_graph_is_the_reduction_with_the_sources_first():
    graph = ffcli.load("transformer", settings={"num_encoder_layers": 1, "num_decoder_layers": 2})
    ids = {node.name: f"n{number}" for number, node in enumerate(graph.nodes)}
    expected = nx.DiGraph((ids[a.name], ids[b.name]) for a, b in graph.edges())
    for source in [node for node, degree in expected.in_degree if not degree]:
        expected.add_edges_from([*(("FAKE", user) for user in expected[source]), (source, "FAKE")])
    drawn = pygraphviz.AGraph(preprocessed_dot(graph))
    assert sorted(map(tuple, drawn.edges())) == sorted(nx.transitive_reduction(expected).edges)
