"""Whole graphs as ONNX: what the file keeps, how sizes are computed in it, and what the command refuses."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import ffcli
from ffcli.builder.builtin import built_in_models
from ffcli.errors import Error, Notice
from ffcli.formats.graph_file import read_graph
from ffcli.formats.onnx import export
from ffcli.formats.onnx.export import to_onnx
from ffcli.formats.onnx.reader import read_onnx
from ffcli.formats.source import Source
from ffcli.rewrite.decompose import decompose_ops
from ffcli.rewrite.simplify import simplify
from tests import strategies
from tests.formats.onnx import oracle
from tests.formats.onnx.writing.exports import check_export, kinds, run
from tests.rewrite import test_decompose
from tests.rewrite.graphs import graph

DECODER = {**test_decompose.LAYERS, "num_key_value_heads": 2, "vocab_size": 20}
WINDOWED = {**DECODER, "head_dim": 4, "sliding_window": 3}
LATENT = {"q_lora_rank": 6, "kv_lora_rank": 6, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 3}
ROUTED = {"first_k_dense_replace": 1, "moe_intermediate_size": 6, "n_routed_experts": 8, "num_experts_per_tok": 2}
DEEPSEEK = {**test_decompose.LAYERS, **LATENT, **ROUTED, "n_group": 2, "topk_group": 1, "vocab_size": 20}
SMALL = test_decompose.SMALL | {
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "gemma2": WINDOWED,
    "gemma3": {**WINDOWED, "sliding_window_pattern": 2},
    "gpt_oss": {**WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "inception_v3": {"batch_size": 1},
    "mixtral": DECODER,
    "phi3": {**DECODER, "sliding_window": 3},
    "qwen3_moe": {**DECODER, "head_dim": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6},
}
TWO_SIZES = ({"batch": 1, "seq": 2}, {"batch": 3, "seq": 7})


def built_in(name):
    return Source(name, SMALL[name]).load()


@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet50"])
def test_a_built_in_gives_its_own_numbers_at_two_sizes(name):
    check_export(built_in(name), *TWO_SIZES)


@pytest.mark.slow
@pytest.mark.parametrize("name", built_in_models())
def test_every_built_in_gives_its_own_numbers_fused_simplified_and_decomposed(name):
    model = built_in(name)
    sizes = TWO_SIZES if model.symbols else [{}]
    check_export(model, *sizes, opset=23)
    if name != "inception_v3":  # it has no smaller configuration
        check_export(simplify(model), *sizes)
        check_export(decompose_ops(model), *sizes, opset=13)


@pytest.mark.parametrize(
    ("name", "opset", "fused", "absent"),
    [
        ("llama", 23, {"Attention", "RMSNormalization", "RotaryEmbedding"}, {"Softmax", "ReduceMean"}),
        ("gpt2", None, {"LayerNormalization", "Gelu"}, {"Attention", "Dropout"}),
        ("gpt2", 17, {"LayerNormalization", "Tanh"}, {"Gelu"}),
        ("gpt2", 13, {"ReduceMean"}, {"LayerNormalization"}),
    ],
)
def test_fused_operators_are_used_where_the_opset_has_them(name, opset, fused, absent):
    model = to_onnx(built_in(name), opset=opset, random_weights=True)
    assert model.opset_import[0].version == (opset or 20)
    assert fused <= set(kinds(model))
    assert absent.isdisjoint(kinds(model))


@settings(max_examples=settings.default.max_examples // 8)
@given(size=strategies.dims, less=st.integers(0, 5), opset=st.sampled_from([20, 12]))
def test_any_formula_is_computed_from_the_inputs_shapes(size, less, opset):
    def sized(b, x, y):
        shifted = (size - less) // 2
        return b.constant(value=[size, shifted], dtype="int64"), b.constant(value=shifted, dtype="float32"), x, y

    model = graph(sized, x=["batch", "seq"], y=["2*past + seq"])
    check_export(model, {"batch": 1, "seq": 1, "past": 0}, {"batch": 3, "seq": 7, "past": 5}, opset=opset)


def test_a_size_is_computed_once_and_not_at_all_where_a_placeholder_will_do():
    def layers(b, x):
        for _ in range(3):
            heads = b.reshape(x, ["batch", "seq", 2, 4])
            x = b.relu(b.reshape(b.relu(b.reshape(heads, ["batch*seq", 8])), ["batch", "seq", 8]))
        return x

    model = check_export(graph(layers, x=["batch", "seq", 8]), *TWO_SIZES)
    assert [kind for kind in kinds(model) if kind not in ("Reshape", "Relu")] == ["Shape"]


def test_a_size_that_depends_on_data_may_be_zero():
    def chosen(b, x):
        rows = b.nonzero(b.greater(x, b.constant(value=99.0)))
        return b.reshape(b.broadcast(rows, [x.shape[0], rows.shape[0], 2]), [2 * x.shape[0], rows.shape[0]])

    model = to_onnx(graph(chosen, x=["n", 2]))
    assert run(model, {"x": np.zeros((3, 2), np.float32)})[0].shape == (6, 0)


def test_complex_numbers_are_written_as_their_parts():
    def spectrum(b, x, y):
        z = b.fft(b.transpose(b.mul(b.complex(x, y), b.exp(b.cast(y, "complex64")))), 0)
        z = b.fft(b.scalar_mul(b.add(z, z), 0.5), -1, inverse=True)
        return b.real(z), b.imag(b.div(z, b.concat([b.slice(z, [0], [1], [None]), b.slice(z, [0], [0], [1])])))

    check_export(graph(spectrum, x=["n", 4], y=[4]), {"n": 3}, tolerance=1e-3)


LAYER = """(float[n,2,h] x, float[2,1] gain) => (y) {
    [conv] c = Conv (x, w)
    [norm] b = BatchNormalization (c, scale, shift, mean, var)
    [scaled] y = Mul (b, gain)
}"""
STORED = {"w": (2, 2, 3), "gain": (2, 1)} | dict.fromkeys(["scale", "shift", "mean", "var"], (2,))


@pytest.fixture
def layer(tmp_path):
    proto = oracle.model(LAYER, 13, **STORED)
    proto.doc_string, proto.model_version = "A layer.", 7
    proto.metadata_props.add(key="classes", value="cat, dog")
    onnx.save(proto, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def same_outputs(first, second, **inputs):
    for expected, found in zip(run(first, inputs), run(second, inputs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


X = np.random.default_rng(0).normal(size=(3, 2, 5)).astype(np.float32)


def test_a_simplified_file_keeps_its_sizes_names_metadata_opset_and_defaults(cli, layer, tmp_path):
    small = tmp_path / "small.onnx"
    assert cli("export-onnx", "-", "--weights", layer, "-o", small, stdin=cli("simplify", layer).data) == (0, b"", "")
    model = onnx.load(small)
    onnx.checker.check_model(model, full_check=True)
    assert [(node.name, node.op_type) for node in model.graph.node] == [("conv", "Conv"), ("scaled", "Mul")]
    assert [size.dim_param or size.dim_value for size in model.graph.output[0].type.tensor_type.shape.dim] == [
        "n",
        2,
        "h - 2",
    ]
    assert (model.opset_import[0].version, model.doc_string, model.model_version) == (13, "A layer.", 7)
    assert [(entry.key, entry.value) for entry in model.metadata_props] == [("classes", "cat, dog")]
    same_outputs(layer, small, x=X)
    same_outputs(layer, small, x=X, gain=np.array([[2], [3]], np.float32))


def test_an_input_with_a_value_is_an_input_no_more(cli, layer):
    model = onnx.ModelProto.FromString(cli("export-onnx", layer, "--value", "gain=[[2], [3]]").data)
    assert [each.name for each in model.graph.input] == ["x"]
    expected = run(layer, {"x": X, "gain": np.array([[2], [3]], np.float32)})
    np.testing.assert_allclose(run(model, {"x": X})[0], expected[0], rtol=1e-5)


def test_missing_values_are_an_error_that_names_the_way_out(cli, layer):
    result = cli("export-onnx", "-", stdin=cli("simplify", layer).data)
    assert (result.code, result.data) == (1, b"")
    assert "there are no values for 5 stored tensors" in result.err
    assert "--weights" in result.err


def test_a_parallel_graph_is_refused_with_advice():
    with pytest.raises(Error, match=r"parallel graph.*\n.*export the model that it was made from"):
        to_onnx(graph(lambda b, x: b.relu(b.repartition(x, 0, 2)), x=[4]))


def test_an_opset_that_lacks_an_operator_is_raised_unless_it_was_asked_for():
    model = oracle.read(oracle.model("(float[n,n] x) => (y) { y = Trilu (x) }", 14))
    assert to_onnx(decompose_ops(model)).opset_import[0].version == 14
    with pytest.raises(Error, match=r"Range needs opset 11\n.*--opset 11"):
        to_onnx(model, opset=9)
    old = oracle.read(oracle.model("(float[n,4] x) => (y) { y = LpNormalization (x) }", 7))
    assert to_onnx(decompose_ops(old)).opset_import[0].version == 11


OTHERWISE = "else_branch = e () => (b) { b = Neg (x) }"


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (11, "y = Softmax <axis = 1> (x)"),
        (11, "y = Hardmax <axis = 2> (x)"),
        (11, "y = ReduceL2 <axes = [1]> (x)"),
        (9, "y, i = MaxPool <kernel_shape = [2]> (x)"),
        (10, "s = Abs (scales) y = Resize (x, s)"),
        (10, 'y = Resize <mode = "linear"> (x, scales)'),
        (9, "y = Upsample (x, scales)"),
        (11, f"y = If <then_branch = t () => (a) {{ a = Squeeze <axes = [0]> (u) }}, {OTHERWISE}> (c)"),
    ],
)
def test_an_older_node_means_the_same_at_a_later_opset(opset, node):
    text = f"(float[3,2,5] x, bool c, float[3] scales) => (y) {{ u = Unsqueeze <axes = [0]> (x) {node} }}"
    proto = oracle.model(text, opset)
    written = to_onnx(read_onnx(proto.SerializeToString()), opset=18)
    inputs = {"x": X, "c": np.array(True), "scales": np.array([1, 1, 1.7], np.float32)}
    np.testing.assert_allclose(run(written, inputs)[0], oracle.observed(proto, inputs)["y"], rtol=1e-5, atol=1e-6)


def test_a_loop_reads_the_outer_tensors_by_the_names_that_a_rewrite_left():
    text = """(float[3,2,5] x, int64 trips) => (float[3,2,5] y) {
        same = Identity (x)
        y = Loop (trips, "", x) <body = pass (int64 i, bool go, float[3,2,5] total) => (bool on, float[3,2,5] next) {
            on = Identity (go)
            step = MatMul (same, w)
            next = Add (total, step)
        }>
    }"""
    proto = oracle.model(text, w=(5, 5))
    written = to_onnx(simplify(ffcli.load(proto)))
    onnx.checker.check_model(written, full_check=True)
    assert kinds(written) == ["Loop"]
    same_outputs(proto, written, x=X, trips=np.array(3))


def test_quantized_weights_stay_quantized():
    text = "(float[n,4] x) => (y) { w = DequantizeLinear (codes, scale) t = Transpose (w) y = MatMul (x, t) }"
    proto = oracle.model(text, codes=np.ones((3, 4), np.int8), scale=np.float32(0.5))
    assert kinds(to_onnx(simplify(ffcli.load(proto)))) == ["DequantizeLinear", "Transpose", "MatMul"]


def test_a_large_filled_tensor_is_not_stored():
    model = to_onnx(graph(lambda b, x: b.add(x, b.full(shape=[4096, 4096], value=2)), x=[1]))
    assert kinds(model) == ["ConstantOfShape", "Add"]


def test_scopes_and_weights_are_read_back():
    model = built_in("resnet50")
    written = to_onnx(model, random_weights=True)
    scopes = {node.name: node.scope for node in read_onnx(written.SerializeToString()).nodes}
    assert all(scopes[node.name] == node.scope for node in model.nodes if node.op.name == "conv")
    kernels = {node.inputs[1] for node in model.nodes if node.op.name == "conv"}
    assert kernels <= {tensor.name for tensor in written.graph.initializer}


WIDE = {"nodes": [
    {"name": "x", "op": "input", "attrs": {"shape": ["n", 40]}},
    {"name": "y", "op": "linear", "inputs": ["x"], "attrs": {"out_features": 30}},
]}  # fmt: skip


def test_past_the_limit_the_weights_go_in_a_file_beside_the_model(cli, tmp_path, monkeypatch):
    whole = cli("export-onnx", "-", "--random-weights", stdin=WIDE).data
    monkeypatch.setattr(export, "MAX_FILE_BYTES", len(whole))
    assert "name the model with -o" in cli("export-onnx", "-", "--random-weights", stdin=WIDE).err
    assert cli("export-onnx", "-", "--random-weights", "-o", tmp_path / "m.onnx", stdin=WIDE).code == 0
    assert {path.name: path.stat().st_size > 4000 for path in tmp_path.iterdir()} == {
        "m.onnx": False,
        "m.onnx.data": True,
    }
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    same_outputs(onnx.ModelProto.FromString(whole), tmp_path / "m.onnx", x=np.ones((2, 40), np.float32))


def test_the_file_that_holds_another_models_weights_is_not_written_over(cli, tmp_path):
    first, data = tmp_path / "m.onnx", tmp_path / "m.onnx.data"
    cli("export-onnx", "-", "--random-weights", "--external-data", "-o", first, stdin=WIDE)
    before, kept = data.read_bytes(), first.rename(tmp_path / "kept.onnx")
    for arguments in (["-o", data], ["--external-data", "-o", first]):
        assert "weights are kept" in cli("export-onnx", "-", "--weights", kept, *arguments, stdin=WIDE).err
    assert (data.read_bytes(), first.exists()) == (before, False)


def test_a_failure_leaves_neither_file(cli, tmp_path):
    weights = onnx.helper.make_model(onnx.GraphProto(name="weights"))
    for name, shape in (("y.bias", (30,)), ("y.weight", (30, 41))):
        weights.graph.initializer.append(numpy_helper.from_array(np.ones(shape, np.float32), name))
    onnx.save(weights, tmp_path / "w.onnx")
    arguments = ["--weights", tmp_path / "w.onnx", "--external-data", "-o", tmp_path / "m.onnx"]
    assert "its stored value is [30, 41]" in cli("export-onnx", "-", *arguments, stdin=json.dumps(WIDE)).err
    assert [path.name for path in tmp_path.iterdir()] == ["w.onnx"]


def test_a_model_with_onnxruntimes_operators_keeps_those_that_we_read_as_ours():
    text = """(float[3,2,5] x) => (y) {
        a = com.microsoft.SkipLayerNormalization (x, x, w)
        b = SimplifiedLayerNormalization (a, w)
        c = com.microsoft.FastGelu (b)
        y = LayerNormalization (c, w, w)
    }"""
    proto = oracle.model(text, 14, w=(5,))
    written = to_onnx(simplify(ffcli.load(proto)))
    assert kinds(written) == kinds(proto)
    same_outputs(proto, written, x=X)


def test_a_size_keeps_the_name_that_its_file_has_for_it():
    proto = oracle.model("(float[n,m,k] x) => (y) { y = Relu (x) }")
    for size, name in zip(proto.graph.input[0].type.tensor_type.shape.dim, ["batch size", "?", "?"], strict=True):
        size.dim_param = name
    written = to_onnx(ffcli.load(proto)).graph
    assert written.input[0].type.tensor_type.shape.dim[0].dim_param == "batch size"
    assert [size.dim_param for size in written.output[0].type.tensor_type.shape.dim] == ["batch size", "x_1", "x_2"]


@pytest.mark.parametrize(("opset", "axis", "count"), [(23, -1, 1), (22, -1, 8), (23, 1, 8)])
def test_simplify_fuses_a_norm_only_on_the_last_axes_and_from_opset_23(opset, axis, count):
    text = """(float[3,2,5] x) => (y) {
        m = ReduceMean (x, axes)  c = Sub (x, m)  s = Mul (c, c)  v = ReduceMean (s, axes)  e = Add (v, eps)
        r = Sqrt (e)  n = Div (c, r)  y = Mul (n, w)
    }"""
    proto = oracle.model(text, opset, eps=np.float32(0.01), w=(5,), axes=[axis])
    written = to_onnx(simplify(ffcli.load(proto)))
    assert (written.opset_import[0].version, len(kinds(written))) == (opset, count)
    same_outputs(proto, written, x=X)


def test_an_operator_that_an_earlier_opset_lacks_is_written_out():
    text = "(float[3,2,5] x) => (y) { y = Attention <q_num_heads = 1, kv_num_heads = 1> (x, x, x) }"
    proto = oracle.model(text, 23)
    written = to_onnx(ffcli.load(proto), opset=17)
    onnx.checker.check_model(written, full_check=True)
    same_outputs(proto, written, x=X)


def test_a_scale_that_only_just_reaches_a_size_passes_the_checker():
    text = '(float[3,2,10] x) => (y) { y = Resize <mode = "linear"> (x, "", scales) }'
    proto = oracle.model(text, scales=np.array([1, 1, 0.7], np.float32))
    written = to_onnx(ffcli.load(proto))
    onnx.checker.check_model(written, full_check=True)
    same_outputs(proto, written, x=np.tile(X, 2))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_model_stays_narrow(dtype):
    def block(b, x):
        h = b.rotary_embedding(b.rms_norm(b.gelu(b.linear(x, 4))))
        return b.attention(h, h, h, causal=True)

    model = graph(block, x=(["batch", 2, "seq", 4], dtype))
    for opset in (20, 23):
        written = to_onnx(model, opset=opset, random_weights=True)
        onnx.checker.check_model(written, full_check=True)
        assert ffcli.load(written).tensors["linear.bias"].dtype == dtype
    if dtype == "float16":  # onnxruntime has next to no bfloat16 on a CPU
        check_export(model, *TWO_SIZES)


def rewritten(proto, opset=None):
    """The model simplified, sent down a pipe and exported, once it has passed the checker."""
    loaded = ffcli.load(proto)
    piped = replace(read_graph(json.loads(ffcli.to_json(simplify(loaded)))), values=loaded.values)
    written = to_onnx(piped, opset=opset)
    onnx.checker.check_model(written, full_check=True)
    return written


def test_a_tied_embedding_is_stored_once():
    text = "(int64[n] ids) => (y) { h = Gather (table, ids)  t = Transpose (table)  y = MatMul (h, t) }"
    proto = oracle.model(text, table=(50, 30))
    written = rewritten(proto)
    assert [tensor.name for tensor in written.graph.initializer] == ["table"]
    same_outputs(proto, written, ids=np.arange(3))


def test_an_output_whose_rank_is_not_inferred_keeps_its_declared_type():
    proto = oracle.model("(int64[n] sizes) => (float[a,b] y) { y = ConstantOfShape (sizes) }")
    with pytest.warns(Notice, match="some shapes are unknown"):
        assert rewritten(proto).graph.output[0].type == proto.graph.output[0].type


def test_a_classifier_still_gives_its_maps():
    text = """<ir_version: 8, opset_import: ["" : 15, "ai.onnx.ml" : 1]>
    classifier (float[n,2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 7]> (x)
    }"""
    written = rewritten(onnx.parser.parse_model(text))
    assert run(written, {"x": np.array([[1, 2]], np.float32)}) == [[{4: 1.0, 7: 2.0}]]


def test_a_function_mapped_over_a_sequence_runs():
    text = """(seq(float[n]) items) => (seq(float[n]) y) {
        y = SequenceMap (items) <body = each (float[n] item) => (float[n] negated) { negated = Neg (item) }>
    }"""
    (found,) = run(rewritten(oracle.model(text)), {"items": [np.ones(2, np.float32), np.ones(1, np.float32)]})
    assert [item.tolist() for item in found] == [[-1, -1], [-1]]


@pytest.mark.parametrize(("mode", "expected"), [("wrap", [1, 2, 3, 1, 2]), ("reflect", [1, 2, 3, 2, 1])])
def test_a_pad_crops_before_it_wraps_or_mirrors(mode, expected):
    proto = oracle.model(f'(float[4] x) => (y) {{ y = Pad <mode = "{mode}"> (x, pads) }}', pads=[-1, 2])
    assert run(rewritten(proto), {"x": np.arange(4, dtype=np.float32)})[0].tolist() == expected


def test_a_comparison_that_an_opset_lacks_is_written_with_two():
    proto = oracle.model("(float[3] x, float[1] limit) => (y) { y = LessOrEqual (x, limit) }")
    inputs = {"x": np.array([1, 2, np.nan], np.float32), "limit": np.ones(1, np.float32)}
    assert run(rewritten(proto, 11), inputs)[0].tolist() == [True, False, False]
