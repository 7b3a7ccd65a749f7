"""Each family's shape rules, and the meaning of the operators that become ours, against onnxruntime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

from ffcli.builder.binding import bind
from ffcli.errors import Error
from ffcli.ir.dim_syntax import to_dim
from ffcli.ir.shards import LocalShards
from ffcli.ir.tensor import OMITTED
from ffcli.parallel.splits import splits_of
from tests.formats.onnx.oracle import exact, feeds, model, observed, read, shape

SIZES = [{"b": 2, "n": 8, "m": 12}, {"b": 4, "n": 14, "m": 6}]
IMAGE, TOKENS, ROWS = "float[b,4,n,m] x", "float[b,n,16] x", "float[b,16] x"
HALF, ZERO = np.float32(0.5), np.uint8(0)


def case(inputs, node, op, opset=20, **stored):
    return pytest.param(model(f"({inputs}) => () {{ {node} }}", opset, **stored), op, id=node[:60])


def floats(*values):
    return np.array(values, np.float32)


def codes(*sizes):
    return np.ones(sizes, np.uint8)


OURS = [
    case(ROWS, "y = Gemm<transB=1>(x, w, c)", "linear", w=(5, 16), c=(5,)),
    case(ROWS, "y = Gemm(x, w)", "matmul", w=(16, 5)),
    case(IMAGE, "y = Conv<pads=[0,1,2,1], strides=[2,3], dilations=[2,1], group=2>(x, w)", "conv", w=(6, 2, 3, 2)),
    case(IMAGE, 'y = Conv<auto_pad="SAME_UPPER", strides=[2,3]>(x, w, c)', "conv", w=(6, 4, 2, 4), c=(6,)),
    case(IMAGE, "y = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,2], group=2>(x, w)",
         "conv_transpose", w=(4, 3, 3, 3)),
    case(IMAGE, "y = MaxPool<kernel_shape=[3,2], ceil_mode=1, strides=[2,3], pads=[1,0,1,0]>(x)", "max_pool"),
    case(IMAGE, "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "avg_pool"),
    case(IMAGE, "y = GlobalAveragePool(x)", "reduce_mean"),
    case(IMAGE, "y = BatchNormalization(x, w, c, u, v)", "batch_norm", w=(4,), c=(4,), u=(4,), v=(4,)),
    case(IMAGE, "y = InstanceNormalization(x, w, c)", "instance_norm", w=(4,), c=(4,)),
    case(IMAGE, "y = GroupNormalization<num_groups=2>(x, w, c)", "group_norm", 21, w=(4,), c=(4,)),
    case(TOKENS, "y = LayerNormalization(x, w)", "layer_norm", w=(16,)),
    case(TOKENS, "y = RMSNormalization<epsilon=0.1>(x, w)", "rms_norm", 23, w=(16,)),
    case(TOKENS, "y = Softmax<axis=2>(x)", "softmax", 11),
    case(TOKENS, 'y = Gelu<approximate="tanh">(x)', "gelu"),
    case(TOKENS, "y = Clip(x, , top)", "clip", top=HALF),
    case(TOKENS, "y = Clip<min=0.0, max=0.5>(x)", "clip", 7),
    case(TOKENS, "y = Slice<starts=[1], ends=[-2], axes=[1]>(x)", "slice", 9),
    case(TOKENS, "y = Reshape(x, s)", "reshape", s=[0, -1, 4]),
    case(IMAGE, "y = Flatten<axis=2>(x)", "reshape"),
    case(TOKENS, 'y = Pad<mode="reflect">(x, p, , a)', "pad", p=[2, 1], a=[1]),
    case(TOKENS, "y, z, t = Split<axis=1, num_outputs=3>(x)", "split"),
    case(TOKENS, "y = Trilu<upper=0>(x, k)", "tril", k=-1),
    case(TOKENS, "y = ReduceMax<keepdims=0>(x, a)", "reduce_max", a=[-2]),
    case(TOKENS, "y = ReduceSum<noop_with_empty_axes=1>(x)", "reduce_sum"),
    case(TOKENS, "y = ArgMin<axis=1>(x)", "argmin"),
    case(TOKENS, "y, i = TopK<axis=1, largest=0>(x, k)", "topk", k=[3]),
    case("float[b,4,n,8] x, float[b,2,m,8] k", "y = Attention<is_causal=1>(x, k, k)", "attention", 23),
    case(TOKENS, 'y = Einsum<equation="bik,bjk->bij">(x, x)', "einsum"),
    case(TOKENS, 'y = Einsum<equation="...k,kj">(x, w)', "einsum", w=(16, 3)),
    case(IMAGE, "y = Resize(x, , s)", "resize", s=floats(1, 1, 1.5, 0.25)),
    case(IMAGE, 'y = Resize<mode="cubic", axes=[3, 2]>(x, , , s)', "resize", s=[5, 9]),
    case(IMAGE, "y = Upsample(x, s)", "resize", 9, s=floats(1, 1, 2, 3)),
    case(IMAGE, 'y = Resize<mode="linear">(x, s)', "resize", 10, s=floats(1, 1, 0.5, 1.5)),
    case(f"{IMAGE}, float[b,3,n,2] g", 'y = GridSample<mode="bilinear">(x, g)', "grid_sample", 16),
    case(f"{TOKENS}, int64[b,n,16] i", 'y = ScatterElements<axis=2, reduction="add">(x, i, x)', "scatter"),
    case(f"{TOKENS}, int64[b,n,1] i", 'y = ScatterND<reduction="max">(t, i, x)', "scatter_nd", t=(3, 16)),
    case(f"{TOKENS}, int64[b,3,2] i", "y = GatherND<batch_dims=1>(x, i)", "gather_nd"),
    case("float[n,b,16] x", 'y, h, c = LSTM<hidden_size=3, direction="bidirectional">(x, w, r)', "lstm",
         w=(2, 12, 16), r=(2, 12, 3)),
    case("float[n,b,16] x", "y, h = GRU<hidden_size=3, linear_before_reset=1>(x, w, r, c)", "gru",
         w=(1, 9, 16), r=(1, 9, 3), c=(1, 18)),
    case("float[n,b,16] x", 'y, h = RNN<hidden_size=3, activations=["Relu"]>(x, w, r)', "rnn",
         w=(1, 3, 16), r=(1, 3, 3)),
    case(TOKENS, "y = Dropout(x, rate)", "dropout", rate=HALF),
]  # fmt: skip

KEPT = [
    case(ROWS, "y = Gemm<alpha=2.0>(x, w, c)", "b*80", w=(16, 5), c=(5,)),
    case(TOKENS, "y = Softmax<axis=1>(x)", "0", 11),
    case(TOKENS, "y = Sum(x, x, w)", "0", w=(16,)),
    case(TOKENS, "y = HardSigmoid(x)", "0"),
    case(TOKENS, "y = Tile(x, r)", "0", r=[1, 2, 3]),
    case(TOKENS, "y = ReduceL2(x, a)", "0", a=[2]),
    case(TOKENS, "y = QuantizeLinear<axis=2>(x, s, z)", "0", s=(16,), z=codes(16)),
    case("uint8[b,n,16] x", "y = MatMulInteger(x, w, z)", "80*b*n", w=codes(16, 5), z=ZERO),
    case("uint8[b,n,16] x", "y = QLinearMatMul(x, s, z, w, s, z, s, z)", "80*b*n", w=codes(16, 5), s=HALF, z=ZERO),
    case("uint8[b,4,n,m] x", "y = QLinearConv(x, s, z, w, s, z, s, z)", "24*b*n*m",
         w=codes(6, 4, 1, 1), s=HALF, z=ZERO),
    case(IMAGE, 'y = Conv<auto_pad="SAME_LOWER">(x, w)', "96*b*n*m", w=(6, 4, 2, 2)),
    case(IMAGE, "y = LRN<size=3>(x)", "0"),
    case(IMAGE, "y = Resize(x, s)", "0", 10, s=floats(1, 1, 1.5, 0.25)),
    case(IMAGE, "y = DepthToSpace<blocksize=2>(x)", "0"),
    case(IMAGE, "y = SpaceToDepth<blocksize=2>(x)", "0"),
    case("float[n,b,16] x", 'y, , c = LSTM<hidden_size=3, direction="bidirectional">(x, w, r)', "456*b*n",
         w=(2, 12, 16), r=(2, 12, 3)),
    case("float[n,b,16] x", '"", h = GRU<hidden_size=3>(x, w, r)', "171*b*n",
         w=(1, 9, 16), r=(1, 9, 3)),
    case(f"{TOKENS}, float[b,2,m,8] p", "y, k, v = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, , p, p)",
         "32*b*n*(n + m)", 23),
    case(TOKENS, "y = com.microsoft.Attention<num_heads=2>(x, w, c)", "768*b*n + 32*b*n*n", w=(16, 48), c=(48,)),
    case(f"{TOKENS}, float[b,2,m,8] p", "y, k, v = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, , , , p, p)",
         "32*b*n*(n + m)"),
    case(TOKENS, "y, , , t = com.microsoft.SkipLayerNormalization(x, x, w, w)", "0", w=(16,)),
    case(TOKENS, "y = com.microsoft.BiasGelu(x, w)", "0", w=(16,)),
    case(TOKENS, "y = com.microsoft.FusedMatMul<transB=1>(x, x)", "16*b*n*n"),
    case(TOKENS, "y = com.microsoft.MatMulNBits<K=16, N=5, bits=4, block_size=16>(x, w, s)", "80*b*n",
         w=codes(5, 1, 8), s=(5,)),
]  # fmt: skip


def last_node(proto, dims):
    graph = read(proto)
    graph = bind(graph, {name: dims[name] for name in graph.symbols})
    return graph, graph.nodes[-1]


def operand_arrays(proto, node, inputs):
    arrays = inputs | {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    return [arrays.get(name) for name in node.operands]


@pytest.mark.parametrize(("proto", "op"), OURS)
def test_an_operator_that_becomes_ours_keeps_its_shapes_edges_and_numbers(proto, op):
    assert exact(proto, *SIZES).nodes[-1].op.name == op
    graph, node = last_node(proto, SIZES[0])
    assert list(node.inputs) == proto.graph.node[0].input
    inputs = feeds(proto, SIZES[0])
    at = LocalShards.whole(graph.operand_types(node), [tensor.type for tensor in node.outputs])
    ours, theirs = node.op.numpy(at, *operand_arrays(proto, node, inputs)), observed(proto, inputs)
    for tensor, array in zip(node.outputs, ours if isinstance(ours, tuple) else [ours], strict=True):
        np.testing.assert_allclose(array, theirs[tensor.name], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("proto", "macs"), KEPT)
def test_an_operator_that_is_kept_has_exact_shapes_and_macs(proto, macs):
    graph = exact(proto, *SIZES)
    node = graph.nodes[-1]
    assert node.op.name == "onnx"
    assert node.op.macs(node.outputs[0].shape, *(t.shape for t in graph.operand_types(node))) == to_dim(macs)


@pytest.mark.parametrize(("proto", "macs"), KEPT)
def test_an_operator_that_is_kept_splits_along_the_batch_as_onnxruntime_computes_it(proto, macs):
    graph, node = last_node(proto, SIZES[1])
    operands = [graph.tensors[name].type if name else OMITTED for name in node.inputs]
    axis = [size.dim_param for size in proto.graph.input[0].type.tensor_type.shape.dim].index("b")
    splits = splits_of(node.op, operands, [tensor.type for tensor in node.outputs]).allowed.values()
    (split,) = (split for split in splits if split.inputs[0] == axis)
    inputs = feeds(proto, SIZES[1])
    roles = dict(zip(node.inputs, split.inputs, strict=True))
    assert {role for name, role in roles.items() if name not in inputs} <= {"copy"}
    whole = observed(proto, inputs)
    half = observed(proto, {name: np.split(x, 2, roles[name])[1] for name, x in inputs.items()})
    for tensor, role in zip(node.outputs, split.outputs, strict=True):
        np.testing.assert_allclose(half[tensor.name], np.split(whole[tensor.name], 2, role)[1], rtol=1e-4, atol=1e-4)


def test_a_scale_that_binary_cannot_hold_still_gives_a_formula():
    proto = model(f"({IMAGE}) => () {{ y = Resize(x, , s) }}", s=floats(1, 1, 0.6, 1 / 3))
    assert shape(exact(proto, *SIZES, {"b": 1, "n": 35, "m": 99}), "y") == ["b", 4, "(3*n)//5", "m//3"]


@pytest.mark.parametrize(
    ("resizing", "t"),
    [
        ("l = Shape<end=2>(x)  s = Concat<axis=0>(l, t)  h = Resize(x, , , s)", [5, 7]),
        ("h = Resize(x, , t)", floats(1, 1, 1.75, 2.375)),
    ],
)
def test_a_resize_is_planned_along_the_batch_and_keeps_its_numbers(cli, resizing, t):
    proto = model(f"({IMAGE}) => (float[b,4,5,7] y) {{ {resizing}  y = Conv(h, w) }}", t=t, w=(4, 4, 1, 1))
    flags = ["--machine", "a100:2", "--pin", "data=2", "--dim", "b=4", "--dim", "n=3", "--dim", "m=3"]
    plan = cli("parallelize", "-", *flags, stdin=proto.SerializeToString()).json
    (resize,) = (node for node in plan["nodes"] if node["op"] == "resize")
    assert resize["outputs"][0]["parallel"]["shard"] == [2, 1, 1, 1]
    assert cli("verify", "-", stdin=plan).code == 0


@pytest.mark.parametrize(("length", "back"), [(3, 5), (5, 3), (4, 4), (1, 1)])
def test_a_reversed_slice_starts_no_earlier_than_the_first_element(length, back):
    text = "(float[n] x, float[k] z) => () { d = Shape(z)  s = Neg(d)  y = Slice(x, s, e, a, t) }"
    exact(model(text, e=[-(2**63)], a=[0], t=[-1]), {"n": length, "k": back})


def test_a_windowed_cache_keeps_its_length_and_query_lengths_split_with_the_batch():
    proto = model(
        """(float[2,1,32] q, float[2,1,16] k, float[2,2,4,8] p, int32[2] l, int32[2] valid) => () {
        y, pk, pv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, local_window_size=4,
            sliding_window_cache=1>(q, k, k, p, p, l, total, , , , , , , , , , valid) }""",
        total=np.int32(10),
    )
    graph = read(proto)
    node = graph.nodes[-1]
    inputs = feeds(proto, {}) | {"l": np.int32([9, 6]), "valid": np.int32([1, 1])}
    assert graph.tensors["pk"].shape == observed(proto, inputs)["pk"].shape == (2, 2, 4, 8)
    splits = splits_of(node.op, graph.operand_types(node), [tensor.type for tensor in node.outputs]).allowed.values()
    assert [split.inputs[16] for split in splits if split.inputs[0] == 0] == [0]


def test_group_query_attention_grows_its_cache_to_the_total_length():
    proto = model(
        """(float[b,n,32] q, float[b,n,16] k, float[b,2,m,8] p, int32[b] lengths, int64[b,total] mask) => () {
        s = Shape<start=1>(mask)  t = Cast<to=6>(s)
        y, pk, pv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, k, p, p, lengths, t) }"""
    )
    graph = exact(proto, {"b": 1, "n": 1, "m": 5, "total": 6}, {"b": 2, "n": 1, "m": 9, "total": 4})
    assert shape(graph, "pk") == ["b", 2, "max(m, total)", 8]


_INDEX = st.integers(-7, 7) | st.sampled_from([2**31 - 1, -(2**31), 2**63 - 1, -(2**63)])


@given(_INDEX, _INDEX, st.sampled_from([-3, -1, 1, 2]))
def test_a_slice_is_as_long_as_onnxruntimes_whatever_the_size(start, end, step):
    proto = model("(float[n] x) => () { y = Slice(x, s, e, a, t) }", s=[start], e=[end], a=[0], t=[step])
    exact(proto, *({"n": n} for n in (1, 2, 5, 9)))


def test_a_slice_from_an_index_of_either_sign_is_exact():
    text = "(float[n] x, float[m] z) => () { s = Shape(z)  i = Sub(s, four)  y = Slice(x, i, end) }"
    graph = exact(model(text, four=[4], end=[100]), *({"n": n, "m": m} for n in (2, 7) for m in (0, 3, 4, 9)))
    assert not graph.constraints


def test_the_last_n_elements_are_n_on_the_listed_assumption_that_n_is_not_0():
    text = "(float[n] x, float[m] z) => () { c = Concat<axis=0>(x, z)  s = Shape(z)  i = Neg(s)  y = Slice(c, i, end) }"
    graph = exact(model(text, end=[2**63 - 1]), {"n": 0, "m": 3}, {"n": 4, "m": 1})
    assert (shape(graph, "y"), list(map(str, graph.constraints))) == (["m"], ["m >= 1"])


def test_a_rare_operator_is_inferred_by_onnx_with_its_formulas_kept():
    text = "(float[b,n,n] x) => () { c = Concat<axis=0>(x, x)  y = Det(c) }"
    assert shape(exact(model(text), {"b": 2, "n": 3}), "y") == ["2*b"]


@pytest.mark.parametrize(
    ("node", "stored", "cause"),
    [
        ("y = MatMul(x, w)", {"w": (15, 5)}, r'node "MatMul" \(MatMul\): .* 16 columns .* 15 rows'),
        ("y = Add(x, w)", {"w": (15,)}, "sizes 16 and 15"),
        ("y = Reshape(x, s)", {"s": [0, 0, 15]}, r"16\*b\*n elements .* 15\*b\*n"),
        ("y = Conv(x, w)", {"w": (3, 4, 1, 1)}, "kernel has 2 entries"),
        ("y = DepthToSpace<blocksize=2>(x)", {}, "not those that DepthToSpace takes"),
        ("y = Cast(x)", {}, 'attribute "to" is missing'),
        ("y = Det(w)", {"w": (3, 4)}, "3.* 4|4.* 3"),
    ],
)
def test_a_real_error_names_the_node_and_the_sizes(node, stored, cause):
    with pytest.raises(Error, match=cause):
        read(model(f"({TOKENS}) => () {{ {node} }}", **stored))
