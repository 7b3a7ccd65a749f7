"""ONNX models that differ only past a size or a magnitude, in a subgraph, or in what a type can hold."""

import numpy as np
import onnx
import pytest

from ffcli.formats.source import Source
from ffcli.run.verify import verify


def constant(name, dtype, value):
    return f"{name} = Constant<value = {dtype}{{{value}}}>() "


def branches(then, otherwise="e = Neg(x)"):
    return f"y = If(c) <then_branch = a() => (t) {{{then}}}, else_branch = b() => (e) {{{otherwise}}}>"


def loop(count, body):
    return f"y = Loop({count}, , x) <body = b(int64 i, bool c, v) => (d, w) {{{body}}}>"


def cast_and_back(source, code):
    return f"a = Cast<to = @>({source}) y = Cast<to = {code}>(a)"


INTEGER, REAL = constant("k", "int64", "@"), constant("k", "float", "@")
POSITIONS = "s = Size(x) " + constant("z", "int64", 0) + constant("o", "int64", 1) + "r = Range(z, s, o) "
CUT = constant("z", "int64[1]", 0) + constant("k", "int64[1]", "@") + "s = Slice(x, z, k) t = ReduceSum(s)"
DROP = REAL + constant("t", "bool", 1) + "d = Identity(c) w = Dropout(v, k, t)"
TREE = """y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_falsenodeids = [2, 0, 0],
    nodes_truenodeids = [1, 0, 0], nodes_featureids = [0, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
    nodes_nodeids = [0, 1, 2], nodes_treeids = [0, 0, 0], nodes_values = [5000.0, 0.0, 0.0], target_ids = [0, 0],
    target_nodeids = [1, 2], target_treeids = [0, 0], target_weights = [1.0, @]>(x)"""
QUANTIZED = (
    constant("s", "float", 4.0) + constant("z", "@", 0) + "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
)

#: The inputs, the nodes, and the two things that stand in place of the `@`.
PAIRS = {
    "a branch on a size": ("float[n] x", INTEGER + "s = Size(x) c = Greater(s, k) " + branches("t = Abs(x)"), 300, 301),
    "a slice in a branch": ("float[n] x, bool c", branches(CUT, "e = ReduceSum(x)"), 300, 400),
    "a clip in a branch": ("float[8] x, bool c", branches(REAL + "t = Min(x, k)"), 3000.0, 4000.0),
    "a loop's second trip": ("float[4] x, int64 n", loop("n", "d = Identity(c) w = Add(v, @)"), "x", "v"),
    "a loop's end": ("float[n] x", "s = Size(x) " + loop("s", INTEGER + "d = Less(i, k) w = Add(v, x)"), 40, 50),
    "dropout in a loop": ("float[64] x", constant("n", "int64", 2) + loop("n", DROP), 0.1, 0.11),
    "int32": ("int64[8] x", cast_and_back("x", 7), 6, 7),
    "int8": ("int64[8] x", cast_and_back("x", 7), 3, 7),
    "reals in int16": ("float[8] x", cast_and_back("x", 1), 5, 7),
    "integers in float16": ("int64[8] x", cast_and_back("x", 7), 10, 11),
    "positions in bfloat16": ("float[n] x", POSITIONS + cast_and_back("r", 1), 16, 1),
    "float8": ("float[64] x", cast_and_back("x", 1), 17, 1),
    "doubles in float32": ("double[64] x", cast_and_back("x", 11), 1, 11),
    "a widened input": ("float16[64] x", REAL + "a = Cast<to = 1>(x) y = Mul(a, k)", 1.0, 1.002),
    "a quantizer's range": ("float[8] x", QUANTIZED, "int8", "int16"),
    "an attribute": ("float[8] x", "y = ThresholdedRelu<alpha = @>(x)", 500.0, 900.0),
    "a leaf of a tree": ("float[n, 1] x", TREE, 2.0, 3.0),
    "a quotient": ("int64[8] x", INTEGER + "y = Div(x, k)", 1000, 2000),
    "a remainder": ("float[8] x", REAL + "y = Mod<fmod = 1>(x, k)", 1000.0, 2000.0),
    "clipped indices": ("int64[8] x", INTEGER + "c = Min(x, k) y = Gather(table, c)", 2990, 2999),
    "a bound on a sum": ("float[8] x", REAL + "s = ReduceSum(x) y = Greater(s, k)", 1000.0, 1200.0),
    "a tie": ("float[2, 9] x", "y = ArgMax<axis = 1, select_last_index = @>(x)", 0, 1),
    "a negative root": ("float[9] x", "a = Abs(x) y = Sqrt(@)", "x", "a"),
}


def model(inputs, nodes, filling):
    header = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]>'
    proto = onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{{nodes.replace('@', str(filling))}}}")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(3000, dtype=np.float32), "table"))
    return Source("model.onnx", content=proto.SerializeToString()).load()


@pytest.mark.parametrize("name", PAIRS)
def test_the_two_differ_and_each_is_the_same_as_itself(name):
    inputs, nodes, *fillings = PAIRS[name]
    first, second = (model(inputs, nodes, filling) for filling in fillings)
    assert not verify(first, second).ok
    assert not verify(second, first).ok
    assert verify(first, first).ok
