"""The compound operators of ONNX and onnxruntime decompose to what onnxruntime computes."""

import numpy as np
import pytest

from ffcli.errors import Notice
from ffcli.rewrite.decompose import decompose_ops
from ffcli.rewrite.rules.decompositions import DECOMPOSITIONS
from tests.formats.onnx.oracle import feeds, model, observed, read
from tests.rewrite.graphs import ops
from tests.rewrite.test_decompose import run_in_own_types

MS = "com.microsoft."
IMAGE = "float[2,6,3,4] x"
CHANNELS = dict.fromkeys("wbmv", (6,))
ROWS = "float[2,3,4] x, float[2,3,4] s"
FEATURES = dict.fromkeys("wbc", (4,))
HEADS = "float[2,3,12] x, float[2,2,3,4] q, int64[2,3] at"
PARTIAL = "num_heads = 2, rotary_embedding_dim = 4, interleaved = 1"
CACHE = {"old": (2, 2, 5, 4), "m": (3, 8)}
IDS = "int32[2,3] i, int32[2,3] s, int32[2,3] k"
TABLES = {"words": (5, 4), "places": (6, 4), "kinds": (2, 4), "w": (4,), "b": (4,)}
CODES = {name: np.arange(np.prod(shape), dtype=np.uint8).reshape(shape) ** 2 for name, shape in TABLES.items()}
CODES |= {"q": np.float32(0.1), "z": np.uint8(3)}

CASES = [
    (17, IMAGE, "y, m, r = LayerNormalization <axis = 2> (x, w, b)", {"w": (3, 4), "b": (3, 4)}),
    (17, IMAGE, 'y, "", r = LayerNormalization <axis = 2, epsilon = 0.1> (x, w)', {"w": (3, 4)}),
    (17, IMAGE, "y = LayerNormalization <axis = 1> (x, w, b)", {"w": (4,), "b": (1, 3, 1)}),
    (23, IMAGE, "y = RMSNormalization <axis = 2> (x, w)", {"w": (4,)}),
    (17, IMAGE, "y, r = SimplifiedLayerNormalization <epsilon = 0.1> (x, w)", {"w": (4,)}),
    (15, IMAGE, "y, rm, rv = BatchNormalization <training_mode = 1, momentum = 0.7> (x, w, b, m, v)", CHANNELS),
    (7, IMAGE, "y = BatchNormalization <spatial = 0> (x, w, b, m, v)", dict.fromkeys("wbmv", (6, 3, 4))),
    (15, "float[5] x", "y = BatchNormalization (x, w, b, m, v)", dict.fromkeys("wbmv", (1,))),
    (18, IMAGE, "y = GroupNormalization <num_groups = 2> (x, w, b)", {"w": (2,), "b": (2,)}),
    (13, IMAGE, "y = MeanVarianceNormalization (x)", {}),
    (13, IMAGE, "y = MeanVarianceNormalization <axes = [1]> (x)", {}),
    (8, IMAGE, "y = MeanVarianceNormalization <across_channels = 1, normalize_variance = 0> (x)", {}),
    (13, IMAGE, "h = Relu (x) y = LpNormalization <p = 1, axis = 0> (h)", {}),
    (13, IMAGE, "y = LpNormalization (x)", {}),
    (13, IMAGE, "y = LRN <size = 3, alpha = 0.5, beta = 0.6, bias = 2.0> (x)", {}),
    (11, IMAGE, "y = Softmax (x) z = LogSoftmax <axis = 2> (x)", {}),
    (17, ROWS, f'y, "", "", t = {MS}SkipLayerNormalization (x, s, w, b, c)', FEATURES),
    (17, ROWS, f'y = {MS}SkipLayerNormalization <epsilon = 0.1> (x, s, w, "", c)', FEATURES),
    (17, ROWS, f"y, m, r = {MS}SkipLayerNormalization (x, s, w)", FEATURES),
    (17, ROWS, f'y, "", r, t = {MS}SkipSimplifiedLayerNormalization (x, s, w, c)', FEATURES),
    (17, ROWS, f"y = {MS}GatedRMSNorm (x, w, s)", {"w": (2,)}),
    (17, ROWS, f'y = {MS}GatedRMSNorm <activation = "sigmoid"> (x, w, s)', {"w": (4,)}),
    (17, ROWS, f"y = {MS}BranchwiseRMSNorm <num_branches = 2> (x, w)", {"w": (4,)}),
    (17, ROWS, f"y = {MS}BranchwiseRMSNorm (x, w)", {"w": (4,)}),
    (17, ROWS, f"y = {MS}BiasGelu (x, w) z = {MS}FastGelu (x, w) q = {MS}QuickGelu (x)", FEATURES),
    (23, HEADS, "y = RotaryEmbedding (q, c, s, at)", dict.fromkeys("cs", (5, 2))),
    (23, HEADS, f"y = RotaryEmbedding <{PARTIAL}> (x, c, s)", dict.fromkeys("cs", (2, 3, 2))),
    (23, HEADS, "y = Attention <q_num_heads = 3, kv_num_heads = 3, is_causal = 1> (x, x, x)", {}),
    (23, HEADS, "y, a, b = Attention <is_causal = 1, softcap = 2.0> (q, q, q, m, old, old)", CACHE),
    (23, HEADS, 'y, a, b = Attention <scale = 0.3> (q, q, q, "", old, old)', CACHE),
    (17, IDS, f"y, n, t = {MS}EmbedLayerNormalization (i, s, words, places, kinds, w, b, k)", TABLES),
    (17, IDS, f'y, n = {MS}EmbedLayerNormalization (i, "", words, places, "", w, b, "", k)', TABLES),
    (
        17,
        IDS,
        f"y, n = {MS}QEmbedLayerNormalization (i, s, words, places, kinds, w, b, k, q, q, q, q, q, z, z, z, z, z)",
        CODES,
    ),
]


