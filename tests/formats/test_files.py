"""The quick refusal of a file with too many nodes is never wrong."""

import io
import json

import pytest

from ffcli import Error
from ffcli.formats import files

LIMIT = 5


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(files, "MAX_NODES", LIMIT)
    monkeypatch.setattr(files, "_HEAD", 64)


def node_link(nodes, edges=0):
    links = [{"source": 0, "target": 1, "id": index} for index in range(edges)]
    graph = {"nodes": [{"id": 0}] * 9}
    return json.dumps({"graph": graph, "edges": links, "nodes": [{"id": i, "pos": [[1], {}]} for i in range(nodes)]})


def graph_file(nodes):
    return json.dumps({"nodes": [{"op": "onnx", "attrs": {"body": {"nodes": [{"op": "a"}] * 9}}}] * nodes}, indent=1)


def v1(nodes):
    raw = {"node_labels": [[0, {"op_attrs": {}}]] * 9, "graph": {"nodes": list(range(nodes))}}
    return json.dumps({"computation_graph": {"raw_graph": raw}})


def graphml(nodes):
    return "<graphml><!--" + '<node id="a"/>' * 9 + "--><graph>" + '<node\nid="b"/>' * nodes + "</graph></graphml>"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [lambda nodes: node_link(nodes, edges=99), graph_file, v1, graphml])
def test_only_real_nodes_count(text, encoding):
    data = text(LIMIT).encode(encoding)
    assert files.read_stream(io.BytesIO(data)) == data
    with pytest.raises(Error, match="past the limit of 5 nodes"):
        files.read_stream(io.BytesIO(text(LIMIT + 1).encode(encoding)))


@pytest.mark.parametrize("text", [node_link(2, edges=99)[:-40], graphml(2)[:-9], '["id"' + ', "id"' * 99 + "]"])
def test_a_broken_file_is_left_for_its_reader_to_explain(text):
    assert files.read_stream(io.BytesIO(text.encode())) == text.encode()
