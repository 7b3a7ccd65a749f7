import numpy as np
import pytest
from onnx import helper

from ffcli.formats.onnx.reader import read_onnx
from tests.formats.onnx.oracle import model, read

CAUSAL = np.triu(np.full((4, 4), -np.inf, np.float32), 1)


def parameters(graph):
    return sum(node.op.parameters for node in graph.nodes if node.op.name == "weight")


@pytest.mark.parametrize(
    ("nodes", "stored", "role"),
    [
        ("y = MatMul(x, t)", (4, 1), "weight"),
        ("y = Add(x, t)", (4, 4), "weight"),
        ("y = PRelu(x, t)", (1,), "weight"),
        ("y = Gather(t, ids)", (9, 4), "weight"),
        ("q = Gather(t, ids)  y = Cast<to=1>(q)", np.ones((9, 4), np.int8), "weight"),
        ("y = Mul(x, t)", np.float32(2), "constant"),
        ("y = Gather(x, t)", [0, 1], "constant"),
        ("y = Add(ids, t)", [0, 1], "constant"),
        ("y = Add(x, t)", CAUSAL, "constant"),
        ("u = Transpose(t)  c = Cast<to=9>(u)  y = Where(c, x, x)", np.ones((4, 4), np.uint8), "constant"),
        ("y = QuantizeLinear(x, t)", (4,), "constant"),
        ("q, s, z = DynamicQuantizeLinear(x)  y = Mul(s, t)", (4,), "constant"),
        ("y = Resize(x, , t)", np.array([1, 2], np.float32), "constant"),
        ("s = Shape(x)  f = Cast<to=1>(s)  g = Mul(f, t)  n = Cast<to=7>(g)  y = ConstantOfShape(n)", (2,), "constant"),
        ("h = MatMul(x, t)  r = ReduceMax<keepdims=0>(h)  y = Range(r, r, r)", (4, 4), "weight"),
    ],
)
def test_an_initializer_is_told_by_its_use(nodes, stored, role):
    graph = read(model(f"(float[4,4] x, int64[2] ids) => () {{ {nodes} }}", t=stored))
    assert graph.producers["t"].op.name == role


def test_running_statistics_are_not_parameters():
    text = "(float[2,3,4] x) => () { y = BatchNormalization(x, w, b, mean, var) }"
    assert parameters(read(model(text, w=(3,), b=(3,), mean=(3,), var=(3,)))) == 6


def test_a_constant_of_shape_is_a_weight_only_in_a_weights_place():
    text = "(float[2,3] x) => () { w = ConstantOfShape(s)  y = MatMul(x, w)  z = ConstantOfShape(s) }"
    graph = read(model(text, s=[3, 5]))
    assert [graph.producers[name].op.name for name in "wzs"] == ["weight", "full", "constant"]


def test_a_packed_weight_counts_as_its_float_twin():
    text = "(float[2,20] x) => () { y = com.microsoft.MatMulNBits<K=20, N=5, bits=4, block_size=16>(x, w, s) }"
    assert parameters(read(model(text, w=np.ones((5, 2, 8), np.uint8), s=(10,)))) == 100


def test_the_initializers_of_subgraphs_are_weights_of_the_model():
    branch = "g() => (float[2,1] p) <float[2,1] w = {1, 2}> { p = MatMul(x, w) }"
    text = f"(float[2,2] x, bool c) => () {{ y = If(c)<then_branch = {branch}, else_branch = {branch}> }}"
    assert parameters(read(model(text))) == 4


@pytest.mark.parametrize("pair", [("minilm_xenova", "minilm_xenova_int8"), ("mobilenetv2_dynamo", "mobilenetv2_qdq")])
def test_a_quantized_model_has_the_parameters_of_its_float_twin(reference_data, pair):
    twin, quantized = (read_onnx((reference_data / "onnx" / "models" / f"{name}.onnx").read_bytes()) for name in pair)
    assert parameters(quantized) == parameters(twin)


def in_constant_nodes(proto):
    """The same model, with a Constant node for each initializer."""
    nodes = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in proto.graph.initializer]
    graph = helper.make_graph([*nodes, *proto.graph.node], "moved", proto.graph.input, proto.graph.output)
    return helper.make_model(graph, opset_imports=proto.opset_import, producer_name=proto.producer_name)


ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)


@pytest.mark.parametrize("store", [lambda proto: proto, in_constant_nodes])
@pytest.mark.parametrize(
    ("nodes", "name", "stored", "count"),
    [
        ("y = MatMul(x, T)", "w", (4, 2), 8),
        ("y = MatMul(x, T)", "w", (4, 300), 1200),
        ("y = MatMul(x, T)", "w", np.zeros((4, 2), np.float32), 8),
        ("y = Add(x, T)", "b", (4,), 4),
        ("y = Div(x, T)", "pixel_std", (4,), 0),
        ("y = Gather(T, ids)", "table", (9, 2), 18),
        ("y = Mul(x, T)", "block_0.w_0", (1,), 1),
        ("y = Mul(x, T)", "gate.weight", np.float32(0.3), 1),
        ("y = Mul(x, T)", "p2o.helper.constant.1", (1,), 0),
        ("y = Mul(x, T)", "/bias_net/Constant_output_0", np.float32(0.3), 0),
        ("y = Add(x, T)", "attn.masked_bias", np.float32(-1e4), 0),
        ("y = LayerNormalization(x, T)", "norm.weight", ONES, 4),
        ("y = LayerNormalization(x, T)", "val_3", ONES, 0),
        ("y = LayerNormalization(x, T)", "val_3", (4,), 4),
        ("y = Add(x, T)", "/norm/Constant_1_output_0", ZEROS, 0),
        ("y = Add(x, T)", "mask", np.triu(np.full((40, 1, 4), -1e9, np.float32), 1), 0),
    ],
)
def test_a_tensor_counts_the_same_wherever_it_is_stored(store, nodes, name, stored, count):
    text = "(float[4,4] x, int64[2] ids) => () { " + nodes.replace("T", f'"{name}"') + " }"
    assert parameters(read(store(model(text, **{name: stored})))) == count


def test_the_constant_nodes_of_subgraphs_are_weights_with_names_of_their_own():
    then = "t() => (float[2,1] p) { w = Constant<value = float[2,1] {1, 2}>()  p = MatMul(x, w) }"
    otherwise = "e() => (float[2,1] q) { w = ReduceMax<axes=[1]>(x)  q = Neg(w) }"
    text = f"(float[2,2] x, bool c) => () {{ y = If(c)<then_branch = {then}, else_branch = {otherwise}> }}"
    graph = read(model(text, 13))
    assert parameters(graph) == 2
    assert graph.producers["y"].inputs == ("c", "x", "w_1")