def with_every_output(opset, inputs, nodes, stored):
    proto = model(f"({inputs}) => () {{ {nodes} }}", opset, **stored)
    for name in (name for node in proto.graph.node for name in node.output if name):
        proto.graph.output.add(name=name)
    return proto


def decomposed_outputs(proto, inputs):
    from onnx import numpy_helper

    graph = decompose_ops(read(proto))
    assert not set(ops(graph)) & {"onnx", *DECOMPOSITIONS}
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    return dict(zip(graph.outputs, run_in_own_types(graph, inputs | stored), strict=True))


@pytest.mark.parametrize("case", CASES, ids=[case[2] for case in CASES])
def test_every_output_is_what_onnxruntime_gives(case):
    proto = with_every_output(*case)
    inputs = feeds(proto, {})
    found = decomposed_outputs(proto, inputs)
    for name, expected in observed(proto, inputs).items():
        assert found[name].dtype == expected.dtype
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("last", [0, 1])
def test_a_fused_group_norm_is_the_standard_one_after_a_sum(last):
    """onnxruntime has it for GPUs alone."""
    order = "<perm = [0, 2, 3, 1]>" if last else "<perm = [0, 1, 2, 3]>"
    stored = {"w": (6,), "b": (6,), "c": (6,), "s": (2, 6), "space": np.array([-1, -2])}
    fused = f"<groups = 3, activation = 1, channels_last = {last}> (t, w, b, s, c)"
    ours = with_every_output(21, IMAGE, f"t = Transpose {order} (x) y, sum = {MS}SkipGroupNorm {fused}", stored)
    plain = "p = Add (s, c) q = Unsqueeze (p, space) h = Add (x, q) g = GroupNormalization <num_groups = 3> (h, w, b)"
    plain += f" e = Sigmoid (g) f = Mul (g, e) y = Transpose {order} (f) sum = Transpose {order} (h)"
    inputs = feeds(ours, {})
    found, expected = decomposed_outputs(ours, inputs), observed(with_every_output(21, IMAGE, plain, stored), inputs)
    for name in ("y", "sum"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5)


def test_only_and_keep_reach_a_norm_by_our_name_or_by_its_type():
    nodes = f"y = {MS}SkipLayerNormalization (x, s, w) z = LpNormalization (x)"
    graph = read(with_every_output(17, ROWS, nodes, FEATURES))

    def whole(**options):
        return [node.op.type for node in decompose_ops(graph, **options).nodes if node.op.name == "onnx"]

    assert whole(only=["layer_norm"]) == whole(keep=["LpNormalization"]) == ["LpNormalization"]
    assert whole(keep=["SkipLayerNormalization"]) == ["SkipLayerNormalization"]


@pytest.mark.parametrize(
    ("opset", "nodes", "notice"),
    [
        (9, "y, rm, rv, sm, sv = BatchNormalization (x, w, b, m, v)", "no formula for its output 4"),
        (17, f"y = {MS}QLinearSoftmax <opset = 13> (x, w, b, m, v)", "QLinearSoftmax is left whole .*no formula"),
        (
            17,
            "y = If <then_branch = t () => (p) { p = LpNormalization (x) }, "
            "else_branch = e () => (q) { q = Abs (x) }> (c)",
            "LpNormalization is left whole .* inside a subgraph of If",
        ),
    ],
)
def test_a_norm_that_is_left_whole_is_named(opset, nodes, notice):
    graph = read(with_every_output(opset, f"{IMAGE}, bool c", nodes, CHANNELS))
    with pytest.warns(Notice, match=notice):
        decompose_ops(graph)
