import numpy as np
import pytest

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
