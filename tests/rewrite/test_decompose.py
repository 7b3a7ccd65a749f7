import math

import numpy as np
import pytest

from ffcli.errors import Error, Notice
from ffcli.formats.source import Source
from ffcli.ir.shards import LocalShards
from ffcli.rewrite.decompose import decompose_ops
from ffcli.rewrite.rules.decompositions import DECOMPOSITIONS
from ffcli.rewrite.substitute import substitute
from tests.rewrite.graphs import check_same, graph, ops

LAYERS = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
FLEXFLOW = {"batch_size": 2, "sequence_length": 3, "dim_feedforward": 8, "num_heads": 2, "num_encoder_layers": 1}
SMALL = {
    "gpt2": {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 20, "n_positions": 16},
    "llama": {**LAYERS, "num_key_value_heads": 2, "vocab_size": 20},
    "vit": {**LAYERS, "image_size": 8, "patch_size": 4, "num_labels": 3},
    "resnet50": {"image_size": 32, "embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1], "num_labels": 3},
    "bert": {**FLEXFLOW, "hidden_size": 8, "vocab_size": 20},
    "transformer": {**FLEXFLOW, "num_features": 8, "num_decoder_layers": 1, "vocab_size": 20},
    "dlrm": {"batch_size": 2, "embedding_size": [9, 9]},
    "candle_uno": {"batch_size": 2, "dense_layers": [8], "dense_feature_layers": [8]},
    "split_test": {},
    "single_operator": {},
}
EDGES = np.array([[math.nan, math.inf, -math.inf, 0.25], [0.75, -0.25, 1.25, 1e30], [-1e30, 0, 0.05, -3]], np.float32)


@pytest.mark.parametrize("name", SMALL)
def test_a_built_in_decomposes_to_primitives_with_the_same_numbers(name):
    model = Source(name, SMALL[name]).load()
    result = decompose_ops(model)
    assert not set(ops(result)) & set(DECOMPOSITIONS)
    check_same(model, result)


@pytest.mark.parametrize("name", ["gpt2", "llama", "vit"])
def test_recognition_finds_again_what_was_decomposed(name):
    model = Source(name, SMALL[name]).load()
    found = substitute(decompose_ops(model, keep=["rotary_embedding"]), ["recognize"])
    for op in ("attention", "layer_norm", "rms_norm", "linear"):
        assert ops(found).count(op) == ops(model).count(op), op
    check_same(model, found)


def test_only_and_keep_choose_the_operators():
    model = graph(lambda b, x: b.gelu(b.attention(x, x, x)), x=[2, 3, 4])
    assert {"softmax", "gelu"} <= set(ops(decompose_ops(model, only=["SDPA"])))
    assert set(ops(decompose_ops(model, keep=["softmax"]))) & set(DECOMPOSITIONS) == {"softmax"}
    with pytest.raises(Error, match="relu is a primitive"):
        decompose_ops(model, only=["relu"])
    with pytest.raises(Error, match="both"):
        decompose_ops(model, only=["gelu"], keep=["gelu"])


def test_a_node_of_unknown_shape_is_left_with_a_notice():
    with pytest.warns(Notice, match='triu is left whole in "triu": the shape of "x" is unknown'):
        assert ops(decompose_ops(graph(lambda b, x: b.triu(x), x=None))) == ["triu"]


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        (lambda b, x: b.native_group_norm(x, 3), {"x": ["n", "c", "h"]}),
        (lambda b, x: b.group_norm(x, 3), {"x": ["n", 6]}),
        (lambda b, x: b.rotary_embedding(x), {"x": ["s", "d"]}),
        (lambda b, x: b.linear(b.layer_norm(x), "out"), {"x": ["d"]}),
        (lambda b, q, k: b.attention(q, k, k), {"q": ["n", "h", "s", "d"], "k": [1, "g", "t", "d"]}),
        (lambda b, q, k: b.attention(q, k, k), {"q": [4, "s", "d"], "k": ["g", "t", "e"]}),
        (lambda b, q, m: b.attention(q, q, q, m), {"q": ["n", 2, "s", 4], "m": (["m", 1, "s", "t"], "bool")}),
        (lambda b, q, k: b.multi_head_attention(q, k, k, 4, 2), {"q": ["n", "s", "d"], "k": ["m", "t", "e"]}),
        (lambda b, x: b.nan_to_num(b.triu(x)), {"x": ([3, 4], "int32")}),
        (lambda b, x: b.tril(x), {"x": ([3, 4], "bool")}),
        (lambda b, x: b.softmax(b.gelu(b.layer_norm(b.attention(x, x, x)))), {"x": ([2, 3, 4], "bfloat16")}),
    ],
)
def test_any_size_may_be_symbolic_and_any_type_is_kept(body, inputs):
    model = graph(body, **inputs)
    result = decompose_ops(model)
    assert not set(ops(result)) & set(DECOMPOSITIONS)
    check_same(model, result)


