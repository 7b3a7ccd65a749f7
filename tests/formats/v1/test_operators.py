"""Which operators V1 can say, and how it spells them."""

import math

import pytest

from ffcli import GraphBuilder
from ffcli.formats.v1.operators import FORMS
from ffcli.ir.op import OPERATORS

IMAGE = [2, 4, 8, 8]


def axis(value):
    return {"__type": "ff_dim_t", "value": value}


def one(op, shapes, dtype="float32", **attrs):
    b = GraphBuilder()
    b.apply(op, *(b.input(shape, dtype) for shape in shapes), name="y", **attrs)
    return b.build()


def types(graph):
    return {name: tensor.type[:3] for name, tensor in graph.tensors.items()}


def test_every_row_names_an_operator_and_its_attributes():
    for name, form in FORMS.items():
        assert {attr for field in form.fields for attr in field.attrs} <= OPERATORS[name].model_fields.keys()


# fmt: off
@pytest.mark.parametrize(("op", "shapes", "attrs", "kind", "fields"), [
    ("flatten", [IMAGE], {"end_axis": -2}, "flat", {"start_dim": axis(1), "end_dim": axis(3)}),
    ("softmax", [IMAGE], {}, "softmax", {"dim": axis(3)}),
    ("reverse", [IMAGE], {"axis": -3}, "reverse", {"axis": axis(1)}),
    ("noop", [IMAGE], {}, "noop", {"__type": "NoopAttrs"}),
    ("split", [IMAGE], {"sizes": [1, 3], "axis": 1}, "split", {"splits": [1, 3], "axis": axis(1)}),
    ("topk", [IMAGE], {"k": 3, "sorted": False}, "topk", {"k": 3, "sorted": False}),
    ("reduce_mean", [[2, 3]], {}, "reduce", {"op_type": "REDUCE_MEAN", "axes": [axis(0), axis(1)]}),
    ("argmax", [[2, 3]], {"keepdims": True}, "reduce", {"op_type": "REDUCE_ARGMAX", "axes": [axis(1)]}),
    ("transpose", [[2, 3, 4]], {"perm": [2, 0, 1]}, "transpose",
     {"permutation": [[axis(0), axis(1)], [axis(1), axis(2)], [axis(2), axis(0)]]}),
    ("broadcast", [[2, 1]], {"shape": [3]}, "broadcast",
     {"target_dims": {"__type": "TensorDims", "ff_ordered": [2, 3]}}),
    ("reshape", [[2, 3]], {"shape": [-1]}, "reshape", {"__type": "ReshapeAttrs"}),
    ("scalar_pow", [IMAGE], {"value": 2}, "element_unary", {"op_type": "POW", "scalar": 2.0}),
    ("add", [[2, 3], [3]], {}, "element_binary", {"should_broadcast_lhs": False, "should_broadcast_rhs": True}),
    ("max_pool", [IMAGE], {"kernel": 2}, "pool2d", {"pool_type": "MAX", "stride_h": 2, "stride_w": 2}),
    ("avg_pool", [IMAGE], {"kernel": 2, "count_include_pad": False}, "pool2d", {"pool_type": "AVG"}),
    ("conv", [IMAGE], {"out_channels": 2, "kernel": [3, 5], "same_padding": True}, "conv2d",
     {"padding_h": 1, "padding_w": 2}),
    ("batch_norm", [IMAGE], {"momentum": None, "activation": "relu"}, "batch_norm", {"momentum": None, "relu": True}),
    ("multi_head_attention", [[2, 3, 8]] * 3, {"embed_dim": 8, "num_heads": 2}, "multi_head_attention", {"kdim": 4}),
    ("linear", [[2, 3]], {"out_features": 2, "regularizer": {"type": "l2", "strength": 0.5}}, "linear",
     {"regularizer": {"__type": "RegularizerAttrs", "type": "l2",
                      "value": {"__type": "L2RegularizerAttrs", "lambda": 0.5}}}),
])
def test_what_v1_can_say_is_written_in_its_words_and_read_back(written, op, shapes, attrs, kind, fields):
    graph = one(op, shapes, **attrs)
    file = written(graph)
    assert (file.ops["y"]["type"], file.warnings, set(file.document)) == (kind, [], {"__type", "raw_graph"})
    assert fields.items() <= file.ops["y"]["value"].items()
    assert types(file.read()) == types(graph)
    assert written(file.read()).ops == file.ops


@pytest.mark.parametrize(("op", "shapes", "attrs"), [
    ("matmul", [[2, 3], [3, 4]], {}),
    ("gelu", [IMAGE], {"approximate": "tanh"}),
    ("relu", [IMAGE], {"dtype": "bfloat16"}),
    ("relu", [[0, 2]], {}),
    ("add", [[2, 1], [3]], {}),
    ("scalar_mul", [IMAGE], {"value": math.inf}),
    ("linear", [IMAGE], {"out_features": 2, "activation": "silu"}),
    ("conv", [IMAGE], {"out_channels": 2, "kernel": 3, "dilation": 2}),
    ("conv", [IMAGE], {"out_channels": 2, "kernel": 2, "same_padding": True}),
    ("conv", [[2, 4, 8]], {"out_channels": 2, "kernel": 3}),
    ("max_pool", [IMAGE], {"kernel": 3, "ceil_mode": True}),
    ("avg_pool", [IMAGE], {"kernel": 3, "padding": 1, "count_include_pad": False}),
    ("batch_norm", [IMAGE], {"statistics": "running"}),
    ("batch_norm", [IMAGE], {"activation": "tanh"}),
    ("layer_norm", [IMAGE], {"use_bias": False}),
    ("topk", [IMAGE], {"k": 1, "axis": 0}),
    ("topk", [IMAGE], {"k": 1, "largest": False}),
    ("concat", [[2]] * 9, {}),
    ("split", [[7]], {"sizes": [1] * 7}),
    ("partial", [[2]], {"degree": 2}),
])
def test_what_v1_cannot_say_exactly_is_our_own_with_one_warning(written, op, shapes, attrs):
    graph = one(op, shapes, **attrs)
    file = written(graph)
    assert file.ops["y"]["type"] == "ffcli"
    (warning,) = file.warnings
    assert "FlexFlow cannot load" in warning and op in warning
    assert file.read().nodes[-1] == graph.nodes[-1]
# fmt: on


def test_pytorchs_default_initializer_becomes_a_uniform_with_the_same_bounds(written):
    initializer = written(one("linear", [[2, 16]], out_features=3)).ops["y.weight"]["value"]["initializer"]
    assert initializer["type"] == "uniform"
    assert (initializer["value"]["min_val"], initializer["value"]["max_val"]) == pytest.approx((-0.25, 0.25))


@pytest.mark.parametrize(
    ("initializer", "dtype"),
    [
        ({"type": "constant", "value": 3}, "int64"),
        ({"type": "constant", "value": True, "dtype": "bool"}, "float32"),
        ({"type": "constant", "value": 0.5}, "int32"),
        ({"type": "truncated_normal", "std": 0.02, "seed": 3}, "float16"),
        ({"type": "kaiming_normal", "a": math.sqrt(5), "mode": "fan_out"}, "float64"),
        ({"type": "kaiming_normal", "fan": 7}, "float32"),
    ],
)
def test_an_initializer_reads_back_equal(written, initializer, dtype):
    b = GraphBuilder()
    b.weight([2, 2], dtype, initializer, name="y")
    assert written(b.build()).read().nodes == b.build().nodes
