"""The `ffcli` key: when it is written, what it carries, and what its version says of transposes."""

import itertools
from dataclasses import replace

import pytest

from ffcli import Error, GraphBuilder
from ffcli.errors import Notice
from ffcli.formats.graph_file import read_graph


def graph_of(*nodes, **top):
    return read_graph({"nodes": list(nodes), **top})


def node(name, op, *inputs, outputs=None, **attrs):
    return {"name": name, "op": op, "inputs": list(inputs), "attrs": attrs, "outputs": outputs}


X = node("x", "input", shape=[4, 4])
HIDDEN, TOP, SIDE = node("hidden", "relu", "x"), node("top", "tanh", "hidden"), node("side", "exp", "hidden")


@pytest.mark.parametrize(
    "outputs", [["hidden", "top", "side"], ["side", "top"], ["top"], ["top", "top", "side"], ["x"], []]
)
def test_outputs_come_back_in_their_order_with_no_warning(written, outputs):
    file = written(graph_of(X, HIDDEN, TOP, SIDE, outputs=outputs))
    assert (list(file.read().outputs), file.warnings) == (outputs, [])


def test_inputs_and_outputs_keep_their_tensors_names(written):
    halves = graph_of(X, node("halves", "split", "x", outputs=["a", "b"], axis=0, sizes=[2, 2]))
    assert written(halves).read().outputs == ("a", "b")
    renamed = graph_of(X | {"outputs": ["pixels"]}, node("y", "relu", "pixels"))
    assert written(renamed).read() == renamed


def test_a_graph_that_loses_nothing_is_pure_v1(written):
    graph = graph_of(X, HIDDEN, TOP, SIDE, node("halves", "split", "x", axis=0, sizes=[2, 2]))
    file = written(graph)
    assert "ffcli" not in file.document
    assert file.read() == graph


def test_the_order_of_outputs_alone_needs_no_key(written):
    file = written(graph_of(X, HIDDEN, TOP, SIDE, outputs=["side", "top"]))
    assert "ffcli" not in file.document


def test_an_input_keeps_its_default_and_flexflow_can_still_load_it(written):
    graph = graph_of(node("gain", "input", shape=[2], default={"value": [1.5, 2.0]}), node("y", "relu", "gain"))
    file = written(graph)
    assert (file.ops["gain"]["type"], file.warnings) == ("input", [])
    assert file.read() == graph


def test_a_newer_version_is_refused(written):
    file = written(graph_of(X, outputs=[]))
    file.document["ffcli"] |= {"version": 99, "new": 1}
    with pytest.raises(Error, match=r"(?s)version 99.*upgrade ffcli"):
        file.read()


def test_a_mapping_to_devices_is_not_dropped_in_silence(written):
    file = written(graph_of(X, HIDDEN))
    file.raw["node_labels"][1][1]["mapping"] = [[{"node_idx": 0, "device_idx": 1}, {"tensor_coords": []}]]
    with pytest.warns(Notice, match='"mapping" of 1 node'):
        file.read()


def transposes(*shapes, perm=(2, 0, 1)):
    b = GraphBuilder()
    for index, shape in enumerate(shapes):
        b.transpose(b.input(shape), perm=perm, name=f"t{index}")
    return b.build()


def as_release_1_wrote_it(file):
    """With each pair the other way round, and no version."""
    for op in file.ops.values():
        if op["type"] == "transpose":
            op["value"]["permutation"] = [pair[::-1] for pair in op["value"]["permutation"]]
    file.document.get("ffcli", {}).pop("version", None)
    return file


@pytest.mark.parametrize("perm", list(itertools.permutations(range(4))))
def test_a_pair_is_an_input_axis_and_where_it_moves_to(written, perm):
    sizes = [2, 3, 4, 5]
    graph = transposes(sizes, perm=perm)
    file = written(graph)
    for source, target in file.ops["t0"]["value"]["permutation"]:
        assert graph.tensors["t0"].type.shape[target["value"]] == sizes[source["value"]]
    assert file.read() == graph
    assert as_release_1_wrote_it(file).read() == graph


def test_one_telling_transpose_settles_the_cubes_of_the_same_file(written):
    graph = transposes([3, 3, 3], [2, 3, 4])
    assert as_release_1_wrote_it(written(graph)).read() == graph


def test_degrees_tell_where_sizes_do_not(written):
    b = GraphBuilder()
    b.transpose(b.repartition(b.input([4, 4, 4]), 0, 2), perm=[2, 0, 1])
    assert as_release_1_wrote_it(written(b.build())).read() == b.build()


def test_where_nothing_tells_flexflows_meaning_holds(written):
    file = written(transposes([3, 3, 3]))
    assert file.read().nodes[-1].op.perm == (2, 0, 1)
    assert as_release_1_wrote_it(file).read().nodes[-1].op.perm == (1, 2, 0)


def test_a_key_with_no_version_marks_release_1(written):
    graph = replace(transposes([3, 3, 3]), outputs=("t0", "t0"))
    file = written(graph)
    assert file.read() == graph
    assert as_release_1_wrote_it(file).read() == graph


def test_a_file_with_transposes_of_both_meanings_is_refused(written):
    file = written(transposes([2, 3, 4], [2, 3, 4]))
    value = file.ops["t1"]["value"]
    value["permutation"] = [pair[::-1] for pair in value["permutation"]]
    with pytest.raises(Error, match=r'"t1" is stated to be \[4, 2, 3\]'):
        file.read()


@pytest.mark.parametrize(
    ("fitting", "too_much", "words"),
    [
        (node("y", "input", shape=[2] * 5), node("y", "input", shape=[2] * 6), "5 axes"),
        (node("é" * 64, "relu", "x"), node("é" * 64 + "e", "relu", "x"), "128 bytes"),
        (node("y", "input", shape=[2**31 - 1]), node("y", "input", shape=[2**31]), "input"),
        (node("y", "dropout", "x", rate=0.5, seed=2**31 - 1), node("y", "dropout", "x", rate=0.5, seed=2**31), "drop"),
        (
            node("y", "weight", shape=[2], initializer={"type": "normal", "seed": 7}),
            node("y", "weight", shape=[2], initializer={"type": "normal", "seed": 2**40}),
            "weight",
        ),
        (node("y", "concat", "x", "x", axis=0), node("y", "concat", "x", axis=0), "concat"),
    ],
)
def test_what_flexflow_cannot_hold_gets_the_warning_and_comes_back(written, fitting, too_much, words):
    assert written(graph_of(X, fitting)).warnings == []
    file = written(graph_of(X, too_much))
    (warning,) = file.warnings
    assert "FlexFlow cannot load" in warning
    assert words in warning
    assert file.read() == graph_of(X, too_much)
