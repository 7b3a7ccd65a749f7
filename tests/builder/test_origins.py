"""Debugging a mismatch: where its sizes arose, and the shapes around it."""

import json

from tests.formats.onnx.oracle import model


def node(name, op, *inputs, **attrs):
    return {"name": name, "op": op, "inputs": inputs, "attrs": attrs}


SKIP = {
    "nodes": [
        node("x", "input", shape=[1, 3, 27, 32]),
        node("down", "conv", "x", out_channels=27, kernel=2, stride=2),
        node("act", "relu", "down"),
        node("up", "conv_transpose", "act", out_channels=3, kernel=2, stride=2),
        node("kept", "tanh", "x"),
        node("sum", "add", "kept", "up"),
        node("head", "conv", "sum", out_channels=2, kernel=1),
        node("side", "flatten", "act"),
    ]
}


def test_each_of_two_sizes_is_traced_through_its_changes(cli):
    assert cli("infer-shapes", "-", stdin=SKIP).err.splitlines()[3:-1] == [
        '  27 is axis 2 of "kept": the input "x" has 27 along axis 2',
        '  26 is axis 2 of "up":',
        '    node "up" (conv_transpose) made 26 from 13',
        '    node "down" (conv) made 13 from 27',
        '    the input "x" has 27 along axis 2',
    ]


def test_a_size_is_not_traced_through_a_layer_that_happens_to_keep_it(cli):
    graph = [
        node("x", "input", shape=[8, 8]),
        node("first", "linear", "x", out_features=8),
        node("turned", "transpose", "first"),
        node("w", "weight", shape=[2, 5]),
        node("y", "matmul", "w", "turned"),
    ]
    error = cli("infer-shapes", "-", stdin={"nodes": graph}).err
    assert '8 is axis 0 of "turned": node "first" (linear) set it to 8' in error


def test_keep_going_gives_all_that_does_not_depend_on_the_fault_and_still_fails(cli):
    result = cli("infer-shapes", "-", "--keep-going", stdin=SKIP)
    nodes = {entry["name"]: entry for entry in json.loads(result.out)["nodes"]}
    shapes = {name: nodes[name]["outputs"][0]["shape"] for name in ("up", "sum", "head", "side")}
    assert shapes == {"up": [1, 3, 26, 32], "sum": None, "head": None, "side": [1, 27 * 13 * 16]}
    assert [name for name, entry in nodes.items() if "error" in entry] == ["sum"]
    assert (result.code, result.err) == (1, cli("infer-shapes", "-", stdin=SKIP).err)


def test_keep_going_finds_each_of_two_faults_that_a_bound_size_brings_out(cli):
    text = "(float[n] x, float[4] a, float[6] b) => () { p = Add(x, a)  q = Concat<axis=0>(x, x)  r = Mul(q, b) }"
    result = cli("infer-shapes", "-", "--keep-going", "--dim", "n=5", stdin=model(text).SerializeToString())
    assert result.code == 1
    assert [entry["outputs"][0]["name"] for entry in json.loads(result.out)["nodes"] if "error" in entry] == ["p", "r"]


def test_keep_going_does_not_go_past_a_graph_that_is_wired_wrongly(cli):
    graph = {"nodes": [node("x", "input", shape=[2]), node("y", "add", "x")]}
    result = cli("infer-shapes", "-", "--keep-going", stdin=graph)
    assert (result.code, result.out) == (1, "")


def test_each_fresh_symbol_names_the_node_that_made_it(cli):
    text = "(float[n] x) => () { [find] i = NonZero(x)  [turn] t = Transpose(i)  [distinct] u = Unique(x) }"
    result = cli("infer-shapes", "-", stdin=model(text).SerializeToString())
    assert result.json["fresh_symbols"] == {"u0": "find", "u1": "distinct"}


def test_a_size_is_traced_through_an_exporters_shape_arithmetic(cli):
    text = """(float[1,2,6,6] x, float[5] row) => () {
        [pool] small = MaxPool <kernel_shape = [1, 2], strides = [1, 2]> (x)
        sizes = Shape (small)  width = Gather (sizes, last)  twice = Mul (width, two)
        target = Concat <axis = 0> (rest, twice)
        [merge] flat = Reshape (small, target)
        y = Add (flat, row)
    }"""
    error = cli("infer-shapes", "-", stdin=model(text, last=[3], two=[2], rest=[-1]).SerializeToString()).err
    assert error.splitlines()[3:7] == [
        '  6 is axis 1 of "flat":',
        '    node "merge" (reshape) made 6 from 3, which is axis 3 of "small"',
        '    node "pool" (max_pool) made 3 from 6',
        '    the input "x" has 6 along axis 3',
    ]