@pytest.mark.parametrize("mesh", [None, {"data": 2}])
@pytest.mark.parametrize("rule", ["partition-combine", "replicate-combine", "partition-reduce", "replicate-reduce"])
def test_a_parallel_graph_decomposes_in_its_pieces(rule, mesh):
    def block(b, x):
        h = b.rotary_embedding(b.group_norm(b.rms_norm(b.triu(b.nan_to_num(x))), 2))
        h = b.multi_head_attention(h, h, b.attention(h, h, h, causal=True), 4, 2)
        return b.log_softmax(b.batch_norm(b.linear(b.gelu(h), 4)))

    model = substitute(graph(block, mesh, x=[2, 4, 6, 4]), [rule])
    result = decompose_ops(model)
    assert not set(ops(result)) & set(DECOMPOSITIONS)
    check_same(model, result)


def test_a_decomposed_batch_norm_splits_its_batch():
    model = graph(lambda b, x: b.batch_norm(x), x=[4, 3, 5])
    result = substitute(decompose_ops(model, only=["batch_norm"]), ["partition-reduce"])
    assert ops(result).count("reduction") == 2
    check_same(model, result)


def run_in_own_types(model, values):
    """Unlike `verify`, which works in float64, this rounds and overflows where a runtime would."""
    arrays = dict(values)
    for node in (node for node in model.nodes if node.name not in values):
        at = LocalShards.whole(model.operand_types(node), [tensor.type for tensor in node.outputs])
        with np.errstate(all="ignore"):
            result = node.op.numpy(at, *map(arrays.get, node.operands))
            for tensor, array in zip(node.outputs, result if isinstance(result, tuple) else [result], strict=True):
                arrays[tensor.name] = np.asarray(array).astype(tensor.dtype)
    return [arrays[name] for name in model.outputs]


def against_pytorch(body, oracle, *arrays, exactly=False):
    """`oracle` takes torch, then the inputs and the weights in the graph's order."""
    torch = pytest.importorskip("torch", reason="PyTorch is the oracle")
    model = graph(body, **{f"x{i}": (list(array.shape), array.dtype.name) for i, array in enumerate(arrays)})
    random = np.random.default_rng(0)
    values = {f"x{i}": array for i, array in enumerate(arrays)}
    for node in (node for node in model.nodes if node.op.name == "weight"):
        values[node.name] = random.uniform(0.5, 1.5, node.op.shape).astype(np.float32)
    expected = oracle(torch, *map(torch.tensor, values.values()))
    found = run_in_own_types(decompose_ops(model), values)
    for ours, theirs in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7 if exactly else 2e-4, atol=0 if exactly else 1e-5)
        assert ours.dtype == theirs.numpy().dtype


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("name", ["triu", "tril"])
@pytest.mark.parametrize("diagonal", [-5, -1, 0, 1, 5])
def test_triangles_match_pytorch(name, diagonal):
    against_pytorch(
        lambda b, x: b.apply(name, x, diagonal), lambda t, x: getattr(x, name)(diagonal), EDGES, exactly=True
    )


@pytest.mark.parametrize("numbers", [{}, {"nan": 0.5, "posinf": 9.0}, {"neginf": math.nan, "posinf": -math.inf}])
def test_nan_to_num_matches_pytorch(numbers):
    against_pytorch(lambda b, x: b.nan_to_num(x, **numbers), lambda t, x: x.nan_to_num(**numbers), EDGES, exactly=True)


@pytest.mark.parametrize("steps", [0, 1, 2, 5, 8])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_linspace_matches_pytorch(steps, dtype):
    against_pytorch(
        lambda b: b.linspace(9, -4, steps, dtype), lambda t: t.linspace(9, -4, steps, dtype=getattr(t, dtype))
    )


@pytest.mark.parametrize("code", [(0.5, 3, 0, 7), (0.5, 0, -128, 127), (0.1, 3, 0, 255)])
def test_fake_quantization_matches_pytorch_on_halves_and_infinities(code):
    name = "fake_quantize_per_tensor_affine"
    x = np.concatenate([EDGES.ravel(), np.arange(-40, 40, dtype=np.float32) / 20])
    against_pytorch(lambda b, x: b.apply(name, x, *code), lambda t, x: getattr(t, name)(x, *code), x, exactly=True)


