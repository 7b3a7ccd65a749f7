"""One input for each kind of crash that fuzzing has found, with the message or the result that it gets instead."""

import json
import math

import pytest

import ffcli
from ffcli.costs.machine import preset_machine
from ffcli.ir.dim_syntax import to_constraint, to_dim
from tests.fuzz.targets import TARGETS

HUGE = "9" * 1200
MOMENTUM = {"alpha": 0.5, "beta": 0.5, "norm_coefficient": 0.5}


def node(name, op, *inputs, **attrs):
    return {"name": name, "op": op, "inputs": inputs, "attrs": attrs}


def graph(*nodes, shape=(2, 4), **more):
    return {"nodes": [node("x", "input", shape=shape), *nodes], **more}


def foreign(kind, *inputs, shape=(2, 4), domain="", **attributes):
    return graph(node("y", "onnx", *inputs, type=kind, domain=domain, opset=20, attributes=attributes), shape=shape)


def plan(shape):
    record = {"machine": preset_machine("a100:2").model_dump()}
    return graph(node("y", "relu", "x"), shape=shape, mesh=[{"name": "data", "size": 2}], plan=record)


def rule(replace, match="relu(x)"):
    return {"rules": [{"name": "mine", "match": match, "replace": replace}]}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


REFUSED = {
    "a number too long to print": ("dimension", "*".join([HUGE] * 4), "a number past the limit of 4,096 bits"),
    "a coefficient too long to print": ("dimension", "*".join(["n", *[HUGE] * 4]), "formula is past the limit"),
    "a maximum of thousands": ("dimension", f"max({','.join(f'a{i}' for i in range(3000))})", "max of 3,000 sizes"),
    "a keyword in full-width letters": ("dimension", "\uff49\uff46 + 1", "is not a formula"),
    "a lone surrogate": ("graph", graph(shape=["\ud800"]), r'"\\ud800" is not a formula'),
    "NaN in a plan": ("graph", graph(plan={"time": math.nan}), "plan: expected a finite number, found NaN"),
    "infinity in an attribute": ("graph", foreign("Celu", "x", alpha=math.inf), "expected a finite number"),
    "a deep attribute": ("graph", foreign("Mine", "x", deep=nested(600)), "past the limit of 200 levels"),
    "a tensor attribute with no type": (
        "graph",
        foreign("Det", "x", extra={"tensor": {"value": 1}}),
        "attributes are not those that Det takes",
    ),
    "a list for an integer": ("graph", foreign("Hardmax", "x", axis=[5]), "not those that Hardmax takes"),
    "too few outputs for ONNX's inference": (
        "graph",
        foreign("Momentum", *"x" * 8, domain="ai.onnx.preview.training", mode="standard", **MOMENTUM),
        "out of bounds",
    ),
    "text for strides": (
        "graph",
        foreign("ConvTranspose", "x", "x", shape=[1, 1, 1, 1], auto_pad="SAME_UPPER", strides=["a", "a"]),
        "attributes are not those that ConvTranspose takes",
    ),
    "a truth value for a size": (
        "graph",
        graph(
            node("length", "constant", value=True, dtype="bool"),
            node("y", "onnx", "x", "length", type="DFT", opset=20),
            shape=[1, 8, 1],
        ),
        "not those that DFT takes",
    ),
    "a truth value for an item's size": (
        "graph",
        graph(
            node("sizes", "constant", value=[True], dtype="bool"),
            node("y", "onnx", "x", "sizes", type="SplitToSequence", opset=20),
            shape=[1],
        ),
        "not those that SplitToSequence takes",
    ),
    "a group norm of a vector": (
        "graph",
        graph(node("y", "group_norm", "x", num_groups=2, affine=False), shape=[4]),
        "at least 2 dimensions, but has 1",
    ),
    "a derived weight past 64 bits": (
        "graph",
        graph(node("y", "multi_head_attention", "x", "x", "x", embed_dim=8, num_heads=2), shape=[2**62] * 3),
        "would have a size that is past 64 bits",
    ),
    "an empty batch": ("plan", plan([0, 4]), "the batch is empty"),
    "more bytes than a float holds": ("plan", plan([2**62] * 40), r"limit of 2\^63 elements"),
    "a product of tensors": ("rules", rule("product([x, x])"), "product takes numbers and sizes"),
}


