import warnings

import numpy as np
import onnx
import pytest
from onnx import helper

from ffcli.errors import Error, Notice
from ffcli.formats.onnx.reader import read_onnx
from ffcli.ir.dim_syntax import to_dim
from tests.formats.onnx.oracle import exact, model, read, shape


def test_shape_arithmetic_keeps_the_files_nodes_and_edges():
    text = """(float[batch,seq,12] x) => () {
        [a] s = Shape<end=2>(x)  [b] t = Concat<axis=0>(s, tail)  [c] y = Reshape(x, t) }"""
    graph = exact(model(text, tail=[3, -1]), {"batch": 2, "seq": 5})
    assert [(n.name, n.op.name, n.inputs) for n in graph.nodes if n.inputs] == [
        ("a", "shape", ("x",)),
        ("b", "concat", ("s", "tail")),
        ("c", "reshape", ("x", "t")),
    ]
    assert shape(graph, "y") == ["batch", "seq", 3, 4]


def test_missing_and_repeated_node_names_are_made_unique_and_the_files_own_are_kept():
    graph = read(model("(float[2] x) => () { a = Relu(x)  [Relu] b = Relu(a)  [x] c = Relu(b)  [x] d = Relu(c) }"))
    assert [graph.producers[name].name for name in "abcd"] == ["Relu_1", "Relu", "x", "x_2"]


def test_nodes_out_of_order_are_sorted():
    assert shape(read(model("(float[n] x) => () { y = Relu(h)  h = Concat<axis=0>(x, x) }")), "y") == ["2*n"]


def test_input_sizes_that_are_no_identifiers_become_symbols_of_their_own():
    proto = model("(float[1] x) => () { y = NonZero(x) }")
    sizes = [None, -1, "past + 1", "past + 1", "in", "u0", "?", "x_0"]
    proto.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, sizes))
    graph = read(proto)
    assert shape(graph, "x") == ["x_0_2", "x_1", "past_1", "past_1", "size_in", "u0", "x_6", "x_0"]
    assert shape(graph, "y") == [8, "u1"]


def test_inference_goes_on_with_a_size_that_depends_on_data():
    text = "(float[n,3] x) => () { w = NonZero(x)  s = Shape(w)  z = ConstantOfShape(s)  y = Concat<axis=1>(z, z) }"
    assert shape(read(model(text)), "y") == [2, "2*u0"]


def test_input_shape_replaces_what_is_declared():
    proto = model("(float[1,3] x) => (float[1,3] y) { y = Relu(x) }")
    with warnings.catch_warnings(action="error"):
        assert shape(read(proto, input_shapes={"x": (to_dim("b"), 5)}), "y") == ["b", 5]
    with pytest.raises(Error, match='unknown input "z"'):
        read(proto, input_shapes={"z": (1,)})


@pytest.mark.parametrize("declared", ["float[n,4]", "float[7,3]", "float[n]", "int64[n,3]"])
def test_a_declared_shape_that_inference_contradicts_is_a_warning(declared):
    with pytest.warns(Notice, match=r'declares "y" as .* but it is \[n, 3\] float32'):
        assert shape(read(model(f"(float[n,3] x) => ({declared} y) {{ y = Relu(x) }}")), "y") == ["n", 3]


def test_a_declared_name_that_no_input_has_is_no_contradiction():
    with warnings.catch_warnings(action="error"):
        read(model("(float[n,3] x) => (float[rows,?] y) { y = Relu(x) }"))


UNKNOWN = """(float[n,3] x) => () <float[n,?] b> {
    [odd] a, b = custom.Odd<k=2>(x)  c = Relu(a)  d = Relu(b)  e = Relu(x) }"""


def test_an_unknown_operator_makes_only_what_depends_on_it_unknown():
    with pytest.warns(Notice, match=r"no shape rule for custom\.Odd"):
        graph = read(model(UNKNOWN))
    assert [shape(graph, name) for name in "abcde"] == [None, ["n", "u0"], None, ["n", "u0"], ["n", 3]]
    assert [name for name, tensor in graph.tensors.items() if tensor.declared] == ["b"]
    op = graph.producers["a"].op
    assert op.attrs() == {"domain": "custom", "type": "Odd", "opset": 1, "attributes": {"k": 2}, "outputs": [0, 1]}
    with pytest.raises(Error, match="not known"):
        op.macs(None, None)


def test_a_declared_size_may_be_a_formula_in_the_inputs_symbols():
    with pytest.warns(Notice):
        graph = read(model('(float[n] x) => (float["2*n", "a + b"] y) { y = custom.Odd(x) }'))
    assert shape(graph, "y") == ["2*n", "a_b"]


def test_an_input_with_no_shape_gets_a_warning_that_says_what_to_do():
    with pytest.warns(Notice, match='input "x" has no declared shape; give it one with --input-shape'):
        assert shape(read(model("(float[] x) => () { y = Relu(x) }")), "y") is None


def test_an_unknown_operator_is_an_error_under_strict():
    with pytest.raises(Error, match=r'node "odd": there is no shape rule for custom\.Odd'):
        read(model(UNKNOWN), strict=True)


FUNCTIONS = """
    <domain: "custom", opset_import: ["" : 20]> Twice<along: int = 0>(a) => (b) {
        t = Relu(a)  b = Concat<axis: int = @along>(t, t) }
    <domain: "custom", opset_import: ["" : 20, "custom" : 1]> Outer<k>(a) => (b) {
        t = custom.Twice<along: int = @k>(a)  b = custom.Twice(t) }"""


def test_local_functions_are_inlined_with_their_attributes_and_defaults():
    text = "(float[n,3] x) => () { h = custom.Outer<k=1>(x)  y = custom.Outer<k=1>(h) }"
    graph = exact(model(text, functions=FUNCTIONS), {"n": 2})
    assert shape(graph, "y") == ["4*n", 12]
    assert {node.op.name for node in graph.nodes} == {"input", "relu", "concat"}


def test_a_function_that_calls_itself_is_refused():
    function = '<domain: "custom", opset_import: ["custom" : 1]> F(a) => (b) { b = custom.F(a) }'
    with pytest.raises(Error, match="calls itself"):
        read(model("(float[2] x) => () { y = custom.F(x) }", functions=function))


def test_a_large_constant_keeps_only_its_shape_and_a_small_one_its_infinities():
    graph = read(
        model("(float[2] x) => () { y = Gather(x, i)  z = Add(y, low) }", i=[0] * 1025, low=np.float32("-inf"))
    )
    assert graph.producers["i"].op.attrs() == {"shape": [1025], "dtype": "int64"}
    assert graph.producers["low"].op.attrs()["value"] == "-inf"


def test_external_data_is_never_opened(tmp_path):
    proto = model("(float[n,40] x) => () { y = MatMul(x, w) }", w=(40, 40))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="gone.bin")
    (tmp_path / "gone.bin").unlink()
    assert shape(read_onnx((tmp_path / "m.onnx").read_bytes()), "y") == ["n", 40]


def test_a_summary_is_the_same_from_the_graph_file(cli, reference_data):
    for name in ("loop_if_script", "minilm_ort_fused", "lstm_dynamo"):
        path = reference_data / "onnx" / "models" / f"{name}.onnx"
        assert cli("summary", "-", stdin=cli("infer-shapes", path).data).json == cli("summary", path).json