def torch_attention(t, q, k, v, mask=None, **options):
    return t.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def torch_heads(t, x, weight, shifts, bias):
    *ins, out = (
        part.reshape(2, *shape) for part, shape in zip(weight.T.split(8, 1), [(4, 2)] * 3 + [(2, 4)], strict=True)
    )
    layer = t.nn.MultiheadAttention(4, 2, batch_first=True).requires_grad_(False)
    layer.in_proj_weight.copy_(t.cat([w.mT.reshape(4, 4) for w in ins]))
    layer.in_proj_bias.copy_(t.cat([part.T.flatten() for part in shifts.split(2)]))
    layer.out_proj.weight.copy_(out.reshape(4, 4).T)
    layer.out_proj.bias.copy_(bias)
    return layer(x, x, x)[0]


def torch_rotation(t, x):
    angles = t.outer(t.arange(3.0), 100 ** -(t.arange(2.0) / 2))
    turned = t.complex(*x.chunk(2, -1)) * t.polar(t.ones_like(angles), angles)
    return t.cat([turned.real, turned.imag], -1)


X, QKV = normal(2, 6, 3, 4), [normal(2, 4, 3, 5), normal(2, 2, 4, 5), normal(2, 2, 4, 6)]
BLIND = np.array([[True, False, True, False], [False] * 4, [True] * 4])
LARGE = np.array([[-math.inf, 0, 1000], [-math.inf] * 3, [math.inf, 0, 1], [-90, 90, math.nan]], np.float32)
FORMULAS = {
    "group_norm": (lambda b, x: b.group_norm(x, 3), lambda t, x, *w: t.group_norm(x, 3, *w), X),
    "native_group_norm": (
        lambda b, x: b.native_group_norm(x, 2, 0.1),
        lambda t, x, *w: t.native_group_norm(x, *w, 2, 6, 12, 2, 0.1),
        X,
    ),
    "layer_norm": (lambda b, x: b.layer_norm(x, [2, 3]), lambda t, x, *w: t.layer_norm(x, [3, 4], *w), X + 10),
    "rms_norm": (lambda b, x: b.rms_norm(x, eps=0.1), lambda t, x, w: t.rms_norm(x, [4], w, 0.1), X),
    "half rms_norm": (
        lambda b, x: b.rms_norm(x, affine=False),
        lambda t, x: t.rms_norm(x, [2], eps=1e-5),
        np.array([[1000, -1000], [0, 0]], np.float16),
    ),
    "batch_norm": (
        lambda b, x: b.batch_norm(x),
        lambda t, x, *w: t.nn.functional.batch_norm(x, None, None, *w, True),
        X,
    ),
    "running batch_norm": (
        lambda b, x: b.batch_norm(x, statistics="running"),
        lambda t, x, *w: t.nn.functional.batch_norm(x, *w[2:], *w[:2]),
        X,
    ),
    "instance_norm": (lambda b, x: b.instance_norm(x), lambda t, x: t.nn.functional.instance_norm(x), X),
    "softmax": (lambda b, x: b.softmax(x), lambda t, x: x.softmax(-1), LARGE),
    "log_softmax": (lambda b, x: b.log_softmax(x), lambda t, x: x.log_softmax(-1), LARGE),
    "gelu": (lambda b, x: b.gelu(x), lambda t, x: t.nn.functional.gelu(x), X * 3),
    "tanh gelu": (lambda b, x: b.gelu(x, "tanh"), lambda t, x: t.nn.functional.gelu(x, approximate="tanh"), EDGES),
    "silu": (lambda b, x: b.silu(x), lambda t, x: t.nn.functional.silu(x), EDGES),
    "linear": (lambda b, x: b.linear(x, 5), lambda t, *xs: t.nn.functional.linear(*xs), X),
    "attention": (lambda b, *xs: b.attention(*xs), torch_attention, *QKV, BLIND),
    "causal attention": (
        lambda b, *xs: b.attention(*xs, causal=True, scale=2),
        lambda *xs: torch_attention(*xs, is_causal=True, scale=2),
        *QKV,
    ),
    "multi_head_attention": (lambda b, x: b.multi_head_attention(x, x, x, 4, 2), torch_heads, X[0]),
    "rotary_embedding": (lambda b, x: b.rotary_embedding(x, 100), torch_rotation, X),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_matches_pytorch(name):
    against_pytorch(*FORMULAS[name])