@pytest.mark.parametrize(("target", "content", "message"), REFUSED.values(), ids=REFUSED)
def test_what_once_crashed_is_refused_with_its_cause(tmp_path, target, content, message):
    path = tmp_path / "input"
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    with pytest.raises(ffcli.Error, match=message):
        TARGETS[target].check(path)


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ([node("a", "constant", value=["a"], dtype="string"), node("y", "cast", "a", dtype="float16")], (1,)),
        (
            [
                node("sizes", "shape", "x"),
                node("picks", "constant", value=[0], shape=[1] * 40, dtype="int64"),
                node("y", "take", "sizes", "picks"),
            ],
            (1,) * 40,
        ),
        (
            [
                node("a", "constant", value=[7, -1], dtype="int32"),
                node("y", "onnx", "a", type="EyeLike", opset=22),
            ],
            (2,),
        ),
    ],
    ids=["text that is no number", "40 dimensions", "a reference of another shape"],
)
def test_what_numpy_cannot_compute_gets_its_shape_and_no_values(tmp_path, nodes, shape):
    (path := tmp_path / "input").write_text(json.dumps(graph(*nodes, shape=["n"])))
    result = ffcli.load(path).tensors["y"].type
    assert (result.shape, result.value) == (shape, None)


def test_any_number_but_zero_keeps_the_axis_of_a_split_into_a_sequence(tmp_path):
    (path := tmp_path / "input").write_text(json.dumps(foreign("SplitToSequence", "x", keepdims=2**40)))
    assert ffcli.load(path).tensors["y"].type.contents.shape == (1, 4)


def test_a_proof_on_a_long_formula_is_given_up():
    long = to_dim("5*m*m*(max((m - k) % n % max(17, n), s4) + 1)*" + "*".join(f"(s{i} + 1)" for i in (0, 3, 5, 6, 7)))
    assert to_constraint(f"n*k >= m + (m - 2)*min(m, {long})//2").holds is None


def test_a_quotient_prints_even_if_its_remainder_would_be_past_the_limits():
    size = to_dim(f"numerator//({' + '.join(f'size{i}' for i in range(60))})")
    assert to_dim(str(size)) is size


def test_an_operator_may_have_a_name_that_is_not_unicode(tmp_path):
    (path := tmp_path / "input").write_text(json.dumps(foreign("Relu", "x", domain="\ud800")))
    assert ffcli.load(path).tensors["y"].type.shape is None


@pytest.mark.parametrize(("dtype", "written"), [("float32", '"value": [0.0]'), ("bool", '"value": [false]')])
def test_a_formula_that_is_a_number_takes_the_type_of_its_constant(tmp_path, dtype, written):
    (path := tmp_path / "input").write_text(json.dumps(graph(node("y", "constant", value=["n - n"], dtype=dtype))))
    assert written in ffcli.to_json(ffcli.load(path))


@pytest.mark.parametrize(("size", "constrained"), [("n", [{"n", "u0"}]), (3, [])])
def test_saving_and_rewriting_add_no_constraints_on_sizes_that_depend_on_data(size, constrained):
    target = node("target", "input", shape=[1], dtype="int64")
    document = graph(target, node("y", "onnx", "x", "target", type="Expand", opset=20), shape=[size])
    first = ffcli.load(json.dumps(document).encode())
    assert [constraint.symbols for constraint in first.constraints] == constrained
    assert ffcli.load(ffcli.to_json(first).encode()).constraints == first.constraints
    assert ffcli.simplify(first).constraints == first.constraints
