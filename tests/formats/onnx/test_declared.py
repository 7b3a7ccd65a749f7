"""Inputs: their sizes' names, their defaults, and what the graph demands of them."""

import warnings

import numpy as np
import pytest

from ffcli.builder.binding import bind
from ffcli.errors import Error
from tests.formats.onnx.oracle import feeds, model, observed, read, shape


def cache(length):
    return model(
        f"""(float[past] old, float[seq] new, float["{length}"] mask) => (float["{length}"] y) {{
        all = Concat<axis=0>(old, new)  y = Add(all, mask) }}"""
    )


def constraints(graph):
    return list(map(str, graph.constraints))


@pytest.mark.parametrize("length", ["past + seq", "seq+past"])
def test_an_inputs_size_may_be_a_formula(length):
    with warnings.catch_warnings(action="error"):
        graph = read(cache(length))
    assert (shape(graph, "y"), graph.symbols, graph.constraints) == (["past + seq"], ("past", "seq"), ())


def test_a_formula_that_would_constrain_its_symbols_is_only_a_name():
    with warnings.catch_warnings(action="error"):
        graph = read(cache("past + 1"))
    assert shape(graph, "mask") == ["past_1"]
    assert shape(bind(graph, {"past": 3, "seq": 4, "past + 1": 7}), "y") == [7]


@pytest.mark.parametrize("name", ["past_seq", "past + seq"])
def test_a_formula_can_be_bound_by_either_of_its_names(name):
    graph = read(cache("past + seq"))
    assert shape(bind(graph, {name: 7}), "y") == [7]
    assert shape(bind(graph, {name: 7, "past": 3}), "new") == [4]
    for dims in ({"past": 3, "seq": 3}, {"past": 8}):
        with pytest.raises(Error, match="does not fit"):
            bind(graph, {name: 7, **dims})


def test_a_size_keeps_its_files_spelling_through_a_graph_file(cli):
    proto = model('(float["p2o.Dynamic.0", "batch size"] x) => () { y = Relu(x) }')
    saved = cli("export-json", "-", stdin=proto.SerializeToString()).json
    bound = cli("infer-shapes", "-", "--dim", "p2o.Dynamic.0=2", "--dim", "batch size=3", stdin=saved).json
    assert bound["nodes"][-1]["outputs"][0]["shape"] == [2, 3]


@pytest.mark.parametrize("placeholder", ["*", "?", "-1", "None", " ", "..."])
def test_two_placeholders_are_two_sizes(placeholder):
    graph = read(model(f'(float["{placeholder}", "{placeholder}"] x) => () {{ y = Relu(x) }}'))
    assert shape(graph, "y") == ["x_0", "x_1"]


def test_an_input_with_a_default_settles_nothing_until_it_is_given_a_value():
    graph = read(model("(float[2,12] x, int64[2] s) => () { y = Reshape(x, s) }", s=[4, 6]))
    assert graph.producers["s"].op.default.value == (4, 6)
    assert shape(graph, "y") == ["u0", "u1"]
    given = bind(graph, {}, {"s": [3, -1]})
    assert (given.producers["y"].op.name, shape(given, "y"), given.symbols) == ("reshape", [3, 8], ())
    assert given.values["s"].tolist() == [3, -1]


@pytest.mark.parametrize(
    ("listed", "ir_version", "inputs"),
    [
        ("float[4] state", 10, ["x", "state"]),
        ("float[4] state", 3, ["x"]),
        ("float[4,4] a", 10, ["x", "a"]),
        ("float[4] state, float[4,4] a, float[4,4] b", 10, ["x"]),
    ],
)
def test_a_file_that_lists_its_weights_as_inputs_has_no_defaults(listed, ir_version, inputs):
    text = f"(float[2,4] x, {listed}) => () {{ h = MatMul(x, a)  k = MatMul(h, b)  y = Add(k, state) }}"
    proto = model(text, a=(4, 4), b=(4, 4), state=(4,))
    proto.ir_version = ir_version
    assert [node.name for node in read(proto).nodes if node.op.name == "input"] == inputs


def test_a_value_decides_a_branch_and_its_macs():
    text = """(float[1,4] x, int64 rate) => () { c = Equal(rate, k)
        y = If(c)<then_branch = t() => (float[1,3] a) { a = MatMul(x, w) },
                  else_branch = e() => (float[1,4] b) { b = Relu(x) }> }"""
    graph = read(model(text, k=16000, w=(4, 3)))
    for rate, size, macs in [(16000, 3, 12), (8000, 4, 0)]:
        decided = bind(graph, {}, {"rate": rate})
        assert (shape(decided, "y"), decided.producers["y"].op.inner_macs) == ([1, size], macs)


POOL = "MaxPool<kernel_shape=[2], strides=[2]>"
LIMITED = [
    (f"d = {POOL}(x)  e = {POOL}(d)  u = Resize(e, , s)  v = Concat<axis=1>(d, u)  w = Resize(v, , s)  y = Add(x, w)",
     ["n % 4 == 0"]),
    ("l = Shape<start=2>(x)  p = Slice(table, zero, l)  y = Add(x, p)", ["9 >= n"]),
    ("l = Shape(x)  e = Gather(l, two)  r = Range(nought, e, one)  o = Add(r, two)  y = Gather(table, o)", ["7 >= n"]),
]  # fmt: skip


@pytest.mark.parametrize(("nodes", "expected"), LIMITED)
def test_the_constraints_allow_the_lengths_that_onnxruntime_runs(nodes, expected):
    stored = {"s": np.float32([1, 1, 2]), "table": (9,), "zero": [0], "nought": 0, "one": 1, "two": 2}
    proto = model(f"(float[1,1,n] x) => () {{ {nodes} }}", **stored)
    graph = read(proto)
    assert constraints(graph) == expected
    for n in range(4, 13):
        try:
            runs = bool(observed(proto, feeds(proto, {"n": n})))
        except Exception:  # onnxruntime has an exception for each of its status codes
            runs = False
        assert all(constraint.substitute({"n": n}).holds for constraint in graph.constraints) == runs, n
